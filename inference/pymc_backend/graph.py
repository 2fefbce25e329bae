"""A user's PyMC model, compiled to Python functions of its free variables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

type Values = dict[str, np.ndarray]
type ClusterAxes = dict[str, list[int]]


class PyMCGraph:
    """Compiled functions of a PyMC model, and the symmetry of its clusters.

    In this class, ``values`` maps the name of each free variable to its value, and a ``position``
    is the flat, unconstrained vector on which NUTS operates.

    Attributes
    ----------
    origin : ndarray
        The initial position.
    optimized_mask : ndarray of bool
        For each entry of a position, whether optimization may move it from ``origin``.
    test_points : list of dict
        The values at a few random positions, at which the model is inspected.
    """

    def __init__(self, model: Any, k: int) -> None:
        self.model = model
        self.k = k
        self.free_rvs = list(model.free_RVs)
        initial_point = model.initial_point(0)
        self._value_vars = [model.rvs_to_values[variable] for variable in self.free_rvs]
        self._initial_point = {
            variable.name: initial_point[variable.name] for variable in self._value_vars
        }
        self.origin = np.concatenate([np.ravel(value) for value in self._initial_point.values()])
        self._constrain = self.compile_position_function(model.replace_rvs_by_values(self.free_rvs))
        self._unconstrain = self.compile_values_function(
            [self._apply_forward_transform(variable) for variable in self.free_rvs]
        )
        self._compute_deterministics = self.compile_values_function(list(model.deterministics))
        steps = np.random.default_rng(0).normal(0, 0.4, (3, len(self.origin)))
        self.test_points = [self.to_values(self.origin + step) for step in steps]
        self.optimized_mask = np.ones(len(self.origin), bool)

    def set_fixed_values(self, fixed_values: Values) -> None:
        """Fix the free variables in ``fixed_values`` at those values during optimization."""
        sizes = [np.size(value) for value in self._initial_point.values()]
        is_optimized = [variable.name not in fixed_values for variable in self.free_rvs]
        self.optimized_mask = np.repeat(is_optimized, sizes)
        with np.errstate(all="ignore"):  # a value may lie on its bound
            position = self.to_position(self.test_points[0] | fixed_values)
            position = np.nan_to_num(position).clip(-12, 12)
        self.origin = np.where(self.optimized_mask, self.origin, position)

    def _apply_forward_transform(self, variable: Any) -> Any:
        transform = self.model.rvs_to_transforms[variable]
        if transform is None:
            return variable
        return transform.forward(variable, *variable.owner.inputs)

    def _compile_function(
        self, inputs: list[Any], outputs: list[Any], hot: bool, seed: int = 0
    ) -> Callable[..., Any]:
        """Compile a graph. Full optimization takes seconds, so only ``hot`` functions get it."""
        from pymc.pytensorf import compile

        options = {"on_unused_input": "ignore", "random_seed": seed}
        return compile(inputs, outputs, mode=None if hot else "FAST_COMPILE", **options)

    def compile_position_function(
        self, outputs: list[Any], extra_inputs: Sequence[Any] = (), hot: bool = False
    ) -> Callable[..., Any]:
        """Compile graphs of the value variables to a function of (position, *extra_inputs)."""
        from pymc.pytensorf import join_nonshared_inputs

        outputs, position = join_nonshared_inputs(self._initial_point, outputs, self._value_vars)
        return self._compile_function([position, *extra_inputs], outputs, hot)

    def compile_value_and_gradient(
        self, value: Any, extra_inputs: Sequence[Any] = (), hot: bool = False
    ) -> Callable[..., Any]:
        """Compile a scalar ``value`` and its gradient to a function of (position, *extra_inputs).

        The gradient is 0 for the variables that are fixed.
        """
        import pytensor.tensor as pt
        from pymc.pytensorf import rewrite_pregrad

        value = rewrite_pregrad(value)
        gradients = pt.grad(value, self._value_vars, disconnected_inputs="ignore")
        flat_gradient = pt.concatenate([gradient.ravel() for gradient in gradients])
        return self.compile_position_function(
            [value, flat_gradient * self.optimized_mask], extra_inputs, hot
        )

    def compile_values_function(
        self, outputs: list[Any], extra_inputs: Sequence[Any] = (), hot: bool = False, seed: int = 0
    ) -> Callable[..., Any]:
        """Compile graphs of the free variables to a function of (values, *extra_inputs)."""
        from pytensor.graph.replace import graph_replace

        inputs = [variable.type(variable.name) for variable in self.free_rvs]
        if outputs:
            outputs = graph_replace(outputs, dict(zip(self.free_rvs, inputs)), strict=False)
        function = self._compile_function([*inputs, *extra_inputs], outputs, hot, seed)
        return lambda values, *extra_values: function(
            *(values[variable.name] for variable in self.free_rvs), *extra_values
        )

    def to_values(self, position: np.ndarray) -> Values:
        """Return the constrained values of the free variables at ``position``."""
        return dict(zip((variable.name for variable in self.free_rvs), self._constrain(position)))

    def to_position(self, values: Values) -> np.ndarray:
        """Return the unconstrained position at which the free variables have ``values``."""
        return np.concatenate([np.ravel(value) for value in self._unconstrain(values)])

    def add_deterministics(self, values: Values) -> Values:
        """Return ``values`` together with the values of all deterministics."""
        names = (variable.name for variable in self.model.deterministics)
        return values | dict(zip(names, self._compute_deterministics(values)))

    def get_dims(self, name: str) -> tuple[str | None, ...]:
        """Return the declared dims of the variable ``name``, or () if it has none."""
        return tuple(self.model.named_vars_to_dims.get(name, ()))

    def permute_clusters(
        self, values: Values, order: np.ndarray, cluster_axes: ClusterAxes | None = None
    ) -> Values:
        """Return a copy of ``values`` in which cluster k has the values of cluster ``order[k]``."""
        if cluster_axes is None:
            cluster_axes = self.cluster_axes
        values = dict(values)
        for name, axes in cluster_axes.items():
            for axis in axes:
                values[name] = values[name].take(order, axis)
        return values

    @property
    def cluster_axes(self) -> ClusterAxes:
        """For each free variable, the axes that index the clusters."""
        return self._symmetry[0]

    @property
    def exchangeability_classes(self) -> np.ndarray:
        """An array (K,) that is equal for clusters whose swap leaves the density unchanged."""
        return self._symmetry[1]

    @cached_property
    def _symmetry(self) -> tuple[ClusterAxes, np.ndarray]:
        """The cluster axes that give the fewest exchangeability classes, and those classes.

        The candidates are the declared dims alone, and those with unnamed first or last axes of
        length K.
        """
        density = self.compile_position_function([self.model.logp()])
        candidates = []
        for unnamed_axis in (None, 0, -1):
            cluster_axes = {
                name: self._find_cluster_axes(name, value.shape, unnamed_axis)
                for name, value in self.test_points[0].items()
            }
            classes = np.arange(self.k)
            for first, second in combinations(range(self.k), 2):
                if (
                    classes[second] == second
                    and classes[first] == first
                    and self._can_swap_clusters(first, second, cluster_axes, density)
                ):
                    classes[second] = first
            candidates.append((cluster_axes, np.unique(classes, return_inverse=True)[1]))
        return min(candidates, key=lambda candidate: candidate[1].max())

    def _find_cluster_axes(
        self, name: str, shape: tuple[int, ...], unnamed_axis: int | None
    ) -> list[int]:
        if dims := self.get_dims(name):
            cluster_dims = {
                "cluster",
                "next_cluster",
                *self.get_dims("weights"),
                *self.get_dims("components")[:1],
                *self.get_dims("transitions"),
            }
            return [
                axis
                for axis, dim in enumerate(dims)
                if dim and dim in cluster_dims and shape[axis] == self.k
            ]
        if name == "transitions" and shape == (self.k, self.k):
            return [0, 1]
        axis = 0 if name in ("weights", "components") else unnamed_axis
        return [axis] if axis is not None and shape and shape[axis] == self.k else []

    def _can_swap_clusters(
        self, first: int, second: int, cluster_axes: ClusterAxes, density: Callable[..., Any]
    ) -> bool:
        """Return whether the swap preserves ``density`` and swaps the rows of "components"."""
        order = np.arange(self.k)
        order[[first, second]] = second, first
        has_finite_point = False
        for values in (*self.test_points[:2], *self._distant_points):
            swapped = self.permute_clusters(values, order, cluster_axes)
            with np.errstate(all="ignore"):
                before, after = (density(self.to_position(point))[0] for point in (values, swapped))
            if not (np.isfinite(before) or np.isfinite(after)):
                continue  # a constraint excludes both points, so the comparison is uninformative
            has_finite_point = True
            expected = self.add_deterministics(values)["components"][order]
            actual = self.add_deterministics(swapped)["components"]
            if not (np.isclose(before, after, 1e-9, 1e-7) and np.allclose(expected, actual)):
                return False
        return has_finite_point

    @cached_property
    def _distant_points(self) -> list[Values]:
        """Points far enough from the origin to violate a constraint that nearby points satisfy."""
        steps = np.random.default_rng(1).normal(0, 1.2, (12, len(self.origin)))
        return [self.to_values(self.origin + step) for step in steps]
