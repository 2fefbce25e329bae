"""Lookup tables over groups of items, so that the E-step reads one precomputed sum for each group.

Eight binary items have at most 256 combinations of levels. With many rows it is cheaper to score
each combination once. The design is then the product of two sparse matrices::

    design (rows, levels) = codes (rows, combinations) @ combinations (combinations, levels)
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from urnmix.kernels.jit_cache import kernel
from urnmix.models.family import build_csr

_MAX_COMBINATIONS = 256
_MIN_ROWS = 500
_MAX_COST_RATIO = 0.7  # maximum cost of the factored E-step, relative to the unfactored one


class FactoredDesign(NamedTuple):
    """A design matrix as the CSR arrays of its two factors.

    Attributes
    ----------
    indptr, indices, values : ndarray
        The left factor (rows, combinations), or the design itself if it is not factored.
    combination_indptr, combination_indices : ndarray
        The binary right factor (combinations, levels). Empty if the design is not factored.
    """

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    combination_indptr: np.ndarray = np.zeros(0, np.int32)
    combination_indices: np.ndarray = np.zeros(0, np.int32)

    @classmethod
    def from_csr(cls, design: sparse.csr_array) -> FactoredDesign:
        """Wrap ``design`` without factoring it."""
        return cls(design.indptr, design.indices, design.data)


def build_factored_design(design: sparse.csr_array, bounds: np.ndarray) -> FactoredDesign:
    """Return ``design`` in factored form if that makes the E-step cheaper, else unfactored.

    Each row must have at most one 1 in each block of columns that ``bounds`` delimits.
    """
    if design.shape[0] < _MIN_ROWS or design.nnz < 3 * design.shape[0]:
        return FactoredDesign.from_csr(design)
    is_used = np.bincount(design.indices, minlength=design.shape[1]) > 0
    max_combinations = min(_MAX_COMBINATIONS, design.shape[0] // 16)
    indptr, codes, spans, combination_count = _encode_combinations(
        design.indptr, design.indices, bounds, is_used, max_combinations
    )
    left_factor = build_csr(np.ones(len(codes), np.int32), codes, indptr, combination_count)
    right_factor = _gather_combinations(design.indices, spans[:combination_count])
    if (
        left_factor.nnz + 2 * len(right_factor[1]) + 4 * combination_count
        > _MAX_COST_RATIO * design.nnz
    ):
        return FactoredDesign.from_csr(design)
    return FactoredDesign(left_factor.indptr, left_factor.indices, left_factor.data, *right_factor)


def _gather_combinations(indices: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the CSR indptr and indices whose rows are the ``spans`` of ``indices``."""
    lengths = spans[:, 1] - spans[:, 0]
    indptr = np.append(0, lengths.cumsum()).astype(np.int32)
    return indptr, indices[np.repeat(spans[:, 0] - indptr[:-1], lengths) + np.arange(indptr[-1])]


@kernel
def _encode_combinations(
    indptr: np.ndarray,
    indices: np.ndarray,
    bounds: np.ndarray,
    is_used: np.ndarray,
    max_combinations: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Assign an index to each combination of levels that occurs in a group of items.

    Return the CSR indptr and indices of the left factor, the span of ``indices`` at which each
    combination first occurs, and the number of combinations.
    """
    group_offsets, digits = np.zeros(len(is_used), np.int64), np.zeros(len(is_used), np.int64)
    offset, radix = 0, 1
    for item in range(len(bounds) - 1):
        level_count = 1
        for level in range(bounds[item], bounds[item + 1]):
            level_count += is_used[level]
        if radix * level_count > max_combinations:
            offset, radix = offset + radix, 1
        level_rank = 0
        for level in range(bounds[item], bounds[item + 1]):
            level_rank += is_used[level]
            group_offsets[level], digits[level] = offset, level_rank * radix
        radix *= level_count
    code_ids = np.full(offset + radix, -1, np.int32)
    spans, count = np.empty((min(len(code_ids), len(indices)), 2), np.int64), 0
    new_indptr, codes, nnz = np.zeros(len(indptr), np.int32), np.empty(len(indices), np.int32), 0
    for row in range(len(indptr) - 1):
        entry = indptr[row]
        while entry < indptr[row + 1]:
            begin, group_offset, code = entry, group_offsets[indices[entry]], 0
            while entry < indptr[row + 1] and group_offsets[indices[entry]] == group_offset:
                code, entry = code + digits[indices[entry]], entry + 1
            if code_ids[group_offset + code] < 0:
                code_ids[group_offset + code], spans[count, 0], spans[count, 1] = (
                    count,
                    begin,
                    entry,
                )
                count += 1
            codes[nnz], nnz = code_ids[group_offset + code], nnz + 1
        new_indptr[row + 1] = nnz
    return new_indptr, codes[:nnz].copy(), spans, count
