"""Priors that a user states by feature and by cluster."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.dataset import find_column
from urnmix.data.labels import find_name_indices
from urnmix.errors import InvalidArgumentError, build_not_found_error, format_names, validate_number
from urnmix.preprocessing.encoders import FeatureEncoder

type UserPrior = dict[str, Any]

_NUMBER_NAME = "Each number in prior="
_NUMERIC_FORMS = {
    "poisson": "a pair (shape, rate), for a Gamma prior on its mean",
    "normal": "a pair (mean, weight): its prior mean, and that mean's weight in observations",
}


def validate_prior(prior: Any, allows_negative: bool = False) -> UserPrior | None:
    """Return ``prior=`` in types that JSON can hold. Its names are checked against data later."""
    minimum = -1e6 if allows_negative else 1e-6

    def convert_value(value: Any) -> Any:
        if isinstance(value, Mapping | pd.Series):
            return {str(key): convert_value(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple) or np.ndim(value) == 1:
            return [validate_number(_NUMBER_NAME, entry, minimum) for entry in list(value)]
        return validate_number(_NUMBER_NAME, value)

    if prior is None:
        return None
    if not isinstance(prior, Mapping | pd.Series):
        raise InvalidArgumentError(
            "prior= takes a dict by feature, as in {'stool': {'ill': (4, 13)}}."
        )
    return convert_value(prior) or None


def validate_weight_prior(concentration: Any, names: list[str]) -> float | tuple[float, ...]:
    """Return ``weight_concentration`` as one number, or as one for each cluster in order."""
    if isinstance(concentration, Mapping | pd.Series):
        values = {_find_cluster(str(name), names): value for name, value in concentration.items()}
        concentration = [values.get(cluster, 1.0) for cluster in range(len(names))]
    if not isinstance(concentration, list | tuple) and np.ndim(concentration) == 0:
        return validate_number("weight_concentration", concentration)
    if len(concentration) != len(names):
        raise InvalidArgumentError(
            f"weight_concentration needs one number, or {len(names)}: one a cluster."
        )
    return tuple(validate_number("weight_concentration", value) for value in concentration)


def resolve_level_priors(
    prior: UserPrior | None, encoder: FeatureEncoder, names: list[str]
) -> UserPrior | None:
    """Replace each dict by level with a list, so that every remaining outer dict is by cluster."""
    if prior is None:
        return None
    resolved = dict(prior)
    for feature, value in prior.items():
        column = _find_feature(feature, encoder)
        levels = encoder.levels[column] if encoder.levels else []
        if isinstance(value, dict) and set(value) == set(levels) != set(names):
            values = [value[level] for level in levels]
            resolved[feature] = values[::-1] if encoder.is_binary(column) else values
    return resolved


def find_prior_clusters(prior: UserPrior | None, names: list[str]) -> set[int]:
    """Return the indices of the clusters for which ``prior`` has an entry of their own."""
    return {
        _find_cluster(name, names)
        for value in (prior or {}).values()
        if _is_by_cluster(value, names)
        for name in value
    }


def rekey_prior_clusters(prior: UserPrior | None, names: list[str]) -> UserPrior | None:
    """Return ``prior`` with each cluster given by its name in ``names``, and not by its number."""
    if prior is None:
        return None
    rekeyed = dict(prior)
    for feature, value in prior.items():
        if _is_by_cluster(value, names):
            rekeyed[feature] = {names[_find_cluster(key, names)]: value[key] for key in value}
    return rekeyed


def build_prior_table(
    prior: UserPrior | None,
    keyword_priors: dict[str, dict[str, float]],
    encoder: FeatureEncoder,
    names: list[str],
) -> np.ndarray:
    """Return the stated priors with a row for each word or level, and 0 where none is stated.

    The table has one column if all clusters have the same priors. See `build_numeric_priors` for
    Poisson and normal items, whose rows here are 0.
    """
    level_counts = list(map(len, encoder.levels)) or [1] * len(encoder.features)
    starts = np.cumsum([0, *level_counts])
    table = np.zeros((starts[-1], len(names) if prior or keyword_priors else 1))
    for name, word_priors in keyword_priors.items():
        columns = np.array([encoder.features.index(word) for word in word_priors], int)
        rows = starts[columns + 1] - 1  # the last level of a binary item is its 1
        table[rows, find_name_indices([name], names)[0]] = list(word_priors.values())
    for column, cluster, value in _iter_entries(prior, encoder, names):
        if encoder.features[column] not in encoder.numeric:
            table[starts[column] : starts[column + 1], cluster] = _order_levels(
                value, column, encoder
            )
    return _drop_equal_columns(table)


def build_numeric_priors(
    prior: UserPrior | None, encoder: FeatureEncoder, names: list[str], columns: list[int]
) -> np.ndarray:
    """Return the pairs stated for the numeric items ``columns``, or NaN, as (2, items, 1 or K)."""
    pairs = np.full((2, len(columns), len(names)), np.nan)
    for column, cluster, value in _iter_entries(prior, encoder, names):
        if column not in columns:
            continue
        feature = encoder.features[column]
        kind = encoder.numeric[feature]["kind"]
        is_pair = isinstance(value, list) and len(value) == 2
        if not is_pair or value[1] <= 0 or (kind == "poisson" and value[0] <= 0):
            raise InvalidArgumentError(
                f"In prior=, {feature!r} needs {_NUMERIC_FORMS[kind]}; it has {value}."
            )
        pairs[:, columns.index(column), cluster] = value
    return _drop_equal_columns(pairs)


def _drop_equal_columns(table: np.ndarray) -> np.ndarray:
    first = table[..., :1]
    is_shared = np.array_equal(table, np.broadcast_to(first, table.shape), equal_nan=True)
    return first if is_shared else table


def _is_by_cluster(value: Any, names: list[str]) -> bool:
    return isinstance(value, dict) and set(value) <= {*names, *map(str, range(len(names)))}


def _find_cluster(name: str, names: list[str]) -> int:
    if name in names:
        return names.index(name)
    if name.isdigit() and int(name) < len(names):
        return int(name)
    raise build_not_found_error("cluster", name, names)


def _find_feature(name: str, encoder: FeatureEncoder) -> int:
    return encoder.features.index(find_column(encoder.features, name, "feature"))


def _iter_entries(
    prior: UserPrior | None, encoder: FeatureEncoder, names: list[str]
) -> Iterator[tuple[int, int, Any]]:
    """Yield the feature's column, the cluster and the value of each entry of ``prior``."""
    for feature, value in (resolve_level_priors(prior, encoder, names) or {}).items():
        column = _find_feature(feature, encoder)
        by_cluster = value if isinstance(value, dict) else dict.fromkeys(names, value)
        for name, cluster_value in by_cluster.items():
            yield column, _find_cluster(name, names), cluster_value


def _order_levels(value: Any, column: int, encoder: FeatureEncoder) -> Any:
    """Return one cluster's numbers for one feature, in the order of the feature's levels."""
    if isinstance(value, float):
        return value
    levels = encoder.levels[column] if encoder.levels else []
    numbers = value
    if isinstance(value, dict) and set(value) == set(levels):
        numbers = [value[level] for level in levels]
    elif isinstance(value, list) and encoder.is_binary(column):
        numbers = value[::-1]  # Beta(a, b) gives a to the second level
    is_complete = isinstance(numbers, list) and len(numbers) == len(levels)
    if is_complete and all(isinstance(number, float) and number > 0 for number in numbers):
        return numbers
    if not levels:
        form = "one number"
    elif encoder.is_binary(column):
        form = "a pair (a, b), for a Beta prior on the chance of a 1"
    else:
        form = f"one number, or one for each of its levels {format_names(levels)}"
    feature = encoder.features[column]
    raise InvalidArgumentError(f"In prior=, {feature!r} needs {form}; it has {value}.")
