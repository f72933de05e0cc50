"""A whole fit: the engine run on the training table, and its solution in the table's units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from factorloom.studies.copies import find_copies
from factorloom.studies.engine.blocks import Data
from factorloom.studies.engine.solution import Solution
from factorloom.studies.engine.solve import Settings, solve
from factorloom.studies.engine.state import Ranks
from factorloom.studies.gaussian import StudyGaussian
from factorloom.studies.training import Training
from factorloom.studies.units import evident_units, study_units

# Factors are sought among this many of a view's features at most, or this many for each sample.
MOST_SEARCHED, FEATURES_PER_SAMPLE = 30_000, 100


@dataclass(frozen=True)
class Fitted:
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
        if not training.assays.have_units or settings.inference != "variational":
            return _fit_once(training, bounds, settings, seed, screens)
        first = evident_units(training)
        training = replace(training, units=first) if (first != 1).any() else training
        fitted = _fit_once(training, bounds, settings, seed, screens)
        units = study_units(fitted.solution, fitted.data.sizes, first)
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
    weighs = settings.inference == "variational"
    table = training.prepared(training.kept, weighs)
    data = table if isinstance(table, Data) else table.data
    source, sign = np.arange(data.n_features), np.ones(data.n_features)
    if screens:
        rows = [block.values for study in data.blocks for block in study]
        source, sign = find_copies(rows, data.free_sizes.sum() - training.n_unmeasured(data))
        del rows
    # A duplicated feature would be a factor of its own, so it is fitted once.
    data, firsts = replace(data, blocks=[]), np.flatnonzero(source == np.arange(len(source)))
    searched, *others = _parts(firsts, data, seed) if weighs else [firsts]
    if len(searched) < len(source):
        del table
        table = training.prepared(training.kept[searched], weighs)
    solution, extend = solve(table, bounds(data), settings, seed)
    if len(searched) < len(source):
        solutions = [solution] + [
            extend(training.prepared(training.kept[part], weighs), data.views.codes[part[0]])
            for part in others
            if extend
        ]
        places = np.empty_like(source)
        places[np.concatenate([searched, *others])] = np.arange(len(firsts))
        solution = Solution.gathered(solutions, places[source], sign)
        del solutions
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
