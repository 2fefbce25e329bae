"""Draws that represent the uncertainty about a fit's membership coefficients.

It has two parts: the uncertainty given the clusters, and a normal term for the uncertainty about
the clusters themselves.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from urnmix.inference.assessment import fisher_information
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.algorithm import run_squarem
from urnmix.inference.mcmc.hamiltonian import sample_whitened
from urnmix.models.family import Estimate

_MAX_JOINT_PARAMETERS = 1500  # for the Hessian of all parameters
_STEP_SIZE = 1e-4
_NORMAL_DRAW_COUNT = 20_000
_HMC_TUNE_STEPS = 100
_MIN_HMC_DRAWS, _MAX_HMC_DRAWS = 500, 4000
_HMC_BUDGET = 2e7  # draws × rows × clusters
# The maximum ratio between the decreases in log density at +2 and -2 standard deviations.
_MAX_ASYMMETRY = 2.0

type Gradient = Callable[[np.ndarray], np.ndarray]


class ConditionalModel:
    """The objective in the mixing parameters, with the clusters fixed at ``parameters``."""

    def __init__(
        self, bound_model: BoundMixture, parameters: np.ndarray, estimate: Estimate
    ) -> None:
        log_likelihoods = bound_model.compute_log_likelihoods(parameters) + bound_model.label_mask
        self.likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True))
        self.mixing = bound_model.mixing
        self.row_weights = bound_model.row_weights
        self.estimate = estimate

    def _run_e_step(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        joint = self.likelihoods * np.exp(self.mixing.compute_log_weights(point))
        totals = joint @ np.ones(joint.shape[1]) + 1e-300
        objective = self.row_weights @ np.log(totals)
        if self.estimate != "ml":
            objective += self.mixing.log_prior(point, "map")
        return float(objective), self.mixing.aggregate_label_counts(
            joint * (self.row_weights / totals)[:, None]
        )

    def compute_objective(self, unnormalized: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective and its gradient."""
        point = self.mixing.normalize_parameters(unnormalized)
        objective, expected_counts = self._run_e_step(point)
        gradient = self.mixing.gradient(point, expected_counts)
        if self.estimate == "ml":
            gradient = gradient - self.mixing.gradient(point, 0 * expected_counts)
        return objective, gradient

    def find_optimum(self, start: np.ndarray) -> np.ndarray:
        """Return the optimum that EM reaches from ``start``."""

        def run_em_step(point: np.ndarray) -> tuple[float, np.ndarray]:
            objective, expected_counts = self._run_e_step(point)
            return objective, self.mixing.maximize(expected_counts, point, self.estimate)

        return run_squarem(
            run_em_step, self.mixing.normalize_parameters, start, 1e-8, 200
        ).parameters


def draw_membership_coefficients(
    bound_model: BoundMixture,
    parameters: np.ndarray,
    estimate: Estimate,
    term_count: int,
    get_alternatives: Callable[[], Iterable[np.ndarray]],
) -> np.ndarray:
    """Return draws (draws, terms, K) of the first ``term_count`` rows of the mixing parameters.

    Given the clusters, they are normal if the density is nearly so. It is not where a level has
    almost no rows in some cluster, since the data then bound a coefficient on one side only, and
    the draws come from Hamiltonian Monte Carlo. With groups, whose variance dominates the
    uncertainty, they are always normal. ``get_alternatives`` returns other plausible parameters.
    """
    rng = np.random.default_rng(0)
    point = bound_model.split_parameters(parameters)[0]
    term_entries = np.arange(term_count * bound_model.k)
    if bound_model.data.survey_weights is not None:
        sandwich = fisher_information.compute_mle_covariance(bound_model, parameters)
        steps = _draw_normal(sandwich[np.ix_(term_entries, term_entries)], _NORMAL_DRAW_COUNT, rng)
        return _add_steps(point[:term_count], term_entries, steps)
    all_entries = np.flatnonzero(~bound_model.get_reference_mask(parameters))
    entries = all_entries[all_entries < point.size]
    term_entries = entries[entries < len(term_entries)]
    terms = slice(len(term_entries))
    conditional = ConditionalModel(bound_model, parameters, estimate)
    covariance = _invert_hessian(
        lambda position: conditional.compute_objective(position)[1], point, entries, len(entries)
    )
    if len(all_entries) <= _MAX_JOINT_PARAMETERS:
        gradient = _build_joint_gradient(bound_model, estimate)
        marginal = _invert_hessian(gradient, parameters, all_entries, len(entries))
        cluster_covariance = (marginal - covariance)[terms, terms]
    else:
        shifts = _compute_shifts(
            bound_model, parameters, estimate, get_alternatives(), term_entries
        )
        cluster_covariance = shifts.T @ shifts / len(shifts)
    if term_count < len(point) or _is_normal(conditional, point, entries, covariance):
        steps = _draw_normal(covariance[terms, terms] + cluster_covariance, _NORMAL_DRAW_COUNT, rng)
        return _add_steps(point[:term_count], term_entries, steps)
    mode, steps = _sample_conditional(
        ConditionalModel(bound_model, parameters, "map"), point, entries, rng
    )
    if estimate == "ml":  # the inverse Hessian diverges where a coefficient is unbounded
        shifts = _compute_shifts(bound_model, parameters, "map", get_alternatives(), term_entries)
        cluster_covariance = shifts.T @ shifts / len(shifts)
    return _add_steps(mode, entries, steps + _draw_normal(cluster_covariance, len(steps), rng))


def _add_steps(point: np.ndarray, entries: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return copies of ``point`` with each row of ``steps`` added to its flat ``entries``."""
    points = np.tile(point.ravel(), (len(steps), 1))
    points[:, entries] += steps
    return points.reshape(-1, *point.shape)


def _compute_root(covariance: np.ndarray) -> np.ndarray:
    """Return the principal axes as rows, scaled by their standard deviations."""
    variances, axes = np.linalg.eigh(covariance)
    return (axes * np.sqrt(np.maximum(variances, 0))).T


def _draw_normal(covariance: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``count`` antithetic draws with mean 0."""
    steps = rng.standard_normal((math.ceil(count / 2), len(covariance))) @ _compute_root(covariance)
    return np.concatenate([steps, -steps])[:count]


def _build_joint_gradient(bound_model: BoundMixture, estimate: Estimate) -> Gradient:
    prior_model = bound_model.with_counts(bound_model.counts * 0)

    def compute_gradient(unnormalized: np.ndarray) -> np.ndarray:
        point = bound_model.normalize_parameters(unnormalized)
        prior_gradient = prior_model.compute_log_density(point)[1] if estimate == "ml" else 0.0
        return bound_model.compute_log_density(point)[1] - prior_gradient

    return compute_gradient


def _invert_hessian(
    gradient: Gradient, point: np.ndarray, entries: np.ndarray, size: int
) -> np.ndarray:
    """Return the leading (size, size) block of the negative inverse Hessian in ``entries``."""
    hessian = np.empty((len(entries), len(entries)))
    for index in range(len(entries)):
        below, above = _add_steps(point, entries[[index]], np.array([[-_STEP_SIZE], [_STEP_SIZE]]))
        hessian[index] = (gradient(below) - gradient(above)).take(entries) / (2 * _STEP_SIZE)
    # A probability fitted at 0 or 1 has no curvature on the log-odds scale; it stays fixed.
    is_free = (np.arange(len(entries)) < size) | (np.diag(hessian) > 1e-5)
    curvatures, axes = np.linalg.eigh((hessian + hessian.T)[np.ix_(is_free, is_free)] / 2)
    root = (axes / np.sqrt(np.maximum(curvatures, 1e-8)))[:size]
    return root @ root.T


def _compute_shifts(
    bound_model: BoundMixture,
    parameters: np.ndarray,
    estimate: Estimate,
    alternatives: Iterable[np.ndarray],
    entries: np.ndarray,
) -> np.ndarray:
    """Return how far the optimum's ``entries`` move under each alternative's clusters."""
    start = bound_model.split_parameters(parameters)[0]
    optima = np.array(
        [
            ConditionalModel(bound_model, clusters, estimate).find_optimum(start)
            for clusters in (parameters, *alternatives)
        ]
    )
    log_odds = (optima - optima[..., :1]).reshape(len(optima), -1)[:, entries]
    return log_odds[1:] - log_odds[0]


def _is_normal(
    model: ConditionalModel, point: np.ndarray, entries: np.ndarray, covariance: np.ndarray
) -> bool:
    """Return whether the objective decreases about symmetrically along each principal axis."""
    max_objective = model.compute_objective(point)[0]
    for axis in _compute_root(covariance)[::-1]:
        endpoints = _add_steps(point, entries, np.outer([2, -2], axis))
        decreases = [max_objective - model.compute_objective(endpoint)[0] for endpoint in endpoints]
        if not max(decreases) <= _MAX_ASYMMETRY * min(decreases):
            return False
    return True


def _sample_conditional(
    model: ConditionalModel, start: np.ndarray, entries: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mode, and posterior draws of the displacement of its ``entries``."""
    mode = model.find_optimum(start)
    covariance = _invert_hessian(
        lambda position: model.compute_objective(position)[1], mode, entries, len(entries)
    )
    root = _compute_root(covariance)

    def evaluate_whitened(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = model.compute_objective(
            _add_steps(mode, entries, (position @ root)[None])[0]
        )
        return value, root @ gradient.take(entries)

    draw_count = int(np.clip(_HMC_BUDGET // model.likelihoods.size, _MIN_HMC_DRAWS, _MAX_HMC_DRAWS))
    draws = sample_whitened(evaluate_whitened, len(entries), _HMC_TUNE_STEPS, draw_count, rng)
    return mode, draws @ root
