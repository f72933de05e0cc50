"""Tables of other shapes to plain ones: a known tool's, a long one, or a file for each sample."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import (
    FEATURE_ID,
    NAMES_SAMPLES,
    SAMPLE_ID,
    find_columns,
    plain_name,
    refuse_repeats,
)
from factorloom.io.studies.options import Reading, StudyFile
from factorloom.io.studies.tools import SUMMARY_ROWS, TOOLS, Tool
from factorloom.io.tables.loaded import Cells, LoadedTable

MOST_VALUES = 1_000_000_000


def reshape(file: StudyFile, reading: Reading) -> StudyFile:
    table = file.table = blanked(file.table, reading.missing)
    if file.features_in != "auto":
        return file
    if reading.long:
        roles = find_columns(reading.long, table.names, "--long")
        if len(roles) != 3:
            raise InputError("--long takes three columns, as in --long SAMPLE,FEATURE,VALUE.")
        return _widen(table, *map(table.names.index, roles), reading)
    if (
        reading.features_in != "columns"
        and (file := _as_a_tool_wrote_it(file, reading)).features_in != "auto"
    ):
        return file
    found = _long_columns(table, reading) if reading.features_in == "auto" else None
    return _widen(table, *found, reading) if found else file


def blanked(table: LoadedTable, words: list[str]) -> LoadedTable:
    """Without these words, in labels too. But 0 is a missing value only of a feature."""
    marks = pa.array([word for word in words if word != "0"], pa.string())
    if not len(marks):
        return table
    columns = [
        pc.if_else(pc.is_in(pc.utf8_trim_whitespace(own.cast(pa.string())), marks), None, own)
        for own in table.cells.columns
    ]
    return replace(table, cells=replace(table.cells, columns=columns))


def _as_a_tool_wrote_it(file: StudyFile, reading: Reading) -> StudyFile:
    table = file.table
    # R turns the spaces in names into points.
    place = {name.replace(" ", "."): at for at, name in enumerate(table.names)}

    def find(name: str) -> int:
        return place.get(name.replace(" ", "."), -1)

    def samples(tool: Tool) -> np.ndarray:
        own = f"{tool.has}|{tool.others}"
        asked = (
            [rf"{re.escape(reading.values)}\W.+|.+\W{re.escape(reading.values)}"]
            if reading.values and not tool.value
            else []
        )
        for pattern in asked or tool.samples:
            mask = pd.Index(table.names, dtype=object).str.fullmatch(f"(?!(?:{own})$)(?:{pattern})")
            if mask.any():
                break
        return mask

    known = (tool for tool in TOOLS if min(map(find, tool.has.split("|"))) >= 0)
    tool = next((tool for tool in known if samples(tool).any()), None)
    feature = find(tool.has.partition("|")[0]) if tool else 0
    dropped = table.labels(feature).str.match(f"(?:{SUMMARY_ROWS})").fillna(False).to_numpy(bool)
    if tool is None and not dropped.any():
        return file
    tool = tool or Tool("HTSeq", "")
    for name, pattern in tool.drop.items():
        if find(name) >= 0:
            dropped = dropped | table.labels(find(name)).str.match(f"(?:{pattern})").fillna(
                False
            ).to_numpy(bool)
    said = f"{table.source} was read as {tool.name} writes it."
    if dropped.any():
        names = name_some(table.labels(feature)[dropped].unique())
        said += f" Decoys, contaminants, controls and totals were dropped: {names}."
    reading.notes.append(said)
    usual, table = samples(tool), blanked(table, list(tool.missing)).take(~dropped)
    if tool.value:
        value = table.names.index(
            find_columns([reading.values or tool.value], table.names, "--values")[0]
        )
        if tool.sample:
            file = _widen(
                table,
                find(tool.sample),
                feature,
                value,
                reading,
                find(tool.detail) if tool.detail else -1,
            )
            return replace(file, zero_is_missing=tool.zero_is_missing)
        table, usual = table.select([feature, value]), np.array([False, True])
        if tool.estimates_counts and table.names[1] == tool.value:
            columns = [
                pa.array(table.labels(0)),
                pa.array(table.without(0).to_numbers()[:, 0].round()),
            ]
            table = LoadedTable.of(table.source, Cells(table.names, columns, table.rows))
            reading.notes.append(f"The estimated counts in {tool.value!r} were rounded.")
    elif feature:
        order = [feature, *np.delete(np.arange(table.width), feature)]
        table, usual = table.select(order), usual[order]
    return replace(
        file,
        table=table,
        features_in="rows",
        usual_samples=usual,
        zero_is_missing=tool.zero_is_missing,
    )


def _long_columns(table: LoadedTable, reading: Reading) -> tuple[int, int, int] | None:
    """The samples, features and values, if only a pair of labels tells the rows apart."""
    if not 3 <= table.width <= 30:
        return None
    names, shares = list(map(plain_name, table.names)), table.share_of_numbers()
    is_label = [shares[at] <= 0.5 or bool(SAMPLE_ID.fullmatch(n)) for at, n in enumerate(names)]
    sizes = {
        at: table.labels(at).nunique() for at in range(table.width) if is_label[at] and names[at]
    }
    labels = [at for at, size in sizes.items() if size > 1]
    numbers = [at for at in range(table.width) if not is_label[at] and shares[at] > 0.5]
    features = [at for at in labels if FEATURE_ID.fullmatch(names[at])]
    if (
        len(labels) < 2
        or max(sizes.values()) > 0.7 * len(table)
        or not 1 <= len(numbers) <= (10 if features else 1)
    ):
        return None
    samples = [at for at in labels if SAMPLE_ID.fullmatch(names[at])]
    if len(labels) == 2 and (samples or features):
        samples = [at for at in labels if at not in features] if features else samples
        features = [at for at in labels if at not in samples]
    values = [at for at in numbers if names[at] == plain_name(reading.values or "value")] or numbers
    if not (samples and features and len(values) == 1):
        raise InputError(
            f"{table.source} looks like a long table, with a row for each value. Name its columns "
            f"with --long SAMPLE,FEATURE,VALUE; it has {name_some(table.names, 30)}. If each row "
            "is a sample, add --features-in columns."
        )
    return max(samples, key=sizes.__getitem__), features[0], values[0]


def _widen(
    table: LoadedTable, sample: int, feature: int, value: int, reading: Reading, detail: int = -1
) -> StudyFile:
    """A row for each sample. Columns that are constant within samples describe them."""
    ids, names = table.labels(sample), table.labels(feature)
    if (blank := (ids.isna() | names.isna()).to_numpy()).any():
        raise InputError(
            f"{table.source}, {table.rows.name or 'row'} {table.rows[blank][0]}: the sample or the feature is not named."
        )
    if detail >= 0:
        several = table.labels(detail).groupby(names.array).transform("nunique").to_numpy() > 1
        names = names.mask(several, names + "_" + table.labels(detail))
    has_views = (
        "view" in table.names and table.labels(view := table.names.index("view")).nunique() > 1
    )
    (down, samples), (across, features) = (
        ids.factorize(),
        (table.labels(view) + ":" + names if has_views else names).factorize(),
    )
    check_size(len(samples), len(features), table.source)
    cell = np.full((len(features), len(samples)), -1)
    cell[across, down] = np.arange(len(table))
    written = table.labels(value).factorize()[0]
    if (differs := written != written[cell[across, down]]).any():
        raise InputError(
            f"{table.source} has several values for the sample {ids[differs].iloc[0]!r} and the "
            f"feature {names[differs].iloc[0]!r}. Keep one, or name other columns with --long "
            "SAMPLE,FEATURE,VALUE."
        )
    first = np.unique(down, return_index=True)[1]
    others = [
        at
        for at, name in enumerate(table.names)
        if at not in (sample, feature, value) and name not in features
    ]
    codes = ((at, table.labels(at).factorize()[0]) for at in others)
    facts = table.select([at for at, own in codes if (own == own[first][down]).all()]).take(first)
    flat = table.column(value).take(pa.array(cell.ravel(), mask=cell.ravel() < 0))
    columns = [
        *map(facts.column, range(facts.width)),
        *(flat.slice(at * len(samples), len(samples)) for at in range(len(features))),
    ]
    index = pd.Index(samples.tolist(), name=ids.name)
    cells = Cells([*facts.names, *features], columns, index, table.cells.mark)
    reading.notes.append(
        f"{table.source} is a long table: {ids.name!r} names the samples, {table.names[feature]!r} "
        f"the features, and {table.names[value]!r} holds the values."
    )
    return StudyFile(
        LoadedTable.of(table.source, cells),
        "columns",
        index,
        facts=tuple(facts.names),
        has_views=has_views,
    )


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )


def gather_samples(files: dict[str, StudyFile], reading: Reading) -> dict[str, StudyFile]:
    """One table from files that each hold one sample's value of the same features."""
    single = [_one_sample(file, reading) for file in files.values()]
    tables = [table for table in single if table is not None]
    if len(tables) < len(files):
        return files
    if len(tables) == 1:
        if next(iter(files.values())).features_in != "rows":
            return files
    elif tables[0].labels(0).isin(tables[1].labels(0)).mean() <= 0.5 and any(
        f.features_in != "rows" for f in files.values()
    ):
        return files
    labels = [table.labels(0).fillna("") for table in tables]
    same = all(own.array.equals(labels[0].array) for own in labels)
    columns = [table.column(1) for table in tables]
    features = pa.array(labels[0])
    if not same:
        for table, own in zip(tables, labels, strict=True):
            refuse_repeats(pd.Index(own), "feature", table.source)
        features = pa.array(pd.concat(labels).unique())
        columns = [
            c.take(pc.index_in(features, pa.array(own)))
            for c, own in zip(columns, labels, strict=True)
        ]
    headers = [table.names[1] for table in tables]
    named = len(set(headers)) == len(tables) > 1 and not any(f.lacks_header for f in files.values())
    names = ["feature", *(headers if named else files)]
    marks = {table.cells.mark for table in tables} - {None}
    cells = Cells(
        names,
        [features, *columns],
        pd.RangeIndex(1, len(features) + 1),
        marks.pop() if len(marks) == 1 else None,
    )
    reading.notes.append(f"Each file is one sample: {name_some(names[1:])}.")
    table = LoadedTable.of("The table of all files", cells)
    return {"study_1": StudyFile(table, "rows", usual_samples=np.arange(table.width) > 0)}


def _one_sample(file: StudyFile, reading: Reading) -> LoadedTable | None:
    """The file's features and its one column of values, if that is what it holds."""
    table = file.table
    if (
        file.samples is not None
        or reading.features_in == "columns"
        or reading.views
        or table.width > 30
    ):
        return None
    is_value = (table.share_of_numbers() > 0.5) & (np.arange(table.width) > 0)
    if file.usual_samples is not None:
        is_value &= file.usual_samples
    elif reading.values:
        is_value = np.isin(table.names, find_columns([reading.values], table.names, "--values"))
    elif NAMES_SAMPLES.fullmatch(plain_name(table.names[0])):
        return None
    return table.select([0, is_value.argmax()]) if is_value.sum() == 1 else None
