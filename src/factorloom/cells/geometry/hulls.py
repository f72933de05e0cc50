"""The molecules of many cells, and their plane geometry: hulls, shapes, bays and stray points.

No result depends on the order of the points.
Points and edges are ragged: those of cell i are `starts[i] : starts[i + 1]`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from factorloom.cells.arrays import Flags, Floats, Integers
from factorloom.compiling import compiled, vectorised
from factorloom.polygons import Polygons

_ROW_FIELDS = ("x", "y", "z", "gene", "in_nucleus")
SHAPE_MEASURES = (
    "perimeter",
    "elongation",
    "circularity",
    "solidity",
    "nucleus_area",
    "nuclear_area_ratio",
    "nucleus_offset",
)


@dataclass(frozen=True)
class CellPoints:
    """The molecules of the i-th cell are rows `starts[i] : starts[i + 1]`."""

    cells: NDArray[np.int64]  # rows of the table of cells
    starts: NDArray[np.int64]
    outlines: NDArray[np.object_]  # for each cell, a Shapely polygon or None
    nuclei: NDArray[np.object_]
    samples: NDArray[np.int64]  # each cell's sample, by number
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    z: NDArray[np.float64] | None
    gene: NDArray[np.uint16]
    in_nucleus: NDArray[np.int8] | None

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    @property
    def has_nuclei(self) -> bool:
        flagged = self.in_nucleus is not None and (self.in_nucleus == 1).any()
        return bool(flagged or shapely.is_geometry(self.nuclei).any())

    def of_rows(self, chosen: Flags) -> "CellPoints":
        columns: dict[str, Any] = {
            name: column[chosen]
            for name in _ROW_FIELDS
            if (column := getattr(self, name)) is not None
        }
        return replace(self, starts=np.searchsorted(np.flatnonzero(chosen), self.starts), **columns)

    def of_cells(self, chosen: Flags) -> "CellPoints":
        return replace(
            self.of_rows(np.repeat(chosen, self.counts)),
            cells=self.cells[chosen],
            starts=np.concatenate([[0], np.cumsum(self.counts[chosen])]),
            outlines=self.outlines[chosen],
            nuclei=self.nuclei[chosen],
            samples=self.samples[chosen],
        )

    def without_strays(self, in_depth: Flags) -> "CellPoints":
        """Without molecules many cell widths away, which would stretch the grid over nothing.

        `in_depth` says for each cell whether z counts: one plane may rightly hold nearly all.
        """
        stray = np.zeros(len(self.x), bool)
        if self.z is not None:
            _mark_strays(self.z, self.starts, stray, np.empty(64, np.int64))
            stray &= np.repeat(in_depth, self.counts)
        for values in (self.x, self.y):
            _mark_strays(values, self.starts, stray, np.empty(64, np.int64))
        return self.of_rows(~stray).without_strays(in_depth) if stray.any() else self


def convex_hulls(x: Floats, y: Floats, starts: NDArray[np.int64]) -> Polygons:
    """The convex hull of each cell's points."""
    most = int(np.diff(starts).max())
    edges, edge_starts = np.empty((len(x) + 2 * len(starts), 4)), np.zeros_like(starts)
    _quickhull(x, y, starts, edges, edge_starts, np.empty((most, 2)), np.empty((most + 2, 6)))
    return Polygons(edges[: edge_starts[-1]], edge_starts)


def shape_measures(
    cells: Polygons, cell_gap: Floats, outlined: Flags, nuclei: Polygons, nucleus_gap: Floats
) -> Floats:
    """(cells, `SHAPE_MEASURES`), in the input's units, and NaN where unknown.

    A shape that is a hull of molecules is widened by its gap; an outline's gap is 0. A hull has no
    bays or protrusions, so it says nothing of circularity or solidity.
    """
    area, perimeter, centre, covariance = _moments(cells, cell_gap)
    nucleus_area, _, nucleus_centre, _ = _moments(nuclei, nucleus_gap)
    # The principal variances are mean +- spread.
    xx, yy, xy = covariance
    mean, spread = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    corners = np.ascontiguousarray(cells.edges[:, :2].T)
    hull_area = convex_hulls(corners[0], corners[1], cells.starts).areas()
    measures = {
        "perimeter": perimeter,
        "elongation": np.sqrt((mean + spread) / (mean - spread)),
        "circularity": np.where(outlined, 4 * np.pi * area / perimeter**2, np.nan),
        "solidity": np.where(outlined, area / hull_area, np.nan),
        "nucleus_area": nucleus_area,
        "nuclear_area_ratio": nucleus_area / area,
        "nucleus_offset": np.hypot(*(nucleus_centre - centre)),
    }
    return np.column_stack([measures[name] for name in SHAPE_MEASURES])


def _moments(shapes: Polygons, gap: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """Area and perimeter, widened by `gap` (Steiner's formulas); centroid; and xx, yy and xy."""
    sums = np.zeros((len(gap), 9))
    _add_triangles(shapes.edges, shapes.starts, sums)
    origin, length, signed_area = sums.T[:2], sums[:, 2], sums[:, 3]
    signed_area = np.where(signed_area == 0, np.nan, signed_area)
    x, y, xx, yy, xy = sums.T[4:] / signed_area
    return (
        np.abs(signed_area) + length * gap + np.pi * gap**2,
        length + 2 * np.pi * gap,
        origin + np.array([x, y]),
        np.array([xx - x * x, yy - y * y, xy - x * y]),
    )


@compiled
def _add_triangles(edges: Floats, starts: Integers, sums: Floats) -> None:
    """For each shape: its first corner, its length, and the integrals of 1, x, y, xx, yy and xy.

    By Green's theorem, they are sums over the triangles from that corner to each edge.
    """
    for cell in range(len(starts) - 1):
        for edge in range(starts[cell], starts[cell + 1]):
            left, low = edges[starts[cell], 0], edges[starts[cell], 1]
            x0, y0 = edges[edge, 0] - left, edges[edge, 1] - low
            x1, y1 = edges[edge, 2] - left, edges[edge, 3] - low
            area = (x0 * y1 - x1 * y0) / 2
            sums[cell, 0], sums[cell, 1] = left, low
            sums[cell, 2] += np.sqrt((x1 - x0) ** 2 + (y1 - y0) ** 2)
            sums[cell, 3] += area
            sums[cell, 4] += area * (x0 + x1) / 3
            sums[cell, 5] += area * (y0 + y1) / 3
            sums[cell, 6] += area * (x0 * x0 + x0 * x1 + x1 * x1) / 6
            sums[cell, 7] += area * (y0 * y0 + y0 * y1 + y1 * y1) / 6
            sums[cell, 8] += area * (2 * x0 * y0 + x0 * y1 + x1 * y0 + 2 * x1 * y1) / 12


@compiled
def _gather_outside(
    points: Floats, first: int, last: int, ax: float, ay: float, bx: float, by: float
) -> int:
    """Move the points to the right of the line from a to b to the front, and say where they end."""
    for index in range(first, last):
        x, y = points[np.uint64(index), 0], points[np.uint64(index), 1]
        source, target = np.uint64(index), np.uint64(first)
        points[source, 0], points[source, 1] = points[target, 0], points[target, 1]
        points[target, 0], points[target, 1] = x, y
        first += (x - ax) * (by - ay) > (y - ay) * (bx - ax)
    return first


@compiled
def _farthest(points: Floats, first: int, last: int, dx: float, dy: float) -> tuple[float, float]:
    best, best_x, best_y = -np.inf, 0.0, 0.0
    for index in range(first, last):
        x, y = points[np.uint64(index), 0], points[np.uint64(index), 1]
        reach = x * dx + y * dy
        if reach >= best and (reach > best or x < best_x or (x == best_x and y < best_y)):
            best, best_x, best_y = reach, x, y
    return best_x, best_y


@compiled
def _quickhull(
    x: Floats,
    y: Floats,
    starts: Integers,
    edges: Floats,
    edge_starts: Integers,
    points: Floats,
    stack: Floats,
) -> None:
    n_edges = np.int64(0)
    for cell in range(len(starts) - 1):
        # A plain 0 would compile the helpers once more, for that value.
        first: Any = np.int64(0)
        last = starts[cell + 1] - starts[cell]
        for index in range(last):
            points[index, 0], points[index, 1] = x[starts[cell] + index], y[starts[cell] + index]
        # The first chord leads from the leftmost point, by way of the rightmost, back to itself.
        ax, ay = _farthest(points, first, last, -1.0, 0.0)
        cx, cy = _farthest(points, first, last, 1.0, 0.0)
        bx, by, waiting = ax, ay, 0
        while last > first:
            for x0, y0, x1, y1 in ((ax, ay, cx, cy), (cx, cy, bx, by)):
                end = _gather_outside(points, first, last, x0, y0, x1, y1)
                if end > first:
                    stack[waiting, 4], stack[waiting, 5] = first, end
                    row = stack[waiting]
                    waiting += 1
                else:
                    row = edges[n_edges]
                    n_edges += 1
                row[0], row[1], row[2], row[3] = x0, y0, x1, y1
                first = end
            if waiting == 0:
                break
            waiting -= 1
            row = stack[waiting]
            ax, ay, bx, by, first, last = row[0], row[1], row[2], row[3], int(row[4]), int(row[5])
            cx, cy = _farthest(points, first, last, by - ay, ax - bx)
        edge_starts[cell + 1] = n_edges


@compiled
def widen_spans(
    edges: Floats, starts: Integers, origins: Floats, axes: Floats, low: Floats, high: Floats
) -> None:
    """Widen each cell's span along each of the `axes` (2, axes) to hold its shape's corners."""
    for cell in range(len(starts) - 1):
        for edge in range(starts[cell], starts[cell + 1]):
            x, y = edges[edge, 0] - origins[cell, 0], edges[edge, 1] - origins[cell, 1]
            for axis in range(axes.shape[1]):
                reach = x * axes[0, axis] + y * axes[1, axis]
                low[cell, axis] = min(low[cell, axis], reach)
                high[cell, axis] = max(high[cell, axis], reach)


@vectorised
def carve_bays(
    depth: Floats, occupied: Flags, spacing: Floats, least_radius: Floats, columns: Floats
) -> None:
    """Cut from each cell's signed distances the large empty discs that open to the outside.

    `depth` and `occupied` are (cells, rows, columns), and `spacing` is (cells, y and x).
    """
    n_cells, n_rows, n_columns = depth.shape
    for cell in range(n_cells):
        dy, dx = spacing[cell, 0], spacing[cell, 1]
        # A molecule lies up to half a diagonal from the node that it marks.
        slack = 0.5 * np.sqrt(dx * dx + dy * dy)
        for _ in range(3):
            carved = False
            for row in range(n_rows):
                for column in range(n_columns):
                    columns[column] = 1e30
                for other in range(n_rows):
                    gap = (dy * (row - other)) ** 2
                    for column in range(n_columns):
                        if occupied[cell, other, column]:
                            columns[column] = min(columns[column], gap)
                for column in range(n_columns):
                    if occupied[cell, row, column] or depth[cell, row, column] < -slack:
                        continue
                    radius = 1e30
                    for other in range(n_columns):
                        radius = min(radius, columns[other] + (dx * (column - other)) ** 2)
                    radius = np.sqrt(radius) - slack
                    if radius < max(least_radius[cell], depth[cell, row, column]):
                        continue
                    carved = True
                    for i in range(n_rows):
                        for j in range(n_columns):
                            away = np.sqrt((dy * (i - row)) ** 2 + (dx * (j - column)) ** 2)
                            depth[cell, i, j] = min(depth[cell, i, j], away - radius)
            if not carved:
                break


@compiled
def _mark_strays(values: Floats, starts: Integers, stray: Flags, bins: Integers) -> None:
    """Mark points far beyond the span that holds 95% of their cell, along one coordinate."""
    n_bins = len(bins)
    for cell in range(len(starts) - 1):
        own = values[starts[cell] : starts[cell + 1]]
        low, high = np.inf, -np.inf
        for index in range(len(own)):
            low, high = min(low, own[index]), max(high, own[index])
        if not high > low:
            continue
        scale = (n_bins - 1e-3) / (high - low)
        for index in range(n_bins):
            bins[index] = 0
        for index in range(len(own)):
            bins[np.uint64((own[index] - low) * scale)] += 1
        first, last, spare = 0, n_bins - 1, 1 + len(own) // 20
        while min(bins[first], bins[last]) <= spare and first < last:
            if bins[first] <= bins[last]:
                first, spare = first + 1, spare - bins[first]
            else:
                last, spare = last - 1, spare - bins[last]
        reach = 4 * (last + 1 - first)
        if reach < n_bins:
            for index in range(len(own)):
                place = (own[index] - low) * scale
                stray[starts[cell] + index] |= place < first - reach or place > last + 1 + reach
