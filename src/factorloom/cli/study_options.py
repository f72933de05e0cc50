"""The groups of options that the `studies` commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import typer

from factorloom.cli.common import Seed, Texts, count_or_auto, flag, option, split_names, split_pairs


@dataclass(frozen=True)
class Files:
    """How the tables are read, for a fit and for new samples. The names are `read_studies`'."""

    samples: Annotated[
        Path | None, option("SHEET", "A sample sheet, matched to the tables by id.")
    ] = None
    study: Annotated[
        str | None, option("COLUMN", "The study, batch or population of each sample.")
    ] = None
    id_column: Annotated[
        str | None, option("COLUMN", "The column that names the rows.", "--id")
    ] = None
    features_in: Annotated[
        Literal["auto", "rows", "columns"], typer.Option(help="Where the features are.")
    ] = "auto"
    layer: Annotated[str | None, option("NAME", "The AnnData layer to use instead of X.")] = None
    long: Annotated[Texts, option("SAMPLE,FEATURE,VALUE", "The columns of a long table.")] = None
    values: Annotated[
        str | None, option("NAME", "Which measurement to use, such as TPM or iBAQ.")
    ] = None
    duplicates: Annotated[
        str | None, option("sum|mean|first", "How to merge features of one name.")
    ] = None
    missing: Annotated[Texts, option("A,B", "Further words or numbers for a missing value.")] = None
    encoding: Annotated[
        str | None, option("NAME", "The encoding of text files, such as cp1250.")
    ] = None
    delimiter: Annotated[
        str | None, option("CHARACTER", "What separates the fields of text files.")
    ] = None
    decimal: Annotated[
        str | None, option(".|,", "The decimal mark, where a file leaves it open.")
    ] = None
    date_format: Annotated[
        str | None, option("FORMAT", "How dates are written, such as %d/%m/%Y.")
    ] = None
    drop_incomplete: Annotated[
        bool, flag("--drop-incomplete", "Drop samples that lack a study or a covariate.")
    ] = False


@dataclass(frozen=True)
class Columns:
    """What a fit takes the columns for. The names are `read_studies`'."""

    covariates: Annotated[Texts, option("A,B", "Columns to adjust for, and to test.")] = None
    categorical: Annotated[
        Texts, option("A,B", "Covariates whose numbers or dates stand for groups.")
    ] = None
    subject: Annotated[
        str | None, option("COLUMN", "The person or animal of each repeated measure.")
    ] = None
    features: Annotated[Texts, option("A,B|FIRST:LAST", "Use only these columns as features.")] = (
        None
    )
    exclude: Annotated[Texts, option("A,B|FIRST:LAST", "Columns that are not features.")] = None
    log: Annotated[bool, flag("--log", "Take log(1 + x) of concentrations or intensities.")] = False
    views: Annotated[
        bool | None,
        typer.Option(
            help="Whether the tables are assays of the same samples. [default: as they look]"
        ),
    ] = None
    limits: Annotated[
        str | None, option("NUMBER|FILE", "Detection limits: one, or one for each feature.")
    ] = None


@dataclass(frozen=True)
class Model:
    """The settings of `FactorRegression`, as they are typed."""

    factors: Annotated[str, option("N", "The number of shared factors.", "--factors", "-k")] = (
        "auto"
    )
    specific: Annotated[str, option("N", "The number of each study's own factors.")] = "auto"
    reference: Annotated[
        Texts, option("COVARIATE=LEVEL", "The level that the others are tested against.")
    ] = None
    contrast: Annotated[
        Texts, option("A-B", "A further comparison of levels. Can be repeated.")
    ] = None
    interaction: Annotated[
        Texts, option("A:B", "Covariates whose interaction is to be tested.")
    ] = None
    prior: Annotated[
        Literal["nonlocal", "normal", "flat"], typer.Option(help="The prior on loadings.")
    ] = "nonlocal"
    likelihood: Annotated[
        Literal["auto", "gaussian", "counts", "intensities"],
        typer.Option(help="auto recognises counts and raw intensities."),
    ] = "auto"
    inference: Annotated[
        Literal["variational", "map", "ml"], typer.Option(help="How the model is fitted.")
    ] = "variational"
    outliers: Annotated[
        Literal["auto", "keep"], typer.Option(help="auto leaves bad samples and values out.")
    ] = "auto"
    seed: Seed = 0

    def settings(self) -> dict[str, object]:
        return {
            "n_factors": count_or_auto(self.factors, "--factors"),
            "n_specific": count_or_auto(self.specific, "--specific"),
            "prior": self.prior,
            "likelihood": self.likelihood,
            "inference": self.inference,
            "reference": split_pairs(self.reference, "--reference", "COVARIATE=LEVEL"),
            "contrasts": self.contrast or (),
            "interactions": split_names(self.interaction),
            "outliers": self.outliers,
            "random_state": self.seed,
        }


@dataclass(frozen=True)
class Removal:
    """What corrected.csv loses beside the studies' means."""

    remove: Annotated[Texts, option("A,B", "Covariates to remove from corrected.csv as well.")] = (
        None
    )
    remove_specific: Annotated[
        bool,
        flag("--remove-specific", "Remove each study's own factors from corrected.csv as well."),
    ] = False


@dataclass(frozen=True)
class Checks:
    """The cross-validation that was asked for, with columns named as the user typed them."""

    outcome: Annotated[Texts, option("A,B", "Continuous or binary outcomes to predict.")] = None
    time: Annotated[str | None, option("COLUMN", "Survival time.")] = None
    event: Annotated[
        str | None, option("COLUMN", "1 where the time ends in the event, else 0.")
    ] = None
    folds: Annotated[
        str, option("N|study|COLUMN", "Random folds, one for each study, or given ones.")
    ] = "5"
    repeats: Annotated[
        int, typer.Option(min=1, metavar="N", help="How often to draw random folds.")
    ] = 2
    processes: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The most that share slow folds. [default: all CPUs]"
        ),
    ] = None

    @property
    def fold_column(self) -> str | None:
        return None if self.folds.isdecimal() or self.folds == "study" else self.folds
