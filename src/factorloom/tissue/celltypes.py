"""Cell types that spill-over does not blur: finding them, and giving each cell its own.

Type t has gene g in the share phi_tg = m_g u_tg, where m is the tissue's mean profile. Each ratio
u has a gamma prior of mean 1 and shape a, so with n_tg of the type's N_t molecules

    u_tg = (n_tg + a) / (N_t m_g + a).    (1)

A rare gene thus stays near the tissue's mean, and an abundant one that the type lacks falls to 0.
The shape a shrinks as the expected count N_t m_g grows, so that it gets there sooner.

Each part p of a cell c is of one type, drawn from the cell's own mixture q_c:

    P(genes of c) = prod_p sum_t q_ct exp(S_pt),    S_pt = sum_{i in p} e_t(g_i).    (2)

A cell with a neighbour's patch in it is then two types side by side, and needs no type of its own.
A cell that truly expresses two lineages' markers has both in every part, and does.

The equations are numbered as in docs/tissue-model.md.
The constants were set on the sections of `benchmarks/tissue_accuracy.py`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster.vq import vq

from factorloom.compiling import compiled, vectorised
from factorloom.tissue.layout import Floats, Integers
from factorloom.tissue.neighbours import N_PARTS, Points, sum_by

# a = LEAST_PSEUDOCOUNT + PSEUDOCOUNT / (1 + N m / COUNT_SCALE)^2
PSEUDOCOUNT, LEAST_PSEUDOCOUNT, COUNT_SCALE = 0.5, 0.01, 7.0
# A type's neighbourhood holds this share of other molecules, which bounds one gene's evidence.
CONTAMINATION = 0.25
# A marker is a gene with this many times its share in another type.
MARKER_FOLD = 3
# Types differ if markers make up this share of either. Pieces of one type, cut by their
# nuclear share or by chance, have less: see `benchmarks/tissue_accuracy.py`.
MARKER_SHARE = 0.05
# Subtypes of one lineage have less than this, and different lineages more.
RELATED = 0.25

# Clustering starts from far more groups than there are types, as rare ones matter.
MOST_CLUSTERS, CELLS_PER_CLUSTER, COMPONENTS = 64, 24, 24
# A type must predict its cells' molecules better than the other types do, by this many nats each.
# One that is new to a saved model must do better than a change of batch would.
LEAST_GAIN, LEAST_GAIN_IF_NEW, FEWEST_CELLS = 0.06, 0.4, 3
# A cell with less than this share of its label's type would be emptied, were the label believed.
LEAST_OF_LABEL = 0.1
MOST_ROUNDS = 30


def enrichment(counts: Floats, mean: Floats, own: Floats | float = 0) -> Floats:
    """(types, genes): u, after taking a molecule's `own` part out of the counts."""
    return shrunk(counts - own, counts.sum(axis=1, keepdims=True) * mean).astype(np.float32)


def shrunk(counts: Floats, expected: Floats) -> Floats:
    """u = (n + a) / (N m + a), equation (1)."""
    pseudocount = LEAST_PSEUDOCOUNT + PSEUDOCOUNT / (1 + expected / COUNT_SCALE) ** 2
    return (np.maximum(counts, 0) + pseudocount) / (expected + pseudocount)


def log_evidence(ratios: Floats) -> Floats:
    """e_t(g) = log(0.75 u_tg + 0.25): a molecule's log likelihood ratio for the type around it."""
    return np.log((1 - CONTAMINATION) * ratios + CONTAMINATION)


def marker_shares(counts: Floats) -> Floats:
    """(types, types): sum_g max(phi_sg - 3 phi_tg, 0), the excess of s's markers over t's.

    Whether a gene counts is judged without the molecule that it is counted for, or noise in
    a large panel would pass for markers.
    """
    totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
    # A gene counts if its share in s, less a standard error, is above that in t.
    low, low_without = ((n - np.sqrt(n)) / totals for n in (counts, np.maximum(counts - 1, 0)))
    high, high_without = (MARKER_FOLD * (n + 0.5) / totals for n in (counts, counts - 1))
    observed = counts / totals
    return np.array(
        [
            (low_without[s] > high) @ observed[s]
            - MARKER_FOLD * (observed * (low[s] > high_without)).sum(axis=1)
            for s in range(len(counts))
        ]
    )


def distances(counts: Floats) -> Floats:
    shares = marker_shares(counts)
    return np.maximum(shares, shares.T)


def alike(counts: Floats) -> NDArray[np.bool_]:
    """(types, types): those that count as one, since spill-over between them cannot be seen."""
    return (distances(counts) < MARKER_SHARE) | np.eye(len(counts), dtype=bool)


def confused(counts: Floats, in_cores: Floats) -> NDArray[np.bool_]:
    """(types, types): related types that claim much of the cores of each other's cells.

    `in_cores` holds the molecules in each type's cores by their origin. Spill-over hardly reaches
    there, so such types are two ends of one continuum.
    """
    claimed = in_cores / np.maximum(in_cores.sum(axis=1, keepdims=True), 1)
    apart = distances(counts)
    return (apart < RELATED) & (np.maximum(claimed, claimed.T) > apart / 2)


def leading_markers(counts: Floats, mean: Floats, n_genes: int) -> Integers:
    """(types, n_genes): the genes that add most to each type's divergence from the others' mean."""
    shares = enrichment(counts, mean) * mean
    others = (shares.sum(axis=0) - shares) / max(len(counts) - 1, 1)
    return np.argsort(-shares * np.log(shares / (others + 1e-9)), axis=1, kind="stable")[
        :, :n_genes
    ]


@dataclass(frozen=True)
class TypeAssignment:
    types: Integers  # by cell; -1 for the entry of unassigned molecules
    native: Floats  # by molecule: a first probability, from its gene and its part of the cell


@dataclass(frozen=True)
class _Mixtures:
    shares: Floats  # (cells, types): q
    posterior: Floats  # (cells, parts, types)
    log_likelihood: Floats  # (cells,)


def assign_types(points: Points, ratios: Floats, frequencies: Floats) -> TypeAssignment:
    """The type of most of each cell's molecules, or its label unless the genes contradict that."""
    mixtures = _cell_mixtures(_likelihoods(points, ratios), _sizes(points), frequencies)
    labelled = mixtures.shares[np.arange(len(points.labels)), points.labels]
    contradicted = (labelled < LEAST_OF_LABEL) & (mixtures.shares.max(axis=1) > 0.5)
    unknown = (points.labels < 0) | contradicted
    types = np.where(unknown, mixtures.shares.argmax(axis=1), points.labels)
    return _assignment(points, ratios, mixtures, types)


def type_counts(points: Points, assignment: TypeAssignment, shape: tuple[int, int]) -> Floats:
    """(types, genes): the native molecules."""
    keys = np.maximum(assignment.types, 0).take(points.cell) * shape[1] + points.gene
    return sum_by(keys, assignment.native, shape)


def labelled_counts(points: Points, n_types: int, mean: Floats) -> Floats:
    """The counts of the types that the user gave."""
    labelled = (points.labels >= 0).take(points.cell)
    assignment, shape = (
        TypeAssignment(points.labels, labelled.astype(np.float32)),
        (n_types, len(mean)),
    )
    for _ in range(2):
        ratios = enrichment(type_counts(points, assignment, shape), mean)
        assignment = assign_types(points, ratios, np.full(n_types, 1 / n_types))
        assignment = TypeAssignment(assignment.types, assignment.native * labelled)
    return type_counts(points, assignment, shape)


def find_types(
    points: Points, mean: Floats, known: Floats, n_types: int | None, seed: int
) -> Floats:
    """The counts of the types that the cells have: the `known` ones, and then any others.

    Starts from many clusters, and drops those that the rest explain nearly as well.
    """
    n_known, n_genes = known.shape
    wanted = np.clip(points.n_cells // CELLS_PER_CLUSTER, 8, MOST_CLUSTERS)
    clusters = _initial_clusters(points, n_genes, max(wanted, 2 * (n_types or 0)), seed)
    assignment = TypeAssignment(
        np.append(clusters + n_known, -1), 1.0 * (points.cell < points.n_cells)
    )
    sizes, pairs = _sizes(points), pd.factorize(points.cell * n_genes + points.gene)[0]
    prior = np.pad(known, [(0, clusters.max() + 1), (0, 0)])
    least = LEAST_GAIN_IF_NEW if n_known else LEAST_GAIN
    for number in range(MOST_ROUNDS):
        counts: Floats = prior + type_counts(points, assignment, prior.shape)
        if len(counts) == 1:
            return counts
        ratios = enrichment(counts, mean)
        likelihoods = _likelihoods(
            points, ratios, _held_out(points, assignment, counts, mean, pairs)
        )
        frequencies = np.bincount(assignment.types[:-1], minlength=len(counts)) + 1.0
        mixtures = _cell_mixtures(likelihoods, sizes, frequencies / frequencies.sum())
        types, kept = mixtures.shares.argmax(axis=1), np.ones(len(counts), bool)
        if number:
            likelihoods[np.arange(len(types)), :, types] = 0
            without = _cell_mixtures(likelihoods, sizes, frequencies / frequencies.sum())
            gains = _gains(types[:-1], mixtures, without, points.counts)
            gains[:n_known] = np.inf
            fallback = without.shares.argmax(axis=1)
            kept = _types_to_keep(gains, types[:-1], fallback[:-1], least, n_types)
            types = np.where(kept, mixtures.shares, -1).argmax(axis=1)
        # Weighting by gene as well would let a type drift towards one compartment of its cells.
        native = _of_own_type(mixtures, types).take(points.part) * (points.cell < points.n_cells)
        assignment = TypeAssignment(np.append(np.cumsum(kept)[types[:-1]] - 1, -1), native)
        prior = prior[kept]
        if number and kept.all():
            break
    counts = prior + type_counts(points, assignment, prior.shape)
    if not n_types:
        counts = _merged(counts, prior + _cross_validated(points, counts, mean), n_known)
    order = np.argsort(-counts[n_known:].sum(axis=1), kind="stable")
    return np.vstack([counts[:n_known], counts[n_known:][order]])


def _initial_clusters(points: Points, n_genes: int, n_clusters: int, seed: int) -> Integers:
    """k-means on the leading components of the cells' square-root gene shares."""
    random, n_cells = np.random.default_rng(seed), points.n_cells
    weights = np.where(points.part % N_PARTS == 0, np.float32(1), np.float32(0.4))
    matrix = sparse.csr_array((weights, (points.cell, points.gene)), (n_cells + 1, n_genes))[:-1]
    matrix = (sparse.diags_array(1 / matrix.sum(axis=1)) @ matrix).sqrt()
    basis = random.normal(size=(n_genes, min(COMPONENTS, n_genes))).astype(np.float32)
    for _ in range(3):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    scores = matrix @ basis
    scores /= np.linalg.norm(scores, axis=1, keepdims=True) + 1e-9
    # A cell of few molecules is far from all others, and must not attract a centre for that.
    weight = np.minimum(points.counts[:-1] / points.counts[:-1].mean(), 1) ** 2
    centres, nearest = [], np.full(n_cells, 4.0)
    for _ in range(min(n_clusters, n_cells)):
        chances = weight * nearest + 1e-12
        centres.append(scores[random.choice(n_cells, p=chances / chances.sum())])
        nearest = np.minimum(nearest, np.maximum(2 - 2 * scores @ centres[-1], 0))
    means = np.array(centres)
    for _ in range(10):
        clusters = np.unique(vq(scores, means, check_finite=False)[0], return_inverse=True)[1]
        members = sparse.csr_array((weight, (clusters, np.arange(n_cells))))
        means = (members @ scores / members.sum(axis=1)[:, None]).astype(np.float32)
    return clusters


def _sizes(points: Points) -> Floats:
    sizes = np.bincount(points.part, minlength=len(points.labels) * N_PARTS)
    return sizes.reshape(-1, N_PARTS).astype(np.float32)


def _held_out(
    points: Points, assignment: TypeAssignment, counts: Floats, mean: Floats, pairs: Integers
) -> tuple[Integers, Floats]:
    """Each cell's type, and its parts' S for that type when the cell is left out of the profile."""
    types = np.maximum(assignment.types, 0)
    others = counts.take(types.take(points.cell) * len(mean) + points.gene)
    others -= np.bincount(pairs, assignment.native).take(pairs)
    total = points.spread(counts.sum(axis=1)[types] - points.by_cell(assignment.native))
    expected = np.maximum(total, 0) * mean.astype(np.float32).take(points.gene)
    evidence = log_evidence(shrunk(others.astype(np.float32), expected))
    return types, sum_by(points.part, evidence, (len(types), N_PARTS))


def _likelihoods(
    points: Points, ratios: Floats, held_out: tuple[Integers, Floats] | None = None
) -> Floats:
    """(cells, parts, types): exp(S), over its largest value in each part."""
    sums = np.zeros((len(points.labels), N_PARTS, len(ratios)), np.float32)
    evidence = np.ascontiguousarray(log_evidence(ratios).T)
    _add_rows(evidence, points.gene, points.part, sums.reshape(-1, len(ratios)))
    if held_out is not None:
        sums[np.arange(len(sums)), :, held_out[0]] = held_out[1]
    sums -= sums.max(axis=2, keepdims=True)
    return np.exp(np.maximum(sums, -60, out=sums), out=sums)


def _cell_mixtures(likelihoods: Floats, sizes: Floats, frequencies: Floats) -> _Mixtures:
    shares, totals = np.empty_like(likelihoods[:, 0]), np.empty_like(sizes)
    posterior = np.empty_like(likelihoods)
    _fit_mixtures(likelihoods, sizes, frequencies.astype(np.float32), shares, posterior, totals)
    return _Mixtures(shares, posterior, np.log(totals).sum(axis=1, where=sizes > 0))


def _of_own_type(mixtures: _Mixtures, types: Integers) -> Floats:
    """(cells, parts): the posterior of the cell's type. No part is wholly of one type."""
    return mixtures.posterior[np.arange(len(types)), :, types].clip(0.1, 0.9)


def _assignment(
    points: Points, ratios: Floats, mixtures: _Mixtures, types: Integers
) -> TypeAssignment:
    of_part = _of_own_type(mixtures, types)
    odds = (of_part / (1 - of_part)).take(points.part)
    odds *= ratios.take(types.take(points.cell) * ratios.shape[1] + points.gene)
    native = odds / (1 + odds) * (points.cell < points.n_cells)
    return TypeAssignment(np.append(types[:-1], -1), native)


def _gains(types: Integers, mixtures: _Mixtures, without: _Mixtures, counts: Floats) -> Floats:
    """For each type, the nats that a molecule of its cells would lose without it."""
    gain, molecules, cells = (
        np.bincount(types, values[:-1], mixtures.shares.shape[1])
        for values in (mixtures.log_likelihood - without.log_likelihood, counts, counts > 0)
    )
    return np.where(cells < FEWEST_CELLS, 0, gain / np.maximum(molecules, 1))


def _types_to_keep(
    gains: Floats, types: Integers, fallback: Integers, least: float, n_types: int | None
) -> NDArray[np.bool_]:
    """Drop the types of least gain, but never one with those that its cells would fall back on."""
    n = len(gains)
    moves = np.bincount(types * n + fallback, minlength=n * n).reshape(n, n)
    moves = moves / np.maximum(moves.sum(axis=1, keepdims=True), 1)
    kept = np.ones(n, bool)
    for each in np.argsort(gains, kind="stable"):
        if kept.sum() <= (n_types or 1) or (n_types is None and gains[each] >= least):
            break
        if n_types and not kept.all() and gains[each] >= least:
            break
        needed = moves[~kept, each].max(initial=0) > 0.3 or moves[each, ~kept].sum() > 0.3
        kept[each] = needed
    return kept


def _cross_validated(points: Points, counts: Floats, mean: Floats) -> Floats:
    """(types, genes): whole cells' molecules, each half under the type that the other half has.

    Clusters of sparse cells differ in the genes that they were chosen by. These counts do not.
    """
    n_types, n_genes = counts.shape
    half = 2 * points.cell + ((points.x + points.y + points.gene) & 1)
    evidence = log_evidence(enrichment(counts, mean))
    sums = np.zeros((2 * len(points.labels), n_types), np.float32)
    _add_rows(np.ascontiguousarray(evidence.T), points.gene, half, sums)
    keys = sums.argmax(axis=1).take(half ^ 1) * n_genes + points.gene
    return sum_by(keys, points.cell < points.n_cells, (n_types, n_genes))


def _merged(counts: Floats, whole: Floats, n_known: int) -> Floats:
    """Join the closest two types while their native molecules, or `whole` cells, lack markers."""
    both = np.array([counts, whole])
    while both.shape[1] > max(n_known, 1):
        apart = np.min([distances(each) for each in both], axis=0)
        apart[np.tril_indices(len(apart))] = apart[:, :n_known] = np.inf
        first, second = np.unravel_index(apart.argmin(), apart.shape)
        if apart[first, second] >= MARKER_SHARE:
            break
        both[:, first] += both[:, second]
        both = np.delete(both, second, axis=1)
    return both[0]


@compiled
def _add_rows(table: Floats, rows: Integers, targets: Integers, sums: Floats) -> None:
    for index in range(len(rows)):
        row, target = np.uint64(rows[index]), np.uint64(targets[index])
        for column in range(table.shape[1]):
            sums[target, column] += table[row, column]


@vectorised
def _fit_mixtures(
    likelihoods: Floats,
    sizes: Floats,
    frequencies: Floats,
    shares: Floats,
    posterior: Floats,
    totals: Floats,
) -> None:
    """EM for each q_c of (2), with parts weighted by their molecules and a prior of one molecule.

    It starts from even shares, so that a rare type is not held back by its rarity.
    """
    n_cells, n_parts, n_types = likelihoods.shape
    counts, tiny = np.empty(n_types, np.float32), np.float32(1e-35)
    for cell in range(n_cells):
        for t in range(n_types):
            shares[cell, t] = 1 / n_types
        for _ in range(4):
            for t in range(n_types):
                counts[t] = frequencies[t]
            n_molecules = np.float32(1)
            for part in range(n_parts):
                total, size = tiny, sizes[cell, part]
                for t in range(n_types):
                    total += shares[cell, t] * likelihoods[cell, part, t]
                totals[cell, part], inverse = total, np.float32(1) / total
                for t in range(n_types):
                    posterior[cell, part, t] = (
                        shares[cell, t] * likelihoods[cell, part, t] * inverse
                    )
                    counts[t] += size * posterior[cell, part, t]
                n_molecules += size
            for t in range(n_types):
                shares[cell, t] = counts[t] / n_molecules
