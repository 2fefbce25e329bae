"""EM at several values of K, where each fit is a warm start for its neighbors."""

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.multistart import initialize_from_neighbor, search_optimum
from urnmix.inference.em.optima import SearchResult, is_improvement
from urnmix.inference.em.options import EMOptions, should_use_threads
from urnmix.inference.parallel import executor


def search_with_warm_starts(
    bound_models: list[BoundModel],
    options: EMOptions,
    seed: int,
    smaller_fit: np.ndarray | None = None,
) -> list[SearchResult]:
    """Return the best optimum of each of ``bound_models``, which are in order of K.

    After the independent searches, each model is warm-started from its neighbor's best fit, in one
    pass of increasing K and one of decreasing K. ``smaller_fit`` holds the responsibilities of an
    existing fit, which is the lower neighbor of the first model.
    """
    rngs = [np.random.default_rng([seed, bound_model.k, 3]) for bound_model in bound_models]

    def search_model(index: int) -> SearchResult:
        rng = np.random.default_rng([seed, bound_models[index].k])
        return search_optimum(bound_models[index], options, rng)

    results = executor.parallel_map(
        search_model, range(len(bound_models)), should_use_threads(bound_models[-1]), remote=True
    )
    if any(bound_model.exchangeability_classes.any() for bound_model in bound_models):
        return results  # a warm start would not preserve the identity of named clusters

    def try_warm_start(index: int, responsibilities: np.ndarray) -> None:
        bound_model, result = bound_models[index], results[index]
        start = initialize_from_neighbor(bound_model, responsibilities, rngs[index])
        trial = options.run_em(bound_model, start, loose_tolerance=True)
        if is_improvement(trial, result.best):
            trial = options.run_em(bound_model, trial.parameters)
            objectives = np.append(result.objectives, trial.objective)
            results[index] = SearchResult.from_runs(bound_model, trial, objectives)

    if smaller_fit is not None:
        try_warm_start(0, smaller_fit)
    upward_pairs = [(index, index - 1) for index in range(1, len(bound_models))]
    downward_pairs = [(lower, upper) for upper, lower in reversed(upward_pairs)]
    for target_index, source_index in upward_pairs + downward_pairs:
        state = bound_models[source_index].e_step(results[source_index].best.parameters, rows=True)
        try_warm_start(target_index, state.responsibilities)
    return results
