"""A table's columns as coordinates, flags, cell ids and facts about the cells."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.compiling import compiled, frozen
from factorloom.errors import InputError, name_some
from factorloom.io import numbers
from factorloom.io.molecules import vendors
from factorloom.io.numbers import parse_numbers
from factorloom.io.tables import BATCH_ROWS, Rows, Table, open_table, reading
from factorloom.labels import TEXT, Pairs, Vocabulary, as_index, join_text, normalise_labels, unwrap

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


_UNSEEN = -2
_MOST_FIELDS = 20_000
_CELLS_LOCATED = 1 << 16  # ids that start again are among the first


class ExtraColumn:
    """Follows one column through the batches, to see whether each cell has one value in it.

    If `located`, `sums` has the moments 1, x, y and x² + y² of each cell's first two values.
    """

    def __init__(self, name: str, located: bool) -> None:
        self.name, self.varies, self.labels = name, False, Vocabulary()
        self.sums = np.zeros((_CELLS_LOCATED * located, 2, 4))
        self._seen = np.empty((0, 2), np.int32)  # the codes of those two values
        self._pieces: list[pd.Series] = []
        self._n_rows = self.n_changes = 0

    def update(self, column: Any, cells: np.ndarray, x: Any, y: Any, n_cells: int) -> None:
        """Take in a batch, in which dropped rows have negative `cells`."""
        # A column that describes molecules gives itself away early, before much is spent on it.
        for rows in (slice(0, 1 << 12), slice(1 << 12, 1 << 16), slice(1 << 16, None)):
            most = min(_MOST_FIELDS, 0.9 * self._n_rows) if len(self.sums) else -1
            if self.varies and len(self.labels) > most:
                return
            try:
                codes = self.labels.encode(column[rows])
            except (TypeError, pa.ArrowException):  # lists, shapes and the like
                self.varies, self.sums = True, self.sums[:0]
                return
            if more := n_cells - len(self._seen):
                self._seen = np.pad(self._seen, [(0, more), (0, 0)], constant_values=_UNSEEN)
            firsts, self._n_rows = np.zeros(len(codes), bool), self._n_rows + len(codes)
            self.n_changes += int(np.count_nonzero(codes[1:] != codes[:-1]))
            places = frozen(cells[rows]), frozen(x[rows]), frozen(y[rows])
            self.varies |= _follow(*places, codes, self._seen, self.sums, firsts)
            if not self.varies and firsts.any():
                values = _as_series(column[rows].take(np.flatnonzero(firsts)))
                if pd.api.types.is_string_dtype(values.dtype):
                    values = self.labels.spell(codes[firsts]).to_pandas()
                self._pieces.append(values.set_axis(cells[rows][firsts]))

    def values(self) -> pd.Series | None:
        """The value of each cell that has molecules, or None if the column describes molecules."""
        return None if self.varies or not self._pieces else pd.concat(self._pieces)


@compiled
def _follow(cells: Any, x: Any, y: Any, codes: Any, seen: Any, sums: Any, firsts: Any) -> bool:
    varies = False
    for row, cell in enumerate(cells):
        if cell >= 0:
            part = int(seen[cell, 0] != _UNSEEN and seen[cell, 0] != codes[row])
            if seen[cell, part] == _UNSEEN:
                seen[cell, part], firsts[row], varies = codes[row], True, varies or part == 1
            if cell < len(sums) and seen[cell, part] == codes[row]:
                across, down = np.float64(x[row]), np.float64(y[row])
                for moment, value in enumerate((1.0, across, down, across**2 + down**2)):
                    sums[cell, part, moment] += value
    return varies


def match_cells(cells: pd.DataFrame, labels: pd.Index) -> np.ndarray:
    """For each cell (a row with `id` and `sample`), its position among `labels`, or -1.

    A label is "<sample>:<id>", the cell's name, or its bare id where no other cell has that id.
    """
    positions = labels.get_indexer(cells.index)
    if (positions < 0).any():
        qualified = as_index(join_text(cells["sample"].to_numpy(), ":", cells["id"].to_numpy()))
        bare = np.where(cells["id"].duplicated(keep=False), -1, labels.get_indexer(cells["id"]))
        for other in (labels.get_indexer(qualified), bare):
            positions = np.where(positions < 0, other, positions)
    if (positions < 0).any():
        positions = np.where(positions < 0, _match_numbers(cells["id"], labels), positions)
    return positions


def _match_numbers(ids: pd.Series, labels: pd.Index) -> np.ndarray:
    """Match ids that only thousands marks tell apart, unless that confuses any."""
    written = [pa.array(np.asarray(each), TEXT) for each in (ids, labels)]
    plain = list(map(numbers.without_thousands_marks, written))
    if plain == written or any(len(each.unique()) < len(each) for each in plain):
        return np.full(len(ids), -1)
    return as_index(plain[1]).get_indexer(as_index(plain[0]))


class Sheet:
    """A table with a row for each cell, or for each sample."""

    def __init__(self, source: Any, encoding: str | None = None) -> None:
        path = Path(source if isinstance(source, str | PathLike) else "").expanduser()
        source = _read_obs(path) if path.suffix.lower() == ".h5ad" and path.exists() else source
        source = source.obs if hasattr(source, "obs_names") else source
        self.table = table = as_table(source, encoding)
        self.keys = vendors.find_cell_columns(table.names, vendors.CELL_ROLES, table.name)
        self.first_column = int(isinstance(getattr(source, "index", None), pd.RangeIndex))

    def join(self, cells: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """The sheet's columns for these cells, and whether it has a row for each."""
        if "sample" in self.keys and "cell" not in self.keys:
            values, keys = self._read({"cell": self.keys["sample"]})
            names = keys.index
            if names.is_unique and (rows := names.get_indexer(cells["sample"])).max() >= 0:
                return values.reindex(rows).set_axis(cells.index), rows >= 0
        # Without a column of a known name, the cells are the row names or the first column.
        values, keys = self._read({"cell": self.first_column} | self.keys)
        if not keys.index.is_unique:
            repeated = name_some(keys.index[keys.index.duplicated()].unique())
            raise InputError(f"{self.table.name} has several rows for {repeated}. Keep one.")
        rows = match_cells(cells, keys.index)
        if "sample" in keys:
            qualified = pd.Index(keys["sample"] + ":" + keys["id"])
            rows = np.where(rows < 0, match_cells(cells, qualified), rows)
            values["sample"] = keys["sample"].to_numpy()
        if rows.max() < 0:
            raise InputError(
                f"No row of {self.table.name} matches a cell. It has {name_some(keys.index, 3)}; "
                f"the cells are {name_some(cells.index, 3)}. It needs a column 'cell', and where "
                "samples share ids also 'sample'; or 'sample' alone, with a row for each."
            )
        return values.reindex(rows).set_axis(cells.index), rows >= 0

    def _read(self, keys: Mapping[str, int]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The other columns, and the cell that each row names."""
        table, used = self.table, {at for role, at in keys.items() if role != "field"}
        others = {f" {n}": at for at, n in enumerate(table.names) if n and at not in used}
        ids, codes, parts = CellIds(), [], []
        for batch in read_batches(table, others | dict(keys)):
            codes.append(ids.encode(batch))
            columns = {name[1:]: _as_series(batch[name], table.decimal_mark) for name in others}
            parts.append(pd.DataFrame(columns, index=range(len(batch))))
        if not parts:
            raise InputError(f"{table.name} has a header but no rows.")
        code = np.concatenate(codes)
        cells = ids.describe(table.name, field_if_needed=not vendors.is_cosmx(table.names))
        return pd.concat(parts)[code >= 0].reset_index(drop=True), cells.iloc[code[code >= 0]]


def _as_series(column: Any, mark: numbers.DecimalMark = None) -> pd.Series:
    if not isinstance(column, pa.Array):
        return pd.Series(column)
    if pa.types.is_primitive(column.type) or pa.types.is_nested(column.type):
        return column.to_pandas()
    if mark and np.array_equal(*numbers.judge_numbers(column)):
        column = numbers.written_plainly(column, mark)
    return pd.Series(normalise_labels(column))


def _read_obs(path: Path) -> pd.DataFrame:
    """An AnnData file's table of cells, without its matrices."""
    try:
        import h5py
        from anndata.io import read_elem
    except ImportError:
        raise InputError(f"To read {path.name}, install factorloom's scverse extra.") from None
    with reading(path.name), h5py.File(path) as file:
        if "obs" not in file:
            raise InputError(f"{path.name} has no table `obs`, and so is no AnnData file.")
        return read_elem(file["obs"])
