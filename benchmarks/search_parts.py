"""What each part of the search for optima contributes: fits with that part switched off."""

import warnings
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd

import urnmix as um
from benchmarks import datasets
from urnmix.inference import genetic_search
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.em import (
    group_effects_search,
    high_dimensional,
    multistart,
    split_merge,
)

_SEED_COUNT = 4


@cache
def _load_cases():
    """Return a model and its data for each case, by name."""

    def read_items(name, columns):
        return um.read(pd.read_csv(datasets.get_path(f"{name}/{name}.csv")).iloc[:, columns])

    votes = um.read(datasets.get_path("housevotes84/housevotes84.csv"), exclude="party")
    twins = um.read(datasets.get_path("twins/twins.csv"), id="sample", exclude="phenotype")
    senate = um.read(datasets.get_path("senate/docs.jsonl.gz"), groups="senator").take(
        slice(0, None, 4)
    )
    separated = um.BernoulliMixture(12, 0.3).simulate(20_000, 40, seed=1).data
    overlapping = um.BernoulliMixture(25).simulate(3000, 50, seed=2).data
    priors = {"A": {0: (9, 1), 1: (1, 9)}, "B": {2: (9, 1)}}
    carcinoma = um.read(datasets.get_path("carcinoma/carcinoma.csv"))
    return {
        "housevotes84, 8": (um.BernoulliMixture(8), votes),
        "housevotes84, 20": (um.BernoulliMixture(20), votes),
        "election, 6": (um.CategoricalMixture(6), read_items("election", slice(12))),
        "carcinoma with priors, 4": (um.BernoulliMixture(4, prior=priors), carcinoma),
        "20,000 × 40 items, 12": (um.BernoulliMixture(12), separated),
        "3,000 × 50 items, 25": (um.BernoulliMixture(25), overlapping),
        "twins, 6": (um.DirichletMultinomialMixture(6), twins),
        "flake, 4": (um.MultinomialMixture(4), datasets.load_corpus("flake")[0]),
        "lautenberg, 15": (um.MultinomialMixture(15), datasets.load_corpus("lautenberg")[0]),
        "tweet, 89": (um.MultinomialMixture(89), datasets.load_corpus("tweet")[0]),
        "senate with groups, 8": (um.MultinomialMixture(8), senate),
    }


def _skip(*arguments, **keywords):
    return None


def _anneal(search, sweeps=None):
    return search.initialize_by_annealing()


def _cross_partitions(bound_model, search, run_em):
    return PartitionCrossover(search, search)


def _keep_fittest(operator, population, *arguments):
    return operator.run_local_search(population[0])


def _skip_adjustment(bound_model):
    return np.zeros(bound_model.group_effects.size)


# For each part: the attributes to patch, and what replaces them.
_PARTS = {
    "Shortcut for separated clusters": ([multistart], "_run_if_well_separated", lambda *_: []),
    "Extra start by merging": ([multistart], "_try_merged_start", _skip),
    "Split-merge trials": ([split_merge, high_dimensional], "run_split_merge", _skip),
    "Assignment of priors": ([split_merge], "search_prior_assignments", _skip),
    "Crossover of EM runs": ([high_dimensional], "EMCrossover", _cross_partitions),
    "Generations of the genetic search": ([genetic_search], "_run_generations", _keep_fittest),
    "Moves of subclusters": ([PartitionCrossover], "_move_subclusters", _skip),
    "Moves of the parents' cells": (
        [PartitionCrossover],
        "_refine_child",
        lambda self, chain, *_: chain,
    ),
    "First individual by merging": ([PartitionSearch], "initialize_by_merging", _anneal),
    "EM's objective as the fitness": (
        [high_dimensional],
        "_build_em_approximation",
        lambda family, _: family,
    ),
    "Further rounds of searches": ([high_dimensional], "choose_max_rounds", lambda *_: 1),
    "Search without group effects": (
        [group_effects_search],
        "_estimate_single_cluster_log_factors",
        _skip_adjustment,
    ),
}


def _fit_seeds(model, data):
    """Return the mean objective over the seeds."""
    fits = [um.fit_em(model, data, seed=seed, jobs=1) for seed in range(_SEED_COUNT)]
    return np.mean([fit.log_posterior for fit in fits])


def _patch_part(stack, part, build_replacement):
    owners, name, _ = _PARTS[part]
    for owner in owners:
        stack.enter_context(patch.object(owner, name, build_replacement(getattr(owner, name))))


def _find_used_parts(model, data):
    """Return the parts that one fit calls."""
    used_parts = set()
    with ExitStack() as stack:
        for part in _PARTS:

            def record_calls(original, part=part):
                return lambda *arguments, **keywords: (
                    used_parts.add(part) or original(*arguments, **keywords)
                )

            _patch_part(stack, part, record_calls)
        fit = um.fit_em(model, data, seed=0, jobs=1)
    return fit.model, used_parts


def benchmark_search_parts():
    """Yield, for each part, the case in which switching it off loses most."""
    losses = {part: [] for part in _PARTS}
    for case, (model, data) in _load_cases().items():
        with warnings.catch_warnings(action="ignore"):
            model, used_parts = _find_used_parts(model, data)  # the model has its learned prior
            objective = _fit_seeds(model, data)
            for part in used_parts:
                with ExitStack() as stack:
                    _patch_part(stack, part, lambda _, part=part: _PARTS[part][2])
                    other_objective = _fit_seeds(model, data)
                losses[part].append((objective - other_objective, case))
    for part, results in losses.items():
        loss, case = max(results)
        yield {
            "Part switched off": part,
            "Largest loss, in nats": f"{loss:,.2f}",
            "Where": case,
        }
