"""Counts, tests that use the factors, and a correction that keeps biology."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from studies_omics import contrast_kept, read
from studies_peers import corrected, false_calls, unbalanced_draw
from studies_tests import undetected

import factorloom as fl


@pytest.fixture(scope="module")
def counts():
    """Negative binomial counts of two groups that differ in depth alone."""
    random = np.random.default_rng(0)
    group, depth = np.repeat([0, 1], 15), np.repeat([1, 0.4], 15) * random.lognormal(0, 0.2, 30)
    means = depth[:, None] * random.lognormal(3, 2, 600)
    return pd.DataFrame(random.poisson(random.gamma(10, means / 10))).add_prefix("g"), group, depth


def test_counts_are_recognised_and_depth_is_no_effect(counts):
    X, group, depth = counts
    model = fl.FactorRegression().fit(X, covariates=group)
    assert model.likelihood_ == "counts"
    assert "sequencing counts" in model.notes_[0]
    assert np.log(model.size_factors_ / depth).std() < 0.04
    assert (model.dropped_features_ == "too few counts").sum() > 100
    assert (model.covariate_effects_["q_value"] < 0.05).sum() <= 1
    logged = fl.FactorRegression().fit(np.log1p(X), covariates=group)
    assert_frame_equal(logged.covariate_effects_, model.covariate_effects_, atol=1e-6)
    plain = fl.FactorRegression(likelihood="gaussian").fit(np.log1p(X), covariates=group)
    assert (plain.covariate_effects_["marginal_q_value"] < 0.05).sum() > 200


@pytest.mark.parametrize("change", [lambda X: X % 3, lambda X: X * 1000, lambda X: X + 0.5])
@pytest.mark.filterwarnings("ignore:The values look like raw")
def test_genotypes_and_intensities_are_no_counts(counts, change):
    assert fl.FactorRegression(0).fit(change(counts[0])).likelihood_ != "counts"


def test_new_samples_are_scaled_as_the_fitted_ones(counts, tmp_path):
    X = counts[0]
    fl.FactorRegression(2).fit(X).save(tmp_path / "model.h5")
    model = fl.load(tmp_path / "model.h5")
    assert_frame_equal(model.transform(X[:1]), model.scores_[:1])
    fitted = model.loadings_.index
    assert (model.correct(3 * X) - model.correct(X))[fitted].abs().to_numpy().mean() < 0.02
    gene = X.mean().idxmax()
    filled = model.impute(X.assign(**{gene: np.nan}))
    assert filled[gene].sum() == pytest.approx(X[gene].sum(), rel=0.2)
    assert_frame_equal(filled.drop(columns=gene), X.drop(columns=gene).astype(float))
    with pytest.raises(fl.InputError, match="takes counts"):
        model.transform(X - 5)


def test_a_subtype_of_one_study_survives_correction():
    data = fl.simulate_studies((60, 60), 200, 2, 0)
    subtype = pd.Series(np.arange(120) < 20, data.X.index)
    X, first = data.X + np.outer(subtype, np.random.default_rng(0).normal(size=200)), slice(60)
    model = fl.FactorRegression().fit(X, study=data.study)
    kept, removed = (
        contrast_kept(X[first], model.correct(X, study=data.study, **given)[first], subtype[first])
        for given in ({}, {"keep_specific": False})
    )
    assert removed < 0.3 < 0.9 < kept


def test_correcting_batches_that_do_not_differ_makes_no_effect():
    draws = [unbalanced_draw(seed, 0) for seed in range(3)]
    assert sum(false_calls(corrected(*draw), draw[2]) for draw in draws) < 10


def test_real_counts_keep_their_noise_and_their_range(public_data):
    X, sheet = read("pasilla")
    model = fl.FactorRegression().fit(X, covariates=sheet)
    assert model.noise_variance_.min(axis=None) > 1e-5
    assert model.correct(X, covariates=sheet, remove="type").min(axis=None) >= 0
    effects = model.covariate_effects_.query("covariate == 'condition[untreated]'")
    assert "FBgn0261552" in set(effects.nsmallest(100, "p_value")["feature"])  # pasilla itself


def test_no_subtype_is_adjusted_away_where_one_is_the_factors_cause(public_data):
    folder = public_data / "studies/omics"
    X, sheet = (
        pd.read_csv(folder / f"brca_{x}", index_col=0) for x in ("mrna.csv.gz", "samples.csv")
    )
    model = fl.FactorRegression(reference={"subtype": "LumA"}).fit(X, covariates=sheet)
    assert (
        model.covariate_effects_.query("covariate == 'subtype[Her2]'")["q_value"] < 0.05
    ).sum() > 80


def with_a_code(X):
    X = X.copy()
    X.iloc[0, X.mean().argmax()] = -999
    return X


@pytest.mark.parametrize(
    "change", [with_a_code, lambda X: np.log2(1 + X), lambda X: np.log1p(X).round(3)]
)
def test_counts_are_recognised_however_they_come(counts, change):
    X, _, depth = counts
    model = fl.FactorRegression().fit(change(X))
    assert np.log(model.size_factors_ / depth).std() < 0.04
    assert len(model.stray_values_) == (change is with_a_code)


@pytest.mark.parametrize("method", ["transform", "correct", "score", "impute", "normalise"])
def test_logs_are_refused_by_a_model_of_counts(counts, method):
    model = fl.FactorRegression(0).fit(counts[0])
    with pytest.raises(fl.InputError, match="logarithms"):
        getattr(model, method)(np.log1p(counts[0]))


@pytest.mark.parametrize("change", [np.positive, np.log1p])
def test_a_one_may_mark_undetected_values(change, tmp_path):
    logs, group, _ = undetected(np.random.default_rng(0), n=6)
    logs = logs[:, :400]
    zeros, ones = (change(np.where(logs > 0, np.exp(logs), marker)) for marker in (0, 1))
    expected = fl.FactorRegression(1).fit(zeros, covariates=group)
    fl.FactorRegression(1).fit(ones, covariates=group).save(tmp_path / "model.h5")
    model = fl.load(tmp_path / "model.h5")
    assert model.stray_values_.empty
    assert model.duplicate_features_.empty
    assert_frame_equal(model.covariate_effects_, expected.covariate_effects_)
    new, fitted = {"study": "new", "covariates": group}, model.loadings_.index
    assert_frame_equal(model.impute(ones, **new)[fitted], expected.impute(zeros, **new)[fitted])


@pytest.mark.parametrize("change", [np.positive, lambda X: np.log2(1 + X), lambda X: 1 + X])
@pytest.mark.filterwarnings("ignore:The values look like raw")
def test_zeros_of_fpkm_are_not_censored(change):
    random = np.random.default_rng(0)
    depth = random.lognormal(0, 0.2, (40, 1))
    reads = random.poisson(depth * random.gamma(10, random.lognormal(1, 2, 500) / 10, (40, 500)))
    # Effective lengths differ a little between samples.
    lengths = random.lognormal(0.7, 0.7, 500) * random.lognormal(0, 0.02, reads.shape)
    assert fl.FactorRegression(0).fit(change(reads / lengths / depth / 20)).detection_limits_.empty


def test_sparse_counts_are_scaled_by_their_totals():
    random, depth = np.random.default_rng(0), np.repeat([1, 0.3], 50)
    X = random.poisson(depth[:, None] * random.lognormal(-1.5, 2, 800))
    found = fl.FactorRegression(0).fit(X).size_factors_
    assert found[50:].mean() / found[:50].mean() == pytest.approx(0.3, rel=0.03)


def test_markers_of_a_small_group_are_tested(counts):
    X, marked = pd.concat([counts[0]] * 2, ignore_index=True), np.arange(60) < 4
    X = X.assign(marker=np.random.default_rng(0).poisson(np.where(marked, 60, 0.2)))
    effects = fl.FactorRegression(0).fit(X, covariates=marked).covariate_effects_
    assert effects.nsmallest(1, "p_value")["feature"].item() == "marker"


def test_undetected_proteins_may_be_missing_and_a_new_batch_dimmer(public_data):
    X, sheet = read("ubilength")
    zeros, gaps = (fl.FactorRegression().fit(x, covariates=sheet) for x in (X, X.where(X > 0)))
    called = [(x.covariate_effects_["q_value"] < 0.05).sum() for x in (zeros, gaps)]
    assert called[1] == pytest.approx(called[0], rel=0.05)
    bright, dim = (zeros.transform(x, study="new", covariates=sheet) for x in (X, X / 100))
    assert bright["factor_1"].corr(dim["factor_1"]) > 0.95
    assert dim["factor_1"].std() == pytest.approx(bright["factor_1"].std(), rel=0.2)


@pytest.mark.parametrize("unit", [10, 100, 0.01])
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_platform_in_other_units_changes_no_conclusion(public_data, unit):
    X, sheet = read("stemcells")
    given = {"study": sheet["study"], "covariates": sheet[["celltype"]]}
    X = X.mul(np.where(sheet["study"] == "st4", unit, 1), axis=0)
    model = fl.FactorRegression().fit(X, **given)
    assert (model.covariate_effects_["q_value"] < 0.05).sum() > 300
    assert model.correct(X, **given).abs().max(axis=None) < 3
