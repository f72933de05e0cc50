"""What differs between groups of cells: from molecules to labelled tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from factorloom.cells.arrays import Floats
from factorloom.cells.differential.groups import Codes, Units, find_samples, find_units
from factorloom.cells.differential.moderated import Noise, regress, shrunk_means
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


@dataclass(frozen=True)
class Comparison:
    """All that one comparison finds.

    Attributes
    ----------
    table : what `FISHFactor.compare` returns.
    weights : what `FISHFactor.group_weights` returns.
    shared_weights : those that they are shrunk to: the model's, unless a factor is a mere blend.
    shares : (sample, group) x (factor, gene), not shrunk; None without replicates.
    groups : each group's samples, cells and molecules. The reference comes first.
    notes : sentences on the design, and on what was left out.
    cautions : what could mislead a reader who saw only the table.
    """

    table: pd.DataFrame
    weights: pd.DataFrame
    shared_weights: pd.DataFrame
    shares: pd.DataFrame | None
    groups: pd.DataFrame
    notes: list[str]
    cautions: list[str]


def compare_groups(
    store: CellStore,
    params: GlobalParams,
    factors: pd.Index,
    by: str,
    replicate: str | None,
    covariates: Sequence[str],
    reference: object,
) -> Comparison:
    units = find_units(store.cells, store.plan.order, by, replicate, covariates, reference)
    measured = _measure(store, params, factors, units.of_cell, units.group)
    shifts, basis = measured.shifts, measured.on_factors(contrasts(len(measured.kept)))
    noise = Noise.of(shifts, measured.weights, units)
    found = regress(shifts.values, noise, measured.bias_variance, units)
    if np.isnan(found.p_values).all():
        raise InputError(
            f"No gene has molecules in enough samples of two groups of {units.by!r} to be tested. "
            "Check the groups, and that they were measured with the same genes."
        )
    molecules = shifts.molecules @ units.indicators

    # The reference is the same for every gene, so that signs mean the same.
    farthest = np.nan_to_num((found.effects**2).sum(axis=2), nan=-1).argmax(axis=1)
    effect = found.effects[np.arange(len(farthest)), farthest] @ basis
    table = pd.DataFrame(
        {
            "gene": store.genes,
            "p_value": found.p_values,
            "q_value": benjamini_hochberg(found.p_values),
            **dict(zip("shift_" + factors, effect.T, strict=True)),
            "group": np.where(np.isnan(effect[:, 0]), None, np.take(units.groups, farthest + 1)),
            "reference": units.groups[0],
            "molecules": molecules.sum(axis=1).astype(int),
            "unit": units.replicate or "cell",
        }
    )
    notes = [*units.notes, *measured.blend_notes(), *measured.absence_notes(units)]
    cautions = measured.unseen_notes(units)
    if units.replicate is None:
        cautions.insert(0, notes.pop(0))
    if untested := table["p_value"].isna().sum():
        notes.append(f"Genes not tested, as too few groups have their molecules: {untested:,}.")
    notes += store.notes
    table.attrs.update(unit=units.replicate or "cell", notes=cautions + notes)

    weights = measured.as_shares(shrunk_means(shifts.values, noise, found.variation, units))
    rows = pd.MultiIndex.from_product([units.groups, store.genes], names=[units.by, "gene"])
    shares = None
    if units.replicate is not None:
        names = [units.samples, pd.Index(units.groups, name=units.by)[units.group]]
        shares = measured.shares(pd.MultiIndex.from_arrays(names))
    return Comparison(
        table,
        pd.DataFrame(weights.swapaxes(0, 1).reshape(len(rows), -1), rows, factors),
        pd.DataFrame(measured.on_factors(measured.weights), store.genes, factors),
        shares,
        _group_table(units, molecules.sum(axis=0)),
        notes,
        cautions,
    )


def shares_by_sample(
    store: CellStore, params: GlobalParams, factors: pd.Index, by: str
) -> pd.DataFrame:
    """Samples x (factor, gene)."""
    of_cell, names = find_samples(store.cells, store.plan.order, by)
    measured = _measure(store, params, factors, of_cell, np.arange(len(names)))
    shares = measured.shares(names)
    shares.attrs["notes"] = measured.blend_notes()
    return shares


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
    store: CellStore, params: GlobalParams, factors: pd.Index, of_cell: Codes, group: Codes
) -> _Measured:
    if len(factors) == 1:
        raise InputError(
            "The model has one factor, so all genes have the same weights in every group. To look "
            "for differences all the same, fit it with two factors or more."
        )
    imaging = learning_blocks(store)[0]

    def one_pass(params: GlobalParams) -> Shifts:
        n_genes, n_factors = params.weights.shape
        measure = partial(_sum_block, imaging, params, of_cell, len(group))
        parts = map_blocks(measure, store, range(len(store.plan)), "Measuring shifts in cells")
        return estimate_shifts(chain.from_iterable(parts), n_genes, len(group), n_factors - 1)

    shifts = one_pass(params)
    params, kept = without_blends(params, *shifts.factor_covariances(group))
    if len(kept) < len(factors):
        shifts = one_pass(params)
    n_cells = np.bincount(of_cell[of_cell >= 0], minlength=len(group))
    absences = find_absences(shifts, params.weights, group, n_cells)
    shifts = discount(shifts, params.weights, group, absences)
    shifts, bias_variance = anchored(shifts, params.weights, group, absences.merging())
    return _Measured(shifts, bias_variance, absences, params.weights, kept, factors, store.genes)


def _sum_block(
    imaging: Imaging, params: GlobalParams, of_cell: Codes, n_units: int, points: CellPoints
) -> list[BlockSums]:
    used = of_cell[points.cells] >= 0
    if not used.any():
        return []
    block = prepare_block(points if used.all() else points.of_cells(used), imaging)
    return [] if block is None else [sum_block(block, params, of_cell[block.cells], n_units)]


def _group_table(units: Units, molecules: Floats) -> pd.DataFrame:
    columns = {
        "samples": np.bincount(units.group),
        "cells": np.bincount(units.group[units.of_cell[units.of_cell >= 0]]),
        "molecules": molecules.astype(int),
    }
    table = pd.DataFrame(columns, pd.Index(units.groups, name=units.by))
    return table.drop(columns="samples") if units.replicate is None else table
