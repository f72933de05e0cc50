"""Every feature's regression, a chunk of features at a time, and its moderated t and F tests."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import fdtrc, stdtr

from factorloom.studies.effects.least_squares import Layout, MixedFit, Solution
from factorloom.studies.effects.moderation import benjamini_hochberg, moderate, variance_prior
from factorloom.studies.effects.observations import (
    Entries,
    Hypotheses,
    Observations,
    Regressors,
    weigh_counts,
)
from factorloom.studies.effects.tobit import Detection, TobitFit, held_out, soft_limit

# The numbers in a chunk's largest array, and the fewest features for which products are quick.
CHUNK, FEWEST_IN_CHUNK = 2_000_000, 32
# A table of up to this many chunks has them kept from one pass to the next.
MOST_KEPT = 5
# An effect with this many times its usual variance is one that the values do not determine.
UNDETERMINED = 1e6
# A study's residual variance is pulled towards the feature's by this many degrees of freedom.
STUDY_PULL = 4
# Censored values are weighed under a prior for the variance that is no stronger than this.
MOST_STRENGTH = 4
# A prediction with this many times the noise's variance is none.
MOST_SPREAD = 10


@dataclass(frozen=True)
class Estimates:
    """Features are on the last axis. A stratum is the residual one, or within or between subjects.

    An effect's variance is `known` plus the sum over strata of `parts` times `mean_squares`.
    """

    effects: np.ndarray  # effects x features
    unscaled: np.ndarray  # effects x features: the variance that `walds` assume
    parts: np.ndarray  # strata x effects x features
    known: np.ndarray  # effects x features
    testable: np.ndarray  # effects x features
    mean_squares: np.ndarray  # strata x features
    freedom: np.ndarray  # strata x features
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
class Fit:
    """One chunk's regressions, from which any effect can be read."""

    solution: Solution
    mean_squares: np.ndarray  # strata x features
    freedom: np.ndarray  # strata x features
    widening: np.ndarray | float = 1.0  # effects x features: the sandwich over the plain variance
    tobit: TobitFit | None = None
    mixed: MixedFit | None = None

    def strata(self, features: slice) -> list[np.ndarray]:
        """Each stratum's weighted residuals: samples, or subjects, x features."""
        solution, information = self.solution, self.solution.information
        groups, weights = information.layout.groups, information.weights
        roots = np.sqrt(
            np.broadcast_to(weights, (len(weights), self.freedom.shape[1]))[:, features]
        )
        residuals = solution.residuals_of(features)
        residuals = residuals * (roots[groups.codes] if information.by_group else roots)
        if self.mixed is None:
            return [residuals]
        return [groups.centred(residuals), solution.intercepts[:, features]]

    def estimates(self, regressors: Regressors, terms: dict[str, np.ndarray]) -> Estimates:
        solution, wanted = self.solution, regressors.effects
        effects = solution.effects(wanted)
        unscaled = np.broadcast_to(solution.information.variances(wanted), effects.shape)
        parts, known = (unscaled * self.widening)[None], np.zeros(effects.shape)
        testable = unscaled < UNDETERMINED
        if self.mixed is not None:
            parts = self.mixed.parts(wanted, unscaled)
        elif self.tobit is not None:
            share = self.tobit.censored_share(wanted, unscaled)
            known = unscaled * share * self.tobit.soft_share * self.tobit.variance
            parts = parts * (1 - share * self.tobit.soft_share)
            # Two groups in which nothing was detected cannot be compared.
            testable &= share < 1 - 1e-5
        walds, ranks = np.zeros((2, len(terms), effects.shape[1]))
        for k, (name, rows) in enumerate(terms.items()):
            walds[k], ranks[k] = solution.wald(regressors.term(name, rows), UNDETERMINED)
        if self.tobit is not None:
            # A detection with no replicate is too often a false identification.
            testable, ranks = testable & (self.tobit.freedom > 0), ranks * (self.tobit.freedom > 0)
        loadings = solution.slopes[len(solution.slopes) - regressors.n_factors :]
        return Estimates(
            effects, unscaled, parts, known, testable, self.mean_squares, self.freedom, walds,
            ranks, loadings,
        )  # fmt: skip


class Regression:
    """A table's fits under any regressors, and what they share."""

    def __init__(self, given: Observations, hypotheses: Hypotheses, weighs_counts: bool) -> None:
        self.given, self.hypotheses = given, hypotheses
        self.independent = self.marginal = Regressors.of(given, hypotheses)
        if given.by_subject is not None:
            self.marginal = Regressors.of(given, hypotheses, given.by_subject)
        self.precision: np.ndarray | None = None
        self._kept: dict[tuple[int, ...], Entries] = {}
        if weighs_counts and given.counted.any():
            self.precision = weigh_counts(given, self._fitted(self.independent), None)

    def given_factors(self, scores: np.ndarray) -> "Regression":
        """With counts weighed anew: the factors change their means, and what is left as noise."""
        if self.precision is None:
            return self
        studies, other = self.given.by_study, copy(self)
        left = (1 - 1 / studies.sizes[studies.codes] - self.hypotheses.leverage(scores)).clip(0)
        fitted = self._fitted(self.independent.with_factors(scores))
        other.precision, other._kept = weigh_counts(self.given, fitted, left), {}
        return other

    def chunks(self, regressors: Regressors, least: int = 0, step: int = 1) -> list[slice]:
        """`least` is the room that each feature needs in any case."""
        layout, n_effects = regressors.layout, len(self.hypotheses.names)
        n_samples, width = layout.dense.shape
        largest = max(n_samples, width * max(width, len(layout.groups), n_effects), least)
        size = max(CHUNK // largest, FEWEST_IN_CHUNK) * step
        return [slice(start, start + size, step) for start in range(0, self.given.n_features, size)]

    def fit(self, regressors: Regressors, features: slice) -> Fit:
        given, tobit = self.given, None
        entries = self._entries(features)
        if entries.censored is not None:
            per_mean = len(given.values) / (len(given.by_study) + given.encoded.shape[1])
            tobit = TobitFit.of(
                self.independent.with_factors(regressors.scores).layout, entries.values,
                entries.weights, entries.censored, self.detection.take(features), per_mean,
            )  # fmt: skip
            if given.by_subject is None:
                return Fit(
                    tobit.solution, tobit.mean_square[None], tobit.freedom[None], tobit=tobit
                )
            entries = Entries(tobit.values, tobit.solution.information.weights)
        if given.by_subject is not None:
            return _mixed(regressors.layout, entries.values, entries.each_weight, tobit)
        solution, (counts, totals, squares) = entries.solve_by_study(
            regressors.layout, given.by_study
        )
        freedom = (counts.sum(axis=0) - solution.information.rank) * np.ones(squares.shape[1])
        mean_square = squares.sum(axis=0) / freedom.clip(1)
        widening = self._sandwich(regressors, squares / mean_square.clip(1e-300), counts, totals)
        return Fit(solution, mean_square[None], freedom[None], widening)

    def weighted_residuals(self, most: int) -> np.ndarray:
        """Of at most so many features, without the hidden factors, and zero in gaps."""
        found = []
        for chunk in self.chunks(self.independent, step=self.given.n_features // most + 1):
            entries = Entries.of(self.given, chunk, self.precision).detected()
            residuals = entries.solve(self.independent.layout).residuals * np.sqrt(entries.weights)
            found.append(residuals)
        return np.hstack(found)

    def _entries(self, features: slice) -> Entries:
        key = features.indices(self.given.n_features)
        entries = self._kept.get(key) or Entries.of(self.given, features, self.precision)
        if self.given.values.size <= MOST_KEPT * CHUNK and len(self._kept) < MOST_KEPT:
            self._kept[key] = entries
        return entries

    def _fitted(self, regressors: Regressors) -> np.ndarray:
        chunks = (Entries.of(self.given, each, None) for each in self.chunks(regressors))
        return np.hstack([each.values - each.solve(regressors.layout).residuals for each in chunks])

    def _sandwich(
        self, regressors: Regressors, squares: np.ndarray, counts: np.ndarray, totals: np.ndarray
    ) -> np.ndarray | float:
        """The weights are steadied, and include the factors, so they may misjudge a study's noise.

        Each study's own residual variance counts by the study's share in the effect's variance.
        """
        studies = self.given.by_study
        if len(studies) == 1:
            return 1.0
        leverage = studies.sums(self.hypotheses.leverage(regressors.scores))[:, None]
        freedom = (counts - 1 - leverage).clip(1e-3) * (counts > 1)
        freedom = freedom * (squares.sum(axis=0) / freedom.sum(axis=0).clip(1e-9))
        ratios = (squares + STUDY_PULL) / (freedom + STUDY_PULL)
        shares, usual = self.hypotheses.shares + 1e-12, totals / studies.sizes[:, None] + 1e-200
        return shares @ (usual * ratios) / (shares @ usual)

    @cached_property
    def detection(self) -> Detection:
        given = self.given
        assert given.limits is not None
        predicted, spreads = np.empty((2, *given.values.shape), np.float32)
        squares, freedom = np.empty((2, given.n_features))
        for chunk in self.chunks(self.independent, self.independent.layout.dense.size):
            entries = Entries.of(given, chunk, self.precision).detected()
            solution = entries.solve(self.independent.layout)
            squares[chunk] = (entries.weights * solution.residuals**2).sum(axis=0)
            freedom[chunk] = (entries.weights > 0).sum(axis=0) - solution.information.rank
            predicted[:, chunk], spreads[:, chunk] = held_out(solution, entries.values)
        predicted[(spreads > MOST_SPREAD) | np.isnan(given.values)] = np.nan
        own = squares / freedom.clip(1)
        prior, strength = variance_prior(own, freedom, given.levels, given.view_codes)
        strength = strength.clip(max=MOST_STRENGTH)
        spreads *= moderate(own, freedom, prior, strength)[0].clip(1e-12 * prior)
        thresholds, softness = given.limits.astype(float), np.zeros(given.n_features)
        for _, chosen in given.by_view(given.limited):
            limits = given.limits[chosen]
            censored = given.values[:, chosen] <= limits
            if found := soft_limit(predicted[:, chosen], spreads[:, chosen], censored, limits):
                thresholds[chosen], softness[chosen] = found
        return Detection(thresholds, softness, prior, strength)


def _mixed(layout: Layout, values: np.ndarray, weights: np.ndarray, tobit: TobitFit | None) -> Fit:
    mixed = MixedFit.of(layout, values, weights)
    mean_squares, freedom = mixed.squares / mixed.freedom.clip(1), mixed.freedom
    if tobit is not None:
        # Working values scatter less than measured ones, and are worth fewer degrees of freedom.
        total = freedom.sum(axis=0).clip(1)
        pooled = (mixed.squares.sum(axis=0) / total).clip(1e-300)
        mean_squares = mean_squares / pooled * tobit.mean_square
        freedom = freedom * tobit.freedom / total
    return Fit(mixed.solution, mean_squares, freedom, tobit=tobit, mixed=mixed)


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
