"""Regrouping molecules into blocks: the plan of which cells go where, and the rows that follow it.

Rows come in any order, and are served from memory, or from a file sorted by block.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from factorloom.cells.arrays import Integers
from factorloom.cells.geometry.blocks import grid_side
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.compiling import compiled, frozen
from factorloom.errors import InputError
from factorloom.io.stored_arrays import RawFile, StoredArray
from factorloom.parallel import Mapper
from factorloom.polygons import unpack
from factorloom.progress import progress_bar
from factorloom.streaming import Batch

# Molecules plus grid nodes: enough to hide Python's overhead, and few enough to stay in cache.
BLOCK_SIZE, GPU_BLOCK_SIZE = 100_000, 2_000_000
# Where there are plenty, blocks grow: threads then wait less often for Python's lock.
ENOUGH_BLOCKS, LARGE_BLOCK_SIZE = 8, 500_000
# With more values than this at a node of the plane, they grow less, so that memory stays the same.
USUAL_VALUES = 6
# Learning takes cells until it has all of these, or all the cells, but no more than the most.
# 300 molecules of a gene give its weights to 0.03 at best, and the final pass uses all the rest.
LEARNING_MOLECULES, LEARNING_CELLS, LEARNING_PER_GENE = 200_000, 48, 300
MOST_LEARNING_CELLS = 10_000
# A group of cells, such as a sample or a cell type, gets this many of them if there is room.
LEARNING_PER_GROUP = 50
# A task takes this share of the blocks still to do, but no more than the most.
TASK_SHARE, MOST_TASK_BLOCKS = 1 / 16, 3
# Rows are sorted this many at a time, or enough that each block gets a piece worth a write.
SORTED_ROWS, LEAST_PIECE = 1 << 22, 256

Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Plan:
    """Block i holds the cells `order[starts[i] : starts[i + 1]]`. Learning blocks come first."""

    order: NDArray[np.int64]
    starts: NDArray[np.int64]
    n_learning: int

    def __len__(self) -> int:
        return len(self.starts) - 1


def usable_cells(counts: NDArray[np.int64], min_molecules: int) -> NDArray[np.int64]:
    """The cells that have enough molecules, by rising count."""
    cells = np.argsort(counts, kind="stable")
    cells = cells[counts[cells] >= min_molecules]
    if len(cells) == 0:
        raise InputError(
            f"No cell has the {min_molecules} molecules that a fit needs: the most in one cell is "
            f"{counts.max(initial=0)}. Check the cell column and the choice of genes and cells."
        )
    return cells


def choose_learning_cells(
    cells: NDArray[np.int64],
    counts: NDArray[np.int64],
    n_genes: int,
    n_factors: int,
    rarity: Callable[[], NDArray[np.int64]],
    table: pd.DataFrame,
) -> NDArray[np.bool_]:
    """An even sample of `cells`, and more of those with rare genes or in small groups.

    `rarity` gives each cell's sum, over its molecules, of one over their gene's total. So a cell
    stands out if it is made of genes that few others have, whether or not `table` labels it.
    """
    # Each of many factors has fewer molecules, and its genes also differ less from the rest.
    many = max(n_factors / USUAL_FACTORS, 1)
    wanted = max(LEARNING_MOLECULES * many**2, LEARNING_PER_GENE * n_genes * many)
    n_learning = int(np.clip(wanted / counts[cells].mean(), LEARNING_CELLS, MOST_LEARNING_CELLS))
    if len(cells) <= 2 * n_learning:
        return np.ones(len(cells), bool)
    even = n_learning / len(cells)
    rare = rarity()[cells] / counts[cells]
    chance = even * np.where(rare > 2 * rare.mean(), rare / rare.mean(), 1)
    for _, column in table.items():
        chance = np.maximum(chance, _group_chance(column.iloc[cells], n_learning))
    extra = np.minimum(chance, 1) - even
    chance = even + extra * n_learning / max(extra.sum(), n_learning)
    # Systematic sampling, with like cells side by side, so that each kind gets its share.
    order = np.argsort(chance, kind="stable")
    chosen = np.zeros(len(cells), bool)
    chosen[order] = np.diff(np.floor(np.cumsum(chance[order]) + 0.5), prepend=0) > 0
    return chosen


def _group_chance(labels: pd.Series, n_learning: int) -> NDArray[np.float64] | float:
    """Each cell's chance if every group is to have its few. Ids and measures make no groups."""
    codes = pd.factorize(labels, use_na_sentinel=False)[0]
    sizes = np.bincount(codes)
    each = min(LEARNING_PER_GROUP, n_learning // (2 * len(sizes)))
    if pd.api.types.is_numeric_dtype(labels) and len(sizes) > 100:
        return 0.0
    return each / sizes[codes]


def plan_blocks(
    cells: NDArray[np.int64],
    learning: NDArray[np.bool_],
    counts: NDArray[np.int64],
    n_values: int,
    device: str,
) -> Plan:
    """Plan cells of rising counts. The number of threads plays no part.

    `n_values` is the number of factors, times the nodes in depth.
    """
    least = BLOCK_SIZE if device == "cpu" else GPU_BLOCK_SIZE
    most = LARGE_BLOCK_SIZE * USUAL_VALUES // max(n_values, USUAL_VALUES)
    # The largest of the rest go first, so that no thread is left alone with them at the end.
    first, rest = (_split(cells[chosen], counts, least, most) for chosen in (learning, ~learning))
    rest.reverse()
    sizes = [len(block) for block in first + rest]
    return Plan(np.concatenate(first + rest), np.cumsum([0, *sizes]), len(first))


def split_tasks(blocks: Sequence[int]) -> list[list[int]]:
    """Runs of blocks to hand out. They shrink towards the end, so that all finish together."""
    tasks, first = [], 0
    while first < len(blocks):
        size = min(max(int(TASK_SHARE * (len(blocks) - first)), 1), MOST_TASK_BLOCKS)
        tasks.append(list(blocks[first : first + size]))
        first += size
    return tasks


def _split(
    cells: NDArray[np.int64], counts: NDArray[np.int64], least: int, most: int
) -> list[NDArray[np.int64]]:
    """Cut cells of rising counts into blocks whose counts lie within a factor of three."""
    blocks: list[NDArray[np.int64]] = []
    sizes = counts[cells] + grid_side(counts[cells]) ** 2
    size = max(least, min(int(sizes.sum()) // ENOUGH_BLOCKS, most))
    while len(cells):
        end = np.searchsorted(sizes, 3 * sizes[0], side="right")
        work = np.cumsum(sizes[:end])
        # An even number of equal blocks keeps two threads busy to the end.
        n_blocks = 2 * np.ceil(work[-1] / size / 2) if work[-1] > size / 5 else 1
        label = (work - sizes[:end] / 2) * n_blocks // work[-1]
        blocks += np.split(cells[:end], np.flatnonzero(np.diff(label)) + 1)
        cells, sizes = cells[end:], sizes[end:]
    return blocks


@dataclass(frozen=True)
class BlockIndex:
    """A block's cells, as in `CellPoints` but with packed shapes, and the first one's place."""

    cells: NDArray[np.int64]
    starts: NDArray[np.int64]
    outlines: NDArray[np.object_]
    nuclei: NDArray[np.object_]
    samples: NDArray[np.int64]
    first: int

    def to_bytes(self) -> NDArray[np.uint8]:
        shapes = (shapely.to_wkb(unpack(each), hex=True) for each in (self.outlines, self.nuclei))
        lists = [array.tolist() for array in (self.cells, self.starts, *shapes, self.samples)]
        return np.frombuffer(json.dumps([*lists, self.first]).encode(), np.uint8)

    @classmethod
    def from_bytes(cls, raw: NDArray[np.uint8]) -> "BlockIndex":
        cells, starts, outlines, nuclei, samples, first = json.loads(raw.tobytes())
        shapes = shapely.from_wkb(np.array([outlines, nuclei], object))
        return cls(
            np.array(cells), np.array(starts), shapes[0], shapes[1], np.array(samples), first
        )

    def gather(self, pieces: Iterable[tuple[Batch, Indices]], codes: "Codes | None") -> CellPoints:
        """Put the given rows of each batch cell by cell. Rows from a file need no `codes`."""
        cursor, size = self.starts[:-1].copy(), self.starts[-1]
        columns: dict[str, np.ndarray] = {}
        for batch, rows in pieces:
            places = batch["cell"].take(rows)
            places = places if codes is None else codes.place.take(places)
            _take_slots(places, self.first, cursor)
            for name in batch.keys() - {"cell"}:
                if name not in columns:
                    columns[name] = np.empty(size, float if name in "xyz" else batch[name].dtype)
                _move(frozen(batch[name]), rows, places, columns[name])
        gene = columns["gene"] if codes is None else codes.gene.take(columns["gene"])
        return CellPoints(
            cells=self.cells,
            starts=self.starts,
            outlines=unpack(self.outlines),
            nuclei=unpack(self.nuclei),
            samples=self.samples,
            x=columns["x"],
            y=columns["y"],
            z=columns.get("z"),
            gene=gene.astype(np.uint16, copy=False),
            in_nucleus=columns.get("in_nucleus"),
        )


class Codes:
    """What the input's codes stand for in a fit. Each is -1 for a cell or gene not in use."""

    def __init__(self, plan: Plan, planned: Integers, n_cells: int, gene: Integers) -> None:
        self.n_blocks, self.gene = len(plan), gene.astype(np.int32)
        self.place, self.block = np.full((2, n_cells), -1, np.int32)
        self.place[planned] = np.arange(len(planned))
        self.block[planned] = np.repeat(np.arange(len(plan)), np.diff(plan.starts))

    def by_block(self, batch: Batch) -> tuple[Indices, NDArray[np.int64]]:
        """The rows in use, block by block, and where each block starts among them."""
        cell, gene = frozen(batch["cell"]), frozen(batch["gene"])
        cursor, rows = np.zeros(self.n_blocks + 2, np.int64), np.empty(len(cell), np.int32)
        _order_rows(cell, gene, self.block, self.gene, cursor, rows)
        return rows[: cursor[-1]], cursor[:-1]


class RowsInMemory:
    """Leaves the rows where they are, which may be the caller's own table, and indexes them."""

    def __init__(self, batches: Sequence[Batch], codes: Codes, run: Mapper) -> None:
        self._codes = codes
        self._indexed = list(zip(batches, run(codes.by_block, batches), strict=True))

    def points(self, block: int, index: BlockIndex) -> CellPoints:
        pieces = (
            (batch, rows[starts[block] : starts[block + 1]])
            for batch, (rows, starts) in self._indexed
            if starts[block + 1] > starts[block]
        )
        return index.gather(pieces, self._codes)


class RowsOnDisk:
    """Writes each block's rows together, as records with the cell's place and the gene's row."""

    def __init__(
        self,
        batches: Sequence[Batch],
        codes: Codes,
        sizes: NDArray[np.int64],
        file: RawFile,
        run: Mapper,
    ) -> None:
        types = {
            name: np.result_type(*{batch[name].dtype for batch in batches}) for name in batches[0]
        }
        widest_first = sorted(
            (types | {"gene": np.dtype("u2")}).items(), key=lambda f: -f[1].itemsize
        )
        self.file, self.dtype = file, np.dtype(widest_first, align=True)
        self.offsets = np.cumsum([0, *sizes]) * self.dtype.itemsize
        ends = self.offsets[:-1].tolist()
        groups = _in_groups(batches, max(SORTED_ROWS, LEAST_PIECE * len(sizes)))
        with progress_bar("Sorting molecules", int(sizes.sum())) as advance:
            for records, starts in run(lambda group: self._sort(group, codes), groups):
                for block in np.flatnonzero(np.diff(starts)).tolist():
                    piece = records[starts[block] : starts[block + 1]]
                    file.write(ends[block], piece)
                    ends[block] += piece.nbytes
                advance(len(records))

    def _sort(self, group: Sequence[Batch], codes: Codes) -> tuple[NDArray[np.uint8], Integers]:
        cell, gene = (np.concatenate([batch[name] for batch in group]) for name in ("cell", "gene"))
        rows, starts = codes.by_block({"cell": cell, "gene": gene})
        records = np.zeros(len(cell), self.dtype)
        records["cell"], records["gene"] = codes.place.take(cell, mode="clip"), codes.gene[gene]
        del cell, gene
        for name in group[0].keys() - {"cell", "gene"}:
            np.concatenate([batch[name] for batch in group], out=records[name])
        # Moving whole records misses the cache once for each row, and not for each column.
        return records.view(np.uint8).reshape(len(records), -1).take(rows, axis=0), starts

    def points(self, block: int, index: BlockIndex) -> CellPoints:
        return _read_block(self.file, int(self.offsets[block]), self.dtype, index)

    def share(self, indexes: Iterable[BlockIndex]) -> list["SharedBlock"]:
        """Add every block's index to the file, so that the file is all that a worker needs."""
        stored = [self.file.append(index.to_bytes()) for index in indexes]
        self.file.sync()
        return [
            SharedBlock(Path(self.file.name), offset, self.dtype, (index.offset, index.shape[0]))
            for offset, index in zip(self.offsets[:-1].tolist(), stored, strict=True)
        ]


@dataclass(frozen=True)
class SharedBlock:
    """Where a block lies in a file. Calling it reads the block, in any process that sees it."""

    path: Path
    offset: int
    dtype: np.dtype[np.void]
    index: tuple[int, int]  # offset and size

    def __call__(self) -> CellPoints:
        file = RawFile.open(self.path)
        index = BlockIndex.from_bytes(file.read(*self.index))
        return _read_block(file, self.offset, self.dtype, index)


def _read_block(
    file: RawFile, offset: int, dtype: np.dtype[np.void], index: BlockIndex
) -> CellPoints:
    records = np.asarray(StoredArray(file, offset, dtype, (int(index.starts[-1]),)))
    batch = {name: records[name] for name in dtype.names or ()}
    return index.gather([(batch, np.arange(len(records), dtype=np.int32))], None)


def _in_groups(batches: Sequence[Batch], n_rows: int) -> Iterator[Sequence[Batch]]:
    lengths = [batch["cell"].shape[0] for batch in batches]
    labels = (np.cumsum(lengths) - 1) // n_rows
    for group in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(labels)) + 1):
        yield batches[group[0] : group[-1] + 1]


def sum_by_cell(
    batches: Iterable[Batch], values: NDArray[np.int64], n_cells: int
) -> NDArray[np.int64]:
    """For each cell, the sum over its molecules of their gene's value."""
    sums = np.zeros(n_cells, np.int64)
    for batch in batches:
        _add_values(frozen(batch["cell"]), frozen(batch["gene"]), values, sums)
    return sums


@compiled
def _add_values(cell: Integers, gene: Integers, values: Integers, sums: Integers) -> None:
    for row in range(len(cell)):
        if cell[row] >= 0:
            sums[np.uint32(cell[row])] += values[np.uint32(gene[row])]


@compiled
def _order_rows(
    cell: Integers,
    gene: Integers,
    blocks: Integers,
    genes: Integers,
    cursor: Integers,
    rows: Integers,
) -> None:
    """A counting sort of the rows in use by block. `cursor[b]` ends at the start of block b."""
    for row in range(len(cell)):
        block = blocks[np.uint32(cell[row])] if cell[row] >= 0 else -1
        if block >= 0 and genes[np.uint32(gene[row])] >= 0:
            cursor[np.uint32(block + 2)] += 1
    for index in range(1, len(cursor)):
        cursor[index] += cursor[index - 1]
    for row in range(len(cell)):
        block = blocks[np.uint32(cell[row])] if cell[row] >= 0 else -1
        if block >= 0 and genes[np.uint32(gene[row])] >= 0:
            rows[np.uint64(cursor[np.uint32(block + 1)])] = row
            cursor[np.uint32(block + 1)] += 1


@compiled
def _take_slots(places: Integers, first: int, cursor: Integers) -> None:
    """Replace each row's place in the plan by the next free slot of its cell."""
    for row in range(len(places)):
        cell = np.uint32(places[row] - first)
        places[row] = cursor[cell]
        cursor[cell] += 1


@compiled
def _move(values: np.ndarray, rows: Integers, slots: Integers, target: np.ndarray) -> None:
    for index in range(len(rows)):
        target[np.uint32(slots[index])] = values[np.uint32(rows[index])]
