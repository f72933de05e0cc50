"""The rows that every form of outline is read into, and the simplest of those forms."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from factorloom.errors import InputError
from factorloom.io.molecules.packing import pack
from factorloom.io.molecules.polygons import from_rings, repair
from factorloom.io.tables.files import reading
from factorloom.io.tables.labels import normalise_labels

_KINDS = {"cell": False, "cells": False, "nucleus": True, "nuclei": True, "nuclear": True}


def shape_rows(names: Any, shapes: Any, nucleus: Any = False, plane: Any = np.nan) -> pd.DataFrame:
    """The columns `shape` (packed; None if it has no area), `mended`, `nucleus` and `plane`."""
    shapes, mended = repair(shapes)
    columns = {"shape": pack(shapes), "mended": mended, "nucleus": nucleus, "plane": plane}
    return pd.DataFrame(columns, index=names)


def names_a_nucleus(kind: object, source: str) -> bool:
    if (word := str(kind).strip().casefold()) not in _KINDS:
        raise InputError(f"{source} has the kind {kind!r}. A kind is 'cell' or 'nucleus'.")
    return _KINDS[word]


def from_objects(source: Mapping[Any, Any] | pd.Series) -> pd.DataFrame:
    """Each cell's Shapely geometry, or array of vertices."""
    names = normalise_labels(source.index if isinstance(source, pd.Series) else list(source))
    values = source.to_numpy(object) if isinstance(source, pd.Series) else source.values()
    shapes = np.fromiter(values, object, len(names))
    drawn = np.flatnonzero(~shapely.is_valid_input(shapes))
    rings = [np.asarray(vertices, float) for vertices in shapes[drawn]]
    for name, ring in zip(names[drawn], rings, strict=True):
        if ring.size and (ring.ndim != 2 or ring.shape[1] not in (2, 3)):
            raise InputError(
                f"The outline of cell {name!r} has the shape {ring.shape}. "
                "Give a Shapely polygon, or an array with a row of x, y for each vertex."
            )
    shapes[drawn] = from_rings(rings, np.arange(len(rings)))
    return shape_rows(names, shapes)


def from_hdf5(path: Path) -> pd.DataFrame:
    """One field of view of an early MERSCOPE run."""
    import h5py

    with reading(path.name), h5py.File(path) as file:
        found = [
            (cell, int(plane.removeprefix("zIndex_")), piece["coordinates"][()].reshape(-1, 2))
            for cell, planes in file.get("featuredata", {}).items()
            for plane in planes
            if plane.startswith("zIndex_")
            for piece in planes[plane].values()
        ]
    shapes = from_rings([ring for _, _, ring in found], np.arange(len(found)))
    planes = np.array([plane for _, plane, _ in found], float)
    return shape_rows(pd.Index([cell for cell, _, _ in found], dtype=object), shapes, False, planes)
