"""The settings of a longer run of the sampler, after a run that has not converged."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.mcmc.chains import SamplerOptions, estimate_sampling_cost
from urnmix.inference.mcmc.convergence import MIN_ESS, Convergence

_TARGET_ESS = 3 * MIN_ESS  # at which the R-hat of a converged chain rarely exceeds its limit
_MAX_STEPS_PER_DRAW = 64
_CAUTIOUS_TARGET_ACCEPT = 0.98
# The cost of a leapfrog step beyond its gradient, for a compiled density and for a Python one.
_COMPILED_STEP_COST = 4000
_PYTHON_STEP_COST = 250_000
# A collapsed sampler repeats cheap sweeps, so that an iteration costs at least this much.
_MIN_ITERATION_COSTS = {"gibbs": 600_000, "tempered": 3_000_000}


def measure_run_cost(
    bound_model: BoundModel, options: SamplerOptions, statistics: Mapping[str, np.ndarray]
) -> float:
    """Return `estimate_sampling_cost`, from the work that the sampler's ``statistics`` count."""
    step_count = options.total_step_count
    if "n_steps" in statistics:
        overhead = _COMPILED_STEP_COST if bound_model.is_compiled else _PYTHON_STEP_COST
        leapfrog_cost = bound_model.estimate_gradient_cost() + overhead
        return step_count * statistics["n_steps"].mean() * leapfrog_cost
    if "n_sweeps" in statistics:
        assert isinstance(bound_model, BoundMixture)
        sweep_cost = bound_model.estimate_blocked_sweep_cost()
        return step_count * statistics["n_sweeps"].mean() * sweep_cost
    min_cost = step_count * _MIN_ITERATION_COSTS.get(options.sampler, 0)
    return max(estimate_sampling_cost(bound_model, options), min_cost)


def plan_next_run(
    bound_model: BoundModel, options: SamplerOptions, convergence: Convergence, run_cost: float
) -> SamplerOptions | None:
    """Return the options of a run that is expected to converge, with its cost deducted.

    The result is None if the last run, which had ``options`` and ``run_cost``, has converged, or if
    no run within ``options.extension_budget`` is expected to.
    """
    if not convergence.same_mode:
        return None
    if convergence.has_divergences and options.target_accept < _CAUTIOUS_TARGET_ACCEPT:
        next_options, cost = replace(options, target_accept=_CAUTIOUS_TARGET_ACCEPT), 2 * run_cost
    elif convergence.mixing_problems and convergence.has_enough_draws:
        ess = min(convergence.ess, convergence.ess_log_joint)
        factor = min(
            max(math.ceil(_TARGET_ESS / ess), 2) if ess > 0 else 0,
            int(options.extension_budget / max(run_cost, 1)),
            _compute_max_steps_per_draw(bound_model, options) // options.steps_per_draw,
        )
        if factor < 2 or factor * ess < MIN_ESS:
            return None
        next_options = replace(options, steps_per_draw=factor * options.steps_per_draw)
        cost = factor * run_cost
    else:
        return None
    remaining_budget = options.extension_budget - cost
    if remaining_budget < 0:
        return None
    return replace(next_options, extension_budget=remaining_budget)


def _compute_max_steps_per_draw(bound_model: BoundModel, options: SamplerOptions) -> int:
    """Return the limit on ``steps_per_draw``. An uncollapsed chain is thinned only when it ends."""
    if options.is_collapsed and isinstance(bound_model, BoundMixture):
        return _MAX_STEPS_PER_DRAW
    chain_bytes = 8 * bound_model.size * bound_model.k * options.draws
    return min(_MAX_STEPS_PER_DRAW, int(max(options.memory, 1e8) / chain_bytes))
