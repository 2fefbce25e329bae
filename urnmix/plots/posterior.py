"""Figures of EM runs, MCMC traces, and the comparison of EM with MCMC."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from urnmix.plots.style import (
    ALERT_COLOUR,
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    apply_plot_style,
    create_panels,
    get_colour,
    set_integer_ticks,
    truncate_label,
)
from urnmix.utils.intervals import format_percent

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TARGET_POINT_COUNT = 3000  # scatter plots of rows are thinned to about this size


@apply_plot_style
def plot_em_runs(objective: np.ndarray, restart_objectives: np.ndarray, n_best: int) -> Figure:
    """Plot the objective trace of the best EM run, and the final objective of every restart."""
    figure, (trace_axis, restart_axis) = create_panels(2, 2, 4.4, 3.0)
    trace_axis.plot(objective, ".-", color=PRIMARY_COLOUR, linewidth=1)
    trace_axis.set(xlabel="Step", ylabel="Objective")
    trace_axis.set_title("The best run")
    differences = np.sort(restart_objectives)[::-1] - restart_objectives.max()
    restart_axis.axhline(0, color=MUTED_COLOUR, linewidth=1)
    restart_axis.plot(
        np.arange(1, len(differences) + 1), differences, "o", color=PRIMARY_COLOUR, ms=4
    )
    limits = min(differences[-1] * 1.1, -1), -min(differences[-1], -1) / 10
    restart_axis.set(xlabel="Run, best first", ylabel="Objective − best", ylim=limits)
    restart_axis.set_title(f"{n_best} of {len(differences)} runs reached the best optimum")
    set_integer_ticks(trace_axis.xaxis)
    set_integer_ticks(restart_axis.xaxis)
    return figure


@apply_plot_style
def plot_chains(
    raw_weights: np.ndarray, weights: np.ndarray, log_joint: np.ndarray, names: Any
) -> Figure:
    """Plot traces of the mixing weights before and after relabelling, and of the log joint."""
    figure, axes = create_panels(3, 1, 8.0, 2.0, sharex=True)
    series = {
        "Weights as sampled": raw_weights,
        "Weights after relabelling": weights,
        "Log joint, which has no labels": log_joint[..., None],
    }
    for axis, (title, values) in zip(axes, series.items()):
        chain_count, draw_count, line_count = values.shape
        for chain in range(chain_count):
            axis.axvline(chain, color=MUTED_COLOUR, linewidth=0.8)
            for line in range(line_count):
                colour = PRIMARY_COLOUR if axis is axes[2] else get_colour(line)
                positions = chain + np.arange(draw_count) / draw_count
                axis.plot(positions, values[chain, :, line], color=colour, linewidth=0.6)
        axis.set_title(title)
        axis.set_xticks(
            np.arange(chain_count) + 0.5, [f"chain {index}" for index in range(chain_count)]
        )
        axis.set_xlim(0, chain_count)
    for name, mean_weight in list(zip(names, weights.mean((0, 1))))[:6]:
        axes[1].annotate(
            truncate_label(name, 14),
            (1.005, mean_weight),
            xycoords=("axes fraction", "data"),
            va="center",
            size=8,
        )
    return figure


@apply_plot_style
def plot_em_against_mcmc(
    weights: pd.DataFrame, components: pd.DataFrame, rows: pd.DataFrame, overconfident: pd.DataFrame
) -> Figure:
    """Plot the EM estimates of weights, components and memberships against their posteriors."""
    k = len(weights)
    figure, (weight_axis, component_axis, row_axis) = create_panels(
        3, 3, 3.5, max(3.4, 0.9 + 0.17 * k)
    )
    colours = np.array([get_colour(cluster) for cluster in range(k)])
    weight_axis.hlines(range(k), weights["low"], weights["high"], colours, linewidth=4)
    weight_axis.plot(weights["map"], range(k), "|", color=PRIMARY_COLOUR, ms=11, mew=1.5)
    weight_axis.set_yticks(range(k), [truncate_label(name, 16) for name in weights.index])
    weight_axis.set(ylim=(k - 0.4, -0.6), xlabel=f"Bar: {format_percent()} interval. Mark: EM")
    weight_axis.set_title("Weights")

    entry_indices = np.argsort(-components["mean"].to_numpy())[:600]
    entries = components.iloc[entry_indices]
    entry_colours = colours[entry_indices // (len(components) // k)]
    component_axis.vlines(
        entries["map"], entries["low"], entries["high"], entry_colours, linewidth=0.7, alpha=0.5
    )
    component_axis.scatter(entries["map"], entries["mean"], 7, entry_colours)
    component_axis.set(xlabel="EM", ylabel="Posterior mean and interval")
    component_axis.set_title("Component probabilities")

    is_overconfident = rows.index.isin(overconfident.index)
    for mask, colour, label in [
        (~is_overconfident, "#777777", None),
        (is_overconfident, ALERT_COLOUR, "EM overconfident"),
    ]:
        thinned_rows = rows[mask].iloc[:: max(mask.sum() // _TARGET_POINT_COUNT, 1)]
        points = thinned_rows["responsibility"], thinned_rows["membership"]
        row_axis.scatter(*points, 9, colour, alpha=0.6, label=label, linewidth=0)
    row_axis.set(xlabel="EM's responsibility", ylabel="Posterior membership")
    row_axis.set_title("Rows")
    if is_overconfident.any():
        row_axis.legend(loc="upper left")
    for axis, low in [
        (component_axis, entries["map"].min()),
        (row_axis, rows["responsibility"].min()),
    ]:
        axis.axline((low, low), slope=1, color=MUTED_COLOUR, linewidth=1, zorder=0)
    return figure


@apply_plot_style
def plot_coclustering(
    probabilities: pd.DataFrame, consensus_labels: np.ndarray, names: Any
) -> Figure:
    """Plot the co-clustering matrix, whose rows must be sorted by ``consensus_labels``."""
    figure, (axis,) = create_panels(1, 1, 6.0, 5.0)
    image = axis.imshow(probabilities, cmap="Greys", vmin=0, vmax=1)
    labels = consensus_labels[probabilities.index]
    row_count = len(probabilities)
    clusters, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    colours = [get_colour(int(cluster)) for cluster in clusters]
    axis.barh(starts - 0.5, row_count / 50, sizes, -row_count / 35, align="edge", color=colours)
    has_tick = sizes > row_count / 45
    midpoints = starts + sizes / 2 - 0.5
    axis.set_yticks(
        midpoints[has_tick], [truncate_label(names[cluster], 18) for cluster in clusters[has_tick]]
    )
    axis.set(xticks=[], xlim=(-row_count / 35, row_count - 0.5), ylim=(row_count - 0.5, -0.5))
    axis.set_xlabel(f"{row_count:,} rows, by consensus cluster")
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)
    axis.set_title("Probability that two rows share a cluster")
    figure.colorbar(image, shrink=0.7)
    return figure
