"""What each instrument and program calls its columns and files. Data, and one way to match it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from factorloom.errors import InputError, name_some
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


_PLAIN_ROLES = {
    **{a: f"{a} {a}_location {a}_um {a}_coord {a}_coordinate {a}_position pos_{a}" for a in "xyz"},
    "gene": "gene gene_name gene_symbol feature_name target feature genes gene_id",
    "cell": "cell cell_id cell_name cell_label",
    "sample": "sample sample_id",
    "count": "count counts umi_count mid_count mid_counts umi",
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
