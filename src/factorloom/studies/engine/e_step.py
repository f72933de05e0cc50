"""The E-step: the posterior of what was not observed.

That is first the factors, whose posterior gives each study's sufficient statistics. Nothing here
is features x features. Then it is the entries that are missing, censored or of unequal precision,
which the variational fit replaces by a working response.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import iadd
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from factorloom.studies.censoring import censored_moments
from factorloom.studies.engine.data import (
    Block,
    Data,
    Views,
    find_measured,
    prepare,
    with_residuals,
)
from factorloom.studies.engine.least_squares import cached_chunks, invert_each, row_chunks, times
from factorloom.studies.engine.priors import pooled_variance
from factorloom.studies.engine.state import Columns, State

# Fisher scoring converges while no entry's step is twice its distance from the fixed point, so
# steps are held to this multiple.
LONGEST_STEP = 1.5
# The working response is settled when the average feature's moves by under this sum of squares, in
# units of the noise. Its estimates then move by under sqrt(0.025), a sixth of a standard error.
RESPONSE_TOL = 0.025
MOST_REFRESHES = 50
LEAST_COVERAGE = 1e-3
# A few detected values can be fitted exactly, so a censored feature's noise has a floor: this
# share of its variance, times the share of its values that are censored.
LEAST_CENSORED_NOISE = 0.05


class FactorMoments(NamedTuple):
    """The factors' posterior in some rows. Complete rows all have one V, and an axis of one."""

    mean: np.ndarray  # factors x rows: E f
    projected: np.ndarray  # factors x rows: L' T r
    posterior_cov: np.ndarray  # factors x factors x rows: V
    log_det: np.ndarray  # rows: log det V


class FactorPosterior:
    """The posterior of the factors in rows that share the loadings L and the noise precisions T.

    `variances` are the loadings' own, and `prior_precision` is that of the factors.
    """

    def __init__(
        self,
        loadings: np.ndarray,
        tau: np.ndarray,
        variances: np.ndarray | None = None,
        prior_precision: float = 1.0,
    ) -> None:
        self.loadings, self.tau, self.variances = loadings, tau, variances
        self.weighted = loadings * tau
        self.prior_precision = prior_precision

    def __call__(
        self, residual: np.ndarray, weights: np.ndarray | None, shift: np.ndarray | float = 0.0
    ) -> FactorMoments:
        """For rows x features residuals.

        `weights` multiply each entry's precision, so are zero where it is missing, and the
        residual has been multiplied by them. `shift` is the part of L' T r that comes from a mean
        still left in the residual.
        """
        rank = len(self.loadings)
        projected = self.weighted @ residual.T - shift
        if not rank:
            return FactorMoments(projected, projected, np.zeros((0, 0, 1)), np.zeros(1))
        # (4)  V = (I + E[L' T L])^-1,  E f = V L' T r
        # Going through V's root keeps the digits that V itself loses where some noise is tiny.
        if weights is None:
            root = self._complete_root
            mean = root.T @ (root @ projected)
            log_det = 2 * np.log(root.diagonal()).sum(keepdims=True)
            return FactorMoments(mean, projected, (root.T @ root)[:, :, None], log_det)
        first, _, unpack = self.packing
        packed = np.zeros((len(first), len(residual)))
        for features in row_chunks(residual.shape[1], rank**2):
            packed += self._packed_precisions(features) @ weights[:, features].T
        packed[unpack.diagonal()] += self.prior_precision
        root, posterior_cov = invert_each(packed, rank)
        mean = np.einsum("lki,li->ki", root, np.einsum("kli,li->ki", root, projected))
        log_det = 2 * np.log(root.diagonal()).sum(axis=1)
        return FactorMoments(mean, projected, posterior_cov, log_det)

    def of_block(self, block: Block, offsets: np.ndarray | None) -> FactorMoments:
        """The same, for a block less its design times `offsets`. Complete rows are not copied."""
        if block.missing is not None:
            return self(block.residual(offsets), 1.0 - block.missing)
        shift = 0.0 if offsets is None else self.weighted @ offsets.T @ block.design.T
        return self(block.values, None, shift)

    @cached_property
    def packing(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Row and column of each entry of a packed symmetric matrix, and the index to unpack it."""
        rank = len(self.loadings)
        first, second = np.tri(rank, dtype=bool).nonzero()
        unpack = np.zeros((rank, rank), dtype=int)
        unpack[first, second] = unpack[second, first] = np.arange(len(first))
        return first, second, unpack

    @cached_property
    def _complete_root(self) -> np.ndarray:
        """The inverse Cholesky factor of V^-1, for a row with no gaps."""
        inverse = self.weighted @ self.loadings.T
        from_variances = 0.0 if self.variances is None else self.variances @ self.tau
        inverse.flat[:: len(inverse) + 1] += self.prior_precision + from_variances
        return lapack.dtrtri(lapack.dpotrf(inverse, lower=True)[0], lower=True)[0]

    def _packed_precisions(self, features: slice) -> np.ndarray:
        """What each of some features adds to V^-1."""
        first, second, unpack = self.packing
        pairs = self.weighted[first, features] * self.loadings[second, features]
        if self.variances is not None:
            pairs[unpack.diagonal()] += self.variances[:, features] * self.tau[features]
        return pairs


@dataclass
class SufficientStats:
    """One study's expected sufficient statistics, equation (5).

    Those ending `_seen` cover each feature's observed rows, and have a last axis of features only
    where some values are missing.
    """

    squares: np.ndarray  # features: sum r^2
    cross: np.ndarray  # factors x features: C = sum E f r
    moments: np.ndarray  # factors x factors: G = sum E f f'
    moments_seen: np.ndarray
    design_cross: np.ndarray  # design columns x features: sum v r
    design_scores: np.ndarray  # design columns x factors: sum v E f'
    design_scores_seen: np.ndarray
    loglik_ratio: float  # what all the factors add to the log-likelihood of noise alone
    loglik_gain: np.ndarray  # factors: what each adds to that of the others

    def residual_squares(self, loadings: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Each feature's expected sum of squared noise."""
        # (8)  R_j = sum r^2 - 2 L_j' C_j + L_j' G L_j + sum_k G_kk Var L_jk
        cross = np.einsum("kj,kj->j", self.cross, loadings)
        fitted = np.einsum("kj,kj->j", times(self.moments_seen, loadings), loadings)
        from_variances = times(self.moments_seen.diagonal().T[None], variances)[0]
        return self.squares - 2 * cross + fitted + from_variances

    def noise_products(self, loadings: np.ndarray) -> np.ndarray:
        """Design columns x features: sum v (r - L E f), over each feature's observed rows."""
        return self.design_cross - times(self.design_scores_seen, loadings)


class _BlockStats(NamedTuple):
    """One block's part of `SufficientStats`, in arrays that may be added to in place."""

    squares: np.ndarray
    design_cross: np.ndarray
    cross: np.ndarray
    moments: np.ndarray
    design_scores: np.ndarray
    loglik_ratio: float
    loglik_gain: np.ndarray
    unseen: np.ndarray | float  # packed moments, then design_scores, over each feature's gaps


def sufficient_stats(
    blocks: list[Block], posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> SufficientStats:
    """The E-step for one study.

    `share` is the fraction of the rows that count as independent draws of the factors.
    """
    parts = (
        (_complete_rows if block.missing is None else _rows_with_gaps)(
            block, posterior, offsets, share
        )
        for block in blocks
    )
    total = next(parts)
    for part in parts:
        total = _BlockStats(*map(iadd, total, part))
    moments_seen, design_scores_seen = total.moments, total.design_scores
    if isinstance(total.unseen, np.ndarray):
        first, second, unpack = posterior.packing
        all_rows = np.append(total.moments[first, second], total.design_scores)
        seen = np.subtract(all_rows[:, None], total.unseen, out=total.unseen)
        moments_seen = seen[unpack]
        shape = *total.design_scores.shape, len(total.squares)
        design_scores_seen = seen[len(first) :].reshape(shape).copy()
    return SufficientStats(
        total.squares, total.cross, total.moments, moments_seen, total.design_cross,
        total.design_scores, design_scores_seen, total.loglik_ratio, total.loglik_gain,
    )  # fmt: skip


def _complete_rows(
    block: Block, posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> _BlockStats:
    design, factors = block.design, posterior.of_block(block, offsets)
    draws = share * block.count
    # (5)  C = sum E f r',  G = sum E f E f' + n V
    cross = factors.mean @ block.values
    moments = factors.mean @ factors.mean.T + draws * factors.posterior_cov[:, :, 0]
    design_scores = design.T @ factors.mean.T
    squares, design_cross = block.squares.copy(), block.design_cross.copy()
    if offsets is not None:
        # The offsets act through small products, so that the rows are never copied.
        design_cross -= np.dot(design.T @ design, offsets)
        squares -= (offsets * (design_cross + block.design_cross)).sum(axis=0)
        cross -= np.dot(design_scores.T, offsets)
    gains = _loglik_gains(factors, draws)
    return _BlockStats(squares, design_cross, cross, moments, design_scores, *gains, 0.0)


def _rows_with_gaps(
    block: Block, posterior: FactorPosterior, offsets: np.ndarray | None, share: float
) -> _BlockStats:
    assert block.missing is not None
    residual, observed = block.residual(offsets), (~block.missing).astype(float)
    factors = posterior(residual, observed)
    scores, width = factors.mean, block.design.shape[1]
    rank, n_rows = scores.shape
    first, second, unpack = posterior.packing
    # (5)  Each row's E f f' = V + E f E f', packed, and below it the row's v E f'.
    by_row = np.empty((len(first) + width * rank, n_rows))
    np.multiply(factors.posterior_cov[first, second], share, out=by_row[: len(first)])
    for k in range(rank):
        by_row[unpack[k, 0] :][: k + 1] += scores[k] * scores[: k + 1]
    by_row[len(first) :] = (block.design.T[:, None] * scores).reshape(width * rank, n_rows)
    total = by_row.sum(axis=1)
    return _BlockStats(
        np.einsum("ij,ij->j", residual, residual),
        block.design.T @ residual,
        scores @ residual,
        total[unpack],
        total[len(first) :].reshape(width, rank),
        *_loglik_gains(factors, share),
        by_row @ np.subtract(1.0, observed, out=observed),
    )


def _loglik_gains(factors: FactorMoments, draws: float) -> tuple[float, np.ndarray]:
    """The log-likelihood that all the factors add, and that each adds to the rest.

    Each V stands for `draws` rows.
    """
    # (6)  sum (E f' L' T r + log det V) / 2
    together = np.vdot(factors.mean, factors.projected) + draws * factors.log_det.sum()
    # (29)  gain_k = sum (E f_k^2 / V_kk + log V_kk) / 2, the Savage-Dickey ratio at f_k = 0
    variances = factors.posterior_cov.diagonal().T
    each = (factors.mean**2 / variances).sum(axis=1) + draws * np.log(variances).sum(axis=1)
    return together / 2, each / 2


@dataclass(frozen=True)
class Entries:
    """One study's values, with their precisions and detection limits."""

    values: np.ndarray  # samples x features, NaN where missing
    design: np.ndarray
    precision: np.ndarray | None = None  # samples x features, with a mean of one in each feature
    limits: np.ndarray | None = None  # features: values at or under these are censored
    lowest: np.ndarray = field(default_factory=lambda: np.empty(0))  # features: of a censored value

    def filled(self) -> np.ndarray:
        """A copy with censored values at their limit, and missing ones at the mean of the rest."""
        values = self.values if self.limits is None else np.maximum(self.values, self.limits)
        missing = np.isnan(values)
        means = np.where(missing, 0, values).sum(axis=0) / (~missing).sum(axis=0).clip(1)
        return np.where(missing, means, values)

    def score(
        self, rows: slice, mean: np.ndarray, deviation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """u and w for some rows, in the table's units."""
        values = self.values[rows]
        missing = np.isnan(values)
        score, information = values - mean, (~missing).astype(float)
        np.putmask(score, missing, 0)
        if self.precision is not None:
            score *= self.precision[rows]
            information *= self.precision[rows]
        if self.limits is not None:
            i, j = np.nonzero(values <= self.limits)
            expected, share = censored_moments(mean[i, j], deviation[j], self.limits[j])
            # Where a whole group is censored, the likelihood would take its mean to minus infinity.
            least = self.lowest[j] - mean[i, j]
            score[i, j] = np.maximum(expected, least)
            information[i, j] = np.where(expected < least, 1, share)
        return score, information

    def take(self, features: np.ndarray) -> "Entries":
        precision = None if self.precision is None else self.precision.take(features, axis=1)
        entries = Entries(self.values.take(features, axis=1), self.design, precision)
        if self.limits is None:
            return entries
        return replace(entries, limits=self.limits[features], lowest=self.lowest[features])


@dataclass
class WorkingResponse:
    """A complete table that stands for entries of unequal precision, as in Fisher scoring.

    Given its fitted mean m, an entry has the score u / sigma^2 and the information w / sigma^2:

        measured, with the precision w    u = w (x - m)
        missing                           u = 0, w = 0
        below a detection limit           u = E[x - m | x <= limit], w = 1 - Var[x | ...] / sigma^2

    With c the mean of w over a study's samples, z = m + u / c has the same score under a noise of
    sigma^2 / c. So EM fits z at the cost of a complete table, and z is refreshed until it settles.
    """

    studies: list[Entries]
    residuals: list[np.ndarray]  # each study's z, less the regression and standardised
    data: Data  # the same, in blocks

    @classmethod
    def of(cls, studies: list[Entries], views: Views, least_noise: np.ndarray) -> "WorkingResponse":
        """`least_noise` is each feature's floor on the noise variance, in the table's units."""
        designs = [study.design for study in studies]
        counts = np.array([(~np.isnan(study.values)).sum(axis=0) for study in studies])
        measured = find_measured([study.values for study in studies], counts)
        tables = [study.filled() for study in studies]
        if (limits := studies[0].limits) is not None:
            # A censored value is no further below its limit than any value is above it.
            highest = np.max([table.max(axis=0) for table in tables], axis=0)
            studies = [replace(study, lowest=2 * limits - highest) for study in studies]
            censored = sum((study.values <= limits).sum(axis=0) for study in studies)
            variance = np.mean([table.var(axis=0) for table in tables], axis=0)
            least_noise = least_noise + LEAST_CENSORED_NOISE * variance * censored / counts.sum(0)
        # Filling with the mean leaves c times the variance, where z will have 1 / c times.
        coverage = (counts / [[len(table)] for table in tables]).clip(LEAST_COVERAGE)
        data = prepare(tables, designs, views, measured, np.sqrt(coverage))
        response = cls(studies, tables, replace(data, coverage=coverage))

        # The features take their scale from the response to the means and covariates alone.
        response._settle_without_factors(least_noise)
        data = response.data
        for table, design, own in zip(tables, designs, data.coefficients, strict=True):
            table += design @ own
            table *= data.scale
        data = prepare(tables, designs, views, measured, data.coverage, least_noise)
        floor = np.maximum(least_noise / data.scale**2, data.least_noise)
        return cls(studies, tables, replace(data, observed=counts, least_noise=floor))

    def _settle_without_factors(self, least_noise: np.ndarray) -> None:
        columns = Columns.none(len(self.studies), self.data.views)
        no_factors = FactorPosterior(columns.loadings, np.ones(self.data.n_features))
        for _ in range(MOST_REFRESHES):
            data = self.data
            freedom = data.freedom * data.coverage
            pooled = pooled_variance(data.squares * data.coverage**2, freedom)
            noise = (data.squares * data.coverage + pooled / data.coverage) / (freedom + 1)
            noise = np.maximum(noise, least_noise / data.scale**2)
            if not self.refresh(State(columns, noise, noise, None), lambda _: no_factors):
                break

    def take(self, features: np.ndarray) -> "WorkingResponse":
        """A copy for some of the features."""
        residuals = [table.take(features, axis=1) for table in self.residuals]
        data = replace(self.data, blocks=[]).take(features)
        studies = [study.take(features) for study in self.studies]
        return WorkingResponse(studies, residuals, with_residuals(data, residuals, self._designs))

    @property
    def _designs(self) -> list[np.ndarray]:
        return [study.design for study in self.studies]

    def refresh(self, state: State, posterior: Callable[[int], FactorPosterior]) -> bool:
        """One scoring step of z, given each study's `posterior`. False if z has settled."""
        found = [self._step(study, state, posterior(study)) for study in range(len(self.studies))]
        steps, coverage, fitted_variance = zip(*found, strict=True)
        moved = np.array([np.einsum("ij,ij->j", step, step) for step in steps]) / state.noise
        if moved.sum() < RESPONSE_TOL * moved.size:
            return False
        for table, step in zip(self.residuals, steps, strict=True):
            table += step
        # The variance of the fitted means counts for c n entries of noise sigma^2, where the
        # complete table has n of noise sigma^2 / c.
        extra = np.array(fitted_variance) * (1 / np.array(coverage) - 1).clip(0)
        data = with_residuals(self.data, self.residuals, self._designs)
        self.data = replace(data, coverage=np.array(coverage), extra_squares=extra)
        return True

    def _step(
        self, study: int, state: State, posterior: FactorPosterior
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step in one study's z; then c, and the sum of the fitted means' variances."""
        data, entries, residual = self.data, self.studies[study], self.residuals[study]
        loadings, variances = state.columns.in_study(study)
        offsets = state.study_offsets(study)
        factors = posterior.of_block(Block(residual, entries.design, None, len(residual)), offsets)
        # m is the predictors times `slopes` for the residuals, and times `effects` for the table.
        predictors = np.hstack([entries.design, factors.mean.T])
        slopes = np.vstack([0 * data.coefficients[study] if offsets is None else offsets, loadings])
        effects = slopes * data.scale
        effects[: entries.design.shape[1]] += data.coefficients[study] * data.scale
        deviation = np.sqrt(state.noise[study] * data.coverage[study]) * data.scale

        # (12)  z = m + u / c,  c = mean of w
        step, chunks = np.empty_like(residual), list(cached_chunks(residual, len(slopes)))
        total, most = np.zeros((2, data.n_features))
        for rows in chunks:
            step[rows], information = entries.score(rows, predictors[rows] @ effects, deviation)
            total += information.sum(axis=0)
            np.maximum(most, information.max(axis=0), out=most)
        coverage = (total / len(residual)).clip(LEAST_COVERAGE)
        damping = data.measured[study] * np.minimum(1, LONGEST_STEP * coverage / most.clip(1e-9))
        per_unit = 1 / (coverage * data.scale)
        for rows in chunks:
            part = step[rows]
            part *= per_unit
            part += predictors[rows] @ slopes
            part -= residual[rows]
            part *= damping

        # sum Var m_j = sum_k G_kk Var L_jk + n L_j' V L_j
        total_cov = len(residual) * factors.posterior_cov[:, :, 0]
        variance = (np.vecdot(factors.mean, factors.mean) + total_cov.diagonal()) @ variances
        return step, coverage, variance + np.einsum("kj,kj->j", total_cov @ loadings, loadings)
