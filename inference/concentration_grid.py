"""The concentration of a pooled prior, conditional on the clusters' parameters.

Apart from its normalizer A(c), the log prior is linear in the concentration c:
c × Σ shape × parameters + A(c). So c is marginalized on a grid, and NUTS needs no extra dimension.
"""

from typing import NamedTuple

import numpy as np

from urnmix.kernels.jit_cache import kernel
from urnmix.models.family import Family


class ConcentrationGrid(NamedTuple):
    """A grid of concentrations, uniform in log c.

    Attributes
    ----------
    shifts : ndarray (points,)
        Each concentration minus the family's current concentration.
    log_weights : ndarray (points,)
        The log quadrature weight and normalizer of each point, relative to the family's prior.
    """

    shifts: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def from_family(cls, family: Family, k: int) -> ConcentrationGrid:
        """Build the grid for ``k`` clusters. It has one point if the concentration is fixed."""
        if family.pooled is None or not family.pooled.sampled:
            return cls(np.zeros(1), np.zeros(1))
        low, high = family.pooled.limits
        # The step is about the standard deviation of log c, at which the sum is exact to 1e-8.
        point_count = int(np.clip((high - low) * np.sqrt(k * family.size), 48, 1000))
        concentrations = np.exp(low + (high - low) * (np.arange(point_count) + 0.5) / point_count)
        origin = np.zeros((family.size, k))
        log_normalizers = [
            family.with_concentration(concentration).log_prior(origin, "map")
            for concentration in concentrations
        ]
        log_weights = (
            np.array(log_normalizers) - family.log_prior(origin, "map") - np.log(point_count)
        )
        return cls(concentrations - family.pooled.concentration, log_weights)

    def draw_concentrations(
        self, family: Family, parameters: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw one concentration for each draw in ``parameters`` (draws, size, K)."""
        assert family.pooled is not None
        statistics = (parameters * family.pooled.shape).sum((1, 2))
        log_probabilities = np.outer(statistics, self.shifts) + self.log_weights
        grid_positions = (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(
            1
        ) + rng.random(len(statistics))
        low, high = family.pooled.limits
        return np.exp(low + (high - low) * grid_positions / len(self.shifts))


@kernel
def marginalize_concentration(
    statistic: float, shifts: np.ndarray, log_weights: np.ndarray
) -> tuple[float, float]:
    """Return the change in the log prior from marginalizing c, and the expected shift of c.

    ``statistic`` is Σ shape × parameters. The other arguments are a `ConcentrationGrid`.
    """
    max_term, normalizer, shift_sum = -np.inf, 0.0, 0.0
    for point in range(len(shifts)):
        max_term = max(max_term, statistic * shifts[point] + log_weights[point])
    for point in range(len(shifts)):
        log_ratio = statistic * shifts[point] + log_weights[point] - max_term
        if log_ratio > -30:
            weight = np.exp(log_ratio)
            normalizer, shift_sum = normalizer + weight, shift_sum + weight * shifts[point]
    return max_term + np.log(normalizer), shift_sum / max(normalizer, 1e-300)
