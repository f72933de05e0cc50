"""Arrays that stay on disk until they are asked for."""

import mmap
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from factorloom.errors import InputError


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

    def write(self, offset: int, array: NDArray[Any]) -> None:
        rest = as_bytes(array)
        with naming(self.name):
            self._file.seek(offset)
            while len(rest):
                rest = rest[self._file.write(rest.data) :]

    def append(self, array: NDArray[Any]) -> "StoredArray":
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


def as_bytes(array: Any) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(array: Any) -> int:
    return zlib.crc32(as_bytes(array).data)


@contextmanager
def naming(place: object) -> Iterator[None]:
    """A failed write does not say where it was going, which a user with a full disk must know."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(place)
        raise
