"""The fitting loop: accelerated passes of the engine, dropping columns that earn nothing."""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.inference import Inference, Pass
from factorloom.studies.engine.state import State


@dataclass(frozen=True)
class Fit:
    last: Pass
    converged: bool
    trace: list[tuple[float, int]]  # the objective and the number of columns, as they went

    @property
    def objective(self) -> float:
        return self.last.objective

    @property
    def state(self) -> State:
        return self.last.state


def ascend(
    engine: Inference,
    state: State,
    prunable: np.ndarray,
    tol: float,
    max_iter: int,
    rival: Fit | None = None,
) -> Fit:
    """Raise the objective until a cycle of three passes gains under `tol` for each parameter.

    `state` must come from a pass: a start or a leap is no posterior, and has no true objective.
    `prunable` says whether shared columns may be dropped, then each study's. Against a `rival`,
    the ascent stops once it cannot hope to win, or has been pruned back to the rival's ranks.
    """
    limit = engine.n_passes + max_iter
    current = engine.step(state)
    evidence = engine.evidence(current)
    trace = [current.summary]
    reach = 4.0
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
            continue
        in_doubt = (evidence[prunable[owner + 1]] <= 0).any()
        if abs(plain.objective - current.objective) < enough / 30 and not in_doubt:
            return Fit(plain, True, trace)

        leap, length = _extrapolate(current.state, plain.state, plain.following, reach)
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
        if (evidence[prunable[owner + 1]] > 0).all():
            if abs(gain) < (enough / 5 if overshot else enough):
                return Fit(current, True, trace)
            if rival and current.objective + 10 * gain < rival.objective:
                return rival
    return Fit(current, False, trace)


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
            return Fit(current, True, trace)
    return Fit(current, False, trace)


def tolerance(engine: Inference, state: State, tol: float) -> float:
    """A gain in the objective that is too small to matter."""
    n_studies, n_features = state.noise.shape
    return tol * max(n_features * (len(state.columns) + n_studies), engine.freedom.sum() / 300)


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
    paths = [
        [state.columns.loadings for state in (first, second, third)],
        [np.log(state.noise) for state in (first, second, third)],
    ]
    if first.offsets is not None and second.offsets is not None and third.offsets is not None:
        paths.append([first.offsets, second.offsets, third.offsets])
    moves = [(a, b - a, c - 2 * b + a) for a, b, c in paths]
    speed = sum(np.vdot(move, move) for _, move, _ in moves)
    bend = sum(np.vdot(turn, turn) for _, _, turn in moves)
    length = float(np.clip(np.sqrt(speed / (bend + 1e-300)), 1, reach))
    loadings, log_noise, *offsets = (a + 2 * length * b + length**2 * c for a, b, c in moves)
    change = np.exp(np.clip(log_noise - paths[1][2], -2, 2))
    columns = replace(third.columns, loadings=loadings)
    return State(columns, third.noise * change, third.noise_target, *offsets or [None]), length
