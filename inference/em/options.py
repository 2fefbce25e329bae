"""The options and effort levels of the EM search, and its cost thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.algorithm import MAX_ITERATIONS, TOLERANCE, Optimum, run_em, run_em_batch
from urnmix.inference.parallel import executor, progress
from urnmix.models.family import Estimate

MIN_THREADED_COST = 100_000  # E-step cost below which the overhead of threads exceeds their gain
MIN_EARLY_STOP_COST = 20_000  # E-step cost below which every restart is run to convergence
_MAX_BATCH_SIZE = 64
_MIN_QUORUM = 8  # runs at one optimum, after which those that lag far behind it are stopped
_LOOSE_TOLERANCE = 1e-8  # the tolerance of runs that are only compared with each other


class Effort(NamedTuple):
    """The computational budget of a search.

    Attributes
    ----------
    restarts : int
        The number of EM runs, for low-dimensional data.
    split_merge_trials : int
        The number of consecutive failed split-merge trials allowed after those runs.
    searches : int
        The number of independent partition searches in a round, for high-dimensional data.
    population_size_range : tuple of int
        The minimum and maximum population size of each search. Small data gets a larger one.
    topic_tolerance : float
        The gain of one sweep, relative to its score, at which CVB0 stops.
    always_anneal : bool
        Whether a search with a population of one anneals K clusters, instead of merging from more.
    max_rounds : int
        The maximum number of rounds. Rounds continue until two searches reach the best optimum.
    early_stop_restarts : int
        The number of costly restarts that suffices if all reach one optimum; 0 runs them all.
    """

    restarts: int
    split_merge_trials: int
    searches: int
    population_size_range: tuple[int, int]
    topic_tolerance: float
    always_anneal: bool = False
    max_rounds: int = 1
    early_stop_restarts: int = 0

    def with_one_search(self) -> Effort:
        """Return the effort for a refit, which runs one search of the same population size."""
        return self._replace(searches=1, max_rounds=1)


EFFORTS = {
    "low": Effort(4, 0, 1, (1, 1), 3e-4, always_anneal=True),
    "normal": Effort(20, 8, 2, (4, 16), 2e-5, max_rounds=3, early_stop_restarts=6),
    "high": Effort(100, 40, 4, (12, 32), 3e-6, max_rounds=4),
}


@dataclass(frozen=True)
class EMOptions:
    """The objective, budget and stopping criteria of a search."""

    estimate: Estimate = "map"
    effort: Effort = EFFORTS["normal"]
    random_starts_only: bool = False  # disables every other initialization and search heuristic
    tolerance: float = TOLERANCE
    max_iterations: int = MAX_ITERATIONS

    def run_em(
        self,
        bound_model: BoundModel,
        start: np.ndarray,
        loose_tolerance: bool = False,
        target_objective: float = -np.inf,
    ) -> Optimum:
        """Run EM from ``start``. See `run_em_batch`."""
        return self.run_em_batch(bound_model, [start], loose_tolerance, target_objective)[0]

    def run_em_batch(
        self,
        bound_model: BoundModel,
        starts: Sequence[np.ndarray] | np.ndarray,
        loose_tolerance: bool = False,
        target_objective: float = -np.inf,
    ) -> list[Optimum]:
        """Run EM from each of ``starts``: as one batch if the model allows it, else in threads.

        With ``loose_tolerance``, the runs are only precise enough to compare. If the E-step is
        costly, a run that improves too slowly to reach ``target_objective`` is stopped.
        """
        tolerance = max(self.tolerance, _LOOSE_TOLERANCE) if loose_tolerance else self.tolerance
        if bound_model.e_step_cost <= MIN_EARLY_STOP_COST or self.random_starts_only:
            target_objective = -np.inf
        settings = self.estimate, tolerance, self.max_iterations
        if len(starts) > 1 and get_batch_size(bound_model) > 1:
            can_prune = loose_tolerance and not self.random_starts_only
            quorum = max(len(starts) / 2, _MIN_QUORUM) if can_prune else np.inf
            return run_em_batch(
                bound_model, np.asarray(starts), *settings, target_objective, quorum
            )
        return executor.parallel_map(
            lambda start: run_em(bound_model, start, *settings, target_objective=target_objective),
            starts,
            should_use_threads(bound_model),
        )

    def run_em_with_progress(
        self, title: str, bound_model: BoundModel, start: np.ndarray
    ) -> Optimum:
        """Run EM from ``start`` with a progress bar labeled ``title``, for large data."""
        with progress.track_stage(title, 50) as advance:
            return run_em(
                bound_model, start, self.estimate, self.tolerance, self.max_iterations, advance
            )


def should_use_threads(bound_model: BoundModel) -> bool:
    """Return whether searches spend enough of their time in kernels to gain from threads."""
    return bound_model.e_step_cost > MIN_THREADED_COST or bound_model.is_high_dimensional


def get_batch_size(bound_model: BoundModel) -> int:
    """Return the number of EM runs that advance together. It is 1 where threads gain more."""
    is_batched = bound_model.supports_batches and not should_use_threads(bound_model)
    return _MAX_BATCH_SIZE if is_batched else 1


def is_costly(bound_model: BoundModel) -> bool:
    """Return whether a search takes about a second or more."""
    threshold = MIN_THREADED_COST / 4 if bound_model.is_high_dimensional else 5 * MIN_THREADED_COST
    return bound_model.e_step_cost > threshold
