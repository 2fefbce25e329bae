"""Matching the rows that a user's PyMC model observes to the rows of the encoded data."""

from typing import TYPE_CHECKING, Any

import numpy as np

from urnmix.errors import InvalidArgumentError
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.pymc_backend.likelihood import PyMCLikelihood, RowLayout
from urnmix.models.family import evaluate_constant
from urnmix.specifications.model_frame import ModelFrame

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable


def _find_data_tables(
    model: pm.Model, term: TensorVariable, model_frame: ModelFrame
) -> list[np.ndarray]:
    """Return the integer arrays with the data's columns in an observed variable or potential."""
    from pytensor.graph.traversal import ancestors

    if not isinstance(model_frame.bound_model, BoundMixture):
        return []
    if term in model.observed_RVs:
        arrays: list[Any] = [evaluate_constant(model.rvs_to_values[term])]
    else:
        inputs = (node for node in ancestors([term], model.free_RVs) if node.owner is None)
        arrays = [
            node.get_value() if hasattr(node, "get_value") else getattr(node, "data", None)
            for node in inputs
        ]
    tables = (np.squeeze(array) for array in arrays if isinstance(array, np.ndarray))
    return [
        table
        for table in tables
        if table.shape[1:] == model_frame.data.matrix.shape[1:]
        and len(table) > model_frame.model.k
        and (np.nan_to_num(table) % 1 == 0).all()
    ]


def _collect_data_tables(
    model: pm.Model, terms: list[TensorVariable], model_frame: ModelFrame
) -> list[np.ndarray]:
    return [table for term in terms for table in _find_data_tables(model, term, model_frame)]


def list_row_layouts(model_frame: ModelFrame, model: pm.Model) -> list[RowLayout]:
    """Return the candidate row layouts of ``model``.

    Layouts that follow a table of unique rows in one of the model's potentials come first.
    """
    data = model_frame.data
    potential_layouts = []
    for table in _collect_data_tables(model, model.potentials, model_frame):
        codes = np.nan_to_num(table, nan=-1).astype(np.int64)
        index_by_row = {row.tobytes(): index for index, row in enumerate(codes)}
        if len(index_by_row) == len(table):
            unique_rows = data.matrix.toarray().astype(np.int64)
            table_indices = np.array([index_by_row.get(row.tobytes(), -1) for row in unique_rows])
            entry_indices = table_indices[data.observations]
            if (entry_indices >= 0).all():
                entry_counts = np.bincount(entry_indices, minlength=len(table))
                potential_layouts.append(RowLayout(entry_counts, entry_indices))
    row_indices = np.repeat(np.arange(len(model_frame.ids)), data.frequency)
    return [
        *potential_layouts,
        RowLayout(np.ones(len(row_indices)), np.arange(len(row_indices))),
        RowLayout(data.frequency, row_indices),
        RowLayout(data.counts, data.observations),
    ]


def stack_observed_values(likelihood: PyMCLikelihood) -> np.ndarray:
    """Return the values of the per-row observed variables, concatenated as columns."""
    model = likelihood.graph.model
    arrays = [evaluate_constant(model.rvs_to_values[variable]) for variable in likelihood.observed]
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def find_additional_outcomes(model_frame: ModelFrame, likelihood: PyMCLikelihood) -> list[str]:
    """Return the names of the per-row observed variables that are not columns of the data."""
    model = likelihood.graph.model
    observed = likelihood.observed
    if model_frame.pymc_role != "likelihood":
        return []
    has_potential_term = len(likelihood.terms) > len(observed)
    if has_potential_term or any(_find_data_tables(model, term, model_frame) for term in observed):
        return [term.name for term in observed if not _find_data_tables(model, term, model_frame)]
    if all(term.ndim == 1 for term in observed):  # one variable for each item, then the outcomes
        return [term.name for term in observed[model_frame.data.matrix.shape[1] :]]
    return []


def require_same_rows(model_frame: ModelFrame, likelihood: PyMCLikelihood) -> None:
    """Raise if a model with a custom likelihood detectably observes rows other than the data."""
    model = likelihood.graph.model
    if not model.observed_RVs and not model.potentials:
        raise InvalidArgumentError(
            "pymc_model has no likelihood. Give it an observed variable or a potential."
        )
    if hasattr(model, "urnmix_rows") and model.potentials:
        has_same_rows = model.urnmix_rows == model_frame.fingerprint
    elif likelihood.has_scores:
        has_same_rows = _has_matching_rows(model_frame, likelihood)
    elif model.potentials:
        tables_by_term = [
            _find_data_tables(model, term, model_frame)
            for term in (*model.observed_RVs, *model.potentials)
        ]
        tables_by_term = [tables for tables in tables_by_term if tables]
        lengths = {len(layout.observation_counts) for layout in likelihood.layouts}
        # Several terms may each contain a subset of the rows, so only a single term is checked.
        has_same_rows = len(tables_by_term) != 1 or any(
            len(table) in lengths for table in tables_by_term[0]
        )
    else:
        has_same_rows = _has_matching_cell_count(model, model_frame) or _has_matching_frequencies(
            model, model_frame
        )
    if not has_same_rows:
        raise InvalidArgumentError(
            "pymc_model was built on other rows than the data. It must observe the same rows in "
            "the same order, each repeated according to its frequency weight."
        )


def _has_matching_rows(model_frame: ModelFrame, likelihood: PyMCLikelihood) -> bool:
    """Return whether a table in the model matches the data, or there is no table to compare.

    Raise if an observed table matches, but encodes an item's levels in a different order.
    """
    model = likelihood.graph.model
    data = model_frame.data
    layout = likelihood.layout
    observed_tables = _collect_data_tables(model, likelihood.observed, model_frame)
    if (
        not observed_tables
        and likelihood.observed
        and isinstance(model_frame.bound_model, BoundMixture)
    ):
        stacked_table = stack_observed_values(likelihood)
        if stacked_table.shape[1] == data.matrix.shape[1]:
            observed_tables = [stacked_table]
    tables = observed_tables or _collect_data_tables(model, likelihood.terms, model_frame)
    tables = [
        table[layout.entry_indices]
        for table in tables
        if len(table) == len(layout.observation_counts)
    ]
    if not tables:
        return True
    encoded_rows = data.matrix[data.observations].toarray()
    if not model_frame.encoder.levels:
        return any(np.array_equal(encoded_rows, table) for table in tables)
    # A potential may contain an indicator for each level instead of the codes.
    is_match = _is_one_to_one if observed_tables else _is_function_of_codes
    matching_tables = [table for table in tables if all(map(is_match, encoded_rows.T, table.T))]
    if observed_tables and matching_tables:
        columns = zip(model_frame.encoder.features, encoded_rows.T, matching_tables[0].T)
        for name, codes, user_codes in columns:
            if (np.diff(_find_code_pairs(codes, user_codes)[1].astype(float)) < 0).any():
                raise InvalidArgumentError(
                    f"pymc_model encodes the levels of {name!r} in another order than urnmix, so "
                    "'components' would be mislabelled. Encode them as to_pymc(data) does."
                )
    return bool(matching_tables)


def _has_matching_cell_count(model: pm.Model, model_frame: ModelFrame) -> bool:
    """Return whether the model observes one value for each non-missing cell.

    This is the only check possible for a flat array, in which rows cannot be identified.
    """
    matrix = model_frame.data.matrix
    cell_count = model_frame.data.counts @ (matrix.shape[1] - (matrix < 0).sum(1))
    observed_count = sum(
        evaluate_constant(model.rvs_to_values[variable]).size for variable in model.observed_RVs
    )
    return bool(observed_count == cell_count)


def _has_matching_frequencies(model: pm.Model, model_frame: ModelFrame) -> bool:
    """Return whether the observed values are the frequencies of the rows or of the unique rows."""
    observed = np.concatenate(
        [
            evaluate_constant(model.rvs_to_values[variable]).ravel()
            for variable in model.observed_RVs
        ]
    )
    return any(
        np.array_equal(np.sort(observed[observed > 0]), np.sort(counts[counts > 0]))
        for counts in (model_frame.data.frequency, model_frame.data.counts)
    )


def _find_code_pairs(codes: np.ndarray, user_codes: np.ndarray) -> np.ndarray:
    """Return the distinct (code, user code) pairs of non-missing cells, as sorted columns."""
    return np.unique([codes[codes >= 0], user_codes[codes >= 0]], axis=1)


def _is_function_of_codes(codes: np.ndarray, user_codes: np.ndarray) -> bool:
    """Return whether each value of ``codes`` determines the value of ``user_codes``."""
    pairs = _find_code_pairs(codes, user_codes)
    return len(set(pairs[0])) == pairs.shape[1]


def _is_one_to_one(codes: np.ndarray, user_codes: np.ndarray) -> bool:
    """Return whether a bijection maps the values of ``codes`` to those of ``user_codes``."""
    pairs = _find_code_pairs(codes, user_codes)
    return len(set(pairs[0])) == len(set(pairs[1])) == pairs.shape[1]
