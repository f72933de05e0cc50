"""A shared factor's strength in each study: one for all, each study's own, or zero in some."""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln

from factorloom.studies.engine.state import Columns

# A study with fewer degrees of freedom than this has the usual strength, and is never left out.
FEWEST_FOR_STRENGTH = 4


def strength_cost(strengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """What each row of shared strengths takes from the objective.

    Naming m active studies of S costs log S + log C(S, m), and free strengths cost as in BIC.
    """
    active, n_studies = strengths > 0, len(sizes)
    m = active.sum(axis=1)
    subsets = gammaln(n_studies + 1) - gammaln(m + 1) - gammaln(n_studies - m + 1)
    is_free = (active & (strengths != 1)).any(axis=1)
    return (m < n_studies) * (np.log(n_studies) + subsets) + is_free * _freeing_cost(active, sizes)


def _freeing_cost(active: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return active @ np.log(sizes.clip(1)) / 2 + 2


def rescaled(
    columns: Columns, moments: list[np.ndarray], sizes: np.ndarray, may_differ: bool
) -> Columns:
    """The same fit to the data, with factors of unit variance (parameter expansion).

    A factor times its strength has the sum of squares M_s = a_s^2 G_s. One variance for all
    studies is sum M / sum n. One for each, r_s times that, gains sum n_s (r_s - 1 - log r_s) / 2.
    """
    n, active = columns.n_shared, columns.strengths > 0
    power = np.zeros_like(columns.strengths)
    for study, moment in enumerate(moments):
        power[columns.of_study(study), study] = moment.diagonal()
    power *= columns.strengths**2
    variance = (power.sum(axis=1) + 1e-9) / (active @ sizes + 1e-9)
    strengths, cost = active.astype(float), columns.cost.copy()
    if may_differ:
        ratio = power[:n] / sizes.clip(1) / variance[:n, None]
        ratio = np.where(active[:n] & (sizes >= FEWEST_FOR_STRENGTH), ratio.clip(1e-8), 1)
        is_free = (ratio - 1 - np.log(ratio)) @ sizes / 2 > _freeing_cost(active[:n], sizes)
        if is_free.any() or not columns.is_uniform:
            strengths[:n] *= np.where(is_free[:, None], np.sqrt(ratio), 1)
            cost[:n] += strength_cost(strengths[:n], sizes)
    root = np.sqrt(variance)
    growth = np.column_stack([root, variance])[columns.departing, :, None, None]
    return replace(
        columns,
        strengths=strengths,
        loadings=columns.loadings * root[:, None],
        variances=columns.variances * variance[:, None],
        slab=columns.slab * variance[:, None],
        departure=columns.departure * variance,
        departures=columns.departures * growth,
        cost=cost,
    )
