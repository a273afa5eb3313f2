"""The attributes of `Model`."""

import pytest

from leansvm import InputError
from leansvm.model.schema import Class, InputSchema


@pytest.mark.parametrize(
    ("codes", "dtype", "nodata"),
    [
        ((1, 2, 3), "uint8", 0),
        ((0, 1, 255), "uint8", 254),
        ((0, 5, 584), "uint16", 65535),
        ((-1, 2, 3), "int32", 0),
    ],
)
def test_nodata_code_differs_from_every_class_code(model, codes, dtype, nodata):
    recoded = model.with_classes(tuple(Class(code, str(code)) for code in codes))
    assert (recoded.codes.dtype, recoded.codes.tolist()) == (dtype, [*codes, nodata])


def test_schema_combines_the_stored_fields(model):
    assert model.schema == InputSchema(model.features, model.scene_bands, model.recipe)


@pytest.mark.parametrize("max_missing", [-0.1, 1, "half"])
def test_invalid_max_missing_is_rejected(model, max_missing):
    with pytest.raises(InputError, match=f"max_missing cannot be .?{max_missing}"):
        model.predict([[1, 2, 3, 4]], max_missing=max_missing)
