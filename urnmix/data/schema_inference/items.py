"""Heuristics that run once the model determines whether the features are items or counts."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from urnmix.data.cells import BLANK_LEVEL, is_number, normalize_text, to_marker
from urnmix.data.dataset import Dataset
from urnmix.data.schema import CellRules, get_column_markers
from urnmix.data.schema_inference.names import is_remainder_name, is_taxon
from urnmix.errors import InvalidDataError, format_names

_SENTINEL_CODES = frozenset(
    [66, 77, 88, 97, 98, 99, 666, 777, 888, 997, 998, 999, 9997, 9998, 9999, 99999]
)
_CHECKED_VALUES = frozenset(["1", "x", "✓", "✔", "checked", "selected", "yes", "y", "true"])
_NEGATIVE_LEVELS = frozenset(
    "0 - no n false f nein non nee nej nei não nie нет ne falsch faux falso absent "  # noqa: SIM905
    "negative neg negativ none never off fail failed wrong against nay oppose opposed".split()
)
_NEGATION_PREFIX = r"(?:un|dis|in|im|ir|non-?|(?:not|no|non|nicht|never|do not|don't|did not) )"


class Items(NamedTuple):
    """A dataset and the levels of each feature, which are None if the features are counts."""

    dataset: Dataset
    levels: list[list[str]] | None


def find_negative_level(pair: Sequence[str]) -> str | None:
    """Return the one of two levels that clearly negates the other, or None."""
    if len(pair) != 2:
        return None
    for level, other in (pair, pair[::-1]):
        without_negation = re.sub(
            r"\b(not|nicht|no) |\b(un|dis)(?=\w{4})", "", normalize_text(level)
        )
        prefix_match = re.fullmatch(
            _NEGATION_PREFIX + re.escape(normalize_text(other)), normalize_text(level)
        )
        if level == BLANK_LEVEL or prefix_match or without_negation == normalize_text(other):
            return level
    negatives = [level for level in pair if normalize_text(level) in _NEGATIVE_LEVELS]
    return (
        negatives[0]
        if len(negatives) == 1 and set(map(normalize_text, pair)) != {"f", "m"}
        else None
    )


def _find_sentinel_candidates(values: list[float], as_items: bool) -> list[float]:
    """Return the outliers of a column's sorted distinct ``values`` that may mean "missing"."""
    if len(values) < 3 and not (len(values) == 2 and values[0] < -1):
        return []
    low_codes = [value for value in values[:4] if value < 0 and value % 1 == 0]
    remaining = values[len(low_codes) :]
    if low_codes and remaining and remaining[0] >= 0:
        is_lone_minus_one = low_codes == [-1] and remaining[-1] > 1
        distance = remaining[0] - low_codes[-1]
        is_symmetric = -low_codes[0] == remaining[-1]
        if is_lone_minus_one or distance > (2 if is_symmetric else 1):
            return low_codes
    high_codes = [
        value
        for value in values[-3:]
        if value in _SENTINEL_CODES or (as_items and value in (7, 8, 9))
    ]
    for start in range(len(high_codes)):
        remaining = values[: len(values) - len(high_codes) + start]
        if len(remaining) < 2 or high_codes[-1] != values[-1]:
            continue
        is_scale = len(remaining) == remaining[-1] - remaining[0] + 1 <= 11
        is_beyond_scale = as_items and is_scale and high_codes[start] > remaining[-1] + 1
        is_distant = high_codes[start] > 6 * remaining[-1] and (is_scale or high_codes[start] > 900)
        if is_beyond_scale or is_distant:
            return high_codes[start:]
    return []


def reject_sentinel_codes(
    values_by_column: dict[str, list[float]], rules: CellRules, n_rows: int, as_items: bool
) -> None:
    """Raise for a possible missing-value code, unless it is an ordinary value in more columns."""
    if n_rows < 10:
        return
    candidates = {
        name: _find_sentinel_candidates(values, as_items)
        for name, values in values_by_column.items()
    }
    for name, codes in candidates.items():
        for code in codes:
            flagged_names = [other for other in candidates if code in candidates[other]]
            n_ordinary = sum(
                values[0] <= code <= values[-1]
                and (code - np.sign(code) in values if as_items else code not in candidates[other])
                for other, values in values_by_column.items()
                if values and other not in flagged_names
            )
            marker = to_marker(code)
            # A negative number is more often a code, and 7 more often the maximum of a scale.
            sentinel_score = len(flagged_names) + (code < 0) - (code == 7)
            if n_ordinary < sentinel_score and marker not in get_column_markers(
                rules.not_missing, name
            ):
                raise InvalidDataError(
                    f"In {format_names(flagged_names, 3)}, the value {marker} lies apart from the "
                    "rest. It could be a code for a missing answer, or a real value. Pass "
                    f"missing={marker} (--missing={marker}) or not_missing={marker} "
                    f"(--not-missing={marker}) to read."
                )


def reject_item_sentinels(items: Items) -> None:
    """Raise for possible missing-value codes, such as 9, outside the response scale of an item."""
    dataset, levels_by_column = items
    if levels_by_column is None or all(len(levels) <= 2 for levels in levels_by_column):
        return
    values_by_column = {
        name: sorted(map(float, filter(is_number, levels)))
        for index, (name, levels) in enumerate(zip(dataset.features, levels_by_column))
        if index not in dataset.words
    }
    reject_sentinel_codes(values_by_column, dataset.schema.cells, len(dataset), as_items=True)


def reject_checkbox_items(items: Items) -> None:
    """Raise if an item has one value and many missing cells, since those may mean "no"."""
    dataset, levels = items
    matrix = dataset.matrix
    n_rows, n_columns = dataset.shape
    if levels is None or n_rows < 10 or not dataset.n_missing:
        return
    missing_rates = np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=n_columns) / n_rows
    has_no_zeros = np.bincount(matrix.indices, minlength=n_columns) == n_rows
    incomplete_indices = np.flatnonzero(
        has_no_zeros & (missing_rates > 0) & (missing_rates < 1)
    ).tolist()
    constant_indices = [
        index for index in incomplete_indices if _has_single_value(dataset, levels, index)
    ]
    baseline_rate = np.delete(missing_rates, constant_indices).max(initial=0)
    checkbox_names = [
        dataset.features[index]
        for index in constant_indices
        if missing_rates[index] > max(2 * baseline_rate, 0.1)
        or 2 * len(constant_indices) > n_columns
        or (missing_rates[index] > 0.3 and normalize_text(levels[index][-1]) in _CHECKED_VALUES)
    ]
    names = [
        name
        for name in checkbox_names
        if not get_column_markers(dataset.schema.cells.missing, name)
    ]
    if names:
        raise InvalidDataError(
            f"The column(s) {format_names(names)} have one value, and otherwise empty cells or "
            "dashes. If those mean no, as with ticked boxes, pass "
            f"not_missing={{{names[0]!r}: ''}} (--not-missing '{names[0]}=') for each, or "
            "not_missing='' for all columns; write '-' for dashes. If they are missing, pass "
            "missing='' (--missing '')."
        )


def _has_single_value(dataset: Dataset, levels: list[list[str]], column_index: int) -> bool:
    """Return whether a column without zeros is constant. A binary level may be unobserved."""
    if len(levels[column_index]) > 2:
        return False
    values = dataset.matrix.data[dataset.matrix.indices == column_index]
    return bool(np.nanmin(values) == np.nanmax(values))


def reject_mismatched_columns(items: Items) -> None:
    """Raise for a numeric column, such as an age, that differs in kind from the other features."""
    dataset, levels = items
    names = dataset.features
    n_rows, n_columns = dataset.shape
    if not dataset.inferred_features:
        return
    if n_rows < 20 or n_columns < 3:
        mismatched = []
    elif levels is None:
        mismatched = [] if dataset.words or dataset.n_missing else _find_non_count_columns(dataset)
    else:
        has_few_levels = np.median(list(map(len, levels))) <= 10
        numeric_indices = (index for index in range(n_columns) if index not in dataset.words)
        mismatched = [
            names[index] for index in numeric_indices if has_few_levels and len(levels[index]) > 20
        ]
    mismatched = mismatched or _find_non_taxon_columns(names)
    mismatched = [name for name in mismatched if name in dataset.inferred_features]
    if mismatched:
        raise InvalidDataError(
            f"The column(s) {format_names(mismatched)} are of another kind than the rest. They "
            "could be measurements or metadata, or features. Drop them with exclude= (--exclude), "
            "name them as covariates= (--covariate), or keep them with include= (--include). "
            "MixedMixture (--item NAME=normal or NAME=poisson) models numbers together with items."
        )


def _find_non_taxon_columns(names: list[str]) -> list[str]:
    """Return the names that are not taxa, if they are few and the table has taxa."""
    non_taxa = [name for name in names if not is_taxon(name) and not is_remainder_name(name)]
    is_minority = len(non_taxa) <= min(len(names) / 4, 20)
    return non_taxa if is_minority and any(map(is_taxon, names)) else []


def _find_non_count_columns(dataset: Dataset) -> list[str]:
    """Return the names of the columns whose minimum is far above the other columns' values."""
    matrix = dataset.matrix
    n_columns = dataset.shape[1]
    dense_indices = np.flatnonzero(np.bincount(matrix.indices, minlength=n_columns) == len(dataset))
    if not len(dense_indices):  # a column that contains a zero is not far from the others
        return []
    minima = matrix.min(0).toarray().ravel()
    maxima = matrix.max(0).toarray().ravel()
    is_small = maxima <= 7
    item_maximum = maxima[is_small].max() if is_small.sum() >= max(3, n_columns / 2) else np.inf
    if (
        item_maximum < np.inf
        and np.median(matrix.mean(0)[is_small] / np.maximum(maxima[is_small], 1)) > 0.3
    ):  # the small columns are items
        return [
            dataset.features[index] for index in dense_indices if minima[index] > 2 * item_maximum
        ]
    is_distant = (maxima < 2 * minima) & (minima > max(10 * np.sort(maxima)[-2], 999))
    return [dataset.features[index] for index in dense_indices if is_distant[index]]
