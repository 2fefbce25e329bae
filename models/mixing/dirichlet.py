"""The same mixing weights for every row: π ~ Dirichlet(γ), and z ~ Categorical(π)."""

import math
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from urnmix.models.family import SMALLEST, BatchFloat, Estimate, log_gamma_draws, pseudo_count
from urnmix.models.mixing.base import MixingDistribution
from urnmix.models.pymc_builder import declare_dirichlet


class DirichletMixing(MixingDistribution):
    """Dirichlet-distributed mixing weights, whose parameters are log π as one row.

    ``concentration`` is γ: a scalar, or one value for each cluster.
    """

    size = 1
    varies_by_row = False
    conjugate = True
    supports_batches = True

    def __init__(self, concentration: ArrayLike) -> None:
        self.prior = np.atleast_2d(np.asarray(concentration, float))

    def declare_weights(self, k: int, name: str = "weights") -> Any:
        """Declare π in the current PyMC model, and return it."""
        return declare_dirichlet(name, self.get_concentrations(k), "cluster")

    def maximize(
        self, label_counts: np.ndarray, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Return log π, where π_k = (expected rows in cluster k + γ) / (all rows + Kγ)."""
        smoothed_counts = label_counts + (pseudo_count(self.prior, estimate) + SMALLEST)
        return np.log(smoothed_counts / smoothed_counts.sum(-1, keepdims=True))

    def get_concentrations(self, k: int) -> np.ndarray:
        """Return γ, with shape (K,)."""
        return self.prior[0].repeat(k // self.prior.size)

    def compute_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return log π, with shape (1, K)."""
        return parameters[..., :1, :]

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the Dirichlet log density, summed over the rows of ``parameters``."""
        row_count, k = parameters.shape[-2:]
        constant = _compute_log_normalizer(self.prior.tobytes(), k)
        if estimate == "map":
            constant += math.log(k)  # from the Jacobian of PyMC's simplex transform
        log_kernel = (parameters * pseudo_count(self.prior, estimate)).sum((-2, -1))
        return row_count * constant + log_kernel

    def gradient(self, parameters: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Return the gradient of the "map" objective with respect to the log-odds."""
        smoothed_counts = label_counts + self.prior
        return smoothed_counts - np.exp(parameters) * smoothed_counts.sum(1, keepdims=True)

    def compute_log_determinant(self, parameters: np.ndarray, label_counts: np.ndarray) -> float:
        """Return the log determinant of the negative Hessian at the mode."""
        smoothed_counts = label_counts + self.prior
        log_ratio = np.log(smoothed_counts).sum() - np.log(smoothed_counts.sum())
        return float(log_ratio + 2 * np.log(smoothed_counts.size))

    def compute_log_jacobian(self, k: int) -> float:
        """Return the constant from PyMC's simplex transform."""
        return self.size * math.log(k)

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Return the log-softmax of each row of ``raw``."""
        return raw - np.logaddexp.reduce(raw, -1, keepdims=True)

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the largest weight in each row of ``parameters``."""
        return np.arange(parameters.shape[1]) == parameters.argmax(1)[:, None]

    def draw_log_weights(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw log weights from the posterior, for each row of the cluster ``sizes``."""
        return self.normalize_parameters(log_gamma_draws(sizes + self.prior, rng))

    def with_flat_prior(self) -> Self:
        """Return the distribution with γ = 1."""
        return type(self)(1.0)

    def aggregate_label_counts(self, row_label_counts: np.ndarray) -> np.ndarray:
        """Sum the label counts over the rows, to shape (1, K)."""
        return row_label_counts.sum(0, keepdims=True)

    def draw_conditional(
        self, label_counts: np.ndarray, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Return this distribution, and a draw of log π given ``label_counts``."""
        return self, self.draw_log_weights(label_counts, rng)

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each row of the parameters from the prior."""
        return self.draw_log_weights(np.zeros((self.size, k)), rng)

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return π as ``weights``."""
        return {"weights": np.maximum(np.exp(parameters[..., 0, :]), 1e-300)}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        return np.log(np.maximum(variables["weights"], 1e-300))[..., None, :]


@lru_cache
def _compute_log_normalizer(concentration_bytes: bytes, k: int) -> float:
    prior = np.resize(np.frombuffer(concentration_bytes), k)
    return math.lgamma(prior.sum()) - sum(map(math.lgamma, prior))
