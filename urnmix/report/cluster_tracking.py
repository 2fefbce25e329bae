"""Matching of clusters between the values of K in a sweep."""

from itertools import count, pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

from urnmix.inference.partitions import build_contingency_table
from urnmix.results.cluster_result import ClusterResult

# Two clusters get one id if they have this fraction of the smaller one's rows in common.
_MIN_OVERLAP = 0.5
# A flow between two clusters is displayed if it exceeds this fraction of either one's rows.
_MIN_FLOW = 0.1


def compute_overlap(first: ClusterResult, second: ClusterResult) -> np.ndarray:
    """Return the proportion of all rows in each pair of clusters, of shape (first K, second K)."""
    first_k, second_k = len(first.names), len(second.names)
    frequency = first.model_frame.data.frequency
    table = build_contingency_table(
        first.labels, second.labels, max(first_k, second_k), frequency / frequency.sum()
    )
    return table[:first_k, :second_k]


def assign_cluster_ids(
    clusterings: dict[int, ClusterResult], reference_k: int
) -> dict[int, list[int]]:
    """Return for each K the ids of its clusters. Matching clusters at different K have one id.

    At ``reference_k`` the ids are the cluster indices.
    """
    cluster_ids = {reference_k: list(range(reference_k))}
    unused_ids = count(reference_k)
    ks = sorted(clusterings)
    reference_index = ks.index(reference_k)
    for previous_k, k in [*pairwise(ks[reference_index:]), *pairwise(ks[reference_index::-1])]:
        overlap = compute_overlap(clusterings[k], clusterings[previous_k])
        smaller_sizes = np.minimum.outer(overlap.sum(1), overlap.sum(0))
        overlap = overlap * (overlap >= _MIN_OVERLAP * smaller_sizes)
        pairs = zip(*linear_sum_assignment(overlap, maximize=True))
        matched_ids = {
            cluster: cluster_ids[previous_k][match]
            for cluster, match in pairs
            if overlap[cluster, match] > 0
        }
        cluster_ids[k] = [
            matched_ids[cluster] if cluster in matched_ids else next(unused_ids)
            for cluster in range(k)
        ]
    return cluster_ids


def compute_flows(coarse: ClusterResult, fine: ClusterResult) -> list[tuple[int, int, float]]:
    """Return (coarse cluster, fine cluster, proportion of rows) for pairs above `_MIN_FLOW`."""
    overlap = compute_overlap(coarse, fine)
    is_displayed = overlap > _MIN_FLOW * np.minimum.outer(overlap.sum(1), overlap.sum(0))
    return [
        (source, target, round(overlap[source, target], 5))
        for source, target in np.argwhere(is_displayed).tolist()
    ]
