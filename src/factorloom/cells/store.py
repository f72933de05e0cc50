"""The molecules that a fit uses, regrouped into blocks of cells."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from factorloom.backend import Backend, Checkpoints, run_tasks
from factorloom.cells import regrouping
from factorloom.cells.geometry.blocks import DEPTH_NODES, Block, Geometry, prepare_block, survey
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels.molecule import MAX_GENES, genes_of
from factorloom.cells.regrouping import (
    choose_learning_cells,
    plan_blocks,
    split_tasks,
    usable_cells,
)
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.codes import chosen_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.reader import Molecules
from factorloom.io.stored_arrays import RawFile, checksum
from factorloom.parallel import Mapper, block_threads
from factorloom.streaming import Batch, shape_checksums
from factorloom.tissue.cleaning import SectionModel
from factorloom.tissue.estimator import Spillover
from factorloom.tissue.origins import Cleaned, read_native, read_whole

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
                add_up = partial(regrouping.sum_by_cell, values=values, n_cells=len(by_cell))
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
            self._codes = regrouping.Codes(self.plan, seen[self.plan.order], len(by_cell), gene_row)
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
    def _shared_blocks(self) -> list[regrouping.SharedBlock]:
        assert isinstance(self._rows, regrouping.RowsOnDisk)
        return self._rows.share(map(self._roster, range(len(self.plan))))

    def fingerprint(self) -> list[int]:
        """Checksums of all that `points` depends on, if the backend has a folder to resume from."""
        plan, codes = self.plan, self._codes
        arrays = [plan.order, plan.starts, plan.n_learning, codes.place, codes.gene, self._samples]
        shapes = shape_checksums([self._outlines, self._nuclei])
        return [*self._checksums, *map(checksum, arrays), *shapes]

    def _regroup(
        self, batches: Sequence[Batch], has_spilled: bool, run: Mapper
    ) -> regrouping.RowsInMemory | regrouping.RowsOnDisk:
        if self.backend.cluster is not None:
            file = self.backend.cluster.empty_file()
        elif has_spilled:
            file = RawFile.temporary(self.backend.folder)
        else:
            return regrouping.RowsInMemory(batches, self._codes, run)
        sizes = np.add.reduceat(self.counts[self.plan.order], self.plan.starts[:-1])
        return regrouping.RowsOnDisk(batches, self._codes, sizes, file, run)

    def _roster(self, block: int) -> regrouping.Roster:
        first, last = self.plan.starts[block : block + 2].tolist()
        cells = self.plan.order[first:last]
        starts = np.concatenate([[0], np.cumsum(self.counts[cells])])
        return regrouping.Roster(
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


def open_store(
    source: Molecules,
    selection: Selection,
    backend: Backend,
    spillover: str | Spillover,
    seed: int,
    saved: SectionModel | None = None,
) -> CellStore:
    """The cleaning comes before the `selection`, as it needs every neighbour and gene."""
    n_types = None
    if isinstance(spillover, Spillover):
        saved = saved or getattr(spillover, "_model", None)
        n_types = None if saved else spillover._wanted_types()
    elif spillover == "keep":
        return CellStore(read_whole(source, backend, selection.dimensions), selection)
    elif spillover != "auto":
        raise InputError(f'spillover must be "auto", "keep" or a Spillover, not {spillover!r}.')
    return CellStore(read_native(source, backend, seed, saved, n_types), selection)


def cell_filter(cells: Any) -> Callable[[pd.DataFrame], NDArray[np.bool_]] | None:
    """From labels, or from a function of the table of cells that gives a boolean for each."""
    if cells is None:
        return None
    if not callable(cells):
        labels = chosen_labels(cells)
        return lambda table: table.index.isin(labels)

    def chosen(table: pd.DataFrame) -> NDArray[np.bool_]:
        found = pd.array(cells(table))
        if found.dtype.kind != "b" or len(found) != len(table):
            raise InputError("A function given as cells must return a boolean for each row.")
        return found.to_numpy(bool, na_value=False)

    return chosen


# Samples cannot share factors where less of their molecules than this are of common genes.
LEAST_IN_COMMON = 0.1
# A gene with fewer molecules in one sample may be missing from another by chance.
SURELY_MEASURED = 5


def learning_blocks(store: CellStore) -> tuple[Geometry, list[Block]]:
    """Prepare the learning blocks, and refuse input whose geometry makes no sense."""
    run = store.backend.run
    sample = list(run(store.points, range(store.plan.n_learning)))
    geometry = survey(sample, store.counted)
    blocks = list(filter(None, run(partial(prepare_block, geometry=geometry), sample)))
    if not blocks:
        raise InputError("Each cell's molecules lie on one line. Check the x and y columns.")
    misplaced = sum(block.n_misplaced for block in blocks)
    outlined = misplaced + sum(block.extents.outlined.sum() for block in blocks)
    if misplaced > outlined / 2:
        raise InputError(
            f"Most molecules lie outside their cell's outline, in {misplaced} of {outlined} cells "
            "checked. The outlines may be mirrored, shifted or in other units: convert them to "
            "the molecules' coordinates, or fit without them."
        )
    return geometry, blocks


def check_panels(store: CellStore, blocks: list[Block]) -> None:
    """Refuse samples that too few genes link: a factor of one could be any factor of another."""
    if len(store.sample_names) == 1:
        return
    gene = np.concatenate([genes_of(block.keys[block.filled]) for block in blocks])
    sample = np.concatenate([block.samples.repeat(block.counts) for block in blocks])
    counts = sparse.csr_array((np.ones(len(gene)), (sample, gene)))
    totals, sure = counts.sum(axis=1), counts * (counts >= SURELY_MEASURED)
    linked = (np.arange(len(totals)) == totals.argmax()) | (totals == 0)
    while not linked.all():
        pooled = linked @ counts
        only_theirs = sure @ (pooled == 0) / np.maximum(totals, 1)
        well_seen = pooled * (pooled >= SURELY_MEASURED)
        only_ours = (well_seen.sum() - counts.sign() @ well_seen) / pooled.sum()
        joining = ~linked & (np.minimum(only_theirs, only_ours) < 1 - LEAST_IN_COMMON)
        if not joining.any():
            names = store.sample_names[: len(totals)]
            raise InputError(
                f"Sample {name_some(names[~linked])} has too few genes in common with "
                f"{name_some(names[linked & (totals > 0)])} to tell which of their factors are the "
                "same. If they spell the genes differently, name them alike; otherwise fit them "
                "apart."
            )
        linked |= joining


Sum = TypeVar("Sum")

_NO_CHECKPOINTS = Checkpoints()


def map_blocks(
    function: Callable[[CellPoints], Sum | None],
    store: CellStore,
    blocks: Sequence[int],
    label: str,
    checkpoints: Checkpoints = _NO_CHECKPOINTS,
) -> Iterator[Sum]:
    """Call `function` on the cells of each of these blocks, and yield the results in order.

    The results of each task's few blocks are added with `+` where they are made, so a statistic
    travels once for them all; a list keeps them apart. Tasks depend on the plan alone, so the
    sums are the same on every backend. For a cluster, `function` must pickle.
    """
    runs, n_cells = split_tasks(blocks), np.diff(store.plan.starts)
    tasks = (partial(_add_up, function, [store.reader(block) for block in run]) for run in runs)
    names, sizes = [f"blocks_{run[0]}" for run in runs], [int(n_cells[run].sum()) for run in runs]
    return filter(None, run_tasks(tasks, names, sizes, label, store.backend, checkpoints))


def _add_up(
    function: Callable[[CellPoints], Any], readers: Sequence[Callable[[], CellPoints]]
) -> Any:
    results = filter(None, (function(read()) for read in readers))
    return reduce(add, results, next(results, None))
