"""Where the table lies in a text file or a sheet: its delimiter and its header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice, takewhile

from factorloom.io.numbers import BELOW_LIMIT
from factorloom.labels import MISSING_WORDS

# In order of preference: with decimal commas, a comma can split the rows as evenly as a semicolon.
DELIMITERS = "\t;,| "
COMMENT_MARKS = ("#", "!")
ROWS_EXAMINED = 300

Row = Sequence[str]


def split_rows(text: str, delimiter: str) -> list[tuple[int, Row]]:
    """The first rows of the text, each with the number of the line on which it ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        return [(reader.line_num, row) for row in islice(reader, ROWS_EXAMINED)]
    except csv.Error:  # a field of enormous length, so this is not the delimiter
        return []


def usual_width(rows: Sequence[Row]) -> int:
    """The number of fields that the body's rows have."""
    body = [row for row in rows if _filled(row) and not row[0].startswith(COMMENT_MARKS)]
    widths = Counter(len(row) for row in reversed(body))
    return max(widths, key=lambda width: widths[width] * min(width, 3), default=1)


def find_delimiter(text: str) -> str:
    """The delimiter that splits most lines, the header among them, into equally many fields."""

    def evenly_split(delimiter: str) -> float:
        rows = [row for _, row in split_rows(text, delimiter)] if delimiter in text else []
        width = usual_width(rows)
        header = find_header(rows, width)
        if width == 1 or header is None:
            return 0
        body = [row for row in rows[header + 1 :] if _filled(row)]
        even = sum(len(row) == width for row in body)
        if delimiter == " ":  # spaces also stand inside names, so they are the last resort
            return 0.5 if even == len(body) > 0 else 0
        return 1 + even if 2 * even >= len(body) else 0

    return max(DELIMITERS, key=evenly_split)


def find_header(rows: Sequence[Row], width: int) -> int | None:
    """The position of the first row that is about as full as the body: titles are not."""
    fullest = max((_filled(row) for row in rows if len(row) == width), default=0)
    for position, row in enumerate(rows):
        if not _filled(row) or row[0].startswith("!"):  # GEO's notes are as wide as its table
            continue
        # R leaves out the name of the row names' column, and pandas leaves it empty.
        short = len(row) == width - 1 and (width > 2 or _has_numbered_rows(rows, position))
        unnamed = short or not row[0].strip()
        comment = row[0].startswith("#") and (short or len(row) > width or _is_legend(rows, width))
        full = 3 * (_filled(row) + unnamed) > 2 * fullest
        if (short or len(row) >= width) and full and not comment:
            below = rows[position + 1 :]
            set_apart = short or not any(map(_filled, below[:1]))
            if not (set_apart and _starts_with_header(below)):
                return position
    return None


def column_names(rows: Sequence[Row], header: int, width: int) -> list[str]:
    """One name for each field. A header that lacks one leaves out that of the row names."""
    names = list(rows[header][:width])
    absent = [""] * (width - len(names))
    ends_in_delimiter = not any(_filled(row[width - 1 :]) for row in rows[header + 1 :])
    return names + absent if ends_in_delimiter else absent + names


def is_like_body(header: Row, body: Sequence[Row]) -> bool:
    """Whether a supposed header has numbers wherever the rows under it do.

    Numbers can name columns, as wavelengths and sample numbers do, so callers judge those.
    """
    numeric = _numeric_columns(body[:20])
    fits = bool(numeric) and len(header) > max(numeric) and bool(header[0].strip())
    fits = fits and all(_is_number_or_gap(header[at]) for at in numeric)
    return fits and any(_is_number(header[at]) for at in numeric)


def further_headers(body: Sequence[Row]) -> int:
    """How many of the first rows have words, and no number, above columns of numbers."""
    top = list(takewhile(lambda row: not any(map(_is_number, row)), body[:6]))
    numeric = _numeric_columns(body[len(top) : len(top) + 20])
    worded = [any(not _is_number_or_gap(row[at]) for at in numeric if at < len(row)) for row in top]
    return max((at + 1 for at, has_words in enumerate(worded) if has_words), default=0)


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    columns = islice(zip(*(row for row in rows if _filled(row[:50])), strict=False), 50)
    return [
        at
        for at, fields in enumerate(columns)
        if all(map(_is_number_or_gap, fields)) and any(map(_is_number, fields))
    ]


def _is_number(field: str) -> bool:
    return _is_number_or_gap(field) and field.strip().lower() not in MISSING_WORDS


def _starts_with_header(rows: Sequence[Row]) -> bool:
    """Whether a row of words stands above rows with numbers, which makes a title of any before."""
    numeric = [any(map(_is_number_or_gap, row[1:])) for row in islice(filter(_filled, rows), 4)]
    return len(numeric) > 1 and not numeric[0] and all(numeric[1:])


def _is_number_or_gap(field: str) -> bool:
    field = field.strip()
    number = re.fullmatch(r"[-+]?[\d.,]+([eE].?\d+)?", field) or re.match(BELOW_LIMIT, field)
    return field.lower() in MISSING_WORDS or bool(number)


def _is_legend(rows: Sequence[Row], width: int) -> bool:
    """Whether several comments describe each column above the header, as cBioPortal's do."""
    marked = list(takewhile(lambda row: row and row[0].startswith("#"), rows))
    words = any(not any(map(_is_number, row)) for row in rows[len(marked) :][:1])
    return words and sum(len(row) == width for row in marked) > 1


def _has_numbered_rows(rows: Sequence[Row], position: int) -> bool:
    """Whether R's row names 1, 2, ... follow, so that a lone field is a header and no title."""
    return [row[:1] for row in rows[position + 1 : position + 3]] == [["1"], ["2"]]


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))
