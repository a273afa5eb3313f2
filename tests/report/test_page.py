"""The training report, as `leansvm train` writes it."""

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from matplotlib.image import imread

from tests import world


class ParsedPage(HTMLParser):
    """The start tags and the text nodes of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_report_is_self_contained_and_escapes_names(cli):
    world.write_training_data()
    name = "<script>alert(1)</script> $\\x$"
    train = "train --image scene.tif --labels labels.gpkg -o m.json --json --band-names $\\x$,b,c,d"
    summary = cli(train, "--class-name", f"water={name}", "--class-colour", "water=#0000ff").json
    page = ParsedPage("m.html")
    assert name in page.texts and str(summary["support_vectors"]) in page.texts
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:15] for source in sources] == ["data:image/png;"] * 2

    assert cli("classify m.json --image scene.tif -o map.tif --quicklook").status == 0
    blue_fraction = (imread("map.png") == np.array([0, 0, 1, 1])).all(axis=2).mean()
    assert 0.1 < blue_fraction < 0.34
