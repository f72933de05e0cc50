"""The cells' side of the fit: each cell's posterior, and the statistics that it gives the M-steps.

Given the global parameters, cells are independent, so every function here works on one block, on
either device. Equation numbers refer to docs/cells-model.md. Grids are (cells, factors, nodes),
and coefficients (cells, factors, basis functions).
"""

from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Self

import numpy as np

from factorloom.cells import kernels
from factorloom.cells.arrays import Floats, Summable, invert, namespace, to_device, to_host
from factorloom.cells.geometry import extent
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.model.prior import CELL_SCALE_PRECISION, Basis, GlobalParams, block_basis

# With the global parameters fixed, the curvature is renewed after this many gradient steps.
_STEPS_PER_CURVATURE = 5
# A block is fitted at this squared Newton decrement for each degree of freedom. The mode is then
# known to sqrt(0.08), or under 0.3, posterior standard deviations.
_FITTED_DECREMENT = 0.08
_MOST_LAPLACE_STEPS = 20
# Safeguards of the line search: the first trial step and its bounds, in Newton steps, and the most
# that a trial may change f (root mean square). They do not move the mode.
_FIRST_STEP, _SHORTEST_STEP, _LONGEST_STEP = 0.6, 0.03, 1.5
_LONGEST_MOVE = 1.5
# A cell's log scales take half a Fisher-scoring step, of bounded length, since the mode moves too.
_SCALE_DAMPING, _LONGEST_SCALE_STEP = 0.5, 0.15
# Curvatures are means over a sample. That of 384 molecules is good to about 1 / sqrt(384), or 5%.
# That of the profiles sets only the length of a step, so a few cells suffice.
_SAMPLED_MOLECULES, _SAMPLED_CELLS = 384, 8


@dataclass(frozen=True)
class CellPosterior:
    """Laplace's approximation for the cells of a block."""

    field: Floats  # f at the mode
    prior_mean: Floats  # the m under which it was fitted
    covariance: Floats  # (cells, factors, factors): V, of f at a point
    scale_offsets: Floats  # (cells, factors, scales): the cell's log scales less the factor's
    step: Floats  # (cells, 1, 1): the length of the line search's next trial
    decrement: float  # the block's squared Newton decrement, for each degree of freedom

    def to(self, device: str) -> Self:
        return replace(
            self,
            field=to_device(self.field, device),
            prior_mean=to_device(self.prior_mean, device),
            covariance=to_device(self.covariance, device),
            scale_offsets=to_device(self.scale_offsets, device),
            step=to_device(self.step, device),
        )


@dataclass(frozen=True)
class WeightStats(Summable):
    """Eq. 11: the quadratic approximation of each gene's log-likelihood in its weights."""

    gradient: Floats  # (genes, factors): G
    information: Floats  # (genes, factors, factors): H, the negative Hessian


@dataclass(frozen=True)
class HyperStats(Summable):
    """The gradient and information of Laplace's log evidence, for each factor (eqs. 15 and 16)."""

    scale_gradient: Floats  # (factors, scales)
    scale_information: Floats
    profile_gradient: Floats  # (factors, knots)
    profile_information: Floats


@dataclass(frozen=True)
class LeaveOneOut:
    """The result of the E-step on a block."""

    stats: WeightStats
    factors: Floats  # (cells, slots, factors): z~, and 0 in unfilled slots
    log_density: Floats  # (cells,): the sum of log(w . z~) over the cell's molecules
    shares: Floats  # (cells, factors): the cell's expected molecules from each factor


@dataclass(frozen=True)
class _Curvature:
    """Eq. 8: a block's prior, and the Gaussian approximation of its posterior, in the basis."""

    basis: Basis
    variance: Floats  # S
    information: Floats  # (cells, factors, factors): I
    covariance: Floats  # (cells, factors, factors, functions): C
    determined: Floats  # gamma = 1 - C_kk / S: how far the molecules determine a coefficient

    def newton_step(self, gradient: Floats) -> Floats:
        return namespace(gradient).einsum("cklm,clm->ckm", self.covariance, gradient)


@dataclass(frozen=True)
class _Mode:
    """Where the search for the mode ended."""

    coefficients: Floats  # b
    newton_step: Floats  # C dL/db: the estimate of what is left of the way
    decrement: Floats  # (cells, 1, 1): dL/db . C dL/db
    step: Floats
    # At the last trial point: dL/df on the grid, and dL/db with the prior's term.
    trial_grid_gradient: Floats
    trial_gradient: Floats


def fit_cells(
    block: Block, params: GlobalParams, posterior: CellPosterior | None = None
) -> CellPosterior:
    """Fit a block's cells to convergence, with the global parameters fixed."""
    if posterior is None:
        posterior = first_posterior(block, params)
    for _ in range(_MOST_LAPLACE_STEPS):
        posterior, _stats = laplace_step(
            block, posterior, params, _STEPS_PER_CURVATURE, learning=False
        )
        if posterior.decrement < _FITTED_DECREMENT:
            break
    return posterior


def first_posterior(block: Block, params: GlobalParams) -> CellPosterior:
    """Each cell at the factors' profiles."""
    xp = namespace(block.keys)
    n_cells = len(block.cells)
    n_factors, n_scales = params.log_scales.shape
    used, knots = extent.knot_weights(block.place)
    mean = xp.asarray(params.profiles[:, used], np.float32) @ knots
    # The profile of a focus lies far below z = 1, a poor start, so f is raised to that level.
    field = mean + extent.FLAT_LEVEL - mean @ block.quadrature[:, :, None]
    return CellPosterior(
        field=field,
        prior_mean=mean,
        covariance=xp.zeros((n_cells, n_factors, n_factors), np.float32),
        scale_offsets=xp.zeros((n_cells, n_factors, n_scales), np.float32),
        step=xp.full((n_cells, 1, 1), _FIRST_STEP, np.float32),
        decrement=np.inf,
    )


def laplace_step(
    block: Block, posterior: CellPosterior, params: GlobalParams, n_steps: int, learning: bool
) -> tuple[CellPosterior, HyperStats]:
    """Renew the curvature, take `n_steps` towards the mode, and update the cells' own scales.

    The statistics of the profiles are computed only while `learning`, and are otherwise 0.
    """
    xp = namespace(block.keys)
    weights = xp.asarray(params.padded_weights)
    curvature = _curvature(block, posterior, params, weights)
    basis = curvature.basis

    # Eq. 2: f = m + Phi b, with m interpolated between the profile's knots.
    used, knots = extent.knot_weights(block.place)
    mean = xp.asarray(params.profiles[:, used], np.float32) @ knots
    start = basis.from_grid(posterior.field - posterior.prior_mean)
    if learning:
        # The profiles have moved. As far as the molecules determine f, it stays where it was.
        start += curvature.determined * basis.from_grid(posterior.prior_mean - mean)
    mode = _seek_mode(block, weights, mean, curvature, start, posterior.step, n_steps)
    field = mean + basis.to_grid(mode.coefficients)

    # Each coefficient's degrees of freedom, of which only the part inside the cell counts.
    freedom = curvature.determined * block.fill[:, None, None]
    offsets, stats = _scale_step(curvature, mode, freedom, posterior.scale_offsets)
    if learning:
        stats.profile_gradient[:, used] = to_host(_profile_gradient(basis, mode, knots))
        information = _profile_information(block, curvature, field, knots, freedom)
        stats.profile_information[:, used, used] = to_host(information)

    # Eq. 8: V = sum_i d_i C_i / nodes. The first function is the cell's level, which cancels.
    covariance = curvature.covariance[..., 1:] @ basis.damping[1:] / mean.shape[2]
    # The block's decrement is the mean, unless one cell's is over five times that.
    by_cell = mode.decrement.ravel() / (freedom.sum(axis=(1, 2)) + 1)
    decrement = float(max(by_cell.mean(), by_cell.max() / 5))
    return CellPosterior(field, mean, covariance, offsets, mode.step, decrement), stats


def loo_step(block: Block, posterior: CellPosterior, params: GlobalParams) -> LeaveOneOut:
    """The leave-one-out E-step (eqs. 9 to 11).

    A molecule raises the factors that its gene already favours, just where it lies, which would
    confirm any weights. So each is scored against the factors as fitted without it.
    """
    xp = namespace(block.keys)
    passes = _kernels_for(block)
    weights = xp.asarray(params.padded_weights)
    grids = softplus(posterior.field)[0]
    n_cells, n_factors, _ = grids.shape
    moments = xp.zeros((n_cells, n_factors + 1, weights.shape[1]), np.float32)
    moments[:, :-1, :n_factors] = posterior.covariance
    moments[:, -1, :n_factors] = 1 / (grids @ block.quadrature[:, :, None])[..., 0]

    factors, scores = passes.factors_and_scores(
        block.keys, block.counts, block.shape, weights, grids
    )
    sums, shares, intensities = passes.loo_sums(
        block.keys, block.counts, weights, moments, factors, scores
    )
    sums = to_host(sums)[..., :n_factors]
    return LeaveOneOut(
        stats=WeightStats(sums[:, -1].astype(float), sums[:, :-1].astype(float)),
        factors=factors[..., :n_factors],
        log_density=to_host(xp.log(intensities).sum(axis=1)).astype(float),
        shares=to_host(shares[:, :n_factors]),
    )


def softplus(field: Floats) -> tuple[Floats, Floats]:
    """z = log(1 + exp(f)), and dz/df. NumPy vectorises exp and log, but not log1p."""
    xp = namespace(field)
    # In float32, z stays positive and exp(f) finite within these bounds.
    slope = xp.clip(field, -12, 80)
    xp.exp(slope, out=slope)
    factors = slope + 1
    slope /= factors
    return xp.log(factors, out=factors), slope


def grad_loglik(block: Block, weights: Floats, field: Floats) -> Floats:
    """Eq. 6: dL/df_j = softplus'(f_j) (sum_n a_nj w_n / (w_n . z_n) - q_j sum_n w_n)."""
    factors, gradient = softplus(field)
    sums = _kernels_for(block).grad_loglik(block.keys, block.counts, block.shape, weights, factors)
    expected = namespace(field).multiply(sums[..., -1:], block.quadrature[:, None, :], out=factors)
    gradient *= sums[..., :-1] - expected
    return gradient


def _curvature(
    block: Block, posterior: CellPosterior, params: GlobalParams, weights: Floats
) -> _Curvature:
    xp = namespace(block.keys)
    log_scales = xp.asarray(params.log_scales, np.float32) + posterior.scale_offsets
    basis, variance = block_basis(block.shape, block.stretch, params.smoothness, log_scales)
    information = _information(block, weights, posterior.field)
    # Eq. 8: C_i = (d_i I + S_i^-1)^-1
    covariance = _invert_sum(information[..., None] * basis.damping, 1 / variance)
    diagonal = xp.arange(variance.shape[1])
    determined = 1 - covariance[:, diagonal, diagonal] / variance
    return _Curvature(basis, variance, information, covariance, determined)


def _information(block: Block, weights: Floats, field: Floats) -> Floats:
    """Eq. 7: I = sum_n g_n g_n' / (nodes in the cell), from a sample of the molecules."""
    _, n_factors, n_nodes = field.shape
    stride = max(block.keys.shape[1] // _SAMPLED_MOLECULES, 1)
    xp = namespace(field)
    keys = xp.ascontiguousarray(block.keys[:, ::stride])
    counts = -(-block.counts // stride)
    grids = softplus(field)[0]
    scores = _kernels_for(block).factors_and_scores(keys, counts, block.shape, weights, grids)[1]
    summed = (scores.swapaxes(1, 2) @ scores)[:, :n_factors, :n_factors]
    per_node = block.counts / xp.maximum(counts, 1) / (block.fill * n_nodes)
    return summed * per_node.astype(np.float32)[:, None, None]


def _seek_mode(
    block: Block,
    weights: Floats,
    mean: Floats,
    curvature: _Curvature,
    coefficients: Floats,
    step: Floats,
    n_steps: int,
) -> _Mode:
    """Maximise eq. 5 by Polak-Ribière conjugate gradients, preconditioned with C."""
    xp = namespace(mean)
    basis = curvature.basis

    def gradients_at(coefficients: Floats) -> tuple[Floats, Floats]:
        # Eq. 6: dL/db = Phi' dL/df - b / S
        on_grid = grad_loglik(block, weights, mean + basis.to_grid(coefficients))
        return on_grid, basis.from_grid(on_grid) - coefficients / curvature.variance

    gradient = gradients_at(coefficients)[1]
    direction = curvature.newton_step(gradient)
    decrement = _dot(gradient, direction)
    for _ in range(n_steps):
        size = xp.sqrt((direction * direction).sum(axis=2).max(axis=1) / mean.shape[2])
        move = direction * xp.minimum(step, _LONGEST_MOVE / (size[:, None, None] + 1e-9))
        trial_on_grid, trial_gradient = gradients_at(coefficients + move)

        # A secant line search: where the slope along `move` is 0, but at most two moves away.
        slope = xp.maximum(_dot(gradient, move), 0)
        length = slope / xp.maximum(slope - _dot(trial_gradient, move), slope / 2 + 1e-12)
        coefficients += length * move
        step = xp.clip(step * xp.sqrt(length), _SHORTEST_STEP, _LONGEST_STEP)

        # The gradient there is interpolated, which saves a pass over the molecules.
        change = length * (trial_gradient - gradient)
        gradient += change
        newton = curvature.newton_step(gradient)
        beta = xp.clip(_dot(newton, change) / (decrement + 1e-12), 0, 1)
        direction = newton + beta * direction
        decrement = _dot(gradient, newton)
    return _Mode(coefficients, newton, decrement, step, trial_on_grid, trial_gradient)


def _scale_step(
    curvature: _Curvature, mode: _Mode, freedom: Floats, offsets: Floats
) -> tuple[Floats, HyperStats]:
    """A Fisher-scoring step on each cell's log scales, and their statistics for the factors'."""
    xp = namespace(freedom)
    # b, with the rest of the way to the mode as far as the prior determines it.
    coefficients = mode.coefficients + (1 - curvature.determined) * mode.newton_step
    standardised = coefficients**2 / curvature.variance

    # Eq. 14: J = d log S / d theta, score = sum_i J_i (b_i^2 / S_i - gamma_i) / 2,
    #         F = sum_i gamma_i^2 J_i J_i' / 2
    jacobian = xp.stack([xp.full_like(freedom, 2), *curvature.basis.slopes], axis=2)
    jacobian[..., 0] = 0  # a cell's level is set by its count, and says nothing of the scales
    score = jacobian @ (standardised - freedom)[..., None] / 2
    fisher = (jacobian * (freedom * freedom)[:, :, None]) @ jacobian.swapaxes(2, 3) / 2

    # Eq. 15: the best offset is (F + kappa)^-1 (score + F offset).
    prior = CELL_SCALE_PRECISION * xp.eye(jacobian.shape[2], dtype=np.float32)
    inverse = _invert_sum(fisher.transpose(0, 2, 3, 1).copy(), xp.diagonal(prior)[None, :, None])
    inverse = inverse.transpose(0, 3, 1, 2)
    best = (inverse @ (score + fisher @ offsets[..., None]))[..., 0]
    step = xp.clip(_SCALE_DAMPING * (best - offsets), -_LONGEST_SCALE_STEP, _LONGEST_SCALE_STEP)

    # With the offsets integrated out, the factor's scales have gradient sum_m kappa best, and
    # information sum_m (kappa - kappa^2 (F + kappa)^-1).
    n_factors = offsets.shape[1]
    return offsets + step, HyperStats(
        scale_gradient=to_host(CELL_SCALE_PRECISION * best.sum(axis=0)),
        scale_information=to_host((prior - CELL_SCALE_PRECISION**2 * inverse).sum(axis=0)),
        profile_gradient=np.zeros((n_factors, extent.N_KNOTS)),
        profile_information=np.zeros((n_factors, extent.N_KNOTS, extent.N_KNOTS)),
    )


def _profile_gradient(basis: Basis, mode: _Mode, knots: Floats) -> Floats:
    """Eq. 16: sum_m A' (dL/df - Phi dL/db), as (factors, knots). At the mode, dL/db is 0."""
    on_grid = mode.trial_grid_gradient - basis.to_grid(mode.trial_gradient)
    return (on_grid @ knots.swapaxes(1, 2)).sum(axis=0)


def _profile_information(
    block: Block, curvature: _Curvature, field: Floats, knots: Floats, freedom: Floats
) -> Floats:
    """The information on the knots, (factors, knots, knots), with b integrated out.

    The part of a knot's function that lies in the basis has precision gamma / S. The rest, which
    b cannot offset, has the information of the molecules at each node.
    """
    xp = namespace(field)
    n_cells, n_factors, n_nodes = field.shape
    few = slice(None, None, max(n_cells // _SAMPLED_CELLS, 1))
    basis = replace(curvature.basis, sides=[side[few] for side in curvature.basis.sides])
    knots = knots[few].swapaxes(0, 1)[:, :, None]
    in_basis = basis.from_grid(xp.broadcast_to(knots, (len(knots), *field[few].shape)))
    rest = knots - basis.to_grid(in_basis)
    precision = xp.abs(freedom[few] / curvature.variance[few])

    factors, slope = softplus(field[few])
    at_nodes = block.quadrature[few, None] * slope**2 / factors.mean(axis=1, keepdims=True)
    in_cell = xp.einsum("ckk->ck", curvature.information[few]) * block.fill[few, None] * n_nodes
    at_nodes *= (in_cell / at_nodes.sum(axis=2))[..., None]

    roots = xp.concatenate([in_basis * xp.sqrt(precision), rest * xp.sqrt(at_nodes)], 3)
    roots = roots.transpose(2, 0, 1, 3).reshape(n_factors, len(knots), -1)
    return roots @ roots.swapaxes(1, 2) * (n_cells / len(factors))


def _invert_sum(matrices: Floats, diagonal: Floats) -> Floats:
    """Invert `matrices` (cells, k, k, any) plus a diagonal, in place."""
    for k in range(matrices.shape[1]):
        # The jitter keeps float32 pivots positive where two factors are nearly alike.
        matrices[:, k, k] += diagonal[:, k] + 1e-4 * matrices[:, k, k]
    return invert(matrices)


def _dot(first: Floats, second: Floats) -> Floats:
    return namespace(first).einsum("ckm,ckm->c", first, second)[:, None, None]


def _kernels_for(block: Block) -> ModuleType:
    """The passes over molecules for the device that holds the block."""
    on_cpu = namespace(block.keys) is np
    return kernels if on_cpu else import_module("factorloom.cells.gpu_kernels")
