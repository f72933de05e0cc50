"""What a FISHFactor model file holds. docs/model-file.md describes it."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from factorloom.cells.fitted.cells import MOST_HELD, Atlas
from factorloom.cells.model.parameters import Shared
from factorloom.io.model_file import (
    create_model,
    fill,
    from_tree,
    open_model,
    read_tree,
    to_tree,
    write_tree,
)
from factorloom.io.stored_arrays import read_records, write_records
from factorloom.tissue.cleaning import model_from_tree, model_to_tree, own_columns

if TYPE_CHECKING:
    from factorloom.cells.estimator import FISHFactor

KIND = "FISHFactor"

# From each key in the file, which never changes, to the attribute that holds it.
# The blocks' keys are with FittedBlock.
SETTINGS = {
    "n_factors": "n_factors",
    "dimensions": "dimensions",
    "smoothness": "smoothness",
    "spillover": "spillover",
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
}
CELL_COLUMNS = ("sample", "molecules", "area", "fit", "x", "y")
SHARED = {
    "weights": "weights",
    "pseudocounts": "pseudocounts",
    "log_scales": "log_scales",
    "profiles": "profiles",
    "smoothness": "smoothness",
}
ATLAS = {"factor_order": "factor_order", "names": "names", "homes": "homes"}


def save(model: "FISHFactor", path: str | PathLike[str]) -> None:
    settings = to_tree(model, SETTINGS)
    if model.genes is not None:
        settings["genes"] = [model.genes] if isinstance(model.genes, str) else list(model.genes)
    if not isinstance(model.spillover, str):
        settings["spillover"] = "auto"  # which goes on from the saved types
    tree = {
        "settings": settings,
        "results": to_tree(model, RESULTS) | {"cells": _cells(model)},
        "shared": to_tree(model._shared, SHARED),
        "gene_shares": model._gene_shares,
        "atlas": to_tree(model._atlas, ATLAS),
        "spillover": model._spillover and model_to_tree(model._spillover),
    }
    with create_model(path, KIND) as root:
        write_tree(root, tree)
        write_records(root.create_group("blocks"), model._atlas.blocks)


def _cells(model: "FISHFactor") -> pd.DataFrame:
    cells, found = model.cells_, [] if model.types_ is None else ["type", "foreign_share"]
    # Where the input has a column of such a name, the fit's own had made way for it.
    cells = cells.assign(**{n: cells[f"{n}_found"] for n in found if f"{n}_found" in cells})
    return own_columns(cells, [*CELL_COLUMNS, *found, *model.weights_])


def load(estimator: type["FISHFactor"], path: str | PathLike[str]) -> "FISHFactor":
    with open_model(path, KIND) as root:
        tree = read_tree(root)
        if root.attrs["format_version"] == 1:
            tree = _from_format_1(tree)
        blocks = read_records(root["blocks"], Path(path).expanduser(), MOST_HELD)
        model = estimator(**from_tree(tree["settings"], SETTINGS))
        fill(model, tree["results"], RESULTS)
        model._shared = Shared(**from_tree(tree["shared"], SHARED))
        model._gene_shares = tree["gene_shares"]
        model._atlas = Atlas(blocks, **from_tree(tree["atlas"], ATLAS))
        model._spillover = tree["spillover"] and model_from_tree(tree["spillover"])
    return model


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    """Its weights were learned with spill-over, so it goes on answering with it."""
    results = {key.removesuffix("_"): value for key, value in tree["results"].items()}
    return tree | {
        "settings": tree["settings"] | {"spillover": "keep"},
        "results": results | {"types": None},
        "spillover": None,
    }
