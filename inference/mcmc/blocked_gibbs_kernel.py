"""Sweeps of blocked Gibbs sampling for a conjugate mixture, as one compiled loop."""

import math

import numpy as np

from urnmix.inference.e_step_kernel import accumulate_combinations
from urnmix.inference.mcmc import compiled_logp
from urnmix.inference.mcmc.compiled_logp import (
    get_float_section,
    get_integer_section,
    multiply_by_contrasts,
)
from urnmix.kernels.jit_cache import inlined, kernel, subroutine
from urnmix.kernels.simd import WIDTH, apply_softmax_without_log, fill, load, store, zeros

_TILE_ROWS = 32  # rows processed together in each phase, so that their latencies overlap
_MAX_SEPARATE_DRAWS = 24  # up to this count, a row's observations are labeled one at a time


@kernel
def run_sweeps(
    buffer: np.ndarray,
    parameters: np.ndarray,
    sweeps_per_draw: int,
    draws: np.ndarray,
    log_densities: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Advance ``parameters`` (size, K) in place, for a model from `compiled_logp.pack_model`.

    Fill ``draws`` (draws, size, K), and ``log_densities`` with the log posterior density at each.
    """
    size, k = len(parameters) - 1, parameters.shape[1]
    priors = get_float_section(buffer, compiled_logp.PRIORS)
    shape = get_float_section(buffer, compiled_logp.PRIOR_SHAPE)
    bounds = get_integer_section(buffer, compiled_logp.BOUNDS)
    constant = get_float_section(buffer, compiled_logp.SCALARS)[1]
    values = parameters.reshape(-1)
    for sweep in range(len(draws) * sweeps_per_draw):
        draw, is_stored = sweep // sweeps_per_draw, sweep % sweeps_per_draw == 0
        terms = multiply_by_contrasts(buffer, parameters[1:], size + 1, 0)
        for cluster in range(k):
            terms[size, cluster] += parameters[0, cluster]
        log_likelihood, statistics = _draw_statistics(buffer, terms, is_stored, rng)
        correction, shift = _draw_concentration_shift(buffer, values[k:], rng.random())
        if is_stored:
            log_densities[draw] = log_likelihood + constant + correction
            for entry in range(len(values)):
                log_densities[draw] += priors[entry] * values[entry]
                draws[draw, entry // k, entry % k] = values[entry]

        # Write the parameters of each Dirichlet posterior to `parameters`, and then draw from it.
        level_counts = multiply_by_contrasts(buffer, statistics, size, 1).reshape(-1)
        for cluster in range(k):
            values[cluster] = statistics[size, cluster] + priors[cluster]
        for entry in range(size * k):
            values[k + entry] = level_counts[entry] + priors[k + entry]
            if len(shape):
                values[k + entry] += shift * shape[entry]
        _draw_log_dirichlet(values, 0, k, 1, rng)
        for block in range(len(bounds) - 1):
            for cluster in range(k):
                start, stop = k * (bounds[block] + 1) + cluster, k * (bounds[block + 1] + 1)
                _draw_log_dirichlet(values, start, stop, k, rng)


@inlined
def _draw_log_dirichlet(
    values: np.ndarray, start: int, stop: int, step: int, rng: np.random.Generator
) -> None:
    """Replace the concentrations ``values[start:stop:step]`` by the logs of a Dirichlet draw."""
    total = 0.0
    for entry in range(start, stop, step):
        # As in `log_gamma_draws`, the log is finite however small the concentration is.
        is_small = values[entry] < 1
        gamma = rng.standard_gamma(values[entry] + is_small)
        log_factor = -rng.standard_exponential() / values[entry] if is_small else 0.0
        values[entry] = math.log(gamma) + log_factor
        total += gamma * math.exp(log_factor) if is_small else gamma
    log_total = math.log(total)
    if total < 1e-200:  # every term may have underflowed
        log_total = values[start]
        for entry in range(start + step, stop, step):
            difference = abs(values[entry] - log_total)
            log_total = max(values[entry], log_total) + math.log1p(math.exp(-difference))
    for entry in range(start, stop, step):
        values[entry] -= log_total


@subroutine
def _draw_concentration_shift(
    buffer: np.ndarray, log_probabilities: np.ndarray, uniform: float
) -> tuple[float, float]:
    """Return the log prior's gain from marginalizing the concentration, and a draw of its shift."""
    shape = get_float_section(buffer, compiled_logp.PRIOR_SHAPE)
    grid = get_float_section(buffer, compiled_logp.CONCENTRATION_GRID)
    point_count, statistic = len(grid) // 2, 0.0
    for entry in range(len(shape)):
        statistic += shape[entry] * log_probabilities[entry]
    probabilities = zeros(1, point_count)
    for point in range(probabilities.shape[1]):
        is_padding = point >= point_count
        probabilities[0, point] = (
            -1e300 if is_padding else statistic * grid[point] + grid[point_count + point]
        )
    maximum, normalizer = apply_softmax_without_log(probabilities, 0)
    point = _invert_cdf(probabilities, 0, point_count, uniform)
    return maximum + math.log(normalizer), grid[point]


@inlined
def _invert_cdf(probabilities: np.ndarray, row: int, count: int, uniform: float) -> int:
    index = 0
    for column in range(count - 1):
        uniform -= probabilities[row, column]
        index += uniform >= 0
    return index


@subroutine
def _draw_statistics(  # noqa: C901
    buffer: np.ndarray, terms: np.ndarray, should_score: bool, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """Draw all labels, given the coefficients in ``terms`` and the offsets in its last row.

    Return the log-likelihood if ``should_score``, and the statistics that multiply ``terms``.
    """
    indptr, indices, values, combination_indptr, combination_indices = compiled_logp.get_design(
        buffer
    )
    counts = get_float_section(buffer, compiled_logp.ROW_WEIGHTS)
    size, k = len(terms) - 1, terms.shape[1]
    level_table, level_statistics = zeros(size + 1, k), zeros(size + 1, k)
    width = level_table.shape[1]
    for cluster in range(width):
        for level in range(size + 1):
            padding = -1e300 if level == size else 0.0
            level_table[level, cluster] = terms[level, cluster] if cluster < k else padding
    table, statistics = level_table, level_statistics
    if len(combination_indptr):
        table = zeros(len(combination_indptr) - 1, k)
        statistics = zeros(len(table), k)
        accumulate_combinations(combination_indptr, combination_indices, level_table, table, False)
    tile, label_counts = zeros(_TILE_ROWS, k), zeros(_TILE_ROWS, k)
    log_likelihood = 0.0
    for tile_start in range(0, len(counts), _TILE_ROWS):
        row_count = min(_TILE_ROWS, len(counts) - tile_start)
        for tile_row in range(row_count):
            row = tile_start + tile_row
            for start in range(0, width, WIDTH):
                total = load(level_table, size, start)
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    total += load(table, np.uint32(indices[entry]), start) * values[entry]
                store(tile, tile_row, start, total)
                store(label_counts, tile_row, start, fill(0.0))
        for tile_row in range(row_count):
            maximum, normalizer = apply_softmax_without_log(tile, tile_row)
            if should_score:
                log_likelihood += counts[tile_start + tile_row] * (maximum + math.log(normalizer))
        for tile_row in range(row_count):
            count = int(counts[tile_start + tile_row])
            _draw_multinomial(count, tile, tile_row, k, label_counts, rng)
        for tile_row in range(row_count):
            row = tile_start + tile_row
            for start in range(0, width, WIDTH):
                added = load(label_counts, tile_row, start)
                store(level_statistics, size, start, load(level_statistics, size, start) + added)
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    column = np.uint32(indices[entry])
                    total = load(statistics, column, start) + added * values[entry]
                    store(statistics, column, start, total)
    if len(combination_indptr):
        accumulate_combinations(
            combination_indptr, combination_indices, level_statistics, statistics, True
        )
    result = np.empty((size + 1, k))
    for level in range(size + 1):
        for cluster in range(k):
            result[level, cluster] = level_statistics[level, cluster]
    return log_likelihood, result


@inlined
def _draw_multinomial(
    count: int,
    probabilities: np.ndarray,
    row: int,
    k: int,
    out: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Add to ``out[row]`` a draw of ``count`` labels from ``probabilities[row]``."""
    if count <= _MAX_SEPARATE_DRAWS:
        for _ in range(count):
            out[row, _invert_cdf(probabilities, row, k, rng.random())] += 1
        return
    for cluster in range(k - 1):
        remaining_probability = 0.0
        for later_cluster in range(cluster, k):
            remaining_probability += probabilities[row, later_cluster]
        probability = min(probabilities[row, cluster] / remaining_probability, 1.0)
        cluster_count = rng.binomial(count, probability)
        out[row, cluster] = cluster_count
        count -= cluster_count
    out[row, k - 1] = count
