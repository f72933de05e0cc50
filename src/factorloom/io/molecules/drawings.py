"""Outlines kept as lists of vertices: GeoJSON, ImageJ's ROIs, Cellpose's text, MERSCOPE's HDF5."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from factorloom.errors import InputError
from factorloom.io.molecules.polygons import from_rings
from factorloom.io.tables.files import open_bytes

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
