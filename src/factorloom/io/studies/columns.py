"""The columns of a study's table: what they are called, and what they hold."""

import difflib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from factorloom.errors import InputError, name_some
from factorloom.io.numbers import BELOW, MISSING, WORDS, parse_numbers, read_numbers
from factorloom.labels import NO_ANSWER, tidy_labels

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
# What only samples have, so that such a column also tells which way round a table is.
DESIGN = re.compile(
    r"(\w+_)?(event|status|outcome|fold|batch|stage|grade|days|months|years|survival|censored)"
    r"|(os|pfs|dfs|rfs|dss|surv|survival|follow_?up|age|time_to|days_to)(_[a-z]\w*)?"
    r"|(fu|event_|death_|recurrence_|relapse_)?time|sex|gender|dead|death|died|censor|case|y"
    r"|response|label|group|condition|treatment|diagnosis|disease|plate|year|visit|replicate"
    r"|(survey|sample|sampling)_weight|" + "|".join(STUDY_NAMES)
)
DATE_NAME = re.compile(r"(\w+_)?(birth)?date(_\w+)?|dob")
SAMPLE_FACT = re.compile(
    rf"{DESIGN.pattern}|(\w+_)?id|index|row|class|target|total|sum|mean|average"
)
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z]{2})(?=[A-Z])")
_SLIPS = re.compile(r"\.$|\b0(?=\d/)")
MOST_CODES = 10  # by convention: stages, grades and scores seldom have more levels

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A whole day, with or without a time: the parser would also take Mar-21 and 1.2.3 for dates.
_DAY = (
    r"^(?:(?P<iso>(?:1[89]|2[01])\d\d(?:[-/.]\d\d?[-/.]\d\d?|[01]\d[0-3]\d))"
    r"|(?P<digits>\d\d?[-/. ]{1,2}\d\d?[-/. ]{1,2}\d\d(?:\d\d)?)"
    rf"|(?P<named>(?:\d\d?\W*{_MONTH}\W*|{_MONTH}\W*\d\d?\W+)\d\d(?:\d\d)?))"
    r"(?:[ t:](?P<time>\d\d?:\d\d.*))?$"
)
# Excel counts days from this one. Numbers under 3000 are rather years, and 70000 is in 2091.
_EXCEL_EPOCH = "1899-12-30"
_SERIAL = r"([3-9]\d{3}|[1-6]\d{4})(\.\d+)?"


def plain_name(name: str) -> str:
    """A name as it is compared: `Sample ID`, `sampleID` and `sample.id` are all `sample_id`."""
    return _BETWEEN_WORDS.sub("_", name).strip("_").lower()


def matches(names: Iterable[str], pattern: re.Pattern[str]) -> np.ndarray:
    """Which names the pattern matches in full. Arrow is ten times as fast as `re` at this."""
    found = pc.match_substring_regex(text_array(names), f"^(?:{pattern.pattern})$")
    return found.to_numpy(zero_copy_only=False, writable=True)


def stems(labels: Iterable[str]) -> pd.Index:
    """Labels without their numbering, which those of a series such as P1, P2 have in common."""
    bare = pc.replace_substring_regex(pc.utf8_lower(text_array(labels)), r"\d+", "0")
    return pd.Index(np.asarray(bare), dtype=object)


def text_array(labels: Iterable[str | None]) -> pa.Array:
    array = pa.array(labels, pa.large_string(), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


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


def refuse_repeats(names: pd.Index, what: str, where: str) -> None:
    if not names.is_unique:
        raise InputError(
            f"{where} repeats the {what} {name_some(names[names.duplicated()].unique())}. "
            f"Give each {what} a name of its own, or remove the repeats."
        )


def typed(
    text: pd.DataFrame, *, outcome: bool = False, date_format: str | None = None
) -> pd.Series:
    """A frame's one column as numbers if it holds numbers or booleans, or as dates or labels."""
    column = text.iloc[:, 0]
    written = text_array(column)
    kinds = read_numbers(written, None)[1]
    absent = kinds == MISSING
    lower = pc.utf8_lower(written)
    if pc.is_in(lower, text_array(["true", "false"])).true_count == (~absent).sum():
        is_true = np.asarray(pc.equal(lower, "true").fill_null(False))
        return pd.Series(np.where(absent, np.nan, is_true), column.index, name=column.name)
    if not outcome and (dates := _as_dates(column.mask(absent), date_format)) is not None:
        return dates
    n_words = np.isin(kinds, (WORDS, BELOW)).sum()  # <40 is an age group
    n_distinct = pc.count_distinct(written).as_py()
    padded = n_distinct <= MOST_CODES and pc.match_substring_regex(written, r"^0\d+$").true_count
    if padded or 2 * n_words >= (~absent).sum() or (n_words and are_codes(n_distinct, len(column))):
        return _labels(column.mask(absent) if outcome else column)
    rows = column.index
    values = parse_numbers(
        written, lambda at: f"The input, {rows.name or 'row'} {rows[at]}, column {column.name!r}"
    )
    return pd.Series(values, rows, float, column.name, copy=True)


def are_codes(n_distinct: int, n_rows: int) -> bool:
    """Whether a column with some text among its numbers repeats a few codes, as 1, 2 and 3a."""
    return n_distinct <= min(MOST_CODES, n_rows / 3)


def batches(column: pd.Series, date_format: str | None) -> pd.Series:
    """Labels, with dates as 2024-12-31, so that a workbook's match those of its CSV."""
    column = _labels(column)
    may_be_codes = matches(column.dropna().unique(), re.compile(r"\d{6,}")).any()  # as 20240131
    with suppress(InputError):
        if not may_be_codes and (dates := _as_dates(column, date_format)) is not None:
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


def _labels(column: pd.Series) -> pd.Series:
    """Text as pandas holds it by default, with NaN where it is missing."""
    coded = text_array(column).dictionary_encode()
    known = tidy_labels(coded.dictionary).to_pylist()
    known = np.array(
        [*(np.nan if label in NO_ANSWER else label for label in known), np.nan], object
    )
    return pd.Series(known[coded.indices.fill_null(-1)], column.index, name=column.name)


def _as_dates(column: pd.Series, form: str | None) -> pd.Series | None:
    """A column of text as dates, or None unless most of it is written like dates."""
    distinct = column.dropna().unique()
    first = _without_serials(distinct[:100], str(column.name))
    has_form = form is not None and 2 * _parse(first, form).count() > len(first)
    if not (has_form or first.str.lower().str.match(_DAY).mean() > 0.5):
        return None
    text = _without_serials(distinct, str(column.name))
    dates = _parse(text, form) if has_form else _parse_as_written(text)
    if 2 * dates.count() < len(text):
        return None
    _refuse_date(text[dates.isna()], "is no date, or is written unlike the others")
    return column.astype(object).map(dates.set_axis(list(distinct)))


def _without_serials(labels: Iterable[str], name: str) -> pd.Series:
    """Dates in place of Excel's numbers for them. Only a column's name tells those from others."""
    text = pd.Series(list(labels), dtype=object, name=name)
    if DATE_NAME.fullmatch(plain_name(name)):
        is_serial = matches(text, re.compile(_SERIAL))
        days = pd.to_datetime(text[is_serial].astype(float), unit="D", origin=_EXCEL_EPOCH)
        text[is_serial] = days.dt.round("s").astype(str).astype(object)
    return text


def _parse_as_written(text: pd.Series) -> pd.Series:
    """Dates in the form that most of them have. Those in another form are missing."""
    parts = text.str.lower().str.extract(_DAY).astype(object)
    kind = parts[["iso", "digits", "named"]].count().idxmax()
    days, time = parts[kind], " " + parts["time"].fillna("").str.upper()
    if kind == "digits":
        readings = []
        for order in (r"\1/\2/", r"\2/\1/"):
            month_first = days.str.replace(r"^(\d+)\D+(\d+)\D+", order, regex=True)
            # The parser would take 25/03 for a day and a month without saying so.
            no_month = month_first.str.match(r"(1[3-9]|[23]\d)/", na=True)
            readings.append(_parse(month_first.mask(no_month) + time))
        if not any(own.hasnans for own in readings):
            _refuse_date(text[readings[0] != readings[1]], "could have the day or the month first")
        dates = max(readings, key=pd.Series.count)
    else:
        dates = _parse(days + time)
    if 2 * dates.count() >= len(text) and not days.str.contains(r"\d{4}").any():
        # No sample was born or taken in the future.
        dates = dates.mask(dates > pd.Timestamp.now(), dates - pd.DateOffset(years=100))
        _refuse_date(text[dates.dt.year - dates.dt.year.min() > 50], "could be in either century")
    return dates


def _parse(text: pd.Series, form: str | None = "mixed") -> pd.Series:
    return pd.to_datetime(text, format=form, errors="coerce", utc=True).dt.tz_localize(None)


def _refuse_date(wrong: pd.Series, problem: str) -> None:
    if len(wrong):
        raise InputError(
            f"In the column {wrong.name!r}, {wrong.iloc[0]!r} {problem}. Say how with "
            "--date-format, as in %d/%m/%Y; if they only name batches, use --categorical."
        )
