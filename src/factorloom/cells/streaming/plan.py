"""Which cells go together in a block, and which of them the shared parameters are learned on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.geometry.blocks import grid_side
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.errors import InputError

# Molecules plus grid nodes: enough to hide Python's overhead, and few enough to stay in cache.
BLOCK_SIZE, GPU_BLOCK_SIZE = 100_000, 2_000_000
# Where there are plenty, blocks grow: threads then wait less often for Python's lock.
ENOUGH_BLOCKS, LARGE_BLOCK_SIZE = 8, 500_000
# With more values than this at a node of the plane, they grow less, so that memory stays the same.
USUAL_VALUES = 6
# Learning takes cells until it has all of these, or all the cells, but no more than the most.
LEARNING_MOLECULES, LEARNING_CELLS, LEARNING_PER_GENE = 200_000, 48, 300
MOST_LEARNING_CELLS = 10_000
# A group of cells, such as a sample or a cell type, gets this many of them if there is room.
LEARNING_PER_GROUP = 50
# A task takes this share of the blocks still to do, but no more than the most.
TASK_SHARE, MOST_TASK_BLOCKS = 1 / 16, 3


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
    # Every so-manyth cell, with like cells side by side, leaves no kind of cell to luck.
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
