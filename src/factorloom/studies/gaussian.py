"""One study's fitted distribution, in the table's units, and what it says of rows."""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine import noise as noise_prior
from factorloom.studies.engine.blocks import Block
from factorloom.studies.engine.expectation import FactorPosterior, expect
from factorloom.studies.engine.least_squares import row_chunks


@dataclass(frozen=True)
class StudyGaussian:
    """x ~ N(mean + effects' v, loadings' loadings + diag(noise)), the shared columns first."""

    mean: np.ndarray  # features
    effects: np.ndarray  # covariates x features
    loadings: np.ndarray  # factors x features
    noise: np.ndarray  # features

    def residual(self, values: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        design = np.column_stack([np.ones(len(values)), covariates])
        expected = np.dot(design, np.vstack([self.mean, self.effects]))
        return np.subtract(values, expected, out=expected)

    def condition(
        self, residual: np.ndarray, bartlett: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factor scores and log-likelihood, from the values that are not missing."""
        tau = 1 / self.noise
        # Bartlett's scores are the limit of a flat prior on the factors.
        posterior = FactorPosterior(self.loadings, tau, ridge=1e-10 if bartlett else 1.0)
        constants = np.log(2 * np.pi * self.noise)
        missing = np.isnan(residual)
        observed = 1.0 - missing if missing.any() else None
        if observed is not None:
            residual = np.where(missing, 0.0, residual)
        scores, projected, _, log_det = posterior(residual, observed)
        distance = np.einsum("ij,ij,j->i", residual, residual, tau) - (scores * projected).sum(0)
        constant = constants.sum() if observed is None else observed @ constants
        return scores.T, (log_det - distance - constant) / 2

    def adapted(
        self, values: np.ndarray, covariates: np.ndarray, pull: float, max_passes: int = 20
    ) -> "StudyGaussian":
        """This distribution with the mean and noise of an unseen study, the loadings held still.

        The noise is shrunk towards this one's, times a level that the rows set.
        """
        residual = self.residual(values, covariates)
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
