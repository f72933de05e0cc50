"""Fitted cells: what the model keeps of them, and their factors and uncertainty at any point."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular

from factorloom.cells.arrays import Floats, Integers, to_host
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.extent import PIXELS_PER_STEP, Boxes, Extents, Shape
from factorloom.cells.model.laplace import CellPosterior, softplus
from factorloom.cells.model.prior import Basis, GlobalParams, block_basis
from factorloom.codes import encode_labels
from factorloom.compiling import compiled, frozen
from factorloom.errors import InputError, name_some
from factorloom.io import model_file
from factorloom.io.molecules.columns import UNASSIGNED
from factorloom.io.stored_arrays import Record
from factorloom.parallel import block_threads
from factorloom.streaming import map_arrays

Rows = NDArray[np.intp]

# The least value of a factor, which keeps its log finite. 16-bit floats can still hold it.
_FAINTEST = 1e-5
# Points answered at once, which bounds the memory for temporaries.
_CHUNK = 1 << 15
# Bytes of fitted cells that a model holds in memory. The rest are read from disk as needed.
MOST_HELD = 32_000_000
# The coefficients with most prior variance are treated jointly, and the rest one by one,
# which bounds the cost of a Cholesky factor.
_MOST_JOINT = 1200
# Gauss-Hermite quadrature, which carries the variance of f through softplus.
_POINTS, _MASSES = np.polynomial.hermite_e.hermegauss(9)

# From each key in a model file, which never changes, to the attribute that holds it.
_ARRAYS = {
    "cells": "cells",
    "counts": "counts",
    "place": "place",
    "factors": "factors",
    "means": "means",
    "log_scales": "log_scales",
}
_EXTENTS = {
    "distance": "distance",
    "halo_height": "halo_height",
    "halo_decay": "halo_decay",
    "outlined": "outlined",
}
_BOXES = {
    "corner": "corner",
    "axis": "axis",
    "sides": "sides",
    "floor": "floor",
    "height": "height",
    "planes": "planes",
}


@dataclass(frozen=True)
class Located:
    """Points, each of one cell of a block, in that cell's box."""

    cell: Rows
    fractions: Floats  # (3, points): depth, y and x, from 0 to 1 within the box

    def interpolate(self, grids: Floats, shape: Shape) -> Floats:
        """Grids (cells, values, nodes) at the points, or at the box's nearest: (points, values)."""
        grids = frozen(grids.reshape(*grids.shape[:2], *shape).astype(np.float32, copy=False))
        values = np.zeros((len(self.cell), grids.shape[1]), np.float32)
        _interpolate(grids, frozen(self.cell.astype(np.intp)), frozen(self.fractions), values)
        return values


@compiled
def _between(fraction: float, nodes: int) -> tuple[int, int, float]:
    """The nodes on either side, and how far the point lies from the first to the second."""
    place = min(fraction, 1.0) * (nodes - 1) if fraction > 0 else 0.0
    return int(place), min(int(place) + 1, nodes - 1), place - int(place)


@compiled
def _interpolate(grids: Floats, cell: Rows, fractions: Floats, values: Floats) -> None:
    for point in range(len(cell)):
        first, last, deep = _between(fractions[0, point], grids.shape[2])
        top, bottom, down = _between(fractions[1, point], grids.shape[3])
        left, right, across = _between(fractions[2, point], grids.shape[4])
        for plane in range(first, last + 1):
            share = 1 - deep if plane == first else deep
            for k in range(grids.shape[1]):
                grid = grids[cell[point], k, plane]
                upper = grid[top, left] + across * (grid[top, right] - grid[top, left])
                lower = grid[bottom, left] + across * (grid[bottom, right] - grid[bottom, left])
                values[point, k] += share * (upper + down * (lower - upper))


@dataclass(frozen=True)
class FittedBlock:
    cells: NDArray[np.int64]  # rows of the table of cells
    shape: Shape
    extents: Extents
    counts: Integers
    place: Floats  # (cells, rows x columns), in the table of mean profiles
    factors: Floats  # (cells, factors, nodes): z over its mean in the cell
    means: Floats  # (cells, factors): that mean
    log_scales: Floats  # (cells, factors, scales)

    @classmethod
    def of(cls, block: Block, posterior: CellPosterior, params: GlobalParams) -> "FittedBlock":
        grids = softplus(posterior.field)[0]
        means = grids @ block.quadrature[:, :, None]
        return cls(
            block.cells,
            block.shape,
            block.extents,
            to_host(block.counts),
            to_host(block.place[:, : block.shape[1] * block.shape[2]]).astype(np.float16),
            np.maximum(to_host(grids / means), _FAINTEST).astype(np.float16),
            to_host(means[..., 0]),
            (params.log_scales + to_host(posterior.scale_offsets)).astype(np.float32),
        )

    def to_tree(self) -> Record:
        boxes = model_file.to_tree(self.extents.boxes, _BOXES)
        extents = model_file.to_tree(self.extents, _EXTENTS) | {"boxes": boxes}
        return model_file.to_tree(self, _ARRAYS) | {
            "shape": np.array(self.shape),
            "extents": extents,
        }

    @classmethod
    def from_tree(cls, tree: Record) -> "FittedBlock":
        boxes = Boxes(**model_file.from_tree(tree["extents"]["boxes"], _BOXES))
        extents = Extents(boxes=boxes, **model_file.from_tree(tree["extents"], _EXTENTS))
        shape = tuple(tree["shape"].tolist())
        return cls(shape=shape, extents=extents, **model_file.from_tree(tree, _ARRAYS))

    def reordered(self, order: Rows) -> "FittedBlock":
        return replace(
            self,
            factors=self.factors[:, order],
            means=self.means[:, order],
            log_scales=self.log_scales[:, order],
        )

    @cached_property
    def quadrature(self) -> tuple[Floats, Floats]:
        return self.extents.quadrature(self.shape[0])

    def locate(self, cell: Rows, x: Floats, y: Floats, z: Floats | None = None) -> Located:
        boxes = self.extents.boxes
        across, down = boxes.along_sides(cell, x, y) / boxes.sides[cell].T
        deep = np.zeros(len(x)) if z is None else (z - boxes.floor[cell]) / boxes.height[cell]
        return Located(cell, np.stack([deep, down, across]))

    def factors_at(self, points: Located) -> Floats:
        return self.factors_within(points) * self.fade(points)[:, None]

    def factors_sd_at(self, points: Located, params: GlobalParams, gene_shares: Floats) -> Floats:
        grids = np.zeros(self.factors.shape, np.float32)
        for cell in np.unique(points.cell):
            grids[cell] = _factor_sd(self, cell, params, gene_shares)
        return points.interpolate(grids, self.shape) * self.fade(points)[:, None]

    def factor_probabilities(self, points: Located, weights: Floats) -> Floats:
        """w_k z_k / (w . z) at each point, for a gene of these weights."""
        parts = weights * self.factors_within(points)
        return parts / parts.sum(axis=1, keepdims=True)

    def factors_within(self, points: Located) -> Floats:
        """The factors as if the cell had no edge, each of mean exactly 1 over the cell."""
        grids = self.factors.astype(np.float32)
        return points.interpolate(grids / (grids @ self.quadrature[0][:, :, None]), self.shape)

    def distance(self, points: Located) -> Floats:
        """The signed distance to the cell's edge in the plane, in units of the cell's size."""
        grids = self.extents.distance.reshape(len(self.cells), 1, -1)
        within = points.interpolate(grids, (1, *self.shape[1:]))[:, 0]
        boxes, planar = self.extents.boxes, points.fractions[:0:-1]
        beyond = (planar - np.clip(planar, 0, 1)) * boxes.sides[points.cell].T
        return within - np.hypot(*beyond) / boxes.size[points.cell]

    def fade(self, points: Located) -> Floats:
        """1 in the cell and wherever its edge may well lie, falling away further out."""
        decay = np.maximum(self.extents.halo_decay[points.cell], 0.005)
        return np.maximum(np.exp(np.minimum(self.distance(points) / decay + 2, 0)), _FAINTEST)

    def log_density(self, points: Located, weights: Floats) -> Floats:
        """The log density of each point's position, for a gene of these weights.

        Eq. 20 of docs/cells-model.md: (1 - e) cover (w . z) / area + e t, with e the strays' share.
        """
        cell, boxes = points.cell, self.extents.boxes
        pixels = np.array([[1], *([PIXELS_PER_STEP * (n - 1)] for n in self.shape[1:])])
        centres = Located(cell, (np.floor(points.fractions * pixels) + 0.5) / pixels)
        in_box = ((points.fractions >= 0) & (points.fractions <= 1)).all(axis=0)
        cover = self.extents.cover(cell, self.distance(centres)) * in_box
        box_volume = (boxes.size**2 * boxes.height)[cell]
        within = cover * np.einsum("nk,nk->n", weights, self.factors_within(points))

        # A stray molecule may lie anywhere: Student's t about the box, with 2 degrees of freedom.
        deep, down, across = 2 * points.fractions - 1
        log_tail = np.log(4 / np.pi) - 4 * np.log(np.hypot(1, np.hypot(down, across)))
        if self.shape[0] > 1:
            log_tail -= 3 * np.log(np.hypot(1, deep))
        strays = (2 / (self.counts + 20) + 1e-4)[cell]
        with np.errstate(divide="ignore"):
            log_within = np.log((1 - strays) * within / self.quadrature[1][cell])
        return np.logaddexp(log_within, np.log(strays) + log_tail) - np.log(box_volume)


class FittedCells:
    """Finds a cell's block by its name.

    Parameters
    ----------
    blocks : the fitted blocks' trees. Each is read, and put in `factor_order`, when asked for.
    names : every cell that the fit saw.
    cell_index : for each of those, its block and its place in the block; -1 if it was skipped.
    """

    def __init__(
        self,
        blocks: Sequence[Record],
        factor_order: Rows,
        names: pd.Index,
        cell_index: NDArray[np.int32],
    ) -> None:
        self.blocks, self.factor_order, self.names, self.cell_index = (
            blocks,
            factor_order,
            names,
            cell_index,
        )

    @classmethod
    def of(cls, blocks: Sequence[Record], factor_order: Rows, names: pd.Index) -> "FittedCells":
        cell_index = np.full((len(names), 2), -1, np.int32)
        for index, block in enumerate(blocks):
            cells = np.asarray(block["cells"])
            cell_index[cells, 0], cell_index[cells, 1] = index, np.arange(len(cells))
        return cls(blocks, factor_order, names, cell_index)

    def block(self, index: int) -> FittedBlock:
        tree = map_arrays(np.asarray, self.blocks[index])
        return FittedBlock.from_tree(tree).reordered(self.factor_order)

    def __iter__(self) -> Iterator[FittedBlock]:
        return map(self.block, range(len(self.blocks)))

    def log_scales(self) -> tuple[pd.Index, Floats]:
        """The fitted cells in order, and their log scales (cells, factors, scales)."""
        rows = np.concatenate([block["cells"] for block in self.blocks])
        scales = np.concatenate([block["log_scales"] for block in self.blocks])
        return self.names[np.sort(rows)], scales[np.argsort(rows)][:, self.factor_order]

    def find(self, cell: object) -> tuple[FittedBlock, int]:
        """A fitted cell's block, and its place there."""
        index, place = self._find_cells(pd.Series([cell]))[0]
        if index < 0:
            raise InputError(f"Cell {str(cell)!r} was not fitted: see skipped_cells_.")
        return self.block(index), int(place)

    def evaluate(
        self,
        points: pd.DataFrame,
        dimensions: int,
        n_values: int,
        answer: Callable[[FittedBlock, Located, Rows], Floats],
        n_jobs: int | None,
    ) -> Floats:
        """Call `answer(block, located, rows)` for all points. Those of no fitted cell get NaN."""
        require_columns(points, ["cell", *"xyz"[:dimensions]])
        axes = [_finite(points[name]) for name in "xyz"[:dimensions]]
        index, place = self._find_cells(points["cell"], points.get("sample")).T
        # NumPy sorts narrow integers in linear time.
        order = np.argsort((index + 1).astype(np.min_scalar_type(len(self.blocks))), kind="stable")
        starts = np.cumsum(np.bincount(index + 1, minlength=len(self.blocks) + 1))
        values = np.full((len(points), n_values), np.nan)

        def fill(needed: int) -> None:
            block, own = self.block(needed), order[starts[needed] : starts[needed + 1]]
            for rows in np.split(own, range(_CHUNK, len(own), _CHUNK)):
                located = block.locate(place[rows], *(axis[rows] for axis in axes))
                values[rows] = answer(block, located, rows).reshape(len(rows), -1)

        with block_threads(n_jobs) as run:
            list(run(fill, np.flatnonzero(np.diff(starts)).tolist()))
        return values

    def _find_cells(self, cells: pd.Series, samples: pd.Series | None = None) -> NDArray[np.int32]:
        codes, labels = encode_labels(cells)
        rows = self.names.get_indexer(labels)
        if samples is not None and (rows < 0).any():
            # Where samples share ids, the fit named each cell <sample>:<id>.
            sample, sample_labels = encode_labels(samples)
            known = (codes >= 0) & (sample >= 0)
            pair, pairs = pd.factorize(codes[known].astype(np.int64) << 32 | sample[known])
            own = labels[pairs >> 32]
            named = self.names.get_indexer(sample_labels[pairs & 0xFFFFFFFF] + ":" + own)
            codes = codes.copy()
            codes[known] = len(labels) + pair
            rows = np.append(rows, np.where(named < 0, rows[pairs >> 32], named))
            labels = labels.append(own)
        used = np.bincount(codes + 1, minlength=len(labels) + 1)[1:] > 0
        unknown = used & (rows < 0) & ~labels.isin(UNASSIGNED)
        if unknown.any():
            raise InputError(
                f"The model holds no cell {name_some(labels[unknown].unique())}; its cells are "
                f"{name_some(self.names, 3)}. For other cells, use project() first."
            )
        cell_index = np.where(rows[:, None] < 0, -1, self.cell_index[rows])
        return np.vstack([cell_index, np.full((1, 2), -1, np.int32)]).take(codes, axis=0)


def require_columns(table: pd.DataFrame, names: Sequence[str]) -> None:
    if missing := [name for name in names if name not in table.columns]:
        raise InputError(
            f"The points lack the column {name_some(missing)}; they have {name_some(table, 20)}."
        )


def _finite(column: pd.Series) -> Floats:
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise InputError(
            f"Column {column.name!r} has the non-finite value {column.iloc[row]} in row "
            f"{column.index[row]}. Correct or remove such rows."
        )
    return values


def _factor_sd(block: FittedBlock, cell: int, params: GlobalParams, gene_shares: Floats) -> Floats:
    """The standard deviation of each factor at each node, (factors, nodes), given the weights.

    This is Laplace's approximation with the expected information at each node. It is too slow
    for every step of a fit, which spreads the information evenly instead.
    """
    means = block.means[cell, :, None].astype(float)
    factors = block.factors[cell] * means
    n_factors, n_nodes = factors.shape
    quadrature, fill = block.quadrature
    stretch = block.extents.boxes.stretch(fill)[cell : cell + 1]
    log_scales = block.log_scales[cell : cell + 1]
    basis, prior = block_basis(block.shape, stretch, params.smoothness, log_scales)
    prior = prior[0].astype(float)

    # Eq. 22: I_j = N q_j sum_d share_d v_d v_d' / (w_d . z_j), with v_d = w_d dz/df
    weights, slope = params.weights, -np.expm1(-factors)
    pairs = (gene_shares[:, None, None] * weights[:, :, None] * weights[:, None]).T
    information = pairs @ (1 / (weights @ factors)) * (block.counts[cell] * quadrature[cell])
    information *= slope[:, None] * slope

    # With Psi = Phi sqrt(d S), f has covariance Psi (1 + Psi' I Psi)^-1 Psi'.
    ranked = np.argsort(-prior, axis=1)
    scale = np.sqrt(np.take_along_axis(prior, ranked, axis=1) * basis.damping[ranked])
    functions = np.take_along_axis(_functions(basis), ranked[..., None], axis=1) * scale[..., None]
    joint, rest = np.split(functions, [_MOST_JOINT // n_factors], axis=1)
    precision = np.block(
        [
            [joint[k] * row[j] @ joint[j].T for j in range(n_factors)]
            for k, row in enumerate(information)
        ]
    )
    root = cholesky(precision + np.eye(len(precision)), lower=True)
    inverse = solve_triangular(root, np.eye(len(root)), lower=True)
    variance = np.empty((n_factors, n_nodes))
    for k, columns in enumerate(np.split(inverse, n_factors, axis=1)):
        alone = 1 / (1 + rest[k] ** 2 @ information[k, k])
        variance[k] = (columns.T @ columns @ joint[k] * joint[k]).sum(axis=0) + alone @ rest[k] ** 2

    # The root mean square of softplus(f) - z, under that Gaussian.
    field = factors + np.log(slope)
    drawn = np.logaddexp(0, field[..., None] + np.sqrt(variance)[..., None] * _POINTS)
    return np.sqrt((drawn - factors[..., None]) ** 2 @ (_MASSES / _MASSES.sum())) / means


def _functions(basis: Basis) -> Floats:
    """One cell's basis as a dense array (factors, functions, nodes)."""
    _, n_factors, n_functions = basis.variance.shape
    unit = np.eye(n_functions, dtype=np.float32)[:, None].repeat(n_factors, axis=1)
    return basis.to_grid(unit).swapaxes(0, 1).astype(float)
