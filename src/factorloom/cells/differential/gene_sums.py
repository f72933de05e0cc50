"""Where each gene's molecules lie in a block of cells, as sums that add up over blocks.

Each test statistic comes with its first three cumulants under a *reference*: a random draw from
the cell's molecules, or an even spread over the cell. So no model is fitted and nothing is
shuffled. Equation numbers refer to docs/genes.md. Lengths are in roots of the cell's area.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from typing import Literal

import numpy as np
from scipy.ndimage import gaussian_filter

from factorloom.cells import kernels
from factorloom.cells.arrays import Flags, Floats, Integers, Summable
from factorloom.cells.geometry.blocks import ALONE, Block, Imaging, of_samples, prepare_block
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels import PADDING, PLANE_STEPS, X_SHIFT, Y_SHIFT, Keys
from factorloom.cells.settings import FEWEST_MOLECULES
from factorloom.compiling import compiled, vectorised
from factorloom.parallel import uniform_of
from factorloom.polygons import from_shapes, signed_distances

Against = Literal["auto", "others", "even"]

# A profile has five zones: the nucleus and four rings of equal width around it or, with no known
# nucleus, five rings that would have equal areas in a round cell.
N_ZONES = 5
# A protrusion reaches a quarter further from the centre than a round cell of the same area would.
PROTRUDING = 1.25 / np.sqrt(np.pi)
# Pairs of molecules are tested within these distances, and in tilings with this many tiles a side.
TESTED_RADII, TILES_A_SIDE = np.array([0.0125, 0.05]), (4, 8)
# In a crowded cell the distances shrink to hold this many molecules, which bounds the work.
MOST_NEIGHBOURS = 32
# Foci are sought at radii that double, up to that of a disc with a sixteenth of the cell's area.
FOCUS_RADII = np.sqrt(1 / 16 / np.pi) / 2.0 ** np.arange(4, -1, -1)
# In repeat radii: where one of several detections is kept, and where no pair is counted.
SPACED, UNPAIRED = 1.5, 2.0
# Points that stand for an even spread: at least so many, and so many for each molecule of a gene.
FEWEST_EVEN, EVEN_PER_MOLECULE = 256, 4
# The steps of Roberts's sequence, which fills a cube more evenly than random points do.
EVEN_STEPS = 1.2207440846057596 ** -np.arange(1.0, 4)
# Ranks are read from a histogram.
RANK_BINS = 128


@dataclass(frozen=True)
class RowSums:
    """Named sums, for only those rows that have molecules. A row is a gene in a group of cells."""

    rows: Integers  # rising
    sums: dict[str, Floats]  # each (rows, ...)

    def __add__(self, other: "RowSums") -> "RowSums":
        rows = np.union1d(self.rows, other.rows)
        mine, theirs = self.at(rows), other.at(rows)
        shared = {name: mine[name] + theirs[name] for name in mine.keys() & theirs.keys()}
        return RowSums(rows, mine | theirs | shared)

    def at(self, rows: Integers) -> dict[str, Floats]:
        """The sums of these rising rows, which include this one's."""
        if len(rows) == len(self.rows):
            return self.sums
        index = np.searchsorted(rows, self.rows)
        return {name: add_up(values, index, len(rows)) for name, values in self.sums.items()}

    def pooled(self, n_genes: int) -> "RowSums":
        """The sums of each gene over all groups."""
        if self.rows.max(initial=0) < n_genes:
            return self
        rows, index = np.unique(self.rows % n_genes, return_inverse=True)
        return RowSums(rows, {n: add_up(each, index, len(rows)) for n, each in self.sums.items()})


NO_SUMS = RowSums(np.empty(0, np.int64), {})


@dataclass(frozen=True)
class GeneSums(Summable):
    description: RowSums
    others: RowSums  # the tests against the cells' other molecules
    even: RowSums  # and against an even spread
    n_cells: int


@dataclass(frozen=True)
class Points:
    """Points of a block's cells, in order of cell and gene."""

    cell: Integers
    row: Integers
    x: Floats  # from the cell's centre, along its long side
    y: Floats
    depth: Floats  # from 0 to 1
    to_edge: Floats  # positive inside the cell
    from_nucleus: Floats  # negative inside it; from the cell's centre if no nucleus is known
    crowding: Floats  # the density of all molecules, from 0 to 1
    nuclear: Flags

    def take(self, chosen: Flags | Integers) -> "Points":
        index = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return Points(**{name: values[index] for name, values in vars(self).items()})

    def radius(self) -> Floats:
        """From 0 at the nucleus, or the centre, to 1 at the cell's edge."""
        outside = np.maximum(self.from_nucleus, 0)
        return outside / (outside + np.maximum(self.to_edge, 1e-6))

    def protruding(self) -> Flags:
        return self.x**2 + self.y**2 > PROTRUDING**2


class Cells:
    """The geometry of a block's cells."""

    def __init__(self, block: Block, flagged: Flags) -> None:
        self.block = block
        self.n = len(block.cells)
        depth, rows, columns = block.shape
        self.has_depth = depth > 1
        boxes = block.extents.boxes
        self.unit = boxes.size * np.sqrt(block.fill)
        self.sides = (boxes.sides / self.unit[:, None]).astype(np.float32)
        self.cover = block.quadrature.reshape(self.n, depth, -1).sum(axis=1).astype(np.float32)
        down, across = np.indices((rows, columns), np.float32).reshape(2, -1)
        self._node_shares = np.column_stack([across / (columns - 1), down / (rows - 1)])
        self.centre = (self.cover[:, :, None] * self._node_shares).sum(axis=1)

        scale = 1 / np.sqrt(block.fill[:, None], dtype=np.float32)
        to_nucleus = block.to_nucleus.reshape(self.n, -1)
        self.has_nucleus = to_nucleus.max(axis=1) > 0
        # Flags can say which molecules are nuclear and yet be too few to draw the nucleus.
        self.flagged = flagged
        density = kernels.count_at_nodes(block.keys, block.counts, (1, rows, columns))
        density = gaussian_filter(density.reshape(self.n, rows, columns), (0, 0.7, 0.7))
        density = density.reshape(self.n, -1)
        self._grids = np.stack(
            [
                block.extents.distance.reshape(self.n, -1) * scale,
                np.where(self.has_nucleus[:, None], -to_nucleus, 0) * scale,
                density / density.max(axis=1, keepdims=True),
            ],
            axis=1,
        )

    def locate(self, keys: Keys, first_rows: Integers, blur: Floats) -> Points:
        """The points of (cells, slots) keys, each moved at random in a square of side `blur`."""
        filled = keys != PADDING
        counts = filled.sum(axis=1)
        values = kernels.interpolate(keys, counts, (1, *self.block.shape[1:]), self._grids)[filled]
        cell, slot = np.nonzero(filled)
        keys = keys[filled]
        depth, down, across = kernels.positions_of(keys)
        points = self._points(cell, across, down, *np.ascontiguousarray(values.T[:3]))
        x, y = (uniform_of(keys + slot.astype(np.uint64), seed) - 0.5 for seed in (0, 1))
        return replace(
            points,
            row=first_rows[cell] + kernels.genes_of(keys),
            x=points.x + (blur[cell] * x).astype(np.float32),
            y=points.y + (blur[cell] * y).astype(np.float32),
            depth=depth,
            nuclear=(keys & 1).astype(bool),
        )

    @cached_property
    def nodes(self) -> Points:
        """The grids' nodes, whose weights are `cover`."""
        cell = np.repeat(np.arange(self.n), self.cover.shape[1])
        across, down = np.tile(self._node_shares.T, self.n)
        return self._points(cell, across, down, *self._grids.swapaxes(0, 1).reshape(3, -1))

    def mean(self, at_nodes: Floats | Flags) -> Floats:
        """The mean over each cell's area."""
        return (self.cover * at_nodes.reshape(self.n, -1)).sum(axis=1)

    def even_spread(self, numbers: Integers) -> Points:
        """Points spread evenly inside the cells, these numbers of them to a unit of area."""
        in_box = np.ceil(numbers / self.block.fill).astype(int)
        steps = np.arange(in_box.max())
        # Each cell starts elsewhere in the sequence, so that the cells' errors cancel.
        starts = [uniform_of(self.block.keys[:, 0], seed)[:, None] for seed in range(3)]
        shares = [
            (start + steps * step) % 1 for start, step in zip(starts, EVEN_STEPS, strict=True)
        ]
        across, down = ((share * PLANE_STEPS).astype(np.uint64) for share in shares[:2])
        keys = np.where(steps < in_box[:, None], across << X_SHIFT | down << Y_SHIFT, PADDING)
        points = self.locate(keys, np.zeros(self.n, int), np.zeros(self.n))
        depth = shares[2][keys != PADDING]
        planes = self.block.extents.boxes.planes[points.cell]
        in_planes = (np.floor(depth * planes) + 0.5) / np.maximum(planes, 1)
        return _inside(replace(points, depth=np.where(planes > 0, in_planes, depth)))

    def _points(
        self,
        cell: Integers,
        across: Floats,
        down: Floats,
        to_edge: Floats,
        from_nucleus: Floats,
        crowding: Floats,
    ) -> Points:
        x = (across - self.centre[:, 0][cell]) * self.sides[:, 0][cell]
        y = (down - self.centre[:, 1][cell]) * self.sides[:, 1][cell]
        from_nucleus = np.where(self.has_nucleus[cell], from_nucleus, np.sqrt(x**2 + y**2))
        depth = np.zeros_like(x)
        return Points(cell, cell, x, y, depth, to_edge, from_nucleus, crowding, from_nucleus < 0)


class Counts:
    """The entries of the sparse matrix of counts, rows by cells, and the sums over them."""

    def __init__(self, points: Points, n_cells: int) -> None:
        is_first = np.ones(len(points.row), bool)
        is_first[1:] = (points.row[1:] != points.row[:-1]) | (points.cell[1:] != points.cell[:-1])
        self.starts = np.append(np.flatnonzero(is_first), len(is_first))
        self.of_point = np.cumsum(is_first) - 1
        self.n = np.diff(self.starts).astype(float)
        self.cell, rows = points.cell[self.starts[:-1]], points.row[self.starts[:-1]]
        self.cell_totals = np.bincount(points.cell, minlength=n_cells)
        self.total = self.cell_totals[self.cell].astype(float)
        seen = np.bincount(rows) > 0
        self.rows = np.flatnonzero(seen)
        self.row = (np.cumsum(seen) - 1)[rows]
        self.row_of_point = self.row[self.of_point]

    def by_row(self, values: Floats, entries: Flags | slice = slice(None)) -> Floats:
        return add_up(values, self.row[entries], len(self.rows))

    def over_cells(self, weights: Floats, of_cells: Floats) -> Floats:
        """For each row, the sum over its entries of the weight times the cell's values."""
        return _weighted_sums(of_cells, self.cell, weights, self.row, len(self.rows))


def add_up(values: Floats, index: Integers, n: int) -> Floats:
    """The sums of the rows of `values` that share an index."""
    flat = values.reshape(len(index), prod(values.shape[1:]))
    sums = _weighted_sums(flat, np.arange(len(index)), np.ones(len(index)), index, n)
    return sums.reshape(n, *values.shape[1:])


def _weighted_sums(
    values: Floats, source: Integers, weights: Floats, target: Integers, n: int
) -> Floats:
    """A sparse matrix times `values`. SciPy's checks would take longer on a small block."""
    sums = np.zeros((n, values.shape[1]))
    _scatter(np.ascontiguousarray(values), source, weights, target, sums)
    return sums


@compiled
def _scatter(
    values: Floats, source: Integers, weights: Floats, target: Integers, sums: Floats
) -> None:
    for entry in range(len(source)):
        row, into, weight = np.uint64(source[entry]), np.uint64(target[entry]), weights[entry]
        for column in range(values.shape[1]):
            sums[into, column] += weight * values[row, column]


def gene_sums(
    imaging: Imaging, n_genes: int, groups: Integers, against: Against, given: CellPoints
) -> GeneSums | None:
    """All sums of a block. `groups` numbers the group of each cell of the input."""
    given = _with_flags(given)
    block = prepare_block(given, replace(imaging, repeat_radii={}), mark_nuclear=True)
    if block is None:
        return None
    assert given.in_nucleus is not None
    flagged = np.maximum.reduceat(given.in_nucleus, given.starts[:-1]) >= 0
    cells = Cells(block, flagged[np.isin(given.cells, block.cells)])
    repeat = of_samples(imaging.repeat_radii, block.samples) / cells.unit
    repeat[repeat > 0] += 2 / PLANE_STEPS  # the keys' rounding
    # Molecules that share a pixel would pass for foci, unless they are merged.
    pixel = of_samples(imaging.pixel_sizes, block.samples) / cells.unit * (repeat == 0)
    blur = np.maximum(pixel, 1 / PLANE_STEPS)
    detections = cells.locate(block.keys, groups[block.cells] * n_genes, blur)
    counts = Counts(detections, cells.n)
    detections = detections.take(_along_x(detections, counts.of_point))

    molecules, merged = detections, counts
    description = _zone_sums(cells, detections, counts)
    if repeat.any():
        molecules = detections.take(_spaced_out(detections, counts.of_point, SPACED * repeat))
        merged = Counts(molecules, cells.n)
        # Twins are the pairs in a disc, less those in a ring of the same area around it.
        radii = UNPAIRED * repeat[counts.cell, None] * np.sqrt([0, 1, 2])
        close = _pairs(detections.x, detections.y, counts.starts, radii)[0]
        description["twins"] = counts.by_row(2 * close[:, 0] - close[:, 1])
    description |= _shape_sums(cells, molecules, merged, UNPAIRED * repeat)

    others = even = NO_SUMS
    if against != "even":
        # Merging within genes thins abundant ones most, just where the cell is crowded. So
        # gradients keep every detection, and for pairs the genes play no part in what is kept.
        spaced, of_spaced = detections, counts
        if repeat.any():
            spaced = detections.take(_spaced_out(detections, detections.cell, SPACED * repeat))
            of_spaced = Counts(spaced, cells.n)
        others = gradients_against_others(cells, detections, counts, repeat == 0)
        others += patches_against_others(cells, spaced, of_spaced, UNPAIRED * repeat)
    if against != "others":
        chosen = (counts.n >= ALONE * counts.total) | (against == "even")
        description["alone"] = counts.by_row(merged.n * chosen)
        if chosen.any():
            inside = _inside(detections.take(chosen[counts.of_point]))
            merged_inside = _inside(molecules.take(chosen[merged.of_point]))
            even = against_even(cells, inside, merged_inside, UNPAIRED * repeat)
    return GeneSums(RowSums(counts.rows, description), others, even, cells.n)


def _with_flags(points: CellPoints) -> CellPoints:
    """With `in_nucleus` from the nuclei's outlines where the input has none, and else -1."""
    flags = np.full(len(points.x), -1, np.int8) if points.in_nucleus is None else points.in_nucleus
    if (flags < 0).any() and (nuclei := from_shapes(points.nuclei)).sizes.any():
        # Distances are found in single precision, so each cell is moved to the origin.
        origin = np.column_stack([points.x, points.y])[points.starts[:-1]]
        nuclei = replace(nuclei, edges=nuclei.edges - np.tile(origin, 2)[nuclei.owners])
        x, y = np.array([points.x, points.y]) - np.repeat(origin, points.counts, axis=0).T
        inside = signed_distances(nuclei, points.starts, x.astype("f4"), y.astype("f4")) > 0
        drawn = np.repeat(nuclei.sizes > 0, points.counts)
        flags = np.where(drawn & (flags < 0), inside, flags)
    return replace(points, in_nucleus=flags)


def _inside(points: Points) -> Points:
    """The points inside their cell, with the nucleus as it is drawn.

    Given the convex hull of an even spread, the points inside it are spread evenly too.
    """
    return replace(points, nuclear=points.from_nucleus < 0).take(points.to_edge > 1e-3)


# What describes a gene.


def _zone(cells: Cells, points: Points) -> Integers:
    """Each point's zone of the profile. Those of cells with no known nucleus come second."""
    radius = np.minimum(points.radius(), 0.999)
    around_nucleus = np.where(points.nuclear, 0, 1 + (radius * (N_ZONES - 1)).astype(int))
    around_centre = N_ZONES + (radius**2 * N_ZONES).astype(int)
    return np.where(cells.has_nucleus[points.cell], around_nucleus, around_centre)


def _partitions(cells: Cells, points: Points) -> dict[str, tuple[Integers, int]]:
    """Each point's part in several partitions of its cell, and their numbers of parts."""
    partitions = {
        "zones": (_zone(cells, points), 2 * N_ZONES),
        "nucleus": (np.where(cells.flagged[points.cell], ~points.nuclear, 2), 3),
        "protrusion": ((~points.protruding()).astype(int), 2),
    }
    if cells.has_depth:
        # The top, a middle plane, and the bottom.
        partitions["depth"] = (points.depth < 0.499).astype(int) + (points.depth < 0.501), 3
    return partitions


def _zone_sums(cells: Cells, points: Points, counts: Counts) -> dict[str, Floats]:
    """For each partition (rows, 3, parts): as found, as the other molecules, and as the area."""
    rest = counts.total - counts.n
    over_rest = counts.n / np.maximum(rest, 1) * (rest > 0)
    at_nodes, n_rows, sums = _partitions(cells, cells.nodes), len(counts.rows), {}
    for name, (part, n_parts) in _partitions(cells, points).items():
        tally = partial(_tally, n_parts)
        found = tally(counts.row_of_point, n_rows, part)
        others = counts.over_cells(over_rest, tally(points.cell, cells.n, part))
        others -= tally(counts.row_of_point, n_rows, part, over_rest[counts.of_point])
        area = tally(cells.nodes.cell, cells.n, at_nodes[name][0], cells.cover.ravel())
        if name == "nucleus":
            area *= cells.has_nucleus[:, None]
        if name == "depth":
            area[:] = 0.5, 0, 0.5
        even = counts.over_cells(counts.n, area)
        sums[name] = np.stack([found, np.maximum(others, 0), even], axis=1)
    return sums


def _tally(
    n_parts: int, index: Integers, n: int, part: Integers, weights: Floats | None = None
) -> Floats:
    return (
        np.bincount(index * n_parts + part, weights, n * n_parts).reshape(n, n_parts).astype(float)
    )


def _shape_sums(
    cells: Cells, points: Points, counts: Counts, unpaired: Floats
) -> dict[str, Floats]:
    """What shows foci and polarity, measured against the cell's area."""
    several = counts.n > 1
    n, cell = counts.n[several], counts.cell[several]
    points = points.take(several[counts.of_point])
    starts = np.append(0, np.cumsum(n)).astype(int)
    radii = np.maximum(np.append(0, FOCUS_RADII), unpaired[:, None])
    close = np.diff(_pairs(points.x, points.y, starts, radii[cell])[0], prepend=0)
    n_pairs = n * (n - 1) / 2
    ring_areas = np.pi * np.diff(radii**2)[cell]

    # Positions are taken from the centre of their zone, or a nucleus that lies to one side would
    # make its genes polar.
    nodes, cover = cells.nodes, cells.cover.ravel()
    of_node, of_point = (at.cell * 2 * N_ZONES + _zone(cells, at) for at in (nodes, points))
    area, x, y = (
        np.bincount(of_node, weights, cells.n * 2 * N_ZONES)[of_point]
        for weights in (cover, cover * nodes.x, cover * nodes.y)
    )
    x, y = points.x - x / (area + 1e-9), points.y - y / (area + 1e-9)
    moments = [cells.mean(product) for product in (nodes.x**2, nodes.x * nodes.y, nodes.y**2)]
    u, v = _whiten(x, y, *(moment[points.cell] for moment in moments))
    return {
        "molecules": counts.by_row(counts.n),
        "in_hulls": counts.by_row(counts.n * ~cells.block.extents.outlined[counts.cell]),
        "pairs": counts.by_row(n_pairs, several),
        "rings": counts.by_row(np.stack([close, n_pairs[:, None] * ring_areas], axis=1), several),
        "dipole": counts.by_row(_dipoles(u, v, starts)[0], several),
    }


# What tests a gene. Each statistic is (rows, statistics, 4): its value and three cumulants.


def gradients_against_others(
    cells: Cells, points: Points, counts: Counts, unrepeated: Flags
) -> RowSums:
    """The sums of scores, where a gene's n molecules are drawn from its cell's N."""
    n, total = counts.n, counts.total
    # Eq. 1: the factors of a draw without replacement.
    second = n * (total - n) / (total - 1)
    third = second * (total - 2 * n) / np.maximum(total - 2, 1)
    # Repeated detections would crowd themselves.
    scores = _scores(cells, points, points, with_crowding=unrepeated)
    return _gradients(counts, scores, scores, points.cell, second, third)


def patches_against_others(
    cells: Cells, points: Points, counts: Counts, unpaired: Floats
) -> RowSums:
    """The counts of pairs, under the same draw."""
    several = (counts.n > 1) & (counts.total >= FEWEST_MOLECULES)
    if not several.any():
        return NO_SUMS
    n, total, cell = counts.n[several], counts.total[several], counts.cell[several]
    paired = np.flatnonzero(several[counts.of_point])
    starts = np.append(0, np.cumsum(n)).astype(int)
    own, run = points.take(paired), np.repeat(np.arange(len(n)), np.diff(starts))
    radii = _tested_radii(counts.cell_totals, unpaired)
    order = _along_x(points, points.cell)
    cell_starts = np.append(0, np.cumsum(counts.cell_totals))
    degrees = list(_pairs(points.x[order], points.y[order], cell_starts, radii)[1])
    found = list(_pairs(own.x, own.y, starts, radii[cell])[0].T)
    for tile, n_tiles in _tilings(cells, points):
        in_cell = points.cell * n_tiles + tile
        degrees.append(np.bincount(in_cell)[in_cell] - 1)
        shared, sizes = np.unique(run * n_tiles + tile[paired], return_counts=True)
        found.append(np.bincount(shared // n_tiles, sizes * (sizes - 1) / 2))
    pairs = []
    for count, degree in zip(found, degrees, strict=True):
        edges = np.bincount(points.cell, degree)[cell] / 2
        paths = np.bincount(points.cell, degree * (degree - 1.0))[cell]
        pairs.append([count, *pair_cumulants(n, total, edges, paths)])
    pairs.append(_polarity(own, starts, points, cells.n, total))
    patches = counts.by_row(np.transpose(pairs, (2, 0, 1)), several)
    return RowSums(counts.rows, {"patches": patches})


def against_even(cells: Cells, detections: Points, points: Points, unpaired: Floats) -> RowSums:
    """Both kinds of statistic, where a gene's molecules are independent and spread evenly."""
    if not len(points.cell):
        return NO_SUMS
    counts = Counts(detections, cells.n)
    most = np.zeros(cells.n, int)
    np.maximum.at(most, counts.cell, counts.n.astype(int))
    numbers = np.maximum(EVEN_PER_MOLECULE * most, FEWEST_EVEN)
    even = cells.even_spread(numbers * (most > 0))
    area = np.maximum(np.bincount(even.cell, minlength=cells.n), 1) / numbers
    nowhere = np.zeros(cells.n, bool)
    scores, reference = (_scores(cells, each, even, nowhere) for each in (detections, even))
    gradients = _gradients(counts, scores, reference, even.cell, counts.n, counts.n)

    counts = Counts(points, cells.n)
    n = counts.n
    radii = _tested_radii(most, unpaired)[counts.cell]
    found = _pairs(points.x, points.y, counts.starts, radii)[0]
    # Near the edge a disc holds less of the cell, so this chance errs on the safe side.
    chance = np.pi * (radii[:, 1:] ** 2 - radii[:, :1] ** 2) / area[counts.cell, None]
    mean = chance * (n * (n - 1) / 2)[:, None]
    pairs = np.zeros((len(n), len(TESTED_RADII) + len(TILES_A_SIDE) + 1, 4))
    third = mean * (1 + 2 * chance * (n[:, None] - 2))
    pairs[:, : len(TESTED_RADII)] = np.stack([found, mean, mean, third], axis=2)
    pairs[:, -1] = np.transpose(_polarity(points, counts.starts, even, cells.n, np.inf * n))
    return gradients + RowSums(counts.rows, {"patches": counts.by_row(pairs)})


def _scores(cells: Cells, points: Points, reference: Points, with_crowding: Flags) -> Floats:
    """(points, scores), in the order of `gene_tests.GRADIENTS`."""

    def cosine(values: Callable[[Points], Floats]) -> Floats:
        ranks = _ranks(values(points), points.cell, values(reference), reference.cell, cells.n)
        return -np.cos(np.float32(np.pi) * ranks)

    def near(distance: Floats, at_nodes: Floats, where: Flags) -> Floats:
        """Falls from 1 to 0 over the nearest third of a strip with the same mean distance."""
        reach = 2 / 3 * cells.mean(np.maximum(at_nodes, 0) * where) / (cells.mean(where) + 1e-9)
        return np.clip(1 - distance / (reach + 1e-6)[points.cell], 0, 1)

    nodes = cells.nodes
    scores = np.zeros((8 if cells.has_depth else 6, len(points.x)), np.float32)
    scores[0] = cosine(lambda at: (1 + at.radius() + 2 * np.minimum(at.from_nucleus, 0)) / 2)
    scores[1] = points.nuclear
    scores[2] = near(points.from_nucleus, nodes.from_nucleus, ~nodes.nuclear) * ~points.nuclear
    scores[3] = near(points.to_edge, nodes.to_edge, np.ones_like(nodes.nuclear))
    scores[4] = points.protruding()
    if with_crowding.any():
        scores[5] = cosine(lambda at: at.crowding) * with_crowding[points.cell]
    if cells.has_depth:
        scores[6] = cosine(lambda at: at.depth)
        scores[7] = 2 * scores[6] ** 2 - 1
    return np.ascontiguousarray(scores.T)


def _gradients(
    counts: Counts, scores: Floats, reference: Floats, cell: Integers, second: Floats, third: Floats
) -> RowSums:
    """Eq. 1: the sums of the scores, from their moments in each `cell` of the reference."""
    n_cells = len(counts.cell_totals)
    size = np.maximum(np.bincount(cell, minlength=n_cells), 1)[:, None]
    mean = add_up(reference, cell, n_cells) / size
    centred = reference - mean.astype(np.float32).take(cell, axis=0)
    squares = centred * centred
    variance, skew = (add_up(each, cell, n_cells) / size for each in (squares, squares * centred))
    sums = [
        add_up(scores, counts.row_of_point, len(counts.rows)),
        counts.over_cells(counts.n, mean),
        counts.over_cells(second, variance),
        counts.over_cells(third, skew),
    ]
    detections = counts.by_row(counts.n)
    return RowSums(counts.rows, {"detections": detections, "gradients": np.stack(sums, axis=2)})


def pair_cumulants(
    n: Floats, total: Floats, edges: Floats, paths: Floats
) -> tuple[Floats, Floats, Floats]:
    """Eq. 2: of the edges of a graph that join n of its `total` nodes, drawn at random.

    `paths` is the sum over the nodes of d (d - 1), for degrees d.
    """
    two = n * (n - 1) / (total * (total - 1))
    three = two * (n - 2) / (total - 2)
    four = three * (n - 3) / (total - 3)
    mean = edges * two
    variance = mean + paths * three + (edges * (edges - 1) - paths) * four - mean**2
    variance = np.where(n < total, np.maximum(variance, 0), 0)
    # As for a negative binomial count, plus the triangles, of which there are at most paths / 6.
    excess = np.maximum(variance / np.maximum(mean, 1e-12) - 1, 0)
    return mean, variance, variance * (1 + 2 * excess) + paths * three * (1 - n / total) ** 3


def _polarity(
    points: Points, starts: Integers, reference: Points, n_cells: int, total: Floats
) -> list[Floats]:
    """Eq. 3: the sum over a gene's pairs of u_i . u_j, for whitened positions u."""
    size = np.maximum(np.bincount(reference.cell, minlength=n_cells), 1)
    x, y = reference.x, reference.y
    mean_x, mean_y, xx, xy, yy = (
        (np.bincount(reference.cell, values, n_cells) / size)[points.cell]
        for values in (x, y, x * x, x * y, y * y)
    )
    covariance = xx - mean_x**2, xy - mean_x * mean_y, yy - mean_y**2
    products, squares = _dipoles(
        *_whiten(points.x - mean_x, points.y - mean_y, *covariance), starts
    )
    n = np.diff(starts).astype(float)
    # In a draw without replacement the positions sum to 0, which these terms make up for.
    value = products + (n - 1) / (total - 2) * (squares - 2 * n) + n * (n - 1) / (total - 1)
    left = 1 - n / total
    variance = n * (n - 1) * left**2
    return [value, np.zeros_like(n), variance, 2 * (n - 1) * left * variance]


def _whiten(x: Floats, y: Floats, xx: Floats, xy: Floats, yy: Floats) -> tuple[Floats, Floats]:
    slope = xy / (xx + 1e-9)
    return x / np.sqrt(xx + 1e-9), (y - slope * x) / np.sqrt(np.maximum(yy - slope * xy, 1e-9))


def _dipoles(u: Floats, v: Floats, starts: Integers) -> tuple[Floats, Floats]:
    """For each run of points, the sum of the dot products of its pairs, and that of the squares."""
    run = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    sum_u, sum_v, squares = (add_up(each, run, len(starts) - 1) for each in (u, v, u * u + v * v))
    return (sum_u**2 + sum_v**2 - squares) / 2, squares


def _ranks(
    values: Floats, group: Integers, reference: Floats, its_group: Integers, n_groups: int
) -> Floats:
    """The share of its group's reference that lies below each value, all being from 0 to 1."""
    bins, its_bins = (
        np.clip(v * RANK_BINS, 0, RANK_BINS - 1).astype(np.uint8) for v in (values, reference)
    )
    ranks = np.empty(len(values), np.float32)
    _rank_bins(
        bins, group, its_bins, its_group, np.zeros((n_groups, RANK_BINS + 1), np.int32), ranks
    )
    return ranks


@compiled
def _rank_bins(
    bins: Integers,
    group: Integers,
    its_bins: Integers,
    its_group: Integers,
    below: Integers,
    ranks: Floats,
) -> None:
    for point in range(len(its_bins)):
        below[its_group[point], its_bins[point] + 1] += 1
    for row in below:
        for at in range(RANK_BINS):
            row[at + 1] += row[at]
    for point in range(len(bins)):
        own, at = group[point], bins[point]
        ranks[point] = (below[own, at] + below[own, at + 1]) / (2 * max(below[own, RANK_BINS], 1))


def _tilings(cells: Cells, points: Points) -> Iterator[tuple[Integers, int]]:
    """Each point's tile, and their number. Strips along x are cut along y, into equal counts."""
    cell = points.cell
    across = points.x / cells.sides[:, 0][cell] + cells.centre[:, 0][cell]
    down = points.y / cells.sides[:, 1][cell] + cells.centre[:, 1][cell]
    along = _ranks(across, cell, across, cell, cells.n)
    for side in TILES_A_SIDE:
        strip = (along * side).astype(int)
        group = cell * side + strip
        row = (_ranks(down, group, down, group, cells.n * side) * side).astype(int)
        yield strip * side + row, side * side


def _tested_radii(n_molecules: Integers, unpaired: Floats) -> Floats:
    """(cells, 1 + radii): the least distance of a pair, and then the radii."""
    largest = np.sqrt(MOST_NEIGHBOURS / np.pi / np.maximum(n_molecules, 1))
    radii = np.minimum(largest / TESTED_RADII[-1], 1)[:, None] * np.append(0, TESTED_RADII)
    return np.maximum(radii, unpaired[:, None])


def _along_x(points: Points, group: Integers) -> Integers:
    """The order by x within each group. No cell that has an area is 1,000 long."""
    return np.argsort(1000.0 * group + points.x)


def _spaced_out(points: Points, group: Integers, radii: Floats) -> Flags:
    """Keeps one of any points of a group that lie within their cell's radius."""
    order = _along_x(points, group)
    kept = np.ones(len(order), bool)
    _thin(points.x[order], points.y[order], group[order], radii[points.cell[order]], kept)
    chosen = np.empty_like(kept)
    chosen[order] = kept
    return chosen


@compiled
def _thin(x: Floats, y: Floats, group: Integers, radius: Floats, kept: Flags) -> None:
    for point in range(len(x)):
        for other in range(point - 1, -1, -1):
            dx, dy = x[point] - x[other], y[point] - y[other]
            if group[other] != group[point] or dx >= radius[point]:
                break
            if kept[other] and dx * dx + dy * dy < radius[point] ** 2:
                kept[point] = False
                break


def _pairs(x: Floats, y: Floats, starts: Integers, radii: Floats) -> tuple[Floats, Floats]:
    """The pairs beyond the first of `radii` (runs, 1 + radii), and within each of the others.

    Returns those of each run, (runs, radii), and of each point, (radii, points). The points of a
    run are in order of x.
    """
    x, y, radii = (each.astype(np.float32) for each in (x, y, radii))
    of_runs = np.zeros((radii.shape[1] - 1, len(radii)))
    of_points = np.zeros((len(of_runs), len(x)), np.float32)
    least, *others = np.ascontiguousarray(radii.T)
    for most, pairs, degrees in zip(others, of_runs, of_points, strict=True):
        _count_pairs(x, y, starts, least, most, pairs, degrees)
    return of_runs.T, of_points


@vectorised
def _count_pairs(
    x: Floats,
    y: Floats,
    starts: Integers,
    least: Floats,
    most: Floats,
    pairs: Floats,
    degrees: Floats,
) -> None:
    for run in range(len(pairs)):
        low, high, end = least[run] ** 2, most[run] ** 2, starts[run]
        for point in range(starts[run], starts[run + 1]):
            x0, y0, found = x[point], y[point], np.float32(0)
            while end < starts[run + 1] and x[end] - x0 <= most[run]:
                end += 1
            for other in range(np.uint64(point + 1), np.uint64(end)):
                square = (x[other] - x0) ** 2 + (y[other] - y0) ** 2
                close = np.float32((low <= square) & (square < high))
                degrees[other] += close
                found += close
            degrees[point] += found
            pairs[run] += found
