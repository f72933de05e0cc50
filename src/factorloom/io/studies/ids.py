"""Sample ids: which column holds them, and when two are the same."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from factorloom.io.studies.columns import (
    SAMPLE_FACT,
    SAMPLE_ID,
    STUDY_NAMES,
    names_within,
    plain_name,
)
from factorloom.io.tables.loaded import LoadedTable
from factorloom.io.tables.numbers import without_thousands_marks


def id_keys(ids: Any) -> pa.Array:
    """Ids as they are compared when the exact ones differ: R turns `1-a` into `X1.a`."""
    text = pa.table({"id": pa.array(ids, pa.large_string())})["id"].combine_chunks()
    text = pc.replace_substring_regex(pc.utf8_lower(text), r"[^\pL\pN]", ".")
    return without_thousands_marks(pc.replace_substring_regex(text, r"^x(\d)", r"\1"))


def distinct_keys(ids: Any) -> pa.Array:
    return id_keys(ids).drop_null().unique()


def likeness(first: pa.Array, second: pa.Array) -> float:
    """The share of all the distinct keys that both have."""
    common = pc.is_in(first, second).true_count
    return common / max(len(first) + len(second) - common, 1)


def holds_text(table: LoadedTable, position: int) -> bool:
    return bool(table.select([position]).share_of_numbers()[0] < 0.5)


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

    if found := [at for at, name in free.items() if SAMPLE_ID.fullmatch(name)]:
        return min(found, key=rank)
    return 0 if 0 in free and free[0] not in STUDY_NAMES and _starts_with_ids(table) else None


def _starts_with_ids(table: LoadedTable) -> bool:
    name, ids = plain_name(table.names[0]), table.labels(0).dropna()
    if holds_text(table, 0) or name.endswith("_id"):
        return ids.nunique() > 0.8 * len(ids)
    # Distinct whole numbers in front of fractions, such as hospital numbers.
    if len(ids) < 10 or not ids.is_unique or SAMPLE_FACT.fullmatch(name):
        return False
    last = table.without(0).select(slice(-5, None)).head(50).to_text()
    fractional = sum(column.str.contains(r"\.\d*[1-9]").any() for _, column in last.items())
    return fractional >= 3 and ids.str.isdecimal().all()
