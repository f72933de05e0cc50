"""Where learning starts: the number of factors, and first weights.

The first weights come from the residuals of the genes' binned counts, about what is expected if
all genes lay alike. Those residuals are linear in the weights, so on their leading singular
vectors the genes lie in a simplex whose corners are the factors. Most genes are far from any one
corner and a few are near it, so the corners lie in the directions of greatest skewness.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.linalg import helmert

from factorloom.cells import kernels
from factorloom.cells.arrays import Floats
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.extent import N_KNOTS
from factorloom.cells.kernels import genes_of, positions_of
from factorloom.cells.model.fit import iterate
from factorloom.cells.model.laplace import CellPosterior, softplus
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.settings import FitSettings
from factorloom.errors import InputError
from factorloom.parallel import Mapper, uniform_of

# The share of each cell's molecules that scores a number of factors, as in five-fold validation.
_HELD_OUT = 0.2
# A further factor must gain both: nats for each molecule, and standard errors of that gain. With
# many molecules, the second alone would accept gains too small to matter.
_LEAST_GAIN, _LEAST_ERRORS = 0.002, 2.0
# Edges go on sharpening after the weights stop, so all trials run equally long.
_TRIAL_ITERATIONS = 12

# The rest set only the starting point. Bins in depth, y and x:
_FLAT_BINS, _DEEP_BINS = (1, 7, 7), (3, 5, 5)
# Patterns are smooth and noise is not, so bins are blurred by about one bin: this share of a side.
_BLUR = 0.15
# Of the randomised singular value decomposition, in the customary range.
_OVERSAMPLING, _POWER_STEPS = 8, 8
# Random starts and steps of the search for the corners.
_N_ROTATIONS, _ROTATION_STEPS = 16, 30
# Genes start this share of the way from the simplex's middle to their estimated places.
_SHRINKAGE = 0.7


@dataclass(frozen=True)
class Start:
    params: GlobalParams
    # For "auto": each number of factors tried, its held-out score, its gain, and the gain's error.
    trials: list[tuple[int, float, float, float]] | None = None


@dataclass(frozen=True)
class Embedding:
    coordinates: Floats  # (genes, directions), the strongest direction first
    counts: Floats  # (genes,)


def choose_start(
    blocks: Sequence[Block], n_genes: int, settings: FitSettings, run: Mapper
) -> Start:
    if settings.n_factors == "auto":
        return _choose_rank(blocks, n_genes, settings, run)
    if settings.n_factors > n_genes:
        raise InputError(
            f"There are more factors ({settings.n_factors}) than genes ({n_genes}). Ask for fewer "
            "factors, or keep more genes."
        )
    embedding = _embed_genes(blocks, n_genes, settings.n_factors - 1, run)
    return Start(_first_params(embedding, settings.n_factors, settings))


def _first_params(embedding: Embedding, n_factors: int, settings: FitSettings) -> GlobalParams:
    weights = first_weights(embedding, n_factors, settings.seed)
    return GlobalParams.from_weights(weights, settings.dimensions, settings.smoothness)


def _choose_rank(
    blocks: Sequence[Block], n_genes: int, settings: FitSettings, run: Mapper
) -> Start:
    """Add factors while each better predicts held-out molecules' genes from their positions."""
    most = min(settings.max_factors, n_genes)
    train, test = zip(*run(partial(_hold_out, seed=settings.seed), blocks), strict=True)
    embedding = _embed_genes(train, n_genes, most - 1, run)
    brief = replace(settings, max_iter=_TRIAL_ITERATIONS, tol=0)

    chosen = _first_params(embedding, 1, settings)
    chosen_scores = np.zeros(sum(int(block.counts.sum()) for block in test))
    trials = [(1, 0.0, np.nan, np.nan)]
    for n_factors in range(2, most + 1):
        trial = iterate(train, _first_params(embedding, n_factors, settings), brief, run)
        score_block = partial(_held_out_scores, params=trial.params)
        scores = np.concatenate(list(run(score_block, train, test, trial.posteriors)))
        gain = float(np.mean(scores - chosen_scores))
        error = float(np.std(scores - chosen_scores) / np.sqrt(len(scores)))
        trials.append((n_factors, float(scores.mean()), gain, error))
        if not gain > max(_LEAST_GAIN, _LEAST_ERRORS * error):
            break
        chosen, chosen_scores = trial.params, scores
    return Start(chosen, trials)


def _hold_out(block: Block, seed: int) -> tuple[Block, Block]:
    draw = np.where(block.filled, uniform_of(block.keys, seed), 1)
    last_held = (_HELD_OUT * block.counts).astype(int)
    held = draw <= np.sort(draw)[np.arange(len(draw)), last_held, None]
    held &= (block.counts > 2)[:, None]
    return block.keep(~held), block.keep(held)


def _held_out_scores(
    train: Block, test: Block, posterior: CellPosterior, params: GlobalParams
) -> Floats:
    """Eq. 19 of docs/cells-model.md: log(w_n . z_n / (mean w of the cell . z_n))."""
    grids = softplus(posterior.field)[0]
    grids /= grids @ train.quadrature[:, :, None]
    factors = kernels.interpolate(test.keys, test.counts, test.shape, grids)[..., : grids.shape[1]]
    mean_weights = sum(params.weights_of(part.keys).sum(axis=1) for part in (train, test))
    mean_weights = mean_weights / (train.counts + test.counts)[:, None]
    filled = test.filled
    own = np.einsum("csk,csk->cs", params.weights_of(test.keys), factors)[filled]
    return np.log(own / np.einsum("ck,csk->cs", mean_weights, factors)[filled])


@dataclass(frozen=True)
class _Binned:
    counts: sparse.csr_array  # (bins x cells, genes)
    shares: Floats  # (bins, cells, 1): each bin's share of its cell
    scale: Floats  # the same shape: one over the noise of each bin's count
    blur: Floats  # (bins, bins)
    ring_residuals: Floats  # (rings from nucleus to edge, genes): counts less those expected
    ring_totals: Floats

    def gram(self, vectors: Floats) -> Floats:
        """R' blur R times the vectors, without forming the dense standardised residuals R."""
        rows = (self.counts @ vectors).reshape(*self.shares.shape[:2], -1)
        rows = self.scale * (rows - self.shares * rows.sum(axis=0))
        rows = self.scale * (self.blur @ rows.reshape(len(rows), -1)).reshape(rows.shape)
        rows -= (self.shares * rows).sum(axis=0)
        return self.counts.T @ rows.reshape(-1, rows.shape[2])


def _embed_genes(blocks: Sequence[Block], n_genes: int, rank: int, run: Mapper) -> Embedding:
    """The leading singular vectors of the residuals in bins and rings, by subspace iteration."""
    binned = list(run(partial(_bin, n_genes=n_genes), blocks))
    rings = sum(part.ring_residuals for part in binned)
    rings = rings / np.sqrt(sum(part.ring_totals for part in binned) + 5)[:, None]
    gene_counts = np.sum([part.counts.sum(axis=0) for part in binned], axis=0, dtype=float)
    by_gene = np.maximum(gene_counts, 1)[:, None] ** -0.5

    image: Floats = np.random.default_rng(0).standard_normal((n_genes, rank + _OVERSAMPLING))
    for _ in range(_POWER_STEPS):
        vectors = np.linalg.qr(image)[0]
        scaled = (by_gene * vectors).astype(np.float32)
        within = sum(run(partial(_Binned.gram, vectors=scaled), binned))
        image = by_gene * (within + rings.T @ (rings @ scaled))
    rotation = np.linalg.eigh(vectors.T @ image)[1][:, ::-1][:, :rank]
    # A rare gene's place is mostly noise, so it is shrunk to the middle.
    shrunk = np.sqrt(gene_counts) / (gene_counts + 10)
    return Embedding(vectors @ rotation * shrunk[:, None], gene_counts)


def _bin(block: Block, n_genes: int) -> _Binned:
    sizes, keys = block.counts, block.keys[block.filled]
    n_cells, gene = len(sizes), genes_of(keys)
    bins = _FLAT_BINS if block.shape[0] == 1 else _DEEP_BINS
    node = cell = np.repeat(np.arange(n_cells), sizes)
    own_bin = np.zeros_like(cell)
    for n_bins, n_nodes, position in zip(bins, block.shape, positions_of(keys), strict=True):
        own_bin = own_bin * n_bins + (position * n_bins).astype(np.intp)
        node = node * n_nodes + (position * (n_nodes - 1) + 0.5).astype(np.intp)
    ones, owner = np.ones(len(cell), np.float32), np.tile(np.arange(n_cells), np.prod(bins))
    counts = sparse.csr_array((ones, (own_bin * n_cells + cell, gene)), (len(owner), n_genes))
    totals = counts.sum(axis=1).reshape(-1, n_cells, 1)

    ring = np.rint(block.place).astype(np.intp).take(node)
    by_gene, by_cell = (
        np.bincount(ring * size + index, minlength=N_KNOTS * size).reshape(N_KNOTS, size)
        for index, size in ((gene, n_genes), (cell, n_cells))
    )
    expected = (by_cell / np.maximum(sizes, 1))[:, owner] @ counts
    shares, scale = totals / np.maximum(totals.sum(axis=0), 1), (totals + 5) ** -0.5
    return _Binned(counts, shares, scale, _blur(bins), by_gene - expected, by_cell.sum(axis=1))


@cache
def _blur(bins: tuple[int, int, int]) -> Floats:
    plane = np.indices(bins[1:]).reshape(2, -1).T / bins[1:]
    near = np.exp(-((plane[:, None] - plane) ** 2).sum(axis=2) / (2 * _BLUR**2))
    return np.kron(np.eye(bins[0]), near / np.sqrt(near.sum(axis=1).mean())).astype(np.float32)


def first_weights(embedding: Embedding, n_factors: int, seed: int) -> Floats:
    """Each gene's place between the corners, kept away from the simplex's faces."""
    if n_factors == 1:
        return np.ones((len(embedding.counts), 1))
    gene_weight = np.sqrt(embedding.counts) / np.sqrt(embedding.counts).sum()
    places = embedding.coordinates[:, : n_factors - 1]
    places = places - gene_weight @ places
    variances, axes = np.linalg.eigh(places.T * gene_weight @ places)
    places = places @ axes / np.sqrt(np.abs(variances) + 1e-9 * variances[-1] + 1e-30)
    from_middle = places @ _skewed_corners(places, gene_weight, seed)
    from_middle *= (1 - 1 / n_factors) / (gene_weight @ from_middle.max(axis=1) + 1e-9)
    weights = np.maximum(1 / n_factors + _SHRINKAGE * from_middle, 0.1 / n_factors)
    return weights / weights.sum(axis=1, keepdims=True)


def _skewed_corners(places: Floats, gene_weight: Floats, seed: int) -> Floats:
    """The corners (directions, factors) of a regular simplex, rotated to the most skewness."""
    size = places.shape[1]
    moments = np.stack([places.T * (gene_weight * column) @ places for column in places.T])
    simplex = helmert(size + 1)
    rotations = np.linalg.qr(np.random.default_rng(seed).normal(size=(_N_ROTATIONS, size, size)))[0]
    for _ in range(_ROTATION_STEPS):
        corners = rotations @ simplex
        gradient = (moments @ corners[:, None] * corners[:, None]).sum(axis=2)
        skewness = (gradient * corners).sum(axis=1)
        # The nearest rotation to the gradient. Some of the old one damps oscillation.
        inertia = 0.3 * np.abs(skewness.mean(axis=1))[:, None, None]
        left, _, right = np.linalg.svd(gradient @ simplex.T + inertia * rotations)
        rotations = left @ right
    return corners[skewness.sum(axis=1).argmax()]
