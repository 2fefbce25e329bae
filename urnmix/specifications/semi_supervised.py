"""Known labels and keywords, which assign names to some clusters."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from urnmix.data.cells import normalize_text
from urnmix.data.dataset import Dataset
from urnmix.data.labels import encode_label_column, find_name_indices
from urnmix.data.roles import as_names
from urnmix.data.text import count_words
from urnmix.errors import DataWarning, InvalidArgumentError, InvalidDataError, format_names
from urnmix.preprocessing.encoders import FeatureEncoder


def validate_keywords(keywords: Any) -> dict[str, list[str]] | None:
    """Return ``keywords`` as a JSON-serializable dict of lists, or None if it is empty."""
    if keywords is None:
        return None
    if not isinstance(keywords, Mapping) or not all(map(np.iterable, keywords.values())):
        raise InvalidArgumentError(
            "keywords= takes a dict by cluster, as in {'Iraq': ['iraq', 'troops']}."
        )
    return {str(name): as_names(words) for name, words in keywords.items()} or None


def assign_cluster_names(
    names: tuple[str, ...], k: int, required_names: list[str], source: str
) -> tuple[str, ...]:
    """Return the ``k`` cluster names after assigning each of ``required_names`` to a cluster.

    A new name replaces the default numeric name of a free cluster. ``source`` describes the origin
    of ``required_names`` in the error that is raised if too few clusters are free.
    """
    cluster_names = list(names or map(str, range(k)))
    indices = find_name_indices(required_names, cluster_names)
    new_names = [name for name, index in zip(required_names, indices) if index == k]
    # Integer names are treated as cluster indices only if all of them are valid indices.
    if not names and new_names and all(name.isdigit() for name in required_names):
        new_names = required_names
        indices = indices[:0]
    free_indices = [
        index
        for index, name in enumerate(cluster_names)
        if name == str(index) and index not in indices
    ]
    if len(new_names) > len(free_indices):
        if names:
            hint = f"Use the names {format_names(names)}, or add one."
        else:
            hint = f"Raise K to {k + len(new_names) - len(free_indices)}."
        raise InvalidArgumentError(
            f"{source} names {format_names(new_names)}, but only {len(free_indices)} of the {k} "
            f"clusters are free. {hint}"
        )
    for index, name in zip(free_indices, new_names):
        cluster_names[index] = name
    for index in free_indices[len(new_names) :]:
        if cluster_names[index] in new_names:
            cluster_names[index] += " (free)"
    return tuple(cluster_names)


def list_label_names(dataset: Dataset) -> list[str]:
    """Return the distinct known labels, without scikit-learn's -1 for an unknown label."""
    column = dataset.schema.get_column("known")
    if column is None:
        return []
    return [value for value in encode_label_column(dataset, column)[1] if value != "-1"]


def encode_known_labels(
    dataset: Dataset, names: tuple[str, ...], k: int
) -> tuple[np.ndarray | None, tuple[str, ...]]:
    """Return each row's known cluster index or -1, and ``names`` extended by the label names.

    The indices are None if ``dataset`` has no column of known labels.
    """
    column = dataset.schema.get_column("known")
    if column is None:
        return None, names
    codes, values = encode_label_column(dataset, column)
    label_names = list_label_names(dataset)
    if not label_names:
        raise InvalidDataError(
            f"Column {column!r} holds no known label. Label some rows, or omit known=."
        )
    names = assign_cluster_names(names, k, label_names, f"Column {column!r}")
    indices = np.append(find_name_indices(values, list(names)), k)
    return np.where(indices < k, indices, -1)[codes], names


def match_keywords(words: list[str], encoder: FeatureEncoder) -> dict[str, list[int]]:
    """Return the columns of each keyword, tokenized like the documents; none if any is absent."""
    columns = {normalize_text(name): column for column, name in enumerate(encoder.features)}
    columns |= {name: column for column, name in enumerate(encoder.features)}

    def match_keyword(word: str) -> list[int]:
        terms = [word if word in columns else normalize_text(word)]
        if terms[0] not in columns and encoder.schema.text:
            terms = count_words([word], encoder.schema.text, encoder.features).features
        tokens = [term for term in terms if " " not in term]
        for term in terms:
            if term in columns and term.count(" ") + 1 >= len(tokens):
                return [columns[term]]
        return [columns[token] for token in tokens] if set(tokens) <= columns.keys() else []

    return {word: match_keyword(word) for word in words}


def find_keyword_columns(
    keywords: dict[str, list[str]], encoder: FeatureEncoder
) -> dict[str, list[int]]:
    """Return each cluster's keyword columns, and report any keyword that is dropped or changed."""
    columns = {}
    for name, words in keywords.items():
        matches = match_keywords(words, encoder)
        absent = [word for word in matches if not matches[word]]
        if len(absent) == len(matches):
            raise InvalidArgumentError(
                f"No keyword of {name!r} is in the vocabulary: {format_names(absent)}. Each may be "
                "misspelt, a stop word, or in too few documents. Choose others, or lower min_df."
            )
        if absent:
            message = (
                f"The keyword(s) {format_names(absent, 20)} of {name!r} are not in the vocabulary, "
                "and were dropped. Each may be misspelt, a stop word, or in too few documents."
            )
            warnings.warn(message, DataWarning, stacklevel=5)
        for word, indices in matches.items():
            features = [encoder.features[index] for index in indices]
            if features and list(map(normalize_text, features)) != [normalize_text(word)]:
                message = (
                    f"The keyword {word!r} of {name!r} is matched as {format_names(features)}."
                )
                if len(features) > 1:
                    message += f" To match it as one phrase, pass ngrams={len(features)} to read."
                warnings.warn(message, DataWarning, stacklevel=5)
        columns[name] = sorted({index for indices in matches.values() for index in indices})
    return columns


def build_keyword_mask(
    keyword_priors: dict[str, dict[str, float]], encoder: FeatureEncoder, names: list[str]
) -> np.ndarray | None:
    """Return a mask (features, K) of each cluster's keywords, or None if there are none."""
    if not keyword_priors:
        return None
    mask = np.zeros((len(encoder.features), len(names)), bool)
    for name, word_priors in keyword_priors.items():
        mask[np.isin(encoder.features, list(word_priors)), find_name_indices([name], names)[0]] = (
            True
        )
    return mask
