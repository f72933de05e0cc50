"""What the molecules' places say about ids: which is background, and which start again."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from factorloom.errors import InputError
from factorloom.io.molecules.cell_table import ExtraColumn
from factorloom.io.molecules.columns import FIELD_MARK, SAMPLE_MARK, Batch, CellIds
from factorloom.io.molecules.sources import Source
from factorloom.io.molecules.vendors import NO_CELL, UNASSIGNED, simplify
from factorloom.io.tables.labels import Pairs, Vocabulary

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
