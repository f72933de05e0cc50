"""What a model file holds of spill-over. docs/model-file.md describes it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from factorloom.io.results.schema import from_tree, to_tree
from factorloom.tissue.cleaning import SectionModel
from factorloom.tissue.model import FEATURES, LOGS, Parameters
from factorloom.tissue.neighbours import Kernel

KIND = "Spillover"

# From each key in the file, which never changes, to the attribute that holds it.
RESULTS = {
    "cells": "cells_",
    "genes": "genes_",
    "types": "types_",
    "profiles": "profiles_",
    "uncleaned_counts": "uncleaned_counts_",
    "flows": "flows_",
    "examples": "examples_",
    "judged": "judged_",
    "n_read": "n_read_",
    "formats": "formats_",
    "dropped": "dropped_",
    "notes": "notes_",
}
CELL_COLUMNS = (
    "sample", "type", "foreign_share", "molecules", "removed", "received", "cleaned", "x", "y",
)  # fmt: skip
SETTINGS = {"n_types": "n_types", "n_jobs": "n_jobs", "random_state": "random_state"}
COUNTS = {"values": "data", "genes": "indices", "starts": "indptr"}
_MODEL = {
    "genes": "genes",
    "types": "types",
    "notes": "notes",
    "judged": "judged",
    "signature": "signature",
    "labels": "labels",
}
_PARAMETERS = {
    "counts": "counts",
    "own_counts": "own",
    "mean_profile": "mean",
    "frequencies": "frequencies",
    "alike": "alike",
    "molecules": "molecules",
}
_KERNEL = {"radius": "radius", "depth_scale": "depth_scale"}


def own_columns(cells: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Models are passed on, and the rest of a table of cells may hold names and birth dates."""
    own = cells.loc[:, cells.columns.isin(names)]
    if isinstance(own["sample"].dtype, pd.CategoricalDtype):
        own = own.assign(sample=own["sample"].cat.remove_unused_categories())
    return own


def model_to_tree(model: SectionModel) -> dict[str, Any]:
    tree: dict[str, Any] = {**to_tree(model, _MODEL), "parameters": None}
    if (parameters := model.parameters) is not None:
        tree["parameters"] = to_tree(parameters, _PARAMETERS) | to_tree(parameters.kernel, _KERNEL)
        named = zip([*FEATURES, *LOGS], parameters.coefficients, strict=True)
        tree["parameters"]["coefficients"] = dict(named)
    return tree


def model_from_tree(tree: dict[str, Any]) -> SectionModel:
    parameters = None
    if (saved := tree["parameters"]) is not None:
        parameters = Parameters(
            coefficients=np.array([saved["coefficients"][name] for name in (*FEATURES, *LOGS)]),
            kernel=Kernel(**from_tree(saved, _KERNEL)),
            **from_tree(saved, _PARAMETERS),
        )
    return SectionModel(parameters=parameters, **from_tree(tree, _MODEL))
