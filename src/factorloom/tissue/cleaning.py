"""From an input's molecules to a model of their spill-over, or the reason why there is none."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.model_file import from_tree, to_tree
from factorloom.io.stored_arrays import checksum
from factorloom.streaming import HeldMolecules
from factorloom.tissue.celltypes import find_types, labelled_counts, leading_markers
from factorloom.tissue.layout import Floats, Integers, Section, lay_out, sample_tile, well_inside
from factorloom.tissue.model import FEATURES, LOGS, Parameters, learn, starting_parameters
from factorloom.tissue.neighbours import Kernel, Points, strip_height

# With fewer cells or genes, types are guesswork. So they are where most cells have few molecules,
# unless most molecules are in cells that have enough.
FEWEST_CELLS, FEWEST_GENES, FEW_MOLECULES, ENOUGH_MOLECULES = 50, 10, 15, 50
# With fewer molecules for each gene, finding one type does not show that there is only one.
FEWEST_PER_GENE = 30
# A saved model adapts to an input of at least this many cells.
FEWEST_TO_ADAPT = 10
MOST_TYPES, MOST_MOLECULES = 100, 2**31 - 1
# A small sample first shows whether there is more than one type. A large one then finds them.
SCREENED_MOLECULES, SCREENED_CELLS = 300_000, 3_000
LEARNING_MOLECULES, LEARNING_PER_GENE, LEARNING_CELLS = 1_000_000, 400, 15_000
# A saved type counts for at most this many molecules for each gene in another section.
KNOWN_PER_GENE = 5
N_MARKERS = 6
_NOT_ADAPTED = (
    f"With under {FEWEST_TO_ADAPT} cells, the saved types were used as they are. A cell of any "
    "other type would lose its own molecules."
)

KIND = "Spillover"

# From each key in the file, which never changes, to the attribute that holds it.
RESULTS = {
    "cells": "cells_",
    "genes": "genes_",
    "types": "types_",
    "profiles": "profiles_",
    "uncleaned_counts": "uncleaned_counts_",
    "flows": "flows_",
    "examples": "examples_",
    "judged": "judged_",
    "n_read": "n_read_",
    "formats": "formats_",
    "dropped": "dropped_",
    "notes": "notes_",
}
CELL_COLUMNS = (
    "sample", "type", "foreign_share", "molecules", "removed", "received", "cleaned", "x", "y",
)  # fmt: skip
SETTINGS = {"n_types": "n_types", "n_jobs": "n_jobs", "random_state": "random_state"}
COUNTS = {"values": "data", "genes": "indices", "starts": "indptr"}
_MODEL = {
    "genes": "genes",
    "types": "types",
    "notes": "notes",
    "judged": "judged",
    "signature": "signature",
    "labels": "labels",
}
_PARAMETERS = {
    "counts": "counts",
    "own_counts": "own",
    "mean_profile": "mean",
    "frequencies": "frequencies",
    "alike": "alike",
    "molecules": "molecules",
}
_KERNEL = {"radius": "radius", "depth_scale": "depth_scale"}


@dataclass(frozen=True)
class SectionModel:
    """What was learned from one input. Without `parameters`, its molecules are left as they are."""

    genes: pd.Index
    types: pd.Index
    parameters: Parameters | None
    notes: list[str]
    judged: bool
    signature: int  # of the input
    labels: Integers | None = None  # the types that the user gave its cells

    def profiles(self) -> pd.DataFrame:
        counts = np.zeros((0, 0)) if self.parameters is None else self.parameters.counts
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
        return pd.DataFrame(shares, self.types, self.genes)

    def named(self, types: Integers) -> dict[str, pd.Categorical]:
        """Each cell's `type` and, where the user gave those, the type that it was `cleaned_as`."""
        found = pd.Categorical.from_codes(types, self.types)
        if self.labels is None:
            return {"type": found}
        given = np.where(self.labels < 0, types, self.labels)
        return {"type": pd.Categorical.from_codes(given, self.types), "cleaned_as": found}

    def describe(self, types: pd.Series, foreign_share: pd.Series) -> pd.DataFrame:
        """A row for each type, from each cell's type and foreign share."""
        by_type = foreign_share.groupby(types, observed=False)
        table = pd.DataFrame({"cells": by_type.size(), "foreign_share": by_type.mean()})
        table = table.set_axis(self.types).assign(markers="", counts_as="")
        if (parameters := self.parameters) is not None and len(self.types) > 1:
            markers = leading_markers(parameters.counts, parameters.mean, N_MARKERS)
            others = parameters.alike & ~np.eye(len(self.types), dtype=bool)
            table["markers"] = [", ".join(self.genes[each]) for each in markers]
            table["counts_as"] = [", ".join(self.types[each]) for each in others]
        return table


def signature(held: HeldMolecules) -> int:
    """A checksum of the numbers of molecules by cell and gene, which row order does not change."""
    return checksum(np.concatenate([held.by_cell[held.cells], held.by_gene[held.genes]]))


def why_not_judged(held: HeldMolecules, needs_types: bool) -> str | None:
    counts = held.by_cell[held.cells]
    if (n_genes := len(held.genes)) < FEWEST_GENES:
        return f"it takes {FEWEST_GENES} genes to tell types apart, not {n_genes}"
    in_full_cells = counts[counts >= ENOUGH_MOLECULES].sum() / counts.sum()
    if (median := np.median(counts)) < FEW_MOLECULES and in_full_cells < 0.5:
        return f"cells with a median count of {median:g} are too sparse to tell their types apart"
    if len(counts) < FEWEST_CELLS and needs_types:
        return f"it takes {FEWEST_CELLS} cells to tell types apart, not {len(counts)}"
    return None


def model_section(
    held: HeldMolecules,
    seed: int,
    *,
    n_types: int | None = None,
    labels: pd.Categorical | None = None,
    saved: SectionModel | None = None,
    types_wanted: bool = True,
) -> tuple[SectionModel, Section | None]:
    """Learn from the input, starting from the types of a `saved` model or from the `labels`.

    A saved model is used as it is on its own input, and on one too small to learn from. Unless
    `types_wanted`, cells that lie apart get none.
    """
    own = signature(held)
    if saved is not None and saved.signature == own:
        return saved, None if saved.parameters is None else _section(held, saved.labels)
    if saved is not None and (saved.parameters is None or len(saved.types) == 1):
        saved = None

    def without(reason: str, judged: bool) -> tuple[SectionModel, None]:
        note = (
            f"Spill-over from neighbouring cells could not be judged: {reason}. None was removed."
        )
        note = f"No spill-over was removed, as {reason}." if judged else note
        return SectionModel(
            pd.Index([], name="gene"), pd.Index([], name="type"), None, [note], judged, own
        ), None

    if reason := why_not_judged(held, saved is None and labels is None):
        return without(reason, False)
    section = _section(held, None if labels is None else labels.codes)
    layout = section.layout
    if layout.arrangement == "centred":
        return without("the cells have no positions in a common section", False)
    if layout.arrangement == "apart" and not types_wanted:
        return without("the cells do not touch", True)

    mean = held.by_gene[held.genes] / held.by_gene.sum()
    known, names = np.zeros((0, len(mean))), pd.Index([])
    if saved is not None:
        on_genes = _on_genes(saved, held.gene_names, mean)
        if len(held.cells) < FEWEST_TO_ADAPT:
            moved = replace(saved, genes=held.gene_names, parameters=on_genes)
            return replace(moved, signature=own, labels=None, notes=[_NOT_ADAPTED]), section
        totals = on_genes.counts.sum(axis=1, keepdims=True)
        known = on_genes.counts * np.minimum(KNOWN_PER_GENE * len(mean) / np.maximum(totals, 1), 1)
        names = saved.types
    elif labels is not None:
        names = labels.categories
    parameters = _learn(section, mean, known, len(names) * (saved is None), n_types, seed)
    per_gene = held.by_gene.sum() / len(mean)
    if len(parameters.counts) == 1 and per_gene < FEWEST_PER_GENE and not (n_types or len(names)):
        return without(f"no cell types show in so few molecules, {per_gene:.0f} a gene", False)
    notes = _notes(section, parameters)
    types = _named(names, len(parameters.counts))
    given = None if labels is None else section.labels
    return SectionModel(held.gene_names, types, parameters, notes, True, own, given), section


def removes(parameters: Parameters, section: Section) -> bool:
    """Whether there can be spill-over that shows: between unlike types, in cells that touch."""
    return not parameters.alike.all() and section.layout.arrangement != "apart"


def _section(held: HeldMolecules, labels: Integers | None) -> Section:
    if held.lengths.sum() > MOST_MOLECULES:
        raise InputError(
            f"Spill-over can be judged in at most {MOST_MOLECULES:,} molecules at once. Give the "
            "samples apart."
        )
    given = np.full(len(held.cells), -1) if labels is None else labels.astype(np.intp)
    return Section(held, lay_out(held), given, held.shapes(held.cell_names))


def _learn(
    section: Section, mean: Floats, known: Floats, n_labels: int, n_types: int | None, seed: int
) -> Parameters:
    counts, height = section.counts, strip_height(section.counts)
    typical = float(np.median(counts))

    def n_cells(molecules: int, most: int) -> int:
        return int(np.clip(molecules * len(counts) / counts.sum(), FEWEST_CELLS, most))

    n_screened = n_cells(SCREENED_MOLECULES, SCREENED_CELLS)
    if n_screened < len(counts) / 2 and not (len(known) or n_labels or n_types):
        points = Points.of(sample_tile(section, n_screened, seed, False), height)
        if len(found := find_types(points, mean, known, None, seed)) == 1:
            return starting_parameters(found, mean, typical)
    wanted = max(LEARNING_MOLECULES, LEARNING_PER_GENE * len(mean))
    tile = sample_tile(section, n_cells(wanted, LEARNING_CELLS), seed, True)
    points = Points.of(tile, height)
    if n_labels:
        found = labelled_counts(points, n_labels, mean)
        if (section.labels < 0).any():
            found = find_types(points, mean, found, None, seed)
    else:
        found = find_types(points, mean, known, n_types, seed)
    parameters = starting_parameters(found, mean, typical)
    if not removes(parameters, section):
        return parameters
    queries = np.arange(len(points.x))
    if len(tile.cells) < len(counts) and section.layout.arrangement == "touching":
        queries = np.flatnonzero(well_inside(points.anchor_x, points.anchor_y))
    known = np.pad(known, [(0, len(found) - len(known)), (0, 0)])
    parameters = learn(points, queries, parameters, known, section.held.backend.run)
    # Only the molecules that were learned from predict themselves.
    learned_from = np.count_nonzero(points.cell[queries] < points.n_cells) / counts.sum()
    return replace(parameters, own=parameters.own * learned_from)


def _on_genes(saved: SectionModel, genes: pd.Index, mean: Floats) -> Parameters:
    """A saved model's parameters for these genes. Those that it lacks say nothing of a type."""
    parameters, rows = saved.parameters, saved.genes.get_indexer(genes)
    assert parameters is not None
    shared = mean[rows >= 0].sum()
    if shared < 0.5:
        raise InputError(
            f"The saved cell types rest on other genes, such as {name_some(saved.genes, 3)}: only "
            f"{shared:.0%} of these molecules are of those. Fit the spill-over of this input anew."
        )
    counts = parameters.counts[:, rows] * (rows >= 0)
    counts += counts.sum(axis=1, keepdims=True) * mean / shared * (rows < 0)
    mean = np.where(rows < 0, mean, parameters.mean[rows] * shared)
    return replace(parameters, counts=counts, own=0 * counts, mean=mean / mean.sum())


def _named(given: pd.Index, n_types: int) -> pd.Index:
    numbered = pd.Index([f"type_{number + 1}" for number in range(n_types + len(given))])
    return pd.Index([*given, *numbered[~numbered.isin(given)]][:n_types], name="type")


def _notes(section: Section, parameters: Parameters) -> list[str]:
    if parameters.alike.all():
        return [
            "No spill-over was removed, as no two cell types have markers that tell them apart."
        ]
    if section.layout.arrangement == "apart":
        return ["No spill-over was removed, as the cells do not touch."]
    if section.layout.arrangement == "stacked":
        return [
            "Many cells lie on top of each other, as when fields of view have coordinates of their "
            "own, so each was cleaned without its neighbours. If so, add a column 'fov'."
        ]
    return []


def own_columns(cells: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Models are passed on, and the rest of a table of cells may hold names and birth dates."""
    own = cells.loc[:, cells.columns.isin(names)]
    if isinstance(own["sample"].dtype, pd.CategoricalDtype):
        own = own.assign(sample=own["sample"].cat.remove_unused_categories())
    return own


def model_to_tree(model: SectionModel) -> dict[str, Any]:
    tree: dict[str, Any] = {**to_tree(model, _MODEL), "parameters": None}
    if (parameters := model.parameters) is not None:
        tree["parameters"] = to_tree(parameters, _PARAMETERS) | to_tree(parameters.kernel, _KERNEL)
        named = zip([*FEATURES, *LOGS], parameters.coefficients, strict=True)
        tree["parameters"]["coefficients"] = dict(named)
    return tree


def model_from_tree(tree: dict[str, Any]) -> SectionModel:
    parameters = None
    if (saved := tree["parameters"]) is not None:
        parameters = Parameters(
            coefficients=np.array([saved["coefficients"][name] for name in (*FEATURES, *LOGS)]),
            kernel=Kernel(**from_tree(saved, _KERNEL)),
            **from_tree(saved, _PARAMETERS),
        )
    return SectionModel(parameters=parameters, **from_tree(tree, _MODEL))
