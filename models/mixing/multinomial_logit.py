"""Mixing weights that depend on covariates: z_i ~ Categorical(softmax(w_i β)).

The prior on each term's K coefficients is a zero-sum normal, on covariates scaled to unit
variance. It is symmetric in the clusters, so their labels stay exchangeable.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from urnmix.models.family import Estimate
from urnmix.models.mixing.base import MixingDistribution
from urnmix.models.model_data import ModelData

_PRIOR_SCALE = 2.5  # the prior's standard deviation
_PRIOR_PRECISION = _PRIOR_SCALE**-2
_MAX_COEFFICIENT = 200.0  # bounds a coefficient that would diverge under complete separation


def _compute_log_softmax(scores: np.ndarray) -> np.ndarray:
    """Normalize along the first axis, along which reductions are fastest."""
    scores = scores - scores.max(0)
    return scores - np.log(np.exp(scores).sum(0))


@dataclass(frozen=True)
class MultinomialLogitMixing(MixingDistribution):
    """A multinomial logit, whose parameters are β for the scaled covariates, with shape (terms, K).

    Attributes
    ----------
    covariates : ndarray (rows, terms)
        A column of ones, followed by the unscaled covariates.
    scaling : ndarray (terms, terms)
        The scaled covariates are ``covariates @ scaling``.
    counts : ndarray (rows,)
        The weight of each row in the average that gives ``weights``.
    offsets : ndarray (K, rows) or 0
        Known terms of the log-odds.
    """

    covariates: np.ndarray
    scaling: np.ndarray
    counts: np.ndarray
    offsets: np.ndarray | float = 0.0
    varies_by_row = True

    def declare_weights(self, k: int, name: str = "weights") -> Any:
        """Declare the regression in the current PyMC model; return the weights (rows, K)."""
        import pymc as pm
        import pytensor.tensor as pt

        shape = self.size, k
        if k > 1:
            effects = pm.ZeroSumNormal("effects", _PRIOR_SCALE, shape=shape)
        else:
            effects = pt.zeros(shape)
        coefficients = pt.dot(self.scaling, effects - effects[:, :1]).T
        pm.Deterministic("coefficients", coefficients, dims=("cluster", "covariate"))
        weights = pt.special.softmax(pt.dot(self._scaled_covariates.T, effects), axis=1)
        pm.Deterministic(name, pt.dot(self.counts / self.counts.sum(), weights), dims="cluster")
        return weights

    @cached_property
    def _scaled_covariates(self) -> np.ndarray:
        """The scaled covariates, transposed to shape (terms, rows)."""
        return np.ascontiguousarray((self.covariates @ self.scaling).T)

    @property
    def size(self) -> int:  # type: ignore[override]
        """The number of terms, including the intercept."""
        return len(self.scaling)

    def select_rows(self, row_indices: np.ndarray) -> MultinomialLogitMixing:
        """Return the same regression for the rows at ``row_indices``."""
        return replace(
            self, covariates=self.covariates[row_indices], counts=self.counts[row_indices]
        )

    def bind_data(self, data: ModelData) -> MultinomialLogitMixing:
        """Return the same regression for the covariates of ``data``."""
        assert data.covariates is not None
        return replace(self, covariates=data.covariates, counts=data.row_weights)

    def _compute_log_probabilities(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log probabilities of the labels, with shape (K, rows)."""
        return _compute_log_softmax(parameters.T @ self._scaled_covariates + self.offsets)

    def compute_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log probabilities of the labels, with shape (rows, K)."""
        return np.ascontiguousarray(self._compute_log_probabilities(parameters).T)

    def _compute_information(
        self, parameters: np.ndarray, row_totals: np.ndarray, precision: float
    ) -> np.ndarray:
        """Return the negative Hessian, in blocks by cluster.

        It has unit curvature in the directions that the zero-sum constraint fixes, so that it is
        positive definite.
        """
        term_count, k = parameters.shape
        covariates = self._scaled_covariates
        probabilities = np.exp(self._compute_log_probabilities(parameters))
        weighted = (probabilities[:, None] * covariates).reshape(k * term_count, -1)
        information = -(weighted * row_totals) @ weighted.T
        diagonal_blocks = ((weighted * row_totals) @ covariates.T).reshape(
            k, term_count, term_count
        )
        blocks = information.reshape(k, term_count, k, term_count)
        blocks[np.arange(k), :, np.arange(k)] += diagonal_blocks
        mean_projection = np.tile(np.eye(term_count), (k, k)) / k
        prior_information = precision * (np.eye(k * term_count) - mean_projection)
        return information + prior_information + mean_projection

    def maximize(
        self, label_counts: np.ndarray, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Take a Newton step from ``current``, halved until the lower bound does not decrease."""
        if current is None:
            current = np.zeros((self.size, label_counts.shape[1]))
            current = self.maximize(label_counts, current, estimate)
        precision = 0.0 if estimate == "ml" else _PRIOR_PRECISION
        row_totals = label_counts.sum(1)

        def compute_lower_bound(parameters: np.ndarray) -> float:
            penalty = precision * (parameters**2).sum() / 2
            return float((label_counts * self.compute_log_weights(parameters)).sum() - penalty)

        gradient = self.gradient(current, label_counts) + (_PRIOR_PRECISION - precision) * current
        damped_precision = precision + 1e-9 * row_totals.sum()
        information = self._compute_information(current, row_totals, damped_precision)
        step = np.linalg.solve(information, gradient.T.ravel()).reshape(current.T.shape).T
        step *= min(1.0, 5 / max(np.abs(step).max(), 1e-300))
        current_bound = compute_lower_bound(current)
        for halving_count in range(12):
            candidate = self.normalize_parameters(current + step / 2**halving_count)
            is_in_range = np.abs(candidate).max() < _MAX_COEFFICIENT
            if is_in_range and compute_lower_bound(candidate) >= current_bound:
                return candidate
        return current

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> float:
        """Return the log density of the zero-sum normal prior."""
        free_count = parameters.size - len(parameters)
        constant = free_count * math.log(math.tau * _PRIOR_SCALE**2)
        return float(-((parameters**2).sum() / _PRIOR_SCALE**2 + constant) / 2)

    def gradient(self, parameters: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Return the gradient of the "map" objective with respect to β."""
        probabilities = np.exp(self._compute_log_probabilities(parameters))
        residuals = label_counts.T - probabilities * (label_counts @ np.ones(len(probabilities)))
        return self._scaled_covariates @ residuals.T - parameters / _PRIOR_SCALE**2

    def compute_log_determinant(self, parameters: np.ndarray, label_counts: np.ndarray) -> float:
        """Return the log determinant of the negative Hessian in the zero-sum subspace."""
        information = self._compute_information(parameters, label_counts.sum(1), _PRIOR_PRECISION)
        return float(np.linalg.slogdet(information)[1])

    def compute_log_jacobian(self, k: int) -> float:
        """Return the constant from the orthonormal basis of the zero-sum subspace."""
        return self.size * math.log(k) / 2

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Center each term's coefficients, so that they sum to zero."""
        return raw - raw.mean(-1, keepdims=True)

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the coefficients of cluster 0."""
        return np.broadcast_to(np.arange(parameters.shape[1]) == 0, parameters.shape)

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw β from the zero-sum normal prior."""
        return self.normalize_parameters(rng.normal(0, _PRIOR_SCALE, (self.size, k)))

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return ``weights``, averaged over the rows, and ``coefficients``.

        The coefficients are log-odds against cluster 0, for the unscaled covariates.
        """
        draws = parameters.reshape(-1, *parameters.shape[-2:])
        row_proportions = self.counts / self.counts.sum()
        weights = np.array(
            [np.exp(self._compute_log_probabilities(draw)) @ row_proportions for draw in draws]
        )
        coefficients = (self.scaling @ (parameters - parameters[..., :1])).swapaxes(-1, -2)
        return {"weights": weights.reshape(coefficients.shape[:-1]), "coefficients": coefficients}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        coefficients = variables["coefficients"].swapaxes(-1, -2)
        return self.normalize_parameters(np.linalg.inv(self.scaling) @ coefficients)
