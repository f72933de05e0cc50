"""Shapes kept as the bytes of their vertices, in a third of the memory that Shapely takes.

A packed shape is one ring: a letter for the type of float, and then each vertex's x and y. Shapes
with holes or pieces are few, and stay Shapely's among the packed ones.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

_SHAPES_AT_ONCE = 20_000
_BYTES = pa.large_binary()


def pack_rings(xy: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The rings between these positions, in single precision if that loses nothing."""
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(xy, np.float32)
    xy = single if np.array_equal(single, xy, equal_nan=True) else np.ascontiguousarray(xy)
    offsets = edges.astype(np.int64) * 2 * xy.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(xy)]
    rings = pa.Array.from_buffers(_BYTES, len(edges) - 1, buffers)
    return pc.binary_replace_slice(rings, 0, 0, xy.dtype.char).to_numpy(zero_copy_only=False)


def pack(shapes: np.ndarray) -> np.ndarray:
    """Valid Shapely shapes, or None, as they are kept."""
    plain, packed = has_one_ring(shapes), shapes.copy()
    edges = np.append(0, np.cumsum(shapely.get_num_coordinates(shapes[plain])))
    packed[plain] = pack_rings(shapely.get_coordinates(shapes[plain]), edges)
    return packed


def unpack(packed: np.ndarray) -> np.ndarray:
    """Shapely's shapes again. None stays None."""
    shapes = packed.copy()
    at = np.flatnonzero(~shapely.is_valid_input(packed))
    rings = pa.array(packed[at], _BYTES)
    for letter in "fd":
        chosen = pc.starts_with(rings, letter)
        if chosen.true_count:
            _, offsets, values = pc.binary_replace_slice(rings.filter(chosen), 0, 1, "").buffers()
            edges = np.frombuffer(offsets, np.int64, chosen.true_count + 1)
            edges = edges // (2 * np.dtype(letter).itemsize)
            xy = np.frombuffer(values, letter, 2 * edges[-1]).reshape(-1, 2).astype(float)
            shapes[at[np.asarray(chosen)]] = shapely.from_ragged_array(
                shapely.GeometryType.POLYGON, xy, (edges, np.arange(len(edges)))
            )
    return shapes


def in_turns(n_shapes: int) -> list[slice]:
    """As many shapes at a time as may be unpacked together. There is always a turn."""
    return [slice(at, at + _SHAPES_AT_ONCE) for at in range(0, n_shapes or 1, _SHAPES_AT_ONCE)]


def has_one_ring(shapes: np.ndarray) -> np.ndarray:
    is_polygon = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON
    return is_polygon & (shapely.get_num_interior_rings(shapes) == 0)
