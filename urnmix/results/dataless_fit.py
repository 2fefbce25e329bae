"""A fitted model without its training rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.errors import InvalidArgumentError
from urnmix.models.family import Estimate
from urnmix.results.cluster_result import get_cluster_names
from urnmix.results.fit import Fit, LocalFit
from urnmix.results.fitted_model import FittedModel
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep
from urnmix.utils.formatting import Block, Heading

# An allowlist, because other variables of a user's PyMC model may hold per-row values.
_SAVED_VARIABLES = {
    "weights",
    "components",
    "precision",
    "sds",
    "joint",
    "coefficients",
    "group_weights",
    "initial",
    "transitions",
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DatalessFit(Fit):
    """A fit saved with ``include_data=False``. It predicts new rows and holds no per-row data.

    Attributes
    ----------
    draws : ndarray (draws, size, K), optional
        A subset of the draws of a posterior's parameters, over which predictions are averaged.
    """

    saved_variables: dict[str, np.ndarray]
    estimate: Estimate
    draws: np.ndarray | None
    joined: np.ndarray | None

    @classmethod
    def from_result(cls, result: Any) -> DatalessFit:
        """Extract the model of a fit, a posterior, a `Stability`, or a sweep at its ``best_k``."""
        if isinstance(result, DatalessFit):
            return result
        result = getattr(result, "on_sample", result)
        if not isinstance(result, LocalFit | xr.DataTree | Sweep | Stability):
            raise InvalidArgumentError(
                f"include_data=False takes a fit, a posterior or a sweep, "
                f"not {type(result).__name__}."
            )
        clustering = as_cluster_result(result)
        clustering.require_support("include_data=False")
        fitted_model = clustering.fitted_model
        variables = clustering.variables
        fit = result if isinstance(result, Fit) else None
        return cls(
            model_frame=clustering.model_frame.drop_rows(),
            parameters=fitted_model.parameters,
            trace=fit.trace if fit else np.full(1, np.nan),
            converged=fit.converged if fit else True,
            restarts=fit.restarts if fit else np.zeros(1),
            seed=fitted_model.seed,
            names=tuple(clustering.names),
            saved_variables={name: variables[name] for name in variables.keys() & _SAVED_VARIABLES},
            estimate=fitted_model.estimate,
            draws=None if fitted_model.get_draws is None else fitted_model.get_draws(),
            joined=fitted_model.merge_index,
        )

    @property
    def k(self) -> int:
        """The number of clusters, after any merging."""
        return len(self.names)

    @cached_property
    def variables(self) -> dict[str, np.ndarray]:
        """The parameters by name."""
        return self.saved_variables

    @cached_property
    def fitted_model(self) -> FittedModel:
        """The model with the saved estimate or draws."""
        get_draws = None if self.draws is None else self.draws.copy
        return replace(super().fitted_model, get_draws=get_draws, merge_index=self.joined)

    def build_blocks(self) -> list[Block]:
        """Return the printed output: the model, and the weights of its clusters."""
        index = pd.Index(get_cluster_names(self.names, self.k), name="cluster")
        return [
            Heading(f"{type(self.model).__name__}, K={self.k}, saved without its data"),
            f"{len(self.model_frame.encoder.features):,} features. It predicts new rows.",
            pd.DataFrame({"weight": self.weights}, index),
        ]
