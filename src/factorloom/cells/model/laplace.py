"""The block function: improve the factors of a block's cells, given what all cells share.

A factor is z = softplus(f), with f = mean + basis . B on the grid. Up to a constant, a cell's
log posterior is

    sum over molecules of log(w . z)  -  (sum over molecules of w) . mean(z)  -  sum B^2 / 2S

The posterior of B is taken as Gaussian about its mode, with the cell's information spread evenly
over the cell. The factors then couple only within each basis function.
"""

from dataclasses import dataclass

import numpy as np

from factorloom.cells.geometry import extent
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.kernels.arrays import Array, invert, kernels, namespace, to_host
from factorloom.cells.model.basis import Basis, make_basis
from factorloom.cells.model.parameters import Evidence, Shared

# Of f in one trial step, as a root mean square.
LONGEST_MOVE = 1.5
# Of a cell's log scales about its factor's.
CELL_SCALE_PRECISION = 25.0
# Enough molecules of a cell, and cells of a block, to gauge a curvature.
SAMPLED_MOLECULES, SAMPLED_CELLS = 384, 8


@dataclass(frozen=True)
class State:
    """The fit of a block's cells. Grids are (cells, factors, nodes)."""

    field: Array  # f
    mean: Array  # the mean of f under which it was fitted
    step: Array  # (cells, 1, 1): the length of a trial step
    scale_offsets: Array  # (cells, factors, scales): log scales less the factor's
    spread: Array  # (cells, factors, factors): the posterior covariance of f at a point
    shortfall: float  # the log posterior still to gain, for each degree of freedom


def first_state(block: Block, shared: Shared) -> State:
    xp = namespace(block.keys)
    n_cells, (n_factors, n_scales) = len(block.cells), shared.log_scales.shape
    used, knots = extent.knot_weights(block.place)
    mean = xp.asarray(shared.profiles[:, used], np.float32) @ knots
    # A level far below that of z = 1 describes a focus, and is a poor place to start.
    field = mean + extent.FLAT_LEVEL - mean @ block.quadrature[:, :, None]
    return State(
        field=field,
        mean=mean,
        step=xp.full((n_cells, 1, 1), 0.6, np.float32),
        scale_offsets=xp.zeros((n_cells, n_factors, n_scales), np.float32),
        spread=xp.zeros((n_cells, n_factors, n_factors), np.float32),
        shortfall=np.inf,
    )


def softplus(field: Array) -> tuple[Array, Array]:
    """z and its slope. NumPy vectorises exp and log, but not log1p."""
    xp = namespace(field)
    slope = xp.clip(field, -12, 80)
    xp.exp(slope, out=slope)
    factors = slope + 1
    slope /= factors
    return xp.log(factors, out=factors), slope


def gradient(block: Block, weights: Array, field: Array) -> Array:
    """The gradient of the log-likelihood in the grid's values of f."""
    factors, slope = softplus(field)
    pulls = kernels(field).pull(block.keys, block.counts, block.shape, weights, factors)
    namespace(field).multiply(pulls[..., -1:], block.quadrature[:, None, :], out=factors)
    slope *= pulls[..., :-1] - factors
    return slope


def refine(
    block: Block, state: State, shared: Shared, n_steps: int, learn: bool
) -> tuple[State, Evidence]:
    """One round of steps. With `learn`, also gather the evidence on the scales and profiles."""
    xp = namespace(block.keys)
    weights = xp.asarray(shared.padded_weights)
    log_scales = xp.asarray(shared.log_scales, np.float32) + state.scale_offsets
    basis = block_basis(block.shape, block.stretch, shared.smoothness, log_scales)
    prior = xp.exp(2 * log_scales[..., :1]) * basis.variance
    information = _information(block, weights, state.field)
    covariance = _invert(information[..., None] * basis.damping, 1 / prior)
    diagonal = xp.arange(prior.shape[1])
    determined = 1 - covariance[:, diagonal, diagonal] / prior

    used, knots = extent.knot_weights(block.place)
    mean = xp.asarray(shared.profiles[:, used], np.float32) @ knots
    coefficients = basis.from_grid(state.field - state.mean)
    if learn:
        # Where the molecules pin f down, it stays put as its mean moves.
        coefficients += determined * basis.from_grid(state.mean - mean)

    def slopes_at(coefficients: Array) -> tuple[Array, Array]:
        on_grid = gradient(block, weights, mean + basis.to_grid(coefficients))
        return on_grid, basis.from_grid(on_grid) - coefficients / prior

    def precondition(slope: Array) -> Array:
        return xp.einsum("cklm,clm->ckm", covariance, slope)

    step, slope = state.step, slopes_at(coefficients)[1]
    direction = precondition(slope)
    gain = _dot(slope, direction)
    for _ in range(n_steps):
        # Conjugate gradients. The gradient at a trial point gives the best point on the line.
        reach = xp.sqrt((direction * direction).sum(axis=2).max(axis=1) / mean.shape[2])
        move = direction * xp.minimum(step, LONGEST_MOVE / (reach[:, None, None] + 1e-9))
        on_grid, beyond = slopes_at(coefficients + move)
        rise = xp.maximum(_dot(slope, move), 0)
        length = rise / xp.maximum(rise - _dot(beyond, move), rise / 2 + 1e-12)
        coefficients += length * move
        step = xp.clip(step * xp.sqrt(length), 0.03, 1.5)
        change = length * (beyond - slope)
        slope += change
        newton = precondition(slope)
        direction = newton + xp.clip(_dot(newton, change) / (gain + 1e-12), 0, 1) * direction
        gain = _dot(slope, newton)

    freedom = determined * block.fill[:, None, None]
    offsets, evidence = _rescale(
        basis, (coefficients + (1 - determined) * newton) ** 2 / prior, freedom, state.scale_offsets
    )
    field = mean + basis.to_grid(coefficients)
    if learn:
        on_grid -= basis.to_grid(beyond)
        evidence.profile_gradient[:, used] = to_host((on_grid @ knots.swapaxes(1, 2)).sum(axis=0))
        evidence.profile_information[:, used, used] = to_host(
            _profile_information(block, basis, field, knots, information, freedom / prior)
        )
    # The first function is a cell's level, which taking out abundance cancels.
    spread = covariance[..., 1:] @ basis.damping[1:] / mean.shape[2]
    left = gain.ravel() / (freedom.sum(axis=(1, 2)) + 1)
    shortfall = float(max(left.mean(), left.max() / 5))
    return State(field, mean, step, offsets, spread, shortfall), evidence


def _dot(first: Array, second: Array) -> Array:
    return namespace(first).einsum("ckm,ckm->c", first, second)[:, None, None]


def block_basis(
    shape: tuple[int, int, int], stretch: Array, smoothness: float, log_scales: Array
) -> Basis:
    """The basis for log scales (cells, factors, [output, length, depth])."""
    in_plane = log_scales[..., 1:2] + stretch[:, None, :]
    lengths = namespace(stretch).concatenate([log_scales[..., 2:], in_plane], axis=2)
    return make_basis(shape, smoothness, lengths)


def _information(block: Block, weights: Array, field: Array) -> Array:
    """Fisher information on f for each node that the cell covers: (cells, factors, factors)."""
    xp = namespace(field)
    stride = max(block.keys.shape[1] // SAMPLED_MOLECULES, 1)
    keys, counts = xp.ascontiguousarray(block.keys[:, ::stride]), -(-block.counts // stride)
    scores = kernels(field).read(keys, counts, block.shape, weights, softplus(field)[0])[1]
    summed = (scores.swapaxes(1, 2) @ scores)[:, : field.shape[1], : field.shape[1]]
    per_node = block.counts / xp.maximum(counts, 1) / (block.fill * field.shape[2])
    return summed * per_node.astype(np.float32)[:, None, None]


def _invert(matrices: Array, diagonal: Array) -> Array:
    """Invert `matrices` (cells, k, k, functions) plus a diagonal, in place."""
    for k in range(matrices.shape[1]):
        # The added share keeps float32 pivots positive where two factors are nearly alike.
        matrices[:, k, k] += diagonal[:, k] + 1e-4 * matrices[:, k, k]
    return invert(matrices)


def _rescale(basis: Basis, energy: Array, freedom: Array, offsets: Array) -> tuple[Array, Evidence]:
    """A Fisher-scoring step on each cell's log scales, and its evidence on the factors' own."""
    xp = namespace(energy)
    slopes = xp.stack([xp.full_like(energy, 2), *basis.slopes], axis=2)
    slopes[..., 0] = 0  # a cell's level is set by its count, and says nothing of the scales
    score = slopes @ (energy - freedom)[..., None] / 2
    fisher = (slopes * (freedom * freedom)[:, :, None]) @ slopes.swapaxes(2, 3) / 2
    prior = CELL_SCALE_PRECISION * xp.eye(slopes.shape[2], dtype=np.float32)
    inverse = _invert(fisher.transpose(0, 2, 3, 1).copy(), xp.diagonal(prior)[None, :, None])
    inverse = inverse.transpose(0, 3, 1, 2)
    target = (inverse @ (score + fisher @ offsets[..., None]))[..., 0]
    evidence = Evidence.on_scales(
        to_host(CELL_SCALE_PRECISION * target.sum(axis=0)),
        to_host((prior - CELL_SCALE_PRECISION**2 * inverse).sum(axis=0)),
    )
    return offsets + xp.clip(0.5 * (target - offsets), -0.15, 0.15), evidence


def _profile_information(
    block: Block, basis: Basis, field: Array, knots: Array, information: Array, precision: Array
) -> Array:
    """Information on the profiles' knots, (factors, knots, knots), with f free to compensate."""
    xp = namespace(field)
    few = slice(None, None, max(len(field) // SAMPLED_CELLS, 1))
    basis = Basis([side[few] for side in basis.sides], basis.variance, [], basis.damping)
    knots = knots[few].swapaxes(0, 1)[:, :, None]
    smooth = basis.from_grid(xp.broadcast_to(knots, (len(knots), *field[few].shape)))
    rough = knots - basis.to_grid(smooth)
    factors, slope = softplus(field[few])
    local = block.quadrature[few, None] * slope**2 / factors.mean(axis=1, keepdims=True)
    amount = xp.einsum("ckk->ck", information[few]) * block.fill[few, None] * field.shape[2]
    local *= (amount / local.sum(axis=2))[..., None]
    parts = xp.concatenate([smooth * xp.sqrt(xp.abs(precision[few])), rough * xp.sqrt(local)], 3)
    parts = parts.transpose(2, 0, 1, 3).reshape(field.shape[1], len(knots), -1)
    return parts @ parts.swapaxes(1, 2) * (len(field) / len(factors))
