from pathlib import Path

import pytest

from leansvm.config.loader import load_job, parse_options
from leansvm.config.options import ClassifyOptions, ClassStyle, ClusterOptions, TlsOptions
from leansvm.errors import InputError
from leansvm.output.manifest import compute_fingerprint

ROOT = Path(__file__).parents[2]
CLASSIFY = "classify: {inputs: a.tif}\n"
SCHEDULER = "tls://127.0.0.1:8786"


def load_text(text, *overrides, cluster=None):
    path = Path("jobs/job.yaml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return load_job(path, overrides, cluster=cluster)


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("trian: {}", ["unknown key trian", "did you mean train"]),
        ("zzz: 1", ["unknown key zzz", "the keys are model, train"]),
        ("train: {method: best}", ["train.method", "'best'", "fixed_point"]),
        ("train: {scenes: [{image: a, lables: b}]}", ["train.scenes[0].lables", "labels"]),
        ("train: {classes: {a: {colour: red}}}", ["train.classes.a.colour", "#1b7837"]),
        ("train: {stac: {collections: a}}", ["train.stac.url is required"]),
        ("train: {report: 'no'}", ["train.report", "'no'", "true or false"]),
        ("train: {seed: yes}", ["train.seed", "'yes'", "an integer from 0"]),
        (CLASSIFY + "cluster: {workers: 0}", ["cluster.workers", "from 1"]),
        (CLASSIFY + "cluster: {workers: 1, dashboard: 65536}", ["dashboard", "up to 65535"]),
        (CLASSIFY + "cluster: {workers: 1, scheduler: x}", ["cluster.scheduler", "workers"]),
        ("classify: [a]", ["classify", "keys and values", "['a']"]),
        ("model: a\nmodel: b", ["model is given twice", "lines 1 and 2"]),
        ("train: {<<: {C: 1}, seed: 1, seed: 2}", ["seed is given twice"]),
        ("model: [a\ntrain: {}", ["line 2", "not valid YAML"]),
        ("model: \0", ["not valid YAML"]),
        ("model: !!python/name:os.getcwd", ["not valid YAML"]),
        ("model: a", ["neither"]),
        ("", ["must hold keys and values"]),
    ],
)
def test_error_names_invalid_key_or_value(text, expected_words):
    with pytest.raises(InputError, match=r"job\.yaml") as error:
        load_text(text)
    assert [word for word in expected_words if word not in str(error.value)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [("010", 10), ("1_000", 1000), ("1e-4", 0.0001), ("1E3", 1000), (".5e3", 500), ("0x10", 16)],
)
def test_numbers_follow_yaml_1_2(text, expected):
    assert load_text(f"train: {{gamma: {text}}}").train.gamma == expected


@pytest.mark.parametrize("text", ["no", "NO", "on", "y", "2024-06-01", "12:00:00"])
def test_text_option_keeps_unquoted_text(text):
    train = load_text(f"train:\n  field: {text}\n  features:\n  - {text}").train
    assert (train.field, train.features) == (text, (text,))
    assert type(train.field) is type(train.features[0]) is str


def test_class_keys_are_text():
    classify = load_text(
        "classify: {priors: {no: 0.2, 3: 0.3}, classes: {yes: {name: on}}}"
    ).classify
    assert classify.priors == {"no": 0.2, "3": 0.3}
    assert classify.classes == {"yes": ClassStyle(name="on")}
    assert compute_fingerprint(classify)


def test_yaml_1_1_booleans_keep_their_fingerprint():
    template = "train: {{report: {}}}\nclassify: {{quicklook: {}}}"
    actual = load_text(template.format("No", "yes"), "classify.confidence=on")
    expected = load_text(template.format("false", "true"), "classify.confidence=true")
    assert compute_fingerprint(actual) == compute_fingerprint(expected)
    assert actual.train.report is False


def test_untyped_mappings_keep_yaml_1_1_booleans():
    job = load_text(
        "classify: {stac: {url: a, query: {cloudy: {in: [no, 'NO']}, day: {gt: 2024-06-01}}}}\n"
        "cluster: {class: a.B, options: {nanny: off, key: a.pem, nested: {on: yes}}}"
    )
    assert job.classify.stac.query == {"cloudy": {"in": [False, "NO"]}, "day": {"gt": "2024-06-01"}}
    assert job.cluster.options == {"nanny": False, "key": "a.pem", "nested": {"on": True}}


def test_merge_keys_can_be_overridden():
    job = load_text(
        "train:\n"
        "  scenes:\n"
        "  - &first {scale: 2, offset: 1}\n"
        "  - &second {<<: *first, scale: 3}\n"
        "classify: {<<: *second, offset: 4}"
    )
    actual = [(section.scale, section.offset) for section in (*job.train.scenes, job.classify)]
    assert actual == [(2, 1), (3, 1), (3, 4)]


def test_paths_are_relative_to_job_file():
    job = load_text(
        "train: {scenes: [{image: [a.tif], aoi: [0, 0, 1, 1]}], mask: none, field: a.tif}\n"
        "classify: {inputs: 's3://bucket/a.tif', aoi: ../area.gpkg}",
        "train.labels=labels.gpkg",
        "classify.mask={name}.tif",
    )
    directory = Path("jobs").absolute()
    assert job.model == f"{directory}/out/model.json"
    assert job.train.scenes[0].image == (f"{directory}/a.tif",)
    assert job.train.scenes[0].aoi == (0, 0, 1, 1)
    assert job.train.labels == f"{directory}/labels.gpkg"
    assert (job.train.mask, job.train.field) == ("none", "a.tif")
    assert job.classify.inputs == "s3://bucket/a.tif"
    assert job.classify.aoi == f"{directory.parent}/area.gpkg"
    assert job.classify.mask == f"{directory}/{{name}}.tif"
    assert job.classify.output == f"{directory}/out/{{name}}.tif"


def test_output_keeps_trailing_slash():
    classify = load_text("classify: {inputs: parts/, output: out/}").classify
    assert classify.inputs.endswith("/parts") and classify.output.endswith("/out/")


def test_path_objects_are_resolved():
    actual = parse_options(ClassifyOptions, {"mask": (Path("a.tif"),)}, directory=Path("/data"))
    assert actual.mask == ("/data/a.tif",)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train", "takes KEY=VALUE"),
        ("classify.inputs.a=1", "inputs is a value, not a section"),
        ("train.C=[", "--set train.C, line 1 is not valid YAML"),
    ],
)
def test_invalid_override_is_rejected(override, message):
    with pytest.raises(InputError, match=message):
        load_text(CLASSIFY, override)


@pytest.mark.parametrize(
    ("overrides", "flags", "expected"),
    [
        ([], {}, ClusterOptions(workers=2)),
        ([], {"workers": 3}, ClusterOptions(workers=3)),
        ([], {"threads": 4}, ClusterOptions(workers=2, threads=4)),
        ([], {"dashboard": 0}, ClusterOptions(workers=2, dashboard=0)),
        (["cluster.dashboard=0"], {"workers": 3}, ClusterOptions(workers=3, dashboard=0)),
        (["cluster.dashboard=0"], {"scheduler": SCHEDULER}, ClusterOptions(scheduler=SCHEDULER)),
        (["cluster={}"], {"threads": 4}, ClusterOptions(threads=4)),
    ],
)
def test_flags_override_example_cluster(overrides, flags, expected):
    assert load_job(ROOT / "config.yaml", overrides, cluster=flags).cluster == expected


def test_only_scheduler_flag_keeps_tls_and_timeout():
    text = CLASSIFY + "cluster: {scheduler: a, timeout: 5, tls: {cert: /a.pem}}"
    expected = ClusterOptions(scheduler=SCHEDULER, timeout=5, tls=TlsOptions(cert="/a.pem"))
    assert load_text(text, cluster={"scheduler": SCHEDULER}).cluster == expected
    assert load_text(text, cluster={"workers": 1}).cluster == ClusterOptions(workers=1)


def test_default_cluster_is_threads():
    assert load_text(CLASSIFY).cluster == load_text(CLASSIFY + "cluster:").cluster
    assert load_text(CLASSIFY).cluster == ClusterOptions()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classify:\n  inputs: *.tif", "Quote any value"),
        ("classify:\n  output: {name}.tif", "Quote any value"),
        ("model: a\n---\nmodel: b", "expected a single document"),
        ("%YAML 1.3\n---\nmodel: a", "not valid YAML"),
        ("train: &a {image: *a}", "train.image contains itself"),
    ],
)
def test_malformed_yaml_gets_clear_error(text, message):
    Path("job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_job(Path("job.yaml"))
