"""What a default fit must recover, from simulated cells and from real ones."""

import numpy as np
import pandas as pd
import pytest
import shapely
from painted import patterns, stored_cells
from scipy.optimize import linear_sum_assignment

import factorloom as fl
from factorloom.cells.experiments import repeat_detections, shuffle_genes


def mean_scores(cases, n_factors=3):
    return np.mean([case.score(fl.FISHFactor(n_factors).fit(case.molecules)) for case in cases], 0)


def matched(first, second):
    """The second table's columns in the order of the first's, and their correlations."""
    agreement = np.corrcoef(first.T, second.loc[first.index].T)[: first.shape[1], first.shape[1] :]
    rows, columns = linear_sum_assignment(-agreement)
    return second.columns[columns], agreement[rows, columns]


def tidy(public_data, name):
    return pd.read_parquet(public_data / f"cells/tidy/{name}.parquet")


@pytest.fixture(scope="module")
def thousand():
    cells = fl.simulate_painted(1000, 100, patterns=patterns())
    return cells, fl.FISHFactor(3).fit(cells.molecules)


def test_single_cells_of_the_authors_simulator(public_data):
    weight_r, factor_r = mean_scores(stored_cells(public_data, f"one_100_{i}") for i in range(5))
    assert weight_r >= 0.70 and factor_r >= 0.88


def test_twenty_cells_of_the_authors_simulator(public_data):
    weight_r, factor_r = mean_scores([stored_cells(public_data, "twenty_100")])
    assert weight_r >= 0.987 and factor_r >= 0.94


def test_a_thousand_painted_cells(thousand):
    cells, model = thousand
    weight_r, factor_r = cells.score(model)
    assert model.converged_ and weight_r >= 0.998 and factor_r >= 0.96


@pytest.mark.parametrize("seed", range(5))
def test_a_thousand_cells_of_a_hundred_molecules(seed):
    cells = fl.simulate_painted(1000, 100, intensity=2.6, patterns=patterns(), random_state=seed)
    assert matched(cells.weights, fl.FISHFactor(3).fit(cells.molecules).weights_)[1].mean() >= 0.95


def test_elongated_cells_with_a_nucleus_a_hard_edge_and_a_focus():
    cases = (fl.simulate_cells(elongation=2.5, random_state=seed) for seed in range(10, 13))
    weight_r, factor_r = mean_scores(cases)
    assert weight_r >= 0.98 and factor_r >= 0.92


@pytest.mark.parametrize("seed", [0, 1])
def test_ten_factors_are_found_from_any_seed(seed):
    cells = fl.simulate_painted(60, 100, 10, patterns=patterns(), random_state=0)
    model = fl.FISHFactor(10, random_state=seed).fit(cells.molecules)
    assert matched(cells.weights, model.weights_)[1].min() > 0.7


def test_projecting_unseen_cells_is_as_good_as_fitting_them():
    cells = fl.simulate_painted(40, patterns=patterns(), random_state=3)
    seen = cells.molecules["cell"].cat.codes < 20
    projected = fl.FISHFactor(3).fit(cells.molecules[seen]).project(cells.molecules[~seen])
    fitted = fl.FISHFactor(3).fit(cells.molecules[~seen])
    assert cells.score(projected)[1] >= cells.score(fitted)[1] - 0.01


@pytest.mark.parametrize("case", ["simulated", "merfish_u2os_30cells"])
def test_weights_depend_on_neither_seed_nor_units_nor_origin(case, request):
    if case == "simulated":
        molecules = fl.simulate_cells(20).molecules
    else:
        molecules = tidy(request.getfixturevalue("public_data"), case).astype(
            {"x": float, "y": float}
        )
    weights = fl.FISHFactor(3).fit(molecules).weights_
    moved = molecules.assign(x=molecules["x"] * 137 + 1e6, y=molecules["y"] * 137 - 3e5)
    for other in (fl.FISHFactor(3, random_state=1).fit(molecules), fl.FISHFactor(3).fit(moved)):
        assert matched(weights, other.weights_)[1].min() >= 0.999


def test_intervals_cover_the_truth():
    cells = fl.simulate_painted(20, 100, patterns=patterns(), random_state=5)
    model = fl.FISHFactor(3).fit(cells.molecules)
    order = matched(cells.weights, model.weights_)[0]
    errors = (model.weights_[order] - cells.weights.to_numpy()) / model.weights_sd_[order]
    assert 0.9 < (errors.abs() < 1.96).mean(axis=None) < 0.99

    points = cells.points[: 5 * 2500]
    true = cells.factors[: len(points)].reshape(5, 2500, 3)
    true = (true / true.mean(axis=1, keepdims=True)).reshape(-1, 3)
    errors = (model.factors_at(points)[order] - true) / model.factors_sd_at(points)[order]
    assert 0.85 < (errors.abs() < 1.96).mean(axis=None) < 0.99


def test_rare_genes_stay_near_the_middle_and_are_marked():
    abundance = np.where(np.arange(400) < 50, 200, 1)
    cells = fl.simulate_painted(10, 400, intensity=60, random_state=2)
    keep = np.random.default_rng(0).random(len(cells.molecules)) * 100
    molecules = cells.molecules[keep < abundance[cells.molecules["gene"].cat.codes]]
    model = fl.FISHFactor(3).fit(molecules)
    rare = model.genes_["molecules"] < 5
    assert rare.sum() > 200
    assert (model.weights_[rare].max(axis=1) > 0.95).mean() < 0.01
    assert not model.genes_.loc[rare, "well_determined"].any()
    sd = model.genes_["largest_sd"]
    assert sd[model.genes_["molecules"] > 200].max() < sd[rare].min()


def test_perinuclear_genes_part_from_cytoplasmic_ones_in_3t3_cells(public_data):
    model = fl.FISHFactor(2).fit(tidy(public_data, "seqfish_3t3_225cells_8genes"))
    for labels in (model.genes_["leading_factor"], model.gene_clusters()):
        groups = {frozenset(group.index) for _, group in labels.groupby(labels)}
        assert groups == {
            frozenset({"Col1a1", "Fn1", "Bgn", "Fbln2", "Emp1"}),
            frozenset({"Myh9", "Hnrnpf", "Tagln2"}),
        }


def test_the_papers_genes_in_two_3t3_cells(public_data):
    paper = pd.read_csv(
        public_data / "cells/reference/fishfactor_3t3_weights.csv", index_col="gene"
    )
    molecules = tidy(public_data, "seqfish_3t3_2cells_205genes")[["x", "y", "gene", "cell"]]
    molecules = molecules[molecules["gene"].isin(paper.index)]
    held = np.arange(len(molecules)) % 5 == 0
    model = fl.FISHFactor(3).fit(molecules[~held])
    assert model.score(molecules[held]) > -11.55
    assert model.weights_.corrwith(paper.filter(like="cytoplasm").squeeze()).max() >= 0.9


@pytest.mark.parametrize("columns", [[], ["in_nucleus"]])
def test_factors_of_u2os_cells_follow_fractionation_scores(public_data, columns):
    scores = pd.read_csv(public_data / "cells/reference/xia2019_u2os_scores.csv", index_col="gene")
    molecules = tidy(public_data, "merfish_u2os_30cells").drop(columns=columns)
    weights = fl.FISHFactor(3).fit(molecules).weights_
    assert weights.corrwith(scores["er_score"]).max() >= 0.85
    assert weights.corrwith(scores["nucleus_score"], method="spearman").max() >= 0.62
    assert weights.loc["MALAT1"].max() >= 0.85


@pytest.mark.parametrize("n_factors", [1, 2, 3, 5])
def test_auto_finds_the_number_of_factors(n_factors):
    cells = fl.simulate_painted(60, 50, n_factors, patterns=patterns(), random_state=n_factors)
    model = fl.FISHFactor().fit(cells.molecules)
    assert model.n_factors_ == n_factors
    assert model.rank_evidence_["chosen"].idxmax() == n_factors < model.rank_evidence_.index.max()


@pytest.mark.parametrize("shapes", [("nucleus", "cytoplasm"), ("nucleus", "cytoplasm", "focus")])
def test_auto_does_not_count_a_factor_that_only_sharpens_an_edge(shapes):
    cells = fl.simulate_cells(30, molecules=800, patterns=shapes, random_state=11)
    assert fl.FISHFactor().fit(cells.molecules, outlines=cells.outlines).n_factors_ == len(shapes)


def test_auto_finds_a_pattern_of_two_genes_in_a_hundred():
    nuclear = np.random.default_rng(2).beta(0.4, 0.4, 100)
    weights = np.c_[nuclear, 1 - nuclear, np.zeros(100)]
    weights[:2] = 0.1, 0.2, 0.7
    cells = fl.simulate_cells(30, molecules=1000, weights=weights, abundance=np.ones(100))
    assert fl.FISHFactor().fit(cells.molecules, outlines=cells.outlines).n_factors_ == 3


def test_auto_is_not_fooled_by_repeated_detections():
    once = fl.simulate_cells(20, molecules=1000, patterns=["uniform"]).molecules
    model = fl.FISHFactor().fit(repeat_detections(once, 2, 0.04))
    assert model.n_factors_ == 1
    assert model.cells_["molecules"].sum() == pytest.approx(len(once), rel=0.05)


def test_auto_on_u2os_cells_as_given_and_shuffled(public_data):
    molecules = tidy(public_data, "merfish_u2os_30cells")
    assert 3 <= fl.FISHFactor().fit(molecules).n_factors_ <= 6
    assert fl.FISHFactor().fit(shuffle_genes(molecules)).n_factors_ == 1


def test_auto_reports_no_factor_that_every_gene_has_left(public_data):
    model = fl.FISHFactor().fit(tidy(public_data, "seqfish_3t3_225cells_8genes"))
    assert model.weights_.max().min() > 0.02
    np.testing.assert_allclose(model.weights_.sum(axis=1), 1)
    assert model.rank_evidence_["chosen"].idxmax() == model.n_factors_ >= 2


def test_auto_finds_one_factor_in_shuffled_tissue(public_data):
    molecules = shuffle_genes(tidy(public_data, "xenium_breast_3d"))
    assert fl.FISHFactor().fit(molecules).n_factors_ == 1


@pytest.mark.parametrize("in_planes", [False, True])
def test_factors_that_differ_only_in_depth(in_planes):
    cells = fl.simulate_cells(15, patterns=["apical", "basal", "nucleus"], dimensions=3)
    z = cells.molecules["z"]
    molecules = cells.molecules.assign(z=np.floor((z + 3) * 7 / 6) if in_planes else 500 * z)
    model = fl.FISHFactor(3, dimensions=3).fit(molecules)
    assert matched(cells.weights, model.weights_)[1].min() >= 0.95
    assert any(("planes 1 apart" if in_planes else "continuous") in note for note in model.notes_)


def test_nuclei_halve_the_factor_error_of_sparse_cells():
    cells = fl.simulate_cells(300, 50, molecules=100, patterns=["nucleus", "perinuclear", "edge"])
    nuclei = fl.read_outlines(cells.outlines).nuclei[cells.molecules["cell"].astype(str)]
    flags = shapely.contains_xy(nuclei.to_numpy(), cells.molecules["x"], cells.molecules["y"])

    def error(molecules, outlines=None):
        return 1 - cells.score(fl.FISHFactor(3).fit(molecules, outlines=outlines))[1]

    without = error(cells.molecules)
    assert error(cells.molecules, cells.outlines) < without / 2
    assert error(cells.molecules.assign(in_nucleus=flags)) < 0.75 * without


@pytest.mark.parametrize(
    "name", ["merfish_u2os_30cells", "seqfish_3t3_2cells_205genes", "xenium_breast_3d"]
)
def test_outlines_of_cells_and_nuclei_raise_held_out_density(public_data, name):
    molecules = tidy(public_data, name)
    held = np.random.default_rng(0).random(len(molecules)) < 0.2
    bare = molecules[~held].drop(columns="in_nucleus")
    informed = fl.FISHFactor(3).fit(bare, outlines=tidy(public_data, f"{name}_outlines"))
    assert informed.score(molecules[held]) > fl.FISHFactor(3).fit(bare).score(molecules[held])
