"""A tile's molecules, their places in cells, and sums over each one's neighbours.

Molecule j counts for molecule i by K_ij = (1 - d_ij^2 / R^2)^2 within the radius R. A molecule is
never its own neighbour, nor is another detection of it, so its gene does not predict itself.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.compiling import WIDE, compiled, load_wide, positive, store
from factorloom.polygons import Polygons, from_shapes, signed_distances, starts_of, unpack
from factorloom.tissue.layout import CELL, FARTHEST, REACH, ROW, UNIT, Floats, Integers, Tile, X, Y

# A cell is cut into a core, a cap above it and one below, and eight parts around them.
N_PARTS = 11
# The core's radius and half height, over the root mean squares of the cell's.
CORE_RADIUS, CORE_HEIGHT = 0.8, 1.1
# How much a molecule outside the nucleus counts towards its cell's middle.
CYTOPLASM_WEIGHT = 0.25

# Columns of a table that are summed at once.
COLUMNS = 4
# The radius is such that a typical molecule's K sum to this: about 40 neighbours in 3-D.
WEIGHT, WIDEST = 9.0, 1.5
# Molecules of one gene within this share of the radius, in the plane, may be one detected twice.
REPEAT = 0.1
# A bound on the work for one molecule, which only a heap of molecules at one spot reaches.
MOST_NEAR = 8192


@dataclass(frozen=True)
class Points:
    """Molecules strip by strip, from left to right. Lengths as floats are in cell radii.

    `cell` indexes the tile's cells. Unassigned molecules have the number after the last, so an
    array by cell has one more entry, for them.
    """

    height: int  # of a strip
    x: Integers
    y: Integers
    z: Integers
    gene: Integers
    cell: Integers
    row: Integers
    anchor_x: Integers
    anchor_y: Integers
    in_nucleus: NDArray[np.bool_]
    inside: Floats  # the distance to the cell's outline, negative beyond it; 0 without one
    labels: Integers  # by cell

    @classmethod
    def of(cls, tile: Tile, height: int) -> "Points":
        records = np.concatenate([np.asarray(piece) for piece in tile.pieces])
        keys = (records[:, Y].astype(np.int64) // height << 32) + records[:, X] + FARTHEST
        order = np.argsort(keys)
        records = records.take(order, axis=0)
        _break_ties(keys.take(order), records)
        x, y, z, gene, number, row = np.ascontiguousarray(records.T)
        codes, numbers = pd.factorize(number)
        n_cells = len(tile.cells)
        cell = np.where(numbers < 0, n_cells, np.searchsorted(tile.cells, numbers)).take(codes)
        anchor_x, anchor_y = (
            np.where(number < 0, own, np.append(centre, np.int32(0)).take(cell))
            for own, centre in zip((x, y), tile.anchors.T, strict=True)
        )
        inside, in_nucleus = _within_shapes(tile, cell, x, y)
        in_nucleus |= gene & 1 > 0
        labels = np.append(tile.labels, -1)
        return cls(
            height, x, y, z, gene >> 1, cell, row, anchor_x, anchor_y, in_nucleus, inside, labels
        )

    @property
    def n_cells(self) -> int:
        return len(self.labels) - 1

    def by_cell(self, values: np.ndarray | None = None) -> NDArray[Any]:
        return np.bincount(self.cell, values, self.n_cells + 1)

    def spread(self, by_cell: Floats) -> Floats:
        """Each molecule's cell's value."""
        return by_cell.astype(np.float32).take(self.cell)

    def moments(self, weights: Floats) -> Floats:
        """(4, cells): the sum of the weights, and of the weights times each of `offsets`."""
        return _moments(self.cell, weights.astype(np.float32), self.offsets, len(self.labels)).T

    @cached_property
    def even_moments(self) -> Floats:
        return self.moments(np.ones(len(self.cell), np.float32))

    @cached_property
    def counts(self) -> Floats:
        return np.maximum(self.by_cell(), 1)

    @cached_property
    def strips(self) -> tuple[Integers, Integers]:
        """The number of each strip that has molecules, and where each starts."""
        strip = self.y // self.height
        starts = np.flatnonzero(np.diff(strip, prepend=strip[0] - 1, append=strip[-1] + 1))
        return strip[starts[:-1]], starts

    @cached_property
    def offsets(self) -> Floats:
        """(3, molecules): from the middle of the cell, which is drawn towards its nucleus."""
        weights = np.where(self.in_nucleus, np.float32(1), np.float32(CYTOPLASM_WEIGHT))
        offsets = np.array([self.x - self.anchor_x, self.y - self.anchor_y, self.z], np.float32)
        offsets *= (self.cell < self.n_cells) * np.float32(1 / UNIT)
        sums = _moments(self.cell, weights, offsets, len(self.labels)).T
        middles = (sums[1:] / np.maximum(sums[0], CYTOPLASM_WEIGHT)).astype(np.float32)
        return offsets - middles.take(self.cell, axis=1)

    @cached_property
    def squares(self) -> tuple[Floats, Floats]:
        """The squared offsets in the plane, and in depth."""
        dx, dy, dz = self.offsets
        return dx * dx + dy * dy, dz * dz

    @cached_property
    def mean_squares(self) -> tuple[Floats, Floats]:
        """The means of `squares` in each molecule's cell."""
        across, deep = (self.spread(self.by_cell(each) / self.counts) for each in self.squares)
        return across, deep

    @cached_property
    def part(self) -> Integers:
        """The number of each molecule's cell times `N_PARTS`, plus its part of that cell."""
        (dx, dy, dz), (across, deep), (width, depth) = self.offsets, self.squares, self.mean_squares
        # A flat cell has eight sectors in place of four above and four below.
        upper = np.where(depth > 0, dz > 0, abs(dx) > abs(dy)).view(np.int8)
        around = 3 + (dx > 0).view(np.int8) + 2 * (dy > 0).view(np.int8) + 4 * upper
        cap = (deep > CORE_HEIGHT**2 * depth) * (1 + upper)
        return self.cell * N_PARTS + np.where(across < CORE_RADIUS**2 * width, cap, around)


def sum_by(keys: Integers, values: np.ndarray, shape: tuple[int, int]) -> Floats:
    """The sum of the values at each flat position of a matrix."""
    return np.bincount(keys, values, shape[0] * shape[1]).reshape(shape).astype(float, copy=False)


def _within_shapes(
    tile: Tile, cell: Integers, x: Integers, y: Integers
) -> tuple[Floats, NDArray[np.bool_]]:
    """How far inside its cell's outline each molecule is, and whether it is in the nucleus's."""
    inside = np.zeros((2, len(cell)), np.float32)
    if any(pd.notna(shapes).any() for shapes in tile.shapes):
        starts = starts_of(cell, len(tile.cells) + 1)[:-1]
        rows = np.argsort(cell.astype(np.min_scalar_type(len(tile.cells))), kind="stable")
        rows = rows[: starts[-1]]
        own = cell[rows]
        across, down = (
            (axis[rows] - centre[own]).astype(np.float32) / UNIT
            for axis, centre in zip((x, y), tile.anchors.T, strict=True)
        )
        for distances, packed in zip(inside, tile.shapes, strict=True):
            shapes = from_shapes(unpack(packed))
            placing, anchors = tile.placing[shapes.owners], tile.anchors[shapes.owners]
            steps = (shapes.edges - np.tile(placing[:, :2], 2)) * placing[:, 2:]
            placed = Polygons((steps - np.tile(anchors, 2)) / UNIT, shapes.starts)
            distances[rows] = (
                signed_distances(placed, starts, across, down) * (shapes.sizes > 0)[own]
            )
    return inside[0], inside[1] > 0


@compiled
def _moments(cell: Integers, weights: Floats, offsets: Floats, n_cells: int) -> Floats:
    sums = np.zeros((n_cells, 4))
    for row in range(len(cell)):
        own, weight = np.uint64(cell[row]), weights[row]
        sums[own, 0] += weight
        sums[own, 1] += weight * offsets[0, row]
        sums[own, 2] += weight * offsets[1, row]
        sums[own, 3] += weight * offsets[2, row]
    return sums


@compiled
def _break_ties(keys: Integers, records: Integers) -> None:
    """Sort records of one key by their other columns, as the sort left them in any order."""
    for start in range(1, len(keys)):
        at = start
        while at > 0 and keys[at] == keys[at - 1]:
            column = Y
            while column < CELL and records[at, column] == records[at - 1, column]:
                column += 1
            if records[at, column] >= records[at - 1, column]:
                break
            for each in range(ROW + 1):
                records[at, each], records[at - 1, each] = records[at - 1, each], records[at, each]
            at -= 1


@dataclass(frozen=True)
class Kernel:
    radius: float  # in cell radii
    depth_scale: float  # what a cell's half height counts for, in cell radii

    @property
    def steps(self) -> int:
        return max(round(self.radius * UNIT), 1)


def strip_height(counts: Integers) -> int:
    """About the kernel's radius, for cells with these numbers of molecules."""
    per_area = np.average(counts, weights=counts) / np.pi
    return int(np.clip(1.4 * np.sqrt(3 * WEIGHT / np.pi / per_area), 0.02, WIDEST) * UNIT)


def kernel_for(points: Points, queries: Integers, depth_scale: float) -> Kernel:
    """The kernel that gives the median of these molecules neighbours of `WEIGHT` in all."""
    radius = points.height / UNIT
    for _ in range(3):
        table = np.empty((len(points.x), 0), np.float32)
        weight = np.median(neighbour_sums(points, queries, Kernel(radius, depth_scale), table)[1])
        radius = min(radius * (WEIGHT / max(float(weight), 1)) ** 0.4, WIDEST)
    return Kernel(float(radius), depth_scale)


def neighbour_sums(
    points: Points, queries: Integers, kernel: Kernel, table: Floats
) -> tuple[Floats, Floats, Floats]:
    """For rising `queries`: sum_j K_ij table_j, sum_j K_ij, and the same over i's own cell.

    The first is (columns, queries). The table has a multiple of `COLUMNS` columns.
    """
    sums = np.empty((table.shape[1] + 2, len(queries) + WIDE), np.float32)
    _add_neighbours(_search(points, kernel), points.cell, queries, table, sums)
    sums = sums[:, : len(queries)]
    return sums[:-2], sums[-2], sums[-1]


def nearest_cells(
    points: Points, queries: Integers, kernel: Kernel, types: Integers, wanted: NDArray[np.bool_]
) -> tuple[Integers, Floats]:
    """For each query, the other cell of a wanted type with the largest sum of K, and that sum.

    `types` is by cell, and `wanted` is (queries, types). Without such a cell, the sum is 0.
    """
    cells, weights = np.zeros(len(queries), np.intp), np.zeros(len(queries), np.float32)
    _choose_cells(_search(points, kernel), points.cell, queries, types, wanted, cells, weights)
    return cells, weights


class _Search(NamedTuple):
    x: Integers
    y: Integers
    z: Integers
    anchor_x: Integers
    anchor_y: Integers
    gene: Integers
    strips: Integers
    starts: Integers
    height: int
    radius: int
    depth_scale: float


def _search(points: Points, kernel: Kernel) -> _Search:
    positions = points.x, points.y, points.z, points.anchor_x, points.anchor_y, points.gene
    (strips, starts), deep = points.strips, float(kernel.depth_scale)
    return _Search(*positions, strips, starts, points.height, kernel.steps, deep)


@compiled
def _kernel_values(
    search: _Search,
    queries: Integers,
    first: int | np.intp,
    own: Floats,
    near: Integers,
    values: Floats,
) -> tuple[int, int]:
    """K between up to `WIDE` close queries of one strip, from the `first` on, and all near them.

    Returns the number of queries and of molecules `near`. `values` is (near, WIDE), flat.
    Coordinates are taken from the first query's, so that as floats they are still exact.
    """
    x, y, z, anchor_x, anchor_y, gene, strips, starts, height, radius, depth_scale = search
    i = queries[first]
    end = starts[np.searchsorted(starts, i, "right")]
    size, right, bottom, top = 0, x[i], y[i], y[i]
    while size < WIDE and first + size < len(queries):
        j = queries[first + size]
        if j >= end or x[j] - x[i] > 2 * radius:
            break
        for axis, values_of in enumerate((x, y, z, anchor_x, anchor_y, gene)):
            own[axis * WIDE + size] = values_of[j] - values_of[i]
        size, right, bottom, top = size + 1, x[j], min(bottom, y[j]), max(top, y[j])
    xs, ys, zs = load_wide(own, 0), load_wide(own, WIDE), load_wide(own, 2 * WIDE)
    across, down = load_wide(own, 3 * WIDE), load_wide(own, 4 * WIDE)
    genes, close = load_wide(own, 5 * WIDE), round(REPEAT * radius) ** 2 + 1
    flat, deep, n = 1 / radius**2, (depth_scale / radius) ** 2, 0
    for strip in range(np.searchsorted(strips, (bottom - radius) // height), len(strips)):
        if strips[strip] * height > top + radius:
            break
        row = x[starts[strip] : starts[strip + 1]]
        low = starts[strip] + np.searchsorted(row, x[i] - radius)
        high = starts[strip] + np.searchsorted(row, right + radius)
        for j in range(np.uint64(low), np.uint64(min(high, low + len(near) - n))):
            dx, dy, dz = xs - (x[j] - x[i]), ys - (y[j] - y[i]), zs - (z[j] - z[i])
            squared, other = dx * dx + dy * dy, genes - (gene[j] - gene[i])
            root = positive(1 - squared * flat - dz * dz * deep)
            # Each of these is 0, or a whole number that makes the value 0.
            repeat = positive(1 - other * other) * positive(close - squared)
            dx, dy = across - (anchor_x[j] - anchor_x[i]), down - (anchor_y[j] - anchor_y[i])
            beyond = positive(dx * dx - REACH**2) + positive(dy * dy - REACH**2)
            store(values, n * WIDE, positive(root * root - beyond - repeat))
            near[np.uint64(n)] = j
            n += 1
    return size, n


@compiled
def _add_neighbours(
    search: _Search, cell: Integers, queries: Integers, table: Floats, sums: Floats
) -> None:
    own, holders = np.zeros(6 * WIDE, np.float32), np.zeros(WIDE, np.float32)
    near, values = np.empty(MOST_NEAR, np.uint64), np.empty(MOST_NEAR * WIDE, np.float32)
    first, flat, stride, zeros = np.intp(0), sums.ravel(), sums.shape[1], load_wide(own, 0)
    while first < len(queries):
        size, n = _kernel_values(search, queries, first, own, near, values)
        for lane in range(size):
            holders[lane] = cell[queries[first + lane]]
        total, same, cells = zeros, zeros, load_wide(holders, 0)
        for k in range(n):
            value, other = load_wide(values, k * WIDE), cells - cell[near[k]]
            total, same = total + value, same + positive(value - other * other)
        store(flat, table.shape[1] * stride + first, total)
        store(flat, (table.shape[1] + 1) * stride + first, same)
        for column in range(0, table.shape[1], COLUMNS):
            a = b = c = d = zeros
            for k in range(n):
                value, row, at = load_wide(values, k * WIDE), near[k], np.uint64(column)
                a, b = a + value * table[row, at], b + value * table[row, at + np.uint64(1)]
                c = c + value * table[row, at + np.uint64(2)]
                d = d + value * table[row, at + np.uint64(3)]
            store(flat, column * stride + first, a)
            store(flat, (column + 1) * stride + first, b)
            store(flat, (column + 2) * stride + first, c)
            store(flat, (column + 3) * stride + first, d)
        first += size


@compiled
def _choose_cells(
    search: _Search,
    cell: Integers,
    queries: Integers,
    types: Integers,
    wanted: NDArray[np.bool_],
    cells: Integers,
    weights: Floats,
) -> None:
    own, by_cell = np.zeros(6 * WIDE, np.float32), np.zeros(len(types), np.float32)
    near, values = np.empty(MOST_NEAR, np.uint64), np.empty(MOST_NEAR * WIDE, np.float32)
    first = np.intp(0)
    while first < len(queries):
        size, n = _kernel_values(search, queries, first, own, near, values)
        for query in range(first, first + size):
            holder = cell[queries[query]]
            for k in range(n):
                source = cell[near[k]]
                if source != holder and types[source] >= 0 and wanted[query, types[source]]:
                    by_cell[source] += values[k * WIDE + query - first]
                    if by_cell[source] > weights[query]:
                        cells[query], weights[query] = source, by_cell[source]
            for k in range(n):
                by_cell[cell[near[k]]] = 0
        first += size
