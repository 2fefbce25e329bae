"""Families in which a cluster is a set of Dirichlet-distributed probability vectors.

Each vector is called a block. A multinomial has one block, the vocabulary. A table of items has
one block for each item.
"""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import gammaln

from urnmix.kernels.row_simulation import draw_counts
from urnmix.models.blocks import Blocks
from urnmix.models.family import (
    SMALLEST,
    BatchFloat,
    Estimate,
    Family,
    log_gamma_draws,
    pseudo_count,
)
from urnmix.models.priors import as_prior_table


class ConjugateFamily(Family):
    """A family whose parameters are log probabilities that sum to 1 within each block.

    Attributes
    ----------
    bounds : ndarray (blocks + 1,)
        Block b consists of the parameters ``bounds[b]:bounds[b + 1]``.
    block : ndarray (size,)
        The block index of each parameter.
    block_prior : ndarray (blocks, 1 or K)
        The sum of ``prior`` over each block.
    """

    # Whether the design omits the first level of each block; see `ItemFamily`.
    has_implicit_first_level: bool
    # The matrix (size + 1, size) from parameters to the coefficients and the offset of `natural`.
    # It is None if the coefficients are the parameters.
    contrasts: np.ndarray | sparse.csr_array | None = None
    supports_batches = True
    has_conditional = True

    def __init__(self, matrix: sparse.csr_array, block_sizes: np.ndarray, prior: ArrayLike) -> None:
        self.blocks = Blocks(block_sizes)
        self.bounds, self.block = self.blocks.bounds, self.blocks.index
        self.size = len(self.block)
        # The constant in the Jacobian of PyMC's simplex transform.
        self.log_jacobian = float(np.log(block_sizes).sum())
        self._set_prior(prior)
        self._set_rows(matrix)

    def _set_prior(self, prior: ArrayLike) -> None:
        self.prior = as_prior_table(prior, self.size)
        self.block_prior = np.add.reduceat(self.prior, self.bounds[:-1])
        total = gammaln(self.block_prior).sum() - gammaln(self.prior).sum()
        self._log_normalizer = total / self.prior.shape[1]

    def _set_rows(self, matrix: sparse.csr_array) -> None:
        self.matrix = matrix
        self.row_cache: dict[str, Any] = {}  # values that inference computes from the rows

    def rebind(self, matrix: sparse.csr_array) -> Self:
        """Return the same family and prior on other rows."""
        family = copy.copy(self)
        family._set_rows(matrix)
        return family

    def with_prior(self, prior: ArrayLike) -> Self:
        """Return the same rows under ``prior``, which is a table or one number."""
        family = copy.copy(self)
        family._set_prior(prior)
        family.pooled = None
        return family

    def compute_pooled_totals(self, counts: np.ndarray) -> np.ndarray:
        """Return the total count of each word or level, if row i occurs ``counts[i]`` times."""
        return self.count_levels((counts @ self.design)[:, None], np.array([counts.sum()]))[:, 0]

    def compute_concentration_gradient(
        self, parameters: np.ndarray, shape: np.ndarray
    ) -> np.ndarray:
        """Return the change in `gradient` when ``shape`` is added to the prior."""
        return self.blocks.compute_residuals(shape, parameters)

    @property
    def n_free(self) -> int:
        """The number of free parameters in one cluster: each block has one constraint."""
        return self.size - len(self.block_prior)

    def get_conjugate_surrogate(self) -> Self:
        """Return this family, with its prior averaged over the clusters."""
        return self if self.prior.shape[1] == 1 else self.with_prior(self.prior.mean(1))

    def count_levels(self, statistics: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the count of each word or level in each cluster, with shape (..., size, K)."""
        return statistics

    def compute_log_proportions(self, counts: np.ndarray, pseudocounts: np.ndarray) -> np.ndarray:
        """Return log [(count + pseudocount) / Σ (count + pseudocount)] within each block."""
        smoothed_counts = counts + pseudocounts
        np.maximum(smoothed_counts, SMALLEST, out=smoothed_counts)
        return self.blocks.compute_log_proportions(smoothed_counts)

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the Dirichlet log density, which includes the Jacobian for "map"."""
        constant = self._log_normalizer
        if estimate == "map":
            constant = constant + self.log_jacobian
        exponents = pseudo_count(self.prior, estimate)
        log_kernel = np.einsum("...sk,sk->...", parameters, exponents)
        return log_kernel + parameters.shape[-1] * constant

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the log posterior with respect to the logits."""
        counts = self.count_levels(statistics, sizes)
        return self.blocks.compute_residuals(counts + self.prior, parameters)

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Return the log-softmax of ``raw`` within each block."""
        return self.blocks.compute_log_softmax(raw)

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the most probable level of each block in each cluster as the reference.

        It is the most precisely estimated, so log-odds against it have the lowest correlation.
        """
        order = np.lexsort((-parameters, np.broadcast_to(self.block[:, None], parameters.shape)), 0)
        reference_mask = np.zeros(parameters.shape, bool)
        np.put_along_axis(reference_mask, order[self.bounds[:-1]], True, axis=0)
        return reference_mask

    def draw_posterior(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw parameters from their Dirichlet posterior, given the ``counts`` of the levels.

        ``counts`` has shape (size, K), or (size, draws × K) for several draws at once.
        """
        concentrations = counts.reshape(self.size, -1, self.prior.shape[1]) + self.prior[:, None]
        return self.normalize_parameters(log_gamma_draws(concentrations.reshape(counts.shape), rng))

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw the parameters from their Dirichlet posterior, given the labels."""
        return self.draw_posterior(self.count_levels(statistics, sizes), rng)

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the parameters of ``k`` clusters from the prior."""
        return self.draw_posterior(np.zeros((self.size, k)), rng)


def draw_documents(
    components: np.ndarray,
    topic_proportions: np.ndarray,
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> sparse.csr_array:
    """Draw word counts from ``topic_proportions`` (documents, K) and ``components`` (K, words)."""
    token_counts = rng.multinomial(lengths, topic_proportions)
    document, topic = np.nonzero(token_counts)
    counts_by_pair = draw_counts(components.T, token_counts[document, topic], topic, rng, None)
    # Sum the (document, topic) pairs of each document.
    entries = np.ones(len(topic), np.int32), (document, np.arange(len(topic)))
    return sparse.csr_array(entries, (len(topic_proportions), len(topic))) @ counts_by_pair
