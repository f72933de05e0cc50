from pathlib import Path

import pandas as pd
import pytest
from scipy.io import mmread

import factorloom as fl
from factorloom.cli import cells as cell_commands

pytestmark = pytest.mark.filterwarnings("error:A figure could not be drawn")


@pytest.fixture(scope="module")
def tissue():
    return fl.simulate_tissue(300, 60, 3, molecules=100)


@pytest.fixture
def table(run, tissue):
    table = tissue.molecules.assign(
        gene=tissue.molecules["gene"].cat.rename_categories("<b>{}".format)
    )
    table.to_parquet("m.parquet")
    return table


def counts_in(folder):
    genes, cells = (
        pd.read_csv(f"{folder}/{name}.tsv.gz", sep="\t", header=None)[0]
        for name in ("features", "barcodes")
    )
    return pd.DataFrame(mmread(f"{folder}/matrix.mtx.gz").toarray().T, cells, genes)


def test_clean_writes_counts_molecules_and_a_report(run, table):
    assert "went back to the neighbour" in run("cells", "clean", "m.parquet", "-o", "out").out
    assert {path.name for path in Path("out").iterdir()} == set(cell_commands.CLEAN_FILES)
    model, counts = fl.load("out/model.h5"), counts_in("out")
    assert counts.to_numpy().dtype.kind == "i"
    assert (counts == model.counts_).all(axis=None)
    molecules, origins = pd.read_parquet("out/molecules.parquet"), model.origins(table)
    assert molecules["row"].tolist() == list(range(len(table)))
    assert molecules["native"].astype(float).equals(origins["native"])
    for name, expected in {"segmented_cell": table["cell"], "cell": origins["cell"]}.items():
        assert molecules[name].astype(object).equals(expected.astype(object))
    page = Path("out/report.html").read_text("utf-8")
    assert "&lt;b&gt;gene" in page
    assert "<b>gene" not in page
    assert page.count("<img") == 4


def test_clean_takes_known_types_a_filter_and_a_saved_model(run, table, tissue):
    tissue.cells[["type"]].to_csv("types.csv")
    given = "--cells", "types.csv", "--types", "type", "--where", "type=type_2"
    run("cells", "clean", "m.parquet", *given, "-o", "first")
    assert list(counts_in("first").index) == list(tissue.cells.query("type == 'type_2'").index)
    table[table["x"] > 40].to_parquet("other.parquet")
    run("cells", "clean", "other.parquet", "--model", "first/model.h5", "-o", "second")
    types = pd.read_csv("second/cells.csv", index_col="cell")["type"]
    assert (types == tissue.cells["type"][types.index]).mean() > 0.9
    both = "--types", "type", "--n-types", "3"
    assert "only one of" in run("cells", "clean", "m.parquet", *both, "-o", "no", status=1).err


def test_a_rule_means_the_users_column_and_a_failed_one_leaves_nothing(run, table, tissue):
    tissue.cells.assign(type=tissue.cells["x"] < 50)[["type"]].to_csv("sheet.csv")
    command = "cells", "clean", "m.parquet", "--cells", "sheet.csv", "-o", "out", "--where"
    assert "No cell has" in run(*command, "type=type_1", status=1).err
    run(*command, "type=True")
    assert len(counts_in("out")) == (tissue.cells["x"] < 50).sum()
    fit = "cells", "fit", "m.parquet", "-o", "out", "--overwrite"
    assert "results of a cleaning" in run(*fit, status=1).err


def test_fit_and_compare_use_the_types_that_were_found(run, table, monkeypatch):
    monkeypatch.setattr(fl, "write_cell_report", lambda *_, **__: None)
    fit = "cells", "fit", "m.parquet", "-k", "2", "--max-iter", "5"
    assert "Spill-over between 3 cell types" in run(*fit, "-o", "all").out
    assert len(pd.read_csv("all/types.csv")) == 3
    run("cells", "compare", "all/model.h5", "m.parquet", "--by", "type", "-o", "compared")
    # A marker that type_1 lacks is compared with the next type.
    references = pd.read_csv("compared/comparison.csv")["reference"].value_counts()
    assert list(references.index) == ["type_1", "type_2"]
    run(*fit, "--where", "type=type_2", "-o", "one")
    assert set(pd.read_csv("one/cells.csv")["type"]) == {"type_2"}
    assert "spill-over;" not in run(*fit, "--spillover", "keep", "-o", "kept").out
    assert "type" not in pd.read_csv("kept/cells.csv")
    run("cells", "project", "kept/model.h5", "m.parquet", "-o", "projected")
    assert "spill-over" not in fl.load("projected/model.h5").dropped_
    assert "auto, keep or" in run(*fit, "--spillover", "off", "-o", "no", status=1).err
