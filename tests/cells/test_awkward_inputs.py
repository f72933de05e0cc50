"""Trouble that real files bring, from the file to the fitted model."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import factorloom as fl

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DATA = fl.simulate_cells(6, 10, molecules=400, patterns=["nucleus", "edge"], abundance=np.ones(10))
TABLE = DATA.molecules.astype({"gene": str, "cell": str})
NUMBER = DATA.molecules["cell"].cat.codes.to_numpy().astype(int)
LOOSE = TABLE.sample(300, random_state=0).assign(x=lambda rows: rows["x"].to_numpy()[::-1])


def fit(source, **options):
    return fl.FISHFactor(2).fit(source, **options)


def assert_as_if_clean(model, n_dropped):
    clean = fit(TABLE)
    assert sorted(model.cells_["molecules"]) == sorted(clean.cells_["molecules"])
    assert sum(model.dropped_.values()) == n_dropped
    pd.testing.assert_frame_equal(model.weights_, clean.weights_, atol=5e-3)


def test_cosmx_ids_start_again_in_each_field(tmp_path):
    ids = TABLE.assign(fov=NUMBER // 3 + 1, cell_ID=NUMBER % 3 + 1)
    table = pd.concat([ids, LOOSE.assign(fov=1, cell_ID=0)]).drop(columns="cell")
    table = table.rename(columns={"x": "x_global_px", "y": "y_global_px", "gene": "target"})
    table.assign(x_local_px=0, y_local_px=0).to_csv(tmp_path / "run_tx_file.csv", index=False)
    assert_as_if_clean(fit(tmp_path), 300)


def test_long_ids_stay_apart_beside_an_empty_one(tmp_path):
    ids = (1997283000004200106 + NUMBER).astype(str)
    pd.concat([TABLE.assign(cell=ids), LOOSE[:1].assign(cell="")]).to_csv(tmp_path / "m.csv")
    model = fit(tmp_path / "m.csv")
    assert set(model.cells_.index) == set(ids)
    assert_as_if_clean(model, 1)


def test_merscope_uses_global_coordinates_without_blanks(tmp_path):
    parts = TABLE.assign(cell=NUMBER), LOOSE.assign(cell=-1), LOOSE.assign(cell=1, gene="Blank-7")
    table = pd.concat(parts).rename(columns={"x": "global_x", "y": "global_y", "cell": "cell_id"})
    table = table.assign(barcode_id=0, global_z=0, x=1.0, y=1.0, fov=0)
    table.to_csv(tmp_path / "detected_transcripts.csv")
    assert_as_if_clean(fit(tmp_path), 600)


def test_xenium_with_binary_genes_and_unassigned_rows(tmp_path):
    parts = TABLE, LOOSE.assign(cell="UNASSIGNED"), LOOSE.assign(gene="NegControlProbe_00042")
    table = pd.concat(parts).assign(gene=lambda rows: rows["gene"].str.encode("utf-8"))
    names = {"x": "x_location", "y": "y_location", "gene": "feature_name", "cell": "cell_id"}
    table.rename(columns=names).assign(qv=40.0).to_parquet(tmp_path / "transcripts.parquet")
    assert_as_if_clean(fit(tmp_path), 600)


def test_a_cell_without_a_nucleus_is_fitted():
    model = fit(TABLE, outlines=DATA.outlines.query("kind == 'cell' or cell != 'cell_2'"))
    assert len(model.cells_) == 6
    assert (model.radii_at(TABLE).isna() == (TABLE["cell"] == "cell_2")).all()


@pytest.mark.parametrize(("dimensions", "note"), [(2, "z was not used"), (3, "z was used")])
def test_z_with_flat_outlines(dimensions, note):
    table = TABLE.assign(z=np.arange(len(TABLE)) % 4)
    model = fl.FISHFactor(2, dimensions=dimensions).fit(table, outlines=DATA.outlines)
    assert any(note in sentence for sentence in model.notes_)
    assert len(model.cells_) == 6


def test_broken_outlines_are_repaired_or_estimated():
    rings = DATA.outlines.query("kind == 'cell'").groupby("cell", observed=True)
    shapes = {cell: ring[["x", "y"]].to_numpy() for cell, ring in rings}
    shapes["cell_1"] = shapes["cell_1"][:2]
    shapes["cell_2"] = shapes["cell_2"][[0, 2, 1, *range(3, 40)]]
    split, holed = (shapely.Polygon(shapes[name]) for name in ("cell_3", "cell_4"))
    shapes["cell_3"] = split - shapely.box(split.centroid.x, -999, split.centroid.x + 1, 999)
    shapes["cell_4"] = holed - holed.centroid.buffer(1)
    model = fit(TABLE, outlines=shapes)
    np.testing.assert_allclose(model.cells_["area"], 100 * np.pi, rtol=0.2)
    assert DATA.score(model)[0] > 0.95
    assert (
        "Cells with no outline, whose extent was estimated from the molecules: 1." in model.notes_
    )


def test_tiny_and_collinear_cells_are_skipped():
    sizes = {"one": 1, "two": 2, "three": 3, "line": 30}
    along = np.concatenate([np.arange(size) for size in sizes.values()])
    tiny = {"x": along, "y": 2 * along, "cell": np.repeat(list(sizes), list(sizes.values()))}
    model = fit(pd.concat([TABLE, pd.DataFrame(tiny).assign(gene="gene_01")]))
    assert set(model.skipped_cells_.index) == set(sizes)
    assert "one line" in model.skipped_cells_["line"]
    assert_as_if_clean(model, 36)


@pytest.mark.parametrize("scale", [(1, -1), (4.7, 4.7)])
def test_mirrored_or_rescaled_outlines_are_refused(scale):
    outlines = DATA.outlines.assign(x=DATA.outlines.x * scale[0], y=DATA.outlines.y * scale[1])
    with pytest.raises(fl.InputError, match="lie outside"):
        fit(TABLE, outlines=outlines)


def test_one_giant_among_sparse_cells_takes_bounded_memory():
    sparse = fl.simulate_cells(300, 5000, molecules=40).molecules
    giant = fl.simulate_cells(1, 5000, molecules=100_000).molecules.assign(cell="giant")
    table = pd.concat([sparse, giant])
    fit(TABLE)  # compiling is not what is measured
    tracemalloc.start()
    model = fl.FISHFactor(3, max_iter=3).fit(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.cells_.loc["giant", "molecules"] > 95_000
    assert peak < 100e6  # rows as wide as the giant's would take 240 MB
    assert len(model.examples_) < 50_000


def test_a_count_is_fitted_whole_where_rows_at_one_place_are_repeats():
    counts = np.arange(len(TABLE)) % 3
    counted, repeated = fit(TABLE.assign(count=counts)), fit(TABLE.loc[TABLE.index.repeat(counts)])
    assert counted.genes_["molecules"].sum() == counts.sum()
    assert repeated.dropped_["repeated detection"] >= np.count_nonzero(counts == 2)
    np.testing.assert_allclose(counted.weights_, repeated.weights_, atol=0.05)


def test_runs_keep_their_cells_apart_and_a_smaller_panel_is_no_evidence():
    smaller = TABLE[TABLE["gene"] > "gene_03"]
    model = fit({"a": TABLE, "b": smaller.assign(x=-smaller["x"])})
    assert model.cells_["sample"].value_counts().to_dict() == {"a": 6, "b": 6}
    alone = fit(TABLE).weights_[:3].to_numpy()
    together = model.weights_[:3].to_numpy()
    assert min(abs(together - alone).max(), abs(together[:, ::-1] - alone).max()) < 0.05


LABELS = st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=6)


@settings(max_examples=10)
@given(
    n_factors=st.sampled_from([1, 2, 5, "auto"]),
    dimensions=st.sampled_from([2, 3]),
    n_cells=st.integers(1, 4),
    outlined=st.booleans(),
    label=LABELS,
    seed=st.integers(0, 99),
)
def test_a_saved_model_comes_back_whole(
    tmp_path_factory, n_factors, dimensions, n_cells, outlined, label, seed
):
    data = fl.simulate_cells(n_cells, 12, molecules=300, dimensions=dimensions, random_state=seed)
    genes = data.molecules["gene"].cat.rename_categories(lambda gene: gene + label)
    table = data.molecules.assign(gene=genes, kind=f"k{label}")
    model = fl.FISHFactor(n_factors, dimensions=dimensions, max_iter=4, random_state=seed)
    model.fit(table, outlines=data.outlines if outlined else None)
    path = tmp_path_factory.mktemp("saved") / "model.h5"
    model.save(path)
    loaded = fl.load(path)
    assert loaded.get_params() == model.get_params()
    del model.cells_["kind"]  # The input's own columns are not saved.
    for name, value in vars(model).items():
        if isinstance(value, pd.DataFrame):
            pd.testing.assert_frame_equal(getattr(loaded, name), value)
        elif isinstance(value, pd.Series):
            assert getattr(loaded, name).to_dict() == value.to_dict()
        elif name.endswith("_"):
            np.testing.assert_equal(getattr(loaded, name), value)
    assert loaded.log_density(table).equals(model.log_density(table))
    assert loaded.project(table).cells_.equals(model.project(table).cells_)


def test_samples_need_genes_in_common_if_only_through_a_third():
    table = fl.simulate_cells(9, 20, molecules=1000, abundance=np.ones(20)).molecules
    third, low = table["cell"].cat.codes // 3, table["gene"].cat.codes < 10
    apart = {"a": table[(third == 0) & low], "b": table[(third == 1) & ~low]}
    with pytest.raises(fl.InputError, match=r"too few genes in common with '[ab]'"):
        fl.FISHFactor(3).fit(apart)
    assert len(fl.FISHFactor(3).fit({**apart, "c": table[third == 2]}).cells_) == 9


def test_samples_of_few_molecules_are_not_taken_for_other_panels():
    table = fl.simulate_cells(3, 5000, molecules=60).molecules
    assert len(fl.FISHFactor().fit(table.assign(sample=table["cell"])).cells_) == 3
