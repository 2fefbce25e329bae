"""Estimation of the cluster proportions in each cell of a table, with their sampling errors.

Averaging membership probabilities shrinks every cell towards the overall mixing weights. A cell's
proportions are therefore those that maximize the likelihood of its rows, with the components held
fixed (Bakk and Kuha, 2018). The two estimators agree when the labels are certain.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from urnmix.inference.em.algorithm import run_squarem
from urnmix.inference.sampling_design import (
    SamplingDesign,
    build_summation_matrix,
    compute_stratum_factors,
)

# Pseudo-rows per cell, distributed by the overall weights. They identify an uninformative cell.
_PRIOR_ROW_COUNT = 0.01
# Below these effective counts, a cell's estimate of the between-unit variance is unreliable.
_MIN_ROW_COUNT = 5
_MIN_UNIT_COUNT = 2.9


class Records(NamedTuple):
    """Aggregates of rows with the same pattern, cell, unit and stratum, sorted by cell."""

    pattern: np.ndarray
    cell: np.ndarray
    unit: np.ndarray | None
    stratum: np.ndarray | None
    weight_sums: np.ndarray  # the sum of the rows' weights
    squared_weight_sums: np.ndarray  # the sum of the rows' squared weights

    @classmethod
    def from_rows(
        cls,
        pattern: np.ndarray,
        cell: np.ndarray,
        design: SamplingDesign,
        counts: np.ndarray,
        weights: np.ndarray,
    ) -> Records:
        """Aggregate rows. The weights are scaled to a mean of 1 within each cell."""
        weights = weights * (np.bincount(cell, counts) / np.bincount(cell, counts * weights))[cell]
        record_indices = cell
        for key in (design.units, design.strata, pattern):
            if key is not None:
                _, first_rows, record_indices = np.unique(
                    record_indices * (key.max() + 1) + key, return_index=True, return_inverse=True
                )
        design = design.select_rows(first_rows)
        weight_sums = np.bincount(record_indices, counts * weights)
        squared_weight_sums = np.bincount(record_indices, counts * weights**2)
        return cls(
            pattern[first_rows],
            cell[first_rows],
            design.units,
            design.strata,
            weight_sums,
            squared_weight_sums,
        )

    def sum_by_cell(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted sums (cells, K) of ``values`` (records, K)."""
        return build_summation_matrix(self.cell, self.weight_sums) @ values


class Errors(NamedTuple):
    """The sampling errors of the proportions (cells, K)."""

    rows: np.ndarray  # (cells, K): effective size, in independent rows with known labels
    freedom: np.ndarray  # (cells, K): degrees of freedom
    influence: np.ndarray  # (pairs, K): of one unit in one cell, divided by the standard error
    pairs: np.ndarray  # (2, pairs): the cell and the unit


def estimate_proportions(
    likelihoods: np.ndarray, records: Records, weights: np.ndarray
) -> np.ndarray:
    """Estimate the proportions (cells, K) by EM, from ``likelihoods`` (patterns, K)."""
    record_likelihoods = likelihoods[records.pattern]
    summation_matrix = build_summation_matrix(records.cell, records.weight_sums)
    prior_counts = _PRIOR_ROW_COUNT * np.maximum(weights, 1e-9)

    def normalize_rows(log_proportions: np.ndarray) -> np.ndarray:
        return log_proportions - np.logaddexp.reduce(log_proportions, 1, keepdims=True)

    def run_em_step(log_proportions: np.ndarray) -> tuple[float, np.ndarray]:
        joint = record_likelihoods * np.exp(log_proportions)[records.cell]
        totals = joint.sum(1)
        expected_counts = summation_matrix @ (joint / totals[:, None]) + prior_counts
        objective = records.weight_sums @ np.log(totals) + (log_proportions @ prior_counts).sum()
        return float(objective), normalize_rows(np.log(expected_counts))

    initial = normalize_rows(np.tile(np.log(prior_counts), (summation_matrix.shape[0], 1)))
    return np.exp(run_squarem(run_em_step, normalize_rows, initial, 1e-11, 600).parameters)


def compute_influences(
    likelihoods: np.ndarray, records: Records, proportions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one row's influence (records, K) on the EM estimate, and its variance (cells, K)."""
    responsibilities = likelihoods[records.pattern] * proportions[records.cell]
    responsibilities /= responsibilities.sum(1, keepdims=True)
    row_influences = np.empty(responsibilities.shape)
    variance = np.empty(proportions.shape)
    cell_starts = np.searchsorted(records.cell, np.arange(len(proportions) + 1))
    for cell, cell_proportions in enumerate(proportions):
        cell_slice = slice(*cell_starts[cell : cell + 2])
        weighted = responsibilities[cell_slice] * records.weight_sums[cell_slice, None]
        cell_size = weighted.sum() + _PRIOR_ROW_COUNT
        prior_counts = np.maximum(
            cell_size * cell_proportions - weighted.sum(0), 1e-12
        )  # holds at the optimum
        inverse_information = np.linalg.inv(
            weighted.T @ responsibilities[cell_slice] + np.diag(prior_counts)
        )
        row_influences[cell_slice] = (
            responsibilities[cell_slice] @ inverse_information - 1 / cell_size
        ) * cell_proportions
        variance[cell] = np.maximum(
            cell_proportions**2 * (inverse_information.diagonal() - 1 / cell_size), 1e-300
        )
        reduction = _compute_boundary_reduction(cell_proportions, variance[cell], prior_counts)
        row_influences[cell_slice] *= np.sqrt(reduction)
        variance[cell] *= reduction
    return row_influences, variance


def _compute_boundary_reduction(
    proportions: np.ndarray, variances: np.ndarray, prior_counts: np.ndarray
) -> np.ndarray:
    """Return factors of at most 1 for the variances (K,) of one cell's proportions.

    Wilson's interval assumes a variance proportional to p (1 - p). Classification error does not
    vanish at p = 0, so within one standard error of the boundary that would make the interval far
    too wide. The variance is therefore matched at one standard error from the boundary.
    """
    data_precisions = np.maximum(1 / variances - prior_counts / proportions**2, 1e-12)
    errors = data_precisions**-0.5
    if proportions.max() > 0.5 and len(proportions) > 1:
        # The distance of the largest proportion from 1 is the sum of the other proportions.
        errors[proportions.argmax()] = np.delete(errors, proportions.argmax()).max()
    boundary_distances = np.clip(errors, 1e-12, 0.5)
    interior = np.clip(proportions, boundary_distances, 1 - boundary_distances)
    max_variances = errors**2 * proportions * (1 - proportions) / (interior * (1 - interior))
    is_reduced = (interior != proportions) & (max_variances > 0)
    return np.where(is_reduced, np.minimum(max_variances / variances, 1), 1)


def compute_mean_proportions(
    memberships: np.ndarray, records: Records
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the proportions, influences and variances for a mixed-membership model.

    ``memberships`` (patterns, K) is the fraction of each pattern that belongs to each cluster.
    """
    record_memberships = memberships[records.pattern]
    cell_sizes = np.bincount(records.cell, records.weight_sums)[:, None]
    proportions = records.sum_by_cell(record_memberships) / cell_sizes
    row_influences = (record_memberships - proportions[records.cell]) / cell_sizes[records.cell]
    return (
        proportions,
        row_influences,
        records.sum_by_cell(row_influences**2) * cell_sizes / np.maximum(cell_sizes - 1, 1),
    )


def compute_sampling_errors(
    records: Records,
    proportions: np.ndarray,
    row_influences: np.ndarray,
    variance: np.ndarray,
    unit_table: tuple[np.ndarray, np.ndarray],
) -> Errors:
    """Return the design-based sampling errors of ``proportions`` (cells, K).

    With sampling units, the variance is the between-unit variance (Bell and McCaffrey, 2002).
    ``unit_table`` is `SamplingDesign.tabulate_units` of the full sample.
    """
    cell_weights = np.bincount(records.cell, records.weight_sums)
    binomial_variance = proportions * (1 - proportions)
    # Kish's effective sample size.
    kish_sizes = (cell_weights**2 / np.bincount(records.cell, records.squared_weight_sums))[:, None]
    # The variance that the influences do not capture, such as that due to rows with no answers.
    residual_variance = np.maximum(variance - records.sum_by_cell(row_influences**2), 0)
    if not np.allclose(records.squared_weight_sums, records.weight_sums):
        residual_variance *= cell_weights[:, None] / kish_sizes
        row_leverage = (
            records.squared_weight_sums / records.weight_sums / cell_weights[records.cell]
        )
        adjusted_weights = records.squared_weight_sums / np.maximum(1 - row_leverage, 1e-9)
        variance = (
            build_summation_matrix(records.cell, adjusted_weights) @ row_influences**2
            + residual_variance
        )
    if records.stratum is not None and records.unit is None:
        stratum_variance = _compute_stratum_variance(
            records, row_influences, np.bincount(*unit_table)
        )
        variance = np.maximum(variance - stratum_variance, variance / 10)

    def compute_effective_sizes(variance: np.ndarray) -> np.ndarray:
        is_variable = (variance > 1e-9 * binomial_variance / kish_sizes) & (binomial_variance > 0)
        return np.where(is_variable, binomial_variance / (variance + 1e-300), kish_sizes)

    row_level_errors = Errors(
        compute_effective_sizes(variance),
        np.full(proportions.shape, np.inf),
        row_influences[:0],
        np.zeros((2, 0), int),
    )
    if records.unit is None:
        return row_level_errors
    pairs, pair_indices = np.unique([records.cell, records.unit], axis=1, return_inverse=True)
    cell = pairs[0]
    has_multiple_units = (np.bincount(pairs[0]) > 1)[:, None]
    if not has_multiple_units.any():
        return row_level_errors
    leverage = np.bincount(pair_indices, records.weight_sums) / cell_weights[cell]
    effects = build_summation_matrix(pair_indices, records.weight_sums) @ row_influences
    effects /= np.sqrt(np.maximum(1 - leverage, 1e-9))[:, None]
    squared_leverage_sums = np.bincount(cell, leverage**2)[:, None]
    degrees_of_freedom = np.maximum(1 / squared_leverage_sums - 1, 1) * has_multiple_units
    if records.stratum is not None:
        pairs, effects, retained_fraction = _compute_stratum_centered_effects(
            pairs, effects, *unit_table
        )
        cell = pairs[0]
        degrees_of_freedom = np.maximum(
            degrees_of_freedom * retained_fraction[:, None], has_multiple_units
        )
    between_variance = build_summation_matrix(cell, np.ones(len(cell))) @ effects**2
    between_variance = np.maximum(between_variance + residual_variance, variance / 10)
    # A cell with few units, or few rows of a cluster, uses the pooled intraclass correlation.
    variance_per_correlation = binomial_variance * (squared_leverage_sums - 1 / kish_sizes)
    correlation = (degrees_of_freedom * (between_variance - variance)).sum(0) / (
        (degrees_of_freedom * variance_per_correlation).sum(0) + 1e-300
    )
    pooled_sizes = compute_effective_sizes(
        variance + np.clip(correlation, 0, 1) * variance_per_correlation
    )
    is_sparse = (kish_sizes * np.minimum(proportions, 1 - proportions) < _MIN_ROW_COUNT) | (
        degrees_of_freedom < _MIN_UNIT_COUNT - 1
    )
    effective_sizes = np.where(
        is_sparse,
        np.minimum(compute_effective_sizes(between_variance), pooled_sizes),
        compute_effective_sizes(between_variance),
    )
    effective_sizes = np.where(has_multiple_units, effective_sizes, pooled_sizes)
    degrees_of_freedom = np.where(is_sparse, degrees_of_freedom.sum(), degrees_of_freedom)
    standard_errors = np.sqrt(
        np.maximum(binomial_variance / effective_sizes, between_variance) + 1e-300
    )
    return Errors(
        effective_sizes,
        degrees_of_freedom,
        effects / standard_errors[cell] * has_multiple_units[cell],
        pairs,
    )


def _compute_stratum_variance(
    records: Records, row_influences: np.ndarray, stratum_sizes: np.ndarray
) -> np.ndarray:
    """Return the variance (cells, K) that stratification removes when rows are the units."""
    (cells, strata), index = np.unique([records.cell, records.stratum], axis=1, return_inverse=True)
    totals = build_summation_matrix(index, records.weight_sums) @ row_influences
    squares = build_summation_matrix(index, records.squared_weight_sums) @ row_influences**2
    centering = compute_stratum_factors(stratum_sizes)[1][strata]
    return build_summation_matrix(cells, centering) @ (totals**2 - squares)


def _compute_stratum_centered_effects(
    pairs: np.ndarray, effects: np.ndarray, unit_strata: np.ndarray, multiplicities: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Center the effects of (cell, unit) pairs over all units of each stratum present in a cell.

    Returns the extended pairs, their effects, and the fraction of each cell's degrees of freedom
    that remains.
    """
    cells, units = pairs
    blocks, block_index = np.unique([cells, unit_strata[units]], axis=1, return_inverse=True)
    members = build_summation_matrix(unit_strata, multiplicities)
    members.eliminate_zeros()
    extended_blocks, extended_units = members[blocks[1]].nonzero()
    unit_count = len(unit_strata)
    indices = np.searchsorted(
        extended_blocks * unit_count + extended_units, block_index * unit_count + units
    )
    extended = np.zeros((len(extended_units), effects.shape[1]))
    extended[indices] = effects
    sizes = np.bincount(extended_blocks)
    scales, centering = compute_stratum_factors(sizes)
    means = build_summation_matrix(block_index, (centering / scales)[block_index]) @ effects
    # The effects already include the factor n / (n - 1) of a cell's n units, for leverage.
    cell_sizes = np.bincount(cells)
    corrections = np.sqrt(scales * (1 - 1 / np.maximum(cell_sizes, 2))[blocks[0]])
    extended = (extended - means[extended_blocks]) * corrections[extended_blocks, None]
    degrees_of_freedom = np.bincount(blocks[0], sizes - 1)
    fraction = np.minimum(degrees_of_freedom / np.maximum(cell_sizes - 1, 1), 1)
    return np.array([blocks[0][extended_blocks], extended_units]), extended, fraction


def compute_wilson_margins(
    proportions: np.ndarray, effective_sizes: np.ndarray, degrees_of_freedom: Any, level: float
) -> np.ndarray:
    """Return the distances from ``proportions`` to the lower and upper Wilson limits.

    ``level`` is the upper quantile of the interval.
    """
    scaled_critical_value = stdtrit(degrees_of_freedom, level) ** 2 / effective_sizes
    center = (proportions + scaled_critical_value / 2) / (1 + scaled_critical_value)
    half_width = np.sqrt(
        scaled_critical_value * proportions * (1 - proportions) + scaled_critical_value**2 / 4
    ) / (1 + scaled_critical_value)
    return np.maximum([proportions - center + half_width, center + half_width - proportions], 0)


def compute_difference_margins(
    proportions: np.ndarray, errors: Errors, cells: list[int], level: float
) -> Any:
    """Return the interval margins for ``cells[0]`` minus ``cells[1]`` (Newcombe, 1998)."""
    cell_proportions = proportions[cells]
    effective_sizes = errors.rows[cells]
    degrees_of_freedom = errors.freedom[cells]
    pair_indices = [np.flatnonzero(errors.pairs[0] == cell) for cell in cells]
    _, *common_indices = np.intersect1d(
        *(errors.pairs[1, indices] for indices in pair_indices), return_indices=True
    )
    first_influence, second_influence = (
        errors.influence[indices[common]] for indices, common in zip(pair_indices, common_indices)
    )
    correlation = np.clip((first_influence * second_influence).sum(0), -0.95, 0.95)
    variances = cell_proportions * (1 - cell_proportions) / effective_sizes + 1e-30
    # Use Welch's degrees of freedom, unless the cells have sampling units in common.
    with np.errstate(divide="ignore"):
        welch_df = variances.sum(0) ** 2 / (variances**2 / degrees_of_freedom).sum(0)
    combined_df = degrees_of_freedom.min(0) if len(first_influence) else welch_df
    first, second = compute_wilson_margins(
        cell_proportions, effective_sizes, combined_df, level
    ).swapaxes(0, 1)
    return np.sqrt(first**2 + second[::-1] ** 2 - 2 * correlation * first * second[::-1])


def compute_max_proportions(
    records: Records,
    proportions: np.ndarray,
    cell_fractions: np.ndarray,
    max_weights: np.ndarray,
    level: float,
) -> np.ndarray:
    """Return upper limits (cells, K): the proportion if the cell held all of a cluster's rows.

    A cell's likelihood cannot separate two similar clusters, but their overall weights still bound
    their proportions. The limit includes the cell's sampling error at the upper quantile ``level``.
    """
    max_weights = np.maximum(max_weights, cell_fractions @ proportions)
    limits = np.minimum(max_weights / cell_fractions[:, None], 1)
    cells = records.cell
    weight_sums = records.weight_sums
    squared_weight_sums = records.squared_weight_sums
    if records.unit is not None:
        (cells, _), index = np.unique([cells, records.unit], axis=1, return_inverse=True)
        weight_sums = np.bincount(index, weight_sums)
        squared_weight_sums = weight_sums**2
    unit_counts = (np.bincount(cells, weight_sums) ** 2 / np.bincount(cells, squared_weight_sums))[
        :, None
    ]
    degrees_of_freedom = np.maximum(unit_counts - 1, 1)
    return np.minimum(
        limits + compute_wilson_margins(limits, unit_counts, degrees_of_freedom, level)[1], 1
    )
