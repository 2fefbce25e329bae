"""The E-step: one kernel over CSR rows, shared by EM, NUTS and prediction."""

import numpy as np

from urnmix.inference.lookup_tables import FactoredDesign
from urnmix.kernels.jit_cache import inlined, kernel
from urnmix.kernels.simd import (
    WIDTH,
    apply_softmax_without_log,
    compute_row_max,
    exp,
    fill,
    load,
    log,
    maximum,
    reduce_max,
    reduce_sum,
    store,
    zeros,
)

_MIN_RESPONSIBILITY = 1e-30  # smaller responsibilities are dropped from the statistics
_MIN_PRODUCT = 1e-150  # lower clip, so that the next product is never a slow denormal number
_MIN_NORMALIZER = 1e-100  # above this sum of products, the error from _MIN_PRODUCT is negligible
_TILE_ROWS = 32  # rows processed together in each phase, so that their latencies overlap


@kernel
def run_e_step_kernel(  # noqa: C901
    design: FactoredDesign,
    counts: np.ndarray,
    offsets: np.ndarray,
    table: np.ndarray,
    row_start: int,
    row_stop: int,
    row_log_likelihoods: np.ndarray,
    responsibilities: np.ndarray,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Run the E-step on the rows from ``row_start`` up to ``row_stop``.

    The log joint of a row and a cluster is ``offsets + design @ table``.

    Parameters
    ----------
    design : FactoredDesign
        The design matrix (rows, columns).
    counts : ndarray (rows,)
        The weight of each row.
    offsets : ndarray (1, K) or (rows, K)
        The terms of the log joint that do not multiply the design.
    table : ndarray (columns, padded K)
        The coefficients, padded as by `pad_columns`.
    row_start, row_stop : int
        The half-open range of rows.
    row_log_likelihoods, responsibilities : ndarray (rows,) and (rows, K)
        Outputs, written only if ``row_log_likelihoods`` is not empty.

    Returns
    -------
    tuple
        The weighted log-likelihood, the expected cluster sizes (K,), and the expected sufficient
        statistics (columns, K).
    """
    indptr, indices, values, combination_indptr, combination_indices = design
    k, width, column_count = offsets.shape[1], table.shape[1], len(table)
    if len(combination_indptr):
        level_table, table = table, zeros(len(combination_indptr) - 1, k)
        accumulate_combinations(combination_indptr, combination_indices, level_table, table, False)
    statistics, cluster_sizes = zeros(len(table), k), zeros(1, k)
    tile, offset, normalizers = zeros(_TILE_ROWS, k), zeros(1, k), zeros(2, _TILE_ROWS)
    for cluster in range(width):
        offset[0, cluster] = offsets[0, cluster] if cluster < k else -1e300
    # With far fewer combinations than rows, it is faster to exponentiate each combination once and
    # multiply the factors than to exponentiate each row.
    use_products = (
        len(combination_indptr) > 0 and len(offsets) == 1 and 2 * len(table) < row_stop - row_start
    )
    factors, log_scales = zeros((len(table) + 1) * use_products, k), np.empty(len(table) + 1)
    for row in range(len(factors)):
        source_table, source_row = (table, row) if row < len(table) else (offset, 0)
        log_scales[row] = compute_row_max(source_table, source_row)
        for start in range(0, width, WIDTH):
            factor = exp(load(source_table, source_row, start) - log_scales[row])
            store(factors, row, start, maximum(_MIN_PRODUCT, factor))
    log_likelihood = 0.0
    for tile_start in range(row_start, row_stop, _TILE_ROWS):
        row_count = min(_TILE_ROWS, row_stop - tile_start)
        tile_indptr = indptr[tile_start : tile_start + row_count + 1]
        use_products = use_products and _try_product_softmax(
            tile_indptr, indices, factors, log_scales, tile, normalizers
        )
        log_space_rows = 0 if use_products else row_count
        for tile_row in range(log_space_rows):
            begin, end = (
                np.uint64(indptr[tile_start + tile_row]),
                np.uint64(indptr[tile_start + tile_row + 1]),
            )
            if len(offsets) > 1:
                for cluster in range(k):
                    offset[0, cluster] = offsets[tile_start + tile_row, cluster]
            for start in range(0, width, WIDTH):
                # Two alternating accumulators halve the latency of the multiply-add chain.
                sum_0, sum_1 = load(offset, 0, start), fill(0.0)
                for entry in range(begin, end):
                    sum_0, sum_1 = sum_1 + load(table, indices[entry], start) * values[entry], sum_0
                store(tile, tile_row, start, sum_0 + sum_1)
        for tile_row in range(log_space_rows):
            normalizers[0, tile_row], normalizers[1, tile_row] = apply_softmax_without_log(
                tile, tile_row
            )
        for tile_row in range(0, row_count, WIDTH):
            store(
                normalizers,
                0,
                tile_row,
                load(normalizers, 0, tile_row) + log(load(normalizers, 1, tile_row), fill(0.0)),
            )
        for tile_row in range(row_count):
            log_likelihood += counts[tile_start + tile_row] * normalizers[0, tile_row]
            if len(row_log_likelihoods):
                row_log_likelihoods[tile_start + tile_row] = normalizers[0, tile_row]
                for cluster in range(k):
                    responsibilities[tile_start + tile_row, cluster] = tile[tile_row, cluster]
        for tile_row in range(row_count):
            begin, end = (
                np.uint64(indptr[tile_start + tile_row]),
                np.uint64(indptr[tile_start + tile_row + 1]),
            )
            for start in range(0, width, WIDTH):
                weight = load(tile, tile_row, start) * counts[tile_start + tile_row]
                if width > WIDTH and reduce_max(weight) < _MIN_RESPONSIBILITY:
                    continue
                store(cluster_sizes, 0, start, load(cluster_sizes, 0, start) + weight)
                for entry in range(begin, end):
                    column = np.uint32(indices[entry])
                    store(
                        statistics,
                        column,
                        start,
                        load(statistics, column, start) + weight * values[entry],
                    )
    if len(combination_indptr):
        by_combination, statistics = statistics, zeros(column_count, k)
        accumulate_combinations(
            combination_indptr, combination_indices, statistics, by_combination, True
        )
    unpadded = np.empty((column_count, k))
    for column in range(column_count):
        for cluster in range(k):
            unpadded[column, cluster] = statistics[column, cluster]
    return log_likelihood, cluster_sizes[0, :k].copy(), unpadded


@inlined
def _try_product_softmax(
    tile_indptr: np.ndarray,
    indices: np.ndarray,
    factors: np.ndarray,
    log_scales: np.ndarray,
    tile: np.ndarray,
    normalizers: np.ndarray,
) -> bool:
    """Compute `apply_softmax_without_log` for a tile of rows from products of ``factors``.

    Return False if a row's normalizer is too small to be accurate. The last row of ``factors``
    belongs to the offset. ``normalizers`` receives each row's log scale (row 0) and sum (row 1).
    """
    offset_row, width = len(factors) - 1, tile.shape[1]
    for tile_row in range(len(tile_indptr) - 1):
        begin, end, lane_sums = (
            np.uint64(tile_indptr[tile_row]),
            np.uint64(tile_indptr[tile_row + 1]),
            fill(0.0),
        )
        for start in range(0, width, WIDTH):
            product, log_scale = load(factors, offset_row, start), log_scales[offset_row]
            for entry in range(begin, end):
                column = np.uint32(indices[entry])
                product = maximum(_MIN_PRODUCT, product * load(factors, column, start))
                log_scale += log_scales[column]
            store(tile, tile_row, start, product)
            normalizers[0, tile_row], lane_sums = log_scale, lane_sums + product
        normalizers[1, tile_row] = reduce_sum(lane_sums)
    for tile_row in range(len(tile_indptr) - 1):
        if not normalizers[1, tile_row] > _MIN_NORMALIZER:
            return False
        for start in range(0, width, WIDTH):
            store(
                tile, tile_row, start, load(tile, tile_row, start) * (1 / normalizers[1, tile_row])
            )
    return True


@inlined
def accumulate_combinations(
    indptr: np.ndarray,
    indices: np.ndarray,
    levels: np.ndarray,
    combinations: np.ndarray,
    transpose: bool,
) -> None:
    """Add each row of ``levels`` to the ``combinations`` that contain that level, in place.

    With ``transpose``, add each combination's row to its levels instead.
    """
    for combination in range(len(combinations)):
        for start in range(0, combinations.shape[1], WIDTH):
            value = load(combinations, combination, start)
            for entry in range(indptr[combination], indptr[combination + 1]):
                accumulated = load(levels, indices[entry], start) + value
                if transpose:
                    store(levels, indices[entry], start, accumulated)
                else:
                    value = accumulated
            store(combinations, combination, start, value)
