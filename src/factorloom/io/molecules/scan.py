"""One pass over one input: decode its rows, drop what should not be fitted, and keep count."""

import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.codes import TEXT, Column, Pairs, Vocabulary, encode_labels
from factorloom.compiling import compiled, frozen
from factorloom.errors import InputError, name_some
from factorloom.io.molecules import cell_ids
from factorloom.io.molecules import columns as vendors
from factorloom.io.molecules.cell_ids import FIELD_MARK, CellIds, name_cells
from factorloom.io.molecules.columns import Batch
from factorloom.io.molecules.outlines import Assigner, Outlines
from factorloom.io.molecules.sources import Source
from factorloom.io.tables import BATCH_ROWS, reading
from factorloom.labels import NO_LABEL
from factorloom.parallel import helper_threads
from factorloom.polygons import IN_SEVERAL, OUTSIDE

MOST_GENES, MOST_CELLS, MOST_COUNT = 250_000, 20_000_000, 1_000_000
# Ids that are no single cell are sought in a sample: the first ids, and one in so many later.
_FIRST_IDS, _ID_STEP, _LAST_ID = 64, 128, 1 << 16
_SAMPLED_OF_BATCH, _MOST_SAMPLED = 20_000, 1_000_000  # molecules
_UNSEEN = -2


@dataclass(frozen=True)
class MoleculeBatch:
    """Some molecules. Treat the arrays as read-only: they may be the input's own."""

    x: np.ndarray  # float32 or float64, as stored
    y: np.ndarray
    z: np.ndarray | None
    gene: np.ndarray  # int32 positions in `gene_names`
    cell: np.ndarray  # in `cell_names`; or, in no cell, -1 less the position in `fields`
    in_nucleus: np.ndarray | None  # int8: 1, 0, and -1 for unknown
    row: np.ndarray | None = None  # of the input, from 0

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: np.ndarray) -> "MoleculeBatch":
        taken: list = [None if a is None else a.take(rows) for a in vars(self).values()]
        return MoleculeBatch(*taken)

    @staticmethod
    def join(batches: list["MoleculeBatch"]) -> "MoleculeBatch":
        if len(batches) == 1:
            return batches[0]
        columns: Iterator[tuple] = zip(*(vars(batch).values() for batch in batches), strict=True)
        joined: list = [None if any(a is None for a in c) else np.concatenate(c) for c in columns]
        return MoleculeBatch(*joined)


class Scan:
    """The state of one pass. Genes are numbered in a vocabulary that all inputs share.

    With `outlines`, molecules are assigned by them. The options are those of `Molecules.batches`.
    After the pass, `cells` has the cells' ids and `constants` their extra columns, beside `notes`.
    """

    def __init__(
        self,
        source: Source,
        genes: Vocabulary,
        outlines: Outlines | None,
        unassigned: bool,
        numbered: bool,
    ) -> None:
        self.source, self.genes = source, genes
        self.unassigned, self.numbered = unassigned, numbered
        self.n_rows = self.n_read = 0  # a row may stand for several molecules
        self.dropped = Counter[str]()
        self.has_counts = False
        self.fields = _Fields(source)
        self._background = _background(source)
        self._ids = CellIds(Vocabulary(self._background))
        self._assigner = Assigner(outlines, "z" in source.columns) if outlines else None
        self._images = list[str]()  # each field's, where each has a file of outlines
        self._extras = [_ExtraColumn(name) for name in source.extras]
        self._sampled = list[pd.DataFrame]()
        self._matches: dict[str, np.ndarray] = {}  # of each pattern, with the genes' names
        self._samples = Vocabulary()
        self._has_z = "z" in source.columns

    @property
    def _n_cells(self) -> int:
        return len(self._assigner.names) if self._assigner else len(self._ids.cells)

    def batches(self, n_jobs: int | None) -> Iterator[MoleculeBatch]:
        extras = {f"extra {name}": at for name, at in self.source.extras.items()}
        batches = self.source.batches(self.source.columns | extras)
        with helper_threads(n_jobs, 2) as pool, reading(self.source.label):
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)  # fetched while this one is sifted
                yield from self._sift(batch, pool)
        self._check_whole()
        self._finish()

    def _finish(self) -> None:
        """Describe the cells, and let go of what served only the pass."""
        if not self._assigner:
            cells = self._ids.describe(self.source.label)
        elif self._images:
            cells = self._cells_of_images(self._assigner.names)
        else:
            cells = name_cells(pa.array(self._assigner.names, TEXT))
            if len(self._samples):
                cells["sample"] = self._samples.text[0].as_py()
        found = {extra.name: extra.values() for extra in self._extras}
        constant = {name: values for name, values in found.items() if values is not None}
        self.cells, self.constants = cells, pd.DataFrame(constant, index=range(len(cells)))
        self.notes = list(filter(None, self._notes(found.keys() - constant)))
        del self._ids, self._assigner, self._extras, self._sampled

    def _sift(self, batch: Batch, pool: Executor) -> Iterator[MoleculeBatch]:
        molecules = self._decode(batch, pool)
        counts = _counts(batch) if "count" in batch else None
        self.n_rows += len(batch)
        self.n_read += len(batch) if counts is None else int(counts.sum())

        keep, sound = self._filter(batch, molecules, counts)
        if self._assigner:
            self._assign(self._assigner, batch, molecules, np.flatnonzero(keep))
            self._drop("outside every outline", molecules.cell == OUTSIDE, keep, counts)
            self._drop("in overlapping outlines", molecules.cell == IN_SEVERAL, keep, counts)
        self._follow_cells(batch, molecules, keep)
        if self.unassigned:
            cell = self.fields.follow(batch, molecules.cell, keep, self._n_cells)
            molecules, keep = replace(molecules, cell=cell), sound

        if counts is not None:
            self.has_counts |= bool(counts.max() > 1)
            yield from _repeat(molecules, counts * keep)
        elif keep.any():
            yield molecules if keep.all() else molecules.take(np.flatnonzero(keep))

    def _decode(self, batch: Batch, pool: Executor) -> MoleculeBatch:
        """Every row. Those that are still to be assigned have the cell 0."""
        encoding_genes = pool.submit(self.genes.encode, batch["gene"])
        cell = np.zeros(len(batch), np.int32) if self._assigner else self._ids.encode(batch)
        x, y, z = batch.numbers("x"), batch.numbers("y"), self._z(batch)
        in_nucleus = batch.flags("in_nucleus") if "in_nucleus" in batch else None
        row = np.arange(self.n_rows, self.n_rows + len(batch)) if self.numbered else None
        gene = encoding_genes.result()
        limits = {"gene": (len(self.genes), MOST_GENES), "cell": (self._n_cells, MOST_CELLS)}
        for role, (n, most) in limits.items():
            if n > most:
                raise InputError(
                    f"{self.source.label} has more than {most:,} {role}s, which is the limit. "
                    f"Check that the right column is taken for {role!r}."
                )
        return MoleculeBatch(x, y, z, gene, cell, in_nucleus, row)

    def _z(self, batch: Batch) -> np.ndarray | None:
        """A column that is empty throughout is no column."""
        if "z" not in batch:
            return None
        z = batch.numbers("z")
        if not self.n_read:
            self._has_z = not np.isnan(z).all()
        elif not self._has_z and not np.isnan(z).all():
            raise InputError(
                f"{batch.place('z', int(np.isfinite(z).argmax()))} has a value, but the first rows "
                "have none. Mend or remove those rows, or pass columns={'z': None}."
            )
        return z if self._has_z else None

    def _filter(
        self, batch: Batch, molecules: MoleculeBatch, counts: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows to keep, and which are sound molecules, whether or not in a cell."""
        keep, sound = np.ones((2, len(batch)), bool)
        self._drop("unassigned", molecules.cell < 0, keep, counts)
        if "noise" in batch:
            self._drop("background", batch.flags("noise") == 1, keep, counts)
        for reason, unwanted in self._faults(batch, molecules.gene):
            sound &= ~unwanted
            self._drop(reason, unwanted, keep, counts)
        for role, values in (("x", molecules.x), ("y", molecules.y), ("z", molecules.z)):
            if values is not None:
                sound &= _check_finite(batch, role, values, keep)
        return keep, sound

    def _drop(
        self, reason: str, unwanted: np.ndarray, keep: np.ndarray, counts: np.ndarray | None
    ) -> None:
        """Take rows out of `keep`. A molecule is counted under the first reason that applies."""
        unwanted = unwanted & keep
        if n := int(np.count_nonzero(unwanted)):
            self.dropped += {reason: n if counts is None else int(counts[unwanted].sum())}
            keep ^= unwanted

    def _faults(self, batch: Batch, gene: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        yield "no gene name", gene < 0
        yield from self._named("no gene name", self.source.format.no_gene, gene)
        if "is_gene" in batch and not self.source.keep_controls:
            yield "control probe", batch.flags("is_gene") == 0
        elif not self.source.keep_controls:
            yield from self._named("control probe", vendors.CONTROLS, gene)
        if "quality" in batch and self.source.min_quality is not None:
            yield "low quality", batch.numbers("quality") < self.source.min_quality
        if "passed" in batch:
            yield "low quality", batch.flags("passed") == 0

    def _named(self, reason: str, pattern: str, gene: np.ndarray) -> list[tuple[str, np.ndarray]]:
        known = self._matches.get(pattern, np.zeros(0, bool))
        new = pc.match_substring_regex(self.genes.text[len(known) :], pattern)
        known = self._matches[pattern] = np.append(known, np.asarray(new, bool))
        return [(reason, np.append(known, False)[gene])] if known.any() else []

    def _assign(
        self, assigner: Assigner, batch: Batch, molecules: MoleculeBatch, rows: np.ndarray
    ) -> None:
        """Fill in the cells of these rows. Samples overlap in x and y, so each needs outlines."""
        image = None
        if assigner.outlines.images:
            field = self.fields.encode(batch)
            if len(self._images) < len(table := self.fields.table()):
                names = list(table["sample"] + " " + table["field"])
                self._images += assigner.outlines.find_images(
                    names[len(self._images) :], self._images
                )
            image = pd.Index(assigner.outlines.images).get_indexer(self._images)[field[rows]]
        elif "sample" in batch:
            codes, samples = encode_labels(batch["sample"])
            self._samples.encode(samples[pd.unique(codes[codes >= 0])])
        if len(self._samples) > 1:
            raise InputError(
                f"{self.source.label} holds several samples and no cell column. To assign by "
                "outline, give as the outlines a folder with a file named for each sample; or, if "
                "the samples share one coordinate system, pass columns={'sample': None}."
            )
        z = None if molecules.z is None else molecules.z[rows]
        molecules.cell[rows] = assigner.assign(molecules.x[rows], molecules.y[rows], z, image)

    def _cells_of_images(self, names: pd.Index) -> pd.DataFrame:
        """Cells are named as if the table had their labels: <field>_<label> in each sample."""
        image, _, label = (part for _, part in names.to_series().str.partition(":").items())
        own = self.fields.table().set_axis(self._images).reindex(image)
        field = own["field"].fillna(own.index.to_series()).to_numpy()  # masks without molecules
        ids = np.where(field == "", label, field + "_" + label.to_numpy())
        return name_cells(pa.array(ids, TEXT), pa.array(own["sample"].fillna(""), TEXT))

    def _follow_cells(self, batch: Batch, molecules: MoleculeBatch, keep: np.ndarray) -> None:
        """Note the cells' extra columns, and sample some cells' molecules for `_check_whole`."""
        for extra in self._extras:
            extra.update(batch[f"extra {extra.name}"], molecules.cell, keep, self._n_cells)
        if sum(map(len, self._sampled)) < _MOST_SAMPLED:
            rows = _rows_of_some_cells(frozen(molecules.cell), keep)
            rows = rows[:: 1 + len(rows) // _SAMPLED_OF_BATCH]
            sample = {"x": molecules.x[rows], "y": molecules.y[rows], "cell": molecules.cell[rows]}
            for extra in self._extras:
                role = f"extra {extra.name}"
                sample[role] = extra.encode(batch[role], rows)
            if self._assigner and self.source.field_role:
                sample["field"] = self.fields.encode(batch)[rows]
            if len(rows):
                self._sampled.append(pd.DataFrame(sample))

    def _check_whole(self) -> None:
        label = self.source.label
        if self._assigner:
            self._assigner.check(label, self.source.own_outlines or self.source.trust_outlines)
        if not self.n_read:
            raise InputError(f"{label} is empty: it has no molecules.")
        if self.n_read == self.dropped.total():
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.dropped.items())
            raise InputError(f"All molecules of {label} were dropped: {reasons}.")
        if not self._sampled:
            return
        sample = pd.concat(self._sampled, ignore_index=True)
        if self._assigner:
            self._check_one_image(sample)
        else:
            varying = {
                e.name: sample[f"extra {e.name}"].to_numpy() for e in self._extras if e.varies
            }
            points = sample[["x", "y", "cell"]].astype({"x": float, "y": float})
            free_role = "sample" if "field" in self.source.columns else "field"
            self._background.check(points, self._ids.cells.text)
            if self.source.chosen.get(free_role, "") is not None:
                cell_ids.check_repeated_ids(points, varying, free_role, label)

    def _check_one_image(self, sample: pd.DataFrame) -> None:
        """In a stitched image few cells lie across two fields. In overlaid images most do."""
        if "field" not in sample or self.source.own_outlines or self.source.trust_outlines:
            return
        if (sample.groupby("cell")["field"].nunique() > 1).mean() > 0.5:
            raise InputError(
                f"Most outlines hold molecules from several images or fields of {self.source.label}"
                ". Give as the outlines a folder with a file named for each image; or, if all show "
                "the same cells, pass trust_outlines=True."
            )

    def _notes(self, varying: set[str]) -> Iterator[str]:
        source, label = self.source, self.source.label
        yield from (source.format.note, *source.notes, *self._background.notes)
        if "count" in source.columns:
            name = source.tables[0].names[source.columns["count"]]
            yield f"Each row of {label} stands for as many molecules as {name!r} says."
        if self._assigner:
            is_flat = self._assigner.planes is None
            how = "in x and y" if is_flat else "plane by plane"
            aside = " The outlines are flat, so z played no part in that."
            note = f"Molecules of {label} were assigned to cells by outline, {how}."
            yield note + aside if is_flat and self._has_z else note
        if varying:
            yield f"Left out because they vary within cells: {name_some(sorted(varying))}."
        for name in sorted(set(NO_LABEL).intersection(self.genes.text.to_pylist())):
            if not re.search(source.format.no_gene, name):
                yield f"The name {name!r} was taken for a gene. Leave it empty if it means none."


class _Fields:
    """Numbers the pairs of sample and field that one input has. Without those columns, one."""

    def __init__(self, source: Source) -> None:
        self._columns = ("sample", source.field_role or "")
        self._pairs = Pairs(Vocabulary(), FIELD_MARK, "")
        self._of_cell = np.zeros(0, np.int32)

    def encode(self, batch: Batch) -> np.ndarray:
        blank = pd.Categorical.from_codes(np.full(len(batch), -1, np.int8), [])
        sample, field = (batch.columns.get(column, blank) for column in self._columns)
        return self._pairs.pair(sample, self._pairs.labels.encode(field))

    def follow(self, batch: Batch, cell: np.ndarray, held: np.ndarray, n_cells: int) -> np.ndarray:
        """Note the cells' fields. Returns `cell`, with -1 less the field where not `held`."""
        if not any(column in batch for column in self._columns):
            return cell if held.all() else np.where(held, cell, np.int32(-1))
        codes = self.encode(batch)
        self._of_cell = self.of_cells(n_cells)
        self._of_cell[cell[held]] = codes[held]
        return np.where(held, cell, -1 - codes)

    def of_cells(self, n_cells: int) -> np.ndarray:
        return np.pad(self._of_cell, (0, n_cells - len(self._of_cell)))

    def table(self) -> pd.DataFrame:
        """The `sample` and `field` that each code stands for."""
        pairs = self._pairs.text.to_pylist() or [FIELD_MARK]
        return pd.DataFrame([p.split(FIELD_MARK, 1) for p in pairs], columns=["sample", "field"])


class _ExtraColumn:
    """Follows one column through the batches, to see whether each cell has one value in it."""

    def __init__(self, name: str) -> None:
        self.name, self.varies = name, False
        self._labels = Vocabulary()
        self._seen = np.empty(0, np.int32)  # each cell's code
        self._pieces: list[pd.Series] = []

    def encode(self, column: pa.Array | pd.Categorical, rows: np.ndarray | slice) -> np.ndarray:
        chosen: Column = column[rows] if isinstance(rows, slice) else column.take(rows)
        try:
            return self._labels.encode(chosen)
        except (TypeError, pa.ArrowException):  # lists, shapes and the like
            self.varies = True
            return np.full(len(chosen), -1, np.int32)

    def update(self, column: pa.Array, cells: np.ndarray, keep: np.ndarray, n_cells: int) -> None:
        # A column that describes molecules gives itself away early, before much is spent on it.
        for rows in (slice(0, 1 << 12), slice(1 << 12, 1 << 16), slice(1 << 16, None)):
            if self.varies:
                return
            codes = self.encode(column, rows)
            if more := n_cells - len(self._seen):
                self._seen = np.pad(self._seen, (0, more), constant_values=_UNSEEN)
            firsts = np.zeros(len(codes), bool)
            self.varies |= _varies(frozen(cells[rows]), keep[rows], codes, self._seen, firsts)
            if not self.varies and firsts.any():
                values = cell_ids.as_series(column[rows].take(np.flatnonzero(firsts)))
                if pd.api.types.is_string_dtype(values.dtype):
                    values = self._labels.spell(codes[firsts]).to_pandas()
                self._pieces.append(values.set_axis(cells[rows][firsts]))

    def values(self) -> pd.Series | None:
        """The value of each cell that has molecules, or None if the column describes molecules."""
        return None if self.varies or not self._pieces else pd.concat(self._pieces)


@compiled
def _varies(
    cells: np.ndarray, keep: np.ndarray, codes: np.ndarray, seen: np.ndarray, firsts: np.ndarray
) -> bool:
    """Whether any cell has another code than `seen`. Marks the first row of each new cell."""
    for row, cell in enumerate(cells):
        if keep[row] and seen[cell] != codes[row]:
            if seen[cell] != _UNSEEN:
                return True
            seen[cell], firsts[row] = codes[row], True
    return False


@compiled
def _rows_of_some_cells(cells: np.ndarray, keep: np.ndarray) -> np.ndarray:
    rows, n = np.empty(len(cells), np.intp), 0
    for row, cell in enumerate(cells):
        if (cell < _FIRST_IDS or (cell % _ID_STEP == 0 and cell < _LAST_ID)) and keep[row]:
            rows[n] = row
            n += 1
    return rows[:n]


def _background(source: Source) -> cell_ids.Background:
    markers = [*vendors.UNASSIGNED, *source.format.unassigned, *source.unassigned]
    if source.format.stem:
        markers += vendors.NO_CELL
    roles = source.columns.keys() & {"x", "y", "cell", "field", "sample"}
    read = partial(source.batches, {role: source.columns[role] for role in roles})
    # A user who lists even -1 has listed them all.
    is_known = "assigned" in source.columns or "-1" in source.unassigned
    return cell_ids.Background(markers, None if is_known else read, source.label)


def _repeat(molecules: MoleculeBatch, counts: np.ndarray) -> Iterator[MoleculeBatch]:
    """Each row as often as its count says, a batch at a time."""
    ends = np.cumsum(counts)
    for start in range(0, ends[-1], BATCH_ROWS):
        copies = np.arange(start, min(start + BATCH_ROWS, ends[-1]))
        yield molecules.take(np.searchsorted(ends, copies, "right"))


def _check_finite(batch: Batch, role: str, values: np.ndarray, keep: np.ndarray) -> np.ndarray:
    finite = np.isfinite(values)
    if not finite.all() and (wrong := keep & ~finite).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{batch.place(role, row)}: the coordinate is "
            f"{'missing' if np.isnan(values[row]) else values[row]}, and must be a finite number. "
            "Mend or remove such rows" + (", or pass columns={'z': None}." if role == "z" else ".")
        )
    return finite


def _counts(batch: Batch) -> np.ndarray:
    counts = batch.numbers("count")
    wrong = ~((counts >= 0) & (counts <= MOST_COUNT) & (counts == np.round(counts)))
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"{batch.place('count', row)}: {counts[row]:g} is no count of molecules, which is a "
            f"whole number from 0 to {MOST_COUNT:,}. If the column means something else, pass "
            "columns={'count': None}."
        )
    return counts.astype(np.int64)
