"""How far each gene's weights in each unit of cells lie from the shared ones.

Let t be the contrasts of z / (m . z) at a molecule, with z the factors as the cell's other
molecules have them and m the cell's mean weights. If t has covariance C in the cell, a gene of
weights w has a mean t that lies C (w - m) from the cell's. That is linear in w, so one pass
measures a shift of any size, and a gene's abundance sets only its precision.

Weights sum to 1, so shifts are held as their `factors - 1` orthonormal contrasts.

Genes that move together can earn a factor of their own, which copies one factor in the controls
and another in the treated cells. Their weights then stay put, and the move is hidden. Such a
factor is given back to the others before the groups are compared.

Where a pattern is absent, its factor copies the others, and its genes keep their weights on it.
Their move would then be hidden. So each unit's weights on such a factor count only as far as the
factor is distinct in that unit, and the rest goes to the factors that it copies.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import helmert
from scipy.optimize import nnls

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import Codes, indicators
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.kernels import genes_of
from factorloom.cells.model.laplace import fit_cells, loo_step
from factorloom.cells.model.prior import GlobalParams

# A rare gene's variance is shrunk to the model's, as if by this many more molecules.
PRIOR_MOLECULES = 4
# Standard deviations of a share: about the fitted weights, that a refit of the factors may bring
# to all genes, and that it may bring to one gene beyond that.
ABOUT_FIT_SD, COMMON_SD, OWN_SD = 0.1, 0.2, 0.004
# Of the iteratively reweighted least squares in `anchored`.
ANCHORING_ROUNDS = 20
# A factor is a blend if, within most groups, its distance from the nearest is under these shares
# of its distance across the groups, and of the most distinct factor's.
SHIFTING, CLOSE = 0.85, 0.2
# A factor is faint in a group where its distance from the rest is under this share of that across
# the groups. Too few molecules also make it so, but not this share of those where it is clearest.
FAINT, ENOUGH_MOLECULES = 0.15, 0.5


@dataclass(frozen=True)
class BlockSums:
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
        members, basis = indicators(group), contrasts(self.values.shape[2] + 1)
        sums = members.T @ self.information.reshape(len(group), -1)
        sums = basis.T @ sums.reshape(-1, *self.information.shape[1:]) @ basis
        counts = np.maximum(self.molecules.sum(axis=0) @ members, 1)
        return sums.sum(axis=0) / counts.sum(), sums / counts[:, None, None]


def contrasts(n_factors: int) -> Floats:
    """(contrasts, factors)"""
    return helmert(n_factors)


def sum_block(block: Block, params: GlobalParams, unit: Codes, n_units: int) -> BlockSums:
    """`unit` has an entry for each of the block's cells."""
    factors = loo_step(block, fit_cells(block, params), params).factors
    gene, filled = genes_of(block.keys), block.filled
    counts = block.counts[:, None, None]
    basis = contrasts(factors.shape[2]).T.astype(np.float32)
    weights = params.weights_of(block.keys)
    mixture = (weights.sum(axis=1, keepdims=True) / counts).astype(np.float32)
    # t = contrasts of z~ / (m . z~), centred in its cell; residual = t - C (w - m)
    features = factors @ basis / np.maximum(factors @ mixture.swapaxes(1, 2), 1e-9)
    features -= filled[..., None] * (features.sum(axis=1, keepdims=True) / counts)
    covariance = (features.swapaxes(1, 2) @ features / counts).astype(np.float32)
    residuals = features - (weights - mixture) @ (basis @ covariance)

    cell, slot = np.nonzero(filled)
    gene, residuals = gene[cell, slot], residuals[cell, slot].astype(float)
    # A cell's keys are sorted by gene, so each gene's molecules there are one run.
    starts = np.flatnonzero(np.diff(cell * len(params.weights) + gene, prepend=-1))
    lengths = np.diff(starts, append=len(cell)).astype(float)
    pairs, pair = np.unique(gene[starts] * n_units + unit[cell[starts]], return_inverse=True)
    outer = np.einsum("nk,nl->nkl", residuals, residuals).reshape(len(cell), covariance[0].size)
    by_cell = sparse.coo_array((lengths, (pair, cell[starts])), (len(pairs), len(unit)))
    return BlockSums(
        pairs,
        _sum_by(pair, np.column_stack([lengths, lengths**2]), len(pairs)),
        _sum_by(np.repeat(pair, lengths.astype(int)), residuals, len(pairs)),
        by_cell @ covariance.reshape(len(unit), -1),
        _sum_by(gene, outer, len(params.weights)),
    )


def _sum_by(labels: Codes, values: Floats, n_labels: int) -> Floats:
    rows = np.arange(len(labels))
    return sparse.coo_array((np.ones(len(rows)), (labels, rows)), (n_labels, len(rows))) @ values


def estimate_shifts(parts: Iterable[BlockSums], n_genes: int, n_units: int, size: int) -> Shifts:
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
    squares += PRIOR_MOLECULES * total / np.maximum(molecules.sum(axis=1), 1)[:, None, None]
    fraction = np.einsum("gkl,gukl->gu", inverse, information) / size

    # shift = (sum C)^-1 sum residuals, with the sandwich estimate of its covariance.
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

    Also returns the variance (genes, groups) of the bias that such a change may still leave.
    All of a group's units share it, so their scatter cannot show it.
    """
    size, n_groups = shifts.values.shape[2], group.max() + 1
    precision = shifts.fraction / (np.einsum("gkk->g", shifts.sampling) / size)[:, None]
    by_group, group_precision = pool(shifts.values, precision, indicators(group))
    overall, total = pool(shifts.values, precision, np.ones((len(group), 1)))
    places = weights + total / (total + ABOUT_FIT_SD**-2) * overall[:, 0] @ contrasts(size + 1)
    places = places @ merging

    def tempered(precision: Floats) -> Floats:
        return precision / (1 + OWN_SD**2 * precision)

    def map_covariance(weight: Floats) -> Floats:
        gram = np.einsum("gu,gk,gl->ukl", weight, places, places, optimize=True)
        return np.linalg.inv(gram + np.eye(size + 1) / COMMON_SD**2)

    def linear_part(values: Floats, weight: Floats) -> Floats:
        moments = places.T @ (weight[..., None] * values).swapaxes(0, 1)
        return (places @ (map_covariance(weight) @ moments)).swapaxes(0, 1)

    weight, common = tempered(group_precision), np.zeros_like(by_group)
    freedom = size * np.maximum(np.count_nonzero(weight, axis=1) - 1, 0)
    for _ in range(ANCHORING_ROUNDS):
        centre = pool(by_group - common, weight, np.ones((n_groups, 1)))[0]
        mean_square = (weight * ((by_group - common - centre) ** 2).sum(axis=2)).sum(axis=1)
        mean_square /= np.maximum(freedom, 1)
        usual = max(np.median(mean_square[freedom > 0]), 1) if (freedom > 0).any() else 1
        # In units of two standard deviations of the usual gene's mean square.
        excess = np.maximum(mean_square / usual - 1, 0) * np.sqrt(freedom / 8)
        robust_weight = 1 / (1 + excess[:, None] ** 2)
        common = linear_part(by_group - centre, robust_weight * weight)
    values = shifts.values - common[:, group] - linear_part(centre, robust_weight * tempered(total))
    if n_groups < len(group):
        values -= linear_part(
            shifts.values - by_group[:, group], robust_weight * tempered(precision)
        )
    # A gene that helped to fit the map lies closer to it than chance would have it.
    map_variance = np.einsum(
        "gk,ukl,gl->gu", places, map_covariance(robust_weight * weight), places
    )
    return replace(shifts, values=values), OWN_SD**2 + (1 - robust_weight) * map_variance


def pool(
    values: Floats, precision: Floats, members: Floats | sparse.csr_array
) -> tuple[Floats, Floats]:
    """The weighted means (genes, sets, contrasts) of sets of units, and their precisions."""
    total = precision @ members
    sums = np.stack([(precision * own) @ members for own in np.moveaxis(values, 2, 0)], axis=2)
    return sums / np.maximum(total, 1e-300)[..., None], total


def nearest_blend(covariance: Floats, factor: int, others: Codes) -> tuple[Floats, float]:
    """The mixture of `others` that is most like a factor, and the variance of their difference."""
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(np.maximum(values, 0))).T
    apart = root[:, others] - root[:, [factor]]
    # With a last row that asks for a sum of 1, the solution is the mixture up to its scale.
    mixture = nnls(np.vstack([apart, np.ones(len(others))]), np.eye(len(root) + 1)[-1])[0]
    mixture /= mixture.sum()
    return mixture, float(((apart @ mixture) ** 2).sum())


def distances(covariances: Floats, kept: Codes) -> Floats:
    """Each kept factor's distance from the blends of the rest, for each of some covariances."""
    return np.array(
        [[nearest_blend(each, k, kept[kept != k])[1] for k in kept] for each in covariances]
    )


def without_blends(
    params: GlobalParams, pooled: Floats, by_group: Floats
) -> tuple[GlobalParams, Codes]:
    """The parameters of the factors that stand on their own, and which those are.

    `pooled` and `by_group` are covariances of the factors within cells.
    """
    weights, kept = params.weights.copy(), np.arange(len(pooled))
    while len(kept) > 2:
        within = np.quantile(distances(by_group, kept), 0.8, axis=0, method="higher")
        across = distances(pooled[None], kept)[0]
        is_blend = within < np.minimum(SHIFTING * across, CLOSE * within.max())
        if not is_blend.any():
            break
        factor = kept[np.where(is_blend, within, np.inf).argmin()]
        kept = kept[kept != factor]
        weights[:, kept] += np.outer(weights[:, factor], nearest_blend(pooled, factor, kept)[0])
    return replace(params, weights=weights).reordered(kept), kept


@dataclass(frozen=True)
class Absences:
    absent: NDArray[np.bool_]  # (groups, factors)
    unseen: NDArray[np.bool_]  # the same shape: faint, but perhaps only for want of molecules
    # For each factor that is absent anywhere: itself, less the blend that it copies there.
    gaps: dict[int, Floats]

    def merging(self) -> Floats:
        """The matrix that gives the weights on those factors to their blends."""
        merge = np.eye(self.absent.shape[1])
        for factor, gap in self.gaps.items():
            merge -= np.outer(merge[:, factor], gap)
        return merge


def find_absences(shifts: Shifts, weights: Floats, group: Codes, n_cells: Codes) -> Absences:
    """`group` and `n_cells` are each unit's."""
    every, members = np.arange(weights.shape[1]), indicators(group)
    pooled, by_group = shifts.factor_covariances(group)
    distinctness = distances(by_group, every)
    faint = distinctness < FAINT * distances(pooled[None], every)
    # A molecule tells a factor from the rest as far as its gene's weight on it is unusual.
    contrast_information = (
        members.T @ shifts.molecules.T @ (weights - np.median(weights, axis=0)) ** 2
    )
    contrast_information /= np.maximum(n_cells @ members, 1)[:, None]
    absent = faint & (
        contrast_information
        >= ENOUGH_MOLECULES * contrast_information[distinctness.argmax(axis=0), every]
    )
    absent &= ~faint.all(axis=0)
    gaps = {}
    # Two factors that coincide are both faint. The pattern is that of the one with less weight.
    for factor in weights.sum(axis=0).argsort().tolist():
        lacking, others = faint[:, factor].copy(), every[every != factor]
        if not lacking.any():
            continue
        gap = np.eye(len(every))[factor]
        gap[others] = -nearest_blend(by_group[lacking].mean(axis=0), factor, others)[0]
        copied = np.ix_(lacking, gap < -0.5)
        absent[copied] = faint[copied] = False
        if absent[:, factor].any():
            gaps[factor] = gap
    return Absences(absent, faint & ~absent, gaps)


def discount(shifts: Shifts, weights: Floats, group: Codes, absences: Absences) -> Shifts:
    """Scale each unit's weights on a factor that is absent anywhere by its strength there."""
    if not absences.gaps:
        return shifts
    # What is left to measure, every unit measures as well as its molecules allow.
    fraction = shifts.molecules / np.maximum(shifts.molecules.sum(axis=1, keepdims=True), 1)
    overall = pool(shifts.values, shifts.fraction, np.ones((len(group), 1)))[0]
    stretch = shifts.fraction / np.maximum(fraction, 1e-12)
    values = overall + (shifts.values - overall) * stretch[..., None]

    by_unit, basis = shifts.factor_covariances(np.arange(len(group)))[1], contrasts(len(weights.T))
    for factor, gap in absences.gaps.items():
        strength = by_unit @ gap @ gap
        present = ~(absences.absent | absences.unseen)[group, factor]
        strength = np.where(absences.unseen[group, factor], 1, strength / strength[present].mean())
        own = weights[:, factor, None] + values @ basis[:, factor]
        values = values + (own * (strength - 1))[..., None] * (basis @ gap)
    return replace(shifts, values=values, fraction=fraction)
