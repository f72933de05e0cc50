"""Models and reports are passed on, so they hold only what the fit used."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import factorloom as fl
from factorloom.errors import name_some
from factorloom.report.study_words import without_strangers


@pytest.fixture(scope="module")
def tissue():
    molecules = fl.simulate_tissue(300, 60, 3, molecules=100).molecules
    cells = molecules["cell"].dropna().unique()
    sheet = {"cell": cells, "patient": "Jane Doe", "born": "1961-02-03", "type": "Jane's own"}
    return molecules, pd.DataFrame(sheet).assign(arm=np.resize(["treated", "control"], len(cells)))


@pytest.mark.parametrize("verb", [["fit", "-k", "2", "--max-iter", "3"], ["clean"]], ids=str)
def test_a_model_of_cells_keeps_nothing_of_the_sheet(run, tissue, verb):
    tissue[0].to_parquet("molecules.parquet")
    tissue[1].to_csv("sheet.csv", index=False)
    inputs = "molecules.parquet", "--cells", "sheet.csv"
    run("cells", *verb, *inputs, "-o", "out")
    for name in ("model.h5", "report.html"):
        content = Path("out", name).read_bytes()
        assert not [word for word in (b"Jane", b"1961-02", b"treated") if word in content]
    written, model = pd.read_csv("out/cells.csv", index_col=0), fl.load("out/model.h5")
    given = {"patient", "born", "arm", "type_found", "type_given"}
    assert set(model.cells_) == set(written) - given
    assert set(written["patient"]) == {"Jane Doe"}
    assert set(model.cells_["type"]) <= set(model.types_.index)
    if verb[0] == "fit":
        run("cells", "compare", "out/model.h5", *inputs, "--by", "arm", "-o", "arms")
        assert "treated" in Path("arms/group_weights.csv").read_text()


def test_reports_count_the_samples_that_the_terminal_names(run):
    data = fl.simulate_studies((30, 30), 20, n_factors=1)
    X = data.X.rename(index={"sample_1": "Unlisted O'Neil", "sample_2": "Incomplete"})
    sheet = pd.DataFrame({"cohort": data.study.to_numpy()}, X.index)
    sheet.loc["Incomplete"], sheet.loc["Absent"] = None, "study_1"
    X.to_csv("table.csv")
    sheet.iloc[1:].to_csv("sheet.csv")
    inputs = "table.csv", "--samples", "sheet.csv", "--study", "cohort", "--drop-incomplete"
    for verb, folder in ((["fit"], "fit"), (["apply", "fit/model.h5"], "new")):
        said = run("studies", *verb, *inputs, "-o", folder)
        page = Path(folder, "report.html").read_text("utf-8")
        assert "1 (not named here)" in page
        for name in ("Unlisted", "Incomplete", "Absent"):
            assert name in said.out + said.err
            assert name not in page
            assert name.encode() not in Path("fit/model.h5").read_bytes()


def test_only_lists_with_a_stranger_become_numbers():
    odd = ["kept", "O'Neil", 'a "b", c\'s', "back\\slash", *range(1200)]
    sentences = [
        f"The table's rows lack 'age': {name_some(odd)}.",
        f'The features\' names are {name_some(["kept", "age"] * 4, 2)}; pass likelihood="counts".',
    ]
    assert without_strangers(sentences, ["kept", "age"]) == [
        "The table's rows lack 'age': 1,204 (not named here).",
        sentences[1],
    ]
