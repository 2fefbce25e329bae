"""`save` and `load`: every result as one netCDF file. See docs/saving.md."""

import json
import os
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

from urnmix import __version__
from urnmix.errors import DataError, InvalidArgumentError, InvalidDataError
from urnmix.results.dataless_fit import DatalessFit
from urnmix.results.serialization import deserialize_result, serialize_result
from urnmix.storage.migration import migrate_fields
from urnmix.utils.netcdf import decode_labels, write_netcdf

FORMAT_VERSION = 5
_FORMAT_ATTRIBUTE = "urnmix_format"


def save(
    result: Any, path: str | os.PathLike[str], *, overwrite: bool = False, include_data: bool = True
) -> None:
    """Save a result as a netCDF file. The write is atomic.

    A fit or a posterior includes its model, prior, seed, preprocessing and encoded data, but not
    the documents. A saved posterior also opens with ``arviz.from_netcdf``.

    Parameters
    ----------
    result : Fit, DataTree, Sweep or any other result
        The result to save.
    path : str or path
        The file to write.
    overwrite : bool
        Whether to replace an existing file at ``path``.
    include_data : bool
        If false, save only the model of a fit, a posterior or a sweep's ``best_k``. It loads as a
        fit that predicts, and holds no id, no row and no result for any row.

    Returns
    -------
    None

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> um.save(fit, "fit.nc")
    """
    if isinstance(result, str | Path):
        raise InvalidArgumentError("Give the result first and then the path: save(result, path).")
    tree = serialize_result(result if include_data else DatalessFit.from_result(result))
    libraries = {name: version(name) for name in ("numpy", "scipy", "numba", "nutpie", "xarray")}
    versions = json.dumps({"urnmix": __version__} | libraries)
    tree.attrs |= {_FORMAT_ATTRIBUTE: FORMAT_VERSION, "versions": versions}
    write_netcdf(tree, path, overwrite)


def load(path: str | os.PathLike[str]) -> Any:
    """Load a result that `save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path
        The file to read.

    Returns
    -------
    Fit, DataTree, Sweep or any other result
        The result that was saved.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> fit = um.fit_em(um.MultinomialMixture(2), rows, seed=1)
    >>> um.save(fit, "fit.nc")
    >>> um.load("fit.nc").predict_proba([[7, 0, 1]]).shape
    (1, 2)
    """
    if not Path(path).is_file():
        raise InvalidArgumentError(f"There is no file {str(path)!r}.")
    damage_message = f"{path} is cut short, damaged, or not a result that urnmix saved"
    try:
        with xr.open_datatree(path, engine="h5netcdf", phony_dims="access") as stored:
            file_version = int(stored.attrs.get(_FORMAT_ATTRIBUTE, 0))
            tree = stored.load() if 0 < file_version <= FORMAT_VERSION else stored
    except OSError, ValueError, KeyError, RuntimeError, TypeError:
        raise InvalidDataError(f"{damage_message}.") from None
    if file_version > FORMAT_VERSION:
        raise InvalidDataError(
            f"{path} has format {file_version}, from a newer urnmix. Upgrade to open it."
        )
    if file_version < 1:
        raise InvalidDataError(f"{path} is netCDF, but not a result that urnmix saved.")
    try:
        return deserialize_result(
            decode_labels(tree), partial(migrate_fields, version=file_version)
        )
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise InvalidDataError(f"{damage_message} ({error!r:.80}).") from None
