"""The base of mixtures and hidden Markov models: a family for the clusters, and its prior."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from urnmix.errors import InvalidArgumentError, validate_integer, validate_number
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.em.empirical_bayes import estimate_pooled_prior
from urnmix.models.empirical_prior import (
    COUNT_POOLING_EXPONENT,
    ITEM_POOLING_EXPONENT,
    PooledPrior,
    compute_hyperprior_limits,
)
from urnmix.models.family import Family
from urnmix.preprocessing.encoders import ENCODERS, FeatureEncoder
from urnmix.specifications.model import GenerativeModel
from urnmix.specifications.model_frame import LearnedState, ModelFrame
from urnmix.specifications.user_priors import validate_weight_prior
from urnmix.utils.memory import require_memory


@dataclass(frozen=True)
class FamilyModel(GenerativeModel):
    """A model that gives each row or step one label, and draws it from a `Family`."""

    _: KW_ONLY
    pooling: float = 0.0

    accepts_beta_pair: ClassVar[bool] = False  # whether the concentration may be two numbers
    learns_item_prior: ClassVar[bool] = False  # whether "auto" is the default for items too

    def __post_init__(self) -> None:
        super().__post_init__()
        prior = self.concentration
        if self.accepts_beta_pair and isinstance(prior, tuple | list) and len(prior) == 2:
            prior = tuple(validate_number("concentration", value) for value in prior)
        elif not (prior is None or (isinstance(prior, str) and prior == "auto")):
            prior = validate_number('concentration, unless "auto",', prior)
        object.__setattr__(self, "concentration", prior)
        if self.weight_concentration is not None:
            weight_prior = validate_weight_prior(self.weight_concentration, self.display_names)
            object.__setattr__(self, "weight_concentration", weight_prior)
        if validate_number("pooling", self.pooling, 0, 1) and isinstance(prior, tuple):
            raise InvalidArgumentError("pooling needs one number as the concentration, not a pair.")

    @property
    def display_names(self) -> list[str]:
        """The clusters' names, or else their numbers as strings."""
        return list(self.cluster_names or map(str, range(self.k)))

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the family on the encoded rows ``matrix``. ``concentration`` is a number here."""
        raise NotImplementedError

    def build_user_prior(self, encoder: FeatureEncoder, learned: LearnedState) -> np.ndarray:
        """Return the table of the priors that the user stated, with 0 elsewhere."""
        return np.zeros((sum(map(len, encoder.levels)) or len(encoder.features), 1))

    def build_family(
        self, model_frame: ModelFrame, matrix: sparse.csr_array, counts: np.ndarray
    ) -> Family:
        """Return `family` under the user's priors, and the prior pooled over ``counts``."""
        encoder = model_frame.encoder
        family = self.family(matrix, encoder)
        user_prior = self.build_user_prior(encoder, model_frame.learned)
        if self.pooling and not user_prior.all():
            bounds = np.cumsum([0, *(list(map(len, encoder.levels)) or [family.size])])
            totals = family.compute_pooled_totals(counts)
            limits = compute_hyperprior_limits(totals, bounds, bool(encoder.levels))
            is_sampled = "concentration" in model_frame.sampled_priors
            pooled = PooledPrior(
                user_prior, bounds, self.pooling, self.concentration, is_sampled, limits
            )
            return family.with_pooled(pooled.with_totals(totals))
        if user_prior.any():
            return family.with_prior(np.where(user_prior > 0, user_prior, family.prior))
        return family

    def should_learn_concentration(self, model_frame: ModelFrame) -> bool:
        """Return whether ``concentration`` is "auto", as stated or by default."""
        encoder = model_frame.encoder
        is_auto = self.concentration == "auto" or (
            self.concentration is None and (encoder.open_vocabulary or self.learns_item_prior)
        )
        return is_auto and not self.build_user_prior(encoder, model_frame.learned).all()

    def initialize_priors[Frame: ModelFrame](self, model_frame: Frame) -> Frame:
        """Give ``concentration`` a default value, and list it as "auto" if it is to be learned."""
        if self.concentration not in (None, "auto"):
            return model_frame
        if self.should_learn_concentration(model_frame):
            auto_priors = model_frame.auto_priors | {"concentration"}
            model_frame = replace(model_frame, auto_priors=auto_priors)
        is_sparse = self.concentration == "auto" or model_frame.encoder.open_vocabulary
        return model_frame.with_priors(concentration=0.1 if is_sparse else 1.0)

    def _with_default_pooling(self, model_frame: ModelFrame) -> ModelFrame:
        if self.pooling or "concentration" not in model_frame.auto_priors:
            return model_frame
        pooling = ITEM_POOLING_EXPONENT if model_frame.encoder.levels else COUNT_POOLING_EXPONENT
        return model_frame.with_priors(pooling=pooling)

    def estimate_priors(self, model_frame: ModelFrame, seed: int = 0) -> ModelFrame:
        """Return ``model_frame`` with an "auto" prior learned by marginal likelihood."""
        if "concentration" not in model_frame.auto_priors:
            return model_frame
        learns_pooling = not self.pooling and not model_frame.encoder.levels
        model_frame = self._with_default_pooling(model_frame)
        mixture = model_frame.bound_model.rows  # type: ignore[attr-defined]
        concentration, pooling = estimate_pooled_prior(mixture, learns_pooling)
        return model_frame.with_priors(concentration=concentration, pooling=pooling)

    def add_hyperpriors(self, model_frame: ModelFrame) -> ModelFrame:
        """Return ``model_frame`` with a hyperprior on each of its ``auto_priors``."""
        return super().add_hyperpriors(self._with_default_pooling(model_frame))

    def build_simulation_encoder(self, features: Any) -> FeatureEncoder:
        """Return an encoder for ``features``: a number of them, or each item's level count."""
        if np.ndim(features):
            level_counts = [validate_integer("levels", count, 2) for count in features]
        else:
            level_counts = [2] * validate_integer("features", features)
        levels = [list(map(str, range(count))) for count in level_counts]
        named_features = self.get_named_features()
        names = [*named_features, *map(str, range(len(named_features), len(levels)))][: len(levels)]
        is_named = bool(named_features)
        return ENCODERS[self.kind](names, is_named, [] if self.kind == "counts" else levels)

    def get_named_features(self) -> list[str]:
        """Return the feature names that the model's arguments mention."""
        return []


def require_fit_memory(bound_model: BoundModel, row_count: int) -> None:
    """Raise `InsufficientMemoryError` if the tables of a fit would not fit in memory."""
    table_rows = 12 * bound_model.size + 4 * bound_model.family.design.shape[1] + 2 * row_count
    subject = f"A fit with K={bound_model.k}"
    require_memory(8 * bound_model.k * table_rows, subject, "Use fewer clusters or features")


def require_dense_memory(model_frame: ModelFrame, row_count: int) -> None:
    """Raise `InsufficientMemoryError` if a generative PyMC model would not fit in memory."""
    cell_count = row_count * len(model_frame.encoder.features)
    require_memory(200 * cell_count, "The model with labels is dense and", "Use marginalize=True")
