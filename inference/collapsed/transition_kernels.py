"""Markov transitions on the labels of a conjugate mixture that leave the posterior invariant."""

import math
from typing import NamedTuple

import numpy as np

from urnmix.inference.collapsed.polya_urn import SimdVector, Urn, add_pattern, score_pattern
from urnmix.kernels.jit_cache import inlined, nonallocating_kernel, nonallocating_subroutine
from urnmix.kernels.simd import WIDTH, apply_softmax, build_one_hot, fill, load, log, maximum, store


class PartitionPrior(NamedTuple):
    """A prior on labels, expressed as the weight with which a row joins each cluster.

    A fixed K, a mixture of finite mixtures and a Dirichlet process differ only in these values.
    """

    # (1, padded K): a cluster of n rows has weight n + pseudocount, or 1 if that sum is 0.
    pseudocounts: np.ndarray
    # (K,): the log factor on the weight of an empty cluster, indexed by the number occupied.
    log_new_cluster_factors: np.ndarray
    # (K,): a mask of the clusters that share one prior and may therefore split and merge.
    exchangeable: np.ndarray


class Chain(NamedTuple):
    """The state of a collapsed sampler."""

    urn: Urn
    prior: PartitionPrior
    patterns: np.ndarray  # (observations,): the unique row of each observation
    labels: np.ndarray  # (observations,): -1 for an unassigned row
    scores: np.ndarray  # (2, padded K): a scratch buffer


@nonallocating_subroutine
def count_occupied_clusters(chain: Chain) -> int:
    """Return the number of non-empty clusters."""
    count = 0
    for cluster in range(len(chain.prior.log_new_cluster_factors)):
        count += chain.urn.sizes[0, cluster] > 0
    return count


@inlined
def _add_log_prior_weight(
    urn: Urn, pseudocounts: SimdVector, label: int, start: int, out: np.ndarray
) -> None:
    """Add to ``out[0]`` the log prior weight with which a row now in ``label`` joins a cluster."""
    other_rows = load(urn.sizes, 0, start) - build_one_hot(label - start)
    # The last term replaces a weight of 0 by 1 without a branch.
    weight = other_rows + pseudocounts + maximum(1.0 - (other_rows + pseudocounts) * 1e30, 0.0)
    store(out, 0, start, load(out, 0, start) + log(weight, fill(0.0)))


@nonallocating_subroutine
def compute_label_log_weights(chain: Chain, pattern: int, label: int, occupied_count: int) -> None:
    """Write the unnormalized log probability of each label to both rows of ``chain.scores``.

    ``label`` is the current cluster of the row, or -1.
    """
    urn, scores, k = chain.urn, chain.scores, len(chain.prior.log_new_cluster_factors)
    score_pattern(urn, pattern, label, scores)
    for start in range(0, scores.shape[1], WIDTH):
        _add_log_prior_weight(urn, load(chain.prior.pseudocounts, 0, start), label, start, scores)
    if label >= 0 and urn.sizes[0, label] == 1:
        occupied_count -= 1
    log_new_cluster_factor = chain.prior.log_new_cluster_factors[min(occupied_count, k - 1)]
    for cluster in range(k):
        if urn.sizes[0, cluster] == (cluster == label):  # empty without this row
            scores[0, cluster] += log_new_cluster_factor
        scores[1, cluster] = scores[0, cluster]
    for cluster in range(k, scores.shape[1]):
        scores[0, cluster] = scores[1, cluster] = -1e300


@nonallocating_kernel
def run_sweep(
    chain: Chain,
    order: np.ndarray,
    inverse_temperature: float,
    uniforms: np.ndarray,
    normalizers: np.ndarray,
) -> float:
    """Resample the labels of the rows in ``order``, one at a time; return the gain in log joint.

    The target is the posterior raised to ``inverse_temperature``. Each pattern's log normalizer is
    written to ``normalizers``. At an inverse temperature of 1, it is the row's unnormalized log
    predictive probability given all other labels.
    """
    scores, k = chain.scores, len(chain.prior.log_new_cluster_factors)
    gain, occupied_count, cache_key, normalizer = 0.0, count_occupied_clusters(chain), (-1, -1), 0.0
    for index in range(len(order)):
        row = order[index]
        pattern, label = np.int64(chain.patterns[row]), np.int64(chain.labels[row])
        # After an identical row that kept the same label, the probabilities are still valid.
        if (pattern, label) != cache_key:
            compute_label_log_weights(chain, pattern, label, occupied_count)
            if inverse_temperature != 1:
                for cluster in range(k):
                    scores[1, cluster] *= inverse_temperature
            normalizer, cache_key = apply_softmax(scores, 1), (pattern, label)
        normalizers[pattern] = normalizer
        new_label = _sample_label(scores, k, uniforms[index])
        if new_label != label:
            gain += scores[0, new_label] - (scores[0, label] if label >= 0 else 0.0)
            occupied_count, cache_key = occupied_count + _move_row(chain, row, new_label), (-1, -1)
    return gain


@inlined
def _sample_label(scores: np.ndarray, k: int, uniform: float) -> int:
    """Return the inverse CDF at ``uniform`` of the probabilities in ``scores[1]``."""
    label, remainder = 0, uniform - scores[1, 0]
    while remainder >= 0 and label < k - 1:
        label += 1
        remainder -= scores[1, label]
    return label


@nonallocating_kernel
def run_sweep_with_offsets(
    chain: Chain,
    offsets: np.ndarray,
    uniforms: np.ndarray,
    held_out: np.ndarray,
    normalizers: np.ndarray,
) -> None:
    """Run a sweep with the log weights ``offsets`` (patterns, K) instead of the partition prior.

    The patterns ``held_out`` get the log normalizers that they would have as new rows.
    """
    scores, k, row_count = chain.scores, offsets.shape[1], len(chain.labels)
    for row in range(row_count + len(held_out)):
        pattern = np.int64(chain.patterns[row] if row < row_count else held_out[row - row_count])
        label = np.int64(chain.labels[row] if row < row_count else -1)
        score_pattern(chain.urn, pattern, label, scores)
        for cluster in range(scores.shape[1]):
            scores[1, cluster] = (
                scores[0, cluster] + offsets[pattern, cluster] if cluster < k else -1e300
            )
        normalizers[pattern] = apply_softmax(scores, 1)
        new_label = _sample_label(scores, k, uniforms[row]) if row < row_count else label
        if new_label != label:
            _move_row(chain, row, np.int64(new_label))


@nonallocating_subroutine
def _move_row(chain: Chain, row: int, cluster: int) -> int:
    """Move ``row`` to ``cluster``; return the change in the number of occupied clusters."""
    urn, pattern, old_label = chain.urn, np.int64(chain.patterns[row]), np.int64(chain.labels[row])
    change = int(urn.sizes[0, cluster] == 0)
    add_pattern(urn, pattern, cluster, 1)
    if old_label >= 0:
        add_pattern(urn, pattern, old_label, -1)
        change -= int(urn.sizes[0, old_label] == 0)
    chain.labels[row] = cluster
    return change


@nonallocating_kernel
def set_chain_labels(chain: Chain, labels: np.ndarray) -> None:
    """Set the labels of ``chain`` to ``labels``, and update its counts."""
    for row in range(len(labels)):
        if labels[row] != chain.labels[row]:
            _move_row(chain, row, np.int64(labels[row]))


@nonallocating_subroutine
def propose_label_swap(
    chain: Chain,
    rows: np.ndarray,
    first_labels: np.ndarray,
    second_labels: np.ndarray,
    uniform: float,
) -> float:
    """Make a Metropolis move that switches each of ``rows`` between its two specified labels.

    Returns the gain in log joint, which is 0 on rejection. A row with neither label is unchanged.
    The swap is its own inverse, so the proposal is symmetric.
    """
    gain, occupied_count = 0.0, count_occupied_clusters(chain)
    for is_rollback in range(2):
        for index in range(len(rows)):
            row, label = rows[index], np.int64(chain.labels[rows[index]])
            if label in (first_labels[index], second_labels[index]):
                new_label = first_labels[index] + second_labels[index] - label
                if not is_rollback:
                    compute_label_log_weights(
                        chain, np.int64(chain.patterns[row]), label, occupied_count
                    )
                    gain += chain.scores[0, new_label] - chain.scores[0, label]
                occupied_count += _move_row(chain, row, new_label)
        if not is_rollback and math.log(uniform) < gain:
            return gain
    return 0.0


@nonallocating_subroutine
def propose_group_swap(
    chain: Chain, group: np.ndarray, uniforms: np.ndarray, workspace: np.ndarray
) -> float:
    """Call `propose_label_swap` for two random labels within the fixed rows ``group``.

    Rows that share a rare word have strongly coupled labels and can only move together. The first
    label is that of a random member, and the second is uniform over the other labels. The swap
    preserves the number of members that have either label, so this choice is also symmetric.
    """
    k = len(chain.prior.log_new_cluster_factors)
    first_label = np.int64(chain.labels[group[int(uniforms[0] * len(group))]])
    second_label = (first_label + 1 + int(uniforms[1] * (k - 1))) % k
    for index in range(len(group)):
        workspace[0, index], workspace[1, index] = first_label, second_label
    return propose_label_swap(chain, group, workspace[0], workspace[1], uniforms[2])


class Allocation(NamedTuple):
    """The score of an allocation of a set of rows to two clusters."""

    gain: float  # log p(split) - log p(merged), without the factor for a new cluster
    log_proposal: float


@nonallocating_subroutine
def allocate_sequentially(
    chain: Chain,
    scratch_urn: Urn,
    members: np.ndarray,
    sides: np.ndarray,
    uniforms: np.ndarray,
    should_draw: bool,
) -> Allocation:
    """Score a sequential allocation of ``members`` to two clusters (Dahl, 2003).

    If ``should_draw``, the allocation is drawn and written to ``sides``; otherwise it is read from
    ``sides``. The first two members seed sides 0 and 1. Clusters 0 and 1 of ``scratch_urn`` hold
    the two sides, and cluster 2 holds their union.
    """
    scores, pseudocounts = chain.scores, fill(chain.prior.pseudocounts[0, chain.labels[members[0]]])
    gain, log_proposal = 0.0, 0.0
    for index in range(len(members)):
        pattern = np.int64(chain.patterns[members[index]])
        score_pattern(scratch_urn, pattern, -1, scores)
        _add_log_prior_weight(scratch_urn, pseudocounts, -1, 0, scores)
        if index < 2:
            sides[index] = index
        else:
            log_odds = scores[0, 1] - scores[0, 0]
            log_p_second = min(log_odds, 0.0) - math.log1p(math.exp(-abs(log_odds)))
            if should_draw:
                sides[index] = math.log(uniforms[index]) < log_p_second
            log_proposal += log_p_second if sides[index] else log_p_second - log_odds
        gain += scores[0, sides[index]] - scores[0, 2]
        add_pattern(scratch_urn, pattern, np.int64(sides[index]), 1)
        add_pattern(scratch_urn, pattern, 2, 1)
    for index in range(len(members)):
        pattern = np.int64(chain.patterns[members[index]])
        add_pattern(scratch_urn, pattern, np.int64(sides[index]), -1)
        add_pattern(scratch_urn, pattern, 2, -1)
    return Allocation(gain, log_proposal)


@nonallocating_subroutine
def _gather_members(
    chain: Chain,
    order: np.ndarray,
    first_row: int,
    second_row: int,
    members: np.ndarray,
    sides: np.ndarray,
) -> int:
    """Write the two seed rows and then the rest of their clusters to ``members``.

    Writes the current side of each other row to ``sides``, and returns the number of members.
    """
    first_label, second_label = chain.labels[first_row], chain.labels[second_row]
    members[0], members[1], count = first_row, second_row, 2
    for row in order:
        if (
            row != first_row
            and row != second_row
            and chain.labels[row] in (first_label, second_label)
        ):
            members[count], sides[count] = row, chain.labels[row] != first_label
            count += 1
    return count


@nonallocating_subroutine
def _assign_sides(
    chain: Chain, members: np.ndarray, sides: np.ndarray, first_label: int, second_label: int
) -> None:
    for index in range(len(members)):
        cluster = second_label if sides[index] else first_label
        if cluster != chain.labels[members[index]]:
            _move_row(chain, members[index], cluster)


@nonallocating_subroutine
def propose_split_merge(  # noqa: C901
    chain: Chain,
    scratch_urn: Urn,
    order: np.ndarray,
    seed_rows: np.ndarray,
    move_type: int,
    uniforms: np.ndarray,
    workspace: np.ndarray,
) -> float:
    """Make one Metropolis-Hastings move on whole clusters; return the gain in log joint.

    ``seed_rows`` are four rows drawn uniformly, and ``order`` is a random permutation of all rows.
    ``move_type`` selects the proposal:

    - 0 splits the cluster of the first two seed rows, using an empty cluster, if they share one,
      and otherwise merges their two clusters.
    - 1 reallocates the rows of those two clusters, independently of the current allocation.
    - 2 merges those two clusters and splits the cluster of the other two seed rows. This changes
      which true groups share a cluster even when no cluster is empty.

    ``uniforms`` has length rows + 2, and ``workspace`` is a scratch buffer of shape (4, rows).
    """
    labels, log_new_cluster_factors = chain.labels, chain.prior.log_new_cluster_factors
    first_row, second_row = seed_rows[0], seed_rows[1]
    first_label, second_label = np.int64(labels[first_row]), np.int64(labels[second_row])
    third_label = np.int64(labels[seed_rows[2]])
    k, occupied_count, exchangeable, empty_count = (
        len(log_new_cluster_factors),
        count_occupied_clusters(chain),
        chain.prior.exchangeable,
        0,
    )
    for cluster in range(k):
        empty_count += exchangeable[cluster] and chain.urn.sizes[0, cluster] == 0
    if first_row == second_row or (
        first_label == second_label and (move_type != 0 or not empty_count)
    ):
        return 0.0
    if not (
        exchangeable[first_label]
        and exchangeable[second_label]
        and (move_type != 2 or exchangeable[third_label])
    ):
        return 0.0
    if move_type == 2 and (
        seed_rows[2] == seed_rows[3]
        or labels[seed_rows[3]] != third_label
        or third_label in (first_label, second_label)
    ):
        return 0.0
    threshold = math.log(uniforms[-1])
    count = _gather_members(chain, order, first_row, second_row, workspace[0], workspace[1])
    members, sides = workspace[0, :count], workspace[1, :count]
    allocation = allocate_sequentially(
        chain, scratch_urn, members, sides, uniforms, first_label == second_label
    )
    if first_label == second_label:  # split
        gain = allocation.gain + log_new_cluster_factors[occupied_count]
        if threshold >= gain - allocation.log_proposal + math.log(empty_count):
            return 0.0
        skip = int(uniforms[-2] * empty_count)
        for cluster in range(k):
            if exchangeable[cluster] and chain.urn.sizes[0, cluster] == 0:
                second_label, skip = (cluster if skip == 0 else second_label), skip - 1
        _assign_sides(chain, members, sides, first_label, second_label)
        return gain
    if move_type == 0:  # merge
        gain = -allocation.gain - log_new_cluster_factors[occupied_count - 1]
        if threshold >= gain + allocation.log_proposal - math.log(empty_count + 1):
            return 0.0
        _assign_sides(chain, members, sides, first_label, first_label)
        return gain
    seed_index = 0 if move_type == 1 else 2
    count = _gather_members(
        chain, order, seed_rows[seed_index], seed_rows[seed_index + 1], workspace[2], workspace[3]
    )
    new_allocation = allocate_sequentially(
        chain, scratch_urn, workspace[2, :count], workspace[3, :count], uniforms, move_type > 0
    )
    gain = new_allocation.gain - allocation.gain
    if threshold >= gain - new_allocation.log_proposal + allocation.log_proposal:
        return 0.0
    if move_type == 2:
        _assign_sides(chain, members, sides, first_label, first_label)
    _assign_sides(
        chain,
        workspace[2, :count],
        workspace[3, :count],
        first_label if move_type == 1 else third_label,
        second_label,
    )
    return gain
