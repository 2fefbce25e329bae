"""The base class of all mixtures."""

import warnings
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from urnmix.data.covariates import is_column_names
from urnmix.data.dataset import Data, Dataset, from_matrix
from urnmix.data.labels import find_name_indices
from urnmix.errors import (
    DataWarning,
    InvalidArgumentError,
    UnsupportedCombinationError,
    validate_choice,
    validate_integer,
    validate_number,
)
from urnmix.inference.bound_group_effects import add_group_effects
from urnmix.inference.bound_mixture import BoundMixture, build_mixture
from urnmix.inference.em.group_concentration import estimate_group_concentration
from urnmix.models.families.group_effects import GroupEffects
from urnmix.models.families.group_feature_selection import select_group_features
from urnmix.models.generative import build_generative_mixture
from urnmix.models.marginalized import InvalidPartError, PartBuilder, build_marginalized_mixture
from urnmix.models.mixing.base import MixingDistribution
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.mixing.hierarchical import HierarchicalMixing
from urnmix.models.mixing.multinomial_logit import MultinomialLogitMixing
from urnmix.models.model_data import ModelData
from urnmix.models.pymc_builder import MAX_OBSERVED_CELLS
from urnmix.preprocessing.encoders import ENCODERS, FeatureEncoder
from urnmix.specifications.capabilities import Trait, require_supported
from urnmix.specifications.family_model import FamilyModel, require_dense_memory, require_fit_memory
from urnmix.specifications.model import MAX_CLUSTERS
from urnmix.specifications.model_frame import LearnedState, ModelFrame
from urnmix.specifications.semi_supervised import (
    assign_cluster_names,
    build_keyword_mask,
    encode_known_labels,
    find_keyword_columns,
    list_label_names,
    validate_keywords,
)
from urnmix.specifications.simulation import build_placeholder_family, draw_parameters
from urnmix.specifications.user_priors import (
    build_prior_table,
    find_prior_clusters,
    rekey_prior_clusters,
    resolve_level_priors,
    validate_prior,
)

if TYPE_CHECKING:
    import pymc as pm

_DEFAULT_GROUP_CONCENTRATION = 2.0
# The default γ beside a learned concentration. At 1, a small cluster absorbs the others' outliers.
_SPARSE_WEIGHT_CONCENTRATION = 0.4


class Simulation(NamedTuple):
    """Simulated data with the true labels and parameters."""

    data: Dataset
    labels: np.ndarray
    weights: np.ndarray
    components: np.ndarray


@dataclass(frozen=True)
class MixtureModel(FamilyModel):
    """The base of all mixtures: π ~ Dirichlet(γ), z ~ Categorical(π), and a row given z.

    A subclass sets ``kind`` ("counts", "binary" or "levels") and defines `family`. That
    registers it with every function and with saving.

    Parameters
    ----------
    k: int or list of str
        The number of clusters, or their names. Clusters whose priors differ keep their places,
        and the others are ordered by weight.
    concentration : float or "auto", optional
        A number is a symmetric prior's a. The default, "auto", shapes the prior like the pooled
        frequencies; EM learns its strength by marginal likelihood, and the samplers draw it.
    weight_concentration : float, list or dict by cluster, optional
        The prior's γ. By default it is 0.4 if ``concentration`` is learned, and otherwise 1.
        `compare_k` and `posterior_k` always default to 1.
    prior : dict, optional
        Priors by feature, in place of ``concentration``. Each is for all clusters, or is a dict
        by cluster. It is Beta's (a, b) for a binary item, a number for each level of a
        categorical one, and one number for a word. See `MixedMixture` for other items.
    pooling : float
        The power of the pooled frequencies to which the prior is proportional. Under "auto" it
        is 0.4 for items, and for counts it is learned, up to 0.65.
    covariates : list of str, optional
        Columns that predict membership, by a multinomial logit in place of π. They may be
        formulas, such as ``"party * date"``.
    keywords : dict, optional
        For some clusters, by name, the words that seed them. The other clusters stay free.
    wording : bool
        For counts with groups (see `read`): whether each group's own wording is divided out.
    group_concentration : float, optional
        With groups, κ: the larger, the more alike their weights. By default it is learned.

    References
    ----------
    McLachlan and Peel (2000), Finite Mixture Models.

    Examples
    --------
    >>> isinstance(um.BernoulliMixture(3), um.MixtureModel)
    True
    """

    k: Any  # a list of names is replaced by its length
    weight_concentration: Any = None
    _: KW_ONLY
    covariates: Any = ()
    prior: Any = field(default=None, hash=False)
    keywords: Any = field(default=None, hash=False)
    wording: bool = True
    group_concentration: float | None = None
    names: Any = field(default=(), repr=False)

    group_effects_class: ClassVar[type[GroupEffects] | None] = None
    is_conjugate: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if np.iterable(self.k) and not isinstance(self.k, str):
            object.__setattr__(self, "names", tuple(self.k))
            object.__setattr__(self, "k", len(self.names))
        are_strings = all(isinstance(name, str) for name in self.names)
        if self.names and not (are_strings and len(set(self.names)) == self.k):
            raise InvalidArgumentError(
                f"k must be a number, or distinct names, not {list(self.names)}."
            )
        object.__setattr__(self, "prior", validate_prior(self.prior, self.kind == "mixed"))
        object.__setattr__(self, "keywords", validate_keywords(self.keywords))
        if self.keywords:
            k = validate_integer("k", self.k, 1, MAX_CLUSTERS)
            names = assign_cluster_names(self.names, k, [*self.keywords], "keywords=")
            object.__setattr__(self, "names", names)
        if self.group_concentration is not None:
            validate_number("group_concentration", self.group_concentration, 1e-3)
        validate_choice("wording", self.wording, [True, False])
        super().__post_init__()
        if not is_column_names(() if self.covariates is None else self.covariates):
            raise InvalidArgumentError(
                "A model takes covariates by name. Pass values to fit_em or sample."
            )
        object.__setattr__(self, "covariates", tuple(np.atleast_1d(self.covariates or ()).tolist()))

    @property
    def traits(self) -> set[Trait]:
        """The properties by which the capability table knows this model."""
        has_trait = {
            Trait.KEYWORDS: self.keywords,
            Trait.COVARIATES: self.covariates,
            Trait.CLUSTER_PRIORS: self._find_prior_clusters(),
            Trait.WEIGHT_PRIORS: np.ndim(self.weight_concentration),
            Trait.NONCONJUGATE: not self.is_conjugate,
            Trait.ITEMS: self.kind != "counts",
            Trait.MULTILEVEL_ITEMS: self.kind in ("levels", "mixed"),
        }
        return {trait for trait, is_present in has_trait.items() if is_present}

    # Named clusters, and the number of free ones

    @property
    def cluster_names(self) -> tuple[str, ...]:
        """The names that the user gave, if any."""
        return self.names

    def _find_prior_clusters(self) -> set[int]:
        """Return the indices of the clusters with a ``prior`` or a weight prior of their own."""
        clusters = find_prior_clusters(self.prior, self.display_names)
        weight_prior = np.atleast_1d(self.weight_concentration or 1.0)
        if np.ptp(weight_prior):
            clusters |= set(np.flatnonzero(weight_prior != 1).tolist())
        return clusters

    def _find_pinned_clusters(self, labels: np.ndarray | None = None) -> list[int]:
        """Return the indices of the clusters that have keywords, priors or one of ``labels``."""
        clusters = self._find_prior_clusters()
        clusters |= set(find_name_indices(list(self.keywords or ()), self.display_names).tolist())
        if labels is not None:
            clusters |= set(np.unique(labels[labels >= 0]).tolist())
        return sorted(clusters)

    def count_pinned_clusters(self, model_frame: ModelFrame) -> int:
        """Return the number of clusters that keywords, known labels or priors tie to a name."""
        return len(self._find_pinned_clusters(model_frame.data.known_labels))

    def with_k(self, k: int) -> Self:
        """Return the model with ``k`` clusters, of which those with keywords or priors stay."""
        return self if k == self.k else self._resize(k, self._find_pinned_clusters())

    def _resize(self, k: int, pinned_clusters: list[int]) -> Self:
        k = validate_integer("k", k, 1, MAX_CLUSTERS)
        pinned_names = [self.display_names[cluster] for cluster in pinned_clusters]
        if k < len(pinned_names):
            raise InvalidArgumentError(
                f"Keywords, known labels or priors tie {len(pinned_names)} clusters to names, so "
                f"K must be at least {len(pinned_names)}, not {k}."
            )
        weight_prior = np.broadcast_to(self.weight_concentration, self.k).tolist()
        weight_concentration = weight_prior[0]
        if len(set(weight_prior)) > 1:
            weight_concentration = {
                name: weight_prior[cluster] for name, cluster in zip(pinned_names, pinned_clusters)
            }
        return replace(
            self,
            k=k,
            names=assign_cluster_names((), k, pinned_names, "The model") if pinned_names else (),
            prior=rekey_prior_clusters(self.prior, self.display_names),
            weight_concentration=weight_concentration,
        )

    def resize_frame(self, model_frame: ModelFrame, k: int) -> ModelFrame:
        """Return ``model_frame`` with ``k`` clusters, and its known labels renumbered to match."""
        data = model_frame.data
        model = self._resize(k, self._find_pinned_clusters(data.known_labels))
        if data.known_labels is not None:
            new_indices = np.append(find_name_indices(self.display_names, model.display_names), -1)
            data = replace(data, known_labels=new_indices[data.known_labels])
        encoder, learned = model_frame.encoder, model_frame.learned
        columns = {
            name: [encoder.features.index(word) for word in priors]
            for name, priors in learned.keyword_priors.items()
        }
        learned = replace(
            learned, keyword_priors=model._compute_keyword_priors(columns, encoder, data)
        )
        return replace(model_frame, model=model, data=data, learned=learned)

    def prepare_for_any_k(self, data: Any) -> Self:
        """Return the model for a comparison of K, with room for its names and any known labels.

        γ is 1 by default. Under a smaller one an empty cluster costs little, which inflates K.
        """
        model = replace(self, weight_concentration=self.weight_concentration or 1.0)
        if not isinstance(data, Dataset):
            return model
        pinned_names = {self.display_names[cluster] for cluster in self._find_pinned_clusters()}
        return model.with_k(max(self.k, len(pinned_names | set(list_label_names(data)))))

    # Encoding

    def read_data(self, data: Any, weights: Any = None, covariates: Any = None) -> Dataset:
        """Convert ``data`` to a dataset, by default with the model's own ``covariates``."""
        return super().read_data(
            data, weights, self.covariates if covariates is None else covariates
        )

    def build_encoder(self, dataset: Dataset) -> FeatureEncoder:
        """Return the encoder for the features of ``dataset``."""
        return ENCODERS[self.kind].from_dataset(dataset)

    def encode_data(self, data: Any, weights: Any = None, covariates: Any = None) -> ModelFrame:
        """Encode and deduplicate ``data``, and learn what the model takes from its rows."""
        dataset = self.read_data(data, weights, covariates)
        labels, names = encode_known_labels(dataset, self.names, self.k)
        encoder = self.reused_encoder or self.build_encoder(dataset)
        model = replace(self, names=names)
        model = replace(model, prior=resolve_level_priors(self.prior, encoder, model.display_names))
        model_frame = ModelFrame.from_dataset(model, dataset, encoder, labels)
        learned = model._build_learned_state(encoder, model_frame.data)
        return model.initialize_priors(replace(model_frame, learned=learned))

    def _build_learned_state(self, encoder: FeatureEncoder, data: ModelData) -> LearnedState:
        columns = find_keyword_columns(self.keywords or {}, encoder)
        keyword_priors = self._compute_keyword_priors(columns, encoder, data)
        if data.group_index is None:
            return LearnedState(keyword_priors=keyword_priors)
        group_count, group_features = len(encoder.group_names), []
        group_sizes = np.bincount(data.group_index, data.row_weights, group_count).tolist()
        if self.wording and self.group_effects_class:
            group_features = select_group_features(data, group_count)
        return LearnedState(group_sizes, group_features, keyword_priors)

    def _compute_keyword_priors(
        self, columns_by_cluster: dict[str, list[int]], encoder: FeatureEncoder, data: ModelData
    ) -> dict[str, dict[str, float]]:
        if not columns_by_cluster:
            return {}
        totals = data.counts @ data.matrix.maximum(0)
        rates = self.k * totals / max(totals.sum(), 1)
        keyword_priors = {}
        for name, columns in columns_by_cluster.items():
            values = self.compute_keyword_prior(rates[columns], len(rates)).tolist()
            keyword_priors[name] = dict(zip((encoder.features[n] for n in columns), values))
        return keyword_priors

    def compute_keyword_prior(self, rates: np.ndarray, feature_count: int) -> np.ndarray:
        """Return the prior on a cluster's keywords, given their rates if it had all their uses."""
        raise UnsupportedCombinationError(
            f"{type(self).__name__} defines no prior for keywords. State a prior with prior=."
        )

    # Composition

    def build_user_prior(self, encoder: FeatureEncoder, learned: LearnedState) -> np.ndarray:
        """Return the table of the priors that the user stated, with 0 elsewhere."""
        return build_prior_table(self.prior, learned.keyword_priors, encoder, self.display_names)

    def bind_frame(self, model_frame: ModelFrame) -> BoundMixture:
        """Compose the mixing distribution, the family and any group effects on the rows."""
        data, learned = model_frame.data, model_frame.learned
        family = self.build_family(model_frame, data.matrix, data.counts)
        keywords = build_keyword_mask(
            learned.keyword_priors, model_frame.encoder, self.display_names
        )
        mixture = build_mixture(self.k, self._build_mixing(model_frame), family, data, keywords)
        if any(learned.group_features):
            assert self.group_effects_class is not None
            group_effects = self.group_effects_class.from_features(data, learned.group_features)
            mixture = add_group_effects(mixture, group_effects)
        require_fit_memory(mixture, len(model_frame.ids))
        return mixture

    def _build_mixing(self, model_frame: ModelFrame) -> MixingDistribution:
        data = model_frame.data
        mixing: MixingDistribution = DirichletMixing(self.weight_concentration)
        if data.covariates is not None:
            scaling = np.array(model_frame.encoder.covariates["scaling"])
            mixing = MultinomialLogitMixing(data.covariates, scaling, data.row_weights)
        if data.group_index is None:
            return mixing
        return HierarchicalMixing(
            mixing,
            data.group_index,
            np.array(model_frame.learned.group_sizes),
            self.group_concentration or _DEFAULT_GROUP_CONCENTRATION,
            "group_concentration" in model_frame.sampled_priors and self.k > 1,
        )

    # Priors that are left to the data

    def initialize_priors[Frame: ModelFrame](self, model_frame: Frame) -> Frame:
        """Also give γ its default, and list an unset ``group_concentration`` as "auto"."""
        if model_frame.encoder.group_names and self.group_concentration is None:
            model_frame = replace(model_frame, auto_priors=frozenset({"group_concentration"}))
        model_frame = super().initialize_priors(model_frame)
        if self.weight_concentration is not None:
            return model_frame
        is_learned = "concentration" in model_frame.auto_priors
        return model_frame.with_priors(
            weight_concentration=_SPARSE_WEIGHT_CONCENTRATION if is_learned else 1.0
        )

    def estimate_priors(self, model_frame: ModelFrame, seed: int = 0) -> ModelFrame:
        """Return ``model_frame`` with the family's concentration learned, and then the groups'."""
        return estimate_group_prior(super().estimate_priors(model_frame, seed))

    # PyMC and simulation

    def to_pymc(
        self,
        data: Data,
        marginalize: bool = True,
        *,
        weights: PartBuilder = None,
        components: PartBuilder = None,
    ) -> "pm.Model":
        """Declare the model in PyMC, perhaps with parts of your own.

        Parameters
        ----------
        data : Dataset, DataFrame, array or sparse matrix
        marginalize : bool
            If true, the labels are summed out of ``observed``. Above 5 million cells, a potential
            takes its place. If false, the model is the story, with ``labels``.
        weights, components : function, optional
            It is called within the model, declares any variables, and returns the one that takes
            this place. Weights go over ``cluster``, or ``row`` and ``cluster``. Components go over
            ``cluster`` and ``feature``; a Dirichlet-multinomial's are α. To integrate out an
            effect of each row, return components (nodes, K, features) and the nodes' masses.

        Returns
        -------
        pymc.Model
            It can be the ``pymc_model`` of `fit_em` and `sample`.

        Examples
        --------
        >>> import pymc as pm
        >>> def declare_sparse_prior():
        ...     return pm.Beta("components", 1, 9, dims=("cluster", "feature"))
        >>> mixture = um.BernoulliMixture(2)
        >>> model = mixture.to_pymc([[1, 0], [0, 1]], components=declare_sparse_prior)
        >>> list(model.named_vars)
        ['weights', 'components', 'observed']
        """
        parts = weights, components
        if not all(part is None or (marginalize and callable(part)) for part in parts):
            raise InvalidArgumentError(
                "weights= and components= take functions, and need marginalize=True."
            )
        if parts == (None, None):
            return super().to_pymc(data, marginalize)
        if components is not None:
            require_supported("components= in to_pymc", *self.traits)
        model_frame = self.encode_data(data).estimate_priors().with_hyperpriors()
        try:
            pymc_model = _build_marginalized_model(model_frame, weights, components)
        except InvalidPartError as error:
            raise InvalidArgumentError(str(error)) from None
        # With the names, a model that the user has extended since can be told from this one.
        builder = partial(_rebuild_pymc_model, self, weights, components)
        pymc_model.urnmix_builder = builder, tuple(pymc_model.named_vars)
        return pymc_model

    def build_pymc_model(self, model_frame: ModelFrame, marginalize: bool) -> "pm.Model":
        """Return `to_pymc` for encoded data."""
        if marginalize:
            return _build_marginalized_model(model_frame, None, None)
        model_frame.require_support("marginalize=False")
        mixture, data = model_frame.bound_model, model_frame.data
        require_dense_memory(model_frame, mixture.n_observations)
        return build_generative_mixture(mixture, data, data.observations, model_frame.coords)

    def get_named_features(self) -> list[str]:
        """Return the feature names that the model's arguments mention."""
        return [name for name in self.prior or () if not name.isdigit()]

    def simulate(
        self,
        rows: int,
        features: Any = None,
        *,
        length: Any = 50,
        weights: Any = None,
        components: Any = None,
        precision: Any = None,
        sds: Any = None,
        seed: int | None = None,
    ) -> Simulation:
        """Draw data. What is not given comes from the prior, by default a = 0.1, or 1 for items.

        Parameters
        ----------
        rows : int
        features : int or list of int
            The number of words or binary items, or the number of levels of each item. Features
            that the model names come first. A `MixedMixture` has its ``items`` by default.
        length : int or array (rows,)
            The tokens in a row of counts.
        weights : array (K,), optional
        components : array (K, features), optional
        precision : array (K,), optional
            For a Dirichlet-multinomial.
        sds : array (K, normal items), optional
            For a `MixedMixture`.
        seed : int, optional

        Returns
        -------
        Simulation
            With ``data``, and the true ``labels``, ``weights`` and ``components``.

        Examples
        --------
        >>> truth = um.BernoulliMixture(2).simulate(100, 6, weights=[0.7, 0.3], seed=1)
        >>> truth.data.shape, truth.components.shape
        ((100, 6), (2, 6))
        """
        rng, row_count = np.random.default_rng(seed), validate_integer("rows", rows)
        if features is None and components is not None and self.kind != "mixed":
            features = np.shape(components)[-1]
        encoder = self.build_simulation_encoder(features)
        family = build_placeholder_family(self, encoder, row_count, length)
        data = ModelData(family.matrix, np.ones(row_count))
        mixing = DirichletMixing(self.weight_concentration or 1.0)
        mixture = BoundMixture(self.k, mixing, family, data)
        if precision is not None:
            precision = np.broadcast_to(precision, self.k)
        user_values = {
            "weights": weights,
            "components": components,
            "precision": precision,
            "sds": sds,
        }
        parameters = draw_parameters(mixture, user_values, rng)
        matrix, labels = mixture.simulate_rows(parameters, np.arange(row_count), rng)
        dataset = from_matrix(
            encoder.decode_matrix(matrix), encoder.features if encoder.named else None
        )
        truth = mixture.unpack_parameters(parameters)
        return Simulation(dataset, labels, truth["weights"], truth["components"])


def estimate_group_prior(model_frame: ModelFrame) -> ModelFrame:
    """Return ``model_frame`` with κ learned at its own K, if κ is one of its ``auto_priors``."""
    if "group_concentration" not in model_frame.auto_priors:
        return model_frame
    if model_frame.model.k == 1:
        return model_frame.with_priors(group_concentration=_DEFAULT_GROUP_CONCENTRATION)
    # The covariates are dropped, so that κ also allows for the differences that they explain.
    pilot = replace(
        model_frame.with_priors(group_concentration=None),
        data=replace(model_frame.data, covariates=None),
        sampled_priors=frozenset({"group_concentration"}),
    )
    return model_frame.with_priors(
        group_concentration=estimate_group_concentration(pilot.bound_mixture)
    )


def _rebuild_pymc_model(
    model: MixtureModel, weights: PartBuilder, components: PartBuilder, k: int, data: Data
) -> "pm.Model":
    return model.with_k(k).to_pymc(data, weights=weights, components=components)


def _build_marginalized_model(
    model_frame: ModelFrame, weights: PartBuilder, components: PartBuilder
) -> Any:
    mixture, encoder, data = model_frame.bound_model, model_frame.encoder, model_frame.data
    is_dense = mixture.n_observations * len(encoder.features) <= MAX_OBSERVED_CELLS
    if not is_dense:
        message = (
            f"The data has over {MAX_OBSERVED_CELLS:,} cells, so its likelihood is a potential on "
            "the sparse rows. pymc.sample, pymc.find_MAP and pymc_model= work, but PyMC's "
            "predictive "
            "sampling and compute_log_likelihood do not. Use urnmix.check and urnmix.loo."
        )
        warnings.warn(message, DataWarning, stacklevel=4)
    coords = model_frame.coords
    if encoder.names != encoder.features:
        coords["item"] = encoder.features
    # Weighted rows and measurements need a potential too, since their codes are not the data.
    is_observable = is_dense and mixture.family.is_integer_valued and not model_frame.is_survey
    rows = data.observations if is_observable else None
    pymc_model = build_marginalized_mixture(mixture, data, rows, coords, weights, components)
    pymc_model.urnmix_rows = model_frame.fingerprint  # a potential does not show its rows
    # At the joint mode a concentration is at its maximum, where all clusters or groups are equal.
    # Optimization therefore holds it at its empirical Bayes estimate.
    pymc_model.urnmix_held = {
        f"log_{name}": np.log(np.array(getattr(model_frame.model, name)))
        for name, user_part in [("concentration", components), ("group_concentration", weights)]
        if user_part is None and f"log_{name}" in pymc_model.named_vars
    }
    return pymc_model
