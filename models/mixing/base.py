"""The interface between the prior on labels and inference."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from urnmix.models.family import BatchFloat, Estimate
from urnmix.models.model_data import ModelData


class MixingDistribution(ABC):
    """The prior on labels. Its parameters have shape (size, K), and its methods mirror `Family`.

    ``label_counts`` are the observed or expected counts of the labels, as
    `aggregate_label_counts` returns them.

    Attributes
    ----------
    size : int
        The number of rows of the parameter array.
    varies_by_row : bool
        Whether the mixing weights differ between the rows of the data.
    prior : ndarray (1, 1 or K)
        A table like a Dirichlet's concentrations. It determines which clusters are exchangeable.
    conjugate : bool
        Whether the class implements the Gibbs step `draw_conditional`.
    supports_batches : bool
        As in `Family`, with `compute_log_weights` in place of `natural`.
    """

    size: int
    varies_by_row: bool
    prior: np.ndarray = np.ones((1, 1))
    conjugate: bool = False
    supports_batches: bool = False

    @abstractmethod
    def compute_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log probabilities of the labels, with shape (1, K) or (rows, K)."""

    @abstractmethod
    def maximize(
        self, label_counts: np.ndarray, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Return parameters that maximize EM's lower bound, or improve it over ``current``."""

    @abstractmethod
    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the log prior density in the objective of ``estimate``."""

    @abstractmethod
    def gradient(self, parameters: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        """Return the gradient of the "map" objective with respect to ``parameters``."""

    @abstractmethod
    def compute_log_determinant(self, parameters: np.ndarray, label_counts: np.ndarray) -> float:
        """Return the log determinant of the negative Hessian at a mode.

        The Hessian is taken in the coordinates of which `log_prior` is a density.
        """

    @abstractmethod
    def compute_log_jacobian(self, k: int) -> float:
        """Return the counterpart of `Family.log_jacobian`, for all ``k`` clusters."""

    @abstractmethod
    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid parameters."""

    @abstractmethod
    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the redundant entries of ``parameters``, which a sampler holds fixed."""

    @abstractmethod
    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the parameters of ``k`` clusters from the prior."""

    @abstractmethod
    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Convert parameters (..., size, K) to named variables, including ``weights`` (..., K)."""

    @abstractmethod
    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""

    @abstractmethod
    def declare_weights(self, k: int, name: str = "weights") -> Any:
        """Declare the prior in the current PyMC model; return weights (K,) or (rows, K)."""

    def permute_clusters(self, parameters: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Give cluster k the column ``order[k]`` of an array that begins with these parameters."""
        return parameters.take(order, axis=1)

    def bind_data(self, data: ModelData) -> MixingDistribution:
        """Return the same distribution for the rows of ``data``."""
        return self

    def select_rows(self, row_indices: np.ndarray) -> MixingDistribution:
        """Return the same distribution for the rows at ``row_indices``."""
        return self

    @property
    def n_free(self) -> int:
        """The number of free parameters of each cluster other than the reference cluster."""
        return self.size

    def aggregate_label_counts(self, row_label_counts: np.ndarray) -> np.ndarray:
        """Aggregate label counts (rows, K) to the statistics of `maximize` and `gradient`."""
        return row_label_counts

    def draw_conditional(
        self, label_counts: np.ndarray, current: np.ndarray, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """Take a Gibbs step; return the distribution with new hyperparameters, and parameters."""
        raise NotImplementedError

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The current values of the hyperparameters that samplers draw, by name."""
        return {}

    def marginalize_hyperparameters(
        self, parameters: np.ndarray
    ) -> tuple[float, np.ndarray | float]:
        """Return what marginalizing `hyperparameters` adds to `log_prior` and to `gradient`."""
        return 0.0, 0.0

    def draw_hyperparameters(
        self, draws: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Draw each of `hyperparameters` once for each of the parameter arrays in ``draws``."""
        return {}

    def with_flat_prior(self) -> Self:
        """Return the same distribution under a prior that is valid for any K."""
        return self
