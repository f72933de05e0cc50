import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.stats import kstest, wishart

import factorloom as fl
from factorloom.cells.differential.groups import Question, distances_to, find_units
from factorloom.cells.differential.moderated import Noise, least_squares, regress, wilks_test
from factorloom.cells.differential.shifts import Shifts, find_absences
from factorloom.cells.experiments import (
    move_genes,
    move_into_nucleus,
    shuffle_genes,
    simulate_samples,
)
from factorloom.cells.simulate import draw_weights

pytestmark = pytest.mark.filterwarnings("ignore:Cells are the unit")

RANDOM = np.random.default_rng(0)
WEIGHTS, ABUNDANCE = draw_weights(100, 3, RANDOM), RANDOM.lognormal(size=100)
MOVED = move_genes(WEIGHTS, np.arange(10), RANDOM)


def experiment(weights, abundance=(ABUNDANCE,) * 8, n_cells=25):
    molecules = simulate_samples(weights, abundance, n_cells)
    condition = pd.Categorical.from_codes(molecules["sample"] // 4, ["control", "treated"])
    return molecules.assign(condition=condition)


def called(table):
    return np.flatnonzero(table["q_value"] < 0.05)


def shifts(table):
    return table.filter(like="shift_").to_numpy()


@pytest.fixture(scope="module")
def molecules():
    return experiment([WEIGHTS] * 4 + [MOVED] * 4)


@pytest.fixture(scope="module")
def few(molecules):
    """Five cells of each sample."""
    return molecules[molecules["cell"] % 5 == 0]


@pytest.fixture(scope="module")
def model(molecules):
    return fl.FISHFactor(3).fit(molecules)


@pytest.fixture(scope="module")
def order(model):
    """The true factor behind each fitted one."""
    return np.corrcoef(model.weights_.T, WEIGHTS.T)[:3, 3:].argmax(axis=1)


@pytest.fixture(scope="module")
def found(model, molecules):
    return model.comparison(molecules, "condition", "sample")


def units_of(sheet, by="group", replicate="sample", covariates=(), **more):
    sheet = pd.DataFrame(sheet)
    centres = np.random.default_rng(0).random((len(sheet), 2))
    question = Question(by, replicate, covariates, **more)
    return find_units(sheet, np.arange(len(sheet)), question, lambda: centres)


@pytest.mark.parametrize("bias", [0, 0.3])
@pytest.mark.parametrize(("n_groups", "n_strata"), [(3, 1), (3, 4), (4, 3)])
def test_least_squares_agrees_with_statsmodels(n_groups, n_strata, bias):
    random, rows = np.random.default_rng(1), np.arange(12)
    group, stratum = rows % n_groups, rows // n_groups % n_strata
    sheet = {"sample": stratum if n_strata > 1 else rows, "group": group, "age": random.random(12)}
    values, weight = random.normal(size=(1, 12, 2)), random.random((1, 12)) * (rows != 4)
    units = units_of(sheet, covariates=["age"])
    fit = least_squares(values, weight, np.full((1, n_groups), bias), units)

    kept, members = rows != 4, np.eye(n_groups)[group]
    fixed = np.column_stack([np.eye(n_strata)[stratum], sheet["age"]])[kept]
    covariance = np.diag(1 / weight[0, kept]) + bias * members[kept] @ members[kept].T
    for k, own in enumerate(values[0, kept].T):
        full = sm.WLS(own, np.hstack([fixed, members[kept, 1:]]), weight[0, kept]).fit()
        assert fit.effects[0, 1:, k] == pytest.approx(full.params[n_strata + 1 :])
        assert (fit.residual[0, k, k], fit.freedom[0]) == pytest.approx((full.ssr, full.df_resid))
        assert fit.null_residual[0, k, k] == pytest.approx(sm.GLS(own, fixed, covariance).fit().ssr)
    assert fit.n_tested[0] == n_groups - 1


def test_a_slope_agrees_with_statsmodels():
    random = np.random.default_rng(1)
    sheet = {"sample": range(9), "dose": random.random(9), "age": random.random(9)}
    values, weight = random.normal(size=(1, 9, 1)), random.random((1, 9))
    units = units_of(sheet, "dose", covariates=["age"])
    fit = least_squares(values, weight, np.zeros((1, 2)), units)
    design = np.column_stack([np.ones(9), sheet["age"], sheet["dose"]])
    full, null = (sm.WLS(values.ravel(), own, weight[0]).fit() for own in (design, design[:, :2]))
    assert fit.effects[0, 1, 0] == pytest.approx(full.params[2] * np.ptp(units.predictor.ends))
    assert (fit.residual.item(), fit.null_residual.item()) == pytest.approx((full.ssr, null.ssr))


@pytest.mark.parametrize(("size", "n_tested"), [(1, 1), (2, 1), (2, 3), (4, 3)])
def test_wilks_p_values_are_uniform(size, n_tested):
    random = np.random.default_rng(2)
    residual = wishart(9, np.eye(size)).rvs(4000, random).reshape(-1, size, size)
    effects = random.normal(size=(4000, size, n_tested))
    ratio = np.linalg.det(residual) / np.linalg.det(residual + effects @ effects.swapaxes(1, 2))
    assert kstest(wilks_test(np.log(ratio), size, n_tested, 9), "uniform").pvalue > 0.01


def test_erratic_genes_and_unequal_samples_keep_the_level():
    random, n_genes = np.random.default_rng(3), 3000
    fraction = np.tile(np.repeat([0.22, 0.03], 4), (n_genes, 1))
    sampling, shape = (np.tile(size * np.eye(2), (n_genes, 1, 1)) for size in (1e-4, 0.2))
    values = random.normal(size=(n_genes, 8, 2)) * np.sqrt(1e-4 / fraction)[..., None]
    values[:600] += random.normal(0, 0.2, (600, 8, 2))
    noise = Noise(sampling, fraction, shape, np.ones_like(fraction))
    units = units_of({"sample": np.arange(8), "group": np.arange(8) // 4})
    p_values = regress(values, noise, np.zeros((n_genes, 2)), units).p_values
    assert 0.025 < (p_values[:600] < 0.05).mean() < 0.075
    assert 0.035 < (p_values[600:] < 0.05).mean() < 0.065


def test_moved_genes_are_found_with_their_shifts(found, order):
    table = found.table
    assert list(table)[:4] == ["gene", "p_value", "q_value", "shift_factor_1"]
    assert (called(table) < 10).sum() >= 9
    assert (called(table) >= 10).sum() <= 1
    assert np.abs(shifts(table) - (MOVED - WEIGHTS)[:, order])[:10].mean() < 0.04
    assert set(table["unit"]) == {"sample"}
    assert len(called(found.overall)) == 0
    assert found.groups["cells"].tolist() == [100, 100]


def test_group_weights_follow_moved_genes_and_stay_shared_for_the_rest(model, found, order):
    assert found.weights.sum(axis=1).to_numpy() == pytest.approx(1)
    for group, truth in (("control", WEIGHTS), ("treated", MOVED)):
        assert np.abs(found.weights.loc[group] - truth[:, order])[:10].mean(axis=None) < 0.03
    apart = found.weights.loc["treated"] - found.weights.loc["control"]
    assert np.abs(apart)[10:].mean(axis=None) < np.abs(shifts(found.table))[10:].mean() / 3


def test_samples_may_vary_where_conditions_do_not(model):
    random = np.random.default_rng(4)
    weights = [random.gamma(20 * WEIGHTS + 0.05) for _ in range(8)]
    molecules = experiment([own / own.sum(axis=1, keepdims=True) for own in weights], n_cells=10)
    by_sample = model.comparison(molecules, "condition")
    assert len(called(by_sample.table)) == len(called(by_sample.overall)) == 0
    assert set(by_sample.table["unit"]) == {"sample"}
    with pytest.warns(UserWarning, match="Cells are the unit"):
        by_cell = model.compare(molecules, "condition", "cell")
    assert len(called(by_cell)) > 10
    assert set(by_cell["unit"]) == {"cell"}

    shares = model.sample_shares(molecules)["factor_1"]
    truth = np.array([own / own.sum(axis=1, keepdims=True) for own in weights])
    departures = [(truth[..., k] - truth[..., k].mean(axis=0)).ravel() for k in range(3)]
    assert np.corrcoef((shares - shares.mean()).to_numpy().ravel(), departures)[0, 1:].max() > 0.75
    assert fl.FactorRegression(1, n_specific=0).fit(shares).scores_.shape == (8, 1)


def test_a_change_of_abundance_is_not_called(model):
    changed = ABUNDANCE * np.where(WEIGHTS[:, 2] > 0.5, 6, 1)
    molecules = experiment([WEIGHTS] * 8, [ABUNDANCE] * 4 + [changed] * 4)
    for replicate in ("sample", "cell"):
        found = model.comparison(molecules, "condition", replicate)
        assert len(called(found.table)) == len(called(found.overall)) == 0


def test_a_covariate_takes_up_a_batch_effect(model, molecules):
    # The cells that moved are now a batch, with which the groups are partly confounded.
    table = molecules[molecules["cell"] % 2 == 0].rename(columns={"condition": "batch"})
    table["group"] = table["sample"].isin([0, 5, 6, 7])
    assert len(called(model.compare(table, "group", "cell"))) >= 5
    assert len(called(model.compare(table, "group", "cell", ["batch"]))) == 0


def test_samples_in_both_groups_are_paired(model):
    random = np.random.default_rng(5)
    donors = [move_genes(WEIGHTS, np.arange(10, 100), random, 0.3) for _ in range(4)]
    treated = [own.copy() for own in donors]
    for own in treated:
        own[10:20] = 0.75 * own[10:20] + [0.25, 0, 0]
    molecules = experiment(donors + treated, [np.ones(100)] * 8, n_cells=10)
    molecules["donor"] = molecules["sample"] % 4
    molecules["sex"] = molecules["donor"] % 2
    paired = model.comparison(molecules, "condition", "donor", ["sex"])
    assert "compared within each sample" in paired.notes[1]
    assert len(set(called(paired.table)) & set(range(10, 20))) >= 7
    assert len(called(model.compare(molecules, "condition", "sample"))) <= 2


def test_a_factor_made_of_the_moved_genes_does_not_hide_them():
    weights = draw_weights(30, 2, np.random.default_rng(7))
    weights[:6] = 0.2, 0.8
    moved = np.where(np.arange(30)[:, None] < 6, [0.8, 0.2], weights)
    options = {"patterns": ("nucleus", "cytoplasm")}
    molecules = simulate_samples([weights, moved], np.ones((2, 30)), 15, **options)
    found = fl.FISHFactor(3).fit(molecules).comparison(molecules, "sample")
    assert "Only a blend" in found.notes[0]
    assert called(found.table).tolist() == list(range(6))
    assert np.abs(shifts(found.table)[:6]).max(axis=1) == pytest.approx(0.6, abs=0.1)


def with_focus(has_focus):
    """Eight samples, in some of which six genes have half their molecules in a focus."""
    two = draw_weights(30, 2, np.random.default_rng(8))
    weights = np.tile(np.pad(two, [(0, 0), (0, 1)]), (8, 1, 1))
    weights[np.array(has_focus, bool), :6] += 0, 0, 1
    weights /= weights.sum(axis=2, keepdims=True)
    molecules = simulate_samples(weights, np.ones((8, 30)), 4, molecules=4000)
    return molecules.assign(condition=molecules["sample"] // 4)


def test_the_genes_of_a_pattern_that_only_one_group_has_are_called():
    molecules = with_focus([0] * 4 + [1] * 4)
    model = fl.FISHFactor(3).fit(molecules)
    found = model.comparison(molecules, "condition", "sample")
    assert "factor_3 is absent from group '0'" in found.notes[1]
    assert called(found.table).tolist() == list(range(6))
    assert found.table["shift_factor_3"][:6].mean() == pytest.approx(0.5, abs=0.15)
    assert found.weights.loc["0", "factor_3"][:6].max() < 0.15


def test_a_pattern_in_one_sample_is_no_difference_between_groups():
    molecules = with_focus([0] * 7 + [1])
    table = fl.FISHFactor(3).fit(molecules).compare(molecules, "condition", "sample")
    assert len(called(table)) == 0


@pytest.mark.parametrize(("n_cells", "is_absent"), [(10, True), (100, False)])
def test_a_faint_pattern_is_absent_only_if_its_cells_could_show_it(n_cells, is_absent):
    weights, molecules = np.array([[1.0, 0], [1, 0], [0, 1]]), np.full((3, 2), 1000.0)
    information = 3000 * np.reshape([0.01, 1], (2, 1, 1))
    measured = Shifts(np.zeros((3, 2, 1)), None, None, molecules, None, information)
    absences = find_absences(measured, weights, np.arange(2), np.array([n_cells, 10]))
    assert absences.absent.tolist() == [[False, is_absent], [False, False]]
    assert absences.unseen.tolist() == [[False, not is_absent], [False, False]]


def test_three_groups_from_a_sheet_with_a_reference_and_a_missing_gene(model, few):
    sheet = pd.DataFrame(
        {"sample": range(8), "dose": ["10", "10", "2", "2", "30", "30", "30", "NA"]}
    )
    table = few[(few["gene"] != "gene_100") | (few["sample"] < 2)]
    source = fl.read_molecules(table, cells=sheet)
    found = model.comparison(source, "dose", "sample")
    assert found.groups.index.tolist() == ["2", "10", "30"]
    assert "Cells left out because they have no 'dose': 5." in found.notes
    assert found.table["p_value"].isna().tolist() == [False] * 99 + [True]
    moved = found.table.iloc[called(found.table)].loc[:9]
    assert len(moved) >= 6
    assert set(moved["group"]) == {"30"}
    other = model.compare(source, "dose", "sample", reference=30)
    assert other["p_value"].tolist() == pytest.approx(list(found.table["p_value"]), nan_ok=True)


def test_numbers_written_as_text_are_numeric_covariates():
    sheet = {"sample": range(6), "group": list("aaabbb"), "age": list("192837")}
    assert units_of(sheet, covariates=["age"]).covariates.T.tolist() == [[1, 9, 2, 8, 3, 7]]


def test_cells_are_pooled_with_their_like():
    random = np.random.default_rng(6)
    sheet = pd.DataFrame({"group": np.arange(9000) % 2, "size": random.random(9000), "sample": 0})
    units = units_of(sheet, replicate="cell", covariates=["size"])
    assert len(units.group) == 128
    assert (units.group[units.of_cell] == sheet["group"]).all()
    assert np.abs(units.covariates[units.of_cell, 0] - sheet["size"]).max() < 0.03


SHEET = {
    "sample": range(8),
    "group": list("aaaabbbb"),
    "same": ["x"] * 8,
    "day": list("ppqqrrss"),
    "donor": list("klmnklmn"),
    **{f"x{k}": np.random.default_rng(k).random(8) for k in range(6)},
}


@pytest.mark.parametrize(
    ("design", "cause"),
    [
        ({"by": "gruop"}, "no column 'gruop' for the groups. Is it 'group'"),
        ({"by": "same"}, "only the group 'x'"),
        ({"by": ["group", "day"]}, "Name one column"),
        ({"replicate": "group"}, "only one value of 'group'"),
        ({"covariates": ["day"]}, "'day'.* fully determined by 'group'"),
        ({"covariates": ["group"]}, "'group' names the groups"),
        ({"covariates": pd.DataFrame(SHEET)}, "by the names of columns"),
        ({"covariates": ["x0:x5"]}, "take 8 parameters"),
        ({"continuous": True}, "not all numbers"),
        ({"by": "x0", "continuous": True, "reference": 0}, "has no reference"),
        ({"by": "x0", "covariates": ["x1:x5", "group"]}, "take 8 parameters"),
        ({"by": "day", "replicate": "donor"}, "some groups of 'day' share none"),
    ],
)
def test_a_bad_design_is_refused_with_its_cause(design, cause):
    with pytest.raises(fl.InputError, match=cause):
        units_of(SHEET, **design)


@pytest.mark.parametrize(
    ("sample", "group", "unit", "is_paired"),
    [
        ("aabbccdd", "xxxxyyyy", "sample", False),
        ("aaaabbbb", "xyxyxyxy", "sample", True),
        ("aaaabbbb", "xxxxyyyy", None, False),
        ("aaaaaaaa", "xxxxyyyy", None, False),
    ],
)
def test_samples_are_the_unit_wherever_a_group_has_several(sample, group, unit, is_paired):
    units = units_of({"sample": list(sample), "group": list(group)}, replicate=None)
    assert (units.replicate, units.stratum.any()) == (unit, is_paired)


@pytest.mark.parametrize(
    ("values", "options", "is_continuous"),
    [
        (np.arange(12) % 2, {}, False),
        (np.arange(12) % 3 + 1, {}, False),
        (np.arange(12) % 6, {}, False),
        (np.arange(12) % 3, {"continuous": True}, True),
        (np.arange(12), {}, True),
        (np.arange(12).astype(str), {}, True),
        (np.arange(12) % 6 / 4, {}, True),
        (np.arange(12) % 6 / 4, {"continuous": False}, False),
        (np.arange(12) % 6 / 4, {"reference": 0.25}, False),
    ],
)
def test_numbers_are_groups_if_they_are_codes(values, options, is_continuous):
    sheet = {"sample": np.arange(12).repeat(3), "group": values.repeat(3)}
    units = units_of(sheet, replicate=None, **options)
    assert (units.predictor is not None, units.replicate) == (is_continuous, "sample")


def test_a_predictor_that_varies_in_each_sample_is_compared_within_them():
    sample = np.arange(4).repeat(10)
    units = units_of({"sample": sample, "group": np.arange(40) / 2}, replicate=None)
    assert units.stratum.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert units.group[units.of_cell].tolist() == ([0] * 5 + [1] * 5) * 4


def test_genes_that_move_with_a_dose_are_found_with_their_slopes(model, order):
    doses = np.linspace(0, 1, 8)
    molecules = experiment([WEIGHTS + dose * (MOVED - WEIGHTS) for dose in doses], n_cells=10)
    table = model.compare(molecules.assign(dose=70 * doses[molecules["sample"]]), "dose")
    assert (called(table) < 10).sum() >= 7
    assert (called(table) >= 10).sum() <= 1
    assert table.loc[0, ["reference", "group"]].tolist() == pytest.approx([15, 55])
    slopes = shifts(table)[:10] / 40
    assert np.abs(70 * slopes - (MOVED - WEIGHTS)[:10, order]).mean() < 0.08


def test_the_number_of_molecules_as_a_predictor_moves_nothing(model, few):
    kept = np.geomspace(0.05, 1, 40)[few["cell"] // 5 * 7 % 40]
    chosen = (np.random.default_rng(9).random(len(few)) < kept) & (few["gene"].cat.codes >= 10)
    found = model.comparison(few.assign(kept=kept)[chosen], "kept", "cell")
    assert found.continuous
    assert len(called(found.table)) == len(called(found.overall)) == 0


def test_a_measure_of_the_fit_is_a_predictor_for_the_fitted_cells_only(model, few):
    found = model.comparison(few, "area")
    areas = model.cells_["area"].iloc[model.cells_.index.astype(int) % 5 == 0]
    assert areas.min() < found.table["reference"][0] < areas.mean() < found.table["group"][0]
    with pytest.raises(fl.InputError, match="Project the model on them"):
        model.compare(few.assign(x=few["x"] + 500), "area")


def test_distances_are_to_the_nearest_cell_of_the_type_in_the_same_sample():
    cells = pd.DataFrame({"sample": list("aaaabbc"), "kind": list("TBTBBTB")})
    centres = np.array([[0, 0], [3, 4], [20, 0], [18, 0], [0, 1], [0, 8], [0, 0]], float)
    for name in ("distance_to:T", "distance_to:kind=T"):
        distances = distances_to(name, cells, centres)
        assert distances == pytest.approx([np.nan, 5, np.nan, 2, 7, np.nan, np.nan], nan_ok=True)
    with pytest.raises(fl.InputError, match="No cell has 'NK'"):
        distances_to("distance_to:NK", cells, centres)
    with pytest.raises(fl.InputError, match="Name one, as in distance_to:kind=T"):
        distances_to("distance_to:T", cells.assign(other="T"), centres)


@pytest.fixture(scope="module")
def breast(public_data):
    """Real cells in six samples, of which every other is treated; and a model of one factor."""
    molecules = pd.read_parquet(public_data / "cells/tidy/xenium_breast_3d.parquet")
    molecules["sample"] = pd.factorize(molecules["cell"])[0] % 6
    molecules["treated"] = molecules["sample"] % 2 == 1
    return molecules, fl.FISHFactor(1, spillover="keep").fit(molecules)


def test_a_move_of_all_genes_is_found_with_one_factor(breast):
    molecules, model = breast
    found = model.comparison(move_into_nucleus(molecules, molecules["treated"] / 2), "treated")
    overall, outside = found.overall.set_index("measure"), 1 - molecules["in_nucleus"].mean()
    assert (overall["q_value"] < 0.05).all()
    assert overall.loc["nuclear_fraction", "shift"] == pytest.approx(outside / 2, abs=0.04)
    assert overall.loc["radial_position", "shift"] < 0
    assert found.table["p_value"].isna().all()
    assert "one factor" in found.cautions[0]


@pytest.mark.parametrize("change", ["abundance of a pattern", "all abundance", "one gene moves"])
def test_a_change_of_abundance_or_of_one_gene_is_no_overall_change(change):
    weights = np.repeat([[0.9, 0.1], [0.1, 0.9]], 10, axis=0)
    moved, amounts = weights.copy(), np.ones((2, 20))
    if change == "abundance of a pattern":
        amounts[1, :10] = 6
    if change == "one gene moves":
        moved[-1], amounts[:, -1] = (0.9, 0.1), 10
    options = {"patterns": ("nucleus", "cytoplasm"), "molecules": 500}
    molecules = simulate_samples([weights, moved], amounts, 30, **options)
    if change == "all abundance":
        lots = np.random.default_rng(10).random(len(molecules))
        molecules = molecules[(molecules["sample"] == 0) | (lots < 0.1)]
    overall = fl.FISHFactor(1).fit(molecules).comparison(molecules, "sample").overall
    assert overall["p_value"].item() > 0.05


def test_an_even_spread_has_a_radial_position_of_one_half_in_cells_of_any_shape():
    drawn = fl.simulate_cells(8, 1, molecules=3000, patterns=["uniform"], elongation=5)
    molecules = drawn.molecules.assign(half=drawn.molecules["cell"].cat.codes % 2)
    found = fl.FISHFactor(1).fit(molecules).comparison(molecules, "half", outlines=drawn.outlines)
    assert found.groups["radial_position"].tolist() == pytest.approx([0.5, 0.5], abs=0.015)
    # The nuclei's radii are 0.36 to 0.46 of the cells'.
    assert found.groups["nuclear_fraction"].between(0.36**2, 0.46**2).all()


def test_sparse_cell_types_have_shifts_that_are_shares_and_hold_the_level(public_data):
    molecules = pd.read_parquet(public_data / "cells/tidy/merscope_mouse_brain.parquet")
    model = fl.FISHFactor(3).fit(molecules)
    types = model.cells_["type"]
    lot = pd.Series(np.random.default_rng(0).permutation(types), types.index, name="lot")
    table = model.compare(molecules.join(lot, on="cell"), "lot")
    tested = table.dropna()
    assert 100 < len(tested) == table["p_value"].count()
    assert tested["molecules"].min() >= 20
    assert np.abs(shifts(tested)).sum(axis=1).max() <= 2 + 1e-9
    assert shifts(tested).sum(axis=1) == pytest.approx(0, abs=1e-9)
    assert (tested["p_value"] < 0.05).mean() < 0.08


@pytest.mark.parametrize("name", ["merfish_u2os_30cells", "xenium_breast_3d"])
def test_real_cells_split_at_random_do_not_differ(public_data, name):
    molecules = pd.read_parquet(public_data / f"cells/tidy/{name}.parquet")
    model, cell = fl.FISHFactor(3).fit(molecules), pd.factorize(molecules["cell"])[0]
    halves = (np.random.default_rng(seed).permutation(cell.max() + 1) % 2 for seed in range(4))
    tables = [model.compare(molecules.assign(half=half[cell]), "half") for half in halves]
    assert (pd.concat(tables)["p_value"].dropna() < 0.05).mean() < 0.07


def test_a_gene_spread_out_in_real_cells_is_found(public_data):
    molecules = pd.read_parquet(public_data / "cells/tidy/seqfish_3t3_15cells_161genes.parquet")
    treated = pd.factorize(molecules["cell"])[0] % 2 == 1
    # In half of the cells, this gene takes the places of molecules drawn at random.
    gene = molecules["gene"].astype(str)
    drawn = shuffle_genes(molecules)["gene"] == "Thbs1"
    gene = gene.mask(treated & drawn, "Thbs1")[~treated | drawn | (gene != "Thbs1")]
    table = molecules.assign(gene=gene, treated=treated).loc[gene.index]
    result = fl.FISHFactor(3).fit(table).compare(table, "treated").set_index("gene")
    assert result["p_value"].idxmin() == "Thbs1"
    assert result.loc["Thbs1", "q_value"] < 0.05


def test_labels_held_by_arrow_give_the_same_comparison(model, few):
    arrow = few.astype({"sample": "int64[pyarrow]"})
    pd.testing.assert_frame_equal(
        model.compare(arrow, "condition", "sample"), model.compare(few, "condition", "sample")
    )


def test_a_gene_with_no_molecules_spoils_no_other(model, molecules, found):
    absent = model.weights_.index[50]
    table = model.compare(molecules[molecules["gene"] != absent], "condition", "sample")
    assert table.loc[table["p_value"].isna(), "gene"].tolist() == [absent]
    assert called(table).tolist() == called(found.table).tolist()


def test_groups_that_share_no_gene_are_refused(model, molecules):
    own = molecules["gene"].cat.codes % 2 == molecules["condition"].cat.codes
    with pytest.raises(fl.InputError, match="No gene has molecules in enough samples"):
        model.compare(molecules[own], "condition", "sample")
