"""Extraction of each row's likelihood and cluster probabilities from a user's PyMC model.

A mixture's likelihood is a sum with one term for each mixing weight. Masking all weights except one
therefore gives p(row, cluster), regardless of the form of the terms.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from urnmix.inference.pymc_backend.graph import PyMCGraph, Values
from urnmix.models.family import evaluate_constant

_MASKED_WEIGHT_FACTOR = 1e-300  # effectively 0, but with a finite logarithm


class RowLayout(NamedTuple):
    """One possible mapping between the observations and the entries of a model's data."""

    observation_counts: (
        np.ndarray
    )  # (entries,): the number of observations that each entry represents
    entry_indices: np.ndarray  # (observations,): the entry of each observation


class PyMCLikelihood:
    """The pointwise likelihood of a PyMC model, if it can be extracted. Results are by observation.

    Attributes
    ----------
    has_scores : bool
        Whether log p(observation) is available.
    has_memberships : bool
        Whether log p(observation, cluster) is available.
    layout : Layout or None
        The one of ``layouts`` that the model uses.
    observed : list
        The observed variables whose first axis indexes the rows.
    terms : list
        ``observed``, and the potentials that contain a vector over the rows.
    """

    def __init__(self, graph: PyMCGraph, layouts: list[RowLayout]) -> None:
        import pymc as pm
        import pytensor.tensor as pt
        from pytensor.graph.replace import graph_replace

        model = graph.model
        self.graph = graph
        self.layouts = layouts
        self._weights_name = "row_weights" if "row_weights" in model.named_vars else "weights"
        self._mask = pt.dvector("mask")
        terms = [*model.observed_RVs, *model.potentials]
        weights = self._find_mixing_weights(terms)
        if weights is not None:
            terms = graph_replace(terms, {weights: weights * self._mask}, strict=False)
        data = [model.rvs_to_values[variable] for variable in model.observed_RVs]
        entry_counts = {len(layout.observation_counts) for layout in layouts}
        leading_shapes = [(count,) for count in entry_counts]
        observed_indices = [
            index
            for index, value in enumerate(data)
            if np.shape(evaluate_constant(value))[:1] in leading_shapes
        ]
        self.observed = [model.observed_RVs[index] for index in observed_indices]
        logps = [pm.logp(terms[index], data[index], warn_rvs=False) for index in observed_indices]
        self.terms = list(self.observed)
        potentials = dict(zip(model.potentials, terms[len(data) :]))
        self._pointwise, self.layout = self._find_pointwise_graph(logps, potentials, entry_counts)
        self.has_scores = self._pointwise is not None
        # Whether the model renormalizes the masked weights; None if masking does not work.
        self._renormalizes: bool | None = None
        if self.has_scores and (weights is not None or graph.k == 1):
            self._renormalizes = next(filter(self._is_joint_consistent, (False, True)), None)
        self.has_memberships = self._renormalizes is not None

    def _find_mixing_weights(self, terms: list[Any]) -> Any:
        """Return the weights that ``terms`` use: the named variable or a simplex ancestor."""
        from pytensor.graph.traversal import ancestors

        graph = self.graph
        if self._weights_name not in graph.model.named_vars:
            return None
        term_ancestors = set(ancestors(terms, graph.free_rvs))
        candidates = [
            node
            for node in ancestors([graph.model[self._weights_name]], graph.free_rvs)
            if node in term_ancestors and node.owner and getattr(node, "ndim", 0)
        ]
        for candidate, value in zip(
            candidates, graph.compile_values_function(candidates)(graph.test_points[0])
        ):
            is_named = candidate is graph.model[self._weights_name]
            if value.shape[-1] == graph.k and (is_named or np.allclose(value.sum(-1), 1)):
                return candidate
        return None

    def _compile_masked(self, outputs: list[Any], hot: bool = False) -> Callable[..., Any]:
        """Compile a function of (values, mask). Masked weights would fail PyMC's bounds checks."""
        import pymc as pm

        with pm.Model(model=None, check_bounds=False):
            return self.graph.compile_values_function(outputs, [self._mask], hot)

    def _find_pointwise_graph(
        self, logps: list[Any], potentials: dict[Any, Any], entry_counts: set[int]
    ) -> tuple[Any, Any]:
        """Return the graph of each entry's log-likelihood and its layout, or (None, None).

        It is the vector whose sum, weighted by the layout's counts, is the total log-likelihood.
        The potentials that belong to the likelihood are appended to ``self.terms``.
        """
        from pytensor.graph.traversal import ancestors

        point = self.graph.test_points[0]
        mask = np.ones(self.graph.k)
        parameter_lengths = {length for value in point.values() for length in value.shape}
        terms = [logp.sum(tuple(range(1, logp.ndim))) for logp in logps if logp.ndim]
        potential_vectors: list[Any] = []
        for original, potential in potentials.items():
            nodes = [
                node
                for node in ancestors([potential], self.graph.free_rvs)
                if node.owner and getattr(node, "ndim", 0) == 1 and node.dtype == "float64"
            ]
            node_lengths = [len(value) for value in self._compile_masked(nodes)(point, mask)]
            row_vectors = [node for node, size in zip(nodes, node_lengths) if size in entry_counts]
            # A potential with no vector over the rows is part of the prior. If the model has
            # observed rows, so is one whose matching vectors all have the length of a parameter.
            matches_parameters = (set(node_lengths) & entry_counts) <= parameter_lengths
            if row_vectors and not (logps and matches_parameters):
                terms.append(potential)
                potential_vectors += row_vectors
                self.terms.append(original)
        if not terms:
            return None, None
        vector_terms = [term for term in terms if term.ndim == 1]
        term_lengths = {len(value) for value in self._compile_masked(vector_terms)(point, mask)}
        candidates = [*vector_terms, *potential_vectors]
        if len(term_lengths) == 1:
            candidates.insert(0, sum(vector_terms))
        total_graph = sum(term.sum() for term in terms)
        total, *values = self._compile_masked([total_graph, *candidates])(point, mask)
        for candidate, value in zip(candidates, values):
            for layout in self.layouts:
                has_same_length = len(value) == len(layout.observation_counts)
                if has_same_length and np.isclose(layout.observation_counts @ value, total, 1e-9):
                    return candidate, layout
        return None, None

    @cached_property
    def _unoptimized_function(self) -> Callable[..., Any]:
        return self._compile_masked([self._pointwise])

    @cached_property
    def _optimized_function(self) -> Callable[..., Any]:
        return self._compile_masked([self._pointwise], hot=True)

    def compute_log_likelihoods(
        self, values: Values, mask: np.ndarray | None = None, hot: bool = False
    ) -> np.ndarray:
        """Return log p(observation), with the mixing weights multiplied by ``mask``.

        Pass ``hot=True`` on a hot path, to use a function that compiles slowly and runs fast.
        """
        function = self._optimized_function if hot else self._unoptimized_function
        if mask is None:
            mask = np.ones(self.graph.k)
        return function(values, mask)[0][self.layout.entry_indices]

    def compute_log_joint(
        self, variables: Values, hot: bool = False, renormalizes: bool | None = None
    ) -> np.ndarray:
        """Return log p(observation, cluster), with shape (observations, K).

        ``renormalizes`` overrides the detection of whether the model renormalizes its weights.
        """
        masks = np.maximum(np.eye(self.graph.k), _MASKED_WEIGHT_FACTOR)
        log_joint = np.column_stack(
            [self.compute_log_likelihoods(variables, mask, hot) for mask in masks]
        )
        if renormalizes is None:
            renormalizes = self._renormalizes
        if not renormalizes:
            return log_joint
        # The model rescaled the one unmasked weight to 1, so multiply by it again.
        weights = variables[self._weights_name]
        if weights.ndim > 1 and len(weights) != len(self.layout.observation_counts):
            return log_joint + np.nan
        return log_joint + np.log(
            weights if weights.ndim == 1 else weights[self.layout.entry_indices]
        )

    def _is_joint_consistent(self, renormalizes: bool) -> bool:
        """Return whether p(observation, cluster) sums to p(observation) over the clusters."""
        point = self.graph.add_deterministics(self.graph.test_points[0])
        with np.errstate(all="ignore"):
            masked = self.compute_log_joint(point, renormalizes=False)
            marginal = logsumexp(self.compute_log_joint(point, renormalizes=renormalizes), 1)
        # A likelihood that ignores the mask would pass too, with the weights as responsibilities.
        ignores_mask = self.graph.k > 1 and np.allclose(masked, masked[:, :1], 1e-12, 1e-12)
        return not ignores_mask and bool(
            np.allclose(marginal, self.compute_log_likelihoods(point), 1e-7)
        )
