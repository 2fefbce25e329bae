"""The interface of a family that can be one factor of a product."""

from abc import abstractmethod
from typing import Any

import numpy as np

from urnmix.models.family import Family


class Factor(Family):
    """A family that declares its prior and its likelihood separately in a shared PyMC model."""

    @abstractmethod
    def declare_part(self, k: int) -> tuple[Any, dict[str, Any]]:
        """Declare the prior. Return the parameters (size, K) and the named variables."""

    @abstractmethod
    def declare_part_likelihood(
        self, variables: dict[str, Any], labels: Any, rows: np.ndarray
    ) -> None:
        """Declare ``rows`` as observed, given the named ``variables`` and the rows' ``labels``."""

    @abstractmethod
    def build_symbolic_part(self, parameters: Any, /) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""

    def with_default_prior(self) -> Factor:
        """Return the same rows under a prior that is the same for every cluster."""
        return self.with_prior(1.0)
