"""The recurrence of clusters and of row assignments in independent refits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from urnmix.inference.partitions import Recurrence
from urnmix.plots.diagnostics import plot_stability
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.naming import as_cluster_result, name_clusters
from urnmix.specifications.capabilities import Trait
from urnmix.utils.formatting import Block, Heading, Printable

MIN_SOLID_RECURRENCE = 0.75  # the minimum recurrence of a solid cluster (Hennig, 2007)


@dataclass(frozen=True, repr=False, eq=False)
class Stability(Printable):
    """A result and its independent refits. `describe` and `report` accept it as a result.

    Attributes
    ----------
    result : Fit or DataTree
    refits : ndarray (refits, unique rows)
        The cluster labels from each refit.
    """

    result: Any
    refits: np.ndarray

    @cached_property
    def _cluster_result(self) -> ClusterResult:
        return as_cluster_result(self.result).with_refits(self.refits)

    def as_cluster_result(self, k: int | None = None) -> ClusterResult:
        """Return the `ClusterResult` for `describe` and `report`, with support and recurrence."""
        return self._cluster_result

    def with_names(self, names: Sequence[str] | dict[int, str], k: int | None = None) -> Self:
        """Return a copy whose clusters are named ``names``."""
        return replace(self, result=name_clusters(self.result, names))

    @property
    def measures(self) -> Recurrence:
        """The statistics in `rows` and `clusters`, as arrays."""
        return cast(Recurrence, self._cluster_result.recurrence)

    @property
    def agreement(self) -> float:
        """The mean adjusted Rand index between the result and a refit."""
        return self.measures.agreement

    @property
    def rows(self) -> pd.DataFrame:
        """Each row's ``id``, ``cluster``, ``membership`` and ``support``.

        ``membership`` is the model's probability of that cluster, and ``support`` is the
        fraction of the refits that assign the row to it.
        """
        table = self._cluster_result.tabulate_memberships()
        table = table[["id", "cluster"]].assign(membership=self._cluster_result.memberships.max(1))
        return table.assign(support=self.measures.support).rename_axis("row")

    @property
    def clusters(self) -> pd.DataFrame:
        """Each cluster's ``rows``, their mean ``support``, its ``recurrence``, and ``solid``.

        ``recurrence`` is the mean Jaccard index with a refit's most similar cluster.
        """
        clustering = self._cluster_result
        recurrence = self.measures.by_cluster
        columns = {
            "rows": clustering.sizes,
            "support": clustering.cluster_support,
            "recurrence": recurrence,
            "solid": recurrence >= MIN_SOLID_RECURRENCE,
        }
        return pd.DataFrame(columns, pd.Index(clustering.names, name="cluster"))

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        frequency = self._cluster_result.model_frame.data.frequency
        mean_support, mean_membership = np.average(
            self.rows[["support", "membership"]], 0, frequency
        )
        traits = self._cluster_result.fitted_model.traits
        if Trait.HMM in traits:
            finding = f"{mean_support:.0%} of a sequence's steps keep their state in a refit"
        elif Trait.LDA in traits:
            finding = f"a document keeps its leading topic in {mean_support:.0%} of the refits"
        else:
            finding = f"a row stays with its cluster in {mean_support:.0%} of the refits"
        sentence = f"On average {finding} (its support)"
        if not traits & {Trait.HMM, Trait.LDA, Trait.KMEANS}:
            sentence += f", where the model itself claims {mean_membership:.0%}"
        return [
            Heading(f"Stability in {len(self.refits)} fresh fits, each to 80% of the rows"),
            self.clusters,
            f"{sentence}. A cluster's recurrence is its overlap with its closest match in a "
            f"refit, and from {MIN_SOLID_RECURRENCE} it counts as solid.",
        ]

    def plot(self) -> Any:
        """Plot each cluster's recurrence, and the rows' support and membership probability."""
        return plot_stability(self.clusters, self.rows, MIN_SOLID_RECURRENCE)
