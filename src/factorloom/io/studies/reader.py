"""`read_studies`: tables from one or more studies, to what `FactorRegression` takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name
from factorloom.io.studies.dates import dates_spelled_alike
from factorloom.io.studies.files import StudyFile, load_sheet, load_studies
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


@dataclass(frozen=True)
class _Roles:
    """The columns that are no features because the user said so. `study` holds at most one."""

    study: list[str]
    covariates: list[str]
    outcomes: list[str]
    exclude: list[str]

    @property
    def claimed(self) -> list[str]:
        return [*self.study, *self.covariates, *self.outcomes]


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
        Columns to return under these names, as numbers or dates where they hold those.
    categorical
        Covariates whose numbers or dates are codes for categories.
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
    roles = _Roles(_listed(study or None), *map(_listed, (covariates, outcomes, exclude)))
    loaded = load_studies(tables, layer)
    listing = None if samples is None else load_sheet(samples)
    parts, sheet = find_samples(
        list(loaded.values()), listing, id_column, features_in, roles.claimed, _listed(features)
    )
    respell(parts, features.map(str) if isinstance(features, pd.Index) else ())
    order = list(dict.fromkeys(name for part in parts for name in part.columns))
    notes = [note for part in parts for note in part.notes]
    roles = _find_roles(roles, parts, sheet, notes, seek_study=study is None)
    chosen = None
    if isinstance(features, pd.Index):
        chosen = set(features.map(str))
    elif features is not None:
        chosen = set(find_columns(features, order, "--features"))

    kept_out = {*roles.claimed, *roles.exclude}
    X, facts, source = stack(parts, list(loaded), kept_out, chosen, notes)
    if sheet is not None:
        facts = join_sheet(facts, sheet, roles.claimed, drop_incomplete, notes)
    coded = find_columns(categorical, roles.covariates, "--categorical, among the covariates")
    needed = _typed_columns(facts, [*roles.study, *roles.covariates], [*roles.study, *coded])
    needed = _complete_rows(needed, drop_incomplete, notes)
    if len(needed) < len(X):
        X, facts, source = (rows.loc[needed.index] for rows in (X, facts, source))
    warnings: list[str] = []
    for name in needed.select_dtypes(exclude="number"):
        if needed[name].dtype.kind == "M":
            notes.append(
                f"The column {name!r} holds dates, from {needed[name].min():%Y-%m-%d} to "
                f"{needed[name].max():%Y-%m-%d}, and its effect is a trend by the day. Dates that "
                "are batches need --categorical in the fit."
            )
        else:
            needed[name] = columns.one_spelling(needed[name], notes, warnings)
    if chosen is None:
        X, facts = _set_aside(X, facts, order, kept_out, notes, warnings)
    if X.shape[1] == 0:
        raise InputError(
            f"{parts[0].name} has no column of numbers to use as a feature. "
            f"Its columns are: {name_some(order) or 'none'}."
        )
    X = _logged(X) if log else X
    groups = source if len(parts) > 1 else None
    return StudyData(
        X,
        needed[roles.study[0]] if roles.study else groups,
        needed[roles.covariates] if roles.covariates else None,
        _typed_columns(facts, roles.outcomes, (), outcome=True) if roles.outcomes else None,
        facts.drop(columns=roles.claimed),
        source,
        notes,
        warnings,
    )


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _find_roles(
    typed: _Roles,
    parts: list[StudyFile],
    sheet: StudyFile | None,
    notes: list[str],
    seek_study: bool,
) -> _Roles:
    """The columns as the tables spell them, from the names, lists and ranges that were typed."""
    files = parts if sheet is None else [sheet, *parts]
    known = list(dict.fromkeys(name for file in files for name in file.columns))
    ids = {file.samples.name for file in files if file.samples is not None} - {None, *known}
    roles = _Roles(
        find_columns(typed.study, known, "--study"),
        find_columns(typed.covariates, known, "--covariates"),
        find_columns(typed.outcomes, known, "the outcome"),
        find_columns(typed.exclude, [*ids, *known], "--exclude"),
    )
    if len(roles.study) > 1:
        raise InputError(f"--study takes one column, not {name_some(roles.study)}.")
    if twice := [name for name, times in Counter(roles.claimed).items() if times > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Keep one of them.")
    if seek_study:
        taken = {*roles.claimed, *roles.exclude}
        free = {plain_name(name): name for name in known if name not in taken}
        usual = columns.STUDY_NAMES if len(parts) == 1 else ("study",)
        if found := next((free[name] for name in usual if name in free), None):
            notes.append(f"The column {found!r} gives the studies. Name another with --study.")
            return replace(roles, study=[found])
    return roles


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
        name: dates_spelled_alike(columns.labels(facts[name]))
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
