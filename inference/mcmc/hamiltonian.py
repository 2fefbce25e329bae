"""Hamiltonian Monte Carlo with a bounded cost, for a density that is roughly standard normal."""

from collections.abc import Callable

import numpy as np

from urnmix.inference.parallel import executor, progress

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]

_TARGET_ACCEPTANCE = 0.8
_MAX_STEPS = 16
_TRAJECTORY_LENGTH = 1.8  # near a quarter period, at which successive draws are independent


def sample_whitened(
    density: Density, dimension: int, tune: int, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """Return draws (draws, dimension) from a log density with its gradient, starting at 0.

    Each draw takes at most 16 gradient evaluations, regardless of the shape of ``density``.
    """
    position = np.zeros(dimension)
    step_size = dimension**-0.25
    log_density, gradient = density(position)
    samples = np.empty((tune + draws, dimension))
    with progress.track_stage("Sampling the coefficients", tune + draws) as advance:
        for iteration in range(tune + draws):
            executor.check_cancelled()
            step_count = min(int(np.ceil(_TRAJECTORY_LENGTH / step_size)), _MAX_STEPS)
            step = min(step_size, _TRAJECTORY_LENGTH / step_count) * rng.uniform(0.7, 1.2)
            momentum = rng.standard_normal(dimension)
            initial_energy = momentum @ momentum / 2 - log_density
            proposal, proposed_gradient = position, gradient
            for _ in range(step_count):
                momentum = momentum + step / 2 * proposed_gradient
                proposal = proposal + step * momentum
                proposed_density, proposed_gradient = density(proposal)
                momentum = momentum + step / 2 * proposed_gradient
            energy_change = momentum @ momentum / 2 - proposed_density - initial_energy
            acceptance = (
                np.exp(-np.maximum(energy_change, 0)) if np.isfinite(energy_change) else 0.0
            )
            if rng.random() < acceptance:
                position, log_density, gradient = proposal, proposed_density, proposed_gradient
            if iteration < tune:
                step_size *= np.exp((acceptance - _TARGET_ACCEPTANCE) / np.sqrt(iteration + 1))
                step_size = min(step_size, _TRAJECTORY_LENGTH)
            samples[iteration] = position
            advance(1)
    return samples[tune:]
