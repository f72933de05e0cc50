"""Moves of the loading columns that every way of fitting uses."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from factorloom.studies.engine.expectation import Sums
from factorloom.studies.engine.least_squares import times
from factorloom.studies.engine.state import Columns

# Takes a column's position and its B, and returns its new loadings.
ColumnUpdate = Callable[[int, np.ndarray], np.ndarray]


def per_unit_strength(columns: Columns, sums: list[Sums]) -> list[Sums]:
    """The sums for the factors times their strengths, whose loadings are then phi + delta."""
    if columns.is_uniform:
        return sums
    scaled = []
    for study, part in enumerate(sums):
        a = columns.strengths[columns.of_study(study), study, None]
        moments = (part.moments_seen.T * (a * a.T)).T
        scaled.append(replace(part, cross=a * part.cross, moments_seen=moments))
    return scaled


def curvature(columns: Columns, sums: list[Sums], tau: np.ndarray) -> np.ndarray:
    """Columns x features: A, the precision that the data give each loading."""
    n, precision = columns.n_shared, np.zeros_like(columns.loadings)
    for part, weight, own in zip(sums, tau, columns.own_spans, strict=True):
        each = np.atleast_2d(part.moments_seen.diagonal()).T * weight
        precision[:n] += each[:n]
        precision[own] = each[n:]
    return precision


def sweep(columns: Columns, sums: list[Sums], tau: np.ndarray, update: ColumnUpdate) -> np.ndarray:
    """The loadings after updating the columns in sequence, all features at once.

    Columns with departures are left as they are.
    """
    loadings, n, departing = columns.loadings.copy(), columns.n_shared, columns.departing
    studies = list(zip(sums, tau, columns.own_spans, strict=True))

    def cross(study: int, rows: slice, given: slice, values: np.ndarray) -> np.ndarray:
        """sum E f r for some factors, with the `given` others and the departures out of r."""
        part = sums[study]
        found = part.cross[rows]
        if len(values):
            found = found - times(part.moments_seen[rows, given], values)
        if len(departing):
            found = found - times(
                part.moments_seen[rows, departing], columns.departures[:, 0, study]
            )
        return found

    shared, specific = slice(0, n), slice(n, None)
    if n > len(departing):
        target = np.zeros_like(loadings[:n])
        for study, (_, weight, own) in enumerate(studies):
            target += weight * cross(study, shared, specific, loadings[own])
        grams = [part.moments_seen[:n, :n] for part in sums]
        moved = np.flatnonzero(columns.departure[:n] == 0)
        _update_group(loadings[:n], 0, moved.tolist(), target, grams, tau, update)
    for study, (part, weight, own) in enumerate(studies):
        if count := own.stop - own.start:
            target = weight * cross(study, specific, shared, loadings[:n])
            grams = [part.moments_seen[n:, n:]]
            _update_group(
                loadings[own], own.start, range(count), target, grams, weight[None], update
            )
    return loadings


def _update_group(
    group: np.ndarray,
    start: int,
    moved: Sequence[int],
    target: np.ndarray,
    grams: list[np.ndarray],
    weights: np.ndarray,
    update: ColumnUpdate,
) -> None:
    """Update some of a group of columns in place. `start` is the position of its first."""
    if all(gram.ndim == 2 for gram in grams):
        by_study = np.stack(grams, axis=1)
        others = (np.einsum("sj,sj->j", by_study[k] @ group, weights) for k in moved)
    else:
        by_feature = np.zeros((len(group), *group.shape))
        for gram, weight in zip(grams, weights, strict=True):
            by_feature += np.atleast_3d(gram) * weight
        others = (np.einsum("lj,lj->j", by_feature[k], group) for k in moved)
    for k in moved:
        group[k] = 0
        group[k] = update(start + k, target[k] - next(others))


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
