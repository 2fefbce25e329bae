"""A fit in which some clusters have been merged."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from urnmix.inference.bound_model import EStepResult
from urnmix.results.fit import Fit, LocalFit
from urnmix.results.fitted_model import FittedModel
from urnmix.utils.formatting import Block, Heading


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MergedFit(LocalFit):
    """The result of `merge_clusters`. A merged cluster is the mixture of its members.

    Attributes
    ----------
    source : Fit
        The fit before any merging.
    joined : ndarray (K of the model,)
        The index of the merged cluster that contains each of the model's clusters.
    """

    source: LocalFit
    joined: np.ndarray

    @classmethod
    def from_fields(cls, source: LocalFit, joined: np.ndarray, names: tuple[str, ...]) -> MergedFit:
        """Build the merged fit, which shares the other fields of `Fit` with ``source``."""
        base_fields: Any = {field.name: getattr(source, field.name) for field in fields(Fit)}
        return cls(**base_fields | {"names": names}, source=source, joined=joined)

    def to_fields(self) -> dict[str, Any]:
        """Return the arguments of `from_fields`, which are all that is saved."""
        return {"source": self.source, "joined": self.joined, "names": self.names}

    @property
    def k(self) -> int:
        """The number of clusters after merging."""
        return len(self.names)

    @cached_property
    def fitted_model(self) -> FittedModel:
        """The model of ``source``, with the merging applied to all that it predicts."""
        return replace(self.source.fitted_model, merge_index=self.joined)

    @cached_property
    def e_step_result(self) -> EStepResult:
        """The last E-step, by unique row."""
        result = self.source.e_step_result
        merge_columns = self.fitted_model.merge_columns
        return result._replace(
            sizes=merge_columns(result.sizes),
            responsibilities=merge_columns(result.responsibilities),
        )

    @cached_property
    def variables(self) -> dict[str, np.ndarray]:
        """The parameters by name. Probabilities of clusters are summed, and others averaged."""
        unmerged = self.source.variables
        merge_columns = self.fitted_model.merge_columns
        variables: dict[str, np.ndarray] = {
            name: merge_columns(unmerged[name])
            for name in ("weights", "group_weights", "initial")
            if name in unmerged
        }

        def compute_cluster_means(values: np.ndarray) -> np.ndarray:
            """Return the weighted means of ``values`` (K, ...) within the merged clusters."""
            weights = np.maximum(unmerged["weights"], 1e-300)
            return (merge_columns(values.T * weights) / merge_columns(weights)).T

        variables["components"] = compute_cluster_means(unmerged["components"])
        if "precision" in unmerged and unmerged["precision"].shape == self.joined.shape:
            variables["precision"] = compute_cluster_means(unmerged["precision"])
        if "transitions" in unmerged:
            variables["transitions"] = compute_cluster_means(merge_columns(unmerged["transitions"]))
        if "normal_item" in self.model_frame.coords:  # the law of total variance
            is_normal = np.isin(self.features, self.model_frame.coords["normal_item"])
            second_moments = compute_cluster_means(
                unmerged["sds"] ** 2 + unmerged["components"][:, is_normal] ** 2
            )
            variables["sds"] = np.sqrt(second_moments - variables["components"][:, is_normal] ** 2)
        return variables

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of ``source``, which merging does not change."""
        return self.source.log_likelihood  # type: ignore[attr-defined]

    def build_notes(self) -> list[str]:
        """Return an empty list, since merging involves no search."""
        return []

    def build_summary(self) -> list[Block]:
        """Return the heading of the printed output."""
        name = type(self.model).__name__
        return [Heading(f"{name}, K={self.model.k}, merged into {self.k} clusters")]
