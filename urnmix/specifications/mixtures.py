"""The multinomial, Bernoulli, categorical and Dirichlet-multinomial mixtures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.errors import validate_number
from urnmix.models.families.bernoulli import Bernoulli
from urnmix.models.families.categorical import Categorical
from urnmix.models.families.dirichlet_multinomial import DirichletMultinomial
from urnmix.models.families.group_effects import GroupEffects
from urnmix.models.families.multinomial import Multinomial
from urnmix.models.families.overdispersed_group_effects import OverdispersedGroupEffects
from urnmix.models.family import Family
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.specifications.item_mixtures import ItemMixture
from urnmix.specifications.mixture_model import MixtureModel


@dataclass(frozen=True)
class MultinomialMixture(MixtureModel):
    """A mixture of multinomials, for documents and other counts.

    ::

        π ~ Dirichlet(weight_concentration)     θ_k ~ Dirichlet(concentration)
        z_i ~ Categorical(π)                    x_i ~ Multinomial(n_i, θ[z_i])

    ``components`` are θ, with shape (K, features).

    Parameters
    ----------
    k : int or list of str
        The number of clusters, or their names. See `MixtureModel` for the parameters not listed.
    concentration : float or "auto", optional
        The concentration of the Dirichlet prior on each θ_k. By default it is learned.
    weight_concentration : float, list or dict by cluster, optional
        The concentration of the Dirichlet prior on π.

    Returns
    -------
    MultinomialMixture
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Nigam, McCallum, Thrun and Mitchell (2000), Text classification from labeled and unlabeled
    documents using EM.

    Examples
    --------
    >>> texts = ["tax budget debt", "tax debt debt", "river park river"]
    >>> um.fit_em(um.MultinomialMixture(2, 0.1), texts, seed=1).labels.tolist()
    [0, 0, 1]
    """

    kind = "counts"
    group_effects_class = GroupEffects
    is_conjugate = True

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the multinomial family on the encoded rows ``matrix``."""
        return Multinomial(matrix, self.concentration)

    def compute_keyword_prior(self, rates: np.ndarray, feature_count: int) -> np.ndarray:
        """Return each keyword's pseudo-count, given its relative frequency in ``rates``.

        It is about the keyword's proportion of the total mass of a typical prior. A larger value
        would distort θ.
        """
        return 1 + 0.1 * feature_count * np.minimum(rates, 0.05)


@dataclass(frozen=True)
class BernoulliMixture(ItemMixture):
    """A mixture of independent binary items. Missing values are marginalized.

    ::

        π ~ Dirichlet(weight_concentration)     φ_kj ~ Beta(a, b)
        z_i ~ Categorical(π)                    x_ij ~ Bernoulli(φ[z_i, j])

    ``components`` are φ, the probability of a 1, with shape (K, items). On text, an item is whether
    a document contains a word.

    Parameters
    ----------
    k : int or list of str
        The number of clusters, or their names. See `MixtureModel` for the parameters not listed.
    concentration : float, pair of floats or "auto", optional
        The Beta prior's a = b, or the pair (a, b). By default it is learned.
    weight_concentration : float, list or dict by cluster, optional
        The concentration of the Dirichlet prior on π.
    dependent : list of tuples, optional
        As in `CategoricalMixture`.

    Returns
    -------
    BernoulliMixture
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Lazarsfeld and Henry (1968), Latent Structure Analysis.

    Examples
    --------
    >>> answers = [[1, 1, 1, 0]] * 30 + [[0, 0, 0, 1]] * 10
    >>> um.fit_em(um.BernoulliMixture(2, 1.0), answers, seed=1).components.round(1).tolist()
    [[1.0, 1.0, 1.0, 0.0], [0.1, 0.1, 0.1, 0.9]]
    """

    kind = "binary"
    accepts_beta_pair = learns_item_prior = is_conjugate = True

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the Bernoulli family on the encoded rows ``matrix``."""
        return Bernoulli(matrix, *np.broadcast_to(self.concentration, 2))

    def compute_keyword_prior(self, rates: np.ndarray, feature_count: int) -> np.ndarray:
        """Return a pseudo-count of 2 for each keyword."""
        return np.full(len(rates), 2.0)


@dataclass(frozen=True)
class CategoricalMixture(ItemMixture):
    """Latent class analysis: independent items with any number of levels, as strings or codes.

    ::

        π ~ Dirichlet(weight_concentration)     φ_kj ~ Dirichlet(concentration)
        z_i ~ Categorical(π)                    x_ij ~ Categorical(φ[z_i, j])

    ``components`` have a column for each level of each item, named "item=level". Missing values
    are marginalized.

    Parameters
    ----------
    k : int or list of str
        The number of clusters, or their names. See `MixtureModel` for the parameters not listed.
    concentration : float or "auto", optional
        The concentration of the Dirichlet prior on each φ_kj. By default it is learned.
    weight_concentration : float, list or dict by cluster, optional
        The concentration of the Dirichlet prior on π.
    dependent : list of tuples, optional
        Sets of locally dependent items, as in ``[("A", "B")]``. Each set has one joint distribution
        with a Dirichlet prior in each cluster. It is reported as ``joint``, and ``components`` hold
        its marginals.

    Returns
    -------
    CategoricalMixture
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Goodman (1974), Exploratory latent structure analysis using both identifiable and unidentifiable
    models.

    Examples
    --------
    >>> answers = [[1, 1, 2]] * 20 + [[2, 3, 1], [3, 3, 1]] * 5
    >>> um.fit_em(um.CategoricalMixture(2), answers, seed=1).components.shape  # 3 + 2 + 2 levels
    (2, 7)
    """

    kind = "levels"
    learns_item_prior = is_conjugate = True

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the categorical family on the encoded rows ``matrix``."""
        level_counts = np.array([len(levels) for levels in encoder.levels])
        return Categorical(matrix, level_counts, self.concentration)


@dataclass(frozen=True)
class DirichletMultinomialMixture(MixtureModel):
    """A mixture of Dirichlet-multinomials, for bursty words and microbiome counts.

    ::

        π ~ Dirichlet(weight_concentration)     α_kj ~ Gamma(concentration, rate)
        z_i ~ Categorical(π)                    x_i ~ DirichletMultinomial(n_i, α[z_i])

    ``components`` are the mean proportions α_k / Σ_j α_kj, and ``precision`` is Σ_j α_kj: the lower
    it is, the more a cluster's rows vary. The default prior is that of Holmes, Harris and Quince
    (2012).

    Parameters
    ----------
    k : int or list of str
        The number of clusters, or their names. See `MixtureModel` for the parameters not listed.
    concentration : float
        The shape of the Gamma prior on each α_kj.
    weight_concentration : float, list or dict by cluster, optional
        The concentration of the Dirichlet prior on π.
    rate : float
        The rate of the Gamma prior on each α_kj.

    Returns
    -------
    DirichletMultinomialMixture
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Holmes, Harris and Quince (2012), Dirichlet multinomial mixtures: generative models for
    microbial metagenomics.

    Examples
    --------
    >>> model = um.DirichletMultinomialMixture(2)
    >>> fit = um.fit_em(model, model.simulate(100, 12, seed=1).data, seed=1)
    >>> fit.components.shape, fit.precision.shape
    ((2, 12), (2,))
    """

    concentration: Any = 0.1
    rate: float = 0.1

    kind = "counts"
    group_effects_class = OverdispersedGroupEffects

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rate", validate_number("rate", self.rate))

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the Dirichlet-multinomial family on the encoded rows ``matrix``."""
        return DirichletMultinomial(matrix, self.concentration, self.rate)

    def compute_keyword_prior(self, rates: np.ndarray, feature_count: int) -> np.ndarray:
        """Return a Gamma shape of 1 for each keyword, which removes the density's spike at 0.

        A larger shape would also raise the precision.
        """
        return np.ones(len(rates))
