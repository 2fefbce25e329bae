"""Encoders, which convert training data and new rows to a matrix of counts or level codes."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy import sparse

from urnmix.data.cells import is_boolean_vocabulary, is_number, normalize_text, to_marker
from urnmix.data.dataset import Dataset
from urnmix.data.labels import list_group_names
from urnmix.data.levels import (
    MAX_LEVELS,
    build_too_many_levels_error,
    encode_level_indices,
    find_observed_levels,
    infer_level_pair,
    is_zero_one_data,
)
from urnmix.data.schema import ALL_COLUMNS, Schema
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.schema_inference.items import Items
from urnmix.data.survey_design import get_unit_names
from urnmix.errors import (
    DataWarning,
    InvalidArgumentError,
    InvalidDataError,
    format_names,
    validate_integer,
)
from urnmix.models.family import build_csr
from urnmix.preprocessing.design_matrix import infer_design_terms

type Kind = Literal["counts", "binary", "levels", "mixed"]

MAX_TOKENS = 2**31 - 1  # the limit on the total of one feature, and of one row


@dataclass(frozen=True)
class FeatureEncoder(ABC):
    """The type and levels of the features, which define how a dataset becomes a model's matrix.

    Attributes
    ----------
    features : list of str
        The columns, in the model's order.
    named : bool
        Whether the columns have names, by which the columns of new data are matched.
    levels : list of list of str
        For items, each column's values. In a binary item the second counts as 1.
    covariates : dict
        The design matrix terms of the covariates; see `infer_design_terms`.
    group_names : list of str
    numeric : dict
        The kind and summary statistics of each Poisson or normal item of a mixed table.
    unit_names : list of str
        The names of a survey's sampling units, unless they are numbered within strata.
    """

    features: list[str]
    named: bool
    levels: list[list[str]] = field(default_factory=list)
    schema: Schema = field(default_factory=Schema)
    covariates: dict[str, Any] = field(default_factory=dict)
    group_names: list[str] = field(default_factory=list)
    numeric: dict[str, dict[str, Any]] = field(default_factory=dict)
    unit_names: list[str] = field(default_factory=list)

    kind: ClassVar[Kind]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Return an encoder with the features, levels and covariate terms of ``dataset``."""
        levels = cls._infer_levels(dataset)
        apply_heuristics(Items(dataset, levels or None), "items")
        return cls(
            dataset.features,
            dataset.named,
            levels,
            dataset.schema,
            covariates=infer_design_terms(dataset),
            group_names=list_group_names(dataset),
            unit_names=get_unit_names(dataset),
        )

    @classmethod
    def _infer_levels(cls, dataset: Dataset) -> list[list[str]]:
        return []

    @abstractmethod
    def encode_dataset(self, dataset: Dataset) -> sparse.csr_array:
        """Return the matrix of counts or level codes, with columns matched by name."""

    @abstractmethod
    def count_trials(
        self, matrix: sparse.csr_array, row_weights: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return the number of trials behind each entry of ``counts`` (K, columns).

        ``row_weights`` (rows, K) is the weight of each row of ``matrix`` in each cluster.
        """

    def decode_matrix(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return encoded rows with numeric items in their original units, and other codes as is."""
        return matrix

    def is_binary(self, column: int) -> bool:
        """Return whether this column is an item that is reported by its second level only."""
        return False

    def drop_unit_names(self) -> Self:
        """Return the encoder without the names of the sampling units, which prediction ignores."""
        return replace(self, unit_names=[])

    def build_placeholder_matrix(
        self, row_count: int, column_count: int, length: Any
    ) -> sparse.csr_array:
        """Return a placeholder CSR matrix with row totals ``length``, for simulation."""
        return sparse.csr_array((row_count, column_count), dtype=np.int32)

    @property
    def names(self) -> list[str]:
        """A name for each column of ``components``."""
        return self.features

    @property
    def open_vocabulary(self) -> bool:
        """Whether new rows may lack features or have others, as documents do."""
        return self.schema.text is not None

    @property
    def display_names(self) -> list[str]:
        """The name of each column of a family's `occurrences` in printed output."""
        return self.names

    @property
    def occurrence_names(self) -> list[str]:
        """A name for each column of a family's `occurrences`."""
        return self.names

    def compute_occurrence_probabilities(self, components: np.ndarray, sds: Any) -> np.ndarray:
        """Return the probability (..., K, columns) of each column of a family's `occurrences`."""
        return components

    def compute_absence_log_probabilities(self, components: np.ndarray) -> np.ndarray:
        """Return each cluster's log probability that a feature is absent, or 0 if not modeled."""
        return np.zeros(components.shape)

    def count_unknown_words(self, dataset: Dataset) -> np.ndarray:
        """Return the number of out-of-vocabulary tokens in each document of ``dataset``."""
        if not self.schema.text or dataset.trimmed is None:
            return np.zeros(len(dataset))
        vocabulary = set(self.features)
        is_unknown = [name not in vocabulary and " " not in name for name in dataset.features]
        return dataset.trimmed + dataset.matrix @ np.array(is_unknown, float)

    def describe_encoding(self) -> list[str]:
        """Return the notes on the encoding that printed results include."""
        return []


class CountEncoder(FeatureEncoder):
    """The encoder of non-negative integer counts."""

    kind = "counts"
    open_vocabulary = True

    def encode_dataset(self, dataset: Dataset) -> sparse.csr_array:
        """Return the matrix of validated counts, with columns matched by name."""
        return _encode_counts(align_features(dataset, self))

    def count_trials(
        self, matrix: sparse.csr_array, row_weights: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return each cluster's total token count, repeated for each column."""
        return np.repeat(counts.sum(1, keepdims=True), counts.shape[1], 1)

    def build_placeholder_matrix(
        self, row_count: int, column_count: int, length: Any
    ) -> sparse.csr_array:
        """Return a placeholder CSR matrix with each row's ``length`` in its first column."""
        validate_integer("length", np.min(length), 0)
        return build_csr(
            np.broadcast_to(length, row_count),
            np.zeros(row_count),
            np.arange(row_count + 1),
            column_count,
        )


class CategoricalEncoder(FeatureEncoder):
    """The encoder of items with any number of levels."""

    kind: ClassVar[Kind] = "levels"
    _max_levels = MAX_LEVELS
    _too_many_levels_hint = f"The limit is {MAX_LEVELS}. Group its values, use a model for counts"

    @classmethod
    def _infer_levels(cls, dataset: Dataset) -> list[list[str]]:
        item_levels = cls._find_levels(dataset)
        for column, levels in enumerate(item_levels):
            if len(levels) > cls._max_levels:
                raise build_too_many_levels_error(
                    dataset, column, levels, cls._too_many_levels_hint
                )
        return [levels or ["(never answered)"] for levels in item_levels]

    _find_levels = staticmethod(find_observed_levels)

    def encode_dataset(self, dataset: Dataset) -> sparse.csr_array:
        """Return the matrix of level indices, with -1 for a missing value."""
        dataset = align_features(dataset, self)
        has_zero_one_levels = all(levels == ["0", "1"] for levels in self.levels)
        if not (has_zero_one_levels and (self.schema.text or is_zero_one_data(dataset))):
            return encode_level_indices(dataset, self.levels)
        matrix = dataset.matrix
        is_observed = matrix.data == matrix.data  # False for NaN
        codes = np.where(is_observed, np.int32(1), np.int32(-1))
        return sparse.csr_array((codes, matrix.indices, matrix.indptr), shape=matrix.shape)

    def count_trials(
        self, matrix: sparse.csr_array, row_weights: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return each cluster's weighted count of observed values of each column's item."""
        observed_counts = row_weights.sum(0)[:, None] - ((matrix < 0).T @ row_weights).T
        has_level_columns = counts.shape[1] > len(self.levels)
        repeats = [len(levels) for levels in self.levels] if has_level_columns else 1
        return np.repeat(observed_counts, repeats, 1)

    @cached_property
    def names(self) -> list[str]:
        """The name "item=level" of each level of each item."""
        return [
            f"{item}={level}"
            for item, levels in zip(self.features, self.levels)
            for level in levels
        ]


class BinaryEncoder(CategoricalEncoder):
    """The encoder of items with two levels, of which the second counts as 1.

    On text, an item is whether a word occurs.
    """

    kind = "binary"
    _max_levels = 2
    _too_many_levels_hint = (
        "A binary item has two. Use CategoricalMixture (--model categorical) for more levels, "
        "missing= (--missing) for a missing-value code, counts > 0 to model presence"
    )

    @staticmethod
    def _find_levels(dataset: Dataset) -> list[list[str]]:
        rules = dataset.schema.cells
        if dataset.schema.text or (is_zero_one_data(dataset) and not rules.positive):
            return [["0", "1"]] * len(dataset.features)
        item_levels = find_observed_levels(dataset)
        pair_counts = Counter(tuple(levels) for levels in item_levels if len(levels) == 2)
        candidate_pairs = [pair for pair, _ in pair_counts.most_common()]
        candidate_pairs += [("0", "1"), ("1", "2"), ("no", "yes")]
        item_levels = [
            levels if len(levels) > 1 else infer_level_pair(levels, candidate_pairs)
            for levels in item_levels
        ]
        for name, markers in rules.positive.items():
            matching_levels = [
                level
                for item, levels in zip(dataset.features, item_levels)
                if name in (ALL_COLUMNS, item.strip().casefold())
                for level in levels
            ]
            unknown_markers = set(markers) - {to_marker(level) for level in matching_levels}
            if unknown_markers:
                raise InvalidArgumentError(
                    f"positive= names {format_names(sorted(unknown_markers))}, but the levels "
                    f"there are {format_names(dict.fromkeys(matching_levels))}."
                )
        default_markers = rules.positive.get(ALL_COLUMNS, [])
        return [
            _order_binary_levels(
                levels, rules.positive.get(name.strip().casefold(), default_markers)
            )
            for name, levels in zip(dataset.features, item_levels)
        ]

    @cached_property
    def names(self) -> list[str]:
        """The item names."""
        return self.features

    @cached_property
    def display_names(self) -> list[str]:
        """The item names, with the level that counts as 1 unless it is a number or a Boolean."""
        return [
            item
            if is_number(levels[-1]) or is_boolean_vocabulary(levels[-1:])
            else f"{item}={levels[-1]}"
            for item, levels in zip(self.features, self.levels)
        ]

    def is_binary(self, column: int) -> bool:
        """Return whether this column has two levels, and so is reported by the second."""
        return len(self.levels[column]) == 2

    def compute_absence_log_probabilities(self, components: np.ndarray) -> np.ndarray:
        """Return each cluster's log probability of a 0 in each item."""
        return np.log(np.maximum(1 - components, 1e-300))

    def describe_encoding(self) -> list[str]:
        """Return notes on which level counts as 1."""
        items_by_level: dict[str, list[str]] = {}
        for item, levels in zip(self.features, self.levels):
            positive_level = normalize_text(levels[1]) if len(levels) > 1 else ""
            items_by_level.setdefault(positive_level, []).append(item)
        notes = []
        for level, items in list(items_by_level.items())[:8]:
            if level and (level != "1" or len(items_by_level) > 1):
                scope = "every item" if len(items_by_level) == 1 else format_names(items)
                notes.append(f"{level!r} counts as 1 in {scope}.")
        return notes


ENCODERS: dict[str, type[FeatureEncoder]] = {
    encoder_class.kind: encoder_class
    for encoder_class in (CountEncoder, BinaryEncoder, CategoricalEncoder)
}


def _order_binary_levels(levels: list[str], positive: list[str]) -> list[str]:
    """Return ``levels`` with the level that counts as 1 last."""
    if any(to_marker(level) in positive for level in levels):
        return sorted(levels, key=lambda level: to_marker(level) in positive)
    negative = None if all(map(is_number, levels)) else apply_heuristics(levels, "pair")
    return sorted(levels, key=lambda level: level != negative)


def _reject_string_cells(dataset: Dataset) -> None:
    """Raise `InvalidDataError` if a column of ``dataset`` holds a non-numeric string."""
    if not dataset.words:
        return
    matrix = dataset.matrix
    column, words = next(iter(dataset.words.items()))
    word = next(word for word in words if not is_number(word))
    entries = np.flatnonzero((matrix.indices == column) & (matrix.data == words.index(word) + 1))
    if len(entries):
        location = dataset.format_entry_location(entries[0])
    else:
        location = f"Column {dataset.features[column]!r}"
    raise InvalidDataError(
        f"{location} holds {word!r}, which is not a count. Write an integer in digits, or drop "
        "the column with exclude= (--exclude)."
    )


def _reject_invalid_counts(dataset: Dataset, invalid_entries: np.ndarray) -> None:
    """Raise `InvalidDataError` unless all ``invalid_entries`` are in entirely missing rows."""
    matrix = dataset.matrix
    missing_mask = np.isnan(matrix.data)
    row_indices = np.repeat(np.arange(len(dataset)), np.diff(matrix.indptr))
    is_blank_row = np.bincount(row_indices[missing_mask], minlength=len(dataset)) == matrix.shape[1]
    invalid_entries = invalid_entries[~is_blank_row[row_indices[invalid_entries]]]
    if not len(invalid_entries):
        return
    entry = invalid_entries[0]
    location = dataset.format_entry_location(entry)
    if missing_mask[entry]:
        raise InvalidDataError(
            f"{location} is missing. A count cannot be marginalized: write 0 if nothing was "
            "counted (not_missing='' does so for empty cells), or drop the row."
        )
    raise InvalidDataError(
        f"{location} holds {matrix.data[entry]:g}. This model needs raw counts: whole numbers "
        "from 0 to 2 billion, not proportions, tf-idf or other rescaled values."
    )


def _encode_counts(dataset: Dataset) -> sparse.csr_array:
    """Return the validated int32 matrix of ``dataset``, with zeros in entirely missing rows."""
    _reject_string_cells(dataset)
    matrix = dataset.matrix
    with np.errstate(invalid="ignore"):
        counts = matrix.data.astype(np.int32, copy=False)
    invalid_entries = np.flatnonzero((counts != matrix.data) | (counts < 0))
    if len(invalid_entries):
        _reject_invalid_counts(dataset, invalid_entries)
        counts = np.where(np.isnan(matrix.data), 0, counts)
        matrix = matrix.copy()  # eliminate_zeros modifies the index arrays
    result = sparse.csr_array((counts, matrix.indices, matrix.indptr), shape=matrix.shape)
    if len(invalid_entries):
        result.eliminate_zeros()
    max_weight = 1 if dataset.weights is None else float(dataset.weights.max())
    if counts.sum(dtype=float) * max_weight > MAX_TOKENS:
        weights = np.ones(len(dataset)) if dataset.weights is None else dataset.weights * 1.0
        if max((weights @ result).max(), (result @ np.ones(result.shape[1])).max()) > MAX_TOKENS:
            raise InvalidDataError(
                "A row or a column sums to over 2 billion, the limit. Subsample it."
            )
    return result


def align_features(dataset: Dataset, encoder: FeatureEncoder) -> Dataset:
    """Return ``dataset`` with its columns in the order of ``encoder.features``."""
    if dataset.features is encoder.features or dataset.features == encoder.features:
        return dataset
    if not (dataset.named and encoder.named):
        if len(dataset.features) != len(encoder.features):
            raise InvalidDataError(
                f"The data has {len(dataset.features):,} columns, but the model was fitted on "
                f"{len(encoder.features):,}. Pass the same columns in the same order."
            )
        return replace(dataset, features=encoder.features)
    columns_by_name = {normalize_text(name): column for column, name in enumerate(encoder.features)}
    columns_by_name |= {name: column for column, name in enumerate(encoder.features)}
    target_columns = np.array(
        [
            columns_by_name.get(name, columns_by_name.get(normalize_text(name), -1))
            for name in dataset.features
        ],
        int,
    )
    absent = [
        encoder.features[column]
        for column in np.setdiff1d(np.arange(len(encoder.features)), target_columns)
    ]
    # A word that new documents lack has a count of 0. An absent item is an error.
    are_all_absent = len(absent) == len(encoder.features)
    if absent and not encoder.schema.text and (are_all_absent or not encoder.open_vocabulary):
        raise InvalidDataError(
            f"The data lacks the column(s) {format_names(absent)}. Add them; an item that was not "
            "asked can have empty cells."
        )
    if absent and dataset.documents is None and dataset.schema.layout != "long":
        message = f"The data lacks the column(s) {format_names(absent)}, which are counted as 0."
        warnings.warn(message, DataWarning, stacklevel=5)
    matrix = dataset.matrix.tocoo()
    is_retained = target_columns[dataset.matrix.indices] >= 0
    if encoder.open_vocabulary and not is_retained.all():
        names = [name for name, column in zip(dataset.features, target_columns) if column < 0]
        warnings.warn(
            f"{np.nansum(matrix.data[~is_retained]):,.0f} counts of {len(names):,} unknown words "
            f"or features were dropped: {format_names(names)}.",
            DataWarning,
            stacklevel=5,
        )
    aligned_matrix = sparse.csr_array(
        (
            matrix.data[is_retained],
            (matrix.row[is_retained], target_columns[matrix.col[is_retained]]),
        ),
        shape=(len(dataset), len(encoder.features)),
    )
    words = {
        int(target_columns[column]): strings
        for column, strings in dataset.words.items()
        if target_columns[column] >= 0
    }
    return replace(dataset, matrix=aligned_matrix, features=encoder.features, words=words)
