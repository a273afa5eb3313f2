"""What all kinds of labels have in common: their field, their classes, and their pixels.

A label is a value as the user typed it, and a class is what one or more such spellings mean. A
group is a polygon or a connected patch, whose samples validation never separates.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol

import numpy as np
lazy from rasterio.windows import Window

from leansvm.arrays import Integers
from leansvm.errors import InputError, format_count, format_list
from leansvm.model.schema import Class, normalize_label, normalize_name
from leansvm.storage.files import ResolvedFile
from leansvm.storage.paths import Location

DEFAULT_LABEL_FIELDS = ("class", "label", "class_name", "classname", "land_cover", "landcover")
"""The names under which the label field is found if the `field` option is unset."""

_CODE_LIMIT = 2**31  # a map's codes are at most int32
_HEX_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")


class Legend(NamedTuple):
    """The `classes` in order of code, each label's index among them, and `notes` for the user.

    `text_labels` is whether the codes were assigned, because some label is not an integer.
    """

    classes: tuple[Class, ...]
    text_labels: bool
    class_indices: dict[str, int]
    notes: list[str]


class LabelledPixels(NamedTuple):
    """The labelled pixels of a window, in row-major order.

    Attributes
    ----------
    rows, columns : each pixel's position in the whole grid.
    labels, groups : each pixel's index in `texts`, and its group id.
    links : (pairs, 2) group ids that belong to one group.
    conflict_count : the pixels that are left out because overlapping labels disagree.
    """

    rows: Integers
    columns: Integers
    labels: Integers
    groups: Integers
    texts: list[str]
    links: Integers
    conflict_count: int = 0


class LabelWindow(Protocol):
    """The labels in one window of a grid. It is immutable and picklable, so a task can take it."""

    @property
    def window(self) -> Window:
        """The window on the grid."""

    @property
    def max_pixel_count(self) -> int:
        """An upper bound on the number of labelled pixels."""

    def rasterize(self) -> LabelledPixels:
        """Return the labelled pixels of `window`."""


class FeatureIndex(NamedTuple):
    """Maps a group id to the polygon or point that it came from.

    `groups` is sorted, and `feature_indices` has the index of each in `ids` and in any `layers`.
    """

    groups: Integers
    feature_indices: Integers
    ids: Integers
    layers: Sequence[str]

    def get_feature_indices(self, groups: Integers) -> Integers:
        """Return the feature index of each of `groups`."""
        return self.feature_indices[np.searchsorted(self.groups, groups)]


class Labels(NamedTuple):
    """The label file at `location`, laid out on a grid.

    Attributes
    ----------
    windows : the windows that may contain labels.
    label_counts : the labels known to be in the file, even if they reach no pixel.
    notes : what the user should know about the file.
    features : the polygons or points; None for a label raster.
    has_extended_shapes : whether any feature is a line or a polygon.
    unlabelled_count : the features whose label is empty.
    raster_file : a label raster's file; None for vectors.
    """

    location: Location
    windows: Sequence[LabelWindow]
    label_counts: Counter[str]
    notes: list[str]
    features: FeatureIndex | None = None
    has_extended_shapes: bool = False
    unlabelled_count: int = 0
    raster_file: ResolvedFile | None = None


def find_field(requested_name: str | None, names: Sequence[str], source_name: str) -> int:
    """Return the index in `names` of `requested_name`, or else of the only or the default field.

    `source_name` is the file's name, for error messages.
    """
    if not names:
        raise InputError(
            f"{source_name} has no field to hold the class; a shapefile keeps its fields in a .dbf"
        )
    if requested_name is not None and names.count(requested_name) == 1:
        return names.index(requested_name)
    if requested_name is None and len(names) == 1:
        return 0
    candidates = [normalize_name(requested_name)] if requested_name else DEFAULT_LABEL_FIELDS
    matches = [index for index, name in enumerate(names) if normalize_name(name) in candidates]
    if len(matches) == 1:
        return matches[0]
    if not requested_name:
        problem = "needs --field to say which holds the class"
    elif matches:
        problem = f"has {len(matches)} fields named {requested_name}, so rename all but one"
    else:
        problem = f"has no field {requested_name}"
    raise InputError(f"{source_name} {problem}; its fields are {format_list(names, 30)}")


def build_legend(label_counts: Mapping[str, int]) -> Legend:
    """Return the classes of the labels in `label_counts`.

    If all labels are integers, they are the codes. Otherwise the classes are numbered from 1, and
    each is named by its most frequent spelling.
    """
    spellings: dict[str, list[str]] = {}
    for text in sorted(label_counts, key=lambda text: (-label_counts[text], text)):
        spellings.setdefault(normalize_label(text), []).append(text)
    text_keys = [key for key in spellings if not is_integer(key) or abs(int(key)) >= _CODE_LIMIT]
    notes = []
    if text_keys:
        keys = sorted(spellings, key=lambda key: spellings[key][0])
        classes = [_create_class(code, spellings[key][0]) for code, key in enumerate(keys, 1)]
        if merged := [" = ".join(texts) for texts in spellings.values() if len(texts) > 1]:
            notes.append(f"These spellings were taken as one class: {format_list(merged)}.")
    else:
        keys = sorted(spellings, key=int)
        classes = [Class(int(key), key) for key in keys]
    if 0 < len(text_keys) < len(spellings):
        notes.append(
            "The classes got new codes, since these are not whole numbers: "
            f"{format_list(text_keys)}."
        )
    class_indices = {text: index for index, key in enumerate(keys) for text in spellings[key]}
    return Legend(tuple(classes), bool(text_keys), class_indices, notes)


def is_integer(key: str) -> bool:
    """Return whether `key`, a result of `normalize_label`, is an integer."""
    return bool(re.fullmatch(r"-?\d+", key))


def format_conflict_note(pixel_count: int) -> str:
    """Return the note for `pixel_count` pixels that have labels of two classes."""
    return f"Left out {format_count(pixel_count, 'pixels')} where labels overlap and disagree."


def extend_window(window: Window) -> Window:
    """Return `window` with one more row and column, where its groups touch its neighbours'."""
    return Window(window.col_off, window.row_off, window.width + 1, window.height + 1)


def hash_group_id(identity: bytes) -> int:
    """Return a 62-bit hash of `identity`: equal in every task, and safe to add an index to."""
    return int.from_bytes(blake2b(identity, digest_size=8).digest()) >> 2


def _create_class(code: int, name: str) -> Class:
    """Return a class. If `name` is a colour, as in an RGB label raster, it is drawn in that."""
    return Class(code, name, colour=name if _HEX_COLOUR.fullmatch(name) else None)
