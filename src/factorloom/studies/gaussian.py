"""One study's fitted distribution, in the table's units, and the posterior of new rows under it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from factorloom.studies.censoring import censored_moments
from factorloom.studies.engine.data import Block
from factorloom.studies.engine.e_step import FactorPosterior, sufficient_stats
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.engine.priors import NOISE_FLOOR
from factorloom.studies.outliers import FAR, VERY_FAR, are_nines
from factorloom.studies.scales import common_units

# A row with more than this share of far values is itself far off, and has no stray ones.
MOST_STRAY = 0.1
# Both iterations stop at a change of a thousandth, which they reach well within so many steps.
MOST_STEPS = 20


class Conditional(NamedTuple):
    """The posterior means of some rows' factors and noise, and the rows' log-likelihoods."""

    scores: np.ndarray  # rows x factors
    log_likelihood: np.ndarray
    noise: np.ndarray  # rows x features: its expectation, which is zero where a value is missing


@dataclass(frozen=True)
class StudyGaussian:
    """x ~ N(mean + effects' v, loadings' loadings + diag(noise)), the shared columns first."""

    mean: np.ndarray  # features
    effects: np.ndarray  # covariates x features
    loadings: np.ndarray  # factors x features
    noise: np.ndarray  # features
    limits: np.ndarray | None = None  # features: values at or under these are censored
    unit: float = 1.0  # the study's unit over the usual one, which the fields above include

    def expected(self, covariates: np.ndarray) -> np.ndarray:
        design = np.column_stack([np.ones(len(covariates)), covariates])
        return np.dot(design, np.vstack([self.mean, self.effects]))

    def condition(
        self, values: np.ndarray, covariates: np.ndarray, bartlett: bool = False
    ) -> Conditional:
        """From each row's values that are not missing. With censored ones, by Laplace's method."""
        tau, expected = 1 / self.noise, self.expected(covariates)
        # Bartlett's scores are the limit of a flat prior on the factors.
        posterior = FactorPosterior(self.loadings, tau, prior_precision=1e-10 if bartlett else 1.0)
        unseen = np.isnan(values)
        i, j = np.nonzero([[]] if self.limits is None else values <= self.limits)
        unseen[i, j] = True
        bound = expected[i, j] if self.limits is None else self.limits[j] - expected[i, j]
        residual, weights = np.subtract(values, expected, out=expected), None
        if unseen.any():
            residual[unseen], weights = 0, 1.0 - unseen
        # Newton's method for the mode of f. A censored value acts as one of precision w at
        # m + u / w, with u and w from equation (13). With none, the first step is exact.
        deviation, fitted = np.sqrt(self.noise[j]), np.zeros(len(i))
        for _ in range(MOST_STEPS):
            if weights is not None:
                score, weights[i, j] = censored_moments(fitted, deviation, bound)
                residual[i, j] = score + weights[i, j] * fitted
            scores, _, _, log_det = posterior(residual, weights)
            signal = scores.T @ self.loadings
            before, fitted = fitted, signal[i, j]
            if (np.abs(fitted - before) < 1e-3 * deviation).all():
                break
        noise = np.subtract(residual, signal, out=residual)
        constants = np.log(2 * np.pi * self.noise)
        if weights is not None:
            noise[unseen] = 0
        # (31)  log p(x) = (log det V - e' T e - f' f - sum log(2 pi / tau)) / 2
        #                  + sum over censored values of log P(x <= limit | f)
        distance = np.einsum("ij,ij,j->i", noise, noise, tau) + np.vecdot(scores.T, scores.T)
        constant = constants.sum() if weights is None else ~unseen @ constants
        below = np.bincount(i, log_ndtr((bound - fitted) / deviation), len(values))
        noise[i, j] = censored_moments(fitted, deviation, bound)[0]
        return Conditional(scores.T, (log_det - distance - constant) / 2 + below, noise)

    def strays(self, values: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        """Values that are far both from the mean and from what the rest of their row predicts."""
        variance = self.noise + np.einsum("kj,kj->j", self.loadings, self.loadings)
        residual = values - self.expected(covariates)
        far = np.abs(residual) > FAR * np.sqrt(variance)
        if self.limits is not None:
            far &= values > self.limits
        rows = np.flatnonzero(far.any(axis=1))
        if len(rows):
            very_far = np.abs(residual[rows]) > VERY_FAR * np.sqrt(variance)
            far[rows] &= very_far | self.is_impossible(values[rows])
            rest = self.condition(np.where(far[rows], np.nan, values[rows]), covariates[rows])
            left = np.abs(residual[rows] - rest.scores @ self.loadings)
            far[rows] &= left > np.abs(residual[rows]) / 2
            far[far.sum(axis=1) > max(MOST_STRAY * len(variance), 1)] = False
        return far

    def is_impossible(self, values: np.ndarray) -> np.ndarray:
        """Whether values are codes, or outside the range of every feature."""
        reach = FAR / 2 * np.sqrt(self.noise + np.einsum("kj,kj->j", self.loadings, self.loadings))
        low, high = (self.mean - reach).min(), (self.mean + reach).max()
        return (values < low) | (values > high) | are_nines(values)

    def adapted(
        self, values: np.ndarray, covariates: np.ndarray, prior_df: float, rescales: bool
    ) -> "StudyGaussian":
        """This distribution with the mean and noise of an unseen study, the loadings held fixed.

        If it `rescales`, the study may also turn out to be in another unit.
        """
        found = self._with_own_noise(values, covariates, prior_df)
        if not rescales or not self.loadings.any():
            return found
        scores, power = found.condition(values, covariates, bartlett=True).scores, self.loadings**2
        errors = np.linalg.pinv(self.loadings / found.noise @ self.loadings.T).diagonal()
        signal = np.average((scores**2).mean(axis=0) - errors, weights=power @ (1 / self.noise))
        levels = np.sqrt([[max(signal, 1e-12)], [np.median(found.noise / self.noise)]])
        if common_units(*levels)[0] == 1:
            return found
        # The study's own factors count as noise here, so the more cautious of the two is taken.
        unit = float(levels.flat[abs(np.log(levels)).argmin()])
        scaled = replace(
            self, effects=self.effects * unit, loadings=self.loadings * unit, unit=unit,
            noise=self.noise * unit**2,
        )  # fmt: skip
        return scaled._with_own_noise(values, covariates, prior_df)

    def _with_own_noise(
        self, values: np.ndarray, covariates: np.ndarray, prior_df: float
    ) -> "StudyGaussian":
        """EM for the mean and the noise alone. The noise's prior scale is this distribution's
        noise, times a level that is fitted too."""
        if self.limits is not None:
            values = np.maximum(values, self.limits)
        residual = values - self.expected(covariates)
        missing = np.isnan(residual)
        counts = (~missing).sum(axis=0)
        shift = np.nansum(residual, axis=0) / counts.clip(1)
        residual -= shift
        residual[missing] = 0
        gaps = missing & (counts > 0)
        blocks = [
            Block(part, np.ones((len(part), 1)), gaps[rows] if gaps.any() else None, len(part))
            for rows in row_chunks(*residual.shape)
            for part in [residual[rows]]
        ]
        freedom = (counts - 1).clip(0)
        noise, offsets = self.noise, np.zeros((1, len(shift)))
        for _ in range(MOST_STEPS):
            posterior = FactorPosterior(self.loadings, (counts > 0) / noise)
            stats = sufficient_stats(blocks, posterior, offsets, 1 - 1 / len(values))
            squares = stats.residual_squares(self.loadings, np.zeros_like(self.loadings))
            squares = squares.clip(0) * (counts > 1)
            level = (squares / self.noise).sum() / max(freedom.sum(), 1)
            # (18)  1 / tau = (R + nu t) / (n + nu)
            prior_scale = self.noise * max(level, NOISE_FLOOR)
            before, noise = noise, (squares + prior_df * prior_scale) / (freedom + prior_df)
            # (9), and the factors' mean moves into the study's (parameter expansion).
            offsets = offsets + stats.noise_products(self.loadings) / counts.clip(1) * (counts > 0)
            offsets += stats.design_scores @ self.loadings / len(values) * (counts > 0)
            if np.abs(np.log(noise / before)).max() < 1e-3:
                break
        return replace(self, mean=self.mean + shift + offsets[0], noise=noise)
