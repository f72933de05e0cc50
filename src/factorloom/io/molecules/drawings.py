"""One segmentation's shapes, from a table, GeoJSON, ImageJ's ROIs, Cellpose, HDF5 or a mask."""

import json
import mmap
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from numpy.typing import ArrayLike
from shapely import GeometryType

from factorloom.codes import Vocabulary, encode_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules import columns
from factorloom.io.molecules.cell_ids import CellIds
from factorloom.io.molecules.columns import Batch, FrameTable, TableLike, as_table, read_batches
from factorloom.io.tables import Table, open_bytes, reading
from factorloom.polygons import from_rings, in_turns, shape_rows, trace

Drawing: TypeAlias = TableLike | np.ndarray | pd.Series | Mapping[Any, object]

MOST_GEOJSON_BYTES = 1 << 30
_KINDS = {"cell": False, "cells": False, "nucleus": True, "nuclei": True, "nuclear": True}
_AREAS = {"POLYGON", "RECT", "OVAL", "FREEHAND", "TRACED"}  # ImageJ's other ROIs are lines or dots
_MASK = r"\.(tiff?|png|npy)"
# What one image's outlines may be called, best first. Cellpose saves several beside the image.
_IMAGE_FILES = (
    rf".*(mask|label).*{_MASK}",
    rf".*seg.*{_MASK}",
    r".*\.(zip|geojson)",
    r".*outlines\.txt",
    f".*{_MASK}",
)
# The boxes around cells cover an image once or twice. Those around shades of grey each cover it.
_MOST_COVER = 10


def read_shapes(source: Drawing, notes: list[str], encoding: str | None = None) -> pd.DataFrame:
    """The rows of `shape_rows`, under the cells' names."""
    name, form = "The segmentation", "outlines"
    if isinstance(source, str | PathLike):
        source = Path(source).expanduser()
        name = source.name
    try:
        form, read = _recognise(source, encoding, notes)
        if form == "labels":
            mask = _load(source) if isinstance(source, Path) else np.asarray(source)
            return _from_mask(mask, name, notes)
        return _from_table(FrameTable(read(), name) if read else as_table(source, encoding), notes)
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        raise InputError(f"{name} is not valid {form}, and may be damaged: {error!r}") from error


def _recognise(
    source: Drawing, encoding: str | None, notes: list[str]
) -> tuple[str, Callable[[], pd.DataFrame] | None]:
    """The form's name, and the function that makes a table of it, if it is not one."""
    if isinstance(source, Mapping) and {"features", "type"} <= source.keys():
        return "GeoJSON", partial(_from_geojson, source)
    if isinstance(source, Mapping | pd.Series):
        return "geometry", partial(_from_objects, source)
    if not isinstance(source, Path):
        return "labels" if hasattr(source, "ndim") and hasattr(source, "dtype") else "data", None
    if not source.exists():  # it may be a workbook's sheet
        return "data", None
    if re.fullmatch(_MASK, source.suffix.lower()):
        return "labels", None
    if re.search(r"(?i)json(\.\w+)?$", source.name):
        return "GeoJSON", lambda: _from_geojson(json.loads(_read_text(source, encoding)))
    if rois := _roi_files(source):
        return "ImageJ ROI data", partial(_from_rois, rois)
    if fields := sorted(source.glob(columns.FIELD_OUTLINES)):
        return "HDF5", lambda: pd.concat(map(_from_hdf5, fields))
    if ".txt" in source.name.lower() and source.is_file() and _is_cellpose_text(source):
        return "Cellpose text", lambda: _from_cellpose(_read_text(source, encoding), notes)
    return "data", None


def image_files(folder: Path, of_nuclei: bool = False) -> dict[str, Path]:
    """A folder's files of outlines for each image, if it has such, by their names."""
    files = sorted(folder.glob("[!.]*"))
    for pattern in _IMAGE_FILES if not _roi_files(folder) else ():
        if found := [file for file in files if re.fullmatch(pattern, file.name.lower())]:
            own = [f for f in found if bool(re.search("(?i)nuc|dapi", f.name)) == of_nuclei]
            return {file.stem.replace(":", "_"): file for file in own or found}
    return {}


def _from_table(table: Table, notes: list[str]) -> pd.DataFrame:
    """A table with a row for each vertex, or a column of geometry."""
    at = columns.find_cell_columns(table.names, columns.OUTLINE_ROLES, table.name)
    if "cell" not in at:
        at |= _other_id(table, at, notes)
    if "geometry" not in at and (absent := [r for r in ("cell", "x", "y") if r not in at]):
        raise InputError(
            f"{table.name} lacks the column {name_some(absent)}. Outlines need cell, x and y, or "
            f"a geometry column; this table has {name_some(filter(None, table.names), 20)}."
        )
    found, vertices, names = _read_rows(table, at)
    pa.default_memory_pool().release_unused()
    rows = _trace(found, vertices) if vertices else found
    return rows.set_axis(names.take(rows.pop("cell").to_numpy(), fill_value=np.nan))


def _read_rows(table: Table, at: dict[str, int]) -> tuple[pd.DataFrame, list[np.ndarray], pd.Index]:
    """The keys of each shape, or of each run of vertices; those vertices; and the cells' names."""
    ids, pieces = CellIds(), Vocabulary()
    found, vertices = [], []
    for batch in read_batches(table, at):
        keys = _keys(batch, ids, pieces)
        if "geometry" in at:
            shapes = [shape_rows(_parse_geometry(batch, turn)) for turn in in_turns(len(batch))]
            found.append(pd.concat(shapes).assign(**keys))
        else:
            changes = np.any([values[1:] != values[:-1] for values in keys.values()], axis=0)
            heads = np.append(0, np.flatnonzero(changes) + 1)
            runs = pd.DataFrame({key: values[heads] for key, values in keys.items()})
            found.append(runs.assign(size=np.diff(heads, append=len(batch))))
            xy = np.column_stack([batch.numbers("x"), batch.numbers("y")])
            vertices.append(_in_own_pages(xy))
    if not len(ids.cells):
        raise InputError(f"{table.name} holds no outlines{' with an id' if found else ''}.")
    cells = ids.describe(table.name, field_if_needed=not columns.is_cosmx(table.names))
    return pd.concat(found, ignore_index=True), vertices, cells.index


def _other_id(table: Table, at: dict[str, int], notes: list[str]) -> dict[str, int]:
    """A column such as `name` may tell the cells apart, or only say what class each is of."""
    names = {name: name for name in columns.OTHER_IDS.split()}
    others = columns.find_columns(table.names, names, table.name)
    for name, position in others.items():
        if "geometry" not in at:
            return {"cell": position}
        roles = {role: at[role] for role in at.keys() & {"kind", "plane", "sample", "field"}}
        ids, batches = CellIds(), read_batches(table, roles | {"cell": position})
        keys = [pd.DataFrame(_keys(batch, ids, Vocabulary())) for batch in batches]
        met = pd.concat(keys or [pd.DataFrame({"cell": []})])
        # A few repeats are a cell's pieces, unless they are among QuPath's names, beside its ids.
        strict = "id" in others and (name == "name" or (met["cell"] < 0).any())
        if (met.duplicated() | (met["cell"] < 0)).sum() < (1 if strict else len(met) / 2):
            return {"cell": position}
        notes.append(f"The column {name!r} of {table.name} does not tell its outlines apart.")
    return {"cell": 0} if "geometry" in at and table.n_index else {}  # a GeoDataFrame's index


def _keys(batch: Batch, ids: CellIds, pieces: Vocabulary) -> dict[str, np.ndarray]:
    """Each row's cell, whether it is of a nucleus, and its plane and piece."""
    if "cell" not in batch:
        batch.columns["cell"] = np.asarray(batch.row_numbers) - 1
    keys = {"cell": ids.encode(batch)}
    if "kind" in batch:
        codes, kinds = encode_labels(batch["kind"])
        if unknown := [kind for kind in kinds if kind.casefold() not in _KINDS]:
            source = batch.table.name
            raise InputError(f"{source} has the kind {unknown[0]!r}, not 'cell' or 'nucleus'.")
        keys["nucleus"] = np.array([*(_KINDS[kind.casefold()] for kind in kinds), False])[codes]
    if "plane" in batch:
        keys["plane"] = np.nan_to_num(batch.numbers("plane"))
    return keys | ({"piece": pieces.encode(batch["piece"])} if "piece" in batch else {})


def _in_own_pages(array: np.ndarray) -> np.ndarray:
    """A copy whose memory goes back to the system when it is let go. The heap would keep it."""
    copy = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))
    copy[:] = array
    return copy


def _trace(runs: pd.DataFrame, vertices: list[np.ndarray]) -> pd.DataFrame:
    lengths = runs.pop("size").to_numpy()
    outline = runs.groupby(list(runs), sort=False).ngroup().to_numpy()
    sizes = np.bincount(outline, lengths).astype(np.intp)
    if "plane" in runs and np.median(sizes) < 3:  # z belongs to each vertex, not to a plane
        return _trace(runs.drop(columns="plane").assign(size=lengths), vertices)
    if (np.diff(outline) < 0).any():
        vertices = [np.vstack(vertices)[np.argsort(np.repeat(outline, lengths), kind="stable")]]
    xy, found = vertices.pop(0), []
    for turn in in_turns(len(sizes)):
        while len(xy) < sizes[turn].sum():  # each batch is let go as it is traced
            xy = np.vstack([xy, vertices.pop(0)])
        some, xy = np.split(xy, [sizes[turn].sum()])
        found.append(trace(some, sizes[turn]))
    rows, firsts = pd.concat(found, ignore_index=True), np.unique(outline, return_index=True)[1]
    for key in runs:
        rows[key] = runs[key].to_numpy()[firsts]
    return rows


def _parse_geometry(batch: Batch, turn: slice) -> np.ndarray:
    column = getattr(batch["geometry"], "storage", batch["geometry"])[turn]
    if isinstance(column, pa.Array) and pa.types.is_nested(column.type):
        column = _from_geoarrow(column)
    shapes = np.array(column, dtype=object)
    shapes[pd.isna(shapes)] = None
    first = next((value for value in shapes if value is not None), None)
    if isinstance(first, bytes | str):
        parse = shapely.from_wkb if isinstance(first, bytes) else shapely.from_wkt
        shapes = parse(shapes, on_invalid="fix")
    elif not shapely.is_valid_input(shapes).all():
        raise InputError(f"{batch.table.name} holds geometry that is not WKB, WKT or GeoArrow.")
    if "radius" in batch:
        circles = shapely.get_type_id(shapes) == GeometryType.POINT
        shapes[circles] = shapely.buffer(shapes[circles], batch.numbers("radius")[turn][circles])
    return shapes


def _from_geoarrow(column: pa.Array) -> np.ndarray:
    """GeoParquet's own encoding: lists of lists of x and y, which are Shapely's ragged arrays."""
    offsets: list[np.ndarray] = []
    while hasattr(column, "offsets"):
        offsets.insert(0, np.asarray(column.offsets) - column.offsets[0].as_py())
        column = column.flatten()
    if not pa.types.is_struct(column.type) or len(offsets) > 3:
        return np.zeros(1)  # which is refused, as any other object is
    kind = GeometryType[["POINT", "LINESTRING", "POLYGON", "MULTIPOLYGON"][len(offsets)]]
    return shapely.from_ragged_array(kind, np.column_stack(column.flatten()[:2]), offsets or None)


def _from_objects(source: Mapping[object, ArrayLike] | pd.Series) -> pd.DataFrame:
    """Each cell's Shapely geometry, or array of vertices."""
    names = np.fromiter(source.keys(), object)
    shapes = np.fromiter((shape for _, shape in source.items()), object)
    drawn = np.flatnonzero(~shapely.is_valid_input(shapes))
    for name, ring in zip(names[drawn], map(np.asarray, shapes[drawn]), strict=True):
        if ring.size and (ring.ndim != 2 or ring.shape[1] not in (2, 3)):
            raise InputError(
                f"The outline of cell {name!r} has the shape {ring.shape}. Give a Shapely polygon "
                "or a row of x, y for each vertex; or pass a sample's mask through read_outlines."
            )
    shapes[drawn] = from_rings([ring] for ring in shapes[drawn])
    return pd.DataFrame({"cell": names, "geometry": shapes})


def _read_text(path: Path, encoding: str | None) -> str:
    """JSON is Unicode by its standard, so `encoding` serves only for a file that is not."""
    with reading(path.name), open_bytes(path) as stream:
        content = stream.read(MOST_GEOJSON_BYTES)
        if len(content) == MOST_GEOJSON_BYTES:
            raise InputError(f"{path.name} is past the limit of 1 GB. Use GeoParquet.")
        with suppress(UnicodeError):
            return content.decode(json.detect_encoding(content))
        return content.decode(encoding or "utf-8")


def _from_geojson(content: Any) -> pd.DataFrame:
    """Features or geometries, as QuPath, Baysor and Proseg write them."""
    if isinstance(content, Mapping):
        content = content.get("features", content.get("geometries", [content]))
    features = [feature | (feature.get("properties") or {}) for feature in content]
    # QuPath exports the regions that were drawn to find cells in, with those cells.
    features = [each for each in features if each.get("objectType") != "annotation"] or features
    table = pd.DataFrame(features, dtype=object)
    if "plane" in table:  # QuPath's is a dict
        table["plane"] = pd.to_numeric(table["plane"], errors="coerce")
    table["geometry"] = _shapes([each.get("geometry", each) for each in features])
    if "nucleusGeometry" in table:
        nuclei = table.dropna(subset="nucleusGeometry").assign(kind="nucleus")
        table = pd.concat([table, nuclei.assign(geometry=_shapes(list(nuclei["nucleusGeometry"])))])
    return table


def _shapes(geometries: list[dict | None]) -> np.ndarray:
    """Shapely's own reader refuses the open and short rings that segmenters write."""

    def pieces(geometry: dict | None) -> list[list]:
        if not geometry:
            return []
        if (kind := geometry.get("type")) == "GeometryCollection":
            return [piece for inner in geometry["geometries"] for piece in pieces(inner)]
        if kind == "Polygon":
            return [geometry["coordinates"]]
        return geometry["coordinates"] if kind == "MultiPolygon" else []

    found = [pieces(geometry) or [[]] for geometry in geometries]
    polygons = iter(from_rings(piece for some in found for piece in some))
    parts = ([next(polygons) for _ in some] for some in found)
    return np.fromiter((p[0] if len(p) == 1 else shapely.GeometryCollection(p) for p in parts), "O")


def _roi_files(path: Path) -> list[Path | zipfile.Path]:
    """The ImageJ ROIs that this file is, or that this folder or archive holds."""
    files: list[Path | zipfile.Path] = [*sorted(path.iterdir())] if path.is_dir() else [path]
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        archive = zipfile.ZipFile(path)
        files = [zipfile.Path(archive, name) for name in archive.namelist()]
    return [file for file in files if re.fullmatch(r"(?i)[^.].*\.roi", file.name)]


def _from_rois(files: list[Path | zipfile.Path]) -> pd.DataFrame:
    from roifile import ImagejRoi

    rois = [ImagejRoi.frombytes(file.read_bytes()) for file in files]
    rings = (roi.coordinates(multi=True) if roi.roitype.name in _AREAS else [] for roi in rois)
    table = pd.DataFrame(
        {"cell": [file.name[:-4] for file in files], "geometry": from_rings(rings)}
    )
    return table if table["cell"].is_unique else table.assign(cell=table.index + 1)


def _is_cellpose_text(path: Path) -> bool:
    """Its lines are x,y,x,y,... where a table would have a header."""
    with open_bytes(path) as stream:
        head = stream.read(1000)
    text = head.decode(json.detect_encoding(head), "ignore")
    return (
        bool(re.match(r'[\s,;"]*(-?\d[\d.eE+-]*[,;"\t ]+){5}', text)) or "_cp_outlines" in path.name
    )


def _from_cellpose(text: str, notes: list[str]) -> pd.DataFrame:
    """A line for each cell, in the order of their labels. A spreadsheet may have padded them."""
    lines = [line.split() for line in re.sub('[,;"]', " ", text).rstrip().splitlines()]
    if not all(lines):
        notes.append("Empty lines among Cellpose's outlines were not numbered as cells.")
    shapes = from_rings([np.array(line, float).reshape(-1, 2)] for line in lines if line)
    return pd.DataFrame({"cell": range(1, len(shapes) + 1), "geometry": shapes})


def _from_hdf5(path: Path) -> pd.DataFrame:
    """One field of view of an early MERSCOPE run."""
    import h5py

    with h5py.File(path) as file:
        found = [
            (cell, int(plane.removeprefix("zIndex_")), [piece["coordinates"][()].reshape(-1, 2)])
            for cell, planes in file.get("featuredata", {}).items()
            for plane in planes
            if plane.startswith("zIndex_")
            for piece in planes[plane].values()
        ]
    table = pd.DataFrame(found, columns=["cell", "plane", "geometry"])
    return table.assign(geometry=from_rings(table["geometry"]))


def _from_mask(mask: np.ndarray, name: str, notes: list[str]) -> pd.DataFrame:
    """An array of y by x, or z by y by x. A pixel's centre is at its column and row."""
    from scipy import ndimage

    mask = np.squeeze(mask)
    if mask.ndim not in (2, 3) or mask.shape[-1] <= 4:
        raise InputError(
            f"{name} has the shape {mask.shape}. A mask has the axes y, x or z, y, x, and no "
            "colours or channels: save the labels of cells, and of nuclei, each on their own."
        )
    if mask.dtype.kind not in "biuf" or (mask.dtype.kind == "f" and (mask % 1).any()):
        raise InputError(f"{name} is no label mask: its values are not all whole numbers.")
    if (largest := int(mask.max())) <= 0:
        raise InputError(f"{name} holds no outlines: all of it is background.")
    if not any(((row > 0) & (row < largest)).any() for row in mask):
        regions, n_regions = ndimage.label(mask > 0)
        if n_regions > 1 or mask.dtype == bool:
            mask, largest = regions, n_regions
            notes.append(f"{name} has one label, so each connected region was taken for a cell.")
    labels = np.arange(largest + 1) if largest < 1e6 else np.union1d(0, mask[mask > 0].astype(int))
    found = []
    for z, plane in enumerate(mask.reshape(-1, *mask.shape[-2:])):
        if largest >= len(labels) or plane.dtype.kind == "f":
            plane = np.searchsorted(labels, plane)
        boxes = {label: box for label, box in enumerate(ndimage.find_objects(plane), 1) if box}
        if sum(plane[box].size for box in boxes.values()) > _MOST_COVER * plane.size:
            raise InputError(
                f"{name} is no label mask: each value is scattered over it. Give the segmentation, "
                "in which every cell has a number of its own, and not the image."
            )
        shapes = from_rings(_rings(plane[box] == label, box) for label, box in boxes.items())
        # Pixels that meet only at a corner are no fault of the mask.
        rows = shape_rows(shapes).assign(plane=float(z), mended=False)
        found.append(rows.set_axis(labels[list(boxes)].astype(str).astype(object)))
    return pd.concat(found)


def _rings(inside: np.ndarray, box: tuple[slice, ...]) -> list[np.ndarray]:
    from contourpy import contour_generator

    framed, rings = np.zeros(np.add(inside.shape, 2)), []
    framed[1:-1, 1:-1] = inside
    lines: Any = contour_generator(z=framed, line_type="Separate").lines(0.5)
    for line in lines:
        # Each step of a contour cuts off one corner of a pixel. Only those where it turns are kept.
        corners = np.floor((line[1:] + line[:-1]) / 2)
        around = np.concatenate([corners[-1:], corners, corners[:1]])
        turns = (around[2:] != around[:-2]).all(axis=1)
        rings.append(np.add(corners[turns], (box[1].start - 0.5, box[0].start - 0.5)))
    return rings


def _load(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        return _load_numpy(path)
    if path.suffix.lower() != ".png":
        import tifffile

        with tifffile.TiffFile(path) as file:
            if {"C", "T"} & set(file.series[0].axes):
                raise InputError(
                    f"{path.name} has channels or times (its axes are {file.series[0].axes}). Save "
                    "the labels of cells, and of nuclei, each on their own, with planes as z."
                )
            if file.pages.first.compression in tifffile.TIFF.DECOMPRESSORS:
                pages = len(file.series) == len(file.pages) > 1  # saved a plane at a time
                return file.asarray(slice(None) if pages else None)
    from PIL import Image, ImageSequence  # which also knows LZW, as tifffile alone does not

    with Image.open(path) as image:
        return np.stack([np.asarray(page) for page in ImageSequence.Iterator(image)])


class _Inert:
    """Stands in for every class and function that a pickle names, so that none of them runs."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle._Unpickler):  # the one in C can fill the memory on a damaged file
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})


def _load_numpy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if b"'|O'" not in file.readline():
            return np.load(path)
        # Cellpose's _seg.npy is a pickled array that holds one dict.
        _, shape, kind, by_column, values = _InertUnpickler(file).load().state[-1][0]["masks"].state
    mask = np.frombuffer(values, kind.state[1] + kind.arguments[0])
    return mask.reshape(shape, order="F" if by_column else "C")
