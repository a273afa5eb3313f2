"""docs/reference.md describes every public name, as the code defines it."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_type_hints

import pytest

import leansvm

_, *HEADINGS_AND_BODIES = re.split(
    r"^## `?(.*?)`?$", (Path(__file__).parents[1] / "docs/reference.md").read_text(), flags=re.M
)
SECTIONS = {
    heading: " ".join(body.split())
    for heading, body in zip(HEADINGS_AND_BODIES[::2], HEADINGS_AND_BODIES[1::2], strict=True)
}
ESTIMATORS = ["LeanSVC", "SupportVectorReducer", "EnclosingBall"]
FUNCTIONS = [name for name in leansvm.__all__ if inspect.isfunction(getattr(leansvm, name))]


def format_signature(function):
    """Return the call of `function` as the reference writes it: no annotations, and no `self`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{function.__name__}{inspect.Signature(parameters)}".replace("'", '"')


def list_documented_attributes(public_class):
    """Return the names under "Attributes" in the docstring of `public_class`."""
    section = re.search(r"Attributes\n-+\n(.*?)\n\n", inspect.getdoc(public_class), re.S)[1]
    entries = re.findall(r"^\w+(?:, \w+)*", section, re.M)
    return [name for entry in entries for name in entry.split(", ")]


def find_missing_names(names, heading):
    """Return those of `names` that the section `heading` does not give in backticks."""
    return [name for name in names if f"`{name}`" not in SECTIONS[heading]]


def test_sections_equal_public_names():
    assert set(SECTIONS) == {*leansvm.__all__, "The result"}


@pytest.mark.parametrize("name", FUNCTIONS + ESTIMATORS)
def test_signature_and_parameters_are_documented(name):
    function = getattr(leansvm, name)
    assert format_signature(function) in SECTIONS[name]
    assert not find_missing_names(inspect.signature(function).parameters, name)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_methods_are_documented(name):
    for method_name, method in vars(getattr(leansvm, name)).items():
        is_generated = method_name.endswith("_request")  # by scikit-learn's metadata routing
        if inspect.isfunction(method) and not (method_name.startswith("_") or is_generated):
            assert format_signature(method) in SECTIONS[name]


@pytest.mark.parametrize("method_name", ["predict", "predict_proba", "save", "to_json"])
def test_model_methods_are_documented(method_name):
    assert format_signature(getattr(leansvm.Model, method_name)) in SECTIONS["Model"]


@pytest.mark.parametrize("name", [*ESTIMATORS, "Model"])
def test_attributes_are_documented(name):
    attributes = list_documented_attributes(getattr(leansvm, name))
    assert attributes and not find_missing_names(attributes, name)


def test_result_fields_are_documented():
    result_type = get_type_hints(leansvm.classify_raster)["return"]
    names = [field.name for field in dataclasses.fields(result_type)]
    assert not find_missing_names(names, "The result")
