import csv
import gzip
from pathlib import Path

import pandas as pd
import pytest

from leansvm import InputError, classify_table
from tests import world

FRAME = world.make_frame(60)
CSV_TEXT = FRAME.to_csv(index=False)
LINES = CSV_TEXT.splitlines()
VARIANTS = {
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "CR": CSV_TEXT.replace("\n", "\r"),
    "titles": "sep=,\nField survey,,,,\nred\n\n" + CSV_TEXT,
    "blank rows": "\n".join([*LINES[:9], "", "  ", *LINES[9:], "", ""]),
    "quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "padding": CSV_TEXT.replace(",", " , "),
    "order and case": FRAME[FRAME.columns[::-1]].rename(columns=str.upper).to_csv(index=False),
    "no final newline": CSV_TEXT.strip(),
}
INVALID_FILES = {
    "UTF-16": (CSV_TEXT.encode("utf-16"), "not UTF-8 text: line 1 has the byte 0xff"),
    "UTF-16 without BOM": (CSV_TEXT.encode("utf-16-le"), "NUL characters; save it as CSV UTF-8"),
    "Windows-1252": (f"{LINES[0]}\n1,2,3,4,forêt\n".encode("cp1252"), "line 2 has the byte 0xea"),
    "gzip": (gzip.compress(CSV_TEXT.encode()), r"must end in \.csv\.gz"),
    "unclosed quote": (CSV_TEXT.replace("label", '"label').encode(), "line 1 opens a quote"),
    "empty": (b"", "is empty"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_layout_variants_give_the_same_rows(cli, model, variant):
    Path("t.csv").write_text(VARIANTS[variant], newline="")
    command = "reduce --table t.csv --field label -o s.csv --selector kpca --size 60"
    assert cli(f"{command} --C 1 --gamma 1").status == 0
    actual = pd.read_csv("s.csv").rename(columns=str.lower)
    pd.testing.assert_frame_equal(actual, FRAME, check_like=True)
    classify_table(model, "t.csv", "out.parquet")
    assert pd.read_parquet("out.parquet").predicted.tolist() == FRAME.label.tolist()


@pytest.mark.parametrize("bands", [None, [1, 2, 3, 4]])
def test_header_may_lack_the_trailing_delimiter_of_rows(model, bands):
    expected = FRAME.round().astype(dict.fromkeys(FRAME.columns[:4], int))
    header, *rows = expected.to_csv(index=False).splitlines()
    Path("t.csv").write_text("\n".join([header, *(f"{row}," for row in rows)]))
    classify_table(model, "t.csv", "out.csv", bands=bands)
    actual = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    assert actual.predicted.tolist() == FRAME.label.tolist()


def test_short_header_is_not_skipped_as_title(model):
    FRAME.to_csv("t.csv", index_label=False)
    with pytest.raises(InputError, match="line 2 has 6 cells, not 5"):
        classify_table(model, "t.csv", "out.csv")


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_head_is_rejected(model, name):
    content, expected_message = INVALID_FILES[name]
    Path("t.csv").write_bytes(content)
    with pytest.raises(InputError, match=expected_message):
        classify_table(model, "t.csv", "out.csv")
