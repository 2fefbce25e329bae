"""The posterior as an ArviZ DataTree that also stores its model and data."""

import json
import math
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import xarray as xr

from urnmix.errors import InvalidArgumentError, InvalidDataError
from urnmix.inference.assessment.loo import compute_prior_leakage
from urnmix.inference.assessment.posterior_draws import Draws
from urnmix.inference.bound_mixture import ConjugateMixture
from urnmix.inference.lazy_array import LazyTake, map_lazily
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.mcmc.convergence import Convergence, diagnose_convergence
from urnmix.results.cluster_result import (
    ClusterResult,
    build_cluster_result,
    get_cluster_names,
    require_memberships,
)
from urnmix.results.fitted_model import FittedModel
from urnmix.results.frame_migration import migrate_posterior_data
from urnmix.results.stored_frame import deserialize_model_frame, serialize_model_frame
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.model_frame import ModelFrame

# By group of draws: its fraction of a thinned posterior's bytes, and its minimum draw count.
_THINNING_BUDGETS = {
    "posterior": (0.5, 400),
    "labels": (0.1, 100),
    "log_likelihood": (0.4, 100),
}
_UNCERTAINTY_DRAW_COUNT = 100  # draws that represent the uncertainty about the clusters
_SUMMARY_VARIABLES = (
    "weights",
    "components",
    "precision",
    "sds",
    "coefficients",
    "group_weights",
    "initial",
    "transitions",
)
_DIMENSIONS = {
    "weights": ["cluster"],
    "components": ["cluster", "feature"],
    "initial": ["cluster"],
    "transitions": ["cluster", "next_cluster"],
    "precision": ["cluster"],
    "concentration": [],
    "weight_concentration": [],
    "coefficients": ["cluster", "covariate"],
    "group_weights": ["group", "cluster"],
    "group_factors": ["group", "cluster"],
    "shared_weights": ["cluster"],
    "group_concentration": [],
    "wording": ["own_word"],
    "sds": ["cluster", "normal_item"],
    "joint": ["cluster", "joint_level"],
}


def load_model_frame(idata: Any) -> ModelFrame:
    """Return the model and data that are stored in the posterior ``idata``."""
    if not isinstance(idata, xr.DataTree) or "diagnostics" not in idata.attrs:
        raise InvalidArgumentError(
            f"This needs a posterior from urnmix.sample, not {type(idata).__name__}. A sweep "
            "stores its posteriors in .posteriors."
        )
    return deserialize_model_frame(migrate_posterior_data(idata))


def is_sliced(idata: xr.DataTree) -> bool:
    """Return whether draws or chains were selected after the stored diagnostics were computed."""
    return idata["sample_stats"]["lp"].size != json.loads(idata.attrs["diagnostics"])["n_draws"]


def get_convergence(idata: xr.DataTree) -> Convergence:
    """Return the stored convergence diagnostics, or recompute them if ``idata`` was sliced."""
    stored = Convergence(**json.loads(idata.attrs["diagnostics"]))
    if not is_sliced(idata):
        return stored
    variables = {
        name: idata["posterior"][name].values for name in _DIMENSIONS if name in idata["posterior"]
    }
    if "own_variables" in idata:
        user_variables = {
            name: array.values for name, array in idata["own_variables"].data_vars.items()
        }
        variables = _select_diagnostic_entries(user_variables) | variables
    statistics = {
        str(name): array.values for name, array in idata["sample_stats"].data_vars.items()
    }
    labels = idata["labels"]["labels"].values
    if not labels.size or not variables["weights"].size:
        raise InvalidDataError(
            "This selection of the posterior has too few draws: its 'labels' or 'posterior' "
            "group is empty. Select more draws."
        )
    modal_labels = _compute_label_frequencies(labels, variables["weights"].shape[2]).argmax(2)
    return diagnose_convergence(
        variables, statistics, labels, modal_labels, stored.sampler_diagnostics
    )


def _select_diagnostic_entries(variables: dict[Any, np.ndarray]) -> dict[str, np.ndarray]:
    """Return up to 60 entries of each variable that are finite and vary beyond rounding error."""
    selected = {}
    for name, values in variables.items():
        entries = values.reshape(*values.shape[:2], -1).astype(float)
        entries = entries[..., :: max(math.ceil(entries.shape[2] / 60), 1)]
        entries = entries[..., np.isfinite(entries).all((0, 1))]
        is_varying = ~np.isclose(entries, entries[:1, :1], 1e-9, 0).all((0, 1))
        if is_varying.any():
            selected[name] = entries[..., is_varying]
    return selected


def _compute_label_frequencies(labels: np.ndarray, k: int) -> np.ndarray:
    """Return the fraction of draws with each label, with shape (chain, row, K)."""
    return np.stack([(labels == cluster).mean(1) for cluster in range(k)], -1)


def get_parameter_draws(idata: xr.DataTree, model_frame: ModelFrame, count: int) -> np.ndarray:
    """Return about ``count`` packed parameter draws, evenly spaced within each chain."""
    chain_count = idata["posterior"].sizes["chain"]
    draw_count = idata["posterior"].sizes["draw"]
    draws_per_chain = min(math.ceil(count / chain_count), draw_count)
    draw_indices = draw_count - 1 - np.arange(draws_per_chain) * (draw_count // draws_per_chain)
    variables = {
        str(name): array.values[:, draw_indices].reshape(-1, *array.shape[2:])
        for name, array in idata["posterior"].data_vars.items()
        if name in _DIMENSIONS
    }
    return model_frame.bound_model.pack_parameters(variables)


def get_posterior_memberships(idata: xr.DataTree) -> np.ndarray:
    """Return the membership probabilities, recomputed for a sliced posterior of a mixture."""
    stored = require_memberships(idata["memberships"]["probability"].values)
    if not is_sliced(idata):
        return stored
    model_frame = load_model_frame(idata)
    if not isinstance(model_frame.model, MixtureModel):
        return stored
    if model_frame.pymc_role == "likelihood":
        labels = idata["labels"]["labels"].values
        return _compute_label_frequencies(labels, stored.shape[1]).mean(0)
    draws = get_parameter_draws(idata, model_frame, 400)
    responsibility_sum = sum(
        model_frame.bound_model.e_step(parameters, rows=True).responsibilities
        for parameters in draws
    )
    return model_frame.expand_rows(responsibility_sum / len(draws))


def adapt_posterior(idata: xr.DataTree, rows: bool = True) -> ClusterResult:
    """Return the `ClusterResult` of ``idata``, with posterior means as the point estimates.

    Unless ``rows`` is false, raise if it has no memberships.
    """
    model_frame = load_model_frame(idata)
    draws = idata["posterior"]
    means = {name: draws[name].values.mean((0, 1)) for name in _SUMMARY_VARIABLES if name in draws}
    names = get_cluster_names(json.loads(idata.attrs.get("names", "[]")), len(means["weights"]))
    memberships = idata["memberships"]["probability"].values
    if rows or not np.isnan(memberships).any():
        memberships = get_posterior_memberships(idata)

    def compute_mean_parameters() -> np.ndarray:
        variables = {name: draws[name].values.mean((0, 1)) for name in _DIMENSIONS if name in draws}
        return model_frame.bound_model.normalize_parameters(
            model_frame.bound_model.pack_parameters(variables)
        )

    @cache
    def get_draws() -> np.ndarray:
        count = _UNCERTAINTY_DRAW_COUNT
        if model_frame.bound_model.is_high_dimensional:
            count //= 2
        return get_parameter_draws(idata, model_frame, count)

    fitted_model = FittedModel(
        model_frame,
        compute_mean_parameters,
        int(idata.attrs["seed"]),
        get_draws=get_draws,
        get_pymc_variables=partial(list_variable_draws, idata, _UNCERTAINTY_DRAW_COUNT),
    )
    return build_cluster_result(fitted_model, names, means, memberships, draws)


def list_variable_draws(idata: xr.DataTree, count: int) -> list[dict[str, np.ndarray]]:
    """Return all variables of the posterior at up to ``count`` evenly spaced draws."""
    variables = {
        str(name): array.values.reshape(-1, *array.shape[2:])
        for name, array in idata["posterior"].data_vars.items()
    }
    draw_count = len(variables["components"])
    indices = np.linspace(0, draw_count - 1, min(count, draw_count)).astype(int)
    return [{name: np.asarray(values[n]) for name, values in variables.items()} for n in indices]


def build_posterior_tree(
    model_frame: ModelFrame,
    draws: Draws,
    options: SamplerOptions,
    seed: int,
    likelihood: str,
    user_variables: dict[str, np.ndarray] | None = None,
) -> xr.DataTree:
    """Return ``draws`` as a DataTree with named dimensions and convergence diagnostics.

    The diagnostics also cover ``user_variables``, the draws of a user's PyMC variables.
    """
    strides = draws.strides
    variables = model_frame.bound_model.unpack_parameters(draws.parameters)
    statistics = dict(draws.statistics)
    for name in statistics.keys() & _DIMENSIONS.keys():
        variables[name] = statistics.pop(name)[:, :: strides["parameters"]]
    modal_labels = draws.memberships.argmax(2)[:, model_frame.data.index]
    convergence = diagnose_convergence(
        _select_diagnostic_entries(user_variables or {}) | variables,
        draws.statistics,
        draws.labels,
        modal_labels,
        draws.convergence_fields,
    )
    parameter_arrays = {name: (_DIMENSIONS[name], values) for name, values in variables.items()}
    fitted_log_likelihood = map_lazily(
        model_frame.expand_rows, draws.fitted_log_likelihood, model_frame.data.index.shape
    )
    memberships = {
        "probability": (["row", "cluster"], model_frame.expand_rows(draws.memberships.mean(0))),
        "modal_label": (["chain", "row"], modal_labels),
        "fitted_log_likelihood": (["row"], fitted_log_likelihood),
    }
    coords = {
        "cluster": model_frame.coords["cluster"],
        "row": model_frame.ids,
        "chain": np.arange(options.chains),
    }
    build_group = partial(_build_draw_group, options)
    groups = {
        "posterior": build_group(parameter_arrays, strides["parameters"], **model_frame.coords),
        "relabelling": build_group(
            {"sampled_as": (["cluster"], draws.orders)}, strides["parameters"]
        ),
        "sample_stats": build_group({name: ([], values) for name, values in statistics.items()}, 1),
        "labels": build_group(
            {"labels": (["row"], draws.labels)}, strides["labels"], row=model_frame.ids
        ),
        "memberships": xr.Dataset(memberships, coords),
        "constant_data": serialize_model_frame(model_frame),
    }
    thinning = {"posterior": strides["parameters"], "labels": strides["labels"]}
    notes = [f"{name} keeps 1 draw in {stride}" for name, stride in thinning.items() if stride > 1]
    lacks_row_likelihoods = model_frame.pymc_role and np.isnan(fitted_log_likelihood).any()
    if draws.pointwise is not None and not lacks_row_likelihoods:
        concentration = variables.get("concentration", np.ones(1)).mean()
        groups |= _build_likelihood_groups(
            model_frame, draws, options, notes, float(f"{concentration:.3g}")
        )
    attrs: dict[str, Any] = {"sampler": options.sampler}
    if not model_frame.pymc_role:
        for name in ("concentration", "weight_concentration"):
            if name in variables:
                attrs[name] = float(f"{variables[name].mean():.3g}")
            else:
                attrs[name] = getattr(model_frame.model, name)
    if model_frame.model.cluster_names:
        attrs["names"] = json.dumps(model_frame.model.cluster_names)
    attrs |= {
        "seed": seed,
        "plan": json.dumps(asdict(options)),
        "likelihood": likelihood,
        "thinning": "; ".join(notes),
        "diagnostics": json.dumps(convergence._asdict()),
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def _build_draw_group(
    options: SamplerOptions, arrays: dict[str, Any], stride: int, **coords: Any
) -> xr.Dataset:
    indices = {"chain": np.arange(options.chains), "draw": np.arange(0, options.draws, stride)}
    content = {name: (["chain", "draw", *dims], values) for name, (dims, values) in arrays.items()}
    return xr.Dataset(content, indices | coords, {"sample_dims": ["chain", "draw"]})


def _build_likelihood_groups(
    model_frame: ModelFrame,
    draws: Draws,
    options: SamplerOptions,
    notes: list[str],
    concentration: float,
) -> dict[str, xr.Dataset]:
    """Return the log likelihood groups, and append any thinning notes to ``notes``.

    ``log_likelihood`` is by observation, for ArviZ. ``pattern_log_likelihood`` is by unique row,
    for `loo`, and is stored only where the two differ.

    ``log_likelihood`` is conditional on the parameters, as in PyMC. With more parameters than
    rows, ArviZ's importance sampling fails on that, so the parameters are then marginalized and
    each row is removed from the pooled prior, as in `loo`.
    """
    unique_rows = model_frame.data
    bound_model = model_frame.bound_model
    observation_count = bound_model.n_observations
    if bound_model.is_high_dimensional and bound_model.n_free > observation_count:
        field_name = "pointwise"
    else:
        field_name = "conditional"
    pointwise = getattr(draws, field_name)
    stride = draws.strides[field_name]
    step = math.ceil(options.compute_thinning(0.2, observation_count) / stride)
    retained_shape = options.chains, math.ceil(pointwise.shape[1] / step), pointwise.shape[2]
    expanded_bytes = 8 * math.prod(retained_shape[:2]) * observation_count
    is_too_large = expanded_bytes > max(options.memory, pointwise.nbytes)
    has_only_unique_rows = (
        len(unique_rows.index) == pointwise.shape[2] and (unique_rows.frequency == 1).all()
    )
    is_corrected = (
        field_name == "pointwise"
        and isinstance(bound_model, ConjugateMixture)
        and not model_frame.pymc_role
    )
    groups = {}
    if is_too_large or not has_only_unique_rows or is_corrected or pointwise is not draws.pointwise:
        by_pattern = {"observed": (["pattern"], draws.pointwise)}
        groups["pattern_log_likelihood"] = _build_draw_group(
            options, by_pattern, draws.strides["pointwise"]
        )
    if is_too_large:
        notes.append("log_likelihood is left out, for its size; urnmix.loo does not need it")
        return groups

    def prepare_for_arviz(all_values: np.ndarray) -> np.ndarray:
        retained = all_values[:, ::step]
        if is_corrected:
            retained = retained - measure_prior_leak(
                model_frame, draws.labels[0, -1], concentration
            )
        return _adjust_tied_minima(retained)

    by_unique_row = map_lazily(prepare_for_arviz, pointwise, retained_shape)
    values = xr.Variable(
        ["chain", "draw", "row"], LazyTake(by_unique_row, unique_rows.observations)
    )
    if stride * step > 1:
        notes.append(f"log_likelihood keeps 1 draw in {stride * step}")
    row_ids = np.repeat(model_frame.ids, unique_rows.frequency)
    by_row = _build_draw_group(options, {}, stride * step, row=row_ids).assign(observed=values)
    return groups | {"log_likelihood": by_row}


def measure_prior_leak(
    model_frame: ModelFrame, labels: np.ndarray, concentration: Any
) -> np.ndarray:
    """Return each unique row's gain in log predictive from its contribution to the pooled prior.

    It is evaluated at one draw of the rows' ``labels``, and at ``concentration`` if that is
    sampled.
    """
    bound_model = model_frame.bound_model
    unique_row_labels = np.zeros(len(bound_model.counts), np.int64)
    unique_row_labels[model_frame.data.index] = labels
    if bound_model.family.samples_concentration:
        bound_model = replace(
            bound_model, family=bound_model.family.with_concentration(concentration)
        )
    return compute_prior_leakage(cast(ConjugateMixture, bound_model), unique_row_labels)


def _adjust_tied_minima(pointwise: np.ndarray) -> np.ndarray:
    """Return a copy of ``pointwise`` with each row's minimum lowered in its last digits.

    ArviZ raises for a row whose lowest values are all equal.
    """
    values = pointwise.reshape(-1, pointwise.shape[2]).copy()
    minimum_indices = values.argmin(0), np.arange(values.shape[1])
    values[minimum_indices] -= 1e-13 * (1 + np.abs(values[minimum_indices]))
    return values.reshape(pointwise.shape)


def thin_posterior(idata: xr.DataTree, target_bytes: float) -> xr.DataTree:
    """Return ``idata`` thinned to about ``target_bytes``, with enough draws left for intervals.

    Its diagnostics, memberships and stored LOO remain those of all the draws.
    """
    groups = {name: node.to_dataset() for name, node in idata.children.items()}
    if "loo" in groups:
        groups.pop("pattern_log_likelihood", None)
    notes = []
    for name, (byte_fraction, min_draws) in _THINNING_BUDGETS.items():
        if name not in groups:
            continue
        dataset = groups[name]
        draw_count = dataset.sizes["chain"] * dataset.sizes["draw"]
        target_draws = max(byte_fraction * target_bytes * draw_count / dataset.nbytes, min_draws)
        step = min(int(np.ceil(draw_count / target_draws)), max(draw_count // min_draws, 1))
        aligned_groups = [name]
        if name == "posterior":
            aligned_groups += {"relabelling", "own_variables"} & set(groups)
        for group in aligned_groups:
            groups[group] = groups[group].isel(draw=slice(None, None, step)).copy(deep=step > 1)
        if name == "log_likelihood" and step > 1:
            groups[name]["observed"].values = _adjust_tied_minima(groups[name]["observed"].values)
        stride = np.diff(groups[name]["draw"][:2]).max(initial=1)
        if stride > 1:
            notes.append(f"{name} keeps 1 draw in {stride}")
    notes += [note for note in idata.attrs["thinning"].split("; ") if "left out" in note]
    root = xr.Dataset(attrs=idata.attrs | {"thinning": "; ".join(notes)})
    return xr.DataTree.from_dict({"/": root, **groups})
