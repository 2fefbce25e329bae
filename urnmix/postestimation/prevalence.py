"""`prevalence`: the cluster proportions by the values of columns and over time."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from urnmix.data.dataset import Data, Dataset
from urnmix.data.missing_codes import reject_missing_codes
from urnmix.errors import InvalidArgumentError
from urnmix.fitting.execution_context import use_execution_context
from urnmix.postestimation.prevalence_result import (
    Prevalence,
    compute_max_periods,
    tabulate_prevalence,
)
from urnmix.postestimation.row_likelihoods import RowLikelihoods, build_column_axis, get_row_column
from urnmix.postestimation.step_likelihoods import build_step_likelihoods
from urnmix.preprocessing.binning import MAX_NUMERIC_BINS, group_by_period
from urnmix.preprocessing.sequences import is_time_varying
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.fit import LocalFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep


def prevalence(
    result: LocalFit | xr.DataTree | Sweep | Stability,
    data: Data | None = None,
    *,
    by: Any = (),
    over: Any = None,
    period: str | None = None,
    k: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Prevalence:
    """Estimate each cluster's share of the rows in each cell of a table.

    A cell's proportions π maximize Σ_i log Σ_k π_k p(x_i | k) over its rows, so uncertain
    memberships do not shrink the cells towards each other. The intervals account for sampling
    error, with groups as the sampling units if there are any, and for the uncertainty about the
    clusters. For a fit to text, the first call estimates that uncertainty from a few refits.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
        The result whose clusters are tabulated.
    data : optional
        The rows that were fitted, or new rows.
    by : column name, list of names, one value per row, or table of such values
        The columns that define the cells. Numeric columns with over 60 distinct values are binned
        into deciles.
    over : column name or one value per row, optional
        The time axis: dates or numbers.
    period : {"day", "week", "month", "quarter", "year"}, optional
        The bin width of ``over``. By default the shortest that gives at most 20 periods, with
        enough rows in each.
    k : int, optional
        The K to select from a sweep; ``best_k`` by default.
    jobs, client, progress
        As in `fit_em`.

    Returns
    -------
    Prevalence
        With ``table``, ``contrast(one, other)``, ``plot()`` and ``plot_contrast(one, other)``.

    References
    ----------
    Bakk and Kuha (2018), Two-step estimation of models between latent classes and external
    variables.
    Bell and McCaffrey (2002), Bias reduction in standard errors for linear regression with
    multi-stage samples.

    Examples
    --------
    >>> rows, party = [[9, 0]] * 60 + [[0, 9]] * 20, ["D"] * 40 + ["R"] * 40
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> um.prevalence(fit, rows, by=party).contrast("D", "R").round(2).loc["0"].tolist()
    [0.5, 0.36, 0.62]
    """
    if period is not None and over is None:
        raise InvalidArgumentError("period= requires over=. Pass a column of dates as over=.")
    with use_execution_context(jobs, progress, client):
        clustering, dataset = as_cluster_result(result, k).apply_to_data(data)
        entries = _parse_by_argument(by, clustering)
        sources = [source for _, source in entries]
        if over is not None:
            sources.append(over)
        likelihoods, columns = _gather_columns(clustering, dataset, sources)
        axes = [
            build_column_axis(clustering, column.rename(name) if name else column)
            for (name, _), column in zip(entries, columns)
        ]
        if over is not None:
            max_periods = compute_max_periods(
                likelihoods.frequency.sum(), len(clustering.names), axes
            )
            axes.append(group_by_period(columns[-1], period, max_periods))
        names = [axis.name for axis in axes]
        if len(axes) > 1:
            names = [name or f"column {number}" for number, name in enumerate(names, 1)]
        if len(set(names)) < len(names):
            raise InvalidArgumentError(
                "A column is named twice in by= and over=. Pass each column once."
            )
        axes = [axis._replace(name=name) for axis, name in zip(axes, names)]
        return tabulate_prevalence(likelihoods, axes, over is not None)


def _gather_columns(
    clustering: ClusterResult, dataset: Dataset | None, sources: list[Any]
) -> tuple[RowLikelihoods, list[pd.Series]]:
    """Return the likelihoods and one column per source, by step if any source varies by step."""
    time_varying_flags = [
        dataset is not None and isinstance(source, str) and is_time_varying(dataset, source)
        for source in sources
    ]
    if dataset is None or dataset.long_table is None or not any(time_varying_flags):
        columns = [get_row_column(clustering, dataset, source) for source in sources]
        for column in columns:
            if column.nunique() > MAX_NUMERIC_BINS:  # binning would hide a missing-value code
                reject_missing_codes(column, dataset)
        return RowLikelihoods.from_clustering(clustering, dataset), columns
    likelihoods, table_rows, sequences = build_step_likelihoods(clustering, dataset.long_table)
    columns = [
        dataset.long_table.column(source).iloc[table_rows]
        if is_by_step
        else get_row_column(clustering, dataset, source).iloc[sequences]
        for source, is_by_step in zip(sources, time_varying_flags)
    ]
    return likelihoods, columns


def _parse_by_argument(by: Any, clustering: ClusterResult) -> list[tuple[Any, Any]]:
    """Return a (name or None, column name or values) pair for each column in ``by``."""
    if by is None:
        return []
    if isinstance(by, Mapping | pd.DataFrame):
        return list(by.items())
    is_column_list = isinstance(by, list | tuple) and (
        len(by) != len(clustering.model_frame.ids) or len(set(map(str, by))) == len(by) <= 3
    )
    # Over 8 entries are too many for a list of columns: they are row values of the wrong length.
    if is_column_list and len(by) <= 8:
        return [(None, source) for source in by]
    return [(None, by)]
