"""Tables that describe a finished fit."""

import numpy as np

from factorloom.studies.engine.least_squares import times
from factorloom.studies.fitted import Fitted

SOURCES = ["covariates", "shared", "specific", "noise"]


def variance_shares(fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """The variance by each of SOURCES, and by column: studies x views x either.

    Shares are found for each feature and then averaged, so they do not depend on units.
    """
    data, solution, views = fitted.data, fitted.solution, fitted.data.views
    effects, columns = fitted.coefficients[0, 1:], solution.columns
    by_source = np.empty((len(data.sizes), views.count, len(SOURCES)))
    by_column = np.zeros((len(data.sizes), views.count, len(columns)))
    for study, scatter in enumerate(data.regression.scatters):
        scatter = scatter[:, :, 0] if scatter.shape[2] == 1 else scatter
        spread = np.einsum("cj,cj->j", times(scatter, effects), effects).clip(0)
        spread /= (data.regression.counts[study] - 1).clip(1)
        power = columns.in_study(study)[0] ** 2
        shared, specific = (part.sum(axis=0) for part in np.split(power, [columns.n_shared]))
        parts = np.array([spread, shared, specific, solution.noise[study]])
        weights = views.members * (data.measured[study, :, None] + 1e-100)
        weights /= weights.sum(axis=0) * parts.sum(axis=0)[:, None]
        by_source[study] = (parts @ weights).T
        by_column[study][:, columns.of_study(study)] = (power @ weights).T
    return by_source, by_column
