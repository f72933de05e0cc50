"""A whole table in memory, as it was written. Nothing here guesses what a label means.

Its columns are bare Arrow arrays, since pandas spends seconds on handling 20,000 of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError
from factorloom.io.tables.files import BATCH_ROWS, Table, reading
from factorloom.io.tables.numbers import (
    DecimalMark,
    judge_numbers,
    parse_censored,
    parse_numbers,
    tidy_text,
    written_plainly,
)


@dataclass(frozen=True)
class LoadedTable:
    """Columns of text, or of numbers where they were stored so.

    Attributes
    ----------
    source : what messages call the table.
    names : as written, repeats included. A column of row names has the name "".
    rows : what messages call each row, such as its line in the file.
    """

    source: str
    names: list[str]
    columns: list[pa.Array]
    rows: pd.Index
    decimal_mark: DecimalMark = None

    @classmethod
    def read(cls, table: Table) -> "LoadedTable":
        """All rows of a file, without the columns that have neither a name nor a value."""
        batches = list(table.batches(range(len(table.names))))
        numbers = np.concatenate([np.arange(0), *(rows.numbers for rows in batches)])
        if not len(numbers):
            raise InputError(f"{table.name} has a header but no rows.")
        with reading(table.name):
            columns = list(map(_whole, zip(*(rows.columns for rows in batches), strict=True)))
        rows = pd.Index(numbers, name=table.row_word)
        read = cls(table.name, table.names, columns, rows, table.decimal_mark)
        return read.select(
            [at for at, name in enumerate(read.names) if name or read.labels(at).count()]
        )

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str) -> "LoadedTable":
        """A DataFrame's columns. Its index names the rows."""
        codes, kinds = pd.factorize(frame.dtypes)
        blocks = [_arrays(frame.loc[:, codes == code]) for code in range(len(kinds))]
        columns = [next(blocks[code]) for code in codes]
        names = [str(name) for name in frame.columns]
        return cls(source, names, columns, frame.index)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return len(self.names)

    def select(self, which: Sequence[int] | np.ndarray | slice) -> "LoadedTable":
        """The columns that these positions, or this mask, pick."""
        positions = np.arange(self.width)[which].tolist()
        names = [self.names[at] for at in positions]
        return replace(self, names=names, columns=[self.columns[at] for at in positions])

    def without(self, position: int) -> "LoadedTable":
        return self.select(np.arange(self.width) != position)

    def head(self, n_rows: int) -> "LoadedTable":
        columns = [column.slice(0, n_rows) for column in self.columns]
        return replace(self, columns=columns, rows=self.rows[:n_rows])

    def take(self, which: np.ndarray) -> "LoadedTable":
        """The rows that these positions, or this mask, pick."""
        positions = np.arange(len(self))[which]
        batch = pa.record_batch(self.columns, names=self.names)
        columns = batch.take(positions).columns if self.width else []
        return replace(self, columns=columns, rows=self.rows[positions])

    def turned(self, label_column: int) -> "LoadedTable":
        """Rows as columns of text, named by their labels in this column."""
        body = self.without(label_column)
        text = pa.concat_arrays([column.cast(pa.large_string()) for column in body.columns])
        columns = [text.take(row + len(self) * np.arange(body.width)) for row in range(len(self))]
        names = self.labels(label_column).fillna("").tolist()
        return replace(self, names=names, columns=columns, rows=pd.Index(body.names, name="sample"))

    def labels(self, position: int) -> pd.Series:
        """A column as text without stray spaces, in which 1 and 1.0 in Parquet are both "1"."""
        text = pd.arrays.ArrowExtensionArray(_as_labels(self.columns[position]))
        return pd.Series(text, self.rows, name=self.names[position])

    def to_text(self) -> pd.DataFrame:
        """Every column's labels, written plainly in the columns that hold numbers."""
        columns = list(map(_as_labels, self.columns))
        for at in np.flatnonzero(self.share_of_numbers(False) == 1) if self.decimal_mark else ():
            columns[at] = written_plainly(columns[at], self.decimal_mark)
        arrays = dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns)))
        return pd.DataFrame(arrays, self.rows).set_axis(pd.Index(self.names, dtype=str), axis=1)

    def to_numbers(self) -> np.ndarray:
        """Rows by columns, with NaN where a value is missing. An error says where text stands."""
        values = np.empty((self.width, len(self)))
        for group, joined in self._groups():
            place = partial(self._place, group)
            numbers = parse_numbers(joined, place, self.decimal_mark)
            values[group] = numbers.reshape(len(group), -1)
        return values.T

    def to_measurements(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """As `to_numbers`, with -inf below a detection limit; and the greatest limits along `axis`.

        A limit is -inf where only words such as <LOD tell of it, and NaN where nothing does.
        """
        with suppress(InputError):
            return self.to_numbers(), np.full((self.width, len(self))[axis], np.nan)
        values, limits = (np.empty((self.width, len(self))) for _ in range(2))
        for group, joined in self._groups():
            parsed = parse_censored(joined, partial(self._place, group), self.decimal_mark)
            values[group], limits[group] = (each.reshape(len(group), -1) for each in parsed)
        return values.T, np.fmax.reduce(limits.T, axis)

    def share_of_numbers(self, or_limits: bool = True) -> np.ndarray:
        """For each column, the share of its values that are numbers; NaN where all are missing."""
        shares = np.empty(self.width)
        for group, joined in self._groups():
            numeric, present = (
                is_so.reshape(len(group), -1).sum(1) for is_so in judge_numbers(joined, or_limits)
            )
            shares[group] = numeric / np.where(present, present, np.nan)
        return shares

    def _groups(self) -> Iterator[tuple[list[int], pa.Array]]:
        """Columns of one type end to end, a million values or so: a call for each would be slow."""
        by_type: dict[pa.DataType, list[int]] = {}
        for position, column in enumerate(self.columns):
            by_type.setdefault(column.type, []).append(position)
        size = max(1, BATCH_ROWS // max(len(self), 1))
        for positions in by_type.values():
            for group in (positions[at : at + size] for at in range(0, len(positions), size)):
                yield group, pa.concat_arrays([self.columns[at] for at in group])

    def _place(self, group: list[int], at: int) -> str:
        column, row = divmod(at, len(self))
        name = self.names[group[column]]
        return f"{self.source}, {self.rows.name or 'row'} {self.rows[row]}, column {name!r}"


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


def _as_labels(column: pa.Array) -> pa.Array:
    text = tidy_text(column.cast(pa.large_string()))
    return pc.if_else(pc.equal(text, ""), None, text)
