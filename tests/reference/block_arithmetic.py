"""NumPy reference implementations of the compiled block arithmetic in ``urnmix.kernels``."""

import numpy as np
from scipy.special import gammaln, polygamma


def _broadcast_block_sums(table: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return, for each entry, the sum of its column within its block."""
    return np.repeat(np.add.reduceat(table, bounds[:-1]), np.diff(bounds), 0)


def compute_block_softmax(logits: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-softmax and the softmax of ``logits`` within each block."""
    log_softmax = logits - np.repeat(np.logaddexp.reduceat(logits, bounds[:-1]), np.diff(bounds), 0)
    return log_softmax, np.exp(log_softmax)


def compute_count_residuals(
    probabilities: np.ndarray, counts: np.ndarray, prior: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Return ``counts + prior`` minus its expectation under ``probabilities``, in each block."""
    return counts + prior - probabilities * _broadcast_block_sums(counts + prior, bounds)


def compute_weighted_sum(table: np.ndarray, weights: np.ndarray) -> float:
    """Return Σ table × weights, where ``weights`` has one column or K."""
    return float((table * weights).sum())


def compute_lengths_and_log_coefficients(
    indptr: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return n = Σ x and log(n! / Π x!) for each CSR row of counts x."""
    rows = np.split(values, indptr[1:-1])
    lengths = np.array([row.sum() for row in rows])
    return lengths, gammaln(lengths + 1) - [gammaln(row + 1).sum() for row in rows]


def compute_log_rising(alphas: np.ndarray, indptr: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return log Γ(α + x) − log Γ(α) for each row α of ``alphas`` and each of its counts x.

    Row n has the counts ``counts[indptr[n]:indptr[n + 1]]``. The last row's values are negated.
    """
    pair_alphas = np.repeat(alphas, np.diff(indptr), 0)
    signs = np.where(np.arange(len(counts)) < indptr[-2], 1, -1)[:, None]
    return signs * (gammaln(pair_alphas + counts[:, None]) - gammaln(pair_alphas))


def compute_log_rising_derivatives(
    alphas: np.ndarray, indptr: np.ndarray, counts: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return α ∂/∂α and −α² ∂²/∂α² of Σ_x weight × [log Γ(α + x) − log Γ(α)], for each row."""
    pair_rows = np.repeat(np.arange(len(alphas)), np.diff(indptr))
    pair_alphas = alphas[pair_rows]
    shifted_alphas = alphas[pair_rows] + counts[:, None]
    summation_matrix = np.eye(len(alphas))[pair_rows].T
    first_derivative, second_derivative = (
        polygamma(order, shifted_alphas) - polygamma(order, pair_alphas) for order in (0, 1)
    )
    gradient = summation_matrix @ (weights * pair_alphas * first_derivative)
    curvature = summation_matrix @ (weights * pair_alphas**2 * -second_derivative)
    return gradient, curvature
