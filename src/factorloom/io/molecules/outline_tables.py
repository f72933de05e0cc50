"""Outlines from tables with a row for each vertex, or a column of geometry."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from shapely import GeometryType

from factorloom.errors import InputError, name_some
from factorloom.io.molecules import vendors
from factorloom.io.molecules.columns import Batch, CellIds, read_batches
from factorloom.io.molecules.packing import in_turns
from factorloom.io.molecules.polygons import shape_rows, trace
from factorloom.io.tables.files import Table
from factorloom.io.tables.labels import Vocabulary, encode_labels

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
