"""The passes over a block's molecules on the CPU: loops around the functions of `molecule`.

`keys` is (cells, slots), of which each cell fills the first `counts`. Grids are (cells, factors,
nodes), and `weights` is (genes, width). Values for each molecule are (cells, slots, width).
"""

from functools import cache
from math import prod
from typing import Any

import numpy as np

from factorloom.cells.kernels import molecule
from factorloom.cells.kernels.arrays import vote_outputs
from factorloom.cells.kernels.molecule import MAX_GENES, Shape
from factorloom.compiling import vectorised
from factorloom.lanes import LANES


@vectorised
def _interleave(grid: Any, flat: Any, width: int) -> None:
    for k in range(grid.shape[0]):
        for node in range(grid.shape[1]):
            flat[np.uint64(node * width + k)] = grid[k, node]


@vectorised
def _pull(
    keys: Any, counts: Any, shape: Shape, weights: Any, grids: Any, pulls: Any, scratch: Any
) -> None:
    width = weights.shape[1]
    grid, summed = scratch[0], scratch[1]
    for cell in range(len(counts)):
        _interleave(grids[cell], grid, width)
        for index in range(len(summed)):
            summed[index] = 0
        # The usual case has a loop of its own, which the compiler specialises.
        if width == LANES and shape[0] == 1:
            flat = (1, shape[1], shape[2])
            for slot in range(counts[cell]):
                molecule.pull(keys[cell, slot], flat, LANES, weights, grid, summed, 0)
        else:
            for slot in range(counts[cell]):
                molecule.pull(keys[cell, slot], shape, width, weights, grid, summed, 0)
        for k in range(grids.shape[1]):
            for node in range(pulls.shape[2]):
                pulls[cell, k, node] = summed[np.uint64(node * width + k)]


@vectorised
def _read(
    keys: Any,
    counts: Any,
    shape: Shape,
    weights: Any,
    grids: Any,
    factors: Any,
    scores: Any,
    grid: Any,
) -> None:
    width = weights.shape[1]
    for cell in range(len(counts)):
        _interleave(grids[cell], grid, width)
        for slot in range(counts[cell]):
            key, row = keys[cell, slot], (cell * keys.shape[1] + slot) * width
            if width == LANES and shape[0] == 1:
                flat = (1, shape[1], shape[2])
                molecule.read(key, flat, LANES, weights, grid, 0, factors, scores, row)
            else:
                molecule.read(key, shape, width, weights, grid, 0, factors, scores, row)


@vectorised
def _vote(
    keys: Any,
    counts: Any,
    weights: Any,
    cavity: Any,
    factors: Any,
    scores: Any,
    tally: Any,
    shares: Any,
    intensities: Any,
) -> None:
    n_factors, width = cavity.shape[1] - 1, weights.shape[1]
    # Three short loops keep more molecules in flight than one long one.
    for cell in range(len(counts)):
        first = cell * keys.shape[1]
        for slot in range(counts[cell]):
            row = (first + slot) * width
            molecule.leave_out(n_factors, width, cavity, cell, factors, scores, row)
        for slot in range(counts[cell]):
            key, row = keys[cell, slot], (first + slot) * width
            rate = molecule.weigh(key, width, weights, factors, scores, row, shares, cell)
            intensities[cell, slot] = rate
        for slot in range(counts[cell]):
            molecule.vote(keys[cell, slot], n_factors, width, scores, (first + slot) * width, tally)


def pull(keys: Any, counts: Any, shape: Shape, weights: Any, grids: Any) -> Any:
    """The gradient of the sum of log(w . z) over each cell's molecules, in its grid of z.

    One more node at the end holds the sum of w over the cell's molecules.
    """
    pulls = np.empty((*grids.shape[:2], grids.shape[2] + 1), np.float32)
    scratch = np.zeros((2, pulls.shape[2] * weights.shape[1]), np.float32)
    _pull(keys, counts, shape, weights, grids, pulls, scratch)
    return pulls


def read(keys: Any, counts: Any, shape: Shape, weights: Any, grids: Any) -> tuple[Any, Any]:
    """z at each molecule, and the gradient of its log(w . z) in the Gaussian processes."""
    factors, scores = np.zeros((2, *keys.shape, weights.shape[1]), np.float32)
    grid = np.zeros(grids.shape[2] * weights.shape[1], np.float32)
    _read(keys, counts, shape, weights, grids, factors, scores.reshape(-1), grid)
    return factors, scores


def vote(
    keys: Any, counts: Any, weights: Any, cavity: Any, factors: Any, scores: Any
) -> tuple[Any, Any, Any]:
    """Each gene's tally, each cell's molecules by factor, and each molecule's w . z (1 if none).

    Overwrites the `factors` and `scores` that `read` returned.
    """
    sums = vote_outputs(keys, weights, cavity)
    _vote(keys, counts, weights, cavity, factors, scores.reshape(-1), *sums)
    return sums


def interpolate(keys: Any, counts: Any, shape: Shape, grids: Any) -> Any:
    """The grids at each molecule, whatever its gene."""
    return read(keys, counts, shape, _even_weights(grids.shape[1]), grids)[0]


def spread(keys: Any, counts: Any, shape: Shape) -> Any:
    """(cells, nodes): the molecules, each shared among the nodes around it."""
    ones = np.ones((len(counts), 1, prod(shape)), np.float32)
    return pull(keys, counts, shape, _even_weights(1), ones)[:, 0, :-1]


@cache
def _even_weights(n_factors: int) -> Any:
    return np.ones((MAX_GENES + 1, n_factors + -n_factors % LANES), np.float32)
