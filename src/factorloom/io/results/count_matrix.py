"""Counts of cells by genes in 10x Genomics' layout, which scanpy and Seurat open directly."""

import gzip
import re
from collections.abc import Iterable
from pathlib import Path

from scipy import io, sparse

from factorloom.io.results.atomic import replacing

FILES = ("matrix.mtx.gz", "features.tsv.gz", "barcodes.tsv.gz")


def write_count_matrix(
    counts: sparse.csr_array, cells: Iterable[str], genes: Iterable[str], folder: Path
) -> None:
    matrix, features, barcodes = (folder / name for name in FILES)
    # The lowest level is several times as quick as the usual one, and hardly larger.
    with (
        replacing(matrix) as partial,
        partial.open("wb") as raw,
        gzip.GzipFile(matrix, "wb", 1, raw, mtime=0) as file,
    ):
        io.mmwrite(file, counts.T, field="integer", symmetry="general")
    for path, lines in (
        (features, (f"{gene}\t{gene}\tGene Expression\n" for gene in map(_field, genes))),
        (barcodes, (f"{cell}\n" for cell in map(_field, cells))),
    ):
        path.write_bytes(gzip.compress("".join(lines).encode(), compresslevel=1, mtime=0))


def _field(label: str) -> str:
    """The format has no quoting, and its readers take these for the end of a field."""
    return re.sub(r'[\t\r\n",]', "_", label)
