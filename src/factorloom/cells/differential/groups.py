"""The design of a comparison: its groups, its units and their covariates, checked and encoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial import KDTree

from factorloom.cells.arrays import Floats
from factorloom.errors import InputError, name_some
from factorloom.io.studies.columns import find_columns, one_spelling, typed
from factorloom.labels import NO_LABEL, label_text
from factorloom.studies.design import Design, distinct_labels

Codes = NDArray[np.intp]

MOST_GROUPS = 100
# Fewer distinct numbers than this are codes for groups, however they are spread.
LEAST_CONTINUOUS = 5
# Where cells are the unit, like cells are pooled into about this many units at most.
MOST_POOLS, MOST_HALVINGS = 256, 6
# Along a continuous predictor the pools are patches of the slide. They must be wide for their
# errors to be independent, and with 32 a t-test is already within 4% of a normal one.
MOST_PATCHES = 32
DISTANCE_TO = "distance_to:"
_BY_CELL = 'give replicate="cell" to make cells the unit'
_CELLS_ARE_THE_UNIT = (
    "Cells are the unit: the p-values say whether these cells differ, and not whether those of "
    "other samples would."
)


@dataclass(frozen=True)
class Question:
    """The arguments of `FISHFactor.compare` that set its design."""

    by: str
    replicate: str | None = None
    covariates: Sequence[str] = ()
    reference: object = None
    continuous: bool | None = None

    @property
    def distances(self) -> list[str]:
        """The names that ask for a distance to other cells."""
        listed = isinstance(self.covariates, list | tuple | pd.Index)
        names = [self.by, *(self.covariates if listed else [self.covariates])]
        return [name for name in names if isinstance(name, str) and name.startswith(DISTANCE_TO)]

    def columns(self, cells: pd.DataFrame) -> list[str]:
        """The column that `by` means, and then those of the covariates."""
        by = _one_column(self.by, cells, "the groups")
        return [by, *_columns(self.covariates, cells, "the covariates")]


@dataclass(frozen=True)
class Predictor:
    """A continuous predictor. Its groups are its lower and its upper half."""

    ends: Floats  # its mean in each half
    scaled: Floats  # each unit's mean, on a scale on which the ends are 0 and 1
    centres: Floats | None  # (units, 2), where the units are patches of the slide


@dataclass(frozen=True)
class Units:
    """What counts as one observation: a sample's cells of one group, or else a pool of cells."""

    by: str
    replicate: str | None  # None if cells are the unit
    groups: list[str]  # the reference comes first
    of_cell: Codes  # for each cell of the table; -1 if it is left out
    samples: pd.Index  # for each unit
    group: Codes  # for each unit
    stratum: Codes  # rising; each has a mean of its own: a sample if they are paired, or else all
    covariates: Floats  # (units, columns)
    predictor: Predictor | None
    notes: list[str]
    cautions: list[str]

    @property
    def members(self) -> sparse.csr_array:
        return indicators(self.group)

    def labels(self, group: Codes) -> pd.Series:
        """Groups by name, or a predictor's halves by their means. -1 stands for none."""
        names = self.groups if self.predictor is None else self.predictor.ends
        return pd.Series(names).reindex(group).reset_index(drop=True)


def indicators(codes: Codes) -> sparse.csr_array:
    """(rows, distinct codes): 1 where the row has the code."""
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def find_units(
    cells: pd.DataFrame,
    usable: NDArray[np.int64],
    question: Question,
    centres: Callable[[], Floats],
) -> Units:
    """The units among the `usable` rows of a table of cells, whose x and y `centres` finds."""
    by, *covariates = question.columns(cells)
    notes: list[str] = []
    cells = cells.reset_index(drop=True)
    table = _read_columns(cells.iloc[np.sort(usable)], [by, *covariates], notes)
    table = _without_gaps(table, by, notes)
    replicate, continuous = _unit_and_scale(table[by], cells, question, notes)
    if question.replicate is None and replicate in covariates:
        covariates.remove(replicate)  # as the unit, it is adjusted for already
    for name, role in ((by, "groups"), (replicate, "replicates")):
        if name in covariates:
            raise InputError(f"{name!r} names the {role}. Leave it out of the covariates.")
    if replicate is not None:
        table[replicate] = _labels(cells[replicate])[table.index]
    for name in covariates if replicate is None else [replicate]:
        table = _without_gaps(table, name, notes)
    rows = table.index.to_numpy()

    values = _numbers(table[by]) if continuous and table[by].nunique() > 1 else None
    if values is None:
        group, groups = _groups(table[by], question.reference)
    else:
        owner = rows if replicate is None else distinct_labels(table[replicate])[0]
        group, groups = _halves(values, owner), ["low", "high"]

    places = None
    if replicate is not None:
        sample, samples = distinct_labels(table[replicate])
        table = table.set_axis(pd.Index(samples, dtype=object)[sample])
    elif values is None:
        sample, samples = _pools(table[covariates], [], group, MOST_POOLS)
    else:
        places = _places(centres()[rows], cells["sample"].iloc[rows])
        most = MOST_PATCHES * (1 + len(covariates))
        sample, samples = _pools(table[covariates], list(places.T), group, most)
    found, unit = np.unique(sample * len(groups) + group, return_inverse=True)
    predictor = None if values is None else _predictor(values, unit, group, places)
    sample, group = np.divmod(found, len(groups))
    of_cell = np.full(len(cells), -1)
    of_cell[rows] = unit

    n_spanning = int(np.count_nonzero(np.bincount(sample) > 1))
    paired = n_spanning >= max(len(samples) / 2, 2)
    stratum = sample if paired else np.zeros_like(sample)
    design, encoded = _encode(table[covariates], unit, stratum, notes)
    units = Units(
        by=by,
        replicate=replicate,
        groups=groups,
        of_cell=of_cell,
        samples=pd.Index(samples, name=replicate)[sample],
        group=group,
        stratum=stratum,
        covariates=encoded,
        predictor=predictor,
        notes=[*_unit_notes(by, replicate, paired, n_spanning, predictor), *notes],
        cautions=[] if replicate else [_CELLS_ARE_THE_UNIT],
    )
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


def distances_to(name: str, cells: pd.DataFrame, centres: Floats) -> Floats:
    """From each cell's centre to that of the nearest cell of a type, in the same sample.

    `name` is distance_to:TYPE or distance_to:COLUMN=TYPE. The type's own cells get NaN, as do
    those of a sample that lacks it.
    """
    is_target = _cells_named(name.removeprefix(DISTANCE_TO), cells)
    located = np.isfinite(centres[:, 0])
    distances = np.full(len(cells), np.nan)
    samples = pd.factorize(cells["sample"])[0]
    for rows in cells.groupby(samples).indices.values():
        targets, others = (rows[located[rows] & (is_target[rows] == own)] for own in (True, False))
        if len(targets):
            distances[others] = KDTree(centres[targets]).query(centres[others])[0]
    return distances


def _cells_named(text: str, cells: pd.DataFrame) -> NDArray[np.bool_]:
    """Whether each cell is of TYPE, in the one column that has it, or meets COLUMN=TYPE."""
    column, _, label = text.partition("=") if "=" in text else ("", "", text)
    names = [_one_column(column, cells, "the distance")] if column else list(cells)
    found = {}
    for name in names:
        if column or not pd.api.types.is_float_dtype(cells[name]):
            codes, labels = pd.factorize(cells[name])
            alike = [at for at, own in enumerate(labels) if label_text(own) == label_text(label)]
            if alike:
                found[name] = np.isin(codes, alike)
    if not found:
        raise InputError(
            f"No cell has {label!r} in {name_some(names, 12)}, so there is no distance to it."
        )
    if len(found) > 1:
        raise InputError(
            f"{label!r} stands in the columns {name_some(list(found))}. Name one, as in "
            f"{DISTANCE_TO}{next(iter(found))}={label}."
        )
    return next(iter(found.values()))


def _read_columns(cells: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """The column of groups, and after it the covariates, in which text may spell numbers."""
    table = pd.DataFrame({name: _labels(cells[name]) for name in names})
    for name in names[1:]:
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = typed(table[[name]])
    for name in table:
        if pd.api.types.infer_dtype(table[name]) == "string":
            table[name] = one_spelling(table[name], notes, notes)
    return table


def _without_gaps(table: pd.DataFrame, name: str, notes: list[str]) -> pd.DataFrame:
    lacking = table[name].isna().to_numpy()
    if lacking.any():
        notes.append(f"Cells left out because they have no {name!r}: {lacking.sum():,}.")
    return table[~lacking].copy()


def _unit_and_scale(
    by: pd.Series, cells: pd.DataFrame, question: Question, notes: list[str]
) -> tuple[str | None, bool]:
    """The column of samples, or None if cells are the unit; and whether `by` is continuous."""
    wanted = "sample" if question.replicate is None else question.replicate
    if isinstance(wanted, str) and wanted == "cell":
        return None, _is_continuous(by, by.index.to_series(), question, notes)
    replicate = _one_column(wanted, cells, "the replicates")
    samples = _labels(cells[replicate])[by.index]
    continuous = _is_continuous(by, samples, question, notes)
    if question.replicate is not None:
        return replicate, continuous
    most = samples.nunique() if continuous else samples.groupby(by, observed=True).nunique().max()
    return replicate if most > 1 else None, continuous


def _numbers(column: pd.Series) -> Floats | None:
    """The column as numbers, if all its values are finite numbers or spell them."""
    codes, labels = pd.factorize(column)
    numbers = pd.to_numeric(pd.Series(np.asarray(labels, object)), errors="coerce")
    values = numbers.to_numpy(float, na_value=np.nan)
    return values[codes] if np.isfinite(values).all() else None


def _is_continuous(by: pd.Series, units: pd.Series, question: Question, notes: list[str]) -> bool:
    """As the question says, or else unless the numbers are codes. `units` labels each cell."""
    values = _numbers(by)
    if question.continuous and values is None:
        raise InputError(f"Column {by.name!r} cannot be continuous, as it is not all numbers.")
    if question.continuous and question.reference is not None:
        raise InputError("A continuous predictor has no reference. Leave that out.")
    if question.continuous is not None:
        return question.continuous
    if values is None or question.reference is not None or by.name in ("sample", units.name):
        return False
    distinct = np.unique(values)
    by_unit = by.groupby(units, observed=True).nunique()
    n_values = len(by_unit) if by_unit.max() == 1 else len(by)
    # Codes are whole numbers, and each stands for two units or more on average.
    are_codes = (distinct % 1 == 0).all() and len(distinct) <= min(n_values / 2, MOST_GROUPS)
    if len(distinct) >= LEAST_CONTINUOUS and not are_codes:
        notes.append(
            f"The numbers of {by.name!r} were taken as continuous. Give continuous=False if they "
            "stand for groups."
        )
        return True
    if len(distinct) > 2:
        notes.append(
            f"The {len(distinct)} numbers of {by.name!r} were taken as groups. Give "
            "continuous=True to test for a slope."
        )
    return False


def _halves(values: Floats, owner: Codes) -> Codes:
    """1 for the upper half of the values, and else 0: in each sample, if they vary there."""
    by_owner = pd.Series(values).groupby(owner)
    means = by_owner.first()
    among_owners = (means.rank() > (len(means) + 1) / 2).loc[owner].to_numpy()
    within = by_owner.rank() > (by_owner.transform("size") + 1) / 2
    return np.where(by_owner.transform("nunique") > 1, within, among_owners).astype(np.intp)


def _predictor(values: Floats, unit: Codes, half: Codes, places: Floats | None) -> Predictor:
    low, high = ends = np.bincount(half, values) / np.bincount(half)
    sizes = np.bincount(unit)
    scaled = (np.bincount(unit, values) / sizes - low) / (high - low)
    centres = None if places is None else indicators(unit).T @ places / sizes[:, None]
    return Predictor(ends, scaled, centres)


def _places(centres: Floats, samples: pd.Series) -> Floats:
    """The cells' x and y, with the samples side by side along x."""
    x, y = (centres - centres.min(axis=0)).T
    number = pd.factorize(samples, sort=True)[0]
    return np.column_stack([x + 2 * x.max() * number, y])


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
            f"{MOST_GROUPS} groups. Compare fewer at a time."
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


def _pools(
    covariates: pd.DataFrame, axes: list[Floats], group: Codes, most: int
) -> tuple[Codes, list[int]]:
    """Halve each kind of cell again and again: by `axes` and numeric covariates, or at random.

    Pools of independent cells are independent, so the test is one of cells, in bounded memory.
    """
    pool, measures = group, list(axes)
    for _, column in covariates.items():
        if pd.api.types.is_numeric_dtype(column) and column.nunique() > 2:
            measures.append(column.to_numpy(float))
        else:
            pool = pd.factorize(pool * len(pool) + pd.factorize(column)[0])[0]
    order = np.random.default_rng(0).permutation(len(pool))
    for turn in range(int(np.clip(np.log2(most / (pool.max() + 1)), 1, MOST_HALVINGS))):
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
    remedy = "" if units.replicate is None else f", or {_BY_CELL}"
    if n_units == len(units.groups):
        raise InputError(
            f"Each group of {units.by!r} has only one {unit}, so nothing shows how much they vary "
            f"within a group. Add more{remedy}."
        )
    if units.predictor is not None:
        _check_predictor(units, units.predictor, design, remedy)
        return
    groups = pd.Series(units.groups, name=units.by).take(units.group)
    design.check_confounding(units.covariates, groups)
    columns = np.hstack([units.members.toarray()[:, 1:], units.covariates])
    if n_strata > 1:
        within = columns - pd.DataFrame(columns).groupby(units.stratum).transform("mean").to_numpy()
        n_contrasts = len(units.groups) - 1
        if np.linalg.matrix_rank(within[:, :n_contrasts]) < n_contrasts:
            raise InputError(
                f"Most values of {units.replicate!r} are paired across groups, but some groups of "
                f"{units.by!r} share none with the others. Compare those in a run of their "
                f"own{remedy}."
            )
        whole = Design({units.by: units.groups, **design.levels})
        whole.check_confounding(columns, units.samples.to_series())
    _check_freedom(n_strata + columns.shape[1], n_units, remedy)


def _check_predictor(units: Units, predictor: Predictor, design: Design, remedy: str) -> None:
    columns = np.column_stack([predictor.scaled, units.covariates])
    _check_freedom(units.stratum[-1] + 1 + columns.shape[1], len(columns), remedy)
    pairs = units.samples.to_series() if units.stratum.any() else None
    Design({units.by: None, **design.levels}).check_confounding(columns, pairs)


def _check_freedom(n_parameters: int, n_units: int, remedy: str) -> None:
    if n_units <= n_parameters:
        raise InputError(
            f"The groups and covariates take {n_parameters} parameters, and there are only "
            f"{n_units} samples. Use fewer covariates{remedy}."
        )


def _unit_notes(
    by: str, replicate: str | None, paired: bool, n_spanning: int, predictor: Predictor | None
) -> list[str]:
    notes = [] if replicate is None else [f"Samples ({replicate!r}) are the unit."]
    if predictor is not None:
        low, high = predictor.ends
        notes.append(
            f"The test is of a slope in {by!r}{' within each sample' if paired else ''}. Shifts "
            f"are along it from {low:.4g} to {high:.4g}, the means of its lower and upper half."
        )
        return notes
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
