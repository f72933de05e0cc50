"""The EM algorithm that the three kinds of inference share: one step, and its iteration.

`EM.step` is the E-step and then the M-steps, and `run_em` repeats it with SQUAREM until the
objective stops rising. The objective is the ELBO, the log-posterior or a penalised log-likelihood.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from factorloom.studies.engine.data import TINY_STUDY, Data
from factorloom.studies.engine.e_step import FactorPosterior, SufficientStats, sufficient_stats
from factorloom.studies.engine.least_squares import RIDGE, times
from factorloom.studies.engine.priors import NOISE_FLOOR
from factorloom.studies.engine.state import Columns, State

# Takes a column's position and its B, and returns its new loadings.
ColumnUpdate = Callable[[int, np.ndarray], np.ndarray]

# SQUAREM's bound on the step length grows or shrinks by this factor (Varadhan and Roland, 2008).
STEP_FACTOR = 4.0
# If each EM step leaves a share r of the error, the step length is 1 / (1 - r). Under 1.3, r is
# under a quarter, and the two steps that an extrapolation costs do as well without it.
SHORTEST_EXTRAPOLATION = 1.3
# A column is dropped, and a trial given up, only if its present rate of gain would not save it in
# this many more steps or cycles.
STEPS_TO_RECOVER, CYCLES_TO_OVERTAKE = 5, 10
# A view has a part in a column if its mean squared loading is this share of the largest view's.
LEAST_VIEW_SHARE = 0.02
# The objective grows with the samples, so the tolerance counts a parameter for this many values.
VALUES_PER_PARAMETER = 300


@dataclass(frozen=True)
class EMStep:
    """One E-step at `state`, and the M-steps that lead from it to `next_state`."""

    state: State
    objective: float
    stats: list[SufficientStats]  # for each study
    loglik_gain: np.ndarray  # columns x studies: equation (29)
    precision: np.ndarray  # columns x features: A of equation (7)
    residual_squares: np.ndarray  # studies x features: R of equation (8)
    next_state: State

    @property
    def moments(self) -> list[np.ndarray]:
        """Each study's G."""
        return [part.moments for part in self.stats]

    @property
    def summary(self) -> tuple[float, int]:
        return self.objective, len(self.state.columns)


@dataclass(frozen=True)
class Fit:
    """Where a run of EM ended."""

    last: EMStep
    evidence: np.ndarray  # columns: equation (30)
    converged: bool
    trace: list[tuple[float, int]]  # the objective and the number of columns, as they went
    is_coarse: bool = False  # whether it met only a widened tolerance

    @property
    def objective(self) -> float:
        return self.last.objective

    @property
    def state(self) -> State:
        return self.last.state

    @property
    def relative_evidence(self) -> np.ndarray:
        """Each column's evidence, as a multiple of its penalty."""
        return self.evidence / self.state.columns.penalty.clip(1)


class EM(ABC):
    """One EM step. A subclass gives the prior, and the M-steps of the loadings and the noise.

    `sizes` are the studies' effective numbers of samples, and `freedom` those of their noise
    variances.
    """

    least_for_own_noise = TINY_STUDY + 1
    is_sparse = False  # whether the loadings' prior has a spike
    has_strengths = False  # whether a shared column may differ between the studies
    effect_precision = RIDGE  # of the prior on the covariates' effects

    def __init__(self, data: Data, sizes: np.ndarray, freedom: np.ndarray) -> None:
        self.data, self.sizes, self.freedom = data, sizes, freedom
        self.n_steps = 0
        self.pooled = data.sizes < self.least_for_own_noise  # studies that take the pooled noise
        self.own_noise = ~self.pooled[:, None] & (data.freedom > 0.5)  # studies x features

    def start(self) -> State:
        """The model with no factors."""
        data = self.data
        noise = np.maximum((data.squares + 1) / (data.freedom + 1), NOISE_FLOOR)
        offsets = np.zeros_like(data.coefficients) if self.refits_regression else None
        return State(Columns.none(len(noise), data.views), noise, np.ones_like(noise), offsets)

    def step(self, state: State) -> EMStep:
        """The E-step and the objective at `state`, then each M-step given those before it."""
        stats = self.e_step(state)
        objective = self.objective(state, stats)

        tau = self.data.measured / state.noise
        scaled = _per_unit_strength(state.columns, stats)
        columns, precision = self.m_step_loadings(state.columns, scaled, tau)
        squares = self._residual_squares(columns, stats)
        updated = self.m_step_noise(state.with_columns(columns), squares)
        updated = self.m_step_regression(updated, stats)
        updated = updated.with_columns(self.expand(columns, [part.moments for part in stats]))

        gain = np.zeros_like(columns.strengths)
        for study, part in enumerate(stats):
            gain[state.columns.of_study(study), study] = part.loglik_gain
        return EMStep(state, objective, stats, gain, precision, squares, updated)

    def e_step(self, state: State) -> list[SufficientStats]:
        self.n_steps += 1
        return [
            self.study_stats(state, study, self.posterior(state, study))
            for study in range(len(self.sizes))
        ]

    def posterior(self, state: State, study: int) -> FactorPosterior:
        loadings, variances = state.columns.in_study(study)
        return FactorPosterior(loadings, self.data.measured[study] / state.noise[study], variances)

    def study_stats(self, state: State, study: int, posterior: FactorPosterior) -> SufficientStats:
        blocks, share = self.data.blocks[study], self.sizes[study] / self.data.sizes[study]
        return sufficient_stats(blocks, posterior, state.study_offsets(study), share)

    def objective(self, state: State, stats: list[SufficientStats]) -> float:
        """The objective at `state`, whose E-step gave `stats`."""
        # (6)  F = sum_s [loglik ratio_s - sum_j (tau sum r^2 + n log(2 pi / tau)) / 2] + log prior
        tau = self.data.measured / state.noise
        return float(
            sum(part.loglik_ratio - tau[s] @ part.squares / 2 for s, part in enumerate(stats))
            - (tau * self.data.extra_squares).sum() / 2
            - np.vdot(self.freedom, np.log(2 * np.pi * state.noise)) / 2
            + self.log_prior(state)
        )

    @abstractmethod
    def log_prior(self, state: State) -> float:
        """What the objective adds to the log-likelihood."""

    @abstractmethod
    def m_step_loadings(
        self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        """The new columns, and each loading's A."""

    @abstractmethod
    def m_step_noise(self, state: State, squares: np.ndarray) -> State:
        """With the new noise variances, from studies x features R."""

    def _residual_squares(self, columns: Columns, stats: list[SufficientStats]) -> np.ndarray:
        squares = [part.residual_squares(*columns.in_study(s)) for s, part in enumerate(stats)]
        return self.data.measured * (np.array(squares).clip(0) + self.data.extra_squares)

    @property
    def refits_regression(self) -> bool:
        """Least squares is already the answer for complete rows that all have one covariance."""
        n_studies, width, _ = self.data.coefficients.shape
        return self.data.has_gaps or (n_studies > 1 and width > 1)

    def m_step_regression(self, state: State, stats: list[SufficientStats]) -> State:
        """With the new study means and effects, if they are refitted."""
        if state.offsets is None:
            return state
        # (9)  change = (sum_s tau_s D_s' D_s)^-1 sum_s tau_s D_s' (r - L E f)
        products = np.array(
            [part.noise_products(state.columns.in_study(s)[0]) for s, part in enumerate(stats)]
        )
        products *= self.data.measured[:, None]
        effects = self.data.coefficients[0, 1:] + state.offsets[0, 1:]
        change = self.solve_regression(products, state.noise, effects)
        return replace(state, offsets=state.offsets + change)

    def solve_regression(
        self, products: np.ndarray, noise: np.ndarray, effects: np.ndarray
    ) -> np.ndarray:
        tau = self.data.measured / noise
        return self.data.regression.solve(products, tau, self.effect_precision, effects)

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        """Parameter expansion: move the factors' fitted scale into the loadings."""
        return columns

    def evidence(self, step: EMStep) -> np.ndarray:
        """How far the objective would fall without each column.

        A column gets no credit for variance that the noise could take over, which is all that a
        column with one loading explains. So its gain is at most that of its correlations.
        """
        columns, tau = step.state.columns, self.data.measured / step.state.noise
        # (30)  evidence = min(gain, n [sum_j log(1 + s_j) - log(1 + sum_j s_j)] / 2) - penalty,
        #       with s_j = E[L_j^2] tau_j, averaged over the n samples that have the factor
        sizes = (columns.strengths > 0) @ self.sizes
        signal = columns.strengths**2 * self.sizes / sizes.clip(1e-9)[:, None] @ tau
        signal *= columns.loadings**2 + columns.variances + columns.perturbation_variance[:, None]
        # Single precision is ample, and its logarithm several times faster.
        correlation = np.log(1 + signal, dtype=np.float32).sum(axis=1, dtype=float)
        correlation -= np.log1p(signal.sum(axis=1))
        return np.minimum(step.loglik_gain.sum(axis=1), sizes * correlation / 2) - columns.penalty

    def update_hyperparameters(self, step: EMStep) -> State | None:
        """Re-estimate what is held fixed while objectives are compared.

        If that changes anything, return the state to go on from.
        """
        return None

    def refresh_response(self, step: EMStep) -> State | None:
        """The same, for any working response."""
        return None

    def reported_changes(self, step: EMStep) -> np.ndarray:
        """What the fit adds to the first regression's coefficients."""
        return 0 * self.data.coefficients if step.state.offsets is None else step.state.offsets

    def reported_noise(self, step: EMStep) -> np.ndarray:
        return step.state.noise

    def reported_variances(self, step: EMStep) -> np.ndarray:
        """Each loading's variance, given the factors and the other loadings."""
        return 1 / (step.precision + 1e-300)


def _per_unit_strength(columns: Columns, stats: list[SufficientStats]) -> list[SufficientStats]:
    """The statistics of the factors times their strengths, whose loadings are then phi + delta."""
    if columns.is_uniform:
        return stats
    scaled = []
    for study, part in enumerate(stats):
        a = columns.strengths[columns.of_study(study), study, None]
        moments = (part.moments_seen.T * (a * a.T)).T
        scaled.append(replace(part, cross=a * part.cross, moments_seen=moments))
    return scaled


def loading_precision(
    columns: Columns, stats: list[SufficientStats], tau: np.ndarray
) -> np.ndarray:
    """Columns x features: A, the precision that the data give each loading."""
    # (7)  A_jk = sum_s tau_sj G_s,kk
    n, precision = columns.n_shared, np.zeros_like(columns.loadings)
    for part, weight, own in zip(stats, tau, columns.own_spans, strict=True):
        each = np.atleast_2d(part.moments_seen.diagonal()).T * weight
        precision[:n] += each[:n]
        precision[own] = each[n:]
    return precision


def coordinate_ascent(
    columns: Columns, stats: list[SufficientStats], tau: np.ndarray, update: ColumnUpdate
) -> np.ndarray:
    """The loadings after updating the columns in sequence, all features at once.

    The shared columns go first, then each study's own. Perturbed ones are left as they are.
    """
    # (7)  B_jk = sum_s tau_sj (C_s,kj - sum_{l != k} G_s,kl L_s,jl)
    loadings, n, perturbed = columns.loadings.copy(), columns.n_shared, columns.perturbed
    shared, specific = slice(0, n), slice(n, None)

    def outside_group(study: int, group: slice, others: slice, values: np.ndarray) -> np.ndarray:
        """A study's term of B, but for the columns l in k's own group."""
        cross, moments = stats[study].cross[group], stats[study].moments_seen[group]
        if len(values):
            cross = cross - times(moments[:, others], values)
        if len(perturbed):
            cross = cross - times(moments[:, perturbed], columns.perturbations[:, 0, study])
        return tau[study] * cross

    if n > len(perturbed):
        linear = np.zeros_like(loadings[:n])
        for study, own in enumerate(columns.own_spans):
            linear += outside_group(study, shared, specific, loadings[own])
        grams = [part.moments_seen[:n, :n] for part in stats]
        moved = np.flatnonzero(columns.perturbation_variance[:n] == 0).tolist()
        _update_group(loadings[:n], 0, moved, linear, grams, tau, update)
    for study, own in enumerate(columns.own_spans):
        if count := own.stop - own.start:
            linear = outside_group(study, specific, shared, loadings[:n])
            grams, weights = [stats[study].moments_seen[n:, n:]], tau[study, None]
            _update_group(loadings[own], own.start, range(count), linear, grams, weights, update)
    return loadings


def _update_group(
    group: np.ndarray,
    start: int,
    moved: Sequence[int],
    linear: np.ndarray,
    grams: list[np.ndarray],
    tau: np.ndarray,
    update: ColumnUpdate,
) -> None:
    """Update the `moved` columns of a group in place. `start` is the position of its first."""
    is_complete = all(gram.ndim == 2 for gram in grams)
    if is_complete:
        by_study = np.stack(grams, axis=1)
    else:
        by_feature = np.zeros((len(group), *group.shape))
        for gram, weight in zip(grams, tau, strict=True):
            by_feature += np.atleast_3d(gram) * weight
    for k in moved:
        group[k] = 0  # which leaves l != k in the sum
        if is_complete:
            others = np.einsum("sj,sj->j", by_study[k] @ group, tau)
        else:
            others = np.einsum("lj,lj->j", by_feature[k], group)
        group[k] = update(start + k, linear[k] - others)


def decorrelate(columns: Columns, moments: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """The loadings that give the same fit with uncorrelated factors of unit variance."""
    # (10)  L <- L (G / n)^(1/2), with each study's own factors first regressed out of the shared
    loadings, n = columns.loadings.copy(), columns.n_shared
    remaining = np.zeros((n, n))
    for moment, size, own in zip(moments, sizes, columns.own_spans, strict=True):
        remaining += moment[:n, :n]
        if len(moment) > n and size > 0:
            slopes = np.linalg.solve(moment[n:, n:], moment[n:, :n])
            remaining -= moment[:n, n:] @ slopes
            loadings[own] = _root(moment[n:, n:] / size) @ (loadings[own] + slopes @ loadings[:n])
    loadings[:n] = _root(remaining / sizes.sum()) @ loadings[:n]
    return loadings


def _root(matrix: np.ndarray) -> np.ndarray:
    eigenvalues, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(eigenvalues.clip(0)) @ vectors.T


def run_em(
    em: EM,
    current: EMStep,
    prunable: np.ndarray,
    tol: float,
    max_iter: int,
    incumbent: Fit | None = None,
    slack: float = 1.0,
) -> Fit:
    """Raise the objective until a SQUAREM cycle gains under `tol` for each parameter.

    `current.state` must itself come from an EM step, which sets the penalties in its objective.
    Columns of negative evidence are dropped from the `prunable` groups: the shared, then each
    study's own. A trial returns the `incumbent` once it cannot hope to overtake it, or has been
    pruned back to its ranks. With no incumbent, or well ahead of it, the tolerance is `slack`
    times as wide.
    """
    limit, evidence, trace = em.n_steps + max_iter, em.evidence(current), [current.summary]
    max_length = STEP_FACTOR
    gains: list[float] = []  # of the one or two plain steps since extrapolating or pruning
    while em.n_steps < limit:
        # A plain EM step.
        plain = em.step(current.next_state)
        trace.append(plain.summary)
        earlier, evidence = evidence, em.evidence(plain)
        owner = plain.state.columns.owner
        may_go = prunable[owner + 1]

        # Pruning.
        if (dropped := _columns_to_drop(owner, earlier, evidence, may_go)).any():
            if incumbent and np.array_equal(owner[~dropped], incumbent.state.columns.owner):
                return incumbent
            current, gains = em.step(plain.next_state.without(dropped)), []
            evidence = em.evidence(current)
            trace.append(current.summary)
            continue

        enough = tolerance(em, plain.state, tol)
        gains.append(abs(plain.objective - current.objective))
        if _plain_steps_converged(gains, enough) and not (evidence[may_go] <= 0).any():
            return Fit(plain, evidence, True, trace)

        # SQUAREM. The extrapolated state is kept only if the objective rises.
        extrapolated, length = squarem_step(
            current.state, plain.state, plain.next_state, max_length
        )
        if length < SHORTEST_EXTRAPOLATION and len(gains) == 1:
            current = plain
            continue
        landed = em.step(em.step(extrapolated).next_state)
        overshot = not landed.objective >= plain.objective
        if overshot:
            max_length = max(length / STEP_FACTOR, 2.0)
            landed = em.step(plain.next_state)
        elif length == max_length:
            max_length *= STEP_FACTOR
        gain = landed.objective - current.objective
        current, gains = landed, []
        evidence = em.evidence(current)
        trace.append(current.summary)

        # Stopping, unless a column is yet to be pruned or to recover.
        if (evidence[may_go] <= 0).any():
            continue
        is_ahead = not incumbent or current.objective > incumbent.objective + slack * enough
        if overshot:
            enough /= 5  # the gain is that of plain steps, which understates what is left
        if abs(gain) < enough * (slack if is_ahead else 1):
            return Fit(current, evidence, True, trace, is_coarse=abs(gain) >= enough)
        if incumbent and current.objective + CYCLES_TO_OVERTAKE * gain < incumbent.objective:
            return incumbent
    return Fit(current, evidence, False, trace)


def tolerance(em: EM, state: State, tol: float) -> float:
    """A gain in the objective that is too small to matter: `tol` for each parameter."""
    n_studies, n_features = state.noise.shape
    n_loadings = n_features * len(state.columns)
    if state.columns.rate.shape[1] > 1:
        # The zeros of a large view must not widen the tolerance for a small view's column.
        mean_square = state.columns.rate * state.columns.slab
        has_part = mean_square > LEAST_VIEW_SHARE * mean_square.max(axis=1, keepdims=True)
        n_loadings = (has_part @ em.data.views.sizes).sum()
    return tol * max(n_loadings + n_features * n_studies, em.freedom.sum() / VALUES_PER_PARAMETER)


def _plain_steps_converged(gains: list[float], enough: float) -> bool:
    """Whether the last gain is negligible, or is small and the next will be.

    By Aitken's rule the next is last^2 / before. The bounds are well under `enough`, which is the
    tolerance for a whole SQUAREM cycle.
    """
    last, before = gains[-1], sum(gains[:-1])
    return last < enough / 30 or (last < 5 * enough and last**2 < before * enough / 10)


def _columns_to_drop(
    owner: np.ndarray, earlier: np.ndarray, evidence: np.ndarray, may_go: np.ndarray
) -> np.ndarray:
    """In each group, the weaker half of the columns whose evidence is negative and not recovering.

    Not all go at once, as two columns that duplicate each other both have negative evidence.
    """
    failing = may_go & (evidence + STEPS_TO_RECOVER * np.maximum(evidence - earlier, 0) <= 0)
    dropped = np.zeros(len(owner), dtype=bool)
    for group in set(owner[failing]):
        members = np.flatnonzero(failing & (owner == group))
        dropped[members[np.argsort(evidence[members])[: len(members) // 2 + 1]]] = True
    return dropped


class _Path:
    """A parameter's values in three successive states, as x0 and the differences r and v."""

    def __init__(self, states: Sequence[State], parameter: Callable[[State], np.ndarray]) -> None:
        self.x0, x1, x2 = map(parameter, states)
        self.r = x1 - self.x0
        self.v = x2 - x1 - self.r

    def at(self, length: float) -> np.ndarray:
        # (11)  x = x0 + 2 alpha r + alpha^2 v, which is x2 at alpha = 1
        return self.x0 + 2 * length * self.r + length**2 * self.v

    def growth(self, length: float, most: float) -> np.ndarray:
        """For logarithms: what multiplies the third value, at most exp(`most`) either way."""
        return np.exp(np.clip(self.at(length) - self.at(1), -most, most))


def squarem_step(
    first: State, second: State, third: State, max_length: float
) -> tuple[State, float]:
    """The squared extrapolation of three successive states, and its step length alpha."""
    states, columns = (first, second, third), third.columns
    loadings = _Path(states, lambda x: x.columns.loadings)
    log_noise = _Path(states, lambda x: np.log(x.noise))
    offsets = None if third.offsets is None else _Path(states, lambda x: np.asarray(x.offsets))

    # (11)  alpha = |r| / |v|
    paths = [path for path in (loadings, log_noise, offsets) if path]
    r_squared = sum(np.vdot(path.r, path.r) for path in paths)
    v_squared = sum(np.vdot(path.v, path.v) for path in paths)
    length = float(np.clip(np.sqrt(r_squared / (v_squared + 1e-300)), 1, max_length))

    log_odds = _Path(states, lambda x: logit(x.columns.rate.clip(max=1 - 1e-12)))
    log_slab = _Path(states, lambda x: np.log(x.columns.slab))
    in_slab = columns.rate * log_odds.growth(length, 1)
    columns = replace(
        columns,
        loadings=loadings.at(length),
        rate=in_slab / (in_slab + (1 - columns.rate)),
        slab=columns.slab * log_slab.growth(length, 1),
    )
    if all(np.array_equal(x.columns.perturbed, columns.perturbed) for x in (first, second)):
        perturbations = columns.perturbations.copy()
        perturbations[:, 0] = _Path(states, lambda x: x.columns.perturbations[:, 0]).at(length)
        columns = replace(columns, perturbations=perturbations)
    noise = third.noise * log_noise.growth(length, 2)
    moved = offsets.at(length) if offsets else None
    return State(columns, noise, third.noise_prior_scale, moved), length
