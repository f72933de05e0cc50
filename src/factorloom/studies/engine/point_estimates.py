"""Maximum likelihood, and the papers' posterior mode.

Passes crawl where a noise variance heads for zero or the ranks are generous. The gradient comes
from the same expectation step, by Fisher's identity.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, minimize

from factorloom.studies.engine import priors
from factorloom.studies.engine.data import NOISE_FLOOR, Data
from factorloom.studies.engine.expectation import Sums
from factorloom.studies.engine.fitting import Fit
from factorloom.studies.engine.inference import Inference, curvature, decorrelate, sweep
from factorloom.studies.engine.least_squares import times
from factorloom.studies.engine.state import Columns, State


def _least_squares(
    columns: Columns, sums: list[Sums], tau: np.ndarray
) -> tuple[Columns, np.ndarray]:
    precision = curvature(columns, sums, tau)
    loadings = sweep(columns, sums, tau, lambda k, target: target / (precision[k] + 1e-10))
    return replace(columns, loadings=loadings), precision


class MaximumLikelihood(Inference):
    """No priors. The objective is the log-likelihood less `penalty` for each free loading."""

    # With no prior, a few samples let the factors fit a study exactly, and its noise go to zero.
    least_for_own_noise = 10

    def __init__(self, data: Data, criterion: str) -> None:
        super().__init__(data, data.sizes, data.counts * (data.freedom > 0.5))
        self.penalty = 1.0 if criterion == "aic" else np.log(data.sizes.sum()) / 2

    def log_prior(self, state: State) -> float:
        ranks = state.columns.ranks
        return -self.penalty * (ranks * (self.data.n_features - (ranks - 1) / 2)).sum()

    def update_columns(
        self, columns: Columns, sums: list[Sums], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        columns, precision = _least_squares(columns, sums, tau)
        others = columns.ranks[columns.owner + 1] - 1
        cost = self.penalty * (self.data.n_features - others)
        return replace(columns, cost=cost), precision

    def update_noise(self, state: State, squares: np.ndarray) -> State:
        return self._point_noise(state, squares, self.freedom)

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


class PosteriorMode(Inference):
    """The papers' EM. The objective is the log-posterior."""

    def __init__(self, data: Data, prior: str, settings: Hyperparameters) -> None:
        super().__init__(data, data.sizes, data.counts * (data.freedom > 0.5))
        self.is_sparse, self.settings = prior != "flat", settings
        self.mixture = (settings.spike_variance, settings.slab_variance, prior == "nonlocal")

    @property
    def refits_regression(self) -> bool:
        return True

    def effect_precision(self) -> float:
        return 1 / self.settings.coef_variance

    def _rate_shapes(self, columns: Columns) -> tuple[np.ndarray, float]:
        """The shapes of Beta(a / k, b), with k counted within the shared or a study's columns."""
        k = np.arange(len(columns)) - np.searchsorted(columns.owner, columns.owner) + 1
        return self.settings.inclusion_a / k[:, None], self.settings.inclusion_b

    def log_prior(self, state: State) -> float:
        settings, columns = self.settings, state.columns
        tau = 1 / state.noise[self.own_noise]
        eta = settings.noise_df
        total = ((eta / 2 - 1) * np.log(tau) - eta * settings.noise_scale / 2 * tau).sum()
        if state.offsets is not None:
            effects = self.data.coefficients[0, 1:] + state.offsets[0, 1:]
            total -= (effects**2).sum() * self.effect_precision() / 2
        if self.is_sparse:
            a, b = self._rate_shapes(columns)
            density, _ = self._density(columns)
            total += density.sum()
            total += ((a - 1) * np.log(columns.rate) + (b - 1) * np.log1p(-columns.rate)).sum()
        return total

    def _density(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        return priors.mixture_density(columns.loadings, columns.rate, *self.mixture)

    def update_columns(
        self, columns: Columns, sums: list[Sums], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        if not self.is_sparse:
            return _least_squares(columns, sums, tau)
        precision, (_, inclusion) = curvature(columns, sums, tau), self._density(columns)

        def mode(k: int, target: np.ndarray) -> np.ndarray:
            return priors.mixture_mode(precision[k], target, inclusion[k], *self.mixture)

        loadings = sweep(columns, sums, tau, mode)
        a, b = self._rate_shapes(columns)
        successes = (inclusion.sum(axis=1, keepdims=True) + a - 1).clip(1e-12)
        failures = ((1 - inclusion).sum(axis=1, keepdims=True) + b - 1).clip(1e-12)
        floor = 0.1 / self.data.n_features
        rate = (successes / (successes + failures)).clip(floor, 1 - floor)
        return replace(columns, loadings=loadings, inclusion=inclusion, rate=rate), precision

    def update_noise(self, state: State, squares: np.ndarray) -> State:
        eta = self.settings.noise_df
        squares = squares + eta * self.settings.noise_scale * (self.data.freedom > 0.5)
        return self._point_noise(state, squares, self.freedom + eta - 2)


def pack(loadings: np.ndarray, noise: np.ndarray, offsets: np.ndarray | None) -> np.ndarray:
    """One vector of the loadings, the noise and, if refitted, the means and the effects."""
    parts = [loadings, noise] + ([] if offsets is None else [offsets[:, 0], offsets[0, 1:]])
    return np.concatenate(parts).ravel()


def unpack(vector: np.ndarray, like: State) -> State:
    n_studies, n_features = like.noise.shape
    edges = np.cumsum([len(like.columns), n_studies, n_studies])
    loadings, noise, means, effects = np.split(vector.reshape(-1, n_features), edges)
    offsets = None if like.offsets is None else np.array([np.vstack([x, effects]) for x in means])
    return replace(
        like, columns=replace(like.columns, loadings=loadings), noise=noise, offsets=offsets
    )


def objective_and_gradient(engine: Inference, state: State) -> tuple[float, np.ndarray]:
    sums, objective = engine.evaluate(state)
    columns, tau = state.columns, engine.data.measured / state.noise
    by_loading, by_noise = np.zeros_like(columns.loadings), np.empty_like(tau)
    by_offset = np.empty_like(engine.data.coefficients)
    for study, part in enumerate(sums):
        own = columns.of_study(study)
        loadings = columns.loadings[own]
        by_loading[own] += tau[study] * (part.cross - times(part.moments_seen, loadings))
        squares = part.residual_squares(loadings, columns.variances[own])
        by_noise[study] = tau[study] * (tau[study] * squares - engine.freedom[study]) / 2
        by_offset[study] = tau[study] * part.noise_products(loadings)
    by_offset[0, 1:] = by_offset[:, 1:].sum(axis=0)
    offsets = None if state.offsets is None else by_offset
    return objective, pack(by_loading, by_noise * engine.own_noise, offsets)


def _root_curvature(engine: Inference, state: State) -> np.ndarray:
    """Roughly each parameter's inverse standard error, which puts them all on one scale."""
    columns = state.columns
    precision = np.empty_like(state.noise)
    for study, noise in enumerate(state.noise):
        loadings = columns.loadings[columns.of_study(study)] / np.sqrt(noise)
        solved = np.linalg.solve(np.eye(len(loadings)) + loadings @ loadings.T, loadings)
        precision[study] = (1 - (loadings * solved).sum(axis=0)).clip(1e-9) / noise
    each = engine.sizes[:, None] * precision
    total = each.sum(axis=0)
    offsets = None
    if state.offsets is not None:
        offsets = np.broadcast_to(total, state.offsets.shape).copy()
        offsets[:, 0] = each
    return np.sqrt(pack(np.vstack([each, total])[columns.owner], each * precision / 2, offsets))


def polish(engine: Inference, fit: Fit, tol: float, max_iter: int) -> Fit:
    """Climb until a step gains under `tol` of the objective's size."""
    state = fit.state
    scale = _root_curvature(engine, state)
    start = pack(state.columns.loadings, state.noise, state.offsets)
    free = np.full_like(engine.data.coefficients, -np.inf)
    lowest = pack(
        np.full_like(state.columns.loadings, -np.inf),
        np.full_like(state.noise, NOISE_FLOOR),
        None if state.offsets is None else free,
    )

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        objective, gradient = objective_and_gradient(engine, unpack(point / scale, state))
        return -objective, -gradient / scale

    found = minimize(
        loss, start * scale, jac=True, method="L-BFGS-B", bounds=Bounds(lowest * scale),
        options={"ftol": tol, "gtol": 0, "maxiter": max_iter, "maxfun": max_iter},
    )  # fmt: skip
    last = engine.step(unpack(found.x / scale, state))
    return Fit(last, engine.evidence(last), bool(found.status != 1), [*fit.trace, last.summary])
