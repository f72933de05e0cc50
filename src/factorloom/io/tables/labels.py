"""Labels of any type to text, and text to codes that stay the same from batch to batch."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.io.tables.hashing import Numbering, fingerprints, translate
from factorloom.io.tables.text import tidy_labels

TEXT = pa.large_string()
_BYTE_TYPES = (pa.string(), TEXT, pa.binary(), pa.large_binary())
_WRAPPED = r"^b'(.*)'$"  # careless conversions leave b'CXCR4' for CXCR4
_SHORTENED = r"^\d(\.\d+)?[eE]\+0[0-6]$"  # R writes 100000 as 1e+05


class Vocabulary:
    """The labels met so far. Empty ones, and those that `missing` picks, get the code -1."""

    def __init__(self, missing: Callable[[pa.Array], Iterable[str]] = lambda new: ()) -> None:
        self._missing, self._names = missing, Numbering()
        self.text = pa.array([], TEXT)  # the labels, in the order of their codes
        # For each kind of key: the keys as written, and the code that each stands for.
        self._written: dict[str, tuple[Numbering, np.ndarray]] = {}

    def __len__(self) -> int:
        return self._names.size

    def encode(self, column: Any) -> np.ndarray:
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
        # Rows mostly share their strings, and then each object need be looked at only once.
        first = column[: 1 << 14]
        if column.dtype == object and len(set(map(id, first))) < 0.9 * len(first):
            numbers, firsts = Numbering().add(np.frombuffer(column.tobytes(), np.uintp))
            return self._through(numbers, column[firsts])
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
        return self._look_up("text", fingerprints(text), lambda rows: text.take(rows).cast(TEXT))

    def _through(self, numbers: np.ndarray, labels: Any) -> np.ndarray:
        """The codes of labels that are given by position, with -1 for none."""
        return translate(numbers.astype(np.int32), self.encode(labels))

    def _look_up(self, kind: str, keys: tuple, text_at: Callable[..., pa.Array]) -> np.ndarray:
        written, codes = self._written.get(kind) or (Numbering(), np.empty(0, np.int32))
        numbers, firsts = written.add(*keys)
        if len(firsts):
            codes = np.concatenate([codes, self._learn(text_at(firsts))])
        self._written[kind] = written, codes
        return translate(numbers, codes)

    def _learn(self, text: pa.Array) -> np.ndarray:
        text = tidy_labels(pc.replace_substring_regex(text.fill_null(""), _WRAPPED, r"\1"))
        if pc.any(pc.match_substring(text, "+0")).as_py():
            short = pc.match_substring_regex(text, _SHORTENED)
            spelled = _as_text(text.filter(short).cast(pa.float64()).to_numpy())
            text = pc.replace_with_mask(text, short, spelled)
        present = ~np.asarray(pc.is_in(text, pa.array(["", *self._missing(text)], TEXT)))
        text, codes = text.filter(present), np.full(len(text), -1, np.int32)
        if len(text):
            codes[present], firsts = self._names.add(*fingerprints(text))
            self.text = pa.concat_arrays([self.text, text.take(firsts)])
        return codes


class Pairs(Vocabulary):
    """Labels that are unique only within a group, as a cell's number is within its field."""

    def __init__(self, labels: Vocabulary, mark: str, absent: str | None = None) -> None:
        super().__init__()
        self.groups, self.labels, self.mark, self.absent = Vocabulary(), labels, mark, absent

    def pair(self, groups: Any, labels: np.ndarray) -> np.ndarray:
        """Codes for a column of groups and the labels' codes. `absent` stands in for no label."""

        def spell(rows: np.ndarray) -> pa.Array:
            label = pc.coalesce(self.labels.spell(labels[rows]), pa.scalar(self.absent, TEXT))
            return join_text(self.groups.spell(codes[rows]).fill_null(""), self.mark, label)

        codes = self.groups.encode(groups)
        return self._look_up("", (codes.astype(np.int64) << 32 | labels.view(np.uint32),), spell)


def encode_labels(column: Any) -> tuple[np.ndarray, pd.Index]:
    """Each label's position among the names, -1 if empty, and the names: 7, 7.0 and " 7" are 7."""
    vocabulary = Vocabulary()
    return vocabulary.encode(column), as_index(vocabulary.text)


def normalise_labels(column: Any) -> pd.Index:
    """The text of every label, missing where it is empty."""
    codes, names = encode_labels(column)
    return names.append(pd.Index([None], dtype=names.dtype))[codes]


def chosen_labels(chosen: Any) -> pd.Index | None:
    """The distinct labels, as text, in a user's choice of one, several or None."""
    if chosen is None:
        return None
    return encode_labels([chosen] if np.isscalar(chosen) else list(chosen))[1]


def as_index(text: pa.Array, name: str | None = None) -> pd.Index:
    return pd.Index(text.to_numpy(zero_copy_only=False), name=name)


def join_text(first: Any, separator: str, second: Any) -> pa.Array:
    """Join two columns of text, or one text and a column, row by row."""
    parts = [(pa.scalar if isinstance(p, str) else pa.array)(p, TEXT) for p in (first, second)]
    return pc.binary_join_element_wise(*parts, pa.scalar(separator, TEXT))


def unwrap(column: Any) -> np.ndarray | pa.Array | pd.Categorical:
    """The bare values of any column, without copying them where that can be helped."""
    if isinstance(column, list | tuple | range):
        return pd.Series(column, dtype=object).to_numpy()
    if isinstance(column, pd.Series | pd.Index):
        column = column.array
    if isinstance(column, pd.arrays.NumpyExtensionArray):
        return np.asarray(column)
    if isinstance(column, pd.api.extensions.ExtensionArray) and not hasattr(column, "codes"):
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
