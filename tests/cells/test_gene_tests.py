from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial import KDTree
from scipy.stats import kstest

import factorloom as fl
from factorloom import test_genes
from factorloom.backend import Backend
from factorloom.cells.differential import gene_tests
from factorloom.cells.differential.gene_sums import gene_sums
from factorloom.cells.experiments import repeat_detections, shuffle_genes
from factorloom.cells.geometry.blocks import Imaging
from factorloom.cells.store import CellStore, Selection
from factorloom.tissue.origins import read_whole

WORDS = {
    "nucleus": "nuclear",
    "perinuclear": "perinuclear",
    "cytoplasm": "cytoplasmic",
    "edge": "peripheral",
    "focus": "polar",
    "uniform": "even",
}


def holds_its_level(p_values):
    """The test is conservative for genes of few molecules, whose scores are bounded."""
    return 0.005 < (p_values < 0.05).mean() < 0.07 and (p_values < 0.001).mean() < 0.004


def one_gene_a_cell(molecules, genes):
    own = np.take(genes, pd.factorize(molecules["cell"])[0] % len(genes))
    return molecules[molecules["gene"].astype(str) == own]


@pytest.fixture(scope="module")
def six():
    """Six genes, each with one pattern."""
    options = {"patterns": list(WORDS), "weights": np.eye(6), "abundance": np.ones(6)}
    cells = fl.simulate_cells(24, molecules=600, **options)
    names = dict(zip(cells.weights.index, WORDS, strict=True))
    return cells.molecules.assign(gene=cells.molecules["gene"].map(names)), cells.outlines


def shuffled_p_values(molecules, repeats, **options):
    tables = [test_genes(shuffle_genes(molecules, seed), **options) for seed in range(repeats)]
    return pd.concat(tables)["p_value"].dropna()


def ten_patterned(pattern, share, n_cells, molecules, **options):
    weights = np.tile([1.0, 0], (100, 1))
    weights[:10] = 1 - share, share
    options |= {"patterns": ("uniform", pattern), "weights": weights, "abundance": np.ones(100)}
    return fl.simulate_cells(n_cells, molecules=molecules, **options).molecules


def test_the_moments_are_those_of_every_possible_draw():
    # One cell of 12 molecules for each way to give 3 of them to gene "a". Some lie close.
    random = np.random.default_rng(0)
    x, y = np.repeat([[0, 1, 0.3, 0.4], [0, 0, 1, 0.4]], 3, axis=1) + random.normal(
        0, 0.005, (2, 12)
    )
    draws = [np.isin(np.arange(12), chosen) for chosen in combinations(range(12), 3)]
    cells = pd.DataFrame({"x": np.tile(x, len(draws)), "y": np.tile(y, len(draws))})
    cells["gene"], cells["cell"] = np.where(np.ravel(draws), "a", "b"), cells.index // 12
    store = CellStore(read_whole(fl.read_molecules(cells), Backend()), Selection(None, 0, 4, 2))
    groups = np.arange(len(draws))
    blocks = [
        gene_sums(Imaging(), 2, groups, "others", store.points(b)) for b in range(len(store.plan))
    ]
    sums = sum(blocks[1:], blocks[0]).others.sums
    # The scores of radius, of the middle and of the edge; and the close pairs.
    for statistic in (*sums["gradients"][::2].swapaxes(0, 1)[[0, 2, 3]], sums["patches"][::2, 1]):
        value, mean, variance, _ = statistic.T
        assert variance[0] > 0
        assert [value.mean(), value.var()] == pytest.approx([mean[0], variance[0]], abs=2e-3)
    value, mean, _, third = sums["gradients"][::2, 2].T
    assert np.mean((value - mean) ** 3) == pytest.approx(third[0], abs=1e-4)
    assert sums["patches"][::2, -1, 0].mean() == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("against", ["auto", "even"])
def test_each_pattern_gets_its_word(six, against):
    table = test_genes(six[0], outlines=six[1], against=against).set_index("gene")
    assert table["pattern"].to_dict() == WORDS
    assert set(table["against"]) == {"others" if against == "auto" else "even"}
    # An even gene does differ from these others.
    assert (table.loc["uniform", "q_value"] < 0.05) == (against == "auto")


def test_one_gene_in_each_cell_is_enough(six):
    table = test_genes(one_gene_a_cell(six[0], list(WORDS)), outlines=six[1]).set_index("gene")
    assert table["pattern"].to_dict() == WORDS
    assert set(table["against"]) == {"even"}


def test_genes_that_are_all_nuclear_are_not_called_and_still_named():
    cells = fl.simulate_cells(5, 4, molecules=300, patterns=["nucleus"])
    table = test_genes(cells.molecules, outlines=cells.outlines)
    assert (table["q_value"] > 0.05).all()
    assert set(table["pattern"]) == {"nuclear"}


def test_fractions_and_profiles_are_those_of_the_outlines(six):
    molecules, outlines = six
    rings = outlines.groupby(["cell", "kind"], observed=True)[["x", "y"]]
    shapes = rings.apply(shapely.Polygon).unstack().loc[molecules["cell"]]
    inside = shapely.contains_xy(shapes["nucleus"].to_numpy(), molecules["x"], molecules["y"])
    own = (molecules["gene"] == "uniform").to_numpy()
    others = pd.Series(inside[~own]).groupby(molecules["cell"][~own].to_numpy()).mean()
    area = (shapely.area(shapes["nucleus"]) / shapely.area(shapes["cell"]))[own].mean()
    for against, expected in (("others", others[molecules["cell"][own]].mean()), ("even", area)):
        row = (
            test_genes(molecules, outlines=outlines, against=against)
            .set_index("gene")
            .loc["uniform"]
        )
        assert row["nuclear_fraction"] == pytest.approx(inside[own].mean())
        assert row["expected_nuclear_fraction"] == pytest.approx(expected, abs=0.005)
    assert row["density_1"] == pytest.approx(inside[own].mean() / area, rel=0.03)


def test_the_profiles_intervals_cover_an_even_spread():
    cells = fl.simulate_cells(20, 200, molecules=1000, patterns=["uniform"])
    table = test_genes(cells.molecules, outlines=cells.outlines)
    low, high = (table.filter(regex=f"density.*_{end}").to_numpy() for end in ("low", "high"))
    assert 0.92 < np.mean((low < 1) & (high > 1)) < 0.98


def test_a_gene_in_the_arms_of_a_cell_is_in_protrusions():
    random = np.random.default_rng(0)
    shape = shapely.union(shapely.Point(0, 0).buffer(5), shapely.box(-16, -0.8, 16, 0.8))
    x, y = random.uniform([-16, -5], [16, 5], (6000, 2)).T
    table = pd.DataFrame({"x": x, "y": y, "cell": np.arange(6000) % 4})
    table["gene"] = np.where((abs(x) > 9) & (random.random(6000) < 0.5), "tip", "other")
    ring = pd.DataFrame(shapely.get_coordinates(shape), columns=["x", "y"])
    outlines = pd.concat([ring.assign(cell=cell) for cell in range(4)])
    found = test_genes(table[shapely.contains_xy(shape, x, y)], outlines=outlines)
    assert found.set_index("gene").loc["tip", "pattern"] == "protrusion"


def test_groups_are_tested_as_if_each_were_given_alone(six):
    molecules, outlines = six
    kind = np.array(["a", "b", None])[molecules["cell"].cat.codes % 3]
    table = test_genes(molecules.assign(kind=kind), outlines=outlines, by="kind")
    assert table["kind"].tolist() == ["a"] * 6 + ["b"] * 6
    alone = test_genes(molecules[kind == "b"], outlines=outlines)
    columns = ["gene", "pattern", "molecules", "nuclear_fraction", "expected_nuclear_fraction"]
    pd.testing.assert_frame_equal(table[columns][6:].reset_index(drop=True), alone[columns])


@pytest.mark.parametrize("wrong", [{"by": "absent"}, {"against": "all"}, {"merge_repeats": "yes"}])
def test_a_wrong_setting_is_named(six, wrong):
    with pytest.raises(fl.InputError, match=repr(*wrong.values())):
        test_genes(six[0], **wrong)


@pytest.mark.parametrize(("n_genes", "n_focal"), [(1, 1), (3, 3), (20, 5)])
def test_tight_foci_are_named_and_merged_only_on_request(n_genes, n_focal):
    options = {"molecules": 64 * n_genes, "patterns": ["uniform"], "abundance": np.ones(n_genes)}
    cells = fl.simulate_cells(20, n_genes, **options)
    table, random = cells.molecules.copy(), np.random.default_rng(0)
    places, focal = table[["x", "y"]].to_numpy(float, copy=True), cells.weights.index[:n_focal]
    for (_, gene), rows in table.groupby(["cell", "gene"], observed=True).indices.items():
        if gene in focal:
            foci = rows[:32].reshape(4, 8)
            places[foci] = random.normal(places[foci[:, :1]], 0.05, (4, 8, 2))
    table[["x", "y"]] = places
    found = test_genes(table, outlines=cells.outlines).set_index("gene")
    assert found["molecules"].sum() == len(table)
    assert list(found.index[found["pattern"] == "foci"]) == list(focal)
    if n_genes == 1:
        merged = test_genes(table, outlines=cells.outlines, merge_repeats=True)
        assert merged["molecules"].sum() == pytest.approx(len(table) - 20 * 28, rel=0.15)
        assert merged.loc[0, "pattern"] == "even"


def test_the_molecules_of_a_row_with_a_count_are_no_focus():
    table = fl.simulate_cells(20, 30, molecules=300, patterns=["uniform"]).molecules
    assert (test_genes(table.assign(count=1 + table.index % 3))["q_value"] > 0.05).all()


def test_repeats_are_kept_on_request(tmp_path):
    once = fl.simulate_cells(4, 10, molecules=300).molecules
    table = repeat_detections(once, 2, 0.02)
    assert test_genes(table)["molecules"].sum() == pytest.approx(len(once), rel=0.05)
    fl.FISHFactor(1, merge_repeats=False).fit(table).save(tmp_path / "model.h5")
    model = fl.load(tmp_path / "model.h5")
    assert (
        model.genes_["molecules"].sum() == model.test_genes(table)["molecules"].sum() == len(table)
    )


@pytest.mark.parametrize(("extra", "decimals"), [(0, 6), (2, 6), (0, 0)])
def test_even_genes_that_are_alone_have_no_pattern(extra, decimals):
    cells = fl.simulate_cells(300, 1, molecules=60, patterns=["uniform"])
    table = repeat_detections(cells.molecules, extra, 0.05).round(decimals)
    found = test_genes(table.assign(gene=table["cell"].cat.codes // 2), outlines=cells.outlines)
    assert (found["p_value"] < 0.05).mean() < 0.07
    assert found["p_value"].median() < 0.8
    assert set(found["pattern"]) == {"even"}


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
    assert holds_its_level(shuffled_p_values(table, repeats))


@pytest.mark.parametrize("extra", [0.01, 2])
def test_repeated_detections_are_no_pattern(extra):
    molecules = fl.simulate_cells(200, 300, molecules=200).molecules
    tables = [
        test_genes(repeat_detections(shuffle_genes(molecules, seed), extra, 0.05, seed))
        for seed in range(5)
    ]
    assert holds_its_level(pd.concat(tables)["p_value"].dropna())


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
    assert (table["pattern"] == "top").all()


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
    table = test_genes(
        fl.simulate_cells(3, molecules=300).molecules.assign(gene="only"), against="others"
    )
    assert table[["p_value", "q_value"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("name", "repeats"),
    [("merfish_u2os_30cells", 6), ("xenium_breast_3d", 5), ("merscope_mouse_brain", 3)],
)
def test_real_cells_with_shuffled_genes_have_no_pattern(public_data, name, repeats):
    molecules = pd.read_parquet(public_data / f"cells/tidy/{name}.parquet")
    assert holds_its_level(shuffled_p_values(molecules, repeats))


def test_u2os_genes_lie_as_they_are_known_to(public_data):
    molecules = pd.read_parquet(public_data / "cells/tidy/merfish_u2os_30cells.parquet")
    table = test_genes(molecules).set_index("gene")
    assert (table.loc[["MALAT1", "THBS1", "TLN1"], "q_value"] < 1e-20).all()
    assert table["outward"].idxmin() == "MALAT1"
    known = {"MALAT1": "nuclear", "THBS1": "perinuclear", "TLN1": "cytoplasmic"}
    assert table["pattern"][list(known)].to_dict() == known
    alone = test_genes(one_gene_a_cell(molecules, list(known)))
    assert alone.set_index("gene")["pattern"].to_dict() == known
    # Most molecules are detected several times, which would give every gene a pattern.
    assert (table["q_value"] > 0.05).sum() > 20
    nearest = KDTree(molecules[["x", "y"]]).query(molecules[["x", "y"]], 2)[1][:, 1]
    genes = molecules["gene"].to_numpy()
    assert (genes[nearest] == genes).mean() > 0.5


def test_neat1_is_nuclear_in_crowded_cells_with_repeats(public_data):
    table = test_genes(public_data / "cells/vendor/cosmx_legacy_lung12").set_index("gene")
    assert table.loc["NEAT1", "q_value"] < 0.01
    assert table.loc["NEAT1", "pattern"] == "nuclear"
