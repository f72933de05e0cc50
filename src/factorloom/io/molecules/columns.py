"""A table's columns by role: what each program calls them and its files, and batches of them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.codes import Vocabulary, unwrap
from factorloom.errors import InputError, name_some
from factorloom.io.numbers import parse_numbers
from factorloom.io.tables import BATCH_ROWS, Rows, Table, open_table
from factorloom.labels import NO_LABEL

# For each role, the names that its column may have, best first.
Roles = Mapping[str, str]

ROLES = "x y z gene cell field sample count quality passed in_nucleus is_gene noise assigned"
UNASSIGNED = ("-1", "UNASSIGNED", "Unassigned", "unassigned")
NO_CELL = (*NO_LABEL, "None", "null", "NULL")  # no vendor uses one as an id
CONTROLS = (
    r"(?i)^(NegControl(Probe|Codeword)|(Unassigned|Deprecated)Codeword|Intergenic.Region"
    r"|antisense|blank)[-_]"
    r"|^(blank|NegPrb|Negative|NegControl|SystemControl|FalseCode|notarget)[-_. ]?\d+$"
)
_FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y", "nuclear", "nucleus"], 1),
    **dict.fromkeys(["0", "false", "f", "no", "n", "cytoplasm", "cytoplasmic", "membrane"], 0),
}
_PLAIN_ROLES = {
    **{a: f"{a} {a}_location {a}_um {a}_coord {a}_coordinate {a}_position pos_{a}" for a in "xyz"},
    "gene": "gene gene_name gene_symbol feature_name target feature genes gene_id",
    "cell": "cell cell_id cell_name cell_label",
    "sample": "sample sample_id",
    "count": "count counts umi_count umi_counts mid_count mid_counts umi umis",
    "quality": "qv",
    "in_nucleus": "in_nucleus overlaps_nucleus",
}


@dataclass(frozen=True)
class Format:
    """A table of molecules. Lists of names are written as words with spaces between them."""

    name: str
    signature: str  # columns that, together, give the format away
    own_roles: Roles = field(default_factory=dict)  # where they are not a plain table's
    others: str = ""  # the format's remaining columns, which describe no cell
    stem: str = ""  # how the file's name ends, before its suffix; only segmented formats have one
    outline_stems: Mapping[str, str] = field(default_factory=dict)  # for cells and nuclei
    unassigned: tuple[str, ...] = ()  # besides UNASSIGNED and, if segmented, NO_CELL
    no_gene: str = "^$"  # a pattern for what stands in place of a gene
    note: str = ""

    @property
    def roles(self) -> Roles:
        return _PLAIN_ROLES | dict(self.own_roles)


def _axes(pattern: str, **others: str) -> dict[str, str]:
    return {axis: pattern.replace("?", axis) for axis in "xyz"} | others


_XENIUM = Format(
    "Xenium",
    "feature_name x_location",
    _axes("?_location ?", gene="feature_name", cell="cell_id cell", is_gene="is_gene"),
    "transcript_id fov_name nucleus_distance codeword_index codeword_category",
    "transcripts",
    {"cell": "cell_boundaries", "nucleus": "nucleus_boundaries"},
)
_COSMX_ROLES = _axes("?_global_px", z="z z_raw", assigned="cell_ID", in_nucleus="CellComp")
_IN_FIELDS = _COSMX_ROLES | {"cell": "cell_ID", "field": "fov"}
_LOCAL = _IN_FIELDS | {"x": "x x_local_px", "y": "y y_local_px"}
_COSMX = Format(
    "CosMx",
    "fov cell_ID target x_global_px",
    _IN_FIELDS,
    "x_local_px y_local_px fov",
    "tx_file",
    {"cell": "polygons"},
    note="CosMx gives x and y in pixels, and z as a plane's number.",
)
_STARFISH = Format(
    "starfish", "target passes_thresholds", _axes("? ?c", passed="passes_thresholds"),
    "features radius spot_id distance xc yc zc", no_gene="^nan$",
)  # fmt: skip
PLAIN = Format("plain table", "")
# Segmenters pass the instrument's columns through, so they are tried first.
FORMATS = (
    Format(
        "Baysor",
        "is_noise cell",
        {"noise": "is_noise", "is_gene": "is_gene"},
        "confidence assignment_confidence cluster ncv_color molecule_id cell_id "
        f"{_XENIUM.others} {_COSMX.others}",
        "segmentation",
        {"cell": "segmentation_polygons_2d"},
        unassigned=("0",),
    ),
    Format(
        "Proseg",
        "assignment observed_x",
        _axes("observed_?", cell="assignment", noise="background"),
        "transcript_id fov probability confusion",
        "transcript-metadata",
        {"cell": "cell-polygons"},
        unassigned=("4294967295",),
        note="Proseg's observed positions are used, not those that it moved. "
        "From version 3 its z is rescaled, and not in the units of x and y.",
    ),
    replace(_COSMX, signature=f"{_COSMX.signature} cell", own_roles=_COSMX_ROLES),
    _COSMX,
    replace(_COSMX, signature="fov cell_ID target CellComp", own_roles=_LOCAL),
    Format(
        "MERSCOPE",
        "global_x global_y",
        _axes("global_?", cell="cell_id cell EntityID"),
        "V1 barcode_id fov transcript_id transcript_score",
        "detected_transcripts",
        {"cell": "cell_boundaries"},
        note="MERSCOPE gives x and y in micrometres, and z as a plane's number.",
    ),
    _XENIUM,
    replace(_XENIUM, signature="feature_name qv"),  # SpatialData renames the coordinates
    _STARFISH,
    replace(_STARFISH, signature="target xc yc"),
    Format("TrackMate", "POSITION_X POSITION_Y QUALITY", _axes("POSITION_?"), "LABEL ID QUALITY"),
    Format("RS-FISH", "x y t c intensity", others="intensity"),
    Format("ELLA", "umi centerX centerY"),
    PLAIN,
)
# Formats without a header, by their delimiter and columns: n holds numbers, z the least, t text.
HEADERLESS = {
    r"\tnnzt.*": Format("Resolve", "", {"x": "1", "y": "2", "z": "3", "gene": "4"}, "5"),
    r";znn": Format("Big-FISH", "", {"z": "1", "y": "2", "x": "3"}),
}

# The columns of outlines and of sheets of cells.
CELL_ROLES = {
    "cell": "cell cell_id EntityID cell_name cell_label",
    "sample": "sample sample_id",
    "field": "fov",
}
OTHER_IDS = "label name id"
FIELD_OUTLINES = "feature_data_*.hdf5"  # early MERSCOPE runs have one file for each field
OUTLINE_ROLES = CELL_ROLES | {
    "x": "vertex_x x_global_px global_x x",
    "y": "vertex_y y_global_px global_y y",
    "geometry": "geometry geom wkt",
    "radius": "radius",
    "kind": "kind",
    "piece": "label_id piece part",
    "plane": "ZIndex plane z",
}


def simplify(name: object) -> str:
    """A column's name without what people vary: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def recognise(names: Sequence[str]) -> Format:
    """The first format whose signature the columns carry."""
    present = set(map(simplify, names))
    return next(f for f in FORMATS if present >= set(map(simplify, f.signature.split())))


def is_spoken_for(name: str, others: Sequence[str]) -> bool:
    """Whether a further column of this name would change how a plain table is read."""
    usual = {simplify(word) for words in PLAIN.roles.values() for word in words.split()}
    return simplify(name) in usual or recognise([*others, name]) is not PLAIN


def find_columns(
    names: Sequence[str], roles: Roles, source: str, chosen: Mapping[str, str | None] | None = None
) -> dict[str, int]:
    """The position of each role's column. Names that the user has `chosen` come first."""
    simple = [simplify(name) for name in names]

    def position(name: str) -> int | None:
        same = [at for at, other in enumerate(names) if other == name]
        same = same or [at for at, other in enumerate(simple) if other == simplify(name)]
        if len(same) > 1:
            raise InputError(f"{source} has {len(same)} columns named {name!r}. Keep one.")
        return same[0] if same else None

    found = {}
    for role, name in (chosen or {}).items():
        if role not in ROLES.split():
            raise InputError(f"{role!r} is no role of a column. The roles: {ROLES}.")
        if name is not None:
            if (at := position(str(name))) is None:
                raise InputError(f"{source} has no column {name!r}, only {name_some(names, 20)}.")
            found[role] = at
    taken = {None, *found.values()}
    for role in (role for role in roles if role not in (chosen or {})):
        at = next((at for at in map(position, roles[role].split()) if at not in taken), None)
        if at is not None:
            found[role] = at
    return found


def find_cell_columns(names: Sequence[str], roles: Roles, source: str) -> dict[str, int]:
    """As `find_columns`, for a table that describes cells. CosMx numbers them within fields."""
    found = find_columns(names, roles, source)
    if "cell" in found and is_cosmx(names) and simplify(names[found["cell"]]) == "cell":
        del found["field"]  # AtoMx's `cell` is unique in the study
    return found


def is_cosmx(names: Sequence[str]) -> bool:
    present = set(map(simplify, names))
    return {"fov", "cellid"} <= present and any(name.endswith("globalpx") for name in present)


def split_name(path: Path, stem: str) -> str | None:
    """What stands before the stem in a vendor's file name, or None if it is no such file."""
    suffix = r"\.(parquet|csv|tsv|txt|json|geojson)(\.(gz|bz2|zst|xz))?"
    match = re.fullmatch(rf"(?i)(?!\.)(.*?)[-_.]?{re.escape(stem)}{suffix}", path.name)
    return match and match[1]


def find_files(folder: Path, stem: str) -> dict[str, Path]:
    """The folder's files of one kind, by how their names start. Parquet is preferred."""
    files = sorted(folder.iterdir(), key=lambda path: (path.suffix == ".parquet", path.name))
    return {prefix: path for path in files if (prefix := split_name(path, stem)) is not None}


class _DaskFrame(Protocol):
    columns: pd.Index
    partitions: Iterable[Any]


@runtime_checkable
class _ArrowStream(Protocol):  # PyArrow, Polars, DuckDB
    def __arrow_c_stream__(self) -> object: ...


TableLike: TypeAlias = str | PathLike[str] | pd.DataFrame | _DaskFrame | _ArrowStream


class FrameTable(Table):
    """A pandas or Dask DataFrame. Its index is its first column, as row names would be."""

    def __init__(self, frame: pd.DataFrame | _DaskFrame, name: str = "The DataFrame") -> None:
        self.frame, self.name = frame, name
        names = [str(column).strip() for column in frame.columns]
        levels = frame.index.names if isinstance(frame, pd.DataFrame) else []
        index = ["" if level is None or str(level) in names else str(level) for level in levels]
        self.names, self.n_index = index + names, len(index)
        self.expected_rows = len(frame) if isinstance(frame, pd.DataFrame) else None

    def batches(self, columns: Sequence[int]) -> Iterator[Rows]:
        parts: Iterable[pd.DataFrame] = [self.frame]
        if not isinstance(self.frame, pd.DataFrame):
            parts = (part.compute() for part in self.frame.partitions)
        row = 0
        for part in parts:
            index, n = part.index.get_level_values, self.n_index
            whole = [(index(at) if at < n else part.iloc[:, at - n]).array for at in columns]
            for start in range(0, len(part), 4 * BATCH_ROWS):
                stop = min(start + 4 * BATCH_ROWS, len(part))
                yield Rows([column[start:stop] for column in whole], range(row + start, row + stop))
            row += len(part)


def as_table(source: object, encoding: str | None = None) -> Table:
    """A path or a DataFrame as a table."""
    if isinstance(source, str | PathLike):
        return open_table(source, encoding)
    if isinstance(source, pd.DataFrame) or hasattr(type(source), "partitions"):
        return FrameTable(source)
    if isinstance(source, _ArrowStream):
        return FrameTable(pa.table(source).to_pandas(types_mapper=pd.ArrowDtype))
    raise InputError(f"A {type(source).__name__} cannot be read. Give a path or a DataFrame.")


class Batch:
    """Some rows of a table, with their columns known by role."""

    def __init__(self, table: Table, positions: Mapping[str, int], rows: Rows) -> None:
        self.table, self.positions, self.row_numbers = table, positions, rows.numbers
        by_position = dict(zip(sorted(set(positions.values())), rows.columns, strict=True))
        self.columns = {role: by_position[position] for role, position in positions.items()}

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def __getitem__(self, role: str) -> Any:
        return self.columns[role]

    def place(self, role: str, row: int) -> str:
        return self.table.place(self.row_numbers[row], self.positions[role])

    def numbers(self, role: str) -> np.ndarray:
        """The column as floats, with NaN where it is empty."""
        column = unwrap(self[role])
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            return column if column.dtype in (np.float32, np.float64) else column.astype(float)
        if not isinstance(column, pa.Array):
            column = pa.array(pd.array(np.asarray(column, dtype=object), dtype="string"))
        return parse_numbers(column, lambda row: self.place(role, row), self.table.decimal_mark)

    def flags(self, role: str) -> np.ndarray:
        """The column as int8: 1 for yes, 0 for no and -1 for unknown."""
        column = unwrap(self[role])
        if isinstance(column, pa.Array) and pa.types.is_primitive(column.type):
            column = column.to_numpy(zero_copy_only=False)
        if isinstance(column, np.ndarray) and column.dtype.kind in "biu":
            return (column > 0).view(np.int8) - (column < 0).view(np.int8)
        words = Vocabulary()
        codes = words.encode(column)
        meanings = [_FLAGS.get(word.casefold(), -1) for word in words.text.to_pylist()]
        return np.array([*meanings, -1], np.int8)[codes]


def read_batches(table: Table, positions: Mapping[str, int]) -> Iterator[Batch]:
    """The columns at these positions, under their roles. No batch is empty."""
    for rows in table.batches(sorted(set(positions.values()))):
        if len(rows.numbers):
            yield Batch(table, positions, rows)
