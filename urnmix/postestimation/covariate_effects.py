"""`covariate_effects`: the regression of cluster membership on covariates."""

from typing import Any

import numpy as np
import xarray as xr

from urnmix.data.covariates import with_covariates
from urnmix.data.dataset import Data
from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError
from urnmix.fitting.execution_context import use_execution_context
from urnmix.models.mixing.multinomial_logit import MultinomialLogitMixing
from urnmix.postestimation.coefficient_draws import draw_membership_coefficients
from urnmix.postestimation.effects_result import Effects
from urnmix.postestimation.row_likelihoods import RowLikelihoods
from urnmix.postestimation.two_step_regression import fit_two_step_regression
from urnmix.preprocessing.design_matrix import build_design_matrix, infer_design_terms
from urnmix.results.cluster_result import get_cluster_names
from urnmix.results.fit import Fit
from urnmix.results.merged_fit import MergedFit
from urnmix.results.mixture_fit import MixtureFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.posterior import load_model_frame

_MAX_PARAMETER_COUNT = 4000


def covariate_effects(
    result: MixtureFit | xr.DataTree, data: Data | None = None, covariates: Any = None
) -> Effects:
    """Estimate the effects of covariates on cluster membership, from a fit or a posterior.

    Without ``covariates``, the coefficients are those of the model. With ``covariates``,
    membership is regressed on those columns in a second step, which holds the clusters fixed and
    corrects for classification error.

    Parameters
    ----------
    result : Fit or DataTree
        A fit or a posterior.
    data : optional
        The rows that were fitted, or new rows. Required with ``covariates``.
    covariates : list of str or table, optional
        The covariates of the second step: column names in ``data``, or their values for each row.

    Returns
    -------
    Effects
        The coefficients with their intervals, and predicted proportions through ``shares``.

    References
    ----------
    Dayton and Macready (1988), Concomitant-variable latent-class models.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> ages = {"age": [30, 40, 50, 35] * 10}
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, covariates=ages, seed=1)
    >>> um.covariate_effects(fit).shares({"age": [30, 50]}).shape[0]  # each age and cluster
    4
    """
    if covariates is not None:
        return _estimate_two_step_effects(result, data, covariates)
    model_frame = result.model_frame if isinstance(result, Fit) else load_model_frame(result)
    model_frame.require_support("covariate_effects")
    terms = model_frame.encoder.covariates
    if not terms:
        raise InvalidArgumentError(
            "This result has no covariates. Specify them: covariate_effects(fit, data, [...])."
        )
    if isinstance(result, MergedFit):
        result.as_cluster_result().require_support("coefficients of the model")
    if not isinstance(result, MixtureFit):
        draws = result["posterior"]["coefficients"].values
        draws = draws.reshape(-1, *draws.shape[2:])
        return Effects(draws.mean(0), draws, terms, as_cluster_result(result).names)
    model_frame.require_support("intervals of a fit's coefficients")
    mixture = model_frame.bound_mixture
    if model_frame.encoder.group_names or model_frame.is_survey:
        parameters_per_cluster = mixture.size if model_frame.is_survey else mixture.mixing.size
        if parameters_per_cluster * result.k > _MAX_PARAMETER_COUNT:
            raise UnsupportedCombinationError(
                "With groups or a survey design, the intervals of a fit's coefficients support at "
                f"most {_MAX_PARAMETER_COUNT:,} parameters. Use prevalence for shares by a "
                "covariate, which has no such limit."
            )
    fitted_model = result.fitted_model
    with use_execution_context(None, None):
        scaled_draws = draw_membership_coefficients(
            mixture,
            result.parameters,
            result.estimate,
            len(terms["terms"]),
            fitted_model.compute_parameter_draws,
        )
    draws = _convert_to_log_odds(scaled_draws, np.array(terms["scaling"]))
    names = get_cluster_names(result.names, result.k)
    return Effects(result.variables["coefficients"], draws, terms, names)


def _estimate_two_step_effects(
    result: MixtureFit | xr.DataTree, data: Data | None, covariates: Any
) -> Effects:
    clustering, dataset = as_cluster_result(result).apply_to_data(data)
    clustering.require_support("covariate_effects")
    if dataset is None:
        raise InvalidArgumentError("covariates= requires data=. Pass the data too.")
    covariate_dataset = with_covariates(dataset, covariates)
    likelihoods = RowLikelihoods.from_clustering(clustering, dataset)
    terms = infer_design_terms(covariate_dataset)
    scaling = np.array(terms["scaling"])
    design_matrix = build_design_matrix(covariate_dataset.other, terms, covariate_dataset)
    mixing = MultinomialLogitMixing(design_matrix, scaling, likelihoods.frequency)
    row_indices = likelihoods.unique_row_indices
    alternatives = (values[row_indices] for values, _ in likelihoods.iter_alternatives())
    with use_execution_context(None, None):
        scaled_estimate, scaled_draws = fit_two_step_regression(
            mixing,
            likelihoods.values[row_indices],
            alternatives,
            likelihoods.frequency,
            likelihoods.survey_weights,
            likelihoods.design,
        )
    estimate = _convert_to_log_odds(scaled_estimate, scaling)
    draws = _convert_to_log_odds(scaled_draws, scaling)
    return Effects(estimate, draws, terms, clustering.names)


def _convert_to_log_odds(coefficients: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """Convert scaled coefficients (..., terms, K) to log-odds against cluster 0 (..., K, terms)."""
    return (scaling @ (coefficients - coefficients[..., :1])).swapaxes(-1, -2)
