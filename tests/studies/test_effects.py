"""The tests of covariates: their mathematics against other libraries, their level and power."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import optimize, stats
from studies_omics import read
from studies_tests import calls, confounded, planted, repeated, undetected, with_gaps

import factorloom as fl
from factorloom.studies.censoring import censored_moments, find_limits
from factorloom.studies.design import Design, subject_codes
from factorloom.studies.effects import Observations, effect_tables, read_contrasts
from factorloom.studies.effects.least_squares import Combinations, GroupedDesign, Groups, MixedFit
from factorloom.studies.effects.moderation import benjamini_hochberg, moderate, variance_prior
from factorloom.studies.scales import count_precision


def observe(values, covariates, interactions=(), **given):
    table = pd.DataFrame(covariates)
    design = Design.learn(table, interactions=interactions)
    given.setdefault("studies", np.zeros(len(table), int))
    return Observations(values, design, design.encode(table), **given)


def run(given, contrasts=(), **options):
    features = pd.RangeIndex(given.n_features)
    return effect_tables(given, features, read_contrasts(contrasts, given.design), **options)


def of_feature(table, feature):
    return table[table["feature"] == feature].set_index("covariate")


# Nine levels are eliminated as groups, and three are dense columns.
@pytest.mark.parametrize("n_levels", [3, 9])
@pytest.mark.parametrize("missing", [0, 0.15])
def test_t_and_f_tests_are_those_of_least_squares(n_levels, missing):
    random = np.random.default_rng(0)
    values = random.normal(50, 2, (90, 4))
    values[random.random(values.shape) < missing] = np.nan
    table = {"g": [f"g{k % n_levels}" for k in range(90)], "age": random.normal(40, 9, 90)}
    given = observe(values, table, ["g:age"])
    found, sources = run(given, ["(g1+g2)/2-g0"], plain=True), np.array(given.design.sources)
    width = len(sources)
    rows = np.vstack([np.eye(width), np.r_[0.5, 0.5, np.zeros(width - 2)]])
    for feature, y in enumerate(values.T):
        fit = sm.OLS(y, sm.add_constant(given.encoded, prepend=False), missing="drop").fit()
        expected = fit.t_test(np.pad(rows, [(0, 0), (0, 1)]))
        ours = of_feature(found.effects, feature)[["effect", "standard_error", "p_value"]]
        assert_allclose(ours.T, [expected.effect, expected.sd, expected.pvalue], rtol=1e-4)
        for term, ours in of_feature(found.tests, feature).iterrows():
            expected = fit.f_test(np.eye(width + 1)[:-1][sources == term])
            numbers = expected.fvalue, expected.df_num, expected.df_denom, expected.pvalue
            assert_allclose(ours.iloc[1:5].astype(float), numbers, rtol=1e-4)


@pytest.mark.parametrize("n_levels", [2, 10])
def test_studies_count_by_their_weights(n_levels):
    random, studies = np.random.default_rng(1), np.arange(120) % 3
    weights = random.uniform(0.2, 5, (3, 400))
    values = random.normal(size=(120, 400)) / np.sqrt(weights[studies]) + 9 * studies[:, None]
    levels = random.permutation(np.arange(120) % n_levels).astype(str)
    given = observe(values, {"g": levels}, studies=studies, weights=weights)
    effects, design = run(given, plain=True).effects, np.hstack([given.encoded, np.eye(3)[studies]])
    expected = sm.WLS(values[:, 0], design, weights[studies, 0]).fit().params[:-3]
    assert_allclose(of_feature(effects, 0)["effect"], expected, atol=1e-5)
    assert (effects["effect"] / effects["standard_error"]).std() == pytest.approx(1, abs=0.08)


def test_errors_allow_for_a_noisy_study_that_the_weights_miss():
    random, studies = np.random.default_rng(2), np.repeat([0, 1], 60)
    values = random.normal(size=(120, 1000)) * (1 + 2 * studies[:, None])
    effects = run(observe(values, {"x": np.arange(120) % 2 * studies}, studies=studies)).effects
    assert 0.03 < (effects["p_value"] < 0.05).mean() < 0.075


@pytest.mark.parametrize("n_levels", [3, 8])
@pytest.mark.parametrize("lost", ["0", "2"])
def test_a_level_with_no_values_is_left_out_of_the_tests(n_levels, lost):
    levels = (np.arange(40) % n_levels).astype(str)
    values = np.random.default_rng(3).normal(size=(40, 2))
    values[levels == lost, 0] = np.nan
    found = run(observe(values, {"g": levels}), plain=True)
    assert of_feature(found.effects, 0).loc["g[2]", "p_value"] == 1
    expected = stats.f_oneway(*(values[levels == x, 0] for x in set(levels) - {lost}))
    assert found.tests["p_value"][0] == pytest.approx(expected.pvalue, rel=1e-3)


def test_plain_tests_report_the_estimates_given():
    given = observe(np.random.default_rng(4).normal(size=(9, 2)), {"g": list("abc") * 3})
    effects = run(given, ["c-b"], plain=True, estimates=np.array([[1.0, 5], [2, 3]])).effects
    assert_allclose(effects["effect"], [1, 2, 5, 3, 4, 1])


def test_no_covariates_give_empty_tables():
    found = run(observe(np.ones((5, 3)), pd.DataFrame(index=range(5))))
    assert found.effects.shape == (0, 10)
    assert found.tests.empty


def test_chunks_change_nothing():
    X, group, _ = with_gaps(np.random.default_rng(5))
    scores = np.linalg.svd(Groups(group).centred(np.nan_to_num(X)), full_matrices=False)[0][:, :3]
    given = observe(X, {"x": group, "g": list("abc") * 20}, scores=scores)
    whole, chunked = run(given), run(given, chunk_size=5000)
    assert_frame_equal(chunked.effects, whole.effects)
    assert_frame_equal(chunked.tests, whole.tests)


def test_the_overall_test_is_adjusted_for_hidden_factors():
    random, levels = np.random.default_rng(6), np.arange(160) % 8
    scores = random.normal(size=(160, 2)) + random.normal(0, 0.5, (8, 2))[levels]
    values = scores @ random.normal(size=(2, 1500)) + random.normal(size=(160, 1500))
    tests = run(observe(values, {"g": levels.astype(str)}, scores=scores)).tests
    assert 0.03 < (tests["p_value"] < 0.05).mean() < 0.07
    assert (tests["marginal_p_value"] < 0.05).mean() > 0.4


def test_q_values_are_scipys():
    p_values = np.random.default_rng(7).random(200).round(2) ** 3
    found = benjamini_hochberg(np.r_[np.nan, p_values])
    assert_allclose(found, np.r_[np.nan, stats.false_discovery_control(p_values)])


def test_moderation_recovers_each_views_prior():
    random, freedom = np.random.default_rng(0), np.full(40_000, 4.0)
    views = np.arange(len(freedom)) % 2
    usual = np.array([2.5, 100])[views]
    seen = usual * 6 / random.chisquare(6, len(freedom)) * random.chisquare(freedom) / freedom
    prior = variance_prior(seen, freedom, np.full(len(views), np.nan), views)
    posterior, total = moderate(seen, freedom, *prior)
    assert_allclose(total, 10, rtol=0.05)
    assert_allclose(posterior, (6 * usual + 4 * seen) / 10, rtol=0.08)


def test_count_weights_follow_the_variance_of_log_counts():
    random, depths = np.random.default_rng(0), np.tile([0.25, 4], 1000)
    means = np.array([150, 400, 1000]) * random.gamma(100, 0.01, (2000, 3))
    values = np.log1p(random.poisson(means * depths[:, None]) / depths[:, None])
    precision, _ = count_precision(values, depths, np.tile(values.mean(axis=0), (2000, 1)))
    assert_allclose(precision[1], 1)
    assert_allclose(precision[0], values[1::2].var(axis=0) / values[::2].var(axis=0), rtol=0.2)


# Subjects


def test_balanced_subjects_give_the_paired_test_and_the_test_of_their_means():
    random, subjects = np.random.default_rng(0), np.repeat(np.arange(12), 2)
    values = 100 + random.normal(0, 3, (12, 5))[subjects] + random.normal(size=(24, 5))
    given = observe(values, {"after": np.arange(24) % 2, "arm": subjects % 2}, subjects=subjects)
    p_values = run(given, plain=True).effects["p_value"].to_numpy().reshape(2, -1)
    means = (values[::2] + values[1::2]) / 2
    assert_allclose(p_values[0], stats.ttest_rel(values[::2], values[1::2]).pvalue, rtol=1e-4)
    assert_allclose(p_values[1], stats.ttest_ind(means[::2], means[1::2]).pvalue, rtol=1e-4)


def test_unbalanced_subjects_give_generalised_least_squares():
    random = np.random.default_rng(1)
    subjects = np.repeat(np.arange(15), np.arange(15) % 4 + 1)
    n, same = len(subjects), subjects == subjects[:, None]
    dense = np.column_stack([np.ones(n), random.normal(size=n), subjects % 2])
    weights = np.tile(random.uniform(0.5, 2, (n, 1)), 4000)
    values = random.normal(0, 2, (15, 4000))[subjects] + random.normal(0, weights**-0.5)
    fit = MixedFit.of(GroupedDesign(Groups(subjects), dense), values, weights)
    within, between = (fit.squares / fit.df).mean(axis=1)
    assert_allclose([within, (between - within) / fit.repeats[0]], [1, 4], rtol=0.03)
    covariance = np.diag(1 / weights[:, 0]) + fit.ratio[0] * same
    expected, wanted = sm.GLS(values[:, 0], dense, covariance).fit(), Combinations(np.eye(3)[1:])
    assert_allclose(fit.solution.effects(wanted)[:, 0], expected.params[1:], rtol=1e-6)
    variances = fit.solution.information.variances(wanted)
    assert_allclose(variances[:, 0], np.diag(expected.normalized_cov_params)[1:], rtol=1e-6)


def test_one_subject_for_each_level_gives_no_test():
    arm = np.arange(12) % 2
    values = np.random.default_rng(2).normal(size=(12, 50)) + 5 * arm[:, None]
    found = run(observe(values, {"arm": arm}, subjects=arm))
    assert "too few subjects" in found.notes[0]
    assert found.effects["p_value"].min() > 0.9


def test_subjects_of_one_sample_each_are_noted():
    values = np.random.default_rng(2).normal(size=(8, 3))
    given = observe(values, {"x": np.arange(8) % 2}, subjects=np.arange(8))
    assert "independent" in run(given).notes[0]
    assert_frame_equal(run(given).effects, run(replace(given, subjects=None)).effects)


@pytest.mark.parametrize(
    ("subject", "message"),
    [("donor", "label for each"), ([1, 1, 1], "same subject"), ([1, None, 2], "no subject label")],
)
def test_bad_subjects_are_refused(subject, message):
    with pytest.raises(fl.InputError, match=message):
        subject_codes(subject, pd.RangeIndex(3))


# Detection limits


def test_censored_moments_are_those_of_a_truncated_normal():
    limits = np.array([-30.0, -3, 1, 4, 12])
    shift, information = censored_moments(1.0, 2.0, limits)
    mean, variance = stats.truncnorm.stats(-np.inf, (limits - 1) / 2, scale=2)
    assert_allclose([shift, information], [mean, 1 - variance / 4], rtol=1e-6)
    assert_allclose(censored_moments(0.0, 1.0, np.array([-1e9, np.inf]))[1], [1, 0], atol=1e-12)


@pytest.mark.parametrize("scale", [np.asarray, np.log1p])
def test_limits_are_the_tables_or_each_features_own(scale):
    random = np.random.default_rng(0)
    values = random.lognormal(random.normal(12, 2, 300), 0.4, (30, 300))
    own = scale(np.where(values < np.quantile(values, 0.2, axis=0), 0, values))
    assert_allclose(find_limits(own), np.where(own > 0, own, np.inf).min(axis=0), rtol=1e-5)
    shared = scale(np.where(values < 5e4, 0, values))
    assert_allclose(find_limits(shared), scale(5e4), rtol=0.05)
    assert ((shared <= find_limits(shared)) == (shared == 0)).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, shape: random.integers(0, 3, shape),
        lambda random, shape: random.integers(0, 2, shape),
        lambda random, shape: random.integers(0, 11, shape) * 10,
        lambda random, shape: random.normal(size=shape).round(1),
        lambda random, shape: random.normal(3, 1, shape).round(1).clip(0),
        lambda random, shape: np.log1p(random.exponential(9, shape) * (random.random(shape) < 0.8)),
        lambda random, shape: random.poisson(2, shape) / random.uniform(1, 2, (shape[0], 1)),
        lambda random, shape: random.normal(9, 1, shape) * (np.arange(shape[0]) > 0)[:, None],
    ],
)
def test_real_zeros_are_no_limits(draw):
    assert find_limits(draw(np.random.default_rng(0), (20, 500)).astype(float)) is None


def test_a_sharp_limit_gives_the_tobit_maximum_likelihood():
    random = np.random.default_rng(0)
    x = random.normal(size=400)
    values = 5 + 0.5 * x[:, None] + random.normal(size=(400, 1))
    y, lost = values[:, 0], values[:, 0] < 4.6

    def loss(theta):
        normal = stats.norm(theta[0] + theta[1] * x, np.exp(theta[2]))
        return -np.where(lost, normal.logcdf(4.6), normal.logpdf(y)).sum()

    best = optimize.minimize(loss, [5, 0, 0]).x
    error = np.sqrt(np.linalg.inv(sm.tools.numdiff.approx_hess(best, loss))[1, 1])
    given = observe(values * ~lost[:, None], {"x": x}, limits=np.array([4.6]))
    assert_allclose(run(given).effects.iloc[0, 2:4].astype(float), [best[1], error], rtol=0.015)


@pytest.mark.parametrize("shared", [False, True])
def test_sharp_limits_in_a_whole_table_leave_effects_unbiased(shared):
    random, group = np.random.default_rng(1), np.arange(60) % 2
    values = random.normal(10, 0.4, 600) + random.normal(size=(60, 600)) + group[:, None]
    values[values < (10 if shared else np.quantile(values, 0.3, axis=0))] = 0
    effects = run(observe(values, {"x": group}, limits=find_limits(values))).effects
    assert effects["effect"].mean() == pytest.approx(1, abs=0.04)
    assert ((effects["effect"] - 1) / effects["standard_error"]).std() == pytest.approx(1, abs=0.1)


def test_dropout_that_follows_abundance_keeps_the_level():
    X, group, changed = undetected(np.random.default_rng(0))
    effects = run(observe(X, {"x": group}, limits=find_limits(X))).effects
    assert effects.notna().all(axis=None)
    assert (effects["p_value"][~changed] < 0.01).mean() < 0.015
    assert (effects["q_value"][changed] < 0.05).mean() > 0.7
    assert effects["effect"].abs().max() < 8


def test_censored_values_of_subjects_keep_the_level():
    random, subjects = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    values = 10 + random.normal(size=(20, 1500))[subjects] + random.normal(0, 0.7, (60, 1500))
    values[values < np.quantile(values, 0.2, axis=0)] = 0
    table = {"arm": subjects % 2, "visit": np.arange(60) % 3}
    effects = run(observe(values, table, subjects=subjects, limits=find_limits(values))).effects
    assert (
        (effects["p_value"] < 0.05).groupby(effects["covariate"]).mean().between(0.02, 0.07).all()
    )


# Designs and contrasts

SHEET = pd.DataFrame(
    {
        "dose": ["none", "low dose", "IL-6"] * 4,
        "day": list("1223") * 3,
        "diet": ["none", "fat"] * 6,
        "age": np.arange(12.0) ** 2,
    }
)


def test_the_reference_comes_first_and_a_categorical_keeps_its_order():
    assert Design.learn(SHEET, {"dose": "none", "day": 3}).columns[:4] == [
        "dose[IL-6]", "dose[low dose]", "day[1]", "day[2]",
    ]  # fmt: skip
    ordered = pd.DataFrame({"g": pd.Categorical(list("abab"), ["z", "b", "a"])})
    assert Design.learn(ordered).columns == ["g[a]"]


def test_interactions_are_products_of_columns():
    design = Design.learn(SHEET, interactions=["diet:age", "age : diet"])
    assert (design.columns[-1], design.sources[-1]) == ("diet[none]:age", "diet:age")
    assert_allclose(design.encode(SHEET)[:, -1], (SHEET["diet"] == "none") * SHEET["age"])
    assert design.involving(["diet"]).tolist() == [False] * 4 + [True, False, True]
    assert len(Design.learn(SHEET, interactions="dose:diet:age").interactions) == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference": "none"}, "maps covariates"),
        ({"reference": {"sex": "f"}}, "covariates are"),
        ({"reference": {"age": 0}}, "is a number"),
        ({"reference": {"dose": "high"}}, "no level 'high'"),
        ({"interactions": ["dose*age"]}, "with a colon"),
        ({"interactions": ["age:age"]}, "different covariates"),
        ({"interactions": ["dose:sex"]}, "names 'sex'"),
        ({"interactions": ["day:diet"]}, "has no sample"),
    ],
)
def test_bad_designs_are_refused(settings, message):
    with pytest.raises(fl.InputError, match=message):
        design = Design.learn(SHEET, **settings)
        design.check_confounding(design.encode(SHEET))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("low dose-IL-6", {"dose[low dose]": 1}),
        (" dose[none] - dose[low dose] ", {"dose[none]": 1, "dose[low dose]": -1}),
        ("(IL-6+low dose)/2-dose[none]", {"dose[low dose]": 0.5, "dose[none]": -1}),
        ("(1+2)/2-3", {"day[2]": 0.5, "day[3]": -1}),
        ("2*3-2-1", {"day[3]": 2, "day[2]": -1}),
        ("-10*age", {"age": -10}),
        ("age+diet[none]:age", {"age": 1, "diet[none]:age": 1}),
    ],
)
def test_contrasts_are_read_as_typed(text, expected):
    design = Design.learn(SHEET, interactions=["diet:age"])
    weights = read_contrasts(text, design)[text.strip()]
    assert {name: x for name, x in zip(design.columns, weights, strict=True) if x} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("high-IL-6", "names 'high'"),
        ("none-fat", "several covariates"),
        ("low dose+IL-6", "sum to 2"),
        ("low dose-fat", "no comparison"),
        ("(3-1", "closing bracket"),
        ("3-1)", "cannot be read"),
        ("3-", "at its end"),
        ("", "lacks a level"),
        ("age/0", "by zero"),
        ("age*age", "by a level"),
        ("age-7", "adds a number"),
        ("7-5", "names no level"),
        ("age-age", "cancel"),
        (3, "is text"),
    ],
)
def test_bad_contrasts_are_refused(text, message):
    with pytest.raises(fl.InputError, match=message):
        read_contrasts([text], Design.learn(SHEET))


# Through the estimator


def power_and_fdr(draw, n_draws=4, **given):
    found = np.sum(
        [calls(*draw(np.random.default_rng(50 + n)), **given) for n in range(n_draws)], axis=0
    )
    return found[:, 0] / found[:, 2], found[:, 1] / found[:, :2].sum(axis=1)


@pytest.mark.parametrize("draw", [confounded, with_gaps])
def test_a_confounder_is_adjusted_for(draw):
    power, fdr = power_and_fdr(draw)
    assert power[0] > 0.3
    assert fdr[0] < 0.1 < 0.6 < fdr[1]


def test_the_marginal_test_stands_where_most_features_change():
    X, group, _ = confounded(np.random.default_rng(0), r=0, share=0.6)
    model = fl.FactorRegression().fit(X + np.outer(group, np.arange(2000) < 1200), covariates=group)
    effects = model.covariate_effects_
    assert effects["p_value"].equals(effects["marginal_p_value"])
    assert "not adjusted" in model.test_notes_[0]


def test_effects_planted_in_real_counts_are_found(public_data):
    X, sheet = read("lcl")
    donors = X[sheet["study"] == "pickrell"].to_numpy(int)
    power, fdr = power_and_fdr(lambda random: planted(donors, 20, 1.4, random))
    assert power[0] > 0.6 > power[1]
    assert fdr[0] < 0.08


def test_subjects_give_power_within_them_and_hold_the_level_between_them():
    subject, between = np.repeat(np.arange(12), 2), partial(repeated, paired=False)
    assert power_and_fdr(repeated, 2, subject=subject)[0][0] > power_and_fdr(repeated, 2)[0][0]
    assert power_and_fdr(between, 4, subject=subject)[1][0] < 0.1 < power_and_fdr(between, 2)[1][0]


def test_proteins_absent_from_the_controls_are_called(public_data):
    X, sheet = read("ubilength")
    seen = (X > 0).groupby(sheet["condition"]).sum().T
    effects = fl.FactorRegression().fit(np.log1p(X), covariates=sheet).covariate_effects_
    effects = effects.query("covariate == 'condition[Ubi6]'").set_index("feature")
    effects = effects.loc[seen.query("Ubi6 == 3 and Ctrl == 0").index]
    assert (effects["q_value"] < 0.05).sum() >= 90
    assert effects["effect"].between(1, 12).all()


def test_real_nutrients_have_no_limits(public_data):
    table = pd.read_csv(public_data / "studies/nhanes_nutrients.csv.gz", index_col=0)
    assert find_limits(np.log1p(table.iloc[:, 14:].to_numpy())) is None
