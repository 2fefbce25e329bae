"""The saturated model of a table of items in which answers may be missing at random.

It gives every complete response pattern a free probability, and is fitted to all rows by EM
(Fuchs, 1982). If incomplete rows have too many completions to enumerate, each item instead gets a
free distribution for every combination of the observed items before it. The two agree when the
missingness is monotone, as it is under dropout.
"""

import numpy as np
from scipy import sparse

from urnmix.inference.em.algorithm import run_squarem

_MAX_COMPLETIONS = 50_000


def find_unique_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each unique row's first occurrence, and the inverse indices.

    The entries of ``table`` must be small integers of at least -1.
    """
    keys = np.zeros(len(table), np.int64)
    key_count = 1
    for column in table.T + 1:
        radix = int(column.max(initial=0)) + 1
        if key_count * radix > 2**62:
            keys = np.unique(keys, return_inverse=True)[1]
            key_count = len(table)
        keys = keys * radix + column
        key_count *= radix
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def count_completions(codes: np.ndarray, level_counts: np.ndarray) -> np.ndarray:
    """Return how many complete patterns agree with each row of codes, in which -1 is missing."""
    return np.exp(np.minimum((codes < 0) @ np.log(level_counts), 600)).round()


def is_enumerable(codes: np.ndarray, level_counts: np.ndarray) -> bool:
    """Return whether the distinct rows of ``codes`` have few enough completions to enumerate."""
    completions = count_completions(codes[find_unique_rows(codes)[0]], level_counts)
    return bool(completions[completions > 1].sum() <= _MAX_COMPLETIONS)


def build_incidence_matrix(codes: np.ndarray, level_counts: np.ndarray) -> sparse.csr_array:
    """Return the matrix (rows, complete patterns) that marks the completions of each row."""
    rows = np.arange(len(codes))
    completed = codes.copy()
    for item in np.flatnonzero((codes < 0).any(0)):
        copy_counts = np.where(completed[:, item] < 0, level_counts[item], 1)
        sources = np.repeat(np.arange(len(rows)), copy_counts)
        levels = np.arange(len(sources)) - (np.cumsum(copy_counts) - copy_counts)[sources]
        rows, completed = rows[sources], completed[sources]
        completed[:, item] = np.where(completed[:, item] < 0, levels, completed[:, item])
    return sparse.csr_array((np.ones(len(rows)), (rows, find_unique_rows(completed)[1])))


def fit_saturated(
    codes: np.ndarray, row_weights: np.ndarray, level_counts: np.ndarray
) -> np.ndarray:
    """Return the log probability of each distinct row's observed answers at the maximum."""
    if (codes >= 0).all():
        return np.log(row_weights / row_weights.sum())
    incidence = build_incidence_matrix(codes, level_counts)
    transposed = incidence.T.tocsr()
    fractions = row_weights / row_weights.sum()

    def normalize_distribution(log_probabilities: np.ndarray) -> np.ndarray:
        return log_probabilities - np.log(np.exp(log_probabilities).sum())

    def run_em_step(log_probabilities: np.ndarray) -> tuple[float, np.ndarray]:
        marginals = incidence @ np.exp(log_probabilities)
        updated = log_probabilities + np.log(transposed @ (fractions / marginals))
        return float(row_weights @ np.log(marginals)), np.maximum(updated, -230)

    initial = np.log(transposed @ (fractions / incidence.sum(1)))
    tolerance = 1e-4 / max(row_weights.sum() * codes.shape[1], 1e3)
    best = run_squarem(run_em_step, normalize_distribution, initial, tolerance, 2000)
    return np.log(incidence @ np.exp(best.parameters))


def fit_sequential(
    codes: np.ndarray, row_weights: np.ndarray, item_order: np.ndarray
) -> np.ndarray:
    """Return `fit_saturated` for the model that conditions each item on those before it."""
    log_probabilities = np.zeros(len(codes))
    contexts = np.zeros(len(codes), np.int64)
    for column in codes.T[item_order]:
        extended = np.unique(contexts * (column.max() + 2) + column + 1, return_inverse=True)[1]
        observed = column >= 0
        numerators = np.bincount(extended, row_weights)[extended[observed]]
        denominators = np.bincount(contexts, row_weights * observed)[contexts[observed]]
        log_probabilities[observed] += np.log(numerators / denominators)
        contexts = extended
    return log_probabilities
