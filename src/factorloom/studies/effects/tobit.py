"""Left-censored values: Tobit regression, with a limit that may be soft.

In proteomics no value is sure to be detected: the chance rises with abundance. So each value meets
a threshold of its own, N(rho, zeta^2), and one that is not detected has the likelihood

    Phi((rho - mu) / s),    s^2 = sigma^2 + zeta^2.    (T11)

A sharp limit has zeta = 0. Newton's method turns each such value into a working value and a
weight, which least squares takes like any other.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtri

from factorloom.studies.censoring import censored_moments
from factorloom.studies.effects.least_squares import (
    Combinations,
    GroupedDesign,
    Information,
    LeastSquaresFit,
)
from factorloom.studies.effects.moderation import moderate

# Newton's method stops when all but half a percent of the features move by under 0.002 deviations.
MOST_STEPS, TOLERANCE, UNCONVERGED_SHARE = 30, 2e-3, 0.005
# The soft limit has two parameters. 30,000 values fix them well, and 50 of each kind roughly.
MOST_VALUES, FEWEST_CENSORED = 30_000, 50
# It is sought if this share of the features have the same limit. An instrument's limit is their
# median, so about half have it, and otherwise hardly two agree.
LEAST_SHARED = 0.25
# At most this share of zeta^2 lies between features, so that a limit stays soft within each.
MOST_BETWEEN = 0.5
THRESHOLD_STEPS = 6  # of Newton's method, on a concave function of one variable


@dataclass(frozen=True)
class Detection:
    """For each feature: rho and zeta^2, and a prior for sigma^2."""

    thresholds: np.ndarray
    threshold_variance: np.ndarray
    prior: np.ndarray
    prior_df: np.ndarray

    def take(self, features: slice) -> "Detection":
        return Detection(*(each[features] for each in vars(self).values()))


@dataclass(frozen=True)
class TobitFit:
    """Each feature's maximum of the censored likelihood, as a weighted least-squares fit."""

    solution: LeastSquaresFit  # of the working values, under the working weights
    values: np.ndarray  # the working values
    censored: np.ndarray
    mean_square: np.ndarray  # sigma^2, from the feature alone
    df: np.ndarray
    variance: np.ndarray  # sigma^2 in the weights
    soft_share: np.ndarray  # zeta^2 / s^2

    @classmethod
    def of(
        cls,
        design: GroupedDesign,
        values: np.ndarray,
        weights: np.ndarray,
        censored: np.ndarray,
        detection: Detection,
        per_mean: float,
    ) -> "TobitFit":
        """`per_mean` is the number of samples for each coefficient of the design."""
        seen = weights * ~censored
        solution = Information(design, seen).solve(values)
        df = ((seen > 0).sum(axis=0) - solution.information.rank).astype(float)
        mean_square = (seen * solution.residuals**2).sum(axis=0) / df.clip(1)
        detected_mean_square = mean_square
        rows, columns = np.nonzero(censored)
        thresholds, given = detection.thresholds[columns], weights[rows, columns]
        # The mean of a wholly undetected group tends to minus infinity, and its weight to zero. So
        # each step starts no deeper than where one of the group's samples would still be detected.
        deepest = ndtri(per_mean / (per_mean + 1))
        working, precision, fitted = values.copy(), seen.copy(), thresholds
        for _ in range(MOST_STEPS):
            variance = moderate(mean_square, df, detection.prior, detection.prior_df)[0]
            noise = variance[columns] / given
            deviation = np.sqrt(noise + detection.threshold_variance[columns])
            start = np.maximum(fitted, thresholds - deepest * deviation)
            # Newton's step on T11: working value = mu + score / information.
            shift, information = censored_moments(start, deviation, thresholds)
            working[rows, columns] = start + shift / information
            precision[rows, columns] = information * variance[columns] / deviation**2
            solution = Information(design, precision).solve(working)
            before, fitted = fitted, (working - solution.residuals)[rows, columns]
            # The score of sigma^2, as a ratio of two positive sums.
            score = (
                shift
                * (thresholds - start)
                / deviation**2
                * noise
                / deviation**2
                * (start == before)
            )
            more, less = (np.bincount(columns, x.clip(0), len(df)) for x in (score, -score))
            squares = (seen * solution.residuals**2).sum(axis=0) + mean_square * more
            mean_square = squares / (df + less).clip(1)
            moved = np.bincount(columns, np.abs(fitted - before) / deviation > TOLERANCE)
            if (moved > 0).sum() <= UNCONVERGED_SHARE * len(df):
                break
        soft = detection.threshold_variance / (variance + detection.threshold_variance)
        # Under a soft limit the values seen are hardly selected, and their own mean square has the
        # chi-square distribution that moderation relies on.
        mean_square = detected_mean_square**soft * mean_square ** (1 - soft)
        return cls(solution, working, censored, mean_square, df, variance, soft)

    def censored_share(self, effects: Combinations, variances: np.ndarray) -> np.ndarray:
        """The share of each variance that comes from censored values: its elasticity in theirs."""
        information, step = self.solution.information, 0.01
        moved = Information(information.design, information.weights / (1 + step * self.censored))
        return ((moved.variances(effects) / variances - 1) / step).clip(0, 1)


def loo_predictions(solution: LeastSquaresFit, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's prediction from the other values, and its variance over sigma^2."""
    information = solution.information
    design = information.design
    variances = information.variances(Combinations(design.dense, design.groups.indicator.T))
    # With leverage h and fitted variance v: y - residual / (1 - h), and 1 + v / (1 - h).
    unexplained = (1 - variances * information.weights).clip(1e-9)
    return values - solution.residuals / unexplained, 1 + variances / unexplained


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
    means, errors, lost = (each[rows, columns] for each in (predicted, variances, censored))
    some = slice(None, None, len(rows) // MOST_VALUES + 1)
    if min(lost[some].sum(), (~lost[some]).sum()) < FEWEST_CENSORED:
        return None
    signs, centre, scale = np.where(lost, 1, -1), np.median(means[lost]), means.std()

    def loss(thresholds: np.ndarray | float, threshold_variance: float) -> float:
        # T11, with the prediction's own variance in place of sigma^2.
        z = (thresholds - means[some]) / np.sqrt(errors[some] + threshold_variance)
        return -log_ndtr(signs[some] * z).mean()

    def unpack(x: np.ndarray) -> tuple[float, float]:
        return centre + scale * x[0], (scale * x[1]) ** 2

    best = minimize(lambda x: loss(*unpack(x)), [0, 0.5], method="L-BFGS-B", tol=1e-7)
    threshold, threshold_variance = unpack(best.x)
    # Predictions from the detected values alone run high, so a sharp limit seems a little soft.
    if threshold_variance < np.median(errors[lost]) or best.fun >= loss(limits[columns[some]], 0):
        return None
    own = _own_thresholds(means, errors, signs, columns, threshold, threshold_variance, len(limits))
    return own, threshold_variance


def _own_thresholds(
    means: np.ndarray,
    errors: np.ndarray,
    signs: np.ndarray,
    features: np.ndarray,
    threshold: float,
    threshold_variance: float,
    n_features: int,
) -> np.ndarray:
    """Posterior modes of each feature's rho: some are harder to detect than abundance suggests.

    Their variance omega^2 is part of zeta^2. Two values of one feature have probit scores whose
    product is expected to be omega^2 times that of their informations. Without this, the FDR of
    "each protein's own soft limit" in benchmarks/studies_tests.py rises by over a quarter.
    """

    def by_feature(values: np.ndarray) -> np.ndarray:
        return np.bincount(features, values, n_features)

    def over_pairs(values: np.ndarray) -> float:
        return (by_feature(values) ** 2).sum() - values @ values

    def derivatives(rho: np.ndarray, variance: float, signs: np.ndarray) -> list[np.ndarray]:
        variances = errors + variance
        shift, information = censored_moments(
            signs * means, np.sqrt(variances), signs * rho[features]
        )
        return [-signs * shift / variances, information / variances]

    own = np.full(n_features, threshold)
    scores, otherwise = (derivatives(own, threshold_variance, each)[0] for each in (signs, -signs))
    between = over_pairs(scores) / max(over_pairs(-scores * otherwise), 1e-300)
    between = np.clip(between, 0, MOST_BETWEEN * threshold_variance)
    for _ in range(THRESHOLD_STEPS):
        score, curvature = map(by_feature, derivatives(own, threshold_variance - between, signs))
        own += (between * score - (own - threshold)) / (between * curvature + 1)
    return own
