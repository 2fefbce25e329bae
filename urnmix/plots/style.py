"""The colours, Matplotlib settings and layout helpers that all figures use."""

import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from urnmix.utils.formatting import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Okabe and Ito's palette, then Paul Tol's. No palette of more than 12 colours is safe for
# colour-blind readers, so every figure also labels its clusters.
COLOURS = [
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#CC79A7",
    "#56B4E9",
    "#D55E00",
    "#332288",
    "#999933",
    "#882255",
    "#44AA99",
    "#AA4499",
    "#117733",
    "#DDCC77",
    "#CC6677",
    "#88CCEE",
    "#663333",
    "#EE8866",
    "#225555",
    "#BBCC33",
    "#77AADD",
    "#666633",
    "#FFAABB",
    "#222255",
    "#99DDFF",
    "#EE3377",
    "#225522",
    "#CCBB44",
    "#6699CC",
    "#994455",
    "#555555",
]
PRIMARY_COLOUR = "#222222"
MUTED_COLOUR = "#b8b8b8"
ALERT_COLOUR = "#D55E00"

_RC_PARAMS = {
    "text.parse_math": False,  # render "$" in user-supplied labels literally
    "text.usetex": False,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-6, 9),
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


def get_colour(index: int) -> str:
    """Return the palette colour at ``index``, cycling through the palette."""
    return COLOURS[index % len(COLOURS)]


def truncate_label(name: Any, max_length: int = 26) -> str:
    """Return ``name`` as one printable line of at most ``max_length`` characters."""
    text = " ".join(escape_control_characters(name).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def apply_plot_style[**Arguments](
    plot_function: Callable[Arguments, Any],
) -> Callable[Arguments, Any]:
    """Wrap ``plot_function`` to run under urnmix's rcParams, leaving the user's unchanged."""

    @wraps(plot_function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        from matplotlib import pyplot

        # Load the backend first. Otherwise rc_context would revert the backend's settings on exit.
        pyplot.draw_if_interactive()
        with pyplot.rc_context(_RC_PARAMS):  # type: ignore[arg-type]
            return plot_function(*args, **kwargs)

    return wrapper


def create_panels(
    panel_count: int, max_columns: int, width: float, height: float, **subplot_options: Any
) -> tuple[Figure, list[Any]]:
    """Return a figure and its ``panel_count`` axes, each ``width`` by ``height`` inches."""
    from matplotlib import pyplot

    column_count = min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    size = width * column_count, height * row_count
    figure, axes = pyplot.subplots(
        row_count,
        column_count,
        figsize=size,
        squeeze=False,
        layout="constrained",
        **subplot_options,
    )
    for unused_axis in axes.flat[panel_count:]:
        unused_axis.remove()
    return figure, list(axes.flat[:panel_count])


def set_integer_ticks(axis: Axis) -> None:
    """Restrict the major ticks of ``axis`` to integers."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def format_cluster_title(name: str, weight: float) -> str:
    """Return a panel title with the cluster's name and mixing weight."""
    prefix = "Cluster " if name.isdigit() else ""
    return f"{prefix}{truncate_label(name, 22)} ({weight:.0%})"
