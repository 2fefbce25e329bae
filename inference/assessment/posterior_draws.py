"""Post-processing of raw chains into relabelled draws, memberships and pointwise likelihoods."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import singledispatch
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from urnmix.inference.assessment.fisher_information import adjust_to_design
from urnmix.inference.assessment.row_scoring import (
    BatchEStep,
    RowOutput,
    RowScorer,
    build_batch_e_step,
)
from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.optima import select_near_optimal_runs
from urnmix.inference.lazy_array import map_lazily
from urnmix.inference.mcmc import relabeling
from urnmix.inference.mcmc.chains import (
    Chains,
    SamplerOptions,
    compute_pointwise_thinning,
    run_chains,
)
from urnmix.inference.mcmc.initialization import ChainInitializer
from urnmix.inference.partitions import match_clusters

_SCORING_BUDGET = 1e9  # the total E-step cost below which every draw is scored
_MAX_DEFERRED_BYTES = 40_000_000
_LARGE_TABLE_OBSERVATIONS = 2000


class Draws(NamedTuple):
    """A posterior as arrays. ``...`` denotes the axes (chain, draw), thinned by ``strides``.

    The labels and the likelihoods may each be a `LazyArray`.
    """

    parameters: np.ndarray  # (..., size, K)
    orders: np.ndarray  # (..., K): the label that each cluster had in the sampler
    statistics: dict[str, np.ndarray]  # of the sampler, never thinned; "lp" is label-invariant
    pointwise: np.ndarray | None  # (..., unique rows): the log-likelihood that LOO uses
    fitted_log_likelihood: np.ndarray  # (unique rows,): log of the mean likelihood over the draws
    labels: np.ndarray  # (..., rows)
    memberships: np.ndarray  # (chains, unique rows, K)
    strides: dict[str, int]
    conditional: np.ndarray | None = None  # (..., unique rows): log p(row | parameters)
    convergence_fields: Mapping[str, Any] = MappingProxyType({})  # fields of `Convergence`


def process_chains(
    bound_model: BoundModel,
    options: SamplerOptions,
    chains: Chains,
    rows: np.ndarray,
    rng: np.random.Generator,
) -> Draws:
    """Relabel draws in place, and compute memberships, labels and the pointwise likelihood."""
    parameters = chains.parameters
    stride = math.ceil(options.draws / parameters.shape[1])
    pivot = int(chains.statistics["lp"][:, ::stride].argmax())
    orders = relabeling.relabel_by_weight(
        bound_model, parameters.reshape(-1, bound_model.size, bound_model.k), pivot
    )
    has_survey_weights = bound_model.data.survey_weights is not None
    if has_survey_weights and isinstance(bound_model, BoundMixture):
        adjust_to_design(bound_model, parameters.reshape(-1, bound_model.size, bound_model.k))
    should_score_all = (
        options.every_draw
        and bound_model.e_step_cost * options.draws * options.chains < _SCORING_BUDGET
    )
    scoring_options = replace(options, every_draw=should_score_all)
    draws = build_posterior_draws(bound_model, scoring_options, chains, orders, rows, rng)
    if has_survey_weights:  # LOO is not valid for a weighted pseudo-posterior
        return draws._replace(pointwise=None)
    return draws


def get_likelihood_kind(bound_model: BoundModel, options: SamplerOptions) -> str:
    """Return the kind of pointwise likelihood that is stored with the draws.

    A table with many rows gets the conditional likelihood, and LOO integrates it later.
    """
    if options.is_collapsed and isinstance(bound_model, BoundMixture):
        return "integrated"
    is_large_table = (
        bound_model.n_observations > _LARGE_TABLE_OBSERVATIONS
        and not bound_model.is_high_dimensional
    )
    return "conditional" if is_large_table else bound_model.likelihood


def compute_integrated_likelihoods(
    bound_model: ConjugateMixture,
    draws: np.ndarray,
    concentrations: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `sample_collapsed_log_likelihoods` at ``draws`` (chain, draw, size, K).

    ``concentrations`` is the prior's concentration at each draw, or None if it is fixed.
    """
    scorer = RowScorer(
        bound_model,
        build_batch_e_step(bound_model, draws),
        (draws.shape[0], draws.shape[1]),
        {"memberships": 1, "integrated": 1},
        np.zeros(0, int),
        concentrations,
        int(rng.integers(2**63)),
    )
    return scorer.compute_outputs(["integrated"])["integrated"]


def build_posterior_draws(
    bound_model: BoundModel,
    options: SamplerOptions,
    chains: Chains,
    orders: np.ndarray,
    rows: np.ndarray,
    rng: np.random.Generator,
    run_e_steps: BatchEStep | None = None,
) -> Draws:
    """Return the relabelled ``chains`` with their per-row labels, memberships and likelihoods.

    ``run_e_steps`` replaces the model's E-step. Without it, and if the draws are small enough to
    keep a second time, the labels and likelihoods are computed only when they are read.
    """
    parameters, statistics, modes, convergence_fields = chains
    stored_draw_count = parameters.shape[1]
    unique_row_count = len(bound_model.counts)
    # A stride counts the sampler's draws, and a step counts the stored draws.
    stride = math.ceil(options.draws / stored_draw_count)
    min_label_stride = max(
        options.compute_thinning(0.1, max(unique_row_count, len(rows) // 8)),
        min(options.draws // 250, 4),
    )
    label_step = math.ceil(min_label_stride / stride)
    should_score_all = (
        options.every_draw and options.compute_thinning(0.2, unique_row_count) <= stride
    )
    score_step = 1 if should_score_all else label_step
    pointwise = statistics.pop("pointwise", None)
    should_integrate = (
        pointwise is None and get_likelihood_kind(bound_model, options) == "integrated"
    )
    should_defer = run_e_steps is None and parameters.nbytes <= _MAX_DEFERRED_BYTES
    concentrations = statistics.get("concentration")
    scorer = RowScorer(
        bound_model,
        # Deferred outputs need a copy, because `align_draws_to_fit` permutes the draws in place.
        run_e_steps
        or build_batch_e_step(bound_model, parameters.copy() if should_defer else parameters),
        (options.chains, stored_draw_count),
        dict.fromkeys(["memberships", "labels", "integrated"], label_step)
        | {"conditional": score_step},
        rows,
        None if concentrations is None else concentrations[:, ::stride],
        int(rng.integers(2**63)),
    )
    names: list[RowOutput] = ["labels", "conditional"]
    if should_integrate:
        names.append("integrated")
    outputs: dict[RowOutput, Any]
    if should_defer:
        outputs = {name: scorer.defer_output(name) for name in names}
        outputs |= scorer.compute_outputs(["memberships"])
    else:
        outputs = scorer.compute_outputs([*names, "memberships"])
    labels, scores = outputs["labels"], outputs["conditional"]
    strides = {
        "parameters": stride,
        "labels": stride * label_step,
        "conditional": stride * score_step,
    }
    if pointwise is not None:
        strides["pointwise"] = compute_pointwise_thinning(bound_model, options, stride)
    elif should_integrate:
        pointwise = outputs["integrated"]
        strides["pointwise"] = stride * label_step
    else:
        pointwise = scores
        strides["pointwise"] = stride * score_step
    orders = orders.astype(labels.dtype).reshape(options.chains, -1, bound_model.k)
    flat_parameters = parameters.reshape(-1, bound_model.size, bound_model.k)
    missed_mode_count = relabeling.count_unvisited_modes(
        bound_model, flat_parameters, [mode.parameters for mode in select_near_optimal_runs(modes)]
    )
    return Draws(
        parameters,
        orders,
        statistics,
        pointwise,
        map_lazily(_compute_log_mean_likelihoods, scores, (unique_row_count,)),
        labels,
        outputs["memberships"],
        strides,
        scores,
        {"missed_modes": missed_mode_count, **convergence_fields},
    )


def _compute_log_mean_likelihoods(scores: np.ndarray) -> np.ndarray:
    """Return the log of the mean of exp(``scores``) over the axes (chain, draw)."""
    max_scores = scores.max((0, 1))
    likelihood_sum = sum(np.exp(chain_scores - max_scores).mean(0) for chain_scores in scores)
    return max_scores + np.log(likelihood_sum / len(scores))


def align_draws_to_fit(
    bound_model: BoundModel, draws: Draws, responsibilities: np.ndarray
) -> Draws:
    """Return ``draws`` with the clusters permuted to match a fit's ``responsibilities``.

    ``draws.parameters`` is modified in place.
    """
    overlap = (responsibilities * bound_model.counts[:, None]).T @ draws.memberships.mean(0)
    order = match_clusters(overlap, bound_model.exchangeability_classes)
    flat_parameters = draws.parameters.reshape(-1, bound_model.size, bound_model.k)
    relabeling.permute_draws(
        bound_model, flat_parameters, np.broadcast_to(order, (len(flat_parameters), bound_model.k))
    )
    return draws._replace(
        orders=draws.orders[..., order],
        labels=map_lazily(np.argsort(order).astype(draws.labels.dtype).__getitem__, draws.labels),
        memberships=draws.memberships[..., order],
    )


@singledispatch
def sample_posterior(
    bound_model: BoundModel,
    options: SamplerOptions,
    rows: np.ndarray,
    rng: np.random.Generator,
    initializer: ChainInitializer,
) -> Draws:
    """Sample and relabel. ``rows`` holds the unique-row index of each row that gets label draws."""
    chains = run_chains(bound_model, options, rng, initializer)
    return process_chains(bound_model, options, chains, rows, rng)
