"""Heuristics for the role of each column. None depends on the order of the rows or columns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum, auto

import numpy as np
import pandas as pd

from urnmix.data.cells import BOOLEAN_CODES, is_number_like, normalize_text
from urnmix.data.column import Column
from urnmix.data.dates import is_date, is_packed_date
from urnmix.data.index_alignment import is_default_index
from urnmix.data.schema_inference.items import find_negative_level
from urnmix.data.schema_inference.names import (
    is_frequency_name,
    is_id_name,
    is_label_name,
    is_role_name,
    is_taxon,
    is_text_name,
    is_unit_name,
    is_unnamed,
    is_weight_name,
    is_year_name,
)
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.data.tokenization import estimate_word_count
from urnmix.errors import InvalidDataError, format_names

STRING_COLUMN_REASON = "it holds words, while most columns hold numbers or yes/no"
_MAX_ITEM_LEVELS = 12  # the largest number of levels in a response scale
_VOCABULARY_THRESHOLD = 60  # above this column count, the names are more probably a vocabulary


class _IdEvidence(IntEnum):
    """The evidence that a column identifies the rows, strongest first."""

    NAMED_ID = auto()
    ID_LIKE_NAME = auto()
    UNIT_NAME = auto()
    UNIQUE_STRINGS = auto()
    DENSE_INTEGERS = auto()
    LARGE_INTEGERS = auto()
    UNNAMED = auto()
    ID_NAME_WITH_DUPLICATES = auto()


def _is_numeric_or_binary(column: Column) -> bool:
    """Return whether ``column`` contains numbers, yes/no or check marks, allowing for typos."""
    if not column.has_words:
        return True
    levels = column.encoding[1] if column.distinct_count <= 6 else None
    if levels:
        is_checkbox = len(levels) == 1 and column.observed_count < len(column.codes)
        if find_negative_level(levels) or is_checkbox:
            return True
        if set(map(normalize_text, levels)) == {"f", "m"}:
            return False
    return (
        column.compute_mean(
            lambda text: is_number_like(text) or normalize_text(text) in BOOLEAN_CODES
        )
        >= 0.5
    )


def _is_free_text(column: Column) -> bool:
    """Return whether ``column`` is free text. Categorical answers are short or have few levels."""
    if not column.has_words:
        return False
    has_many_levels = column.distinct_count > min(_MAX_ITEM_LEVELS, len(column.codes) / 2)
    mean_word_count = column.compute_mean(estimate_word_count)
    return mean_word_count > 20 or (
        has_many_levels and mean_word_count > 3.5 and column.compute_mean(is_taxon) < 0.5
    )


def _is_comment_column(column: Column) -> bool:
    """Return whether ``column`` is mostly missing, and otherwise has mostly unique phrases."""
    is_sparse_and_unique = (
        0.7 * column.observed_count < column.distinct_count
        and column.observed_count < len(column.codes) / 2
    )
    min_word_count = 1.5 if column.distinct_count > 2 else 3.5
    return is_sparse_and_unique and column.compute_mean(estimate_word_count) > min_word_count


def _get_distinct_numbers(column: Column) -> list[float]:
    """Return the distinct numbers in ascending order, or [] if ``column`` has strings."""
    return [] if column.has_words else column.distinct_numbers


def _compute_median_maximum(columns: dict[str, Column]) -> float:
    """Return the lower median of the column maxima."""
    maxima = sorted(
        column.distinct_numbers[-1] for column in columns.values() if column.distinct_numbers
    )
    if len(maxima) < 2:
        return 0 if len(columns) > 2 else np.inf
    return maxima[(len(maxima) - 1) // 2]


def _has_rare_maximum(column: Column, factor: int = 2) -> bool:
    """Return whether the maximum is at least ``factor`` times rarer than the mode.

    That is typical of counts, but not of labels or ids.
    """
    maximum_frequency = column.counts[column.numbers == column.distinct_numbers[-1]].sum()
    return factor * maximum_frequency <= column.counts.max()


def _is_word_count(column: Column) -> bool:
    return bool(_get_distinct_numbers(column)) and column.name.isalpha() and column.name.islower()


def _is_vocabulary_term(column: Column, columns: Iterable[Column]) -> bool:
    """Return whether a column with a name such as "group" is a term of a document-term matrix."""
    numeric_columns = [
        other for other in columns if _get_distinct_numbers(other) and other is not column
    ]
    terms = list(filter(_is_word_count, numeric_columns))
    if not _is_word_count(column) or len(terms) < max(0.8 * len(numeric_columns), 4):
        return False
    n_count_like = sum(term.distinct_numbers[0] == 0 and term.distinct_count > 2 for term in terms)
    is_larger = column.distinct_numbers[-1] > 3 * max(term.distinct_numbers[-1] for term in terms)
    has_more_values = column.distinct_count > 1.5 * max(term.distinct_count for term in terms)
    if n_count_like < len(terms) / 5 or is_larger or has_more_values:
        return False
    # In a small vocabulary, several role-like names are evidence that all of them are terms.
    n_role_like = sum(is_role_name(term.name) and _has_rare_maximum(term) for term in terms)
    if n_role_like >= 2 and len(terms) < _VOCABULARY_THRESHOLD:
        return column.distinct_count > 3 or _has_rare_maximum(column)
    return _has_rare_maximum(column, 2 if column.distinct_count > 5 else 8)


def exclude_date_columns(state: ParseState) -> None:
    """Exclude the columns of datetimes, date strings or integer dates such as 20240131."""
    for name, column in state.unconfirmed_features.items():
        numbers = _get_distinct_numbers(column)
        has_integer_dates = (
            len(numbers) > 1 and numbers[0] >= 190001 and column.compute_mean(is_packed_date) == 1
        )
        has_string_dates = column.has_words and column.compute_mean(is_date) > 0.9
        if has_integer_dates or has_string_dates or column.cells.dtype.kind == "M":
            state.exclusion_reasons[name] = "it holds dates"


def _find_id_evidence(column: Column, median_maximum: float = np.inf) -> _IdEvidence | None:
    """Return the evidence that ``column`` identifies the rows, or None if there is none."""
    name = column.name
    n_rows = len(column.codes)
    n_observed = column.observed_count
    is_unique = column.distinct_count == n_observed > n_rows / 2
    numbers = _get_distinct_numbers(column)
    if is_id_name(name) and n_observed:
        starts_at_zero = numbers[:1] == [0]
        has_many_zeros = starts_at_zero and column.counts[column.numbers == 0].sum() > n_rows / 3
        if not has_many_zeros and (column.distinct_count > 2 or (is_unique and not starts_at_zero)):
            evidence = (
                _IdEvidence.NAMED_ID if normalize_text(name) == "id" else _IdEvidence.ID_LIKE_NAME
            )
            return evidence if is_unique else _IdEvidence.ID_NAME_WITH_DUPLICATES
    if is_unnamed(name) and is_unique and n_rows > 2:
        return _IdEvidence.UNIQUE_STRINGS if column.has_words else _IdEvidence.UNNAMED
    if not is_unique or _is_free_text(column):
        return None
    if is_unit_name(name) and n_rows > (2 if column.has_words else 9):
        return _IdEvidence.UNIT_NAME
    if n_rows < 10 or any(number % 1 for number in numbers[:50]):
        return None
    if column.has_words:
        return None if _is_numeric_or_binary(column) else _IdEvidence.UNIQUE_STRINGS
    minimum, maximum = numbers[0], numbers[-1]
    span = maximum - minimum + 1
    if span == n_observed or n_observed**2 > 20 * span:  # counts this dense would have duplicates
        return _IdEvidence.DENSE_INTEGERS
    return _IdEvidence.LARGE_INTEGERS if minimum > max(20 * median_maximum, 999) else None


def _collect_id_evidence(
    columns: dict[str, Column], median_maximum: float = np.inf
) -> dict[str, _IdEvidence]:
    results = {name: _find_id_evidence(column, median_maximum) for name, column in columns.items()}
    return {name: evidence for name, evidence in results.items() if evidence is not None}


def _find_id_candidates(state: ParseState) -> dict[str, _IdEvidence]:
    """Return the id-like columns, except those that resemble the features of the table."""
    columns = state.unconfirmed_features
    candidates = _collect_id_evidence(columns, _compute_median_maximum(columns))
    string_columns = [column for column in columns.values() if not _is_numeric_or_binary(column)]
    if (
        len(string_columns) == 1
        and len(columns) > 2
        and string_columns[0].distinct_count == len(state.table) > 1
    ):
        # This case needs no minimum of 10 rows.
        candidates.setdefault(string_columns[0].name, _IdEvidence.UNIQUE_STRINGS)
    integer_names = [
        name
        for name, evidence in candidates.items()
        if evidence in (_IdEvidence.DENSE_INTEGERS, _IdEvidence.LARGE_INTEGERS)
    ]
    other_columns = [column for name, column in columns.items() if name not in candidates]
    if len(integer_names) > max(len(other_columns), 1) and not state.roles.text:
        return {
            name: evidence for name, evidence in candidates.items() if name not in integer_names
        }
    other_maximum = max(
        (
            _get_distinct_numbers(other)[-1]
            for other in other_columns
            if _get_distinct_numbers(other)
        ),
        default=0,
    )
    for name, evidence in list(candidates.items()):
        column = columns[name]
        has_duplicates = evidence == _IdEvidence.ID_NAME_WITH_DUPLICATES
        is_term = has_duplicates and _is_vocabulary_term(column, columns.values())
        is_count = (
            evidence == _IdEvidence.LARGE_INTEGERS
            and not state.roles.text
            and _is_large_count(column, other_maximum)
        )
        if is_term or is_count:
            del candidates[name]
    return candidates


def _is_large_count(column: Column, other_maximum: float) -> bool:
    """Return whether large unique integers are a feature, or raise if that is ambiguous.

    Ids are very large or have a narrow range.
    """
    minimum, maximum = column.distinct_numbers[0], column.distinct_numbers[-1]
    if minimum <= 2 * other_maximum:
        return True
    if maximum < 2 * minimum or maximum >= 10**7:
        return False
    raise InvalidDataError(
        f"Column {column.name!r} holds distinct numbers from {minimum:.0f} to {maximum:.0f}, far "
        "above the other columns. It could be a feature, or ids or a measurement. Pass include= "
        "(--include) for the first, or else id= (--id) or exclude= (--exclude)."
    )


def detect_id_columns(state: ParseState) -> None:
    """Exclude the id-like columns, and use the one with the strongest evidence as the id."""
    candidates = _find_id_candidates(state)
    roles = state.roles
    index = state.table.index
    for name, evidence in candidates.items():
        if evidence == _IdEvidence.ID_NAME_WITH_DUPLICATES:
            state.exclusion_reasons[name] = "its name suggests an identifier"
        else:
            state.exclusion_reasons[name] = "it looks like ids"
    if roles.columns is not None:  # the features are specified, but another column may be the id
        used_names = roles.non_feature_columns | set(roles.columns)
        unused_columns = {
            name: column for name, column in state.table.columns.items() if name not in used_names
        }
        candidates = {
            name: evidence
            for name, evidence in _collect_id_evidence(unused_columns).items()
            if evidence <= _IdEvidence.ID_LIKE_NAME
        }
    has_default_index = index is None or is_default_index(index)
    threshold = _IdEvidence.UNNAMED if has_default_index else _IdEvidence.ID_LIKE_NAME
    eligible_names = [
        name
        for name, evidence in candidates.items()
        if evidence <= threshold or normalize_text(name) == "id"
    ]
    if roles.id is None and eligible_names:
        id_name = min(eligible_names, key=lambda name: (candidates[name], name))
        state.roles = replace(roles, id=id_name)


def _is_feature_candidate(column: Column) -> bool:
    """Return whether the rows could be clustered by ``column`` instead of by a text column."""
    if is_label_name(column.name) or is_id_name(column.name) or column.distinct_count < 2:
        return False
    is_feature_like = _is_numeric_or_binary(column) or column.distinct_count <= _MAX_ITEM_LEVELS
    return is_feature_like and _find_id_evidence(column) is None


def detect_text_column(state: ParseState) -> None:
    """Give the text role to the one column of documents, or raise if the choice is ambiguous."""
    columns = {
        name: column
        for name, column in state.unconfirmed_features.items()
        if column.has_words or not column.observed_count
    }
    n_rows, n_columns = len(state.table), len(state.table.columns)
    if state.roles.text or (
        n_columns > _VOCABULARY_THRESHOLD and not any(map(is_text_name, columns))
    ):
        return
    mean_lengths = {
        name: column.compute_mean(estimate_word_count) for name, column in columns.items()
    }
    high_cardinality_names = [
        name
        for name, column in columns.items()
        if column.distinct_count > min(_MAX_ITEM_LEVELS, n_rows / 2)
    ]
    name_matches = [
        name
        for name in filter(is_text_name, columns)
        if n_columns <= 3 or mean_lengths[name] > 3 or name in high_cardinality_names
    ]
    free_text_names = [
        name
        for name, column in columns.items()
        if _is_free_text(column) and column.observed_count > n_rows / 2
    ]
    phrase_names = [
        name
        for name, column in columns.items()
        if 2 * column.distinct_count > n_rows and mean_lengths[name] > 1.5
    ]
    candidates = name_matches or free_text_names or phrase_names
    if not candidates:
        return
    feature_names = [
        name
        for name, column in state.features.items()
        if name not in candidates and _is_feature_candidate(column)
    ]
    if not (name_matches or free_text_names) and (len(phrase_names) > 1 or feature_names):
        return
    is_clearly_text = bool(name_matches) or max(mean_lengths[name] for name in candidates) >= 30
    if not is_clearly_text and len(feature_names) >= 8:
        return  # comments in a survey
    if len(candidates) > 1:
        raise InvalidDataError(
            f"The columns {format_names(sorted(candidates))} all hold text. Select one with text= "
            "(--text), or exclude them with exclude= (--exclude)."
        )
    text_name = candidates[0]
    n_numeric = sum(_is_numeric_or_binary(state.table.columns[name]) for name in feature_names)
    if len(feature_names) >= 8 or (
        not is_clearly_text and (n_numeric > 1 or len(feature_names) > 2)
    ):
        raise InvalidDataError(
            f"The rows could be clustered by the text in {text_name!r}, or by the columns "
            f"{format_names(feature_names, 4)}. Pass text={text_name!r} (--text) for the first, or "
            f"exclude={text_name!r} (--exclude) for the second."
        )
    state.roles = replace(state.roles, text=text_name)
    if n_columns > 2:
        state.notes.append(f"The documents are in column {text_name!r}.")


def exclude_metadata_columns(state: ParseState) -> None:
    """Exclude empty columns, years, constants that differ from the other columns, and labels."""
    columns = state.unconfirmed_features if state.has_names else {}
    n_rows = len(state.table)
    has_small_values = n_rows >= 10 and _compute_median_maximum(columns) < 1000
    has_varying_columns = (
        n_rows >= 10 and sum(column.distinct_count > 1 for column in columns.values()) >= 2
    )
    cardinalities = [len(_get_distinct_numbers(column)) for column in columns.values()]
    is_count_table = np.median(cardinalities or [0]) >= 8
    column_counts_by_value = Counter(
        number for column in columns.values() for number in column.distinct_numbers[:30]
    )
    for name, column in columns.items():
        numbers = _get_distinct_numbers(column)
        constant = numbers[0] if len(numbers) == 1 else 0
        # Ones with missing values may be a checkbox, and one of few items may be unanimous.
        is_unusual_constant = column_counts_by_value[constant] == 1 and (
            constant > 2 or (column.observed_count == n_rows >= 20 and len(columns) > 4)
        )
        if is_year_name(name):
            max_year = 2100
        elif has_small_values:
            max_year = 2040
        else:
            max_year = 0
        if not column.observed_count and (
            is_unnamed(name) or (state.from_file and has_varying_columns)
        ):
            state.exclusion_reasons[name] = "it is empty"
        elif numbers and 1800 <= numbers[0] <= numbers[-1] <= max_year:
            state.exclusion_reasons[name] = "it holds years"
        elif constant and has_varying_columns and (is_count_table or is_unusual_constant):
            state.exclusion_reasons[name] = "it has one value in every row"
        elif is_label_name(name) and _is_plausible_label(column, columns):
            state.exclusion_reasons[name] = "its name suggests a label"


def _is_plausible_label(column: Column, columns: dict[str, Column]) -> bool:
    """Return whether the values of ``column`` could be class labels.

    Among many columns the classes must be balanced, since counts have rare large values.
    """
    counts = column.counts[column.observed_mask]
    is_balanced = column.has_words or (len(counts) > 1 and counts.min() > max(counts.max() / 8, 2))
    is_plausible = is_balanced if len(columns) > _VOCABULARY_THRESHOLD else len(columns) > 2
    return is_plausible and not _is_vocabulary_term(column, columns.values())


def detect_frequency_column(state: ParseState) -> None:
    """Use a column named like a frequency as the weights, if the response patterns are unique.

    Raise if such a column could be either weights or a feature.
    """
    columns = state.unconfirmed_features
    candidates = [name for name in columns if is_frequency_name(name) or is_weight_name(name)]
    if not 2 < len(columns) <= _VOCABULARY_THRESHOLD or state.roles.weights is not None:
        return
    for name in candidates:
        numbers = _get_distinct_numbers(columns[name])
        other_columns = [
            other for other_name, other in state.features.items() if other_name != name
        ]
        other_maximum = max(max(other.distinct_numbers, default=0) for other in other_columns)
        has_only_items = (
            max(other_maximum, *(other.distinct_count for other in other_columns))
            <= _MAX_ITEM_LEVELS
        )
        is_integer = not any(number % 1 for number in numbers)
        if not numbers or (numbers[-1] <= 2 and is_integer):
            continue
        if not (has_only_items or is_weight_name(name)):
            continue
        if _is_vocabulary_term(columns[name], other_columns):
            continue
        non_feature_names = [*state.roles.covariates, *state.roles.exclude]
        key_columns = [*other_columns, *(state.table.columns[key] for key in non_feature_names)]
        patterns = pd.DataFrame(dict(enumerate(column.codes for column in key_columns)))
        has_unique_rows = not patterns.duplicated().any()
        is_larger = numbers[-1] > other_maximum
        if (
            has_only_items
            and has_unique_rows
            and is_larger
            and is_integer
            and is_frequency_name(name)
        ):
            state.roles = replace(state.roles, weights=name)
            state.warning_messages.append(
                f"Took column {name!r} as frequency weights, since each pattern has one row. "
                "If it is a feature, pass include= (--include)."
            )
            return
        if is_larger or is_weight_name(name):
            raise InvalidDataError(
                f"Column {name!r} may hold frequency weights, or be a feature. Specify which with "
                "weights= (--weights) or include= (--include). For sampling weights, pass "
                "survey_weights= (--survey-weights); to drop it, exclude= (--exclude)."
            )


def exclude_mismatched_string_columns(state: ParseState) -> None:
    """Exclude the string columns whose values differ in kind from the rest of the table."""
    features = state.features
    n_rows = len(state.table)
    string_columns = {
        name: column for name, column in features.items() if not _is_numeric_or_binary(column)
    }
    levels_by_column = {
        name: set(map(normalize_text, column.sample)) for name, column in string_columns.items()
    }
    level_counts = Counter(level for levels in levels_by_column.values() for level in levels)
    names_with_common_levels = {
        name
        for name, levels in levels_by_column.items()
        if any(level_counts[level] > 1 for level in levels)
    }
    for name in [name for name in state.unconfirmed_features if name in string_columns]:
        column = string_columns[name]
        has_disjoint_levels = name not in names_with_common_levels
        is_comment = has_disjoint_levels and _is_comment_column(column) and len(features) > 2
        if n_rows > 3 and (is_comment or _is_free_text(column)):
            state.exclusion_reasons[name] = "it holds running text"
        elif len(features) > 2 * len(string_columns) and has_disjoint_levels:
            state.exclusion_reasons[name] = STRING_COLUMN_REASON
        elif (
            column.distinct_count > max(30, n_rows / 2)
            or column.distinct_count == column.observed_count > 9
        ):
            state.exclusion_reasons[name] = "nearly every row has its own value"
        elif has_disjoint_levels and len(names_with_common_levels) >= max(5, 0.8 * len(features)):
            state.exclusion_reasons[name] = (
                "its values are unlike those that the other columns share"
            )
