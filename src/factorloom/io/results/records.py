"""Many like trees of arrays in a model file, field by field, to be read one at a time."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from factorloom.io.results.spill import RawFile, StoredArray, checksum

# Nested dicts whose leaves are arrays, in memory or stored.
Record = dict[str, Any]

# About this much is written at once, since each write through h5py has a fixed cost.
_WRITTEN_BYTES = 8_000_000


def write_records(group: h5py.Group, records: Sequence[Record]) -> None:
    """Give each field a group: all records' `values` end to end, their `shapes` and `crc32`."""
    for name, first in records[0].items():
        field, arrays = group.create_group(name), [record[name] for record in records]
        if isinstance(first, dict):
            write_records(field, arrays)
            continue
        field["shapes"] = np.array([array.shape for array in arrays], np.int64)
        dtype = np.result_type(*{array.dtype for array in arrays})
        size = sum(prod(array.shape) for array in arrays)
        values, end = field.create_dataset("values", (size,), dtype), 0
        sums: list[int] = []
        step = max(len(arrays) * _WRITTEN_BYTES // max(size * dtype.itemsize, 1), 1)
        for start in range(0, len(arrays), step):
            flat = [np.asarray(array, dtype).ravel() for array in arrays[start : start + step]]
            sums += map(checksum, flat)
            run = np.concatenate(flat)
            values[end : end + len(run)] = run
            end += len(run)
        field["crc32"] = np.array(sums, np.uint32)


def read_records(group: h5py.Group, path: Path, most_bytes: int) -> list[Record]:
    """The records. If the file, at `path`, is larger than `most_bytes`, they stay in it.

    The file is then held open, so they outlive its being deleted or replaced.
    """
    file = RawFile.open(path)
    return _read_fields(group, file, lazily=file.size > most_bytes)


def _read_fields(group: h5py.Group, file: RawFile, lazily: bool) -> list[Any]:
    if "crc32" not in group:
        fields = [_read_fields(field, file, lazily) for field in group.values()]
        return [dict(zip(group, record, strict=True)) for record in zip(*fields, strict=True)]
    values, shapes = group["values"], group["shapes"][...]
    first, dtype = values.id.get_offset(), values.dtype
    if first is None or dtype.kind not in "biuf":
        raise ValueError(f"{values.name} is not one run of numbers")
    sizes = shapes.prod(axis=1) * dtype.itemsize
    offsets = first + np.cumsum(sizes) - sizes
    listed = zip(offsets.tolist(), shapes.tolist(), group["crc32"][...].tolist(), strict=True)
    stored = [StoredArray(file, at, dtype, tuple(shape), crc) for at, shape, crc in listed]
    return stored if lazily else [np.asarray(array) for array in stored]
