"""A whole fit: the engine run on the training table, and its solution in the table's units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from factorloom.studies.engine.data import Data
from factorloom.studies.engine.solve import Settings, Solution, solve
from factorloom.studies.engine.state import Ranks
from factorloom.studies.gaussian import StudyGaussian
from factorloom.studies.outliers import ALARM, feature_chunks
from factorloom.studies.scales import common_units
from factorloom.studies.training import Training

# Factors are sought among this many of a view's features at most, which is more than a genome has
# protein-coding genes, or among this many for each sample.
MOST_SEARCHED, FEATURES_PER_SAMPLE = 30_000, 100
# A study whose deviations are this many times the others' is first fitted in a unit of its own,
# if it has enough features and samples to show that.
EVIDENT_UNIT = 3.0
FEWEST_FEATURES, FEWEST_SAMPLES = 5, 4
COPY = 2e-4  # 1 - r^2 at |r| = 0.9999, as from rounding to a twentieth of a deviation
EXACT = 1e-10  # 1 - r^2 that single precision can leave between exact copies


@dataclass(frozen=True)
class Fitted:
    """The training table and its solution, as arrays. `Results` labels them."""

    training: Training
    data: Data  # without its rows
    solution: Solution  # times `data.scale`, and then times `training.units`, in the table's units
    copy_of: np.ndarray  # fitted features: the first that each duplicates, or itself
    units: np.ndarray  # each study's unit over the usual one

    @classmethod
    def of(
        cls,
        training: Training,
        bounds: Callable[[Data], Ranks],
        settings: Settings,
        seed: int,
        screens: bool,
    ) -> "Fitted":
        """Fit, and fit again if that shows a study to be in other units.

        `bounds` gives the ranks allowed. Duplicated features are looked for only if it `screens`.
        """
        if not training.assays.have_units or settings.inference != "variational":
            return _fit_once(training, bounds, settings, seed, screens)
        first = _evident_units(training)
        training = replace(training, units=first) if (first != 1).any() else training
        fitted = _fit_once(training, bounds, settings, seed, screens)
        units = _study_units(fitted.solution, fitted.data.sizes, first)
        if (units != first).any() and (training.encoded.size or (first != 1).any()):
            # The covariates' effects are in a study's own unit too.
            fitted = _fit_once(replace(training, units=units), bounds, settings, seed, screens)
        return replace(fitted, units=units)

    @cached_property
    def coefficients(self) -> np.ndarray:
        """Studies x (1 + covariates) x features. A study with no values has the overall mean."""
        coefficients, counts = self.data.coefficients + self.solution.changes, self.data.observed
        overall = np.average(coefficients[:, 0], axis=0, weights=counts)
        coefficients[:, 0] = np.where(counts > 0, coefficients[:, 0], overall)
        return coefficients

    def take(self, order: np.ndarray) -> "Fitted":
        return replace(self, solution=self.solution.take(order))

    def gaussian(self, study: int) -> StudyGaussian:
        training, solution = self.training, self.solution
        scale = self.data.scale * training.units[study]
        mean, *_ = coefficients = self.coefficients[study] * scale
        effects = coefficients[1:] / training.covariate_scales[:, None]
        return StudyGaussian(
            mean - training.covariate_means @ effects, effects,
            solution.columns.in_study(study)[0] * scale, solution.noise[study] * scale**2,
            training.limits,
        )  # fmt: skip


def _fit_once(
    training: Training,
    bounds: Callable[[Data], Ranks],
    settings: Settings,
    seed: int,
    screens: bool,
) -> Fitted:
    is_variational = settings.inference == "variational"
    table = training.prepared(weighs=is_variational)
    data = table if isinstance(table, Data) else table.data
    source, sign = np.arange(data.n_features), np.ones(data.n_features)
    if screens:
        freedom = data.free_sizes.sum() - training.n_unmeasured(data)
        source, sign = find_copies([x.values for study in data.blocks for x in study], freedom)
    data = replace(data, blocks=[])

    # A duplicated feature would be a factor of its own, so it is fitted once.
    distinct = np.flatnonzero(source == np.arange(len(source)))
    searched, *others = _parts(distinct, data, seed) if is_variational else [distinct]
    if len(searched) == len(source):
        solution, _ = solve(table, bounds(data), settings, seed)
    else:
        first, extend = solve(table.take(searched), bounds(data), settings, seed)
        parts = [first]
        if extend:
            parts += [extend(table.take(part), data.views.codes[part[0]]) for part in others]
        del table, extend  # to make room for the gathered solution
        places = np.empty_like(source)
        places[np.concatenate([searched, *others])] = np.arange(len(distinct))
        solution = Solution.gathered(parts, places[source], sign)
        del parts
    is_sparse = settings.prior != "flat" and settings.inference != "ml"
    return Fitted(training, data, solution.oriented(is_sparse), source, training.units)


def _parts(features: np.ndarray, data: Data, seed: int) -> list[np.ndarray]:
    """The features among which factors are sought, and then the rest, in parts of one view."""
    most = max(MOST_SEARCHED, FEATURES_PER_SAMPLE * data.sizes.sum())
    if len(features) <= most:
        return [features]
    rng, searched, others = np.random.default_rng(seed), [], list[np.ndarray]()
    for view in range(data.views.count):
        own = rng.permutation(features[data.views.codes[features] == view])
        first, *rest = np.array_split(own, -(-len(own) // most))
        searched.append(first)
        others += map(np.sort, rest)
    return [np.sort(np.concatenate(searched)), *others]


def _evident_units(training: Training) -> np.ndarray:
    """From the studies' deviations alone. Left unscaled, such a study would spoil the first fit."""
    sizes = np.array([len(rows) for rows in training.groups])
    if len(sizes) == 1 or len(training.kept) < FEWEST_FEATURES:
        return np.ones(len(sizes))
    # A threefold difference shows in 100 features of 50 samples.
    features = training.kept[:: len(training.kept) // 100 + 1]
    variances = [
        _variances(training.values(rows[:: len(rows) // 50 + 1], features))
        for rows in training.groups
    ]
    deviations = _levels(np.where((sizes >= FEWEST_SAMPLES)[:, None], variances, np.nan))
    deviations /= deviations[_median_study(deviations, sizes)]
    return np.where(abs(np.log(deviations)) > np.log(EVIDENT_UNIT), deviations, 1)


def _study_units(solution: Solution, sizes: np.ndarray, fitted_in: np.ndarray) -> np.ndarray:
    """Each study's unit, relative to the study with the median noise.

    The solution is of values that were divided by the units `fitted_in`.
    """
    columns = solution.columns
    if columns.is_uniform:
        return fitted_in
    noise = _levels(solution.noise) * fitted_in
    usual = _median_study(noise, sizes * (fitted_in == 1))
    strengths = columns.strengths[columns.is_shared] * fitted_in
    power = np.vecdot(columns.loadings, columns.loadings)[columns.is_shared, None]
    power = power * (strengths > 0) * (strengths[:, [usual]] > 0)
    own, others = ((power * x**2).sum(axis=0) + 1e-30 for x in (strengths, strengths[:, [usual]]))
    found = common_units(np.sqrt(own / others), noise / noise[usual])
    # An evident unit stands unless the shared factors show that only the noise is larger.
    return np.where((fitted_in != 1) & ((found != 1) | ~power.any(axis=0)), fitted_in, found)


def _variances(values: np.ndarray) -> np.ndarray:
    seen = ~np.isnan(values)
    counts, values = seen.sum(axis=0), np.where(seen, values, 0)
    squares = ((values - values.sum(axis=0) / counts.clip(1)) ** 2 * seen).sum(axis=0)
    return np.where(squares > 0, squares / (counts - 1).clip(1), np.nan)


def _levels(variances: np.ndarray) -> np.ndarray:
    """Each study's typical deviation over the features' own, or one where nothing shows it."""
    logs = np.log(variances)
    seen = ~np.isnan(logs)
    logs -= np.nansum(logs, axis=0) / seen.sum(axis=0).clip(1)
    seen &= seen.sum(axis=0) > 1
    found = np.array(
        [np.median(x[own]) if own.any() else np.nan for x, own in zip(logs, seen, strict=True)]
    )
    known = ~np.isnan(found)
    return np.exp(np.where(known, found, np.median(found[known]) if known.any() else 0) / 2)


def _median_study(levels: np.ndarray, sizes: np.ndarray) -> int:
    order = np.argsort(levels)
    return int(order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)])


def find_copies(
    residuals: Sequence[np.ndarray], freedom: float | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each feature, the first that it duplicates (itself if none), and the sign between them.

    `residuals` are blocks of rows, zero where missing. `freedom` is their degrees of freedom, as
    one number or one for each feature.
    """
    n_features = residuals[0].shape[1]
    source, sign = np.arange(n_features), np.ones(n_features, int)
    freedom = np.broadcast_to(freedom, n_features)
    chance = ALARM / n_features**2

    def beyond_chance(dimensions: np.ndarray) -> np.ndarray:
        return special.betainc((dimensions - 1).clip(1e-9) / 2, 0.5, COPY) < chance

    if not beyond_chance(freedom.max()):
        return source, sign
    # Candidates come from locality-sensitive hashing of a random projection of the features.
    rng = np.random.default_rng(0)
    sketch = np.zeros((n_features, 16), np.float32)
    for block in residuals:
        sketch += block.T @ rng.uniform(-1, 1, (len(block), 16)).astype(block.dtype)
    sketch /= np.sqrt(np.einsum("ij,ij->i", sketch, sketch)).clip(1e-30)[:, None]
    pairs = []
    # Six times in seven or more, 32 random planes do not part two copies, which then sort together.
    for planes in rng.standard_normal((4, 16, 32), np.float32):
        bits = np.packbits(sketch @ planes > 0).view(np.uint32)
        order = np.argsort(np.minimum(bits, ~bits) + abs(sketch[:, 0]).astype(float))
        ordered = sketch.take(order, axis=0)
        near = np.flatnonzero(abs(np.einsum("ij,ij->i", ordered[1:], ordered[:-1])) > 1 - 5 * COPY)
        pairs.append(np.sort([order[near], order[near + 1]], axis=0))
    if not any(pair.size for pair in pairs):
        return source, sign

    # Their exact correlations decide.
    first, second = np.unique(np.hstack(pairs), axis=1)
    sums = np.zeros((4, len(first)))
    for block in residuals:
        for chunk in feature_chunks(block, np.arange(len(first))):
            a, b = block[:, first[chunk]].astype(float), block[:, second[chunk]].astype(float)
            sums[:, chunk] += [term.sum(axis=0) for term in (a * b, a * a, b * b, (a * a) ** 2)]
    product, squares, other_squares, fourths = sums
    dimensions = np.minimum(freedom[first], freedom[second])
    if sum(map(len, residuals)) >= freedom.max():
        # A feature that a few samples carry has few dimensions. Stand-in rows do not show this.
        dimensions = np.minimum(dimensions, 3 * squares**2 / fourths)
    # Features share factors, so a rounded match must be beyond chance in half the dimensions.
    tolerance = np.where(beyond_chance(dimensions / 2), COPY, EXACT)
    same = (1 - product**2 / squares / other_squares < tolerance) & beyond_chance(dimensions)
    links = sparse.coo_array((product[same], (first[same], second[same])), (n_features,) * 2)
    labels = connected_components(links, directed=False)[1]
    source = np.unique(labels, return_index=True)[1][labels]
    return source, np.where(np.einsum("ij,ij->i", sketch, sketch[source]) < 0, -1, 1)
