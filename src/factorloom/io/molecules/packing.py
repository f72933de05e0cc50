"""Shapes kept as the bytes of their vertices, in a third of the memory that Shapely takes.

A packed shape is one ring: a letter for the type of float, and then each vertex's x and y. Shapes
with holes or pieces are few, and stay Shapely's among the packed ones.
"""

from itertools import pairwise

import numpy as np
import shapely

_SHAPES_AT_ONCE = 20_000


def pack(shapes: np.ndarray) -> np.ndarray:
    """Valid Shapely shapes, or None, in single precision if that loses nothing."""
    plain = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON
    plain &= shapely.get_num_interior_rings(shapes) == 0
    xy, packed = shapely.get_coordinates(shapes[plain]), shapes.copy()
    with np.errstate(over="ignore"):
        xy = single if np.array_equal(single := xy.astype(np.float32), xy) else xy
    ends = 2 * xy.itemsize * np.cumsum(shapely.get_num_coordinates(shapes[plain]))
    letter, values = xy.dtype.char.encode(), xy.tobytes()
    rings = (letter + values[start:end] for start, end in pairwise([0, *ends.tolist()]))
    packed[plain] = np.fromiter(rings, object)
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
