"""Pólya urns: a conjugate family with its parameters marginalized.

An urn holds the counts of the rows in each cluster. The predictive probability of another row is a
ratio of rising factorials. It is computed as a running product whose binary exponent is extracted
periodically, so that each token costs one multiplication and no logarithm.

The cluster axis is padded to a multiple of the SIMD width ("padded K"). A ``start`` parameter is
the first cluster of a SIMD vector, and ``membership`` is a vector that is 1 at the cluster that
currently contains the scored row and 0 elsewhere.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from urnmix.kernels.block_arithmetic import get_broadcast_entry
from urnmix.kernels.jit_cache import inlined, kernel, nonallocating_kernel, nonallocating_subroutine
from urnmix.kernels.simd import (
    WIDTH,
    build_one_hot,
    compute_stirling_series,
    extract_exponent,
    extract_mantissa,
    fill,
    load,
    log,
    maximum,
    store,
    zeros,
)
from urnmix.models.empirical_prior import MAX_SEPARATELY_POOLED_ITEMS
from urnmix.models.families.conjugate import ConjugateFamily

_CHUNK_SIZE = 12  # a product of this many factors between 1e-20 and 1e20 cannot overflow
_MAX_EXPANDED_COUNT = 6  # up to this count, a word is stored once for each of its tokens
_MAX_PRODUCT_COUNT = 24  # above this count, log-gamma differences are cheaper than products

_SMALL_INTEGERS = np.arange(_MAX_EXPANDED_COUNT, dtype=float)

type SimdVector = Any  # `WIDTH` floats; the type exists only inside numba kernels
type Product = tuple[SimdVector, SimdVector, SimdVector]  # (m, e, l) represents m × 2**e × exp(l)


class Tokens(NamedTuple):
    """Rows of counts, in a layout that can be scored with almost no branches."""

    starts: np.ndarray  # (rows + 1, 2): the offset of each row in ``words`` and in ``runs``
    words: np.ndarray  # the word of each token
    occurrence_indices: np.ndarray  # the number of earlier tokens of the same word in the row
    runs: np.ndarray  # (entries, 2): word and count, for counts above `_MAX_EXPANDED_COUNT`


class Urn(NamedTuple):
    """The design matrix, the prior, and per-cluster counts padded to whole SIMD vectors."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    tokens: Tokens
    bounds: np.ndarray
    block: np.ndarray
    prior: np.ndarray
    block_prior: np.ndarray
    implicit: bool
    # Whether all items have the same prior, the same number of levels and no missing answer.
    has_homogeneous_items: bool
    counts: np.ndarray  # (columns, padded K)
    totals: np.ndarray  # (blocks, padded K)
    sizes: np.ndarray  # (1, padded K)
    # (2, padded K): the log probability of a row with every item at its first level, if the row
    # is outside the cluster (index 0) or inside it (index 1).
    baseline: np.ndarray
    stale: np.ndarray  # (padded K,): whether the baseline must be recomputed
    # (padded K, rows + 1): the number of items with each total. Has no columns if unused.
    total_histogram: np.ndarray


def build_empty_urn(family: ConjugateFamily, k: int, max_rows: int) -> Urn:
    """Return an urn with ``k`` empty clusters, for at most ``max_rows`` rows (0 if unknown)."""
    design = family.design
    sizes = zeros(1, k)
    padded_k = sizes.shape[1]
    item_count = len(family.block_prior)
    if "tokens" not in family.row_cache:
        is_complete = np.ptp(np.diff(family.bounds)) == 0 and (family.matrix.data >= 0).all()
        indptr = (
            design.indptr[:1] if family.has_implicit_first_level else design.indptr
        )  # items use no tokens
        tokens = build_tokens(indptr, design.indices, design.data)
        family.row_cache.update(tokens=tokens, complete=bool(is_complete))
    prior = _compress_prior(family.prior)
    block_prior = _compress_prior(family.block_prior)
    has_homogeneous_items = (
        family.has_implicit_first_level
        and family.row_cache["complete"]
        and len(block_prior) == 1
        and len(_compress_prior(family.prior[family.bounds[:-1]])) == 1
    )
    # With many items, a histogram of their totals is faster than a pass over the items.
    uses_histogram = (
        item_count > MAX_SEPARATELY_POOLED_ITEMS
        and 0 < max_rows * k < 5e7
        and has_homogeneous_items
    )
    total_histogram = np.zeros((padded_k, max_rows + 1 if uses_histogram else 0), np.int32)
    total_histogram[:, :1] = item_count
    return Urn(
        design.indptr,
        design.indices,
        design.data,
        family.row_cache["tokens"],
        family.bounds,
        family.block,
        prior,
        block_prior,
        family.has_implicit_first_level,
        has_homogeneous_items,
        np.zeros((family.size, padded_k), np.int32),
        zeros(item_count, k),
        sizes,
        zeros(2, k),
        np.ones(padded_k, bool),
        total_histogram,
    )


def _compress_prior(prior: np.ndarray) -> np.ndarray:
    """Return a padded copy of ``prior``, reduced to one row if all rows are equal."""
    has_equal_rows = (np.abs(prior - prior[0]) <= 1e-14 * prior).all()
    return _pad_prior(prior[:1] if has_equal_rows else prior)


def _pad_prior(prior: np.ndarray) -> np.ndarray:
    """Return a copy of ``prior``, padded to whole SIMD vectors if it has a column per cluster."""
    if prior.shape[1] == 1:
        return prior.copy()
    padding = -prior.shape[1] % WIDTH
    return np.pad(prior, ((0, 0), (0, padding)), "edge")


def set_prior(urn: Urn, family: ConjugateFamily) -> None:
    """Copy the prior of ``family`` into ``urn``; only its concentration may have changed."""
    urn.prior[:] = _pad_prior(family.prior[: len(urn.prior)])
    urn.block_prior[:] = _pad_prior(family.block_prior[: len(urn.block_prior)])
    urn.stale[:] = True


@inlined
def _load_prior(table: np.ndarray, row: int, start: int) -> SimdVector:
    """Load a SIMD vector from a table that `_compress_prior` returned."""
    row = np.int64(row) if len(table) > 1 else np.int64(0)
    return fill(table[row, 0]) if table.shape[1] == 1 else load(table, row, start)


def extract_level_counts(family: ConjugateFamily, urn: Urn, k: int) -> np.ndarray:
    """Return the count of each word or level in each of the first ``k`` clusters."""
    return family.count_levels(urn.counts[:, :k].astype(float), urn.sizes[0, :k].copy())


@nonallocating_subroutine
def add_pattern(urn: Urn, pattern: int, cluster: int, copies: int) -> None:
    """Add ``copies`` of ``pattern`` to ``cluster``; a negative number removes them."""
    length = 0
    for entry in range(urn.indptr[pattern], urn.indptr[pattern + 1]):
        column = urn.indices[entry]
        urn.counts[column, cluster] += copies * urn.values[entry]
        length += urn.values[entry]
        if urn.implicit:
            old_total = int(urn.totals[urn.block[column], cluster])
            urn.totals[urn.block[column], cluster] = old_total + copies
            if urn.total_histogram.shape[1]:
                urn.total_histogram[cluster, old_total] -= 1
                urn.total_histogram[cluster, old_total + copies] += 1
    if not urn.implicit:
        urn.totals[0, cluster] += copies * length
    urn.sizes[0, cluster] += copies
    urn.stale[cluster] = True


@nonallocating_subroutine
def score_pattern(urn: Urn, pattern: int, label: int, out: np.ndarray) -> None:
    """Write log p(pattern | the other rows of the cluster) to ``out[0]``, for all padded clusters.

    ``label`` is the cluster that contains the row now, or -1. The family's constant is omitted.
    """
    for start in range(0, urn.sizes.shape[1], WIDTH):
        if not urn.implicit:
            _score_tokens(urn, pattern, label, start, out)
            continue
        for cluster in range(start, start + WIDTH):
            if urn.stale[cluster] and urn.total_histogram.shape[1]:
                _refresh_baseline_from_histogram(urn, cluster)
            elif urn.stale[cluster]:
                _refresh_baseline(urn, start)
        _score_items(urn, pattern, label, start, out)


@inlined
def _score_tokens(urn: Urn, pattern: int, label: int, start: int, out: np.ndarray) -> None:
    membership = build_one_hot(label - start)
    numerator, length = compute_row_rising_factorial(
        urn.tokens, pattern, urn.counts, urn.prior, membership, start
    )
    base = load(urn.totals, 0, start) - membership * length + _load_prior(urn.block_prior, 0, start)
    denominator = _multiply_by_rising_factorial((fill(1.0), fill(0.0), fill(0.0)), base, length)
    store(
        out,
        0,
        start,
        log(numerator[0] / denominator[0], numerator[1] - denominator[1])
        + numerator[2]
        - denominator[2],
    )


@inlined
def compute_row_rising_factorial(
    tokens: Tokens,
    row: int,
    counts: np.ndarray,
    prior: np.ndarray,
    membership: SimdVector,
    start: int,
) -> tuple[Product, int]:
    """Return Π Γ(a + n + c) / Γ(a + n) over the counts c of ``row``, and the sum of those counts.

    a is ``prior``. n is ``counts``, minus the row itself in the cluster where ``membership`` is 1.
    """
    product, exponents = fill(1.0), fill(0.0)
    begin, end = tokens.starts[row, 0], tokens.starts[row + 1, 0]
    chunks_end = end - (end - begin) % _CHUNK_SIZE
    for chunk in range(begin, chunks_end, _CHUNK_SIZE):
        # Two independent accumulators let the processor pipeline the multiplications.
        first, second = fill(1.0), fill(1.0)
        for pair in range(0, _CHUNK_SIZE, 2):
            first *= _compute_token_factor(tokens, chunk + pair, counts, prior, membership, start)
            second *= _compute_token_factor(
                tokens, chunk + pair + 1, counts, prior, membership, start
            )
        product *= first * second
        product, exponents = extract_mantissa(product), exponents + extract_exponent(product)
    for token in range(chunks_end, end):
        product *= _compute_token_factor(tokens, token, counts, prior, membership, start)
    product, exponents = extract_mantissa(product), exponents + extract_exponent(product)
    result, length = (product, exponents, fill(0.0)), end - begin
    for run in range(np.uint64(tokens.starts[row, 1]), np.uint64(tokens.starts[row + 1, 1])):
        word, count = np.uint32(tokens.runs[run, 0]), tokens.runs[run, 1]
        base = load(counts, word, start) - membership * count + _load_prior(prior, word, start)
        result, length = _multiply_by_rising_factorial(result, base, count), length + count
    return result, length


@inlined
def _compute_token_factor(
    tokens: Tokens,
    token: int,
    counts: np.ndarray,
    prior: np.ndarray,
    membership: SimdVector,
    start: int,
) -> SimdVector:
    """Return one token's factor of a rising factorial.

    Successive tokens of a word count up from the stored count in other clusters, and count down
    in the row's cluster, whose stored count already includes the row.
    """
    word, occurrence = tokens.words[np.uint64(token)], tokens.occurrence_indices[np.uint64(token)]
    shift = (1.0 - 2.0 * membership) * _SMALL_INTEGERS[occurrence] - membership
    return load(counts, word, start) + shift + _load_prior(prior, word, start)


@inlined
def _multiply_by_rising_factorial(value: Product, base: SimdVector, count: int) -> Product:
    """Return ``value`` × Γ(base + count) / Γ(base).

    Above `_MAX_PRODUCT_COUNT`, all but the first `_CHUNK_SIZE` factors use Stirling's series.
    """
    product, exponents, logarithm = value
    factor_count = count if count <= _MAX_PRODUCT_COUNT else _CHUNK_SIZE
    for chunk in range(0, factor_count, _CHUNK_SIZE):
        chunk_product = fill(1.0)
        for _ in range(min(_CHUNK_SIZE, factor_count - chunk)):
            chunk_product, base = chunk_product * base, base + 1.0
        product *= chunk_product
        product, exponents = extract_mantissa(product), exponents + extract_exponent(product)
    if count > factor_count:
        logarithm += compute_stirling_series(
            base + (count - factor_count)
        ) - compute_stirling_series(base)
    return product, exponents, logarithm


@inlined
def _sum_item_log_counts(
    table: np.ndarray, urn: Urn, subtract_missing: bool, start: int, sizes: SimdVector
) -> tuple[SimdVector, SimdVector]:
    """Return Σ log(n + prior) over items, for a row outside and for a row inside each cluster.

    n counts the rows at the item's first level or, if ``subtract_missing``, the rows that answered.
    For a row inside the cluster, excluding the row can make n negative. The clamped value enters
    both the baseline and its correction in `_score_items`, so it cancels.
    """
    outside, inside, outside_exponents, inside_exponents = (
        fill(1.0),
        fill(1.0),
        fill(0.0),
        fill(0.0),
    )
    for chunk in range(0, len(urn.totals), _CHUNK_SIZE):
        for item in range(np.uint64(chunk), np.uint64(min(chunk + _CHUNK_SIZE, len(urn.totals)))):
            count = sizes - load(
                table, urn.bounds[item] if subtract_missing else np.int64(item), start
            )
            if subtract_missing:
                prior = _load_prior(urn.block_prior, item, start)
            else:
                prior = _load_prior(urn.prior, urn.bounds[item], start)
            outside, inside = (
                outside * (count + prior),
                inside * (maximum(count - 1.0, 0.0) + prior),
            )
        outside_exponents, inside_exponents = (
            outside_exponents + extract_exponent(outside),
            inside_exponents + extract_exponent(inside),
        )
        outside, inside = extract_mantissa(outside), extract_mantissa(inside)
    return log(outside, outside_exponents), log(inside, inside_exponents)


@inlined
def _refresh_baseline(urn: Urn, start: int) -> None:
    """Recompute ``urn.baseline``: Σ log(rows at the first level / rows that answered), smoothed."""
    sizes, item_count = load(urn.sizes, 0, start), len(urn.totals)
    outside, inside = _sum_item_log_counts(urn.totals, urn, False, start, sizes)
    if urn.has_homogeneous_items:
        prior = _load_prior(urn.block_prior, 0, start)
        outside_denominator = log(sizes + prior, fill(0.0)) * item_count
        inside_denominator = log(maximum(sizes - 1.0, 0.0) + prior, fill(0.0)) * item_count
    else:
        outside_denominator, inside_denominator = _sum_item_log_counts(
            urn.counts, urn, True, start, sizes
        )
    store(urn.baseline, 0, start, outside - outside_denominator)
    store(urn.baseline, 1, start, inside - inside_denominator)
    for cluster in range(start, start + WIDTH):
        urn.stale[cluster] = False


@inlined
def _refresh_baseline_from_histogram(urn: Urn, cluster: int) -> None:
    """Recompute the baseline of homogeneous items, in time independent of the number of items."""
    remaining_items, size = len(urn.totals), urn.sizes[0, cluster]
    level_prior, item_prior = (
        get_broadcast_entry(urn.prior, 0, cluster),
        get_broadcast_entry(urn.block_prior, 0, cluster),
    )
    outside = -remaining_items * math.log(size + item_prior)
    inside, total = -remaining_items * math.log(max(size - 1, 0.0) + item_prior), 0
    while remaining_items:
        frequency = urn.total_histogram[cluster, total]
        if frequency:
            outside += frequency * math.log(size - total + level_prior)
            inside += frequency * math.log(max(size - 1 - total, 0.0) + level_prior)
            remaining_items -= frequency
        total += 1
    urn.baseline[0, cluster], urn.baseline[1, cluster], urn.stale[cluster] = outside, inside, False


@inlined
def _score_items(urn: Urn, pattern: int, label: int, start: int, out: np.ndarray) -> None:
    """Write the baseline plus a correction for each item that is not at its first level."""
    membership = build_one_hot(label - start)
    other_rows = load(urn.sizes, 0, start) - membership
    numerator, denominator, exponents = fill(1.0), fill(1.0), fill(0.0)
    end = np.int64(urn.indptr[pattern + 1])
    for chunk in range(np.int64(urn.indptr[pattern]), end, _CHUNK_SIZE):
        for entry in range(np.uint64(chunk), np.uint64(min(chunk + _CHUNK_SIZE, end))):
            level = np.uint32(urn.indices[entry])
            item, count = np.uint32(urn.block[level]), load(urn.counts, level, start)
            if urn.has_homogeneous_items or level != urn.bounds[item]:
                numerator *= count - membership + _load_prior(urn.prior, level, start)
            else:  # a missing answer
                numerator *= maximum(other_rows - count, 0.0) + _load_prior(
                    urn.block_prior, item, start
                )
            first_prior = _load_prior(
                urn.prior, 0 if urn.has_homogeneous_items else urn.bounds[item], start
            )
            denominator *= maximum(other_rows - load(urn.totals, item, start), 0.0) + first_prior
        exponents += extract_exponent(numerator) - extract_exponent(denominator)
        numerator, denominator = extract_mantissa(numerator), extract_mantissa(denominator)
    baseline = (
        load(urn.baseline, 0, start) * (1.0 - membership)
        + load(urn.baseline, 1, start) * membership
    )
    store(out, 0, start, baseline + log(numerator / denominator, exponents))


@nonallocating_kernel
def add_patterns(urn: Urn, patterns: np.ndarray, labels: np.ndarray, copies: int) -> None:
    """Call `add_pattern` for each of ``patterns``, skipping those whose label is -1."""
    for row in range(len(patterns)):
        if labels[row] >= 0:
            add_pattern(urn, np.int64(patterns[row]), np.int64(labels[row]), copies)


def build_tokens(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray) -> Tokens:
    """Convert the rows of a CSR matrix to the `Tokens` layout."""
    return Tokens(*_expand_tokens(indptr.astype(np.int64), indices, values[: indptr[-1]]))


@kernel
def _expand_tokens(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    token, run = 0, 0
    for value in values:
        token, run = (
            token + value * (value <= _MAX_EXPANDED_COUNT),
            run + (value > _MAX_EXPANDED_COUNT),
        )
    words, occurrences = np.empty(token, np.uint32), np.empty(token, np.uint8)
    starts, runs = np.zeros((len(indptr), 2), np.int64), np.empty((run, 2), np.int64)
    token, run = 0, 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            if values[entry] > _MAX_EXPANDED_COUNT:
                runs[run, 0], runs[run, 1], run = indices[entry], values[entry], run + 1
                continue
            for occurrence in range(values[entry]):
                words[token], occurrences[token], token = indices[entry], occurrence, token + 1
        starts[row + 1, 0], starts[row + 1, 1] = token, run
    return starts, words, occurrences, runs
