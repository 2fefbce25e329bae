"""Conversion of a table to a dataset: each column is assigned a role, which the schema records."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from urnmix.data.cells import normalize_text
from urnmix.data.dataset import Dataset
from urnmix.data.frequency_weights import with_weights
from urnmix.data.index_alignment import as_ids
from urnmix.data.roles import Roles
from urnmix.data.schema import ALL_COLUMNS, Role, TextRules, get_column_markers
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.schema_inference.parse_state import ParseState
from urnmix.data.table import Table
from urnmix.data.text import WordLimits, count_words
from urnmix.errors import (
    InvalidArgumentError,
    InvalidDataError,
    build_not_found_error,
    format_names,
)
from urnmix.preprocessing.encoders import FeatureEncoder


def _build_duplicate_error(names: list[str]) -> InvalidDataError:
    return InvalidDataError(
        f"More than one column is named {format_names(names)}. Rename or drop one."
    )


def reject_duplicate_names(names: list[str]) -> None:
    """Raise if a column name occurs more than once in ``names``."""
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise _build_duplicate_error(duplicates)


def reject_repeated_columns(table: Table, names: Iterable[str | None]) -> None:
    """Raise if one of the columns ``names`` had a duplicate name in the source of ``table``."""
    for name in names:
        if name in table.duplicate_names:
            raise _build_duplicate_error([table.duplicate_names[name]])


def assign_roles(state: ParseState, encoder: FeatureEncoder | None) -> None:
    """Assign each column its role: from ``encoder`` if there is one, or else by inference."""
    rule_columns = {*state.rules.missing, *state.rules.not_missing, *state.rules.positive} - {
        ALL_COLUMNS
    }
    unknown_columns = rule_columns - {name.strip().casefold() for name in state.table.columns}
    if unknown_columns and encoder is None:
        raise build_not_found_error("column", min(unknown_columns), list(state.table.columns))
    roles = state.roles
    if encoder is not None:
        roles = _apply_training_roles(state.table, roles, encoder)
    state.roles = roles.resolve_names(list(state.table.columns))
    if state.roles.text and state.roles.columns is not None:
        raise InvalidArgumentError(
            "Pass text= or columns=, not both: the features are words or columns."
        )
    apply_heuristics(state, "text", "ids")
    if state.roles.text:
        state.exclusion_reasons.clear()
    else:
        apply_heuristics(state, "columns")
    if state.roles.text is None:
        apply_heuristics(state, "cells", "words", "values")
    else:
        apply_heuristics(state, "cells", "values")
    used_columns = list(state.roles.non_feature_columns - set(state.roles.exclude))
    if not state.roles.text:
        used_columns.extend(state.features)
    reject_repeated_columns(state.table, used_columns)


def build_column_dataset(state: ParseState) -> Dataset:
    """Return a dataset whose features are columns of the table."""
    features = state.features
    if not features:
        reasons = "".join(
            f" {name!r} was set aside: {reason}."
            for name, reason in state.exclusion_reasons.items()
        )
        raise InvalidDataError(
            f"No column is left to cluster on.{reasons[:400]} Name the features with columns= "
            "(--column), or a column of documents with text= (--text)."
        )
    level_orders = {
        name.strip().casefold(): column.declared_order for name, column in features.items()
    }
    state.rules = state.rules.with_markers(
        "order", {name: order for name, order in level_orders.items() if order}
    )
    matrix = state.table.to_matrix(list(features))
    string_levels = {index: column.encoding[1] for index, column in enumerate(features.values())}
    dataset = Dataset(
        matrix,
        list(features),
        np.empty(0),
        state.table.named,
        {index: levels for index, levels in string_levels.items() if levels},
        set_aside=state.exclusion_reasons,
        inferred_features=frozenset(state.unconfirmed_features if state.has_names else ()),
    )
    return _attach_other_columns(dataset, state, set(features))


def build_text_dataset(
    state: ParseState, rules: TextRules, vocabulary: WordLimits | list[str]
) -> Dataset:
    """Return the word counts of the text column, for a fixed ``vocabulary`` or limits on one."""
    name = state.roles.text or ""
    column = state.table.columns[name]
    cells = np.fromiter(column.cells.tolist(), object, len(column.cells))
    if get_column_markers(state.rules.missing, name):
        cells[~column.observed_mask] = ""
    return _attach_other_columns(count_words(cells[column.codes], rules, vocabulary), state, {name})


def _attach_other_columns(
    dataset: Dataset, state: ParseState, feature_columns: set[str]
) -> Dataset:
    """Attach ids, weights and covariates from the columns that are not features."""
    table, roles = state.table, state.roles
    other = pd.DataFrame(
        {
            name: column.to_series()
            for name, column in table.columns.items()
            if name not in feature_columns
        },
        copy=False,
    )
    ids = np.arange(len(table)) if table.index is None else as_ids(table.index)
    if roles.id is not None:
        ids = as_ids(table.columns[roles.id].cells)[table.columns[roles.id].codes]
    schema = replace(
        dataset.schema,
        layout="table",
        roles=dict.fromkeys(other.columns, "other"),
        cells=state.rules,
        labels={name: label for name, label in state.labels.items() if name in feature_columns},
        positional=roles.id is None and table.index is None and not state.from_file,
    )
    for role, name in [("id", roles.id), ("text", roles.text), ("frequency", roles.weights)]:
        schema = schema.with_role(role, [name])  # type: ignore[arg-type]
    schema = schema.with_role("covariate", roles.covariates)
    schema = schema.with_role("sequence", [roles.sequence]).with_role("time", [roles.time])
    index = table.index if roles.id is not None else None
    if index is None and roles.id and state.from_file:
        index = np.arange(len(table))
    dataset = replace(dataset, ids=ids, other=other, schema=schema, index=index)
    if roles.weights is None:
        return dataset
    return with_weights(dataset, other[roles.weights].to_numpy(), roles.weights)


def _apply_training_roles(table: Table, roles: Roles, encoder: FeatureEncoder) -> Roles:
    """Return ``roles`` completed with the roles that the columns had in the training data."""
    names_by_key = {normalize_text(name): name for name in table.columns}

    def find_role_column(role: Role) -> str | None:
        return names_by_key.get(normalize_text(encoder.schema.get_column(role) or "\0"))

    roles = replace(roles, id=roles.id or find_role_column("id"))
    if encoder.schema.text:
        return replace(roles, text=roles.text or find_role_column("text"))
    if roles.columns is not None:
        return roles
    feature_keys = set(map(normalize_text, encoder.schema.steps or encoder.features))
    non_feature_keys = set(map(normalize_text, encoder.schema.roles)) - feature_keys
    if roles.id is not None and normalize_text(roles.id) in feature_keys:
        roles = replace(roles, id=None)
    is_positional = not (encoder.named and table.named) or encoder.schema.layout == "symbols"

    def is_feature(name: str) -> bool:
        key = normalize_text(name)
        if key in feature_keys:
            return True
        # In count data, an extra numeric column is an out-of-vocabulary word, to be reported.
        is_unknown_word = encoder.open_vocabulary and not table.columns[name].has_words
        return (is_positional or is_unknown_word) and key not in non_feature_keys and key != "id"

    return replace(roles, columns=list(filter(is_feature, table.columns)) or encoder.features)
