"""Initialization for models in which known labels or keywords give some clusters names.

The global optimum is not always desirable here. Real classes are not single multinomials, so a
distant optimum often assigns a small class's cluster to a part of a large class. Each named cluster
is therefore initialized from its seed rows: those that have its label or its keywords.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.inference import genetic_search
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.collapsed import chain_state
from urnmix.inference.collapsed.partition_crossover import PartitionCrossover
from urnmix.inference.collapsed.partition_search import PartitionSearch
from urnmix.inference.em import initialization
from urnmix.inference.partitions import build_contingency_table, match_clusters
from urnmix.models.families.conjugate import ConjugateFamily

_ANNEALING_SCHEDULE = (1.0,) * 10 + (3.0, 10.0)
_POPULATION_SIZE = 4
_FOLD_COUNT = 5
# Standard errors by which the one-step estimate must be more accurate than EM on the labeled rows.
_DRIFT_Z_THRESHOLD = 1.5


class LabelDrift(NamedTuple):
    """The cross-validated accuracy on the labeled rows, of EM and of the one-step estimate."""

    em_accuracy: float
    one_step_accuracy: float


def compute_seed_labels(bound_model: BoundMixture) -> np.ndarray | None:
    """Return each unique row's known label, else the cluster with most keyword matches, else -1.

    Return None if the default search suffices, as it does for low-dimensional labeled data.
    """
    if bound_model.family.get_conjugate_surrogate() is None:  # the seeds start a partition search
        return None
    known_labels = bound_model.data.known_labels
    seed_labels = known_labels if bound_model.is_high_dimensional else None
    if bound_model.keywords is not None:
        has_feature = bound_model.family.count_occurrences()[0] > 0
        match_counts = has_feature @ (bound_model.keywords * 1.0)
        has_unique_maximum = (match_counts == match_counts.max(1, keepdims=True)).sum(1) == 1
        seed_labels = np.where(has_unique_maximum & match_counts.any(1), match_counts.argmax(1), -1)
        if known_labels is not None:
            seed_labels = np.where(known_labels < 0, seed_labels, known_labels)
    if seed_labels is not None and (seed_labels[bound_model.counts > 0] >= 0).any():
        return seed_labels
    return None


def initialize_from_seed_labels(
    bound_model: BoundMixture, search: PartitionSearch, seed_labels: np.ndarray
) -> list[np.ndarray]:
    """Return one or two sets of initial parameters, with named clusters from ``seed_labels``."""
    k = bound_model.k
    known_labels = bound_model.data.known_labels
    row_indices = search.patterns
    seeds = seed_labels[row_indices]
    free_clusters = np.setdiff1d(np.arange(k), np.unique(seeds[seeds >= 0]))
    is_unseeded = seeds < 0
    if not len(free_clusters) or not is_unseeded.any():
        predictions = _predict_labels(_compute_tfidf(bound_model), seed_labels, bound_model.counts)
        partitions = [predictions[row_indices]]
    else:
        # Keywords match most rows of their topic, so search for free clusters in the other rows.
        unseeded_search = replace(search, k=len(free_clusters), patterns=row_indices[is_unseeded])
        completed_labels = seeds.copy()
        completed_labels[is_unseeded] = free_clusters[_find_best_partition(unseeded_search)]
        partitions = [completed_labels]
        if known_labels is not None:
            # Known labels cover few rows, so an unsupervised search finds their topics too.
            unsupervised_labels = _find_best_partition(search)
            overlap = build_contingency_table(
                unsupervised_labels[~is_unseeded], seeds[~is_unseeded], k
            )
            overlap /= np.bincount(unsupervised_labels, minlength=k)[:, None] + overlap.sum(0) + 1
            matched_labels = match_clusters(overlap)[unsupervised_labels]
            partitions.append(np.where(is_unseeded, matched_labels, seeds))
    family = (
        bound_model.family if isinstance(bound_model.family, ConjugateFamily) else search.family
    )
    unlabeled_indices = None
    if known_labels is not None:
        unlabeled_indices = np.flatnonzero(known_labels[row_indices] < 0)
    prior = chain_state.build_fixed_k_prior(k, bound_model.mixing.prior)
    starts = []
    for labels in partitions:
        chain = chain_state.start_chain(family, prior, row_indices, labels)
        chain_state.anneal_chain(chain, list(_ANNEALING_SCHEDULE), search.rng, unlabeled_indices)
        starts.append(initialization.initialize_from_labels(bound_model, row_indices, chain.labels))
    return starts


def _find_best_partition(search: PartitionSearch) -> np.ndarray:
    crossover_operator = PartitionCrossover(search, search)
    return genetic_search.run_genetic_search(crossover_operator, _POPULATION_SIZE).value


def detect_label_drift(
    bound_model: BoundMixture, parameters: np.ndarray
) -> tuple[LabelDrift, np.ndarray] | None:
    """Detect whether ``parameters`` classify the labeled rows significantly worse than a baseline.

    The baseline is the one-step estimate: one M-step from naive Bayes predictions. Return both
    accuracies and the baseline's parameters if so, and otherwise None.

    Drift occurs if a large class has several topics, which attract the clusters of other classes.
    In the baseline, a free cluster retains its rows, unless labeled rows are assigned to it at
    about the same rate as to the named clusters.
    """
    known_labels = bound_model.data.known_labels
    counts = bound_model.counts
    k = bound_model.k
    if known_labels is None or not bound_model.is_high_dimensional or (known_labels >= 0).all():
        return None
    labeled_rows = np.flatnonzero((known_labels >= 0) & (counts > 0))
    if len(labeled_rows) < _FOLD_COUNT:
        return None
    labeled_rows = labeled_rows[np.argsort(known_labels[labeled_rows], kind="stable")]
    responsibilities = bound_model.e_step(parameters, rows=True).responsibilities

    def predict_held_out(get_responsibilities: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the cross-validated prediction for each labeled row."""
        predictions = np.zeros(len(known_labels), int)
        for fold in (labeled_rows[start::_FOLD_COUNT] for start in range(_FOLD_COUNT)):
            is_held_out = np.isin(np.arange(len(known_labels)), fold)
            training_labels = np.where(is_held_out, -1, known_labels)
            training_model = replace(
                bound_model,
                data=bound_model.data.with_counts(counts * ~is_held_out).with_columns(
                    known_labels=training_labels
                ),
            )
            fold_parameters = initialization.initialize_from_responsibilities(
                training_model, get_responsibilities(training_labels)
            )
            predictions[fold] = training_model.compute_log_joint(fold_parameters)[fold].argmax(1)
        return predictions[labeled_rows]

    em_predictions = predict_held_out(lambda training_labels: responsibilities)
    weights = counts[labeled_rows]
    predicted_counts = np.bincount(em_predictions, weights, k)
    sizes = counts @ responsibilities
    is_named = np.isin(np.arange(k), known_labels)
    expected_counts = predicted_counts[is_named].sum() / sizes[is_named].sum() * sizes
    is_retained = ~is_named & (predicted_counts < np.maximum(expected_counts / 2, 2))
    tfidf = _compute_tfidf(bound_model)

    def compute_one_step_responsibilities(seed_labels: np.ndarray) -> np.ndarray:
        one_hot = np.eye(k)[_predict_labels(tfidf, seed_labels, counts)]
        return responsibilities * is_retained + one_hot * (responsibilities @ ~is_retained)[:, None]

    one_step_predictions = predict_held_out(compute_one_step_responsibilities)
    is_correct = np.array([em_predictions, one_step_predictions]) == known_labels[labeled_rows]
    gains = is_correct[1] * 1.0 - is_correct[0]
    if weights @ gains <= _DRIFT_Z_THRESHOLD * np.linalg.norm(weights * gains) + 1:
        return None
    drift = LabelDrift(*(is_correct @ weights / weights.sum()).tolist())
    return drift, initialization.initialize_from_responsibilities(
        bound_model, compute_one_step_responsibilities(known_labels)
    )


def _compute_tfidf(bound_model: BoundMixture) -> sparse.csr_array:
    from sklearn.feature_extraction.text import TfidfTransformer

    return TfidfTransformer(sublinear_tf=True).fit_transform(
        bound_model.family.count_occurrences()[0]
    )


def _predict_labels(
    tfidf: sparse.csr_array, seed_labels: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Fill in the negative ``seed_labels`` by complement naive Bayes (Rennie et al., 2003)."""
    from sklearn.naive_bayes import ComplementNB

    seed_rows = np.flatnonzero((seed_labels >= 0) & (counts > 0))
    classifier = ComplementNB().fit(tfidf[seed_rows], seed_labels[seed_rows], counts[seed_rows])
    return np.where(seed_labels < 0, classifier.predict(tfidf), seed_labels)
