"""Fits to tables with outliers, detection limits, gaps, several assays, or very many features."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import integrate, optimize, stats
from studies_omics import censored_errors, read

import factorloom as fl
from factorloom.studies.simulate import covariance_error

DATA = fl.simulate_studies()
GIVEN = {"study": DATA.study, "covariates": DATA.covariates}


def fit(X, given=GIVEN, **settings):
    return fl.FactorRegression(**settings).fit(X, **given)


def is_recovered(model, data=DATA, most=0.16):
    loadings = model.loadings_.loc[data.X.columns]
    ranks = [model.n_factors_, *model.n_specific_.values()]
    wanted = [x.shape[1] for x in (data.loadings, *data.specific_loadings.values())]
    return ranks == wanted and data.loading_error(loadings) < most


def test_stray_values_are_named_and_shape_nothing():
    stray = np.random.default_rng(0).random(DATA.X.shape) < 0.002
    X = DATA.X.mask(stray, -999)
    model = fit(X)
    assert is_recovered(model)
    assert len(model.stray_values_) == stray.sum()
    assert "-999" in model.notes_[0]
    assert_frame_equal(model.transform(X, **GIVEN), model.scores_)
    assert (model.correct(X, **GIVEN).isna() == stray).all(axis=None)
    assert not is_recovered(fit(X, outliers="keep"))


def test_bad_samples_are_left_out_and_least_likely():
    X = DATA.X.copy()
    X.iloc[3], X.iloc[150], X.iloc[151] = X.iloc[3].to_numpy()[::-1], 0, 0
    model, bad = fit(X), set(X.index[[3, 150, 151]])
    assert is_recovered(model)
    assert set(model.dropped_samples_.index) == bad
    assert all(name in model.notes_[0] for name in bad)
    assert model.held_out_log_likelihood_.idxmin() == model.score_samples(X, **GIVEN).idxmin()
    assert model.held_out_log_likelihood_.idxmin() in bad


def test_a_wild_covariate_is_named_and_costs_no_discoveries():
    covariates = DATA.covariates.copy()
    covariates.iloc[7, 0] = -999
    model = fit(DATA.X, GIVEN | {"covariates": covariates})
    assert "covariate_1 of -999" in model.notes_[0]
    found, wanted = ((x.covariate_effects_["q_value"] < 0.05).sum() for x in (model, fit(DATA.X)))
    assert found >= 0.95 * wanted
    corrected = model.correct(DATA.X, **GIVEN | {"covariates": covariates})
    assert (corrected - fit(DATA.X).correct(DATA.X, **GIVEN)).abs().max(axis=None) < 1


@pytest.mark.parametrize("missing", [0, 0.05])
def test_duplicated_features_are_no_factors(missing):
    X = DATA.X.copy()
    X.iloc[:, 20:] = X.iloc[:, 20:].mask(np.random.default_rng(0).random((300, 180)) < missing)
    X = X.join(X.iloc[:, :20].add_prefix("copy_") * -2 + 1)
    model = fit(X)
    assert is_recovered(model)
    assert model.duplicate_features_["copy_feature_3"] == "feature_3"
    for table in (model.loadings_, model.coef_, model.correct(X, **GIVEN).diff()[1:100].T):
        np.testing.assert_allclose(table.loc["copy_feature_3"], -2 * table.loc["feature_3"])


def test_one_sample_makes_no_factor():
    data = fl.simulate_studies([60], 1000, 3, 0, 0)
    X = data.X.copy()
    X.iloc[9, :100] += np.random.default_rng(0).normal(0, 3, 100)
    model = fl.FactorRegression().fit(X)
    assert model.n_factors_ == 3
    assert "sample_10" in model.notes_[0]
    assert model.held_out_log_likelihood_.idxmin() == "sample_10"


def test_held_out_likelihoods_are_near_those_of_refits():
    X = fl.simulate_studies([30], 400, 4, 0, 0).X
    model = fl.FactorRegression().fit(X)
    refits = np.array([fl.FactorRegression().fit(X.drop(x)).score(X.loc[[x]]) for x in X.index])
    error, optimism = (
        abs(np.mean(x - refits)) for x in (model.held_out_log_likelihood_, model.score_samples(X))
    )
    assert error < optimism / 3


def test_censored_values_leave_the_fit_unbiased():
    data = fl.simulate_studies([500, 500], 30, 3, 1, density=0.6)
    limits, given = data.X.quantile(0.3), {"study": data.study, "covariates": data.covariates}
    X = data.X.clip(limits, axis=1)
    model = fit(X, given, detection_limits=limits)
    assert is_recovered(model, data, 0.12)
    assert np.median(model.noise_variance_ / data.noise_variance) == pytest.approx(1, abs=0.05)
    imputed = model.impute(X, **given)
    assert (imputed <= X).all(axis=None)
    assert ((imputed - data.X) ** 2).sum().sum() < 0.4 * ((X - data.X) ** 2).sum().sum()
    assert not is_recovered(fit(X, given), data, 0.3)


def test_the_likelihood_of_censored_values_agrees_with_integration():
    X = fl.simulate_studies([200], 12, 1, 0, 0, density=1).X
    limits = X.quantile(0.3)
    model = fit(X := X.clip(limits, axis=1), {}, detection_limits=limits)
    mean, slope = model.study_means_["all"], model.loadings_["factor_1"]

    def log_joint(f, x):
        each = stats.norm(mean + slope * f, np.sqrt(model.noise_variance_["all"]))
        return np.where(x <= limits, each.logcdf(limits), each.logpdf(x)).sum() + stats.norm.logpdf(
            f
        )

    grid = np.linspace(-5, 5, 201)
    for name, x in X[(limits >= X).any(axis=1)][:4].iterrows():
        wanted = np.log(integrate.simpson(np.exp([log_joint(f, x) for f in grid]), x=grid))
        mode = optimize.minimize_scalar(lambda f, x=x: -log_joint(f, x)).x
        assert model.score(X.loc[[name]]) == pytest.approx(wanted, abs=0.02)
        assert model.scores_.loc[name, "factor_1"] == pytest.approx(mode, abs=0.005)


def test_limits_need_the_variational_fit():
    with pytest.raises(fl.InputError, match="variational"):
        fit(DATA.X, detection_limits=-2.0, inference="ml")


def test_censored_metabolites_are_imputed_better_than_by_the_minimum(public_data):
    X, sheet = read("mtbls79")
    ours, lowest = censored_errors(np.log(X.dropna(axis=1).iloc[:, ::8]), sheet["Batch"])
    assert ours < 0.75 * lowest


def test_raw_intensities_are_logged_and_their_zeros_censored(public_data):
    X, sheet = read("ubilength")
    model = fl.FactorRegression().fit(X, covariates=sheet)
    assert model.likelihood_ == "intensities"
    corrected = model.correct(X, covariates=sheet)[model.loadings_.index]
    assert 5 < corrected.min(axis=None) < corrected.max(axis=None) < 27


def test_the_working_response_gives_the_estimates_of_the_exact_likelihood():
    data = fl.simulate_studies([1500], 25, 2, 0, 1, density=1, missing=0.4)
    given = {"covariates": data.covariates}
    ours, exact = (
        fit(data.X, given, n_factors=2, prior="flat", inference=x) for x in ("variational", "ml")
    )
    np.testing.assert_allclose(ours.covariance(), exact.covariance(), atol=0.04)
    np.testing.assert_allclose(ours.coef_, exact.coef_, atol=0.01)


def test_a_large_view_does_not_drown_a_small_one(tmp_path):
    small = fl.simulate_studies([80], 30, 2, 0, 0, density=0.5, random_state=1)
    large = fl.simulate_studies([80], 6000, 3, 0, 0).X.add_prefix("rna_")
    counts = np.random.default_rng(0).poisson(np.exp(large / 3 + 4 + 3 * large.mean() / 2))
    X = small.X.join(pd.DataFrame(counts, large.index, large.columns))
    model = fit(X, {}, views=["protein"] * 30 + ["rna"] * 6000)
    assert model.likelihood_ == "mixed"
    assert (model.view_factor_variance_.loc["protein"] > 0.1).sum() == 2
    first = model.view_factor_variance_.loc["protein"].idxmax()
    assert model.view_variance_explained_.loc["protein", "shared"] > 0.35
    model.save(tmp_path / "model.h5")
    alone = fl.load(tmp_path / "model.h5").transform(small.X)
    assert alone[first].corr(model.scores_[first]) > 0.95


@pytest.mark.parametrize("missing", [0, 0.1])
def test_a_very_wide_table_is_fitted_as_well_as_its_first_part(missing):
    """Over 30,000 features, half of them are only regressed on the factors."""
    data = fl.simulate_studies([15, 15], 31_000, 2, 0, 0, missing=missing)
    wide = fit(data.X, {"study": data.study})
    part = fit(data.X.iloc[:, :3000], {"study": data.study})
    truth = data.loadings.to_numpy()
    assert is_recovered(wide, data, 1.1 * covariance_error(part.loadings_.to_numpy(), truth[:3000]))
    ratio = wide.noise_variance_.iloc[:3000] / part.noise_variance_
    assert np.median(ratio) == pytest.approx(1, abs=0.03)


def test_subjects_stay_together_in_folds():
    data = fl.simulate_studies([20], 60, 2, 0, 0)
    X = pd.concat([data.X] * 3, ignore_index=True)
    X += np.random.default_rng(0).normal(0, 0.05, X.shape)
    apart, together = (
        fl.validate_studies(X, subject=subject, priors=[], repeats=1).priors.loc["nonlocal", "gain"]
        for subject in (None, np.arange(60) % 20)
    )
    assert together < apart - 20
