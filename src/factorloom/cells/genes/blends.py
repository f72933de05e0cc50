"""Factors that are only a blend of the others, and so cannot carry a comparison.

Genes that move together can earn a factor of their own, which copies one factor in the controls
and another in the treated cells. Their weights then stay put, and the move is hidden. Such a
factor is given back to the others before the groups are compared.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from factorloom.cells.fitting.shared import Shared
from factorloom.cells.genes.groups import Codes
from factorloom.cells.passes.arrays import Floats

# A factor is a blend if, within most groups, its distance from the nearest is under these shares
# of its distance across the groups, and of the most distinct factor's.
SHIFTING, CLOSE = 0.85, 0.2


def nearest_blend(covariance: Floats, factor: int, others: Codes) -> tuple[Floats, float]:
    """The mixture of `others` that is most like a factor, and the variance of their difference."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(np.maximum(values, 0))).T
    apart = root[:, others] - root[:, [factor]]
    # With a last row that asks for a sum of 1, the solution is the mixture up to its scale.
    mixture = nnls(np.vstack([apart, np.ones(len(others))]), np.eye(len(root) + 1)[-1])[0]
    mixture /= mixture.sum()
    return mixture, float(((apart @ mixture) ** 2).sum())


def distances(covariances: Floats, kept: Codes) -> Floats:
    """Each kept factor's distance from the blends of the rest, for each of some covariances."""
    return np.array(
        [[nearest_blend(each, k, kept[kept != k])[1] for k in kept] for each in covariances]
    )


def without_blends(shared: Shared, pooled: Floats, by_group: Floats) -> tuple[Shared, Codes]:
    """The parameters of the factors that stand on their own, and which those are.

    `pooled` and `by_group` are covariances of the factors within cells.
    """
    weights, kept = shared.weights.copy(), np.arange(len(pooled))
    while len(kept) > 2:
        within = np.quantile(distances(by_group, kept), 0.8, axis=0, method="higher")
        across = distances(pooled[None], kept)[0]
        is_blend = within < np.minimum(SHIFTING * across, CLOSE * within.max())
        if not is_blend.any():
            break
        factor = kept[np.where(is_blend, within, np.inf).argmin()]
        kept = kept[kept != factor]
        weights[:, kept] += np.outer(weights[:, factor], nearest_blend(pooled, factor, kept)[0])
    return replace(shared, weights=weights).reordered(kept), kept
