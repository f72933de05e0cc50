"""One pass over one input: decode its rows, drop what should not be fitted, and keep count."""

import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import vendors
from factorloom.io.molecules.assignment import IN_SEVERAL, OUTSIDE, Assigner
from factorloom.io.molecules.cell_table import ExtraColumn
from factorloom.io.molecules.columns import Batch, CellIds, name_cells
from factorloom.io.molecules.fields import Fields, Unassigned, check_fields
from factorloom.io.molecules.outlines import Outlines
from factorloom.io.molecules.sources import Source
from factorloom.io.tables.files import BATCH_ROWS, reading
from factorloom.io.tables.labels import TEXT, Vocabulary, encode_labels
from factorloom.io.tables.text import NO_LABEL
from factorloom.threads import helper_threads

MOST_GENES, MOST_CELLS, MOST_COUNT = 250_000, 20_000_000, 1_000_000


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


class Wanted(NamedTuple):
    """What a pass gives beyond the molecules in cells."""

    unassigned: bool = False
    numbered: bool = False


class Scan:
    """The state of one pass. Genes are numbered in a vocabulary that all inputs share."""

    def __init__(
        self, source: Source, genes: Vocabulary, outlines: Outlines | None, wanted: Wanted
    ) -> None:
        self.source, self.genes, self.wanted, self.fields = source, genes, wanted, Fields(source)
        self.n_rows = self.n_read = 0  # a row may stand for several molecules
        self.dropped, self.has_counts = Counter[str](), False
        self.unassigned = Unassigned(source)
        self.ids = CellIds(Vocabulary(self.unassigned))
        self.assigner = Assigner(outlines, "z" in source.columns) if outlines else None
        vouched = source.chosen.get("sample" if "field" in source.columns else "field", "") is None
        self.extras = [ExtraColumn(name, not (vouched or outlines)) for name in source.extras]
        self._matches: dict[str, np.ndarray] = {}  # of each pattern, with the genes' names
        self._samples, self._has_z = Vocabulary(), "z" in source.columns

    @property
    def n_cells(self) -> int:
        return len(self.assigner.names) if self.assigner else len(self.ids.cells)

    def batches(self, n_jobs: int | None) -> Iterator[MoleculeBatch]:
        extras = {f"extra {name}": at for name, at in self.source.extras.items()}
        batches = self.source.batches(self.source.columns | extras)
        with helper_threads(n_jobs, 2) as pool, reading(self.source.label):
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)  # fetched while this one is sifted
                self.n_rows += len(batch)
                yield from self._sift(batch, pool)
        if self.assigner:
            trusted = self.source.own_outlines or self.source.trust_outlines
            self.assigner.check(self.source.label, trusted)
        if not self.n_read:
            raise InputError(f"{self.source.label} is empty: it has no molecules.")
        if self.n_read == self.dropped.total():
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.dropped.items())
            raise InputError(f"All molecules of {self.source.label} were dropped: {reasons}.")
        check_fields(self.extras, self.source)

    def cells(self) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
        """After the pass: the cells' ids, their extra columns, and notes."""
        if self.assigner:
            cells = name_cells(pa.array(self.assigner.names, TEXT))
            if len(self._samples):
                cells["sample"] = self._samples.text[0].as_py()
        else:
            cells = self.ids.describe(self.source.label)
        found = {extra.name: extra.values() for extra in self.extras}
        constant = {name: values for name, values in found.items() if values is not None}
        notes = list(filter(None, self._notes(found.keys() - constant)))
        return cells, pd.DataFrame(constant, index=range(len(cells))), notes

    def _sift(self, batch: Batch, pool: Executor) -> Iterator[MoleculeBatch]:
        encoding_genes = pool.submit(self.genes.encode, batch["gene"])
        cell = np.zeros(len(batch), np.int32) if self.assigner else self.ids.encode(batch)
        x, y, z = batch.numbers("x"), batch.numbers("y"), self._z(batch)
        in_nucleus = batch.flags("in_nucleus") if "in_nucleus" in batch else None
        counts = _counts(batch) if "count" in batch else None
        gene = encoding_genes.result()
        limits = {"gene": (len(self.genes), MOST_GENES), "cell": (self.n_cells, MOST_CELLS)}
        for role, (n, most) in limits.items():
            if n > most:
                raise InputError(
                    f"{self.source.label} has more than {most:,} {role}s, which is the limit. "
                    f"Check that the right column is taken for {role!r}."
                )
        self.n_read += len(batch) if counts is None else int(counts.sum())

        def drop(reason: str, unwanted: np.ndarray) -> None:
            """A molecule is counted under the first reason that applies."""
            if n := int(np.count_nonzero(unwanted := unwanted & keep)):
                self.dropped += {reason: n if counts is None else int(counts[unwanted].sum())}
                keep[:] ^= unwanted

        keep, sound = np.ones((2, len(batch)), bool)
        drop("unassigned", cell < 0)
        if "noise" in batch:
            drop("background", batch.flags("noise") == 1)
        for reason, unwanted in self._faults(batch, gene):
            sound &= ~unwanted
            drop(reason, unwanted)
        for role, values in (("x", x), ("y", y), ("z", z)):
            if values is not None:
                sound &= _check_finite(batch, role, values, keep)
        if self.assigner:
            self._check_one_sample(batch)
            rows = np.flatnonzero(keep)
            cell[rows] = self.assigner.assign(x[rows], y[rows], None if z is None else z[rows])
            drop("outside every outline", cell == OUTSIDE)
            drop("in overlapping outlines", cell == IN_SEVERAL)
        if self.extras:
            kept_cell = cell if keep.all() else np.where(keep, cell, np.int32(-1))
            for extra in self.extras:
                extra.update(batch[f"extra {extra.name}"], kept_cell, x, y, self.n_cells)

        if self.wanted.unassigned:
            cell, keep = self.fields.follow(batch, cell, keep, self.n_cells), sound
        row = np.arange(self.n_rows - len(batch), self.n_rows) if self.wanted.numbered else None
        molecules = MoleculeBatch(x, y, z, gene, cell, in_nucleus, row)
        if counts is not None:  # each row as often as its count says, a batch at a time
            ends, self.has_counts = np.cumsum(counts * keep), self.has_counts or counts.max() > 1
            for start in range(0, ends[-1], BATCH_ROWS):
                copies = np.arange(start, min(start + BATCH_ROWS, ends[-1]))
                yield molecules.take(np.searchsorted(ends, copies, "right"))
        elif keep.any():
            yield molecules if keep.all() else molecules.take(np.flatnonzero(keep))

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

    def _check_one_sample(self, batch: Batch) -> None:
        """Samples overlap in x and y, so one set of outlines cannot sort their molecules."""
        if "sample" in batch:
            codes, names = encode_labels(batch["sample"])
            self._samples.encode(names[pd.unique(codes[codes >= 0])])
        if len(self._samples) > 1:
            raise InputError(
                f"{self.source.label} holds several samples and no cell column. To assign by "
                "outline, give {sample: table} and {sample: outlines}; or, if the samples share "
                "one coordinate system, pass columns={'sample': None}."
            )

    def _notes(self, varying: set[str]) -> Iterator[str]:
        source, label = self.source, self.source.label
        yield from (source.format.note, *source.notes, *self.unassigned.notes)
        if "count" in source.columns:
            name = source.tables[0].names[source.columns["count"]]
            yield f"Each row of {label} stands for as many molecules as {name!r} says."
        if self.assigner:
            how = "plane by plane" if self.assigner.planes is not None else "in x and y"
            flat = self._has_z and self.assigner.planes is None
            yield (
                f"Molecules of {label} were assigned to cells by outline, {how}."
                + " The outlines are flat, so z played no part in that." * flat
            )
        if varying:
            yield f"Left out because they vary within cells: {name_some(sorted(varying))}."
        for name in sorted(set(NO_LABEL).intersection(self.genes.text.to_pylist())):
            if not re.search(source.format.no_gene, name):
                yield f"The name {name!r} was taken for a gene. Leave it empty if it means none."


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
