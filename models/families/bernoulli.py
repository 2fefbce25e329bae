"""The Bernoulli mixture: in cluster k, binary item j is 1 with probability φ_kj.

Each row belongs to one cluster, and its items are independent given that cluster.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from urnmix.models.families.items import ItemFamily
from urnmix.models.family import Estimate, pseudo_count
from urnmix.models.priors import as_prior_table

# These bounds keep both log φ and log(1 − φ) finite after rounding.
_PROBABILITY_RANGE = 1e-300, 1 - 2**-53


class Bernoulli(ItemFamily):
    """Binary items with Beta(a, b) priors. ``a`` and ``b`` are numbers, or tables (items, K).

    The parameters store each item as two levels, log(1 − φ) and log φ. Users see only φ.
    """

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the PyMC model of the mixture, with ``rows`` observed."""
        import pymc as pm

        is_observed = rows >= 0
        with pm.Model(coords=coords) as model:
            prior = self.declare_prior()
            a, b = prior[1::2].T, prior[0::2].T
            weights = pm.Dirichlet("weights", weight_prior, dims="cluster")
            components = pm.Beta("components", a, b, dims=("cluster", "feature"))
            labels = pm.Categorical("labels", weights, dims="row")
            probabilities = components[labels]
            if is_observed.all():
                pm.Bernoulli("observed", probabilities, observed=rows, dims=("row", "feature"))
            else:  # missing values do not enter the likelihood
                pm.Bernoulli("observed", probabilities[is_observed], observed=rows[is_observed])
        return model

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, φ_kj = (ones + a) / (ones + zeros + a + b).

        Ones and zeros are the expected counts of item j's two values in cluster k.
        """
        zeros_and_ones = self.count_levels(statistics, sizes)
        return self.compute_log_proportions(zeros_and_ones, pseudo_count(self.prior, estimate))

    def __init__(self, matrix: sparse.csr_array, a: ArrayLike, b: ArrayLike) -> None:
        item_count = matrix.shape[1]
        level_priors = np.broadcast_arrays(
            as_prior_table(b, item_count), as_prior_table(a, item_count)
        )
        prior = np.stack(level_priors, 1).reshape(2 * item_count, -1)
        super().__init__(matrix, np.full(item_count, 2), prior)
        self.log_jacobian = 0.0  # PyMC's log-odds transform has no constant

    def count_occurrences(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the indicators of the ones (rows, items), and the column index of each item."""
        return (self.matrix > 0).astype(np.int32), np.arange(self.matrix.shape[1])

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return φ as ``components``, with shape (..., K, items)."""
        probabilities = np.clip(np.exp(parameters[..., 1::2, :]), *_PROBABILITY_RANGE)
        return {"components": probabilities.swapaxes(-1, -2)}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        probabilities = np.clip(variables["components"], *_PROBABILITY_RANGE)
        log_probabilities = np.stack([np.log1p(-probabilities), np.log(probabilities)], -1)
        return log_probabilities.reshape(*probabilities.shape[:-1], -1).swapaxes(-1, -2)

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor, as a function of ``model["components"]``."""
        import pytensor.tensor as pt

        probabilities = model["components"].T
        log_probabilities = pt.stack([pt.log1p(-probabilities), pt.log(probabilities)], axis=1)
        return self._build_symbolic_contrasts(log_probabilities.reshape((self.size, -1)))
