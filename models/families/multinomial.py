"""The multinomial mixture: in cluster k, a token is word w with probability θ_kw.

Each document belongs to one cluster, and all its tokens are drawn from that cluster's θ_k.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import comb

from urnmix.kernels import block_arithmetic
from urnmix.kernels.row_simulation import draw_counts
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import Estimate, pseudo_count
from urnmix.models.priors import broadcast_by_cluster


class Multinomial(ConjugateFamily):
    """Counts with fixed row totals and a Dirichlet(a) prior; a is a number or table (words, K)."""

    has_implicit_first_level = False

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the PyMC model of the mixture, with ``rows`` observed."""
        import pymc as pm

        lengths = rows.sum(1)
        with pm.Model(coords=coords) as model:
            a = broadcast_by_cluster(self.declare_prior(), len(weight_prior))
            weights = pm.Dirichlet("weights", weight_prior, dims="cluster")
            components = pm.Dirichlet("components", a, dims=("cluster", "feature"))
            labels = pm.Categorical("labels", weights, dims="row")
            pm.Multinomial(
                "observed", lengths, components[labels], observed=rows, dims=("row", "feature")
            )
        return model

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, θ_kw = (n_kw + a) / Σ_w (n_kw + a).

        n_kw is the expected count of word w in cluster k.
        """
        return self.compute_log_proportions(statistics, pseudo_count(self.prior, estimate))

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a zero offset and log θ, since log p(x | k) = constant + Σ_w x_w log θ_kw.

        The design is therefore the count matrix itself.
        """
        return np.zeros_like(parameters[..., 0, :]), parameters

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor, as a function of ``model["components"]``."""
        return 0.0, model["components"].log().T

    def __init__(self, matrix: sparse.csr_array, concentration: ArrayLike) -> None:
        super().__init__(matrix, np.array([matrix.shape[1]]), concentration)

    def _set_rows(self, matrix: sparse.csr_array) -> None:
        super()._set_rows(matrix)
        self.design = matrix
        self.lengths, self.constant = block_arithmetic.compute_lengths_and_log_coefficients(
            matrix.indptr, matrix.data
        )

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows that have no tokens."""
        return self.lengths == 0

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of possible count vectors for each third of the longest row."""
        return count_outcomes_per_third(self.lengths[counts > 0].max(initial=0), self.size)

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the lengths of ``matrix[rows]``."""
        return draw_counts(np.exp(parameters), self.lengths[rows], labels, rng, None)


def count_outcomes_per_third(length: int, word_count: int) -> np.ndarray:
    """Return the number of possible count vectors, up to 1e12, for each third of a row's tokens."""
    token_counts = (length + np.arange(3)) // 3
    return np.minimum(comb(word_count + token_counts - 1, token_counts), 1e12)
