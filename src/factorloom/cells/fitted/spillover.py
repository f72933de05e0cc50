"""Whether a factor is still made of molecules that belong to neighbouring cells.

A molecule that spills over has the genes of its own cell, and lies on the side that faces it.
So where a factor is spill-over, the molecules in a cell's outer part follow it more on the side
of a neighbour that is rich in it. Each cell is compared only with itself, so neither a truly
peripheral factor nor a patch of like cells gives that sign.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from factorloom.cells.arrays import Floats
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.kernels import PADDING, genes_of, positions_of

MOST_MOLECULES, MOST_IN_A_CELL = 100_000, 400
NEIGHBOURS, FEWEST_CELLS = 8, 20
# Cells touch if their centres are this far apart, over the sum of their radii.
CLOSEST, FARTHEST = 0.4, 1.4
# To be named, the sign must be both sure and strong.
LEAST_ERRORS, LEAST_CORRELATION = 3.0, 0.05
LEAST_CHOSEN = 0.9


def measure_spillover(
    blocks: Sequence[Block],
    names: pd.Index,
    cells: pd.DataFrame,
    weights: pd.DataFrame,
    share_chosen: float,
) -> pd.DataFrame:
    """For each factor its `neighbour_correlation`, and whether that shows `spillover`.

    `cells` is the table of fitted cells, and `names` are those that the blocks' rows index.
    Both are missing where too few cells touch. Where a filter left out many of the cells, and so of
    the neighbours, spill-over can be found but not ruled out.
    """
    centres, radii = cells[["x", "y"]].to_numpy(), np.sqrt(cells["area"].to_numpy() / np.pi)
    apart = pd.factorize(cells["sample"])[0] * 100 * radii.max()
    tree = KDTree(np.column_stack([centres, apart]), balanced_tree=False, compact_nodes=False)
    shares, by_gene = cells[weights.columns].to_numpy(), weights.to_numpy()
    total = sum(int(block.counts.clip(max=MOST_IN_A_CELL).sum()) for block in blocks)
    stride = -(-total // MOST_MOLECULES)

    sums = [np.empty((3, 0, weights.shape[1]))]
    for block in blocks:
        own = cells.index.get_indexer(names[block.cells[::stride]])
        distance, near = tree.query(tree.data[own], NEIGHBOURS + 1)
        near = np.minimum(near, len(cells) - 1)
        gap = distance / (radii[own, None] + radii[near])
        touching = (gap > CLOSEST) & (gap < FARTHEST)
        chosen = np.flatnonzero(touching.sum(axis=1) > 1)
        if len(chosen):
            x, y, gene, outer = _outer_molecules(block, stride * chosen)
            near = near[chosen]
            reach = np.hypot(
                x[..., None] - centres[near, 0][:, None], y[..., None] - centres[near, 1][:, None]
            )
            reach -= np.where(touching[chosen], radii[near], -np.inf)[:, None]
            faced = np.take_along_axis(near, reach.argmin(axis=2), axis=1)
            sums.append(_within_cells(by_gene[gene], shares[faced], outer))

    products, own_squares, faced_squares = np.concatenate(sums, axis=1)
    product, enough = products.sum(axis=0), len(products) >= FEWEST_CELLS
    scale = np.sqrt(own_squares.sum(axis=0) * faced_squares.sum(axis=0))
    correlation = product / np.where(enough & (scale > 1e-9), scale, np.nan)
    sure = product > LEAST_ERRORS * np.sqrt((products**2).sum(axis=0))
    found = sure & (correlation > LEAST_CORRELATION)
    unchecked = np.isnan(correlation) | (~found & (share_chosen < LEAST_CHOSEN))
    verdict = pd.arrays.BooleanArray(found, unchecked)
    return pd.DataFrame({"neighbour_correlation": correlation, "spillover": verdict})


def spillover_notes(factors: pd.DataFrame) -> list[str]:
    if not factors["spillover"].any():
        return []
    names = ", ".join(factors.index[factors["spillover"].fillna(False)])
    return [
        f"Spill-over from neighbouring cells shapes {names}: within a cell, the genes of such a "
        "factor lie on the side of a neighbour that is rich in them. At least in part it then "
        "shows cell types and the borders drawn between cells, and not where a cell puts its RNA. "
        "Fitting one cell type would only hide that. Clean the molecules, with known cell types if "
        "those found are too coarse, or segment the cells more tightly."
    ]


def _outer_molecules(block: Block, cells: np.ndarray) -> tuple[np.ndarray, ...]:
    """(cells, slots): x, y, gene, and whether the slot holds a molecule far from the middle."""
    keys = block.keys[cells, :: -(-block.keys.shape[1] // MOST_IN_A_CELL)]
    _, down, across = positions_of(keys)
    outer = (keys != PADDING) & (np.hypot(across - 0.5, down - 0.5) > 0.25)
    x, y = block.extents.boxes.to_input(cells[:, None], across, down)
    return x, y, genes_of(keys) * outer, outer


def _within_cells(own: Floats, faced: Floats, used: np.ndarray) -> Floats:
    """(3, cells, factors): the product and the squares of both, about their means in each cell."""
    used, counts = used[..., None], np.maximum(used.sum(axis=1), 1)[:, None, None]
    a, b = (used * (v - (used * v).sum(axis=1, keepdims=True) / counts) for v in (own, faced))
    return np.stack([(a * b).sum(axis=1), (a * a).sum(axis=1), (b * b).sum(axis=1)])
