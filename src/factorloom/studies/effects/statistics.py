"""From estimates to moderated t and F tests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtrc, stdtr

from factorloom.studies.effects.moderation import moderate, variance_prior
from factorloom.studies.effects.regression import Estimates
from factorloom.studies.fdr import benjamini_hochberg

FEWEST_FREEDOM, MOST_FREEDOM = 1e-3, 1e6


@dataclass(frozen=True)
class Tests:
    """t tests. Each array is effects x features."""

    effects: np.ndarray
    variances: np.ndarray
    freedom: np.ndarray
    testable: np.ndarray

    @classmethod
    def of(cls, found: Estimates, levels: np.ndarray | None, views: np.ndarray) -> "Tests":
        """With no `levels`, variances are not moderated.

        A sum of variances v_c has (sum v_c)^2 / sum (v_c^2 / d_c) degrees of freedom, as
        Satterthwaite found.
        """
        squares, freedom = found.mean_squares.copy(), found.freedom.copy()
        if levels is not None:
            for k, stratum in enumerate(zip(found.mean_squares, found.freedom, strict=True)):
                squares[k], freedom[k] = moderate(
                    *stratum, *variance_prior(*stratum, levels, views)
                )
        # A variance of which nothing is known must not pass for zero.
        squares = np.where(freedom > FEWEST_FREEDOM, squares, squares.max(axis=0) + 1e-100)
        # The variance between subjects is not negative.
        parts = found.parts * np.maximum.accumulate(squares)[:, None]
        variances = np.maximum(parts.sum(axis=0) + found.known, 1e-300)
        doubt = ((parts / variances) ** 2 / freedom.clip(FEWEST_FREEDOM)[:, None]).sum(axis=0)
        return cls(found.effects, variances, 1 / doubt.clip(1 / MOST_FREEDOM), found.testable)

    @cached_property
    def p_values(self) -> np.ndarray:
        p_values = 2 * stdtr(self.freedom, -np.abs(self.effects) / np.sqrt(self.variances))
        return np.where(self.testable, p_values, 1.0)

    @cached_property
    def q_values(self) -> np.ndarray:
        return q_values(self.p_values, self.testable)

    def where(self, chosen: np.ndarray, other: "Tests") -> "Tests":
        if chosen.all() or not chosen.any():
            return self if chosen.any() else other
        names = ("effects", "variances", "freedom", "testable")
        return Tests(*(np.where(chosen, getattr(self, n), getattr(other, n)) for n in names))


def joint_tests(found: Estimates, tests: Tests, terms: dict[str, np.ndarray]) -> np.ndarray:
    """F, its two degrees of freedom, and p: 4 x terms x features.

    The Wald statistic is for unit noise. It is divided by the mean, over the term's effects, of
    their variance over that which it assumed.
    """
    scales, freedom = np.empty((2, *found.walds.shape))
    for k, rows in enumerate(terms.values()):
        counted = tests.testable[rows] + 1e-12
        scales[k] = np.average(tests.variances[rows] / found.unscaled[rows], 0, counted)
        freedom[k] = 1 / np.average(1 / tests.freedom[rows], 0, counted)
    with np.errstate(over="ignore"):
        statistics = np.where(found.ranks > 0, found.walds, 0) / found.ranks.clip(1) / scales
    return np.array(
        [statistics, found.ranks, freedom, fdtrc(found.ranks.clip(1), freedom, statistics)]
    )


def q_values(p_values: np.ndarray, testable: np.ndarray) -> np.ndarray:
    """Within each row. What could not be tested is not counted, and has 1."""
    found = np.ones(p_values.shape)
    for row, each, chosen in zip(found, p_values, testable, strict=True):
        row[chosen] = benjamini_hochberg(each[chosen])
    return found
