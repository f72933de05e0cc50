"""Molecules from any instrument's files or any table, streamed in batches."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.molecules.cell_table import Sheet, match_cells
from factorloom.io.molecules.outlines import Outlines, combine_outlines, read_outlines
from factorloom.io.molecules.scan import MoleculeBatch, Scan
from factorloom.io.molecules.sources import (
    Filters,
    Source,
    attach_outlines,
    find_sources,
    with_distinct_names,
)
from factorloom.io.molecules.vendors import is_spoken_for
from factorloom.io.tables.files import BATCH_ROWS
from factorloom.io.tables.labels import Vocabulary, as_index, encode_labels, join_text
from factorloom.progress import progress_bar

__all__ = ["MoleculeBatch", "Molecules", "encode_labels", "read_molecules"]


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
) -> "Molecules":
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


@dataclass(frozen=True)
class _Summary:
    """What a full pass found."""

    gene_names: pd.Index
    ids: pd.DataFrame  # each cell's id, sample and input, under its name
    cell_table: pd.DataFrame
    n_read: int
    dropped: dict[str, int]
    notes: list[str]


class Molecules:
    """Molecules that can be read any number of times, and are never held whole.

    Names, counts and notes are known after one pass through `batches`; asking earlier makes one.
    """

    def __init__(self, sources: list[Source], sheet: Sheet | None = None) -> None:
        self.sources, self.sheet = sources, sheet
        self._found: _Summary | None = None
        self._outlines_read: dict[int, Outlines] = {}

    def __repr__(self) -> str:
        samples = name_some(source.name for source in self.sources)
        return f"<Molecules of {samples} ({', '.join(self.formats)})>"

    def batches(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[MoleculeBatch]:
        """Stream the kept molecules. Every pass gives the same rows and codes.

        `advance` is told of the rows read, out of about `expected_rows`.
        """
        genes, scans, first_cell = Vocabulary(), [], 0
        all_have_z = all("z" in source.columns for source in self.sources)
        any_has_flags = any("in_nucleus" in source.columns for source in self.sources)
        for source in self.sources:
            scan = Scan(source, genes, None if "cell" in source.columns else self._read(source))
            for batch in _in_large_batches(scan.batches(advance)):
                flags = batch.in_nucleus
                if flags is None and any_has_flags:
                    flags = np.full(len(batch), -1, np.int8)
                cell = batch.cell + np.int32(first_cell) if first_cell else batch.cell
                yield replace(batch, cell=cell, z=batch.z if all_have_z else None, in_nucleus=flags)
            first_cell += scan.n_cells
            scans.append((*scan.cells(), scan.n_read, scan.dropped))
        pa.default_memory_pool().release_unused()
        self._found = self._summarise(genes, scans)

    @property
    def expected_rows(self) -> int | None:
        """About how many rows the inputs have, where that is known without reading them."""
        rows = [table.expected_rows for source in self.sources for table in source.tables]
        return None if None in rows else sum(filter(None, rows))

    @property
    def gene_names(self) -> pd.Index:
        """The names that gene codes index. Some, such as control probes, may have no molecules."""
        return self._summary.gene_names

    @property
    def cell_names(self) -> pd.Index:
        """The names that cell codes index. Some may have no molecules."""
        return self._summary.cell_table.index

    @property
    def cell_table(self) -> pd.DataFrame:
        """For each cell its `sample`, the columns that are constant in it, and the sheet's."""
        return self._summary.cell_table

    @property
    def n_read(self) -> int:
        """How many molecules the inputs hold, the dropped ones included."""
        return self._summary.n_read

    @property
    def dropped(self) -> dict[str, int]:
        """How many molecules were dropped for each reason."""
        return self._summary.dropped

    @property
    def notes(self) -> list[str]:
        """What a user should know about how the inputs, and any outlines in use, were read."""
        notes = list(self._summary.notes)
        if repaired := sum(read.n_repaired for read in self._outlines_read.values()):
            notes.append(f"Outlines that crossed themselves were repaired: {repaired:,}.")
        if unusable := sum(read.n_unusable for read in self._outlines_read.values()):
            notes.append(f"Outlines that enclose no area were left out: {unusable:,}.")
        return notes

    @property
    def formats(self) -> list[str]:
        """The formats that were recognised."""
        names = (s.format.name + " in SpatialData" * s.in_store for s in self.sources)
        return list(dict.fromkeys(names))

    @cached_property
    def outlines(self) -> Outlines | None:
        """The outlines of cells and nuclei under the cells' names, where there are any."""
        parts = [self._named(s, n) for n, s in enumerate(self.sources) if s.outlines is not None]
        return combine_outlines(parts) if parts else None

    def to_pandas(self) -> pd.DataFrame:
        """All kept molecules: x, y, [z], gene, cell, [in_nucleus], sample and the extra columns."""
        whole = MoleculeBatch.join(list(self.batches()))
        columns: dict[str, Any] = {"x": whole.x, "y": whole.y}
        if whole.z is not None:
            columns["z"] = whole.z
        columns["gene"] = _categorical(whole.gene, self.gene_names)
        columns["cell"] = _categorical(whole.cell, self.cell_names)
        if whole.in_nucleus is not None:
            columns["in_nucleus"] = pd.arrays.BooleanArray(
                whole.in_nucleus > 0, whole.in_nucleus < 0
            )
        has_molecules = self.cell_names.isin(columns["cell"].categories)
        for name, values in self.cell_table.items():
            if pd.api.types.is_string_dtype(values.dtype):
                values = values.where(has_molecules).astype("category")
            clashes = name != "sample" and is_spoken_for(str(name), list(columns))
            columns[f"{name}_of_cell" if clashes else str(name)] = values.array.take(whole.cell)
        return pd.DataFrame(columns)

    @property
    def _summary(self) -> _Summary:
        if self._found is None:
            with progress_bar("Finding the cells", self.expected_rows) as advance:
                for _ in self.batches(advance):
                    pass
        assert self._found is not None
        return self._found

    def _summarise(self, genes: Vocabulary, scans: list[tuple]) -> _Summary:
        named, extras, notes, n_read, dropped = zip(*scans, strict=True)
        inputs = []
        for number, (source, cells) in enumerate(zip(self.sources, named, strict=True)):
            told = cells.get("sample")
            if told is None or (source.named_by_user and told.nunique() == 1):
                cells = cells.assign(sample=source.name)
            cells = cells.assign(sample=cells["sample"].replace("", source.name), input=number)
            inputs.append(cells.set_axis(self._prefixed(source, cells.index)))
        ids = pd.concat(inputs).rename_axis("cell")
        table = pd.concat(extras).set_axis(ids.index)
        table.insert(0, "sample", ids["sample"].to_numpy())
        sentences = [note for some in notes for note in some]
        if len({"z" in source.columns for source in self.sources}) > 1:
            sentences.append("Only some inputs have z, so it was left out.")
        if self.sheet:
            joined, listed = self.sheet.join(ids)
            for name, values in joined.items():
                if name in table:  # the sheet has the last word, on the cells that it lists
                    values = values.astype(object).where(listed, table[name])
                table[name] = values
            if not listed.all():
                sentences.append(f"Cells with no row in the sheet of cells: {(~listed).sum():,}.")
        total = dict(sum(dropped, Counter()))
        gene_names = as_index(genes.text, "gene")
        return _Summary(gene_names, ids, table, sum(n_read), total, list(dict.fromkeys(sentences)))

    def _prefixed(self, source: Source, names: pd.Index) -> pd.Index:
        return as_index(join_text(source.name, ":", names)) if len(self.sources) > 1 else names

    def _read(self, source: Source) -> Outlines:
        """A source's outlines under the names in their file, read once even if shared."""
        given = source.outlines
        if id(given) not in self._outlines_read:
            self._outlines_read[id(given)] = read_outlines(given() if callable(given) else given)
        found = self._outlines_read[id(given)]
        if "cell" not in source.columns and self._is_shared(source):
            own = found.names[found.names.str.startswith(f"{source.name}:")]
            if own.empty:
                raise InputError(
                    "Give outlines for each input, as a list or as {sample: outlines}."
                )
            return found.renamed(own, own.str.removeprefix(f"{source.name}:"))
        return found

    def _is_shared(self, source: Source) -> bool:
        return sum(other.outlines is source.outlines for other in self.sources) > 1

    def _named(self, source: Source, number: int) -> Outlines:
        found = self._read(source)
        if "cell" not in source.columns or (source.own_outlines and "sample" not in source.columns):
            if len(self.sources) == 1:
                return found
            return found.renamed(found.names, self._prefixed(source, found.names))
        ids = self._summary.ids
        own = (ids["input"] == number).to_numpy()
        labels = found.names
        shared = self._is_shared(source)
        positions = match_cells(ids, labels)[own] if shared else match_cells(ids[own], labels)
        if len(labels) and not (positions >= 0).any():
            raise InputError(
                f"No outline belongs to a cell of {source.label}. The outlines are of "
                f"{name_some(labels, 3)}; the cells are {name_some(ids.index[own], 3)}. Give them "
                "the same ids, and a column 'sample' where samples share ids; or pass "
                "columns={'cell': None} to assign the molecules by outline."
            )
        return found.renamed(labels[positions[positions >= 0]], ids.index[own][positions >= 0])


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


def _in_large_batches(batches: Iterator[MoleculeBatch]) -> Iterator[MoleculeBatch]:
    waiting: list[MoleculeBatch] = []
    for batch in batches:
        waiting.append(batch)
        if sum(map(len, waiting)) >= BATCH_ROWS // 2:
            yield MoleculeBatch.join(waiting)
            waiting = []
    if waiting:
        yield MoleculeBatch.join(waiting)


def _categorical(codes: np.ndarray, names: pd.Index) -> pd.Categorical:
    """With sorted categories, and without the names that have no molecules."""
    used = np.flatnonzero(np.bincount(codes, minlength=len(names)))
    used = used[names[used].argsort()]
    rank = np.zeros(len(names), np.int32)
    rank[used] = np.arange(len(used))
    return pd.Categorical.from_codes(rank[codes], names[used].rename(None), validate=False)
