import numpy as np
import pandas as pd
import pytest
import shapely

import factorloom as fl

anndata = pytest.importorskip("anndata")


@pytest.fixture(scope="module")
def data():
    return fl.simulate_cells(5, 12, molecules=300)


@pytest.fixture(scope="module")
def model(data):
    sheet = pd.DataFrame({"cell": ["cell_1", "cell_2"], "type / state": ["T", "B"]})
    return fl.FISHFactor(3).fit(fl.read_molecules(data.molecules, cells=sheet))


def test_results_are_matched_by_label_and_survive_h5ad(model, tmp_path):
    obs = pd.DataFrame({"id": ["cell_3", "other", "cell_1"]}, ["a", "b", "c"])
    adata = anndata.AnnData(np.ones((3, 2)), obs, pd.DataFrame(index=["blank", "gene_07"]))
    with pytest.raises(fl.InputError, match="cell="):
        fl.annotate_cells(adata, model)
    fl.annotate_cells(adata, model, cell="id").write_h5ad(tmp_path / "a.h5ad")
    back = anndata.read_h5ad(tmp_path / "a.h5ad")
    shares = model.cells_[model.weights_.columns].reindex(obs["id"])
    np.testing.assert_allclose(back.obsm["X_factorloom"], shares)
    weights = model.weights_.reindex(adata.var_names)
    np.testing.assert_allclose(back.varm["factorloom_weights"], weights)
    assert back.uns["factorloom"]["factors"]["pattern"].tolist() == list(model.factors_["pattern"])


def test_a_new_anndata_survives_h5ad(model, tmp_path):
    fl.cells_to_anndata(model).write_h5ad(tmp_path / "a.h5ad")
    back = anndata.read_h5ad(tmp_path / "a.h5ad")
    assert back.obs["type___state"].tolist()[:2] == ["T", "B"]
    np.testing.assert_allclose(back.varm["factorloom_weights"], model.weights_)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_scores_are_matched_by_label_and_survive_writing(data, model, tmp_path, kind):
    molecules = data.molecules.query("cell != 'cell_2'")
    obs = pd.DataFrame(index=["cell_3", "other", "cell_2", "cell_1"])
    var = pd.DataFrame(index=["gene_09", "blank", "gene_07"])
    adata = fl.annotate_cells(
        anndata.AnnData(np.ones((4, 3)), obs, var), model, molecules=molecules
    )
    getattr(adata, f"write_{kind}")(tmp_path / f"a.{kind}")
    back = getattr(anndata, f"read_{kind}")(tmp_path / f"a.{kind}")

    found = model.cell_variation(molecules)
    scores = found.scores.astype({"cell": str, "gene": str}).set_index(["cell", "gene"])
    for name, values in scores.items():
        expected = values.unstack().reindex(obs.index, columns=var.index).fillna(0)
        np.testing.assert_allclose(back.layers[f"factorloom_{name}"].toarray(), expected)
    embedding = found.embedding.reindex(obs.index)
    np.testing.assert_allclose(back.obsm["X_factorloom_localisation"], embedding)
    variation = found.genes["variation"].reindex(var.index)
    np.testing.assert_allclose(back.var["factorloom_variation"], variation)
    shares = model.cells_["factor_3"].reindex(obs.index)
    np.testing.assert_allclose(back.obs["factorloom_factor_3"], shares)


def test_an_earlier_fit_leaves_nothing_behind(data, model):
    adata = fl.cells_to_anndata(model, molecules=data.molecules)
    assert "factorloom_factor_3_sd" in adata.layers
    fl.annotate_cells(adata, fl.FISHFactor(2).fit(data.molecules))
    keys = [*adata.obs, *adata.var, *adata.layers, *adata.obsm]
    ours = {key for key in keys if "factorloom" in str(key)}
    assert ours == {"factorloom_factor_1", "factorloom_factor_2", "X_factorloom"}


def test_spatialdata_keeps_the_table_and_the_points_columns(data, tmp_path):
    spatialdata = pytest.importorskip("spatialdata")
    from geopandas import GeoDataFrame
    from spatialdata.models import PointsModel, ShapesModel

    rings = data.outlines.query("kind == 'cell'").groupby("cell", observed=True)
    shapes = [shapely.Polygon(ring[["x", "y"]]) for _, ring in rings]
    table = data.molecules.assign(cell=data.molecules["cell"].cat.codes.astype(int) + 8)
    table.loc[:4, "cell"] = -1
    points = PointsModel.parse(table, feature_key="gene", instance_key="cell", npartitions=2)
    outlines = ShapesModel.parse(GeoDataFrame(geometry=shapes, index=range(8, 13)))
    sdata = spatialdata.SpatialData(
        points={"transcripts": points}, shapes={"cell_boundaries": outlines}
    )
    fl.annotate_spatialdata(sdata, fl.FISHFactor(3).fit(sdata))
    fl.FISHFactor(2).fit(sdata).save(tmp_path / "model.h5")
    model = fl.load(tmp_path / "model.h5")
    fl.annotate_spatialdata(sdata, model).write(tmp_path / "a.zarr")

    back = spatialdata.read_zarr(tmp_path / "a.zarr")
    found = back["transcripts"].compute().filter(like="factor_")
    np.testing.assert_allclose(found, model.factor_probabilities(table), atol=1e-5)
    assert found.isna().all(axis=1).sum() == 5
    cells = back["factorloom"]
    assert cells.uns["spatialdata_attrs"]["region"] == "cell_boundaries"
    centres = back["cell_boundaries"].centroid[cells.obs["instance_id"]].get_coordinates()
    np.testing.assert_allclose(cells.obsm["spatial"], centres, atol=2)
