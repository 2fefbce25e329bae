"""Reading and validating the survey weights, strata and sampling units of a dataset."""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from urnmix.data.cells import normalize_text
from urnmix.data.column import Column
from urnmix.data.dataset import Dataset
from urnmix.data.labels import encode_complete_labels, encode_label_column, resolve_column
from urnmix.data.schema import Schema
from urnmix.errors import DataWarning, InvalidArgumentError, InvalidDataError, format_names
from urnmix.inference.sampling_design import SamplingDesign

MIN_DEGREES_OF_FREEDOM = 8  # sampling units minus strata
_MIN_EFFECTIVE_ROWS = 20
_MIN_EFFECTIVE_FRACTION = 0.2
_ARGUMENT_NOUNS = {"strata": "stratum", "sampling_units": "sampling unit"}


class SurveyColumns(NamedTuple):
    """Each row's survey weight, sampling unit and stratum. All are None without a survey design."""

    survey: np.ndarray | None = None
    units: np.ndarray | None = None
    strata: np.ndarray | None = None


def attach_design(dataset: Dataset, strata: Any, sampling_units: Any) -> Dataset:
    """Record the arguments of `read` in the schema, once the other roles are assigned."""
    schema = dataset.schema
    if sampling_units is None and schema.get_column("survey weight") and schema.get_column("group"):
        name = schema.get_column("group")
        raise InvalidArgumentError(
            f"With survey_weights=, the groups {name!r} could be the sampling units, or groups "
            "that have their own cluster weights. For sampling units, replace groups= by "
            f"sampling_units={name!r} (--sampling-units). For groups, keep groups= and add "
            "sampling_units= with the column of units, or sampling_units=False "
            "(--no-sampling-units) if rows were sampled independently."
        )
    design = {}
    for argument, user_value in {"strata": strata, "sampling_units": sampling_units}.items():
        if user_value is not None and user_value is not False:
            dataset, design[argument] = resolve_column(
                dataset, user_value, argument, _ARGUMENT_NOUNS[argument]
            )
    return replace(dataset, schema=replace(dataset.schema, design=design)) if design else dataset


def apply_training_design(dataset: Dataset, training_schema: Schema) -> Dataset:
    """Apply the survey design of ``training_schema`` to new rows, matching columns by name."""
    if dataset.schema.is_survey or not training_schema.is_survey:
        return dataset
    available = {normalize_text(name): name for name in dataset.other.columns}
    weight_columns = training_schema.get_columns("survey weight")
    names = [*weight_columns, *training_schema.design.values()]
    if absent := [name for name in names if normalize_text(name) not in available]:
        message = (
            f"The new rows lack the survey design's column(s) {format_names(absent)}, so their "
            "shares and intervals do not use them."
        )
        warnings.warn(message, DataWarning, stacklevel=4)
    design = {
        argument: available[normalize_text(name)]
        for argument, name in training_schema.design.items()
        if name not in absent
    }
    weights = [available.get(normalize_text(name)) for name in weight_columns]
    schema = replace(dataset.schema.with_role("survey weight", weights), design=design)
    return replace(dataset, schema=schema)


def encode_design(dataset: Dataset) -> SurveyColumns:
    """Return the survey columns as numbers. Unit codes may repeat in different strata."""
    if not dataset.schema.is_survey:
        return SurveyColumns()
    codes = {
        argument: encode_complete_labels(dataset, name, _ARGUMENT_NOUNS[argument])[0]
        for argument, name in dataset.schema.design.items()
    }
    units = codes.get("sampling_units")
    strata = codes.get("strata")
    if units is not None and strata is not None:
        units = np.unique(strata * (units.max() + 1) + units, return_inverse=True)[1]
    return SurveyColumns(_encode_weights(dataset), units, strata)


def get_unit_names(dataset: Dataset) -> list[str]:
    """Return the name of each sampling unit, if the units' column alone identifies them."""
    design = dataset.schema.design
    if list(design) != ["sampling_units"]:
        return []
    return encode_label_column(dataset, design["sampling_units"])[1]


def validate_design(dataset: Dataset) -> None:
    """Raise if the design leaves too little information to estimate a variance."""
    weights, units, strata = encode_design(dataset)
    if weights is None:
        return
    counts = np.ones(len(dataset)) if dataset.weights is None else dataset.weights * 1.0
    counts = counts * (weights > 0)
    effective_count = (counts @ weights) ** 2 / (counts @ weights**2)
    if effective_count < min(_MIN_EFFECTIVE_ROWS, _MIN_EFFECTIVE_FRACTION * counts.sum()):
        row = int(np.argmax(weights * (counts > 0)))
        raise InvalidDataError(
            f"Under the survey weights {dataset.schema.get_column('survey weight')!r}, the "
            f"{counts.sum():,.0f} rows have an effective sample size of {effective_count:.1f}: "
            f"{dataset.format_row_label(row)} alone has {weights[row] / (counts @ weights):.0%} of "
            "the total weight. Correct that weight, or trim the largest weights."
        )
    design = SamplingDesign(units, strata)
    if dataset.schema.design and design.count_degrees_of_freedom(counts) < MIN_DEGREES_OF_FREEDOM:
        stratum_sizes = np.bincount(*design.tabulate_units(counts))
        hint = "Merge strata, or omit strata=."
        if strata is None:
            hint = "If the units are numbered within strata, pass strata= (--strata) too."
        raise InvalidDataError(
            f"The design has {stratum_sizes.sum():,.0f} sampling unit(s) in "
            f"{np.count_nonzero(stratum_sizes):,} stratum(s), which is too few to estimate a "
            f"standard error: units must outnumber strata by {MIN_DEGREES_OF_FREEDOM}. {hint} To "
            "compare a few sites, use groups= (--groups) instead."
        )


def _encode_weights(dataset: Dataset) -> np.ndarray:
    """Return each row's survey weight, scaled so that the observations' mean is 1."""
    if (name := dataset.schema.get_column("survey weight")) is None:
        return np.ones(len(dataset))
    column = Column.from_series(dataset.other[name], dataset.schema.cells.non_feature_rules)
    values = column.numbers[column.codes]
    invalid_mask = ~np.isfinite(values) | (values < 0)
    if invalid_mask.any():
        row = int(invalid_mask.argmax())
        cell = column.cells[column.codes[row]]
        raise InvalidDataError(
            f"The survey weight {name!r} of {dataset.format_row_label(row)} is "
            f"{format_names([cell])}, but it must be a number of 0 or more. "
            "Correct it, or drop rows that lack one with drop_incomplete=True (--drop-incomplete)."
        )
    mean = np.average(values, weights=dataset.weights)
    if not mean > 0:
        raise InvalidDataError(f"The survey weights {name!r} are all 0.")
    return (values / mean).round(11)  # rounding makes the result invariant to rescaling
