"""What the columns of a study's table are: features, labels, or facts about the samples."""

import difflib
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.tables.frames import share_of_numbers, to_numbers
from factorloom.io.tables.numbers import MISSING_WORDS

# Patterns are matched against `plain_name`s.
STUDY_NAMES = ("study", "study_id", "batch", "batch_id", "cohort", "dataset", "site")
SAMPLE_ID = re.compile(
    r"|unnamed_0|id|seqn|eid|barcode|geo_accession|row_?names?"
    r"|(sample|patient|subject|participant|specimen|donor|individual)_?(s|id|name|no|number)?"
)
FEATURE_ID = re.compile(
    r"id_ref|(hugo_|hgnc_)?symbol|(ensembl|entrez)(_gene)?(_?id)?"
    r"|(gene|probe|probe_?set|feature|protein|transcript|metabolite)_?(s|id|name|symbol)?"
)
FEATURE_FACT = re.compile(r"chr|start|end|length|gene_length|(entrez|ncbi)(_gene)?(_?id)?|gene_?id")
SAMPLE_FACT = re.compile(
    r"(\w+_)?(id|event|status|outcome|fold|batch|stage|grade|days|months|years|survival|censored)"
    r"|(os|pfs|dfs|rfs|dss|surv|survival|follow_?up|age|time_to|days_to)(_[a-z]\w*)?"
    r"|(fu|event_|death_|recurrence_|relapse_)?time|sex|gender|dead|death|died|censor|case|y|target"
    r"|response|label|class|group|condition|treatment|diagnosis|disease|plate|year|visit|index|row"
    r"|total|sum|mean|average|replicate|(survey|sample|sampling)_weight|" + "|".join(STUDY_NAMES)
)
_DOUBTFUL = re.compile(r"bmi|weight|height|y|\w*(time|score|risk|outcome|response|date)\w*")
_SYMBOL = re.compile(r"[A-Z]|Os")  # yttrium and osmium, not an outcome and overall survival
_MOST_CODES = 10


def plain_name(name: str) -> str:
    """A name as it is compared: `Sample ID`, `sampleID` and `sample.id` are all `sample_id`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name)).strip("_").lower()


def find_columns(wanted: str | Iterable[str], columns: Sequence[str], role: str) -> list[str]:
    """The columns meant by names in any letter case, lists `A,B` and ranges `FIRST:LAST`."""
    place = {name: position for position, name in enumerate(columns)}

    def spelled(name: str) -> str | None:
        if name in place:
            return name
        for loosely in (str.casefold, plain_name):
            alike = [column for column in columns if loosely(column) == loosely(name)]
            if len(alike) == 1:
                return alike[0]
        return None

    def meant(text: str) -> list[str]:
        if (name := spelled(text.strip())) is not None:
            return [name]
        if "," in text:
            return [name for part in text.split(",") if part.strip() for name in meant(part)]
        if text.count(":") == 1:
            first, last = sorted(place[meant(end)[0]] for end in text.split(":"))
            return list(columns[first : last + 1])
        close = difflib.get_close_matches(text, columns, 3)
        hint = f"Is it {name_some(close)}?" if close else f"There are {name_some(columns, 12)}."
        raise InputError(f"There is no column {text.strip()!r} for {role}. {hint}")

    texts = [wanted] if isinstance(wanted, str) else wanted
    return list(dict.fromkeys(name for text in texts for name in meant(str(text))))


def screen(numbers: pd.DataFrame, order: Sequence[str]) -> tuple[list[str], list[str]]:
    """Numeric columns that are plainly no features, and those that may not be.

    `order` is all the table's columns. Facts about samples mostly stand at either end of it.
    """
    plain = {name: plain_name(name) for name in numbers.columns}
    facts = {
        name
        for name, key in plain.items()
        if name.startswith("__")  # the totals under an HTSeq count table
        or SAMPLE_ID.fullmatch(key)
        or (SAMPLE_FACT.fullmatch(key) and not _SYMBOL.fullmatch(name))
    }
    doubtful = {name for name, key in plain.items() if _DOUBTFUL.fullmatch(key)}
    # Where most columns are named so, that is how this table names its features.
    facts, doubtful = (names if _few(names, plain, 0.8) else set() for names in (facts, doubtful))
    head = numbers.iloc[:: max(1, len(numbers) // 200)].to_numpy()
    whole = set(numbers.columns[~(head > np.floor(head)).any(axis=0)]) - facts
    if not _few(whole, plain.keys() - facts, 0.5):
        whole = set()
    for end in (order, order[::-1]):
        for name in end:
            if name not in plain or name in facts:
                continue
            values = numbers[name].dropna()
            if len(values) >= 10 and values.is_unique and (values.diff()[1:] == 1).all():
                facts.add(name)  # it numbers the rows
            elif name in whole and values.nunique() == 2:
                facts.add(name)
            elif name in whole and values.nunique() > 2:
                doubtful.add(name)
            elif name not in doubtful:
                break
    if len(whole) <= 5:
        doubtful |= {name for name in whole if numbers[name].nunique() > 1}
    # Among x1, x2, x3 and so on, a few other names stand out.
    stems = pd.Series({name: re.sub(r"\d+", "0", key) for name, key in plain.items()}, dtype=object)
    if len(odd := stems.index[~stems.duplicated(keep=False)]) <= min(5, len(stems) / 5):
        doubtful |= set(odd) if stems.nunique() <= len(odd) + 2 else set()
    leading = order[: min(len(order) // 3, 30)]
    others = [at for at, name in enumerate(leading) if name not in plain or name in facts]
    doubtful |= plain.keys() & leading[: max(others, default=0)]
    return [n for n in plain if n in facts], [n for n in plain if n in doubtful - facts]


def _few(some: set[str], every: Iterable[str], share: float) -> bool:
    return len(some) < share * len(list(every))


def hold_labels(table: pd.DataFrame) -> np.ndarray:
    """Which columns are mostly text, or a few repeated codes such as 1, 2 and 3a.

    Any other column is meant as numbers, and text in it is a mistake to report.
    """
    shares = share_of_numbers(table)
    found = shares <= 0.5
    for at in np.flatnonzero((shares > 0.5) & (shares < 1)):
        found[at] = table.iloc[:, at].nunique() <= min(_MOST_CODES, len(table) / 3)
    return found


def typed(text: pd.DataFrame, *, outcome: bool = False) -> pd.Series:
    """A frame's one column as numbers if it holds numbers or booleans, and otherwise as labels."""
    column = text.iloc[:, 0]
    words = column.str.lower()
    absent = words.isna() | words.isin(MISSING_WORDS)
    if words[~absent].isin(["true", "false"]).all():
        return words.map({"true": 1.0, "false": 0.0}).astype(float)
    codes = column.str.fullmatch(r"0\d+").any() and column.nunique() <= _MOST_CODES
    if not codes and not hold_labels(text)[0]:
        return to_numbers(text).iloc[:, 0]
    return labels(column.mask(absent) if outcome else column)


def labels(column: pd.Series) -> pd.Series:
    """Text as pandas holds it by default, with NaN where it is missing."""
    return pd.Series(column.to_numpy(object, na_value=np.nan), column.index, name=column.name)


def one_spelling(column: pd.Series, notes: list[str], warnings: list[str]) -> pd.Series:
    """Give labels that differ only in letter case or a full stop their commonest spelling."""
    first: dict[str, str] = {}
    usual = {
        label: first.setdefault(label.casefold().removesuffix("."), label)
        for label in column.value_counts().index
    }
    slips = {label: spelling for label, spelling in usual.items() if label != spelling}
    # AA, Aa and aa are three genotypes.
    if short := [label for label in slips if len(label) <= 2]:
        warnings.append(
            f"In the column {column.name!r}, {name_some(short)} and "
            f"{name_some(map(slips.pop, short))} count as different labels."
        )
    if slips:
        notes.append(
            f"In the column {column.name!r}, {name_some(slips)} "
            f"was read as {name_some(slips.values())}."
        )
    return column.replace(slips)


def refuse_repeats(names: pd.Index, what: str, where: str) -> None:
    if not names.is_unique:
        raise InputError(
            f"{where} repeats the {what} {name_some(names[names.duplicated()].unique())}. "
            f"Give each {what} a name of its own, or remove the repeats."
        )
