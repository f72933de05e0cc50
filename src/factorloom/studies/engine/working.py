"""A precision for each entry, by Fisher scoring on working values.

Given its fitted mean m, an entry has the score u / sigma^2 and the information w / sigma^2:

    measured, with the precision w    u = w (x - m)
    missing                           u = 0, w = 0
    below a detection limit           u = E[x - m | x <= limit], w = 1 - Var[x | ...] / sigma^2

With c the mean of w over a study's samples, the working value z = m + u / c has the same score
under a noise of sigma^2 / c. So the engine fits a complete table, at the cost of one, and z is
refreshed until it stands still.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from factorloom.studies.censoring import censored_moments
from factorloom.studies.engine import data as noise_prior
from factorloom.studies.engine.data import Block, Views, find_measured, prepare, with_residuals
from factorloom.studies.engine.expectation import FactorPosterior
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.engine.state import Columns, State

# Scoring converges if no entry's step is twice its distance, so steps are held to this multiple.
LONGEST_STEP = 1.5
# Refreshing stops when the average feature's working values move by under this sum of squares, in
# units of the noise. Its estimates then move by under a sixth of their standard error.
STILL = 0.025
MOST_REFRESHES = 50
LEAST_COVERAGE = 1e-3
# A few detected values can be fitted exactly. Their noise is at least this share of their variance.
LEAST_NOISE = 0.05

# From a study and its columns' means and variances, the posterior of its factors.
Posterior = Callable[[int, np.ndarray, np.ndarray], FactorPosterior]


@dataclass(frozen=True)
class Entries:
    """One study's values, and how far each can be trusted."""

    values: np.ndarray  # samples x features, NaN where missing
    design: np.ndarray
    precision: np.ndarray | None = None  # samples x features, with a mean of one in each feature
    limits: np.ndarray | None = None  # features: values at or under these are censored
    lowest: np.ndarray = field(default_factory=lambda: np.empty(0))  # features: of a censored value

    def filled(self) -> np.ndarray:
        """A copy with censored values at their limit, and missing ones at the mean of the rest."""
        values = self.values if self.limits is None else np.maximum(self.values, self.limits)
        missing = np.isnan(values)
        filled = np.where(missing, 0, values)
        np.copyto(filled, filled.sum(axis=0) / (~missing).sum(axis=0).clip(1), where=missing)
        return filled

    def score(
        self, rows: slice, mean: np.ndarray, deviation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """u and w for some rows, in the table's units."""
        values = self.values[rows]
        missing = np.isnan(values)
        score, information = values - mean, 1.0 - missing
        score[missing] = 0
        if self.precision is not None:
            score *= self.precision[rows]
            information *= self.precision[rows]
        if self.limits is not None:
            i, j = np.nonzero(values <= self.limits)
            moments = censored_moments(mean[i, j], deviation[j], self.limits[j])
            # Where a whole group is censored, the likelihood would take its mean to minus infinity.
            least = self.lowest[j] - mean[i, j]
            score[i, j] = np.maximum(moments[0], least)
            information[i, j] = np.where(moments[0] < least, 1, moments[1])
        return score, information


class WorkingValues:
    """Holds `data`, the complete table that stands for the studies' entries.

    `least_noise` is each feature's floor on the noise variance, in the table's units.
    """

    def __init__(self, studies: list[Entries], views: Views, least_noise: np.ndarray) -> None:
        self.studies, self.designs = studies, [study.design for study in studies]
        self.counts = np.array([(~np.isnan(study.values)).sum(axis=0) for study in studies])
        measured = find_measured([study.values for study in studies], self.counts)
        self.residuals = [study.filled() for study in studies]
        if (limits := studies[0].limits) is not None:
            # A censored value is no further below its limit than any value is above it.
            highest = np.max([table.max(axis=0) for table in self.residuals], axis=0)
            self.studies = [replace(study, lowest=2 * limits - highest) for study in studies]
            censored = sum((study.values <= limits).sum(axis=0) for study in studies)
            spread = np.mean([table.var(axis=0) for table in self.residuals], axis=0)
            least_noise = least_noise + LEAST_NOISE * spread * censored / self.counts.sum(axis=0)
        shares = (self.counts / [[len(x)] for x in self.residuals]).clip(LEAST_COVERAGE)
        self.data = prepare(self.residuals, self.designs, views, measured, np.sqrt(shares))
        self.data = replace(self.data, coverage=shares)

        # The study means and covariates alone, which then give the features their scale.
        none = Columns.none(len(studies), views)

        def no_factors(_: int, loadings: np.ndarray, variances: np.ndarray) -> FactorPosterior:
            return FactorPosterior(loadings, np.ones(loadings.shape[1]), variances)

        for _ in range(MOST_REFRESHES):
            data = self.data
            freedom = data.freedom * data.coverage
            pooled = noise_prior.pooled(data.squares * data.coverage**2, freedom)
            noise = (data.squares * data.coverage + pooled / data.coverage) / (freedom + 1)
            noise = np.maximum(noise, least_noise / data.scale**2)
            if not self.refresh(State(none, noise, noise, None), no_factors):
                break
        data = self.data
        for table, design, own in zip(self.residuals, self.designs, data.coefficients, strict=True):
            table += design @ own
            table *= data.scale
        data = prepare(self.residuals, self.designs, views, measured, data.coverage, least_noise)
        floor = np.maximum(least_noise / data.scale**2, data.least_noise)
        self.data = replace(data, observed=self.counts, least_noise=floor)

    def refresh(self, state: State, posterior: Posterior) -> bool:
        """Move the working values to suit a fit. False if they already do."""
        data, noise = self.data, state.noise
        found = [self._change(study, state, posterior) for study in range(len(noise))]
        changes, coverage, doubt = zip(*found, strict=True)
        moved = np.array([np.einsum("ij,ij->j", change, change) for change in changes]) / noise
        if moved.sum() < STILL * moved.size:
            return False
        for table, change in zip(self.residuals, changes, strict=True):
            table += change
        # The fit's variance belongs to c n entries of noise sigma^2, not to n of sigma^2 / c.
        extra = np.array(doubt) * (1 / np.array(coverage) - 1).clip(0)
        data = with_residuals(data, self.residuals, self.designs)
        self.data = replace(data, coverage=np.array(coverage), extra_squares=extra)
        return True

    def _change(
        self, study: int, state: State, posterior: Posterior
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step in one study's z; then c, and the sum of the fitted means' variances."""
        data, entries, residual = self.data, self.studies[study], self.residuals[study]
        measured = data.measured[study]
        (loadings, variances), noise = state.columns.in_study(study), state.noise[study]
        offsets, block = (
            state.study_offsets(study),
            Block(residual, entries.design, None, len(residual)),
        )
        scores, _, covariance, _ = posterior(study, loadings, variances).of_block(block, offsets)
        causes = np.hstack([entries.design, scores.T])
        moves = np.vstack([0 * data.coefficients[study] if offsets is None else offsets, loadings])
        effects = moves * data.scale
        effects[: entries.design.shape[1]] += data.coefficients[study] * data.scale
        deviation = np.sqrt(noise * data.coverage[study]) * data.scale
        change = np.empty_like(residual)
        total, most = np.zeros((2, data.n_features))
        for rows in row_chunks(*residual.shape):
            change[rows], information = entries.score(rows, causes[rows] @ effects, deviation)
            total += information.sum(axis=0)
            np.maximum(most, information.max(axis=0), out=most)
        coverage = (total / len(residual)).clip(LEAST_COVERAGE)
        step = measured * np.minimum(1, LONGEST_STEP * coverage / most.clip(1e-9))
        for rows in row_chunks(*residual.shape):
            part = change[rows]
            part /= coverage * data.scale
            part += causes[rows] @ moves
            part -= residual[rows]
            part *= step
        spread = len(residual) * covariance[:, :, 0]
        doubt = (np.vecdot(scores, scores) + spread.diagonal()) @ variances
        return change, coverage, doubt + np.einsum("kj,kj->j", spread @ loadings, loadings)
