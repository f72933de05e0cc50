"""The values of a chunk of features, and the weight of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from factorloom.studies.count_precision import count_precision
from factorloom.studies.effects.least_squares import Centred, Groups, Information, Layout, Solution
from factorloom.studies.effects.observations import Observations

# With fewer degrees of freedom, one sample's noise cannot be told from another's.
FEWEST_FOR_QUALITY = 10
MOST_QUALITY = 3.0


@dataclass(frozen=True)
class Entries:
    values: np.ndarray  # samples x features: zero where missing or censored
    weights: np.ndarray  # samples x features, or if `studies` is given, studies x features (or 1)
    studies: Groups | None = None
    censored: np.ndarray | None = None  # samples x features, unless none is

    @classmethod
    def of(cls, given: Observations, features: slice, precision: np.ndarray | None) -> "Entries":
        """Each feature's weights have a mean of about one."""
        studies = given.by_study
        values, weights = np.asarray(given.values[:, features], float), np.ones((len(studies), 1))
        if given.weights is not None and len(studies) > 1:
            weights = given.weights[:, features]
            means = studies.sizes @ weights / (studies.sizes @ (weights > 0)).clip(1)
            weights = weights / means.clip(1e-300)
        gaps = np.isnan(values)
        censored = None if given.limits is None else values <= given.limits[features]
        if censored is not None and not censored.any():
            censored = None
        if precision is None and censored is None and not gaps.any():
            return cls(values, weights, studies)
        weights = weights[studies.codes] * ~gaps
        if precision is not None:
            weights *= precision[:, features]
        if censored is not None:
            # A study in which nothing was detected says nothing of the effects.
            weights *= (studies.sums(weights * ~censored) > 0)[studies.codes]
            censored, gaps = censored & (weights > 0), gaps | censored
        return cls(np.where(gaps, 0.0, values), weights, None, censored)

    @property
    def each_weight(self) -> np.ndarray:
        """Samples x features."""
        if self.studies is None:
            return self.weights
        return self.weights[self.studies.codes] * np.ones(self.values.shape[1])

    @cached_property
    def centred(self) -> Centred:
        assert self.studies is not None
        return Centred.of(self.studies, self.values)

    def solve(self, layout: Layout) -> Solution:
        """Least squares, of values that are all detected."""
        weights = self.weights if self.studies is None else self.weights[self.studies.codes]
        return Information(layout, weights).solve(self.values)

    def detected(self) -> "Entries":
        weights = self.each_weight
        return Entries(self.values, weights if self.censored is None else weights * ~self.censored)

    def solve_by_study(self, layout: Layout, studies: Groups) -> tuple[Solution, list[np.ndarray]]:
        """Also each study's number of values, their weight, and its weighted sum of squares."""
        sizes, weights = studies.sizes[:, None], self.weights
        if layout.groups is self.studies:
            information = Information(layout, weights, by_group=True)
            solution, squares = information.solve_by_group(self.values, self.centred)
            return solution, [sizes * (weights > 0), sizes * weights, squares * weights]
        solution = self.solve(layout)
        weights = solution.information.weights
        summed = ((weights > 0).astype(float), weights, weights * solution.residuals**2)
        return solution, [studies.sums(each) for each in summed]


def weigh_counts(given: Observations, fitted: np.ndarray, left: np.ndarray | None) -> np.ndarray:
    """The precision of each count, and 1 for other values.

    `left` is one less each sample's leverage. With it, a sample whose residuals are large in all
    genes counts for less. That takes a fit with the factors, or they would pass for its noise.
    """
    assert given.size_factors is not None
    studies, precision = given.by_study, np.ones(given.values.shape, np.float32)
    for view, own in given.by_view(given.counted):
        depths = given.size_factors[:, view] if given.size_factors.ndim > 1 else given.size_factors
        values, means = given.values[:, own], fitted[:, own]
        found = count_precision(values, depths, means)[0]
        if left is not None and left.sum() >= FEWEST_FOR_QUALITY:
            found *= _quality(found * (values - means) ** 2, left)[:, None]
        # The studies' weights already allow for their depths.
        precision[:, own] = found / studies.means(found)[studies.codes]
    return precision


def _quality(squares: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Each sample's precision over the usual one: its residuals' expected squares over theirs."""
    seen = ~np.isnan(squares)
    squares = np.where(seen, squares, 0)
    squares *= left @ seen / squares.sum(axis=0).clip(1e-300)
    quality = (left * seen.sum(axis=1) + FEWEST_FOR_QUALITY) / (
        squares.sum(axis=1) + FEWEST_FOR_QUALITY
    )
    return quality.clip(1 / MOST_QUALITY, MOST_QUALITY)
