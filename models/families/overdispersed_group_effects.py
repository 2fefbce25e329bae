"""Group effects for a Dirichlet-multinomial, as batch effects.

A row of cluster k and group g is x ~ DirichletMultinomial(n, α_k ρ_g).
"""

from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import sparse

from urnmix.kernels.log_rising_factorial import (
    MIN_DIRICHLET_PARAMETER,
    compute_log_rising,
    compute_log_rising_derivatives,
)
from urnmix.models.families.dirichlet_multinomial import LOG_ALPHA_RANGE, DirichletMultinomial
from urnmix.models.families.group_effects import GroupEffects, LogParameters
from urnmix.models.family import Estimate, Family, pseudo_count


class OverdispersedGroupEffects(GroupEffects):
    """Group effects in which α takes the role of θ, and so ``components`` is not normalized.

    An entry m of the extended table with a count x contributes log Γ(m + x) − log Γ(m) to the
    log-likelihood, instead of x log m.
    """

    initial_step_count = 25

    def _declare_likelihood(self, word_weights: Any, counts: np.ndarray) -> None:
        import pymc as pm

        pm.DirichletMultinomial(
            "observed", counts.sum(1), word_weights, observed=counts, dims=("row", "feature")
        )

    @cached_property
    def _pair_encoding(self) -> DirichletMultinomial:
        """A family whose design has a column for each (extended table row, count) pair.

        It also appends columns for its row totals, which are unused and have the sign 0.
        """
        return DirichletMultinomial(self.extended_counts, 1.0, 1.0)

    @property
    def design(self) -> sparse.csr_array:
        """The indicators of the (extended table row, count) pairs."""
        return self._pair_encoding.design

    @cached_property
    def _column_signs(self) -> np.ndarray:
        return np.repeat([*self._signs, 0], np.diff(self._pair_encoding.pair_indptr))[:, None]

    def _build_extended_table(self, components: np.ndarray, factors: np.ndarray) -> np.ndarray:
        blocks = (
            components,
            components[self.effect_features] * factors[:, None],
            self._compute_normalizers(components, factors),
            components[:1],  # a placeholder for the unused columns of `_pair_encoding`
        )
        return np.maximum(np.concatenate(blocks), MIN_DIRICHLET_PARAMETER)

    def compute_coefficients(
        self, log_components: np.ndarray, log_factors: np.ndarray
    ) -> np.ndarray:
        """Return the signed log rising factorial of each column of `design`, for each cluster."""
        table = self._build_extended_table(np.exp(log_components), np.exp(log_factors))
        pairs = self._pair_encoding
        return compute_log_rising(table, pairs.pair_indptr, pairs.pair_counts) * self._column_signs

    def build_symbolic_coefficients(self, components: Any, factors: Any) -> Any:
        """Return the coefficients in PyTensor, given α (K, words) and ρ."""
        import pytensor.tensor as pt

        pairs = self._pair_encoding
        # Row 0 is the placeholder for the unused columns.
        table_rows = np.arange(len(self._signs) + 1) % len(self._signs)
        table = self._build_symbolic_extended_table(components, factors)
        pair_alpha = table[np.repeat(table_rows, np.diff(pairs.pair_indptr))]
        log_rising = pt.gammaln(pair_alpha + pairs.pair_counts[:, None]) - pt.gammaln(pair_alpha)
        return log_rising * self._column_signs

    def compute_information(
        self, family: Family, statistics: np.ndarray, current: LogParameters
    ) -> tuple[np.ndarray, float]:
        """Return an approximate diagonal of the information, and a NaN log determinant."""
        components, factors = map(np.exp, current)
        word_counts = self._compute_effective_counts(components, factors, statistics)[0]
        return word_counts + family.prior, np.nan

    def _compute_derivatives(
        self, components: np.ndarray, factors: np.ndarray, statistics: np.ndarray
    ) -> np.ndarray:
        table = self._build_extended_table(components, factors)
        pairs = self._pair_encoding
        derivatives, _ = compute_log_rising_derivatives(
            table, pairs.pair_indptr, pairs.pair_counts, statistics
        )
        return derivatives[:-1]

    def _get_component_prior(self, family: Family, estimate: Estimate) -> tuple[np.ndarray, float]:
        rate = 0.0 if estimate == "ml" else cast(DirichletMultinomial, family).rate
        return pseudo_count(family.prior, estimate), rate

    def _to_bounded_parameters(self, components: np.ndarray) -> np.ndarray:
        return np.clip(np.log(components), *LOG_ALPHA_RANGE)
