"""The search over ranks: a greedy search of the sets of columns, with EM inside.

A move takes a fit and yields states to try in its place. EM is run from each, and the first whose
objective is higher is kept. The thresholds inside a move are heuristics that limit the trials.
`benchmarks/studies_accuracy.py moves` shows what is lost without each move.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.e_step import MOST_REFRESHES, FactorPosterior
from factorloom.studies.engine.em import EM, EMStep, Fit, decorrelate, run_em, tolerance
from factorloom.studies.engine.start import (
    FEW_FEATURES,
    joint_diagonaliser,
    propose,
    reflect_onto,
    sparsest_mixture,
    varimax,
)
from factorloom.studies.engine.state import (
    FEWEST_FOR_STRENGTH,
    MOST_PERTURBATION,
    SHARED,
    Columns,
    Ranks,
    State,
)

Move = Callable[[Fit], Iterator[State]]

# While columns are still being added, precision is wasted, and EM stops at this many tolerances.
COARSE = 5.0
# A move that lost a trial waits until the objective has risen by this many tolerances.
PATIENCE = 10.0
# Real expression tables have dozens of columns whose evidence is less than their penalty. On `lcl`
# the moves of single columns then took half of the time, and changed the objective by under 0.1%.
MANY_LOADINGS, MANY_FAINT = 50_000, 10
# Columns of different studies may be one factor if their mean cosine is at least this, a little
# over the 1 / 3 that MOST_PERTURBATION allows. A study's columns span a direction if they hold
# the same share of its squared length.
LEAST_AGREEMENT = 0.4
# By convention, a factor is absent where it has under this share of its best signal to noise.
LEAST_SIGNAL = 0.05


class RankSearch:
    """Fit from the spectral start, add columns, then try every move until none helps."""

    def __init__(
        self, em: EM, ranks: Ranks, tol: float, max_iter: int, rng: np.random.Generator
    ) -> None:
        self.em, self.ranks, self.tol, self.max_iter, self.rng = em, ranks, tol, max_iter, rng
        self.sharing = SharingMoves(em, ranks)
        self.updated_at = -np.inf  # the objective when the hyperparameters were last updated
        self.settled_at = -np.inf  # and when the working response was last found settled
        self.is_rotated = True  # whether the set of columns is the same as at the last rotation
        self.shared_added = 0  # by the last of a run of additions
        self.shared_stalled = False  # whether the last change added only specific columns

    def run(self) -> Fit:
        fit = self._start()
        fit = self._grow(fit)
        return self._refine(fit)

    def _start(self) -> Fit:
        em, ranks = self.em, self.ranks
        state = propose(em.data, em.start(), ranks.least, ranks.most, self.rng)
        first = self._settle_response(em.step(state))
        fit = self._run_em(em.update_hyperparameters(first) or first.next_state, COARSE)
        return self._update_hyperparameters(self._refresh_response(fit, COARSE), COARSE)

    def _grow(self, fit: Fit) -> Fit:
        """With all the columns that raise the objective, coarsely fitted."""
        # Columns are most easily matched between studies before the faint ones are added.
        while better := self._first_better(fit, self.sharing.merge, COARSE):
            fit = self._accept(fit, better)
        self.shared_added = 0
        while better := self._first_better(fit, self.add, COARSE):
            fit = self._refresh_response(self._accept(fit, better), COARSE)
        self.shared_added = 0
        return fit

    def _refine(self, fit: Fit) -> Fit:
        moves = self._moves(fit)
        # The objective above which each move is worth trying again. Adding has just failed.
        due = {move: self._to_beat(fit) if move == self.add else -np.inf for move in moves}
        if fit.is_coarse:
            finer = self._run_em(fit.last)
            fit = replace(finer, trace=fit.trace + finer.trace[1:])
        while any(fit.objective > objective for objective in due.values()):
            for move in moves:
                if fit.objective > due[move]:
                    n_steps = self.em.n_steps
                    fit = self._repeat(move, fit)
                    due[move] = self._to_beat(fit, PATIENCE if self.em.n_steps > n_steps else 1)
            fit = self._repeat(self.sharing.restrict, fit)
            if self.em.n_steps > 10 * self.max_iter:
                return replace(fit, converged=False)
            # A refreshed response shifts the objective, and that is no gain.
            before = fit.objective
            fit = self._refresh_response(fit)
            due = {move: at + fit.objective - before for move, at in due.items()}
            if fit.objective != self.updated_at:
                fit = self._update_hyperparameters(fit)
        return fit

    def _moves(self, fit: Fit) -> list[Move]:
        sharing, n_faint = self.sharing, np.count_nonzero(fit.relative_evidence < 1)
        if fit.state.columns.loadings.size > MANY_LOADINGS and n_faint > MANY_FAINT:
            return [sharing.merge, sharing.restrict, self.rotate]
        return [
            self.add, sharing.merge, sharing.restrict, sharing.unmix, sharing.demote,
            sharing.promote, sharing.unperturb, self.rotate, self.remove, sharing.split,
            self.exchange, self.sparsify,
        ]  # fmt: skip

    def _repeat(self, move: Move, fit: Fit) -> Fit:
        while better := self._first_better(fit, move):
            fit = self._accept(fit, better)
        self.shared_added = 0
        return fit

    def _first_better(self, fit: Fit, move: Move, slack: float = 1.0) -> Fit | None:
        """The first of a move's trials to beat `fit`. `restrict` need not beat it."""
        incumbent = None if move == self.sharing.restrict else fit
        bar = self._to_beat(fit) if incumbent else -np.inf
        for state in move(fit):
            if self.ranks.allow(state.columns):
                trial = self._run_em(self.em.step(state).next_state, slack, incumbent)
                if trial.objective > bar:
                    return trial
        return None

    def _accept(self, fit: Fit, better: Fit) -> Fit:
        before, after = fit.state.columns, better.state.columns
        self.is_rotated &= np.array_equal(before.owner, after.owner)
        self.shared_added = after.n_shared - before.n_shared
        self.shared_stalled = self.shared_added <= 0 and len(after) > len(before)
        return replace(better, trace=[*fit.trace, better.trace[-1]])

    def _to_beat(self, fit: Fit, tolerances: float = 1.0) -> float:
        """An objective that is above a fit's by more than EM's tolerance."""
        return fit.objective + 0.1 + tolerances * tolerance(self.em, fit.state, self.tol)

    def _run_em(
        self, start: State | EMStep, slack: float = 1.0, incumbent: Fit | None = None
    ) -> Fit:
        first = start if isinstance(start, EMStep) else self.em.step(start)
        return run_em(self.em, first, self.ranks.free, self.tol, self.max_iter, incumbent, slack)

    def _update_hyperparameters(self, fit: Fit, slack: float = 1.0) -> Fit:
        if state := self.em.update_hyperparameters(fit.last):
            fit = self._run_em(state, slack)
        self.updated_at = fit.objective
        return fit

    def _settle_response(self, step: EMStep) -> EMStep:
        """Alternate EM steps with scoring steps of any working response, until that settles."""
        for _ in range(MOST_REFRESHES):
            if not (state := self.em.refresh_response(step)):
                break
            step = self.em.step(state)
        self.settled_at = step.objective
        return step

    def _refresh_response(self, fit: Fit, slack: float = 1.0) -> Fit:
        if fit.objective == self.settled_at:
            return fit
        step = self._settle_response(fit.last)
        return fit if step is fit.last else self._run_em(step.next_state, slack)

    def add(self, fit: Fit) -> Iterator[State]:
        """Add the columns that the residuals show: of both kinds, or specific ones alone."""
        ranks = fit.state.columns.ranks
        room = self.ranks.most - ranks
        specific_room = np.r_[0, room[1:]]
        # Real spectra tail off with no gap, so a run of additions doubles until it fails.
        least = np.zeros_like(room)
        least[0] = np.clip(2 * self.shared_added, 0, room[0])
        # Many studies' own factors together pass for shared ones, which are then pruned.
        for most in (specific_room, room) if self.shared_stalled else (room, specific_room):
            if not most.any():
                continue
            state = propose(self.em.data, fit.state, np.minimum(least, most), most, self.rng)
            added = state.columns.ranks - ranks
            if added.any():
                yield state
            if most is room and not added[0]:
                return  # the specific columns alone would be the same proposal

    def remove(self, fit: Fit) -> Iterator[State]:
        """Remove a weak column. Its evidence is too high, as it assumes no refit of the others."""
        columns = fit.state.columns
        evidence = np.where(self.ranks.free[columns.owner + 1], fit.relative_evidence, np.inf)
        for k in np.argsort(evidence)[:2]:
            if evidence[k] < 3:
                yield fit.state.without(np.arange(len(columns)) == k)

    def exchange(self, fit: Fit) -> Iterator[State]:
        """Where the shared rank is set: add a column, then remove another.

        With few features, the likelihood has a local maximum for each choice among the factors.
        """
        em, columns = self.em, fit.state.columns
        n, n_features = columns.n_shared, em.data.n_features
        if self.ranks.free[0] or n_features >= FEW_FEATURES:
            return
        if not 0 < n < min(n_features, em.sizes.sum() - 2):
            return
        one = (np.arange(len(columns.ranks)) == 0).astype(int)
        state = em.step(propose(em.data, fit.state, one, one, self.rng)).next_state
        prunable = np.zeros_like(self.ranks.free)
        wider = run_em(em, em.step(state), prunable, self.tol, self.max_iter).state
        # Columns are least entangled along the varimax axes.
        shared = np.arange(n + 1)
        rotated = em.step(wider.with_columns(_rotated(wider.columns, shared)))
        evidence = em.evidence(rotated)[shared]
        for k in np.argsort(evidence)[:6]:
            if evidence[k] <= 10 * abs(evidence.min()):
                yield rotated.state.without(np.arange(len(columns) + 1) == k)

    def rotate(self, fit: Fit) -> Iterator[State]:
        """Decorrelate and varimax-rotate afresh, once the set of columns has changed."""
        columns = fit.state.columns
        if self.is_rotated or len(columns) < 2:
            return
        self.is_rotated = True
        if columns.is_plain:
            loadings = decorrelate(columns, fit.last.moments, self.em.sizes)
            columns = Columns.new(loadings, columns.owner, fit.state)
        # Columns that are active in different studies cannot be mixed.
        for pattern in np.unique(_patterns(columns), axis=0):
            group = np.flatnonzero((_patterns(columns) == pattern).all(axis=1))
            if len(group) > 1:
                columns = _rotated(columns, group)
        yield fit.state.with_columns(columns)

    def sparsify(self, fit: Fit) -> Iterator[State]:
        """Mix columns so that more loadings vanish.

        EM moves along this direction ever more slowly as the data grow more precise.
        """
        if not self.em.is_sparse:
            return
        columns = fit.state.columns
        loadings, changed = columns.loadings.copy(), False
        errors = 1 / np.sqrt(fit.last.precision + 1e-12)
        # The sign of mixing is loadings that are included, yet under a fifth of the largest.
        small = loadings**2 < (loadings**2).max(axis=1, keepdims=True, initial=0) / 25
        n_suspect = (small & (columns.inclusion > 0.5)).sum(axis=1)
        for k in np.flatnonzero(n_suspect > 0.02 * loadings.shape[1]):
            covers = (columns.strengths[:, columns.strengths[k] > 0] > 0).all(axis=1)
            others = loadings[np.setdiff1d(np.flatnonzero(covers), [k])]
            mixed = loadings[k] + sparsest_mixture(loadings[k], others, errors[k]) @ others
            # Mixing in m columns can zero any m loadings, so clearly more must vanish.
            before, after = (np.count_nonzero(abs(x) < 2 * errors[k]) for x in (loadings[k], mixed))
            if after > max(1.1 * before, 1.5 * len(others), 0.2 * len(mixed)):
                loadings[k], changed = mixed, True
        if changed:
            yield fit.state.with_columns(replace(columns, loadings=loadings))


@dataclass(frozen=True)
class SharingMoves:
    """The moves that change which studies have which column."""

    em: EM
    ranks: Ranks

    def merge(self, fit: Fit) -> Iterator[State]:
        """Share the directions found among several studies' own columns: all, or the first."""
        if not self.ranks.free[0] or not (first := self._merged(fit.state)):
            return
        last = first
        while self.em.has_strengths and (more := self._merged(last)):
            if not self.ranks.allow(more.columns):
                break
            last = more
        if last is not first:
            yield last
        yield first

    def _merged(self, state: State) -> State | None:
        """With one shared column in place of those, own or partly shared, that are most alike."""
        em, columns = self.em, state.columns
        partial = np.flatnonzero(columns.is_shared & (columns.strengths == 0).any(axis=1))
        groups = [np.arange(len(columns))[own] for own in columns.own_spans if own.stop > own.start]
        groups += list(partial[:, None])
        if len(groups) < 2:
            return None

        # The direction nearest to the groups' spans, by two power iterations. Starting from the
        # column that the most spans hold keeps it sparse.
        whitened = columns.loadings / np.sqrt(state.noise.mean(axis=0))
        svds = [np.linalg.svd(whitened[group], full_matrices=False) for group in groups]
        stacked = np.vstack([axes for _, _, axes in svds])
        seeds = whitened[np.concatenate(groups)]
        held = seeds @ stacked.T / (np.linalg.norm(seeds, axis=1, keepdims=True) + 1e-12)
        common = held[(held**2).sum(axis=1).argmax()] @ stacked
        common = stacked @ common @ stacked
        common /= np.linalg.norm(common)

        # Each group that spans it is rotated so that one column lies along it, and gives that up.
        by_study, taken = np.zeros((len(em.sizes), len(common))), np.zeros(len(em.sizes), bool)
        loadings, places = columns.loadings.copy(), []
        overlaps = [axes @ common for _, _, axes in svds]
        for g in np.argsort([-overlap @ overlap for overlap in overlaps]):
            group, (left, values, _), overlap = groups[g], svds[g], overlaps[g]
            strengths = columns.strengths[group[0]]
            measured = common**2 @ em.data.measured[strengths.argmax()]
            if overlap @ overlap > LEAST_AGREEMENT * measured and not strengths[taken].any():
                rotation, k = reflect_onto(left @ (overlap * values + 1e-300))
                loadings[group] = rotation @ loadings[group]
                sign = np.sign(rotation[k] @ whitened[group] @ common)
                by_study += np.outer(strengths, sign * loadings[group[k]])
                taken |= strengths > 0
                places.append(group[k])
        if len(places) < 2 or not (column := self._common_column(by_study, taken, state)):
            return None
        return state.with_columns(replace(columns, loadings=loadings).without(places).join(column))

    def _common_column(
        self, by_study: np.ndarray, taken: np.ndarray, like: State
    ) -> Columns | None:
        """The `taken` studies' loadings as a_s (phi + delta_s), if they are alike enough."""
        sizes, measured = self.em.sizes, self.em.data.measured * taken[:, None]
        strengths = np.sqrt(np.vecdot(by_study, by_study) / measured.sum(axis=1).clip(1))
        strengths /= np.sqrt(np.average(strengths**2, weights=sizes * taken + 1e-9))
        u = by_study / (strengths[:, None] + 1e-12)
        directions = u[taken] / np.linalg.norm(u[taken], axis=1, keepdims=True).clip(1e-12)
        cosines = directions @ directions.T
        if (cosines.sum() - len(cosines)) / (cosines.size - len(cosines)) < LEAST_AGREEMENT:
            return None
        weights = sizes[:, None] * measured
        phi = (weights * u).sum(axis=0) / (weights.sum(axis=0) + 1e-12)
        column = Columns.new(phi[None], SHARED, like)
        if not self.em.has_strengths:
            return column
        deltas = np.zeros((1, 2, *u.shape))
        deltas[0, 0] = (u - phi) * measured
        # A study too small to have found the column for itself may have it all the same.
        strengths[~taken & (sizes < FEWEST_FOR_STRENGTH)] = 1
        d = (deltas**2).sum(keepdims=True).ravel() / measured.sum() + 1e-12
        return replace(
            column, strengths=strengths[None], perturbation_variance=d, perturbations=deltas
        )

    def restrict(self, fit: Fit) -> Iterator[State]:
        """Take shared columns from the studies that do not share them.

        This follows from what "shared" means, so it is done whatever the objective.
        """
        columns = fit.state.columns
        if self.em.has_strengths and not columns.is_uniform:
            state = self._deactivated(fit.state, self._unneeded(fit))
            if np.count_nonzero(state.columns.strengths) < np.count_nonzero(columns.strengths):
                yield state
        # A column whose d is at its bound is a different factor in each study.
        for k in columns.perturbed.tolist():
            bound = MOST_PERTURBATION * (columns.loadings[k] ** 2 + columns.variances[k]).mean()
            if columns.perturbation_variance[k] > 0.9 * bound:
                studies = np.flatnonzero(self.ranks.free[1:] & (columns.strengths[k] > 0))
                if len(studies):
                    yield fit.state.with_columns(_made_specific(columns, k, studies))

    def _unneeded(self, fit: Fit) -> np.ndarray:
        """Shared columns x studies: where a column gains too little. Its best study keeps it."""
        columns, sizes = fit.state.columns, self.em.sizes
        n, perturbed, deltas = columns.n_shared, columns.perturbed, columns.perturbations[:, 0]
        strengths, gain = columns.strengths[:n], fit.last.loglik_gain[:n].copy()
        d = columns.perturbation_variance[perturbed, None]
        gain[perturbed] -= np.vecdot(deltas, deltas) / (2 * d)
        # A fitted strength must gain BIC's penalty, and a strength of one goes only if it does
        # harm. Both bars allow for the largest of S chi-squared draws.
        chance = 2 * np.log(len(sizes))
        unneeded = gain < np.where(strengths == 1, -chance, np.log(sizes.clip(1)) / 2 + chance)
        unneeded[np.arange(n), np.where(strengths > 0, gain, -np.inf).argmax(axis=1)] = False
        return unneeded

    def _deactivated(self, state: State, unneeded: np.ndarray | bool = False) -> State:
        """With a strength of zero where a shared column is `unneeded`, or its signal faint."""
        columns, n = state.columns, state.columns.n_shared
        strengths, is_large = columns.strengths.copy(), self.em.sizes >= FEWEST_FOR_STRENGTH
        signal = strengths[:n] ** 2 * (columns.loadings[:n] ** 2 @ (1 / state.noise.T))
        faint = signal < LEAST_SIGNAL * (signal * is_large).max(axis=1, keepdims=True)
        left = strengths[:n] * ~((unneeded | faint) & is_large)
        strengths[:n] = np.where(left.any(axis=1, keepdims=True), left, strengths[:n])
        columns = replace(columns, strengths=strengths)

        # A shared column that is left to one study becomes its own, where the ranks allow.
        while True:
            active = columns.strengths * is_large
            alone = columns.is_shared & (np.count_nonzero(active, axis=1) == 1)
            for k in np.flatnonzero(alone).tolist():
                trial = _made_specific(columns, k, active[k].argmax(keepdims=True))
                if self.ranks.allow(trial):
                    columns = trial
                    break
            else:
                return state.with_columns(columns)

    def unmix(self, fit: Fit) -> Iterator[State]:
        """Mix the shared columns so that the factors are uncorrelated in every study.

        Only that separates dense columns that different studies have, and EM does it slowly.
        """
        columns, n = fit.state.columns, fit.state.columns.n_shared
        is_large = self.em.sizes >= FEWEST_FOR_STRENGTH
        sizes = self.em.sizes[is_large]
        if n < 2 or not self.em.has_strengths or len(sizes) < 2 or np.median(sizes) < 2 * n:
            return
        covariances = _shared_moments(fit)[is_large] / sizes[:, None, None]
        covariances += LEAST_SIGNAL / 25 * np.eye(n)  # an absent factor would make one singular
        if columns.is_uniform:
            # Bartlett's test that the studies have one covariance, at four standard deviations.
            pooled = np.average(covariances, axis=0, weights=sizes)
            statistic = sizes @ (np.linalg.slogdet(pooled)[1] - np.linalg.slogdet(covariances)[1])
            df = (len(sizes) - 1) * n * (n + 1) / 2
            if statistic < df * (1 + n / np.median(self.em.sizes)) + 4 * np.sqrt(2 * df):
                return
        unmixing = joint_diagonaliser(covariances, sizes / sizes.sum())
        mixed = columns.mixed(np.arange(n), np.linalg.inv(unmixing).T)
        strengths = mixed.strengths.copy()
        strengths[:n] = 1
        strengths[:n, is_large] = np.sqrt(np.vecdot(unmixing @ covariances, unmixing)).T
        yield self._deactivated(fit.state.with_columns(replace(mixed, strengths=strengths)))

    def demote(self, fit: Fit) -> Iterator[State]:
        """Give a shared direction that some study lacks to each of the studies that have it."""
        columns, sizes, n = fit.state.columns, self.em.sizes, fit.state.columns.n_shared
        if not n or len(sizes) == 1 or not self.ranks.free[0] or not self.ranks.free[1:].any():
            return
        # The candidates are the columns, and the axes along which a study most differs.
        moments, candidates = _shared_moments(fit), list(np.eye(n))
        for moment, size in zip(moments, sizes, strict=True):
            if size > 2 * n:
                vectors = np.linalg.eigh(moment / size - moments.sum(axis=0) / sizes.sum())[1]
                candidates += [vectors[:, 0], vectors[:, -1]]
        directions = np.array(candidates)
        variance = np.vecdot(directions @ moments, directions).T / sizes.clip(1e-9)
        # (27)  What a variance for each study would gain, less what choosing the axis gives.
        ratio = (variance + 1e-9) / (directions**2 @ columns.strengths[:n] ** 2 + 1e-9)
        ratio /= (ratio @ sizes / sizes.sum())[:, None]
        gain = (ratio - 1 - np.log(ratio)) @ sizes / 2
        gain[n:] -= 2 * n
        relative = variance.clip(1e-9) / (variance @ sizes / sizes.sum())[:, None]
        for d in np.argsort(-gain)[:2]:
            # By chance, twice the gain is about chi-squared with S degrees of freedom.
            if gain[d] < len(sizes) / 2 + max(4, 3 * np.sqrt(len(sizes))):
                return
            rotation, k = reflect_onto(directions[d])
            rotated = columns.mixed(np.arange(n), rotation)
            # Studies near or above the mean variance take it, less a part that all clearly have.
            own = relative[d] - (relative[d][sizes > 0].min() if relative[d].min() > 0.5 else 0)
            studies = np.flatnonzero((relative[d] > 0.8) & (self.ranks.most[1:] > 0))
            copies = np.sqrt(own[studies])[:, None] * rotated.loadings[k]
            specific = Columns.new(copies, studies, fit.state)
            yield fit.state.with_columns(rotated.without(k).join(specific))

    def promote(self, fit: Fit) -> Iterator[State]:
        """Share a column with the studies that lack it, if it raises their likelihood.

        They may have been unable to find it for themselves if it is weak, or its study far the
        largest.
        """
        em, state, columns = self.em, fit.state, fit.state.columns
        evidence, active = fit.relative_evidence, columns.strengths > 0
        dominant = active @ em.sizes > 0.6 * em.sizes.sum()
        movable = ~columns.is_shared & self.ranks.free[columns.owner + 1] & self.ranks.free[0]
        partial = columns.is_shared & ~active.all(axis=1)
        candidates = np.flatnonzero(partial | (movable & (dominant | (evidence < 3))))
        candidates = candidates[np.argsort(evidence[candidates])[:8]]
        if not len(candidates):
            return
        gain = np.zeros_like(columns.strengths)
        for study in range(len(em.sizes)):
            lacking, own = candidates[~active[candidates, study]], em.posterior(state, study)
            loadings = np.vstack([columns.loadings[lacking], own.loadings])
            variances = np.vstack([columns.variances[lacking], columns.in_study(study)[1]])
            stats = em.study_stats(state, study, FactorPosterior(loadings, own.tau, variances))
            gain[lacking, study] = stats.loglik_gain[: len(lacking)]
        # Among many studies, chance gives some a small gain from any column.
        clear = gain > 2 * np.log(len(em.sizes)) + np.log(em.sizes.clip(1))
        if em.has_strengths and clear.any():
            best = (gain * clear).sum(axis=1).argmax()
            yield state.with_columns(_made_shared(columns, best, active[best] | (gain[best] > 0)))
        # A faint column's loadings are too rough to be judged in another study without a refit.
        total = gain.sum(axis=1)
        best = total.argmax() if total.max() > 0 else candidates[0]
        if total[best] > 0 or evidence[best] < 0.5:
            yield state.with_columns(_made_shared(columns, best, np.ones(len(em.sizes))))

    def unperturb(self, fit: Fit) -> Iterator[State]:
        """Drop one or two columns' perturbations, which may have stood in for a missing column."""
        columns = fit.state.columns
        if 0 < len(columns.perturbed) <= 2:
            yield fit.state.with_columns(columns.with_perturbation_variance(np.zeros(len(columns))))

    def split(self, fit: Fit) -> Iterator[State]:
        """Give the weakest shared column to each of a few studies, in case it blends their own."""
        columns = fit.state.columns
        evidence = fit.relative_evidence[: columns.n_shared]
        if len(evidence) and evidence.min() < 1.5:
            k = int(evidence.argmin())
            studies = np.flatnonzero(self.ranks.free[1:] & (columns.strengths[k] > 0))
            if 2 <= len(studies) <= 4:
                yield fit.state.with_columns(_made_specific(columns, k, studies))


def _patterns(columns: Columns) -> np.ndarray:
    return np.column_stack([columns.is_shared, columns.strengths > 0])


def _rotated(columns: Columns, group: np.ndarray) -> Columns:
    """With a group roughly varimax-rotated. EM finishes the rotation."""
    return columns.mixed(group, varimax(columns.loadings[group], tol=1e-4, max_iter=50))


def _shared_moments(fit: Fit) -> np.ndarray:
    """Studies x shared x shared: G of the factors times their strengths."""
    n = fit.state.columns.n_shared
    strengths = fit.state.columns.strengths[:n].T
    moments = np.array([moment[:n, :n] for moment in fit.last.moments])
    return moments * strengths[:, None] * strengths[:, :, None]


def _made_specific(columns: Columns, k: int, studies: np.ndarray) -> Columns:
    """With shared column k replaced by a column of each of these studies."""
    deltas = columns.perturbations[columns.perturbed == k, 0].sum(axis=0)[studies]
    loadings = columns.strengths[k, studies, None] * (columns.loadings[k] + deltas)
    active = studies[:, None] == np.arange(columns.strengths.shape[1])
    is_shared, n_views = np.zeros(len(studies), bool), columns.rate.shape[1]
    return columns.without(k).join(Columns.active_in(loadings, is_shared, active, n_views))


def _made_shared(columns: Columns, k: int, active: np.ndarray) -> Columns:
    """With column k shared by the `active` studies."""
    loadings, n_views = columns.loadings[k, None], columns.rate.shape[1]
    shared = Columns.active_in(loadings, np.ones(1, bool), active[None], n_views)
    return columns.without(k).join(shared)
