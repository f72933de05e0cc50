"""Variational EM, which integrates over the loadings: its M-steps and its ELBO.

The approximate posterior q is independent between the factors and each loading. Perturbations
follow Roy, Lavine, Herring and Dunson (2021), and are integrated over together with their loading.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import gammaln

from factorloom.studies.engine import priors
from factorloom.studies.engine.data import MOST_FOR_OWN_WEIGHTS, Data
from factorloom.studies.engine.e_step import SufficientStats, WorkingResponse
from factorloom.studies.engine.em import (
    EM,
    ColumnUpdate,
    EMStep,
    coordinate_ascent,
    loading_precision,
)
from factorloom.studies.engine.state import FEWEST_FOR_STRENGTH, MOST_PERTURBATION, Columns, State

# At this ratio of d to the mean of phi^2, two studies' loadings still correlate 0.98.
LEAST_PERTURBATION = 0.02
# A new nu restarts EM, so it is taken only if it moves the prior's weight, nu / (nu + n), this far.
LEAST_SHRINKAGE_CHANGE = 0.1
# A nu so large that a study's noise is the prior's scale.
POOLING_DF = 1e6


class Variational(EM):
    """The spike is a point mass, zeta and l1 are learned, and the objective is the ELBO."""

    def __init__(
        self, table: Data | WorkingResponse, prior: str, has_strengths: bool = True
    ) -> None:
        data = table if isinstance(table, Data) else table.data
        super().__init__(data, data.free_sizes, data.freedom)
        self.response = None if isinstance(table, Data) else table
        self.prior, self.is_sparse = prior, prior != "flat"
        self.has_strengths = has_strengths and int(np.count_nonzero(self.sizes)) > 1
        self.set_prior_df(priors.DEFAULT_PRIOR_DF)
        self.has_estimated_df = False
        self.first_coefficients = data.coefficients
        # As in BIC, fitting a column's zeta and l1 to p loadings costs about log p in each view.
        self.hyperparameter_penalty = (np.log(data.views.sizes) + 1).sum()

    def set_prior_df(self, prior_df: float) -> None:
        self.prior_df = prior_df
        self.study_prior_df = np.where(self.data.tiny, POOLING_DF, prior_df)[:, None]

    def start(self) -> State:
        state = super().start()
        return replace(state, noise_prior_scale=state.noise_prior_scale / self.data.coverage)

    def log_prior(self, state: State) -> float:
        # (19)  ELBO = (6) with log prior = sum nu (log(t tau) - t tau + 1) / 2 - sum_k penalty_k
        ratio = state.noise_prior_scale / state.noise
        of_noise = (self.study_prior_df * (np.log(ratio) - ratio + 1)).sum() / 2
        return of_noise - state.columns.penalty.sum()

    def m_step_loadings(
        self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray
    ) -> tuple[Columns, np.ndarray]:
        views = self.data.views
        precision = loading_precision(columns, stats, tau)
        perturbations = None
        if len(columns.perturbed):
            perturbations = _PerturbationPosterior(columns, stats, tau)
            precision[columns.perturbed] = perturbations.precision.sum(axis=1)
        if not self.is_sparse:
            columns = replace(columns, rate=np.ones_like(columns.rate))

        # (14), (15)  q of each loading, given the others
        slab, rate = views.by_feature(columns.slab), views.by_feature(columns.rate)
        q = priors.LoadingPosterior(precision, slab, rate, self.prior == "nonlocal")
        loadings = coordinate_ascent(columns, stats, tau, q.update)
        if perturbations:
            perturbations.coordinate_ascent(loadings, q.update)
        second = q.second_moments()

        # (16)  KL(q || prior) = sum_j B E phi - A E phi^2 / 2 - log(1 - zeta + zeta BF)
        penalty = np.vecdot(q.linear, loadings) - np.vecdot(precision, second) / 2
        penalty += self.hyperparameter_penalty - q.log_evidence()
        rate, slab, change = self._m_step_slab(columns, q.inclusion, second)

        second -= loadings**2
        columns = replace(
            columns,
            loadings=loadings,
            variances=np.maximum(second, 0, out=second),
            inclusion=q.inclusion,
            rate=rate,
            slab=slab,
            penalty=penalty + change,
        )
        if perturbations:
            columns = perturbations.update(columns, self.hyperparameter_penalty)
        return columns, precision

    def _m_step_slab(
        self, columns: Columns, inclusion: np.ndarray, second_moments: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The new zeta and l1, columns x views, and the change that they make to each KL."""
        views = self.data.views
        included, squares = views.sum(inclusion) + 1e-300, views.sum(second_moments)
        # (17)  l1 = sum E phi^2 / sum g, and a third of that if non-local
        shape = (3 if self.prior == "nonlocal" else 1) * included
        slab = np.maximum(squares / shape, 1e-8)
        change = (shape * np.log(slab / columns.slab) + squares * (1 / slab - 1 / columns.slab)) / 2
        rate = columns.rate
        if self.is_sparse:
            # (17)  zeta = sum g / p, kept half a loading from 0 and from 1
            rate = (included / views.sizes).clip(0.5 / views.sizes, 1 - 0.5 / views.sizes)
            change -= included * np.log(rate / columns.rate)
            change -= (views.sizes - included) * np.log((1 - rate) / (1 - columns.rate))
        return rate, slab, change.sum(axis=1)

    def m_step_noise(self, state: State, squares: np.ndarray) -> State:
        data, prior_df = self.data, self.study_prior_df
        # The levels are those of the table's noise, which is c times the working response's.
        c = data.coverage
        scale = state.noise_prior_scale * c
        scale = priors.update_prior_scale(squares * c, self.freedom, scale, prior_df, data.tiny) / c
        # (18)  1 / tau = (R + nu t) / (n + nu)
        noise = (squares + prior_df * scale) / (self.freedom + prior_df)
        return replace(state, noise=np.maximum(noise, data.least_noise), noise_prior_scale=scale)

    def solve_regression(
        self, products: np.ndarray, noise: np.ndarray, effects: np.ndarray
    ) -> np.ndarray:
        """With many covariates, a shorter step under weights that all features share."""
        if products.shape[1] <= MOST_FOR_OWN_WEIGHTS:
            return super().solve_regression(products, noise, effects)
        tau = self.data.measured / noise
        level = 1 / np.median(noise, axis=1, keepdims=True)
        ratio = tau / level / (tau / level).max(axis=0)
        return self.data.regression.solve(products * ratio[:, None], np.ones_like(tau) * level)

    def expand(self, columns: Columns, moments: list[np.ndarray]) -> Columns:
        """The same fit to the data, with factors of unit variance and any new strengths."""
        n, active = columns.n_shared, columns.strengths > 0
        # (10)  M_s = a_s^2 G_s,kk,  phi <- phi sqrt(sum M / sum n)
        squares = np.zeros_like(columns.strengths)
        for study, moment in enumerate(moments):
            squares[columns.of_study(study), study] = moment.diagonal()
        squares *= columns.strengths**2
        variance = (squares.sum(axis=1) + 1e-9) / (active @ self.sizes + 1e-9)
        strengths, penalty = active.astype(float), columns.penalty.copy()
        if self.has_strengths:
            ratio = squares[:n] / self.sizes.clip(1) / variance[:n, None]
            strengths[:n], charged = _m_step_strengths(ratio, active[:n], self.sizes)
            penalty[:n] += charged
        root = np.sqrt(variance)
        growth = np.column_stack([root, variance])[columns.perturbed, :, None, None]
        return replace(
            columns,
            strengths=strengths,
            loadings=columns.loadings * root[:, None],
            variances=columns.variances * variance[:, None],
            slab=columns.slab * variance[:, None],
            perturbation_variance=columns.perturbation_variance * variance,
            perturbations=columns.perturbations * growth,
            penalty=penalty,
        )

    def update_hyperparameters(self, step: EMStep) -> State | None:
        """Estimate nu and, except on the first call, test for new perturbations."""
        state = None
        is_first, self.has_estimated_df = not self.has_estimated_df, True
        new = priors.estimate_prior_df(step.residual_squares * self.data.coverage, self.freedom)
        old, n = self.prior_df, np.median(self.sizes)
        if is_first or abs(new / (new + n) - old / (old + n)) >= LEAST_SHRINKAGE_CHANGE:
            self.set_prior_df(new)
            state = self.m_step_noise(step.next_state, step.residual_squares)
        if self.has_strengths and not is_first:
            found = self._score_test_perturbations(step)
            if found.any():
                columns = step.next_state.columns
                variance = np.where(found > 0, found, columns.perturbation_variance)
                columns = columns.with_perturbation_variance(variance)
                state = (state or step.next_state).with_columns(columns)
        return state

    def _score_test_perturbations(self, step: EMStep) -> np.ndarray:
        """A first d for each shared column that has none and needs one. Zero for the others."""
        columns, tau = step.state.columns, self.data.measured / step.state.noise
        n, found = columns.n_shared, np.zeros(len(columns))
        gradients = np.empty((n, *tau.shape))
        for study, part in enumerate(step.stats):
            gradients[:, study] = part.cross[:n] - part.moments[:n] @ columns.in_study(study)[0]
        squares = np.array([moment.diagonal()[:n] for moment in step.moments]).T
        for k in np.flatnonzero(columns.perturbation_variance[:n] == 0).tolist():
            a = columns.strengths[k, :, None]
            gradient, precision = gradients[k] * (a * tau), a * a * squares[k, :, None] * tau
            found[k], _ = _scoring_step(
                columns, k, gradient, precision, self.hyperparameter_penalty
            )
        return found

    def refresh_response(self, step: EMStep) -> State | None:
        state, before, response = step.next_state, self.data.coverage, self.response
        if response is None or not response.refresh(state, partial(self.posterior, state)):
            return None
        self.data, self.freedom = response.data, response.data.freedom
        ratio = before / self.data.coverage
        scale = state.noise_prior_scale * ratio
        return replace(state, noise=state.noise * ratio, noise_prior_scale=scale)

    def reported_changes(self, step: EMStep) -> np.ndarray:
        """It reports weighted least squares, which only a refreshed response changes."""
        return self.data.coefficients - self.first_coefficients

    def reported_variances(self, step: EMStep) -> np.ndarray:
        return step.state.columns.variances.copy()

    def reported_noise(self, step: EMStep) -> np.ndarray:
        """The predictive variance: the noise, and the uncertainty of the parameters."""
        # (20)  (nu' / (nu' - 2) / tau + sum_k Var L_k / (1 - m / n)) (1 + h / n)
        data, columns = self.data, step.state.columns
        freedom = data.freedom * data.coverage
        posterior_df = np.minimum(freedom + self.study_prior_df, freedom.sum(axis=0)).clip(4)
        noise = step.state.noise * data.coverage * posterior_df / (posterior_df - 2)
        # The loadings use up m degrees of freedom, and so predict new samples less well than the
        # training ones, as in generalised cross-validation.
        for study, row in enumerate(noise):
            variances = columns.in_study(study)[1]
            used = step.stats[study].moments.diagonal() @ variances / step.state.noise[study]
            row += variances.sum(axis=0) / (1 - used / freedom[study].clip(1)).clip(0.25)
        return noise * (1 + data.leverage / (data.counts * data.coverage).clip(1))


def _m_step_strengths(
    ratio: np.ndarray, active: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The shared columns' strengths, and their penalties.

    `ratio` is columns x studies: a factor's variance in each study over that in all.
    """
    ratio = np.where(active & (sizes >= FEWEST_FOR_STRENGTH), ratio.clip(1e-8), 1)
    # (27)  a_s = sqrt(r_s) if sum n_s (r_s - 1 - log r_s) / 2 > sum log(n_s) / 2 + 2, or else 1
    bic = active @ np.log(sizes.clip(1)) / 2 + 2
    is_free = (ratio - 1 - np.log(ratio)) @ sizes / 2 > bic
    strengths = active * np.where(is_free[:, None], np.sqrt(ratio), 1)
    # Naming m active studies of S costs log S + log C(S, m).
    m, n_studies = active.sum(axis=1), len(sizes)
    subsets = gammaln(n_studies + 1) - gammaln(m + 1) - gammaln(n_studies - m + 1)
    return strengths, (m < n_studies) * (np.log(n_studies) + subsets) + is_free * bic


class _PerturbationPosterior:
    """q of the perturbed columns. Arrays are such columns x studies x features.

    Study s gives u = phi + delta the likelihood exp(B_s u - A_s u^2 / 2). Integrating over delta,

    (25)  c_s = 1 / (1 + A_s d),  A = sum c_s A_s,  B = sum c_s B_s,
          u | phi ~ N(c_s (phi + d B_s), c_s d).
    """

    def __init__(self, columns: Columns, stats: list[SufficientStats], tau: np.ndarray) -> None:
        self.columns, self.stats, self.tau = columns, stats, tau
        places = columns.perturbed
        self.d = columns.perturbation_variance[places]
        self.grams = np.array([part.moments_seen[np.ix_(places, places)] for part in stats])
        self.precision = np.einsum("skk,sj->ksj", self.grams, tau)
        self.c = 1 / (1 + self.precision * self.d[:, None, None])
        self.precision *= self.c  # c_s A_s
        self.linear = np.empty_like(self.c)  # c_s B_s

    def coordinate_ascent(self, loadings: np.ndarray, update: ColumnUpdate) -> None:
        """Update these columns' phi in `loadings`, in sequence and given the other columns."""
        columns, places, n = self.columns, self.columns.perturbed, self.columns.n_shared
        u = loadings[places] + columns.perturbations[:, 0].swapaxes(0, 1).copy()
        loadings[places] = 0
        for study, (part, own) in enumerate(zip(self.stats, columns.own_spans, strict=True)):
            gram = part.moments_seen[places]
            others = gram[:, :n] @ loadings[:n] + gram[:, n:] @ loadings[own]
            self.linear[:, study] = part.cross[places] - others
        for k, (linear, c) in enumerate(zip(self.linear, self.c, strict=True)):
            u[:, k] = 0
            linear -= (self.grams[:, k, None] @ u)[:, 0]
            linear *= self.tau * c
            loadings[places[k]] = update(places[k], linear.sum(axis=0))
            u[:, k] = c * loadings[places[k]] + self.d[k] * linear

    def update(self, columns: Columns, penalty_for_d: float) -> Columns:
        """`columns`, whose phi is up to date, with delta, its penalty, and the next d."""
        perturbations, penalty = np.empty_like(columns.perturbations), columns.penalty.copy()
        next_d = np.zeros(len(columns))
        for k, (place, d) in enumerate(zip(columns.perturbed, self.d, strict=True)):
            precision, c = self.precision[k], self.c[k]
            # (25)  E delta = d c (B_s - A_s E phi),  Var u = c^2 Var phi + c d
            gradient = self.linear[k] - precision * columns.loadings[place]
            perturbations[k] = d * gradient, (c * c - 1) * columns.variances[place] + d * c
            next_d[place], score = _scoring_step(columns, place, gradient, precision, penalty_for_d)
            if next_d[place]:
                # KL(q(delta | phi) || prior) = d score - sum log(c) / 2
                logs = np.log(c, dtype=np.float32).sum(dtype=float)
                penalty[place] += d * score - logs / 2 + penalty_for_d
        columns = replace(columns, penalty=penalty, perturbations=perturbations)
        return columns.with_perturbation_variance(next_d)


def _scoring_step(
    columns: Columns, k: int, gradient: np.ndarray, precision: np.ndarray, penalty_for_d: float
) -> tuple[float, float]:
    """Column k's next d by Fisher scoring, or zero if it needs none; and the score of its d.

    `gradient` is E delta / d, and `precision` is c_s A_s, both studies x features.
    """
    mean, variance, d = columns.loadings[k], columns.variances[k], columns.perturbation_variance[k]
    # (26)  With P = diag(c A) - (c A) (c A)' Var phi for each feature, the score is
    #       sum (|E delta / d|^2 - tr P) / 2, and the information sum tr(P^2) / 2.
    weighted = precision * variance
    through_phi = np.einsum("sj,sj->j", precision, weighted)
    score = (np.vdot(gradient, gradient) + through_phi.sum() - precision.sum()) / 2
    given_phi = np.vdot(precision, precision)
    lost = 2 * np.vdot(precision * precision, weighted) - through_phi @ through_phi
    information = max(given_phi - lost, given_phi / 4, 1e-12) / 2
    found = d + score / information

    # The gain in the ELBO is about d^2 information / 2. A perturbation needs four times as much
    # to start as to stay, so that it does not come and go.
    mean_square = (mean @ mean + variance.sum()) / len(mean)
    margin = 0.5 if d else 2
    is_large = found > margin * LEAST_PERTURBATION * mean_square
    if not (is_large and found**2 * information / 2 > margin * penalty_for_d):
        return 0.0, score
    return min(found, MOST_PERTURBATION * mean_square), score
