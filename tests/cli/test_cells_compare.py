import numpy as np
import pandas as pd
import pytest

import factorloom as fl
from factorloom.cells.experiments import move_genes, shuffle_genes, simulate_samples
from factorloom.cells.simulate import draw_weights


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A file for each of six samples, their sheet, and a model. Genes 1 and 2 move."""
    folder, random = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    weights = draw_weights(20, 3, random)
    by_sample = [weights] * 3 + [move_genes(weights, [0, 1], random)] * 3
    molecules = simulate_samples(by_sample, [np.ones(20)] * 6, 5, molecules=1000)
    molecules["gene"] = molecules["gene"].cat.rename_categories({"gene_01": "<b>$x^$"})
    for number, table in molecules.groupby("sample"):
        table.drop(columns="sample").to_csv(folder / f"s{number}.csv", index=False)
    sheet = {"sample": [f"s{n}" for n in range(6)], "line": ["WT"] * 3 + ["KO"] * 3}
    pd.DataFrame(sheet).assign(age=[3, 9, 5, 8, 4, 6.5]).to_csv(folder / "sheet.csv", index=False)
    fl.FISHFactor(3).fit(molecules).save(folder / "model.h5")
    return [folder / "model.h5", *sorted(folder.glob("s?.csv")), "--cells", folder / "sheet.csv"]


@pytest.mark.filterwarnings("error:A figure could not be drawn")
def test_compare_writes_tables_and_a_report(run, study, tmp_path):
    design = ["--by", "line", "--covariates", "age", "--reference", "WT"]
    said = run("cells", "compare", *study, *design, "-o", "out").out
    table = pd.read_csv("out/comparison.csv")
    assert set(table["gene"][table["q_value"] < 0.05]) == {"<b>$x^$", "gene_02"}
    assert "gene_02: in KO, against WT" in said
    assert "Samples ('sample') are the unit" in said
    overall = pd.read_csv("out/overall.csv", index_col="measure")
    assert overall.loc["radial_position", "p_value"] > 0.05
    assert pd.read_csv("out/group_weights.csv").shape == (40, 5)
    assert pd.read_csv("out/shares_factor_3.csv").shape == (6, 22)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert page.count("data:image/png") == 4
    assert "<b>$x^$" not in page


@pytest.mark.filterwarnings("error:A figure could not be drawn")
def test_compare_says_when_cells_are_the_unit(run, study, tmp_path):
    said = run("cells", "compare", *study, "--by", "sample", "--where", "line=WT", "-o", "out").out
    assert "Cells are the unit" in said
    assert "0 differ" in said
    assert "Cells are the unit" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("error:A figure could not be drawn")
def test_compare_finds_an_overall_change_with_distance_to_cells_that_are_not_chosen(run):
    near, far = (np.tile([share, 1 - share], (5, 1)) for share in (0.7, 0.2))
    options = {"patterns": ("nucleus", "cytoplasm"), "molecules": 300}
    molecules = simulate_samples([far, near, far], np.ones((3, 5)), 16, **options)
    part = molecules.pop("sample")
    molecules["x"] += 300 * part
    molecules["kind"] = np.where(part == 0, "tumour", "T")
    molecules.to_parquet("cells.parquet")
    fl.FISHFactor(1).fit(molecules).save("model.h5")
    design = "--by", "distance_to:tumour", "--where", "kind=T"
    said = run("cells", "compare", "model.h5", "cells.parquet", *design, "-o", "out").out
    assert "the radial position rises" in said
    overall = pd.read_csv("out/overall.csv").iloc[0]
    assert overall["group"] - overall["reference"] == pytest.approx(300, abs=10)


def test_compare_names_an_unknown_column(run, study, tmp_path):
    error = run("cells", "compare", *study, "--by", "lime", "-o", "out", status=1).err
    assert "Is it 'line'?" in error
    assert not (tmp_path / "out").exists()


def test_fit_tests_the_genes_and_can_keep_to_those_with_a_pattern(run):
    weights = np.vstack([np.eye(2).repeat(3, axis=0), np.full((24, 2), 0.5)])
    options = {"patterns": ("nucleus", "cytoplasm"), "weights": weights, "abundance": np.ones(30)}
    molecules = fl.simulate_cells(10, molecules=1000, **options).molecules
    molecules.to_parquet("cells.parquet")
    assert "Tested one by one" in run("cells", "fit", "cells.parquet", "-k", 2, "-o", "all").out
    genes = pd.read_csv("all/genes.csv")
    assert (genes["q_value"][:6] < 0.05).all()

    run("cells", "fit", "cells.parquet", "-k", 2, "--patterned", "-o", "some")
    chosen = genes[genes["q_value"] < 0.05]
    assert len(chosen) < 9
    assert pd.read_csv("some/genes.csv")["p_value"].tolist() == chosen["p_value"].tolist()
    assert len(pd.read_csv("some/gene_tests.csv")) == 30

    shuffle_genes(molecules).to_parquet("shuffled.parquet")
    error = run("cells", "fit", "shuffled.parquet", "--patterned", "-o", "none", status=1).err
    assert "too few to fit" in error
