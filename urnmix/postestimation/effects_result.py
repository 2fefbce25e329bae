"""`Effects`: the coefficients of a regression of cluster membership on covariates."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from urnmix.data.covariates import as_table
from urnmix.plots.clusters import plot_effects
from urnmix.preprocessing.design_matrix import build_design_matrix
from urnmix.utils.formatting import Block, Heading, Printable, format_estimates
from urnmix.utils.intervals import format_percent, get_interval_quantiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Printable):
    """Log-odds of each cluster against cluster 0, for one unit of each covariate.

    Attributes
    ----------
    estimate : ndarray (K, terms)
        The fitted value or the posterior mean.
    draws : ndarray (draws, K, terms)
        Posterior draws. For a fit, draws from the normal approximation based on the observed
        information, or from the posterior where the likelihood is far from normal.
    """

    estimate: np.ndarray
    draws: np.ndarray
    terms: dict[str, Any]
    names: list[str]

    @property
    def table(self) -> pd.DataFrame:
        """By cluster and term: ``estimate``, ``sd``, and the 89% interval ``low`` to ``high``."""
        index = pd.MultiIndex.from_product([self.names[1:], self.terms["terms"]])
        statistics = [
            self.estimate,
            self.draws.std(0),
            *np.quantile(self.draws, get_interval_quantiles(), axis=0),
        ]
        columns = {
            name: values[1:].ravel()
            for name, values in zip(["estimate", "sd", "low", "high"], statistics)
        }
        return pd.DataFrame(columns, index.rename(["cluster", "term"]))

    def shares(self, covariates: Any) -> pd.DataFrame:
        """Predict each cluster's ``share``, with its interval, at each row of ``covariates``."""
        design_matrix = build_design_matrix(as_table(covariates), self.terms)
        summaries = [
            [
                softmax(self.estimate @ row),
                *np.quantile(softmax(self.draws @ row, 1), get_interval_quantiles(), 0),
            ]
            for row in design_matrix
        ]
        levels = [range(len(design_matrix)), self.names]
        index = pd.MultiIndex.from_product(levels, names=["row", "cluster"])
        proportions, low, high = np.swapaxes(summaries, 0, 1).reshape(3, -1)
        # An estimate of 0 or 1 lies outside the range of the draws, so extend the interval to it.
        bounds = {"low": np.minimum(low, proportions), "high": np.maximum(high, proportions)}
        return pd.DataFrame({"share": proportions} | bounds, index)

    def build_blocks(self) -> list[Block]:
        """Return the heading and the table of the printed summary."""
        title = (
            f"Log-odds of each cluster against cluster {self.names[0]}, with {format_percent()} "
            "intervals"
        )
        return [Heading(title), format_estimates(self.table.reset_index("term"), "sd")]

    def plot(self) -> Figure:
        """Plot the coefficients with their intervals."""
        return plot_effects(self.table, self.terms["terms"][1:], self.names)
