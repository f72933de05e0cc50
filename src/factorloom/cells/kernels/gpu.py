"""The passes of `kernel` on a GPU: the same functions of `molecule`, a thread for each molecule."""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda as numba_cuda

from factorloom.cells.kernels import arrays
from factorloom.cells.kernels import molecule as on_cpu
from factorloom.cells.kernels.molecule import Shape

THREADS = 256

# Its functions are stubs that only a kernel can call, so their signatures say nothing.
cuda: Any = numba_cuda

_device = cuda.jit(device=True, fastmath=True)


def _load(array: Any, start: int) -> Any:
    return array[start]


def _store(array: Any, start: int, value: Any) -> None:
    array[start] = value


def _add_to(array: Any, start: int, value: Any) -> None:
    cuda.atomic.add(array, start, value)


def _total(value: Any) -> Any:
    return value


def _for_gpu() -> SimpleNamespace:
    """The functions of `molecule`, bound to lanes of one value whose additions are atomic."""
    lanes = {"load": _load, "store": _store, "add_to": _add_to, "total": _total}
    scope = vars(on_cpu) | {name: _device(function) for name, function in lanes.items()}
    scope["LANES"] = 1
    for name, value in vars(on_cpu).items():
        if isinstance(value, FunctionType) and value.__module__ == on_cpu.__name__:
            scope[name] = _device(FunctionType(value.__code__, scope, name))
    return SimpleNamespace(**scope)


_molecule = _for_gpu()
_pull_one, _read_one = _molecule.pull, _molecule.read
_leave_out, _weigh, _vote_one = _molecule.leave_out, _molecule.weigh, _molecule.vote


@cuda.jit(fastmath=True)
def _pull(
    keys: Any, counts: Any, shape: Shape, weights: Any, grid: Any, pulls: Any, width: int
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        at = cell * (len(grid) // len(counts))
        _pull_one(keys[cell, slot], shape, width, weights, grid, pulls, at)


@cuda.jit(fastmath=True)
def _read(
    keys: Any,
    counts: Any,
    shape: Shape,
    weights: Any,
    grid: Any,
    factors: Any,
    scores: Any,
    width: int,
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        at, row = cell * (len(grid) // len(counts)), index * width
        _read_one(keys[cell, slot], shape, width, weights, grid, at, factors, scores, row)


@cuda.jit(fastmath=True)
def _vote(
    keys: Any,
    counts: Any,
    sizes: tuple[int, int],
    weights: Any,
    cavity: Any,
    factors: Any,
    scores: Any,
    tally: Any,
    shares: Any,
    intensities: Any,
) -> None:
    index = cuda.grid(1)
    cell, slot = index // keys.shape[1], index % keys.shape[1]
    if cell < len(counts) and slot < counts[cell]:
        n_factors, width = sizes
        key, row = keys[cell, slot], index * width
        _leave_out(n_factors, width, cavity, cell, factors, scores, row)
        intensities[index] = _weigh(key, width, weights, factors, scores, row, shares, cell)
        _vote_one(key, n_factors, width, scores, row, tally)


def _launch(kernel: Any, keys: Any, counts: Any, sizes: tuple[int, ...]) -> Callable[..., None]:
    """The kernel for these molecules, as a function of its other arguments, which it flattens."""
    threads = min(THREADS, keys.size)

    def run(*others: Any) -> None:
        flat = (other if isinstance(other, int) else other.reshape(-1) for other in others)
        kernel[-(-keys.size // threads), threads](keys, counts, sizes, *flat)

    return run


def _interleaved(grids: Any, width: int) -> Any:
    """Grids as (cells, nodes + 1, width), with zeros for the spare node and factors."""
    n_cells, n_factors, n_nodes = grids.shape
    flat = arrays.namespace(grids).zeros((n_cells, n_nodes + 1, width), np.float32)
    flat[:, :-1, :n_factors] = grids.swapaxes(1, 2)
    return flat


def pull(keys: Any, counts: Any, shape: Shape, weights: Any, grids: Any) -> Any:
    width = weights.shape[1]
    grid = _interleaved(grids, width)
    pulls = arrays.namespace(grids).zeros_like(grid)
    _launch(_pull, keys, counts, shape)(weights, grid, pulls, width)
    return pulls[..., : grids.shape[1]].swapaxes(1, 2)


def read(keys: Any, counts: Any, shape: Shape, weights: Any, grids: Any) -> tuple[Any, Any]:
    width = weights.shape[1]
    factors, scores = arrays.namespace(grids).zeros((2, *keys.shape, width), np.float32)
    _launch(_read, keys, counts, shape)(weights, _interleaved(grids, width), factors, scores, width)
    return factors, scores


def vote(
    keys: Any, counts: Any, weights: Any, cavity: Any, factors: Any, scores: Any
) -> tuple[Any, Any, Any]:
    sums = arrays.vote_outputs(keys, weights, cavity)
    sizes = (cavity.shape[1] - 1, weights.shape[1])
    _launch(_vote, keys, counts, sizes)(weights, cavity, factors, scores, *sums)
    return sums
