"""What the fit does with one molecule. The CPU and the GPU compile these same functions.

From the highest bit down: gene (16), x (18), y (18), depth (12). A position is thus kept to
1/262,144 of the cell's length, finer than any instrument measures. Sorting a cell's keys puts
its molecules in an order that does not depend on the order of the input's rows.

Arrays are flat float32, with factors innermost and padded with zeros to `width`, a multiple of
`LANES`. `shape` is the grid's (depth, rows, columns), and `at` the cell's offset in an array.
"""

from typing import Any

import numpy as np
from numba import float32, int32, int64, uint64
from numba.extending import register_jitable
from numpy.typing import NDArray

from factorloom.lanes import LANES, add_to, load, store, total

GENE_SHIFT, X_SHIFT, Y_SHIFT = 48, 30, 12
PLANE_STEPS, DEPTH_STEPS = 1 << 18, 1 << 12
MAX_GENES = (1 << 16) - 1
# Fills the rows of a block to one width, and sorts last.
PADDING = np.uint64((1 << 64) - 1)

Keys = NDArray[np.uint64]


def genes_of(keys: Keys) -> NDArray[np.intp]:
    return (keys >> GENE_SHIFT).astype(np.intp)


def positions_of(keys: Keys) -> NDArray[np.float32]:
    """Depth, y and x, each from 0 to 1 across the box, stacked on a new first axis."""
    parts = ((0, DEPTH_STEPS), (Y_SHIFT, PLANE_STEPS), (X_SHIFT, PLANE_STEPS))
    return np.stack(
        [((keys >> shift) & (steps - 1)).astype(np.float32) / steps for shift, steps in parts]
    )


Shape = tuple[int, int, int]

# Plain numbers would turn a GPU's arithmetic to double precision.
_ONE, _HALF, _TINY = float32(1), float32(0.5), float32(1e-12)

# Without Numba's reference counting, which costs more than the arithmetic here.
_inlined = register_jitable(fastmath=True, error_model="numpy", forceinline=True, _nrt=False)


@_inlined
def gene_of(key: int) -> Any:
    return int64(key >> uint64(GENE_SHIFT))


@_inlined
def _axis(key: int, shift: int, steps: int, nodes: int) -> tuple[Any, Any]:
    position = ((key >> uint64(shift)) & uint64(steps - 1)) * uint64(nodes - 1)
    past_node = float32(int32(position & uint64(steps - 1))) * float32(1 / steps)
    return int64(position // uint64(steps)), past_node


@_inlined
def _locate(key: int, shape: Shape, width: int) -> tuple[int, Any, Any]:
    """The first grid node around the molecule, its four bilinear weights, and its depth weight."""
    column, across = _axis(key, X_SHIFT, PLANE_STEPS, shape[2])
    row, down = _axis(key, Y_SHIFT, PLANE_STEPS, shape[1])
    deep = float32(0)
    if shape[0] > 1:
        plane, deep = _axis(key, 0, DEPTH_STEPS, shape[0])
        row += plane * shape[1]
    both = across * down
    corners = (_ONE - across - down + both, across - both, down - both, both)
    return (row * shape[2] + column) * width, corners, deep


@_inlined
def _gather_plane(grid: Any, at: int, corners: Any, right: int, below: int) -> Any:
    upper = corners[0] * load(grid, at) + corners[1] * load(grid, at + right)
    lower = corners[2] * load(grid, at + below) + corners[3] * load(grid, at + below + right)
    return upper + lower


@_inlined
def _gather(grid: Any, at: int, corners: Any, deep: float, shape: Shape, width: int) -> Any:
    below = shape[2] * width
    value = _gather_plane(grid, at, corners, width, below)
    if shape[0] > 1:
        beneath = _gather_plane(grid, at + shape[1] * below, corners, width, below)
        value = value + deep * (beneath - value)
    return value


@_inlined
def _scatter_plane(grid: Any, at: int, corners: Any, right: int, below: int, value: Any) -> None:
    add_to(grid, at, corners[0] * value)
    add_to(grid, at + right, corners[1] * value)
    add_to(grid, at + below, corners[2] * value)
    add_to(grid, at + below + right, corners[3] * value)


@_inlined
def _slope(factor: Any) -> tuple[Any, Any]:
    """The slope of softplus where it has this value, 1 - exp(-value), as a ratio good to 3%."""
    growth = factor * (_ONE + factor * (_HALF + _HALF * _HALF * factor))
    return growth, _ONE + growth


@_inlined
def pull(key: int, shape: Shape, width: int, weights: Any, grid: Any, pulls: Any, at: int) -> None:
    """Add the gradient of log(w . z) in the grid's z to `pulls`, and w to a node past its end."""
    node, corners, deep = _locate(key, shape, width)
    gene, node, below = gene_of(key) * width, at + node, shape[2] * width
    intensity = float32(0)
    for chunk in range(width // LANES):
        k = chunk * LANES
        factor = _gather(grid, node + k, corners, deep, shape, width)
        intensity += total(load(weights, gene + k) * factor)
    for chunk in range(width // LANES):
        k = chunk * LANES
        add_to(pulls, at + shape[0] * shape[1] * below + k, load(weights, gene + k))
        value = load(weights, gene + k) * (_ONE / intensity)
        if shape[0] > 1:
            _scatter_plane(pulls, node + k + shape[1] * below, corners, width, below, deep * value)
            value = value - deep * value
        _scatter_plane(pulls, node + k, corners, width, below, value)


@_inlined
def read(
    key: int,
    shape: Shape,
    width: int,
    weights: Any,
    grid: Any,
    at: int,
    factors: Any,
    scores: Any,
    row: int,
) -> None:
    """Write z at the molecule, and the gradient of log(w . z) in the Gaussian processes."""
    node, corners, deep = _locate(key, shape, width)
    gene = gene_of(key) * width
    intensity = float32(0)
    for chunk in range(width // LANES):
        k = chunk * LANES
        factor = _gather(grid, at + node + k, corners, deep, shape, width)
        store(factors, row + k, factor)
        intensity += total(load(weights, gene + k) * factor)
    for chunk in range(width // LANES):
        k = chunk * LANES
        rise, run = _slope(load(factors, row + k))
        store(scores, row + k, rise * load(weights, gene + k) / (run * intensity))


@_inlined
def leave_out(
    n_factors: int, width: int, cavity: Any, cell: int, factors: Any, scores: Any, row: int
) -> None:
    """Take the molecule's own pull out of what `read` wrote, and scale each factor to mean 1.

    The cell's `cavity` holds the posterior covariance of its Gaussian processes at a point, and
    then one over each factor's mean.
    """
    at = cell * (n_factors + 1) * width
    for chunk in range(width // LANES):
        k = chunk * LANES
        shift = scores[uint64(row)] * load(cavity, at + k)
        for other in range(1, n_factors):
            shift = shift + scores[uint64(row + other)] * load(cavity, at + other * width + k)
        factor = load(factors, row + k)
        rise, run = _slope(factor)
        shift = shift * rise / (run * factor + _TINY)
        # The divisor stands in for exp(shift of log z), and is positive like it.
        factor = factor / (_ONE + shift * (_ONE + _HALF * shift))
        store(factors, row + k, factor * load(cavity, at + n_factors * width + k))


@_inlined
def weigh(
    key: int, width: int, weights: Any, factors: Any, scores: Any, row: int, shares: Any, cell: int
) -> Any:
    """Return w . z, write z / (w . z) - 1, and add the factor probabilities to the cell's."""
    gene = gene_of(key) * width
    intensity = float32(0)
    for chunk in range(width // LANES):
        k = chunk * LANES
        intensity += total(load(weights, gene + k) * load(factors, row + k))
    for chunk in range(width // LANES):
        k = chunk * LANES
        ratio = load(factors, row + k) / intensity
        store(scores, row + k, ratio - _ONE)
        add_to(shares, cell * width + k, ratio * load(weights, gene + k))
    return intensity


@_inlined
def vote(key: int, n_factors: int, width: int, scores: Any, row: int, tally: Any) -> None:
    """Add the molecule's score to its gene's `tally`: an information matrix, then a gradient."""
    first = gene_of(key) * (n_factors + 1) * width
    for chunk in range(width // LANES):
        k = chunk * LANES
        score = load(scores, row + k)
        for other in range(n_factors):
            add_to(tally, first + other * width + k, scores[uint64(row + other)] * score)
        add_to(tally, first + n_factors * width + k, score)
