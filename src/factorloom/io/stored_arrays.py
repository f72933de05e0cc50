"""Arrays that stay on disk until they are asked for."""

import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from factorloom.errors import InputError

# Nested dicts whose leaves are arrays, in memory or stored.
Record = dict[str, Any]

# About this much is written at once, since each write through h5py has a fixed cost.
_WRITTEN_BYTES = 8_000_000


class RawFile:
    """An open file, closed when nothing refers to it. One thread writes, and any may read."""

    def __init__(self, file: IO[bytes], name: Path | str) -> None:
        self._file, self.name = file, name
        self.close = weakref.finalize(self, file.close)

    @classmethod
    def open(cls, path: Path, mode: str = "rb") -> "RawFile":
        return cls(path.open(mode, buffering=0), path)

    @classmethod
    def temporary(cls, folder: Path | None) -> "RawFile":
        """A file without a name, whose space comes back however the process ends."""
        place = folder or tempfile.gettempdir()
        return cls(tempfile.TemporaryFile(dir=place, buffering=0), place)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write(self, offset: int, array: np.ndarray) -> None:
        rest = _as_bytes(array)
        with naming(self.name):
            self._file.seek(offset)
            while len(rest):
                rest = rest[self._file.write(rest.data) :]

    def append(self, array: np.ndarray) -> "StoredArray":
        offset = self.size
        self.write(offset, array)
        return StoredArray(self, offset, array.dtype, array.shape)

    def clear(self) -> None:
        self._file.truncate(0)

    def sync(self) -> None:
        """Until this, other machines may not see what was written."""
        with naming(self.name):
            os.fsync(self._file.fileno())

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """A copy of these bytes, or none if the file is too short to hold them."""
        if size == 0 or offset + size > self.size:
            return np.empty(0, np.uint8)
        # Unlike a read, a map has no position for threads or forked processes to fight over.
        before = offset % mmap.ALLOCATIONGRANULARITY
        window = mmap.mmap(
            self._file.fileno(), before + size, access=mmap.ACCESS_READ, offset=offset - before
        )
        return np.frombuffer(window, np.uint8, size, before).copy()


@dataclass(frozen=True, slots=True)
class StoredArray:
    """`np.asarray` reads it. So does pickling, since the file cannot travel."""

    file: RawFile
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    crc32: int | None = None

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        size = prod(self.shape) * self.dtype.itemsize
        raw = self.file.read(self.offset, size)
        if len(raw) < size or (self.crc32 is not None and checksum(raw) != self.crc32):
            raise InputError(
                f"{self.file.name} is damaged, or was written over in place since it was opened. "
                "Load it again; if that fails too, copy it again or repeat the fit."
            )
        return raw.view(self.dtype).reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __deepcopy__(self, memo: object) -> "StoredArray":
        return self


def _as_bytes(array: object) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(array: object) -> int:
    """Of the bytes of anything that NumPy takes for an array."""
    return zlib.crc32(_as_bytes(array).data)


@contextmanager
def naming(place: object) -> Iterator[None]:
    """A failed write does not say where it was going, which a user with a full disk must know."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(place)
        raise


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
