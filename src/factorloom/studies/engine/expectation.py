"""The expectation step: the factors' posterior, and the sums that the updates need.

With L a study's columns and T its noise precisions, a row's factors have covariance
V = (I + L' T L)^-1 and mean V L' T r. Nothing here is features x features.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from factorloom.studies.engine.data import Block
from factorloom.studies.engine.least_squares import invert_each, row_chunks, times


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
        # Going through V's root keeps the digits that V itself loses where some noise is tiny.
        if observed is None:
            root = self._complete_root
            log_det = 2 * np.log(root.diagonal()).sum(keepdims=True)
            return root.T @ (root @ projected), projected, (root.T @ root)[:, :, None], log_det
        packed: Any = sum(
            self._by_feature(part) @ observed[:, part].T
            for part in row_chunks(residual.shape[1], rank**2)
        )
        packed[triangle(rank)[2].diagonal()] += self.ridge
        root, covariance = invert_each(packed, rank)
        scores = np.einsum("lki,li->ki", root, np.einsum("kli,li->ki", root, projected))
        return scores, projected, covariance, 2 * np.log(root.diagonal()).sum(axis=1)

    def of_block(
        self, block: Block, offsets: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The same, for a block less its design times `offsets`. Complete rows are not copied."""
        if block.missing is not None:
            return self(block.residual(offsets), 1.0 - block.missing)
        shift = 0.0 if offsets is None else self.weighted @ offsets.T @ block.design.T
        return self(block.values, None, shift)

    @cached_property
    def _complete_root(self) -> np.ndarray:
        """The inverse Cholesky factor of V^-1, for a row with no gaps."""
        inner = self.weighted @ self.loadings.T
        doubt = 0.0 if self.variances is None else self.variances @ self.precision
        inner.flat[:: len(inner) + 1] += self.ridge + doubt
        return lapack.dtrtri(lapack.dpotrf(inner, lower=True)[0], lower=True)[0]

    def _by_feature(self, part: slice) -> np.ndarray:
        """What each of some features adds to V^-1, packed."""
        first, second, unpack = triangle(len(self.loadings))
        pairs = self.weighted[first, part] * self.loadings[second, part]
        if self.variances is not None:
            pairs[unpack.diagonal()] += self.variances[:, part] * self.precision[part]
        return pairs


@cache
def triangle(rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Row and column of each entry of a packed symmetric matrix, and the index that unpacks it."""
    first, second = np.tril_indices(rank)
    unpack = np.zeros((rank, rank), dtype=int)
    unpack[first, second] = unpack[second, first] = np.arange(len(first))
    return first, second, unpack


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
        fitted = np.einsum("kj,kj->j", times(self.moments_seen, loadings), loadings)
        doubt = times(self.moments_seen.diagonal().T[None], variances)[0]
        return self.squares - 2 * np.einsum("kj,kj->j", self.cross, loadings) + fitted + doubt

    def noise_products(self, loadings: np.ndarray) -> np.ndarray:
        """design' x expected noise, over each feature's observed rows."""
        return self.design_cross - times(self.design_scores_seen, loadings)


def expect(
    blocks: list[Block], posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> Sums:
    """Sum over one study.

    `share` is the fraction of the rows that count as independent draws of the factors.
    """
    rank, width = len(posterior.loadings), blocks[0].design.shape[1]
    totals: list[Any] = []
    for block in blocks:
        summed = _complete_rows if block.missing is None else _rows_with_gaps
        parts = summed(block, posterior, offsets, share)
        totals = list(map(iadd, totals, parts)) if totals else list(parts)
    squares, design_cross, cross, moments, design_scores, gain, usefulness, unseen = totals
    moments_seen, design_scores_seen = moments, design_scores
    if np.ndim(unseen):
        first, second, unpack = triangle(rank)
        total = np.append(moments[first, second], design_scores)
        seen = np.subtract(total[:, None], unseen, out=unseen)
        moments_seen = seen[unpack]
        design_scores_seen = seen[len(first) :].reshape(width, rank, len(squares)).copy()
    return Sums(
        squares, cross, moments, moments_seen, design_cross, design_scores, design_scores_seen,
        gain, usefulness,
    )  # fmt: skip


class _BlockSums(NamedTuple):
    """One block's part of `Sums`, in arrays that may be added to in place."""

    squares: np.ndarray
    design_cross: np.ndarray
    cross: np.ndarray
    moments: np.ndarray
    design_scores: np.ndarray
    gain: float
    usefulness: np.ndarray
    unseen: np.ndarray | float  # packed moments, then design_scores, over each feature's gaps


def _complete_rows(
    block: Block, posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> _BlockSums:
    """The offsets act through small products, so that the rows are never copied."""
    design = block.design
    scores, projected, covariance, log_det = posterior.of_block(block, offsets)
    squares, design_cross = block.squares.copy(), block.design_cross.copy()
    cross, design_scores = scores @ block.values, design.T @ scores.T
    if offsets is not None:
        design_cross -= np.dot(design.T @ design, offsets)
        squares -= (offsets * (design_cross + block.design_cross)).sum(axis=0)
        cross -= np.dot(design_scores.T, offsets)
    draws = share * block.count
    moments = scores @ scores.T + draws * covariance[:, :, 0]
    gains = _gains(scores, projected, covariance, log_det, draws)
    return _BlockSums(squares, design_cross, cross, moments, design_scores, *gains, 0.0)


def _rows_with_gaps(
    block: Block, posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> _BlockSums:
    assert block.missing is not None
    residual, observed = block.residual(offsets), (~block.missing).astype(float)
    scores, projected, covariance, log_det = posterior(residual, observed)
    (rank, n_rows), width = scores.shape, block.design.shape[1]
    first, second, unpack = triangle(rank)
    by_row = np.empty((len(first) + width * rank, n_rows))
    np.multiply(covariance[first, second], share, out=by_row[: len(first)])
    for k in range(rank):
        by_row[unpack[k, 0] :][: k + 1] += scores[k] * scores[: k + 1]
    by_row[len(first) :] = (block.design.T[:, None] * scores).reshape(width * rank, n_rows)
    total = by_row.sum(axis=1)
    return _BlockSums(
        np.einsum("ij,ij->j", residual, residual),
        block.design.T @ residual,
        scores @ residual,
        total[unpack],
        total[len(first) :].reshape(width, rank),
        *_gains(scores, projected, covariance, log_det, share),
        by_row @ np.subtract(1.0, observed, out=observed),
    )


def _gains(
    scores: np.ndarray,
    projected: np.ndarray,
    covariance: np.ndarray,
    log_det: np.ndarray,
    draws: float,
) -> tuple[float, np.ndarray]:
    """The log-likelihood that all the factors add, and that each adds to the rest.

    Each V stands for `draws` rows.
    """
    variances = covariance.diagonal().T
    # The Savage-Dickey ratio: prior over posterior density of a factor at zero.
    each = (scores**2 / variances).sum(axis=1) + draws * np.log(variances).sum(axis=1)
    return (np.vdot(scores, projected) + draws * log_det.sum()) / 2, each / 2
