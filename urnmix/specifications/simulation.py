"""The parts of ``simulate`` that mixtures and hidden Markov models share."""

from dataclasses import replace
from typing import Any

import numpy as np

from urnmix.errors import InvalidArgumentError
from urnmix.inference.unique_rows import UniqueRows
from urnmix.models.family import Family
from urnmix.models.mixture import Mixture
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.specifications.family_model import FamilyModel
from urnmix.specifications.model_frame import ModelFrame


def build_placeholder_family(
    model: FamilyModel, encoder: FeatureEncoder, row_count: int, length: Any
) -> Family:
    """Return the family, under its default prior, on placeholder rows with totals ``length``."""
    matrix = encoder.build_placeholder_matrix(row_count, len(encoder.features), length)
    index = np.arange(row_count)
    data = UniqueRows.from_index(matrix, index, np.ones_like(index))
    model = replace(model, pooling=0.0)
    model_frame = model.initialize_priors(ModelFrame(model, encoder, data, index))
    assert isinstance(model_frame.model, FamilyModel)
    return model_frame.model.build_family(model_frame, matrix, data.counts)


def draw_parameters(
    mixture: Mixture, user_values: dict[str, Any], rng: np.random.Generator
) -> np.ndarray:
    """Draw parameters from the prior, and replace those for which ``user_values`` has a value."""
    parameters = mixture.draw_prior(rng)
    variables = mixture.unpack_parameters(parameters)
    user_values = {
        name: np.asarray(values, float)
        for name, values in user_values.items()
        if values is not None
    }
    if not user_values:
        return parameters
    for name, values in user_values.items():
        if name not in variables:
            raise InvalidArgumentError(f"This model has no {name}.")
        may_be_negative = name == "components" and "sds" in variables
        is_valid = np.isfinite(values).all() and (may_be_negative or (values >= 0).all())
        if values.shape != variables[name].shape or not is_valid:
            raise InvalidArgumentError(
                f"{name} must have shape {variables[name].shape} and no negative value."
            )
    parameters = mixture.normalize_parameters(mixture.pack_parameters(variables | user_values))
    for name, values in user_values.items():
        if not np.allclose(mixture.unpack_parameters(parameters)[name], values, atol=0.01):
            raise InvalidArgumentError(
                f"{name} must be probabilities, with sums of 1 where the model has them."
            )
    return parameters
