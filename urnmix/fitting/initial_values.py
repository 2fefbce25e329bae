"""The initial parameters of EM, from the argument ``start=``."""

from dataclasses import replace
from typing import Any

import numpy as np

from urnmix.data.index_alignment import find_id_indices
from urnmix.errors import InvalidArgumentError
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.initialization import initialize_from_responsibilities
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.results.fit import Fit, LocalFit
from urnmix.results.merged_fit import MergedFit
from urnmix.specifications.model_frame import ModelFrame


def build_initial_parameters(model_frame: ModelFrame, start: Any) -> np.ndarray:
    """Return initial parameters from a fit, labels (rows,) or responsibilities (rows, K)."""
    if isinstance(start, Fit):
        return _initialize_from_fit(model_frame, start)
    bound_model = model_frame.bound_model
    data = model_frame.data
    if isinstance(bound_model, BoundMixture):
        memberships = np.asarray(model_frame.align_values(start, "starting labels"))
    else:  # other models accept only a fit, so this fails the shape check below
        memberships = np.empty(0)
    if memberships.ndim == 1 and np.isin(memberships, np.arange(bound_model.k)).all():
        memberships = np.eye(bound_model.k)[memberships.astype(int)]
    expected_shape = (len(data.index), bound_model.k)
    if memberships.shape != expected_shape or not np.allclose(memberships.sum(1), 1):
        raise InvalidArgumentError(
            f"start must be a fit, a label from 0 to {bound_model.k - 1} for each row, or "
            f"responsibilities of shape {expected_shape}."
        )
    unique_row_totals = np.zeros((len(bound_model.counts), bound_model.k))
    np.add.at(unique_row_totals, data.index, memberships * data.frequency[:, None])
    return initialize_from_responsibilities(
        model_frame.bound_mixture, unique_row_totals / np.maximum(bound_model.counts, 1)[:, None]
    )


def _initialize_from_fit(model_frame: ModelFrame, start: Fit) -> np.ndarray:
    bound_model = model_frame.bound_model
    encoder = model_frame.encoder
    start_encoder = start.model_frame.encoder
    if start.k != bound_model.k:
        raise InvalidArgumentError(f"The fit passed as start has K={start.k}, not {bound_model.k}.")
    if (
        isinstance(start, MergedFit)
        or type(start.model) is not type(model_frame.model)
        or sorted(encoder.names) != sorted(start_encoder.names)
    ):
        rows = find_id_indices(model_frame.ids, start.ids) if isinstance(start, LocalFit) else None
        if (
            rows is None
            or not isinstance(bound_model, BoundMixture)
            or not isinstance(start, LocalFit)
        ):
            raise InvalidArgumentError(
                "The fit passed as start has other rows, and also another family or other "
                "features. Pass start=fit.predict_proba(data) instead."
            )
        return build_initial_parameters(model_frame, start.responsibilities[rows])
    dependent_items = getattr(model_frame.model, "dependent", ())
    start_dependent_items = getattr(start.model, "dependent", ())
    if encoder.numeric or dependent_items or start_dependent_items:
        has_same_encoding = encoder == start_encoder and start_dependent_items == dependent_items
        if (
            has_same_encoding
            or not isinstance(start, LocalFit)
            or len(start.ids) != len(model_frame.ids)
        ):
            return bound_model.pack_parameters(start.variables)
        return build_initial_parameters(model_frame, start.responsibilities)
    start_columns = {name: column for column, name in enumerate(start_encoder.names)}
    variables = start.variables | {
        "components": start.components[:, [start_columns[name] for name in encoder.names]]
    }
    has_same_design = (
        encoder.covariates == start_encoder.covariates
        and encoder.group_names == start_encoder.group_names
        and model_frame.learned.group_features == start.model_frame.learned.group_features
    )
    if has_same_design and encoder.names == start_encoder.names:
        return start.parameters
    if has_same_design and not encoder.group_names:
        return bound_model.pack_parameters(variables)
    # The covariates or groups differ, so fit their parameters to the responsibilities of `start`.
    assert isinstance(bound_model, BoundMixture)
    base_model = replace(bound_model.without_group_effects(), mixing=DirichletMixing(1.0))
    parameters = base_model.pack_parameters(variables)
    responsibilities = base_model.e_step(parameters, rows=True).responsibilities
    statistics = bound_model.compute_statistics(responsibilities)
    if bound_model.group_effects is not None:
        return bound_model.m_step(statistics, None, "map")
    return np.concatenate(
        [bound_model.mixing.maximize(statistics.label_counts, None, "map"), parameters[1:]]
    )


def get_inherited_names(
    start: Any, bound_model: BoundModel, parameters: np.ndarray
) -> tuple[str, ...]:
    """Return the cluster names of ``start``, ordered by the mixing weights in ``parameters``.

    Return an empty tuple unless ``start`` is a fit with named clusters.
    """
    if not isinstance(start, Fit) or not start.names:
        return ()
    order = bound_model.order_by_weight(bound_model.get_mixing_weights(parameters))
    return tuple(start.names[cluster] for cluster in order)
