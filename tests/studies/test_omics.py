"""Counts, tests that use the factors, and a correction that keeps biology."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from studies_omics import contrast_kept, read
from studies_peers import corrected, false_calls, unbalanced_draw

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
