"""A model with its encoded data, in the form in which posteriors and saved fits carry it."""

import json
from dataclasses import asdict, fields
from typing import Any

import xarray as xr
from scipy import sparse

from urnmix.data.schema import CellRules, Schema, TextRules
from urnmix.inference.unique_rows import UniqueRows
from urnmix.models.family import as_kernel_csr
from urnmix.preprocessing.encoders import ENCODERS, FeatureEncoder
from urnmix.results.frame_migration import migrate_frame
from urnmix.specifications.model import build_model
from urnmix.specifications.model_frame import LearnedState, ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame

# The netCDF variable of each column of `ModelData`. These names are part of the format.
_COLUMN_VARIABLES = {
    "covariates": "covariates",
    "group_index": "groups",
    "known_labels": "known",
    "survey_weights": "survey",
    "sampling_unit_index": "units",
    "stratum_index": "strata",
}
# A variable's `encoding` follows it through copies and selections, and is never written to a file.
_REFITTER_KEY = "urnmix_pymc_refitter"


def serialize_model_frame(model_frame: ModelFrame) -> xr.Dataset:
    """Return the encoded data, the model and the encoder, in a form that netCDF holds."""
    data = model_frame.data
    variables: dict[str, Any] = {
        "pattern": xr.Variable("row", data.index),
        "frequency": ("row", data.frequency),
    }
    if model_frame.pymc_refitter is not None:
        variables["pattern"].encoding[_REFITTER_KEY] = model_frame.pymc_refitter
    attrs: dict[str, Any] = {
        "model": json.dumps(model_frame.model.to_settings()),
        "coding": serialize_encoder(model_frame.encoder),
        "learned": json.dumps(vars(model_frame.learned)),
        "auto_priors": json.dumps(sorted(model_frame.auto_priors)),
        "sampled_priors": json.dumps(sorted(model_frame.sampled_priors)),
        "own": model_frame.pymc_role,
    }
    for prefix, matrix in model_frame.get_matrices().items():
        variables[f"{prefix}values"] = f"{prefix}entry", matrix.data
        variables[f"{prefix}columns"] = f"{prefix}entry", matrix.indices
        variables[f"{prefix}starts"] = f"{prefix}boundary", matrix.indptr
        attrs[f"{prefix}width"] = matrix.shape[1]
    for name, column in data.columns.items():
        variables[_COLUMN_VARIABLES[name]] = ("distinct_row", "term")[: column.ndim], column
    if model_frame.trimmed is not None:
        variables["trimmed"] = "row", model_frame.trimmed
    return xr.Dataset(variables, {"row": model_frame.ids}, attrs)


def deserialize_model_frame(stored: xr.Dataset) -> ModelFrame:
    """Invert `serialize_model_frame`, for this or any earlier format."""
    stored = migrate_frame(stored)
    columns = {
        name: stored[variable].values
        for name, variable in _COLUMN_VARIABLES.items()
        if variable in stored
    }
    index, frequency = stored["pattern"].values, stored["frequency"].values
    arguments = (
        build_model(json.loads(stored.attrs["model"])),
        _deserialize_encoder(stored.attrs["coding"]),
        UniqueRows.from_index(_read_matrix(stored, ""), index, frequency, **columns),
        stored["row"].values,
    )
    state: dict[str, Any] = {
        "learned": LearnedState(**json.loads(stored.attrs["learned"])),
        "auto_priors": frozenset(json.loads(stored.attrs["auto_priors"])),
        "sampled_priors": frozenset(json.loads(stored.attrs["sampled_priors"])),
        "pymc_role": stored.attrs["own"],
        "pymc_refitter": stored["pattern"].encoding.get(_REFITTER_KEY),
        "trimmed": stored["trimmed"].values if "trimmed" in stored else None,
    }
    if "step_values" in stored:
        return SequenceFrame(*arguments, _read_matrix(stored, "step_"), **state)
    return ModelFrame(*arguments, **state)


def _read_matrix(stored: xr.Dataset, prefix: str) -> sparse.csr_array:
    values, columns, starts = (
        stored[prefix + name].values for name in ("values", "columns", "starts")
    )
    shape = len(starts) - 1, int(stored.attrs[f"{prefix}width"])
    matrix = sparse.csr_array((values, columns, starts), shape)
    matrix.check_format()  # the kernels do not check their indices
    return as_kernel_csr(matrix)


def serialize_encoder(encoder: FeatureEncoder) -> str:
    """Return the encoder as JSON."""
    values = {field.name: getattr(encoder, field.name) for field in fields(encoder)}
    return json.dumps(values | {"kind": encoder.kind, "schema": asdict(encoder.schema)})


def _deserialize_encoder(text: str) -> FeatureEncoder:
    values = json.loads(text)
    schema = values["schema"]
    schema["text"] = schema["text"] and TextRules(**schema["text"])
    schema["cells"] = CellRules(**schema["cells"])
    values["schema"] = Schema(**schema)
    return ENCODERS[values.pop("kind")](**values)
