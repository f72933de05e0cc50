"""The fitting loop: learn the shared parameters on some blocks, or fit cells with them fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np

from factorloom.cells.fitting.refine import State, first_state, refine
from factorloom.cells.fitting.shared import Evidence, Shared, update_priors
from factorloom.cells.fitting.votes import collect_votes
from factorloom.cells.fitting.weights import Tally, working_weights
from factorloom.cells.geometry.blocks import Block
from factorloom.cells.passes.arrays import moved
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.progress import progress_bar
from factorloom.threads import Mapper

LEARNING_STEPS, SETTLING_STEPS = 3, 5
# Rounds in which the factors form, before the priors are fitted to them.
WARM_UP = 2
# The factors answer a change of weights with the opposite change, so a whole step would swing.
# The step shortens whenever they turn back twice running.
WEIGHT_STEP, SHORTEST_WEIGHT_STEP = 0.7, 0.3
# Weights that turn back this often running, and whose swing does not halve, will never settle.
MOST_SWINGS = 10
# Momentum grows, as in Nesterov's method, for as long as the weights keep their course.
MOMENTUM_LAG = 2
# A gene with this many molecules has half a say in whether the weights are still moving.
HALF_SAY = 50
# Cells are fitted when what is left to gain is this small against their posterior's spread.
SETTLED, MOST_SETTLING_ROUNDS = 0.08, 20


@dataclass(frozen=True)
class Learned:
    shared: Shared
    states: list[State]
    n_rounds: int
    converged: bool


def _learning_round(block: Block, state: State, shared: Shared) -> tuple[State, Tally, Evidence]:
    state, evidence = refine(block, state, shared, LEARNING_STEPS, learn=True)
    return state, collect_votes(block, state, shared).tally, evidence


def _round_over_blocks(
    blocks: Sequence[Block], states: list[State], shared: Shared, run: Mapper
) -> tuple[list[State], Tally, Evidence]:
    """The sums are taken as results arrive, since a large panel's tallies are large."""
    results = iter(run(partial(_learning_round, shared=shared), blocks, states))
    state, tally, evidence = next(results)
    new_states = [state]
    for state, more_votes, more_evidence in results:
        new_states.append(state)
        tally, evidence = tally + more_votes, evidence + more_evidence
    return new_states, tally, evidence


def learn(
    blocks: Sequence[Block],
    shared: Shared,
    run: Mapper,
    max_rounds: int,
    tolerance: float,
    device: str = "cpu",
) -> Learned:
    """Alternate between the cells and what they share, until the weights stop moving.

    They have stopped when, in two rounds running, their root mean square change is under
    `tolerance`. More than the usual factors have smaller weights, and the bound shrinks to match.
    Learning is given up where they only swing, as when the molecules are too few for the factors.
    """
    gene_counts = reduce(add, (block.gene_counts(len(shared.weights)) for block in blocks))
    say = gene_counts / (gene_counts + HALF_SAY)
    blocks = [moved(block, device) for block in blocks]
    states = list(run(partial(first_state, shared=shared), blocks))
    n_cells = sum(len(block.cells) for block in blocks)
    velocity, step, streak, calm, n_rounds = np.zeros_like(shared.weights), WEIGHT_STEP, 0, 0, 0
    swings: list[float] = []
    with progress_bar("Learning the weights, round") as advance:
        while calm < 2 and n_rounds < max_rounds:
            states, tally, evidence = _round_over_blocks(blocks, states, shared, run)
            old = shared.weights
            best = working_weights(tally, old, gene_counts)
            course = say @ ((best - old) * velocity).sum(axis=1)
            if course < 0 and streak == 0:
                step = max(0.8 * step, SHORTEST_WEIGHT_STEP)
            streak = streak + 1 if course > 0 else 0
            new = old + step * (best - old) + velocity * streak / (streak + MOMENTUM_LAG)
            new = np.maximum(new, best / 2)
            new /= new.sum(axis=1, keepdims=True)
            shared = replace(shared, weights=new)
            if n_rounds >= WARM_UP:
                # The rate falls, or the scales would swing about their best for ever.
                shared = update_priors(shared, evidence, n_cells, 6 / (7 + n_rounds))
                velocity = new - old
            change = ((new - old) ** 2).sum(axis=1) / min(new.shape[1], USUAL_FACTORS)
            distance = np.sqrt(np.average(change, weights=say))
            calm = calm + 1 if distance < tolerance and n_rounds > WARM_UP else 0
            swings = [*swings, distance] if course < 0 and step == SHORTEST_WEIGHT_STEP else []
            n_rounds += 1
            advance(1)
            if len(swings) >= MOST_SWINGS and distance > max(swings[-MOST_SWINGS] / 2, tolerance):
                break
    return Learned(shared, [moved(state, "cpu") for state in states], n_rounds, converged=calm == 2)


def settle(block: Block, shared: Shared, state: State | None = None) -> State:
    """Fit a block's cells with the shared parameters fixed."""
    state = first_state(block, shared) if state is None else state
    for _ in range(MOST_SETTLING_ROUNDS):
        state = refine(block, state, shared, SETTLING_STEPS, learn=False)[0]
        if state.shortfall < SETTLED:
            break
    return state
