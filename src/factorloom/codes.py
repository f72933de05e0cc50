"""Labels of any type to text, and text to codes that stay the same from batch to batch.

The codes come from a hash table that lasts from batch to batch. PyArrow and pandas start
afresh on every call, which for a million cells in random order means merging a million names for
every batch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from factorloom.compiling import compiled, frozen
from factorloom.labels import tidy_labels

TEXT = pa.large_string()
_BYTE_TYPES = (pa.string(), TEXT, pa.binary(), pa.large_binary())
_WRAPPED = r"^b'(.*)'$"  # careless conversions leave b'CXCR4' for CXCR4
_SHORTENED = r"^\d(\.\d+)?[eE]\+0[0-6]$"  # R writes 100000 as 1e+05

_LOW = np.uint64(0xFFFFFFFF)
_HIGH = ~_LOW
_NO_TAGS = np.empty(0, np.uint64)

Column: TypeAlias = np.ndarray | pa.Array | pd.Series | pd.Index | ExtensionArray | Sequence[object]


class Vocabulary:
    """The labels met so far. Empty ones, and those that `missing` picks, get the code -1."""

    def __init__(self, missing: Callable[[pa.Array], Iterable[str]] = lambda new: ()) -> None:
        self._missing, self._names = missing, _Numbering()
        self.text = pa.array([], TEXT)  # the labels, in the order of their codes
        # For each kind of key: the keys as written, and the code that each stands for.
        self._written: dict[str, tuple[_Numbering, np.ndarray]] = {}

    def __len__(self) -> int:
        return self._names.size

    def encode(self, column: Column) -> np.ndarray:
        """The int32 code of each label in a pandas, NumPy or Arrow column."""
        column = unwrap(column)
        if len(column) == 0:
            return np.empty(0, np.int32)
        if isinstance(column, pd.Categorical):
            return self._through(column.codes, column.categories)
        if isinstance(column, pa.Array):
            return self._encode_arrow(column)
        if column.dtype.kind in "iuf":
            keys = column.astype(np.float64 if column.dtype.kind == "f" else np.int64, copy=False)
            return self._look_up(column.dtype.str, (keys,), lambda rows: _as_text(column[rows]))
        # Rows mostly share their strings. Numbering the objects by address, and then reading each
        # once, is several times as fast as pandas.factorize or a conversion to Arrow.
        first = column[: 1 << 14]
        if column.dtype == object and len(set(map(id, first))) < 0.9 * len(first):
            addresses = np.frombuffer(np.ascontiguousarray(column).data, np.uintp)
            numbers, firsts = _Numbering().add(addresses)
            return _translate(numbers, self.encode(column[firsts]))
        try:
            return self.encode(pa.array(column, TEXT, from_pandas=True))
        except (pa.ArrowException, TypeError):  # not all are text
            numbers, labels = pd.factorize(column)
            text = [label if isinstance(label, bytes) else str(label) for label in labels]
            return self._through(numbers, pa.array(text, TEXT))

    def spell(self, codes: np.ndarray) -> pa.Array:
        """The text of each code, null for -1."""
        return self.text.take(pa.array(codes, mask=codes < 0))

    def _encode_arrow(self, column: pa.Array) -> np.ndarray:
        if pa.types.is_dictionary(column.type):
            indices = column.indices.cast(pa.int32()).fill_null(-1)
            return self._through(np.asarray(indices), column.dictionary)
        if pa.types.is_boolean(column.type):
            return self._through(np.asarray(column.cast("int8").fill_null(-1)), ["False", "True"])
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            codes = np.full(len(column), -1, np.int32)
            present = np.asarray(column.is_valid()) if column.null_count else slice(None)
            codes[present] = self.encode(column.drop_null().to_numpy())
            return codes
        text = column if column.type in _BYTE_TYPES else column.cast(TEXT)
        text = text.fill_null("") if text.null_count else text
        return self._look_up("text", _fingerprints(text), lambda rows: text.take(rows).cast(TEXT))

    def _through(self, numbers: np.ndarray, labels: Column) -> np.ndarray:
        """The codes of labels that are given by position, with -1 for none."""
        return _translate(numbers.astype(np.int32), self.encode(labels))

    def _look_up(self, kind: str, keys: tuple, text_at: Callable[..., pa.Array]) -> np.ndarray:
        written, codes = self._written.get(kind) or (_Numbering(), np.empty(0, np.int32))
        numbers, firsts = written.add(*keys)
        if len(firsts):
            codes = np.concatenate([codes, self._learn(text_at(firsts))])
        self._written[kind] = written, codes
        return _translate(numbers, codes)

    def _learn(self, text: pa.Array) -> np.ndarray:
        text = tidy_labels(pc.replace_substring_regex(text.fill_null(""), _WRAPPED, r"\1"))
        if pc.any(pc.match_substring(text, "+0")).as_py():
            short = pc.match_substring_regex(text, _SHORTENED)
            spelled = _as_text(text.filter(short).cast(pa.float64()).to_numpy())
            text = pc.replace_with_mask(text, short, spelled)
        present = ~np.asarray(pc.is_in(text, pa.array(["", *self._missing(text)], TEXT)))
        text, codes = text.filter(present), np.full(len(text), -1, np.int32)
        if len(text):
            codes[present], firsts = self._names.add(*_fingerprints(text))
            self.text = pa.concat_arrays([self.text, text.take(firsts)])
        return codes


class Pairs(Vocabulary):
    """Labels that are unique only within a group, as a cell's number is within its field."""

    def __init__(self, labels: Vocabulary, mark: str, absent: str | None = None) -> None:
        super().__init__()
        self.groups, self.labels, self.mark, self.absent = Vocabulary(), labels, mark, absent

    def pair(self, groups: Column, labels: np.ndarray) -> np.ndarray:
        """Codes for a column of groups and the labels' codes. `absent` stands in for no label."""

        def spell(rows: np.ndarray) -> pa.Array:
            label = pc.coalesce(self.labels.spell(labels[rows]), pa.scalar(self.absent, TEXT))
            return join_text(self.groups.spell(codes[rows]).fill_null(""), self.mark, label)

        codes = self.groups.encode(groups)
        return self._look_up("", (codes.astype(np.int64) << 32 | labels.view(np.uint32),), spell)


def encode_labels(column: Column) -> tuple[np.ndarray, pd.Index]:
    """Each label's position among the names, -1 if empty, and the names: 7, 7.0 and " 7" are 7."""
    vocabulary = Vocabulary()
    return vocabulary.encode(column), as_index(vocabulary.text)


def normalise_labels(column: Column) -> pd.Index:
    """The text of every label, missing where it is empty."""
    codes, names = encode_labels(column)
    return names.append(pd.Index([None], dtype=names.dtype))[codes]


def chosen_labels(chosen: Iterable[object] | str | float | None) -> pd.Index | None:
    """The distinct labels, as text, in a user's choice of one, several or None."""
    if chosen is None:
        return None
    if isinstance(chosen, str | bytes) or not isinstance(chosen, Iterable):
        chosen = [chosen]
    return encode_labels(list(chosen))[1]


def as_index(text: pa.Array, name: str | None = None) -> pd.Index:
    return pd.Index(text.to_numpy(zero_copy_only=False), name=name)


def join_text(first: str | Column, separator: str, second: Column) -> pa.Array:
    """Join two columns of text, or one text and a column, row by row."""
    parts = [(pa.scalar if isinstance(p, str) else pa.array)(p, TEXT) for p in (first, second)]
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, TEXT))


def unwrap(column: Column) -> np.ndarray | pa.Array | pd.Categorical:
    """The bare values of any column, without copying them where that can be helped."""
    if isinstance(column, list | tuple | range):
        return pd.Series(column, dtype=object).to_numpy()
    if isinstance(column, pd.Series | pd.Index):
        column = column.array
    if isinstance(column, pd.arrays.NumpyExtensionArray):
        return np.asarray(column)
    if isinstance(column, ExtensionArray) and not hasattr(column, "codes"):
        column = pa.array(column) if hasattr(column, "__arrow_array__") else np.asarray(column)
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _as_text(numbers: np.ndarray) -> pa.Array:
    if numbers.dtype.kind != "f":
        return pa.array(numbers).cast(TEXT)
    # Past this size a float has lost digits, and its text shows that by an exponent.
    exact = np.abs(numbers) < 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    whole = exact & (numbers == np.round(numbers))
    text = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(TEXT)
    others = [
        None if np.isnan(number) else str(number) if small else np.format_float_scientific(number)
        for number, small in zip(numbers[~whole], exact[~whole], strict=True)
    ]
    return pc.replace_with_mask(text, pa.array(~whole), pa.array(others, TEXT))


class _Numbering:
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


def _fingerprints(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A key and tag for each text. At 96 bits, no two of ten million agree but once in 1e15."""
    wide = pa.types.is_large_string(text.type) or pa.types.is_large_binary(text.type)
    _, offsets, data = text.buffers()
    offsets = np.frombuffer(offsets, np.int64 if wide else np.int32, text.offset + len(text) + 1)
    offsets = offsets[text.offset :].astype(np.int64, copy=False)
    keys, tags = np.empty((2, len(text)), np.uint64)
    _fingerprint(frozen(offsets), frozen(np.frombuffer(data or b"", np.uint8)), keys, tags)
    return keys, tags


@compiled
def _translate(numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Replace each number by its code, in place, as NumPy cannot. Negative numbers stay."""
    for row in range(len(numbers)):
        if numbers[row] >= 0:
            numbers[row] = codes[numbers[row]]
    return numbers


@compiled
def _fingerprint(offsets: np.ndarray, data: np.ndarray, keys: np.ndarray, tags: np.ndarray) -> None:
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
    keys: np.ndarray,
    tags: np.ndarray,
    start: int,
    slots: np.ndarray,
    size: int,
    numbers: np.ndarray,
    firsts: np.ndarray,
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
