"""A test of whether a mixture's parameters are locally identifiable, at any sample size.

They are if the Jacobian of the rows' probabilities has full rank at a generic point (Goodman,
1974). Three conditionally independent parts of a row with enough values each guarantee it
(Kruskal, 1977; Allman, Matias and Rhodes, 2009), so most models skip the rank calculation.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture

_MAX_RANK_TEST_PARAMETERS = 600  # above this, only parameters and possible rows are counted
_ROWS_PER_PARAMETER = 40


def count_unidentified_directions(bound_model: BoundMixture) -> int:
    """Return the number of parameter directions along which the likelihood is constant."""
    if bound_model.k == 1:
        return 0
    bound_model = bound_model.without_group_effects()
    part_sizes = bound_model.family.compute_part_cardinalities(bound_model.counts)
    if _is_kruskal_condition_met(part_sizes, bound_model.k):
        return 0
    if bound_model.n_free > _MAX_RANK_TEST_PARAMETERS:
        is_countable = (
            len(part_sizes)
            and not bound_model.mixing.varies_by_row
            and bound_model.data.known_labels is None
        )
        cell_count = np.exp(min(np.log(part_sizes).sum(), 30)) if is_countable else np.inf
        return round(max(bound_model.n_free - (cell_count - 1), 0))
    # The rank does not depend on the priors, and cluster-specific priors are invalid at K=1.
    bound_model = replace(bound_model, mixing=bound_model.mixing.with_flat_prior())
    if bound_model.family.pooled or any(
        table.shape[1] > 1 for table in bound_model.family.prior_tables
    ):
        with suppress(NotImplementedError):
            bound_model = replace(bound_model, family=bound_model.family.with_prior(1.0))
    rank_deficit = _compute_rank_deficit(bound_model)
    # A parameter that is unidentified even at K=1, such as that of an item with no answers, does
    # not affect the others, so it is subtracted.
    single_cluster_model = replace(
        bound_model, k=1, data=bound_model.data.with_columns(known_labels=None)
    )
    return max(rank_deficit - bound_model.k * _compute_rank_deficit(single_cluster_model), 0)


def _is_kruskal_condition_met(part_sizes: np.ndarray, k: int) -> bool:
    """Return whether the parts form three groups whose sizes, capped at K, sum to 2K + 2 or more.

    The size of a part or group is its number of possible values.
    """
    group_sizes = np.ones(3)
    for part_size in np.sort(part_sizes)[::-1][:64]:
        group_sizes[group_sizes.argmin()] = min(group_sizes.min() * part_size, k)
    return bool(group_sizes.sum() >= 2 * k + 2)


def _compute_rank_deficit(bound_model: BoundMixture) -> int:
    """Return ``n_free`` minus the rank of the scores of rows simulated at a random point."""
    rng = np.random.default_rng(0)
    unnormalized = rng.normal(size=(bound_model.size, bound_model.k))
    components = bound_model.split_parameters(unnormalized)[1]
    constant_entries = bound_model.family.find_constant_parameters(bound_model.counts)
    components[constant_entries] = components[constant_entries, :1]
    point = bound_model.normalize_parameters(unnormalized)
    rows = rng.choice(
        np.flatnonzero(bound_model.counts), _ROWS_PER_PARAMETER * (bound_model.n_free + 10)
    )
    replicate = bound_model.simulate_replicate(point, rows, rng)[0]
    row_count = len(replicate.counts)

    def compute_gradient(counts: np.ndarray) -> np.ndarray:
        return replicate.with_counts(counts).compute_log_density(point)[1].ravel()

    # The gradient is linear in the rows' counts, so random counts span the scores.
    prior_gradient = compute_gradient(np.zeros(row_count))
    score_combinations = [
        compute_gradient(rng.random(row_count)) - prior_gradient
        for _ in range(bound_model.n_free + 2)
    ]
    singular_values = np.linalg.svd(np.array(score_combinations), compute_uv=False)
    rank = int((singular_values > 1e-11 * max(singular_values[0], 1)).sum())
    return bound_model.n_free - rank
