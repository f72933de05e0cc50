"""Segmentations that are no tables: GeoJSON, ImageJ's ROIs, Cellpose's text, HDF5, label masks."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from factorloom.errors import InputError
from factorloom.io.tables import open_bytes
from factorloom.polygons import from_rings, shape_rows

MOST_GEOJSON_BYTES = 1 << 30
_AREAS = {"POLYGON", "RECT", "OVAL", "FREEHAND", "TRACED"}  # ImageJ's other ROIs are lines or dots


def from_objects(source: Mapping[Any, Any] | pd.Series) -> pd.DataFrame:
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


def from_geojson(content: Any) -> pd.DataFrame:
    """A file or its content, as QuPath, Baysor and Proseg write it."""
    if isinstance(content, Path):
        with open_bytes(content) as stream:
            if len(text := stream.read(MOST_GEOJSON_BYTES)) == MOST_GEOJSON_BYTES:
                raise InputError(f"{content.name} is past GeoJSON's limit of 1 GB. Use GeoParquet.")
        content = json.loads(text)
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


def _shapes(geometries: list[Any]) -> np.ndarray:
    """Shapely's own reader refuses the open and short rings that segmenters write."""

    def pieces(geometry: Any) -> list[Any]:
        if (kind := geometry and geometry.get("type")) == "GeometryCollection":
            return [piece for inner in geometry["geometries"] for piece in pieces(inner)]
        if kind == "Polygon":
            return [geometry["coordinates"]]
        return geometry["coordinates"] if kind == "MultiPolygon" else []

    found = [pieces(geometry) or [[]] for geometry in geometries]
    polygons = iter(from_rings(piece for some in found for piece in some))
    parts = ([next(polygons) for _ in some] for some in found)
    return np.fromiter((p[0] if len(p) == 1 else shapely.GeometryCollection(p) for p in parts), "O")


def roi_files(path: Path) -> list[Any]:
    """The ImageJ ROIs that this file is, or that this folder or archive holds."""
    files: list[Any] = sorted(path.iterdir()) if path.is_dir() else [path]
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        archive = zipfile.ZipFile(path)
        files = [zipfile.Path(archive, name) for name in archive.namelist()]
    return [file for file in files if re.fullmatch(r"(?i)[^.].*\.roi", file.name)]


def from_rois(files: list[Any]) -> pd.DataFrame:
    from roifile import ImagejRoi

    rois = [ImagejRoi.frombytes(file.read_bytes()) for file in files]
    rings = (roi.coordinates(multi=True) if roi.roitype.name in _AREAS else [] for roi in rois)
    table = pd.DataFrame(
        {"cell": [file.name[:-4] for file in files], "geometry": from_rings(rings)}
    )
    return table if table["cell"].is_unique else table.assign(cell=table.index + 1)


def is_cellpose_text(path: Path) -> bool:
    """Its lines are x,y,x,y,... where a table would have a header."""
    with open_bytes(path) as stream:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*(-?\d[\d.eE+-]*, ?){5}", stream.read(1000)))


def from_cellpose_text(path: Path) -> pd.DataFrame:
    with open_bytes(path) as stream:
        lines = stream.read().decode("utf-8-sig").rstrip().splitlines()
    rings = ([np.array(line.replace(",", " ").split(), float).reshape(-1, 2)] for line in lines)
    return pd.DataFrame({"cell": range(1, len(lines) + 1), "geometry": from_rings(rings)})


def from_hdf5(path: Path) -> pd.DataFrame:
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


SUFFIXES = (".tif", ".tiff", ".png", ".npy")
# The boxes around cells cover an image once or twice. Those around shades of grey each cover it.
_MOST_COVER = 10


def from_mask(source: Any, name: str, notes: list[str]) -> pd.DataFrame:
    """A file or array of y by x, or z by y by x. A pixel's centre is at its column and row."""
    from scipy import ndimage

    mask = np.squeeze(_load(source) if isinstance(source, Path) else np.asarray(source))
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

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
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
