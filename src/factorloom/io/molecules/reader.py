"""`read_molecules`, and the stream of batches that it gives."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from threading import Event
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.codes import Vocabulary, as_index, chosen_labels, join_text
from factorloom.errors import InputError, name_some
from factorloom.io.molecules import sources as inputs
from factorloom.io.molecules.cell_ids import Sheet, SheetLike, match_cells
from factorloom.io.molecules.columns import TableLike, is_spoken_for
from factorloom.io.molecules.outlines import Assigner, Outlines, combine_outlines, read_outlines
from factorloom.io.molecules.scan import MoleculeBatch, Scan
from factorloom.io.molecules.sources import GivenOutlines, Source
from factorloom.io.tables import BATCH_ROWS
from factorloom.parallel import helper_threads, limit_arrow
from factorloom.progress import progress_bar

if TYPE_CHECKING:
    from spatialdata import SpatialData

# Decoded before anything asks for them, about 300 MB.
MOST_ROWS_AHEAD = 16_000_000
# Marks the rows that a count was spread over, so that a fit does not thin them as repeats.
_FROM_COUNT = "from_count"

_Input: TypeAlias = "TableLike | SpatialData | Molecules"
MoleculesLike: TypeAlias = "_Input | Sequence[_Input] | Mapping[str, _Input | Sequence[_Input]]"
# A batch, and how many of the input's rows have been read by its end.
_Pass = Iterator[tuple[MoleculeBatch, int]]


def read_molecules(
    source: MoleculesLike,
    *,
    outlines: GivenOutlines | None = None,
    cells: SheetLike | None = None,
    columns: Mapping[str, str | None] | None = None,
    min_quality: float | EllipsisType | None = ...,
    keep_controls: bool | None = None,
    unassigned: Iterable[object] | None = None,
    trust_outlines: bool | None = None,
    file_names: str | None = None,
    encoding: str | None = None,
) -> "Molecules":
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
    cells : path, DataFrame or AnnData, optional
        A sheet with a row for each `cell`, or each `sample`, whose columns join `cell_table`.
    columns : {role: name}, optional
        Columns that are not found by their usual names. None as a name leaves the role unfilled.
    min_quality : float or None
        The lowest quality score (Xenium's `qv`) to keep; by default 20.
    keep_controls : bool
        Whether to keep negative control probes and blank barcodes.
    unassigned : labels
        Further ids that mean "in no cell"; "*_0" is every id that ends so.
        0 or NA is judged by where it lies, unless -1 is given.
    trust_outlines : bool
        Assign by the outlines even if most molecules lie outside them.
    file_names : str, optional
        What the files' names tell, as in "{gene}", "{sample}_{gene}" or "{sample}/spots_{gene}".
    encoding : str, optional
        Of the text of molecules, outlines and sheet, such as "cp1250". By default it is detected.

    Returns
    -------
    Molecules
        What the models take as their input. Its `to_pandas()` has a row for each kept molecule.

    Examples
    --------
    >>> import factorloom as fl
    >>> import pandas as pd
    >>> spots = pd.DataFrame({"x": [1, 2, 9], "y": [1, 3, 9], "probe": "ACTB", "cell": [7, 7, -1]})
    >>> molecules = fl.read_molecules(spots, columns={"gene": "probe"})
    >>> molecules.dropped
    {'unassigned': 1}
    >>> molecules.to_pandas()
         x    y  gene cell  sample
    0  1.0  1.0  ACTB    7  sample
    1  2.0  3.0  ACTB    7  sample
    """
    markers = chosen_labels(unassigned)
    options: dict[str, Any] = {
        "keep_controls": keep_controls,
        "trust_outlines": trust_outlines,
        "unassigned": None if markers is None else tuple(markers),
        "encoding": encoding,
    }
    options = {name: value for name, value in options.items() if value is not None}
    if min_quality is not ...:
        options["min_quality"] = min_quality
    sheet = None if cells is None else Sheet(cells, encoding)
    sources = []
    for name, item in _named(source):
        if not isinstance(item, Molecules):
            found = inputs.find_sources(item, columns or {}, encoding)
        elif columns or file_names or (encoding and not sheet and outlines is None):
            raise InputError("Give columns, file_names and encoding when first opening molecules.")
        elif item is source and outlines is None and not (sheet or options):
            return source
        elif item.sheet and item is not source:
            raise InputError("Give the sheet of cells once, for all the inputs together.")
        else:
            found, sheet = item.sources, sheet or item.sheet
        for each in found:
            full = name if len(found) == 1 else f"{name}/{each.name}"
            naming: dict[str, Any] = {"name": full, "named_by_user": True} if name else {}
            sources.append(replace(each, **options | naming))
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


def _named(given: object, name: str = "") -> list[tuple[str, object]]:
    if isinstance(given, Mapping):
        return [pair for key, item in given.items() for pair in _named(item, str(key))]
    return [(name, item) for item in (given if isinstance(given, list | tuple) else [given])]


@dataclass(frozen=True)
class _Summary:
    """What a full pass found."""

    gene_names: pd.Index
    ids: pd.DataFrame  # each cell's id, sample and input, under its name
    cell_table: pd.DataFrame
    n_rows: int
    n_read: int
    dropped: dict[str, int]
    notes: list[str]
    counted: set[str]


class Molecules:
    """Molecules that can be read any number of times, and are never held whole.

    `read_molecules` makes them. Names, counts and notes are known after one pass through
    `batches`; asking earlier makes one.
    """

    # After a pass with `unassigned`: each field's `input`, `sample` and `field`, and each cell's.
    fields: tuple[pd.DataFrame, np.ndarray]

    def __init__(self, sources: list[Source], sheet: Sheet | None = None) -> None:
        self.sources, self.sheet = sources, sheet
        self._found: _Summary | None = None
        self._begun: dict[tuple[bool, bool], _Pass] = {}
        self._outlines_read: dict[int, Outlines] = {}
        self._told: list[str] = []  # how outlines were matched with cells

    def __repr__(self) -> str:
        samples = name_some(source.name for source in self.sources)
        return f"<Molecules of {samples} ({', '.join(self.formats)})>"

    @property
    def gene_names(self) -> pd.Index:
        """What the genes' codes index. Some, such as controls, may have no molecules."""
        return self._summary.gene_names

    @property
    def cell_names(self) -> pd.Index:
        """What the cells' codes index."""
        return self._summary.ids.index

    @property
    def cell_table(self) -> pd.DataFrame:
        """For each cell its `sample`, the columns that are constant in it, and the sheet's."""
        return self._summary.cell_table

    @property
    def n_rows(self) -> int:
        """How many rows the inputs have."""
        return self._summary.n_rows

    @property
    def n_read(self) -> int:
        """How many molecules those rows stand for."""
        return self._summary.n_read

    @property
    def dropped(self) -> dict[str, int]:
        """How many of them were dropped for each reason."""
        return self._summary.dropped

    @property
    def counted(self) -> set[str]:
        """The samples in which a row may stand for several molecules."""
        return self._summary.counted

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
        names = (s.format.name + (" in SpatialData" if s.in_store else "") for s in self.sources)
        return list(dict.fromkeys(names))

    @cached_property
    def outlines(self) -> Outlines | None:
        """The outlines of cells and nuclei under the cells' names, where there are any."""
        having = [n for n, source in enumerate(self.sources) if source.outlines is not None]
        return combine_outlines(list(map(self._outlines_by_name, having))) if having else None

    def to_pandas(self) -> pd.DataFrame:
        """All kept molecules in one table, which reads back as the same molecules.

        Returns
        -------
        DataFrame, (molecules, columns)
            x, y, [z], gene, cell, [in_nucleus], the columns of `cell_table`, and `from_count`
            where a row of the input stood for several molecules.
        """
        whole = MoleculeBatch.join(list(self.batches()))
        columns: dict[str, Any] = {"x": whole.x, "y": whole.y}
        if whole.z is not None:
            columns["z"] = whole.z
        columns["gene"] = _categorical(whole.gene, self.gene_names)
        columns["cell"] = _categorical(whole.cell, self.cell_names)
        if whole.in_nucleus is not None:
            flags = whole.in_nucleus
            columns["in_nucleus"] = pd.arrays.BooleanArray(flags > 0, flags < 0)
        has_molecules = self.cell_names.isin(columns["cell"].categories)
        for name, values in self.cell_table.items():
            if pd.api.types.is_string_dtype(values.dtype):
                values = values.where(has_molecules).astype("category")
            clashes = name != "sample" and is_spoken_for(str(name), list(columns))
            columns[f"{name}_of_cell" if clashes else str(name)] = values.array.take(whole.cell)
        if self.counted:
            columns[_FROM_COUNT] = np.asarray(columns["sample"].isin(self.counted))
        return pd.DataFrame(columns)

    def batches(
        self,
        label: str = "Reading molecules",
        n_jobs: int | None = None,
        *,
        unassigned: bool = False,
        numbered: bool = False,
    ) -> Iterator[MoleculeBatch]:
        """Stream the kept molecules, showing progress. Every pass gives the same rows and codes.

        Parameters
        ----------
        label : str
            Of the progress bar.
        n_jobs : int, optional
            The most threads to use.
        unassigned : bool
            Add the molecules in no cell, which are still counted as dropped.
        numbered : bool
            Fill in each molecule's `row`.

        Yields
        ------
        MoleculeBatch
            Arrays x, y, z, gene, cell, in_nucleus and row, each (molecules,) or None.
        """
        batches = self._begun.get((unassigned, numbered)) or self._pass(
            n_jobs, unassigned, numbered
        )
        self._begun, shown = {}, 0
        rows = [table.expected_rows for source in self.sources for table in source.tables]
        with progress_bar(label, None if None in rows else sum(filter(None, rows))) as advance:
            for batch, n_rows in batches:
                yield batch
                advance(n_rows - shown)
                shown = n_rows

    @contextmanager
    def reading_ahead(
        self, n_jobs: int | None = None, *, unassigned: bool = False, numbered: bool = False
    ) -> Iterator[None]:
        """Begin the same pass of `batches` in the background, while the caller works."""
        batches, stop = self._pass(n_jobs, unassigned, numbered), Event()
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
        handed_on = (ready.pop(0) for _ in range(len(ready)))
        self._begun = {(unassigned, numbered): chain(handed_on, batches)}

    @property
    def _summary(self) -> _Summary:
        if self._found is None:
            for _ in self.batches("Finding the cells"):
                pass
        assert self._found is not None
        return self._found

    def _pass(self, n_jobs: int | None, unassigned: bool, numbered: bool) -> _Pass:
        """Scan the inputs in turn, number their cells, fields and rows on, and then summarise."""
        genes, scans = Vocabulary(), list[Scan]()
        fields, field_of_cell = [], []
        n_cells = n_fields = n_rows = 0
        for source in self.sources:
            outlines = None if "cell" in source.columns else self._outlines_as_read(source)
            scan = Scan(source, genes, outlines, unassigned, numbered)
            for batch in map(self._with_common_columns, _in_large_batches(scan.batches(n_jobs))):
                if scans:
                    shift = np.where(batch.cell < 0, np.int32(-n_fields), np.int32(n_cells))
                    row = None if batch.row is None else batch.row + n_rows
                    batch = replace(batch, cell=batch.cell + shift, row=row)
                yield batch, n_rows + scan.n_rows
            scans.append(scan)
            fields.append(scan.fields.table().assign(input=source.name))
            field_of_cell.append(scan.fields.of_cells(len(scan.cells)) + n_fields)
            n_cells += len(scan.cells)
            n_fields += len(fields[-1])
            n_rows += scan.n_rows
        pa.default_memory_pool().release_unused()
        self._found = self._summarise(genes, scans)
        if unassigned:
            self.fields = pd.concat(fields, ignore_index=True), np.concatenate(field_of_cell)

    def _with_common_columns(self, batch: MoleculeBatch) -> MoleculeBatch:
        """z only if every input has it, and `in_nucleus` if any has."""
        if not all("z" in source.columns for source in self.sources):
            batch = replace(batch, z=None)
        if batch.in_nucleus is None and any("in_nucleus" in s.columns for s in self.sources):
            batch = replace(batch, in_nucleus=np.full(len(batch), -1, np.int8))
        return batch

    def _summarise(self, genes: Vocabulary, scans: list[Scan]) -> _Summary:
        ids = pd.concat(map(self._ids, range(len(scans)), scans)).rename_axis("cell")
        table = pd.concat([scan.constants for scan in scans]).set_axis(ids.index)
        table.insert(0, "sample", ids["sample"].to_numpy())
        counted = np.array([scan.has_counts for scan in scans])[ids["input"]]
        if _FROM_COUNT in table:
            counted |= (table[_FROM_COUNT].astype(str).str.lower() == "true").to_numpy()
        notes = [note for scan in scans for note in scan.notes]
        if len({"z" in source.columns for source in self.sources}) > 1:
            notes.append("Only some inputs have z, so it was left out.")
        self._describe(ids, table, notes)
        return _Summary(
            gene_names=as_index(genes.text, "gene"),
            ids=ids,
            cell_table=table,
            n_rows=sum(scan.n_rows for scan in scans),
            n_read=sum(scan.n_read for scan in scans),
            dropped=dict(sum((scan.dropped for scan in scans), Counter())),
            notes=list(dict.fromkeys(notes)),
            counted=set(table["sample"][counted]),
        )

    def _ids(self, number: int, scan: Scan) -> pd.DataFrame:
        """One input's cells under their final names, each with its id, sample and input."""
        source, cells = scan.source, scan.cells
        told = cells.get("sample")
        if told is None or (source.named_by_user and told.nunique() == 1):
            cells = cells.assign(sample=source.name)
        cells = cells.assign(sample=cells["sample"].replace("", source.name), input=number)
        return cells.set_axis(self._prefixed(source, cells.index))

    def _prefixed(self, source: Source, names: pd.Index) -> pd.Index:
        return as_index(join_text(source.name, ":", names)) if len(self.sources) > 1 else names

    def _describe(self, ids: pd.DataFrame, table: pd.DataFrame, notes: list[str]) -> None:
        """Add to the table what the stores and the sheet know of the cells."""
        for number, source in enumerate(self.sources):
            if source.store and ("cell" in source.columns or callable(source.outlines)):
                own = ids["id"][ids["input"] == number]
                source.store.describe(table, own, source.outlines, notes)
        if self.sheet:
            joined, listed = self.sheet.join(ids)
            for name, values in joined.items():
                if name in table:  # the sheet has the last word, on the cells that it lists
                    values = values.astype(object).where(listed, table[name])
                table[name] = values
            if not listed.all():
                notes.append(f"Cells with no row in the sheet of cells: {(~listed).sum():,}.")

    def _outlines_as_read(self, source: Source) -> Outlines:
        """An input's outlines under the names in their file, read once even if shared."""
        given = source.outlines
        if id(given) not in self._outlines_read:
            self._outlines_read[id(given)] = (
                given()
                if isinstance(given, partial)
                else read_outlines(given, encoding=source.encoding)
            )
        found, is_shared = self._outlines_read[id(given)], self._is_shared(source)
        if found.images:
            has_images = "sample" in source.columns or source.field_role
            if has_images and not is_shared:
                return found
            if is_shared:  # no two inputs may take the same file
                found.find_images(s.name for s in self.sources if s.outlines is given)
            return found.of_sample(source.name)
        if is_shared and "cell" not in source.columns:
            found = found.of_sample(source.name)
            if found.names.empty:
                raise InputError(
                    "Give outlines for each input, as a list or as {sample: outlines}; or, if the "
                    "files are the genes of one image, pass file_names='{gene}'."
                )
        return found

    def _is_shared(self, source: Source) -> bool:
        return sum(other.outlines is source.outlines for other in self.sources) > 1

    def _outlines_by_name(self, number: int) -> Outlines:
        """An input's outlines under the names of its cells."""
        source = self.sources[number]
        found = self._outlines_as_read(source)
        if found.images:
            return self._match_by_image(found, number)
        if "cell" in source.columns:
            if not source.own_outlines or "sample" in source.columns:
                return self._match_by_id(found, number)
            found = self._match_own(found, number)
        if len(self.sources) == 1:
            return found
        return found.renamed(found.names, self._prefixed(source, found.names))

    def _match_by_image(self, found: Outlines, number: int) -> Outlines:
        """For a file of outlines for each sample or field, in which the ids start again."""
        source, ids = self.sources[number], self._summary.ids.query(f"input == {number}")
        if "cell" not in source.columns:
            return found.renamed(found.packed_cells.index, ids.index)
        image, label = ids["sample"] if "sample" in source.columns else "", ids["id"]
        if "field" in source.columns:
            field, _, label = (part for _, part in label.str.rpartition("_").items())
            image = image + " " + field
        codes, images = pd.factorize(pd.Series(image, ids.index))
        files = np.array(found.find_images(images), object)[codes]
        return found.renamed(pd.Index(files + ":" + label), ids.index)

    def _match_by_id(self, found: Outlines, number: int) -> Outlines:
        source, ids, labels = self.sources[number], self._summary.ids, found.names
        own = (ids["input"] == number).to_numpy()
        shared = self._is_shared(source) and not self._outlines_read[id(source.outlines)].images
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

    def _match_own(self, found: Outlines, number: int) -> Outlines:
        """A program may number its outlines apart. Pairs then share most of their molecules."""
        label = self.sources[number].label
        ids = self._summary.ids.reset_index(drop=True).query(f"input == {number}")["id"]
        n_matched = int((found.packed_cells.index.get_indexer(ids) >= 0).sum())
        if not n_matched and len(found.packed_cells):
            assigner, counts = Assigner(found, by_plane=False), []
            for batch in self.batches():
                pairs = pd.DataFrame({"cell": batch.cell, "at": assigner.assign(batch.x, batch.y)})
                counts.append(pairs[pairs["cell"].isin(ids.index)].value_counts())
            count = pd.concat(counts).groupby(["cell", "at"]).sum()
            totals = np.maximum(*(count.groupby(key).transform("sum") for key in ("cell", "at")))
            best = count[2 * count > totals].reset_index().query("at >= 0")
            found = found.renamed(assigner.names[best["at"]], pd.Index(ids[best["cell"]]))
            n_matched = len(best)
            self._told.append(
                f"The outlines of {label} have other ids, and were matched by position."
            )
        if 2 * n_matched < len(ids):
            self._told.append(
                f"Only {n_matched:,} of the {len(ids):,} cells of {label} have an outline."
            )
        return found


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
