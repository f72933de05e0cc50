"""A moderated, weighted, multivariate regression for each gene, across the units.

A unit's shift has covariance `sampling + tau * variation`: the noise of its molecules, and real
variation between units. For each tau on a grid that sets the units' weights, and the centre of an
inverse Wishart prior on the gene's covariance, under which Wilks's test is exact. How often each
tau and each strength of prior occurs is learned across the genes, and a gene's p-value is the mean
over them, given its residuals. So a few samples suffice, and an erratic gene is judged as one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc, gammaln, softmax

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import Codes, Units
from factorloom.cells.differential.shifts import Shifts, contrasts, pool

# As shares of the most that weights can vary, which is all molecules in one factor or another.
VARIATIONS = np.append(0, 1e-5 * 3.0 ** np.arange(11))
# The prior's degrees of freedom, beyond the number of contrasts.
STRENGTHS = (2, 10, 100)


@dataclass(frozen=True)
class GroupEffects:
    p_values: Floats  # (genes,): NaN where no two groups can be compared
    effects: Floats  # (genes, groups - 1, contrasts): against the reference; NaN where unknown
    variation: Floats  # (genes,): the posterior geometric mean of tau


@dataclass(frozen=True)
class Noise:
    """A unit's covariance is `sampling / fraction + tau * shape * exposure`."""

    sampling: Floats
    fraction: Floats
    shape: Floats  # (genes, contrasts, contrasts)
    exposure: Floats  # (genes, units)

    @classmethod
    def of(cls, shifts: Shifts, weights: Floats, units: Units) -> "Noise":
        # Variation between cells averages out in a pool of them.
        members = np.maximum(shifts.cells, 1) if units.replicate is None else 1
        exposure = np.broadcast_to(1 / members, shifts.fraction.shape)
        return cls(shifts.sampling, shifts.fraction, variation_shape(weights), exposure)

    def at(self, tau: Floats | float) -> tuple[Floats, Floats]:
        """Each unit's weight, and the covariance of a unit of weight 1."""
        seen = self.fraction > 0
        n_seen = np.maximum(seen.sum(axis=1), 1)
        parts = np.stack([self.sampling, np.reshape(tau, (-1, 1, 1)) * self.shape])
        amounts = np.stack([1 / np.maximum(self.fraction, 1e-12), self.exposure]) * seen
        typical = np.stack([n_seen, amounts[1].sum(axis=1) / n_seen])
        inverse = np.linalg.inv(np.einsum("pg,pgkl->gkl", typical, parts))
        sizes = np.einsum("gkl,pgkl->pg", inverse, parts) / parts.shape[-1]
        weight = seen / np.maximum(np.einsum("pg,pgu->gu", sizes, amounts), 1e-300)
        means = np.maximum((amounts * weight).sum(axis=2) / n_seen, 1e-12)
        return weight, np.einsum("pg,pgkl->gkl", means, parts)


def variation_shape(weights: Floats) -> Floats:
    """The covariance of one draw of a factor. Weights near 0 are given some room to move."""
    basis, eased = contrasts(weights.shape[1]), 0.8 * weights + 0.2 / weights.shape[1]
    mean = eased @ basis.T
    return (basis * eased[:, None]) @ basis.T - mean[:, :, None] * mean[:, None]


def regress(values: Floats, noise: Noise, bias_variance: Floats, units: Units) -> GroupEffects:
    """Test the groups' effects on `values` (genes, units, contrasts), adjusted for covariates.

    Even where nothing differs, each group's mean has a bias, of `bias_variance` (genes, groups).
    """
    size, evidence, p_values, effects = values.shape[2], [], [], []
    for tau in VARIATIONS:
        weight, covariance = noise.at(tau)
        variance = np.einsum("gkk->g", covariance)[:, None] / size
        fit = least_squares(values, weight, bias_variance / variance, units)
        for strength in size + np.array(STRENGTHS):
            prior, freedom = strength * covariance, strength + fit.freedom
            log_residual = _log_det(prior + fit.residual)
            halves = np.arange(size) / 2
            # The restricted log marginal likelihood under an inverse Wishart prior (Psi, nu):
            # nu/2 log|Psi| - (nu + df)/2 log|Psi + R| + log Gamma_p((nu + df)/2) / Gamma_p(nu/2)
            evidence.append(
                (strength * _log_det(prior) - freedom * log_residual - size * fit.log_volume) / 2
                + (gammaln(freedom[:, None] / 2 - halves) - gammaln(strength / 2 - halves)).sum(1)
            )
            # Wilks's lambda = |Psi + R| / |Psi + R_null|
            log_lambda = log_residual - _log_det(prior + fit.null_residual)
            p_values.append(wilks_test(log_lambda, size, np.maximum(fit.n_tested, 1), freedom))
        effects.append(fit.effects)
    posterior = mixture_posterior(np.array(evidence))
    by_tau = posterior.reshape(len(VARIATIONS), len(STRENGTHS), -1).sum(axis=1)
    return GroupEffects(
        np.where(fit.n_tested > 0, np.minimum((posterior * p_values).sum(axis=0), 1), np.nan),
        np.einsum("tg,tgqk->gqk", by_tau, effects),
        np.exp(np.log(VARIATIONS + 1e-6) @ by_tau),
    )


@dataclass(frozen=True)
class LeastSquares:
    """For each gene. Residuals are sums of squares and products, with and without the groups."""

    residual: Floats
    null_residual: Floats
    effects: Floats
    freedom: Floats
    n_tested: Floats
    log_volume: Floats  # what the weights and the design add to a restricted likelihood


def least_squares(
    values: Floats, weight: Floats, bias_variance: Floats, units: Units
) -> LeastSquares:
    """Weighted regressions, in which a gene uses only the units where it has weight."""
    covariates = units.covariates - units.covariates.mean(axis=0)
    design = np.hstack([covariates / covariates.std(axis=0), units.indicators[:, 1:]])
    first, last = covariates.shape[1], design.shape[1]
    gram, totals = _products(design, values, weight, units.stratum)

    def log_sum(positive: Floats) -> Floats:
        return np.log(np.where(positive > 0, positive, 1)).sum(axis=1)

    # Gauss-Jordan elimination, which passes over a column that the earlier ones determine.
    pivots, least = np.zeros((len(values), last)), 1e-9 * weight.sum(axis=1)
    for k in range(last):
        if k == first:
            null_residual = _with_random_groups(gram[:, k:, k:], bias_variance)
        pivots[:, k] = np.where(gram[:, k, k] > least, gram[:, k, k], 0)
        row = gram[:, k] / np.where(pivots[:, k] > 0, pivots[:, k], np.inf)[:, None]
        gram -= gram[:, :, k, None] * row[:, None]
        gram[:, k] = row
    # An effect is known only if no column that was passed over has a part in it.
    blurred = ((np.abs(gram[:, :last, :last]) > 1e-6) & (pivots == 0)[:, None]).any(axis=2)
    effects = np.where((blurred | (pivots == 0))[..., None], np.nan, gram[:, :last, last:])
    return LeastSquares(
        gram[:, last:, last:],
        null_residual,
        effects[:, first:],
        (weight > 0).sum(axis=1) - (totals > 0).sum(axis=1) - (pivots > 0).sum(axis=1),
        (pivots[:, first:] > 0).sum(axis=1),
        log_sum(totals) + log_sum(pivots) - log_sum(weight),
    )


def _products(
    design: Floats, values: Floats, weight: Floats, stratum: Codes
) -> tuple[Floats, Floats]:
    """Each gene's weighted products of [design, values] about the strata's means.

    Also returns the strata's weights. The design is the same for all genes, and never copied.
    """
    n_columns, weighted = design.shape[1], weight[..., None] * values
    squares = weight @ (design[:, :, None] * design[:, None]).reshape(len(design), -1)
    mixed = design.T @ weighted
    gram = np.block(
        [
            [squares.reshape(-1, n_columns, n_columns), mixed],
            [mixed.swapaxes(1, 2), values.swapaxes(1, 2) @ weighted],
        ]
    )
    starts = np.flatnonzero(np.diff(stratum, prepend=-1))
    totals = np.add.reduceat(weight, starts, axis=1)
    parts = map(slice, starts, [*starts[1:], None])
    sums = np.stack([weight[:, part] @ design[part] for part in parts], axis=1)
    sums = np.dstack([sums, np.add.reduceat(weighted, starts, axis=1)])
    return gram - sums.swapaxes(1, 2) @ (sums / np.maximum(totals, 1e-300)[..., None]), totals


def _with_random_groups(gram: Floats, bias_variance: Floats) -> Floats:
    """The residual products, if the groups' effects in the leading columns are only bias."""
    n = bias_variance.shape[1] - 1
    covariance = bias_variance[:, :1, None] + np.eye(n) * bias_variance[:, 1:, None]
    effects = np.linalg.solve(
        np.eye(n) + covariance @ gram[:, :n, :n], covariance @ gram[:, :n, n:]
    )
    return gram[:, n:, n:] - gram[:, n:, :n] @ effects


def wilks_test(log_lambda: Floats, size: int, n_tested: Floats, freedom: Floats) -> Floats:
    """Rao's F, which is exact for up to two contrasts or three groups."""
    above, below = (size * n_tested) ** 2 - 4, size**2 + n_tested**2 - 5
    root = np.sqrt(np.where(below > 0, above / np.maximum(below, 1), 1))
    upper = size * n_tested
    lower = (freedom - (size - n_tested + 1) / 2) * root - upper / 2 + 1
    return fdtrc(upper, lower, np.expm1(np.maximum(-log_lambda, 0) / root) * lower / upper)


def mixture_posterior(log_likelihood: Floats) -> Floats:
    """Each gene's chance of each component (components, genes), whose prior is learned by EM.

    A pseudocount of one gene is spread over all components, so that none is ruled out.
    """
    likelihood = softmax(log_likelihood, axis=0)
    prior = np.ones(len(likelihood))
    for _ in range(100):
        prior = prior * (likelihood @ (1 / (prior @ likelihood))) + 1 / len(prior)
    return prior[:, None] * likelihood / (prior @ likelihood)


def shrunk_means(values: Floats, noise: Noise, variation: Floats, units: Units) -> Floats:
    """Each group's posterior mean shift, (genes, groups, contrasts), under a prior about 0.

    The prior's width is a mixture, so genes that have moved are not held back by the rest.
    """
    weight, covariance = noise.at(variation)
    means, total = pool(values, weight, units.indicators)
    # In these coordinates the prior is round, and the noise is independent along each axis.
    root = np.linalg.cholesky(noise.shape)
    precision, turn = np.linalg.eigh(root.swapaxes(1, 2) @ np.linalg.inv(covariance) @ root)
    axes = root @ turn
    means = means @ np.linalg.inv(axes).swapaxes(1, 2)
    precision = total[..., None] * precision[:, None]
    signal = VARIATIONS[:, None, None, None] * precision
    kept = signal / (1 + signal)
    posterior = mixture_posterior((kept * precision * means**2 - np.log1p(signal)).sum((2, 3)) / 2)
    return (np.einsum("tg,tgqk->gqk", posterior, kept) * means) @ axes.swapaxes(1, 2)


def _log_det(matrices: Floats) -> Floats:
    return np.linalg.slogdet(matrices)[1]
