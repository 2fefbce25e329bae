"""Figures of cluster proportions by group, their contrasts and trends, and outcome means.

In every function, ``values`` has shape (3, cells, K): the estimate, lower limit and upper limit.
"""

from typing import TYPE_CHECKING

import numpy as np

from urnmix.plots.style import (
    MUTED_COLOUR,
    PRIMARY_COLOUR,
    apply_plot_style,
    create_panels,
    get_colour,
    truncate_label,
)
from urnmix.utils.intervals import format_percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_MAX_DOT_PLOT_CELLS = 4
_MAX_HEAT_MAP_COLUMNS = 40
_MAX_TREND_LINES = 6
_MAX_CONTRAST_PANELS = 12


def _set_percent_ticks(axis: Axis) -> None:
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda proportion, _: f"{100 * proportion:.3g}%"))


def _label_rows(axis: Axes, captions: list[str]) -> None:
    axis.set_yticks(range(len(captions)), [truncate_label(caption, 36) for caption in captions])
    axis.set(ylim=(len(captions) - 0.4, -0.6))
    axis.tick_params(axis="y", length=0)


@apply_plot_style
def plot_proportions(
    values: np.ndarray, captions: list[str], labels: list[str], row_counts: np.ndarray
) -> Figure:
    """Plot cluster proportions by cell: a dot plot for up to 4 cells, otherwise a heat map."""
    cell_count, k = values.shape[1:]
    if cell_count > _MAX_DOT_PLOT_CELLS:
        cells = np.sort(np.argsort(-row_counts, kind="stable")[:_MAX_HEAT_MAP_COLUMNS])
        figure, (axis,) = create_panels(1, 1, 4.2 + 0.3 * len(cells), 1.8 + 0.24 * k)
        vmax = np.quantile(values[0, cells], 0.99)
        image = axis.imshow(values[0, cells].T, cmap="Blues", vmin=0, vmax=vmax, aspect="auto")
        for (column, row), proportion in np.ndenumerate(values[0, cells]):
            colour = "white" if proportion > 0.6 * vmax else PRIMARY_COLOUR
            axis.text(
                column, row, f"{100 * proportion:.0f}", ha="center", va="center", size=7, c=colour
            )
        axis.set_xticks(
            range(len(cells)), [truncate_label(labels[cell], 20) for cell in cells], rotation=90
        )
        _label_rows(axis, captions)
        _set_percent_ticks(figure.colorbar(image, aspect=40).ax.yaxis)
        title = "Percent of the rows"
        if len(cells) < cell_count:
            title += f", in the {len(cells)} largest of {cell_count:,}"
        axis.set_title(title)
        return figure
    figure, axis = _create_dot_plot(values, captions, labels)
    _set_percent_ticks(axis.xaxis)
    axis.set(xlim=(0, None), xlabel=f"Share of the rows, with {format_percent()} intervals")
    return figure


def _create_dot_plot(
    values: np.ndarray, captions: list[str], labels: list[str]
) -> tuple[Figure, Axes]:
    cell_count, k = values.shape[1:]
    figure, (axis,) = create_panels(1, 1, 7.5, 1.3 + (0.14 + 0.09 * cell_count) * k)
    for cell, (estimate, low, high) in enumerate(values.swapaxes(0, 1)):
        positions = np.arange(k) + 0.7 * (cell - (cell_count - 1) / 2) / cell_count
        axis.hlines(positions, low, high, get_colour(cell), linewidth=1.2)
        axis.scatter(estimate, positions, 18, get_colour(cell), marker="osD^"[cell % 4])
    _label_rows(axis, captions)
    if cell_count > 1:
        names = list(map(truncate_label, labels))
        figure.legend(
            axis.collections[1::2], names, loc="outside upper right", ncols=min(cell_count, 5)
        )
    return figure, axis


@apply_plot_style
def plot_outcomes(values: np.ndarray, clusters: list[str], levels: list[str], name: str) -> Figure:
    """Plot the mean of the outcome ``name`` by cluster, or the probabilities of its ``levels``."""
    captions = [f"Cluster {cluster}" if cluster.isdigit() else cluster for cluster in clusters]
    figure, axis = _create_dot_plot(values, captions, levels)
    quantity = "Chance of each level" if levels else "Mean"
    axis.set_xlabel(f"{quantity} of {truncate_label(name)}, with {format_percent()} intervals")
    return figure


@apply_plot_style
def plot_contrast(
    values: np.ndarray, captions: list[str], labels: list[str], first_group: str, second_group: str
) -> Figure:
    """Plot the proportions in ``first_group`` minus those in ``second_group``, by cell."""
    order = np.argsort(-values[0].mean(0), kind="stable")
    labels = labels[-_MAX_CONTRAST_PANELS:]
    width = 7.5 if len(labels) == 1 else 2.0 + 2.6 / min(len(labels), 6)
    figure, axes = create_panels(
        len(labels), 6, width, 1.2 + 0.2 * len(order), sharex=True, sharey=True
    )
    for axis, label, cell_values in zip(
        axes, labels, values.swapaxes(0, 1)[-_MAX_CONTRAST_PANELS:]
    ):
        estimate, low, high = cell_values[:, order]
        colours = np.where(low > 0, get_colour(0), np.where(high < 0, get_colour(5), "#888888"))
        axis.axvline(0, color=MUTED_COLOUR)
        axis.hlines(range(len(order)), low, high, colours)
        axis.scatter(estimate, range(len(order)), 20, colours)
        _label_rows(axis, [captions[cluster] for cluster in order])
        _set_percent_ticks(axis.xaxis)
        axis.set_title(truncate_label(label))
    figure.supxlabel(
        f"Share in {truncate_label(first_group)} less share in {truncate_label(second_group)}; "
        f"grey if the {format_percent()} interval holds 0",
        fontsize=9.5,
    )
    return figure


@apply_plot_style
def plot_trends(
    values: np.ndarray,
    captions: list[str],
    series: list[str],
    times: np.ndarray,
    row_counts: np.ndarray,
    name: str,
) -> Figure:
    """Plot proportions over ``times``: a panel per cluster, with lines for the largest series."""
    series_names, series_codes = np.unique(series, return_inverse=True)
    displayed_codes = np.sort(
        np.argsort(-np.bincount(series_codes, row_counts), kind="stable")[:_MAX_TREND_LINES]
    )
    figure, axes = create_panels(
        len(captions), 4 if len(captions) <= 16 else 5, 2.9, 1.9, sharex=True
    )
    # Nearly empty periods have extreme estimates, so they are excluded from the y-axis limit.
    has_enough_rows = row_counts >= np.median(row_counts) / 3
    for cluster, axis in enumerate(axes):
        for line, code in enumerate(displayed_codes):
            cells = np.flatnonzero((series_codes == code) & np.isfinite(times))
            estimate, low, high = values[:, cells, cluster]
            colour = get_colour(line if len(series_names) > 1 else 0)
            axis.fill_between(times[cells], low, high, color=colour, alpha=0.17, linewidth=0)
            axis.plot(times[cells], estimate, ".-", color=colour, markersize=4, linewidth=1.2)
        y_max = max(
            1.1 * values[0, has_enough_rows, cluster].max(),
            1.5 * np.median(values[2, has_enough_rows, cluster]),
        )
        axis.set(ylim=(0, min(y_max, 1.02)))
        axis.set_title(truncate_label(captions[cluster], 29), fontsize=8.5)
        axis.locator_params(axis="x", nbins=4, integer=True, min_n_ticks=2)
        _set_percent_ticks(axis.yaxis)
    if len(series_names) > 1:
        title = ""
        if len(displayed_codes) < len(series_names):
            title = f"The {len(displayed_codes)} largest of {len(series_names):,}"
        labels = [truncate_label(series_names[code]) for code in displayed_codes]
        figure.legend(
            axes[0].lines,
            labels,
            loc="outside upper right",
            ncols=len(displayed_codes),
            title=title,
        )
    figure.supxlabel(
        f"Share of the rows by {truncate_label(name)}, with {format_percent()} intervals",
        fontsize=9.5,
    )
    return figure
