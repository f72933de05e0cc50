"""What a sample of cells says about the instrument: repeated detections, and imaging planes."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from factorloom.cells.geometry.blocks import Geometry
from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.passes.arrays import Floats
from factorloom.errors import InputError

SURVEYED_MOLECULES, QUERIED_MOLECULES = 12_000, 4_000
# A molecule's nearest neighbours may be itself again; the later ones show what chance gives.
NEAR, FAR = 6, 12
LEAST_REPEATED = 0.02
MOST_PLANES = 200

_Cell = tuple[CellPoints, slice]


def survey(blocks: Sequence[CellPoints], counted: Collection[int] = ()) -> Geometry:
    """In the `counted` samples, molecules at one place are a row's count and no repeats."""
    by_sample: dict[int, list[_Cell]] = defaultdict(list)
    # Cells are taken from each block in turn, so that the first few are of all sizes.
    for cell in range(max(len(points.cells) for points in blocks)):
        for points in blocks[::-1]:
            if cell < len(points.cells):
                rows = slice(points.starts[cell], points.starts[cell + 1])
                by_sample[int(points.samples[cell])].append((points, rows))
    flat = [cells for cells in by_sample.values() if all(map(_is_flat, cells))]
    # A sample of a few cells may lie in one plane by chance.
    if len(flat) == len(by_sample) or any(len(cells) >= 5 for cells in flat):
        raise InputError(
            "A fit in 3 dimensions needs z to vary within cells, and in "
            f"{'this input' if len(flat) == len(by_sample) else 'some samples'} it is constant. "
            "Fit with dimensions=2."
        )
    detected = {name: cells for name, cells in by_sample.items() if name not in counted}
    return Geometry(
        {name: radius for name, cells in detected.items() if (radius := _repeat_radius(cells))},
        {name: step for name, cells in by_sample.items() if (step := _plane_spacing(cells))},
    )


def _is_flat(cell: _Cell) -> bool:
    points, rows = cell
    return points.z is not None and not np.ptp(points.z[rows])


def _plane_spacing(sample: Sequence[_Cell]) -> float:
    """The distance between imaging planes, or 0 if z is continuous or not used."""
    depths = np.concatenate([[], *(own.z[rows] for own, rows in sample if own.z is not None)])
    levels = np.unique(depths)
    if len(levels) < 2 or len(levels) > min(MOST_PLANES, len(depths) / 10):
        return 0.0
    return float(np.median(np.diff(levels)))


def _repeat_radius(sample: Sequence[_Cell]) -> float:
    """The distance within which one molecule is detected again, or 0 if none is.

    In any smooth pattern a molecule shares its gene with its nearest neighbour about as often
    as with its tenth. Repeated detections show as an excess among the very nearest.
    """
    cells = _cells(sample)
    if not cells:
        return 0.0
    stride = max(sum(len(gene) for _, gene in cells) // QUERIED_MOLECULES, 1)
    distances, alike, random = [], [], np.random.default_rng(0)
    for places, gene in cells:
        # Coordinates in whole pixels tie, and a tie must not favour the molecule or its gene.
        places = places + random.normal(0, 1e-7 * np.ptp(places, axis=0).max(), places.shape)
        tree = KDTree(places, balanced_tree=False)
        distance, neighbour = tree.query(places[::stride], k=FAR + 1)
        distances.append(distance[:, 1 : NEAR + 1])
        alike.append(gene[neighbour[:, 1:]] == gene[::stride, None])
    same = np.vstack(alike)
    excess = same[:, :NEAR] - same[:, NEAR + 2 :].mean(axis=1, keepdims=True)
    nearest = excess[:, 0] - excess[:, NEAR // 2 :].mean(axis=1)
    if nearest.mean() < max(LEAST_REPEATED, 4 * nearest.std() / np.sqrt(len(nearest))):
        return 0.0
    distance = np.vstack(distances).ravel()
    order = np.argsort(distance, kind="stable")
    # The radius ends where fewer than half of the same-gene pairs are more than chance gives.
    gain = np.cumsum((2 * excess - same[:, :NEAR]).ravel()[order])
    # The margin takes in twins that all lie one fixed step apart.
    return float(max(1.02 * distance[order[gain.argmax()]], 1e-3 * np.median(distance)))


def _cells(sample: Sequence[_Cell]) -> list[tuple[Floats, NDArray[np.uint16]]]:
    """The positions and genes of the first cells, in an order that the input's does not change."""
    found: list[tuple[Floats, NDArray[np.uint16]]] = []
    n_molecules = 0
    for points, rows in sample:
        x, y, gene = points.x[rows], points.y[rows], points.gene[rows]
        if len(gene) > FAR:
            order = np.lexsort((gene, y, x))
            found.append((np.column_stack([x, y])[order], gene[order]))
            n_molecules += len(gene)
        if n_molecules >= SURVEYED_MOLECULES:
            break
    return found
