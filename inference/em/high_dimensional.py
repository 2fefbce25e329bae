"""The search for high-dimensional data: a genetic algorithm on partitions, followed by EM."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import xlogy

from urnmix.inference import genetic_search
from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture, estimate_sweep_cost
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.em import initialization
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.em_crossover import EMCrossover
from urnmix.inference.em.options import MIN_THREADED_COST, Effort, EMOptions
from urnmix.inference.em.split_merge import run_split_merge
from urnmix.inference.parallel import executor
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import Estimate, pseudo_count

_MAX_POPULATION_COST = 4_000_000  # sweep cost up to which the population has its maximum size
_MAX_ROUNDS_COST = 600_000  # sweep cost up to which the maximum number of rounds is allowed
_CALL_OVERHEAD = 150_000  # cost of the function calls around one sweep


def search_populations(
    bound_model: BoundMixture, options: EMOptions, rng: np.random.Generator
) -> list[Optimum]:
    """Return an EM run from the best individual of each independent genetic search."""
    base_search = build_partition_search(bound_model, rng)
    effort = options.effort
    population_size = choose_population_size(base_search, effort.population_size_range)
    # The collapsed posterior is smoother, so it generates the initial population, while an
    # approximation of the EM objective is the fitness.
    fitness_family = base_search.family
    if fitness_family is bound_model.family:
        fitness_family = _build_em_approximation(fitness_family, options.estimate)
    run_em = partial(options.run_em, bound_model, loose_tolerance=True)
    uses_em_crossover = (
        not isinstance(bound_model.family, ConjugateFamily)
        and bound_model.e_step_cost < 10 * MIN_THREADED_COST
    )
    if uses_em_crossover:
        population_size = min(population_size, effort.population_size_range[0] + 1)

    def build_operator(search_rng: np.random.Generator) -> genetic_search.CrossoverOperator:
        search = replace(base_search, rng=search_rng)
        if uses_em_crossover and population_size > 1:
            return EMCrossover(bound_model, search, run_em)
        return PartitionCrossover(
            search,
            replace(search, family=fitness_family),
            effort.always_anneal and population_size < 2,
        )

    def optimize_individual(individual: genetic_search.Individual) -> Optimum:
        if isinstance(individual.value, Optimum):
            return individual.value
        return run_em(
            initialization.initialize_from_labels(
                bound_model, base_search.patterns, individual.value
            )
        )

    max_rounds = choose_max_rounds(base_search, effort)
    title = f"Searching for the best mode, K={bound_model.k}"
    best_individuals = genetic_search.run_independent_searches(
        build_operator, population_size, effort.searches, max_rounds, rng, title
    )
    runs = executor.parallel_map(optimize_individual, best_individuals)
    # An approximate surrogate cannot rank the modes, so continue the search with EM if it is cheap.
    if (
        not isinstance(bound_model, ConjugateMixture)
        and bound_model.e_step_cost < 10 * MIN_THREADED_COST
    ):
        run_split_merge(bound_model, runs, options, rng)
    return runs


def build_partition_search(bound_model: BoundMixture, rng: np.random.Generator) -> PartitionSearch:
    """Return a search over the partitions of a mixture whose family has a conjugate surrogate."""
    concentration = float(bound_model.mixing.prior.mean())
    row_indices = initialization.sample_search_observations(bound_model, rng)
    return PartitionSearch(
        bound_model.family.get_conjugate_surrogate(), concentration, bound_model.k, row_indices, rng
    )


def choose_population_size(search: PartitionSearch, size_range: tuple[int, int]) -> int:
    """Return the largest population size within ``size_range`` that fits a fixed budget."""
    return int(
        np.clip(
            _MAX_POPULATION_COST * size_range[1] // estimate_individual_cost(search), *size_range
        )
    )


def choose_max_rounds(search: PartitionSearch, effort: Effort) -> int:
    """Return the number of rounds, up to the limit of ``effort``, that fits a fixed budget."""
    return int(
        np.clip(
            _MAX_ROUNDS_COST * effort.max_rounds // estimate_individual_cost(search),
            1,
            effort.max_rounds,
        )
    )


def estimate_individual_cost(search: PartitionSearch) -> int:
    """Return the cost of one sweep over an individual, including the call overhead.

    In an item family, a subcluster has a count for every level, so moving one costs more.
    """
    sweep_cost = estimate_sweep_cost(search.family, search.patterns, search.k)
    return sweep_cost * (3 if search.family.has_implicit_first_level else 1) + _CALL_OVERHEAD


def _build_em_approximation(family: ConjugateFamily, estimate: Estimate) -> ConjugateFamily:
    """Return a copy of ``family`` whose marginal likelihood approximates the EM objective.

    With pseudo-count p, a count c adds f(c) = (c + p) log(c + p) to that objective, which by
    Stirling's formula is about log Γ(c + p + ½). The shift is made exact for a first count.
    """
    approximation = copy.copy(family)
    pseudo_counts = pseudo_count(family.prior, estimate)
    approximation.prior = np.exp(
        xlogy(pseudo_counts + 1, pseudo_counts + 1) - xlogy(pseudo_counts, pseudo_counts) - 1
    )
    approximation.block_prior = np.add.reduceat(pseudo_counts, family.bounds[:-1]) + 0.5
    return approximation
