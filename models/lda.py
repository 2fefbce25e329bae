"""Latent Dirichlet allocation: each document is a mixture of topics, and each token has a label.

EM does poorly on this model, so there is no M-step. CVB0 gives expected counts, which are smoothed
as in the multinomial mixture: φ_kw ∝ count of word w in topic k + β.

``alpha`` and ``beta`` are the Dirichlet concentrations of the topic proportions and of the topics.
One that is None gets a log-uniform hyperprior.
"""

from typing import Any

import numpy as np
from scipy import sparse

from urnmix.kernels import block_arithmetic
from urnmix.models.priors import CONCENTRATION_RANGE
from urnmix.models.pymc_builder import MAX_OBSERVED_CELLS, declare_dirichlet


def build_generative_lda(
    counts: sparse.csr_array, alpha: float | None, beta: float | None, coords: dict[str, Any]
) -> Any:
    """Return the generative PyMC model of ``counts``, with an explicit topic for each token."""
    import pymc as pm

    cells = counts.tocoo()
    token_documents = np.repeat(cells.row, cells.data)
    token_words = np.repeat(cells.col, cells.data)
    with pm.Model(coords=coords | {"row": range(counts.shape[0])}) as model:
        topics, proportions = _declare_priors(counts, alpha, beta, len(coords["cluster"]))
        labels = pm.Categorical("labels", proportions[token_documents])
        pm.Categorical("observed", topics[labels], observed=token_words)
    return model


def _declare_priors(
    counts: sparse.csr_array, alpha: float | None, beta: float | None, k: int
) -> tuple[Any, Any]:
    """Declare and return the topics and the documents' topic proportions."""
    import pymc as pm

    def declare_concentration(name: str) -> Any:
        log_concentration = pm.Uniform(f"log_{name}", *np.log(CONCENTRATION_RANGE))
        return pm.Deterministic(name, log_concentration.exp())

    weight_concentration = alpha or declare_concentration("weight_concentration")
    topic_concentration = beta or declare_concentration("concentration")
    document_count, word_count = counts.shape
    lengths = counts.sum(1) + 1e-9
    topics = pm.Dirichlet(
        "components", np.ones((k, word_count)) * topic_concentration, dims=("cluster", "feature")
    )
    proportions = declare_dirichlet(
        "shares", np.ones((document_count, k)) * weight_concentration, ("row", "cluster")
    )
    pm.Deterministic("weights", pm.math.dot(lengths / lengths.sum(), proportions), dims="cluster")
    return topics, proportions


def build_marginalized_lda(
    counts: sparse.csr_array, alpha: float | None, beta: float | None, coords: dict[str, Any]
) -> Any:
    """Return the PyMC model with its labels marginalized.

    A corpus with more than `MAX_OBSERVED_CELLS` cells gets a sparse potential instead of
    ``observed``.
    """
    import pymc as pm

    cells = counts.tocoo()
    constant = block_arithmetic.compute_lengths_and_log_coefficients(counts.indptr, counts.data)[1]
    with pm.Model(coords=coords | {"row": range(counts.shape[0])}) as model:
        topics, proportions = _declare_priors(counts, alpha, beta, len(coords["cluster"]))
        if np.prod(counts.shape) <= MAX_OBSERVED_CELLS:
            rows = counts.toarray()
            dims = "row", "feature"
            pm.Multinomial("observed", rows.sum(1), proportions @ topics, observed=rows, dims=dims)
            return model
        probabilities = (proportions[cells.row] * topics.T[cells.col]).sum(1)
        log_likelihood = pm.math.dot(cells.data, pm.math.log(probabilities)) + constant.sum()
        pm.Potential("likelihood", log_likelihood)
    return model
