"""A whole fit, from settings and prepared data to the solution in standardised units."""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine.data import Block, Data
from factorloom.studies.engine.e_step import FactorMoments, FactorPosterior, WorkingResponse
from factorloom.studies.engine.em import EM, Fit, run_em
from factorloom.studies.engine.point_estimates import (
    Hyperparameters,
    MaximumLikelihood,
    PosteriorMode,
    run_lbfgs,
    run_papers_em,
)
from factorloom.studies.engine.priors import estimate_prior_df
from factorloom.studies.engine.search import RankSearch
from factorloom.studies.engine.start import varimax
from factorloom.studies.engine.state import SHARED, Columns, Ranks, State
from factorloom.studies.engine.variational import Variational

# Maximum likelihood is quoted to its decimals, so L-BFGS runs on to this multiple of `tol`.
ML_PRECISION = 1e-9
# Given the factors, which are nearly uncorrelated, so few M-steps settle loadings and noise.
EXTENSION_STEPS = 6
# The fields that have a last axis of features.
_OF_COLUMNS = ("loadings", "variances", "inclusion", "perturbations")
_OF_SOLUTION = ("loadings_sd", "changes", "noise", "fitted_noise")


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
    table: Data | WorkingResponse, ranks: Ranks, settings: Settings, seed: int
) -> tuple["Solution", "Extension | None"]:
    """The fit and, if it is variational, the means to extend it to other features."""
    tol, max_iter = settings.tol, settings.max_iter
    data = table if isinstance(table, Data) else table.data

    def search(em: EM) -> Fit:
        return RankSearch(em, ranks, tol, max_iter, np.random.default_rng(seed)).run()

    if settings.inference == "ml":
        ml = MaximumLikelihood(data, settings.criterion)
        return Solution.of(ml, run_lbfgs(ml, search(ml), tol * ML_PRECISION, max_iter)), None
    em = Variational(table, settings.prior, has_strengths=settings.inference != "map")
    fit = search(em)
    if settings.inference == "map":
        # Posterior densities of different dimension cannot be compared, so the ELBO finds ranks.
        return _posterior_mode(data, fit.state, settings), None
    return Solution.of(em, fit), Extension(em, fit)


def _posterior_mode(data: Data, start: State, settings: Settings) -> "Solution":
    em = PosteriorMode(data, settings.prior, settings.hyperparameters)
    columns = replace(
        start.columns,
        variances=np.zeros_like(start.columns.variances),
        rate=start.columns.rate.mean(axis=1, keepdims=True),
        slab=start.columns.slab.mean(axis=1, keepdims=True),
    )
    state = replace(em.start(), columns=columns, noise=start.noise)
    if em.is_sparse:
        fit = run_papers_em(em, state, settings.loading_tol, settings.max_iter)
    else:
        # With no parameter expansion the steps are short, so the tolerance is tighter.
        prunable = np.zeros(len(columns.ranks), bool)
        second = em.step(em.step(state).next_state)
        fit = run_em(em, second, prunable, settings.tol / 100, settings.max_iter)
    return Solution.of(em, fit, n_emptied=len(columns) - len(fit.state.columns))


@dataclass(frozen=True)
class Solution:
    """What a fit reports, in standardised units."""

    columns: Columns
    loadings_sd: np.ndarray  # columns x features
    changes: np.ndarray  # studies x (1 + covariates) x features: to the data's coefficients
    noise: np.ndarray  # studies x features: the variance to expect of a new sample
    fitted_noise: np.ndarray  # and that by which the fit weighed the training samples
    pooled: np.ndarray  # the studies that were given the pooled noise
    n_emptied: int  # columns that the evidence supports but the papers' spike emptied
    prior_df: float  # nu, with which an unseen study's noise is shrunk
    converged: bool
    n_steps: int
    trace: np.ndarray  # steps x (objective, columns)

    @classmethod
    def of(cls, em: EM, fit: Fit, n_emptied: int = 0) -> "Solution":
        data = em.data
        columns = replace(fit.state.columns, variances=em.reported_variances(fit.last))
        # A column's scale is that of n draws of its factor, which adds phi^2 / (2 n).
        draws = ((columns.strengths > 0) @ em.sizes).clip(1)[:, None]
        deviations = np.sqrt(columns.variances + columns.loadings**2 / (2 * draws))
        for study in np.flatnonzero((data.observed == 0).any(axis=1)):
            deviations[np.ix_(columns.owner == study, data.observed[study] == 0)] = np.nan

        # Where a study says nothing of a feature's noise, it gets the other studies'.
        noise, known = em.reported_noise(fit.last), em.own_noise
        weights = np.where(known.any(axis=0), data.freedom * known, data.freedom + 1e-9)
        return cls(
            columns=columns,
            loadings_sd=deviations,
            changes=em.reported_changes(fit.last),
            noise=np.where(known, noise, np.average(noise, axis=0, weights=weights)),
            fitted_noise=fit.state.noise,
            pooled=em.pooled,
            n_emptied=n_emptied,
            prior_df=estimate_prior_df(fit.last.residual_squares * data.coverage, data.freedom),
            converged=fit.converged,
            n_steps=em.n_steps,
            trace=np.array(fit.trace),
        )

    def oriented(self, is_sparse: bool) -> "Solution":
        """Dense columns varimax-rotated, and all signed so that their cubes sum above zero."""
        columns = self.columns
        loadings, variances = columns.loadings.copy(), columns.variances.copy()
        deviations = self.loadings_sd.copy()
        for group in () if is_sparse else np.unique(columns.owner):
            if columns.is_plain or group != SHARED:
                own = columns.owner == group
                rotation = varimax(loadings[own])
                loadings[own] = rotation @ loadings[own]
                variances[own] = rotation**2 @ variances[own]
                deviations[own] = np.sqrt(rotation**2 @ deviations[own] ** 2)
        signs = np.where(np.vecdot(loadings**2, loadings) < 0, -1, 1)[:, None]
        loadings *= signs
        deltas = columns.perturbations.copy()
        deltas[:, 0] *= signs[columns.perturbed, None]
        columns = replace(columns, loadings=loadings, variances=variances, perturbations=deltas)
        return replace(self, columns=columns, loadings_sd=deviations)

    def take(self, order: np.ndarray) -> "Solution":
        """With these columns. The variance of the others goes to the noise."""
        gone = self.columns.without(order)
        noise = self.noise.copy()
        for study, row in enumerate(noise if len(gone) else ()):
            row += (gone.in_study(study)[0] ** 2).sum(axis=0)
        return replace(
            self, columns=self.columns.take(order), loadings_sd=self.loadings_sd[order], noise=noise
        )

    @classmethod
    def gathered(cls, parts: list["Solution"], source: np.ndarray, sign: np.ndarray) -> "Solution":
        """With the parts' features laid end to end, feature j is `sign[j]` times `source[j]`."""

        def gather(records: list[Solution] | list[Columns], name: str) -> np.ndarray:
            arrays = [getattr(x, name) for x in records]
            return np.concatenate(arrays, axis=-1, dtype=arrays[-1].dtype).take(source, axis=-1)

        by_column = {name: gather([x.columns for x in parts], name) for name in _OF_COLUMNS}
        by_feature: dict = {name: gather(parts, name) for name in _OF_SOLUTION}
        by_column["loadings"] *= sign
        by_column["perturbations"][:, 0] *= sign
        by_feature["changes"] *= sign
        return replace(parts[0], columns=replace(parts[0].columns, **by_column), **by_feature)


@dataclass(frozen=True)
class Extension:
    """Extends a fit to more features of the same samples.

    Some thousands of features determine a few samples' factors. The rest of a very wide table are
    then regressions on those factors, which can be done a part at a time.
    """

    em: Variational
    fit: Fit

    def __call__(self, table: Data | WorkingResponse, view: int) -> Solution:
        """The solution for a table of features that are all of one view."""
        em, known = _GivenFactors(table, self.em, self.fit.state), self.fit.state.columns
        zeros = np.zeros((len(known), em.data.n_features))
        columns = replace(
            known,
            loadings=zeros,
            variances=zeros,
            rate=known.rate[:, [view]],
            slab=known.slab[:, [view]],
            perturbations=np.zeros((*known.perturbations.shape[:3], em.data.n_features)),
        )
        step = em.step(em.start().with_columns(columns))
        for _ in range(EXTENSION_STEPS):
            step = em.step(em.refresh_response(step) or step.next_state)
        solution = Solution.of(em, replace(self.fit, last=step))
        # These are most of what a very wide fit holds, and single precision is ample for them.
        single = {x: getattr(solution.columns, x).astype(np.float32) for x in _OF_COLUMNS}
        columns = replace(solution.columns, **single)
        return replace(
            solution, columns=columns, loadings_sd=solution.loadings_sd.astype(np.float32)
        )


class _GivenFactors(Variational):
    """The M-steps alone: the factors' posterior, the strengths and each d are another fit's."""

    def __init__(self, table: Data | WorkingResponse, source: Variational, state: State) -> None:
        super().__init__(table, source.prior)
        self.set_prior_df(source.prior_df)
        self.perturbation_variance = state.columns.perturbation_variance
        self.factors = []
        for study, blocks in enumerate(source.data.blocks):
            posterior = source.posterior(state, study)
            parts = [posterior.of_block(block, state.study_offsets(study)) for block in blocks]
            self.factors.append(parts[0]._replace(mean=np.hstack([part.mean for part in parts])))

    def posterior(self, state: State, study: int) -> FactorPosterior:
        return _KnownPosterior(self.factors[study])

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        return columns.with_perturbation_variance(self.perturbation_variance)


class _KnownPosterior(FactorPosterior):
    """Hands out a study's known factors to its blocks, which must be asked for in order."""

    def __init__(self, factors: FactorMoments) -> None:
        super().__init__(np.empty((len(factors.mean), 0)), np.empty(0))
        self.factors, self.remaining = factors, factors.mean

    def of_block(self, block: Block, offsets: np.ndarray | None) -> FactorMoments:
        mean, self.remaining = np.hsplit(self.remaining, [len(block.values)])
        # `projected` enters only the objective, which an extension does not use.
        return self.factors._replace(mean=mean, projected=mean)
