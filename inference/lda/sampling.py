"""Posterior sampling for LDA, and leave-one-out scores of its documents."""

import math
from functools import partial

import numpy as np
import xarray as xr

from urnmix.inference.assessment.posterior_draws import Draws, sample_posterior
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.inference.lda.cvb0 import fit_topics
from urnmix.inference.lda.fold_in import estimate_collapsed_log_probabilities
from urnmix.inference.lda.gibbs import TopicChain
from urnmix.inference.mcmc import relabeling
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.mcmc.initialization import ChainInitializer
from urnmix.inference.mcmc.nutpie_adapter import compile_pymc_model, run_nutpie
from urnmix.inference.parallel import executor, progress
from urnmix.inference.unique_rows import expand_counts
from urnmix.models.family import log_gamma_draws
from urnmix.models.mixing.dirichlet import DirichletMixing

_CONCENTRATION_NAMES = "weight_concentration", "concentration"  # the variables α and β
_LOO_BUDGET = 4e9  # in particle steps


@sample_posterior.register
def _sample_lda_posterior(
    bound_model: BoundLDA,
    options: SamplerOptions,
    rows: np.ndarray,
    rng: np.random.Generator,
    initializer: ChainInitializer,
) -> Draws:
    """Run Gibbs chains from independent CVB0 fits, or NUTS on the PyMC model."""
    if options.sampler == "nuts":
        return _sample_with_nuts(bound_model, options, rows, rng)
    stride = options.compute_thinning(
        0.8, (bound_model.size + len(bound_model.counts)) * bound_model.k
    )
    steps_per_draw, step_options = options.steps_per_draw, options.by_step
    step_count = options.total_step_count
    with progress.track_stage(f"Sampling {bound_model.k} topics", step_count) as advance:
        run_chain = partial(
            _run_gibbs_chain, bound_model, step_options, stride * steps_per_draw, advance=advance
        )
        chains = executor.parallel_map(run_chain, rng.spawn(options.chains), remote=True)
    parameters, proportions, traces = (np.stack(arrays) for arrays in zip(*chains))
    traces = traces[:, ::steps_per_draw]
    statistics = {"lp": traces[..., 0]}
    for index, name in enumerate(_CONCENTRATION_NAMES):
        if bound_model.is_sampled[index]:
            statistics[name] = traces[..., index + 1]
    return _relabel_draws(bound_model, parameters, proportions, statistics, stride, rows)


def _sample_with_nuts(
    bound_model: BoundLDA, options: SamplerOptions, rows: np.ndarray, rng: np.random.Generator
) -> Draws:
    assert bound_model.build_pymc_model is not None
    model = compile_pymc_model(bound_model.build_pymc_model())
    chains = executor.parallel_map(
        lambda chain_rng: run_nutpie(
            model,
            model.n_dim,
            options.tune,
            options.draws,
            options.target_accept,
            chain_rng,
            progress.ignore_progress,
        ),
        rng.spawn(options.chains),
    )
    posterior = xr.concat([trace.to_dataset() for trace, _ in chains], "chain")
    statistics = {
        name: np.stack([chain_statistics[name] for _, chain_statistics in chains])
        for name in chains[0][1]
    }
    statistics |= {
        name: posterior[name].values for name in _CONCENTRATION_NAMES if name in posterior
    }
    parameters = bound_model.pack_parameters(
        {name: posterior[name].values for name in ("weights", "components")}
    )
    first_indices = np.unique(expand_counts(bound_model.counts), return_index=True)[1]
    proportions = posterior["shares"].values[:, :, first_indices]
    return _relabel_draws(bound_model, parameters, proportions, statistics, 1, rows)


def _relabel_draws(
    bound_model: BoundLDA,
    parameters: np.ndarray,
    proportions: np.ndarray,
    statistics: dict[str, np.ndarray],
    stride: int,
    rows: np.ndarray,
) -> Draws:
    """Relabel the draws of the topics and of ``proportions`` (chain, draw, unique rows, K)."""
    flat_parameters = parameters.reshape(-1, bound_model.size, bound_model.k)
    orders = relabeling.relabel_by_weight(
        bound_model, flat_parameters, int(statistics["lp"][:, ::stride].argmax())
    )
    orders = orders.reshape(len(parameters), -1, bound_model.k).astype(
        np.min_scalar_type(bound_model.k)
    )
    proportions = np.take_along_axis(proportions, orders[:, :, None], 3)
    dominant_topics = proportions.argmax(3)[..., rows].astype(orders.dtype)
    nan_likelihoods = np.full(len(bound_model.counts), np.nan)
    strides = {"parameters": stride, "labels": stride}
    return Draws(
        parameters,
        orders,
        statistics,
        None,
        nan_likelihoods,
        dominant_topics,
        proportions.mean(1),
        strides,
    )


def _run_gibbs_chain(
    bound_model: BoundLDA,
    options: SamplerOptions,
    stride: int,
    rng: np.random.Generator,
    advance: progress.ProgressCallback,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return thinned draws of the parameters and the topic proportions, and unthinned traces.

    The columns of the traces are the log joint, α and β.
    """
    family = bound_model.family
    k = bound_model.k
    start = fit_topics(
        family.design,
        bound_model.counts,
        k,
        bound_model.priors,
        1e-4,
        100,
        rng,
        progress.ignore_progress,
    )
    chain = TopicChain(
        family.design, bound_model.counts, np.exp(start.parameters[1:]), bound_model.priors, rng
    )
    retained_count = math.ceil(options.draws / stride)
    traces = np.empty((options.draws, 3))
    parameters = np.empty((retained_count, bound_model.size, k))
    # A row with a count of 0 is never updated, so it retains its initial proportions.
    proportions = np.repeat(chain.initial_proportions[None], retained_count, 0)
    for draw in range(-options.tune, options.draws):
        if draw % 2 == 0:
            chain.resample_priors(bound_model.is_sampled)
        chain.run_sweep()
        advance(1)
        if draw >= 0:
            log_joint = (
                bound_model.constant
                + chain.compute_token_log_likelihood(chain.beta)
                + chain.compute_topic_log_prior(chain.alpha)
            )
            traces[draw] = round(log_joint, 4), chain.alpha, chain.beta
        if draw >= 0 and draw % stride == 0:
            document_proportions = np.exp(
                DirichletMixing(chain.alpha).draw_log_weights(chain.document_topic_counts, rng)
            )
            proportions[draw // stride, chain.row_indices] = document_proportions
            log_weights = np.log(np.average(document_proportions, 0, chain.lengths + 1e-9) + 1e-300)
            log_components = family.normalize_parameters(
                log_gamma_draws(chain.word_topic_counts + chain.beta, rng)
            )
            parameters[draw // stride] = np.vstack([log_weights, log_components])
    return parameters, proportions, traces


def choose_loo_draw_count(bound_model: BoundLDA) -> int:
    """Return the number of draws at which LOO can score every document within `_LOO_BUDGET`."""
    lengths = bound_model.family.design.sum(1)
    k = bound_model.k
    cost_per_draw = 3 * np.clip(20 * k * lengths, 100_000, 5000 * k * (lengths + 1)).sum()
    return int(np.clip(_LOO_BUDGET // cost_per_draw, 4, 400))


def compute_document_loo_scores(
    bound_model: BoundLDA, draws: np.ndarray, priors: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Return log p(document | other documents and their topics), as (draws, unique rows)."""
    matrix = bound_model.family.design
    alpha, beta = priors

    def score_draw(parameters: np.ndarray, draw_rng: np.random.Generator) -> np.ndarray:
        components = np.exp(bound_model.split_parameters(parameters)[1])
        chain = TopicChain(matrix, bound_model.counts, components, priors, draw_rng)
        for _ in range(10):
            chain.run_sweep()
        token_offsets = np.where(
            bound_model.counts > 0,
            chain.token_indptr[np.searchsorted(chain.row_indices, np.arange(matrix.shape[0]))],
            -1,
        )
        return estimate_collapsed_log_probabilities(
            matrix.indptr,
            matrix.indices,
            matrix.data,
            token_offsets,
            chain.topics,
            chain.word_topic_counts + beta,
            alpha,
            int(draw_rng.integers(2**62)),
        )

    scores = executor.map_with_progress(
        "Leaving out documents", score_draw, zip(draws, rng.spawn(len(draws)))
    )
    return np.array(scores) + bound_model.family.constant
