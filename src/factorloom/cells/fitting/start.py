"""First weights, from how the genes' binned counts depart from their cells' overall spread.

Those departures are linear in the weights, so on their leading singular vectors the genes lie in
a simplex whose corners are the factors. Clusters of genes show where the corners are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans

from factorloom.cells.geometry.blocks import Block
from factorloom.cells.geometry.profiles import N_KNOTS
from factorloom.cells.passes.arrays import Floats
from factorloom.cells.passes.keys import genes_of, positions_of
from factorloom.threads import Mapper

FLAT_BINS, DEEP_BINS = (1, 5, 5), (3, 4, 4)
SPARE_DIRECTIONS, POWER_STEPS = 8, 8
# The weight, over an even one, that a gene at a cluster's centre starts with on its factor.
LEAD = 0.7


@dataclass(frozen=True)
class Embedding:
    coordinates: Floats  # (genes, directions), the strongest direction first
    counts: Floats  # (genes,)


@dataclass(frozen=True)
class _Binned:
    counts: sparse.csr_array  # (bins of all cells, genes)
    shares: sparse.csr_array  # (bins of all cells, cells): each bin's share of its cell
    ring_excess: Floats  # (rings from nucleus to edge, genes): counts less those expected
    ring_totals: Floats


def _bin(block: Block, n_genes: int) -> _Binned:
    sizes, keys = block.counts, block.keys[block.filled]
    cell, gene = np.repeat(np.arange(len(sizes)), sizes), genes_of(keys)
    bins = FLAT_BINS if block.shape[0] == 1 else DEEP_BINS
    row = node = cell
    for n_bins, n_nodes, position in zip(bins, block.shape, positions_of(keys), strict=True):
        row = row * n_bins + (position * n_bins).astype(np.intp)
        node = node * n_nodes + (position * (n_nodes - 1) + 0.5).astype(np.intp)
    owner = np.repeat(np.arange(len(sizes)), np.prod(bins))
    counts = sparse.csr_array((np.ones(len(row), np.float32), (row, gene)), (len(owner), n_genes))
    share = counts.sum(axis=1) / np.maximum(sizes[owner], 1).astype(np.float32)
    shares = sparse.csr_array((share, (np.arange(len(owner)), owner)))

    ring = np.rint(block.place).astype(np.intp).take(node)
    by_gene, by_cell = (
        np.bincount(ring * size + index, minlength=N_KNOTS * size).reshape(N_KNOTS, size)
        for index, size in ((gene, n_genes), (cell, len(sizes)))
    )
    expected = (by_cell / np.maximum(sizes, 1))[:, owner] @ counts
    return _Binned(counts, shares, by_gene - expected, by_cell.sum(axis=1))


def embed_genes(blocks: Sequence[Block], n_genes: int, rank: int, run: Mapper) -> Embedding:
    binned = list(run(partial(_bin, n_genes=n_genes), blocks))
    counts = sparse.vstack([part.counts for part in binned], format="csr")
    shares = sparse.block_diag([part.shares for part in binned], format="csr")
    members = shares.T.sign()
    rings = sum(part.ring_excess for part in binned)
    rings = rings / np.sqrt(sum(part.ring_totals for part in binned) + 5)[:, None]
    gene_counts = counts.sum(axis=0)
    by_bin = 1 / (counts.sum(axis=1) + 5)[:, None]
    by_gene = np.maximum(gene_counts, 1)[:, None] ** -0.5

    def gram(vectors: Floats) -> Floats:
        """R'R times the vectors, without forming the dense standardised departures R."""
        scaled = (by_gene * vectors).astype(np.float32)
        rows = counts @ scaled
        rows = by_bin * (rows - shares @ (members @ rows))
        within = counts.T @ (rows - members.T @ (shares.T @ rows))
        return by_gene * (within + rings.T @ (rings @ scaled))

    image: Floats = np.random.default_rng(0).standard_normal((n_genes, rank + SPARE_DIRECTIONS))
    for _ in range(POWER_STEPS):
        vectors = np.linalg.qr(image)[0]
        image = gram(vectors)
    rotation = np.linalg.eigh(vectors.T @ image)[1][:, ::-1][:, :rank]
    # A rare gene's place is mostly noise, and is drawn towards the middle.
    shrunk = np.sqrt(gene_counts) / (gene_counts + 10)
    return Embedding(vectors @ rotation * shrunk[:, None], gene_counts.astype(float))


def first_weights(embedding: Embedding, n_factors: int, seed: int) -> Floats:
    """Each gene's place between the centres of the clusters, kept away from the corners."""
    if n_factors == 1:
        return np.ones((len(embedding.counts), 1))
    places = embedding.coordinates[:, : n_factors - 1]
    clusters = KMeans(n_factors, n_init=8, random_state=seed)
    clusters.fit(places, sample_weight=np.sqrt(embedding.counts) + 1e-3)
    corners = np.column_stack([clusters.cluster_centers_, np.full(n_factors, places.std())])
    between = np.column_stack([places, np.full(len(places), places.std())]) @ np.linalg.pinv(
        corners
    )
    weights = np.maximum(LEAD * between + (1 - LEAD) / n_factors, 0.1 / n_factors)
    return weights / weights.sum(axis=1, keepdims=True)
