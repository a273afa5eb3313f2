"""`python -m benchmarks [PART ...]` runs the named parts, or all, and prints Markdown tables."""

import sys
import warnings
from importlib import import_module

from benchmarks.datasets import DATA_DIRECTORY

PARTS = (
    "rasters",
    "peers",
    "arrays",
    "tables",
    "accuracy",
    "training",
    "scaling",
    "labels",
    "smoothing",
    "remote",
    "composites",
)

if __name__ == "__main__":
    if unknown_parts := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown part {min(unknown_parts)!r}; expected one of {', '.join(PARTS)}.")
    warnings.simplefilter("ignore")
    print(
        "On real data." if DATA_DIRECTORY else "On simulated data; set LEANSVM_DATA for real data."
    )
    for part in sys.argv[1:] or PARTS:
        import_module(f"benchmarks.{part}").main()
