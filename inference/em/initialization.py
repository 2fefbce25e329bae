"""Initial parameters for EM, and the subsample of rows that a search runs on."""

from dataclasses import replace

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.unique_rows import expand_counts, find_unique_rows
from urnmix.models.family import as_kernel_csr
from urnmix.models.model_data import ModelData

_SEARCHED_ROWS = 30_000  # a search on more rows than this finds the same modes, only slower


def initialize_from_responsibilities(
    bound_model: BoundMixture, responsibilities: np.ndarray
) -> np.ndarray:
    """Return the MAP parameters for ``responsibilities`` (rows, K), or for a batch of them.

    The prior smooths them, because EM cannot move a probability that is exactly 0.
    """
    if responsibilities.ndim == 3 and not bound_model.supports_batches:
        return np.array(
            [initialize_from_responsibilities(bound_model, table) for table in responsibilities]
        )
    return bound_model.m_step(bound_model.compute_statistics(responsibilities), None, "map")


def initialize_from_labels(
    bound_model: BoundMixture, row_indices: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return parameters for the ``labels`` of observations of the unique rows ``row_indices``."""
    shape = len(bound_model.counts), bound_model.k
    label_counts = np.bincount(
        row_indices * np.int64(bound_model.k) + labels, minlength=shape[0] * shape[1]
    )
    label_counts = label_counts.reshape(shape)
    return initialize_from_responsibilities(
        bound_model, label_counts / np.maximum(label_counts.sum(1, keepdims=True), 1)
    )


def initialize_randomly(
    bound_model: BoundMixture, rng: np.random.Generator, batch_shape: tuple[int, ...] = ()
) -> np.ndarray:
    """Return parameters for responsibilities that are drawn uniformly from the simplex."""
    weights = rng.standard_exponential((*batch_shape, len(bound_model.counts), bound_model.k))
    totals = weights @ np.ones((bound_model.k, 1))
    return initialize_from_responsibilities(bound_model, weights / totals)


def get_search_sample_size(k: int) -> int:
    """Return the number of observations that suffices for a search with ``k`` clusters."""
    return max(_SEARCHED_ROWS, 200 * k)


def subsample_for_search(bound_model: BoundMixture, rng: np.random.Generator) -> BoundMixture:
    """Return the model to search on: ``bound_model``, or a subsample if it has many unique rows.

    Rows that differ only in their survey weights are merged instead, if that halves their number.
    """
    can_merge_rows = not (
        bound_model.is_high_dimensional
        or bound_model.mixing.varies_by_row
        or bound_model.group_effects
    )
    if (
        bound_model.data.survey_weights is not None
        and bound_model.data.known_labels is None
        and can_merge_rows
    ):
        matrix = bound_model.family.matrix
        inverse_indices, first_indices = find_unique_rows(matrix, [])
        if 2 * len(first_indices) < len(inverse_indices):
            merged = bound_model.with_matrix(
                as_kernel_csr(matrix[first_indices]),
                first_indices,
                np.bincount(inverse_indices, bound_model.row_weights),
            )
            return replace(merged, data=ModelData(merged.data.matrix, merged.counts))
    sampled_counts = _sample_counts(bound_model.counts, bound_model.k, rng)
    if len(sampled_counts) > 2 * np.count_nonzero(sampled_counts) > 10_000:
        return bound_model.subsample_rows(sampled_counts)
    return bound_model


def _sample_counts(counts: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the counts of a random subset of about `get_search_sample_size` observations."""
    sample_size = get_search_sample_size(k)
    if counts.sum() <= 1.1 * sample_size:
        return counts
    return rng.binomial(counts.astype(np.int64), sample_size / counts.sum()).astype(float)


def sample_search_observations(bound_model: BoundMixture, rng: np.random.Generator) -> np.ndarray:
    """Sample the observations for a partition search, and return their unique row indices."""
    counts = bound_model.counts
    if (counts % 1).any():  # sums of survey weights, which need unbiased stochastic rounding
        counts = np.floor(counts + rng.random(len(counts)))
    return expand_counts(_sample_counts(counts, bound_model.k, rng))
