"""The EM loop, with monotone SQUAREM acceleration (Varadhan and Roland, 2008)."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.parallel import executor
from urnmix.inference.parallel.progress import ProgressCallback, ignore_progress
from urnmix.models.family import SMALLEST, BatchFloat, Estimate

TOLERANCE = 1e-12
MAX_ITERATIONS = 10_000
# A run is pruned if this many more cycles, at its current rate of improvement, would leave it more
# than this margin (in nats) below the target objective.
_PRUNING_CYCLES = 200
_PRUNING_MARGIN = 10.0
_AGREEMENT_TOLERANCE = 0.01

type EMUpdate = Callable[[np.ndarray], tuple[float, np.ndarray]]
type BatchUpdate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Optimum(NamedTuple):
    """The final parameters of one EM run, with its objective at each iteration."""

    parameters: np.ndarray
    trace: list[float]
    converged: bool

    @property
    def objective(self) -> float:
        """The final objective, or -inf if it is not finite."""
        return self.trace[-1] if math.isfinite(self.trace[-1]) else -math.inf


def run_squarem_batch(
    update: BatchUpdate,
    normalize: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    target_objective: float = -math.inf,
    quorum: float = math.inf,
) -> list[Optimum]:
    """Iterate an EM map from each of ``starts``, until a cycle gains under tolerance × |objective|.

    ``update`` returns the objectives at the parameters of the active runs, and their next
    parameters. After every two steps, each path is extrapolated; the extrapolation is
    accepted only if it does not lower the objective. A run stops early if it improves too slowly to
    reach ``target_objective``, or the best objective once ``quorum`` runs have reached it.
    """
    active = np.arange(len(starts))
    current = starts
    objectives, first_iterate = update(current)
    traces = [[objective] for objective in objectives.tolist()]
    max_step_lengths = np.full(len(starts), 4.0)
    has_stopped = ~np.isfinite(objectives)
    optima: dict[int, Optimum] = {}

    def extend_traces(values: np.ndarray) -> None:
        for run, value in zip(active.tolist(), values.tolist()):
            traces[run].append(value)

    for iteration in itertools.count(1, 2):
        is_finished = has_stopped | (iteration >= max_iterations)
        if is_finished.any():
            for index in np.flatnonzero(is_finished):
                run = active[index]
                has_converged = bool(has_stopped[index]) and math.isfinite(objectives[index])
                optima[run] = Optimum(current[index], traces[run], has_converged)
            if is_finished.all():
                break
            if len(optima) >= quorum:
                target_objective = max(target_objective, _find_agreed_objective(optima, quorum))
            state = active, current, objectives, first_iterate, max_step_lengths
            active, current, objectives, first_iterate, max_step_lengths = (
                values[~is_finished] for values in state
            )
        executor.check_cancelled()
        previous_objectives = objectives
        objectives, second_iterate = update(first_iterate)
        extend_traces(objectives)
        if iteration + 1 == max_iterations:
            current, has_stopped = first_iterate, np.zeros(len(active), bool)
            continue

        with np.errstate(all="ignore"):  # an extrapolation may overflow, and is then rejected
            current, step_lengths = _extrapolate_paths(
                (current, first_iterate, second_iterate), max_step_lengths, normalize
            )
            new_objectives, next_iterate = update(current)
        is_rejected = (step_lengths > 1) & ~(new_objectives >= objectives)  # also rejects NaN
        max_step_lengths[step_lengths == max_step_lengths] *= 4
        if is_rejected.any():  # those runs continue from their last plain step
            current[is_rejected] = first_iterate[is_rejected]
            next_iterate[is_rejected] = second_iterate[is_rejected]
            new_objectives[is_rejected] = objectives[is_rejected]
            max_step_lengths[is_rejected] = np.maximum(step_lengths[is_rejected] / 4, 2.0)
        objectives, first_iterate = new_objectives, next_iterate
        extend_traces(objectives)

        # After a rejection, the gain is that of one step in place of two.
        gains = (objectives - previous_objectives) * (1 + is_rejected)
        has_stopped = ~(gains > tolerance * np.maximum(np.abs(objectives), 1.0))
        if target_objective > -math.inf:
            has_stopped |= target_objective - objectives > _PRUNING_MARGIN + _PRUNING_CYCLES * gains
    return [optima[run] for run in range(len(starts))]


def _find_agreed_objective(optima: dict[int, Optimum], quorum: float) -> float:
    """Return the best objective if at least ``quorum`` runs have reached it, and otherwise -inf."""
    objectives = np.array([optimum.objective for optimum in optima.values()])
    agreeing_count = (objectives > objectives.max() - _AGREEMENT_TOLERANCE).sum()
    return float(objectives.max()) if agreeing_count >= quorum else -math.inf


def _extrapolate_paths(
    path: tuple[np.ndarray, np.ndarray, np.ndarray],
    max_step_lengths: np.ndarray,
    normalize: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the SQUAREM point and the step length of each run, from its last three points.

    A run whose step length is at most 1 gets its last point.
    """
    # Square roots keep probabilities positive, and make lengths match the Fisher metric.
    roots = np.multiply(path, 0.5).reshape(3, len(max_step_lengths), -1)
    origin, change, curvature = np.exp(roots, out=roots)
    curvature -= change
    change -= origin
    curvature -= change
    squared_ratios = np.vecdot(change, change) / (np.vecdot(curvature, curvature) + 1e-300)
    step_lengths = np.minimum(np.sqrt(squared_ratios), max_step_lengths)
    is_extrapolated = step_lengths > 1
    if not is_extrapolated.any():
        return path[2].copy(), step_lengths
    change *= 2 * step_lengths[:, None]
    curvature *= step_lengths[:, None] ** 2
    origin += change
    origin += curvature
    values = np.maximum(np.square(origin, out=origin), SMALLEST, out=origin)
    points = normalize(np.log(values, out=values).reshape(path[0].shape))
    if not is_extrapolated.all():
        points[~is_extrapolated] = path[2][~is_extrapolated]
    return points, step_lengths


def run_squarem(
    update: EMUpdate,
    normalize: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    target_objective: float = -math.inf,
) -> Optimum:
    """Run `run_squarem_batch` from one ``start``, with functions that take no batch axis."""

    def update_batch(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        objective, parameters = update(batch[0])
        return np.array([objective]), parameters[None]

    def normalize_batch(batch: np.ndarray) -> np.ndarray:
        return normalize(batch[0])[None]

    return run_squarem_batch(
        update_batch, normalize_batch, start[None], tolerance, max_iterations, target_objective
    )[0]


def _run_em_step(
    bound_model: BoundModel, parameters: np.ndarray, estimate: Estimate
) -> tuple[BatchFloat, np.ndarray]:
    """Return the objective at ``parameters``, and the next parameters."""
    expectation = bound_model.e_step(parameters)
    objective = expectation.log_likelihood + bound_model.log_prior(parameters, estimate)
    return objective, bound_model.m_step(expectation, parameters, estimate)


def run_em(
    bound_model: BoundModel,
    start: np.ndarray,
    estimate: Estimate,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    advance: ProgressCallback = ignore_progress,
    target_objective: float = -math.inf,
) -> Optimum:
    """Run EM on ``bound_model`` from the parameters ``start``. See `run_squarem_batch`."""

    def update_parameters(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        advance(1)
        return _run_em_step(bound_model, parameters, estimate)

    return run_squarem(
        update_parameters,
        bound_model.project_parameters,
        np.ascontiguousarray(start),
        tolerance,
        max_iterations,
        target_objective,
    )


def run_em_batch(
    bound_model: BoundModel,
    starts: np.ndarray,
    estimate: Estimate,
    tolerance: float = TOLERANCE,
    max_iterations: int = MAX_ITERATIONS,
    target_objective: float = -math.inf,
    quorum: float = math.inf,
) -> list[Optimum]:
    """Run EM from all ``starts`` (runs, size, K) together, on a model that `supports_batches`."""
    return run_squarem_batch(
        lambda parameters: _run_em_step(bound_model, parameters, estimate),
        bound_model.project_parameters,
        starts,
        tolerance,
        max_iterations,
        target_objective,
        quorum,
    )
