"""What is tested, and the design in the form that least squares takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from factorloom.studies.effects.least_squares import Combinations, Groups, Layout
from factorloom.studies.effects.observations import Observations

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
