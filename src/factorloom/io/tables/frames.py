"""Any table file, as people save it, to columns. Nothing here guesses what a label means."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError
from factorloom.io.tables.files import BATCH_ROWS, ParquetTable, open_table, reading
from factorloom.io.tables.numbers import is_text, judge_numbers, parse_numbers, tidy_text

__all__ = ["ParquetTable", "open_table", "read_table", "share_of_numbers", "to_numbers"]


def read_table(path: str | PathLike[str]) -> pd.DataFrame:
    """Read a whole table, without turning any label into a number, a date or a missing value.

    Returns
    -------
    DataFrame
        Arrow-backed columns. Those of text files and workbooks are all text, without stray spaces
        and missing only where empty; Parquet's keep their types. Names are as written, repeats
        included, and a column of row names has the name "". The index is each row's line in the
        file, which `to_numbers` quotes.
    """
    table = open_table(path)
    batches = list(table.batches(range(len(table.names))))
    lines = np.concatenate([np.arange(0), *(rows.numbers for rows in batches)])
    if not len(lines):
        raise InputError(f"{table.name} has a header but no rows.")
    columns = [_plain(chunks) for chunks in zip(*(rows.columns for rows in batches), strict=True)]
    texts = [position for position, column in enumerate(columns) if is_text(column.type)]
    for group in _groups(texts, len(lines)):
        with reading(table.name):
            text = tidy_text(_join([columns[at] for at in group], pa.large_string()))
        text = pc.if_else(pc.equal(text, ""), None, text)
        for order, position in enumerate(group):
            columns[position] = text.slice(order * len(lines), len(lines))
    used = [
        at for at, name in enumerate(table.names) if name or columns[at].null_count < len(lines)
    ]
    arrays = {position: pd.arrays.ArrowExtensionArray(columns[position]) for position in used}
    frame = pd.DataFrame(arrays, index=pd.Index(lines, name=table.row_word), copy=False)
    frame.columns = pd.Index([table.names[position] for position in used])
    frame.attrs = {"source": table.name, "semicolons": table.semicolons}
    return frame


def to_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Every column of a frame from `read_table` as float64, with NaN where a value is missing.

    Raises
    ------
    InputError
        Naming the file, line, column and value that is no number.
    """
    values = np.empty((frame.shape[1], len(frame)))
    texts = {}
    for position, column in enumerate(_arrays(frame)):
        if _is_numeric(column.type):
            values[position] = column.cast(pa.float64(), safe=False).to_numpy()
        else:
            texts[position] = column
    for group in _groups(list(texts), len(frame)):

        def place(at: int, group: list[int] = group) -> str:
            column, row = divmod(at, len(frame))
            return (
                f"{frame.attrs.get('source', 'The table')}, {frame.index.name or 'row'} "
                f"{frame.index[row]}, column {frame.columns[group[column]]!r}"
            )

        text = _join([texts[position] for position in group], pa.large_string())
        numbers = parse_numbers(text, place, semicolons=frame.attrs.get("semicolons", False))
        values[group] = numbers.reshape(len(group), -1)
    return pd.DataFrame(values.T, index=frame.index, columns=frame.columns, copy=False)


def share_of_numbers(frame: pd.DataFrame) -> np.ndarray:
    """For each column, the share of its values that are numbers; NaN where all are missing."""
    columns = _arrays(frame)
    shares = np.array([np.nan if c.null_count == len(c) else 1.0 for c in columns])
    texts = [at for at, column in enumerate(columns) if not _is_numeric(column.type)]
    for group in _groups(texts, len(frame)):
        judged = judge_numbers(_join([columns[at] for at in group], pa.large_string()))
        numeric, present = (flags.reshape(len(group), -1).sum(axis=1) for flags in judged)
        shares[group] = numeric / np.where(present, present, np.nan)
    return shares


def _plain(chunks: Sequence[pa.Array]) -> pa.ChunkedArray:
    """One column, with dictionaries decoded and bytes taken as text."""
    decoded = [c.dictionary_decode() if isinstance(c, pa.DictionaryArray) else c for c in chunks]
    column = pa.chunked_array(decoded)
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        with reading("A column of bytes"):
            return column.cast(pa.large_string())
    return column


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)


def _arrays(frame: pd.DataFrame) -> list[pa.ChunkedArray]:
    # Unlike items(), this makes no Series of each column, which takes a second on a wide table.
    arrays = [pa.array(values, from_pandas=True) for values in frame._iter_column_arrays()]
    return [a if isinstance(a, pa.ChunkedArray) else pa.chunked_array([a]) for a in arrays]


def _groups(columns: list[int], n_rows: int) -> list[list[int]]:
    """Columns in groups of a million values or so: one call for each column would be slow."""
    size = max(1, BATCH_ROWS // max(n_rows, 1))
    return [columns[start : start + size] for start in range(0, len(columns), size)]


def _join(columns: Sequence[pa.ChunkedArray], kind: pa.DataType) -> pa.Array:
    if len({column.type for column in columns}) > 1:
        columns = [column.cast(kind) for column in columns]
    chunks = [chunk for column in columns for chunk in column.chunks]
    return pa.chunked_array(chunks, columns[0].type).combine_chunks().cast(kind)
