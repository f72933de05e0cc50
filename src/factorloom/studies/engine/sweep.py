"""Moves of the loading columns that every way of fitting uses."""

from collections.abc import Callable

import numpy as np

from factorloom.studies.engine.expectation import Sums, times
from factorloom.studies.engine.state import Columns

# Takes a column's position and its B, and returns its new loadings.
ColumnUpdate = Callable[[int, np.ndarray], np.ndarray]


def curvature(columns: Columns, sums: list[Sums], tau: np.ndarray) -> np.ndarray:
    """Columns x features: A, the precision that the data give each loading."""
    n, precision = columns.n_shared, np.zeros_like(columns.loadings)
    for part, weight, own in zip(sums, tau, columns.own_spans(len(sums)), strict=True):
        each = np.atleast_2d(part.moments_seen.diagonal()).T * weight
        precision[:n] += each[:n]
        precision[own] = each[n:]
    return precision


def sweep(columns: Columns, sums: list[Sums], tau: np.ndarray, update: ColumnUpdate) -> np.ndarray:
    """The loadings after updating the columns in sequence, all features at once."""
    loadings, n = columns.loadings.copy(), columns.n_shared
    studies = list(zip(sums, tau, columns.own_spans(len(sums)), strict=True))

    def update_group(
        span: slice, target: np.ndarray, grams: list[np.ndarray], weights: np.ndarray
    ) -> None:
        group = loadings[span]
        if all(gram.ndim == 2 for gram in grams):
            by_study = np.stack(grams, axis=1)
            others = (np.einsum("sj,sj->j", row @ group, weights) for row in by_study)
        else:
            by_feature = np.zeros((len(group), *group.shape))
            for gram, weight in zip(grams, weights, strict=True):
                by_feature += np.atleast_3d(gram) * weight
            others = (np.einsum("lj,lj->j", row, group) for row in by_feature)
        for k in range(len(group)):
            group[k] = 0
            group[k] = update(span.start + k, target[k] - next(others))

    if n:
        target = np.zeros_like(loadings[:n])
        for part, weight, own in studies:
            cross = part.cross[:n]
            if own.stop > own.start:
                cross = cross - times(part.moments_seen[:n, n:], loadings[own])
            target += weight * cross
        update_group(slice(0, n), target, [part.moments_seen[:n, :n] for part in sums], tau)
    for part, weight, own in studies:
        if own.stop > own.start:
            target = weight * (part.cross[n:] - times(part.moments_seen[n:, :n], loadings[:n]))
            update_group(own, target, [part.moments_seen[n:, n:]], weight[None])
    return loadings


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
