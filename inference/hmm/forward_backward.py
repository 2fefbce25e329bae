"""Kernels for sequences whose states follow a Markov chain.

The kernels share these parameters:

- ``indptr`` and ``steps``: the CSR indptr and data of `BoundHMM.sequences`.
- ``transitions`` (K + 1, K): the initial distribution π in row 0, above the transition matrix A.
- ``emission`` (unique steps, K): each unique step's probability in each state, divided by the
  maximum over the states.
"""

import math

import numpy as np

from urnmix.kernels.jit_cache import kernel, nonallocating_subroutine
from urnmix.kernels.simd import WIDTH, fill, load, maximum, pad_columns, reduce_sum, store, zeros

_BATCH_SIZE = 4  # sequences interleaved to hide latency, as each step depends on the previous one
_MIN_PROBABILITY = 1e-100  # its cube is still a normal float; denormals are slow


@nonallocating_subroutine
def _count_max_steps(indptr: np.ndarray, batch_size: int) -> int:
    """Return the maximum total number of steps in ``batch_size`` consecutive sequences."""
    max_steps = 0
    for first in range(len(indptr) - 1):
        max_steps = max(max_steps, indptr[min(first + batch_size, len(indptr) - 1)] - indptr[first])
    return max_steps


@nonallocating_subroutine
def _run_forward_filter(
    indptr: np.ndarray,
    steps: np.ndarray,
    transitions: np.ndarray,
    emission: np.ndarray,
    filtered: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Run the forward pass for one batch of sequences.

    ``filtered`` receives p(z_t | x_1..t), starting at row 0, and ``scales`` receives the scaled
    p(x_t | x_1..t-1), at the step's index in ``steps``.
    """
    k, width = len(transitions) - 1, transitions.shape[1]
    for step in range(_count_max_steps(indptr, np.int64(1))):
        for sequence in range(len(indptr) - 1):
            position = np.uint64(indptr[sequence] + step)
            if position >= np.uint64(indptr[sequence + 1]):
                continue
            row, unique_step, lane_sums = (
                np.int64(position) - indptr[0],
                steps[position] - 1,
                fill(0.0),
            )
            for start in range(0, width, WIDTH):
                predicted = load(transitions, 0, start) if step == 0 else fill(0.0)
                for state in range(k if step else 0):
                    predicted += (
                        load(transitions, state + 1, start) * filtered[np.uint64(row - 1), state]
                    )
                joint = predicted * load(emission, unique_step, start)
                store(filtered, row, start, joint)
                lane_sums += joint
            scales[position] = reduce_sum(lane_sums)
            for start in range(0, width, WIDTH):
                posterior = load(filtered, row, start) * (1 / scales[position])
                store(filtered, row, start, maximum(posterior, _MIN_PROBABILITY))


@nonallocating_subroutine
def _compute_log_product(values: np.ndarray) -> float:
    """Return Σ log(values), taking a logarithm only when the running product becomes small."""
    result, product = 0.0, 1.0
    for value in values:
        product *= value
        if product < _MIN_PROBABILITY:
            result, product = result + math.log(product), 1.0
    return result + math.log(product)


@kernel
def run_forward_backward(  # noqa: C901
    indptr: np.ndarray,
    steps: np.ndarray,
    counts: np.ndarray,
    transitions: np.ndarray,
    emission: np.ndarray,
    smoothed: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Run the E-step of the Baum-Welch algorithm, with the sequences weighted by ``counts``.

    Return each sequence's scaled log-likelihood, each step's scaled predictive probability, the
    statistics of the initial states and transitions, and the expected state counts of each unique
    step. The statistics, multiplied elementwise by ``transitions``, are the expected counts.
    ``smoothed`` (steps, K) receives p(z_t | x), unless it is empty.
    """
    k, transposed = transitions.shape[1], zeros(transitions.shape[1], transitions.shape[1])
    for source in range(k):
        for target in range(k):
            transposed[target, source] = transitions[source + 1, target]
    transitions, emission = pad_columns(transitions), pad_columns(emission)
    filtered, backward, messages = (
        zeros(_count_max_steps(indptr, _BATCH_SIZE), k),
        zeros(_BATCH_SIZE, k),
        zeros(_BATCH_SIZE, k),
    )
    pair_counts, state_counts = zeros(k + 1, k), zeros(len(emission), k)
    log_likelihoods, scales, width = (
        np.zeros(len(counts)),
        np.ones(len(steps)),
        transitions.shape[1],
    )
    for batch_start in range(0, len(counts), _BATCH_SIZE):
        batch_indptr = indptr[batch_start : batch_start + _BATCH_SIZE + 1]
        _run_forward_filter(batch_indptr, steps, transitions, emission, filtered, scales)
        for slot in range(len(batch_indptr) - 1):
            log_likelihoods[batch_start + slot] = _compute_log_product(
                scales[batch_indptr[slot] : batch_indptr[slot + 1]]
            )
            for start in range(0, width, WIDTH):
                store(backward, slot, start, fill(1.0))
        for step in range(_count_max_steps(batch_indptr, np.int64(1)) - 1, -1, -1):
            for slot in range(len(batch_indptr) - 1):
                position, count = (
                    np.uint64(batch_indptr[slot] + step),
                    counts[np.uint64(batch_start + slot)],
                )
                if position >= np.uint64(batch_indptr[slot + 1]):
                    continue
                row, unique_step = np.int64(position) - batch_indptr[0], steps[position] - 1
                for state in range(k if len(smoothed) else 0):
                    smoothed[position, state] = filtered[row, state] * backward[slot, state]
                for start in range(0, width, WIDTH):
                    beta = load(backward, slot, start)
                    occupancy = load(filtered, row, start) * beta * count
                    store(
                        state_counts,
                        unique_step,
                        start,
                        load(state_counts, unique_step, start) + occupancy,
                    )
                    message = maximum(
                        beta * load(emission, unique_step, start) * (1 / scales[position]),
                        _MIN_PROBABILITY,
                    )
                    store(messages, slot, start, message)
                    message *= count
                    if step == 0:
                        store(pair_counts, 0, start, load(pair_counts, 0, start) + message)
                    for source in range(k if step else 0):
                        pair_weight = message * filtered[np.uint64(row - 1), source]
                        store(
                            pair_counts,
                            source + 1,
                            start,
                            load(pair_counts, source + 1, start) + pair_weight,
                        )
                for start in range(0, width, WIDTH):
                    previous_beta = fill(0.0)
                    for target in range(k):
                        previous_beta += load(transposed, target, start) * messages[slot, target]
                    store(backward, slot, start, previous_beta)
    return log_likelihoods, scales, pair_counts, state_counts


@kernel
def sample_paths(
    indptr: np.ndarray,
    steps: np.ndarray,
    counts: np.ndarray,
    transitions: np.ndarray,
    emission: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Sample ``counts`` state paths for each sequence, by forward filtering, backward sampling.

    Return the scaled log-likelihood, the counts (K + 1, K) of initial states and transitions, and
    the state counts of each unique step.
    """
    k = transitions.shape[1]
    pair_counts, state_counts, cumulative = (
        np.zeros((k + 1, k)),
        np.zeros(emission.shape),
        np.empty(k),
    )
    transitions, emission, filtered = (
        pad_columns(transitions),
        pad_columns(emission),
        zeros(_count_max_steps(indptr, _BATCH_SIZE), k),
    )
    scales, log_likelihood = np.ones(len(steps)), 0.0
    for sequence in range(len(counts)):
        begin, end = indptr[sequence], indptr[sequence + 1]
        if sequence % _BATCH_SIZE == 0:
            _run_forward_filter(
                indptr[sequence : sequence + _BATCH_SIZE + 1],
                steps,
                transitions,
                emission,
                filtered,
                scales,
            )
        sequence_steps, posterior = (
            steps[begin:end],
            filtered[begin - indptr[sequence - sequence % _BATCH_SIZE] :],
        )
        log_likelihood += counts[sequence] * _compute_log_product(scales[begin:end])
        for _ in range(int(counts[sequence]) if len(sequence_steps) else 0):
            next_state = -1
            for step in range(len(sequence_steps) - 1, -1, -1):
                weight = 0.0
                for state in range(k):
                    weight += posterior[step, state] * (
                        transitions[state + 1, next_state] if next_state >= 0 else 1.0
                    )
                    cumulative[state] = weight
                weight, sampled_state = weight * rng.random(), 0
                for state in range(k - 1):
                    sampled_state += cumulative[state] <= weight
                state_counts[sequence_steps[step] - 1, sampled_state] += 1
                if next_state >= 0:
                    pair_counts[sampled_state + 1, next_state] += 1
                next_state = sampled_state
            pair_counts[0, next_state] += 1
    return log_likelihood, pair_counts, state_counts


@kernel
def decode_viterbi_paths(
    indptr: np.ndarray, steps: np.ndarray, log_transitions: np.ndarray, log_emission: np.ndarray
) -> np.ndarray:
    """Return the most probable state path of each sequence, concatenated, by Viterbi decoding.

    ``log_transitions`` and ``log_emission`` are the logarithms of the shared parameters.
    """
    k = log_transitions.shape[1]
    path, backpointers = np.zeros(len(steps), np.int64), np.zeros((len(steps), k), np.int16)
    scores, next_scores = np.zeros(k), np.zeros(k)
    for sequence in range(len(indptr) - 1):
        begin, end = indptr[sequence], indptr[sequence + 1]
        for step in range(begin, end):
            for target in range(k):
                max_score = log_transitions[0, target] if step == begin else -np.inf
                for source in range(k if step > begin else 0):
                    if scores[source] + log_transitions[source + 1, target] > max_score:
                        max_score, backpointers[step, target] = (
                            scores[source] + log_transitions[source + 1, target],
                            source,
                        )
                next_scores[target] = max_score + log_emission[steps[step] - 1, target]
            scores, next_scores = next_scores, scores
        state = np.argmax(scores)
        for step in range(end - 1, begin - 1, -1):
            path[step], state = state, np.int64(backpointers[step, state])
    return path
