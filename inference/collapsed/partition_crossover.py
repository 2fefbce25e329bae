"""Initialization, crossover and local search on partitions, for `genetic_search`."""

from dataclasses import dataclass, field

import numpy as np

from urnmix.inference.collapsed import chain_state
from urnmix.inference.collapsed.block_moves import find_movable_cells, move_cells
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.collapsed.transition_kernels import Chain
from urnmix.inference.genetic_search import Individual
from urnmix.inference.partitions import build_contingency_table, compute_max_jaccard, match_clusters

_MAX_MODES = 12
_SUBCLUSTER_COUNTS = (4, 8, 16, 24)  # choices for the number of subclusters per cluster
_MAX_TOTAL_SUBCLUSTERS = 200  # over all clusters, but never below the smallest choice per cluster
_SUBCLUSTER_MOVE_K = 8  # a child gets subcluster moves with probability min(1, this / K)
_REFINEMENT_PROBABILITY = 0.2  # probability of computing a new refinement into subclusters


@dataclass
class PartitionCrossover:
    """A crossover operator whose individuals are label vectors, with the log joint as fitness.

    Attributes
    ----------
    initializer : PartitionSearch
        Creates the initial population and the subclusters.
    evaluator : PartitionSearch
        Computes the fitness, and runs crossover and local search.
    always_anneal : bool
        Whether the first individual also uses the cheaper initialization by annealing.
    fitness_tolerance : float
        Fitness difference, in nats, below which two searches have the same optimum.
    fitness_window : float
        Maximum fitness deficit, in nats, of a partition that is stored as an alternative mode.
    alternative_modes : dict
        The near-optimal partitions that were visited, keyed by fitness.
    refinements : list of ndarray
        Cached partitions of the rows into subclusters.
    """

    initializer: PartitionSearch
    evaluator: PartitionSearch
    always_anneal: bool = False
    fitness_tolerance: float = 3.0
    fitness_window: float = 25.0
    alternative_modes: dict[float, np.ndarray] = field(default_factory=dict)
    refinements: list[np.ndarray] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rng = self.evaluator.rng

    def create_individual(self, index: int) -> Individual:
        """Return individual ``index`` of the initial population."""
        if index or self.always_anneal:
            chain = self.initializer.initialize_by_annealing()
        else:
            chain = self.initializer.initialize_by_merging()
        return self._evaluate_chain(self.evaluator.run_greedy_sweeps(chain.labels, sweeps=2))

    def cross_parents(self, first_parent: np.ndarray, second_parent: np.ndarray) -> Individual:
        """Return a child of two partitions.

        Adds to ``first_parent`` some clusters of ``second_parent`` that it lacks, and then merges
        the same number of pairs of clusters.
        """
        evaluator, k = self.evaluator, self.evaluator.k
        parents = first_parent, second_parent
        labels = first_parent
        distances = np.nan_to_num(
            1 - compute_max_jaccard(build_contingency_table(second_parent, first_parent, k))
        )
        added_count = min(
            int(self.rng.integers(max(k // 5, 3) + 1)), int(np.count_nonzero(distances))
        )
        if added_count:
            probabilities = distances / distances.sum()
            added_clusters = self.rng.choice(k, added_count, replace=False, p=probabilities)
            new_labels = np.full(k, -1)
            new_labels[added_clusters] = k + np.arange(added_count)
            labels = np.where(
                new_labels[second_parent] < 0, first_parent, new_labels[second_parent]
            )
            expanded_chain = evaluator.run_sweeps(k + added_count, labels, ())
            labels = evaluator.merge_clusters(self._refine_child(expanded_chain, parents, [1.0]), k)
        child = self._refine_child(evaluator.run_sweeps(k, labels, ()), parents, [1.0, 100.0])
        individual = self._evaluate_chain(child)
        if self.rng.random() * k < _SUBCLUSTER_MOVE_K and self._move_subclusters(child):
            refined = self._evaluate_chain(child)
            if refined.fitness > individual.fitness:
                return refined
        return individual

    def run_local_search(self, individual: Individual) -> Individual:
        """Return ``individual`` after greedy sweeps, unless they decrease its fitness."""
        refined = self._evaluate_chain(self.evaluator.run_greedy_sweeps(individual.value, sweeps=2))
        return refined if refined.fitness >= individual.fitness else individual

    def find_modes(self) -> list[np.ndarray]:
        """Return the best visited partition and distinct alternatives, with aligned labels."""
        unique_modes: dict[bytes, np.ndarray] = {}
        for fitness in sorted(self.alternative_modes, reverse=True)[: 10 * _MAX_MODES]:
            labels = self.evaluator.run_greedy_sweeps(
                self.alternative_modes[fitness], sweeps=2
            ).labels
            order = match_clusters(
                build_contingency_table(
                    labels, self.alternative_modes[max(self.alternative_modes)], self.evaluator.k
                )
            )
            unique_modes[order[labels].tobytes()] = order[labels]
            if len(unique_modes) == _MAX_MODES:
                break
        return list(unique_modes.values())

    def _evaluate_chain(self, chain: Chain) -> Individual:
        """Return the state of ``chain`` as an individual, and update the alternative modes."""
        individual = Individual(self.evaluator.compute_log_joint(chain), chain.labels.copy())
        self.alternative_modes[round(individual.fitness, 3)] = individual.value
        min_fitness = max(self.alternative_modes) - self.fitness_window
        for fitness in list(self.alternative_modes):
            if fitness < min_fitness:
                del self.alternative_modes[fitness]
        return individual

    def _move_subclusters(self, chain: Chain) -> bool:
        """Move subclusters between clusters; return whether any label changed.

        With a small K, intersecting the parents' clusters alone gives too few cells.
        """
        if not self.refinements or self.rng.random() < _REFINEMENT_PROBABILITY:
            max_count = max(_MAX_TOTAL_SUBCLUSTERS // self.evaluator.k, _SUBCLUSTER_COUNTS[0])
            subcluster_count = min(int(self.rng.choice(_SUBCLUSTER_COUNTS)), max_count)
            self.refinements.append(
                self.initializer.refine_partition(chain.labels, subcluster_count)
            )
        old_labels = chain.labels.copy()
        refinement = self.refinements[self.rng.integers(len(self.refinements))]
        move_cells(self.evaluator.family, chain, find_movable_cells(old_labels, [refinement]))
        has_changed = bool((chain.labels != old_labels).any())
        if has_changed:
            chain_state.anneal_chain(chain, [1.0, 100.0], self.rng)
        return has_changed

    def _refine_child(
        self, chain: Chain, parents: tuple[np.ndarray, ...], inverse_temperatures: list[float]
    ) -> Chain:
        """Move the cells that a parent assigns differently, and then sweep over their rows."""
        cells = find_movable_cells(chain.labels, parents)
        move_cells(self.evaluator.family, chain, cells)
        chain_state.anneal_chain(chain, inverse_temperatures, self.rng, np.flatnonzero(cells >= 0))
        return chain
