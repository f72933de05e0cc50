"""Molecules and outlines in SpatialData stores and objects. A store is read without the library."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from factorloom.errors import InputError, name_some
from factorloom.io.molecules.columns import FrameTable
from factorloom.io.molecules.outlines import OutlineFiles, Outlines, read_outlines
from factorloom.io.molecules.packing import in_turns, pack, unpack
from factorloom.io.tables.files import Table, open_table

# For each coordinate system, the 3 x 3 matrix that leads to it in x and y.
Transforms = dict[str, np.ndarray]


@dataclass(frozen=True)
class Points:
    """A store's molecules, the columns that it names, and a function that reads its outlines."""

    tables: list[Table]
    keys: dict[str, str]
    outlines: Callable[[], Outlines] | None


def is_spatialdata(source: object) -> bool:
    return all(hasattr(type(source), name) for name in ("points", "shapes", "tables"))


def store_of(path: Path) -> Path | None:
    """The store that this folder is, or whose element of points it is."""
    if (path / "points").is_dir() or any((path / f).exists() for f in (".zgroup", "zarr.json")):
        return path.parent.parent if path.parent.name == "points" else path
    return None


def column_keys(attributes: Mapping[str, Any]) -> dict[str, str]:
    stored = attributes.get("spatialdata_attrs", {})
    keys = {"gene": stored.get("feature_key"), "cell": stored.get("instance_key")}
    return {role: name for role, name in keys.items() if name}


def store_points(store: Path, element: Path) -> Points:
    """The molecules of a store on disk, or of the one `element` in it."""
    names = [path.parent.name for path in store.glob("points/*/points.parquet")]
    remedy = f"Name one, as in {store.name}/points/NAME."
    names = [element.name] if element != store else choose_points(names, store.name, remedy)
    tables = [open_table(store / "points" / name / "points.parquet") for name in names]
    for name, table in zip(names, tables, strict=True):
        table.name = f"{store.name}/points/{name}"
    attributes = _attributes(store / "points" / names[0])

    def load(name: str) -> tuple[Any, Transforms]:
        folder = store / "shapes" / name
        attributes, file = _attributes(folder), folder / "shapes.parquet"
        shapes = file if file.exists() else _early_shapes(folder, attributes)
        return shapes, _stored_transforms(attributes)

    shapes = [path.name for path in store.glob("shapes/*")]
    outlines = _outline_reader(shapes, load, lambda: _stored_transforms(attributes))
    return Points(tables, column_keys(attributes), outlines)


def object_points(data: Any) -> Points:
    """The molecules of a SpatialData object."""
    from spatialdata.transformations import get_transformation

    def transforms(element: Any) -> Transforms:
        axes = ("x", "y", "z") if "z" in element.columns else ("x", "y")
        flat = np.ix_([0, 1, -1], [0, 1, -1])
        found = get_transformation(element, get_all=True)
        return {name: found[name].to_affine_matrix(axes, axes)[flat] for name in found}

    remedy = "Keep one, with the object's subset method."
    names = choose_points(list(data.points), "The SpatialData object", remedy)
    first = data.points[names[0]]
    outlines = _outline_reader(
        list(data.shapes),
        lambda name: (data.shapes[name], transforms(data.shapes[name])),
        lambda: transforms(first),
    )
    tables: list[Table] = [FrameTable(data.points[name], f"The points {name!r}") for name in names]
    return Points(tables, column_keys(first.attrs), outlines)


def choose_points(names: list[str], source: str, remedy: str) -> list[str]:
    if not names:
        raise InputError(f"{source} holds no points, and so no molecules.")
    if len(names) == 1 or all(re.fullmatch(r"\d+_points", name) for name in names):
        return sorted(names)  # CosMx has an element for each field of view
    likely = [name for name in names if "transcripts" in name]
    if len(likely) != 1:
        raise InputError(f"{source} holds the points {name_some(sorted(names))}. {remedy}")
    return likely


def choose_shapes(names: Collection[str]) -> dict[str, str]:
    """The elements whose names say that they outline cells and nuclei."""
    patterns = {
        "cell": ["cell_boundaries", r"cell_?(polygons|shapes|outlines)|cells", r".*_polygons"],
        "nucleus": ["nucleus_boundaries", r"nucle(us|i)(_?(polygons|shapes|outlines))?"],
    }
    chosen: dict[str, str] = {}
    for kind in reversed(patterns):
        for pattern in patterns[kind]:
            found = [n for n in names if re.fullmatch(pattern, n) and n not in chosen.values()]
            if len(found) == 1:
                chosen.setdefault(kind, found[0])
    return chosen


def _outline_reader(
    names: Collection[str],
    load: Callable[[str], tuple[Any, Transforms]],
    of_points: Callable[[], Transforms],
) -> Callable[[], Outlines] | None:
    """Outlines are moved into the points' own coordinates, which keep the vendor's units."""
    chosen = choose_shapes(names)

    def read() -> Outlines:
        loaded = {kind: load(name) for kind, name in chosen.items()}
        found = read_outlines(OutlineFiles(**{kind: loaded[kind][0] for kind in loaded}))
        shapes = {"cell": found.packed_cells, "nucleus": found.packed_nuclei}
        points = of_points()
        for kind, (_, transforms) in loaded.items():
            system = min(
                set(points) & set(transforms), key=lambda s: (s != "global", s), default=""
            )
            if system and not np.allclose(points[system], transforms[system], rtol=1e-12, atol=0):
                shapes[kind] = _moved(
                    shapes[kind], np.linalg.solve(points[system], transforms[system])
                )
        return Outlines(shapes["cell"], shapes["nucleus"], None, found.n_repaired, found.n_unusable)

    return read if chosen else None


def _early_shapes(folder: Path, attributes: Mapping[str, Any]) -> pd.Series:
    """Format 0.1 keeps shapes in Zarr arrays."""
    try:
        import zarr
    except ImportError:
        raise InputError(
            f"The shapes {folder.name!r} are in an early format. Install factorloom with its "
            "scverse extra to read them, or pass outlines=False."
        ) from None
    arrays = {
        path.name: np.asarray(zarr.open_array(path, mode="r")) for path in folder.glob("[!.]*")
    }
    offsets = [arrays[name] for name in sorted(arrays) if name.startswith("offset")]
    kind = shapely.GeometryType(attributes["spatialdata_attrs"]["geos"]["type"])
    return pd.Series(
        shapely.from_ragged_array(kind, arrays["coords"], offsets or None), arrays["Index"]
    )


def _moved(packed: pd.Series, matrix: np.ndarray) -> pd.Series:
    def move(xy: np.ndarray) -> np.ndarray:
        return xy @ matrix[:2, :2].T + matrix[:2, 2]

    moved = packed.to_numpy(copy=True)
    for turn in in_turns(len(moved)):
        moved[turn] = pack(shapely.transform(unpack(moved[turn]), move))
    return pd.Series(moved, packed.index, object)


def _attributes(element: Path) -> dict[str, Any]:
    if (element / "zarr.json").exists():
        return json.loads((element / "zarr.json").read_bytes()).get("attributes", {})
    legacy = element / ".zattrs"
    return json.loads(legacy.read_bytes()) if legacy.exists() else {}


def _stored_transforms(attributes: Mapping[str, Any]) -> Transforms:
    stored = attributes.get("coordinateTransformations", [])
    return {step["output"]["name"]: _matrix(step) for step in stored}


def _matrix(step: Mapping[str, Any]) -> np.ndarray:
    """One of NGFF's transformations, in x and y, which are a store's first axes."""
    matrix = np.eye(3)
    if step["type"] == "scale":
        matrix[[0, 1], [0, 1]] = step["scale"][:2]
    elif step["type"] == "translation":
        matrix[:2, 2] = step["translation"][:2]
    elif step["type"] == "affine":
        matrix[:2] = np.array(step["affine"])[:2, [0, 1, -1]]
    elif step["type"] == "sequence":
        for inner in step["transformations"]:
            matrix = _matrix(inner) @ matrix
    elif step["type"] != "identity":
        raise InputError(
            f"The store has a transformation of the type {step['type']!r}. "
            "Open it with spatialdata.read_zarr, and pass the object."
        )
    return matrix
