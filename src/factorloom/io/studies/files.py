"""What a study's path or object holds: tables as they were written, or an AnnData's matrix."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import SAMPLE_ID, plain_name, refuse_repeats
from factorloom.io.studies.ids import distinct_keys, find_id_column, likeness
from factorloom.io.tables.files import ParquetTable, open_table, open_tables
from factorloom.io.tables.loaded import LoadedTable

MOST_VALUES = 1_000_000_000
MOST_BYTES = 16_000_000_000
ANNDATA_SUFFIXES = (".h5ad", ".zarr")
_AROUND_A_NAME = re.compile(
    r"(?i)^.*\.(xls\w?|ods)#|(\.(csv|tsv|txt|tab|parquet|xls\w?|ods|h5ad|zarr|gz|bz2|xz|zst|zip))+$"
)


@dataclass
class StudyFile:
    """Samples in rows. `table` is as it was written; `matrix` is known to hold numbers.

    `limits` are those that the matrix states, for each of its columns.
    """

    samples: pd.Index | None
    table: LoadedTable
    matrix: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)
    limits: np.ndarray | float = np.nan

    @property
    def name(self) -> str:
        return self.table.source

    @property
    def columns(self) -> list[str]:
        return self.table.names + ([] if self.matrix is None else self.matrix.columns.tolist())

    def rename(self, columns: list[str]) -> None:
        self.table = replace(self.table, names=columns[: self.table.width])
        if self.matrix is not None:
            self.matrix.columns = pd.Index(columns[self.table.width :], dtype=str)


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )


def load_studies(sources: Any, layer: str | None) -> dict[str, LoadedTable | StudyFile]:
    """Each table under its study's name. An AnnData's layout leaves nothing to find."""
    named, loaded = _name_sources(sources), {}
    for name, source in named.items():
        first, *others = found = _load(source, layer)
        if not others:
            loaded[name] = first
            continue
        for sheet in _one_for_each_study(found):
            loaded[f"{name}/" * (len(named) > 1) + _AROUND_A_NAME.sub("", sheet.source)] = sheet
    return loaded


def load_sheet(source: Any) -> LoadedTable:
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "The sample sheet")
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() in ANNDATA_SUFFIXES:
        raise InputError("The sample sheet must be a table: a file or a DataFrame.")
    return LoadedTable.read(open_table(source))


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
        stems = [_AROUND_A_NAME.sub("", path.name) for path in paths]
        options: list[list] = [
            stems,
            [p.parent.name for p in paths],
            [p.name for p in paths],
            paths,
        ]
        names = next(names for names in options if len(set(names)) == len(paths))
        named = dict(zip(map(str, names), sources, strict=True))
    if not named:
        raise InputError("No table was given.")
    return named


def _load(source: Any, layer: str | None) -> list[Any]:
    if hasattr(type(source), "obs_names"):
        return [_from_anndata(source, layer, "The AnnData")]
    if isinstance(source, pd.DataFrame):
        if source.empty:
            raise InputError("The table is empty.")
        return [_from_frame(source, "The table")]
    if not isinstance(source, str | PathLike):
        raise InputError(f"Give a path, a DataFrame or an AnnData, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.suffix.lower() in ANNDATA_SUFFIXES and path.exists():
        return [_from_anndata(_read_anndata(path), layer, path.name)]
    if layer is not None:
        raise InputError(f"--layer is for AnnData, and {path.name} is a plain table.")
    if path.is_file() and path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is larger than the limit of {MOST_BYTES / 1e9:g} GB.")
    tables = open_tables(path)
    if isinstance(first := tables[0], ParquetTable):
        check_size(first.expected_rows or 0, len(first.names), path.name)
    return [LoadedTable.read(table) for table in tables]


def _one_for_each_study(sheets: list[LoadedTable]) -> list[LoadedTable]:
    """Sheets are studies if they have much the same columns, and name different samples.

    Otherwise they may as well be a table and its sample sheet, or raw and normalised values.
    """
    ids = []
    for sheet in sheets:
        at = find_id_column(sheet)
        name = "" if at is None else plain_name(sheet.names[at])
        alike = likeness(distinct_keys(sheet.names), distinct_keys(sheets[0].names)) > 0.5
        if at is not None and name and SAMPLE_ID.fullmatch(name) and alike:
            ids.append(sheet.labels(at))
    if len(ids) == len(sheets) and pd.concat(ids).dropna().is_unique:
        return sheets
    book, names = sheets[0].source.partition("#")[0], [sheet.source for sheet in sheets]
    raise InputError(
        f"{book} has tables in the sheets {name_some(name.partition('#')[2] for name in names)}. "
        f"Name the one to use, as in {names[0]!r}, or one for each study or assay, as in "
        f"{names[0]!r} {names[1]!r}. A sample sheet is named in the same way, after --samples."
    )


def _from_frame(frame: pd.DataFrame, name: str) -> LoadedTable:
    """An index other than the default one is a column, as row names in a file are."""
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        frame = frame.reset_index(names=[n or "" for n in frame.index.names], allow_duplicates=True)
    return replace(LoadedTable.from_frame(frame, name), rows=pd.RangeIndex(1, len(frame) + 1))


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


def _from_anndata(data: Any, layer: str | None, name: str) -> StudyFile:
    values = data.X if layer is None else data.layers.get(layer)
    if values is None:
        raise InputError(
            f"{name} has no {'X' if layer is None else f'layer {layer!r}'}. "
            f"Its layers, for --layer, are: {name_some(data.layers, 12) or 'none'}."
        )
    check_size(data.n_obs, data.n_vars, name)
    values = values.to_memory() if hasattr(values, "to_memory") else values
    dense = np.asarray(values.toarray() if hasattr(values, "toarray") else values, float)
    matrix = pd.DataFrame(dense, columns=data.var_names.map(str), copy=False)
    facts = _from_frame(data.obs.reset_index(drop=True), name)
    return StudyFile(data.obs_names.map(str), facts, matrix)
