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


def cached_chunks(table: np.ndarray, rank: int) -> Iterator[slice]:
    """Slices of rows that stay in the processor's cache, yet repay reading `rank` loadings."""
    size = max(16_000 // table.shape[1], rank, 1)
    return (slice(start, start + size) for start in range(0, len(table), size))


def times(matrix: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """matrix @ loadings, where the matrix may differ by feature along a third axis."""
    return matrix @ loadings if matrix.ndim == 2 else np.einsum("klj,lj->kj", matrix, loadings)


def subtract_product(table: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """table -= left @ right, in place."""
    left, right = left.astype(table.dtype), right.astype(table.dtype)
    for rows in cached_chunks(table, len(right)):
        table[rows] -= np.dot(left[rows], right)


def invert_each(packed: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The inverse Cholesky factors of many small matrices, and their inverses.

    The factors grow a row at a time, all together: several times faster than a
    LAPACK call for each matrix.
    """
    root = np.zeros((rank, rank, packed.shape[1]))
    for k in range(rank):
        row = packed[k * (k + 1) // 2 :][: k + 1]
        solved = np.einsum("abi,bi->ai", root[:k, :k], row[:k])
        pivot = row[k] - np.einsum("ai,ai->i", solved, solved)
        root[k, k] = 1 / np.sqrt(np.maximum(pivot, 1e-14 * row[k]))
        np.einsum("ai,abi->bi", solved * -root[k, k], root[:k, :k], out=root[k, :k])
    inverse = np.empty_like(root)
    for k in range(rank):
        np.einsum("ai,abi->bi", root[k:, k], root[k:, : k + 1], out=inverse[k, : k + 1])
        inverse[:k, k] = inverse[k, :k]
    return root, inverse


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

    def take(self, features: np.ndarray) -> "Regression":
        """For some of the features."""
        centres, scatters = (
            [x if x.shape[-1] == 1 else x.take(features, axis=-1) for x in by_study]
            for by_study in (self.centres, self.scatters)
        )
        return Regression(self.counts.take(features, axis=1), centres, scatters)

    def inverses(
        self, weights: np.ndarray, ridge: float = RIDGE
    ) -> Iterator[tuple[np.ndarray | slice, np.ndarray]]:
        """Some features, and the covariance of their effects with the study means eliminated.

        That is features x covariates x covariates, or one matrix for features that share it.
        """
        width, n_features = len(self.centres[0]), weights.shape[1]
        rest = np.arange(n_features)
        groups: list[tuple[np.ndarray, np.ndarray]] = []
        if all(scatter.shape[2] == 1 for scatter in self.scatters):
            usual = weights.sum(axis=0).argmax(keepdims=True)
            alike = (weights == weights[:, usual]).all(axis=0)
            if alike.sum() > 1:
                groups, rest = [(rest[alike], usual)], rest[~alike]
        groups += [(rest[part], rest[part]) for part in row_chunks(len(rest), width**2)]
        for features, shown in groups:
            total = np.zeros((width, width, len(shown)))
            for scatter, weight in zip(self.scatters, weights[:, shown], strict=True):
                total += (scatter if scatter.shape[2] == 1 else scatter[:, :, shown]) * weight
            total += ridge * np.eye(width)[:, :, None]
            if len(shown) > width**2:
                inverse = invert_each(total[np.tri(width, dtype=bool)], width)[1].T
            else:
                inverse = np.linalg.inv(total.T)
            yield slice(None) if len(features) == n_features else features, inverse

    def solve(
        self,
        products: np.ndarray,
        weights: np.ndarray,
        ridge: float = RIDGE,
        current: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """Coefficients, from each study's design' x residual and each study's weights.

        The ridge shrinks `current` plus the effects found towards zero.
        """
        coefficients = np.zeros_like(products)
        coefficients[:, 0] = products[:, 0] / np.maximum(self.counts, 1)
        if products.shape[1] > 1:
            # (9)  With the means eliminated, effects = (sum w scatter)^-1 sum w (v - centre)' r.
            linear = sum(
                (
                    weight * (product[1:] - centre * product[0])
                    for weight, product, centre in zip(weights, products, self.centres, strict=True)
                ),
                start=np.zeros_like(products[0, 1:]),
            )
            linear -= ridge * current
            effects = np.empty_like(products[0, 1:])
            for features, inverse in self.inverses(weights, ridge):
                matrix = inverse[0] if len(inverse) == 1 else inverse.T
                effects[:, features] = times(matrix, linear[:, features])
            for study, centre in zip(coefficients, self.centres, strict=True):
                study[0] -= (centre * effects).sum(axis=0)
                study[1:] = effects
        return coefficients

    def leverage(self, weights: np.ndarray) -> np.ndarray:
        """Studies x features: the degrees of freedom that the regression takes from each study."""
        shares = np.zeros_like(weights)
        for features, inverse in self.inverses(weights) if len(self.centres[0]) else ():
            for share, scatter in zip(shares, self.scatters, strict=True):
                own = scatter if scatter.shape[2] == 1 else scatter[:, :, features]
                share[features] = np.einsum("...ab,ab...->...", inverse, own)
        return (self.counts > 0) + weights * shares
