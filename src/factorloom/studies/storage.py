"""A fitted FactorRegression as a tree of plain data, for the model file."""

from collections.abc import Mapping
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from factorloom.errors import InputError
from factorloom.io.model_file import from_tree, to_tree
from factorloom.studies.design import Design, label_text
from factorloom.studies.samples import ONLY_VIEW, Assays
from factorloom.studies.scales import LogScale

if TYPE_CHECKING:
    from factorloom.studies.estimator import FactorRegression

Model = TypeVar("Model", bound="FactorRegression")

KIND = "FactorRegression"
# Each is an attribute, less its final underscore. Released files hold these names for good.
RESULTS = (
    "dropped_features", "dropped_means", "n_factors", "loadings", "loadings_sd", "inclusion",
    "n_nonzero_loadings", "coef", "covariate_effects", "covariate_means", "study_means",
    "study_sizes", "noise_variance", "noise_shrinkage", "variance_explained", "factor_variance",
    "scores", "log_likelihood", "objective_trace", "n_columns_trace", "converged", "n_iter",
    "notes", "metadata", "test_notes", "size_factors", "removed_means", "strengths", "units",
    "factors", "covariate_tests", "view_variance_explained", "view_factor_variance",
    "held_out_log_likelihood", "dropped_samples", "stray_values", "duplicate_features",
    "wild_covariates", "is_robust", "rescales",
)  # fmt: skip
BY_STUDY = ("n_specific", "specific_loadings", "specific_loadings_sd", "specific_inclusion")
# A model has these for every study, or for none.
BY_STUDY_IF_ANY = ("departures", "noise_loadings")
ASSAYS = {
    "features": "features", "labelled": "labelled", "view_names": "names", "views": "codes",
    "limits": "limits", "declared_limits": "declared", "censors_gaps": "censors_gaps",
    "undetected_markers": "markers",
}  # fmt: skip
SCALE = {"reference": "reference", "logged": "logged", "by_total": "by_total"}


def save(model: "FactorRegression", path: str | PathLike[str]) -> None:
    from factorloom.io.model_file import write_model

    settings = model.get_params()
    if not isinstance(settings["random_state"], Integral):
        settings["random_state"] = None
    if isinstance(ranks := settings["n_specific"], Mapping):
        settings["n_specific"] = {label_text(study): rank for study, rank in ranks.items()}
    for name in ("views", "detection_limits"):
        settings[name] = _plain(settings[name])
    if settings["reference"] is not None:
        settings["reference"] = {str(k): label_text(v) for k, v in settings["reference"].items()}
    tree = {name: getattr(model, f"{name}_") for name in RESULTS} | to_tree(model.assays_, ASSAYS)
    tree["settings"] = settings
    tree["scales"] = _numbered([scale and to_tree(scale, SCALE) for scale in model.assays_.scales])
    tree["covariates"] = _numbered(
        [{"name": name, "levels": levels} for name, levels in model.design_.levels.items()]
    )
    tree["interactions"] = _numbered(model.design_.interactions)
    names = [*BY_STUDY, *(name for name in BY_STUDY_IF_ANY if getattr(model, f"{name}_"))]
    tree["studies"] = _numbered([
        {"label": study} | {name: getattr(model, f"{name}_")[study] for name in names}
        for study in model.studies_
    ])  # fmt: skip
    write_model(path, KIND, tree)


def load(cls: type[Model], path: str | PathLike[str]) -> Model:
    from factorloom.io.model_file import read_model

    tree = read_model(path, KIND)
    try:
        tree = tree if "likelihood" in tree["settings"] else _from_format_1(tree)
        model = cls(**tree["settings"])
        scales = [x and LogScale(**from_tree(x, SCALE)) for x in _in_order(tree["scales"])]
        model.assays_ = Assays(**from_tree(tree, ASSAYS), scales=scales)
        for name in RESULTS:
            setattr(model, f"{name}_", tree[name])
        studies = _in_order(tree["studies"])
        model.studies_ = [study["label"] for study in studies]
        for name in (*BY_STUDY, *BY_STUDY_IF_ANY):
            having = studies if name in BY_STUDY or name in studies[0] else []
            setattr(model, f"{name}_", {study["label"]: study[name] for study in having})
        levels = {x["name"]: x["levels"] for x in _in_order(tree["covariates"])}
        model.design_ = Design(levels, _in_order(tree["interactions"]))
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a whole model ({error}). Save the model again.") from error
    if isinstance(model.n_specific, Mapping):
        labels = {label_text(study): study for study in model.studies_}
        model.n_specific = {labels.get(text, text): rank for text, rank in model.n_specific.items()}
    return model


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    """It is the papers' model of one assay, fitted to all the values as they were.

    Its study means were not shrunk, and what was not measured then is missing.
    """
    shares, sizes, features = tree["factor_variance"], tree["study_sizes"], tree["features"]
    weights, only = sizes / sizes.sum(), pd.Index([ONLY_VIEW], name="view")
    factors = [(name, "", share, len(sizes)) for name, share in (weights @ shares).items()]
    for study in _in_order(tree["studies"]):
        factors += [(name, str(study["label"]), np.nan, 1) for name in study["specific_loadings"]]
    table = pd.DataFrame(factors, columns=["factor", "study", "variance", "active_studies"])
    as_it_was = {"likelihood": "gaussian", "detection_limits": None, "outliers": "keep"}
    return tree | {
        "settings": tree["settings"] | as_it_was,
        "view_names": [ONLY_VIEW],
        "views": np.zeros(len(features), int),
        "scales": _numbered([None]),
        "limits": None,
        "declared_limits": np.zeros(len(features), bool),
        "censors_gaps": np.zeros(1, bool),
        "undetected_markers": np.zeros(len(features)),
        "interactions": {},
        "size_factors": None,
        "test_notes": [],
        "removed_means": tree["study_means"],
        "strengths": pd.DataFrame(1.0, shares.index, shares.columns),
        "units": pd.Series(1.0, sizes.index, name="unit"),
        "factors": table.assign(replication=np.nan, between_studies=False, replicates=False),
        "covariate_tests": pd.DataFrame(),
        "view_variance_explained": pd.DataFrame([weights @ tree["variance_explained"]], only),
        "view_factor_variance": pd.DataFrame([weights @ shares], only),
        "held_out_log_likelihood": pd.Series(np.nan, tree["scores"].index, name="log_likelihood"),
        "dropped_samples": pd.Series([], dtype=object, name="reason"),
        "stray_values": pd.DataFrame(columns=["sample", "feature", "value"]),
        "duplicate_features": pd.Series([], dtype=object, name="copy_of"),
        "wild_covariates": pd.Series([], dtype=float, name="value"),
        "is_robust": False,
        "rescales": False,
    }


def _plain(setting: Any) -> Any:
    """A setting by feature, in a form that the file can hold."""
    if isinstance(setting, Mapping):
        return pd.Series(setting)
    return setting if np.ndim(setting) == 0 or isinstance(setting, pd.Series) else list(setting)


def _numbered(items: list[Any]) -> dict[str, Any]:
    return {str(number): item for number, item in enumerate(items)}


def _in_order(numbered: dict[str, Any]) -> list[Any]:
    return [numbered[str(number)] for number in range(len(numbered))]
