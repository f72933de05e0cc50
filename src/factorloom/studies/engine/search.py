"""Finding the ranks: changes to the set of columns, each kept only if the objective rises."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.fitting import Fit, ascend, tolerance
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.rotation import reflect_onto, sparsest_mixture, varimax
from factorloom.studies.engine.spectrum import FEW_FEATURES
from factorloom.studies.engine.start import propose
from factorloom.studies.engine.state import SHARED, Columns, State
from factorloom.studies.engine.sweep import decorrelate

# A change to the columns: from a fit, the states to try in its place.
Move = Callable[[Fit], Iterator[State]]

# While columns are still being born, a fit stops at this multiple of the tolerance.
ROUGHNESS = 5.0
# A move that lost a trial waits until the objective has risen by this many tolerances.
PATIENCE = 10.0


@dataclass(frozen=True)
class Ranks:
    """Bounds on the number of shared columns, then on each study's own."""

    least: np.ndarray
    most: np.ndarray

    @property
    def free(self) -> np.ndarray:
        return self.least < self.most

    def allow(self, columns: Columns) -> bool:
        ranks = columns.ranks(len(self.most) - 1)
        return bool(((self.least <= ranks) & (ranks <= self.most)).all())


class Search:
    """Fit from the spectral start, then try changes until none helps."""

    def __init__(
        self, engine: Inference, ranks: Ranks, tol: float, max_iter: int, rng: np.random.Generator
    ) -> None:
        self.engine, self.ranks, self.tol, self.max_iter = engine, ranks, tol, max_iter
        self.rng = rng
        self.aligned = True  # whether the columns are the same as when they were last rotated
        self.last_born = 0  # shared columns that the last of a run of births added
        self.n_studies = len(engine.sizes)

    def run(self, guess: State | None = None) -> Fit:
        """Search from the columns and noise of `guess`, or else from the spectral start."""
        engine, ranks = self.engine, self.ranks
        if guess is None:
            start = propose(engine.data, engine.start(), ranks.least, ranks.most, self.rng)
        else:
            start = replace(engine.start(), columns=guess.columns, noise=guess.noise)
        first = engine.step(start)
        fit = self._ascend(engine.adapt(first) or first.following, None, ROUGHNESS)
        fit = settled = self._adapted(fit, ROUGHNESS)
        fit = self._repeat(self._births, fit, ROUGHNESS)
        moves: list[Move] = [
            self._births, self._merges, self._demotions, self._promotions, self._realignments,
            self._deaths, self._splits, self._exchanges, self._reseedings, self._sparsifications,
        ]  # fmt: skip
        # The objective above which each move is worth trying again.
        due = dict.fromkeys(moves, -np.inf) | {self._births: self._beating(fit)}
        if fit.is_rough:
            finer = ascend(engine, fit.last, ranks.free, self.tol, self.max_iter)
            fit = replace(finer, trace=fit.trace + finer.trace[1:])
        while any(fit.objective > objective for objective in due.values()):
            for move in moves:
                if fit.objective > due[move]:
                    passes = engine.n_passes
                    fit = self._repeat(move, fit)
                    due[move] = self._beating(fit, PATIENCE if engine.n_passes > passes else 1)
            if engine.n_passes > 10 * self.max_iter:
                return replace(fit, converged=False)
        return fit if fit is settled else self._adapted(fit)

    def _ascend(self, state: State, rival: Fit | None = None, roughness: float = 1.0) -> Fit:
        current, free = self.engine.step(state), self.ranks.free
        return ascend(self.engine, current, free, self.tol, self.max_iter, rival, roughness)

    def _adapted(self, fit: Fit, roughness: float = 1.0) -> Fit:
        state = self.engine.adapt(fit.last)
        return self._ascend(state, None, roughness) if state else fit

    def _beating(self, fit: Fit, tolerances: float = 1.0) -> float:
        """The objective that is better than a fit's by a margin that matters."""
        return fit.objective + 0.1 + tolerances * tolerance(self.engine, fit.state, self.tol)

    def _repeat(self, move: Move, fit: Fit, roughness: float = 1.0) -> Fit:
        """Make a move for as long as it helps."""
        while better := self._first_better(fit, move(fit), roughness):
            before, after = fit.state.columns, better.state.columns
            self.aligned &= np.array_equal(before.owner, after.owner)
            self.last_born, fit = after.n_shared - before.n_shared, better
        self.last_born = 0
        return fit

    def _first_better(self, fit: Fit, trials: Iterator[State], roughness: float) -> Fit | None:
        for state in trials:
            if self.ranks.allow(state.columns):
                trial = self._ascend(self.engine.step(state).following, fit, roughness)
                if trial.objective > self._beating(fit):
                    return replace(trial, trace=[*fit.trace, trial.trace[-1]])
        return None

    def _births(self, fit: Fit) -> Iterator[State]:
        """With the columns that the residuals show."""
        room = self.ranks.most - fit.state.columns.ranks(self.n_studies)
        # Real spectra tail off with no gap, so a run of births is pressed on until it fails.
        least, is_shared = np.zeros_like(room), np.arange(len(room)) == 0
        least[0] = np.clip(2 * self.last_born, 0, room[0])
        for most in (room, room * ~is_shared):
            if not most.any():
                return
            state = propose(self.engine.data, fit.state, np.minimum(least, most), most, self.rng)
            born = state.columns.ranks(self.n_studies) - (self.ranks.most - room)
            if born.any():
                yield state
            if not born[0]:
                return

    def _deaths(self, fit: Fit) -> Iterator[State]:
        """Without a weak column. Its evidence flatters it, as the rest could take over its work."""
        columns = fit.state.columns
        worth = np.where(self.ranks.free[columns.owner + 1], fit.worth, np.inf)
        for k in np.argsort(worth)[:2]:
            if worth[k] < 3:
                yield fit.state.without(np.arange(len(columns)) == k)

    def _splits(self, fit: Fit) -> Iterator[State]:
        """The weakest shared column given to each study, in case it is a blend of their own."""
        columns = fit.state.columns
        worth = fit.worth[columns.owner == SHARED]
        takers = np.flatnonzero(self.ranks.free[1:])
        if len(worth) and worth.min() < 1.5 and 2 <= len(takers) <= 4:
            k = worth.argmin()
            copies = Columns.new(np.tile(columns.loadings[k], (len(takers), 1)), takers)
            yield fit.state.with_columns(columns.take(np.arange(len(columns)) != k).join(copies))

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
        loadings = last.state.columns.loadings.copy()
        loadings[: n + 1] = varimax(loadings[: n + 1], 1e-4, 50) @ loadings[: n + 1]
        turned = engine.step(
            last.state.with_columns(Columns.new(loadings, last.state.columns.owner))
        )
        evidence = engine.evidence(turned)[: n + 1]
        for k in np.argsort(evidence)[:6]:
            if evidence[k] <= 10 * abs(evidence.min()):
                yield turned.state.without(np.arange(len(loadings)) == k)

    def _reseedings(self, fit: Fit) -> Iterator[State]:
        """Where ranks are set: columns that earn nothing, started again from the residuals."""
        columns = fit.state.columns
        idle = ~self.ranks.free[columns.owner + 1] & (fit.evidence < 0)
        if idle.any():
            count = columns.take(idle).ranks(self.n_studies)
            yield propose(self.engine.data, fit.state.without(idle), count, count, self.rng)

    def _promotions(self, fit: Fit) -> Iterator[State]:
        """A study's own column made shared, if the others have use for it.

        They may have been unable to find it for themselves if it is weak, or its study far the
        largest.
        """
        engine, state, columns = self.engine, fit.state, fit.state.columns
        worth = fit.worth
        dominant = engine.sizes[columns.owner] > 0.6 * engine.sizes.sum()
        movable = (columns.owner != SHARED) & self.ranks.free[columns.owner + 1]
        candidates = np.flatnonzero(movable & (dominant | (worth < 3)))
        candidates = candidates[np.argsort(worth[candidates])[:8]]
        if not len(candidates) or not self.ranks.free[0]:
            return
        usefulness = np.zeros(len(columns))
        for study in range(self.n_studies):
            lent = candidates[columns.owner[candidates] != study]
            sums = engine.expect(state, study, np.r_[lent, columns.of_study(study)])
            usefulness[lent] += sums.usefulness[: len(lent)]
        # A faint column's loadings are too rough to be judged in another study without a refit.
        best = usefulness.argmax() if usefulness.max() > 0 else candidates[0]
        if usefulness[best] > 0 or worth[best] < 0.5:
            chosen = np.arange(len(columns)) == best
            shared = Columns.new(columns.loadings[chosen], SHARED)
            yield state.with_columns(columns.take(~chosen).join(shared))

    def _demotions(self, fit: Fit) -> Iterator[State]:
        """A shared direction that some study lacks, given instead to the studies that have it."""
        columns, sizes = fit.state.columns, self.engine.sizes
        n = columns.n_shared
        if not n or not self.ranks.free[0] or not self.ranks.free[1:].any():
            return
        moments = np.array([moment[:n, :n] for moment in fit.last.moments])
        candidates = list(np.eye(n))
        for moment, size in zip(moments, sizes, strict=True):
            if size > 2 * n:
                vectors = np.linalg.eigh(moment / size - moments.sum(axis=0) / sizes.sum())[1]
                candidates += [vectors[:, 0], vectors[:, -1]]
        directions = np.array(candidates)
        power = np.einsum("dk,skl,dl->ds", directions, moments, directions) / sizes.clip(1e-9)
        power = power.clip(1e-9) / (power @ sizes / sizes.sum())[:, None]
        # What a variance of the factor for each study would gain, less what chance would give.
        misfit = (power - 1 - np.log(power)) @ sizes / 2
        misfit[n:] -= 2 * n
        for d in np.argsort(-misfit)[:2]:
            if misfit[d] < 4 + self.n_studies / 2:
                return
            turn, k = reflect_onto(directions[d])
            turned = turn @ columns.loadings[:n]
            strength = power[d] - power[d][sizes > 0].min() * (power[d].min() > 0.5)
            takers = np.flatnonzero((power[d] > 0.8) & (self.ranks.most[1:] > 0))
            copies = Columns.new(np.sqrt(strength[takers])[:, None] * turned[k], takers)
            rest = replace(columns, loadings=np.vstack([turned, columns.loadings[n:]]))
            yield fit.state.with_columns(rest.take(np.arange(len(columns)) != k).join(copies))

    def _merges(self, fit: Fit) -> Iterator[State]:
        """A direction found among several studies' own columns, made shared."""
        columns = fit.state.columns
        owners = np.unique(columns.owner[columns.owner != SHARED])
        if len(owners) < 2 or not self.ranks.free[0]:
            return
        whitened = columns.loadings / np.sqrt(fit.state.noise.mean(axis=0))
        parts = [np.linalg.svd(whitened[columns.owner == s], full_matrices=False) for s in owners]
        stacked = np.vstack([axes for _, _, axes in parts])
        # Starting from the column that the most studies' spaces hold keeps the result sparse.
        seeds = whitened[columns.owner != SHARED]
        held = seeds @ stacked.T / (np.linalg.norm(seeds, axis=1, keepdims=True) + 1e-12)
        common = held[(held**2).sum(axis=1).argmax()] @ stacked
        common = stacked @ common @ stacked
        common /= np.linalg.norm(common)
        measured = self.engine.data.measured
        loadings, places, takers = columns.loadings.copy(), [], []
        for study, (left, values, axes) in zip(owners, parts, strict=True):
            overlap = axes @ common
            if overlap @ overlap > 0.4 * (common**2 @ measured[study]):
                own = np.flatnonzero(columns.owner == study)
                turn, k = reflect_onto(left @ (overlap / (values + 1e-12)))
                loadings[own] = turn @ loadings[own]
                loadings[own[k]] *= np.sign(turn[k] @ whitened[own] @ common)
                places.append(own[k])
                takers.append(study)
        if len(places) < 2:
            return
        found, weights = loadings[places], self.engine.sizes[takers, None] * measured[takers]
        mean = (weights * found).sum(axis=0) / (weights.sum(axis=0) + 1e-12)
        lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(mean * measured[takers], axis=1)
        if (found @ mean / lengths).mean() > 0.78:
            rest = replace(columns, loadings=loadings).take(
                np.delete(np.arange(len(columns)), places)
            )
            yield fit.state.with_columns(rest.join(Columns.new(mean[None], SHARED)))

    def _realignments(self, fit: Fit) -> Iterator[State]:
        """Decorrelated and rotated afresh, once the set of columns has changed."""
        columns = fit.state.columns
        if self.aligned or len(columns) < 2:
            return
        self.aligned = True
        loadings = decorrelate(columns, fit.last.moments, self.engine.sizes)
        for group in np.unique(columns.owner):
            own = columns.owner == group
            loadings[own] = varimax(loadings[own], 1e-4, 50) @ loadings[own]
        yield fit.state.with_columns(Columns.new(loadings, columns.owner))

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
            others = np.setdiff1d(columns.of_study(columns.owner[k]), [k])
            mixed = (
                loadings[k]
                + sparsest_mixture(loadings[k], loadings[others], errors[k]) @ loadings[others]
            )
            before, after = (np.count_nonzero(abs(x) < 2 * errors[k]) for x in (loadings[k], mixed))
            if after > max(1.1 * before, 1.5 * len(others), 0.2 * len(mixed)):
                loadings[k], changed = mixed, True
        if changed:
            yield fit.state.with_columns(replace(columns, loadings=loadings))
