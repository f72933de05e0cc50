"""From settings and prepared data to a finished fit, in the table's units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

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
from factorloom.studies.settings import slab_variance

if TYPE_CHECKING:
    from factorloom.studies.estimator import FactorRegression

# Maximum likelihood is quoted to its decimals, so it runs on past a tolerance that suits the rest.
ML_PRECISION = 1e-9
# With this many samples for each feature, a pass over cross-products is far the cheaper.
TALL = 20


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


def solve(model: "FactorRegression", data: Data, ranks: Ranks, seed: int) -> Solution:
    rng = np.random.default_rng(seed)
    tol, max_iter = model.tol, int(model.max_iter)

    def search(build: Callable[[Data], Inference]) -> tuple[Inference, Fit]:
        guess = None
        if data.has_gaps and data.sizes.mean() > TALL * data.n_features:
            guess = Search(build(without_gaps(data)), ranks, tol, max_iter, rng).run().state
        engine = build(data)
        return engine, Search(engine, ranks, tol, max_iter, rng).run(guess)

    variational, n_emptied = partial(Variational, prior=model.prior), 0
    if model.inference == "variational":
        engine, fit = search(variational)
    elif model.inference == "ml":
        engine, rough = search(partial(MaximumLikelihood, criterion=model.criterion))
        fit = polish(engine, rough, tol * ML_PRECISION, max_iter)
    else:
        settings = Hyperparameters(
            model.spike_variance, slab_variance(model), model.inclusion_a, model.inclusion_b,
            model.noise_df, model.noise_scale, model.coef_variance,
        )  # fmt: skip
        engine = PosteriorMode(data, model.prior, settings)
        # Densities of different dimension cannot be compared, so the evidence finds the start.
        found = search(variational)[1].state
        columns = replace(found.columns, variances=np.zeros_like(found.columns.variances))
        state = replace(engine.start(), columns=columns, noise=found.noise)
        if model.prior == "flat":
            fit = ascend(
                engine, engine.step(state).following, np.zeros_like(ranks.free), tol / 100, max_iter
            )
        else:
            fit = settle(engine, state, model.loading_tol, max_iter)
        n_emptied = len(columns) - len(fit.state.columns)
    return _finish(engine, fit, model.inference == "ml" or model.prior == "flat", n_emptied)


def _finish(engine: Inference, fit: Fit, dense: bool, n_emptied: int) -> Solution:
    data, state = engine.data, fit.state
    columns = state.columns
    loadings, variances = columns.loadings.copy(), engine.reported_variances(fit.last)
    for group in np.unique(columns.owner) if dense else ():
        own = columns.owner == group
        rotation = varimax(loadings[own])
        loadings[own], variances[own] = rotation @ loadings[own], rotation**2 @ variances[own]
    # The factors' own sample variance leaves the scale of a column in doubt.
    draws = np.append(engine.sizes, engine.sizes.sum())[columns.owner]
    variances += loadings**2 / (2 * draws.clip(1))[:, None]
    loadings *= np.where((loadings**3).sum(axis=1, keepdims=True) < 0, -1, 1)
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


def effect_errors(data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Standard errors of the effects (features x covariates), and their degrees of freedom.

    They come from each feature's marginal variance in each study, factors included.
    """
    weights, freedom = data.weights, data.freedom
    total = freedom.sum(axis=0)
    overall = (weights * data.squares).sum(axis=0) / total.clip(1e-6)
    variances = (data.squares + 4 * overall / (weights + 1e-300)) / (freedom + 4)
    bread = np.linalg.inv(data.regression.information(weights))
    meat = data.regression.information(weights**2 * variances * data.measured)
    errors = np.sqrt(np.einsum("jab,jbc,jca->ja", bread, meat, bread, optimize=True).clip(0))
    return errors * data.scale[:, None], total
