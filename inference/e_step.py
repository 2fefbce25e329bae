"""The E-step of a mixture whose log joint is ``offsets + design @ coefficients``.

A small design uses dense matrix products, which need no compilation and take a whole batch of
parameters at once. A large one uses the sparse kernel.
"""

import math
from typing import NamedTuple

import numpy as np

from urnmix.inference.e_step_kernel import run_e_step_kernel
from urnmix.inference.lookup_tables import FactoredDesign
from urnmix.inference.parallel import executor
from urnmix.kernels.simd import WIDTH, pad_columns
from urnmix.models.family import BatchFloat

_MIN_SLICE_COST = 400_000  # the SIMD operations that amortize the start of a thread
_MIN_LOG_RATIO = -600.0  # lower clip, so that no responsibility is a slow denormal number


class Expectations(NamedTuple):
    """The result of an E-step, without the part of the likelihood that is constant."""

    log_likelihood: BatchFloat
    sizes: np.ndarray  # (..., K)
    statistics: np.ndarray  # (..., columns, K)
    row_log_likelihoods: np.ndarray  # (..., rows); may be empty unless requested
    responsibilities: np.ndarray  # (..., rows, K); likewise


def run_dense_e_step(
    design: np.ndarray,
    row_weights: np.ndarray,
    offsets: np.ndarray,
    coefficients: np.ndarray,
    should_store_rows: bool,
) -> Expectations:
    """Run the E-step on a dense ``design`` (rows, columns).

    ``offsets`` (..., 1 or rows, K) and ``coefficients`` (..., columns, K) may have a batch axis.
    """
    row_count, column_count = design.shape
    by_cluster = coefficients.swapaxes(-1, -2)
    # Rows are the last axis, so that every operation below runs along long contiguous vectors.
    terms = by_cluster.reshape(-1, column_count) @ design.T
    terms = terms.reshape(*by_cluster.shape[:-1], row_count)
    terms += offsets.swapaxes(-1, -2)
    maxima = terms.max(-2)
    terms -= maxima[..., None, :]
    np.exp(np.maximum(terms, _MIN_LOG_RATIO, out=terms), out=terms)
    totals = terms.sum(-2)
    row_log_likelihoods = maxima + np.log(totals)
    responsibilities = np.empty(0)
    if should_store_rows:
        responsibilities = (terms / totals[..., None, :]).swapaxes(-1, -2).copy()
    terms *= (row_weights / totals)[..., None, :]
    statistics = (terms.reshape(-1, row_count) @ design).reshape(by_cluster.shape)
    return Expectations(
        row_log_likelihoods @ row_weights,
        terms.sum(-1),
        statistics.swapaxes(-1, -2).copy(),
        row_log_likelihoods,
        responsibilities,
    )


def run_sparse_e_step(
    design: FactoredDesign,
    row_weights: np.ndarray,
    offsets: np.ndarray,
    coefficients: np.ndarray,
    should_store_rows: bool,
    sliced: bool = True,
) -> Expectations:
    """Run the E-step by the kernel. The arguments are those of `run_dense_e_step`.

    If ``sliced``, a large design is split into slices of rows that run in parallel. Otherwise one
    thread processes all rows, which avoids a table of statistics for each slice.
    """
    row_count, k = len(row_weights), offsets.shape[-1]
    if coefficients.ndim == 3:
        results = [
            run_sparse_e_step(design, row_weights, *arguments, should_store_rows, sliced)
            for arguments in zip(offsets, coefficients)
        ]
        return Expectations(*map(np.array, zip(*results)))
    output_row_count = row_count if should_store_rows else 0
    row_outputs = np.empty(output_row_count), np.empty((output_row_count, k))
    table = pad_columns(np.ascontiguousarray(coefficients))
    arguments = design, row_weights, np.ascontiguousarray(offsets), table

    def process_slice(row_range: tuple[int, int]) -> tuple[float, np.ndarray, np.ndarray]:
        return run_e_step_kernel(*arguments, *row_range, *row_outputs)

    # The slices depend only on the data, so rounding is the same for any number of threads.
    entry_count = len(design.values)
    slice_count = min(
        entry_count // _MIN_SLICE_COST * math.ceil(k / WIDTH),
        entry_count // len(coefficients) // 16,
    )
    if slice_count < 2 or not sliced:
        return Expectations(*process_slice((0, row_count)), *row_outputs)
    slice_count = min(slice_count // 2 * 2, 8)
    first_entries = np.arange(slice_count) * (entry_count // slice_count)
    starts = np.searchsorted(design.indptr, first_entries).tolist()
    row_ranges = zip(starts, [*starts[1:], row_count])
    (log_likelihood, sizes, statistics), *others = executor.parallel_map(process_slice, row_ranges)
    for slice_log_likelihood, slice_sizes, slice_statistics in others:
        log_likelihood += slice_log_likelihood
        sizes += slice_sizes
        statistics += slice_statistics
    return Expectations(log_likelihood, sizes, statistics, *row_outputs)
