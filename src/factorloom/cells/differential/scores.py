"""Where each gene lies in each cell, and how much that varies between cells.

A pair is a gene in a cell. Its molecules measure the shift of its weights from the gene's, as
`factors - 1` orthonormal contrasts. Equation numbers refer to docs/cell-states.md.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc, softmax

from factorloom.cells.arrays import Flags, Floats, Integers
from factorloom.cells.differential.shifts import contrasts, nearest_blend
from factorloom.cells.geometry.blocks import Block, Imaging, prepare_block
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels import genes_of
from factorloom.cells.model.laplace import fit_cells, loo_step
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.store import CellStore, learning_blocks, map_blocks
from factorloom.studies.effects.moderation import benjamini_hochberg

# What genes and states share is learned from cells whose pairs' information has this many entries.
SAMPLED_ENTRIES = 8_000_000
# Prior standard deviations: of the linear map by which a cell's fitted factors mix the true ones,
# and of a gene's mean weights in these cells about the model's.
MIXING_SD, ABOUT_FIT_SD = 0.3, 0.1
# In fitting that map, no gene counts as known better than this, so that abundant ones do not rule.
OWN_SD = 0.05
# The map's errors are Student's t, with the usual degrees of freedom of a robust regression.
ROBUST_FREEDOM, ROBUST_ROUNDS = 4, 4
# A weight of 0 would leave a gene no variance, so variances are taken this far towards the middle.
INWARDS = 0.05
# The values of rho that a gene may take, and the steps of EM for their prior.
VARIATIONS, PRIOR_STEPS = np.append(0, np.geomspace(0.002, 0.8, 18)), 50
# A factor is a mere blend if the cells' own blends leave under this share of what one common blend
# leaves of it. So many cells are checked.
BLEND_REMAINDER, BLEND_CELLS = 0.5, 200
# Cells lack a pattern if it has under this share of its strength in the others, although they have
# at least this share of the molecules that show it, which would give it this chi-square.
FAINT, ENOUGH_MOLECULES, ENOUGH_EVIDENCE = 0.15, 0.5, 25
# Distinct groups have this many cells, and lie this many standard deviations apart, plus a margin
# over the root of the number of cells. The halves of an even gradient lie sqrt(12) apart.
FEWEST_CELLS, LEAST_APART, APART_MARGIN = 3, 4, 10

Result = TypeVar("Result")


@dataclass(frozen=True)
class Pairs:
    """Eq. 3: each pair's log-likelihood in its shift s is `score . s - s' information s / 2`."""

    cells: Integers  # rows of the store's table
    covariances: Floats  # (cells, factors, factors): of the factors over each cell's molecules
    lengths: Integers  # (cells,): each cell's pairs, which follow one another in order of gene
    gene: Integers
    molecules: Integers
    score: Floats  # (pairs, contrasts)
    information: Floats  # (pairs, contrasts, contrasts)
    scatter: Floats  # the same shape: the score's covariance, as the pair's own molecules show it

    @classmethod
    def joined(cls, parts: Sequence["Pairs"]) -> "Pairs":
        return cls(*(np.concatenate([vars(part)[key] for part in parts]) for key in vars(parts[0])))

    def about(self, shifts: Floats) -> "Pairs":
        """With the origin moved to each gene's shift."""
        return replace(self, score=self.score - times(self.information, shifts[self.gene]))

    def widened(self, covariance: Floats) -> "Pairs":
        """Eq. 7: with a variation of each gene's `covariance` between cells integrated out."""
        identity = np.eye(self.score.shape[1])
        damping = np.linalg.inv(identity + self.information @ covariance[self.gene])
        score, information = times(damping, self.score), damping @ self.information
        return replace(self, score=score, information=information)

    def matrix(self, values: Floats | Integers, n_genes: int) -> sparse.csr_array:
        """The pairs' values as cells x (genes x values)."""
        width = values[0].size
        columns = (self.gene[:, None] * width + np.arange(width)).ravel()
        starts = np.append(0, np.cumsum(self.lengths)) * width
        shape = len(self.cells), n_genes * width
        return sparse.csr_array((values.ravel(), columns, starts), shape)

    def by_gene(self, values: Floats, n_genes: int) -> Floats:
        """The sum of the pairs' values for each gene."""
        return self.matrix(values, n_genes).sum(axis=0).reshape(n_genes, *values.shape[1:])


def times(matrices: Floats, vectors: Floats) -> Floats:
    return np.einsum("...kl,...l->...k", matrices, vectors)


def measure_pairs(block: Block, params: GlobalParams) -> Pairs:
    factors = loo_step(block, fit_cells(block, params), params).factors.astype(float)
    n_cells, _, n_factors = factors.shape
    counts, basis = block.counts[:, None, None], contrasts(n_factors)
    mixture = params.weights_of(block.keys).sum(axis=1, keepdims=True) / counts

    # Eq. 1: t = z~ / (m . z~), and u = its contrasts, centred and whitened in the cell.
    ratios = factors / np.maximum(factors @ mixture.swapaxes(1, 2), 1e-9)
    centred = ratios - block.filled[..., None] * (ratios.sum(axis=1, keepdims=True) / counts)
    covariances = centred.swapaxes(1, 2) @ centred / counts
    variances, axes = np.linalg.eigh(basis @ covariances @ basis.T)
    spread = np.sqrt(np.maximum(variances, 1e-8))[:, None]
    whitened = centred @ (basis.T @ axes / spread)

    cell, gene, molecules, means, within = _pair_moments(block, whitened)
    lengths = np.bincount(cell, minlength=n_cells)
    present = np.arange(lengths.max()) < lengths[:, None]

    def padded(values: Floats) -> Floats:
        """(pairs, ...) as (cells, their pairs, ...)"""
        table = np.zeros((*present.shape, *values.shape[1:]))
        table[present] = values
        return table

    # Eq. 2: a gene's u has mean R (w - m) and covariance V. Along the cell's axes R is `spread`.
    weights = padded(params.weights[gene])
    noise = _model_covariances(ratios, whitened, (1 - INWARDS) * weights + INWARDS * mixture)
    noise = noise[present]
    places = (weights - mixture) @ basis.T
    precision = padded(molecules[:, None] / np.einsum("pii->pi", noise)) * spread**2
    shifts, unsure = without_mixing(padded(means) / spread - places @ axes, precision, places)
    of_map = np.eye(n_factors - 1) * (unsure * spread**2)[present][:, None]

    # V errs on the large side, and so does the map's variance. A cell's molecules show how far.
    freedom = (molecules - 1.0)[:, None]
    shown = padded(freedom * np.einsum("pii->pi", within)).sum(axis=1)
    modelled = padded(freedom * np.einsum("pii->pi", noise)).sum(axis=1)
    dispersion = ((shown + 1) / (modelled + 1))[cell, None]

    # Eq. 3: information = R' (V / n + the map's variance)^-1 R
    response, sizes = (axes * spread)[cell], molecules[:, None, None]
    weighted = response @ np.linalg.inv(noise / sizes + of_map)
    return Pairs(
        block.cells,
        covariances,
        lengths,
        gene,
        molecules,
        score=times(weighted, (shifts * spread)[present]),
        information=weighted @ response.swapaxes(1, 2),
        scatter=weighted @ (within / sizes + dispersion * of_map) @ weighted.swapaxes(1, 2),
    )


def _pair_moments(
    block: Block, values: Floats
) -> tuple[Integers, Integers, Integers, Floats, Floats]:
    """Each pair's cell, gene and molecules, and the mean and covariance of the slots' values."""
    cell, slot = np.nonzero(block.filled)
    gene, values = genes_of(block.keys)[cell, slot].astype(np.int64), values[cell, slot]
    # A cell's keys are sorted by gene, so each pair is one run.
    starts = np.flatnonzero(np.diff(cell, prepend=-1) | np.diff(gene, prepend=-1))
    molecules = np.diff(starts, append=len(cell))
    means = np.add.reduceat(values, starts) / molecules[:, None]
    values -= np.repeat(means, molecules, axis=0)
    squares = np.add.reduceat(values[:, :, None] * values[:, None], starts)
    covariances = squares / np.maximum(molecules - 1, 1)[:, None, None]
    return cell[starts], gene[starts], molecules, means, covariances


def _model_covariances(ratios: Floats, whitened: Floats, weights: Floats) -> Floats:
    """Eq. 2: V for each of a cell's `weights`: the covariance of its u, weighted by w . t."""
    weights = weights / np.maximum(weights @ ratios.sum(axis=1)[..., None], 1e-9)
    means = weights @ (ratios.swapaxes(1, 2) @ whitened)
    squares = np.einsum("cnk,cni,cnj->ckij", ratios, whitened, whitened, optimize=True)
    squares = np.einsum("cpk,ckij->cpij", weights, squares, optimize=True)
    # The small addition is for a cell whose factors coincide.
    return squares - means[..., None] * means[:, :, None] + 1e-6 * np.eye(whitened.shape[2])


def without_mixing(shifts: Floats, precision: Floats, places: Floats) -> tuple[Floats, Floats]:
    """Eq. 4: each gene's shift less what the other genes' predict, and that prediction's variance.

    A cell's factors are fitted to its own molecules, so they come out mixed or blurred by what it
    expresses. That shifts all its genes by one affine map of their weights, `places`. Arrays are
    (cells, genes, contrasts), and an absent gene has a `precision` of 0.
    """
    design = np.concatenate([np.ones((*places.shape[:2], 1)), places], axis=2)[:, None]
    prior = np.diag(np.append(1e-3, np.full(places.shape[2], MIXING_SD**-2)))
    shifts = shifts.swapaxes(1, 2)
    tempered = (precision / (1 + OWN_SD**2 * precision)).swapaxes(1, 2)
    weight = tempered
    for _ in range(ROBUST_ROUNDS):
        weighted = (design * weight[..., None]).swapaxes(2, 3)
        solved = design @ np.linalg.inv(weighted @ design + prior)
        variance = np.einsum("...k,...k->...", solved, design)
        left_out = 1 / (1 - weight * variance)
        residuals = left_out * (shifts - times(solved, times(weighted, shifts)))
        variance *= left_out
        squares = (residuals**2 * tempered / (1 + tempered * variance)).sum(axis=1, keepdims=True)
        weight = tempered * (ROBUST_FREEDOM + shifts.shape[1]) / (ROBUST_FREEDOM + squares)
    return residuals.swapaxes(1, 2), variance.swapaxes(1, 2)


def least_apart(n_cells: float) -> float:
    return LEAST_APART + APART_MARGIN / np.sqrt(n_cells)


def _blend(covariance: Floats, factor: int) -> tuple[Floats, float]:
    """The blend of the other factors that is most like this one, and the variance of the rest."""
    return nearest_blend(covariance, factor, np.delete(np.arange(len(covariance)), factor))


def _checked_cells(pairs: Pairs) -> slice:
    return slice(None, None, -(-len(pairs.cells) // BLEND_CELLS))


def find_blend(pairs: Pairs) -> tuple[int, Floats] | None:
    """A factor that each cell makes from the others in its own way, and its mean blend of them.

    Genes that move together can earn such a factor. It follows them, and so hides their move.
    """
    covariances = pairs.covariances[_checked_cells(pairs)]
    if covariances.shape[1] < 3:
        return None
    remainders, blends = [], []
    for factor in range(covariances.shape[1]):
        own = np.mean([_blend(each, factor)[1] for each in covariances])
        blend, common = _blend(covariances.mean(axis=0), factor)
        remainders.append(own / max(common, 1e-12))
        blends.append(blend)
    factor = int(np.argmin(remainders))
    return (factor, blends[factor]) if remainders[factor] < BLEND_REMAINDER else None


@dataclass(frozen=True)
class Absence:
    """A pattern that some cells lack. Its factor copies others there, and its genes stay on it."""

    factor: int
    weights: Floats  # (genes,): on that factor
    gap: Floats  # (factors,): the factor, less the blend that it copies
    faint: float  # a cell lacks it if the variance of that difference is under this,
    enough: float  # and its `leverage` is over this

    @classmethod
    def find(cls, pairs: Pairs, weights: Floats) -> "Absence | None":
        few = _checked_cells(pairs)
        covariances = pairs.covariances[few]
        n_cells, n_factors, _ = covariances.shape
        if n_factors == 1 or n_cells < 2 * FEWEST_CELLS:
            return None
        # Two factors that coincide are both faint. The pattern is that of the one with less weight.
        for factor in weights.sum(axis=0).argsort().tolist():
            logs = np.log([_blend(each, factor)[1] + 1e-8 for each in covariances])
            splits = (logs <= cut for cut in np.sort(logs)[FEWEST_CELLS - 1 : -FEWEST_CELLS])
            spreads = [(_pooled_sd(logs, low), low) for low in splits if not low.all()]
            if not spreads:
                continue
            spread, lacking = min(spreads, key=lambda each: each[0])
            low, high = logs[lacking].mean(), logs[~lacking].mean()
            leverage = cls.leverage(pairs, weights[:, factor])[few]
            enough = ENOUGH_EVIDENCE / np.exp(high)
            usual = max(ENOUGH_MOLECULES * np.median(leverage[~lacking]), enough)
            is_distinct = high - low > max(-np.log(FAINT), least_apart(n_cells) * spread)
            if is_distinct and np.median(leverage[lacking]) >= usual:
                gap = np.insert(-_blend(covariances[lacking].mean(axis=0), factor)[0], factor, 1)
                return cls(factor, weights[:, factor], gap, np.exp((low + high) / 2), enough)
        return None

    @staticmethod
    def leverage(pairs: Pairs, weights: Floats) -> Floats:
        """Each cell's sum of (w - m)^2 over its molecules: how well they can show the pattern."""
        powers = weights[:, None] ** np.arange(3)
        count, total, squares = (pairs.matrix(pairs.molecules, len(weights)) @ powers).T
        return squares - total**2 / count

    def applied(self, pairs: Pairs) -> Pairs:
        """In a cell that lacks the pattern, each molecule is seen to come from another factor."""
        lacking = pairs.covariances @ self.gap @ self.gap < self.faint
        lacking &= self.leverage(pairs, self.weights) > self.enough
        # A share from n molecules has a variance of at most 1 / 4n.
        precision = 4 * pairs.molecules * np.repeat(lacking, pairs.lengths)
        along = contrasts(len(self.gap))[:, self.factor]
        added = precision[:, None, None] * np.outer(along, along)
        return replace(
            pairs,
            score=pairs.score - np.outer(precision * self.weights[pairs.gene], along),
            information=pairs.information + added,
            scatter=pairs.scatter + added,
        )


def _pooled_sd(values: Floats, group: Flags) -> float:
    means = np.where(group, values[group].mean(), values[~group].mean())
    return float(np.std(values - means))


@dataclass(frozen=True)
class Measured:
    """The pairs of a sample of the blocks, and the means to measure the rest."""

    store: CellStore
    imaging: Imaging
    params: GlobalParams  # of the factors that are `kept`
    kept: Integers
    absence: Absence | None
    sample: Pairs
    other_blocks: list[int]

    @classmethod
    def of(cls, store: CellStore, params: GlobalParams) -> "Measured":
        imaging, kept = learning_blocks(store)[0], np.arange(params.weights.shape[1])
        # The learning blocks, and an even choice of the others, which are in order of size.
        others = np.arange(store.plan.n_learning, len(store.plan))
        entries = np.minimum(store.counts, len(store.genes)).sum() * max(len(kept) - 1, 1) ** 2
        chosen = np.diff(np.round(np.arange(len(others) + 1) * SAMPLED_ENTRIES / entries)) > 0
        blocks = [*range(store.plan.n_learning), *others[chosen].tolist()]
        while True:
            measure = partial(_apply, imaging, params, None, _itself)
            parts = map_blocks(measure, store, blocks, "Measuring genes in cells")
            sample = Pairs.joined(list(chain.from_iterable(parts)))
            found = find_blend(sample)
            if found is None:
                break
            factor, blend = found
            rest = np.delete(np.arange(len(kept)), factor)
            weights = params.weights[:, rest] + np.outer(params.weights[:, factor], blend)
            params, kept = replace(params.reordered(rest), weights=weights), kept[rest]
        absence = Absence.find(sample, params.weights)
        sample = absence.applied(sample) if absence else sample
        return cls(store, imaging, params, kept, absence, sample, others[~chosen].tolist())

    def map(self, function: Callable[[Pairs], Result]) -> Iterator[Result]:
        """The function of the sample's pairs, and of each other block's."""
        yield function(self.sample)
        measure = partial(_apply, self.imaging, self.params, self.absence, function)
        for part in map_blocks(measure, self.store, self.other_blocks, "Scoring other cells"):
            yield from part

    def notes(self, factors: pd.Index) -> list[str]:
        notes = self.store.notes + [
            f"In each cell {factor} is only a blend of the other factors, and not always the same. "
            "Its weights were shared out among those, so that it hides no move."
            for factor in factors.delete(self.kept)
        ]
        if self.absence:
            notes.append(
                f"Some cells lack the pattern of {factors[self.kept[self.absence.factor]]}. Its "
                "genes are taken to have moved to the other factors there."
            )
        return notes


def _itself(pairs: Pairs) -> Pairs:
    return pairs


def _apply(
    imaging: Imaging,
    params: GlobalParams,
    absence: Absence | None,
    function: Callable[[Pairs], Result],
    points: CellPoints,
) -> list[Result]:
    block = prepare_block(points, imaging)
    if block is None:
        return []
    pairs = measure_pairs(block, params)
    return [function(absence.applied(pairs) if absence else pairs)]


@dataclass(frozen=True)
class Variation:
    """Eq. 5: a gene's shifts have mean `offsets` and covariance `rho root root'`."""

    weights: Floats  # (genes, factors)
    offsets: Floats  # (genes, contrasts)
    offset_variances: Floats  # (genes, factors)
    root: Floats  # (genes, contrasts, contrasts)
    rho: Floats  # (genes,)
    p_values: Floats  # (genes,): of rho = 0

    @classmethod
    def of(cls, pairs: Pairs, weights: Floats) -> "Variation":
        n_genes, n_factors = weights.shape
        basis = contrasts(n_factors)
        inwards = (1 - INWARDS) * weights + INWARDS / n_factors
        dirichlet = inwards[:, None] * (np.eye(n_factors) - inwards[:, :, None])
        root = np.linalg.cholesky(basis @ dirichlet @ basis.T)
        rho: Floats = np.zeros(n_genes)
        # The second round weighs the cells by the variation that the first has found.
        for _ in range(2):
            wide = pairs.widened(rho[:, None, None] * root @ root.swapaxes(1, 2))
            total = pairs.by_gene(wide.information, n_genes)
            covariance = np.linalg.inv(total + np.eye(n_factors - 1) / ABOUT_FIT_SD**2)
            offsets = times(covariance, pairs.by_gene(wide.score, n_genes))
            values, axes, scores = _diagonalised(pairs.about(offsets), root)
            # Eq. 5: what is left are products of two molecules, so V need not be right.
            excess = scores**2 - (axes * (pairs.scatter @ axes)).sum(axis=1)
            rho = _posterior_rho(pairs, values, excess, n_genes)
        variances = np.einsum("ik,gij,jk->gk", basis, covariance, basis)
        return cls(
            weights, offsets, variances, root, rho, _test_rho(pairs, values, excess, n_genes)
        )

    def covariance(self, rho: Floats | float) -> Floats:
        return np.reshape(rho, (-1, 1, 1)) * self.root @ self.root.swapaxes(1, 2)

    def shrunk(self, pairs: Pairs) -> tuple[Floats, Floats]:
        """Eq. 6: each pair's weights, and their variances given the model's weights."""
        values, axes, scores = _diagonalised(pairs.about(self.offsets), self.root)
        rho, molecules = self.rho[pairs.gene, None], pairs.molecules[:, None]
        gain = rho / (1 + rho * values * (1 - 1 / molecules))
        variances = gain * (1 - rho * np.minimum(values / molecules, 1))
        basis = contrasts(self.weights.shape[1])
        shifts = self.offsets[pairs.gene] + times(axes, gain * scores)
        shares = on_simplex(self.weights[pairs.gene] + shifts @ basis)
        return shares, times((basis.T @ axes) ** 2, variances) + self.offset_variances[pairs.gene]

    def table(self, genes: pd.Index, factors: pd.Index, kept: Integers) -> pd.DataFrame:
        basis = contrasts(len(kept))
        variances = np.zeros((len(genes), len(factors)))
        variances[:, kept] = np.einsum("ik,gij,jk->gk", basis, self.covariance(self.rho), basis)
        columns = {
            "variation": self.rho,
            "p_value": self.p_values,
            "q_value": benjamini_hochberg(self.p_values),
            **dict(zip(factors + "_between_sd", np.sqrt(variances.T), strict=True)),
        }
        return pd.DataFrame(columns, genes)


def _diagonalised(pairs: Pairs, root: Floats) -> tuple[Floats, Floats, Floats]:
    """The information, axes and scores where the prior is rho I, and the noise uncorrelated."""
    root = root[pairs.gene]
    values, axes = np.linalg.eigh(root.swapaxes(1, 2) @ pairs.information @ root)
    axes = root @ axes
    return np.maximum(values, 0), axes, times(axes.swapaxes(1, 2), pairs.score)


def on_simplex(weights: Floats) -> Floats:
    weights = np.maximum(weights, 0)
    return weights / weights.sum(axis=-1, keepdims=True)


def _posterior_rho(pairs: Pairs, values: Floats, excess: Floats, n_genes: int) -> Floats:
    """Eq. 5: each gene's posterior mean, under a prior on `VARIATIONS` that all genes estimate."""
    evidence = np.empty((n_genes, len(VARIATIONS)))
    # One molecule says nothing of rho.
    paired = 1 - 1 / pairs.molecules[:, None]
    squares = values + paired * excess
    for column, rho in zip(evidence.T, VARIATIONS, strict=True):
        added = rho * paired
        terms = added * squares / (1 + added * values) - np.log1p(added * values)
        column[:] = np.bincount(pairs.gene, terms.sum(axis=1) / 2, n_genes)
    prior = np.ones(len(VARIATIONS))
    for _ in range(PRIOR_STEPS):
        posterior = softmax(evidence + np.log(prior), axis=1)
        # One further gene, spread evenly, keeps every value possible.
        prior = posterior.sum(axis=0) + 1 / len(VARIATIONS)
    return posterior @ VARIATIONS


def _test_rho(pairs: Pairs, values: Floats, excess: Floats, n_genes: int) -> Floats:
    """The score test of rho = 0, with the larger of the model's variance and the cells' own."""

    def total(terms: Floats) -> Floats:
        return pairs.by_gene(terms, n_genes)

    paired = 1 - 1 / pairs.molecules[:, None]
    # No cell counts for much more than one that knows its weights to `OWN_SD`.
    damping = 1 / (1 + OWN_SD**2 * values) ** 2
    terms = (paired * damping * excess).sum(axis=1)
    slopes = (paired * damping * values**2).sum(axis=1)
    residuals = terms - slopes * (total(terms) / np.maximum(total(slopes), 1e-300))[pairs.gene]
    by_model = total(2 * (paired * (damping * values) ** 2).sum(axis=1))
    by_model = np.where(by_model > 0, by_model, np.nan)
    statistic = total(terms) / np.sqrt(np.maximum(by_model, total(residuals**2)))
    # A sum over few cells is skewed, like a chi-square with Satterthwaite's degrees of freedom.
    freedom = 2 * total((paired * damping * values).sum(axis=1)) ** 2 / by_model
    return chdtrc(freedom, np.maximum(freedom + statistic * np.sqrt(2 * freedom), 0))
