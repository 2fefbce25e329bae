"""Weighted sums of log rising factorials and of their derivatives, for sparse weights.

Given the labels, each (word, count) pair occurs in few clusters. The pairs of each word and cluster
are first packed into SIMD vectors, which every evaluation then reads in order.
"""

import numpy as np

from urnmix.kernels.jit_cache import nonallocating_subroutine, subroutine
from urnmix.kernels.log_rising_factorial import compute_polygammas
from urnmix.kernels.simd import WIDTH, compute_stirling_series, fill, load, log, reduce_sum

_FACTOR_COUNT = 2 * WIDTH  # factors that are summed explicitly; Stirling's series gives the rest
_FACTOR_OFFSETS = np.arange(_FACTOR_COUNT, dtype=float)[None]

# For each (word, cluster): the total weight of the counts above each factor's offset, and the
# start of its large counts. Then those counts and their weights, in two rows.
type PackedCounts = tuple[np.ndarray, np.ndarray, np.ndarray]


@subroutine
def pack_counts(indptr: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> PackedCounts:
    """Pack the pairs whose ``weights`` (pairs, K) are not 0; see `compute_log_rising`."""
    k, cell_count = weights.shape[1], (len(indptr) - 1) * weights.shape[1]
    factor_weights = np.zeros((cell_count, _FACTOR_COUNT))
    starts = np.zeros(cell_count + 1, np.int64)
    large = np.empty((2, weights.size + (cell_count + 1) * WIDTH))
    for cell in range(cell_count):
        word, cluster = divmod(cell, k)
        end, total = starts[cell], 0.0
        for pair in range(indptr[word], indptr[word + 1]):
            weight = weights[pair, cluster]
            if counts[pair] > _FACTOR_COUNT:
                large[0, end], large[1, end] = counts[pair], weight
                end += weight != 0
                total += weight
            elif counts[pair] > 0:
                factor_weights[cell, int(counts[pair]) - 1] = weight
        if total:  # the series at `_FACTOR_COUNT` is subtracted from each large count's
            padded_end = end + WIDTH - end % WIDTH
            for entry in range(end, padded_end):
                large[0, entry], large[1, entry] = _FACTOR_COUNT, 0.0
            large[1, end], end = -total, padded_end
        starts[cell + 1] = end
        for offset in range(_FACTOR_COUNT - 1, -1, -1):
            total += factor_weights[cell, offset]
            factor_weights[cell, offset] = total
    return factor_weights, starts, large


@nonallocating_subroutine
def sum_log_rising_terms(
    alpha: float, packed: PackedCounts, cell: int
) -> tuple[float, float, float]:
    """Return Σ weight × [log Γ(α + count) − log Γ(α)], and its α ∂/∂α and −α² ∂²/∂α².

    The sum is over the counts of ``cell``, which is word × K + cluster.
    """
    factor_weights, starts, large = packed
    value, gradient, curvature = fill(0.0), fill(0.0), fill(0.0)
    for start in range(0, _FACTOR_COUNT, WIDTH):
        if factor_weights[cell, start]:
            weight = load(factor_weights, cell, start)
            factor = load(_FACTOR_OFFSETS, 0, start) + alpha
            ratio = alpha / factor
            value += weight * log(factor, fill(0.0))
            gradient += weight * ratio
            curvature += weight * ratio * ratio
    for start in range(starts[cell], starts[cell + 1], WIDTH):
        argument, weight = load(large, 0, start) + alpha, load(large, 1, start)
        digamma, trigamma = compute_polygammas(argument)
        value += weight * compute_stirling_series(argument)
        gradient += weight * digamma * alpha
        curvature -= weight * trigamma * (alpha * alpha)
    return reduce_sum(value), reduce_sum(gradient), reduce_sum(curvature)
