"""Classifying files from Python."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from leansvm.config.loader import parse_options
from leansvm.config.options import ClassifyOptions
from leansvm.errors import InputError
from leansvm.execution.executor import Executor
from leansvm.jobs.classify import ClassificationRequest, Classified, create_classifier
from leansvm.model.model import Model, load_model
from leansvm.output.manifest import Output
from leansvm.storage.paths import Location

type Name = str | PathLike[str]


def classify_raster(
    model: Model | Name,
    image: Name | Sequence[Name],
    output: Name,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Classified:
    """Classify a scene into a cloud-optimised GeoTIFF, as `leansvm classify --image` does.

    The work runs on the current Dask client if there is one, and else on local threads. The map
    appears whole or not at all, and a call that was interrupted resumes when it is made again.

    Parameters
    ----------
    model : Model, or the path or URL of a model file
    image : path or URL, or a list of them
        A raster, a product, a directory of band files, or the band files themselves. For pixels in
        memory, such as an xarray DataArray, use `Model.predict` instead.
    output : path, or an s3://, gs:// or az:// URL
        The map, whose name ends in .tif. Any further layers are written beside it.
    overwrite : bool
        Whether to replace a file that leansvm did not write. An input is never replaced.
    **options
        Keys of the configuration's `classify` section, such as `mask`, `aoi`, `confidence` or
        `majority`.

    Returns
    -------
    Classified
        The files that were written, and the counts of pixels with and without a class.

    Raises
    ------
    InputError
        If the scene, the model, an option or the output cannot be used.
    LeanSVMError
        If the cluster or the storage fails, or another run is writing the same output.

    Examples
    --------
    >>> done = classify_raster("model.json", "scene.tif", "map.tif", majority=3)  # doctest: +SKIP
    >>> done.outputs  # doctest: +SKIP
    ['/data/map.tif']
    """
    return _classify_input(model, image, output, options, is_table=False, overwrite=overwrite)


def classify_table(
    model: Model | Name,
    table: Name,
    output: Name,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Classified:
    """Copy a table with a column of predictions added, as `leansvm classify --table` does.

    It runs, resumes and fails as `classify_raster` does.

    Parameters
    ----------
    model : Model, or the path or URL of a model file
    table : path or URL
        A CSV or Parquet file, or a directory of them, with a column for each feature.
        For rows in memory, such as a DataFrame, use `Model.predict` instead.
    output : path, or an s3://, gs:// or az:// URL
        A .csv, .tsv or .parquet file, or a directory of parts.
    overwrite : bool
        Whether to replace a file that leansvm did not write. An input is never replaced.
    **options
        Keys of the configuration's `classify` section, such as `column`, `confidence` or
        `max_missing`.

    Returns
    -------
    Classified
        The file that was written, and the counts of rows with and without a class.

    Examples
    --------
    >>> done = classify_table("model.json", "plots.csv", "classified.parquet")  # doctest: +SKIP
    >>> done.classified, done.missing  # doctest: +SKIP
    (1200, 3)
    """
    return _classify_input(model, table, output, options, is_table=True, overwrite=overwrite)


def _classify_input(
    model: Model | Name,
    inputs: Any,
    output: Name,
    options: dict[str, Any],
    *,
    is_table: bool,
    overwrite: bool,
) -> Classified:
    if hasattr(inputs, "shape"):
        raise InputError(
            f"give the path or URL of a file, not a {type(inputs).__name__}; to classify data in "
            "memory, call the model's predict, or save it first"
        )
    names = [inputs] if isinstance(inputs, str | PathLike) else list(inputs)
    if not names:
        raise InputError(f"the input is {inputs!r}; expected at least one path or URL")
    trailing_slash = "/" if fspath(output).endswith("/") else ""
    plain_options = {
        key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in options.items()
    }
    request = ClassificationRequest(
        tuple(map(Location.parse, names)),
        Output.parse(Location.parse(output).text.removesuffix("/") + trailing_slash),
        parse_options(ClassifyOptions, plain_options, directory=Path.cwd()),
        is_table=is_table,
    )
    if isinstance(model, Model):
        classifier = create_classifier(model, overwrite=overwrite)
    else:
        protected = [Location.parse(model)]
        classifier = create_classifier(load_model(model), protected=protected, overwrite=overwrite)
    with Executor(None) as executor:
        return classifier.classify_input(request, executor)
