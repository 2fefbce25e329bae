"""Group effects for a multinomial mixture: group-specific factors on the word probabilities.

An effect is a pair (g, w) such that group g uses word w far more, or far less, than the other
groups do. A row of cluster k and group g has the word probabilities θ_kgw::

    ρ_gw ~ Gamma(1, 1) for each effect, and ρ_gw = 1 otherwise
    θ_kgw = θ_kw ρ_gw / Z_kg        Z_kg = Σ_w θ_kw ρ_gw

The design has a column for each word, for each effect, and for the row lengths of each group. The
log-likelihood then has the form of the base family's, on an *extended table* with three blocks of
rows: θ_kw for the words, θ_kw ρ_gw for the effects, and the normalizers Z_kg, whose terms are
subtracted.

In PyMC, ρ is the variable ``wording``, with the dimension ``own_word``.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse

from urnmix.models.families.group_feature_selection import select_group_features
from urnmix.models.family import (
    SMALLEST,
    Estimate,
    Family,
    build_csr,
    log_gamma_draws,
    pseudo_count,
)
from urnmix.models.model_data import ModelData
from urnmix.models.scale_moves import compute_ridge_mode, run_metropolis

type LogParameters = tuple[np.ndarray, np.ndarray]  # log θ (words, K) and log ρ (effects,)

_PRIOR_SHAPE = 1.0  # both the shape and the rate of the Gamma prior on ρ
_FACTOR_RANGE = 1e-12, 1e12  # the bounds on ρ in EM


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """The group effects of a multinomial. The parameters are log ρ, with one entry per effect.

    Attributes
    ----------
    matrix : csr_array (unique rows, words)
        The word counts.
    groups : ndarray (unique rows,)
        The group index of each row.
    feature_mask : csr_array (groups + 1, words)
        Has one stored entry for each effect. The last row is empty, and stands for any group that
        is not in the training data.
    """

    matrix: sparse.csr_array
    groups: np.ndarray
    feature_mask: sparse.csr_array

    initial_step_count: ClassVar[int] = 6  # iterations of an M-step that has no current parameters

    def declare_factors(self) -> Any:
        """Declare the prior on ρ in the current PyMC model, and return the variable."""
        import pymc as pm

        return pm.Gamma("wording", _PRIOR_SHAPE, _PRIOR_SHAPE, dims="own_word")

    def declare_observed(self, rows: np.ndarray, components: Any, labels: Any) -> None:
        """Declare ρ and the observed ``matrix[rows]``, given θ = ``components`` and ``labels``."""
        import pymc as pm

        factor_indices = self._factor_indices[self.groups[rows]].toarray()
        factors = pm.math.concatenate([np.ones(1), self.declare_factors()])[factor_indices]
        self._declare_likelihood(components[labels] * factors, self.matrix[rows].toarray())

    def _declare_likelihood(self, word_weights: Any, counts: np.ndarray) -> None:
        import pymc as pm

        probabilities = word_weights / word_weights.sum(1, keepdims=True)
        pm.Multinomial(
            "observed", counts.sum(1), probabilities, observed=counts, dims=("row", "feature")
        )

    def maximize_bound(
        self, family: Family, statistics: np.ndarray, current: LogParameters, estimate: Estimate
    ) -> LogParameters:
        """Return the M-step update: θ given ρ, then ρ given θ, then their joint scale.

        θ_kw = (n_kw + a) / (Σ_g n_kg ρ_gw / Z_kg + Σ a), where n_kw and n_kg are the expected
        token counts of word w and of group g in cluster k. The update of ρ is analogous. The last
        step multiplies θ_kw and divides ρ_gw by one scale for each word. Every step increases a
        lower bound that is tight at the current parameters.
        """
        components, factors = map(np.exp, current)
        exponent, prior_rate = self._get_component_prior(family, estimate)
        word_counts, effect_counts, rates = self._compute_effective_counts(
            components, factors, statistics
        )
        word_shapes = word_counts + exponent
        effect_shapes = effect_counts + _get_factor_exponent(estimate)

        exposure = self._compute_exposure(factors, rates) + prior_rate
        components = np.maximum(word_shapes, SMALLEST) / np.maximum(exposure, SMALLEST)
        expected_counts = self._compute_expected_counts(components, rates)
        factors = np.clip(effect_shapes / (expected_counts + _PRIOR_SHAPE), *_FACTOR_RANGE)

        scale_terms = self._compute_scale_terms(
            components, factors, word_shapes, effect_shapes, rates, prior_rate
        )
        scale = compute_ridge_mode(*scale_terms)
        components = components * scale[:, None]
        factors = factors / scale[self.effect_features]
        return self._to_bounded_parameters(components), np.log(factors)

    def resample_parameters(
        self,
        prior: np.ndarray,
        statistics: np.ndarray,
        current: LogParameters,
        rng: np.random.Generator,
    ) -> LogParameters:
        """Return log θ and log ρ after one Gibbs step and a Metropolis step on their joint scale.

        θ is represented by unnormalized Gamma variables with the shapes ``prior``, and each
        normalizer Z_kg has an auxiliary Gamma variable.
        """
        components, factors = map(np.exp, current)
        totals = rng.gamma(np.broadcast_to(prior.sum(0), components.shape[1]))
        components = components * totals + 1e-300
        word_counts, effect_counts, _ = self._compute_effective_counts(
            components, factors, statistics
        )
        word_shapes = word_counts + prior
        effect_shapes = effect_counts + _PRIOR_SHAPE

        group_lengths = statistics[-self.feature_mask.shape[0] :]
        rates = rng.gamma(group_lengths) / self._compute_normalizers(components, factors)
        exposure = self._compute_exposure(factors, rates)
        log_components = log_gamma_draws(word_shapes, rng) - np.log1p(exposure)
        components = np.exp(log_components)
        factors = rng.gamma(effect_shapes) / (
            self._compute_expected_counts(components, rates) + _PRIOR_SHAPE
        )

        exponent, linear_rate, inverse_rate = self._compute_scale_terms(
            components, factors, word_shapes, effect_shapes, rates, 1
        )

        def compute_log_density(log_scale: np.ndarray) -> np.ndarray:
            return (
                exponent * log_scale
                - linear_rate * np.exp(log_scale)
                - inverse_rate * np.exp(-log_scale)
            )

        # The curvature at the mode does not depend on the current scale, so it can set the width
        # of a symmetric proposal.
        curvature = np.sqrt(exponent**2 + 4 * linear_rate * inverse_rate) + 0.5
        log_scale = run_metropolis(compute_log_density, 0 * exponent, curvature, rng)
        log_components += log_scale[:, None]
        log_factors = np.log(factors + 1e-300) - log_scale[self.effect_features]
        return log_components - np.logaddexp.reduce(log_components), log_factors

    def log_prior(self, log_factors: np.ndarray, estimate: Estimate) -> float:
        """Return the Gamma log density of ρ."""
        exponent = _get_factor_exponent(estimate)
        return float((exponent * log_factors - _PRIOR_SHAPE * np.exp(log_factors)).sum())

    def draw_prior(self, rng: np.random.Generator) -> np.ndarray:
        """Draw log ρ from the prior."""
        return log_gamma_draws(np.full(self.size, _PRIOR_SHAPE), rng)

    def compute_gradient(
        self, statistics: np.ndarray, current: LogParameters
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of the log-likelihood in log θ and of the log posterior in log ρ."""
        components, factors = map(np.exp, current)
        word_counts, effect_counts, rates = self._compute_effective_counts(
            components, factors, statistics
        )
        component_gradient = word_counts - components * self._compute_exposure(factors, rates)
        expected_counts = self._compute_expected_counts(components, rates)
        factor_gradient = effect_counts + _PRIOR_SHAPE - factors * (expected_counts + _PRIOR_SHAPE)
        return component_gradient, factor_gradient

    def compute_coefficients(
        self, log_components: np.ndarray, log_factors: np.ndarray
    ) -> np.ndarray:
        """Return the coefficients of `design` in the log-likelihood, with shape (columns, K)."""
        normalizers = self._compute_normalizers(np.exp(log_components), np.exp(log_factors))
        effect_coefficients = log_components[self.effect_features] + log_factors[:, None]
        return np.concatenate([log_components, effect_coefficients, -np.log(normalizers)])

    def build_symbolic_coefficients(self, components: Any, factors: Any) -> Any:
        """Return the coefficients in PyTensor, given the family's variable (K, words) and ρ."""
        return self._build_symbolic_extended_table(components, factors).log() * self._signs[:, None]

    def compute_information(
        self, family: Family, statistics: np.ndarray, current: LogParameters
    ) -> tuple[np.ndarray, float] | None:
        """Return None: a multinomial has no approximation for `Family.compute_information`."""
        return None

    def simulate(
        self,
        family: Family,
        current: LogParameters,
        rows: np.ndarray,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> sparse.csr_array:
        """Draw new rows with `Family.simulate`, which is called once for each group."""
        log_components, log_factors = current
        indptr = self.feature_mask.indptr
        # All groups without effects are drawn together, as the empty last group.
        has_effects = np.diff(indptr)[self.groups[rows]] > 0
        groups = np.where(has_effects, self.groups[rows], len(indptr) - 2)
        order = np.argsort(groups, kind="stable")
        blocks = []
        for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            group = groups[members[0]]
            effects = slice(indptr[group], indptr[group + 1])
            group_parameters = log_components.copy()
            group_parameters[self.effect_features[effects]] += log_factors[effects, None]
            blocks.append(family.simulate(group_parameters, rows[members], labels[members], rng))
        return sparse.vstack(blocks, format="csr")[np.argsort(order)]

    def with_data(self, data: ModelData) -> Self:
        """Return the effects of the same features, for the rows of ``data``."""
        assert data.group_index is not None
        return replace(self, matrix=data.matrix, groups=data.group_index)

    def select_features(self, data: ModelData) -> Self:
        """Return the effects for the rows of ``data``, with the features selected on them."""
        selected = select_group_features(data, self.feature_mask.shape[0] - 1)
        return self.from_features(data, selected)

    @classmethod
    def from_features(cls, data: ModelData, features_by_group: list[list[int]]) -> Self:
        """Build the effects from the column indices of each group's specific features."""
        assert data.group_index is not None
        indptr = np.cumsum([0, *map(len, features_by_group), 0])
        columns = np.concatenate(features_by_group)
        mask = build_csr(np.ones(indptr[-1]), columns, indptr, data.matrix.shape[1])
        return cls(data.matrix, data.group_index, mask)

    def with_rows(self, matrix: sparse.csr_array, row_indices: np.ndarray) -> Self:
        """Return the same effects for ``matrix``, whose rows are in ``groups[row_indices]``."""
        return replace(self, matrix=matrix, groups=self.groups[row_indices])

    @property
    def size(self) -> int:
        """The number of effects."""
        return self.feature_mask.nnz

    @property
    def effect_features(self) -> np.ndarray:
        """The word index of each effect."""
        return self.feature_mask.indices

    @cached_property
    def effect_groups(self) -> np.ndarray:
        """The group index of each effect."""
        return np.repeat(np.arange(self.feature_mask.shape[0]), np.diff(self.feature_mask.indptr))

    @cached_property
    def _factor_indices(self) -> sparse.csr_array:
        """The effect index plus 1 at each (group, word), and 0 where there is no effect."""
        return self._scatter_effects(np.arange(1, self.size + 1))

    @cached_property
    def entry_effect_indices(self) -> np.ndarray:
        """The effect index of each stored entry of ``matrix``, or -1 if it has no effect."""
        entry_groups = np.repeat(self.groups, np.diff(self.matrix.indptr))
        if not len(entry_groups):
            return entry_groups
        return self._factor_indices[entry_groups, self.matrix.indices] - 1

    @property
    def design(self) -> sparse.csr_array:
        """The sparse matrix in which the log-likelihood is linear."""
        return self.extended_counts

    @cached_property
    def extended_counts(self) -> sparse.csr_array:
        """The counts and the row lengths, with one column for each row of the extended table."""
        matrix = self.matrix
        word_count = matrix.shape[1]
        effect_indices = self.entry_effect_indices
        columns = np.where(effect_indices < 0, matrix.indices, word_count + effect_indices)
        row_ends = matrix.indptr[1:]
        return build_csr(
            np.insert(matrix.data, row_ends, matrix.sum(1)),
            np.insert(columns, row_ends, word_count + self.size + self.groups),
            matrix.indptr + np.arange(len(matrix.indptr)),
            len(self._signs),
        )

    @cached_property
    def _signs(self) -> np.ndarray:
        """The sign of each row of the extended table in the log-likelihood."""
        return np.repeat(
            [1.0, -1.0], [self.feature_mask.shape[1] + self.size, self.feature_mask.shape[0]]
        )

    @cached_property
    def _word_indicators(self) -> sparse.csr_array:
        """The matrix (words, effects) that sums the values of each word's effects."""
        coordinates = self.effect_features, np.arange(self.size)
        shape = self.feature_mask.shape[1], self.size
        return sparse.csr_array((np.ones(self.size), coordinates), shape)

    def _scatter_effects(self, values: np.ndarray) -> sparse.csr_array:
        """Return one value per effect as a sparse matrix (groups, words)."""
        return sparse.csr_array(
            (values, self.effect_features, self.feature_mask.indptr), self.feature_mask.shape
        )

    def _compute_normalizers(self, components: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return Z, with shape (groups, K)."""
        totals = components.sum(0)
        return np.maximum(totals + self._scatter_effects(factors - 1) @ components, 1e-14 * totals)

    def _compute_exposure(self, factors: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Return Σ_g rates_gk ρ_gw, with shape (words, K)."""
        return np.maximum(rates.sum(0) + self._scatter_effects(factors - 1).T @ rates, 0)

    def _compute_expected_counts(self, components: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Return the expected count of each effect's word in its group, at ρ = 1."""
        return np.einsum("pk,pk->p", components[self.effect_features], rates[self.effect_groups])

    def _compute_effective_counts(
        self, components: np.ndarray, factors: np.ndarray, statistics: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return word counts (words, K), effect counts (effects,) and rates n / Z (groups, K)."""
        derivatives = self._compute_derivatives(components, factors, statistics)
        word_count = len(components)
        base_counts, effect_counts, lengths = np.split(
            derivatives, [word_count, word_count + self.size]
        )
        return (
            base_counts + self._word_indicators @ effect_counts,
            effect_counts.sum(1),
            lengths / self._compute_normalizers(components, factors),
        )

    def _compute_scale_terms(
        self,
        components: np.ndarray,
        factors: np.ndarray,
        word_shapes: np.ndarray,
        effect_shapes: np.ndarray,
        rates: np.ndarray,
        prior_rate: np.ndarray | float,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the coefficients of log c, −c and −1/c in the log density of each word's scale c.

        The scale multiplies θ_kw and divides ρ_gw; see scale_moves.py.
        """
        exposure_without_effects = self._compute_exposure(0 * factors, rates) + prior_rate
        exponent = word_shapes.sum(1) - self._word_indicators @ effect_shapes
        linear_rate = np.einsum("wk,wk->w", components, exposure_without_effects)
        inverse_rate = _PRIOR_SHAPE * (self._word_indicators @ factors)
        return exponent, linear_rate, inverse_rate

    def _build_symbolic_extended_table(self, components: Any, factors: Any) -> Any:
        import pytensor.tensor as pt
        from pytensor.sparse import structured_dot

        base_weights = components.T[self.effect_features]
        effect_weights = base_weights * factors[:, None]
        entries = np.ones(self.size), (self.effect_groups, np.arange(self.size))
        group_indicators = sparse.csr_matrix(entries, (self.feature_mask.shape[0], self.size))
        normalizers = components.sum(1) + structured_dot(
            group_indicators, effect_weights - base_weights
        )
        return pt.concatenate([components.T, effect_weights, normalizers])

    # `OverdispersedGroupEffects` overrides the methods below.

    def _compute_derivatives(
        self, components: np.ndarray, factors: np.ndarray, statistics: np.ndarray
    ) -> np.ndarray:
        """Return the unsigned derivative of the log-likelihood in the log of the extended table."""
        return statistics

    def _get_component_prior(
        self, family: Family, estimate: Estimate
    ) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the exponent and the rate of the Gamma variables that represent θ."""
        exponent = pseudo_count(family.prior, estimate)
        return exponent, exponent.sum(0)

    def _to_bounded_parameters(self, components: np.ndarray) -> np.ndarray:
        """Return the family's parameters for unnormalized ``components``, within EM's bounds."""
        return np.log(np.maximum(components / components.sum(0), SMALLEST))


def _get_factor_exponent(estimate: Estimate) -> float:
    """Return the exponent of ρ in its prior density.

    Maximum likelihood keeps this prior, because the likelihood alone does not separate ρ from θ.
    """
    return _PRIOR_SHAPE - 1 if estimate == "map-simplex" else _PRIOR_SHAPE
