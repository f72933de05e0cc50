"""The mean of each factor's Gaussian process: a profile from nucleus to membrane.

One table of knots serves two kinds of cell, and each grid node has a fractional *place* in it:

- knot 0 is the level about which the others lie;
- `MEMBRANE_KNOTS`: with no known nucleus, from the cell's middle (0) to its edge (1);
- `NUCLEUS_KNOTS`: from the nucleus's middle (-1), past its edge (0), to the membrane (1).
"""

from functools import cache

import numpy as np

from factorloom.cells.passes.arrays import Array, Floats, namespace

MEMBRANE_RADII = np.array([0, 0.3, 0.55, 0.75, 0.9, 1])
NUCLEUS_RADII = np.array([-1, -0.5, -0.2, 0, 0.1, 0.22, 0.36, 0.5, 0.65, 0.8, 0.9, 1])
MEMBRANE_KNOTS = 1 + np.arange(len(MEMBRANE_RADII))
NUCLEUS_KNOTS = 1 + len(MEMBRANE_RADII) + np.arange(len(NUCLEUS_RADII))
N_KNOTS = 1 + len(MEMBRANE_RADII) + len(NUCLEUS_RADII)

# The level at which softplus is 1, the mean of a factor over its cell.
FLAT_LEVEL = float(np.log(np.e - 1))
LEVEL_SD, KNOT_SD, NEIGHBOUR_SD = 1.0, 10.0, 1.5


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


def knot_weights(place: Array) -> tuple[slice, Array]:
    """The range of knots in use, and their interpolation weights (cells, knots, nodes)."""
    xp = namespace(place)
    used = slice(int(place.min()), int(xp.ceil(place.max())) + 1)
    knots = xp.arange(N_KNOTS, dtype=np.float32)[used, None]
    weights = place[:, None, :] - knots
    xp.subtract(1, xp.abs(weights, out=weights), out=weights)
    return used, xp.maximum(weights, 0, out=weights)


@cache
def prior_precision() -> Floats:
    """Neighbouring knots are alike, and all lie about the level. The mean is `FLAT_LEVEL`."""
    unit = np.eye(N_KNOTS)
    steps = [np.diff(unit[knots], axis=0) for knots in (MEMBRANE_KNOTS, NUCLEUS_KNOTS)]
    rows = [unit[:1] / LEVEL_SD, (unit[1:] - unit[0]) / KNOT_SD, np.vstack(steps) / NEIGHBOUR_SD]
    return np.vstack(rows).T @ np.vstack(rows)


def nucleus_radius(place: Floats) -> Floats:
    """From -1 in the nucleus's middle to 1 at the membrane; NaN in a cell with no known nucleus."""
    return np.interp(place, NUCLEUS_KNOTS, NUCLEUS_RADII, left=np.nan)
