"""Tables of results: CSV that is safe to open in a spreadsheet, and 10x Genomics' counts."""

import csv
import gzip
import io
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from scipy import sparse
from scipy.io import mmwrite

from factorloom.io.output import replacing

FILES = ("matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz")
_VALUES_AT_A_TIME = 4_000_000
_FORMULA = r"^[\s\p{Z}]*[=+\-@＝＋－＠]"  # noqa: RUF001 (spreadsheets run the wide forms too)
# Signed numbers, and genotypes such as -/-, start like a formula but have nothing to run.
_HARMLESS = r"^\s*([+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+\-/]+)\s*$"


def write_csv(
    table: pd.DataFrame | Iterable[pd.DataFrame], path: str | PathLike[str], *, index: bool = True
) -> None:
    """Write a table, or its pieces, as UTF-8 CSV.

    Text that a spreadsheet would run gets a leading apostrophe.
    """
    with replacing(path) as partial, partial.open("wb") as file:
        for piece in [table] if isinstance(table, pd.DataFrame) else table:
            _append(piece, file, index)


def _append(table: pd.DataFrame, file: BinaryIO, index: bool) -> None:
    levels = [table.index.get_level_values(i) for i in range(table.index.nlevels)] if index else []
    names = [*(level.name or "" for level in levels), *table.columns]
    header = io.StringIO()
    csv.writer(header).writerow(_as_text(pd.Index(names, dtype=object)).to_pylist())
    columns = [_as_column(level) for level in levels]
    if set(table.dtypes) == {np.dtype(float)}:  # A Series for each of 20,000 columns is slow.
        columns += [pa.array(values, from_pandas=True) for values in table.to_numpy().T]
    else:
        columns += [_as_column(values) for _, values in table.items()]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(column, '[",;\t\r\n]')).as_py()
        for column in columns
        if pa.types.is_large_string(column.type)
    )
    options = pyarrow.csv.WriteOptions(
        include_header=False,
        quoting_style="needed" if needs_quotes else "none",
        batch_size=max(1, min(8192, _VALUES_AT_A_TIME // max(1, len(columns)))),
    )
    if not file.tell():
        file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
    pyarrow.csv.write_csv(pa.table(columns, names=[""] * len(columns)), file, options)


def _as_column(values: pd.Series | pd.Index) -> pa.Array:
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.array.codes
        return _as_column(values.dtype.categories).take(pa.array(codes, mask=codes < 0))
    if values.dtype.kind in "biuf":
        return pa.array(values, from_pandas=True)
    return _as_text(values)


def _as_text(values: pd.Series | pd.Index) -> pa.Array:
    text = pa.array(values.astype("string[pyarrow]").array).cast(pa.large_string())
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    runs = pc.match_substring_regex(text, _FORMULA)
    if not pc.any(runs).as_py():
        return text
    runs = pc.and_not(runs, pc.match_substring_regex(text, _HARMLESS))
    return pc.if_else(runs, pc.utf8_replace_slice(text, 0, 0, "'"), text)


def write_count_matrix(
    counts: sparse.csr_array, cells: Iterable[str], genes: Iterable[str], folder: Path
) -> None:
    """Write counts of cells by genes as the three `FILES` that Scanpy and Seurat read."""
    matrix, features, barcodes = (folder / name for name in FILES)
    # The lowest level is several times as quick as the usual one, and hardly larger.
    with (
        replacing(matrix) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile(matrix, "wb", 1, raw, mtime=0) as file,
    ):
        mmwrite(file, counts.T, field="integer", symmetry="general")
    for path, lines in (
        (features, (f"{gene}\t{gene}\tGene Expression\n" for gene in map(_field, genes))),
        (barcodes, (f"{cell}\n" for cell in map(_field, cells))),
    ):
        path.write_bytes(gzip.compress("".join(lines).encode(), compresslevel=1, mtime=0))


def _field(label: str) -> str:
    """The format has no quoting, and its readers take these for the end of a field."""
    return re.sub(r'[\t\r\n",]', "_", label)
