"""Compiled arithmetic on tables with one row per level or word and one column per cluster.

``bounds`` holds the row indices that divide a table into blocks, each of which is one simplex.
"""

import math

import numpy as np

from urnmix.kernels.jit_cache import inlined, kernel, subroutine
from urnmix.kernels.simd import WIDTH, exp, load, store


@inlined
def get_broadcast_entry(table: np.ndarray, row: int, cluster: int) -> float:
    """Return ``table[row, cluster]``, broadcasting a table with one column to every cluster."""
    return table[row, min(cluster, table.shape[1] - 1)]


@subroutine
def compute_weighted_sum(table: np.ndarray, weights: np.ndarray) -> float:
    """Return Σ table × weights, where ``weights`` has one column or K."""
    result = 0.0
    for row in range(table.shape[0]):
        row_total = 0.0
        for k in range(table.shape[1]):
            row_total += table[row, k] * get_broadcast_entry(weights, row, k)
        result += row_total
    return result


@subroutine
def sum_blocks(table: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of each block, with shape (blocks, K)."""
    totals = np.zeros((len(bounds) - 1, table.shape[1]))
    for block in range(len(totals)):
        for level in range(bounds[block], bounds[block + 1]):
            for cluster in range(table.shape[1]):
                totals[block, cluster] += table[level, cluster]
    return totals


@subroutine
def compute_count_residuals(
    probabilities: np.ndarray, counts: np.ndarray, prior: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return ``counts + prior`` minus its expectation under ``probabilities``, in each block."""
    result = np.empty(counts.shape)
    for level in range(len(counts)):
        for cluster in range(counts.shape[1]):
            result[level, cluster] = counts[level, cluster] + get_broadcast_entry(
                prior, level, cluster
            )
    totals = sum_blocks(result, bounds)
    for block in range(len(totals)):
        for level in range(bounds[block], bounds[block + 1]):
            for cluster in range(counts.shape[1]):
                result[level, cluster] -= probabilities[level, cluster] * totals[block, cluster]
    return result


@subroutine
def compute_block_softmax(logits: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-softmax and the softmax of ``logits`` within each block."""
    log_softmax, buffer = np.empty(logits.shape), np.zeros(logits.size + WIDTH)
    shifts, k = np.empty(logits.shape[1]), logits.shape[1]
    for block in range(len(bounds) - 1):
        for cluster in range(k):
            shifts[cluster] = -np.inf
        for level in range(bounds[block], bounds[block + 1]):
            for cluster in range(k):
                shifts[cluster] = max(shifts[cluster], logits[level, cluster])
        for level in range(bounds[block], bounds[block + 1]):
            for cluster in range(k):
                log_softmax[level, cluster] = logits[level, cluster] - shifts[cluster]
                buffer[level * k + cluster] = log_softmax[level, cluster]
    buffer_row = buffer.reshape((1, len(buffer)))
    for start in range(0, logits.size, WIDTH):
        store(buffer_row, 0, start, exp(load(buffer_row, 0, start)))
    probabilities = buffer[: logits.size].reshape(logits.shape)
    totals = sum_blocks(probabilities, bounds)
    for block in range(len(totals)):
        for cluster in range(k):
            shifts[cluster] = math.log(totals[block, cluster])
        for level in range(bounds[block], bounds[block + 1]):
            for cluster in range(k):
                log_softmax[level, cluster] -= shifts[cluster]
                probabilities[level, cluster] /= totals[block, cluster]
    return log_softmax, probabilities


@kernel
def compute_lengths_and_log_coefficients(
    indptr: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return n = Σ x and log(n! / Π x!) for each CSR row of counts x."""
    lengths, log_coefficients = np.zeros(len(indptr) - 1, np.int64), np.zeros(len(indptr) - 1)
    for row in range(len(lengths)):
        for entry in range(indptr[row], indptr[row + 1]):
            lengths[row] += values[entry]
            if values[entry] > 1:
                log_coefficients[row] -= math.lgamma(values[entry] + 1.0)
        log_coefficients[row] += math.lgamma(lengths[row] + 1.0)
    return lengths, log_coefficients
