"""What users do with a fitted model, and the awkward tables they bring."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn
from pandas.testing import assert_frame_equal, assert_series_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import factorloom as fl
from factorloom import FactorRegression, InputError
from factorloom.studies.simulate import simulate_studies

DATA = simulate_studies((90, 70, 80), 120, 3, 1, random_state=1)
X, STUDY, COVARIATES = DATA.X, DATA.study, DATA.covariates
GIVEN = {"study": STUDY, "covariates": COVARIATES}


@pytest.fixture(scope="module")
def model():
    return FactorRegression().fit(X, **GIVEN)


def test_training_rows_give_the_stored_scores_alone_or_together(model):
    assert_frame_equal(model.transform(X, **GIVEN), model.scores_)
    for part in (X.iloc[[100]], X[STUDY == "study_3"], X.iloc[::-7]):
        assert_frame_equal(model.transform(part, **GIVEN), model.scores_.loc[part.index])
    alone = model.transform(X.iloc[100], study="study_2", covariates=COVARIATES)
    np.testing.assert_allclose(alone, model.scores_.iloc[[100]])


def test_rows_and_columns_are_matched_by_label(model):
    shuffled = {name: values.sample(frac=1, random_state=0) for name, values in GIVEN.items()}
    assert_frame_equal(FactorRegression().fit(X, **shuffled).loadings_, model.loadings_)
    shuffled["covariates"] = shuffled["covariates"].iloc[:, ::-1]
    assert_frame_equal(model.transform(X.iloc[:, ::-1].assign(new=1), **shuffled), model.scores_)
    corrected = model.correct(X.iloc[:, ::-1], **shuffled)
    assert_frame_equal(corrected, model.correct(X, **GIVEN).iloc[:, ::-1])


def test_an_absent_feature_is_missing(model):
    wanted = model.transform(X.assign(feature_1=np.nan), **GIVEN)
    assert_frame_equal(model.transform(X.iloc[:, 1:], **GIVEN), wanted)
    with pytest.raises(InputError, match="lacks 120 of"):
        model.transform(X.rename(columns=str.upper), **GIVEN)


def test_arrays_give_the_same_fit_and_are_left_alone(model):
    values = X.to_numpy(copy=True)
    plain = FactorRegression().fit(values, study=list(STUDY), covariates=COVARIATES.to_numpy())
    np.testing.assert_allclose(plain.loadings_, model.loadings_, atol=1e-9)
    plain.correct(values, **GIVEN)
    np.testing.assert_array_equal(values, X)
    scores = model.transform(values, study=STUDY.to_numpy(), covariates=COVARIATES.to_numpy())
    np.testing.assert_allclose(scores, model.scores_)


def test_signs_and_order_outlast_a_new_seed_row_order_and_units(model):
    units = np.geomspace(1e-6, 1e6, 120)
    other = FactorRegression(random_state=5).fit((X * units + 7 * units).iloc[::-1], **GIVEN)
    assert_frame_equal(other.loadings_.div(units, axis=0), model.loadings_, atol=0.02)
    assert other.log_likelihood_ == pytest.approx(model.log_likelihood_, abs=5)


def test_no_seed_changes_a_table_of_modest_size():
    rng = np.random.default_rng(0)
    gapless = rng.normal(size=(200, 30)) * 0.5 / np.arange(1, 31) @ rng.normal(size=(30, 250))
    table = gapless + 0.2 * rng.normal(size=gapless.shape)
    first, second = (FactorRegression(random_state=seed).fit(table) for seed in (0, 1))
    assert first.n_factors_ > 3
    assert_frame_equal(first.loadings_, second.loadings_, check_exact=True)


def test_variance_explained(model):
    shares = model.variance_explained_
    np.testing.assert_allclose(shares.sum(axis=1), 1)
    np.testing.assert_allclose(model.factor_variance_.sum(axis=1), shares.shared)
    assert model.factor_variance_.mean().is_monotonic_decreasing
    parts = [
        (x**2).sum(axis=1) for x in (DATA.coef, DATA.loadings, DATA.specific_loadings["study_1"])
    ]
    truth = np.array([*parts, DATA.noise_variance.study_1])
    np.testing.assert_allclose(shares.loc["study_1"], (truth / truth.sum(0)).mean(1), atol=0.04)


def test_correction_removes_the_study_and_keeps_the_rest(model):
    corrected = model.correct(X, **GIVEN, keep_specific=False)
    again = FactorRegression().fit(corrected, **GIVEN)
    assert set(again.n_specific_.values()) == {0}
    assert again.study_means_.std(axis=1).max() < 0.06
    assert np.log(again.noise_variance_).std(axis=1).mean() < 0.08
    assert_frame_equal(again.coef_, model.coef_, atol=0.25)
    assert DATA.loading_error(again.loadings_) < DATA.loading_error(model.loadings_) + 0.03

    shift = model.correct(X, **GIVEN, keep_noise=True) - X
    assert shift.groupby(STUDY).std().max().max() < 1e-10
    removed = corrected - model.correct(X, **GIVEN, remove=["covariate_1"], keep_specific=False)
    centred = COVARIATES.covariate_1 - COVARIATES.covariate_1.mean()
    np.testing.assert_allclose(removed, np.outer(centred, model.coef_.covariate_1), atol=1e-10)
    with pytest.raises(InputError, match="Cannot remove 'age'"):
        model.correct(X, **GIVEN, remove="age")


@pytest.mark.parametrize("missing", [0, 0.6])
def test_an_unseen_study_gets_its_own_mean_and_noise(missing):
    data = simulate_studies((100, 100, 150), 120, 3, 0)
    given, new = {"study": data.study, "covariates": data.covariates}, data.study == "study_3"
    model = FactorRegression().fit(data.X[~new], **given)
    rows = data.X[new].mask(np.random.default_rng(0).random((150, 120)) < missing)
    scores = model.transform(rows, **given)
    assert LinearRegression().fit(scores, data.scores[new]).score(scores, data.scores[new]) > 0.88
    assert_frame_equal(model.transform(rows + 50, **given), scores)
    own = FactorRegression().fit(data.X, **given).score(rows, **given)
    assert model.score(rows, **given) == pytest.approx(own, abs=3)
    moved = model.correct(rows + 50, **given).mean() - data.X[~new].mean()
    assert moved.abs().mean() < 0.2
    with pytest.raises(InputError, match=r"'study_3' was not in the fit.*too few"):
        model.transform(rows.iloc[:2], **given)


def test_features_that_say_nothing_are_set_aside(model):
    odd = X.assign(zero=0.0, empty=np.nan, batch=STUDY.str[-1].astype(float))
    other = FactorRegression().fit(odd, **GIVEN)
    assert other.dropped_features_.to_dict() == {
        "zero": "constant",
        "empty": "missing throughout",
        "batch": "constant within each study",
    }
    assert any("'zero'" in note for note in other.notes_)
    assert_frame_equal(other.loadings_, model.loadings_, check_names=False)
    corrected = other.correct(odd, **GIVEN)
    assert (corrected.zero == 0).all()
    np.testing.assert_allclose(corrected.batch, odd.batch.mean())
    assert (other.impute(odd.assign(zero=np.nan), **GIVEN).zero == 0).all()


@pytest.mark.parametrize("filler", [np.nan, 0.0])
def test_features_that_one_study_never_measured(model, filler):
    gappy = X.copy()
    gappy.iloc[:90, :30] = filler
    other = FactorRegression().fit(gappy, **GIVEN)
    assert (other.n_factors_, other.n_specific_) == (3, model.n_specific_)
    assert DATA.loading_error(other.loadings_) < DATA.loading_error(model.loadings_) + 0.05
    assert other.noise_variance_.min().min() > 0.1
    assert_frame_equal(other.correct(gappy, **GIVEN).isna(), gappy.isna())
    gappy.iloc[:90, :30] = np.nan
    guessed = other.impute(gappy, **GIVEN).iloc[:90, :30]
    assert guessed.corrwith(X.iloc[:90, :30]).mean() > 0.4


@pytest.mark.parametrize("inference", ["variational", "map", "ml"])
def test_studies_of_one_and_two_samples_have_the_pooled_noise(inference):
    data = simulate_studies((1, 2, 100, 100), 60, 2, 0)
    model = FactorRegression(inference=inference)
    noise = model.fit(data.X, study=data.study, covariates=data.covariates).noise_variance_
    for study in ("study_1", "study_2"):
        np.testing.assert_allclose(noise[study], noise[["study_3", "study_4"]].mean(axis=1), 0.02)
    assert model.n_factors_ == 2
    assert any("'study_1', 'study_2'" in note for note in model.notes_)


def test_mixed_covariates_and_labels_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame(index=X.index).assign(
        age=rng.integers(20, 80, 240),
        smoker=rng.random(240) < 0.5,
        site=rng.choice(list("abc"), 240),
    )
    table = X.add(3.0 * (sheet.site == "c"), axis=0).assign(zero=0)
    study = STUDY.str[-1].astype(int)
    model = FactorRegression(n_specific={1: 1, 2: "auto", 3: 0})
    model.fit(table, study=study, covariates=sheet).metadata_["log"] = True
    assert list(model.coef_) == ["age", "smoker", "site[b]", "site[c]"]
    assert model.coef_["site[c]"].mean() == pytest.approx(3, abs=0.1)
    model.save(tmp_path / "model.h5")
    loaded = fl.load(tmp_path / "model.h5")
    assert vars(loaded).keys() == vars(model).keys()
    for name, value in vars(model).items():
        if isinstance(value, pd.DataFrame):
            assert_frame_equal(getattr(loaded, name), value)
        elif name.startswith("specific_"):
            assert_frame_equal(getattr(loaded, name)[1], value[1])
        elif name == "assays_":
            assert all(np.all(x == vars(loaded.assays_)[key]) for key, x in vars(value).items())
        else:
            assert np.all(getattr(loaded, name) == value), name
    part = table[sheet.site == "c"]
    scores = loaded.transform(part, study=study.astype(str), covariates=sheet)
    assert_frame_equal(scores, model.scores_.loc[part.index])
    with pytest.raises(InputError, match="'site' has the value 'd'"):
        loaded.transform(table, study=study, covariates=sheet.assign(site="d"))


@pytest.mark.parametrize("inference", ["variational", "map", "ml"])
def test_pure_noise_makes_a_whole_model(tmp_path, inference):
    noise = np.random.default_rng(0).normal(size=(100, 30))
    model = FactorRegression(inference=inference).fit(noise)
    model.save(tmp_path / "model.h5")
    loaded = fl.load(tmp_path / "model.h5")
    assert loaded.transform(noise).shape == (100, 0)
    assert_series_equal(loaded.score_samples(noise), model.score_samples(noise))
    np.testing.assert_allclose(loaded.correct(noise), noise)
    assert loaded.variance_explained_.noise.iloc[0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"covariates": (STUDY == "study_1").rename("tissue")}, "'tissue' is .* by 'study'"),
        ({"covariates": STUDY.rename("tissue"), "study": STUDY.rename("lab")}, "'tissue'.*'lab'"),
        ({"covariates": COVARIATES.assign(b=2 * COVARIATES.covariate_1)}, "'b'.* 'covariate_1',"),
        ({"covariates": COVARIATES.assign(b=1)}, "'b' has the same value"),
        ({"covariates": COVARIATES.assign(b=X.index)}, "'b' is not numeric"),
        ({"covariates": COVARIATES.shift()}, "'covariate_1' is missing for sample 'sample_1'"),
        ({"covariates": COVARIATES.iloc[1:]}, "no row for sample 'sample_1'"),
        ({"study": STUDY.shift()}, "'sample_1' has no study"),
        ({"study": ["a", "b"]}, "2 rows for 240 samples"),
        ({"study": X.index, "covariates": None}, "No feature can be fitted"),
        ({"X": X.rename(index={"sample_2": "sample_1"})}, "Sample 'sample_1' appears more"),
        ({"X": X.rename(columns={"feature_2": "feature_1"})}, "Feature 'feature_1' appears more"),
        ({"X": X.replace(X.iloc[4, 2], -np.inf)}, "'feature_3' is infinite in sample 'sample_5'"),
        ({"X": X.assign(patient=X.index)}, "Column 'patient' holds values that are not numbers"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        FactorRegression().fit(**{"X": X, **GIVEN, **change})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": "horseshoe"}, "prior must be one of"),
        ({"n_factors": 2.5}, "whole number"),
        ({"n_factors": 500}, "the most is 120"),
        ({"n_specific": {"study_1": 1}}, "no entry for study 'study_2'"),
        ({"spike_variance": 0}, "positive number"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        FactorRegression(**settings).fit(X, **GIVEN)


def test_scoring_needs_what_the_fit_had(model):
    with pytest.raises(InputError, match="pass study="):
        model.transform(X, covariates=COVARIATES)
    with pytest.raises(InputError, match="fitted with covariate 'covariate_1'"):
        model.transform(X, study=STUDY)


def test_suspect_tables_and_fits_are_pointed_out(model):
    assert model.notes_ == []
    counts = np.random.default_rng(0).poisson(20 * np.exp(X / 2))
    with pytest.warns(UserWarning, match="raw counts.*--log"):
        FactorRegression(likelihood="gaussian").fit(counts, **GIVEN)
    with pytest.warns(UserWarning, match="'id' counts the rows"):
        FactorRegression().fit(X.assign(id=range(240)), **GIVEN)
    with pytest.warns(ConvergenceWarning):
        assert not FactorRegression(max_iter=2, tol=1e-12).fit(X, **GIVEN).converged_
    assert "not identified" in FactorRegression(1, 3).fit(X, **GIVEN).notes_[0]


def test_the_papers_hyperparameters_act():
    def fit(**settings):
        return FactorRegression(inference="map", **settings).fit(X, **GIVEN)

    usual = fit()
    assert fit(coef_variance=1e-4).coef_.abs().sum().sum() < usual.coef_.abs().sum().sum() / 2
    noisy = fit(noise_df=50, noise_scale=3)
    assert (noisy.noise_variance_ > usual.noise_variance_).all().all()
    assert fit(inclusion_a=500).n_nonzero_loadings_ > usual.n_nonzero_loadings_
    emptied = fit(spike_variance=0.5, slab_variance=50)
    assert emptied.n_factors_ == 0
    assert "spike emptied" in emptied.notes_[0]


@pytest.mark.parametrize(("sizes", "n_features"), [((100, 100), 20_000), ((50_000, 50_000), 50)])
def test_memory_is_in_proportion_to_the_table(sizes, n_features):
    data = simulate_studies(sizes, n_features, 2, 0, 0)
    tracemalloc.start()
    model = FactorRegression().fit(data.X, study=data.study)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.n_factors_ == 2
    assert peak < 4 * data.X.size * 8


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    check_estimator(FactorRegression())


def test_pipelines(model):
    outcome = DATA.scores.factor_1
    one = simulate_studies([150], 60, 2, 0, 0)
    plain = make_pipeline(StandardScaler(), FactorRegression(), LinearRegression())
    assert cross_val_score(plain, one.X, one.scores.factor_1, cv=3).min() > 0.85
    named = clone(plain[:2]).set_output(transform="pandas").fit(one.X)
    assert list(named.transform(one.X)) == list(named.get_feature_names_out())
    routed = {f"factorregression__{name}": value for name, value in GIVEN.items()}
    direct = clone(plain).fit(X, outcome, **routed)
    np.testing.assert_allclose(direct[1].scores_, model.scores_, atol=0.01)
    with sklearn.config_context(enable_metadata_routing=True):
        assert clone(plain).fit(X, outcome, **GIVEN).score(X, outcome, **GIVEN) > 0.9
        folds = KFold(3, shuffle=True, random_state=0)
        assert cross_val_score(plain, X, outcome, cv=folds, params=GIVEN).min() > 0.9


def test_labels_given_as_y_are_not_silently_ignored():
    codes = pd.factorize(STUDY)[0]
    for labels in (STUDY, list(STUDY), STUDY.astype("category"), pd.Series(codes, X.index)):
        with pytest.raises(InputError, match="study=labels"):
            FactorRegression().fit(X, labels)
    with pytest.warns(UserWarning, match="pass them as study="):
        FactorRegression(2).fit(X, codes)
    classifier = make_pipeline(FactorRegression(2), LogisticRegression()).fit(X, STUDY)
    assert any("given as y" in note for note in classifier[0].notes_)
    assert FactorRegression(3).fit(X, STUDY, **GIVEN).studies_ == list(STUDY.unique())
    assert FactorRegression(2).fit(X, DATA.scores.factor_1).studies_ == ["all"]


@pytest.mark.parametrize(
    "as_dates",
    [
        lambda dates: dates,
        lambda dates: dates.astype("datetime64[s]"),
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.tz_localize("UTC"),
        lambda dates: dates - dates.min(),
    ],
)
def test_a_date_is_a_number_of_days(as_dates):
    days = pd.Series(np.arange(240) % 12 * 30, X.index, name="drawn")
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    table = X.add(0.01 * days, axis=0)
    wanted = FactorRegression(3, 1).fit(table, study=STUDY, covariates=days)
    found = FactorRegression(3, 1).fit(table, study=STUDY, covariates=as_dates(dates))
    assert_frame_equal(found.coef_, wanted.coef_)
    later = found.score(table, study=STUDY, covariates=as_dates(dates) + pd.Timedelta(days=7))
    assert later == pytest.approx(wanted.score(table, study=STUDY, covariates=days + 7))


def test_a_column_name_is_not_taken_for_the_label_of_one_study():
    with pytest.raises(InputError, match=r"study=X\['batch'\]"):
        FactorRegression().fit(X.assign(batch=pd.factorize(STUDY)[0]), study="batch")
