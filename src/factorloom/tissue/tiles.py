"""Pieces of a section that hold whole cells: tiles with a margin, and a sample to learn from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.compiling import compiled
from factorloom.progress import progress_bar
from factorloom.randomness import uniform_of
from factorloom.streaming.held import Batch, Held
from factorloom.streaming.shelf import SharedArray
from factorloom.tissue.layout import CELL, FARTHEST, REACH, ROW, UNIT, Floats, Integers, Layout

# A tile's molecules, and their number times the types', which its memory follows.
TILE_MOLECULES, TILE_VALUES = 500_000, 8_000_000
# The tiles' edges are quantiles of the positions of about this many molecules.
SURVEYED = 200_000
# The sample is of squares with this side. Cells this near a square's edge may lack neighbours.
SQUARE, BORDER = 16 * UNIT, 2 * UNIT
CELLS_PER_LABEL = 50


@dataclass(frozen=True)
class Section:
    """The molecules of an input, and what is known of its cells, in order of name."""

    held: Held
    layout: Layout
    labels: Integers  # the types that the user gave; -1 for a cell without
    shapes: Sequence[NDArray[np.object_]]  # packed outlines, of cells and of nuclei

    @property
    def counts(self) -> Integers:
        return self.held.by_cell[self.held.cells]


@dataclass(frozen=True)
class Tile:
    """Some cells, in rising order, with all their molecules and the unassigned ones among them."""

    pieces: Sequence[Any]  # of the molecules' records; they may be on disk
    cells: Integers
    anchors: Integers
    labels: Integers
    shapes: Sequence[NDArray[np.object_]]
    placing: Floats  # (cells, 3): the origin and scale that take the shapes to the plane
    # The tile answers for the cells, and unassigned molecules, from its low corner up to its high.
    low: tuple[int, int] = (-2 * FARTHEST, -2 * FARTHEST)
    high: tuple[int, int] = (2 * FARTHEST, 2 * FARTHEST)

    @classmethod
    def of(cls, section: Section, pieces: Sequence[Any], cells: Integers, *box: Any) -> "Tile":
        layout, codes = section.layout, section.layout.codes[cells]
        placing = np.column_stack([layout.origin[codes, :2], layout.scale[codes, 0]])
        shapes = [each[cells] for each in section.shapes]
        return cls(
            pieces, cells, layout.anchors[cells], section.labels[cells], shapes, placing, *box
        )

    @property
    def size(self) -> int:
        return sum(piece.shape[0] for piece in self.pieces)

    def owns(self, x: Integers, y: Integers) -> NDArray[np.bool_]:
        return (x >= self.low[0]) & (x < self.high[0]) & (y >= self.low[1]) & (y < self.high[1])


def sample_tile(section: Section, n_cells: int, seed: int, unassigned: bool) -> Tile:
    """The cells, about this many, that lie in randomly chosen squares."""
    layout = section.layout
    lots = _lots(layout.anchors, seed)
    limit = np.sort(lots)[n_cells] if n_cells < len(lots) else 1.0
    # A rare type that the user named must not be left to chance.
    cells, labelled = lots <= limit, np.flatnonzero(section.labels >= 0)
    rank = pd.Series(lots[labelled]).groupby(section.labels[labelled]).rank("first")
    cells[labelled[rank <= CELLS_PER_LABEL]] = True
    by_code = np.append(cells, unassigned)[layout.cell]

    def chosen(batch: Batch) -> Integers:
        records = layout.records(batch, np.flatnonzero(by_code.take(batch["cell"])))
        if limit == 1 or not unassigned:
            return records
        outside, kept = np.flatnonzero(records[:, CELL] < 0), np.ones(len(records), bool)
        kept[outside] = _lots(records[outside, :2], seed) <= limit
        return records[kept]

    pieces = list(section.held.backend.run(chosen, section.held.batches))
    return Tile.of(section, pieces, np.flatnonzero(cells))


def well_inside(x: Integers, y: Integers) -> NDArray[np.bool_]:
    """Whether anchors are far enough inside a square of the sample to have all their neighbours."""
    return ((x + BORDER) % SQUARE >= 2 * BORDER) & ((y + BORDER) % SQUARE >= 2 * BORDER)


def _lots(anchors: Integers, seed: int) -> Floats:
    across, down = (anchors[:, axis].astype(np.int64) // SQUARE for axis in (0, 1))
    return uniform_of(((across << 32) + down).view(np.uint64), seed)


def cut_tiles(section: Section, n_types: int) -> tuple[list[Tile], Integers]:
    """Tiles that answer for every molecule once, and their edges.

    Each also holds all within `REACH` of its own, so no result depends on where the edges lie.
    """
    held, layout = section.held, section.layout
    n_molecules, starts = int(held.lengths.sum()), np.cumsum(held.lengths) - held.lengths
    n_tiles = -(-n_molecules // min(TILE_MOLECULES, TILE_VALUES // n_types))
    across, down = _edges(section, n_tiles, n_molecules // SURVEYED + 1)
    boxes = [
        ((left, bottom), (right, top))
        for (left, right), column in zip(pairwise(across.tolist()), down.tolist(), strict=True)
        for bottom, top in pairwise(column)
    ]
    cluster, shelf = held.backend.cluster, held.shelf()
    file = None if cluster is None else cluster.empty_file()
    pieces: list[list[Any]] = [[] for _ in boxes]
    sort = partial(_sorted_by_tile, layout, across, down)
    with progress_bar("Cutting tiles", n_molecules) as advance:
        for parts, length in zip(
            held.backend.run(sort, held.batches, starts), held.lengths, strict=True
        ):
            for tile, part in parts:
                pieces[tile].append(
                    shelf.keep(part) if file is None else SharedArray.of(file, part)
                )
            advance(length)
    if file is not None:
        file.sync()
    cells: list[Any] = [None] * len(boxes)
    for tile, members in _by_tile(layout.anchors, across, down):
        cells[tile] = members
    tiles = [
        Tile.of(section, own, np.empty(0, np.intp) if members is None else members, *box)
        for own, members, box in zip(pieces, cells, boxes, strict=True)
        if own
    ]
    return tiles, np.append(across, down)


def _edges(section: Section, n_tiles: int, stride: int) -> tuple[Integers, Integers]:
    """The edges of columns with equal numbers of molecules, and of the tiles in each."""
    layout, n_columns = section.layout, int(np.sqrt(n_tiles))
    some = [
        layout.anchors_of(layout.records(batch, np.arange(0, length, stride)))
        for batch, length in zip(section.held.batches, section.held.lengths, strict=True)
        if n_tiles > 1
    ]
    x, y = np.concatenate([layout.anchors[:1], *some]).T

    def quantiles(values: Integers, n_parts: int) -> Integers:
        inner = np.quantile(np.append(values, y[0]), np.arange(1, n_parts) / n_parts)
        return np.concatenate([[-2 * FARTHEST], inner, [2 * FARTHEST]]).astype(np.int64)

    across, n_rows = quantiles(x, n_columns), -(-n_tiles // n_columns)
    down = [quantiles(y[(x >= left) & (x < right)], n_rows) for left, right in pairwise(across)]
    return across, np.array(down)


def _sorted_by_tile(
    layout: Layout, across: Integers, down: Integers, batch: Batch, start: int
) -> list[tuple[int, Integers]]:
    records = layout.records(batch, np.arange(batch["cell"].shape[0]))
    records[:, ROW] += start
    by_tile = _by_tile(layout.anchors_of(records), across, down)
    return [(tile, records.take(rows, axis=0)) for tile, rows in by_tile]


def _by_tile(anchors: Integers, across: Integers, down: Integers) -> Iterator[tuple[int, Integers]]:
    """Each tile's number, and the anchors within reach of it."""
    cursor = np.zeros(len(down) * (down.shape[1] - 1) + 1, np.int64)
    _list_rows(anchors, across, down, cursor[1:], np.empty(0, np.int32))
    starts = np.cumsum(cursor)
    rows = np.empty(starts[-1], np.int32)
    _list_rows(anchors, across, down, starts[:-1].copy(), rows)
    for tile in np.flatnonzero(cursor[1:]).tolist():
        yield tile, rows[starts[tile] : starts[tile + 1]]


@compiled
def _list_rows(anchors: Any, across: Any, down: Any, cursor: Any, rows: Any) -> None:
    """Advance the cursor of each tile that an anchor reaches and, given room, list it there."""
    n_columns, n_rows = len(down), down.shape[1] - 1
    for row in range(len(anchors)):
        x, y = anchors[row, 0], anchors[row, 1]
        # Counting edges has no branches to mispredict, unlike a binary search.
        column = 0
        for edge in range(1, n_columns):
            column += across[edge] <= x - REACH
        while column < n_columns and across[column] <= x + REACH:
            place = 0
            for edge in range(1, n_rows):
                place += down[column, edge] <= y - REACH
            while place < n_rows and down[column, place] <= y + REACH:
                tile = column * n_rows + place
                if len(rows):
                    rows[cursor[tile]] = row
                cursor[tile] += 1
                place += 1
            column += 1
