"""Aligning two inputs by their row ids."""

from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.cells import format_cell
from urnmix.data.schema import Schema
from urnmix.errors import InvalidArgumentError, format_names


def as_ids(labels: Any) -> np.ndarray:
    """Return row ``labels`` as integers, or otherwise as strings that can be encoded in UTF-8."""
    ids = np.fromiter(labels, object) if isinstance(labels, list) else np.asarray(labels)
    if ids.dtype.kind in "iu":
        return ids
    texts = map(format_cell, np.asarray(labels, object) if ids.dtype.kind in "fM" else ids)
    escaped_texts = (
        text if text.isascii() else text.encode(errors="backslashreplace").decode()
        for text in texts
    )
    return np.fromiter(escaped_texts, object, len(ids))


def is_default_index(ids: np.ndarray) -> bool:
    """Return whether ``ids`` are the default index 0, 1, 2, ..."""
    return ids.dtype.kind in "iu" and np.array_equal(ids, np.arange(len(ids)))


def find_id_indices(requested_ids: np.ndarray, available_ids: np.ndarray) -> np.ndarray | None:
    """Return the index of each requested id in ``available_ids``.

    Unless the two arrays are equal, return None if an id is absent or ``available_ids`` repeat.
    """
    if requested_ids.dtype.kind != available_ids.dtype.kind:
        requested_ids = requested_ids.astype(str)
        available_ids = available_ids.astype(str)
    if np.array_equal(requested_ids, available_ids):
        return np.arange(len(requested_ids))
    dtype = available_ids.dtype if available_ids.dtype.kind in "iu" else object
    index = pd.Index(available_ids, dtype=dtype)
    if not index.is_unique:
        return None
    indices = index.get_indexer(requested_ids)
    return None if (indices < 0).any() else indices


def align_to_rows(
    values: Any, description: str, schema: Schema, ids: np.ndarray, index: np.ndarray | None = None
) -> Any:
    """Reorder a pandas object to match the rows with ``ids``. Return other objects unchanged.

    The ids of ``values`` are the data's id column, if it has that column, or else its index. Its
    index may also match ``index``, the index of the frame that the rows came from.
    ``description`` names the values in the error message.
    """
    if not isinstance(values, pd.Series | pd.DataFrame) or schema.positional:
        return values
    id_column = schema.get_column("id")
    if isinstance(values, pd.DataFrame) and id_column in values.columns and values.shape[1] > 1:
        values = values.set_index(id_column)
    value_ids = as_ids(values.index.to_flat_index())
    is_keyed = id_column is not None and values.index.name == id_column
    candidates = [ids] if index is None or is_keyed else [as_ids(index), ids]
    for row_ids in candidates:
        # A default index 0, 1, 2, ... identifies no rows, unless the rows have those labels too.
        if is_keyed or not is_default_index(value_ids) or id_column is None or row_ids is not ids:
            indices = find_id_indices(row_ids, value_ids)
            if indices is not None:
                return values.iloc[indices]
    if not is_keyed and (
        is_default_index(value_ids) or (is_default_index(ids) and len(value_ids) == len(ids))
    ):
        return values
    absent_ids = np.setdiff1d(ids.astype(str), value_ids.astype(str))
    cause = (
        f"lack the id(s) {format_names(absent_ids, 3)}" if len(absent_ids) else "repeat some ids"
    )
    raise InvalidArgumentError(
        f"The {description} {cause}, so they cannot be matched to the rows. Index them by the "
        "data's ids, or pass .to_numpy() if they are in the order of the rows."
    )
