from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import factorloom as fl
from factorloom.studies.simulate import simulate_studies

FIT = "studies", "fit", "table.csv", "-o", "out"
APPLY = "studies", "apply", "out/model.h5", "new.csv", "-o", "new"


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    """The report's own tests draw the figures."""
    monkeypatch.setattr("factorloom.report.page._render", lambda draw, size: b"")


@pytest.fixture
def table(tmp_path):
    data = simulate_studies((50, 40), 30, n_factors=2, n_specific=1, n_covariates=1, density=0.5)
    facts = {"centre": data.study, "age": data.covariates.iloc[:, 0], "arm": ["1", "2", "x"] * 30}
    table = pd.DataFrame(facts).join(data.X)
    table.to_csv(tmp_path / "table.csv")
    return table


def result(name):
    return pd.read_csv(name, index_col=0)


def assert_close(found, wanted):
    pd.testing.assert_frame_equal(found, wanted, check_names=False, check_dtype=False, atol=1e-8)


def test_fit_gives_what_python_gives(run, table):
    run(*FIT, "--study", "centre", "--covariates", "age,arm", "--remove", "AGE")
    given = {"X": table.iloc[:, 3:], "study": table["centre"], "covariates": table[["age", "arm"]]}
    model = fl.FactorRegression().fit(**given)
    assert_close(result("out/loadings.csv"), model.loadings_)
    assert_close(result("out/scores.csv"), model.scores_)
    assert_close(result("out/corrected.csv"), model.correct(**given, remove="age"))
    assert_close(fl.load("out/model.h5").coef_, model.coef_)
    np.testing.assert_allclose(result("out/variance_explained.csv").sum(axis=1), 1)
    detail = result("out/loadings_detail.csv").query("study == 'study_2'")
    np.testing.assert_allclose(detail["loading"], model.specific_loadings_["study_2"]["factor_1"])


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(50, None), slice(3, 4)])
def test_apply_repeats_the_fit_for_any_rows_in_any_order(run, table, rows):
    table.iloc[:, 3:] = np.exp(table.iloc[:, 3:] + 5)
    table.to_csv("table.csv")
    assert "--log" in run(*FIT, "--study", "centre").err
    run(*FIT, "--study", "centre", "--covariates", "age,arm", "--log", "--overwrite")
    table.iloc[rows, ::-1].assign(extra=7.5).to_csv("new.csv")
    assert run(*APPLY).err == ""
    assert_close(result("new/scores.csv"), result("out/scores.csv").iloc[rows])
    corrected = result("out/corrected.csv").iloc[rows]
    assert_close(result("new/corrected.csv")[corrected.columns], corrected)
    assert "far from those" in run(*APPLY, "--no-log", "--overwrite").err


def test_one_file_for_each_study_and_an_unseen_one(run, table):
    for study, part in table.groupby("centre"):
        part.iloc[:, 3:].to_csv(f"{study}.csv")
    run("studies", "fit", "study_1.csv", "study_2.csv", "-o", "out")
    (table.iloc[:20, 3:] + 9).to_csv("new.csv")
    assert "has not seen the study 'new'" in run(*APPLY).err
    assert result("new/scores.csv").corrwith(result("out/scores.csv")).min() > 0.8
    table.iloc[:1, 3:].to_csv("new.csv")
    assert "too few" in run(*APPLY, "--overwrite", status=1).err
    run(*APPLY, "--as-study", "study_1", "--overwrite")
    assert_close(result("new/scores.csv"), result("out/scores.csv")[:1])


def test_apply_takes_a_model_saved_from_python(run, table):
    study = pd.Series([1] * 50 + [2] * 40, table.index)
    model = fl.FactorRegression().fit(table.iloc[:, 3:], study=study, covariates=table[["age"]])
    Path("out").mkdir()
    model.save("out/model.h5")
    table.assign(centre=study).to_csv("new.csv")
    assert "--study COLUMN" in run(*APPLY, status=1).err
    run(*APPLY, "--study", "centre")
    assert_close(result("new/scores.csv"), model.scores_)


def test_validate_with_genes_in_rows_and_a_sheet(run, table):
    table.iloc[:, 3:].T.to_csv("matrix.tsv", sep="\t")
    sheet = table.iloc[:, :3].assign(days=np.arange(90) + 1, status=["Dead", "Alive"] * 45)
    sheet.assign(part=np.arange(90) % 3)[::-1].to_excel("sheet.xlsx")
    roles = "--study centre --time days --event status --outcome age --folds part"
    out = run(*f"studies validate matrix.tsv --samples sheet.xlsx -o out {roles}".split()).out
    assert "The 3 given folds" in out
    assert list(result("out/validation.csv").index) == [
        "covariates only",
        "flat",
        "normal",
        "nonlocal",
    ]
    metrics = result("out/prediction.csv")["metric"].to_dict()
    assert metrics == {"days": "concordance", "age": "R2"}
    assert len(fl.load("out/model.h5").loadings_) == 30


def test_what_is_no_feature_is_shown_and_awkward_features_are_fitted(run, table):
    table = table.assign(patient_id=np.arange(90) * 3, os_days=np.linspace(1, 999, 90), zero=0.0)
    table.loc[table["centre"] == "study_1", "feature_2"] = np.nan
    table.rename(columns={"feature_1": "=cmd()"}).to_csv("table.csv")
    out = run(*FIT, "--study", "centre").out
    page = Path("out/report.html").read_text("utf-8")
    for name in ["patient_id", "os_days", "age", "arm", "zero"]:
        assert repr(name) in out
        assert f"&#39;{name}&#39;" in page
    assert list(result("out/loadings.csv").index[:3]) == ["'=cmd()", "feature_2", "feature_3"]
    assert len(result("out/loadings.csv")) == 30


def test_pure_noise_saves_applies_and_reports(run):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 30))).add_prefix("g")
    for name in ("table.csv", "new.csv"):
        noise.to_csv(name, index=False)
    assert "No factor was found" in run(*FIT).out
    run(*APPLY)
    assert result("new/scores.csv").shape == (80, 0)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda t: t.assign(arm=t["centre"]),
            "--covariates arm",
            "'arm' is fully determined by 'centre'",
        ),
        (lambda t: t.assign(feature_3=np.inf), "", "'feature_3' is infinite"),
        (lambda t: t, "--covariates agee", "Is it 'age'"),
        (lambda t: t, "--covariates age --remove arm", "no column 'arm' for --remove"),
        (lambda t: t, "--covariates age --outcome age", "two roles"),
        (lambda t: t, "--time age", "both --time and --event"),
        (lambda t: t, "--outcome arm", "two labels"),
        (lambda t: t, "-k many", "whole number or 'auto'"),
    ],
)
def test_mistakes_get_a_message_and_no_results(run, table, change, options, message):
    change(table).to_csv("table.csv")
    assert message in run(*FIT, "--study", "centre", *options.split(), status=1).err
    assert not Path("out").exists()


def test_folder_is_checked_first_and_the_model_survives_a_failing_plot(run, table, monkeypatch):
    done = run(*FIT[:-1], "table.csv/out", status=1)
    assert (done.out, "Cannot write" in done.err) == ("", True)
    monkeypatch.setattr("factorloom.report.page._render", lambda draw, size: 1 / 0)
    assert "could not be drawn" in run(*FIT, "--study", "centre").err
    assert fl.load("out/model.h5").n_factors_ == 2
    assert "--overwrite" in run(*FIT, status=1).err
    assert "not a factorloom model" in run(*APPLY[:2], "table.csv", *APPLY[3:], status=1).err


def test_a_date_in_a_file_gives_what_it_gives_in_python(run, table):
    visit = pd.Timestamp("2024-01-01") + pd.to_timedelta((table["age"] * 30).round(), "D")
    table.assign(age=visit).to_csv("table.csv")
    table.assign(age=visit + pd.Timedelta(days=1000)).to_csv("new.csv")
    run(*FIT, "--study", "centre", "--covariates", "age")
    run(*APPLY)
    given = {"X": table.iloc[:, 3:], "study": table["centre"]}
    model = fl.FactorRegression().fit(**given, covariates=visit)
    assert_close(fl.load("out/model.h5").coef_, model.coef_)
    later = model.transform(**given, covariates=visit + pd.Timedelta(days=1000))
    assert_close(result("new/scores.csv"), later)


def test_references_contrasts_interactions_and_subjects(run, table):
    table.assign(person=np.arange(90) // 2).to_csv("table.csv")
    tests = "--reference", "ARM=x", "--contrast", "2-1", "--interaction", "age:Arm"
    run(*FIT, "--study", "centre", "--covariates", "age,arm", "--subject", "person", *tests)
    model = fl.FactorRegression(reference={"arm": "x"}, contrasts=["2-1"], interactions=["age:arm"])
    given = {"study": table["centre"], "covariates": table[["age", "arm"]]}
    model.fit(table.iloc[:, 3:], **given, subject=np.arange(90) // 2)
    effects = result("out/covariate_effects.csv")
    assert {"arm[1]", "2-1", "age:arm[2]"} < set(effects["covariate"])
    np.testing.assert_allclose(effects["p_value"], model.covariate_effects_["p_value"], atol=1e-7)
    assert set(result("out/covariate_tests.csv")["covariate"]) == {"arm", "age:arm"}
    assert_close(fl.load("out/model.h5").transform(table.iloc[:, 3:], **given), model.scores_)
    assert "COVARIATE=LEVEL" in run(*FIT, "--reference", "x", status=1).err


def test_outliers_are_named(run, table):
    table.iloc[4, 3:], table.iloc[60, 10] = 0.0, -999
    table.to_csv("table.csv")
    assert "sample_5" in run(*FIT, "--study", "centre", "--covariates", "age").out
    assert result("out/outliers.csv")["sample"].tolist() == ["sample_5", "sample_61"]
    assert "sample_61" in Path("out/report.html").read_text()
    table[60:70].to_csv("new.csv")
    assert "stray" in run(*APPLY).err


def test_assays_and_detection_limits(run, table):
    amounts = np.exp(table.iloc[:, 3:] / 2 + 3).round(3).rename_axis("sample")
    below = amounts.iloc[:, 20:] < amounts.iloc[:, 20:].quantile(0.2)
    amounts.iloc[:, :20].to_csv("mrna.csv")
    amounts.iloc[:, 20:].astype(str).mask(below, "<LOD").to_csv("protein.csv")
    assert (
        "180 value(s)" in run("studies", "fit", "mrna.csv", "protein.csv", "--log", "-o", "out").out
    )
    assert result("out/views.csv").index.tolist() == ["mrna", "protein"]
    # In a few new samples the least measured value is higher, but the limit is the model's.
    for name in ("mrna", "protein"):
        result(f"{name}.csv")[:9].to_csv(f"{name}.csv")
    run("studies", "apply", "out/model.h5", "mrna.csv", "protein.csv", "-o", "new")
    assert_close(result("new/scores.csv"), result("out/scores.csv")[:9])


def test_apply_repeats_the_fits_missing_markers_and_merging(run, table):
    table.iloc[3, 5] = -999
    table = table.rename(columns={"feature_2": "feature_1"})
    table.to_csv("table.csv")
    table.to_csv("new.csv", sep="~")
    run(
        *FIT, "--study", "centre", "--covariates", "age", "--missing", "-999", "--duplicates", "sum"
    )
    run(*APPLY, "--delimiter", "~")
    assert_close(result("new/scores.csv"), result("out/scores.csv"))


def test_a_model_of_excels_numbers_for_dates_scores_them_as_it_was_fitted(run, table):
    X = table.iloc[:, 3:]
    visits = pd.DataFrame({"visit_date": 45_000 + 100 * X.iloc[:, 0].round()})
    model = fl.FactorRegression(2).fit(X, covariates=visits)
    model.save("model.h5")
    visits.join(X).to_csv("new.csv")
    run("studies", "apply", "model.h5", "new.csv", "-o", "new")
    assert_close(result("new/scores.csv"), model.transform(X, covariates=visits))
