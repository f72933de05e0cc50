"""What a study's path or object holds, as a plain table."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import find_columns, plain_name, refuse_repeats
from factorloom.io.studies.ids import Ids, find_id_column, stems
from factorloom.io.studies.table import Cells, LoadedTable, Reading, StudyFile, check_size
from factorloom.io.studies.tools import STAR_COLUMNS, SUMMARY_ROWS, TOOLS, Tool
from factorloom.io.tables import ParquetTable, Table, open_table, open_tables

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


MOST_BYTES = 16_000_000_000
ANNDATA_SUFFIXES = (".h5ad", ".zarr")
_AROUND_A_NAME = re.compile(
    r"(?i)^.*\.(xls\w?|ods)#"
    r"|(\.(csv|tsv|txt|tab|gct|sf|parquet|xls\w?|ods|h5ad|zarr|gz|bz2|xz|zst|zip))+$"
)


def load_studies(sources: Any, reading: Reading) -> dict[str, StudyFile]:
    """Each table under its study's name."""
    named, loaded = _name_sources(sources), {}
    for name, source in named.items():
        found = [reshape(file, reading) for file in _load(source, reading)]
        if len(found) == 1:
            loaded[name] = found[0]
            continue
        _check_sheets([file.table for file in found])
        for file in found:
            loaded[f"{name}/" * (len(named) > 1) + _AROUND_A_NAME.sub("", file.name)] = file
    return gather_samples(loaded, reading)


def load_sheet(source: Any, reading: Reading) -> LoadedTable:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "The sample sheet", reading)
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() in ANNDATA_SUFFIXES:
        raise InputError("The sample sheet must be a table: a file or a DataFrame.")
    return _read(open_table(source, reading.encoding), reading)


def _name_sources(sources: Any) -> dict[str, Any]:
    """Each source under the shortest part of its path that tells them apart."""
    if isinstance(sources, Mapping):
        named = {str(name): source for name, source in sources.items()}
    else:
        if isinstance(sources, str) or not isinstance(sources, Sequence):
            sources = [sources]
        paths = [
            Path(source if isinstance(source, str | PathLike) else f"study_{number}").resolve()
            for number, source in enumerate(sources, 1)
        ]
        refuse_repeats(pd.Index(paths), "file", "The list of tables")
        # salmon and kallisto name the folder after the sample.
        own = [p.parent if p.name in ("quant.sf", "abundance.tsv") else p for p in paths]
        bare, folders = [_AROUND_A_NAME.sub("", p.name) for p in own], [p.parent.name for p in own]
        options: list[list] = [bare, folders, [p.name for p in paths], paths]
        names = next(names for names in options if len(set(names)) == len(paths))
        named = dict(zip(map(str, names), sources, strict=True))
    if not named:
        raise InputError("No table was given.")
    return named


def _load(source: Any, reading: Reading) -> list[StudyFile]:
    if hasattr(type(source), "obs_names"):
        return [_from_anndata(source, reading, "The AnnData")]
    if isinstance(source, pd.DataFrame):
        if source.empty:
            raise InputError("The table is empty.")
        return [StudyFile(_from_frame(source, "The table", reading))]
    if not isinstance(source, str | PathLike):
        raise InputError(f"Give a path, a DataFrame or an AnnData, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.suffix.lower() in ANNDATA_SUFFIXES and path.exists():
        return [_from_anndata(_read_anndata(path), reading, path.name)]
    if reading.layer is not None:
        raise InputError(f"--layer is for AnnData, and {path.name} is a plain table.")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is larger than the limit of {MOST_BYTES / 1e9:g} GB.")
    tables = open_tables(path, reading.encoding, reading.delimiter)
    return [_from_file(table, reading) for table in tables]


def _from_file(table: Table, reading: Reading) -> StudyFile:
    if isinstance(table, ParquetTable):
        check_size(table.expected_rows or 0, len(table.names), table.name)
    if table.names[0] == "N_unmapped":
        return StudyFile(_read(table.without_header(STAR_COLUMNS), reading))
    file = StudyFile(read := _read(table, reading))
    above = [[field for field in row if field] for row in table.preamble]
    if len(above) == 2 and above[0] in (["#1.2"], ["#1.3"]) and "".join(above[1]).isdecimal():
        # GCT counts its features and samples, which stand last.
        n_features, n_samples = map(int, [*above[1], "0"][:2])
        file.features_in, file.ids_at = "rows", 0
        file.usual_samples = np.arange(read.width)[::-1] < n_samples
        file.facts = tuple(read.labels(0).iloc[: max(len(read) - n_features, 0)].dropna())
    elif table.lacks_header and not _names_by_number(read):
        if read.width == 2 or read.labels(0).str.startswith("__").any():  # as HTSeq writes
            numbered = table.without_header(["", *map(str, range(1, read.width))])
            return StudyFile(_read(numbered, reading), lacks_header=read.width == 2)
        file.lacks_header = True
    return file


def _names_by_number(table: LoadedTable) -> bool:
    """Whether a header's numbers are names: masses come in order, and ids are whole."""
    header = pd.to_numeric(pd.Series(table.names[1:20]), errors="coerce").dropna()
    corner, top = table.names[0], table.take(slice(20))
    if any(
        named.fullmatch(plain_name(corner)) for named in (columns.FEATURE_ID, columns.SAMPLE_ID)
    ):
        return True
    if re.match(r"\D+\d", corner) and stems([corner])[0] in stems(top.labels(0).dropna()):
        return False
    in_order = len(header) > 2 and abs(np.sign(header.diff()).sum()) == len(header) - 1
    return in_order or (
        (header % 1 == 0).all() and np.mean(top.values > np.floor(top.values)) > 0.5
    )


def _read(table: Table, reading: Reading) -> LoadedTable:
    if table.encoding:
        table.decimal_mark = table.decimal_mark or reading.decimal
        if table.encoding.startswith("cp") and reading.encoding is None:
            reading.notes.append(f"{table.name} was read as {table.encoding}; see --encoding.")
    return LoadedTable.read(table).blanked(reading.missing_anywhere)


def _check_sheets(sheets: list[LoadedTable]) -> None:
    """Sheets are studies if they have much the same columns, and name different samples.

    Otherwise they may as well be a table and its sample sheet, or raw and normalised values.
    """
    ids = []
    for sheet in sheets:
        at = find_id_column(sheet)
        name = "" if at is None else plain_name(sheet.names[at])
        alike = Ids(sheet.names).likeness(Ids(sheets[0].names)) > 0.5
        if at is not None and name and columns.SAMPLE_ID.fullmatch(name) and alike:
            ids.append(sheet.labels(at))
    if len(ids) == len(sheets) and pd.concat(ids).dropna().is_unique:
        return
    book, names = sheets[0].source.partition("#")[0], [sheet.source for sheet in sheets]
    raise InputError(
        f"{book} has tables in the sheets {name_some(name.partition('#')[2] for name in names)}. "
        f"Name the one to use, as in {names[0]!r}, or one for each study or assay, as in "
        f"{names[0]!r} {names[1]!r}. A sample sheet is named in the same way, after --samples."
    )


def _from_frame(frame: pd.DataFrame, name: str, reading: Reading) -> LoadedTable:
    """An index other than the default one is a column, as row names in a file are."""
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(names=[n or "" for n in frame.index.names], allow_duplicates=True)
    frame = frame.copy(deep=False)
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    return LoadedTable.from_frame(frame, name).blanked(reading.missing_anywhere)


def _read_anndata(path: Path) -> Any:
    try:
        import anndata
    except ImportError:
        raise InputError(
            f"Reading {path.name} needs anndata. Install factorloom with its scverse extra."
        ) from None
    try:
        return anndata.read_zarr(path) if path.is_dir() else anndata.read_h5ad(path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} cannot be read as AnnData: {error}") from error


def _from_anndata(data: Any, reading: Reading, name: str) -> StudyFile:
    layer = reading.layer
    values = data.X if layer is None else data.layers.get(layer)
    if values is None:
        raise InputError(
            f"{name} has no {'X' if layer is None else f'layer {layer!r}'}. "
            f"Its layers, for --layer, are: {name_some(data.layers, 12) or 'none'}."
        )
    check_size(data.n_obs, data.n_vars, name)
    # Backed and lazy objects hold their parts on disk, or as Dask arrays.
    values, obs = (
        own.to_memory() if hasattr(own, "to_memory") else own for own in (values, data.obs)
    )
    values = values.compute() if hasattr(values, "compute") else values
    dense = np.asarray(values.toarray() if hasattr(values, "toarray") else values, float)
    matrix = pd.DataFrame(dense, columns=data.var_names.map(str), copy=False)
    facts = _from_frame(obs.reset_index(drop=True), name, reading)
    return StudyFile(facts, "columns", data.obs_names.map(str), matrix)
