"""The result of `compare_partitions`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from urnmix.plots.diagnostics import plot_agreement
from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False)
class Agreement(Printable):
    """The pairwise agreement of partitions of the same rows.

    Attributes
    ----------
    ari, nmi : DataFrame
        The adjusted Rand index and the normalised mutual information of each pair, on the rows
        that both label.
    labels : DataFrame (rows, partitions)
    frequency : ndarray (rows,)
        The number of observations that each row represents.
    """

    ari: pd.DataFrame
    nmi: pd.DataFrame
    labels: pd.DataFrame
    frequency: np.ndarray

    def cross_table(self, one: str | None = None, other: str | None = None) -> pd.DataFrame:
        """Return the row count of each label pair, by default for the first two partitions."""
        one = one or self.labels.columns[0]
        other = other or self.labels.columns[1]
        table = pd.crosstab(self.labels[one], self.labels[other], self.frequency, aggfunc="sum")
        return table.fillna(0).astype(int)

    def build_blocks(self) -> list[Block]:
        """Return the headings and tables to print."""
        blocks: list[Block] = [Heading("Adjusted Rand index"), self.ari]
        blocks += [Heading("Normalised mutual information"), self.nmi]
        if len(self.ari) == 2 and self.labels.nunique().max() <= 15:
            blocks.append(self.cross_table())
        return blocks

    def plot(self) -> Any:
        """Plot the adjusted Rand index of each pair."""
        return plot_agreement(self.ari)
