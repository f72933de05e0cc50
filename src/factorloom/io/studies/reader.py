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
from factorloom.io.studies.joining import Joined, as_text, join_sheet, respell, stack
from factorloom.io.studies.limits import Limits, censor, declared_limits
from factorloom.io.studies.orientation import Orientation, find_samples
from factorloom.io.studies.screening import screen
from factorloom.io.studies.views import are_assays, name_as_fitted, side_by_side, views_by_prefix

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


@dataclass(frozen=True)
class _Roles:
    """The columns that are no features as the user said. The first two hold at most one."""

    study: list[str]
    subject: list[str]
    covariates: list[str]
    outcomes: list[str]
    exclude: list[str]

    @property
    def claimed(self) -> list[str]:
        return [*self.study, *self.subject, *self.covariates, *self.outcomes]

    @property
    def kept_out(self) -> set[str]:
        return {*self.claimed, *self.exclude}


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
    """
    roles = _Roles(*map(_listed, (study or None, subject, covariates, outcomes, exclude)))
    loaded = load_studies(tables, layer)
    listing = None if samples is None else load_sheet(samples)
    parts, sheet = find_samples(
        loaded, listing, id_column, features_in, roles.claimed, _listed(features), views
    )
    fitted = features.map(str) if isinstance(features, pd.Index) else None
    if fitted is not None:
        for name, part in zip(loaded, parts, strict=True):
            name_as_fitted(part, name, fitted)
    respell(parts, () if fitted is None else fitted)
    order = list(dict.fromkeys(name for part in parts for name in part.columns))
    notes, warnings = [note for part in parts for note in part.notes], list[str]()
    known = list(dict.fromkeys([*(sheet.columns if sheet else ()), *order]))
    roles = _find_roles(roles, known, [*parts, *([sheet] if sheet else [])])
    chosen = None if fitted is None else set(fitted)
    if chosen is None and features is not None:
        chosen = set(find_columns(features, order, "--features"))
    candidates = (set(order) if fitted is None else set(fitted)) - roles.kept_out
    assays = are_assays(parts, candidates, views)
    if study is None:
        roles = _seek_study(roles, known, notes, in_one_table=assays or len(parts) == 1)

    kept_out = roles.kept_out
    if assays:
        named = dict(zip(loaded, parts, strict=True))
        joined = _join_assays(named, sheet, roles, chosen, notes, warnings)
    else:
        joined = stack(parts, list(loaded), kept_out, chosen, notes)
    X, facts, source = joined.X, joined.facts, joined.source
    if sheet is not None:
        facts = join_sheet(facts, sheet, roles.claimed, drop_incomplete, notes)
    labels = [*roles.study, *roles.subject]
    coded = find_columns(categorical, roles.covariates, "--categorical, among the covariates")
    needed = _typed_columns(facts, [*labels, *roles.covariates], [*labels, *coded])
    needed = _complete_rows(needed, drop_incomplete, notes)
    if len(needed) < len(X):
        X, facts, source = (rows.loc[needed.index] for rows in (X, facts, source))
    for name in needed.select_dtypes(exclude="number"):
        if needed[name].dtype.kind == "M":
            notes.append(
                f"The column {name!r} holds dates, from {needed[name].min():%Y-%m-%d} to "
                f"{needed[name].max():%Y-%m-%d}, and its effect is a trend by the day. Dates that "
                "are batches need --categorical in the fit."
            )
        else:
            needed[name] = columns.one_spelling(needed[name], notes, warnings)
    if chosen is None and not assays:
        X, facts = _set_aside(X, facts, order, kept_out, notes, warnings)
    if X.shape[1] == 0:
        raise InputError(
            f"{parts[0].name} has no column of numbers to use as a feature. "
            f"Its columns are: {name_some(order) or 'none'}."
        )
    if not assays and views is not False:
        joined.views = views_by_prefix(X.columns, bool(views), notes)
    if views and joined.views is None and fitted is None:
        raise InputError(
            "--views needs a table for each assay with the same sample ids, or the assay in front "
            f"of every feature's name, as in 'mrna_TP53'. The features are {name_some(X.columns)}."
        )
    declared = declared_limits(limits, X.columns if fitted is None else fitted, warnings)
    X, found = censor(X, joined.limits, declared, notes, warnings)
    if log:
        X, found = _logged(X), None if found is None else _logged(found.to_frame().T).iloc[0]
    groups = source if len(parts) > 1 and not assays else None
    return StudyData(
        X,
        needed[roles.study[0]] if roles.study else groups,
        needed[roles.covariates] if roles.covariates else None,
        _typed_columns(facts, roles.outcomes, (), outcome=True) if roles.outcomes else None,
        facts.drop(columns=roles.claimed),
        source,
        notes,
        warnings,
        needed[roles.subject[0]] if roles.subject else None,
        joined.views,
        found,
    )


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else [str(name) for name in names]


def _find_roles(typed: _Roles, known: list[str], files: list[StudyFile]) -> _Roles:
    """The columns as the tables spell them, from the names, lists and ranges that were typed."""
    ids = {file.samples.name for file in files if file.samples is not None} - {None, *known}
    roles = _Roles(
        find_columns(typed.study, known, "--study"),
        find_columns(typed.subject, known, "--subject"),
        find_columns(typed.covariates, known, "--covariates"),
        find_columns(typed.outcomes, known, "the outcome"),
        find_columns(typed.exclude, [*ids, *known], "--exclude"),
    )
    for option, names in (("--study", roles.study), ("--subject", roles.subject)):
        if len(names) > 1:
            raise InputError(f"{option} takes one column, not {name_some(names)}.")
    if twice := [name for name, times in Counter(roles.claimed).items() if times > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Keep one of them.")
    return roles


def _seek_study(roles: _Roles, known: list[str], notes: list[str], in_one_table: bool) -> _Roles:
    taken = roles.kept_out
    free = {plain_name(name): name for name in known if name not in taken}
    usual = columns.STUDY_NAMES if in_one_table else ("study",)
    if found := next((free[name] for name in usual if name in free), None):
        notes.append(f"The column {found!r} gives the studies. Name another with --study.")
        return replace(roles, study=[found])
    return roles


def _join_assays(
    parts: dict[str, StudyFile],
    sheet: StudyFile | None,
    roles: _Roles,
    chosen: set[str] | None,
    notes: list[str],
    warnings: list[str],
) -> Joined:
    """Each assay is screened alone, as its names and values are unlike the others'."""
    kept_out = roles.kept_out.union(sheet.columns if sheet and chosen is None else ())
    assays = {}
    for name, part in parts.items():
        assays[name] = own = stack([part], [name], kept_out, chosen, notes)
        if chosen is None:
            own.X, own.facts = _set_aside(own.X, own.facts, part.columns, kept_out, notes, warnings)
    return side_by_side(assays, roles.claimed, notes)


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
