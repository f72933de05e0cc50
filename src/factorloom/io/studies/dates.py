"""Columns of dates, as programs, spreadsheets and people write them."""

from contextlib import suppress

import pandas as pd

from factorloom.errors import InputError

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MARK = r"(?:[-/., ]{1,2}|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d))"
_DATE = (
    rf"^(\d{{1,4}}|{_MONTH}){_MARK}(\d{{1,2}}|{_MONTH}){_MARK}(\d{{1,4}})"
    r"(?:[ t:](\d{1,2}:\d\d.*))?$"
)
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)$"
_ORDERS = ["Y-%m-%d", *(f"{day}-%{y}" for day in ("d-%m", "m-%d", "d-%b", "b-%d") for y in "Yy")]
_YEARS, _MOST_SHORT_YEARS, _JUDGED = (1800, 2200), 50, 100
_REMEDY = "Write dates as 2024-12-31; if they only name batches, fit with --categorical."


def as_dates(column: pd.Series) -> pd.Series | None:
    """A column of labels as dates, or None unless most of them are written like dates."""
    first = column.dropna().head(_JUDGED).astype(str).str.lower()
    if not first.str.match(f"{_DATE}|{_COMPACT}").mean() > 0.5:
        return None
    labels = pd.Index(column.dropna().unique())
    text = pd.Series(labels, dtype=object).str.lower()
    if text.str.match(_COMPACT).all():
        text = text.str.replace(_COMPACT, r"\1-\2-\3", regex=True)
    parts = text.str.extract(_DATE).astype(object)
    fields = parts.iloc[:, :3].fillna("").replace("^([a-z]{3}).*", r"\1", regex=True)
    days = fields[0] + "-" + fields[1] + "-" + fields[2]
    readings = {order: _read(days, f"%{order}") for order in _ORDERS}
    order = max(readings, key=lambda order: readings[order].count())
    if readings[order].isna().mean() > 0.5:
        return None
    timed = readings[order].dt.strftime("%Y-%m-%d ") + parts[3].fillna("").str.upper()
    dates = pd.to_datetime(timed, format="mixed", utc=True, errors="coerce").dt.tz_localize(None)

    def refuse(wrong: pd.Series, problem: str) -> None:
        if wrong.any():
            label = labels[wrong.argmax()]
            raise InputError(f"In the column {column.name!r}, {label!r} {problem}. {_REMEDY}")

    refuse(dates.isna(), "is no date, or is written unlike the others")
    for other in readings.values():
        if not other.hasnans:
            refuse(other != readings[order], "could have the day or the month first")
    if order.endswith("y"):
        far = dates.dt.year - dates.dt.year.min() > _MOST_SHORT_YEARS
        refuse(far, "could be in either century")
    return column.map(dates.set_axis(labels))


def dates_spelled_alike(column: pd.Series) -> pd.Series:
    """Labels that are dates as 2024-12-31, so that a workbook's match those of its CSV."""
    with suppress(InputError):
        if not column.str.isdecimal().any() and (dates := as_dates(column)) is not None:
            return dates.astype(str).astype(object).where(column.notna())
    return column


def _read(days: pd.Series, form: str) -> pd.Series:
    dates = pd.to_datetime(days, format=form, errors="coerce")
    if form.endswith("y"):  # no sample was born or taken in the future
        dates = dates.mask(dates > pd.Timestamp.now(), dates - pd.DateOffset(years=100))
    return dates.where(dates.dt.year.between(*_YEARS))
