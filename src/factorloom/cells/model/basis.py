"""A Matérn Gaussian process on a cell's grid, as independent coefficients of a separable basis.

Along each side of the cell's box the basis is the leading eigenvectors of the Matérn covariance
at the length scale in use, so it loses no variance at the rim. A coefficient's variance is that
of the exact process projected onto its function. It is separable too, since a Matérn kernel is
a Gamma mixture of squared exponentials:

    k(r) = E exp(-r^2 / (2 l^2 t)),    t ~ Gamma(shape nu, rate nu)
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from factorloom.cells.kernels.arrays import Array, multiply, namespace

# The tabulated length scales, as logs of a fraction of the side.
LOG_LENGTHS = np.linspace(np.log(0.01), np.log(20.0), 48)
# Beyond this the eigenvectors hardly change, and rounding would blur the later ones.
LONGEST_DISTINCT = 4.0
FUNCTIONS_PER_NODE = 0.62


@dataclass(frozen=True)
class Basis:
    """The prior of each cell and factor. Coefficients and grids are (cells, factors, flat)."""

    sides: list[Array]  # depth (in 3-D), y and x: (cells, factors, nodes, functions)
    variance: Array  # of each coefficient, for an output scale of 1
    slopes: list[Array]  # of the log variance in each log length scale: in the plane, in depth
    damping: Array  # the share of each function's energy that survives interpolation

    def to_grid(self, coefficients: Array) -> Array:
        return _multiply_axes(coefficients, self.sides[:-1], self._turned[-1])

    def from_grid(self, grids: Array) -> Array:
        """The transpose of `to_grid`, and its inverse, as the functions are orthonormal."""
        return _multiply_axes(grids, self._turned[:-1], self.sides[-1])

    @cached_property
    def _turned(self) -> list[Array]:
        return [side.swapaxes(-1, -2).copy() for side in self.sides]


def _multiply_axes(values: Array, matrices: list[Array], columns: Array) -> Array:
    lead = values.shape[:-1]
    *depth, rows = matrices
    values = multiply(values.reshape(*lead, -1, columns.shape[-2]), columns)
    values = values.reshape(*lead, -1, rows.shape[-1], columns.shape[-1])
    values = multiply(rows[..., None, :, :], values)
    for planes in depth:
        values = multiply(planes, values.reshape(*lead, planes.shape[-1], -1))
    return values.reshape(*lead, -1)


def n_functions(nodes: int) -> int:
    return max(round(FUNCTIONS_PER_NODE * nodes), min(nodes, 4))


@cache
def _mixture(smoothness: float) -> tuple[Any, Any, Any]:
    """Points t of the Gamma mixture, their weights, and the weights' slopes in log l."""
    points = np.exp(np.linspace(-3 - 4.5 / smoothness, 1.2 + 0.9 / smoothness, 16))
    weights = points**smoothness * np.exp(-smoothness * points)
    weights /= weights.sum()
    return points, weights, 2 * weights * smoothness * (points - weights @ points)


@cache
def _tables(nodes: int, smoothness: float) -> tuple[Any, Any]:
    """For each tabulated length: the functions, and their variances under each mixture point."""
    points, weights, _ = _mixture(smoothness)
    place = np.linspace(0, 1, nodes)

    def kernels(lengths: Any) -> Any:
        spread = 2 * lengths[:, None] ** 2 * points
        return np.exp(-((place[:, None] - place) ** 2) / spread[..., None, None])

    lengths = np.exp(LOG_LENGTHS)
    distinct = kernels(np.clip(lengths, 1 / nodes, LONGEST_DISTINCT))
    vectors = np.linalg.eigh(np.einsum("q,lqij->lij", weights, distinct))[1]
    vectors = vectors[..., ::-1][..., : n_functions(nodes)]
    vectors = vectors * np.sign(vectors[:, :1])
    variances = ((kernels(lengths) @ vectors[:, None]) * vectors[:, None]).sum(axis=2)
    return vectors.astype(np.float32), np.maximum(variances, 1e-12).astype(np.float32)


def _side(nodes: int, smoothness: float, log_length: Array) -> tuple[Array, Array]:
    xp = namespace(log_length)
    place = (log_length - LOG_LENGTHS[0]) / (LOG_LENGTHS[1] - LOG_LENGTHS[0])
    place = xp.clip(place, 0, len(LOG_LENGTHS) - 1.001)
    below = place.astype(int)
    above = (place - below).astype(np.float32)[..., None, None]
    functions, variances = (xp.asarray(table) for table in _tables(nodes, smoothness))
    return (
        (1 - above) * functions[below] + above * functions[below + 1],
        (1 - above) * variances[below] + above * variances[below + 1],
    )


def _outer(first: Array, second: Array) -> Array:
    return (first[..., None] * second[..., None, :]).reshape(*second.shape[:-1], -1)


def make_basis(shape: tuple[int, int, int], smoothness: float, log_lengths: Array) -> Basis:
    """The basis for length scales (cells, factors, [depth,] y, x), as fractions of the sides.

    In 3-D the kernel is the product of a Matérn kernel in the plane and one in depth.
    """
    xp = namespace(log_lengths)
    _, weights, weight_slopes = (xp.asarray(part, np.float32) for part in _mixture(smoothness))
    nodes = shape[-log_lengths.shape[-1] :]
    sides = [_side(size, smoothness, log_lengths[..., axis]) for axis, size in enumerate(nodes)]
    *depth, rows, columns = (variances for _, variances in sides)
    flat = (*log_lengths.shape[:2], -1)
    variance = multiply(rows.swapaxes(-1, -2) * weights, columns).reshape(flat)
    slopes = [multiply(rows.swapaxes(-1, -2) * weight_slopes, columns).reshape(flat) / variance]
    for planes in depth:
        deep = weights @ planes
        slopes = [
            _outer(xp.ones_like(deep), slopes[0]),
            _outer(weight_slopes @ planes / deep, xp.ones_like(variance)),
        ]
        variance = _outer(deep, variance)
    damping = np.ones(1, np.float32)
    for size in nodes:
        frequency = np.pi * np.arange(n_functions(size), dtype=np.float32) / size
        damping = _outer(damping, (2 + np.cos(frequency)) / 3)
    return Basis([functions for functions, _ in sides], variance, slopes, xp.asarray(damping))
