"""From estimates to tests: moderated variances (Smyth, 2004), t and F tests, and q-values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import digamma, fdtrc, stdtr, zeta

# The prior has two parameters, and five with a cubic trend. They need this many features.
FEWEST_MODERATED, FEWEST_FOR_TREND = 10, 100
# Degrees of freedom are kept within these, which stand for none and for infinitely many.
LEAST_DF, MOST_DF = 1e-3, 1e6


@dataclass(frozen=True)
class Estimates:
    """The regressions' results, with features on the last axis.

    There is one stratum, the residuals; or two, within and between subjects.
    An effect's variance is `known` plus the sum over strata of `parts` times `mean_squares`.
    """

    effects: np.ndarray  # effects x features
    unscaled: np.ndarray  # effects x features: the variance that `walds` assume
    parts: np.ndarray  # strata x effects x features
    known: np.ndarray  # effects x features
    testable: np.ndarray  # effects x features
    mean_squares: np.ndarray  # strata x features
    df: np.ndarray  # strata x features
    walds: np.ndarray  # terms x features
    ranks: np.ndarray  # terms x features
    loadings: np.ndarray  # hidden factors x features

    @classmethod
    def join(cls, chunks: list["Estimates"]) -> "Estimates":
        if len(chunks) == 1:
            return chunks[0]
        fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return cls(*(np.concatenate(field, axis=-1) for field in fields))


@dataclass(frozen=True)
class TTests:
    """t tests. Each array is effects x features."""

    effects: np.ndarray
    variances: np.ndarray
    df: np.ndarray
    testable: np.ndarray

    @classmethod
    def of(cls, found: Estimates, levels: np.ndarray | None, views: np.ndarray) -> "TTests":
        """With no `levels`, variances are not moderated."""
        squares, df = found.mean_squares.copy(), found.df.copy()
        if levels is not None:
            for k, stratum in enumerate(zip(found.mean_squares, found.df, strict=True)):
                squares[k], df[k] = moderate(*stratum, *variance_prior(*stratum, levels, views))
        # A stratum with no degrees of freedom takes the largest mean square, and not zero.
        squares = np.where(df > LEAST_DF, squares, squares.max(axis=0) + 1e-100)
        # tau^2 >= 0, so the mean square between subjects is at least that within them.
        parts = found.parts * np.maximum.accumulate(squares)[:, None]
        variances = np.maximum(parts.sum(axis=0) + found.known, 1e-300)
        # T6 (Satterthwaite): a sum of variances v_c has (sum v_c)^2 / sum (v_c^2 / d_c) degrees of
        # freedom.
        inverse_df = ((parts / variances) ** 2 / df.clip(LEAST_DF)[:, None]).sum(axis=0)
        return cls(found.effects, variances, 1 / inverse_df.clip(1 / MOST_DF), found.testable)

    @cached_property
    def p_values(self) -> np.ndarray:
        p_values = 2 * stdtr(self.df, -np.abs(self.effects) / np.sqrt(self.variances))
        return np.where(self.testable, p_values, 1.0)

    @cached_property
    def q_values(self) -> np.ndarray:
        return q_values(self.p_values, self.testable)

    def where(self, chosen: np.ndarray, other: "TTests") -> "TTests":
        """These tests where `chosen`, and the other's elsewhere."""
        if chosen.all() or not chosen.any():
            return self if chosen.any() else other
        names = ("effects", "variances", "df", "testable")
        return TTests(*(np.where(chosen, getattr(self, n), getattr(other, n)) for n in names))


def joint_tests(found: Estimates, tests: TTests, terms: dict[str, np.ndarray]) -> np.ndarray:
    """F, its two degrees of freedom, and p: 4 x terms x features.

    The Wald statistic is for unit noise. It is divided by the mean, over the term's effects, of
    their variance over that which it assumed.
    """
    scales, df = np.empty((2, *found.walds.shape))
    for k, rows in enumerate(terms.values()):
        counted = tests.testable[rows] + 1e-12
        scales[k] = np.average(tests.variances[rows] / found.unscaled[rows], 0, counted)
        df[k] = 1 / np.average(1 / tests.df[rows], 0, counted)
    # T7: F = e' V^-1 e / (rank * scale).
    with np.errstate(over="ignore"):
        statistics = np.where(found.ranks > 0, found.walds, 0) / found.ranks.clip(1) / scales
    return np.array([statistics, found.ranks, df, fdtrc(found.ranks.clip(1), df, statistics)])


def q_values(p_values: np.ndarray, testable: np.ndarray) -> np.ndarray:
    """Within each row. What could not be tested is not counted, and has 1."""
    found = np.ones(p_values.shape)
    for row, each, chosen in zip(found, p_values, testable, strict=True):
        row[chosen] = benjamini_hochberg(each[chosen])
    return found


def variance_prior(
    variances: np.ndarray, df: np.ndarray, levels: np.ndarray, views: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's prior variance and d0, from its view's features.

    The variance follows a trend in `levels`, unless some are NaN.
    """
    prior, prior_df = np.empty(len(views)), np.empty(len(views))
    for view in np.flatnonzero(np.bincount(views)):
        own = views == view
        prior[own], prior_df[own] = _fit_prior(variances[own], df[own], levels[own])
    return prior, prior_df


def moderate(
    variances: np.ndarray, df: np.ndarray, prior: np.ndarray, prior_df: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior variances, and their degrees of freedom."""
    # T5: (d0 s0^2 + d s^2) / (d0 + d), on d0 + d degrees of freedom.
    total = df + prior_df
    return (prior_df * prior + df * variances) / total, total


def _fit_prior(
    variances: np.ndarray, df: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray | float, float]:
    """s0^2 and d0 of the scaled inverse chi-square, by the moments of the log variances."""
    usable = (df >= 0.5) & (variances > 0)
    usual = np.exp(np.log(variances[usable]).mean()) if usable.any() else 1.0
    usable &= variances > 1e-12 * usual
    if (count := usable.sum()) < FEWEST_MODERATED:
        return usual, 1e-300
    # T4: E log s^2 = log s0^2 + b(d / 2) - b(d0 / 2), where b(x) = digamma(x) - log x.
    # Few features differ in their degrees of freedom, and the special functions are slow.
    halves, counts = np.unique(df[usable].round(1) / 2, return_counts=True)
    bias = np.interp(df[usable] / 2, halves, digamma(halves) - np.log(halves))
    logs = np.log(variances[usable]) - bias
    trend = np.full(len(variances), logs.mean())
    known = levels[usable]
    if count >= FEWEST_FOR_TREND and not np.isnan(levels).any() and len(np.unique(known)) > 10:
        # A cubic is not to be trusted beyond the bulk of the levels.
        levels = levels.clip(*np.quantile(known, [0.005, 0.995]))
        trend = np.polynomial.Polynomial.fit(levels[usable], logs, 3)(levels)
    # T4: var log s^2 = trigamma(d / 2) + trigamma(d0 / 2).
    # The trigamma function is zeta(2, x). The trend's own error counts as spread about it.
    spread = np.var(logs - trend[usable], ddof=1)
    excess = np.clip(max(spread - zeta(2, halves) @ counts / count, 0) + spread / count, 2e-3, 1e4)
    half = brentq(lambda x: 1 / zeta(2, x) - 1 / excess, 1e-3, 2e3, rtol=1e-6)
    return np.exp(trend + digamma(half) - np.log(half)), 2 * half


def benjamini_hochberg(p_values: ArrayLike) -> np.ndarray:
    """The q-value of each p-value in a vector. A missing one stays missing and is no test."""
    q_values = np.array(p_values, dtype=float)
    order = np.argsort(q_values)[: np.count_nonzero(~np.isnan(q_values))]
    ratios = q_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values[order] = np.minimum.accumulate(ratios[::-1])[::-1]
    return q_values
