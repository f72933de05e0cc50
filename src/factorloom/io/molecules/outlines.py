"""Outlines of cells and nuclei, from whatever form a segmentation was saved in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from shapely import GeometryType

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import drawings, vendors
from factorloom.io.molecules import drawings as masks
from factorloom.io.molecules.columns import Batch, CellIds, FrameTable, as_table, read_batches
from factorloom.io.tables import Table
from factorloom.labels import Vocabulary, encode_labels
from factorloom.polygons import in_turns, pack, shape_rows, trace, unite, unpack

_KINDS = {"cell": False, "cells": False, "nucleus": True, "nuclei": True, "nuclear": True}


def from_table(table: Table, notes: list[str]) -> pd.DataFrame:
    at, ids = vendors.find_cell_columns(table.names, vendors.OUTLINE_ROLES, table.name), CellIds()
    if "cell" not in at:
        at |= _other_id(table, at, notes)
    if "geometry" not in at and (absent := [r for r in ("cell", "x", "y") if r not in at]):
        raise InputError(
            f"{table.name} lacks the column {name_some(absent)}. Outlines need cell, x and y, or "
            f"a geometry column; this table has {name_some(filter(None, table.names), 20)}."
        )
    found, vertices, pieces = [], [], Vocabulary()
    for batch in filter(len, read_batches(table, at)):
        keys = _keys(batch, ids, pieces)
        if "geometry" in at:
            shapes = [shape_rows(_parse_geometry(batch, turn)) for turn in in_turns(len(batch))]
            found.append(pd.concat(shapes).assign(**keys))
        else:  # one row for each run of vertices that share their keys
            changes = np.any([values[1:] != values[:-1] for values in keys.values()], axis=0)
            heads = np.append(0, np.flatnonzero(changes) + 1)
            runs = pd.DataFrame({key: values[heads] for key, values in keys.items()})
            found.append(runs.assign(size=np.diff(heads, append=len(batch))))
            vertices.append(np.column_stack([batch.numbers("x"), batch.numbers("y")]))
    if not found:
        raise InputError(f"{table.name} holds no outlines.")
    pa.default_memory_pool().release_unused()
    rows = _trace(pd.concat(found), vertices) if vertices else pd.concat(found)
    cells = ids.describe(table.name, field_if_needed=not vendors.is_cosmx(table.names))
    return rows.set_axis(cells.index.take(rows.pop("cell").to_numpy(), fill_value=np.nan))


def _other_id(table: Table, at: dict[str, int], notes: list[str]) -> dict[str, int]:
    """A column such as `name` may tell the cells apart, or only say what class each is of."""
    names = {name: name for name in vendors.OTHER_IDS.split()}
    others = vendors.find_columns(table.names, names, table.name)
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
    keys = runs.iloc[np.unique(outline, return_index=True)[1]]
    return pd.concat(found).assign(**{key: keys[key].to_numpy() for key in keys})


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


def _from_geoarrow(column: Any) -> np.ndarray:
    """GeoParquet's own encoding: lists of lists of x and y, which are Shapely's ragged arrays."""
    offsets: list[np.ndarray] = []
    while hasattr(column, "offsets"):
        offsets.insert(0, np.asarray(column.offsets) - column.offsets[0].as_py())
        column = column.flatten()
    if not pa.types.is_struct(column.type) or len(offsets) > 3:
        return np.zeros(1)  # which is refused, as any other object is
    kind = GeometryType[["POINT", "LINESTRING", "POLYGON", "MULTIPOLYGON"][len(offsets)]]
    return shapely.from_ragged_array(kind, np.column_stack(column.flatten()[:2]), offsets or None)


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
    notes : tuple of str
    """

    packed_cells: pd.Series
    packed_nuclei: pd.Series
    planes: pd.DataFrame | None = None
    n_repaired: int = 0
    n_unusable: int = 0
    notes: tuple[str, ...] = ()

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

        cells, nuclei = rename(self.packed_cells), rename(self.packed_nuclei)
        planes = None if self.planes is None else rename(self.planes)
        return replace(self, packed_cells=cells, packed_nuclei=nuclei, planes=planes)


@dataclass(frozen=True)
class OutlineFiles:
    """Outlines of cells and of nuclei that are kept apart under the same ids, as vendors do."""

    cell: Any = None
    nucleus: Any = None


def read_outlines(source: Any, *, nuclei: Any = None, pixel_size: Any = None) -> Outlines:
    """Read and repair the outlines of cells and nuclei.

    Parameters
    ----------
    source
        A path to a label mask, ImageJ ROIs, Cellpose's outlines, a vertex table, GeoJSON,
        GeoParquet or a vendor's folder; an array of labels; a DataFrame of vertices (`cell`, `x`,
        `y`, and optionally `kind`, "cell" or "nucleus"); a GeoDataFrame; or a dict or Series from
        each cell to its Shapely geometry or array of vertices.
    nuclei : optional
        Nuclei in any of these forms. Each goes to the cell that it lies in, whatever its label.
    pixel_size : number or (x, y, z), optional
        The size of a pixel in the molecules' units. One number leaves z as a plane's number.
    """
    if isinstance(source, Outlines):
        if nuclei is not None or pixel_size is not None:
            raise InputError("Give nuclei and pixel_size when the outlines are first read.")
        return source
    if isinstance(source, str | PathLike) and Path(source).expanduser().is_dir():
        source = _in_folder(Path(source).expanduser())
    files, notes = source if isinstance(source, OutlineFiles) else OutlineFiles(source), list[str]()
    parts = [] if files.cell is None else [read_shapes(files.cell, notes)]
    if files.nucleus is not None:
        parts.append(read_shapes(files.nucleus, notes).assign(nucleus=True))
    if nuclei is not None:
        parts.append(in_cells(read_shapes(nuclei, notes), parts[0], notes))
    if pixel_size is not None:
        size = pd.to_numeric(np.ravel(pixel_size), errors="coerce")
        if len(size) not in (1, 3) or not (np.isfinite(size) & (size > 0)).all():
            raise InputError("A pixel's size is one positive number, or three for x, y and z.")
        scale = np.diag([*size, 1] if len(size) == 3 else [*size, *size, 1, 1])
        parts = [moved(part, scale) for part in parts]
    return assemble(parts, notes)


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
        or vendors.find_files(folder, stem.removesuffix("_2d")).get(prefix)  # Baysor before 0.7
        for role, stem in kind.outline_stems.items()
    }
    fields = folder / kind.outline_stems.get("cell", "")
    if files and not files["cell"] and any(fields.glob(vendors.FIELD_OUTLINES)):
        files["cell"] = fields
    return OutlineFiles(**files) if any(files.values()) else None


def _in_folder(folder: Path) -> OutlineFiles | Path:
    for kind in sorted(vendors.FORMATS, key=lambda kind: -len(kind.outline_stems)):
        found = vendors.find_files(folder, stem) if (stem := kind.outline_stems.get("cell")) else {}
        if len(prefixes := [p for p in found if not p.endswith("union")]) == 1:  # Proseg has both
            return vendor_outlines(folder, prefixes[0], kind) or folder
    return folder


def read_shapes(source: Any, notes: list[str]) -> pd.DataFrame:
    """The rows of `shape_rows`, under the cells' names."""
    name = "The segmentation"
    if isinstance(source, str | PathLike):
        source = Path(source).expanduser()
        name = source.name
    form = "outlines"
    try:
        form, read = _recognise(source)
        if form == "labels":
            return masks.from_mask(source, name, notes)
        return from_table(FrameTable(read(source), name) if read else as_table(source), notes)
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own for a damaged file
        raise InputError(f"{name} is not valid {form}, and may be damaged: {error!r}") from error


def _recognise(source: Any) -> tuple[str, Callable[[Any], pd.DataFrame] | None]:
    """The form's name, and the function that makes a table of it, if it is not one."""
    if isinstance(source, Mapping) and {"features", "type"} <= source.keys():
        return "GeoJSON", drawings.from_geojson
    if isinstance(source, Mapping | pd.Series):
        return "geometry", drawings.from_objects
    if not isinstance(source, Path):
        return "labels" if hasattr(source, "ndim") and hasattr(source, "dtype") else "data", None
    if not source.exists():  # it may be a workbook's sheet
        return "data", None
    if source.suffix.lower() in masks.SUFFIXES:
        return "labels", None
    if re.search(r"(?i)json(\.\w+)?$", source.name):
        return "GeoJSON", drawings.from_geojson
    if rois := drawings.roi_files(source):
        return "ImageJ ROI data", lambda _: drawings.from_rois(rois)
    if fields := sorted(source.glob(vendors.FIELD_OUTLINES)):
        return "HDF5", lambda _: pd.concat(map(drawings.from_hdf5, fields))
    if ".txt" in source.name.lower() and source.is_file() and drawings.is_cellpose_text(source):
        return "Cellpose text", drawings.from_cellpose_text
    return "data", None


def moved(rows: pd.DataFrame, matrix: np.ndarray) -> pd.DataFrame:
    """The same rows after an affine map of x, y and z, in which planes stay level."""
    shapes, turned, shift = rows["shape"].to_numpy(copy=True), matrix[:2, :2].T, matrix[:2, 3]
    for turn in in_turns(len(shapes)) if not np.allclose(matrix, np.eye(4), 0, 1e-12) else ():
        shapes[turn] = pack(shapely.transform(unpack(shapes[turn]), lambda xy: xy @ turned + shift))
    return rows.assign(shape=shapes, plane=rows["plane"].to_numpy() * matrix[2, 2] + matrix[2, 3])


def in_cells(nuclei: pd.DataFrame, cells: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Nuclei that were segmented apart, each named after the cell that holds most of its planes."""
    nuclei, cells = nuclei.dropna(subset="shape"), cells[~cells["nucleus"]]
    middles = shapely.point_on_surface(unpack(nuclei["shape"].to_numpy()))
    one, cell = shapely.STRtree(unpack(cells["shape"].to_numpy())).query(middles, "intersects")
    pairs = pd.DataFrame({"nucleus": nuclei.index[one], "cell": cells.index[cell]})
    if min(nuclei["plane"].nunique(), cells["plane"].nunique()) > 1:
        pairs = pairs[nuclei["plane"].to_numpy()[one] == cells["plane"].to_numpy()[cell]]
    if pairs.empty:
        raise InputError("No nucleus lies in a cell. Both must be outlined in the same image.")
    best = pairs.value_counts().reset_index().drop_duplicates("nucleus").set_index("nucleus")
    if n_lost := nuclei.index.nunique() - len(best):
        notes.append(f"Nuclei left out, as they lie in no cell: {n_lost:,}.")
    nuclei = nuclei[nuclei.index.isin(best.index)].assign(nucleus=True)
    return nuclei.set_axis(pd.Index(best["cell"][nuclei.index]))


def assemble(parts: list[pd.DataFrame], notes: list[str]) -> Outlines:
    found = pd.concat(parts)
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
    counts = int(found["mended"].sum()), int((~usable).sum())
    return Outlines(cells, nuclei, planes, *counts, tuple(notes))
