"""The latent class model: in cluster k, item j takes level l with probability φ_kjl."""

from typing import Any

import numpy as np
from scipy import sparse

from urnmix.models.families.factor import Factor
from urnmix.models.families.items import ItemFamily
from urnmix.models.family import Estimate, pseudo_count
from urnmix.models.priors import broadcast_by_cluster


class Categorical(ItemFamily, Factor):
    """Items with any number of levels. ``components`` concatenates the levels of all items."""

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the PyMC model of the mixture, with ``rows`` observed."""
        import pymc as pm

        row, item = np.nonzero(rows >= 0)  # missing values do not enter the likelihood
        with pm.Model(coords=coords) as model:
            weights = pm.Dirichlet("weights", weight_prior, dims="cluster")
            probabilities = self._declare_item_dirichlets(len(weight_prior))
            components = pm.Deterministic("components", probabilities, dims=("cluster", "feature"))
            labels = pm.Categorical("labels", weights, dims="row")
            by_item = self._reshape_by_item(components)  # (cluster, item, level)
            pm.Categorical("observed", p=by_item[labels[row], item], observed=rows[row, item])
        return model

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, φ_kjl = (n_kjl + a) / Σ_l (n_kjl + a).

        n_kjl is the expected count of level l of item j in cluster k.
        """
        counts = self.count_levels(statistics, sizes)
        return self.compute_log_proportions(counts, pseudo_count(self.prior, estimate))

    def _declare_item_dirichlets(self, k: int) -> Any:
        """Declare a Dirichlet prior for each item, and return the probabilities (K, levels).

        Items with the same number of levels share one variable, which keeps the graph small.
        """
        import pymc as pm

        levels_per_item = np.diff(self.bounds)
        prior = self.declare_prior()
        variables = []
        columns = []
        for level_count in np.unique(levels_per_item):
            first_levels = self.bounds[:-1][levels_per_item == level_count, None]
            level_indices = first_levels + np.arange(level_count)
            concentration = broadcast_by_cluster(prior, k)[:, level_indices]
            if level_count > 1:
                name = f"items_with_{level_count}_levels"
                probabilities = pm.Dirichlet(name, concentration, shape=(k, *level_indices.shape))
            else:
                probabilities = concentration**0  # a single level has probability 1
            variables.append(probabilities.reshape((k, -1)))
            columns.append(level_indices.ravel())
        return pm.math.concatenate(variables, axis=1)[:, np.argsort(np.concatenate(columns))]

    def _reshape_by_item(self, components: Any) -> Any:
        """Return ``components`` with shape (K, items, maximum level count), padded with zeros."""
        levels_per_item = np.diff(self.bounds)
        levels = np.arange(levels_per_item.max())
        level_exists = levels < levels_per_item[:, None]
        return components[:, (self.bounds[:-1, None] + levels) * level_exists] * level_exists

    def declare_part(self, k: int) -> tuple[Any, dict[str, Any]]:
        """Declare the prior. Return log φ (levels, K) and the named variables."""
        probabilities = self._declare_item_dirichlets(k)
        return probabilities.log().T, {"components": probabilities}

    def declare_part_likelihood(
        self, variables: dict[str, Any], labels: Any, rows: np.ndarray
    ) -> None:
        """Declare the values in ``rows`` that are not missing as observed."""
        import pymc as pm

        row, item = np.nonzero(rows >= 0)
        probabilities = self._reshape_by_item(variables["components"])[labels[row], item]
        pm.Categorical("observed", p=probabilities, observed=rows[row, item].astype(int))

    def build_symbolic_part(self, log_probabilities: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""
        return self._build_symbolic_contrasts(log_probabilities)

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor, as a function of ``model["components"]``."""
        return self._build_symbolic_contrasts(model["components"].log().T)

    def count_occurrences(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the one-hot encoding (rows, levels), and the item index of each level."""
        codes = self.matrix.toarray()
        row, item = np.nonzero(codes >= 0)
        coordinates = row, self.bounds[item] + codes[row, item]
        return sparse.csr_array((np.ones(len(row)), coordinates), self.design.shape), self.block
