"""Shared factors that differ between studies: in strength, in their loadings, and in unit."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal
from scipy import stats
from studies_omics import contrast_kept, read, subsets_are_right

import factorloom as fl
from factorloom.studies.engine.data import Views, prepare
from factorloom.studies.engine.start import joint_diagonaliser
from factorloom.studies.engine.state import Columns
from factorloom.studies.engine.variational import Variational


def platforms(seed=0, perturbation=0.6, strengths=(1, 1, 1)):
    """One factor whose loadings are phi, plus a perturbation in each of three studies."""
    random, study = np.random.default_rng(seed), np.repeat(range(3), 50)
    phi, scores = random.normal(size=300), random.normal(size=150)
    local = (phi + random.normal(0, perturbation, (3, 300))) * np.array(strengths)[:, None]
    return scores[:, None] * local[study] + random.normal(size=(150, 300)), study, scores, local


def test_a_factor_survives_a_change_of_platform(tmp_path):
    X, study, scores, local = platforms()
    model = fl.FactorRegression().fit(X, study=study)
    assert (model.n_factors_, sum(model.n_specific_.values())) == (1, 0)
    assert abs(np.corrcoef(model.scores_.iloc[:, 0], scores)[0, 1]) > 0.97
    assert 0.6 < model.factors_["replication"][0] < 0.9
    for s, wanted in enumerate(local):
        loadings = model.study_loadings(s).to_numpy()
        assert abs(np.corrcoef(loadings[:, 0], wanted)[0, 1]) > 0.98
        covariance = loadings @ loadings.T + np.diag(model.noise_variance_[s])
        dense = stats.multivariate_normal(model.study_means_[s], covariance)
        np.testing.assert_allclose(model.score_samples(X[:2], study=s), dense.logpdf(X[:2]))
    model.save(tmp_path / "model.h5")
    assert_frame_equal(fl.load(tmp_path / "model.h5").transform(X, study=study), model.scores_)


def test_the_papers_model_is_kept_where_it_is_true_or_asked_for():
    data = fl.simulate_studies()
    X, study, *_ = platforms(strengths=(1, 2, 0.5))
    for model in (
        fl.FactorRegression().fit(data.X, study=data.study, covariates=data.covariates),
        fl.FactorRegression(1, 0, prior="flat", inference="map").fit(X, study=study),
        fl.FactorRegression(1, 0, inference="ml").fit(X, study=study),
    ):
        assert model.n_factors_
        assert not model.perturbations_
        np.testing.assert_allclose(model.strengths_, 1)


def test_strengths_are_found():
    X, study, scores, _ = platforms(perturbation=0, strengths=(1, 2, 0.6))
    found = fl.FactorRegression().fit(X, study=study).strengths_["factor_1"].to_numpy()
    wanted = scores.reshape(3, -1).std(axis=1) * (1, 2, 0.6)
    np.testing.assert_allclose(found / found[0], wanted / wanted[0], rtol=0.05)


@pytest.mark.parametrize("dense", [False, True])
def test_subsets_of_five_studies_are_found(dense):
    assert sum(subsets_are_right(seed, 60, 200, dense) for seed in range(10)) >= 9


def test_the_penalty_of_perturbations_is_their_kl_divergence_from_the_prior():
    """With a normal prior, phi and the deltas are jointly normal, and the divergence is exact."""
    X, study, _, local = platforms()
    tables = [X[study == s, :20].copy() for s in range(3)]
    data = prepare(tables, [np.ones((50, 1))] * 3, Views(np.zeros(20, int)))
    em = Variational(data, "flat")
    state = em.start()
    columns = Columns.new(local[:1, :20] / data.scale, -1, state).with_perturbation_variance(
        np.array([0.2])
    )
    studies = em.e_step(state.with_columns(columns))
    updated, _ = em.m_step_loadings(columns, studies, 1 / state.noise)

    mixing, wanted = np.hstack([np.ones((3, 1)), np.eye(3)]), 2 * em.hyperparameter_penalty
    before, after = (np.array([x.slab[0, 0], 0.2, 0.2, 0.2]) for x in (columns, updated))
    for j, tau in enumerate(1 / state.noise.T):
        a, b = tau * [x.moments[0, 0] for x in studies], tau * [x.cross[0, j] for x in studies]
        covariance = np.linalg.inv(mixing.T * a @ mixing + np.diag(1 / before))
        mean = covariance @ mixing.T @ b
        found = np.array([[x[0, j] for x in updated.in_study(s)] for s in range(3)]).T
        np.testing.assert_allclose(found, [mixing @ mean, np.diag(mixing @ covariance @ mixing.T)])
        logs = np.log(after).sum() - np.linalg.slogdet(covariance)[1]
        wanted += (((covariance.diagonal() + mean**2) / after).sum() - 4 + logs) / 2
    assert updated.penalty[0] == pytest.approx(wanted, abs=1e-3)


def test_joint_diagonalisation_undoes_a_mixing():
    random = np.random.default_rng(0)
    mixing, variances = np.eye(4) + random.normal(0, 0.3, (4, 4)), random.lognormal(0, 1.5, (8, 4))
    covariances = mixing * variances[:, None] @ mixing.T
    found = np.sort(abs(joint_diagonaliser(covariances, np.full(8, 1 / 8)) @ mixing))
    assert (found[:, -2] < 0.03 * found[:, -1]).all()


@pytest.mark.parametrize("n_covariates", [0, 2])
def test_a_study_in_other_units(n_covariates):
    data = fl.simulate_studies(n_covariates=n_covariates)
    given = {"study": data.study, "covariates": data.covariates}
    X = data.X.mul(np.where(data.study == "study_2", 2.5, 1), axis=0)
    model = fl.FactorRegression().fit(X, **given)
    np.testing.assert_allclose(model.units_, [1, 2.5, 1], rtol=0.06)
    assert data.loading_error(model.loadings_) < 0.16
    assert np.abs(model.coef_ - data.coef).to_numpy().sum() <= 0.1 * data.coef.size
    assert "other units" in model.notes_[-1]
    for study in (data.study, data.study.replace("study_2", "new")):
        spreads = (
            model.correct(X, **given | {"study": study}).groupby(data.study).std().mean(axis=1)
        )
        assert spreads.max() < 1.12 * spreads.min()


def test_a_noisier_study_is_in_the_same_unit():
    X, study, *_ = platforms(perturbation=0, strengths=(1, 1, 1))
    X[study == 1] += np.random.default_rng(1).normal(0, 2.5, (50, 300))
    assert (fl.FactorRegression().fit(X, study=study).units_ == 1).all()


def test_factors_of_noise_do_not_replicate_and_come_last():
    data = fl.simulate_studies([80], 150, 2, 0, 0)
    factors = fl.FactorRegression(5, prior="flat").fit(data.X).factors_
    assert factors["replicates"].tolist() == [True] * 2 + [False] * 3


def test_fibroblasts_are_a_shared_factor_and_survive_correction(public_data):
    X, sheet = read("stemcells")
    model = fl.FactorRegression().fit(X, study=sheet["study"])
    fibroblast = sheet["celltype"] == "Fibroblast"
    assert abs(model.scores_["factor_1"].corr(fibroblast.astype(float))) > 0.9
    corrected = model.correct(X, study=sheet["study"])
    for rows in sheet.groupby("study").groups.values():
        assert contrast_kept(X.loc[rows], corrected.loc[rows], fibroblast[rows]) > 0.9
