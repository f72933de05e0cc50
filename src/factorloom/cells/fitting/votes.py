"""What each molecule says about its gene's weights, with its own pull on the factors taken out.

A molecule raises the factors that its gene already favours, just where it lies. Left in, that
would confirm any weights; so each molecule is judged against the factors as its cell's other
molecules have them.
"""

from dataclasses import dataclass

import numpy as np

from factorloom.cells.fitting.refine import State, softplus
from factorloom.cells.fitting.shared import Shared
from factorloom.cells.fitting.weights import Tally
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.passes.arrays import Array, kernels, namespace, to_host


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
