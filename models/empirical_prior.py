"""The default prior: a shape from the pooled frequencies, and a concentration with a hyperprior.

::

    log c ~ Uniform(limits)        a_w = c × (n_w + 1)^pooling / its mean over w

n_w is the total count of word or level w in all rows, and the mean is taken within each block.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

# Exponents below 1 let clusters differ under any concentration, which keeps K well determined.
COUNT_POOLING_EXPONENT = 0.65
ITEM_POOLING_EXPONENT = 0.4
MAX_SEPARATELY_POOLED_ITEMS = (
    1500  # above this count, items share one shape, which keeps collapsed sweeps fast
)


@dataclass(frozen=True, eq=False)
class PooledPrior:
    """A prior table that is ``user_prior + concentration × shape``.

    Attributes
    ----------
    user_prior : ndarray (size, 1 or K)
        The entries that the user specified, and 0 elsewhere.
    bounds : ndarray (blocks + 1,)
        The start of each block of parameters, followed by the end of the last.
    pooling : float
        The exponent of the pooled frequencies.
    concentration : float
        The factor on ``shape``.
    sampled : bool
        Whether samplers draw the concentration, with ``concentration`` as its initial value.
    limits : ndarray (2,)
        The logs of the lower and upper limits of the hyperprior.
    shape : ndarray (size, 1 or K)
        The table at a concentration of 1, with 0 where ``user_prior`` is specified.
    """

    user_prior: np.ndarray
    bounds: np.ndarray
    pooling: float
    concentration: float
    sampled: bool
    limits: np.ndarray
    shape: np.ndarray = field(default_factory=lambda: np.empty(0))

    def with_totals(self, totals: np.ndarray) -> Self:
        """Return the prior with the shape that the pooled frequencies ``totals`` give."""
        block_lengths = np.diff(self.bounds)
        block_count = len(block_lengths)
        if block_count > MAX_SEPARATELY_POOLED_ITEMS and np.ptp(block_lengths) == 0:
            totals = np.tile(totals.reshape(block_count, -1).mean(0), block_count)
        powers = (totals + 1.0) ** self.pooling
        block_means = np.add.reduceat(powers, self.bounds[:-1]) / block_lengths
        shape = powers / np.repeat(block_means, block_lengths)
        return replace(self, shape=shape[:, None] * (self.user_prior == 0))

    @property
    def table(self) -> np.ndarray:
        """The prior table at ``concentration``."""
        return self.user_prior + self.concentration * self.shape

    def declare_hyperprior(self) -> Any:
        """Declare the hyperprior in the current PyMC model; return the table, as a variable."""
        import pymc as pm

        log_concentration = pm.Uniform("log_concentration", *self.limits)
        concentration = pm.Deterministic("concentration", log_concentration.exp())
        return self.user_prior + concentration * self.shape


def compute_hyperprior_limits(
    totals: np.ndarray, bounds: np.ndarray, has_items: bool
) -> np.ndarray:
    """Return the logs of the lower and upper limits of the concentration's hyperprior.

    Words and rare answers bound the concentration themselves, since their prior is flatter than
    their frequencies. Balanced items do not. Under a prior more concentrated than the flat one,
    many equal clusters of them would be mistaken for one; under a much less concentrated one,
    sampling zeros would split a cluster.
    """
    if not has_items:
        return np.log([0.4 / bounds[-1], 1000])
    answer_count = totals.sum()
    non_modal_count = answer_count - np.maximum.reduceat(totals, bounds[:-1]).sum()
    if non_modal_count < 0.15 * answer_count:
        return np.log([0.2, 30])
    return np.log([0.7, 1.0])
