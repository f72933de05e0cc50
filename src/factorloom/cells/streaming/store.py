"""The molecules that a fit uses, regrouped into blocks of cells."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.geometry.blocks import DEPTH_NODES
from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.passes.keys import MAX_GENES
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.cells.streaming import regroup
from factorloom.cells.streaming.plan import choose_learning_cells, plan_blocks, usable_cells
from factorloom.errors import InputError, name_some
from factorloom.io.results.spill import RawFile, checksum
from factorloom.streaming.held import Batch, shape_checksums
from factorloom.threads import Mapper, block_threads
from factorloom.tissue.native import Cleaned

# Counting and sorting wait on memory, and more threads would mostly take more of it.
MOST_THREADS = 2


@dataclass(frozen=True)
class Selection:
    """Which genes, cells and coordinates a fit uses."""

    genes: Collection[str] | None
    min_mean_count: float
    min_molecules: int
    dimensions: int
    cells: Callable[[pd.DataFrame], NDArray[np.bool_]] | None = None  # of a table of cells
    keep_absent_genes: bool = False  # so that the genes are those of a fitted model, in order
    n_factors: int = USUAL_FACTORS  # where it is known
    device: str = "cpu"


class CellStore:
    """Serves any block of cells.

    Genes and cells are put in the order of their names, so nothing depends on the rows' order.

    Attributes
    ----------
    genes : the genes in use.
    cells : a row for each cell with molecules: what the input says of it, and its type.
    sample_names : what the samples' numbers in a block stand for.
    counted : the numbers of the samples whose rows came with counts.
    counts : each cell's molecules of the genes in use.
    dropped : molecules left out, by reason.
    notes, spillover, types : what the cleaning did, its model, and its table of cell types.
    share_chosen, foreign_share : of the input's cells, and the mean in those chosen.
    """

    def __init__(self, cleaned: Cleaned, selection: Selection) -> None:
        held, molecules = cleaned.held, cleaned.held.source
        self.backend, self.has_z, self._checksums = held.backend, held.has_z, held.checksums
        self.notes, self.spillover, self.types = cleaned.notes, cleaned.model, cleaned.types
        if selection.dimensions == 3 and not held.has_z:
            raise InputError("A fit in 3 dimensions needs a z column. Add one, or use 2.")
        used = {*"xyz"[: selection.dimensions], "gene", "cell", "in_nucleus"}
        batches = [{name: batch[name] for name in used & set(batch)} for batch in held.batches]
        seen, by_gene, by_cell, self.cells = held.cells, held.by_gene, held.by_cell, cleaned.cells
        chosen = slice(None) if selection.cells is None else selection.cells(self.cells)
        seen, self.cells, self.foreign_share = seen[chosen], self.cells[chosen], 0.0
        if cleaned.foreign_share is not None and len(seen):
            self.foreign_share = float(cleaned.foreign_share[chosen].mean())
        self.device, self.share_chosen = selection.device, len(seen) / len(held.cells)
        self.dropped = {**molecules.dropped, "spill-over": cleaned.n_removed}
        self.dropped["in a cell that was not chosen"] = int(by_cell.sum() - by_cell[seen].sum())
        gene_totals = pd.Series(by_gene[held.genes], held.gene_names)
        self.genes = _choose_genes(gene_totals, len(held.cells), selection)
        gene_row = self.genes.get_indexer(molecules.gene_names)
        self._samples, self.sample_names = pd.factorize(self.cells["sample"], use_na_sentinel=False)
        self.counted = set(self._samples[self.cells["sample"].isin(molecules.counted)].tolist())
        self._outlines, self._nuclei = held.shapes(self.cells.index)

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
            self.plan = plan_blocks(cells, learning, self.counts, n_values, selection.device)
            self._codes = regroup.Codes(self.plan, seen[self.plan.order], len(by_cell), gene_row)
            self._rows = self._regroup(batches, held.has_spilled, run)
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
        shapes = shape_checksums([self._outlines, self._nuclei])
        return [*self._checksums, *map(checksum, arrays), *shapes]

    def _regroup(
        self, batches: Sequence[Batch], has_spilled: bool, run: Mapper
    ) -> regroup.RowsInMemory | regroup.RowsOnDisk:
        if self.backend.cluster is not None:
            file = self.backend.cluster.empty_file()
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


def _choose_genes(totals: pd.Series, n_cells: int, selection: Selection) -> pd.Index:
    chosen = totals[totals >= selection.min_mean_count * n_cells].index
    if selection.genes is not None:
        wanted = pd.Index(list(selection.genes))
        if not wanted.isin(totals.index).any():
            raise InputError(
                f"The molecules have none of the genes {name_some(wanted)}. "
                f"Their genes are {name_some(totals.index)}. Letter case counts, as it "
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
    return chosen
