"""`posterior_k`: the probability of each number of clusters."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.dataset import Data
from urnmix.errors import (
    ConvergenceWarning,
    InvalidArgumentError,
    UnsupportedCombinationError,
    validate_integer,
    validate_number,
)
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.fitting.sample import sample_model_frame
from urnmix.inference.assessment.bridge_sampling import MAX_PARAMETERS, MIN_DRAWS_PER_CHAIN
from urnmix.inference.bound_mixture import ConjugateMixture
from urnmix.inference.collapsed import k_posterior
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.mcmc.convergence import (
    MIN_CONCLUSIVE_DRAWS,
    R_HAT_LIMIT,
    compute_r_hat_and_ess,
)
from urnmix.model_selection.k_evidence import (
    can_estimate_evidence,
    combine_evidences,
    estimate_posterior_evidence,
    has_collapsed_k_sampler,
)
from urnmix.model_selection.shared_prior import choose_pilot_k, estimate_shared_prior
from urnmix.results.k_posterior import KPosterior
from urnmix.specifications.mixture_model import MixtureModel, estimate_group_prior
from urnmix.specifications.model import MAX_CLUSTERS, require_model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory

DEFAULT_MAX_K = 20
_NEGLIGIBLE_PROBABILITY = 0.001
_EXTENSION_BUDGET = 5e9  # of the chains at each K
_K_BUDGET = 2e10  # of a longer run of the collapsed sampler
_EXTENSION_FACTOR = 4


def posterior_k(
    model: MixtureModel,
    data: Data,
    *,
    max_k: int = DEFAULT_MAX_K,
    prior: Any = None,
    dirichlet_process: float | None = None,
    draws: int | None = None,
    tune: int = 500,
    chains: int = 4,
    weights: Any = None,
    seed: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> KPosterior:
    """Compute the posterior probability of each number of clusters.

    ::

        K ~ prior on 1..max_k        π | K ~ Dirichlet(weight_concentration)

    For a conjugate family with exchangeable clusters and no covariates or groups, K is sampled by
    collapsed Gibbs with split-merge moves. Any other mixture is sampled at each K in turn, until
    the probability is negligible, and the evidence is estimated by bridge sampling.

    Parameters
    ----------
    model : MixtureModel
        Its ``k`` is ignored.
    data : Dataset, DataFrame, array or sparse matrix
    max_k : int
    prior : array (max_k,), function of k, or SciPy distribution, optional
        Prior probabilities of K = 1..max_k, which need not sum to 1. Uniform by default.
    dirichlet_process : float, optional
        The concentration of a Dirichlet-process prior on the partition, in place of ``prior``.
    draws : int, optional
        Per chain; by default 1,000, and up to 10,000 for collapsed Gibbs on small data.
    tune, chains, weights, seed, jobs, client, progress
        As in `sample`.

    Returns
    -------
    KPosterior

    References
    ----------
    Miller and Harrison (2018), Mixture models with a prior on the number of components.
    Meng and Wong (1996), Simulating ratios of normalizing constants via a simple identity.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> um.posterior_k(um.MultinomialMixture(1), rows, max_k=6, draws=500, seed=1).mode
    2
    """
    seed = resolve_seed(seed)
    max_k = validate_integer("max_k", max_k, 1, MAX_CLUSTERS)
    if dirichlet_process is not None:
        dirichlet_process = validate_number("dirichlet_process", dirichlet_process)
        if prior is not None:
            raise InvalidArgumentError(
                "Give prior or dirichlet_process, not both: each sets the prior on K."
            )
    draws = None if draws is None else validate_integer("draws", draws)
    chain_settings = (
        draws,
        validate_integer("tune", tune, 0),
        validate_integer("chains", chains, 1, 256),
    )
    with use_execution_context(jobs, progress, client):
        require_model(model, "posterior_k")
        model_frame = model.prepare_for_any_k(data).encode_data(data, weights)
        model_frame.require_support("posterior_k")
        if dirichlet_process is not None:
            model_frame.require_support("dirichlet_process=")
        prior_probabilities = _normalize_prior(prior, max_k)
        model_frame = estimate_shared_prior(model_frame.with_k(choose_pilot_k(model_frame)))
        if has_collapsed_k_sampler(model_frame):
            result = sample_k(
                model_frame,
                prior_probabilities,
                dirichlet_process,
                *chain_settings,
                seed,
                _K_BUDGET,
            )
        else:
            options = SamplerOptions("auto", draws or 1000, max(tune, 1), chains, every_draw=False)
            options = replace(options, extension_budget=_EXTENSION_BUDGET)
            result = _estimate_evidences(model_frame, prior_probabilities, options, seed)
    for message in result.cautions():
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


def _normalize_prior(prior: Any, max_k: int) -> np.ndarray:
    """Return the argument ``prior`` as the probabilities of K = 1..max_k."""
    function = getattr(prior, "pmf", prior)
    if isinstance(prior, dict | pd.Series):
        function = lambda k: prior.get(k, 0.0)  # noqa: E731
    if callable(function):
        prior = [function(k) for k in range(1, max_k + 1)]
    try:
        weights = np.ones(max_k) if prior is None else np.array(prior, float)
    except TypeError, ValueError:
        weights = np.zeros(0)
    is_valid = (np.isfinite(weights) & (weights >= 0)).all() and weights.any()
    if weights.shape != (max_k,) or not is_valid:
        raise InvalidArgumentError(
            f"prior needs {max_k} non-negative values, one for each K up to max_k."
        )
    return weights / weights.sum()


def _estimate_evidences(
    model_frame: ModelFrame, prior_probabilities: np.ndarray, options: SamplerOptions, seed: int
) -> KPosterior:
    """Sample at increasing K, until the last two have a negligible probability."""
    min_k, max_k = model_frame.min_k, len(np.trim_zeros(prior_probabilities, "b"))
    if max_k < min_k:
        raise InvalidArgumentError(
            f"Keywords, known labels or priors tie {min_k} clusters to names, so max_k and prior "
            f"must allow a K of at least {min_k}."
        )
    prior_probabilities = prior_probabilities * (np.arange(len(prior_probabilities)) >= min_k - 1)
    prior_probabilities /= prior_probabilities.sum()
    evidences: dict[int, dict[str, float]] = {}
    for k in range(min_k, max_k + 1):
        frame = model_frame.with_k(k)
        if not can_estimate_evidence(frame.bound_model, options):
            if prior_probabilities[: k - 1].any():
                break  # `KPosterior.at_limit` reports any mass that this cuts off
            raise UnsupportedCombinationError(
                f"Bridge sampling takes at most {MAX_PARAMETERS:,} parameters and needs "
                f"{MIN_DRAWS_PER_CHAIN} draws in each chain. K={k} has "
                f"{frame.bound_model.n_free:,} parameters and {options.draws} draws. Use compare_k."
            )
        frame = estimate_group_prior(frame).with_hyperpriors()
        evidences[k] = estimate_posterior_evidence(frame, sample_model_frame(frame, options, seed))
        if prior_probabilities[:k].any():
            result = combine_evidences(model_frame, evidences, prior_probabilities, seed)
            if result.sampled_probabilities.iloc[-2:].max() < _NEGLIGIBLE_PROBABILITY:
                break
    return result


def sample_k(
    model_frame: ModelFrame,
    prior_probabilities: np.ndarray,
    dirichlet_process: float | None,
    draws: int | None,
    tune: int,
    chains: int,
    seed: int,
    extension_budget: float,
) -> KPosterior:
    """Sample the posterior of K, where ``prior_probabilities[i]`` is the prior of K = i + 1.

    If ``dirichlet_process`` is not None, ``prior_probabilities`` only sets the largest K. Chains
    that have not converged are run again for longer, if that costs under ``extension_budget``.
    """
    from arviz_stats.base import array_stats

    max_k = len(np.trim_zeros(prior_probabilities, "b"))
    model_frame = model_frame.with_k(max_k).with_hyperpriors()
    model = model_frame.generative_model
    bound_model = model_frame.bound_model
    assert isinstance(model, MixtureModel) and isinstance(bound_model, ConjugateMixture)
    require_memory(200 * bound_model.n_observations, "Sampling K", "Use fewer rows")
    if dirichlet_process is None:
        concentration = model.weight_concentration
        prior = k_posterior.build_finite_mixture_prior(
            prior_probabilities[:max_k], concentration, bound_model.n_observations
        )
    else:
        prior = k_posterior.build_dirichlet_process_prior(dirichlet_process, max_k)
    draws = draws or k_posterior.choose_draw_count(bound_model)
    rng = np.random.default_rng(seed)
    while True:
        occupied_counts, log_joints, concentrations = k_posterior.sample_occupied_counts(
            bound_model, prior, draws, tune, chains, rng
        )
        r_hat = compute_r_hat_and_ess(np.stack([occupied_counts, log_joints], -1), ess=False)[0]
        next_cost = _EXTENSION_FACTOR * chains * draws * k_posterior.estimate_draw_cost(bound_model)
        if (
            r_hat <= R_HAT_LIMIT
            or chains * draws < MIN_CONCLUSIVE_DRAWS
            or next_cost > extension_budget
        ):
            break
        draws *= _EXTENSION_FACTOR
    conditional_probabilities = prior.conditional_k_probabilities[occupied_counts]
    errors = np.zeros(max_k)
    is_varying = np.ptp(conditional_probabilities, axis=(0, 1)) > 1e-9
    if is_varying.any() and draws >= 8:
        errors[is_varying] = array_stats.mcse(
            conditional_probabilities[..., is_varying], chain_axis=0, draw_axis=1
        )
    occupied_histogram = np.bincount(occupied_counts.ravel(), minlength=max_k + 1)[1:]
    columns = {
        "prior": prior_probabilities[:max_k] if dirichlet_process is None else np.nan,
        "probability": conditional_probabilities.mean((0, 1)),
        "mcse": errors,
        "occupied": occupied_histogram / occupied_counts.size,
    }
    ks = pd.RangeIndex(1, len(prior_probabilities) + 1, name="k")
    table = pd.DataFrame(columns, range(1, max_k + 1)).reindex(ks, fill_value=0.0)
    if model_frame.sampled_priors:
        model = replace(model, concentration=float(f"{concentrations.mean():.3g}"))
    return KPosterior(table, r_hat, model, dirichlet_process, seed, chains * draws)
