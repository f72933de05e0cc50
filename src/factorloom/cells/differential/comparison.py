"""What differs between groups of cells: from molecules to labelled tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import (
    Codes,
    Question,
    Units,
    distances_to,
    find_samples,
    find_units,
)
from factorloom.cells.differential.moderated import (
    LEAST_MOLECULES,
    Noise,
    clearest_difference,
    regress,
    shrunk_means,
    well_covered,
)
from factorloom.cells.differential.overall import MeasureSums, Totals, compare_overall, sum_measures
from factorloom.cells.differential.shifts import (
    Absences,
    BlockSums,
    Shifts,
    anchored,
    contrasts,
    discount,
    estimate_shifts,
    find_absences,
    sum_block,
    without_blends,
)
from factorloom.cells.geometry.blocks import Imaging, prepare_block
from factorloom.cells.geometry.hulls import CellPoints
from factorloom.cells.model.prior import GlobalParams
from factorloom.cells.store import CellStore, learning_blocks, map_blocks
from factorloom.errors import InputError, name_some
from factorloom.studies.effects.moderation import benjamini_hochberg

_ONE_FACTOR = (
    "The model has one factor, so all genes have the same weights in every group. To look for "
    "differences between genes all the same, fit it with two factors or more."
)


@dataclass(frozen=True)
class Comparison:
    """All that one comparison finds.

    Attributes
    ----------
    table : what `FISHFactor.compare` returns.
    overall : the change that all genes share, with a row for each measure of position.
    weights : what `FISHFactor.group_weights` returns.
    shared_weights : those that they are shrunk to: the model's, unless a factor is a mere blend.
    shares : (sample, group) x (factor, gene), not shrunk; None if cells are the unit.
    groups : each group's samples, cells, molecules and measures. The reference comes first.
    samples : (sample, group) x the measures of `overall`; None if cells are the unit.
    continuous : whether a slope was tested. The groups are then the predictor's two halves.
    notes : sentences on the design, and on what was left out.
    cautions : what could mislead a reader who saw only the table.
    """

    table: pd.DataFrame
    overall: pd.DataFrame
    weights: pd.DataFrame
    shared_weights: pd.DataFrame
    shares: pd.DataFrame | None
    groups: pd.DataFrame
    samples: pd.DataFrame | None
    continuous: bool
    notes: list[str]
    cautions: list[str]


def compare_groups(
    store: CellStore,
    params: GlobalParams,
    factors: pd.Index,
    fitted_cells: pd.DataFrame,
    question: Question,
    choose: Callable[[pd.DataFrame], NDArray[np.bool_]] | None = None,
) -> Comparison:
    """`choose` picks among the store's cells. The rest still count as neighbours."""
    usable = store.plan.order
    if choose is not None:
        usable = usable[choose(store.cells)[usable]]
    centres = cache(partial(_centres, store))
    cells, question = _with_measures(store.cells, fitted_cells, question, centres)
    units = find_units(cells, usable, question, centres)

    totals = Totals(len(store.genes), len(units.group))
    measured = _measure(store, params, factors, units.of_cell, units.group, totals)
    overall = compare_overall(totals, units)
    if measured is None:
        genes = _untested_genes(store.genes, factors, totals.molecules, units)
    else:
        genes = _test_genes(measured, units)
    if genes.table["p_value"].isna().all() and overall.table.empty:
        raise InputError(
            f"No gene has molecules in enough samples of two groups of {units.by!r} to be tested. "
            "Check the groups, and that they were measured with the same genes."
        )

    notes = [*units.notes, *genes.notes, *store.notes]
    cautions = [*units.cautions, *genes.cautions]
    genes.table.attrs.update(unit=units.replicate or "cell", notes=cautions + notes)
    groups = pd.Index(units.groups, name=units.by)
    rows = pd.MultiIndex.from_product([groups, store.genes], names=[units.by, "gene"])
    shares = samples = None
    if units.replicate is not None:
        names = pd.MultiIndex.from_arrays([units.samples, groups[units.group]])
        shares = None if measured is None else measured.shares(names)
        samples = overall.by_unit.reindex(range(len(names))).set_axis(names)
    return Comparison(
        table=genes.table,
        overall=overall.table,
        weights=pd.DataFrame(genes.weights.swapaxes(0, 1).reshape(len(rows), -1), rows, factors),
        shared_weights=pd.DataFrame(genes.shared_weights, store.genes, factors),
        shares=shares,
        groups=_group_table(units, genes.molecules).join(overall.by_group).set_axis(groups),
        samples=samples,
        continuous=units.predictor is not None,
        notes=notes,
        cautions=cautions,
    )


def shares_by_sample(
    store: CellStore, params: GlobalParams, factors: pd.Index, by: str
) -> pd.DataFrame:
    """Samples x (factor, gene)."""
    of_cell, names = find_samples(store.cells, store.plan.order, by)
    measured = _measure(store, params, factors, of_cell, np.arange(len(names)), None)
    if measured is None:
        raise InputError(_ONE_FACTOR)
    shares = measured.shares(names)
    shares.attrs["notes"] = measured.blend_notes()
    return shares


def _with_measures(
    cells: pd.DataFrame, fitted: pd.DataFrame, question: Question, centres: Callable[[], Floats]
) -> tuple[pd.DataFrame, Question]:
    """The table of cells, with the distances and the fit's columns that the question names.

    A column of the input comes before one of the fit's with the same name.
    """
    distances = {name: distances_to(name, cells, centres()) for name in question.distances}
    found = fitted.reindex(cells.index)
    table = cells.assign(**distances).join(found.drop(columns=list(cells), errors="ignore"))
    named = question.columns(table)
    if from_fit := [name for name in named if name not in cells and name not in distances]:
        # Other cells may well have the same ids, but will not also lie in the same places.
        offsets = np.hypot(*(found[["x", "y"]].to_numpy(float) - centres()).T)
        if not (offsets / np.sqrt(found["area"])).dropna().median() < 0.5:
            raise InputError(
                f"{name_some(from_fit)} is known for the cells that the model was fitted to, and "
                "these are others. Project the model on them first, and compare with the result."
            )
    is_measure = named[0] not in cells and pd.api.types.is_numeric_dtype(table[named[0]])
    if is_measure and question.continuous is None:
        question = replace(question, continuous=True)
    return table, question


def _centres(store: CellStore) -> Floats:
    """(cells, 2): the median x and y of each cell's molecules; NaN if the cell is skipped."""
    centres = np.full((len(store.cells), 2), np.nan)
    parts = map_blocks(_block_centres, store, range(len(store.plan)), "Locating cells")
    for rows, own in chain.from_iterable(parts):
        centres[rows] = own
    return centres


def _block_centres(points: CellPoints) -> list[tuple[Codes, Floats]]:
    places = pd.DataFrame({"x": points.x, "y": points.y})
    by_cell = places.groupby(np.arange(len(points.cells)).repeat(points.counts))
    return [(points.cells, by_cell.median().to_numpy())]


@dataclass(frozen=True)
class _GeneResults:
    table: pd.DataFrame
    weights: Floats  # (genes, groups, factors)
    shared_weights: Floats
    molecules: Floats  # (genes, units)
    notes: list[str]
    cautions: list[str]


def _test_genes(measured: "_Measured", units: Units) -> _GeneResults:
    shifts = measured.shifts
    noise = Noise.of(shifts, measured.weights, units)
    tested = noise.only_in(well_covered(shifts.molecules, units))
    found = regress(shifts.values, tested, measured.bias_variance, units)
    pair = clearest_difference(shifts.values, tested.at(found.variation)[0], found.effects, units)
    shares = measured.as_shares(np.stack([pair.reference_mean, pair.group_mean], axis=1))
    table = _gene_table(
        measured.genes,
        found.p_values,
        pd.DataFrame(shares[:, 1] - shares[:, 0], columns=measured.factors),
        (pair.group, pair.reference),
        shifts.molecules,
        units,
    )
    notes = [*measured.blend_notes(), *measured.absence_notes(units)]
    if untested := table["p_value"].isna().sum():
        notes.append(
            f"Genes not tested, as no two groups have {LEAST_MOLECULES} of their molecules each: "
            f"{untested:,}."
        )
    if n_moved := np.count_nonzero(pair.reference > 0):
        notes.append(
            f"Genes with too few molecules in {units.groups[0]!r}, whose shifts are against the "
            f"next group instead: {n_moved:,}."
        )
    return _GeneResults(
        table=table,
        weights=measured.as_shares(shrunk_means(shifts.values, noise, found.variation, units)),
        shared_weights=measured.on_factors(measured.weights),
        molecules=shifts.molecules,
        notes=notes,
        cautions=measured.unseen_notes(units),
    )


def _untested_genes(
    genes: pd.Index, factors: pd.Index, molecules: Floats, units: Units
) -> _GeneResults:
    """What a model of one factor can say."""
    unknown, no_group = np.full(len(genes), np.nan), np.full(len(genes), -1)
    shifts = pd.DataFrame(unknown, columns=factors)
    return _GeneResults(
        table=_gene_table(genes, unknown, shifts, (no_group, no_group), molecules, units),
        weights=np.ones((len(genes), len(units.groups), 1)),
        shared_weights=np.ones((len(genes), 1)),
        molecules=molecules,
        notes=[],
        cautions=[f"Only the change that all genes share was tested. {_ONE_FACTOR}"],
    )


def _gene_table(
    genes: pd.Index,
    p_values: Floats,
    shifts: pd.DataFrame,
    pair: tuple[Codes, Codes],
    molecules: Floats,
    units: Units,
) -> pd.DataFrame:
    columns = {
        "gene": genes,
        "p_value": p_values,
        "q_value": benjamini_hochberg(p_values),
        **dict(shifts.add_prefix("shift_").items()),
        "group": units.labels(pair[0]),
        "reference": units.labels(np.maximum(pair[1], 0)),
        "molecules": molecules.sum(axis=1).astype(int),
        "unit": units.replicate or "cell",
    }
    return pd.DataFrame(columns)


@dataclass(frozen=True)
class _Measured:
    """Shifts among the factors that are `kept`, about the `weights` on those."""

    shifts: Shifts
    bias_variance: Floats
    absences: Absences
    weights: Floats
    kept: Codes
    factors: pd.Index  # all of the model's
    genes: pd.Index

    def on_factors(self, values: Floats) -> Floats:
        """Values on the kept factors, with 0 for the rest."""
        return values @ np.eye(len(self.factors))[self.kept]

    def as_shares(self, shifts: Floats) -> Floats:
        """Shifts (genes, any, contrasts) as weights, cut back to where none is negative."""
        shares = np.maximum(self.weights[:, None] + shifts @ contrasts(len(self.kept)), 0)
        return self.on_factors(shares / shares.sum(axis=2, keepdims=True))

    def shares(self, rows: pd.Index) -> pd.DataFrame:
        shares = self.as_shares(self.shifts.values)
        shares[self.shifts.molecules == 0] = np.nan
        columns = pd.MultiIndex.from_product([self.factors, self.genes], names=["factor", "gene"])
        return pd.DataFrame(shares.transpose(1, 2, 0).reshape(len(rows), -1), rows, columns)

    def blend_notes(self) -> list[str]:
        blends = self.factors.delete(self.kept)
        if blends.empty:
            return []
        return [
            f"Only a blend of the other factors within each group: {', '.join(blends)}. Its "
            "weights were shared out among those, so that it hides no shift."
        ]

    def absence_notes(self, units: Units) -> list[str]:
        return [
            f"The pattern of {factor} is absent from group {groups}. Its genes' weights there "
            "were given to the factors that it copies."
            for factor, groups in self._named(self.absences.absent, units)
        ]

    def unseen_notes(self, units: Units) -> list[str]:
        return [
            f"The cells of group {groups} have too few molecules to show whether they have the "
            f"pattern of {factor}. A gene's shift to or from it may be missed."
            for factor, groups in self._named(self.absences.unseen, units)
        ]

    def _named(self, marks: NDArray[np.bool_], units: Units) -> list[tuple[str, str]]:
        """Each factor that is marked in any group, and those groups."""
        return [
            (factor, name_some(np.compress(own, units.groups)))
            for factor, own in zip(self.factors[self.kept], marks.T, strict=True)
            if own.any()
        ]


def _measure(
    store: CellStore,
    params: GlobalParams,
    factors: pd.Index,
    of_cell: Codes,
    group: Codes,
    totals: Totals | None,
) -> _Measured | None:
    """The genes' shifts, or None if there is one factor. The same pass adds to the `totals`."""
    imaging = learning_blocks(store)[0]

    def block_sums(params: GlobalParams, totals: Totals | None) -> Iterator[BlockSums]:
        measure = partial(_sum_block, imaging, params, of_cell, len(group), totals is not None)
        parts = map_blocks(measure, store, range(len(store.plan)), "Measuring shifts in cells")
        for of_genes, of_measures in chain.from_iterable(parts):
            if totals is not None:
                totals.add(of_measures)
            yield from of_genes

    def one_pass(params: GlobalParams, totals: Totals | None = None) -> Shifts:
        n_genes, n_factors = params.weights.shape
        return estimate_shifts(block_sums(params, totals), n_genes, len(group), n_factors - 1)

    if len(factors) == 1:
        list(block_sums(params, totals))
        return None
    shifts = one_pass(params, totals)
    params, kept = without_blends(params, *shifts.factor_covariances(group))
    if len(kept) < len(factors):
        shifts = one_pass(params)
    n_cells = np.bincount(of_cell[of_cell >= 0], minlength=len(group))
    absences = find_absences(shifts, params.weights, group, n_cells)
    shifts = discount(shifts, params.weights, group, absences)
    shifts, bias_variance = anchored(shifts, params.weights, group, absences.merging())
    return _Measured(shifts, bias_variance, absences, params.weights, kept, factors, store.genes)


def _sum_block(
    imaging: Imaging,
    params: GlobalParams,
    of_cell: Codes,
    n_units: int,
    with_measures: bool,
    points: CellPoints,
) -> list[tuple[list[BlockSums], list[MeasureSums]]]:
    used = of_cell[points.cells] >= 0
    if not used.any():
        return []
    block = prepare_block(points if used.all() else points.of_cells(used), imaging)
    if block is None:
        return []
    unit = of_cell[block.cells]
    of_genes = [sum_block(block, params, unit, n_units)] if params.weights.shape[1] > 1 else []
    return [(of_genes, sum_measures(points, block, unit, n_units) if with_measures else [])]


def _group_table(units: Units, molecules: Floats) -> pd.DataFrame:
    columns = {
        "samples": np.bincount(units.group),
        "cells": np.bincount(units.group[units.of_cell[units.of_cell >= 0]]),
        "molecules": (molecules.sum(axis=0) @ units.members).astype(int),
    }
    table = pd.DataFrame(columns)
    return table.drop(columns="samples") if units.replicate is None else table
