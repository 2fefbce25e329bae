"""A model joined to encoded sequences."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from urnmix.data.dataset import Dataset
from urnmix.data.frequency_weights import with_weights
from urnmix.errors import InvalidDataError
from urnmix.inference.hmm.bound_hmm import BoundHMM, FewSequenceHMM
from urnmix.inference.unique_rows import deduplicate_rows
from urnmix.models.family import build_csr
from urnmix.preprocessing.encoders import ENCODERS, FeatureEncoder
from urnmix.preprocessing.sequences import SYMBOL, split_sequences
from urnmix.specifications.capabilities import Trait, require_supported
from urnmix.specifications.model import Model
from urnmix.specifications.model_frame import ModelFrame


@dataclass(frozen=True, eq=False)
class SequenceFrame(ModelFrame):
    """A frame whose rows are sequences.

    Attributes
    ----------
    steps : csr_array (unique steps, features)
        For each step of each sequence, ``data.matrix`` holds its row in this matrix, plus 1.
    """

    steps: sparse.csr_array

    @classmethod
    def from_sequences(
        cls, model: Model, data: Any, weights: Any, encoder: FeatureEncoder | None = None
    ) -> Self:
        """Encode sequences by ``encoder``, which by default is learned from them."""
        steps, lengths, sequences = split_sequences(data, encoder)
        if not lengths.sum():
            raise InvalidDataError("The sequences have no steps.")
        if weights is not None and (encoder is None or len(weights) == len(lengths)):
            sequences = with_weights(sequences, weights)
        encoder = encoder or ENCODERS[model.kind].from_dataset(steps)
        unique_steps = deduplicate_rows(encoder.encode_dataset(steps))
        starts = np.cumsum([0, *lengths])
        positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
        matrix = build_csr(unique_steps.index + 1, positions, starts, int(lengths.max()))
        unique_sequences = deduplicate_rows(matrix, sequences.weights)
        return cls(model, encoder, unique_sequences, sequences.ids, unique_steps.matrix)

    @property
    def bound_hmm(self) -> BoundHMM:
        """`bound_model`, with its precise type."""
        assert isinstance(self.bound_model, BoundHMM)
        return self.bound_model

    @property
    def traits(self) -> set[Trait]:
        """The properties by which the capability table knows this model and data."""
        if len(self.ids) and isinstance(self.bound_model, FewSequenceHMM):
            return super().traits | {Trait.FEW_SEQUENCES}
        return super().traits

    @property
    def noun(self) -> str:
        """What messages call the rows."""
        return "sequences"

    @property
    def coords(self) -> dict[str, Any]:
        """The labels along each dimension of the parameters."""
        return super().coords | {"next_cluster": np.arange(self.model.k)}

    def get_matrices(self) -> dict[str, sparse.csr_array]:
        """Return the encoded matrices, by the prefix under which each is saved."""
        return super().get_matrices() | {"step_": self.steps}

    def read_new_rows(self, data: Any, covariates: Any = None) -> Any:
        """Return ``data`` unchanged, since sequences are read as they are encoded."""
        if covariates is not None:
            require_supported(Trait.HMM, Trait.COVARIATES)
        return data

    def _replace_rows(self, dataset: Any) -> Self:
        new = self.from_sequences(self.model, dataset, None, self.encoder)
        return replace(self, data=new.data, ids=new.ids, steps=new.steps, pymc_refitter=None)

    def drop_rows(self) -> Self:
        """Return a frame that can encode new sequences, and holds none of the training ones."""
        return replace(super().drop_rows(), steps=self.steps[:0])

    def match_dataset(self, data: Any) -> Dataset:
        """Return ``data`` with a row for each sequence, if it has exactly these sequences."""
        other = self.from_sequences(self.model, data, self.data.frequency, self.encoder)
        if other.fingerprint != self.fingerprint:
            raise InvalidDataError(
                "This is not the data that was fitted. Pass the same sequences, in order."
            )
        sequences = split_sequences(data, self.encoder)[2]
        if self.encoder.features != [SYMBOL]:
            return sequences
        symbols = np.array([*self.encoder.levels[0], "?"], object)[self.steps.toarray()[:, 0]]
        matrix = self.get_row_matrix()
        return replace(sequences, documents=np.split(symbols[matrix.data - 1], matrix.indptr[1:-1]))

    def count_occurrences(self) -> sparse.csr_array:
        """Return how often each sequence has each feature of ``components``."""
        matrix = self.get_row_matrix()
        layout = np.ones(matrix.nnz), matrix.data - 1, matrix.indptr
        step_counts = sparse.csr_array(layout, (matrix.shape[0], self.steps.shape[0]))
        return step_counts @ self.bound_model.family.count_occurrences()[0]

    def index_labelled_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each step, its index among the unique sequences' steps and its sequence."""
        steps = self.split_steps(np.arange(self.data.matrix.nnz))
        return np.concatenate(steps), np.repeat(np.arange(len(steps)), list(map(len, steps)))

    def split_steps(self, values: np.ndarray) -> list[np.ndarray]:
        """Split ``values`` for the steps of the unique sequences into an array for each row."""
        parts = np.split(values, self.data.matrix.indptr[1:-1])
        return [parts[index] for index in self.data.index]
