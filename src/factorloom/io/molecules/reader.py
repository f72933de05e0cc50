"""`read_molecules`, and the stream of batches that it gives."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from threading import Event
from types import EllipsisType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import sources as inputs
from factorloom.io.molecules.assignment import match_own
from factorloom.io.molecules.columns import Sheet, match_cells
from factorloom.io.molecules.outlines import Outlines, combine_outlines, read_outlines
from factorloom.io.molecules.scan import MoleculeBatch, Scan, Wanted
from factorloom.io.molecules.sources import Source
from factorloom.io.molecules.vendors import is_spoken_for
from factorloom.io.tables import BATCH_ROWS
from factorloom.labels import Vocabulary, as_index, chosen_labels, join_text
from factorloom.parallel import helper_threads, limit_arrow
from factorloom.progress import progress_bar

# Decoded before anything asks for them, about 300 MB.
MOST_ROWS_AHEAD = 16_000_000

# A batch, and how many of the input's rows have been read by its end.
_Pass = Iterator[tuple[MoleculeBatch, int]]


@dataclass(frozen=True)
class _Summary:
    """What a full pass found."""

    gene_names: pd.Index
    cell_names: pd.Index
    ids: pd.DataFrame  # each cell's id, sample and input, under its name
    cell_table: pd.DataFrame
    n_rows: int
    n_read: int
    dropped: dict[str, int]
    notes: list[str]
    counted: set[str]


class Molecules:
    """Molecules that can be read any number of times, and are never held whole.

    Names, counts and notes are known after one pass through `batches`; asking earlier makes one.

    Attributes
    ----------
    gene_names, cell_names : what the codes index. Some, such as controls, may have no molecules.
    cell_table : for each cell its `sample`, the columns that are constant in it, and the sheet's.
    n_rows, n_read, dropped : the inputs' rows, their molecules, and those dropped for each reason.
    counted : the samples in which a row may stand for several molecules.
    fields : after a pass with `unassigned`, each `input`, `sample` and `field`, and each cell's.
    """

    def __init__(self, sources: list[Source], sheet: Sheet | None = None) -> None:
        self.sources, self.sheet = sources, sheet
        self._found: _Summary | None = None
        self._begun: dict[Wanted, _Pass] = {}
        self._outlines_read: dict[int, Outlines] = {}
        self._told: list[str] = []  # how outlines were matched with cells

    def __getattr__(self, name: str) -> Any:
        found = name in _Summary.__annotations__
        return getattr(self._summary, name) if found else self.__getattribute__(name)

    def __repr__(self) -> str:
        samples = name_some(source.name for source in self.sources)
        return f"<Molecules of {samples} ({', '.join(self.formats)})>"

    def batches(
        self,
        label: str = "Reading molecules",
        n_jobs: int | None = None,
        *,
        unassigned: bool = False,
        numbered: bool = False,
    ) -> Iterator[MoleculeBatch]:
        """Stream the kept molecules, showing progress. Every pass gives the same rows and codes.

        `unassigned` adds those in no cell, still counted as dropped. `numbered` fills in `row`.
        """
        wanted, shown = Wanted(unassigned, numbered), 0
        batches, self._begun = self._begun.get(wanted) or self._pass(n_jobs, wanted), {}
        rows = [table.expected_rows for source in self.sources for table in source.tables]
        with progress_bar(label, None if None in rows else sum(filter(None, rows))) as advance:
            for batch, n_rows in batches:
                yield batch
                advance(n_rows - shown)
                shown = n_rows

    @contextmanager
    def reading_ahead(self, n_jobs: int | None = None, **options: bool) -> Iterator[None]:
        """Begin the pass of `batches(**options)` in the background, while the caller works."""
        wanted = Wanted(**options)
        batches, stop = self._pass(n_jobs, wanted), Event()
        # The first batch makes libraries import more, which two threads must not do at once.
        ready = [next(batches)]

        def read() -> None:
            for item in batches:
                ready.append(item)
                if stop.is_set() or item[1] > MOST_ROWS_AHEAD:
                    return

        with limit_arrow(n_jobs), helper_threads(n_jobs, 1) as pool:
            reading = pool.submit(read)
            try:
                yield
            finally:
                stop.set()
        reading.result()
        # Each batch is let go as it is handed on.
        self._begun = {wanted: chain((ready.pop(0) for _ in range(len(ready))), batches)}

    @property
    def notes(self) -> list[str]:
        """What a user should know about how the inputs, and any outlines in use, were read."""
        notes = list(self._summary.notes)
        if repaired := sum(read.n_repaired for read in self._outlines_read.values()):
            notes.append(f"Outlines that crossed themselves were repaired: {repaired:,}.")
        if unusable := sum(read.n_unusable for read in self._outlines_read.values()):
            notes.append(f"Outlines left out, as they lack a coordinate or an area: {unusable:,}.")
        return notes + [n for read in self._outlines_read.values() for n in read.notes] + self._told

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
            for _ in self.batches("Finding the cells"):
                pass
        assert self._found is not None
        return self._found

    def _pass(self, n_jobs: int | None, wanted: Wanted) -> _Pass:
        fields, of_cells = list[pd.DataFrame](), []
        genes, scans, first_cell, n_rows = Vocabulary(), [], 0, 0
        all_have_z = all("z" in source.columns for source in self.sources)
        any_has_flags = any("in_nucleus" in source.columns for source in self.sources)
        for source in self.sources:
            outlines = None if "cell" in source.columns else self._read(source)
            scan, first_field = Scan(source, genes, outlines, wanted), sum(map(len, fields))
            for batch in _in_large_batches(scan.batches(n_jobs)):
                flags = batch.in_nucleus
                if flags is None and any_has_flags:
                    flags = np.full(len(batch), -1, np.int8)
                batch = replace(batch, z=batch.z if all_have_z else None, in_nucleus=flags)
                if n_rows:
                    shift = np.where(batch.cell < 0, np.int32(-first_field), np.int32(first_cell))
                    row = None if batch.row is None else batch.row + n_rows
                    batch = replace(batch, cell=batch.cell + shift, row=row)
                yield batch, n_rows + scan.n_rows
            fields.append(scan.fields.table().assign(input=source.name))
            of_cells.append(scan.fields.of_cells(scan.n_cells) + first_field)
            first_cell, n_rows = first_cell + scan.n_cells, n_rows + scan.n_rows
            scans.append((*scan.cells(), scan.n_read, scan.dropped, scan.has_counts))
        pa.default_memory_pool().release_unused()
        self._found = self._summarise(genes, scans, n_rows)
        if wanted.unassigned:
            self.fields = pd.concat(fields, ignore_index=True), np.concatenate(of_cells)

    def _summarise(self, genes: Vocabulary, scans: list[tuple], n_rows: int) -> _Summary:
        named, extras, notes, n_read, dropped, has_counts = zip(*scans, strict=True)
        inputs, counted = [], set[str]()
        for number, (source, cells) in enumerate(zip(self.sources, named, strict=True)):
            told = cells.get("sample")
            if told is None or (source.named_by_user and told.nunique() == 1):
                cells = cells.assign(sample=source.name)
            cells = cells.assign(sample=cells["sample"].replace("", source.name), input=number)
            inputs.append(cells.set_axis(self._prefixed(source, cells.index)))
            counted.update(cells["sample"] if has_counts[number] else ())
        ids = pd.concat(inputs).rename_axis("cell")
        table = pd.concat(extras).set_axis(ids.index)
        table.insert(0, "sample", ids["sample"].to_numpy())
        sentences = [note for some in notes for note in some]
        if len({"z" in source.columns for source in self.sources}) > 1:
            sentences.append("Only some inputs have z, so it was left out.")
        for number, source in enumerate(self.sources):
            if source.store and ("cell" in source.columns or callable(source.outlines)):
                own = ids["id"][ids["input"] == number]
                source.store.describe(table, own, source.outlines, sentences)
        if self.sheet:
            joined, listed = self.sheet.join(ids)
            for name, values in joined.items():
                if name in table:  # the sheet has the last word, on the cells that it lists
                    values = values.astype(object).where(listed, table[name])
                table[name] = values
            if not listed.all():
                sentences.append(f"Cells with no row in the sheet of cells: {(~listed).sum():,}.")
        total, sentences = dict(sum(dropped, Counter())), list(dict.fromkeys(sentences))
        names = as_index(genes.text, "gene"), ids.index
        return _Summary(*names, ids, table, n_rows, sum(n_read), total, sentences, counted)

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
                    "Give outlines for each input, as a list or as {sample: outlines}; or, if the "
                    "files are the genes of one image, pass file_names='{gene}'."
                )
            return found.renamed(own, own.str.removeprefix(f"{source.name}:"))
        return found

    def _is_shared(self, source: Source) -> bool:
        return sum(other.outlines is source.outlines for other in self.sources) > 1

    def _named(self, source: Source, number: int) -> Outlines:
        found = self._read(source)
        if "cell" in source.columns and source.own_outlines and "sample" not in source.columns:
            ids = self._summary.ids.reset_index(drop=True).query(f"input == {number}")["id"]
            found = match_own(found, ids, self.batches, source.label, self._told)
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
        if not shared and 2 * (n_used := (positions >= 0).sum()) < len(labels):
            self._told.append(f"Outlines that belong to no cell: {len(labels) - n_used:,}.")
        return found.renamed(labels[positions[positions >= 0]], ids.index[own][positions >= 0])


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
