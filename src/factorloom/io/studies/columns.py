"""The columns of a study's table: what they are called, and what they hold."""

import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import BELOW, MISSING, WORDS
from factorloom.io.studies.table import LoadedTable
from factorloom.labels import MISSING_WORDS, NO_ANSWER, label_text

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A whole day, with or without a time: the parser would also take Mar-21 and 1.2.3 for dates.
_DAY = (
    r"^(?:(?P<iso>(?:1[89]|2[01])\d\d(?:[-/.]\d\d?[-/.]\d\d?|[01]\d[0-3]\d))"
    r"|(?P<digits>\d\d?[-/. ]{1,2}\d\d?[-/. ]{1,2}\d\d(?:\d\d)?)"
    rf"|(?P<named>(?:\d\d?\W*{_MONTH}\W*|{_MONTH}\W*\d\d?\W+)\d\d(?:\d\d)?))"
    r"(?:[ t:](?P<time>\d\d?:\d\d.*))?$"
)
_REMEDY = "Say how with --date-format, as in %d/%m/%Y; if they only name batches, use --categorical"


def as_dates(column: pd.Series, form: str | None = None) -> pd.Series | None:
    """A column of labels as dates, or None unless most of them are written like dates."""
    labels = pd.Series(column.dropna().unique(), dtype=object).astype(str)

    def parse(text: pd.Series, form: str = "mixed") -> pd.Series:
        return pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.tz_localize(None)

    def refuse(wrong: pd.Series, problem: str) -> None:
        if wrong.any():
            label = labels[wrong.argmax()]
            raise InputError(f"In the column {column.name!r}, {label!r} {problem}. {_REMEDY}.")

    if not (form and (dates := parse(labels, form)).count() > len(labels) / 2):
        if not labels[:100].str.lower().str.match(_DAY).mean() > 0.5:
            return None
        parts = labels.str.lower().str.extract(_DAY).astype(object)
        kind = parts[["iso", "digits", "named"]].count().idxmax()
        days, time = parts[kind], " " + parts["time"].fillna("").str.upper()
        orders = [r"\1/\2/", r"\2/\1/"] if kind == "digits" else [r"\g<0>"]
        readings = []
        for order in orders:
            text = days.str.replace(r"^(\d+)\D+(\d+)\D+", order, regex=True)
            # The parser would take 25/03 for a day and a month without saying so.
            readings.append(
                parse(
                    text.mask(text.str.match(r"(1[3-9]|[23]\d)/\d\d?/") & (kind == "digits")) + time
                )
            )
        dates = max(readings, key=pd.Series.count)
        if dates.count() < len(labels) / 2:
            return None
        if not any(own.hasnans for own in readings):
            refuse(readings[0] != readings[-1], "could have the day or the month first")
        if not days.str.contains(r"\d{4}").any():  # no sample was born or taken in the future
            dates = dates.mask(dates > pd.Timestamp.now(), dates - pd.DateOffset(years=100))
            refuse(dates.dt.year - dates.dt.year.min() > 50, "could be in either century")
    refuse(dates.isna(), "is no date, or is written unlike the others")
    return column.map(dates.set_axis(labels))


# Patterns are matched against `plain_name`s.
STUDY_NAMES = ("study", "study_id", "batch", "batch_id", "cohort", "dataset", "site")
NAMES_SAMPLES = re.compile(
    r"(sample|patient|subject|participant|specimen|donor|individual)_?(s|id|name|no|number)?"
)
SAMPLE_ID = re.compile(
    r"|unnamed_0|id|seqn|eid|barcode|geo_accession|row_?names?|" + NAMES_SAMPLES.pattern
)
FEATURE_ID = re.compile(
    r"id_ref|(hugo_|hgnc_)?symbol|(ensembl|entrez)(_gene)?(_?id)?"
    r"|(gene|probe|probe_?set|feature|protein|transcript|metabolite|compound|analyte|variable|otu"
    r"|mi_?rna|peptide)_?(s|id|name|symbol)?"
)
FEATURE_FACT = re.compile(
    r"chr|start|end|(gene_)?length|(entrez|ncbi)(_gene)?(_?id)?|gene_?id|m_?z|rt"
)
SAMPLE_FACT = re.compile(
    r"(\w+_)?(id|event|status|outcome|fold|batch|stage|grade|days|months|years|survival|censored)"
    r"|(os|pfs|dfs|rfs|dss|surv|survival|follow_?up|age|time_to|days_to)(_[a-z]\w*)?"
    r"|(fu|event_|death_|recurrence_|relapse_)?time|sex|gender|dead|death|died|censor|case|y|target"
    r"|response|label|class|group|condition|treatment|diagnosis|disease|plate|year|visit|index|row"
    r"|total|sum|mean|average|replicate|(survey|sample|sampling)_weight|" + "|".join(STUDY_NAMES)
)
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z]{2})(?=[A-Z])")
_SLIPS = re.compile(r"\.$|\b0(?=\d/)")
_MOST_CODES = 10


def plain_name(name: str) -> str:
    """A name as it is compared: `Sample ID`, `sampleID` and `sample.id` are all `sample_id`."""
    return _BETWEEN_WORDS.sub("_", name).strip("_").lower()


def names_within(typed: Iterable[str]) -> set[str]:
    """The plain names that these names, lists and ranges mention."""
    return {plain_name(name) for text in typed for name in (text, *re.split("[,:]", text))}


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


def hold_labels(table: LoadedTable, or_limits: bool = True) -> np.ndarray:
    """Which columns are mostly text, or a few repeated codes such as 1, 2 and 3a.

    Any other column is meant as numbers, and text in it is a mistake to report.
    """
    kinds = table.kinds
    words = ((kinds == WORDS) | ((kinds == BELOW) & (not or_limits))).sum(axis=0)
    found = (words > 0) & (2 * words >= (kinds != MISSING).sum(axis=0))
    for at in np.flatnonzero((words > 0) & ~found).tolist() if not table.is_turned else ():
        found[at] = table.labels(at).nunique() <= min(_MOST_CODES, len(table) / 3)
    return found


def typed(
    text: pd.DataFrame, *, outcome: bool = False, date_format: str | None = None
) -> pd.Series:
    """A frame's one column as numbers if it holds numbers or booleans, or as dates or labels."""
    column = text.iloc[:, 0]
    words = column.str.lower()
    absent = words.isna() | words.isin(MISSING_WORDS)
    if words[~absent].isin(["true", "false"]).all():
        return words.map({"true": 1.0, "false": 0.0}).astype(float)
    if not outcome and (dates := as_dates(labels(column.mask(absent)), date_format)) is not None:
        return dates
    codes = column.str.fullmatch(r"0\d+").any() and column.nunique() <= _MOST_CODES
    table = LoadedTable.from_frame(text, "The input")
    if not codes and not hold_labels(table, or_limits=False)[0]:  # <40 is an age group
        return pd.Series(table.to_numbers()[:, 0], column.index, name=column.name)
    return labels(column.mask(absent) if outcome else column)


def labels(column: pd.Series) -> pd.Series:
    """Text as pandas holds it by default, with NaN where it is missing."""
    known = {own: label_text(own) for own in column.dropna().unique() if own not in NO_ANSWER}
    text = column.astype(object).map(known).to_numpy(object)
    return pd.Series(text, column.index, name=column.name)


def batches(column: pd.Series, date_format: str | None) -> pd.Series:
    """Labels, with dates as 2024-12-31, so that a workbook's match those of its CSV."""
    column = labels(column)
    with suppress(InputError):
        are_numbers = column.dropna().astype(str).str.isdecimal().any()
        if not are_numbers and (dates := as_dates(column, date_format)) is not None:
            return dates.astype(str).astype(object).where(column.notna())
    return column


def one_spelling(column: pd.Series, notes: list[str], warnings: list[str]) -> pd.Series:
    """Give labels that differ only in case, a full stop or a date's zeros one spelling."""
    first: dict[str, str] = {}
    usual = {
        label: first.setdefault(_SLIPS.sub("", label.casefold()), label)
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
