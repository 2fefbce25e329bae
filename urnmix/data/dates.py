"""Detecting and parsing dates in common formats."""

import re

import pandas as pd

from urnmix.data.cells import format_cell
from urnmix.data.column import Column
from urnmix.errors import InvalidDataError, format_names

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"([ t,]+\d\d?:\d\d.{0,24})?"
_DAY_OR_MONTH_FIRST = re.compile(rf"(\d\d?)[/.-](\d\d?)[/.-](\d{{4}}|\d\d){_TIME}", re.IGNORECASE)
_YEAR_FIRST = r"[12]\d{3}([/.-]\d\d?[/.-]\d\d?|-[01]\d)"
_UNAMBIGUOUS_DATE = re.compile(
    rf"({_YEAR_FIRST}|(\d\d?[ .-]*)?{_MONTH}[ -]*(\d\d?,? )?\d{{2,4}}){_TIME}", re.IGNORECASE
)
_PACKED_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])?")  # 202312 or 20231231


def is_date(text: str) -> bool:
    """Return whether ``text`` is a date with separators or a month name, and an optional time."""
    return len(text) < 50 and bool(
        _UNAMBIGUOUS_DATE.fullmatch(text) or _DAY_OR_MONTH_FIRST.fullmatch(text)
    )


def is_packed_date(text: str) -> bool:
    """Return whether ``text`` has the format YYYYMM or YYYYMMDD."""
    return bool(_PACKED_DATE.fullmatch(text))


def as_dates(column: Column) -> pd.Series:
    """Return ``column`` as dates, converted to UTC where they have time zones.

    Raise if the column does not determine whether the day or the month comes first.
    """
    texts = pd.Series(list(map(format_cell, column.cells.tolist())), dtype=object)
    texts = texts.where(column.observed_mask)
    matches = list(filter(None, map(_DAY_OR_MONTH_FIRST.fullmatch, texts.dropna())))
    day_first = any(int(match[1]) > 12 for match in matches)
    month_first = any(int(match[2]) > 12 for match in matches)
    ambiguous_dates = [match[0] for match in matches if int(match[1]) != int(match[2])]
    if day_first == month_first and ambiguous_dates:
        raise InvalidDataError(
            f"In column {column.name!r}, {ambiguous_dates[0]!r} could have the day or the month "
            "first. Write the dates as 2024-12-31."
        )
    texts = texts.str.replace(r"^(\d{6})$", r"\g<1>01", regex=True)
    for date_format in ("ISO8601", "mixed"):
        dates = pd.to_datetime(
            texts, format=date_format, dayfirst=day_first, utc=True, errors="coerce"
        )
        unparsed = texts[dates.isna()].dropna().tolist()
        if not unparsed:
            return pd.Series(dates.dt.tz_localize(None).array[column.codes], name=column.name)
    raise InvalidDataError(
        f"Column {column.name!r} holds {format_names(unparsed, 1)}, but needs numbers, or dates "
        "written as 2024-12-31."
    )
