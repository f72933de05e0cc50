"""A table's features as numbers: which columns they are, and their detection limits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from os import PathLike
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import BELOW, MISSING, WORDS, judge_numbers
from factorloom.io.studies import columns
from factorloom.io.studies.columns import SAMPLE_FACT, SAMPLE_ID, matches, plain_name, stems
from factorloom.io.studies.files import LoadedTable, Reading, StudyFile
from factorloom.io.tables import open_table

Limits: TypeAlias = float | Mapping[str, float] | pd.Series | str | PathLike[str] | None

_SUMMARY_ROWS = ("total", "sum", "mean", "average", "median", "sd")
_DOUBTFUL = re.compile(r"bmi|weight|height|y|\w*(time|score|risk|outcome|response|date|_size)\w*")
_SYMBOL = re.compile(r"[A-Z]|Os")  # yttrium and osmium, not an outcome and overall survival
_HAS_WORD = re.compile(r".*[a-z]{3}.*")
_OPEN_READING_FRAME = re.compile(r".*\dorf\d.*")
_JUST_UNDER = 1e-3  # as a share of the value, and wide enough to outlast a logarithm and rounding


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
    annotations: pd.DataFrame
    source: pd.Series
    study: pd.Series | None = None
    subject: pd.Series | None = None
    covariates: pd.DataFrame | None = None
    outcomes: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    views: pd.Series | None = None
    limits: pd.Series | None = None

    @property
    def censored(self) -> pd.DataFrame | None:
        return None if self.limits is None else self.X.le(self.limits.reindex(self.X.columns))


def split(
    file: StudyFile, name: str, kept_out: set[str], chosen: set[str] | None, reading: Reading
) -> StudyData:
    """A file's possible features as numbers, and its other columns as text.

    Until `censor` is called, a value under a limit is -inf, and so is a limit that only words
    such as <LOD tell of.
    """
    table, X = file.table, file.matrix
    names = pd.Index(table.names, dtype=str) if X is None else X.columns
    wanted = ~names.isin({*kept_out, *file.facts})
    if chosen is not None:
        wanted &= names.isin(chosen)
    if X is None:
        if chosen is None:
            wanted &= ~_hold_labels(table)
        X, limits = _measurements(table.select(wanted))
        facts = table.select(~wanted & ~names.duplicated()).to_text()
    else:
        named = _as_text(X.loc[:, names.isin(kept_out)]).set_axis(table.rows)
        facts = pd.concat([table.to_text(), named], axis=1)
        X = X if wanted.all() else X.loc[:, wanted]
        limits = pd.Series(dtype=float)
    X = _merge_repeats(_as_measured(X, file, reading), file.name, reading)
    ids = map(str, range(1, len(table) + 1)) if file.samples is None else file.samples
    X.index = facts.index = pd.Index(list(ids), name="sample")
    if not (keep := _usable_samples(X, file.listed, reading)).all():
        X, facts = X[keep], facts[keep]
    facts = facts.loc[:, ~facts.columns.duplicated()]
    source = pd.Series(name, X.index, name="study")
    return StudyData(X, facts, source, limits=limits)


def _hold_labels(table: LoadedTable) -> np.ndarray:
    """Which columns are mostly text, or codes. In any other, text is a mistake to report."""
    n_words = (table.kinds == WORDS).sum(axis=0)
    found = (n_words > 0) & (2 * n_words >= (table.kinds != MISSING).sum(axis=0))
    if not table.is_turned:
        for at in np.flatnonzero((n_words > 0) & ~found).tolist():
            found[at] = columns.are_codes(table.labels(at).nunique(), len(table))
    return found


def _measurements(table: LoadedTable) -> tuple[pd.DataFrame, pd.Series]:
    try:
        values = table.to_numbers(BELOW)
    except InputError as error:
        raise InputError(
            f"{error} Mend the value, name it with --missing, settle the mark with --decimal, or "
            "leave the feature out with --exclude."
        ) from None
    names, below = pd.Index(table.names, dtype=str), table.kinds == BELOW
    limits = values.max(axis=0, where=below, initial=-np.inf) if below.any() else np.nan
    values[below] = -np.inf
    return pd.DataFrame(values, columns=names, copy=False), pd.Series(limits, names)[below.any(0)]


def _as_text(numbers: pd.DataFrame) -> pd.DataFrame:
    return LoadedTable.from_frame(numbers, "The table").to_text()


def _as_measured(X: pd.DataFrame, file: StudyFile, reading: Reading) -> pd.DataFrame:
    """Counts as whole numbers, and NaN in place of the numbers that stand for none."""
    if file.estimates_counts:
        X = X.round()
        reading.notes.append(
            "The estimated counts were rounded, so that they are fitted as counts."
        )
    marks = pd.to_numeric(pd.Series(reading.missing), errors="coerce").dropna().tolist()
    if file.zero_is_missing and (zeros := (X.to_numpy() == 0).sum()):
        marks.append(0)
        reading.notes.append(f"In {file.name}, {zeros:,} zeros were not detected, and are missing.")
    return X.mask(np.isin(X, marks)) if marks else X


def _merge_repeats(X: pd.DataFrame, name: str, reading: Reading) -> pd.DataFrame:
    if X.columns.is_unique:
        return X
    repeated, how = name_some(X.columns[X.columns.duplicated()].unique()), reading.duplicates
    if how is None:
        raise InputError(
            f"{name} repeats the feature {repeated}. Say what to do, with --duplicates sum, mean "
            "or first, or leave them out with --exclude."
        )
    reading.notes.append(f"{name} repeats the feature {repeated}, and the {how} was taken.")
    if how == "first":
        return X.loc[:, ~X.columns.duplicated()]
    alike = X.T.groupby(level=0, sort=False)
    return (alike.sum(min_count=1) if how == "sum" else alike.mean()).T


def _usable_samples(X: pd.DataFrame, listed: np.ndarray | None, reading: Reading) -> np.ndarray:
    summary = np.zeros(len(X), bool)
    summary[-4:] = X.index[-4:].str.lower().isin(_SUMMARY_ROWS)
    empty = np.isnan(X.to_numpy()).all(axis=1) & (X.shape[1] > 0)
    unlisted = ~summary & ~empty & (listed is not None and listed < 0)
    if unlisted.any() and not reading.drop_incomplete:
        raise InputError(
            f"The sheet has no row for the samples {name_some(X.index[unlisted])}. "
            "Add them to it, or drop them with --drop-incomplete."
        )
    reasons = ("that sum up the others", "without any value", "that the sheet does not list")
    for dropped, reason in zip((summary, empty, unlisted), reasons, strict=True):
        if dropped.any():
            reading.notes.append(f"Samples {reason} were dropped: {name_some(X.index[dropped])}.")
    return ~(summary | empty | unlisted)


def set_aside(data: StudyData, unclaimed: set[str], reading: Reading) -> None:
    """Move the columns of numbers that are plainly no features to the annotations."""
    X, facts = data.X, data.annotations
    if text := [name for name in facts if name and name in unclaimed]:
        reading.notes.append(f"Columns that were not used as features: {name_some(text, 20)}.")
    if not X.size:
        return
    is_fact, is_doubtful = _screen(X)
    is_fact |= X.columns.isin(facts.columns)  # numbers in one study may be text in another
    if shown := [name for name in X.columns[is_fact] if name]:
        reading.notes.append(
            "Columns of numbers that look like ids, outcomes or other facts about the samples were "
            f"not used as features: {name_some(shown, 50)}. To choose yourself, use --features."
        )
    if len(doubtful := X.columns[is_doubtful & ~is_fact]):
        reading.warnings.append(
            f"These columns were used as features, but may be something else: "
            f"{name_some(doubtful, 20)}. If so, leave them out with --exclude."
        )
    if is_fact.any():
        moved = _as_text(X[[name for name in shown if name not in facts]])
        data.X, data.annotations = X.loc[:, ~is_fact], pd.concat([facts, moved], axis=1)


def _screen(X: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Which columns are plainly no features, and which may not be.

    A name that is merely unlike the others sets nothing aside: XIST and glucose are features.
    """
    names = X.columns.tolist()
    values = X.to_numpy()[:: max(1, len(X) // 200)]
    is_fact, is_doubtful = _screen_names(names, values)
    is_whole = _whole_among_fractions(values, is_fact)
    is_odd = is_fact | is_doubtful | is_whole | _far_larger(values) | _words_among_symbols(names)

    # Facts about samples mostly stand at either end.
    for end in (range(len(names)), reversed(range(len(names)))):
        for at in takewhile(lambda at: is_odd[at] or _counts_rows(X.iloc[:, at]), end):
            n_distinct = X.iloc[:, at].nunique()
            is_fact[at] |= (is_whole[at] and n_distinct == 2) or _counts_rows(X.iloc[:, at])
            is_doubtful[at] |= n_distinct > 1
    if is_whole.sum() <= 5:
        is_doubtful[is_whole] |= X.loc[:, is_whole].nunique().to_numpy() > 1
    # Whatever stands among the leading facts is probably one too.
    leading = np.flatnonzero(is_fact[: min(len(names) // 3, 30)])
    is_doubtful[: leading.max(initial=0)] = True
    return is_fact, is_doubtful | X.columns.isin(outside_the_series(names))


def _screen_names(names: list[str], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    plain = list(map(plain_name, names))
    is_fact = matches(plain, SAMPLE_FACT) | matches(plain, SAMPLE_ID)
    is_fact |= matches(plain, columns.DATE_NAME) & ~(values < 1000).any(axis=0)  # not the fruit
    is_doubtful = matches(plain, _DOUBTFUL)
    # Where most columns are named so, that is how this table names its features.
    is_fact &= (is_fact.mean() < 0.8) & ~matches(names, _SYMBOL)
    is_doubtful &= is_doubtful.mean() < 0.8
    return is_fact | matches(names, re.compile("__.*")), is_doubtful  # the totals of HTSeq


def _whole_among_fractions(values: np.ndarray, is_fact: np.ndarray) -> np.ndarray:
    is_whole = ~(values > np.floor(values)).any(axis=0) & ~is_fact
    return is_whole & (2 * is_whole.sum() < (~is_fact).sum())


def _far_larger(values: np.ndarray) -> np.ndarray:
    """Columns that are mostly over three times the maxima of nine in ten of the others."""
    highest = np.quantile(np.fmax.reduce(values, axis=0, initial=0), 0.9, method="lower")
    return ((values > 3 * highest).mean(axis=0) > 0.5) & (values.shape[1] >= 10)


def _words_among_symbols(names: list[str]) -> np.ndarray:
    """A rare name such as relapse, among TP53 and C1orf43."""
    is_word = matches(names, _HAS_WORD) & ~matches(names, _OPEN_READING_FRAME)
    return is_word & (is_word.mean() <= 0.05)


def _counts_rows(values: pd.Series) -> bool:
    return len(values) >= 10 and bool((values.diff().iloc[1:] == 1).all())


def outside_the_series(names: Sequence[str]) -> list[str]:
    """A few other names among x1, x2, x3 and so on."""
    alike = stems(names)
    lone = np.flatnonzero(~alike.duplicated(keep=False))
    are_few = len(lone) <= min(5, len(names) / 5) and alike.nunique() <= len(lone) + 2
    return [names[at] for at in lone.tolist()] if are_few else []


def censor(data: StudyData, given: Limits, features: pd.Index, reading: Reading) -> None:
    """Raise each value under a limit to it: the stated one, or the `given` if that is greater."""
    X = data.X
    declared = _declared_limits(given, features, reading.warnings)
    stated = pd.Series(data.limits, dtype=float)
    limits = np.fmax(stated.reindex(X.columns).to_numpy(), declared.reindex(X.columns).to_numpy())
    if np.isnan(limits).all():
        data.limits = None
        return
    values = X.to_numpy()
    if (unstated := np.isneginf(limits)).any():
        limits[unstated] = _implied_limits(X, unstated, reading.warnings)
    below = values <= limits
    note = (
        f"Values below a detection limit: {below.sum():,} of {below.size:,}, "
        f"in {name_some(X.columns[below.any(axis=0)]) or 'no feature'}."
    )
    if numbers := (below & np.isfinite(values)).sum():
        note += f" Of these, {numbers:,} are numbers at or under their feature's limit."
    if unstated.any():
        note += " Where no limit is stated, it is just under the feature's least measured value."
    reading.notes.append(note)
    data.X = pd.DataFrame(np.where(below, limits, values), X.index, X.columns, copy=False)
    data.limits = pd.Series(limits, X.columns, name="limit").dropna()


def _implied_limits(X: pd.DataFrame, unstated: np.ndarray, warnings: list[str]) -> np.ndarray:
    """Just under each feature's least value. A zero beside <LOD was not measured either."""
    values = X.to_numpy()
    measured = np.isfinite(values) & (values != 0)
    least = values.min(axis=0, where=measured, initial=np.inf)
    if (never := unstated & np.isinf(least)).any():
        least[never] = least.min() if measured.any() else 0
        warnings.append(
            f"{name_some(X.columns[never])} are below an unstated limit throughout, so the "
            "table's least value stands in for it. Give the limits with --limits."
        )
    return least[unstated] - _JUST_UNDER * np.abs(least[unstated])


def _declared_limits(limits: Limits, features: pd.Index, warnings: list[str]) -> pd.Series:
    """The user's limits, under the features' names."""
    if limits is None or isinstance(limits, int | float | np.number):
        return pd.Series(limits, features, float)
    if isinstance(limits, str | PathLike):
        file = open_table(limits)
        is_pair = file.names[0] and judge_numbers(pa.array(file.names[-1:]))[0][0]
        table = LoadedTable.read(file.without_header() if is_pair else file)
    elif isinstance(limits, Mapping | pd.Series):
        table = LoadedTable.from_frame(pd.Series(limits).reset_index(name="limit"), "limits=")
    else:
        raise InputError("limits is a number, a mapping by feature, or the path of a file.")
    if table.width != 2:
        raise InputError(f"{table.source} must have two columns: the feature and its limit.")
    given = pd.Series(table.without(0).to_numbers()[:, 0], table.labels(0).fillna("").tolist())
    spelling = {name.casefold(): name for name in features}
    given = given.rename(lambda n: n if n in features else spelling.get(n.casefold(), n))
    columns.refuse_repeats(given.index, "feature", table.source)
    if len(unknown := given.index.difference(features)):
        problem = f"{table.source} has limits for {name_some(unknown)}, which are no features."
        if len(unknown) == len(given):
            raise InputError(f"{problem} The features are {name_some(features)}.")
        warnings.append(problem)
    return given
