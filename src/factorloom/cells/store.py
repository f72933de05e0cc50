"""The molecules that a fit uses, regrouped into blocks of cells."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from factorloom.backend import Backend, Checkpoints, run_tasks
from factorloom.cells import regrouping
from factorloom.cells.geometry.blocks import (
    DEPTH_NODES,
    Block,
    Imaging,
    MergeRepeats,
    estimate_imaging,
    prepare_block,
)
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels import MAX_GENES, genes_of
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
from factorloom.io.molecules.sources import GivenOutlines
from factorloom.io.stored_arrays import RawFile, checksum
from factorloom.parallel import Mapper, block_threads
from factorloom.streaming import Batch, shape_checksums
from factorloom.tissue.cleaning import SectionModel
from factorloom.tissue.estimator import Spillover
from factorloom.tissue.origins import Cleaned, read_native, read_whole

# Counting and sorting wait on memory, and more threads would mostly take more of it.
MOST_THREADS = 2
# Samples cannot share factors where less of their molecules than this are of common genes.
LEAST_IN_COMMON = 0.1
# A gene with fewer molecules in one sample may be missing from another by chance: at an equal
# rate, with probability exp(-5), or under 1%.
SURELY_MEASURED = 5

# What `read_molecules` takes as molecules and as outlines, and `cell_filter` as cells.
OutlineInput: TypeAlias = GivenOutlines | None
CellChoice = str | float | Iterable[Hashable] | Callable[[pd.DataFrame], ArrayLike] | None

Sum = TypeVar("Sum")

_NO_CHECKPOINTS = Checkpoints()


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
    merge_repeats: MergeRepeats = "auto"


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
        held = cleaned.held
        if selection.dimensions == 3 and not held.has_z:
            raise InputError("A fit in 3 dimensions needs a z column. Add one, or use 2.")
        self.selection = selection
        self.backend = held.backend
        self.has_z = held.has_z
        self.notes = cleaned.notes
        self.spillover = cleaned.model
        self.types = cleaned.types
        self._checksums = held.checksums

        cell_codes = self._choose_cells(cleaned)
        gene_totals = pd.Series(held.by_gene[held.genes], held.gene_names)
        self.genes = _choose_genes(gene_totals, len(held.cells), selection)
        with block_threads(self.backend.n_jobs, MOST_THREADS) as run:
            self._make_blocks(cleaned, cell_codes, run)

        n_chosen = held.by_cell[cell_codes].sum()
        self.dropped = {
            **held.source.dropped,
            "spill-over": cleaned.n_removed,
            "in a cell that was not chosen": int(held.by_cell.sum() - n_chosen),
            "of a gene that is not used": int(n_chosen - self.counts.sum()),
        }

    def _choose_cells(self, cleaned: Cleaned) -> NDArray[np.int64]:
        """Keep the chosen cells' table, samples and shapes. Returns their codes in the input."""
        held, choose = cleaned.held, self.selection.cells
        chosen = slice(None) if choose is None else choose(cleaned.cells)
        self.cells = cleaned.cells[chosen]
        self.share_chosen = len(self.cells) / len(held.cells)
        self.foreign_share = 0.0
        if cleaned.foreign_share is not None and len(self.cells):
            self.foreign_share = float(cleaned.foreign_share[chosen].mean())
        samples = self.cells["sample"]
        self._samples, self.sample_names = pd.factorize(samples, use_na_sentinel=False)
        self.counted = set(self._samples[samples.isin(held.source.counted)].tolist())
        self._outlines, self._nuclei = held.shapes(self.cells.index)
        return held.cells[chosen]

    def _make_blocks(self, cleaned: Cleaned, cell_codes: NDArray[np.int64], run: Mapper) -> None:
        """Count each cell's molecules, plan the blocks, and regroup the rows to match."""
        held, selection = cleaned.held, self.selection
        used = {*"xyz"[: selection.dimensions], "gene", "cell", "in_nucleus"}
        batches = [{name: batch[name] for name in used & set(batch)} for batch in held.batches]
        gene_row = self.genes.get_indexer(held.source.gene_names)
        by_gene, n_codes = held.by_gene, len(held.by_cell)

        def sum_by_cell(gene_values: np.ndarray) -> NDArray[np.int64]:
            values = (gene_values * (gene_row >= 0)).astype(np.int64)
            add_up = partial(regrouping.sum_by_cell, values=values, n_cells=n_codes)
            return np.add(*run(add_up, [batches[::2], batches[1::2]]))[cell_codes]

        all_counts = held.by_cell[cell_codes]
        self.counts = sum_by_cell(by_gene > 0) if by_gene[gene_row < 0].any() else all_counts
        if self.counts.max(initial=0) < selection.min_molecules <= all_counts.max(initial=0):
            raise InputError(
                f"Only {np.count_nonzero(by_gene[gene_row >= 0]):,} of the input's "
                f"{np.count_nonzero(by_gene):,} genes are in the model, and no cell has the "
                f"{selection.min_molecules} molecules of them that a fit needs."
            )
        cells = usable_cells(self.counts, selection.min_molecules)
        # 1 / total in fixed point, since whole numbers add up to the same in any order.
        rarity = partial(sum_by_cell, (1 << 36) // np.maximum(by_gene, 1))
        learning = choose_learning_cells(
            cells, self.counts, len(self.genes), selection.n_factors, rarity, self.cells
        )
        n_values = selection.n_factors * (DEPTH_NODES if selection.dimensions == 3 else 1)
        self.plan = plan_blocks(cells, learning, self.counts, n_values, selection.device)
        self._codes = regrouping.Codes(self.plan, cell_codes[self.plan.order], n_codes, gene_row)
        self._rows = self._regroup(batches, held.has_spilled, run)

    def points(self, block: int) -> CellPoints:
        return self._rows.points(block, self._block_index(block))

    def reader(self, block: int) -> Callable[[], CellPoints]:
        """`points` for later, or for a worker of the backend's cluster to call."""
        if self.backend.cluster is None:
            return partial(self.points, block)
        return self._shared_blocks[block]

    @cached_property
    def _shared_blocks(self) -> list[regrouping.SharedBlock]:
        assert isinstance(self._rows, regrouping.RowsOnDisk)
        return self._rows.share(map(self._block_index, range(len(self.plan))))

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

    def _block_index(self, block: int) -> regrouping.BlockIndex:
        first, last = self.plan.starts[block : block + 2].tolist()
        cells = self.plan.order[first:last]
        starts = np.concatenate([[0], np.cumsum(self.counts[cells])])
        return regrouping.BlockIndex(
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


def cell_filter(cells: CellChoice) -> Callable[[pd.DataFrame], NDArray[np.bool_]] | None:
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


def learning_blocks(store: CellStore) -> tuple[Imaging, list[Block]]:
    """Prepare the learning blocks, and refuse input whose geometry makes no sense."""
    run = store.backend.run
    sample = list(run(store.points, range(store.plan.n_learning)))
    imaging = estimate_imaging(sample, store.counted, store.selection.merge_repeats)
    blocks = list(filter(None, run(partial(prepare_block, imaging=imaging), sample)))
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
    return imaging, blocks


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
    function: Callable[[CellPoints], Sum | None], readers: Sequence[Callable[[], CellPoints]]
) -> Sum | None:
    results = filter(None, (function(read()) for read in readers))
    first = next(results, None)
    return None if first is None else reduce(add, results, first)
