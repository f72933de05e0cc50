"""Cell ids: their codes and names, which of them are no single cell, and sheets keyed by them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Protocol, TypeAlias, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from factorloom.codes import TEXT, Column, Pairs, Vocabulary, as_index, join_text, normalise_labels
from factorloom.errors import InputError, name_some
from factorloom.io import numbers
from factorloom.io.molecules import columns as vendors
from factorloom.io.molecules.columns import NO_CELL, Batch, TableLike, as_table, read_batches
from factorloom.io.tables import reading

# These join a sample and a field to an id, until it is known whether the names need them.
SAMPLE_MARK, FIELD_MARK = "\x01", "\x02"
# Places cannot tell fields whose cells coincide from two channels of one field. Only names can.
FIELD_NAME = "(fov|field(ofview)?|position|image|well|slide|section|tile|roi)(id|name|number)?"
_GROUP_NAME = f"{FIELD_NAME}|condition|treatment|replicate|batch|experiment|run|patient|donor"
# The largest label of a mask, or 0 with padding or a prefix. A field or sample may stand before it.
_MAY_BE_NONE = r"(?:^|[\x01\x02])(?P<whole>255|65535|4294967295|00+)$|(?P<ending>[^\d\x01\x02]0+)$"
_FEWEST = 5  # molecules, to have a width
# Of each batch, and in all: enough for a cell's width, and a small part of the time to read them.
_SAMPLED, _ROWS_EXAMINED = 30_000, 250_000


class CellIds:
    """Codes for cells, whose ids may start again in each field of view and in each sample."""

    def __init__(self, written: Vocabulary | None = None) -> None:
        self.written = self.cells = Vocabulary() if written is None else written
        self._within: dict[str, Pairs] = {}

    def encode(self, batch: Batch) -> np.ndarray:
        codes = self.written.encode(batch["cell"])
        if "assigned" in batch:
            codes[~(batch.numbers("assigned") > 0)] = -1
        for role, mark in (("field", FIELD_MARK), ("sample", SAMPLE_MARK)):
            if role in batch:
                if role not in self._within:
                    self._within[role] = self.cells = Pairs(self.cells, mark)
                codes = self._within[role].pair(batch[role], codes)
        return codes

    def describe(self, source: str, field_if_needed: bool = False) -> pd.DataFrame:
        """As `name_cells`. Ids start with "<field>_": always, or only if two fields share one."""
        rounded = pc.match_substring_regex(self.written.text, r"^\d[.,]?\d*[eE]\+\d\d$")
        if pc.any(rounded).as_py():
            raise InputError(
                f"{source} has cell ids such as {self.written.text.filter(rounded)[0]}, which lost "
                "digits when they were stored as floating-point numbers, so different cells may "
                "have merged. Use the original file, or read its ids as text."
            )
        text = self.cells.text
        if "field" in self._within:
            bare = pc.replace_substring_regex(text, f"[^{SAMPLE_MARK}]*{FIELD_MARK}", "")
            needless = field_if_needed and len(bare.unique()) == len(bare)
            text = bare if needless else pc.replace_substring(text, FIELD_MARK, "_")
        if "sample" not in self._within:
            return name_cells(text)
        parts = pc.split_pattern(text, SAMPLE_MARK, max_splits=1)
        return name_cells(pc.list_element(parts, 1), pc.list_element(parts, 0))


def name_cells(ids: pa.Array, samples: pa.Array | None = None) -> pd.DataFrame:
    """A row for each cell, named by its id, or "<sample>:<id>" where samples share an id."""
    names = as_index(ids)
    cells = pd.DataFrame({"id": names}, index=names)
    if samples is not None:
        cells["sample"] = as_index(samples)
        if not names.is_unique:
            cells.index = as_index(join_text(samples, ":", ids))
    return cells


class Background:
    """Picks the ids that mean "in no cell". Doubtful ones, such as 0, are judged by their places.

    `read` streams the input's places and ids anew. It is None if the user has listed every marker.
    """

    def __init__(
        self, markers: Sequence[str], read: Callable[[], Iterator[Batch]] | None, source: str
    ) -> None:
        self.markers, self.read, self.source = list(markers), read, source
        self.doubted, self.notes = list[str](), list[str]()

    def __call__(self, ids: pa.Array) -> list[str]:
        """All markers so far, once these new ids have been judged."""
        for ending in [marker[1:] for marker in self.markers if marker.startswith("*")]:
            self.markers += ids.filter(pc.ends_with(ids, ending)).to_pylist()
        odd = ids.filter(pc.match_substring_regex(ids, r"^(0|-\d+|\D+)$")).to_pylist()
        odd = sorted(set(odd) - {*self.markers, *self.doubted})
        if len(odd) + len(self.doubted) > 5:  # then such ids are the rule
            odd = [name for name in odd if name in ("0", *NO_CELL)]
        self.doubted += odd
        points = self._sample(odd, self.read()) if odd and self.read else None
        for name in odd:
            if points is not None and self._is_background(name, points):
                self.markers.append(name)
                self.notes.append(f"The id {name!r} lies around the cells, and was taken for none.")
            elif name in NO_CELL:
                self.notes.append(f"The id {name!r} in {self.source} was taken for a cell.")
        return self.markers

    def check(self, points: pd.DataFrame, names: pa.Array) -> None:
        """After the pass, refuse background under a common sort of id, such as fov1_0 or 255.

        `points` has x, y and `cell` for the molecules of some ids, and `cell` indexes `names`.
        """
        cell, codes = points["cell"].to_numpy(), pd.unique(points["cell"])
        found = pc.extract_regex(names.take(codes), _MAY_BE_NONE)
        doubted = codes[np.asarray(found.is_valid())]
        if not self.read or not 0 < len(doubted) < len(codes):
            return
        # Most such ids are cells, and no wider than the others.
        size, places = np.bincount(cell)[codes], (points["x"].to_numpy(), points["y"].to_numpy())
        variances = [
            np.bincount(cell, axis**2)[codes] / size - (np.bincount(cell, axis)[codes] / size) ** 2
            for axis in places
        ]
        extent = np.sqrt(np.abs(np.sum(variances, axis=0)))
        usual = np.median(extent[~np.isin(codes, doubted)])
        for code, match, own_extent in zip(codes, found.to_pylist(), extent, strict=True):
            if match and own_extent > 2 * usual and np.count_nonzero(cell == code) >= _FEWEST:
                points = _with_distances(points)
                if _lies_around(points[cell == code], points[~np.isin(cell, doubted)], False):
                    marker = match["whole"] or "*" + match["ending"]
                    raise InputError(
                        f"In {self.source} the molecules with an id like {marker!r} lie around the "
                        f"cells. If they are in none, pass unassigned=[{marker!r}]; if they are a "
                        "cell, pass unassigned=['-1']."
                    )

    def _sample(self, odd: list[str], batches: Iterator[Batch]) -> pd.DataFrame:
        """Molecules from the first batches that hold each of these ids, and any other."""
        random, examined = np.random.default_rng(0), np.zeros(len(odd) + 1)
        ids, parts = CellIds(Vocabulary(lambda new: self.markers)), list[pd.DataFrame]()
        odd_codes = ids.written.encode(odd)
        for batch in batches:
            codes = ids.written.encode(batch["cell"])
            sizes = [np.count_nonzero(codes == code) for code in odd_codes]
            met = np.array([*sizes, np.count_nonzero(codes >= 0) - sum(sizes)]) > 0
            is_needed = not parts or (examined[met] < _ROWS_EXAMINED).any()
            if is_needed:
                rows = random.choice(len(batch), min(len(batch), _SAMPLED), replace=False)
                places = {axis: batch.numbers(axis)[rows] for axis in "xy"}
                batch.columns = {role: batch[role].take(rows) for role in batch.positions}
                parts.append(pd.DataFrame(places | {"cell": ids.encode(batch)}))
            examined[met] += len(batch)
            if examined.min() >= (_ROWS_EXAMINED if is_needed else 1):
                break
        points = pd.concat(parts, ignore_index=True)
        points = points[(points["cell"] >= 0) & np.isfinite(points["x"] + points["y"])]
        pattern = f"(?s)^(?P<field>.*[{SAMPLE_MARK}{FIELD_MARK}]|)(?P<id>.*)"
        told = pc.extract_regex(ids.cells.text, pattern).flatten()
        field, name = (pd.Categorical(part.to_pandas())[points["cell"]] for part in told)
        return _with_distances(points).assign(field=field, id=name)

    def _is_background(self, name: str, points: pd.DataFrame) -> bool:
        """Compare the id with the cells of the field that has most of it."""
        others = points[~points["id"].isin([name, *self.markers, *NO_CELL, "0"])]
        own = points[(points["id"] == name) & points["field"].isin(others["field"])]
        field = own["field"].mode()[:1]
        own, others = own[own["field"].isin(field)], others[others["field"].isin(field)]
        verdict = len(own) >= _FEWEST and _lies_around(own, others, name in NO_CELL)
        # A word such as "neuron" is a cell until shown otherwise.
        if verdict is None and (name in NO_CELL or name[-1].isdigit()):
            raise InputError(
                f"In {self.source} the molecules with the id {name!r} may be in no cell. If so, "
                f"pass unassigned=[{name!r}]; if they are a cell, pass unassigned=['-1']."
            )
        return bool(verdict)


def _with_distances(points: pd.DataFrame) -> pd.DataFrame:
    """Add `away`, each molecule's distance from the middle of its id."""
    offsets = points[["x", "y"]] - points.groupby("cell")[["x", "y"]].transform("median")
    return points.assign(away=np.hypot(offsets["x"], offsets["y"]))


def _lies_around(own: pd.DataFrame, others: pd.DataFrame, says_none: bool) -> bool | None:
    """Whether `own` is wider than the other cells and has them within it. None if it may be.

    A width is the median distance from the middle. The factors are conventions: cells of one tissue
    often differ threefold in width, and hardly ever tenfold. Between clear cases, the user decides.
    """
    by_cell = others.groupby("cell")
    cells, usual_size = by_cell[["x", "y", "away"]].median(), by_cell.size().mean()
    width, usual = own["away"].median(), cells["away"][cells["away"] > 0].quantile(0.9)

    # 1. It is as compact as a cell or, where no cell has a width, not much larger.
    if width <= 1.5 * usual or (np.isnan(usual) and len(own) <= 5 * usual_size):
        return False

    # 2. It holds no cell, and so is a large one. With a cell's molecules it may be very large.
    hull = shapely.multipoints(own[own["away"] <= 3 * width][["x", "y"]]).convex_hull  # no strays
    n_held = shapely.contains_xy(hull, cells["x"], cells["y"]).sum()
    if not n_held and width < (10 if len(own) > usual_size / 2 else 3) * usual:
        return False

    # 3. Where images or cells are stacked in one frame, any large cell holds others.
    is_sparse = 2 * len(own) * usual**2 < usual_size * width**2  # under half a cell's density
    if width < 3 * usual and len(cells) > 1 and _spacing(cells[["x", "y"]].to_numpy()) < usual:
        return None if is_sparse else False

    # 4. It holds most cells; or several, and is wider than any cell could be.
    holds_several = n_held >= 5
    holds_most = 2 * n_held >= len(cells) and (is_sparse or holds_several)
    is_around = says_none or holds_most or (holds_several and width > 10 * usual)
    return True if is_around and usual > 0 else None


def check_repeated_ids(
    points: pd.DataFrame, columns: Mapping[str, np.ndarray], role: str, source: str
) -> None:
    """Refuse ids that each name several cells, as when they start again in every field.

    `points` has x, y and `cell` for the molecules of some ids, and `columns` has the codes of the
    columns that vary within ids. `role` is the one that such a column could take.
    """
    repeated = [name for name, codes in columns.items() if _parts_are_cells(points, codes, name)]
    if repeated:
        # A cell's type may tell such cells apart as well, but fields follow one another in a file.
        name = min(repeated, key=lambda name: np.count_nonzero(np.diff(columns[name])))
        raise InputError(
            f"In {source} cell ids seem to name another cell under another value of {name!r}. If "
            f"ids start again in each, pass columns={{{role!r}: {name!r}}}; if not, pass "
            f"columns={{{role!r}: None}}."
        )
    if _lie_in_islands(points):
        raise InputError(
            f"In {source} many cell ids have molecules in places far apart, with other cells "
            "between. If ids start again in each image, give each image as an input of its own, or "
            f"add a column for it and pass columns={{{role!r}: NAME}}; if not, pass "
            f"columns={{{role!r}: None}}."
        )


def _parts_are_cells(points: pd.DataFrame, values: np.ndarray, name: str) -> bool:
    """Whether an id's molecules under its first two values of a column are two cells."""
    if values.max(initial=0) > 0.9 * len(values):  # a value for each molecule
        return False
    grouped = points.assign(value=values).groupby(["cell", "value"], sort=False)[["x", "y"]]
    parts = grouped.mean().assign(n=grouped.size(), variance=grouped.var(ddof=0).sum(axis=1))
    parts = parts.droplevel("value")
    first, second = (parts.groupby("cell").nth(position) for position in (0, 1))
    is_group = re.fullmatch(_GROUP_NAME, vendors.simplify(name))
    if is_group and 2 * len(second) > len(first):  # a field's border cuts only a few cells
        return True
    pairs = first[first["n"] >= _FEWEST].join(
        second[second["n"] >= _FEWEST].add_suffix("2"), how="inner"
    )
    if pairs.empty:
        return False
    gap = np.hypot(pairs["x"] - pairs["x2"], pairs["y"] - pairs["y2"])
    reach = np.sqrt(pairs["variance"]) + np.sqrt(pairs["variance2"])

    def many(chosen: pd.Series) -> bool:
        return chosen.mean() > 0.25  # more than odd shapes and faults of segmentation explain

    # The halves of even a very long cell are only sqrt(3) reaches apart. Two foci of one cell can
    # be farther, but not as far as neighbouring cells are.
    are_two = gap > np.maximum(2 * reach, 0.9 * _spacing(first[["x", "y"]].to_numpy()))
    if is_group:
        are_two |= gap < 0.5 * reach
    # Parts that touch may be one cell. They are two if the values are images in one frame.
    error = np.sqrt(pairs["variance"] / pairs["n"] + pairs["variance2"] / pairs["n2"])
    are_shifted = gap > np.maximum(0.5 * reach, 3 * error)
    return many(are_two) or (many(are_shifted) and _are_overlaid(points, values))


def _are_overlaid(points: pd.DataFrame, values: np.ndarray) -> bool:
    """Whether molecules of different values mingle, and mostly then belong to different ids."""
    nearest = _nearest(points[["x", "y"]].to_numpy())[1]
    cell = points["cell"].to_numpy()
    other_value, other_id = values != values[nearest], cell != cell[nearest]
    if not 0.2 < other_value.mean() < 1:  # fields side by side meet only along their borders
        return False
    # Under a column that has nothing to do with the ids, the two shares are equal.
    return other_id[other_value].mean() > 0.25 + other_id[~other_value].mean()


def _lie_in_islands(points: pd.DataFrame) -> bool:
    """Whether over a tenth of the ids have two islands of molecules, with another cell between."""
    places = points["x"].to_numpy() + 1j * points["y"].to_numpy()
    cells = [places[rows] for rows in _rows_by_cell(points["cell"].to_numpy())]
    starts, n_split = np.array([own[0] for own in cells]), 0
    for own in cells:
        beyond = _beyond_island(own, own[0])
        if beyond is not None and _beyond_island(own, beyond) is not None:
            middle, radius = (own[0] + beyond) / 2, abs(own[0] - beyond) / 2
            n_split += (np.abs(starts - middle) < 0.9 * radius).any()
    return n_split > max(1, len(cells) / 10)


def _rows_by_cell(cell: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(cell, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(cell[order])) + 1)


def _beyond_island(places: np.ndarray, start: complex) -> complex | None:
    """The nearest molecule past an empty ring around `start`, if there is such a ring.

    Among evenly spread molecules, the next after the k-th is three times as far once in 9^k.
    """
    distances = np.abs(places - start)
    ordered = np.sort(distances)[_FEWEST - 1 : 1 - _FEWEST]
    jumps = np.flatnonzero((ordered[1:] > 3 * ordered[:-1]) & (ordered[:-1] > 0))
    return places[np.argmax(distances == ordered[jumps[-1] + 1])] if len(jumps) else None


def _nearest(places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance to each place's nearest neighbour, and its position."""
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    distances, positions = KDTree(places).query(places, [2])
    return distances[:, 0], positions[:, 0]


def _spacing(centres: np.ndarray) -> float:
    """The usual distance to the nearest other cell, or 0 if there is none."""
    return float(np.median(_nearest(centres)[0])) if len(centres) > 1 else 0


def match_cells(cells: pd.DataFrame, labels: pd.Index) -> np.ndarray:
    """For each cell (a row with `id` and `sample`), its position among `labels`, or -1.

    A label is "<sample>:<id>", the cell's name, or its bare id where no other cell has that id.
    """
    positions = labels.get_indexer(cells.index)
    if (positions < 0).any():
        qualified = as_index(join_text(cells["sample"].to_numpy(), ":", cells["id"].to_numpy()))
        bare = np.where(cells["id"].duplicated(keep=False), -1, labels.get_indexer(cells["id"]))
        for other in (labels.get_indexer(qualified), bare):
            positions = np.where(positions < 0, other, positions)
    if (positions < 0).any():
        positions = np.where(positions < 0, _match_numbers(cells["id"], labels), positions)
    return positions


def _match_numbers(ids: pd.Series, labels: pd.Index) -> np.ndarray:
    """Match ids that only thousands marks tell apart, unless that confuses any."""
    written = [pa.array(np.asarray(each), TEXT) for each in (ids, labels)]
    plain = list(map(numbers.without_thousands_marks, written))
    if plain == written or any(len(each.unique()) < len(each) for each in plain):
        return np.full(len(ids), -1)
    return as_index(plain[1]).get_indexer(as_index(plain[0]))


class _AnnData(Protocol):
    obs: pd.DataFrame


SheetLike: TypeAlias = TableLike | _AnnData


class Sheet:
    """A table with a row for each cell, or for each sample."""

    def __init__(self, source: SheetLike, encoding: str | None = None) -> None:
        path = Path(source if isinstance(source, str | PathLike) else "").expanduser()
        if path.suffix.lower() == ".h5ad" and path.exists():
            source = _read_obs(path)
        elif hasattr(source, "obs_names"):
            obs = cast(_AnnData, source).obs
            source = obs.to_memory() if hasattr(obs, "to_memory") else obs  # of `read_lazy`
        self.table = table = as_table(source, encoding)
        self.keys = vendors.find_cell_columns(table.names, vendors.CELL_ROLES, table.name)
        self.first_column = int(isinstance(getattr(source, "index", None), pd.RangeIndex))

    def join(self, cells: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """The sheet's columns for these cells, and whether it has a row for each."""
        if "sample" in self.keys and "cell" not in self.keys:
            values, keys = self._read({"cell": self.keys["sample"]})
            names = keys.index
            if names.is_unique and (rows := names.get_indexer(cells["sample"])).max() >= 0:
                return values.reindex(rows).set_axis(cells.index), rows >= 0
        # Without a column of a known name, the cells are the row names or the first column.
        values, keys = self._read({"cell": self.first_column} | self.keys)
        if not keys.index.is_unique:
            repeated = name_some(keys.index[keys.index.duplicated()].unique())
            raise InputError(f"{self.table.name} has several rows for {repeated}. Keep one.")
        rows = match_cells(cells, keys.index)
        if "sample" in keys:
            qualified = pd.Index(keys["sample"] + ":" + keys["id"])
            rows = np.where(rows < 0, match_cells(cells, qualified), rows)
            values["sample"] = keys["sample"].to_numpy()
        if rows.max() < 0:
            raise InputError(
                f"No row of {self.table.name} matches a cell. It has {name_some(keys.index, 3)}; "
                f"the cells are {name_some(cells.index, 3)}. It needs a column 'cell', and where "
                "samples share ids also 'sample'; or 'sample' alone, with a row for each."
            )
        return values.reindex(rows).set_axis(cells.index), rows >= 0

    def _read(self, keys: Mapping[str, int]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The other columns, and the cell that each row names."""
        table, used = self.table, {at for role, at in keys.items() if role != "field"}
        others = {f" {n}": at for at, n in enumerate(table.names) if n and at not in used}
        ids, codes, parts = CellIds(), [], []
        for batch in read_batches(table, others | dict(keys)):
            codes.append(ids.encode(batch))
            columns = {name[1:]: as_series(batch[name], table.decimal_mark) for name in others}
            parts.append(pd.DataFrame(columns, index=range(len(batch))))
        if not parts:
            raise InputError(f"{table.name} has a header but no rows.")
        code = np.concatenate(codes)
        cells = ids.describe(table.name, field_if_needed=not vendors.is_cosmx(table.names))
        return pd.concat(parts)[code >= 0].reset_index(drop=True), cells.iloc[code[code >= 0]]


def as_series(column: Column, mark: numbers.DecimalMark = None) -> pd.Series:
    """A column for the table of cells, in which text is tidied as labels are."""
    if not isinstance(column, pa.Array):
        return pd.Series(column)
    if pa.types.is_primitive(column.type) or pa.types.is_nested(column.type):
        return column.to_pandas()
    if mark and np.array_equal(*numbers.judge_numbers(column)):
        column = numbers.written_plainly(column, mark)
    return pd.Series(normalise_labels(column))


def _read_obs(path: Path) -> pd.DataFrame:
    """An AnnData file's table of cells, without its matrices."""
    try:
        import h5py
        from anndata.io import read_elem
    except ImportError:
        raise InputError(f"To read {path.name}, install factorloom's scverse extra.") from None
    with reading(path.name), h5py.File(path) as file:
        if "obs" not in file:
            raise InputError(f"{path.name} has no table `obs`, and so is no AnnData file.")
        return read_elem(file["obs"])
