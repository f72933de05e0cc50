"""Opening molecules from any instrument's files or any table."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorloom.errors import InputError, name_some
from factorloom.io.molecules.cell_table import Sheet
from factorloom.io.molecules.sources import (
    Filters,
    Source,
    attach_outlines,
    find_sources,
    with_distinct_names,
)
from factorloom.io.molecules.stream import Molecules
from factorloom.io.tables.labels import encode_labels


def read_molecules(
    source: Any,
    *,
    outlines: Any = None,
    cells: Any = None,
    columns: Mapping[str, str | None] | None = None,
    min_quality: float | None = 20,
    keep_controls: bool = False,
    unassigned: Iterable[object] = (),
    trust_outlines: bool = False,
) -> Molecules:
    """Open molecules for reading. Only headers are read until rows are asked for.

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
        The lowest quality score (Xenium's `qv`) to keep.
    keep_controls : bool
        Whether to keep negative control probes and blank barcodes.
    unassigned : labels
        Further cell ids that mean "in no cell", such as 0 where ids come from a label image.
    trust_outlines : bool
        Assign by the outlines even if most molecules lie outside them.

    Examples
    --------
    >>> molecules = read_molecules({"control": "run_1/", "treated": "run_2/"})  # doctest: +SKIP
    >>> molecules.to_pandas(), molecules.dropped  # doctest: +SKIP
    """
    sheet = None if cells is None else Sheet(cells)
    if isinstance(source, Molecules):
        if outlines is None and sheet is None:
            return source
        sources, sheet = source.sources, sheet or source.sheet
    else:
        _, markers = encode_labels([unassigned] if np.isscalar(unassigned) else list(unassigned))
        filters = Filters(min_quality, keep_controls, tuple(markers), trust_outlines)
        sources = _gather(source, columns or {}, filters)
    if outlines is not None:
        sources = attach_outlines(sources, outlines)
    for each in sources:
        if "cell" not in each.columns and each.outlines is None:
            raise InputError(
                f"{each.label} lacks the column 'cell'; it has "
                f"{name_some(filter(None, each.tables[0].names), 20)}. Name the column, as in "
                "columns={'cell': NAME}; or give outlines, by which molecules are then assigned; "
                "or, if all are of one cell, add a column 'cell' with one value."
            )
    return Molecules(sources, sheet)


def _gather(given: Any, columns: Mapping[str, str | None], filters: Filters) -> list[Source]:
    if isinstance(given, Mapping):
        named = [(str(name), item) for name, item in given.items()]
    else:
        named = [("", item) for item in (given if isinstance(given, list | tuple) else [given])]
    if not named:
        raise InputError("No input was given.")
    sources = []
    for name, item in named:
        if isinstance(item, Molecules):
            if item.sheet:
                raise InputError("Give the sheet of cells once, for all the inputs together.")
            found = item.sources
        else:
            found = [replace(source, filters=filters) for source in find_sources(item, columns)]
        for source in found:
            full = name if len(found) == 1 else f"{name}/{source.name}"
            sources.append(replace(source, name=full, named_by_user=True) if name else source)
    paths = [source.path.resolve() for source in sources if source.path]
    if repeated := [path for path, times in Counter(paths).items() if times > 1]:
        raise InputError(f"{repeated[0]} was given twice.")
    return with_distinct_names(sources)
