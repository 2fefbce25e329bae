"""The EM search for mixtures with group-specific factors on their words.

EM cannot escape from an optimum in which a cluster models one group's boilerplate, so the result
depends on the initialization. The default search therefore runs on adjusted counts, which are
divided by the group effects.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from urnmix.inference.bound_group_effects import GroupEffectsMixture
from urnmix.inference.bound_mixture import BoundMixture, build_mixture
from urnmix.inference.em import initialization
from urnmix.inference.em.algorithm import Optimum
from urnmix.inference.em.multistart import generate_candidate_runs, initialize_from_neighbor
from urnmix.inference.em.optima import is_improvement
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.models.family import build_csr
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.model_data import ModelData

_MIN_FACTOR = 0.25  # dividing by less would only amplify noise
# The fraction of all tokens that the groups without a factor on a word need, to be its baseline.
_MIN_BASELINE_FRACTION = 0.25
_PILOT_TOLERANCE = 1e-6  # of a run that only initializes another

_generate_default_runs = generate_candidate_runs.dispatch(BoundMixture)


@generate_candidate_runs.register
def _generate_group_effects_runs(
    bound_model: GroupEffectsMixture, options: EMOptions, rng: np.random.Generator
) -> list[Optimum]:
    pilot_options = replace(options, tolerance=max(options.tolerance, _PILOT_TOLERANCE))

    def run_em_from_adjusted(adjusted_model: BoundMixture, parameters: np.ndarray) -> Optimum:
        responsibilities = adjusted_model.e_step(parameters, rows=True).responsibilities
        start = initialization.initialize_from_responsibilities(bound_model, responsibilities)
        return pilot_options.run_em(bound_model, start)

    def search_adjusted(log_factors: np.ndarray, search_options: EMOptions) -> Sequence[Optimum]:
        adjusted_model = _build_adjusted_mixture(bound_model, log_factors, rng)
        ranked_runs = sorted(
            generate_candidate_runs(adjusted_model, search_options, rng),
            key=lambda run: -run.objective,
        )
        return [
            run_em_from_adjusted(adjusted_model, run.parameters)
            for run in ranked_runs[: search_options.effort.searches]
        ]

    if options.random_starts_only or bound_model.k == 1:
        return _generate_default_runs(bound_model, options, rng)
    runs: list[Optimum] = []
    if not bound_model.is_high_dimensional and bound_model.keywords is None:
        runs = _generate_default_runs(bound_model, options, rng)
    runs += search_adjusted(_estimate_single_cluster_log_factors(bound_model), pilot_options)
    # That adjustment also removes differences between groups that are due to their clusters. If
    # each group has a single cluster, no other signal remains, so search the unadjusted counts too.
    runs += search_adjusted(
        np.zeros(bound_model.group_effects.size), replace(pilot_options, effort=EFFORTS["low"])
    )
    if not bound_model.is_high_dimensional or bound_model.exchangeability_classes.any():
        return runs
    for _ in range(options.effort.population_size_range[0] // 2):
        best = max(runs, key=lambda run: run.objective)
        adjusted_model = _build_adjusted_mixture(
            bound_model, bound_model.get_log_factors(best.parameters), rng
        )
        responsibilities = bound_model.e_step(best.parameters, rows=True).responsibilities
        trial = run_em_from_adjusted(
            adjusted_model, initialize_from_neighbor(adjusted_model, responsibilities, rng)
        )
        if not is_improvement(trial, best):
            break
        runs.append(trial)
    return runs


def _estimate_single_cluster_log_factors(bound_model: GroupEffectsMixture) -> np.ndarray:
    """Return the log rate ratio of each group-specific word: its group to those with no factor."""
    effects = bound_model.group_effects
    word_count = bound_model.family.size
    group_totals = _count_group_tokens(bound_model)[effects.effect_groups]
    entry_counts = effects.matrix.data * np.repeat(
        bound_model.counts, np.diff(effects.matrix.indptr)
    )
    has_factor = effects.entry_effect_indices >= 0
    group_counts = np.bincount(
        effects.entry_effect_indices[has_factor], entry_counts[has_factor], effects.size
    )
    baseline_counts = np.bincount(
        effects.matrix.indices[~has_factor], entry_counts[~has_factor], word_count
    )
    baseline_totals = entry_counts.sum() - np.bincount(
        effects.effect_features, group_totals, word_count
    )
    inverse_baseline_rates = (baseline_totals + 1) / (baseline_counts + 0.5)
    return np.log(
        (group_counts + 0.5) / (group_totals + 1) * inverse_baseline_rates[effects.effect_features]
    )


def _build_adjusted_mixture(
    bound_model: GroupEffectsMixture, log_factors: np.ndarray, rng: np.random.Generator
) -> BoundMixture:
    """Return a mixture without group effects, on counts divided by the factors.

    The quotients are rounded stochastically.
    """
    effects = bound_model.group_effects
    matrix = effects.matrix
    word_count = bound_model.family.size
    group_totals = _count_group_tokens(bound_model)
    token_fractions = (group_totals / max(group_totals.sum(), 1))[effects.effect_groups]
    lacks_baseline = (
        np.bincount(effects.effect_features, token_fractions, word_count)
        > 1 - _MIN_BASELINE_FRACTION
    )
    offsets = (
        np.bincount(effects.effect_features, token_fractions * log_factors, word_count)
        * lacks_baseline
    )
    factors = np.append(
        np.maximum(np.exp(log_factors - offsets[effects.effect_features]), _MIN_FACTOR), 1
    )
    values = np.floor(matrix.data / factors[effects.entry_effect_indices] + rng.random(matrix.nnz))
    adjusted = sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape, copy=True)
    adjusted.eliminate_zeros()
    family = bound_model.family.rebind(
        build_csr(adjusted.data, adjusted.indices, adjusted.indptr, word_count)
    )
    counts = bound_model.counts
    return build_mixture(
        bound_model.k,
        DirichletMixing(bound_model.mixing.prior),
        family.learn_pooled_prior(counts),
        ModelData(family.matrix, counts, known_labels=bound_model.data.known_labels),
        keywords=bound_model.keywords,
    )


def _count_group_tokens(bound_model: GroupEffectsMixture) -> np.ndarray:
    """Return the number of tokens in each group."""
    effects = bound_model.group_effects
    return np.bincount(
        effects.groups, bound_model.counts * effects.matrix.sum(1), effects.feature_mask.shape[0]
    )
