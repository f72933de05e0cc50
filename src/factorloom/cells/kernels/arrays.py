"""Arrays that may live on the CPU, in NumPy, or on a GPU, in CuPy.

BLAS and LAPACK take one at a time, and a lock for each, so threads would queue.
"""

from dataclasses import fields, replace
from importlib import import_module
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from factorloom.compiling import frozen, vectorised
from factorloom.errors import InputError
from factorloom.lanes import LANES, load, store

Array: TypeAlias = Any  # on either device
Floats = NDArray[np.floating[Any]]  # on the CPU
Record = TypeVar("Record")


def namespace(array: Array) -> Any:
    """The array library that this array belongs to."""
    return np if isinstance(array, np.ndarray) else import_module("cupy")


def kernels(array: Array) -> Any:
    """The passes over molecules for the device that holds this array."""
    module = "cpu" if isinstance(array, np.ndarray) else "gpu"
    return import_module(f"{__package__}.{module}")


def to_host(array: Array) -> Any:
    return array if isinstance(array, np.ndarray) else array.get()


def moved(record: Record, device: str) -> Record:
    """A dataclass with those of its fields that are typed `Array` on "cpu" or "cuda"."""
    move = to_host if device == "cpu" else import_module("cupy").asarray
    own: Any = record
    names = [field.name for field in fields(own) if field.type is Array]
    return replace(own, **{name: move(getattr(own, name)) for name in names})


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


def vote_outputs(keys: Array, weights: Array, cavity: Array) -> tuple[Array, Array, Array]:
    """Each gene's tally, each cell's molecules by factor, and each slot's w . z, before a vote."""
    xp = namespace(keys)
    return (
        xp.zeros((len(weights), *cavity.shape[1:]), np.float32),
        xp.zeros((len(keys), weights.shape[1]), np.float32),
        xp.ones(keys.shape, np.float32),
    )


ROWS_AT_ONCE = 4


def multiply(left: Array, right: Array) -> Array:
    """`left @ right`, where either stack may lack the other's first axes, or `left` its last."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if not isinstance(left, np.ndarray) or rows < ROWS_AT_ONCE or columns < LANES:
        return left @ right
    stack = max(right.shape[:-2], left.shape[:-2], key=lambda shape: (len(shape), prod(shape)))
    repeats = stack[-1] // left.shape[-3]
    result = np.empty((*stack, rows, columns), np.float32)
    left, right = (frozen(part.astype(np.float32, copy=False).ravel()) for part in (left, right))
    _multiply(left, right, result.ravel(), prod(stack), repeats, rows, inner, columns)
    return result


def invert(matrices: Array) -> Array:
    """Invert positive definite `matrices` (any, k, k, any) in place, by Gauss-Jordan steps."""
    for k in range(matrices.shape[1]):
        pivot, column = 1 / matrices[:, k, k], matrices[:, :, k].copy()
        matrices[:, :, k], matrices[:, k, k] = 0, 1
        row = matrices[:, k] * pivot[:, None]
        matrices -= column[:, :, None] * row[:, None]
        matrices[:, k] = row
    return matrices


@vectorised
def _multiply(
    left: Any,
    right: Any,
    result: Any,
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
        for row in range(0, rows, ROWS_AT_ONCE):
            top = min(row, rows - ROWS_AT_ONCE)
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
