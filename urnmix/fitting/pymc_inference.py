"""Point estimation and posterior sampling for a user's PyMC model."""

import time
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError
from urnmix.fitting.initial_values import build_initial_parameters
from urnmix.fitting.pymc_row_matching import find_additional_outcomes, stack_observed_values
from urnmix.fitting.pymc_validation import BoundPyMCModel
from urnmix.inference.assessment.posterior_draws import build_posterior_draws
from urnmix.inference.assessment.row_scoring import stack_e_steps
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.mcmc.initialization import search_chain_start
from urnmix.inference.parallel import executor
from urnmix.inference.pymc_backend.graph import PyMCGraph, Values
from urnmix.inference.pymc_backend.optimization import (
    NonFiniteDensityError,
    PositionInitializer,
    build_optimizer,
    select_best_run,
)
from urnmix.inference.pymc_backend.sampling import sample_pymc_graph
from urnmix.results.posterior import build_posterior_tree
from urnmix.results.pymc_fit import DeclaredFit
from urnmix.utils.netcdf import to_object_array

_REPLICATE_COUNT = 200  # simulated data sets
_MAX_REPLICATE_CELLS = 250_000  # in one simulated data set
_BUILTIN_DIMS = "cluster", "next_cluster", "feature", "covariate"


def fit_pymc_model(
    binding: BoundPyMCModel, options: EMOptions, seed: int, start: Any = None
) -> DeclaredFit:
    """Maximize the user's density, starting at the modes of independent searches or ``start``."""
    if options.estimate == "ml":
        raise UnsupportedCombinationError(
            'A pymc_model has priors, so use estimate="map" or "map-simplex".'
        )
    model_frame, graph, bound_model = binding.model_frame, binding.graph, binding.bound_model
    model_frame.require_support("pymc_model= in fit_em")
    rng = np.random.default_rng(seed)
    initializer = PositionInitializer(graph, bound_model)
    can_use_em = (
        model_frame.pymc_role == "prior"
        and not bound_model.mixing.varies_by_row
        and bound_model.family.variable in graph.model.named_vars
    )
    optimize = build_optimizer(
        graph, bound_model if can_use_em else None, binding.likelihood.terms, options
    )
    if start is None:
        initial_parameters = [
            search_chain_start(model_frame.bound_model, search_rng).best.parameters
            for search_rng in rng.spawn(max(options.effort.restarts // 5, 1))
        ]
    else:
        initial_parameters = [build_initial_parameters(model_frame, start)]
    runs = [
        optimize(position)
        for parameters in initial_parameters
        for position in initializer.build_initial_positions(parameters, rng)
    ]
    try:
        best_run = select_best_run(graph, runs)
    except NonFiniteDensityError as error:
        raise InvalidArgumentError(str(error)) from None
    values = graph.to_values(best_run.parameters)
    order = bound_model.order_by_weight(graph.add_deterministics(values)["weights"])
    variables = graph.add_deterministics(graph.permute_clusters(values, order))
    e_step_result = binding.run_e_step(variables)
    search_result = SearchResult(
        best_run._replace(parameters=bound_model.pack_parameters(variables)),
        np.array([run.objective for run in runs]),
    )
    return DeclaredFit.from_search_result(
        model_frame,
        search_result,
        seed,
        estimate=options.estimate,
        own_variables=variables,
        scores=e_step_result.row_log_likelihoods,
        shares=e_step_result.responsibilities,
        n_moved=len(graph.origin),
    )


def sample_pymc_model(binding: BoundPyMCModel, options: SamplerOptions, seed: int) -> xr.DataTree:
    """Sample the user's model by NUTS, and return the relabelled posterior."""
    if options.sampler not in ("auto", "nuts"):
        raise UnsupportedCombinationError(
            f'A pymc_model is sampled by NUTS. Omit sampler="{options.sampler}".'
        )
    start_time = time.perf_counter()
    model_frame, graph, bound_model = binding.model_frame, binding.graph, binding.bound_model
    options = replace(options, sampler="nuts")
    rng = np.random.default_rng([seed, bound_model.k])
    try:
        variables, chains, orders = sample_pymc_graph(graph, bound_model, options, rng)
    except NonFiniteDensityError as error:
        raise InvalidArgumentError(str(error)) from None

    def get_draw(chain: int, draw: int) -> Values:
        return {name: np.asarray(values[chain, draw]) for name, values in variables.items()}

    with executor.limit_threads(1):  # a compiled PyMC function is not thread-safe
        draws = build_posterior_draws(
            bound_model,
            options,
            chains,
            orders,
            model_frame.data.index,
            rng,
            stack_e_steps(lambda chain, draw: binding.run_e_step(get_draw(chain, draw), True)),
        )
    idata = build_posterior_tree(model_frame, draws, options, seed, "conditional", variables)
    posterior = idata["posterior"].to_dataset()
    user_variables = {
        name: _label_draws(graph, name, values, posterior.sizes)
        for name, values in variables.items()
        if name not in posterior
    }
    idata["posterior"] = posterior.assign(user_variables)
    if user_variables:
        idata["own_variables"] = idata["posterior"].to_dataset()[list(user_variables)]
    if model_frame.pymc_role == "likelihood":
        flat_indices = np.linspace(0, orders[..., 0].size - 1, _REPLICATE_COUNT).astype(int)
        points = (get_draw(*divmod(index, orders.shape[1])) for index in flat_indices)
        replicates = _simulate_replicates(binding, points, rng)
        if replicates is not None:
            idata["replicates"] = xr.Dataset(
                {"observed": (("replicate", "observation", "column"), replicates)}
            )
    if outcomes := find_additional_outcomes(model_frame, binding.likelihood):
        idata.attrs["further_outcomes"] = ", ".join(sorted(outcomes))
    idata.attrs["seconds"] = time.perf_counter() - start_time
    return idata


def _label_draws(
    graph: PyMCGraph, name: str, values: np.ndarray, sizes: Mapping[Hashable, int]
) -> xr.DataArray:
    """Return the draws of a user's variable with coordinates, except for urnmix's built-in dims."""
    declared_dims = graph.get_dims(name) or (None,) * (values.ndim - 2)
    dims = [
        dim if dim and sizes.get(dim, size) == size else f"{name}_dim_{axis}"
        for axis, (dim, size) in enumerate(zip(declared_dims, values.shape[2:]))
    ]
    coords = {}
    for dim in dims:
        labels = graph.model.coords.get(dim)
        if dim not in _BUILTIN_DIMS and labels:
            coords[dim] = to_object_array(labels) if isinstance(labels[0], tuple) else list(labels)
    return xr.DataArray(values, coords, ["chain", "draw", *dims])


def _simulate_replicates(
    binding: BoundPyMCModel, points: Iterable[Values], rng: np.random.Generator
) -> np.ndarray | None:
    """Simulate data at ``points`` for `check`. Return None if encoded rows cannot be simulated."""
    likelihood = binding.likelihood
    data = binding.model_frame.data
    cell_count = binding.bound_model.n_observations * data.matrix.shape[1]
    if (
        not likelihood.observed
        or binding.graph.model.potentials
        or cell_count > _MAX_REPLICATE_CELLS
    ):
        return None
    encoded_rows = data.matrix[data.observations].toarray()
    if not np.array_equal(stack_observed_values(likelihood), encoded_rows):
        return None
    simulate = binding.graph.compile_values_function(
        likelihood.observed, seed=int(rng.integers(2**31))
    )
    try:
        tables = [
            np.hstack([values.reshape(len(encoded_rows), -1) for values in simulate(point)])
            for point in points
        ]
    except NotImplementedError:  # a CustomDist with only a logp
        return None
    return np.array(tables, np.int8 if binding.model_frame.encoder.levels else np.int32)
