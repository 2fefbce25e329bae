"""Binning of rows into the cells of a table, by column value and by time period."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from urnmix.data.cells import format_cell
from urnmix.data.column import Column
from urnmix.data.dates import as_dates, is_packed_date
from urnmix.errors import InvalidDataError, format_names, validate_choice

MISSING_LABEL = "(missing)"
PERIODS = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
MAX_NUMERIC_BINS = 60  # numeric columns with more distinct values are binned into deciles
_MIN_PERIODS = 3
_MAX_PERIODS = 20


class Axis(NamedTuple):
    """One dimension of a table: an assignment of rows to labelled bins."""

    name: str | None
    codes: np.ndarray  # (rows,): indices into `labels`
    labels: list[str]
    coordinates: np.ndarray  # (labels,): the coordinate of each label on a plot's axis


def group_by_value(values: pd.Series, bin_continuous: bool = True) -> Axis:
    """Return an axis with one bin per distinct value.

    With ``bin_continuous``, dates are binned by period, and numbers with more than
    `MAX_NUMERIC_BINS` distinct values by decile.
    """
    if values.dtype.kind == "M" and bin_continuous:
        return group_by_period(values, None)
    if bin_continuous and values.dtype.kind in "iuf" and values.nunique() > MAX_NUMERIC_BINS:
        if np.isinf(values).any():
            raise InvalidDataError(
                f"The {_describe_column(values)} has an infinite value. Correct it, or leave the "
                "cell empty."
            )
        values = pd.qcut(values, 10, duplicates="drop")
    try:
        codes, bins = pd.factorize(values, sort=True, use_na_sentinel=False)
    except TypeError:  # values of mixed types cannot be sorted
        return group_by_value(values.map(format_cell, na_action="ignore"), False)
    labels = [MISSING_LABEL if pd.isna(value) else format_cell(value) for value in bins]
    midpoints = [getattr(value, "mid", value) for value in bins]
    coordinates = pd.to_numeric(pd.Series(midpoints), errors="coerce").to_numpy(float)
    return Axis(values.name, codes, labels, coordinates)


def group_by_period(
    values: pd.Series, period: str | None, max_periods: float = _MAX_PERIODS
) -> Axis:
    """Return an axis with one bin per time period.

    If ``period`` is None, use the shortest period for which ``max_periods`` bins (at most 20)
    cover 99% of the rows, or the next shorter period if that one would give fewer than 3 bins.
    """
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.dt.to_timestamp()
    elif values.dtype.kind in "iuf":
        column = Column.from_series(values)
        if column.compute_mean(is_packed_date) == 1:
            values = as_dates(column).rename(values.name)
    if values.dtype.kind in "iuf" and period is None:
        return group_by_value(values)
    if values.dtype.kind != "M":
        requirement = "period= needs dates" if period else "over= needs dates or numbers"
        raise InvalidDataError(
            f"{requirement}, but the {_describe_column(values)} holds "
            f"{format_names(values.dropna().unique(), 2)}. Write dates as 2024-12-31."
        )
    values = values.dt.tz_localize(None)
    periods = None
    for name in PERIODS if period is None else [validate_choice("period", period, PERIODS)]:
        candidate = values.dt.to_period(PERIODS[name])
        # Count the bins that cover 99% of the rows, so that outliers do not lengthen the period.
        bin_count = (candidate.value_counts(normalize=True).cumsum() < 0.99).sum() + 1
        if periods is None or bin_count >= _MIN_PERIODS:
            periods = candidate
        if bin_count <= min(max_periods, _MAX_PERIODS):
            break
    codes, bins = pd.factorize(periods, sort=True, use_na_sentinel=False)
    labels = [MISSING_LABEL if pd.isna(value) else str(value).split("/")[0] for value in bins]
    starts = pd.PeriodIndex(bins).to_timestamp()
    fractional_years = (starts.year + (starts.day_of_year - 1) / 365.25).to_numpy(float)
    return Axis(values.name, codes, labels, fractional_years)


def _describe_column(values: pd.Series) -> str:
    return "column" if values.name is None else f"column {values.name!r}"


def combine_axes(axes: list[Axis], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cell (rows,) and each non-empty cell's bin codes (axes, cells)."""
    row_cells = np.zeros(row_count, np.int64)
    for axis in axes:
        row_cells = np.unique(row_cells * len(axis.labels) + axis.codes, return_inverse=True)[1]
    first_rows = np.unique(row_cells, return_index=True)[1]
    cell_codes = np.array([axis.codes[first_rows] for axis in axes], int)
    return row_cells, cell_codes.reshape(len(axes), len(first_rows))
