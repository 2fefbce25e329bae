"""The point estimate of a user's PyMC model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from urnmix.inference.assessment.information_criteria import Criteria
from urnmix.inference.bound_model import EStepResult
from urnmix.results.cluster_result import require_memberships
from urnmix.results.fitted_model import FittedModel
from urnmix.results.mixture_fit import MixtureFit
from urnmix.utils.formatting import Block


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DeclaredFit(MixtureFit):
    """A fit with ``pymc_model=``. ``variables`` holds all the model's variables by name.

    Attributes
    ----------
    own_variables : dict of ndarray
        The estimate of each variable of the PyMC model.
    scores : ndarray (unique rows,)
        The log-likelihood of each unique row, or NaN if the model does not define it.
    shares : ndarray (unique rows, K)
        The responsibilities, or NaN if the model does not define them.
    n_moved : int
        The number of parameters that were optimized.
    """

    own_variables: dict[str, np.ndarray]
    scores: np.ndarray
    shares: np.ndarray
    n_moved: int

    @cached_property
    def variables(self) -> dict[str, np.ndarray]:
        """All variables of the PyMC model by name."""
        return self.own_variables

    @cached_property
    def fitted_model(self) -> FittedModel:
        """The model with this estimate, which predicts and refits."""
        return replace(super().fitted_model, get_pymc_variables=[self.own_variables].copy)

    @cached_property
    def e_step_result(self) -> EStepResult:
        """The stored log-likelihoods and responsibilities, without sufficient statistics."""
        require_memberships(self.shares)
        counts = self.model_frame.data.counts
        empty = np.empty(0)
        return EStepResult(
            self.log_likelihood, counts @ self.shares, empty, empty, self.scores, self.shares
        )

    @property
    def log_likelihood(self) -> float:
        """The log probability of the data under the PyMC model."""
        return float(self.model_frame.data.counts @ self.scores)

    @property
    def concentration(self) -> None:
        """None, because the PyMC model defines the prior."""
        return None

    @property
    def n_parameters(self) -> int:
        """The number of parameters that were optimized."""
        return self.n_moved

    @cached_property
    def criteria(self) -> Criteria:
        """Unsupported for a PyMC model: access raises `UnsupportedCombinationError`."""
        self.model_frame.require_support("information criteria")
        raise AssertionError

    @cached_property
    def log_evidence(self) -> float:
        """NaN, because Laplace's approximation is not computed for a PyMC model."""
        return np.nan

    def compute_comparison_metrics(self) -> dict[str, Any]:
        """Return the log-likelihood and the smallest cluster size, for `compare_k`."""
        return {
            "log_likelihood": self.log_likelihood,
            "smallest": int(self.as_cluster_result().sizes.min()),
        }

    def build_blocks(self) -> list[Block]:
        """Return the printed output, with the values of variables of at most 8 elements."""
        small_variables = {
            name: value
            for name, value in self.variables.items()
            if value.size <= 8 and name not in ("weights", "components")
        }
        values = "; ".join(
            f"{name} {np.round(value, 3).tolist()}" for name, value in small_variables.items()
        )
        has_memberships = not np.isnan(self.shares).any()
        heading, *other_blocks = super().build_blocks() if has_memberships else self.build_summary()
        return [
            heading,
            f"The {self.model_frame.pymc_role} is that of your PyMC model. {values}".strip(),
            *other_blocks,
        ]
