"""Finishing a maximum-likelihood fit with L-BFGS.

Passes crawl where a noise variance heads for zero or the ranks are generous. The gradient comes
from the same expectation step, by Fisher's identity.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import Bounds, minimize

from factorloom.studies.engine.fitting import Fit
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.least_squares import times
from factorloom.studies.engine.noise import NOISE_FLOOR
from factorloom.studies.engine.state import State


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
