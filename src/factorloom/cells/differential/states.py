"""How cells differ in where their genes lie: an embedding, and states in it.

Genes that shift together over the cells give the components of a factor analysis. States are the
parts of a Gaussian mixture in those components, whose noise is known for each cell. A gradient
is a component too, but one Gaussian fits it. Equation numbers refer to docs/cell-states.md.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import cut_tree, ward
from scipy.spatial.distance import pdist
from scipy.special import chdtrc, expit, logit, logsumexp, softmax
from sklearn.utils.extmath import randomized_svd

from factorloom.cells.arrays import Floats, Integers
from factorloom.cells.differential.scores import (
    FEWEST_CELLS,
    Measured,
    Pairs,
    Variation,
    least_apart,
    on_simplex,
    times,
    without_mixing,
)
from factorloom.cells.differential.shifts import contrasts
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.store import CellStore
from factorloom.errors import InputError
from factorloom.studies.effects.moderation import benjamini_hochberg

# Two components can be drawn, even if both are chance.
FEWEST_COMPONENTS, MOST_COMPONENTS = 2, 8
# A component counts if it beats the first of each of these random matrices: a test at 5%.
SIGN_FLIPS = 19
# A gene counts for at most this many times the variance of its noise, so that no single one can
# make a component.
MOST_VARIANCE = 4
# The prior standard deviation of a loading that is not 0, as a share, and the steps of EM.
LOADING_SD, LOADING_STEPS = 0.15, 12
# The mixture is fitted to at most this many cells, until a step gains less than this for each.
MIXTURE_CELLS, MIXTURE_TOLERANCE, MOST_MIXTURE_STEPS = 3000, 2e-4, 100
MOST_STATES = 10
# A share of the cells may belong to no state. They have this many times the variance of all.
OUTLIERS, OUTLIER_VARIANCE = 0.02, 4
# A state's weights are known no better than this, since its factors are fitted to its own cells.
STATE_SD = 0.02

# For each gene of each cell: the cell, the gene, its molecules, its weights and their variances.
Scored = tuple[Integers, Integers, Integers, Floats, Floats]


@dataclass(frozen=True)
class CellVariation:
    """Where each gene lies in each cell, and how that varies.

    Attributes
    ----------
    scores : what `FISHFactor.cell_gene_scores` returns.
    genes : each gene's `variation` between cells, from 0 to 1, its `p_value` and `q_value`, and
        the standard deviation of each weight between cells, `factor_1_between_sd`, ...
    embedding : cells x components, along which genes shift together.
    n_components : how many of those are beyond chance.
    notes : sentences on how the input was used.
    """

    scores: pd.DataFrame
    genes: pd.DataFrame
    embedding: pd.DataFrame
    n_components: int
    notes: list[str]


@dataclass(frozen=True)
class CellStates:
    """Groups of cells whose weights differ.

    Attributes
    ----------
    states : what `FISHFactor.find_states` returns.
    probabilities : cells x states.
    weights : (state, gene) x factors.
    genes : whether each gene `differs`, and its `shift`: the largest difference of a weight
        between two states.
    notes : sentences on how the input was used.
    """

    states: pd.Series
    probabilities: pd.DataFrame
    weights: pd.DataFrame
    genes: pd.DataFrame
    notes: list[str]


@dataclass(frozen=True)
class Positions:
    """Eq. 8: each cell's log-likelihood in its position f is `score . f - f' information f / 2`."""

    cells: Integers
    score: Floats
    information: Floats

    def posterior(self, means: Floats, covariance: Floats) -> tuple[Floats, Floats, Floats]:
        """Eq. 9: under each prior N(mean, covariance), the log evidence (cells, priors), the
        posterior means (cells, priors, components), and the posterior covariance."""
        widening = np.eye(len(covariance)) + self.information @ covariance
        spread = covariance @ np.linalg.inv(widening)
        pulls = means @ self.information
        residuals = self.score[:, None] - pulls
        steps = residuals @ spread
        evidence = (residuals * steps - pulls * means).sum(axis=2) / 2 + self.score @ means.T
        return evidence - np.linalg.slogdet(widening)[1][:, None] / 2, means + steps, spread

    def standard(self) -> tuple[Floats, Floats]:
        """The posterior means and covariances under N(0, I)."""
        size = self.score.shape[1]
        _, means, spread = self.posterior(np.zeros((1, size)), np.eye(size))
        return means[:, 0], spread


@dataclass(frozen=True)
class Components:
    """Eq. 8: a pair's shift is `offsets + loadings f`, and a part of its own with `covariance`."""

    offsets: Floats  # (genes, contrasts)
    covariance: Floats  # (genes, contrasts, contrasts)
    tempering: Floats  # (genes,): the power of each gene's likelihood
    loadings: Floats  # (genes, contrasts, components)
    n_clear: int  # the components that are beyond chance

    @classmethod
    def of(cls, pairs: Pairs, variation: Variation, seed: int) -> "Components":
        n_genes, size = variation.offsets.shape
        # A gene's own variation would include its moves between states, so all get the usual one.
        covariance = variation.covariance(float(np.median(variation.rho)))
        none = np.zeros((n_genes, size, 0))
        found = cls(variation.offsets, covariance, np.ones(n_genes), none, 0)
        if size == 0:
            return found
        wide = found.prepared(pairs)
        total = wide.by_gene(wide.information, n_genes) + np.eye(size) / LOADING_SD**2
        whitened = times(np.linalg.inv(np.linalg.cholesky(total))[wide.gene], wide.score)
        squares = wide.by_gene(whitened[:, :, None] * whitened[:, None], n_genes)
        tempering = 1 / np.maximum(np.linalg.eigvalsh(squares)[:, -1] / MOST_VARIANCE, 1)
        whitened *= np.sqrt(tempering)[wide.gene, None]
        start, n_clear = _leading_components(wide, whitened, n_genes, seed)
        found = replace(found, tempering=tempering, n_clear=n_clear)
        return replace(found, loadings=_fit_loadings(found.prepared(pairs), start, n_genes))

    def prepared(self, pairs: Pairs) -> Pairs:
        wide = pairs.about(self.offsets).widened(self.covariance)
        power = self.tempering[pairs.gene, None]
        return replace(
            wide, score=power * wide.score, information=power[..., None] * wide.information
        )

    def positions(self, pairs: Pairs) -> Positions:
        return _positions(self.prepared(pairs), self.loadings)


def _leading_components(
    pairs: Pairs, whitened: Floats, n_genes: int, seed: int
) -> tuple[Floats, int]:
    """The cells' singular vectors, and how many are beyond chance.

    Random signs for the pairs keep each cell's and gene's variance, and undo all correlation
    between genes (parallel analysis: Hong, Sheng and Dobriban, 2020).
    """
    random = np.random.default_rng(seed)

    def decomposed(values: Floats) -> tuple[Floats, Floats, Floats]:
        matrix = pairs.matrix(values, n_genes)
        return randomized_svd(matrix, MOST_COMPONENTS, n_oversamples=4, n_iter=6, random_state=seed)

    vectors, values, _ = decomposed(whitened)
    signs = (random.choice([-1, 1], (len(whitened), 1)) for _ in range(SIGN_FLIPS))
    by_chance = max(decomposed(whitened * each)[1][0] for each in signs)
    n_clear = int(np.count_nonzero(values > by_chance * (1 + 1e-6)))
    return vectors[:, : max(n_clear, FEWEST_COMPONENTS)] * np.sqrt(len(vectors)), n_clear


def _positions(pairs: Pairs, loadings: Floats) -> Positions:
    n_genes, size, rank = loadings.shape
    outer = np.einsum("gia,gjb->gijab", loadings, loadings).reshape(n_genes * size**2, rank**2)
    information = pairs.matrix(pairs.information, n_genes) @ outer
    score = pairs.matrix(pairs.score, n_genes) @ loadings.reshape(n_genes * size, rank)
    return Positions(pairs.cells, score, information.reshape(len(score), rank, rank))


def _fit_loadings(pairs: Pairs, means: Floats, n_genes: int) -> Floats:
    """EM from the cells' positions `means`. Each gene's loadings have a spike-and-slab prior."""
    size, rank = pairs.score.shape[1], means.shape[1]
    scores = pairs.matrix(pairs.score, n_genes).T
    informations = pairs.matrix(pairs.information, n_genes).T
    spread: Floats = np.zeros((len(means), rank, rank))
    share = 0.5  # of the genes whose loadings are not 0
    for _ in range(LOADING_STEPS):
        # precision = sum_c information (x) E[f f'] + prior, gradient = sum_c score (x) E[f]
        moments = spread + means[:, :, None] * means[:, None]
        precision = informations @ moments.reshape(len(means), -1)
        precision = precision.reshape(n_genes, size, size, rank, rank).swapaxes(2, 3)
        precision = precision.reshape(n_genes, size * rank, -1)
        precision += np.eye(size * rank) / LOADING_SD**2
        gradient = (scores @ means).reshape(n_genes, -1)
        slab = np.linalg.solve(precision, gradient[..., None])[..., 0]
        evidence = (slab * gradient).sum(axis=1) - np.linalg.slogdet(precision * LOADING_SD**2)[1]
        included = expit(evidence / 2 + logit(share))
        share = (included.sum() + 1) / (n_genes + 2)
        # Rescaling to positions of unit covariance speeds EM up (parameter expansion).
        loadings = (included[:, None] * slab).reshape(n_genes, size, rank)
        loadings = loadings @ np.linalg.cholesky(moments.mean(axis=0) + 1e-9 * np.eye(rank))
        means, spread = _positions(pairs, loadings).standard()
    # The best measured component comes first, and each one's largest loading is positive.
    axes = np.linalg.eigh(_positions(pairs, loadings).information.mean(axis=0))[1][:, ::-1]
    flat = loadings.reshape(-1, rank) @ axes
    return loadings @ axes * np.sign(flat[np.abs(flat).argmax(axis=0), np.arange(rank)])


@dataclass(frozen=True)
class Mixture:
    """Eq. 9: a state's cells have positions N(mean, covariance)."""

    sizes: Floats  # (states,): expected cells
    means: Floats  # (states, components)
    covariance: Floats
    log_likelihood: float

    @classmethod
    def fit(cls, positions: Positions, labels: Integers) -> "Mixture":
        """EM, from these states of the cells."""
        n_cells, rank = positions.score.shape
        broad = positions.posterior(np.zeros((1, rank)), OUTLIER_VARIANCE * np.eye(rank))[0]
        belonging = np.eye(labels.max() + 1)[labels]
        places, spread = positions.standard()
        places, before = places[:, None], -np.inf
        for _ in range(MOST_MIXTURE_STEPS):
            sizes = belonging.sum(axis=0) + 1e-9
            means = (belonging[..., None] * places).sum(axis=0) / sizes[:, None]
            apart = (np.sqrt(belonging)[..., None] * (places - means)).reshape(belonging.size, rank)
            covariance = apart.T @ apart + np.einsum("cs,cab->ab", belonging, spread)
            covariance /= sizes.sum()

            evidence, places, spread = positions.posterior(means, covariance)
            evidence += np.log((1 - OUTLIERS) * sizes / sizes.sum())
            total = logsumexp(np.hstack([evidence, broad + np.log(OUTLIERS)]), axis=1)
            belonging = np.exp(evidence - total[:, None])
            if total.sum() - before < MIXTURE_TOLERANCE * n_cells:
                break
            before = total.sum()
        order = np.argsort(-sizes, kind="stable")
        return cls(sizes[order], means[order], covariance, float(total.sum()))

    def probabilities(self, positions: Positions) -> Floats:
        evidence = positions.posterior(self.means, self.covariance)[0]
        return softmax(evidence + np.log(self.sizes), axis=1)

    def criterion(self) -> float:
        """The log-likelihood, less BIC's penalty for each state's mean and size."""
        n_values = self.means.size + len(self.sizes)
        return self.log_likelihood - n_values * np.log(max(self.sizes.sum(), 1)) / 2

    def is_distinct(self) -> bool:
        distances = pdist(self.means, "mahalanobis", VI=np.linalg.inv(self.covariance))
        is_apart = distances.min() >= least_apart(self.sizes.sum())
        return bool(is_apart and self.sizes.min().round() >= FEWEST_CELLS)


def choose_mixture(positions: Positions, n_states: int | Literal["auto"]) -> Mixture:
    few = slice(None, None, -(-len(positions.cells) // MIXTURE_CELLS))
    positions = Positions(positions.cells[few], positions.score[few], positions.information[few])
    places = positions.standard()[0]
    best = Mixture.fit(positions, np.zeros(len(places), int))
    if n_states == 1:
        return best
    # The starts are Ward's clusters, in each component and in all.
    views = [places, *places.T[..., None]] if places.shape[1] > 1 else [places]
    trees = [ward(view) for view in views]

    def fits(count: int) -> list[Mixture]:
        return [Mixture.fit(positions, cut_tree(tree, count)[:, 0]) for tree in trees]

    if n_states != "auto":
        return max(fits(n_states), key=Mixture.criterion)
    for count in range(2, min(MOST_STATES, len(places) // FEWEST_CELLS) + 1):
        # One failure is forgiven: three states in a row may have no distinct halves.
        if count > len(best.sizes) + 2:
            break
        best = max([best, *filter(Mixture.is_distinct, fits(count))], key=Mixture.criterion)
    return best


def find_states(
    store: CellStore,
    params: GlobalParams,
    factors: pd.Index,
    n_states: int | Literal["auto"],
    seed: int,
) -> CellStates:
    if n_states != "auto" and not (isinstance(n_states, Integral) and 0 < n_states <= MOST_STATES):
        raise InputError(
            f'n_states must be "auto" or a whole number from 1 to {MOST_STATES}, not {n_states!r}.'
        )
    measured = Measured.of(store, params)
    sample, notes = measured.sample, measured.notes(factors)
    if n_states not in ("auto", 1) and (len(factors) == 1 or len(sample.cells) < int(n_states)):
        raise InputError(
            f"{n_states} states need as many cells, and a model of two factors or more. There are "
            f"{len(sample.cells):,} and {len(factors)}."
        )
    variation = Variation.of(sample, measured.params.weights)
    components = Components.of(sample, variation, seed)
    if n_states == "auto" and components.n_clear == 0:
        n_states = 1
    elif components.n_clear:
        components = replace(components, loadings=components.loadings[..., : components.n_clear])
    mixture = choose_mixture(components.positions(sample), n_states)
    if len(factors) == 1:
        notes.append("The model has one factor, so no cell's weights can differ from another's.")
    elif len(mixture.sizes) == 1 and components.n_clear:
        notes.append("Some genes shift together from cell to cell, but not in distinct states.")

    parts = list(measured.map(components.positions))
    rows = np.concatenate([part.cells for part in parts])
    names = pd.Index([f"state_{at + 1}" for at in range(len(mixture.sizes))], name="state")
    belonging = np.vstack([mixture.probabilities(part) for part in parts])
    probabilities = _by_cell(store, rows, belonging, names)
    labels = pd.Categorical.from_codes(probabilities.to_numpy().argmax(axis=1), names.rename(None))

    shares, p_values = _state_weights(
        measured, belonging[: len(sample.cells)], variation, components
    )
    weights = shares @ np.eye(len(factors))[measured.kept]
    genes = {"differs": benjamini_hochberg(p_values) < 0.05, "shift": np.ptp(weights, 0).max(1)}
    index = pd.MultiIndex.from_product([names, store.genes])
    return CellStates(
        pd.Series(labels, probabilities.index, name="state"),
        probabilities,
        pd.DataFrame(weights.reshape(len(index), -1), index, factors),
        pd.DataFrame(genes, store.genes),
        notes,
    )


def _state_weights(
    measured: Measured, belonging: Floats, variation: Variation, components: Components
) -> tuple[Floats, Floats]:
    """The weights (states, genes, factors), and each gene's p-value for equal weights in all."""
    (n_genes, size), n_states = variation.offsets.shape, belonging.shape[1]
    basis = contrasts(size + 1)
    weights = variation.weights + variation.offsets @ basis
    if n_states == 1:
        return on_simplex(weights)[None], np.ones(n_genes)
    wide = measured.sample.about(variation.offsets).widened(components.covariance)
    score = (belonging.T @ wide.matrix(wide.score, n_genes)).reshape(n_states, n_genes, size)
    information = belonging.T @ wide.matrix(wide.information, n_genes)
    covariance = np.linalg.inv(information.reshape(*score.shape, size) + 1e-3 * np.eye(size))
    # Where genes have moved, the factors follow a little, and all other genes seem to shift back.
    # That map must not explain away a pattern that has gone, so it does not see its weights.
    places = weights
    if absence := measured.absence:
        places = weights - np.outer(weights[:, absence.factor], absence.gap)
    places = np.broadcast_to((places - places.mean(axis=0)) @ basis.T, score.shape)
    shifts = times(covariance, score)
    precision = 1 / np.einsum("sgii->sgi", covariance + covariance[0])
    shifts = shifts[0] + without_mixing(shifts - shifts[0], precision, places)[0]

    # Cochran's Q, about the weighted mean of the states.
    exactness = np.linalg.inv(covariance + STATE_SD**2 * np.eye(size))
    mean = times(np.linalg.inv(exactness.sum(axis=0)), times(exactness, shifts).sum(axis=0))
    statistic = ((shifts - mean) * times(exactness, shifts - mean)).sum(axis=(0, 2))
    # A state's weights are shrunk to the gene's, by its variance between cells.
    prior = variation.covariance(variation.rho) + STATE_SD**2 * np.eye(size)
    shrunk = times(prior @ np.linalg.inv(prior + covariance), shifts)
    return on_simplex(weights + shrunk @ basis), chdtrc((n_states - 1) * size, statistic)


def cell_gene_scores(
    store: CellStore, params: GlobalParams, weights_sd: pd.DataFrame
) -> pd.DataFrame:
    measured = Measured.of(store, params)
    variation = Variation.of(measured.sample, measured.params.weights)
    parts = measured.map(partial(_score_pairs, variation))
    return _score_table(parts, store, measured, weights_sd)


def cell_variation(
    store: CellStore, params: GlobalParams, weights_sd: pd.DataFrame, seed: int
) -> CellVariation:
    measured, factors = Measured.of(store, params), weights_sd.columns
    variation = Variation.of(measured.sample, measured.params.weights)
    components = Components.of(measured.sample, variation, seed)
    parts = measured.map(partial(_score_and_place, variation, components))
    scored, rows, positions = zip(*parts, strict=True)

    # Positions are scaled by their loadings, so that distances are those between cells' weights.
    places = np.concatenate(positions) * np.linalg.norm(components.loadings, axis=(0, 1))
    names = pd.Index([f"component_{at + 1}" for at in range(places.shape[1])])
    return CellVariation(
        _score_table(scored, store, measured, weights_sd),
        variation.table(store.genes, factors, measured.kept),
        _by_cell(store, np.concatenate(rows), places, names),
        components.n_clear,
        measured.notes(factors),
    )


def _score_pairs(variation: Variation, pairs: Pairs) -> Scored:
    shares, variances = variation.shrunk(pairs)
    return (
        np.repeat(pairs.cells, pairs.lengths).astype(np.int32),
        pairs.gene.astype(np.int32),
        pairs.molecules.astype(np.int32),
        shares.astype(np.float32),
        variances.astype(np.float32),
    )


def _score_and_place(
    variation: Variation, components: Components, pairs: Pairs
) -> tuple[Scored, Integers, Floats]:
    return _score_pairs(variation, pairs), pairs.cells, components.positions(pairs).standard()[0]


def _score_table(
    parts: Iterable[Scored], store: CellStore, measured: Measured, weights_sd: pd.DataFrame
) -> pd.DataFrame:
    factors = weights_sd.columns
    cell, gene, molecules, shares, variances = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(cell, kind="stable")
    gene = gene[order]
    scores = pd.DataFrame(
        {
            "cell": pd.Categorical.from_codes(cell[order], store.cells.index.rename(None)),
            "gene": pd.Categorical.from_codes(gene, store.genes.rename(None)),
            "molecules": molecules[order],
        }
    )
    scores["cell"] = scores["cell"].cat.remove_unused_categories()
    scores[[*factors, *(factors + "_sd")]] = np.float32(0)
    for at, factor in enumerate(factors[measured.kept]):
        of_gene = weights_sd[factor].to_numpy(np.float32)[gene]
        scores[factor] = shares[order, at]
        scores[f"{factor}_sd"] = np.sqrt(variances[order, at] + of_gene**2)
    return scores


def _by_cell(store: CellStore, rows: Integers, values: Floats, columns: pd.Index) -> pd.DataFrame:
    order = np.argsort(rows)
    return pd.DataFrame(values[order], store.cells.index[rows[order]], columns)
