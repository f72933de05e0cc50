"""Shapes kept as the bytes of their vertices, in a third of the memory that Shapely takes.

A packed shape is one ring: a letter for the type of float, and then each vertex's x and y. Shapes
with holes or pieces are few, and stay Shapely's among the packed ones.
"""

from itertools import pairwise

import numpy as np
import shapely

_SHAPES_AT_ONCE = 20_000


def pack_rings(xy: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rings of these sizes, in single precision if that loses nothing."""
    with np.errstate(over="ignore"):
        xy = single if np.array_equal(single := xy.astype(np.float32), xy) else xy
    letter, values, ends = xy.dtype.char.encode(), xy.tobytes(), 2 * xy.itemsize * sizes.cumsum()
    return np.fromiter((letter + values[a:b] for a, b in pairwise([0, *ends.tolist()])), object)


def pack(shapes: np.ndarray) -> np.ndarray:
    """Valid Shapely shapes, or None, as they are kept."""
    plain, packed = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON, shapes.copy()
    plain &= shapely.get_num_interior_rings(shapes) == 0
    rings = shapes[plain]
    packed[plain] = pack_rings(shapely.get_coordinates(rings), shapely.get_num_coordinates(rings))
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
