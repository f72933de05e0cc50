"""The variational fit, which integrates over the loadings."""

from dataclasses import replace

import numpy as np

from factorloom.studies.engine import noise as noise_prior
from factorloom.studies.engine.blocks import Data
from factorloom.studies.engine.expectation import Sums
from factorloom.studies.engine.inference import Inference, Pass
from factorloom.studies.engine.noise import NOISE_FLOOR
from factorloom.studies.engine.priors import LoadingPosterior
from factorloom.studies.engine.state import Columns, State
from factorloom.studies.engine.sweep import curvature, sweep


class Variational(Inference):
    """Loadings integrated over, under a point-mass spike. The objective is the evidence bound."""

    def __init__(self, data: Data, prior: str) -> None:
        super().__init__(data, data.free_sizes, data.freedom)
        self.prior, self.is_sparse = prior, prior != "flat"
        self._set_pull(noise_prior.USUAL_PULL)
        # A column's zeta and l1 are fitted to the data, which has to be paid for.
        self.overhead = np.log(data.n_features) + 1

    def _set_pull(self, pull: float) -> None:
        self.pull = pull
        self.pulls = np.where(self.data.tiny, 1e6, pull)[:, None]

    def adapt(self, done: Pass) -> State | None:
        pull = noise_prior.estimate_pull(done.residual_squares, self.freedom)
        before, size = self.pull, np.median(self.sizes)
        if self.n_passes > 1 and abs(pull / (pull + size) - before / (before + size)) < 0.1:
            return None
        self._set_pull(pull)
        return self.update_noise(done.following, done.residual_squares)

    def log_prior(self, state: State) -> float:
        ratio = state.noise_target / state.noise
        return (self.pulls * (np.log(ratio) - ratio + 1)).sum() / 2 - state.columns.cost.sum()

    def update_columns(
        self, columns: Columns, sums: list[Sums], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        n_features, non_local = self.data.n_features, self.prior == "nonlocal"
        precision = curvature(columns, sums, tau)
        before = columns.rate if self.is_sparse else np.ones(len(columns))
        posterior = LoadingPosterior(precision, columns.slab, before, non_local)
        loadings = sweep(columns, sums, tau, posterior.update)
        second, inclusion = posterior.second_moments(), posterior.inclusion
        # The divergence of q from the prior is its expected log-likelihood less the log evidence.
        cost = np.vecdot(posterior.target, loadings) - np.vecdot(precision, second) / 2
        cost += self.overhead - posterior.log_evidence()

        # Then zeta and l1 move to their best values, and the divergence falls.
        included, rate = inclusion.sum(axis=1), before
        if self.is_sparse:
            rate = (included / n_features).clip(0.5 / n_features, 1 - 0.5 / n_features)
            cost -= included * np.log(rate / before)
            cost -= (n_features - included) * np.log((1 - rate) / (1 - before))
        shape, power = (3 if non_local else 1) * included, second.sum(axis=1)
        slab = np.maximum(power / shape, 1e-8)
        cost += (shape * np.log(slab / columns.slab) + power * (1 / slab - 1 / columns.slab)) / 2
        second -= loadings**2
        variances = np.maximum(second, 0, out=second)
        return Columns(columns.owner, loadings, variances, inclusion, rate, slab, cost), precision

    def update_noise(self, state: State, squares: np.ndarray) -> State:
        target = noise_prior.refit_target(
            squares, self.freedom, state.noise_target, self.pulls, self.data.tiny
        )
        noise = (squares + self.pulls * target) / (self.freedom + self.pulls)
        return replace(state, noise=np.maximum(noise, NOISE_FLOOR / 100), noise_target=target)

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        power, size = np.full((2, len(columns)), 1e-9)
        for study, moment in enumerate(moments):
            own = columns.of_study(study)
            power[own] += moment.diagonal()
            size[own] += self.sizes[study]
        ratio = power / size
        return replace(
            columns,
            loadings=columns.loadings * np.sqrt(ratio)[:, None],
            variances=columns.variances * ratio[:, None],
            slab=columns.slab * ratio,
        )

    def reported_coefficients(self, done: Pass) -> np.ndarray:
        """Weighted least squares, whose errors are known exactly, with the factors' part of each
        missing value filled in."""
        data, state = self.data, done.state
        if not data.has_gaps:
            return data.coefficients
        noise, signal = np.empty((2, *data.coefficients.shape))
        for study in range(len(noise)):
            own = state.columns.of_study(study)
            sums, loadings = self.expect(state, study, own), state.columns.loadings[own]
            noise[study] = sums.noise_products(loadings) * data.measured[study]
            signal[study] = sums.design_scores @ loadings * data.measured[study]
        return (
            super().reported_coefficients(done)
            + data.regression.solve(noise, data.weights)
            + data.whole_regression.solve(signal, data.weights)
        )

    def reported_variances(self, done: Pass) -> np.ndarray:
        return done.state.columns.variances.copy()

    def reported_noise(self, done: Pass) -> np.ndarray:
        """The variance that a new sample shows: the noise, and the doubt about the parameters."""
        data, columns = self.data, done.state.columns
        known = np.minimum(self.freedom + self.pulls, self.freedom.sum(axis=0)).clip(4)
        noise = done.state.noise * known / (known - 2)
        # New samples' factors are not the training ones, which costs more as loadings use up the
        # degrees of freedom, as in generalised cross-validation.
        freedom = np.vstack([self.freedom, self.freedom.sum(axis=0)])[columns.owner]
        used = columns.variances * done.precision / freedom.clip(1)
        for study, row in enumerate(noise):
            own = columns.of_study(study)
            row += columns.variances[own].sum(axis=0) / (1 - used[own].sum(axis=0)).clip(0.25)
        return noise * (1 + data.leverage / data.counts.clip(1))
