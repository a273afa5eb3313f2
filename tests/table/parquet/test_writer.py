import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

from leansvm import classify_table
from tests import world

TABLE = pa.Table.from_pandas(world.make_frame(20)).replace_schema_metadata()
SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


class WkbType(pa.ExtensionType):
    """The Arrow type that pyarrow writes as a native geometry column."""

    def __init__(self, metadata):
        self.metadata = metadata
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return self.metadata

    @classmethod
    def __arrow_ext_deserialize__(cls, _, metadata):
        return cls(metadata)


def test_spark_timestamps_are_preserved_and_spark_schema_is_extended(model):
    table = TABLE.append_column("expiry", [[datetime(9999, 12, 31)] * 20])
    spark_schema = {"type": "struct", "fields": [{"name": name} for name in table.column_names]}
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pq.ParquetWriter("t.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(
            {SPARK_KEY: json.dumps(spark_schema), "parquet.avro.schema": "{}"}
        )
    classify_table(model, "t.parquet", "out.parquet", confidence=True, chunk_rows=7)
    assert pq.read_table("out.parquet")["expiry"].to_pylist() == table["expiry"].to_pylist()
    metadata = pq.read_metadata("out.parquet").metadata
    added_fields = json.loads(metadata[SPARK_KEY])["fields"][6:]
    actual = [(field["name"], field["type"]) for field in added_fields]
    assert actual == [("predicted", "string"), ("predicted_confidence", "short")]
    assert b"parquet.avro.schema" not in metadata


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(
    "metadata", [{"crs": "EPSG:32633"}, {"crs": "OGC:CRS84", "edges": "spherical"}, {}]
)
def test_native_geometry_column_keeps_its_type_and_crs(model, metadata, store_schema):
    points = pa.chunked_array([shapely.to_wkb(shapely.points(range(20), 1))])
    geometry = WkbType(json.dumps(metadata).encode()).wrap_array(points)
    pq.write_table(
        TABLE.append_column("geometry", geometry), "t.parquet", store_schema=store_schema
    )
    classify_table(model, "t.parquet", "out.parquet", chunk_rows=7)
    expected, actual = (pq.read_metadata(name).schema[5] for name in ("t.parquet", "out.parquet"))
    assert actual.logical_type.to_json() == expected.logical_type.to_json()
    assert pq.read_table("out.parquet")["geometry"].equals(points)
