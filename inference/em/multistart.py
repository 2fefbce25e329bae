"""The global search for the best optimum of EM."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import singledispatch
from itertools import batched, repeat
from typing import Any

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em import initialization, semi_supervised, split_merge
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.high_dimensional import build_partition_search, search_populations
from urnmix.inference.em.optima import (
    SearchResult,
    compute_optimum_tolerance,
    count_at_best,
    is_improvement,
    refine_best_runs,
)
from urnmix.inference.em.options import (
    MIN_EARLY_STOP_COST,
    MIN_THREADED_COST,
    EMOptions,
    get_batch_size,
    should_use_threads,
)
from urnmix.inference.parallel import executor

_MERGE_ROWS_PER_CLUSTER = 200  # enough for initialization by merging to find a distinct cluster
_SEPARATION_THRESHOLD = 0.98  # mean maximum responsibility from which clusters are well separated
# Nats within which restarts agree. Runs on a flat ridge stop at slightly different objectives.
_AGREEMENT_TOLERANCE = 0.25
_BOUNDARY_LOG_PROBABILITY = -15.0
# If this many restarts, and this fraction of them, reach the best optimum, the search ends.
_MIN_AGREEING_RESTARTS = 8
_MIN_AGREEING_FRACTION = 0.75
_MAX_FAILURES_AFTER_AGREEMENT = 2  # failed split-merge trials allowed if the runs agree


@singledispatch
def search_optimum(
    bound_model: Any,
    options: EMOptions,
    rng: np.random.Generator,
    extra_starts: Sequence[np.ndarray] = (),
) -> SearchResult:
    """Search for the global optimum. EM also runs from each of the parameters ``extra_starts``."""
    if options.random_starts_only or bound_model.k == 1:
        search_model = bound_model
    else:
        search_model = initialization.subsample_for_search(bound_model, rng)
    runs = generate_candidate_runs(search_model, options, rng)
    runs += options.run_em_batch(search_model, extra_starts, loose_tolerance=True)
    if semi_supervised.compute_seed_labels(search_model) is None:
        split_merge.search_prior_assignments(search_model, runs, options, rng)
    best, objectives = refine_best_runs(search_model, runs, options)
    if search_model is not bound_model:
        best = options.run_em_with_progress(
            f"EM on all rows, K={bound_model.k}", bound_model, best.parameters
        )
        # Only the differences between objectives transfer to the full data.
        objectives += best.objective - objectives.max()
    if not options.random_starts_only:
        drift_result = semi_supervised.detect_label_drift(bound_model, best.parameters)
        if drift_result is not None:
            drift, one_step_parameters = drift_result
            run = replace(options, max_iterations=1).run_em(bound_model, one_step_parameters)
            return SearchResult(run._replace(converged=True), np.array(run.trace), (), drift)
    # A search model that has lost the survey weights has merged the rows, and not subsampled them.
    uses_all_rows = search_model is bound_model or (
        search_model.data.survey_weights is None and bound_model.data.survey_weights is not None
    )
    return SearchResult.from_runs(bound_model, best, objectives, runs if uses_all_rows else ())


@singledispatch
def generate_candidate_runs(
    bound_model: BoundMixture, options: EMOptions, rng: np.random.Generator
) -> list[Optimum]:
    """Return EM runs, at a loose tolerance, from the initializations that suit ``bound_model``."""
    if bound_model.k == 1:
        start = initialization.initialize_randomly(bound_model, rng)
        return [options.run_em(bound_model, start, loose_tolerance=True)]
    if not options.random_starts_only:
        seed_labels = semi_supervised.compute_seed_labels(bound_model)
        if seed_labels is not None:
            return _run_from_seed_labels(bound_model, seed_labels, options, rng)
        if bound_model.is_high_dimensional:
            return search_populations(bound_model, options, rng)
    runs = _run_if_well_separated(bound_model, options, rng)
    if runs:
        split_merge.run_split_merge(bound_model, runs, options, rng, _MAX_FAILURES_AFTER_AGREEMENT)
        return runs
    runs = run_restarts(
        bound_model,
        lambda indices, batch_rng: initialization.initialize_randomly(
            bound_model, batch_rng, (len(indices),)
        ),
        options,
        rng,
    )
    if options.random_starts_only:
        return runs
    stopped_early = len(runs) < options.effort.restarts
    is_unimodal = count_at_best([run.objective for run in runs]) >= max(
        _MIN_AGREEING_RESTARTS, _MIN_AGREEING_FRACTION * len(runs)
    )
    if bound_model.data.known_labels is not None:
        labeled_model = bound_model.with_counts(
            bound_model.counts * (bound_model.data.known_labels >= 0)
        )
        start = initialization.initialize_randomly(labeled_model, rng)
        runs.append(options.run_em(bound_model, start, loose_tolerance=True))
    if is_unimodal and not _is_on_boundary(runs, options):
        return runs
    _try_merged_start(bound_model, runs, options, rng)
    max_failures = _MAX_FAILURES_AFTER_AGREEMENT if stopped_early else None
    split_merge.run_split_merge(bound_model, runs, options, rng, max_failures)
    return runs


def _is_on_boundary(runs: list[Optimum], options: EMOptions) -> bool:
    """Return whether the best run has a probability of 0, which only a flat objective allows.

    Such a likelihood often has local optima of nearly equal height, so agreeing runs prove little.
    """
    best = max(runs, key=lambda run: run.objective)
    return options.estimate != "map" and best.parameters.min() < _BOUNDARY_LOG_PROBABILITY


def run_restarts(
    bound_model: BoundModel,
    initialize: Callable[[Sequence[int], np.random.Generator], Sequence[np.ndarray] | np.ndarray],
    options: EMOptions,
    rng: np.random.Generator,
) -> list[Optimum]:
    """Run EM from ``initialize(indices, rng)``, which returns the starts of a batch of restarts.

    If the E-step is costly, stop after the first round of restarts if they reach the same optimum.
    """

    def run_batch(
        indices: Sequence[int], batch_rng: np.random.Generator, best_objective: float
    ) -> list[Optimum]:
        starts = initialize(indices, batch_rng)
        return options.run_em_batch(bound_model, starts, True, best_objective)

    first_round_size = 0
    if bound_model.e_step_cost > MIN_EARLY_STOP_COST and not options.random_starts_only:
        first_round_size = options.effort.early_stop_restarts
    all_indices = range(options.effort.restarts)
    title = f"EM starts, K={bound_model.k}"
    runs: list[Optimum] = []
    for indices in filter(None, (all_indices[:first_round_size], all_indices[first_round_size:])):
        best_objective = max((run.objective for run in runs), default=-np.inf)
        batches = list(batched(indices, get_batch_size(bound_model)))
        tasks = zip(batches, rng.spawn(len(batches)), repeat(best_objective))
        for batch_runs in executor.map_with_progress(
            title, run_batch, tasks, should_use_threads(bound_model)
        ):
            runs += batch_runs
        objectives = [run.objective for run in runs]
        tolerance = _AGREEMENT_TOLERANCE + compute_optimum_tolerance(objectives[0])
        if np.ptp(objectives) < tolerance and not _is_on_boundary(runs, options):
            break
    return runs


def _run_from_seed_labels(
    bound_model: BoundMixture, seed_labels: np.ndarray, options: EMOptions, rng: np.random.Generator
) -> list[Optimum]:
    """Return the EM runs of independent semi-supervised initializations."""

    def run_search(search_rng: np.random.Generator) -> list[Optimum]:
        search = build_partition_search(bound_model, search_rng)
        starts = semi_supervised.initialize_from_seed_labels(bound_model, search, seed_labels)
        return [options.run_em(bound_model, start, loose_tolerance=True) for start in starts]

    batches = executor.parallel_map(run_search, rng.spawn(options.effort.searches), remote=True)
    return [run for batch in batches for run in batch]


def _run_if_well_separated(
    bound_model: BoundMixture, options: EMOptions, rng: np.random.Generator
) -> list[Optimum]:
    """Return two independent runs that are initialized by merging, or else an empty list.

    The runs are returned only if the clusters are well separated and both reach the same optimum.
    """
    if (
        options.random_starts_only
        or not options.effort.early_stop_restarts
        or bound_model.e_step_cost < MIN_THREADED_COST
    ):
        return []
    if (
        bound_model.family.get_conjugate_surrogate() is not bound_model.family
        or bound_model.data.known_labels is not None
    ):
        return []
    starts = executor.parallel_map(
        lambda start_rng: _initialize_by_merging(bound_model, start_rng), rng.spawn(2)
    )
    responsibilities = bound_model.e_step(starts[0], rows=True).responsibilities
    if np.average(responsibilities.max(1), weights=bound_model.counts) < _SEPARATION_THRESHOLD:
        return []
    runs = executor.parallel_map(
        lambda start: options.run_em(bound_model, start, loose_tolerance=True), starts
    )
    return runs if count_at_best([run.objective for run in runs]) == 2 else []


def _initialize_by_merging(bound_model: BoundMixture, rng: np.random.Generator) -> np.ndarray:
    """Return parameters from a subsample that is split into more than K clusters, then merged."""
    search = build_partition_search(bound_model, rng)
    row_indices = rng.permutation(search.patterns)[: _MERGE_ROWS_PER_CLUSTER * bound_model.k]
    labels = replace(search, patterns=row_indices).initialize_by_merging().labels
    return initialization.initialize_from_labels(bound_model, row_indices, labels)


def _try_merged_start(
    bound_model: BoundMixture, runs: list[Optimum], options: EMOptions, rng: np.random.Generator
) -> None:
    """If ``runs`` disagree, run EM from `_initialize_by_merging`, and append it if it improves.

    With many distinct clusters, nearly every random start puts two of them into one component.
    """
    objectives = [run.objective for run in runs]
    if (
        bound_model.k < 3
        or bound_model.e_step_cost <= MIN_EARLY_STOP_COST  # split-merge trials are cheaper
        or bound_model.family.get_conjugate_surrogate() is None
        or count_at_best(objectives) > 2
    ):
        return
    start = _initialize_by_merging(bound_model, rng.spawn(1)[0])
    trial = options.run_em(bound_model, start, loose_tolerance=True)
    if is_improvement(trial, max(runs, key=lambda run: run.objective)):
        runs.append(trial)


@singledispatch
def initialize_from_neighbor(
    bound_model: Any, responsibilities: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return initial parameters from the ``responsibilities`` of a fit with a different K."""
    k = bound_model.k
    if bound_model.is_high_dimensional:
        search = build_partition_search(bound_model, rng)
        chain = search.resize_partition(responsibilities.argmax(1)[search.patterns])
        labels = search.run_greedy_sweeps(chain.labels).labels
        return initialization.initialize_from_labels(bound_model, search.patterns, labels)
    neighbor_k = responsibilities.shape[1]
    resized = np.zeros((len(responsibilities), k))
    resized[:, :neighbor_k] = responsibilities[:, :k] + 1e-9  # the smallest clusters come last
    resized /= resized.sum(1, keepdims=True)
    for new_cluster in range(neighbor_k, k):
        probabilities = split_merge.normalize_weights(bound_model.counts @ resized)
        source_cluster = rng.choice(k, p=probabilities)
        split_merge.split_cluster(bound_model, resized, source_cluster, new_cluster, rng)
    return initialization.initialize_from_responsibilities(bound_model, resized)
