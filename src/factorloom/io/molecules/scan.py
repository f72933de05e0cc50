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
import shapely

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import vendors
from factorloom.io.molecules.assignment import IN_SEVERAL, OUTSIDE, Assigner
from factorloom.io.molecules.columns import (
    FIELD_MARK,
    SAMPLE_MARK,
    Batch,
    CellIds,
    ExtraColumn,
    name_cells,
)
from factorloom.io.molecules.outlines import Outlines
from factorloom.io.molecules.sources import Source
from factorloom.io.molecules.vendors import NO_CELL, UNASSIGNED, simplify
from factorloom.io.tables import BATCH_ROWS, reading
from factorloom.labels import NO_LABEL, TEXT, Pairs, Vocabulary, encode_labels
from factorloom.parallel import helper_threads

# Places cannot tell fields whose cells coincide from two channels of one field. Only names can.
_FIELD = "(fov|field(ofview)?|position|image|well|slide|section|tile|roi)(id|name|number)?"
_GROUP = f"{_FIELD}|condition|treatment|replicate|batch|experiment|run|patient|donor"
_FEWEST = 5  # molecules, to have a width
_SAMPLED, _ROWS_EXAMINED = 30_000, 250_000


class Fields:
    """Numbers the pairs of sample and field that one input has. Without those columns, one."""

    def __init__(self, source: Source) -> None:
        named = (f"extra {name}" for name in source.extras if re.fullmatch(_FIELD, simplify(name)))
        self._columns = ("sample", "field" if "field" in source.columns else next(named, ""))
        self._pairs, self._of_cell = Pairs(Vocabulary(), FIELD_MARK, ""), np.zeros(0, np.int32)

    def follow(self, batch: Batch, cell: np.ndarray, held: np.ndarray, n_cells: int) -> np.ndarray:
        """Note the cells' fields. Returns `cell`, with -1 less the field where not `held`."""
        if not any(column in batch for column in self._columns):
            return cell if held.all() else np.where(held, cell, np.int32(-1))
        blank = pd.Categorical.from_codes(np.full(len(batch), -1, np.int8), [])
        sample, field = (batch.columns.get(column, blank) for column in self._columns)
        codes = self._pairs.pair(sample, self._pairs.labels.encode(field))
        self._of_cell = self.of_cells(n_cells)
        self._of_cell[cell[held]] = codes[held]
        return np.where(held, cell, -1 - codes)

    def of_cells(self, n_cells: int) -> np.ndarray:
        return np.pad(self._of_cell, (0, n_cells - len(self._of_cell)))

    def table(self) -> pd.DataFrame:
        """The `sample` and `field` that each code stands for."""
        pairs = self._pairs.text.to_pylist() or [FIELD_MARK]
        return pd.DataFrame([p.split(FIELD_MARK, 1) for p in pairs], columns=["sample", "field"])


class Unassigned:
    """Picks the ids that mean "in no cell". Doubtful ones are judged by their places."""

    def __init__(self, source: Source) -> None:
        self.source, kind, given = source, source.format, source.unassigned
        self.markers = [*UNASSIGNED, *kind.unassigned, *given, *(NO_CELL if kind.stem else ())]
        self.doubted, self.notes = list[str](), list[str]()

    def __call__(self, ids: pa.Array) -> list[str]:
        if "assigned" in self.source.columns:
            return self.markers
        odd = ids.filter(pc.match_substring_regex(ids, r"^(0|-\d+|\D+)$")).to_pylist()
        odd = sorted(set(odd) - {*self.markers, *self.doubted})
        if len(odd) + len(self.doubted) > 5:  # then such ids are the rule
            odd = [name for name in odd if name in ("0", *NO_CELL)]
        self.doubted += odd
        # A user who lists even -1 has listed them all.
        points = self._sample(odd) if odd and "-1" not in self.source.unassigned else None
        for name in odd:
            if points is not None and self._is_background(name, points):
                self.markers.append(name)
                self.notes.append(f"The id {name!r} lies around the cells, and was taken for none.")
            elif name in NO_CELL:
                self.notes.append(f"The id {name!r} in {self.source.label} was taken for a cell.")
        return self.markers

    def _sample(self, odd: list[str]) -> pd.DataFrame:
        """Molecules from the first batches that hold each of these ids, and any other."""
        roles = self.source.columns.keys() & {"x", "y", "cell", "field", "sample"}
        random, examined = np.random.default_rng(0), np.zeros(len(odd) + 1)
        ids, parts = CellIds(Vocabulary(lambda new: self.markers)), list[pd.DataFrame]()
        for batch in self.source.batches({role: self.source.columns[role] for role in roles}):
            codes = np.flatnonzero(np.bincount(ids.written.encode(batch["cell"]) + 1)[1:])
            met = pc.index_in(ids.written.spell(codes), pa.array(odd)).fill_null(-1).unique()
            if is_news := not parts or (examined[met] < _ROWS_EXAMINED).any():
                rows = random.choice(len(batch), min(len(batch), _SAMPLED), replace=False)
                places = {axis: batch.numbers(axis)[rows] for axis in "xy"}
                batch.columns = {role: batch[role].take(rows) for role in roles}
                parts.append(pd.DataFrame(places | {"cell": ids.encode(batch)}))
            examined[met] += len(batch)
            if examined.min() >= (_ROWS_EXAMINED if is_news else 1):
                break
        points = pd.concat(parts, ignore_index=True)
        points = points[(points["cell"] >= 0) & np.isfinite(points["x"] + points["y"])]
        pattern = f"(?s)^(?P<field>.*[{SAMPLE_MARK}{FIELD_MARK}]|)(?P<id>.*)"
        told = pc.extract_regex(ids.cells.text, pattern).flatten()
        field, name = (pd.Categorical(part.to_pandas())[points["cell"]] for part in told)
        offsets = points[["x", "y"]] - points.groupby("cell").transform("median")
        return points.assign(away=np.hypot(offsets["x"], offsets["y"]), field=field, id=name)

    def _is_background(self, name: str, points: pd.DataFrame) -> bool:
        """Background is wider than the cells of its field, and has them within its hull."""
        others = points[~points["id"].isin([name, *self.markers, *NO_CELL, "0"])]
        own = points[(points["id"] == name) & points["field"].isin(others["field"])]
        field = own["field"].mode()[:1]
        if len(own := own[own["field"].isin(field)]) < _FEWEST:
            return False
        by_cell = others[others["field"].isin(field)].groupby("cell")
        cells, sizes = by_cell[["x", "y", "away"]].median(), by_cell.size()
        width, usual = own["away"].median(), cells["away"][cells["away"] > 0].quantile(0.9)
        if width <= 1.5 * usual or (np.isnan(usual) and len(own) <= 5 * sizes.mean()):
            return False
        hull = shapely.multipoints(own[own["away"] <= 3 * width][["x", "y"]]).convex_hull
        held = shapely.contains_xy(hull, cells["x"], cells["y"]).sum()
        if not held and width < (10 if 2 * len(own) > sizes.mean() else 3) * usual:
            return False  # only a large cell
        sparse = 2 * len(own) * usual**2 < sizes.mean() * width**2
        # Where images or cells are stacked in one frame, any large cell holds others.
        stacked = width < 3 * usual and len(cells) > 1 and _spacing(cells[["x", "y"]]) < usual
        if stacked and not sparse:
            return False
        around = 2 * held >= len(cells) and (sparse or held >= 5)
        around |= name in NO_CELL or (width > 10 * usual and held >= 5)
        if around and usual > 0 and not stacked:
            return True
        if name not in NO_CELL and not name[-1].isdigit():
            return False  # a word such as "neuron" is a cell until shown otherwise
        raise InputError(
            f"In {self.source.label} the molecules with the id {name!r} may be in no cell. If so, "
            f"pass unassigned=[{name!r}]; if they are a cell, pass unassigned=['-1']."
        )


def check_fields(extras: list[ExtraColumn], source: Source) -> None:
    """Refuse ids that name another cell under each value of some column."""
    # A cell's type may tell such cells apart as well, but fields follow one another in the file.
    found = [(_n_repeated(e), -e.n_changes, e.name) for e in extras if e.varies and len(e.sums)]
    n_repeated, _, name = max(found, default=(0, 0, ""))
    if n_repeated:
        role = "sample" if "field" in source.columns else "field"
        raise InputError(
            f"In {source.label} {n_repeated:,} cell ids seem to name another cell under another "
            f"value of {name!r}. If ids start again in each, pass columns={{{role!r}: {name!r}}}; "
            f"if not, pass columns={{{role!r}: None}}."
        )


def _n_repeated(extra: ExtraColumn) -> int:
    """A cell across a field's border has two parts that touch. Two cells lie apart."""
    sums = extra.sums[extra.sums[:, 0, 0] > 0]
    both = sums[sums[:, :, 0].min(axis=1) >= _FEWEST]
    means = both[..., 1:] / both[..., :1]
    reach = np.sqrt(np.abs(means[..., 2] - (means[..., :2] ** 2).sum(axis=2))).sum(axis=1)
    gap = np.hypot(*(means[:, 0, :2] - means[:, 1, :2]).T)
    # Two foci of one cell lie apart too, but no farther than neighbouring cells do.
    repeated = gap > np.maximum(2 * reach, 0.9 * _spacing(sums[:, 0, 1:3] / sums[:, 0, :1]))
    if re.fullmatch(_GROUP, simplify(extra.name)):
        repeated |= gap < 0.5 * reach
        if 2 * np.count_nonzero(sums[:, 1, 0]) > len(sums):
            return int(np.count_nonzero(sums[:, 1, 0]))
    return repeated.sum() * (4 * repeated.sum() > len(both))


def _spacing(centres: np.ndarray | pd.DataFrame) -> float:
    """The usual distance to the nearest other cell, or 0 if there is none."""
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    return float(np.median(KDTree(centres).query(centres, [2])[0])) if len(centres) > 1 else 0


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
