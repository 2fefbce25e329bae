"""The report's grouping columns, and the prevalence of each cluster by those columns."""

from typing import Any

import numpy as np

from urnmix.data.covariates import is_column_names
from urnmix.data.dataset import Dataset
from urnmix.data.roles import as_names
from urnmix.errors import InvalidArgumentError
from urnmix.postestimation.prevalence_result import compute_max_periods, tabulate_prevalence
from urnmix.postestimation.row_likelihoods import RowLikelihoods, build_column_axis, get_row_column
from urnmix.preprocessing.binning import Axis, group_by_period
from urnmix.report.disclosure import find_suppressed_clusters, merge_rare_cells
from urnmix.report.numbers import extract_estimates, to_json_numbers
from urnmix.results.cluster_result import ClusterResult

_MAX_CELL_COUNT = 60
_SUPPRESSION_NOTE = "The rows of clusters with under five rows are left out."
_MAX_LEVEL_COUNT = 12  # a categorical covariate with more levels is displayed only if it is in `by`


def select_grouping_columns(
    clustering: ClusterResult, dataset: Dataset | None, by: Any, documents: bool
) -> list[tuple[Axis, bool]]:
    """Return an (axis, is_date) pair for each column that the report displays.

    These are the columns in ``by`` and, if ``documents`` is true, the groups and covariates.
    """
    if not is_column_names(by):
        raise InvalidArgumentError(
            "Here by= takes the names of columns. For values, use prevalence(by=)."
        )
    columns = [get_row_column(clustering, dataset, name) for name in as_names(by)]
    group = clustering.model_frame.encoder.schema.get_column("group")
    if documents and group and clustering.model_frame.encoder.group_names:
        columns.append(get_row_column(clustering, None, group))
    if documents and dataset is not None:
        covariates = map(dataset.column, dataset.covariates)
        columns += [
            column
            for column in covariates
            if column.dtype.kind in "iufM" or column.nunique() <= _MAX_LEVEL_COUNT
        ]
    frequency = clustering.model_frame.data.frequency
    columns_by_name = {column.name: column for column in columns}
    axes = []
    for column in columns_by_name.values():
        if column.dtype.kind == "M":
            max_periods = compute_max_periods(frequency.sum(), len(clustering.names), [])
            axes.append((group_by_period(column, None, max_periods), True))
        else:
            axes.append((build_column_axis(clustering, column), False))
    if documents:
        return axes
    axes = [(merge_rare_cells(axis, frequency), is_date) for axis, is_date in axes]
    return [(axis, is_date) for axis, is_date in axes if axis.labels]


def build_prevalence_tables(
    clustering: ClusterResult, dataset: Dataset | None, axes: list[Axis], documents: bool
) -> list[dict[str, Any]]:
    """Return for each axis its largest cells, with the prevalence of each cluster in them."""
    if not axes:
        return []
    likelihoods = RowLikelihoods.from_clustering(clustering, dataset)
    k = len(clustering.names)
    tables = []
    is_suppressed_row = find_suppressed_clusters(clustering, documents)[clustering.labels]
    notes = [_SUPPRESSION_NOTE] if is_suppressed_row.any() else []
    for axis in axes:
        is_included = (axis.codes >= 0) & ~is_suppressed_row
        if not is_included.any():
            tables.append(
                {"values": [], "places": [], "rows": [], "shares": [[]] * k, "notes": notes}
            )
            continue
        included_likelihoods = likelihoods._replace(
            survey_weights=likelihoods.survey_weights * is_included,
            is_training_data=likelihoods.is_training_data and bool(is_included.all()),
        )
        prevalence = tabulate_prevalence(included_likelihoods, [axis], False)
        row_counts = prevalence.cells["rows"].to_numpy()
        estimates = extract_estimates(prevalence.table, "estimate")
        largest_cells = np.sort(np.argsort(-row_counts, kind="stable")[:_MAX_CELL_COUNT])
        code_by_label = {label: code for code, label in enumerate(axis.labels)}
        codes = [code_by_label[label] for label in prevalence.cells.index[largest_cells]]
        table_notes = prevalence.notes + notes
        if len(largest_cells) < len(row_counts):
            table_notes.append(
                f"These are the {len(largest_cells)} largest of {len(row_counts):,}."
            )
        tables.append(
            {
                "values": codes,
                "places": to_json_numbers(axis.coordinates[codes]),
                "rows": to_json_numbers(row_counts[largest_cells]),
                "shares": [
                    [estimates[cell * k + cluster] for cell in largest_cells]
                    for cluster in range(k)
                ],
                "notes": table_notes,
            }
        )
    return tables
