"""Point estimates: maximum likelihood, and the papers' posterior mode."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, minimize

from factorloom.studies.engine import priors
from factorloom.studies.engine.data import Data
from factorloom.studies.engine.e_step import SufficientStats
from factorloom.studies.engine.em import EM, Fit, coordinate_ascent, decorrelate, loading_precision
from factorloom.studies.engine.least_squares import times
from factorloom.studies.engine.state import Columns, State


class PointEstimate(EM):
    """What the two have in common. Every sample counts in full, as nothing is integrated over."""

    def __init__(self, data: Data) -> None:
        super().__init__(data, data.sizes, data.counts * (data.freedom > 0.5))

    def m_step_loadings(
        self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        # (7)  With no prior, phi = B / A.
        precision = loading_precision(columns, stats, tau)
        loadings = coordinate_ascent(columns, stats, tau, lambda k, b: b / (precision[k] + 1e-10))
        return replace(columns, loadings=loadings), precision

    def _with_noise(self, state: State, squares: np.ndarray, counts: np.ndarray) -> State:
        noise = np.maximum(squares / counts.clip(1e-6), priors.NOISE_FLOOR)
        pooled = priors.pooled_variance(squares, self.freedom)
        return replace(state, noise=np.where(self.own_noise, noise, pooled))


class MaximumLikelihood(PointEstimate):
    """No priors. The objective is the log-likelihood, less AIC's or BIC's penalty."""

    # With no prior, a few samples let the factors fit a study exactly, and its noise go to zero.
    least_for_own_noise = 10

    def __init__(self, data: Data, criterion: str) -> None:
        super().__init__(data)
        self.per_parameter = 1.0 if criterion == "aic" else np.log(data.sizes.sum()) / 2

    def log_prior(self, state: State) -> float:
        # Up to rotation, a group of k columns has p k - k (k - 1) / 2 parameters.
        ranks = state.columns.ranks
        return -self.per_parameter * (ranks * (self.data.n_features - (ranks - 1) / 2)).sum()

    def m_step_loadings(
        self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        columns, precision = super().m_step_loadings(columns, stats, tau)
        others = columns.ranks[columns.owner + 1] - 1
        penalty = self.per_parameter * (self.data.n_features - others)
        return replace(columns, penalty=penalty), precision

    def m_step_noise(self, state: State, squares: np.ndarray) -> State:
        # (8)  1 / tau = R / n
        return self._with_noise(state, squares, self.freedom)

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        return replace(columns, loadings=decorrelate(columns, moments, self.sizes))


@dataclass(frozen=True)
class Hyperparameters:
    """The papers' l0, l1, a, b, eta, xi and psi, in that order."""

    spike_variance: float
    slab_variance: float
    inclusion_a: float
    inclusion_b: float
    noise_df: float
    noise_scale: float
    coef_variance: float


class PosteriorMode(PointEstimate):
    """The papers' EM. The objective is the log-posterior."""

    def __init__(self, data: Data, prior: str, settings: Hyperparameters) -> None:
        super().__init__(data)
        self.is_sparse, self.settings = prior != "flat", settings
        self.mixture = (settings.spike_variance, settings.slab_variance, prior == "nonlocal")
        self.effect_precision = 1 / settings.coef_variance

    @property
    def refits_regression(self) -> bool:
        return True

    def log_prior(self, state: State) -> float:
        settings, columns = self.settings, state.columns
        # tau ~ Gamma(eta / 2, eta xi / 2)
        tau, eta = 1 / state.noise[self.own_noise], settings.noise_df
        total = ((eta / 2 - 1) * np.log(tau) - eta * settings.noise_scale / 2 * tau).sum()
        if state.offsets is not None:
            # theta ~ N(0, psi)
            effects = self.data.coefficients[0, 1:] + state.offsets[0, 1:]
            total -= (effects**2).sum() * self.effect_precision / 2
        if self.is_sparse:
            # (3), and zeta_k ~ Beta(a / k, b)
            a, b = self._beta_shapes(columns)
            total += priors.mixture_density(columns.loadings, columns.rate, *self.mixture)[0].sum()
            total += ((a - 1) * np.log(columns.rate) + (b - 1) * np.log1p(-columns.rate)).sum()
        return total

    def _beta_shapes(self, columns: Columns) -> tuple[np.ndarray, float]:
        """a / k and b, with k counted within the shared or a study's columns."""
        k = np.arange(len(columns)) - np.searchsorted(columns.owner, columns.owner) + 1
        return self.settings.inclusion_a / k[:, None], self.settings.inclusion_b

    def m_step_loadings(
        self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        if not self.is_sparse:
            return super().m_step_loadings(columns, stats, tau)
        precision = loading_precision(columns, stats, tau)
        _, inclusion = priors.mixture_density(columns.loadings, columns.rate, *self.mixture)

        def mode(k: int, linear: np.ndarray) -> np.ndarray:
            return priors.mixture_mode(precision[k], linear, inclusion[k], *self.mixture)

        loadings = coordinate_ascent(columns, stats, tau, mode)
        # (22)  zeta = (sum g + a / k - 1) / (p + a / k + b - 2)
        a, b = self._beta_shapes(columns)
        successes = (inclusion.sum(axis=1, keepdims=True) + a - 1).clip(1e-12)
        failures = ((1 - inclusion).sum(axis=1, keepdims=True) + b - 1).clip(1e-12)
        floor = 0.1 / self.data.n_features  # Beta(a / k, b) is unbounded at zero
        rate = (successes / (successes + failures)).clip(floor, 1 - floor)
        return replace(columns, loadings=loadings, inclusion=inclusion, rate=rate), precision

    def m_step_noise(self, state: State, squares: np.ndarray) -> State:
        # (22)  1 / tau = (R + eta xi) / (n + eta - 2)
        eta = self.settings.noise_df
        squares = squares + eta * self.settings.noise_scale * (self.data.freedom > 0.5)
        return self._with_noise(state, squares, self.freedom + eta - 2)


def run_papers_em(em: PosteriorMode, state: State, loading_tol: float, max_iter: int) -> Fit:
    """The papers' loop: plain EM steps until no loading moves by `loading_tol`, dropping the
    columns that have no loading in the slab."""
    current = em.step(state)
    trace = [current.summary]
    for _ in range(max_iter):
        before, after = current.state.columns, current.next_state.columns
        empty = after.inclusion.max(axis=1) <= 0.5
        moved = np.abs(after.loadings - before.loadings).max(initial=0)
        current = em.step(current.next_state.without(empty))
        trace.append(current.summary)
        if moved < loading_tol and not empty.any() and len(trace) > 2:
            return Fit(current, em.evidence(current), True, trace)
    return Fit(current, em.evidence(current), False, trace)


def run_lbfgs(em: MaximumLikelihood, fit: Fit, tol: float, max_iter: int) -> Fit:
    """Go on from a fit until a step gains under `tol` of the objective's size.

    EM is slow where a noise variance heads for zero, or where the ranks are generous.
    """
    state = fit.state
    scale = _root_information(em, state)
    start = pack(state.columns.loadings, state.noise, state.offsets)
    lowest = pack(
        np.full_like(state.columns.loadings, -np.inf),
        np.full_like(state.noise, priors.NOISE_FLOOR),
        None if state.offsets is None else np.full_like(state.offsets, -np.inf),
    )

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        objective, gradient = objective_and_gradient(em, unpack(point / scale, state))
        return -objective, -gradient / scale

    found = minimize(
        loss, start * scale, jac=True, method="L-BFGS-B", bounds=Bounds(lowest * scale),
        options={"ftol": tol, "gtol": 0, "maxiter": max_iter, "maxfun": max_iter},
    )  # fmt: skip
    last = em.step(unpack(found.x / scale, state))
    return Fit(last, em.evidence(last), bool(found.status != 1), [*fit.trace, last.summary])


def objective_and_gradient(em: MaximumLikelihood, state: State) -> tuple[float, np.ndarray]:
    """By Fisher's identity, the E-step gives the gradient too. It is in the order of `pack`."""
    stats = em.e_step(state)
    columns, tau = state.columns, em.data.measured / state.noise
    by_loading, by_noise = np.zeros_like(columns.loadings), np.empty_like(tau)
    by_offset = np.empty_like(em.data.coefficients)
    # (23)  dF / dL = tau (C - G L),  dF / d(1 / tau) = tau (tau R - n) / 2,
    #       dF / d(mean, theta) = tau D' (r - L E f)
    for study, part in enumerate(stats):
        own = columns.of_study(study)
        loadings = columns.loadings[own]
        by_loading[own] += tau[study] * (part.cross - times(part.moments_seen, loadings))
        squares = part.residual_squares(loadings, columns.variances[own])
        by_noise[study] = tau[study] * (tau[study] * squares - em.freedom[study]) / 2
        by_offset[study] = tau[study] * part.noise_products(loadings)
    by_offset[0, 1:] = by_offset[:, 1:].sum(axis=0)
    offsets = None if state.offsets is None else by_offset
    return em.objective(state, stats), pack(by_loading, by_noise * em.own_noise, offsets)


def pack(loadings: np.ndarray, noise: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
    """One vector of the loadings, the noise and, if refitted, the means and the effects."""
    parts = [loadings, noise] + ([] if offsets is None else [offsets[:, 0], offsets[0, 1:]])
    return np.concatenate(parts).ravel()


def unpack(vector: np.ndarray, like: State) -> State:
    n_studies, n_features = like.noise.shape
    edges = np.cumsum([len(like.columns), n_studies, n_studies])
    loadings, noise, means, effects = np.split(vector.reshape(-1, n_features), edges)
    offsets = None if like.offsets is None else np.array([np.vstack([x, effects]) for x in means])
    columns = replace(like.columns, loadings=loadings)
    return replace(like, columns=columns, noise=noise, offsets=offsets)


def _root_information(em: MaximumLikelihood, state: State) -> np.ndarray:
    """Roughly each parameter's inverse standard error, which puts them all on one scale."""
    columns = state.columns
    precision = np.empty_like(state.noise)  # the diagonal of each study's inverse covariance
    for study, noise in enumerate(state.noise):
        loadings = columns.loadings[columns.of_study(study)] / np.sqrt(noise)
        solved = np.linalg.solve(np.eye(len(loadings)) + loadings @ loadings.T, loadings)
        precision[study] = (1 - (loadings * solved).sum(axis=0)).clip(1e-9) / noise
    each = em.sizes[:, None] * precision
    total = each.sum(axis=0)
    offsets = None
    if state.offsets is not None:
        offsets = np.broadcast_to(total, state.offsets.shape).copy()
        offsets[:, 0] = each
    return np.sqrt(pack(np.vstack([each, total])[columns.owner], each * precision / 2, offsets))
