import re
from dataclasses import is_dataclass
from pathlib import Path

import pytest

from leansvm.config import options
from leansvm.config.options import (
    ClassifyOptions,
    ClusterOptions,
    SceneOptions,
    SourceOptions,
    StacOptions,
    check_table_options,
    get_declarations,
)
from leansvm.errors import InputError

REFERENCE_PAGE = Path(__file__).parents[2] / "docs/configuration.md"
DECLARATIONS = [
    (key, declaration)
    for member in vars(options).values()
    if is_dataclass(member) and member not in (options.Option, options.Declaration)
    for key, declaration in get_declarations(member).items()
]


def test_reference_page_names_every_key():
    documented_keys = set(re.findall(r"`(\w+)`", REFERENCE_PAGE.read_text()))
    assert {key for key, _ in DECLARATIONS} - documented_keys == set()


def test_every_option_has_help():
    assert [key for key, declaration in DECLARATIONS if not declaration.option.help] == []


@pytest.mark.parametrize(
    ("key", "value"), [("mask", "none"), ("mask_values", ()), ("crs", 32633), ("min_patch", 1)]
)
def test_table_rejects_scene_option(key, value):
    with pytest.raises(InputError, match=f"{key} applies to scenes and maps, not to tables"):
        check_table_options(ClassifyOptions(**{key: value}))


def test_table_accepts_shared_options():
    check_table_options(ClassifyOptions(bands=("a",), nodata=0, scale=2, confidence=True))
    check_table_options(SourceOptions(table="t.csv", max_missing=0.5))


def test_scenes_inherit_unset_options():
    stac = StacOptions(url="http://127.0.0.1/")
    scenes = SceneOptions(image="a.tif", scale=2), SceneOptions(labels="b.gpkg")
    actual = SourceOptions(scenes=scenes, labels="a.gpkg", scale=3, stac=stac).get_scenes()
    assert actual == [
        SceneOptions(image="a.tif", labels="a.gpkg", scale=2, stac=stac),
        SceneOptions(labels="b.gpkg", scale=3, stac=stac),
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "got none"),
        ({"image": "a.tif", "table": "t.csv"}, "got image and table"),
        ({"image": "a.tif"}, "both image and labels"),
        ({"image": "a.tif", "labels": "a.gpkg", "group": "plot"}, "apply to tables"),
    ],
)
def test_training_rejects_invalid_source(values, message):
    with pytest.raises(InputError, match=message):
        SourceOptions(**values).get_scenes()


@pytest.mark.parametrize(
    "values", [{}, {"threads": 2}, {"scheduler": "127.0.0.1:1"}, {"workers": 2, "class_": "a.B"}]
)
@pytest.mark.parametrize("port", [0, 8787])
def test_dashboard_requires_local_workers(values, port):
    assert ClusterOptions(workers=2, dashboard=port).dashboard == port
    with pytest.raises(InputError, match=f"cluster.dashboard is {port}"):
        ClusterOptions(dashboard=port, **values)
