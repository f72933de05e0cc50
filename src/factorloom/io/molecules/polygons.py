"""Vertices to valid polygons, a million at a time."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np
import shapely
from shapely import GeometryType

from factorloom.io.molecules.packing import in_turns, pack, pack_rings, unpack

# Up to here, comparing all pairs of sides is quicker than making a shape for Shapely to check.
_MOST_PLAIN_VERTICES = 100


def build_polygons(xy: np.ndarray, sizes: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """Polygons from rings of these sizes, and each ring's polygon, whose first ring is its shell.

    A ring that is too short or not finite collapses, and `repair` then removes it.
    """
    ring = np.repeat(np.arange(len(sizes)), sizes)
    broken = sizes < 3
    broken[ring[~np.isfinite(xy[:, 0] + xy[:, 1])]] = True
    if broken.any():
        xy = np.repeat(np.where(broken[ring, None], 0, xy), np.where(broken[ring], 3, 1), axis=0)
        ring = np.repeat(np.arange(len(sizes)), np.where(broken, 3 * sizes, sizes))
    order = np.argsort(polygon, kind="stable")
    return shapely.polygons(shapely.linearrings(xy, indices=ring)[order], indices=polygon[order])


def from_rings(rings: Iterable[Any], polygon: np.ndarray) -> np.ndarray:
    """As `build_polygons`, from each ring's own list of vertices."""
    arrays = [np.asarray(ring, float)[:, :2] if len(ring) else np.zeros((1, 2)) for ring in rings]
    if not arrays:
        return np.empty(0, object)
    return build_polygons(np.concatenate(arrays), np.array([len(a) for a in arrays]), polygon)


def trace_outlines(xy: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Packed shapes from outlines of these sizes, whether each was mended, and its outline.

    An outline that closes and then goes on has further rings: holes where they lie within its
    first ring, and otherwise pieces.
    """
    ends = np.cumsum(sizes)
    found = []
    for turn in in_turns(len(sizes)):
        first, some = ends[turn.start] - sizes[turn.start], sizes[turn]
        vertices, edges = xy[first : first + some.sum()].astype(float), np.append(0, some.cumsum())
        plain = _are_plain(vertices, edges)
        shapes, owner = pack_rings(vertices, edges)[plain], np.flatnonzero(plain)
        found.append((shapes, np.zeros(len(shapes), bool), turn.start + owner))
        if len(others := np.flatnonzero(~plain)):
            starts = np.cumsum(some[others]) - some[others]
            polygons, owner = _trace(vertices[np.repeat(~plain, some)], starts)
            polygons, mended = repair(polygons)
            found.append((pack(polygons), mended, turn.start + others[owner]))
    shapes, mended, owner = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(owner, kind="stable")
    return shapes[order], mended[order], owner[order]


@numba.njit(nogil=True, cache=True)
def _are_plain(xy: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Whether each outline is surely valid: one short ring, of which only neighbours touch."""
    plain = np.zeros(len(edges) - 1, np.bool_)
    ring = np.empty((_MOST_PLAIN_VERTICES + 1, 2))
    for outline in range(len(plain)):
        first, last, size = edges[outline], edges[outline + 1] - 1, 0
        if last - first < _MOST_PLAIN_VERTICES:
            for at in range(first, last + 1):
                before = at - 1 if at > first else last
                if xy[at, 0] != xy[before, 0] or xy[at, 1] != xy[before, 1]:
                    ring[size, 0], ring[size, 1] = xy[at, 0], xy[at, 1]
                    size += 1
            ring[size, 0], ring[size, 1] = ring[0, 0], ring[0, 1]
            plain[outline] = size > 3 and np.isfinite(ring[:size].sum()) and _is_simple(ring, size)
    return plain


@numba.njit(nogil=True, cache=True, inline="always")
def _is_simple(ring: np.ndarray, size: int) -> bool:
    for one in range(size - 2):
        a, b = complex(ring[one, 0], ring[one, 1]), complex(ring[one + 1, 0], ring[one + 1, 1])
        left, right = min(a.real, b.real), max(a.real, b.real)
        low, high = min(a.imag, b.imag), max(a.imag, b.imag)
        for other in range(one + 2, size - (one == 0)):
            c = complex(ring[other, 0], ring[other, 1])
            d = complex(ring[other + 1, 0], ring[other + 1, 1])
            near = (min(c.real, d.real) <= right) & (max(c.real, d.real) >= left)
            near &= (min(c.imag, d.imag) <= high) & (max(c.imag, d.imag) >= low)
            if near and not (
                _on_one_side(b - a, c - a, d - a) or _on_one_side(d - c, a - c, b - c)
            ):
                return False
    return True


@numba.njit(nogil=True, cache=True, inline="always")
def _on_one_side(line: complex, first: complex, second: complex) -> bool:
    """Whether both points lie on the same side of a line through 0, by more than any rounding."""
    first, second = first * line.conjugate(), second * line.conjugate()
    clear = abs(first.imag) > 1e-9 * abs(first.real) and abs(second.imag) > 1e-9 * abs(second.real)
    return clear and (first.imag > 0) == (second.imag > 0)


def _trace(xy: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ring_starts = np.sort(np.concatenate([starts, _later_starts(xy, starts)]))
    owner = np.searchsorted(starts, ring_starts, side="right") - 1
    sizes, polygon = np.diff(ring_starts, append=len(xy)), np.arange(len(ring_starts))
    polygons = build_polygons(xy, sizes, polygon)
    shell = np.searchsorted(owner, owner)
    holes = np.flatnonzero(shell != polygon)
    holes = holes[shapely.contains(repair(polygons[shell[holes]])[0], repair(polygons[holes])[0])]
    if not len(holes):
        return polygons, owner
    polygon[holes] = shell[holes]
    kept, polygon = np.unique(polygon, return_inverse=True)
    return build_polygons(xy, sizes, polygon), owner[kept]


def repair(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Valid flat (multi)polygons, None for whatever has no area, and which were mended."""
    shapes = shapes.copy()
    raised = shapely.has_z(shapes)
    shapes[raised] = shapely.force_2d(shapes[raised])
    invalid = ~shapely.is_valid(shapes)
    for _ in range(2):  # the first round can leave pieces that share a side
        shapes[invalid] = shapely.make_valid(
            shapes[invalid], method="structure", keep_collapsed=False
        )
    for at in np.flatnonzero(shapely.get_type_id(shapes) == GeometryType.GEOMETRYCOLLECTION):
        parts = shapely.get_parts(shapes[at])
        shapes[at] = shapely.union_all(parts[shapely.area(parts) > 0])
    usable = shapely.area(shapes) > 0
    shapes[~usable] = None
    return shapes, invalid & usable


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


def _later_starts(xy: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The vertices that follow a ring's return to its first vertex, within one outline."""
    points = np.ascontiguousarray(xy, float).view(complex)[:, 0]
    sizes = np.diff(starts, append=len(xy))
    returns = np.flatnonzero(points == np.repeat(points[starts], sizes))
    outline = np.searchsorted(starts, returns, side="right") - 1
    ends = starts + sizes
    early = (returns >= starts[outline] + 3) & (returns < ends[outline] - 3)
    found = []
    for at in np.unique(outline[early & (points[ends - 1] != points[starts])[outline]]):
        start, end = starts[at], ends[at]
        while len(closing := np.flatnonzero(points[start + 3 : end - 3] == points[start])):
            start += closing[0] + 4
            found.append(start)
    return np.array(found, np.intp)
