"""The screen finds what was planted, and leaves biology alone."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from studies_accuracy import SHAPES

from factorloom.studies.engine.data import Views, prepare
from factorloom.studies.fitted import find_copies
from factorloom.studies.outliers import find_outliers
from factorloom.studies.simulate import simulate_studies

NOTHING = (set(), set(), set())


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def expression(rng, n_samples=60, n_features=300):
    """Log expression: genes at their own levels, three factors, and noise."""
    signal = rng.normal(size=(n_samples, 3)) @ rng.normal(0, 0.15, (3, n_features))
    return rng.uniform(5, 12, n_features) + signal + rng.normal(0, 0.25, signal.shape)


def screen(values, study=None, covariates=None, censored=None):
    study = np.zeros(len(values)) if study is None else np.asarray(study)
    covariates = np.empty((len(values), 0)) if covariates is None else covariates
    values = np.asarray(values).view()
    values.flags.writeable = False
    groups = [np.flatnonzero(study == label) for label in np.unique(study)]
    return find_outliers(values, groups, np.c_[covariates].astype(float), censored)


def flagged(*arguments, **named):
    """The stray values, bad samples and wild covariates, as sets."""
    found = screen(*arguments, **named)
    return pairs(found.stray_values), set(found.bad_samples), pairs(found.wild_covariates)


def pairs(cells):
    return set(zip(*cells, strict=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_gaussian_tables_are_clean(shape):
    for seed in range(3):
        data = simulate_studies(**SHAPES[shape], random_state=seed)
        assert flagged(data.X, data.study, data.covariates) == NOTHING


@pytest.mark.parametrize("code", [-999, 9999, -888, 999.9])
@pytest.mark.parametrize("sizes", [(6,), (3, 3), (1, 2, 3, 50), (20_000,)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_code_is_found(rng, code, sizes, dtype):
    values = expression(rng, sum(sizes), max(12_000 // sum(sizes), 10)).astype(dtype)
    coded = rng.random(values.shape) < 0.002
    coded[:3, 0] = coded[-2:, 1] = True
    values[coded] = code
    study = np.arange(len(sizes)).repeat(sizes)
    assert flagged(values, study) == (pairs(coded.nonzero()), set(), set())


@pytest.mark.parametrize("code", [-999, -9, 9999, 8888])
@pytest.mark.parametrize("count", [5, 30])
def test_a_code_that_fills_part_of_one_feature(rng, code, count):
    values = expression(rng, 100)
    values[:count, 7] = code
    assert flagged(values, np.arange(100) // 40)[0] == {(row, 7) for row in range(count)}


def test_a_count_of_999_is_no_code(rng):
    values = rng.poisson(20, (200, 30)).astype(float)
    values[:, 0] = rng.poisson(1000, 200)
    values[:3, 0] = values[5, 1] = 999
    assert flagged(values)[0] == {(5, 1)}


def test_slips_of_a_decimal_point_beside_a_study_in_other_units(rng):
    values, study = expression(rng, 90), np.arange(90) // 30
    values[study == 2] *= 1000
    assert flagged(values, study) == NOTHING
    slips = {(3, 5): 10, (40, 6): 10, (70, 11): 100}
    for cell, factor in slips.items():
        values[cell] *= factor
    assert flagged(values, study) == (set(slips), set(), set())


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda row: row[::-1], "unlike"),
        (np.zeros_like, "all the same"),
        (np.exp2, "another scale"),
        (lambda row: row / 10, "another scale"),
        (lambda row: row * (row > 10), "zero"),
    ],
)
@pytest.mark.parametrize(("n_samples", "rows"), [(6, [1]), (60, [1]), (60, [1, 30])])
def test_bad_samples_are_named_with_a_reason(rng, spoil, reason, n_samples, rows):
    values = expression(rng, n_samples)
    values[rows] = spoil(values[rows[0]])
    found = screen(values)
    assert list(found.bad_samples) == rows
    assert all(reason in text for text in found.bad_samples.values())
    assert not len(found.stray_values[0])


def test_a_shuffled_sample_in_a_standardised_table_with_strong_factors(rng):
    values = simulate_studies((200,), 300, 4, 0, 0, density=1, noise_range=(0.1, 0.2)).X.to_numpy()
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    row = values.var(axis=1).argsort()[len(values) // 2]
    values[row] = rng.permutation(values[row])
    assert flagged(values) == (set(), {row}, set())


@pytest.mark.parametrize("n_samples", [12, 60, 400])
@pytest.mark.parametrize("n_markers", [3, 30, 100])
@pytest.mark.parametrize("effect", [1, 4, 20])
def test_a_rare_subtype_is_biology(rng, n_samples, n_markers, effect):
    values = expression(rng, n_samples)
    values[:3, :n_markers] += effect * rng.choice([-1, 1], n_markers)
    assert flagged(values) == NOTHING


@pytest.mark.parametrize(("n_samples", "treated"), [(6, 3), (40, 3), (40, 2), (40, 1)])
@pytest.mark.parametrize("n_changed", [1, 300])
def test_a_covariate_explains_its_effects(rng, n_samples, treated, n_changed):
    values, group = expression(rng, n_samples), np.arange(n_samples) < treated
    values[group, :n_changed] += rng.choice([-12, 12], n_changed)
    assert flagged(values, covariates=group) == NOTHING


@pytest.mark.parametrize("males", [1, 3, 10, 50])
def test_sex_genes_are_biology(rng, males):
    values = expression(rng, 100)
    values[males:, :4] = rng.normal(0.5, 0.1, (100 - males, 4)) if males == 1 else -1
    values[:males, 4] = rng.normal(0.5, 0.1, males)
    assert flagged(values) == NOTHING


def test_discrete_skewed_and_idle_features(rng):
    shape = (300, 100)
    tables = [
        rng.binomial(2, rng.uniform(0.002, 0.5, 100), shape),
        rng.lognormal(3, 1.5, shape),
        rng.lognormal(3, 1, shape) * (rng.random(shape) < rng.random(100)),
        rng.poisson(rng.lognormal(-1, 2, 100), shape),
        np.full(shape, np.nan),
        np.ones(shape),
    ]
    for values in (*tables, np.hstack(tables)):
        assert flagged(values.astype(float)) == NOTHING


def test_censored_values_are_not_distances(rng):
    values = expression(rng)
    censored = rng.random(values.shape) < 0.002
    censored[4, :200] = True
    values[censored] = -999
    assert flagged(values, censored=censored) == NOTHING


def test_wild_covariates(rng):
    columns = {
        "age": rng.normal(50, 12, 120).round(),
        "weight": rng.normal(75, 10, 120),
        "sex": rng.integers(2, size=120),
        "income": rng.lognormal(10, 1.5, 120),
        "dose": np.resize([0, 0.1, 1, 10, 100, 1000], 120),
        "one high dose": np.r_[1000, np.resize([0, 1, 10, 100], 119)],
        "pack years": rng.exponential(20, 120) * (rng.random(120) < 0.2),
        "skewed and centred": np.r_[60, rng.lognormal(0, 1, 119)] - 2,
        "rare level": np.arange(120) == 0,
    }
    values, covariates = expression(rng, 120), np.column_stack(list(columns.values()))
    assert flagged(values, covariates=covariates) == NOTHING
    wild = {(3, 0): -999, (4, 0): 999, (5, 1): 750, (6, 2): -9, (7, 3): -999}
    for cell, value in wild.items():
        covariates[cell] = value
    assert flagged(values, covariates=covariates) == (set(), set(), set(wild))


def test_a_wide_table_is_not_copied_twice(rng):
    values = rng.standard_normal((50, 100_000), np.float32)
    values[3, ::100] = -999
    censored = values > 3
    tracemalloc.start()
    screen(values, censored=censored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.75 * values.nbytes


def test_real_tables(public_data, rng):
    def read(name):
        return pd.read_csv(public_data / "studies" / f"{name}.csv.gz", index_col=0)

    rows = read("bladder")
    values = rows.iloc[:, 5:].to_numpy()
    assert flagged(values, rows.batch, rows.tumour) == NOTHING
    missed = 0
    for row in range(len(values)):
        spoiled = values.copy()
        spoiled[row] = rng.permutation(values[row])
        found = flagged(spoiled, rows.batch, rows.tumour)[1]
        assert found <= {row}
        missed += not found
    assert missed <= 2  # a batch of four arrays says little of what is usual

    rows = read("ovarian_immune")
    values = rows.iloc[:, 1:].to_numpy(copy=True)
    values[[10, 20]] = 0
    assert flagged(values, rows.study)[1] == {10, 20}

    rows = read("nhanes_nutrients")
    for values in (rows.iloc[:, 14:], np.log1p(rows.iloc[:, 14:])):
        assert flagged(values, rows.ethnicity, rows[["age", "survey_weight"]]) == NOTHING

    study = pd.read_csv(public_data / "studies/omics/stemcells_samples.csv").study
    assert flagged(read("omics/stemcells").T, study) == NOTHING


def copies(values):
    data = prepare(
        [values.copy()], [np.ones((len(values), 1))], Views(np.zeros(values.shape[1], int))
    )
    return find_copies([block.values for block in data.blocks[0]], data.freedom.sum(axis=0))


@pytest.mark.parametrize("shape", [(40, 3000), (2000, 30)])
def test_copies_in_other_units_or_rounded(rng, shape):
    values = expression(rng, *shape)
    values[:, 10] = values[:, 2]
    values[:, 11] = 32 - 1.8 * values[:, 2]
    values[:, 12] = values[:, 3].round(2)
    values[:, 13] = values[:, 4] + rng.normal(0, 0.02, len(values))
    source, sign = copies(values)
    assert {j: first for j, first in enumerate(source) if first != j} == {10: 2, 11: 2, 12: 3}
    assert list(np.flatnonzero(sign < 0)) == [11]


def test_no_chance_copies(rng):
    counts = rng.poisson(rng.lognormal(3, 1, 15_000), (4, 15_000))
    singletons = np.eye(100)[:, rng.integers(100, size=300)]
    two_groups = rng.normal(size=(10, 20_000)) + 50 * (np.arange(10) < 5)[:, None]
    tables = rng.normal(size=(6, 20_000)), np.log1p(counts[:, counts.std(axis=0) > 0])
    for values in (*tables, singletons, two_groups):
        assert (copies(values)[0] == np.arange(values.shape[1])).all()


def test_a_gene_that_is_on_in_a_few_samples_is_no_slip(rng):
    values = expression(rng, 60)
    values[:, 0] = rng.normal(np.quantile(values, 0.05), 0.02, 60)
    values[:4, 0] = np.quantile(values, 0.9) + rng.normal(0, 0.1, 4)
    assert flagged(values, np.zeros(60, int)) == NOTHING
