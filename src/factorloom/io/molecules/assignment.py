"""Which outline each molecule lies in."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import shapely

from factorloom.compiling import compiler
from factorloom.errors import InputError
from factorloom.io.molecules.outlines import Outlines
from factorloom.polygons import in_turns, unpack

OUTSIDE, IN_SEVERAL = -1, -2
# In tissue, under half of all molecules may lie in cells, but they lie more densely there.
_LEAST_SHARE_INSIDE = 0.25
_LEAST_ENRICHMENT = 1.2
_MOST_SHARE_IN_SEVERAL = 0.5


class Assigner:
    """Finds molecules' cells through a grid that lists the outlines near each square."""

    def __init__(self, outlines: Outlines, by_plane: bool) -> None:
        self.names, shapes = outlines.packed_cells.index, outlines.packed_cells.to_numpy()
        if not len(self.names):
            raise InputError("Molecules cannot be assigned: no outline of a cell encloses an area.")
        self.cell = np.arange(len(shapes))
        self.planes, self.layer = None, np.zeros(len(shapes), np.intp)
        if by_plane and outlines.planes is not None:
            shapes = outlines.planes["shape"].to_numpy()
            self.cell = self.names.get_indexer(outlines.planes.index)
            self.layer, planes = pd.factorize(outlines.planes["plane"].to_numpy(), sort=True)
            self.planes = planes.astype(float)
        turns = (_flatten(shapes[turn]) for turn in in_turns(len(shapes)))
        flat = map(np.concatenate, zip(*turns, strict=True))
        self.vertices, self.ends_ring, sizes, self.bounds, self.areas = flat
        self.shape_starts = np.append(0, np.cumsum(sizes))
        self._build_grid()
        self.n_seen = self.n_inside = self.n_in_several = 0
        self.low, self.high = np.full(2, np.inf), np.full(2, -np.inf)

    def assign(self, x: np.ndarray, y: np.ndarray, z: np.ndarray | None) -> np.ndarray:
        """Each molecule's position in `names`, or OUTSIDE, or IN_SEVERAL."""
        points = np.column_stack([x, y]).astype(float, copy=False)
        layer = np.zeros(len(x), np.intp)
        if self.planes is not None and z is not None:
            layer = np.searchsorted((self.planes[1:] + self.planes[:-1]) / 2, z, "right")
            layer[~(np.abs(z - self.planes[layer]) <= np.diff(self.planes).min() / 2)] = -2
        square = self._square(points) @ [self.size[1], 1]
        order = np.argsort(square)  # neighbours in turn, so that their outlines stay in the cache
        cells, in_order = np.full((2, len(x)), OUTSIDE, np.int32)
        _locate(
            points.take(order, axis=0),
            layer[order],
            square[order],
            (self.square_starts, self.listed),
            (self.bounds, self.layer, self.cell),
            (self.shape_starts, self.ends_ring, self.vertices),
            in_order,
        )
        cells[order] = in_order
        self.n_seen += len(x)
        self.n_inside += int(np.count_nonzero(cells != OUTSIDE))
        self.n_in_several += int(np.count_nonzero(cells == IN_SEVERAL))
        self.low = np.minimum(self.low, [x.min(initial=np.inf), y.min(initial=np.inf)])
        self.high = np.maximum(self.high, [x.max(initial=-np.inf), y.max(initial=-np.inf)])
        return cells

    def check(self, source: str, trusted: bool) -> None:
        """Refuse outlines that caught no more molecules than misplaced ones would."""
        if not trusted and self.n_in_several > _MOST_SHARE_IN_SEVERAL * self.n_inside:
            raise InputError(
                f"The outlines overlap: {self.n_in_several:,} molecules of {source} are in two. "
                "If they are of different fields or samples, give each as an input of its own. "
                "To drop those molecules and go on, pass trust_outlines=True."
            )
        share = self.n_inside / max(self.n_seen, 1)
        if share >= 0.5 or not self.n_seen or (trusted and share > 0):
            return
        low, high = self.bounds[:, :2], self.bounds[:, 2:]
        area = self.areas[((low <= self.high) & (high >= self.low)).all(axis=1)].sum()
        covered = area / (self.layer.max() + 1) / max((self.high - self.low).prod(), 1e-300)
        if share < max(_LEAST_SHARE_INSIDE, _LEAST_ENRICHMENT * covered):
            spans = [
                f"x {start[0]:.5g} to {end[0]:.5g} and y {start[1]:.5g} to {end[1]:.5g}"
                for start, end in [(self.low, self.high), (self.origin, high.max(axis=0))]
            ]
            raise InputError(
                f"Most molecules of {source} lie outside the outlines ({1 - share:.0%}), which may "
                f"be mirrored, shifted or in other units. The molecules span {spans[0]}; the "
                f"outlines {spans[1]}. If they are in pixels, give read_outlines a pixel_size. If "
                "they are right, as when only some cells were outlined, pass trust_outlines=True."
            )

    def _build_grid(self) -> None:
        low, high = self.bounds[:, :2], self.bounds[:, 2:]
        self.origin = low.min(axis=0)
        extent = high.max(axis=0) - self.origin
        # Squares of about a cell's size, but never many more squares or entries than shapes.
        typical = np.sqrt(np.mean((high - low).max(axis=1) ** 2)) / 2
        self.step = max(
            typical, np.sqrt(extent.prod() / (16 * len(low))), extent.max() / (16 * len(low))
        )
        self.size = (extent / self.step).astype(np.intp) + 1
        first, last = self._square(low), self._square(high)
        spans = last - first + 1
        counts = spans.prod(axis=1)
        shape = np.repeat(np.arange(len(low)), counts)
        within = np.arange(len(shape)) - np.repeat(np.cumsum(counts) - counts, counts)
        across, down = np.divmod(within, spans[shape, 1])
        square = (first[shape, 0] + across) * self.size[1] + first[shape, 1] + down
        self.listed = shape[np.argsort(square, kind="stable")]
        self.square_starts = np.append(
            0, np.cumsum(np.bincount(square, minlength=self.size.prod()))
        )

    def _square(self, points: np.ndarray) -> np.ndarray:
        return np.clip((points - self.origin) / self.step, 0, self.size - 1).astype(np.intp)


def match_own(
    outlines: Outlines, ids: pd.Series, read: Callable[[], Any], source: str, notes: list[str]
) -> Outlines:
    """A program's outlines under the `ids` of its cells, which are indexed by the batches' codes.

    Some programs number the two apart. A pair then holds most of each other's molecules.
    """
    n_matched = int((outlines.packed_cells.index.get_indexer(ids) >= 0).sum())
    if not n_matched and len(outlines.packed_cells):
        assigner, counts = Assigner(outlines, by_plane=False), []
        for batch in read():
            pairs = pd.DataFrame(
                {"cell": batch.cell, "at": assigner.assign(batch.x, batch.y, None)}
            )
            counts.append(pairs[pairs["cell"].isin(ids.index)].value_counts())
        count = pd.concat(counts).groupby(["cell", "at"]).sum()
        totals = np.maximum(*(count.groupby(key).transform("sum") for key in ("cell", "at")))
        best = count[2 * count > totals].reset_index().query("at >= 0")
        outlines = outlines.renamed(assigner.names[best["at"]], pd.Index(ids[best["cell"]]))
        n_matched = len(best)
        notes.append(f"The outlines of {source} have other ids, and were matched by position.")
    if 2 * n_matched < len(ids):
        notes.append(f"Only {n_matched:,} of the {len(ids):,} cells of {source} have an outline.")
    return outlines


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
    layers: np.ndarray,
    squares: np.ndarray,
    grid: tuple[np.ndarray, np.ndarray],
    shapes: tuple[np.ndarray, np.ndarray, np.ndarray],
    rings: tuple[np.ndarray, np.ndarray, np.ndarray],
    cells: np.ndarray,
) -> None:
    square_starts, listed = grid
    bounds, layer, cell = shapes
    shape_starts, ends_ring, vertices = rings
    for row in range(len(points)):
        x, y = points[row, 0], points[row, 1]
        for entry in range(square_starts[squares[row]], square_starts[squares[row] + 1]):
            shape = listed[entry]
            left, low, right, high = bounds[shape]
            if not (left <= x <= right and low <= y <= high) or layer[shape] != layers[row]:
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
