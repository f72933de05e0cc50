"""Effects adjusted for hidden factors.

A hidden factor that is correlated with a covariate adds its loadings to that covariate's effects:

    b_j = beta_j + gamma_j . alpha + error.    (T8)

Each feature's regression on the covariates and the factors' scores gives b and gamma. If most beta
are zero, a robust regression of b on gamma gives alpha (Wang, Zhao, Hastie and Owen, 2017). Then
b_j - gamma_j . alpha is one more combination of the feature's coefficients, whatever its weights
and gaps, and alpha's error adds gamma_j' cov(alpha) gamma_j to its variance.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from factorloom.studies.effects.inputs import Regressors
from factorloom.studies.effects.moderation import Estimates, TTests
from factorloom.studies.effects.regression import MOST_KEPT, ChunkFit, FeatureRegressions

# The limits below are conventions. benchmarks/studies_tests.py measures the FDR that they give.
# The regression of effects on loadings needs 100 features, and 20 for each factor.
FEWEST_FEATURES, FEATURES_PER_FACTOR, MOST_FACTORS = 100, 20, 50
# Factors may use these shares of the residual degrees of freedom: the table's, and those that a
# feature's gaps leave it.
MOST_DF_SHARE, MOST_OWN_DF_SHARE = 1 / 3, 0.6
# Subsamples of the features that bound the time to rank the factors, to estimate alpha, and to
# measure the correlation of residuals. The last needs at least 20.
RANKING_FEATURES, ALPHA_FEATURES, MOST_CORRELATED, FEWEST_CORRELATED = 2_000, 10_000, 200, 20
# A factor must exceed the Marchenko-Pastur edge by this ratio, as unequal repeats blur the edge.
EDGE_MARGIN = 1.2
# Where more of the features than this are called, the robust regression nears its breakdown point.
MOST_CHANGED = 0.3
# A covariate that the factors explain more of than this, such as tumour against normal tissue, is
# more likely their cause than confounded with them. Adjusting would erase its effects.
MOST_EXPLAINED = 0.6
# The null's variance may move by this many of its standard deviations.
MOST_DEVIATIONS = 3
# For each feature that is called, between these numbers have changed: a power of a third to one.
CHANGED_PER_CALL = (3, 1)
# Tukey's biweight at 95% Gaussian efficiency, in standard deviations, and its most iterations.
BIWEIGHT, REWEIGHTINGS = 4.685, 12
MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Adjusted:
    estimates: Estimates
    tests: TTests
    inseparable: np.ndarray  # effects: those that cannot be told from the factors'
    scarce: np.ndarray  # features: those with too few values to spare for the factors


def adjust(regression: FeatureRegressions, marginal: Estimates) -> Adjusted | None:
    """None if there are too few samples or features."""
    given, scores = regression.given, _factor_scores(regression)
    n_factors, df = scores.shape[1], marginal.df.sum(axis=0)
    if not n_factors:
        return None
    scarce = n_factors > MOST_OWN_DF_SHARE * df
    regressors = regression.marginal.with_factors(scores)
    regression = regression.given_factors(scores)
    chunks = regression.chunks(regressors)

    # A small table is fitted once. A large one's fits are too large to keep.
    @lru_cache(MOST_KEPT if len(chunks) <= MOST_KEPT else 0)
    def fit(start: int, stop: int) -> ChunkFit:
        return regression.fit(regressors, slice(start, stop))

    def estimates(
        wanted: Regressors, chunks: list[slice], terms: dict[str, np.ndarray]
    ) -> Estimates:
        fits = (fit(chunk.start, chunk.stop) for chunk in chunks)
        return Estimates.join([each.estimates(wanted, terms) for each in fits])

    # 1. b and gamma on a subsample of the features, and from them alpha.
    some = chunks[:: given.n_features // ALPHA_FEATURES + 1]
    chosen = np.concatenate([np.arange(*chunk.indices(given.n_features)) for chunk in some])
    first = estimates(regressors, some, {})
    usable = first.testable & ~scarce[chosen]
    too_few = usable.sum(axis=1) < FEWEST_FEATURES
    if too_few.all():
        return None
    start = TTests.of(first, given.levels[chosen], given.view_codes[chosen])
    alpha, covariances = _estimate_alpha(start, first.loadings, usable, len(scores))

    # 2. T9: test b - gamma . alpha, whose variance gains gamma' cov(alpha) gamma.
    found = estimates(regressors.less_factors(alpha), chunks, regression.hypotheses.terms)
    alpha_variance = np.array(
        [(each @ found.loadings * found.loadings).sum(axis=0) for each in covariances]
    )
    # The scores were fitted to these same features, which costs each a share K / p of its df.
    df_share = 1 - n_factors / given.n_features
    found = replace(
        found, known=found.known + alpha_variance, mean_squares=found.mean_squares / df_share,
        df=found.df * df_share * ~scarce, testable=found.testable & ~scarce,
    )  # fmt: skip
    tests = TTests.of(found, given.levels, given.view_codes)
    called = (tests.q_values < 0.05).sum(axis=1)

    # 3. The effects that cannot be told from the factors'. The adjustment inflates a variance by
    # 1 / (1 - R^2), where R^2 is that of the covariate on the factors.
    ratios = found.unscaled[:, chosen] / first.unscaled
    inflation = np.array([_median(each[own], 1) for each, own in zip(ratios, usable, strict=True)])
    explained = 1 - 1 / (inflation * (1 - n_factors / df.max()))
    too_many = called > MOST_CHANGED * tests.testable.sum(axis=1)

    # 4. The width of the null.
    spaced = slice(None, None, given.n_features // MOST_CORRELATED + 1)
    if len(chunks) == 1:
        correlation = _residual_correlation(fit(0, chunks[0].stop), spaced)
    else:
        correlation = _residual_correlation(regression.fit(regressors, spaced), slice(None))
    used = marginal.df.max(axis=1) - first.df.max(axis=1)
    tests = _with_empirical_null(tests, called, correlation, used)
    return Adjusted(found, tests, too_few | too_many | (explained > MOST_EXPLAINED), scarce)


def _factor_scores(regression: FeatureRegressions) -> np.ndarray:
    """The scores that the degrees of freedom allow: uncorrelated, and of unit variance."""
    given, studies = regression.given, regression.given.by_study
    assert given.scores is not None
    n_samples, basis = len(given.scores), regression.hypotheses.basis
    most = min(given.n_features // FEATURES_PER_FACTOR, MOST_FACTORS)
    if given.n_features < FEWEST_FEATURES:
        return given.scores[:, :0]
    scores = studies.centred(given.scores)
    scores -= basis @ (basis.T @ scores)
    df, scale = n_samples - len(studies) - basis.shape[1], np.abs(given.scores).max()
    if (subjects := given.by_subject) is None:
        scores, allowed = _orthonormal(scores, scale), int(min(most, MOST_DF_SHARE * df))
        if scores.shape[1] > allowed:
            residuals = regression.weighted_residuals(RANKING_FEATURES)
            scores = _ranked(scores, residuals)[0][:, :allowed]
        return scores * np.sqrt(n_samples)

    # Scores that vary a little within subjects could explain all that lies between them, at no
    # cost in that stratum's degrees of freedom. So each stratum gets scores of its own.
    fixed = np.hstack([np.eye(len(studies))[studies.codes], basis])
    varying = _orthonormal(subjects.centred(fixed), 1.0)
    both = np.hstack([scores, regression.weighted_residuals(RANKING_FEATURES)])
    within, n_within = subjects.centred(both), n_samples - len(subjects) - varying.shape[1]
    strata = (
        (within - varying @ (varying.T @ within), n_within),
        (both - within, df - n_within),
    )
    found = []
    for part, count in strata:
        own, residuals = np.hsplit(part, [scores.shape[1]])
        own, shares = _ranked(_orthonormal(own, scale), residuals)
        # The model takes each subject for a factor. A true one lies beyond the Marchenko-Pastur
        # edge, (1 + sqrt(n / p))^2.
        real = (shares * count > EDGE_MARGIN * (1 + np.sqrt(count / residuals.shape[1])) ** 2).sum()
        found.append(own[:, : int(min(real, most / 2, MOST_DF_SHARE * count))])
    return np.hstack(found) * np.sqrt(n_samples)


def _ranked(scores: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal scores, rotated, in falling order of their mean share of a feature's variance."""
    loadings = scores.T @ residuals / np.linalg.norm(residuals, axis=0).clip(1e-300)
    shares, rotation = np.linalg.eigh(loadings @ loadings.T / residuals.shape[1])
    return scores @ rotation[:, ::-1], shares[::-1]


def _orthonormal(columns: np.ndarray, scale: float) -> np.ndarray:
    """A basis of the columns, without the directions that are mere rounding beside `scale`."""
    squares, vectors = np.linalg.eigh(columns.T @ columns)
    kept = squares > 1e-10 * len(columns) * scale**2
    return columns @ (vectors[:, kept] / np.sqrt(squares[kept]))


def _residual_correlation(fit: ChunkFit, features: slice) -> np.ndarray:
    """In each stratum, the mean r^2 between features' residuals, beyond chance and its error."""
    found = []
    for residuals, df in zip(fit.strata(features), fit.df[:, features], strict=True):
        lengths = np.sqrt(np.einsum("ij,ij->j", residuals, residuals))
        chosen = (df >= max(0.8 * df.max(), 2)) & (lengths > 0)
        found.append(0.0)
        if (count := chosen.sum()) >= FEWEST_CORRELATED:
            units = residuals.compress(chosen, axis=1) / lengths[chosen]
            gram = units.T @ units if len(units) > count else units @ units.T
            mean = (np.vdot(gram, gram) - count) / (count * (count - 1))
            found[-1] = max(mean - (1 + 4 / count) / df.max(), 0)
    return np.array(found)


def _with_empirical_null(
    tests: TTests, called: np.ndarray, correlation: np.ndarray, n_factors: np.ndarray
) -> TTests:
    """Factors too faint to be found widen or narrow all the unchanged features' statistics.

    Features with a mean squared correlation r^2 are worth 1 / r^2 independent ones. So K scores
    fitted to them leave variances too small by a share K r^2, give or take sqrt(2 r^2). Within
    that range the median statistic decides, as far as the number of changed features is known.
    Where features are independent, a wide null is a sign of many faint effects, and stays.
    """
    if not correlation.any():
        return tests
    middles = np.full((len(called), 2), 0.5)
    for k, (p_values, own) in enumerate(zip(tests.p_values, tests.testable, strict=True)):
        ranks = (own.sum() + called[k] * np.array(CHANGED_PER_CALL)) // 2
        if ranks[0] < own.sum():
            middles[k] = np.sort(p_values[own])[ranks]
    least, most = (ndtri(middles.T / 2) / ndtri(0.25)) ** 2
    # T10: the null's variance is 1 + K r^2, give or take sqrt(2 r^2).
    tolerance = 1 + MOST_DEVIATIONS * np.sqrt(2 * correlation.max())
    expected = 1 + (n_factors * correlation).max()
    widths = np.clip(expected, least, most).clip(expected / tolerance, expected * tolerance)[
        :, None
    ]
    return replace(tests, variances=tests.variances * widths)


def _median(values: np.ndarray, otherwise: float) -> float:
    return np.partition(values, len(values) // 2)[len(values) // 2] if len(values) else otherwise


def _estimate_alpha(
    tests: TTests, loadings: np.ndarray, usable: np.ndarray, n_samples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each effect's alpha and its sandwich covariance, by least squares with Tukey's biweight."""
    alphas, covariances = [], []
    # A prior of unit variance on each covariate's correlation with a factor, or thereabouts.
    ridge = np.eye(len(loadings)) / n_samples
    for effects, variances, own in zip(tests.effects, tests.variances, usable, strict=True):
        errors = np.sqrt(variances[own])
        effects, scaled = effects[own] / errors, loadings.compress(own, axis=1) / errors
        weights, alpha = np.ones(len(effects)), np.zeros(len(loadings))
        for _ in range(REWEIGHTINGS):
            weighted = scaled * weights
            before, alpha = alpha, np.linalg.solve(weighted @ scaled.T + ridge, weighted @ effects)
            residuals = effects - alpha @ scaled
            # While alpha is still far off, the residuals are wider than they should be.
            least = float(np.sqrt(1 + alpha @ alpha / n_samples))
            usual = max(MAD_TO_DEVIATION * _median(np.abs(residuals), 0), least)
            squares = (residuals / (BIWEIGHT * usual)) ** 2
            weights = np.maximum(1 - squares, 0) ** 2
            if np.abs(alpha - before).max() < 1e-3 * np.sqrt(n_samples):
                break
        # Huber's sandwich, with `slope` the mean derivative of the biweight's influence function.
        slope = (np.sqrt(weights) * (1 - 5 * squares)).sum() / max(len(weights), 1)
        inverse = np.linalg.inv(slope * scaled @ scaled.T + ridge)
        influence = inverse @ (scaled * (weights * residuals))
        alphas.append(alpha)
        covariances.append(influence @ influence.T)
    return np.array(alphas), np.array(covariances)
