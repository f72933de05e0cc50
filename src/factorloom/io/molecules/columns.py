"""DataFrames as tables, and any table's columns as coordinates, flags and cell ids."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError
from factorloom.io.tables.files import BATCH_ROWS, Rows, Table, open_table
from factorloom.io.tables.labels import Pairs, Vocabulary, as_index, join_text, unwrap
from factorloom.io.tables.numbers import parse_numbers

_FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "nuclear", "nucleus"], 1),
    **dict.fromkeys(["0", "false", "f", "no", "n", "cytoplasm", "cytoplasmic", "membrane"], 0),
}
# These join a sample and a field to an id, until it is known whether the names need them.
SAMPLE_MARK, FIELD_MARK = "\x01", "\x02"


class FrameTable(Table):
    """A pandas or Dask DataFrame. Its index is its first column, as row names would be."""

    def __init__(self, frame: Any, name: str = "The DataFrame") -> None:
        self.frame, self.name = frame, name
        names = [str(column).strip() for column in frame.columns]
        levels = frame.index.names if isinstance(frame, pd.DataFrame) else []
        index = ["" if level is None or str(level) in names else str(level) for level in levels]
        self.names, self.n_index = index + names, len(index)
        self.expected_rows = len(frame) if isinstance(frame, pd.DataFrame) else None

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        in_memory = isinstance(self.frame, pd.DataFrame)
        row = 0
        for part in [self.frame] if in_memory else (p.compute() for p in self.frame.partitions):
            index, n = part.index.get_level_values, self.n_index
            whole = [(index(at) if at < n else part.iloc[:, at - n]).array for at in columns]
            for start in range(0, len(part), 4 * BATCH_ROWS):
                stop = min(start + 4 * BATCH_ROWS, len(part))
                yield Rows([column[start:stop] for column in whole], range(row + start, row + stop))
            row += len(part)


def as_table(source: Any, encoding: str | None = None) -> Table:
    """A path or a DataFrame as a table."""
    if isinstance(source, str | PathLike):
        return open_table(source, encoding)
    if isinstance(source, pd.DataFrame) or hasattr(source, "partitions"):
        return FrameTable(source)
    if hasattr(source, "__arrow_c_stream__"):  # PyArrow, Polars, DuckDB
        return FrameTable(pa.table(source).to_pandas(types_mapper=pd.ArrowDtype))
    raise InputError(f"A {type(source).__name__} cannot be read. Give a path or a DataFrame.")


class Batch:
    """Some rows of a table, with their columns known by role."""

    def __init__(self, table: Table, positions: Mapping[str, int], rows: Rows) -> None:
        self.table, self.positions, self.row_numbers = table, positions, rows.numbers
        by_position = dict(zip(sorted(set(positions.values())), rows.columns, strict=True))
        self.columns = {role: by_position[position] for role, position in positions.items()}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def __getitem__(self, role: str) -> Any:
        return self.columns[role]

    def place(self, role: str, row: int) -> str:
        return self.table.place(self.row_numbers[row], self.positions[role])

    def numbers(self, role: str) -> np.ndarray:
        """The column as floats, with NaN where it is empty."""
        column = unwrap(self[role])
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            return column if column.dtype in (np.float32, np.float64) else column.astype(float)
        if not isinstance(column, pa.Array):
            column = pa.array(pd.array(np.asarray(column, dtype=object), dtype="string"))
        return parse_numbers(column, lambda row: self.place(role, row), self.table.decimal_mark)

    def flags(self, role: str) -> np.ndarray:
        """The column as int8: 1 for yes, 0 for no and -1 for unknown."""
        column = unwrap(self[role])
        if isinstance(column, pa.Array) and pa.types.is_primitive(column.type):
            column = column.to_numpy(zero_copy_only=False)
        if isinstance(column, np.ndarray) and column.dtype.kind in "biu":
            return (column > 0).view(np.int8) - (column < 0).view(np.int8)
        words = Vocabulary()
        codes = words.encode(column)
        meanings = [_FLAGS.get(word.casefold(), -1) for word in words.text.to_pylist()]
        return np.array([*meanings, -1], np.int8)[codes]


def read_batches(table: Table, positions: Mapping[str, int]) -> Iterator[Batch]:
    for rows in table.batches(sorted(set(positions.values()))):
        yield Batch(table, positions, rows)


class CellIds:
    """Codes for cells, whose ids may start again in each field of view and in each sample."""

    def __init__(self, written: Vocabulary | None = None) -> None:
        self.written = self.cells = Vocabulary() if written is None else written
        self._within: dict[str, Pairs] = {}

    def encode(self, batch: Batch) -> np.ndarray:
        codes = self.written.encode(batch["cell"])
        if "assigned" in batch:
            codes[~(batch.numbers("assigned") > 0)] = -1
        for role, mark in (("field", FIELD_MARK), ("sample", SAMPLE_MARK)):
            if role in batch:
                if role not in self._within:
                    self._within[role] = self.cells = Pairs(self.cells, mark)
                codes = self._within[role].pair(batch[role], codes)
        return codes

    def describe(self, source: str, field_if_needed: bool = False) -> pd.DataFrame:
        """As `name_cells`. Ids start with "<field>_": always, or only if two fields share one."""
        rounded = pc.match_substring_regex(self.written.text, r"^\d[.,]?\d*[eE]\+\d\d$")
        if pc.any(rounded).as_py():
            raise InputError(
                f"{source} has cell ids such as {self.written.text.filter(rounded)[0]}, which lost "
                "digits when they were stored as floating-point numbers, so different cells may "
                "have merged. Use the original file, or read its ids as text."
            )
        text = self.cells.text
        if "field" in self._within:
            bare = pc.replace_substring_regex(text, f"[^{SAMPLE_MARK}]*{FIELD_MARK}", "")
            needless = field_if_needed and len(bare.unique()) == len(bare)
            text = bare if needless else pc.replace_substring(text, FIELD_MARK, "_")
        if "sample" not in self._within:
            return name_cells(text)
        parts = pc.split_pattern(text, SAMPLE_MARK, max_splits=1)
        return name_cells(pc.list_element(parts, 1), pc.list_element(parts, 0))


def name_cells(ids: pa.Array, samples: pa.Array | None = None) -> pd.DataFrame:
    """A row for each cell, named by its id, or "<sample>:<id>" where samples share an id."""
    names = as_index(ids)
    cells = pd.DataFrame({"id": names}, index=names)
    if samples is not None:
        cells["sample"] = as_index(samples)
        if not names.is_unique:
            cells.index = as_index(join_text(samples, ":", ids))
    return cells
