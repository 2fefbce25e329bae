"""Validation of ``pymc_model=`` against the data, and detection of a custom likelihood."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from urnmix.errors import InvalidArgumentError, format_names
from urnmix.fitting.pymc_row_matching import list_row_layouts, require_same_rows
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel, EStepResult
from urnmix.inference.pymc_backend.graph import PyMCGraph, Values
from urnmix.inference.pymc_backend.likelihood import PyMCLikelihood
from urnmix.specifications.model_frame import ModelFrame


@dataclass(frozen=True)
class BoundPyMCModel:
    """A user's PyMC model, bound to the model frame that labels its results.

    Attributes
    ----------
    model_frame : ModelFrame
        Its ``pymc_role`` is "likelihood" if the user's likelihood differs from the built-in one,
        and otherwise "prior".
    observation_indices : ndarray (unique rows,)
        The index of one observation of each unique row.
    """

    model_frame: ModelFrame
    graph: PyMCGraph
    likelihood: PyMCLikelihood
    observation_indices: np.ndarray

    @cached_property
    def bound_model(self) -> BoundModel:
        """The built-in model, with the exchangeability classes of the user's model."""
        return self.model_frame.bound_model.with_exchangeability(self.graph.exchangeability_classes)

    def run_e_step(self, variables: Values, hot: bool = False) -> EStepResult:
        """Return the log-likelihoods and responsibilities of the unique rows at ``variables``.

        Values that the model does not define are NaN. Pass ``hot=True`` on a hot path, to use a
        function that compiles slowly and runs fast.
        """
        bound_model = self.bound_model
        likelihood = self.likelihood
        if self.model_frame.pymc_role == "prior":
            return bound_model.e_step(bound_model.pack_parameters(variables), rows=True)
        indices = self.observation_indices
        log_likelihoods = np.full(len(indices), np.nan)
        responsibilities = np.full((len(indices), bound_model.k), np.nan)
        if likelihood.has_memberships and isinstance(bound_model, BoundMixture):
            log_joint = likelihood.compute_log_joint(variables, hot)[indices]
            log_likelihoods = np.logaddexp.reduce(log_joint, 1)
            responsibilities = np.exp(log_joint - log_likelihoods[:, None])
        elif likelihood.has_scores:
            log_likelihoods = likelihood.compute_log_likelihoods(variables, hot=hot)[indices]
        total = float(bound_model.counts @ log_likelihoods)
        cluster_sizes = bound_model.counts @ responsibilities
        empty = np.empty(0)
        return EStepResult(total, cluster_sizes, empty, empty, log_likelihoods, responsibilities)


def bind_pymc_model(model_frame: ModelFrame, model: Any) -> BoundPyMCModel:
    """Validate ``model``, and detect whether its likelihood differs from the built-in one."""
    _require_continuous_model(model)
    model_frame = model_frame.estimate_priors()
    graph = PyMCGraph(model, model_frame.model.k)
    data = model_frame.data
    bound_model = model_frame.bound_model
    if not np.isfinite(graph.origin).all():
        raise InvalidArgumentError(
            "pymc_model has no finite initial point. Give an ordered variable an increasing "
            "initval, and see model.debug()."
        )
    _require_variables(graph, bound_model)
    if fixed_values := getattr(model, "urnmix_held", None):
        graph.set_fixed_values(fixed_values)
    likelihood = PyMCLikelihood(graph, list_row_layouts(model_frame, model))
    row_indices = data.observations
    observation_indices = np.zeros(len(data.counts), int)
    observation_indices[row_indices] = np.arange(len(row_indices))
    if not likelihood.has_scores:
        require_same_rows(model_frame, likelihood)
        model_frame = replace(model_frame, pymc_role="likelihood")
        return BoundPyMCModel(model_frame, graph, likelihood, observation_indices)
    points = [graph.add_deterministics(values) for values in graph.test_points]
    user_scores = np.array([likelihood.compute_log_likelihoods(point) for point in points])
    builtin_scores = np.array(
        [
            bound_model.e_step(bound_model.pack_parameters(point), rows=True).row_log_likelihoods
            for point in points
        ]
    )[:, row_indices]
    # A potential may omit a constant, such as a row's multinomial coefficient.
    differences = user_scores - builtin_scores
    if np.allclose(user_scores, builtin_scores + differences[0], 1e-7, 1e-7):
        model_frame = replace(model_frame, pymc_role="prior")
        return BoundPyMCModel(model_frame, graph, likelihood, observation_indices)
    require_same_rows(model_frame, likelihood)
    # Equal rows can differ in a latent effect or a covariate, and a weight of 0 has no entry.
    if not data.frequency.all() or not np.allclose(
        user_scores, user_scores[:, observation_indices[row_indices]]
    ):
        model_frame = model_frame.expand_observations()
        observation_indices = np.arange(len(row_indices))
    model_frame = replace(model_frame, pymc_role="likelihood")
    return BoundPyMCModel(model_frame, graph, likelihood, observation_indices)


def _require_continuous_model(model: Any) -> None:
    """Raise unless ``model`` is a ``pymc.Model`` whose free variables are all continuous."""
    import pymc as pm

    if not isinstance(model, pm.Model):
        raise InvalidArgumentError(
            f"pymc_model must be or return a pymc.Model, not {type(model).__name__}."
        )
    discrete_names = [
        variable.name for variable in model.free_RVs if not variable.dtype.startswith("float")
    ]
    imputed_names = [name for name in discrete_names if name.endswith("_unobserved")]
    if imputed_names:
        raise InvalidArgumentError(
            f"pymc_model imputes missing answers in {format_names(imputed_names)}, which EM and "
            "NUTS cannot update. Exclude those cells from the likelihood, as to_pymc(data) does."
        )
    if discrete_names:
        raise InvalidArgumentError(
            f"pymc_model has the discrete variable(s) {format_names(discrete_names)}, which EM and "
            "NUTS cannot update. Marginalize the labels, as to_pymc(data) does, or use pymc.sample."
        )


def _require_variables(graph: PyMCGraph, bound_model: BoundModel) -> None:
    """Raise unless the user's model has each variable of ``bound_model``, with the same shape."""
    expected = bound_model.unpack_parameters(bound_model.draw_prior(np.random.default_rng(0)))
    actual = graph.add_deterministics(graph.test_points[0])
    if "transitions" in expected:
        del expected["weights"]  # they are derived from the Markov chain
    for name, example in expected.items():
        if name not in actual or actual[name].shape != example.shape:
            raise InvalidArgumentError(
                f"pymc_model must have the variables {format_names(sorted(expected))}, and "
                f"{name!r} must have the shape {example.shape}. It may be a pm.Deterministic."
            )
