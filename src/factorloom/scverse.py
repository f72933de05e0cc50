"""Results filed in an AnnData or a SpatialData."""

import re
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse

from factorloom.cells.differential.states import CellVariation
from factorloom.cells.estimator import FISHFactor
from factorloom.codes import encode_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import MoleculesLike, read_molecules
from factorloom.io.molecules.spatialdata import choose_points, choose_shapes
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.storage import read_for_model
from factorloom.tissue.estimator import Spillover

if TYPE_CHECKING:
    from anndata import AnnData
    from spatialdata import SpatialData


def annotate_cells(
    adata: "AnnData",
    model: FISHFactor | Spillover,
    *,
    molecules: "MoleculesLike | None" = None,
    cell: str | None = None,
    key_added: str = "factorloom",
    copy: bool = False,
) -> "AnnData":
    """File a fit's results in an AnnData of cells by genes.

    With the default key:

    - `obsm["X_factorloom"]`: cells x factors, each factor's share of the cell's molecules
    - `obs["factorloom_factor_1"]`, ...: the same shares, which mostly follow expression
    - `varm["factorloom_weights"]`, `varm["factorloom_weights_sd"]`: genes x factors
    - `uns["factorloom"]`: `factors`, whose rows name those columns; `profiles` and `params`
    - in tissue, `obs["factorloom_type"]` and `obs["factorloom_foreign_share"]`

    Given the `molecules`, also the results of `FISHFactor.cell_variation`:

    - `layers["factorloom_factor_1"]`, `layers["factorloom_factor_1_sd"]`, ...: each gene's weights
      in each cell. They are sparse, and hold a value where `layers["factorloom_molecules"]` does
    - `var["factorloom_variation"]` between cells, with its `_p_value` and `_q_value`
    - `obsm["X_factorloom_localisation"]`: an embedding of the cells by where their genes lie

    A `Spillover` files the type, the foreign share, and the cleaned counts as
    `layers["factorloom_counts"]`. Cells and genes that the model lacks are NaN, or in layers 0.

    Parameters
    ----------
    adata : AnnData, cells x genes
    model : a fitted FISHFactor or Spillover.
    molecules : DataFrame, or whatever `read_molecules` takes, optional
        Those of the fit. To give outlines too, use `read_molecules(molecules, outlines=...)`.
    cell : str, optional
        The column of `obs` that holds the cells' names. By default it is the instance key of a
        SpatialData table, or else `obs_names`.
    key_added : what the new keys start with.
    copy : whether to return a copy, and not `adata` itself.

    Examples
    --------
    >>> import anndata, pandas as pd, factorloom as fl
    >>> molecules = fl.simulate_cells(10).molecules
    >>> counts = pd.crosstab(molecules["cell"].astype(str), molecules["gene"].astype(str))
    >>> model = fl.FISHFactor(2).fit(molecules)
    >>> fl.annotate_cells(anndata.AnnData(counts), model).obsm["X_factorloom"].shape
    (10, 2)
    """
    cell = cell or adata.uns.get("spatialdata_attrs", {}).get("instance_key")
    if cell is not None and cell not in adata.obs:
        raise InputError(f"obs has no column {cell!r}, only {name_some(adata.obs, 20)}.")
    names = adata.obs_names.to_series() if cell is None else adata.obs[cell]
    cells = _rows(model.cells_.index, names, "cell", "Name the column of obs with cell=.")
    if len(np.unique(cells[cells >= 0])) < np.count_nonzero(cells >= 0):
        raise InputError(
            "Several rows of the AnnData have the same cell's name. Give cell= a column of obs "
            "that tells them apart, with the names in the model's cells_."
        )
    known = model.genes_ if isinstance(model, Spillover) else model.weights_.index
    genes = _rows(known, adata.var_names.to_series(), "gene", "Rename var_names.")
    variation = None
    if molecules is not None:
        if isinstance(model, Spillover):
            raise InputError("A Spillover has no scores of genes in cells. Leave out molecules=.")
        variation = model.cell_variation(molecules)
        _rows(variation.embedding.index, names, "cell", "Give the molecules of the fit.")
    adata = adata.copy() if copy else adata
    if model.types_ is not None:
        for name in ("type", "foreign_share"):
            found = _storable(model.cells_.get(f"{name}_found", model.cells_[name]).to_frame())
            values = found.iloc[:, 0].reset_index(drop=True).reindex(cells)
            adata.obs[f"{key_added}_{name}"] = values.set_axis(adata.obs_names)
    if isinstance(model, Spillover):
        rows, columns = _picking(cells, len(model.cells_)), _picking(genes, len(known))
        adata.layers[f"{key_added}_counts"] = sparse.csr_matrix(
            rows @ model.count_matrix_ @ columns.T
        )
        return adata
    _remove_earlier(adata, key_added)
    shares = _take(model.cells_[model.weights_.columns], cells)
    adata.obsm[f"X_{key_added}"] = shares
    for factor, values in zip(model.weights_.columns, shares.T, strict=True):
        adata.obs[f"{key_added}_{factor}"] = values
    adata.varm[f"{key_added}_weights"] = _take(model.weights_, genes)
    adata.varm[f"{key_added}_weights_sd"] = _take(model.weights_sd_, genes)
    profiles = model.profiles_.reset_index()
    adata.uns[key_added] = {
        "factors": _storable(model.factors_),
        "profiles": _storable(profiles.set_axis(profiles.index.astype(str))),
        "params": {"dimensions": model.dimensions, "smoothness": model.smoothness},
    }
    if variation is not None:
        _file_variation(adata, variation, _find(variation.embedding.index, names), genes, key_added)
    return adata


def _remove_earlier(adata: "AnnData", key: str) -> None:
    """What an earlier fit filed, and this one may not replace, must not pass for this one's."""
    name = re.escape(key)
    ours = rf"{name}_(factor_\d+(_sd)?|molecules|variation(_[pq]_value)?)|X_{name}_localisation"
    for place in (adata.obs, adata.var, adata.layers, adata.obsm):
        for earlier in [each for each in place.keys() if re.fullmatch(ours, str(each))]:  # noqa: SIM118
            del place[earlier]


def _file_variation(
    adata: "AnnData", variation: CellVariation, cells: np.ndarray, genes: np.ndarray, key: str
) -> None:
    """`cells` and `genes` are the AnnData's, as rows of the embedding and of the table of genes."""
    scores, shape = variation.scores, (len(variation.embedding), len(variation.genes))
    pairs = scores["cell"].cat.codes.to_numpy(), scores["gene"].cat.codes.to_numpy()
    # Each entry holds its row of the scores, plus 1, so that a score of 0 keeps its entry.
    numbers = sparse.csr_array((np.arange(len(scores)) + 1, pairs), shape)
    numbers = _picking(cells, shape[0]) @ numbers @ _picking(genes, shape[1]).T
    numbers.sort_indices()
    for name in scores.columns.drop(["cell", "gene"]):
        values = scores[name].to_numpy()[numbers.data - 1]
        layer = sparse.csr_matrix((values, numbers.indices, numbers.indptr), adata.shape, copy=True)
        adata.layers[f"{key}_{name}"] = layer
    by_gene = _take(variation.genes[["variation", "p_value", "q_value"]], genes)
    for suffix, values in zip(("", "_p_value", "_q_value"), by_gene.T, strict=True):
        adata.var[f"{key}_variation{suffix}"] = values
    adata.obsm[f"X_{key}_localisation"] = _take(variation.embedding, cells)
    adata.uns[key]["n_components"] = variation.n_components


def cells_to_anndata(
    model: FISHFactor, *, molecules: "MoleculesLike | None" = None, key_added: str = "factorloom"
) -> "AnnData":
    """A new AnnData without counts, filled by `annotate_cells`.

    `obs` and `var` are the model's tables of cells and genes, and `obsm["spatial"]` the centres.

    Parameters
    ----------
    model : a fitted FISHFactor.
    molecules, key_added : as in `annotate_cells`.

    Examples
    --------
    >>> import factorloom as fl
    >>> fl.cells_to_anndata(fl.FISHFactor(2).fit(fl.simulate_cells(10).molecules)).n_obs
    10
    """
    from anndata import AnnData

    adata = AnnData(obs=_storable(model.cells_), var=_storable(model.genes_))
    adata.obsm["spatial"] = model.cells_[["x", "y"]].to_numpy()
    return annotate_cells(adata, model, molecules=molecules, key_added=key_added)


def annotate_spatialdata(
    sdata: "SpatialData",
    model: FISHFactor,
    *,
    columns: Mapping[str, str | None] | None = None,
    key_added: str = "factorloom",
) -> "SpatialData":
    """File the results of a fit to this SpatialData in it, and return it.

    - `tables[key_added]`: `cells_to_anndata`, which annotates the shapes of the cells if any do
    - on the points, `factor_1`, ...: the probability that the molecule came from each factor.
      They are computed lazily, and are NaN where the gene or the cell was not fitted.

    Parameters
    ----------
    sdata : SpatialData
    model : a FISHFactor that was fitted to it.
    columns : those that `read_molecules` was given, if any.
    key_added : the name of the new table.

    Examples
    --------
    >>> import spatialdata as sd, factorloom as fl
    >>> molecules = fl.simulate_cells(10).molecules[["x", "y", "gene", "cell"]]
    >>> points = sd.models.PointsModel.parse(molecules, feature_key="gene", instance_key="cell")
    >>> sdata = sd.SpatialData(points={"transcripts": points})
    >>> fl.annotate_spatialdata(sdata, fl.FISHFactor(2).fit(sdata))["factorloom"].n_obs
    10
    """
    from spatialdata.models import TableModel

    source = read_molecules(sdata, columns=columns).sources[0]
    roles = {role: source.tables[0].names[at] for role, at in source.columns.items()}
    if "cell" not in roles:
        raise InputError(
            "The points have no column of cells. Use cells_to_anndata for the table, and "
            "model.factor_probabilities(read_molecules(sdata)) for the molecules."
        )
    table = cells_to_anndata(model, key_added=key_added)
    if region := choose_shapes(list(sdata.shapes)).get("cell"):
        shapes = sdata.shapes[region].index
        rows = _find(model.cells_.index, shapes.to_series())
        if len(linked := np.unique(rows[rows >= 0], return_index=True)[1]) == table.n_obs:
            table.obs["region"] = pd.Categorical([region] * table.n_obs)
            table.obs["instance_id"] = shapes[rows >= 0][linked]
            table = TableModel.parse(table, region, "region", "instance_id")
    sdata.tables[key_added] = table

    def annotated(part: pd.DataFrame) -> pd.DataFrame:
        values = _probabilities(model, {role: part[name] for role, name in roles.items()})
        return part.assign(**dict(zip(model.weights_.columns, values.T, strict=True)))

    for name in choose_points(list(sdata.points), "The SpatialData object", ""):
        points = sdata.points[name]
        # A further factor of an earlier fit must not pass for one of this.
        plain = points.drop(columns=list(points.columns[points.columns.str.match(r"factor_\d+$")]))
        meta = plain._meta.assign(**dict.fromkeys(model.weights_.columns, np.float32(0)))
        with_factors = plain.map_partitions(annotated, meta=meta)
        with_factors.attrs.update({key: deepcopy(points.attrs[key]) for key in points.attrs})
        sdata.points[name] = with_factors
    return sdata


def _probabilities(model: FISHFactor, columns: dict[str, pd.Series]) -> np.ndarray:
    """For each row, NaN or the factors' probabilities. `columns` are known by their roles."""
    text = {
        role: pd.Series(np.append(labels, "")[codes], dtype=object)
        for role in {"cell", "field", "sample"} & set(columns)
        for codes, labels in [encode_labels(columns[role])]
    }
    # The reader puts the field and the sample before an id only where it must.
    names = [text["cell"]]
    for role, mark in (("field", "_"), ("sample", ":")):
        names += [text[role] + mark + name for name in names if role in text]
    cells = np.max([model.cells_.index.get_indexer(name) for name in names], axis=0)
    genes = _find(model.weights_.index, columns["gene"])
    used = (cells >= 0) & (genes >= 0)
    values = np.full((len(used), model.n_factors_), np.nan, np.float32)
    if used.any():
        table = {axis: columns[axis].to_numpy()[used] for axis in "xyz"[: model.dimensions]}
        table["cell"] = pd.Categorical.from_codes(cells[used], model.cells_.index)
        table["gene"] = pd.Categorical.from_codes(genes[used], model.weights_.index)
        values[used] = model.factor_probabilities(pd.DataFrame(table))
    return values


def _find(known: pd.Index, labels: pd.Series) -> np.ndarray:
    codes, names = encode_labels(labels)
    return np.append(known.get_indexer(names), -1)[codes]


def _rows(known: pd.Index, labels: pd.Series, what: str, remedy: str) -> np.ndarray:
    rows = _find(known, labels)
    if not (rows >= 0).any():
        raise InputError(
            f"The AnnData has no {what} of the model: it has {name_some(labels, 3)}, and the "
            f"model {name_some(known, 3)}. {remedy}"
        )
    return rows


def _picking(rows: np.ndarray, n_known: int) -> sparse.csr_array:
    """The matrix that takes these rows of another, and gives zeros for -1."""
    at = np.flatnonzero(rows >= 0)
    return sparse.csr_array((np.ones(len(at), np.int32), (at, rows[at])), (len(rows), n_known))


def _take(table: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    return np.where(rows[:, None] < 0, np.nan, table.to_numpy(float)[rows])


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """With the names and types that both libraries can write."""
    columns: dict[str, Any] = {}
    for name, values in table.items():
        if values.dtype.kind not in "biuf":
            codes, labels = encode_labels(values)
            values = pd.Categorical.from_codes(codes, labels.astype(object).rename(None))
        key = re.sub(r"[^\w.-]", "_", str(name))
        while key.lower() in map(str.lower, columns):
            key += "_"
        columns[key] = getattr(values, "array", values)
    return pd.DataFrame(columns, table.index.astype(object))


def annotate_studies(
    adata: "AnnData",
    model: FactorRegression,
    *,
    study: str | None = None,
    layer: str | None = None,
    key_added: str = "factorloom",
    copy: bool = False,
) -> "AnnData":
    """Score and correct an AnnData's samples with a fitted model, and file the results in it.

    With the default key:

    - `obsm["X_factorloom"]`: samples x shared factors
    - `layers["factorloom_corrected"]`: the values without the studies' effects
    - `varm["factorloom_loadings"]`, `varm["factorloom_inclusion"]`: features x shared factors
    - `varm["factorloom_specific_loadings"]`: features x all studies' own factors
    - `varm["factorloom_coef"]`: features x encoded covariates
    - `varm["factorloom_noise_variance"]`: features x studies
    - `uns["factorloom"]`: `factors`, `specific_studies`, `covariates` and `studies`, which name
      those columns; `variance_explained`, `covariate_effects` and `params`

    Features that the model lacks are NaN.

    Parameters
    ----------
    adata : AnnData, samples x features, with the model's covariates in `obs`.
    model : a fitted FactorRegression.
    study : the column of `obs` that holds the studies.
    layer : the layer to read in place of `X`; by default, as in the fit.
    key_added : what the new keys start with.
    copy : whether to return a copy, and not `adata` itself.

    Examples
    --------
    >>> import anndata, factorloom as fl
    >>> X = fl.simulate_studies().X
    >>> adata = fl.annotate_studies(anndata.AnnData(X), fl.FactorRegression(2).fit(X))
    >>> adata.obsm["X_factorloom"].shape[1]
    2
    """
    if layer is None:
        layer = model.metadata_.get("layer")
    data = read_for_model(model, adata, study=study, layer=layer)
    names = adata.var_names.map(str)
    if not data.X.columns.isin(names).all():
        raise InputError(
            f"The AnnData spells the features {name_some(data.X.columns.difference(names))} in "
            "another letter case than the model. Rename them in var_names."
        )
    given: dict[str, Any] = {"X": data.X, "study": data.study, "covariates": data.covariates}
    scores, corrected = model.transform(**given), model.correct(**given)
    adata = adata.copy() if copy else adata
    samples = adata.obs_names.map(str)
    adata.obsm[f"X_{key_added}"] = scores.reindex(samples).to_numpy()
    adata.layers[f"{key_added}_corrected"] = corrected.reindex(samples, columns=names).to_numpy()
    by_feature = {
        "loadings": model.loadings_,
        "inclusion": model.inclusion_,
        "specific_loadings": pd.concat(model.specific_loadings_.values(), axis=1),
        "coef": model.coef_,
        "noise_variance": model.noise_variance_,
    }
    for name, table in by_feature.items():
        adata.varm[f"{key_added}_{name}"] = table.rename(index=str).reindex(names).to_numpy(float)
    # Users' labels are values and never keys, which HDF5 and Zarr would take for paths.
    studies = np.array([str(label) for label in model.studies_], dtype=str)
    effects = model.covariate_effects_
    adata.uns[key_added] = {
        "factors": model.loadings_.columns.to_numpy(str),
        "studies": studies,
        "specific_studies": studies.repeat(list(model.n_specific_.values())),
        "covariates": model.coef_.columns.to_numpy(str),
        "variance_explained": model.variance_explained_.set_axis(pd.Index(studies, dtype=object)),
        "params": {"prior": model.prior, "inference": model.inference},
    }
    if len(effects):
        as_text = {name: effects[name].map(str).astype(object) for name in ("feature", "covariate")}
        adata.uns[key_added]["covariate_effects"] = effects.assign(**as_text)
    return adata
