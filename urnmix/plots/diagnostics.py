"""Figures of predictive checks, stability, prior sensitivity and agreement between partitions."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from urnmix.plots.style import (
    ALERT_COLOUR,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    apply_plot_style,
    create_panels,
    truncate_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INTERVAL_QUANTILES = (0.005, 0.995)


def _draw_predictive_intervals(axis: Axes, observed: np.ndarray, simulated: np.ndarray) -> None:
    """Draw ``observed`` against the means of ``simulated``, with central 99% intervals."""
    displayed_indices = np.argsort(-simulated.mean(0))[:400]
    observed = observed[displayed_indices]
    simulated = simulated[:, displayed_indices]
    means = simulated.mean(0)
    low, high = np.quantile(simulated, _INTERVAL_QUANTILES, 0)
    axis.vlines(means, low, high, "#d5d5d5", linewidth=2)
    is_outside = (observed < low) | (observed > high)
    axis.scatter(means, observed, 8, np.where(is_outside, ALERT_COLOUR, PRIMARY_COLOUR), zorder=3)
    axis.set(xlabel="Simulated mean (grey: 99% range)", ylabel="Observed")


@apply_plot_style
def plot_checks(table: pd.DataFrame, tree: Any, worst_rows: pd.DataFrame) -> Figure:
    """Plot the observed and simulated statistics in ``tree``, one panel per check in ``table``."""
    observed = tree["observed_data"]
    simulated = tree["prior_predictive" if "prior_predictive" in tree else "posterior_predictive"]
    figure, axes = create_panels(len(table), 2, 4.4, 3.0)
    for axis, (name, result) in zip(axes, table.iterrows()):
        outcome = "passed" if result["passed"] else "failed"
        axis.set_title(f"{name.capitalize()}: {outcome} (p = {result['p']:.3f})")
        if name in ("feature frequencies", "pairwise dependence"):
            variable = "feature_frequency" if name.startswith("feature") else "pair_correlation"
            statistic = observed[variable]
            _draw_predictive_intervals(axis, statistic.values, simulated[variable].values[0])
            if variable == "feature_frequency" and statistic.max() > 30 * (statistic.median() + 1):
                axis.set(xscale="symlog", yscale="symlog")
                axis.xaxis.set_major_formatter("{x:,.0f}")
                axis.yaxis.set_major_formatter("{x:,.0f}")
        elif name == "worst rows":
            rows = worst_rows.dropna()
            if len(rows) > 3000:
                rows = rows.iloc[np.unique(np.geomspace(1, len(rows), 600).astype(int)) - 1]
            ranks = worst_rows.index.get_indexer(rows.index) + 1
            axis.scatter(
                ranks, rows["z"], 8, np.where(rows["flagged"], ALERT_COLOUR, PRIMARY_COLOUR)
            )
            axis.set(xlabel="Rows, worst first", ylabel="z among simulated rows")
        else:
            if name == "persistence":
                variable, label = "repeat_share", "Features shared with the step before"
            elif name == "burstiness":
                variable, label = "repeat_share", "Share of tokens that repeat a word"
            else:
                variable, label = "pattern_deviance_excess", "G² less the data's"
            axis.hist(simulated[variable].values.ravel(), 25, color=MUTED_COLOUR)
            colour = PRIMARY_COLOUR if result["passed"] else ALERT_COLOUR
            axis.axvline(observed[variable].item(), color=colour)
            axis.set(xlabel=f"{label} (line: the data)", ylabel="Simulations")
    return figure


@apply_plot_style
def plot_stability(
    clusters: pd.DataFrame, rows: pd.DataFrame, recurrence_threshold: float
) -> Figure:
    """Plot each cluster's recurrence, and the quantiles of the rows' membership and support."""
    figure, (cluster_axis, row_axis) = create_panels(2, 2, 4.4, 3.0)
    positions = np.arange(len(clusters))
    colours = np.where(clusters["solid"], PRIMARY_COLOUR, MUTED_COLOUR)
    cluster_axis.bar(positions, clusters["recurrence"], color=colours)
    cluster_axis.axhline(recurrence_threshold, color=ALERT_COLOUR, linewidth=1)
    ticks = positions[:: math.ceil(len(positions) / 15)]
    cluster_axis.set_xticks(ticks, [truncate_label(name, 10) for name in clusters.index[ticks]])
    cluster_axis.set(xlabel="Cluster", ylabel="Recurrence (solid above the line)", ylim=(0, 1.02))
    cluster_axis.set_title("Which clusters come back")
    for name, colour in [("membership", MUTED_COLOUR), ("support", PRIMARY_COLOUR)]:
        quantiles = np.linspace(0, 1, 201)
        row_axis.plot(quantiles, np.quantile(rows[name], quantiles), color=colour, label=name)
    row_axis.set(xlabel="Share of the rows, least sure first", ylim=(0, 1.02))
    row_axis.set_title("How sure each row is")
    row_axis.legend(loc="lower right")
    return figure


@apply_plot_style
def plot_sensitivity(table: pd.DataFrame) -> Figure:
    """Plot the ARI with the original partition against the scale factor of each prior."""
    figure, (axis,) = create_panels(1, 1, 5.2, 3.2)
    for (prior, rows), style in zip(table.groupby("prior"), ["o-", "s--"]):
        points = sorted([(1.0, 1.0), *zip(rows["factor"], rows["ari"])])
        face_colour = "white" if "s" in style else PRIMARY_COLOUR
        axis.plot(
            *zip(*points), style, color=PRIMARY_COLOUR, mfc=face_colour, label=prior, linewidth=1
        )
    axis.set(xscale="log", xlabel="Factor on the prior")
    axis.set(ylabel="ARI with the original partition", ylim=(0, 1.04))
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set_title("Sensitivity to the prior")
    axis.legend()
    return figure


@apply_plot_style
def plot_agreement(ari: pd.DataFrame) -> Figure:
    """Plot a square matrix of adjusted Rand indices as an annotated heat map."""
    size = len(ari)
    figure, (axis,) = create_panels(1, 1, 2.6 + 0.6 * size, 1.8 + 0.55 * size)
    axis.imshow(ari, cmap="Greys", vmin=0, vmax=1.3)
    for (row, column), value in np.ndenumerate(ari.to_numpy()):
        colour = "white" if value > 0.75 else PRIMARY_COLOUR
        axis.text(column, row, f"{value:z.2f}", ha="center", va="center", color=colour)
    axis.set_xticks(
        range(size), [truncate_label(name) for name in ari.columns], rotation=35, ha="right"
    )
    axis.set_yticks(range(size), [truncate_label(name) for name in ari.index])
    axis.spines[:].set_visible(False)
    axis.set_title("Adjusted Rand index")
    return figure
