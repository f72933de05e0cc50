"""Sample ids: which column holds them, and when two are the same."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.io.studies import columns
from factorloom.io.studies.columns import names_within, plain_name
from factorloom.io.tables.loaded import LoadedTable
from factorloom.io.tables.numbers import without_thousands_marks
from factorloom.io.tables.text import tidy_labels

_AROUND_A_NAME = re.compile(r"^.*[/\\]|(\.[A-Za-z]\w*)+$")


def id_keys(ids: Iterable[str]) -> pa.Array:
    """Ids as they are compared when the exact ones differ: R turns `1-a` into `X1.a`."""
    text = pc.replace_substring_regex(pc.utf8_lower(tidy_labels(_as_array(ids))), r"[^\pL\pN]", ".")
    return without_thousands_marks(pc.replace_substring_regex(text, r"^x(\d)", r"\1"))


class Ids:
    """Labels, and ever looser ways to find them among others."""

    def __init__(self, labels: Iterable[str | None]) -> None:
        self.written = _as_array(labels)

    @cached_property
    def keys(self) -> pa.Array:
        return id_keys(self.written)

    def likeness(self, other: "Ids") -> float:
        """The share of all the distinct keys that both have."""
        first, second = self.keys.drop_null().unique(), other.keys.drop_null().unique()
        common = pc.is_in(first, second).true_count
        return common / max(len(first) + len(second) - common, 1)

    def find_in(self, listed: "Ids", loosely: bool = False) -> np.ndarray:
        """Each id's position among the `listed`, or -1, by the strictest way that finds most."""
        ways = [_positions(self.written, listed.written)]
        if ways[0].min(initial=0) >= 0:
            return ways[0]
        if len(listed.keys.unique()) == len(listed.written.unique()):
            ways.append(_positions(self.keys, listed.keys))
        if loosely:
            ways += [_positions(self._stems, listed._stems), self._holding(listed)]
            within = listed._holding(self)
            ways.append(_positions(pa.array(np.arange(len(self.keys))), pa.array(within)))
        return max(ways, key=count_found)

    @cached_property
    def _stems(self) -> pa.Array:
        """Without folders and suffixes, where that leaves an id of its own."""
        stems = pd.Series([_AROUND_A_NAME.sub("", own or "") for own in self.written.to_pylist()])
        return id_keys(stems.mask(stems.duplicated(keep=False) | (stems == ""), None))

    @cached_property
    def _words(self) -> list[tuple[str, ...]]:
        # The letter of TCGA's vial follows the sample's number without a mark.
        keys = pc.replace_substring_regex(self.keys, r"^(tcga\.\w+\.\w+\.\d\d)", r"\1.")
        return [tuple(re.findall("[^.]+", key or "")) for key in keys.to_pylist()]

    def _holding(self, parts: "Ids") -> np.ndarray:
        """For each id, the one of `parts` that stands in it as whole words, and not by chance."""
        place: dict[tuple[str, ...], int] = {}
        for at, words in enumerate(parts._words):
            if not re.fullmatch(r"\d{0,3}|\D", "".join(words)):
                place[words] = -1 if words in place else at
        sizes, found = sorted(set(map(len, place)), reverse=True), np.full(len(self.keys), -1)
        for at, words in enumerate(self._words):
            for size in sizes:
                runs = {words[start : start + size] for start in range(len(words) - size + 1)}
                if hits := runs & place.keys():
                    found[at] = place[hits.pop()] if len(hits) == 1 else -1
                    break
        return found


def count_found(positions: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(positions[positions >= 0])))


def _as_array(labels: Iterable[str | None]) -> pa.Array:
    return pa.table({"id": pa.array(labels, pa.large_string())})["id"].combine_chunks()


def _positions(labels: pa.Array, among: pa.Array) -> np.ndarray:
    return pc.index_in(labels, among, skip_nulls=True).fill_null(-1).to_numpy()


def stems(labels: Collection[str]) -> pd.Index:
    """Labels without their numbering, which those of a series such as P1, P2 have in common."""
    return pd.Index([re.sub(r"\d+", "0", label.casefold()) for label in labels], dtype=object)


def find_id_column(table: LoadedTable, taken: Sequence[str] = ()) -> int | None:
    """The column that names the samples: one with a name for that, or else a fitting first one.

    `taken` are names, lists and ranges of columns that have other roles.
    """
    others = names_within(taken)
    ends = sorted({*range(table.width)[:30], *range(table.width)[-10:]})
    free = {at: name for at in ends if (name := plain_name(table.names[at])) not in others}

    def rank(at: int) -> tuple[bool, bool]:
        """Row numbers and a patient's several samples give way to what tells rows apart."""
        ids, unnamed = table.labels(at), free[at] in ("", "unnamed_0")
        counts = unnamed and ids.str.isdecimal().all()
        return counts, not (unnamed or free[at].startswith("sample") or ids.is_unique)

    if found := [at for at, name in free.items() if columns.SAMPLE_ID.fullmatch(name)]:
        return min(found, key=rank)
    if 0 not in free or free[0] in columns.STUDY_NAMES:
        return None
    ids = table.labels(0).dropna()
    if table.select([0]).share_of_numbers()[0] < 0.5 or free[0].endswith("_id"):
        return 0 if ids.nunique() > 0.8 * len(ids) else None
    # Distinct whole numbers in front of fractions, such as hospital numbers.
    last = table.without(0).select(slice(-5, None)).take(slice(50)).values
    numbered = len(ids) >= 10 and ids.is_unique and ids.str.isdecimal().all()
    fractions = (last > np.floor(last)).any(axis=0).sum() >= 3
    return 0 if numbered and fractions and not columns.SAMPLE_FACT.fullmatch(free[0]) else None
