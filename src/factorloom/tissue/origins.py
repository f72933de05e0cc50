"""The pass over a section's tiles: each molecule's origin, or a draw of the native ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.backend import Backend, Checkpoints, run_tasks
from factorloom.io.molecules.reader import Molecules
from factorloom.parallel import uniform_of
from factorloom.streaming import HeldMolecules, hold, shape_checksums
from factorloom.tissue.celltypes import assign_types
from factorloom.tissue.cleaning import SectionModel, model_section, removes
from factorloom.tissue.layout import Floats, Integers, Section, Tile, cut_tiles
from factorloom.tissue.model import CHUNK, Neighbourhoods, Parameters, Posterior
from factorloom.tissue.neighbours import Points, nearest_cells

Result = TypeVar("Result")

# A molecule clearly came from a neighbour if it is this likely to be of that cell's type, and that
# cell's molecules around it have this sum of K: one close by, or several further off.
CLEARLY_LIKELY, CLEARLY_NEAR = 0.8, 0.5


@dataclass(frozen=True)
class Cells:
    """The cells that a tile answers for."""

    numbers: Integers
    types: Integers
    foreign_share: Floats  # the expected one


@dataclass(frozen=True)
class Origins:
    """The molecules that a tile answers for. -1 stands for no type, or no cell."""

    rows: Integers
    native: Floats
    type: Integers
    source: Integers
    cells: Cells


@dataclass(frozen=True)
class Draw:
    removed: Integers  # rows
    cells: Cells


@dataclass(frozen=True)
class _TilePosterior:
    points: Points
    queries: Integers
    types: Integers  # by cell
    native: Floats
    likeliest: Integers
    sure: NDArray[np.bool_]  # whether the likeliest type is clearly so
    cells: Cells


def find_origins(section: Section, parameters: Parameters) -> Iterator[Origins]:
    return _map_tiles(_origins, section, parameters, "origins")


def draw_native(section: Section, parameters: Parameters, seed: int) -> Iterator[Draw]:
    """Keep each molecule with its probability of being native, which leaves the native process.

    A cut at one half would take shared genes from a foreign patch and leave the cell's own
    markers there, which is a pattern of its own.
    """
    return _map_tiles(partial(_draw, seed), section, parameters, f"draw {seed}")


def _map_tiles(
    summarise: Callable[[Tile, Parameters, _TilePosterior], Result],
    section: Section,
    parameters: Parameters,
    purpose: str,
) -> Iterator[Result]:
    held, (tiles, edges) = section.held, cut_tiles(section, len(parameters.counts))

    def causes() -> object:
        given = held.checksums, shape_checksums(section.shapes), section.labels
        placed = section.layout.origin, section.layout.cell, section.layout.gene
        return purpose, given, placed, edges, asdict(parameters)

    checkpoints = Checkpoints.open(held.backend.folder, "tiles", causes)
    settings = parameters, removes(parameters, section)
    tasks = (partial(_run, summarise, tile, *settings) for tile in tiles)
    names, sizes = [f"tile_{n}" for n in range(len(tiles))], [tile.size for tile in tiles]
    return run_tasks(tasks, names, sizes, "Judging molecules", held.backend, checkpoints)


def _run(
    summarise: Callable[[Tile, Parameters, _TilePosterior], Result],
    tile: Tile,
    parameters: Parameters,
    removing: bool,
) -> Result:
    points = Points.of(tile, parameters.kernel.steps)
    assignment = assign_types(points, parameters.ratios, parameters.frequencies)
    queries = np.flatnonzero(tile.owns(points.anchor_x, points.anchor_y))
    holder = assignment.types.take(points.cell[queries])
    native, likeliest, sure = (holder >= 0).astype(np.float32), holder, np.zeros(len(holder), bool)
    if removing and len(queries):
        neighbourhoods = Neighbourhoods(points, assignment, parameters)
        chunks = np.array_split(queries, len(queries) // CHUNK + 1)
        parts = zip(*(_origin_posterior(neighbourhoods, chunk) for chunk in chunks), strict=True)
        native, likeliest, sure = map(np.concatenate, parts)
    own = np.flatnonzero(tile.owns(*tile.anchors.T))
    foreign = np.bincount(points.cell[queries], 1 - native, points.n_cells + 1) / points.counts
    cells = Cells(tile.cells[own], assignment.types[own], foreign[own])
    judged = _TilePosterior(points, queries, assignment.types, native, likeliest, sure, cells)
    return summarise(tile, parameters, judged)


def _origin_posterior(
    neighbourhoods: Neighbourhoods, queries: Integers
) -> tuple[Floats, Integers, NDArray[np.bool_]]:
    """P(native_i) = sum_t P(t, g_i) / P(g_i) by (4), over the types that count as the holder's."""
    parameters, holder = neighbourhoods.parameters, neighbourhoods.holder[queries]
    posterior = Posterior(
        neighbourhoods.predictors(queries), parameters.coefficients, parameters.frequencies
    )
    alike = parameters.alike.take(holder, axis=1) & (holder >= 0)
    native = np.minimum((posterior.joint * alike).sum(axis=0) / posterior.total, 1)
    likeliest, sure = holder.copy(), np.zeros(len(queries), bool)
    doubted = np.flatnonzero(native < 0.5)
    joint = posterior.joint[:, doubted] * ~alike[:, doubted]
    best, (share, ambient) = joint.argmax(axis=0), (joint.max(axis=0), posterior.ambient[doubted])
    likeliest[doubted] = np.where(share > ambient, best, -1)
    likely = (joint * parameters.alike[:, best]).sum(axis=0) / posterior.total[doubted]
    sure[doubted] = likely > CLEARLY_LIKELY
    return native, likeliest, sure


def _origins(tile: Tile, parameters: Parameters, judged: _TilePosterior) -> Origins:
    points, queries = judged.points, judged.queries
    source = np.where(judged.native >= 0.5, points.cell[queries], points.n_cells)
    sure = np.flatnonzero(judged.sure)
    wanted = parameters.alike[judged.likeliest[sure]]
    near, weight = nearest_cells(points, queries[sure], parameters.kernel, judged.types, wanted)
    source[sure] = np.where(weight >= CLEARLY_NEAR, near, points.n_cells)
    numbers = np.append(tile.cells, -1).astype(np.int32).take(source)
    likeliest = judged.likeliest.astype(np.int8)
    return Origins(points.row[queries], judged.native, likeliest, numbers, judged.cells)


def _draw(seed: int, tile: Tile, parameters: Parameters, judged: _TilePosterior) -> Draw:
    points, queries = judged.points, judged.queries
    keys = np.zeros(len(queries), np.uint64)
    for column in (points.x, points.y, points.z, points.gene):
        keys = keys * np.uint64(0x9E3779B97F4A7C15) + column[queries].view(np.uint32)
    removed = (uniform_of(keys, seed) >= judged.native) & (points.cell[queries] < points.n_cells)
    return Draw(points.row[queries[removed]], judged.cells)


@dataclass(frozen=True)
class Cleaned:
    held: HeldMolecules
    cells: pd.DataFrame  # a row for each of `held.cells`
    n_removed: int = 0
    notes: list[str] = field(default_factory=list)
    model: SectionModel | None = None
    types: pd.DataFrame | None = None
    foreign_share: Floats | None = None  # by cell


def read_whole(source: Molecules, backend: Backend, dimensions: int = 3) -> Cleaned:
    """The molecules as they are."""
    held = hold(source, backend, z=dimensions == 3)
    return Cleaned(held, given_table(held))


def read_native(
    source: Molecules,
    backend: Backend,
    seed: int,
    saved: SectionModel | None = None,
    n_types: int | None = None,
) -> Cleaned:
    """A draw of the native molecules, by the `saved` model's types or by those found here."""
    held = hold(source, backend, unassigned=True)
    model, section = model_section(held, seed, n_types=n_types, saved=saved, types_wanted=False)
    if section is None or model.parameters is None or len(model.types) == 1:
        return Cleaned(held, given_table(held), 0, model.notes, model)
    kept, cells = np.ones(held.lengths.sum(), bool), []
    for draw in draw_native(section, model.parameters, seed):
        kept[draw.removed] = False
        cells.append(draw.cells)
    n_removed, notes = len(kept) - np.count_nonzero(kept), model.notes
    if removes(model.parameters, section):
        notes = [
            f"Spill-over between {len(model.types)} cell types was removed first: "
            f"{n_removed / held.by_cell.sum():.1%} of the molecules in cells.",
            *notes,
        ]
    types, foreign_share = gather_cells(cells, len(held.cells))
    table, labelled = given_table(held), model.named(types)["type"]
    found = pd.DataFrame({"type": labelled, "foreign_share": foreign_share}, table.index)
    # The user's own columns keep their names, so that a filter on them means what it did.
    table = table.assign(**{f"{n}_found" if n in table else n: found[n].array for n in found})
    described = model.describe(found["type"], found["foreign_share"])
    return Cleaned(
        held.keeping(kept), table, int(n_removed), notes, model, described, foreign_share
    )


def given_table(held: HeldMolecules) -> pd.DataFrame:
    return held.source.cell_table.iloc[held.cells].rename_axis("cell")


def gather_cells(parts: Iterable[Cells], n_cells: int) -> tuple[Integers, Floats]:
    """All cells' types and foreign shares, from those of the tiles."""
    types, foreign_share = np.full(n_cells, -1), np.full(n_cells, np.nan)
    for part in parts:
        types[part.numbers], foreign_share[part.numbers] = part.types, part.foreign_share
    return types, foreign_share
