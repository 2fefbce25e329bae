"""Hidden Markov models."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.dataset import Dataset, from_matrix
from urnmix.data.schema import Schema
from urnmix.errors import validate_choice, validate_integer, validate_number
from urnmix.inference.hmm.bound_hmm import BoundHMM, build_hmm, count_steps
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import Family
from urnmix.models.hmm import build_generative_hmm, build_marginalized_hmm, draw_states
from urnmix.models.mixing.markov import MarkovMixing
from urnmix.models.mixture import Mixture
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.specifications.capabilities import Trait, get_schema_traits, require_supported
from urnmix.specifications.family_model import (
    FamilyModel,
    require_dense_memory,
    require_fit_memory,
)
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.mixtures import BernoulliMixture, CategoricalMixture, MultinomialMixture
from urnmix.specifications.sequence_frame import SequenceFrame
from urnmix.specifications.simulation import build_placeholder_family, draw_parameters

_EMISSIONS: dict[str, type[MixtureModel]] = {
    "categorical": CategoricalMixture,
    "bernoulli": BernoulliMixture,
    "multinomial": MultinomialMixture,
}


class SequenceSimulation(NamedTuple):
    """Simulated sequences, their true states ``labels`` (an array each) and true parameters."""

    data: Dataset
    labels: list[np.ndarray]
    initial: np.ndarray
    transitions: np.ndarray
    components: np.ndarray


@dataclass(frozen=True)
class HMM(FamilyModel):
    """A hidden Markov model, for sequences of symbols, items or counts.

    ::

        π, and each row of A ~ Dirichlet(weight_concentration)
        z_1 ~ Categorical(π)     z_t ~ Categorical(A[z_(t-1)])     x_t | z_t as in the mixture

    Its data is a wide table or a list of sequences of symbols; a list of arrays (steps,
    features); or a long table from ``read(..., sequence=, time=)``. Missing steps are marginalized.

    Parameters
    ----------
    k : int
        The number of hidden states, at most 500.
    concentration : float or "auto", optional
        The concentration of the emission prior, as in `MixtureModel`.
    weight_concentration : float
        The concentration of the Dirichlet prior on π and on each row of A.
    emission : {"categorical", "bernoulli", "multinomial"}
        The distribution of a step given its state, as in the mixture of that name.
    pooling : float
        As in `MixtureModel`.

    Returns
    -------
    HMM
        An immutable specification, to pass to `fit_em`, `sample` or `compare_k`.

    References
    ----------
    Rabiner (1989), A tutorial on hidden Markov models and selected applications in speech
    recognition.

    Examples
    --------
    >>> fit = um.fit_em(um.HMM(2), [list("aaaabbbbaaaa"), list("bbbbbbaaaaaa")], seed=1)
    >>> fit.transitions.shape, fit.components.shape
    ((2, 2), (2, 2))
    """

    emission: str = "categorical"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("emission", self.emission, _EMISSIONS)
        validate_integer("k", self.k, 1, 500)
        validate_number("An HMM's weight_concentration", self.weight_concentration)

    @property
    def kind(self) -> Any:  # type: ignore[override]
        """The feature type of the emission family."""
        return _EMISSIONS[self.emission].kind

    def family(self, matrix: sparse.csr_array, encoder: FeatureEncoder) -> Family:
        """Return the emission family on the encoded steps ``matrix``."""
        return _EMISSIONS[self.emission](self.k, self.concentration).family(matrix, encoder)

    @property
    def traits(self) -> set[Trait]:
        """The keys of this model in the capability table."""
        return {Trait.HMM}

    def encode_data(self, data: Any, weights: Any = None, covariates: Any = None) -> SequenceFrame:
        """Encode and deduplicate the sequences ``data``."""
        if covariates is not None:
            require_supported(Trait.HMM, Trait.COVARIATES)
        if isinstance(data, Dataset):
            require_supported(Trait.HMM, *get_schema_traits(data.schema))
        model_frame = SequenceFrame.from_sequences(self, data, weights, self.reused_encoder)
        return self.initialize_priors(model_frame)

    def bind_frame(self, model_frame: SequenceFrame) -> BoundHMM:
        """Compose Markov mixing and the emission family on the sequences."""
        data, steps = model_frame.data, model_frame.steps
        mean_length = np.average(np.diff(data.matrix.indptr), weights=data.counts)
        mixing = MarkovMixing(self.k, self.weight_concentration, max(round(mean_length), 1))
        family = self.build_family(model_frame, steps, count_steps(data, steps.shape[0]))
        assert isinstance(family, ConjugateFamily)
        bound_hmm = build_hmm(self.k, mixing, family, data)
        require_fit_memory(bound_hmm, len(model_frame.ids))
        return bound_hmm

    def build_pymc_model(self, model_frame: SequenceFrame, marginalize: bool) -> Any:
        """Return the PyMC model of `to_pymc` for encoded data."""
        bound_hmm, data = model_frame.bound_hmm, model_frame.data
        if marginalize:
            return build_marginalized_hmm(bound_hmm, data, model_frame.coords)
        require_dense_memory(model_frame, bound_hmm.rows.n_observations)
        return build_generative_hmm(bound_hmm, data.matrix[data.observations], model_frame.coords)

    def simulate(
        self,
        rows: int,
        features: int | None = None,
        *,
        length: Any = 50,
        tokens: int = 20,
        initial: Any = None,
        transitions: Any = None,
        components: Any = None,
        seed: int | None = None,
    ) -> SequenceSimulation:
        """Draw sequences. Parameters that are not specified are drawn from the prior.

        Parameters
        ----------
        rows : int
            The number of sequences.
        features : int, optional
            The number of symbols, binary items or words. By default it follows ``components``.
        length : int or array (rows,)
            The number of steps in each sequence.
        tokens : int
            The number of tokens in each step, for multinomial emissions.
        initial : array (K,), optional
            The distribution of the first state.
        transitions : array (K, K), optional
            The transition matrix, whose rows sum to 1.
        components : array (K, features), optional
            The emission probabilities.
        seed : int, optional

        Returns
        -------
        SequenceSimulation
            With ``data`` as a long table, and the true ``labels``, ``initial``, ``transitions`` and
            ``components``.

        Examples
        --------
        >>> truth = um.HMM(2).simulate(5, 4, length=20, seed=1)
        >>> truth.data.shape, len(truth.labels), truth.transitions.shape
        ((100, 1), 5, (2, 2))
        """
        rng = np.random.default_rng(seed)
        lengths = np.broadcast_to(length, validate_integer("rows", rows))
        lengths = np.array([validate_integer("length", step_count) for step_count in lengths])
        feature_count: Any = features
        if features is None and components is not None:
            feature_count = np.shape(components)[-1]
        encoder = self.build_simulation_encoder(
            [feature_count] if self.kind == "levels" else feature_count
        )
        family = build_placeholder_family(self, encoder, lengths.sum(), tokens)
        mixing = MarkovMixing(self.k, self.weight_concentration, 1)
        model = Mixture(self.k, mixing, family)
        user_values = {"initial": initial, "transitions": transitions, "components": components}
        parameters = draw_parameters(model, user_values, rng)
        mixing_parameters, family_parameters = model.split_parameters(parameters)
        true_values = model.unpack_parameters(parameters)
        sequence_indices = np.repeat(np.arange(rows), lengths)
        step_count = len(sequence_indices)
        is_first_step = np.diff(sequence_indices, prepend=-1) > 0
        states = draw_states(np.exp(mixing_parameters), is_first_step, rng.random(step_count))
        matrix = family.simulate(family_parameters, np.arange(step_count), states, rng)
        data = from_matrix(matrix, ["symbol"] if self.kind == "levels" else None)
        row_metadata = pd.DataFrame({"sequence": sequence_indices})
        data = replace(data, other=row_metadata, schema=Schema({"sequence": "sequence"}))
        paths = np.split(states, np.cumsum(lengths)[:-1])
        return SequenceSimulation(data, paths, **{name: true_values[name] for name in user_values})
