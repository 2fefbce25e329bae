"""Metropolis-Hastings steps on the α of a Dirichlet-multinomial mixture, given the labels."""

import math

import numpy as np

from urnmix.kernels.jit_cache import inlined, kernel, nonallocating_subroutine
from urnmix.kernels.log_rising_factorial import MIN_DIRICHLET_PARAMETER
from urnmix.kernels.log_rising_sums import PackedCounts, pack_counts, sum_log_rising_terms
from urnmix.kernels.row_simulation import draw_log_gamma

_OVERRELAXATION = 0.8  # the negative correlation between a cluster's scale and its proposal
_MAX_SCALE_STEP = 2.0


@kernel
def update_log_alpha(
    log_alpha: np.ndarray,
    prior: np.ndarray,
    rate: float,
    indptr: np.ndarray,
    counts: np.ndarray,
    statistics: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Update ``log_alpha`` (K, words) in place, under a Gamma(``prior``, ``rate``) prior.

    ``indptr`` and ``counts`` are as in `compute_log_rising`, with the row lengths as the last word.
    ``statistics`` (pairs, K) is the number of rows in each cluster that have each pair.

    Γ(A) / Γ(A + n) is proportional to ∫ q^(A − 1) (1 − q)^(n − 1) dq. Given such a q for each row,
    the α are independent, and are updated one by one. A is then far more certain than in the
    posterior, so a further step changes the scale of all α without q.
    """
    k, word_count = log_alpha.shape
    packed = pack_counts(indptr, counts, statistics)
    for cluster in range(k):
        total, word_rate = 0.0, rate
        for word in range(word_count):
            total += _to_alpha(log_alpha[cluster, word])
        for pair in range(indptr[word_count], len(counts)):
            for _ in range(round(statistics[pair, cluster]) if counts[pair] else 0):
                log_odds = draw_log_gamma(counts[pair], rng) - draw_log_gamma(total, rng)
                word_rate += max(log_odds, 0.0) + math.log1p(math.exp(-abs(log_odds)))  # −log q
        for word in range(word_count):
            cell, shape = word * k + cluster, prior[cluster, word]
            log_alpha[cluster, word] = _step_word(
                log_alpha[cluster, word], shape, word_rate, packed, cell, rng
            )
        step = _draw_scale_step(log_alpha[cluster], prior[cluster], rate, packed, cluster, k, rng)
        for word in range(word_count):
            log_alpha[cluster, word] += step


@inlined
def _to_alpha(log_alpha: float) -> float:
    return max(math.exp(log_alpha), MIN_DIRICHLET_PARAMETER)


@nonallocating_subroutine
def _step_word(
    current: float,
    prior_shape: float,
    prior_rate: float,
    packed: PackedCounts,
    cell: int,
    rng: np.random.Generator,
) -> float:
    """Return the next log α, from a Gamma proposal with the target's derivatives (Miller, 2019)."""
    log_target, shape, rate = _evaluate_word(current, prior_shape, prior_rate, packed, cell)
    proposal = draw_log_gamma(shape, rng) - math.log(rate)
    if shape == prior_shape:  # the cluster lacks the word, so the proposal is the exact conditional
        return proposal
    new_log_target, reverse_shape, reverse_rate = _evaluate_word(
        proposal, prior_shape, prior_rate, packed, cell
    )
    log_ratio = new_log_target - log_target
    log_ratio += _compute_log_density(current, reverse_shape, reverse_rate)
    log_ratio -= _compute_log_density(proposal, shape, rate)
    return proposal if log_ratio > -rng.standard_exponential() else current


@inlined
def _evaluate_word(
    log_alpha: float, prior_shape: float, prior_rate: float, packed: PackedCounts, cell: int
) -> tuple[float, float, float]:
    """Return the log target, and the shape and the rate of the proposal from ``log_alpha``."""
    alpha = _to_alpha(log_alpha)
    value, gradient, curvature = sum_log_rising_terms(alpha, packed, cell)
    rate = max(prior_rate - (gradient - curvature) / alpha, 0.01 * prior_rate)
    return value + prior_shape * log_alpha - prior_rate * alpha, prior_shape + curvature, rate


@inlined
def _compute_log_density(log_value: float, shape: float, rate: float) -> float:
    """Return the log density of the logarithm of a Gamma variable."""
    return shape * (log_value + math.log(rate)) - rate * math.exp(log_value) - math.lgamma(shape)


@nonallocating_subroutine
def _draw_scale_step(
    log_alpha: np.ndarray,
    prior: np.ndarray,
    rate: float,
    packed: PackedCounts,
    cluster: int,
    k: int,
    rng: np.random.Generator,
) -> float:
    """Return the accepted shift of all log α, or 0.

    The proposal is an overrelaxed draw from the normal approximation.
    """
    arguments = log_alpha, prior, rate, packed, cluster, k
    log_target, mean, deviation = _evaluate_scale(0.0, *arguments)
    noise = rng.standard_normal()
    step = mean + deviation * noise
    new_log_target, reverse_mean, reverse_deviation = _evaluate_scale(step, *arguments)
    reverse_noise = (-step - reverse_mean) / reverse_deviation
    log_ratio = new_log_target - log_target + math.log(deviation / reverse_deviation)
    log_ratio += (noise**2 - reverse_noise**2) / 2
    return step if log_ratio > -rng.standard_exponential() else 0.0


@nonallocating_subroutine
def _evaluate_scale(
    shift: float,
    log_alpha: np.ndarray,
    prior: np.ndarray,
    rate: float,
    packed: PackedCounts,
    cluster: int,
    k: int,
) -> tuple[float, float, float]:
    """Return the log target at ``log_alpha + shift``, and the proposed step's mean and spread."""
    total, log_target, derivative, information = 0.0, 0.0, 0.0, 0.0
    for word in range(len(log_alpha)):
        alpha = _to_alpha(log_alpha[word] + shift)
        value, gradient, curvature = sum_log_rising_terms(alpha, packed, word * k + cluster)
        total += alpha
        log_target += value + prior[word] * shift
        derivative += gradient + prior[word]
        information += curvature - gradient
    value, gradient, curvature = sum_log_rising_terms(total, packed, len(log_alpha) * k + cluster)
    information = max(information - curvature + gradient + rate * total, _MAX_SCALE_STEP**-2)
    mean = (1 + _OVERRELAXATION) * (derivative - gradient - rate * total) / information
    return (
        log_target - value - rate * total,
        min(max(mean, -_MAX_SCALE_STEP), _MAX_SCALE_STEP),
        math.sqrt((1 - _OVERRELAXATION**2) / information),
    )
