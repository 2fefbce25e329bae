"""A genetic algorithm with a pluggable crossover operator and a final local search.

Two poor solutions usually have errors in different clusters, so their child can be fitter than
both. Good clusters propagate through the population until it converges, which ends the search:
immediately on easy data, and after more generations on hard data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from urnmix.inference.parallel import executor, progress
from urnmix.inference.parallel.progress import ProgressCallback, ignore_progress

_DUPLICATE_TOLERANCE = 0.01  # fitness difference, in nats, within which individuals are duplicates
_MIN_IMPROVEMENT = 0.1  # fitness gain, in nats, that resets the stall count
_STALL_LIMIT = 6  # consecutive children without improvement; raised to the population size
_SURVIVAL_RATE = 0.85  # fraction of the population that is selected for the next generation
_MIN_SURVIVORS = 4
_MAX_GENERATIONS = 12
_EARLY_STOP_SIZE = 3  # initialization stops if this many first individuals are all duplicates


class Individual(NamedTuple):
    """The fitness, in nats, of the candidate solution ``value``."""

    fitness: float
    value: Any


class CrossoverOperator(Protocol):
    """The operators that create the individuals of one population, using a dedicated ``rng``."""

    rng: np.random.Generator
    fitness_tolerance: (
        float  # fitness difference, in nats, below which two searches have the same optimum
    )

    def create_individual(self, index: int, /) -> Individual:
        """Return individual ``index`` of the initial population."""

    def cross_parents(self, first_parent: Any, second_parent: Any, /) -> Individual:
        """Return a child of two solutions."""

    def run_local_search(self, individual: Individual, /) -> Individual:
        """Return ``individual`` after local search."""


def run_genetic_search(
    crossover_operator: CrossoverOperator,
    population_size: int,
    advance: ProgressCallback = ignore_progress,
) -> Individual:
    """Evolve a population of up to ``population_size``, and return its fittest individual."""
    population: list[Individual] = []
    for index in range(population_size):
        if index == _EARLY_STOP_SIZE and len(population) <= 1:
            break
        population = _deduplicate_population(
            [*population, crossover_operator.create_individual(index)]
        )
    return _run_generations(crossover_operator, population, advance)


def run_independent_searches(
    build_operator: Callable[[np.random.Generator], CrossoverOperator],
    population_size: int,
    search_count: int,
    max_rounds: int,
    rng: np.random.Generator,
    title: str,
) -> list[Individual]:
    """Run rounds of ``search_count`` independent searches until two reach the best optimum.

    Stops after at most ``max_rounds``. Returns the best individual of each search, as ranked and
    improved by `combine_search_results`. ``title`` labels the progress bar.
    """
    best_individuals: list[Individual] = []
    for _ in range(max_rounds):
        with progress.track_stage(title, search_count * _MAX_GENERATIONS) as advance:
            best_individuals += executor.parallel_map(
                lambda search_rng: run_genetic_search(
                    build_operator(search_rng), population_size, advance
                ),
                rng.spawn(search_count),
                remote=True,
            )
        crossover_operator = build_operator(rng)
        best_individuals = combine_search_results(crossover_operator, best_individuals)
        if (
            len(best_individuals) > 1
            and best_individuals[1].fitness
            > best_individuals[0].fitness - crossover_operator.fitness_tolerance
        ):
            break
    return best_individuals


def combine_search_results(
    crossover_operator: CrossoverOperator, individuals: list[Individual]
) -> list[Individual]:
    """Sort ``individuals`` by fitness, and replace the best by the result of evolving them all.

    The others are unchanged, so they remain independent of the best.
    """
    ranked = _sort_by_fitness(individuals)
    population = _deduplicate_population(ranked)
    if len(population) > 1:
        ranked[0] = _run_generations(crossover_operator, population)
    return ranked


def _run_generations(
    crossover_operator: CrossoverOperator,
    population: list[Individual],
    advance: ProgressCallback = ignore_progress,
) -> Individual:
    """Evolve ``population``, and return its fittest individual after local search.

    Parents are paired at random. A child replaces its first parent if it is fitter.
    """
    stall_count = 0
    for _ in range(_MAX_GENERATIONS):
        if len(population) > 1 and stall_count < max(_STALL_LIMIT, len(population)):
            order = crossover_operator.rng.permutation(len(population))
            next_generation = []
            for parent_index, mate_index in zip(order, np.roll(order, 1)):
                parent: Individual = population[parent_index]
                mate: Individual = population[mate_index]
                child = crossover_operator.cross_parents(parent.value, mate.value)
                if child.fitness > parent.fitness + _MIN_IMPROVEMENT:
                    stall_count = 0
                else:
                    stall_count += 1
                next_generation.append(child if child.fitness > parent.fitness else parent)
            survivor_count = max(int(_SURVIVAL_RATE * len(population)), _MIN_SURVIVORS)
            population = _deduplicate_population(next_generation)[:survivor_count]
        advance(1)
    return crossover_operator.run_local_search(population[0])


def _sort_by_fitness(individuals: list[Individual]) -> list[Individual]:
    """Return ``individuals`` in order of decreasing fitness."""
    return sorted(individuals, key=lambda individual: -individual.fitness)


def _deduplicate_population(population: list[Individual]) -> list[Individual]:
    """Sort by fitness, and drop individuals within `_DUPLICATE_TOLERANCE` of their predecessor."""
    ranked = _sort_by_fitness(population)
    return [
        individual
        for index, individual in enumerate(ranked)
        if index == 0 or individual.fitness < ranked[index - 1].fitness - _DUPLICATE_TOLERANCE
    ]
