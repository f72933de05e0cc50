"""The variational fit, which integrates over the loadings.

Study s gives u = phi + delta the likelihood exp(B_s u - A_s u^2 / 2). With c_s = 1 / (1 + A_s d),
integrating over delta leaves phi the likelihood of A = sum c_s A_s and B = sum c_s B_s, and

    u | phi ~ N(c_s (phi + d B_s), c_s d).

The model follows Roy, Lavine, Herring and Dunson (2021), perturbed factor analysis.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from factorloom.studies.engine import data as noise_prior
from factorloom.studies.engine.data import MOST_FOR_OWN_WEIGHTS, Data
from factorloom.studies.engine.expectation import Sums
from factorloom.studies.engine.inference import ColumnUpdate, Inference, Pass, curvature, sweep
from factorloom.studies.engine.priors import LoadingPosterior
from factorloom.studies.engine.state import MOST_DEPARTURE, Columns, State, rescaled
from factorloom.studies.engine.working import WorkingValues

# A departure under this share of the mean squared loading changes no conclusion.
LEAST_DEPARTURE = 0.02


class DeparturePosterior:
    """The posterior of the columns' departures. Arrays are such columns x studies x features."""

    def __init__(self, columns: Columns, sums: list[Sums], tau: np.ndarray) -> None:
        self.columns, self.sums, self.tau = columns, sums, tau
        self.places = places = columns.departing
        self.d = columns.departure[places]
        self.grams = np.array([part.moments_seen[np.ix_(places, places)] for part in sums])
        self.precision = np.einsum("skk,sj->ksj", self.grams, tau)
        self.c = 1 / (1 + self.precision * self.d[:, None, None])
        self.precision *= self.c  # c_s A_s
        self.target = np.empty_like(self.c)  # c_s B_s

    def sweep(self, loadings: np.ndarray, update: ColumnUpdate) -> None:
        """Update these columns in `loadings`, in sequence and given the others."""
        columns, places, n = self.columns, self.places, self.columns.n_shared
        local = loadings[places] + columns.departures[:, 0].swapaxes(0, 1).copy()
        loadings[places] = 0
        for study, (part, own) in enumerate(zip(self.sums, columns.own_spans, strict=True)):
            gram = part.moments_seen[places]
            others = gram[:, :n] @ loadings[:n] + gram[:, n:] @ loadings[own]
            self.target[:, study] = part.cross[places] - others
        for k, (target, c) in enumerate(zip(self.target, self.c, strict=True)):
            local[:, k] = 0
            target -= (self.grams[:, k, None] @ local)[:, 0]
            target *= self.tau * c
            loadings[places[k]] = update(places[k], target.sum(axis=0))
            local[:, k] = c * loadings[places[k]] + self.d[k] * target

    def finish(self, columns: Columns, overhead: float) -> Columns:
        """`columns`, whose phi is up to date, with their departures, their cost, and the next d."""
        departures, cost = np.empty_like(columns.departures), columns.cost.copy()
        following = np.zeros(len(columns))
        for k, (place, d) in enumerate(zip(self.places, self.d, strict=True)):
            precision, c = self.precision[k], self.c[k]
            mean, variance = columns.loadings[place], columns.variances[place]
            slope = self.target[k] - precision * mean
            departures[k] = d * slope, (c * c - 1) * variance + d * c
            following[place], excess = _next_variance(slope, precision, mean, variance, d, overhead)
            if following[place]:
                logs = np.log(c, dtype=np.float32).sum(dtype=float)
                cost[place] += (d * excess - logs) / 2 + overhead
        return replace(columns, cost=cost, departures=departures).with_departure(following)


def needed_departure(
    columns: Columns, sums: list[Sums], tau: np.ndarray, overhead: float
) -> np.ndarray:
    """Each column's d, after a score test of those that have none. `sums` are these columns'."""
    n, departure = columns.n_shared, columns.departure.copy()
    slopes = np.empty((n, *tau.shape))
    for study, part in enumerate(sums):
        slopes[:, study] = part.cross[:n] - part.moments[:n] @ columns.in_study(study)[0]
    powers = np.array([part.moments.diagonal()[:n] for part in sums]).T
    for k in np.flatnonzero(departure[:n] == 0):
        a = columns.strengths[k, :, None]
        slope, precision = slopes[k] * (a * tau), a * a * powers[k, :, None] * tau
        mean, variance = columns.loadings[k], columns.variances[k]
        departure[k], _ = _next_variance(slope, precision, mean, variance, 0, overhead)
    return departure


def _next_variance(
    slope: np.ndarray,
    precision: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    d: float,
    overhead: float,
) -> tuple[float, float]:
    """One column's next d by Fisher scoring, or zero; and twice the log evidence's derivative in d.

    `slope` is E delta / d, and `precision` is c_s A_s. The derivative is E (delta / d)^2 - 1 / d.
    """
    doubt = precision * variance
    taken = np.einsum("sj,sj->j", precision, doubt)
    excess = np.vdot(slope, slope) + taken.sum() - precision.sum()
    # phi takes up part of what the studies could say of d.
    total = np.vdot(precision, precision)
    spared = 2 * np.vdot(precision * precision, doubt) - taken @ taken
    information = max(total - spared, total / 4, 1e-12) / 2
    found, power = d + excess / 2 / information, (mean @ mean + variance.sum()) / len(mean)
    # Departures need four times the evidence to start that they need to stay.
    bar = 0.5 if d else 2
    is_needed = (
        found > bar * LEAST_DEPARTURE * power and found**2 * information > 2 * bar * overhead
    )
    return min(found, MOST_DEPARTURE * power) * is_needed, excess


class Variational(Inference):
    """Loadings integrated over, under a point-mass spike. The objective is the evidence bound."""

    def __init__(
        self,
        table: Data | WorkingValues,
        prior: str,
        has_strengths: bool = True,
    ) -> None:
        data, working = (table, None) if isinstance(table, Data) else (table.data, table)
        super().__init__(data, data.free_sizes, data.freedom)
        self.prior, self.is_sparse, self.working = prior, prior != "flat", working
        self.has_strengths = has_strengths and int(np.count_nonzero(self.sizes)) > 1
        self._set_pull(noise_prior.USUAL_PULL)
        self.has_adapted, self.first_coefficients = False, data.coefficients
        # A column's zeta and l1 are fitted to the data, which has to be paid for.
        self.overhead = (np.log(data.views.sizes) + 1).sum()

    def _set_pull(self, pull: float) -> None:
        self.pull = pull
        self.pulls = np.where(self.data.tiny, 1e6, pull)[:, None]

    def adapt(self, done: Pass) -> State | None:
        state, columns = None, done.following.columns
        pull = noise_prior.estimate_pull(done.residual_squares * self.data.coverage, self.freedom)
        before, size = self.pull, np.median(self.sizes)
        is_first, self.has_adapted = not self.has_adapted, True
        if is_first or abs(pull / (pull + size) - before / (before + size)) >= 0.1:
            self._set_pull(pull)
            state = self.update_noise(done.following, done.residual_squares)
        if self.has_strengths and not is_first:
            tau = self.data.measured / done.state.noise
            needed = needed_departure(done.state.columns, done.sums, tau, self.overhead)
            if (is_new := (needed > 0) & (done.state.columns.departure == 0)).any():
                departing = columns.with_departure(np.where(is_new, needed, columns.departure))
                state = (state or done.following).with_columns(departing)
        return state

    def refresh(self, done: Pass) -> State | None:
        state, before = done.following, self.data.coverage
        if self.working is None or not self.working.refresh(state, partial(self.posterior, state)):
            return None
        self.data, self.freedom = self.working.data, self.working.data.freedom
        ratio = before / self.data.coverage
        return replace(state, noise=state.noise * ratio, noise_target=state.noise_target * ratio)

    def log_prior(self, state: State) -> float:
        ratio = state.noise_target / state.noise
        return (self.pulls * (np.log(ratio) - ratio + 1)).sum() / 2 - state.columns.cost.sum()

    def update_columns(
        self, columns: Columns, sums: list[Sums], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        views, non_local = self.data.views, self.prior == "nonlocal"
        precision, local = curvature(columns, sums, tau), None
        if len(columns.departing):
            local = DeparturePosterior(columns, sums, tau)
            precision[columns.departing] = local.precision.sum(axis=1)
        before = columns.rate if self.is_sparse else np.ones_like(columns.rate)
        posterior = LoadingPosterior(
            precision, views.spread(columns.slab), views.spread(before), non_local
        )
        loadings = sweep(columns, sums, tau, posterior.update)
        if local:
            local.sweep(loadings, posterior.update)
        second, inclusion = posterior.second_moments(), posterior.inclusion
        # The divergence of q from the prior is its expected log-likelihood less the log evidence.
        cost = np.vecdot(posterior.target, loadings) - np.vecdot(precision, second) / 2
        cost += self.overhead - posterior.log_evidence()

        # Then zeta and l1 move to their best values, and the divergence falls.
        included, rate, size = views.sum(inclusion) + 1e-300, before, views.sizes
        shape, power = (3 if non_local else 1) * included, views.sum(second)
        slab = np.maximum(power / shape, 1e-8)
        change = (shape * np.log(slab / columns.slab) + power * (1 / slab - 1 / columns.slab)) / 2
        if self.is_sparse:
            rate = (included / size).clip(0.5 / size, 1 - 0.5 / size)
            change -= included * np.log(rate / before)
            change -= (size - included) * np.log((1 - rate) / (1 - before))
        cost += change.sum(axis=1)
        second -= loadings**2
        variances = np.maximum(second, 0, out=second)
        updated = replace(
            columns, loadings=loadings, variances=variances, inclusion=inclusion, rate=rate,
            slab=slab, cost=cost,
        )  # fmt: skip
        return local.finish(updated, self.overhead) if local else updated, precision

    def update_noise(self, state: State, squares: np.ndarray) -> State:
        data = self.data
        target = noise_prior.refit_target(
            squares * data.coverage, self.freedom, state.noise_target * data.coverage,
            self.pulls, data.tiny,
        ) / data.coverage  # fmt: skip
        noise = (squares + self.pulls * target) / (self.freedom + self.pulls)
        return replace(state, noise=np.maximum(noise, data.least_noise), noise_target=target)

    def start(self) -> State:
        state = super().start()
        return replace(state, noise_target=state.noise_target / self.data.coverage)

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        return rescaled(columns, moments, self.sizes, self.has_strengths)

    def regression_step(self, products: np.ndarray, state: State) -> np.ndarray:
        """With many covariates, a shorter step under weights that all features share."""
        if products.shape[1] <= MOST_FOR_OWN_WEIGHTS:
            return super().regression_step(products, state)
        tau = self.data.measured / state.noise
        level = 1 / np.median(state.noise, axis=1, keepdims=True)
        ratio = tau / level / (tau / level).max(axis=0)
        return self.data.regression.solve(products * ratio[:, None], np.ones_like(tau) * level)

    def reported_changes(self, done: Pass) -> np.ndarray:
        """It reports weighted least squares, which only other working values change."""
        return self.data.coefficients - self.first_coefficients

    def reported_variances(self, done: Pass) -> np.ndarray:
        return done.state.columns.variances.copy()

    def reported_noise(self, done: Pass) -> np.ndarray:
        """The variance that a new sample shows: the noise, and the doubt about the parameters."""
        data, columns = self.data, done.state.columns
        freedom = data.freedom * data.coverage
        known = np.minimum(freedom + self.pulls, freedom.sum(axis=0)).clip(4)
        noise = done.state.noise * data.coverage * known / (known - 2)
        # New samples' factors are not the training ones, which costs more as loadings use up the
        # degrees of freedom, as in generalised cross-validation.
        for study, row in enumerate(noise):
            variances = columns.in_study(study)[1]
            used = done.sums[study].moments.diagonal() @ variances / done.state.noise[study]
            row += variances.sum(axis=0) / (1 - used / freedom[study].clip(1)).clip(0.25)
        return noise * (1 + data.leverage / (data.counts * data.coverage).clip(1))
