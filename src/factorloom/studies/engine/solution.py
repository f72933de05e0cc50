"""A finished fit, as it is reported."""

from dataclasses import dataclass, replace

import numpy as np

from factorloom.studies.engine import noise as noise_prior
from factorloom.studies.engine.fitting import Fit
from factorloom.studies.engine.inference import Inference
from factorloom.studies.engine.rotation import varimax
from factorloom.studies.engine.state import SHARED, Columns

OF_COLUMNS = ("loadings", "variances", "inclusion", "departures")
_BY_FEATURE = ("loadings_sd", "changes", "noise", "fitted_noise")


@dataclass(frozen=True)
class Solution:
    """In the engine's units."""

    columns: Columns
    loadings_sd: np.ndarray
    changes: np.ndarray  # studies x (1 + covariates) x features: to the data's coefficients
    noise: np.ndarray  # studies x features: the variance to expect of a new sample
    fitted_noise: np.ndarray  # and that by which the fit weighed the training samples
    pooled: np.ndarray  # the studies that were given the pooled noise
    n_emptied: int  # columns that the evidence supports but the papers' spike emptied
    pull: float  # the degrees of freedom with which an unseen study's noise is shrunk
    converged: bool
    n_passes: int
    trace: np.ndarray  # steps x (objective, columns)

    @classmethod
    def of(cls, engine: Inference, fit: Fit, n_emptied: int = 0) -> "Solution":
        data = engine.data
        columns = replace(fit.state.columns, variances=engine.reported_variances(fit.last))
        # The factors' own sample variance leaves the scale of a column in doubt.
        draws = ((columns.strengths > 0) @ engine.sizes).clip(1)[:, None]
        deviations = np.sqrt(columns.variances + columns.loadings**2 / (2 * draws))
        for study in np.flatnonzero((data.observed == 0).any(axis=1)):
            deviations[np.ix_(columns.owner == study, data.observed[study] == 0)] = np.nan

        # Where a study says nothing of a feature's noise, it gets the other studies'.
        noise, known = engine.reported_noise(fit.last), engine.own_noise
        weights = np.where(known.any(axis=0), data.freedom * known, data.freedom + 1e-9)
        noise = np.where(known, noise, np.average(noise, axis=0, weights=weights))
        return cls(
            columns, deviations, engine.reported_changes(fit.last), noise, fit.state.noise,
            engine.pooled, n_emptied,
            noise_prior.estimate_pull(fit.last.residual_squares * data.coverage, data.freedom),
            fit.converged, engine.n_passes, np.array(fit.trace),
        )  # fmt: skip

    def oriented(self, is_sparse: bool) -> "Solution":
        """Dense columns varimax-rotated, and all signed so that their cubes sum above zero."""
        columns = self.columns
        loadings, variances = columns.loadings.copy(), columns.variances.copy()
        deviations = self.loadings_sd.copy()
        for group in () if is_sparse else np.unique(columns.owner):
            if columns.is_plain or group != SHARED:
                own = columns.owner == group
                rotation = varimax(loadings[own])
                loadings[own], variances[own] = (
                    rotation @ loadings[own],
                    rotation**2 @ variances[own],
                )
                deviations[own] = np.sqrt(rotation**2 @ deviations[own] ** 2)
        columns = replace(columns, loadings=loadings, variances=variances)
        signs = np.where(np.vecdot(loadings**2, loadings) < 0, -1, 1)[:, None]
        loadings *= signs
        departures = columns.departures.copy()
        departures[:, 0] *= signs[columns.departing, None]
        return replace(
            self, columns=replace(columns, departures=departures), loadings_sd=deviations
        )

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
        """For features that are each, up to sign, one of the parts' laid end to end."""

        def gather(records: list, name: str) -> np.ndarray:
            arrays = [getattr(x, name) for x in records]
            return np.concatenate(arrays, axis=-1, dtype=arrays[-1].dtype).take(source, axis=-1)

        by_column = {name: gather([x.columns for x in parts], name) for name in OF_COLUMNS}
        by_feature: dict = {name: gather(parts, name) for name in _BY_FEATURE}
        for values in (by_column["loadings"], by_column["departures"][:, 0], by_feature["changes"]):
            values *= sign
        return replace(parts[0], columns=replace(parts[0].columns, **by_column), **by_feature)
