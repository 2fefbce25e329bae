"""A public model joined to encoded rows, with the names that its results carry."""

import hashlib
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.dataset import Dataset
from urnmix.data.index_alignment import align_to_rows, find_id_indices, is_default_index
from urnmix.data.labels import encode_group_column
from urnmix.data.survey_design import encode_design
from urnmix.errors import DataWarning, InvalidDataError
from urnmix.inference.assessment.identification import count_unidentified_directions
from urnmix.inference.assessment.refitting import Refitter
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.unique_rows import UniqueRows, deduplicate_rows
from urnmix.preprocessing.conversion import as_dataset
from urnmix.preprocessing.design_matrix import build_design_matrix
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.specifications.capabilities import Trait, get_schema_traits, require_supported

if TYPE_CHECKING:
    from urnmix.fitting.pymc_spec import PyMCRefitter
    from urnmix.specifications.model import GenerativeModel, Model


@dataclass(frozen=True)
class LearnedState:
    """What a mixture took from its training rows, and keeps when it is applied to new ones.

    Attributes
    ----------
    group_sizes : list of float
        The total row weight of each group.
    group_features : list of list of int
        The columns on which each group has a factor of its own.
    keyword_priors : dict
        For each seeded cluster, the prior on each of its keywords.
    """

    group_sizes: list[float] = field(default_factory=list)
    group_features: list[list[int]] = field(default_factory=list)
    keyword_priors: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ModelFrame:
    """The link between a user's names and inference's arrays. `Model.encode_data` makes one.

    Attributes
    ----------
    model : Model
        With a number for each prior.
    auto_priors : frozenset of str
        The priors that the user left to the data, by the names of the model's arguments.
    sampled_priors : frozenset of str
        Those of them that have a hyperprior, so that samplers draw them.
    pymc_role : {"", "prior", "likelihood"}
        What a user's PyMC model replaces in the built-in one.
    pymc_refitter : PyMCRefitter, optional
        Present if that model can be rebuilt on other rows. It is not saved.
    trimmed : ndarray (rows,), optional
        See `Dataset`.
    """

    model: Model
    encoder: FeatureEncoder
    data: UniqueRows
    ids: np.ndarray
    learned: LearnedState = field(default_factory=LearnedState, kw_only=True)
    auto_priors: frozenset[str] = field(default=frozenset(), kw_only=True)
    sampled_priors: frozenset[str] = field(default=frozenset(), kw_only=True)
    pymc_role: Literal["", "prior", "likelihood"] = field(default="", kw_only=True)
    pymc_refitter: PyMCRefitter | None = field(default=None, kw_only=True)
    trimmed: np.ndarray | None = field(default=None, kw_only=True)

    @classmethod
    def from_dataset(
        cls,
        model: Model,
        dataset: Dataset,
        encoder: FeatureEncoder,
        known_labels: np.ndarray | None = None,
    ) -> Self:
        """Encode the rows of ``dataset`` with their side information."""
        data = _encode_rows(dataset, encoder, known_labels)
        return cls(model, encoder, data, dataset.ids, trimmed=dataset.trimmed)

    # The model

    @cached_property
    def bound_model(self) -> BoundModel:
        """The model and its rows, as inference takes them."""
        return self.model.bind_frame(self)

    @property
    def bound_mixture(self) -> BoundMixture:
        """`bound_model`, for callers that the capability table has restricted to mixtures."""
        assert isinstance(self.bound_model, BoundMixture)
        return self.bound_model

    @property
    def generative_model(self) -> GenerativeModel:
        """`model`, for callers from which the capability table has excluded k-means."""
        return cast("GenerativeModel", self.model)

    @property
    def refitter(self) -> Refitter:
        """What fits the model again to parts of the rows."""
        return self.pymc_refitter or Refitter(self.bound_model)

    @property
    def min_k(self) -> int:
        """The smallest K that has room for all clusters that are tied to a name."""
        return max(self.model.count_pinned_clusters(self), 1)

    def with_k(self, k: int) -> ModelFrame:
        """Return the frame with ``k`` clusters, by adding or removing free ones."""
        return self if k == self.model.k else self.model.resize_frame(self, k)

    def with_priors(self, **values: Any) -> Self:
        """Return the frame with these arguments of the model replaced."""
        return replace(self, model=replace(self.model, **values))

    def estimate_priors(self, seed: int = 0) -> ModelFrame:
        """Return the frame with empirical Bayes estimates of its ``auto_priors``."""
        return self.model.estimate_priors(self, seed)

    def with_hyperpriors(self) -> ModelFrame:
        """Return the frame in which samplers draw the ``auto_priors``."""
        return self.model.add_hyperpriors(self)

    # Capabilities

    @property
    def traits(self) -> set[Trait]:
        """The properties by which the capability table knows this model and data."""
        is_fixed = self.pymc_refitter is None
        has_trait = {
            Trait.OPEN_VOCABULARY: self.encoder.open_vocabulary,
            Trait.PYMC_MODEL: self.pymc_role,
            Trait.PYMC_LIKELIHOOD: self.pymc_role == "likelihood",
            Trait.FIXED_PYMC_MODEL: self.pymc_role and is_fixed,
            Trait.FIXED_PYMC_LIKELIHOOD: self.pymc_role == "likelihood" and is_fixed,
        }
        traits = {trait for trait, is_present in has_trait.items() if is_present}
        return traits | self.model.traits | get_schema_traits(self.encoder.schema)

    def require_support(self, *operations: str) -> None:
        """Raise `UnsupportedCombinationError` unless the capability table allows ``operations``."""
        require_supported(*operations, *self.traits)

    @property
    def has_identification_test(self) -> bool:
        """Whether the model is a built-in mixture, for which identification is tested."""
        return not (self.pymc_role or self.model.traits & {Trait.HMM, Trait.LDA, Trait.KMEANS})

    @cached_property
    def unidentified_parameter_count(self) -> int:
        """The number of free parameters that the data cannot determine; 0 without a test."""
        return (
            count_unidentified_directions(self.bound_mixture) if self.has_identification_test else 0
        )

    # Other rows

    def read_new_rows(self, data: Any, covariates: Any = None) -> Any:
        """Read ``data`` as the training rows were read."""
        return as_dataset(data, None, covariates, self.encoder)

    def encode_new_rows(self, data: Any, covariates: Any = None, source: Any = None) -> ModelFrame:
        """Return the frame of new rows, none of whose labels counts as known.

        ``source`` is the user's own object, if ``data`` has already been read from it.
        """
        self.require_support("prediction of new rows")
        dataset = self.read_new_rows(data, covariates)
        new_frame = self._replace_rows(dataset)
        if self.pymc_refitter is None or self.pymc_role != "likelihood":
            return new_frame
        source = data if source is None else source
        return self.pymc_refitter.bind_new_rows(new_frame, source, dataset)

    def _replace_rows(self, dataset: Any) -> Self:
        data = _encode_rows(dataset, self.encoder, None)
        return replace(
            self, data=data, ids=dataset.ids, trimmed=dataset.trimmed, pymc_refitter=None
        )

    def select_rows(self, frequency: np.ndarray) -> Self:
        """Return the frame of the rows with a positive entry in ``frequency``, with that weight."""
        rows = np.flatnonzero(frequency)
        return self._take_rows(rows, frequency[rows])

    def repeat_rows(self) -> Self:
        """Return the frame with each row repeated as often as its frequency weight says."""
        rows = np.repeat(np.arange(len(self.ids)), self.data.frequency)
        return self._take_rows(rows, np.ones_like(rows))

    def drop_rows(self) -> Self:
        """Return a frame that can encode new rows, and holds nothing about the training rows."""
        no_rows = np.zeros(0, np.int64)
        return replace(self._take_rows(no_rows, no_rows), encoder=self.encoder.drop_unit_names())

    def _take_rows(self, rows: np.ndarray, frequency: np.ndarray) -> Self:
        index, unique_indices = pd.factorize(self.data.index[rows])  # in order of first appearance
        selected = self.data.select_rows(unique_indices)
        data = UniqueRows.from_index(selected.matrix, index, frequency, **selected.columns)
        trimmed = None if self.trimmed is None else self.trimmed[rows]
        return replace(self, data=data, ids=self.ids[rows], trimmed=trimmed, pymc_refitter=None)

    def expand_observations(self) -> Self:
        """Return the frame in which each observation is a unique row of its own."""
        selected = self.data.select_rows(self.data.observations)
        index = np.arange(len(selected.counts))
        data = UniqueRows.from_index(
            selected.matrix, index, np.ones_like(index), **selected.columns
        )
        return replace(self, data=data, ids=np.repeat(self.ids, self.data.frequency), trimmed=None)

    def match_dataset(self, data: Any) -> Dataset:
        """Return ``data`` with its documents and other columns, if it has exactly these rows."""
        dataset = as_dataset(data, like=self.encoder)
        if len(dataset) == len(self.ids):
            if not self.encoder.schema.positional:
                order = find_id_indices(self.ids, dataset.ids)
                if order is not None and not is_default_index(order):
                    dataset = dataset.take(order)
            # The fit has already reported the words that it dropped.
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                matrix = self.encoder.encode_dataset(dataset)
            if not (matrix != self.get_row_matrix()).nnz:
                return dataset
        raise InvalidDataError("This is not the data that was fitted. Pass the same rows.")

    # Names and values by row

    @property
    def is_survey(self) -> bool:
        """Whether the rows have survey weights, strata or sampling units."""
        return self.encoder.schema.is_survey

    @property
    def survey_weights(self) -> np.ndarray:
        """The survey weight of each row, or 1."""
        weights = self.data.survey_weights
        return np.ones(len(self.ids)) if weights is None else self.expand_rows(weights)

    @property
    def noun(self) -> str:
        """What messages call the rows."""
        return "documents" if self.encoder.schema.text else "rows"

    @property
    def coords(self) -> dict[str, Any]:
        """The labels along each dimension of the parameters."""
        encoder, cluster_names = self.encoder, self.model.cluster_names
        coords = {
            "cluster": np.array(cluster_names, object)
            if cluster_names
            else np.arange(self.model.k),
            "feature": np.array(encoder.names, object),
        }
        optional_coords = {
            "covariate": encoder.covariates.get("terms"),
            "group": encoder.group_names,
            "own_word": [
                f"{group_name}: {encoder.features[column]}"
                for group_name, columns in zip(encoder.group_names, self.learned.group_features)
                for column in columns
            ],
            **self.model.get_extra_coords(encoder),
        }
        return coords | {
            name: np.array(labels, object) for name, labels in optional_coords.items() if labels
        }

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for the same encoded rows in the same order."""
        matrix = self.get_row_matrix()
        values = matrix.data.view(np.int64) if matrix.dtype == float else matrix.data
        arrays = [values, matrix.indices, matrix.indptr, self.data.frequency]
        for other in list(self.get_matrices().values())[1:]:
            arrays += [other.data, other.indices, other.indptr]
        digest = hashlib.sha256(str(matrix.shape).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array, np.int64).data)
        return digest.hexdigest()

    def get_matrices(self) -> dict[str, sparse.csr_array]:
        """Return the encoded matrices, by the prefix under which each is saved."""
        return {"": self.data.matrix}

    def align_values(self, values: Any, description: str) -> Any:
        """Return a user's ``values`` in the order of these rows, matched by id if they have ids."""
        return align_to_rows(values, description, self.encoder.schema, self.ids)

    def get_row_matrix(self) -> sparse.csr_array:
        """Return the encoded matrix with a row for each row of the dataset."""
        return self.expand_rows(self.data.matrix)

    def count_occurrences(self) -> sparse.csr_array:
        """Return how often each row has each feature of ``components``."""
        if not self.encoder.levels:
            return self.get_row_matrix()
        return self.expand_rows(self.bound_model.family.count_occurrences()[0])

    def index_labelled_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each unit that has a label, its index in an E-step's labels and its row."""
        return self.data.index, np.arange(len(self.ids))

    def expand_rows(self, values: Any) -> Any:
        """Convert ``values`` by unique row to values by row of the dataset."""
        index = self.data.index
        return values if len(index) == values.shape[0] else values[index]


def _encode_rows(
    dataset: Dataset, encoder: FeatureEncoder, known_labels: np.ndarray | None
) -> UniqueRows:
    covariates = build_design_matrix(dataset.other, encoder.covariates, dataset)
    group_index = encode_group_column(
        dataset, encoder.schema.get_column("group"), encoder.group_names
    )
    survey_weights, sampling_unit_index, stratum_index = encode_design(dataset)
    return deduplicate_rows(
        encoder.encode_dataset(dataset),
        dataset.weights,
        covariates=covariates,
        group_index=group_index,
        known_labels=known_labels,
        survey_weights=survey_weights,
        sampling_unit_index=sampling_unit_index,
        stratum_index=stratum_index,
    )
