"""Classifying and training from tables, compared with reading and rewriting them with pyarrow."""

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks import floors, inputs, remote
from benchmarks.measure import LEANSVM, measure_interleaved, print_heading, print_row
from benchmarks.slow_server import serve_directory

_ROW_COUNT = 5_000_000
_ROW_COUNTS = {"csv": (1, 20_000_000), "parquet": (1, _ROW_COUNT, 20_000_000, 50_000_000)}
_FAST_TRAINING = "--max-samples", 2_000, "--C", 10, "--gamma", 0.1, "--prototypes", 2, "--no-report"
_OUTPUT_PATH = inputs.DIRECTORY / "out.csv"


def main():
    """Print every table of this part."""
    measure_sizes()
    measure_variants()
    measure_remote_tables()
    measure_rejection()


def measure_sizes():
    """Print the cost of classifying CSV and Parquet tables of several sizes."""
    print_heading("Tables", "Table", "Floor, s", "leansvm, s", "× floor", "Peak MB")
    for suffix, row_counts in _ROW_COUNTS.items():
        output_path = inputs.DIRECTORY / f"out.{suffix}"
        for row_count in row_counts:
            path = inputs.get_table(row_count, suffix)
            floor, usage = measure_interleaved(
                floors.build_command(floors.copy_table, path, output_path),
                _build_classify_command([path], output_path=output_path),
                rounds=2,
            )
            times = floor.seconds, usage.seconds, usage.seconds / floor.seconds
            print_row(f"{suffix}, {row_count:,} rows", *times, usage.megabytes)
            output_path.unlink()


def measure_variants():
    """Print the cost of other CSV dialects and of some options."""
    print_heading(
        f"Other forms of {_ROW_COUNT:,} rows", "Form", "Seconds", "× the plain CSV", "Peak MB"
    )
    plain = [inputs.get_table(_ROW_COUNT, "csv")]
    multiline = [_get_variant("notes.csv", _write_with_notes)]
    decimal_commas = [_get_variant("commas.csv", _write_with_decimal_commas)]
    gzipped = [_get_variant("compressed.csv.gz", _write_gzipped)]
    commands = {
        "Plain CSV": _build_classify_command(plain),
        "A quoted cell of two lines in each row": _build_classify_command(multiline),
        "Decimal commas": _build_classify_command(decimal_commas),
        "Gzipped": _build_classify_command(gzipped),
        "Into a directory": _build_classify_command(plain, output_path=inputs.DIRECTORY / "parts"),
        "`--probabilities`": _build_classify_command(plain, "--probabilities"),
        "`--max-missing 0.5`": _build_classify_command(plain, "--max-missing", 0.5),
    }
    usages = measure_interleaved(*commands.values(), rounds=2)
    for name, usage in zip(commands, usages, strict=True):
        print_row(name, usage.seconds, usage.seconds / usages[0].seconds, usage.megabytes)


def measure_remote_tables():
    """Print the cost of reading tables with the latency of object storage."""
    remote.print_comparison_heading(f"Tables of {_ROW_COUNT:,} rows behind 50 ms of latency")
    with serve_directory(inputs.DIRECTORY) as server:
        paths = [inputs.get_table(_ROW_COUNT, "csv")]
        remote.compare_with_disk("Classifying a CSV", server, paths, _build_classify_command)
        for suffix in ("csv", "parquet"):
            paths = [_get_variant(f"labelled.{suffix}", _write_with_labels)]
            remote.compare_with_disk(f"Training from {suffix}", server, paths, _build_train_command)


def measure_rejection():
    """Print how long `train` takes to reject a table with too many columns."""
    expect_input_error = "sh", "-c", '"$@"; test $? = 2', "sh"
    rejection, training = measure_interleaved(
        (*expect_input_error, *_build_train_command([_get_random_table(1_000, 5_000)])),
        _build_train_command([_get_random_table(100, 10)]),
        rounds=2,
    )
    print(
        f"\n5,000 columns are rejected in {rejection.seconds:.2f} s; training on 100 rows of ten "
        f"takes {training.seconds:.2f} s."
    )


def _build_classify_command(locations, *options, output_path=_OUTPUT_PATH):
    (location,) = locations
    arguments = inputs.get_model(), "--table", location, "--scale", 10_000
    return LEANSVM, "classify", *arguments, "-o", output_path, "--overwrite", *options


def _build_train_command(locations):
    (location,) = locations
    model_path = inputs.DIRECTORY / "table-model.json"
    return LEANSVM, "train", "--table", location, *_FAST_TRAINING, "-o", model_path, "--overwrite"


def _get_variant(name, write_table):
    """Return the path of the file `name`, which `write_table(table, path)` creates if needed."""
    path = inputs.DIRECTORY / name
    if not path.exists():
        with inputs.create_atomically(path) as temporary_path:
            write_table(parquet.read_table(inputs.get_table(_ROW_COUNT, "parquet")), temporary_path)
    return path


def _write_with_notes(table, path):
    notes = pa.repeat('two "quoted"\nlines', len(table))
    csv.write_csv(table.append_column("note", notes), path)


def _write_with_decimal_commas(table, path):
    table.to_pandas().to_csv(path, sep=";", decimal=",", index=False)


def _write_gzipped(table, path):
    with pa.output_stream(path) as stream:
        csv.write_csv(table, stream)


def _write_with_labels(table, path):
    labelled = table.append_column("label", [table[inputs.BAND_NAMES[3]].to_numpy() > 0.27])
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(labelled, path)


def _get_random_table(row_count, feature_count):
    """Return the path of a labelled CSV of normally distributed features."""
    path = inputs.DIRECTORY / f"wide-{row_count}-{feature_count}.csv"
    if not path.exists():
        values = np.random.default_rng(0).normal(size=(feature_count, row_count)).round(3)
        columns = {f"f{index}": column for index, column in enumerate(values)}
        csv.write_csv(pa.table(columns | {"label": values[0] > 0}), path)
    return path
