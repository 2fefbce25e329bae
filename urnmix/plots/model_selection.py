"""Figures for choosing the number of clusters, K."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from urnmix.inference.partitions import build_contingency_table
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

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LABELLED_CLUSTERS = 70  # in one row of `plot_splits`; more labels would overlap
_CRITERION_STYLES = {
    "bic": ("BIC", "o-"),
    "icl": ("ICL", "s--"),
    "aic": ("AIC", "^:"),
    "laplace": ("2 × Laplace", "D-."),
}
_LINE_STYLE: dict[str, Any] = {"ms": 4, "linewidth": 1}


@apply_plot_style
def plot_criteria(table: pd.DataFrame, best_k: int) -> Figure:
    """Plot the selection criteria against K, on linear axes so that a plateau appears flat."""
    available = table.dropna(axis=1, how="all")
    panels = {
        "elpd": _draw_elpd,
        "utility": _draw_utility,
        "bic": _draw_information_criteria,
        "p_k": _draw_probabilities,
        "recurrence": _draw_recurrence,
    }
    names = [name for name in panels if name in available]
    figure, axes = create_panels(len(names), 2, 4.4, 2.9, sharex=True)
    for axis, name in zip(axes, names):
        axis.set_xlabel("K")
        axis.tick_params(labelbottom=True)
        set_integer_ticks(axis.xaxis)
        label = "recommended" if axis is axes[0] else ""
        axis.axvline(best_k, color="#e9e4cf", linewidth=9, zorder=0, label=label)
        panels[name](axis, available)
    return figure


def _draw_utility(axis: Axes, table: pd.DataFrame) -> None:
    axis.plot(table["utility"].dropna(), "o-", color=PRIMARY_COLOUR, **_LINE_STYLE)
    axis.set_title("Utility (higher is better)")


def _draw_probabilities(axis: Axes, table: pd.DataFrame) -> None:
    axis.bar(table.index, table["p_k"], 0.5, color="#555555")
    axis.set(ylim=(0, 1.02))
    axis.set_title("P(K | data)")


def _draw_recurrence(axis: Axes, table: pd.DataFrame) -> None:
    """Plot the recurrence, the fraction of clusters that are solid, and their ordering."""
    series = {"recurrence": (table["recurrence"], "o-", PRIMARY_COLOUR)}
    if "solid" in table:
        series["solid clusters"] = table["solid"] / table.index, "s--", "#777777"
    if "ordering" in table:
        series["ordering"] = table["ordering"], "^:", "#777777"
    for label, (values, style, colour) in series.items():
        axis.plot(values.dropna(), style, color=colour, label=label, **_LINE_STYLE)
    axis.set(ylim=(0, 1.04))
    axis.set_title("The clusters in refits")
    axis.legend(loc="lower left")


def _draw_elpd(axis: Axes, table: pd.DataFrame) -> None:
    scored = table.dropna(subset="elpd")
    untrusted = table[~table["trusted"].fillna(True)].dropna(subset="elpd")
    if "held_out" in table:
        held_out_scores = table["held_out"].dropna()
        axis.plot(
            held_out_scores - held_out_scores.max(), ".:", color="#777777", label="first scan"
        )
    errors = 2 * scored["dse"]
    axis.errorbar(
        scored.index, scored["elpd_diff"], errors, fmt="o-", color=PRIMARY_COLOUR, **_LINE_STYLE
    )
    if len(untrusted):
        marker_style: dict[str, Any] = {"color": ALERT_COLOUR, "mfc": "white", "ms": 8, "zorder": 5}
        axis.plot(untrusted["elpd_diff"], "o", label="not trusted", **marker_style)
    axis.legend(loc="lower right")
    axis.set_title("Prediction (higher is better)")
    axis.set_ylabel("elpd − best, ± 2 s.e.")


def _draw_information_criteria(axis: Axes, table: pd.DataFrame) -> None:
    for column, (label, style) in _CRITERION_STYLES.items():
        if column in table:
            scale = 2 if column == "laplace" else 1
            values = table[column].dropna() * scale
            colour = PRIMARY_COLOUR if column == "bic" else "#777777"
            axis.plot(values - values.min(), style, label=label, color=colour, **_LINE_STYLE)
    axis.set_title("Information criteria (lower is better)")
    axis.set_ylabel("Above the lowest")
    axis.legend()


@apply_plot_style
def plot_k_posterior(table: pd.DataFrame) -> Figure:
    """Plot the posterior and prior of K, and the posterior of the number of occupied clusters."""
    figure, (axis,) = create_panels(1, 1, 5.6, 3.2)
    errors = 2 * table["mcse"]
    axis.bar(table.index, table["probability"], yerr=errors, color="#8a8a8a", label="P(K | data)")
    axis.plot(table["occupied"], "o", color=PRIMARY_COLOUR, ms=4, label="occupied clusters")
    if table["prior"].notna().all():
        axis.plot(table["prior"], "--", color=MUTED_COLOUR, label="prior")
    axis.set(xlabel="K", ylabel="Probability")
    axis.set_title("The number of clusters")
    set_integer_ticks(axis.xaxis)
    axis.legend()
    return figure


@apply_plot_style
def plot_splits(
    levels: list[tuple[np.ndarray, np.ndarray, list[str]]], row_weights: np.ndarray
) -> Figure:
    """Plot how rows move between clusters as K increases.

    ``levels`` has the row labels, mixing weights and cluster names at each K. ``row_weights`` is
    each row's proportion of the data.
    """
    from matplotlib.collections import LineCollection

    k_values = [len(names) for _, _, names in levels]
    positions = np.zeros(0)
    figure, (axis,) = create_panels(
        1, 1, min(max(6.0, 0.42 * k_values[-1]), 14), 1.0 + 0.5 * len(k_values)
    )
    for depth, (k, (labels, weights, names)) in enumerate(zip(k_values, levels)):
        parent_positions = positions
        positions = np.linspace(0, 1, 2 * k + 1)[1::2]
        if depth:
            flow = build_contingency_table(levels[depth - 1][0], labels, k, row_weights)[
                : len(parent_positions)
            ]
            # Order the clusters by the mean position of their rows at the previous level.
            barycenters = (parent_positions @ flow + 1e-9) / (flow.sum(0) + 1e-9)
            positions = positions[np.argsort(np.argsort(barycenters, kind="stable"))]
            parents, children = np.nonzero(flow > 0.1 * flow.sum(0))
            lines = [
                [(parent_positions[parent], depth - 1), (positions[child], depth)]
                for parent, child in zip(parents, children)
            ]
            widths = 0.6 + 18 * flow[parents, children]
            axis.add_collection(LineCollection(lines, colors=MUTED_COLOUR, linewidths=widths))
        sizes = (150 + 600 * weights) * min(1, (_MAX_LABELLED_CLUSTERS / k) ** 2)
        axis.scatter(
            positions,
            np.full(k, depth),
            sizes,
            [get_colour(cluster) for cluster in range(k)],
            zorder=3,
        )
        for position, name in zip(positions, names if k <= _MAX_LABELLED_CLUSTERS else ()):
            box = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 1}
            style = {"color": "white"} if name.isdigit() else {"color": PRIMARY_COLOUR, "bbox": box}
            text = truncate_label(name, max(60 // k, 3))
            axis.text(position, depth, text, ha="center", va="center", size=8, zorder=4, **style)
    axis.set_yticks(range(len(k_values)), [f"K={k}" for k in k_values])
    axis.set(xticks=[], xlim=(0, 1), ylim=(len(k_values) - 0.5, -0.6))
    axis.set_title("How clusters divide as K grows")
    axis.spines[["left", "bottom"]].set_visible(False)
    axis.tick_params(length=0)
    return figure
