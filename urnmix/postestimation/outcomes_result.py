"""`Outcomes`: the estimates of an external variable in each cluster."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from urnmix.plots.shares import plot_outcomes
from urnmix.postestimation.share_estimation import compute_wilson_margins
from urnmix.utils.formatting import Block, Heading, Printable, format_estimates
from urnmix.utils.intervals import format_percent, get_interval_quantiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Outcomes(Printable):
    """The result of `outcomes`.

    Attributes
    ----------
    levels : list of str
        The values of the outcome, if its distribution was estimated.
    means, errors : ndarray (K, levels or 1)
        The estimates and their standard errors.
    statistic, degrees_of_freedom, p_value
        Wald's test that the outcome is the same in all clusters.
    """

    name: str
    names: list[str]
    levels: list[str]
    means: np.ndarray
    errors: np.ndarray
    sizes: np.ndarray  # (K,): the effective sample size of each cluster
    freedom: float  # the degrees of freedom of the intervals
    rates: bool  # whether the means are proportions, between 0 and 1
    statistic: float
    degrees_of_freedom: int
    p_value: float
    notes: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """By cluster and level: ``estimate``, its 89% interval ``low`` to ``high``, and ``se``."""
        means = self.means
        sizes = self.sizes[:, None]
        quantile = get_interval_quantiles()[1]
        if self.rates:
            means = np.clip(means, 0, 1)
            variance = means * (1 - means)
            # At 0 or 1 the Bernoulli variance implies no effective sample size, so the margin
            # comes from the standard error.
            is_boundary = variance < self.errors**2
            effective_sizes = np.where(
                is_boundary | (self.errors < 1e-12), sizes, variance / (self.errors**2 + 1e-300)
            )
            lower_margin, upper_margin = np.maximum(
                compute_wilson_margins(means, effective_sizes, self.freedom, quantile),
                is_boundary * stdtrit(self.freedom, quantile) * self.errors,
            )
            low, high = np.maximum(means - lower_margin, 0), np.minimum(means + upper_margin, 1)
        else:
            degrees_of_freedom = np.minimum(self.freedom, np.maximum(sizes - 1, 1))
            margin = stdtrit(degrees_of_freedom, quantile) * self.errors
            low, high = means - margin, means + margin
        index: pd.Index = pd.Index(self.names, name="cluster")
        if self.levels:
            index = pd.MultiIndex.from_product(
                [self.names, self.levels], names=["cluster", "level"]
            )
        columns = {"estimate": means, "low": low, "high": high, "se": self.errors}
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def build_blocks(self) -> list[Block]:
        """Return the heading, table and paragraphs of the printed summary."""
        kind = "distribution" if self.levels else "mean"
        blocks: list[Block] = [
            Heading(
                f"The {kind} of {self.name} in each cluster, with {format_percent()} intervals"
            ),
        ]
        if self.rates:
            blocks.append(self.table.reset_index("level") if self.levels else self.table)
        else:
            blocks.append(format_estimates(self.table, "se"))
        if not math.isnan(self.p_value):
            conclusion = "differ" if self.p_value <= 0.05 else "may not differ"
            p_value_text = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.3f}"
            # The statistic diverges if the outcome is constant within a cluster.
            statistic_text = "over 10,000" if self.statistic > 1e4 else f"{self.statistic:,.1f}"
            blocks.append(
                f"The clusters {conclusion} in it (Wald's statistic is {statistic_text} on "
                f"{self.degrees_of_freedom} degrees of freedom, {p_value_text})."
            )
        return blocks + self.notes

    def plot(self) -> Figure:
        """Plot the estimates with their intervals."""
        values = self.table.to_numpy().T[:3].reshape(3, len(self.names), -1).swapaxes(1, 2)
        return plot_outcomes(values, self.names, self.levels, self.name)
