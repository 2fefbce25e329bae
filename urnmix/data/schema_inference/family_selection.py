"""Selection of the model family from the data, where the data are unambiguous."""

import numpy as np

from urnmix.data.cells import is_number_like
from urnmix.data.dataset import Dataset
from urnmix.data.levels import find_observed_levels
from urnmix.data.schema_inference.items import (
    Items,
    reject_item_sentinels,
    reject_mismatched_columns,
)
from urnmix.errors import InvalidDataError, format_names

_MAX_LEVEL_CODE = 12  # a larger number is more probably a count than the code of a level
_MODEL_HINT = "Say which model to fit: --model bernoulli, categorical, multinomial or mixed."


def infer_model_family(dataset: Dataset) -> tuple[str, str]:
    """Return the family's command-line name and the reason, or raise if the data are ambiguous."""
    cells = dataset.matrix.data[dataset.matrix.data == dataset.matrix.data]  # without NaN
    if dataset.schema.get_column("sequence"):
        return "hmm", "since the rows are steps of sequences"
    if dataset.documents is not None:
        return "multinomial", "since the data are documents"
    if not dataset.words and (cells == 1).all():
        return "bernoulli", "since every cell is 0 or 1"
    is_tabular = dataset.schema.layout == "table"
    n_columns = dataset.shape[1]
    maxima = _compute_column_maxima(dataset)
    is_integer = (cells == np.round(cells)).all()
    if is_tabular and not is_integer and n_columns < 50 and _has_items(dataset):
        return "mixed", "since some columns are measurements and others are items"
    if not is_tabular or not is_integer or np.mean(maxima > _MAX_LEVEL_CODE) > 0.25:
        if dataset.words and n_columns == 3:
            raise InvalidDataError(
                f"If this is a long table, pass --long ROW FEATURE COUNT. Else: {_MODEL_HINT}"
            )
        if is_tabular and is_integer and n_columns < 50 and np.median(maxima) <= 7:
            large_names = format_names(np.array(dataset.features)[maxima > _MAX_LEVEL_CODE], 4)
            raise InvalidDataError(
                f"Most columns look like items, but not {large_names}. Drop those with --exclude, "
                "or make them covariates with --covariate. To model them together with the items, "
                f"pass --item NAME=normal or NAME=poisson. Otherwise: {_MODEL_HINT}"
            )
        return "multinomial", "since the cells look like counts"
    return _infer_small_integer_family(dataset, maxima)


def _compute_column_maxima(dataset: Dataset) -> np.ndarray:
    """Return the maximum of each column, or 0 for a column of mostly non-numeric levels."""
    maxima = np.zeros(dataset.shape[1])
    np.fmax.at(maxima, dataset.matrix.indices, dataset.matrix.data)
    for column_index, levels in dataset.words.items():
        if np.mean(list(map(is_number_like, levels))) < 0.5:
            maxima[column_index] = 0
    return maxima


def _infer_small_integer_family(dataset: Dataset, maxima: np.ndarray) -> tuple[str, str]:
    """Return the family and the reason for a table of mostly small integers or string levels."""
    n_rows, n_columns = dataset.shape
    levels_by_column = find_observed_levels(dataset)
    items = Items(dataset, levels_by_column)
    reject_item_sentinels(items)
    reject_mismatched_columns(items)
    non_binary_names = [
        name for name, levels in zip(dataset.features, levels_by_column) if len(levels) > 2
    ]
    if not non_binary_names:
        return "bernoulli", "since every column has at most two values"
    has_zeros = any("0" in levels for levels in levels_by_column)
    has_small_values = maxima.max() <= _MAX_LEVEL_CODE
    if has_small_values and len(non_binary_names) < n_columns / 4 and n_columns < 100:
        example_name = non_binary_names[0]
        example_levels = levels_by_column[dataset.features.index(example_name)]
        raise InvalidDataError(
            f"Most columns are binary, but not {format_names(non_binary_names)}; {example_name!r} "
            f"has the values {format_names(example_levels)}. Correct the cells, drop the column "
            "with --exclude, or pass --model categorical (CategoricalMixture)."
        )
    has_string_levels = len(dataset.words) >= n_columns / 2
    if has_small_values and (has_string_levels or not has_zeros or dataset.n_missing > n_columns):
        return "categorical", "since the columns hold a few levels each"
    is_sparse = has_zeros and dataset.matrix.nnz < n_rows * n_columns / 2
    if is_sparse and n_columns >= 50 and not dataset.words:
        return "multinomial", "since the table is wide, sparse and whole-numbered"
    raise InvalidDataError(f"The cells could be counts, or codes of answers. {_MODEL_HINT}")


def _has_items(dataset: Dataset) -> bool:
    """Return whether a column has few integer or string levels, and rows are not proportions."""
    cells = dataset.matrix.toarray()
    values_by_column = [np.unique(column[column == column]) for column in cells.T]
    has_item_column = any(
        1 < len(values) <= _MAX_LEVEL_CODE and not (values % 1).any() for values in values_by_column
    )
    return has_item_column and np.ptp(np.nansum(cells, 1)) > 0.05 * np.nanmax(cells)
