"""The point estimate of a hidden Markov model."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from urnmix.results.cluster_result import get_cluster_names
from urnmix.results.fit import LikelihoodFit, LocalFit
from urnmix.specifications.sequence_frame import SequenceFrame
from urnmix.utils.formatting import Block, Heading


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class HMMFit(LikelihoodFit, LocalFit):
    """A `Fit` whose rows are sequences and whose clusters are states.

    ``weights`` are the expected proportions of steps in each state, and ``responsibilities`` are
    those proportions by sequence. ``predict`` and ``predict_proba`` return an array for each
    sequence.
    """

    model_frame: SequenceFrame

    @property
    def initial(self) -> np.ndarray:
        """The probability of starting in each state, with shape (K,)."""
        return self.variables["initial"]

    @property
    def transitions(self) -> np.ndarray:
        """The probability of a transition from state (row) to state (column), with shape (K, K)."""
        return self.variables["transitions"]

    @property
    def paths(self) -> list[np.ndarray]:
        """The most probable path of each sequence, by Viterbi's algorithm."""
        return self.fitted_model.decode_paths(self.model_frame)

    @property
    def smoothed(self) -> list[np.ndarray]:
        """For each sequence, p(state | the whole sequence), with shape (steps, K)."""
        return self.fitted_model.compute_smoothed_states(self.model_frame)

    def build_blocks(self) -> list[Block]:
        """Return the printed output, with the initial and transition probabilities appended."""
        names = get_cluster_names(self.names, self.k)
        source_states = pd.Index(["start", *names], name="from")
        table = pd.DataFrame([self.initial, *self.transitions], source_states, names)
        return [*super().build_blocks(), Heading("Transitions"), table]
