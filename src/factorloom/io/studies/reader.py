"""`read_studies`: tables from one or more studies, to what `FactorRegression` takes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name, refuse_repeats
from factorloom.io.studies.files import load_sheet, load_studies
from factorloom.io.studies.ids import screen
from factorloom.io.studies.joining import (
    Joined,
    add_sheet,
    are_assays,
    as_text,
    name_as_fitted,
    respell,
    side_by_side,
    split,
    stack,
    views_by_prefix,
)
from factorloom.io.studies.limits import Limits, censor, declared_limits
from factorloom.io.studies.orientation import find_samples, upright
from factorloom.io.studies.table import Orientation, Reading

Names = str | Iterable[str]


@dataclass
class StudyData:
    """Tables with a row for each sample, in one order.

    Attributes
    ----------
    X : the features, with NaN where one was not measured.
    study, subject, covariates, outcomes : the columns with these roles; None where there are none.
    annotations : every other column, as text.
    source : the name of the table that each sample came from.
    notes : what was recognised, set aside or dropped, in plain sentences.
    warnings : what was used as it stands, but looks unintended.
    views : by feature, the name of its assay; None for one assay.
    limits : for the features that have one, the detection limit on the scale of `X`; or None.
    censored : where `X` holds a limit in place of a value at or under it; None without limits.
    """

    X: pd.DataFrame
    study: pd.Series | None
    covariates: pd.DataFrame | None
    outcomes: pd.DataFrame | None
    annotations: pd.DataFrame
    source: pd.Series
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    subject: pd.Series | None = None
    views: pd.Series | None = None
    limits: pd.Series | None = None

    @property
    def censored(self) -> pd.DataFrame | None:
        return None if self.limits is None else self.X.le(self.limits.reindex(self.X.columns))


class _Roles(NamedTuple):
    """The columns that the user gave a role. The first two hold at most one."""

    study: list[str]
    subject: list[str]
    covariates: list[str]
    outcomes: list[str]


def read_studies(
    tables: Any,
    *,
    samples: str | PathLike[str] | pd.DataFrame | None = None,
    study: str | Literal[False] | None = None,
    subject: str | None = None,
    covariates: Names = (),
    outcomes: Names = (),
    categorical: Names = (),
    features: Names | pd.Index | None = None,
    exclude: Names = (),
    id_column: str | None = None,
    features_in: Orientation = "auto",
    views: bool | None = None,
    limits: Limits = None,
    drop_incomplete: bool = False,
    layer: str | None = None,
    log: bool = False,
    long: Names = (),
    values: str | None = None,
    duplicates: Literal["sum", "mean", "first"] | None = None,
    missing: Names = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: Literal[",", "."] | None = None,
    date_format: str | None = None,
) -> StudyData:
    """Read samples-by-features data from one or more studies.

    Columns are named in any letter case, as lists, as `"A,B"` or as ranges `"FIRST:LAST"`.

    Parameters
    ----------
    tables
        A path (CSV, TSV, compressed text, Parquet, Excel, AnnData), a DataFrame or an AnnData; a
        list of them, one for each study or assay; or a dict of them by its name.
    samples
        A sample sheet, matched to the tables by its ids.
    study
        The column of study labels. By default it is one called study or, in a single table, batch,
        cohort, dataset or site. Without one, or with False, each table is a study.
    subject
        The column that tells which samples are repeated measures of one subject.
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
    views
        True if the tables are assays of the same samples, or the features' names start with their
        assay; False if not. By default, tables that share samples and hardly features are assays.
    limits
        Detection limits in the table's units, besides those that values such as `<0.05` state: one
        number, a mapping by feature, or a file with the columns feature and limit.
    drop_incomplete
        Drop samples that lack a row in the sheet, a study, a subject or a covariate, instead of
        refusing them.
    layer
        The AnnData layer to use instead of `X`.
    log
        Take log(1 + x), as counts and concentrations need.
    long
        The columns of samples, features and values in a table with a row for each value.
    values
        The measurement to use, where each file is one sample or a known tool writes several.
    duplicates
        How to merge features of one name. By default they are refused.
    missing
        Further words or numbers that stand for a missing value.
    encoding, delimiter, decimal, date_format
        How text files are written, where that is not recognised.
    """
    for option, given, allowed in (
        ("features_in", features_in, ("auto", "rows", "columns")),
        ("duplicates", duplicates or "sum", ("sum", "mean", "first")),
        ("decimal", decimal or ".", (".", ",")),
    ):
        if given not in allowed:
            raise InputError(f"{option} is one of {name_some(allowed)}, not {given!r}.")
    if len(delimiter := (delimiter or "").replace("\\t", "\t")) > 1 or not delimiter.isascii():
        raise InputError(f"The delimiter is one plain character, not {delimiter!r}.")
    typed = _Roles(*map(_listed, (study or None, subject, covariates, outcomes)))
    reading = Reading(
        list(chain(*typed)),
        _listed(features), _listed(exclude), id_column, features_in, _listed(long), values,
        duplicates, [word.strip() for words in _listed(missing) for word in words.split(",")],
        views, drop_incomplete, layer, encoding, delimiter, decimal,
    )  # fmt: skip
    notes, warnings = reading.notes, reading.warnings
    named = load_studies(tables, reading)
    files = list(named.values())
    sheet = None if samples is None else upright(load_sheet(samples, reading), files[0])
    find_samples(named, sheet, reading)
    fitted = features.map(str) if isinstance(features, pd.Index) else None
    for name, file in named.items() if fitted is not None else ():
        name_as_fitted(file, name, fitted, notes)
    respell(files, () if fitted is None else fitted, notes)

    order = list(dict.fromkeys(name for file in files for name in file.columns))
    listed = [] if sheet is None else sheet.without(files[0].sheet_column).names
    refuse_repeats(pd.Index(listed), "column", "The sample sheet")
    known = list(dict.fromkeys([*listed, *order]))
    roles = _find_roles(typed, known)
    lost = [name for file in files for name in (*file.unused, getattr(file.samples, "name", ""))]
    excluded = find_columns(
        reading.exclude, [*dict.fromkeys([*filter(None, lost), *known])], "--exclude"
    )
    kept_out = set(excluded).union(*roles)
    chosen = None if fitted is None else set(fitted)
    if chosen is None and features is not None:
        chosen = set(find_columns(features, order, "--features"))
    assays = are_assays(files, set(order if fitted is None else fitted) - kept_out, views)
    if study is None:
        roles = roles._replace(study=_seek_study(known, kept_out, notes, assays or len(files) == 1))
    claimed = list(chain(*roles))
    # What the sheet lists about the samples is no feature, even if the table repeats it.
    kept_out = kept_out.union(claimed, listed if chosen is None else ())

    parts = {name: split(file, name, kept_out, chosen, reading) for name, file in named.items()}
    for file in files:
        refuse_repeats(pd.Index([n for n in file.columns if n in claimed]), "column", file.name)
    if sheet is not None:
        add_sheet(list(parts.values()), files, sheet, claimed, notes)
    # Each assay is screened alone, as its names and values are unlike the others'.
    groups = list(parts.values()) if assays else [stack(list(parts.values()), files, notes)]
    for group in groups if chosen is None else ():
        _set_aside(group, set(order) - kept_out, reading)
    joined = side_by_side(parts, claimed, notes) if assays else groups[0]

    design = _design(joined.facts, roles, categorical, date_format, reading)
    X, facts, source = joined.X, joined.facts, joined.source
    if len(design) < len(X):
        X, facts, source = (rows.loc[design.index] for rows in (X, facts, source))
    if X.shape[1] == 0:
        raise InputError(
            f"{files[0].name} has no column of numbers to use as a feature. "
            f"Its columns are: {name_some(order) or 'none'}."
        )
    if not assays and views is not False:
        joined.views = views_by_prefix(X.columns, views or files[0].has_views, notes)
    if views and joined.views is None and fitted is None:
        raise InputError(
            "--views needs a table for each assay with the same sample ids, or the assay in front "
            f"of every feature's name, as in 'mrna_TP53'. The features are {name_some(X.columns)}."
        )
    declared = declared_limits(limits, X.columns if fitted is None else fitted, warnings)
    X, found = censor(X, joined.limits, declared, notes, warnings)
    if log:
        X, found = _logged(X), None if found is None else _logged(found.to_frame().T).iloc[0]
    results = {name: columns.typed(facts[[name]], outcome=True) for name in roles.outcomes}
    return StudyData(
        X,
        design[roles.study[0]]
        if roles.study
        else source
        if len(files) > 1 and not assays
        else None,
        design[roles.covariates] if roles.covariates else None,
        pd.DataFrame(results) if results else None,
        facts.drop(columns=claimed),
        source,
        list(dict.fromkeys(notes)),
        warnings,
        design[roles.subject[0]] if roles.subject else None,
        joined.views,
        found,
    )


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in ([names] if np.isscalar(names) else names)]


def _find_roles(typed: _Roles, known: list[str]) -> _Roles:
    """The columns as the tables spell them, from the names, lists and ranges that were typed."""
    options = ("--study", "--subject", "--covariates", "the outcome")
    roles = _Roles(*map(find_columns, typed, [known] * len(options), options))
    for option, names in zip(options[:2], roles, strict=False):
        if len(names) > 1:
            raise InputError(f"{option} takes one column, not {name_some(names)}.")
    if twice := [name for name, times in Counter(chain(*roles)).items() if times > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Keep one of them.")
    return roles


def _seek_study(known: list[str], taken: set[str], notes: list[str], alone: bool) -> list[str]:
    free = {plain_name(name): name for name in known if name not in taken}
    found = [free[name] for name in (columns.STUDY_NAMES if alone else ["study"]) if name in free]
    if found:
        notes.append(f"The column {found[0]!r} gives the studies. Name another with --study.")
    return found[:1]


def _set_aside(own: Joined, unclaimed: set[str], reading: Reading) -> None:
    if text := [name for name in own.facts if name and name in unclaimed]:
        reading.notes.append(f"Columns that were not used as features: {name_some(text, 20)}.")
    aside, doubtful = screen(own.X) if own.X.size else ([], [])
    # A column of numbers in one study may be text in another.
    aside += [name for name in own.X.columns.intersection(own.facts.columns) if name not in aside]
    if shown := [name for name in aside if name]:
        reading.notes.append(
            "Columns of numbers that look like ids, outcomes or other facts about the samples were "
            f"not used as features: {name_some(shown, 50)}. To choose yourself, use --features."
        )
    if doubtful := [name for name in doubtful if name not in aside]:
        reading.warnings.append(
            f"These columns were used as features, but may be something else: "
            f"{name_some(doubtful, 20)}. If so, leave them out with --exclude."
        )
    if aside:
        moved = as_text(own.X[[name for name in shown if name not in own.facts]])
        own.X, own.facts = own.X.drop(columns=aside), pd.concat([own.facts, moved], axis=1)


def _design(
    facts: pd.DataFrame, roles: _Roles, categorical: Names, dates: str | None, reading: Reading
) -> pd.DataFrame:
    """The studies, subjects and covariates of the samples that have them all."""
    labels = [*roles.study, *roles.subject]
    labels += find_columns(categorical, roles.covariates, "--categorical, among the covariates")
    design = pd.DataFrame(index=facts.index)
    for name in (*roles.study, *roles.subject, *roles.covariates):
        if name in labels:
            design[name] = columns.batches(facts[name], dates)
        else:
            design[name] = columns.typed(facts[[name]], date_format=dates)
    for name in design.columns[design.isna().any()]:
        lacking = name_some(design.index[design[name].isna()])
        if design[name].isna().all():
            raise InputError(f"The column {name!r} is empty.")
        if not reading.drop_incomplete:
            raise InputError(
                f"The column {name!r} has no value for the samples {lacking}. "
                "Fill it in, or drop such samples with --drop-incomplete."
            )
        reading.notes.append(f"Samples without a value of {name!r} were dropped: {lacking}.")
    design = design.dropna().copy()
    for name, column in design.select_dtypes(exclude="number").items():
        if column.dtype.kind == "M":
            reading.notes.append(
                f"The column {name!r} holds dates, from {column.min():%Y-%m-%d} to "
                f"{column.max():%Y-%m-%d}, and its effect is a trend by the day. Dates that are "
                "batches need --categorical in the fit."
            )
        else:
            design[name] = columns.one_spelling(column, reading.notes, reading.warnings)
    return design


def _logged(X: pd.DataFrame) -> pd.DataFrame:
    values = X.to_numpy()
    if (negative := (values < 0).any(axis=0)).any():
        raise InputError(
            f"--log needs values of zero or more, and {name_some(X.columns[negative])} go below. "
            "If the values are already on a log scale, leave it out."
        )
    return pd.DataFrame(np.log1p(values), X.index, X.columns, copy=False)
