"""A FactorRegression's results as tables, under the names of their files."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from factorloom.io.studies.reader import StudyData
from factorloom.studies.design import study_labels
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.validation import Validation


def model_tables(model: FactorRegression) -> dict[str, Any]:
    tables = {
        "loadings.csv": model.loadings_.rename_axis("feature"),
        "loadings_detail.csv": _loadings_detail(model),
        "factors.csv": model.factors_.set_index("factor"),
        "variance_explained.csv": model.variance_explained_,
        "noise_variance.csv": model.noise_variance_.rename_axis("feature"),
    }
    if not model.coef_.empty:
        tables["covariate_effects.csv"] = model.covariate_effects_.set_index("feature")
    if len(model.covariate_tests_):
        tables["covariate_tests.csv"] = model.covariate_tests_.set_index("feature")
    if len(model.studies_) > 1:
        tables["strengths.csv"] = model.strengths_
    if len(views := model.view_variance_explained_) > 1:
        tables["views.csv"] = views.join(model.view_factor_variance_)
    if len(outliers := outlier_table(model)):
        tables["outliers.csv"] = outliers
    return tables


def sample_tables(
    model: FactorRegression,
    data: StudyData,
    remove: Sequence[str],
    keep_specific: bool,
    held_out: pd.Series | None = None,
) -> Iterator[tuple[str, pd.DataFrame]]:
    """The largest comes first, to be written while the others are computed.

    The training samples come with their `held_out` log-likelihoods.
    """
    given: dict[str, Any] = {"X": data.X, "study": data.study, "covariates": data.covariates}
    yield "corrected.csv", model.correct(**given, remove=remove, keep_specific=keep_specific)
    yield "scores.csv", model.transform(**given)
    study = study_labels(data.study, data.X.index).rename("study")
    likelihoods = model.score_samples(**given) if held_out is None else held_out
    yield "log_likelihood.csv", pd.concat([study, likelihoods], axis=1)
    if any(model.n_specific_.values()):
        own = pd.concat(model.specific_scores(**given).values())
        yield "specific_scores.csv", study.to_frame().join(own)


def validation_tables(validation: Validation) -> dict[str, pd.DataFrame]:
    tables = {"validation.csv": validation.priors}
    if len(validation.prediction):
        tables["prediction.csv"] = validation.prediction.set_index("outcome")
        tables["held_out_predictions.csv"] = validation.held_out
    if len(validation.associations):
        tables["associations.csv"] = validation.associations.set_index("outcome")
    return tables


def outlier_table(model: FactorRegression) -> pd.DataFrame:
    """A row for each sample, value and feature that did not shape the fit."""
    rows = [("sample", name, "", why) for name, why in model.dropped_samples_.items()]
    rows += [
        ("value", sample, feature, f"{value:.6g} is far from all others")
        for sample, feature, value in model.stray_values_.itertuples(index=False)
    ]
    rows += [
        ("feature", "", name, f"it duplicates {x}") for name, x in model.duplicate_features_.items()
    ]
    return pd.DataFrame(rows, columns=["kind", "sample", "feature", "reason"]).set_index("kind")


def _loadings_detail(model: FactorRegression) -> Iterator[pd.DataFrame]:
    """In pieces, as it has a row for every feature of every factor."""
    groups = [("", model.loadings_, model.loadings_sd_, model.inclusion_)] + [
        (study, own, model.specific_loadings_sd_[study], model.specific_inclusion_[study])
        for study, own in model.specific_loadings_.items()
    ]
    features = pd.Categorical(model.loadings_.index, model.loadings_.index)
    for number, (study, *tables) in enumerate(groups):
        # The first piece gives the header, even if it has no rows.
        for part in row_chunks(max(tables[0].shape[1], int(not number)), 8 * len(features)):
            factors = tables[0].columns[part]
            values = (table.iloc[:, part].to_numpy().ravel("F") for table in tables)
            rows = features.take(np.tile(features.codes, len(factors)))
            labels = {"kind": "specific" if number else "shared", "study": study}
            yield pd.DataFrame(
                labels
                | {"factor": factors.repeat(len(features))}
                | dict(zip(("loading", "sd", "inclusion"), values, strict=True)),
                pd.CategoricalIndex(rows, name="feature"),
            )
