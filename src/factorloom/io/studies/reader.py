"""`read_studies`: tables from one or more studies, to what `FactorRegression` takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name
from factorloom.io.studies.files import load_sheet, load_studies
from factorloom.io.studies.joining import as_text, join_sheet, respell, stack
from factorloom.io.studies.orientation import Orientation, find_samples
from factorloom.io.studies.screening import screen

Names = str | Iterable[str]


@dataclass
class StudyData:
    """Tables with a row for each sample, in one order.

    Attributes
    ----------
    X : the features, with NaN where one was not measured.
    study, covariates, outcomes : the columns with these roles; None where there are none.
    annotations : every other column, as text.
    source : the name of the table that each sample came from.
    notes : what was recognised, set aside or dropped, in plain sentences.
    warnings : what was used as it stands, but looks unintended.
    """

    X: pd.DataFrame
    study: pd.Series | None
    covariates: pd.DataFrame | None
    outcomes: pd.DataFrame | None
    annotations: pd.DataFrame
    source: pd.Series
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_studies(
    tables: Any,
    *,
    samples: str | PathLike[str] | pd.DataFrame | None = None,
    study: str | Literal[False] | None = None,
    covariates: Names = (),
    outcomes: Names = (),
    categorical: Names = (),
    features: Names | pd.Index | None = None,
    exclude: Names = (),
    id_column: str | None = None,
    features_in: Orientation = "auto",
    drop_incomplete: bool = False,
    layer: str | None = None,
    log: bool = False,
) -> StudyData:
    """Read samples-by-features data from one or more studies.

    Columns are named in any letter case, as lists, as `"A,B"` or as ranges `"FIRST:LAST"`.

    Parameters
    ----------
    tables
        A path (CSV, TSV, compressed text, Parquet, Excel, AnnData), a DataFrame or an AnnData; a
        list of them, one for each study; or a dict of them by study.
    samples
        A sample sheet, matched to the tables by its ids.
    study
        The column of study labels. By default it is one called study or, in a single table, batch,
        cohort, dataset or site. Without one, or with False, each table is a study.
    covariates, outcomes
        Columns to return under these names, as numbers where they hold numbers.
    categorical
        Covariates whose numbers are codes for categories.
    features
        Columns to use as features. By default, all numeric ones except those that are plainly ids,
        outcomes or other facts about the samples. An Index, such as a model's features, is matched
        exactly, and what is absent is left out.
    exclude
        Columns to leave out.
    id_column
        The column that names the rows, where it is not recognised.
    features_in
        "rows" or "columns". By default this follows from the sheet's ids or the tables' labels.
    drop_incomplete
        Drop samples that lack a row in the sheet, a study or a covariate, instead of refusing them.
    layer
        The AnnData layer to use instead of `X`.
    log
        Take log(1 + x), as counts and concentrations need.
    """
    covariates, outcomes, exclude = (_listed(names) for names in (covariates, outcomes, exclude))
    studies = [study] if isinstance(study, str) else []
    named = [*studies, *covariates, *outcomes]
    loaded = load_studies(tables, layer)
    listing = None if samples is None else load_sheet(samples)
    parts, sheet = find_samples(
        list(loaded.values()), listing, id_column, features_in, named, _listed(features)
    )
    respell(parts, features.map(str) if isinstance(features, pd.Index) else ())
    order = list(dict.fromkeys(name for part in parts for name in part.columns))
    known = list(dict.fromkeys([*(sheet.columns if sheet else ()), *order]))
    covariates = find_columns(covariates, known, "--covariates")
    outcomes = find_columns(outcomes, known, "the outcome")
    ids = {part.samples.name for part in [*parts, sheet] if part and part.samples is not None}
    exclude = find_columns(exclude, [*(ids - {None, *known}), *known], "--exclude")
    notes = [note for part in parts for note in part.notes]
    studies = find_columns(studies, known, "--study")
    if len(studies) > 1:
        raise InputError(f"--study takes one column, not {name_some(studies)}.")
    if study is None:
        studies = _usual_study_column(known, [*covariates, *outcomes, *exclude], len(parts))
        notes += [
            f"The column {s!r} gives the studies. Name another with --study." for s in studies
        ]
    claimed = [*studies, *covariates, *outcomes]
    if twice := [name for name in dict.fromkeys(claimed) if claimed.count(name) > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Keep one of them.")
    chosen = None
    if isinstance(features, pd.Index):
        chosen = set(features.map(str))
    elif features is not None:
        chosen = set(find_columns(features, order, "--features"))

    X, facts, source = stack(parts, list(loaded), {*claimed, *exclude}, chosen, notes)
    if sheet is not None:
        facts = join_sheet(facts, sheet, claimed, drop_incomplete, notes)
    coded = find_columns(categorical, covariates, "--categorical, among the covariates")
    needed = _typed_columns(facts, [*studies, *covariates], [*studies, *coded])
    needed = _complete_rows(needed, drop_incomplete, notes)
    if len(needed) < len(X):
        X, facts, source = (rows.loc[needed.index] for rows in (X, facts, source))
    warnings: list[str] = []
    for name in needed.select_dtypes(exclude="number"):
        needed[name] = columns.one_spelling(needed[name], notes, warnings)
    if chosen is None:
        X, facts = _set_aside(X, facts, order, {*claimed, *exclude}, notes, warnings)
    if X.shape[1] == 0:
        raise InputError(
            f"{parts[0].name} has no column of numbers to use as a feature. "
            f"Its columns are: {name_some(order) or 'none'}."
        )
    X = _logged(X) if log else X
    groups = source if len(parts) > 1 else None
    return StudyData(
        X,
        needed[studies[0]] if studies else groups,
        needed[covariates] if covariates else None,
        _typed_columns(facts, outcomes, (), outcome=True) if outcomes else None,
        facts.drop(columns=claimed),
        source,
        notes,
        warnings,
    )


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _usual_study_column(known: list[str], taken: list[str], n_tables: int) -> list[str]:
    usual = columns.STUDY_NAMES if n_tables == 1 else ("study",)
    found = {plain_name(name): name for name in known if name not in taken}
    return [found[name] for name in usual if name in found][:1]


def _set_aside(
    X: pd.DataFrame,
    facts: pd.DataFrame,
    order: list[str],
    named: set[str],
    notes: list[str],
    warnings: list[str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    if text := [name for name in facts.columns.intersection(order) if name and name not in named]:
        notes.append(f"Columns that were not used as features: {name_some(text, 20)}.")
    aside, doubtful = screen(X, order)
    # What the sheet lists about the samples is no feature, even if the table repeats it.
    aside += [name for name in X.columns.intersection(facts.columns) if name not in aside]
    if shown := [name for name in aside if name]:
        notes.append(
            "Columns of numbers that look like ids, outcomes or other facts about the samples were "
            f"not used as features: {name_some(shown, 50)}. To choose yourself, use --features."
        )
    if doubtful := [name for name in doubtful if name not in aside]:
        warnings.append(
            f"These columns were used as features, but may be something else: "
            f"{name_some(doubtful, 20)}. If so, leave them out with --exclude."
        )
    if not aside:
        return X, facts
    moved = as_text(X[[name for name in shown if name not in facts]])
    return X.drop(columns=aside), pd.concat([facts, moved], axis=1)


def _complete_rows(needed: pd.DataFrame, drop_incomplete: bool, notes: list[str]) -> pd.DataFrame:
    for name in needed.columns[needed.isna().any()]:
        lacking = name_some(needed.index[needed[name].isna()])
        if needed[name].isna().all():
            raise InputError(f"The column {name!r} is empty.")
        if not drop_incomplete:
            raise InputError(
                f"The column {name!r} has no value for the samples {lacking}. "
                "Fill it in, or drop such samples with --drop-incomplete."
            )
        notes.append(f"Samples without a value of {name!r} were dropped: {lacking}.")
    return needed.dropna()


def _typed_columns(
    facts: pd.DataFrame, names: list[str], coded: Sequence[str], *, outcome: bool = False
) -> pd.DataFrame:
    typed = {
        name: columns.labels(facts[name])
        if name in coded
        else columns.typed(facts[[name]], outcome=outcome)
        for name in names
    }
    return pd.DataFrame(typed, index=facts.index)


def _logged(X: pd.DataFrame) -> pd.DataFrame:
    values = X.to_numpy()
    if (negative := (values < 0).any(axis=0)).any():
        raise InputError(
            f"--log needs values of zero or more, and {name_some(X.columns[negative])} go below. "
            "If the values are already on a log scale, leave it out."
        )
    return pd.DataFrame(np.log1p(values), X.index, X.columns, copy=False)
