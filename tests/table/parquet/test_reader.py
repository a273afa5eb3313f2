import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from leansvm import InputError, classify_table
from tests import world

FRAME = world.make_frame(20)
TABLE = pa.Table.from_pandas(FRAME).replace_schema_metadata()


def write_geoparquet(path, left, geometry_type, epsg_code):
    crs = {"id": {"authority": "EPSG", "code": epsg_code}}
    column = {"bbox": [left, 1, left + 19, 1], "geometry_types": [geometry_type], "crs": crs}
    points = shapely.to_wkb(shapely.points(range(left, left + 20), 1))
    metadata = {"geo": json.dumps({"columns": {"geometry": column}})}
    pq.write_table(
        TABLE.append_column("geometry", [points]).replace_schema_metadata(metadata), path
    )


@pytest.mark.parametrize("chunk_rows", [None, 70, 500])
def test_every_column_and_type_is_preserved(model, chunk_rows):
    frame = world.make_frame(1_000).astype({"label": "category", "blue": "float32"})
    frame = frame.assign(
        nir=frame.nir.astype("uint16"),
        timestamp=pd.Timestamp("2020-01-01", tz="UTC"),
        tags=[["a"], []] * 500,
    )
    frame.loc[3, "red"] = None
    frame.to_parquet("t.parquet", row_group_size=200)
    classify_table(
        model, "t.parquet", "out.parquet", chunk_rows=chunk_rows, confidence=True, novelty=True
    )
    actual = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(actual.iloc[:, :-3], pd.read_parquet("t.parquet"))
    assert actual.iloc[3, -3:].isna().all()
    assert actual.predicted.drop(3).tolist() == frame.label.drop(3).tolist()
    expected = 100 * model.predict_proba(frame.drop(3)).max(axis=1)
    np.testing.assert_allclose(actual.predicted_confidence.drop(3), expected, atol=0.51)
    assert actual.predicted_novelty.mean() < 0.1


def test_empty_table_gives_empty_output(model):
    pq.write_table(TABLE.slice(0, 0), "t.parquet")
    classify_table(model, "t.parquet", "out.parquet")
    assert pd.read_parquet("out.parquet").shape == (0, 6)


def test_geoparquet_metadata_is_merged_across_files(model):
    Path("t").mkdir()
    write_geoparquet("t/a.parquet", 0, "Point", 32633)
    write_geoparquet("t/b.parquet", 100, "MultiPoint", 32633)
    classify_table(model, "t", "out.parquet")
    actual = json.loads(pq.read_metadata("out.parquet").metadata[b"geo"])["columns"]["geometry"]
    assert (actual["bbox"], actual["geometry_types"]) == ([0, 1, 119, 1], ["MultiPoint", "Point"])
    write_geoparquet("t/c.parquet", 0, "Point", 32634)
    with pytest.raises(InputError, match="different coordinate systems"):
        classify_table(model, "t", "other.parquet")


def test_required_column_is_null_in_files_that_lack_it(model):
    Path("t").mkdir()
    pq.write_table(TABLE, "t/a.parquet")
    required_field = pa.field("plot", pa.int64(), nullable=False)
    pq.write_table(TABLE.append_column(required_field, [range(20)]), "t/b.parquet")
    classify_table(model, "t", "out.parquet")
    assert pq.read_table("out.parquet")["plot"].to_pylist() == [None] * 20 + list(range(20))


@pytest.mark.parametrize(
    ("second_frame", "expected_message"),
    [
        (FRAME.drop(columns="red"), "b.parquet lacks the column red"),
        (FRAME.assign(id=0.5), "a.parquet: column id is int64, and would change"),
    ],
)
def test_incompatible_files_are_rejected(model, second_frame, expected_message):
    Path("t").mkdir()
    FRAME.assign(id=2**60 + np.arange(len(FRAME))).to_parquet("t/a.parquet")
    second_frame.to_parquet("t/b.parquet")
    with pytest.raises(InputError, match=expected_message):
        classify_table(model, "t", "out.parquet")
