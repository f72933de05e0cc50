"""Columns of dates, as programs and spreadsheets write them."""

import pandas as pd

from factorloom.errors import InputError

_DATE = r"^(\d{1,4})[-/. ](\d{1,2}|[A-Za-z]{3})[-/. ](\d{1,4})(?:[ T](\d{1,2}:\d\d.*))?$"
_ORDERS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%Y", "%d-%b-%y")


def as_dates(column: pd.Series) -> pd.Series | None:
    """The column's labels as dates, or None unless all of them are."""
    distinct = pd.Series(column.dropna().unique(), dtype=object)
    parts = distinct.str.extract(_DATE)
    if distinct.empty or parts[0].isna().any():
        return None
    days = parts[0] + "-" + parts[1] + "-" + parts[2]
    readings = [pd.to_datetime(days, format=order, errors="coerce") for order in _ORDERS]
    if not (readings := [dates for dates in readings if dates.notna().all()]):
        return None
    if (unclear := readings[0] != readings[-1]).any():
        raise InputError(
            f"In the column {column.name!r}, {distinct[unclear].iloc[0]!r} could have the day or "
            "the month first. Write dates as 2024-12-31, or use --categorical to take each as a "
            "label."
        )
    timed = readings[0].dt.strftime("%Y-%m-%d ") + parts[3].fillna("")
    dates = pd.to_datetime(timed, format="mixed", utc=True, errors="coerce").dt.tz_localize(None)
    return None if dates.isna().any() else column.map(dates.set_axis(distinct))
