"""Tables of other shapes to plain ones: a known tool's, a long one, or a file for each sample."""

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name, refuse_repeats
from factorloom.io.studies.options import Reading, StudyFile, check_size
from factorloom.io.studies.tools import SUMMARY_ROWS, TOOLS, Tool
from factorloom.io.tables.loaded import Cells, LoadedTable

_WIDEST = 30  # of a long table, or a sample's file, that no tool or option describes
_LONG = "--long SAMPLE,FEATURE,VALUE"


def reshape(file: StudyFile, reading: Reading) -> StudyFile:
    if file.features_in != "auto" or (reading.features_in == "columns" and not reading.long):
        return file
    if reading.long:
        if len(roles := find_columns(reading.long, file.table.names, "--long")) != 3:
            raise InputError(f"Name three columns, as in {_LONG}.")
        return _widen(file, roles, reading)
    if (tool := _recognise(file, reading)) is None:
        found = _long_columns(file.table, reading) if reading.features_in == "auto" else None
        return _widen(file, found, reading) if found else file
    table, dropped = file.table, _match(file.table, file.ids_at or 0, SUMMARY_ROWS)
    for at, name in enumerate(table.names):
        if pattern := tool.drop.get(name) or tool.drop.get(name.replace(".", " ")):
            dropped = dropped | _match(table, at, pattern)
    reading.notes.append(f"{file.name} was read as {tool.name} writes it.")
    if dropped.any():
        gone = name_some(table.labels(file.ids_at or 0)[dropped].unique())
        reading.notes.append(
            f"Rows of decoys, contaminants, controls or totals were dropped: {gone}."
        )
    file.table, file.tool = table.blanked(tool.missing).take(~dropped), tool
    value = tool.value and find_columns([reading.values or tool.value], table.names, "--values")[0]
    if tool.sample:
        return _widen(file, [tool.sample, table.names[file.ids_at or 0], value], reading)
    if value:
        file.usual_samples = np.isin(table.names, value)
    return replace(file, features_in="rows")


def _match(table: LoadedTable, at: int, pattern: str) -> np.ndarray:
    return table.labels(at).str.match(f"(?:{pattern})").fillna(False).to_numpy(bool)


def _recognise(file: StudyFile, reading: Reading) -> Tool | None:
    """The tool that wrote the table. Marks the columns of its features and its samples."""
    names = pd.Index(file.table.names, dtype=object)
    pointed = names.str.replace("[ /]", ".", regex=True).tolist()  # as R writes them
    word = re.escape(reading.values or "")
    for tool in TOOLS:
        if set(has := re.sub("[ /]", ".", tool.has).split("|")).issubset(pointed):
            asked = [rf"{word}\W.+|.+\W{word}"] if word and not tool.value else tool.samples
            masks = (
                names.str.fullmatch(f"(?!(?:{tool.has}|{tool.others})$)(?:{p})") for p in asked
            )
            if (usual := next(filter(np.any, masks), None)) is not None:
                file.ids_at, file.usual_samples = pointed.index(has[0]), usual
                return tool
    return Tool("HTSeq", "") if _match(file.table, 0, SUMMARY_ROWS).any() else None


def _long_columns(table: LoadedTable, reading: Reading) -> list[str] | None:
    """The samples, features and values, if only a pair of labels tells the rows apart."""
    if not 3 <= table.width <= _WIDEST:
        return None
    sizes, numbers = {}, []
    for at, (name, share) in enumerate(zip(table.names, table.share_of_numbers(), strict=True)):
        if share <= 0.5 or (name and columns.SAMPLE_ID.fullmatch(plain_name(name))):
            sizes[name] = table.labels(at).nunique()
        elif name and share > 0.5:
            numbers.append(name)
    labels = sorted((name for name in sizes if sizes[name] > 1), key=lambda name: -sizes[name])
    samples = [name for name in labels if columns.SAMPLE_ID.fullmatch(plain_name(name))]
    features = [name for name in labels if columns.FEATURE_ID.fullmatch(plain_name(name))]
    repeated = len(labels) > 1 and sizes[labels[0]] <= 0.7 * len(table)
    crossed = math.prod(sizes[name] for name in labels) >= len(table)
    if not (repeated and crossed and 1 <= len(numbers) <= (10 if features else 3)):
        return None
    if len(others := [name for name in labels if name not in (*samples, *features)]) == 1:
        samples, features = samples or others, features or others
    values = [
        n for n in numbers if plain_name(n) == plain_name(reading.values or "value")
    ] or numbers
    if not (samples and features and len(values) == 1):
        raise InputError(
            f"{table.source} looks like a long table, with a row for each value. Name its columns "
            f"with {_LONG}; it has {name_some(table.names, _WIDEST)}. If each row is a sample, "
            "add --features-in columns."
        )
    return [samples[0], features[0], values[0]]


def _widen(file: StudyFile, roles: list[str], reading: Reading) -> StudyFile:
    """A row for each sample. Columns that are constant within samples describe them."""
    table, place = file.table, {name: at for at, name in enumerate(file.table.names)}

    def text(name: str) -> pd.Series:
        return table.labels(place[name]).astype("string[pyarrow]")

    if (blank := (text(roles[0]).isna() | text(roles[1]).isna()).to_numpy()).all():
        raise InputError(f"{file.name} has no row with both {name_some(roles[:2])}.")
    if blank.any():
        reading.notes.append(f"Rows without a sample or a feature were dropped: {blank.sum():,}.")
        table = table.take(~blank)
    ids, names, written = map(text, roles)
    if detail := file.tool.detail:
        several = text(detail).groupby(names).transform("nunique") > 1
        names = names.mask(several, names + "_" + text(detail))
    has_views = False
    if "view" in place and "view" not in roles:
        views = columns.one_spelling(text("view").fillna(""), reading.notes, reading.warnings)
        names = views + ":" + names if (has_views := views.nunique() > 1) else names
    (down, samples), (across, features) = ids.factorize(), names.factorize()
    check_size(len(samples), len(features), file.name)
    cell, codes = np.full((len(features), len(samples)), -1), written.factorize()[0]
    cell[across, down] = np.arange(len(table))
    if (differs := codes != codes[cell[across, down]]).any():
        raise InputError(
            f"{file.name} has several values for the sample {ids[differs].iloc[0]!r} and the "
            f"feature {names[differs].iloc[0]!r}. Keep one, or name other columns with {_LONG}."
        )
    first = np.unique(down, return_index=True)[1]
    others = ((n, text(n).factorize()[0]) for n in place if n not in roles and n not in features)
    facts = [name for name, own in others if (own == own[first][down]).all()]
    arrays = [table.take(first).column(place[name]) for name in facts]
    values = table.column(place[roles[2]])
    arrays += [values.take(pa.array(rows, mask=rows < 0)) for rows in cell]
    index = pd.Index(samples.tolist(), name=roles[0])
    wide = LoadedTable.of(file.name, Cells([*facts, *features], arrays, index, table.cells.mark))
    reading.notes.append(
        f"{file.name} is long: its samples, features and values are {name_some(roles)}."
    )
    return StudyFile(wide, "columns", index, tool=file.tool, facts=facts, has_views=has_views)


def gather_samples(files: dict[str, StudyFile], reading: Reading) -> dict[str, StudyFile]:
    """One table from files that each hold one sample's value of much the same features."""
    every, samples = list(files.values()), []
    for file in every:
        if (own := _one_sample(file, reading)) is None:
            return files
        samples.append(own)
    alike = len(samples) > 1 and samples[0].index.isin(samples[1].index).mean() > 0.5
    if not (alike or all(file.features_in == "rows" for file in every)):
        return files
    if not all(own.index.equals(samples[0].index) for own in samples):
        for file, own in zip(every, samples, strict=True):
            refuse_repeats(own.index, "feature", file.name)
    joined = pd.concat(samples, axis=1)
    if every[0].tool.value or every[0].lacks_header or not joined.columns.is_unique:
        joined.columns = list(files)
    reading.notes.append(
        f"Each file is one sample, with its values in {name_some({own.name for own in samples})}."
    )
    table = LoadedTable.from_frame(joined.rename_axis("feature").reset_index(), "The joined table")
    table = replace(table, cells=replace(table.cells, rows=joined.index))
    return {"samples": StudyFile(table, "rows", ids_at=0, tool=every[0].tool)}


def _one_sample(file: StudyFile, reading: Reading) -> pd.Series | None:
    """The file's one column of values by feature, if that is what it holds."""
    table, at = file.table, file.ids_at or 0
    if (
        "columns" in (file.features_in, reading.features_in)
        or reading.views
        or table.width > _WIDEST
    ):
        return None
    is_value = (table.share_of_numbers() > 0.5) & (np.arange(table.width) != at)
    is_value &= [not columns.FEATURE_FACT.fullmatch(plain_name(name)) for name in table.names]
    if file.usual_samples is not None:
        is_value &= file.usual_samples
    elif reading.values:
        is_value = np.isin(table.names, find_columns([reading.values], table.names, "--values"))
    if is_value.sum() != 1 or columns.NAMES_SAMPLES.fullmatch(plain_name(table.names[at])):
        return None
    return table.select(is_value).to_text().iloc[:, 0].set_axis(pd.Index(table.labels(at)))
