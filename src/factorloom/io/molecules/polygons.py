"""Vertices to valid polygons, and the rows that every form of outline is read into."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import shapely
from shapely import GeometryType

from factorloom.io.molecules.packing import in_turns, pack, unpack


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
        several, group = np.unique(owner[shared], return_inverse=True)
        shapes[several] = shapely.make_valid(shapely.multipolygons(rings[shared], indices=group))
    return shapes


def from_rings(shapes: Iterable[Iterable[Any]]) -> np.ndarray:
    """As `fill`, from each shape's rings, and each ring's rows of x and y."""
    drawn = [[np.asarray(ring, float)[:, :2] for ring in rings if len(ring)] for rings in shapes]
    drawn = [rings or [np.zeros((1, 2))] for rings in drawn]
    flat = [ring for rings in drawn for ring in rings]
    owner = np.repeat(np.arange(len(drawn)), list(map(len, drawn)))
    return fill(np.concatenate([np.empty((0, 2)), *flat]), np.fromiter(map(len, flat), int), owner)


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
