"""Moves of the loading columns that every way of fitting uses."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from factorloom.studies.engine.expectation import Sums, times
from factorloom.studies.engine.state import Columns

# Sets column k of the new columns from A and B, and returns its loadings.
ColumnUpdate = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


def sweep(
    columns: Columns, sums: list[Sums], tau: np.ndarray, update: ColumnUpdate
) -> tuple[np.ndarray, np.ndarray]:
    """Update the columns in sequence, all features at once. Returns the loadings and A."""
    loadings, precision = columns.loadings.copy(), np.empty_like(columns.loadings)
    edges = np.cumsum(columns.ranks(len(sums)))
    n = edges[0]
    spans = [slice(start, stop) for start, stop in pairwise(edges)]

    def run(span: slice, target: np.ndarray, grams: np.ndarray, weights: np.ndarray) -> None:
        group = loadings[span]
        if weights.ndim == 2:
            precision[span] = grams.diagonal(axis1=1, axis2=2).T @ weights
        else:
            precision[span] = grams.diagonal().T * weights
        for k, position in enumerate(range(span.start, span.stop)):
            if weights.ndim == 2:
                fitted = np.einsum("sj,sj->j", grams[:, k] @ group, weights)
            else:
                fitted = np.einsum("lj,lj->j", grams[k], group) * weights
            a = precision[position]
            group[k] = update(position, a, target[k] - fitted + a * group[k])

    if n:
        target = np.zeros_like(loadings[:n])
        for part, weight, span in zip(sums, tau, spans, strict=True):
            target += weight * (part.cross[:n] - times(part.moments_seen[:n, n:], loadings[span]))
        if all(part.moments_seen.ndim == 2 for part in sums):
            run(slice(0, n), target, np.array([part.moments[:n, :n] for part in sums]), tau)
        else:
            gram = np.zeros((n, *target.shape))
            for part, weight in zip(sums, tau, strict=True):
                gram += np.atleast_3d(part.moments_seen[:n, :n]) * weight
            run(slice(0, n), target, gram, np.ones(1))
    for part, weight, span in zip(sums, tau, spans, strict=True):
        if span.stop > span.start:
            gram = part.moments_seen
            target = weight * (part.cross[n:] - times(gram[n:, :n], loadings[:n]))
            if gram.ndim == 2:
                run(span, target, gram[None, n:, n:], weight[None])
            else:
                run(span, target, gram[n:, n:], weight)
    return loadings, precision


def decorrelate(columns: Columns, moments: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """The loadings that give the same fit with uncorrelated factors of unit variance."""
    loadings = columns.loadings.copy()
    n = columns.n_shared
    remaining = np.zeros((n, n))
    for study, (moment, size) in enumerate(zip(moments, sizes, strict=True)):
        remaining += moment[:n, :n]
        if len(moment) > n and size > 0:
            own = columns.owner == study
            slopes = np.linalg.solve(moment[n:, n:], moment[n:, :n])
            remaining -= moment[:n, n:] @ slopes
            loadings[own] = _root(moment[n:, n:] / size) @ (loadings[own] + slopes @ loadings[:n])
    loadings[:n] = _root(remaining / sizes.sum()) @ loadings[:n]
    return loadings


def _root(matrix: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(eigenvalues.clip(0)) @ vectors.T
