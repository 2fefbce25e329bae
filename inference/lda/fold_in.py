"""Inference for new documents under fixed topics: topic proportions and log probabilities."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.inference.parallel import executor
from urnmix.kernels.jit_cache import kernel, subroutine
from urnmix.kernels.simd import WIDTH, fill, load, maximum, pad_columns, reduce_sum, store, zeros


def _map_row_slices(
    function: Callable[..., Any], matrix: sparse.csr_array, *arguments: Any
) -> np.ndarray:
    """Apply a per-document kernel to up to 8 row slices in parallel, and join the results."""
    bounds = np.linspace(0, matrix.shape[0], 1 + min(8, 1 + matrix.nnz // 5000)).astype(int)

    def run_slice(slice_index: int) -> np.ndarray:
        indptr = matrix.indptr[bounds[slice_index] : bounds[slice_index + 1] + 1]
        return function(indptr, matrix.indices, matrix.data, *arguments)

    return np.concatenate(executor.parallel_map(run_slice, range(len(bounds) - 1)))


def infer_topic_proportions(
    matrix: sparse.csr_array, components: np.ndarray, alpha: float
) -> np.ndarray:
    """Return each document's expected topic proportions, for fixed ``components`` (K, words)."""
    return _map_row_slices(
        _run_fold_in,
        matrix,
        pad_columns(np.ascontiguousarray(components.T)),
        len(components),
        alpha,
    )


@kernel
def _run_fold_in(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    topics: np.ndarray,
    k: int,
    alpha: float,
) -> np.ndarray:
    result, width = np.empty((len(indptr) - 1, k)), topics.shape[1]
    for document in range(len(result)):
        begin, entry_count = indptr[document], indptr[document + 1] - indptr[document]
        # Rows of scratch: the topic counts, the unnormalized new γ, and the previous counts.
        gamma, scratch = zeros(entry_count, k), zeros(3, k)
        for sweep in range(100):
            for entry in range(entry_count):
                lane_sums = fill(0.0)
                for start in range(0, width, WIDTH):
                    # The first sweep ignores the counts, so that it is independent of word order.
                    other_counts = maximum(
                        load(scratch, 0, start) - load(gamma, entry, start), 0.0
                    ) * min(sweep, 1)
                    store(
                        scratch,
                        1,
                        start,
                        (other_counts + alpha) * load(topics, indices[begin + entry], start),
                    )
                    lane_sums += load(scratch, 1, start)
                scale = 1 / reduce_sum(lane_sums)
                for start in range(0, width, WIDTH):
                    change = load(scratch, 1, start) * scale - load(gamma, entry, start)
                    store(gamma, entry, start, load(gamma, entry, start) + change)
                    store(
                        scratch, 0, start, load(scratch, 0, start) + change * values[begin + entry]
                    )
            total_change, length = 0.0, 0.0
            for topic in range(k):
                total_change, length = (
                    total_change + abs(scratch[0, topic] - scratch[2, topic]),
                    length + scratch[0, topic],
                )
                scratch[2, topic] = scratch[0, topic]
            if total_change <= 2e-4 * length:
                break
        for topic in range(k):
            result[document, topic] = (max(scratch[0, topic], 0.0) + alpha) / (length + k * alpha)
    return result


def estimate_log_probabilities(
    matrix: sparse.csr_array, components: np.ndarray, alpha: float
) -> np.ndarray:
    """Return log p(document's tokens | topics, α), estimated by sequential Monte Carlo.

    The estimate of the probability is unbiased. Every document uses the same random numbers, so its
    score does not depend on its batch.
    """
    return _map_row_slices(_score_documents, matrix, np.ascontiguousarray(components.T), alpha)


@subroutine
def _draw_uniform(state: np.ndarray) -> float:
    """Return a uniform number in [0, 1) by SplitMix64, and advance ``state``.

    Constructing a NumPy generator for each document would cost more than scoring the document.
    """
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@kernel
def _score_documents(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, topics: np.ndarray, alpha: float
) -> np.ndarray:
    scores, totals = np.zeros(len(indptr) - 1), np.ones(topics.shape[1])
    for document in range(len(scores)):
        entries = slice(indptr[document], indptr[document + 1])
        tokens, rng_state = np.repeat(indices[entries], values[entries]), np.zeros(1, np.uint64)
        scores[document] = _run_particle_filter(tokens, topics, totals, alpha, 0, rng_state)
    return scores


@kernel
def estimate_collapsed_log_probabilities(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    token_offsets: np.ndarray,
    topics: np.ndarray,
    word_weights: np.ndarray,
    alpha: float,
    seed: int,
) -> np.ndarray:
    """Return each document's log probability, conditional on the counts of all other documents.

    This is `estimate_log_probabilities` with the topics marginalized. ``word_weights`` (words, K)
    are the counts plus β. A document's assignments in ``topics`` begin at its element of
    ``token_offsets``, which is -1 if the document is not included in the counts.
    """
    scores, totals, rng_state = (
        np.zeros(len(token_offsets)),
        word_weights.sum(0),
        np.full(1, seed, np.uint64),
    )
    for document in range(len(scores)):
        entries = slice(indptr[document], indptr[document + 1])
        tokens = np.repeat(indices[entries], values[entries])
        for change in (-1.0, 1.0):
            for index in range(len(tokens) * (token_offsets[document] >= 0)):
                word_weights[tokens[index], topics[token_offsets[document] + index]] += change
                totals[topics[token_offsets[document] + index]] += change
            if change < 0:
                scores[document] = _run_particle_filter(
                    tokens, word_weights, totals, alpha, 1, rng_state
                )
    return scores


@subroutine
def _run_particle_filter(
    tokens: np.ndarray,
    word_weights: np.ndarray,
    totals: np.ndarray,
    alpha: float,
    count_increment: int,
    rng_state: np.ndarray,
) -> float:
    """Return one document's log probability.

    If ``count_increment`` is 1, the tokens are added to the topics' counts as they are processed. A
    particle holds the document's count in each topic, followed by the current word's counts, so the
    tokens of a word must be adjacent. If it is 0, the topics are fixed, and the tokens are
    processed in a random order.
    """
    k, log_probability = len(totals), 0.0
    particle_count = min(max(100_000 // (k * len(tokens) + 1), 20), 5000)
    counts, next_counts = (
        np.zeros((particle_count, k + k * count_increment)),
        np.empty((particle_count, k + k * count_increment)),
    )
    weights = np.empty((particle_count, k))
    for position in range(len(tokens)):
        if not count_increment:
            swap_index = position + int(_draw_uniform(rng_state) * (len(tokens) - position))
            tokens[position], tokens[swap_index] = tokens[swap_index], tokens[position]
        word, weight_sum = tokens[position], 0.0
        if position and word != tokens[position - 1]:
            counts[:, k:] = 0
        for particle in range(particle_count):
            for topic in range(k):
                topic_count, probability = counts[particle, topic], word_weights[word, topic]
                if count_increment:
                    probability = (probability + counts[particle, k + topic]) / (
                        totals[topic] + topic_count
                    )
                weights[particle, topic] = (topic_count + alpha) * probability
                weight_sum += weights[particle, topic]
        log_probability += math.log(weight_sum / particle_count / (position + k * alpha))
        # Stratified resampling of (particle, topic) pairs.
        stride, cumulative, child = weight_sum / particle_count, 0.0, 0
        threshold = _draw_uniform(rng_state) * stride
        for particle in range(particle_count):
            for topic in range(k):
                cumulative += weights[particle, topic]
                is_last = particle == particle_count - 1 and topic == k - 1
                while child < particle_count and (cumulative > threshold or is_last):
                    for column in range(counts.shape[1]):
                        next_counts[child, column] = counts[particle, column]
                    next_counts[child, topic] += 1
                    next_counts[child, topic + k * count_increment] += count_increment
                    child, threshold = child + 1, (child + 1 + _draw_uniform(rng_state)) * stride
        counts, next_counts = next_counts, counts
    return log_probability
