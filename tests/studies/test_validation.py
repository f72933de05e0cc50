import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import roc_auc_score

from factorloom import FactorRegression, InputError, validate_studies
from factorloom.studies import validation
from factorloom.studies.outcomes import measurement
from factorloom.studies.simulate import simulate_studies


@pytest.fixture(scope="module")
def data():
    return simulate_studies(
        (90, 70, 60), 30, n_factors=2, n_specific=0, n_covariates=1, density=0.5
    )


@pytest.fixture(scope="module")
def outcomes(data):
    rng = np.random.default_rng(1)
    signal = data.scores["factor_1"]
    level = data.study.map({"study_1": 0, "study_2": 3, "study_3": -3})
    table = {
        "days": rng.exponential(np.exp(level - signal)),
        "died": rng.random(220) < 0.8,
        "size": 10 * level + 2 * signal + rng.normal(size=220),
        "tissue": np.where(2 * signal + rng.logistic(size=220) > 0, "cancer", "normal"),
        "by_study": level + rng.normal(size=220),
    }
    return pd.DataFrame(table, data.X.index)


def validate(data, **options):
    given = {"X": data.X, "study": data.study, "covariates": data.covariates}
    return validate_studies(**{"priors": [], "folds": 3, "repeats": 1, **given, **options})


@pytest.fixture(scope="module")
def found(data, outcomes):
    shuffled = outcomes[::-1]
    survival = {"time": shuffled["days"], "event": shuffled["died"]}
    return validate(data, outcome=shuffled[["size", "tissue", "by_study"]], **survival)


def test_table_of_priors_is_the_mean_over_folds_fitted_by_hand(data):
    folds = np.arange(220) % 2
    table = validate(data, priors=["flat", "normal"], folds=folds).priors
    assert list(table.index) == ["covariates only", "flat", "normal", "nonlocal"]

    def part(rows):
        return {"X": data.X[rows], "study": data.study[rows], "covariates": data.covariates[rows]}

    by_hand = [
        FactorRegression(prior="normal").fit(**part(folds != k)).score(**part(folds == k))
        for k in (0, 1)
    ]
    assert table.loc["normal", "held_out_log_likelihood"] == pytest.approx(np.mean(by_hand))
    assert table["factors"].tolist() == [0, 2, 2, 2]
    assert table.loc["flat", "nonzero_loadings"] == 60
    assert (table["gain"] > 5 * table["gain_se"])[1:].all()


def test_factors_predict_what_they_cause_and_studies_earn_nothing(found, data, outcomes):
    table = found.prediction.set_index(["model", "outcome"])
    true_auc = roc_auc_score(outcomes["tissue"] == "cancer", data.scores["factor_1"])
    assert (table.loc["nonlocal", "value"][:3] > [0.68, 0.65, true_auc - 0.08]).all()
    np.testing.assert_allclose(table.loc["covariates only", "value"], [0.5, 0, 0.5, 0], atol=0.12)
    assert table.loc[("nonlocal", "by_study"), "value"] < 0.02
    medians = found.survival.groupby("risk_group", observed=True)["time"].median()
    assert medians.is_monotonic_decreasing
    assert any("'cancer' against 'normal'" in note for note in found.notes)


def test_associations_agree_with_statsmodels(found, data, outcomes):
    scores = found.model.scores_
    terms = (scores / scores.std()).join(data.covariates)
    cox = sm.PHReg(outcomes["days"], terms, outcomes["died"], strata=data.study, ties="efron").fit()
    linear = sm.OLS(outcomes["size"], terms.join(pd.get_dummies(data.study, dtype=float))).fit()
    table = found.associations.set_index("outcome")
    columns = ["ci_low", "ci_high"]
    np.testing.assert_allclose(table.loc["days", columns], np.exp(cox.conf_int()), rtol=2e-3)
    np.testing.assert_allclose(table.loc["size", columns], linear.conf_int()[:3], atol=1e-3)


def test_auc_and_its_standard_error_agree_with_the_bootstrap(data, outcomes):
    found = validate(data, study=None, outcome=outcomes["tissue"])
    truth, risk = (outcomes["tissue"] == "cancer").to_numpy(), found.held_out["tissue"].to_numpy()
    draws = np.random.default_rng(0).integers(220, size=(100, 220))
    row = found.prediction.iloc[-1]
    assert row["value"] == pytest.approx(roc_auc_score(truth, risk))
    spread = np.std([roc_auc_score(truth[rows], risk[rows]) for rows in draws])
    assert row["se"] == pytest.approx(spread, rel=0.4)


@pytest.mark.parametrize("folds", ["study", np.arange(220) // 55])
def test_nothing_of_a_held_out_fold_reaches_its_model(data, outcomes, folds):
    """Changing a fold's outcomes, and its other samples' features, leaves a prediction alone."""
    X, y = data.X.copy(), outcomes["size"].copy()
    y.iloc[:55] = -y.iloc[:55]
    if not isinstance(folds, str):  # An unseen study's own features do give its means.
        X.iloc[1:55] *= 1.5
    before = validate(data, outcome=outcomes["size"], folds=folds).held_out["size"]
    after = validate(data, X=X, outcome=y, folds=folds).held_out["size"]
    assert after.iloc[0] == pytest.approx(before.iloc[0], abs=1e-9)
    assert abs(after.iloc[-1] - before.iloc[-1]) > 1e-3


def test_processes_give_the_same_answer(data, outcomes):
    cohort = validation.read_cohort(data.X, data.study, data.covariates, None)
    even, odd = np.arange(len(data.X)).reshape(-1, 2).T
    job = cohort, [measurement(outcomes["size"])], {"model": FactorRegression()}
    alone, shared = (
        validation.cross_validate(*job, [(0, even, odd), (0, odd, even)], n_processes, [])["model"]
        for n_processes in (1, 2)
    )
    assert np.isfinite(alone).all()
    np.testing.assert_allclose(shared, alone)


def test_a_contrast_does_not_cost_the_fold_that_lacks_its_level(data):
    grade = pd.DataFrame({"grade": ["rare", *["a", "b"] * 109, "a"]}, data.X.index)
    model = FactorRegression(contrasts=["rare-b"])
    found = validate_studies(
        data.X, study=data.study, covariates=grade, model=model, priors=[], folds=2, repeats=1
    )
    assert not any("folds could not be used" in note for note in found.notes)
    assert "rare-b" in set(found.model.covariate_effects_["covariate"])


def test_lone_samples_rare_levels_and_missing_outcomes(data, outcomes):
    study, days = data.study.copy(), outcomes["days"].copy()
    study.iloc[0], days.iloc[5:25] = "alone", np.nan
    grade = pd.DataFrame({"grade": ["a", "rare", *["a", "b"] * 109]}, data.X.index)
    event = outcomes["died"].map({True: "1:DECEASED", False: "0:LIVING"})
    found = validate(data, study=study, covariates=grade, time=days, event=event)
    assert found.held_out["days"].isna().tolist() == [True] * 2 + [False] * 218
    assert len(found.survival) == 198
    assert "known for 200 samples" in found.notes[1]
    assert found.notes[2].startswith("2 samples were never scored")


def test_mistakes_are_named(data, outcomes):
    days, died = outcomes["days"], outcomes["died"]
    for options, message in [
        ({"outcome": data.X["feature_1"]}, "also a feature"),
        ({"time": days}, "both a time and an event"),
        ({"time": days, "event": died + 1}, "has the value '2'"),
        ({"time": -days, "event": died}, "zero or more"),
        ({"time": days, "event": died & False}, "too little to learn from"),
        ({"folds": 1}, "a number from 2"),
        ({"folds": "study", "study": None}, "at least two studies"),
    ]:
        with pytest.raises(InputError, match=message):
            validate(data, **options)
