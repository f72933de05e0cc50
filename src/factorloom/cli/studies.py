"""`factorloom studies`: fit, apply and validate."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import factorloom as fl
from factorloom.cli.common import (
    Output,
    Overwrite,
    SavedModel,
    command_group,
    grouped,
    option,
    results_in,
)
from factorloom.cli.study_options import Checks, Columns, Files, Model, Removal
from factorloom.errors import InputError

APPLY_FILES = (
    "scores.csv", "specific_scores.csv", "log_likelihood.csv", "corrected.csv", "report.html",
)  # fmt: skip
FIT_FILES = (
    "model.h5", "loadings.csv", "loadings_detail.csv", "covariate_effects.csv",
    "covariate_tests.csv", "factors.csv", "strengths.csv", "views.csv", "outliers.csv",
    "variance_explained.csv", "noise_variance.csv", "validation.csv", "prediction.csv",
    "associations.csv", "held_out_predictions.csv", *APPLY_FILES,
)  # fmt: skip

app = command_group("Integrate tables from several studies, batches or populations.")
Tables = Annotated[
    list[Path],
    typer.Argument(
        metavar="TABLE...", help="CSV, TSV, Parquet, Excel or AnnData: one, or one for each study."
    ),
]


@grouped
def fit_or_validate(
    context: typer.Context,
    tables: Tables,
    output: Output,
    columns: Columns,
    files: Files,
    model: Model,
    removal: Removal,
    checks: Checks,
    overwrite: Overwrite = False,
) -> None:
    if (checks.time is None) != (checks.event is None):
        raise InputError("Survival needs both --time and --event.")
    settings, compares_priors = model.settings(), context.info_name == "validate"
    asked = checks if compares_priors or checks.outcome or checks.time else None
    reading: dict[str, Any] = vars(files) | vars(columns)
    reading["categorical"] = columns.categorical or ()
    with suppress(ValueError):  # else it names a file
        reading["limits"] = float(columns.limits or "")
    if asked:
        named = (checks.time, checks.event, checks.fold_column)
        reading["outcomes"] = [*(checks.outcome or ()), *filter(None, named)]

    from factorloom.io.studies.files import ANNDATA_SUFFIXES
    from factorloom.parallel import in_background

    with results_in(output, FIT_FILES, overwrite, [*tables, files.samples]) as folder:
        # The model and the plots are imported meanwhile, unless reading has imports of its own.
        imports = any(table.suffix.lower() in ANNDATA_SUFFIXES for table in tables)
        read = fl.read_studies
        with in_background(1 if imports else None, 1) as start:
            start(import_module, "factorloom.cli.study_work")
            data = read(tables, **reading)
        from factorloom.cli import study_work

        study_work.fit(data, reading, settings, removal, asked, compares_priors, folder)


app.command(
    "fit",
    short_help="Find shared and study-specific factors.",
    help="Find shared and study-specific factors, test the covariates and correct the tables. "
    "With an outcome, also cross-validate how well the factors predict it.",
)(fit_or_validate)


@app.command(short_help="Score and correct new samples with a saved model.")
@grouped
def apply(
    model: SavedModel,
    tables: Tables,
    output: Output,
    files: Files,
    removal: Removal,
    as_study: Annotated[str | None, option("NAME", "Put all these samples in one study.")] = None,
    log: Annotated[
        bool | None, typer.Option(help="Take log(1 + x). [default: as in the fit]")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score and correct new samples, which are read as the model's own were."""
    from factorloom.cli import study_work

    reading = vars(files) | {"as_study": as_study, "log": log}
    with results_in(output, APPLY_FILES, overwrite, [model, *tables, files.samples]) as folder:
        study_work.apply(model, tables, reading, removal, folder)


app.command(
    "validate",
    short_help="Compare the priors, and predict outcomes, on held-out samples.",
    help="Do all that fit does, and compare the three priors with the covariates alone on held-out "
    "samples: by log-likelihood, and by their prediction of any outcomes.",
)(fit_or_validate)
