"""The expectation step: the factors' posterior, and the sums that the updates need.

With L a study's columns and T its noise precisions, a row's factors have covariance
V = (I + L' T L)^-1 and mean V L' T r. Nothing here is features x features.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.linalg import lapack

from factorloom.studies.engine.blocks import Block


class FactorPosterior:
    """The posterior of the factors in rows that share loadings and noise.

    `variances` are the loadings' own. `ridge` is the factors' prior precision.
    """

    def __init__(
        self,
        loadings: np.ndarray,
        precision: np.ndarray,
        variances: np.ndarray | None = None,
        ridge: float = 1.0,
    ) -> None:
        self.loadings, self.precision, self.variances = loadings, precision, variances
        self.weighted = loadings * precision
        self.ridge = ridge
        self._pairs: np.ndarray | None = None

    def __call__(
        self, residual: np.ndarray, observed: np.ndarray | None, shift: np.ndarray | float = 0.0
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """E f and L' T r (factors x rows), then V and log det V.

        The last axis of those two is the rows or, if nothing is missing, of length one.
        `observed` is 1.0 or 0.0 for each value, and the residual is zero where it is 0.0.
        `shift` is the part of L' T r that comes from a mean still left in the residual.
        """
        rank = len(self.loadings)
        projected = self.weighted @ residual.T - shift
        if not rank:
            return projected, projected, np.zeros((0, 0, 1)), np.zeros(1)
        if observed is None:
            inner = self.weighted @ self.loadings.T
            extra = 0.0 if self.variances is None else self.variances @ self.precision
            inner.flat[:: rank + 1] += self.ridge + extra
            root, _ = lapack.dpotrf(inner, lower=True)
            inverse, _ = lapack.dtrtri(root, lower=True)
            covariance = inverse.T @ inverse
            log_det = 2 * np.log(inverse.diagonal()).sum(keepdims=True)
            return inverse.T @ (inverse @ projected), projected, covariance[:, :, None], log_det
        first, second, unpack = triangle(rank)
        if self._pairs is None:
            self._pairs = self.weighted[first] * self.loadings[second]
            if self.variances is not None:
                self._pairs[unpack.diagonal()] += self.variances * self.precision
        packed = self._pairs @ observed.T
        packed[unpack.diagonal()] += self.ridge
        root, covariance = _invert_each(packed, rank)
        # Going through the root keeps the digits that V itself loses where some noise is tiny.
        scores = np.einsum("lki,li->ki", root, np.einsum("kli,li->ki", root, projected))
        return scores, projected, covariance, 2 * np.log(root.diagonal()).sum(axis=1)


@cache
def triangle(rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row and column of each entry of a packed symmetric matrix, and the index that unpacks it."""
    first, second = np.tril_indices(rank)
    unpack = np.zeros((rank, rank), dtype=int)
    unpack[first, second] = unpack[second, first] = np.arange(len(first))
    return first, second, unpack


def _invert_each(packed: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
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


@dataclass
class Sums:
    """One study's expected sufficient statistics. Those ending `_seen` cover each feature's
    observed rows, and have a last axis of features only where some values are missing."""

    squares: np.ndarray  # features: sum r^2
    cross: np.ndarray  # factors x features: sum E f r
    moments: np.ndarray  # factors x factors: G = sum E f f'
    moments_seen: np.ndarray
    design_cross: np.ndarray  # design columns x features: sum v r
    design_scores: np.ndarray  # design columns x factors: sum v E f'
    design_scores_seen: np.ndarray
    gain: float  # the log-likelihood that the factors add to the noise alone
    usefulness: np.ndarray  # factors: the part of it that would go with each column

    def residual_squares(self, loadings: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Each feature's expected sum of squared noise."""
        spread = np.einsum("kk...->k...", self.moments_seen)
        spread = spread[:, None] if spread.ndim == 1 else spread
        fitted = times(self.moments_seen, loadings) - 2 * self.cross
        return self.squares + (fitted * loadings + spread * variances).sum(axis=0)

    def noise_products(self, loadings: np.ndarray) -> np.ndarray:
        """design' x expected noise, over each feature's observed rows."""
        return self.design_cross - times(self.design_scores_seen, loadings)


def times(matrix: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """matrix @ loadings, where the matrix may differ by feature along a third axis."""
    return matrix @ loadings if matrix.ndim == 2 else np.einsum("klj,lj->kj", matrix, loadings)


def expect(
    blocks: list[Block],
    posterior: FactorPosterior,
    offsets: np.ndarray | None,
    share: float,
) -> Sums:
    """Sum over one study.

    `share` is the fraction of the rows that count as independent draws of the factors.
    """
    rank, n_features = posterior.loadings.shape
    width = blocks[0].design.shape[1]
    first, second, unpack = triangle(rank)
    squares = np.zeros(n_features)
    cross, design_cross = np.zeros((rank, n_features)), np.zeros((width, n_features))
    # Second moments, packed, then design' x scores: over all rows and over each feature's gaps.
    total = np.zeros(len(first) + width * rank)
    unseen = None
    gain, usefulness = 0.0, np.zeros(rank)
    for block in blocks:
        observed = None if block.missing is None else (~block.missing).astype(float)
        if observed is not None:
            block = replace(block, values=block.residual(offsets))
        if observed is None and offsets is not None:
            # Complete rows take their offsets through small products, and are never copied.
            shift = posterior.weighted @ offsets.T @ block.design.T
            scores, projected, covariance, log_det = posterior(block.values, None, shift)
            moved = np.dot(block.design.T @ block.design, offsets)
            cross -= np.dot(scores @ block.design, offsets)
            squares += (offsets * (moved - 2 * block.design_cross)).sum(axis=0)
            design_cross -= moved
        else:
            scores, projected, covariance, log_det = posterior(block.values, observed)
        cross += scores @ block.values
        squares += block.squares
        design_cross += block.design_cross
        draws = share * block.count / len(log_det)
        own = covariance.diagonal().T
        gain += (np.vdot(scores, projected) + draws * log_det.sum()) / 2
        # The Savage-Dickey ratio: prior over posterior density of a factor at zero.
        usefulness += ((scores**2 / own).sum(axis=1) + draws * np.log(own).sum(axis=1)) / 2
        if observed is None:
            total[: len(first)] += (scores @ scores.T + draws * covariance[:, :, 0])[first, second]
            total[len(first) :] += (scores @ block.design).T.ravel()
        elif rank:
            each = np.empty((len(total), len(block.values)))
            np.multiply(covariance[first, second], share, out=each[: len(first)])
            for k in range(rank):
                each[unpack[k, 0] :][: k + 1] += scores[k] * scores[: k + 1]
            each[len(first) :] = (block.design.T[:, None] * scores).reshape(width * rank, -1)
            total += each.sum(axis=1)
            part = each @ np.subtract(1.0, observed, out=observed)
            unseen = part if unseen is None else np.add(unseen, part, out=unseen)
    seen = total if unseen is None else np.subtract(total[:, None], unseen, out=unseen)
    return Sums(
        squares, cross, total[unpack], seen[unpack], design_cross,
        total[len(first) :].reshape(width, rank),
        seen[len(first) :].reshape(width, rank, *seen.shape[1:]).copy(), gain, usefulness,
    )  # fmt: skip
