"""How the package's loops are compiled: cached, and free of Python's lock."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

compiled = njit(cache=True, nogil=True, error_model="numpy")
# For arithmetic that may be reordered, and so vectorised.
vectorised = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def frozen(array: Any) -> NDArray[Any]:
    """A contiguous, read-only view. Numba compiles a loop anew for each other kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
