"""Weighted least squares of every feature on the study means and the covariates.

A study's design is a column of ones, then the covariates. Coefficients are held as
studies x design columns x features: each study has its own mean, and all have the same effects.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

# Keeps an effect at zero, with a huge error, where a feature's gaps leave it undetermined.
RIDGE = 1e-9


def row_chunks(n_rows: int, n_features: int) -> Iterator[slice]:
    """Slices of rows small enough that temporary copies of them cost little memory."""
    size = min(max(2_000_000 // max(n_features, 1), 1), 4096)
    return (slice(start, start + size) for start in range(0, n_rows, size))


def subtract_product(table: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """table -= left @ right, in place, in pieces small enough to stay in the processor's cache."""
    left, right = left.astype(table.dtype), right.astype(table.dtype)
    size = max(16_000 // table.shape[1], len(right), 1)
    for start in range(0, len(table), size):
        table[start : start + size] -= np.dot(left[start : start + size], right)


@dataclass(frozen=True)
class Regression:
    """What the regressions need to know of the design, over each feature's observed rows."""

    counts: np.ndarray  # studies x features
    centres: list[np.ndarray]  # covariates x features, or x 1 in a study with no gaps
    scatters: list[np.ndarray]  # covariates x covariates x features (or 1), about the centres

    @classmethod
    def of(
        cls, designs: list[np.ndarray], missing: list[np.ndarray | None], n_features: int
    ) -> "Regression":
        counts, centres, scatters = [], [], []
        for design, gaps in zip(designs, missing, strict=True):
            gram = (design.T @ design)[:, :, None]
            if gaps is not None:
                gram = np.zeros((*gram.shape[:2], n_features))
                for rows in row_chunks(*gaps.shape):
                    pairs = design[rows].T[:, None] * design[rows].T
                    gram += np.tensordot(pairs, 1.0 - gaps[rows], 1)
            centre = gram[0, 1:] / np.maximum(gram[0, 0], 1)
            counts.append(np.broadcast_to(gram[0, 0], n_features))
            centres.append(centre)
            scatters.append(gram[1:, 1:] - centre[:, None] * gram[0, 1:])
        return cls(np.array(counts), centres, scatters)

    def information(self, weights: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
        """Features x covariates x covariates: the effects' precision, study means eliminated."""
        total = sum(s * weight for s, weight in zip(self.scatters, weights, strict=True))
        return np.transpose(total, (2, 0, 1)) + ridge * np.eye(len(self.centres[0]))

    def solve(
        self,
        products: np.ndarray,
        weights: np.ndarray,
        ridge: float = RIDGE,
        current: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """Coefficients, from each study's design' x residual and each study's weights.

        The ridge pulls `current` plus the effects found towards zero.
        """
        coefficients = np.zeros_like(products)
        coefficients[:, 0] = products[:, 0] / np.maximum(self.counts, 1)
        if products.shape[1] > 1:
            target = -ridge * current + sum(
                weight * (product[1:] - centre * product[0])
                for weight, product, centre in zip(weights, products, self.centres, strict=True)
            )
            information = self.information(weights, ridge)
            effects = np.linalg.solve(information, np.transpose(target)[:, :, None])[:, :, 0].T
            for study, centre in zip(coefficients, self.centres, strict=True):
                study[0] -= (centre * effects).sum(axis=0)
                study[1:] = effects
        return coefficients

    def leverage(self, weights: np.ndarray) -> np.ndarray:
        """Studies x features: the degrees of freedom that the regression takes from each study."""
        inverse = np.linalg.inv(self.information(weights)).transpose(1, 2, 0)
        shares = np.array([(inverse * scatter).sum(axis=(0, 1)) for scatter in self.scatters])
        return (self.counts > 0) + weights * shares
