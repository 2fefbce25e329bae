"""Assigning the covariates: the columns that predict cluster membership."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.column import encode_series
from urnmix.data.dataset import Dataset
from urnmix.data.formulas import parse_formulas
from urnmix.data.labels import ROLE_ARGUMENTS
from urnmix.errors import InvalidArgumentError


def is_column_names(covariates: Any) -> bool:
    """Return whether ``covariates`` is a string, or a list or tuple of strings."""
    return isinstance(covariates, str) or (
        isinstance(covariates, list | tuple) and all(isinstance(name, str) for name in covariates)
    )


def as_table(covariates: Any) -> pd.DataFrame:
    """Return covariate values as a DataFrame whose column names are strings."""
    if hasattr(covariates, "to_pandas"):
        covariates = covariates.to_pandas()
    try:
        table = pd.DataFrame(covariates).reset_index(drop=True)
    except ValueError:
        raise InvalidArgumentError(
            "Give covariates as column names, or as a table with one row per row of the data."
        ) from None
    return table.rename(columns=lambda name: f"x{name}" if isinstance(name, int) else str(name))


def with_covariates(dataset: Dataset, covariates: Any) -> Dataset:
    """Return ``dataset`` with ``covariates``, which are column names, formulas or values.

    A named column that is currently a feature is removed from the features.
    """
    if not is_column_names(covariates):
        table = as_table(dataset.align_values(covariates, "covariates"))
        if len(table) != len(dataset):
            raise InvalidArgumentError(
                f"There are covariates for {len(table):,} rows, not {len(dataset):,}."
            )
        other = pd.concat(
            [dataset.other.drop(columns=table.columns, errors="ignore"), table], axis=1
        )
        schema = replace(dataset.schema.with_role("covariate", table), formulas=[])
        return replace(dataset, other=other, schema=schema)
    entries = [covariates] if isinstance(covariates, str) else list(covariates)
    transforms, interactions = parse_formulas(entries, [*dataset.other.columns, *dataset.features])
    names = list(transforms)
    formulas = entries if interactions or any(transforms.values()) else []
    for name in names:
        if dataset.schema.roles.get(name) in ROLE_ARGUMENTS:
            raise InvalidArgumentError(
                f"Column {name!r} has another role, so it cannot be a covariate."
            )
    moved_features = [name for name in names if name not in dataset.other]
    if moved_features:
        table = dataset.select_features(moved_features).to_frame().reset_index(drop=True)
        reduced = dataset.select_features(
            [name for name in dataset.features if name not in moved_features]
        )
        dataset = replace(reduced, other=pd.concat([dataset.other, table], axis=1))
    schema = replace(dataset.schema.with_role("covariate", names), formulas=formulas)
    return replace(dataset, schema=schema)


def find_incomplete_rows(dataset: Dataset) -> np.ndarray:
    """Return the mask of rows with a missing covariate, group or survey design value."""
    missing_masks = [
        np.isnan(encode_series(dataset.other[name], dataset.schema.cells.non_feature_rules)[0])
        for name in [
            *dataset.covariates,
            *dataset.schema.get_columns("group"),
            *dataset.schema.get_columns("survey weight"),
            *dataset.schema.design.values(),
        ]
    ]
    return np.any([np.zeros(len(dataset), bool), *missing_masks], 0)
