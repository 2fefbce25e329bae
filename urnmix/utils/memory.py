"""Checks that raise before a computation starts if it would not fit in memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from urnmix.errors import InsufficientMemoryError

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_available_bytes() -> float:
    """Return the bytes available to this process under the machine, cgroup and ulimit -v limits."""
    process = psutil.Process()
    usage = process.memory_info()
    remaining_bytes = [psutil.virtual_memory().available]
    if psutil.LINUX:
        remaining_bytes += [limit - usage.rss for limit in _read_cgroup_limits()]
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            remaining_bytes.append(address_space_limit - usage.vms)
    return max(min(remaining_bytes), 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the hard memory limits of this process's cgroup and of all its ancestors.

    A reservation (``memory.low``, ``memory.soft_limit_in_bytes``) is not a limit.
    """
    entries = []
    with suppress(OSError):
        entries = [line.split(":", 2) for line in _PROCESS_CGROUPS.read_text().splitlines()]
    for _, controllers, cgroup in entries:
        if not controllers:  # version 2
            root, file_name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = _CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        path = PurePosixPath(cgroup.lstrip("/"))
        for directory in (path, *path.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int((root / directory / file_name).read_text())


def require_memory(required_bytes: float, subject: str, hint: str) -> None:
    """Raise if ``required_bytes`` exceeds both 100 MB and the available memory.

    The message names the computation as ``subject`` and ends with ``hint``.
    """
    if required_bytes <= 1e8:
        return
    available_bytes = get_available_bytes()
    if required_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"{subject} needs about {required_bytes / 1e9:,.1f} GB of memory, but "
            f"{available_bytes / 1e9:,.1f} GB are free. {hint}."
        )
