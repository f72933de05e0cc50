"""Variances moderated across features (Smyth, 2004), and false discovery rates.

The prior is a scaled inverse chi-square with d0 degrees of freedom, fitted by the moments of the
log variances:

    var(log s^2) = trigamma(d / 2) + trigamma(d0 / 2).
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import digamma, zeta

FEWEST_MODERATED, FEWEST_FOR_TREND = 10, 100


def variance_prior(
    variances: np.ndarray, freedom: np.ndarray, levels: np.ndarray, views: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's prior variance and d0, from its view's features.

    The variance follows a trend in `levels`, unless some are NaN.
    """
    prior, strength = np.empty(len(views)), np.empty(len(views))
    for view in np.flatnonzero(np.bincount(views)):
        own = views == view
        prior[own], strength[own] = _prior(variances[own], freedom[own], levels[own])
    return prior, strength


def moderate(
    variances: np.ndarray, freedom: np.ndarray, prior: np.ndarray, strength: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior variances, and their degrees of freedom."""
    total = freedom + strength
    return (strength * prior + freedom * variances) / total, total


def _prior(
    variances: np.ndarray, freedom: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray | float, float]:
    usable = (freedom >= 0.5) & (variances > 0)
    usual = np.exp(np.log(variances[usable]).mean()) if usable.any() else 1.0
    usable &= variances > 1e-12 * usual
    if (count := usable.sum()) < FEWEST_MODERATED:
        return usual, 1e-300
    # Few features differ in their degrees of freedom, and the special functions are slow.
    halves, tally = np.unique(freedom[usable].round(1) / 2, return_counts=True)
    bias = np.interp(freedom[usable] / 2, halves, digamma(halves) - np.log(halves))
    logs = np.log(variances[usable]) - bias
    trend = np.full(len(variances), logs.mean())
    known = levels[usable]
    if count >= FEWEST_FOR_TREND and not np.isnan(levels).any() and len(np.unique(known)) > 10:
        # A cubic is not to be trusted beyond the bulk of the levels.
        levels = levels.clip(*np.quantile(known, [0.005, 0.995]))
        trend = np.polynomial.Polynomial.fit(levels[usable], logs, 3)(levels)
    # The trigamma function is zeta(2, x). The trend's own error counts as spread about it.
    spread = np.var(logs - trend[usable], ddof=1)
    excess = np.clip(max(spread - zeta(2, halves) @ tally / count, 0) + spread / count, 2e-3, 1e4)
    half = brentq(lambda x: 1 / zeta(2, x) - 1 / excess, 1e-3, 2e3, rtol=1e-6)
    return np.exp(trend + digamma(half) - np.log(half)), 2 * half


def benjamini_hochberg(p_values: ArrayLike) -> np.ndarray:
    """The q-value of each p-value in a vector. A missing one stays missing and is no test."""
    q_values = np.array(p_values, dtype=float)
    order = np.argsort(q_values)[: np.count_nonzero(~np.isnan(q_values))]
    ratios = q_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values[order] = np.minimum.accumulate(ratios[::-1])[::-1]
    return q_values
