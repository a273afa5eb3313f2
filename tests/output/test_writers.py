"""Splitting a file's content into slices."""

from hypothesis import given
from hypothesis import strategies as st

from leansvm.output.checkpoints import read_content
from leansvm.output.writers import split_content


@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 30))
def test_slices_have_one_size_and_cover_file(content, size):
    slices = split_content(content, size)
    actual = {item.offset: b"".join(read_content(item.content)) for item in slices}
    data = b"".join(content)
    assert actual == {start: data[start : start + size] for start in range(0, len(data) or 1, size)}
