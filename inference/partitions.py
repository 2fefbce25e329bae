"""Comparison of partitions, invariant to permutations of their labels."""

from itertools import permutations
from typing import NamedTuple

import numpy as np


class Recurrence(NamedTuple):
    """Measures of how well other partitions of the same rows reproduce a reference partition."""

    support: np.ndarray  # (rows,): the fraction of partitions that agree on the row's cluster
    runner_up: np.ndarray  # (rows,): the most frequent alternative cluster, or -1
    by_cluster: np.ndarray  # (K,): the mean Jaccard index; NaN for a cluster without rows
    overall: float  # `by_cluster`, averaged over the rows
    agreement: float  # the mean adjusted Rand index


def build_contingency_table(
    row_labels: np.ndarray, column_labels: np.ndarray, k: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the weighted contingency table (k, k) of two arrays of labels below ``k``."""
    cell_indices = row_labels.astype(np.int64) * k + column_labels
    return np.bincount(cell_indices, weights, k * k).reshape(k, k).astype(float)


def compute_adjusted_rand(table: np.ndarray) -> float:
    """Return the adjusted Rand index of a contingency table.

    It is 1 for identical partitions, and 0 in expectation for independent ones.
    """

    def count_pairs(counts: np.ndarray) -> float:
        return float((counts * (counts - 1)).sum() / 2)

    row_pairs = count_pairs(table.sum(1))
    column_pairs = count_pairs(table.sum(0))
    expected_pairs = row_pairs * column_pairs / max(count_pairs(table.sum(keepdims=True)), 1)
    denominator = (row_pairs + column_pairs) / 2 - expected_pairs
    return (count_pairs(table) - expected_pairs) / denominator if denominator else 1.0


def compute_max_jaccard(table: np.ndarray) -> np.ndarray:
    """Return each row cluster's maximum Jaccard index with a column cluster, or NaN if empty."""
    union = table.sum(1, keepdims=True) + table.sum(0) - table
    return np.where(table.sum(1) > 0, (table / np.maximum(union, 1)).max(1), np.nan)


def match_clusters(affinity: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """Return each row's column in the one-to-one assignment that maximizes ``affinity``.

    If ``groups`` is specified, only indices in the same group are matched.
    """
    from scipy.optimize import linear_sum_assignment  # a slow import, which EM does not need

    if groups is not None and groups.any():
        affinity = np.where(groups[:, None] == groups, affinity, -np.inf)
    return linear_sum_assignment(affinity, maximize=True)[1]


def match_clusters_in_batch(affinities: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return `match_clusters` for each of ``affinities`` (batch, K, K)."""
    if groups.any():
        affinities = np.where(groups[:, None] == groups, affinities, -np.inf)
    # Where every row prefers another column, those preferences are the best assignment.
    matches = affinities.argmax(2)
    for index in np.flatnonzero((np.sort(matches, 1) != np.arange(len(groups))).any(1)):
        matches[index] = match_clusters(affinities[index])
    return matches


def compute_recurrence(
    labels: np.ndarray, partitions: np.ndarray, k: int, weights: np.ndarray
) -> Recurrence:
    """Return the `Recurrence` of ``labels`` (rows,) in ``partitions`` (partitions, rows).

    The clusters of each partition are first matched to those of ``labels``.
    """
    tables = [build_contingency_table(partition, labels, k, weights) for partition in partitions]
    rows = np.arange(len(labels))
    votes = np.zeros((len(labels), k), np.min_scalar_type(len(partitions)))
    for partition, table in zip(partitions, tables):
        votes[rows, match_clusters(table)[partition]] += 1
    support = votes[rows, labels] / len(partitions)
    votes[rows, labels] = 0
    return Recurrence(
        support,
        np.where(support < 1, votes.argmax(1), -1),
        np.mean([compute_max_jaccard(table.T) for table in tables], 0),
        float(np.mean([_compute_mean_jaccard(table.T) for table in tables])),
        float(np.mean([compute_adjusted_rand(table) for table in tables])),
    )


def compute_pairwise_recurrence(partitions: np.ndarray, k: int, weights: np.ndarray) -> float:
    """Return the mean `Recurrence.overall` over ordered pairs of ``partitions``.

    ``partitions`` has shape (partitions, rows). The result is NaN if there are fewer than two.
    """
    tables = [
        build_contingency_table(reference, partition, k, weights)
        for reference, partition in permutations(partitions, 2)
    ]
    return float(np.mean([_compute_mean_jaccard(table) for table in tables])) if tables else np.nan


def _compute_mean_jaccard(table: np.ndarray) -> float:
    return (
        float(np.nansum(compute_max_jaccard(table) * table.sum(1)) / table.sum())
        if table.any()
        else 1.0
    )
