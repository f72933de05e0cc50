"""Compiled loops that make and thin the keys of a block's molecules."""

from typing import Any

import numpy as np

from factorloom.cells.geometry.extent import Boxes
from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.passes.keys import (
    DEPTH_STEPS,
    GENE_SHIFT,
    PADDING,
    PLANE_STEPS,
    X_SHIFT,
    Y_SHIFT,
    Keys,
)
from factorloom.compiling import compiled


def pack(points: CellPoints, boxes: Boxes, keys: Keys, occupied: Any) -> None:
    """Fill each cell's row of `keys`, and mark the grid node nearest to each molecule."""
    frames = np.column_stack([boxes.corner, boxes.axis, boxes.sides, boxes.floor, boxes.height])
    z = np.empty(0) if points.z is None else points.z
    _pack(points.x, points.y, z, points.gene, points.starts, frames, keys, occupied)


@compiled
def _pack(
    x: Any, y: Any, z: Any, gene: Any, starts: Any, frames: Any, keys: Any, occupied: Any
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
def drop_repeats(keys: Any, counts: Any, radii: Any) -> None:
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
