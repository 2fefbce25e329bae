"""Estimation of the hyperparameter that controls how mixing weights vary between groups."""

import numpy as np
from scipy.special import softmax

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.inference.parallel import progress

_BURN_IN_STEPS = 60  # followed by the same number of steps, which are averaged
_PILOT_OPTIONS = EMOptions(effort=EFFORTS["low"], tolerance=1e-5)


def estimate_group_concentration(bound_model: BoundMixture) -> float:
    """Return the posterior geometric mean of the mixing distribution's hyperparameter.

    The component parameters are fixed at those of a low-effort fit. The seed is constant, so the
    result depends only on the data and K.
    """
    rng = np.random.default_rng(0)
    mixing = bound_model.mixing
    with progress.suppress_progress():
        parameters = search_optimum(bound_model, _PILOT_OPTIONS, rng).best.parameters
    mixing_parameters = bound_model.split_parameters(parameters)[0]
    counts = bound_model.counts.astype(np.int64)
    log_likelihoods = bound_model.compute_log_likelihoods(parameters) + bound_model.label_mask
    draws: list[float] = []
    for step in range(2 * _BURN_IN_STEPS):
        if step % 3 == 0:
            responsibilities = softmax(
                log_likelihoods + mixing.compute_log_weights(mixing_parameters), 1
            )
            label_counts = mixing.aggregate_label_counts(
                rng.multinomial(counts, responsibilities).astype(float)
            )
        mixing, mixing_parameters = mixing.draw_conditional(label_counts, mixing_parameters, rng)
        draws += mixing.hyperparameters.values()
    geometric_mean = np.exp(np.log(draws[_BURN_IN_STEPS:]).mean())
    return float(f"{geometric_mean:.3g}")
