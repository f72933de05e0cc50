"""From settings and prepared data to a finished fit, in the table's units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from factorloom.studies.engine import noise as noise_prior
from factorloom.studies.engine.blocks import Data, without_gaps
from factorloom.studies.engine.fitting import Fit, ascend, settle
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.point_estimates import (
    Hyperparameters,
    MaximumLikelihood,
    PosteriorMode,
)
from factorloom.studies.engine.polish import polish
from factorloom.studies.engine.rotation import varimax
from factorloom.studies.engine.search import Ranks, Search
from factorloom.studies.engine.variational import Variational

# Maximum likelihood is quoted to its decimals, so it runs on past a tolerance that suits the rest.
ML_PRECISION = 1e-9
# With this many samples for each feature, a pass over cross-products is far the cheaper.
TALL = 20


@dataclass(frozen=True)
class Settings:
    """How to fit. FactorRegression's docstring describes each."""

    prior: str
    inference: str
    criterion: str
    hyperparameters: Hyperparameters
    tol: float
    loading_tol: float
    max_iter: int


@dataclass(frozen=True)
class Solution:
    """A fit in the table's units. Columns are rows, rotated, signed and in order."""

    owner: np.ndarray
    loadings: np.ndarray
    loadings_sd: np.ndarray
    inclusion: np.ndarray
    coefficients: np.ndarray  # studies x (1 + covariates) x features
    noise: np.ndarray  # studies x features
    pooled: np.ndarray  # the studies that were given the pooled noise
    n_emptied: int  # columns that the evidence supports but the papers' spike emptied
    pull: float  # the degrees of freedom with which an unseen study's noise is shrunk
    converged: bool
    n_passes: int
    trace: np.ndarray  # steps x (objective, columns)


def solve(data: Data, ranks: Ranks, settings: Settings, seed: int) -> Solution:
    rng = np.random.default_rng(seed)
    prior, tol, max_iter = settings.prior, settings.tol, settings.max_iter

    def search(build: Callable[[Data], Inference]) -> tuple[Inference, Fit]:
        guess = None
        if data.has_gaps and data.sizes.mean() > TALL * data.n_features:
            guess = Search(build(without_gaps(data)), ranks, tol, max_iter, rng).run().state
        engine = build(data)
        return engine, Search(engine, ranks, tol, max_iter, rng).run(guess)

    if settings.inference == "ml":
        engine, rough = search(partial(MaximumLikelihood, criterion=settings.criterion))
        return _finish(engine, polish(engine, rough, tol * ML_PRECISION, max_iter))
    engine, fit = search(partial(Variational, prior=prior))
    if settings.inference == "variational":
        return _finish(engine, fit)

    # Densities of different dimension cannot be compared, so the evidence has found the start.
    engine = PosteriorMode(data, prior, settings.hyperparameters)
    columns = replace(fit.state.columns, variances=np.zeros_like(fit.state.columns.variances))
    state = replace(engine.start(), columns=columns, noise=fit.state.noise)
    if engine.is_sparse:
        fit = settle(engine, state, settings.loading_tol, max_iter)
    else:
        second = engine.step(engine.step(state).following)
        fit = ascend(engine, second, np.zeros_like(ranks.free), tol / 100, max_iter)
    return _finish(engine, fit, n_emptied=len(columns) - len(fit.state.columns))


def _finish(engine: Inference, fit: Fit, n_emptied: int = 0) -> Solution:
    data, state = engine.data, fit.state
    columns = state.columns
    loadings, variances = columns.loadings.copy(), engine.reported_variances(fit.last)
    for group in () if engine.is_sparse else np.unique(columns.owner):
        own = columns.owner == group
        rotation = varimax(loadings[own])
        loadings[own], variances[own] = rotation @ loadings[own], rotation**2 @ variances[own]
    # The factors' own sample variance leaves the scale of a column in doubt.
    draws = np.append(engine.sizes, engine.sizes.sum())[columns.owner]
    variances += loadings**2 / (2 * draws.clip(1))[:, None]
    loadings *= np.where(np.vecdot(loadings**2, loadings)[:, None] < 0, -1, 1)
    order = np.lexsort((-(loadings**2).sum(axis=1), columns.owner))

    # Where a study says nothing of a feature's noise, it gets the other studies'.
    noise = engine.reported_noise(fit.last)
    known = engine.own_noise
    weights = np.where(known.any(axis=0), data.freedom * known, data.freedom + 1e-9)
    noise = np.where(known, noise, np.average(noise, axis=0, weights=weights))

    coefficients = engine.reported_coefficients(fit.last).copy()
    counts = data.regression.counts
    overall = np.average(coefficients[:, 0], axis=0, weights=counts)
    coefficients[:, 0] = np.where(counts > 0, coefficients[:, 0], overall)
    for study in np.flatnonzero((counts == 0).any(axis=1)):
        variances[np.ix_(columns.owner == study, counts[study] == 0)] = np.nan
    return Solution(
        columns.owner[order], (loadings * data.scale)[order],
        (np.sqrt(variances) * data.scale)[order], columns.inclusion[order],
        coefficients * data.scale, noise * data.scale**2, engine.pooled, n_emptied,
        noise_prior.estimate_pull(fit.last.residual_squares, data.freedom),
        fit.converged, engine.n_passes, np.array(fit.trace),
    )  # fmt: skip
