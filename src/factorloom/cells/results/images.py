"""A fitted cell's factors as images."""

from dataclasses import dataclass

import numpy as np

from factorloom.cells.geometry.profiles import nucleus_radius
from factorloom.cells.passes.arrays import Floats
from factorloom.cells.results.fitted import FittedBlock

DEPTH_SLICES = 8


@dataclass(frozen=True)
class FactorImages:
    """Images in the input's coordinates, for `imshow(..., extent=extent, origin="lower")`."""

    values: Floats  # (factors, y, x), NaN outside the cell; in 3-D, the mean over depth
    x: Floats  # of the pixels' centres
    y: Floats
    radius: Floats  # (y, x): -1 to 0 in the nucleus, then to 1 at the membrane; NaN if unknown
    z: Floats | None = None
    slices: Floats | None = None  # in 3-D, (factors, z, y, x)

    @property
    def extent(self) -> tuple[float, float, float, float]:
        half = (self.x[1] - self.x[0]) / 2
        return self.x[0] - half, self.x[-1] + half, self.y[0] - half, self.y[-1] + half


def factor_images(block: FittedBlock, cell: int, pixels: int) -> FactorImages:
    boxes = block.extents.boxes
    rows, columns = np.nonzero(block.extents.distance[cell] > -2 / block.shape[1])
    nodes = np.array(
        boxes.to_input(cell, columns / (block.shape[2] - 1), rows / (block.shape[1] - 1))
    )
    step = np.ptp(nodes, axis=1).max() / pixels
    x, y = (
        axis.min() + step * (np.arange(max(round(np.ptp(axis) / step), 2)) + 0.5) for axis in nodes
    )
    n_slices = 1 if block.shape[0] == 1 else boxes.planes[cell] or DEPTH_SLICES
    z = boxes.floor[cell] + boxes.height[cell] * (np.arange(n_slices) + 0.5) / n_slices
    deep, down, across = (axis.ravel() for axis in np.meshgrid(z, y, x, indexing="ij"))
    points = block.locate(np.full(len(deep), cell), across, down, deep)
    outside = block.distance(points) < 0
    values = np.where(outside, np.nan, block.factors_within(points).T)
    slices = values.reshape(-1, n_slices, len(y), len(x))
    radius = points.interpolate(nucleus_radius(block.place)[:, None], (1, *block.shape[1:]))[:, 0]
    radius = np.where(outside, np.nan, radius).reshape(slices.shape[1:])[0]
    if block.shape[0] == 1:
        return FactorImages(slices[:, 0], x, y, radius)
    return FactorImages(slices.mean(axis=1), x, y, radius, z, slices)
