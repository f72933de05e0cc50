"""Pairs of genes that lie together more closely than their factors explain.

Under the null hypothesis, each molecule's gene is drawn by the model's probabilities at its place.
The test is conditional on the positions, and on which genes lie in each molecule's neighbourhood:
it asks only which of those neighbours are the close ones. So a cell's expression, its crowding and
any broad pattern that the factors miss are no evidence. Equations are those of docs/gene-pairs.md.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import inf
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betainc

from factorloom.cells.arrays import Floats, Integers
from factorloom.cells.fitted.cells import FittedBlock, Located
from factorloom.cells.geometry.blocks import (
    DEPTH_NODES,
    Block,
    Imaging,
    of_samples,
    prepare_block,
)
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels import genes_of, positions_of
from factorloom.cells.model.laplace import fit_cells
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.store import CellStore, learning_blocks, map_blocks
from factorloom.codes import chosen_labels
from factorloom.compiling import compiled
from factorloom.errors import InputError, name_some
from factorloom.studies.effects.moderation import benjamini_hochberg

Radius = float | Literal["auto"]

# The radius of "auto" holds this many other molecules, at the density that a cell's molecules see.
CLOSE_MOLECULES = 2
# A neighbourhood's radius, in radii. A sixteenth of it is close, so conditioning costs little.
NEIGHBOURHOOD = 4.0
# A gene's molecules within this many radii can be close to the same molecule: they are a cluster.
CLUSTER = 2.0
# In 3-D, neighbours also lie within this share of the cell's height: the fit's own resolution.
SLAB = 1 / DEPTH_NODES
# Fitted factors are blurred at their edges, which leaves genes of one factor a ratio of up to
# 1.15 in `benchmarks/cells_pairs.py level`. The null allows the ratio this standard deviation.
MODEL_ERROR = 0.05
# Sums and table take about 100 bytes a pair, so this many genes take 2 GB.
MOST_GENES = 6500


class _Places(NamedTuple):
    """A block's molecules, ordered so that each one's neighbours lie in three runs of rows."""

    x: Floats  # in radii of its cell
    y: Floats
    depth: Floats  # in slabs
    same_spot: Floats  # a squared distance, up to which another gene is no neighbour
    gene: Integers
    runs: Integers  # (molecules, 3, 2): the first row and the end of each run


@dataclass(frozen=True)
class _Neighbourhoods:
    places: _Places
    sizes: Floats  # (molecules,): of each one's cluster, m_i of eq. 2
    sums: Floats  # (molecules, 2, factors): of eq. 1, over the close neighbours and over all
    radii: Floats  # (cells,), in the input's units


def gene_pairs(
    store: CellStore, params: GlobalParams, radius: Radius, genes: Collection[str] | None
) -> pd.DataFrame:
    """The table of `FISHFactor.gene_pairs`. The store's genes are the model's."""
    if radius != "auto" and not (isinstance(radius, Real) and 0 < radius < inf):
        raise InputError(f'radius must be "auto" or a distance above 0, not {radius!r}.')
    names = _tested_genes(store.genes, genes)
    tested = names.get_indexer(store.genes)
    weights = params.weights.astype(np.float64)
    imaging = learning_blocks(store)[0]
    same_spot = max(imaging.repeat_radii.values(), default=0.0)
    if radius != "auto" and radius <= same_spot:
        raise InputError(
            f"Detections within {same_spot:.3g} units of each other may be one molecule, read as "
            f'two genes. Give a radius above that, or "auto", in place of {radius:g}.'
        )
    describe = partial(_neighbourhoods, imaging, params, radius)
    parts = map_blocks(describe, store, range(len(store.plan)), "Finding close pairs")

    # Blocks hand back their molecules, not their sums, so that there is only one table of pairs.
    sums, radii = np.zeros((len(names) * (len(names) - 1) // 2, 3)), []
    for part in chain.from_iterable(parts):
        number = tested[part.places.gene]
        by_gene = np.argsort(number, kind="stable")[np.count_nonzero(number < 0) :]
        _add_pairs(part.places, part.sizes, part.sums, weights, number, len(names), by_gene, sums)
        radii.append(part.radii)
    table = _table(names, sums)
    table.attrs["radius"] = float(np.median(np.concatenate(radii)))
    table.attrs["same_spot"] = same_spot
    table.attrs["notes"] = store.notes
    return table


def _tested_genes(known: pd.Index, genes: Collection[str] | None) -> pd.Index:
    if len(known) < 3:
        raise InputError(
            "A pair of genes is compared with the other genes around it, so the model needs at "
            f"least three genes. It has {name_some(known)}."
        )
    chosen = known if genes is None else chosen_labels(genes)
    assert chosen is not None
    if len(unknown := chosen.difference(known)):
        raise InputError(f"The model has no gene {name_some(unknown)}, only {name_some(known)}.")
    if not 2 <= len(chosen) <= MOST_GENES:
        raise InputError(
            f"Pairs are tested among 2 to {MOST_GENES:,} genes, not {len(chosen):,}. "
            "Choose them with genes=."
        )
    return known[known.isin(chosen)].rename(None)


def _table(names: pd.Index, sums: Floats) -> pd.DataFrame:
    observed, expected, variance = sums.T
    # Eq. 3: P(X >= observed / dispersion), for X negative binomial with mean expected / dispersion
    p_values, seen = np.ones(len(sums)), observed > 0
    dispersion = np.maximum(variance[seen] / expected[seen], 1)
    spread = MODEL_ERROR**2 * expected[seen] / dispersion
    p_values[seen] = betainc(observed[seen] / dispersion, MODEL_ERROR**-2, spread / (1 + spread))
    first, second = (
        pd.Categorical.from_codes(codes, names) for codes in np.triu_indices(len(names), 1)
    )
    columns = {
        "gene_1": first,
        "gene_2": second,
        "observed": observed.astype(np.int64),
        "expected": expected.copy(),
        "ratio": observed / np.where(expected > 0, expected, np.nan),
        "p_value": p_values,
        "q_value": benjamini_hochberg(p_values),
    }
    return pd.DataFrame(columns, copy=False)


def _neighbourhoods(
    imaging: Imaging, params: GlobalParams, radius: Radius, points: CellPoints
) -> list[_Neighbourhoods] | None:
    block = prepare_block(points, imaging)
    if block is None:
        return None
    keys = block.keys[block.filled]
    cell, gene = np.arange(len(block.cells)).repeat(block.counts), genes_of(keys)
    fractions = positions_of(keys).astype(np.float64)
    fitted = FittedBlock.of(block, fit_cells(block, params, None), params)
    factors = fitted.factors_within(Located(cell, fractions)).astype(np.float64)

    # The summed weights of each molecule's cell, less those of its own gene. Keys go by gene.
    weights = params.weights.astype(np.float64)[gene]
    _, run, lengths = np.unique(cell << 16 | gene, return_inverse=True, return_counts=True)
    of_cell = np.add.reduceat(weights, np.cumsum(block.counts) - block.counts)
    others = of_cell[cell] - lengths[run, None] * weights

    # A misread barcode is a repeated detection under another name, and so is no neighbour.
    same_spot = of_samples(imaging.repeat_radii, block.samples)
    if radius == "auto":
        intensity = np.bincount(cell, (of_cell[cell] * factors).sum(axis=1)) / block.counts
        radii = _own_radii(block, intensity, same_spot)
    else:
        radii = np.full(len(block.cells), radius)

    x, y = fractions[:0:-1] * (block.extents.boxes.sides / radii[:, None])[cell].T
    order, runs = _strips(cell, x, y)
    columns = x, y, fractions[0] / SLAB, (same_spot / radii)[cell] ** 2, gene
    places = _Places._make([*(column[order] for column in columns), runs])
    sums = _sum_neighbours(places, factors[order], others[order])
    return [_Neighbourhoods(places, _cluster_sizes(places), sums, radii)]


def _own_radii(block: Block, intensity: Floats, same_spot: Floats) -> Floats:
    """pi (radius^2 - same_spot^2) x density = CLOSE_MOLECULES, in each cell.

    `intensity` is the fitted one, averaged over the cell's molecules, per whole cell.
    """
    density = intensity / (block.fill * block.extents.boxes.size**2)
    if block.shape[0] > 1:
        density = density * SLAB * (2 - SLAB)  # the share of pairs within a slab of each other
    return np.sqrt(CLOSE_MOLECULES / (np.pi * density) + same_spot**2)


def _strips(cell: Integers, x: Floats, y: Floats) -> tuple[Integers, Integers]:
    """Sort by cell, by strip of a neighbourhood's height, and by x. Returns that order and runs."""
    row = (y / NEIGHBOURHOOD).astype(np.int64)
    strip = cell * (row.max() + 2) + row
    length = x.max() + 2 * NEIGHBOURHOOD
    along = strip * length + x
    order = np.argsort(along, kind="stable")
    along = along[order]
    runs = np.empty((len(x), 3, 2), np.int32)
    for side, step in enumerate((-length, 0, length)):
        runs[:, side, 0] = np.searchsorted(along, along + (step - NEIGHBOURHOOD))
        runs[:, side, 1] = np.searchsorted(along, along + (step + NEIGHBOURHOOD))
    return order, runs


@compiled
def _neighbours(places: _Places, i: int, rows: Integers, squares: Floats) -> int:
    """List i's neighbourhood, itself included, with squared distances. Returns its size."""
    x, y, depth, found = places.x, places.y, places.depth, 0
    for side in range(3):
        for j in range(places.runs[i, side, 0], places.runs[i, side, 1]):
            square = (x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2
            rows[found], squares[found] = j, square
            found += (square <= NEIGHBOURHOOD**2) & (abs(depth[j] - depth[i]) <= 1)
    return found


@compiled
def _cluster_sizes(places: _Places) -> Floats:
    """Eq. 2: i's gene's molecules within CLUSTER radii, less those that chance gives."""
    gene = places.gene
    rows, squares = np.empty(len(gene) + 1, np.int64), np.empty(len(gene) + 1)
    sizes = np.zeros(len(gene))
    for i in range(len(gene)):
        found = _neighbours(places, i, rows, squares)
        own, near, own_near = 0, 0, 0
        for at in range(found):
            is_own, is_near = gene[rows[at]] == gene[i], squares[at] <= CLUSTER**2
            own += is_own
            near += is_near
            own_near += is_own & is_near
        own_far = own - own_near
        others_near, others_far = near - own_near, found - near - own_far
        sizes[i] = own_near - own_far * others_near / (others_far + 1)
    return sizes


@compiled
def _sum_neighbours(places: _Places, factors: Floats, others: Floats) -> Floats:
    """Eq. 1: sum_j z_j / (others_i . z_j), over i's neighbours of other genes: close, all."""
    gene, n_factors = places.gene, factors.shape[1]
    rows, squares = np.empty(len(gene) + 1, np.int64), np.empty(len(gene) + 1)
    sums = np.zeros((len(gene), 2, n_factors))
    for i in range(len(gene)):
        for at in range(_neighbours(places, i, rows, squares)):
            j = rows[at]
            if gene[j] == gene[i] or squares[at] <= places.same_spot[i]:
                continue
            intensity = 0.0
            for k in range(n_factors):
                intensity += others[i, k] * factors[j, k]
            for k in range(n_factors):
                term = factors[j, k] / intensity
                sums[i, 0, k] += term * (squares[at] <= 1)
                sums[i, 1, k] += term
    return sums


@compiled
def _chance_close(sums: Floats, i: int, weights: Floats, gene: int) -> float:
    """Eq. 1: the probability that a neighbour of molecule i, of this gene, is a close one."""
    close, anywhere = 0.0, 0.0
    for k in range(weights.shape[1]):
        close += weights[gene, k] * sums[i, 0, k]
        anywhere += weights[gene, k] * sums[i, 1, k]
    return close / anywhere


@compiled
def _add_pairs(
    places: _Places,
    sizes: Floats,
    sums: Floats,
    weights: Floats,
    number: Integers,
    n_tested: int,
    by_gene: Integers,
    pairs: Floats,
) -> None:
    """Add to each pair of genes its observed and expected close pairs, and their variance (eq. 2).

    `number` is each molecule's among the tested genes, or -1, and `pairs` their upper triangle.
    Going `by_gene` keeps one row of it in the cache.
    """
    gene = places.gene
    rows, squares = np.empty(len(gene) + 1, np.int64), np.empty(len(gene) + 1)
    for i in by_gene:
        before = number[i] * (2 * n_tested - number[i] - 3) // 2 - 1
        for at in range(_neighbours(places, i, rows, squares)):
            j = rows[at]
            if number[j] <= number[i] or squares[at] <= places.same_spot[i]:
                continue
            from_i = _chance_close(sums, i, weights, gene[j])
            from_j = _chance_close(sums, j, weights, gene[i])
            pair, chance = before + number[j], (from_i + from_j) / 2
            pairs[pair, 0] += squares[at] <= 1
            pairs[pair, 1] += chance
            pairs[pair, 2] += chance * sizes[i] * sizes[j]
