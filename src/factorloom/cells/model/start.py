"""First weights, from how the genes' binned counts depart from their cells' overall spread.

Those departures are linear in the weights, so on their leading singular vectors the genes lie in
a simplex whose corners are the factors. Most genes are far from any one corner and a few are
near it, so the corners lie in the directions in which the genes are most skewed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.linalg import helmert

from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.extent import N_KNOTS
from factorloom.cells.kernels.arrays import Floats
from factorloom.cells.kernels.molecule import genes_of, positions_of
from factorloom.parallel import Mapper

FLAT_BINS, DEEP_BINS = (1, 7, 7), (3, 5, 5)
# Patterns are smooth and noise is not, so bins this near count together: a share of the side.
BLUR = 0.15
SPARE_DIRECTIONS, POWER_STEPS = 8, 8
TRIED_TURNS, TURNING_STEPS = 16, 30
# The weight, over an even one, that a factor's typical follower starts with on it.
LEAD = 0.7


@dataclass(frozen=True)
class Embedding:
    coordinates: Floats  # (genes, directions), the strongest direction first
    counts: Floats  # (genes,)


@dataclass(frozen=True)
class _Binned:
    counts: sparse.csr_array  # (bins x cells, genes)
    shares: Floats  # (bins, cells, 1): each bin's share of its cell
    scale: Floats  # the same shape: one over the noise of each bin's count
    blur: Floats  # (bins, bins)
    ring_excess: Floats  # (rings from nucleus to edge, genes): counts less those expected
    ring_totals: Floats

    def gram(self, vectors: Floats) -> Floats:
        """R' blur R times the vectors, without forming the dense standardised departures R."""
        rows = (self.counts @ vectors).reshape(*self.shares.shape[:2], -1)
        rows = self.scale * (rows - self.shares * rows.sum(axis=0))
        rows = self.scale * (self.blur @ rows.reshape(len(rows), -1)).reshape(rows.shape)
        rows -= (self.shares * rows).sum(axis=0)
        return self.counts.T @ rows.reshape(-1, rows.shape[2])


@cache
def _blur(bins: tuple[int, int, int]) -> Floats:
    plane = np.indices(bins[1:]).reshape(2, -1).T / bins[1:]
    near = np.exp(-((plane[:, None] - plane) ** 2).sum(axis=2) / (2 * BLUR**2))
    return np.kron(np.eye(bins[0]), near / np.sqrt(near.sum(axis=1).mean())).astype(np.float32)


def _bin(block: Block, n_genes: int) -> _Binned:
    sizes, keys = block.counts, block.keys[block.filled]
    n_cells, gene = len(sizes), genes_of(keys)
    bins = FLAT_BINS if block.shape[0] == 1 else DEEP_BINS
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


def embed_genes(blocks: Sequence[Block], n_genes: int, rank: int, run: Mapper) -> Embedding:
    binned = list(run(partial(_bin, n_genes=n_genes), blocks))
    rings = sum(part.ring_excess for part in binned)
    rings = rings / np.sqrt(sum(part.ring_totals for part in binned) + 5)[:, None]
    gene_counts = np.sum([part.counts.sum(axis=0) for part in binned], axis=0, dtype=float)
    by_gene = np.maximum(gene_counts, 1)[:, None] ** -0.5

    image: Floats = np.random.default_rng(0).standard_normal((n_genes, rank + SPARE_DIRECTIONS))
    for _ in range(POWER_STEPS):
        vectors = np.linalg.qr(image)[0]
        scaled = (by_gene * vectors).astype(np.float32)
        within = sum(run(partial(_Binned.gram, vectors=scaled), binned))
        image = by_gene * (within + rings.T @ (rings @ scaled))
    rotation = np.linalg.eigh(vectors.T @ image)[1][:, ::-1][:, :rank]
    # A rare gene's place is mostly noise, and is drawn towards the middle.
    shrunk = np.sqrt(gene_counts) / (gene_counts + 10)
    return Embedding(vectors @ rotation * shrunk[:, None], gene_counts)


def first_weights(embedding: Embedding, n_factors: int, seed: int) -> Floats:
    """Each gene's place between the corners, kept away from the simplex's faces."""
    if n_factors == 1:
        return np.ones((len(embedding.counts), 1))
    say = np.sqrt(embedding.counts) / np.sqrt(embedding.counts).sum()
    places = embedding.coordinates[:, : n_factors - 1]
    places = places - say @ places
    variances, axes = np.linalg.eigh(places.T * say @ places)
    places = places @ axes / np.sqrt(np.abs(variances) + 1e-9 * variances[-1] + 1e-30)
    leaning = places @ _skewed_corners(places, say, seed)
    leaning *= (1 - 1 / n_factors) / (say @ leaning.max(axis=1) + 1e-9)
    weights = np.maximum(1 / n_factors + LEAD * leaning, 0.1 / n_factors)
    return weights / weights.sum(axis=1, keepdims=True)


def _skewed_corners(places: Floats, say: Floats, seed: int) -> Floats:
    """The corners (directions, factors) of a regular simplex, turned to the most skewness."""
    size = places.shape[1]
    moments = np.stack([places.T * (say * column) @ places for column in places.T])
    simplex = helmert(size + 1)
    turns = np.linalg.qr(np.random.default_rng(seed).normal(size=(TRIED_TURNS, size, size)))[0]
    for _ in range(TURNING_STEPS):
        corners = turns @ simplex
        pulls = (moments @ corners[:, None] * corners[:, None]).sum(axis=2)
        skewness = (pulls * corners).sum(axis=1)
        # The nearest rotation to the gradient. Some of the old one keeps it from swinging.
        inertia = 0.3 * np.abs(skewness.mean(axis=1))[:, None, None]
        left, _, right = np.linalg.svd(pulls @ simplex.T + inertia * turns)
        turns = left @ right
    return corners[skewness.sum(axis=1).argmax()]
