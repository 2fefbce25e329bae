"""Parallel execution of independent tasks on threads or a Dask cluster.

The kernels release the GIL, and no result depends on the number of threads.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

from urnmix.inference.parallel import progress

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
_cluster: ContextVar[Any] = ContextVar("cluster", default=None)
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())


def get_thread_count() -> int:
    """Return the number of threads that the current task may use."""
    return _thread_limit.get() or _count_cores()


@cache
def _count_cores() -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it respects a container's CPU quota

    return cpu_count()


@contextmanager
def limit_threads(jobs: int | None) -> Iterator[None]:
    """Use at most ``jobs`` threads inside the block. None retains the current limit."""
    token = _thread_limit.set(jobs or _thread_limit.get())
    try:
        yield
    finally:
        _thread_limit.reset(token)


def check_cancelled() -> None:
    """Raise `CancelledError` if a sibling task has failed or the user has pressed Ctrl-C."""
    for cancel_event in _cancel_events.get():
        if cancel_event.is_set():
            raise CancelledError


@contextmanager
def use_cluster(cluster: Any) -> Iterator[None]:
    """Run remote tasks inside the block on ``cluster``, a `dask_cluster.DaskCluster`.

    None retains the current cluster.
    """
    token = _cluster.set(cluster or _cluster.get())
    try:
        yield
    finally:
        _cluster.reset(token)


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threaded: bool = True,
    remote: bool = False,
    on_result: Callable[[Item, Result], None] = lambda item, result: None,
) -> list[Result]:
    """Return ``function(item)`` for each item, in order.

    ``on_result(item, result)`` is called as each task completes. Pass ``threaded=False`` for tasks
    whose kernel calls are so short that threads would only contend for the GIL. Pass
    ``remote=True`` for tasks without side effects, which may run on the current Dask cluster.
    """
    items = list(items)
    cluster = _cluster.get()
    if remote and cluster:
        return cluster.map(function, items, on_result)

    def run_task(item: Item) -> Result:
        result = function(item)
        on_result(item, result)
        return result

    worker_count = min(get_thread_count(), len(items)) if threaded else 1
    if worker_count <= 1:
        return [run_task(item) for item in items]
    cancel_event = threading.Event()
    threads_per_worker = get_thread_count() // worker_count

    def run_in_worker(item: Item) -> Result:
        _thread_limit.set(threads_per_worker)
        _cancel_events.set((*_cancel_events.get(), cancel_event))
        check_cancelled()
        return run_task(item)

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            futures = [pool.submit(copy_context().run, run_in_worker, item) for item in items]
            return [future.result() for future in futures]
        finally:
            cancel_event.set()


def map_with_progress[Result](
    title: str,
    function: Callable[..., Result],
    tasks: Iterable[tuple],
    threaded: bool = True,
    remote: bool = True,
) -> list[Result]:
    """Return ``function(*arguments)`` for each tuple in ``tasks``, using `parallel_map`.

    Progress is reported as a stage named ``title``, with one step for each task.
    """
    tasks = list(tasks)
    with progress.track_stage(title, len(tasks)) as advance:

        def run_task(arguments: tuple) -> Result:
            result = function(*arguments)
            advance(1)
            return result

        return parallel_map(run_task, tasks, threaded, remote)
