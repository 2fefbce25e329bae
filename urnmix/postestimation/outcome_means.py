"""The mean of an external variable in each cluster, corrected for misclassification.

Among the rows assigned to a cluster, the mean is a mixture of all clusters' means. Solving those
equations is the method of Bolck, Croon and Hagenaars (2004).
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from urnmix.inference.sampling_design import SamplingDesign


class Means(NamedTuple):
    """Means (K, columns), and their covariance (K × columns, K × columns)."""

    values: np.ndarray
    covariance: np.ndarray
    degrees_of_freedom: float  # the degrees of freedom of the covariance
    sizes: np.ndarray  # (K,): the effective sample size of each cluster


def compute_corrected_means(
    memberships: np.ndarray,
    alternative_memberships: Iterable[np.ndarray],
    outcome: np.ndarray,
    counts: np.ndarray,
    weights: np.ndarray,
    design: SamplingDesign,
) -> Means:
    """Return the corrected means of ``outcome`` (rows, columns) by ``memberships`` (rows, K).

    ``alternative_memberships`` come from other plausible values of the cluster parameters. Each row
    represents ``counts`` observations, which have the survey ``weights``. A row of weight 0 is
    outside the domain, but its sampling unit still counts in the variance.
    """
    k = memberships.shape[1]
    row_weights = counts * weights
    assignments = np.eye(k)[memberships.argmax(1)]
    if not (row_weights @ assignments > 0).all():
        # A cluster with no assigned rows would make the system singular, so assign softly.
        assignments = memberships
    weighted_assignments = assignments.T * row_weights
    sums = weighted_assignments @ outcome
    inverse = np.linalg.inv(weighted_assignments @ memberships)
    means = inverse @ sums
    # The part that the memberships explain is fitted exactly, so only residuals add sampling error.
    row_coefficients = assignments @ inverse.T * weights[:, None]
    residuals = outcome - memberships @ means
    row_influences = (row_coefficients[:, :, None] * residuals[:, None]).reshape(
        len(memberships), -1
    )
    effective_sizes = (counts @ row_coefficients) ** 2 / (counts @ row_coefficients**2)
    if design.units is None:
        row_influences *= np.repeat(
            np.sqrt(1 + 1 / np.maximum(effective_sizes - 1, 1)), outcome.shape[1]
        )
        degrees_of_freedom = np.inf
    else:
        # Bell and McCaffrey's correction for leverage replaces the design's factor n / (n - 1).
        leverage = np.bincount(design.units, row_weights) / row_weights.sum()
        unit_count = design.tabulate_units(counts)[1].sum()
        row_influences *= np.sqrt((1 - 1 / unit_count) / np.maximum(1 - leverage, 1e-9))[
            design.units, None
        ]
        degrees_of_freedom = design.estimate_degrees_of_freedom(counts, weights)
    covariance = design.compute_total_covariance([(slice(None), row_influences)], counts)
    shifts = np.array(
        [
            (np.linalg.lstsq(weighted_assignments @ alternative, sums)[0] - means).ravel()
            for alternative in alternative_memberships
        ]
    )
    if len(shifts):
        covariance = covariance + shifts.T @ shifts / len(shifts)
    return Means(means, covariance, degrees_of_freedom, effective_sizes)


def compute_wald_test(means: Means, column_count: int) -> tuple[float, int, float]:
    """Return the Wald statistic, its degrees of freedom and the p-value for equal cluster means.

    The test covers the first ``column_count`` columns. The outcome must have a standard deviation
    of about 1.
    """
    from scipy.special import chdtrc, fdtrc

    k, width = means.values.shape
    contrast = np.kron(np.eye(k)[1:] - np.eye(k)[0], np.eye(width)[:column_count])
    differences = contrast @ means.values.ravel()
    covariance = contrast @ means.covariance @ contrast.T
    constraint_count = len(differences)
    if not constraint_count:
        return np.nan, 0, np.nan
    ridge = 1e-16  # for a standardized outcome that is constant within clusters
    statistic = float(
        differences @ np.linalg.solve(covariance + ridge * np.eye(constraint_count), differences)
    )
    if np.isinf(means.degrees_of_freedom):
        return statistic, constraint_count, float(chdtrc(constraint_count, statistic))
    # Use Hotelling's T², because the covariance is estimated from few sampling units.
    denominator_df = means.degrees_of_freedom - constraint_count + 1
    f_statistic = statistic * denominator_df / (means.degrees_of_freedom * constraint_count)
    return statistic, constraint_count, float(fdtrc(constraint_count, denominator_df, f_statistic))
