"""Table files of each kind, opened by their header and streamed in batches of columns."""

import datetime
import lzma
import re
import zipfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import python_calamine

from factorloom.errors import InputError, name_some
from factorloom.io.tables import layout
from factorloom.io.tables.numbers import DecimalMark, find_decimal_mark, tidy_text

BATCH_ROWS = 1 << 20
MOST_COLUMNS = 2_000_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PLAIN_SUFFIXES = (".csv", ".tsv", ".txt")
_UNREADABLE = (
    OSError,
    EOFError,
    UnicodeError,
    pa.ArrowInvalid,
    lzma.LZMAError,
    zipfile.BadZipFile,
    python_calamine.CalamineError,
)
# If an Arrow thread is the last to hold a Python function as Python exits, the process aborts.
_RECENT_OPTIONS: deque[pyarrow.csv.ParseOptions] = deque(maxlen=16)


@dataclass(frozen=True)
class Rows:
    """Some rows of a table: the columns asked for, and each row's number in the file."""

    columns: list[Any]
    numbers: range | np.ndarray


class Table(ABC):
    """A table whose column names are known, and whose rows can be read any number of times."""

    name: str
    names: list[str]
    row_word = "row"
    decimal_mark: DecimalMark = None
    expected_rows: int | None = None  # for a progress bar: exact, or judged from the size
    n_index = 0  # how many leading columns are a DataFrame's index

    @abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        """Stream the columns at these positions."""

    def place(self, number: object, column: int) -> str:
        return f"{self.name}, {self.row_word} {number}, column {self.names[column]!r}"


class TextTable(Table):
    """Delimited text, plain or compressed. Every column is text, and null where it is empty."""

    row_word = "line"

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        head = self._head()
        # With so short a sample only valid bytes count. Judged as prose, IL-1β looks like cp1252.
        guess = charset_normalizer.from_bytes(head, 1, 1, cp_isolation=_ENCODINGS).best()
        if guess is None or "\0" in (text := str(guess)):
            raise InputError(f"{self.name} is not a table in CSV, TSV, Parquet or Excel format.")
        self.encoding, self.quoted = guess.encoding, '"' in text
        self.delimiter = layout.find_delimiter(text)
        numbered = layout.split_rows(text, self.delimiter)
        position, self.names = _header([row for _, row in numbered], self.name)
        self.header_line, self.size_of_head = numbered[position][0], len(head)
        self.has_body = position + 1 < len(numbered)
        self.decimal_mark = _decimal_mark(
            [row for _, row in numbered[position + 1 :]], self.delimiter
        )
        if len(head) < (size := path.stat().st_size) and path.suffix.lower() in _PLAIN_SUFFIXES:
            self.expected_rows = size * len(text.splitlines()) // len(head)

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        skipped: list[int] = []
        ragged: list[pyarrow.csv.InvalidRow] = []

        def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
            line = row.text.strip(f" \t{self.delimiter}\x1a")
            if line and not line.startswith(layout.COMMENT_MARKS):
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        if not self.has_body:
            return
        keys = [str(position) for position in range(len(self.names))]
        wanted = [keys[position] for position in columns]
        options = pyarrow.csv.ReadOptions(
            column_names=keys,
            skip_rows=self.header_line,
            encoding=self.encoding,
            block_size=max(1 << 22, min(2000 * len(keys), 1 << 28), 2 * self.size_of_head),
            use_threads=False,  # so that rows are numbered
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=self.quoted,
            ignore_empty_lines=False,
            invalid_row_handler=on_uneven_row,
        )
        _RECENT_OPTIONS.append(parsing)
        converting = pyarrow.csv.ConvertOptions(
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        line = self.header_line + 1
        with reading(self.name), open_bytes(self.path) as stream:
            try:
                for batch in pyarrow.csv.open_csv(stream, options, parsing, converting):
                    lines = np.arange(line, line + batch.num_rows + len(skipped))
                    lines = lines[~np.isin(lines, skipped)][: batch.num_rows]
                    line = lines[-1] + 1 if len(lines) else line
                    yield _without_empty_rows(batch, lines)
            except pa.ArrowInvalid:
                if not ragged:
                    raise
                row = ragged[0]
                raise InputError(
                    f"{self.name}, line {row.number}: {row.actual_columns} fields where the table "
                    f"has {row.expected_columns}, in {row.text[:60]!r}. Mend or remove that line; "
                    "if it is the last, the file may be cut short."
                ) from None

    def _head(self) -> bytes:
        """Whole lines from the file's start: hundreds, or a few where they are very long."""
        head = b""
        with open_bytes(self.path) as stream:
            while len(head) < 1 << 28 and (more := stream.read(max(1 << 18, len(head)))):
                head += more
                lines = max(head.count(b"\n"), head.count(b"\r"))
                if lines > layout.ROWS_EXAMINED or (lines > 8 and len(head) >= 1 << 21):
                    end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
                    return head[: end - end % 2]  # UTF-16 has units of two bytes
        return head


class ParquetTable(Table):
    """A Parquet file, or a folder of parts. Columns keep their stored types."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.parts = parquet_parts(path) if path.is_dir() else [path]
        self.schema = pq.read_schema(self.parts[0])
        saved = (self.schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores its index last; it belongs first, like any row names.
        index = [name for name in saved if name in self.schema.names]
        self.stored = index + [name for name in self.schema.names if name not in index]
        self.n_index = len(index)
        self.expected_rows = sum(pq.read_metadata(part).num_rows for part in self.parts)
        self.names = [re.sub(r"^__\w*index\w*__$", "", name).strip() for name in self.stored]

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        wanted = [self.stored[position] for position in columns]
        row = 1
        with reading(self.name):
            for part in self.parts:
                stored = pq.read_metadata(part)
                with pq.ParquetFile(
                    part,
                    metadata=stored,
                    read_dictionary=_repetitive_columns(stored),
                    pre_buffer=False,
                    buffer_size=1 << 20,
                ) as file:
                    if absent := set(wanted) - set(file.schema_arrow.names):
                        raise InputError(f"{part} lacks the column {name_some(absent)}.")
                    for batch in file.iter_batches(BATCH_ROWS, columns=wanted):
                        batch = batch if batch.schema.names == wanted else batch.select(wanted)
                        yield Rows(batch.columns, range(row, row + batch.num_rows))
                        row += batch.num_rows


class SheetTable(Table):
    """One sheet of a workbook. Every column is text, as in the same table saved as CSV."""

    def __init__(self, path: Path, sheet: python_calamine.CalamineSheet) -> None:
        self.name = f"{path.name}#{sheet.name}"
        rows = [list(map(_cell_text, row)) for row in sheet.to_python()]
        position, self.names = _header(rows[: layout.ROWS_EXAMINED], self.name)
        self.body = rows[position + 1 :]
        self.decimal_mark = _decimal_mark(self.body[: layout.ROWS_EXAMINED], "")
        self.first_row = (sheet.start or (0, 0))[0] + position + 2

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        arrays = [pa.array([row[at] or None for row in self.body], pa.string()) for at in columns]
        batch = pa.record_batch(arrays, names=[str(position) for position in columns])
        yield _without_empty_rows(batch, self.first_row + np.arange(len(self.body)))


def open_table(path: str | PathLike[str]) -> Table:
    """Read a table's header. A workbook's sheet is named as in `book.xlsx#Sheet2`."""
    first, *others = open_tables(path)
    if others:
        sheets = name_some(table.name.partition("#")[2] for table in (first, *others))
        raise InputError(
            f"{Path(path).name} has tables in the sheets {sheets}. Name one, as in {first.name!r}."
        )
    return first


def open_tables(path: str | PathLike[str]) -> list[Table]:
    """A file's table, or those of a workbook's sheets."""
    path, sheet = Path(path).expanduser(), None
    if not path.exists() and "#" in path.name:
        book, sheet = path.name.rsplit("#", 1)
        path = path.with_name(book) if book.lower().endswith(_WORKBOOK_SUFFIXES) else path
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    with reading(path.name):
        if path.is_dir():
            if not parquet_parts(path):
                raise InputError(f"{path} is a folder. Name a table in it.")
            return [ParquetTable(path)]
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return [ParquetTable(path)]
        if path.suffix.lower() in _WORKBOOK_SUFFIXES and magic[:2] in (b"PK", b"\xd0\xcf"):
            return [SheetTable(path, each) for each in _sheets(path, sheet)]
        return [TextTable(path)]


def _sheets(path: Path, chosen: str | None) -> list[python_calamine.CalamineSheet]:
    """The chosen sheet, or all that hold more than a note."""
    with python_calamine.CalamineWorkbook.from_path(path) as book:
        if chosen is not None and chosen not in book.sheet_names:
            raise InputError(
                f"{path.name} has no sheet {chosen!r}, only {name_some(book.sheet_names)}."
            )
        names = [chosen] if chosen else book.sheet_names
        sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    return [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets[:1]


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, decompressing it as its suffix says."""
    suffix = path.suffix.lower()
    if suffix == ".xz":
        return lzma.open(path)
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            files = [name for name in archive.namelist() if not re.search("MACOSX|/$", name)]
            if len(files) != 1:
                raise InputError(f"{path.name} holds {len(files)} files. Unpack it first.")
            return archive.open(files[0])
    codec = {".gz": "gzip", ".bgz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(suffix)
    return pa.input_stream(path, compression=codec)


def parquet_parts(folder: Path) -> list[Path]:
    """The parts of one table that Dask, Spark or PyArrow wrote, with part.2 before part.10."""
    parts = folder.glob(
        "[!._]*.parquet" if folder.suffix == ".parquet" else "part[-._0-9]*.parquet"
    )
    return sorted(parts, key=lambda part: (len(part.name), part.name))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn the libraries' complaints about a file into an error that names it."""
    try:
        yield
    except _UNREADABLE as error:
        if "utf8" in str(error).lower() or isinstance(error, UnicodeError):
            raise InputError(f"{name} is not valid UTF-8 text. Save it as UTF-8.") from error
        raise InputError(f"{name} cannot be read, and may be damaged: {error}") from error


def _repetitive_columns(stored: pq.FileMetaData) -> list[str]:
    """Text columns so small that they must be stored as codes, and are best read as such."""
    if not stored.num_row_groups:
        return []
    group = stored.row_group(0)
    columns = (group.column(position) for position in range(group.num_columns))
    return [
        column.path_in_schema
        for column in columns
        if column.physical_type == "BYTE_ARRAY"
        and column.total_uncompressed_size < 5 * group.num_rows
    ]


def _header(rows: Sequence[layout.Row], name: str) -> tuple[int, list[str]]:
    width = layout.usual_width(rows)
    position = layout.find_header(rows, width)
    if position is None:
        raise InputError(f"{name} is empty.")
    if width > MOST_COLUMNS:
        raise InputError(f"{name} has {width:,} columns, and the limit is {MOST_COLUMNS:,}.")
    return position, tidy_text(pa.array(layout.column_names(rows, position, width))).to_pylist()


def _decimal_mark(rows: Sequence[layout.Row], delimiter: str) -> DecimalMark:
    fields = islice(chain.from_iterable(row[:2000] for row in rows), 20_000)
    return find_decimal_mark(pa.array(fields, pa.string()), delimiter)


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(value).upper() if isinstance(value, bool) else str(value)


def _without_empty_rows(batch: pa.RecordBatch, numbers: np.ndarray) -> Rows:
    empty = np.ones(batch.num_rows, bool)
    for column in batch.columns:
        if column.null_count == 0 and not pc.any(pc.utf8_is_space(column)).as_py():
            return Rows(batch.columns, numbers)
        empty &= pc.utf8_is_space(column).fill_null(True).to_numpy(zero_copy_only=False)
        if not empty.any():
            return Rows(batch.columns, numbers)
    return Rows(batch.filter(~empty).columns, numbers[~empty])
