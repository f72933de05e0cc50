"""The work of the `studies` commands, and the files and words in which they give its results."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.cli.common import say
from factorloom.cli.studies import Checks, Removal
from factorloom.io.studies.columns import find_columns
from factorloom.io.studies.files import ANNDATA_SUFFIXES
from factorloom.io.studies.reader import StudyData
from factorloom.io.writers import write_csv
from factorloom.parallel import helper_threads
from factorloom.progress import progress_bar
from factorloom.report import study_words as words
from factorloom.report.names import without_strangers
from factorloom.report.studies import labels_of, write_new_samples_report, write_study_report
from factorloom.studies.design import label_text, study_labels
from factorloom.studies.engine.least_squares import row_chunks
from factorloom.studies.estimator import FactorRegression, read_for_model
from factorloom.studies.validation import Validation, validate_studies

Result = tuple[str, pd.DataFrame]  # a file's name, and its table


def fit(
    data: StudyData,
    reading: dict[str, Any],
    settings: dict[str, Any],
    remove: Removal,
    checks: Checks | None,
    folder: Path,
) -> None:
    """`reading` are the options that gave `data`, and `settings` those of `FactorRegression`."""
    if reading["log"]:
        data.notes.append("Values were replaced by log(1 + x), and results are on the log scale.")
    _say_what_was_read(data)
    covariates = [] if data.covariates is None else list(data.covariates)
    remove = _spelled(remove, covariates)
    limits = "auto" if data.limits is None else data.limits
    model = FactorRegression(
        **_respelled(settings, covariates), views=data.views, detection_limits=limits
    )
    validation = None
    with _collecting(data.warnings):
        if checks is None:
            with progress_bar("Fitting"):
                model.fit(
                    data.X, study=data.study, covariates=data.covariates, subject=data.subject
                )
        else:
            validation = _validate(model, data, checks)
            model = validation.model
    model.metadata_ = {
        "study_column": None
        if data.study is None or data.study is data.source
        else data.study.name,
        "log": reading["log"],
        **{name: reading[name] for name in ("layer", "values", "missing", "duplicates")},
        "remove": remove.covariates,
        "remove_specific": remove.specific,
    }
    model.save(folder / "model.h5")
    with _writing(folder) as write:
        results = write(_sample_tables(model, data, remove, model.held_out_log_likelihood_))
        results |= write(_model_tables(model).items())
        if validation is not None:
            write(_validation_tables(validation).items())
        write_study_report(
            model,
            folder / "report.html",
            data.X,
            study=data.study,
            corrected=results["corrected.csv"],
            validation=validation,
            notes=data.notes,
            warnings=data.warnings,
            files=results,
            columns=_columns(data),
        )
    say(*(note for note in model.notes_ if note not in data.warnings), *model.test_notes_)
    if validation is not None:
        priors = validation.priors.round(2).reset_index().to_string(index=False)
        say(*validation.notes, "", priors, "")
    say(*words.findings(model, validation))


def apply(
    saved: Path,
    tables: Sequence[Path],
    reading: dict[str, Any],
    remove: Removal,
    folder: Path,
) -> None:
    model = FactorRegression.load(saved)
    if all(table.suffix.lower() in ANNDATA_SUFFIXES for table in tables):
        reading["layer"] = reading["layer"] or model.metadata_.get("layer")
    data = read_for_model(model, tables, **reading)
    # The command once removed the studies' own factors always, and its models go on doing so.
    specific = model.metadata_.get("remove_specific", "remove" in model.metadata_)
    covariates = remove.covariates or model.metadata_.get("remove", ())
    remove = _spelled(Removal(covariates, remove.specific or specific), list(model.design_.levels))
    with _writing(folder) as write:
        results = write(_sample_tables(model, data, remove))
        likelihoods = results["log_likelihood.csv"]
        data.warnings += _misfit(model, data.X, likelihoods)
        data.warnings += _strays(data.X, results["corrected.csv"])
        notes = [_say_what_was_read(data), *data.notes]
        shown = (
            model.normalise(data.X),
            results["corrected.csv"],
            results["scores.csv"],
            likelihoods,
        )
        known = [*data.X.index, *likelihoods["study"].unique(), *labels_of(model), *_columns(data)]
        said = (without_strangers(sentences, known) for sentences in (notes, data.warnings))
        write_new_samples_report(folder / "report.html", *shown, *said)


def _columns(data: StudyData) -> list[str]:
    """The names of the tables, and of the columns that describe samples."""
    tables = data.study, data.subject, data.covariates, data.outcomes, data.annotations
    names = [name for table in tables if table is not None for name in pd.DataFrame(table)]
    return [*names, *data.X.index.names, *data.source.unique()]


def _spelled(remove: Removal, covariates: Sequence[str]) -> Removal:
    names = find_columns(remove.covariates, covariates, "--remove, among the covariates")
    return Removal(names, remove.specific)


def _respelled(settings: dict[str, Any], covariates: Sequence[str]) -> dict[str, Any]:
    """With covariates named as the tables spell them."""

    def spelled(name: str, option: str) -> str:
        return find_columns([name.strip()], covariates, f"{option}, among the covariates")[0]

    reference = {spelled(name, "--reference"): x for name, x in settings["reference"].items()}
    interactions = [
        ":".join(spelled(name, "--interaction") for name in term.split(":"))
        for term in settings["interactions"]
    ]
    return settings | {"reference": reference or None, "interactions": interactions}


def _say_what_was_read(data: StudyData) -> str:
    first = words.what_was_read(data.X, 1 if data.study is None else data.study.nunique())
    say(first, *data.notes)
    say(*(f"Warning: {warning}" for warning in data.warnings), error=True)
    return first


@contextmanager
def _collecting(messages: list[str]) -> Iterator[None]:
    """Show each warning once, however many fits repeat it, and keep it for the report."""

    def show(message: object, *_: object, **__: object) -> None:
        if str(message) not in messages:
            messages.append(str(message))
            say(f"Warning: {message}", error=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield


def _validate(model: FactorRegression, data: StudyData, checks: Checks) -> Validation:
    table = pd.DataFrame(index=data.X.index) if data.outcomes is None else data.outcomes

    def column(name: str | None) -> pd.Series | None:
        return None if name is None else table[find_columns(name, list(table), "the outcome")[0]]

    folds = int(checks.folds) if checks.folds.isdecimal() else checks.folds
    return validate_studies(
        data.X,
        study=data.study,
        covariates=data.covariates,
        subject=data.subject,
        outcome=table[find_columns(checks.outcomes, list(table), "--outcome")],
        time=column(checks.time),
        event=column(checks.event),
        model=model,
        priors=checks.priors,
        folds=column(checks.fold_column) if checks.fold_column else folds,
        repeats=checks.repeats,
        n_jobs=checks.processes,
        random_state=model.random_state,
    )


def _misfit(model: FactorRegression, X: pd.DataFrame, likelihoods: pd.DataFrame) -> list[str]:
    """Notice samples of a known study that are nowhere near it, as with the wrong units."""
    fitted, study = set(map(label_text, model.studies_)), likelihoods["study"]
    known = study.isin([label for label in study.unique() if label_text(label) in fitted])
    usual = model.log_likelihood_ / model.study_sizes_.sum() / len(model.loadings_)
    each = likelihoods["log_likelihood"] / X.filter(model.loadings_.index.map(str)).notna().sum(
        axis=1
    )
    if not known.any() or each[known].median() > usual - 5:
        return []
    return [
        "These samples are far from those that the model was fitted to. Check their units, their "
        "study, and whether they need --log or --no-log."
    ]


def _strays(X: pd.DataFrame, corrected: pd.DataFrame) -> list[str]:
    rows, columns = np.nonzero(corrected.isna().to_numpy() & X.notna().to_numpy())
    some = zip(X.columns[columns[:5]], X.index[rows[:5]], strict=True)
    named = "; ".join(f"{str(feature)!r} in {str(sample)!r}" for feature, sample in some)
    return [f"{len(rows):,} stray value(s) were taken as missing, such as {named}."] * bool(named)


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


def _model_tables(model: FactorRegression) -> dict[str, Any]:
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
    if len(outliers := words.outlier_table(model)):
        tables["outliers.csv"] = outliers
    return tables


def _sample_tables(
    model: FactorRegression, data: StudyData, remove: Removal, held_out: pd.Series | None = None
) -> Iterator[Result]:
    """The largest comes first, to be written while the others are computed.

    The training samples come with their `held_out` log-likelihoods.
    """
    given: dict[str, Any] = {"X": data.X, "study": data.study, "covariates": data.covariates}
    yield (
        "corrected.csv",
        model.correct(**given, remove=remove.covariates, keep_specific=not remove.specific),
    )
    yield "scores.csv", model.transform(**given)
    study = study_labels(data.study, data.X.index).rename("study")
    likelihoods = model.score_samples(**given) if held_out is None else held_out
    yield "log_likelihood.csv", pd.concat([study, likelihoods], axis=1)
    if any(model.n_specific_.values()):
        own = pd.concat(model.specific_scores(**given).values())
        yield "specific_scores.csv", study.to_frame().join(own)


def _validation_tables(validation: Validation) -> dict[str, pd.DataFrame]:
    tables = {"validation.csv": validation.priors}
    if len(validation.prediction):
        tables["prediction.csv"] = validation.prediction.set_index("outcome")
        tables["held_out_predictions.csv"] = validation.held_out
    if len(validation.associations):
        tables["associations.csv"] = validation.associations.set_index("outcome")
    return tables


@contextmanager
def _writing(folder: Path) -> Iterator[Callable[[Iterable[Result]], dict[str, pd.DataFrame]]]:
    """Yield a function that starts to write tables, and returns them. Other threads finish."""
    started = []

    def write(results: Iterable[Result]) -> dict[str, pd.DataFrame]:
        tables = {}
        for name, table in results:
            tables[name] = table
            started.append(pool.submit(write_csv, table, folder / name))
        return tables

    with helper_threads(None, 2) as pool:
        yield write
        for each in started:
            each.result()
