"""Reading new samples in the way that a model's own were read."""

from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.reader import StudyData, read_studies
from factorloom.studies.design import label_text
from factorloom.studies.estimator import FactorRegression


def read_for_model(
    model: FactorRegression,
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
    data = read_studies(
        tables,
        study=column if as_study is None else False,
        covariates=list(levels),
        categorical=[name for name, known in levels.items() if known],
        features=model.features_,
        log=(logs := saved.get("log", False) if log is None else log),
        limits=_limits_as_typed(model, logs),
        **options,
    )
    if data.covariates is not None:
        data.covariates.columns = list(levels)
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


def _limits_as_typed(model: FactorRegression, logs: bool) -> pd.Series | None:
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
