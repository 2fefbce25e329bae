"""The posterior of K under a mixture of finite mixtures (Miller and Harrison, 2018).

The collapsed sampler runs on ``max_k`` clusters, most of them empty. Marginalizing K gives a prior
on partitions in which only the weight of a new cluster depends on the number of occupied clusters.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from urnmix.inference.bound_mixture import ConjugateMixture, estimate_sweep_cost
from urnmix.inference.collapsed import gibbs
from urnmix.inference.collapsed.chain_state import (
    build_partition_prior,
    compute_level_counts,
    start_chain,
)
from urnmix.inference.collapsed.marginal_likelihood import optimize_pooled_concentration
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.collapsed.transition_kernels import Chain, PartitionPrior
from urnmix.inference.parallel import executor, progress
from urnmix.inference.unique_rows import expand_counts
from urnmix.models.families.conjugate import ConjugateFamily

_SPLIT_OR_MERGE_ONLY = (1.0, 0.0, 0.0)
_CALL_COST = 50_000


class ClusterCountPrior(NamedTuple):
    """A prior on partitions, and P(K | t occupied clusters) with shape (max_k + 1, max_k)."""

    partition_prior: PartitionPrior
    conditional_k_probabilities: np.ndarray


def build_finite_mixture_prior(
    k_prior: np.ndarray, concentration: float, observation_count: int
) -> ClusterCountPrior:
    """Return the prior with K ~ ``k_prior`` on 1..max_k and weights ~ Dirichlet(concentration).

    The last entry of ``k_prior`` must be positive.
    """
    k = np.arange(1, len(k_prior) + 1)
    occupied_counts = np.arange(len(k_prior) + 1)[:, None]
    with np.errstate(divide="ignore"):
        log_terms = (
            np.log(k_prior) + gammaln(k + 1) - gammaln(np.maximum(k - occupied_counts + 1, 0))
        )
    log_terms += gammaln(concentration * k) - gammaln(concentration * k + observation_count)
    log_totals = logsumexp(log_terms, 1)
    log_new_cluster_factors = np.diff(log_totals) - np.log(k[::-1])
    return ClusterCountPrior(
        build_partition_prior(concentration, log_new_cluster_factors),
        np.exp(log_terms - log_totals[:, None]),
    )


def build_dirichlet_process_prior(concentration: float, max_k: int) -> ClusterCountPrior:
    """Return a Chinese restaurant process prior truncated at ``max_k`` clusters.

    K is defined as the number of occupied clusters.
    """
    log_new_cluster_factors = np.log(concentration / np.arange(max_k, 0, -1))
    return ClusterCountPrior(
        build_partition_prior(0.0, log_new_cluster_factors), np.eye(max_k + 1, max_k, -1)
    )


def _initialize_chain(
    family: ConjugateFamily,
    prior: ClusterCountPrior,
    patterns: np.ndarray,
    k: int,
    rng: np.random.Generator,
) -> Chain:
    partition_search = PartitionSearch(family, 1.0, k, patterns, rng)
    labels = (
        partition_search.initialize_by_merging().labels
        if k > 1
        else partition_search.draw_random_labels(1)
    )
    return start_chain(family, prior.partition_prior, patterns, labels)


def _build_schedule(family: ConjugateFamily, chain: Chain) -> gibbs.Schedule:
    max_k = len(chain.prior.log_new_cluster_factors)
    sweep_cost = estimate_sweep_cost(family, chain.patterns, max_k)
    groups = gibbs.find_rare_word_groups(family, chain.patterns)
    default = gibbs.build_default_schedule(groups, sweep_cost)
    return default._replace(splits=default.splits + 2, move_type_probabilities=_SPLIT_OR_MERGE_ONLY)


def estimate_draw_cost(bound_model: ConjugateMixture) -> float:
    """Return the cost of one sweep with its split-merge moves, as in `BoundModel.e_step_cost`."""
    return 5 * bound_model.estimate_draw_cost("gibbs") + _CALL_COST


def choose_draw_count(bound_model: ConjugateMixture) -> int:
    """Return a number of draws from 1,000 to 10,000, inversely proportional to the sweep cost."""
    patterns = expand_counts(bound_model.counts)
    sweep_cost = estimate_sweep_cost(bound_model.family, patterns, bound_model.k)
    return int(np.clip(2e8 // max(sweep_cost, 1), 1000, 10_000))


def sample_occupied_counts(
    bound_model: ConjugateMixture,
    prior: ClusterCountPrior,
    draws: int,
    tune: int,
    chains: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return draws of the number of occupied clusters, the log joint and the mean prior.

    Each array has shape (chains, draws). The chains start at numbers of clusters that are evenly
    spaced from ``max_k`` to 1.
    """
    family = bound_model.family
    patterns = expand_counts(bound_model.counts)
    max_k = len(prior.partition_prior.log_new_cluster_factors)
    initial_ks = np.linspace(max_k, 1, chains).round().astype(int)
    with progress.track_stage("Sampling K", chains * (tune + draws)) as advance:

        def run_chain(task: tuple[int, np.random.Generator]) -> np.ndarray:
            k, chain_rng = task
            chain = _initialize_chain(family, prior, patterns, int(k), chain_rng)
            schedule = _build_schedule(family, chain)
            initial_family = family
            if family.samples_concentration:
                concentration = optimize_pooled_concentration(
                    family, compute_level_counts(family, chain)
                )
                initial_family = family.with_concentration(concentration)
            history = []
            for batch in gibbs.iter_batches(
                initial_family, chain, tune + draws, chain_rng, schedule
            ):
                iteration_count = len(batch.occupied_counts)
                mean_priors = np.full(iteration_count, batch.family.prior.mean())
                history.append([batch.occupied_counts, batch.log_joint, mean_priors])
                advance(iteration_count)
            return np.concatenate(history, axis=1)[:, tune:]

        histories = np.array(
            executor.parallel_map(run_chain, zip(initial_ks, rng.spawn(chains)), remote=True)
        )
    return histories[:, 0].astype(int), histories[:, 1], histories[:, 2]
