"""Turning the molecules of some cells into a block, the unit of all fitting."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from factorloom.cells import kernels
from factorloom.cells.arrays import Flags, Floats, Integers, to_device
from factorloom.cells.geometry import extent
from factorloom.cells.geometry.extent import (
    Boxes,
    Extents,
    Shape,
    distance_grids,
    enclose,
    hull_gap,
)
from factorloom.cells.geometry.hulls import CellPoints, carve_bays, convex_hulls, shape_measures
from factorloom.cells.kernels import (
    DEPTH_STEPS,
    GENE_SHIFT,
    PADDING,
    PLANE_STEPS,
    X_SHIFT,
    Y_SHIFT,
    Keys,
    genes_of,
)
from factorloom.compiling import compiled
from factorloom.errors import InputError
from factorloom.polygons import Polygons, from_shapes

# Enough for top, middle and bottom. The cost of a fit in 3-D grows with it.
DEPTH_NODES = 5
# An empty disc is a bay, and no part of the cell, where half of it should hold this many molecules.
# By chance it would be empty with probability exp(-20).
_BAY_MOLECULES = 20
# The hull of fewer flagged molecules says little of the nucleus.
_LEAST_NUCLEAR_MOLECULES = 5

# Of each sample, in the search for repeated detections. 4,000 queries measure a share to 1%.
_SAMPLED_MOLECULES, _QUERIED_MOLECULES = 12_000, 4_000
# A molecule's nearest neighbours may be itself again; the later ones show what chance gives.
_NEAR, _FAR = 6, 12
# Repeated detections are left in where they affect less than this share of the molecules.
_LEAST_REPEATED = 0.02
# Repeats affect every gene: those with the fewest still have this share of the mean.
_LEAST_IN_ANY_GENE = 0.25
# A molecule that is detected again and again, each time with one probability, has a geometric
# number of repeats. Groups whose size varies this many times more are foci among single molecules.
_MOST_DISPERSED = 1.5
# A gene is alone in a cell if it has this share of the molecules.
ALONE = 0.9
# The repeats of such a gene are sought within half of this share of the cell's size, or of this
# many mean spacings of its molecules.
_REACH, _REACH_SPACINGS = 0.05, 4
# With more distinct values than this, z is taken to be continuous.
_MOST_PLANES = 200

MergeRepeats = Literal["auto"] | bool
_Cell = tuple[CellPoints, slice]
_Detections = tuple[Floats, NDArray[np.uint16]]  # a cell's positions and genes


@dataclass(frozen=True)
class Imaging:
    """How each sample was imaged, as its molecules show. Its units and instrument may differ."""

    # Detections of one gene within this distance are one molecule.
    repeat_radii: dict[int, float] = field(default_factory=dict)
    # Samples whose z is continuous have none.
    plane_spacings: dict[int, float] = field(default_factory=dict)
    # The step to which x and y were rounded.
    pixel_sizes: dict[int, float] = field(default_factory=dict)


def of_samples(values: dict[int, float], samples: NDArray[np.int64]) -> Floats:
    """The value of each cell's sample, or 0."""
    distinct, which = np.unique(samples, return_inverse=True)
    return np.array([values.get(sample, 0.0) for sample in distinct.tolist()])[which]


@dataclass(frozen=True)
class Block:
    """Cells of a like size, on grids of one shape."""

    cells: NDArray[np.int64]  # rows of the table of cells
    samples: NDArray[np.int64]
    keys: Keys  # (cells, slots), sorted, of which each cell fills the first `counts`
    counts: Integers
    shape: Shape
    quadrature: Floats  # (cells, nodes): q, the weights that average over the cell
    fill: Floats  # (cells,): the share of the box that the cell covers
    stretch: Floats  # (cells, 2): the log of the cell's size over the box's width and length
    place: Floats  # (cells, nodes), in the table of mean profiles
    to_nucleus: Floats  # (cells, rows, columns): as `extents.distance`; not positive if unknown
    extents: Extents
    measures: Floats  # (cells, SHAPE_MEASURES)
    n_strays: int
    n_repeats: int
    n_misplaced: int  # outlines that miss most of their cell's molecules, and were not used

    def to(self, device: str) -> Self:
        """The block with the arrays that a fit reads on "cpu" or "cuda"."""
        return replace(
            self,
            keys=to_device(self.keys, device),
            counts=to_device(self.counts, device),
            quadrature=to_device(self.quadrature, device),
            fill=to_device(self.fill, device),
            stretch=to_device(self.stretch, device),
            place=to_device(self.place, device),
        )

    @property
    def filled(self) -> Flags:
        return self.keys != PADDING

    def gene_counts(self, n_genes: int) -> NDArray[np.int64]:
        return np.bincount(genes_of(self.keys).ravel(), minlength=n_genes)[:n_genes]

    def keep(self, chosen: Flags) -> "Block":
        """The same cells with only the molecules in the chosen slots."""
        keys = np.sort(np.where(chosen, self.keys, PADDING), axis=1)
        counts = (keys != PADDING).sum(axis=1)
        return replace(self, keys=np.ascontiguousarray(keys[:, : counts.max()]), counts=counts)


def grid_side(molecules: ArrayLike) -> Floats:
    """Nodes along a side of a round cell's grid: more molecules can show finer detail."""
    return np.clip(3 * np.asarray(molecules) ** 0.25, 12, 64)


def prepare_block(points: CellPoints, imaging: Imaging, mark_nuclear: bool = False) -> Block | None:
    """Lay the cells on grids. Those that span no area are left out: None if that is all.

    With `mark_nuclear`, the lowest bit of a key says whether the molecule is flagged as nuclear.
    """
    n_given = len(points.x)
    points = points.without_strays(of_samples(imaging.plane_spacings, points.samples) == 0)
    n_strays = n_given - len(points.x)
    hulls = convex_hulls(points.x, points.y, points.starts)
    spanning = hulls.areas() > 1e-4 * hulls.perimeters() ** 2
    if not spanning.any():
        return None
    if not spanning.all():
        points = points.of_cells(spanning)
        hulls = convex_hulls(points.x, points.y, points.starts)

    outlines = from_shapes(points.outlines)
    extents, keys, misplaced = _lay_out(points, hulls, outlines, imaging, mark_nuclear)
    if misplaced.any():
        outlines = from_shapes(np.where(misplaced, np.array(None), points.outlines))
        extents, keys, _ = _lay_out(points, hulls, outlines, imaging, mark_nuclear)
    boxes, counts = extents.boxes, points.counts
    if (radii := of_samples(imaging.repeat_radii, points.samples)).any():
        _drop_repeats(keys, counts, radii[:, None] / boxes.sides)
        keys = np.ascontiguousarray(keys[:, : counts.max()])
    _, rows, columns = extents.distance.shape
    shape = (1 if points.z is None else DEPTH_NODES, rows, columns)
    quadrature, fill = extents.quadrature(shape[0])
    nuclei, nucleus_gap = _nuclei(points)
    edges = outlines.where(extents.outlined, hulls)
    gap = hull_gap(hulls, points.counts) * ~extents.outlined
    to_nucleus = distance_grids(nuclei, boxes, shape) + (nucleus_gap / boxes.size)[:, None, None]
    place = extent.places(extents.distance.astype(np.float32), to_nucleus)
    return Block(
        cells=points.cells,
        samples=points.samples,
        keys=keys,
        counts=counts,
        shape=shape,
        quadrature=quadrature,
        fill=fill,
        stretch=boxes.stretch(fill),
        place=np.tile(place.astype(np.float16).astype(np.float32), shape[0]),
        to_nucleus=to_nucleus.astype(np.float32),
        extents=extents,
        measures=shape_measures(edges, gap, extents.outlined, nuclei, nucleus_gap),
        n_strays=n_strays,
        n_repeats=len(points.x) - int(counts.sum()),
        n_misplaced=int(misplaced.sum()),
    )


def _lay_out(
    points: CellPoints, hulls: Polygons, outlines: Polygons, imaging: Imaging, mark_nuclear: bool
) -> tuple[Extents, Keys, Flags]:
    """The cells' extents and sorted keys, and whose outlines miss most of their molecules."""
    counts, outlined = points.counts, outlines.sizes > 0
    edges = outlines.where(outlined, hulls) if outlined.any() else hulls
    gap = hull_gap(hulls, counts)
    boxes = Boxes(*enclose(hulls, edges, 2 * gap * ~outlined), *_depths(points, imaging))
    shape = _grid_shape(points, boxes)
    size = boxes.size

    keys = np.full((len(counts), counts.max()), PADDING)
    occupied = np.zeros((len(counts), *shape[1:]), bool)
    _fill_keys(points, boxes, keys, occupied)
    if mark_nuclear:
        filled = keys != PADDING
        keys[filled] &= ~np.uint64(1)
        if points.in_nucleus is not None:
            keys[filled] |= points.in_nucleus == 1
    keys.sort(axis=1)

    distance = distance_grids(edges, boxes, shape)
    bay = np.sqrt(2 * _BAY_MOLECULES * hulls.areas() / counts / np.pi) / size
    spacing = boxes.sides[:, ::-1] / size[:, None] / (np.array(shape[1:]) - 1)
    carve_bays(distance, occupied, spacing, np.where(outlined, np.inf, bay), np.empty(shape[2]))

    outside: Floats = np.zeros(len(counts))
    height, decay = np.ones(len(counts)), gap / size
    if outlined.any():
        outside, beyond = _outside(keys, counts, distance)
        mass = outside / (1 - outside) * edges.areas() / edges.perimeters() / size
        decay = np.where(outlined, np.maximum(beyond, mass), decay)
        height = np.where(outlined, mass / decay, height)
    extents = Extents(
        boxes, distance.astype(np.float16), height.astype("f4"), decay.astype("f4"), outlined
    )
    return extents, keys, outlined & (outside > 0.5)


def _outside(keys: Keys, counts: Integers, distance: Floats) -> tuple[Floats, Floats]:
    """The share of each cell's molecules that lie outside it, and their mean distance."""
    n_cells, rows, columns = distance.shape
    inside = kernels.interpolate(keys, counts, (1, rows, columns), distance.reshape(n_cells, 1, -1))
    beyond = np.maximum(-inside[..., 0], 0)
    n_outside = np.count_nonzero(beyond, axis=1)
    return (n_outside + 0.5) / (counts + 1), (beyond.sum(axis=1) + 0.01) / (n_outside + 1)


def _grid_shape(points: CellPoints, boxes: Boxes) -> Shape:
    """One shape for the block, from its median count and its median ratio of length to width."""
    side = float(grid_side(np.median(points.counts)))
    # The edge of a nucleus needs a finer grid than a sparse cell would get.
    if points.has_nuclei:
        side = max(side, 18)
    elongation = min(np.median(boxes.sides[:, 0] / boxes.sides[:, 1]), 6) ** 0.3
    return 1, 2 * round(side / elongation / 2), 2 * round(side * elongation / 2)


def _depths(points: CellPoints, imaging: Imaging) -> tuple[Floats, Floats, NDArray[np.int64]]:
    """Each cell's floor, height and number of planes."""
    counts = points.counts
    if points.z is None:
        return np.zeros(len(counts)), np.ones(len(counts)), np.zeros_like(counts)
    low = np.minimum.reduceat(points.z, points.starts[:-1]).astype(float)
    span = np.maximum.reduceat(points.z, points.starts[:-1]) - low
    spacing = of_samples(imaging.plane_spacings, points.samples)
    pad = np.select([spacing > 0, span > 0], [spacing / 2, span / counts], 0.5)
    planes = np.rint((span + 2 * pad) / np.where(spacing > 0, spacing, np.inf))
    return low - pad, span + 2 * pad, planes.astype(np.int64)


def _nuclei(points: CellPoints) -> tuple[Polygons, Floats]:
    """Each nucleus's outline or else its molecules' hull, and how far past that it reaches."""
    n_cells = len(points.cells)
    nuclei, gap = from_shapes(points.nuclei), np.zeros(n_cells)
    if points.in_nucleus is not None and not nuclei.sizes.all():
        flagged = points.of_rows(points.in_nucleus == 1)
        hulls = convex_hulls(flagged.x, flagged.y, flagged.starts)
        from_flags = (nuclei.sizes == 0) & (flagged.counts >= _LEAST_NUCLEAR_MOLECULES)
        gap = from_flags * hull_gap(hulls, flagged.counts)
        nuclei = hulls.where(from_flags, nuclei)
    return nuclei, gap


def _fill_keys(points: CellPoints, boxes: Boxes, keys: Keys, occupied: Flags) -> None:
    """Fill each cell's row of `keys`, and mark the grid node nearest to each molecule."""
    frames = np.column_stack([boxes.corner, boxes.axis, boxes.sides, boxes.floor, boxes.height])
    z = np.empty(0) if points.z is None else points.z
    _pack(points.x, points.y, z, points.gene, points.starts, frames, keys, occupied)


@compiled
def _pack(
    x: Floats,
    y: Floats,
    z: Floats,
    gene: NDArray[np.uint16],
    starts: Integers,
    frames: Floats,
    keys: Keys,
    occupied: Flags,
) -> None:
    last_row, last_column = occupied.shape[1] - 1, occupied.shape[2] - 1
    for cell in range(len(frames)):
        x0, y0, cos, sin = frames[cell, 0], frames[cell, 1], frames[cell, 2], frames[cell, 3]
        per_length, per_width = PLANE_STEPS / frames[cell, 4], PLANE_STEPS / frames[cell, 5]
        floor, per_height = frames[cell, 6], (DEPTH_STEPS - 1) / frames[cell, 7]
        for slot in range(starts[cell + 1] - starts[cell]):
            row = np.uint64(starts[cell] + slot)
            dx, dy = x[row] - x0, y[row] - y0
            across = int((dx * cos + dy * sin) * per_length + 0.5)
            down = int((dy * cos - dx * sin) * per_width + 0.5)
            deep = int((z[row] - floor) * per_height + 0.5) if len(z) else 0
            keys[cell, slot] = (
                (np.int64(gene[row]) << GENE_SHIFT) | (across << X_SHIFT) | (down << Y_SHIFT) | deep
            )
            node_row = np.uint64((down * last_row + PLANE_STEPS // 2) // PLANE_STEPS)
            node_column = np.uint64((across * last_column + PLANE_STEPS // 2) // PLANE_STEPS)
            occupied[cell, node_row, node_column] = True


@compiled
def _drop_repeats(keys: Keys, counts: Integers, radii: Floats) -> None:
    """Keep one of each gene's detections within `radii` (cells, 2), as fractions of the sides."""
    mask = PLANE_STEPS - 1
    for cell in range(len(counts)):
        x_radius, y_radius = radii[cell, 0] * PLANE_STEPS, radii[cell, 1] * PLANE_STEPS
        if x_radius == 0:
            continue
        kept = 0
        for slot in range(counts[cell]):
            key, repeated = np.int64(keys[cell, slot]), False
            for earlier in range(kept - 1, -1, -1):
                other = np.int64(keys[cell, earlier])
                dx = (((key >> X_SHIFT) & mask) - ((other >> X_SHIFT) & mask)) / x_radius
                if key >> GENE_SHIFT != other >> GENE_SHIFT or dx > 1:
                    break
                dy = (((key >> Y_SHIFT) & mask) - ((other >> Y_SHIFT) & mask)) / y_radius
                if dx * dx + dy * dy <= 1:
                    repeated = True
                    break
            keys[cell, slot] = PADDING
            if not repeated:
                keys[cell, kept] = key
                kept += 1
        counts[cell] = kept


def estimate_imaging(
    blocks: Sequence[CellPoints], counted: Collection[int] = (), merge: MergeRepeats = "auto"
) -> Imaging:
    """Find each sample's repeated detections, imaging planes and pixels.

    In the `counted` samples, molecules at one place come from a row's count, and are all kept.
    """
    by_sample: dict[int, list[_Cell]] = defaultdict(list)
    # Cells are taken from each block in turn, so that the first few are of all sizes.
    for cell in range(max(len(points.cells) for points in blocks)):
        for points in blocks[::-1]:
            if cell < len(points.cells):
                rows = slice(points.starts[cell], points.starts[cell + 1])
                by_sample[int(points.samples[cell])].append((points, rows))
    flat = [cells for cells in by_sample.values() if all(map(_is_flat, cells))]
    # A sample of a few cells may lie in one plane by chance.
    if len(flat) == len(by_sample) or any(len(cells) >= 5 for cells in flat):
        raise InputError(
            "A fit in 3 dimensions needs z to vary within cells, and in "
            f"{'this input' if len(flat) == len(by_sample) else 'some samples'} it is constant. "
            "Fit with dimensions=2."
        )
    imaging = Imaging()
    for name, cells in by_sample.items():
        if step := _plane_spacing(cells):
            imaging.plane_spacings[name] = step
        if not (first := _first_cells(cells)):
            continue
        pixel = imaging.pixel_sizes[name] = _pixel_size(first)
        if merge and name not in counted:
            radius, like_repeats = _twins(first, pixel)
            if radius and (like_repeats or merge != "auto"):
                imaging.repeat_radii[name] = radius
    return imaging


def _is_flat(cell: _Cell) -> bool:
    points, rows = cell
    return points.z is not None and not np.ptp(points.z[rows])


def _plane_spacing(sample: Sequence[_Cell]) -> float:
    """The distance between imaging planes, or 0 if z is continuous or not used."""
    depths = np.concatenate([[], *(own.z[rows] for own, rows in sample if own.z is not None)])
    levels = np.unique(depths)
    if len(levels) < 2 or len(levels) > min(_MOST_PLANES, len(depths) / 10):
        return 0.0
    return float(np.median(np.diff(levels)))


def _pixel_size(cells: Sequence[_Detections]) -> float:
    """The least step between a typical cell's values of x."""
    steps = [np.diff(np.unique(places[:, 0])) for places, _ in cells]
    return float(np.median([step.min() if len(step) else 0 for step in steps]))


def _twins(cells: Sequence[_Detections], pixel: float) -> tuple[float, bool]:
    """The distance within which molecules have twins of their gene, or 0 if they have none.

    Also whether the twins look like repeated detections, and not like foci.
    """
    genes = [gene for _, gene in cells]
    n_leading = sum(np.unique(gene, return_counts=True)[1].max() for gene in genes)
    if n_leading >= ALONE * sum(map(len, genes)):
        return _twins_of_one_gene(cells, pixel)
    return _twins_among_genes(cells)


def _twins_among_genes(cells: Sequence[_Detections]) -> tuple[float, bool]:
    """In a smooth pattern, the nearest neighbour shares a molecule's gene as often as the tenth.

    Twins show as an excess among the very nearest.
    """
    stride = max(sum(len(gene) for _, gene in cells) // _QUERIED_MOLECULES, 1)
    trees, random = [], np.random.default_rng(0)
    for places, _ in cells:
        # Coordinates in whole pixels tie, and a tie must not favour the molecule or its gene.
        places = places + random.normal(0, 1e-7 * np.ptp(places, axis=0).max(), places.shape)
        trees.append(KDTree(places, balanced_tree=False, compact_nodes=False))

    def neighbours(k: int) -> tuple[Floats, Integers]:
        """The distances to k neighbours, and the genes of the molecule and of those."""
        found = [tree.query(tree.data[::stride], k + 1) for tree in trees]
        genes = [gene[rows] for (_, gene), (_, rows) in zip(cells, found, strict=True)]
        return np.vstack([distance[:, 1:] for distance, _ in found]), np.vstack(genes)

    # With many genes, the nearest neighbour alone can rule twins out.
    if np.equal(*neighbours(1)[1].T).mean() < _LEAST_REPEATED:
        return 0.0, False
    distance, gene = neighbours(_FAR)
    same = gene[:, 1:] == gene[:, :1]
    excess = same[:, :_NEAR] - same[:, _NEAR + 2 :].mean(axis=1, keepdims=True)
    nearest = excess[:, 0] - excess[:, _NEAR // 2 :].mean(axis=1)
    if nearest.mean() < max(_LEAST_REPEATED, 4 * nearest.std() / np.sqrt(len(nearest))):
        return 0.0, False
    near = distance[:, :_NEAR].ravel()
    order = np.argsort(near, kind="stable")
    # The radius ends where fewer than half of the same-gene pairs are more than chance gives.
    gain = np.cumsum((2 * excess - same[:, :_NEAR]).ravel()[order])
    radius = _with_margin(near[order[gain.argmax()]], near)

    n_twins = (same & (distance <= radius)).sum(axis=1)
    on_left = np.concatenate([np.arange(0, tree.n, stride) < tree.n / 2 for tree in trees])
    least = _least_twinned(gene[:, 0], n_twins > 0, on_left)
    in_every_gene = excess[least, 0].sum() > _LEAST_IN_ANY_GENE * excess[:, 0].mean() * least.sum()
    return radius, bool(in_every_gene) and not _are_foci(n_twins[least])


def _least_twinned(gene: Integers, twinned: Flags, on_left: Flags) -> Flags:
    """The molecules of the half of the genes with the fewest twins, in the cells' other halves."""
    chosen = np.zeros(len(gene), bool)
    _, gene = np.unique(gene, return_inverse=True)
    for half in (on_left, ~on_left):
        n_seen = np.bincount(gene, half)
        share = np.bincount(gene, half & twinned) / np.maximum(n_seen, 1)
        chosen |= ~half & (share <= np.median(share[n_seen > 0]))[gene]
    return chosen


def _twins_of_one_gene(cells: Sequence[_Detections], pixel: float) -> tuple[float, bool]:
    """With no other gene to compare with, twins show as pairs far denser than further out."""
    random = np.random.default_rng(0)
    spacings = [(np.sqrt(np.ptp(xy, axis=0).prod()), np.sqrt(len(xy))) for xy, _ in cells]
    reach = np.median([size * min(_REACH, _REACH_SPACINGS / n) for size, n in spacings])
    pairs, distances, n_molecules = [], [], 0
    for places, _ in cells:
        # Molecules that share a pixel by chance are spread over it again.
        places = places + random.uniform(0, pixel, places.shape)
        found = KDTree(places, balanced_tree=False).query_pairs(reach, output_type="ndarray")
        pairs.append(found + n_molecules)
        distances.append(np.hypot(*(places[found[:, 0]] - places[found[:, 1]]).T))
        n_molecules += len(places)
    distance = np.concatenate(distances)
    near = np.sort(distance[distance <= reach / 2])
    if not len(near):
        return 0.0, False
    # The ring beyond half the reach has three quarters of its area.
    by_chance = (len(distance) - len(near) + 1) * (near / reach) ** 2 / 0.75
    gain = np.arange(1, len(near) + 1) - 2 * by_chance
    last = gain.argmax()
    if 2 * gain[last] < max(_LEAST_REPEATED * n_molecules, 8 * np.sqrt(last + 1)):
        return 0.0, False
    radius = _with_margin(near[last], np.array(reach))
    n_twins = np.bincount(np.vstack(pairs)[distance <= radius].ravel(), minlength=n_molecules)
    return radius, not _are_foci(n_twins)


def _with_margin(radius: float, distances: Floats) -> float:
    """The margin takes in twins that all lie one fixed step apart, or at one place."""
    return max(1.02 * float(radius), 1e-3 * float(np.median(distances)))


def _are_foci(n_twins: Integers) -> bool:
    """With a geometric number of repeats of mean m, a detection has 2 m twins on average."""
    repeats = 1 / np.mean(1 / (1 + n_twins)) - 1
    return bool(n_twins.mean() > _MOST_DISPERSED * 2 * repeats)


def _first_cells(sample: Sequence[_Cell]) -> list[_Detections]:
    """The positions and genes of the first cells, in an order that the input's does not change."""
    found: list[_Detections] = []
    n_molecules = 0
    for points, rows in sample:
        x, y, gene = points.x[rows], points.y[rows], points.gene[rows]
        if len(gene) > _FAR:
            order = np.lexsort((gene, y, x))
            found.append((np.column_stack([x, y])[order], gene[order]))
            n_molecules += len(gene)
        if n_molecules >= _SAMPLED_MOLECULES:
            break
    return found
