"""Heuristics for rows that are not observations, and for the orientation of a table."""

import re
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from urnmix.data.cells import (
    BOOLEAN_CODES,
    count_nonblank_cells,
    format_cell,
    is_blank,
    is_number_like,
    normalize_text,
)
from urnmix.data.column import Column
from urnmix.data.index_alignment import is_default_index
from urnmix.data.schema_inference.header import is_survey_header_marker
from urnmix.data.schema_inference.names import (
    is_id_name,
    is_taxon,
    is_taxon_name,
    is_text_name,
    is_unnamed,
)
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.data.tokenization import estimate_word_count
from urnmix.errors import InvalidDataError, format_names

_MAX_INSPECTED_COLUMNS = 300


def is_document_mapping(record: dict[str, Any]) -> bool:
    """Return whether a JSON object maps ids to documents, instead of holding one row's cells."""
    has_only_strings = all(isinstance(value, str) for value in record.values())
    return has_only_strings and len(record) >= 10 and not any(map(is_text_name, record))


def _count_outlier_strings(state: ParseState) -> tuple[np.ndarray, int]:
    """Return each row's count of strings that no other row has, and the count of columns tested.

    Only numeric and categorical columns are tested.
    """
    outlier_counts = np.zeros(len(state.table), int)
    n_tested_columns = 0
    columns = list(islice(state.table.columns.values(), _MAX_INSPECTED_COLUMNS))
    levels = {
        text
        for column in columns
        if column.has_words and column.distinct_count <= 30
        for text, count in column.sample.items()
        if count > 1
    }
    for column in columns:
        is_singleton = column.word_mask & (column.counts == 1)
        n_other_cells = column.observed_count - is_singleton.sum()
        n_other_levels = column.distinct_count - is_singleton.sum()
        is_numeric = not (column.word_mask & ~is_singleton).any()
        is_categorical = 3 * n_other_levels <= n_other_cells
        if is_singleton.sum() <= 3 and n_other_cells >= 2 and (is_numeric or is_categorical):
            n_tested_columns += 1
            for cell_index in np.flatnonzero(is_singleton).tolist():
                text = format_cell(column.cells[cell_index])
                if not (
                    text in levels or is_number_like(text) or normalize_text(text) in BOOLEAN_CODES
                ):
                    outlier_counts[column.find_first_row(cell_index)] += 1
    return outlier_counts, n_tested_columns


def drop_extra_header_rows(state: ParseState) -> None:
    """Drop the rows that repeat the column names, or that contain questions, codes or units."""
    table = state.table
    if not table.named or len(table) < 2:
        return
    repeats_header = np.ones(len(table), bool)
    for column in islice(table.columns.values(), _MAX_INSPECTED_COLUMNS):
        if repeats_header.any() and not is_unnamed(column.name):
            cells = column.cells.tolist()
            equals_name = [isinstance(cell, str) and cell == column.name for cell in cells]
            repeats_header &= np.array(equals_name)[column.codes]
    is_checkbox_table = repeats_header.any() and all(
        column.distinct_count == 1 for column in table.columns.values()
    )
    if len(table.columns) > 1 and not is_checkbox_table:
        state.drop_rows(np.flatnonzero(repeats_header), "the column names stand there again")
    first_rows = [state.table.format_row(row) for row in range(min(3, len(state.table) - 1))]
    outlier_counts, n_tested_columns = _count_outlier_strings(state)
    marker_rows = [
        row for row, cells in enumerate(first_rows) if _has_survey_marker(state, row, cells)
    ]
    header_rows = list(range(max(marker_rows, default=-1) + 1))
    for row in np.flatnonzero(outlier_counts > max(n_tested_columns / 2, 1)).tolist():
        row_number = state.table.row_numbers[row]
        cells = list(filter(None, state.table.format_row(row)))
        if row in header_rows or row_number in state.keep_rows:
            continue
        has_duplicates = len(set(cells)) < len(cells)
        if row != len(header_rows) or has_duplicates or outlier_counts[row] < n_tested_columns:
            raise InvalidDataError(
                f"Row {row_number} ({format_names(cells, 3)}) is unlike every other. It could be a "
                "second header or a row of units, or an observation. Pass "
                f"skip_rows=[{row_number}] (--skip-row {row_number}) or "
                f"keep_rows=[{row_number}] (--keep-row {row_number})."
            )
        header_rows.append(row)
    for row in header_rows:
        _apply_extra_header(state, state.table.format_row(row))
    state.drop_rows(header_rows, "further headings stand there")


def _has_survey_marker(state: ParseState, row: int, cells: list[str]) -> bool:
    return any(
        is_survey_header_marker(cell) and column.counts[column.codes[row]] == 1
        for cell, column in zip(cells, state.table.columns.values())
    )


def _apply_extra_header(state: ParseState, cells: list[str]) -> None:
    """Use an extra header row as column labels, or to exclude a survey platform's metadata."""
    cells_by_column = dict(zip(state.table.columns, cells))
    if not any(cell.startswith('{"ImportId"') for cell in cells):
        state.labels |= {
            name: cell
            for name, cell in cells_by_column.items()
            if cell and not is_survey_header_marker(cell)
        }
        return
    if any('"QID' in cell for cell in cells):
        for name in [
            name for name in state.unconfirmed_features if '"QID' not in cells_by_column[name]
        ]:
            state.exclusion_reasons[name] = "it is the survey platform's record, not a question"
            if '"_recordId"' in cells_by_column[name] and state.roles.id is None:
                state.roles = replace(state.roles, id=name)


def drop_footnote_rows(state: ParseState) -> None:
    """Drop the last rows of a file if they are empty or contain only a footnote."""
    table = state.table
    n_rows = len(table)
    if not state.from_file or len(table.columns) < 2 or not n_rows:
        return
    columns = list(islice(table.columns.values(), _MAX_INSPECTED_COLUMNS))
    if count_nonblank_cells(column.cells[column.codes[-1]] for column in columns) > 1:
        return
    filled_counts = np.zeros(n_rows, np.int16)
    for column in columns:
        is_filled = np.array([not is_blank(cell) for cell in column.cells.tolist()], bool)
        filled_counts += is_filled[column.codes]
    data_rows = np.flatnonzero(filled_counts > 1)
    data_end = data_rows[-1] + 1 if len(data_rows) else n_rows
    first_column = columns[0]
    data_cells = [
        format_cell(first_column.cells[first_column.codes[row]]) for row in data_rows[-50:]
    ]
    max_word_count = max(map(estimate_word_count, data_cells), default=0)
    footnote_rows: list[int] = []
    for row in np.flatnonzero(filled_counts[data_end:])[:30] + data_end:
        text = format_cell(first_column.cells[first_column.codes[row]])
        follows_blank_row = (
            filled_counts[row - 1] == 0 or table.row_numbers[row] > table.row_numbers[row - 1] + 1
        )
        word_threshold = max_word_count if follows_blank_row else max_word_count + 1
        is_comment = estimate_word_count(text) > word_threshold or text.startswith(("#", "*"))
        if (
            max_word_count < 4
            and text
            and (is_comment or footnote_rows or re.match(r"\w+: ", text))
        ):
            footnote_rows.append(row)
    filled_counts[footnote_rows] = 0
    trailing_rows = np.arange(n_rows - np.argmax(filled_counts[::-1] > 0), n_rows)
    dropped_rows = np.union1d(footnote_rows, trailing_rows).astype(int)
    state.drop_rows(dropped_rows, "there is nothing or only a note")


def drop_empty_rows(state: ParseState) -> None:
    """Drop the rows of a file with ids that have neither an id nor any other value."""
    if not state.from_file or state.roles.id is None:
        return
    is_empty = np.ones(len(state.table), bool)
    for column in (state.table.columns[state.roles.id], *state.table.columns.values()):
        is_empty &= ~column.observed_mask[column.codes]
        if not is_empty.any():
            return
    state.drop_rows(np.flatnonzero(is_empty), "there is no id and no cell")


def detect_transposed_table(state: ParseState) -> None:
    """Set ``state.transpose`` if the rows are named as taxa and the other columns are numeric."""
    columns = state.table.columns
    if state.transpose is not None or not state.table.named or state.roles.text:
        return
    label_columns = [
        column for column in columns.values() if column.has_words or is_taxon_name(column.name)
    ]
    taxon_column_flags = (
        is_taxon_name(column.name) or column.compute_mean(is_taxon) > 0.9
        for column in label_columns
        if column.distinct_count == len(state.table)
    )
    index: Any = [] if state.table.index is None else state.table.index[:200]
    has_taxon_index = len(index) > 1 and all(is_taxon(str(label)) for label in index)
    has_few_label_columns = len(label_columns) <= min(10, len(columns) - 2)
    if has_few_label_columns and (has_taxon_index or any(taxon_column_flags)):
        state.transpose = True
        state.warning_messages.append(
            "The rows are named as taxa, so the columns were taken as the samples to cluster. "
            "To cluster the taxa, pass transpose=False (--no-transpose)."
        )


def find_feature_name_column(state: ParseState) -> tuple[str | None, list[str]]:
    """Return the column of feature names and the annotation columns of a table to transpose.

    The first is None if the index names the features, or if the table is a bare list of rows.
    """
    columns = state.table.columns
    index = state.table.index
    if not state.table.named and not state.from_file:
        return None, []
    string_names = [
        name
        for name, column in columns.items()
        if column.has_words and column.compute_mean(is_number_like) < 0.5
    ]
    unique_names = [
        name for name, column in columns.items() if column.distinct_count == len(state.table)
    ]
    id_names = [
        name for name in unique_names if is_id_name(name) or is_unnamed(name) or is_taxon_name(name)
    ]
    id_names.sort(key=lambda name: ("tax" in normalize_text(name), not is_id_name(name)))
    unique_string_names = [name for name in string_names if name in unique_names]
    key = next(iter([*id_names, *unique_string_names, *columns]))
    has_label_index = index is not None and not is_default_index(index)
    annotation_names = [name for name in string_names if has_label_index or name != key]
    if len(annotation_names) >= len(columns) - len(string_names):
        annotation_names = []
    annotation_names += [
        name
        for name in columns
        if is_taxon_name(name) and name != key and name not in annotation_names
    ]
    proportion_names = [name for name, column in columns.items() if _is_proportion_column(column)]
    # Proportions are annotations only if each such column can be paired with a column of counts.
    if 2 * len(proportion_names) <= len(columns) - len({key, *annotation_names}):
        annotation_names += proportion_names
    return (None if has_label_index else key), annotation_names


def _is_proportion_column(column: Column) -> bool:
    """Return whether ``column`` contains fractions that sum to 1 or to 100."""
    has_fractions = not column.has_words and any(number % 1 for number in column.distinct_numbers)
    return has_fractions and bool(np.isclose(column.total, [1, 100], rtol=0.01).any())
