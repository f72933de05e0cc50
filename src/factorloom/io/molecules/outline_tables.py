"""Outlines from tables with a row for each vertex, or a column of geometry."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import vendors
from factorloom.io.molecules.columns import Batch, CellIds, read_batches
from factorloom.io.molecules.packing import in_turns
from factorloom.io.molecules.polygons import trace_outlines
from factorloom.io.molecules.shapes import names_a_nucleus, shape_rows
from factorloom.io.tables.files import Table
from factorloom.io.tables.labels import Vocabulary, encode_labels

# A row of keys and a `size` for each run of vertices that share their keys, and the vertices.
Runs = tuple[pd.DataFrame, np.ndarray]


def from_table(table: Table) -> pd.DataFrame:
    at, ids = _outline_columns(table), CellIds()
    rows = (_from_geometry if "geometry" in at else _from_vertices)(table, at, ids)
    if rows is None:
        raise InputError(f"{table.name} holds no outlines.")
    pa.default_memory_pool().release_unused()
    cells = ids.describe(table.name, field_if_needed=not vendors.is_cosmx(table.names))
    return rows.set_axis(cells.index.take(rows.pop("cell").to_numpy(), fill_value=np.nan))


def _outline_columns(table: Table) -> dict[str, int]:
    at = vendors.find_cell_columns(table.names, vendors.OUTLINE_ROLES, table.name)
    if "cell" not in at:
        at |= vendors.find_columns(table.names, {"cell": vendors.OTHER_IDS}, table.name)
    if "geometry" in at and "cell" not in at and table.n_index:
        at["cell"] = 0  # a GeoDataFrame's ids are in its index
    if "geometry" not in at and (absent := [r for r in ("cell", "x", "y") if r not in at]):
        raise InputError(
            f"{table.name} lacks the column {name_some(absent)}. Outlines need cell, x and y, or "
            f"a geometry column; this table has {name_some(filter(None, table.names), 20)}."
        )
    unused = ("x", "y", "piece") if "geometry" in at else ("radius",)
    return {role: position for role, position in at.items() if role not in unused}


def _keys(batch: Batch, ids: CellIds) -> dict[str, np.ndarray]:
    """Each row's cell, whether it is of a nucleus, and its plane."""
    if "cell" not in batch:
        batch.columns["cell"] = np.asarray(batch.row_numbers) - 1
    nucleus, plane = np.zeros(len(batch), bool), np.zeros(len(batch), np.float32)
    if "kind" in batch:
        codes, kinds = encode_labels(batch["kind"])
        nucleus = np.array([*(names_a_nucleus(kind, batch.table.name) for kind in kinds), False])[
            codes
        ]
    if "plane" in batch:
        plane = np.nan_to_num(batch.numbers("plane"))
    return {"cell": ids.encode(batch), "nucleus": nucleus, "plane": plane}


def _from_vertices(table: Table, at: dict[str, int], ids: CellIds) -> pd.DataFrame | None:
    """Cells are traced as they are read, unless their vertices are scattered over the table."""
    traced = [_trace(*part) for part in _cut_between_cells(_read_runs(table, at, ids))]
    if not traced:
        return None
    met = pd.concat([rows[["cell", "nucleus"]].drop_duplicates() for rows in traced])
    if met[met["cell"] >= 0].duplicated().any():
        traced.clear()
        return _trace(*_join(list(_read_runs(table, at, ids))))
    return pd.concat(traced)


def _read_runs(table: Table, at: dict[str, int], ids: CellIds) -> Iterator[Runs]:
    pieces = Vocabulary()
    for batch in filter(len, read_batches(table, at)):
        keys = _keys(batch, ids)
        if "piece" in batch:
            keys["piece"] = pieces.encode(batch["piece"])
        changes = np.any([values[1:] != values[:-1] for values in keys.values()], axis=0)
        heads = np.append(0, np.flatnonzero(changes) + 1)
        runs = pd.DataFrame({key: values[heads] for key, values in keys.items()})
        xy = np.column_stack([batch.numbers("x"), batch.numbers("y")])
        yield runs.assign(size=np.diff(heads, append=len(batch))), xy


def _cut_between_cells(parts: Iterator[Runs]) -> Iterator[Runs]:
    waiting: list[Runs] = []
    for runs, xy in parts:
        cells = runs["cell"].to_numpy()
        if n_runs := np.flatnonzero(cells != cells[-1]).max(initial=-1) + 1:
            n_vertices = runs["size"].iloc[:n_runs].sum()
            yield _join([*waiting, (runs.iloc[:n_runs], xy[:n_vertices])])
            waiting = [(runs.iloc[n_runs:], xy[n_vertices:])]
        else:
            waiting.append((runs, xy))
    if waiting:
        yield _join(waiting)


def _join(parts: list[Runs]) -> Runs:
    return pd.concat([runs for runs, _ in parts]), np.concatenate([xy for _, xy in parts])


def _trace(runs: pd.DataFrame, xy: np.ndarray) -> pd.DataFrame:
    keys, lengths = list(runs.columns.drop("size")), runs["size"].to_numpy()
    outline = runs.groupby(keys, sort=False).ngroup().to_numpy()
    sizes = np.bincount(outline, lengths).astype(np.intp)
    if runs["plane"].any() and np.median(sizes) < 3:  # z belongs to each vertex, not to a plane
        return _trace(runs.assign(plane=0.0), xy)
    if (np.diff(outline) < 0).any():
        xy = xy[np.argsort(np.repeat(outline, lengths), kind="stable")]
    shapes, mended, owner = trace_outlines(xy, sizes)
    rows = runs[["cell", "nucleus", "plane"]].iloc[np.unique(outline, return_index=True)[1][owner]]
    return rows.assign(shape=shapes, mended=mended)


def _from_geometry(table: Table, at: dict[str, int], ids: CellIds) -> pd.DataFrame | None:
    found = []
    for batch in filter(len, read_batches(table, at)):
        keys, column = _keys(batch, ids), getattr(batch["geometry"], "storage", batch["geometry"])
        radius = batch.numbers("radius") if "radius" in batch else np.zeros(len(batch))
        for turn in in_turns(len(batch)):
            shapes = _parse_geometry(column[turn], radius[turn], batch.table.name)
            rows = shape_rows(None, shapes, keys["nucleus"][turn], keys["plane"][turn])
            found.append(rows.assign(cell=keys["cell"][turn]))
    return pd.concat(found) if found else None


def _parse_geometry(column: Any, radius: np.ndarray, source: str) -> np.ndarray:
    shapes = np.array(column, dtype=object)
    shapes[pd.isna(shapes)] = None
    first = next((value for value in shapes if value is not None), None)
    if isinstance(first, bytes | str):
        parse = shapely.from_wkb if isinstance(first, bytes) else shapely.from_wkt
        shapes = parse(shapes, on_invalid="fix")
    elif not shapely.is_valid_input(shapes).all():
        raise InputError(f"{source} holds geometry in a form other than WKB or WKT.")
    circles = shapely.get_type_id(shapes) == shapely.GeometryType.POINT
    shapes[circles] = shapely.buffer(shapes[circles], radius[circles])
    return shapes
