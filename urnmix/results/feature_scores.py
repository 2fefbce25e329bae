"""Scores of how well features distinguish and describe clusters."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_FREX_EXCLUSIVITY = 0.7
_PRIOR_TOKENS = 100
_SIGNIFICANT_Z = 2.0


class Separation(NamedTuple):
    """How each cluster differs from the others in each feature. Arrays have shape (K, features).

    Attributes
    ----------
    log_odds, z : ndarray
        The log odds ratio against the other clusters, and its z-score.
    scores : ndarray
        The ranking: |z| where the feature distinguishes the cluster, and 0 elsewhere.
    trials : ndarray
        The number of trials on which the estimates are based.
    is_two_sided : bool
        Whether a low probability also distinguishes a cluster, as it does for a binary item.
    """

    log_odds: np.ndarray
    z: np.ndarray
    scores: np.ndarray
    trials: np.ndarray
    is_two_sided: bool

    def rank_features(self, cluster: int, count: int) -> np.ndarray:
        """Return the indices of up to ``count`` features, the most separating first."""
        features = find_largest(self.scores[cluster], count)
        return features[self.scores[cluster, features] > 0]

    def format_direction(self, cluster: int, feature: int) -> str:
        """Return the suffix that says whether a two-sided feature is high or low."""
        if not self.is_two_sided or not self.scores[cluster, feature]:
            return ""
        return format_direction(self.z[cluster, feature])


def format_direction(z: float) -> str:
    """Return the suffix for a feature whose log odds against the other clusters have this z."""
    return " (high)" if z > 0 else " (low)"


def find_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the ``count`` largest scores. Ties go to the lower index."""
    if count < len(scores):
        candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    else:
        candidates = np.arange(len(scores))
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def measure_separation(
    counts: np.ndarray, trials: np.ndarray, probabilities: np.ndarray, is_two_sided: bool
) -> Separation:
    """Score features by the z of their log odds, where ``probabilities`` agree with its sign."""
    ratio, z = compute_log_odds(counts, trials)
    expected = trials * probabilities
    other_trials = np.maximum(trials.sum(0) - trials, 1e-300)
    differences = probabilities - (expected.sum(0) - expected) / other_trials
    scores = np.abs(z) if is_two_sided else z
    # A feature within sampling error is listed only if no other is far stronger.
    thresholds = np.clip(scores.max(1, keepdims=True) / 10, 1e-6, _SIGNIFICANT_Z)
    is_separating = (scores > thresholds) & (z * differences > 0) & (len(counts) > 1)
    return Separation(ratio, z, np.where(is_separating, scores, 0), trials, is_two_sided)


def compute_log_odds(counts: np.ndarray, trials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log odds ratio of each cluster against the others, and its z-score.

    The prior is centred on the pooled rate (Monroe et al., 2008). ``counts`` and ``trials`` have
    shape (K, features).
    """
    pooled_counts = counts.sum(0)
    all_trials = trials.sum(0)
    concentration = np.minimum(_PRIOR_TOKENS, all_trials / 50) + 1
    prior = concentration * (pooled_counts + 0.5) / (all_trials + 1)
    # The 2 × 2 table: successes and failures in the cluster, then in all other clusters.
    observed = (
        counts,
        trials - counts,
        pooled_counts - counts,
        all_trials - trials - pooled_counts + counts,
    )
    priors = prior, concentration - prior, prior, concentration - prior
    cells = [np.maximum(cell, 0) + prior_count for cell, prior_count in zip(observed, priors)]
    ratio = np.log(cells[0] / cells[1]) - np.log(cells[2] / cells[3])
    # Adding 0.5 to each cell bounds the variance, so that z is not near 0 for an exclusive feature.
    return ratio, ratio / np.sqrt(sum(1 / (cell + 0.5) for cell in cells))


def compute_exclusivity(components: np.ndarray) -> np.ndarray:
    """Return each feature's probability in each cluster, divided by its sum over the clusters."""
    return components / np.maximum(components.sum(-2, keepdims=True), 1e-300)


def compute_frex(components: np.ndarray) -> np.ndarray:
    """Return the weighted harmonic mean of a feature's quantiles in frequency and exclusivity."""
    from scipy.stats import rankdata

    feature_count = components.shape[1]
    exclusivity_quantiles = rankdata(compute_exclusivity(components), axis=1) / feature_count
    frequency_quantiles = rankdata(components, axis=1) / feature_count
    return 1 / (
        _FREX_EXCLUSIVITY / exclusivity_quantiles + (1 - _FREX_EXCLUSIVITY) / frequency_quantiles
    )


def compute_coherence(
    presence_matrix: sparse.csc_array, frequency: np.ndarray, features: np.ndarray
) -> float:
    """Return the mean normalised pointwise mutual information of feature pairs, from −1 to 1."""
    if len(features) < 2:
        return np.nan
    columns = presence_matrix[:, features].astype(float)
    joint = (columns.T @ (columns * (frequency / frequency.sum())[:, None])).toarray()
    first, second = np.triu_indices(len(features), 1)
    observed = joint[first, second]
    expected = joint[first, first] * joint[second, second]  # under independence
    with np.errstate(all="ignore"):
        scores = np.log(observed / expected) / -np.log(observed)
    return float(np.where(observed <= 0, -1, np.where(observed > 1 - 1e-9, 0, scores)).mean())
