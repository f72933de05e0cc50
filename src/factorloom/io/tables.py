"""Table files of each kind, opened by their header and streamed in batches of columns.

Arrow and calamine do the reading. What they cannot do is done here: to find the delimiter, and the
header below titles and comments.
"""

import copy
import csv
import datetime
import io
import lzma
import re
import shutil
import tempfile
import threading
import weakref
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from os import PathLike
from pathlib import Path
from typing import IO, Self

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import python_calamine

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import BELOW_LIMIT, DecimalMark, find_decimal_mark
from factorloom.labels import MISSING_WORDS, tidy_text

BATCH_ROWS = 1 << 20
_MOST_COLUMNS = 2_000_000
# Polish, Czech and Slovak letters that Windows-1252 would show as signs in a word: Wroc³aw.
_CENTRAL = re.compile(rb"[\x8d\x8f\x9d]|[\xa3\xa5\xaf\xb3\xb9\xbe][a-z\xe0-\xfe]|[a-z]\x9f")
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
# In order of preference: with decimal commas, a comma can split the rows as evenly as a semicolon.
_DELIMITERS = "\t;,| "
_COMMENT_MARKS = ("#", "!")
_ROWS_EXAMINED = 300  # well beyond the hundred or so lines of notes above a GEO matrix
_LIKE_NUMBER = re.compile(rf"(?i)[-+]?[\d.,]+(e.?\d+)?|{BELOW_LIMIT.removeprefix('(?i)')}")

Row = Sequence[str]


@dataclass(frozen=True)
class Rows:
    """Some rows of a table: the columns asked for, and each row's number in the file."""

    columns: list[pa.Array]
    numbers: range | np.ndarray


class Table(ABC):
    """A table whose column names are known, and whose rows can be read any number of times."""

    name: str
    names: list[str]
    row_word = "row"
    decimal_mark: DecimalMark = None
    expected_rows: int | None = None  # for a progress bar: exact, or judged from the size
    n_index = 0  # how many leading columns are a DataFrame's index
    encoding: str | None = None
    preamble: Sequence[Row] = ()  # the rows above the header
    lacks_header = False  # whether what was taken for the header looks like a row of values
    further_headers = 0  # how many rows of words, such as units, stand above columns of numbers

    @abstractmethod
    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        """Stream the columns at these positions."""

    def without_header(self, names: Sequence[str] = ()) -> Self:
        """The table with its header as a row. Columns beyond `names` are numbered from 1."""
        raise InputError(f"{self.name} stores its columns' names, and has no header row.")

    def skipping(self, n_rows: int) -> Self:
        """The table without so many rows under its header. Only text and sheets have such."""
        return self

    def place(self, number: object, column: int) -> str:
        return f"{self.name}, {self.row_word} {number}, column {self.names[column]!r}"


def open_table(
    path: str | PathLike[str], encoding: str | None = None, delimiter: str = ""
) -> Table:
    """Read a table's header. A workbook's sheet is named as in `book.xlsx#Sheet2`."""
    first, *others = open_tables(path, encoding, delimiter)
    if others:
        sheets = name_some(table.name.partition("#")[2] for table in (first, *others))
        raise InputError(
            f"{Path(path).name} has tables in the sheets {sheets}. Name one, as in {first.name!r}."
        )
    return first


def open_tables(
    path: str | PathLike[str], encoding: str | None = None, delimiter: str = ""
) -> list[Table]:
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
        magic = _magic(path)
        if magic == b"PAR1" or re.search(r"(?i)\.parquet\.(gz|bz2|xz|zst|zip)$", path.name):
            return [ParquetTable(path)]
        if path.suffix.lower() in _WORKBOOK_SUFFIXES and magic[:2] in (b"PK", b"\xd0\xcf"):
            return [SheetTable(path, each) for each in _sheets(path, sheet)]
        return [TextTable(path, encoding, delimiter)]


class WrittenTable(Table):
    """Text or a sheet, in which the header had to be found. Every column is text, null if empty."""

    def _lay_out(self, numbered: Sequence[tuple[int, Row]], delimiter: str) -> None:
        rows = [row for _, row in numbered]
        width = _usual_width(rows)
        if (position := _find_header(rows, width)) is None:
            raise InputError(f"{self.name} is empty.")
        if width > _MOST_COLUMNS:
            raise InputError(f"{self.name} has {width:,} columns; the limit is {_MOST_COLUMNS:,}.")
        self.names = tidy_text(pa.array(_column_names(rows, position, width))).to_pylist()
        self.preamble = rows[:position]
        self._numbered = numbered
        self._start = position + 1
        fields = islice(chain.from_iterable(row[:2000] for row in rows[position + 1 :]), 20_000)
        self.decimal_mark = find_decimal_mark(pa.array(fields, pa.string()), delimiter)
        self.lacks_header = _is_like_body(rows[position], rows[position + 1 :])
        self.further_headers = _count_further_headers(rows[position + 1 :])

    @property
    def rows_above(self) -> int:
        """How many rows of the file stand above the first one that is read."""
        return self._numbered[self._start - 1][0] if self._start else self._numbered[0][0] - 1

    def without_header(self, names: Sequence[str] = ()) -> Self:
        table = self.skipping(-1)
        numbers = map(str, range(len(names) + 1, len(self.names) + 1))
        table.names = [*names[: len(self.names)], *numbers]
        table.lacks_header = False
        return table

    def skipping(self, n_rows: int) -> Self:
        table = copy.copy(self)
        table._start = min(self._start + n_rows, len(self._numbered))
        table.further_headers = 0
        return table


class TextTable(WrittenTable):
    """Delimited text, plain or compressed."""

    row_word = "line"

    def __init__(self, path: Path, encoding: str | None = None, delimiter: str = "") -> None:
        self.path, self.name = path, path.name
        head = self._head()
        self.encoding = encoding or _find_encoding(head)
        try:
            text = head.decode(self.encoding, "replace").removeprefix("\ufeff")
        except LookupError:
            raise InputError(f"There is no encoding {encoding!r}. Try utf-8 or cp1250.") from None
        if "\0" in text:
            raise InputError(f"{self.name} is not a table in CSV, TSV, Parquet or Excel format.")
        head.decode(self.encoding)  # names must not be garbled in silence
        self._encoding_is_open = encoding is None and head.isascii()
        self.quoted = '"' in text
        self.delimiter = delimiter or _find_delimiter(text)
        self._lay_out(_split_rows(text, self.delimiter), self.delimiter)
        self.size_of_head = len(head)
        if len(head) < (size := path.stat().st_size) and path.suffix.lower() in _PLAIN_SUFFIXES:
            self.expected_rows = size * len(text.splitlines()) // len(head)

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        done = 0
        with reading(self.name):
            try:
                for rows in self._batches(columns, 0):
                    done = rows.numbers[-1] if len(rows.numbers) else done
                    yield rows
            except (pa.ArrowInvalid, UnicodeError) as error:
                if not (self._encoding_is_open and _is_about_encoding(error)):
                    raise
                # The file began as plain ASCII, and only now shows its encoding.
                with open_bytes(self.path) as stream:
                    blocks = iter(lambda: stream.read(1 << 22), b"")
                    self.encoding = _find_encoding(next(b for b in blocks if not b.isascii()))
                self._encoding_is_open = False
                yield from self._batches(columns, done)

    def _batches(self, columns: Sequence[int], after: int) -> Iterator[Rows]:
        skipped: list[int] = []
        ragged: list[pyarrow.csv.InvalidRow] = []

        def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
            line = row.text.strip(f" \t{self.delimiter}\x1a")
            if line and not line.startswith(_COMMENT_MARKS):
                ragged.append(row)
                return "error"
            skipped.append(row.number)
            return "skip"

        if self._start == len(self._numbered):
            return
        keys = [str(position) for position in range(len(self.names))]
        wanted = [keys[position] for position in columns]
        options = pyarrow.csv.ReadOptions(
            column_names=keys,
            skip_rows=self.rows_above,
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
        released = threading.Event()
        weakref.finalize(on_uneven_row, released.set)
        converting = pyarrow.csv.ConvertOptions(
            include_columns=wanted,
            column_types=dict.fromkeys(wanted, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        )
        line = self.rows_above + 1
        with open_bytes(self.path) as stream:
            try:
                for batch in pyarrow.csv.open_csv(stream, options, parsing, converting):
                    lines = np.arange(line, line + batch.num_rows + len(skipped))
                    lines = lines[~np.isin(lines, skipped)][: batch.num_rows]
                    line = lines[-1] + 1 if len(lines) else line
                    seen = np.searchsorted(lines, after, "right")
                    yield _without_empty_rows(batch.slice(seen), lines[seen:])
            except pa.ArrowInvalid:
                if not ragged:
                    raise
                row = ragged[0]
                raise InputError(
                    f"{self.name}, line {row.number}: {row.actual_columns} fields where the table "
                    f"has {row.expected_columns}, in {row.text[:60]!r}. Mend or remove that line; "
                    "if it is the last, the file may be cut short."
                ) from None
            finally:
                # If an Arrow thread still holds the function as Python exits, the process aborts.
                del parsing, on_uneven_row
                released.wait(timeout=1)

    def _head(self) -> bytes:
        """Whole lines from the file's start: hundreds, or a few where they are very long."""
        head = b""
        with open_bytes(self.path) as stream:
            while len(head) < 1 << 28 and (more := stream.read(max(1 << 18, len(head)))):
                head += more
                lines = max(head.count(b"\n"), head.count(b"\r"))
                if lines > _ROWS_EXAMINED or (lines > 8 and len(head) >= 1 << 21):
                    end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
                    return head[: end - end % 2]  # UTF-16 has units of two bytes
        return head


class ParquetTable(Table):
    """A Parquet file, or a folder of parts. Columns keep their stored types."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.parts = parquet_parts(path) if path.is_dir() else [path]
        if not path.is_dir() and _magic(path) != b"PAR1":
            self.parts = [self._unpack(path)]
        schema = pq.read_schema(self.parts[0])
        saved = (schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores its index last; it belongs first, like any row names.
        index = [name for name in saved if name in schema.names]
        self.stored = index + [name for name in schema.names if name not in index]
        self.names = [re.sub(r"^__\w*index\w*__$", "", name).strip() for name in self.stored]
        name, numbers = _range_index(pq.read_metadata(self.parts[0]))
        if numbers and (name or numbers != range(len(numbers))):
            self.names.insert(0, "" if name in self.names else name)
            self.stored.insert(0, None)
        self.n_index = len(index) + (None in self.stored)
        self.expected_rows = sum(pq.read_metadata(part).num_rows for part in self.parts)

    def _unpack(self, path: Path) -> Path:
        """Parquet is read from its end, which a compressed stream cannot give."""
        folder = Path(tempfile.mkdtemp(prefix="factorloom-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with open_bytes(path) as packed, (folder / path.stem).open("wb") as plain:
            shutil.copyfileobj(packed, plain)
        return folder / path.stem

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        asked = [self.stored[position] for position in columns]
        wanted = [name for name in dict.fromkeys(asked) if name is not None]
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
                    index = _range_index(stored)[1] or range(row - 1, row - 1 + stored.num_rows)
                    for batch in file.iter_batches(BATCH_ROWS, columns=wanted):
                        own, index = index[: batch.num_rows], index[batch.num_rows :]
                        arrays = [
                            pa.array(np.arange(own.start, own.stop, own.step))
                            if name is None
                            else batch[name]
                            for name in asked
                        ]
                        yield Rows(arrays, range(row, row + batch.num_rows))
                        row += batch.num_rows


class SheetTable(WrittenTable):
    """One sheet of a workbook, as the same table saved as CSV."""

    def __init__(self, path: Path, sheet: python_calamine.CalamineSheet) -> None:
        self.name, self._top = f"{path.name}#{sheet.name}", (sheet.start or (0, 0))[0]
        self._rows = [list(map(_cell_text, row)) for row in sheet.to_python()]
        self._lay_out(list(enumerate(self._rows[:_ROWS_EXAMINED], self._top + 1)), "")

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        body = self._rows[self._start :]
        arrays = [pa.array([row[at] or None for row in body], pa.string()) for at in columns]
        batch = pa.record_batch(arrays, names=[str(position) for position in columns])
        yield _without_empty_rows(batch, self.rows_above + 1 + np.arange(len(body)))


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
        if _is_about_encoding(error):
            raise InputError(
                f"{name} has text in another encoding than it was read in. "
                "Name the right one with --encoding, or save it as UTF-8."
            ) from error
        raise InputError(f"{name} cannot be read, and may be damaged: {error}") from error


def _is_about_encoding(error: Exception) -> bool:
    return "utf8" in str(error).lower() or isinstance(error, UnicodeError)


def _find_encoding(sample: bytes) -> str:
    # Only valid bytes count: a few labels are too little prose to tell code pages apart by.
    known = ["utf_8", "utf_16", "cp1250" if _CENTRAL.search(sample) else "cp1252"]
    guess = charset_normalizer.from_bytes(sample, 1, 1, cp_isolation=known).best()
    return guess.encoding if guess else "utf_8"


def _magic(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _range_index(stored: pq.FileMetaData) -> tuple[str, range]:
    """The name and numbers of a pandas RangeIndex, which is kept in the metadata alone."""
    for index in (stored.schema.to_arrow_schema().pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict):
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == stored.num_rows:  # else rows were filtered since
                return str(index["name"] or ""), numbers
    return "", range(0)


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


def _split_rows(text: str, delimiter: str) -> list[tuple[int, Row]]:
    """The first rows of the text, each with the number of the line on which it ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        return [(reader.line_num, row) for row in islice(reader, _ROWS_EXAMINED)]
    except csv.Error:  # a field of enormous length, so this is not the delimiter
        return []


def _usual_width(rows: Sequence[Row]) -> int:
    """The number of fields that the body's rows have."""
    body = [row for row in rows if _has_text(row) and not row[0].startswith(_COMMENT_MARKS)]
    widths = Counter(len(row) for row in reversed(body))
    return max(widths, key=lambda width: widths[width] * min(width, 3), default=1)


def _find_delimiter(text: str) -> str:
    """The delimiter that splits most lines, the header among them, into equally many fields."""

    def evenly_split(delimiter: str) -> float:
        rows = [row for _, row in _split_rows(text, delimiter)] if delimiter in text else []
        width = _usual_width(rows)
        header = _find_header(rows, width)
        if width == 1 or header is None:
            return 0
        body = [row for row in rows[header + 1 :] if _has_text(row)]
        even = sum(len(row) == width for row in body)
        if delimiter == " ":  # spaces also stand inside names, so they are the last resort
            return 0.5 if even == len(body) > 0 else 0
        return 1 + even if 2 * even >= len(body) else 0

    return max(_DELIMITERS, key=evenly_split)


def _find_header(rows: Sequence[Row], width: int) -> int | None:
    """The position of the first row that is about as full as the body: titles are not."""
    fullest = max((_filled(row) for row in rows if len(row) == width), default=0)
    for position, row in enumerate(rows):
        if not _has_text(row) or row[0].startswith("!"):  # GEO's notes are as wide as its table
            continue
        # R leaves out the name of the row names' column, and pandas leaves it empty.
        short = len(row) == width - 1 and (width > 2 or _has_numbered_rows(rows, position))
        unnamed = short or not row[0].strip()
        comment = row[0].startswith("#") and (short or len(row) > width or _is_legend(rows, width))
        full = 3 * (_filled(row) + unnamed) > 2 * fullest
        if (short or len(row) >= width) and full and not comment:
            below = rows[position + 1 :]
            set_apart = short or not any(map(_has_text, below[:1]))
            if not (set_apart and _starts_with_header(below)):
                return position
    return None


def _column_names(rows: Sequence[Row], header: int, width: int) -> list[str]:
    """One name for each field. A header that lacks one leaves out that of the row names."""
    names = list(rows[header][:width])
    absent = [""] * (width - len(names))
    ends_in_delimiter = not any(_has_text(row[width - 1 :]) for row in rows[header + 1 :])
    return names + absent if ends_in_delimiter else absent + names


def _is_like_body(header: Row, body: Sequence[Row]) -> bool:
    """Whether a supposed header has numbers wherever the rows under it do.

    Numbers can name columns, as wavelengths and sample numbers do, so callers judge those.
    """
    if not (header[0].strip() and any(map(_is_number, header[:50]))):
        return False
    numeric = _numeric_columns(body[:20])
    if len(header) <= max(numeric, default=0):
        return False
    above = [header[at] for at in numeric]
    return all(map(_is_number_or_gap, above)) and any(map(_is_number, above))


def _count_further_headers(body: Sequence[Row]) -> int:
    """How many of the first rows have words, and no number, above columns of numbers."""
    top = list(takewhile(lambda row: not any(map(_is_number, row)), body[:6]))
    numeric = _numeric_columns(body[len(top) : len(top) + 20]) if top else []
    worded = [any(not _is_number_or_gap(row[at]) for at in numeric if at < len(row)) for row in top]
    return max((at + 1 for at, has_words in enumerate(worded) if has_words), default=0)


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    columns = islice(zip(*(row for row in rows if _has_text(row[:50])), strict=False), 50)
    return [
        at
        for at, fields in enumerate(columns)
        if all(map(_is_number_or_gap, fields)) and any(map(_is_number, fields))
    ]


def _is_number(field: str) -> bool:
    return _is_number_or_gap(field) and field.strip().lower() not in MISSING_WORDS


def _starts_with_header(rows: Sequence[Row]) -> bool:
    """Whether a row of words stands above rows with numbers, which makes a title of any before."""
    numeric = [any(map(_is_number_or_gap, row[1:])) for row in islice(filter(_has_text, rows), 4)]
    return len(numeric) > 1 and not numeric[0] and all(numeric[1:])


def _is_number_or_gap(field: str) -> bool:
    field = field.strip()
    return bool(_LIKE_NUMBER.fullmatch(field)) or field.lower() in MISSING_WORDS


def _is_legend(rows: Sequence[Row], width: int) -> bool:
    """Whether several comments describe each column above the header, as cBioPortal's do."""
    marked = list(takewhile(lambda row: row and row[0].startswith("#"), rows))
    words = any(not any(map(_is_number, row)) for row in rows[len(marked) :][:1])
    return words and sum(len(row) == width for row in marked) > 1


def _has_numbered_rows(rows: Sequence[Row], position: int) -> bool:
    """Whether R's row names 1, 2, ... follow, so that a lone field is a header and no title."""
    return [row[:1] for row in rows[position + 1 : position + 3]] == [["1"], ["2"]]


def _has_text(row: Row) -> bool:
    return any(map(str.strip, row))


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))
