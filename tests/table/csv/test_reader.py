from pathlib import Path

import pandas as pd
import pytest

from leansvm import InputError, classify_table
from tests import world

FRAME = world.make_frame(60)
CSV_TEXT = FRAME.to_csv(index=False)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("invalid_row", ["1,2", "1,2,x7,4,crop"])
@pytest.mark.parametrize("chunk_rows", [None, 40])
def test_invalid_row_is_reported_with_its_line_number(model, newline, invalid_row, chunk_rows):
    lines = ["A title", "", *CSV_TEXT.splitlines()]
    lines += ["", "", '5,6,7,8,"two', 'lines"', ",,", "", invalid_row]
    Path("t.csv").write_text(newline.join(lines), newline="")
    with pytest.raises(InputError, match=rf"t\.csv, line {len(lines)}\b"):
        classify_table(model, "t.csv", "out.csv", chunk_rows=chunk_rows)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (CSV_TEXT + "1,2\n", "2 cells, not 5: 1,2"),
        (CSV_TEXT + "1,2,x7,4,crop\n", "column red holds 'x7'"),
        (CSV_TEXT + '1,2,3,4,"big tree\n' + CSV_TEXT, "line 62 opens a quote"),
        ("blue;green;red;nir\n1,234;2;3;4\n", "line 2: .*'1,234', which may be a dec.*--decimal"),
        ("blue,green,red\n1,2,3\n", "lacks the model's features nir"),
        ("blue,green,red,nir,red\n1,2,3,4,5\n", "2 columns named red"),
        ("blue,green,red,nir,predicted\n1,2,3,4,5\n", "already has a column predicted"),
    ],
)
def test_invalid_table_is_rejected_without_output(model, content, expected_message):
    Path("t.csv").write_text(content)
    with pytest.raises(InputError, match=expected_message):
        classify_table(model, "t.csv", "out.csv")
    assert [path.name for path in Path().iterdir()] == ["t.csv"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("last_row", [b"1,2,3,4,for\xeat\n", b"1,for\xeat\n"])
def test_invalid_utf8_below_the_sniffed_rows_is_rejected(model, last_row):
    Path("t.csv").write_bytes(world.make_frame(3_000).to_csv(index=False).encode() + last_row)
    with pytest.raises(InputError, match="not UTF-8 text: line 3,002 has the byte 0xea"):
        classify_table(model, "t.csv", "out.csv", chunk_rows=1_000)


def test_columns_of_later_files_are_aligned_by_name(model):
    Path("t").mkdir()
    FRAME[:30].to_csv("t/a.csv", index=False)
    FRAME[30:][FRAME.columns[::-1]].to_csv("t/b.csv", index=False)
    classify_table(model, "t", "out.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), FRAME.assign(predicted=FRAME.label))
    FRAME.assign(note="").to_csv("t/c.csv", index=False)
    with pytest.raises(InputError, match=r"c\.csv has the columns .*note, but .*a\.csv has"):
        classify_table(model, "t", "other.csv")
