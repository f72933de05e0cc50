"""The fitting loop: learn the shared parameters on some blocks, or fit cells with them fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import numpy as np
import pandas as pd

from factorloom.cells.geometry.blocks import Block
from factorloom.cells.kernels import cpu
from factorloom.cells.kernels.arrays import Floats, moved
from factorloom.cells.model.laplace import State, first_state, refine, softplus
from factorloom.cells.model.parameters import Evidence, Shared, update_priors
from factorloom.cells.model.start import embed_genes, first_weights
from factorloom.cells.model.weights import Tally, collect_votes, working_weights
from factorloom.cells.settings import USUAL_FACTORS
from factorloom.parallel import Mapper, uniform_of
from factorloom.progress import progress_bar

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


HELD_OUT = 0.2
# A further factor must gain both: nats for each molecule, and standard errors of that gain.
LEAST_GAIN, LEAST_ERRORS = 0.002, 2.0
# Edges go on sharpening after the weights stop, so a trial that ran longer would seem better.
TRIAL_ROUNDS = 12
# A factor is no pattern of genes unless one of them has this share of its molecules in it.
LEAST_WEIGHT = 0.02


def choose_rank(
    blocks: Sequence[Block],
    n_genes: int,
    most: int,
    smoothness: float,
    seed: int,
    run: Mapper,
    device: str,
) -> tuple[Shared, pd.DataFrame]:
    """Add factors while each better predicts held-out molecules' genes from their positions.

    Returns the shared parameters of the chosen trial, and a row of evidence for each trial.
    """
    train, test = zip(*run(partial(_split, seed=seed), blocks), strict=True)
    embedding = embed_genes(train, n_genes, most - 1, run)
    dimensions = 2 if blocks[0].shape[0] == 1 else 3
    chosen = Shared.around(np.ones((n_genes, 1)), dimensions, smoothness)
    best = np.zeros(sum(int(block.counts.sum()) for block in test))
    rows = [(1, 0.0, np.nan, np.nan)]
    for n_factors in range(2, most + 1):
        start = Shared.around(first_weights(embedding, n_factors, seed), dimensions, smoothness)
        trial = learn(train, start, run, TRIAL_ROUNDS, 0, device)
        scores = run(partial(_gene_scores, shared=trial.shared), train, test, trial.states)
        score = np.concatenate(list(scores))
        gain, error = np.mean(score - best), np.std(score - best) / np.sqrt(len(score))
        rows.append((n_factors, score.mean(), gain, error))
        if not gain > max(LEAST_GAIN, LEAST_ERRORS * error):
            break
        chosen, best = trial.shared, score
    evidence = pd.DataFrame(rows, columns=["n_factors", "score", "gain", "standard_error"])
    return chosen, evidence.set_index("n_factors")


def learn_followed(learn_from: Callable[[Shared], Learned], start: Shared) -> Learned:
    """Learn, and go on without any factor that the genes have left since its trial."""
    learned = learn_from(start)
    followed = learned.shared.weights.max(axis=0) >= LEAST_WEIGHT
    if followed.all():
        return learned
    rest = learned.shared.reordered(np.flatnonzero(followed))
    weights = rest.weights / rest.weights.sum(axis=1, keepdims=True)
    return learn_followed(learn_from, replace(rest, weights=weights))


def _split(block: Block, seed: int) -> tuple[Block, Block]:
    draw = np.where(block.filled, uniform_of(block.keys, seed), 1)
    held = draw <= np.sort(draw)[np.arange(len(draw)), (HELD_OUT * block.counts).astype(int), None]
    held &= (block.counts > 2)[:, None]
    return block.keep(~held), block.keep(held)


def _gene_scores(train: Block, test: Block, state: State, shared: Shared) -> Floats:
    """How much each held-out position raises the log probability of its gene, in its cell."""
    grids = softplus(state.field)[0]
    grids /= grids @ train.quadrature[:, :, None]
    factors = cpu.interpolate(test.keys, test.counts, test.shape, grids)[..., : grids.shape[1]]
    # The cell's genes are mixed as in all its molecules, so one factor scores exactly 0.
    mixture = sum(shared.weights_of(part.keys).sum(axis=1) for part in (train, test))
    mixture = mixture / (train.counts + test.counts)[:, None]
    filled = test.filled
    own = np.einsum("csk,csk->cs", shared.weights_of(test.keys), factors)[filled]
    return np.log(own / np.einsum("ck,csk->cs", mixture, factors)[filled])
