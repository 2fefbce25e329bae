"""Correction of label switching by linear assignment.

Clusters are matched by their component parameters, never by their mixing weights: two overlapping
clusters would otherwise be sorted by size in every draw. A weight only scales its cluster's
distance, so that a nearly empty cluster, whose parameters are noise, cannot displace a real one.
"""

import math
from collections.abc import Sequence

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.partitions import match_clusters_in_batch

_BLOCK_ELEMENTS = 2_000_000  # array elements in one block of draws
_MAX_COMPARED_DRAWS = 400


def _compute_profiles(log_parameters: np.ndarray) -> np.ndarray:
    """Return square roots of the parameters, whose Euclidean distance is the Hellinger distance."""
    return np.exp(0.5 * log_parameters)


def _compute_costs(reference: np.ndarray, profiles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return weighted squared distances, with shape (draws, reference cluster, draw's cluster)."""
    squared_norms = np.einsum("dsk,dsk->dk", profiles, profiles)[:, None]
    distances = np.square(reference).sum(0)[:, None] + squared_norms - 2 * reference.T @ profiles
    return distances * weights[:, None]


def compute_alignment(
    bound_model: BoundModel,
    parameters: np.ndarray,
    initial_reference: np.ndarray,
    max_rounds: int = 5,
) -> np.ndarray:
    """Return, for each draw, the permutation of its clusters that best matches the other draws.

    The reference is ``initial_reference`` in the first round, and then the weighted mean of the
    aligned draws, as in Stephens (2000). Only exchangeable clusters are permuted.

    Parameters
    ----------
    parameters : ndarray (draws, size, K)
    initial_reference : ndarray (size, K)

    Returns
    -------
    ndarray (draws, K)
    """
    components = bound_model.split_parameters(parameters)[1]
    weights = bound_model.get_mixing_weights(parameters)
    draw_count, size, k = components.shape
    orders = np.tile(np.arange(k), (draw_count, 1))
    block_size = max(_BLOCK_ELEMENTS // (size * k), 1)
    reference = _compute_profiles(bound_model.split_parameters(initial_reference)[1])
    if k == 1:
        return orders
    for _ in range(max_rounds):
        previous_orders = orders.copy()
        total = np.zeros((size, k))
        for start in range(0, draw_count, block_size):
            block_slice = slice(start, start + block_size)
            block = _compute_profiles(components[block_slice])
            costs = _compute_costs(reference, block, weights[block_slice])
            orders[block_slice] = match_clusters_in_batch(
                -costs, bound_model.exchangeability_classes
            )
            weighted_permutations = np.eye(k)[orders[block_slice]] * weights[block_slice, None]
            total += (block @ weighted_permutations.swapaxes(1, 2)).sum(0)
        reference = total / np.take_along_axis(weights, orders, 1).sum(0)
        if (previous_orders != orders).any(1).mean() < 0.002:
            break
    return orders


def relabel_by_weight(bound_model: BoundModel, parameters: np.ndarray, pivot: int) -> np.ndarray:
    """Relabel ``parameters`` in place, and return the permutations (draws, K) that were applied.

    The draw at index ``pivot`` is the initial reference of `compute_alignment`. The clusters are
    then sorted by decreasing mean weight.
    """
    orders = compute_alignment(bound_model, parameters, parameters[pivot])
    means = np.take_along_axis(bound_model.get_mixing_weights(parameters), orders, 1).mean(0)
    orders = orders[:, bound_model.order_by_weight(means)]
    permute_draws(bound_model, parameters, orders)
    return orders


def permute_draws(bound_model: BoundModel, parameters: np.ndarray, orders: np.ndarray) -> None:
    """Reorder the clusters of each draw of ``parameters`` by ``orders`` (draws, K), in place."""
    permuted_draws = np.flatnonzero((orders != np.arange(bound_model.k)).any(1))
    if bound_model.supports_batches and parameters.size <= _BLOCK_ELEMENTS:
        column_orders = orders[permuted_draws, None]
        parameters[permuted_draws] = np.take_along_axis(
            parameters[permuted_draws], column_orders, 2
        )
        return
    for draw in permuted_draws:
        parameters[draw] = bound_model.permute_clusters(parameters[draw], orders[draw])


def count_unvisited_modes(
    bound_model: BoundModel, draws: np.ndarray, modes: Sequence[np.ndarray]
) -> int:
    """Count the distinct ``modes`` that no draw (draws, size, K) is closer to than modes[0]."""
    if len(modes) < 2:
        return 0
    draw_count = min(_MAX_COMPARED_DRAWS, max(5 * _BLOCK_ELEMENTS // draws[0].size, 10))
    points = np.concatenate([modes, draws[:: math.ceil(len(draws) / draw_count)]])
    profiles = _compute_profiles(bound_model.split_parameters(points)[1])
    weights = bound_model.get_mixing_weights(points)

    def compute_distances(mode: int) -> np.ndarray:
        costs = _compute_costs(profiles[mode], profiles, weights)
        orders = match_clusters_in_batch(-costs, bound_model.exchangeability_classes)
        return np.take_along_axis(costs, orders[..., None], 2).sum((1, 2))

    distances_to_best = compute_distances(0)
    # Two modes are duplicates if they are no further apart than the median draw is from the best.
    radius = np.median(distances_to_best[len(modes) :])
    nearest_distances = distances_to_best[: len(modes)]
    unvisited_count = 0
    for mode in range(1, len(modes)):
        if nearest_distances[mode] > radius:
            distances = compute_distances(mode)
            if (distances > distances_to_best)[len(modes) :].all():
                unvisited_count += 1
            nearest_distances = np.minimum(nearest_distances, distances[: len(modes)])
    return unvisited_count
