"""The --out directory, which may contain several results but the tables of only one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr

import urnmix as um
from urnmix.errors import InvalidArgumentError
from urnmix.model_selection.checkpoint import CHECKPOINT_RECORD
from urnmix.results.naming import as_cluster_result
from urnmix.utils.atomic_write import format_csv, require_writable

RESULT_FILES = ("sweep.nc", "stability.nc", "fit.nc", "posterior.nc")
_TABLE_FILES = ("memberships.csv", "components.csv", "paths.csv")  # several commands write these


def _load_ranked_results(directory: Path) -> list[tuple[str, Any]]:
    """Return (file name, result) pairs: the tables' result first, then the rest, newest first."""
    table_path = directory / _TABLE_FILES[0]
    table_text = table_path.read_bytes().decode(errors="replace") if table_path.is_file() else ""

    def get_sort_key(entry: tuple[str, Any]) -> tuple[bool, int]:
        file_name, result = entry
        has_rows = hasattr(result, "as_cluster_result") or isinstance(result, xr.DataTree)
        matches_table = (
            has_rows and format_csv(as_cluster_result(result).tabulate_memberships()) == table_text
        )
        return matches_table, (directory / file_name).stat().st_mtime_ns

    results = [
        (name, um.load(directory / name)) for name in RESULT_FILES if (directory / name).is_file()
    ]
    return sorted(results, key=get_sort_key, reverse=True) if len(results) > 1 else results


def find_result(directory: Path, result_type: str, k: int | None) -> tuple[Any, int | None]:
    """Return the saved result that provides ``result_type`` at ``k``, and the K to select from it.

    ``result_type`` is "any", "fit" or "posterior". ``k`` defaults to the K of the directory's
    tables. If no result matches, the first in rank is returned.
    """
    results = _load_ranked_results(directory)
    if not results:
        hint = "Make one with --out."
        if (directory / "unfinished").exists():
            hint = "A run of choose-k was stopped there; repeat that command to finish it."
        raise InvalidArgumentError(f"{directory} holds no saved result. {hint}")
    primary_result = results[0][1]
    if len(results) > 1:
        requested_k = k or len(as_cluster_result(primary_result).names)
        for name, result in results:
            unwrapped = getattr(result, "result", None) if name == "stability.nc" else result
            matches_type = result_type == "any" or isinstance(unwrapped, um.Fit) == (
                result_type == "fit"
            )
            if name == "sweep.nc" and requested_k in result.fits:
                return result, k if result is primary_result else requested_k
            if (
                name != "sweep.nc"
                and matches_type
                and len(as_cluster_result(result).names) == requested_k
            ):
                return result, k
    return primary_result, k


def check_output_files(
    directory: Path, file_names: Sequence[str], overwrite: bool
) -> dict[Path, Path]:
    """Raise unless ``file_names`` can be written to ``directory`` without losing data.

    The first of ``file_names`` is the result file. Returns the renames (old path to new path) that
    must be applied to the tables of another result before writing.
    """
    result_file = file_names[0]
    existing_tables = [
        name for name in file_names if name in _TABLE_FILES and (directory / name).is_file()
    ]
    other_results = [
        name for name in RESULT_FILES if name != result_file and (directory / name).is_file()
    ]
    renames = {}
    if existing_tables and other_results:
        owner_file = _load_ranked_results(directory)[0][0]
        if owner_file != result_file:
            prefix = owner_file.removesuffix(".nc")
            renames = {directory / name: directory / f"{prefix}-{name}" for name in existing_tables}
    # A resumed sweep may overwrite the files that were written after its checkpoint was created.
    record_path = directory / "unfinished" / CHECKPOINT_RECORD
    start_time = None
    if result_file == "sweep.nc" and record_path.exists():
        start_time = record_path.stat().st_mtime_ns
    for path in (directory / name for name in file_names):
        is_from_interrupted_run = (
            start_time is not None
            and path not in renames
            and all(
                file.is_file() and file.stat().st_mtime_ns >= start_time
                for file in (path, directory / result_file)
            )
        )
        require_writable([renames.get(path, path)], overwrite or is_from_interrupted_run)
    return renames
