import csv
import io
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leansvm import InputError, classify_table
from leansvm.storage.paths import Location
from leansvm.table.csv.sniffing import Dialect
from leansvm.table.csv.writer import encode_rows
from leansvm.table.files import open_table
from tests import world

SOILS = ["clay", "sandy loam"] * 20
FRAME = pd.DataFrame(
    {"depth": np.random.default_rng(0).random(40), "soil": SOILS, "label": ["+ve", "-ve"] * 20}
)
REDUCE = "reduce --table t.csv --features depth,soil --selector kpca --size 40 --C 1 --gamma 1"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(
        st.tuples(st.text('a,"\n é', max_size=6), st.integers(0, 999).map(str)), max_size=30
    ),
    chunk_rows=st.integers(1, 9),
)
def test_round_trip_matches_csv_module_for_any_chunk_size(rows, chunk_rows):
    expected = io.StringIO()
    csv.writer(expected, lineterminator="\n").writerows(rows)
    Path("t.csv").write_text("note,value\n" + expected.getvalue(), newline="")
    table = open_table(Location.parse("t.csv"), expected_names=["value"], decimal_mark=".")
    batches = (next(chunk.read_batches()) for chunk in table.plan_chunks(chunk_rows=chunk_rows))
    actual = b"".join(encode_rows(cells.table, Dialect()) for cells in batches)
    assert actual.decode() == expected.getvalue()


def test_encode_rows_formats_typed_sliced_and_chunked_columns():
    table = pa.table(
        {
            "text": ["skipped", "a|b", None],
            "category": pa.array(["x", None, "y"]).dictionary_encode(),
            "date": [None, date(2024, 3, 17), None],
            "null": pa.nulls(3),
            "number": [0, 1.5, None],
        }
    ).slice(1)
    actual = encode_rows(pa.concat_tables([table, table]), Dialect("|", "\r\n"))
    assert actual == b'"a|b"||2024-03-17||1.5\r\n|y|||\r\n' * 2


@pytest.mark.parametrize("value", [["a"], b"\xff"])
def test_encode_rows_rejects_columns_without_text_form(value):
    with pytest.raises(InputError, match="cannot hold column tags"):
        encode_rows(pa.table({"tags": [value]}), Dialect())


def test_input_cells_are_unchanged_and_incomplete_row_has_empty_prediction(model):
    rows = [
        '007;"a;""b""\nc";75,0;62,50;44;31',
        "008;=1+1;NA;62;44;31",
        "1e3;é;44;75;50;1 ",
        "9;;44;75;50;412,5",
    ]
    header = "\ufeffid;note;blue;green;red;nir"
    Path("t.csv").write_text("\r\n".join([header, *rows, ""]), newline="")
    summary = classify_table(model, "t.csv", "out.csv", chunk_rows=1)
    added_cells = ["predicted", "water", "", "water", "forest"]
    expected = [f"{row};{cell}" for row, cell in zip([header, *rows], added_cells, strict=True)]
    assert Path("out.csv").read_bytes().decode().split("\r\n")[:-1] == expected
    assert (summary.classified, summary.missing) == (3, 1)


def test_class_name_is_escaped_if_it_is_a_formula(model):
    world.make_frame(60).to_csv("t.csv", index=False)
    classify_table(model, "t.csv", "out.csv", classes={"water": {"name": "=cmd()"}})
    assert set(pd.read_csv("out.csv").predicted) == {"crop", "forest", "'=cmd()"}


def test_escaped_class_names_round_trip_through_reduce(cli):
    FRAME.to_csv("t.csv", index=False)
    cli(f"{REDUCE} -o s.csv")
    assert "'+ve" in Path("s.csv").read_text()
    summary = cli(f"train --table s.csv -o m.json {world.QUICK_TRAINING_FLAGS} --json").json
    assert {entry["name"] for entry in summary["classes"]} == {"+ve", "-ve"}


def test_reduce_writes_categories_as_text_and_missing_values_as_empty_cells(cli):
    expected = FRAME.assign(label=["wet", "dry"] * 20)
    expected.loc[0, "soil"] = expected.loc[1, "depth"] = None
    expected.to_csv("t.csv", index=False)
    assert cli(f"{REDUCE} --max-missing 0.5 -o s.csv").status == 0
    pd.testing.assert_frame_equal(pd.read_csv("s.csv"), expected)
