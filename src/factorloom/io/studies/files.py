"""A study's path or object as a table in memory, and the options with which it is read.

Its columns are bare Arrow arrays, since pandas spends seconds on handling 20,000 of them.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io import numbers, tables
from factorloom.io.numbers import MISSING, NUMBER, WORDS, DecimalMark
from factorloom.io.studies.columns import FEATURE_ID, SAMPLE_ID, plain_name, stems
from factorloom.io.tables import Table
from factorloom.labels import tidy_text

if TYPE_CHECKING:
    from anndata import AnnData

Source: TypeAlias = "str | PathLike[str] | pd.DataFrame | AnnData"
Orientation = Literal["auto", "rows", "columns"]
Picked = slice | Sequence[int] | np.ndarray  # positions, or a mask

ANNDATA_SUFFIXES = (".h5ad", ".zarr")
# 8 GB as floats, and twice that as text: what a large workstation holds beside the fit.
MOST_VALUES = 1_000_000_000
MOST_BYTES = 16_000_000_000
_VALUES_AT_A_TIME = 1 << 18  # a few megabytes, which stay in the cache
_STAR_COLUMNS = ("gene_id", "unstranded", "stranded_first", "stranded_second")


@dataclass
class Reading:
    """The options of `read_studies` as they were typed, and what there is to say so far."""

    facts: list[str]  # the columns that have a role
    features: list[str]
    exclude: list[str]
    id_column: str | None
    features_in: Orientation
    long: list[str]
    values: str | None
    duplicates: str | None
    missing: list[str]
    views: bool | None
    drop_incomplete: bool
    layer: str | None
    encoding: str | None
    delimiter: str
    decimal: Literal[",", "."] | None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def missing_anywhere(self) -> list[str]:
        """Zero can be a missing value of a feature, but is a real one of sex or an event."""
        return [word for word in self.missing if word != "0"]


@dataclass
class StudyFile:
    """A table, and what is known of it. In the end its rows are its `samples`."""

    table: "LoadedTable"
    features_in: Orientation = "auto"
    samples: pd.Index | None = None
    matrix: pd.DataFrame | None = None  # an AnnData's features, beside its table of facts
    ids_at: int | None = None  # the column that names the rows
    unused: Sequence[str] = ()  # the columns that a turned table lost

    # What its format says.
    lacks_header: bool = False
    usual_samples: np.ndarray | None = None  # the columns that hold samples
    facts: Sequence[str] = ()  # the names that are no features
    has_views: bool = False
    zero_is_missing: bool = False
    estimates_counts: bool = False

    # What the sample sheet says.
    listed: np.ndarray | None = None  # each sample's row in the sheet, or -1
    lacks_listed: bool = False  # whether the sheet has further samples
    sheet_column: int = 0  # where the sheet has these samples' ids

    @property
    def name(self) -> str:
        return self.table.source

    @property
    def columns(self) -> list[str]:
        return self.table.names + ([] if self.matrix is None else self.matrix.columns.tolist())

    def rename(self, names: list[str]) -> None:
        self.table = replace(self.table, names=names[: self.table.width])
        if self.matrix is not None:
            self.matrix.columns = pd.Index(names[self.table.width :], dtype=str)

    def rows_in_sheet(self, samples: pd.Index) -> np.ndarray | None:
        if self.listed is None or self.samples is None:
            return None
        return self.listed[self.samples.get_indexer(samples)]

    def no_header(self) -> InputError:
        return InputError(
            f"{self.name} has no header: it starts with {name_some(self.table.names, 3)}. Add a "
            "row of column names. If these are names, put a column called gene or sample first."
        )


def load(source: Source, reading: Reading) -> list[StudyFile]:
    """The source's table, or those of a workbook's sheets."""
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
    opened = tables.open_tables(path, reading.encoding, reading.delimiter)
    return [_from_file(table, reading) for table in opened]


def load_sheet(source: Source, reading: Reading) -> "LoadedTable":
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "The sample sheet", reading)
    if not isinstance(source, str | PathLike) or Path(source).suffix.lower() in ANNDATA_SUFFIXES:
        raise InputError("The sample sheet must be a table: a file or a DataFrame.")
    return _read(tables.open_table(source, reading.encoding), reading)


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )


def _from_file(table: Table, reading: Reading) -> StudyFile:
    if isinstance(table, tables.ParquetTable):
        check_size(table.expected_rows or 0, len(table.names), table.name)
    if table.names[0] == "N_unmapped":  # STAR leaves out the header
        return StudyFile(_read(table.without_header(_STAR_COLUMNS), reading))
    loaded = _read(table, reading)
    above = [[field for field in row if field] for row in table.preamble]
    if len(above) == 2 and above[0] in (["#1.2"], ["#1.3"]) and "".join(above[1]).isdecimal():
        return _as_gct(loaded, *map(int, above[1][:2]))
    if not table.lacks_header or _names_by_number(loaded):
        return StudyFile(loaded)
    if loaded.width == 2 or loaded.labels(0).str.startswith("__").any():  # as HTSeq writes
        numbered = table.without_header(["", *map(str, range(1, loaded.width))])
        return StudyFile(_read(numbered, reading), lacks_header=loaded.width == 2)
    return StudyFile(loaded, lacks_header=True)


def _as_gct(table: "LoadedTable", n_features: int, n_samples: int = 0) -> StudyFile:
    """GCT counts its features and its samples, and both stand after what describes them."""
    samples = np.arange(table.width) >= table.width - n_samples
    facts = table.labels(0).iloc[: max(len(table) - n_features, 0)].dropna().tolist()
    return StudyFile(table, "rows", ids_at=0, usual_samples=samples, facts=facts)


def _names_by_number(table: "LoadedTable") -> bool:
    """Whether a header's numbers are names: masses come in order, and ids are whole."""
    corner, top = table.names[0], table.take(slice(20))
    if FEATURE_ID.fullmatch(plain_name(corner)) or SAMPLE_ID.fullmatch(plain_name(corner)):
        return True
    if re.match(r"\D+\d", corner) and stems([corner])[0] in stems(top.labels(0).dropna()):
        return False
    header = pd.to_numeric(pd.Series(table.names[1:20]), errors="coerce").dropna()
    in_order = len(header) > 2 and abs(np.sign(header.diff()).sum()) == len(header) - 1
    above_fractions = np.mean(top.values > np.floor(top.values)) > 0.5
    return in_order or ((header % 1 == 0).all() and above_fractions)


def _read(table: Table, reading: Reading) -> "LoadedTable":
    if table.encoding:
        table.decimal_mark = table.decimal_mark or reading.decimal
    loaded = LoadedTable.read(table)
    if reading.encoding is None and (table.encoding or "").startswith("cp"):
        reading.notes.append(f"{table.name} was read as {table.encoding}; see --encoding.")
    return loaded.blanked(reading.missing_anywhere)


def _from_frame(frame: pd.DataFrame, name: str, reading: Reading) -> "LoadedTable":
    """An index other than the default one is a column, as row names in a file are."""
    ids = frame.iloc[:, :0]  # apart from the values, which reset_index would copy
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        ids = ids.reset_index(names=[n or "" for n in frame.index.names], allow_duplicates=True)
    names = list(map(str, [*ids.columns, *frame.columns]))
    cells = Cells(names, _arrays(ids) + _arrays(frame), pd.RangeIndex(1, len(frame) + 1))
    return LoadedTable.of(name, cells).blanked(reading.missing_anywhere)


def _read_anndata(path: Path) -> "AnnData":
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


def _from_anndata(data: "AnnData", reading: Reading, name: str) -> StudyFile:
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


@dataclass(frozen=True)
class Cells:
    """Columns as they were written. `rows` are what messages call each row, such as its line."""

    names: list[str]
    columns: list[pa.Array]
    rows: pd.Index
    mark: DecimalMark = None

    @cached_property
    def parsed(self) -> tuple[np.ndarray, np.ndarray]:
        """`read_numbers`, columns by rows. Columns of a type go together, as calls are slow."""
        shape = len(self.columns), len(self.rows)
        values, kinds = np.empty(shape), np.empty(shape, np.uint8)
        by_type: dict[pa.DataType, list[int]] = {}
        for at, column in enumerate(self.columns):
            by_type.setdefault(column.type, []).append(at)
        size = max(1, _VALUES_AT_A_TIME // max(shape[1], 1))
        for alike in by_type.values():
            for group in (alike[at : at + size] for at in range(0, len(alike), size)):
                joined = pa.concat_arrays([self.columns[at] for at in group])
                read = numbers.read_numbers(joined, self.mark)
                values[group], kinds[group] = (each.reshape(len(group), -1) for each in read)
        return values, kinds


@dataclass(frozen=True)
class LoadedTable:
    """A view of the `cells` at the positions `down` and `across`, so that they are parsed once.

    Row names are a column named "".
    """

    source: str
    names: list[str]
    cells: Cells
    down: np.ndarray
    across: np.ndarray
    is_turned: bool = False

    @classmethod
    def of(cls, source: str, cells: Cells) -> "LoadedTable":
        down, across = np.arange(len(cells.rows)), np.arange(len(cells.names))
        return cls(source, cells.names, cells, down, across)

    @classmethod
    def read(cls, table: Table) -> "LoadedTable":
        """All rows of a file, without the columns that have neither a name nor a value."""
        batches = list(table.batches(range(len(table.names))))
        lines = np.concatenate([np.arange(0), *(rows.numbers for rows in batches)])
        if not len(lines):
            raise InputError(f"{table.name} has a header but no rows.")
        with tables.reading(table.name):
            columns = list(map(_whole, zip(*(rows.columns for rows in batches), strict=True)))
        rows = pd.Index(lines, name=table.row_word)
        read = cls.of(table.name, Cells(table.names, columns, rows, table.decimal_mark))
        return read.select([at for at, n in enumerate(read.names) if n or read.labels(at).count()])

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str) -> "LoadedTable":
        """A DataFrame's columns. Its index names the rows in messages."""
        return cls.of(source, Cells(list(map(str, frame.columns)), _arrays(frame), frame.index))

    def __len__(self) -> int:
        return len(self.down)

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def rows(self) -> pd.Index:
        return (pd.Index(self.cells.names) if self.is_turned else self.cells.rows)[self.down]

    @cached_property
    def kinds(self) -> np.ndarray:
        return self._block(self.cells.parsed[1])

    @property
    def values(self) -> np.ndarray:
        return self._block(self.cells.parsed[0])

    def select(self, which: Picked) -> "LoadedTable":
        """The columns that these positions, or this mask, pick."""
        names = [self.names[at] for at in np.arange(self.width)[which].tolist()]
        return replace(self, names=names, across=self.across[which])

    def without(self, position: int) -> "LoadedTable":
        return self.select(np.arange(self.width) != position)

    def take(self, which: Picked) -> "LoadedTable":
        return replace(self, down=self.down[which])

    def turned(self, names: Sequence[str]) -> "LoadedTable":
        return replace(self, names=list(names), down=self.across, across=self.down, is_turned=True)

    def blanked(self, words: Sequence[str]) -> "LoadedTable":
        """With nothing in place of these words."""
        if not words:
            return self
        marks, columns = pa.array(words, pa.string()), []
        for own in self.cells.columns:
            found = pc.is_in(pc.utf8_trim_whitespace(own.cast(pa.string())), marks)
            columns.append(pc.if_else(found, None, own))
        return replace(self, cells=replace(self.cells, columns=columns))

    def column(self, position: int) -> pa.Array:
        """As it was written, in a table that is not turned."""
        return self.cells.columns[self.across[position]].take(self.down)

    def labels(self, position: int) -> pd.Series:
        """A column as tidy text, missing where it is empty."""
        text = pd.arrays.ArrowExtensionArray(next(self.select([position])._text()))
        return pd.Series(text, self.rows, name=self.names[position])

    def to_text(self) -> pd.DataFrame:
        """Every column's labels, written plainly in the columns that hold numbers."""
        columns = list(self._text())
        if mark := self.cells.mark:
            for at in np.flatnonzero(self.kinds.max(axis=0, initial=0) <= NUMBER):
                columns[at] = numbers.written_plainly(columns[at], mark)
        arrays = dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns)))
        return pd.DataFrame(arrays, self.rows).set_axis(pd.Index(self.names, dtype=str), axis=1)

    def to_numbers(self, most: int = NUMBER) -> np.ndarray:
        """The values. An error says where one stands whose kind is beyond `most`."""
        if self.kinds.max(initial=0) <= most:
            return self.values
        across, down = divmod(int((most < self.kinds.T).argmax()), len(self))
        at, row = self._as_written(self.across[across], self.down[down])
        cells = self.cells
        fault = numbers.fault(cells.columns[at][row].as_py(), self.kinds[down, across], cells.mark)
        place = f"{cells.rows.name or 'row'} {cells.rows[row]}, column {cells.names[at]!r}"
        raise InputError(f"{self.source}, {place}: {fault}")

    def share_of_numbers(self) -> np.ndarray:
        """For each column, the share of its values that are numbers; NaN where all are missing."""
        kinds = self.kinds
        present = (kinds != MISSING).sum(axis=0)
        return 1 - (kinds == WORDS).sum(axis=0) / np.where(present, present, np.nan)

    def _as_written(self, across: np.ndarray, down: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns and rows among the `cells`."""
        return (down, across) if self.is_turned else (across, down)

    def _block(self, parsed: np.ndarray) -> np.ndarray:
        columns, rows = self._as_written(self.across, self.down)
        every_row = np.array_equal(rows, np.arange(parsed.shape[1]))
        block = parsed[columns] if every_row else parsed[np.ix_(columns, rows)]
        return block if self.is_turned else block.T

    def _text(self) -> Iterator[pa.Array]:
        columns, rows = self._as_written(self.across, self.down)
        if not len(self.down) * self.width:
            return (pa.array([], pa.large_string()) for _ in self.names)
        picked = pa.array(rows)
        parts = [self.cells.columns[at].take(picked).cast(pa.large_string()) for at in columns]
        text = tidy_text(pa.concat_arrays(parts))
        text = pc.if_else(pc.equal(text, ""), None, text)
        if self.is_turned:
            text = text.take(np.arange(len(text)).reshape(len(self), -1).T.ravel())
        return (text.slice(at * len(self), len(self)) for at in range(self.width))


def _arrays(frame: pd.DataFrame) -> list[pa.Array]:
    codes, kinds = pd.factorize(frame.dtypes)
    blocks = [_arrays_of_one_type(frame.loc[:, codes == code]) for code in range(len(kinds))]
    return [next(blocks[code]) for code in codes]


def _arrays_of_one_type(frame: pd.DataFrame) -> Iterator[pa.Array]:
    """Plain numbers need no Series made of each."""
    kind = frame.dtypes.iloc[0]
    if isinstance(kind, np.dtype) and kind.kind in "iuf":
        yield from (pa.array(values, from_pandas=True) for values in frame.to_numpy().T)
        return
    for _, column in frame.items():
        array = pa.array(column.astype("string") if kind.kind == "O" else column)
        yield _whole([array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array])


def _whole(chunks: Sequence[pa.Array]) -> pa.Array:
    """One column, of numbers or else of text."""
    column = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return column
    if pa.types.is_nested(kind):  # Parquet's lists and records
        return pa.array(map(repr, column.to_pylist()), pa.large_string())
    return column.cast(pa.large_string())
