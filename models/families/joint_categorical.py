"""Sets of items that are dependent within a cluster, as a factor of a product family.

Each set has one Dirichlet prior over all combinations of its items' levels. If a row has missing
values in a set, its probability is the sum over the combinations that are compatible with it.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.linalg import block_diag

from urnmix.models.blocks import multiply_tables
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.families.factor import Factor
from urnmix.models.family import Estimate, pseudo_count

_SCALING_SWEEPS = 100


class JointCategorical(ConjugateFamily, Factor):
    """Dependent items. The parameters are the log probabilities of each set's combinations.

    Parameters
    ----------
    set_shapes : list of list of int
        For each set, the number of levels of each of its items, in the order of the columns.
    concentration : float or ndarray (combinations, 1 or K)
        The Dirichlet prior.
    """

    def declare_part(self, k: int) -> tuple[Any, dict[str, Any]]:
        """Declare the prior. Return the log probabilities (size, K) and the named variables."""
        import pymc as pm

        set_probabilities = [
            pm.Dirichlet(f"joint_{index}", prior.T, shape=(k, len(prior)))
            for index, prior in enumerate(np.split(self.prior, self.bounds[1:-1]))
        ]
        joint = pm.math.concatenate(set_probabilities, axis=1)
        return joint.log().T, {"components": joint @ self._level_indicators, "joint": joint}

    def declare_part_likelihood(
        self, variables: dict[str, Any], labels: Any, rows: np.ndarray
    ) -> None:
        """Declare each item as observed, conditional on the preceding items of its set."""
        import pymc as pm

        for index, (shape, columns) in enumerate(zip(self.set_shapes, self._set_columns)):
            joint = variables["joint"][labels, self.bounds[index] : self.bounds[index + 1]]
            for column, codes in zip(columns, _enumerate_combinations(shape)):
                values = rows[:, column].astype(int)
                is_observed = rows[:, column] >= 0
                marginal = joint[is_observed] @ np.eye(codes.max() + 1)[codes]
                conditional = marginal / marginal.sum(1, keepdims=True)
                name = f"observed_dependent_{column}"
                pm.Categorical(name, p=conditional, observed=values[is_observed])
                joint = joint * ((codes == values[:, None]) | ~is_observed[:, None])

    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return the M-step update, which treats each set as one categorical item.

        A row with missing values is first divided among its compatible combinations, in proportion
        to their ``current`` probabilities.
        """
        parameters = np.zeros_like(statistics[..., : self.size, :]) if current is None else current
        counts = self._compute_expected_counts(parameters, statistics)
        return self.compute_log_proportions(counts, pseudo_count(self.prior, estimate))

    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a zero offset and the log probability of each response pattern of each set."""
        pattern_probabilities = multiply_tables(self._compatibility, np.exp(parameters))
        return np.zeros_like(parameters[..., 0, :]), np.log(pattern_probabilities + 1e-300)

    def build_symbolic_part(self, log_probabilities: Any) -> tuple[Any, Any]:
        """Return `natural` in PyTensor."""
        import pytensor.tensor as pt

        return 0.0, pt.dot(self._compatibility.toarray(), log_probabilities.exp()).log()

    def __init__(
        self, matrix: sparse.csr_array, set_shapes: list[list[int]], concentration: ArrayLike
    ) -> None:
        self.set_shapes = set_shapes
        column_bounds = np.cumsum([0, *map(len, set_shapes)])
        self._set_columns = [np.arange(start, end) for start, end in pairwise(column_bounds)]
        # The design has a column for each response pattern of a set, in which code 0 is missing.
        # This matrix (patterns, combinations) marks the combinations that match each pattern.
        self._compatibility = sparse.block_diag(
            [_build_compatibility_matrix(shape) for shape in set_shapes], "csr"
        )
        self._transposed_compatibility = self._compatibility.T
        # This matrix (combinations, levels) maps joint probabilities to marginal probabilities.
        self._level_indicators = block_diag(*map(_build_level_indicators, set_shapes))
        combination_counts = np.array([np.prod(shape) for shape in set_shapes])
        super().__init__(matrix, combination_counts, concentration)

    def _set_rows(self, matrix: sparse.csr_array) -> None:
        super()._set_rows(matrix)
        codes = matrix.toarray() + 1
        row_count = len(codes)
        blocks = []
        for shape, columns in zip(self.set_shapes, self._set_columns):
            pattern_shape = np.add(shape, 1)
            pattern_indices = np.ravel_multi_index(tuple(codes[:, columns].T), pattern_shape)
            # Pattern 0 has every item missing, so it contributes nothing.
            arrays = (pattern_indices > 0).astype(float), pattern_indices, np.arange(row_count + 1)
            blocks.append(sparse.csr_array(arrays, (row_count, pattern_shape.prod())))
        self.design = sparse.hstack(blocks, "csr")
        self.constant = np.zeros(row_count)

    def _compute_expected_counts(
        self, parameters: np.ndarray, statistics: np.ndarray
    ) -> np.ndarray:
        """Return the expected count of each combination, given the counts of the patterns."""
        probabilities = np.exp(parameters)
        pattern_probabilities = multiply_tables(self._compatibility, probabilities) + 1e-300
        ratios = statistics / pattern_probabilities
        return probabilities * multiply_tables(self._transposed_compatibility, ratios)

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Complete the missing values under ``current``, and draw from the Dirichlet posterior."""
        pattern_indices, clusters = np.nonzero(statistics)
        probabilities = self._compatibility[pattern_indices].toarray() * np.exp(current.T)[clusters]
        probabilities += 1e-300
        completions = rng.multinomial(
            np.rint(statistics[pattern_indices, clusters]).astype(np.int64),
            probabilities / probabilities.sum(1, keepdims=True),
        )
        return self.draw_posterior(completions.T @ np.eye(len(sizes))[clusters], rng)

    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the log posterior with respect to the logits."""
        counts = self._compute_expected_counts(parameters, statistics)
        return self.blocks.compute_residuals(counts + self.prior, parameters)

    @property
    def dependent_items(self) -> range:  # type: ignore[override]
        """The indices of all columns, since each belongs to a set."""
        return range(self.matrix.shape[1])

    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the missing cells of ``matrix[rows]``."""
        item_codes: list[np.ndarray] = []
        for shape, joint in zip(self.set_shapes, np.split(np.exp(parameters), self.bounds[1:-1])):
            # Cluster k's CDF is shifted to [k, k + 1], so that one search serves all clusters.
            cdfs = (np.cumsum(joint, 0) / joint.sum(0) + np.arange(joint.shape[1])).T.ravel()
            indices = np.searchsorted(cdfs, labels + rng.random(len(labels)), "right")
            item_codes += np.unravel_index(indices % len(joint), shape)
        is_missing = self.matrix[rows].toarray() < 0
        return sparse.csr_array(np.where(is_missing, -1, np.transpose(item_codes)))

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the probabilities of the combinations, ``joint``, and of the items' levels."""
        joint = super().unpack_parameters(parameters)["components"]
        return {"components": joint @ self._level_indicators, "joint": joint}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`. ``joint`` is first raked to the margins ``components``."""
        joint = variables["joint"]
        margins = variables["components"]
        if not np.allclose(joint @ self._level_indicators, margins, atol=1e-9):
            joint = self._match_margins(joint, margins)
        return super().pack_parameters({"components": joint})

    def _match_margins(self, joint: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return ``joint`` with these margins and the same odds ratios, by iterative scaling."""
        item_ends = np.cumsum([level_count for shape in self.set_shapes for level_count in shape])
        item_levels = np.split(np.arange(item_ends[-1]), item_ends[:-1])
        for _ in range(_SCALING_SWEEPS):
            for levels in item_levels:
                indicators = self._level_indicators[:, levels]
                ratios = margins[..., levels] / (joint @ indicators + 1e-300)
                joint = joint * (1 + (ratios - 1) @ indicators.T)
        return joint

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of combinations of each set."""
        return np.diff(self.bounds)


def _enumerate_combinations(shape: list[int]) -> np.ndarray:
    """Return each item's level code in each combination, with shape (items, combinations)."""
    return np.indices(shape).reshape(len(shape), -1)


def _build_compatibility_matrix(shape: list[int]) -> sparse.csr_array:
    compatibility = sparse.csr_array(np.ones((1, 1)))
    for level_count in shape:
        # A missing value matches every level, and an observed value matches one.
        item_compatibility = np.vstack([np.ones(level_count), np.eye(level_count)])
        compatibility = sparse.kron(compatibility, item_compatibility, "csr")
    return compatibility


def _build_level_indicators(shape: list[int]) -> np.ndarray:
    item_codes = _enumerate_combinations(shape)
    return np.hstack([np.eye(level_count)[codes] for level_count, codes in zip(shape, item_codes)])
