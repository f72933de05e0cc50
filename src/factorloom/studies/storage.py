"""A model for later use: its file, and new tables read as its own were."""

from collections.abc import Callable, Mapping
from numbers import Integral
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.model_file import from_tree, read_model, to_tree, write_model
from factorloom.io.studies.reader import StudyData, read_studies
from factorloom.labels import label_text
from factorloom.studies.design import Design
from factorloom.studies.results import Results
from factorloom.studies.samples import ONLY_VIEW, Assays, ByFeature
from factorloom.studies.scales import LogScale

Model = TypeVar("Model", bound=Results)
Item = TypeVar("Item")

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
BY_STUDY_IF_ANY = ("perturbations", "noise_loadings")
ASSAYS = {
    "features": "features", "labelled": "labelled", "view_names": "names", "views": "codes",
    "limits": "limits", "declared_limits": "declared", "censors_gaps": "censors_gaps",
    "undetected_markers": "markers",
}  # fmt: skip
SCALE = {"reference": "reference", "logged": "logged", "by_total": "by_total"}
_EXCEL_DAY_OF_1970 = 25_569


def save(model: Results, settings: Mapping[str, Any], path: str | PathLike[str]) -> None:
    """Write the results of a fit, and the estimator's `get_params()`."""
    settings = dict(settings)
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


def load(build: Callable[..., Model], path: str | PathLike[str]) -> Model:
    """Call `build` with the saved settings, and give what it returns the saved results."""
    tree = read_model(path, KIND)
    try:
        tree = tree if "likelihood" in tree["settings"] else _from_format_1(tree)
        settings, studies = tree["settings"], _in_order(tree["studies"])
        if isinstance(ranks := settings["n_specific"], Mapping):
            labels = {label_text(study["label"]): study["label"] for study in studies}
            settings["n_specific"] = {labels.get(text, text): rank for text, rank in ranks.items()}
        model = build(**settings)
        scales = [x and LogScale(**from_tree(x, SCALE)) for x in _in_order(tree["scales"])]
        model.assays_ = Assays(**from_tree(tree, ASSAYS), scales=scales)
        for name in RESULTS:
            setattr(model, f"{name}_", tree[name])
        model.studies_ = [study["label"] for study in studies]
        for name in (*BY_STUDY, *BY_STUDY_IF_ANY):
            having = studies if name in BY_STUDY or name in studies[0] else []
            setattr(model, f"{name}_", {study["label"]: study[name] for study in having})
        levels = {x["name"]: x["levels"] for x in _in_order(tree["covariates"])}
        model.design_ = Design(levels, _in_order(tree["interactions"]))
    except (KeyError, TypeError, IndexError) as error:
        raise InputError(f"{path} is not a whole model ({error}). Save the model again.") from error
    return model


def _from_format_1(tree: dict[str, Any]) -> dict[str, Any]:
    """Format 1 holds the papers' model of one assay, with no log scale, limits or outlier screen.

    Its study means were not shrunk. Results that it lacks are empty or NaN.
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


def _plain(setting: ByFeature | None) -> ByFeature | None:
    """A setting by feature, in a form that the file can hold."""
    if isinstance(setting, Mapping):
        return pd.Series(setting)
    if setting is None or isinstance(setting, pd.Series) or np.ndim(setting) == 0:
        return setting
    return list(np.asarray(setting, object))


def _numbered(items: list[Item]) -> dict[str, Item]:
    return {str(number): item for number, item in enumerate(items)}


def _in_order(numbered: dict[str, Item]) -> list[Item]:
    return [numbered[str(number)] for number in range(len(numbered))]


def read_for_model(
    model: Results,
    tables: Any,
    *,
    study: str | None = None,
    as_study: str | None = None,
    log: bool | None = None,
    **options: Any,
) -> StudyData:
    """Read the model's features and covariates, with the study column and log that it saved.

    `as_study` puts every sample in one study. Other options are those of `read_studies`.
    """
    saved = model.metadata_
    # A model that was fitted without a study column looks for none in new tables.
    must_find = "study_column" not in saved and len(model.studies_) > 1
    column: Any = study or saved.get("study_column") or (None if must_find else False)
    # These decide what the values mean. The other options belong to a file.
    for name in ("values", "missing", "duplicates"):
        if options.get(name) is None:
            options[name] = saved.get(name)
    levels = model.design_.levels
    logs = saved.get("log", False) if log is None else log
    data = read_studies(
        tables,
        study=column if as_study is None else False,
        covariates=list(levels),
        categorical=[name for name, known in levels.items() if known],
        features=model.features_,
        log=logs,
        limits=_limits_as_typed(model, logs),
        **options,
    )
    if data.covariates is not None:
        data.covariates.columns = list(levels)
        # Dates count days from 1970, and a model may have been fitted to Excel's numbers for them.
        for name, dates in data.covariates.select_dtypes("datetime").items():
            days = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
            if model.covariate_means_[name] - days.mean() > _EXCEL_DAY_OF_1970 / 2:
                data.covariates[name] = days + _EXCEL_DAY_OF_1970
    if as_study is not None:
        data.study = pd.Series(as_study, data.X.index, name="study")
    elif data.study is None:
        if must_find:
            raise InputError(
                f"The model knows the studies {name_some(model.studies_)}. Say which applies, with "
                "--study COLUMN or --as-study NAME."
            )
        only = pd.Series(model.studies_[0], data.X.index, name="study")
        data.study = data.source if len(model.studies_) > 1 else only
    known = {label_text(label) for label in model.studies_}
    if new := [label for label in data.study.unique() if label_text(label) not in known]:
        data.warnings.append(
            f"The model has not seen the study {name_some(new)} (it knows "
            f"{name_some(model.studies_)}), so its means and noise were estimated from these "
            "samples. If they belong to a known study, say which with --as-study."
        )
    if len(absent := model.loadings_.index.map(str).difference(data.X.columns)):
        data.warnings.append(f"Features of the model that count as missing: {name_some(absent)}.")
    return data


def _limits_as_typed(model: Results, logs: bool) -> pd.Series | None:
    """The model's declared limits, in the units of a table that the reader `logs` or not."""
    limits = model.detection_limits_
    limits = limits[model.assays_.declared[model.features_.get_indexer(limits.index)]]
    if limits.empty:
        return None
    is_scaled = np.array([scale is not None for scale in model.assays_.scales])[model.assays_.codes]
    limits = limits.mask(
        is_scaled[model.features_.get_indexer(limits.index)], np.expm1(limits.clip(upper=700))
    )
    return (np.expm1(limits) if logs else limits).rename(index=str)
