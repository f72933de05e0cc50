"""The compiled passes over a block's molecules. Equation numbers refer to docs/cells-model.md.

Each pass is a function of a block, a loop over its molecules, and the arithmetic for one molecule.
`gpu_kernels` compiles that same arithmetic for a GPU.

A molecule is one 64-bit *key*. From the highest bit down: gene (16), x (18), y (18), depth (12).
A position is thus kept to 1/262,144 of the cell's length, finer than any instrument measures.
Sorting a cell's keys gives an order that does not depend on the order of the input's rows.

`keys` is (cells, slots), of which each cell fills the first `counts`. `shape` is the grid's
(depth, rows, columns), and `grids` is (cells, factors, nodes). `weights` is (genes, width), and
values for each molecule are (cells, slots, width): the factors are padded with zeros to `width`,
a multiple of `LANES`.
"""

from functools import cache
from math import prod

import numpy as np
from numba import float32, int32, int64, uint64
from numba.extending import register_jitable
from numpy.typing import NDArray

from factorloom.cells.arrays import Floats, Integers, namespace
from factorloom.compiling import LANES, add_to, load, store, total, vectorised

Keys = NDArray[np.uint64]
Shape = tuple[int, int, int]
# The values of `LANES` factors, in one SIMD register. On a GPU it is one number.
_Lanes = Floats
_Corners = tuple[np.float32, np.float32, np.float32, np.float32]

GENE_SHIFT, X_SHIFT, Y_SHIFT = 48, 30, 12
PLANE_STEPS, DEPTH_STEPS = 1 << 18, 1 << 12
MAX_GENES = (1 << 16) - 1
# Fills the rows of a block to one width, and sorts last.
PADDING = np.uint64((1 << 64) - 1)

# Plain numbers would turn a GPU's arithmetic to double precision.
_ONE, _HALF, _TINY = float32(1), float32(0.5), float32(1e-12)
# Without Numba's reference counting, which costs more than the arithmetic here.
_inlined = register_jitable(fastmath=True, error_model="numpy", forceinline=True, _nrt=False)


def genes_of(keys: Keys) -> NDArray[np.intp]:
    return (keys >> GENE_SHIFT).astype(np.intp)


def positions_of(keys: Keys) -> NDArray[np.float32]:
    """Depth, y and x, each from 0 to 1 across the box, stacked on a new first axis."""
    parts = ((0, DEPTH_STEPS), (Y_SHIFT, PLANE_STEPS), (X_SHIFT, PLANE_STEPS))
    return np.stack(
        [((keys >> shift) & (steps - 1)).astype(np.float32) / steps for shift, steps in parts]
    )


def grad_loglik(
    keys: Keys, counts: Integers, shape: Shape, weights: Floats, grids: Floats
) -> Floats:
    """The two sums over a cell's molecules in eq. 6, as (cells, factors, nodes + 1).

    Node j holds sum_n a_nj w_n / (w_n . z_n), and the extra node holds sum_n w_n.
    """
    sums = np.empty((*grids.shape[:2], grids.shape[2] + 1), np.float32)
    scratch = np.zeros((2, sums.shape[2] * weights.shape[1]), np.float32)
    _grad_loglik_loop(keys, counts, shape, weights, grids, sums, scratch)
    return sums


def factors_and_scores(
    keys: Keys, counts: Integers, shape: Shape, weights: Floats, grids: Floats
) -> tuple[Floats, Floats]:
    """Each molecule's z_n, and its score g_n of eq. 7."""
    factors, scores = np.zeros((2, *keys.shape, weights.shape[1]), np.float32)
    grid = np.zeros(grids.shape[2] * weights.shape[1], np.float32)
    _score_loop(keys, counts, shape, weights, grids, factors, scores.reshape(-1), grid)
    return factors, scores


def loo_sums(
    keys: Keys, counts: Integers, weights: Floats, moments: Floats, factors: Floats, scores: Floats
) -> tuple[Floats, Floats, Floats]:
    """Leave each molecule out (eq. 9) and sum its statistics (eq. 11): see `empty_loo_sums`.

    `moments` is (cells, factors + 1, width): V of eq. 8, then one over each factor's mean.
    `factors` and `scores` come from `factors_and_scores`, and are overwritten with z~_n and u_n.
    """
    sums = empty_loo_sums(keys, weights, moments)
    _loo_loop(keys, counts, weights, moments, factors, scores.reshape(-1), *sums)
    return sums


def empty_loo_sums(keys: Keys, weights: Floats, moments: Floats) -> tuple[Floats, Floats, Floats]:
    """For each gene H_d, then G_d; each cell's molecules by factor; each slot's w . z~, or 1."""
    xp = namespace(keys)
    return (
        xp.zeros((len(weights), *moments.shape[1:]), np.float32),
        xp.zeros((len(keys), weights.shape[1]), np.float32),
        xp.ones(keys.shape, np.float32),
    )


def interpolate(keys: Keys, counts: Integers, shape: Shape, grids: Floats) -> Floats:
    """The grids at each molecule, whatever its gene."""
    return factors_and_scores(keys, counts, shape, _unit_weights(grids.shape[1]), grids)[0]


def count_at_nodes(keys: Keys, counts: Integers, shape: Shape) -> Floats:
    """(cells, nodes): the molecules, each shared among the nodes around it."""
    ones = np.ones((len(counts), 1, prod(shape)), np.float32)
    return grad_loglik(keys, counts, shape, _unit_weights(1), ones)[:, 0, :-1]


@cache
def _unit_weights(n_factors: int) -> Floats:
    return np.ones((MAX_GENES + 1, n_factors + -n_factors % LANES), np.float32)


# The loops on the CPU. The usual case, a flat grid and one register of factors, has a branch of
# its own, which the compiler specialises.


@vectorised
def _grad_loglik_loop(
    keys: Keys,
    counts: Integers,
    shape: Shape,
    weights: Floats,
    grids: Floats,
    sums: Floats,
    scratch: Floats,
) -> None:
    width = weights.shape[1]
    grid, summed = scratch[0], scratch[1]
    for cell in range(len(counts)):
        _interleave(grids[cell], grid, width)
        for index in range(len(summed)):
            summed[index] = 0
        if width == LANES and shape[0] == 1:
            flat = (1, shape[1], shape[2])
            for slot in range(counts[cell]):
                add_gradient(keys[cell, slot], flat, LANES, weights, grid, summed, 0)
        else:
            for slot in range(counts[cell]):
                add_gradient(keys[cell, slot], shape, width, weights, grid, summed, 0)
        for k in range(grids.shape[1]):
            for node in range(sums.shape[2]):
                sums[cell, k, node] = summed[np.uint64(node * width + k)]


@vectorised
def _score_loop(
    keys: Keys,
    counts: Integers,
    shape: Shape,
    weights: Floats,
    grids: Floats,
    factors: Floats,
    scores: Floats,
    grid: Floats,
) -> None:
    width = weights.shape[1]
    for cell in range(len(counts)):
        _interleave(grids[cell], grid, width)
        for slot in range(counts[cell]):
            key, row = keys[cell, slot], (cell * keys.shape[1] + slot) * width
            if width == LANES and shape[0] == 1:
                flat = (1, shape[1], shape[2])
                write_score(key, flat, LANES, weights, grid, 0, factors, scores, row)
            else:
                write_score(key, shape, width, weights, grid, 0, factors, scores, row)


@vectorised
def _loo_loop(
    keys: Keys,
    counts: Integers,
    weights: Floats,
    moments: Floats,
    factors: Floats,
    scores: Floats,
    stats: Floats,
    shares: Floats,
    intensities: Floats,
) -> None:
    n_factors, width = moments.shape[1] - 1, weights.shape[1]
    # Three short loops keep more molecules in flight than one long one.
    for cell in range(len(counts)):
        first = cell * keys.shape[1]
        for slot in range(counts[cell]):
            row = (first + slot) * width
            leave_out(n_factors, width, moments, cell, factors, scores, row)
        for slot in range(counts[cell]):
            key, row = keys[cell, slot], (first + slot) * width
            intensities[cell, slot] = write_loo_score(
                key, width, weights, factors, scores, row, shares, cell
            )
        for slot in range(counts[cell]):
            row = (first + slot) * width
            add_weight_stats(keys[cell, slot], n_factors, width, scores, row, stats)


@vectorised
def _interleave(grid: Floats, flat: Floats, width: int) -> None:
    """Copy a cell's (factors, nodes) into a flat (nodes, width)."""
    for k in range(grid.shape[0]):
        for node in range(grid.shape[1]):
            flat[np.uint64(node * width + k)] = grid[k, node]


# The arithmetic for one molecule. Arrays are indexed as if flat, with the factors innermost.
# `at` is the offset of the cell's grid, and `row` that of the molecule's own values.


@_inlined
def add_gradient(
    key: int, shape: Shape, width: int, weights: Floats, grid: Floats, sums: Floats, at: int
) -> None:
    """Eq. 6: add a_nj w / (w . z) to the nodes j around the molecule, and w to the extra node."""
    node, corners, deep = _locate(key, shape, width)
    gene, node, below = _gene_of(key) * width, at + node, shape[2] * width
    intensity = float32(0)
    for chunk in range(width // LANES):
        k = chunk * LANES
        factor = _gather(grid, node + k, corners, deep, shape, width)
        intensity += total(load(weights, gene + k) * factor)
    for chunk in range(width // LANES):
        k = chunk * LANES
        add_to(sums, at + shape[0] * shape[1] * below + k, load(weights, gene + k))
        value = load(weights, gene + k) * (_ONE / intensity)
        if shape[0] > 1:
            _scatter_plane(sums, node + k + shape[1] * below, corners, width, below, deep * value)
            value = value - deep * value
        _scatter_plane(sums, node + k, corners, width, below, value)


@_inlined
def write_score(
    key: int,
    shape: Shape,
    width: int,
    weights: Floats,
    grid: Floats,
    at: int,
    factors: Floats,
    scores: Floats,
    row: int,
) -> None:
    """Eq. 7: write z at the molecule, and g = softplus'(f) w / (w . z)."""
    node, corners, deep = _locate(key, shape, width)
    gene = _gene_of(key) * width
    intensity = float32(0)
    for chunk in range(width // LANES):
        k = chunk * LANES
        factor = _gather(grid, at + node + k, corners, deep, shape, width)
        store(factors, row + k, factor)
        intensity += total(load(weights, gene + k) * factor)
    for chunk in range(width // LANES):
        k = chunk * LANES
        rise, run = _softplus_slope(load(factors, row + k))
        store(scores, row + k, rise * load(weights, gene + k) / (run * intensity))


@_inlined
def leave_out(
    n_factors: int,
    width: int,
    moments: Floats,
    cell: int,
    factors: Floats,
    scores: Floats,
    row: int,
) -> None:
    """Eq. 9: replace z by z~ = z / (1 + e + e^2 / 2) / mean(z), with e = softplus'(f) V g / z."""
    at = cell * (n_factors + 1) * width
    for chunk in range(width // LANES):
        k = chunk * LANES
        shift = scores[uint64(row)] * load(moments, at + k)
        for other in range(1, n_factors):
            shift = shift + scores[uint64(row + other)] * load(moments, at + other * width + k)
        factor = load(factors, row + k)
        rise, run = _softplus_slope(factor)
        shift = shift * rise / (run * factor + _TINY)
        # The divisor is exp(e) to second order, and is positive like it.
        factor = factor / (_ONE + shift * (_ONE + _HALF * shift))
        store(factors, row + k, factor * load(moments, at + n_factors * width + k))


@_inlined
def write_loo_score(
    key: int,
    width: int,
    weights: Floats,
    factors: Floats,
    scores: Floats,
    row: int,
    shares: Floats,
    cell: int,
) -> np.float32:
    """Eq. 11: write u = z~ / (w . z~) - 1, and return w . z~.

    The molecule's probability of each factor, w z~ / (w . z~), is added to its cell's `shares`.
    """
    gene = _gene_of(key) * width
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
def add_weight_stats(
    key: int, n_factors: int, width: int, scores: Floats, row: int, stats: Floats
) -> None:
    """Eq. 11: add u u' to the gene's H, and u to its G."""
    first = _gene_of(key) * (n_factors + 1) * width
    for chunk in range(width // LANES):
        k = chunk * LANES
        score = load(scores, row + k)
        for other in range(n_factors):
            add_to(stats, first + other * width + k, scores[uint64(row + other)] * score)
        add_to(stats, first + n_factors * width + k, score)


@_inlined
def _gene_of(key: int) -> np.int64:
    return int64(key >> uint64(GENE_SHIFT))


@_inlined
def _locate(key: int, shape: Shape, width: int) -> tuple[np.int64, _Corners, np.float32]:
    """The first grid node around the molecule, its four bilinear weights, and its depth weight."""
    column, across = _along_axis(key, X_SHIFT, PLANE_STEPS, shape[2])
    row, down = _along_axis(key, Y_SHIFT, PLANE_STEPS, shape[1])
    deep = float32(0)
    if shape[0] > 1:
        plane, deep = _along_axis(key, 0, DEPTH_STEPS, shape[0])
        row += plane * shape[1]
    both = across * down
    corners = (_ONE - across - down + both, across - both, down - both, both)
    return (row * shape[2] + column) * width, corners, deep


@_inlined
def _along_axis(key: int, shift: int, steps: int, nodes: int) -> tuple[np.int64, np.float32]:
    """The node before the molecule, and the fraction of the way to the next."""
    position = ((key >> uint64(shift)) & uint64(steps - 1)) * uint64(nodes - 1)
    past_node = float32(int32(position & uint64(steps - 1))) * float32(1 / steps)
    return int64(position // uint64(steps)), past_node


@_inlined
def _gather(
    grid: Floats, at: np.int64, corners: _Corners, deep: np.float32, shape: Shape, width: int
) -> _Lanes:
    """Eq. 5: z_n = sum_j a_nj z_j."""
    below = shape[2] * width
    value = _gather_plane(grid, at, corners, width, below)
    if shape[0] > 1:
        beneath = _gather_plane(grid, at + shape[1] * below, corners, width, below)
        value = value + deep * (beneath - value)
    return value


@_inlined
def _gather_plane(grid: Floats, at: np.int64, corners: _Corners, right: int, below: int) -> _Lanes:
    upper = corners[0] * load(grid, at) + corners[1] * load(grid, at + right)
    lower = corners[2] * load(grid, at + below) + corners[3] * load(grid, at + below + right)
    return upper + lower


@_inlined
def _scatter_plane(
    grid: Floats, at: np.int64, corners: _Corners, right: int, below: int, value: _Lanes
) -> None:
    add_to(grid, at, corners[0] * value)
    add_to(grid, at + right, corners[1] * value)
    add_to(grid, at + below, corners[2] * value)
    add_to(grid, at + below + right, corners[3] * value)


@_inlined
def _softplus_slope(factor: _Lanes) -> tuple[_Lanes, _Lanes]:
    """softplus'(f) = 1 - exp(-z), as the numerator and denominator of a ratio good to 3%."""
    growth = factor * (_ONE + factor * (_HALF + _HALF * _HALF * factor))
    return growth, _ONE + growth
