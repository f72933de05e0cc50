"""Where a fit keeps its working arrays: in memory, on its own disk, or where workers see them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from factorloom.io.results.records import Record
from factorloom.io.results.spill import RawFile, StoredArray


@dataclass(frozen=True, slots=True)
class SharedArray:
    """`np.asarray` reads it, in any process that sees the file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, file: RawFile, array: NDArray[Any]) -> "SharedArray":
        return cls(Path(file.name), file.append(array).offset, array.dtype, array.shape)

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return np.asarray(StoredArray(RawFile.open(self.path), self.offset, self.dtype, self.shape))


class Shelf:
    """Keeps arrays in memory until they take `most_bytes`, and later ones in a temporary file."""

    def __init__(self, most_bytes: int, folder: Path | None) -> None:
        self._room, self._folder = most_bytes, folder
        self._file: RawFile | None = None

    @property
    def has_spilled(self) -> bool:
        return self._file is not None

    def keep(self, array: NDArray[Any]) -> NDArray[Any] | StoredArray:
        self._room -= array.nbytes
        if self._room >= 0:
            return array
        self._file = self._file or RawFile.temporary(self._folder)
        return self._file.append(array)


def map_arrays(function: Callable[[Any], Any], record: Mapping[str, Any]) -> Record:
    return {
        name: map_arrays(function, value) if isinstance(value, dict) else function(value)
        for name, value in record.items()
    }
