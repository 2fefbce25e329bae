"""An HMM's state probabilities by step, for prevalence by columns that vary within a sequence."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from urnmix.data.dataset import Dataset
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.postestimation.row_likelihoods import RowLikelihoods
from urnmix.preprocessing.sequences import locate_steps
from urnmix.results.cluster_result import ClusterResult
from urnmix.specifications.sequence_frame import SequenceFrame


def build_step_likelihoods(
    clustering: ClusterResult, long_table: Dataset
) -> tuple[RowLikelihoods, np.ndarray, np.ndarray]:
    """Return `RowLikelihoods` with one row per observed step, and sequences as sampling units.

    Also returns the index of each such row in ``long_table``, and that of its sequence. The steps
    of a sequence with frequency weight w occur w times.
    """
    model_frame = clustering.model_frame
    assert isinstance(model_frame, SequenceFrame)
    model_frame.require_support("prevalence by step")
    layout = locate_steps(long_table)
    fitted_model = clustering.fitted_model
    probabilities = np.concatenate(fitted_model.compute_smoothed_states(model_frame))[
        layout.step_indices
    ]
    frequency = model_frame.data.frequency
    copy_counts = frequency[layout.sequence_indices]
    steps = np.repeat(np.arange(len(copy_counts)), copy_counts)
    copy_indices = np.arange(len(steps)) - (np.cumsum(copy_counts) - copy_counts)[steps]
    sequences = layout.sequence_indices[steps]
    design = SamplingDesign((np.cumsum(frequency) - frequency)[sequences] + copy_indices)
    likelihoods = RowLikelihoods.from_memberships(
        clustering.names, probabilities[steps], np.ones(len(steps), int), True, None, design
    )

    def iter_probability_draws() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if not fitted_model.has_parameter_draws:
            return
        for draw in fitted_model.compute_parameter_draws():
            smoothed = replace(fitted_model, get_parameters=draw.copy).compute_smoothed_states(
                model_frame
            )
            yield np.concatenate(smoothed)[layout.step_indices][steps], likelihoods.mixing_weights

    likelihoods = likelihoods._replace(
        unit_noun="sequences", iter_alternatives=iter_probability_draws
    )
    return likelihoods, layout.order[steps], sequences
