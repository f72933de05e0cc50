"""Sample ids: the column that holds them, and where each stands in the sample sheet."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import without_thousands_marks
from factorloom.io.studies import columns
from factorloom.io.studies.columns import names_within, plain_name, refuse_repeats, text_array
from factorloom.io.studies.files import LoadedTable, Orientation, Reading, StudyFile
from factorloom.labels import tidy_labels

# Up to here, commands print every feature's name, and a mistake among them is seen.
MOST_LISTED = 60
SAY_WHICH_WAY = "Say where the features are, with --features-in rows or --features-in columns."
_AROUND_A_NAME = re.compile(r"^.*[/\\]|(\.[A-Za-z]\w*)+$")
# What the samples would be called, for each orientation and column of row names.
_Offers = dict[tuple[Orientation, int | None], "Ids"]


class _Pairing(NamedTuple):
    """A column of the sheet, and a place in the table that may have the same ids."""

    sheet_column: int
    features_in: Orientation
    ids_at: int | None


def match_sheet(file: StudyFile, sheet: LoadedTable, reading: Reading) -> None:
    """Settle the file's orientation, and each sample's row in the sheet, by the ids they share."""
    offers = _ids_in_table(file, reading)
    found = _find_rows(file, offers, _ids_in_sheet(sheet, reading), len(sheet))
    scores = _overlaps(found, sheet)
    best = max(scores.values(), default=0)
    winners = [pairing for pairing, score in scores.items() if score == best]
    if file.lacks_header and not (best > 0.5 and winners[0].features_in == "rows"):
        raise file.no_header()
    if not winners:
        has = " and ".join(name_some(ids.written[-3:].to_pylist()) for ids in offers.values())
        raise InputError(
            f"{sheet.source} and {file.name} have no sample id in common. The sheet has "
            f"{name_some(sheet.labels(find_id_column(sheet) or 0).dropna()[-3:])}; the table has "
            f"{has}. Give the samples the same ids in both. If each file is one sample, name its "
            "column with --values."
        )
    if len({pairing.features_in for pairing in winners}) > 1:
        raise InputError(
            f"The sheet's ids match the rows and the columns of {file.name}. {SAY_WHICH_WAY}"
        )
    file.sheet_column, file.features_in, file.ids_at = winners[0]
    file.listed = rows = found[winners[0]]
    listed = sheet.labels(file.sheet_column)
    refuse_repeats(pd.Index(listed.dropna()), "sample", sheet.source)
    file.lacks_listed = _count_found(rows) < listed.count()
    own = offers[file.features_in, file.ids_at].written.filter(rows >= 0)
    pairs = listed.iloc[rows[rows >= 0]].set_axis(pd.arrays.ArrowExtensionArray(own))
    _check_loose_matches(pairs, file.name, sheet.source, reading.notes)


def _ids_in_table(file: StudyFile, reading: Reading) -> _Offers:
    if file.samples is not None:
        return {("columns", None): Ids(file.samples)}
    table = file.table
    offers: _Offers = {}
    if file.features_in != "rows":
        usual = [find_id_column(table, reading.facts) or 0, 0, distinct_text(table) or 0]
        for at in dict.fromkeys(usual if file.ids_at is None else [file.ids_at]):
            offers["columns", at] = Ids(table.labels(at))
    if file.features_in != "columns":
        offers["rows", file.ids_at] = Ids(table.names)
    return offers


def _ids_in_sheet(sheet: LoadedTable, reading: Reading) -> dict[int, "Ids"]:
    """The columns that may name the samples. Text is first, as R also saves row numbers."""
    is_number, taken = sheet.share_of_numbers() == 1, names_within(reading.facts)
    lists = {}
    for at in sorted(range(sheet.width)[:200], key=lambda k: (is_number[k], not sheet.names[k])):
        ids = sheet.labels(at).dropna()
        # A column with a role and with repeats, such as the subjects, does not name the samples.
        if 3 * ids.nunique() > len(sheet) and (ids.is_unique or plain_name(ids.name) not in taken):
            lists[at] = Ids(sheet.labels(at))
    return lists


def _find_rows(
    file: StudyFile, offers: _Offers, lists: dict[int, "Ids"], n_listed: int
) -> dict[_Pairing, np.ndarray]:
    """Each id's row in the sheet. They are matched loosely if most of it is left over."""
    found = {_Pairing(at, *way): offers[way].find_in(lists[at]) for at in lists for way in offers}
    if 2 * max(map(_count_found, found.values()), default=0) >= n_listed:
        return found
    if file.usual_samples is not None:  # among Intensity P1 and LFQ intensity P1, the tool's choice
        usual = Ids(pd.Series(file.table.names).where(file.usual_samples, None))
        offers = offers | {("rows", file.ids_at): usual}
    for pairing, rows in found.items():
        ids = offers[pairing.features_in, pairing.ids_at]
        loose = ids.find_in(lists[pairing.sheet_column], loosely=True)
        found[pairing] = max(rows, loose, key=_count_found)
    return found


def _overlaps(found: dict[_Pairing, np.ndarray], sheet: LoadedTable) -> dict[_Pairing, float]:
    """The Jaccard index of the two sets of ids, where it is more than chance."""
    is_number, usual = sheet.share_of_numbers() == 1, (0, find_id_column(sheet))
    scores = {}
    for pairing, rows in found.items():
        hits = _count_found(rows)
        n_ids = len(rows) - (pairing.features_in == "rows")  # less the name of the row names
        score = hits / max(len(sheet) + n_ids - hits, 1)
        # Some numbers of any column are among the row numbers or the counts of a table.
        may_be_chance = is_number[pairing.sheet_column] and pairing.sheet_column not in usual
        if score > (0.5 if may_be_chance else 0):
            scores[pairing] = score
    return scores


def _check_loose_matches(pairs: pd.Series, table: str, sheet: str, notes: list[str]) -> None:
    """`pairs` gives the sheet's id for each of the table's."""
    if (unlike := pairs[pairs.array != pairs.index.array]).empty:
        return
    notes.append(f"Ids were matched as {unlike.index[0]!r} is to {unlike.iloc[0]!r}.")
    # A patient of TCGA has several samples. Elsewhere these are rather one sample's two measures.
    again = pairs.index[pairs.duplicated(keep=False) & ~pairs.str.match("TCGA")].unique()
    if len(again) > 1:
        raise InputError(
            f"{name_some(again, 4)} in {table} match the same rows of {sheet}. Give the sheet the "
            "table's ids in full, or name the measurement with --values."
        )


def upright(sheet: LoadedTable, file: StudyFile) -> LoadedTable:
    """The sheet with a row for each sample, if it has the table's ids in its header."""
    if sheet.width <= len(sheet):
        return sheet
    rows = file.table.labels(0).dropna() if file.samples is None else file.samples
    offered = Ids([*file.table.names[1:], *rows])
    across, down = (Ids(own).find_in(offered) >= 0 for own in (sheet.names[1:], sheet.labels(0)))
    if not (2 * across.sum() > len(across) and across.sum() > 2 * down.sum() + 1):
        return sheet
    text = sheet.without(0).turned(sheet.labels(0).fillna("").tolist()).to_text()
    return LoadedTable.from_frame(text.reset_index(names="", allow_duplicates=True), sheet.source)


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


def distinct_text(table: LoadedTable) -> int | None:
    """The first column of text that mostly tells the rows apart, unlike a chromosome or a class."""
    top = table.take(slice(1000))
    for at in np.flatnonzero(top.share_of_numbers() <= 0.5)[:10].tolist():
        if 2 * top.labels(at).nunique() > len(top):
            return at
    return None


def id_keys(ids: Iterable[str]) -> pa.Array:
    """Ids as they are compared when the exact ones differ: R turns `1-a` into `X1.a`."""
    text = pc.replace_substring_regex(
        pc.utf8_lower(tidy_labels(text_array(ids))), r"[^\pL\pN]", "."
    )
    return without_thousands_marks(pc.replace_substring_regex(text, r"^x(\d)", r"\1"))


class Ids:
    """Labels, and ever looser ways to find them among others."""

    def __init__(self, labels: Iterable[str | None]) -> None:
        self.written = text_array(labels)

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
        return max(ways, key=_count_found)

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


def _count_found(positions: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(positions[positions >= 0])))


def _positions(labels: pa.Array, among: pa.Array) -> np.ndarray:
    return pc.index_in(labels, among, skip_nulls=True).fill_null(-1).to_numpy()
