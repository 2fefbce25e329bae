"""Detection of new rows that fit no cluster: they score below nearly all held-out training rows."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.em.initialization import initialize_from_responsibilities
from urnmix.inference.unique_rows import UniqueRows

_FALSE_POSITIVE_RATE = 0.005  # the fraction of typical rows that one score flags
# One rate for each score of `_compute_token_scores`.
_TOKEN_FALSE_POSITIVE_RATES = np.array([_FALSE_POSITIVE_RATE, _FALSE_POSITIVE_RATE, 0.025])
_UNKNOWN_ODDS_RATIO = 4.0  # of an unknown word, in a new topic against a known one
_FOLD_COUNT = 10
_CALIBRATION_ROW_COUNT = 5000  # rows that are sampled to set the thresholds for count data


class NoveltyThreshold(NamedTuple):
    """The minimum scores of typical rows, by row length.

    For count data, ``min_scores`` has shape (len(lengths), 3), and ``lengths`` are token counts.
    For items, a single threshold applies at every length.
    """

    lengths: np.ndarray
    min_scores: np.ndarray
    baseline_log_probability: float  # of an average answer; or of a word absent from training

    def is_typical(
        self,
        bound_model: BoundMixture,
        parameters: np.ndarray,
        row_indices: np.ndarray,
        unknown_counts: np.ndarray,
    ) -> np.ndarray:
        """Return whether each row scores at or above every threshold.

        Row i is the unique row ``row_indices[i]`` plus ``unknown_counts[i]`` unknown words.
        """
        baseline = self.baseline_log_probability
        if self.min_scores.shape[1] == len(_TOKEN_FALSE_POSITIVE_RATES):
            unknown_column = sparse.csr_array(unknown_counts[:, None])
            matrix = sparse.hstack([bound_model.family.matrix[row_indices], unknown_column], "csr")
            log_probabilities = _compute_word_log_probabilities(bound_model, parameters, baseline)
            scores, lengths = _compute_token_scores(matrix, log_probabilities)
            # A row that has only unknown words fits no cluster.
            lengths = np.where(lengths > unknown_counts, lengths, 0)
        else:
            log_likelihoods, lengths = (
                values[row_indices] for values in _compute_item_scores(bound_model, parameters)
            )
            scores = ((log_likelihoods - baseline * lengths) / np.sqrt(lengths + 1e-9))[None]
        thresholds = [
            np.interp(np.log1p(lengths), np.log1p(self.lengths), column)
            for column in self.min_scores.T
        ]
        return (scores >= np.array(thresholds) - 1e-6).all(0) & (lengths > 0)


def fit_novelty_threshold(
    bound_model: BoundMixture,
    parameters: np.ndarray,
    unique_rows: UniqueRows,
    unknown_counts: np.ndarray | None,
    is_text: bool,
) -> NoveltyThreshold:
    """Return thresholds from the training rows' scores under one M-step on the other folds.

    Rows of counts are also thinned to shorter lengths. For text, ``unknown_counts`` is the number
    of unknown words in each row, and each word that is present counts as a token.
    """
    rng = np.random.default_rng(0)
    counts = bound_model.informative_counts
    family = bound_model.family
    responsibilities = bound_model.e_step(parameters, rows=True).responsibilities
    fold_labels = np.arange(len(counts)) % _FOLD_COUNT

    def fit_other_folds(fold: int) -> np.ndarray:
        training_counts = np.maximum(bound_model.counts - (fold_labels == fold), 0)
        training_model = bound_model.with_counts(training_counts)
        if bound_model.is_high_dimensional:
            return initialize_from_responsibilities(training_model, responsibilities)
        return parameters

    if not counts.any():
        return NoveltyThreshold(np.ones(1), np.full((1, 1), np.inf), 0.0)
    if not (is_text or hasattr(family, "lengths")):
        log_likelihoods, lengths = _compute_item_scores(bound_model, parameters)
        if bound_model.is_high_dimensional:
            for fold in range(_FOLD_COUNT):
                held_out_values = _compute_item_scores(bound_model, fit_other_folds(fold))[0]
                log_likelihoods[fold_labels == fold] = held_out_values[fold_labels == fold]
        baseline = counts @ log_likelihoods / (counts @ lengths)
        scores = (log_likelihoods - baseline * lengths) / np.sqrt(lengths + 1e-9)
        min_score = np.quantile(scores, _FALSE_POSITIVE_RATE, weights=counts, method="inverted_cdf")
        return NoveltyThreshold(np.ones(1), np.array([[min_score]]), baseline)

    token_counts = family.matrix.sum(1)
    rows, matrix = _sample_calibration_rows(
        bound_model, unique_rows, token_counts, unknown_counts, rng
    )
    baseline = -np.log(counts @ token_counts)
    max_length = np.quantile(matrix.sum(1), 0.9)
    lengths = np.geomspace(max_length / 64, max_length, 7)
    fold_scores = []
    for fold in np.unique(fold_labels[rows]):
        fold_matrix = matrix[fold_labels[rows] == fold]
        log_probabilities = _compute_word_log_probabilities(
            bound_model, fit_other_folds(fold), baseline
        )
        fold_scores.append(
            [
                _compute_token_scores(_thin_rows(fold_matrix, length, rng), log_probabilities)[0]
                for length in lengths
            ]
        )
    scores = np.concatenate(fold_scores, 2)
    if unknown_counts is None:
        rates = np.full(3, _FALSE_POSITIVE_RATE)
    else:
        rates = _TOKEN_FALSE_POSITIVE_RATES
    thresholds = [np.nanquantile(scores[:, index], rate, 1) for index, rate in enumerate(rates)]
    min_scores = np.nan_to_num(np.column_stack(thresholds), nan=-np.inf)
    return NoveltyThreshold(lengths, min_scores, baseline)


def _sample_calibration_rows(
    bound_model: BoundMixture,
    unique_rows: UniqueRows,
    token_counts: np.ndarray,
    unknown_counts: np.ndarray | None,
    rng: np.random.Generator,
) -> tuple[np.ndarray, sparse.csr_array]:
    """Return sampled indices of unique rows, and their counts with unknown words as last column."""
    counts = bound_model.informative_counts
    training_matrix = bound_model.family.matrix
    row_weights = unique_rows.frequency * (token_counts[unique_rows.index] > 0)
    sampled = rng.choice(
        len(row_weights), _CALIBRATION_ROW_COUNT, p=row_weights / row_weights.sum()
    )
    rows = unique_rows.index[sampled]
    matrix = training_matrix[rows]
    unknown_column = np.zeros(_CALIBRATION_ROW_COUNT, int)
    if unknown_counts is not None:
        # If the row had been held out, the rarest words in it would have been unknown too.
        document_frequencies = counts @ (training_matrix > 0)
        min_frequency = document_frequencies[document_frequencies > 0].min()
        is_rare = document_frequencies <= max(counts.sum() / 100, 2)
        is_rarest = (document_frequencies == min_frequency) & is_rare
        unknown_column = unknown_counts[sampled] + matrix @ is_rarest.astype(int)
        matrix = matrix * ~is_rarest
    return rows, sparse.hstack([matrix, sparse.csr_array(unknown_column[:, None])], "csr")


def _thin_rows(
    matrix: sparse.csr_array, length: float, rng: np.random.Generator
) -> sparse.csr_array:
    """Return ``matrix`` with each row binomially thinned to at most ``length`` expected tokens."""
    retention_rates = np.minimum(max(length, 1) / matrix.sum(1), 1)
    thinned = matrix.copy()
    thinned.data = rng.binomial(matrix.data, np.repeat(retention_rates, np.diff(matrix.indptr)))
    return thinned


def _compute_word_log_probabilities(
    bound_model: BoundMixture, parameters: np.ndarray, unknown_log_probability: float
) -> np.ndarray:
    """Return log probabilities (words + 1, K + 1).

    The last row is for an unknown word, and the last column is for the average cluster.
    """
    variables = bound_model.unpack_parameters(parameters)
    probabilities = variables["components"] / variables["components"].sum(1, keepdims=True)
    log_probabilities = np.log(np.vstack([probabilities, variables["weights"] @ probabilities])).T
    unknown_row = np.full(log_probabilities.shape[1], unknown_log_probability)
    return np.vstack([log_probabilities, unknown_row])


def _compute_token_scores(
    matrix: sparse.csr_array, log_probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return three per-token scores (3, rows), and the token count of each row.

    The first is the log probability in the row's best cluster, which detects rows of rare features.
    The second is its gain over the average cluster, which detects rows that no cluster explains.
    The third is, up to a constant, the log-likelihood ratio against a new topic, which is modelled
    as the average cluster with more unknown words.
    """
    log_likelihoods = matrix @ log_probabilities
    lengths = matrix.sum(1)
    best = log_likelihoods[:, :-1].max(1)
    gain = best - log_likelihoods[:, -1]
    unknown_counts = matrix[:, -1].toarray()
    scores = np.array([best, gain, gain - np.log(_UNKNOWN_ODDS_RATIO) * unknown_counts])
    return scores / np.where(lengths, lengths, np.nan), lengths


def _compute_item_scores(
    bound_model: BoundMixture, parameters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each unique row's log-likelihood in its best cluster, and its number of answers."""
    matrix = bound_model.family.matrix
    answer_counts = matrix.shape[1] - (matrix < 0).sum(1)
    return bound_model.compute_log_likelihoods(parameters).max(1), answer_counts
