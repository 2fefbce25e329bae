"""The marginal likelihood of a conjugate family given labels, computed from its level counts."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from urnmix.kernels.block_arithmetic import get_broadcast_entry
from urnmix.kernels.jit_cache import inlined, kernel
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.priors import CONCENTRATION_RANGE

_CACHED_COUNT_LIMIT = 512  # log rising factorials are memoized for counts below this
_MAX_PRODUCT_COUNT = 12  # up to this count, a direct product is the fastest method
_UNIT_GRID = np.linspace(0, 1, 21)
_PROPOSAL_COUNT = 3  # Metropolis proposals per concentration update


class RisingFactorialCache(NamedTuple):
    """Memoized log rising factorials for each distinct value in a prior of one column."""

    prior_indices: np.ndarray  # (rows of the prior,): the corresponding row of ``values``
    values: np.ndarray  # (distinct prior values, counts); 0 if not yet computed


def _build_cache(prior: np.ndarray, entry_count: int) -> RisingFactorialCache:
    if prior.shape[1] > 1 or entry_count < 2000:
        return RisingFactorialCache(np.zeros(len(prior), np.int64), np.zeros((1, 0)))
    distinct_values, prior_indices = np.unique(prior[:, 0], return_inverse=True)
    count_limit = min(_CACHED_COUNT_LIMIT, 2**21 // len(distinct_values))
    return RisingFactorialCache(prior_indices, np.zeros((len(distinct_values), count_limit)))


def _get_caches(
    family: ConjugateFamily, entry_count: int
) -> tuple[RisingFactorialCache, RisingFactorialCache]:
    """Return the level cache and the block cache, stored on ``family`` until its prior changes."""
    cached_prior, caches = vars(family).get("_memos", (None, None))
    if cached_prior is not family.prior:
        blocks_per_level = len(family.block_prior) / family.size
        caches = (
            _build_cache(family.prior, entry_count),
            _build_cache(family.block_prior, int(entry_count * blocks_per_level)),
        )
        vars(family)["_memos"] = family.prior, caches
    return caches


@inlined
def _get_log_rising(count: float, prior: float, prior_index: int, cached: np.ndarray) -> float:
    """Return log Γ(prior + count) - log Γ(prior) for an integer ``count``, using the cache."""
    if count >= cached.shape[1]:
        return _compute_log_rising(count, prior)
    if cached[prior_index, int(count)] == 0:
        cached[prior_index, int(count)] = _compute_log_rising(count, prior)
    return cached[prior_index, int(count)]


@inlined
def _compute_log_rising(count: float, prior: float) -> float:
    product, factor_count = 1.0, min(int(count), _MAX_PRODUCT_COUNT)
    for step in range(factor_count):
        product *= prior + step
    if count <= _MAX_PRODUCT_COUNT:
        return math.log(product)
    # Stirling's series for the remaining factors, accurate to 1e-11 in this range.
    low, high = prior + _MAX_PRODUCT_COUNT, prior + count
    leading_terms = (high - 0.5) * math.log(high) - (low - 0.5) * math.log(low) - (high - low)
    return (
        math.log(product)
        + leading_terms
        + _compute_stirling_correction(high)
        - _compute_stirling_correction(low)
    )


@inlined
def _compute_stirling_correction(value: float) -> float:
    inverse = 1 / value
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square / 1680)))


def sum_log_rising_factorials(counts: np.ndarray, prior: np.ndarray) -> float:
    """Return Σ log Γ(prior[row] + count) − log Γ(prior[row]) over a table of integer counts."""
    return _sum_log_rising(counts, prior, *_build_cache(prior, counts.size))


@kernel
def _sum_log_rising(
    counts: np.ndarray, prior: np.ndarray, prior_indices: np.ndarray, cached: np.ndarray
) -> float:
    result = 0.0
    for level in range(len(counts)):
        row = level * (len(prior) > 1)
        for k in range(counts.shape[1]):
            if counts[level, k]:
                result += _get_log_rising(
                    counts[level, k], get_broadcast_entry(prior, row, k), prior_indices[row], cached
                )
    return result


def compute_log_marginal(family: ConjugateFamily, counts: np.ndarray) -> float:
    """Return log p(rows | labels) from the level ``counts``, without the family's constant."""
    totals = family.blocks.compute_totals(counts)
    level_cache, block_cache = _get_caches(family, counts.size)
    log_numerator = _sum_log_rising(counts, family.prior, *level_cache)
    return log_numerator - _sum_log_rising(totals, family.block_prior, *block_cache)


def optimize_pooled_concentration(family: ConjugateFamily, counts: np.ndarray) -> float:
    """Return the concentration of a pooled prior that maximizes `compute_log_marginal`."""
    from scipy.optimize import minimize_scalar

    def compute_loss(log_concentration: float) -> float:
        # The small penalty gives a concentration of 1 when the data are uninformative.
        return 1e-6 * log_concentration**2 - compute_log_marginal(
            family.with_concentration(math.exp(log_concentration)), counts
        )

    assert family.pooled is not None
    optimum = minimize_scalar(compute_loss, bounds=family.pooled.limits, options={"xatol": 0.01})
    return math.exp(optimum.x)


def sample_concentration(
    compute_log_evidence: Callable[[float], float],
    concentration: float,
    log_bounds: Sequence[float] | np.ndarray,
    nonzero_count: int,
    rng: np.random.Generator,
) -> float:
    """Return ``concentration`` after random-walk Metropolis steps on its logarithm.

    The prior is log-uniform within ``log_bounds``. The step size decreases with ``nonzero_count``,
    the number of nonzero counts on which ``compute_log_evidence`` depends.
    """
    log_evidence = compute_log_evidence(concentration)
    step_size = min(3.5 / math.sqrt(nonzero_count + 1), 2, (log_bounds[1] - log_bounds[0]) / 2)
    for step in rng.normal(0, step_size, _PROPOSAL_COUNT):
        proposal = concentration * math.exp(step)
        if not log_bounds[0] < math.log(proposal) < log_bounds[1]:
            continue
        proposal_log_evidence = compute_log_evidence(proposal)
        if proposal_log_evidence - log_evidence > -rng.exponential():
            concentration, log_evidence = proposal, proposal_log_evidence
    return concentration


def resample_family_concentration(
    family: ConjugateFamily, counts: np.ndarray, rng: np.random.Generator
) -> ConjugateFamily:
    """Return ``family`` with its concentration resampled given the level ``counts``."""
    assert family.pooled is not None
    with_concentration = cache(family.with_concentration)
    concentration = sample_concentration(
        lambda proposal: compute_log_marginal(with_concentration(proposal), counts),
        family.pooled.concentration,
        family.pooled.limits,
        int(np.count_nonzero(counts)),
        rng,
    )
    return with_concentration(concentration)


def optimize_symmetric_concentration(counts: np.ndarray, bounds: np.ndarray) -> float:
    """Return the symmetric concentration that maximizes `compute_log_marginal`.

    ``bounds`` holds the row offsets of the Dirichlet blocks in ``counts``.
    """
    values, value_frequencies = np.unique(counts[counts > 0], return_counts=True)
    totals = np.add.reduceat(counts, bounds[:-1])
    lengths = np.broadcast_to(np.diff(bounds)[:, None], totals.shape)
    # Encode each (total, length) pair as a complex number to deduplicate the pairs.
    blocks, block_frequencies = np.unique((totals + 1j * lengths)[totals > 0], return_counts=True)

    def compute_log_evidence(concentrations: np.ndarray) -> np.ndarray:
        prior = concentrations[:, None]
        prior_sums = prior * blocks.imag
        log_numerators = (gammaln(values + prior) - gammaln(prior)) @ value_frequencies
        log_denominators = gammaln(blocks.real + prior_sums) - gammaln(prior_sums)
        return log_numerators - log_denominators @ block_frequencies

    return maximize_on_log_grid(compute_log_evidence, np.log(CONCENTRATION_RANGE), 1e-3)


def maximize_on_log_grid(
    compute_log_evidence: Callable[[np.ndarray], np.ndarray], log_bounds: np.ndarray, step: float
) -> float:
    """Return the best concentration, from grids that narrow until their log spacing is ``step``."""
    low, high = log_bounds
    while True:
        grid = low + (high - low) * _UNIT_GRID
        # The small penalty gives a concentration of 1 when the data are uninformative.
        best_index = int(np.argmax(compute_log_evidence(np.exp(grid)) - 1e-6 * grid**2))
        if grid[1] - grid[0] <= step:
            return math.exp(grid[best_index])
        low, high = grid[max(best_index - 1, 0)], grid[min(best_index + 1, len(grid) - 1)]
