"""Detection limits: recognising zeros that mean "not detected", and what such a value tells."""

import numpy as np
from scipy.special import erfcx
from scipy.stats import rankdata

# Zero stands apart if the least positive value is this many times the steps between the next few.
# Where zeros are real, or come of rounding, it is about one step.
LEAST_GAP, STEPS = 4.0, 3
# Scores and genotypes repeat their values. Measurements seldom do.
LEAST_DISTINCT = 0.5
# Zeros go with low abundance if the rank correlation, over features, is below minus this.
SHARED_LIMIT = 0.3
# Gaps need more evidence, as they have other causes: this share of the table, and this correlation.
FEWEST_FOR_GAPS, LEAST_GAPS, GAPS_WITH_LEVEL = 100, 0.1, 0.5
JUST_UNDER = 1 - 1e-6


def find_limits(values: np.ndarray) -> np.ndarray | None:
    """Each feature's detection limit, or None unless the table's zeros mean "not detected".

    `values` are one assay's samples x features, raw or as log(1 + x), with NaN where missing.
    Values at or under a limit are left-censored, and a feature with no limit has -inf.

    A limit lies just under the feature's least positive value. Where zeros go with low abundance,
    as in proteomics, the instrument has one limit, and no feature's is above that.
    """
    if np.fmin.reduce(values, axis=None) != 0:
        return None
    # A sample of nothing but zeros has failed, and says nothing of limits.
    usable = np.fmax.reduce(values, axis=1) > 0
    width = max(1_000_000 // len(values), 1)
    parts = [values[usable, start : start + width] for start in range(0, values.shape[1], width)]
    if not any((part == 0).any() for part in parts) or _on_a_grid(parts[0]):
        return None
    zeros, least, middle, gap, distinct = np.hstack([_lower_tails(part) for part in parts])
    apart, measured = gap > LEAST_GAP, distinct > LEAST_DISTINCT
    informative = (zeros > 0) & ~np.isnan(gap)
    if not informative.any() or np.mean((apart & measured)[informative]) <= 0.5:
        return None
    seen = ~np.isnan(least)
    limited = seen & (measured | apart)
    limits = np.where(limited, least * JUST_UNDER, -np.inf)
    if _go_together(-zeros[limited], middle[limited]):
        shared = np.median(limits[limited & (zeros > 0)])
        limits = np.where(seen, np.minimum(limits, shared), shared)
    return limits


def limits_of_gaps(values: np.ndarray) -> np.ndarray | None:
    """The same if missing values mean "not detected": many, and going with low abundance."""
    if values.shape[1] < FEWEST_FOR_GAPS or not (gaps := np.isnan(values)).any():
        return None
    gaps = gaps[~gaps.all(axis=1)]
    shares, least = gaps.mean(axis=0), np.fmin.reduce(values)
    seen = shares < 1
    if not seen.any() or shares[seen].mean() < LEAST_GAPS:
        return None
    if not _go_together(-shares[seen], _medians(values)[seen], GAPS_WITH_LEVEL):
        return None
    limits = least - np.abs(least) * (1 - JUST_UNDER)
    return np.fmin(limits, np.median(limits[seen & (shares > 0)]))


def censored_moments(
    mean: np.ndarray, deviation: np.ndarray, limit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For a normal x known to be at most `limit`: E[x - mean], and the share of information left.

    With b = (limit - mean) / deviation and h = pdf(b) / cdf(b),

    (13)  E[x - mean] = -deviation h,    1 - Var[x] / deviation^2 = h (h + b).
    """
    b = np.minimum((limit - mean) / deviation, 30.0)
    with np.errstate(divide="ignore", invalid="ignore"):
        hazard = np.sqrt(2 / np.pi) / erfcx(-b / np.sqrt(2))
        # Far into the tail, h + b is lost to rounding.
        information = np.where(b < -1e3, 1 - 1 / b**2, hazard * (hazard + b))
    return -deviation * hazard, information


def _medians(values: np.ndarray) -> np.ndarray:
    """Each feature's median. numpy.nanmedian loops over the features in Python."""
    ordered = values.T.copy()
    ordered.sort()  # which puts missing values last
    counts, features = (~np.isnan(ordered)).sum(axis=1), np.arange(len(ordered))
    return (ordered[features, (counts - 1) // 2] + ordered[features, counts // 2]) / 2


def _lower_tails(values: np.ndarray) -> np.ndarray:
    """Five rows: the share of zeros, and of the positive values the least, the median, the least
    in steps between the next few, and the share that are distinct."""
    positive = np.sort(np.where(values > 0, values, np.nan).astype(float), axis=0)
    counts, columns = (values > 0).sum(axis=0), np.arange(values.shape[1])
    zeros = (values == 0).sum(axis=0)
    rank = np.cumsum(np.diff(positive, axis=0, prepend=0) > 0, axis=0)
    steps = np.minimum(rank[-1] - 1, STEPS)
    further = positive[(rank > steps).argmax(axis=0), columns]
    gap = positive[0] * steps / np.where(steps > 0, further - positive[0], np.nan)
    share, distinct = zeros / (zeros + counts).clip(1), rank[-1] / counts.clip(1)
    return np.array([share, positive[0], positive[counts // 2, columns], gap, distinct])


def _on_a_grid(values: np.ndarray) -> bool:
    """Whether zero is merely the next step down, as in rounded values, or counts per million."""
    positive = np.where(values > 0, values, np.inf)
    with np.errstate(invalid="ignore"):
        steps = np.diff(np.sort(positive, axis=0), axis=0)
    if positive.min() < LEAST_GAP * steps.min(where=steps > 0, initial=np.inf):
        return True
    # Scaled counts have a grid for each sample.
    *_, gap, distinct = _lower_tails(values[:20].T)
    return bool(np.mean((gap < LEAST_GAP) & (distinct < LEAST_DISTINCT)) > 0.5)


def _go_together(first: np.ndarray, second: np.ndarray, least: float = SHARED_LIMIT) -> bool:
    """Whether Spearman's correlation is both large and beyond chance."""
    if np.ptp(first) == 0 or np.ptp(second) == 0:
        return False
    correlation = np.corrcoef(rankdata(first), rankdata(second))[0, 1]
    return bool(correlation > max(least, 3 / np.sqrt(len(first))))
