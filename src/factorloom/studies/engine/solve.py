"""From settings and prepared data to a finished fit.

Some thousands of features fix a few samples' factors. The rest of a very wide table are then
regressions, which can be done a part at a time.
"""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.data import Block, Data
from factorloom.studies.engine.expectation import FactorPosterior
from factorloom.studies.engine.fitting import OF_COLUMNS, Fit, Solution, ascend, settle
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.point_estimates import (
    Hyperparameters,
    MaximumLikelihood,
    PosteriorMode,
    polish,
)
from factorloom.studies.engine.search import Search
from factorloom.studies.engine.state import Columns, Ranks, State
from factorloom.studies.engine.variational import Variational
from factorloom.studies.engine.working import WorkingValues

# The factors are nearly uncorrelated, so a few passes settle the loadings and the noise.
PASSES = 6


@dataclass(frozen=True)
class Extension:
    engine: Variational
    fit: Fit

    def __call__(self, table: Data | WorkingValues, view: int) -> Solution:
        """The fit to other features of the same samples, all of one view."""
        engine, known = _GivenFactors(table, self), self.fit.state.columns
        zeros = np.zeros((len(known), engine.data.n_features))
        columns = replace(
            known, loadings=zeros, variances=zeros, rate=known.rate[:, [view]],
            slab=known.slab[:, [view]],
            departures=np.zeros((*known.departures.shape[:3], zeros.shape[1])),
        )  # fmt: skip
        done = engine.step(engine.start().with_columns(columns))
        for _ in range(PASSES):
            done = engine.step(engine.refresh(done) or done.following)
        solution = Solution.of(engine, replace(self.fit, last=done))
        # These are most of what a very wide fit holds, and single precision is ample for them.
        halved = {x: getattr(solution.columns, x).astype(np.float32) for x in OF_COLUMNS}
        deviations = solution.loadings_sd.astype(np.float32)
        return replace(
            solution, columns=replace(solution.columns, **halved), loadings_sd=deviations
        )


class _GivenFactors(Variational):
    """The maximisation step alone, with the strengths and each d held still."""

    def __init__(self, table: Data | WorkingValues, extension: Extension) -> None:
        source, state = extension.engine, extension.fit.state
        super().__init__(table, source.prior)
        self._set_pull(source.pull)
        self.departure, self.known = state.columns.departure, []
        for study, blocks in enumerate(source.data.blocks):
            posterior = source.posterior(state, study, *state.columns.in_study(study))
            parts = [posterior.of_block(block, state.study_offsets(study)) for block in blocks]
            self.known.append((np.hstack([part[0] for part in parts]), *parts[0][2:]))

    def posterior(
        self, state: State, study: int, loadings: np.ndarray, variances: np.ndarray
    ) -> FactorPosterior:
        return _KnownPosterior(*self.known[study])

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        return columns.with_departure(self.departure)


class _KnownPosterior(FactorPosterior):
    """Answers for a study's blocks, which must be asked for in order."""

    def __init__(self, scores: np.ndarray, covariance: np.ndarray, log_det: np.ndarray) -> None:
        super().__init__(np.empty((len(scores), 0)), np.empty(0))
        self.scores, self.covariance, self.log_det = scores, covariance, log_det

    def of_block(
        self, block: Block, offsets: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        scores, self.scores = np.hsplit(self.scores, [len(block.values)])
        return scores, scores, self.covariance, self.log_det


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
