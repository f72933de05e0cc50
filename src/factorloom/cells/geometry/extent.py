"""Where each cell is: its box, the signed distance to its edge, and its nodes' radial places.

Inside the cell, cover is 1. Outside it falls exponentially, in a halo whose mass is the share of
molecules to be expected there: past an outline that was drawn too tight, or past a convex hull.

The mean of f is a profile, linear between knots (eq. 2 of docs/cells-model.md). One table of knots
serves two kinds of cell, and each grid node has a fractional *place* in it:

- knot 0 is the level about which the others lie;
- `MEMBRANE_KNOTS`: with no known nucleus, from the cell's middle (0) to its edge (1);
- `NUCLEUS_KNOTS`: from the nucleus's middle (-1), past its edge (0), to the membrane (1).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from factorloom.cells.arrays import Floats, Integers, namespace
from factorloom.cells.geometry.hulls import widen_spans
from factorloom.cells.kernels import Shape
from factorloom.polygons import Polygons, signed_distances

# Cover is constant on pixels, this many to a grid step.
PIXELS_PER_STEP = 2
# The angles tried for a cell's box: every 5 degrees of a quarter turn.
_TURNS = np.arange(18) * np.pi / 36

# The knots lie closest at the edges of nucleus and cell, where patterns change fastest.
MEMBRANE_RADII = np.array([0, 0.3, 0.55, 0.75, 0.9, 1])
NUCLEUS_RADII = np.array([-1, -0.5, -0.2, 0, 0.1, 0.22, 0.36, 0.5, 0.65, 0.8, 0.9, 1])
MEMBRANE_KNOTS = 1 + np.arange(len(MEMBRANE_RADII))
NUCLEUS_KNOTS = 1 + len(MEMBRANE_RADII) + np.arange(len(NUCLEUS_RADII))
N_KNOTS = 1 + len(MEMBRANE_RADII) + len(NUCLEUS_RADII)

# The level at which softplus is 1, the mean of a factor over its cell.
FLAT_LEVEL = float(np.log(np.e - 1))
# The prior of a profile is weak: standard deviations of its level, of each knot about the level,
# and of the step between neighbouring knots, in the units of f.
LEVEL_SD, KNOT_SD, NEIGHBOUR_SD = 1.0, 10.0, 1.5

# Which of a block's cells: one, several, or a slice of them.
_Cells = int | Integers | slice


@dataclass(frozen=True)
class Boxes:
    """For each cell, the turned box that its grid spans, in the input's units."""

    corner: Floats  # (cells, 2)
    axis: Floats  # (cells, 2): the unit vector along the long side
    sides: Floats  # (cells, 2): length and width
    floor: Floats  # (cells,): the least z
    height: Floats  # (cells,): 1 in a flat fit
    planes: NDArray[np.int64]  # (cells,): the imaging planes spanned, or 0 where z is continuous

    @property
    def size(self) -> Floats:
        """The unit of distances within a cell."""
        return np.sqrt(self.sides.prod(axis=1))

    def stretch(self, fill: Floats) -> Floats:
        """The log of the root of each cell's area, over its box's width and length."""
        return np.log((np.sqrt(fill) * self.size)[:, None] / self.sides[:, ::-1]).astype(np.float32)

    def along_sides(self, cell: _Cells, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Distances from the corner along the long and the short side."""
        dx, dy = x - self.corner[cell, 0], y - self.corner[cell, 1]
        cos, sin = self.axis[cell, 0], self.axis[cell, 1]
        return dx * cos + dy * sin, dy * cos - dx * sin

    def to_input(self, cell: _Cells, across: Floats, down: Floats) -> tuple[Floats, Floats]:
        """The x and y of points given as fractions of the long and the short side."""
        first, second = across * self.sides[cell, 0], down * self.sides[cell, 1]
        cos, sin = self.axis[cell, 0], self.axis[cell, 1]
        x, y = self.corner[cell, 0], self.corner[cell, 1]
        return x + first * cos - second * sin, y + first * sin + second * cos


@dataclass(frozen=True)
class Extents:
    boxes: Boxes
    distance: Floats  # (cells, rows, columns): to the edge, positive inside, in units of size
    halo_height: Floats  # (cells,)
    halo_decay: Floats  # (cells,), in units of size
    outlined: NDArray[np.bool_]  # (cells,): whether the edge is a given outline

    def cover(self, cell: _Cells, distance: Floats) -> Floats:
        """The mean cover of pixels whose centres lie at these signed distances."""
        _, rows, columns = self.distance.shape
        half = np.float32(0.5 / PIXELS_PER_STEP / np.sqrt((rows - 1) * (columns - 1)))
        height, decay = self.halo_height[cell], self.halo_decay[cell]

        def integral(upper: Floats) -> Floats:
            return np.maximum(upper, 0) + height * decay * np.exp(np.clip(upper / decay, -30, 0))

        return np.clip((integral(distance + half) - integral(distance - half)) / (2 * half), 0, 1)

    def quadrature(self, depth: int) -> tuple[Floats, Floats]:
        """Weights (cells, nodes) that average an interpolated grid over each cell, exactly.

        Also returns the share of each box that its cell covers.
        """
        n_cells, rows, columns = self.distance.shape
        down, across = (midpoints(n, PIXELS_PER_STEP * (n - 1)) for n in (rows, columns))
        pixels = down @ self.distance.astype(np.float32) @ across.T
        weights = down.T @ self.cover(np.arange(n_cells)[:, None, None], pixels) @ across
        covered = weights.sum(axis=(1, 2))
        weights = weights.reshape(n_cells, 1, -1) / covered[:, None, None]
        if depth > 1:
            by_depth = [midpoints(depth, n or depth - 1).mean(axis=0) for n in self.boxes.planes]
            weights = weights * np.array(by_depth)[:, :, None]
        return weights.reshape(n_cells, -1), covered / pixels[0].size


@cache
def midpoints(nodes: int, pieces: int) -> Floats:
    """The matrix that interpolates from nodes to the middles of equal pieces of their span."""
    place = (np.arange(pieces) + 0.5) / pieces * (nodes - 1)
    return np.maximum(1 - np.abs(place[:, None] - np.arange(nodes)), 0).astype(np.float32)


def hull_gap(hulls: Polygons, counts: Integers) -> Floats:
    """How far past the hull of its points a shape typically reaches.

    A new point falls outside the hull as often as an old one is a corner of it.
    """
    outside = np.minimum(hulls.sizes / np.maximum(counts, 1), 0.4)
    return outside / (1 - outside) * hulls.areas() / np.maximum(hulls.perimeters(), 1e-300)


def enclose(hulls: Polygons, edges: Polygons, margin: Floats) -> tuple[Floats, Floats, Floats]:
    """The corner, axis and sides of the smallest box around both shapes, with a margin."""
    origin = hulls.edges[hulls.starts[:-1], :2]
    axes = np.stack([np.cos(_TURNS), np.sin(_TURNS)])
    axes = np.hstack([axes, [-axes[1], axes[0]]])
    low, high = (np.full((len(origin), axes.shape[1]), end) for end in (np.inf, -np.inf))
    for shapes in (hulls,) if edges is hulls else (hulls, edges):
        widen_spans(shapes.edges, shapes.starts, origin, axes, low, high)
    span = high - low
    pad = margin[:, None] + 0.01 * span.max(axis=1, keepdims=True)
    low, span = low - pad, span + 2 * pad
    cells, n_turns = np.arange(len(origin)), len(_TURNS)
    turn = np.argmin(span[:, :n_turns] * span[:, n_turns:], axis=1)
    first, second = axes.T[turn], axes.T[turn + n_turns]
    sides = np.column_stack([span[cells, turn], span[cells, turn + n_turns]])
    corner = origin + low[cells, turn, None] * first + low[cells, turn + n_turns, None] * second
    # A quarter turn, about another corner, puts the long side first.
    tall = sides[:, 1:] > sides[:, :1]
    return (
        np.where(tall, corner + sides[:, :1] * first, corner),
        np.where(tall, second, first),
        np.where(tall, sides[:, ::-1], sides),
    )


def distance_grids(shapes: Polygons, boxes: Boxes, shape: Shape) -> Floats:
    """The distance from each node to the shape's edge, positive inside, in units of size."""
    _, rows, columns = shape
    owners, size = shapes.owners, boxes.size
    ends = [boxes.along_sides(owners, *shapes.edges[:, at : at + 2].T) for at in (0, 2)]
    edges = np.column_stack([*ends[0], *ends[1]]) / size[owners, None]
    sides = (boxes.sides / size[:, None]).astype(np.float32)
    down, across = np.indices((rows, columns), np.float32).reshape(2, -1)
    x, y = sides[:, :1] * across / (columns - 1), sides[:, 1:] * down / (rows - 1)
    starts = np.arange(len(x) + 1) * x.shape[1]
    distances = signed_distances(Polygons(edges, shapes.starts), starts, x.ravel(), y.ravel())
    return distances.reshape(-1, rows, columns)


def places(to_membrane: Floats, to_nucleus: Floats) -> Floats:
    """Each node's place, from signed distances (cells, rows, columns) that are positive inside.

    Without a nucleus, the cell's middle stands in for one of no size.
    """
    n_cells, rows, columns = to_membrane.shape
    to_membrane, to_nucleus = np.maximum(to_membrane, 1e-6), to_nucleus.reshape(n_cells, -1)
    bulk = to_membrane**2 / (to_membrane**2).sum(axis=(1, 2), keepdims=True)
    across, down = np.linspace(0, 1, columns), np.linspace(0, 1, rows)
    across = across - bulk.sum(axis=1) @ across[:, None]
    down = down - bulk.sum(axis=2) @ down[:, None]
    to_middle = np.sqrt(down[:, :, None] ** 2 + across[:, None] ** 2).reshape(n_cells, -1)
    to_membrane = to_membrane.reshape(n_cells, -1)
    place = np.interp(to_middle / (to_middle + to_membrane), MEMBRANE_RADII, MEMBRANE_KNOTS)
    core = to_nucleus.max(axis=1, keepdims=True)
    span = np.where(to_nucleus > 0, core, to_membrane - to_nucleus)
    radius = -to_nucleus / np.maximum(span, 1e-6)
    return np.where(core > 0, np.interp(radius, NUCLEUS_RADII, NUCLEUS_KNOTS), place)


def knot_weights(place: Floats) -> tuple[slice, Floats]:
    """The knots in use, and their interpolation weights, A of eq. 2: (cells, knots, nodes)."""
    xp = namespace(place)
    used = slice(int(place.min()), int(xp.ceil(place.max())) + 1)
    knots = xp.arange(N_KNOTS, dtype=np.float32)[used, None]
    weights = place[:, None, :] - knots
    xp.subtract(1, xp.abs(weights, out=weights), out=weights)
    return used, xp.maximum(weights, 0, out=weights)


@cache
def prior_precision() -> Floats:
    """P of eq. 4: neighbouring knots are alike, and all lie about the level."""
    unit = np.eye(N_KNOTS)
    steps = [np.diff(unit[knots], axis=0) for knots in (MEMBRANE_KNOTS, NUCLEUS_KNOTS)]
    rows = [unit[:1] / LEVEL_SD, (unit[1:] - unit[0]) / KNOT_SD, np.vstack(steps) / NEIGHBOUR_SD]
    return np.vstack(rows).T @ np.vstack(rows)


def nucleus_radius(place: Floats) -> Floats:
    """From -1 in the nucleus's middle to 1 at the membrane; NaN in a cell with no known nucleus."""
    return np.interp(place, NUCLEUS_KNOTS, NUCLEUS_RADII, left=np.nan)
