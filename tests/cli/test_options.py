import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import click
import pytest

from leansvm.cli.options import pass_options
from leansvm.config.options import (
    AssessOptions,
    ClassifyOptions,
    ClassStyle,
    ClusterOptions,
    Option,
    SampleOptions,
    TlsOptions,
    TrainOptions,
)
from leansvm.errors import InputError


def parse_flags(options_type, flags):
    command = click.command()(pass_options(options_type, "options")(lambda options: options))
    return command.main(shlex.split(flags), "test", standalone_mode=False)


@pytest.mark.parametrize(
    ("options_type", "flags", "expected"),
    [
        (TrainOptions, "", {}),
        (TrainOptions, "--C 10 --gamma auto --seed 3", {"C": 10, "seed": 3}),
        (TrainOptions, "--no-report --standardize", {"report": False}),
        (TrainOptions, "--bands '2, nir'", {"bands": (2, "nir")}),
        (TrainOptions, "--features 2020 --field 1", {"features": ("2020",), "field": "1"}),
        (TrainOptions, "--scale 1e-4 --offset 1,2", {"scale": 1e-4, "offset": (1, 2)}),
        (TrainOptions, "--nodata none --decimal ,", {"nodata": "none", "decimal": ","}),
        (TrainOptions, "--nodata -1 --nodata -1", {"nodata": -1}),
        (TrainOptions, "--valid-range 0,9", {"valid_range": (0, 9)}),
        (TrainOptions, "--crs 32633", {"crs": "32633"}),
        (TrainOptions, "--aoi 1,2,3,4", {"aoi": (1, 2, 3, 4)}),
        (TrainOptions, "--aoi /a,b.gpkg", {"aoi": "/a,b.gpkg"}),
        (TrainOptions, "--image /a,b.tif", {"image": ("/a,b.tif",)}),
        (TrainOptions, "--mask none", {"mask": "none"}),
        (TrainOptions, "--mask /a.tif", {"mask": "/a.tif"}),
        (TrainOptions, "--mask /a.tif --mask /b.tif", {"mask": ("/a.tif", "/b.tif")}),
        (TrainOptions, "--class-weight balanced", {"class_weight": "balanced"}),
        (TrainOptions, "--class-weight a=2,3=4", {"class_weight": {"a": 2, "3": 4}}),
        (
            TrainOptions,
            "--class-name 1=2020 --class-colour 1=#000000 --class-name b=B",
            {
                "classes": {
                    "1": ClassStyle(name="2020", colour="#000000"),
                    "b": ClassStyle(name="B"),
                }
            },
        ),
        (ClassifyOptions, "--smooth 5 --quicklook", {"smooth": 5, "quicklook": True}),
        (ClassifyOptions, "--prior a,b=0.5 --prior c=.1", {"priors": {"a,b": 0.5, "c": 0.1}}),
        (AssessOptions, "--recode 1=2", {"recode": {"1": "2"}}),
        (ClusterOptions, "--workers 2 --dashboard 0", {"workers": 2, "dashboard": 0}),
        (
            ClusterOptions,
            "--scheduler a --tls-ca-file /ca.pem",
            {"scheduler": "a", "tls": TlsOptions(ca_file="/ca.pem")},
        ),
    ],
)
def test_flags_are_parsed_by_declared_type(options_type, flags, expected):
    assert parse_flags(options_type, flags) == options_type(**expected)


@pytest.mark.parametrize(
    ("options_type", "flags", "message"),
    [
        (TrainOptions, "--seed 1 --seed 2", "more than once"),
        (TrainOptions, "--seed x", "seed cannot be 'x'; expected an integer"),
        (TrainOptions, "--valid-range 1", "expected a list of 2 numbers"),
        (TrainOptions, "--scenes a", "No such option"),
        (ClassifyOptions, "--prior forest", "expected CLASS=VALUE, not forest"),
        (SampleOptions, "", "count"),
    ],
)
def test_invalid_flag_is_rejected(options_type, flags, message):
    with pytest.raises((InputError, click.UsageError), match=message):
        parse_flags(options_type, flags)


def test_nan_is_not_mistaken_for_repeated_flag():
    assert math.isnan(parse_flags(TrainOptions, "--nodata nan").nodata)


def test_one_declaration_gives_flag_help_and_path_resolution(capsys):
    @dataclass(frozen=True)
    class ExampleOptions:
        zone_file: Annotated[str, Option("The zones.", "FILE", is_path=True)] = "zones.gpkg"

    assert parse_flags(ExampleOptions, "--zone-file a").zone_file == str(Path("a").absolute())
    parse_flags(ExampleOptions, "--help")
    assert "--zone-file FILE  The zones. [default: zones.gpkg]" in capsys.readouterr().out
