"""`check_prior`: how much a fit or a posterior depends on its concentrations."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.diagnostics.sensitivity_result import Sensitivity
from urnmix.errors import InvalidArgumentError, validate_number
from urnmix.fitting.execution_context import use_execution_context
from urnmix.fitting.point_fits import build_em_fit, fit_model_frame
from urnmix.fitting.sample import sample_model_frame
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.multistart import initialize_from_neighbor, search_optimum
from urnmix.inference.em.options import EMOptions
from urnmix.inference.mcmc.chains import SamplerOptions
from urnmix.inference.partitions import (
    build_contingency_table,
    compute_adjusted_rand,
    match_clusters,
)
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.fit import LocalFit
from urnmix.results.merged_fit import MergedFit
from urnmix.results.naming import as_cluster_result
from urnmix.specifications.model_frame import ModelFrame

_PRIOR_NAMES = "concentration", "weight_concentration"
_MAX_DRAWS, _MAX_CHAINS = 500, 2  # of each posterior under another prior


def check_prior(
    fit: LocalFit | xr.DataTree,
    factors: Sequence[float] = (0.1, 1 / 3, 3, 10),
    *,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Sensitivity:
    """Estimate the model again with each concentration multiplied by each of ``factors``.

    A fit is searched again. A posterior is sampled again, by up to two chains of 500 draws, and a
    concentration that it sampled is scaled from its posterior mean.

    Parameters
    ----------
    fit : Fit or DataTree
        From `fit_em` or `sample`.
    factors : list of float
    jobs, progress
        As in `fit_em`.

    Returns
    -------
    Sensitivity
        Its ``table`` has a row for each prior and factor.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> len(um.check_prior(fit, [0.5, 2]).table)
    4
    """
    if not isinstance(fit, LocalFit | xr.DataTree) or isinstance(fit, MergedFit):
        raise InvalidArgumentError(
            f"check_prior needs a fit from fit_em or a posterior, not {type(fit).__name__}."
        )
    clustering = as_cluster_result(fit)
    clustering.require_support("check_prior")
    factors = [validate_number("Each factor", factor) for factor in factors]
    model_frame = clustering.model_frame
    values = {name: getattr(model_frame.model, name) for name in _PRIOR_NAMES}
    if isinstance(fit, xr.DataTree):
        values |= {
            name: float(fit.attrs[name]) for name in model_frame.sampled_priors & set(values)
        }
    model_frame = replace(model_frame.with_priors(**values), auto_priors=frozenset())
    rng, rows = np.random.default_rng([clustering.fitted_model.seed, 4]), []
    with use_execution_context(jobs, progress):
        for name in _PRIOR_NAMES:
            for factor in factors:
                value = np.multiply(values[name], factor)
                other_frame = replace(
                    model_frame.with_priors(**{name: value.tolist()}),
                    sampled_priors=model_frame.sampled_priors - {name},
                )
                other = as_cluster_result(_estimate_again(fit, other_frame, rng))
                rows.append((name, factor, value.mean(), *_compare_results(clustering, other)))
    columns = ["prior", "factor", "value", "ari", "weight_shift", "effective_k"]
    return Sensitivity(pd.DataFrame(rows, columns=columns).set_index("prior"))


@singledispatch
def _estimate_again(fit: Any, model_frame: ModelFrame, rng: np.random.Generator) -> Any:
    bound_model = model_frame.bound_model
    if not isinstance(bound_model, BoundMixture):
        return fit_model_frame(model_frame, EMOptions(), fit.seed)
    start = initialize_from_neighbor(bound_model, fit.e_step_result.responsibilities, rng)
    result = search_optimum(bound_model, EMOptions(), rng, [start])
    return build_em_fit(model_frame, result, "map", fit.seed)


@_estimate_again.register
def _sample_again(posterior: xr.DataTree, model_frame: ModelFrame, rng: np.random.Generator) -> Any:
    stored = json.loads(posterior.attrs["plan"])
    draws, chains = min(stored["draws"], _MAX_DRAWS), min(stored["chains"], _MAX_CHAINS)
    options = SamplerOptions(stored["sampler"], draws, stored["tune"], chains, extension_budget=0)
    return sample_model_frame(model_frame, options, int(posterior.attrs["seed"]))


def _compare_results(original: ClusterResult, other: ClusterResult) -> tuple[float, float, int]:
    """Return their adjusted Rand index, the largest change of a weight, and the effective K."""
    k, owners = len(original.names), original.model_frame.index_labelled_units()[1]
    frequency = original.model_frame.data.frequency[owners]
    table = build_contingency_table(
        original.compute_unit_labels(), other.compute_unit_labels(), k, frequency
    )
    weight_shift = np.abs(other.weights[match_clusters(table)] - original.weights).max()
    return (
        compute_adjusted_rand(table),
        weight_shift,
        k - sum(map(len, other.list_redundant_clusters())),
    )
