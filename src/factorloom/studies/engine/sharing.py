"""Changes to which studies have which column, for the search to try."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.fitting import Fit
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.start import joint_diagonaliser, reflect_onto
from factorloom.studies.engine.state import (
    FEWEST_FOR_STRENGTH,
    MOST_DEPARTURE,
    SHARED,
    Columns,
    Ranks,
    State,
)

# A space holds a direction if it has this share of its squared length.
HELD = 0.4
# Columns of different studies may be one factor if their mean cosine is at least this.
ALIKE = 0.4
# A factor is absent where it has under this share of its best ratio of signal to noise.
LEAST_SIGNAL = 0.05


@dataclass(frozen=True)
class Sharing:
    """Each method takes a fit, and yields the states to try in its place."""

    engine: Inference
    ranks: Ranks

    def simplifications(self, fit: Fit) -> Iterator[State]:
        """What follows from the meaning of a shared factor, and is not left to the objective."""
        yield from self._withdrawals(fit)
        # A column that departs as far as it may is only a holder for the studies' own factors.
        columns = fit.state.columns
        for k in columns.departing.tolist():
            power = (columns.loadings[k] ** 2 + columns.variances[k]).mean()
            if columns.departure[k] > 0.9 * MOST_DEPARTURE * power:
                takers = np.flatnonzero(self.ranks.free[1:] & (columns.strengths[k] > 0))
                if len(takers):
                    yield fit.state.with_columns(_copied(columns, k, takers))

    def _withdrawals(self, fit: Fit) -> Iterator[State]:
        """Shared columns taken from the studies that have no use for them."""
        columns, sizes = fit.state.columns, self.engine.sizes
        n = columns.n_shared
        if not self.engine.has_strengths or columns.is_uniform:
            return
        strengths, gain = columns.strengths[:n], fit.last.usefulness[:n].copy()
        squares = np.vecdot(columns.departures[:, 0], columns.departures[:, 0])
        gain[columns.departing] -= squares / (2 * columns.departure[columns.departing, None])
        # A strength that was fitted has to be paid for, and one that was not has to do harm.
        chance = 2 * np.log(len(sizes))
        bar = np.where(strengths == 1, -chance, np.log(sizes.clip(1)) / 2 + chance)
        idle = gain < bar
        idle[np.arange(n), np.where(strengths > 0, gain, -np.inf).argmax(axis=1)] = False
        state = self._withdrawn(fit.state, idle)
        if np.count_nonzero(state.columns.strengths) < np.count_nonzero(columns.strengths):
            yield state

    def _withdrawn(self, state: State, idle: np.ndarray | bool = False) -> State:
        """Without the shared columns where they are `idle`, or next to nothing."""
        columns, n = state.columns, state.columns.n_shared
        strengths = columns.strengths.copy()
        signal = strengths[:n] ** 2 * (columns.loadings[:n] ** 2 @ (1 / state.noise.T))
        telling = self.engine.sizes >= FEWEST_FOR_STRENGTH
        faint = signal < LEAST_SIGNAL * (signal * telling).max(axis=1, keepdims=True)
        left = strengths[:n] * ~((idle | faint) & telling)
        strengths[:n] = np.where(left.any(axis=1, keepdims=True), left, strengths[:n])
        return state.with_columns(self._handed_over(replace(columns, strengths=strengths)))

    def _handed_over(self, columns: Columns) -> Columns:
        """A shared column that one study alone has becomes its own, where the ranks allow."""
        while True:
            telling = columns.strengths * (self.engine.sizes >= FEWEST_FOR_STRENGTH)
            alone = columns.is_shared & (np.count_nonzero(telling, axis=1) == 1)
            for k in np.flatnonzero(alone).tolist():
                trial = _copied(columns, k, telling[k].argmax(keepdims=True))
                if self.ranks.allow(trial):
                    columns = trial
                    break
            else:
                return columns

    def conformities(self, fit: Fit) -> Iterator[State]:
        """Without the few departures there are, which may have stood in for a missing column."""
        columns = fit.state.columns
        if 0 < np.count_nonzero(columns.departure) <= 2:
            yield fit.state.with_columns(columns.with_departure(0 * columns.departure))

    def splits(self, fit: Fit) -> Iterator[State]:
        """The weakest shared column given to each study, in case it is a blend of their own."""
        columns = fit.state.columns
        worth = fit.worth[: columns.n_shared]
        if len(worth) and worth.min() < 1.5:
            k = int(worth.argmin())
            takers = np.flatnonzero(self.ranks.free[1:] & (columns.strengths[k] > 0))
            if 2 <= len(takers) <= 4:
                yield fit.state.with_columns(_copied(columns, k, takers))

    def promotions(self, fit: Fit) -> Iterator[State]:
        """A column given to the studies that lack it, if they have use for it.

        They may have been unable to find it for themselves if it is weak, or its study far the
        largest.
        """
        engine, state, columns = self.engine, fit.state, fit.state.columns
        worth, active = fit.worth, columns.strengths > 0
        dominant = active @ engine.sizes > 0.6 * engine.sizes.sum()
        movable = ~columns.is_shared & self.ranks.free[columns.owner + 1] & self.ranks.free[0]
        partial = columns.is_shared & ~active.all(axis=1)
        candidates = np.flatnonzero(partial | (movable & (dominant | (worth < 3))))
        candidates = candidates[np.argsort(worth[candidates])[:8]]
        if not len(candidates):
            return
        usefulness = np.zeros_like(columns.strengths)
        for study in range(len(engine.sizes)):
            lent = candidates[~active[candidates, study]]
            loadings, variances = columns.in_study(study)
            loadings = np.vstack([columns.loadings[lent], loadings])
            sums = engine.expect(
                state, study, loadings, np.vstack([columns.variances[lent], variances])
            )
            usefulness[lent, study] = sums.usefulness[: len(lent)]
        # Chance gives some study of many a little use for anything.
        clear = usefulness > 2 * np.log(len(engine.sizes)) + np.log(engine.sizes.clip(1))
        if engine.has_strengths and clear.any():
            best = (usefulness * clear).sum(axis=1).argmax()
            yield state.with_columns(_shared(columns, best, active[best] | (usefulness[best] > 0)))
        # A faint column's loadings are too rough to be judged in another study without a refit.
        total = usefulness.sum(axis=1)
        best = total.argmax() if total.max() > 0 else candidates[0]
        if total[best] > 0 or worth[best] < 0.5:
            yield state.with_columns(_shared(columns, best, np.ones(len(engine.sizes))))

    def unmixings(self, fit: Fit) -> Iterator[State]:
        """Shared columns mixed so that the factors are uncorrelated in every study.

        Only that can part dense columns that different studies have, and passes do it slowly.
        """
        columns, sizes = fit.state.columns, self.engine.sizes
        n, telling = columns.n_shared, sizes >= FEWEST_FOR_STRENGTH
        if n < 2 or not self.engine.has_strengths or telling.sum() < 2:
            return
        if np.median(sizes[telling]) < 2 * n:
            return
        covariances = _shared_moments(fit)[telling] / sizes[telling, None, None]
        covariances += LEAST_SIGNAL / 25 * np.eye(n)
        if columns.is_uniform:
            # Bartlett's test that the studies have one covariance.
            pooled = np.average(covariances, axis=0, weights=sizes[telling])
            logs = np.linalg.slogdet(pooled)[1] - np.linalg.slogdet(covariances)[1]
            chance = (telling.sum() - 1) * n * (n + 1) / 2
            if sizes[telling] @ logs < chance * (1 + n / np.median(sizes)) + 4 * np.sqrt(
                2 * chance
            ):
                return
        unmixing = joint_diagonaliser(covariances, sizes[telling] / sizes[telling].sum())
        mixed = columns.mixed(np.arange(n), np.linalg.inv(unmixing).T)
        strengths = mixed.strengths.copy()
        strengths[:n] = 1
        strengths[:n, telling] = np.sqrt(np.vecdot(unmixing @ covariances, unmixing)).T
        yield self._withdrawn(fit.state.with_columns(replace(mixed, strengths=strengths)))

    def demotions(self, fit: Fit) -> Iterator[State]:
        """A shared direction that some study lacks, left to the studies that have it."""
        columns, sizes = fit.state.columns, self.engine.sizes
        n = columns.n_shared
        if not n or len(sizes) == 1:
            return
        if not self.ranks.free[0] or not self.ranks.free[1:].any():
            return
        strengths, moments = columns.strengths[:n].T, _shared_moments(fit)
        candidates = list(np.eye(n))
        for moment, size in zip(moments, sizes, strict=True):
            if size > 2 * n:
                vectors = np.linalg.eigh(moment / size - moments.sum(axis=0) / sizes.sum())[1]
                candidates += [vectors[:, 0], vectors[:, -1]]
        directions = np.array(candidates)
        power = np.vecdot(directions @ moments, directions).T / sizes.clip(1e-9)
        # What a variance of the factor for each study would gain, less what chance would give.
        ratio = (power + 1e-9) / (directions**2 @ strengths.T**2 + 1e-9)
        ratio /= (ratio @ sizes / sizes.sum())[:, None]
        misfit = (ratio - 1 - np.log(ratio)) @ sizes / 2
        misfit[n:] -= 2 * n
        power = power.clip(1e-9) / (power @ sizes / sizes.sum())[:, None]
        for d in np.argsort(-misfit)[:2]:
            if misfit[d] < len(sizes) / 2 + max(4, 3 * np.sqrt(len(sizes))):
                return
            turn, k = reflect_onto(directions[d])
            turned = columns.mixed(np.arange(n), turn)
            strength = power[d] - power[d][sizes > 0].min() * (power[d].min() > 0.5)
            takers = np.flatnonzero((power[d] > 0.8) & (self.ranks.most[1:] > 0))
            copies = np.sqrt(strength[takers])[:, None] * turned.loadings[k]
            yield fit.state.with_columns(
                turned.without(k).join(Columns.new(copies, takers, fit.state))
            )

    def merges(self, fit: Fit) -> Iterator[State]:
        """Directions found among several studies' own columns, made shared: all, or the first."""
        if not self.ranks.free[0] or not (first := self._merged(fit.state)):
            return
        last = first
        while self.engine.has_strengths and (more := self._merged(last)):
            if not self.ranks.allow(more.columns):
                break
            last = more
        if last is not first:
            yield last
        yield first

    def _merged(self, state: State) -> State | None:
        """With one shared column in place of those, own or partly shared, that are most alike."""
        engine, columns = self.engine, state.columns
        partial = np.flatnonzero(columns.is_shared & (columns.strengths == 0).any(axis=1))
        groups = [np.arange(len(columns))[own] for own in columns.own_spans if own.stop > own.start]
        groups += list(partial[:, None])
        if len(groups) < 2:
            return None
        whitened = columns.loadings / np.sqrt(state.noise.mean(axis=0))
        parts = [np.linalg.svd(whitened[group], full_matrices=False) for group in groups]
        stacked = np.vstack([axes for _, _, axes in parts])
        # Starting from the column that the most studies' spaces hold keeps the result sparse.
        seeds = whitened[np.concatenate(groups)]
        held = seeds @ stacked.T / (np.linalg.norm(seeds, axis=1, keepdims=True) + 1e-12)
        common = held[(held**2).sum(axis=1).argmax()] @ stacked
        common = stacked @ common @ stacked
        common /= np.linalg.norm(common)
        local = np.zeros((len(engine.sizes), len(common)))
        loadings, places, taken = columns.loadings.copy(), [], np.zeros(len(local), bool)
        overlaps = [axes @ common for _, _, axes in parts]
        for g in np.argsort([-overlap @ overlap for overlap in overlaps]):
            group, (left, values, _), overlap = groups[g], parts[g], overlaps[g]
            strengths = columns.strengths[group[0]]
            is_held = overlap @ overlap > HELD * (
                common**2 @ engine.data.measured[strengths.argmax()]
            )
            if is_held and not strengths[taken].any():
                turn, k = reflect_onto(left @ (overlap * values + 1e-300))
                loadings[group] = turn @ loadings[group]
                sign = np.sign(turn[k] @ whitened[group] @ common)
                local += np.outer(strengths, sign * loadings[group[k]])
                taken |= strengths > 0
                places.append(group[k])
        if len(places) < 2 or not (column := self._standing_for(local, taken, state)):
            return None
        return state.with_columns(replace(columns, loadings=loadings).without(places).join(column))

    def _standing_for(self, local: np.ndarray, taken: np.ndarray, like: State) -> Columns | None:
        """A shared column for those of the `taken` studies, if they are alike enough."""
        engine = self.engine
        measured = engine.data.measured * taken[:, None]
        strengths = np.sqrt(np.vecdot(local, local) / measured.sum(axis=1).clip(1))
        strengths /= np.sqrt(np.average(strengths**2, weights=engine.sizes * taken + 1e-9))
        local = local / (strengths[:, None] + 1e-12)
        weights = engine.sizes[:, None] * measured
        mean = (weights * local).sum(axis=0) / (weights.sum(axis=0) + 1e-12)
        directions = local[taken] / np.linalg.norm(local[taken], axis=1, keepdims=True).clip(1e-12)
        pairs = directions @ directions.T
        if (pairs.sum() - len(pairs)) / (pairs.size - len(pairs)) < ALIKE:
            return None
        column = Columns.new(mean[None], SHARED, like)
        if not engine.has_strengths:
            return column
        departures = np.zeros((1, 2, *local.shape))
        departures[0, 0] = (local - mean) * measured
        # A study too small to have found the column for itself may have it all the same.
        strengths[~taken & (engine.sizes < FEWEST_FOR_STRENGTH)] = 1
        departure = (departures**2).sum(keepdims=True).ravel() / measured.sum() + 1e-12
        return replace(
            column, strengths=strengths[None], departure=departure, departures=departures
        )


def _shared_moments(fit: Fit) -> np.ndarray:
    """Studies x shared x shared: sum E g g', where g is the factors times their strengths."""
    n = fit.state.columns.n_shared
    strengths = fit.state.columns.strengths[:n].T
    moments = np.array([moment[:n, :n] for moment in fit.last.moments])
    return moments * strengths[:, None] * strengths[:, :, None]


def _copied(columns: Columns, k: int, takers: np.ndarray) -> Columns:
    """With a shared column made each of some studies' own."""
    local = columns.loadings[k] + columns.departures[columns.departing == k, 0].sum(axis=0)[takers]
    active = takers[:, None] == np.arange(columns.strengths.shape[1])
    loadings, n_views = columns.strengths[k, takers, None] * local, columns.rate.shape[1]
    copies = Columns.active_in(loadings, np.zeros(len(takers), bool), active, n_views)
    return columns.without(k).join(copies)


def _shared(columns: Columns, k: int, active: np.ndarray) -> Columns:
    """With a column shared by these studies."""
    new = Columns.active_in(
        columns.loadings[k, None], np.ones(1, bool), active[None], columns.rate.shape[1]
    )
    return columns.without(k).join(new)
