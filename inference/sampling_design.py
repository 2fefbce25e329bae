"""The strata and primary sampling units of a survey, and the variances and resamples they imply.

Units are treated as drawn with replacement within strata (the ultimate-cluster estimator).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """The sampling unit and the stratum of each row.

    Methods take ``counts`` (rows,), the number of observations that each row represents.

    Attributes
    ----------
    units : ndarray (rows,), optional
        Unit indices, unique across strata. If None, each observation is a unit.
    strata : ndarray (rows,), optional
        Stratum indices. If None, there is one stratum.
    """

    units: np.ndarray | None = None
    strata: np.ndarray | None = None

    def select_rows(self, rows: np.ndarray) -> SamplingDesign:
        """Return the design of the rows selected by an index array or a mask."""
        return SamplingDesign(
            None if self.units is None else self.units[rows],
            None if self.strata is None else self.strata[rows],
        )

    def get_row_strata(self, row_count: int) -> np.ndarray:
        """Return each row's stratum index."""
        return np.zeros(row_count, int) if self.strata is None else self.strata

    def tabulate_units(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each unit's stratum index and multiplicity, which is 0 for an empty unit.

        Without ``units`` there is one entry for each row, and its multiplicity is its count.
        """
        row_strata = self.get_row_strata(len(counts))
        if self.units is None:
            return row_strata, counts
        unit_strata = np.zeros(self.units.max() + 1, int)
        unit_strata[self.units] = row_strata
        return unit_strata, (np.bincount(self.units, counts) > 0).astype(float)

    def count_degrees_of_freedom(self, counts: np.ndarray) -> int:
        """Return the number of units minus the number of strata."""
        stratum_sizes = np.bincount(*self.tabulate_units(counts))
        return round(stratum_sizes.sum() - np.count_nonzero(stratum_sizes))

    def estimate_degrees_of_freedom(self, counts: np.ndarray, weights: np.ndarray) -> float:
        """Return `count_degrees_of_freedom`, reduced for units of unequal total weight."""
        row_weights = counts * weights
        if self.units is None:
            squared_total = row_weights @ weights
        else:
            squared_total = np.square(np.bincount(self.units, row_weights)).sum()
        effective_unit_count = row_weights.sum() ** 2 / squared_total
        unit_count = self.tabulate_units(counts)[1].sum()
        fraction = self.count_degrees_of_freedom(counts) / max(unit_count - 1, 1)
        return float(max((effective_unit_count - 1) * fraction, 1))

    def compute_total_covariance(
        self, blocks: Iterable[tuple[slice, np.ndarray]], counts: np.ndarray
    ) -> np.ndarray:
        """Return the covariance (columns, columns) of a total over the observations.

        ``blocks`` yields a slice of rows and one observation's contribution (rows, columns) for
        each of them. The contributions must sum to about zero, because a stratum with one unit is
        centered at zero, which is conservative.
        """
        strata, multiplicities = self.tabulate_units(counts)
        if self.units is not None:
            membership = build_summation_matrix(self.units, counts).tocsc()
            unit_totals = sum(membership[:, rows] @ values for rows, values in blocks)
            blocks = [(slice(None), np.asarray(unit_totals))]
        stratum_sizes = np.bincount(strata, multiplicities)
        scales, centering = compute_stratum_factors(stratum_sizes)
        if self.units is None and self.strata is None:
            scales, centering = np.ones(1), 1 / stratum_sizes
        by_stratum = build_summation_matrix(strata, multiplicities).tocsc()
        row_scales = multiplicities * scales[strata]
        second_moment, stratum_totals = np.zeros((1, 1)), np.zeros((1, 1))
        for rows, values in blocks:
            second_moment = second_moment + (values.T * row_scales[rows]) @ values
            stratum_totals = stratum_totals + by_stratum[:, rows] @ values
        return second_moment - (stratum_totals.T * centering) @ stratum_totals

    def measure_concentration(self, values: np.ndarray, counts: np.ndarray) -> float:
        """Return the sum of the squared variance fractions of a total, by degree of freedom.

        It is 1 / `count_degrees_of_freedom` if all units contribute equally.
        """
        multiplicities = self.tabulate_units(counts)[1]
        if self.units is not None:
            values = build_summation_matrix(self.units, counts) @ values
        variances = np.square(values).sum(1)
        concentration = multiplicities @ variances**2 / max(multiplicities @ variances, 1e-150) ** 2
        return concentration * multiplicities.sum() / max(self.count_degrees_of_freedom(counts), 1)

    def draw_bootstrap_counts(self, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return ``counts`` multiplied by one replicate of bootstrap weights.

        Units are resampled within strata (Rao and Wu, 1988). Independent observations get the
        Gamma weights of the Bayesian bootstrap, normalized within any strata.
        """
        strata, multiplicities = self.tabulate_units(counts)
        stratum_sizes = np.bincount(strata, multiplicities)
        if self.units is None:
            gamma_weights = rng.gamma(counts)
            if self.strata is None:
                return gamma_weights
            return (
                gamma_weights
                * (stratum_sizes / np.maximum(np.bincount(strata, gamma_weights), 1e-300))[strata]
            )
        factors = rng.standard_exponential(len(strata))  # retained for strata with one unit
        for stratum in np.flatnonzero(stratum_sizes > 1):
            members = np.flatnonzero((strata == stratum) & (multiplicities > 0))
            selections = rng.integers(len(members), size=len(members) - 1)
            scale = len(members) / (len(members) - 1)
            factors[members] = scale * np.bincount(selections, minlength=len(members))
        return counts * factors[self.units]

    def assign_folds(
        self, observations: np.ndarray, fold_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a fold index for each of the rows ``observations``.

        A unit lies in one fold, and each stratum is distributed evenly over the folds (Wieczorek,
        Guerin and McMahon, 2022).
        """
        first_indices = unit_indices = np.arange(len(observations))
        if self.units is not None:
            _, first_indices, unit_indices = np.unique(
                self.units[observations], return_index=True, return_inverse=True
            )
        ranks = rng.permutation(len(first_indices))
        if self.strata is not None:
            ranks = np.argsort(np.lexsort((ranks, self.strata[observations[first_indices]])))
        return ranks[unit_indices] % fold_count


def compute_stratum_factors(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a and b such that a stratum of n units adds a Σ t² − b (Σ t)² to a variance."""
    degrees_of_freedom = np.maximum(sizes - 1, 1)
    return np.maximum(sizes, 1) / degrees_of_freedom, (sizes > 1) / degrees_of_freedom


def build_summation_matrix(indices: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return the matrix that sums ``weights`` times the rows that share an index."""
    return sparse.csr_array((np.asarray(weights, float), (indices, np.arange(len(indices)))))
