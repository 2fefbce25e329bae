"""`outcomes`: the mean or distribution in each cluster of a variable that was not in the model."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.data.cells import is_number
from urnmix.data.dataset import Data
from urnmix.data.missing_codes import reject_missing_codes
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names
from urnmix.fitting.execution_context import use_execution_context
from urnmix.postestimation.outcome_means import compute_corrected_means, compute_wald_test
from urnmix.postestimation.outcomes_result import Outcomes
from urnmix.postestimation.row_likelihoods import RowLikelihoods, get_row_column
from urnmix.preprocessing.binning import group_by_value
from urnmix.results.fit import LocalFit
from urnmix.results.naming import as_cluster_result
from urnmix.results.stability import Stability
from urnmix.results.sweep import Sweep

_MAX_LEVEL_COUNT = 30


def outcomes(
    result: LocalFit | xr.DataTree | Sweep | Stability,
    data: Data | None,
    outcome: Any,
    *,
    distribution: bool = False,
    k: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Outcomes:
    """Estimate an external variable in each cluster, corrected for classification error (BCH).

    With A the rows' assigned clusters and R their memberships, the means are (AᵀR)⁻¹ Aᵀy. The
    intervals account for sampling error, any groups and survey weights, and the uncertainty in R.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or Stability
        The result of a mixture model.
    data : Dataset, DataFrame, array, sparse matrix or None
        The rows that were fitted, or new rows.
    outcome : column name, or one value per row
        The mean is estimated for a numeric outcome, and the distribution for a categorical one.
        Rows with a missing outcome are dropped.
    distribution : bool
        Whether to treat a numeric outcome as categorical.
    k, jobs, client, progress
        As in `prevalence`.

    Returns
    -------
    Outcomes
        With ``table``, ``p_value`` and ``plot()``.

    References
    ----------
    Bolck, Croon and Hagenaars (2004), Estimating latent structure models with categorical
    variables: one-step versus three-step estimators.
    Bakk and Vermunt (2016), Robustness of stepwise latent class modeling with continuous distal
    outcomes.

    Examples
    --------
    >>> rows, income = [[9, 0]] * 30 + [[0, 9]] * 10, [20, 40] * 15 + [50, 70] * 5
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> um.outcomes(fit, rows, income).table["estimate"].round().tolist()
    [30.0, 60.0]
    """
    with use_execution_context(jobs, progress, client):
        clustering, dataset = as_cluster_result(result, k).apply_to_data(data)
        clustering.require_support("outcomes")
        if isinstance(outcome, str) and outcome in clustering.model_frame.encoder.features:
            raise InvalidArgumentError(
                f"{outcome!r} is one of the features, so it cannot also be an outcome. Fit again "
                "with exclude= (--exclude)."
            )
        column = get_row_column(clustering, dataset, outcome)
        likelihoods = RowLikelihoods.from_clustering(clustering, dataset)
        is_included = column.notna().to_numpy() & (
            likelihoods.frequency * likelihoods.survey_weights > 0
        )
        observed, levels = _encode_outcome(column[is_included], distribution)
        if not levels:
            reject_missing_codes(column[is_included], dataset)
        # The estimate is computed in standard units, so that it is invariant to shift and scale.
        center = np.median(observed, axis=0)
        scale = (observed - center).std() or 1.0
        standardized = np.zeros((len(is_included), observed.shape[1]))
        standardized[is_included] = (observed - center) / scale

        def compute_responsibilities(values: np.ndarray, mixing_weights: np.ndarray) -> np.ndarray:
            joint = values * mixing_weights
            return (joint / joint.sum(1, keepdims=True))[likelihoods.unique_row_indices]

        responsibilities = compute_responsibilities(likelihoods.values, likelihoods.mixing_weights)
        _require_identified_means(
            responsibilities, likelihoods.frequency * is_included, clustering.names
        )
        alternatives = (
            compute_responsibilities(values, mixing_weights)
            for values, mixing_weights in likelihoods.iter_alternatives()
        )
        means = compute_corrected_means(
            responsibilities,
            alternatives,
            standardized,
            likelihoods.frequency,
            likelihoods.survey_weights * is_included,
            likelihoods.design,
        )
    notes = ["The estimates are corrected for rows that are assigned to the wrong cluster (BCH)."]
    missing_count = likelihoods.frequency[column.isna().to_numpy()].sum()
    if missing_count:
        notes.append(f"{missing_count:,} rows that lack the outcome were left out.")
    return Outcomes(
        "the outcome" if column.name is None else str(column.name),
        clustering.names,
        levels,
        center + scale * means.values,
        scale * np.sqrt(np.maximum(means.covariance.diagonal(), 0)).reshape(means.values.shape),
        means.sizes,
        means.degrees_of_freedom,
        bool(np.isin(observed, [0, 1]).all()),
        *compute_wald_test(means, max(len(levels) - 1, 1)),
        notes,
    )


def _require_identified_means(
    responsibilities: np.ndarray, counts: np.ndarray, names: list[str]
) -> None:
    """Raise if a cluster has an expected row count below 1, or the clusters are collinear."""
    is_empty = counts @ responsibilities < 1
    if is_empty.any() or np.linalg.cond((responsibilities.T * counts) @ responsibilities) > 1e10:
        affected_names = np.array(names)[is_empty] if is_empty.any() else names
        raise InvalidDataError(
            f"The cluster(s) {format_names(affected_names)} have no row with this outcome, or are "
            "indistinguishable. Use a smaller K, or merge_clusters."
        )


def _encode_outcome(column: pd.Series, distribution: bool) -> tuple[np.ndarray, list[str]]:
    """Return one numeric column and no levels, or one indicator column per level and the levels."""
    if not len(column):
        raise InvalidDataError("No row has a value of the outcome.")
    if column.dtype.kind in "biuf" and not distribution:
        values = column.to_numpy(float)
        if not np.isfinite(values).all():
            raise InvalidDataError(
                "The outcome has an infinite value. Correct it, or leave the cell empty."
            )
        return values[:, None], []
    axis = group_by_value(column, False)
    if len(axis.labels) > _MAX_LEVEL_COUNT:
        examples = [label for label in axis.labels if not is_number(label)] or axis.labels
        raise InvalidDataError(
            f"The outcome has {len(axis.labels):,} values, among them {format_names(examples, 3)}. "
            f"Make them all numbers, or group them into at most {_MAX_LEVEL_COUNT} levels."
        )
    return np.eye(len(axis.labels))[axis.codes], axis.labels
