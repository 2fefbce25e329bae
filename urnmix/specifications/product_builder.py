"""Composition of the product family for a table of dependent or mixed items."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from urnmix.models.families.bernoulli import Bernoulli
from urnmix.models.families.categorical import Categorical
from urnmix.models.families.joint_categorical import JointCategorical
from urnmix.models.families.normal import Normal
from urnmix.models.families.poisson import Poisson
from urnmix.models.families.product import ProductFamily
from urnmix.models.family import Family, as_kernel_csr
from urnmix.preprocessing.encoders import BinaryEncoder, FeatureEncoder
from urnmix.preprocessing.mixed_encoder import MixedEncoder


class ProductPrior(NamedTuple):
    """The priors of all items.

    Attributes
    ----------
    concentration : float, or the pair (a, b) for binary items
        The prior on the levels that ``level_table`` leaves at 0.
    level_table : ndarray (levels, 1 or K)
        See `build_prior_table`.
    get_numeric_pairs : function
        `build_numeric_priors`, given the columns.
    """

    concentration: Any
    level_table: np.ndarray
    get_numeric_pairs: Callable[[list[int]], np.ndarray]


def build_product_family(
    matrix: sparse.csr_array,
    encoder: FeatureEncoder,
    dependent_sets: list[list[int]],
    prior: ProductPrior,
) -> ProductFamily:
    """Return the product of the independent, dependent, Poisson and normal items of ``matrix``."""
    level_counts = np.array(list(map(len, encoder.levels)))
    poisson, normal = (_find_numeric_columns(encoder, kind) for kind in ("poisson", "normal"))
    joint = list(chain(*dependent_sets))
    independent = [n for n in range(len(level_counts)) if n not in {*joint, *poisson, *normal}]
    item_priors = np.split(prior.level_table, np.cumsum(level_counts)[:-1])
    if np.ndim(prior.concentration):  # Beta(a, b) gives a to the second level
        pair = np.array(prior.concentration[::-1])[:, None]
        item_priors = [np.where(table > 0, table, pair) for table in item_priors]
    default = np.mean(prior.concentration)

    def select_columns(columns: list[int]) -> sparse.csr_array:
        return as_kernel_csr(matrix[:, columns], columns is not normal)

    def get_scales(columns: list[int], *names: str) -> np.ndarray:
        items = [encoder.numeric[encoder.features[column]] for column in columns]
        return np.array([[item[name] for name in names] for item in items])

    factors: list[tuple[Any, list[int]]] = []
    if independent:
        table = np.vstack([item_priors[column] for column in independent])
        table = np.where(table > 0, table, default)
        family = Categorical(select_columns(independent), level_counts[independent], table)
        factors.append((family, independent))
    if joint:
        set_priors = [[item_priors[column] for column in columns] for columns in dependent_sets]
        table = np.vstack([_build_joint_prior(tables, default) for tables in set_priors])
        set_levels = [level_counts[columns].tolist() for columns in dependent_sets]
        factors.append((JointCategorical(select_columns(joint), set_levels, table), joint))
    if poisson:
        means, pairs = get_scales(poisson, "center"), prior.get_numeric_pairs(poisson)
        factors.append((Poisson(select_columns(poisson), means, pairs), poisson))
    if normal:
        scales, pairs = (
            get_scales(normal, "center", "spread", "step"),
            prior.get_numeric_pairs(normal),
        )
        factors.append((Normal(select_columns(normal), scales, pairs), normal))
    order = independent + joint + poisson + normal
    component_indices = _index_components(encoder, order)
    return ProductFamily(matrix, factors, component_indices, partial(_build_item_family, encoder))


def _find_numeric_columns(encoder: FeatureEncoder, kind: str) -> list[int]:
    names = [name for name, item in encoder.numeric.items() if item["kind"] == kind]
    return [encoder.features.index(name) for name in names]


def _build_joint_prior(item_priors: list[np.ndarray], default: float) -> np.ndarray:
    """Return the Dirichlet prior (combinations, 1 or K) of a set of dependent items.

    Its mean is the product of the items' prior means, and its total is the mean total of those
    items that have a stated prior. So if one item has a prior, that is exactly its marginal prior.
    A cluster with no stated prior gives ``default`` to each combination.
    """
    totals = np.array([table.sum(0) for table in item_priors])
    means = np.ones((1, totals.shape[1]))
    for table, total in zip(item_priors, totals):
        item_means = np.where(total > 0, table / np.maximum(total, 1e-300), 1 / len(table))
        means = (means[:, None] * item_means).reshape(-1, len(total))
    prior_counts = (totals > 0).sum(0)
    return np.where(prior_counts, means * totals.sum(0) / np.maximum(prior_counts, 1), default)


def _index_components(encoder: FeatureEncoder, order: list[int]) -> np.ndarray:
    """Return the index of each column of ``components`` among those of the factors.

    ``order`` lists the items as the factors have them. A binary item shows only its second level.
    """
    widths = np.array(
        [
            1 if name in encoder.numeric else len(levels)
            for name, levels in zip(encoder.features, encoder.levels)
        ]
    )
    ends = np.cumsum(widths[order])[np.argsort(order)]
    starts = ends - widths + [encoder.is_binary(column) for column in range(len(widths))]
    return np.concatenate([np.arange(start, end) for start, end in zip(starts, ends)])


def _build_item_family(encoder: FeatureEncoder, matrix: sparse.csr_array) -> Family:
    """Return the rows as independent items, by which they are described and checked."""
    codes = encoder.to_bin_indices(matrix) if isinstance(encoder, MixedEncoder) else matrix
    codes = as_kernel_csr(codes, True)
    if isinstance(encoder, BinaryEncoder):
        return Bernoulli(codes, 1.0, 1.0)
    return Categorical(codes, np.array(list(map(len, encoder.levels))), 1.0)
