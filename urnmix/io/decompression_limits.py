"""Limits on the decompressed size of files, checked before the memory is allocated."""

import gzip
import io
import zipfile
from pathlib import Path

from urnmix.errors import InsufficientMemoryError, InvalidDataError
from urnmix.utils.memory import get_available_bytes, require_memory

MAX_UNPACKED_BYTES = 2 * 10**9
MEMORY_PER_BYTE = 5  # peak memory use while parsing, in bytes per byte of input
_CHUNK_BYTES = 2**24


def read_gzip(path: Path) -> bytes:
    """Return the decompressed content, and raise as soon as it exceeds a size limit."""
    chunks = []
    size = 0
    max_size = float(MAX_UNPACKED_BYTES)
    with gzip.open(path) as gzip_file:
        while chunk := gzip_file.read(_CHUNK_BYTES):
            chunks.append(chunk)
            size += len(chunk)
            if len(chunks) == 2:
                max_size = min(max_size, get_available_bytes() / MEMORY_PER_BYTE)
            if size > max_size:
                is_memory_limit = max_size < MAX_UNPACKED_BYTES
                error_class = InsufficientMemoryError if is_memory_limit else InvalidDataError
                raise error_class(
                    f"{path.name} unpacks to over {max_size / 1e9:,.1f} GB. The limit is "
                    f"{MAX_UNPACKED_BYTES / 1e9:g} GB, or a fifth of the free memory if that is "
                    "less. Split it into smaller files."
                )
    return b"".join(chunks)


def check_archive_size(content: bytes, name: str, max_size: int = MAX_UNPACKED_BYTES) -> None:
    """Raise if ``content`` is a ZIP archive that decompresses to over ``max_size`` bytes."""
    try:
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
    except zipfile.BadZipFile:
        return  # the format's reader reports the error
    if size > max_size:
        raise InvalidDataError(
            f"{name} unpacks to {size / 1e9:,.1f} GB, and the limit for this format is "
            f"{max_size / 1e9:g} GB. Split it, or save it as CSV or Matrix Market."
        )
    require_memory(MEMORY_PER_BYTE * size, f"Reading {name}", "Split it")
