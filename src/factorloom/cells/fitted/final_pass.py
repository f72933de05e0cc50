"""The last pass: fit every cell with the shared parameters fixed, and keep what users ask for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage

from factorloom.backend import Checkpoints
from factorloom.cells.fitted.cells import MOST_HELD, FittedBlock
from factorloom.cells.geometry.blocks import Block, Geometry, prepare_block
from factorloom.cells.geometry.extent import NUCLEUS_KNOTS
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.kernels.arrays import Floats, moved, namespace, to_host
from factorloom.cells.kernels.molecule import PADDING, genes_of, positions_of
from factorloom.cells.model.fit import settle
from factorloom.cells.model.laplace import State
from factorloom.cells.model.parameters import Shared
from factorloom.cells.model.weights import Tally, collect_votes
from factorloom.cells.settings import Summable
from factorloom.cells.store import CellStore, map_blocks
from factorloom.io.molecules.reader import Molecules
from factorloom.io.stored_arrays import Record
from factorloom.parallel import uniform_of
from factorloom.streaming import Shelf, map_arrays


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


# A gene's weights are well determined when no standard deviation is above this.
WELL_DETERMINED = 0.1
MOST_CLUSTERED = 2000


def gene_table(weights: pd.DataFrame, sd: pd.DataFrame, counts: Floats) -> pd.DataFrame:
    largest_sd = sd.max(axis=1)
    return pd.DataFrame(
        {
            "molecules": counts,
            "leading_factor": weights.idxmax(axis=1),
            "cluster": cluster_genes(weights, sd, weights.shape[1]),
            "largest_sd": largest_sd,
            "well_determined": largest_sd < WELL_DETERMINED,
        }
    )


def cluster_genes(weights: pd.DataFrame, sd: pd.DataFrame, n_clusters: int) -> pd.Series:
    """Ward's clusters of the best-determined genes, numbered from 1 by their leading factor.

    In a large panel, the other genes join the nearest cluster.
    """
    values = weights.to_numpy()
    labels = np.zeros(len(values), int)
    if min(n_clusters, len(values)) > 1:
        core = np.argsort(sd.max(axis=1).to_numpy(), kind="stable")[:MOST_CLUSTERED]
        own = fcluster(linkage(values[core], "ward"), n_clusters, "maxclust") - 1
        centres = pd.DataFrame(values[core]).groupby(own).mean().to_numpy()
        labels = ((centres**2).sum(axis=1) - 2 * values @ centres.T).argmin(axis=1)
        labels[core] = own
        labels = np.lexsort((-centres.max(axis=1), centres.argmax(axis=1))).argsort()[labels]
    return pd.Series(labels + 1, weights.index, name="cluster")


def cell_tables(
    store: CellStore, measures: pd.DataFrame, shares: pd.DataFrame, min_molecules: int
) -> tuple[pd.DataFrame, pd.Series]:
    """The fitted cells with what the input says of them, and why each other cell was skipped."""
    table = pd.concat([measures, shares], axis=1).sort_index()
    fitted = np.zeros(len(store.cells), bool)
    fitted[table.index] = True
    given = store.cells[fitted].rename(
        columns=lambda name: f"{name}_given" if name in table else name
    )
    reasons = np.where(
        store.counts[~fitted] < min_molecules,
        f"fewer than {min_molecules} molecules",
        "its molecules lie on one line",
    )
    return (
        pd.concat([given, table.set_axis(given.index)], axis=1),
        pd.Series(reasons, store.cells.index[~fitted], name="reason"),
    )


def _span(by_sample: dict[int, float]) -> str:
    ends = (f"{end(by_sample.values()):.3g}" for end in (min, max))
    return " to ".join(dict.fromkeys(ends))


def describe_fit(
    source: Molecules, store: CellStore, geometry: Geometry, swept: Swept, dimensions: int
) -> tuple[dict[str, int], list[str]]:
    """The molecules left out, by reason, and sentences on how the input was used."""
    totals = swept.totals
    skipped = store.counts.sum() - store.counts[swept.cells.index].sum()
    dropped = {
        **store.dropped,
        "in a skipped cell": int(skipped),
        "far from the rest of its cell": totals.n_strays,
        "repeated detection": totals.n_repeats,
    }
    notes = [*source.notes, *store.notes]
    if totals.n_repeats:
        notes.append(
            "Molecules were often detected more than once, so detections of one gene within "
            f"{_span(geometry.repeat_radii)} units of each other were counted as one."
        )
    if totals.n_misplaced:
        notes.append(
            "Cells whose outline misses most of their molecules, and whose extent was estimated "
            f"from the molecules instead: {totals.n_misplaced:,}."
        )
    n_without = len(swept.cells) - totals.n_outlined - totals.n_misplaced
    if totals.n_outlined and n_without:
        notes.append(
            f"Cells with no outline, whose extent was estimated from the molecules: {n_without:,}."
        )
    if dimensions == 3:
        spacings = geometry.plane_spacings
        kind = f"planes {_span(spacings)} apart" if spacings else "continuous"
        notes.append(
            f"z was used as {kind}, with a length scale of its own. Each cell has one outline at "
            "all depths, from its lowest molecule to its highest."
        )
    elif store.has_z:
        notes.append("z was not used: the fit is of the cells as seen from above.")
    return {reason: count for reason, count in dropped.items() if count}, notes


def why_unsettled(n_rounds: int, max_rounds: int) -> str:
    if n_rounds < max_rounds:
        return (
            f"The weights only swung back and forth, so learning stopped after {n_rounds:,} "
            "rounds. The cells have too few molecules for so many factors: ask for fewer."
        )
    return (
        f"The weights were still moving after round {n_rounds:,}. Raise max_iter, or ask for "
        "fewer factors."
    )


KEPT_MOLECULES, FEWEST_CELLS, MOST_IN_A_CELL = 30_000, 4, 15_000


def example_molecules(blocks: Sequence[Block], cells: pd.Index, genes: pd.Index) -> pd.DataFrame:
    """Rows of x, y, [z], gene and cell, with the most typical cell first.

    A typical cell has an outline and a nucleus if any has, and about the upper quartile's count.
    """
    counts = np.concatenate([block.counts for block in blocks])
    known = np.concatenate(
        [1 * (b.place[:, 0] >= NUCLEUS_KNOTS[0]) + b.extents.outlined for b in blocks]
    )
    order = np.lexsort((abs(np.log(counts / np.quantile(counts, 0.75))), -known))
    n_kept = max(int(np.searchsorted(counts[order].cumsum(), KEPT_MOLECULES)), FEWEST_CELLS)
    rank = np.argsort(order)
    by_block = np.split(rank, np.cumsum([len(block.cells) for block in blocks[:-1]]))
    parts = [
        _molecules(block, np.flatnonzero(own < n_kept), own)
        for block, own in zip(blocks, by_block, strict=True)
        if own.min() < n_kept
    ]
    x, y, z, gene, cell = map(np.concatenate, zip(*parts, strict=True))
    names = cells[np.concatenate([block.cells for block in blocks])[order[:n_kept]]]
    rows = np.argsort(cell, kind="stable")
    columns = {"x": x[rows], "y": y[rows]} | ({"z": z[rows]} if blocks[0].shape[0] > 1 else {})
    columns["gene"] = pd.Categorical.from_codes(gene[rows], genes.rename(None))
    columns["cell"] = pd.Categorical.from_codes(cell[rows], names.rename(None))
    return pd.DataFrame(columns)


def _molecules(block: Block, chosen: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, ...]:
    keys, counts = block.keys[chosen], block.counts[chosen]
    kept = keys != PADDING
    if counts.max() > MOST_IN_A_CELL:
        kept &= uniform_of(keys, 0) < MOST_IN_A_CELL / counts[:, None]
    cell, keys, boxes = chosen.repeat(kept.sum(axis=1)), keys[kept], block.extents.boxes
    deep, down, across = positions_of(keys)
    z = boxes.floor[cell] + deep * boxes.height[cell]
    return *boxes.to_input(cell, across, down), z, genes_of(keys), rank[cell].astype(np.int16)
