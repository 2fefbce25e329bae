"""Figures of each cluster's features and covariate effects."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from urnmix.plots.style import (
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    apply_plot_style,
    create_panels,
    format_cluster_title,
    get_colour,
    truncate_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_ITEMS = 48


def _draw_bars(axis: Axes, table: pd.DataFrame, cluster: int) -> None:
    positions = np.arange(len(table))
    axis.barh(positions, table["probability"], 0.72, color=get_colour(cluster))
    if "low" in table:
        axis.hlines(positions, table["low"], table["high"], PRIMARY_COLOUR, linewidth=1)
    axis.tick_params(axis="y", length=0)


@apply_plot_style
def plot_top_words(clusters: pd.DataFrame, features: pd.DataFrame) -> Figure:
    """Plot the probabilities of each cluster's top-ranked words, one panel per cluster."""
    word_count = int(features.groupby(["cluster", "ranking"]).size().max())
    figure, axes = create_panels(
        len(clusters), 4 if len(clusters) <= 16 else 5, 3.0, 0.8 + 0.2 * word_count
    )
    for cluster, (axis, name) in enumerate(zip(axes, clusters.index)):
        words = features[features["cluster"] == name]
        ranking = "separating" if "separating" in set(words["ranking"]) else "probable"
        words = words[words["ranking"] == ranking]
        _draw_bars(axis, words, cluster)
        axis.set_yticks(range(len(words)), [truncate_label(word, 18) for word in words["feature"]])
        axis.set(ylim=(word_count - 0.4, -0.6))
        axis.set_title(format_cluster_title(name, clusters["weight"].iloc[cluster]))
        axis.locator_params(axis="x", nbins=3)
    figure.supxlabel("Probability in the cluster, most separating first", fontsize=9.5)
    return figure


@apply_plot_style
def plot_profiles(clusters: pd.DataFrame, profiles: pd.DataFrame) -> Figure:
    """Plot each cluster's probabilities for the items that vary most between clusters."""
    probabilities = profiles["probability"].to_numpy().reshape(len(clusters), -1)
    item_indices = np.sort(np.argsort(-probabilities.std(0), kind="stable")[:_MAX_ITEMS])
    width = 1.9 + 1.8 / min(len(clusters), 6)
    height = 1.0 + 0.2 * len(item_indices)
    figure, axes = create_panels(len(clusters), 6, width, height, sharey=True)
    for cluster, (axis, name) in enumerate(zip(axes, clusters.index)):
        profile = profiles.loc[name].iloc[item_indices]
        _draw_bars(axis, profile, cluster)
        axis.set(xlim=(0, 1), ylim=(len(item_indices) - 0.4, -0.6))
        axis.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
        axis.set_yticks(range(len(profile)), [truncate_label(item, 30) for item in profile.index])
        axis.set_title(format_cluster_title(name, clusters["weight"].iloc[cluster]))
    label = "Probability in the cluster"
    if len(item_indices) < probabilities.shape[1]:
        label += f" (the {len(item_indices)} features that differ most)"
    figure.supxlabel(label, fontsize=9.5)
    return figure


@apply_plot_style
def plot_effects(table: pd.DataFrame, terms: list[str], clusters: list[str]) -> Figure:
    """Plot each term's log-odds coefficients, with ``clusters[0]`` as the reference."""
    reference, *names = clusters
    figure, axes = create_panels(len(terms), 4, 3.2, 1.2 + 0.25 * len(names), sharey=True)
    for axis, term in zip(axes, terms):
        effects = table[table.index.get_level_values("term") == term]
        colours = [get_colour(cluster + 1) for cluster in range(len(effects))]
        axis.axvline(0, color=MUTED_COLOUR)
        axis.hlines(range(len(effects)), effects["low"], effects["high"], colours)
        axis.scatter(effects["estimate"], range(len(effects)), color=colours)
        axis.set_yticks(range(len(effects)), [truncate_label(name) for name in names])
        axis.set(ylim=(len(effects) - 0.4, -0.6))
        axis.set_title(truncate_label(term))
    figure.supxlabel(f"Log-odds against cluster {truncate_label(reference)}", fontsize=9.5)
    return figure
