"""The prior of a cell's factors: the global parameters, and the basis that they set.

A Matérn Gaussian process on a cell's grid is written as independent coefficients of a separable
basis (eq. 2 of docs/cells-model.md). Along each side of the cell's box the basis is the leading
eigenvectors of the Matérn covariance at the length scale in use, so it loses no variance at the
rim. A coefficient's variance is that of the exact process projected onto its function. That is
separable too, since a Matérn kernel is a Gamma mixture of squared exponentials (eq. 3):

    k(r) = E exp(-r^2 / (2 l^2 t)),    t ~ Gamma(shape nu, rate nu)
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np

from factorloom.cells.arrays import Floats, Integers, multiply, namespace
from factorloom.cells.geometry import extent
from factorloom.cells.kernels import Keys, Shape, genes_of
from factorloom.compiling import LANES

# Eq. 4. The prior of a factor's log scales: output, length (in cell sizes) and depth (in cell
# heights). A standard deviation of 10^-1/2 allows about half to twice these values.
SCALE_MEANS = np.log([2.0, 0.4, 0.7])
SCALE_PRECISION = 10.0
# kappa: a cell's scales differ from its factor's by about 25^-1/2, or a fifth.
CELL_SCALE_PRECISION = 25.0
# Jeffreys' prior for weights, until the final pass learns one.
_FIRST_PSEUDOCOUNT = 0.5

# The tabulated length scales, as logs of a fraction of the side.
_LOG_LENGTHS = np.linspace(np.log(0.01), np.log(20.0), 48)
# Beyond this the eigenvectors hardly change, and rounding would blur the later ones.
_LONGEST_DISTINCT = 4.0
# With this many, the basis gives the Matérn covariance within the bounds that the tests check.
_FUNCTIONS_PER_NODE = 0.62


@dataclass(frozen=True)
class GlobalParams:
    """What all cells share."""

    weights: Floats  # w: (genes, factors), rows summing to 1
    pseudocounts: Floats  # alpha: (factors,), the Dirichlet prior of a gene's weights
    log_scales: Floats  # theta: (factors, 2 or 3)
    profiles: Floats  # p: (factors, knots)
    smoothness: float  # nu

    @classmethod
    def from_weights(cls, weights: Floats, dimensions: int, smoothness: float) -> Self:
        """These weights, with everything else at its prior mean."""
        n_factors = weights.shape[1]
        return cls(
            weights,
            np.full(n_factors, _FIRST_PSEUDOCOUNT),
            np.tile(SCALE_MEANS[:dimensions], (n_factors, 1)),
            np.full((n_factors, extent.N_KNOTS), extent.FLAT_LEVEL),
            smoothness,
        )

    def reordered(self, order: Integers) -> "GlobalParams":
        """The parameters of these factors."""
        return GlobalParams(
            # Row by row, as when loaded: a sum's last bit depends on the layout.
            np.ascontiguousarray(self.weights[:, order]),
            self.pseudocounts[order],
            self.log_scales[order],
            self.profiles[order],
            self.smoothness,
        )

    def weights_of(self, keys: Keys) -> Floats:
        """The weights of each slot's gene, and zeros in unfilled slots."""
        weights = np.pad(self.weights.astype(np.float32), [(0, 1), (0, 0)])
        return weights.take(genes_of(keys), axis=0, mode="clip")

    @cached_property
    def padded_weights(self) -> Floats:
        """The weights as `kernels` takes them."""
        padding = -self.weights.shape[1] % LANES
        return np.pad(self.weights.astype(np.float32, order="C"), [(0, 0), (0, padding)])


@dataclass(frozen=True)
class Basis:
    """Phi, for each cell and factor. Coefficients and grids are (cells, factors, flat)."""

    sides: list[Floats]  # depth (in 3-D), y and x: (cells, factors, nodes, functions)
    variance: Floats  # v: of each coefficient, for an output scale of 1
    slopes: list[Floats]  # d log v / d log l: for the length scale in the plane, and in depth
    damping: Floats  # d: the share of each function's sum of squares that survives interpolation

    def to_grid(self, coefficients: Floats) -> Floats:
        """Phi b"""
        return _multiply_axes(coefficients, self.sides[:-1], self._transposed[-1])

    def from_grid(self, grids: Floats) -> Floats:
        """Phi' f, which inverts `to_grid`, as the functions are orthonormal."""
        return _multiply_axes(grids, self._transposed[:-1], self.sides[-1])

    @cached_property
    def _transposed(self) -> list[Floats]:
        return [side.swapaxes(-1, -2).copy() for side in self.sides]


def block_basis(
    shape: Shape, stretch: Floats, smoothness: float, log_scales: Floats
) -> tuple[Basis, Floats]:
    """Eq. 2: Phi and S = s^2 v(l), for log scales (cells, factors, [output, length, depth])."""
    xp = namespace(stretch)
    in_plane = log_scales[..., 1:2] + stretch[:, None, :]
    basis = make_basis(shape, smoothness, xp.concatenate([log_scales[..., 2:], in_plane], axis=2))
    return basis, xp.exp(2 * log_scales[..., :1]) * basis.variance


def make_basis(shape: Shape, smoothness: float, log_lengths: Floats) -> Basis:
    """The basis for length scales (cells, factors, [depth,] y, x), as fractions of the sides.

    In 3-D the kernel is the product of a Matérn kernel in the plane and one in depth.
    """
    xp = namespace(log_lengths)
    _, weights, weight_slopes = (xp.asarray(part, np.float32) for part in _mixture(smoothness))
    nodes = shape[-log_lengths.shape[-1] :]
    sides = [_side(size, smoothness, log_lengths[..., axis]) for axis, size in enumerate(nodes)]
    *depth, rows, columns = (variances for _, variances in sides)

    # Eq. 3: v = E_t v_rows(t) v_columns(t)
    flat = (*log_lengths.shape[:2], -1)
    variance = multiply(rows.swapaxes(-1, -2) * weights, columns).reshape(flat)
    slopes: list[Floats] = [
        multiply(rows.swapaxes(-1, -2) * weight_slopes, columns).reshape(flat) / variance
    ]
    for planes in depth:
        deep = weights @ planes
        slopes = [
            _outer(xp.ones_like(deep), slopes[0]),
            _outer(weight_slopes @ planes / deep, xp.ones_like(variance)),
        ]
        variance = _outer(deep, variance)

    # Linear interpolation keeps (2 + cos(frequency)) / 3 of a wave's mean square.
    damping: Floats = np.ones(1, np.float32)
    for size in nodes:
        frequency = np.pi * np.arange(_n_functions(size), dtype=np.float32) / size
        damping = _outer(damping, (2 + np.cos(frequency)) / 3)
    return Basis([functions for functions, _ in sides], variance, slopes, xp.asarray(damping))


def _side(nodes: int, smoothness: float, log_length: Floats) -> tuple[Floats, Floats]:
    """The functions along one side, and their variances, interpolated in `_tables`."""
    xp = namespace(log_length)
    place = (log_length - _LOG_LENGTHS[0]) / (_LOG_LENGTHS[1] - _LOG_LENGTHS[0])
    place = xp.clip(place, 0, len(_LOG_LENGTHS) - 1.001)
    below = place.astype(int)
    above = (place - below).astype(np.float32)[..., None, None]
    functions, variances = (xp.asarray(table) for table in _tables(nodes, smoothness))
    return (
        (1 - above) * functions[below] + above * functions[below + 1],
        (1 - above) * variances[below] + above * variances[below + 1],
    )


@cache
def _tables(nodes: int, smoothness: float) -> tuple[Floats, Floats]:
    """For each tabulated length: the functions, and their variances under each mixture point."""
    points, weights, _ = _mixture(smoothness)
    place = np.linspace(0, 1, nodes)

    def kernels(lengths: Floats) -> Floats:
        spread = 2 * lengths[:, None] ** 2 * points
        return np.exp(-((place[:, None] - place) ** 2) / spread[..., None, None])

    lengths = np.exp(_LOG_LENGTHS)
    distinct = kernels(np.clip(lengths, 1 / nodes, _LONGEST_DISTINCT))
    vectors = np.linalg.eigh(np.einsum("q,lqij->lij", weights, distinct))[1]
    vectors = vectors[..., ::-1][..., : _n_functions(nodes)]
    vectors = vectors * np.sign(vectors[:, :1])
    variances = ((kernels(lengths) @ vectors[:, None]) * vectors[:, None]).sum(axis=2)
    return vectors.astype(np.float32), np.maximum(variances, 1e-12).astype(np.float32)


@cache
def _mixture(smoothness: float) -> tuple[Floats, Floats, Floats]:
    """Points t of the Gamma mixture, their weights, and the weights' slopes in log l."""
    points = np.exp(np.linspace(-3 - 4.5 / smoothness, 1.2 + 0.9 / smoothness, 16))
    weights = points**smoothness * np.exp(-smoothness * points)
    weights /= weights.sum()
    return points, weights, 2 * weights * smoothness * (points - weights @ points)


def _n_functions(nodes: int) -> int:
    return max(round(_FUNCTIONS_PER_NODE * nodes), min(nodes, 4))


def _multiply_axes(values: Floats, matrices: list[Floats], columns: Floats) -> Floats:
    """Multiply each axis of flat grids by its own matrix: a Kronecker product, never formed."""
    lead = values.shape[:-1]
    *depth, rows = matrices
    values = multiply(values.reshape(*lead, -1, columns.shape[-2]), columns)
    values = values.reshape(*lead, -1, rows.shape[-1], columns.shape[-1])
    values = multiply(rows[..., None, :, :], values)
    for planes in depth:
        values = multiply(planes, values.reshape(*lead, planes.shape[-1], -1))
    return values.reshape(*lead, -1)


def _outer(first: Floats, second: Floats) -> Floats:
    return (first[..., None] * second[..., None, :]).reshape(*second.shape[:-1], -1)
