"""Each gene's weights, from its molecules' votes and a Dirichlet prior learned over the genes.

A molecule raises the factors that its gene already favours, just where it lies. Left in, that
would confirm any weights; so each molecule is judged against the factors as its cell's other
molecules have them.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from factorloom.cells.geometry.blocks import Block
from factorloom.cells.kernels.arrays import Array, Floats, invert, kernels, namespace, to_host
from factorloom.cells.model.laplace import State, softplus
from factorloom.cells.model.parameters import Shared
from factorloom.cells.settings import Summable

# The pseudocount that keeps the working weights positive.
WORKING = 0.03
# Bounds on the prior's mean pseudocount for a factor.
WEAKEST, STRONGEST = 0.25, 50.0
# So many imagined genes, from a prior of this pseudocount, steady the estimate for a small panel.
IMAGINED, USUAL = 10, 0.4


@dataclass(frozen=True)
class Tally(Summable):
    """A quadratic in each gene's weights: its log-likelihood near where the votes were cast."""

    gradient: Floats  # (genes, factors)
    information: Floats  # (genes, factors, factors)


def covariances(information: Floats, weights: Floats, pseudocounts: Floats) -> Floats:
    """The posterior covariance of weights that sum to 1, given the factors."""
    # With the genes innermost, each step is one long loop.
    precision, diagonal = information.T.copy(), np.arange(weights.shape[1])
    precision[diagonal, diagonal] += (pseudocounts / weights**2).T
    inverse = invert(precision[None])[0]
    margin = inverse.sum(axis=0)
    return (inverse - margin[:, None] * (margin / margin.sum(axis=0))).T


def best_weights(
    tally: Tally, voted: Floats, pseudocounts: Floats, n_steps: int, start: Floats | None = None
) -> Floats:
    """Maximise the tally plus `pseudocounts . log w` by Newton steps, from where it was cast.

    That is the posterior's mode in log weights, which lies close to its mean.
    """
    weights = voted if start is None else start
    for _ in range(n_steps):
        moved = np.einsum("gkl,gl->gk", tally.information, weights - voted)
        slope = tally.gradient - moved + pseudocounts / weights
        change = np.einsum(
            "gkl,gl->gk", covariances(tally.information, weights, pseudocounts), slope
        )
        # No weight falls to under a fifth in one step.
        weights = weights + change / np.maximum((-change / weights).max(-1, keepdims=True) / 0.8, 1)
    return weights


def working_weights(tally: Tally, voted: Floats, gene_counts: NDArray[np.int64]) -> Floats:
    """Nearly the likeliest weights, which the factors are fitted to.

    Weights shrunk by the prior would need bolder factors, which would shrink the weights further.
    """
    n_factors = voted.shape[1]
    # Newton steps leave the simplex's faces slowly, so they start a little inside.
    inside = 0.98 * voted + 0.02 / n_factors
    # Without more than that, a gene of one or two molecules would flip from corner to corner.
    pseudocounts = WORKING + (1 + gene_counts[:, None]) ** -1.5
    return best_weights(tally, voted, pseudocounts, 4, inside)


def posterior(tally: Tally, voted: Floats) -> tuple[Floats, Floats]:
    """The weights' posterior mean, and the pseudocounts of the prior learned along with it."""
    weights, pseudocounts = voted, np.full(voted.shape[1], USUAL)
    for _ in range(12):
        weights = best_weights(tally, voted, pseudocounts, 2, weights)
        pseudocounts = _learn_pseudocounts(tally, weights, pseudocounts)
    return weights, pseudocounts


def _learn_pseudocounts(tally: Tally, weights: Floats, pseudocounts: Floats) -> Floats:
    """Match the prior's mean and variance to those of the genes, allowing for their noise."""
    strength, n_factors = pseudocounts.sum(), len(pseudocounts)
    if n_factors == 1:
        return pseudocounts
    # The share of each gene's estimate that its own molecules account for.
    hat = covariances(tally.information, weights, pseudocounts) * tally.information
    reliability = np.clip(hat.sum(axis=(1, 2)) / (n_factors - 1), 0, 1)
    n_genes = reliability.sum() + IMAGINED
    mean = (reliability @ weights + IMAGINED / n_factors) / n_genes
    most = 1 - mean @ mean
    variance = (((weights - mean) ** 2).sum() + IMAGINED * most / (USUAL * n_factors + 1)) / n_genes
    learned = np.clip(most / variance - 1, WEAKEST * n_factors, STRONGEST * n_factors)
    return mean * np.sqrt(learned * strength)


@dataclass(frozen=True)
class Votes:
    tally: Tally
    factors: Array  # (cells, slots, factors): left-out z at each molecule, of mean 1 in the cell
    scores: Array  # the same shape: z / (w . z) - 1. Both are 0 in unfilled slots.
    intensities: Array  # (cells, slots): w . z, and 1 in unfilled slots
    shares: Array  # (cells, factors): the cell's molecules by factor


def collect_votes(block: Block, state: State, shared: Shared) -> Votes:
    xp, passes = namespace(block.keys), kernels(block.keys)
    weights = xp.asarray(shared.padded_weights)
    grids = softplus(state.field)[0]
    n_cells, n_factors, _ = grids.shape
    cavity = xp.zeros((n_cells, n_factors + 1, weights.shape[1]), np.float32)
    cavity[:, :-1, :n_factors] = state.spread
    cavity[:, -1, :n_factors] = 1 / (grids @ block.quadrature[:, :, None])[..., 0]
    factors, scores = passes.read(block.keys, block.counts, block.shape, weights, grids)
    sums, shares, rates = passes.vote(block.keys, block.counts, weights, cavity, factors, scores)
    sums = to_host(sums)
    tally = Tally(sums[:, -1, :n_factors].astype(float), sums[:, :-1, :n_factors].astype(float))
    factors, scores, shares = (part[..., :n_factors] for part in (factors, scores, shares))
    return Votes(tally, factors, scores, rates, shares)
