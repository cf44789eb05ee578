"""Names for the NumPy array types. A docstring gives each array's shape as `[axis, axis]`."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Bools = NDArray[np.bool_]
