"""Attaching and validating frequency weights."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.column import Column
from urnmix.data.dataset import Dataset, find_column
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names
from urnmix.inference.unique_rows import find_unique_rows

_MIN_ROWS = 30  # with fewer rows, survey weights cannot be distinguished from frequencies


def with_weights(dataset: Dataset, weights: Any, name: str | None = None) -> Dataset:
    """Attach frequency ``weights``, which are a column name or a value for each row."""
    if isinstance(weights, str):
        name = weights
        weights = dataset.other[find_column(list(dataset.other), name)].to_numpy()
    weights = dataset.align_values(weights, "weights")
    if np.shape(weights) != (len(dataset),):
        raise InvalidArgumentError(
            f"There are {np.size(weights):,} weights for {len(dataset):,} rows."
        )
    column = Column.from_series(pd.Series(weights))
    values = column.numbers[column.codes]
    invalid_mask = ~np.isfinite(values) | (values < 0) | (values != np.round(values))
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        cell = column.cells[column.codes[row]]
        subject = "The weight" if name is None else f"The weight in column {name!r}"
        raise InvalidDataError(
            f"{subject} for {dataset.format_row_label(row)} is {format_names([cell])}. "
            "A frequency weight says how many times a row was observed, so it must be a whole "
            "number of 0 or more. For sampling weights, use survey_weights= (--survey-weights)."
        )
    if not 0 < values.sum() < 2**31:
        raise InvalidDataError(
            f"The weights sum to {values.sum():g}; the limits are 1 and 2 billion."
        )
    return replace(dataset, weights=values.astype(np.int64))


def reject_expansion_weights(dataset: Dataset) -> None:
    """Raise if the frequency weights appear to scale a sample up to a population.

    A frequency table lists each response pattern once, and it has some small frequencies unless
    it lists nearly all possible patterns.
    """
    weights = dataset.weights
    row_count, feature_count = dataset.shape
    if weights is None or row_count < _MIN_ROWS or np.quantile(weights[weights > 0], 0.1) < 10:
        return
    other = dataset.other.drop(
        columns=[*dataset.schema.get_columns("id"), *dataset.schema.get_columns("frequency")],
        errors="ignore",
    )
    keys = [pd.factorize(series)[0] for _, series in other.astype(str).items()]
    keys = [codes for codes in keys if codes.max() < row_count / 2]
    matrix = dataset.matrix.astype(float)
    matrix.data = np.nan_to_num(matrix.data, nan=-1e300)
    unique_row_count = len(find_unique_rows(matrix, keys)[1])
    is_high_dimensional = feature_count > 200
    columns = []
    if not is_high_dimensional:
        columns = np.split(matrix.tocsc().data, matrix.tocsc().indptr[1:-1])
    # A column with fewer stored entries than rows has the additional level 0.
    possible_pattern_count = np.prod(
        [len(np.unique(entries)) + float(len(entries) < row_count) for entries in columns]
    )
    omits_patterns = is_high_dimensional or row_count < possible_pattern_count / 4
    if unique_row_count < 0.8 * row_count or (np.ptp(weights) > 0 and omits_patterns):
        raise InvalidDataError(
            f"These weights would count {row_count:,} rows as {weights.sum():,} observations, so "
            "every interval would be far too narrow if they scale a sample up to a population. If "
            "they do, pass them as survey_weights= (--survey-weights). If each row really was "
            "observed so often, pass read(..., exact_weights=True) (--exact-weights)."
        )
