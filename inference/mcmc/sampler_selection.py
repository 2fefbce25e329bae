"""The choice between NUTS and blocked Gibbs sampling, from a short measurement of work.

Work is counted in operations and not in seconds, so that one seed gives one choice.
"""

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel, Sampler
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.inference.mcmc import blocked_gibbs, nuts
from urnmix.inference.parallel import progress

_PILOT_OPTIONS = EMOptions(effort=EFFORTS["low"], tolerance=1e-7)
_PILOT_SWEEPS = 300
# The gradients that NUTS needs for one effective draw; see docs/benchmarks.md.
_GRADIENTS_IF_NORMAL = 3
_GRADIENTS_OTHERWISE = 80
_MAX_NONNORMALITY = 0.15


def select_sampler(bound_model: BoundModel, rng: np.random.Generator) -> Sampler:
    """Return the sampler that is expected to give the most effective draws for its work."""
    samplers = bound_model.samplers
    if samplers[:2] != ("nuts", "blocked"):
        return samplers[0]
    assert isinstance(bound_model, BoundMixture)
    family = bound_model.family
    if family.dependent_items and (family.matrix[:, list(family.dependent_items)] < 0).nnz:
        # Gibbs imputes these missing values, and under a skip pattern a few parameters then mix far
        # more slowly than the median that the pilot run measures.
        return "nuts"
    with progress.suppress_progress():
        mode = search_optimum(bound_model, _PILOT_OPTIONS, rng).best.parameters
    chain = blocked_gibbs.start_chain(bound_model, mode, rng)
    draws = chain.draw_parameters(_PILOT_SWEEPS, 1, progress.ignore_progress)[0]
    autocorrelation_time = blocked_gibbs.estimate_autocorrelation_time(draws)
    blocked_cost = autocorrelation_time * bound_model.estimate_blocked_sweep_cost()
    gradient_count = blocked_cost / bound_model.estimate_gradient_cost()
    if gradient_count < _GRADIENTS_IF_NORMAL:
        return "blocked"
    if gradient_count > _GRADIENTS_OTHERWISE:
        return "nuts"
    nonnormality = nuts.UnconstrainedDensity(bound_model, mode).measure_nonnormality(rng)
    return "nuts" if nonnormality < _MAX_NONNORMALITY else "blocked"
