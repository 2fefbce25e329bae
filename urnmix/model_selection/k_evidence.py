"""P(K | data) from an estimate of the evidence at each K, for any mixture."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import gammaln, logsumexp, softmax

from urnmix.inference.assessment import bridge_sampling
from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.results.k_posterior import KPosterior
from urnmix.results.posterior import get_convergence, get_parameter_draws
from urnmix.specifications.capabilities import find_restriction
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.model_frame import ModelFrame

_MAX_DRAWS = 4000
_ERROR_SIMULATIONS = 400
_MIN_RELEVANT_PROBABILITY = 0.01


def has_collapsed_k_sampler(model_frame: ModelFrame) -> bool:
    """Return whether K can be sampled directly, which needs no estimates of the evidence."""
    is_supported = find_restriction(["dirichlet_process=", *model_frame.traits]) is None
    return is_supported and isinstance(model_frame.bound_model, ConjugateMixture)


def can_estimate_evidence(bound_model: BoundModel, options: SamplerOptions) -> bool:
    """Return whether bridge sampling suits this many parameters and draws."""
    return (
        bound_model.n_free <= bridge_sampling.MAX_PARAMETERS
        and options.draws >= bridge_sampling.MIN_DRAWS_PER_CHAIN
    )


def estimate_posterior_evidence(model_frame: ModelFrame, idata: xr.DataTree) -> dict[str, float]:
    """Return the fields of `bridge_sampling.Evidence` with ``r_hat`` and ``n_draws``."""
    bound_model = model_frame.bound_mixture
    draws = get_parameter_draws(idata, model_frame, _MAX_DRAWS)
    draws = draws.reshape(idata["posterior"].sizes["chain"], -1, *draws.shape[1:])
    rng = np.random.default_rng([int(idata.attrs["seed"]), bound_model.k, 10])
    evidence = bridge_sampling.estimate_evidence(bound_model, draws, rng)
    convergence = get_convergence(idata)
    return evidence._asdict() | {
        "r_hat": convergence.r_hat_log_joint,
        "n_draws": convergence.n_draws,
    }


def combine_evidences(
    model_frame: ModelFrame,
    evidences: dict[int, dict[str, float]],
    prior_probabilities: np.ndarray,
    seed: int,
) -> KPosterior:
    """Return the posterior of K, where ``prior_probabilities[i]`` is the prior of K = i + 1.

    ``evidences`` holds the result of `estimate_posterior_evidence` at each K that was sampled.
    """
    estimates = pd.DataFrame.from_dict(evidences, "index").sort_index().dropna(subset="mcse")
    sampled_ks = estimates.index.to_numpy()
    ks = np.arange(1, len(prior_probabilities) + 1)
    bound_model = model_frame.with_k(int(sampled_ks[-1])).bound_mixture
    is_nested = isinstance(
        bound_model.mixing, DirichletMixing
    ) and not model_frame.model.count_pinned_clusters(model_frame)
    with np.errstate(divide="ignore"):
        # The log probability of (K, the K that was sampled), apart from the evidence.
        log_weights = np.log(prior_probabilities)[:, None]
        if is_nested:
            log_weights = log_weights + _compute_log_embeddings(bound_model, ks, sampled_ks)
            log_weights += np.log(np.maximum(estimates["occupied_probability"].to_numpy(), 1e-12))
        else:
            log_weights = log_weights + np.log(ks[:, None] == sampled_ks)
    log_joint = log_weights + estimates["log_evidence"].to_numpy()
    joint = softmax(log_joint)
    errors = np.random.default_rng(seed).normal(size=(_ERROR_SIMULATIONS, 1, len(sampled_ks)))
    perturbed = logsumexp(log_joint + errors * estimates["mcse"].to_numpy(), 2)
    columns: dict[str, Any] = {
        "prior": prior_probabilities,
        "probability": joint.sum(1),
        "mcse": softmax(perturbed, 1).std(0),
        "occupied": pd.Series(joint.sum(0), sampled_ks).reindex(ks, fill_value=0.0),
        "log_evidence": estimates["log_evidence"],
        "evidence_mcse": estimates["mcse"],
    }
    table = pd.DataFrame(columns, pd.Index(ks, name="k"))
    if not is_nested:
        table["occupied"] = np.nan
    r_hat = float(estimates["r_hat"][joint.sum(0) >= _MIN_RELEVANT_PROBABILITY].max())
    model = model_frame.model
    assert isinstance(model, MixtureModel)
    return KPosterior(table, r_hat, model, None, seed, int(estimates["n_draws"].min()))


def _compute_log_embeddings(
    bound_model: BoundMixture, ks: np.ndarray, occupied_counts: np.ndarray
) -> np.ndarray:
    """Return log p(rows, t clusters occupied | K) − log p(rows, all occupied | t), as (K, t).

    A model with K clusters contains each smaller one, with the other clusters empty (Nobile, 2004).
    Chains rarely move between an empty cluster and a split one, so that part of the evidence is
    more accurate from the smaller model.
    """
    concentration = float(bound_model.mixing.prior[0, 0])

    def compute_log_normalizers(k: np.ndarray) -> np.ndarray:
        total = concentration * k
        return gammaln(k + 1) + gammaln(total) - gammaln(total + bound_model.n_observations)

    empty_counts = ks[:, None] - occupied_counts
    log_ratios = compute_log_normalizers(ks)[:, None] - compute_log_normalizers(occupied_counts)
    return log_ratios - gammaln(np.maximum(empty_counts + 1, 0))
