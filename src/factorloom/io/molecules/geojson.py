"""Outlines from GeoJSON, as QuPath, Baysor and Proseg write it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.errors import InputError
from factorloom.io.molecules import vendors
from factorloom.io.molecules.polygons import from_rings
from factorloom.io.molecules.shapes import names_a_nucleus, shape_rows
from factorloom.io.tables.files import open_bytes, reading
from factorloom.io.tables.labels import normalise_labels

MOST_GEOJSON_BYTES = 1 << 30


def from_geojson_file(path: Path) -> pd.DataFrame:
    with reading(path.name), open_bytes(path) as stream:
        text = stream.read(MOST_GEOJSON_BYTES)
    if len(text) == MOST_GEOJSON_BYTES:
        raise InputError(f"{path.name} is past GeoJSON's limit of 1 GB. Use GeoParquet.")
    try:
        return from_geojson(json.loads(text), path.name)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path.name} is not valid GeoJSON: {error}") from error


def from_geojson(content: Any, source: str) -> pd.DataFrame:
    if isinstance(content, Mapping):
        content = content.get("features", content.get("geometries", [content]))
    features = [feature | (feature.get("properties") or {}) for feature in content]
    # QuPath exports the regions that were drawn to find cells in, with those cells.
    features = [each for each in features if each.get("objectType") != "annotation"] or features
    keys = list(dict.fromkeys(key for feature in features for key in feature))
    roles = vendors.OUTLINE_ROLES | {"cell": f"{vendors.CELL_ROLES['cell']} {vendors.OTHER_IDS}"}
    key = {role: keys[at] for role, at in vendors.find_columns(keys, roles, source).items()}
    rings: list[Any] = []
    polygon: list[int] = []
    rows: list[tuple[Any, bool, float]] = []
    for number, feature in enumerate(features):
        name = feature.get(key.get("cell"), feature.get("id", number))
        plane = feature.get(key.get("plane"))
        is_nucleus = names_a_nucleus(feature.get(key.get("kind"), "cell"), source)
        geometries = [(feature.get("geometry", feature) or {}, is_nucleus)]
        if "nucleusGeometry" in feature:  # as QuPath exports a cell
            geometries.append((feature["nucleusGeometry"], True))
        for geometry, nucleus in geometries:
            for piece in _pieces(geometry) or [[[]]]:
                rings += piece
                polygon += [len(rows)] * len(piece)
                rows.append((name, nucleus, plane if isinstance(plane, int | float) else np.nan))
    if not rows:
        raise InputError(f"{source} holds no outlines.")
    names, nuclei, planes = zip(*rows, strict=True)
    shapes = from_rings(rings, np.array(polygon))
    return shape_rows(normalise_labels(names), shapes, np.array(nuclei), np.array(planes, float))


def _pieces(geometry: Mapping[str, Any]) -> list[Any]:
    """A GeoJSON geometry's polygons, each a list of rings."""
    match geometry.get("type"):
        case "GeometryCollection":
            return [piece for inner in geometry["geometries"] for piece in _pieces(inner)]
        case "MultiPolygon":
            return list(filter(None, geometry["coordinates"]))
        case "Polygon" if geometry["coordinates"]:
            return [geometry["coordinates"]]
    return []
