"""The bound hidden Markov model, whose E-step is the forward-backward algorithm."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from urnmix.inference.bound_mixture import BoundMixture, build_mixture
from urnmix.inference.bound_model import BoundModel, EStepResult, ModelSpec, Sampler
from urnmix.inference.hmm import forward_backward
from urnmix.kernels.simd import WIDTH
from urnmix.models.families.conjugate import ConjugateFamily
from urnmix.models.family import SMALLEST
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.models.model_data import ModelData


def build_hmm(
    k: int, mixing: DirichletMixing, family: ConjugateFamily, data: ModelData
) -> BoundHMM:
    """Return a `FewSequenceHMM` if whole sequences cannot be held out, and else a `BoundHMM`."""
    step_count = data.counts @ np.diff(data.matrix.indptr)
    if round(data.counts.sum()) < 5 and step_count >= 20:
        return FewSequenceHMM(k, mixing, family, data)
    return BoundHMM(k, mixing, family, data)


def count_steps(data: ModelData, unique_step_count: int) -> np.ndarray:
    """Return the number of observations of each unique step in the sequences ``data``."""
    step_weights = np.repeat(data.counts, np.diff(data.matrix.indptr))
    return np.bincount(data.matrix.data - 1, step_weights, unique_step_count)


@dataclass(frozen=True)
class HMMSpec(ModelSpec):
    """Markov mixing over a family that is bound to the unique steps."""

    mixing: DirichletMixing
    family: ConjugateFamily

    def bind_data(self, data: ModelData) -> BoundHMM:
        """Bind the model to sequences of the family's steps, and learn any pooled prior."""
        family = self.family.learn_pooled_prior(count_steps(data, self.family.design.shape[0]))
        return build_hmm(self.k, self.mixing, family, data)


@dataclass(frozen=True)
class BoundHMM(BoundModel):
    """A hidden Markov model, in which each row of ``data`` is a sequence.

    The family is bound to the unique steps. For each step of each sequence, ``data.matrix`` holds
    the step's row in the family's matrix, plus 1.
    """

    mixing: DirichletMixing
    family: ConjugateFamily

    @property
    def spec(self) -> HMMSpec:
        """The same model without its sequences."""
        return HMMSpec(self.k, self.mixing, self.family)

    @property
    def sequences(self) -> sparse.csr_array:
        """The step codes, with shape (sequences, maximum length)."""
        return self.data.matrix

    def find_blank_rows(self) -> np.ndarray:
        """Mark the sequences in which nothing was observed."""
        is_observed = ~self.family.find_blank_rows()[self.sequences.data - 1]
        sequence_indices = np.repeat(np.arange(len(self.counts)), self.lengths)
        return np.bincount(sequence_indices, is_observed, len(self.counts)) == 0

    def e_step(self, parameters: np.ndarray, rows: bool = False) -> EStepResult:
        """Return the expected sufficient statistics; with ``rows``, also the results by row."""
        kernel_arguments, log_offsets = self.build_kernel_arguments(parameters)
        k = self.k
        sequences = self.sequences
        step_responsibilities = np.empty((sequences.nnz if rows else 0, k))
        log_likelihoods, _, transition_statistics, state_counts = (
            forward_backward.run_forward_backward(*kernel_arguments, step_responsibilities)
        )
        state_counts = state_counts[:, :k]
        total_log_likelihood = self.counts @ log_likelihoods + self.rows.counts @ log_offsets
        responsibilities = step_responsibilities
        if rows:
            # A sequence's responsibilities are the expected fractions of its steps in each state.
            csr_arrays = np.ones(sequences.nnz), np.arange(sequences.nnz), sequences.indptr
            step_indicator = sparse.csr_array(csr_arrays, (len(log_likelihoods), sequences.nnz))
            log_likelihoods = log_likelihoods + step_indicator @ log_offsets[sequences.data - 1]
            responsibilities = step_indicator @ step_responsibilities
            responsibilities[self.lengths == 0] = self.get_mixing_weights(parameters)
            responsibilities /= responsibilities.sum(1, keepdims=True)
        statistics = np.ascontiguousarray(self._transposed_design @ state_counts)
        transitions = kernel_arguments[3]
        transition_counts = transition_statistics[:, :k] * transitions
        return EStepResult(
            total_log_likelihood,
            state_counts.sum(0),
            statistics,
            transition_counts,
            log_likelihoods,
            responsibilities,
            step_responsibilities,
        )

    def compute_log_emissions(self, parameters: np.ndarray) -> np.ndarray:
        """Return log p(step | state), with shape (unique steps, K)."""
        offset, coefficients = self.family.natural(self.split_parameters(parameters)[1])
        return self.family.design @ coefficients + offset + self.family.constant[:, None]

    def build_kernel_arguments(self, parameters: np.ndarray) -> tuple[tuple[Any, ...], np.ndarray]:
        """Return the leading arguments of the forward-backward kernels, and the log offsets.

        A unique step's offset is its maximum log emission, which is subtracted to avoid underflow.
        """
        log_emissions = self.compute_log_emissions(parameters)
        log_offsets = log_emissions.max(1)
        log_floor = np.log(SMALLEST)
        emissions = np.exp(np.maximum(log_emissions - log_offsets[:, None], log_floor))
        transitions = np.exp(np.maximum(self.split_parameters(parameters)[0], log_floor))
        sequences = self.sequences
        return (sequences.indptr, sequences.data, self.counts, transitions, emissions), log_offsets

    def compute_smoothed_states(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return p(z_t | x) and log p(x_t | x before t), for the concatenated steps."""
        kernel_arguments, log_offsets = self.build_kernel_arguments(parameters)
        state_probabilities = np.empty((self.sequences.nnz, self.k))
        scales = forward_backward.run_forward_backward(*kernel_arguments, state_probabilities)[1]
        return state_probabilities, np.log(scales) + log_offsets[self.sequences.data - 1]

    def decode_paths(self, parameters: np.ndarray) -> np.ndarray:
        """Return the most probable state paths, concatenated, by the Viterbi algorithm."""
        log_transitions = np.ascontiguousarray(self.split_parameters(parameters)[0])
        log_emissions = self.compute_log_emissions(parameters)
        return forward_backward.decode_viterbi_paths(
            self.sequences.indptr, self.sequences.data, log_transitions, log_emissions
        )

    @cached_property
    def _transposed_design(self) -> sparse.csc_array:
        return self.family.design.T

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of steps in each sequence."""
        return np.diff(self.sequences.indptr)

    @cached_property
    def rows(self) -> BoundMixture:
        """The mixture that treats the steps as independent rows."""
        data = ModelData(self.family.matrix, count_steps(self.data, self.family.design.shape[0]))
        return build_mixture(self.k, DirichletMixing(1.0), self.family, data)

    @cached_property
    def e_step_cost(self) -> int:
        """The cost of the forward-backward pass plus that of the emissions."""
        vector_count = math.ceil(self.k / WIDTH)
        return self.sequences.nnz * (40 + 3 * self.k) * vector_count + self.rows.e_step_cost

    @property
    def samplers(self) -> tuple[Sampler, ...]:
        """The samplers that apply, the fastest first."""
        return "gibbs", "nuts"


@dataclass(frozen=True)
class FewSequenceHMM(BoundHMM):
    """An HMM with too few sequences to hold any out, so their later steps are held out instead."""

    validation = "forecasting"

    def truncate_sequences(self, lengths: np.ndarray) -> Self:
        """Return the same model, bound to the first ``lengths`` steps of the sequences."""
        sequences = self.sequences
        indptr = np.cumsum([0, *lengths], dtype=np.int32)
        is_retained = sequences.indices < np.repeat(lengths, self.lengths)
        csr_arrays = sequences.data[is_retained], sequences.indices[is_retained], indptr
        truncated = sparse.csr_array(csr_arrays, sequences.shape)
        return replace(self, data=ModelData(truncated, self.counts))
