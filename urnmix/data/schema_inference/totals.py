"""Heuristics for rows and columns that are sums or other statistics of the others."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np
import pandas as pd

from urnmix.data.cells import format_cell
from urnmix.data.column import Column
from urnmix.data.schema_inference.names import is_statistic_name, is_total_name
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.errors import format_names

_MIN_EVIDENCE_BITS = 10  # a sum must match in more bits than this, to rule out a coincidence
_MAX_INSPECTED_COLUMNS = 40  # columns that are used to classify a row


def _get_finite_values(column: Column) -> np.ndarray:
    """Return the number in each row, with 0 for missing and infinite values."""
    return np.nan_to_num(column.numbers, posinf=0, neginf=0)[column.codes]


def _count_bits(values: np.ndarray) -> float:
    return float(np.log2(1 + np.abs(values)).sum())


def _select_summable_columns(columns: Iterable[Column]) -> list[Column]:
    """Return the columns of non-negative numbers, in descending order of their sums."""
    numeric = [column for column in columns if not column.has_words and column.distinct_numbers]
    summable = (
        column for column in numeric if column.distinct_numbers[0] >= 0 and 0 < column.total < 2**53
    )
    return sorted(summable, key=lambda column: (-column.total, column.name))


def drop_summary_rows(state: ParseState) -> None:
    """Drop the last rows if each is a statistic, such as the mean, of the preceding rows."""
    table = state.table
    if not state.has_names or len(table) < 5:
        return
    numeric_columns = [
        column
        for column in islice(state.features.values(), _MAX_INSPECTED_COLUMNS)
        if not column.has_words and column.observed_count > len(table) / 2
    ]
    label_columns = [
        column
        for column in islice(table.columns.values(), _MAX_INSPECTED_COLUMNS)
        if column.has_words
    ]
    if len(numeric_columns) < 2:
        return
    for start in range(max(len(table) - 8, 4), len(table)):
        rows = range(start, len(table))
        if all(_is_summary_row(row, start, numeric_columns, label_columns) for row in rows):
            cells = [column.numbers[column.codes[start:]] for column in numeric_columns]
            # A single last row labelled Max or Min is more probably a person.
            is_person = len(rows) == 1 and bool({"Max", "Min"} & set(table.format_row(start)))
            if not (is_person or np.isnan(cells).all()):
                state.drop_rows(rows, "totals or other statistics stand there")
            return


def _is_summary_row(
    row: int, end: int, numeric_columns: list[Column], label_columns: list[Column]
) -> bool:
    """Return whether ``row`` is empty or is a statistic of the rows before ``end``.

    An observation can equal a statistic, so the row must be labelled as one, or contain fractions
    where the preceding rows have none.
    """
    labels = [
        format_cell(column.cells[column.codes[row]])
        for column in label_columns
        if column.word_mask[column.codes[row]]
    ]
    filled_columns = [
        column for column in numeric_columns if column.observed_mask[column.codes[row]]
    ]
    cells = np.array([column.numbers[column.codes[row]] for column in filled_columns])
    if len(filled_columns) < 2 or not np.isfinite(cells).all():
        return not (filled_columns or labels)
    is_labelled = len(labels) == 1 and (is_statistic_name(labels[0]) or is_total_name(labels[0]))
    if not is_labelled and np.count_nonzero(cells % 1) < 2:
        return False
    body = pd.DataFrame(
        {column.name: column.numbers[column.codes[:end]] for column in filled_columns}
    )
    if not is_labelled and (body % 1 > 0).any(axis=None):
        return False
    statistics = body.agg(["sum", "mean", "median", "std", "min", "max", "count"]).to_numpy()
    is_close = np.isclose([*statistics, body.std(ddof=0)], cells, rtol=0, atol=0.051)
    return bool((is_close.mean(1) > 0.8).any())


def drop_total_rows(state: ParseState) -> None:
    """Drop a row that is the sum of all others, and subtotals of runs of consecutive rows."""
    if not state.has_names or len(state.table) < 3:
        return
    columns = _select_summable_columns(state.features.values())[:_MAX_INSPECTED_COLUMNS]
    total_rows = _find_rows_labelled_total(state, columns)
    candidates = [
        _find_total_rows(_get_finite_values(column))
        for column in columns
        if column.distinct_numbers[-1] > 1
    ]
    for rows, _ in Counter(filter(None, candidates)).most_common(1):
        nonzero_columns = [
            values for values in map(_get_finite_values, columns) if values[list(rows)].any()
        ]
        matching_totals = [
            values[list(rows)] for values in nonzero_columns if _has_totals_at(values, rows)
        ]
        is_confirmed = (
            len(matching_totals) >= max(0.6 * len(nonzero_columns), 2)
            and _count_bits(np.array(matching_totals)) > _MIN_EVIDENCE_BITS
        )
        if is_confirmed or set(rows) & set(total_rows):
            total_rows = sorted({*total_rows, *rows})
    state.drop_rows(total_rows, "totals stand there")


def _find_rows_labelled_total(state: ParseState, numeric_columns: list[Column]) -> list[int]:
    """Return the indices of the rows whose only string is a label such as "Total"."""
    string_columns = [
        column for column in islice(state.table.columns.values(), 300) if column.has_words
    ]
    labelled_rows = []
    for column in string_columns:
        for cell_index in np.flatnonzero(column.word_mask & (column.counts == 1)).tolist():
            cell = column.cells[cell_index]
            if isinstance(cell, str) and not cell[-1].isdigit() and is_total_name(cell):
                labelled_rows.append(column.find_first_row(cell_index))
    single_label_rows = [
        row
        for row in labelled_rows
        if sum(column.word_mask[column.codes[row]] for column in string_columns) == 1
    ]
    # The term "total" in a term-document matrix has ordinary counts, not the column maxima.
    return [
        row
        for row in single_label_rows
        if numeric_columns and _compute_fraction_below_maximum(row, numeric_columns) < 0.2
    ]


def _compute_fraction_below_maximum(row: int, columns: list[Column]) -> float:
    is_below = [
        column.numbers[column.codes[row]] < column.distinct_numbers[-1] for column in columns
    ]
    return float(np.mean(is_below))


def _find_total_rows(values: np.ndarray) -> tuple[int, ...]:
    """Return the indices of the apparent grand total and subtotals in one column's ``values``."""
    max_index = int(values.argmax())
    column_sum = values.sum()
    if np.isclose(2 * values[max_index], column_sum, 1e-12):
        return (max_index,)
    grand_total_rows = [max_index] if np.isclose(3 * values[max_index], column_sum, 1e-12) else []
    rows = np.delete(np.arange(len(values)), grand_total_rows)
    for order in (rows, rows[::-1]):
        ends = _find_run_ends(values[order])
        if ends:
            return tuple(sorted([*grand_total_rows, *order[ends].tolist()]))
    return ()


def _find_run_ends(values: np.ndarray) -> list[int]:
    """Return the last indices of runs that partition ``values`` and end in their sums, or []."""
    cumulative_sums = np.cumsum(values)
    # A run can end at index i if the sum of the values before the run equals required_offsets[i].
    required_offsets = cumulative_sums - 2 * values
    start = 0
    ends: list[int] = []
    while start < len(values):
        offset = cumulative_sums[start - 1] if start else 0
        for window_size in (256, len(values)):
            window = slice(start + 1, start + window_size)
            matches = np.flatnonzero((required_offsets[window] == offset) & (values[window] > 0))
            if len(matches):
                break
        else:
            return []
        # Two equal rows also form a run, so use the last match.
        ends.append(start + 1 + int(matches[-1]))
        start = ends[-1] + 1
    return ends if 1 < len(ends) <= len(values) / 3 else []


def _has_totals_at(values: np.ndarray, rows: tuple[int, ...]) -> bool:
    sum_of_totals = values[list(rows)].sum()
    sum_of_others = values.sum() - sum_of_totals
    has_grand_total = len(rows) > 2 and np.isclose(sum_of_totals, 2 * sum_of_others, 1e-12)
    return bool(has_grand_total or np.isclose(sum_of_totals, sum_of_others, 1e-12))


def exclude_total_columns(state: ParseState) -> None:
    """Exclude each column that is, in every row, the sum of two or more others."""
    columns = _select_summable_columns(state.features.values())
    if not state.has_names or len(columns) < 3 or state.roles.columns is not None:
        return
    sample_size = min(len(state.table), max(400_000 // len(columns), 10), 2000)
    rows = np.linspace(0, len(state.table) - 1, sample_size).astype(int)
    sample = np.nan_to_num([column.numbers[column.codes[rows]] for column in columns])
    is_available = np.ones(len(columns), bool)
    for index in reversed(range(min(len(columns), max(20, 10_000_000 // sample.size)))):
        column = columns[index]
        if column.name in state.roles.include or column.distinct_numbers[-1] < 2:
            continue
        is_available[index] = False
        summands, penalty_bits = _find_summands(sample[index], sample, is_available)
        has_evidence = len(summands) > 1 and (
            is_total_name(column.name)
            or _count_bits(_get_unique_row_totals(sample, index, summands))
            > _MIN_EVIDENCE_BITS + penalty_bits
        )
        if has_evidence and np.allclose(
            sum(_get_finite_values(columns[summand]) for summand in summands),
            _get_finite_values(column),
            1e-12,
        ):
            names = format_names(sorted(columns[summand].name for summand in summands), 3)
            state.exclusion_reasons[column.name] = f"it is the sum of {names}"
        else:
            is_available[index] = True


def _get_unique_row_totals(
    sample: np.ndarray, total_index: int, summands: np.ndarray
) -> np.ndarray:
    """Return the total of each unique row, since a duplicate row adds no evidence."""
    return sample[total_index, np.unique(sample[summands], axis=1, return_index=True)[1]]


def _find_summands(
    total: np.ndarray, columns: np.ndarray, is_available: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the indices of the ``columns`` that sum to ``total``, and a selection penalty in bits.

    The penalty is the number of candidates, or 0 if every available column is a summand.

    A column that exceeds the residual of ``total`` is rejected. A column that exceeds the slack,
    which is the candidates' sum minus the residual, is required. The two rules alternate, and
    least squares decides when neither applies.
    """
    selected = []
    candidates = np.flatnonzero(is_available & (columns <= total + 1e-9).all(1))
    n_candidates = len(candidates)
    residual = total
    while len(candidates):
        slack = columns[candidates].sum(0) - residual
        is_feasible = slack.min() > -1e-9
        if not is_feasible:
            break
        is_required = (columns[candidates] > slack + 1e-9).any(1)
        if not is_required.any() and len(candidates) <= min(len(residual), 200):
            is_required = np.linalg.lstsq(columns[candidates].T, residual)[0] > 0.5
        if not is_required.any():
            break
        selected += candidates[is_required].tolist()
        residual = residual - columns[candidates[is_required]].sum(0)
        candidates = candidates[~is_required & (columns[candidates] <= residual + 1e-9).all(1)]
    summands = selected if np.allclose(residual, 0) else []
    penalty_bits = n_candidates if len(summands) < is_available.sum() else 0
    return np.array(summands, int), penalty_bits
