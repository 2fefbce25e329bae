"""Leave-one-out predictive densities: by importance sampling, and by refitting where that fails."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from urnmix.inference.assessment.influential_observations import AlternativePartitions
from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.collapsed import gibbs
from urnmix.inference.collapsed.chain_state import start_model_chain
from urnmix.inference.collapsed.conditionals import (
    build_scoring_chain,
    compute_log_normalizers,
    compute_log_predictive,
)
from urnmix.inference.collapsed.partially_collapsed_gibbs import start_partially_collapsed_chain
from urnmix.inference.em.algorithm import run_em
from urnmix.inference.mcmc import chains, initialization
from urnmix.inference.mcmc.sampler_selection import select_sampler
from urnmix.inference.parallel import executor, progress

_MIN_RELATIVE_ESS = 0.1  # the ESS of a row's weights, as a fraction of the draw count
_MIN_REFITS, _MAX_REFITS = 5, 200
_PRIOR_FOLD_COUNT = 40
_REFIT_BUDGET = 2e10
_REFIT_DRAWS = 120
_REFIT_SWEEPS = _REFIT_DRAWS // 3 + _REFIT_DRAWS  # of a Gibbs sampler, including warm-up


class LooEstimates(NamedTuple):
    """For each unique row, log p(row | all other rows), and whether it needs a refit."""

    elpd: np.ndarray
    needs_refit: np.ndarray
    pareto_k: np.ndarray


def compute_psis_loo(
    pointwise: np.ndarray, relative_efficiency: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return ArviZ's PSIS-LOO and Pareto k for ``pointwise`` (draws, unique rows).

    The result for a constant column is exact.
    """
    from arviz_stats.base import array_stats

    elpd = compute_importance_loo(pointwise)[0]
    pareto_k = np.zeros(pointwise.shape[1])
    lowest_values = np.partition(pointwise, min(4, len(pointwise) - 1), 0)[:5]
    varying = np.flatnonzero((np.ptp(lowest_values, axis=0) > 1e-12) & (len(pointwise) >= 25))
    if len(varying):
        columns = np.ascontiguousarray(pointwise[:, varying].T)
        with np.errstate(all="ignore"):
            log_weights, pareto_k[varying] = array_stats.psislw(
                columns, r_eff=relative_efficiency, axis=-1
            )
        elpd[varying] = logsumexp(log_weights + columns, 1)
    return elpd, pareto_k


def compute_importance_loo(pointwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log harmonic mean of the likelihood over draws, and its weights' relative ESS."""
    minimum = pointwise.min(0)
    weights = np.exp(minimum - pointwise)
    mean = weights.mean(0)
    return minimum - np.log(mean), mean**2 / np.square(weights, out=weights).mean(0)


def compute_integrated_loo(pointwise: np.ndarray, pareto_row_count: int = 20) -> LooEstimates:
    """Return LOO estimates from log p(x_i | z_-i, x_-i), with shape (chains, draws, unique rows).

    That likelihood takes few distinct values, which makes the Pareto fit unreliable, so the ESS of
    the weights is the diagnostic. Pareto k is computed for the ``pareto_row_count`` rows with the
    lowest ESS.
    """
    flat_pointwise = pointwise.reshape(-1, pointwise.shape[2])
    elpd, relative_ess = compute_importance_loo(flat_pointwise)
    pareto_k = np.full(len(elpd), np.nan)
    worst_rows = np.argsort(relative_ess)[:pareto_row_count]
    pareto_k[worst_rows] = compute_psis_loo(flat_pointwise[:, worst_rows])[1]
    return LooEstimates(elpd, relative_ess < _MIN_RELATIVE_ESS, pareto_k)


def compute_prior_leakage(bound_model: ConjugateMixture, labels: np.ndarray) -> np.ndarray:
    """Return the gain in each unique row's log predictive from its use in the empirical prior.

    It is measured at one set of ``labels`` (unique rows,), by excluding folds from the prior.
    """
    family = bound_model.family
    row_indices = np.arange(len(bound_model.counts))
    if family.pooled is None or not family.pooled.pooling:
        return np.zeros(len(row_indices))
    chain = build_scoring_chain(
        bound_model,
        np.eye(bound_model.k, dtype=np.int64)[labels]
        * bound_model.counts.astype(np.int64)[:, None],
    )
    labels = np.where(bound_model.counts > 0, labels, -1)
    leakage = compute_log_normalizers(chain, row_indices, labels)
    for fold_index in range(min(_PRIOR_FOLD_COUNT, len(row_indices))):
        fold = row_indices[fold_index::_PRIOR_FOLD_COUNT]
        counts = bound_model.counts.copy()
        counts[fold] = np.maximum(counts[fold] - 1, 0)
        fold_model = replace(bound_model, family=family.learn_pooled_prior(counts))
        fold_urn = start_model_chain(fold_model, np.zeros(0, np.int32)).urn
        urn = chain.urn._replace(
            prior=fold_urn.prior,
            block_prior=fold_urn.block_prior,
            has_homogeneous_items=fold_urn.has_homogeneous_items,
        )
        urn.stale[:] = True
        leakage[fold] -= compute_log_normalizers(
            chain._replace(urn=urn), np.array(fold), labels[fold]
        )
    return leakage


@singledispatch
def compute_held_out_scores(
    bound_model: BoundModel, removed_counts: np.ndarray, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the log predictive densities of held-out unique rows, by sampling without them.

    ``removed_counts`` is the number of copies of each unique row that are held out.
    """
    training_model = bound_model.with_training_counts(bound_model.counts - removed_counts)
    held_out = np.flatnonzero(removed_counts)
    mode = run_em(training_model, start, "map", 1e-7).parameters
    if isinstance(training_model, BoundMixture) and "gibbs" in training_model.samplers:
        return _score_held_out_partially_collapsed(training_model, mode, held_out, rng)
    sampler = select_sampler(training_model, rng)
    tune = _REFIT_DRAWS if sampler == "nuts" else _REFIT_SWEEPS - _REFIT_DRAWS
    options = chains.SamplerOptions(sampler, _REFIT_DRAWS, tune)
    draws = chains.run_uncollapsed(training_model, mode, options, rng, progress.ignore_progress)[0]
    scores = [
        training_model.e_step(draw, rows=True).row_log_likelihoods[held_out] for draw in draws
    ]
    return logsumexp(scores, 0) - np.log(_REFIT_DRAWS)


def _score_held_out_partially_collapsed(
    bound_model: BoundMixture, start: np.ndarray, held_out: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    chain = start_partially_collapsed_chain(bound_model, start, rng)
    chain.held_out_rows = held_out
    scores = []
    for _ in range(_REFIT_SWEEPS):
        executor.check_cancelled()
        chain.run_iteration()
        scores.append(chain.log_predictive[held_out])
    return logsumexp(scores[-_REFIT_DRAWS:], 0) - np.log(_REFIT_DRAWS)


@compute_held_out_scores.register
def _score_held_out_collapsed(
    bound_model: ConjugateMixture,
    removed_counts: np.ndarray,
    start: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    training_model = bound_model.with_training_counts(bound_model.counts - removed_counts)
    held_out = np.flatnonzero(removed_counts)
    chain = initialization.start_chain_from_parameters(training_model, start, rng)
    batches = gibbs.iter_batches(
        training_model.family, chain, _REFIT_SWEEPS, rng, held_out=held_out
    )
    observation_count = training_model.n_observations
    scores = [
        compute_log_predictive(training_model, batch.normalizers, observation_count)[:, held_out]
        for batch in batches
    ]
    return logsumexp(np.concatenate(scores)[-_REFIT_DRAWS:], 0) - np.log(_REFIT_DRAWS)


def compute_refitted_loo(
    bound_model: BoundModel,
    row_indices: np.ndarray,
    pointwise: np.ndarray,
    get_parameters: Callable[[int], np.ndarray],
    alternative_modes: AlternativePartitions | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the LOO log densities of ``row_indices``, by sampling again without each row.

    Where that is too slow, the rows are held out in folds. Holding out one long row can change the
    dominant mode, so each refit starts from the ``alternative_modes`` that are best without its
    rows. If that is None, it starts from the draw under which its rows are least probable, by
    ``pointwise`` (draws, len(row_indices)). ``get_parameters`` maps a draw's index to its values.
    """
    refit_count = 2 * _MIN_REFITS
    if isinstance(bound_model, ConjugateMixture):
        draw_cost = 2 * bound_model.estimate_draw_cost("gibbs")
        affordable_count = _REFIT_BUDGET // (draw_cost * _REFIT_DRAWS)
        refit_count = int(np.clip(affordable_count, _MIN_REFITS, _MAX_REFITS))
    order = np.argsort(pointwise.argmin(0), kind="stable")
    folds = [np.sort(fold) for fold in np.array_split(order, min(len(order), refit_count))]
    starts: list[np.ndarray | None] = [None] * len(folds)
    if alternative_modes is None:
        starts = [get_parameters(int(pointwise[:, fold].sum(1).argmin())) for fold in folds]

    def score_fold(
        fold: np.ndarray, start: np.ndarray | None, fold_rng: np.random.Generator
    ) -> np.ndarray:
        if alternative_modes is not None:
            return alternative_modes.score_held_out_rows(row_indices[fold], _REFIT_DRAWS, fold_rng)
        assert start is not None
        removed_counts = np.bincount(row_indices[fold], minlength=len(bound_model.counts))
        return compute_held_out_scores(bound_model, removed_counts, start, fold_rng)

    tasks = zip(folds, starts, rng.spawn(len(folds)))
    title = f"Refitting {len(row_indices):,} rows for LOO"
    fold_scores = executor.map_with_progress(title, score_fold, tasks)
    return np.concatenate(fold_scores)[np.argsort(np.concatenate(folds))]
