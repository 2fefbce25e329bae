"""Poisson items, as a factor of a product family: λ_kj ~ Gamma(shape, rate).

The default prior has shape 1 and the item's mean over all rows as its mean.
"""

import copy
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from urnmix.models.families.factor import Factor
from urnmix.models.family import SMALLEST, BatchFloat, Estimate, log_gamma_draws, pseudo_count


class Poisson(Factor):
    """Count items. The parameters are log λ. ``matrix`` has -1 for a missing count.

    Parameters
    ----------
    means : ndarray (items,)
        The mean of each item over all rows.
    user_prior : ndarray (2, items, 1 or K), optional
        Shapes and rates, with NaN where the default applies.
    """

    supports_batches = True
    has_conditional = True

    def declare_part(self, k: int) -> tuple[Any, dict[str, Any]]:
        """Declare the prior. Return log λ (items, K) and the named variables."""
        import pymc as pm

        rates = pm.Gamma("rates", self.prior.T, self.prior_rate.T, shape=(k, self.size))
        return rates.log().T, {"components": rates}

    def declare_part_likelihood(
        self, variables: dict[str, Any], labels: Any, rows: np.ndarray
    ) -> None:
        """Declare the counts that are not missing as observed."""
        import pymc as pm

        row, item = np.nonzero(rows >= 0)
        rates = variables["components"][labels[row], item]
        pm.Poisson("observed_counts", rates, observed=rows[row, item])

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, λ_kj = (total count + shape) / (observed rows + rate).

        The total count and the number of observed rows are those of item j in cluster k.
        """
        totals, missing_counts = statistics[..., : self.size, :], statistics[..., self.size :, :]
        exposure = np.maximum(sizes[..., None, :] - missing_counts, 1e-12)
        if estimate != "ml":
            exposure = exposure + self.prior_rate
        rates = (totals + pseudo_count(self.prior, estimate)) / exposure
        return np.log(np.maximum(rates, SMALLEST))

    def __init__(
        self, matrix: sparse.csr_array, means: np.ndarray, user_prior: np.ndarray | None = None
    ) -> None:
        self.size = len(means)
        self.means = np.reshape(means, (-1, 1))
        shape, rate = np.full((2, 1, 1), np.nan) if user_prior is None else user_prior
        self.prior = np.where(np.isnan(shape), np.ones_like(self.means), shape)
        self.prior_rate = np.where(np.isnan(rate), 1 / self.means, rate)
        self._set_rows(matrix)

    def _set_rows(self, matrix: sparse.csr_array) -> None:
        cells = matrix.toarray()
        self.matrix = matrix
        self.design = sparse.csr_array(np.hstack([np.maximum(cells, 0), cells < 0]))
        self.constant = -gammaln(np.maximum(cells, 0) + 1.0).sum(1)

    def rebind(self, matrix: sparse.csr_array) -> Self:
        """Return the same family and prior on other rows."""
        family = copy.copy(self)
        family._set_rows(matrix)
        return family

    def with_default_prior(self) -> Poisson:
        """Return the same rows under the default prior."""
        return Poisson(self.matrix, self.means)

    @property
    def prior_tables(self) -> list[np.ndarray]:
        """The shapes and the rates."""
        return [self.prior, self.prior_rate]

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms of x log λ − λ, in which a missing count cancels its λ."""
        rates = np.exp(parameters)
        return -rates.sum(-2), np.concatenate([parameters, rates], -2)

    def build_symbolic_part(self, log_rates: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""
        import pytensor.tensor as pt

        return -log_rates.exp().sum(0), pt.concatenate([log_rates, log_rates.exp()])

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the Gamma log density."""
        exponent = pseudo_count(self.prior, estimate)
        kernel = exponent * parameters - np.exp(parameters) * self.prior_rate
        return (kernel + self.prior * np.log(self.prior_rate) - gammaln(self.prior)).sum((-2, -1))

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the log posterior in log λ."""
        totals, missing_counts = statistics[: self.size], statistics[self.size :]
        return totals + self.prior - np.exp(parameters) * (sizes - missing_counts + self.prior_rate)

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw log λ from its Gamma posterior, given the labels."""
        totals, missing_counts = statistics[: self.size], statistics[self.size :]
        exposure = np.maximum(sizes - missing_counts, 0) + self.prior_rate
        return log_gamma_draws(totals + self.prior, rng) - np.log(exposure)

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw log λ from the prior."""
        shape = np.broadcast_to(self.prior, (self.size, k))
        return log_gamma_draws(shape, rng) - np.log(self.prior_rate)

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the missing cells of ``matrix[rows]``."""
        counts = np.minimum(rng.poisson(np.exp(parameters).T[labels]), 2**31 - 1)
        return sparse.csr_array(np.where(self.matrix[rows].toarray() < 0, -1, counts))

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return a large number of possible values for each item."""
        return np.full(self.size, 1e6)
