"""The two interfaces through which every algorithm uses a model.

A `ModelSpec` is a model without rows, and a `BoundModel` is a model with them. EM, NUTS and
resampling use nothing else. A kind of bound model that needs an algorithm of its own registers it
with `functools.singledispatch`.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from urnmix.inference.concentration_grid import ConcentrationGrid, marginalize_concentration
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.kernels.simd import WIDTH
from urnmix.models.family import BatchFloat, Estimate
from urnmix.models.mixture import Mixture
from urnmix.models.model_data import ModelData
from urnmix.models.priors import compute_exchangeability_classes

type Sampler = Literal["auto", "nuts", "blocked", "gibbs", "tempered"]

_PYTHON_GRADIENT_COST = 100_000  # the call overhead of a gradient that is not compiled


class EStepResult(NamedTuple):
    """The log-likelihood and the expected sufficient statistics at one value of the parameters.

    For a batch of parameters, every field has a leading batch axis.
    """

    log_likelihood: BatchFloat
    sizes: np.ndarray  # (K,)
    statistics: np.ndarray  # (columns, K)
    label_counts: np.ndarray  # as `MixingDistribution.maximize` takes them
    row_log_likelihoods: np.ndarray = np.empty(0)  # (rows,); with ``rows=True``
    responsibilities: np.ndarray = np.empty(0)  # (rows, K); with ``rows=True``
    step_responsibilities: np.ndarray | None = None  # (steps, K); likewise, for sequences

    def compute_labels(self) -> np.ndarray:
        """Return the most probable cluster of each step if rows are sequences, else of each row."""
        if self.step_responsibilities is None:
            return self.responsibilities.argmax(1)
        return self.step_responsibilities.argmax(1)


@dataclass(frozen=True)
class ModelSpec(Mixture, ABC):
    """A mixing distribution, a family and their priors, which can be bound to any rows."""

    @abstractmethod
    def bind_data(self, data: ModelData) -> BoundModel:
        """Bind the model to ``data``, and learn from it alone all structure that depends on rows.

        That is the shape of a pooled prior and the selection of group-specific features. Folds
        and refits are bound in this way, so that held-out rows affect neither.
        """


@dataclass(frozen=True)
class BoundModel(Mixture, ABC):
    """A model with its rows. A subclass supplies the E-step, and the rest follows from it."""

    data: ModelData

    likelihood: ClassVar[str] = "conditional"  # "integrated" if LOO marginalizes the parameters
    validation: ClassVar[str] = "cross-validation"  # how held-out data is scored without LOO

    @property
    @abstractmethod
    def spec(self) -> ModelSpec:
        """The same model without its rows."""

    @abstractmethod
    def e_step(self, parameters: np.ndarray, rows: bool = False) -> EStepResult:
        """Return the expected sufficient statistics; with ``rows``, also the results by row."""

    @property
    def counts(self) -> np.ndarray:
        """The number of observations of each row."""
        return self.data.counts

    @property
    def row_weights(self) -> np.ndarray:
        """The power of each row in the likelihood."""
        return self.data.row_weights

    @cached_property
    def n_observations(self) -> int:
        """The total of `counts`."""
        return round(self.counts.sum())

    @cached_property
    def constant(self) -> float:
        """The part of the log-likelihood that does not depend on the parameters."""
        return float((self.row_weights * self.family.constant).sum())

    @cached_property
    def label_mask(self) -> np.ndarray | float:
        """Log factors (rows, K) that exclude all but a row's known label; 0 without labels."""
        return self.data.compute_label_mask(self.k)

    @cached_property
    def exchangeability_classes(self) -> np.ndarray:
        """An integer for each cluster. Clusters with equal integers may swap labels."""
        tables = [self.mixing.prior, *self.family.prior_tables]
        if self.data.known_labels is not None:
            clusters = np.arange(self.k)
            tables.append((np.isin(clusters, self.data.known_labels) * (clusters + 1))[None])
        return compute_exchangeability_classes(self.k, *tables)

    @property
    def sampling_design(self) -> SamplingDesign:
        """The sampling units and strata of the rows."""
        return SamplingDesign(self.data.sampling_unit_index, self.data.stratum_index)

    def find_blank_rows(self) -> np.ndarray:
        """Mark the rows in which nothing was observed."""
        return self.family.find_blank_rows()

    def m_step(
        self, expected: EStepResult, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Return parameters that maximize EM's lower bound, or improve it over ``current``."""
        mixing_part, family_part = (
            (None, None) if current is None else self.split_parameters(current)
        )
        mixing_part = self.mixing.maximize(expected.label_counts, mixing_part, estimate)
        family_part = self.family.maximize(
            expected.statistics, expected.sizes, family_part, estimate
        )
        return np.concatenate((mixing_part, family_part), -2)

    def compute_log_density(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log posterior on the log-odds scale, and its gradient by Fisher's identity.

        Any sampled hyperparameters of the mixing distribution or the family are marginalized.
        """
        expected = self.e_step(parameters)
        mixing_part, family_part = self.split_parameters(parameters)
        gradient = self._compute_gradient(parameters, expected)
        mixing_gradient, family_gradient = self.split_parameters(gradient)  # views

        correction, gradient_correction = self.mixing.marginalize_hyperparameters(mixing_part)
        mixing_gradient += gradient_correction
        pooled = self.family.pooled
        if pooled is not None and pooled.sampled:
            statistic = float((pooled.shape * family_part).sum())
            family_correction, mean_shift = marginalize_concentration(
                statistic, *self.concentration_grid
            )
            correction += family_correction
            family_gradient += mean_shift * self.family.compute_concentration_gradient(
                family_part, pooled.shape
            )
        return correction + expected.log_likelihood + self.log_prior(parameters, "map"), gradient

    def _compute_gradient(self, parameters: np.ndarray, expected: EStepResult) -> np.ndarray:
        """Return the gradient of the "map" objective, at fixed hyperparameters."""
        mixing_part, family_part = self.split_parameters(parameters)
        family_gradient = self.family.gradient(family_part, expected.statistics, expected.sizes)
        mixing_gradient = self.mixing.gradient(mixing_part, expected.label_counts)
        return np.concatenate((mixing_gradient, family_gradient))

    def compute_information(
        self, parameters: np.ndarray, expected: EStepResult
    ) -> tuple[np.ndarray, float] | None:
        """Return `Family.compute_information` at the mode ``parameters``, given its E-step."""
        family_part = self.split_parameters(parameters)[1]
        return self.family.compute_information(family_part, expected.statistics, expected.sizes)

    @cached_property
    def concentration_grid(self) -> ConcentrationGrid:
        """The grid on which the concentration of the pooled prior is marginalized."""
        return ConcentrationGrid.from_family(self.family, self.k)

    def order_by_weight(self, weights: np.ndarray) -> np.ndarray:
        """Return the order of clusters by decreasing weight within each exchangeability class."""
        classes = self.exchangeability_classes
        order = np.empty(self.k, int)
        order[np.argsort(classes, kind="stable")] = np.lexsort((-weights, classes))
        return order

    def with_structure_of(self, training_model: BoundModel) -> BoundModel:
        """Return the model of these rows that takes the parameters of ``training_model``."""
        return self

    def with_counts(self, counts: np.ndarray) -> Self:
        """Return the model with other counts of the same rows, under the same prior."""
        return replace(self, data=self.data.with_counts(counts))

    def subsample_rows(self, counts: np.ndarray) -> Self:
        """Return the model with other ``counts``. A subclass may drop the rows whose count is 0."""
        return self.with_training_counts(counts)

    def with_training_counts(self, counts: np.ndarray) -> Self:
        """Return `with_counts`, with any pooled prior learned from those counts alone."""
        return self.with_counts(counts)

    def with_exchangeability(self, classes: np.ndarray) -> BoundModel:
        """Return the model for a user's prior, whose `exchangeability_classes` are ``classes``."""
        bound_model = copy.copy(self)
        vars(bound_model)["exchangeability_classes"] = classes
        return bound_model

    @cached_property
    def e_step_cost(self) -> int:
        """The cost of one E-step, in SIMD vector operations (about a nanosecond each)."""
        design = self.family.design
        return (design.nnz + 12 * design.shape[0]) * math.ceil(self.k / WIDTH)

    def estimate_draw_cost(self, sampler: Sampler) -> float:
        """Return the cost of one draw by ``sampler``, in the units of `e_step_cost`."""
        if sampler == "gibbs":
            return 2 * self.e_step_cost
        return 10 * self.n_free**0.25 * self.estimate_gradient_cost()

    def estimate_gradient_cost(self) -> float:
        """Return the cost of one gradient of NUTS, in the units of `e_step_cost`."""
        column_cost = 80 * self.family.design.shape[1] * math.ceil(self.k / WIDTH)
        call_cost = 0 if self.is_compiled else _PYTHON_GRADIENT_COST
        return 2 * self.e_step_cost + column_cost + call_cost

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers that apply, the fastest first."""
        return ("nuts",)

    @property
    def supports_batches(self) -> bool:
        """Whether the steps of EM accept a leading batch axis on the parameters."""
        return False

    @property
    def is_compiled(self) -> bool:
        """Whether NUTS has its density as one compiled function."""
        return False

    @property
    def is_high_dimensional(self) -> bool:
        """Whether rows are so long that the search must work on partitions, not on parameters."""
        return False
