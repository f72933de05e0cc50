"""What the tests are given: the values and their weights, the design, and the hypotheses."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from factorloom.studies.design import Design
from factorloom.studies.effects.least_squares import (
    Centred,
    Combinations,
    Groups,
    Information,
    Layout,
    Solution,
)
from factorloom.studies.scales import count_precision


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
        if self.size_factors is None or self.are_counts is None:
            return np.full(self.n_features, self.size_factors is not None)
        return self.are_counts

    @cached_property
    def limited(self) -> np.ndarray:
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


# A covariate's levels take the studies' place as the groups if they are this many more.
MORE_LEVELS = 5


@dataclass(frozen=True)
class Hypotheses:
    """Effects, each tested alone: the encoded columns and then the contrasts.

    Each is scaled to have unit variance in a complete table of unit noise.
    """

    names: list[str]
    units: np.ndarray  # effects: what turns a scaled effect into the covariate's own units
    weights: np.ndarray  # effects x encoded columns: each effect, scaled, in terms of the columns
    terms: dict[str, np.ndarray]  # the effects of each covariate or interaction that has several
    shares: np.ndarray  # effects x studies: where each effect's variance comes from
    basis: np.ndarray  # samples x encoded columns: orthonormal, and centred in each study

    @classmethod
    def of(cls, given: Observations, contrasts: Mapping[str, np.ndarray]) -> "Hypotheses":
        columns, sources = given.design.columns, np.array(given.design.sources)
        weights = np.vstack([np.eye(len(columns)), *contrasts.values()])
        scales = given.encoded.std(axis=0)
        centred = given.by_study.centred(given.encoded / scales)
        inverse_root = np.linalg.inv(np.linalg.cholesky(centred.T @ centred)).T
        basis = centred @ inverse_root
        variances = given.by_study.sums((basis @ (weights / scales @ inverse_root).T) ** 2).T
        units = np.sqrt(variances.sum(axis=1, keepdims=True))
        terms = {name: np.flatnonzero(sources == name) for name in given.design.sources}
        return cls(
            [*columns, *contrasts], units[:, 0], weights / units,
            {name: rows for name, rows in terms.items() if len(rows) > 1},
            variances / units**2, basis,
        )  # fmt: skip

    def leverage(self, scores: np.ndarray) -> np.ndarray:
        """Each sample's, from the covariates and factors, in a complete table without weights."""
        return (self.basis**2).sum(axis=1) + (scores**2).sum(axis=1) / len(scores)


@dataclass(frozen=True)
class Regressors:
    """A layout, and the hypotheses in terms of its coefficients. Hidden factors come last."""

    layout: Layout
    effects: Combinations
    grouped_term: str | None = None
    n_factors: int = 0

    @classmethod
    def of(
        cls, given: Observations, hypotheses: Hypotheses, subjects: Groups | None = None
    ) -> "Regressors":
        """The groups are the subjects, if any, or else the studies or the levels of a covariate."""
        scales, studies = given.encoded.std(axis=0), given.by_study
        dense, weights = (given.encoded - given.encoded.mean(axis=0)) / scales, hypotheses.weights
        levels = {name: len(each or ()) for name, each in given.design.levels.items()}
        largest = max(levels, key=levels.__getitem__)
        if subjects is None and levels[largest] < len(studies) + MORE_LEVELS:
            return cls(Layout(studies, dense), Combinations(weights / scales))
        means = np.eye(len(studies))[studies.codes]
        if subjects is not None:
            effects = np.hstack([np.zeros((len(weights), len(studies))), weights / scales])
            return cls(Layout(subjects, np.hstack([means, dense])), Combinations(effects))
        own = np.array(given.design.sources) == largest
        groups = Groups((given.encoded[:, own] @ np.arange(1, levels[largest])).astype(int))
        on_groups = np.column_stack([-weights[:, own].sum(axis=1), weights[:, own]])
        on_dense = np.hstack(
            [np.zeros((len(weights), len(studies) - 1)), (weights / scales)[:, ~own]]
        )
        layout = Layout(groups, np.hstack([means[:, 1:], dense[:, ~own]]))
        return cls(layout, Combinations(on_dense, sparse.csr_array(on_groups)), largest)

    @property
    def scores(self) -> np.ndarray:
        return self.layout.dense[:, self.layout.dense.shape[1] - self.n_factors :]

    def with_factors(self, scores: np.ndarray) -> "Regressors":
        """`scores` have unit variance."""
        layout = Layout(self.layout.groups, np.hstack([self.layout.dense, scores]))
        dense = np.hstack(
            [self.effects.dense, np.zeros((len(self.effects.dense), scores.shape[1]))]
        )
        return Regressors(
            layout, replace(self.effects, dense=dense), self.grouped_term, scores.shape[1]
        )

    def less_factors(self, alpha: np.ndarray) -> "Regressors":
        """Each effect less the factors' slopes times its row of `alpha`."""
        dense = np.hstack([self.effects.dense[:, : -self.n_factors], -alpha])
        return replace(self, effects=replace(self.effects, dense=dense))

    def term(self, name: str, rows: np.ndarray) -> Combinations:
        """The effects of one term, for a joint test."""
        dense = self.effects.dense[rows]
        if name != self.grouped_term:
            return Combinations(dense)
        # The test is the same at any scale, and is worked out for plain differences of means.
        groups = self.effects.groups[rows]
        scales = groups.diagonal(1)[:, None]
        return Combinations(dense / scales, sparse.csr_array(groups / scales))
