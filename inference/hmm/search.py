"""The global search for the best optimum of a hidden Markov model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.initialization import initialize_randomly
from urnmix.inference.em.multistart import initialize_from_neighbor, run_restarts, search_optimum
from urnmix.inference.em.optima import SearchResult, is_improvement, refine_best_runs
from urnmix.inference.em.options import EFFORTS, EMOptions, should_use_threads
from urnmix.inference.hmm.bound_hmm import BoundHMM
from urnmix.inference.mcmc.initialization import search_chain_start
from urnmix.inference.parallel import executor, progress

# The tolerance of runs that are only compared. Baum-Welch converges slowly along ridges.
_PILOT_TOLERANCE = 1e-7


def _initialize_restart(bound_model: BoundHMM, index: int, rng: np.random.Generator) -> np.ndarray:
    """Initialize the emissions as for a mixture of the steps, and the transitions randomly.

    The transition matrix gets a random bias toward self-transitions, which may be 0.
    """
    step_mixture = bound_model.rows
    k = bound_model.k
    if step_mixture.is_high_dimensional and index < 2:
        options = EMOptions(effort=EFFORTS["low"], tolerance=1e-6)
        with progress.suppress_progress():
            mixture_parameters = search_optimum(step_mixture, options, rng).best.parameters
    else:
        mixture_parameters = initialize_randomly(step_mixture, rng)
    transition_weights = rng.uniform(0.2, 1, (k + 1, k))
    transition_weights[1:] += np.eye(k) * k * rng.choice([0.0, 1.0, 3.0])
    return bound_model.normalize_parameters(
        np.concatenate([np.log(transition_weights), mixture_parameters[1:]])
    )


def _propose_split_merge(
    bound_model: BoundHMM, parameters: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace one state by a perturbed copy of another, and smooth zeros so EM can change them."""
    removed_state, source_state = rng.choice(bound_model.k, 2, replace=False)
    states = np.arange(bound_model.k)
    order = np.where(states == removed_state, source_state, states)
    unnormalized = np.logaddexp(
        bound_model.permute_clusters(parameters, order), np.log(0.02 / bound_model.size)
    )
    unnormalized[:, [removed_state, source_state]] += rng.normal(0, 0.7, (bound_model.size, 2))
    return bound_model.normalize_parameters(unnormalized)


@search_optimum.register
def _search_hmm_optimum(
    bound_model: BoundHMM,
    options: EMOptions,
    rng: np.random.Generator,
    extra_starts: Sequence[np.ndarray] = (),
) -> SearchResult:
    effort = options.effort if bound_model.k > 1 else options.effort._replace(restarts=1)
    tolerance = options.tolerance
    if not options.random_starts_only:
        tolerance = max(tolerance, _PILOT_TOLERANCE)
    pilot_options = replace(options, effort=effort, tolerance=tolerance)

    def initialize_restarts(
        indices: Sequence[int], batch_rng: np.random.Generator
    ) -> list[np.ndarray]:
        return [_initialize_restart(bound_model, index, batch_rng) for index in indices]

    runs = run_restarts(bound_model, initialize_restarts, pilot_options, rng)
    max_failures = 2 if len(runs) < effort.restarts else 2 * effort.split_merge_trials
    runs += [
        pilot_options.run_em(bound_model, start, loose_tolerance=True) for start in extra_starts
    ]
    best = max(runs, key=lambda run: run.objective)

    def run_trial(start: np.ndarray) -> Optimum:
        return pilot_options.run_em(
            bound_model, start, loose_tolerance=True, target_objective=best.objective
        )

    failure_count = 0
    while bound_model.k > 1 and not options.random_starts_only and failure_count < max_failures:
        starts = [_propose_split_merge(bound_model, best.parameters, rng) for _ in range(2)]
        for trial in executor.parallel_map(run_trial, starts, should_use_threads(bound_model)):
            failure_count += 1
            if is_improvement(trial, best):
                best = trial
                failure_count = 0
                runs.append(trial)
    return SearchResult.from_runs(bound_model, *refine_best_runs(bound_model, runs, options), runs)


@initialize_from_neighbor.register
def _initialize_hmm_from_neighbor(
    bound_model: BoundHMM, responsibilities: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    # A sequence's fractions of steps in each state are too uninformative to initialize from.
    return _initialize_restart(bound_model, 2, rng)


@search_chain_start.register
def _search_hmm_chain_start(
    bound_model: BoundHMM, rng: np.random.Generator, chains: int = 4
) -> SearchResult:
    # An HMM has many more local optima than a mixture, so each chain runs a full search.
    return search_optimum(bound_model, EMOptions(tolerance=1e-7), rng)
