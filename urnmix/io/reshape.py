"""Pivoting of long tables, transposition of tables, and selection of a matrix's features."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.cells import format_cell
from urnmix.data.dataset import Dataset, find_column, from_matrix
from urnmix.data.index_alignment import as_ids, is_default_index
from urnmix.data.roles import Roles
from urnmix.data.schema import Schema
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.data.table import Table
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names
from urnmix.io.tables import reject_duplicate_names, reject_repeated_columns


def pivot_long_table(table: Table, names: list[str]) -> Dataset:
    """Sum a long table into a count matrix.

    ``names`` are the columns (row, feature, count), or (row, feature) if each line is one token.
    """
    if len(names) not in (2, 3):
        raise InvalidArgumentError(
            "long= takes the columns for row, feature and count; count is optional."
        )
    names = [find_column(list(table.columns), name) for name in names]
    unique_values = {name: as_ids(table.columns[name].cells) for name in names}
    blank_mask = np.array(
        [(unique_values[name] == "")[table.columns[name].codes] for name in names]
    )
    nonblank_rows = np.flatnonzero(~blank_mask.all(0))
    blank_cells = np.argwhere(blank_mask[:, nonblank_rows])
    if len(blank_cells):
        name_index, row_index = blank_cells[0]
        number = table.row_numbers[nonblank_rows[row_index]]
        raise InvalidDataError(
            f"Column {names[name_index]!r}, row {number}, is empty. Fill or drop the row."
        )
    key_columns = (
        unique_values[name].astype(str).astype(object)[table.columns[name].codes[nonblank_rows]]
        for name in names[:2]
    )
    (row_indices, ids), (column_indices, features) = map(pd.factorize, key_columns)
    count_column = table.columns[names[-1]]
    if len(names) == 3:
        counts = count_column.numbers[count_column.codes[nonblank_rows]]
    else:
        counts = np.ones(len(nonblank_rows))
    invalid_rows = nonblank_rows[~(counts >= 0) | (counts != np.round(counts))]
    if len(invalid_rows):
        invalid_cell = count_column.cells[count_column.codes[invalid_rows[0]]]
        raise InvalidDataError(
            f"Column {count_column.name!r}, row {table.row_numbers[invalid_rows[0]]}, holds "
            f"{format_names([invalid_cell])}. A long table needs counts: whole numbers "
            "of 0 or more."
        )
    matrix = sparse.coo_array(
        (counts, (row_indices, column_indices)), shape=(len(ids), len(features))
    )
    dataset = from_matrix(matrix, list(features), np.asarray(ids, object))
    return replace(dataset, schema=Schema(layout="long", long=names))


def transpose_table(state: ParseState, dropped_columns: list[str]) -> list[str]:
    """Transpose ``state.table`` in place, and return the names of the columns that were dropped.

    These are ``dropped_columns``, the excluded columns, and those that describe the features.
    """
    table, roles = state.table, state.roles
    key_column, annotation_columns = apply_heuristics(state, "turning")
    if roles.id in table.columns:
        key_column = roles.id
    annotation_columns = [name for name in annotation_columns if name != key_column]
    names_to_drop = {*dropped_columns, *roles.exclude, *annotation_columns}
    dropped_columns = [name for name in table.columns if name in names_to_drop]
    row_labels = table.row_numbers - 1 if table.index is None else table.index
    keys = row_labels if key_column is None else table.columns[key_column].to_series()
    features = as_ids(keys).astype(str).tolist()
    if annotation_columns:
        descriptions = table.columns[annotation_columns[0]].to_series()
        state.labels |= dict(zip(features, map(format_cell, descriptions)))
        state.notes.append(
            f"The column(s) {format_names(annotation_columns)} describe the features."
        )
    retained_columns = [
        name for name in table.columns if name != key_column and name not in dropped_columns
    ]
    reject_repeated_columns(table, retained_columns)
    has_names = key_column is not None or not is_default_index(np.asarray(row_labels))
    state.table = replace(table.transpose_columns(retained_columns, features), named=has_names)
    exclude = [name for name in roles.exclude if name not in dropped_columns]
    state.roles = replace(roles, exclude=exclude, id=None if roles.id == key_column else roles.id)
    return dropped_columns


def select_features(dataset: Dataset, roles: Roles) -> Dataset:
    """Apply ``roles.columns`` and ``roles.exclude`` to a matrix; raise for any other role."""
    reject_duplicate_names(dataset.features)
    for role in ("text", "id", "weights", "covariates", "sequence", "time", "labels"):
        if getattr(roles, role):
            argument = "groups, known or survey_weights" if role == "labels" else role
            raise InvalidArgumentError(
                f"{argument}={format_names(np.atleast_1d(getattr(roles, role)))} names a column, "
                "but this data is a matrix that contains only features. Read a table that has the "
                "column."
            )
    if roles.columns is None and not roles.exclude:
        return dataset
    roles = roles.resolve_names(dataset.features)
    excluded_names = set(roles.exclude)
    return dataset.select_features(
        [name for name in roles.columns or dataset.features if name not in excluded_names]
    )
