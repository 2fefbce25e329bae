"""Conversion of a path or a Python object to a table or a matrix, before roles are assigned."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import sparse

from urnmix.data.dataset import Dataset
from urnmix.data.table import Table
from urnmix.errors import InvalidArgumentError, InvalidDataError
from urnmix.io.delimited import read_delimited
from urnmix.io.directories import read_directory
from urnmix.io.files import File
from urnmix.io.matrices import read_biom, read_lda_c, read_matrix_market, read_npz
from urnmix.io.records import read_json, read_parquet, read_spss_or_stata
from urnmix.io.workbooks import read_workbook

_READERS: dict[str, Callable[[File], Any]] = {
    "csv": read_delimited,
    "lines": read_delimited,
    "xlsx": read_workbook,
    "jsonl": read_json,
    "parquet": read_parquet,
    "sav": read_spss_or_stata,
    "dta": read_spss_or_stata,
    "biom": read_biom,
    "mtx": read_matrix_market,
    "npz": read_npz,
    "lda-c": read_lda_c,
}


def read_file(file: File) -> Any:
    """Return the content of a file or directory, as parsed by the reader for its format."""
    if not os.path.exists(file.path):
        raise InvalidArgumentError(f"There is no file or directory {str(file.path)[:200]!r}.")
    return read_directory(file) if file.path.is_dir() else _READERS[file.format](file)


def is_sparse_frame(source: Any) -> bool:
    """Return whether ``source`` is a DataFrame whose columns are all sparse with fill value 0."""
    dtypes = source.dtypes if isinstance(source, pd.DataFrame) else []
    return len(dtypes) > 0 and all(
        isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes
    )


def as_table_or_matrix(source: Any, expects_text: bool) -> Any:
    """Return ``source`` as a matrix or a `Table`, which has an index only if ``source`` has one.

    With ``expects_text``, a flat list is read as documents even if it contains no string.
    """
    if isinstance(source, Table) or sparse.issparse(source):
        return source
    content = _as_frame_or_array(source, expects_text)
    if not isinstance(content, pd.DataFrame):
        return content
    table = Table.from_frame(content)
    return table if isinstance(source, pd.DataFrame | pd.Series) else replace(table, index=None)


def _as_frame_or_array(source: Any, expects_text: bool) -> pd.DataFrame | np.ndarray:
    if type(source).__module__.startswith(("polars", "pyarrow")) and hasattr(source, "to_pandas"):
        source = source.to_pandas(integer_object_nulls=True)
    if isinstance(source, pd.DataFrame):
        return source
    if isinstance(source, dict):
        columns = {
            name: list(values) if is_list_like(values) else [values]
            for name, values in source.items()
        }
        if len(set(map(len, columns.values()))) > 1:
            raise InvalidDataError("The columns differ in length. Each needs one value per row.")
        return pd.DataFrame(
            {name: pd.Series(values, dtype=object) for name, values in columns.items()}
        )
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(float), np.nan)
    if isinstance(source, np.ndarray) and source.dtype.kind not in "OUT":
        return np.asarray(source)
    if isinstance(source, np.ndarray) and source.ndim == 2:
        return pd.DataFrame(source)
    if isinstance(source, bytes | Dataset) or not np.iterable(source):
        raise InvalidArgumentError(
            f"Cannot read {type(source).__name__}. Pass a table, a matrix or texts."
        )
    rows = list(source)
    nested_rows = [row for row in rows if isinstance(row, list | tuple | np.ndarray)]
    is_tokenized = len(nested_rows) == len(rows) and all(
        isinstance(cell, str | tuple | list) for row in nested_rows for cell in row
    )
    is_raw_text = not nested_rows and (expects_text or any(isinstance(row, str) for row in rows))
    if (rows and is_tokenized) or is_raw_text:
        index = source.index if isinstance(source, pd.Series) else None
        return pd.DataFrame({"text": pd.Series(rows, index, dtype=object)})
    if len(nested_rows) < len(rows) or len({len(row) for row in nested_rows}) != 1:
        raise InvalidDataError(
            "The data needs rows of equal length, as in [[0, 1], [1, 1]], or texts."
        )
    return pd.DataFrame(rows)
