"""Summaries of label draws that are invariant to label switching."""

import math

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from urnmix.kernels.jit_cache import kernel

_MAX_DRAWS = 500
_MAX_DRAW_STARTS = 20


def compute_coclustering(labels: np.ndarray) -> np.ndarray:
    """Return, for each pair of rows, the fraction of ``labels`` (draws, rows) that agree."""
    draw_count, row_count = labels.shape
    k = int(labels.max()) + 1
    pair_counts = np.zeros((row_count, row_count), np.float32)
    for block in np.array_split(labels, math.ceil(draw_count * k / 2000)):
        columns = (block + np.arange(len(block))[:, None] * k).T.ravel()
        indicators = sparse.csr_array(
            (np.ones(len(columns), np.float32), columns, np.arange(row_count + 1) * len(block)),
            shape=(row_count, len(block) * k),
        ).toarray()
        pair_counts += indicators @ indicators.T
    return pair_counts / draw_count


def find_consensus_partition(
    labels: np.ndarray, candidates: list[np.ndarray], k: int
) -> tuple[np.ndarray, float]:
    """Return a partition that minimizes the expected variation of information, and that loss.

    Follows Wade and Ghahramani (2018). ``candidates`` and a subset of ``labels`` (draws, rows) are
    improved by moving single rows, and the best result is returned. The loss is in nats.
    """
    draws = np.ascontiguousarray(labels[:: math.ceil(len(labels) / _MAX_DRAWS)].T, np.int32)
    counts = np.arange(len(draws) + 2)
    n_log_n = xlogy(counts, counts)
    constant_term = np.mean([n_log_n[np.bincount(draw)].sum() for draw in draws.T])
    start_count = int(np.clip(2e8 // (draws.size * k), 0, _MAX_DRAW_STARTS))
    starts = [*candidates, *draws.T[:: math.ceil(draws.shape[1] / _MAX_DRAW_STARTS)][:start_count]]
    partitions = [np.array(start, np.int32) for start in starts]
    losses = [
        (_minimize_loss(draws, start, k, n_log_n) + constant_term) / len(draws)
        for start in partitions
    ]
    return partitions[int(np.argmin(losses))], max(float(min(losses)), 0.0)


@kernel
def _minimize_loss(  # noqa: C901
    draws: np.ndarray, labels: np.ndarray, k: int, n_log_n: np.ndarray
) -> float:
    """Minimize Σ f(sizes) − 2 mean Σ f(contingency table) over ``labels``, in place.

    ``n_log_n`` tabulates f(n) = n log n. Returns the final value.
    """
    row_count, draw_count = draws.shape
    contingency = np.zeros((draw_count, k, k), np.int32)
    sizes = np.zeros(k, np.int32)
    cost = np.empty(k)
    for row in range(row_count):
        sizes[labels[row]] += 1
        for draw in range(draw_count):
            contingency[draw, draws[row, draw], labels[row]] += 1
    for _ in range(50):
        has_changed = False
        for row in range(row_count):
            current = labels[row]
            for cluster in range(k):
                size = sizes[cluster] - (cluster == current)
                cost[cluster] = (n_log_n[size + 1] - n_log_n[size]) * draw_count / 2
            for draw in range(draw_count):
                for cluster in range(k):
                    cell_count = contingency[draw, draws[row, draw], cluster] - (cluster == current)
                    cost[cluster] -= n_log_n[cell_count + 1] - n_log_n[cell_count]
            best = np.argmin(cost)
            if cost[best] < cost[current] - 1e-9:
                labels[row] = best
                has_changed = True
                sizes[current] -= 1
                sizes[best] += 1
                for draw in range(draw_count):
                    contingency[draw, draws[row, draw], current] -= 1
                    contingency[draw, draws[row, draw], best] += 1
        if not has_changed:
            break
    loss = 0.0
    for size in sizes:
        loss += n_log_n[size]
    for cell_count in contingency.ravel():
        loss -= 2 * n_log_n[cell_count] / draw_count
    return loss
