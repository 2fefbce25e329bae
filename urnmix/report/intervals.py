"""Intervals for the weights and item profiles of an EM fit, which has no posterior draws."""

import numpy as np
from scipy.special import betaincinv

from urnmix.inference.assessment import fisher_information
from urnmix.results.cluster_result import ClusterResult
from urnmix.utils.intervals import get_interval_quantiles

# The Hessian costs two E-steps for each parameter.
_MAX_PARAMETER_COUNT = 2000
_MAX_COST = 2e9  # the parameter count times the cost of an E-step


def compute_fit_intervals(clustering: ClusterResult) -> np.ndarray | None:
    """Return the interval bounds of each cluster's weight and feature probabilities.

    The shape is (2, K, 1 + features). Returns None if the model is unsupported or the Hessian would
    be too expensive.

    The standard error from the Hessian at the mode is converted to an effective sample size, from
    which a Jeffreys interval is computed. That interval remains valid near 0 and 1.
    """
    model_frame = clustering.model_frame
    fitted_model = clustering.fitted_model
    if (
        not fitted_model.has_row_likelihoods
        or clustering.draws is not None
        or model_frame.encoder.open_vocabulary
    ):
        return None
    bound_model = model_frame.bound_mixture
    mode = fitted_model.parameters
    is_unsupported = (
        model_frame.pymc_role
        or model_frame.unidentified_parameter_count
        or model_frame.encoder.group_names
        or fitted_model.is_stopped
    )
    is_expensive = (
        mode.size > _MAX_PARAMETER_COUNT or mode.size * bound_model.e_step_cost > _MAX_COST
    )
    if is_unsupported or is_expensive or fitted_model.merge_index is not None:
        return None

    def compute_estimates(parameters: np.ndarray) -> np.ndarray:
        unpacked = bound_model.unpack_parameters(parameters)
        probabilities = model_frame.encoder.compute_occurrence_probabilities(
            unpacked["components"], unpacked.get("sds")
        )
        return np.column_stack([unpacked["weights"], probabilities]).ravel()

    jacobian = fisher_information.compute_jacobian(compute_estimates, bound_model, mode)
    estimates = compute_estimates(mode).reshape(bound_model.k, -1)
    variance = (
        (fisher_information.compute_map_covariance(bound_model, mode) @ jacobian) * jacobian
    ).sum(0)
    standard_errors = np.sqrt(np.clip(variance, 1e-300, 0.25)).reshape(estimates.shape)
    # At exactly 0 or 1, any standard error would imply a sample size of zero.
    clipped = np.clip(estimates, standard_errors, 1 - standard_errors)
    sample_sizes = clipped * (1 - clipped) / standard_errors**2
    # A weight (column 0) is estimated from all rows, and a probability from its cluster's rows.
    max_sizes = (
        np.where(np.arange(estimates.shape[1]) > 0, estimates[:, :1], 1)
        * bound_model.n_observations
    )
    sample_sizes = np.where(standard_errors > 1e-9, np.minimum(sample_sizes, max_sizes), max_sizes)
    low, high = (
        betaincinv(sample_sizes * estimates + 0.5, sample_sizes * (1 - estimates) + 0.5, quantile)
        for quantile in get_interval_quantiles()
    )
    return np.array([np.minimum(low, estimates), np.maximum(high, estimates)])
