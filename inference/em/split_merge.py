"""Local moves that try to improve the best EM run by changing a few of its clusters."""

import math

import numpy as np
from scipy.special import softmax

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em import initialization
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.optima import is_improvement
from urnmix.inference.em.options import EMOptions, get_batch_size, is_costly
from urnmix.inference.em.prior_assignment import list_alternative_orders, maximize_prior_assignment


def run_split_merge(
    bound_model: BoundMixture,
    runs: list[Optimum],
    options: EMOptions,
    rng: np.random.Generator,
    max_failures: int | None = None,
) -> None:
    """Repeatedly remove one cluster of the best run and split another.

    Each trial that improves on the best run is appended to ``runs``. ``max_failures`` lowers the
    effort's limit on consecutive failed trials, until the first improvement.
    """
    best = max(runs, key=lambda run: run.objective)
    failure_limit = min(options.effort.split_merge_trials, max_failures or math.inf)
    failure_count = 0
    while failure_count < failure_limit and bound_model.k > 2:
        trial_count = int(min(failure_limit - failure_count, get_batch_size(bound_model)))
        proposals = _propose_split_merges(bound_model, best.parameters, trial_count, rng)
        starts = initialization.initialize_from_responsibilities(bound_model, proposals)
        trials = options.run_em_batch(bound_model, starts, True, best.objective)
        best_trial = max(trials, key=lambda run: run.objective)
        failure_count += trial_count
        if is_improvement(best_trial, best):
            best = best_trial
            failure_count = 0
            failure_limit = options.effort.split_merge_trials
            runs.append(best)


def _propose_split_merges(
    bound_model: BoundMixture, parameters: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return responsibilities (count, rows, K), each with one cluster removed and another split."""
    k, counts = bound_model.k, bound_model.counts
    log_joint = bound_model.compute_log_joint(parameters)
    # Prefer to remove a cluster whose removal lowers the log-likelihood least.
    removal_losses = counts @ -np.log1p(-np.minimum(softmax(log_joint, 1), 1 - 1e-12))
    removed_clusters = np.argsort(removal_losses)[np.minimum(rng.geometric(0.5, count), k) - 1]
    is_removed = removed_clusters[:, None, None] == np.arange(k)
    proposals = softmax(np.where(is_removed, -np.inf, log_joint), -1)
    for responsibilities, removed_cluster in zip(proposals, removed_clusters):
        source_cluster = rng.choice(k, p=normalize_weights(counts @ responsibilities))
        split_cluster(bound_model, responsibilities, source_cluster, removed_cluster, rng)
    return proposals


def search_prior_assignments(
    bound_model: BoundModel, runs: list[Optimum], options: EMOptions, rng: np.random.Generator
) -> None:
    """Run EM from permutations of the best run's clusters, and append all trials to ``runs``.

    This applies only if the clusters' priors differ. It repeats while the best run improves.
    """
    best = max(runs, key=lambda run: run.objective)
    while (
        bound_model.exchangeability_classes.any()
        and options.estimate != "ml"
        and not options.random_starts_only
    ):
        max_alternatives = 5 if is_costly(bound_model) else None
        orders = [maximize_prior_assignment(bound_model, best.parameters)]
        orders += list_alternative_orders(bound_model.exchangeability_classes, rng)[
            :max_alternatives
        ]
        starts = [bound_model.permute_clusters(best.parameters, order) for order in orders]
        trials = options.run_em_batch(bound_model, starts, loose_tolerance=True)
        runs += trials
        best_trial = max(trials, key=lambda run: run.objective)
        if not is_improvement(best_trial, best):
            return
        best = best_trial


def split_cluster(
    bound_model: BoundMixture,
    responsibilities: np.ndarray,
    source_cluster: int,
    target_cluster: int,
    rng: np.random.Generator,
) -> None:
    """Move the rows of ``source_cluster`` that resemble a random member to ``target_cluster``.

    ``responsibilities`` is modified in place.
    """
    design = bound_model.family.design
    row_probabilities = normalize_weights(responsibilities[:, source_cluster] * bound_model.counts)
    direction = 0.1 * rng.normal(size=design.shape[1])
    for row, sign in zip(rng.choice(len(row_probabilities), 2, p=row_probabilities), (1, -1)):
        entries = slice(design.indptr[row], design.indptr[row + 1])
        direction[design.indices[entries]] += sign * design.data[entries]
    projections = design @ direction
    moved_fractions = np.where(projections > row_probabilities @ projections, 0.95, 0.05)
    moved_responsibilities = responsibilities[:, source_cluster] * moved_fractions
    responsibilities[:, source_cluster] -= moved_responsibilities
    responsibilities[:, target_cluster] += moved_responsibilities


def normalize_weights(weights: np.ndarray) -> np.ndarray:
    """Return probabilities proportional to ``weights``, or uniform ones if all are 0."""
    return (weights + 1e-300) / (weights + 1e-300).sum()
