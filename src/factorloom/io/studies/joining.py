"""Joining study files to each other, and to their sample sheet."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import files
from factorloom.io.studies.columns import hold_labels
from factorloom.io.studies.files import StudyFile
from factorloom.io.tables.frames import to_numbers

_SUMMARY_ROWS = ("total", "sum", "mean", "average", "median", "sd")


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
        part.table.columns = pd.Index(renamed[: part.table.shape[1]], dtype=str)
        if part.matrix is not None:
            part.matrix.columns = pd.Index(renamed[part.table.shape[1] :], dtype=str)


def stack(
    parts: list[StudyFile],
    names: list[str],
    kept_out: set[str],
    chosen: set[str] | None,
    notes: list[str],
) -> tuple[pd.DataFrame, pd.DataFrame, pd.Series]:
    """All the files' features and other columns, and the file that each sample is from."""
    numbers, texts = zip(*(_split(part, kept_out, chosen) for part in parts), strict=True)
    source = np.repeat(np.array(names, object), [len(table) for table in numbers])
    own = [range(1, len(p.table) + 1) if p.samples is None else p.samples for p in parts]
    ids = pd.Index([str(sample) for samples in own for sample in samples], name="sample")
    X = numbers[0]
    if len(parts) > 1:
        counts = pd.Index(np.concatenate([table.columns for table in numbers])).value_counts()
        files.check_size(len(ids), len(counts), "The joined table")
        for part, table in zip(parts, numbers, strict=True):
            if not (counts[table.columns] > 1).any():
                raise InputError(
                    f"{part.name} has no feature in common with the other tables: it has "
                    f"{name_some(table.columns, 3) or 'none'}. Name the features alike in every "
                    "table; if they are in rows, add --features-in rows."
                )
        if len(partial := counts.index[counts < len(parts)]):
            notes.append(
                f"Features that only some tables have count as missing in the others: "
                f"{name_some(partial)}."
            )
        X = pd.concat(numbers, ignore_index=True)
    if not ids.is_unique:
        again = ids.duplicated(keep=False)
        if (copies := X[again].set_index(ids[again]).reset_index().duplicated().to_numpy()).any():
            raise InputError(
                f"The samples {name_some(ids[again][copies].unique())} are in two tables, with the "
                "same values. Give each sample once."
            )
        ids = pd.Index(source + ":" + ids.to_numpy(object), name="sample")
        if any(part.samples is not None for part in parts):
            notes.append(
                "The tables share sample ids, so each id now starts with its table's name."
            )
    facts = files.as_text(pd.concat(texts, ignore_index=True))
    facts.attrs = parts[0].table.attrs
    X.index = facts.index = ids
    summary = ids.str.lower().isin(_SUMMARY_ROWS) & (np.arange(len(ids)) >= len(ids) - 4)
    empty = np.isnan(X.to_numpy()).all(axis=1) & (X.shape[1] > 0)
    for dropped, reason in ((summary, "that sum up the others"), (empty, "without any value")):
        if dropped.any():
            notes.append(f"Rows {reason} were dropped: {name_some(ids[dropped])}.")
    keep = ~(summary | empty)
    origin = pd.Series(source, ids, name="study")
    return (X, facts, origin) if keep.all() else (X[keep], facts[keep], origin[keep])


def _split(
    part: StudyFile, kept_out: set[str], chosen: set[str] | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A file's possible features as numbers, and its other columns as text."""
    table = part.table if part.matrix is None else part.matrix
    wanted = ~table.columns.isin(kept_out)
    if chosen is not None:
        wanted &= table.columns.isin(chosen)
    if part.matrix is not None:
        used = table.loc[:, table.columns.isin(kept_out)].set_axis(part.table.index)
        numbers = table if wanted.all() else table.loc[:, wanted]
        return numbers, files.as_text(pd.concat([part.table, used], axis=1))
    if chosen is None:
        # Text mostly stands at the ends, and judging every column takes as long as parsing it.
        ends = np.unique(np.r_[: min(len(wanted), 40), max(len(wanted) - 10, 0) : len(wanted)])
        wanted[ends] &= ~hold_labels(table.iloc[:, ends])
        with suppress(InputError):
            return to_numbers(table.loc[:, wanted]), files.as_text(table.loc[:, ~wanted])
        wanted &= ~hold_labels(table)
    try:
        numbers = to_numbers(table.loc[:, wanted])
    except InputError as error:
        raise InputError(
            f"{error} Mend the value, or leave the column out with --exclude."
        ) from None
    return numbers, files.as_text(table.loc[:, ~wanted])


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
        listed, present = (pd.Index(files.id_keys(ids)) for ids in (sheet.samples, facts.index))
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
    joined = files.as_text(sheet.table.iloc[rows]).set_axis(facts.index)
    for name in facts.columns.intersection(joined.columns).intersection(claimed):
        if (differs := (facts[name] != joined[name]).fillna(False).to_numpy(bool)).any():
            raise InputError(
                f"{sheet.name} and the table both have a column {name!r}, and they differ for "
                f"{name_some(facts.index[differs])}. Remove one of the two."
            )
    joined = pd.concat([joined, facts.drop(columns=joined.columns, errors="ignore")], axis=1)
    joined.attrs = sheet.table.attrs
    return joined
