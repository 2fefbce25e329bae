"""Finding and ordering the levels of categorical items, and encoding cells as level indices."""

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.cells import (
    BLANK_LEVEL,
    BOOLEAN_CODES,
    is_boolean_vocabulary,
    is_number,
    normalize_text,
    to_marker,
)
from urnmix.data.dataset import Dataset
from urnmix.data.schema import CellRules, get_column_markers
from urnmix.errors import DataError, InvalidDataError, format_names

MAX_LEVELS = 100
_UNSEEN_CODE = -2  # -1 is the code of a missing cell


def is_zero_one_data(dataset: Dataset) -> bool:
    """Return whether the features are numeric and every non-zero cell is 1 or missing."""
    cells = dataset.matrix.data
    return not dataset.words and bool(((cells == 1) | (cells != cells)).all())


def _index_distinct_cells(dataset: Dataset) -> tuple[np.ndarray, list[tuple[int, str]], np.ndarray]:
    """Return each entry's pair code, the distinct (column, text) pairs, and columns with zeros."""
    matrix = dataset.matrix
    fractional_entries = np.flatnonzero((matrix.data % 1 != 0) & (matrix.data == matrix.data))
    if len(fractional_entries):
        entry = fractional_entries[0]
        raise InvalidDataError(
            f"{dataset.format_entry_location(entry)} holds {matrix.data[entry]:g}. Items need "
            "whole-number codes or words. For a measurement, use MixedMixture (--model mixed), or "
            "leave it out "
            "with exclude= (--exclude)."
        )
    value_codes, values = pd.factorize(matrix.data, use_na_sentinel=False)
    pair_codes, pair_keys = pd.factorize(matrix.indices * np.int64(len(values)) + value_codes)
    pairs = [
        (column, "" if np.isnan(values[code]) else dataset.format_value(column, values[code]))
        for column, code in (divmod(key, len(values)) for key in pair_keys.tolist())
    ]
    has_zeros = np.bincount(matrix.indices, minlength=matrix.shape[1]) < len(dataset)
    return pair_codes, pairs, has_zeros


def find_observed_levels(dataset: Dataset) -> list[list[str]]:
    """Return the distinct values of each column, in the order of their codes."""
    with np.errstate(invalid="ignore"):
        _, pairs, has_zeros = _index_distinct_cells(dataset)
    values_by_column = [["0"] if has_zero else [] for has_zero in has_zeros]
    for column, value in pairs:
        if value:
            values_by_column[column].append(value)
    rules = dataset.schema.cells
    orders = (get_column_markers(rules.order, name) for name in dataset.features)
    return [_sort_levels(values, order, rules) for values, order in zip(values_by_column, orders)]


def _normalize_level(value: str, is_boolean: bool, case_sensitive: bool | None = False) -> str:
    if case_sensitive:
        return value
    key = normalize_text(value)
    return BOOLEAN_CODES.get(key, key) if is_boolean else key


def _sort_levels(values: list[str], declared_order: list[str], rules: CellRules) -> list[str]:
    """Return one spelling per level: in ``declared_order``, then 0 or no, numbers and strings."""
    is_boolean = is_boolean_vocabulary(values)
    levels = {
        _normalize_level(value, is_boolean, rules.case_sensitive): value
        for value in sorted(values, key=normalize_text)
    }

    def build_sort_key(key: str) -> tuple[int, bool, float, str]:
        marker = to_marker(levels[key])
        rank = declared_order.index(marker) if marker in declared_order else len(declared_order)
        return rank, key not in ("0", BLANK_LEVEL), float(key) if is_number(key) else np.inf, key

    return [levels[key] for key in sorted(levels, key=build_sort_key)]


def infer_level_pair(levels: list[str], candidate_pairs: list[tuple[str, ...]]) -> list[str]:
    """Return the levels for a constant item: the first candidate pair that contains ``levels``.

    The candidates are the level pairs of other items. If none matches, add the level "(other)".
    """
    for pair in candidate_pairs:
        is_boolean = is_boolean_vocabulary(pair)
        pair_keys = [_normalize_level(value, is_boolean) for value in pair]
        if all(_normalize_level(level, is_boolean) in pair_keys for level in levels):
            return list(pair)
    return ["(other)", *levels]


def build_too_many_levels_error(
    dataset: Dataset, column: int, levels: list[str], hint: str
) -> DataError:
    """Return the error for a ``column`` with too many ``levels``, which locates the rarest one."""
    cells = dataset.matrix[:, [column]].toarray()[:, 0].astype(float)
    values, first_indices, counts = np.unique(
        cells[~np.isnan(cells)], return_index=True, return_counts=True
    )
    rarest_value = values[np.lexsort((-first_indices, counts))[0]]
    row_label = dataset.format_row_label(int(np.argmax(cells == rarest_value)))
    return InvalidDataError(
        f"Column {dataset.features[column]!r} has {len(levels):,} values: {format_names(levels)}; "
        f"{dataset.format_value(column, rarest_value)!r} is first in {row_label}. {hint}, or leave "
        "the column out with exclude= (--exclude)."
    )


def encode_level_indices(dataset: Dataset, levels: list[list[str]]) -> sparse.csr_array:
    """Return the index of each cell in its column's ``levels``, or -1 if the cell is missing."""
    matrix = dataset.matrix
    boolean_flags = [is_boolean_vocabulary(column_levels) for column_levels in levels]
    case_sensitive = dataset.schema.cells.case_sensitive or any(
        len(set(map(normalize_text, column_levels))) < len(column_levels)
        for column_levels in levels
    )
    code_maps = [
        {
            _normalize_level(level, is_boolean, case_sensitive): code
            for code, level in enumerate(column_levels)
        }
        for column_levels, is_boolean in zip(levels, boolean_flags)
    ]

    def build_unseen_level_error(column: int, value: str, location: str) -> DataError:
        return InvalidDataError(
            f"{location} holds {value!r}, which the model has not seen. Its levels are "
            f"{format_names(levels[column])}. Recode the cell, or pass missing= (--missing)."
        )

    with np.errstate(invalid="ignore"):
        pair_codes, pairs, has_zeros = _index_distinct_cells(dataset)
    lookup = np.full(len(pairs), -1, np.int32)
    for pair_code, (column, value) in enumerate(pairs):
        if value:
            key = _normalize_level(value, boolean_flags[column], case_sensitive)
            lookup[pair_code] = code_maps[column].get(key, _UNSEEN_CODE)
            if lookup[pair_code] == _UNSEEN_CODE:
                location = dataset.format_entry_location(int(np.argmax(pair_codes == pair_code)))
                raise build_unseen_level_error(column, value, location)
    zero_codes = np.zeros(len(levels), np.int32)
    for column in np.flatnonzero(has_zeros).tolist():
        zero_codes[column] = code_maps[column].get(
            "0", code_maps[column].get(BLANK_LEVEL, _UNSEEN_CODE)
        )
        if zero_codes[column] == _UNSEEN_CODE:
            row_label = dataset.format_row_label(int(np.argmax(matrix[:, [column]].toarray() == 0)))
            location = f"Column {dataset.features[column]!r}, {row_label},"
            raise build_unseen_level_error(column, "0", location)
    result = sparse.csr_array(
        (lookup[pair_codes], matrix.indices.copy(), matrix.indptr.copy()), shape=matrix.shape
    )
    if zero_codes.any():  # implicit zeros need stored entries where 0 is not the first level
        recoded_columns = np.flatnonzero(zero_codes)
        rows, columns = np.nonzero(matrix[:, recoded_columns].toarray() == 0)
        result += sparse.csr_array(
            (zero_codes[recoded_columns][columns], (rows, recoded_columns[columns])), matrix.shape
        )
    result.eliminate_zeros()
    return result


def find_covering_rows(dataset: Dataset) -> np.ndarray:
    """Return the indices of a few rows that together contain every value of every column.

    Return no rows for 0/1 data with more than 1,000 columns.
    """
    matrix = dataset.matrix
    if is_zero_one_data(dataset) and matrix.shape[1] > 1000:
        return np.zeros(0, int)
    with np.errstate(invalid="ignore"):
        first_entries = np.unique(_index_distinct_cells(dataset)[0], return_index=True)[1]
    csc_matrix = matrix.tocsc()
    # A column's first zero is in the first row that its sorted entries skip.
    first_zero_rows = [
        np.argmax(np.append(row_indices, -1) != np.arange(len(row_indices) + 1))
        for row_indices in np.split(csc_matrix.indices, csc_matrix.indptr[1:-1])
    ]
    rows = np.concatenate(
        [np.searchsorted(matrix.indptr, first_entries, "right") - 1, first_zero_rows]
    )
    return np.unique(rows[rows < len(dataset)])
