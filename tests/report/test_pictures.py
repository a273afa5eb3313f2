"""Font fallback in the report's charts and the quick-look."""

import logging
import warnings
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import font_manager

from leansvm.model.schema import Class
from leansvm.report.pictures import find_fonts, render_quicklook

STIX_ONLY_CHARACTER = "\N{SCRIPT SMALL G}"


@pytest.fixture(autouse=True)
def system_fonts(monkeypatch):
    """Replace the system's fonts with matplotlib's, none of which has Chinese or Devanagari."""
    bundled_paths = Path(matplotlib.get_data_path(), "fonts/ttf").glob("*.ttf")
    paths = [str(path) for path in bundled_paths if "DejaVu" not in path.name]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    return paths


def render_single_class(name):
    codes, classes = np.ones((4, 4), int), [Class(1, name)]
    with warnings.catch_warnings(action="error"):  # matplotlib warns of every missing glyph
        return render_quicklook(
            name, codes, classes, ["#ff0000"], [16], in_square_metres=False, exact=True
        )


def test_find_fonts_adds_fallback_for_missing_glyphs():
    fonts = find_fonts(["Forêt", STIX_ONLY_CHARACTER, "森林"])
    assert fonts.families == ["DejaVu Sans", "STIXGeneral"]
    assert fonts.can_draw(f"Forêt {STIX_ONLY_CHARACTER}") and not fonts.can_draw("森林")


def test_find_fonts_skips_and_logs_damaged_font(system_fonts, caplog):
    Path("DamagedSans-Regular.ttf").write_text("not a font")
    system_fonts.append("DamagedSans-Regular.ttf")
    with caplog.at_level(logging.DEBUG, logger="leansvm.report"):
        assert find_fonts([STIX_ONLY_CHARACTER]).can_draw(STIX_ONLY_CHARACTER)
    assert "skipping the font DamagedSans-Regular.ttf" in caplog.text


def test_quicklook_shows_code_for_name_without_glyphs():
    fallback_image = render_single_class("森林")
    assert render_single_class("कृषि") == fallback_image
    assert render_single_class(STIX_ONLY_CHARACTER) != fallback_image
