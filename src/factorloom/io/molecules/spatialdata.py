"""Molecules, outlines and tables in SpatialData stores and objects.

A store's points and shapes are plain Parquet, and are streamed as such. The library is optional and
takes seconds to import, so it is loaded only for labels and to work out transformations.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import numpy as np
import pandas as pd

from factorloom.codes import normalise_labels
from factorloom.errors import InputError, name_some
from factorloom.io.molecules.columns import FrameTable
from factorloom.io.molecules.drawings import read_shapes
from factorloom.io.molecules.outlines import Outlines, OutlinesLike, assemble, in_cells, moved
from factorloom.io.tables import Table, open_table

if TYPE_CHECKING:
    from spatialdata import SpatialData

# Outlines, or a function that reads a store's when they are first needed.
LazyOutlines: TypeAlias = OutlinesLike | partial[Outlines]

# What the names of outlines hold, best first.
_NAMES = {
    "cell": (
        "cell_boundaries",
        "cell.?(polygons|shapes|outlines)|^cells(?!_)",
        "polygons|(cellpose|baysor|comseg|proseg|stardist)_boundaries",
        "cell.*(labels|mask)",
        "labels|mask|segmentation",
    ),
    "nucleus": ("nucleus_boundaries", "^nucle(us|i)(?!.*(circ|label|mask))", "nucle.*(label|mask)"),
}


class Points:
    """The molecules of a store or object, the columns that it names, and what it knows of cells."""

    def __init__(
        self,
        source: "Path | SpatialData",
        names: list[str],
        tables: list[Table],
        attributes: Mapping,
    ) -> None:
        self.source, self.name, self.tables = source, names[0], tables
        self.kinds = {n: kind for kind in ("labels", "shapes") for n in _elements(source, kind)}
        self.chosen = choose_shapes(self.kinds, self.name) if len(names) == 1 else {}
        self.outlines = partial(self._read, self.chosen) if self.chosen else None
        # Outlines are moved to x and y, whatever other coordinates the vendor's columns hold.
        self.keys = column_keys(attributes) | ({"x": "x", "y": "y"} if len(names) == 1 else {})

    def named(self, outlines: OutlinesLike) -> LazyOutlines:
        """A reader of the element, where `outlines` is its name or its folder in this store."""
        if isinstance(outlines, str | PathLike) and (path := Path(outlines)).name in self.kinds:
            inside = isinstance(self.source, Path) and self.source.resolve()
            if inside == path.expanduser().resolve().parent.parent or outlines == path.name:
                return partial(self._read, self.chosen | {"cell": path.name})
        return outlines

    def describe(
        self, cells: pd.DataFrame, ids: pd.Series, outlines: LazyOutlines | None, notes: list[str]
    ) -> None:
        """Add to `cells` the columns of the tables that annotate those with these `ids`."""
        chosen = (outlines.args[0] if isinstance(outlines, partial) else self.chosen).get("cell")
        if self.kinds and not chosen and outlines is None:
            notes.append(
                f"None of {name_some(sorted(self.kinds))} was taken for the outlines of the cells. "
                "To use one, give it as the outlines: STORE/shapes/NAME or STORE/labels/NAME."
            )
        for name in _elements(self.source, "tables"):
            if not find_spec("anndata"):
                notes.append(f"The table {name!r} was not read, as anndata is not installed.")
                continue
            obs, keys = self._table(name)
            if region := keys.get("region_key"):
                # Xenium's table may annotate the circles or the labels of the same cells.
                same = obs[region].str.replace("circles|labels", "boundaries", regex=True)
                obs = obs[(obs[region] == chosen) | (same == chosen)] if chosen else obs
                obs = obs.drop(columns=region).set_index(keys["instance_key"])
            obs = obs.set_axis(normalise_labels(obs.index))
            if not obs.index.is_unique or not ids.isin(obs.index).any():
                notes.append(f"The table {name!r} was not used: its rows are not these cells.")
            elif "factor_1" not in obs:  # as an earlier fit's results have
                for key, values in obs.reindex(ids).set_axis(ids.index).items():
                    known = cells.get(key)
                    cells[key] = values if known is None else known.combine_first(values)

    def _table(self, name: str) -> tuple[pd.DataFrame, Mapping[str, Any]]:
        if not isinstance(self.source, Path):
            table = self.source.tables[name]
            return table.obs, table.uns.get("spatialdata_attrs", {})
        import anndata
        import zarr

        group = zarr.open_group(self.source / "tables" / name, mode="r")
        return anndata.io.read_elem(group["obs"]), group.attrs

    def _read(self, chosen: dict[str, str]) -> Outlines:
        notes, data = list[str](), cache(partial(_as_object, self.source))
        rows = {kind: self._shapes(name, data, notes) for kind, name in chosen.items()}
        # Only Xenium's nuclei are known to carry the ids of their cells.
        if len(rows) == 2 and not all(_NAMES[kind][0] in chosen[kind] for kind in rows):
            rows["nucleus"] = in_cells(rows["nucleus"], rows["cell"], notes)
        return assemble([rows[kind].assign(nucleus=kind != "cell") for kind in rows], notes)

    def _shapes(
        self, name: str, data: Callable[[], "SpatialData"], notes: list[str]
    ) -> pd.DataFrame:
        """An element in the points' own coordinates, which keep the vendor's units."""
        if isinstance(self.source, Path):
            file = self.source / "shapes" / name / "shapes.parquet"
            if file.exists() and _steps(file.parent) <= _steps(self.source / "points" / self.name):
                return read_shapes(file, notes).assign(plane=0.0)
        if not find_spec("spatialdata"):
            raise InputError(
                f"Reading the outlines {name!r} needs the spatialdata library. Install factorloom "
                "with its scverse extra, or pass outlines=False."
            )
        try:
            element, matrix = data()[name], np.linalg.inv(_between(data(), self.name, name))
        except Exception as error:  # the library has no errors of its own
            raise InputError(
                f"The outlines {name!r} cannot be laid over the points {self.name!r}: {error}. "
                "Mend the store, or pass outlines=False."
            ) from error
        if self.kinds[name] == "shapes":
            return moved(read_shapes(element, notes), matrix).assign(plane=0.0)
        finest = element["scale0"]["image"] if hasattr(element, "children") else element
        matrix[:3, 3] += matrix[:3, :3].sum(axis=1) / 2  # here a pixel's corner is at its index
        return moved(read_shapes(finest, notes), matrix)


def is_spatialdata(source: object) -> TypeGuard["SpatialData"]:
    return all(hasattr(type(source), name) for name in ("points", "shapes", "tables"))


def store_of(path: Path) -> Path | None:
    """The store that this folder is, or whose element of points it is."""
    if (path / "points").is_dir() or any((path / f).exists() for f in (".zgroup", "zarr.json")):
        return path.parent.parent if path.parent.name == "points" else path
    return None


def column_keys(attributes: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    stored = attributes.get("spatialdata_attrs", {})
    keys = {"gene": stored.get("feature_key"), "cell": stored.get("instance_key")}
    return {role: name for role, name in keys.items() if name}


def store_points(store: Path, element: Path) -> Points:
    """The molecules of a store on disk, or of the one `element` in it."""
    names, remedy = _elements(store, "points"), f"Name one, as in {store.name}/points/NAME."
    names = [element.name] if element != store else choose_points(names, store.name, remedy)
    tables = [open_table(store / "points" / name / "points.parquet") for name in names]
    for name, table in zip(names, tables, strict=True):
        table.name = f"{store.name}/points/{name}"
    return Points(store, names, tables, _attributes(store / "points" / names[0]))


def object_points(data: "SpatialData") -> Points:
    """The molecules of a SpatialData object."""
    remedy = "Keep one, with the object's subset method."
    names = choose_points(list(data.points), "The SpatialData object", remedy)
    tables: list[Table] = [FrameTable(data.points[name], f"The points {name!r}") for name in names]
    return Points(data, names, tables, data.points[names[0]].attrs)


def choose_points(names: list[str], source: str, remedy: str) -> list[str]:
    if not names:
        raise InputError(f"{source} holds no points, and so no molecules.")
    if len(names) == 1 or all(re.fullmatch(r"\d+_points", name) for name in names):
        return sorted(names)  # CosMx has an element for each field of view
    likely = [name for name in names if "transcripts" in name]
    if len(likely) != 1:
        raise InputError(f"{source} holds the points {name_some(sorted(names))}. {remedy}")
    return likely


def choose_shapes(names: Collection[str], points: str = "") -> dict[str, str]:
    """The elements whose names say that they outline cells and nuclei, and of these points."""
    chosen, words = {}, set(re.split(r"[\W_]", points))
    for kind, patterns in _NAMES.items():
        found = [
            ((-len(words.intersection(re.split(r"[\W_]", name))), rank, name != pattern), name)
            for name in names
            for rank, pattern in enumerate(patterns)
            if re.search(pattern, name.lower()) and ("nucle" in name.lower()) == (kind != "cell")
        ]
        if len(best := [name for score, name in found if score == min(found)[0]]) == 1:
            chosen[kind] = best[0]
    return chosen


def _as_object(source: "Path | SpatialData") -> "SpatialData":
    from spatialdata import read_zarr

    spatial = ("images", "labels", "points", "shapes")
    return read_zarr(source, spatial) if isinstance(source, Path) else source


def _between(data: "SpatialData", start: str, end: str) -> np.ndarray:
    """The affine map of x, y and z from one element to another."""
    from spatialdata import transformations as library

    systems = (set(library.get_transformation(data[name], get_all=True)) for name in (start, end))
    shared = min(set.intersection(*systems), key=lambda s: (s != "global", s), default=None)
    data = data.subset([start, end]) if shared else data  # the library lists every path
    found = library.get_transformation_between_coordinate_systems(
        data, data[start], data[end], shared
    )
    return found.to_affine_matrix(("x", "y", "z"), ("x", "y", "z"))


def _elements(source: "Path | SpatialData", kind: str) -> list[str]:
    if isinstance(source, Path):
        return sorted(path.name for path in source.glob(f"{kind}/[!.]*") if path.is_dir())
    return list(getattr(source, kind))


def _attributes(element: Path) -> dict[str, Any]:
    if (element / "zarr.json").exists():
        return json.loads((element / "zarr.json").read_bytes()).get("attributes", {})
    legacy = element / ".zattrs"
    return json.loads(legacy.read_bytes()) if legacy.exists() else {}


def _steps(element: Path) -> set[str]:
    """An element's transformations as text, the same for two that surely lie alike in x and y."""
    return {
        str((step["output"]["name"], step.get("scale", [1.0, 1.0])[:2]))
        if step["type"] in ("identity", "scale")
        else str(step)
        for step in _attributes(element).get("coordinateTransformations", [])
    }
