import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import factorloom as fl
from factorloom.cells.experiments import repeat_detections, shuffle_genes

PURE = np.tile(np.eye(3), (8, 1))


@pytest.fixture(scope="module")
def molecules():
    """24 equally common genes, each of one factor alone."""
    return fl.simulate_cells(15, molecules=1000, weights=PURE, abundance=np.ones(24)).molecules


@pytest.fixture(scope="module")
def model(molecules):
    return fl.FISHFactor(3).fit(molecules)


def called(table):
    return table.loc[table["q_value"] < 0.05, ["gene_1", "gene_2"]].to_numpy().tolist()


def beside(molecules, host, guest, error, share=0.2, **changes):
    """With further molecules of `guest` next to a share of those of `host`."""
    guests = molecules[molecules["gene"] == host].sample(frac=share, random_state=0)
    x, y = np.random.default_rng(0).normal(0, error, (2, len(guests)))
    guests = guests.assign(gene=guest, x=guests["x"] + x, y=guests["y"] + y, **changes)
    return pd.concat([molecules, guests], ignore_index=True)


def test_genes_that_share_a_factor_are_not_called_and_a_planted_pair_is(model, molecules):
    table = model.gene_pairs(molecules)
    assert len(table) == 24 * 23 // 2
    assert called(table) == []
    assert table["observed"].sum() / table["expected"].sum() == pytest.approx(1, abs=0.03)
    first, second = model.weights_.index[[2, 9]]
    assert called(model.gene_pairs(beside(molecules, first, second, 0.1))) == [[first, second]]


def test_counts_agree_with_all_distances(molecules):
    """With one factor, a neighbour's chance to be close is the close share of the neighbours."""
    few = molecules[molecules["cell"] == "cell_01"]
    table = fl.FISHFactor(1).fit(few).gene_pairs(few, radius=0.5)
    distance, gene = cdist(few[["x", "y"]], few[["x", "y"]]), few["gene"].to_numpy(str)
    alike = gene[:, None] == gene
    close, around = (~alike & (distance <= reach) for reach in (0.5, 2))
    chance = close.sum(axis=1) / np.maximum(around.sum(axis=1), 1)
    for row in table.iloc[::7].itertuples():
        both = np.ix_(gene == row.gene_1, gene == row.gene_2)
        assert row.observed == close[both].sum()
        expected = (around * (chance[:, None] + chance) / 2)[both].sum()
        # Positions are rounded, which moves an odd molecule across a neighbourhood's edge.
        assert row.expected == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize(("extra", "error"), [(0.5, 0.02), (5, 0.15), (5, 0.6)])
def test_repeats_and_foci_of_single_genes_make_no_pairs(model, molecules, extra, error):
    clustered = repeat_detections(molecules[:: round(1 + extra)], extra, error)
    table = model.gene_pairs(clustered)
    assert called(table) == []
    assert (table["p_value"] < 0.05).mean() < 0.07


def test_a_misread_at_one_spot_is_no_pair(model, molecules):
    misread = beside(molecules, *model.weights_.index[:2], 0.01)
    misread = repeat_detections(misread, 0.5, 0.01)
    assert called(model.gene_pairs(misread)) == []
    with pytest.raises(fl.InputError, match="may be one molecule"):
        model.gene_pairs(misread, radius=0.01)


def test_order_units_threads_and_choice_of_genes_change_nothing(model, molecules):
    table = model.gene_pairs(molecules)
    other = molecules.sample(frac=1, random_state=0).eval("x = x * 8").eval("y = y * 8")
    genes = model.weights_.index[[20, 3, 7]]
    chosen = fl.FISHFactor(3, n_jobs=1).fit(other).gene_pairs(other, genes=genes)
    same = table[table["gene_1"].isin(genes) & table["gene_2"].isin(genes)]
    columns = ["observed", "expected", "p_value"]
    np.testing.assert_allclose(chosen[columns], same[columns], rtol=1e-3)
    assert chosen.attrs["radius"] == pytest.approx(8 * table.attrs["radius"])


def test_in_three_dimensions_one_above_the_other_is_not_together():
    molecules = fl.simulate_cells(
        15, molecules=1000, patterns=["uniform"], weights=np.ones((20, 1)),
        abundance=np.ones(20), dimensions=3,
    ).molecules  # fmt: skip
    model = fl.FISHFactor(1, dimensions=3).fit(molecules)
    a, b, c, d = model.weights_.index[:4]
    low, high = molecules["z"].agg(["min", "max"])
    planted = beside(molecules, a, b, 0.1, share=0.4)
    planted = beside(
        planted, c, d, 0.1, share=0.4, z=lambda t: low + (t["z"] - (low + high) / 2) % (high - low)
    )
    assert called(model.gene_pairs(planted)) == [[a, b]]


def test_what_cannot_be_tested_is_refused(model, molecules):
    with pytest.raises(fl.InputError, match="radius must be"):
        model.gene_pairs(molecules, radius=0)
    with pytest.raises(fl.InputError, match="no gene 'ACTB'"):
        model.gene_pairs(molecules, genes=["ACTB", model.weights_.index[0]])
    two = fl.FISHFactor(1, genes=model.weights_.index[:2]).fit(molecules)
    with pytest.raises(fl.InputError, match="at least three genes"):
        two.gene_pairs(molecules)


def test_shuffled_real_cells_have_no_pairs(public_data):
    molecules = shuffle_genes(pd.read_parquet(public_data / "cells/tidy/merfish_mop_3d.parquet"))
    table = fl.FISHFactor(1).fit(molecules).gene_pairs(molecules)
    assert called(table) == []
    assert (table["p_value"] < 0.001).mean() < 0.001
