"""The arguments that long-running functions share: ``jobs``, ``progress``, ``client``, ``seed``."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import ThreadpoolController

from urnmix.errors import InvalidArgumentError, validate_integer
from urnmix.inference.parallel import executor
from urnmix.inference.parallel.dask_cluster import DaskCluster
from urnmix.utils.progress_bars import report_progress

if TYPE_CHECKING:
    from distributed import Client

_SAMPLE_DIMS = "chain", "draw"


@contextmanager
def use_execution_context(
    jobs: int | None, progress: bool | None, client: Client | None = None
) -> Iterator[None]:
    """Apply the thread limit ``jobs``, the ``progress`` setting and the Dask ``client``."""
    if client is not None and not hasattr(client, "scatter"):
        raise InvalidArgumentError(
            f"client must be a distributed.Client, not {type(client).__name__}."
        )
    with (
        _raise_wrapped_interrupt(),
        _use_default_sample_dims(),
        executor.limit_threads(None if jobs is None else validate_integer("jobs", jobs)),
        # BLAS threads would only busy-wait and compete with the executor's threads.
        _get_threadpool_controller().limit(limits=1, user_api="blas"),
        nullcontext() if jobs is None else _limit_arrow_threads(jobs),
        executor.use_cluster(client and DaskCluster(client)),
        report_progress(progress),
    ):
        yield


@contextmanager
def _raise_wrapped_interrupt() -> Iterator[None]:
    """Re-raise a KeyboardInterrupt that numba wrapped while converting a kernel's result."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise cause from None


def _use_default_sample_dims() -> AbstractContextManager[Any]:
    """Override a user's ArviZ setting, since nutpie and PyMC always return chains and draws."""
    arviz = sys.modules.get("arviz_base")
    if arviz is None or tuple(arviz.rcParams["data.sample_dims"]) == _SAMPLE_DIMS:
        return nullcontext()
    return arviz.rc_context({"data.sample_dims": _SAMPLE_DIMS})


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (only a BLAS that is loaded can be limited)

    return ThreadpoolController()


@contextmanager
def _limit_arrow_threads(jobs: int) -> Iterator[None]:
    import pyarrow

    previous_count = pyarrow.cpu_count()
    pyarrow.set_cpu_count(min(jobs, previous_count))
    try:
        yield
    finally:
        pyarrow.set_cpu_count(previous_count)


def resolve_seed(seed: int | None) -> int:
    """Return the validated ``seed``, or a random one for None, so that a result can record it."""
    if seed is None:
        return int(np.random.default_rng().integers(2**31))
    return validate_integer("seed", seed, 0, 2**63 - 1)
