"""The distribution of a row's missing answers, given its cluster and its observed answers."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from urnmix.inference.bound_mixture import BoundMixture, draw_labels
from urnmix.models.family import as_kernel_csr


def compute_conditional_levels(
    bound_model: BoundMixture, parameters: np.ndarray, values: np.ndarray, item: int
) -> np.ndarray:
    """Return P(level of ``item`` | cluster, the rest of the row), with shape (rows, K, levels).

    ``values`` are dense rows of the family's matrix. This is needed only for an item that depends
    on others within a cluster.
    """
    components = bound_model.split_parameters(parameters)[1]
    log_likelihoods = []
    for level in range(np.diff(bound_model.family.items.bounds)[item]):
        filled = values.copy()
        filled[:, item] = level
        family = bound_model.family.rebind(to_sparse(filled, bound_model))
        offset, coefficients = family.natural(components)
        log_likelihoods.append(offset + family.design @ coefficients)
    return softmax(np.stack(log_likelihoods, -1), -1)


def impute_missing(
    bound_model: BoundMixture,
    parameters: np.ndarray,
    values: np.ndarray,
    simulated: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Fill the negative cells of ``values`` with a draw from each row's cluster ``labels``.

    ``simulated`` holds complete rows drawn from those clusters. Missing cells of items that
    are independent within a cluster are copied from it.
    """
    completed = values.copy()
    for item in bound_model.family.dependent_items:
        rows = np.flatnonzero(values[:, item] < 0)
        if len(rows):
            probabilities = compute_conditional_levels(
                bound_model, parameters, completed[rows], item
            )
            indices = np.arange(len(rows))
            completed[rows, item] = draw_labels(probabilities[indices, labels[rows]], indices, rng)
    return np.where(completed < 0, simulated, completed)


def remove_missing(bound_model: BoundMixture) -> BoundMixture:
    """Return the model with level 0 in each missing cell, so that it simulates complete rows."""
    matrix = as_kernel_csr(
        bound_model.family.matrix.maximum(0), bound_model.family.is_integer_valued
    )
    return bound_model.with_matrix(matrix, np.arange(len(bound_model.counts)), bound_model.counts)


def to_sparse(values: np.ndarray, bound_model: BoundMixture) -> sparse.csr_array:
    """Return the dense rows ``values`` in the CSR layout of the model's matrix."""
    return as_kernel_csr(sparse.csr_array(values), bound_model.family.is_integer_valued)
