"""Conversion of numbers for the report's JSON."""

from typing import Any

import numpy as np
import pandas as pd


def to_json_numbers(values: Any) -> Any:
    """Return ``values`` as nested lists, rounded to five decimals, with None where not finite."""
    values = np.asarray(values, float).round(5)
    cells = values.astype(object)
    cells[~np.isfinite(values)] = None
    return cells.tolist()


def extract_estimates(table: pd.DataFrame, column: str, bound_prefix: str = "") -> Any:
    """Return [value, low, high] for each row, or [value] if ``table`` has no interval columns."""
    return to_json_numbers(table.filter([column, f"{bound_prefix}low", f"{bound_prefix}high"]))
