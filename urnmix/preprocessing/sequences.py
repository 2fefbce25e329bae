"""Conversion of sequences (a wide table, a long table or lists) to steps and sequence lengths."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.cells import normalize_text
from urnmix.data.column import Column, encode_series
from urnmix.data.dataset import Dataset, from_matrix, to_canonical_csr
from urnmix.data.dates import as_dates, is_packed_date
from urnmix.data.schema import CellRules
from urnmix.errors import DataWarning, InvalidDataError, format_names
from urnmix.io.sources import read
from urnmix.preprocessing.conversion import as_dataset
from urnmix.preprocessing.encoders import FeatureEncoder

SYMBOL = "symbol"


def split_sequences(data: Any, like: FeatureEncoder | None) -> tuple[Dataset, np.ndarray, Dataset]:
    """Return a dataset of steps, the length of each sequence, and a dataset of sequences.

    ``like`` is the encoder of the training data, or None during training.
    """
    if isinstance(data, Dataset) and data.documents and not data.schema.get_column("sequence"):
        return _split_symbols(_convert_to_arrays(data.documents), data)
    if isinstance(data, pd.Series) or (isinstance(data, np.ndarray) and data.ndim != 2):
        data = list(data)
    if isinstance(data, list | tuple):
        arrays = _convert_to_arrays(data)
        sequences = _build_placeholder_dataset(
            len(arrays), like.schema.cells if like else CellRules()
        )
        if not arrays or arrays[0].ndim == 1:
            return _split_symbols(arrays, sequences)
        if len({steps.shape[1:] for steps in arrays}) > 1:
            raise InvalidDataError("Every sequence needs the same features at each step.")
        return read(np.concatenate(arrays)), np.array([len(steps) for steps in arrays]), sequences
    dataset = as_dataset(data, like=like)
    if dataset.schema.get_column("sequence"):
        return _split_long_table(dataset)
    if like is not None and like.features != [SYMBOL]:
        raise InvalidDataError(
            "The model was fitted to a long table. Use read(..., sequence=, time=)."
        )
    if like is not None and like.schema.steps and dataset.named and not dataset.documents:
        dataset = dataset.select_features(_align_step_columns(dataset.features, like.schema.steps))
    cells = dataset.to_frame().to_numpy(object if dataset.words else float)
    if dataset.shape[1] == 1 and len(dataset) > 1 and not (like and len(like.schema.steps) > 1):
        # A table with a single column is one sequence.
        return _split_symbols([cells[:, 0]], _build_placeholder_dataset(1, dataset.schema.cells))
    if dataset.named:
        dataset = replace(dataset, schema=replace(dataset.schema, steps=dataset.features))
    # A wide table pads its shorter sequences with missing cells.
    lengths = (np.arange(1, cells.shape[1] + 1) * ~pd.isna(cells)).max(1)
    return _split_symbols([row[:length] for row, length in zip(cells, lengths)], dataset)


def _build_placeholder_dataset(sequence_count: int, rules: CellRules) -> Dataset:
    """Return a dataset with one empty row per sequence, for input that has no ids."""
    dataset = from_matrix(sparse.csr_array((sequence_count, 1)))
    return replace(dataset, schema=replace(dataset.schema, cells=rules))


def _align_step_columns(columns: list[str], steps: list[str]) -> list[str]:
    """Return the ``columns`` of a new wide table in the order of the training ``steps``."""
    columns_by_key = {normalize_text(name): name for name in columns}
    matched = [
        columns_by_key[normalize_text(name)]
        for name in steps
        if normalize_text(name) in columns_by_key
    ]
    if not matched:
        return columns  # the table covers entirely different time points
    unmatched = [name for name in columns if name not in matched]
    if unmatched and len(matched) < len(steps):
        raise InvalidDataError(
            f"The model's steps are {format_names(steps)}, and the new table has "
            f"{format_names(unmatched)} in place of some. Rename them, or pass an array with the "
            "steps in order."
        )
    if unmatched:
        message = (
            f"The column(s) {format_names(unmatched)} were not steps in the training data, and are "
            "dropped. To use them, pass an array."
        )
        warnings.warn(message, DataWarning, stacklevel=6)
    return matched


def _convert_to_arrays(sequences: Any) -> list[np.ndarray]:
    """Return one array per sequence. A flat list of numbers or single letters is one sequence."""
    scalars = [
        item for item in sequences if not isinstance(item, list | tuple | np.ndarray | pd.Series)
    ]
    has_long_strings = any(isinstance(item, str) and len(item) > 1 for item in scalars)
    if scalars and (len(scalars) < len(sequences) or has_long_strings):
        raise InvalidDataError(
            'Give each sequence as a list of symbols: [["a", "b"], ["b"]]. For strings of letters, '
            "pass [list(text) for text in texts]."
        )
    if scalars:
        sequences = [scalars]
    return [np.asarray(steps, None if np.ndim(steps) > 1 else object) for steps in sequences]


def _split_symbols(
    arrays: list[np.ndarray], sequences: Dataset
) -> tuple[Dataset, np.ndarray, Dataset]:
    """Return the result of `split_sequences` for one array of symbols per sequence."""
    lengths = np.array([len(symbols) for symbols in arrays], int)
    values, levels = encode_series(
        pd.Series(np.concatenate([np.empty(0), *arrays]), name=SYMBOL), sequences.schema.cells
    )
    steps = Dataset(
        to_canonical_csr(values[:, None]),
        [SYMBOL],
        np.repeat(sequences.ids, lengths).astype(object),
        words={0: levels} if levels else {},
        schema=replace(sequences.schema, layout="symbols", text=None, long=[]),
    )
    return steps, lengths, sequences


class StepLayout(NamedTuple):
    """The mapping from the rows of a long table to steps."""

    order: np.ndarray  # (rows,): the rows, sorted by sequence and time
    step_indices: np.ndarray  # (rows,): of each sorted row, among all steps, skipped ones included
    sequence_indices: np.ndarray  # (rows,): of each sorted row
    ids: np.ndarray  # (sequences,)


def is_time_varying(sequences: Dataset, name: str) -> bool:
    """Return whether the column ``name`` of the source long table varies within any sequence."""
    if (long_table := sequences.long_table) is None:
        return False
    keys = long_table.other[long_table.schema.get_column("sequence")].astype(str).str.strip()
    return bool(long_table.column(name).groupby(keys.to_numpy()).nunique(dropna=False).max() > 1)


def _split_long_table(dataset: Dataset) -> tuple[Dataset, np.ndarray, Dataset]:
    """Return the result of `split_sequences` for a table with one row per step."""
    order, step_indices, sequence_indices, ids = locate_steps(dataset)
    steps = dataset.take(np.repeat(order, [*np.diff(step_indices), 1]))
    if len(steps) > len(order):
        skipped = np.setdiff1d(np.arange(len(steps)), step_indices)
        cells = skipped.repeat(steps.shape[1]), np.tile(np.arange(steps.shape[1]), len(skipped))
        missing = sparse.csr_array((np.full(len(cells[0]), np.nan), cells), steps.shape)
        steps = replace(steps, matrix=steps.matrix + missing)
    starts = np.flatnonzero(np.diff(sequence_indices, prepend=-1))
    sequences = replace(dataset.take(order[starts]), ids=ids, long_table=dataset)
    return replace(steps, weights=None), np.diff([*step_indices[starts], len(steps)]), sequences


def locate_steps(dataset: Dataset) -> StepLayout:
    """Sort the rows of a long table into sequences, and find the time points that they skip."""
    sequence_column = dataset.schema.get_column("sequence")
    time_column = dataset.schema.get_column("time")
    keys = dataset.other[sequence_column].map(
        lambda cell: str(cell).strip() or None, na_action="ignore"
    )
    sequence_codes, ids = pd.factorize(keys)
    times = (
        np.arange(len(sequence_codes)) if time_column is None else _read_times(dataset, time_column)
    )
    incomplete_rows = np.flatnonzero((sequence_codes < 0) | np.isnan(times))
    if incomplete_rows.size:
        row_name = dataset.format_row_label(incomplete_rows[0]).capitalize()
        raise InvalidDataError(f"{row_name} lacks its sequence or its time. Fill it in.")
    order = np.lexsort((times, sequence_codes))
    is_same_sequence = np.diff(sequence_codes[order]) == 0
    intervals = np.diff(times[order])
    duplicates = np.flatnonzero(is_same_sequence & (intervals == 0))
    if duplicates.size:
        sequence_id = ids[sequence_codes[order[duplicates[0]]]]
        raise InvalidDataError(
            f"Sequence {sequence_id!r} has two rows at one {time_column!r}. Drop one."
        )
    # On a regular grid, a skipped time point is a missing step.
    strides = np.ones(len(intervals), int)
    if time_column is not None and is_same_sequence.any():
        # Months and years differ in length, so the grid is only approximately regular.
        median_interval = np.quantile(intervals[is_same_sequence], 0.5, method="lower")
        ratios = np.where(is_same_sequence, intervals / median_interval, 1)
        is_regular = np.mean(np.abs(ratios - ratios.round())[is_same_sequence] < 0.12) > 0.9
        if is_regular and ratios.sum() < 10 * len(intervals):
            strides = np.maximum(ratios.round(), 1).astype(int)
    return StepLayout(
        order, np.cumsum([0, *strides]), sequence_codes[order], np.asarray(ids, object)
    )


def _read_times(dataset: Dataset, name: str) -> np.ndarray:
    """Return the column ``name`` as numbers. Values such as 202312 and 20231231 are dates."""
    column = Column.from_series(dataset.other[name])
    if (
        not column.has_words
        and column.cells.dtype.kind != "M"
        and column.compute_mean(is_packed_date) < 1
    ):
        return column.numbers[column.codes]
    dates = as_dates(column)
    return (dates - dates.min()).dt.total_seconds().to_numpy()
