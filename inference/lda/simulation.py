"""Simulation of documents from LDA, for predictive checks."""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from urnmix.inference.assessment.predictive_checks import (
    DataSummary,
    Simulator,
    build_simulator,
    compute_mean_parameters,
    find_first_observations,
)
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.inference.lda.fold_in import infer_topic_proportions
from urnmix.inference.unique_rows import expand_counts
from urnmix.models.families.conjugate import draw_documents
from urnmix.models.family import build_csr, log_gamma_draws


@build_simulator.register
def _build_lda_simulator(bound_model: BoundLDA, draws: np.ndarray, posterior: bool) -> Simulator:
    """Simulate documents that have the observed lengths.

    If ``posterior`` is true, each document's topic proportions are drawn from their approximate
    posterior, and otherwise from the prior.
    """
    matrix = bound_model.family.matrix
    alpha = bound_model.priors[0]
    row_indices = expand_counts(bound_model.counts)
    mean_components = bound_model.unpack_parameters(compute_mean_parameters(bound_model, draws))[
        "components"
    ]
    lengths = matrix.sum(1)
    posterior_concentrations = (
        infer_topic_proportions(matrix, mean_components, alpha)
        * (lengths + bound_model.k * alpha)[:, None]
    )

    def score_documents(documents: sparse.csr_array) -> np.ndarray:
        """Return each document's log probability under its inferred topic proportions."""
        entries = documents.tocoo()
        proportions = infer_topic_proportions(documents, mean_components, alpha)
        log_probabilities = entries.data * np.log(
            np.einsum("ek,ke->e", proportions[entries.row], mean_components[:, entries.col])
        )
        return (
            np.bincount(entries.row, log_probabilities, documents.shape[0])
            + bound_model.family.rebind(documents).constant
        )

    def simulate_replicate(draw_index: int, rng: np.random.Generator) -> DataSummary:
        if posterior:
            concentrations = posterior_concentrations[row_indices]
        else:
            concentrations = np.full((len(row_indices), bound_model.k), alpha)
        proportions = softmax(log_gamma_draws(concentrations, rng), 1)
        components = np.exp(draws[draw_index, 1:]).T
        documents = draw_documents(components, proportions, lengths[row_indices], rng)
        subset = documents[find_first_observations(bound_model.counts)]
        return DataSummary.from_occurrences(
            documents,
            np.ones(len(row_indices)),
            score_documents(build_csr(subset.data, subset.indices, subset.indptr, subset.shape[1])),
        )

    return DataSummary.from_occurrences(
        matrix, bound_model.counts, score_documents(matrix)
    ), simulate_replicate
