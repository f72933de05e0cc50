"""An input's samples in one plane, and the tiles of whole cells into which it is cut.

Positions become whole numbers, so that distances are the same whichever tile computes them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from factorloom.compiling import compiled, frozen
from factorloom.parallel import uniform_of
from factorloom.progress import progress_bar
from factorloom.streaming import Batch, HeldMolecules, SharedArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Arrangement = Literal["touching", "apart", "stacked", "centred"]

# Steps in a unit, and the farthest position that leaves room for differences.
UNIT, FARTHEST = 1024, 1 << 29
# Molecules are neighbours only if their cells' centres are this close in x and in y.
REACH = 5 * UNIT
# The columns of a molecule's record. GENE holds twice the gene's number, plus 1 in the nucleus.
X, Y, Z, GENE, CELL, ROW = range(6)

# The shares of cells with another's centre inside them, above which fields of view are parted
# and, if that does not help, all cells are. In one section the share is at most a few percent.
OVERLAPPING_FIELDS, OVERLAPPING_CELLS = 0.05, 0.2
# Cells are apart if under this share of them touch, and of the molecules lie between them.
RARELY, TOUCHING = 0.1, 1.25
MOST_QUERIED = 5000

# A tile's molecules, and their number times the types', which its memory follows.
TILE_MOLECULES, TILE_VALUES = 500_000, 8_000_000
# The tiles' edges are quantiles of the positions of about this many molecules.
SURVEYED = 200_000
# The sample is of squares with this side. Cells this near a square's edge may lack neighbours.
SQUARE, BORDER = 16 * UNIT, 2 * UNIT
CELLS_PER_LABEL = 50


@dataclass(frozen=True)
class Layout:
    """Cells and genes are numbered in order of name.

    `origin`, `scale` and `cell` are indexed by a batch's cell codes, negative ones included.
    """

    origin: Floats  # (codes, 3)
    scale: Floats  # (codes, 2): of x and y, and of z; 0 for molecules that cannot be placed
    cell: Integers  # -1 for molecules in no cell
    gene: Integers  # by a batch's gene codes; -1 for a gene that no cell has
    codes: Integers  # each cell's code in a batch
    centres: Floats  # (cells, 2), in the input's units
    anchors: Integers  # (cells, 2): the centres in the plane
    arrangement: Arrangement

    def records(self, batch: Batch, rows: Integers) -> Integers:
        """(molecules, 6) for those of the rows that can be placed. ROW is the row of the batch."""
        x, y, gene, cell = (frozen(batch[name]) for name in ("x", "y", "gene", "cell"))
        z = frozen(batch.get("z", x))
        nucleus = frozen(batch.get("in_nucleus", np.zeros(len(x), np.int8)))
        records = np.empty((len(rows), 6), np.int32)
        tables = self.origin, self.scale, self.cell, self.gene
        return records[: _fill(rows, x, y, z, gene, cell, nucleus, *tables, records)]

    def anchors_of(self, records: Integers) -> Integers:
        """The centre of each molecule's cell, or its own position if it is in none."""
        cell = records[:, CELL, None]
        return np.where(cell < 0, records[:, :2], self.anchors.take(cell[:, 0], axis=0))


def lay_out(held: HeldMolecules) -> Layout:
    fields, field_of_code = held.source.fields
    field, counts = field_of_code[held.cells], held.by_cell[held.cells]
    low, high = _bounds(held)
    centres, halves = (low + high) / 2, (high - low) / 2
    radii = np.sqrt(halves[:, 0] * halves[:, 1])
    sample = fields.groupby(["input", "sample"]).ngroup().to_numpy()
    scale = _scales(sample[field], radii, halves[:, 2], counts, sample.max() + 1)[sample]
    radii *= scale[field, 0] / UNIT

    def arranged(frame: Integers) -> tuple[Floats, Floats, float, float]:
        origin = _origins(frame, field, centres, scale)
        at = (centres - origin[field]) * scale[field][:, [0, 0, 1]]
        return origin, at, *_contacts(at / UNIT, radii)

    origin, at, overlapping, touching = arranged(sample)
    if overlapping > OVERLAPPING_FIELDS and len(fields) > sample.max() + 1:
        own = fields.groupby(["input", "sample", "field"]).ngroup().to_numpy()
        origin, at, overlapping, touching = arranged(own)
    unassigned = 1 - counts.sum() / held.lengths.sum()
    arrangement: Arrangement = "touching" if max(touching, unassigned) > RARELY else "apart"
    cell_origin, field_scale = origin[field], scale
    if overlapping > OVERLAPPING_CELLS:
        spread = pd.DataFrame(at[:, :2]).groupby(field).std().median().max()
        arrangement = "stacked" if spread > UNIT else "centred"
        # Each cell then stands alone, out of reach of all others.
        at[:, :2] = 2 * REACH * np.column_stack(np.divmod(np.arange(len(at)), int(len(at) ** 0.5)))
        cell_origin[:, :2] = centres[:, :2] - at[:, :2] / scale[field, :1]
        field_scale = 0 * scale

    def by_code(of_cells: np.ndarray, of_fields: np.ndarray) -> NDArray[Any]:
        table = np.zeros((len(held.by_cell), *of_cells.shape[1:]), of_cells.dtype)
        table[held.cells] = of_cells
        return np.concatenate([table, of_fields[::-1]])

    return Layout(
        by_code(cell_origin, origin),
        by_code(scale[field], field_scale),
        held.cell_numbers,
        held.gene_numbers,
        held.cells,
        centres[:, :2],
        at[:, :2].clip(-FARTHEST, FARTHEST).astype(np.int32),
        arrangement,
    )


def _bounds(held: HeldMolecules) -> tuple[Floats, Floats]:
    """Each cell's least and greatest x, y and z. Unlike means, they do not depend on row order."""

    def of_batches(batches: list[Batch]) -> Floats:
        bounds = np.full((len(held.by_cell), 6), -np.inf)
        for batch in batches:
            x, y, cell = (frozen(batch[name]) for name in ("x", "y", "cell"))
            _widen(x, y, frozen(batch.get("z", x)), cell, bounds)
        return bounds

    halves = held.backend.run(of_batches, [held.batches[::2], held.batches[1::2]])
    bounds = np.maximum(*halves)[held.cells] * ([1, 1, "z" in held.batches[0]] * 2)
    return -bounds[:, :3], bounds[:, 3:]


def _scales(
    sample: Integers, radii: Floats, depths: Floats, counts: Integers, n_samples: int
) -> Floats:
    """(samples, 2): steps for each unit of x and of z. Samples may differ in their units."""
    in_sample = pd.Series(counts).groupby(sample)
    least = np.minimum(in_sample.mean(), in_sample.quantile(0.9)).reindex(sample).to_numpy()
    usual = (counts >= least) & (radii > 0)
    by_sample = pd.DataFrame({"radius": radii, "depth": depths})[usual].groupby(sample[usual])
    sizes = by_sample.agg({"radius": "median", "depth": "mean"}).reindex(range(n_samples))
    radius, depth = sizes.fillna(sizes.median()).fillna({"radius": 1, "depth": 0}).to_numpy().T
    return UNIT / np.column_stack([radius, np.where(depth > 0, depth, np.inf)])


def _origins(frame: Integers, field: Integers, centres: Floats, scale: Floats) -> Floats:
    """(fields, 3): origins that set the fields' frames side by side, out of each other's reach."""
    middles = pd.DataFrame(centres).groupby(frame[field]).median()
    origin = middles.reindex(frame).fillna(0).to_numpy(copy=True)
    n_frames = frame.max() + 1
    across = int(np.ceil(np.sqrt(n_frames)))
    farthest = np.abs((centres - origin[field])[:, :2] * scale[field, :1]).max()
    pitch = min(4 * farthest + 4 * REACH, FARTHEST / across)
    origin[:, :2] -= pitch * np.column_stack(np.divmod(frame, across)) / scale[:, :1]
    return origin


def _contacts(centres: Floats, radii: Floats) -> tuple[float, float]:
    """The shares of cells that have another's centre near their own, and that touch another."""
    tree = KDTree(centres, balanced_tree=False, compact_nodes=False)
    some = np.arange(0, len(centres), len(centres) // MOST_QUERIED + 1)
    distance, other = (each[:, 1] for each in tree.query(centres[some], 2))
    both = radii[some] + radii.take(other, mode="clip")
    return np.mean(distance < np.minimum(both / 4, 0.5)), np.mean(distance < TOUCHING * both)


@compiled
def _widen(x: Floats, y: Floats, z: Floats, cell: Integers, bounds: Floats) -> None:
    for row in range(len(cell)):
        if cell[row] >= 0:
            own = np.uint32(cell[row])
            a, b, c = np.float64(x[row]), np.float64(y[row]), np.float64(z[row])
            for at, value in enumerate((-a, -b, -c, a, b, c)):
                if value > bounds[own, at]:
                    bounds[own, at] = value


@compiled
def _fill(
    rows: Integers,
    x: Floats,
    y: Floats,
    z: Floats,
    gene: Integers,
    cell: Integers,
    nucleus: Integers,
    origin: Floats,
    scale: Floats,
    cell_number: Integers,
    gene_number: Integers,
    records: Integers,
) -> int:
    n = 0
    for row in rows:
        code, number = cell[row], gene_number[gene[row]]
        if number < 0 or scale[code, 0] == 0:
            continue
        for axis, value in enumerate((np.float64(x[row]), np.float64(y[row]), np.float64(z[row]))):
            steps = (value - origin[code, axis]) * scale[code, axis // 2]
            records[n, axis] = np.floor(min(max(steps, -FARTHEST), FARTHEST))
        records[n, GENE] = 2 * number + (nucleus[row] == 1)
        records[n, CELL], records[n, ROW] = cell_number[code], row
        n += 1
    return n


@dataclass(frozen=True)
class Section:
    """The molecules of an input, and what is known of its cells, in order of name."""

    held: HeldMolecules
    layout: Layout
    labels: Integers  # the types that the user gave; -1 for a cell without
    shapes: Sequence[NDArray[np.object_]]  # packed outlines, of cells and of nuclei

    @property
    def counts(self) -> Integers:
        return self.held.by_cell[self.held.cells]


@dataclass(frozen=True)
class Tile:
    """Some cells, in rising order, with all their molecules and the unassigned ones among them."""

    pieces: Sequence[ArrayLike]  # of the molecules' records; they may be on disk
    cells: Integers
    anchors: Integers
    labels: Integers
    shapes: Sequence[NDArray[np.object_]]
    placing: Floats  # (cells, 3): the origin and scale that take the shapes to the plane
    # The tile answers for the cells, and unassigned molecules, from its low corner up to its high.
    low: tuple[int, int] = (-2 * FARTHEST, -2 * FARTHEST)
    high: tuple[int, int] = (2 * FARTHEST, 2 * FARTHEST)

    @classmethod
    def of(
        cls, section: Section, pieces: Sequence[ArrayLike], cells: Integers, *box: tuple[int, int]
    ) -> "Tile":
        layout, codes = section.layout, section.layout.codes[cells]
        placing = np.column_stack([layout.origin[codes, :2], layout.scale[codes, 0]])
        shapes = [each[cells] for each in section.shapes]
        return cls(
            pieces, cells, layout.anchors[cells], section.labels[cells], shapes, placing, *box
        )

    @property
    def size(self) -> int:
        return sum(np.shape(piece)[0] for piece in self.pieces)

    def owns(self, x: Integers, y: Integers) -> NDArray[np.bool_]:
        return (x >= self.low[0]) & (x < self.high[0]) & (y >= self.low[1]) & (y < self.high[1])


def sample_tile(section: Section, n_cells: int, seed: int, unassigned: bool) -> Tile:
    """The cells, about this many, that lie in randomly chosen squares."""
    layout = section.layout
    draws = _square_draws(layout.anchors, seed)
    limit = np.sort(draws)[n_cells] if n_cells < len(draws) else 1.0
    # A rare type that the user named must not be left to chance.
    cells, labelled = draws <= limit, np.flatnonzero(section.labels >= 0)
    rank = pd.Series(draws[labelled]).groupby(section.labels[labelled]).rank("first")
    cells[labelled[rank <= CELLS_PER_LABEL]] = True
    by_code = np.append(cells, unassigned)[layout.cell]

    def chosen(batch: Batch) -> Integers:
        records = layout.records(batch, np.flatnonzero(by_code.take(batch["cell"])))
        if limit == 1 or not unassigned:
            return records
        outside, kept = np.flatnonzero(records[:, CELL] < 0), np.ones(len(records), bool)
        kept[outside] = _square_draws(records[outside, :2], seed) <= limit
        return records[kept]

    pieces = list(section.held.backend.run(chosen, section.held.batches))
    return Tile.of(section, pieces, np.flatnonzero(cells))


def well_inside(x: Integers, y: Integers) -> NDArray[np.bool_]:
    """Whether anchors are far enough inside a square of the sample to have all their neighbours."""
    return ((x + BORDER) % SQUARE >= 2 * BORDER) & ((y + BORDER) % SQUARE >= 2 * BORDER)


def _square_draws(anchors: Integers, seed: int) -> Floats:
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
    cluster, spill_buffer = held.backend.cluster, held.spill_buffer()
    file = None if cluster is None else cluster.empty_file()
    pieces: list[list[Any]] = [[] for _ in boxes]
    sort = partial(_sorted_by_tile, layout, across, down)
    with progress_bar("Cutting tiles", n_molecules) as advance:
        for parts, length in zip(
            held.backend.run(sort, held.batches, starts), held.lengths, strict=True
        ):
            for tile, part in parts:
                pieces[tile].append(
                    spill_buffer.keep(part) if file is None else SharedArray.of(file, part)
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
def _list_rows(
    anchors: Integers, across: Integers, down: Integers, cursor: Integers, rows: Integers
) -> None:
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
