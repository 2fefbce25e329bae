"""The observed rows of a model, with the optional columns that accompany them."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from scipy import sparse

from urnmix.models.family import as_kernel_csr

_LOG_ZERO = -1e30  # stands for log 0, so that differences of log probabilities stay finite


@dataclass(frozen=True, eq=False)
class ModelData:
    """A feature matrix with a count for each row, and optional side information by row.

    Attributes
    ----------
    matrix : csr_array (rows, features)
        Counts; or for items the level codes, where 0 is the first level and -1 is missing.
    counts : ndarray (rows,)
        The number of observations of each row. Folds and resamples differ only in this.
    covariates : ndarray (rows, terms), optional
        The design matrix of the mixing distribution.
    group_index : ndarray (rows,), optional
    known_labels : ndarray (rows,), optional
        The cluster where it was observed, and otherwise -1. Such a row contributes p(row, label).
    survey_weights : ndarray (rows,), optional
        Scaled to a mean of 1. Present whenever there are sampling units or strata.
    sampling_unit_index, stratum_index : ndarray (rows,), optional
    """

    matrix: sparse.csr_array
    counts: np.ndarray
    covariates: np.ndarray | None = None
    group_index: np.ndarray | None = None
    known_labels: np.ndarray | None = None
    survey_weights: np.ndarray | None = None
    sampling_unit_index: np.ndarray | None = None
    stratum_index: np.ndarray | None = None

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The optional columns that are present, by field name."""
        columns = {name: getattr(self, name) for name in COLUMN_NAMES}
        return {name: column for name, column in columns.items() if column is not None}

    @cached_property
    def row_weights(self) -> np.ndarray:
        """The power of each row in the likelihood: its count times any survey weight."""
        return self.counts if self.survey_weights is None else self.counts * self.survey_weights

    def select_rows(self, indices: np.ndarray) -> ModelData:
        """Return the rows at ``indices``, with their counts and columns."""
        return self.with_matrix(as_kernel_csr(self.matrix[indices]), indices, self.counts[indices])

    def select_by_count(self, counts: np.ndarray) -> ModelData:
        """Return the rows whose entry in ``counts`` is positive, with those counts."""
        return self.with_counts(counts).select_rows(find_counted_rows(counts))

    def with_counts(self, counts: np.ndarray) -> ModelData:
        """Return the same rows with other counts."""
        return ModelData(self.matrix, np.asarray(counts, float), **self.columns)

    def with_columns(self, **columns: np.ndarray | None) -> ModelData:
        """Return the same rows with some columns replaced. None removes a column."""
        return ModelData(self.matrix, self.counts, **self.columns | columns)

    def with_matrix(
        self, matrix: sparse.csr_array, source_rows: np.ndarray, counts: np.ndarray
    ) -> ModelData:
        """Return the rows of ``matrix``, with the columns of the rows ``source_rows``."""
        columns = {name: column[source_rows] for name, column in self.columns.items()}
        return ModelData(matrix, np.asarray(counts, float), **columns)

    def compute_label_mask(self, k: int) -> np.ndarray | float:
        """Return log factors (rows, K) that exclude all but a known label; 0 without labels."""
        if self.known_labels is None:
            return 0.0
        labels = self.known_labels[:, None]
        return _LOG_ZERO * ((labels != np.arange(k)) & (labels >= 0))


COLUMN_NAMES = tuple(field.name for field in fields(ModelData))[2:]


def find_counted_rows(counts: np.ndarray) -> np.ndarray:
    """Return the indices of the positive ``counts``, or all indices if there is none."""
    return np.flatnonzero(counts) if counts.any() else np.arange(len(counts))
