"""A table's feature columns: finding them, and reading them as the rows that a model takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from leansvm.arrays import Floats, Mask
from leansvm.config.options import ReadOptions
from leansvm.errors import InputError, format_list
from leansvm.model.predictor import Completeness, Counts, MissingValueRule
from leansvm.model.schema import Validity, is_missing, match_columns, resolve_units
from leansvm.table.cells import Cells

type CategoryEncoder = Callable[[list[str]], Sequence[float] | Floats]
"""Maps a text column's distinct values to numbers. NaN marks a value as missing."""


@dataclass(frozen=True)
class FeatureColumns:
    """The feature columns of a table.

    Attributes
    ----------
    positions : each feature's column index.
    options : the user's nodata, valid range, units and `max_missing`.
    coders : the encoder of each categorical feature, by feature index.
    """

    column_indices: list[int]
    options: ReadOptions
    encoders: Mapping[int, CategoryEncoder] = field(default_factory=dict)

    def get_units(self) -> tuple[Floats, Floats]:
        """Return each feature's scale and offset, which are 1 and 0 for a categorical one."""
        feature_count, options = len(self.column_indices), self.options
        scale, offset = resolve_units(
            np.ones(feature_count),
            np.zeros(feature_count),
            scale=options.scale,
            offset=options.offset,
        )
        is_categorical = np.isin(np.arange(feature_count), list(self.encoders))
        return np.where(is_categorical, 1, scale), np.where(is_categorical, 0, offset)

    def read_rows(self, cells: Cells) -> tuple[Floats, Completeness]:
        """Return `cells` as (rows, features) in the model's units, and which rows are valid.

        A missing value is NaN.
        """
        feature_count = len(self.column_indices)
        values = np.empty((feature_count, len(cells)))
        missing_counts = np.zeros(len(cells), np.int16)
        scales, offsets = self.get_units()
        for feature, (column, out) in enumerate(zip(self.column_indices, values, strict=True)):
            if encoder := self.encoders.get(feature):
                texts, text_indices = cells.read_labels(column)  # an empty cell has the index −1
                out[:] = np.append(encoder(texts), np.nan)[text_indices]
                missing_counts += np.isnan(out)
                continue
            cells.read_numbers(column, out)
            missing = self._find_nodata(out, is_float32=cells.is_float32(column))
            if (scales[feature], offsets[feature]) != (1, 0):
                out *= scales[feature]
                out += offsets[feature]
            missing |= is_missing(out)
            if missing.any():
                out[missing] = np.nan
                missing_counts += missing
        rule = MissingValueRule.from_fraction(feature_count, self.options.max_missing)
        return values.T, rule.apply(missing_counts)

    def count_categories(self, cells: Cells, rows: Floats) -> Counts:
        """Count each categorical feature's non-empty `cells`, and those that are NaN in `rows`."""
        value_counts, unknown_counts = {}, {}
        for feature in self.encoders:
            has_value = cells.read_labels(self.column_indices[feature])[1] >= 0
            value_counts[feature] = int(np.count_nonzero(has_value))
            unknown_counts[feature] = int(np.count_nonzero(np.isnan(rows[has_value, feature])))
        return Counts(category_values=value_counts, unknown_categories=unknown_counts)

    def _find_nodata(self, raw_values: Floats, *, is_float32: bool) -> Mask:
        """Return which `raw_values` are nodata or out of range.

        The nodata value also matches after rounding to float32, as −999.9 does −999.9000244.
        """
        missing = np.zeros(len(raw_values), bool)
        nodata, valid_range = self.options.nodata, self.options.valid_range
        if nodata is not None or valid_range:
            dtype = np.float32 if is_float32 else np.float64
            rounded = map(float, Validity.from_nodata(np.float32, nodata=nodata).nodata)
            validity = Validity.from_nodata(dtype, rounded, nodata=nodata, valid_range=valid_range)
            validity.mark_missing(raw_values.astype(dtype, copy=False), missing)
        return missing


def find_columns(
    requested: Sequence[int | str], column_names: list[str], source_name: str, description: str
) -> list[int]:
    """Return the index in `column_names` of each `requested` name, or number from 1.

    An error's message refers to the table as `source_name`, and to `requested` as `description`.
    """
    numbers = [column for column in requested if isinstance(column, int)]
    if invalid_numbers := [number for number in numbers if number > len(column_names)]:
        raise InputError(
            f"{source_name} has no column number {format_list(invalid_numbers)}; "
            f"expected at most {len(column_names)} (the column count)"
        )
    names = [column for column in requested if isinstance(column, str)]
    name_indices = iter(match_columns(names, column_names, source_name, description))
    return [column - 1 if isinstance(column, int) else next(name_indices) for column in requested]
