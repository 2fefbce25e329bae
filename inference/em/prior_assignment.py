"""Permutations that assign fitted clusters to priors, for priors that differ between clusters."""

from itertools import combinations, permutations

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.partitions import match_clusters

_MAX_SWAPS = 30


def list_nonexchangeable_pairs(exchangeability_classes: np.ndarray) -> list[tuple[int, int]]:
    """Return the index pairs of clusters that are not exchangeable."""
    if not exchangeability_classes.any():  # the usual case, in which K may be large
        return []
    return [
        (first, second)
        for first, second in combinations(range(len(exchangeability_classes)), 2)
        if exchangeability_classes[first] != exchangeability_classes[second]
    ]


def list_alternative_orders(
    exchangeability_classes: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return cluster permutations that change the assignment of clusters to priors.

    For K ≤ 4, these cover every other assignment. For larger K, they are up to `_MAX_SWAPS` random
    transpositions.
    """
    k = len(exchangeability_classes)
    if k <= 4:
        order_by_assignment = {
            tuple(exchangeability_classes[np.argsort(order)]): np.array(order)
            for order in reversed(list(permutations(range(k))))
        }
        return [order for order in order_by_assignment.values() if (order != np.arange(k)).any()]
    orders = []
    for first, second in rng.permutation(list_nonexchangeable_pairs(exchangeability_classes))[
        :_MAX_SWAPS
    ]:
        order = np.arange(k)
        order[[first, second]] = second, first
        orders.append(order)
    return orders


def maximize_prior_assignment(bound_model: BoundModel, parameters: np.ndarray) -> np.ndarray:
    """Return the cluster permutation that maximizes the prior density of ``parameters``."""
    prior = np.broadcast_to(bound_model.family.prior, (bound_model.family.size, bound_model.k))
    weight_scores = np.outer(
        np.resize(bound_model.mixing.prior, bound_model.k),
        np.log(bound_model.get_mixing_weights(parameters)),
    )
    return match_clusters(prior.T @ bound_model.split_parameters(parameters)[1] + weight_scores)
