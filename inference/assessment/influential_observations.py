"""Detection of rows whose removal changes the dominant posterior mode, and their LOO scores.

A long row can keep a few similar rows in its cluster, or keep a small cluster occupied. The sampler
never visits the mode that dominates without that row, so the importance weights look uniform and
LOO is far too high. Candidate modes come from a partition search, and from removing each row.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from urnmix.inference import genetic_search
from urnmix.inference.bound_mixture import ConjugateMixture
from urnmix.inference.collapsed import chain_state, gibbs
from urnmix.inference.collapsed.block_moves import move_cells
from urnmix.inference.collapsed.conditionals import compute_log_normalizers, compute_log_predictive
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.collapsed.polya_urn import add_patterns, set_prior
from urnmix.inference.collapsed.transition_kernels import (
    Chain,
    compute_label_log_weights,
    count_occupied_clusters,
    set_chain_labels,
)
from urnmix.inference.em.high_dimensional import build_partition_search, estimate_individual_cost
from urnmix.inference.mcmc.initialization import ChainStart, start_collapsed_chain
from urnmix.inference.parallel import executor
from urnmix.inference.partitions import build_contingency_table, match_clusters
from urnmix.kernels.jit_cache import nonallocating_kernel

_REMOVAL_BUDGET = 1e9  # rows are removed one at a time, longest first, at one sweep's cost each
_SEARCH_BUDGET = 3_000_000  # divided by the cost of a sweep, it gives the number of searches
_MAX_SEARCHES = 4
_LOG_JOINT_WINDOW = 200.0  # nats below the best mode, within which one row may change the ranking
_REFINEMENT_SIZES = (4, 12, 32)
_PARTITIONS_PER_REFIT = 4
# A row is influential if, without it, another partition is within the first margin of the best,
# and that partition fits the row worse by more than the second. Both are in nats.
_LOG_JOINT_MARGIN = 1.0
_ROW_SCORE_MARGIN = 2.0
_TASK_COUNT = 4


class AlternativePartitions:
    """Candidate partitions of all observations, with each observation's term in their log joints.

    ``partitions[0]`` is the dominant mode of the posterior. ``log_joints`` has shape (partitions,),
    and ``row_scores`` has shape (partitions, observations).
    """

    def __init__(
        self, bound_model: ConjugateMixture, label_draws: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Search for partitions, given posterior ``label_draws`` (draws, observations)."""
        self.bound_model = bound_model
        search = build_partition_search(bound_model, rng)
        sweep_cost = estimate_individual_cost(search)

        def search_modes(task_rng: np.random.Generator) -> dict[float, np.ndarray]:
            task_search = replace(search, rng=task_rng)
            crossover = PartitionCrossover(
                task_search, task_search, fitness_window=_LOG_JOINT_WINDOW
            )
            genetic_search.run_genetic_search(crossover, 16)
            return crossover.alternative_modes

        search_count = min(_SEARCH_BUDGET // sweep_cost, _MAX_SEARCHES)
        modes_by_search = executor.parallel_map(search_modes, rng.spawn(search_count))
        greedy_chains = [search.run_greedy_sweeps(labels, sweeps=2) for labels in label_draws]
        best_labels = max(greedy_chains, key=search.compute_log_joint).labels
        self.row_indices = search.patterns
        partitions = [best_labels, *(chain.labels for chain in greedy_chains)]
        partitions += [labels for modes in modes_by_search for labels in modes.values()]

        lengths = np.diff(bound_model.design.indptr)[search.patterns]
        longest_rows = np.argsort(-lengths, kind="stable")[: int(_REMOVAL_BUDGET // sweep_cost)]
        refinements = [search.refine_partition(best_labels, size) for size in _REFINEMENT_SIZES]

        def run_removal_task(task: tuple[int, np.random.Generator]) -> list[np.ndarray]:
            task_index, task_rng = task
            rows = longest_rows[task_index::_TASK_COUNT]
            return _find_leave_one_out_modes(
                replace(search, rng=task_rng), best_labels, refinements, rows
            )

        tasks = enumerate(rng.spawn(_TASK_COUNT))
        for task_partitions in executor.parallel_map(run_removal_task, tasks):
            partitions += task_partitions
        self.partitions = list({labels.tobytes(): labels for labels in partitions}.values())
        log_joints, row_scores = zip(
            *executor.parallel_map(lambda labels: _score_partition(search, labels), self.partitions)
        )
        self.log_joints = np.array(log_joints)
        self.row_scores = np.array(row_scores)

    def find_influential_rows(self) -> np.ndarray:
        """Return the indices of unique rows whose removal may change the dominant mode."""
        held_out_log_joints = self.log_joints[:, None] - self.row_scores
        is_competitive = held_out_log_joints > held_out_log_joints[0] - _LOG_JOINT_MARGIN
        is_worse_fit = self.row_scores < self.row_scores[0] - _ROW_SCORE_MARGIN
        return np.unique(self.row_indices[(is_competitive & is_worse_fit).any(0)])

    def score_held_out_rows(
        self, row_indices: np.ndarray, draw_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the held-out log predictive densities of the unique rows ``row_indices``.

        Sampling starts from the partitions that are best without one copy of each of those rows.
        """
        observations = np.searchsorted(self.row_indices, row_indices)
        log_joints = self.log_joints - self.row_scores[:, observations].sum(1)
        retained_indices = np.union1d(np.argsort(-log_joints)[:_PARTITIONS_PER_REFIT], 0)
        modes = {
            log_joints[index]: np.delete(self.partitions[index], observations)
            for index in retained_indices
        }
        start = ChainStart(0, 0, alternative_modes=modes)
        full_data_labels = np.delete(self.partitions[0], observations)
        return compute_bridged_scores(
            self.bound_model, row_indices, start, full_data_labels, draw_count, rng
        )


def remove_row_copies(bound_model: ConjugateMixture, row_indices: np.ndarray) -> ConjugateMixture:
    """Return the model with one copy fewer of each unique row in ``row_indices``."""
    return bound_model.with_training_counts(
        bound_model.counts - np.bincount(row_indices, minlength=len(bound_model.counts))
    )


def compute_bridged_scores(
    bound_model: ConjugateMixture,
    row_indices: np.ndarray,
    start: ChainStart,
    full_data_labels: np.ndarray,
    draw_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the log predictive densities of ``row_indices``, sampling without one copy of each.

    The chain begins at ``start``. The mode of the full data, which gives the remaining rows
    ``full_data_labels``, may now be too improbable to be visited, and yet fit a held-out row so
    much better that it dominates the mean. So each draw z is paired with its image Tz under the
    label exchange that leads to that mode. As T is its own inverse,

        E f(z) = E [p(z) f(z) + p(Tz) f(Tz)] / [p(z) + p(Tz)]
    """
    training_model = remove_row_copies(bound_model, row_indices)
    k = bound_model.k
    chain, jumps = start_collapsed_chain(training_model, start, rng)
    sweep_count = draw_count // 3 + draw_count
    batches = list(
        gibbs.iter_batches(training_model.family, chain, sweep_count, rng, None, row_indices, jumps)
    )
    labels = np.concatenate([batch.labels for batch in batches])[-draw_count:]
    scores = np.concatenate([batch.normalizers[:, row_indices] for batch in batches])[-draw_count:]
    modal_labels = np.stack([(labels == cluster).sum(0) for cluster in range(k)]).argmax(0)
    contingency_table = build_contingency_table(full_data_labels, modal_labels, k)
    aligned_labels = match_clusters(contingency_table)[full_data_labels]
    if (aligned_labels != modal_labels).any():
        families = [batch.family for batch in batches for _ in batch.labels][-draw_count:]
        log_joints = np.concatenate([batch.log_joint for batch in batches])[-draw_count:]
        images = np.where(
            labels == modal_labels,
            aligned_labels,
            np.where(labels == aligned_labels, modal_labels, labels),
        )
        for draw, family in enumerate(families):
            set_prior(chain.urn, family)
            set_chain_labels(chain, images[draw].astype(np.int32))
            log_odds = chain_state.compute_log_joint(family, chain) - log_joints[draw]
            image_scores = compute_log_normalizers(
                chain, row_indices, np.full(len(row_indices), -1)
            )
            log_numerators = np.logaddexp(scores[draw], log_odds + image_scores)
            scores[draw] = log_numerators - np.logaddexp(0, log_odds)
    normalizers = np.zeros(len(training_model.counts))
    normalizers[row_indices] = logsumexp(scores, 0) - np.log(draw_count)
    log_densities = compute_log_predictive(
        training_model, normalizers, training_model.n_observations
    )
    return log_densities[row_indices]


def _find_leave_one_out_modes(
    search: PartitionSearch,
    best_labels: np.ndarray,
    refinements: list[np.ndarray],
    rows: np.ndarray,
) -> list[np.ndarray]:
    """Return the new partitions that result from removing each of ``rows`` from ``best_labels``.

    The rest of the row's cluster is reassigned in blocks from ``refinements``, then row by row.
    """
    partitions = []
    chain = search.run_sweeps(search.k, best_labels, ())
    for row in rows:
        add_patterns(chain.urn, chain.patterns[[row]], best_labels[[row]], -1)
        chain.labels[row] = -1
        for refinement in refinements:
            neighbors = np.flatnonzero(
                (refinement == refinement[row]) & (chain.labels == best_labels[row])
            )
            block_labels = np.full(len(best_labels), -1)
            block_labels[neighbors] = 0
            move_cells(search.family, chain, block_labels)
        chain_state.anneal_chain(
            chain, [100.0], search.rng, np.flatnonzero(chain.labels == best_labels[row])
        )
        if np.count_nonzero(chain.labels != best_labels) > 1:
            chain_state.anneal_chain(
                chain, [100.0] * 2, search.rng, np.flatnonzero(chain.labels >= 0)
            )
            chain_state.anneal_chain(chain, [100.0], search.rng, [row])
            partitions.append(chain.labels.copy())
        set_chain_labels(chain, best_labels)
    return partitions


def _score_partition(search: PartitionSearch, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log joint of ``labels``, and each observation's term in it."""
    chain = search.run_sweeps(search.k, labels, ())
    row_scores = np.empty(len(labels))
    _fill_row_scores(chain, row_scores)
    return search.compute_log_joint(chain), row_scores


@nonallocating_kernel
def _fill_row_scores(chain: Chain, out: np.ndarray) -> None:
    """Write to ``out`` the term that each row adds to the log joint of the other rows."""
    occupied_count = count_occupied_clusters(chain)
    for row in range(len(out)):
        compute_label_log_weights(
            chain, np.int64(chain.patterns[row]), np.int64(chain.labels[row]), occupied_count
        )
        out[row] = chain.scores[0, chain.labels[row]]
