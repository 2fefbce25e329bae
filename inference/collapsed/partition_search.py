"""Local search over partitions of the rows of a conjugate mixture.

EM leaves each long row in its initial cluster, because the row's counts contribute to the
parameters that score it. A collapsed Gibbs sweep excludes a row's counts when it scores the row, so
every step here is built on such sweeps.
"""

from dataclasses import dataclass, replace

import numpy as np

from urnmix.inference.collapsed import block_moves, chain_state
from urnmix.inference.collapsed.transition_kernels import Chain
from urnmix.kernels.simd import WIDTH
from urnmix.models.families.conjugate import ConjugateFamily

_INITIAL_EFFECTIVE_TOKENS = 20  # a row's effective length in the first sweep of annealing
# Inverse temperatures, one per sweep.
_MIXING_SCHEDULE = (1.0, 1.0, 1.0, 3.0)
_GREEDY_SCHEDULE = (2.0, 4.0, 10.0, 100.0, 100.0)


@dataclass(frozen=True)
class PartitionSearch:
    """Initialization and local search steps for the labels of the observations ``patterns``."""

    family: ConjugateFamily
    weight_concentration: float
    k: int
    patterns: np.ndarray
    rng: np.random.Generator

    def run_sweeps(
        self, k: int, labels: np.ndarray, inverse_temperatures: tuple[float, ...] | np.ndarray
    ) -> Chain:
        """Start a chain at ``labels`` on ``k`` clusters, and sweep at each inverse temperature."""
        prior = chain_state.build_fixed_k_prior(k, self.weight_concentration)
        chain = chain_state.start_chain(self.family, prior, self.patterns, labels)
        chain_state.anneal_chain(chain, list(inverse_temperatures), self.rng)
        return chain

    def draw_random_labels(self, k: int) -> np.ndarray:
        """Return a uniformly random label in ``range(k)`` for each observation."""
        return self.rng.integers(k, size=len(self.patterns))

    def initialize_by_merging(self, sweeps: int = 12) -> Chain:
        """Start from random labels on more than ``k`` clusters, and merge until ``k`` remain."""
        initial_k = max(self.k + min(self.k, 100), WIDTH)
        chain = self.run_sweeps(initial_k, self.draw_random_labels(initial_k), np.ones(sweeps))
        intermediate_k = self.k + (initial_k - self.k) // 3
        labels = self.merge_clusters(chain, intermediate_k)
        chain = self.run_sweeps(intermediate_k, labels, np.ones(sweeps // 4))
        labels = self.merge_clusters(chain, self.k)
        return self.run_sweeps(self.k, labels, _MIXING_SCHEDULE[-(sweeps // 3) :])

    def initialize_by_annealing(self) -> Chain:
        """Anneal from random labels: the cheapest initialization that avoids EM's local optima."""
        design = self.family.design
        # Short rows carry little information, so they need more sweeps to separate.
        nonzeros_per_row = design.nnz / design.shape[0]
        sweeps = int(np.clip(240 / (nonzeros_per_row + 1), 8, 24))
        tokens_per_row = nonzeros_per_row * design.data[:100_000].mean() if nonzeros_per_row else 0
        initial_beta = _INITIAL_EFFECTIVE_TOKENS / max(tokens_per_row, _INITIAL_EFFECTIVE_TOKENS)
        inverse_temperatures = np.append(np.geomspace(initial_beta, 1, sweeps - 1), 1)
        return self.run_sweeps(self.k, self.draw_random_labels(self.k), inverse_temperatures)

    def merge_clusters(self, chain: Chain, k: int) -> np.ndarray:
        """Return the labels after greedily merging pairs of clusters until ``k`` remain."""
        return block_moves.merge_clusters(self.family, chain, k)

    def split_clusters(self, labels: np.ndarray, k: int, split_count: int) -> np.ndarray:
        """Return the labels after splitting ``split_count`` of the ``k`` clusters in two.

        Clusters are chosen with probability proportional to size. New labels start at ``k``.
        """
        sizes = np.bincount(labels, minlength=k) + 1e-9
        clusters = self.rng.choice(k, split_count, replace=False, p=sizes / sizes.sum())
        new_labels = labels.copy()
        for new_label, cluster in enumerate(clusters, k):
            members = np.flatnonzero(labels == cluster)
            if len(members) > 1:
                new_labels[members[self._partition_rows(members, 2, 6) == 1]] = new_label
        return new_labels

    def refine_partition(self, labels: np.ndarray, subcluster_count: int) -> np.ndarray:
        """Return a refinement of ``labels`` with up to ``subcluster_count`` parts per cluster."""
        refined_labels = labels.astype(np.int64) * subcluster_count
        for cluster in np.flatnonzero(np.bincount(labels) > 1):
            members = np.flatnonzero(labels == cluster)
            refined_labels[members] += self._partition_rows(members, subcluster_count, 3)
        return refined_labels

    def _partition_rows(self, rows: np.ndarray, k: int, sweeps: int) -> np.ndarray:
        subset_search = replace(self, k=k, patterns=self.patterns[rows])
        return subset_search.run_sweeps(
            k, subset_search.draw_random_labels(k), np.ones(sweeps)
        ).labels

    def resize_partition(self, labels: np.ndarray) -> Chain:
        """Split or merge the clusters of ``labels`` until there are ``k``, and then sweep."""
        k = int(labels.max()) + 1
        while k < self.k:
            split_count = min(k, self.k - k)
            labels = self.split_clusters(labels, k, split_count)
            k += split_count
        labels = self.merge_clusters(self.run_sweeps(k, labels, ()), self.k)
        return self.run_sweeps(self.k, labels, _MIXING_SCHEDULE)

    def compute_log_joint(self, chain: Chain) -> float:
        """Return the unnormalized log p(rows, labels) of ``chain``."""
        return chain_state.compute_log_joint(self.family, chain)

    def run_greedy_sweeps(self, labels: np.ndarray, sweeps: int = 5) -> Chain:
        """Run up to 5 low-temperature sweeps, which move rows to their most probable clusters."""
        return self.run_sweeps(self.k, labels, _GREEDY_SCHEDULE[-sweeps:])
