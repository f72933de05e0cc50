"""The fitting loop: accelerated passes of the engine, dropping columns that earn nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logit

from factorloom.studies.engine import data as noise_prior
from factorloom.studies.engine.inference import Inference, Pass
from factorloom.studies.engine.start import varimax
from factorloom.studies.engine.state import SHARED, Columns, State

# Where the extrapolation is shorter than this, plain passes are converging quickly by themselves.
SHORTEST_LEAP = 1.3
# A view has a part in a column if its mean squared loading is this share of the largest.
LEAST_PART = 0.02


@dataclass(frozen=True)
class Fit:
    last: Pass
    evidence: np.ndarray  # how far the objective would fall without each column
    converged: bool
    trace: list[tuple[float, int]]  # the objective and the number of columns, as they went
    is_rough: bool = False  # whether it stopped early, by `roughness`

    @property
    def objective(self) -> float:
        return self.last.objective

    @property
    def state(self) -> State:
        return self.last.state

    @property
    def worth(self) -> np.ndarray:
        """Each column's evidence, as a multiple of its cost."""
        return self.evidence / self.state.columns.cost.clip(1)


def ascend(
    engine: Inference,
    current: Pass,
    prunable: np.ndarray,
    tol: float,
    max_iter: int,
    rival: Fit | None = None,
    roughness: float = 1.0,
) -> Fit:
    """Raise the objective until a cycle of three passes gains under `tol` for each parameter.

    `current`'s state must itself come from a pass: a start or a leap has no true objective.
    `prunable` says whether shared columns may be dropped, then each study's. Against a `rival`,
    the ascent stops once it cannot hope to win, or has been pruned back to the rival's ranks.
    With no rival, or well ahead of it, the tolerance is `roughness` times as wide.
    """
    limit = engine.n_passes + max_iter
    evidence = engine.evidence(current)
    trace = [current.summary]
    reach = 4.0
    gains: list[float] = []  # of the one or two plain passes since the last leap or pruning
    while engine.n_passes < limit:
        plain = engine.step(current.following)
        trace.append(plain.summary)
        enough = tolerance(engine, plain.state, tol)
        owner, earlier, evidence = plain.state.columns.owner, evidence, engine.evidence(plain)
        keep = _worth_keeping(owner, earlier, evidence, prunable)
        if not keep.all():
            if rival and np.array_equal(owner[keep], rival.state.columns.owner):
                return rival
            current = engine.step(plain.following.without(~keep))
            evidence = engine.evidence(current)
            trace.append(current.summary)
            gains = []
            continue
        in_doubt = (evidence[prunable[owner + 1]] <= 0).any()
        gains.append(abs(plain.objective - current.objective))
        if _has_died_away(gains, enough) and not in_doubt:
            return Fit(plain, evidence, True, trace)

        leap, length = _extrapolate(current.state, plain.state, plain.following, reach)
        if length < SHORTEST_LEAP and len(gains) == 1:
            current = plain
            continue
        gains = []
        landed = engine.step(engine.step(leap).following)
        overshot = not landed.objective >= plain.objective
        if overshot:
            reach = max(length / 4, 2.0)
            landed = engine.step(plain.following)
        elif length == reach:
            reach *= 4
        gain, current = landed.objective - current.objective, landed
        evidence = engine.evidence(current)
        trace.append(current.summary)
        if (evidence[prunable[owner + 1]] <= 0).any():
            continue
        is_ahead = not rival or current.objective > rival.objective + roughness * enough
        if overshot:
            enough /= 5
        if abs(gain) < enough * (roughness if is_ahead else 1):
            return Fit(current, evidence, True, trace, is_rough=abs(gain) >= enough)
        if rival and current.objective + 10 * gain < rival.objective:
            return rival
    return Fit(current, evidence, False, trace)


def settle(engine: Inference, state: State, loading_tol: float, max_iter: int) -> Fit:
    """The papers' loop: plain passes until no loading moves by `loading_tol`, dropping the columns
    that have no loading in the slab."""
    current = engine.step(state)
    trace = [current.summary]
    for _ in range(max_iter):
        before, following = current.state.columns, current.following
        empty = following.columns.inclusion.max(axis=1) <= 0.5
        moved = np.abs(following.columns.loadings - before.loadings).max(initial=0)
        current = engine.step(following.without(empty))
        trace.append(current.summary)
        if moved < loading_tol and not empty.any() and len(trace) > 2:
            return Fit(current, engine.evidence(current), True, trace)
    return Fit(current, engine.evidence(current), False, trace)


def tolerance(engine: Inference, state: State, tol: float) -> float:
    """A gain in the objective that is too small to matter."""
    n_studies, n_features = state.noise.shape
    sizes, n_loadings = engine.data.views.sizes, n_features * len(state.columns)
    if state.columns.rate.shape[1] > 1:
        # A column that a large view has no part in must not be held to that view's standard.
        power = state.columns.rate * state.columns.slab
        has_part = power > LEAST_PART * power.max(axis=1, keepdims=True)
        n_loadings = (has_part @ sizes).sum()
    return tol * max(n_loadings + n_features * n_studies, engine.freedom.sum() / 300)


def _has_died_away(gains: list[float], enough: float) -> bool:
    """Whether the last pass gained next to nothing, or little and so much less than the one before
    that the next would (Aitken's rule)."""
    last, before = gains[-1], sum(gains[:-1])
    return last < enough / 30 or (last < 5 * enough and last**2 < before * enough / 10)


def _worth_keeping(
    owner: np.ndarray, earlier: np.ndarray, evidence: np.ndarray, prunable: np.ndarray
) -> np.ndarray:
    """Mark for dropping the weaker half of each group's columns whose evidence is negative and
    not soon to turn. Not all go at once, as two columns may each only stand in for the other."""
    failing = prunable[owner + 1] & (evidence + 5 * np.maximum(evidence - earlier, 0) <= 0)
    keep = np.ones(len(owner), dtype=bool)
    for group in set(owner[failing]):
        members = np.flatnonzero(failing & (owner == group))
        keep[members[np.argsort(evidence[members])[: len(members) // 2 + 1]]] = False
    return keep


def _extrapolate(first: State, second: State, third: State, reach: float) -> tuple[State, float]:
    """The squared extrapolation (SQUAREM) of three successive states, and its step length."""

    def path(part: Callable[[Any], Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        start, middle, end = part(first), part(second), part(third)
        move = middle - start
        return start, move, end - middle - move

    paths = [path(lambda x: x.columns.loadings), path(lambda x: np.log(x.noise))]
    if third.offsets is not None:
        paths.append(path(lambda x: x.offsets))
    speed = sum(np.vdot(move, move) for _, move, _ in paths)
    bend = sum(np.vdot(turn, turn) for _, _, turn in paths)
    length = float(np.clip(np.sqrt(speed / (bend + 1e-300)), 1, reach))

    def leap(start: np.ndarray, move: np.ndarray, turn: np.ndarray) -> np.ndarray:
        return start + 2 * length * move + length**2 * turn

    def growth(logs: tuple[np.ndarray, np.ndarray, np.ndarray], most: float) -> np.ndarray:
        """What multiplies a positive parameter's third value."""
        start, move, turn = logs
        return np.exp(np.clip(leap(*logs) - (start + 2 * move + turn), -most, most))

    columns = third.columns
    in_slab = columns.rate * growth(path(lambda x: logit(x.columns.rate.clip(max=1 - 1e-12))), 1)
    columns = replace(
        columns,
        loadings=leap(*paths[0]),
        rate=in_slab / (in_slab + (1 - columns.rate)),
        slab=columns.slab * growth(path(lambda x: np.log(x.columns.slab)), 1),
    )
    if all(np.array_equal(x.columns.departing, columns.departing) for x in (first, second)):
        departures = columns.departures.copy()
        departures[:, 0] = leap(*path(lambda x: x.columns.departures[:, 0]))
        columns = replace(columns, departures=departures)
    offsets = None if third.offsets is None else leap(*paths[2])
    return State(columns, third.noise * growth(paths[1], 2), third.noise_target, offsets), length


OF_COLUMNS = ("loadings", "variances", "inclusion", "departures")
_BY_FEATURE = ("loadings_sd", "changes", "noise", "fitted_noise")


@dataclass(frozen=True)
class Solution:
    """In the engine's units."""

    columns: Columns
    loadings_sd: np.ndarray
    changes: np.ndarray  # studies x (1 + covariates) x features: to the data's coefficients
    noise: np.ndarray  # studies x features: the variance to expect of a new sample
    fitted_noise: np.ndarray  # and that by which the fit weighed the training samples
    pooled: np.ndarray  # the studies that were given the pooled noise
    n_emptied: int  # columns that the evidence supports but the papers' spike emptied
    pull: float  # the degrees of freedom with which an unseen study's noise is shrunk
    converged: bool
    n_passes: int
    trace: np.ndarray  # steps x (objective, columns)

    @classmethod
    def of(cls, engine: Inference, fit: Fit, n_emptied: int = 0) -> "Solution":
        data = engine.data
        columns = replace(fit.state.columns, variances=engine.reported_variances(fit.last))
        # The factors' own sample variance leaves the scale of a column in doubt.
        draws = ((columns.strengths > 0) @ engine.sizes).clip(1)[:, None]
        deviations = np.sqrt(columns.variances + columns.loadings**2 / (2 * draws))
        for study in np.flatnonzero((data.observed == 0).any(axis=1)):
            deviations[np.ix_(columns.owner == study, data.observed[study] == 0)] = np.nan

        # Where a study says nothing of a feature's noise, it gets the other studies'.
        noise, known = engine.reported_noise(fit.last), engine.own_noise
        weights = np.where(known.any(axis=0), data.freedom * known, data.freedom + 1e-9)
        noise = np.where(known, noise, np.average(noise, axis=0, weights=weights))
        return cls(
            columns, deviations, engine.reported_changes(fit.last), noise, fit.state.noise,
            engine.pooled, n_emptied,
            noise_prior.estimate_pull(fit.last.residual_squares * data.coverage, data.freedom),
            fit.converged, engine.n_passes, np.array(fit.trace),
        )  # fmt: skip

    def oriented(self, is_sparse: bool) -> "Solution":
        """Dense columns varimax-rotated, and all signed so that their cubes sum above zero."""
        columns = self.columns
        loadings, variances = columns.loadings.copy(), columns.variances.copy()
        deviations = self.loadings_sd.copy()
        for group in () if is_sparse else np.unique(columns.owner):
            if columns.is_plain or group != SHARED:
                own = columns.owner == group
                rotation = varimax(loadings[own])
                loadings[own], variances[own] = (
                    rotation @ loadings[own],
                    rotation**2 @ variances[own],
                )
                deviations[own] = np.sqrt(rotation**2 @ deviations[own] ** 2)
        columns = replace(columns, loadings=loadings, variances=variances)
        signs = np.where(np.vecdot(loadings**2, loadings) < 0, -1, 1)[:, None]
        loadings *= signs
        departures = columns.departures.copy()
        departures[:, 0] *= signs[columns.departing, None]
        return replace(
            self, columns=replace(columns, departures=departures), loadings_sd=deviations
        )

    def take(self, order: np.ndarray) -> "Solution":
        """With these columns. The variance of the others goes to the noise."""
        gone = self.columns.without(order)
        noise = self.noise.copy()
        for study, row in enumerate(noise if len(gone) else ()):
            row += (gone.in_study(study)[0] ** 2).sum(axis=0)
        return replace(
            self, columns=self.columns.take(order), loadings_sd=self.loadings_sd[order], noise=noise
        )

    @classmethod
    def gathered(cls, parts: list["Solution"], source: np.ndarray, sign: np.ndarray) -> "Solution":
        """For features that are each, up to sign, one of the parts' laid end to end."""

        def gather(records: list, name: str) -> np.ndarray:
            arrays = [getattr(x, name) for x in records]
            return np.concatenate(arrays, axis=-1, dtype=arrays[-1].dtype).take(source, axis=-1)

        by_column = {name: gather([x.columns for x in parts], name) for name in OF_COLUMNS}
        by_feature: dict = {name: gather(parts, name) for name in _BY_FEATURE}
        for values in (by_column["loadings"], by_column["departures"][:, 0], by_feature["changes"]):
            values *= sign
        return replace(parts[0], columns=replace(parts[0].columns, **by_column), **by_feature)
