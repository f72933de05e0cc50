"""Opening molecules from any instrument's files or any table."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import EllipsisType
from typing import Any

from factorloom.errors import InputError
from factorloom.io.molecules import sources as inputs
from factorloom.io.molecules.cell_table import Sheet
from factorloom.io.molecules.stream import Molecules
from factorloom.io.tables.labels import chosen_labels


def read_molecules(
    source: Any,
    *,
    outlines: Any = None,
    cells: Any = None,
    columns: Mapping[str, str | None] | None = None,
    min_quality: float | EllipsisType | None = ...,
    keep_controls: bool | None = None,
    unassigned: Iterable[object] | None = None,
    trust_outlines: bool | None = None,
    file_names: str | None = None,
    encoding: str | None = None,
) -> Molecules:
    """Open molecules for reading. Only the first rows are read until more are asked for.

    Parameters
    ----------
    source : path, DataFrame, SpatialData or Molecules; or a list or {sample: source} of them
        A path is a Xenium, CosMx, MERSCOPE, Baysor or Proseg file or folder, a SpatialData store,
        or any table with `x`, `y`, `gene` and `cell`. Several inputs are several samples.
    outlines : optional
        Anything that `read_outlines` takes; for several inputs also a list or {sample: outlines}.
        By default those in the vendor's folder are used, and False does without. Where there is no
        cell column, molecules are assigned to the outline that they lie in.
    cells : path or DataFrame, optional
        A sheet with a row for each `cell`, or each `sample`, whose columns join `cell_table`.
    columns : {role: name}, optional
        Columns that are not found by their usual names. None as a name leaves the role unfilled.
    min_quality : float or None
        The lowest quality score (Xenium's `qv`) to keep; by default 20.
    keep_controls : bool
        Whether to keep negative control probes and blank barcodes.
    unassigned : labels
        Further ids that mean "in no cell". 0 or NA is judged by where it lies, unless -1 is given.
    trust_outlines : bool
        Assign by the outlines even if most molecules lie outside them.
    file_names : str, optional
        What the files' names tell, as in "{gene}", "{sample}_{gene}" or "{sample}/spots_{gene}".
    encoding : str, optional
        Of the molecules' and the sheet's text, such as "cp1250". By default it is detected.
    """
    filters: dict[str, Any] = {"keep_controls": keep_controls, "trust_outlines": trust_outlines}
    if (markers := chosen_labels(unassigned)) is not None:
        filters["unassigned"] = tuple(markers)
    filters = {name: value for name, value in filters.items() if value is not None}
    filters |= {} if min_quality is ... else {"min_quality": min_quality}
    sheet = None if cells is None else Sheet(cells, encoding)
    sources = []
    for name, item in _named(source):
        if not isinstance(item, Molecules):
            found = inputs.find_sources(item, columns or {}, encoding)
        elif columns or file_names or (encoding and not sheet):
            raise InputError("Give columns, file_names and encoding when first opening molecules.")
        elif item is source and outlines is None and not (sheet or filters):
            return source
        elif item.sheet and item is not source:
            raise InputError("Give the sheet of cells once, for all the inputs together.")
        else:
            found, sheet = item.sources, sheet or item.sheet
        for each in found:
            full = name if len(found) == 1 else f"{name}/{each.name}"
            naming: Any = {"name": full, "named_by_user": True} if name else {}
            sources.append(replace(each, **filters | naming))
    if not sources:
        raise InputError("No input was given.")
    paths = Counter(each.path.resolve() for each in sources if each.path)
    if repeated := [path for path, times in paths.items() if times > 1]:
        raise InputError(f"{repeated[0]} was given twice.")
    sources = inputs.with_distinct_names(inputs.join_files(sources, file_names, outlines))
    if outlines is not None:
        sources = inputs.attach_outlines(sources, outlines)
    for each in sources:
        if "cell" not in each.columns and each.outlines is None:
            raise each.lacks(
                "'cell'",
                "Name the column, as in columns={'cell': NAME}; or give outlines, by which "
                "molecules are then assigned; or, if all are of one cell, add such a column.",
            )
    return Molecules(sources, sheet)


def _named(given: Any, name: str = "") -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [pair for key, item in given.items() for pair in _named(item, str(key))]
    return [(name, item) for item in (given if isinstance(given, list | tuple) else [given])]
