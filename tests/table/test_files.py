import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from leansvm import InputError, classify_table
from leansvm.storage.files import walk_files, write_bytes
from tests import world

FRAME = world.make_frame(60)


def write_part(path, frame):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (frame.to_csv if path.endswith(".csv") else frame.to_parquet)(path, index=False)


def test_recognising_tables_and_vectors_imports_no_format_library():
    script = """
import sys
import leansvm.vector.reading
from leansvm.storage.paths import Location
from leansvm.table.files import list_table_files

list_table_files(Location.parse("."))
print(*{"pyarrow", "pyogrio", "shapely"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_partitioned_directory_is_one_table_in_natural_order(model):
    for tile in (10, 2):
        write_part(f"t/tile={tile}/data.parquet", world.make_frame(20, tile))
    Path("t/_SUCCESS").touch()
    classify_table(model, "t", "out.csv")
    actual = pd.read_csv("out.csv")
    assert actual.tile.tolist() == [2] * 20 + [10] * 20 and actual.predicted.equals(actual.label)
    with pytest.raises(InputError, match="inside an input"):
        classify_table(model, "t", "t/out.parquet")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_partitions_may_be_symbolic_links_or_null(model, suffix):
    write_part(f"t/year=__HIVE_DEFAULT_PARTITION__/a{suffix}", FRAME[:5])
    write_part(f"target/a{suffix}", FRAME[5:9])
    Path("t/year=2024").symlink_to("../target")
    Path("target/cycle").symlink_to(".")
    classify_table(model, "t", "out.parquet")
    actual = pq.read_table("out.parquet").to_pydict()
    assert actual["year"] == ["2024"] * 4 + [None] * 5 and actual["predicted"] == actual["label"]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_partition_key_is_not_a_feature(cli, suffix):
    for index, stem in enumerate(("year=2020/a", "year=2021/a", "zz")):
        write_part(f"t/{stem}{suffix}", FRAME[index::3])
    Path("t/SHA256SUMS").touch()
    summary = cli(f"train --table t -o m.json {world.QUICK_TRAINING_FLAGS} --json").json
    assert (summary["features"], summary["samples"]) == (list(FRAME.columns[:4]), len(FRAME))


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("b.parquet.gzip", "holds b.parquet.gzip; unpack or rename"),
        ("000000_0", "holds 000000_0; unpack or rename"),
        ("b.csv", "both Parquet and CSV"),
    ],
)
def test_directory_with_unreadable_part_is_rejected(model, name, expected_message):
    write_part("t/a.parquet", FRAME)
    write_part(f"t/{name}", FRAME)
    with pytest.raises(InputError, match=expected_message):
        classify_table(model, "t", "out.parquet")


@pytest.mark.parametrize(
    ("log_path", "table_path", "expected_format"),
    [
        ("t/data/_delta_log/0.json", "t/data", "Delta"),
        ("t/data/_delta_log/0.json", "t/data/year=1", "Delta"),
        ("t/data/.hoodie/hoodie.properties", "t", "Hudi"),
        ("t/metadata/v1.metadata.json", "t", "Iceberg"),
    ],
)
def test_directory_with_transaction_log_is_rejected(model, log_path, table_path, expected_format):
    write_part(log_path, FRAME)
    write_part("t/data/year=1/a.parquet", FRAME)
    with pytest.raises(InputError, match=expected_format):
        classify_table(model, table_path, "out.parquet")


def test_partitioned_directory_in_bucket_round_trips_as_parts(model, s3):
    for tile in (10, 2):
        write_bytes(s3 / f"t/tile={tile}/a.parquet", world.make_frame(20, tile).to_parquet())
    classify_table(model, (s3 / "t").text, (s3 / "out").text)
    classify_table(model, (s3 / "out").text, "second.csv", column="second")
    actual = pd.read_csv("second.csv")
    assert actual.tile.tolist() == [2] * 20 + [10] * 20 and actual.predicted.equals(actual.label)
    part_names = [part.name for part in walk_files(s3 / "out")]
    assert part_names == ["part-00000.parquet", "part-00001.parquet"]


def test_directory_in_bucket_may_have_trailing_slash(model, s3):
    write_bytes(s3 / "t/year=2024/0.parquet", FRAME.to_parquet())
    classify_table(model, f"{s3}/t/", "out.parquet")
    expected = FRAME.assign(year="2024", predicted=FRAME.label)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected, check_dtype=False)
