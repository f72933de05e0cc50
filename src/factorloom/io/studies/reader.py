"""`read_studies`: tables from one or more studies, to what `FactorRegression` takes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from typing import Literal

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns, joining
from factorloom.io.studies.columns import find_columns, plain_name, refuse_repeats
from factorloom.io.studies.features import Limits, StudyData, censor, set_aside, split
from factorloom.io.studies.files import LoadedTable, Orientation, Reading, StudyFile, load_sheet
from factorloom.io.studies.formats import Sources, load_studies
from factorloom.io.studies.ids import upright
from factorloom.io.studies.orientation import find_samples

Names = str | Iterable[str]


@dataclass
class _Roles:
    """The columns that have a role. The first two lists hold at most one."""

    study: list[str]
    subject: list[str]
    covariates: list[str]
    outcomes: list[str]

    @property
    def claimed(self) -> list[str]:
        return [*self.study, *self.subject, *self.covariates, *self.outcomes]


def read_studies(
    tables: Sources,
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
        The measurement to use, where a file has several for each sample.
    duplicates
        How to merge features of one name. By default they are refused.
    missing
        Further words or numbers that stand for a missing value.
    encoding, delimiter, decimal, date_format
        How text files are written, where that is not recognised.

    Returns
    -------
    StudyData
        `X` is a DataFrame of shape (n_samples, n_features). `study`, `subject`, `covariates`,
        `outcomes` and `annotations` have its rows, and `views` and `limits` go by its columns.
        `notes` and `warnings` say what was recognised, set aside or dropped.

    Examples
    --------
    >>> import factorloom as fl
    >>> import pandas as pd
    >>> counts = pd.DataFrame({"gene": ["TP53", "MYC"], "P1": [5, 80], "P2": [9, 60]})
    >>> sheet = pd.DataFrame({"sample": ["P2", "P1"], "site": ["Oslo", "Bergen"]})
    >>> data = fl.read_studies(counts, samples=sheet, study="site")
    >>> data.X.to_dict("index")
    {'P1': {'TP53': 5.0, 'MYC': 80.0}, 'P2': {'TP53': 9.0, 'MYC': 60.0}}
    >>> data.study.tolist()
    ['Bergen', 'Oslo']
    """
    asked = _Roles(*map(_listed, (study or None, subject, covariates, outcomes)))
    reading = Reading(
        facts=asked.claimed,
        features=_listed(features),
        exclude=_listed(exclude),
        id_column=id_column,
        features_in=features_in,
        long=_listed(long),
        values=values,
        duplicates=duplicates,
        missing=[word.strip() for words in _listed(missing) for word in words.split(",")],
        views=views,
        drop_incomplete=drop_incomplete,
        layer=layer,
        encoding=encoding,
        delimiter=(delimiter or "").replace("\\t", "\t"),
        decimal=decimal,
    )
    _check_options(reading)
    fitted = features.map(str) if isinstance(features, pd.Index) else None

    files = load_studies(tables, reading)
    sheet = None
    if samples is not None:
        sheet = upright(load_sheet(samples, reading), next(iter(files.values())))
    find_samples(files, sheet, reading)
    _match_names(files, fitted, reading.notes)
    data, roles = _join(files, sheet, asked, features, study is None, reading)
    _take_roles(data, roles, categorical, date_format, reading)
    censor(data, limits, data.X.columns if fitted is None else fitted, reading)
    if log:
        _take_log(data)
    data.notes, data.warnings = list(dict.fromkeys(reading.notes)), reading.warnings
    return data


def _listed(names: Names | None) -> list[str]:
    if names is None:
        return []
    return [str(name) for name in ([names] if np.isscalar(names) else names)]


def _check_options(reading: Reading) -> None:
    for option, given, allowed in (
        ("features_in", reading.features_in, ("auto", "rows", "columns")),
        ("duplicates", reading.duplicates or "sum", ("sum", "mean", "first")),
        ("decimal", reading.decimal or ".", (".", ",")),
    ):
        if given not in allowed:
            raise InputError(f"{option} is one of {name_some(allowed)}, not {given!r}.")
    if len(reading.delimiter) > 1 or not reading.delimiter.isascii():
        raise InputError(f"The delimiter is one plain character, not {reading.delimiter!r}.")


def _match_names(files: dict[str, StudyFile], fitted: pd.Index | None, notes: list[str]) -> None:
    """Spell each column as the model does, or else as the first table that has it."""
    if fitted is not None:
        for name, file in files.items():
            joining.name_as_fitted(file, name, fitted, notes)
    joining.respell(list(files.values()), () if fitted is None else fitted, notes)


def _join(
    named: dict[str, StudyFile],
    sheet: LoadedTable | None,
    asked: _Roles,
    features: Names | pd.Index | None,
    seek_study: bool,
    reading: Reading,
) -> tuple[StudyData, _Roles]:
    """All tables as one. The columns with roles are still among the annotations."""
    files, notes = list(named.values()), reading.notes
    in_tables = list(dict.fromkeys(chain.from_iterable(file.columns for file in files)))
    in_sheet = [] if sheet is None else sheet.without(files[0].sheet_column).names
    refuse_repeats(pd.Index(in_sheet), "column", "The sample sheet")
    known = list(dict.fromkeys([*in_sheet, *in_tables]))

    # Decide what each column is.
    roles = _find_roles(asked, known)
    kept_out = {*roles.claimed, *_excluded(files, known, reading)}
    is_fitted = isinstance(features, pd.Index)
    if features is None:
        chosen = None
    else:
        chosen = set(
            reading.features if is_fitted else find_columns(features, in_tables, "--features")
        )
    possible = set(reading.features if is_fitted else in_tables) - kept_out
    assays = joining.are_assays(files, possible, reading.views)
    if seek_study:
        roles.study = _seek_study(known, kept_out, notes, alone=assays or len(files) == 1)
    claimed = roles.claimed
    # What the sheet lists about the samples is no feature, even if the table repeats it.
    kept_out.update(claimed, in_sheet if chosen is None else ())

    # Split each table into features and facts, and join the parts.
    parts = {name: split(file, name, kept_out, chosen, reading) for name, file in named.items()}
    for file in files:
        refuse_repeats(pd.Index([n for n in file.columns if n in claimed]), "column", file.name)
    groups = list(parts.values())
    if sheet is not None:
        joining.add_sheet(groups, files, sheet, claimed, notes)
    if not assays:
        groups = [joining.stack(groups, files, notes)]
    if chosen is None:
        for group in groups:  # each assay alone, as its names and values are unlike the others'
            set_aside(group, set(in_tables) - kept_out, reading)
    data = joining.side_by_side(parts, files, claimed, notes) if assays else groups[0]
    if data.X.shape[1] == 0:
        raise InputError(
            f"{files[0].name} has no column of numbers to use as a feature. "
            f"Its columns are: {name_some(in_tables) or 'none'}."
        )

    if not assays and len(files) > 1:
        data.study = data.source
    if not assays and reading.views is not False:
        is_asked = reading.views or files[0].has_views
        data.views = joining.views_by_prefix(data.X.columns, is_asked, notes)
    if reading.views and data.views is None and not is_fitted:
        raise InputError(
            "--views needs a table for each assay with the same sample ids, or the assay in front "
            "of every feature's name, as in 'mrna_TP53'. The features are "
            f"{name_some(data.X.columns)}."
        )
    return data, roles


def _find_roles(asked: _Roles, known: list[str]) -> _Roles:
    """The columns as the tables spell them, from the names, lists and ranges that were typed."""
    roles = _Roles(
        find_columns(asked.study, known, "--study"),
        find_columns(asked.subject, known, "--subject"),
        find_columns(asked.covariates, known, "--covariates"),
        find_columns(asked.outcomes, known, "the outcome"),
    )
    for option, names in (("--study", roles.study), ("--subject", roles.subject)):
        if len(names) > 1:
            raise InputError(f"{option} takes one column, not {name_some(names)}.")
    if twice := [name for name, times in Counter(roles.claimed).items() if times > 1]:
        raise InputError(f"The column {twice[0]!r} is given two roles. Keep one of them.")
    return roles


def _excluded(files: list[StudyFile], known: list[str], reading: Reading) -> list[str]:
    """What --exclude names, which may be a column that is gone already, as that of the ids is."""
    gone = [name for file in files for name in (*file.unused, getattr(file.samples, "name", ""))]
    return find_columns(
        reading.exclude, [*dict.fromkeys([*filter(None, gone), *known])], "--exclude"
    )


def _seek_study(known: list[str], taken: set[str], notes: list[str], alone: bool) -> list[str]:
    free = {plain_name(name): name for name in known if name not in taken}
    found = [free[name] for name in (columns.STUDY_NAMES if alone else ["study"]) if name in free]
    if found:
        notes.append(f"The column {found[0]!r} gives the studies. Name another with --study.")
    return found[:1]


def _take_roles(
    data: StudyData, roles: _Roles, categorical: Names, dates: str | None, reading: Reading
) -> None:
    """Move the columns with roles out of the annotations, each as the type that it holds."""
    design = _design(data.annotations, roles, categorical, dates, reading)
    if len(design) < len(data.X):
        data.X = data.X.loc[design.index]
        data.annotations = data.annotations.loc[design.index]
        data.source = data.source.loc[design.index]
    if roles.study:
        data.study = design[roles.study[0]]
    elif data.study is not None:
        data.study = data.source
    if roles.subject:
        data.subject = design[roles.subject[0]]
    if roles.covariates:
        data.covariates = design[roles.covariates]
    if roles.outcomes:
        data.outcomes = pd.DataFrame(
            {name: columns.typed(data.annotations[[name]], outcome=True) for name in roles.outcomes}
        )
    data.annotations = data.annotations.drop(columns=roles.claimed)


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


def _take_log(data: StudyData) -> None:
    X, values = data.X, data.X.to_numpy()
    negative = X.columns[(values < 0).any(axis=0)]
    if data.limits is not None:
        negative = negative.union(data.limits.index[data.limits < 0], sort=False)
    if len(negative):
        raise InputError(
            f"--log needs values of zero or more, and {name_some(negative)} go below. "
            "If the values are already on a log scale, leave it out."
        )
    data.X = pd.DataFrame(np.log1p(values), X.index, X.columns, copy=False)
    data.limits = None if data.limits is None else np.log1p(data.limits)
