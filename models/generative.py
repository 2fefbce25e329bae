"""A mixture as a generative PyMC model, with an explicit label for each row."""

from typing import Any

import numpy as np

from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.mixture import Mixture
from urnmix.models.model_data import ModelData
from urnmix.models.pymc_builder import declare_clusters, declare_observed


def build_generative_mixture(
    mixture: Mixture, data: ModelData, rows: np.ndarray, coords: dict[str, Any]
) -> Any:
    """Return the generative PyMC model that observes the unique rows at the indices ``rows``.

    Under Dirichlet mixing this is `Family.story` itself. Otherwise it is derived from that model,
    with another distribution of the labels.
    """
    import pymc as pm

    family, mixing, k = mixture.family, mixture.mixing, mixture.k
    coords = coords | {"row": range(len(rows))}
    if isinstance(mixing, DirichletMixing) and k > 1 and data.known_labels is None:
        return family.story(family.matrix[rows].toarray(), mixing.get_concentrations(k), coords)
    with pm.Model(coords=coords) as model:
        weights = mixing.declare_weights(k)
        probabilities = weights[rows] if mixing.varies_by_row else weights
        if data.known_labels is None:
            labels = pm.Categorical("labels", probabilities, dims="row")
        else:
            row_probabilities = probabilities * np.ones((len(rows), 1))
            labels = _declare_partly_known_labels(row_probabilities, data.known_labels[rows])
        if mixture.group_effects is None:
            declare_observed(family, rows, labels, coords)
        else:
            declare_clusters(family, np.arange(1), coords)
            mixture.group_effects.declare_observed(rows, model[family.variable], labels)
    return model


def _declare_partly_known_labels(probabilities: Any, known_labels: np.ndarray) -> Any:
    """Declare the observed ``known`` and the latent ``labels``; return the labels of all rows."""
    import pymc as pm
    import pytensor.tensor as pt

    is_known = known_labels >= 0
    pm.Categorical("known", probabilities[is_known], observed=known_labels[is_known])
    if is_known.all():
        return pt.as_tensor(known_labels)
    latent_labels = pm.Categorical("labels", probabilities[~is_known])
    return pt.as_tensor(known_labels)[~is_known].set(latent_labels)
