"""The prior, predictive and observed-data groups of a posterior, which ArviZ functions need."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from urnmix.errors import UnsupportedCombinationError
from urnmix.inference.assessment.predictive_checks import build_simulator
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.results.posterior import load_model_frame
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory
from urnmix.utils.netcdf import to_object_array

if TYPE_CHECKING:
    import pymc as pm

_PRIOR_DRAW_COUNT = 500
_ADDED_GROUPS = "observed_data", "prior", "prior_predictive", "posterior_predictive", "log_prior"


def add_inference_groups(idata: xr.DataTree) -> xr.DataTree:
    """Add the observed data, prior, both predictives and log prior to ``idata``, and return it."""
    model_frame = load_model_frame(idata)
    posterior = idata["posterior"].to_dataset()
    bound_model = model_frame.bound_model
    encoder = model_frame.encoder
    rng = np.random.default_rng([int(idata.attrs["seed"]), 7])
    row_indices = model_frame.data.observations
    is_mixture = isinstance(bound_model, BoundMixture)
    columns = encoder.features if is_mixture else encoder.names
    dtype: type[np.number] = np.int8 if is_mixture and encoder.levels else np.int32
    if encoder.numeric:
        dtype = np.float64
    draw_count = posterior.sizes["chain"] * posterior.sizes["draw"] + _PRIOR_DRAW_COUNT
    cell_count = draw_count * len(row_indices) * len(columns)
    require_memory(
        2 * cell_count * np.dtype(dtype).itemsize,
        "A complete posterior",
        "Take fewer draws, or use check",
    )
    column_dim = "item" if columns != encoder.names else "feature"
    coords = {"row": np.repeat(model_frame.ids, model_frame.data.frequency), column_dim: columns}

    def simulate_predictive(
        draws: np.ndarray, template: xr.Dataset, is_posterior: bool
    ) -> xr.Dataset:
        if isinstance(bound_model, BoundMixture):
            matrices = (bound_model.simulate_rows(draw, row_indices, rng)[0] for draw in draws)
        else:
            # The simulator counts the features of each document or sequence in the order of the
            # unique rows, so `order` restores the order of the observations.
            simulate = build_simulator(bound_model, draws, is_posterior)[1]
            order = np.argsort(np.argsort(row_indices, kind="stable"))
            matrices = (simulate(index, rng).occurrences[order] for index in range(len(draws)))
        values = np.array(
            [encoder.decode_matrix(matrix).toarray().astype(dtype) for matrix in matrices]
        )
        values = values.reshape(template.sizes["chain"], -1, *values.shape[1:])
        sample_coords = {name: template[name] for name in ("chain", "draw")}
        return xr.Dataset({"observed": ([*sample_coords, *coords], values)}, sample_coords | coords)

    posterior_draws = bound_model.pack_parameters(
        {str(name): variable.values for name, variable in posterior.items()}
    )
    posterior_draws = posterior_draws.reshape(-1, bound_model.size, bound_model.k)
    prior_draws, prior = _sample_prior(model_frame, posterior, rng)
    if is_mixture:
        unique_rows = model_frame.data.matrix
    else:
        unique_rows = build_simulator(bound_model, posterior_draws[:1], True)[0].occurrences
    observed = encoder.decode_matrix(unique_rows[row_indices]).toarray().astype(dtype)
    groups = {
        "observed_data": xr.Dataset({"observed": (list(coords), observed)}, coords),
        "prior": prior,
        "prior_predictive": simulate_predictive(prior_draws, prior, is_posterior=False),
        "posterior_predictive": simulate_predictive(posterior_draws, posterior, is_posterior=True),
    }
    if not isinstance(bound_model, BoundLDA):
        groups["log_prior"] = _compute_log_prior(bound_model, posterior_draws, posterior)
    for name, group in groups.items():
        idata[name] = group
    return _add_row_summary(idata)


def _add_row_summary(idata: xr.DataTree) -> xr.DataTree:
    """Add the subtree ``by_row``, with each row's count of positive cells.

    ArviZ's LOO-PIT requires one scalar for each row.
    """
    if "log_likelihood" not in idata or len(idata["observed_data"].data_vars) != 1:
        return idata
    log_likelihoods = idata["log_likelihood"]["observed"]
    (observed,) = idata["observed_data"].data_vars.values()
    (simulated,) = idata["posterior_predictive"].data_vars.values()
    if observed.ndim != 2 or len(observed) != log_likelihoods.sizes["row"]:
        return idata
    simulated_counts = (simulated.sel(draw=log_likelihoods["draw"]).values > 0).sum(-1)
    groups = {
        "posterior": idata["posterior"].to_dataset()[["components"]].isel(feature=[0]),
        "log_likelihood": log_likelihoods.to_dataset(),
        "observed_data": xr.Dataset(
            {"observed": ("row", (observed.values > 0).sum(1))}, {"row": log_likelihoods["row"]}
        ),
        "posterior_predictive": log_likelihoods.copy(data=simulated_counts).to_dataset(),
    }
    idata["by_row"] = xr.DataTree.from_dict(groups)
    return idata


def _sample_prior(
    model_frame: ModelFrame, posterior: xr.Dataset, rng: np.random.Generator
) -> tuple[np.ndarray, xr.Dataset]:
    """Return prior draws, packed and as a group. As in the posterior, clusters sort by weight."""
    bound_model = model_frame.bound_model
    draws = []
    concentrations = []
    for _ in range(_PRIOR_DRAW_COUNT):
        family = bound_model.family
        if family.pooled is not None and family.samples_concentration:
            concentrations.append(np.exp(rng.uniform(*family.pooled.limits)))
            family = family.with_concentration(concentrations[-1])
        parameters = replace(bound_model, family=family).draw_prior(rng)
        order = bound_model.order_by_weight(bound_model.get_mixing_weights(parameters))
        draws.append(bound_model.permute_clusters(parameters, order))
    variables = bound_model.unpack_parameters(np.array(draws))
    if concentrations:
        variables = variables | {"concentration": np.array(concentrations)}
    data_vars = {name: (posterior[name].dims, values[None]) for name, values in variables.items()}
    coords = model_frame.coords | {"chain": [0], "draw": range(_PRIOR_DRAW_COUNT)}
    return np.array(draws), xr.Dataset(data_vars, coords)


def _compute_log_prior(
    bound_model: BoundModel, draws: np.ndarray, posterior: xr.Dataset
) -> xr.Dataset:
    """Return the log prior densities of the weights and components, on the constrained scale."""
    shape = posterior["components"].shape[:2]
    family = bound_model.family
    if family.samples_concentration:
        concentrations = posterior["concentration"].values.ravel()
    else:
        concentrations = [None] * len(draws)
    log_priors: dict[str, list[float]] = {"weights": [], "components": []}
    for mixing_parameters, component_parameters, concentration in zip(
        *bound_model.split_parameters(draws), concentrations
    ):
        log_priors["weights"].append(bound_model.mixing.log_prior(mixing_parameters, "map-simplex"))
        draw_family = family.with_concentration(concentration) if concentration else family
        log_priors["components"].append(draw_family.log_prior(component_parameters, "map-simplex"))
    data_vars = {
        name: (("chain", "draw"), np.reshape(values, shape)) for name, values in log_priors.items()
    }
    return xr.Dataset(data_vars, {name: posterior[name] for name in ("chain", "draw")})


def require_simulable(model: pm.Model) -> None:
    """Raise if PyMC cannot simulate ``model``, so that ``complete=True`` fails before sampling."""
    import pymc as pm

    if model.potentials:
        raise UnsupportedCombinationError(
            "complete=True cannot simulate a model with potentials. Use complete=False."
        )
    try:
        pm.draw(model.basic_RVs, mode="FAST_COMPILE", random_seed=0)
    except NotImplementedError:
        raise UnsupportedCombinationError(
            "complete=True needs priors and observed variables that PyMC can draw from, and so no "
            "flat prior and no CustomDist with only a logp."
        ) from None


def add_pymc_inference_groups(idata: xr.DataTree, model: pm.Model) -> xr.DataTree:
    """Add the groups of ``complete=True`` for a user's PyMC ``model``, and return ``idata``."""
    import pymc as pm

    seed = int(idata.attrs["seed"])
    # PyMC cannot label its predictive draws with tuples, so those coordinates are numbered.
    tuple_coords = {
        name: labels for name, labels in model.coords.items() if labels and type(labels[0]) is tuple
    }
    integer_coords = {name: tuple(range(len(labels))) for name, labels in tuple_coords.items()}
    draws = _assign_labels(idata["posterior"].to_dataset(), integer_coords)
    posterior = xr.DataTree.from_dict({"posterior": draws})
    initial_values = model.rvs_to_initial_values
    try:  # compute_log_prior copies the model, which raises in PyMC if it has an initval
        model.rvs_to_initial_values = dict.fromkeys(initial_values)
        model.coords.update(integer_coords)
        trees = [
            pm.sample_prior_predictive(_PRIOR_DRAW_COUNT, model=model, random_seed=seed),
            pm.sample_posterior_predictive(
                posterior, progressbar=False, model=model, random_seed=seed
            ),
            pm.stats.compute_log_prior(posterior, model=model, progressbar=False),
        ]
    finally:
        model.rvs_to_initial_values = initial_values
        model.coords.update(tuple_coords)
    row_ids = idata["log_likelihood"]["row"].values if "log_likelihood" in idata else ()
    for tree in trees:
        for name in set(_ADDED_GROUPS) & set(tree.children):
            group = _assign_labels(tree[name].to_dataset(), tuple_coords)
            if group.sizes.get("row") == len(row_ids):
                group = group.assign_coords(row=row_ids)
            idata[name] = group
    return _add_row_summary(idata)


def _assign_labels(group: xr.Dataset, coords: dict[str, tuple]) -> xr.Dataset:
    return group.assign_coords(
        {name: to_object_array(labels) for name, labels in coords.items() if name in group.dims}
    )
