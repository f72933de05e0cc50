"""One EM step, which the three ways of fitting share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine import data as noise_prior
from factorloom.studies.engine.data import NOISE_FLOOR, TINY_STUDY, Data
from factorloom.studies.engine.expectation import FactorPosterior, Sums, expect
from factorloom.studies.engine.least_squares import RIDGE, times
from factorloom.studies.engine.state import Columns, State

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


@dataclass(frozen=True)
class Pass:
    """What one expectation and one maximisation step make of a state."""

    state: State
    objective: float
    usefulness: np.ndarray  # columns x studies: the log-likelihood that would be lost without each
    sums: list[Sums]
    precision: np.ndarray  # columns x features: A
    residual_squares: np.ndarray  # studies x features
    following: State

    @property
    def moments(self) -> list[np.ndarray]:
        """Each study's G."""
        return [part.moments for part in self.sums]

    @property
    def summary(self) -> tuple[float, int]:
        return self.objective, len(self.state.columns)


class Inference(ABC):
    """The engine. A subclass says how a loading column and the noise are updated."""

    least_for_own_noise = TINY_STUDY + 1
    is_sparse = False  # whether the loadings' prior has a spike
    has_strengths = False  # whether a shared column may differ between the studies

    def __init__(self, data: Data, sizes: np.ndarray, freedom: np.ndarray) -> None:
        self.data, self.sizes, self.freedom = data, sizes, freedom
        self.n_passes = 0
        # Studies whose noise is the pooled one, then the variances that are a study's own.
        self.pooled = data.sizes < self.least_for_own_noise
        self.own_noise = ~self.pooled[:, None] & (data.freedom > 0.5)

    def start(self) -> State:
        """The model with no factors."""
        data = self.data
        noise = np.maximum((data.squares + 1) / (data.freedom + 1), NOISE_FLOOR)
        offsets = np.zeros_like(data.coefficients) if self.refits_regression else None
        columns = Columns.none(len(noise), data.views)
        return State(columns, noise, np.ones_like(noise), offsets)

    def posterior(
        self, state: State, study: int, loadings: np.ndarray, variances: np.ndarray
    ) -> FactorPosterior:
        return FactorPosterior(loadings, self.data.measured[study] / state.noise[study], variances)

    def expect(self, state: State, study: int, loadings: np.ndarray, variances: np.ndarray) -> Sums:
        """One study's expectation step, with these columns."""
        data, posterior = self.data, self.posterior(state, study, loadings, variances)
        share = self.sizes[study] / data.sizes[study]
        return expect(data.blocks[study], posterior, state.study_offsets(study), share)

    def evaluate(self, state: State) -> tuple[list[Sums], float]:
        """The expectation step for every study, and the objective."""
        self.n_passes += 1
        columns, tau = state.columns, self.data.measured / state.noise
        sums = [self.expect(state, s, *columns.in_study(s)) for s in range(len(tau))]
        objective = (
            sum(part.gain - tau[s] @ part.squares / 2 for s, part in enumerate(sums))
            - (tau * self.data.extra_squares).sum() / 2
            - np.vdot(self.freedom, np.log(2 * np.pi * state.noise)) / 2
            + self.log_prior(state)
        )
        return sums, float(objective)

    def step(self, state: State) -> Pass:
        data, columns = self.data, state.columns
        sums, objective = self.evaluate(state)
        tau = data.measured / state.noise
        updated, precision = self.update_columns(columns, per_unit_strength(columns, sums), tau)
        usefulness, squares = np.zeros_like(columns.strengths), np.empty_like(tau)
        for study, part in enumerate(sums):
            usefulness[columns.of_study(study), study] = part.usefulness
            squares[study] = part.residual_squares(*updated.in_study(study))
        squares = data.measured * (squares.clip(0) + data.extra_squares)
        following = self.update_noise(state.with_columns(updated), squares)
        if state.offsets is not None:
            change = self.regression_change(following, sums)
            following = replace(following, offsets=state.offsets + change)
        moments = [part.moments for part in sums]
        following = following.with_columns(self.expand(updated, moments))
        return Pass(state, objective, usefulness, sums, precision, squares, following)

    @property
    def refits_regression(self) -> bool:
        """Least squares is already the answer for complete rows that all have one covariance."""
        n_studies, width, _ = self.data.coefficients.shape
        return self.data.has_gaps or (n_studies > 1 and width > 1)

    @abstractmethod
    def log_prior(self, state: State) -> float:
        """What the objective adds to the log-likelihood."""

    @abstractmethod
    def update_columns(
        self, columns: Columns, sums: list[Sums], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        """The new columns, and each loading's A."""

    @abstractmethod
    def update_noise(self, state: State, squares: np.ndarray) -> State: ...

    def evidence(self, done: Pass) -> np.ndarray:
        """How far the objective would fall without each column.

        A column gets no credit for variance that the noise could take over, which is all that a
        column with one loading explains.
        """
        state, columns = done.state, done.state.columns
        tau = self.data.measured / state.noise
        sizes = (columns.strengths > 0) @ self.sizes
        strength = columns.strengths**2 * self.sizes / sizes.clip(1e-9)[:, None] @ tau
        strength *= columns.loadings**2 + columns.variances + columns.departure[:, None]
        # Single precision is ample, and its logarithm several times faster.
        correlation = np.log(1 + strength, dtype=np.float32).sum(axis=1, dtype=float)
        correlation -= np.log1p(strength.sum(axis=1))
        return np.minimum(done.usefulness.sum(axis=1), sizes * correlation / 2) - columns.cost

    def adapt(self, done: Pass) -> State | None:
        """Re-estimate what is held still while objectives are compared.

        If that changes anything, return the state to go on from.
        """
        return None

    def refresh(self, done: Pass) -> State | None:
        """The same, for any working values."""
        return None

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        """Move along directions that change the factors' scale but not the fit to the data."""
        return columns

    def effect_precision(self) -> float:
        return RIDGE

    def regression_change(self, state: State, sums: list[Sums]) -> np.ndarray:
        products = np.array([
            part.noise_products(state.columns.in_study(study)[0])
            for study, part in enumerate(sums)
        ]) * self.data.measured[:, None]  # fmt: skip
        return self.regression_step(products, state)

    def regression_step(self, products: np.ndarray, state: State) -> np.ndarray:
        assert state.offsets is not None
        effects = self.data.coefficients[0, 1:] + state.offsets[0, 1:]
        weights = self.data.measured / state.noise
        return self.data.regression.solve(products, weights, self.effect_precision(), effects)

    def reported_changes(self, done: Pass) -> np.ndarray:
        """What the fit adds to the first regression's coefficients."""
        return 0 * self.data.coefficients if done.state.offsets is None else done.state.offsets

    def reported_noise(self, done: Pass) -> np.ndarray:
        return done.state.noise

    def reported_variances(self, done: Pass) -> np.ndarray:
        """Each loading's variance, given the factors and the other loadings."""
        return 1 / (done.precision + 1e-300)

    def _point_noise(self, state: State, squares: np.ndarray, counts: np.ndarray) -> State:
        noise = np.maximum(squares / counts.clip(1e-6), NOISE_FLOOR)
        common = noise_prior.pooled(squares, self.freedom)
        return replace(state, noise=np.where(self.own_noise, noise, common))
