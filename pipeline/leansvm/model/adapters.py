"""Prediction on NumPy, pandas, Arrow, xarray and Dask containers.

Containers are recognized by their attributes, so a library is imported only if the input is one of
its types. Lazy input gives lazy output.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import pandas as pd
lazy import xarray as xr

from leansvm.errors import InputError, format_list
from leansvm.model.predictor import Predictor
from leansvm.model.schema import (
    Feature,
    InputSchema,
    encode_categories,
    is_descriptive_name,
    match_columns,
)

_BAND_DIMENSIONS = ("band", "bands", "feature", "variable")

type _RowFunction = Callable[[Predictor, NDArray[Any]], NDArray[Any]]
"""Maps (rows, features) to a result whose first axis is the rows."""


def predict_labels(predictor: Predictor, X: Any) -> Any:
    """Return the labels that `predictor` gives `X`, in the same kind of container."""
    if _is_xarray(X):
        return _predict_cube_codes(predictor, X)
    if is_frame(X := _convert_arrow_table(X)):
        return _predict_frame_labels(predictor, X)
    return _map_array(
        Predictor.predict_labels, predictor, X, drop_axis=1, meta=predictor.labels[:0]
    )


def predict_probabilities(predictor: Predictor, X: Any) -> Any:
    """Return the class probabilities that `predictor` gives `X`."""
    if _is_xarray(X):
        return _predict_cube_probabilities(predictor, X)
    if is_frame(X := _convert_arrow_table(X)):
        return _predict_frame_probabilities(predictor, X)
    chunks = (X.chunks[0], (len(predictor.classes),)) if _is_dask_array(X) else None
    return _map_array(
        Predictor.predict_probabilities, predictor, X, chunks=chunks, meta=np.empty((0, 0))
    )


def is_frame(X: Any) -> bool:
    """Return whether `X` is a pandas or Dask data frame."""
    return hasattr(X, "columns") and hasattr(X, "iloc")


def convert_frame(frame: Any, features: Sequence[Feature]) -> NDArray[Any]:
    """Return the numeric rows of a pandas `frame` whose columns are `features`, NaN if missing."""
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes)
    if is_numeric and all(feature.categories is None for feature in features):
        return np.asarray(frame)
    columns = [
        convert_column(frame.iloc[:, index], feature) for index, feature in enumerate(features)
    ]
    return np.stack(columns).T


def convert_column(column: Any, feature: Feature) -> NDArray[np.float64]:
    """Return the pandas Series `column` as numbers, or as category indices of `feature`."""
    if feature.categories is not None:
        value_indices, values = column.factorize()  # a missing value has the index −1
        category_indices = np.array([*encode_categories(feature.categories, values), np.nan])
        return category_indices[np.asarray(value_indices, np.intp)]
    try:
        return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"the feature {feature.label} must hold numbers ({error})") from None


def _find_features(schema: InputSchema, names: Sequence[Any], source_name: str) -> list[int]:
    """Return each feature's index in `names`: by name if both have names, else by position."""
    has_names = any(isinstance(name, str) for name in names)
    if has_names and all(feature.name for feature in schema.features):
        available = [str(name) for name in names]
        return match_columns(schema.feature_names, available, source_name, "the model's features")
    if len(names) != len(schema.features):
        raise InputError(
            f"{source_name} has {len(names)} features; expected {len(schema.features)} features"
        )
    return list(range(len(names)))


# Arrays


def _is_dask_array(X: Any) -> bool:
    return hasattr(X, "map_blocks")


def _map_array(function: _RowFunction, predictor: Predictor, X: Any, **dask_options: Any) -> Any:
    """Apply `function` to an array, or to a Dask array with `map_blocks(**dask_options)`."""
    if not _is_dask_array(X):
        return _map_block(function, predictor, np.asanyarray(X))
    predictor.schema.check_shape(X.shape)
    task = partial(_map_block, function, replace(predictor, parallel=False))
    return X.rechunk({1: -1}).map_blocks(task, **dask_options)


def _map_block(function: _RowFunction, predictor: Predictor, rows: NDArray[Any]) -> NDArray[Any]:
    """Apply `function` to `rows` as a plain numeric array, with NaN for masked values."""
    try:
        if hasattr(rows, "filled"):
            rows = np.ma.filled(rows.astype(np.float64), np.nan)
        elif rows.dtype.kind not in "iuf":
            rows = rows.astype(np.float64)
    except ValueError as error:
        raise InputError(
            f"an array must hold numbers ({error}); give text features in a data frame"
        ) from None
    return function(predictor, np.asarray(rows))


# Data frames


def _is_dask_frame(frame: Any) -> bool:
    return hasattr(frame, "map_partitions")


def _convert_arrow_table(X: Any) -> Any:
    """Convert an Arrow or Polars table to pandas, since NumPy would drop its column names."""
    return X.to_pandas() if hasattr(X, "to_pandas") and hasattr(X, "schema") else X


def _select_features(schema: InputSchema, frame: Any) -> Any:
    return frame.iloc[:, _find_features(schema, list(frame.columns), "the data frame")]


def _predict_frame_labels(predictor: Predictor, frame: Any) -> Any:
    """Return a pandas or Dask Series of labels."""
    features, dtype = _select_features(predictor.schema, frame), predictor.labels.dtype
    if not _is_dask_frame(frame):
        return _predict_partition_labels(predictor, dtype, features)
    dask_dtype = "string" if dtype.kind == "O" else dtype  # Dask's dtype for text
    task = partial(_predict_partition_labels, replace(predictor, parallel=False), dask_dtype)
    return features.map_partitions(task, meta=("predicted", dask_dtype))


def _predict_frame_probabilities(predictor: Predictor, frame: Any) -> Any:
    """Return an array for a pandas frame, and for a Dask frame one with a column for each class."""
    features = _select_features(predictor.schema, frame)
    if not _is_dask_frame(frame):
        return predictor.predict_probabilities(convert_frame(features, predictor.schema.features))
    dtypes = {f"predicted_{class_.name}": np.float64 for class_ in predictor.classes}
    task = partial(
        _predict_partition_probabilities, replace(predictor, parallel=False), list(dtypes)
    )
    return features.map_partitions(task, meta=dtypes)


def _predict_partition_labels(predictor: Predictor, dtype: DTypeLike, frame: Any) -> Any:
    labels = predictor.predict_labels(convert_frame(frame, predictor.schema.features))
    return pd.Series(labels, frame.index, dtype, "predicted", copy=False)


def _predict_partition_probabilities(predictor: Predictor, columns: list[str], frame: Any) -> Any:
    rows = convert_frame(frame, predictor.schema.features)
    return pd.DataFrame(predictor.predict_probabilities(rows), frame.index, columns)


# xarray's DataArray and Dataset


def _is_xarray(X: Any) -> bool:
    return hasattr(X, "dims")


def _predict_cube_codes(predictor: Predictor, cube: Any) -> Any:
    """Return a DataArray of the class codes that a map would hold."""
    result = _map_cube(_predict_codes, predictor, cube, predictor.codes.dtype, {})
    result.attrs = {"nodata": int(predictor.codes[-1])}
    return result.rename("predicted")


def _predict_cube_probabilities(predictor: Predictor, cube: Any) -> Any:
    """Return a float32 DataArray whose first dimension, `class`, has the class names."""
    names = [class_.name for class_ in predictor.classes]
    sizes = {"class": len(names)}
    result = _map_cube(_predict_float32_probabilities, predictor, cube, np.float32, sizes)
    result.attrs = {}
    return result.assign_coords({"class": names}).transpose("class", ...).rename("probability")


def _predict_codes(predictor: Predictor, rows: NDArray[Any]) -> NDArray[Any]:
    return predictor.codes.take(predictor.predict_indices(rows))


def _predict_float32_probabilities(predictor: Predictor, rows: NDArray[Any]) -> NDArray[Any]:
    return predictor.predict_probabilities(rows).astype(np.float32)


def _map_cube(
    function: _RowFunction,
    predictor: Predictor,
    cube: Any,
    output_dtype: DTypeLike,
    output_sizes: dict[str, int],
) -> Any:
    """Apply `function` along the band dimension, replacing it by those in `output_sizes`."""
    array = _stack_variables(cube) if hasattr(cube, "data_vars") else cube
    dimension = next((name for name in _BAND_DIMENSIONS if name in array.dims), None)
    if dimension is None:
        raise InputError(f"the DataArray has no `band` dimension, only {format_list(array.dims)}")
    indices = _find_features(predictor.schema, _get_band_names(array, dimension), "the DataArray")
    if indices != list(range(array.sizes[dimension])):
        array = array.isel({dimension: indices})
    if array.chunks:
        array, predictor = array.chunk({dimension: -1}), replace(predictor, parallel=False)
    return xr.apply_ufunc(
        partial(_map_pixels, function, predictor, _get_nodata(array)),
        array,
        input_core_dims=[[dimension]],
        output_core_dims=[list(output_sizes)],
        dask="parallelized",
        dask_gufunc_kwargs={"output_sizes": output_sizes},
        output_dtypes=[output_dtype],
        keep_attrs=True,  # the coordinates' attributes hold the CRS
    )


def _map_pixels(
    function: _RowFunction, predictor: Predictor, nodata: float | None, pixels: NDArray[Any]
) -> NDArray[Any]:
    """Apply `function` to (..., features) `pixels`, with NaN for `nodata`."""
    rows = pixels.reshape(-1, pixels.shape[-1])
    if nodata is not None and (is_nodata := rows == nodata).any():
        rows = np.where(is_nodata, np.float32("nan"), rows)
    result = function(predictor, rows)
    return result.reshape(*pixels.shape[:-1], *result.shape[1:])


def _get_nodata(array: Any) -> Any:
    return array.attrs.get("_FillValue", array.attrs.get("nodata"))


def _stack_variables(dataset: Any) -> Any:
    """Return the variables of `dataset` as bands, or its only variable if that has bands."""
    arrays = dict(dataset.data_vars)
    if len(arrays) == 1 and "band" in dataset.dims:
        return arrays.popitem()[1]
    masked_arrays = {
        name: array.where(array != nodata)
        for name, array in arrays.items()
        if (nodata := _get_nodata(array)) is not None
    }
    return dataset.assign(masked_arrays).to_dataarray("band")


def _get_band_names(array: Any, dimension: str) -> list[Any]:
    """Return the coordinates of `dimension`, or for band numbers, rioxarray's descriptions."""
    coordinates = array[dimension].to_numpy()
    if coordinates.dtype.kind not in "iu":
        return [name.decode() if isinstance(name, bytes) else name for name in coordinates.tolist()]
    descriptions = array.attrs.get("long_name")
    if isinstance(descriptions, tuple | list) and all(map(is_descriptive_name, descriptions)):
        for first_number in (1, 0):
            indices = coordinates.astype(np.int64) - first_number
            if indices.min() >= 0 and indices.max() < len(descriptions):
                return [descriptions[index] for index in indices]
    return list(coordinates)
