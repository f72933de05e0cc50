"""Polygons of many cells at once: packing, repair, which holds a point, and how far off it is.

A packed shape is one ring: a letter for the type of float, and then each vertex's x and y. Shapes
with holes or pieces are few, and stay Shapely's among the packed ones. A ring of 25 vertices takes
a quarter of the memory of a Shapely polygon, and unlike a ragged array can be indexed and joined
by pandas.

Points and edges are ragged: those of cell i are `starts[i] : starts[i + 1]`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely import GeometryType

from factorloom.compiling import compiler, vectorised

OUTSIDE, IN_SEVERAL = -1, -2
_SHAPES_AT_ONCE = 20_000  # about 20 MB in Shapely
_SQUARES_PER_SHAPE = 16  # bounds a grid's memory where the shapes are few and far apart


def _pack_rings(xy: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rings of these sizes, in single precision if that loses nothing."""
    with np.errstate(over="ignore"):
        single = xy.astype(np.float32)
    if np.array_equal(single, xy):
        xy = single
    letter, values = xy.dtype.char.encode(), xy.tobytes()
    ends = 2 * xy.itemsize * sizes.cumsum()
    return np.fromiter((letter + values[a:b] for a, b in pairwise([0, *ends.tolist()])), object)


def pack(shapes: np.ndarray) -> np.ndarray:
    """Valid Shapely shapes, or None, as they are kept."""
    plain, packed = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON, shapes.copy()
    plain &= shapely.get_num_interior_rings(shapes) == 0
    rings = shapes[plain]
    packed[plain] = _pack_rings(shapely.get_coordinates(rings), shapely.get_num_coordinates(rings))
    return packed


def unpack(packed: np.ndarray) -> np.ndarray:
    """Shapely's shapes again. None stays None."""
    shapes, at = packed.copy(), np.flatnonzero(~shapely.is_valid_input(packed))
    letters = packed[at].astype("S1")
    for letter in np.unique(letters):
        chosen = at[letters == letter]
        rings = [ring[1:] for ring in packed[chosen]]
        xy = np.frombuffer(b"".join(rings), letter.decode()).reshape(-1, 2)
        edges = np.cumsum([0, *map(len, rings)]) // (2 * xy.itemsize)
        shapes[chosen] = shapely.from_ragged_array(
            shapely.GeometryType.POLYGON, xy.astype(float), (edges, np.arange(len(edges)))
        )
    return shapes


def in_turns(n_shapes: int) -> list[slice]:
    """As many shapes at a time as may be unpacked together. There is always a turn."""
    return [slice(at, at + _SHAPES_AT_ONCE) for at in range(0, n_shapes or 1, _SHAPES_AT_ONCE)]


def shape_rows(shapes: np.ndarray) -> pd.DataFrame:
    """The columns `shape` (packed; None if it has no area), `mended`, `nucleus` and `plane`."""
    shapes = shapes.copy()
    raised, invalid = shapely.has_z(shapes), ~shapely.is_valid(shapes)
    shapes[raised] = shapely.force_2d(shapes[raised])
    for _ in range(2):  # the first round can leave pieces that share a side
        shapes[invalid] = shapely.make_valid(
            shapes[invalid], method="structure", keep_collapsed=False
        )
    for at in np.flatnonzero(shapely.get_type_id(shapes) == GeometryType.GEOMETRYCOLLECTION):
        parts = shapely.get_parts(shapes[at])
        shapes[at] = shapely.union_all(parts[shapely.area(parts) > 0])
    usable = shapely.area(shapes) > 0
    shapes[~usable] = None
    return pd.DataFrame(
        {"shape": pack(shapes), "mended": invalid & usable, "nucleus": False, "plane": 0.0}
    )


def _fill(xy: np.ndarray, sizes: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """A shape for each owner 0, 1, ... of the rings of these sizes. A ring in another is a hole."""
    edges = np.append(0, np.cumsum(sizes))
    broken = sizes < 3
    broken[np.searchsorted(edges, np.flatnonzero(~np.isfinite(xy)) // 2, "right") - 1] = True
    if broken.any():
        xy, edges = xy[np.repeat(~broken, sizes)], np.append(0, np.cumsum(sizes[~broken]))
    shapes, owner = np.full(owner.max(initial=-1) + 1, None), owner[~broken]
    if len(owner):
        offsets = edges, np.arange(len(edges))
        rings = shapely.from_ragged_array(GeometryType.POLYGON, xy.astype(float), offsets)
        shapes[owner], shared = rings, np.bincount(owner)[owner] > 1
        inner = shapely.make_valid(rings[shared], method="structure", keep_collapsed=False)
        for at, parts in pd.Series(inner).groupby(owner[shared]).indices.items():
            parts = inner[parts]
            while half := len(parts) // 2:  # in pairs, as one by one is slow for many holes
                pairs = shapely.symmetric_difference(parts[:half], parts[-half:])
                parts = np.append(pairs, parts[half:-half])
            shapes[at] = parts[0]
    return shapes


def from_rings(shapes: Iterable[Iterable[ArrayLike]]) -> np.ndarray:
    """As `_fill`, from each shape's rings, and each ring's rows of x and y."""
    arrays = ([np.asarray(ring, float) for ring in rings] for rings in shapes)
    drawn = [[r[:, :2] for r in rings if len(r)] or [np.zeros((1, 2))] for rings in arrays]
    flat = [ring for rings in drawn for ring in rings]
    owner = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
    return _fill(np.concatenate([np.empty((0, 2)), *flat]), np.fromiter(map(len, flat), int), owner)


def trace(xy: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    """`shape_rows` for outlines of these sizes. Most are plainly valid, and need no Shapely."""
    plain = _are_stars(xy.astype(float).view(complex)[:, 0], sizes.cumsum())
    rest, rows = xy[np.repeat(~plain, sizes)], shape_rows(np.full(len(sizes), None))
    others = shape_rows(_fill(rest, *_split_rings(rest, sizes[~plain])))
    shapes, mended = _pack_rings(xy, sizes), np.zeros(len(sizes), bool)
    shapes[~plain], mended[~plain] = others["shape"], others["mended"]
    return rows.assign(shape=shapes, mended=mended)


@compiler(nogil=True)
def _are_stars(points: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Whether each ring goes once around its mean and never turns back, so cannot cross itself."""
    stars = np.zeros(len(ends), np.bool_)
    for at in range(len(ends)):
        ring = points[ends[at - 1] if at else 0 : ends[at]]
        middle, n_sides, n_forward, n_rounds = ring.mean(), 0, 0, 0
        for side in range(len(ring)):
            a, b = ring[side - 1] - middle, ring[side] - middle
            turn = b * a.conjugate()
            n_sides += a != b
            n_forward += (turn.imag > 1e-9 * abs(turn.real)) - (turn.imag < -1e-9 * abs(turn.real))
            n_rounds += a.imag < 0 <= b.imag
        stars[at] = abs(n_forward) == n_sides and n_rounds == 1
    return stars


def _split_rings(xy: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each ring's size and outline. An outline that closes and then goes on has further rings."""
    points, ends, later = xy.view(f"c{2 * xy.itemsize}")[:, 0], np.cumsum(sizes), []
    starts = ends - sizes
    returns = np.add.reduceat(points == np.repeat(points[starts], sizes), starts, dtype=int)
    for at in np.flatnonzero((returns > 1) & (points[ends - 1] != points[starts])):
        start, end = starts[at], ends[at]
        while len(closing := np.flatnonzero(points[start:end][3:-3] == points[start])):
            later.append(start := start + closing[0] + 4)
    firsts = np.sort(np.append(starts, later)).astype(np.intp)
    return np.diff(firsts, append=len(xy)), np.searchsorted(ends, firsts, "right")


def unite(packed: np.ndarray, group: np.ndarray) -> np.ndarray:
    """The union of the packed shapes in each of the groups 0, 1, ..."""
    packed, sizes = packed[np.argsort(group, kind="stable")], np.bincount(group)
    starts = np.cumsum(sizes) - sizes
    united = packed[starts]
    for size in np.unique(sizes[sizes > 1]):
        chosen = np.flatnonzero(sizes == size)
        members = packed[starts[chosen, None] + np.arange(size)]
        # A flat segmentation is often stored once for every plane.
        differ = np.flatnonzero((members[:, :1] != members[:, 1:]).any(axis=1))
        for turn in in_turns(len(differ)):
            shapes = unpack(members[differ[turn]].ravel()).reshape(-1, size)
            united[chosen[differ[turn]]] = pack(shapely.union_all(shapes, axis=1))
    return united


class Grid:
    """Finds the cell that holds a point, by listing the shapes that reach into each square.

    Shapes lie in layers, such as planes or images, and each layer has squares of its own.
    It is several times as fast as Shapely's STRtree, for which each point must be an object.
    """

    def __init__(self, packed: np.ndarray, cells: np.ndarray, layers: np.ndarray) -> None:
        turns = (_flatten(packed[turn]) for turn in in_turns(len(packed)))
        flat = map(np.concatenate, zip(*turns, strict=True))
        vertices, ends_ring, sizes, self.bounds, self.areas = flat
        self._shapes = self.bounds, cells, np.append(0, np.cumsum(sizes)), ends_ring, vertices
        low, high = self.bounds[:, :2], self.bounds[:, 2:]
        self.low, self.high = low.min(axis=0), high.max(axis=0)
        self.n_layers = layers.max() + 1

        # Squares of about half a cell's width, unless they would be too many.
        extent, most = self.high - self.low, _SQUARES_PER_SHAPE * len(packed) / self.n_layers
        typical = np.sqrt(np.mean((high - low).max(axis=1) ** 2)) / 2
        self._step = max(typical, np.sqrt(extent.prod() / most), extent.max() / most)
        self._size = (extent / self._step).astype(np.intp) + 1

        first = self._squares(low, layers)
        spans = self._steps(high) - self._steps(low) + 1
        counts = spans.prod(axis=1)
        shape = np.repeat(np.arange(len(packed)), counts)
        within = np.arange(len(shape)) - np.repeat(np.cumsum(counts) - counts, counts)
        across, down = np.divmod(within, spans[shape, 1])
        square = first[shape] + across * self._size[1] + down
        self._listed = shape[np.argsort(square, kind="stable")]
        # A further layer, which is empty, serves the points that are in none.
        self._starts = starts_of(square, (self.n_layers + 1) * self._size.prod())

    def locate(self, points: np.ndarray, layers: np.ndarray) -> NDArray[np.int32]:
        """The cell of each row of x and y, or OUTSIDE, or IN_SEVERAL. A layer may not exist."""
        layers = np.where((layers < 0) | (layers >= self.n_layers), self.n_layers, layers)
        squares = self._squares(points, layers)
        order = np.argsort(squares)  # neighbours in turn, so that their outlines stay in the cache
        cells, points = np.empty(len(points), np.int32), points.take(order, axis=0)
        cells[order] = _locate(points, squares[order], self._starts, self._listed, self._shapes)
        return cells

    def _steps(self, points: np.ndarray) -> np.ndarray:
        return np.clip((points - self.low) / self._step, 0, self._size - 1).astype(np.intp)

    def _squares(self, points: np.ndarray, layers: np.ndarray) -> np.ndarray:
        return self._steps(points) @ [self._size[1], 1] + layers * self._size.prod()


def _flatten(packed: np.ndarray) -> tuple[np.ndarray, ...]:
    """The vertices and which of them end a ring; and each shape's size, bounds and area."""
    shapes, several = unpack(packed), shapely.is_geometry(packed)  # few have several rings
    vertices, sizes = shapely.get_coordinates(shapes), shapely.get_num_coordinates(shapes)
    rings = shapely.get_num_coordinates(shapely.get_parts(shapely.boundary(shapes[several])))
    ends_ring = np.zeros(len(vertices), bool)
    ends_ring[np.flatnonzero(np.repeat(several, sizes))[np.cumsum(rings) - 1]] = True
    return vertices, ends_ring, sizes, shapely.bounds(shapes), shapely.area(shapes)


@compiler(nogil=True)
def _locate(
    points: np.ndarray,
    squares: np.ndarray,
    square_starts: np.ndarray,
    listed: np.ndarray,
    shapes: tuple[np.ndarray, ...],
) -> NDArray[np.int32]:
    bounds, cell, shape_starts, ends_ring, vertices = shapes
    cells = np.full(len(points), OUTSIDE, np.int32)
    for row in range(len(points)):
        x, y = points[row, 0], points[row, 1]
        for entry in range(square_starts[squares[row]], square_starts[squares[row] + 1]):
            shape = listed[entry]
            left, low, right, high = bounds[shape]
            if not (left <= x <= right and low <= y <= high):
                continue
            inside = False  # whether a ray to the right crosses an odd number of edges
            for at in range(shape_starts[shape], shape_starts[shape + 1] - 1):
                y0, y1 = vertices[at, 1], vertices[at + 1, 1]
                if (y0 > y) != (y1 > y) and not ends_ring[at]:
                    x0, x1 = vertices[at, 0], vertices[at + 1, 0]
                    inside ^= x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)
            if inside:
                alone = cells[row] == OUTSIDE or cells[row] == cell[shape]
                cells[row] = cell[shape] if alone else IN_SEVERAL
    return cells


@dataclass(frozen=True)
class Polygons:
    """One shape for each cell, perhaps empty, in pieces or with holes."""

    edges: NDArray[np.float64]  # (edges, 4): x and y of each edge's two ends
    starts: NDArray[np.int64]

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    @property
    def owners(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def where(self, chosen: NDArray[np.bool_], other: "Polygons") -> "Polygons":
        """These shapes for the chosen cells, and the other's for the rest."""
        mine, theirs = chosen[self.owners], ~chosen[other.owners]
        owners = np.concatenate([self.owners[mine], other.owners[theirs]])
        edges = np.concatenate([self.edges[mine], other.edges[theirs]])
        return Polygons(edges[np.argsort(owners, kind="stable")], starts_of(owners, len(chosen)))

    def total(self, by_edge: NDArray[np.float64]) -> np.ndarray:
        return np.bincount(self.owners, by_edge, len(self.sizes))

    def perimeters(self) -> NDArray[np.float64]:
        return self.total(np.hypot(*(self.edges[:, 2:] - self.edges[:, :2]).T))

    def areas(self) -> NDArray[np.float64]:
        x0, y0, x1, y1 = self.edges.T
        return np.abs(self.total((x1 - x0) * (y0 + y1 - 2 * y0[self.starts[self.owners]]))) / 2


def starts_of(owners: NDArray[np.integer], n_cells: int) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=n_cells))])


def from_shapes(shapes: NDArray[np.object_]) -> Polygons:
    """From Shapely polygons and multipolygons, with None for a cell that has none."""
    parts, part_owner = shapely.get_parts(shapes, return_index=True)
    rings, ring_part = shapely.get_rings(shapely.orient_polygons(parts), return_index=True)
    points, point_ring = shapely.get_coordinates(rings, return_index=True)
    joined = point_ring[1:] == point_ring[:-1]
    owners = part_owner[ring_part[point_ring[1:][joined]]]
    return Polygons(np.hstack([points[:-1], points[1:]])[joined], starts_of(owners, len(shapes)))


def signed_distances(
    shapes: Polygons, starts: NDArray[np.int64], x: NDArray[np.float32], y: NDArray[np.float32]
) -> NDArray[np.float32]:
    """The distance from each point to its cell's edge, positive inside; -100 without a shape."""
    nearest, sign = np.full_like(x, 1e4), np.full_like(x, -1)
    _nearest_edges(shapes.edges.astype(np.float32), shapes.starts, starts, x, y, nearest, sign)
    return sign * np.sqrt(nearest)


@vectorised
def _nearest_edges(
    edges: NDArray[np.float32],
    starts: NDArray[np.int64],
    point_starts: NDArray[np.int64],
    x: NDArray[np.float32],
    y: NDArray[np.float32],
    nearest: NDArray[np.float32],
    sign: NDArray[np.float32],
) -> None:
    """Lower each point's `nearest` to its squared distance to its cell's edges.

    Its `sign` is flipped for each edge that a ray from the point crosses.
    """
    zero, one = np.float32(0), np.float32(1)
    for cell in range(len(starts) - 1):
        first, last = np.uint64(point_starts[cell]), np.uint64(point_starts[cell + 1])
        for edge in range(starts[cell], starts[cell + 1]):
            ax, ay, by = edges[edge, 0], edges[edge, 1], edges[edge, 3]
            dx, dy = edges[edge, 2] - ax, by - ay
            inverse = one / max(dx * dx + dy * dy, np.float32(1e-30))
            for point in range(first, last):
                px, py = x[point] - ax, y[point] - ay
                along = min(max((px * dx + py * dy) * inverse, zero), one)
                gap_x, gap_y = px - along * dx, py - along * dy
                nearest[point] = min(nearest[point], gap_x * gap_x + gap_y * gap_y)
                spans = (ay > y[point]) != (by > y[point])
                crosses = spans & ((px * dy < py * dx) == (dy > zero))
                sign[point] *= -one if crosses else one
