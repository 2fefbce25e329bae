"""Greedy moves of whole cells of rows between clusters, scored by the collapsed posterior.

A cell is a set of rows that share a cluster and move together. Rows that share rare words have
strongly coupled labels, so a single-row Gibbs sweep does not move any of them. A cell is scored as
one long row: its summed counts enter the same rising factorials as the counts of a single row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.inference.collapsed.polya_urn import Tokens, build_tokens, compute_row_rising_factorial
from urnmix.inference.collapsed.transition_kernels import Chain, set_chain_labels
from urnmix.kernels.jit_cache import inlined, kernel, nonallocating_subroutine
from urnmix.kernels.simd import WIDTH, build_one_hot, load, log, store, zeros
from urnmix.models.families.conjugate import ConjugateFamily

_MAX_PASSES = 3
# Maximum size of the dense (cells, levels) count table that item families need.
_DENSE_ENTRIES = 10_000_000


class Factor(NamedTuple):
    """One product of rising factorials in the posterior, with each cell's contribution to it."""

    cells: Tokens
    counts: np.ndarray  # (terms, padded K)
    prior: np.ndarray


def find_movable_cells(labels: np.ndarray, other_partitions: Sequence[np.ndarray]) -> np.ndarray:
    """Return each row's cell in the common refinement of ``labels`` and ``other_partitions``.

    A cell that holds more than half of its cluster in ``labels`` is not movable: its rows get -1.
    """
    codes = labels.astype(np.int64)
    for partition in other_partitions:
        codes = codes * (int(partition.max()) + 1) + partition
    _, first_rows, cells, cell_sizes = np.unique(
        codes, return_index=True, return_inverse=True, return_counts=True
    )
    is_movable = 2 * cell_sizes <= np.bincount(labels)[labels[first_rows]]
    return np.where(is_movable, np.cumsum(is_movable) - 1, -1)[cells]


def move_cells(family: ConjugateFamily, chain: Chain, cells: np.ndarray) -> None:
    """Move each cell to its most probable cluster, until no move increases the log joint.

    ``cells`` has the cell index of each row, or -1 for a fixed row; see `find_movable_cells`.
    """
    if family.has_implicit_first_level:
        cells = _select_largest_cells(cells, max(_DENSE_ENTRIES // family.size, 1))
    rows = np.flatnonzero(cells >= 0)
    if not len(rows):
        return
    cell_labels = np.zeros(cells.max() + 1, np.int32)
    cell_labels[cells[rows]] = chain.labels[rows]
    tables = _copy_count_tables(family, chain)
    factors = _build_factors(family, chain, tables, cells, len(cell_labels))
    _optimize_cell_labels(factors, cell_labels, len(chain.prior.log_new_cluster_factors))
    set_chain_labels(chain, np.where(cells >= 0, cell_labels[cells], chain.labels))


def _select_largest_cells(cells: np.ndarray, max_cells: int) -> np.ndarray:
    """Renumber the ``max_cells`` largest cells from 0; the rows of all other cells get -1."""
    cell_sizes = np.bincount(cells[cells >= 0])
    retained_cells = np.sort(np.argsort(-cell_sizes, kind="stable")[:max_cells])
    new_indices = np.full(len(cell_sizes) + 1, -1)
    new_indices[retained_cells] = np.arange(len(retained_cells))
    return new_indices[cells]


def merge_clusters(family: ConjugateFamily, chain: Chain, k: int) -> np.ndarray:
    """Return the labels after greedily merging pairs of clusters until ``k`` remain.

    Each step merges the pair that gives the highest log joint. ``chain`` is not modified.
    """
    labels = chain.labels.copy()
    tables = _copy_count_tables(family, chain)
    initial_k = len(chain.prior.log_new_cluster_factors)
    is_occupied = chain.urn.sizes[0, :initial_k] > 0

    def compute_gains(cells: np.ndarray, clusters: np.ndarray) -> np.ndarray:
        factors = _build_factors(family, chain, tables, cells, len(clusters))
        gains = _compute_merge_gains(factors, clusters, initial_k)
        is_same_cluster = clusters[:, None] == np.arange(initial_k)
        gains[~is_occupied[clusters, None] | ~is_occupied | is_same_cluster] = -np.inf
        return gains

    if is_occupied.sum() > k:
        gains = compute_gains(labels, np.arange(initial_k))
        for remaining_count in range(is_occupied.sum() - 1, k - 1, -1):
            target, source = sorted(divmod(int(gains.argmax()), initial_k))
            for table in tables:
                table[:, target] += table[:, source]
            is_occupied[source] = False
            labels[labels == source] = target
            gains[source] = gains[:, source] = -np.inf
            if remaining_count > k:
                merged_cell = (labels == target).astype(np.int32) - 1
                gains[target] = gains[:, target] = compute_gains(merged_cell, np.array([target]))[0]
    return (np.cumsum(is_occupied) - 1)[labels]


def _copy_count_tables(family: ConjugateFamily, chain: Chain) -> list[np.ndarray]:
    """Return copies of the per-cluster level counts, block totals and row counts."""
    counts, totals, sizes = chain.urn.counts, chain.urn.totals, chain.urn.sizes
    if family.has_implicit_first_level:
        counts = family.count_levels(counts.astype(float), sizes[0])
        totals = family.blocks.compute_totals(counts)
    dtype = np.int32 if totals.sum(1).max() < 2**31 else float  # int32 is faster
    return [table.astype(dtype) for table in (counts, totals, sizes)]


def _build_factors(
    family: ConjugateFamily,
    chain: Chain,
    tables: list[np.ndarray],
    cells: np.ndarray,
    cell_count: int,
) -> tuple[Factor, ...]:
    """Return the factors for the level counts, the block totals and the cluster sizes."""
    design = family.design
    rows = np.flatnonzero(cells >= 0)
    patterns = chain.patterns[rows[np.argsort(cells[rows], kind="stable")]]
    cell_sizes = np.bincount(cells[rows], minlength=cell_count)
    indptr, indices, values = _sum_rows(
        design.indptr, design.indices, design.data, patterns, cell_sizes, family.size
    )
    if (
        family.has_implicit_first_level
    ):  # the design omits the first levels and the item totals, so compute them
        summed_rows = sparse.csr_array((values, indices, indptr), (cell_count, family.size))
        dense_counts = summed_rows.toarray().T.astype(float, "C")
        dense_counts = family.count_levels(dense_counts, cell_sizes.astype(float))
        level_tokens = _build_dense_tokens(dense_counts.T)
        cell_totals = family.blocks.compute_totals(dense_counts).T
    else:
        level_tokens = build_tokens(indptr, indices, values)
        cell_totals = np.diff(np.append(0, values.cumsum())[indptr])
    contributions = (
        level_tokens,
        _build_dense_tokens(cell_totals.reshape(cell_count, -1)),
        _build_dense_tokens(cell_sizes[:, None]),
    )
    priors = chain.urn.prior, chain.urn.block_prior, chain.prior.pseudocounts
    return tuple(map(Factor, contributions, tables, priors))


def _build_dense_tokens(table: np.ndarray) -> Tokens:
    cell_count, term_count = table.shape
    columns = np.tile(np.arange(term_count, dtype=np.int32), cell_count)
    return build_tokens(
        np.arange(cell_count + 1) * term_count, columns, table.astype(np.int64).ravel()
    )


@kernel
def _sum_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    patterns: np.ndarray,
    cell_sizes: np.ndarray,
    column_count: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum consecutive groups of ``cell_sizes`` rows of ``patterns``; return the CSR arrays."""
    capacity = 1
    for row in patterns:
        capacity += indptr[row + 1] - indptr[row]
    starts, sums = np.zeros(len(cell_sizes) + 1, np.int64), np.zeros(column_count, np.int32)
    words, counts, nnz, offset = np.empty(capacity, np.int32), np.empty(capacity, np.int32), 0, 0
    for cell in range(len(cell_sizes)):
        for row in patterns[offset : offset + cell_sizes[cell]]:
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                word = np.uint32(indices[entry])
                words[nnz] = word
                nnz += sums[word] == 0 and values[entry] != 0
                sums[word] += values[entry]
        for index in range(starts[cell], nnz):
            counts[index], sums[words[index]] = sums[words[index]], 0
        starts[cell + 1], offset = nnz, offset + cell_sizes[cell]
    return starts, words[:nnz], counts[:nnz]


@nonallocating_subroutine
def _score_cell(factors: tuple[Factor, ...], cell: int, label: int, out: np.ndarray) -> None:
    """Write to ``out`` the log weight of each cluster for ``cell``, now in cluster ``label``."""
    out[:] = 0
    for index in range(3):  # level counts, block totals (the denominator) and cluster sizes
        tokens, counts, prior = factors[index]
        for start in range(0, out.shape[1], WIDTH):
            value, _ = compute_row_rising_factorial(
                tokens, cell, counts, prior, build_one_hot(label - start), start
            )
            log_factor = (log(value[0], value[1]) + value[2]) * (-1.0 if index == 1 else 1.0)
            store(out, 0, start, load(out, 0, start) + log_factor)


@inlined
def _move_cell_counts(factor: Factor, cell: int, source: int, target: int) -> None:
    starts, words, _, runs = factor.cells
    for token in range(starts[cell, 0], starts[cell + 1, 0]):
        factor.counts[words[token], source] -= 1
        factor.counts[words[token], target] += 1
    for run in range(starts[cell, 1], starts[cell + 1, 1]):
        factor.counts[runs[run, 0], source] -= runs[run, 1]
        factor.counts[runs[run, 0], target] += runs[run, 1]


@kernel
def _compute_merge_gains(factors: tuple[Factor, ...], clusters: np.ndarray, k: int) -> np.ndarray:
    scores, gains = zeros(1, k), np.empty((len(clusters), k))
    for cell in range(len(clusters)):
        _score_cell(factors, cell, np.int64(clusters[cell]), scores)
        for target in range(k):
            gains[cell, target] = scores[0, target] - scores[0, clusters[cell]]
    return gains


@kernel
def _optimize_cell_labels(factors: tuple[Factor, ...], labels: np.ndarray, k: int) -> None:
    """Run coordinate ascent on the cells' ``labels``, for at most `_MAX_PASSES` passes."""
    scores, steps_since_move = zeros(1, k), 0
    for step in range(_MAX_PASSES * len(labels)):
        cell = step % len(labels)
        label = np.int64(labels[cell])
        _score_cell(factors, cell, label, scores)
        best_label = np.argmax(scores[0, :k])
        steps_since_move += 1
        if scores[0, best_label] > scores[0, label] + 1e-6:
            for factor in factors:
                _move_cell_counts(factor, cell, label, best_label)
            labels[cell], steps_since_move = best_label, 0
        if steps_since_move == len(labels):
            break
