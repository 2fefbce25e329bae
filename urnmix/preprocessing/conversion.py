"""Conversion of the ``data`` argument of public functions to a `Dataset`."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.data.column import encode_series
from urnmix.data.covariates import with_covariates
from urnmix.data.dataset import Dataset, to_canonical_csr
from urnmix.data.frequency_weights import reject_expansion_weights, with_weights
from urnmix.data.text import count_words
from urnmix.errors import InvalidArgumentError
from urnmix.io.shards import as_shards
from urnmix.io.sources import read
from urnmix.preprocessing.encoders import FeatureEncoder


def as_dataset(
    data: Any, weights: Any = None, covariates: Any = None, like: FeatureEncoder | None = None
) -> Dataset:
    """Convert any supported ``data`` to a `Dataset`, matching the encoder ``like`` if it is set."""
    if isinstance(data, str | bytes | os.PathLike):
        raise InvalidArgumentError(
            "The data is a single string. For a file, pass urnmix.read(path); for one document, "
            "pass a list that contains it."
        )
    if (shards := as_shards(data)) is not None:
        data = shards.load_dataset()
    if not isinstance(data, Dataset):
        return read(
            data, weights=weights, covariates=() if covariates is None else covariates, like=like
        )
    if covariates is not None and len(covariates):
        data = with_covariates(data, covariates)
    if like and like.kind == "mixed":
        data = with_features(data, [name for name in like.features if name in data.other])
    if like and like.schema.text and data.documents and data.features != like.features:
        word_counts = count_words(data.documents, like.schema.text, like.features)
        data = replace(
            data,
            matrix=word_counts.matrix,
            features=word_counts.features,
            trimmed=word_counts.trimmed,
        )
    if weights is not None:
        data = with_weights(data, weights)
        reject_expansion_weights(data)
    return data


def with_features(dataset: Dataset, names: list[str]) -> Dataset:
    """Return ``dataset`` with the columns ``names`` moved from its metadata to its features."""
    names = [name for name in dict.fromkeys(names) if name not in dataset.features]
    if not names:
        return dataset
    columns = [encode_series(dataset.other[name], dataset.schema.cells) for name in names]
    added_matrix = to_canonical_csr(np.column_stack([values for values, _ in columns]))
    added_levels = {
        index: levels for index, (_, levels) in enumerate(columns, len(dataset.features)) if levels
    }
    roles = {name: role for name, role in dataset.schema.roles.items() if name not in names}
    return replace(
        dataset,
        matrix=sparse.hstack([dataset.matrix, added_matrix], "csr"),
        features=[*dataset.features, *names],
        words=dataset.words | added_levels,
        other=dataset.other.drop(columns=names),
        schema=replace(dataset.schema, roles=roles),
    )
