"""`Prevalence`, and the estimation of its table of cluster proportions by cell."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from urnmix.data.cells import format_cell
from urnmix.data.labels import find_name_indices
from urnmix.errors import InvalidArgumentError, build_not_found_error
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.plots.shares import plot_contrast, plot_proportions, plot_trends
from urnmix.postestimation import share_estimation
from urnmix.postestimation.row_likelihoods import RowLikelihoods
from urnmix.postestimation.share_estimation import Errors, Records
from urnmix.preprocessing.binning import Axis, combine_axes
from urnmix.utils.formatting import Block, Heading, Printable
from urnmix.utils.intervals import format_percent, get_interval_quantiles
from urnmix.utils.memory import require_memory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CELLS_WITH_INTERVALS = 6  # with more cells, the printed table omits the intervals
_MAX_DISPLAYED_CELLS = 12
_MIN_ROWS_PER_CELL = 5  # of the average cluster, in a period of the default length
_ALL_ROWS_LEVEL = "(all rows)"  # the name of the index level of a table without columns


@dataclass(frozen=True, repr=False, eq=False)
class Prevalence(Printable):
    """The result of `prevalence`. Use `table`, `contrast` and the plots to read it.

    Attributes
    ----------
    cells : DataFrame
        For each cell: its values as the index, its ``rows``, and any ``groups`` and ``time``.
    shares : ndarray (cells, K)
        The estimated proportion of each cluster in each cell.
    shifts : ndarray (alternatives, cells, K)
        The change in ``shares`` under each alternative clustering that is plausible for the data.
    captions : list of str
        Each cluster's name, followed by its top features if the name is only a number.
    max_shares : ndarray (cells, K), optional
        The share that a cluster would have if all its rows were in the cell, with sampling error.
    """

    cells: pd.DataFrame
    names: list[str]
    captions: list[str]
    shares: np.ndarray
    errors: Errors
    shifts: np.ndarray
    notes: list[str]
    max_shares: np.ndarray | None = None

    @property
    def table(self) -> pd.DataFrame:
        """By cell and cluster: the ``estimate``, and its 89% interval ``low`` to ``high``."""
        margins = share_estimation.compute_wilson_margins(
            self.shares, self.errors.rows, self.errors.freedom, get_interval_quantiles()[1]
        )
        return self._build_interval_table(
            self.cells.index, self.shares, margins, self.shifts, (0, self._upper_limits)
        )

    @property
    def _upper_limits(self) -> np.ndarray:
        return np.ones(self.shares.shape) if self.max_shares is None else self.max_shares

    def contrast(self, one: Any, other: Any) -> pd.DataFrame:
        """Return the share at ``one`` minus the share at ``other``, in the format of `table`.

        ``one`` and ``other`` are values of the first column, or tuples of values of the leading
        columns. The result is indexed by the remaining columns and by cluster.
        """
        first, second = self._find_cells(one), self._find_cells(other)
        common_index = first.index.intersection(second.index, sort=False)
        if first.equals(second) or not len(common_index):
            raise InvalidArgumentError(
                f"{one!r} and {other!r} leave nothing to compare. Pass two different values, and "
                "remove from by= any column in which they have no value in common."
            )
        pairs = np.array([first[common_index], second[common_index]])
        margins = [
            share_estimation.compute_difference_margins(
                self.shares, self.errors, list(pair), get_interval_quantiles()[1]
            )
            for pair in pairs.T
        ]
        differences, shifts = (
            values[..., pairs[0], :] - values[..., pairs[1], :]
            for values in (self.shares, self.shifts)
        )
        limits = -self._upper_limits[pairs[1]], self._upper_limits[pairs[0]]
        return self._build_interval_table(
            common_index, differences, np.stack(margins, 1), shifts, limits
        )

    def _find_cells(self, values: Any) -> pd.Series:
        """Return the positions of the cells with these leading ``values``, by remaining values."""
        if not isinstance(values, tuple):
            values = (values,)
        keys = self.cells.index.to_frame()
        if self.cells.index.names == [_ALL_ROWS_LEVEL] or len(values) > keys.shape[1]:
            raise InvalidArgumentError(
                "A contrast needs a column to compare by. Pass by= (--by) too."
            )
        is_match = np.ones(len(keys), bool)
        for (_, column), value in zip(keys.items(), values):
            labels = column.unique().tolist()
            label_index = find_name_indices([format_cell(value)], labels)[0]
            if label_index == len(labels):
                raise build_not_found_error(f"value of {column.name}", format_cell(value), labels)
            is_match &= (column == labels[label_index]).to_numpy()
        remaining_keys = keys.iloc[is_match, len(values) :]
        if not remaining_keys.shape[1]:
            remaining_keys = remaining_keys.assign(**{_ALL_ROWS_LEVEL: ""})
        return pd.Series(np.flatnonzero(is_match), pd.MultiIndex.from_frame(remaining_keys))

    def _build_interval_table(
        self,
        cells: pd.Index,
        estimate: np.ndarray,
        margins: np.ndarray,
        shifts: np.ndarray,
        limits: tuple[float | np.ndarray, np.ndarray],
    ) -> pd.DataFrame:
        """Return ``estimate`` with intervals, which are clipped to ``limits``.

        The sampling ``margins`` and the margin implied by ``shifts`` are added in quadrature.
        """
        z = ndtri(get_interval_quantiles()[1])
        squared_shift_margin = z**2 * (shifts**2).sum(0) / max(len(shifts), 1)
        # With a single cluster the share is exactly 1, so the margins are 0.
        margin_scale = 1 if len(self.names) > 1 else 0
        lower_margin, upper_margin = np.sqrt(margins**2 + squared_shift_margin) * margin_scale
        columns = {
            "estimate": estimate,
            "low": np.maximum(estimate - lower_margin, limits[0]),
            "high": np.minimum(estimate + upper_margin, limits[1]),
        }
        keys = cells.to_frame(index=False).drop(columns=_ALL_ROWS_LEVEL, errors="ignore")
        levels = [column.repeat(len(self.names)) for _, column in keys.items()]
        clusters = pd.Index(self.names * len(cells), name="cluster")
        index = pd.MultiIndex.from_arrays([*levels, clusters]) if levels else clusters
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    def _reshape_table(self, table: pd.DataFrame) -> np.ndarray:
        """Return the estimates and their lower and upper bounds, with shape (3, cells, K)."""
        return table.to_numpy().T.reshape(3, -1, len(self.names))

    def build_blocks(self) -> list[Block]:
        """Return the heading, table and notes of the printed summary."""
        column_names = [
            str(name) for name in self.cells.index.names if name not in (_ALL_ROWS_LEVEL, None)
        ]
        title = "Each cluster's share of the rows"
        if column_names:
            title += f" by {' and '.join(column_names)}"
        labels = _format_cell_labels(self.cells.index)
        values = self._reshape_table(self.table)
        if len(labels) <= _MAX_CELLS_WITH_INTERVALS and sum(map(len, labels)) < 90:
            clusters = pd.Index(self.captions, name="cluster")
            entries = [
                f"{estimate:.1%} ({low:.1%} to {high:.1%})".replace("%", "")
                for estimate, low, high in values.reshape(3, -1).T
            ]
            return [
                Heading(f"{title}, in percent, with {format_percent()} intervals"),
                pd.DataFrame(np.reshape(entries, values.shape[1:]).T, clusters, labels),
                *self.notes,
            ]
        clusters = pd.Index([caption.split(", ")[0] for caption in self.captions], name="cluster")
        row_counts = self.cells["rows"].to_numpy()
        largest_cells = np.sort(np.argsort(-row_counts, kind="stable")[:_MAX_DISPLAYED_CELLS])
        percentages = pd.DataFrame(
            (100 * values[0, largest_cells].T).round().astype(int),
            clusters,
            [labels[cell] for cell in largest_cells],
        )
        footer = "The whole table, with intervals, is in .table (--out)."
        if len(largest_cells) < len(labels):
            footer = (
                f"These are the {len(largest_cells)} largest of {len(labels):,} cells. {footer}"
            )
        return [Heading(f"{title}, in percent"), percentages, footer, *self.notes]

    def plot(self) -> Figure:
        """Plot trends if there is a time axis, and otherwise the shares in each cell."""
        values = self._reshape_table(self.table)
        index = self.cells.index
        row_counts = self.cells["rows"].to_numpy()
        if "time" not in self.cells:
            return plot_proportions(values, self.captions, _format_cell_labels(index), row_counts)
        series = [""] * len(index)
        if index.nlevels > 1:
            series = _format_cell_labels(index.droplevel(-1))
        times = self.cells["time"].to_numpy()
        return plot_trends(values, self.captions, series, times, row_counts, str(index.names[-1]))

    def plot_contrast(self, one: Any, other: Any) -> Figure:
        """Plot `contrast`, with the clusters sorted by their difference."""
        table = self.contrast(one, other)
        labels = [""]
        if table.index.nlevels > 1:
            labels = _format_cell_labels(table.index.droplevel(-1).unique())
        values = self._reshape_table(table)
        return plot_contrast(values, self.captions, labels, str(one), str(other))


def _format_cell_labels(index: pd.Index) -> list[str]:
    return [", ".join(key) if isinstance(key, tuple) else key for key in index]


def compute_max_periods(row_count: int, k: int, axes: list[Axis]) -> float:
    """Return the maximum number of periods with enough rows per cluster and cell of ``axes``."""
    entry_count = k * np.prod([len(axis.labels) for axis in axes])
    return row_count / (_MIN_ROWS_PER_CELL * entry_count)


def tabulate_prevalence(
    likelihoods: RowLikelihoods, axes: list[Axis], has_time_axis: bool
) -> Prevalence:
    """Estimate the cluster proportions in each cell of ``axes``.

    If ``has_time_axis`` is true, the last axis is time.
    """
    is_included = likelihoods.frequency * likelihoods.survey_weights > 0
    axes = [axis._replace(codes=axis.codes[is_included]) for axis in axes]
    cell_indices, cell_codes = combine_axes(axes, int(is_included.sum()))
    cell_count = cell_codes.shape[1]
    k = len(likelihoods.names)
    design = likelihoods.design.select_rows(is_included)
    require_memory(400 * cell_count * k, f"A table of {cell_count:,} cells", "Use fewer columns")
    counts = likelihoods.frequency[is_included]
    survey_weights = likelihoods.survey_weights[is_included]
    records = Records.from_rows(
        likelihoods.unique_row_indices[is_included], cell_indices, design, counts, survey_weights
    )
    if likelihoods.is_mixed_membership:
        proportions, influences, variance = share_estimation.compute_mean_proportions(
            likelihoods.values, records
        )
    else:
        proportions = share_estimation.estimate_proportions(
            likelihoods.values, records, likelihoods.mixing_weights
        )
        influences, variance = share_estimation.compute_influences(
            likelihoods.values, records, proportions
        )
    errors = share_estimation.compute_sampling_errors(
        records, proportions, influences, variance, design.tabulate_units(counts)
    )

    alternative_proportions, alternative_weights = _estimate_alternatives(likelihoods, records)
    shifts = np.reshape(alternative_proportions, (-1, *proportions.shape)) - proportions
    max_proportions = None
    if likelihoods.is_training_data and alternative_weights:
        quantile = get_interval_quantiles()[1]
        cell_weights = np.bincount(cell_indices, counts * survey_weights)
        cell_fractions = cell_weights / (counts @ survey_weights)
        max_weights = np.quantile(alternative_weights, quantile, axis=0)
        max_proportions = share_estimation.compute_max_proportions(
            records, proportions, cell_fractions, max_weights, quantile
        )

    cells = pd.DataFrame(
        {"rows": np.bincount(cell_indices, counts)}, _build_cell_index(axes, cell_codes)
    )
    has_unit_errors = errors.pairs.size > 0
    if has_unit_errors:
        cells["groups"] = np.bincount(np.unique([records.cell, records.unit], axis=1)[0])
    if has_time_axis:
        cells["time"] = axes[-1].coordinates[cell_codes[-1]]
    return Prevalence(
        cells,
        likelihoods.names,
        likelihoods.captions,
        proportions,
        errors,
        shifts.astype(np.float32),
        _describe_intervals(design, likelihoods.unit_noun, has_unit_errors, len(shifts) > 0),
        max_proportions,
    )


def _estimate_alternatives(
    likelihoods: RowLikelihoods, records: Records
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the cell proportions and the mixing weights under each alternative clustering."""
    alternative_proportions = []
    alternative_weights = []
    for values, mixing_weights in likelihoods.iter_alternatives():
        if likelihoods.is_mixed_membership:
            proportions = share_estimation.compute_mean_proportions(values, records)[0]
        else:
            proportions = share_estimation.estimate_proportions(
                values, records, likelihoods.mixing_weights
            )
        alternative_proportions.append(proportions)
        alternative_weights.append(mixing_weights)
    return alternative_proportions, alternative_weights


def _build_cell_index(axes: list[Axis], cell_codes: np.ndarray) -> pd.Index:
    """Return the index of the cells, whose codes on ``axes`` are ``cell_codes`` (axes, cells)."""
    levels = [np.array(axis.labels, object)[codes] for axis, codes in zip(axes, cell_codes)]
    names = [axis.name for axis in axes]
    index = pd.MultiIndex.from_arrays(levels or [["all rows"]], names=names or [_ALL_ROWS_LEVEL])
    return index if len(axes) > 1 else index.get_level_values(0)


def _describe_intervals(
    design: SamplingDesign, unit_noun: str, has_unit_errors: bool, has_alternatives: bool
) -> list[str]:
    """Return notes on the sources of uncertainty that the intervals include."""
    sources = f"which {unit_noun if has_unit_errors else 'rows'} were sampled"
    if design.strata is not None:
        sources += " in each stratum"
    if has_alternatives:
        sources += ", and for the doubt about the clusters"
    notes = [f"The intervals allow for {sources}."]
    if design.units is not None and not has_unit_errors:
        notes.append(
            f"Each cell has only one of the {unit_noun}, so they say nothing about other "
            f"{unit_noun}."
        )
    return notes
