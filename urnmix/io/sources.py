"""`read`, which converts a file or an in-memory object to a dataset with its schema."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from urnmix.data.covariates import find_incomplete_rows, is_column_names, with_covariates
from urnmix.data.dataset import Data, Dataset
from urnmix.data.frequency_weights import reject_expansion_weights, with_weights
from urnmix.data.labels import with_labels
from urnmix.data.roles import Roles, as_names, build_cell_rules
from urnmix.data.schema import CellRules, Role, Schema, TextRules
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.data.survey_design import attach_design, validate_design
from urnmix.data.table import Table
from urnmix.data.text import WordLimits
from urnmix.data.tokenization import build_text_rules
from urnmix.errors import DataWarning, InvalidArgumentError, InvalidDataError
from urnmix.io.directories import add_pattern_fields
from urnmix.io.dispatch import as_table_or_matrix, is_sparse_frame, read_file
from urnmix.io.files import MAX_CELLS, File, FileLayout
from urnmix.io.matrices import apply_missing_codes, build_matrix_dataset
from urnmix.io.reshape import pivot_long_table, select_features, transpose_table
from urnmix.io.tables import assign_roles, build_column_dataset, build_text_dataset
from urnmix.preprocessing.encoders import FeatureEncoder


def read(
    source: str | os.PathLike[str] | Data,
    *,
    text: str | None = None,
    id: str | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[str] | str = (),
    include: Sequence[str] | str = (),
    weights: Any = None,
    exact_weights: bool = False,
    survey_weights: Any = None,
    strata: Any = None,
    sampling_units: Any = None,
    covariates: Any = (),
    groups: Any = None,
    known: Any = None,
    drop_incomplete: bool = False,
    missing: Any = None,
    not_missing: Any = None,
    positive: Any = None,
    case_sensitive: bool | None = None,
    pattern: str | None = None,
    long: Sequence[str] | None = None,
    sequence: str | None = None,
    time: str | None = None,
    transpose: bool | None = None,
    vocabulary: Any = None,
    ids: Any = None,
    format: str | None = None,
    sheet: str | None = None,
    header: int | bool | None = None,
    skip_rows: Sequence[int] | int = (),
    keep_rows: Sequence[int] | int = (),
    separator: str | None = None,
    encoding: str | None = None,
    stop_words: str | Sequence[str] | None = "auto",
    stem: str | None = None,
    ngrams: int = 1,
    min_df: float | None = None,
    max_df: float = 1.0,
    max_features: int | None = None,
    like: Any = None,
) -> Dataset:
    """Read a table, a matrix or documents. Print the result to see how it was parsed.

    Parameters
    ----------
    source : path or data
        A CSV, TSV, xlsx, Parquet, JSON, SPSS, Stata, BIOM, Matrix Market or lda-c file, optionally
        gzipped; a directory of .txt files; a pandas or Polars frame; an array or a sparse matrix;
        or a list of strings or of token lists.
    text, id : str, optional
        The column of documents, and the column of row ids.
    columns, exclude : list of str, optional
        The feature columns, or the columns to exclude from the features. Without ``columns``,
        those that are inferred to be ids or labels are excluded with a `DataWarning`.
    include : list of str, optional
        Columns to use as features even if schema inference would exclude them.
    weights : str or array, optional
        Frequency weights. A pandas object is matched to the rows by its index.
    exact_weights : bool
        Whether to accept ``weights`` as frequencies even if they resemble survey weights.
    survey_weights : str or array, optional
        Sampling weights, on any scale.
    strata, sampling_units : str or array, optional
        The strata and the primary sampling units of a survey. Units may be numbered within strata.
        ``sampling_units=False`` states that there are none, and one or the other is required
        when there are both ``survey_weights`` and ``groups``.
    covariates : list of str, or a table, optional
        Predictors of cluster membership. A pandas object is matched to the rows by its index.
        Names may be formulas, such as ``"party * date"``.
    groups : str or array, optional
        Each row's author, site or batch. Each group gets group-specific mixing weights and
        feature effects (see the ``wording`` option of the models).
    known : str or array, optional
        The clusters of some rows, by name or number; missing or -1 for the others.
    drop_incomplete : bool
        Whether to drop the rows that lack a covariate, a group or a part of the survey design.
    missing, not_missing : value, list or dict by column, optional
        Additional missing-value codes, such as ``[-99, 9]``; and default codes to read as values
        instead, such as ``"NA"``. With ``not_missing=""``, an empty cell means 0 or no.
    positive : value, list or dict by column, optional
        The level of a binary item that counts as 1.
    case_sensitive : bool, optional
        Whether levels that differ only in letter case are distinct.
    pattern : str, optional
        Fields to extract from each id or path, such as ``"{author}/{date:%Y-%m-%d}_{}.txt"``.
    long : (row, feature, count), optional
        The columns of a long-format table, which has one line for each matrix cell.
    sequence, time : str, optional
        For an `HMM`, in a table with a row for each step: the columns of sequence ids and of
        times. Without ``time``, the steps are in row order.
    transpose : bool, optional
        Whether the source has a row for each feature; by default, if the rows are named as taxa.
    vocabulary, ids : path or list, optional
        Feature names and row ids for a matrix; by default vocab.txt and doc_ids.txt in the same
        directory.
    format, sheet, header, separator, encoding : optional
        Options for parsing a file. ``header`` is the 1-based number of the header row, or False.
    skip_rows, keep_rows : list of int, optional
        1-based numbers of rows to drop; and of rows to keep even if they are inferred to be
        headings or totals.
    stop_words : str, list of str or None
        A language, by default that of ``stem`` or English; or words. A list that begins with a
        language adds to its words.
    stem : str, optional
        A Snowball language.
    ngrams : int
        The maximum n-gram length.
    min_df, max_df, max_features : optional
        As in scikit-learn. ``min_df`` is 1 under 50 documents, 2 under 2,000, and otherwise 5.
    like : Fit, optional
        Apply the preprocessing of that fit's training data to these rows.

    Returns
    -------
    Dataset
        The feature matrix, with the row ids, the other columns and the schema.

    Examples
    --------
    >>> um.read(["The tax and the budget", "A river in the park"]).features
    ['budget', 'park', 'river', 'tax']
    """
    encoder = like if like is None or isinstance(like, FeatureEncoder) else like.model_frame.encoder
    training_schema = encoder.schema if encoder else Schema()
    labels: dict[Role, Any] = {"group": groups, "known": known, "survey weight": survey_weights}
    roles = Roles(
        id,
        text,
        weights if isinstance(weights, str) else None,
        None if columns is None else as_names(columns),
        as_names(exclude),
        as_names(include),
        as_names(covariates) if is_column_names(covariates) and pattern is None else [],
        sequence or training_schema.get_column("sequence"),
        time or training_schema.get_column("time"),
        [
            name
            for name in (*labels.values(), strata, sampling_units)
            if isinstance(name, str) and pattern is None
        ],
    )
    if roles.time and not roles.sequence:
        raise InvalidArgumentError(
            "time= orders the steps of sequences. Pass the column of sequence ids as sequence=."
        )
    rules = build_cell_rules(training_schema.cells, missing, not_missing, positive, case_sensitive)
    skipped_rows = np.ravel(skip_rows).tolist()

    file = None
    content: Any = source
    if isinstance(source, str | os.PathLike):
        names = _get_expected_names(roles, encoder)
        layout = FileLayout(
            format, sheet, header, separator, encoding, vocabulary, skipped_rows, names, rules
        )
        file = File(Path(source), layout)
        content = read_file(file)
        if transpose is None and encoder:
            transpose = training_schema.transposed is not None
    elif is_sparse_frame(content):
        vocabulary, ids = content.columns, content.index
        content = content.sparse.to_coo()
    if not (file and isinstance(content, Dataset)):
        content = as_table_or_matrix(content, training_schema.text is not None)
    _reject_source_arguments(content, file, sheet, vocabulary, ids)

    def build_text_options() -> tuple[TextRules, WordLimits | list[str]]:
        if encoder and training_schema.text:
            return training_schema.text, encoder.features
        return build_text_rules(stop_words, stem, ngrams), WordLimits(min_df, max_df, max_features)

    warning_messages = file.warning_messages if file else []
    if isinstance(content, Table):
        if training_schema.long and set(training_schema.long) <= set(content.columns):
            long = training_schema.long
        state = _build_parse_state(content, file, roles, rules, skipped_rows, warning_messages)
        state.transpose = False if long else transpose
        state.keep_rows = set(np.ravel(keep_rows).tolist())
        dataset = _convert_table(state, long, encoder, build_text_options)
    else:
        if not isinstance(content, Dataset):
            content = build_matrix_dataset(content, bool(transpose), file, vocabulary, ids)
        dataset = apply_missing_codes(select_features(content, roles), rules)

    _reject_text_arguments(dataset, stop_words, stem, ngrams, min_df, max_df, max_features)
    dataset = _attach_row_metadata(
        dataset, pattern, weights, covariates, labels, encoder, drop_incomplete
    )
    dataset = attach_design(dataset, strata, sampling_units)
    if drop_incomplete:
        dataset = _drop_incomplete_rows(dataset)
    _validate_dataset(dataset, encoder, exact_weights)
    _emit_warnings(dataset, warning_messages, file is not None)
    file_notes = file.format_notes() if file else []
    return replace(dataset, notes=[*file_notes, *warning_messages, *dataset.notes])


def _reject_arguments(is_specified: dict[str, bool], reason: str) -> None:
    """Raise if an argument of `read` was specified that cannot apply to this source."""
    names = [name for name in is_specified if is_specified[name]]
    if names:
        arguments = ", ".join(f"{name}= (--{name.replace('_', '-')})" for name in names)
        raise InvalidArgumentError(f"{arguments} would have no effect: {reason}.")


def _reject_source_arguments(
    content: Any, file: File | None, sheet: str | None, vocabulary: Any, ids: Any
) -> None:
    """Raise for ``sheet`` without a workbook, or for ``vocabulary`` or ``ids`` with a table."""
    if sheet is not None and not (file and file.path.is_file() and file.format == "xlsx"):
        _reject_arguments({"sheet": True}, "the source is not a workbook")
    if isinstance(content, Table):
        is_specified = {"vocabulary": vocabulary is not None, "ids": ids is not None}
        _reject_arguments(is_specified, "a table has its own names. For a column of ids, pass id=")


def _reject_text_arguments(
    dataset: Dataset,
    stop_words: Any,
    stem: str | None,
    ngrams: int,
    min_df: float | None,
    max_df: float,
    max_features: int | None,
) -> None:
    """Raise if a text option differs from its default and ``dataset`` has no documents."""
    if dataset.schema.text:
        return
    is_specified = {
        "stop_words": stop_words is not None and not np.array_equal(stop_words, "auto"),
        "stem": stem is not None,
        "ngrams": ngrams != 1,
        "min_df": min_df is not None,
        "max_df": max_df != 1,
        "max_features": max_features is not None,
    }
    reason = "the data holds no documents. Name them with text=, or drop features with exclude="
    _reject_arguments(is_specified, reason)


def _build_parse_state(
    table: Table,
    file: File | None,
    roles: Roles,
    rules: CellRules,
    skipped_rows: list[int],
    warning_messages: list[str],
) -> ParseState:
    """Return the initial state of schema inference, which appends to ``warning_messages``."""
    if skipped_rows:
        table = table.take_rows(np.flatnonzero(~np.isin(table.row_numbers, skipped_rows)))
    state = ParseState(
        table.with_rules(rules), roles, rules, file is not None, warning_messages=warning_messages
    )
    state.labels = file.labels if file else {}
    return state


def _convert_table(
    state: ParseState,
    long: Sequence[str] | None,
    encoder: FeatureEncoder | None,
    build_text_options: Callable[[], tuple[TextRules, WordLimits | list[str]]],
) -> Dataset:
    """Return the dataset of a table. ``build_text_options`` is called only for documents."""
    apply_heuristics(state, "rows")
    if long:
        dataset = select_features(pivot_long_table(state.table, list(long)), state.roles)
        return replace(dataset, notes=state.notes)
    dropped_columns = None
    if state.transpose:
        dropped_in_training = encoder.schema.transposed if encoder else None
        dropped_columns = transpose_table(state, dropped_in_training or [])
        state.table = state.table.with_rules(state.rules)
        state.keep_rows = ()
        apply_heuristics(state, "rows")
    assign_roles(state, encoder)
    if state.roles.text:
        dataset = build_text_dataset(state, *build_text_options())
    else:
        dataset = build_column_dataset(state)
    schema = replace(dataset.schema, transposed=dropped_columns if state.from_file else None)
    return replace(dataset, notes=state.notes + dataset.notes, schema=schema)


def _attach_row_metadata(
    dataset: Dataset,
    pattern: str | None,
    weights: Any,
    covariates: Any,
    labels: dict[Role, Any],
    encoder: FeatureEncoder | None,
    drop_incomplete: bool,
) -> Dataset:
    """Return ``dataset`` with the fields of ``pattern``, weights, covariates and labels."""
    if pattern is not None:
        dataset = add_pattern_fields(dataset, pattern)
    if weights is not None and not isinstance(weights, str):
        dataset = with_weights(dataset, weights)
    if not is_column_names(covariates) or len(covariates):
        dataset = with_covariates(dataset, covariates)
    elif encoder is not None and drop_incomplete and not dataset.covariates and encoder.covariates:
        dataset = with_covariates(dataset, list(encoder.covariates["levels"]))
    for role, values in labels.items():
        if values is not None:
            dataset = with_labels(dataset, role, values)
    return dataset


def _drop_incomplete_rows(dataset: Dataset) -> Dataset:
    incomplete_mask = find_incomplete_rows(dataset)
    if not incomplete_mask.any():
        return dataset
    note = (
        f"Dropped {incomplete_mask.sum():,} row(s) that lack a covariate, group or design column."
    )
    return replace(dataset.take(~incomplete_mask), notes=[*dataset.notes, note])


def _validate_dataset(
    dataset: Dataset, encoder: FeatureEncoder | None, exact_weights: bool
) -> None:
    """Raise if ``dataset`` is empty or too large, or has an invalid survey design or weights."""
    if not len(dataset) or not (dataset.features or encoder):
        raise InvalidDataError(
            f"The data has {len(dataset)} rows and {len(dataset.features)} features."
        )
    if dataset.matrix.nnz > MAX_CELLS:
        raise InvalidDataError("The data exceeds the limit of 2 billion non-zero cells. Split it.")
    validate_design(dataset)
    if not exact_weights:
        reject_expansion_weights(dataset)


def _get_expected_names(roles: Roles, encoder: FeatureEncoder | None) -> list[str]:
    """Return the column names that identify the header row of a file."""
    names = list(filter(None, roles.non_feature_columns))
    if encoder is not None and encoder.named:
        names += (
            encoder.schema.get_columns("text") if encoder.schema.text else encoder.features[:300]
        )
    return names


def _emit_warnings(dataset: Dataset, warning_messages: list[str], from_file: bool) -> None:
    """Warn the caller of `read` of each message, and of each automatically excluded column."""
    exclusion_messages = [
        f"Set aside column {name!r}: {reason}. Confirm with exclude=, or override with include=."
        for name, reason in dataset.set_aside.items()
        if not (from_file and name == dataset.schema.get_column("id"))
    ]
    for message in [*warning_messages, *exclusion_messages]:
        warnings.warn(message, DataWarning, stacklevel=3)
