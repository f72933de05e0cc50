"""Learning the global parameters: the loop, and its M-steps for the weights and hyperparameters.

Equation numbers refer to docs/cells-model.md. The E-step is in `laplace`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from factorloom.cells.arrays import Floats, Integers, Summable, invert
from factorloom.cells.geometry import extent
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.model.laplace import (
    CellPosterior,
    HyperStats,
    WeightStats,
    first_posterior,
    laplace_step,
    loo_step,
)
from factorloom.cells.model.prior import SCALE_MEANS, SCALE_PRECISION, GlobalParams
from factorloom.cells.settings import USUAL_FACTORS, FitSettings
from factorloom.parallel import Mapper
from factorloom.progress import progress_bar

# Gradient steps on the cells in each iteration. The parameters move on, so the mode can wait.
_CELL_STEPS = 3
# Iterations in which the factors form, before the hyperparameters are fitted to them.
_WARM_UP = 2
# The share of the M-step that is taken. The factors respond against a change of weights, so a whole
# step oscillates. With many factors in sparse cells a fixed half step does too, so it backtracks:
# see `python benchmarks/cells_accuracy.py convergence`.
_FIRST_STEP, _BACKTRACKING, _SHORTEST_STEP = 0.7, 0.8, 0.3
# The hyperparameters' rate starts at 2/3, and has halved nine iterations later. The choice
# matters little: a rate of t^-1/2 gives nearly the same fits.
_RATE_SCALE = 6
# Learning is given up after this many restarts in a row at the shortest step.
_PATIENCE = 10
# A gene of n molecules counts n / (n + 50) in the size of a change of weights. With 50 molecules
# a weight's standard error is about 0.1 at best, and rarer genes would add mostly noise.
_HALF_WEIGHT_MOLECULES = 50
# A factor is dropped unless some gene has this share of its molecules in it.
_LEAST_WEIGHT = 0.02

# Larger scales with less distinct weights fit the molecules alike. So the scales' prior is counted
# once for every this many cells, and keeps its part in that choice however many cells there are.
_CELLS_PER_SCALE_PRIOR = 2
# The trust region of a Newton step, for log scales and for profiles.
_LONGEST_SCALE_STEP, _LONGEST_PROFILE_STEP = 0.2, 0.7

# The pseudocount of a log barrier, which keeps the weights positive while learning.
_BARRIER = 0.03
# The learned prior's mean pseudocount: its bounds, and the value that it is shrunk to as if by
# `_PRIOR_GENES` more genes, which steadies it in a small panel.
_LEAST_PSEUDOCOUNT, _MOST_PSEUDOCOUNT = 0.25, 50.0
_USUAL_PSEUDOCOUNT, _PRIOR_GENES = 0.4, 10


@dataclass(frozen=True)
class Learned:
    params: GlobalParams
    posteriors: list[CellPosterior]  # one for each block
    objective: Floats  # (iterations,): eq. 10
    converged: bool


@dataclass(frozen=True)
class _Statistics(Summable):
    """What the E-step gives, summed over cells."""

    weights: WeightStats
    hyper: HyperStats
    log_density: float


def learn(
    blocks: Sequence[Block], params: GlobalParams, settings: FitSettings, run: Mapper
) -> Learned:
    """`iterate` from `params`. With "auto", go on without any factor that no gene follows."""
    learned = iterate(blocks, params, settings, run)
    followed = learned.params.weights.max(axis=0) >= _LEAST_WEIGHT
    if settings.n_factors != "auto" or followed.all():
        return learned
    rest = learned.params.reordered(np.flatnonzero(followed))
    return learn(blocks, replace(rest, weights=_normalised(rest.weights)), settings, run)


def iterate(
    blocks: Sequence[Block], params: GlobalParams, settings: FitSettings, run: Mapper
) -> Learned:
    """Alternate between the cells and the global parameters, until the weights stop moving."""
    gene_counts = reduce(add, (block.gene_counts(len(params.weights)) for block in blocks))
    n_cells = sum(len(block.cells) for block in blocks)
    blocks = [block.to(settings.device) for block in blocks]
    posteriors = list(run(partial(first_posterior, params=params), blocks))
    nesterov = _Nesterov(params.weights, gene_counts)
    objective = []
    with progress_bar("Learning the weights, round") as advance:
        for iteration in range(settings.max_iter):
            posteriors, stats = _e_step(blocks, posteriors, params, run)
            # Eq. 10: the mean of log(w_n . z~_n)
            objective.append(stats.log_density / gene_counts.sum())
            best = _m_step(stats.weights, params.weights, gene_counts)
            params = replace(params, weights=nesterov.step(params.weights, best))
            if iteration >= _WARM_UP:
                # Eq. 17: a Robbins-Monro rate, or the scales would oscillate about their best.
                rate = _RATE_SCALE / (_RATE_SCALE + 1 + iteration)
                params = _hyperparameter_step(params, stats.hyper, n_cells, rate)
            advance(1)
            if nesterov.converged(settings.tol) or nesterov.oscillates(settings.tol):
                break
    posteriors = [posterior.to("cpu") for posterior in posteriors]
    return Learned(params, posteriors, np.array(objective), nesterov.converged(settings.tol))


def _e_step(
    blocks: Sequence[Block], posteriors: Sequence[CellPosterior], params: GlobalParams, run: Mapper
) -> tuple[list[CellPosterior], _Statistics]:
    """Update every block's posterior, and sum the blocks' statistics."""

    def on_block(block: Block, posterior: CellPosterior) -> tuple[CellPosterior, _Statistics]:
        posterior, hyper = laplace_step(block, posterior, params, _CELL_STEPS, learning=True)
        loo = loo_step(block, posterior, params)
        return posterior, _Statistics(loo.stats, hyper, loo.log_density.sum())

    # The statistics of a large panel are large, so they are summed as they arrive.
    results = iter(run(on_block, blocks, posteriors))
    posterior, total = next(results)
    updated = [posterior]
    for posterior, stats in results:
        updated.append(posterior)
        total += stats
    return updated, total


class _Nesterov:
    """Eq. 13: Nesterov's momentum, with gradient restarts (O'Donoghue and Candès, 2015).

    The step backtracks whenever one restart follows another.
    """

    def __init__(self, weights: Floats, gene_counts: Integers) -> None:
        self._gene_weight = gene_counts / (gene_counts + _HALF_WEIGHT_MOLECULES)
        self._velocity: Floats = np.zeros_like(weights)
        self._step = _FIRST_STEP
        self._since_restart = 0
        self._futile_restarts = 0  # in a row, at the shortest step
        self._changes: list[float] = []  # each step's root mean square

    def step(self, weights: Floats, best: Floats) -> Floats:
        """w + step (best - w) + j / (j + 2) velocity, j iterations after the last restart."""
        alignment = self._gene_weight @ ((best - weights) * self._velocity).sum(axis=1)
        if alignment < 0 and self._since_restart == 0:
            self._step = max(_BACKTRACKING * self._step, _SHORTEST_STEP)
        self._since_restart = self._since_restart + 1 if alignment > 0 else 0
        futile = alignment < 0 and self._step == _SHORTEST_STEP
        self._futile_restarts = self._futile_restarts + 1 if futile else 0

        momentum = self._velocity * self._since_restart / (self._since_restart + 2)
        new: Floats = weights + self._step * (best - weights) + momentum
        # Momentum could carry a weight below 0.
        new = _normalised(np.maximum(new, best / 2))
        if len(self._changes) >= _WARM_UP:
            self._velocity = new - weights

        # More than the usual factors have smaller weights, so their squares count for more.
        squares = ((new - weights) ** 2).sum(axis=1) / min(new.shape[1], USUAL_FACTORS)
        self._changes.append(float(np.sqrt(np.average(squares, weights=self._gene_weight))))
        return new

    def converged(self, tol: float) -> bool:
        """Whether the last two changes were under `tol`, since the hyperparameters first moved."""
        recent = self._changes[_WARM_UP + 1 :][-2:]
        return len(recent) == 2 and max(recent) < tol

    def oscillates(self, tol: float) -> bool:
        """Whether even the shortest steps keep reversing, and their size does not halve."""
        if self._futile_restarts < _PATIENCE:
            return False
        return self._changes[-1] > max(self._changes[-_PATIENCE] / 2, tol)


def _m_step(stats: WeightStats, weights: Floats, gene_counts: Integers) -> Floats:
    """Eq. 12 with almost no prior.

    Weights shrunk by the prior would need bolder factors, which would shrink the weights further.
    """
    # With the barrier alone, a gene of one or two molecules would jump from corner to corner.
    pseudocounts = _BARRIER + (1 + gene_counts[:, None]) ** -1.5
    # Newton steps leave the simplex's faces slowly, so they start a little inside.
    inside = 0.98 * weights + 0.02 / weights.shape[1]
    return best_weights(stats, weights, pseudocounts, n_steps=4, start=inside)


def _hyperparameter_step(
    params: GlobalParams, stats: HyperStats, n_cells: int, rate: float
) -> GlobalParams:
    """Eq. 17: a damped Newton step on each factor's scales and profile."""
    n_factors, n_scales = params.log_scales.shape
    scales = _newton_step(
        stats.scale_gradient,
        stats.scale_information,
        params.log_scales - SCALE_MEANS[:n_scales],
        SCALE_PRECISION * max(n_cells / _CELLS_PER_SCALE_PRIOR, 1) * np.eye(n_scales),
    )
    profiles = _newton_step(
        stats.profile_gradient,
        stats.profile_information,
        params.profiles - extent.FLAT_LEVEL,
        extent.prior_precision(),
    )
    # Each factor's step assumes that the others stay put, so many factors together overshoot in
    # what their steps have in common. That part is scaled by USUAL_FACTORS / n_factors.
    profiles -= max(1 - USUAL_FACTORS / n_factors, 0) * profiles.mean(axis=0)
    scales = np.clip(rate * scales, -_LONGEST_SCALE_STEP, _LONGEST_SCALE_STEP)
    profiles = np.clip(rate * profiles, -_LONGEST_PROFILE_STEP, _LONGEST_PROFILE_STEP)
    return replace(
        params, log_scales=params.log_scales + scales, profiles=params.profiles + profiles
    )


def _newton_step(
    gradient: Floats, information: Floats, deviation: Floats, precision: Floats
) -> Floats:
    """(information + P)^-1 (gradient - P deviation), for a Gaussian prior of precision P."""
    posterior_gradient = gradient - deviation @ precision
    return np.linalg.solve(information + precision, posterior_gradient[..., None])[..., 0]


def _normalised(weights: Floats) -> Floats:
    return weights / weights.sum(axis=1, keepdims=True)


def final_weights(stats: WeightStats, params: GlobalParams) -> GlobalParams:
    """The weights' posterior mean, and their prior by empirical Bayes: eqs. 12 and 18 in turn.

    `stats` are those of all cells, at `params`.
    """
    weights = params.weights
    pseudocounts: Floats = np.full(weights.shape[1], _USUAL_PSEUDOCOUNT)
    for _ in range(12):
        weights = best_weights(stats, params.weights, pseudocounts, n_steps=2, start=weights)
        pseudocounts = _match_prior(stats, weights, pseudocounts)
    return replace(params, weights=weights, pseudocounts=pseudocounts)


def weight_sd(stats: WeightStats, params: GlobalParams) -> Floats:
    """Eq. 21: each weight's standard deviation, from its own noise and that of the factors.

    The factors are the corners of the simplex that the genes fill, and a corner is placed about
    as precisely as a well-measured gene. That error grows with a weight's distance from the mean.
    """
    weights = params.weights
    own = np.einsum("gkk->gk", weight_covariance(stats.information, weights, params.pseudocounts))
    own = np.maximum(own, 1e-12)
    squares = (weights - weights.mean(axis=0)) ** 2
    typical = 1 / np.mean(1 / own.mean(axis=1))
    variance = own + typical * squares / (squares.mean(axis=0) + typical)
    # A share lies between 0 and 1, so its variance is at most 1/4, and at most w (1 - w).
    return np.sqrt(np.minimum(variance / (1 + variance / 0.25), weights * (1 - weights)))


def best_weights(
    stats: WeightStats, centre: Floats, pseudocounts: Floats, n_steps: int, start: Floats
) -> Floats:
    """Eq. 12: maximise G . (w - w0) - (w - w0)' H (w - w0) / 2 + alpha . log w, by Newton steps.

    `centre` is w0. The result is the posterior's mode in log weights, which is close to its mean.
    """
    weights = start
    for _ in range(n_steps):
        gradient = stats.gradient - np.einsum("gkl,gl->gk", stats.information, weights - centre)
        gradient = gradient + pseudocounts / weights
        covariance = weight_covariance(stats.information, weights, pseudocounts)
        step = np.einsum("gkl,gl->gk", covariance, gradient)
        # The step is shortened so that no weight loses more than 80%, and all stay positive.
        largest_loss = (-step / weights).max(axis=1, keepdims=True)
        weights = weights + step / np.maximum(largest_loss / 0.8, 1)
    return weights


def weight_covariance(information: Floats, weights: Floats, pseudocounts: Floats) -> Floats:
    """Each gene's posterior covariance given the factors, (genes, factors, factors).

    With Q = (H + diag(alpha / w^2))^-1, weights that sum to 1 have Q - Q 1 1' Q / (1' Q 1).
    """
    # With the genes innermost, each step is one long loop.
    precision = information.T.copy()
    diagonal = np.arange(weights.shape[1])
    precision[diagonal, diagonal] += (pseudocounts / weights**2).T
    inverse = invert(precision[None])[0]
    margin = inverse.sum(axis=0)
    return (inverse - margin[:, None] * (margin / margin.sum(axis=0))).T


def _match_prior(stats: WeightStats, weights: Floats, pseudocounts: Floats) -> Floats:
    """Eq. 18: match the Dirichlet's mean and variance to the genes', allowing for their noise."""
    n_factors = len(pseudocounts)
    if n_factors == 1:
        return pseudocounts
    # r_d = trace(covariance H) / (K - 1): the share of a gene's estimate due to its own molecules.
    hat = weight_covariance(stats.information, weights, pseudocounts) * stats.information
    reliability = np.clip(hat.sum(axis=(1, 2)) / (n_factors - 1), 0, 1)
    n_genes = reliability.sum() + _PRIOR_GENES
    mean = (reliability @ weights + _PRIOR_GENES / n_factors) / n_genes

    # A Dirichlet's total variance is (1 - mean . mean) / (sum(alpha) + 1).
    largest_variance = 1 - mean @ mean
    prior_squares = _PRIOR_GENES * largest_variance / (_USUAL_PSEUDOCOUNT * n_factors + 1)
    variance = (((weights - mean) ** 2).sum() + prior_squares) / n_genes
    concentration = np.clip(
        largest_variance / variance - 1,
        _LEAST_PSEUDOCOUNT * n_factors,
        _MOST_PSEUDOCOUNT * n_factors,
    )
    # Half a step in log concentration, since the weights respond to it.
    return mean * np.sqrt(concentration * pseudocounts.sum())
