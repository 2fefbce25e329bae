"""Updates for parameters that are a shared value times a factor for each group.

Hierarchical mixing weights and group effects both have this form. Multiplying the shared value by
c and dividing its factors by c does not change their products, so only the priors determine the
position along that ridge. The log density of log c is::

    power × log c − rate × c − inverse_rate / c
"""

from collections.abc import Callable

import numpy as np


def compute_ridge_mode(power: np.ndarray, rate: np.ndarray, inverse_rate: np.ndarray) -> np.ndarray:
    """Return the c that maximizes the density along the ridge, or 1 where it has no maximum."""
    root = np.sqrt(power**2 + 4 * rate * inverse_rate) + np.abs(power)
    with np.errstate(all="ignore"):
        mode = np.where(power > 0, root / (2 * rate), 2 * inverse_rate / root)
    return np.where((rate > 0) & (inverse_rate > 0), mode, 1.0)


def run_metropolis(
    log_density: Callable[[np.ndarray], np.ndarray],
    log_values: np.ndarray,
    information: np.ndarray | float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return ``log_values`` after two random-walk Metropolis steps on each independent entry.

    ``log_density`` returns one value for each entry. The proposals have a standard deviation of
    2.4 / √``information``.
    """
    current_density = log_density(log_values)
    for steps in rng.normal(0, 2.4, (2, *log_values.shape)) / np.sqrt(information):
        proposed_density = log_density(log_values + steps)
        accepted = proposed_density - current_density > -rng.standard_exponential(log_values.shape)
        log_values = log_values + steps * accepted
        current_density = np.where(accepted, proposed_density, current_density)
    return log_values
