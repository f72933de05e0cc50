"""Vertices to valid polygons, and the rows that every form of outline is read into."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import shapely
from shapely import GeometryType

from factorloom.compiling import compiler
from factorloom.io.molecules.packing import in_turns, pack, pack_rings, unpack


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


def fill(xy: np.ndarray, sizes: np.ndarray, owner: np.ndarray) -> np.ndarray:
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


def from_rings(shapes: Iterable[Iterable[Any]]) -> np.ndarray:
    """As `fill`, from each shape's rings, and each ring's rows of x and y."""
    drawn = [[np.asarray(ring, float)[:, :2] for ring in rings if len(ring)] for rings in shapes]
    drawn = [rings or [np.zeros((1, 2))] for rings in drawn]
    flat = [ring for rings in drawn for ring in rings]
    owner = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
    return fill(np.concatenate([np.empty((0, 2)), *flat]), np.fromiter(map(len, flat), int), owner)


def trace(xy: np.ndarray, sizes: np.ndarray) -> pd.DataFrame:
    """`shape_rows` for outlines of these sizes. Most are plainly valid, and need no Shapely."""
    plain = _are_stars(xy.astype(float).view(complex)[:, 0], sizes.cumsum())
    rest, rows = xy[np.repeat(~plain, sizes)], shape_rows(np.full(len(sizes), None))
    others = shape_rows(fill(rest, *_split_rings(rest, sizes[~plain])))
    shapes, mended = pack_rings(xy, sizes), np.zeros(len(sizes), bool)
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
