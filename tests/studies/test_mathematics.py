"""The engine against dense Gaussian formulas, numerical integration and other libraries."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.decomposition import FactorAnalysis
from statsmodels.multivariate.factor_rotation import rotate_factors
from statsmodels.stats.multitest import multipletests

from factorloom import FactorRegression
from factorloom.studies.effects.moderation import benjamini_hochberg
from factorloom.studies.engine import point_estimates, priors
from factorloom.studies.engine.data import Views, prepare
from factorloom.studies.engine.em import squarem_step
from factorloom.studies.engine.point_estimates import MaximumLikelihood
from factorloom.studies.engine.start import marchenko_pastur_edge, varimax
from factorloom.studies.engine.state import Columns
from factorloom.studies.engine.variational import Variational
from factorloom.studies.simulate import covariance_error, simulate_studies

GRID = np.linspace(-8, 8, 160_001)


def slab_density(phi, slab, non_local):
    return stats.norm.pdf(phi, scale=np.sqrt(slab)) * (phi**2 / slab if non_local else 1)


@given(
    st.floats(0.5, 200), st.floats(-1.5, 1.5), st.floats(0.05, 1), st.floats(0.01, 1), st.booleans()
)
def test_a_loadings_posterior_agrees_with_integration(precision, estimate, slab, rate, non_local):
    target = precision * estimate
    weight = np.exp(target * GRID - precision * GRID**2 / 2) * slab_density(GRID, slab, non_local)
    moments = rate * np.array([integrate.simpson(weight * GRID**k, x=GRID) for k in range(3)])
    evidence = 1 - rate + moments[0]
    posterior = priors.LoadingPosterior(
        np.array([[precision]]), np.array([[slab]]), np.array([[rate]]), non_local
    )
    mean = posterior.update(0, np.array([target]))
    found = np.r_[posterior.inclusion[0], mean, posterior.second_moments()[0]]
    np.testing.assert_allclose(found, moments / evidence, atol=1e-7)
    assert posterior.log_evidence()[0] == pytest.approx(np.log(evidence), abs=1e-7)


@given(st.floats(0.5, 200), st.floats(0.01, 1.5), st.floats(0.01, 1), st.booleans(), st.booleans())
def test_mode_agrees_with_search(precision, size, inclusion, non_local, negative):
    target, phi = precision * size * (-1 if negative else 1), GRID + 5e-5
    expected = (
        target * phi
        - precision * phi**2 / 2
        + (1 - inclusion) * stats.norm.logpdf(phi, scale=np.sqrt(0.026))
        + inclusion * np.log(slab_density(phi, 0.28, non_local))
    )
    found = priors.mixture_mode(precision, target, inclusion, 0.026, 0.28, non_local)
    assert found == pytest.approx(phi[expected.argmax()], abs=2e-4)


@pytest.mark.parametrize("prior", ["nonlocal", "normal"])
def test_mixture_is_the_papers(prior):
    slab, non_local = priors.SLAB_VARIANCE[prior], prior == "nonlocal"
    log_density, inclusion = priors.mixture_density(GRID, 0.3, 0.026, slab, non_local)
    in_slab = 0.3 * slab_density(GRID, slab, non_local)
    density = in_slab + 0.7 * stats.norm.pdf(GRID, scale=np.sqrt(0.026))
    np.testing.assert_allclose(np.exp(log_density), density)
    np.testing.assert_allclose(inclusion, in_slab / density, atol=1e-12)


@pytest.mark.parametrize("inference", ["variational", "map", "ml"])
@pytest.mark.parametrize("missing", [0, 0.2])
def test_predictions_agree_with_dense_formulas(inference, missing):
    data = simulate_studies((80, 60), 30, 2, 1, density=0.6, unit_spread=1, missing=missing)
    given = {"study": data.study, "covariates": data.covariates}
    model = FactorRegression(2, 1, inference=inference).fit(data.X, **given)
    likelihoods, imputed = model.score_samples(data.X, **given), model.impute(data.X, **given)
    scores, own = model.transform(data.X, **given), model.specific_scores(data.X, **given)
    bartlett = model.transform(data.X, method="bartlett", **given)
    assert model.log_likelihood_ == pytest.approx(likelihoods.sum())
    for sample in data.X.index[::9]:
        study, x = data.study[sample], data.X.loc[sample].to_numpy()
        seen = ~np.isnan(x)
        mean = (model.study_means_[study] + model.coef_ @ data.covariates.loc[sample]).to_numpy()
        loadings = np.hstack([model.loadings_, model.specific_loadings_[study]])
        variances = model.noise_variance_[study].to_numpy()
        covariance = loadings @ loadings.T + np.diag(variances)
        np.testing.assert_allclose(model.covariance(study), covariance, atol=1e-12)
        dense = stats.multivariate_normal(mean[seen], covariance[seen][:, seen])
        assert likelihoods[sample] == pytest.approx(dense.logpdf(x[seen]))
        solved = np.linalg.solve(dense.cov, (x - mean)[seen])
        found = np.r_[scores.loc[sample], own[study].loc[sample]]
        np.testing.assert_allclose(found, loadings[seen].T @ solved, atol=1e-8)
        np.testing.assert_allclose(imputed.loc[sample], mean + covariance[:, seen] @ solved)
        weighted = sm.WLS((x - mean)[seen], loadings[seen], 1 / variances[seen]).fit()
        np.testing.assert_allclose(bartlett.loc[sample], weighted.params[:2], atol=1e-6)


def prepared(missing):
    """A study tall enough to be compressed and a short one, with arbitrary columns."""
    drawn = simulate_studies((90, 12), 8, 2, 1, 1, density=1, missing=missing)
    rows = [(drawn.study == study).to_numpy() for study in drawn.study.unique()]
    tables = [drawn.X.to_numpy()[part] for part in rows]
    designs = [sm.add_constant(drawn.covariates.to_numpy()[part]) for part in rows]
    data = prepare([table.copy() for table in tables], designs, Views(np.zeros(8, int)))
    loadings = np.random.default_rng(0).normal(0, 0.4, (4, 8))
    return (
        tables,
        designs,
        data,
        Columns.active_in(
            loadings, np.arange(4) < 2, np.array([[1, 1], [1, 1], [1, 0], [0, 1]]), 1
        ),
    )


@pytest.mark.parametrize("missing", [0, 0.05, 0.4])
def test_objective_is_the_dense_likelihood_and_gradient_its_slope(missing):
    tables, designs, data, columns = prepared(missing)
    em = MaximumLikelihood(data, "aic")
    state = em.step(em.start().with_columns(columns)).next_state
    wanted = em.log_prior(state)
    for s, (table, design) in enumerate(zip(tables, designs, strict=True)):
        loadings = state.columns.loadings[state.columns.of_study(s)]
        covariance = loadings.T @ loadings + np.diag(state.noise[s])
        for row in table / data.scale - design @ (data.coefficients[s] + state.offsets[s]):
            seen = ~np.isnan(row)
            wanted += stats.multivariate_normal(cov=covariance[seen][:, seen]).logpdf(row[seen])
    objective, gradient = point_estimates.objective_and_gradient(em, state)
    assert objective == pytest.approx(wanted)

    point = point_estimates.pack(state.columns.loadings, state.noise, state.offsets)
    for k in range(0, len(point), 3):
        step = 1e-6 * (np.arange(len(point)) == k)
        up, down = (
            em.step(point_estimates.unpack(point + x, state)).objective for x in (step, -step)
        )
        assert gradient[k] == pytest.approx((up - down) / 2e-6, abs=1e-4)


@pytest.mark.parametrize("prior", ["nonlocal", "normal", "flat"])
@pytest.mark.parametrize("missing", [0, 0.2])
def test_em_steps_never_lower_the_elbo(prior, missing):
    *_, data, columns = prepared(missing)
    em = Variational(data, prior, has_strengths=not missing)
    steps = [em.step(em.start().with_columns(columns))]
    for _ in range(40):
        steps.append(em.step(steps[-1].next_state))
    assert np.diff([step.objective for step in steps[1:]]).min() > -1e-8


@pytest.mark.parametrize("non_local", [True, False])
def test_a_columns_penalty_is_its_kl_divergence_from_the_prior(non_local):
    *_, data, columns = prepared(0)
    em = Variational(data, "nonlocal" if non_local else "normal")
    state = em.start().with_columns(columns.take(np.array([0])))
    studies = em.e_step(state)
    updated, precision = em.m_step_loadings(state.columns, studies, 1 / state.noise)
    targets = sum(
        part.cross[0] / variance for part, variance in zip(studies, state.noise, strict=True)
    )
    phi, wanted = GRID[60_000:100_000] + 5e-5, em.hyperparameter_penalty
    for a, b, g in zip(precision[0], targets, updated.inclusion[0], strict=True):
        q = np.exp(b * phi - a * phi**2 / 2) * slab_density(
            phi, state.columns.slab[0, 0], non_local
        )
        q /= integrate.simpson(q, x=phi)
        prior = slab_density(phi, updated.slab[0, 0], non_local)
        wanted += g * integrate.simpson(q * np.log(q / prior), x=phi)
        wanted += stats.entropy([g, 1 - g], [updated.rate[0, 0], 1 - updated.rate[0, 0]])
    assert updated.penalty[0] == pytest.approx(wanted, abs=1e-5)


def test_squarem_lands_on_the_limit_of_a_geometric_sequence():
    *_, data, columns = prepared(0)
    limit = Variational(data, "normal").start().with_columns(columns)
    states = [
        replace(
            limit.with_columns(replace(columns, loadings=columns.loadings + error)),
            noise=limit.noise * np.exp(error),
        )
        for error in 0.9 ** np.arange(3)
    ]
    found, length = squarem_step(*states, max_length=100)
    assert length == pytest.approx(1 / (1 - 0.9))
    np.testing.assert_allclose(found.columns.loadings, columns.loadings, atol=1e-9)
    np.testing.assert_allclose(found.noise, limit.noise)


def test_the_largest_singular_value_of_noise_is_at_the_edge():
    noise = np.random.default_rng(0).normal(size=(150, 600))
    assert np.linalg.norm(noise, 2) ** 2 == pytest.approx(marchenko_pastur_edge(150, 600), rel=0.04)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_some_features_of_prepared_data_are_those_features_prepared(missing):
    tables, designs, data, columns = prepared(missing)
    features = np.array([0, 2, 3, 7])
    alone = prepare([table[:, features] for table in tables], designs, Views(np.zeros(4, int)))
    columns = Columns.active_in(
        columns.loadings[:, features], columns.is_shared, columns.strengths, 1
    )
    found, wanted = (
        em.step(em.start().with_columns(columns)).next_state
        for em in (Variational(x, "normal") for x in (data.take(features), alone))
    )
    # The regression weighs a study by its level over all the features, so they differ a little.
    np.testing.assert_allclose(found.columns.loadings, wanted.columns.loadings, atol=0.01)
    np.testing.assert_allclose(found.noise, wanted.noise, rtol=0.02)


def test_loglik_gain_is_the_likelihood_lost_without_a_column():
    *_, data, columns = prepared(0.1)
    em = Variational(data, "normal")
    state = em.step(em.start().with_columns(columns)).next_state
    step = em.step(state)
    for k in range(4):
        without = replace(state, columns=state.columns.take(np.arange(4) != k))
        lost = step.objective - em.step(without).objective
        assert step.loglik_gain[k].sum() - state.columns.penalty[k] == pytest.approx(lost)


@pytest.mark.parametrize("shape", [(300, 20), (40, 120)])
@pytest.mark.parametrize("rank", [1, 3, 5])
def test_one_study_reaches_scikit_learns_likelihood(shape, rank):
    X = simulate_studies([shape[0]], shape[1], 3, 0, 0, density=1, loading_range=None).X
    theirs = FactorAnalysis(rank, svd_method="lapack", tol=1e-3, max_iter=3000).fit(X).score(X)
    ours = FactorRegression(rank, inference="ml").fit(X)
    assert ours.converged_
    assert ours.score(X) >= theirs - 1e-6


@pytest.mark.parametrize("prior", ["nonlocal", "normal", "flat"])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_log_posterior_never_falls(prior, missing):
    data = simulate_studies((80, 60), 30, 2, 1, missing=missing)
    model = FactorRegression(prior=prior, inference="map", loading_tol=1e-4, tol=1e-5)
    model.fit(data.X, study=data.study, covariates=data.covariates)
    steps = np.diff(model.objective_trace_)[np.diff(model.n_columns_trace_) == 0]
    assert len(steps) > 5
    assert steps.min() > -1e-8


def test_one_studys_effects_are_those_of_least_squares():
    data = simulate_studies([60], 20, 2, 0, unit_spread=2)
    covariates = data.covariates * [10, 0.1] + 50
    effects = FactorRegression(inference="ml").fit(data.X, covariates=covariates).covariate_effects_
    for feature, found in effects.groupby("feature"):
        wanted = sm.OLS(data.X[feature], sm.add_constant(covariates)).fit()
        np.testing.assert_allclose(
            found[["effect", "standard_error", "p_value"]].T,
            [wanted.params[1:], wanted.bse[1:], wanted.pvalues[1:]],
            rtol=1e-6,
        )
    for _, found in effects.groupby("covariate"):
        np.testing.assert_allclose(found.q_value, multipletests(found.p_value, method="fdr_bh")[1])


def test_a_missing_p_value_is_no_test():
    np.testing.assert_allclose(benjamini_hochberg([0.01, np.nan, 0.04]), [0.02, np.nan, 0.04])


def test_varimax_agrees_with_statsmodels():
    loadings = simulate_studies().loadings.to_numpy()
    mixed = stats.ortho_group.rvs(4, random_state=0) @ loadings.T
    overlap = varimax(mixed, tol=1e-12) @ rotate_factors(mixed.T, "varimax")[1]
    np.testing.assert_allclose(np.abs(overlap).max(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("prior_df", [4, 20])
def test_noise_shrinkage_is_recovered(prior_df):
    rng = np.random.default_rng(0)
    freedom = np.repeat([[4.0], [15], [60]], 5000, axis=1)
    levels = np.outer([1, 2, 5], rng.lognormal(size=5000))
    squares = levels / rng.chisquare(prior_df, levels.shape) * rng.chisquare(freedom)
    assert priors.estimate_prior_df(squares, freedom) == pytest.approx(prior_df, rel=0.15)


def test_covariance_error_is_the_frobenius_distance():
    found, true = np.random.default_rng(0).normal(size=(2, 9, 3))
    wanted = np.linalg.norm(found @ found.T - true @ true.T) / np.linalg.norm(true @ true.T)
    assert covariance_error(found, true) == pytest.approx(wanted)
