"""Left-censored values: Tobit regression, with a limit that may be soft.

In proteomics no value is sure to be detected: the chance rises with abundance. So each value meets
a threshold of its own, N(rho, zeta^2), and one that is not detected has the likelihood

    Phi((rho - mu) / s),    s^2 = sigma^2 + zeta^2.

A sharp limit has zeta = 0. Newton's method turns each such value into a working value and a
weight, which least squares takes like any other.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtri

from factorloom.studies.censoring import censored_moments
from factorloom.studies.effects.least_squares import Combinations, Information, Layout, Solution
from factorloom.studies.effects.moderation import moderate

MOST_STEPS, SETTLED = 30, 2e-3
# A soft limit is learned from at most this many values, of which at least this many are censored.
MOST_VALUES, FEWEST_CENSORED = 30_000, 50
# And only if at least this share of the features have the same limit.
LEAST_SHARED = 0.25
# At most this share of zeta^2 lies between features.
MOST_OWN, THRESHOLD_STEPS = 0.5, 6


@dataclass(frozen=True)
class Detection:
    """For each feature: rho and zeta^2, and a prior for sigma^2."""

    thresholds: np.ndarray
    softness: np.ndarray
    prior: np.ndarray
    strength: np.ndarray

    def take(self, features: slice) -> "Detection":
        return Detection(*(each[features] for each in vars(self).values()))


@dataclass(frozen=True)
class TobitFit:
    solution: Solution  # of the working values, under the working weights
    values: np.ndarray  # the working values
    censored: np.ndarray
    mean_square: np.ndarray  # sigma^2, from the feature alone
    freedom: np.ndarray
    variance: np.ndarray  # sigma^2 in the weights
    soft_share: np.ndarray  # zeta^2 / s^2

    @classmethod
    def of(
        cls,
        layout: Layout,
        values: np.ndarray,
        weights: np.ndarray,
        censored: np.ndarray,
        detection: Detection,
        per_mean: float,
    ) -> "TobitFit":
        """`per_mean` is the number of samples for each coefficient of the design."""
        seen = weights * ~censored
        solution = Information(layout, seen).solve(values)
        freedom = ((seen > 0).sum(axis=0) - solution.information.rank).astype(float)
        mean_square = (seen * solution.residuals**2).sum(axis=0) / freedom.clip(1)
        of_seen, (rows, columns) = mean_square, np.nonzero(censored)
        thresholds, given = detection.thresholds[columns], weights[rows, columns]
        # Where a whole group is undetected, its mean would sink without end, and its weight with
        # it. The steps start no deeper than where one of the group would still have been seen.
        deepest = ndtri(per_mean / (per_mean + 1))
        working, precision, fitted = values.copy(), seen.copy(), thresholds
        for _ in range(MOST_STEPS):
            variance = moderate(mean_square, freedom, detection.prior, detection.strength)[0]
            noise = variance[columns] / given
            spread = np.sqrt(noise + detection.softness[columns])
            start = np.maximum(fitted, thresholds - deepest * spread)
            shift, information = censored_moments(start, spread, thresholds)
            working[rows, columns] = start + shift / information
            precision[rows, columns] = information * variance[columns] / spread**2
            solution = Information(layout, precision).solve(working)
            before, fitted = fitted, (working - solution.residuals)[rows, columns]
            # The score of sigma^2, as a ratio of two positive sums.
            pull = shift * (thresholds - start) / spread**2 * noise / spread**2 * (start == before)
            more, less = (np.bincount(columns, x.clip(0), len(freedom)) for x in (pull, -pull))
            squares = (seen * solution.residuals**2).sum(axis=0) + mean_square * more
            mean_square = squares / (freedom + less).clip(1)
            moved = np.bincount(columns, np.abs(fitted - before) / spread > SETTLED)
            if (moved > 0).sum() <= 0.005 * len(freedom):
                break
        soft = detection.softness / (variance + detection.softness)
        # Under a soft limit the values seen are hardly selected, and their own mean square has the
        # chi-square distribution that moderation relies on.
        mean_square = of_seen**soft * mean_square ** (1 - soft)
        return cls(solution, working, censored, mean_square, freedom, variance, soft)

    def censored_share(self, effects: Combinations, variances: np.ndarray) -> np.ndarray:
        """The share of each variance that comes from censored values: its elasticity in theirs."""
        information, step = self.solution.information, 0.01
        moved = Information(information.layout, information.weights / (1 + step * self.censored))
        return ((moved.variances(effects) / variances - 1) / step).clip(0, 1)


def held_out(solution: Solution, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's prediction from the other values, and its variance over sigma^2."""
    information = solution.information
    layout = information.layout
    variances = information.variances(Combinations(layout.dense, layout.groups.indicator.T))
    left = (1 - variances * information.weights).clip(1e-9)
    return values - solution.residuals / left, 1 + variances / left


def soft_limit(
    predicted: np.ndarray, variances: np.ndarray, censored: np.ndarray, limits: np.ndarray
) -> tuple[np.ndarray, float] | None:
    """Each feature's rho, and zeta^2, if they tell what is detected better than the limits do.

    This is a probit regression on the values' held-out predictions, which are NaN where there is
    none, and have the given variances.
    """
    # Limits that each feature has to itself are sharp.
    if np.mean(limits == limits.max()) < LEAST_SHARED:
        return None
    rows, columns = np.nonzero(~np.isnan(predicted))
    means, spreads, lost = (each[rows, columns] for each in (predicted, variances, censored))
    some = slice(None, None, len(rows) // MOST_VALUES + 1)
    if min(lost[some].sum(), (~lost[some]).sum()) < FEWEST_CENSORED:
        return None
    signs, centre, scale = np.where(lost, 1, -1), np.median(means[lost]), means.std()

    def loss(thresholds: np.ndarray | float, softness: float) -> float:
        z = (thresholds - means[some]) / np.sqrt(spreads[some] + softness)
        return -log_ndtr(signs[some] * z).mean()

    def unpack(x: np.ndarray) -> tuple[float, float]:
        return centre + scale * x[0], (scale * x[1]) ** 2

    best = minimize(lambda x: loss(*unpack(x)), [0, 0.5], method="L-BFGS-B", tol=1e-7)
    threshold, softness = unpack(best.x)
    # Predictions from the detected values alone run high, so a sharp limit seems a little soft.
    if softness < np.median(spreads[lost]) or best.fun >= loss(limits[columns[some]], 0):
        return None
    return _own_thresholds(
        means, spreads, signs, columns, threshold, softness, len(limits)
    ), softness


def _own_thresholds(
    means: np.ndarray,
    spreads: np.ndarray,
    signs: np.ndarray,
    features: np.ndarray,
    threshold: float,
    softness: float,
    n_features: int,
) -> np.ndarray:
    """Posterior modes of each feature's rho: some are harder to detect than abundance suggests.

    Their variance omega^2 is part of zeta^2. Two values of one feature have probit scores whose
    product is expected to be omega^2 times that of their informations.
    """

    def by_feature(values: np.ndarray) -> np.ndarray:
        return np.bincount(features, values, n_features)

    def over_pairs(values: np.ndarray) -> float:
        return (by_feature(values) ** 2).sum() - values @ values

    def derivatives(rho: np.ndarray, variance: float, signs: np.ndarray) -> list[np.ndarray]:
        variances = spreads + variance
        shift, information = censored_moments(
            signs * means, np.sqrt(variances), signs * rho[features]
        )
        return [-signs * shift / variances, information / variances]

    own = np.full(n_features, threshold)
    scores, otherwise = (derivatives(own, softness, each)[0] for each in (signs, -signs))
    omega = over_pairs(scores) / max(over_pairs(-scores * otherwise), 1e-300)
    omega = np.clip(omega, 0, MOST_OWN * softness)
    for _ in range(THRESHOLD_STEPS):
        score, curvature = map(by_feature, derivatives(own, softness - omega, signs))
        own += (omega * score - (own - threshold)) / (omega * curvature + 1)
    return own
