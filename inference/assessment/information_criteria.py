"""Information criteria, the Laplace evidence, and detection of redundant clusters."""

import math
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.options import EMOptions
from urnmix.inference.parallel import progress
from urnmix.models.family import Estimate


class Criteria(NamedTuple):
    """Penalised maximum likelihoods, on the deviance scale: lower is better."""

    max_log_likelihood: float
    aic: float
    bic: float
    icl: float  # BIC plus twice the entropy of the responsibilities
    caic: float = math.nan  # Bozdogan's consistent AIC
    sabic: float = math.nan  # Sclove's BIC, with (n + 2) / 24 rows


@singledispatch
def compute_classification_entropy(bound_model: BoundModel, responsibilities: np.ndarray) -> float:
    """Return the labels' total entropy given the data, in nats; NaN unless rows have one label."""
    return np.nan


@compute_classification_entropy.register
def _compute_mixture_entropy(bound_model: BoundMixture, responsibilities: np.ndarray) -> float:
    row_weights = bound_model.row_weights * ~bound_model.family.find_blank_rows()
    return float(row_weights @ entr(responsibilities).sum(1))


def compute_sample_size(bound_model: Any) -> int:
    """Return the n of BIC: the number of rows, or sequence steps, with an observed value."""
    return max(round(bound_model.rows.informative_counts.sum()), 1)


def compute_separation(bound_model: BoundModel, responsibilities: np.ndarray) -> float:
    """Return 1 minus the labels' entropy as a fraction of its maximum: 1 if all are certain."""
    max_entropy = compute_sample_size(bound_model) * np.log(bound_model.k)
    if max_entropy == 0:  # K=1
        max_entropy = np.inf
    return 1 - compute_classification_entropy(bound_model, responsibilities) / max_entropy


def build_criteria(
    max_log_likelihood: float,
    parameter_count: int,
    sample_size: float,
    entropy: float,
    design_effect: float = 1.0,
) -> Criteria:
    """Return the criteria for ``max_log_likelihood``, adjusted for the survey ``design_effect``."""
    deviance = -2 * max_log_likelihood
    effective_size = sample_size / design_effect
    penalty = design_effect * parameter_count
    bic = deviance + penalty * math.log(effective_size)
    return Criteria(
        max_log_likelihood,
        aic=deviance + 2 * penalty,
        bic=bic,
        icl=bic + 2 * entropy,
        caic=bic + penalty,
        sabic=deviance + penalty * math.log((effective_size + 2) / 24),
    )


def find_maximum_likelihood(bound_model: BoundModel, start: np.ndarray) -> np.ndarray:
    """Return the maximum-likelihood parameters, starting from the MAP estimate ``start``.

    A multistart search is also run, unless the data is high-dimensional.
    """
    options = EMOptions("ml", tolerance=1e-10)
    if bound_model.is_high_dimensional:
        return options.run_em(bound_model, start, loose_tolerance=True).parameters
    with progress.suppress_progress():
        return search_optimum(
            bound_model, options, np.random.default_rng(0), [start]
        ).best.parameters


def compute_information_criteria(
    bound_model: BoundModel, parameters: np.ndarray, estimate: Estimate
) -> Criteria:
    """Return the criteria of a fit, with frequency weights counted as observations."""
    if estimate != "ml":
        parameters = find_maximum_likelihood(bound_model, parameters)
    state = bound_model.e_step(parameters, rows=True)
    entropy = compute_classification_entropy(bound_model, state.responsibilities)
    design_effect = 1.0
    if bound_model.data.survey_weights is not None:  # Kish's design effect
        design_effect = float(
            np.average(bound_model.data.survey_weights, weights=bound_model.row_weights)
        )
    sample_size = compute_sample_size(bound_model)
    return build_criteria(
        state.log_likelihood, bound_model.n_free, sample_size, entropy, design_effect
    )


def find_redundant_clusters(
    counts: np.ndarray, responsibilities: np.ndarray
) -> tuple[list[int], list[int]]:
    """Return the indices of the empty clusters and of the duplicate clusters.

    An empty cluster is the most probable for no row. A duplicate's responsibilities are
    proportional to those of an earlier cluster.
    """
    scaled = responsibilities * np.sqrt(counts)[:, None]
    gram_matrix = scaled.T @ scaled
    norms = np.sqrt(np.diag(gram_matrix)) + 1e-150
    is_occupied = np.bincount(responsibilities.argmax(1), counts, len(norms)) > 0
    is_collinear = (gram_matrix / norms / norms[:, None] > 1 - 1e-4) & is_occupied
    is_duplicate = np.tril(is_collinear, -1).any(1) & (counts @ responsibilities >= 0.5)
    is_empty = ~is_occupied & ~is_duplicate
    return np.flatnonzero(is_empty).tolist(), np.flatnonzero(is_duplicate).tolist()


def compute_laplace_evidence(bound_model: BoundModel, parameters: np.ndarray) -> float:
    """Return log p(data) by Laplace's method at the MAP, or NaN if the family lacks a Hessian.

    As in Holmes, Harris and Quince (2012), the Hessian holds the responsibilities fixed. The K!
    relabellings of the mode are counted.
    """
    state = bound_model.e_step(parameters)
    mixing_parameters = bound_model.split_parameters(parameters)[0]
    information = bound_model.compute_information(parameters, state)
    if information is None:
        return math.nan
    log_determinant = information[1] + bound_model.mixing.compute_log_determinant(
        mixing_parameters, state.label_counts
    )
    mode_log_density = (
        state.log_likelihood
        + bound_model.log_prior(parameters, "map")
        + math.lgamma(bound_model.k + 1)
    )
    return mode_log_density + (bound_model.n_free * math.log(math.tau) - log_determinant) / 2
