"""Atomic file writing, which replaces an existing file only if ``overwrite`` is true."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from urnmix.errors import InvalidArgumentError

_SIGNED_NUMBER_PATTERN = re.compile(r"[+-](\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def require_writable(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise if one of ``paths`` is not writable, or exists while ``overwrite`` is false.

    Also call it before a long computation, to fail early.
    """
    for path in paths:
        if path.is_dir():
            raise InvalidArgumentError(f"{path} is a directory. Specify a file path.")
        if os.path.lexists(path) and not overwrite:
            raise InvalidArgumentError(
                f"{path} exists. Choose another name, or pass overwrite=True (--overwrite)."
            )
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise InvalidArgumentError(
                f"Cannot write {path}: {directory} is not a writable directory."
            )


@contextmanager
def write_atomically(target: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces ``target`` if the block succeeds."""
    require_writable([Path(target)], overwrite)
    path = Path(target).resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        if path.exists():
            shutil.copymode(path, temporary_path)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        require_writable([path], overwrite)
        if not overwrite:
            path.touch(exist_ok=False)  # atomic, so that only one of two writers succeeds
        temporary_path.replace(path)
    except OSError as error:
        raise InvalidArgumentError(f"Cannot write {target}: {error.strerror or error}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on an output directory, waiting for any other holder."""
    from filelock import FileLock

    lock_path = directory / ".urnmix.lock"
    lock = FileLock(lock_path)
    try:
        lock.acquire()
    except OSError as error:
        raise InvalidArgumentError(
            f"Cannot write {directory}: {error.strerror or error}."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file
            lock_path.unlink()
        lock.release()


def escape_formula(cell: Any) -> Any:
    """Prefix ``cell`` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula_like = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return (
        "'" + cell
        if is_formula_like and not _SIGNED_NUMBER_PATTERN.fullmatch(cell.strip())
        else cell
    )


def format_csv(table: pd.DataFrame) -> str:
    """Return ``table`` as CSV text, without its index and with formulas escaped."""
    escaped_table = table.apply(
        lambda cells: cells if cells.dtype.kind in "biuf" else cells.map(escape_formula)
    )
    text = escaped_table.rename(columns=escape_formula).to_csv(index=False, lineterminator="\r\n")
    return text if text.isascii() else "\ufeff" + text  # without a BOM, Excel assumes cp1252


def write_text(text: str, path: str | os.PathLike[str], overwrite: bool) -> None:
    """Write ``text`` to ``path`` atomically, as UTF-8."""
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_bytes(text.encode("utf-8", "backslashreplace"))
