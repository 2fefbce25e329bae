"""Selection of group-specific features: words whose rate in one group differs significantly.

Only the selected (group, word) pairs get a factor. So the number of factors never exceeds the
number of counts, whatever the number of groups.
"""

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from urnmix.models.model_data import ModelData

_MIN_ROW_COUNT = 4  # a word that occurs in fewer rows shows only that they share a topic


def select_group_features(data: ModelData, group_count: int) -> list[list[int]]:
    """Return the column indices of each group's specific features."""
    assert data.group_index is not None
    mask = _mark_group_features(data.matrix, data.counts, data.group_index, group_count)
    return [columns.tolist() for columns in np.split(mask.indices, mask.indptr[1:-1])]


def _mark_group_features(
    matrix: sparse.csr_array, row_counts: np.ndarray, groups: np.ndarray, group_count: int
) -> sparse.csr_array:
    """Mark the (group, word) pairs whose G², divided by the dispersion, exceeds 4 + 2 log G.

    G is ``group_count``. Without any true effect, about one word in 25 is marked.
    """
    row_count = len(groups)
    membership = sparse.csr_array(
        (row_counts, (groups, np.arange(row_count))), (group_count, row_count)
    )
    lengths = matrix.sum(1).astype(float)
    matrix = matrix.astype(float)
    word_counts = membership @ matrix  # (groups, words)
    document_counts = membership @ (matrix > 0)  # (groups, words)
    group_tokens = membership @ lengths
    word_totals = word_counts.sum(0)
    group_proportions = group_tokens / max(group_tokens.sum(), 1)
    threshold = 4 + 2 * np.log(group_count)

    # Pearson's dispersion among the rows of a group, which allows for burstiness and clusters.
    rates = word_counts / np.maximum(group_tokens, 1)[:, None]
    squared_lengths = membership @ lengths**2
    squared_residuals = row_counts @ matrix.power(2) + squared_lengths @ rates.power(2)
    squared_residuals -= 2 * rates.multiply((membership * lengths) @ matrix).sum(0)
    degrees_of_freedom = (1 - squared_lengths / np.maximum(group_tokens, 1) ** 2) @ word_counts
    dispersion = np.maximum(squared_residuals / np.maximum(degrees_of_freedom, 1), 1)

    # A word that is absent from a group can be significant only if its expected count is large.
    effective_totals = word_totals / dispersion
    order = np.argsort(-effective_totals, kind="stable")
    absence_deviance = -2 * np.log1p(-np.minimum(group_proportions, 1 - 1e-12))  # per token
    min_totals = threshold / np.maximum(absence_deviance, 1e-300)
    candidate_counts = np.searchsorted(-effective_totals[order], -min_totals)
    candidate_counts *= membership.sum(1) >= _MIN_ROW_COUNT
    indices = np.concatenate([order[:count] for count in candidate_counts])
    indptr = np.cumsum([0, *candidate_counts])
    frequent_words = sparse.csr_array((np.ones(len(indices)), indices, indptr), word_counts.shape)
    group, word = (frequent_words + (document_counts >= _MIN_ROW_COUNT)).nonzero()
    if not len(group):
        return sparse.csr_array(word_counts.shape)

    # The G-test of each candidate's count inside its group against its count outside.
    observed = word_counts[group, word]
    expected = word_totals[word] * group_proportions[group]
    observed_outside = word_totals[word] - observed
    expected_outside = np.maximum(word_totals[word] - expected, 1e-300)
    g_squared = 2 * (
        xlogy(observed, observed / expected)
        + xlogy(observed_outside, observed_outside / expected_outside)
    )
    is_selected = g_squared > threshold * dispersion[word]
    is_selected &= (observed < expected) | (document_counts[group, word] >= _MIN_ROW_COUNT)
    coordinates = group[is_selected], word[is_selected]
    return sparse.csr_array((np.ones(is_selected.sum()), coordinates), word_counts.shape)
