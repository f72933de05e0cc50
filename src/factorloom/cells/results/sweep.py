"""The last pass: fit every cell with the shared parameters fixed, and keep what users ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.fitting.loop import settle
from factorloom.cells.fitting.refine import State
from factorloom.cells.fitting.shared import Shared
from factorloom.cells.fitting.votes import collect_votes
from factorloom.cells.fitting.weights import Tally
from factorloom.cells.geometry.blocks import Block, Geometry, prepare_block
from factorloom.cells.geometry.points import CellPoints
from factorloom.cells.passes.arrays import Floats, moved, namespace, to_host
from factorloom.cells.results.atlas import MOST_HELD
from factorloom.cells.results.fitted import FittedBlock
from factorloom.cells.streaming.mapping import map_blocks
from factorloom.cells.streaming.store import CellStore
from factorloom.cells.summable import Summable
from factorloom.io.results.records import Record
from factorloom.streaming.checkpoints import Checkpoints
from factorloom.streaming.shelf import Shelf, map_arrays


@dataclass(frozen=True)
class Totals(Summable):
    """What adds up over blocks."""

    tally: Tally
    gene_counts: NDArray[Any]
    n_strays: int
    n_repeats: int
    n_misplaced: int
    n_outlined: int


@dataclass(frozen=True)
class Finished(Summable):
    """Some blocks' part of the result."""

    fitted: list[FittedBlock]
    columns: list[dict[str, Floats]]  # of the table of cells
    shares: list[Floats]  # (cells, factors)
    totals: Totals


@dataclass(frozen=True)
class Swept:
    blocks: list[Record]  # each a FittedBlock's tree, whose arrays may be on disk
    cells: pd.DataFrame  # by row of the store's table, in the blocks' order
    shares: Floats
    totals: Totals


def finish_block(block: Block, state: State | None, shared: Shared, device: str) -> Finished:
    gene_counts, block = block.gene_counts(len(shared.weights)), moved(block, device)
    state = settle(block, shared, state and moved(state, device))
    votes = collect_votes(block, state, shared)
    fitted = FittedBlock.of(block, state, shared)
    gain = namespace(block.keys).log(votes.intensities).sum(axis=1) / block.counts
    columns = {
        "molecules": fitted.counts,
        "area": to_host(block.fill) * block.extents.boxes.size**2,
        "fit": to_host(gain).astype(float),
    }
    middle = np.array(0.5)
    columns["x"], columns["y"] = block.extents.boxes.to_input(slice(None), middle, middle)
    counted = block.n_strays, block.n_repeats, block.n_misplaced, int(block.extents.outlined.sum())
    totals = Totals(votes.tally, gene_counts, *counted)
    return Finished([fitted], [columns], [to_host(votes.shares) / fitted.counts[:, None]], totals)


def _fit_cells(
    geometry: Geometry, finish: Callable[[Block, None], Finished], points: CellPoints
) -> Finished | None:
    block = prepare_block(points, geometry)
    return None if block is None else finish(block, None)


def sweep(
    store: CellStore,
    geometry: Geometry,
    shared: Shared,
    blocks: Sequence[Block],
    states: Sequence[State | None],
    checkpoints: Checkpoints,
) -> Swept:
    """Fit all the store's cells. The learning `blocks` are at hand, and go on from `states`."""
    shelf = Shelf(MOST_HELD, store.backend.folder)
    finish = partial(finish_block, shared=shared, device=store.device)
    records, rows, totals = [], [], None
    tables: list[dict[str, Floats]] = []
    shares: list[Floats] = []
    fit_others = partial(_fit_cells, geometry, finish)
    others = range(store.plan.n_learning, len(store.plan))
    for result in chain(
        store.backend.run(finish, blocks, states),
        map_blocks(fit_others, store, others, "Fitting cells", checkpoints),
    ):
        for fitted in result.fitted:
            records.append(map_arrays(shelf.keep, fitted.to_tree()))
            rows.append(fitted.cells)
        tables += result.columns
        shares += result.shares
        totals = result.totals if totals is None else totals + result.totals
    assert totals is not None  # the learning blocks hold a cell
    cells = pd.DataFrame(
        {name: np.concatenate([table[name] for table in tables]) for name in tables[0]},
        np.concatenate(rows),
    )
    return Swept(records, cells, np.concatenate(shares), totals)
