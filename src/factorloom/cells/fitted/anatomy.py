"""What the factors look like: each one's profile and pattern, its images, and example cells."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from factorloom.cells.arrays import Flags, Floats
from factorloom.cells.fitted.cells import FittedBlock, FittedCells, Located
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.extent import NUCLEUS_KNOTS, nucleus_radius
from factorloom.cells.kernels import PADDING, genes_of, interpolate, positions_of
from factorloom.parallel import uniform_of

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
    "typical": "typical: in no zone clearly more than the cell's other molecules",
}
DEPTH_PATTERNS = {
    "top": "at the top of the cell, where z is high (apical, if z points up)",
    "bottom": "at the bottom of the cell, where z is low (basal, if z points up)",
    "mid-depth": "in the cell's middle depths",
    "top and bottom": "at both the top and the bottom of the cell",
}

# The factors are described on a sample of blocks and grid nodes, so that the cost is bounded.
_MOST_BLOCKS, _MOST_NODES = 12, 60_000
# Of a profile's radii, and slices of an image in continuous depth.
_RADIUS_STEP, _DEPTH_SLICES = 0.125, 8
# The example cells' molecules, which a model file and a report must both have room for.
_KEPT_MOLECULES, _FEWEST_CELLS, _MOST_IN_A_CELL = 30_000, 4, 15_000

# The rest are conventions of description, which do not bear on the fit.
# A zone of the profile is denser than another, or much denser, at these ratios.
_DENSER, _MUCH_DENSER = 1.15, 1.3
# The profile starts in the nucleus if this share of the cells have one.
_LEAST_WITH_NUCLEUS = 0.25
# As standard deviations of a factor of mean 1: less is "even", and more may be "patchy".
_LEAST_CONTRAST, _LEAST_PATCHINESS = 0.1, 0.4
# A shift of the factor's centre, in standard deviations of the cell's own extent, that is "polar".
_LEAST_POLARITY = 0.4
# Where each word puts a factor's molecules: between these radii, or shares of the cell's height.
_NUCLEUS_ZONES = {
    "nuclear": (-np.inf, 0),
    "central": (-np.inf, 0.375),
    "perinuclear": (0, 0.375),
    "cytoplasmic": (0, np.inf),
    "peripheral": (0.75, np.inf),
}
_MIDDLE_ZONES = {"central": (-np.inf, 0.4), "ring": (0.4, 0.75), "peripheral": (0.75, np.inf)}
_DEPTH_ZONES = {"top": (0.6, np.inf), "bottom": (-np.inf, 0.4), "mid-depth": (0.25, 0.75)}
# The standard errors by which leading genes must favour a zone: to keep its word, and to earn it.
_TO_KEEP, _TO_EARN = 2.0, 3.0
N_LEADING = 5


@dataclass(frozen=True)
class _Nodes:
    """The grids of some cells of one block."""

    factors: Floats  # (cells, factors, depths, nodes of a plane)
    cover: Floats  # (cells, depths, nodes of a plane): weights that average over the cell
    from_nucleus: Floats  # (cells, nodes of a plane): -1 to 1; NaN without a nucleus
    from_middle: Floats  # (cells, nodes of a plane): 0 to 1
    position: Floats  # (nodes of a plane, 2)


def leading_genes(weights: pd.Series, sd: pd.Series, n_genes: int = N_LEADING) -> pd.Index:
    """The genes that surely follow a factor most: by their weight less two standard deviations.

    There are fewer where the rest have under half the weight of the first.
    """
    weights = weights[(weights - 2 * sd).dropna().nlargest(n_genes).index]
    return weights.index[weights >= weights.iloc[0] / 2]


def describe_factors(
    fitted: FittedCells, learning: Sequence[Block], genes: pd.Index, leading: Sequence[pd.Index]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each factor's mean profile, and its `pattern`, `difference` and `polarity`.

    They are taken from the `learning` blocks, which are the first of `fitted`.
    """
    n_blocks = len(learning)
    blocks = [fitted.block(index) for index in range(0, n_blocks, -(-n_blocks // _MOST_BLOCKS))]
    stride = -(-sum(block.factors[:, 0].size for block in blocks) // _MOST_NODES)
    sample = [_sample(block, stride) for block in blocks]
    known = np.concatenate([np.isfinite(nodes.from_nucleus[:, 0]) for nodes in sample])
    nuclear = known.mean() >= _LEAST_WITH_NUCLEUS
    radii = np.arange(-1 if nuclear else 0, 1, _RADIUS_STEP) + _RADIUS_STEP / 2

    planes, area = [], np.zeros(len(radii))
    mass = np.zeros((len(fitted.factor_order), len(radii)))
    for nodes in sample:
        radius = nodes.from_nucleus if nuclear else nodes.from_middle
        cells = np.isfinite(radius[:, 0])
        ring = np.minimum((radius[cells] - radii[0]) / _RADIUS_STEP + 0.5, len(radii) - 1).astype(
            int
        )
        cover = nodes.cover[cells].sum(axis=1)
        in_plane = (nodes.factors[cells] * nodes.cover[cells, None]).sum(axis=2)
        area += np.bincount(ring.ravel(), cover.ravel(), len(radii))
        by_factor = in_plane.swapaxes(0, 1)
        mass += np.array([np.bincount(ring.ravel(), own.ravel(), len(radii)) for own in by_factor])
        planes.append((in_plane, cover, ring, nodes.position))
    seen = area > 0
    profiles = np.array([np.interp(radii, radii[seen], own[seen] / area[seen]) for own in mass])

    polarity, contrast = np.concatenate([_unevenness(*plane, profiles) for plane in planes], axis=1)
    depths = np.concatenate([_by_depth(nodes) for nodes in sample]).mean(axis=0)
    polarity, contrast = np.median(polarity, axis=0), np.median(contrast, axis=0)
    words = [
        _word(radii, area, *measures)
        for measures in zip(profiles, depths, polarity, contrast, strict=True)
    ]
    differences = [""] * len(words)
    if len(words) > 1:
        excess, errors = _departures(learning, nuclear, genes, leading)
        scores = (excess / errors).drop(columns="radius")
        words = [_true_word(word, scores.iloc[k]) for k, word in enumerate(words)]
        outward, outward_error = excess["radius"].to_numpy(), errors["radius"].to_numpy()
        differences = _differences(words, outward, outward_error, leading)
    table = pd.DataFrame({"pattern": words, "difference": differences, "polarity": polarity})
    index = pd.Index(radii, name="nucleus_to_membrane" if nuclear else "middle_to_edge")
    return pd.DataFrame(profiles.T, index), table


def radii_at(block: FittedBlock, points: Located, nuclear: bool) -> Floats:
    """Where points lie along the profiles: from the nucleus, or from the cell's middle."""
    grids = nucleus_radius(block.place) if nuclear else _middle_radius(block)
    return points.interpolate(grids[:, None], (1, *block.shape[1:]))


def _middle_radius(block: FittedBlock | Block) -> Floats:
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
    in_plane: Floats, cover: Floats, ring: Floats, position: Floats, profiles: Floats
) -> Floats:
    """(2, cells, factors): how far off-centre, and how uneven, a factor is beyond its profile."""
    expected = profiles[:, ring.astype(int)].swapaxes(0, 1) * cover[:, None]
    excess = in_plane - expected / expected.sum(axis=2, keepdims=True)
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
    """The word for a factor's shape, against an even spread."""

    def level(low: float, high: float) -> float:
        zone = (low < radii) & (radii < high)
        return float(np.average(profile[zone], weights=area[zone] + 1e-9))

    radial = np.sqrt(np.average((profile - 1) ** 2, weights=area))
    if depths.std() > max(radial, contrast, _LEAST_CONTRAST):
        slope, bulge = depths[-1] - depths[0], depths[1:-1].mean() - depths[[0, -1]].mean()
        if abs(slope) > abs(bulge):
            return "top" if slope > 0 else "bottom"
        return "mid-depth" if bulge > 0 else "top and bottom"
    if polarity > _LEAST_POLARITY and contrast > 1.5 * radial:
        return "polar"
    if contrast > max(3 * radial, _LEAST_PATCHINESS):
        return "patchy"
    flat = "patchy" if contrast > _LEAST_PATCHINESS else "even"
    if radial < _LEAST_CONTRAST:
        return flat
    if radii[0] > 0:
        zones = {word: level(*zone) for word, zone in _MIDDLE_ZONES.items()}
        best = max(zones, key=zones.__getitem__)
        if best == "ring" and zones["ring"] < _DENSER * sorted(zones.values())[1]:
            return "central" if zones["central"] > zones["peripheral"] else "peripheral"
        return best
    nucleus, near, middle, far = level(-1, 0), level(0, 0.375), level(0.375, 0.75), level(0.75, 1)
    if nucleus > _DENSER * max(near, middle, far):
        return "nuclear"
    if far > _MUCH_DENSER * max(near, middle):
        return "peripheral"
    if near > _MUCH_DENSER * max(middle, far):
        return "perinuclear" if near > _DENSER * nucleus else "central"
    if nucleus < max(near, middle, far) / _DENSER:
        return "cytoplasmic"
    return "central" if min(nucleus, near) > _DENSER * far else flat


def _departures(
    blocks: Sequence[Block], nuclear: bool, genes: pd.Index, leading: Sequence[pd.Index]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """How each factor's leading genes depart from their cells' molecules, with standard errors.

    Both are factors x measures. For the measure v of `_measures`, a gene has the mean of
    v - (v's mean in the cell). Genes count by the root of their molecules, so that none rules.
    """
    wanted = pd.Index([gene for own in leading for gene in own]).unique()
    position = wanted.get_indexer(genes)
    counts = np.zeros(len(wanted))
    sums: dict[str, Floats] = defaultdict(lambda: np.zeros((2, len(wanted))))
    for block in blocks:
        measures, known = _measures(block, nuclear)
        gene = position.take(genes_of(block.keys), mode="clip")
        cell, slot = np.nonzero(known & (gene >= 0))
        gene = gene[cell, slot]
        counts += np.bincount(gene, minlength=len(wanted))
        for name, values in measures.items():
            values = values * known
            mean = values.sum(axis=1)[cell] / block.counts[cell]
            variance = (values * values).sum(axis=1)[cell] / block.counts[cell] - mean**2
            sums[name][0] += np.bincount(gene, values[cell, slot] - mean, len(wanted))
            sums[name][1] += np.bincount(gene, variance, len(wanted))
    excess, variances = np.stack(list(sums.values()), axis=2)
    weight = np.array([wanted.isin(own) for own in leading]) / np.sqrt(np.maximum(counts, 1))
    total = np.maximum(weight @ counts, 1)[:, None]
    errors = np.sqrt(np.maximum(weight**2 @ variances, 1e-9)) / total
    names = list(sums)
    return pd.DataFrame(weight @ excess / total, columns=names), pd.DataFrame(errors, columns=names)


def _measures(block: Block, nuclear: bool) -> tuple[dict[str, np.ndarray], Flags]:
    """(cells, slots): a molecule's `radius` and whether it is in each word's zone; and if known."""
    depth, rows, columns = block.shape
    grids = nucleus_radius(block.place[:, : rows * columns]) if nuclear else _middle_radius(block)
    known = block.filled & np.isfinite(grids[:, :1])
    grids = np.nan_to_num(grids[:, None]).astype(np.float32)
    radius = interpolate(block.keys, block.counts, (1, rows, columns), grids)[..., 0].copy()
    bounds = _NUCLEUS_ZONES if nuclear else _MIDDLE_ZONES
    zones = {word: (low < radius) & (radius <= high) for word, (low, high) in bounds.items()}
    if depth > 1:
        deep = positions_of(block.keys)[0]
        zones |= {word: (low < deep) & (deep <= high) for word, (low, high) in _DEPTH_ZONES.items()}
        zones["top and bottom"] = ~zones["mid-depth"]
    return {"radius": radius, **zones}, known


def _true_word(word: str, scores: pd.Series) -> str:
    """A word for a zone stands only if the leading genes favour it more than their cells do.

    Where most molecules lie over the nucleus, even the least nuclear factor is densest there.
    """
    if word not in scores or scores[word] > _TO_KEEP:
        return word
    return scores.idxmax() if scores.max() > _TO_EARN else "typical"


def _differences(
    words: Sequence[str], outward: Floats, errors: Floats, leading: Sequence[pd.Index]
) -> list[str]:
    """What sets each factor apart from others of its word: its genes' radius, or else a gene."""
    differences = []
    for k, word in enumerate(words):
        alike = [other for other, own in enumerate(words) if own == word and other != k]
        gaps = outward[k] - outward[alike]
        least = np.maximum(_TO_EARN * np.hypot(errors[k], errors[alike]), _RADIUS_STEP / 2)
        if not alike:
            differences.append("")
        elif (gaps < -least).all():
            differences.append("further in")
        elif (gaps > least).all():
            differences.append("further out")
        else:
            theirs = {gene for other in alike for gene in leading[other]}
            own = [gene for gene in leading[k] if gene not in theirs]
            differences.append(f"with {own[0] if own else ' and '.join(leading[k])}")
    return differences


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
    n_slices = 1 if block.shape[0] == 1 else boxes.planes[cell] or _DEPTH_SLICES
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


def example_molecules(blocks: Sequence[Block], cells: pd.Index, genes: pd.Index) -> pd.DataFrame:
    """Rows of x, y, [z], gene and cell, with the most typical cell first.

    A typical cell has an outline and a nucleus if any has, and about the upper quartile's count.
    """
    counts = np.concatenate([block.counts for block in blocks])
    known = np.concatenate(
        [1 * (b.place[:, 0] >= NUCLEUS_KNOTS[0]) + b.extents.outlined for b in blocks]
    )
    order = np.lexsort((abs(np.log(counts / np.quantile(counts, 0.75))), -known))
    n_kept = max(int(np.searchsorted(counts[order].cumsum(), _KEPT_MOLECULES)), _FEWEST_CELLS)
    rank = np.argsort(order)
    by_block = np.split(rank, np.cumsum([len(block.cells) for block in blocks[:-1]]))
    parts = [
        _molecules(block, np.flatnonzero(own < n_kept), own)
        for block, own in zip(blocks, by_block, strict=True)
        if own.min() < n_kept
    ]
    x, y, z, gene, cell = map(np.concatenate, zip(*parts, strict=True))
    names = cells[np.concatenate([block.cells for block in blocks])[order[:n_kept]]]
    rows = np.argsort(cell, kind="stable")
    columns = {"x": x[rows], "y": y[rows]} | ({"z": z[rows]} if blocks[0].shape[0] > 1 else {})
    columns["gene"] = pd.Categorical.from_codes(gene[rows], genes.rename(None))
    columns["cell"] = pd.Categorical.from_codes(cell[rows], names.rename(None))
    return pd.DataFrame(columns)


def _molecules(block: Block, chosen: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, ...]:
    keys, counts = block.keys[chosen], block.counts[chosen]
    kept = keys != PADDING
    if counts.max() > _MOST_IN_A_CELL:
        kept &= uniform_of(keys, 0) < _MOST_IN_A_CELL / counts[:, None]
    cell, keys, boxes = chosen.repeat(kept.sum(axis=1)), keys[kept], block.extents.boxes
    deep, down, across = positions_of(keys)
    z = boxes.floor[cell] + deep * boxes.height[cell]
    return *boxes.to_input(cell, across, down), z, genes_of(keys), rank[cell].astype(np.int16)
