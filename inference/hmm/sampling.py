"""The Gibbs sampler for hidden Markov models, and forecast scores of held-out steps."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from urnmix.inference.assessment.refitting import Refitter
from urnmix.inference.assessment.resampling import cross_validate
from urnmix.inference.collapsed.marginal_likelihood import resample_family_concentration
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EMOptions
from urnmix.inference.hmm import forward_backward
from urnmix.inference.hmm.bound_hmm import BoundHMM, FewSequenceHMM
from urnmix.inference.mcmc.chains import SamplerOptions, run_uncollapsed
from urnmix.inference.parallel import executor, progress
from urnmix.inference.parallel.progress import ProgressCallback

_HOLDOUT_FRACTION = 0.25  # the final fraction of each sequence that is forecast


@run_uncollapsed.register
def _run_hmm_chain(
    bound_model: BoundHMM,
    start: np.ndarray,
    options: SamplerOptions,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Alternately sample the state paths given the parameters, and the parameters given paths."""
    if options.sampler == "nuts":
        return run_uncollapsed.dispatch(object)(bound_model, start, options, rng, advance)
    family = bound_model.family
    mixing = bound_model.mixing
    parameters = start
    draws = np.empty((options.draws, *start.shape))
    log_densities = np.empty(options.draws)
    concentrations = np.empty(options.draws)
    # Paths and parameters are strongly correlated, so a cheap model runs several steps per draw.
    steps_per_draw = int(np.clip(1_500_000 // max(bound_model.e_step_cost, 500_000), 1, 3))
    for step in range(-options.tune * steps_per_draw, options.draws * steps_per_draw):
        executor.check_cancelled()
        kernel_arguments, log_offsets = bound_model.build_kernel_arguments(parameters)
        scaled_log_likelihood, transition_counts, state_counts = forward_backward.sample_paths(
            *kernel_arguments, rng
        )
        if step >= 0 and step % steps_per_draw == 0:
            draw_index = step // steps_per_draw
            draws[draw_index] = parameters
            log_prior = replace(bound_model, family=family).log_prior(parameters, "map")
            concentrations[draw_index] = family.pooled.concentration if family.pooled else 0
            log_densities[draw_index] = (
                scaled_log_likelihood + bound_model.rows.counts @ log_offsets + log_prior
            )
        level_counts = family.count_levels(
            np.ascontiguousarray(family.design.T @ state_counts), state_counts.sum(0)
        )
        if family.samples_concentration:
            family = resample_family_concentration(family, level_counts, rng)
        parameters = np.concatenate(
            [
                mixing.draw_log_weights(transition_counts, rng),
                family.draw_posterior(level_counts, rng),
            ]
        )
        advance(step % steps_per_draw == 0)
    statistics = {"lp": log_densities}
    if family.samples_concentration:
        statistics["concentration"] = concentrations
    return draws, statistics


def compute_forecast_scores(
    bound_model: FewSequenceHMM, draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Refit to a prefix of each sequence, and return log p(x_t | x before t) for the later steps.

    The prediction averages over ``draw_count`` posterior draws, or uses the MAP if that is 0.
    """
    training_lengths = np.ceil(bound_model.lengths * (1 - _HOLDOUT_FRACTION)).astype(int)
    training_model = bound_model.truncate_sequences(training_lengths)
    with progress.suppress_progress():
        draws = search_optimum(training_model, EMOptions(tolerance=1e-8), rng).best.parameters[None]
    if draw_count:
        options = SamplerOptions("gibbs", draw_count, draw_count // 3)
        draws = run_uncollapsed(training_model, draws[0], options, rng, progress.ignore_progress)[0]
    step_counts = np.repeat(bound_model.counts.astype(int), bound_model.lengths)
    step_counts *= bound_model.sequences.indices >= np.repeat(training_lengths, bound_model.lengths)
    is_scored = step_counts > 0
    log_probabilities = [bound_model.compute_smoothed_states(draw)[1][is_scored] for draw in draws]
    scores = logsumexp(log_probabilities, 0) - np.log(len(log_probabilities))
    return np.repeat(scores, step_counts[is_scored])


@cross_validate.register
def _validate_by_forecasting(
    bound_model: FewSequenceHMM,
    refitter: Refitter,
    observations: np.ndarray,
    fold: np.ndarray,
    options: EMOptions,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    return compute_forecast_scores(bound_model, 0, rng), np.zeros((0, 0), int)
