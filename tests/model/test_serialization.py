"""The model file. The files in `released/` were written by releases, and must never change."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from leansvm import InputError, load_model
from tests import world

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("name", ["format_2_table", "format_2_season"])
def test_released_file_round_trips_byte_for_byte(name):
    path = RELEASED / f"{name}.json"
    assert load_model(path).to_json() == path.read_bytes()


@pytest.mark.parametrize("name", ["format_1", "format_2_table", "format_2_season"])
def test_released_file_gives_released_predictions(name):
    model, expected = load_model(RELEASED / f"{name}.json"), pd.read_csv(RELEASED / f"{name}.csv")
    labels = model.predict(expected, max_missing=0.4)
    probabilities = model.predict_proba(expected, max_missing=0.4)
    assert labels.fillna("").tolist() == expected.label.fillna("").tolist()
    np.testing.assert_allclose(probabilities, expected.filter(like="probability"), atol=1e-5)


def test_new_model_round_trips_byte_for_byte(model):
    assert load_model("model.json").to_json() == model.to_json()


def test_version_1_probabilities_match_numpy_and_do_not_decay():
    path = RELEASED / "format_1.json"
    model, document = load_model(path), json.loads(path.read_text())
    assert (model.version, model.training.kernel, model.recipe.reads_products) == (2, "rbf", False)

    decision = {key: np.array(value) for key, value in document["decision"].items()}
    rows = np.vstack([world.make_frame(seed=5)[model.feature_names], np.full(4, 1e5)])
    offsets = (rows[:, None] - decision["prototypes"]) * decision["scale"]
    similarity = np.exp(-decision["gamma"] * np.square(offsets).sum(axis=2))
    logits = document["sharpness"] * (similarity @ decision["weights"] + decision["bias"])
    model.save("migrated.json")
    for migrated in (model, load_model("migrated.json")):
        np.testing.assert_allclose(migrated.predict_proba(rows), softmax(logits, axis=1), atol=1e-5)


def test_version_1_model_imputes_the_mean():
    model = load_model(RELEASED / "format_1.json")
    actual = model.predict_proba([[np.nan, *model.region.mean[1:]]], max_missing=0.3)
    np.testing.assert_allclose(actual, model.predict_proba([model.region.mean]))


def test_oversized_file_is_rejected_by_its_size():
    with Path("large.json").open("wb") as file:
        file.truncate(300 << 20)
    with pytest.raises(InputError, match="not a leansvm model: it has 300 MB"):
        load_model("large.json")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda document: document.pop("decision"), "decision"),
        (lambda document: document.update(version=3), "upgrade"),
        (lambda document: document.update(format="other"), "format"),
        (lambda document: document["classes"].pop(), "classes"),
        (lambda document: document["classes"][0].update(code=2), "distinct"),
        (lambda document: document["features"].pop(), "features"),
        (lambda document: document["decision"]["weights"].pop(), "shapes"),
        (lambda document: document["decision"]["prototypes"][0].pop(), "prototypes"),
        (lambda document: document["decision"].update(gamma=-1), "gamma"),
        (lambda document: document["decision"].update(bias=[None, 0, 0]), "finite"),
        (lambda document: document["decision"].update(bias={"a": 1}), "bias"),
        (lambda document: document["decision"].update(kernel="linear"), "kernel"),
        (lambda document: document["decision"].update(focus=[[1]]), "focus"),
        (
            lambda document: document["decision"].update(tails={"centre": [0], "spread": [1]}),
            "tails",
        ),
        (lambda document: document["encoding"]["gaps"]["loadings"].pop(), "gaps"),
        (lambda document: document.update(sharpness=0), "sharpness is 0"),
        (lambda document: document.update(scene_bands=2), "position 3"),
        (lambda document: document["reach"].pop(), "reach"),
        (lambda document: document.update(version=1, region=None), "region"),
        (lambda document: document["region"]["shapes"].pop(), "region"),
        (lambda document: document["training"]["samples"].pop(), "classes"),
    ],
)
def test_corrupt_file_is_rejected_with_the_key(model, corrupt, message):
    document = json.loads(model.to_json())
    corrupt(document)
    Path("model.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        load_model("model.json")
