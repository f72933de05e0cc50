"""The design of a comparison: its groups, its units and their covariates, checked and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from factorloom.cells.arrays import Floats
from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import find_columns, one_spelling, typed
from factorloom.labels import NO_LABEL, label_text
from factorloom.studies.design import Design, distinct_labels

Codes = NDArray[np.intp]

MOST_GROUPS = 100
# Without replicates, like cells are pooled at random into about this many units at most.
MOST_POOLS, MOST_HALVINGS = 256, 6


@dataclass(frozen=True)
class Units:
    """What counts as one observation: a sample's cells of one group, or else a pool of cells."""

    by: str
    replicate: str | None
    groups: list[str]  # the reference comes first
    of_cell: Codes  # for each cell of the table; -1 if it is left out
    samples: pd.Index  # for each unit
    group: Codes  # for each unit
    stratum: Codes  # rising; each has a mean of its own: a sample if they are paired, or else all
    covariates: Floats  # (units, columns)
    notes: list[str]

    @property
    def indicators(self) -> Floats:
        """(units, groups)"""
        return np.eye(len(self.groups))[self.group]


def find_units(
    cells: pd.DataFrame,
    usable: NDArray[np.int64],
    by: str,
    replicate: str | None,
    covariates: Sequence[str],
    reference: object = None,
) -> Units:
    """The units among the `usable` rows of a table of cells."""
    by = _one_column(by, cells, "the groups")
    if replicate is not None:
        is_cell = isinstance(replicate, str) and replicate == "cell"
        replicate = None if is_cell else _one_column(replicate, cells, "the replicates")
    covariates = _columns(covariates, cells, "the covariates")
    for name, role in ((by, "groups"), (replicate, "replicates")):
        if name in covariates:
            raise InputError(f"{name!r} names the {role}. Leave it out of the covariates.")
    rows = np.sort(usable)
    notes: list[str] = []
    table = pd.DataFrame({name: _labels(cells[name].iloc[rows]) for name in (by, replicate or by)})
    for name in covariates:
        table[name] = _labels(cells[name].iloc[rows])
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = typed(table[[name]])
    for name in (by, *covariates):
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = one_spelling(table[name], notes, notes)
    for name in [by, *covariates] if replicate is None else [by, replicate]:
        if (lacking := table[name].isna().to_numpy()).any():
            notes.append(f"Cells left out because they have no {name!r}: {lacking.sum():,}.")
            rows, table = rows[~lacking], table[~lacking]
    group, groups = _groups(table[by], reference)

    if replicate is None:
        sample, samples = _pools(table[covariates], group)
    else:
        sample, samples = distinct_labels(table[replicate])
        table = table.set_axis(pd.Index(samples, dtype=object)[sample])
    found, unit = np.unique(sample * len(groups) + group, return_inverse=True)
    sample, group = np.divmod(found, len(groups))
    of_cell = np.full(len(cells), -1)
    of_cell[rows] = unit

    n_spanning = int(np.count_nonzero(np.bincount(sample) > 1))
    paired = n_spanning >= max(len(samples) / 2, 2)
    stratum = sample if paired else np.zeros_like(sample)
    design, encoded = _encode(table[covariates], unit, stratum, notes)
    names = pd.Index(samples, name=replicate)[sample]
    notes = [*_unit_notes(by, replicate, paired, n_spanning, cells), *notes]
    units = Units(by, replicate, groups, of_cell, names, group, stratum, encoded, notes)
    _check(units, design)
    return units


def find_samples(cells: pd.DataFrame, usable: NDArray[np.int64], by: str) -> tuple[Codes, pd.Index]:
    """Each cell's sample, or -1 if it has none, and the samples' names."""
    labels = _labels(cells[_one_column(by, cells, "the samples")])
    rows = usable[labels.iloc[usable].notna().to_numpy()]
    of_cell = np.full(len(cells), -1)
    of_cell[rows], names = distinct_labels(labels.iloc[rows])
    if not names:
        raise InputError(f"No cell has a value of {labels.name!r}.")
    return of_cell, pd.Index(names, name=labels.name)


def _labels(column: pd.Series) -> pd.Series:
    return column.mask(column.astype(object).isin(NO_LABEL))


def _columns(wanted: Sequence[str], cells: pd.DataFrame, role: str) -> list[str]:
    if not isinstance(wanted, str | list | tuple | pd.Index):
        raise InputError(f"Give {role} by the names of columns, not as {type(wanted).__name__}.")
    try:
        return find_columns(wanted, list(cells.columns), role)
    except InputError as error:
        raise InputError(
            f"{error} It must have one value in each cell, and stand in the table of molecules or "
            "in a sheet of cells."
        ) from None


def _one_column(name: str, cells: pd.DataFrame, role: str) -> str:
    found = _columns(name, cells, role)
    if len(found) != 1:
        raise InputError(f"Name one column for {role}, not {name!r}.")
    return found[0]


def _groups(labels: pd.Series, reference: object) -> tuple[Codes, list[str]]:
    codes, found = distinct_labels(labels)
    groups = [label_text(label) for label in found]
    if len(groups) < 2:
        has = f"only the group {name_some(groups)}" if groups else "no group"
        raise InputError(f"Column {labels.name!r} has {has}. A comparison needs two or more.")
    if len(groups) > MOST_GROUPS:
        raise InputError(
            f"Column {labels.name!r} has {len(groups):,} different values, and the limit is "
            f"{MOST_GROUPS} groups. If it is a measurement, cut it into a few classes."
        )
    numbers = pd.to_numeric(pd.Series(groups, groups), errors="coerce")
    ordered = groups if numbers.hasnans else list(numbers.sort_values(kind="stable").index)
    first = ordered[0] if reference is None else label_text(reference)
    if first not in groups:
        raise InputError(
            f"The reference {first!r} is no group of {labels.name!r}. "
            f"There are {name_some(groups, 12)}."
        )
    ordered = sorted(ordered, key=lambda name: name != first)
    return np.array([ordered.index(name) for name in groups])[codes], ordered


def _pools(covariates: pd.DataFrame, group: Codes) -> tuple[Codes, list[int]]:
    """Halve each kind of cell again and again: by its numeric covariates in turn, or at random.

    Pools of independent cells are independent, so the test is one of cells, in bounded memory.
    """
    pool, measures = group, []
    for _, column in covariates.items():
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            measures.append(column.to_numpy(float))
        else:
            pool = pd.factorize(pool * len(pool) + pd.factorize(column)[0])[0]
    order = np.random.default_rng(0).permutation(len(pool))
    for turn in range(int(np.clip(np.log2(MOST_POOLS / (pool.max() + 1)), 1, MOST_HALVINGS))):
        values = measures[turn % len(measures)][order] if measures else np.zeros(len(pool))
        place = pd.Series(values, order).groupby(pool[order]).rank(method="first", pct=True)
        pool = 2 * pool + (place.sort_index().to_numpy() > 0.5)
    pool = pd.factorize(pool)[0]
    return pool, list(range(pool.max() + 1))


def _encode(
    covariates: pd.DataFrame, unit: Codes, stratum: Codes, notes: list[str]
) -> tuple[Design, Floats]:
    """Each unit's mean of the encoded covariates, without those that pairing takes care of."""
    if stratum.any():
        fixed = [
            name for name, n in covariates.groupby(stratum[unit]).nunique().items() if n.max() < 2
        ]
        if fixed:
            notes.append(f"The pairing already adjusts for {name_some(fixed)}.")
        covariates = covariates.drop(columns=fixed)
    design = Design.learn(covariates)
    means = sparse.csr_array((1 / np.bincount(unit)[unit], (unit, np.arange(len(unit)))))
    encoded = means @ design.encode(covariates)
    flat = np.ptp(encoded, axis=0) <= 1e-9 * np.abs(encoded).max(axis=0)
    if even := list(dict.fromkeys(np.compress(flat, design.sources))):
        raise InputError(
            f"Covariate {name_some(even)} has the same mean in every sample, so there is nothing "
            "to adjust for. Leave it out, or compare the cells of one of its values at a time."
        )
    return design, encoded


def _check(units: Units, design: Design) -> None:
    """Refuse a design that leaves no freedom, or in which the groups cannot be told apart."""
    n_strata, n_units = units.stratum[-1] + 1, len(units.group)
    unit = "cell" if units.replicate is None else f"value of {units.replicate!r}"
    if n_units == len(units.groups):
        remedy = " Add samples, or leave out the replicates to make cells the unit."
        raise InputError(
            f"Each group of {units.by!r} has only one {unit}, so nothing shows how much they vary "
            f"within a group.{remedy if units.replicate is not None else ''}"
        )
    groups = pd.Series(units.groups, name=units.by).take(units.group)
    design.check_confounding(units.covariates, groups)
    columns = np.hstack([units.indicators[:, 1:], units.covariates])
    if n_strata > 1:
        within = columns - pd.DataFrame(columns).groupby(units.stratum).transform("mean").to_numpy()
        n_contrasts = len(units.groups) - 1
        if np.linalg.matrix_rank(within[:, :n_contrasts]) < n_contrasts:
            raise InputError(
                f"Most values of {units.replicate!r} are paired across groups, but some groups of "
                f"{units.by!r} share none with the others. Compare those in a run of their own."
            )
        whole = Design({units.by: units.groups, **design.levels})
        whole.check_confounding(columns, units.samples.to_series())
    if n_units <= n_strata + columns.shape[1]:
        raise InputError(
            f"The groups and covariates take {n_strata + columns.shape[1]} parameters, and there "
            f"are only {n_units} samples. Use fewer covariates."
        )


def _unit_notes(
    by: str, replicate: str | None, paired: bool, n_spanning: int, cells: pd.DataFrame
) -> list[str]:
    if replicate is None:
        advice = " Name the replicates to test that." if cells["sample"].nunique() > 1 else ""
        return [
            "Cells are the unit, as no replicates were named: the p-values say whether these "
            f"groups of cells differ, and not whether other samples would.{advice}"
        ]
    notes = [f"Samples ({replicate!r}) are the unit."]
    if paired:
        notes.append(
            f"{n_spanning} samples have cells in several groups of {by!r}, so the groups are "
            "compared within each sample. If the samples' names only start again in each group, "
            "give each a name of its own."
        )
    elif n_spanning:
        notes.append(
            f"Too few samples ({n_spanning}) have cells in several groups to pair them, so each "
            "of their groups counts as a sample."
        )
    return notes
