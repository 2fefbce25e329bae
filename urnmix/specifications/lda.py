"""Latent Dirichlet allocation."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from urnmix.data.dataset import Dataset, from_matrix
from urnmix.errors import validate_number
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.inference.lda.cvb0 import search_topics
from urnmix.inference.parallel import executor
from urnmix.models.families.conjugate import draw_documents
from urnmix.models.families.multinomial import Multinomial
from urnmix.models.lda import build_generative_lda, build_marginalized_lda
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.specifications.capabilities import Trait
from urnmix.specifications.mixtures import MultinomialMixture
from urnmix.specifications.model import GenerativeModel
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory

_PRIOR_NAMES = "weight_concentration", "concentration"  # α and β
_DEFAULT_CONCENTRATION = 0.1


class TopicSimulation(NamedTuple):
    """Simulated documents, their topic proportions ``shares`` (documents, K) and the topics."""

    data: Dataset
    shares: np.ndarray
    components: np.ndarray


@dataclass(frozen=True)
class LDA(GenerativeModel):
    """Latent Dirichlet allocation, in which a document mixes topics.

    ::

        φ_k ~ Dirichlet(concentration)        θ_d ~ Dirichlet(weight_concentration)
        z_dn ~ Categorical(θ_d)               w_dn ~ Categorical(φ[z_dn])

    `fit_em` fits it by CVB0, since EM does poorly here. Both concentrations are learned by
    default: `fit_em` maximizes over them, and `sample` draws them.

    Parameters
    ----------
    k : int
        The number of topics.
    concentration : float or "auto"
        β, the concentration of the Dirichlet prior on each topic φ_k.
    weight_concentration : float or "auto"
        α, the concentration of the Dirichlet prior on each document's topic proportions θ_d.

    Returns
    -------
    LDA
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Blei, Ng and Jordan (2003), Latent Dirichlet allocation.
    Asuncion, Welling, Smyth and Teh (2009), On smoothing and inference for topic models.

    Examples
    --------
    >>> data = um.LDA(3).simulate(100, 60, seed=1).data
    >>> um.fit_em(um.LDA(3), data, seed=1).components.shape
    (3, 60)
    """

    concentration: Any = "auto"
    weight_concentration: Any = "auto"

    kind = "counts"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("concentration", "weight_concentration"):
            value = getattr(self, name)
            if value != "auto":
                object.__setattr__(self, name, validate_number(f'{name}, unless "auto",', value))

    @property
    def traits(self) -> set[Trait]:
        """The keys of this model in the capability table."""
        return {Trait.LDA}

    def bind_frame(self, model_frame: ModelFrame) -> BoundLDA:
        """Compose the documents' Dirichlet and the topics' multinomial on the documents."""
        family = Multinomial(model_frame.data.matrix, self.concentration)
        mixing = DirichletMixing(self.weight_concentration)
        build_pymc_model = partial(self.build_pymc_model, model_frame, True)
        is_sampled, is_learned = (
            ("weight_concentration" in names, "concentration" in names)
            for names in (model_frame.sampled_priors, model_frame.auto_priors)
        )
        data = model_frame.data
        return BoundLDA(self.k, mixing, family, data, build_pymc_model, is_sampled, is_learned)

    def build_pymc_model(self, model_frame: ModelFrame, marginalize: bool) -> Any:
        """Return the PyMC model of `to_pymc` for encoded data."""
        counts = model_frame.data.matrix[model_frame.data.observations]
        build_model = build_marginalized_lda if marginalize else build_generative_lda
        return build_model(
            counts, *self._get_priors(model_frame.sampled_priors), model_frame.coords
        )

    def _get_priors(self, unknown_names: frozenset[str]) -> tuple[Any, Any]:
        """Return α and β, with None for each one that is in ``unknown_names``."""
        alpha, beta = (
            None if name in unknown_names else getattr(self, name) for name in _PRIOR_NAMES
        )
        return alpha, beta

    def initialize_priors[Frame: ModelFrame](self, model_frame: Frame) -> Frame:
        """Give each "auto" concentration a default value, and list it in ``auto_priors``."""
        auto_priors = frozenset(name for name in _PRIOR_NAMES if getattr(self, name) == "auto")
        model_frame = model_frame.with_priors(**dict.fromkeys(auto_priors, _DEFAULT_CONCENTRATION))
        return replace(model_frame, auto_priors=auto_priors)

    def estimate_priors(self, model_frame: ModelFrame, seed: int = 0) -> ModelFrame:
        """Return ``model_frame`` with the concentrations that `fit_em` learns with this seed."""
        if not model_frame.auto_priors:
            return model_frame
        return self.fit_frame(model_frame, EMOptions(), seed)[0]

    def fit_frame(
        self, model_frame: ModelFrame, options: EMOptions, seed: int
    ) -> tuple[ModelFrame, SearchResult]:
        """Run CVB0 from independent starts, which also learns the frame's ``auto_priors``."""
        matrix, counts = model_frame.data.matrix, model_frame.data.counts
        thread_count = min(options.effort.searches, executor.get_thread_count())
        bytes_per_topic = (4 * matrix.nnz + 8 * sum(matrix.shape)) * thread_count
        require_memory(bytes_per_topic * (self.k + 8), "LDA", "Use fewer topics")
        priors = self._get_priors(model_frame.auto_priors)
        rng = np.random.default_rng(seed)
        result, alpha, beta = search_topics(matrix, counts, self.k, priors, options, rng)
        return model_frame.with_priors(concentration=beta, weight_concentration=alpha), result

    def simulate(
        self,
        rows: int,
        features: int | None = None,
        *,
        length: Any = 50,
        components: Any = None,
        seed: int | None = None,
    ) -> TopicSimulation:
        """Draw documents. A concentration that is "auto" is set to 0.1.

        Parameters
        ----------
        rows : int
            The number of documents.
        features : int, optional
            The vocabulary size. By default it follows ``components``.
        length : int or array (rows,)
            The number of tokens in each document.
        components : array (K, features), optional
            The topics. By default they are drawn from the prior.
        seed : int, optional

        Returns
        -------
        TopicSimulation
            With ``data``, the true topic proportions ``shares``, and the true ``components``.

        Examples
        --------
        >>> truth = um.LDA(3).simulate(100, 60, seed=1)
        >>> truth.data.shape, truth.shares.shape, truth.components.shape
        ((100, 60), (100, 3), (3, 60))
        """
        alpha, beta = (
            _DEFAULT_CONCENTRATION if value == "auto" else value
            for value in (self.weight_concentration, self.concentration)
        )
        mixture = MultinomialMixture(self.k, beta)
        # Only the topics and the document lengths of this simulation are used.
        simulation = mixture.simulate(
            rows, features, length=length, components=components, seed=seed
        )
        rng = np.random.default_rng(None if seed is None else [seed, 1])
        proportions = rng.dirichlet(np.full(self.k, alpha), rows)
        matrix = draw_documents(
            simulation.components, proportions, simulation.data.matrix.sum(1), rng
        )
        return TopicSimulation(from_matrix(matrix), proportions, simulation.components)
