"""The input's molecules, counted, and regrouped into blocks of cells."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.geometry.blocks import DEPTH_NODES
from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.passes.keys import MAX_GENES
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.cells.streaming import regroup
from factorloom.cells.streaming.backend import Backend
from factorloom.cells.streaming.plan import choose_learning_cells, plan_blocks, usable_cells
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.packing import in_turns
from factorloom.io.molecules.scan import MoleculeBatch
from factorloom.io.molecules.stream import Molecules
from factorloom.io.results.records import map_arrays
from factorloom.io.results.spill import RawFile, Shelf, checksum
from factorloom.threads import Mapper, block_threads, limit_arrow

# Molecules that take more bytes than this are regrouped on disk.
MOST_HELD = 300_000_000
BATCH_ROWS = 1 << 21
# Counting and sorting wait on memory, and more threads would mostly take more of it.
MOST_THREADS = 2


@dataclass(frozen=True)
class Selection:
    """Which genes, cells and coordinates a fit uses."""

    genes: Collection[str] | None
    min_mean_count: float
    min_molecules: int
    dimensions: int
    cells: Collection[str] | None = None
    keep_absent_genes: bool = False  # so that the genes are those of a fitted model, in order
    n_factors: int = USUAL_FACTORS  # where it is known


class CellStore:
    """Reads the molecules once, and then serves any block of cells.

    Genes and cells are put in the order of their names, so nothing depends on the rows' order.

    Attributes
    ----------
    genes : the genes in use.
    cells : a row for each cell with molecules: what the input says of it.
    sample_names : what the samples' numbers in a block stand for.
    counts : each cell's molecules of the genes in use.
    dropped : molecules left out, by reason.
    """

    def __init__(
        self, molecules: Molecules, selection: Selection, backend: Backend | None = None
    ) -> None:
        self.backend = backend or Backend()
        shelf = Shelf(MOST_HELD, self.backend.folder)
        batches, by_gene, by_cell = self._read(molecules, selection.dimensions, shelf)
        seen = np.flatnonzero(by_cell)
        seen = seen[molecules.cell_names[seen].argsort()]
        if selection.cells is not None:
            seen = seen[molecules.cell_names[seen].isin(list(selection.cells))]
        self.cells = molecules.cell_table.iloc[seen].rename_axis("cell")
        self.dropped = dict(molecules.dropped)
        self.dropped["in a cell that was not chosen"] = int(by_cell.sum() - by_cell[seen].sum())
        gene_totals = pd.Series(by_gene, molecules.gene_names)
        self.genes = _choose_genes(gene_totals, int(np.count_nonzero(by_cell)), selection)
        gene_row = self.genes.get_indexer(molecules.gene_names)
        self._samples, self.sample_names = pd.factorize(self.cells["sample"], use_na_sentinel=False)
        outlines = molecules.outlines
        self._outlines = self._by_cell(None if outlines is None else outlines.packed_cells)
        self._nuclei = self._by_cell(None if outlines is None else outlines.packed_nuclei)

        with block_threads(self.backend.n_jobs, MOST_THREADS) as run:

            def summed(values: NDArray[Any]) -> NDArray[np.int64]:
                values = (values * (gene_row >= 0)).astype(np.int64)
                add_up = partial(regroup.sum_by_cell, values=values, n_cells=len(by_cell))
                return np.add(*run(add_up, [batches[::2], batches[1::2]]))[seen]

            self.counts = summed(by_gene > 0) if by_gene[gene_row < 0].any() else by_cell[seen]
            if self.counts.max(initial=0) < selection.min_molecules <= by_cell[seen].max(initial=0):
                raise InputError(
                    f"Only {np.count_nonzero(by_gene[gene_row >= 0]):,} of the input's "
                    f"{np.count_nonzero(by_gene):,} genes are in the model, and no cell has the "
                    f"{selection.min_molecules} molecules of them that a fit needs."
                )
            cells = usable_cells(self.counts, selection.min_molecules)
            # Whole numbers add up to the same in any order.
            rarity = partial(summed, (1 << 36) // np.maximum(by_gene, 1))
            learning = choose_learning_cells(
                cells, self.counts, len(self.genes), selection.n_factors, rarity, self.cells
            )
            n_values = selection.n_factors * (DEPTH_NODES if selection.dimensions == 3 else 1)
            self.plan = plan_blocks(cells, learning, self.counts, n_values, self.backend.device)
            self._codes = regroup.Codes(self.plan, seen[self.plan.order], len(by_cell), gene_row)
            self._rows = self._regroup(batches, shelf.has_spilled, run)
        self.dropped["of a gene that is not used"] = int(by_cell[seen].sum() - self.counts.sum())

    def points(self, block: int) -> CellPoints:
        return self._rows.points(block, self._roster(block))

    def reader(self, block: int) -> Callable[[], CellPoints]:
        """`points` for later, or for a worker of the backend's cluster to call."""
        if self.backend.cluster is None:
            return partial(self.points, block)
        return self._shared_blocks[block]

    @cached_property
    def _shared_blocks(self) -> list[regroup.SharedBlock]:
        assert isinstance(self._rows, regroup.RowsOnDisk)
        return self._rows.share(map(self._roster, range(len(self.plan))))

    def fingerprint(self) -> list[int]:
        """Checksums of all that `points` depends on, if the backend has a folder to resume from."""
        plan, codes = self.plan, self._codes
        arrays = [plan.order, plan.starts, plan.n_learning, codes.place, codes.gene, self._samples]
        sums = [*self._checksums, *map(checksum, arrays)]
        for shapes in (self._outlines, self._nuclei):
            for some in in_turns(len(shapes)):
                parts = [getattr(shape, "wkb", shape or b"") for shape in shapes[some]]
                sums += [crc32(b"".join(parts)), checksum(list(map(len, parts)))]
        return sums

    def _read(
        self, molecules: Molecules, dimensions: int, shelf: Shelf
    ) -> tuple[list[regroup.Batch], NDArray[np.int64], NDArray[np.int64]]:
        """The one pass over the input: its batches, and the molecules of each gene and cell."""
        self._checksums: list[int] = []
        self.has_z = False
        by_gene = by_cell = np.zeros(0, np.int64)

        def take(batch: MoleculeBatch) -> list[regroup.Batch]:
            nonlocal by_gene, by_cell
            if dimensions == 3 and batch.z is None:
                raise InputError("A fit in 3 dimensions needs a z column. Add one, or use 2.")
            self.has_z |= batch.z is not None
            by_gene = regroup.count_codes(batch.gene, by_gene)
            by_cell = regroup.count_codes(batch.cell, by_cell)
            pieces = list(_columns(batch, dimensions))
            if self.backend.folder is not None:
                self._checksums += [checksum(each) for piece in pieces for each in piece.values()]
            return [map_arrays(shelf.keep, piece) for piece in pieces]

        # One other thread takes each batch in turn, while this one decodes the next.
        n_jobs = self.backend.n_jobs
        with limit_arrow(n_jobs), block_threads(n_jobs, 1) as run:
            batches = list(chain.from_iterable(run(take, molecules.batches(n_jobs=n_jobs))))
        n_genes, n_cells = len(molecules.gene_names), len(molecules.cell_names)
        return (
            batches,
            np.pad(by_gene, (0, n_genes))[:n_genes],
            np.pad(by_cell, (0, n_cells))[:n_cells],
        )

    def _regroup(
        self, batches: list[regroup.Batch], has_spilled: bool, run: Mapper
    ) -> regroup.RowsInMemory | regroup.RowsOnDisk:
        if self.backend.cluster is not None:
            file = RawFile.open(self.backend.cluster.molecules, "w+b")
        elif has_spilled:
            file = RawFile.temporary(self.backend.folder)
        else:
            return regroup.RowsInMemory(batches, self._codes, run)
        sizes = np.add.reduceat(self.counts[self.plan.order], self.plan.starts[:-1])
        return regroup.RowsOnDisk(batches, self._codes, sizes, file, run)

    def _roster(self, block: int) -> regroup.Roster:
        first, last = self.plan.starts[block : block + 2].tolist()
        cells = self.plan.order[first:last]
        starts = np.concatenate([[0], np.cumsum(self.counts[cells])])
        return regroup.Roster(
            cells, starts, self._outlines[cells], self._nuclei[cells], self._samples[cells], first
        )

    def _by_cell(self, shapes: pd.Series | None) -> NDArray[np.object_]:
        if shapes is None or shapes.empty:
            return np.full(len(self.cells), None)
        rows = shapes.index.get_indexer(self.cells.index)
        return np.append(shapes.to_numpy(), [None])[rows]


def _columns(batch: MoleculeBatch, dimensions: int) -> Iterator[dict[str, NDArray[Any]]]:
    """The columns in use, in even pieces that threads can share."""
    used = {**vars(batch), "z": batch.z if dimensions == 3 else None}
    step = -(-len(batch) // -(-len(batch) // BATCH_ROWS))
    for start in range(0, len(batch), step):
        yield {
            name: np.ascontiguousarray(values[start : start + step])
            for name, values in used.items()
            if values is not None
        }


def _choose_genes(totals: pd.Series, n_cells: int, selection: Selection) -> pd.Index:
    chosen = totals[(totals > 0) & (totals >= selection.min_mean_count * n_cells)].index
    if selection.genes is not None:
        wanted = pd.Index(list(selection.genes))
        if not wanted.isin(totals.index[totals > 0]).any():
            raise InputError(
                f"The molecules have none of the genes {name_some(wanted)}. "
                f"Their genes are {name_some(totals.index[totals > 0])}. Letter case counts, as it "
                "tells species apart."
            )
        if selection.keep_absent_genes:
            return wanted.rename("gene")
        chosen = chosen[chosen.isin(wanted)]
    if chosen.empty:
        raise InputError(
            f"No gene has a mean of {selection.min_mean_count:g} molecules a cell: the highest is "
            f"{totals.max() / n_cells:.3g}. Lower min_mean_count."
        )
    if len(chosen) > MAX_GENES:
        raise InputError(
            f"There are {len(chosen):,} genes, and the limit is {MAX_GENES:,}. Check that the gene "
            "column holds genes, or choose some of them."
        )
    return chosen.sort_values().rename("gene")
