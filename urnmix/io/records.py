"""Readers for formats that store their column names: JSON, Parquet, SPSS and Stata."""

import io
import json
import re
from contextlib import suppress
from typing import Any

import pandas as pd

from urnmix.data.cells import to_marker
from urnmix.data.schema import get_column_markers
from urnmix.data.schema_inference import apply_heuristics
from urnmix.errors import InsufficientMemoryError, InvalidDataError
from urnmix.io.files import File
from urnmix.utils.memory import require_memory


def read_parquet(file: File) -> pd.DataFrame:
    """Return the table in a Parquet file."""
    import pyarrow.parquet

    try:
        buffer = io.BytesIO(file.read_bytes())
        metadata = pyarrow.parquet.read_metadata(buffer)
        require_memory(
            16 * metadata.num_rows * metadata.num_columns, f"Reading {file.name}", "Split it"
        )
        table = pyarrow.parquet.read_table(buffer)
        return table.to_pandas(integer_object_nulls=True)  # as floats, long ids would collide
    except MemoryError:
        raise InsufficientMemoryError(
            f"{file.name} unpacks to more than the free memory. Split it."
        ) from None
    except (pyarrow.ArrowException, OSError) as error:
        raise InvalidDataError(f"{file.name} is not a readable Parquet file ({error}).") from None


def read_json(file: File) -> pd.DataFrame | dict[str, Any] | list[Any]:
    """Return the data in JSON Lines, a JSON array, or a JSON object with one list per column."""
    records = _parse_json_values(file)
    if len(records) == 1 and isinstance(records[0], dict) and records[0]:
        root = records[0]
        values = list(root.values())
        if root.keys() == {"columns", "index", "data"}:  # as pandas writes orient="split"
            with suppress(ValueError, TypeError):
                return pd.DataFrame(**root, dtype=object)
        if apply_heuristics(root, "object"):
            return pd.DataFrame({"id": list(root), "text": values}, dtype=object)
        tables = [value for value in values if isinstance(value, list) and dict in map(type, value)]
        if len(tables) > 1 or (not tables and dict in map(type, values)):
            raise InvalidDataError(
                f'{file.name} is one nested object. Save a list of rows: orient="records".'
            )
        if not tables and all(isinstance(value, list) for value in values):
            return root
        records = tables or records
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    if not records:
        raise InvalidDataError("The file is empty.")
    if dict not in map(type, records):
        return records
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InvalidDataError(
                f'Record {number} of {file.name} is not an object like {{"text": …}}.'
            )
    return pd.DataFrame(records, dtype=object)


def _parse_json_values(file: File) -> list[Any]:
    """Return the top-level JSON values in ``file``, which any white space may separate."""
    text = file.read_text()
    decoder = json.JSONDecoder()
    whitespace = re.compile(r"\s*")
    values = []
    offset = whitespace.match(text).end()  # type: ignore[union-attr]
    while offset < len(text):
        try:
            value, offset = decoder.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise InvalidDataError(f"{file.name} is not valid JSON Lines: {error}.") from None
        values.append(value)
        offset = whitespace.match(text, offset).end()  # type: ignore[union-attr]
    return values


def read_spss_or_stata(file: File) -> pd.DataFrame:
    """Return the table in an SPSS or Stata file.

    Values that the file declares missing are missing, and value labels become ordered levels.
    """
    import pyreadstat

    reader = getattr(pyreadstat, f"read_{file.format}")
    try:
        frame, metadata = reader(io.BytesIO(file.read_bytes()), encoding=file.layout.encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InvalidDataError(
            f"{file.name} is not a readable .{file.format} file ({error})."
        ) from None
    file.labels = {name: label for name, label in metadata.column_names_to_labels.items() if label}
    for name, value_labels in metadata.variable_value_labels.items():
        missing_markers = get_column_markers(file.layout.rules.missing, name)
        codes = sorted(
            code for code in frame[name].dropna().unique() if to_marker(code) not in missing_markers
        )
        levels = [value_labels.get(code) for code in codes]
        is_fully_labelled = all(levels) and len(set(levels)) == len(levels)
        if is_fully_labelled:  # a scale with labels only at its endpoints stays numeric
            dtype = pd.CategoricalDtype(levels, ordered=True)
            frame[name] = frame[name].map(dict(zip(codes, levels))).astype(dtype)
    return frame
