"""Array type aliases, and the limits of the data types that every layer shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

FLOAT32_MAX = float(np.finfo(np.float32).max)
"""The largest magnitude that the kernels accept. A larger value counts as missing."""

BYTE_NODATA = 255
"""Nodata in the uint8 layers of a map: above any percentage."""
