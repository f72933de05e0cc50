"""Outlines of cells and nuclei, from vertex tables, GeoJSON, GeoParquet and Shapely objects."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from factorloom.io.molecules import vendors
from factorloom.io.molecules.polygons import repair, unite
from factorloom.io.molecules.shapes import read_shapes


@dataclass(frozen=True, eq=False)
class Outlines:
    """Valid Shapely polygons and multipolygons, indexed by the cells' names.

    Attributes
    ----------
    cells, nuclei : Series
        One shape for each cell that has one: the union of its pieces and planes.
    planes : DataFrame or None
        Where the cells were outlined in several planes, each `shape` with its `plane`.
    n_repaired, n_unusable : int
        How many outlines crossed themselves, and how many enclosed nothing and were left out.
    """

    cells: pd.Series
    nuclei: pd.Series
    planes: pd.DataFrame | None = None
    n_repaired: int = 0
    n_unusable: int = 0

    def renamed(self, old: pd.Index, new: pd.Index) -> "Outlines":
        """The outlines of the cells in `old`, under the names in `new`."""

        def rename(shapes: Any) -> Any:
            positions = old.get_indexer(shapes.index)
            return shapes[positions >= 0].set_axis(new[positions[positions >= 0]].rename("cell"))

        planes = None if self.planes is None else rename(self.planes)
        counts = self.n_repaired, self.n_unusable
        return Outlines(rename(self.cells), rename(self.nuclei), planes, *counts)

    @property
    def names(self) -> pd.Index:
        return self.cells.index.append(self.nuclei.index).unique()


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
    if isinstance(source, OutlineFiles):
        parts = [] if source.cell is None else [read_shapes(source.cell)]
        if source.nucleus is not None:
            parts.append(read_shapes(source.nucleus).assign(nucleus=True))
        return _assemble(pd.concat(parts))
    return _assemble(read_shapes(source))


def combine_outlines(parts: list[Outlines]) -> Outlines:
    """The outlines of several samples, whose cells have different names."""
    if len(parts) == 1:
        return parts[0]
    return Outlines(
        pd.concat([part.cells for part in parts]),
        pd.concat([part.nuclei for part in parts]),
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


def _assemble(found: pd.DataFrame) -> Outlines:
    shapes, n_repaired = repair(found["shape"].to_numpy(object))
    usable = ~shapely.is_missing(shapes) & found.index.notna()
    found = found.assign(shape=shapes)[usable].rename_axis("cell")

    def united(rows: pd.DataFrame) -> pd.Series:
        codes, names = pd.factorize(rows.index)
        return pd.Series(unite(rows["shape"].to_numpy(), codes)[1], names.rename("cell"), object)

    cells, nuclei = found[~found["nucleus"]], found[found["nucleus"]]
    planes = cells[["shape", "plane"]] if cells["plane"].nunique() > 1 else None
    planes = None if cells.index.is_unique else planes  # one height for each cell is no stack
    return Outlines(united(cells), united(nuclei), planes, n_repaired, int((~usable).sum()))
