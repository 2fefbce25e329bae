"""Assigning and encoding label columns, which hold each row's group or known cluster."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.cells import format_cell, normalize_text
from urnmix.data.column import Column
from urnmix.data.dataset import Dataset, find_column
from urnmix.data.schema import Role
from urnmix.errors import InvalidArgumentError, InvalidDataError

ROLE_ARGUMENTS: dict[Role, str] = {
    "group": "groups",
    "known": "known",
    "survey weight": "survey_weights",
}


def resolve_column(
    dataset: Dataset, user_value: Any, argument: str, default_name: str
) -> tuple[Dataset, str]:
    """Return the dataset and the name of the column that ``argument`` names or supplies."""
    if isinstance(user_value, str):
        return dataset, find_column(list(dataset.other.columns), user_value)
    values = dataset.align_values(user_value, f"values of {argument}=")
    if np.ndim(values) != 1 or len(values) != len(dataset):
        raise InvalidArgumentError(
            f"{argument}= takes one column's name, or a value for each of the "
            f"{len(dataset):,} rows; it has the shape {np.shape(values)}."
        )
    name = default_name if default_name not in dataset.other else f"{default_name} (given)"
    cells = pd.Series(values).reset_index(drop=True)
    return replace(dataset, other=dataset.other.assign(**{name: cells})), name


def with_labels(dataset: Dataset, role: Role, user_value: Any) -> Dataset:
    """Assign ``role`` to ``user_value``, which is a column name or a value for each row."""
    dataset, name = resolve_column(dataset, user_value, ROLE_ARGUMENTS[role], role)
    if dataset.schema.roles.get(name, "other") not in ("other", role):
        raise InvalidArgumentError(
            f"Column {name!r} cannot serve {ROLE_ARGUMENTS[role]}=, since it is already the "
            f"{dataset.schema.roles[name]} column. Give each column one role."
        )
    return replace(dataset, schema=dataset.schema.with_role(role, [name]))


def encode_label_column(dataset: Dataset, name: str) -> tuple[np.ndarray, list[str]]:
    """Return each row's index in the sorted labels of column ``name``, and those labels.

    The index is -1 where the label is missing.
    """
    column = Column.from_series(dataset.other[name], dataset.schema.cells.non_feature_rules)
    values, words = column.encoding
    if column.distinct_spellings is not None:
        codes, unique_values = pd.factorize(column.distinct_spellings, sort=True)
        return codes[column.codes], list(unique_values)
    codes, unique_values = pd.factorize(values, sort=True)
    labels = [words[int(value) - 1] if words else format_cell(value) for value in unique_values]
    return codes[column.codes], labels


def encode_complete_labels(dataset: Dataset, name: str, noun: str) -> tuple[np.ndarray, list[str]]:
    """Return the codes and labels of column ``name``, and raise if a row has no label.

    ``noun`` names the column's role in the error message.
    """
    codes, names = encode_label_column(dataset, name)
    missing_mask = codes < 0
    if missing_mask.any():
        raise InvalidDataError(
            f"The {noun} {name!r} is missing in {missing_mask.sum():,} row(s), first in "
            f"{dataset.format_row_label(int(missing_mask.argmax()))}. Fill them in, or drop those "
            "rows with read(..., drop_incomplete=True) (--drop-incomplete)."
        )
    return codes, names


def list_group_names(dataset: Dataset) -> list[str]:
    """Return the names of the groups, or an empty list without groups."""
    if (name := dataset.schema.get_column("group")) is None:
        return []
    return encode_complete_labels(dataset, name, "group")[1]


def find_group_column(dataset: Dataset, name: str | None) -> str | None:
    """Return the column with the group role, or else the one that matches ``name``."""
    matches = (
        column
        for column in dataset.other.columns
        if name and normalize_text(column) == normalize_text(name)
    )
    return dataset.schema.get_column("group") or next(matches, None)


def find_name_indices(names: list[str], known_names: list[str]) -> np.ndarray:
    """Return the index of each name in ``known_names``, or ``len(known_names)`` if it is absent.

    An exact match takes precedence over one that ignores case and whitespace.
    """
    normalized_indices = {normalize_text(name): index for index, name in enumerate(known_names)}
    exact_indices = {name: index for index, name in enumerate(known_names)}
    indices = [
        exact_indices.get(name, normalized_indices.get(normalize_text(name), len(known_names)))
        for name in names
    ]
    return np.array(indices, int)


def encode_group_column(dataset: Dataset, name: str | None, groups: list[str]) -> np.ndarray | None:
    """Return each row's index in the training ``groups``, or None if there are no groups.

    The index ``len(groups)`` denotes a group that is missing or unseen in training.
    """
    if not groups:
        return None
    unseen_code = len(groups)
    if (column := find_group_column(dataset, name)) is None:
        return np.full(len(dataset), unseen_code)
    codes, names = encode_label_column(dataset, column)
    return np.append(find_name_indices(names, groups), unseen_code)[codes]
