"""What all cells share, and how the evidence of the blocks updates the scales and profiles."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from factorloom.cells.geometry import extent
from factorloom.cells.kernels.arrays import Floats
from factorloom.cells.kernels.molecule import Keys, genes_of
from factorloom.cells.settings import USUAL_FACTORS, Summable
from factorloom.lanes import LANES

# The prior of a factor's log scales: output, length (in cell sizes), depth (in cell heights).
SCALE_MEANS, SCALE_PRECISION = np.log([2.0, 0.4, 0.7]), 10.0
# Larger scales with less distinct weights fit the molecules alike, so however many cells there
# are, their evidence counts as that of this many, and the prior settles the trade.
SCALE_CELLS = 2


@dataclass(frozen=True)
class Shared:
    weights: Floats  # (genes, factors), rows summing to 1
    pseudocounts: Floats  # (factors,): the Dirichlet prior of a gene's weights
    log_scales: Floats  # (factors, 2 or 3)
    profiles: Floats  # (factors, knots)
    smoothness: float

    @classmethod
    def around(cls, weights: Floats, dimensions: int, smoothness: float) -> "Shared":
        """These weights, with everything else at its prior mean."""
        n_factors = weights.shape[1]
        return cls(
            weights,
            np.full(n_factors, 0.5),
            np.tile(SCALE_MEANS[:dimensions], (n_factors, 1)),
            np.full((n_factors, extent.N_KNOTS), extent.FLAT_LEVEL),
            smoothness,
        )

    def reordered(self, order: NDArray[np.intp]) -> "Shared":
        by_factor = (self.pseudocounts[order], self.log_scales[order], self.profiles[order])
        # Row by row, as when loaded: a sum's last bit depends on the layout.
        return Shared(np.ascontiguousarray(self.weights[:, order]), *by_factor, self.smoothness)

    def weights_of(self, keys: Keys) -> Floats:
        """Each slot's gene's weights, and zeros in unfilled slots."""
        weights = np.pad(self.weights.astype(np.float32), [(0, 1), (0, 0)])
        return weights.take(genes_of(keys), axis=0, mode="clip")

    @cached_property
    def padded_weights(self) -> Floats:
        """The weights as the molecule kernel takes them."""
        padding = -self.weights.shape[1] % LANES
        return np.pad(self.weights.astype(np.float32, order="C"), [(0, 0), (0, padding)])


@dataclass(frozen=True)
class Evidence(Summable):
    """The gradient and information that some cells give on each factor's scales and profile."""

    scale_gradient: Floats
    scale_information: Floats
    profile_gradient: Floats
    profile_information: Floats

    @classmethod
    def on_scales(cls, gradient: Floats, information: Floats) -> "Evidence":
        shape = (len(gradient), extent.N_KNOTS, extent.N_KNOTS)
        return cls(gradient, information, np.zeros(shape[:2]), np.zeros(shape))


def update_priors(shared: Shared, evidence: Evidence, n_cells: int, rate: float) -> Shared:
    """Take a bounded Newton step on each factor's scales and profile."""
    n_scales = shared.log_scales.shape[1]
    scales = _newton(
        evidence.scale_gradient,
        evidence.scale_information,
        shared.log_scales - SCALE_MEANS[:n_scales],
        SCALE_PRECISION * max(n_cells / SCALE_CELLS, 1) * np.eye(n_scales),
    )
    knots = _newton(
        evidence.profile_gradient,
        evidence.profile_information,
        shared.profiles - extent.FLAT_LEVEL,
        extent.prior_precision(),
    )
    # Each factor would explain all that the cells' molecules as a whole ask for. Many would swing.
    knots -= max(1 - USUAL_FACTORS / len(knots), 0) * knots.mean(axis=0)
    return replace(
        shared,
        log_scales=shared.log_scales + np.clip(rate * scales, -0.2, 0.2),
        profiles=shared.profiles + np.clip(rate * knots, -0.7, 0.7),
    )


def _newton(gradient: Floats, information: Floats, departure: Floats, precision: Floats) -> Floats:
    slope = gradient - departure @ precision
    return np.linalg.solve(information + precision, slope[..., None])[..., 0]
