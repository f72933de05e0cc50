"""The passes of `kernels` on a GPU: the same arithmetic, with a thread for each molecule."""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numba import cuda as numba_cuda

from factorloom.cells import kernels
from factorloom.cells.arrays import Floats, Integers, namespace
from factorloom.cells.kernels import Keys, Shape

# In a block of threads: a customary size, and not tuned.
_THREADS = 256

# Its functions are stubs that only a kernel can call, so their signatures say nothing.
cuda: Any = numba_cuda


class _Kernel(Protocol):
    def __getitem__(self, blocks_and_threads: tuple[int, int]) -> Callable[..., None]: ...


def grad_loglik(
    keys: Keys, counts: Integers, shape: Shape, weights: Floats, grids: Floats
) -> Floats:
    width = weights.shape[1]
    grid = _interleaved(grids, width)
    sums = namespace(grids).zeros_like(grid)
    _launch(_grad_loglik_kernel, keys, counts, shape, weights, grid, sums, width)
    return sums[..., : grids.shape[1]].swapaxes(1, 2)


def factors_and_scores(
    keys: Keys, counts: Integers, shape: Shape, weights: Floats, grids: Floats
) -> tuple[Floats, Floats]:
    width = weights.shape[1]
    grid = _interleaved(grids, width)
    factors, scores = namespace(grids).zeros((2, *keys.shape, width), np.float32)
    _launch(_score_kernel, keys, counts, shape, weights, grid, factors, scores, width)
    return factors, scores


def loo_sums(
    keys: Keys, counts: Integers, weights: Floats, moments: Floats, factors: Floats, scores: Floats
) -> tuple[Floats, Floats, Floats]:
    sums = kernels.empty_loo_sums(keys, weights, moments)
    sizes = (moments.shape[1] - 1, weights.shape[1])
    _launch(_loo_kernel, keys, counts, sizes, weights, moments, factors, scores, *sums)
    return sums


def _launch(
    kernel: _Kernel, keys: Keys, counts: Integers, sizes: tuple[int, ...], *others: Floats | int
) -> None:
    """Run a thread for each slot of `keys`. The other arrays are flattened."""
    threads = min(_THREADS, keys.size)
    flat = (other if isinstance(other, int) else other.reshape(-1) for other in others)
    kernel[-(-keys.size // threads), threads](keys, counts, sizes, *flat)


def _interleaved(grids: Floats, width: int) -> Floats:
    """Grids as (cells, nodes + 1, width), with zeros for the extra node and the padding."""
    n_cells, n_factors, n_nodes = grids.shape
    flat = namespace(grids).zeros((n_cells, n_nodes + 1, width), np.float32)
    flat[:, :-1, :n_factors] = grids.swapaxes(1, 2)
    return flat


def _load(array: Floats, start: int) -> float:
    return array[start]


def _store(array: Floats, start: int, value: float) -> None:
    array[start] = value


def _add_to(array: Floats, start: int, value: float) -> None:
    cuda.atomic.add(array, start, value)


def _total(value: float) -> float:
    return value


def _for_gpu() -> SimpleNamespace:
    """The functions of `kernels`, bound to lanes of one value whose additions are atomic.

    Numba compiles only those that a kernel calls.
    """
    device = cuda.jit(device=True, fastmath=True)
    lanes = {"load": _load, "store": _store, "add_to": _add_to, "total": _total}
    scope = vars(kernels) | {name: device(function) for name, function in lanes.items()}
    scope["LANES"] = 1
    for name, value in vars(kernels).items():
        if isinstance(value, FunctionType) and value.__module__ == kernels.__name__:
            scope[name] = device(FunctionType(value.__code__, scope, name))
    return SimpleNamespace(**scope)


_molecule = _for_gpu()
_add_gradient = _molecule.add_gradient
_write_score = _molecule.write_score
_leave_out = _molecule.leave_out
_write_loo_score = _molecule.write_loo_score
_add_weight_stats = _molecule.add_weight_stats


@cuda.jit(fastmath=True)
def _grad_loglik_kernel(
    keys: Keys,
    counts: Integers,
    shape: Shape,
    weights: Floats,
    grid: Floats,
    sums: Floats,
    width: int,
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        at = cell * (len(grid) // len(counts))
        _add_gradient(keys[cell, slot], shape, width, weights, grid, sums, at)


@cuda.jit(fastmath=True)
def _score_kernel(
    keys: Keys,
    counts: Integers,
    shape: Shape,
    weights: Floats,
    grid: Floats,
    factors: Floats,
    scores: Floats,
    width: int,
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        at, row = cell * (len(grid) // len(counts)), index * width
        _write_score(keys[cell, slot], shape, width, weights, grid, at, factors, scores, row)


@cuda.jit(fastmath=True)
def _loo_kernel(
    keys: Keys,
    counts: Integers,
    sizes: tuple[int, int],
    weights: Floats,
    moments: Floats,
    factors: Floats,
    scores: Floats,
    stats: Floats,
    shares: Floats,
    intensities: Floats,
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        n_factors, width = sizes
        key, row = keys[cell, slot], index * width
        _leave_out(n_factors, width, moments, cell, factors, scores, row)
        intensities[index] = _write_loo_score(
            key, width, weights, factors, scores, row, shares, cell
        )
        _add_weight_stats(key, n_factors, width, scores, row, stats)
