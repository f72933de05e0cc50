"""Every feature's regression, a chunk of features at a time.

A chunk is fitted by weighted least squares, by Tobit regression if it has censored values, and as
a mixed model if subjects have several samples.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from factorloom.studies.effects.inputs import Hypotheses, Observations, Regressors
from factorloom.studies.effects.least_squares import (
    Centred,
    GroupedDesign,
    Groups,
    Information,
    LeastSquaresFit,
    MixedFit,
)
from factorloom.studies.effects.moderation import Estimates, moderate, variance_prior
from factorloom.studies.effects.tobit import Detection, TobitFit, loo_predictions, soft_limit
from factorloom.studies.scales import count_precision

# A chunk's largest array has this many numbers (16 MB), unless that leaves it under 32 features.
CHUNK, FEWEST_IN_CHUNK = 2_000_000, 32
# A table of up to this many chunks has them kept from one pass to the next.
MOST_KEPT = 5
# An effect with this many times its usual variance is held only by the ridge, not by the values.
UNDETERMINED = 1e6
# The degrees of freedom of a weakly informative prior on a variance, by convention.
WEAK_PRIOR_DF = 4
# A held-out prediction with this many times the noise's variance is not used.
MOST_PREDICTION_VARIANCE = 10
# The prior degrees of freedom of a sample's own variance. With fewer residual ones than this, one
# sample's noise cannot be told from another's.
SAMPLE_PRIOR_DF = 10
# By convention, no sample counts for over three times the usual weight, or under a third.
MOST_SAMPLE_WEIGHT = 3.0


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


@dataclass(frozen=True)
class ChunkFit:
    """One chunk's regressions, from which any effect can be read."""

    solution: LeastSquaresFit
    mean_squares: np.ndarray  # strata x features
    df: np.ndarray  # strata x features
    sandwich: np.ndarray | float = 1.0  # effects x features: the sandwich over the plain variance
    tobit: TobitFit | None = None
    mixed: MixedFit | None = None

    def strata(self, features: slice) -> list[np.ndarray]:
        """Each stratum's weighted residuals: samples, or subjects, x features."""
        solution, information = self.solution, self.solution.information
        groups, weights = information.design.groups, information.weights
        roots = np.sqrt(np.broadcast_to(weights, (len(weights), self.df.shape[1]))[:, features])
        residuals = solution.residuals_of(features)
        residuals = residuals * (roots[groups.codes] if information.by_group else roots)
        if self.mixed is None:
            return [residuals]
        return [groups.centred(residuals), solution.intercepts[:, features]]

    def estimates(self, regressors: Regressors, terms: dict[str, np.ndarray]) -> Estimates:
        solution, wanted = self.solution, regressors.effects
        effects = solution.effects(wanted)
        unscaled = np.broadcast_to(solution.information.variances(wanted), effects.shape)
        parts = (unscaled * self.sandwich)[None]
        known = np.zeros(effects.shape)
        testable = unscaled < UNDETERMINED
        if self.mixed is not None:
            parts = self.mixed.parts(wanted, unscaled)
        elif self.tobit is not None:
            # A soft limit's zeta^2 is known from the whole table, and needs no degrees of freedom.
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
            testable &= self.tobit.df > 0
            ranks *= self.tobit.df > 0
        loadings = solution.slopes[len(solution.slopes) - regressors.n_factors :]
        return Estimates(
            effects, unscaled, parts, known, testable, self.mean_squares, self.df, walds,
            ranks, loadings,
        )  # fmt: skip


class FeatureRegressions:
    """A table's fits under any regressors, and what they share.

    `marginal` are the regressors without hidden factors, and `independent` the same with the
    subjects ignored.
    """

    def __init__(
        self, given: Observations, hypotheses: Hypotheses, weighs_counts: bool, chunk_size: int
    ) -> None:
        self.given, self.hypotheses, self.chunk_size = given, hypotheses, chunk_size
        self.independent = self.marginal = Regressors.of(given, hypotheses)
        if given.by_subject is not None:
            self.marginal = Regressors.of(given, hypotheses, given.by_subject)
        self.precision: np.ndarray | None = None
        self._kept: dict[tuple[int, ...], WeightedValues] = {}
        if weighs_counts and given.counted.any():
            self.precision = _count_weights(given, self._fitted(self.independent), None)

    def given_factors(self, scores: np.ndarray) -> "FeatureRegressions":
        """With counts weighed anew: the factors change their means, and what is left as noise."""
        if self.precision is None:
            return self
        studies, other = self.given.by_study, copy(self)
        df = (1 - 1 / studies.sizes[studies.codes] - self.hypotheses.leverage(scores)).clip(0)
        fitted = self._fitted(self.independent.with_factors(scores))
        other.precision, other._kept = _count_weights(self.given, fitted, df), {}
        return other

    def chunks(self, regressors: Regressors, least: int = 0, step: int = 1) -> list[slice]:
        """Of every `step`-th feature. `least` is how many numbers a feature needs in any case."""
        design, n_effects = regressors.design, len(self.hypotheses.names)
        n_samples, width = design.dense.shape
        largest = max(n_samples, width * max(width, len(design.groups), n_effects), least)
        size = max(self.chunk_size // largest, FEWEST_IN_CHUNK) * step
        return [slice(start, start + size, step) for start in range(0, self.given.n_features, size)]

    def fit(self, regressors: Regressors, features: slice) -> ChunkFit:
        chunk, has_subjects = self._chunk(features), self.given.by_subject is not None
        if chunk.censored is None:
            if has_subjects:
                return _fit_mixed(regressors.design, chunk.values, chunk.each_weight, None)
            return self._fit_least_squares(regressors, chunk)
        n_coefficients = len(self.given.by_study) + self.given.encoded.shape[1]
        tobit = TobitFit.of(
            self.independent.with_factors(regressors.scores).design, chunk.values, chunk.weights,
            chunk.censored, self.detection.take(features), len(chunk.values) / n_coefficients,
        )  # fmt: skip
        if has_subjects:
            weights = tobit.solution.information.weights
            return _fit_mixed(regressors.design, tobit.values, weights, tobit)
        return ChunkFit(tobit.solution, tobit.mean_square[None], tobit.df[None], tobit=tobit)

    def _fit_least_squares(self, regressors: Regressors, chunk: WeightedValues) -> ChunkFit:
        solution, sums = chunk.solve_by_study(regressors.design, self.given.by_study)
        counts, totals, squares = sums
        df = (counts.sum(axis=0) - solution.information.rank) * np.ones(squares.shape[1])
        mean_square = squares.sum(axis=0) / df.clip(1)
        sandwich = self._sandwich(regressors, squares / mean_square.clip(1e-300), counts, totals)
        return ChunkFit(solution, mean_square[None], df[None], sandwich)

    def weighted_residuals(self, most: int) -> np.ndarray:
        """Of at most so many features, without the hidden factors, and zero in gaps."""
        found = []
        for chunk in self.chunks(self.independent, step=self.given.n_features // most + 1):
            weighted = WeightedValues.of(self.given, chunk, self.precision).detected()
            residuals = weighted.solve(self.independent.design).residuals * np.sqrt(
                weighted.weights
            )
            found.append(residuals)
        return np.hstack(found)

    def _chunk(self, features: slice) -> WeightedValues:
        key = features.indices(self.given.n_features)
        weighted = self._kept.get(key) or WeightedValues.of(self.given, features, self.precision)
        if self.given.values.size <= MOST_KEPT * self.chunk_size and len(self._kept) < MOST_KEPT:
            self._kept[key] = weighted
        return weighted

    def _fitted(self, regressors: Regressors) -> np.ndarray:
        chunks = (WeightedValues.of(self.given, each, None) for each in self.chunks(regressors))
        return np.hstack([each.values - each.solve(regressors.design).residuals for each in chunks])

    def _sandwich(
        self, regressors: Regressors, squares: np.ndarray, counts: np.ndarray, totals: np.ndarray
    ) -> np.ndarray | float:
        """Effects x features: the factor that corrects a variance for misjudged study weights.

        The weights are shrunk and include the factors' variance, so they may be wrong for the
        residuals. The arguments are studies x features; `squares` are over the pooled mean square.
        """
        studies = self.given.by_study
        if len(studies) == 1:
            return 1.0
        leverage = studies.sums(self.hypotheses.leverage(regressors.scores))[:, None]
        df = (counts - 1 - leverage).clip(1e-3) * (counts > 1)
        df = df * (squares.sum(axis=0) / df.sum(axis=0).clip(1e-9))
        # T3: sum_s share_s (squares_s + d) / (df_s + d), with the shares summing to one.
        ratios = (squares + WEAK_PRIOR_DF) / (df + WEAK_PRIOR_DF)
        shares, usual = self.hypotheses.shares + 1e-12, totals / studies.sizes[:, None] + 1e-200
        return shares @ (usual * ratios) / (shares @ usual)

    @cached_property
    def detection(self) -> Detection:
        """The thresholds of (T11), and a prior for the variance, from the detected values alone."""
        given = self.given
        assert given.limits is not None
        predicted, variance_factors = np.empty((2, *given.values.shape), np.float32)
        squares, df = np.empty((2, given.n_features))
        for chunk in self.chunks(self.independent, self.independent.design.dense.size):
            weighted = WeightedValues.of(given, chunk, self.precision).detected()
            solution = weighted.solve(self.independent.design)
            squares[chunk] = (weighted.weights * solution.residuals**2).sum(axis=0)
            df[chunk] = (weighted.weights > 0).sum(axis=0) - solution.information.rank
            predicted[:, chunk], variance_factors[:, chunk] = loo_predictions(
                solution, weighted.values
            )
        predicted[(variance_factors > MOST_PREDICTION_VARIANCE) | np.isnan(given.values)] = np.nan
        own = squares / df.clip(1)
        prior, prior_df = variance_prior(own, df, given.levels, given.view_codes)
        # Detected values are selected, so the prior that they give is kept weak.
        prior_df = prior_df.clip(max=WEAK_PRIOR_DF)
        variance_factors *= moderate(own, df, prior, prior_df)[0].clip(1e-12 * prior)
        thresholds, threshold_variance = given.limits.astype(float), np.zeros(given.n_features)
        for _, chosen in given.by_view(given.limited):
            limits = given.limits[chosen]
            censored = given.values[:, chosen] <= limits
            if found := soft_limit(
                predicted[:, chosen], variance_factors[:, chosen], censored, limits
            ):
                thresholds[chosen], threshold_variance[chosen] = found
        return Detection(thresholds, threshold_variance, prior, prior_df)


def _fit_mixed(
    design: GroupedDesign, values: np.ndarray, weights: np.ndarray, tobit: TobitFit | None
) -> ChunkFit:
    mixed = MixedFit.of(design, values, weights)
    mean_squares, df = mixed.squares / mixed.df.clip(1), mixed.df
    if tobit is not None:
        # Working values scatter less than measured ones, and are worth fewer degrees of freedom.
        total = df.sum(axis=0).clip(1)
        pooled = (mixed.squares.sum(axis=0) / total).clip(1e-300)
        mean_squares = mean_squares / pooled * tobit.mean_square
        df = df * tobit.df / total
    return ChunkFit(mixed.solution, mean_squares, df, tobit=tobit, mixed=mixed)


def _count_weights(given: Observations, fitted: np.ndarray, df: np.ndarray | None) -> np.ndarray:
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
