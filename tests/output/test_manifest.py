"""Manifests, and the digests and field names that released versions stored in them."""

from pathlib import Path

import pytest

from leansvm import InputError
from leansvm.config.loader import load_job
from leansvm.output.manifest import (
    Output,
    compute_fingerprint,
    is_up_to_date,
    read_manifest,
    write_manifest,
)

EVERY_KEY = """
model: /m.json
train:
  scenes: [{image: [/a.tif, /b.tif], labels: /l.gpkg, field: f, layer: l, labels_crs: EPSG:4326}]
  stac: {url: "http://user:password@127.0.0.1/?key=1", collections: c, query: {a: 1}, sign: a.b}
  table: /t.csv
  features: [a]
  group: g
  max_samples: 100
  kernel: rbf
  C: 1
  gamma: 0.5
  standardize: false
  class_weight: {a: 2}
  seed: 1
  method: qp
  prototypes: 2
  tolerance: 0.1
  report: false
  classes: {a: {name: A, colour: "#000000"}}
classify:
  inputs: /in/*.tif
  output: /out/{name}.tif
  bands: [1, red]
  band_names: [a, b]
  nodata: 0
  valid_range: [0, 1]
  scale: 2
  offset: [1, 2]
  aoi: [0, 0, 1, 1]
  mask: /mask.tif
  mask_values: [1]
  mask_bits: [2]
  max_missing: 0.5
  composite: 2M
  dates: 2023-01-01/2023-12-31
  crs: 32633
  resolution: 10
  decimal: ","
  confidence: true
  novelty: true
  probabilities: true
  priors: {a: 0.5}
  smooth: 3
  majority: 3
  min_patch: 2
  quicklook: true
  column: c
  allow_drift: true
  chunk_size: 16
  chunk_rows: 1
"""
DEFAULTS = "model: /m.json\ntrain: {table: /t.csv}\nclassify: {inputs: /a.tif, output: /b.tif}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (EVERY_KEY, ("36859618a03894e8e375372c68e54745", "d86f8b5bbd2cf0536a36da382f23acff")),
        (DEFAULTS, ("7ff3206b809ff3e8fede8f5cf9e7afbd", "a08375c690753ec625d39be5364a8abc")),
    ],
    ids=["every key", "defaults"],
)
def test_options_have_the_released_fingerprints(text, expected):
    Path("job.yaml").write_text(text)
    job = load_job(Path("job.yaml"))
    assert (
        compute_fingerprint(job.train),
        compute_fingerprint(job.model, job.classify),
    ) == expected


RELEASED_MANIFESTS = {
    "0.1": '{"version":1,"job":"j","files":{"map.tif":["3:5b381a0bde790be5bedeaf80fc32424c"]}}',
    "0.2": (
        '{"version":1,"job":"j","origin":["globs","/in/a.tif"],'
        '"maker":{"job_file":"job.yaml","settings":"s","input":"a.tif"},'
        '"files":{"map.tif":["3:5b381a0bde790be5bedeaf80fc32424c"]},'
        '"checksums":{"map.tif":[2477632187]}}'
    ),
}


@pytest.mark.parametrize("version", RELEASED_MANIFESTS)
def test_released_manifest_is_understood_and_encoded_alike(version):
    file, output = Path(".leansvm/map.tif.json"), Output.parse("map.tif")
    file.parent.mkdir()
    file.write_text(RELEASED_MANIFESTS[version])
    Path("map.tif").write_bytes(b"map")
    assert is_up_to_date(output, "j", [output.location])
    assert not is_up_to_date(output, "k", [output.location])
    write_manifest(output, read_manifest(output))
    assert file.read_text() == RELEASED_MANIFESTS[version]


@pytest.mark.parametrize("key", ["/map.tif", "a//map.tif", "./map.tif", "a/../map.tif"])
def test_bucket_key_with_relative_segment_is_refused(key):
    with pytest.raises(InputError, match="doubled"):
        Output.parse(f"s3://maps/{key}")


def test_http_output_is_refused():
    with pytest.raises(InputError, match="s3://"):
        Output.parse("http://127.0.0.1/map.tif")
