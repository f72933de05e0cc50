"""What the tests are given: the values, what is known of them, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from factorloom.studies.design import Design
from factorloom.studies.effects.least_squares import (
    Centred,
    GroupedDesign,
    Groups,
    Information,
    LeastSquaresFit,
)
from factorloom.studies.scales import count_precision

# The prior degrees of freedom of a sample's own variance. With fewer residual ones than this, one
# sample's noise cannot be told from another's.
SAMPLE_PRIOR_DF = 10
# By convention, no sample counts for over three times the usual weight, or under a third.
MOST_SAMPLE_WEIGHT = 3.0


@dataclass(frozen=True)
class Observations:
    """A table and all that is known of its samples. No array is written to.

    Codes run from zero and leave none out.
    """

    values: np.ndarray  # samples x features, on the fitted scale; NaN where missing or stray
    design: Design
    encoded: np.ndarray  # samples x the design's columns, in their own units
    studies: np.ndarray  # samples: codes
    weights: np.ndarray | None = None  # studies x features: inverse variances; 0 if unmeasured
    scores: np.ndarray | None = None  # samples x hidden factors
    limits: np.ndarray | None = None  # features: values at or under these are censored
    size_factors: np.ndarray | None = None  # samples, or samples x views
    are_counts: np.ndarray | None = None  # features; with size factors and no mask, all are
    subjects: np.ndarray | None = None  # samples: codes
    views: np.ndarray | None = None  # features: codes

    @property
    def n_features(self) -> int:
        return self.values.shape[1]

    @cached_property
    def by_study(self) -> Groups:
        return Groups(self.studies)

    @cached_property
    def by_subject(self) -> Groups | None:
        """None unless some subject has several samples."""
        if self.subjects is None or self.subjects.max() + 1 == len(self.subjects):
            return None
        return Groups(self.subjects)

    @cached_property
    def view_codes(self) -> np.ndarray:
        return np.zeros(self.n_features, dtype=int) if self.views is None else self.views

    @cached_property
    def counted(self) -> np.ndarray:
        """The features that are counts."""
        if self.size_factors is None or self.are_counts is None:
            return np.full(self.n_features, self.size_factors is not None)
        return self.are_counts

    @cached_property
    def limited(self) -> np.ndarray:
        """The features that have a detection limit."""
        return np.zeros(self.n_features, bool) if self.limits is None else self.limits > -np.inf

    @cached_property
    def levels(self) -> np.ndarray:
        """The mean of a count or an intensity, with which its variance falls. NaN for the rest."""
        levels = np.full(self.n_features, np.nan)
        if (chosen := self.counted | self.limited).any():
            seen = self.values > (-np.inf if self.limits is None else self.limits)
            means = self.values.sum(axis=0, where=seen) / seen.sum(axis=0).clip(1)
            levels[chosen] = means[chosen]
        return levels

    def by_view(self, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each view that has chosen features, and their positions."""
        for view in np.unique(self.view_codes[chosen]):
            yield view, np.flatnonzero(chosen & (self.view_codes == view))


@dataclass(frozen=True)
class WeightedValues:
    """A chunk of features, with the weights of (T1)."""

    values: np.ndarray  # samples x features: zero where missing or censored
    weights: np.ndarray  # samples x features, or if `studies` is given, studies x features (or 1)
    studies: Groups | None = None
    censored: np.ndarray | None = None  # samples x features, unless none is

    @classmethod
    def of(
        cls, given: Observations, features: slice, precision: np.ndarray | None
    ) -> "WeightedValues":
        """Each feature's weights have a mean of about one."""
        studies = given.by_study
        values = np.asarray(given.values[:, features], float)
        weights = np.ones((len(studies), 1))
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
            gaps |= censored
            censored &= weights > 0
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

    def solve(self, design: GroupedDesign) -> LeastSquaresFit:
        """Least squares, of values that are all detected."""
        weights = self.weights if self.studies is None else self.weights[self.studies.codes]
        return Information(design, weights).solve(self.values)

    def detected(self) -> "WeightedValues":
        """With no weight on the censored values."""
        weights = self.each_weight
        return WeightedValues(
            self.values, weights if self.censored is None else weights * ~self.censored
        )

    def solve_by_study(
        self, design: GroupedDesign, studies: Groups
    ) -> tuple[LeastSquaresFit, list[np.ndarray]]:
        """Also each study's number of values, their weight, and its weighted sum of squares."""
        sizes, weights = studies.sizes[:, None], self.weights
        if design.groups is self.studies:
            information = Information(design, weights, by_group=True)
            solution, squares = information.solve_by_group(self.values, self.centred)
            return solution, [sizes * (weights > 0), sizes * weights, squares * weights]
        solution = self.solve(design)
        weights = solution.information.weights
        summed = ((weights > 0).astype(float), weights, weights * solution.residuals**2)
        return solution, [studies.sums(each) for each in summed]


def count_weights(given: Observations, fitted: np.ndarray, df: np.ndarray | None) -> np.ndarray:
    """Samples x features: each count's precision (O3) about its `fitted` mean, or else 1.

    `df` is one less each sample's leverage. With it, a sample whose residuals are large in all
    genes counts for less. That takes a fit with the factors, or they would pass for its noise.
    Without it, random labels on `lcl` in benchmarks/studies_tests.py give false calls.
    """
    assert given.size_factors is not None
    studies, precision = given.by_study, np.ones(given.values.shape, np.float32)
    for view, own in given.by_view(given.counted):
        depths = given.size_factors[:, view] if given.size_factors.ndim > 1 else given.size_factors
        values, means = given.values[:, own], fitted[:, own]
        found = count_precision(values, depths, means)[0]
        if df is not None and df.sum() >= SAMPLE_PRIOR_DF:
            found *= _sample_weights(found * (values - means) ** 2, df)[:, None]
        # The studies' weights already allow for their depths.
        precision[:, own] = found / studies.means(found)[studies.codes]
    return precision


def _sample_weights(squares: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Each sample's precision over the usual one: its residuals' expected squares over theirs."""
    seen = ~np.isnan(squares)
    squares = np.where(seen, squares, 0)
    squares *= df @ seen / squares.sum(axis=0).clip(1e-300)
    weights = (df * seen.sum(axis=1) + SAMPLE_PRIOR_DF) / (squares.sum(axis=1) + SAMPLE_PRIOR_DF)
    return weights.clip(1 / MOST_SAMPLE_WEIGHT, MOST_SAMPLE_WEIGHT)
