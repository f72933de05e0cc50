"""A hash table that numbers keys in order of appearance and lasts from batch to batch.

PyArrow and pandas start afresh on every call, which for a million cells in random order means
merging a million names for every batch.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from factorloom.compiling import compiled, frozen

_LOW = np.uint64(0xFFFFFFFF)
_HIGH = ~_LOW
_NO_TAGS = np.empty(0, np.uint64)


class Numbering:
    """Numbers 64-bit keys, each with an optional tag whose upper 32 bits also count."""

    def __init__(self) -> None:
        self.size = 0
        self._slots = np.zeros((1 << 12, 2), np.uint64)  # key; tag and 1 + number, or 0 if free

    def add(self, keys: np.ndarray, tags: np.ndarray = _NO_TAGS) -> tuple[np.ndarray, np.ndarray]:
        """Each key's number, and the rows at which new keys first stood."""
        keys, tags = frozen(keys.view(np.uint64)), frozen(tags)
        numbers, firsts = np.empty(len(keys), np.int32), np.empty(len(keys), np.int64)
        before, row = self.size, 0
        while True:
            free = firsts[self.size - before :]
            row, self.size = _number(keys, tags, row, self._slots, self.size, numbers, free)
            if row == len(keys):
                return numbers, firsts[: self.size - before]
            used = self._slots[self._slots[:, 1] != 0]
            ordered = np.empty_like(used)
            ordered[(used[:, 1] & _LOW) - 1] = used
            factor = 8 if len(self._slots) < 1 << 21 else 2
            self._slots, self.size = np.zeros((factor * len(self._slots), 2), np.uint64), 0
            self.add(ordered[:, 0], ordered[:, 1])


def fingerprints(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A key and tag for each text. At 96 bits, no two of ten million agree but once in 1e15."""
    wide = pa.types.is_large_string(text.type) or pa.types.is_large_binary(text.type)
    _, offsets, data = text.buffers()
    offsets = np.frombuffer(offsets, np.int64 if wide else np.int32, text.offset + len(text) + 1)
    offsets = offsets[text.offset :].astype(np.int64, copy=False)
    keys, tags = np.empty((2, len(text)), np.uint64)
    _fingerprint(frozen(offsets), frozen(np.frombuffer(data or b"", np.uint8)), keys, tags)
    return keys, tags


@compiled
def translate(numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Replace each number by its code, in place, as NumPy cannot. Negative numbers stay."""
    for row in range(len(numbers)):
        if numbers[row] >= 0:
            numbers[row] = codes[numbers[row]]
    return numbers


@compiled
def _fingerprint(offsets: Any, data: Any, keys: Any, tags: Any) -> None:
    for row in range(len(keys)):
        at, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        key = tag = (end - at) * np.uint64(0x9E3779B97F4A7C15)
        while at < end:
            word, stop = np.uint64(0), min(at + np.uint64(8), end)
            while at < stop:
                word = (word << np.uint64(8)) | np.uint64(data[at])
                at += np.uint64(1)
            tag, key = (tag + key + word) * np.uint64(0xD6E8FEB86659FD93), key ^ word
            key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64
            key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            key ^= key >> np.uint64(31)
        keys[row], tags[row] = key, tag


@compiled
def _number(
    keys: Any, tags: Any, start: int, slots: Any, size: int, numbers: Any, firsts: Any
) -> tuple[int, int]:
    """Number rows from `start` until the table is half full; return the next row and the size."""
    mask, new = np.uint64(len(slots) - 1), 0
    for row in range(start, len(keys)):
        key, tag = keys[row], tags[row] & _HIGH if len(tags) else np.uint64(0)
        slot = (key * np.uint64(0x9E3779B97F4A7C15) ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        slot = (slot >> np.uint64(36)) & mask
        while slots[slot, 1] and (slots[slot, 0] != key or slots[slot, 1] & _HIGH != tag):
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot, 1]:
            if 2 * size >= len(slots):
                return row, size
            firsts[new] = row
            size, new = size + 1, new + 1
            slots[slot, 0], slots[slot, 1] = key, tag | np.uint64(size)
        numbers[row] = np.int64(slots[slot, 1] & _LOW) - 1
    return len(keys), size
