"""Estimation of a pooled prior's concentration and exponent by maximum marginal likelihood."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import gammaln

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.collapsed.chain_state import compute_level_counts
from urnmix.inference.collapsed.marginal_likelihood import (
    maximize_on_log_grid,
    optimize_pooled_concentration,
)
from urnmix.inference.em.algorithm import run_em_batch
from urnmix.inference.em.high_dimensional import build_partition_search
from urnmix.inference.em.initialization import initialize_randomly, subsample_for_search
from urnmix.inference.parallel import progress
from urnmix.models.empirical_prior import PooledPrior
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import Family
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.model_data import ModelData

_STEP_COUNT = 6
_BASE_SAMPLE_SIZE = 1000  # rows of low-dimensional data; each cluster adds 50
_PILOT_START_COUNT = 3
_PILOT_ITERATIONS = 9
_LOG_PRECISION = 0.03
_POOLING_STEP = 0.07
_MIN_POOLING = 0.2
_MAX_SCORED_CLUSTERS = 6


def estimate_pooled_prior(bound_model: BoundMixture, learns_pooling: bool) -> tuple[float, float]:
    """Return the concentration of the family's pooled prior, by stochastic EM, and its exponent.

    Gibbs sweeps alternate with maximization of p(rows | labels, concentration). With
    ``learns_pooling``, the exponent of a conjugate family may then be lowered. The seed is
    constant, so the result depends only on the data and K.
    """
    rng = np.random.default_rng(0)
    family = bound_model.family
    assert family.pooled is not None
    if bound_model.is_high_dimensional:
        estimates, level_counts = _run_collapsed_steps(subsample_for_search(bound_model, rng), rng)
    else:
        estimates, level_counts = _run_blocked_steps(bound_model, rng)
    concentration = np.exp(np.log(estimates[_STEP_COUNT // 2 :]).mean())
    pooling = family.pooled.pooling
    if learns_pooling and isinstance(family, ConjugateFamily):
        pooling = min(_estimate_pooling(level_counts, family.pooled), pooling)
    if pooling != family.pooled.pooling:
        family = family.with_pooled(replace(family.pooled, pooling=pooling))
        surrogate = _get_pooled_surrogate(family.learn_pooled_prior(bound_model.counts))
        concentration = optimize_pooled_concentration(surrogate, level_counts)
    return float(f"{concentration:.3g}"), pooling


def _estimate_pooling(word_counts: np.ndarray, pooled: PooledPrior) -> float:
    """Return the exponent, from that of ``pooled`` to 1, at which clusters predict each other best.

    Each large cluster's ``word_counts`` (words, K) are scored under a prior from the other
    clusters' totals, since with its own counts the largest exponent would always win. The prior
    that is used does include them, so the exponent is then scaled by the others' mean share.
    """
    from scipy.optimize import minimize_scalar

    sizes = word_counts.sum(0)
    clusters = np.argsort(-sizes)[: min(_MAX_SCORED_CLUSTERS, np.count_nonzero(sizes))]
    if len(clusters) < 2:
        return pooled.pooling
    counts = word_counts[:, clusters]
    other_totals = word_counts.sum(1, keepdims=True) - counts + 1.0
    is_positive = counts > 0

    def compute_max_evidence(pooling: float) -> float:
        powers = other_totals**pooling
        shape = (powers / powers.mean(0))[is_positive]

        def compute_loss(log_concentration: float) -> float:
            concentration = math.exp(log_concentration)
            prior, total = concentration * shape, concentration * len(counts)
            log_numerator = (gammaln(counts[is_positive] + prior) - gammaln(prior)).sum()
            return float((gammaln(sizes[clusters] + total) - gammaln(total)).sum() - log_numerator)

        return -minimize_scalar(compute_loss, bounds=pooled.limits, options={"xatol": 0.02}).fun

    best_pooling, best_evidence = 1.0, compute_max_evidence(1.0)
    while (pooling := round(best_pooling - _POOLING_STEP, 2)) >= pooled.pooling:
        evidence = compute_max_evidence(pooling)
        if evidence <= best_evidence:
            break
        best_pooling, best_evidence = pooling, evidence
    other_share = 1 - np.square(sizes / sizes.sum()).sum()
    return max(round(float(best_pooling * other_share), 2), _MIN_POOLING)


def _get_pooled_surrogate(family: Family) -> ConjugateFamily:
    """Return the conjugate surrogate of ``family``, with one pooled prior for all clusters."""
    surrogate = family.get_conjugate_surrogate()
    if surrogate.pooled is not None:
        return surrogate
    assert family.pooled is not None
    shape = family.pooled.shape.max(1, keepdims=True)
    return surrogate.with_pooled(replace(family.pooled, user_prior=1.0 * (shape == 0), shape=shape))


def _run_collapsed_steps(
    bound_model: BoundMixture, rng: np.random.Generator
) -> tuple[list[float], np.ndarray]:
    """Return the estimate at each step of collapsed Gibbs sampling, and the last level counts."""
    k = bound_model.k
    search = build_partition_search(bound_model, rng)
    family = _get_pooled_surrogate(bound_model.family)
    sweeps_per_step = 2 if k > 1 else 0
    estimates = []
    with progress.track_stage(f"Learning the concentration, K={k}", _STEP_COUNT) as advance:
        if k > 1:
            chain = search.initialize_by_merging(sweeps=9)
        else:
            chain = search.run_sweeps(1, search.draw_random_labels(1), ())
        for _ in range(_STEP_COUNT):
            level_counts = compute_level_counts(family, chain)
            estimates.append(optimize_pooled_concentration(family, level_counts))
            search = replace(search, family=family.with_concentration(estimates[-1]))
            chain = search.run_sweeps(k, chain.labels, np.ones(sweeps_per_step))
            advance(1)
    return estimates, level_counts


def _run_blocked_steps(
    bound_model: BoundMixture, rng: np.random.Generator
) -> tuple[list[float], np.ndarray]:
    """Return the same as `_run_collapsed_steps`, from blocked Gibbs sampling after EM."""
    k = bound_model.k
    family = _get_pooled_surrogate(bound_model.family)
    # With many rows the prior has little effect, so a small sample suffices.
    fraction = min((_BASE_SAMPLE_SIZE + 50 * k) / max(bound_model.counts.sum(), 1), 1)
    counts = rng.binomial(np.round(bound_model.counts).astype(np.int64), fraction)
    data = ModelData(family.matrix, counts.astype(float))
    if fraction < 1:
        data = data.select_by_count(data.counts)
        family, counts = family.rebind(data.matrix), data.counts.astype(np.int64)
    mixing = DirichletMixing(bound_model.mixing.prior.mean())
    mixture = BoundMixture(k, mixing, family, data)
    starts = initialize_randomly(mixture, rng, (_PILOT_START_COUNT,))
    runs = run_em_batch(mixture, starts, "map", 1e-5, _PILOT_ITERATIONS)
    parameters = max(runs, key=lambda run: run.objective).parameters
    estimates = []
    for _ in range(_STEP_COUNT):
        responsibilities = mixture.e_step(parameters, rows=True).responsibilities
        label_counts = rng.multinomial(counts, responsibilities)
        state = mixture.compute_statistics(label_counts / np.maximum(counts, 1)[:, None])
        level_counts = family.count_levels(state.statistics, state.sizes)
        estimates.append(_maximize_marginal_likelihood(family, level_counts))
        cluster_part = family.with_concentration(estimates[-1]).draw_posterior(level_counts, rng)
        parameters = np.vstack([mixing.draw_log_weights(state.label_counts, rng), cluster_part])
    return estimates, level_counts


def _maximize_marginal_likelihood(family: ConjugateFamily, level_counts: np.ndarray) -> float:
    """Return `optimize_pooled_concentration` for a small table, from a batch of priors."""
    pooled = family.pooled
    assert pooled is not None

    def compute_log_beta(concentrations: np.ndarray) -> np.ndarray:
        totals = family.blocks.compute_totals(concentrations)
        return gammaln(concentrations).sum((1, 2)) - gammaln(totals).sum((1, 2))

    def compute_log_evidence(concentrations: np.ndarray) -> np.ndarray:
        priors = pooled.user_prior + concentrations[:, None, None] * pooled.shape
        cluster_count = level_counts.shape[1] / priors.shape[2]
        return compute_log_beta(priors + level_counts) - cluster_count * compute_log_beta(priors)

    return maximize_on_log_grid(compute_log_evidence, pooled.limits, _LOG_PRECISION)
