"""What a FISHFactor model file holds. docs/model-file.md describes it."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.cells.arrays import Floats
from factorloom.cells.fitted.cells import MOST_HELD, FittedCells
from factorloom.cells.geometry.hulls import SHAPE_MEASURES
from factorloom.cells.model.prior import GlobalParams
from factorloom.io.model_file import (
    create_model,
    from_tree,
    open_model,
    read_tree,
    to_tree,
    write_tree,
)
from factorloom.io.stored_arrays import Record, read_records, write_records
from factorloom.tissue.cleaning import SectionModel, model_from_tree, model_to_tree, own_columns

KIND = "FISHFactor"

# From each key in the file, which never changes, to the attribute that holds it.
# The blocks' keys are with FittedBlock.
SETTINGS = {
    "n_factors": "n_factors",
    "dimensions": "dimensions",
    "smoothness": "smoothness",
    "spillover": "spillover",
    "merge_repeats": "merge_repeats",
    "genes": "genes",
    "min_mean_count": "min_mean_count",
    "min_molecules": "min_molecules",
    "max_factors": "max_factors",
    "max_iter": "max_iter",
    "tol": "tol",
    "n_jobs": "n_jobs",
    "device": "device",
    "random_state": "random_state",
}
RESULTS = {
    "n_factors": "n_factors_",
    "weights": "weights_",
    "weights_sd": "weights_sd_",
    "genes": "genes_",
    "genes_by_type": "genes_by_type_",
    "cells": "cells_",
    "skipped_cells": "skipped_cells_",
    "types": "types_",
    "factors": "factors_",
    "profiles": "profiles_",
    "examples": "examples_",
    "rank_evidence": "rank_evidence_",
    "n_read": "n_read_",
    "formats": "formats_",
    "dropped": "dropped_",
    "notes": "notes_",
    "converged": "converged_",
    "n_iter": "n_iter_",
    "objective": "objective_",
}
CELL_COLUMNS = ("sample", "molecules", "area", "fit", "x", "y", *SHAPE_MEASURES)
PARAMS = {
    "weights": "weights",
    "pseudocounts": "pseudocounts",
    "log_scales": "log_scales",
    "profiles": "profiles",
    "smoothness": "smoothness",
}
FITTED_CELLS = {"factor_order": "factor_order", "names": "names", "homes": "cell_index"}


@dataclass(frozen=True)
class SavedModel:
    settings: dict[str, Any]  # by the names of the estimator's parameters
    results: dict[str, Any]  # by the names of its attributes
    params: GlobalParams
    gene_shares: Floats
    fitted_cells: FittedCells
    spillover: SectionModel | None


def save(model: SavedModel, path: str | PathLike[str]) -> None:
    settings = {key: model.settings[name] for key, name in SETTINGS.items()}
    genes = settings["genes"]
    if genes is not None:
        settings["genes"] = [genes] if isinstance(genes, str) else list(genes)
    if not isinstance(settings["spillover"], str):
        settings["spillover"] = "auto"  # which goes on from the saved types
    results = {key: model.results[name] for key, name in RESULTS.items()}
    tree = {
        "settings": settings,
        "results": results | {"cells": _own_cell_columns(results)},
        "shared": to_tree(model.params, PARAMS),
        "gene_shares": model.gene_shares,
        "atlas": to_tree(model.fitted_cells, FITTED_CELLS),
        "spillover": model.spillover and model_to_tree(model.spillover),
    }
    with create_model(path, KIND) as root:
        write_tree(root, tree)
        write_records(root.create_group("blocks"), model.fitted_cells.blocks)


def load(path: str | PathLike[str]) -> SavedModel:
    with open_model(path, KIND) as root:
        tree = read_tree(root)
        if root.attrs["format_version"] == 1:
            tree = _from_format_1(tree)
        blocks = read_records(root["blocks"], Path(path).expanduser(), MOST_HELD)
        return SavedModel(
            settings=from_tree(tree["settings"], SETTINGS),
            results=from_tree(tree["results"], RESULTS),
            params=GlobalParams(**from_tree(tree["shared"], PARAMS)),
            gene_shares=tree["gene_shares"],
            fitted_cells=FittedCells(blocks, **from_tree(tree["atlas"], FITTED_CELLS)),
            spillover=tree["spillover"] and model_from_tree(tree["spillover"]),
        )


def _own_cell_columns(results: Record) -> pd.DataFrame:
    """The table of cells without the input's columns, which may be confidential."""
    cells = results["cells"]
    found = [] if results["types"] is None else ["type", "foreign_share"]
    # Where the input has a column of such a name, the fit's own had made way for it.
    cells = cells.assign(**{n: cells[f"{n}_found"] for n in found if f"{n}_found" in cells})
    return own_columns(cells, [*CELL_COLUMNS, *found, *results["weights"]])


def _from_format_1(tree: Record) -> Record:
    """Its weights were learned with spill-over, so it goes on answering with it."""
    results = {key.removesuffix("_"): value for key, value in tree["results"].items()}
    return tree | {
        "settings": tree["settings"] | {"spillover": "keep", "merge_repeats": "auto"},
        "results": results | {"types": None, "genes_by_type": None, "objective": np.empty(0)},
        "spillover": None,
    }
