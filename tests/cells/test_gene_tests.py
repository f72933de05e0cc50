from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.stats import kstest

import factorloom as fl
from factorloom import test_genes
from factorloom.backend import Backend
from factorloom.cells.differential import gene_tests
from factorloom.cells.differential.gene_tests import null_statistics, spaced_out
from factorloom.cells.experiments import repeat_detections, shuffle_genes
from factorloom.cells.geometry.blocks import Imaging, prepare_block
from factorloom.cells.kernels import positions_of
from factorloom.cells.store import CellStore, Selection
from factorloom.tissue.origins import read_whole


def first_block(molecules):
    store = CellStore(read_whole(fl.read_molecules(molecules), Backend()), Selection(None, 0, 4, 2))
    return prepare_block(store.points(0), Imaging())


def shuffled_p_values(molecules, repeats, **options):
    tables = [test_genes(shuffle_genes(molecules, seed), **options) for seed in range(repeats)]
    return pd.concat(tables)["p_value"].dropna()


def ten_patterned(pattern, share, n_cells, molecules, **options):
    weights = np.tile([1.0, 0], (100, 1))
    weights[:10] = 1 - share, share
    options |= {"patterns": ("uniform", pattern), "weights": weights, "abundance": np.ones(100)}
    return fl.simulate_cells(n_cells, molecules=molecules, **options).molecules


def test_the_moments_are_those_of_every_possible_draw():
    # One cell of 12 molecules for each way to give 3 of them to gene "a".
    lattice = np.indices((4, 3)).reshape(2, -1) + np.random.default_rng(0).normal(0, 0.05, (2, 12))
    cell = pd.DataFrame({"x": lattice[0], "y": lattice[1], "cell": 0})
    draws = [
        null_statistics(first_block(cell.assign(gene=np.where(own, "a", "b"))), 2, 0)
        for own in (np.isin(np.arange(12), chosen) for chosen in combinations(range(12), 3))
    ]
    cosines = np.array([draw.cosines[0, 0] for draw in draws])
    assert cosines.mean(axis=0) == pytest.approx(0, abs=1e-9)
    expected = draws[0].variance[0] * np.eye(3)
    assert np.cov(cosines.T, ddof=0) == pytest.approx(expected, abs=1e-9)
    pairs = np.array([draw.pairs[0, 0, 0] for draw in draws])
    assert [pairs.mean(), pairs.var()] == pytest.approx(draws[0].pairs[0, 0, 1:3])


def test_molecules_are_spaced_out_whatever_their_genes():
    molecules = fl.simulate_cells(1, molecules=500).molecules
    kept = []
    for table in (molecules, shuffle_genes(molecules)):
        block = first_block(table)
        places = positions_of(spaced_out(block, 0.5)[0][0])[:0:-1].T
        kept.append(places * block.extents.boxes.sides[0])
    assert np.array_equal(*kept)
    assert 0.75 <= pdist(kept[0]).min() < 0.77


def test_combined_p_values_are_uniform():
    p_values = np.random.default_rng(0).random((3, 5000))
    combined = gene_tests.combine(p_values, np.array([[3.0], [0.5], [0]]))[0]
    assert kstest(combined, "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("n_cells", "n_genes", "molecules", "repeats"),
    [(15, 100, 2000, 15), (300, 300, 60, 6), (100, 5000, 100, 1)],
    ids=["dense", "sparse", "rare genes"],
)
def test_shuffled_genes_have_no_pattern(n_cells, n_genes, molecules, repeats):
    table = fl.simulate_cells(n_cells, n_genes, molecules=molecules).molecules
    p_values = shuffled_p_values(table, repeats)
    assert 0.03 < (p_values < 0.05).mean() < 0.07
    assert (p_values < 0.001).mean() < 0.004


@pytest.mark.parametrize("extra", [0.01, 2])
def test_repeated_detections_are_no_pattern(extra):
    molecules = fl.simulate_cells(200, 300, molecules=200).molecules
    tables = [
        test_genes(repeat_detections(shuffle_genes(molecules, seed), extra, 0.05, seed))
        for seed in range(5)
    ]
    assert 0.03 < (pd.concat(tables)["p_value"] < 0.05).mean() < 0.07


@pytest.mark.parametrize(("pattern", "sign"), [("nucleus", -1), ("edge", 1)])
def test_a_shared_pattern_shows_in_cells_with_one_molecule_of_the_gene(pattern, sign):
    table = test_genes(ten_patterned(pattern, 0.4, 500, 100))
    assert (table["q_value"][:10] < 0.05).all()
    assert set(table["p_value"].nsmallest(10).index) == set(range(10))
    assert (sign * table["outward"][:10] > 0.1).all()


def test_a_focus_shows_though_it_lies_anywhere_and_crowds_nothing():
    # Each gene keeps to its own sector of each cell, and together they fill the cell evenly.
    random = np.random.default_rng(0)
    cell = np.repeat(np.arange(30), 400)
    radius, turn = np.sqrt(random.random(len(cell))), random.random(len(cell))
    sector = ((turn + random.random(30)[cell]) % 1 * 10).astype(int)
    gene = np.where(random.random(len(cell)) < 0.25, sector, random.integers(20, size=len(cell)))
    x, y = radius * np.cos(2 * np.pi * turn), radius * np.sin(2 * np.pi * turn)
    table = test_genes(pd.DataFrame({"x": x, "y": y, "gene": gene, "cell": cell}))
    focal = table[table["gene"].astype(int) < 10]
    assert (focal["q_value"] < 1e-4).all()
    assert (focal["evidence"] == "patches").all()
    assert focal["clustering"].min() > table["clustering"].drop(focal.index).max()


def test_depth_is_tested_in_three_dimensions_only():
    molecules = ten_patterned("apical", 0.6, 20, 1000, dimensions=3)
    assert (test_genes(molecules)["q_value"] < 0.05).sum() <= 1
    table = test_genes(molecules, dimensions=3)[:10]
    assert (table["q_value"] < 0.05).all()
    assert (table["evidence"] == "depth").all()


def test_every_way_of_asking_gives_the_same_table():
    molecules = fl.simulate_cells(12, 20, molecules=500).molecules
    table = test_genes(molecules)
    pd.testing.assert_frame_equal(test_genes(molecules.sample(frac=1), n_jobs=1), table)
    model = fl.FISHFactor(3)
    pd.testing.assert_frame_equal(model.test_genes(molecules), table)
    assert model.fit(molecules, test_genes=True).genes_["q_value"].tolist() == list(
        table["q_value"]
    )
    assert "q_value" not in model.project(molecules).genes_


def test_a_fit_says_when_it_tested_a_sample_of_the_cells(monkeypatch):
    monkeypatch.setattr(gene_tests, "SAMPLED_MOLECULES", 1)
    molecules = fl.simulate_cells(30, 10).molecules
    model = fl.FISHFactor(3).fit(molecules, test_genes=True)
    used = test_genes(molecules, max_molecules=10_000).attrs["n_cells"]
    assert used < 30
    assert f"Genes were tested for a pattern on a sample of {used} cells." in model.notes_


def test_a_gene_with_nothing_to_be_compared_with_is_not_tested():
    table = test_genes(fl.simulate_cells(3, molecules=300).molecules.assign(gene="only"))
    assert table[["p_value", "q_value"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("name", "repeats"),
    [("merfish_u2os_30cells", 6), ("xenium_breast_3d", 5), ("merscope_mouse_brain", 3)],
)
def test_real_cells_with_shuffled_genes_have_no_pattern(public_data, name, repeats):
    molecules = pd.read_parquet(public_data / f"cells/tidy/{name}.parquet")
    assert 0.03 < (shuffled_p_values(molecules, repeats) < 0.05).mean() < 0.07


def test_u2os_genes_lie_as_they_are_known_to(public_data):
    molecules = pd.read_parquet(public_data / "cells/tidy/merfish_u2os_30cells.parquet")
    table = test_genes(molecules).set_index("gene")
    assert (table.loc[["MALAT1", "THBS1", "TLN1"], "q_value"] < 1e-20).all()
    assert table["outward"].idxmin() == "MALAT1"
    # Most molecules are detected several times, which would give every gene a pattern.
    assert (table["q_value"] > 0.05).sum() > 20
    nearest = KDTree(molecules[["x", "y"]]).query(molecules[["x", "y"]], 2)[1][:, 1]
    genes = molecules["gene"].to_numpy()
    assert (genes[nearest] == genes).mean() > 0.5
