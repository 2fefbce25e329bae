"""Heuristics for the first rows of a file: where the table starts, and whether it has a header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from urnmix.data.cells import (
    count_nonblank_cells,
    format_cell,
    is_blank,
    is_number,
    is_value,
    normalize_text,
    parse_cell,
)
from urnmix.data.schema_inference.names import is_document_name, is_id_name, is_unit_name
from urnmix.data.table import Row
from urnmix.data.tokenization import estimate_word_count
from urnmix.errors import InvalidDataError, format_names

_MAX_INSPECTED_COLUMNS = 300


@dataclass
class LeadingRows:
    """The first rows of a file, and the header settings inferred from them.

    Attributes
    ----------
    start : int, optional
        The index in ``rows`` of the table's first row; None if undecided.
    has_names : bool, optional
        Whether that row is a header; None if undecided.
    specified_names : set of str
        The column names that the user specified, normalized for case and spacing.
    """

    rows: list[Row]
    start: int | None
    has_names: bool | None
    specified_names: set[str]
    is_plain_text: bool = False


def skip_title_rows(head: LeadingRows) -> None:
    """Set ``head.start`` after titles, export metadata and group names, which fill few columns."""
    if head.start is not None:
        return
    rows = [(row_number, row[:_MAX_INSPECTED_COLUMNS]) for row_number, row in head.rows]
    lower_half = [row for _, row in rows[len(rows) // 2 :]]
    n_columns = len(
        {index for row in lower_half for index, cell in enumerate(row) if not is_blank(cell)}
    )
    starts = (index for index in range(len(rows) - 1) if _is_table_start(rows[index:], n_columns))
    head.start = next(starts, 0)


def _is_table_start(rows: list[Row], n_columns: int) -> bool:
    """Return whether a table of ``n_columns`` non-empty columns starts at ``rows[0]``."""
    (row_number, row), (next_row_number, next_row) = rows[:2]
    n_filled = count_nonblank_cells(row)
    precedes_blank_row = next_row_number > row_number + 1 or not count_nonblank_cells(next_row)
    if not n_filled:
        return False
    is_metadata = (
        n_columns > 1
        and n_filled <= 2
        and (format_cell(row[0]).endswith(":") or precedes_blank_row)
    )
    if n_filled >= n_columns:
        row_below = next_row if count_nonblank_cells(next_row) or len(rows) < 3 else rows[2][1]
        return not (is_metadata and _is_header_like(row_below))
    has_row_names = len(row) > 1 and is_blank(row[0]) and n_filled == n_columns - 1
    is_partial_header = (
        n_filled > n_columns / 2 and not is_metadata and not _has_header_below(rows, n_columns)
    )
    is_survey_export = any(map(is_survey_header_marker, next_row))
    return has_row_names or is_partial_header or is_survey_export or all(map(is_value, row))


def _is_header_like(row: Sequence[Any]) -> bool:
    return all(not is_value(cell) and len(str(cell)) < 25 for cell in row if not is_blank(cell))


def _has_header_below(rows: list[Row], n_columns: int) -> bool:
    """Return whether one of the next rows has ``n_columns`` distinct names, above values."""
    for (_, row), (_, next_row) in pairwise(rows[1:9]):
        if len({cell for cell in row if not is_value(cell)}) >= n_columns:
            return any(is_value(cell) and not is_blank(cell) for cell in next_row)
    return False


def is_survey_header_marker(cell: Any) -> bool:
    """Return whether ``cell`` is a marker that a survey platform writes in a second header row."""
    text = format_cell(cell)
    return text in ("Response", "Open-Ended Response") or text.startswith(('{"ImportId"', "#q2:"))


def detect_header_row(head: LeadingRows) -> None:
    """Set ``head.has_names``. The first row is data if each cell resembles the cells below it."""
    if head.has_names is not None:
        return
    start = head.start or 0
    row_number, first_row = head.rows[start]
    cells = [format_cell(cell) for cell in first_row[:_MAX_INSPECTED_COLUMNS]]
    body_rows = [row for _, row in head.rows[start + 1 :] if row != first_row]
    body_columns = [
        [format_cell(row[index]) for row in body_rows if len(row) > index]
        for index in range(len(cells))
    ]
    votes = [
        _is_similar_to_column(cell, list(filter(None, column)))
        for cell, column in zip(cells, body_columns)
    ]
    names = [normalize_text(cell) for cell in cells if cell]
    numbers = [parse_cell(cell) for cell in cells if is_number(cell)]
    if body_rows:
        is_majority_similar = 2 * votes.count(True) >= len(names)
    else:
        is_majority_similar = all(map(is_value, cells))
    has_similar_string = any(vote and not is_number(cell) for vote, cell in zip(votes, cells))
    if head.specified_names & set(names) and len(numbers) < len(names):
        is_data: bool | None = False
    elif len(cells) == 1 and not is_value(cells[0]):
        is_data = _is_document(cells[0], body_columns[0], head.is_plain_text)
    elif False in votes or not is_majority_similar:
        is_data = False
    elif has_similar_string or len(set(names)) < len(names):
        is_data = True
    else:  # distinct numbers, which may be column names
        steps = set(np.diff(numbers).tolist())
        has_index_header = len(cells) > 1 and (
            not cells[0] or is_id_name(cells[0]) or is_unit_name(cells[0])
        )
        is_evenly_spaced = len(names) > 3 and len(steps) == 1
        is_data = False if has_index_header or is_evenly_spaced else None
    if is_data is None:
        raise InvalidDataError(
            f"Row {row_number} ({format_names(filter(None, cells))}) could be column names or "
            f"data. Pass header={row_number} (--header {row_number}) if they are names, or "
            "header=False (--no-header)."
        )
    head.has_names = not is_data


def _is_similar_to_column(cell: str, cells_below: list[str]) -> bool | None:
    """Return whether ``cell`` resembles ``cells_below``, or None if that is inconclusive."""
    if not cell or not cells_below:
        return None
    if (
        np.mean([is_value(other) or normalize_text(other) in ("y", "n") for other in cells_below])
        > 0.7
    ):
        return is_value(cell) or normalize_text(cell) in map(normalize_text, cells_below)
    levels = set(map(normalize_text, cells_below))
    if normalize_text(cell) in levels:
        return True if len(levels) > 1 else None
    if np.mean(list(map(estimate_word_count, cells_below))) > 4:
        return True if estimate_word_count(cell) > 4 and not cell.endswith("?") else None
    mask_digits = partial(re.sub, r"\d+", "#")
    pattern = mask_digits(cell)
    return True if pattern != cell and pattern in map(mask_digits, cells_below) else None


def _is_document(cell: str, cells_below: list[str], is_plain_text: bool) -> bool | None:
    """Return whether the first line of a one-column file is data, or None if it is ambiguous."""
    if cell in cells_below or (estimate_word_count(cell) > 4 and not cell.endswith("?")):
        return True
    if is_document_name(cell):
        return False
    if estimate_word_count(cell) <= 1 or (not cell.isascii() and len(cell) < 5):
        if is_plain_text and np.mean([1, *map(estimate_word_count, cells_below)]) > 2:
            return None
        return False
    if not is_plain_text and (cell.istitle() or cell.endswith("?")):
        return None
    return True
