"""The final pass, which fits every cell with the global parameters fixed, and its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import fcluster, linkage

from factorloom.backend import Checkpoints
from factorloom.cells.arrays import Floats, Integers, Summable
from factorloom.cells.fitted.anatomy import describe_factors, example_molecules, leading_genes
from factorloom.cells.fitted.cells import MOST_HELD, FittedBlock, FittedCells, Rows
from factorloom.cells.fitted.spillover import measure_spillover, spillover_notes
from factorloom.cells.geometry.blocks import Block, Imaging, prepare_block
from factorloom.cells.geometry.hulls import SHAPE_MEASURES, CellPoints
from factorloom.cells.model.fit import final_weights, weight_sd
from factorloom.cells.model.laplace import CellPosterior, WeightStats, fit_cells, loo_step
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.model.start import Start
from factorloom.cells.store import CellStore, map_blocks
from factorloom.io.molecules.reader import Molecules
from factorloom.io.stored_arrays import Record
from factorloom.streaming import SpillBuffer, map_arrays
from factorloom.tissue.cleaning import SectionModel

SCALE_NAMES = ["output_scale", "length_scale", "depth_scale"]
# A gene's weights are well determined when no standard deviation is above this: a convention.
WELL_DETERMINED = 0.1
# Ward's method takes memory in proportion to the square of the number of genes.
_MOST_CLUSTERED = 2000


@dataclass(frozen=True)
class Totals(Summable):
    """What adds up over blocks."""

    weight_stats: WeightStats
    gene_counts: Integers
    n_strays: int
    n_repeats: int
    n_misplaced: int
    n_outlined: int


@dataclass(frozen=True)
class FinalPass:
    blocks: list[Record]  # each a FittedBlock's tree, whose arrays may be on disk
    cells: pd.DataFrame  # by row of the store's table, in the blocks' order
    shares: Floats  # (cells, factors), in the same order
    totals: Totals


@dataclass(frozen=True)
class GeneResults:
    """What a fit says of the genes. The tables are FISHFactor's attributes of those names."""

    weights: pd.DataFrame
    weights_sd: pd.DataFrame
    genes: pd.DataFrame
    params: GlobalParams
    gene_shares: Floats  # of all molecules
    factor_order: Rows  # for factor_1, factor_2, ..., its position while learning


@dataclass(frozen=True)
class CellResults:
    """What a fit or a projection says of its cells, named as FISHFactor's attributes are."""

    cells: pd.DataFrame
    skipped_cells: pd.Series
    types: pd.DataFrame | None
    factors: pd.DataFrame
    profiles: pd.DataFrame
    examples: pd.DataFrame
    n_read: int
    formats: list[str]
    dropped: dict[str, int]
    notes: list[str]
    fitted_cells: FittedCells
    spillover: SectionModel | None


@dataclass(frozen=True)
class _Part(Summable):
    """Some blocks' part of the final pass. The lists have an entry for each block."""

    fitted: list[FittedBlock]
    columns: list[dict[str, np.ndarray]]  # of the table of cells
    shares: list[Floats]
    totals: Totals


def final_pass(
    store: CellStore,
    imaging: Imaging,
    params: GlobalParams,
    blocks: Sequence[Block],
    posteriors: Sequence[CellPosterior | None],
    checkpoints: Checkpoints,
) -> FinalPass:
    """Fit all the store's cells. The learning `blocks` go on from their `posteriors`."""
    learning = store.backend.run(
        partial(_fit_block, params, store.selection.device), blocks, posteriors
    )
    fit_points = partial(_fit_points, imaging, params, store.selection.device)
    rest = range(store.plan.n_learning, len(store.plan))

    spill_buffer = SpillBuffer(MOST_HELD, store.backend.folder)
    records, rows = [], []
    columns: list[dict[str, np.ndarray]] = []
    shares: list[Floats] = []
    totals = None
    for part in chain(learning, map_blocks(fit_points, store, rest, "Fitting cells", checkpoints)):
        for fitted in part.fitted:
            records.append(map_arrays(spill_buffer.keep, fitted.to_tree()))
            rows.append(fitted.cells)
        columns.extend(part.columns)
        shares.extend(part.shares)
        totals = part.totals if totals is None else totals + part.totals
    assert totals is not None  # the learning blocks hold a cell
    cells = pd.DataFrame(
        {name: np.concatenate([own[name] for own in columns]) for name in columns[0]},
        np.concatenate(rows),
    )
    return FinalPass(records, cells, np.concatenate(shares), totals)


def _fit_points(
    imaging: Imaging, params: GlobalParams, device: str, points: CellPoints
) -> _Part | None:
    block = prepare_block(points, imaging)
    return None if block is None else _fit_block(params, device, block, None)


def _fit_block(
    params: GlobalParams, device: str, block: Block, posterior: CellPosterior | None
) -> _Part:
    on_device = block.to(device)
    posterior = fit_cells(on_device, params, posterior and posterior.to(device))
    loo = loo_step(on_device, posterior, params)
    boxes = block.extents.boxes
    middle = np.array(0.5)
    x, y = boxes.to_input(slice(None), middle, middle)
    columns: dict[str, np.ndarray] = {
        "molecules": block.counts,
        "area": block.fill * boxes.size**2,
        "fit": loo.log_density / block.counts,
        "x": x,
        "y": y,
        **dict(zip(SHAPE_MEASURES, block.measures.T, strict=True)),
    }
    totals = Totals(
        weight_stats=loo.stats,
        gene_counts=block.gene_counts(len(params.weights)),
        n_strays=block.n_strays,
        n_repeats=block.n_repeats,
        n_misplaced=block.n_misplaced,
        n_outlined=int(block.extents.outlined.sum()),
    )
    fitted = FittedBlock.of(on_device, posterior, params)
    return _Part([fitted], [columns], [loo.shares / block.counts[:, None]], totals)


def gene_results(totals: Totals, params: GlobalParams, genes: pd.Index) -> GeneResults:
    """The final weights, from all cells' molecules, with the factors in order of falling share."""
    params = final_weights(totals.weight_stats, params)
    order = np.argsort(-totals.gene_counts @ params.weights, kind="stable")
    factors = _factor_names(len(order))
    sd = pd.DataFrame(weight_sd(totals.weight_stats, params)[:, order], genes, factors)
    params = params.reordered(order)
    weights = pd.DataFrame(params.weights, genes, factors)
    largest_sd = sd.max(axis=1)
    table = pd.DataFrame(
        {
            "molecules": totals.gene_counts,
            "leading_factor": weights.idxmax(axis=1),
            "cluster": cluster_genes(weights, sd, len(factors)),
            "largest_sd": largest_sd,
            "well_determined": largest_sd < WELL_DETERMINED,
        }
    )
    gene_shares = totals.gene_counts / totals.gene_counts.sum()
    return GeneResults(weights, sd, table, params, gene_shares, order)


def cell_results(
    source: Molecules,
    store: CellStore,
    imaging: Imaging,
    blocks: Sequence[Block],
    final: FinalPass,
    params: GlobalParams,
    factor_order: Rows,
) -> CellResults:
    """`params` are the final ones, and `factor_order` puts the pass's factors in their order.

    The learning `blocks`, which are a fair sample of the cells, describe the factors.
    """
    names = _factor_names(len(factor_order))
    fitted = FittedCells.of(final.blocks, factor_order, store.cells.index)
    shares = pd.DataFrame(final.shares[:, factor_order], final.cells.index, names)
    cells, skipped = _cell_tables(store, final.cells, shares)

    counts = final.totals.gene_counts
    weights = pd.DataFrame(params.weights, store.genes, names)
    # The sums are in the order that the factors had in the pass.
    in_pass = weight_sd(final.totals.weight_stats, params.reordered(np.argsort(factor_order)))
    sd = pd.DataFrame(in_pass[:, factor_order], store.genes, names)[counts > 0]
    leading = [leading_genes(weights[name], sd[name]) for name in names]
    profiles, patterns = describe_factors(fitted, blocks, store.genes, leading)
    spillover = measure_spillover(blocks, fitted.names, cells, weights, store.share_chosen)
    scales = pd.DataFrame(
        np.exp(params.log_scales), columns=SCALE_NAMES[: store.selection.dimensions]
    )
    factors = patterns.join(spillover).assign(share=counts @ params.weights / counts.sum())
    factors = factors.join(scales).set_axis(names.rename("factor"))
    return CellResults(
        cells=cells,
        skipped_cells=skipped,
        types=store.types,
        factors=factors,
        profiles=profiles.set_axis(names, axis=1),
        examples=example_molecules(blocks, fitted.names, store.genes),
        n_read=source.n_read,
        formats=source.formats,
        dropped=_dropped(store, final),
        notes=[
            *source.notes,
            *store.notes,
            *_notes(store, imaging, final),
            *spillover_notes(factors),
        ],
        fitted_cells=fitted,
        spillover=store.spillover,
    )


def rank_evidence(start: Start, n_factors: int) -> tuple[pd.DataFrame | None, list[str]]:
    """The trials of "auto" as a table, and a note if the fit ended with fewer factors."""
    if start.trials is None:
        return None, []
    table = pd.DataFrame(start.trials, columns=["n_factors", "score", "gain", "standard_error"])
    table = table.assign(chosen=table["n_factors"] == n_factors).set_index("n_factors")
    n_favoured = start.params.weights.shape[1]
    if n_factors == n_favoured:
        return table, []
    return table, [
        f"Held-out molecules favoured {n_favoured} factors, but genes went on to follow only "
        f"{n_factors}."
    ]


def why_not_converged(n_rounds: int, max_rounds: int) -> str:
    """Why learning did not converge, and what to do."""
    if n_rounds < max_rounds:
        return (
            f"The weights kept oscillating, so learning stopped after {n_rounds:,} "
            "rounds. The cells have too few molecules for so many factors: ask for fewer."
        )
    return (
        f"The weights were still moving after round {n_rounds:,}. Raise max_iter, or ask for "
        "fewer factors."
    )


def cluster_genes(weights: pd.DataFrame, sd: pd.DataFrame, n_clusters: int) -> pd.Series:
    """Ward's clusters of the best-determined genes, numbered from 1 by their leading factor.

    In a large panel, the other genes join the nearest cluster.
    """
    values = weights.to_numpy()
    labels = np.zeros(len(values), int)
    if min(n_clusters, len(values)) > 1:
        core = np.argsort(sd.max(axis=1).to_numpy(), kind="stable")[:_MOST_CLUSTERED]
        own = fcluster(linkage(values[core], "ward"), n_clusters, "maxclust") - 1
        centres = pd.DataFrame(values[core]).groupby(own).mean().to_numpy()
        labels = ((centres**2).sum(axis=1) - 2 * values @ centres.T).argmin(axis=1)
        labels[core] = own
        labels = np.lexsort((-centres.max(axis=1), centres.argmax(axis=1))).argsort()[labels]
    return pd.Series(labels + 1, weights.index, name="cluster")


def _cell_tables(
    store: CellStore, measures: pd.DataFrame, shares: pd.DataFrame
) -> tuple[pd.DataFrame, pd.Series]:
    """The fitted cells with what the input says of them, and why each other cell was skipped."""
    table = pd.concat([measures, shares], axis=1).sort_index()
    fitted = np.zeros(len(store.cells), bool)
    fitted[table.index] = True
    given = store.cells[fitted]
    for name in given.columns.intersection(table.columns):
        free = f"{name}_given"
        while free in given:  # as where an earlier cells.csv is the sheet of cells
            free += "_given"
        given = given.rename(columns={name: free})
    min_molecules = store.selection.min_molecules
    reasons = np.where(
        store.counts[~fitted] < min_molecules,
        f"fewer than {min_molecules} molecules",
        "its molecules lie on one line",
    )
    return (
        pd.concat([given, table.set_axis(given.index)], axis=1),
        pd.Series(reasons, store.cells.index[~fitted], name="reason"),
    )


def _dropped(store: CellStore, final: FinalPass) -> dict[str, int]:
    """The molecules left out, by reason."""
    skipped = store.counts.sum() - store.counts[final.cells.index].sum()
    dropped = {
        **store.dropped,
        "in a skipped cell": int(skipped),
        "far from the rest of its cell": final.totals.n_strays,
        "repeated detection": final.totals.n_repeats,
    }
    return {reason: count for reason, count in dropped.items() if count}


def _notes(store: CellStore, imaging: Imaging, final: FinalPass) -> list[str]:
    """Sentences on how the cells' molecules and outlines were used."""
    totals = final.totals
    notes = []
    if totals.n_repeats:
        notes.append(
            "Molecules were often detected more than once, so detections of one gene within "
            f"{_span(imaging.repeat_radii)} units of each other were counted as one."
        )
    if totals.n_misplaced:
        notes.append(
            "Cells whose outline misses most of their molecules, and whose extent was estimated "
            f"from the molecules instead: {totals.n_misplaced:,}."
        )
    n_without = len(final.cells) - totals.n_outlined - totals.n_misplaced
    if totals.n_outlined and n_without:
        notes.append(
            f"Cells with no outline, whose extent was estimated from the molecules: {n_without:,}."
        )
    if store.selection.dimensions == 3:
        spacings = imaging.plane_spacings
        kind = f"planes {_span(spacings)} apart" if spacings else "continuous"
        notes.append(
            f"z was used as {kind}, with a length scale of its own. Each cell has one outline at "
            "all depths, from its lowest molecule to its highest."
        )
    elif store.has_z:
        notes.append("z was not used: the fit is of the cells as seen from above.")
    return notes


def _span(by_sample: dict[int, float]) -> str:
    ends = (f"{end(by_sample.values()):.3g}" for end in (min, max))
    return " to ".join(dict.fromkeys(ends))


def _factor_names(n_factors: int) -> pd.Index:
    return pd.Index([f"factor_{k + 1}" for k in range(n_factors)])
