"""How far each gene's weights in each unit of cells lie from the shared ones.

Let t be the contrasts of z / (m . z) at a molecule, with z the factors as the cell's other
molecules have them and m the cell's mean weights. If t has covariance C in the cell, a gene of
weights w has a mean t that lies C (w - m) from the cell's. That is linear in w, so one pass
measures a shift of any size, and a gene's abundance sets only its precision.

Weights sum to 1, so shifts are held as their `factors - 1` orthonormal contrasts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.linalg import helmert

from factorloom.cells.fitting.loop import settle
from factorloom.cells.fitting.shared import Shared
from factorloom.cells.fitting.votes import collect_votes
from factorloom.cells.genes.groups import Codes
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.passes.arrays import Floats
from factorloom.cells.passes.keys import genes_of

# Typical molecules that steady a rare gene's variance.
IMAGINED = 4
# Standard deviations of a share: about the fitted weights, that a refit of the factors may bring
# to all genes, and that it may bring to one gene beyond that.
ABOUT_FIT, COMMON, OWN = 0.1, 0.2, 0.004
ANCHORING_ROUNDS = 20


@dataclass(frozen=True)
class Sums:
    """A block's part. A pair is a gene and a unit, numbered `gene * units + unit`."""

    pairs: Codes
    counts: Floats  # (pairs, 2): the sums over cells of the gene's molecules, and of their square
    residuals: Floats  # (pairs, contrasts)
    information: Floats  # (pairs, contrasts^2)
    squares: Floats  # (genes, contrasts^2): of the molecules' residuals


@dataclass(frozen=True)
class Shifts:
    """The covariance of `values[gene, unit]` is `sampling[gene] / fraction[gene, unit]`."""

    values: Floats  # (genes, units, contrasts)
    sampling: Floats  # (genes, contrasts, contrasts)
    fraction: Floats  # (genes, units): of the gene's information; 0 where it has no molecule
    molecules: Floats  # (genes, units)
    cells: Floats  # (genes, units): how many cells those molecules amount to
    information: Floats  # (units, contrasts, contrasts), over all genes

    def factor_covariances(self, group: Codes) -> tuple[Floats, Floats]:
        """Of the factors within cells: over all units, and in each group."""
        members, basis = np.eye(group.max() + 1)[group], contrasts(self.values.shape[2] + 1)
        sums = basis.T @ np.einsum("us,ukl->skl", members, self.information) @ basis
        counts = np.maximum(self.molecules.sum(axis=0) @ members, 1)
        return sums.sum(axis=0) / counts.sum(), sums / counts[:, None, None]


def contrasts(n_factors: int) -> Floats:
    """(contrasts, factors)"""
    return helmert(n_factors)


def sum_block(block: Block, shared: Shared, unit: Codes, n_units: int) -> Sums:
    """`unit` has an entry for each of the block's cells."""
    factors = collect_votes(block, settle(block, shared), shared).factors
    gene, filled = genes_of(block.keys), block.filled
    counts = block.counts[:, None, None]
    basis = contrasts(factors.shape[2]).T.astype(np.float32)
    weights = shared.weights_of(block.keys)
    mixture = (weights.sum(axis=1, keepdims=True) / counts).astype(np.float32)
    features = factors @ basis / np.maximum(factors @ mixture.swapaxes(1, 2), 1e-9)
    features -= filled[..., None] * (features.sum(axis=1, keepdims=True) / counts)
    covariance = (features.swapaxes(1, 2) @ features / counts).astype(np.float32)
    residuals = features - (weights - mixture) @ (basis @ covariance)

    cell, slot = np.nonzero(filled)
    gene, residuals = gene[cell, slot], residuals[cell, slot].astype(float)
    # A cell's keys are sorted by gene, so each gene's molecules there are one run.
    starts = np.flatnonzero(np.diff(cell * len(shared.weights) + gene, prepend=-1))
    lengths = np.diff(starts, append=len(cell)).astype(float)
    pairs, pair = np.unique(gene[starts] * n_units + unit[cell[starts]], return_inverse=True)
    outer = np.einsum("nk,nl->nkl", residuals, residuals).reshape(len(cell), covariance[0].size)
    by_cell = sparse.coo_array((lengths, (pair, cell[starts])), (len(pairs), len(unit)))
    return Sums(
        pairs,
        _sum_by(pair, np.column_stack([lengths, lengths**2]), len(pairs)),
        _sum_by(np.repeat(pair, lengths.astype(int)), residuals, len(pairs)),
        by_cell @ covariance.reshape(len(unit), -1),
        _sum_by(gene, outer, len(shared.weights)),
    )


def _sum_by(labels: Codes, values: Floats, n_labels: int) -> Floats:
    rows = np.arange(len(labels))
    return sparse.coo_array((np.ones(len(rows)), (labels, rows)), (n_labels, len(rows))) @ values


def estimate_shifts(parts: Iterable[Sums], n_genes: int, n_units: int, size: int) -> Shifts:
    """Add up the blocks, and solve for each gene's and unit's `size` contrasts."""
    counts, residuals = np.zeros((n_genes, n_units, 2)), np.zeros((n_genes, n_units, size))
    information = np.zeros((n_genes, n_units, size, size), np.float32)
    squares = np.zeros((n_genes, size, size))
    for part in parts:
        counts.reshape(-1, 2)[part.pairs] += part.counts
        residuals.reshape(-1, size)[part.pairs] += part.residuals
        information.reshape(-1, size**2)[part.pairs] += part.information
        squares += part.squares.reshape(squares.shape)
    molecules, total = counts[..., 0], information.sum(axis=1, dtype=float)
    # The small addition keeps a contrast that no cell can tell apart from dividing by zero.
    total += np.eye(size) * (1e-6 * np.einsum("gkk->g", total) + 1e-12)[:, None, None]
    inverse = np.linalg.inv(total)
    squares += IMAGINED * total / np.maximum(molecules.sum(axis=1), 1)[:, None, None]
    fraction = np.einsum("gkl,gukl->gu", inverse, information) / size

    # One unit's own information may be singular, so it borrows the shape of the gene's.
    pooled = np.einsum("gkl,gl->gk", inverse, residuals.sum(axis=1))
    residuals -= np.einsum("gukl,gl->guk", information, pooled)
    values = pooled[:, None] + residuals @ inverse / np.maximum(fraction, 1e-12)[..., None]
    cells = molecules**2 / np.maximum(counts[..., 1], 1)
    by_unit = information.sum(axis=0, dtype=float)
    return Shifts(values, inverse @ squares @ inverse, fraction, molecules, cells, by_unit)


def anchored(
    shifts: Shifts, weights: Floats, group: Codes, merging: Floats
) -> tuple[Shifts, Floats]:
    """Take out what a change of the factors themselves would explain.

    Factors are fitted afresh to each cell. Where genes have moved, or their abundance differs,
    they come out a little mixed or blurred, and that moves every gene's weights by one linear
    map. The map is fitted robustly across the genes, as most are taken not to have moved. It
    acts on the weights times `merging`, so that it cannot explain away a pattern that has gone.

    Also returns the *doubt*: the variance (genes, groups) of what may be left of such a change.
    All of a group's units share it, so their scatter cannot show it.
    """
    size, n_groups = shifts.values.shape[2], group.max() + 1
    precision = shifts.fraction / (np.einsum("gkk->g", shifts.sampling) / size)[:, None]
    by_group, group_precision = pool(shifts.values, precision, np.eye(n_groups)[group])
    overall, total = pool(shifts.values, precision, np.ones((len(group), 1)))
    places = weights + total / (total + ABOUT_FIT**-2) * overall[:, 0] @ contrasts(size + 1)
    places = places @ merging

    def tempered(precision: Floats) -> Floats:
        return precision / (1 + OWN**2 * precision)

    def map_covariance(weight: Floats) -> Floats:
        gram = np.einsum("gu,gk,gl->ukl", weight, places, places, optimize=True)
        return np.linalg.inv(gram + np.eye(size + 1) / COMMON**2)

    def linear_part(values: Floats, weight: Floats) -> Floats:
        moments = places.T @ (weight[..., None] * values).swapaxes(0, 1)
        return (places @ (map_covariance(weight) @ moments)).swapaxes(0, 1)

    weight, common = tempered(group_precision), np.zeros_like(by_group)
    freedom = size * np.maximum(np.count_nonzero(weight, axis=1) - 1, 0)
    for _ in range(ANCHORING_ROUNDS):
        centre = pool(by_group - common, weight, np.ones((n_groups, 1)))[0]
        spread = (weight * ((by_group - common - centre) ** 2).sum(axis=2)).sum(axis=1)
        spread /= np.maximum(freedom, 1)
        usual = max(np.median(spread[freedom > 0]), 1) if (freedom > 0).any() else 1
        # In units of two standard deviations of the usual gene's spread.
        excess = np.maximum(spread / usual - 1, 0) * np.sqrt(freedom / 8)
        trust = 1 / (1 + excess[:, None] ** 2)
        common = linear_part(by_group - centre, trust * weight)
    values = shifts.values - common[:, group] - linear_part(centre, trust * tempered(total))
    if n_groups < len(group):
        values -= linear_part(shifts.values - by_group[:, group], trust * tempered(precision))
    # A gene that helped to fit the map lies closer to it than chance would have it.
    unsure = np.einsum("gk,ukl,gl->gu", places, map_covariance(trust * weight), places)
    return replace(shifts, values=values), OWN**2 + (1 - trust) * unsure


def pool(values: Floats, precision: Floats, members: Floats) -> tuple[Floats, Floats]:
    """The weighted means (genes, sets, contrasts) of sets of units, and their precisions."""
    total = precision @ members
    sums = members.T @ (precision[..., None] * values)
    return sums / np.maximum(total, 1e-300)[..., None], total
