"""A moderated, weighted, multivariate regression for each gene, across the units.

A unit's shift has covariance `sampling + tau * variation`: the noise of its molecules, and real
variation between units. For each tau on a grid that sets the units' weights, and the centre of an
inverse Wishart prior on the gene's covariance, under which Wilks's test is exact. How often each
tau and each strength of prior occurs is learned across the genes, and a gene's p-value is the mean
over them, given its residuals. So a few samples suffice, and an erratic gene is judged as one.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc, gammaln, softmax

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import Codes, Units, indicators
from factorloom.cells.differential.shifts import Shifts, contrasts, pool

# As shares of the most that weights can vary, which is all molecules in one factor or another.
VARIATIONS = np.append(0, 1e-5 * 3.0 ** np.arange(11))
# The prior's degrees of freedom, beyond the number of contrasts.
STRENGTHS = (2, 10, 100)
# A group is tested for a gene if it has this many of its molecules. The test takes a group's mean
# to be normal, and that of fewer has far longer tails.
LEAST_MOLECULES = 10


@dataclass(frozen=True)
class GroupEffects:
    p_values: Floats  # (genes,): NaN where no two groups can be compared
    effects: Floats  # (genes, groups, contrasts), as in `LeastSquares`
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

    def only_in(self, used: NDArray[np.bool_]) -> "Noise":
        """With no weight for the (genes, units) that are not used."""
        return replace(self, fraction=self.fraction * used)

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


def well_covered(molecules: Floats, units: Units) -> NDArray[np.bool_]:
    """For each of (genes, units), whether its group and some other have enough molecules."""
    enough = molecules @ units.members >= LEAST_MOLECULES
    return (enough & (enough.sum(axis=1, keepdims=True) > 1))[:, units.group]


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
    # (genes, groups, contrasts): against the first group that has weight; NaN where unknown
    effects: Floats
    freedom: Floats
    n_tested: Floats
    log_volume: Floats  # what the weights and the design add to a restricted likelihood


def least_squares(
    values: Floats, weight: Floats, bias_variance: Floats, units: Units
) -> LeastSquares:
    """Weighted regressions, in which a gene uses only the units where it has weight.

    Under the null hypothesis the groups' effects are random, with `bias_variance`. Of groups and
    strata, the more numerous are absorbed: their means are taken out, and they get no columns. So
    the cost is linear in their number.
    """
    covariates = units.covariates - units.covariates.mean(axis=0)
    covariates /= covariates.std(axis=0)
    absorbs_groups = units.predictor is None and len(units.groups) > units.stratum[-1] + 1
    solve = _absorbing_groups if absorbs_groups else _absorbing_strata
    found = solve(values, weight, bias_variance, covariates, units)

    # A difference is known only if no column that was passed over has a part in it.
    n_columns = found.pivots.shape[1]
    reference = (weight @ units.members > 0).argmax(axis=1)
    apart = found.levels - found.levels[np.arange(len(values)), reference, None]
    unknown = (np.abs(apart[..., :n_columns]) > 1e-6).any(axis=2, keepdims=True)

    def log_sum(positive: Floats) -> Floats:
        return np.log(np.where(positive > 0, positive, 1)).sum(axis=1)

    rank = (found.totals > 0).sum(axis=1) + (found.pivots > 0).sum(axis=1)
    return LeastSquares(
        residual=found.full[:, n_columns:, n_columns:],
        null_residual=found.null[:, n_columns:, n_columns:],
        effects=np.where(unknown, np.nan, apart[..., n_columns:]),
        freedom=(weight > 0).sum(axis=1) - rank,
        n_tested=rank - found.null_rank,
        log_volume=log_sum(found.totals) + log_sum(found.pivots) - log_sum(weight),
    )


@dataclass(frozen=True)
class _Eliminated:
    """The products of [design, values] after `_eliminate`, with and without the groups."""

    full: Floats
    null: Floats
    totals: Floats  # the weights of what was absorbed
    pivots: Floats
    null_rank: Floats
    levels: Floats  # (genes, groups, columns + contrasts): the groups' effects on each column


def _absorbing_groups(
    values: Floats, weight: Floats, bias_variance: Floats, covariates: Floats, units: Units
) -> _Eliminated:
    design = np.hstack([indicators(units.stratum).toarray(), covariates])
    n_columns = design.shape[1]
    gram, means, totals = _products(design, values, weight, units.group)
    # Under a random effect of variance b, a mean of weight W counts as one of W / (1 + W b).
    kept = totals / (1 + totals * bias_variance)
    null, null_pivots = _eliminate(
        gram + means.swapaxes(1, 2) @ (kept[..., None] * means), n_columns, totals
    )
    full, pivots = _eliminate(gram, n_columns, totals)
    levels = means - means[..., :n_columns] @ full[:, :n_columns]
    return _Eliminated(full, null, totals, pivots, (null_pivots > 0).sum(axis=1), levels)


def _absorbing_strata(
    values: Floats, weight: Floats, bias_variance: Floats, covariates: Floats, units: Units
) -> _Eliminated:
    if units.predictor is None:
        tested = units.members.toarray()
    else:
        # The slope is the difference of two halves, so it has the bias of both.
        tested = units.predictor.scaled[:, None]
        bias_variance = bias_variance.sum(axis=1, keepdims=True)
    design = np.hstack([covariates, tested])
    first, last = covariates.shape[1], design.shape[1]
    gram, _, totals = _products(design, values, weight, units.stratum)
    # A random effect of variance b is a ridge penalty of 1 / b.
    ridged, diagonal = gram.copy(), np.arange(first, last)
    ridged[:, diagonal, diagonal] += 1 / np.maximum(bias_variance, 1e-100)
    null = _eliminate(ridged, last, totals)[0]
    full, pivots = _eliminate(gram, last, totals)
    levels = full[:, first:last] - np.eye(gram.shape[1])[first:last]
    if units.predictor is not None:
        levels = np.concatenate([np.zeros_like(levels), levels], axis=1)
    null_rank = (totals > 0).sum(axis=1) + (pivots[:, :first] > 0).sum(axis=1)
    return _Eliminated(full, null, totals, pivots, null_rank, levels)


def _products(
    design: Floats, values: Floats, weight: Floats, absorbed: Codes
) -> tuple[Floats, Floats, Floats]:
    """Each gene's weighted products of [design, values] about the means of the `absorbed` sets.

    Also returns those means and their weights. The design is the same for all genes, and never
    copied.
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
    members = indicators(absorbed)
    value_means, totals = pool(values, weight, members)
    sums = np.stack([weight @ members.multiply(own[:, None]) for own in design.T], axis=2)
    means = np.dstack([sums / np.maximum(totals, 1e-300)[..., None], value_means])
    return gram - means.swapaxes(1, 2) @ (totals[..., None] * means), means, totals


def _eliminate(gram: Floats, n_columns: int, totals: Floats) -> tuple[Floats, Floats]:
    """Gauss-Jordan elimination of the leading columns, and their pivots.

    Their rows then hold the coefficients, and the rest the residual products. A column that the
    earlier ones determine is passed over, with a pivot of 0.
    """
    gram, pivots = gram.copy(), np.zeros((len(gram), n_columns))
    least = 1e-9 * totals.sum(axis=1)
    for k in range(n_columns):
        pivots[:, k] = np.where(gram[:, k, k] > least, gram[:, k, k], 0)
        row = gram[:, k] / np.where(pivots[:, k] > 0, pivots[:, k], np.inf)[:, None]
        gram -= gram[:, :, k, None] * row[:, None]
        gram[:, k] = row
    return gram, pivots


@dataclass(frozen=True)
class Difference:
    """For each gene, two groups and their adjusted means; -1 and NaN if no two can be compared."""

    reference: Codes
    group: Codes
    reference_mean: Floats  # (genes, contrasts)
    group_mean: Floats


def clearest_difference(
    values: Floats, weight: Floats, effects: Floats, units: Units
) -> Difference:
    """The group whose effect is largest for its noise. The largest of all is often mere noise."""
    means, total = pool(values, weight, units.members)
    genes, reference = np.arange(len(values)), (total > 0).argmax(axis=1)
    share = total / np.maximum(total + total[genes, reference, None], 1e-300)
    evidence = np.where(total > 0, np.nan_to_num((effects**2).sum(axis=2) * share, nan=-1), -1)
    evidence[genes, reference] = -1
    group = evidence.argmax(axis=1)
    known = evidence[genes, group] >= 0
    effect = np.where(known[:, None], effects[genes, group], np.nan)
    # The adjusted means lie the effect apart, about the two groups' pooled mean.
    raw = means[genes, group] - means[genes, reference]
    start = means[genes, reference] + share[genes, group, None] * (raw - effect)
    return Difference(
        np.where(known, reference, -1), np.where(known, group, -1), start, start + effect
    )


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
    means, total = pool(values, weight, units.members)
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
