"""NUTS, run by nutpie, on the model with its labels marginalized.

The density is that of the PyMC declaration on the log-odds scale. Its gradient follows from the
E-step by Fisher's identity, so nothing is compiled for a new K or new data.
"""

import math
from typing import Any

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.inference.mcmc import compiled_logp, compiled_overdispersed_logp
from urnmix.inference.mcmc.nutpie_adapter import (
    Density,
    sample_positions,
    wrap_python_density,
)
from urnmix.inference.mcmc.reparameterization import TailTransform, apply_tail_transform
from urnmix.inference.parallel.progress import ProgressCallback
from urnmix.models.families.conjugate import ConjugateFamily

_MAX_WHITENED_PARAMETERS = 400  # up to this many, the Hessian at the mode whitens the coordinates
_FINITE_DIFFERENCE_STEP = 1e-5
_MIN_CURVATURE = 0.1  # lower bound on the absolute eigenvalues of the Hessian
_MAX_NONNORMALITY = 0.3  # below this, nutpie adapts only a diagonal mass matrix
_MIN_TUNING_STEPS = 100  # for a nearly normal posterior, which needs little adaptation


class UnconstrainedDensity:
    """The log posterior as a function of a whitened position, which is 0 at the ``mode``."""

    def __init__(self, bound_model: BoundModel, mode: np.ndarray) -> None:
        self.bound_model = bound_model
        self.mode = mode
        self.free_indices = np.flatnonzero(~bound_model.get_reference_mask(mode))
        self.dimension = len(self.free_indices)
        self.transform = TailTransform.from_mode(bound_model, mode, self.free_indices)
        self._has_tails = bool(self.transform.stretch.any())
        self.whitening = np.empty((0, 0))  # an empty matrix stands for the identity
        if 0 < self.dimension <= _MAX_WHITENED_PARAMETERS:
            self.whitening = _compute_whitening_matrix(self.evaluate, np.zeros(self.dimension))

    def _unwhiten(self, positions: np.ndarray) -> np.ndarray:
        displacements = positions @ self.whitening.T if self.whitening.size else positions
        return self.transform.origin + displacements

    def _build_parameters(self, free_values: np.ndarray) -> np.ndarray:
        """Return the parameters at ``free_values`` (..., dimension)."""
        if free_values.ndim == 2 and not self.bound_model.supports_batches:
            return np.array([self._build_parameters(values) for values in free_values])
        raw = np.empty((*free_values.shape[:-1], self.mode.size))
        raw[:] = self.mode.ravel()
        raw[..., self.free_indices] = free_values
        return self.bound_model.normalize_parameters(raw.reshape(*raw.shape[:-1], *self.mode.shape))

    def evaluate(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density at ``position``, and its gradient."""
        free_values = self._unwhiten(position)
        if self._has_tails:
            free_values, derivative, curvature = apply_tail_transform(self.transform, free_values)
        value, gradient = self.bound_model.compute_log_density(self._build_parameters(free_values))
        gradient = gradient.take(self.free_indices)
        if self._has_tails:
            value += np.log(derivative).sum()
            gradient = gradient * derivative + curvature / derivative
        return value, gradient @ self.whitening if self.whitening.size else gradient

    def to_parameters(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the parameters at ``positions`` (draws, dimension), and the log Jacobians."""
        free_values = self._unwhiten(positions)
        if not self._has_tails:
            return self._build_parameters(free_values), 0.0
        free_values, derivatives, _ = apply_tail_transform(self.transform, free_values)
        return self._build_parameters(free_values), np.log(derivatives).sum(1)

    def measure_nonnormality(self, rng: np.random.Generator) -> float:
        """Return the gradient's mean squared error from a standard normal's, at random points."""
        if not self.whitening.size:
            return math.inf
        points = rng.normal(size=(6, self.dimension))
        with np.errstate(all="ignore"):
            errors = [np.square(self.evaluate(point)[1] + point).mean() for point in points]
        return float(np.median(errors))

    def build_nutpie_model(self, initial_position: np.ndarray) -> Any:
        """Return the density for nutpie, as one compiled function if the model has one."""
        bound_model = self.bound_model
        if not bound_model.is_compiled:
            return wrap_python_density(self.evaluate, initial_position)
        arguments = bound_model, self.mode, self.free_indices, self.whitening
        if isinstance(bound_model.family, ConjugateFamily):
            sections = compiled_logp.build_contrast_sections(bound_model.family)
            buffer = compiled_logp.pack_model(*arguments, sections)
            return compiled_logp.build_nutpie_model(buffer, initial_position)
        buffer = compiled_overdispersed_logp.pack_model(*arguments, self.transform)
        return compiled_logp.build_nutpie_model(
            buffer, initial_position, compiled_overdispersed_logp.write_log_density
        )


def run_chain(
    bound_model: BoundModel,
    start: np.ndarray,
    tune: int,
    draws: int,
    target_accept: float,
    rng: np.random.Generator,
    advance: ProgressCallback,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sample from the mode ``start``; return parameters (draws, size, K) and sampler statistics."""
    density = UnconstrainedDensity(bound_model, start)
    if not density.dimension:
        log_densities = np.full(draws, bound_model.compute_log_density(start)[0])
        statistics = {"lp": log_densities, "diverging": log_densities == np.inf}
        return np.repeat(start[None], draws, 0), statistics
    # At a mode the gradient is zero, and nutpie scales its first steps by the gradient.
    initial_position = rng.normal(0, 0.7 if density.whitening.size else 0.05, density.dimension)
    model = density.build_nutpie_model(initial_position)
    is_normal = density.measure_nonnormality(rng) < _MAX_NONNORMALITY
    tuning_steps = min(tune, max(tune // 4, _MIN_TUNING_STEPS)) if is_normal else tune
    advance(tune - tuning_steps)
    positions, statistics = sample_positions(
        model, density.dimension, tuning_steps, draws, target_accept, rng, advance, is_normal
    )
    parameters, log_jacobians = density.to_parameters(positions)
    return parameters, statistics | {"lp": statistics["lp"] - log_jacobians}


def _compute_whitening_matrix(density: Density, mode: np.ndarray) -> np.ndarray:
    """Return the symmetric matrix that maps a standard normal to the Laplace approximation.

    The matrix is empty if the Hessian at ``mode`` is not finite.
    """
    gradient = density(mode)[1]
    steps = _FINITE_DIFFERENCE_STEP * np.eye(len(mode))
    differences = np.array([gradient - density(mode + step)[1] for step in steps])
    if not np.isfinite(differences).all():
        return np.empty((0, 0))
    negative_hessian = (differences + differences.T) / (2 * _FINITE_DIFFERENCE_STEP)
    eigenvalues, eigenvectors = np.linalg.eigh(negative_hessian)
    return eigenvectors / np.sqrt(np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)) @ eigenvectors.T
