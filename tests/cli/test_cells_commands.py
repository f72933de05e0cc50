from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import factorloom as fl

pytestmark = pytest.mark.filterwarnings("error:A figure could not be drawn")
FIT = "cells", "fit", "m.csv", "-o", "out", "-k", "2"


@pytest.fixture(scope="module")
def data():
    return fl.simulate_cells(8, 12, molecules=400, patterns=["nucleus", "edge"])


@pytest.fixture
def table(run, data):
    data.molecules.to_csv("m.csv", index=False)
    return data.molecules.astype({"gene": str, "cell": str})


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(fl, "write_cell_report", lambda *_, **__: None)


def result(name, folder="out"):
    return pd.read_csv(Path(folder, name), index_col=0, dtype={"cell": str})


def test_fit_writes_what_python_finds(run, data, table):
    tiny = pd.DataFrame({"x": [0, 1], "y": [0, 1], "gene": "gene_01", "cell": "=tiny"})
    pd.concat([table, tiny]).to_csv("m.csv", index=False)
    data.outlines.to_parquet("o.parquet")
    said = run(*FIT, "--outlines", "o.parquet", "--threads", 1).out
    assert "is nuclear" in said
    assert Path("out/weights.csv").read_text().startswith("gene,factor_1,factor_2\n")
    expected = fl.FISHFactor(2).fit(table, outlines=data.outlines)
    np.testing.assert_allclose(result("weights.csv"), expected.weights_, atol=1e-3)
    assert result("skipped_cells.csv")["reason"].to_dict() == {"'=tiny": "fewer than 10 molecules"}
    assert len(result("cells.csv")) == 8
    assert "Subcellular patterns" in Path("out/report.html").read_text()
    assert "--overwrite" in run(*FIT, status=1).err


def test_project_keeps_the_weights(run, table, no_report):
    run(*FIT, "--where", "cell!=cell_1,cell_2")
    said = run("cells", "project", "out/model.h5", "m.csv", "-o", "new", "--where", "cell=cell_1")
    assert "projected" in said.out
    assert result("weights.csv", "new").equals(result("weights.csv"))
    assert result("cells.csv", "new").index.tolist() == ["cell_1"]


def test_projecting_another_panel_names_the_cause(run, table, no_report):
    run(*FIT)
    other = table["gene"].astype(str).mask(table.index % 100 > 0, "other")
    table.assign(gene=other).to_csv("other.csv")
    said = run("cells", "project", "out/model.h5", "other.csv", "-o", "new", status=1)
    assert "genes are in the model, and no cell has the 10 molecules" in said.err


def test_a_flag_can_be_compared_as_a_number(run, table, no_report):
    pd.DataFrame({"cell": ["cell_1", "cell_2"], "keep": [True, False]}).to_parquet("sheet.parquet")
    run(*FIT, "--cells", "sheet.parquet", "--where", "keep>0")
    assert result("cells.csv").index.tolist() == ["cell_1"]


def test_a_sheet_filters_cells_and_reaches_the_results(run, table, no_report):
    sheet = {"cell": table["cell"].unique(), "Type": ["T, CD4", "B"] * 4}
    sheet["size"] = ["NA", "", "2", "3", "4", "1 495", "6", "7"]
    pd.DataFrame(sheet).to_csv("sheet.csv", index=False)
    run(*FIT, "--cells", "sheet.csv", "--where", "type=T, CD4", "--where", "size>=2")
    assert result("cells.csv")["size"].to_dict() == {"cell_3": 2, "cell_5": 4, "cell_7": 6}


@pytest.mark.parametrize(
    "listed",
    [
        "gene_01\ngene_02\ngene_03\n",
        "\ufeffGene\r\ngene_01\r\n gene_02\r\n\r\ngene_03",
        "gene_01, gene_02, gene_03\n",
        "score;gene\n1;gene_01\n2;gene_02\n3;gene_03\n",
        '"","x"\n"1","gene_01"\n"2","gene_02"\n"3","gene_03"\n',
    ],
)
def test_genes_come_from_a_file_or_a_list(run, table, no_report, listed):
    Path("genes.txt").write_text(listed, encoding="utf-8", newline="")
    said = run(*FIT, "--genes", "genes.txt", "--genes", "gene_04,typo").out
    assert result("weights.csv").index.tolist() == [f"gene_0{n}" for n in (1, 2, 3, 4)]
    assert "the input lacks: 'typo'." in said


def test_the_advice_in_a_message_works(run, table, no_report):
    table.rename(columns={"gene": "what"}).assign(z=np.nan).to_csv("m.csv", index=False)
    assert "--column gene=NAME" in run(*FIT, status=1).err
    run(*FIT, "--column", "gene=what", "--column", "z=")
    assert len(result("weights.csv")) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--min-mean-count", "9999"], "Lower --min-mean-count"),
        (["-k", "0"], "--factors must be"),
        (["-k", "13"], "more factors (13) than genes (12)"),
        (["--dimensions", "3"], "needs a z column"),
        (["--where", "cell=cell_99"], "No cell has 'cell_99'"),
        (["--where", "sample>3"], "needs numbers"),
        (["--column", "gene"], "ROLE=NAME"),
        (["--genes", "absent.txt"], "does not exist"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(run, table, options, message):
    assert message in run(*FIT, *options, status=1).err
    assert not Path("out").exists()


def test_a_bad_folder_fails_before_the_fit(run, table, monkeypatch):
    monkeypatch.setattr(fl.FISHFactor, "fit", None)
    assert "Cannot write" in run("cells", "fit", "m.csv", "-o", "m.csv/out", status=1).err


def test_the_model_outlives_a_failing_report(run, table, monkeypatch):
    def failing(*_, **__):
        raise MemoryError

    monkeypatch.setattr(fl, "write_cell_report", failing)
    assert "is kept in out" in run(*FIT, status=1).err
    assert fl.load("out/model.h5").n_factors_ == 2


@pytest.mark.parametrize(
    ("sample", "kind"),
    [
        ("xenium_v1.0_mouse_brain", "Xenium"),
        ("xenium_v1.x_cell_lines", "Xenium"),
        ("xenium_v1.x_quoted_csv", "Xenium"),
        ("cosmx_legacy_lung12", "CosMx"),
        ("cosmx_mouse_brain", "CosMx"),
        ("merscope_brain_cancer", "MERSCOPE"),
        ("spatialdata_xenium_breast.zarr", "SpatialData"),
        ("spatialdata_stringified_bytes/part.0.parquet", "Xenium"),
    ],
)
def test_vendors_samples_fit(run, public_data, no_report, sample, kind):
    assert kind in run("cells", "fit", public_data / "cells/vendor" / sample, "-o", "out").out
    np.testing.assert_allclose(result("weights.csv").sum(axis=1), 1, rtol=1e-5)
    model = fl.load("out/model.h5")
    assert model.n_read_ == model.cells_["molecules"].sum() + sum(model.dropped_.values())
    assert np.isfinite(model.profiles_).all(axis=None)
