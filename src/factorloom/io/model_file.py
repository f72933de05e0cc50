"""The model file: one HDF5 file of plain data, with a kind and a format version.

Each dict is a group. Its dataset `.contents` is JSON that lists the keys in order, with each plain
value in place and, for anything else, its type and the name of the member that holds it.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa

from factorloom.errors import InputError
from factorloom.io.output import replacing

if TYPE_CHECKING:
    from typing_extensions import Buffer


FORMAT_VERSION = 2
_FORMAT = "factorloom model"
_CONTENTS = ".contents"
_PLAIN_NAME = re.compile(r"\w{1,60}", re.ASCII)
_CHUNK_BYTES = 1 << 20

# Its values are of any of the types that `write_tree` lists.
Tree = Mapping[str, object]
# From each key in a file, which never changes, to the attribute that holds its value.
Schema = Mapping[str, str]


def write_model(path: str | PathLike[str], kind: str, tree: Tree) -> None:
    """Save a tree (see `write_tree`). An earlier file is replaced only by a complete one."""
    with create_model(path, kind) as group:
        write_tree(group, tree)


def read_model(path: str | PathLike[str], kind: str) -> dict[str, Any]:
    """The tree that `write_model` saved."""
    with open_model(path, kind) as group:
        return read_tree(group)


def model_kind(path: str | PathLike[str]) -> str:
    """The name of the class that saved this file."""
    with open_model(path) as file:
        return str(file.attrs["kind"])


@contextmanager
def create_model(path: str | PathLike[str], kind: str) -> Iterator[h5py.Group]:
    """Yield the root of a new model file, which appears at `path` when the block succeeds."""
    with replacing(path) as partial, _Bytes(partial, "r+") as raw:
        try:
            # This layout of HDF5 keeps checksums of its own records.
            with h5py.File(raw, "w", libver=("v110", "v110")) as file:
                file.attrs.update(format=_FORMAT, format_version=FORMAT_VERSION, kind=kind)
                yield file
        finally:
            if raw.failure:
                raise OSError(raw.failure.errno, raw.failure.strerror, str(path))


@contextmanager
def open_model(path: str | PathLike[str], kind: str | None = None) -> Iterator[h5py.Group]:
    """Yield the root of a checked model file. What the block fails to read is taken for damage."""
    source = Path(path).expanduser()
    if source.is_dir():
        raise InputError(f"{path} is a folder. Name the model file, such as {source / 'model.h5'}.")
    if not source.exists():
        raise InputError(f"There is no model file at {path}.")
    foreign = InputError(f"{path} is not a factorloom model. Use a file that a fit saved.")
    if not h5py.is_hdf5(source):
        raise foreign
    try:
        with _Bytes(source) as raw, h5py.File(raw, "r") as file:
            if str(file.attrs.get("format")) != _FORMAT or "kind" not in file.attrs:
                raise foreign
            if (version := int(file.attrs["format_version"])) > FORMAT_VERSION:
                raise InputError(
                    f"{path} was saved by a newer factorloom (format {version}; this one reads up "
                    f"to {FORMAT_VERSION}). Upgrade factorloom to open it."
                )
            if kind not in (None, found := file.attrs["kind"]):
                raise InputError(f"{path} holds a {found} model, where a {kind} model is needed.")
            if file.id.links.visit(lambda _, to: to.type != h5py.h5l.TYPE_HARD or None, info=True):
                raise InputError(f"{path} links to other data, as no factorloom model does.")
            yield file
    except (InputError, PermissionError):
        raise
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged or incomplete. Copy it again, or repeat the fit. ({error})"
        ) from error


class _Bytes(io.FileIO):
    """A file for HDF5, which then takes no locks: cluster file systems often lack them.

    HDF5 cannot close a file after a failed write, so a failure is noted here and not raised.
    """

    failure: OSError | None = None

    def write(self, data: "Buffer") -> int:
        rest = whole = memoryview(data)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0


def to_tree(record: object, schema: Schema) -> dict[str, Any]:
    return {key: getattr(record, attribute) for key, attribute in schema.items()}


def from_tree(tree: Tree, schema: Schema) -> dict[str, Any]:
    """The attributes' values, by their names of today."""
    return {attribute: tree[key] for key, attribute in schema.items()}


def fill(record: object, tree: Tree, schema: Schema) -> None:
    for attribute, value in from_tree(tree, schema).items():
        setattr(record, attribute, value)


def write_tree(group: h5py.Group, tree: Tree) -> None:
    """Store a tree in a group, once. The group may also hold members of the caller's own.

    A tree is a dict with text keys. Its values are None, booleans, numbers, text, NumPy arrays,
    DataFrames, Series, Indexes, and lists, tuples and trees of these.
    """
    contents = {}
    for position, (key, value) in enumerate(tree.items()):
        if not isinstance(key, str):
            raise TypeError(f"The keys of a tree are text, and {key!r} is not.")
        name = key if _PLAIN_NAME.fullmatch(key) else f"item-{position}"
        contents[key] = _write_value(group, name, value)
    _write_array(group, _CONTENTS, np.frombuffer(json.dumps(contents).encode(), np.uint8))


def read_tree(group: h5py.Group) -> dict[str, Any]:
    """The tree that `write_tree` stored in this group."""
    contents = json.loads(_read_array(group[_CONTENTS]).tobytes())
    return {key: _read_value(group, entry) for key, entry in contents.items()}


def _write_value(group: h5py.Group, name: str, value: object) -> object:
    """Store what JSON cannot hold as a member of the group, and return the value's JSON entry."""
    if isinstance(value, np.datetime64):
        value = pd.Timestamp(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if value is pd.NA or value is pd.NaT:
        return {"type": "NA" if value is pd.NA else "NaT"}
    if isinstance(value, date):
        kind = "timestamp" if isinstance(value, datetime) else "date"
        return {"type": kind, "value": value.isoformat()}
    if isinstance(value, list | tuple):
        items = [_write_value(group, f"{name}-{i}", item) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"type": "tuple", "value": items}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        _write_array(group, name, value)
        return {"type": "array", "member": name}
    kind, parts = _take_apart(value)
    write_tree(group.create_group(name), parts)
    return {"type": kind, "member": name}


def _read_value(group: h5py.Group, entry: object) -> Any:
    match entry:
        case list():
            return [_read_value(group, item) for item in entry]
        case {"type": "NA"}:
            return pd.NA
        case {"type": "NaT"}:
            return pd.NaT
        case {"type": "timestamp", "value": text}:
            return pd.Timestamp(text)
        case {"type": "date", "value": text}:
            return date.fromisoformat(text)
        case {"type": "tuple", "value": items}:
            return tuple(_read_value(group, items))
        case {"type": "array", "member": name}:
            return _read_array(group[name])
        case {"type": kind, "member": name}:
            return _put_together(kind, read_tree(group[name]))
    return entry


def _write_array(group: h5py.Group, name: str, array: np.ndarray) -> None:
    if array.ndim == 0 or array.size == 0:
        group[name] = array
        return
    rows = min(len(array), max(1, _CHUNK_BYTES // array[:1].nbytes))
    chunks = (rows, *array.shape[1:]) if array[:1].nbytes <= 64 * _CHUNK_BYTES else True
    group.create_dataset(name, data=array, chunks=chunks, fletcher32=True)


def _read_array(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise ValueError("an array is kept in another file")
    return dataset[...]


def _take_apart(value: object) -> tuple[str, Tree]:
    """The name of a compound value's type, and the tree that stands for it.

    Samples, features and studies keep the user's labels, so any type of pandas index may come.
    """
    match value:
        case Mapping():
            return "tree", value
        case pd.DataFrame():
            return "table", {"index": value.index, "columns": value.columns, **_blocks(value)}
        case pd.Series():
            return "series", {"name": value.name, "index": value.index, "values": _values(value)}
        case pd.RangeIndex():
            return "range", {"name": value.name, "range": [value.start, value.stop, value.step]}
        case pd.MultiIndex():
            return "multi_index", {"levels": list(value.levels), "codes": list(value.codes)}
        case pd.Index():
            return "index", {"name": value.name, "values": _values(value)}
        case pd.Categorical():
            parts = {"codes": value.codes, "categories": value.categories}
            return "categorical", {**parts, "ordered": value.ordered}
        case np.ndarray() if value.dtype.kind in "mM":
            return "times", {"dtype": str(value.dtype), "ticks": value.astype(np.int64)}
        case np.ndarray() if value.dtype.kind in "OU":
            parts = {"shape": value.shape, "unicode": value.dtype.kind == "U"}
            return "objects", {**parts, **_objects(value.astype(object).ravel())}
        case pd.arrays.IntegerArray() | pd.arrays.FloatingArray() | pd.arrays.BooleanArray():
            filled = value.to_numpy(value.dtype.numpy_dtype, na_value=0)
            return "nullable", {"values": filled, "missing": value.isna()}
        case pd.arrays.IntervalArray():
            return "intervals", {"left": value.left, "right": value.right, "closed": value.closed}
        case pd.api.extensions.ExtensionArray():
            return "extension", {"dtype": str(value.dtype), "values": value.to_numpy(object)}
    raise TypeError(f"A model file cannot hold a value of type {type(value).__name__}.")


def _put_together(kind: str, parts: dict[str, Any]) -> Any:
    match kind:
        case "tree":
            return parts
        case "table":
            return _join_blocks(parts)
        case "series":
            values = parts["values"]
            return pd.Series(values, parts["index"], values.dtype, parts["name"])
        case "range":
            return pd.RangeIndex(*parts["range"], name=parts["name"])
        case "multi_index":
            return pd.MultiIndex(**parts, names=[level.name for level in parts["levels"]])
        case "index":
            values = parts["values"]
            return pd.Index(values, values.dtype, name=parts["name"], tupleize_cols=False)
        case "categorical":
            return pd.Categorical.from_codes(parts["codes"], parts["categories"], parts["ordered"])
        case "times":
            return parts["ticks"].astype(parts["dtype"])
        case "objects":
            values = _join_objects(parts).reshape(parts["shape"])
            return values.astype(str) if parts["unicode"] else values
        case "nullable":
            values = pd.array(parts["values"])
            values[parts["missing"]] = pd.NA
            return values
        case "intervals":
            return pd.arrays.IntervalArray.from_arrays(**parts)
        case "extension":
            # The default text type of pandas 3 is plain objects in pandas 2.
            if parts["dtype"] == "str" and pd.__version__.startswith("2."):
                return parts["values"]
            return pd.array(parts["values"], dtype=parts["dtype"])
    raise ValueError(f"unknown type {kind!r}")


def _values(labelled: pd.Series | pd.Index) -> Any:
    return labelled.to_numpy() if isinstance(labelled.dtype, np.dtype) else labelled.array


def _blocks(table: pd.DataFrame) -> dict[str, Any]:
    """Numeric columns of one type go in one matrix, so that wide tables are quick."""
    numeric: dict[np.dtype, list[int]] = {}
    others = []
    for position, dtype in enumerate(table.dtypes):
        if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
            numeric.setdefault(dtype, []).append(position)
        else:
            others.append(position)
    return {
        "positions": np.concatenate([*numeric.values(), others]).astype(np.int64),
        "matrices": [table.iloc[:, positions].to_numpy() for positions in numeric.values()],
        "other_columns": [_values(table.iloc[:, position]) for position in others],
    }


def _join_blocks(parts: dict[str, Any]) -> pd.DataFrame:
    pieces = [pd.DataFrame(matrix, copy=False) for matrix in parts["matrices"]]
    pieces += [pd.Series(c, dtype=c.dtype).to_frame() for c in parts["other_columns"]]
    if not pieces:
        return pd.DataFrame(index=parts["index"], columns=parts["columns"])
    table = pieces[0]
    if len(pieces) > 1:
        table = pd.concat(pieces, axis=1).iloc[:, np.argsort(parts["positions"])].copy()
    table.index, table.columns = parts["index"], parts["columns"]
    return table


def _objects(values: np.ndarray) -> dict[str, Any]:
    """Text is one run of UTF-8 and where each item ends. Other items are listed by position."""
    is_text = np.fromiter((isinstance(item, str) for item in values), bool, len(values))
    text = pa.array(np.where(is_text, values, ""), pa.large_string())
    _, offsets, utf8 = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1)
    return {
        "utf8": np.frombuffer(utf8, np.uint8, bounds[-1]),
        "offsets": bounds,
        "other_positions": np.flatnonzero(~is_text),
        "other_values": values[~is_text].tolist(),
    }


def _join_objects(parts: dict[str, Any]) -> np.ndarray:
    offsets, others = parts["offsets"], parts["other_values"]
    buffers = pa.py_buffer(offsets), pa.py_buffer(parts["utf8"])
    text = pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)
    text.validate(full=True)
    values = text.to_numpy(zero_copy_only=False, writable=True)
    values[parts["other_positions"]] = np.fromiter(others, object, len(others))
    return values
