"""Joining study files to each other, and to their sample sheet."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import hold_labels
from factorloom.io.studies.files import StudyFile, check_size
from factorloom.io.studies.ids import id_keys
from factorloom.io.tables.loaded import LoadedTable

_SUMMARY_ROWS = ("total", "sum", "mean", "average", "median", "sd")
_ROWS_JUDGED_FIRST = 10


@dataclass
class Joined:
    """Features and other columns by sample, each sample's table, and what is known by feature."""

    X: pd.DataFrame
    facts: pd.DataFrame
    source: pd.Series
    limits: pd.Series
    views: pd.Series | None = None


def respell(parts: list[StudyFile], expected: Iterable[str]) -> None:
    """Give a column that differs only in letter case the spelling that was seen first."""
    spelling = {name.casefold(): name for name in expected}
    exact = set(expected)
    for part in parts:
        names = pd.Index(part.columns, dtype=object)
        folded = names.str.casefold()
        clear = ~folded.duplicated(keep=False) & ~names.isin(exact)
        renamed = names.where(
            ~clear, [spelling.get(f, n) for f, n in zip(folded, names, strict=True)]
        )
        spelling = dict(zip(folded, renamed, strict=True)) | spelling
        exact.update(renamed)
        part.rename(renamed.tolist())


def stack(
    parts: list[StudyFile],
    names: list[str],
    kept_out: set[str],
    chosen: set[str] | None,
    notes: list[str],
) -> Joined:
    """The files' samples, one file under the other."""
    numbers, texts, stated = zip(*(_split(part, kept_out, chosen) for part in parts), strict=True)
    source = np.repeat(np.array(names, object), [len(table) for table in numbers])
    own = [range(1, len(p.table) + 1) if p.samples is None else p.samples for p in parts]
    ids = pd.Index([str(sample) for samples in own for sample in samples], name="sample")
    X = numbers[0] if len(parts) == 1 else _match_features(parts, numbers, notes)
    if not ids.is_unique:
        _refuse_copies(X, ids)
        ids = pd.Index(source + ":" + ids.to_numpy(object), name="sample")
        if any(part.samples is not None for part in parts):
            notes.append(
                "The tables share sample ids, so each id now starts with its table's name. "
                "If they are assays of the same samples, add --views."
            )
    facts = pd.concat(texts, ignore_index=True)
    X.index = facts.index = ids
    summary = ids.str.lower().isin(_SUMMARY_ROWS) & (np.arange(len(ids)) >= len(ids) - 4)
    empty = np.isnan(X.to_numpy()).all(axis=1) & (X.shape[1] > 0)
    for dropped, reason in ((summary, "that sum up the others"), (empty, "without any value")):
        if dropped.any():
            notes.append(f"Rows {reason} were dropped: {name_some(ids[dropped])}.")
    keep = ~(summary | empty)
    origin = pd.Series(source, ids, name="study")
    if not keep.all():
        X, facts, origin = X[keep], facts[keep], origin[keep]
    return Joined(X, facts, origin, pd.concat(stated).dropna().groupby(level=0).max())


def _match_features(
    parts: list[StudyFile], numbers: Sequence[pd.DataFrame], notes: list[str]
) -> pd.DataFrame:
    counts = pd.Index(np.concatenate([table.columns for table in numbers])).value_counts()
    check_size(sum(map(len, numbers)), len(counts), "The joined table")
    for part, table in zip(parts, numbers, strict=True):
        if not (counts[table.columns] > 1).any():
            raise InputError(
                f"{part.name} has no feature in common with the other tables: it has "
                f"{name_some(table.columns, 3) or 'none'}. Name the features alike in every "
                "table; if they are in rows, add --features-in rows. Assays of the same samples "
                "need the same sample ids, and --views."
            )
    if len(partial := counts.index[counts < len(parts)]):
        notes.append(
            f"Features that only some tables have count as missing in the others: "
            f"{name_some(partial)}."
        )
    return pd.concat(numbers, ignore_index=True)


def _refuse_copies(X: pd.DataFrame, ids: pd.Index) -> None:
    again = ids.duplicated(keep=False)
    rows = [row.tobytes() for row in X.to_numpy()[again]]
    if (copies := pd.MultiIndex.from_arrays([ids[again], rows]).duplicated()).any():
        raise InputError(
            f"The samples {name_some(ids[again][copies].unique())} are in two tables, with the "
            "same values. Give each sample once."
        )


def _split(
    part: StudyFile, kept_out: set[str], chosen: set[str] | None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """A file's possible features as numbers, its other columns as text, and its stated limits."""
    table, matrix = part.table, part.matrix
    names = pd.Index(table.names, dtype=str) if matrix is None else matrix.columns
    wanted = ~names.isin(kept_out) & (True if chosen is None else names.isin(chosen))
    if matrix is not None:
        named = as_text(matrix.loc[:, names.isin(kept_out)]).set_axis(table.rows)
        facts = pd.concat([table.to_text(), named], axis=1)
        return (
            matrix if wanted.all() else matrix.loc[:, wanted],
            facts,
            pd.Series(part.limits, names),
        )
    try:
        wanted, values, limits = _parse(table, wanted, may_hold_labels=chosen is None)
    except InputError as error:
        remedy = "Mend the value, or leave the column out with --exclude."
        raise InputError(f"{error} {remedy}") from None
    numbers = pd.DataFrame(values, columns=names[wanted], copy=False)
    return numbers, table.select(~wanted).to_text(), pd.Series(limits, numbers.columns)


def _parse(
    table: LoadedTable, wanted: np.ndarray, may_hold_labels: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which of the wanted columns hold numbers, those numbers, and their limits."""
    if may_hold_labels:
        # Text mostly shows in the first rows, and judging all takes as long as parsing them.
        suspects = wanted & (table.head(_ROWS_JUDGED_FIRST).share_of_numbers() < 1)
        wanted[suspects] = ~hold_labels(table.select(suspects))
        with suppress(InputError):
            return wanted, *table.select(wanted).to_measurements(0)
        wanted &= ~hold_labels(table)
    return wanted, *table.select(wanted).to_measurements(0)


def as_text(numbers: pd.DataFrame) -> pd.DataFrame:
    """Columns of numbers as the facts that a text file would give."""
    return LoadedTable.from_frame(numbers, "The table").to_text()


def join_sheet(
    facts: pd.DataFrame,
    sheet: StudyFile,
    claimed: list[str],
    drop_incomplete: bool,
    notes: list[str],
) -> pd.DataFrame:
    """The listed samples' facts from the sheet, beside those from their own tables."""
    assert sheet.samples is not None
    rows = sheet.samples.get_indexer(facts.index)
    if (rows < 0).any():
        listed, present = (pd.Index(id_keys(ids)) for ids in (sheet.samples, facts.index))
        if listed.is_unique and present.is_unique:
            rows = listed.get_indexer(present)
    if len(unlisted := facts.index[rows < 0]):
        if not drop_incomplete:
            raise InputError(
                f"{sheet.name} has no row for the samples {name_some(unlisted)}. "
                "Add them to it, or drop them with --drop-incomplete."
            )
        notes.append(
            f"Samples that {sheet.name} does not list were dropped: {name_some(unlisted)}."
        )
    facts, rows = facts[rows >= 0], rows[rows >= 0]
    if len(unused := sheet.samples.delete(rows)):
        notes.append(f"Samples in {sheet.name} that have no data: {name_some(unused)}.")
    joined = sheet.table.take(rows).to_text().set_axis(facts.index)
    refuse_differences(facts, joined, claimed, f"{sheet.name} and the table")
    return pd.concat([joined, facts.drop(columns=joined.columns, errors="ignore")], axis=1)


def refuse_differences(
    first: pd.DataFrame, second: pd.DataFrame, claimed: list[str], both: str
) -> None:
    for name in first.columns.intersection(second.columns).intersection(claimed):
        if (differs := (first[name] != second[name]).fillna(False).to_numpy(bool)).any():
            raise InputError(
                f"{both} both have a column {name!r}, and they differ for "
                f"{name_some(first.index[differs])}. Remove one of the two."
            )
