"""Columns of dates, as programs, spreadsheets and people write them."""

import pandas as pd

from factorloom.errors import InputError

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
