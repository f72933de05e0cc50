"""The input's molecules, read once and counted, and held in memory or in a temporary file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.backend import Backend
from factorloom.compiling import compiled, frozen
from factorloom.io.molecules.reader import Molecules
from factorloom.io.molecules.scan import MoleculeBatch
from factorloom.io.stored_arrays import RawFile, Record, StoredArray, checksum
from factorloom.parallel import block_threads, limit_arrow
from factorloom.polygons import in_turns


@dataclass(frozen=True, slots=True)
class SharedArray:
    """`np.asarray` reads it, in any process that sees the file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, file: RawFile, array: np.ndarray) -> "SharedArray":
        return cls(Path(file.name), file.append(array).offset, array.dtype, array.shape)

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return np.asarray(StoredArray(RawFile.open(self.path), self.offset, self.dtype, self.shape))


class SpillBuffer:
    """Keeps arrays in memory until they take `most_bytes`, and later ones in a temporary file."""

    def __init__(self, most_bytes: int, folder: Path | None) -> None:
        self._room, self._folder = most_bytes, folder
        self._file: RawFile | None = None

    @property
    def has_spilled(self) -> bool:
        return self._file is not None

    def keep(self, array: np.ndarray) -> NDArray[Any] | StoredArray:
        self._room -= array.nbytes
        if self._room >= 0:
            return array
        self._file = self._file or RawFile.temporary(self._folder)
        return self._file.append(array)


def map_arrays(function: Callable[[Any], Any], record: Mapping[str, Any]) -> Record:
    return {
        name: map_arrays(function, value) if isinstance(value, dict) else function(value)
        for name, value in record.items()
    }


# Some rows, by the columns of a MoleculeBatch. They may be on disk.
Batch = Mapping[str, Any]
Counts = NDArray[np.int64]

# Molecules that take more bytes than this go to disk.
MOST_HELD = 300_000_000
BATCH_ROWS = 1 << 21


@dataclass(frozen=True)
class HeldMolecules:
    """Molecules whose `cell` is negative are in no cell, and are in neither of the counts."""

    source: Molecules
    backend: Backend
    batches: list[Batch]
    by_gene: Counts
    by_cell: Counts
    cells: NDArray[np.intp]  # the codes of those that were read with molecules, in order of name
    genes: NDArray[np.intp]  # the same for genes
    checksums: list[int]  # only where the backend has a folder to resume from
    has_spilled: bool
    has_z: bool  # whether or not it is held

    @property
    def lengths(self) -> Counts:
        return np.array([batch["cell"].shape[0] for batch in self.batches])

    @property
    def gene_names(self) -> pd.Index:
        return self.source.gene_names[self.genes].rename("gene")

    @property
    def cell_names(self) -> pd.Index:
        return self.source.cell_names[self.cells].rename("cell")

    @property
    def cell_numbers(self) -> NDArray[np.int32]:
        """For each code of a batch, its position in `cells`; -1 for molecules in no cell."""
        numbers = np.full(len(self.by_cell) + len(self.source.fields[0]), -1, np.int32)
        numbers[self.cells] = np.arange(len(self.cells))
        return numbers

    @property
    def gene_numbers(self) -> NDArray[np.int32]:
        """For each code of a batch, its position in `genes`; -1 for a gene that no cell has."""
        return self.gene_names.get_indexer(self.source.gene_names).astype(np.int32)

    def spill_buffer(self) -> SpillBuffer:
        """For more arrays of the molecules' length."""
        return SpillBuffer(0 if self.has_spilled else MOST_HELD, self.backend.folder)

    def keeping(self, kept: NDArray[np.bool_]) -> "HeldMolecules":
        """The same molecules, with only these left in their cells."""
        spill_buffer, batches = self.spill_buffer(), list[Batch]()
        by_gene, by_cell = np.zeros_like(self.by_gene), np.zeros_like(self.by_cell)
        for batch, own in zip(self.batches, np.split(kept, self.lengths.cumsum()), strict=False):
            cell = np.where(own, batch["cell"], np.int32(-1))
            _count(frozen(batch["gene"]), frozen(cell), by_gene, by_cell)
            batches.append({**batch, "cell": spill_buffer.keep(cell)})
        checksums = [*self.checksums, checksum(kept)]
        return replace(self, batches=batches, by_gene=by_gene, by_cell=by_cell, checksums=checksums)

    def shapes(self, cells: pd.Index) -> list[NDArray[np.object_]]:
        """The packed outlines of these cells, and of their nuclei. None stands for one without."""
        if (outlines := self.source.outlines) is None:
            return [np.full(len(cells), None)] * 2
        return [
            np.append(shapes.to_numpy(), [None])[shapes.index.get_indexer(cells)]
            for shapes in (outlines.packed_cells, outlines.packed_nuclei)
        ]


def hold(
    source: Molecules,
    backend: Backend,
    *,
    z: bool = True,
    unassigned: bool = False,
    numbered: bool = False,
) -> HeldMolecules:
    """The one pass over the input. `unassigned` and `numbered` are as in `Molecules.batches`."""
    spill_buffer, checksums, has_z = SpillBuffer(MOST_HELD, backend.folder), list[int](), False
    by_gene, by_cell = np.zeros((2, 0), np.int64)

    def take(batch: MoleculeBatch) -> list[Batch]:
        nonlocal by_gene, by_cell, has_z
        has_z |= batch.z is not None
        by_gene, by_cell = _with_room(by_gene, batch.gene), _with_room(by_cell, batch.cell)
        _count(frozen(batch.gene), frozen(batch.cell), by_gene, by_cell)
        pieces = list(_pieces(batch if z else replace(batch, z=None)))
        if backend.folder is not None:
            checksums.extend(checksum(each) for piece in pieces for each in piece.values())
        return [map_arrays(spill_buffer.keep, piece) for piece in pieces]

    # One other thread takes each batch in turn, while this one decodes the next.
    stream = source.batches(n_jobs=backend.n_jobs, unassigned=unassigned, numbered=numbered)
    with limit_arrow(backend.n_jobs), block_threads(backend.n_jobs, 1) as run:
        batches = list(chain.from_iterable(run(take, stream)))
    by_gene, by_cell = (
        np.pad(counts, (0, len(names)))[: len(names)]
        for counts, names in ((by_gene, source.gene_names), (by_cell, source.cell_names))
    )
    cells, genes = np.flatnonzero(by_cell), np.flatnonzero(by_gene)
    cells = cells[source.cell_names[cells].argsort()]
    genes = genes[source.gene_names[genes].argsort()]
    return HeldMolecules(
        source,
        backend,
        batches,
        by_gene,
        by_cell,
        cells,
        genes,
        checksums,
        spill_buffer.has_spilled,
        has_z,
    )


def shape_checksums(shapes: Iterable[NDArray[np.object_]]) -> list[int]:
    sums = []
    for each in shapes:
        for some in in_turns(len(each)):
            parts = [getattr(shape, "wkb", shape or b"") for shape in each[some]]
            sums += [crc32(b"".join(parts)), checksum(list(map(len, parts)))]
    return sums


def _pieces(batch: MoleculeBatch) -> Iterator[dict[str, NDArray[Any]]]:
    """The batch's columns, in even pieces that threads can share."""
    step = -(-len(batch) // -(-len(batch) // BATCH_ROWS))
    for start in range(0, len(batch), step):
        yield {
            name: np.ascontiguousarray(values[start : start + step])
            for name, values in vars(batch).items()
            if values is not None
        }


def _with_room(counts: Counts, codes: NDArray[np.int32]) -> Counts:
    needed = int(codes.max()) + 1
    return np.pad(counts, (0, 2 * needed - len(counts))) if needed > len(counts) else counts


@compiled
def _count(
    gene: NDArray[np.int32], cell: NDArray[np.int32], by_gene: Counts, by_cell: Counts
) -> None:
    for row in range(len(cell)):
        if cell[row] >= 0:
            by_gene[np.uint32(gene[row])] += 1
            by_cell[np.uint32(cell[row])] += 1
