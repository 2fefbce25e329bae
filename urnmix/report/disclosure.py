"""Disclosure control for ``documents=False``: suppress statistics of fewer than five rows."""

import numpy as np

from urnmix.inference.unique_rows import find_unique_rows
from urnmix.preprocessing.binning import Axis
from urnmix.results.cluster_result import ClusterResult
from urnmix.specifications.sequence_frame import SequenceFrame

MIN_CELL_ROWS = 5
_POOLED_LABEL = "(rare values)"


def find_disclosable_features(clustering: ClusterResult) -> np.ndarray:
    """Return a mask of the words or levels that occur in at least `MIN_CELL_ROWS` rows."""
    model_frame = clustering.model_frame
    is_disclosable = model_frame.data.frequency @ (clustering.occurrences > 0) >= MIN_CELL_ROWS
    if model_frame.encoder.open_vocabulary:
        # A word that occurs only in duplicates of one document still identifies that document.
        first_rows = find_unique_rows(model_frame.data.matrix, [])[1]
        is_disclosable &= (model_frame.data.matrix > 0)[first_rows].sum(0) > 1
    elif model_frame.encoder.kind == "binary":  # the count of ones implies the count of zeros
        frequency = model_frame.data.frequency
        matrix = model_frame.get_row_matrix()
        if matrix.shape[1] == len(is_disclosable) and not isinstance(model_frame, SequenceFrame):
            zero_counts = frequency.sum() - frequency @ (matrix != 0)
            is_disclosable &= (zero_counts == 0) | (zero_counts >= MIN_CELL_ROWS)
    return is_disclosable


def find_suppressed_clusters(clustering: ClusterResult, documents: bool) -> np.ndarray:
    """Return a mask of the clusters below `MIN_CELL_ROWS`; all false if ``documents`` is true."""
    return (clustering.sizes < MIN_CELL_ROWS) & (not documents)


def find_sparse_items(clustering: ClusterResult) -> dict[str, np.ndarray]:
    """Return for each item a mask of the clusters with fewer than `MIN_CELL_ROWS` answers."""
    model_frame = clustering.model_frame
    if isinstance(model_frame, SequenceFrame) or model_frame.encoder.open_vocabulary:
        return {}
    members = np.eye(len(clustering.names))[clustering.labels] * model_frame.data.frequency[:, None]
    answer_counts = members.sum(0) - (model_frame.get_row_matrix() < 0).T @ members
    return dict(zip(model_frame.encoder.features, answer_counts < MIN_CELL_ROWS))


def merge_rare_cells(axis: Axis, frequency: np.ndarray) -> Axis:
    """Pool the cells below `MIN_CELL_ROWS`. If the pool is also below it, its rows get code -1."""
    sizes = np.bincount(axis.codes, frequency, len(axis.labels))
    retained_indices = np.flatnonzero(sizes >= MIN_CELL_ROWS)
    labels = [axis.labels[index] for index in retained_indices]
    coordinates = axis.coordinates[retained_indices]
    new_codes = np.full(len(sizes), -1)
    if sizes.sum() - sizes[retained_indices].sum() >= MIN_CELL_ROWS:
        new_codes[:] = len(retained_indices)
        labels = [*labels, _POOLED_LABEL]
        coordinates = np.append(coordinates, np.nan)
    new_codes[retained_indices] = np.arange(len(retained_indices))
    return Axis(axis.name, new_codes[axis.codes], labels, coordinates)
