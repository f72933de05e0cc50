"""Finding the ranks: changes to the set of columns, each kept only if the objective rises."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from factorloom.studies.engine.fitting import Fit, ascend, tolerance
from factorloom.studies.engine.inference import Inference, Pass, decorrelate
from factorloom.studies.engine.sharing import Sharing
from factorloom.studies.engine.start import FEW_FEATURES, propose, sparsest_mixture, varimax
from factorloom.studies.engine.state import Columns, Ranks, State
from factorloom.studies.engine.working import MOST_REFRESHES

# A change to the columns: from a fit, the states to try in its place.
Move = Callable[[Fit], Iterator[State]]

# While columns are still being born, a fit stops at this multiple of the tolerance.
ROUGHNESS = 5.0
# A move that lost a trial waits until the objective has risen by this many tolerances.
PATIENCE = 10.0
# Real expression tables have dozens of columns that earn less than twice their cost. On `lcl` the
# moves of single columns then took half of the time, and changed the objective by under 0.1%.
MANY_LOADINGS, MANY_FAINT = 50_000, 10


class Search:
    """Fit from the spectral start, then try changes until none helps."""

    def __init__(
        self, engine: Inference, ranks: Ranks, tol: float, max_iter: int, rng: np.random.Generator
    ) -> None:
        self.engine, self.ranks, self.tol, self.max_iter = engine, ranks, tol, max_iter
        self.rng, self.sharing = rng, Sharing(engine, ranks)
        self.adapted_at = -np.inf  # the objective when the engine last adapted
        self.aligned = True  # whether the columns are the same as when they were last rotated
        self.last_born = 0  # shared columns that the last of a run of births added
        self.shared_stalled = False  # whether the last change added only own columns
        self.n_studies = len(engine.sizes)

    def run(self) -> Fit:
        return self._refined(self._grown(self._started()))

    def _started(self) -> Fit:
        engine, ranks = self.engine, self.ranks
        state = propose(engine.data, engine.start(), ranks.least, ranks.most, self.rng)
        first = self._refresh(engine.step(state))
        fit = self._ascend(engine.adapt(first) or first.following, None, ROUGHNESS)
        return self._adapted(self._refreshed(fit, ROUGHNESS), ROUGHNESS)

    def _grown(self, fit: Fit) -> Fit:
        """With all the columns that are worth having, roughly fitted."""
        # Columns are most easily matched between studies before faint ones crowd in.
        while better := self._first_better(fit, self.sharing.merges(fit), ROUGHNESS):
            fit = self._accept(fit, better)
        self.last_born = 0
        while better := self._first_better(fit, self._births(fit), ROUGHNESS):
            fit = self._refreshed(self._accept(fit, better), ROUGHNESS)
        self.last_born = 0
        return fit

    def _refined(self, fit: Fit) -> Fit:
        engine, sharing = self.engine, self.sharing
        moves: list[Move] = [
            self._births, sharing.merges, sharing.simplifications, sharing.unmixings,
            sharing.demotions, sharing.promotions, sharing.conformities, self._realignments,
            self._deaths, sharing.splits, self._exchanges, self._reseedings, self._sparsifications,
        ]  # fmt: skip
        if self._has_no_gap(fit):
            moves = [sharing.merges, sharing.simplifications, self._realignments, self._reseedings]
        # The objective above which each move is worth trying again.
        due = {move: self._beating(fit) if move == self._births else -np.inf for move in moves}
        if fit.is_rough:
            trace = fit.trace
            fit = ascend(engine, fit.last, self.ranks.free, self.tol, self.max_iter)
            fit = replace(fit, trace=trace + fit.trace[1:])
        while any(fit.objective > objective for objective in due.values()):
            for move in moves:
                if fit.objective > due[move]:
                    passes = engine.n_passes
                    fit = self._repeat(move, fit, simplifies=move == sharing.simplifications)
                    due[move] = self._beating(fit, PATIENCE if engine.n_passes > passes else 1)
            fit = self._repeat(sharing.simplifications, fit, simplifies=True)
            if engine.n_passes > 10 * self.max_iter:
                return replace(fit, converged=False)
            # Other working values shift the objective, and that is no gain.
            before, fit = fit.objective, self._refreshed(fit)
            due = {move: at + fit.objective - before for move, at in due.items()}
            if fit.objective != self.adapted_at:
                fit = self._adapted(fit)
        return fit

    def _has_no_gap(self, fit: Fit) -> bool:
        """Whether a large fit tails off in faint columns, whose number is no finding."""
        is_large = fit.state.columns.loadings.size > MANY_LOADINGS
        return is_large and int((fit.worth < 1).sum()) > MANY_FAINT

    def _ascend(self, state: State, rival: Fit | None = None, roughness: float = 1.0) -> Fit:
        current, free = self.engine.step(state), self.ranks.free
        return ascend(self.engine, current, free, self.tol, self.max_iter, rival, roughness)

    def _adapted(self, fit: Fit, roughness: float = 1.0) -> Fit:
        state = self.engine.adapt(fit.last)
        fit = self._ascend(state, None, roughness) if state else fit
        self.adapted_at = fit.objective
        return fit

    def _beating(self, fit: Fit, tolerances: float = 1.0) -> float:
        """The objective that is better than a fit's by a margin that matters."""
        return fit.objective + 0.1 + tolerances * tolerance(self.engine, fit.state, self.tol)

    def _refresh(self, done: Pass) -> Pass:
        """Passes, until the working values suit the last."""
        for _ in range(MOST_REFRESHES):
            if not (state := self.engine.refresh(done)):
                break
            done = self.engine.step(state)
        return done

    def _refreshed(self, fit: Fit, roughness: float = 1.0) -> Fit:
        done = self._refresh(fit.last)
        return fit if done is fit.last else self._ascend(done.following, None, roughness)

    def _repeat(self, move: Move, fit: Fit, simplifies: bool) -> Fit:
        """Make a move for as long as it helps or, if it `simplifies` the model, applies."""
        while better := self._first_better(fit, move(fit), simplifies=simplifies):
            fit = self._accept(fit, better)
        self.last_born = 0
        return fit

    def _accept(self, fit: Fit, better: Fit) -> Fit:
        before, after = fit.state.columns, better.state.columns
        self.aligned &= np.array_equal(before.owner, after.owner)
        self.last_born = after.n_shared - before.n_shared
        self.shared_stalled = self.last_born <= 0 and len(after) > len(before)
        return replace(better, trace=[*fit.trace, better.trace[-1]])

    def _first_better(
        self, fit: Fit, trials: Iterator[State], roughness: float = 1.0, simplifies: bool = False
    ) -> Fit | None:
        bar = -np.inf if simplifies else self._beating(fit)
        for state in trials:
            if self.ranks.allow(state.columns):
                first = self.engine.step(state).following
                trial = self._ascend(first, None if simplifies else fit, roughness)
                if trial.objective > bar:
                    return trial
        return None

    def _births(self, fit: Fit) -> Iterator[State]:
        """With the columns that the residuals show."""
        room = self.ranks.most - fit.state.columns.ranks
        # Real spectra tail off with no gap, so a run of births is pressed on until it fails.
        least, is_shared = np.zeros_like(room), np.arange(len(room)) == 0
        least[0] = np.clip(2 * self.last_born, 0, room[0])
        # Many studies' own factors together pass for shared ones, which then do not last.
        own_first = [room * ~is_shared] * self.shared_stalled
        for most in (*own_first, room, room * ~is_shared)[:2]:
            if not most.any():
                continue
            state = propose(self.engine.data, fit.state, np.minimum(least, most), most, self.rng)
            born = state.columns.ranks - (self.ranks.most - room)
            if born.any():
                yield state
            if not born[0] and most is room:
                return

    def _deaths(self, fit: Fit) -> Iterator[State]:
        """Without a weak column. Its evidence flatters it, as the rest could take over its work."""
        columns = fit.state.columns
        worth = np.where(self.ranks.free[columns.owner + 1], fit.worth, np.inf)
        for k in np.argsort(worth)[:2]:
            if worth[k] < 3:
                yield fit.state.without(np.arange(len(columns)) == k)

    def _exchanges(self, fit: Fit) -> Iterator[State]:
        """Where the shared rank is set: one more column, then one fewer.

        With few features, the likelihood has a peak for each set that the factors might favour.
        """
        engine, columns = self.engine, fit.state.columns
        n, n_features = columns.n_shared, engine.data.n_features
        if self.ranks.free[0] or not 0 < n < min(n_features, engine.sizes.sum() - 2):
            return
        if n_features >= FEW_FEATURES:
            return
        one = (np.arange(self.n_studies + 1) == 0).astype(int)
        wider = engine.step(propose(engine.data, fit.state, one, one, self.rng)).following
        last = ascend(
            engine, engine.step(wider), np.zeros_like(self.ranks.free), self.tol, self.max_iter
        ).last
        # Columns are least entangled along the varimax axes.
        shared = np.arange(n + 1)
        rotation = varimax(last.state.columns.loadings[shared], 1e-4, 50)
        turned = engine.step(last.state.with_columns(last.state.columns.mixed(shared, rotation)))
        evidence = engine.evidence(turned)[: n + 1]
        for k in np.argsort(evidence)[:6]:
            if evidence[k] <= 10 * abs(evidence.min()):
                yield turned.state.without(np.arange(len(columns) + 1) == k)

    def _reseedings(self, fit: Fit) -> Iterator[State]:
        """Where ranks are set: columns that earn nothing, started again from the residuals."""
        columns = fit.state.columns
        idle = ~self.ranks.free[columns.owner + 1] & (fit.evidence < 0)
        if idle.any():
            count = columns.take(idle).ranks
            yield propose(self.engine.data, fit.state.without(idle), count, count, self.rng)

    def _realignments(self, fit: Fit) -> Iterator[State]:
        """Decorrelated and rotated afresh, once the set of columns has changed."""
        columns = fit.state.columns
        if self.aligned or len(columns) < 2:
            return
        self.aligned = True
        if columns.is_plain:
            loadings = decorrelate(columns, fit.last.moments, self.engine.sizes)
            columns = Columns.new(loadings, columns.owner, fit.state)
        # Columns that are active in different studies cannot be mixed.
        for pattern in np.unique(_patterns(columns), axis=0):
            group = np.flatnonzero((_patterns(columns) == pattern).all(axis=1))
            if len(group) > 1:
                columns = columns.mixed(group, varimax(columns.loadings[group], 1e-4, 50))
        yield fit.state.with_columns(columns)

    def _sparsifications(self, fit: Fit) -> Iterator[State]:
        """Columns mixed so that more loadings vanish.

        Passes move along this direction ever more slowly as the data grow more precise.
        """
        if not self.engine.is_sparse:
            return
        columns = fit.state.columns
        loadings, changed = columns.loadings.copy(), False
        errors = 1 / np.sqrt(fit.last.precision + 1e-12)
        # Loadings that are included, yet small beside the column's others, are the sign of mixing.
        small = loadings**2 < (loadings**2).max(axis=1, keepdims=True, initial=0) / 25
        suspects = (small & (columns.inclusion > 0.5)).sum(axis=1)
        for k in np.flatnonzero(suspects > 0.02 * loadings.shape[1]):
            covers = (columns.strengths[:, columns.strengths[k] > 0] > 0).all(axis=1)
            others = np.setdiff1d(np.flatnonzero(covers), [k])
            mixed = (
                loadings[k]
                + sparsest_mixture(loadings[k], loadings[others], errors[k]) @ loadings[others]
            )
            before, after = (np.count_nonzero(abs(x) < 2 * errors[k]) for x in (loadings[k], mixed))
            if after > max(1.1 * before, 1.5 * len(others), 0.2 * len(mixed)):
                loadings[k], changed = mixed, True
        if changed:
            yield fit.state.with_columns(replace(columns, loadings=loadings))


def _patterns(columns: Columns) -> np.ndarray:
    return np.column_stack([columns.is_shared, columns.strengths > 0])
