"""Where each factor lies in the typical cell: its profile from nucleus to membrane, and a word."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from factorloom.cells.fitted.cells import Atlas, FittedBlock, Located
from factorloom.cells.geometry.extent import nucleus_radius
from factorloom.cells.kernels.arrays import Floats

PATTERNS = {
    "nuclear": "nuclear",
    "perinuclear": "perinuclear: densest just outside the nucleus",
    "cytoplasmic": "cytoplasmic: spread outside the nucleus",
    "peripheral": "peripheral: densest towards the cell's edge",
    "central": "central: densest in the cell's middle",
    "ring": "a ring between the cell's middle and its edge",
    "polar": "polar: gathered at one side of the cell",
    "patchy": "patchy: uneven, in places that differ from cell to cell",
    "even": "nearly even across the cell",
}
DEPTH_PATTERNS = {
    "top": "at the top of the cell, where z is high (apical, if z points up)",
    "bottom": "at the bottom of the cell, where z is low (basal, if z points up)",
    "mid-depth": "in the cell's middle depths",
    "top and bottom": "at both the top and the bottom of the cell",
}

MOST_BLOCKS, MOST_NODES = 12, 60_000
STEP = 0.125
# The profile starts in the nucleus if this share of the cells have one.
LEAST_WITH_NUCLEUS = 0.25
# As standard deviations of a factor of mean 1: less is "even", and more may be "patchy".
LEAST_CONTRAST, LEAST_PATCHINESS = 0.1, 0.4
# A shift of the factor's centre, in standard deviations of the cell's own extent, that is "polar".
LEAST_POLARITY = 0.4


@dataclass(frozen=True)
class _Nodes:
    """The grids of some cells of one block."""

    factors: Floats  # (cells, factors, depths, nodes of a plane)
    cover: Floats  # (cells, depths, nodes of a plane): weights that average over the cell
    from_nucleus: Floats  # (cells, nodes of a plane): -1 to 1; NaN without a nucleus
    from_middle: Floats  # (cells, nodes of a plane): 0 to 1
    position: Floats  # (nodes of a plane, 2)


def describe_factors(atlas: Atlas, n_blocks: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each factor's mean profile, `pattern` and `polarity`, in cells of the first blocks."""
    blocks = [atlas.block(index) for index in range(0, n_blocks, -(-n_blocks // MOST_BLOCKS))]
    stride = -(-sum(block.factors[:, 0].size for block in blocks) // MOST_NODES)
    sample = [_sample(block, stride) for block in blocks]
    known = np.concatenate([np.isfinite(nodes.from_nucleus[:, 0]) for nodes in sample])
    nuclear = known.mean() >= LEAST_WITH_NUCLEUS
    radii = np.arange(-1 if nuclear else 0, 1, STEP) + STEP / 2

    planes, area = [], np.zeros(len(radii))
    mass = np.zeros((len(atlas.factor_order), len(radii)))
    for nodes in sample:
        radius = nodes.from_nucleus if nuclear else nodes.from_middle
        cells = np.isfinite(radius[:, 0])
        ring = np.minimum((radius[cells] - radii[0]) / STEP + 0.5, len(radii) - 1).astype(int)
        cover = nodes.cover[cells].sum(axis=1)
        spread = (nodes.factors[cells] * nodes.cover[cells, None]).sum(axis=2)
        area += np.bincount(ring.ravel(), cover.ravel(), len(radii))
        by_factor = spread.swapaxes(0, 1)
        mass += np.array([np.bincount(ring.ravel(), own.ravel(), len(radii)) for own in by_factor])
        planes.append((spread, cover, ring, nodes.position))
    seen = area > 0
    profiles = np.array([np.interp(radii, radii[seen], own[seen] / area[seen]) for own in mass])

    polarity, contrast = np.concatenate([_unevenness(*plane, profiles) for plane in planes], axis=1)
    depths = np.concatenate([_by_depth(nodes) for nodes in sample]).mean(axis=0)
    polarity, contrast = np.median(polarity, axis=0), np.median(contrast, axis=0)
    words = [
        _word(radii, area, *measures)
        for measures in zip(profiles, depths, polarity, contrast, strict=True)
    ]
    index = pd.Index(radii, name="nucleus_to_membrane" if nuclear else "middle_to_edge")
    return pd.DataFrame(profiles.T, index), pd.DataFrame({"pattern": words, "polarity": polarity})


def radii_at(block: FittedBlock, points: Located, nuclear: bool) -> Floats:
    """Where points lie along the profiles: from the nucleus, or from the cell's middle."""
    grids = nucleus_radius(block.place) if nuclear else _middle_radius(block)
    return points.interpolate(grids[:, None], (1, *block.shape[1:]))


def _middle_radius(block: FittedBlock) -> Floats:
    """(cells, nodes of a plane): from 0 at the point deepest in the cell to 1 at its edge."""
    inside = np.maximum(block.extents.distance.reshape(len(block.cells), -1), 0).astype(np.float32)
    return 1 - inside / np.maximum(inside.max(axis=1, keepdims=True), 1e-6)


def _sample(block: FittedBlock, stride: int) -> _Nodes:
    cells = slice(None, None, min(stride, max(len(block.cells) // 4, 1)))
    factors = block.factors[cells].astype(np.float32)
    n_cells, n_factors, _ = factors.shape
    return _Nodes(
        factors.reshape(n_cells, n_factors, block.shape[0], -1),
        block.quadrature[0][cells].reshape(n_cells, block.shape[0], -1),
        nucleus_radius(block.place[cells]),
        _middle_radius(block)[cells],
        np.indices(block.shape[1:], np.float32).reshape(2, -1).T,
    )


def _unevenness(
    spread: Floats, cover: Floats, ring: Floats, position: Floats, profiles: Floats
) -> Floats:
    """(2, cells, factors): how far off-centre, and how uneven, a factor is beyond its profile."""
    expected = profiles[:, ring.astype(int)].swapaxes(0, 1) * cover[:, None]
    excess = spread - expected / expected.sum(axis=2, keepdims=True)
    centred = position - (cover @ position)[:, None]
    extent = (centred * cover[..., None]).swapaxes(1, 2) @ centred
    shift = excess @ centred
    polarity = (shift @ np.linalg.inv(extent) * shift).sum(axis=2)
    return np.sqrt([polarity, (excess**2 / np.maximum(cover, 1e-9)[:, None]).sum(axis=2)])


def _by_depth(nodes: _Nodes) -> Floats:
    """(cells, factors, depths): each factor's mean in each layer."""
    plane = nodes.cover.sum(axis=1)
    return np.einsum("ckdn,cn->ckd", nodes.factors, plane)


def _word(
    radii: Floats, area: Floats, profile: Floats, depths: Floats, polarity: float, contrast: float
) -> str:
    def level(low: float, high: float) -> float:
        zone = (low < radii) & (radii < high)
        return float(np.average(profile[zone], weights=area[zone] + 1e-9))

    radial = np.sqrt(np.average((profile - 1) ** 2, weights=area))
    if depths.std() > max(radial, contrast, LEAST_CONTRAST):
        slope, bulge = depths[-1] - depths[0], depths[1:-1].mean() - depths[[0, -1]].mean()
        if abs(slope) > abs(bulge):
            return "top" if slope > 0 else "bottom"
        return "mid-depth" if bulge > 0 else "top and bottom"
    if polarity > LEAST_POLARITY and contrast > 1.5 * radial:
        return "polar"
    if contrast > max(3 * radial, LEAST_PATCHINESS):
        return "patchy"
    flat = "patchy" if contrast > LEAST_PATCHINESS else "even"
    if radial < LEAST_CONTRAST:
        return flat
    if radii[0] > 0:
        zones = {"central": level(0, 0.4), "ring": level(0.4, 0.75), "peripheral": level(0.75, 1)}
        best = max(zones, key=zones.__getitem__)
        if best == "ring" and zones["ring"] < 1.15 * sorted(zones.values())[1]:
            return "central" if zones["central"] > zones["peripheral"] else "peripheral"
        return best
    nucleus, near, middle, far = level(-1, 0), level(0, 0.375), level(0.375, 0.75), level(0.75, 1)
    if nucleus > 1.15 * max(near, middle, far):
        return "nuclear"
    if far > 1.3 * max(near, middle):
        return "peripheral"
    if near > 1.3 * max(middle, far):
        return "perinuclear" if near > 1.15 * nucleus else "central"
    if nucleus < max(near, middle, far) / 1.15:
        return "cytoplasmic"
    return "central" if min(nucleus, near) > 1.15 * far else flat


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
