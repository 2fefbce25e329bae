"""Conversion of any result to and from a DataTree that netCDF can store, without pickle.

A posterior is already a DataTree and is stored unchanged. Any other result is stored as a JSON
description in the root attribute ``content``, which refers to arrays and trees in child groups.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.errors import InvalidArgumentError
from urnmix.results.stored_frame import deserialize_model_frame, serialize_model_frame
from urnmix.specifications.model import Model, build_model
from urnmix.specifications.model_frame import ModelFrame

# The module of each result class. The class names are part of the file format, and only these
# classes are ever instantiated from a file.
_CLASS_MODULES = {
    "Agreement": "model_selection.agreement",
    "Checks": "diagnostics.check_result",
    "Convergence": "inference.mcmc.convergence",
    "DatalessFit": "results.dataless_fit",
    "DeclaredFit": "results.pymc_fit",
    "Description": "postestimation.description_result",
    "Diagnostics": "results.convergence_report",
    "Effects": "postestimation.effects_result",
    "EMAgainstMCMC": "diagnostics.em_mcmc_result",
    "Errors": "postestimation.share_estimation",
    "Goodness": "diagnostics.goodness_of_fit.result",
    "HMMFit": "results.hmm_fit",
    "KMeansFit": "results.kmeans_fit",
    "KPosterior": "results.k_posterior",
    "MergedFit": "results.merged_fit",
    "MixtureFit": "results.mixture_fit",
    "Outcomes": "postestimation.outcomes_result",
    "Prevalence": "postestimation.prevalence_result",
    "Recommendation": "results.recommendation",
    "Sensitivity": "diagnostics.sensitivity_result",
    "ShardedFit": "results.mixture_fit",
    "Stability": "results.stability",
    "Sweep": "results.sweep",
    "TaskScores": "diagnostics.task_scores",
    "TopicFit": "results.topic_fit",
}
_LOO_EXTRAS = ("n_refitted", "largest_pareto_k")

# Maps a stored class name and its fields to the current ones.
type Migration = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]


def serialize_result(result: Any) -> xr.DataTree:
    """Return ``result`` serialized as a DataTree."""
    if isinstance(result, xr.DataTree):
        return result.copy()
    groups: dict[str, xr.DataTree] = {}
    content = json.dumps(_serialize_value(result, groups))
    return xr.DataTree(xr.Dataset(attrs={"content": content}), children=groups)


def deserialize_result(
    tree: xr.DataTree, migrate: Migration = lambda kind, values: (kind, values)
) -> Any:
    """Return the result that was serialized as ``tree``.

    ``migrate`` may change the class name and the fields of each nested result.
    """
    if "content" not in tree.attrs:
        return tree
    return _deserialize_value(json.loads(tree.attrs["content"]), tree, migrate)


def _serialize_value(value: Any, groups: dict[str, xr.DataTree]) -> Any:
    """Return ``value`` as JSON data, in which every object has the form {kind: content}.

    Large arrays and trees are added to ``groups`` and referred to by group name.
    """
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.generic():
            return value.item()
        case np.ndarray():
            return _serialize_array(value, groups)
        case xr.DataTree():
            return _store_group("tree", value.copy(), groups)
        case xr.DataArray():
            return _store_group("labelled", xr.DataTree(value.to_dataset(name="values")), groups)
        case ModelFrame():
            return _store_group("problem", xr.DataTree(serialize_model_frame(value)), groups)
        case Model():
            return {"model": value.to_settings()}
        case pd.Index() | pd.DataFrame():
            return _serialize_pandas(value, groups)
        case list():
            return _serialize_items(value, groups)
        case dict():
            return {"dict": [_serialize_items(pair, groups) for pair in value.items()]}
    return _serialize_object(value, groups)


def _store_group(kind: str, tree: xr.DataTree, groups: dict[str, xr.DataTree]) -> dict[str, str]:
    """Add ``tree`` to ``groups`` under a new name, and return the reference to it."""
    name = f"part{len(groups)}"
    groups[name] = tree
    return {kind: name}


def _serialize_items(items: Iterable[Any], groups: dict[str, xr.DataTree]) -> list[Any]:
    return [_serialize_value(item, groups) for item in items]


def _serialize_array(array: np.ndarray, groups: dict[str, xr.DataTree]) -> dict[str, Any]:
    """Store a numeric array of more than 64 elements as a group, and any other array inline."""
    is_numeric = array.dtype.kind in "biuf"
    if is_numeric and array.size > 64:
        dimensions = [f"axis{n}" for n in range(array.ndim)]
        tree = xr.DataTree(xr.Dataset({"values": (dimensions, array)}))
        return _store_group("array", tree, groups)
    dtype = array.dtype.name if is_numeric else "object"
    return {"short_array": [dtype, array.shape, _serialize_items(array.ravel().tolist(), groups)]}


def _serialize_pandas(
    value: pd.Index | pd.DataFrame, groups: dict[str, xr.DataTree]
) -> dict[str, Any]:
    if isinstance(value, pd.Index):
        levels = [value.get_level_values(n).to_numpy() for n in range(value.nlevels)]
        return {"index": [list(value.names), _serialize_items(levels, groups)]}
    has_single_dtype = value.dtypes.nunique() == 1
    data = (
        value.to_numpy() if has_single_dtype else [column.to_numpy() for _, column in value.items()]
    )
    return {"table": _serialize_items([value.index, value.columns, data], groups)}


def _serialize_object(value: Any, groups: dict[str, xr.DataTree]) -> dict[str, Any] | None:
    """Serialize a result, a tuple or a pandas missing value, and raise for any other type."""
    class_name = type(value).__name__
    # Some results are named tuples, so results are tested before tuples.
    if class_name in _CLASS_MODULES or class_name == "ELPDDataLOO":
        values = _get_saved_fields(value)
        return {class_name: {name: _serialize_value(values[name], groups) for name in values}}
    if isinstance(value, tuple):
        return {"tuple": _serialize_items(value, groups)}
    if value is pd.NA or value is pd.NaT:
        return None
    raise InvalidArgumentError(f"A {class_name} is not a result that urnmix can save.")


def _get_saved_fields(result: Any) -> dict[str, Any]:
    """Return the fields of ``result`` that are stored in a file, by name."""
    if type(result).__name__ in _CLASS_MODULES and hasattr(result, "to_fields"):
        return dict(result.to_fields())  # the remaining fields are derived from these
    if is_dataclass(result):
        names = [field.name for field in fields(result) if field.metadata.get("saved", True)]
    else:
        names = list(result._fields)
    names += [name for name in _LOO_EXTRAS if name in getattr(result, "__dict__", ())]
    return {name: getattr(result, name) for name in names}


def _deserialize_value(description: Any, tree: xr.DataTree, migrate: Migration) -> Any:
    """Invert `_serialize_value`, reading the groups that ``description`` names from ``tree``."""
    if isinstance(description, list):
        return [_deserialize_value(item, tree, migrate) for item in description]
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    match kind:
        case "array" | "tree" | "labelled" | "problem":
            return _deserialize_group(kind, tree[content])
        case "short_array":
            elements = _deserialize_value(content[2], tree, migrate)
            return np.fromiter(elements, content[0]).reshape(content[1])
        case "model":
            return build_model(migrate("Model", content)[1])
        case "index":
            return _build_index(*_deserialize_value(content, tree, migrate))
        case "table":
            return _build_table(*_deserialize_value(content, tree, migrate))
        case "dict":
            return dict(_deserialize_value(content, tree, migrate))
        case "tuple":
            return tuple(_deserialize_value(content, tree, migrate))
    values = {name: _deserialize_value(item, tree, migrate) for name, item in content.items()}
    return _build_result(kind, values, migrate)


def _deserialize_group(kind: str, group: Any) -> Any:
    """Return the value that `_store_group` stored as ``group``."""
    if kind == "array":
        return np.require(group["values"].values, requirements=["C", "W"])
    if kind == "tree":
        return group.copy()
    if kind == "labelled":
        return group["values"].rename(None)
    return deserialize_model_frame(group.to_dataset(inherit=False))


def _build_index(names: list[Any], levels: list[np.ndarray]) -> pd.Index:
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], name=names[0])


def _build_table(
    index: pd.Index, columns: pd.Index, data: np.ndarray | list[np.ndarray]
) -> pd.DataFrame:
    """Return a DataFrame from ``data``, which is one matrix or a list of columns."""
    values = dict(enumerate(data)) if isinstance(data, list) else data
    return pd.DataFrame(values, index).set_axis(columns, axis=1)


def _build_result(class_name: str, values: dict[str, Any], migrate: Migration) -> Any:
    if class_name == "ELPDDataLOO":
        extras = {name: values.pop(name) for name in _LOO_EXTRAS if name in values}
        result = import_module("arviz_stats.utils").ELPDDataLOO(**values)
        vars(result).update(extras)
        return result
    class_name, values = migrate(class_name, values)
    result_class = getattr(import_module(f"urnmix.{_CLASS_MODULES[class_name]}"), class_name)
    return getattr(result_class, "from_fields", result_class)(**values)
