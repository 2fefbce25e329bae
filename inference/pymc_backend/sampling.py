"""NUTS on a user's PyMC model, with independently initialized chains and relabeled draws."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.mcmc import relabeling
from urnmix.inference.mcmc.chains import Chains, SamplerOptions
from urnmix.inference.mcmc.initialization import search_chain_start
from urnmix.inference.mcmc.nutpie_adapter import compile_pymc_model, run_nutpie
from urnmix.inference.parallel import executor, progress
from urnmix.inference.pymc_backend.graph import PyMCGraph, Values
from urnmix.inference.pymc_backend.optimization import (
    PositionInitializer,
    maximize_objective,
    select_best_run,
)

# L-BFGS steps from each candidate start: enough to rank them, and too few to enter a funnel.
_OPTIMIZATION_STEPS = 40


class PyMCDraws(NamedTuple):
    """The draws of a user's PyMC model. Each array starts with the axes (chain, draw)."""

    variables: Values  # relabeled and thinned
    chains: Chains
    orders: np.ndarray  # the permutation of the clusters that relabels each draw


def sample_pymc_graph(
    graph: PyMCGraph, bound_model: BoundModel, options: SamplerOptions, rng: np.random.Generator
) -> PyMCDraws:
    """Sample the user's model by NUTS, and relabel the draws.

    ``bound_model`` only initializes the chains and defines which clusters are exchangeable.
    """
    compiled = compile_pymc_model(graph.model)
    initializer = PositionInitializer(graph, bound_model)
    modes: list[Optimum] = []

    def pack_variables(variables: Values) -> np.ndarray:
        shared_variables = {name: variables[name] for name in initializer.shared_names}
        return bound_model.pack_parameters(shared_variables)

    def compute_log_density(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compiled.logp_func(position)
        return value, gradient * graph.optimized_mask

    def find_initial_position(chain_rng: np.random.Generator) -> np.ndarray:
        with progress.suppress_progress():
            mode = search_chain_start(bound_model, chain_rng, options.chains).best.parameters
        runs = [
            maximize_objective(compute_log_density, position, _OPTIMIZATION_STEPS, 1e-6)
            for position in initializer.build_initial_positions(mode, chain_rng)
        ]
        modes.extend(
            run._replace(
                parameters=pack_variables(graph.add_deterministics(graph.to_values(run.parameters)))
            )
            for run in runs
            if run.converged
        )
        best = select_best_run(graph, runs).parameters
        jittered = best + chain_rng.normal(0, 0.05, len(best))
        return jittered if np.isfinite(compiled.logp_func(jittered)[0]) else best

    def run_chain(
        initial_position: np.ndarray, chain_rng: np.random.Generator
    ) -> tuple[Any, Values]:
        model = replace(compiled, initial_point_func=lambda seed: initial_position)
        return run_nutpie(
            model,
            len(initial_position),
            options.tune,
            options.draws,
            options.target_accept,
            chain_rng,
            advance,
        )

    rngs = rng.spawn(options.chains)
    tasks = [(find_initial_position(chain_rng), chain_rng) for chain_rng in rngs]
    iteration_count = options.chains * (options.tune + options.draws)
    with progress.track_stage("Sampling your model", iteration_count) as advance:
        results = executor.parallel_map(lambda task: run_chain(*task), tasks)
    value_count = sum(
        value.size for value in graph.add_deterministics(graph.test_points[0]).values()
    )
    thinning = options.compute_thinning(0.6, value_count)
    names = [variable.name for variable in (*graph.free_rvs, *graph.model.deterministics)]
    variables = {
        name: np.concatenate([posterior[name].values[:, ::thinning] for posterior, _ in results])
        for name in names
    }
    statistics = {
        name: np.stack([chain_statistics[name] for _, chain_statistics in results])
        for name in results[0][1]
    }
    parameters = pack_variables(variables)
    flat_parameters = parameters.reshape(-1, bound_model.size, bound_model.k)
    best_draw = int(statistics["lp"][:, ::thinning].argmax())
    orders = relabeling.relabel_by_weight(bound_model, flat_parameters, best_draw)
    orders = orders.reshape(options.chains, -1, bound_model.k)
    # Deterministics are recomputed, since one such as components[0] cannot just be permuted.
    for index in map(tuple, np.argwhere((orders != np.arange(bound_model.k)).any(2))):
        values = {variable.name: variables[variable.name][index] for variable in graph.free_rvs}
        for name, value in graph.add_deterministics(
            graph.permute_clusters(values, orders[index])
        ).items():
            variables[name][index] = value
    return PyMCDraws(variables, Chains(parameters, statistics, modes), orders)
