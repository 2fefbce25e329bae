"""Detecting missing-value codes, such as -999, in outcomes, covariates and measurements."""

import re

import numpy as np
import pandas as pd

from urnmix.data.cells import to_marker
from urnmix.data.dataset import Dataset
from urnmix.data.schema import get_column_markers
from urnmix.errors import InvalidDataError

_CODE_PATTERN = re.compile(r"-[1-9]|-?(9+[0-9]|9+\.9+|8+|7+|66+|9)")
_MIN_ROWS = 10
_MIN_LEVEL_PROPORTION = 0.05  # a code for a refusal is rarer than the levels of a scale
_MAX_CODES = 4  # at each end of a column's range


def reject_missing_codes(column: pd.Series, dataset: Dataset | None) -> None:
    """Raise if a numeric column holds what is probably a code for a missing value."""
    if column.dtype.kind not in "if":
        return
    valid_markers = (
        get_column_markers(dataset.schema.cells.not_missing, column.name) if dataset else []
    )
    for code in find_missing_codes(column.to_numpy(float, na_value=np.nan)):
        marker = to_marker(code)
        if marker in valid_markers:
            continue
        subject = "The column" if column.name is None else f"Column {column.name!r}"
        raise InvalidDataError(
            f"{subject} holds {marker} in {(column == code).sum():,} row(s), apart from its "
            "other values. It could be a code for a missing answer, or a real value. Read the "
            f"column with missing={marker} (--missing={marker}) or with not_missing={marker} "
            f"(--not-missing={marker})."
        )


def find_missing_codes(values: np.ndarray) -> list[float]:
    """Return the extreme values that match the code pattern and are separated from the rest."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if counts.sum() < _MIN_ROWS or _is_bipolar_scale(distinct, counts):
        return []
    low_codes = _find_upper_codes(-distinct[::-1], counts[::-1], sign=-1)
    high_codes = _find_upper_codes(distinct[len(low_codes) :], counts[len(low_codes) :], sign=1)
    return [*low_codes, *high_codes]


def _is_bipolar_scale(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the values are a scale such as -3 to 3 without 0, with every level in use."""
    return (
        len(distinct) >= 6
        and np.array_equal(distinct, -distinct[::-1])
        and counts.min() >= _MIN_LEVEL_PROPORTION * counts.sum()
    )


def _find_upper_codes(distinct: np.ndarray, counts: np.ndarray, sign: int) -> list[float]:
    """Return the codes at the upper end of ``distinct``, which holds ``sign`` times the values."""
    codes: list[float] = []
    for start in range(len(distinct) - 1, max(len(distinct) - 1 - _MAX_CODES, 1), -1):
        value = distinct[start]
        if value <= 0 or not _CODE_PATTERN.fullmatch(f"{sign * value:.15g}"):
            break
        others = distinct[:start]
        distance = value - others[-1]
        value_range = others[-1] - others[0]
        is_far = value > 9 and distance > 2 * value_range
        # The counts in a real tail decrease, whereas a code is a spike beyond the end of the scale.
        is_spike = counts[start] > 2 + counts[start - 1] and distance > 1.5 * np.diff(others).max()
        is_only_negative = sign < 0 and others[-1] <= 0 and (value > 9 or counts[start] > 2)
        # A scale such as -3 to 3 is about symmetric, and skips a value only in a small sample.
        is_symmetric = sign < 0 and distinct[-1] <= 5 and -others[0] <= 2 * distinct[-1]
        is_signed_scale = is_symmetric and (distance <= 1 or counts[start] < _MIN_ROWS)
        if (is_far or is_spike or is_only_negative) and not is_signed_scale:
            codes = (sign * distinct[start:]).tolist()
    return codes
