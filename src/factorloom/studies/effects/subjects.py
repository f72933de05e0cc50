"""Repeated measures: a random mean for each subject, with a variance for each feature.

The variances come from two mean squares (Henderson's third method). That within subjects is the
residual one with the subjects' means fixed, and that between them is what those means explain:

    E within = sigma^2,    E between = sigma^2 + k tau^2,    k = tr Z' W (I - H) Z / df.

An effect's variance, a sigma^2 + b tau^2, is thus (a - b / k) within + (b / k) between.
"""

from dataclasses import dataclass

import numpy as np

from factorloom.studies.effects.least_squares import (
    Combinations,
    Information,
    Layout,
    Solution,
    forward,
)

# Bounds on lambda = tau^2 / sigma^2 in the weights, and its relative step in a derivative.
LEAST_RATIO, MOST_RATIO, STEP = 1e-9, 1e3, 1e-3


@dataclass(frozen=True)
class MixedFit:
    """Generalised least squares, with each feature's own lambda."""

    solution: Solution
    squares: np.ndarray  # (within, between) x features: sums of squares
    freedom: np.ndarray  # (within, between) x features
    ratio: np.ndarray  # lambda
    repeats: np.ndarray  # k

    @classmethod
    def of(cls, layout: Layout, values: np.ndarray, weights: np.ndarray) -> "MixedFit":
        values = values - (weights * values).sum(axis=0) / weights.sum(axis=0).clip(1e-300)
        fixed = Information(layout, weights)
        pooled = Information(layout, weights, penalty=1 / LEAST_RATIO)
        within, total = (
            (weights * each.solve(values).residuals ** 2).sum(axis=0) for each in (fixed, pooled)
        )
        squares = np.array([within, (total - within).clip(0)])
        freedom = np.array([(weights > 0).sum(axis=0) - fixed.rank, fixed.rank - pooled.dense_rank])
        taken = forward(pooled.root, pooled.centres * pooled.totals[:, None])
        trace = weights.sum(axis=0) - (taken**2).sum(axis=(0, 1))
        repeats = np.where(freedom[1] > 0, trace / freedom[1].clip(1), 1).clip(1e-6)
        noise, between = squares / freedom.clip(1)
        ratio = (between / noise.clip(1e-300 + 1e-12 * between) - 1) / repeats
        ratio = np.where(freedom[0] > 0, ratio, 0).clip(LEAST_RATIO, MOST_RATIO)
        solution = Information(layout, weights, penalty=1 / ratio).solve(values)
        return cls(solution, squares, freedom.astype(float), ratio, repeats)

    def parts(self, effects: Combinations, variances: np.ndarray) -> np.ndarray:
        """The effects' multiples of the two mean squares. `variances` are a + b lambda."""
        information, step = self.solution.information, STEP * (self.ratio + 1 / self.repeats)
        moved = Information(
            information.layout, information.weights, penalty=1 / (self.ratio + step)
        )
        slope = ((moved.variances(effects) - variances) / step).clip(0)
        # The bound holds exactly, and guards against the error of the derivative.
        least = variances / (1 + self.ratio * information.sums.max(axis=0))
        between = slope / self.repeats
        return np.array([np.maximum(variances - slope * self.ratio, least) - between, between])
