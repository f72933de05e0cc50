import numpy as np
import pytest
from matplotlib.figure import Figure

import factorloom as fl
from factorloom.report import cell_maps


@pytest.fixture(scope="module")
def molecules():
    table = fl.simulate_cells(4, 6, molecules=200).molecules
    number = table["cell"].cat.codes
    return table.assign(cell=1 + number % 2, sample=np.where(number < 2, "a", "b"))


@pytest.fixture(scope="module")
def model(molecules):
    return fl.FISHFactor(1).fit(molecules)


def dots(plot, *arguments, **options):
    return plot(*arguments, ax=Figure().add_subplot(), **options).lines[1].get_xydata()


@pytest.mark.parametrize("form", ["path", "opened", "one sample"])
def test_plots_take_whatever_can_be_read(model, molecules, form, tmp_path):
    molecules.to_parquet(path := tmp_path / "molecules.parquet")
    part = molecules.query("sample == 'b'")
    given = {"path": path, "opened": fl.read_molecules(path), "one sample": part}[form]
    gene = model.genes_["molecules"].idxmax()
    own = (part if form == "one sample" else molecules).query("gene == @gene")
    drawn = dots(cell_maps.plot_gene, model, gene, "b:2", molecules=given)
    np.testing.assert_array_equal(drawn, own.query("sample == 'b' and cell == 2")[["x", "y"]])
    richest = own.groupby(["sample", "cell"]).size().max()
    assert len(dots(cell_maps.plot_gene, model, gene, molecules=given)) == richest
    assert len(dots(cell_maps.plot_pooled_gene, model, gene, molecules=given)) == len(own)


def test_molecules_of_other_cells_are_refused(model, molecules):
    with pytest.raises(fl.InputError, match="use project"):
        cell_maps.plot_gene(
            model, model.genes_.index[0], molecules=molecules.eval("cell = cell + 7")
        )
