"""`factorloom studies`: the options of fit, apply and validate."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from factorloom.cli.common import (
    Output,
    Overwrite,
    SavedModel,
    Seed,
    command_group,
    count_or_auto,
    flag,
    option,
    split_names,
)
from factorloom.errors import InputError

app = command_group("Integrate tables from several studies, batches or populations.")


class Prior(StrEnum):
    NONLOCAL = "nonlocal"
    NORMAL = "normal"
    FLAT = "flat"


class Likelihood(StrEnum):
    AUTO = "auto"
    GAUSSIAN = "gaussian"
    COUNTS = "counts"
    INTENSITIES = "intensities"


class Outliers(StrEnum):
    AUTO = "auto"
    KEEP = "keep"


class Inference(StrEnum):
    VARIATIONAL = "variational"
    MAP = "map"
    ML = "ml"


class Orientation(StrEnum):
    AUTO = "auto"
    ROWS = "rows"
    COLUMNS = "columns"


@dataclass(frozen=True)
class Checks:
    """The cross-validation that was asked for, with columns named as the user typed them."""

    priors: Sequence[str]
    outcomes: Sequence[str]
    time: str | None
    event: str | None
    folds: str
    repeats: int
    processes: int | None

    @property
    def fold_column(self) -> str | None:
        return None if self.folds.isdecimal() or self.folds == "study" else self.folds

    @property
    def columns(self) -> list[str]:
        return [*self.outcomes, *filter(None, (self.time, self.event, self.fold_column))]


@dataclass(frozen=True)
class Removal:
    """What corrected.csv loses beside the studies' means."""

    covariates: Sequence[str]
    specific: bool


Names = list[str] | None
Tables = Annotated[
    list[Path],
    typer.Argument(
        metavar="TABLE...", help="CSV, TSV, Parquet, Excel or AnnData: one, or one for each study."
    ),
]
Samples = Annotated[Path | None, option("SHEET", "A sample sheet, matched to the tables by id.")]
Study = Annotated[str | None, option("COLUMN", "The study, batch or population of each sample.")]
Covariates = Annotated[Names, option("A,B", "Columns to adjust for, and to test.")]
Subject = Annotated[str | None, option("COLUMN", "The person or animal of each repeated measure.")]
Reference = Annotated[
    Names, option("COVARIATE=LEVEL", "The level that the others are tested against.")
]
Contrast = Annotated[Names, option("A-B", "A further comparison of levels. Can be repeated.")]
Interaction = Annotated[Names, option("A:B", "Covariates whose interaction is to be tested.")]
Views = Annotated[
    bool | None,
    typer.Option(help="Whether the tables are assays of the same samples. [default: as they look]"),
]
Limits = Annotated[
    str | None, option("NUMBER|FILE", "Detection limits: one, or one for each feature.")
]
OutliersOption = Annotated[Outliers, typer.Option(help="auto leaves bad samples and values out.")]
Categorical = Annotated[Names, option("A,B", "Covariates whose numbers or dates stand for groups.")]
Features = Annotated[Names, option("A,B|FIRST:LAST", "Use only these columns as features.")]
Exclude = Annotated[Names, option("A,B|FIRST:LAST", "Columns that are not features.")]
IdColumn = Annotated[str | None, option("COLUMN", "The column that names the rows.", "--id")]
FeaturesIn = Annotated[Orientation, typer.Option(help="Where the features are.")]
Layer = Annotated[str | None, option("NAME", "The AnnData layer to use instead of X.")]
Log = Annotated[bool, flag("--log", "Take log(1 + x) of concentrations or intensities.")]
DropIncomplete = Annotated[
    bool, flag("--drop-incomplete", "Drop samples that lack a study or a covariate.")
]
Long = Annotated[Names, option("SAMPLE,FEATURE,VALUE", "The columns of a long table.")]
Values = Annotated[str | None, option("NAME", "Which measurement to use, such as TPM or iBAQ.")]
Duplicates = Annotated[str | None, option("sum|mean|first", "How to merge features of one name.")]
Missing = Annotated[Names, option("A,B", "Further words or numbers for a missing value.")]
Encoding = Annotated[str | None, option("NAME", "The encoding of text files, such as cp1250.")]
Delimiter = Annotated[str | None, option("CHARACTER", "What separates the fields of text files.")]
Decimal = Annotated[str | None, option(".|,", "The decimal mark, where a file leaves it open.")]
DateFormat = Annotated[str | None, option("FORMAT", "How dates are written, such as %d/%m/%Y.")]
Factors = Annotated[str, option("N", "The number of shared factors.", "--factors", "-k")]
Specific = Annotated[str, option("N", "The number of each study's own factors.")]
PriorOption = Annotated[Prior, typer.Option(help="The prior on loadings.")]
LikelihoodOption = Annotated[
    Likelihood, typer.Option(help="auto recognises counts and raw intensities.")
]
InferenceOption = Annotated[Inference, typer.Option(help="How the model is fitted.")]
Remove = Annotated[Names, option("A,B", "Covariates to remove from corrected.csv as well.")]
RemoveSpecific = Annotated[
    bool, flag("--remove-specific", "Remove each study's own factors from corrected.csv as well.")
]
Outcome = Annotated[Names, option("A,B", "Continuous or binary outcomes to predict.")]
Time = Annotated[str | None, option("COLUMN", "Survival time.")]
Event = Annotated[str | None, option("COLUMN", "1 where the time ends in the event, else 0.")]
Folds = Annotated[str, option("N|study|COLUMN", "Random folds, one for each study, or given ones.")]
Repeats = Annotated[int, typer.Option(min=1, metavar="N", help="How often to draw random folds.")]
Processes = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The most that share slow folds. [default: all CPUs]"),
]


def fit_or_validate(
    context: typer.Context,
    tables: Tables,
    output: Output,
    samples: Samples = None,
    study: Study = None,
    covariates: Covariates = None,
    categorical: Categorical = None,
    subject: Subject = None,
    reference: Reference = None,
    contrast: Contrast = None,
    interaction: Interaction = None,
    features: Features = None,
    exclude: Exclude = None,
    log: Log = False,
    id_column: IdColumn = None,
    features_in: FeaturesIn = Orientation.AUTO,
    layer: Layer = None,
    long: Long = None,
    values: Values = None,
    duplicates: Duplicates = None,
    missing: Missing = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    drop_incomplete: DropIncomplete = False,
    views: Views = None,
    limits: Limits = None,
    outliers: OutliersOption = Outliers.AUTO,
    factors: Factors = "auto",
    specific: Specific = "auto",
    prior: PriorOption = Prior.NONLOCAL,
    likelihood: LikelihoodOption = Likelihood.AUTO,
    inference: InferenceOption = Inference.VARIATIONAL,
    remove: Remove = None,
    remove_specific: RemoveSpecific = False,
    outcome: Outcome = None,
    time: Time = None,
    event: Event = None,
    folds: Folds = "5",
    repeats: Repeats = 2,
    processes: Processes = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    if (time is None) != (event is None):
        raise InputError("Survival needs both --time and --event.")
    settings = {
        "n_factors": count_or_auto(factors, "--factors"),
        "n_specific": count_or_auto(specific, "--specific"),
        "prior": prior.value,
        "likelihood": likelihood.value,
        "inference": inference.value,
        "reference": _references(reference or []),
        "contrasts": contrast or (),
        "interactions": split_names(interaction),
        "outliers": outliers.value,
        "random_state": seed,
    }
    reading = {
        "samples": samples,
        "study": study,
        "covariates": covariates,
        "categorical": categorical or (),
        "subject": subject,
        "views": views,
        "limits": _number_or_path(limits),
        "features": features,
        "exclude": exclude,
        "log": log,
        "id_column": id_column,
        "features_in": features_in.value,
        "layer": layer,
        "long": long,
        "values": values,
        "duplicates": duplicates,
        "missing": missing,
        "encoding": encoding,
        "delimiter": delimiter,
        "decimal": decimal,
        "date_format": date_format,
        "drop_incomplete": drop_incomplete,
    }
    checks = None
    if context.info_name == "validate" or outcome or time:
        priors = ["flat", "normal", "nonlocal"] if context.info_name == "validate" else []
        checks = Checks(priors, outcome or [], time, event, folds, repeats, processes)
    from factorloom.cli import study_runs

    removal = Removal(split_names(remove), remove_specific)
    study_runs.fit(tables, output, reading, settings, removal, checks, overwrite)


def _references(typed: list[str]) -> dict[str, str]:
    if bare := [text for text in typed if "=" not in text]:
        raise InputError(f"--reference takes a covariate and its level, as in condition={bare[0]}.")
    return {name.strip(): level.strip() for name, _, level in (x.partition("=") for x in typed)}


def _number_or_path(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


app.command(
    "fit",
    short_help="Find shared and study-specific factors.",
    help="Find shared and study-specific factors, test the covariates and correct the tables. "
    "With an outcome, also cross-validate how well the factors predict it.",
)(fit_or_validate)


@app.command(short_help="Score and correct new samples with a saved model.")
def apply(
    model: SavedModel,
    tables: Tables,
    output: Output,
    samples: Samples = None,
    study: Study = None,
    as_study: Annotated[str | None, option("NAME", "Put all these samples in one study.")] = None,
    log: Annotated[
        bool | None, typer.Option(help="Take log(1 + x). [default: as in the fit]")
    ] = None,
    id_column: IdColumn = None,
    features_in: FeaturesIn = Orientation.AUTO,
    layer: Layer = None,
    long: Long = None,
    values: Values = None,
    duplicates: Duplicates = None,
    missing: Missing = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_format: DateFormat = None,
    drop_incomplete: DropIncomplete = False,
    remove: Remove = None,
    remove_specific: RemoveSpecific = False,
    overwrite: Overwrite = False,
) -> None:
    """Score and correct new samples, which are read as the model's own were."""
    from factorloom.cli import study_runs

    reading = {
        "samples": samples,
        "study": study,
        "as_study": as_study,
        "log": log,
        "id_column": id_column,
        "features_in": features_in.value,
        "layer": layer,
        "long": long,
        "values": values,
        "duplicates": duplicates,
        "missing": missing,
        "encoding": encoding,
        "delimiter": delimiter,
        "decimal": decimal,
        "date_format": date_format,
        "drop_incomplete": drop_incomplete,
    }
    study_runs.apply(
        model, tables, output, reading, Removal(split_names(remove), remove_specific), overwrite
    )


app.command(
    "validate",
    short_help="Compare the priors, and predict outcomes, on held-out samples.",
    help="Do all that fit does, and compare the three priors with the covariates alone on held-out "
    "samples: by log-likelihood, and by their prediction of any outcomes.",
)(fit_or_validate)
