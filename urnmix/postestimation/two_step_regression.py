"""A regression of membership on covariates, fitted after the clusters and with them held fixed.

Unlike a regression on assigned clusters, it is not biased towards 0 (Bakk and Kuha, 2018).
"""

from collections.abc import Iterable

import numpy as np

from urnmix.inference.em.algorithm import run_squarem
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.models.mixing.base import MixingDistribution

_DRAW_COUNT = 10_000
_STEP_SIZE = 1e-5  # of central differences


def fit_two_step_regression(
    mixing: MixingDistribution,
    likelihoods: np.ndarray,
    alternative_likelihoods: Iterable[np.ndarray],
    counts: np.ndarray,
    weights: np.ndarray,
    design: SamplingDesign,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimated coefficients (terms, K) of ``mixing``, and normal draws around them.

    ``likelihoods`` has shape (rows, K). ``alternative_likelihoods`` come from other plausible
    values of the cluster parameters. See `compute_corrected_means` for the remaining arguments.
    """
    row_weights = counts * weights
    shape = (mixing.size, likelihoods.shape[1])

    def compute_joint(row_likelihoods: np.ndarray, point: np.ndarray) -> np.ndarray:
        return row_likelihoods * np.exp(mixing.compute_log_weights(point)) + 1e-300

    def compute_expected_counts(row_likelihoods: np.ndarray, point: np.ndarray) -> np.ndarray:
        joint = compute_joint(row_likelihoods, point)
        return joint * (row_weights / joint.sum(1))[:, None]

    def fit_coefficients(row_likelihoods: np.ndarray, start: np.ndarray) -> np.ndarray:
        def run_em_step(point: np.ndarray) -> tuple[float, np.ndarray]:
            log_likelihood = row_weights @ np.log(compute_joint(row_likelihoods, point).sum(1))
            objective = log_likelihood + mixing.log_prior(point, "map")
            expected_counts = compute_expected_counts(row_likelihoods, point)
            return float(objective), mixing.maximize(expected_counts, point, "map")

        return run_squarem(run_em_step, mixing.normalize_parameters, start, 1e-10, 500).parameters

    optimum = fit_coefficients(likelihoods, np.zeros(shape))
    negative_hessian, scores = [], []
    for step in _STEP_SIZE * np.eye(optimum.size).reshape(-1, *shape):
        endpoints = [mixing.normalize_parameters(optimum + sign * step) for sign in (1, -1)]
        gradient_above, gradient_below = (
            mixing.gradient(point, compute_expected_counts(likelihoods, point)).ravel()
            for point in endpoints
        )
        negative_hessian.append((gradient_below - gradient_above) / (2 * _STEP_SIZE))
        likelihood_above, likelihood_below = (
            compute_joint(likelihoods, point).sum(1) for point in endpoints
        )
        scores.append(np.log(likelihood_above / likelihood_below) / (2 * _STEP_SIZE))
    weighted_scores = np.transpose(scores) * weights[:, None]
    inverse = np.linalg.pinv(np.array(negative_hessian), 1e-9, hermitian=True)
    # The design's excess variance of the scores is propagated to the posterior variance.
    excess_variance = -(np.array(scores) * row_weights) @ np.transpose(scores)
    if design.units is None and design.strata is None:
        excess_variance += (weighted_scores.T * counts) @ weighted_scores
    else:
        excess_variance += design.compute_total_covariance([(slice(None), weighted_scores)], counts)
    shifts = np.array(
        [
            (fit_coefficients(alternative, optimum) - optimum).ravel()
            for alternative in alternative_likelihoods
        ]
    ).reshape(-1, optimum.size)
    cluster_covariance = shifts.T @ shifts / max(len(shifts), 1)
    covariance = inverse + inverse @ excess_variance @ inverse + cluster_covariance
    variances, axes = np.linalg.eigh(covariance)
    noise = np.random.default_rng(0).standard_normal((_DRAW_COUNT // 2, optimum.size))
    noise = (noise * np.sqrt(np.maximum(variances, 0)) @ axes.T).reshape(-1, *shape)
    return optimum, optimum + np.concatenate([noise, -noise])
