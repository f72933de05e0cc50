"""What a study's path or object holds: tables as they were written, or an AnnData's matrix."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies import columns
from factorloom.io.studies.columns import plain_name, refuse_repeats
from factorloom.io.studies.ids import Ids, find_id_column, stems
from factorloom.io.studies.options import Reading, StudyFile, check_size
from factorloom.io.studies.shapes import gather_samples, reshape
from factorloom.io.studies.tools import STAR_COLUMNS
from factorloom.io.tables.files import ParquetTable, Table, open_table, open_tables
from factorloom.io.tables.loaded import LoadedTable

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
