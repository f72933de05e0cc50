"""A study's table in memory, and the options with which it is read.

Its columns are bare Arrow arrays, since pandas spends seconds on handling 20,000 of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io import numbers
from factorloom.io.numbers import MISSING, NUMBER, WORDS, DecimalMark
from factorloom.io.studies.tools import Tool
from factorloom.io.tables import Table, reading
from factorloom.labels import tidy_text

_VALUES_AT_A_TIME = 1 << 18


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
    """The `cells` at the positions `down` and `across`. Row names are a column named ""."""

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
        with reading(table.name):
            columns = list(map(_whole, zip(*(rows.columns for rows in batches), strict=True)))
        rows = pd.Index(lines, name=table.row_word)
        read = cls.of(table.name, Cells(table.names, columns, rows, table.decimal_mark))
        return read.select([at for at, n in enumerate(read.names) if n or read.labels(at).count()])

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str) -> "LoadedTable":
        """A DataFrame's columns. Its index names the rows in messages."""
        codes, kinds = pd.factorize(frame.dtypes)
        blocks = [_arrays(frame.loc[:, codes == code]) for code in range(len(kinds))]
        columns = [next(blocks[code]) for code in codes]
        return cls.of(source, Cells([str(name) for name in frame.columns], columns, frame.index))

    def __len__(self) -> int:
        return len(self.down)

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def rows(self) -> pd.Index:
        return (pd.Index(self.cells.names) if self.is_turned else self.cells.rows)[self.down]

    @property
    def kinds(self) -> np.ndarray:
        return self._block(self.cells.parsed[1])

    @property
    def values(self) -> np.ndarray:
        return self._block(self.cells.parsed[0])

    def select(self, which: Any) -> "LoadedTable":
        """The columns that these positions, or this mask, pick."""
        names = [self.names[at] for at in np.arange(self.width)[which].tolist()]
        return replace(self, names=names, across=self.across[which])

    def without(self, position: int) -> "LoadedTable":
        return self.select(np.arange(self.width) != position)

    def take(self, which: Any) -> "LoadedTable":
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
        columns, mark = list(self._text()), self.cells.mark
        for at in np.flatnonzero(self.kinds.max(axis=0, initial=0) <= NUMBER) if mark else ():
            columns[at] = numbers.written_plainly(columns[at], mark)
        arrays = dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns)))
        return pd.DataFrame(arrays, self.rows).set_axis(pd.Index(self.names, dtype=str), axis=1)

    def to_numbers(self, most: int = NUMBER) -> np.ndarray:
        """The values. An error says where one stands whose kind is beyond `most`."""
        if (wrong := most < self.kinds.T).any():
            at, row = divmod(int(wrong.argmax()), len(self))
            at, row = (self.across[at], self.down[row])[:: -1 if self.is_turned else 1]
            cells = self.cells
            fault = numbers.fault(
                cells.columns[at][row].as_py(), cells.parsed[1][at, row], cells.mark
            )
            place = f"{cells.rows.name or 'row'} {cells.rows[row]}, column {cells.names[at]!r}"
            raise InputError(f"{self.source}, {place}: {fault}")
        return self.values

    def share_of_numbers(self) -> np.ndarray:
        """For each column, the share of its values that are numbers; NaN where all are missing."""
        kinds = self.kinds
        present = (kinds != MISSING).sum(axis=0)
        return 1 - (kinds == WORDS).sum(axis=0) / np.where(present, present, np.nan)

    def _block(self, parsed: np.ndarray) -> np.ndarray:
        if self.is_turned:
            return parsed[np.ix_(self.down, self.across)]
        return parsed[np.ix_(self.across, self.down)].T

    def _text(self) -> Iterator[pa.Array]:
        columns, rows = (self.across, self.down)[:: -1 if self.is_turned else 1]
        if not len(self.down) * self.width:
            return (pa.array([], pa.large_string()) for _ in self.names)
        picked = pa.array(rows)
        parts = [self.cells.columns[at].take(picked).cast(pa.large_string()) for at in columns]
        text = tidy_text(pa.concat_arrays(parts))
        text = pc.if_else(pc.equal(text, ""), None, text)
        if self.is_turned:
            text = text.take(np.arange(len(text)).reshape(len(self), -1).T.ravel())
        return (text.slice(at * len(self), len(self)) for at in range(self.width))


def _arrays(frame: pd.DataFrame) -> Iterator[pa.Array]:
    """The columns of a frame of one dtype. Plain numbers need no Series made of each."""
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


Orientation = Literal["auto", "rows", "columns"]
MOST_VALUES = 1_000_000_000
SAY_WHICH_WAY = "Say where the features are, with --features-in rows or --features-in columns."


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

    table: LoadedTable
    features_in: Orientation = "auto"
    samples: pd.Index | None = None
    matrix: pd.DataFrame | None = None  # an AnnData's features, beside its table of facts
    lacks_header: bool = False
    ids_at: int | None = None  # the column that names the rows
    tool: Tool = field(default_factory=lambda: Tool("", ""))
    usual_samples: np.ndarray | None = None  # the columns that a known tool gives to samples
    facts: Sequence[str] = ()  # what the format itself says is no feature
    has_views: bool = False
    listed: np.ndarray | None = None  # each sample's row in the sheet, or -1
    lacks_listed: bool = False  # whether the sheet has further samples
    sheet_column: int = 0  # where the sheet has these samples' ids
    unused: Sequence[str] = ()  # the columns that a turned table lost

    @property
    def name(self) -> str:
        return self.table.source

    @property
    def columns(self) -> list[str]:
        return self.table.names + ([] if self.matrix is None else self.matrix.columns.tolist())

    def no_header(self) -> InputError:
        return InputError(
            f"{self.name} has no header: it starts with {name_some(self.table.names, 3)}. Add a "
            "row of column names. If these are names, put a column called gene or sample first."
        )


def check_size(n_samples: int, n_features: int, name: str) -> None:
    if n_samples * n_features > MOST_VALUES:
        raise InputError(
            f"{name} has {n_samples:,} by {n_features:,} values, and the limit is {MOST_VALUES:,}. "
            "Keep the most variable features, or sum single cells to samples."
        )
