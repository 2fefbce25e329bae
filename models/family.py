"""The interface between a family of cluster distributions and inference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from scipy import sparse

from urnmix.models.empirical_prior import PooledPrior

type Estimate = Literal["map", "map-simplex", "ml"]

type BatchFloat = Any  # a float, or an array with one for each entry of a batch

SMALLEST = 1e-100  # the minimum probability that EM assigns, so that every log is finite


def pseudo_count[Prior: (float, np.ndarray)](prior: Prior, estimate: Estimate) -> Prior:
    """Return the exponent that a prior of shape ``prior`` puts on a parameter in EM's objective."""
    if estimate == "map":
        return prior
    if estimate == "map-simplex":
        return prior - 1.0
    return prior * 0.0


def log_gamma_draws(shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the logs of Gamma(shape, 1) draws, which are finite however small ``shape`` is."""
    return np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential(shape.shape) / shape


def build_csr(
    values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int
) -> sparse.csr_array:
    """Assemble a CSR matrix of int32 arrays, the types for which the kernels are compiled."""
    arrays = [np.require(array, np.int32, ["C", "W"]) for array in (values, indices, indptr)]
    return sparse.csr_array(tuple(arrays), shape=(len(indptr) - 1, columns))


def as_kernel_csr(
    matrix: sparse.csr_array, is_integer_valued: bool | None = None
) -> sparse.csr_array:
    """Sort the column indices of ``matrix`` in place, and return it in the kernels' types.

    The values are int32 if ``is_integer_valued``, and otherwise float64. By default they are
    int32 unless ``matrix`` has a floating-point dtype.
    """
    matrix.sort_indices()
    if is_integer_valued is None:
        is_integer_valued = matrix.dtype.kind != "f"
    if is_integer_valued:
        return build_csr(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
    values = np.require(matrix.data, float, ["C", "W"])
    indices = np.require(matrix.indices, np.int32, ["C", "W"])
    indptr = np.require(matrix.indptr, np.int32, ["C", "W"])
    return sparse.csr_array((values, indices, indptr), matrix.shape)


class Family(ABC):
    """The distribution of a row within a cluster, bound to one matrix of rows.

    A family encodes its rows as a sparse ``design`` in which the log-likelihood is linear::

        log p(row i | cluster k) = constant[i] + offset[k] + Σ_c design[i, c] coefficients[c, k]

    Its ``parameters`` are the logs of positive numbers, with shape (size, K). Its
    ``statistics``, with shape (columns, K), are ``design.T @ responsibilities``, and ``sizes``
    are the expected numbers of rows in the clusters.

    A subclass sets ``matrix``, ``design``, ``constant`` and ``size``, and implements the seven
    abstract methods. `to_pymc` also needs `story` and `symbolic_natural`. The rest is optional.

    Attributes
    ----------
    matrix : csr_array (rows, features)
        The observed rows.
    design : csr_array (rows, columns)
        The rows, in the form in which the log-likelihood is linear.
    constant : ndarray (rows,)
        The part of each row's log-likelihood that does not depend on the parameters.
    size : int
        The number of parameters of one cluster.
    prior : ndarray (size, 1 or K)
        A prior table (see priors.py). It determines which clusters are exchangeable.
    variable : str
        The name of the variable in `story` on which the rows depend.
    pooled : PooledPrior, optional
        The source of ``prior``, if it was derived from the pooled frequencies.
    column_keys : ndarray (columns,), optional
        Identifies the columns of ``design``, if they depend on the rows.
    log_jacobian : float
        For one cluster, the constant in `log_prior` that converts a density of the log-odds to one
        of PyMC's coordinates.
    is_integer_valued : bool
        Whether ``matrix`` holds only integers.
    supports_batches : bool
        Whether `natural`, `maximize`, `log_prior`, `normalize_parameters` and
        `project_parameters` accept a leading batch axis, so that EM runs can advance together.
    has_conditional : bool
        Whether the class implements the Gibbs step `draw_conditional`.
    dependent_items : sequence of int
        The columns of ``matrix`` that depend on other columns within a cluster.
    """

    matrix: sparse.csr_array
    design: sparse.csr_array
    constant: np.ndarray
    size: int
    prior: np.ndarray = np.ones((1, 1))
    variable = "components"
    pooled: PooledPrior | None = None
    column_keys: np.ndarray | None = None
    log_jacobian = 0.0
    is_integer_valued = True
    supports_batches = False
    has_conditional = False
    dependent_items: Sequence[int] = ()

    # --- Required: the seven methods that every family implements ---

    @abstractmethod
    def rebind(self, matrix: sparse.csr_array) -> Family:
        """Return the same family and prior for the rows of ``matrix``."""

    @abstractmethod
    def natural(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the natural parameters: ``offset`` (K,) and ``coefficients`` (columns, K)."""

    @abstractmethod
    def maximize(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray | None,
        estimate: Estimate,
    ) -> np.ndarray:
        """Return parameters that maximize EM's lower bound, or improve it over ``current``."""

    @abstractmethod
    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the log prior density: with the Jacobian for "map", not for "map-simplex"."""

    @abstractmethod
    def gradient(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of the "map" objective with respect to ``parameters``."""

    @abstractmethod
    def draw_prior(self, k: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the parameters of ``k`` clusters from the prior."""

    @abstractmethod
    def simulate(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows with the lengths and missing cells of ``matrix[rows]``."""

    # --- PyMC: `to_pymc` needs the first two methods, and the others have defaults ---

    def story(self, rows: np.ndarray, weight_prior: np.ndarray, coords: dict[str, Any]) -> Any:
        """Return the generative PyMC model of a mixture of this family, for the dense ``rows``.

        It has the variables ``weights``, ``components``, ``labels`` and ``observed``. The models
        with covariates, with sequences and with marginalized labels are all derived from it.
        """
        raise NotImplementedError(f"to_pymc needs {type(self).__name__}.story.")

    def symbolic_natural(self, model: Any) -> tuple[Any, Any]:
        """Return `natural` as PyTensor expressions of ``model[variable]``."""
        raise NotImplementedError(f"to_pymc needs {type(self).__name__}.symbolic_natural.")

    def declare_prior(self) -> Any:
        """Declare any hyperprior in the current PyMC model; return the prior table for `story`."""
        if self.pooled is not None and self.pooled.sampled:
            return self.pooled.declare_hyperprior()
        return self.prior

    def declare_summaries(self, values: Any) -> None:
        """Declare in PyMC the variables of `unpack_parameters` other than `variable`."""
        return

    def pack_variable(self, values: np.ndarray) -> np.ndarray:
        """Return the parameters that correspond to ``values`` of the PyMC `variable`."""
        return self.pack_parameters({"components": values})

    # --- Optional: user-specified and pooled priors, which need `with_prior` ---

    def with_prior(self, prior: np.ndarray | float) -> Self:
        """Return the family of the same rows under another prior table."""
        raise NotImplementedError(f"prior= needs {type(self).__name__}.with_prior.")

    def compute_pooled_totals(self, counts: np.ndarray) -> np.ndarray:
        """Return the total count of each word or level, given the ``counts`` of the rows."""
        return counts @ self.matrix

    def compute_concentration_gradient(
        self, parameters: np.ndarray, shape: np.ndarray
    ) -> np.ndarray:
        """Return the change in `gradient` when ``shape`` is added to the prior table."""
        return shape

    def with_pooled(self, pooled: PooledPrior) -> Self:
        """Return the family of the same rows under the prior ``pooled``."""
        family = self.with_prior(pooled.table)
        family.pooled = pooled
        return family

    def with_concentration(self, concentration: float) -> Self:
        """Return the family with another ``concentration`` of its pooled prior."""
        assert self.pooled is not None
        return self.with_pooled(replace(self.pooled, concentration=concentration))

    def learn_pooled_prior(self, counts: np.ndarray) -> Self:
        """Return the family with any pooled prior learned from ``counts`` of the rows.

        A held-out row has a count of 0, and so does not affect the prior.
        """
        if self.pooled is None or not self.pooled.pooling:
            return self
        return self.with_pooled(self.pooled.with_totals(self.compute_pooled_totals(counts)))

    @property
    def samples_concentration(self) -> bool:
        """Whether samplers draw the concentration of the pooled prior."""
        return self.pooled is not None and self.pooled.sampled

    @property
    def prior_tables(self) -> list[np.ndarray]:
        """Every table of hyperparameters. Clusters are exchangeable if their columns are equal."""
        return [self.prior]

    # --- Optional: constraints on the parameters, and their named form ---

    @property
    def n_free(self) -> int:
        """The number of free parameters in one cluster."""
        return self.size

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid parameters."""
        return raw

    def project_parameters(self, parameters: np.ndarray) -> np.ndarray:
        """Project ``parameters`` into any bounds that the M-step enforces."""
        return parameters

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the redundant entries of ``parameters``, which a sampler holds fixed."""
        return np.zeros(parameters.shape, bool)

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Convert parameters (..., size, K) to named variables: ``components`` (..., K, size)."""
        clipped = np.maximum(parameters, -690.0)  # so that the log of a draw stays finite
        return {"components": np.exp(clipped, out=clipped).swapaxes(-1, -2)}

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        return np.log(np.maximum(variables["components"], 1e-300)).swapaxes(-1, -2)

    # --- Optional: faster inference, and fitting on shards ---

    def compute_information(
        self, parameters: np.ndarray, statistics: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, float] | None:
        """Approximate the diagonal and the log determinant of the negative Hessian at a mode.

        They give `compare_k` a Laplace approximation of the marginal likelihood, and help NUTS
        with skewed parameters.
        """
        return None

    def draw_conditional(
        self,
        statistics: np.ndarray,
        sizes: np.ndarray,
        current: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return the next state of a chain that leaves p(parameters | rows, labels) invariant."""
        raise NotImplementedError

    def get_log_rising_terms(self) -> tuple[np.ndarray, np.ndarray, float] | None:
        """Return the starts and counts for `compute_log_rising`, and the rate of a Gamma prior.

        A family whose density consists of only these terms gets a compiled density for NUTS.
        """
        return None

    def get_conjugate_surrogate(self) -> Any:
        """Return a `ConjugateFamily` on the same rows whose partitions initialize EM, or None."""
        return None

    def with_column_keys(self, keys: np.ndarray) -> Family:
        """Return the family with the design columns ``keys``, so that shards' statistics align."""
        return self

    # --- Optional: descriptions of the rows, for diagnostics and summaries ---

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows in which nothing was observed."""
        return np.zeros(self.matrix.shape[0], bool)

    def compute_part_cardinalities(self, counts: np.ndarray) -> np.ndarray:
        """Return the number of possible values of each part of the most complete row.

        The parts are independent within a cluster. Enough of them identify the mixture.
        """
        return np.zeros(0)

    def find_constant_parameters(self, counts: np.ndarray) -> np.ndarray:
        """Mark the parameters of items that are equal in all rows, and so separate no clusters."""
        return np.zeros(self.size, bool)

    def count_occurrences(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return each row's count of each feature of ``components``, and each feature's column."""
        return self.matrix, np.arange(self.matrix.shape[1])

    @property
    def items(self) -> Any:
        """The `ItemFamily` whose levels describe the rows. Defined only for a table of items."""
        return self


def evaluate_constant(value: Any) -> np.ndarray:
    """Return the value of an observed PyMC variable as a NumPy array."""
    return np.asarray(value.eval(mode="FAST_COMPILE"))
