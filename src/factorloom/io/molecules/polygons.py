"""Vertices to valid polygons, a million at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely
from shapely import GeometryType

_OUTLINES_AT_ONCE = 50_000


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


def trace_outlines(xy: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Polygons from outlines of these sizes, and the outline that each polygon belongs to.

    An outline that closes and then goes on has further rings: holes where they lie within its
    first ring, and otherwise pieces.
    """
    edges = np.append(0, np.cumsum(sizes))
    polygons, owners = [], []
    for first in range(0, len(sizes), _OUTLINES_AT_ONCE):
        some = edges[first : first + _OUTLINES_AT_ONCE + 1]
        traced, owner = _trace(xy[some[0] : some[-1]].astype(float), some[:-1] - some[0])
        polygons.append(traced)
        owners.append(first + owner)
    return np.concatenate(polygons), np.concatenate(owners)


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


def repair(shapes: np.ndarray) -> tuple[np.ndarray, int]:
    """Valid flat (multi)polygons, None for whatever has no area, and how many were mended."""
    shapes = shapes.copy()
    raised = shapely.has_z(shapes)
    shapes[raised] = shapely.force_2d(shapes[raised])
    invalid = ~shapely.is_valid(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    for at in np.flatnonzero(shapely.get_type_id(shapes) == GeometryType.GEOMETRYCOLLECTION):
        parts = shapely.get_parts(shapes[at])
        shapes[at] = shapely.union_all(parts[shapely.area(parts) > 0])
    usable = shapely.area(shapes) > 0
    shapes[~usable] = None
    return shapes, int(np.count_nonzero(invalid & usable))


def unite(shapes: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The groups that occur, and the union of each one's shapes."""
    order = np.argsort(group, kind="stable")
    shapes = shapes[order]
    groups, starts, sizes = np.unique(group[order], return_index=True, return_counts=True)
    united = shapes[starts]
    for size in np.unique(sizes[sizes > 1]):
        chosen = np.flatnonzero(sizes == size)
        members = shapes[starts[chosen, None] + np.arange(size)]
        # A flat segmentation is often stored once for every plane.
        differ = ~shapely.equals_exact(members[:, :1], members[:, 1:]).all(axis=1)
        united[chosen[differ]] = shapely.union_all(members[differ], axis=1)
    return groups, united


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
