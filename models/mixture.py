"""The composition of a mixing distribution and a family, and the layout of its parameters."""

from dataclasses import dataclass, field

import numpy as np

from urnmix.models.families.group_effects import GroupEffects
from urnmix.models.family import BatchFloat, Estimate, Family
from urnmix.models.mixing.base import MixingDistribution


@dataclass(frozen=True)
class Mixture:
    """K clusters: a mixing distribution for the labels, and a family for the rows.

    One array of shape (size, K) holds all parameters, those of the mixing distribution above
    those of the family, so that permuting its columns relabels the clusters.

    Attributes
    ----------
    keywords : ndarray (features, K), optional
        Marks the words that seed each cluster in the search. They are in the family's prior too.
    group_effects : GroupEffects, optional
        Group-specific factors on the family's features.
    """

    k: int
    mixing: MixingDistribution
    family: Family
    keywords: np.ndarray | None = field(default=None, kw_only=True)
    group_effects: GroupEffects | None = field(default=None, kw_only=True)

    @property
    def size(self) -> int:
        """The number of rows of the parameter array."""
        return self.mixing.size + self.family.size

    @property
    def n_free(self) -> int:
        """The number of free parameters."""
        return (self.k - 1) * self.mixing.n_free + self.k * self.family.n_free

    def permute_clusters(self, parameters: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Give cluster k the parameters of cluster ``order[k]``."""
        return self.mixing.permute_clusters(parameters, order)

    def split_parameters(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the mixing distribution's parameters and of the family's."""
        start = self.mixing.size
        return parameters[..., :start, :], parameters[..., start : start + self.family.size, :]

    def log_prior(self, parameters: np.ndarray, estimate: Estimate) -> BatchFloat:
        """Return the log prior density in the objective of ``estimate``."""
        if estimate == "ml":
            return 0.0
        mixing_part, family_part = self.split_parameters(parameters)
        log_density = self.mixing.log_prior(mixing_part, estimate)
        return log_density + self.family.log_prior(family_part, estimate)

    def normalize_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid parameters."""
        mixing_part, family_part = self.split_parameters(raw)
        parts = (
            self.mixing.normalize_parameters(mixing_part),
            self.family.normalize_parameters(family_part),
        )
        return np.concatenate(parts, -2)

    def project_parameters(self, raw: np.ndarray) -> np.ndarray:
        """Map any real array to valid parameters within the bounds of the M-step."""
        parameters = self.normalize_parameters(raw)
        family_part = self.split_parameters(parameters)[1]
        projected = self.family.project_parameters(family_part)
        if projected is not family_part:
            family_part[:] = projected
        return parameters

    def get_reference_mask(self, parameters: np.ndarray) -> np.ndarray:
        """Mark the reference categories, whose parameters a sampler holds fixed."""
        mixing_part, family_part = self.split_parameters(parameters)
        mixing_mask = self.mixing.get_reference_mask(mixing_part)
        return np.concatenate((mixing_mask, self.family.get_reference_mask(family_part)))

    def draw_prior(self, rng: np.random.Generator) -> np.ndarray:
        """Draw parameters from the prior."""
        parts = self.mixing.draw_prior(self.k, rng), self.family.draw_prior(self.k, rng)
        return np.concatenate(parts)

    def get_mixing_weights(self, parameters: np.ndarray) -> np.ndarray:
        """Return each cluster's proportion of the population, with shape (..., K)."""
        return self.mixing.unpack_parameters(self.split_parameters(parameters)[0])["weights"]

    def unpack_parameters(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named variables, on the scale on which users see them."""
        mixing_part, family_part = self.split_parameters(parameters)
        variables = self.mixing.unpack_parameters(mixing_part)
        return variables | self.family.unpack_parameters(family_part)

    def pack_parameters(self, variables: dict[str, np.ndarray]) -> np.ndarray:
        """Invert `unpack_parameters`."""
        parts = self.mixing.pack_parameters(variables), self.family.pack_parameters(variables)
        return np.ascontiguousarray(np.concatenate(parts, axis=-2))
