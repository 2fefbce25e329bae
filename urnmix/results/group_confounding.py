"""Detection of clusters confounded with an author or batch, and the table of group effects."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from urnmix.data.cells import normalize_text
from urnmix.data.dataset import Dataset
from urnmix.data.labels import encode_label_column
from urnmix.errors import format_names
from urnmix.inference.bound_group_effects import GroupEffectsMixture
from urnmix.results.cluster_result import ClusterResult, LabelClusterResult

_MIN_CLUSTER_SIZE = 10
_MAX_COLUMNS = 30
_MAX_DISPLAYED_CLUSTERS = 6


def report_confounded_clusters(clustering: ClusterResult, dataset: Dataset | None) -> list[str]:
    """Return a warning if one value of a metadata column dominates a cluster of counts.

    At most one column is reported. Columns with more than two values take precedence, and then
    those that dominate more clusters.
    """
    encoder = clustering.model_frame.encoder
    if (
        dataset is None
        or encoder.group_names
        or not encoder.open_vocabulary
        or not isinstance(clustering, LabelClusterResult)
    ):
        return []
    covariates = clustering.model_frame.data.covariates
    covariate_names = set(map(normalize_text, encoder.covariates.get("levels", ())))
    column_names = [name for name in dataset.schema.get_columns("other") if name in dataset.other]
    candidates = []
    for name in column_names[:_MAX_COLUMNS]:
        codes, values = encode_label_column(dataset, name)
        if not 2 <= len(values) <= len(codes) / 2 or normalize_text(name) in covariate_names:
            continue
        if covariates is not None and _is_recoding(
            codes, clustering.model_frame.expand_rows(covariates)
        ):
            continue  # groups= would remove the effect that the covariate is there to estimate
        descriptions = _describe_dominated_clusters(clustering, codes, values)
        if descriptions:
            candidates.append((len(values) > 2, len(descriptions), name, descriptions))
    if not candidates:
        return []
    _, cluster_count, name, descriptions = max(candidates)
    cluster_list = ", ".join(descriptions[:_MAX_DISPLAYED_CLUSTERS])
    if cluster_count > _MAX_DISPLAYED_CLUSTERS:
        cluster_list += ", …"
    return [
        f"In {cluster_count} cluster(s), one value of {name!r} owns most rows: {cluster_list}. "
        "If that column names authors or batches, these may be letterheads "
        f"or batch effects and not themes. read(..., groups={name!r}) (--groups) divides each "
        "one's own wording out."
    ]


def _describe_dominated_clusters(
    clustering: ClusterResult, codes: np.ndarray, values: Sequence[str]
) -> list[str]:
    """Return the name, proportion and value of each cluster that one of ``values`` dominates."""
    sizes = clustering.sizes
    table = np.zeros((len(sizes), len(values) + 1))  # the last column counts missing values
    np.add.at(table, (clustering.labels, codes), clustering.model_frame.data.frequency)
    modal_codes = table[:, :-1].argmax(1)
    base_rates = (table.sum(0) / table.sum())[modal_codes]
    proportions = table[:, :-1].max(1) / np.maximum(sizes, 1)
    # A dominant value has over half of the cluster, and at least 8 times its odds in all rows.
    has_high_odds = proportions * (1 - base_rates) >= 8 * base_rates * (1 - proportions)
    is_dominated = (proportions > 0.5) & has_high_odds & (sizes >= _MIN_CLUSTER_SIZE)
    return [
        f"{clustering.names[cluster]} "
        f"({proportions[cluster]:.0%} {format_names([values[modal_codes[cluster]]])})"
        for cluster in np.flatnonzero(is_dominated)
    ]


def _is_recoding(codes: np.ndarray, terms: np.ndarray) -> bool:
    """Return whether the indicators of ``codes`` are linear combinations of the ``terms``."""
    values = np.random.default_rng(0).random(codes.max() + 2)[codes]
    return np.allclose(terms @ np.linalg.lstsq(terms, values)[0], values, atol=1e-6)


def tabulate_group_effects(clustering: ClusterResult, top: int) -> pd.DataFrame:
    """Return each group's ``top`` words by count × log factor, among factors above 1."""
    columns = ["group", "feature", "factor", "count"]
    fitted_model = clustering.fitted_model
    if not fitted_model.has_row_likelihoods:
        return pd.DataFrame(columns=columns)
    bound_model = fitted_model.model_frame.bound_model
    group_effects = bound_model.group_effects
    if group_effects is None:
        return pd.DataFrame(columns=columns)
    assert isinstance(bound_model, GroupEffectsMixture)
    encoder = clustering.model_frame.encoder
    log_factors = bound_model.get_log_factors(fitted_model.parameters)
    start = len(encoder.features)
    column_totals = bound_model.counts @ group_effects.extended_counts
    counts = column_totals[start : start + group_effects.size]
    order = np.lexsort((-counts * log_factors, group_effects.effect_groups))
    order = order[log_factors[order] > 0]
    column_values = (
        np.array(encoder.group_names, object)[group_effects.effect_groups],
        np.array(encoder.features, object)[group_effects.effect_features],
        np.exp(log_factors),
        counts.astype(int),
    )
    table = pd.DataFrame({name: values[order] for name, values in zip(columns, column_values)})
    return table.groupby("group", sort=False).head(top).reset_index(drop=True)
