"""`loo`: leave-one-out cross-validation of a posterior."""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.diagnostics.score_errors import compute_difference_errors, compute_score_covariance
from urnmix.errors import ConvergenceWarning, UnsupportedCombinationError
from urnmix.fitting.execution_context import use_execution_context
from urnmix.inference.assessment import loo as estimators
from urnmix.inference.assessment.influential_observations import AlternativePartitions
from urnmix.inference.assessment.posterior_draws import compute_integrated_likelihoods
from urnmix.inference.bound_mixture import BoundMixture, ConjugateMixture
from urnmix.inference.hmm.bound_hmm import FewSequenceHMM
from urnmix.inference.hmm.sampling import compute_forecast_scores
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.inference.lda.sampling import choose_loo_draw_count, compute_document_loo_scores
from urnmix.inference.mcmc.initialization import should_search_partitions
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.results.posterior import (
    get_parameter_draws,
    is_sliced,
    load_model_frame,
    measure_prior_leak,
)
from urnmix.specifications.model_frame import ModelFrame

_PARETO_ROW_COUNT = 1000  # rows that get a Pareto k when the parameters are integrated out
_FORECAST_DRAW_COUNT = 200
_MAX_PYMC_REFITS = 4  # each builds and compiles the model again
_MIN_LONG_ROW_FEATURES = 50
_MAX_SUBSAMPLED_DRAWS = 6  # per chain


def loo(
    post: xr.DataTree,
    *,
    refit: bool = True,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Any:
    """Estimate log p(x_i | all other rows) for each row.

    For a conjugate family the parameters are integrated out, and importance sampling runs over
    the other rows' labels::

        p(x_i | x_-i) = 1 / E[1 / p(x_i | z_-i, x_-i)]

    Ordinary PSIS-LOO, which is used for the other families, is far too optimistic on text.
    LDA leaves out whole documents, and an HMM whole sequences. With fewer than five of those, it
    is refitted to their first three quarters and scored on each later step.

    Parameters
    ----------
    post : DataTree
        From `sample`.
    refit : bool
        Whether to sample again without the rows whose importance weights are unreliable, and
        without the rows whose removal changes the dominant mode.
    jobs, client, progress
        As in `fit_em`.

    Returns
    -------
    arviz.ELPDDataLOO
        ``elpd_i`` has one entry for each observation, so a row with frequency weight w appears
        w times. ``n_refitted`` counts the rows that were refitted, and ``warning`` is true if
        unreliable ones remain.

    References
    ----------
    Vehtari, Gelman and Gabry (2017), Practical Bayesian model evaluation using leave-one-out cross-
    validation and WAIC.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> idata = um.sample(um.MultinomialMixture(2), rows, seed=1)
    >>> um.loo(idata).elpd_i.shape
    (40,)
    """
    with use_execution_context(jobs, progress, client):
        result = estimate_loo(post, refit, _PARETO_ROW_COUNT)
    if result.warning:
        message = "The importance weights of some rows are unreliable, so elpd may be too high."
        if _has_unchecked_influence(load_model_frame(post)):
            message += (
                " A long row can decide which mode is dominant, and LOO corrects for that "
                "only in a mixture of up to 30,000 rows without groups, covariates or priors by "
                "cluster. compare_k(..., sampler='none') cross-validates instead."
            )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


def estimate_loo(
    idata: xr.DataTree,
    refit: bool = True,
    pareto_row_count: int = 20,
    subsample_draws: bool = False,
) -> Any:
    """Return the result of `loo`, with ``elpd_by_pattern``, and emit no warning.

    With ``subsample_draws``, the estimates are accurate enough for single rows, but not for their
    sum.
    """
    model_frame = load_model_frame(idata)
    model_frame.require_support("loo")
    bound_model = model_frame.bound_model
    unique_rows = model_frame.data
    if isinstance(bound_model, BoundLDA):
        return _estimate_document_loo(idata, model_frame)
    if np.isnan(idata["memberships"]["fitted_log_likelihood"].values).any():
        raise UnsupportedCombinationError(
            "Cannot compute LOO for this pymc_model, which gives no likelihood for each row. "
            "Give it an observed variable whose first axis runs over the rows."
        )
    if isinstance(bound_model, FewSequenceHMM):
        model_frame.require_support("forecasting from few sequences")
        rng = np.random.default_rng([int(idata.attrs["seed"]), bound_model.k, 1])
        step_scores = xr.DataArray(
            compute_forecast_scores(bound_model, _FORECAST_DRAW_COUNT, rng), dims="step"
        )
        return _build_elpd_data(
            step_scores, p=np.nan, n_samples=_FORECAST_DRAW_COUNT, n_refitted=len(step_scores)
        )
    has_stored_loo = "loo" in idata and not is_sliced(idata)
    estimates = (
        idata["loo"]
        if has_stored_loo
        else _estimate_unique_rows(idata, model_frame, refit, pareto_row_count, subsample_draws)
    )
    is_refitted = ~np.isnan(estimates["refitted_elpd"].values) & refit
    elpd = np.where(is_refitted, estimates["refitted_elpd"].values, estimates["elpd"].values)
    pareto_k = np.where(is_refitted, 0, estimates["pareto_k"].values)
    coords = {"row": np.repeat(model_frame.ids, unique_rows.frequency)}
    row_elpd = xr.DataArray(elpd[unique_rows.observations], coords, "row")
    row_pareto_k = xr.DataArray(
        np.nan_to_num(pareto_k, posinf=np.inf)[unique_rows.observations], coords, "row"
    )
    diagnostics = {
        "good_k": _compute_pareto_threshold(int(estimates.attrs["draws"])),
        "pareto_k": row_pareto_k,
    }
    fitted_total = unique_rows.frequency @ idata["memberships"]["fitted_log_likelihood"].values
    return _build_elpd_data(
        row_elpd,
        p=float(fitted_total - row_elpd.sum()),
        n_samples=int(estimates.attrs["draws"]),
        warning=bool(((estimates["doubtful"].values > 0) & ~is_refitted).any())
        or _has_unchecked_influence(model_frame),
        n_refitted=int(is_refitted.sum()),
        largest_pareto_k=float(np.fmax.reduce(pareto_k)),
        elpd_by_pattern=elpd,
        **diagnostics,
    )


def _can_search_influence(model_frame: ModelFrame) -> bool:
    """Return whether LOO can search for the rows whose removal changes the dominant mode."""
    bound_model = model_frame.bound_model
    return (
        not model_frame.pymc_role
        and isinstance(bound_model, ConjugateMixture)
        and should_search_partitions(bound_model)
    )


def _has_unchecked_influence(model_frame: ModelFrame) -> bool:
    """Return whether some row is long enough to change the dominant mode, and is not checked."""
    bound_model = model_frame.bound_model
    if (
        not isinstance(bound_model, BoundMixture)
        or bound_model.k == 1
        or not bound_model.is_high_dimensional
    ):
        return False
    if not isinstance(bound_model.family, ConjugateFamily):  # its Pareto k flags such a row
        return False
    has_long_rows = np.diff(model_frame.data.matrix.indptr).max() >= _MIN_LONG_ROW_FEATURES
    return bool(
        has_long_rows and model_frame.encoder.open_vocabulary
    ) and not _can_search_influence(model_frame)


def _compute_pareto_threshold(draw_count: int) -> float:
    """Return ArviZ's upper limit on a reliable Pareto k."""
    return min(1 - 1 / np.log10(max(draw_count, 11)), 0.7)


def _compute_relative_ess(idata: xr.DataTree) -> float:
    """Return ArviZ's relative ESS, averaged over at most 200 evenly spaced scalar parameters."""
    from arviz_stats.base import array_stats

    chain_count, draw_count = idata["posterior"].sizes["chain"], idata["posterior"].sizes["draw"]
    if chain_count == 1 or draw_count < 8:
        return 1.0
    series = np.concatenate(
        [
            variable.values.reshape(chain_count, draw_count, -1)
            for variable in idata["posterior"].data_vars.values()
        ],
        2,
    )
    series = series[..., :: math.ceil(series.shape[2] / 200)]
    series = series[..., np.ptp(series, axis=(0, 1)) > 0]
    ess = (
        array_stats.ess(series, method="mean", chain_axis=0, draw_axis=1)
        if series.size
        else chain_count * draw_count
    )
    return float(np.mean(ess) / (chain_count * draw_count))


def _estimate_document_loo(idata: xr.DataTree, model_frame: ModelFrame) -> Any:
    """Return LOO for LDA by the identity in `loo`, with a particle filter over each document."""
    bound_model = model_frame.bound_model
    unique_rows = model_frame.data
    rng = np.random.default_rng([int(idata.attrs["seed"]), bound_model.k, 1])
    assert isinstance(bound_model, BoundLDA)
    draws = get_parameter_draws(idata, model_frame, choose_loo_draw_count(bound_model))
    priors = idata.attrs["weight_concentration"], idata.attrs["concentration"]
    pointwise = compute_document_loo_scores(bound_model, draws, priors, rng)
    elpd = estimators.compute_importance_loo(pointwise)[0]
    row_elpd = xr.DataArray(
        elpd[unique_rows.observations],
        {"row": np.repeat(model_frame.ids, unique_rows.frequency)},
        "row",
    )
    return _build_elpd_data(
        row_elpd, p=np.nan, n_samples=len(pointwise), n_refitted=0, elpd_by_pattern=elpd
    )


def _build_elpd_data(values: xr.DataArray, **attributes: Any) -> Any:
    """Return an ``ELPDDataLOO`` of pointwise ``values``, with ``attributes`` set or added."""
    from arviz_stats.utils import ELPDDataLOO

    total = float(values.values.sum())
    standard_error = float(np.sqrt(len(values) * values.values.var()))
    sizes = {"p": 0.0, "n_samples": 0, "n_data_points": len(values)}
    result = ELPDDataLOO(
        elpd=total,
        se=standard_error,
        scale="log",
        warning=False,
        good_k=None,
        elpd_i=values,
        **sizes,
    )
    vars(result).update({"largest_pareto_k": np.nan} | attributes)
    return result


def with_stored_loo(idata: xr.DataTree) -> xr.DataTree:
    """Add LOO's estimates from all draws as a group, so that the draws can then be thinned."""
    model_frame = load_model_frame(idata)
    if not isinstance(model_frame.bound_model, FewSequenceHMM):
        idata["loo"] = _estimate_unique_rows(idata, model_frame, refit=True)
    return idata


def _estimate_unique_rows(
    idata: xr.DataTree,
    model_frame: ModelFrame,
    refit: bool,
    pareto_row_count: int = 20,
    subsample_draws: bool = False,
) -> xr.Dataset:
    """Return each unique row's elpd, its diagnostics, and its elpd from a refit (or NaN)."""
    bound_model = model_frame.bound_model
    group = "pattern_log_likelihood" if "pattern_log_likelihood" in idata else "log_likelihood"
    pointwise = idata[group]["observed"].values
    if "loo" in idata and (
        pointwise.shape[2] != len(bound_model.counts)
        or idata.attrs["likelihood"] == "integrated"
        or (isinstance(bound_model, ConjugateMixture) and not model_frame.pymc_role)
    ):
        raise UnsupportedCombinationError(
            "Cannot recompute LOO on a subset of draws: compare_k thinned this posterior, and too "
            f"few draws remain. Use sample with k={bound_model.k}."
        )
    is_integrated = idata.attrs["likelihood"] == "integrated"
    scored_draws = idata[group]["draw"].values
    if (
        not is_integrated
        and isinstance(bound_model, ConjugateMixture)
        and not model_frame.pymc_role
    ):
        is_integrated = True
        pointwise, scored_draws = _integrate_likelihood(idata, bound_model, subsample_draws)
    if is_integrated:
        elpd, is_unreliable, pareto_k = estimators.compute_integrated_loo(
            pointwise, pareto_row_count
        )
        last_labels = idata["labels"]["labels"].values[0, -1]
        elpd = elpd - measure_prior_leak(model_frame, last_labels, idata.attrs.get("concentration"))
    else:
        elpd, pareto_k = estimators.compute_psis_loo(
            pointwise.reshape(-1, pointwise.shape[2]), _compute_relative_ess(idata)
        )
        is_unreliable = pareto_k > _compute_pareto_threshold(pointwise[..., 0].size)
    if is_integrated and bound_model.family.samples_concentration:
        bound_model = replace(
            bound_model, family=bound_model.family.with_concentration(idata.attrs["concentration"])
        )
    rng = np.random.default_rng([int(idata.attrs["seed"]), bound_model.k, 1])
    alternative_modes = None
    if refit and _can_search_influence(model_frame):
        order = np.argsort(model_frame.data.index, kind="stable")
        chain_labels = idata["labels"]["labels"].values[:, -1, order]
        assert isinstance(bound_model, ConjugateMixture)
        alternative_modes = AlternativePartitions(
            bound_model, np.repeat(chain_labels, model_frame.data.frequency[order], 1), rng
        )
        is_unreliable[alternative_modes.find_influential_rows()] = True
    is_unreliable = is_unreliable & (bound_model.counts > 0)
    refitted_elpd = np.full(len(elpd), np.nan)
    if is_unreliable.any() and refit and model_frame.pymc_refitter is not None:
        with suppress(UnsupportedCombinationError):  # then the rows stay marked as unreliable
            fold_count = min(is_unreliable.sum(), _MAX_PYMC_REFITS)
            for fold in np.array_split(np.flatnonzero(is_unreliable), fold_count):
                refitted_elpd[fold] = model_frame.pymc_refitter.score_held_out(fold, rng)
    elif is_unreliable.any() and refit and not model_frame.pymc_role:
        draws = idata["posterior"]
        row_indices = np.flatnonzero(is_unreliable)
        _, posterior_indices, pointwise_indices = np.intersect1d(
            draws["draw"], scored_draws, return_indices=True
        )

        def get_parameters(flat_index: int) -> np.ndarray:
            chain, draw = divmod(flat_index, len(posterior_indices))
            index = chain, posterior_indices[draw]
            return bound_model.pack_parameters(
                {str(name): draws[name].values[index] for name in draws.data_vars}
            )

        row_scores = pointwise[..., row_indices][:, pointwise_indices].reshape(-1, len(row_indices))
        refitted_elpd[row_indices] = estimators.compute_refitted_loo(
            bound_model, row_indices, row_scores, get_parameters, alternative_modes, rng
        )
    variables = {
        "elpd": ("pattern", elpd),
        "pareto_k": ("pattern", pareto_k),
        "doubtful": ("pattern", is_unreliable.astype(np.int8)),
        "refitted_elpd": ("pattern", refitted_elpd),
    }
    return xr.Dataset(variables, attrs={"draws": pointwise[..., 0].size})


def compare_pointwise(scores: pd.DataFrame) -> pd.DataFrame:
    """Return ArviZ's comparison of the columns of pointwise elpd in ``scores``, in column order."""
    from arviz_stats import compare

    # Stacking takes exp(elpd), which is 0 for a long document; shifting a row changes nothing else.
    shifted = scores.sub(scores.max(axis=1), axis=0)
    results = {
        str(index): _build_elpd_data(xr.DataArray(column))
        for index, column in enumerate(shifted.to_numpy().T)
    }
    with warnings.catch_warnings(action="ignore"):  # ArviZ warns of models with similar predictions
        table = compare(results, round_to="none").loc[list(results)].set_axis(scores.columns)
    totals = scores.sum()
    columns = {
        "elpd": totals,
        "se": np.sqrt(np.maximum(compute_score_covariance(scores).diagonal(), 0)),
        "elpd_diff": table["elpd_diff"].astype(float),
        "dse": compute_difference_errors(scores)[totals.argmax()],
        "weight": table["weight"].astype(float),
    }
    return pd.DataFrame(columns)


def _integrate_likelihood(
    idata: xr.DataTree, bound_model: ConjugateMixture, subsample_draws: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the integrated likelihood (chain, draw, unique row) and its draw coordinates.

    Only draws that have stored labels are used.
    """
    draws = idata["posterior"].to_dataset()
    draw_ids = np.intersect1d(draws["draw"], idata["labels"]["draw"])
    if subsample_draws:
        draw_ids = draw_ids[:: math.ceil(len(draw_ids) / _MAX_SUBSAMPLED_DRAWS)]
    variables = {
        str(name): variable.values for name, variable in draws.sel(draw=draw_ids).data_vars.items()
    }
    rng = np.random.default_rng([int(idata.attrs["seed"]), bound_model.k, 8])
    values = compute_integrated_likelihoods(
        bound_model, bound_model.pack_parameters(variables), variables.get("concentration"), rng
    )
    return values, draw_ids
