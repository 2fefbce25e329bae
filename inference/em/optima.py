"""Comparison of the optima of EM runs, and refinement of the best to full precision."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em import semi_supervised
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.options import EMOptions

# Nats below the best optimum, within which another optimum may hold 1% of the posterior mass.
_NEAR_OPTIMAL_WINDOW = 5.0


class SearchResult(NamedTuple):
    """The best optimum, with clusters in order of weight, and the objective of every run."""

    best: Optimum
    objectives: np.ndarray
    near_optimal_runs: Sequence[Optimum] = ()  # see `select_near_optimal_runs`
    drift: semi_supervised.LabelDrift | None = None  # set if label drift made EM stop early

    @classmethod
    def from_runs(
        cls,
        bound_model: BoundModel,
        best: Optimum,
        objectives: np.ndarray,
        runs: Sequence[Optimum] = (),
    ) -> SearchResult:
        """Return the result with the clusters of ``best`` sorted, and the near-optimal ``runs``."""
        order = bound_model.order_by_weight(bound_model.get_mixing_weights(best.parameters))
        parameters = bound_model.permute_clusters(best.parameters, order)
        return cls(best._replace(parameters=parameters), objectives, select_near_optimal_runs(runs))


def select_near_optimal_runs(runs: Sequence[Optimum]) -> list[Optimum]:
    """Return the runs within `_NEAR_OPTIMAL_WINDOW` of the best, by decreasing objective."""
    ranked = sorted(runs, key=lambda run: -run.objective)
    return [run for run in ranked if run.objective >= ranked[0].objective - _NEAR_OPTIMAL_WINDOW]


def compute_optimum_tolerance(objective: float) -> float:
    """Return the difference from ``objective`` below which two runs count as the same optimum."""
    return 0.01 + 1e-7 * abs(objective)


def is_improvement(trial: Optimum, best: Optimum) -> bool:
    """Return whether ``trial`` is a distinct optimum with a higher objective than ``best``."""
    return trial.objective > best.objective + compute_optimum_tolerance(best.objective)


def count_at_best(objectives: Sequence[float] | np.ndarray) -> int:
    """Return the number of runs that reached the best optimum."""
    best = max(objectives)
    return int((np.asarray(objectives) >= best - compute_optimum_tolerance(best)).sum())


def refine_best_runs(
    bound_model: BoundModel, runs: list[Optimum], options: EMOptions
) -> tuple[Optimum, np.ndarray]:
    """Return the best of ``runs``, refined to full precision, and the objective of every run."""
    objectives = np.array([run.objective for run in runs])
    # A run on a flat ridge can stop early, so up to three runs within 1 nat of the best continue.
    top_indices = np.argsort(-objectives, kind="stable")[:3]
    top_indices = top_indices[objectives[top_indices] >= objectives.max() - 1]
    best_runs = [runs[index] for index in top_indices]
    converged_runs = [run for run in best_runs if run.converged]
    used_iterations = max((len(run.trace) - 1 for run in converged_runs), default=0)
    remaining_options = replace(options, max_iterations=options.max_iterations - used_iterations)
    continuations = iter(
        remaining_options.run_em_batch(bound_model, [run.parameters for run in converged_runs])
    )
    best_runs = [
        _join_runs(run, next(continuations)) if run.converged else run for run in best_runs
    ]
    objectives[top_indices] = [run.objective for run in best_runs]
    return max(best_runs, key=lambda run: run.objective), objectives


def _join_runs(run: Optimum, continuation: Optimum) -> Optimum:
    return continuation._replace(trace=run.trace + continuation.trace[1:])
