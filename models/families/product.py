"""A product of families, which model disjoint columns and are independent within a cluster.

The factors' designs are stacked horizontally and their parameters vertically, so the product is
also a family.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, Self, cast

import numpy as np
from scipy import sparse

from urnmix.models.families.factor import Factor
from urnmix.models.family import BatchFloat, Estimate, Family, as_kernel_csr

# The last dimension of each named variable.
_DIMENSIONS = {"components": "feature", "sds": "normal_item", "joint": "joint_level"}


class ProductFamily(Family):
    """A family for mixed or dependent items, which delegates to one factor for each kind.

    Attributes
    ----------
    factors : list of (Factor, list of int)
        Each factor, with the indices of its columns in ``matrix``.
    component_indices : ndarray (features,)
        The index of each column of ``components`` among the factors' concatenated components. An
        index that is absent belongs to the first level of a binary item.
    build_item_family : function
        Maps a matrix to the family of discrete items by which its rows are described and checked.
    """

    variable = "log_parameters"

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the PyMC model of the mixture, with ``rows`` observed."""
        import pymc as pm

        k = len(weight_prior)
        with pm.Model(coords=coords) as model:
            weights = pm.Dirichlet("weights", weight_prior, dims="cluster")
            declarations = [factor.declare_part(k) for factor, _ in self.factors]
            factor_parameters, factor_variables = zip(*declarations)
            pm.Deterministic(self.variable, pm.math.concatenate(factor_parameters).T)
            merged_variables = self._merge_variables(factor_variables, pm.math.concatenate)
            for name, values in merged_variables.items():
                pm.Deterministic(name, values, dims=("cluster", _DIMENSIONS[name]))
            labels = pm.Categorical("labels", weights, dims="row")
            for (factor, columns), variables in zip(self.factors, factor_variables):
                factor.declare_part_likelihood(variables, labels, rows[:, columns])
        return model

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, which is separate for each factor."""
        updates = []
        for factor, block, factor_statistics in self._iter_factors(current, statistics):
            updates.append(factor.maximize(factor_statistics, sizes, block, estimate))
        return np.concatenate(updates, -2)

    def __init__(
        self,
        matrix: sparse.csr_array,
        factors: list[tuple[Factor, list[int]]],
        component_indices: np.ndarray,
        build_item_family: Callable[[sparse.csr_array], Family],
    ) -> None:
        self.matrix = matrix
        self.factors = factors
        self.log_jacobian = sum(factor.log_jacobian for factor, _ in factors)
        self.component_indices = component_indices
        self.build_item_family = build_item_family
        families = [factor for factor, _ in factors]
        self._parameter_bounds = np.cumsum([0, *(family.size for family in families)])
        self._design_bounds = np.cumsum([0, *(family.design.shape[1] for family in families)])
        self.size = int(self._parameter_bounds[-1])
        prior_width = max(family.prior.shape[1] for family in families)
        self.prior = np.vstack(
            [np.broadcast_to(family.prior, (family.size, prior_width)) for family in families]
        )
        self.constant = np.sum([family.constant for family in families], 0)
        designs = [family.design for family in families]
        self.design = as_kernel_csr(sparse.hstack(designs, "csr", float))
        self.is_integer_valued = all(family.is_integer_valued for family in families)
        self.supports_batches = all(family.supports_batches for family in families)
        self.has_conditional = all(family.has_conditional for family in families)
        self.dependent_items = [
            columns[item] for factor, columns in factors for item in factor.dependent_items
        ]

    def rebind(self, matrix: sparse.csr_array) -> Self:
        """Return the same factors and priors on other rows."""
        factors = []
        for factor, columns in self.factors:
            factor_matrix = as_kernel_csr(matrix[:, columns], factor.is_integer_valued)
            factors.append((cast(Factor, factor.rebind(factor_matrix)), columns))
        return type(self)(matrix, factors, self.component_indices, self.build_item_family)

    def with_prior(self, prior: np.ndarray | float) -> Self:
        """Return the same rows with every factor under its default prior; ``prior`` must be 1."""
        assert prior == 1
        factors = [(factor.with_default_prior(), columns) for factor, columns in self.factors]
        return type(self)(self.matrix, factors, self.component_indices, self.build_item_family)

    @property
    def prior_tables(self) -> list[np.ndarray]:
        """The tables of all factors."""
        return [table for factor, _ in self.factors for table in factor.prior_tables]

    def _iter_factors(
        self, parameters: Any, statistics: np.ndarray | None = None
    ) -> Iterator[tuple[Factor, Any, Any]]:
        """Yield each factor with its blocks of ``parameters`` and of ``statistics``.

        ``parameters`` is an array or a PyTensor variable. The blocks of None are None.
        """
        for index, (factor, _) in enumerate(self.factors):
            parameter_rows = slice(*self._parameter_bounds[index : index + 2])
            statistic_rows = slice(*self._design_bounds[index : index + 2])
            block = None if parameters is None else parameters[..., parameter_rows, :]
            factor_statistics = None if statistics is None else statistics[..., statistic_rows, :]
            yield factor, block, factor_statistics

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum of the factors' offsets, and their stacked coefficients."""
        terms = [factor.natural(block) for factor, block, _ in self._iter_factors(parameters)]
        offsets, coefficients = zip(*terms)
        return reduce(np.add, offsets), np.concatenate(coefficients, -2)

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the sum of the factors' log prior densities."""
        return sum(
            factor.log_prior(block, estimate) for factor, block, _ in self._iter_factors(parameters)
        )

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the factors' stacked gradients."""
        gradients = []
        for factor, block, factor_statistics in self._iter_factors(parameters, statistics):
            gradients.append(factor.gradient(block, factor_statistics, sizes))
        return np.concatenate(gradients)

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map each factor's block of ``raw`` to valid parameters."""
        return np.concatenate(
            [factor.normalize_parameters(block) for factor, block, _ in self._iter_factors(raw)], -2
        )

    def project_parameters(self, parameters: np.ndarray) -> np.ndarray:
        """Project each factor's parameters into the bounds of its M-step."""
        return np.concatenate(
            [
                factor.project_parameters(block)
                for factor, block, _ in self._iter_factors(parameters)
            ],
            -2,
        )

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Return the factors' stacked masks of reference categories."""
        return np.concatenate(
            [
                factor.get_reference_mask(block)
                for factor, block, _ in self._iter_factors(parameters)
            ]
        )

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Draw each factor's parameters, given the labels."""
        draws = []
        for factor, block, factor_statistics in self._iter_factors(current, statistics):
            draws.append(factor.draw_conditional(factor_statistics, sizes, block, rng))
        return np.concatenate(draws)

    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw each factor's parameters from its prior."""
        return np.concatenate([factor.draw_prior(k, rng) for factor, _ in self.factors])

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows from each factor, and restore the column order of ``matrix``."""
        matrices = [
            factor.simulate(block, rows, labels, rng)
            for factor, block, _ in self._iter_factors(parameters)
        ]
        order = np.argsort(np.concatenate([columns for _, columns in self.factors]))
        return as_kernel_csr(sparse.hstack(matrices, "csr")[:, order], self.is_integer_valued)

    def _merge_variables(
        self, factor_variables: Sequence[dict[str, Any]], concatenate: Callable[..., Any]
    ) -> dict[str, Any]:
        """Return the factors' named variables in one dictionary, with ``components`` joined."""
        merged = {}
        for variables in factor_variables:
            merged.update(variables)
        tables = [variables["components"] for variables in factor_variables]
        merged["components"] = concatenate(tables, axis=-1)[..., self.component_indices]
        return merged

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named variables of all factors."""
        factor_variables = [
            factor.unpack_parameters(block) for factor, block, _ in self._iter_factors(parameters)
        ]
        return self._merge_variables(factor_variables, np.concatenate)

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        components = variables["components"]
        column_count = self._component_ends[-1]
        all_components = np.empty((*components.shape[:-1], column_count))
        all_components[..., self.component_indices] = components
        # The first level of a binary item is the complement of the second.
        first_levels = np.setdiff1d(np.arange(column_count), self.component_indices)
        all_components[..., first_levels] = 1 - all_components[..., first_levels + 1]
        tables = np.split(all_components, self._component_ends[:-1], -1)
        blocks = [
            factor.pack_parameters(variables | {"components": table})
            for (factor, _), table in zip(self.factors, tables)
        ]
        return np.concatenate(blocks, -2)

    @cached_property
    def _component_ends(self) -> np.ndarray:
        """The end index of each factor's columns among the concatenated components."""
        column_counts = [
            factor.unpack_parameters(block)["components"].shape[1]
            for factor, block, _ in self._iter_factors(np.zeros((self.size, 1)))
        ]
        return np.cumsum(column_counts)

    def pack_variable(self, values: np.ndarray) -> np.ndarray:
        """Return the parameters at the ``values`` (K, size) of ``log_parameters`` in PyMC."""
        return np.ascontiguousarray(values.T)

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor, as a function of ``model["log_parameters"]``."""
        import pytensor.tensor as pt

        parameters = model[self.variable].T
        terms = [
            factor.build_symbolic_part(block) for factor, block, _ in self._iter_factors(parameters)
        ]
        offsets, coefficients = zip(*terms)
        return sum(offsets), pt.concatenate(coefficients)

    @property
    def n_free(self) -> int:
        """The number of free parameters in one cluster."""
        return sum(factor.n_free for factor, _ in self.factors)

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of possible values of each independent part of each factor."""
        return np.concatenate(
            [factor.compute_part_cardinalities(counts) for factor, _ in self.factors]
        )

    def find_constant_parameters(self, counts: np.ndarray) -> np.ndarray:
        """Mark the parameters of the items that have the same value in all rows."""
        return np.concatenate(
            [factor.find_constant_parameters(counts) for factor, _ in self.factors]
        )

    @cached_property
    def items(self) -> Family:
        """The same rows as independent discrete items, with numeric items binned."""
        return self.build_item_family(self.matrix)

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows in which every item is missing."""
        return self.items.find_blank_rows()

    def count_occurrences(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the level indicators of `items`, and the item index of each of their columns."""
        return self.items.count_occurrences()
