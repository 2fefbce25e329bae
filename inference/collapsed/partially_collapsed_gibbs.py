"""A Gibbs sampler for conjugate families whose rows also have groups, group effects or labels.

The mixing weights are sampled, and so are the probabilities of the words that have a group effect.
Conditional on those, all other words or items form a conjugate family, which the Pólya urn
marginalizes.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from urnmix.inference.bound_group_effects import GroupEffectsMixture
from urnmix.inference.bound_mixture import BoundMixture, draw_labels
from urnmix.inference.collapsed.chain_state import (
    build_fixed_k_prior,
    compute_level_counts,
    start_chain,
)
from urnmix.inference.collapsed.conditionals import accumulate_label_statistics
from urnmix.inference.collapsed.marginal_likelihood import (
    compute_log_marginal,
    sample_concentration,
)
from urnmix.inference.collapsed.polya_urn import set_prior
from urnmix.inference.collapsed.transition_kernels import run_sweep_with_offsets
from urnmix.inference.unique_rows import expand_counts
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import build_csr

_CONCENTRATION_INTERVAL = 8  # iterations between draws of the prior's concentration


class PartiallyCollapsedChain:
    """One chain, which each iteration advances in place.

    Attributes
    ----------
    log_predictive : ndarray (unique rows,)
        log p(row | the other rows' labels and the sampled parameters), from the last sweep.
    """

    def __init__(
        self, bound_model: BoundMixture, start: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.bound_model = bound_model
        self.rng = rng
        self.mixing = bound_model.mixing
        self.family: ConjugateFamily = bound_model.family  # type: ignore[assignment]
        self.mixing_parameters = bound_model.split_parameters(start)[0]
        self.log_predictive = np.zeros(len(bound_model.counts))
        self.iteration = 0
        row_indices = expand_counts(bound_model.counts)
        responsibilities = bound_model.e_step(start, rows=True).responsibilities
        labels = draw_labels(responsibilities, row_indices, rng)
        self.collapsed_family = self._build_collapsed_family(self.family)
        self.chain = start_chain(
            self.collapsed_family, build_fixed_k_prior(bound_model.k, 1.0), row_indices, labels
        )
        # Unique rows with a count of 0 are scored as new rows.
        self.held_out_rows = np.flatnonzero(bound_model.counts == 0)

    def run_iteration(self) -> float:
        """Sample every variable once, and return log p(rows, labels | the sampled parameters)."""
        bound_model, chain, rng = self.bound_model, self.chain, self.rng
        unique_count = len(bound_model.counts)
        flat_indices = chain.patterns * np.int64(bound_model.k) + chain.labels
        counts = np.bincount(flat_indices, minlength=unique_count * bound_model.k).astype(float)
        counts = self.mixing.aggregate_label_counts(counts.reshape(-1, bound_model.k))
        self.mixing, self.mixing_parameters = self.mixing.draw_conditional(
            counts, self.mixing_parameters, rng
        )
        offsets = (
            self.mixing.compute_log_weights(self.mixing_parameters)
            + bound_model.label_mask
            + self._resample_uncollapsed()
        )
        if self.family.samples_concentration and self.iteration % _CONCENTRATION_INTERVAL == 0:
            self._resample_concentration()
        self.iteration += 1
        offsets = np.ascontiguousarray(np.broadcast_to(offsets, (unique_count, bound_model.k)))
        uniforms = rng.random(len(chain.labels))
        run_sweep_with_offsets(chain, offsets, uniforms, self.held_out_rows, self.log_predictive)
        self.log_predictive += bound_model.family.constant
        level_counts = compute_level_counts(self.collapsed_family, chain)
        log_marginal = compute_log_marginal(self.collapsed_family, level_counts)
        return log_marginal + bound_model.constant + offsets[chain.patterns, chain.labels].sum()

    def draw_parameters(self) -> np.ndarray:
        """Return all parameters, with the collapsed ones drawn conditional on the labels."""
        level_counts = compute_level_counts(self.collapsed_family, self.chain)
        clusters = self.collapsed_family.draw_posterior(level_counts, self.rng)
        return np.concatenate([self.mixing_parameters, clusters])

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The current values of the sampled hyperparameters, by name."""
        pooled = self.family.pooled
        values = {"concentration": pooled.concentration} if pooled and pooled.sampled else {}
        return values | self.mixing.hyperparameters

    def _resample_concentration(self) -> None:
        pooled = self.family.pooled
        assert pooled is not None
        level_counts = compute_level_counts(self.collapsed_family, self.chain)
        build_family = cache(self.family.with_concentration)

        def compute_log_evidence(concentration: float) -> float:
            family = build_family(concentration)
            log_marginal = compute_log_marginal(self._build_collapsed_family(family), level_counts)
            return log_marginal + self._compute_uncollapsed_log_prior(family)

        cell_count = int(np.count_nonzero(level_counts)) + self._count_uncollapsed_cells()
        concentration = sample_concentration(
            compute_log_evidence, pooled.concentration, pooled.limits, cell_count, self.rng
        )
        self.family = build_family(concentration)
        self.collapsed_family = self._build_collapsed_family(self.family)
        set_prior(self.chain.urn, self.collapsed_family)

    # `_GroupEffectsChain` overrides these methods. Here, the entire family is marginalized.

    def _build_collapsed_family(self, family: ConjugateFamily) -> ConjugateFamily:
        return family

    def _resample_uncollapsed(self) -> np.ndarray | float:
        """Draw the uncollapsed cluster parameters; return their log terms (unique rows, K)."""
        return 0.0

    def _compute_uncollapsed_log_prior(self, family: ConjugateFamily) -> float:
        return 0.0

    def _count_uncollapsed_cells(self) -> int:
        return 0


class _GroupEffectsChain(PartiallyCollapsedChain):
    """Samples the probability of each word with a group effect, and the total of all others."""

    bound_model: GroupEffectsMixture

    def __init__(
        self, bound_model: GroupEffectsMixture, start: np.ndarray, rng: np.random.Generator
    ) -> None:
        effects = bound_model.group_effects
        word_count = bound_model.family.size
        sampled_words = np.unique(effects.effect_features)
        self.collapsed_words = None
        if len(sampled_words) < word_count:
            self.collapsed_words = np.setdiff1d(np.arange(word_count), sampled_words)

        # `pooling` maps each sampled word to a separate column, and all others to the last one.
        columns = np.full(word_count, len(sampled_words))
        columns[sampled_words] = np.arange(len(sampled_words))
        self.pooling = sparse.csr_array((np.ones(word_count), (np.arange(word_count), columns)))
        pooled_matrix = sparse.csr_array(effects.matrix @ self.pooling)
        pooled_effect_mask = sparse.csr_array(effects.feature_mask @ self.pooling)
        pooled_effect_mask.sort_indices()
        self.pooled_effects = replace(
            effects, matrix=pooled_matrix, feature_mask=pooled_effect_mask
        )

        # The urn needs at least one word. With a single word, all of its terms are 0.
        matrix = effects.matrix[:, [0] if self.collapsed_words is None else self.collapsed_words]
        matrix = build_csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
        family_class: Any = type(bound_model.family)
        self.base_family: ConjugateFamily = family_class(matrix, 1.0)

        probabilities = self.pooling.T @ np.exp(bound_model.split_parameters(start)[1])
        # The log probabilities of the pooled columns, and the group factors.
        self.effect_parameters = np.log(probabilities + 1e-300), bound_model.get_log_factors(start)
        super().__init__(bound_model, start, rng)
        self.accumulated_labels = np.full(len(self.chain.labels), -1, np.int32)
        self.statistics = np.zeros((self.pooled_effects.design.shape[1] + 1, bound_model.k))
        self.design = self.pooled_effects.design.astype(float)

    def _build_collapsed_family(self, family: ConjugateFamily) -> ConjugateFamily:
        if self.collapsed_words is None:
            return self.base_family
        return self.base_family.with_prior(family.prior[self.collapsed_words])

    def _resample_uncollapsed(self) -> np.ndarray:
        design = self.pooled_effects.design
        prior = self.pooling.T @ self.family.prior
        accumulate_label_statistics(
            design.indptr,
            design.indices,
            design.data,
            self.chain.patterns,
            self.chain.labels[None],
            self.accumulated_labels,
            self.statistics,
        )
        self.effect_parameters = self.pooled_effects.resample_parameters(
            prior, self.statistics[:-1], self.effect_parameters, self.rng
        )
        return self.design @ self.pooled_effects.compute_coefficients(*self.effect_parameters)

    def _compute_uncollapsed_log_prior(self, family: ConjugateFamily) -> float:
        log_probabilities = self.effect_parameters[0]
        prior = np.broadcast_to(self.pooling.T @ family.prior, log_probabilities.shape)
        return float(
            (prior * log_probabilities - gammaln(prior)).sum() + gammaln(prior.sum(0)).sum()
        )

    def _count_uncollapsed_cells(self) -> int:
        return self.effect_parameters[0].size

    def draw_parameters(self) -> np.ndarray:
        """Return all parameters, including the group factors."""
        mixing_parameters, collapsed_draw = np.split(
            super().draw_parameters(), [len(self.mixing_parameters)]
        )
        log_probabilities, factors = self.effect_parameters
        clusters = self.pooling @ log_probabilities
        if self.collapsed_words is not None:
            clusters[self.collapsed_words] += collapsed_draw
        return self.bound_model.with_log_factors(
            np.concatenate([mixing_parameters, clusters]), factors
        )


def start_partially_collapsed_chain(
    bound_model: BoundMixture, start: np.ndarray, rng: np.random.Generator
) -> PartiallyCollapsedChain:
    """Start a chain at labels that are drawn conditional on the parameters ``start``."""
    if isinstance(bound_model, GroupEffectsMixture):
        return _GroupEffectsChain(bound_model, start, rng)
    return PartiallyCollapsedChain(bound_model, start, rng)
