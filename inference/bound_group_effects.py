"""A mixture with group-specific factors on some features, as ``wording=`` requests."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from urnmix.inference.bound_mixture import BoundMixture, MixtureSpec
from urnmix.inference.bound_model import BoundModel, EStepResult
from urnmix.models.families.group_effects import GroupEffects
from urnmix.models.family import Estimate
from urnmix.models.model_data import ModelData


@dataclass(frozen=True)
class GroupEffectsSpec(MixtureSpec):
    """A mixture in which each group has separate factors on some of the features."""

    group_effects: GroupEffects = field(kw_only=True)

    def bind_data(self, data: ModelData) -> BoundMixture:
        """Bind the model to ``data``, and select the group-specific features on it."""
        return add_group_effects(super().bind_data(data), self.group_effects.select_features(data))


def add_group_effects(mixture: BoundMixture, group_effects: GroupEffects) -> BoundMixture:
    """Return ``mixture`` with the group effects, or unchanged if they have no feature."""
    if not group_effects.size:
        return mixture
    parts = mixture.k, mixture.mixing, mixture.family, mixture.data
    return GroupEffectsMixture(*parts, keywords=mixture.keywords, group_effects=group_effects)


@dataclass(frozen=True)
class GroupEffectsMixture(BoundMixture):
    """A bound mixture with group effects.

    The log factors belong to no cluster. They fill the last rows of the parameter array in
    row-major order, followed by padding.
    """

    group_effects: GroupEffects = field(kw_only=True)

    @property
    def spec(self) -> GroupEffectsSpec:
        """The same model without its rows."""
        parts = self.k, self.mixing, self.family
        return GroupEffectsSpec(*parts, keywords=self.keywords, group_effects=self.group_effects)

    def with_structure_of(self, training_model: BoundModel) -> BoundModel:
        """Return the model of these rows with the features that ``training_model`` selected."""
        if training_model.group_effects is None:
            return self.without_group_effects()
        return replace(self, group_effects=training_model.group_effects.with_data(self.data))

    @property
    def size(self) -> int:
        """The number of rows of the parameter array, including those of the log factors."""
        return super().size + math.ceil(self.group_effects.size / self.k)

    @property
    def n_free(self) -> int:
        """The number of free parameters, including the factors."""
        return super().n_free + self.group_effects.size

    @property
    def design(self) -> sparse.csr_array:
        """The design of the group effects, which replaces that of the family."""
        return self.group_effects.design

    def get_log_factors(self, parameters: np.ndarray) -> np.ndarray:
        """Return the log factors log ρ, with shape (..., group-specific features)."""
        factor_rows = parameters[..., super().size :, :]
        return factor_rows.reshape(*factor_rows.shape[:-2], -1)[..., : self.group_effects.size]

    def with_log_factors(
        self, parameters: np.ndarray, log_factors: np.ndarray, fill_value: float = 0
    ) -> np.ndarray:
        """Append ``log_factors`` to the mixture's ``parameters``, padded with ``fill_value``."""
        batch_shape = log_factors.shape[:-1]
        padded_length = (self.size - super().size) * self.k
        padded = np.full((*batch_shape, padded_length), fill_value, log_factors.dtype)
        padded[..., : self.group_effects.size] = log_factors
        factor_rows = padded.reshape(*batch_shape, -1, self.k)
        return np.concatenate([parameters[..., : super().size, :], factor_rows], -2)

    def _get_feature_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the family's parameters and the log factors, as `GroupEffects` takes them."""
        return self.split_parameters(parameters)[1], self.get_log_factors(parameters)

    def compute_natural_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a zero offset, and the coefficients of `design`."""
        family_part, log_factors = self._get_feature_parameters(parameters)
        return np.zeros(self.k), self.group_effects.compute_coefficients(family_part, log_factors)

    def m_step(
        self, expected: EStepResult, current: np.ndarray | None, estimate: Estimate
    ) -> np.ndarray:
        """Return parameters that improve EM's lower bound over ``current``, or a uniform start."""
        if current is None:
            mixing_part = None
            step_count = self.group_effects.initial_step_count
            uniform_clusters = self.family.normalize_parameters(
                np.zeros((self.family.size, self.k))
            )
            feature_parameters = uniform_clusters, np.zeros(self.group_effects.size)
        else:
            mixing_part = self.split_parameters(current)[0]
            step_count = 1
            feature_parameters = self._get_feature_parameters(current)
        for _ in range(step_count):
            feature_parameters = self.group_effects.maximize_bound(
                self.family, expected.statistics, feature_parameters, estimate
            )
        family_part, log_factors = feature_parameters
        mixing_part = self.mixing.maximize(expected.label_counts, mixing_part, estimate)
        return self.with_log_factors(np.concatenate([mixing_part, family_part]), log_factors)

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> float:
        """Return the log prior density of the mixture's parameters and the factors."""
        factor_log_prior = self.group_effects.log_prior(self.get_log_factors(parameters), estimate)
        return super().log_prior(parameters, estimate) + factor_log_prior

    def _compute_gradient(self, parameters: np.ndarray, expected: EStepResult) -> np.ndarray:
        likelihood_gradient, factor_gradient = self.group_effects.compute_gradient(
            expected.statistics, self._get_feature_parameters(parameters)
        )
        # With zero statistics, the family contributes only the gradient of its prior.
        prior_only = expected._replace(statistics=self._zero_statistics, sizes=np.zeros(self.k))
        mixture_gradient = super()._compute_gradient(parameters, prior_only)
        gradient = self.with_log_factors(mixture_gradient, factor_gradient)
        self.split_parameters(gradient)[1][:] += likelihood_gradient
        return gradient

    @cached_property
    def _zero_statistics(self) -> np.ndarray:
        return np.zeros((self.family.design.shape[1], self.k))

    def compute_information(
        self, parameters: np.ndarray, expected: EStepResult
    ) -> tuple[np.ndarray, float] | None:
        """Return the group effects' counterpart of `Family.compute_information` at a mode."""
        return self.group_effects.compute_information(
            self.family, expected.statistics, self._get_feature_parameters(parameters)
        )

    def permute_clusters(self, parameters: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Give cluster k the parameters of cluster ``order[k]``, and keep the factors."""
        permuted = super().permute_clusters(parameters, order)
        return self.with_log_factors(permuted, self.get_log_factors(parameters))

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid parameters. The log factors are unconstrained."""
        return self.with_log_factors(super().normalize_parameters(raw), self.get_log_factors(raw))

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the reference categories and the padding, which a sampler holds fixed."""
        factor_mask = np.zeros(self.group_effects.size, bool)
        return self.with_log_factors(
            super().get_reference_mask(parameters), factor_mask, fill_value=1
        )

    def draw_prior(self, rng: np.random.Generator) -> np.ndarray:
        """Draw the mixture's parameters and the log factors from the prior."""
        return self.with_log_factors(super().draw_prior(rng), self.group_effects.draw_prior(rng))

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named variables, with the factors as ``wording``."""
        return super().unpack_parameters(parameters) | {
            "wording": np.exp(self.get_log_factors(parameters))
        }

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        return self.with_log_factors(
            super().pack_parameters(variables), np.log(variables["wording"])
        )

    def draw_rows(
        self, parameters: np.ndarray, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        """Draw new rows given ``labels``, with the lengths and groups of ``rows``."""
        feature_parameters = self._get_feature_parameters(parameters)
        return self.group_effects.simulate(self.family, feature_parameters, rows, labels, rng)

    def with_data(self, data: ModelData) -> Self:
        """Return the model of other rows, with the same group-specific features."""
        return replace(super().with_data(data), group_effects=self.group_effects.with_data(data))

    def without_group_effects(self) -> BoundMixture:
        """Return the mixture of the same rows without the group effects."""
        return BoundMixture(self.k, self.mixing, self.family, self.data)
