"""How the package's loops are compiled: cached if possible, and free of Python's lock."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache, NullCache
from numpy.typing import ArrayLike, NDArray


class _Cache(FunctionCache):
    """Numba's own lets a full disk stop the work, although the code is compiled by then."""

    def save_overload(self, sig: object, data: object) -> None:
        try:
            super().save_overload(sig, data)
        except OSError as error:
            # The index is written first, and may now point to the code of an older version.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()
            _warn_uncached(error.strerror)


class _NoCache(NullCache):
    def save_overload(self, sig: object, cres: object) -> None:
        _warn_uncached("no folder for it can be written to")


@cache
def _warn_uncached(reason: str) -> None:
    warnings.warn(
        f"Compiled code cannot be kept ({reason}), so each run compiles it again. To save that "
        "time, set NUMBA_CACHE_DIR to a folder of your own that has room.",
        stacklevel=1,
    )


def compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit(cache=True, **options)`, which also works where no cache can be written."""

    def decorate(function: Callable[..., Any]) -> Any:
        loop: Any = njit(**options)(function)
        try:
            loop._cache = _Cache(function)
        except RuntimeError:  # as in a read-only install with no home
            loop._cache = _NoCache()
        return loop

    return decorate


compiled = compiler(nogil=True, error_model="numpy")
# For arithmetic that may be reordered, and so vectorised.
vectorised = compiler(nogil=True, fastmath=True, error_model="numpy")


def frozen(array: ArrayLike) -> NDArray[Any]:
    """A contiguous, read-only view. Numba compiles a loop anew for each other kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
