"""Array operations that work on the CPU, with NumPy, and on a GPU, with CuPy.

CuPy's arrays have NumPy's interface, so NumPy's types annotate the arrays of both devices.
"""

from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from factorloom.compiling import LANES, frozen, load, store, vectorised
from factorloom.errors import InputError

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]
Array = TypeVar("Array", bound=np.ndarray)

# `_multiply` accumulates this many rows of the result at once, one SIMD register for each.
_TILE_ROWS = 4


class Summable:
    """Gives a dataclass of sums `+`, field by field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*(mine + vars(other)[name] for name, mine in vars(self).items()))


def namespace(array: np.ndarray) -> ModuleType:
    """The library that an array belongs to: NumPy or CuPy."""
    return np if isinstance(array, np.ndarray) else import_module("cupy")


def to_host(array: Array) -> Array:
    return array if namespace(array) is np else namespace(array).asnumpy(array)


def to_device(array: Array, device: str) -> Array:
    """The array on "cpu" or "cuda"."""
    return to_host(array) if device == "cpu" else import_module("cupy").asarray(array)


def check_gpu() -> None:
    """Refuse, with the remedy, unless CuPy can see a GPU."""
    try:
        import_module("cupy").cuda.runtime.getDeviceCount()
    except ImportError as error:
        raise InputError(
            'device="cuda" needs CuPy and numba-cuda. Install factorloom with its gpu extra, or '
            'use device="cpu".'
        ) from error
    except RuntimeError as error:
        raise InputError(
            f'device="cuda" found no usable NVIDIA GPU ({error}). Check the driver, or use '
            'device="cpu".'
        ) from error


def invert(matrices: Floats) -> Floats:
    """Invert positive definite `matrices` (any, k, k, any) in place, by Gauss-Jordan steps.

    Each step works on the whole stack, where LAPACK would be called once for each tiny matrix.
    """
    for k in range(matrices.shape[1]):
        pivot = 1 / matrices[:, k, k]
        column = matrices[:, :, k].copy()
        matrices[:, :, k] = 0
        matrices[:, k, k] = 1
        row = matrices[:, k] * pivot[:, None]
        matrices -= column[:, :, None] * row[:, None]
        matrices[:, k] = row
    return matrices


def multiply(left: Floats, right: Floats) -> Floats:
    """`left @ right`, where either stack may lack the other's first axes, or `left` its last.

    BLAS is called once for each matrix of a stack. For the many small grids of sparse cells, which
    make up a tissue, one compiled loop is measurably faster. For larger grids the two are alike.
    """
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if not isinstance(left, np.ndarray) or rows < _TILE_ROWS or columns < LANES:
        return left @ right
    stack = max(right.shape[:-2], left.shape[:-2], key=lambda shape: (len(shape), prod(shape)))
    repeats = stack[-1] // left.shape[-3]
    result = np.empty((*stack, rows, columns), np.float32)
    left, right = (frozen(part.astype(np.float32, copy=False).ravel()) for part in (left, right))
    _multiply(left, right, result.ravel(), prod(stack), repeats, rows, inner, columns)
    return result


@vectorised
def _multiply(
    left: Floats,
    right: Floats,
    result: Floats,
    count: int,
    repeats: int,
    rows: int,
    inner: int,
    columns: int,
) -> None:
    for index in range(count):
        of_left = index // repeats * rows * inner % len(left)
        of_right = index * inner * columns % len(right)
        # A last tile that would overhang is moved back, and computes some entries again.
        for row in range(0, rows, _TILE_ROWS):
            top = min(row, rows - _TILE_ROWS)
            a0 = np.uint64(of_left + top * inner)
            a1, a2, a3 = a0 + np.uint64(inner), a0 + np.uint64(2 * inner), a0 + np.uint64(3 * inner)
            for column in range(0, columns, LANES):
                first = min(column, columns - LANES)
                b = load(right, of_right + first)
                s0, s1, s2, s3 = left[a0] * b, left[a1] * b, left[a2] * b, left[a3] * b
                for step in range(1, inner):
                    b, k = load(right, of_right + step * columns + first), np.uint64(step)
                    s0, s1 = s0 + left[a0 + k] * b, s1 + left[a1 + k] * b
                    s2, s3 = s2 + left[a2 + k] * b, s3 + left[a3 + k] * b
                at = (index * rows + top) * columns + first
                store(result, at, s0)
                store(result, at + columns, s1)
                store(result, at + 2 * columns, s2)
                store(result, at + 3 * columns, s3)
