"""Outlines of cells and nuclei, from vertex tables, GeoJSON, GeoParquet and Shapely objects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from factorloom.io.molecules import vendors
from factorloom.io.molecules.columns import as_table
from factorloom.io.molecules.geojson import from_geojson, from_geojson_file
from factorloom.io.molecules.outline_tables import from_table
from factorloom.io.molecules.packing import unpack
from factorloom.io.molecules.polygons import unite
from factorloom.io.molecules.shapes import from_hdf5, from_objects


@dataclass(frozen=True, eq=False)
class Outlines:
    """Valid Shapely polygons and multipolygons, indexed by the cells' names.

    Attributes
    ----------
    cells, nuclei : Series
        One shape for each cell that has one: the union of its pieces and planes.
    packed_cells, packed_nuclei : Series
        The same as they are kept. `packing.unpack` makes Shapely shapes of any few.
    planes : DataFrame or None
        Where the cells were outlined in several planes, each packed `shape` with its `plane`.
    n_repaired, n_unusable : int
        How many outlines crossed themselves, and how many enclosed nothing and were left out.
    """

    packed_cells: pd.Series
    packed_nuclei: pd.Series
    planes: pd.DataFrame | None = None
    n_repaired: int = 0
    n_unusable: int = 0

    @cached_property
    def cells(self) -> pd.Series:
        return pd.Series(unpack(self.packed_cells.to_numpy()), self.packed_cells.index, object)

    @cached_property
    def nuclei(self) -> pd.Series:
        return pd.Series(unpack(self.packed_nuclei.to_numpy()), self.packed_nuclei.index, object)

    @cached_property
    def names(self) -> pd.Index:
        return self.packed_cells.index.append(self.packed_nuclei.index).unique()

    def renamed(self, old: pd.Index, new: pd.Index) -> "Outlines":
        """The outlines of the cells in `old`, under the names in `new`."""

        def rename(shapes: Any) -> Any:
            positions = old.get_indexer(shapes.index)
            return shapes[positions >= 0].set_axis(new[positions[positions >= 0]].rename("cell"))

        planes = None if self.planes is None else rename(self.planes)
        counts = self.n_repaired, self.n_unusable
        return Outlines(rename(self.packed_cells), rename(self.packed_nuclei), planes, *counts)


@dataclass(frozen=True)
class OutlineFiles:
    """Outlines of cells and of nuclei that are kept apart, as vendors keep them."""

    cell: Any = None
    nucleus: Any = None


def read_outlines(source: Any) -> Outlines:
    """Read and repair the outlines of cells and nuclei.

    Parameters
    ----------
    source
        A path to a vertex table, GeoJSON, GeoParquet or a vendor's folder; a DataFrame of vertices
        (`cell`, `x`, `y`, and optionally `kind`, "cell" or "nucleus"); a GeoDataFrame; or a dict
        or Series from each cell to its Shapely geometry or array of vertices.
    """
    if isinstance(source, Outlines):
        return source
    if isinstance(source, str | PathLike) and Path(source).is_dir():
        source = _in_folder(Path(source))
    files = source if isinstance(source, OutlineFiles) else OutlineFiles(source)
    parts = [] if files.cell is None else [_read_shapes(files.cell)]
    if files.nucleus is not None:
        parts.append(_read_shapes(files.nucleus).assign(nucleus=True))
    return _assemble(pd.concat(parts))


def combine_outlines(parts: list[Outlines]) -> Outlines:
    """The outlines of several samples, whose cells have different names."""
    if len(parts) == 1:
        return parts[0]
    return Outlines(
        pd.concat([part.packed_cells for part in parts]),
        pd.concat([part.packed_nuclei for part in parts]),
        n_repaired=sum(part.n_repaired for part in parts),
        n_unusable=sum(part.n_unusable for part in parts),
    )


def vendor_outlines(folder: Path, prefix: str, kind: vendors.Format) -> OutlineFiles | None:
    """The files of outlines that a vendor puts beside its molecules."""
    files = {
        role: vendors.find_files(folder, stem).get(prefix)
        for role, stem in kind.outline_stems.items()
    }
    fields = folder / kind.outline_stems.get("cell", "")
    if files and not files["cell"] and any(fields.glob(vendors.FIELD_OUTLINES)):
        files["cell"] = fields
    return OutlineFiles(**files) if any(files.values()) else None


def _in_folder(folder: Path) -> OutlineFiles | Path:
    for kind in sorted(vendors.FORMATS, key=lambda kind: -len(kind.outline_stems)):
        stem = kind.outline_stems.get("cell")
        if stem and len(prefixes := list(vendors.find_files(folder, stem))) == 1:
            return vendor_outlines(folder, prefixes[0], kind) or folder
    return folder


def _read_shapes(source: Any) -> pd.DataFrame:
    if isinstance(source, Mapping) and "features" in source and "type" in source:
        return from_geojson(source, "The GeoJSON")
    if isinstance(source, Mapping | pd.Series):
        return from_objects(source)
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        if re.search(r"(?i)json(\.\w+)?$", path.name):
            return from_geojson_file(path)
        if fields := sorted(path.glob(vendors.FIELD_OUTLINES)):
            return pd.concat(map(from_hdf5, fields))
    return from_table(as_table(source))


def _assemble(found: pd.DataFrame) -> Outlines:
    codes, names = pd.factorize(found.index)
    usable = found["shape"].notna().to_numpy() & (codes >= 0)

    def united(rows: np.ndarray) -> pd.Series:
        present, group = np.unique(codes[rows], return_inverse=True)
        shapes = unite(found["shape"].to_numpy()[rows], group)
        return pd.Series(shapes, names[present].rename("cell"), object)

    is_cell = usable & ~found["nucleus"].to_numpy()
    cells, nuclei = united(is_cell), united(usable & ~is_cell)
    # One height for each cell is no stack.
    stacked = len(cells) < is_cell.sum() and found["plane"][is_cell].nunique() > 1
    planes = found.loc[is_cell, ["shape", "plane"]].rename_axis("cell") if stacked else None
    return Outlines(cells, nuclei, planes, int(found["mended"].sum()), int((~usable).sum()))
