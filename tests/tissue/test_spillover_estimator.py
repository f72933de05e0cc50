import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import factorloom as fl
from factorloom import streaming
from factorloom.tissue import cleaning, layout
from factorloom.tissue import origins as passes

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_the_tables_add_up(tissue, spill, origins):
    table, cells = tissue.molecules, spill.cells_
    assigned = table["cell"].notna()
    expected = pd.crosstab(origins["cell"][assigned], table["gene"][assigned], dropna=False)
    assert (spill.counts_ == expected.loc[cells.index, spill.genes_].to_numpy()).all(axis=None)
    assert spill.counts_.sum(axis=1).equals(cells["cleaned"])
    assert spill.counts_.sum().sum() + sum(spill.dropped_.values()) == len(table)
    assert spill.flows_.sum().sum() == (assigned & (origins["native"] < 0.5)).sum()
    assert (origins["native"][~assigned] == 0).all()
    assert origins["type"][~assigned].notna().any()


@pytest.mark.parametrize("learning_on_a_sample", [False, True])
def test_neither_tiles_rows_nor_threads_change_a_bit(tissue, monkeypatch, learning_on_a_sample):
    # Whole coordinates tie, which an order must settle too.
    table = tissue.molecules.assign(**(4 * tissue.molecules[["x", "y", "z"]]).round())
    if learning_on_a_sample:
        monkeypatch.setattr(cleaning, "LEARNING_CELLS", 400)
    whole = fl.Spillover(n_jobs=1).fit(table)
    expected, fit = whole.origins(table), fl.FISHFactor(2, max_iter=2).fit(table)
    monkeypatch.setattr(layout, "TILE_MOLECULES", 9000)
    monkeypatch.setattr(streaming, "BATCH_ROWS", 25_000)
    monkeypatch.setattr(streaming, "MOST_HELD", 100_000)
    shuffled = table.sample(frac=1, random_state=0).astype({"gene": object, "cell": object})
    tiled = fl.Spillover(n_jobs=3).fit(shuffled)
    assert_frame_equal(tiled.origins(shuffled).sort_index(), expected, check_exact=True)
    for name in ("counts_", "cells_", "profiles_", "examples_"):
        assert_frame_equal(getattr(tiled, name), getattr(whole, name), check_exact=True)
    assert fl.FISHFactor(2, max_iter=2).fit(shuffled).weights_.equals(fit.weights_)


def test_finished_tiles_are_not_judged_again(tissue, spill, monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "TILE_MOLECULES", 30_000)
    fl.Spillover().fit(tissue.molecules, work_dir=tmp_path)
    first = sorted(tmp_path.iterdir())
    first[0].unlink()
    calls, run = [], passes._run
    monkeypatch.setattr(passes, "_run", lambda *given: calls.append(1) or run(*given))
    assert fl.Spillover().fit(tissue.molecules, work_dir=tmp_path).counts_.equals(spill.counts_)
    assert len(calls) == 1 < len(first)
    fl.Spillover().fit(tissue.molecules[1:], work_dir=tmp_path)
    assert not set(first) & set(tmp_path.iterdir())


@pytest.mark.parametrize("column", ["sample", "fov", "input", "nothing"])
def test_sections_that_share_coordinates_are_no_neighbours(tissue, origins, column):
    table = tissue.molecules.astype({"cell": object})
    other = table.assign(x=table["y"], y=table["x"], cell="other " + table["cell"])
    given = pd.concat([table.assign(part="a"), other.assign(part="b")], ignore_index=True)
    given = [table, other] if column == "input" else given.rename(columns={"part": column})
    model = fl.Spillover().fit(given)
    native = model.origins(given)["native"][: len(table)]
    assert any("on top of each other" in note for note in model.notes_) == (column == "nothing")
    assert native.corr(origins["native"]) > (0.93 if column == "nothing" else 0.98)


def test_units_of_length_and_depth_do_not_matter(tissue, origins):
    table = tissue.molecules.astype(dict.fromkeys("xyz", float))
    table = table.assign(x=9.4 * table["x"] + 1e7, y=9.4 * table["y"], z=table["z"] // 1)
    assert fl.Spillover().fit(table).origins(table)["native"].corr(origins["native"]) > 0.98


def test_origins_has_a_row_for_each_row_given(tissue, spill, origins):
    controls = tissue.molecules[:5].assign(gene="NegControlProbe_1")
    table = pd.concat([controls, tissue.molecules]).set_axis(np.arange(len(origins) + 5)[::-1])
    found = spill.origins(table)
    assert found.index.equals(table.index)
    assert (found["native"][:5] == 0).all()
    assert_frame_equal(found[5:].reset_index(drop=True), origins)


def test_given_types_are_kept_and_the_rest_filled_in(tissue):
    truth = tissue.cells["type"].astype(object).replace({"type_1": "T, CD4"})
    model = fl.Spillover().fit(tissue.molecules, types=truth.mask(np.arange(len(truth)) % 3 == 0))
    agrees = model.cells_["type"].astype(object) == truth
    assert agrees[np.arange(len(truth)) % 3 > 0].all()
    assert agrees.mean() > 0.97
    by_column = tissue.molecules.assign(kind=tissue.molecules["cell"].astype(object).map(truth))
    lent = fl.Spillover().fit(by_column, types="kind")
    fit = fl.FISHFactor(1, spillover=lent).fit(tissue.molecules)
    assert (fit.cells_["type"].astype(object) == truth[fit.cells_.index]).all()


@pytest.mark.parametrize(
    ("types", "message"),
    [("absent", "absent"), ({"x": "T"}, "names no cell"), ([1, 2], "column's name")],
)
def test_types_that_cannot_be_used_are_refused(tissue, types, message):
    with pytest.raises(fl.InputError, match=message):
        fl.Spillover().fit(tissue.molecules, types=types)


def test_a_saved_model_cleans_another_section_and_finds_its_new_type(tissue, tmp_path):
    table, kind = tissue.molecules, tissue.origins["type"]
    holder = table["cell"].map(tissue.cells["type"])
    left = table[(table["x"] < table["x"].median()) & (holder != "type_3") & (kind != "type_3")]
    first = fl.Spillover().fit(left)
    first.save(tmp_path / "spill.h5")
    loaded = fl.load(tmp_path / "spill.h5")
    for name in ("counts_", "cells_", "types_", "profiles_", "flows_", "examples_"):
        assert_frame_equal(getattr(loaded, name), getattr(first, name))
    assert_frame_equal(loaded.origins(left), first.origins(left))

    fewer_genes = table[table["gene"] != "gene_001"]
    other = loaded.project(fewer_genes)
    assert (len(first.types_), len(other.types_)) == (7, 8)
    assert (
        other.cells_["type"].astype(str)[first.cells_.index] == first.cells_["type"]
    ).mean() > 0.95
    assert (np.array(tissue.score(loaded.origins(table)["native"])) > [0.75, 0.96]).all()
    corner = table[(table["x"] < 60) & (table["y"] < 60)]
    assert 0.6 < loaded.origins(corner)["native"].mean() < 0.95
    with pytest.raises(fl.InputError, match="other genes"):
        loaded.project(table.assign(gene=table["gene"].str.upper()))


def test_sparse_cells_are_left_as_they_are(tmp_path):
    table = fl.simulate_tissue(200, molecules=8).molecules
    model = fl.Spillover().fit(table)
    assert not model.judged_
    assert "could not be judged" in model.notes_[-1]
    assert model.count_matrix_.sum() == table["cell"].notna().sum()
    assert model.origins(table)["native"].equals(1.0 * table["cell"].notna().rename("native"))
    model.save(tmp_path / "spill.h5")
    fl.write_spillover_report(fl.load(tmp_path / "spill.h5"), tmp_path / "report.html")


def test_cultured_cells_are_fitted_as_before():
    for cells in (
        fl.simulate_cells(60, 20, molecules=200),
        fl.simulate_painted(60, 20, intensity=30),
    ):
        auto, keep = (fl.FISHFactor(2, spillover=s).fit(cells.molecules) for s in ("auto", "keep"))
        assert auto.weights_.equals(keep.weights_)
        assert auto.cells_.equals(keep.cells_)
        assert auto.types_ is None


def test_filters_apply_after_the_cleaning(tissue, spill, tmp_path):
    table, genes = tissue.molecules, spill.genes_[:60]
    whole = fl.FISHFactor(2, max_iter=3).fit(table)
    assert whole.cells_["type"].equals(spill.cells_["type"][whole.cells_.index])
    assert whole.cells_["molecules"].sum() + sum(whole.dropped_.values()) == len(table)
    expected = spill.cells_["foreign_share"] @ spill.cells_["molecules"]
    assert whole.dropped_["spill-over"] == pytest.approx(expected, rel=0.02)
    part = fl.FISHFactor(2, max_iter=3, genes=genes).fit(
        table, cells=lambda c: c["type"] == "type_2"
    )
    assert set(part.cells_["type"]) == {"type_2"}
    assert part.dropped_["spill-over"] == whole.dropped_["spill-over"]

    whole.save(tmp_path / "model.h5")
    loaded = fl.load(tmp_path / "model.h5")
    assert loaded.project(table).cells_["molecules"].equals(whole.cells_["molecules"])


def test_a_users_own_type_column_keeps_its_meaning(tissue):
    table = tissue.molecules.assign(type=tissue.molecules["cell"].cat.codes % 2)
    model = fl.FISHFactor(1).fit(table, cells=lambda cells: cells["type"] == 1)
    assert set(model.cells_["type"]) == {1}
    assert model.cells_["type_found"].nunique() == 8


def test_cleaned_counts_become_a_layer(spill):
    anndata = pytest.importorskip("anndata")
    cells, genes = [*spill.cells_.index[:9][::-1], "other"], ["other", *spill.genes_[:20]]
    adata = anndata.AnnData(obs=pd.DataFrame(index=cells), var=pd.DataFrame(index=genes))
    fl.annotate_cells(adata, spill)
    expected = spill.counts_.reindex(cells, columns=genes, fill_value=0)
    np.testing.assert_array_equal(adata.layers["factorloom_counts"].toarray(), expected)
    assert list(adata.obs["factorloom_type"][:9]) == list(spill.cells_["type"][cells[:9]])
    assert adata.obs["factorloom_foreign_share"].isna().tolist() == [False] * 9 + [True]


def test_a_label_that_the_genes_contradict_does_not_empty_its_cell(tissue, spill):
    labels = tissue.cells["type"].astype(object)
    labels.iloc[::5], labels.iloc[1::50] = "Unknown", "type_1"
    model = fl.Spillover().fit(tissue.molecules, types=labels)
    assert model.cells_["type"].astype(object).equals(labels)
    assert any("contradict" in note for note in model.notes_)
    for rows in (slice(None, None, 5), slice(1, None, 50)):
        assert (
            model.cells_["cleaned"].iloc[rows].sum()
            > 0.9 * spill.cells_["cleaned"].iloc[rows].sum()
        )


def test_cells_without_a_label_can_be_of_other_types(tissue):
    model = fl.Spillover().fit(
        tissue.molecules, types=tissue.cells["type"][lambda t: t == "type_3"]
    )
    assert len(model.types_) == 8


def test_repeated_detections_do_not_confirm_each_other(tissue):
    table = tissue.molecules.assign(count=3)
    assert tissue.score(fl.Spillover().fit(table).origins(table)["native"])[1] > 0.96


def test_fragments_do_not_stop_the_cleaning_of_whole_cells(tissue):
    table = tissue.molecules.astype({"cell": object})
    first = table.groupby("cell").cumcount()
    table["cell"] = table["cell"].mask(first < 4, table["cell"] + (first // 2).astype(str))
    assert tissue.score(fl.Spillover().fit(table).origins(table)["native"])[0] > 0.7


def test_slips_are_refused(tissue, tmp_path):
    with pytest.raises(fl.InputError, match="for each molecule"):
        fl.Spillover().fit(tissue.molecules, types=tissue.origins["type"])
    tissue.molecules.to_parquet(path := tmp_path / "molecules.parquet")
    with pytest.raises(fl.InputError, match="is an input"):
        fl.Spillover().fit(path, write_to=path)
