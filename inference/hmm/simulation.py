"""Simulation of sequences, for predictive checks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.inference.assessment.missingness import fit_missingness
from urnmix.inference.assessment.predictive_checks import (
    DataSummary,
    Simulator,
    build_simulator,
    compute_mean_parameters,
    find_first_observations,
)
from urnmix.inference.hmm.bound_hmm import BoundHMM
from urnmix.inference.unique_rows import deduplicate_rows, expand_counts
from urnmix.kernels.jit_cache import kernel
from urnmix.models.family import as_kernel_csr, build_csr
from urnmix.models.model_data import ModelData

type StepSimulator = Callable[[np.ndarray, np.ndarray, np.random.Generator], sparse.csr_array]


@build_simulator.register
def _build_hmm_simulator(bound_model: BoundHMM, draws: np.ndarray, posterior: bool) -> Simulator:
    """Simulate a new state path for each sequence, preserving its length and its blank steps."""
    mean_parameters = compute_mean_parameters(bound_model, draws)
    observed = bound_model.sequences[expand_counts(bound_model.counts)]
    first_indices = find_first_observations(bound_model.counts)
    draw_steps = _build_step_simulator(bound_model.family, observed.data - 1)

    def summarize_sequences(hmm: BoundHMM, scored_rows: np.ndarray | slice) -> DataSummary:
        sequences = hmm.sequences
        occurrences = hmm.family.count_occurrences()[0]
        csr_arrays = np.ones(sequences.nnz), sequences.data - 1, sequences.indptr
        step_counts = sparse.csr_array(csr_arrays, (sequences.shape[0], occurrences.shape[0]))
        # Persistence is the mean number of features that a step and its predecessor both have.
        noninitial_steps = np.flatnonzero(sequences.indices)
        has_feature = occurrences > 0
        current_features = has_feature[sequences.data[noninitial_steps] - 1]
        previous_features = has_feature[sequences.data[noninitial_steps - 1] - 1]
        common_feature_counts = current_features.multiply(previous_features).sum(1)
        step_weights = np.repeat(hmm.counts, hmm.lengths)[noninitial_steps]
        persistence = step_weights @ common_feature_counts / max(step_weights.sum(), 1)
        return DataSummary(
            step_counts @ occurrences,
            hmm.counts,
            persistence,
            hmm.e_step(mean_parameters, True).row_log_likelihoods[scored_rows],
        )

    def simulate_replicate(draw_index: int, rng: np.random.Generator) -> DataSummary:
        log_transitions, emission_parameters = bound_model.split_parameters(draws[draw_index])
        states = np.empty(observed.nnz, np.int32)
        _draw_states(np.exp(log_transitions), observed.indices, rng.random(observed.nnz), states)
        steps = draw_steps(emission_parameters, states, rng)
        steps.sum_duplicates()
        unique_steps = deduplicate_rows(steps)
        sequences = build_csr(
            unique_steps.index + 1, observed.indices, observed.indptr, observed.shape[1]
        )
        family = bound_model.family.rebind(unique_steps.matrix)
        data = ModelData(sequences, np.ones(observed.shape[0]))
        return summarize_sequences(replace(bound_model, family=family, data=data), first_indices)

    return summarize_sequences(bound_model, slice(None)), simulate_replicate


def _build_step_simulator(family: Any, steps: np.ndarray) -> StepSimulator:
    """Return a simulator of the rows ``steps`` of the family's matrix, given their states.

    An item may be missing because of another answer of its step, so the missing cells of a step
    that is not blank are drawn from their estimated mechanism.
    """
    is_answered = ~family.find_blank_rows()[steps]
    answered = steps[is_answered]
    if not (family.matrix[np.unique(answered)].data < 0).any():
        return lambda parameters, states, rng: family.simulate(parameters, steps, states, rng)
    codes = family.matrix.toarray()
    step_counts = np.bincount(answered, minlength=len(codes))
    no_covariates = np.empty((len(steps), 0))
    mechanism = fit_missingness(codes, no_covariates[: len(codes)], step_counts)
    complete_family = family.rebind(as_kernel_csr(sparse.csr_array(np.maximum(codes, 0))))

    def draw_steps(
        parameters: np.ndarray, states: np.ndarray, rng: np.random.Generator
    ) -> sparse.csr_array:
        values = complete_family.simulate(parameters, steps, states, rng).toarray()
        rows, is_missing, _ = mechanism.delete_cells(values, no_covariates, is_answered * 1, rng)
        masked = np.full(values.shape, -1)
        masked[rows] = np.where(is_missing, -1, values[rows])
        return as_kernel_csr(sparse.csr_array(masked))

    return draw_steps


@kernel
def _draw_states(
    transitions: np.ndarray, positions: np.ndarray, uniforms: np.ndarray, states: np.ndarray
) -> None:
    """Fill ``states`` with the concatenated state paths, by inverse transform sampling.

    ``transitions`` is the initial distribution π stacked above the transition matrix A.
    ``positions`` holds each step's index within its sequence.
    """
    for step in range(len(states)):
        source, state = states[step - 1] + 1 if positions[step] else 0, 0
        remainder = uniforms[step] - transitions[source, 0]
        while remainder >= 0 and state < transitions.shape[1] - 1:
            state += 1
            remainder -= transitions[source, state]
        states[step] = state
