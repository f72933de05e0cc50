"""Sample ids, and the other columns that are no features."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.io.numbers import without_thousands_marks
from factorloom.io.studies import columns
from factorloom.io.studies.columns import SAMPLE_FACT, SAMPLE_ID, names_within, plain_name
from factorloom.io.studies.table import LoadedTable
from factorloom.labels import tidy_labels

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


# Up to here, commands print every feature's name, and a mistake among them is seen.
MOST_LISTED = 60
_DOUBTFUL = re.compile(r"bmi|weight|height|y|\w*(time|score|risk|outcome|response|date|_size)\w*")
_SYMBOL = re.compile(r"[A-Z]|Os")  # yttrium and osmium, not an outcome and overall survival


def screen(X: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Columns that are plainly no features, and those that may not be.

    A name that is merely unlike the others sets nothing aside: XIST and glucose are features.
    """
    names = X.columns.tolist()
    keys = dict(zip(names, map(plain_name, names), strict=True))
    facts = {n for n in names if SAMPLE_FACT.fullmatch(keys[n]) or SAMPLE_ID.fullmatch(keys[n])}
    doubtful = {name for name in names if _DOUBTFUL.fullmatch(keys[name])}
    # Where most columns are named so, that is how this table names its features.
    facts, doubtful = (own if len(own) < 0.8 * len(names) else set() for own in (facts, doubtful))
    facts = {name for name in facts if not _SYMBOL.fullmatch(name)}
    facts |= {name for name in names if name.startswith("__")}  # the totals of HTSeq
    values = X.to_numpy()[:: max(1, len(X) // 200)]
    whole = set(X.columns[~(values > np.floor(values)).any(axis=0)]) - facts
    whole = whole if 2 * len(whole) < len(names) - len(facts) else set()
    highest = np.quantile(np.fmax.reduce(values, axis=0, initial=0), 0.9, method="lower")
    large = set(X.columns[2 * (values > 3 * highest).sum(axis=0) > len(values)])
    odd = whole | facts | doubtful | (large if len(names) >= 10 else set())
    words = {name for name in names if re.search("[a-z]{3}(?<!orf)", name)}  # relapse among TP53
    odd |= words if 20 * len(words) <= len(names) else set()
    for end in (names, names[::-1]):  # facts about samples mostly stand at either end
        for name in takewhile(lambda name: name in odd or _counts_rows(X[name]), end):
            distinct = X[name].nunique()
            if (name in whole and distinct == 2) or _counts_rows(X[name]):
                facts.add(name)
            elif distinct > 1:
                doubtful.add(name)
    doubtful |= {name for name in whole if len(whole) <= 5 and X[name].nunique() > 1}
    # Whatever stands among the leading facts is probably one too.
    leading = names[: min(len(names) // 3, 30)]
    doubtful.update(leading[: max((at for at, n in enumerate(leading) if n in facts), default=0)])
    doubtful = doubtful.union(outside_the_series(names)) - facts
    return [name for name in names if name in facts], [name for name in names if name in doubtful]


def outside_the_series(names: Sequence[str]) -> list[str]:
    """A few other names among x1, x2, x3 and so on."""
    alike = stems(names)
    lone = np.flatnonzero(~alike.duplicated(keep=False))
    are_few = len(lone) <= min(5, len(names) / 5) and alike.nunique() <= len(lone) + 2
    return [names[at] for at in lone.tolist()] if are_few else []


def _counts_rows(values: pd.Series) -> bool:
    return len(values) >= 10 and bool((values.diff().iloc[1:] == 1).all())
