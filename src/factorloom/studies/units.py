"""Studies in other units: those whose factors and noise are both larger, or smaller, alike."""

import numpy as np

from factorloom.studies.engine.solution import Solution

# Studies in the same unit differ by up to this factor, through their samples and their platform.
LEAST_UNIT = 1.5


def common_units(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Each study's unit, from the sizes of its factors and its noise over the usual ones.

    It is the noise's size if that is clearly not one, and the factors' is nearer to it than to one.
    """
    signal, level = np.log(signal), np.log(noise)
    return np.where(
        (abs(level) > np.log(LEAST_UNIT)) & (abs(signal - level) < abs(signal)), noise, 1
    )


def study_units(solution: Solution, sizes: np.ndarray) -> np.ndarray:
    """Over that of the study with the median noise."""
    columns = solution.columns
    if columns.is_uniform:
        return np.ones(len(sizes))
    logs = np.log(solution.noise)
    noise = np.exp(np.median(logs - logs.mean(axis=0), axis=1) / 2)
    order = np.argsort(noise)
    usual = order[np.searchsorted(sizes[order].cumsum(), sizes.sum() / 2)]
    strengths = columns.strengths[columns.is_shared]
    power = np.vecdot(columns.loadings, columns.loadings)[columns.is_shared, None]
    power = power * (strengths > 0) * (strengths[:, [usual]] > 0)
    own, others = (
        (power * each**2).sum(axis=0) + 1e-30 for each in (strengths, strengths[:, [usual]])
    )
    return common_units(np.sqrt(own / others), noise / noise[usual])
