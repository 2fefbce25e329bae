"""Markov mixing: each step's label depends on the previous step's label."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.pymc_builder import declare_dirichlet


class MarkovMixing(DirichletMixing):
    """A Markov chain of labels, with initial distribution π and transition matrix A.

    The parameters are log π above the K rows of log A, and each row has a Dirichlet(γ) prior. So
    the M-step is a mixture's, row by row: A_jk ∝ expected transitions from j to k + γ. ``length``
    is the length of a typical sequence, over which ``weights`` average the state probabilities.
    """

    def __init__(self, k: int, concentration: ArrayLike, length: int) -> None:
        super().__init__(concentration)
        self.size = k + 1
        self.length = length

    def declare_weights(self, k: int, name: str = "weights") -> Any:
        """Declare π and A in the current PyMC model, and return both."""
        prior = self.get_concentrations(k)
        initial = declare_dirichlet("initial", prior, "cluster")
        transitions = declare_dirichlet(
            "transitions", np.tile(prior, (k, 1)), ("cluster", "next_cluster")
        )
        return initial, transitions

    def permute_clusters(self, parameters: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Permute the columns of ``parameters``, and also the rows of A, by ``order``."""
        permuted = parameters.take(order, axis=1)
        permuted[1 : self.size] = permuted[1 + order]
        return permuted

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return ``initial``, ``transitions``, and the mean state probabilities as ``weights``."""
        probabilities = np.maximum(np.exp(parameters), 1e-300)
        initial, transitions = probabilities[..., :1, :], probabilities[..., 1:, :]
        # Σ_(t < length) π A^t by repeated squaring, from the most significant bit of the length.
        visits = initial
        matrix_power = transitions
        for bit in f"{self.length:b}"[1:]:
            visits = visits + visits @ matrix_power
            matrix_power = matrix_power @ matrix_power
            if bit == "1":
                visits = initial + visits @ transitions
                matrix_power = matrix_power @ transitions
        weights = visits[..., 0, :] / visits.sum(-1)
        return {"weights": weights, "initial": initial[..., 0, :], "transitions": transitions}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        initial = variables["initial"][..., None, :]
        probabilities = np.concatenate([initial, variables["transitions"]], -2)
        return np.log(np.maximum(probabilities, 1e-300))
