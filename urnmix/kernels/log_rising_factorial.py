"""Log rising factorials of each word's distinct counts, and their derivatives.

A pair is a word and one of its distinct counts. Small counts use the explicit product, vectorized
over eight clusters. Large counts use Stirling's series, vectorized over eight counts, so that no
SIMD lanes are idle when K is small.
"""

from typing import Any

import numpy as np

from urnmix.kernels.jit_cache import inlined, kernel, subroutine
from urnmix.kernels.simd import (
    WIDTH,
    compute_stirling_series,
    fill,
    load,
    log,
    pad_columns,
    store,
    zeros,
)

MIN_DIRICHLET_PARAMETER = (
    1e-140  # lower bound on a Dirichlet parameter; its square is still a normal float
)
_MAX_SMALL_COUNT = 12  # larger counts use Stirling's series


@subroutine
def _pad_inputs(alphas: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``alphas`` and ``counts`` as tables padded with ones for SIMD loads."""
    table, count_row = pad_columns(alphas), np.ones((1, len(counts) + WIDTH))
    for word in range(len(table)):
        for column in range(alphas.shape[1], table.shape[1]):
            table[word, column] = 1.0
    for pair in range(len(counts)):
        count_row[0, pair] = counts[pair]
    return table, count_row


@inlined
def _find_first_large_count(counts: np.ndarray, begin: int, end: int) -> int:
    while begin < end and counts[begin] <= _MAX_SMALL_COUNT:
        begin += 1
    return begin


@kernel
def compute_log_rising(alphas: np.ndarray, indptr: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return log Γ(α + count) − log Γ(α) for each pair and cluster, with shape (pairs, K).

    Row n of ``alphas`` has the ascending counts ``counts[indptr[n]:indptr[n + 1]]``. The last row
    belongs to the document lengths, and its values are negated.
    """
    (table, count_row), k = _pad_inputs(alphas, counts), alphas.shape[1]
    result, scratch = np.empty((len(counts), k)), zeros(2, k)
    for word in range(len(alphas)):
        sign, end = 1.0 if word < len(alphas) - 1 else -1.0, indptr[word + 1]
        first_large = _find_first_large_count(counts, indptr[word], end)
        for start in range(0, table.shape[1], WIDTH):
            alpha, product, steps_done = load(table, word, start), fill(1.0), 0
            for pair in range(indptr[word], min(first_large + 1, end)):
                count = min(int(counts[pair]), _MAX_SMALL_COUNT)
                for step in range(steps_done, count):
                    product *= alpha + step
                steps_done, value = count, log(product, fill(0.0))
                if pair == first_large:
                    value -= compute_stirling_series(alpha + _MAX_SMALL_COUNT)
                store(scratch, 0, start, value)
                for cluster in range(start, min(start + WIDTH, k)):
                    result[pair, cluster] = sign * scratch[0, cluster]
        for cluster in range(k if first_large < end else 0):
            for pair in range(first_large, end, WIDTH):
                series = compute_stirling_series(load(count_row, 0, pair) + alphas[word, cluster])
                store(scratch, 1, 0, (series + scratch[0, cluster]) * sign)
                for lane in range(min(WIDTH, end - pair)):
                    result[pair + lane, cluster] = scratch[1, lane]
    return result


@kernel
def compute_log_rising_derivatives(
    alphas: np.ndarray, indptr: np.ndarray, counts: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted sums of Σ_t α/(α + t) and Σ_t α²/(α + t)² over each row's pairs.

    t runs from 0 to the pair's count minus 1, and ``weights`` has shape (pairs, K). The sums are
    α ∂/∂α and −α² ∂²/∂α² of the weighted log rising factorials.
    """
    (table, count_row), k = _pad_inputs(alphas, counts), alphas.shape[1]
    gradient, curvature, scratch = np.zeros(alphas.shape), np.zeros(alphas.shape), zeros(4, k)
    for word in range(len(alphas)):
        end = indptr[word + 1]
        first_large = _find_first_large_count(counts, indptr[word], end)
        for start in range(0, table.shape[1], WIDTH):
            alpha, ratio_sum, square_sum, steps_done = (
                load(table, word, start),
                fill(0.0),
                fill(0.0),
                0,
            )
            for pair in range(indptr[word], min(first_large + 1, end)):
                count = min(int(counts[pair]), _MAX_SMALL_COUNT)
                for step in range(steps_done, count):
                    ratio = alpha / (alpha + step)
                    ratio_sum, square_sum = ratio_sum + ratio, square_sum + ratio * ratio
                steps_done = count
                if pair == first_large:
                    digamma, trigamma = compute_polygammas(alpha + _MAX_SMALL_COUNT)
                    ratio_sum, square_sum = (
                        ratio_sum - alpha * digamma,
                        square_sum + alpha * alpha * trigamma,
                    )
                store(scratch, 0, start, ratio_sum)
                store(scratch, 1, start, square_sum)
                for cluster in range(start, min(start + WIDTH, k) if pair < first_large else 0):
                    gradient[word, cluster] += weights[pair, cluster] * scratch[0, cluster]
                    curvature[word, cluster] += weights[pair, cluster] * scratch[1, cluster]
        for cluster in range(k if first_large < end else 0):
            scalar_alpha, gradient_sum, curvature_sum = alphas[word, cluster], 0.0, 0.0
            for pair in range(first_large, end, WIDTH):
                digamma, trigamma = compute_polygammas(load(count_row, 0, pair) + scalar_alpha)
                store(scratch, 2, 0, scratch[0, cluster] + scalar_alpha * digamma)
                store(scratch, 3, 0, scratch[1, cluster] - scalar_alpha * scalar_alpha * trigamma)
                for lane in range(min(WIDTH, end - pair)):
                    gradient_sum += weights[pair + lane, cluster] * scratch[2, lane]
                    curvature_sum += weights[pair + lane, cluster] * scratch[3, lane]
            gradient[word, cluster] += gradient_sum
            curvature[word, cluster] += curvature_sum
    return gradient, curvature


@inlined
def compute_polygammas(value: Any) -> tuple[Any, Any]:
    """Return digamma and trigamma by their asymptotic series, for ``value`` of at least 12."""
    inverse = 1.0 / value
    square = inverse * inverse
    digamma_series = square * (
        1 / 12 - square * (1 / 120 - square * (1 / 252 - square * (1 / 240)))
    )
    trigamma_series = inverse * (1 / 6 - square * (1 / 30 - square * (1 / 42 - square * (1 / 30))))
    return log(value, fill(0.0)) - 0.5 * inverse - digamma_series, inverse + square * (
        0.5 + trigamma_series
    )
