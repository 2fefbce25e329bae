"""Scores, observed information and sandwich covariances of a mixture's parameters.

All functions work on the full parameter array, flattened. Directions that `normalize` cancels have
zero information, and are excluded when the information matrix is inverted.
"""

from collections.abc import Callable, Iterator

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.algorithm import run_em

_STEP_SIZE = 1e-5  # of central differences
_MAX_LOG_VARIANCE = 9.0
_MAX_BLOCK_ENTRIES = 2_000_000  # score entries in memory at once


def compute_jacobian(
    function: Callable[[np.ndarray], np.ndarray], bound_model: BoundMixture, point: np.ndarray
) -> np.ndarray:
    """Return the derivative of ``function`` in each parameter, along a new first axis."""
    derivatives = []
    for entry in range(point.size):
        step = _STEP_SIZE * np.eye(1, point.size, entry).reshape(point.shape)
        above, below = (
            function(bound_model.normalize_parameters(point + sign * step)) for sign in (1, -1)
        )
        derivatives.append((above - below) / (2 * _STEP_SIZE))
    return np.array(derivatives)


def compute_negative_hessians(
    bound_model: BoundMixture, point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the negative Hessians of the log-likelihood and of the log prior."""
    prior_model = bound_model.subsample_rows(np.eye(1, len(bound_model.counts))[0])
    prior_model = prior_model.with_counts(0 * prior_model.counts)

    def compute_negative_hessian(model: BoundMixture) -> np.ndarray:
        return -compute_jacobian(
            lambda position: model.compute_log_density(position)[1].ravel(), model, point
        )

    posterior = compute_negative_hessian(bound_model)
    prior = compute_negative_hessian(prior_model)
    return (posterior + posterior.T - prior - prior.T) / 2, (prior + prior.T) / 2


def compute_row_scores(
    bound_model: BoundMixture, point: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of unique rows, each with its log-likelihood gradients (rows, parameters)."""
    responsibilities = bound_model.e_step(point, rows=True).responsibilities
    row_count = len(responsibilities)
    mixing_size = bound_model.mixing.size

    def compute_shifted_coefficients(row: int, sign: int) -> np.ndarray:
        # A cluster's terms depend only on its column, so all columns are shifted at once.
        step = sign * _STEP_SIZE * np.eye(bound_model.size)[row][:, None]
        offset, coefficients = bound_model.compute_natural_parameters(
            bound_model.normalize_parameters(point + step)
        )
        return np.vstack([coefficients, offset])

    differences = [
        compute_shifted_coefficients(row, 1) - compute_shifted_coefficients(row, -1)
        for row in range(mixing_size, bound_model.size)
    ]
    derivatives = np.hstack(differences) / (2 * _STEP_SIZE)
    block_size = max(_MAX_BLOCK_ENTRIES // point.size, 1)
    for start in range(0, row_count, block_size):
        block = slice(start, start + block_size)
        mixing = bound_model.mixing.select_rows(np.arange(row_count)[block])
        block_responsibilities = responsibilities[block]
        component_scores = (
            bound_model.design[block] @ derivatives[:-1] + derivatives[-1]
        ) * np.tile(block_responsibilities, bound_model.size - mixing_size)
        unit_steps = np.eye(mixing_size * bound_model.k).reshape(-1, mixing_size, bound_model.k)
        mixing_scores = []
        for step in _STEP_SIZE * unit_steps:
            above, below = (
                mixing.compute_log_weights(
                    mixing.normalize_parameters(point[:mixing_size] + sign * step)
                )
                for sign in (1, -1)
            )
            difference = ((above - below) * block_responsibilities).sum(1)
            mixing_scores.append(difference / (2 * _STEP_SIZE))
        yield block, np.column_stack([*mixing_scores, component_scores])


def compute_score_variance(bound_model: BoundMixture, point: np.ndarray) -> np.ndarray:
    """Return the covariance of the total score, under the sampling design if there is one."""
    if bound_model.data.survey_weights is None:
        variance = np.zeros((point.size, point.size))
        for rows, scores in compute_row_scores(bound_model, point):
            variance += (scores.T * bound_model.counts[rows]) @ scores
        return variance
    weights = bound_model.data.survey_weights[:, None]
    blocks = (
        (rows, scores * weights[rows]) for rows, scores in compute_row_scores(bound_model, point)
    )
    return bound_model.sampling_design.compute_total_covariance(blocks, bound_model.counts)


def _compute_inverse_root(information: np.ndarray) -> np.ndarray:
    """Return R such that R Rᵀ inverts ``information`` along its positive eigenvalues."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    is_positive = eigenvalues > 1e-8 * max(eigenvalues.max(), 1e-300)
    return eigenvectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])


def compute_mle_covariance(bound_model: BoundMixture, point: np.ndarray) -> np.ndarray:
    """Return the covariance of the maximum-likelihood estimate ``point``.

    It is the inverse of the score variance or, with survey weights, the sandwich estimator.
    """
    score_variance = compute_score_variance(bound_model, point)
    if bound_model.data.survey_weights is None:
        information = score_variance
    else:
        information = compute_negative_hessians(bound_model, point)[0]
    root = _compute_inverse_root(information)
    return root @ (root.T @ score_variance @ root) @ root.T


def compute_weight_variances(bound_model: BoundMixture, point: np.ndarray) -> np.ndarray:
    """Return the design variances (K,) of maximum-likelihood weights that are averaged over rows.

    With covariates or groups, the composition of the sample is itself a source of variance.
    """
    survey_weights = bound_model.data.survey_weights
    assert survey_weights is not None
    root = _compute_inverse_root(compute_negative_hessians(bound_model, point)[0])
    sensitivity = root @ (
        root.T @ compute_jacobian(bound_model.get_mixing_weights, bound_model, point)
    )
    mixing_parameters = bound_model.split_parameters(point)[0]
    row_mixing_weights = np.exp(bound_model.mixing.compute_log_weights(mixing_parameters))
    deviations = row_mixing_weights - bound_model.get_mixing_weights(point)
    composition = np.broadcast_to(
        deviations / bound_model.row_weights.sum(), (len(bound_model.counts), bound_model.k)
    )
    blocks = (
        (rows, (scores @ sensitivity + composition[rows]) * survey_weights[rows, None])
        for rows, scores in compute_row_scores(bound_model, point)
    )
    return bound_model.sampling_design.compute_total_covariance(
        blocks, bound_model.counts
    ).diagonal()


def compute_map_covariance(bound_model: BoundMixture, point: np.ndarray) -> np.ndarray:
    """Return the covariance of the MAP estimate ``point``.

    It is the inverse of the negative Hessian or, with survey weights, the sandwich estimator.
    """
    data_information, prior_information = compute_negative_hessians(bound_model, point)
    root = _compute_inverse_root(data_information + prior_information)
    if bound_model.data.survey_weights is None:
        return root @ root.T
    gradient_variance = compute_score_variance(bound_model, point) + prior_information
    return root @ (root.T @ gradient_variance @ root) @ root.T


def draw_around_mode(
    bound_model: BoundMixture, parameters: np.ndarray, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return ``count`` draws from the normal approximation at the MAP nearest to ``parameters``."""
    mode = run_em(bound_model, parameters, "map", 1e-9).parameters
    variances, axes = np.linalg.eigh(compute_map_covariance(bound_model, mode))
    # A weakly identified direction is bounded by the prior's tail, not by its curvature.
    root = axes * np.sqrt(np.clip(variances, 0, _MAX_LOG_VARIANCE))
    normals = rng.standard_normal((count, mode.size))
    for axis in np.flatnonzero(variances > 1):
        step = root[:, axis].reshape(mode.shape)
        above, below = (_find_tail_scale(bound_model, mode, sign * step) for sign in (1, -1))
        normals[:, axis] *= np.where(normals[:, axis] > 0, above, below)
    return [
        bound_model.project_parameters(mode + step.reshape(mode.shape)) for step in normals @ root.T
    ]


def _find_tail_scale(bound_model: BoundMixture, mode: np.ndarray, step: np.ndarray) -> float:
    """Return the scale factor, at most 1, for one side of a split normal (Geweke, 1989).

    The log of a rare level's probability has a far shorter upper tail than its curvature implies.
    ``step`` is one standard deviation; the density is matched at three.
    """
    min_log_density = bound_model.compute_log_density(mode)[0] - 3**2 / 2
    for scale in 0.8 ** np.arange(12):
        tail_point = bound_model.project_parameters(mode + 3 * scale * step)
        if bound_model.compute_log_density(tail_point)[0] >= min_log_density:
            break
    return float(scale)


def adjust_to_design(bound_model: BoundMixture, draws: np.ndarray) -> None:
    """Rescale relabelled ``draws`` of a weighted pseudo-posterior to the sandwich covariance.

    ``draws`` is modified in place. See Williams and Savitsky (2021).
    """
    center = draws.mean(0)
    mode = run_em(bound_model, bound_model.normalize_parameters(center), "map", 1e-9).parameters
    data_information, prior_information = compute_negative_hessians(bound_model, mode)
    information = data_information + prior_information
    root = _compute_inverse_root(information)
    gradient_variance = compute_score_variance(bound_model, mode) + prior_information
    variance_ratios, eigenvectors = np.linalg.eigh(root.T @ gradient_variance @ root)
    # A group within one unit has no variance between units, so its weights must not be shrunk.
    min_variance_ratio = 1.0 if hasattr(bound_model.mixing, "groups") else 0.0
    axes = root @ eigenvectors
    scale_increments = np.sqrt(np.maximum(variance_ratios, min_variance_ratio)) - 1
    adjustment = information @ axes * scale_increments @ axes.T
    for index, draw in enumerate(draws):
        shift = (draw - center).ravel() @ adjustment
        draws[index] = bound_model.normalize_parameters(draw + shift.reshape(draw.shape))
