"""From settings and prepared data to a finished fit."""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.blocks import Data
from factorloom.studies.engine.extension import Extension
from factorloom.studies.engine.fitting import Fit, ascend, settle
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.point_estimates import (
    Hyperparameters,
    MaximumLikelihood,
    PosteriorMode,
)
from factorloom.studies.engine.polish import polish
from factorloom.studies.engine.search import Search
from factorloom.studies.engine.solution import Solution
from factorloom.studies.engine.state import Ranks
from factorloom.studies.engine.variational import Variational
from factorloom.studies.engine.working import WorkingValues

# Maximum likelihood is quoted to its decimals, so it runs on past a tolerance that suits the rest.
ML_PRECISION = 1e-9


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


def solve(
    table: Data | WorkingValues, ranks: Ranks, settings: Settings, seed: int
) -> tuple[Solution, Extension | None]:
    """The fit and, if it is variational, the means to extend it to other features."""
    prior, tol, max_iter = settings.prior, settings.tol, settings.max_iter
    data = table if isinstance(table, Data) else table.data

    def search(engine: Inference) -> Fit:
        return Search(engine, ranks, tol, max_iter, np.random.default_rng(seed)).run()

    engine: Inference
    if settings.inference == "ml":
        engine = MaximumLikelihood(data, settings.criterion)
        return Solution.of(
            engine, polish(engine, search(engine), tol * ML_PRECISION, max_iter)
        ), None
    engine = Variational(table, prior, has_strengths=settings.inference != "map")
    fit = search(engine)
    if settings.inference == "variational":
        return Solution.of(engine, fit), Extension(engine, fit)

    # Densities of different dimension cannot be compared, so the evidence has found the start.
    engine = PosteriorMode(data, prior, settings.hyperparameters)
    columns = fit.state.columns
    rate, slab = (x.mean(axis=1, keepdims=True) for x in (columns.rate, columns.slab))
    columns = replace(columns, variances=np.zeros_like(columns.variances), rate=rate, slab=slab)
    state = replace(engine.start(), columns=columns, noise=fit.state.noise)
    if engine.is_sparse:
        fit = settle(engine, state, settings.loading_tol, max_iter)
    else:
        second = engine.step(engine.step(state).following)
        fit = ascend(engine, second, np.zeros_like(ranks.free), tol / 100, max_iter)
    return Solution.of(engine, fit, n_emptied=len(columns) - len(fit.state.columns)), None
