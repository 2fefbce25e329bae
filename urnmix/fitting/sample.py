"""`sample`: posterior sampling by MCMC."""

import time
import warnings
from dataclasses import replace
from functools import singledispatch
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from urnmix.data.dataset import Data
from urnmix.errors import (
    ConvergenceWarning,
    DataWarning,
    UnsupportedCombinationError,
    validate_choice,
    validate_integer,
    validate_number,
)
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.fitting.inference_data_groups import (
    add_inference_groups,
    add_pymc_inference_groups,
    require_simulable,
)
from urnmix.fitting.pymc_inference import sample_pymc_model
from urnmix.fitting.pymc_spec import bind_pymc_argument
from urnmix.inference.assessment.posterior_draws import (
    align_draws_to_fit,
    get_likelihood_kind,
    sample_posterior,
)
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.options import EFFORTS
from urnmix.inference.em.semi_supervised import detect_label_drift
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.inference.mcmc.chains import (
    DEFAULT_MEMORY_BYTES,
    MIN_STORED_DRAWS,
    SAMPLER_NAMES,
    SamplerOptions,
    estimate_sampling_cost,
)
from urnmix.inference.mcmc.extension import measure_run_cost, plan_next_run
from urnmix.inference.mcmc.initialization import ChainInitializer
from urnmix.inference.mcmc.sampler_selection import select_sampler
from urnmix.inference.parallel import executor
from urnmix.results.cluster_result import get_cluster_names
from urnmix.results.convergence_report import describe_convergence
from urnmix.results.fit import LocalFit
from urnmix.results.posterior import adapt_posterior, build_posterior_tree, get_convergence
from urnmix.specifications.model import GenerativeModel, require_model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory

if TYPE_CHECKING:
    from distributed import Client

_MAX_NUTS_PARAMETERS = 20_000
_MAX_LDA_NUTS_PARAMETERS = 5000
_MAX_SURVEY_WEIGHTED_PARAMETERS = 4000
_RUNTIME_WARNING_MINUTES = 10
_NANOSECONDS_PER_MINUTE = 6e10
_MIN_TEMPERATURES = 6
# Below this R-hat of the log joint, a longer run is a better remedy than tempering.
_UNMIXED_R_HAT = 1.05
_MIN_DRAWS_FOR_R_HAT = 1000  # with fewer draws, a high R-hat is not evidence of poor mixing
# The CPU nanoseconds that "auto" may spend on Gibbs if NUTS did not move between modes.
_MAX_GIBBS_FALLBACK_COST = 6e10
_TEMPERING_UNSUPPORTED_MESSAGE = (
    "Tempering suits multinomial, Bernoulli and categorical mixtures without covariates, groups, "
    'known labels or survey weights. Use sampler="auto".'
)


class _Run(NamedTuple):
    """One run of all chains, with what a longer run needs."""

    idata: xr.DataTree
    options: SamplerOptions
    initializer: ChainInitializer
    cost: float


def sample(
    model: GenerativeModel,
    data: Data,
    *,
    sampler: str = "auto",
    draws: int = 1000,
    tune: int = 400,
    chains: int = 4,
    effort: str = "normal",
    target_accept: float = 0.8,
    memory: float = DEFAULT_MEMORY_BYTES,
    pymc_model: Any = None,
    complete: bool = False,
    weights: Any = None,
    covariates: Any = None,
    seed: int | None = None,
    jobs: int | None = None,
    client: "Client | None" = None,  # noqa: UP037 (inspect.signature evaluates annotations)
    progress: bool | None = None,
) -> xr.DataTree:
    """Sample the posterior, with chains that start from independent searches.

    Parameters
    ----------
    model : Model
    data : Dataset, DataFrame, array or sparse matrix
    sampler : {"auto", "nuts", "blocked", "gibbs", "tempered"}
        NUTS marginalizes the labels, "gibbs" marginalizes the parameters, and "blocked" draws the
        two in turn. "tempered" adds parallel tempering to each Gibbs chain, so that it can move
        between modes. "auto" selects "gibbs" for high-dimensional conjugate models, and otherwise
        NUTS or "blocked", by a short pilot run. While the chains disagree, it falls back to "gibbs"
        and then to tempering, if each is estimated to take at most about half a minute.
    draws, tune, chains : int
        The numbers of draws and of tuning steps in each chain, and the number of chains. If
        R-hat exceeds 1.01 or an ESS is under 400, the chains are run again with more steps between
        the draws, for up to about a minute of CPU time. That needs 1,600 draws over all chains.
    effort : {"low", "normal", "high"}
        The computational budget of the mode search that initializes each chain.
    target_accept : float
        The target acceptance rate of NUTS.
    memory : float
        The maximum size of the stored draws, in bytes. Draws that exceed it are thinned, and
        ``attrs["thinning"]`` records the interval.
    pymc_model : function of (k, data) or pymc.Model, optional
        A custom model with ``weights`` and ``components``, such as an extension of
        ``model.to_pymc(data)``. It is sampled by NUTS, and relabelled where its clusters are
        exchangeable. Memberships, LOO and checks then use its likelihood. Only a function of K
        and the data can be refitted, which `stability` and prediction for new rows require.
    complete : bool
        Whether to add ``observed_data``, ``prior``, ``prior_predictive``,
        ``posterior_predictive`` and ``log_prior``, which many of ArviZ's functions need.
    weights, covariates, seed, jobs, client, progress
        As in `fit_em`.

    Returns
    -------
    DataTree
        ``posterior`` has ``weights`` (chain, draw, cluster) and ``components`` (chain, draw,
        cluster, feature), relabelled and in order of mean weight. ``memberships`` has each row's
        ``probability`` (row, cluster), ``labels`` has label draws, and ``log_likelihood`` is
        for ArviZ. A learned ``concentration`` is in ``posterior`` too. See `diagnose`.

    Warns
    -----
    ConvergenceWarning
        If the chains disagree, or have not converged.

    References
    ----------
    Hoffman and Gelman (2014), The No-U-Turn sampler.
    Neal (2000), Markov chain sampling methods for Dirichlet process mixture models.
    Stephens (2000), Dealing with label switching in mixture models.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> idata = um.sample(um.MultinomialMixture(2), rows, seed=1)
    >>> idata.posterior["components"].shape
    (4, 1000, 2, 3)
    """
    seed = resolve_seed(seed)
    options = validate_sampler_options(sampler, draws, tune, chains, target_accept, memory, effort)
    with use_execution_context(jobs, progress, client):
        operations = ("sample", "complete=True") if complete else ("sample",)
        require_model(model, *operations)
        if pymc_model is None:
            model_frame = model.encode_data(data, weights, covariates)
            model_frame.require_support(*operations)
            idata = sample_model_frame(
                model_frame.estimate_priors(seed).with_hyperpriors(), options, seed
            )
            if complete:
                idata = add_inference_groups(idata)
        else:
            spec, model_frame = bind_pymc_argument(model, pymc_model, data, weights, covariates)
            binding = spec.bind_data(model_frame)
            if complete:
                require_simulable(binding.graph.model)
            idata = sample_pymc_model(binding, options, seed)
            if complete:
                idata = add_pymc_inference_groups(idata, binding.graph.model)
    convergence = get_convergence(idata)
    if convergence.problems:
        cluster_names = get_cluster_names(model_frame.model.cluster_names, model.k)
        warnings.warn(
            describe_convergence(convergence, cluster_names)[0], ConvergenceWarning, stacklevel=2
        )
    if model_frame.data.known_labels is not None and pymc_model is None:
        _warn_of_label_drift(idata)
    return idata


def _warn_of_label_drift(idata: xr.DataTree) -> None:
    fitted_model = adapt_posterior(idata).fitted_model
    detection = detect_label_drift(fitted_model.model_frame.bound_mixture, fitted_model.parameters)
    if detection:
        drift = detection[0]
        message = (
            "The clusters have drifted from their known labels: their held-out accuracy on the "
            f"labelled rows is {drift.em_accuracy:.0%}. A large class probably has several topics. "
            f"fit_em guards against this, with an accuracy of {drift.one_step_accuracy:.0%}."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def validate_sampler_options(
    sampler: str = "auto",
    draws: int = 1000,
    tune: int = 400,
    chains: int = 4,
    target_accept: float = 0.8,
    memory: float = DEFAULT_MEMORY_BYTES,
    effort: str = "normal",
) -> SamplerOptions:
    """Return the validated arguments as `SamplerOptions`. ``sampler`` may still be "auto"."""
    return SamplerOptions(
        validate_choice("sampler", sampler, ["auto", *SAMPLER_NAMES]),  # type: ignore[arg-type]
        validate_integer("draws", draws, 1, 10**8),
        validate_integer("tune", tune, 1, 10**8),
        validate_integer("chains", chains, 1, 256),
        validate_number("target_accept", target_accept, 0.5, 0.9999),
        validate_number("memory", memory, 1e3, 1e15),
        validate_choice("effort", effort, EFFORTS),
    )


@singledispatch
def resolve_sampler(
    bound_model: BoundModel, model_name: str, options: SamplerOptions
) -> SamplerOptions:
    """Return ``options`` with "auto" resolved to a sampler.

    Raise before sampling starts if the sampler does not support the model or memory is
    insufficient. ``model_name`` is used in messages.
    """
    if options.sampler == "auto":
        options = replace(options, sampler=select_sampler(bound_model, np.random.default_rng(0)))
    _require_sampler_support(bound_model, model_name, options)
    minutes = (
        estimate_sampling_cost(bound_model, options)
        / _NANOSECONDS_PER_MINUTE
        / min(executor.get_thread_count(), options.chains)
    )
    if options.sampler != "gibbs" and minutes > _RUNTIME_WARNING_MINUTES:
        message = (
            f"Sampling K={bound_model.k} by {SAMPLER_NAMES[options.sampler]} may take about "
            f"{minutes:,.0f} minutes. fit_em takes seconds."
        )
        warnings.warn(message, DataWarning, stacklevel=2)
    required_bytes = _estimate_sampling_bytes(bound_model, options)
    require_memory(required_bytes, "Sampling", "Use fewer clusters, features, chains or draws")
    return options


def _require_sampler_support(
    bound_model: BoundModel, model_name: str, options: SamplerOptions
) -> None:
    has_survey_weights = bound_model.data.survey_weights is not None
    if options.sampler == "tempered" and options.sampler not in bound_model.samplers:
        raise UnsupportedCombinationError(_TEMPERING_UNSUPPORTED_MESSAGE)
    if options.sampler not in bound_model.samplers:
        if has_survey_weights:
            subject = "A model with survey weights"
        elif not bound_model.mixing.conjugate:
            subject = "A model with covariates"
        elif options.sampler == "blocked" and bound_model.samplers != ("nuts",):
            raise UnsupportedCombinationError(
                f'Blocked Gibbs does not apply to this {model_name}. Use sampler="auto".'
            )
        else:
            subject = model_name
        raise UnsupportedCombinationError(
            f'{subject} is not conjugate, so Gibbs does not apply. Use sampler="auto".'
        )
    if has_survey_weights and bound_model.size * bound_model.k > _MAX_SURVEY_WEIGHTED_PARAMETERS:
        raise UnsupportedCombinationError(
            f"With survey weights, sample takes up to {_MAX_SURVEY_WEIGHTED_PARAMETERS:,} "
            "parameters. Use fit_em, and prevalence for intervals."
        )
    if options.sampler == "nuts" and bound_model.n_free > _MAX_NUTS_PARAMETERS:
        hint = "fit_em, or fewer features"
        if bound_model.samplers[0] != "nuts":
            hint = f'sampler="{bound_model.samplers[0]}", or fit_em'
        raise UnsupportedCombinationError(
            f"This {model_name} has {bound_model.n_free:,} parameters. NUTS would take hours and "
            f"mix poorly; its limit is {_MAX_NUTS_PARAMETERS:,}. Use {hint}."
        )


def _estimate_sampling_bytes(bound_model: BoundModel, options: SamplerOptions) -> float:
    """Estimate the peak memory use of sampling, in bytes."""
    draw_bytes = 8 * bound_model.size * bound_model.k * options.chains  # one draw of every chain
    stored_bytes = min(
        draw_bytes * options.draws, max(options.memory, draw_bytes * MIN_STORED_DRAWS)
    )
    unthinned_bytes = 0 if options.is_collapsed else 3 * draw_bytes * options.draws / options.chains
    chain_bytes = bound_model.n_observations * 200 if options.is_collapsed else 0
    if options.sampler == "tempered":
        replica_size = bound_model.n_observations + bound_model.size * (bound_model.k + 8)
        chain_bytes += options.max_temperatures * 16 * replica_size
    membership_bytes = len(bound_model.counts) * bound_model.k * 80
    return 2.5 * stored_bytes + unthinned_bytes + (chain_bytes + membership_bytes)


@resolve_sampler.register
def _resolve_lda_sampler(
    bound_model: BoundLDA, model_name: str, options: SamplerOptions
) -> SamplerOptions:
    parameter_count = bound_model.k * (bound_model.size + bound_model.n_observations)
    if options.sampler == "tempered":
        raise UnsupportedCombinationError(_TEMPERING_UNSUPPORTED_MESSAGE)
    if options.sampler == "blocked":
        _require_sampler_support(bound_model, model_name, options)
    if options.sampler != "nuts":
        token_bytes = 40 * bound_model.counts @ bound_model.family.design.sum(1)
        required_bytes = token_bytes + 2 * min(options.memory, 1e12)
        require_memory(
            required_bytes, f"Sampling {model_name}", "Use fewer documents, or lower memory="
        )
    elif parameter_count > _MAX_LDA_NUTS_PARAMETERS or not bound_model.counts.all():
        raise UnsupportedCombinationError(
            f"NUTS suits {model_name} only up to {_MAX_LDA_NUTS_PARAMETERS:,} parameters, and "
            f'without weights of 0; this has {parameter_count:,}. Use sampler="gibbs".'
        )
    else:  # a longer run would compile the PyMC model again
        return replace(options, extension_budget=0)
    return replace(options, sampler="gibbs") if options.sampler == "auto" else options


def sample_model_frame(
    model_frame: ModelFrame,
    options: SamplerOptions,
    seed: int,
    reference_fit: LocalFit | None = None,
) -> xr.DataTree:
    """Sample the posterior of encoded data, and repeat with longer chains until they converge.

    With ``sampler="auto"``, fall back to Gibbs and then to tempering if the chains do not mix.
    The clusters are permuted to match any ``reference_fit``, and no chain starts below it.
    """
    start_time = time.perf_counter()
    bound_model = model_frame.bound_model
    model_name = type(model_frame.model).__name__
    reference_optimum = None
    if reference_fit is not None:
        reference_optimum = Optimum(reference_fit.parameters, list(reference_fit.trace[-1:]), True)

    def run_sampler(
        options: SamplerOptions, initializer: ChainInitializer, *extra_entropy: int
    ) -> _Run:
        options = resolve_sampler(bound_model, model_name, options)
        rng = np.random.default_rng([seed, bound_model.k, *extra_entropy])
        draws = sample_posterior(bound_model, options, model_frame.data.index, rng, initializer)
        if reference_fit is not None:
            responsibilities = reference_fit.e_step_result.responsibilities
            draws = align_draws_to_fit(bound_model, draws, responsibilities)
        likelihood_kind = get_likelihood_kind(bound_model, options)
        idata = build_posterior_tree(model_frame, draws, options, seed, likelihood_kind)
        cost = measure_run_cost(bound_model, options, draws.statistics)
        return _Run(idata, options, initializer, cost)

    run = run_sampler(options, ChainInitializer(reference_optimum))
    gibbs_options = replace(options, sampler="gibbs")
    has_gibbs_fallback = options.sampler == "auto" and "gibbs" in bound_model.samplers[1:]
    if (
        has_gibbs_fallback
        and not get_convergence(run.idata).is_unimodal
        and estimate_sampling_cost(bound_model, gibbs_options) < _MAX_GIBBS_FALLBACK_COST
    ):
        run = run_sampler(gibbs_options, run.initializer)
    if options.sampler == "auto" and "tempered" in bound_model.samplers and _is_unmixed(run.idata):
        temperature_count = min(
            int(options.tempering_budget / estimate_sampling_cost(bound_model, gibbs_options)),
            options.max_temperatures,
        )
        if temperature_count >= _MIN_TEMPERATURES:
            tempering = replace(options, sampler="tempered", max_temperatures=temperature_count)
            tempered_run = run_sampler(tempering, ChainInitializer(reference_optimum), 7)
            if not _has_lower_log_density(tempered_run.idata, run.idata):
                run = tempered_run
    while next_options := plan_next_run(
        bound_model, run.options, get_convergence(run.idata), run.cost
    ):
        run = run_sampler(next_options, run.initializer, 9, next_options.steps_per_draw)
    run.idata.attrs["seconds"] = time.perf_counter() - start_time
    return run.idata


def _is_unmixed(idata: xr.DataTree) -> bool:
    """Return whether Gibbs chains disagree. R-hat counts only if there are enough draws."""
    convergence = get_convergence(idata)
    has_high_r_hat = (
        convergence.r_hat_log_joint > _UNMIXED_R_HAT and convergence.n_draws >= _MIN_DRAWS_FOR_R_HAT
    )
    return idata.attrs["sampler"] == "gibbs" and (has_high_r_hat or not convergence.is_unimodal)


def _has_lower_log_density(idata: xr.DataTree, baseline_idata: xr.DataTree) -> bool:
    """Return whether every chain's mean ``lp`` is over 2 SD below the baseline's best chain."""
    log_densities = idata["sample_stats"]["lp"].values
    baseline_log_densities = baseline_idata["sample_stats"]["lp"].values
    threshold = baseline_log_densities.mean(1).max() - 2 * baseline_log_densities.std(1).max()
    return bool(log_densities.mean(1).max() < threshold)
