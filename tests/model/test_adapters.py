"""Prediction on NumPy, pandas, Arrow, xarray and Dask containers."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

from leansvm import InputError, LeanSVC
from tests import world


@pytest.fixture(scope="module")
def table_model():
    """A model with named features and text labels."""
    table = world.make_frame()
    return LeanSVC(C=10, gamma=0.25).fit(table.drop(columns="label"), table.label).model_


def test_frame_columns_match_by_name_and_invalid_rows_get_none(table_model):
    table = world.make_frame(seed=1).set_index(np.arange(300) * 2)
    table.loc[4, "red"] = np.nan
    predicted = table_model.predict(table[table.columns[::-1]].rename(columns=str.upper))
    assert predicted.pop(4) is None
    assert predicted.to_dict() == table.label.drop(4).to_dict()
    with pytest.raises(InputError, match="lacks the model's features red"):
        table_model.predict(table.drop(columns="red"))


def test_dask_collections_stay_lazy(table_model):
    table = world.make_frame(seed=2)
    lazy_result = table_model.predict(dd.from_pandas(table, npartitions=3))
    assert (
        isinstance(lazy_result, dd.Series)
        and lazy_result.compute().tolist() == table.label.tolist()
    )
    lazy_result = table_model.predict(da.from_array(table.iloc[:, :4].to_numpy(), chunks=(70, 3)))
    assert (
        isinstance(lazy_result, da.Array) and lazy_result.compute().tolist() == table.label.tolist()
    )


@pytest.mark.parametrize("chunks", [None, {"band": 1, "y": 40}])
def test_data_arrays_keep_their_coordinates_and_laziness(table_model, chunks):
    values, truth = world.make_pixels()
    values, truth[5, 6] = values / 8, 0
    values[2, 5, 6] = -1
    coordinates = {"band": table_model.feature_names, "x": np.arange(120) * 10}
    array = xr.DataArray(values, coordinates, ("band", "y", "x"), attrs={"_FillValue": -1})[::-1]
    result = table_model.predict(array.chunk(chunks) if chunks else array)
    assert isinstance(result.data, da.Array if chunks else np.ndarray)
    assert np.array_equal(result, truth) and np.array_equal(result.x, array.x)


def test_rioxarray_band_descriptions_are_used_as_names(table_model):
    values, truth = world.make_pixels()
    attributes = {"long_name": tuple(table_model.feature_names[::-1])}
    array = xr.DataArray(
        values[::-1] / 8, {"band": [1, 2, 3, 4]}, ("band", "y", "x"), attrs=attributes
    )
    assert np.array_equal(table_model.predict(array), truth)
    assert np.array_equal(table_model.predict(array.sel(band=[2, 1, 4, 3])), truth)


def test_masked_values_are_missing_and_predict_proba_accepts_frames(table_model):
    table = world.make_frame(4)
    rows = np.ma.array(table.iloc[:, :4], mask=np.eye(4) * [0, 1, 0, 0])
    assert table_model.predict(rows).tolist() == [table.label[0], None, *table.label[2:]]
    probabilities = table_model.predict_proba(table[table.columns[::-1]])
    assert table_model.labels[probabilities.argmax(axis=1)].tolist() == table.label.tolist()


def test_threads_and_dtypes_do_not_change_predictions(model):
    values, truth = world.make_pixels(900, 1200)
    rows = values.reshape(4, -1).T
    for X in (rows, rows.astype(">f8"), pd.DataFrame(rows).astype("Int32")):
        assert np.array_equal(model.predict(X), truth.ravel())


def test_features_match_by_name_in_every_container(table_model):
    values, truth = world.make_pixels()
    names, values = table_model.feature_names[::-1], values[::-1] / 8
    unnamed = xr.DataArray(values, dims=("band", "y", "x"))
    for array in (
        unnamed.assign_attrs(long_name=tuple(names)),
        unnamed.assign_coords(band=np.array(names, "S")),
        unnamed.assign_coords(band=names).to_dataset("band"),
        unnamed.assign_coords(band=names).to_dataset(name="band_data"),
        unnamed.assign_coords(band=range(4)).assign_attrs(long_name=names)[::-1],
        unnamed.assign_coords(band=[842.0, 665, 560, 490]).assign_attrs(long_name=names)[::-1],
        unnamed[::-1].assign_coords(band=pd.date_range("2020", periods=4)),
        unnamed[::-1].assign_attrs(long_name=("Band 1", "Band 2", "Band 3", "Band 4")),
    ):
        assert np.array_equal(table_model.predict(array), truth)
    arrow_table = pa.table(list(values.reshape(4, -1)), names)
    assert table_model.predict(arrow_table).tolist() == world.NAMES[truth.ravel()].tolist()


def test_dataset_fill_values_apply_per_variable(table_model):
    values, truth = world.make_pixels()
    bands = dict(zip(table_model.feature_names, xr.DataArray(values / 8), strict=True))
    bands["red"][3], bands["red"].attrs["_FillValue"], truth[3] = -1, -1, 0
    assert np.array_equal(table_model.predict(xr.Dataset(bands)), truth)


def test_data_array_keeps_crs_and_drops_units(table_model):
    crs = xr.DataArray(0, attrs={"crs_wkt": world.CRS})
    array = xr.DataArray(world.make_pixels()[0] / 8, {"spatial_ref": crs}, ("band", "y", "x"))
    result = table_model.predict(array.assign_attrs(scale_factor=2))
    assert result.spatial_ref.attrs == crs.attrs and result.attrs == {"nodata": 0}


def test_lazy_text_predictions_can_be_written_to_parquet(table_model):
    frame = dd.from_pandas(world.make_frame(), npartitions=2)
    frame.assign(predicted=table_model.predict(frame)).to_parquet("out")
    assert pd.read_parquet("out").predicted.tolist() == world.make_frame().label.tolist()


def test_probabilities_agree_across_containers_and_stay_lazy(table_model):
    values = world.make_pixels()[0][:, :20] / 8
    rows = values.reshape(4, -1).T
    expected = table_model.predict_proba(rows)
    lazy_result = table_model.predict_proba(da.from_array(rows, chunks=(700, 3)))
    assert isinstance(lazy_result, da.Array) and lazy_result.shape == expected.shape
    assert np.array_equal(lazy_result.compute(), expected)
    frame = dd.from_pandas(pd.DataFrame(rows, columns=table_model.feature_names), npartitions=2)
    columns = table_model.predict_proba(frame)
    assert list(columns.columns) == [f"predicted_{name}" for name in table_model.labels]
    assert np.array_equal(columns.compute(), expected)
    cube = table_model.predict_proba(xr.DataArray(values, dims=("band", "y", "x")).chunk(y=7))
    assert cube.dims == ("class", "y", "x") and isinstance(cube.data, da.Array)
    assert cube["class"].to_numpy().tolist() == table_model.labels.tolist()
    np.testing.assert_allclose(cube.to_numpy().reshape(3, -1).T, expected, atol=1e-7)


def test_max_missing_classifies_pixels_with_few_missing_values(table_model):
    values, truth = world.make_pixels()
    values = values / 8
    values[1, :10], values[2, :3], truth[:3] = -1, -1, 0
    cube = xr.DataArray(values, dims=("band", "y", "x"), attrs={"nodata": -1})
    assert np.array_equal(table_model.predict(cube, max_missing=0.25), truth)
    assert np.array_equal(table_model.predict_proba(cube, max_missing=0.25)[0].isnull(), truth == 0)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((2, 3)), r"shape \(2, 3\); expected rows of 4 features"),
        (pd.DataFrame(np.ones((2, 3))), "has 3 features; expected 4"),
        ([["a", "b", "c", "d"]], "must hold numbers"),
        (xr.DataArray(np.ones((4, 2)), dims=("z", "x")), "no `band` dimension, only z, x"),
    ],
)
def test_unusable_input_is_rejected(table_model, X, message):
    with pytest.raises(InputError, match=message):
        table_model.predict(X)
