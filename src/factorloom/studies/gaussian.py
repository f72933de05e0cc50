"""One study's fitted distribution, in the table's units, and what it says of rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr

from factorloom.studies.censoring import censored_moments
from factorloom.studies.engine import data as noise_prior
from factorloom.studies.engine.data import Block
from factorloom.studies.engine.expectation import FactorPosterior, expect
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.outliers import FAR, VERY_FAR, are_nines
from factorloom.studies.scales import common_units

# A row with more than this share of far values is itself far off, and has no stray ones.
MOST_STRAY = 0.1
NEWTON_STEPS = 20


class Conditional(NamedTuple):
    """What a distribution makes of some rows."""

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
        posterior = FactorPosterior(self.loadings, tau, ridge=1e-10 if bartlett else 1.0)
        unseen = np.isnan(values)
        i, j = np.nonzero([[]] if self.limits is None else values <= self.limits)
        unseen[i, j] = True
        room = expected[i, j] if self.limits is None else self.limits[j] - expected[i, j]
        residual, weights = np.subtract(values, expected, out=expected), None
        if unseen.any():
            residual[unseen], weights = 0, 1.0 - unseen
        # A censored value acts as one of precision w at m + u / w, its score over its information.
        deviation, fitted = np.sqrt(self.noise[j]), np.zeros(len(i))
        for _ in range(NEWTON_STEPS):
            if weights is not None:
                score, weights[i, j] = censored_moments(fitted, deviation, room)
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
        distance = np.einsum("ij,ij,j->i", noise, noise, tau) + np.vecdot(scores.T, scores.T)
        constant = constants.sum() if weights is None else ~unseen @ constants
        below = np.bincount(i, log_ndtr((room - fitted) / deviation), len(values))
        noise[i, j] = censored_moments(fitted, deviation, room)[0]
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
        self, values: np.ndarray, covariates: np.ndarray, pull: float, rescales: bool
    ) -> "StudyGaussian":
        """This distribution with the mean and noise of an unseen study, the loadings held still.

        If it `rescales`, the study may also turn out to be in another unit.
        """
        found = self._with_own_noise(values, covariates, pull)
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
        return scaled._with_own_noise(values, covariates, pull)

    def _with_own_noise(
        self, values: np.ndarray, covariates: np.ndarray, pull: float, max_passes: int = 20
    ) -> "StudyGaussian":
        """The noise is shrunk towards this distribution's, times a level that the rows set."""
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
        for _ in range(max_passes):
            posterior = FactorPosterior(self.loadings, (counts > 0) / noise)
            sums = expect(blocks, posterior, offsets, 1 - 1 / len(values))
            squares = sums.residual_squares(self.loadings, np.zeros_like(self.loadings))
            squares = squares.clip(0) * (counts > 1)
            level = (squares / self.noise).sum() / max(freedom.sum(), 1)
            target = self.noise * max(level, noise_prior.NOISE_FLOOR)
            before, noise = noise, (squares + pull * target) / (freedom + pull)
            offsets = offsets + sums.noise_products(self.loadings) / counts.clip(1) * (counts > 0)
            offsets += sums.design_scores @ self.loadings / len(values) * (counts > 0)
            if np.abs(np.log(noise / before)).max() < 1e-3:
                break
        return replace(self, mean=self.mean + shift + offsets[0], noise=noise)
