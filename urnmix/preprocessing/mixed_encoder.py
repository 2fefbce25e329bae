"""The encoder of tables in which some items are counts or measurements."""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtr, pdtr

from urnmix.data.cells import is_number
from urnmix.data.dataset import Dataset, find_column
from urnmix.data.levels import encode_level_indices
from urnmix.data.missing_codes import reject_missing_codes
from urnmix.errors import InvalidDataError, format_names
from urnmix.models.families.normal import STANDARDIZED_VALUE_OFFSET
from urnmix.preprocessing.encoders import ENCODERS, CategoricalEncoder, align_features

ITEM_KINDS = ("binary", "categorical", "poisson", "normal")
NUMERIC_KINDS = ("poisson", "normal")
MAX_INFERRED_LEVELS = 12  # an integer column with more distinct values needs an explicit kind


class MixedEncoder(CategoricalEncoder):
    """The encoder of binary, categorical, Poisson and normal items.

    ``numeric`` describes the Poisson and normal items, whose ``levels`` are quartile bins.
    Descriptions and checks use those bins, and the likelihood uses the values.
    """

    kind = "mixed"

    @classmethod
    def from_items(cls, dataset: Dataset, items: dict[str, str]) -> Self:
        """Return an encoder for ``dataset``. ``items`` maps column names to explicit kinds."""
        kinds = infer_item_kinds(dataset, items)
        numeric = {
            name: _summarize_item(dataset, name, kind)
            for name, kind in kinds.items()
            if kind in NUMERIC_KINDS
        }
        discrete_dataset = dataset.select_features(
            [name for name in dataset.features if name not in numeric]
        )
        encoder = cls.from_dataset(replace(discrete_dataset, schema=dataset.schema))
        levels = dict(zip(encoder.features, encoder.levels))
        for name, kind in kinds.items():
            if kind == "binary" and len(levels[name]) > 2:
                raise InvalidDataError(
                    f"The binary item {name!r} has the values {format_names(levels[name])}. "
                    "Declare it categorical, or pass a missing-value code as missing= (--missing)."
                )
        levels |= {name: _format_bin_labels(item) for name, item in numeric.items()}
        ordered_levels = [levels[name] for name in dataset.features]
        return replace(encoder, features=dataset.features, levels=ordered_levels, numeric=numeric)

    def encode_dataset(self, dataset: Dataset) -> sparse.csr_array:
        """Return level indices, counts and offset standardized values, with -1 where missing."""
        dataset = align_features(dataset, self)
        discrete_columns = [
            column for column, name in enumerate(self.features) if name not in self.numeric
        ]
        cells = np.zeros(dataset.shape)
        if discrete_columns:
            discrete_dataset = dataset.select_features(
                [self.features[column] for column in discrete_columns]
            )
            cells[:, discrete_columns] = encode_level_indices(
                discrete_dataset, [self.levels[column] for column in discrete_columns]
            ).toarray()
        for name, item in self.numeric.items():
            values = _extract_values(dataset, name, item["kind"])
            encoded_values = _encode_values(values, item)
            if (encoded_values < 0).any():
                raise InvalidDataError(
                    f"Column {name!r} holds {np.nanmin(values):g}, which is over "
                    f"{STANDARDIZED_VALUE_OFFSET:,.0f} standard deviations below the mean. "
                    "Correct it, or pass missing= (--missing)."
                )
            cells[:, self.features.index(name)] = np.nan_to_num(encoded_values, nan=-1)
        return sparse.csr_array(cells)

    def decode_matrix(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return encoded rows with numeric items in their original units, and NaN where missing."""
        cells = matrix.toarray().astype(float)
        for name, item in self.numeric.items():
            values = cells[:, self.features.index(name)]
            values[values < 0] = np.nan
            if item["kind"] == "normal":
                values[:] = item["center"] + item["spread"] * (values - STANDARDIZED_VALUE_OFFSET)
        return sparse.csr_array(cells)

    def is_binary(self, column: int) -> bool:
        """Return whether this column is a discrete item with two levels."""
        return len(self.levels[column]) == 2 and self.features[column] not in self.numeric

    def to_bin_indices(self, matrix: sparse.csr_array) -> sparse.csr_array:
        """Return level codes for all items, with each numeric value replaced by its bin index."""
        cells = matrix.toarray()
        for name, item in self.numeric.items():
            column = self.features.index(name)
            edges = _encode_values(np.array(item["edges"]), item)
            cells[:, column] = np.where(
                cells[:, column] < 0, -1, np.searchsorted(edges, cells[:, column])
            )
        return sparse.csr_array(cells.astype(np.int32))

    @cached_property
    def names(self) -> list[str]:
        """The item name for a numeric or binary item, and "item=level" for each other level."""
        names = []
        for item, levels in zip(self.features, self.levels):
            if self._has_single_column(item, levels):
                names.append(item)
            else:
                names += [f"{item}={level}" for level in levels]
        return names

    def _has_single_column(self, item: str, levels: list[str]) -> bool:
        """Return whether ``item`` has one column of ``components``: a mean or P(1)."""
        return item in self.numeric or len(levels) == 2

    @cached_property
    def display_names(self) -> list[str]:
        """The name "item=level" of each level or quartile bin of each item."""
        return [
            f"{item}={level}"
            for item, levels in zip(self.features, self.levels)
            for level in levels
        ]

    @property
    def occurrence_names(self) -> list[str]:
        """A name for each column of a family's `occurrences`: a level or a quartile bin."""
        return self.display_names

    def compute_occurrence_probabilities(self, components: np.ndarray, sds: Any) -> np.ndarray:
        """Return the probability (..., K, columns) of each level and each quartile bin."""
        blocks: list[np.ndarray] = []
        start = 0
        normal_index = 0
        for item, levels in zip(self.features, self.levels):
            width = 1 if self._has_single_column(item, levels) else len(levels)
            parameters = components[..., start : start + width]
            start += parameters.shape[-1]
            if item not in self.numeric:
                blocks += [1 - parameters, parameters] if len(levels) == 2 else [parameters]
                continue
            edges = np.array(self.numeric[item]["edges"])
            if self.numeric[item]["kind"] == "poisson":
                cdf = pdtr(np.floor(edges), parameters)
            else:
                cdf = ndtr((edges - parameters) / sds[..., normal_index, None])
                normal_index += 1
            blocks.append(np.diff(cdf, prepend=0, append=1))
        return np.concatenate(blocks, -1)

    def describe_encoding(self) -> list[str]:
        """Return notes that list the numeric items and the binary items' levels that count as 1."""
        notes = []
        for kind in NUMERIC_KINDS:
            names = [name for name, item in self.numeric.items() if item["kind"] == kind]
            if names:
                notes.append(f"{kind.capitalize()} items: {format_names(names)}.")
        positive_levels = [
            f"{item}={levels[1]}"
            for item, levels in zip(self.features, self.levels)
            if item not in self.numeric and len(levels) == 2 and levels[1] != "1"
        ]
        if positive_levels:
            notes.append(f"Binary items show the chance of {format_names(positive_levels)}.")
        return notes


ENCODERS[MixedEncoder.kind] = MixedEncoder


def infer_item_kinds(dataset: Dataset, items: dict[str, str]) -> dict[str, str]:
    """Return each feature's kind: as in ``items``, else normal if non-integer, else categorical."""
    kinds = {find_column(dataset.features, name, "item"): kind for name, kind in items.items()}
    for column, name in enumerate(dataset.features):
        if name in kinds or column in dataset.words:
            continue
        values = np.unique(dataset.matrix[:, [column]].toarray())
        values = values[~np.isnan(values)]
        if (values % 1).any():
            kinds[name] = "normal"
        elif len(values) > MAX_INFERRED_LEVELS:
            raise InvalidDataError(
                f"Column {name!r} has {len(values):,} whole numbers. Specify whether it is "
                f"poisson, normal or categorical, as in items={{{name!r}: 'normal'}} "
                f"(--item {name}=normal), or drop it with exclude= (--exclude)."
            )
    return {name: kinds.get(name, "categorical") for name in dataset.features}


def _encode_values(values: np.ndarray, item: dict[str, Any]) -> np.ndarray:
    """Return Poisson ``values`` unchanged, and normal ones standardized and offset."""
    if item["kind"] == "poisson":
        return values
    return (values - item["center"]) / item["spread"] + STANDARDIZED_VALUE_OFFSET


def _extract_values(dataset: Dataset, name: str, kind: str) -> np.ndarray:
    """Return the numeric item ``name`` as floats, validated for ``kind``."""
    column = dataset.features.index(name)
    values = dataset.matrix[:, [column]].toarray()[:, 0].astype(float)
    words = dataset.words.get(column)
    if words:
        is_invalid = np.isin(
            values, [code for code, word in enumerate(words, 1) if not is_number(word)]
        )
        numbers = [float(word) if is_number(word) else np.nan for word in words]
        values = np.array([np.nan, *numbers])[np.nan_to_num(values).astype(int)]
    else:
        is_invalid = np.isinf(values)
    if kind == "poisson":
        is_invalid |= (
            (values < 0) | (values > 2e9) | (np.nan_to_num(values, posinf=0, neginf=0) % 1 != 0)
        )
    if is_invalid.any():
        row = np.flatnonzero(is_invalid)[0]
        cell = dataset.format_value(column, dataset.matrix[[row]][:, [column]].toarray().item())
        requirement = "whole numbers of 0 or more" if kind == "poisson" else "finite numbers"
        raise InvalidDataError(
            f"Column {name!r}, {dataset.format_row_label(row)}, holds {cell!r}, but a {kind} item "
            f"needs {requirement}. Correct the cell, or pass missing= (--missing)."
        )
    return values


def _summarize_item(dataset: Dataset, name: str, kind: str) -> dict[str, Any]:
    """Return an item's mean, standard deviation, rounding step and quartile bin edges."""
    values = _extract_values(dataset, name, kind)
    reject_missing_codes(pd.Series(values, name=name), dataset)
    is_observed = ~np.isnan(values)
    weights = None
    if dataset.weights is not None:
        is_observed &= dataset.weights > 0
        weights = dataset.weights[is_observed]
    values = values[is_observed]
    distinct_values = np.unique(values)
    if len(distinct_values) < 2:
        raise InvalidDataError(
            f"Column {name!r} has fewer than two values. Drop it with exclude= (--exclude)."
        )
    mean = np.average(values, weights=weights)
    standard_deviation = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], weights=weights, method="inverted_cdf")
    # Each edge is the midpoint between a quartile and the next distinct value.
    indices = np.unique(
        np.minimum(np.searchsorted(distinct_values, quartiles), len(distinct_values) - 2)
    )
    return {
        "kind": kind,
        "center": float(mean),
        "spread": float(standard_deviation),
        "step": float(max(np.diff(distinct_values).min(), 1e-9 * standard_deviation)),
        "edges": ((distinct_values[indices] + distinct_values[indices + 1]) / 2).tolist(),
    }


def _format_bin_labels(item: dict[str, Any]) -> list[str]:
    edges = item["edges"]
    if item["kind"] == "poisson":
        lower_bounds = [0, *(int(edge) + 1 for edge in edges)]
        upper_bounds = list(map(int, edges))
        labels = [
            str(lower) if lower == upper else f"{lower} to {upper}"
            for lower, upper in zip(lower_bounds, upper_bounds)
        ]
        return [*labels, f"{lower_bounds[-1]} or more"]
    # Use the lowest precision, from 3 significant digits, at which all edges are distinct.
    precision = next(
        digits
        for digits in range(3, 18)
        if len({f"{edge:.{digits}g}" for edge in edges}) == len(edges)
    )
    rounded_edges = [float(f"{edge:.{precision}g}") for edge in edges]
    texts = [f"{edge:.15g}" for edge in rounded_edges]
    return [f"under {texts[0]}", *map(" to ".join, pairwise(texts)), f"over {texts[-1]}"]
