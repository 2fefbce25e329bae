"""Simulation of sparse rows of counts and of item levels."""

import math

import numpy as np
from scipy import sparse

from urnmix.kernels.jit_cache import kernel, nonallocating_subroutine


def draw_counts(
    word_weights: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
    precision: np.ndarray | None,
) -> sparse.csr_array:
    """Draw rows of counts from the same distribution as `draw_dense_counts`.

    Rows with at most 4 tokens per vocabulary word are drawn token by token, which is faster for
    them. Longer rows are drawn word by word.
    """
    word_count, k = word_weights.shape
    cdfs = np.cumsum(np.ascontiguousarray((word_weights / word_weights.sum(0)).T), 1)
    short_rows = np.flatnonzero(lengths <= 4 * word_count)
    long_rows = np.flatnonzero(lengths > 4 * word_count)
    cluster_precision = np.full(k, np.inf) if precision is None else precision
    tokens = _draw_tokens(cdfs, cluster_precision, lengths[short_rows], labels[short_rows], rng)
    csr_arrays = (
        np.ones(len(tokens), np.int32),
        tokens,
        np.concatenate([[0], np.cumsum(lengths[short_rows])]),
    )
    short_counts = sparse.csr_array(csr_arrays, shape=(len(short_rows), word_count))
    short_counts.sum_duplicates()
    if not len(long_rows):
        return short_counts
    long_counts = draw_dense_counts(
        word_weights, lengths[long_rows], labels[long_rows], rng, precision
    )
    row_order = np.argsort(np.concatenate([short_rows, long_rows]))
    return sparse.vstack([short_counts, long_counts], format="csr")[row_order]


@kernel
def _draw_tokens(
    cdfs: np.ndarray,
    precision: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the concatenated tokens of all rows, from a Pólya urn if the precision is finite."""
    tokens, begin = np.zeros(lengths.sum(), np.int32), 0
    for row in range(len(lengths)):
        cdf, row_precision = cdfs[labels[row]], precision[labels[row]]
        for position in range(lengths[row]):
            if row_precision < np.inf and rng.random() * (row_precision + position) < position:
                tokens[begin + position] = tokens[begin + int(rng.random() * position)]
            else:
                tokens[begin + position] = np.searchsorted(cdf, rng.random() * cdf[-1])
        begin += lengths[row]
    return tokens


def draw_dense_counts(
    word_weights: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
    precision: np.ndarray | None,
) -> sparse.csr_array:
    """Draw multinomial rows of counts from the unnormalized ``word_weights`` (words, K).

    If ``precision`` (K,) is not None, the rows are Dirichlet-multinomial.
    """
    probabilities = (word_weights / word_weights.sum(0)).T[labels]
    if precision is not None:
        alphas = probabilities * precision[labels, None]
        probabilities = np.array([rng.dirichlet(row_alphas + 1e-300) for row_alphas in alphas])
    return sparse.csr_array(rng.multinomial(lengths, probabilities).astype(np.int32))


def draw_levels(
    probabilities: np.ndarray, bounds: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Draw item levels (rows, items) from the same distribution as `draw_sparse_levels`.

    Large tables use inverse-CDF sampling of every cell. If almost all cells are at their first
    level, `draw_sparse_levels` is faster, because it skips those cells.
    """
    item_count = len(bounds) - 1
    cell_count = len(labels) * item_count
    if probabilities[bounds[:-1]].mean() > 0.97 or not 250_000 < cell_count < 2**31:
        return draw_sparse_levels(probabilities, bounds, labels, rng)
    cdfs = np.cumsum(probabilities, 0)
    cdfs -= np.repeat((cdfs - probabilities)[bounds[:-1]], np.diff(bounds), 0)
    thresholds = np.ascontiguousarray(cdfs.T * 2**32, np.int64)
    random_bits = rng.bit_generator.random_raw(cell_count // 2 + 1).view(np.uint32)
    csr_arrays = _invert_cell_cdfs(thresholds, bounds, labels.astype(np.int32), random_bits)
    levels = sparse.csr_array(csr_arrays, (len(labels), item_count))
    levels.has_canonical_format = True
    return levels


@kernel
def _invert_cell_cdfs(
    thresholds: np.ndarray, bounds: np.ndarray, labels: np.ndarray, random_bits: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of levels, from one uint32 for each cell and CDFs scaled by 2**32."""
    item_count, nnz = len(bounds) - 1, np.uint64(0)
    codes, columns = np.empty(len(random_bits), np.int32), np.empty(len(random_bits), np.int32)
    indptr, is_binary = np.zeros(len(labels) + 1, np.int32), (np.diff(bounds) == 2).all()
    for row in range(len(labels)):
        row_thresholds, row_bits = (
            thresholds[labels[row]],
            random_bits[row * item_count : (row + 1) * item_count],
        )
        for item in range(item_count):
            code = np.int32(is_binary and row_bits[item] >= row_thresholds[2 * item])
            for level in range(bounds[item], bounds[item + 1] - 1) if not is_binary else range(0):
                code += row_bits[item] >= row_thresholds[level]
            codes[nnz], columns[nnz] = code, item
            nnz += np.uint64(code > 0)
        indptr[row + 1] = nnz
    return codes[:nnz], columns[:nnz], indptr


def draw_sparse_levels(
    probabilities: np.ndarray, bounds: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> sparse.csr_array:
    """Draw levels (rows, items) from the ``probabilities`` (levels, K) of each row's cluster."""
    first_levels = bounds[:-1]
    triplets = []
    for cluster in np.unique(labels):
        members = np.flatnonzero(labels == cluster)
        level_probabilities = probabilities[:, cluster].copy()
        level_probabilities[first_levels] = 0
        nonzero_probability = np.minimum(np.add.reduceat(level_probabilities, first_levels), 1)
        cumulative = np.cumsum(level_probabilities)
        member, item = _draw_cells(len(members), nonzero_probability, rng)
        level = np.searchsorted(
            cumulative,
            cumulative[first_levels[item]] + rng.random(len(item)) * nonzero_probability[item],
        )
        level = np.clip(level, first_levels[item] + 1, bounds[item + 1] - 1)
        triplets.append((level - first_levels[item], members[member], item))
    codes, row, item = map(np.concatenate, zip(*triplets))
    return sparse.csr_array((codes, (row, item)), shape=(len(labels), len(first_levels)))


def _draw_cells(
    row_count: int, probabilities: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and item indices of cells selected with their item's probability.

    The run time is proportional to the number of selected cells.
    """
    common_items = np.flatnonzero(probabilities > 0.2)
    rare_items = np.flatnonzero(probabilities <= 0.2)
    row, position = np.nonzero(
        rng.random((row_count, len(common_items))) < probabilities[common_items]
    )
    # A Poisson process of rate -log(1 - p) has at least one event with probability p.
    event_items = np.repeat(
        rare_items, rng.poisson(-row_count * np.log1p(-np.maximum(probabilities[rare_items], 0)))
    )
    cells = np.unique(event_items * row_count + rng.integers(row_count, size=len(event_items)))
    return np.concatenate([row, cells % row_count]), np.concatenate(
        [common_items[position], cells // row_count]
    )


@nonallocating_subroutine
def draw_log_gamma(shape: float, rng: np.random.Generator) -> float:
    """Return the log of a Gamma(``shape``, 1) draw, which is finite however small ``shape`` is."""
    if shape >= 1:
        return math.log(rng.standard_gamma(shape))
    return math.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential() / shape
