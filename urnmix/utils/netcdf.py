"""Writing a DataTree as netCDF, including labels that netCDF strings cannot hold."""

import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import xarray as xr

from urnmix.errors import InvalidDataError
from urnmix.utils.atomic_write import write_atomically

_JSON_ATTRIBUTE = "urnmix_json"


def write_netcdf(tree: xr.DataTree, path: Any, overwrite: bool) -> None:
    """Write a tree atomically. It is serialized in memory, since HDF5 crashes on a full disk."""
    with write_atomically(path, overwrite) as temporary_path:
        try:
            with _use_local_locks():
                content = _map_groups(tree, _encode_group).to_netcdf(engine="h5netcdf")
        except (ValueError, TypeError) as error:
            message = f"netCDF cannot hold a name or attribute of this result: {error}"
            raise InvalidDataError(message) from None
        temporary_path.write_bytes(content)


def decode_labels(tree: xr.DataTree) -> xr.DataTree:
    """Restore the labels that `write_netcdf` stored as JSON."""
    return _map_groups(tree, _decode_group)


def to_object_array(labels: Any) -> np.ndarray:
    """Return a one-dimensional array of labels, even if they are tuples."""
    return np.fromiter(labels, object, len(labels))


def _use_local_locks() -> AbstractContextManager[Any]:
    """Return a context in which xarray uses local locks.

    With an active Dask client, xarray requests a buffer lock from the scheduler, which fails.
    """
    dask = sys.modules.get("dask")
    return nullcontext() if dask is None else dask.config.set(scheduler="synchronous")


def _map_groups(tree: xr.DataTree, function: Callable[[xr.Dataset], xr.Dataset]) -> xr.DataTree:
    groups = {node.path: function(node.to_dataset(inherit=False)) for node in tree.subtree}
    return xr.DataTree.from_dict(groups)


def _encode_group(group: xr.Dataset) -> xr.Dataset:
    """Store as JSON the coordinates that hold a NUL character or are not strings, such as dates."""
    encoded = {}
    for name, coordinate in group.coords.items():
        labels = coordinate.values.tolist() if coordinate.dtype.kind in "OU" else []
        if not all(isinstance(label, str) and "\0" not in label for label in labels):
            texts = to_object_array([json.dumps(label, default=str) for label in labels])
            encoded[name] = coordinate.dims, texts, {_JSON_ATTRIBUTE: 1}
    return group.assign_coords(encoded) if encoded else group


def _decode_group(group: xr.Dataset) -> xr.Dataset:
    decoded = {}
    for name, coordinate in group.coords.items():
        if _JSON_ATTRIBUTE in coordinate.attrs:
            values = map(json.loads, coordinate.values)
            labels = [tuple(value) if isinstance(value, list) else value for value in values]
            decoded[name] = coordinate.dims, to_object_array(labels)
    return group.assign_coords(decoded) if decoded else group
