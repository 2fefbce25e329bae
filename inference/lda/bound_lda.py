"""The bound LDA model: each token's label is drawn from its document's topic proportions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from urnmix.inference.bound_model import BoundModel, EStepResult, ModelSpec, Sampler
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.lda.cvb0 import search_topics
from urnmix.inference.lda.fold_in import estimate_log_probabilities, infer_topic_proportions
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.model_data import ModelData


@dataclass(frozen=True)
class LDASpec(ModelSpec):
    """Latent Dirichlet allocation."""

    mixing: DirichletMixing
    family: ConjugateFamily
    is_learned: tuple[bool, bool]  # whether each fit learns α and β

    def bind_data(self, data: ModelData) -> BoundLDA:
        """Bind the model to the documents ``data``."""
        return BoundLDA(
            self.k, self.mixing, self.family.rebind(data.matrix), data, is_learned=self.is_learned
        )


@dataclass(frozen=True)
class BoundLDA(BoundModel):
    """LDA bound to documents. Both priors are symmetric.

    The concentration of ``mixing`` is that of each document's topic proportions.

    Attributes
    ----------
    build_pymc_model : callable
        Returns the PyMC model that NUTS samples, with the topic proportions as ``"shares"``.
    """

    mixing: DirichletMixing
    family: ConjugateFamily
    build_pymc_model: Callable[[], Any] | None = None
    is_sampled: tuple[bool, bool] = (False, False)  # whether MCMC also samples α and β
    is_learned: tuple[bool, bool] = (False, False)  # whether a refit learns α and β again

    validation = "document completion"

    @property
    def spec(self) -> LDASpec:
        """The same model without its documents."""
        return LDASpec(self.k, self.mixing, self.family, self.is_learned)

    @property
    def priors(self) -> tuple[float, float]:
        """The concentrations α, of the topic proportions, and β, of the word probabilities."""
        return float(self.mixing.prior[0, 0]), float(self.family.prior[0, 0])

    def e_step(self, parameters: np.ndarray, rows: bool = False) -> EStepResult:
        """Return only the topic proportions, since the likelihood has no closed form.

        `estimate_row_log_likelihoods` estimates the likelihood.
        """
        components = self.unpack_parameters(parameters)["components"]
        proportions = infer_topic_proportions(self.family.matrix, components, self.priors[0])
        sizes = self.counts @ proportions
        return EStepResult(np.nan, sizes, np.empty(0), sizes[None], responsibilities=proportions)

    def estimate_row_log_likelihoods(self, parameters: np.ndarray) -> np.ndarray:
        """Return a Monte Carlo estimate of each unique document's log probability."""
        components = self.unpack_parameters(parameters)["components"]
        log_probabilities = estimate_log_probabilities(
            self.family.matrix, components, self.priors[0]
        )
        return log_probabilities + self.family.constant

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers that apply, the fastest first."""
        return "gibbs", "nuts"

    @property
    def is_high_dimensional(self) -> bool:
        """True, since the rows are documents."""
        return True


@search_optimum.register
def _search_topics(
    bound_model: BoundLDA,
    options: EMOptions,
    rng: np.random.Generator,
    extra_starts: Sequence[np.ndarray] = (),
) -> SearchResult:
    alpha, beta = (
        None if is_learned else value
        for value, is_learned in zip(bound_model.priors, bound_model.is_learned)
    )
    data = bound_model.data
    return search_topics(data.matrix, data.counts, bound_model.k, (alpha, beta), options, rng)[0]
