"""The fitting loop: accelerated passes of the engine, dropping columns that earn nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logit

from factorloom.studies.engine.inference import Inference, Pass
from factorloom.studies.engine.state import State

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
