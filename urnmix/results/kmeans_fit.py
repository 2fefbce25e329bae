"""The result of k-means."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from urnmix.inference.kmeans import BoundKMeans
from urnmix.results.fit import LocalFit
from urnmix.utils.formatting import Block, Heading


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class KMeansFit(LocalFit):
    """A `Fit` with hard memberships. It has no likelihood.

    ``components`` are the centres rescaled to sum to 1, and ``score_samples`` is minus the
    squared distance to the nearest centre.
    """

    @property
    def centers(self) -> np.ndarray:
        """The cluster centres, with shape (K, features)."""
        return self.parameters[:, :-1].T

    @property
    def objective(self) -> float:
        """The sum of squared distances from the rows to their centres."""
        return -float(self.trace[-1])

    @property
    def exemplars(self) -> list[Any]:
        """The id of the row nearest to each centre."""
        bound_model = self.model_frame.bound_model
        assert isinstance(bound_model, BoundKMeans)
        distances = bound_model.compute_squared_distances(self.parameters)
        return self.ids[self.model_frame.expand_rows(distances).argmin(0)].tolist()

    def build_summary(self) -> list[Block]:
        """Return the heading and the summary statistics of the printed output."""
        statistics = f"{len(self.ids):,} rows; sum of squared distances {self.objective:,.3f}."
        return [Heading(f"KMeans, K={self.k}"), statistics]
