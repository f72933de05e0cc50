import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import factorloom as fl
from factorloom.report import cell_maps as maps
from factorloom.report import cell_plots as plots

pytestmark = pytest.mark.filterwarnings("error:A figure could not be drawn")
MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def data():
    return fl.simulate_cells(12, 120, molecules=1500, dimensions=3)


@pytest.fixture(scope="module")
def model(data):
    return fl.FISHFactor(dimensions=3).fit(data.molecules, outlines=data.outlines)


def axes():
    return Figure().add_subplot()


def test_the_search_box_finds_genes_and_labels_stay_text(data, tmp_path, open_report):
    common = data.molecules["gene"].value_counts().index
    names = {common[0]: MARKUP, common[1]: "$x^{$", common[-1]: "rarest"}
    molecules = data.molecules.assign(gene=data.molecules["gene"].cat.rename_categories(names))
    molecules["sample"] = np.where(molecules["cell"].cat.codes % 2, "<b>one</b>", "two")
    fl.FISHFactor(2).fit(molecules).save(tmp_path / "model.h5")
    fl.write_cell_report(fl.load(tmp_path / "model.h5"), tmp_path / "report.html")

    tab = open_report(tmp_path / "report.html")
    genes = tab.locator("figure.table:has(input) tbody td:first-child")
    assert "rarest" not in genes.all_inner_texts()
    for typed, found in (("RAREST", "rarest"), ("onerror", MARKUP)):
        tab.fill("input", typed)
        assert genes.all_inner_texts() == [found]
    assert "<b>one</b>" in tab.inner_text("main")
    assert tab.locator("img[src=x], main b").count() == 0


def test_a_3d_report_shows_the_evidence_and_depth(model, tmp_path):
    fl.write_cell_report(model, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for words in ("3 factors, chosen on held-out", "is nuclear", "from the side", "converged"):
        assert words in page


def test_one_factor_is_reported_as_no_pattern(tmp_path):
    molecules = fl.simulate_cells(10, 20, molecules=500, patterns=["cytoplasm"]).molecules
    fl.write_cell_report(fl.FISHFactor().fit(molecules), tmp_path / "report.html")
    assert "No pattern was found" in (tmp_path / "report.html").read_text()


def test_the_report_says_where_genes_lie_that_are_alone_in_their_cells(tmp_path):
    options = {"patterns": ["nucleus", "edge"], "weights": np.eye(2), "abundance": np.ones(2)}
    cells = fl.simulate_cells(10, molecules=300, **options)
    table = cells.molecules
    table = table[table["gene"].cat.codes == table["cell"].cat.codes % 2]
    table = table.assign(gene=table["gene"].cat.rename_categories(["inner", "$x^{$"]))
    model = fl.FISHFactor(1).fit(table, outlines=cells.outlines, test_genes=True)
    fl.write_cell_report(model, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for words in ("inner is nuclear", "$x^{$ is peripheral", "only one gene", "radial profiles"):
        assert words in page
    assert "No pattern" not in page
    assert not model.genes_["well_determined"].any()


def test_a_tissues_genes_are_reported_by_cell_type(tmp_path):
    molecules = fl.simulate_tissue(300, 40, 3).molecules
    fl.FISHFactor(1).fit(molecules, test_genes=True).save(tmp_path / "model.h5")
    model = fl.load(tmp_path / "model.h5")
    by_type = model.genes_by_type_
    assert set(by_type["type"]) == set(model.types_.index)
    assert by_type["molecules"].sum() == model.genes_["tested_molecules"].sum()
    fl.write_cell_report(model, tmp_path / "report.html")
    assert "The genes with a pattern within a cell type" in (tmp_path / "report.html").read_text()


def test_plots_draw_the_models_values_on_the_given_axes(model, data):
    ax, cell = axes(), model.cells_.index[3]
    assert maps.plot_factor(model, 2, cell, ax=ax) is ax
    expected = model.factor_images(cell, maps.PIXELS).values[1]
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), expected)

    gene = model.genes_["molecules"].idxmax()
    ax = maps.plot_gene(model, gene, cell, molecules=data.molecules, side=True, ax=axes())
    own = data.molecules.query("gene == @gene and cell == @cell")
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), own[["x", "z"]])

    ax = plots.plot_weights(model, ax=axes())
    shown = [text.get_text() for text in ax.texts]
    np.testing.assert_allclose(ax.images[0].get_array().T, model.weights_.loc[shown])

    ax = plots.plot_profiles(model, ax=axes())
    np.testing.assert_array_equal(ax.lines[2].get_ydata(), model.profiles_["factor_3"])
    ax = plots.plot_rank_evidence(model, ax=axes())
    assert ax.lines[-1].get_xdata().tolist() == [model.n_factors_]
    ax = maps.plot_tissue(model, "factor_2", ax=axes())
    np.testing.assert_array_equal(ax.collections[0].get_array(), model.cells_["factor_2"])


def test_a_nuclear_gene_is_pooled_into_the_drawn_nucleus(model):
    gene = model.weights_[model.factors_["pattern"].eq("nuclear").idxmax()].idxmax()
    dots = maps.plot_pooled_gene(model, gene, ax=axes()).lines[1].get_xydata()
    assert np.mean(np.hypot(*dots.T) < 0.52) > 0.8


def test_a_large_tissue_becomes_an_image_of_means():
    x, y = np.random.default_rng(0).uniform(0, 1000, (2, 100_000))
    cells = pd.DataFrame({"x": x, "y": y, "area": 100.0, "factor_1": x / 1000})
    image = maps.draw_tissue(cells, "factor_1", (0, 1), axes()).images[0].get_array()
    np.testing.assert_allclose(image.mean(axis=0), np.linspace(0, 1, image.shape[1]), atol=0.02)


def test_a_plot_of_what_the_model_lacks_says_so(model):
    with pytest.raises(fl.InputError, match="no 'factor_9'"):
        maps.plot_factor(model, 9, ax=axes())
    with pytest.raises(fl.InputError, match="no gene 'ACTB'"):
        maps.plot_gene(model, "ACTB", ax=axes())


@pytest.mark.parametrize("gene", [3, "3"])
def test_a_numbered_gene_is_drawn(gene):
    molecules = fl.simulate_cells(3, 6, molecules=200).molecules
    molecules = molecules.assign(
        gene=pd.factorize(molecules["gene"])[0], cell=1.0 * pd.factorize(molecules["cell"])[0]
    )
    model, own = fl.FISHFactor(1).fit(molecules), molecules.query("gene == 3")
    ax = maps.plot_gene(model, gene, 1, molecules=molecules, ax=axes())
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), own.query("cell == 1")[["x", "y"]])
    ax = maps.plot_pooled_gene(model, gene, molecules=molecules, ax=axes())
    assert len(ax.lines[1].get_xydata()) == len(own)
