"""Label values become classes, and the label field is found."""

import numpy as np
import pytest

from leansvm import InputError
from leansvm.sampling.labels import find_field
from tests.sampling.helpers import SHAPES
from tests.world import write_vectors


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 584, 7, 7], [(0, "0"), (7, "7"), (584, "584")]),
        ([2.0, 10.0, np.nan, 2.0], [(2, "2"), (10, "10")]),
        (["2", "10", "2.0", " 2"], [(2, "2"), (10, "10")]),
        (["Forest", "forest ", "Forest", "Forêt  <b>"], [(1, "Forest"), (2, "Forêt <b>")]),
        (["05", "10", "?", "5"], [(5, "5"), (10, "10")]),
        (["1.1", "1.2", "2", "2"], [(1, "1.1"), (2, "1.2"), (3, "2")]),
    ],
)
def test_label_values_become_codes_and_names(draw, values, expected):
    samples = draw(write_vectors("labels.gpkg", SHAPES[:4], values))
    assert [(class_.code, class_.name) for class_ in samples.classes] == expected


@pytest.mark.parametrize(
    ("requested_name", "names", "expected"),
    [(None, ["crop"], 0), (None, ["id", "Class"], 1), ("crop", ["Crop", "crop"], 1)],
)
def test_field_is_only_default_or_exact_match(requested_name, names, expected):
    assert find_field(requested_name, names, "labels.gpkg") == expected


@pytest.mark.parametrize(
    ("requested_name", "message"),
    [(None, "needs --field"), ("kind", "no field kind"), ("CROP", "2 fields named CROP")],
)
def test_absent_or_ambiguous_field_is_rejected(requested_name, message):
    with pytest.raises(InputError, match=f"{message}.*its fields are Crop, crop"):
        find_field(requested_name, ["Crop", "crop"], "labels.gpkg")
