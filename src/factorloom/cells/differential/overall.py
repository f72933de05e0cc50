"""The change that all genes share, measured without the model.

Factors are fitted afresh to each cell, so a move that every gene makes changes the factors and no
gene's weights. It shows in where the molecules lie: in the nucleus or not, and how far out.

A plain mean over molecules would also follow expression, as when nuclear genes are switched on. So
the mean of a measure over the n_gu molecules of gene g in unit u is split in two,

    mean_gu = gene_g + unit_u,        by least squares with weights r_g n_gu        (1)

and the units' terms are tested. r_g is 1 but for a gene whose groups differ in a way of its own.
The equation is that of docs/groups.md.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial.distance import cdist
from scipy.special import chdtri, fdtrc, softmax

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import Codes, Units
from factorloom.cells.differential.moderated import (
    VARIATIONS,
    clearest_difference,
    least_squares,
    well_covered,
    wilks_test,
)
from factorloom.cells.differential.shifts import OWN_SD, pool
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.extent import Boxes
from factorloom.cells.geometry.hulls import CellPoints, convex_hulls
from factorloom.polygons import Polygons, from_shapes, signed_distances
from factorloom.studies.effects.moderation import benjamini_hochberg

MEASURES = ("nuclear_fraction", "radial_position")
# A cell's area is sampled on a Fibonacci lattice of this many points, with this step. Unlike the
# grids of a fit, it does not depend on the number of molecules.
LATTICE_POINTS, LATTICE_STEP = 377, 233
# A gene differs in a way of its own if chance would take it as far from the rest this rarely.
OUTLYING = 1e-3
ROBUST_ROUNDS = 6
# The standard deviation of the error that a hull brings to radial positions, over the share of
# molecules that are its corners. An even spread is moved by half of that share, and one that thins
# towards the edge by more.
HULL_BIAS = 2.0
# The lengths over which patches may be alike, as shares of the greatest distance between two.
RANGES = (0.1, 0.3, 1.0)


@dataclass(frozen=True)
class MeasureSums:
    """A block's sums of one measure."""

    measure: int
    pairs: Codes  # a pair is a gene and a unit, numbered `gene * units + unit`
    by_pair: Floats  # (2, pairs): molecules, and the sum of their values
    # (units, 6): the sums over molecules of their squared values, and over cells of 1, n, n^2,
    # n mean^2 and the corners of the hull where that stands in for an outline
    by_unit: sparse.csr_array


def sum_measures(points: CellPoints, block: Block, unit: Codes, n_units: int) -> list[MeasureSums]:
    """`unit` has an entry for each of the block's cells."""
    points = points.of_cells(np.isin(points.cells, block.cells))
    points = points.without_strays(np.zeros(len(unit), bool))
    boxes, outlined = block.extents.boxes, block.extents.outlined
    hulls = convex_hulls(points.x, points.y, points.starts)
    edges = from_shapes(points.outlines).where(outlined, hulls)
    # Repeated detections add molecules but few corners, so the share is of the distinct ones.
    corners = ~outlined * hulls.sizes * points.counts / block.counts
    return [
        _add_up(0, _in_nucleus(points, boxes), np.zeros(len(unit)), points, unit, n_units),
        _add_up(1, _radial_positions(points, boxes, edges), corners, points, unit, n_units),
    ]


def _depths(shapes: Polygons, boxes: Boxes, starts: Codes, x: Floats, y: Floats) -> Floats:
    """How far inside its cell's shape each point lies, in units of the cell's size."""

    def local(cell: Codes, x: Floats, y: Floats) -> Floats:
        return np.array([x - boxes.corner[cell, 0], y - boxes.corner[cell, 1]]) / boxes.size[cell]

    ends = [local(shapes.owners, *shapes.edges[:, at : at + 2].T) for at in (0, 2)]
    x, y = local(np.arange(len(starts) - 1).repeat(np.diff(starts)), x, y).astype(np.float32)
    edges = np.ascontiguousarray(np.vstack(ends).T, float)
    return signed_distances(Polygons(edges, shapes.starts), starts, x, y)


def _in_nucleus(points: CellPoints, boxes: Boxes) -> Floats:
    """1 or 0 by the molecule's flag or else by the nucleus's outline; NaN without either."""
    nuclei = from_shapes(points.nuclei)
    inside = _depths(nuclei, boxes, points.starts, points.x, points.y) > 0
    values = np.where((nuclei.sizes > 0).repeat(points.counts), inside, np.nan)
    flags = points.in_nucleus
    return values if flags is None else np.where(flags >= 0, flags, values)


def _radial_positions(points: CellPoints, boxes: Boxes, edges: Polygons) -> Floats:
    """The share of the cell's area that is farther from its edge than the molecule is.

    It runs from 0 in the middle to 1 at the edge, and an even spread has a mean of one half in a
    cell of any shape.
    """
    cells, steps = np.arange(len(points.cells)), np.arange(LATTICE_POINTS)
    lattice = (np.array([steps, steps * LATTICE_STEP % LATTICE_POINTS]) + 0.5) / LATTICE_POINTS
    x, y = boxes.to_input(cells[:, None], *lattice)
    starts = np.arange(len(cells) + 1) * LATTICE_POINTS
    area = _depths(edges, boxes, starts, x.ravel(), y.ravel()).reshape(x.shape).clip(0)
    own = _depths(edges, boxes, points.starts, points.x, points.y).clip(0)
    # Depths are under 1, so with the cell's number added one search serves all cells.
    cell = cells.repeat(points.counts)
    ordered = (cells[:, None] + np.sort(area, axis=1)).ravel()
    deeper = starts[cell + 1] - np.searchsorted(ordered, cell + own, "right")
    return deeper / np.maximum(np.count_nonzero(area, axis=1), 1)[cell]


def _add_up(
    measure: int, values: Floats, corners: Floats, points: CellPoints, unit: Codes, n_units: int
) -> MeasureSums:
    known = ~np.isnan(values)
    cell, values = np.arange(len(unit)).repeat(points.counts)[known], values[known]
    gene = points.gene[known].astype(np.intp)
    pairs, pair = np.unique(gene * n_units + unit[cell], return_inverse=True)
    counts, sums, squares = (np.bincount(cell, values**power, len(unit)) for power in range(3))
    by_cell = [squares, counts > 0, counts, counts**2, sums**2 / np.maximum(counts, 1), corners]
    members = sparse.csr_array(
        (np.ones(len(unit)), (unit, np.arange(len(unit)))), (n_units, len(unit))
    )
    return MeasureSums(
        measure,
        pairs,
        np.array([np.bincount(pair), np.bincount(pair, values)]),
        members @ sparse.csr_array(np.column_stack(by_cell)),
    )


class Totals:
    """The sums of all blocks."""

    def __init__(self, n_genes: int, n_units: int) -> None:
        self.by_pair = np.zeros((len(MEASURES), 2, n_genes, n_units))
        self.by_unit = np.zeros((len(MEASURES), n_units, 6))

    def add(self, parts: Iterable[MeasureSums]) -> None:
        for part in parts:
            self.by_pair[part.measure].reshape(2, -1)[:, part.pairs] += part.by_pair
            self.by_unit[part.measure] += part.by_unit

    @property
    def molecules(self) -> Floats:
        """(genes, units). Every molecule has a radial position."""
        return self.by_pair[-1, 0]


@dataclass(frozen=True)
class Overall:
    table: pd.DataFrame  # a row for each measure that could be tested
    by_unit: pd.DataFrame  # units x measures
    by_group: pd.DataFrame  # groups x measures, not adjusted for covariates


def compare_overall(totals: Totals, units: Units) -> Overall:
    """Test each measure with the same design as the genes."""
    rows, by_unit, by_group = [], {}, {}
    for name, (counts, sums), moments in zip(MEASURES, totals.by_pair, totals.by_unit, strict=True):
        measured = _measure_units(counts, sums, moments, units)
        if measured is None:
            continue
        row, weight = _test(measured, units)
        if row is not None:
            rows.append({"measure": name, **row})
            by_unit[name] = np.where(weight > 0, measured.values.clip(0, 1), np.nan)
            means, total = pool(measured.values[None, :, None], weight[None], units.members)
            by_group[name] = np.where(total[0] > 0, means[0, :, 0].clip(0, 1), np.nan)
    names = "measure p_value q_value shift group_mean reference_mean group reference unit"
    table = pd.DataFrame(rows, columns=names.split())
    table["q_value"] = benjamini_hochberg(table["p_value"])
    return Overall(table, pd.DataFrame(by_unit), pd.DataFrame(by_group))


@dataclass(frozen=True)
class _UnitMeans:
    values: Floats
    variance: Floats  # from the unit's molecules and cells; infinite if it is not used
    bias_variance: Floats  # for each group: what its units share, so that their scatter hides it
    molecule_variance: float


def _measure_units(
    counts: Floats, sums: Floats, moments: Floats, units: Units
) -> _UnitMeans | None:
    """None if the molecules are all alike, or no two groups have enough of the same genes."""
    is_shared = np.count_nonzero(counts @ units.members, axis=1) > 1
    used = well_covered((is_shared @ counts)[None], units)[0] & counts.any(axis=0)
    if not used.any():
        return None
    counts, sums = counts * used, sums * used
    squares, n_cells, n, n_squared, cell_squares, corners = moments[used].T
    spread = squares.sum() / n.sum() - (sums.sum() / n.sum()) ** 2
    if spread < 1e-12:
        return None

    # The variance between a unit's cells, by the moments of a one-way analysis of variance.
    between = (cell_squares - sums.sum(axis=0)[used] ** 2 / n - spread * (n_cells - 1)).sum()
    cell_variance = max(between, 0) / max((n - n_squared / n).sum(), 1)
    variance = np.full(len(used), np.inf)
    variance[used] = spread / n + cell_variance * n_squared / n**2

    values, robust_weight = _unit_terms(counts, sums, spread, units)
    by_group = robust_weight[:, None] * (counts @ units.members)
    # A hull falls short of the cell by the share of molecules that are its corners. That moves
    # them all outward, and the more so in a group that has fewer.
    members = units.members[used]
    molecules = n @ members
    shortfall = corners @ members / np.maximum(molecules, 1)
    hull_bias = HULL_BIAS * (shortfall - shortfall[molecules > 0].mean())
    bias_variance = OWN_SD**2 + hull_bias**2 + spread * _cost_of_gene_terms(by_group)
    return _UnitMeans(values, variance, bias_variance, spread)


def _unit_terms(counts: Floats, sums: Floats, spread: float, units: Units) -> tuple[Floats, Floats]:
    """Each unit's mean, had it the genes of all units together; and the genes' weights r."""
    by_gene, by_group = np.maximum(counts.sum(axis=1), 1), counts @ units.members
    deviations = sums - counts * (sums.sum(axis=1) / by_gene)[:, None]
    freedom = np.maximum(np.count_nonzero(by_group, axis=1) - 1, 0)
    compared = freedom > 0
    median, limit = (chdtri(freedom[compared], tail) for tail in (0.5, OUTLYING))
    weight = np.ones(len(counts))
    for _ in range(ROBUST_ROUNDS):
        terms = _solve_units(counts, weight, weight @ deviations)
        residuals = deviations - counts * (terms - (counts @ terms / by_gene)[:, None])
        squares = ((residuals @ units.members) ** 2 / np.maximum(by_group, 1)).sum(axis=1)
        chi_square = squares[compared] / spread
        usual = max(np.median(chi_square / median), 1)
        weight[compared] = 1 / np.maximum(chi_square / (usual * limit), 1) ** 2
    return terms + (sums.sum() - counts.sum(axis=0) @ terms) / counts.sum(), weight


def _solve_units(counts: Floats, weight: Floats, right: Floats) -> Floats:
    """The normal equations with the genes' terms eliminated, by conjugate gradients:

    (diag(sum_g r_g n_gu) - sum_g r_g n_g n_g' / sum_u n_gu) unit = right
    """
    by_unit = weight @ counts
    per_molecule = weight / np.maximum(counts.sum(axis=1), 1)
    matrix = LinearOperator(
        (len(right), len(right)),
        lambda terms: by_unit * terms - (per_molecule * (counts @ terms)) @ counts,
        dtype=float,
    )
    scaling = sparse.diags_array(1 / np.maximum(by_unit, 1e-12))
    return cg(matrix, right, rtol=1e-8, atol=1e-9, M=scaling)[0]


def _cost_of_gene_terms(counts: Floats) -> Floats:
    """The variance that each group's mean gains, per unit of a molecule's, from unlike genes.

    Only genes that other groups have too tell a group's term from the genes'. With `counts`
    (genes, groups), the information on it is sum_g n_gq (1 - n_gq / n_g), which falls short of
    N_q (1 - N_q / N) unless all groups have the genes in the same proportions.
    """
    totals = np.maximum(counts.sum(axis=0), 1e-12)
    others = 1 - counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-12)
    information = np.maximum((counts * others).sum(axis=0), 1e-6)
    return np.maximum((1 - totals / totals.sum()) / information - 1 / totals, 0)


def _test(measured: _UnitMeans, units: Units) -> tuple[dict[str, object] | None, Floats]:
    """An F test, and the units' weights in it. Their further variance is chosen by REML."""
    weights = 1 / (measured.variance + measured.molecule_variance * VARIATIONS[:, None])
    values = np.broadcast_to(measured.values[:, None], (*weights.shape, 1))
    fits = least_squares(values, weights, np.tile(measured.bias_variance, (len(weights), 1)), units)
    best = int((fits.residual[:, 0, 0] + fits.log_volume).argmin())
    if min(fits.freedom[best], fits.n_tested[best]) < 1:
        return None, weights[best]
    residual, null = (max(own[best, 0, 0], 1e-12) for own in (fits.residual, fits.null_residual))
    found = clearest_difference(values[[best]], weights[[best]], fits.effects[[best]], units)
    before, after = np.clip([found.reference_mean.item(), found.group_mean.item()], 0, 1)
    if units.predictor is not None and units.predictor.centres is not None:
        columns = np.column_stack([units.covariates, units.predictor.scaled])
        p_value = _test_patches(measured, columns, units.predictor.centres)
    else:
        log_lambda = np.log(residual / null)
        p_value = float(wilks_test(log_lambda, 1, fits.n_tested[best], fits.freedom[best]))
    row = {
        "p_value": p_value,
        "shift": after - before,
        "group_mean": after,
        "reference_mean": before,
        "group": units.labels(found.group).item(),
        "reference": units.labels(found.reference).item(),
        "unit": units.replicate or "cell",
    }
    return row, weights[best]


def _test_patches(measured: _UnitMeans, columns: Floats, centres: Floats) -> float:
    """The p-value of the last column's slope across patches, by generalised least squares.

    Cells' shapes vary smoothly over a tissue, and any smooth predictor would seem to explain them.
    So patches a distance d apart have the covariance tau exp(-d / range). The p-value is the mean
    over tau and range, given the residuals.
    """
    used = np.isfinite(measured.variance)
    columns = columns[used]
    design = np.column_stack([np.ones(len(columns)), columns - columns.mean(axis=0)])
    values, freedom = measured.values[used], len(design) - np.linalg.matrix_rank(design)
    distances = cdist(centres[used], centres[used])
    distances /= max(distances.max(), 1e-300)
    evidence, p_values = [], []
    for tau, length in product(measured.molecule_variance * VARIATIONS, RANGES):
        covariance = np.diag(measured.variance[used]) + tau * np.exp(-distances / length)
        root = np.linalg.cholesky(covariance)
        whitened, response = np.linalg.solve(root, design), np.linalg.solve(root, values)
        estimator = np.linalg.pinv(whitened)
        residual = ((response - whitened @ estimator @ response) ** 2).sum()
        # REML: -2 log L = residual + log|V| + log|X' V^-1 X|
        singular = np.linalg.svd(whitened, compute_uv=False)[: len(design) - freedom]
        evidence.append(-residual / 2 - np.log(root.diagonal()).sum() - np.log(singular).sum())
        error = estimator[-1] @ estimator[-1] * residual / freedom + measured.bias_variance.sum()
        p_values.append(fdtrc(1, freedom, (estimator[-1] @ response) ** 2 / error))
    return float(softmax(evidence) @ p_values)
