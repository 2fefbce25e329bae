"""Genetic operators on EM runs, for a family whose conjugate surrogate is only approximate.

The surrogate's partitions are near the family's optima, but the surrogate cannot rank them. Gumbel
noise on the scores lets a borderline row leave a cluster in which it stays only because it
contributes to that cluster's parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from urnmix.inference import genetic_search
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.em import initialization
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.genetic_search import Individual
from urnmix.inference.partitions import match_clusters

_INVERSE_TEMPERATURES = np.geomspace(0.2, 1, 30)
_SURROGATE_POPULATION_SIZE = 3


@dataclass
class EMCrossover:
    """A crossover operator whose individuals are `Optimum` objects, with the objective as fitness.

    ``search`` finds partitions under the surrogate, and ``run_em`` runs EM from given parameters.
    """

    bound_model: BoundMixture
    search: PartitionSearch
    run_em: Callable[[np.ndarray], Optimum]
    fitness_tolerance: float = 0.02

    def __post_init__(self) -> None:
        self.rng = self.search.rng

    def create_individual(self, index: int) -> Individual:
        """Return individual ``index`` of the initial population.

        Individual 0 starts from the surrogate's best partition. The others are annealed from
        cheaper partitions.
        """
        bound_model = self.bound_model
        search = self.search
        if index == 0:
            labels = genetic_search.run_genetic_search(
                PartitionCrossover(search, search), _SURROGATE_POPULATION_SIZE
            ).value
        else:
            labels = search.initialize_by_annealing().labels
        parameters = initialization.initialize_from_labels(bound_model, search.patterns, labels)
        if index > 0:
            for inverse_temperature in _INVERSE_TEMPERATURES:
                responsibilities = self._draw_responsibilities(
                    inverse_temperature * bound_model.compute_log_joint(parameters)
                )
                parameters = bound_model.m_step(
                    bound_model.compute_statistics(responsibilities), parameters, "map"
                )
        return self._optimize_individual(parameters)

    def cross_parents(self, first_parent: Optimum, second_parent: Optimum) -> Individual:
        """Run EM from the mean of the parents' log joints, after matching their clusters."""
        bound_model = self.bound_model
        first_scores = bound_model.compute_log_joint(first_parent.parameters)
        second_scores = bound_model.compute_log_joint(second_parent.parameters)
        overlap = (softmax(first_scores, 1).T * bound_model.counts) @ softmax(second_scores, 1)
        order = match_clusters(overlap)
        scores = (first_scores + second_scores[:, order]) / 2 * self.rng.uniform(0.3, 1)
        responsibilities = self._draw_responsibilities(scores)
        return self._optimize_individual(
            initialization.initialize_from_responsibilities(bound_model, responsibilities)
        )

    def run_local_search(self, individual: Individual) -> Individual:
        """Return ``individual`` unchanged, since it is already an optimum of EM."""
        return individual

    def _draw_responsibilities(self, scores: np.ndarray) -> np.ndarray:
        return softmax(scores + self.rng.gumbel(size=scores.shape), 1)

    def _optimize_individual(self, start: np.ndarray) -> Individual:
        run = self.run_em(start)
        return Individual(run.objective, run)
