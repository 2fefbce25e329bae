"""The result of comparing a point estimate with a posterior."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from urnmix.plots.posterior import plot_coclustering, plot_em_against_mcmc
from urnmix.utils.formatting import Block, Heading, Printable
from urnmix.utils.intervals import format_percent

# A row is overconfident if its EM responsibility exceeds its posterior membership by more.
_OVERCONFIDENCE_THRESHOLD = 0.2


@dataclass(frozen=True, repr=False, eq=False)
class EMAgainstMCMC(Printable):
    """A comparison of a fit with a posterior. Clusters are numbered as in the fit.

    Attributes
    ----------
    matching : ndarray (K,)
        The posterior's cluster for each of the fit's.
    weights, components : DataFrame
        The ``map`` estimate, the posterior ``mean`` and the 89% interval ``low`` to ``high``.
    rows : DataFrame
        Each row's ``id``, ``em_label``, its ``responsibility``, the posterior ``membership`` of
        the same cluster, ``mcmc_label`` and ``consensus`` label.
    memberships : ndarray (rows, K)
    methods : DataFrame
        Each method's ``held_out`` log probability per row, on the same folds, and ``seconds``.
    agreement : float
        The adjusted Rand index of the two partitions.
    coclustering : DataFrame
        The probability that two rows share a cluster, by row position, in consensus order.
    expected_vi : float
        The consensus partition's expected variation of information, in nats.
    """

    matching: np.ndarray
    weights: pd.DataFrame
    components: pd.DataFrame
    rows: pd.DataFrame
    memberships: np.ndarray
    methods: pd.DataFrame
    agreement: float
    coclustering: pd.DataFrame
    expected_vi: float
    cautions: list[str]

    @property
    def consensus(self) -> np.ndarray:
        """The labels that minimise the expected variation of information."""
        return self.rows["consensus"].to_numpy()

    @property
    def overconfident(self) -> pd.DataFrame:
        """The rows whose responsibility exceeds their membership by over 0.2, worst first."""
        excess = self.rows["responsibility"] - self.rows["membership"]
        return self.rows.loc[
            excess[excess > _OVERCONFIDENCE_THRESHOLD].sort_values(ascending=False).index
        ]

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        components = self.components
        overconfident_rows = self.overconfident
        coverage = components["map"].between(components["low"], components["high"]).mean()
        blocks: list[Block] = [
            Heading("EM against MCMC"),
            self.weights,
            f"{coverage:.0%} of EM's probabilities lie in their {format_percent()} intervals. "
            f"The two partitions agree to ARI {self.agreement:.3f}. EM is overconfident about "
            f"{len(overconfident_rows):,} of {len(self.rows):,} rows.",
        ]
        if len(overconfident_rows):
            blocks.append(overconfident_rows.head(5).drop(columns="consensus"))
        return [*blocks, self.methods.dropna(axis=1), *self.cautions]

    def plot(self) -> Any:
        """Plot the weights, components and memberships of EM against those of MCMC."""
        return plot_em_against_mcmc(self.weights, self.components, self.rows, self.overconfident)

    def plot_coclustering(self) -> Any:
        """Plot the co-clustering matrix."""
        return plot_coclustering(self.coclustering, self.consensus, self.weights.index)
