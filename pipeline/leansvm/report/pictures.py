"""The report's charts and a map's quick-look, as PNG bytes.

Names may be in any script. They are drawn with fallback fonts from the system, or replaced by
numbers if no font has their glyphs, so an image never shows a missing-glyph box.
"""

import io
import logging
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.patches import Patch

from leansvm.arrays import Integers
from leansvm.model.model import Model
from leansvm.model.schema import Class

logger = logging.getLogger(__name__)

_DEFAULT_FAMILY = "DejaVu Sans"  # ships with matplotlib; covers Latin, Greek, Cyrillic and Arabic
_PLACEHOLDER_FAMILY = "Last Resort"  # has a placeholder glyph for every character
_MISSING_FONT_NOTE = "Codes stand for names that no installed font can draw; the Noto fonts can."
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
_MAX_LEGEND_ROWS = 30  # as many as fit beside the map
_MAX_TICK_COUNT = 16  # more feature names would overlap
_MAX_MARKER_COUNT = 19  # a spectrum with more features is drawn without markers
_SQUARE_METRES_PER_HECTARE = 10_000

_rc_lock = threading.Lock()  # matplotlib's rcParams are global


class Fonts(NamedTuple):
    """Font `families` in fallback order, and the `missing_characters` that none of them has."""

    families: list[str]
    missing_characters: set[str]

    def can_draw(self, text: str) -> bool:
        """Return whether every character of `text` has a glyph."""
        return self.missing_characters.isdisjoint(text)


def find_fonts(texts: Iterable[str]) -> Fonts:
    """Return the default font, followed by the installed fonts that add glyphs for `texts`."""
    visible = {char for text in texts for char in text if unicodedata.category(char) != "Cf"}
    families = [_DEFAULT_FAMILY]
    missing = _find_missing_characters(FT2Font(font_manager.findfont(_DEFAULT_FAMILY)), visible)
    if not missing:
        return Fonts(families, missing)
    # matplotlib's cached font list omits fonts that were installed after it was built.
    for path in sorted(font_manager.findSystemFonts(), key=_rank_font):
        try:
            font = FT2Font(path)
            still_missing = _find_missing_characters(font, missing)
            if still_missing == missing or _PLACEHOLDER_FAMILY in font.family_name:
                continue
            font_manager.fontManager.addfont(path)
        except (OSError, RuntimeError) as error:  # a damaged font, or a bitmap font
            logger.debug("skipping the font %s: %s", path, error)
            continue
        logger.debug("using the fallback font %s", path)
        families.append(font.family_name)
        missing = still_missing
        if not missing:
            break
    else:
        logger.info("no installed font has glyphs for %d characters", len(missing))
    return Fonts(families, missing)


def render_accuracy_curve(model: Model) -> bytes:
    """Plot the held-out accuracy of `model` against the prototype count, beside the SVM's."""
    validation, png = model.training.validation, io.BytesIO()
    prototype_counts = [step.prototypes for step in validation.steps]
    accuracies = [step.accuracy for step in validation.steps]
    balanced_accuracies = [step.balanced_accuracy for step in validation.steps]
    curves = (
        ("accuracy", "#1f6b3a", accuracies, validation.svm_accuracy),
        ("balanced accuracy", "#c8743b", balanced_accuracies, validation.svm_balanced_accuracy),
    )
    with _open_figure(png, 7, 2.6) as figure:
        axes = figure.add_subplot(
            xlabel="prototypes", ylabel="held out, %", xticks=prototype_counts
        )
        for name, colour, scores, svm_score in curves:
            axes.plot(prototype_counts, 100 * np.array(scores), "o-", color=colour, label=name)
            svm_label = f"the SVM's {name}"
            axes.axhline(
                100 * svm_score, color=colour, linestyle="--", linewidth=1, label=svm_label
            )
        bottom, top = axes.get_ylim()
        axes.set_ylim(bottom - 1, min(top + 1, 100.5))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return png.getvalue()


def render_spectra(model: Model, colours: Sequence[str]) -> bytes:
    """Plot each prototype of `model`, in the entry of `colours` for its highest-weighted class."""
    fonts, png = find_fonts(model.feature_names), io.BytesIO()
    names = [
        name if fonts.can_draw(name) else f"feature {number}"
        for number, name in enumerate(model.feature_names, 1)
    ]
    weights = model.logits.weights
    class_indices = (weights - weights.mean(axis=1, keepdims=True)).argmax(axis=1)
    tick_step = ceil(len(names) / _MAX_TICK_COUNT)
    marker = "." if len(names) <= _MAX_MARKER_COUNT else ""
    with _open_figure(png, 8.5, 3.2, families=fonts.families) as figure:
        axes = figure.add_subplot(ylabel="value")
        for prototype, class_index in zip(model.prototypes, class_indices, strict=True):
            axes.plot(prototype, color=colours[class_index], linewidth=1.2, marker=marker)
        ticks = range(0, len(names), tick_step)
        axes.set_xticks(ticks, names[::tick_step], rotation=30, ha="right")
    return png.getvalue()


def render_quicklook(
    title: str,
    codes: Integers,
    classes: Sequence[Class],
    colours: Sequence[str],
    areas: Sequence[float],
    *,
    in_square_metres: bool,
    exact: bool,
) -> bytes:
    """Draw the map `codes` under `title`, with a legend of each class's area and percentage.

    `colours` and `areas` have an entry for each of `classes`. The areas are in pixels unless
    `in_square_metres`, and are labelled as estimates from an overview unless `exact`. A class whose
    name no installed font can draw is shown by its code.
    """
    names = [map_class.name for map_class in classes]
    fonts, png = find_fonts([title, *names]), io.BytesIO()
    image = np.zeros((*codes.shape, 4), np.uint8)
    total_area = sum(areas) or 1
    labels = []
    for map_class, colour, area in zip(classes, colours, areas, strict=True):
        image[codes == map_class.code] = np.multiply(to_rgba(colour), 255).round()
        hectares = area / _SQUARE_METRES_PER_HECTARE
        area_text = f"{hectares:,.1f} ha" if in_square_metres else f"{area:,.0f} pixels"
        name = map_class.name if fonts.can_draw(map_class.name) else f"class {map_class.code}"
        labels.append(f" {name}: {area_text} ({area / total_area:.1%})")
    with _open_figure(png, 7, 7, families=fonts.families) as figure:
        axes = figure.add_subplot(title=title if fonts.can_draw(title) else "")
        axes.imshow(image, interpolation="nearest")
        axes.set_axis_off()
        if not all(map(fonts.can_draw, names)):
            axes.text(
                0, -0.03, _MISSING_FONT_NOTE, transform=axes.transAxes, verticalalignment="top"
            )
        axes.legend(
            [Patch(color=colour) for colour in colours],
            labels,
            title="Mapped area" if exact else "Mapped area, from an overview",
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            ncols=ceil(len(labels) / _MAX_LEGEND_ROWS),
        )
    return png.getvalue()


@contextmanager
def _open_figure(
    png: io.BytesIO, width: float, height: float, *, families: Sequence[str] = (_DEFAULT_FAMILY,)
) -> Iterator[Figure]:
    """Yield a figure of `width` × `height` inches in the font `families`, and save it to `png`."""
    with _rc_lock, rc_context(_STYLE | {"font.family": list(families)}):
        figure = Figure((width, height), dpi=130)
        yield figure
        figure.savefig(png, format="png", bbox_inches="tight", pil_kwargs={"compress_level": 3})


def _find_missing_characters(font: FT2Font, characters: set[str]) -> set[str]:
    return {char for char in characters if not font.get_char_index(ord(char))}


def _rank_font(path: str) -> tuple[bool, bool, str]:
    """Return a sort key that puts regular sans-serif fonts, like the default one, first."""
    return "Regular" not in path, "Sans" not in path, path
