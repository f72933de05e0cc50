"""Which genes have a pattern: a test of each against its cells' other molecules.

If a gene has no pattern, its molecules are a random draw from its cell's. Every sum here comes
with its moments under that draw, so no model is fitted and nothing is shuffled.

- A *gradient* is shared by the cells. Molecules are ranked within their cell (from its middle to
  its edge, by how crowded their place is, by depth), and a gene sums cosines of its ranks.
- *Patches* may lie anywhere in each cell. The cell is cut into tiles that hold equally many
  molecules, and a gene counts its pairs that share a tile.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Literal

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.special import gammaincc

from factorloom.backend import open_backend
from factorloom.cells import kernels
from factorloom.cells.arrays import Floats, Integers, Summable
from factorloom.cells.geometry.blocks import Block, Imaging, of_samples, prepare_block
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels import (
    DEPTH_STEPS,
    GENE_SHIFT,
    PADDING,
    PLANE_STEPS,
    X_SHIFT,
    Y_SHIFT,
    Keys,
    genes_of,
)
from factorloom.cells.settings import FEWEST_MOLECULES, check_settings
from factorloom.cells.store import (
    CellChoice,
    CellStore,
    OutlineInput,
    Selection,
    cell_filter,
    learning_blocks,
    map_blocks,
    open_store,
)
from factorloom.codes import chosen_labels
from factorloom.compiling import compiled
from factorloom.io.molecules.reader import MoleculesLike, read_molecules
from factorloom.parallel import seed_of, uniform_of
from factorloom.studies.effects.moderation import benjamini_hochberg
from factorloom.tissue.estimator import Spillover

# The false discovery rate at which commands and reports call a gene.
FDR = 0.05
# For each gradient: its name, the cosines that are tested, and its part of the test's level.
GRADIENTS = (("radial", 3, 3.0), ("crowding", 2, 2.0), ("depth", 2, 2.0))
# A tiling has half its part of the level where this many pairs are expected.
FEW_PAIRS = 5
# The tests that go with a fit use about this many molecules, or this many for each gene.
SAMPLED_MOLECULES, SAMPLED_PER_GENE = 2_000_000, 1_000
# Cleaning leaves each gene a faint false gradient, which a slide's molecules would find. Over the
# cells' foreign share, it is below this in `benchmarks/tissue_accuracy.py patterns`.
CLEANING_ERROR = 0.06
# The columns that join a model's table of genes.
JOINED = ("p_value", "q_value", "evidence")
MOST_COSINES = max(n_cosines for _, n_cosines, _ in GRADIENTS)
# Each tiling halves the last, and is used in cells that have enough molecules for its tiles.
TILES_A_SIDE = (2, 4, 8)
LEAST_IN_A_TILE = 3
# Molecules are told apart beyond this share of their mean spacing, and this many repeat radii.
SPACINGS, REPEAT_RADII = 0.3, 1.5


@dataclass(frozen=True)
class NullStatistics(Summable):
    """Each gene's statistics, with their moments under the null hypothesis.

    The gradients are radius, crowding and, in three dimensions, depth.
    """

    molecules: Floats  # (genes,)
    cosines: Floats  # (gradients, genes, cosines): uncorrelated, and of mean 0
    variance: Floats  # (genes,): of each of those sums
    pairs: Floats  # (tilings, genes, 4): their number, and its first three cumulants
    n_cells: int


def test_genes(
    molecules: MoleculesLike,
    *,
    outlines: OutlineInput = None,
    cells: CellChoice = None,
    genes: Collection[str] | None = None,
    dimensions: int = 2,
    spillover: Literal["auto", "keep"] | Spillover = "auto",
    min_molecules: int = 10,
    max_molecules: int | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Test whether each gene lies otherwise than its cells' molecules as a whole. Needs no fit.

    Parameters
    ----------
    molecules, outlines, cells
        As `FISHFactor.fit` takes them.
    genes : labels, optional
        Use only these, both to test and as the cells' molecules.
    dimensions : 2 or 3
        3 also tests depth.
    spillover : "auto", "keep" or a Spillover
        As `FISHFactor` takes it.
    min_molecules : int
        Skip cells with fewer.
    max_molecules : int, optional
        Use an even sample of the cells that holds about this many. By default all.
    n_jobs : int, optional
        Threads; by default all that the process may use.

    Returns
    -------
    DataFrame with a row for each gene
        `gene`, `p_value`, `q_value` (Benjamini and Hochberg's), the `molecules` that were told
        apart and tested, the strongest `evidence` (radial, crowding, depth or patches), how far
        `outward` the gene lies (-1 to 1), and its `clustering`: pairs in one sixteenth of a cell,
        over the number expected. `attrs["n_cells"]` is the number of cells used, and
        `attrs["notes"]` say what became of spill-over.

    Examples
    --------
    >>> import factorloom as fl
    >>> table = fl.test_genes(fl.simulate_cells(5, 20, molecules=500).molecules)
    >>> len(table), bool((table["q_value"] < 0.05).any())
    (20, True)
    """
    min_molecules = max(min_molecules, FEWEST_MOLECULES)
    check_settings(dimensions=dimensions, min_molecules=min_molecules, n_jobs=n_jobs)
    selection = Selection(chosen_labels(genes), 0, min_molecules, dimensions, cell_filter(cells))
    source = read_molecules(molecules, outlines=outlines)
    with open_backend(n_jobs) as backend:
        store = open_store(source, selection, backend, spillover, seed_of(0))
        return table_of_tests(store, learning_blocks(store)[0], max_molecules)


# Or pytest would take it for a test, in any file that imports it.
vars(test_genes)["__test__"] = False


def sampled_tests(store: CellStore, imaging: Imaging) -> pd.DataFrame:
    """The tests that go with a fit, on few enough cells to add little to its time."""
    most = max(SAMPLED_MOLECULES, SAMPLED_PER_GENE * len(store.genes))
    return table_of_tests(store, imaging, most)


def with_tests(genes: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """A model's table of genes with their tests."""
    return genes.join(tests.set_index("gene")[list(JOINED)])


def sample_notes(tests: pd.DataFrame, n_cells: int) -> list[str]:
    used = tests.attrs["n_cells"]
    if used >= n_cells:
        return []
    return [f"Genes were tested for a pattern on a sample of {used:,} cells."]


def table_of_tests(store: CellStore, imaging: Imaging, max_molecules: int | None) -> pd.DataFrame:
    # Blocks are of about equal work, and in order of their cells' size.
    share = 1 if max_molecules is None else min(max_molecules / store.counts.sum(), 1)
    n_blocks = max(int(np.ceil(share * len(store.plan))), 1)
    chosen = ((np.arange(n_blocks) + 0.5) * len(store.plan) / n_blocks).astype(int)
    measure = partial(_measure, imaging, len(store.genes))
    sums = reduce(add, map_blocks(measure, store, chosen.tolist(), "Testing genes in cells"))
    p_values, evidence = combine(*partial_tests(sums, CLEANING_ERROR * store.foreign_share))
    p_values[sums.variance == 0] = np.nan
    with np.errstate(invalid="ignore"):
        outward = -sums.cosines[0, :, 0] / np.sqrt(2) / sums.molecules
        clustering = sums.pairs[1, :, 0] / sums.pairs[1, :, 1]
    names = [name for name, *_ in GRADIENTS[: len(sums.cosines)]] + ["patches"] * len(sums.pairs)
    table = pd.DataFrame(
        {
            "gene": store.genes,
            "p_value": p_values,
            "q_value": benjamini_hochberg(p_values),
            "molecules": sums.molecules.astype(int),
            "evidence": np.where(np.isnan(p_values), np.array(None), np.take(names, evidence)),
            "outward": outward,
            "clustering": clustering,
        }
    )
    table.attrs["n_cells"] = sums.n_cells
    table.attrs["notes"] = store.notes
    return table


def _measure(imaging: Imaging, n_genes: int, points: CellPoints) -> NullStatistics | None:
    block = prepare_block(points, replace(imaging, repeat_radii={}))
    if block is None:
        return None
    return null_statistics(block, n_genes, of_samples(imaging.repeat_radii, block.samples))


def partial_tests(sums: NullStatistics, bias: float = 0.0) -> tuple[Floats, Floats]:
    """The p-value of each gradient and tiling, and its weight: both (tests, genes).

    Each statistic is referred to the gamma distribution that has its moments. `bias` is the
    standard deviation of an effect that the null allows in each molecule, and each pair.
    """
    p_values, weights, variance = [], [], sums.variance * (1 + bias**2 * sums.variance)
    for cosines, (_, order, weight) in zip(sums.cosines, GRADIENTS, strict=False):
        # T = sum_j (sum_n sqrt(2) cos(pi j rank_n))^2 / variance, whose mean is `order`.
        statistic = (cosines[:, :order] ** 2).sum(axis=1) / np.maximum(variance, 1e-9)
        # Cosines are bounded, so for a few molecules this varies less than a chi-square. For
        # one it is also more skewed than a gamma, which the floor makes up for.
        scale = np.maximum(2 - 1.5 / np.maximum(sums.molecules, 1), 0.55)
        p_values.append(gammaincc(order / scale, statistic / scale))
        weights.append(np.full(len(statistic), weight))
    for count, mean, by_chance, third in sums.pairs.swapaxes(1, 2):
        # A shifted gamma with the count's three cumulants, and a continuity correction.
        variance = by_chance + (bias * mean) ** 2
        scale = np.maximum(third, 1e-9) / np.maximum(2 * variance, 1e-9)
        shape = np.maximum(variance, 1e-9) / scale**2
        p_values.append(gammaincc(shape, np.maximum(shape + (count - 0.5 - mean) / scale, 0)))
        # A count of a few pairs seldom can be significant, and would waste its part.
        weights.append(variance / (variance + FEW_PAIRS))
    return np.array(p_values), np.array(weights)


def combine(p_values: Floats, weights: Floats) -> tuple[Floats, Integers]:
    """The weighted least p-value, corrected as by Šidák, and which test gave it.

    p = 1 - exp(-sum(w) min_i(-log(1 - p_i) / w_i))
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        scaled = np.where(weights > 0, -np.log1p(-p_values) / weights, np.inf)
    return -np.expm1(-scaled.min(axis=0) * weights.sum(axis=0)), scaled.argmin(axis=0)


def null_statistics(block: Block, n_genes: int, repeat_radius: Floats) -> NullStatistics:
    """The sums of a block whose repeated detections are still in it."""
    keys, counts = spaced_out(block, repeat_radius)
    gene, filled = genes_of(keys), keys != PADDING

    def ranking(values: Floats) -> Integers:
        return np.argsort(np.where(filled, values, np.inf), axis=1)

    gradients = _gradients(block, keys, counts)
    cosines = np.zeros((len(gradients), n_genes, MOST_COSINES))
    for values, sums in zip(gradients, cosines, strict=True):
        _add_cosines(gene, counts, ranking(values), sums)
    upwards = ranking(((keys >> Y_SHIFT) & (PLANE_STEPS - 1)).astype(np.float32))
    molecules, variance = np.zeros((2, n_genes))
    pairs = np.zeros((len(TILES_A_SIDE), n_genes, 4))
    _add_pairs(gene, counts, upwards, molecules, variance, pairs)
    return NullStatistics(molecules, cosines, variance, pairs, len(counts))


def spaced_out(block: Block, repeat_radius: Floats) -> tuple[Keys, Integers]:
    """Each cell's keys in order of x, and their number, with one kept of any that lie close.

    A molecule that was detected twice would pass for a patch. Merging only within a gene would
    thin abundant genes most, just where the cell is crowded; so genes play no part here.
    """
    keys, boxes = block.keys, block.extents.boxes
    gene_bits = 64 - GENE_SHIFT
    draws = (uniform_of(keys, 0) * (1 << gene_bits)).astype(np.uint64)
    order = np.argsort(np.where(block.filled, keys << gene_bits | draws, PADDING), axis=1)
    keys, counts = np.take_along_axis(keys, order, axis=1), block.counts.copy()
    spacing = boxes.size * np.sqrt(block.fill / counts)
    radius = np.maximum(SPACINGS * spacing, REPEAT_RADII * repeat_radius)
    _thin(keys, counts, boxes.sides / PLANE_STEPS / radius[:, None])
    return np.ascontiguousarray(keys[:, : counts.max()]), counts


def _gradients(block: Block, keys: Keys, counts: Integers) -> list[Floats]:
    """Each molecule's place from middle to edge, the density of all molecules there, its depth."""
    n_cells, (depth, rows, columns) = len(counts), block.shape
    flat = (1, rows, columns)
    density = kernels.count_at_nodes(block.keys, block.counts, flat)
    density = gaussian_filter(density.reshape(n_cells, rows, columns), (0, 0.7, 0.7))
    grids = np.stack([block.place[:, : rows * columns], density.reshape(n_cells, -1)], axis=1)
    values = kernels.interpolate(keys, counts, flat, grids)
    deep = [(keys & (DEPTH_STEPS - 1)).astype(np.float32)] if depth > 1 else []
    return [values[..., 0], values[..., 1], *deep]


@compiled
def _thin(keys: Keys, counts: Integers, steps: Floats) -> None:
    """`steps` (cells, 2) is the length of a key's step in x and in y, in units of the radius."""
    mask = PLANE_STEPS - 1
    for cell in range(len(counts)):
        x, y, kept = np.empty(counts[cell]), np.empty(counts[cell]), 0
        for slot in range(counts[cell]):
            key = keys[cell, slot]
            keys[cell, slot] = PADDING
            x[kept] = ((np.int64(key) >> X_SHIFT) & mask) * steps[cell, 0]
            y[kept] = ((np.int64(key) >> Y_SHIFT) & mask) * steps[cell, 1]
            for other in range(kept - 1, -2, -1):
                if other < 0 or x[kept] - x[other] > 1:
                    keys[cell, kept] = key
                    kept += 1
                    break
                if (x[kept] - x[other]) ** 2 + (y[kept] - y[other]) ** 2 <= 1:
                    break
        counts[cell] = kept


@compiled
def _add_cosines(gene: Integers, counts: Integers, ranking: Integers, sums: Floats) -> None:
    """Over a cell's ranks the cosines are exactly orthonormal, as in a cosine transform."""
    for cell in range(len(counts)):
        if counts[cell] <= MOST_COSINES:
            continue
        for rank in range(counts[cell]):
            first = np.cos(np.pi * (rank + 0.5) / counts[cell])
            before, now = 1.0, first
            for order in range(MOST_COSINES):
                sums[gene[cell, ranking[cell, rank]], order] += np.sqrt(2) * now
                before, now = now, 2 * first * now - before


@compiled
def _add_pairs(
    gene: Integers,
    counts: Integers,
    upwards: Integers,
    molecules: Floats,
    variance: Floats,
    pairs: Floats,
) -> None:
    """Tiles are strips along x, each cut along y. Also adds the moments of the cosines' sums."""
    own, number = np.zeros(len(molecules), np.int64), np.zeros(len(molecules), np.int64)
    present = np.empty(len(molecules), np.int64)
    for cell in range(len(counts)):
        total, n_present = counts[cell], 0
        if total <= MOST_COSINES:
            continue
        for g in gene[cell, :total]:
            if own[g] == 0:
                present[n_present], number[g] = g, n_present
                n_present += 1
            own[g] += 1
        for tiling, side in enumerate(TILES_A_SIDE):
            if total < LEAST_IN_A_TILE * side * side:
                break
            tiles = np.zeros((n_present + 1, side, side), np.int32)  # the last is of all genes
            seen, all_pairs = np.zeros(side, np.int64), 0
            for slot in upwards[cell, :total]:
                strip, g = slot * side // total, gene[cell, slot]
                row = min(seen[strip] * side * side // total, side - 1)
                seen[strip] += 1
                pairs[tiling, g, 0] += tiles[number[g], strip, row]
                all_pairs += tiles[-1, strip, row]
                tiles[number[g], strip, row] += 1
                tiles[-1, strip, row] += 1
            chance = 2 * all_pairs / (total * (total - 1))
            for g in present[:n_present]:
                n, rest = own[g], total - own[g]
                mean = chance * n * (n - 1) / 2
                pair_variance = (
                    mean * (1 - chance) * rest * (rest - 1) / ((total - 2) * (total - 3))
                )
                pairs[tiling, g, 1] += mean
                pairs[tiling, g, 2] += pair_variance
                pairs[tiling, g, 3] += pair_variance * (
                    1 + 2 * chance * ((n - 2) * rest / total - 1)
                )
        for g in present[:n_present]:
            molecules[g] += own[g]
            variance[g] += own[g] * (total - own[g]) / (total - 1)
            own[g] = 0
