"""Studies in other units: those whose factors and noise are both larger, or smaller, alike."""

import numpy as np

from factorloom.studies.engine.solution import Solution
from factorloom.studies.training import Training

# Studies in the same unit differ by up to this factor, through their samples and their platform.
LEAST_UNIT = 1.75
# A study whose values spread this many times as far as the others' is first taken to be in another.
EVIDENT_UNIT = 3.0
FEWEST_FEATURES, FEWEST_SAMPLES = 5, 4


def common_units(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each study's unit, from the sizes of its factors and its noise over the usual ones.

    It is the noise's size if that is clearly not one, and the factors' is nearer to it than to one.
    """
    signal, level = np.log(signal), np.log(noise)
    return np.where(
        (abs(level) > np.log(LEAST_UNIT)) & (abs(signal - level) < abs(signal)), noise, 1
    )


def evident_units(training: Training) -> np.ndarray:
    """From the studies' spreads alone. Left unscaled, such a study would spoil the first fit."""
    sizes = np.array([len(rows) for rows in training.groups])
    if len(sizes) == 1 or len(training.kept) < FEWEST_FEATURES:
        return np.ones(len(sizes))
    features = training.kept[:: len(training.kept) // 100 + 1]
    variances = [
        _variances(training.values(rows[:: len(rows) // 50 + 1], features))
        for rows in training.groups
    ]
    spreads = _levels(np.where((sizes >= FEWEST_SAMPLES)[:, None], variances, np.nan))
    spreads /= spreads[_median_study(spreads, sizes)]
    return np.where(abs(np.log(spreads)) > np.log(EVIDENT_UNIT), spreads, 1)


def study_units(solution: Solution, sizes: np.ndarray, fitted_in: np.ndarray) -> np.ndarray:
    """Over that of the study with the median noise, from a fit to values over `fitted_in`."""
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
