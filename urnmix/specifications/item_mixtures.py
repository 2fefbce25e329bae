"""Mixtures of binary, categorical and mixed items, with optional local dependence."""

import itertools
import os
import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.data.dataset import Dataset, find_column
from urnmix.data.schema_inference.columns import STRING_COLUMN_REASON
from urnmix.errors import (
    InvalidArgumentError,
    InvalidDataError,
    format_names,
    validate_choice,
    validate_integer,
)
from urnmix.io.sources import read
from urnmix.models.family import Family
from urnmix.preprocessing.conversion import as_dataset, with_features
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.preprocessing.mixed_encoder import ITEM_KINDS, MAX_INFERRED_LEVELS, MixedEncoder
from urnmix.specifications.capabilities import Trait, require_supported
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.product_builder import ProductPrior, build_product_family
from urnmix.specifications.user_priors import build_numeric_priors

_MAX_COMBINATIONS = 1000
# The scales of numeric items in `simulate`. In a fit, their default priors are scaled to the data.
_SIMULATED_SCALES: dict[str, dict[str, Any]] = {
    "poisson": {"center": 5.0, "spread": 1.0, "step": 1.0, "edges": [4.5]},
    "normal": {"center": 0.0, "spread": 1.0, "step": 1e-6, "edges": [0.0]},
}


@dataclass(frozen=True)
class ItemMixture(MixtureModel):
    """A mixture of items, in which each set in ``dependent`` has a joint distribution."""

    _: KW_ONLY
    dependent: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        item_sets = self.dependent or ()
        if all(isinstance(name, str) for name in item_sets) and item_sets:
            item_sets = [item_sets]  # a flat list of names is one set
        if isinstance(self.dependent, str) or not all(
            np.ndim(names) == 1 and len(set(names)) > 1 for names in item_sets
        ):
            raise InvalidArgumentError(
                'dependent= takes sets of two or more items, as in [("A", "B")].'
            )
        object.__setattr__(self, "dependent", tuple(tuple(map(str, names)) for names in item_sets))
        require_supported(*self.traits)

    @property
    def is_product(self) -> bool:
        """Whether the family is a product of several kinds of items."""
        return bool(self.dependent) or self.kind == "mixed"

    @property
    def traits(self) -> set[Trait]:
        """The keys of this model in the capability table."""
        traits = super().traits
        if self.pooling or self.concentration == "auto":
            traits.add(Trait.POOLED_PRIOR)
        if self.is_product:
            traits |= {Trait.PRODUCT_FAMILY, Trait.NONCONJUGATE}
        return traits

    def should_learn_concentration(self, model_frame: ModelFrame) -> bool:
        """Return whether ``concentration`` is "auto", explicitly or by default."""
        return not self.is_product and super().should_learn_concentration(model_frame)

    def build_family(
        self, model_frame: ModelFrame, matrix: sparse.csr_array, counts: np.ndarray
    ) -> Family:
        """Return the family, which for dependent or mixed items is a product of several."""
        if not self.is_product:
            return super().build_family(model_frame, matrix, counts)
        encoder = model_frame.encoder
        prior = ProductPrior(
            self.concentration,
            self.build_user_prior(encoder, model_frame.learned),
            partial(build_numeric_priors, self.prior, encoder, self.display_names),
        )
        return build_product_family(matrix, encoder, self.find_dependent_columns(encoder), prior)

    def find_dependent_columns(self, encoder: FeatureEncoder) -> list[list[int]]:
        """Return the column indices of each set in ``dependent``, with overlapping sets merged."""
        column_sets: list[set[int]] = []
        for names in self.dependent:
            columns = {
                encoder.features.index(find_column(encoder.features, name, "item"))
                for name in names
            }
            overlapping_sets = [other for other in column_sets if other & columns]
            column_sets = [other for other in column_sets if not other & columns]
            column_sets.append(columns.union(*overlapping_sets))
        for columns in column_sets:
            items = [encoder.features[column] for column in sorted(columns)]
            numeric_items = [item for item in items if item in encoder.numeric]
            if numeric_items or encoder.schema.text:
                raise InvalidArgumentError(
                    "dependent= takes binary and categorical items only, not "
                    f"{format_names(numeric_items or items)}."
                )
            level_counts = [len(encoder.levels[column]) for column in columns]
            # The first product counts a missing value as one more level of each item.
            if (
                np.prod([count + 1.0 for count in level_counts]) > 10 * _MAX_COMBINATIONS
                or np.prod(level_counts) > _MAX_COMBINATIONS
            ):
                raise InvalidArgumentError(
                    f"The items {format_names(items)} have too many combinations. Use smaller sets."
                )
        return [sorted(columns) for columns in column_sets]

    def get_extra_coords(self, encoder: FeatureEncoder) -> dict[str, list[str]]:
        """Return the coordinates of the dependent sets' joint levels and of the normal items."""

        def list_level_names(column: int) -> list[str]:
            return [f"{encoder.features[column]}={level}" for level in encoder.levels[column]]

        joint_levels = [
            ", ".join(combination)
            for columns in self.find_dependent_columns(encoder)
            for combination in itertools.product(*map(list_level_names, columns))
        ]
        normal_items = [name for name, item in encoder.numeric.items() if item["kind"] == "normal"]
        return {"joint_level": joint_levels, "normal_item": normal_items}

    def get_named_features(self) -> list[str]:
        """Return the feature names that the model's arguments mention."""
        dependent_names = [name for names in self.dependent for name in names if not name.isdigit()]
        return list(dict.fromkeys([*dependent_names, *super().get_named_features()]))


@dataclass(frozen=True)
class MixedMixture(ItemMixture):
    """A mixture of binary, categorical, Poisson and normal items.

    ::

        φ_kj ~ Dirichlet(concentration)     λ_kj ~ Gamma(1, 1 / the item's mean)
        σ²_kj ~ InverseGamma(1, 0.02)       μ_kj ~ Normal(0, 10 σ_kj), in standard units

    ``components`` hold a binary item's probability of a 1, a categorical item's probability of each
    level, and the means of the other items. ``sds``, with shape (K, normal items), are in the
    items' units. Missing cells are marginalized.

    Parameters
    ----------
    k : int or list of str
        The number of clusters, or their names. See `MixtureModel` for the parameters not listed.
    items : dict, optional
        Maps a column to "binary", "categorical", "poisson" or "normal". An unlisted column is
        normal if it has non-integer values, and otherwise binary or categorical.
    prior : dict, optional
        As in `MixtureModel`. A Poisson item takes its Gamma prior's (shape, rate). A normal item
        takes (mean, weight), for μ ~ Normal(mean, σ / √weight) with the mean in the item's units.
    dependent : list of tuples, optional
        As in `CategoricalMixture`.

    Returns
    -------
    MixedMixture
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Hunt and Jorgensen (1999), Mixture model clustering using the MULTIMIX program.

    Examples
    --------
    >>> table = {"smokes": [1, 1, 0, 0] * 5, "visits": [8, 11, 0, 1] * 5}
    >>> table["bmi"] = [31, 33, 21, 23] * 5
    >>> model = um.MixedMixture(2, items={"visits": "poisson", "bmi": "normal"})
    >>> sorted(um.fit_em(model, table, seed=1).components[:, 2].round().tolist())
    [22.0, 32.0]
    """

    _: KW_ONLY
    items: Any = field(default=None, hash=False)

    kind = "mixed"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.items, Mapping | None):
            raise InvalidArgumentError(
                'items= takes a dict, as in {"visits": "poisson", "bmi": "normal"}.'
            )
        kinds = {
            str(name): validate_choice(f"The kind of {name!r}", str(kind).lower(), ITEM_KINDS)
            for name, kind in (self.items or {}).items()
        }
        object.__setattr__(self, "items", kinds)

    def read_data(self, data: Any, weights: Any = None, covariates: Any = None) -> Dataset:
        """Convert ``data`` to a dataset in which every column of ``items`` is a feature."""
        covariates = self.covariates if covariates is None else covariates
        is_dataset_or_path = isinstance(data, Dataset | str | bytes | os.PathLike) or hasattr(
            data, "parts"
        )
        with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
            if is_dataset_or_path:
                dataset = as_dataset(data, weights, covariates)
            else:
                dataset = read(
                    data, weights=weights, covariates=covariates, include=list(self.items)
                )
        if dataset.documents is not None:
            raise InvalidDataError(
                "MixedMixture takes a table of items. For documents, use MultinomialMixture."
            )
        item_names = [
            find_column([*dataset.features, *dataset.other], name, "item") for name in self.items
        ]
        # In a raw table, a string column with few distinct values among numeric columns is an
        # item. A dataset has already reported such a column as excluded, so there it is fitted only
        # if `items` names it.
        if not is_dataset_or_path:
            item_names += [
                name
                for name, reason in dataset.set_aside.items()
                if reason == STRING_COLUMN_REASON
                and dataset.column(name).nunique() <= MAX_INFERRED_LEVELS
                and dataset.schema.roles.get(name) == "other"
            ]
        for warning in recorded_warnings:
            if not any(f"Set aside column {name!r}" in str(warning.message) for name in item_names):
                warnings.warn(warning.message, stacklevel=3)
        return super().read_data(with_features(dataset, item_names), None, ())

    def build_encoder(self, dataset: Dataset) -> FeatureEncoder:
        """Return the encoder of ``dataset``, with the item kinds in ``items``."""
        return MixedEncoder.from_items(dataset, self.items)

    def build_simulation_encoder(self, features: Any) -> FeatureEncoder:
        """Return an encoder for ``items``, followed by any further ``features``.

        ``features`` is a total number of items, the level count of each, or a dict of level counts
        by name. Without a count, a categorical item has three levels and an unnamed item two.
        """
        named_counts = features if isinstance(features, Mapping) else {}
        names = list(dict.fromkeys([*self.items, *named_counts, *self.get_named_features()]))
        level_counts = [3 if self.items.get(name) == "categorical" else 2 for name in names]
        if named_counts or (features is None and names):
            level_counts = [
                named_counts.get(name, count) for name, count in zip(names, level_counts)
            ]
        elif np.ndim(features):
            level_counts = list(features)
        else:
            item_count = validate_integer("features", features, len(names) or 1)
            level_counts += [2] * (item_count - len(names))
        if len(level_counts) < len(names):
            raise InvalidArgumentError(
                f"features needs an entry for each of {format_names(names)}."
            )
        names += map(str, range(len(names), len(level_counts)))
        levels = [
            list(map(str, range(validate_integer("levels", count, 2)))) for count in level_counts
        ]
        numeric = {
            name: {"kind": kind, **_SIMULATED_SCALES[kind]}
            for name, kind in self.items.items()
            if kind in _SIMULATED_SCALES
        }
        for name in numeric:
            levels[names.index(name)] = ["low", "high"]
        return MixedEncoder(names, True, levels, numeric=numeric)
