"""The work of the `studies` commands, and the files and words in which they give its results."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

import factorloom as fl
from factorloom.cli.common import say, split_names
from factorloom.cli.study_options import Checks, Removal
from factorloom.io.studies.columns import find_columns
from factorloom.io.studies.files import ANNDATA_SUFFIXES
from factorloom.io.studies.reader import StudyData
from factorloom.io.writers import write_csv
from factorloom.parallel import in_background
from factorloom.progress import progress_bar
from factorloom.report import study_tables, study_words
from factorloom.report.studies import labels_of, write_new_samples_report
from factorloom.studies.estimator import FactorRegression
from factorloom.studies.storage import read_for_model
from factorloom.studies.validation import Validation, validate_studies


def fit(
    data: StudyData,
    reading: dict[str, Any],
    settings: dict[str, Any],
    removal: Removal,
    checks: Checks | None,
    compares_priors: bool,
    folder: Path,
) -> None:
    """`reading` are the options that gave `data`, and `settings` those of `FactorRegression`."""
    if reading["log"]:
        data.notes.append("Values were replaced by log(1 + x), and results are on the log scale.")
    _say_what_was_read(data)
    covariates = [] if data.covariates is None else list(data.covariates)
    remove = _among(covariates, split_names(removal.remove), "--remove")
    model, validation = _estimator(settings, data, covariates), None
    with _collecting(data.warnings):
        if checks is not None:
            validation = _validate(model, data, checks, compares_priors)
            model = validation.model
        else:
            with progress_bar("Fitting"):
                model.fit(
                    data.X, study=data.study, covariates=data.covariates, subject=data.subject
                )
    has_column = data.study is not None and data.study is not data.source
    model.metadata_ = {
        "study_column": data.study.name if data.study is not None and has_column else None,
        **{name: reading[name] for name in ("log", "layer", "values", "missing", "duplicates")},
        "remove": remove,
        "remove_specific": removal.remove_specific,
    }
    model.save(folder / "model.h5")
    held_out, keep = model.held_out_log_likelihood_, not removal.remove_specific
    tables = {}
    with in_background(None, 2) as start:
        for name, table in chain(
            study_tables.sample_tables(model, data, remove, keep, held_out),
            study_tables.model_tables(model).items(),
            study_tables.validation_tables(validation).items() if validation else (),
        ):
            tables[name] = table
            start(write_csv, table, folder / name)
        fl.write_study_report(
            model,
            folder / "report.html",
            data.X,
            study=data.study,
            corrected=tables["corrected.csv"],
            validation=validation,
            notes=data.notes,
            warnings=data.warnings,
            files=tables,
            columns=_columns(data),
        )
    say(*(note for note in model.notes_ if note not in data.warnings), *model.test_notes_)
    if validation is not None:
        priors = validation.priors.round(2).reset_index().to_string(index=False)
        say(*validation.notes, "", priors, "")
    say(*study_words.findings(model, validation))


def apply(
    saved: Path, paths: Sequence[Path], reading: dict[str, Any], removal: Removal, folder: Path
) -> None:
    model = FactorRegression.load(saved)
    if all(path.suffix.lower() in ANNDATA_SUFFIXES for path in paths):
        reading["layer"] = reading["layer"] or model.metadata_.get("layer")
    data = read_for_model(model, paths, **reading)
    # Models of format 1 do not say, and their command always removed the studies' own factors.
    specific = model.metadata_.get("remove_specific", "remove" in model.metadata_)
    keep = not (removal.remove_specific or specific)
    typed = split_names(removal.remove) or model.metadata_.get("remove", ())
    remove, tables = _among(list(model.design_.levels), typed, "--remove"), {}
    with in_background(None, 2) as start:
        for name, table in study_tables.sample_tables(model, data, remove, keep):
            tables[name] = table
            start(write_csv, table, folder / name)
        corrected, likelihoods = tables["corrected.csv"], tables["log_likelihood.csv"]
        data.warnings += study_words.misfit(model, data.X, likelihoods)
        data.warnings += study_words.strays(data.X, corrected)
        notes = [_say_what_was_read(data), *data.notes]
        shown = model.normalise(data.X), corrected, tables["scores.csv"], likelihoods
        known = [*data.X.index, *likelihoods["study"].unique(), *labels_of(model), *_columns(data)]
        said = (study_words.without_strangers(each, known) for each in (notes, data.warnings))
        write_new_samples_report(folder / "report.html", *shown, *said)


def _estimator(typed: dict[str, Any], data: StudyData, covariates: list[str]) -> FactorRegression:
    def spelled(name: str, option: str) -> str:
        return _among(covariates, [name], option)[0]

    reference = {spelled(name, "--reference"): x for name, x in typed["reference"].items()}
    interactions = [
        ":".join(spelled(name, "--interaction") for name in term.split(":"))
        for term in typed["interactions"]
    ]
    settings: dict[str, Any] = {"reference": reference or None, "interactions": interactions}
    limits = "auto" if data.limits is None else data.limits
    return FactorRegression(**typed | settings, views=data.views, detection_limits=limits)


def _among(covariates: Sequence[str], typed: Sequence[str], option: str) -> list[str]:
    """Covariates as the tables spell them."""
    return find_columns(typed, covariates, f"{option}, among the covariates")


def _columns(data: StudyData) -> list[str]:
    """The names of the tables, and of the columns that describe samples."""
    tables = data.study, data.subject, data.covariates, data.outcomes, data.annotations
    names = [name for table in tables if table is not None for name in pd.DataFrame(table)]
    return [*names, *data.X.index.names, *data.source.unique()]


def _say_what_was_read(data: StudyData) -> str:
    first = study_words.what_was_read(data.X, 1 if data.study is None else data.study.nunique())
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


def _validate(
    model: FactorRegression, data: StudyData, checks: Checks, compares_priors: bool
) -> Validation:
    table = pd.DataFrame(index=data.X.index) if data.outcomes is None else data.outcomes

    def column(name: str | None) -> pd.Series | None:
        return None if name is None else table[find_columns(name, list(table), "the outcome")[0]]

    folds = int(checks.folds) if checks.folds.isdecimal() else checks.folds
    return validate_studies(
        data.X,
        study=data.study,
        covariates=data.covariates,
        subject=data.subject,
        outcome=table[find_columns(checks.outcome or (), list(table), "--outcome")],
        time=column(checks.time),
        event=column(checks.event),
        model=model,
        priors=["flat", "normal", "nonlocal"] if compares_priors else [],
        folds=column(checks.fold_column) if checks.fold_column else folds,
        repeats=checks.repeats,
        n_jobs=checks.processes,
        random_state=model.random_state,
    )
