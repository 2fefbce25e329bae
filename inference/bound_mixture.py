"""Bound models whose rows are independent, each with one label."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from urnmix.inference.bound_model import BoundModel, EStepResult, ModelSpec, Sampler
from urnmix.inference.e_step import run_dense_e_step, run_sparse_e_step
from urnmix.inference.lookup_tables import FactoredDesign, build_factored_design
from urnmix.inference.unique_rows import expand_counts, find_unique_rows
from urnmix.kernels.jit_cache import kernel
from urnmix.kernels.simd import WIDTH
from urnmix.models.blocks import multiply_tables
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import Family, as_kernel_csr
from urnmix.models.mixing.base import MixingDistribution
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.model_data import ModelData

# A small model, whose E-step is dense, has at most this many rows × clusters and rows × columns.
_MAX_SMALL_RESPONSIBILITIES = 2200
_MAX_SMALL_DESIGN_ENTRIES = 40_000
# From this many parameters per cluster, a row's contribution to its cluster's parameters keeps it
# in that cluster, so that EM stops at poor local optima.
_MIN_HIGH_DIMENSIONAL_PARAMETERS = 64
_PYTHON_ITERATION_COST = 500_000  # the call overhead of a Gibbs iteration that is not compiled
_PYTHON_SWEEP_COST = 250_000  # likewise, of a sweep of blocked Gibbs sampling
_TYPICAL_SWEEPS_PER_DRAW = 3
_MAX_NUTS_PARAMETERS = 150  # with group effects, NUTS is faster than Gibbs up to this count
_MANY_DUPLICATES = 200  # observations per unique row, above which a collapsed sweep is too slow


def build_mixture(
    k: int,
    mixing: MixingDistribution,
    family: Family,
    data: ModelData,
    keywords: np.ndarray | None = None,
) -> BoundMixture:
    """Return a `ConjugateMixture` if the parts allow one, and otherwise a `BoundMixture`."""
    if (
        isinstance(family, ConjugateFamily)
        and isinstance(mixing, DirichletMixing)
        and data.known_labels is None
        and data.survey_weights is None
    ):
        return ConjugateMixture(k, mixing, family, data, keywords=keywords)
    return BoundMixture(k, mixing, family, data, keywords=keywords)


@dataclass(frozen=True)
class MixtureSpec(ModelSpec):
    """A mixture of independent rows."""

    def bind_data(self, data: ModelData) -> BoundMixture:
        """Bind the model to ``data``, and learn any pooled prior from it."""
        family = self.family.rebind(data.matrix).learn_pooled_prior(data.counts)
        return build_mixture(self.k, self.mixing.bind_data(data), family, data, self.keywords)


@dataclass(frozen=True)
class BoundMixture(BoundModel):
    """A mixture on the unique rows of a matrix."""

    @property
    def spec(self) -> MixtureSpec:
        """The same model without its rows."""
        return MixtureSpec(self.k, self.mixing, self.family, keywords=self.keywords)

    @property
    def design(self) -> sparse.csr_array:
        """The rows, in the form in which their log-likelihood is linear."""
        return self.family.design

    @property
    def factored_design(self) -> FactoredDesign:
        """`design` in the factored form that the E-step kernel takes."""
        family = self.family
        if not (
            isinstance(family, ConjugateFamily)
            and family.has_implicit_first_level
            and self.design is family.design
        ):
            return FactoredDesign.from_csr(self.design)
        if "factored_design" not in family.row_cache:
            family.row_cache["factored_design"] = build_factored_design(
                family.design, family.bounds
            )
        return family.row_cache["factored_design"]

    def compute_natural_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offset and the coefficients of `design`; see `Family`."""
        return self.family.natural(self.split_parameters(parameters)[1])

    def compute_log_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return log p(label), with shape (1, K) or (rows, K), and with known labels enforced."""
        log_probabilities = self.mixing.compute_log_weights(self.split_parameters(parameters)[0])
        if self.data.known_labels is None:
            return log_probabilities
        return log_probabilities + self.label_mask

    def e_step(
        self, parameters: np.ndarray, rows: bool = False, sliced: bool = True
    ) -> EStepResult:
        """Return the expected sufficient statistics; with ``rows``, also the results by row.

        See `run_sparse_e_step` for ``sliced``.
        """
        offset, coefficients = self.compute_natural_parameters(parameters)
        offsets = self.compute_log_weights(parameters) + offset[..., None, :]
        arguments = self.row_weights, offsets, coefficients, rows or self.mixing.varies_by_row
        if self.is_small:
            result = run_dense_e_step(self._dense_design, *arguments)
        else:
            result = run_sparse_e_step(self.factored_design, *arguments, sliced)
        log_likelihood, sizes, statistics, row_log_likelihoods, responsibilities = result
        if rows:
            row_log_likelihoods += self.family.constant
        return EStepResult(
            log_likelihood + self.constant,
            sizes,
            statistics,
            self.compute_label_counts(sizes, responsibilities),
            row_log_likelihoods,
            responsibilities,
        )

    @cached_property
    def is_small(self) -> bool:
        """Whether the E-step is dense, and so needs no compiled code."""
        row_count, column_count = self.design.shape
        return (
            row_count * self.k <= _MAX_SMALL_RESPONSIBILITIES
            and 0 < row_count * column_count <= _MAX_SMALL_DESIGN_ENTRIES
            and not self.is_high_dimensional
        )

    @cached_property
    def _dense_design(self) -> np.ndarray:
        return self.design.toarray().astype(float)

    @cached_property
    def _transposed_design(self) -> np.ndarray | sparse.sparray:
        return (self._dense_design if self.is_small else self.design).T

    @property
    def supports_batches(self) -> bool:
        """Whether the steps of EM accept a leading batch axis on the parameters."""
        parts_support_batches = self.family.supports_batches and self.mixing.supports_batches
        return parts_support_batches and self.group_effects is None

    def compute_label_counts(self, sizes: np.ndarray, responsibilities: np.ndarray) -> np.ndarray:
        """Return the expected label counts, as `MixingDistribution.maximize` takes them."""
        if self.mixing.varies_by_row:
            return self.mixing.aggregate_label_counts(responsibilities * self.row_weights[:, None])
        return sizes[..., None, :]

    def compute_statistics(self, responsibilities: np.ndarray) -> EStepResult:
        """Return the sufficient statistics of ``responsibilities`` (..., rows, K)."""
        if self.data.known_labels is not None:
            responsibilities = np.where(
                self.data.known_labels[:, None] < 0, responsibilities, self.label_mask == 0
            )
        expected_counts = responsibilities * self.row_weights[:, None]
        statistics = np.ascontiguousarray(multiply_tables(self._transposed_design, expected_counts))
        sizes = np.ones(expected_counts.shape[-2]) @ expected_counts
        return EStepResult(
            np.nan, sizes, statistics, self.compute_label_counts(sizes, responsibilities)
        )

    def compute_log_joint(self, parameters: np.ndarray) -> np.ndarray:
        """Return log p(row, label), with shape (rows, K)."""
        return self.compute_log_weights(parameters) + self.compute_log_likelihoods(parameters)

    def compute_log_likelihoods(self, parameters: np.ndarray) -> np.ndarray:
        """Return log p(row | label), with shape (rows, K)."""
        offset, coefficients = self.compute_natural_parameters(parameters)
        return offset + self.family.constant[:, None] + self.design @ coefficients

    def with_data(self, data: ModelData) -> Self:
        """Return the model of other rows, with the same prior and the same parameter layout."""
        family = self.family.rebind(data.matrix)
        return replace(self, mixing=self.mixing.bind_data(data), family=family, data=data)

    def with_matrix(
        self, matrix: sparse.csr_array, source_rows: np.ndarray, counts: np.ndarray
    ) -> Self:
        """Return `with_data` for the rows of ``matrix``, with the columns of ``source_rows``."""
        return self.with_data(self.data.with_matrix(matrix, source_rows, counts))

    def subsample_rows(self, counts: np.ndarray) -> Self:
        """Return the model of the rows with positive ``counts``, with this parameter layout."""
        data = self.data.select_by_count(counts)
        return self.with_data(data).with_training_counts(data.counts)

    def without_group_effects(self) -> BoundMixture:
        """Return the mixture of the same rows without any group effects."""
        return self

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers that apply, the fastest first."""
        if not self.mixing.conjugate or self.data.survey_weights is not None:
            return ("nuts",)
        has_many_duplicates = self.n_observations > _MANY_DUPLICATES * len(self.counts)
        is_conjugate = isinstance(self.family, ConjugateFamily)
        # The Gibbs step of a family without a closed form may draw a variable for each observation.
        has_blocked = (
            self.family.has_conditional
            and self.group_effects is None
            and not (has_many_duplicates and self.family.get_log_rising_terms())
        )
        samplers: tuple[Sampler, ...] = ("nuts", "blocked") if has_blocked else ("nuts",)
        is_large = self.is_high_dimensional or (
            not has_blocked and self.n_free > _MAX_NUTS_PARAMETERS
        )
        if is_large and not has_many_duplicates:
            return ("gibbs", *samplers) if is_conjugate else samplers[::-1]
        return (*samplers, "gibbs") if is_conjugate else samplers

    @property
    def is_compiled(self) -> bool:
        """Whether NUTS has its density as one compiled function."""
        if not isinstance(self.mixing, DirichletMixing) or self.data.known_labels is not None:
            return False
        return isinstance(self.family, ConjugateFamily) or bool(self.family.get_log_rising_terms())

    def estimate_draw_cost(self, sampler: Sampler) -> float:
        """Return the cost of one draw by ``sampler``, in the units of `e_step_cost`."""
        if sampler == "blocked":
            return _TYPICAL_SWEEPS_PER_DRAW * self.estimate_blocked_sweep_cost()
        if sampler != "gibbs":
            return super().estimate_draw_cost(sampler)
        sweep_cost = estimate_sweep_cost(self.family, expand_counts(self.counts), self.k)
        if self.likelihood == "integrated":
            return sweep_cost
        return 3 * sweep_cost + _PYTHON_ITERATION_COST

    def estimate_blocked_sweep_cost(self) -> float:
        """Return the cost of one sweep of blocked Gibbs sampling, in the units of `e_step_cost`."""
        return 3 * self.estimate_gradient_cost() + _PYTHON_SWEEP_COST

    def with_training_counts(self, counts: np.ndarray) -> Self:
        """Return `with_counts`, with any pooled prior learned from those counts alone."""
        family = self.family.learn_pooled_prior(counts)
        return replace(self, data=self.data.with_counts(counts), family=family)

    @cached_property
    def informative_counts(self) -> np.ndarray:
        """``counts``, with 0 for a row in which nothing was observed."""
        return self.counts * ~self.family.find_blank_rows()

    @property
    def rows(self) -> Self:
        """The mixture of the family's rows: this model. `BoundHMM` has the same property."""
        return self

    @cached_property
    def is_high_dimensional(self) -> bool:
        """Whether rows are so long that the search must work on partitions, not on parameters."""
        return (
            self.family.n_free >= _MIN_HIGH_DIMENSIONAL_PARAMETERS
            and self.family.get_conjugate_surrogate() is not None
        )

    def simulate_rows(
        self,
        parameters: np.ndarray,
        rows: np.ndarray,
        rng: np.random.Generator,
        labels: np.ndarray | None = None,
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """Return a simulated row and its label for each index in ``rows``.

        If ``labels`` is None, they are drawn from the mixing distribution.
        """
        if labels is None:
            log_probabilities = self.compute_log_weights(parameters)
            if self.data.known_labels is not None:
                log_totals = np.logaddexp.reduce(log_probabilities, 1)[:, None]
                log_probabilities = log_probabilities - log_totals
            weight_indices = rows if len(log_probabilities) > 1 else np.zeros_like(rows)
            labels = draw_labels(np.exp(log_probabilities), weight_indices, rng)
        return self.draw_rows(parameters, rows, labels, rng), labels

    def draw_rows(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows given ``labels``, with the lengths and missing cells of ``rows``."""
        return self.family.simulate(self.split_parameters(parameters)[1], rows, labels, rng)

    def simulate_replicate(
        self,
        parameters: np.ndarray,
        rows: np.ndarray,
        rng: np.random.Generator,
        labels: np.ndarray | None = None,
    ) -> tuple[Self, np.ndarray]:
        """Return the model on simulated data, and the new unique row of each of ``rows``."""
        return self.bind_rows(self.simulate_rows(parameters, rows, rng, labels)[0], rows)

    def bind_rows(self, matrix: sparse.csr_array, rows: np.ndarray) -> tuple[Self, np.ndarray]:
        """Return the model on the unique rows of ``matrix``, and the unique row of each row.

        Row i of ``matrix`` takes the optional columns of this model's row ``rows[i]``.
        """
        matrix.sum_duplicates()
        key_columns = [column[rows] for column in self.data.columns.values()]
        index, first_rows = find_unique_rows(matrix, key_columns)
        matrix = as_kernel_csr(matrix[first_rows], self.family.is_integer_valued)
        return self.with_matrix(matrix, rows[first_rows], np.bincount(index)), index


@dataclass(frozen=True)
class ConjugateMixture(BoundMixture):
    """A mixture whose parameters can all be marginalized, given the labels."""

    mixing: DirichletMixing
    family: ConjugateFamily

    likelihood = "integrated"

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers of any mixture, followed by parallel tempering."""
        return *super().samplers, "tempered"

    def estimate_blocked_sweep_cost(self) -> float:
        """Return the cost of one compiled sweep of blocked Gibbs sampling."""
        # A label takes about 10 units and a binomial draw 100, and a parameter takes 60.
        label_cost = np.minimum(10 * self.counts, 100 * (self.k - 1)).sum()
        return 2 * self.e_step_cost + label_cost + 60 * self.size * self.k

    def with_exchangeability(self, classes: np.ndarray) -> BoundModel:
        """Return a `BoundMixture` with ``classes``, since a user's prior need not be conjugate."""
        mixture = BoundMixture(self.k, self.mixing, self.family, self.data)
        return mixture.with_exchangeability(classes)


def estimate_sweep_cost(family: Family, row_indices: np.ndarray, k: int) -> int:
    """Return the cost of a collapsed sweep of ``row_indices``, as in `BoundModel.e_step_cost`."""
    design = family.design
    # A large count costs several times as much as a single token.
    mean_count = np.minimum(design.data[:100_000], 24).sum() / min(design.nnz + 1, 100_000)
    entry_cost = max(mean_count / 3, 1)
    weighted_entry_count = int(np.diff(design.indptr)[row_indices].sum() * entry_cost)
    return (4 * weighted_entry_count + 60 * len(row_indices)) * math.ceil(k / WIDTH)


def draw_labels(
    probabilities: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw one label from each of ``probabilities[rows]``."""
    return _invert_cdf(probabilities, rows.astype(np.int64, copy=False), rng.random(len(rows)))


@kernel
def _invert_cdf(probabilities: np.ndarray, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    labels = np.zeros(len(rows), np.int32)
    for position in range(len(rows)):
        remainder = uniforms[position]
        for cluster in range(probabilities.shape[1] - 1):
            remainder -= probabilities[rows[position], cluster]
            labels[position] += remainder >= 0
    return labels
