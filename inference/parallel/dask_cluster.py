"""Execution of the tasks of `executor.parallel_map` on a Dask cluster."""

import io
import pickle
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from urnmix.inference.parallel import executor, progress

_MIN_SHARED_BYTES = 50_000  # arrays of at least this size are sent separately, once


def send_to_cluster(client: Any, value: Any) -> Any:
    """Send ``value`` to the cluster once, and return its future.

    Unlike scattered data, the future survives the loss of every worker.
    """
    import cloudpickle

    with warnings.catch_warnings(action="ignore"):  # Dask recommends scatter for large arguments
        return client.submit(pickle.loads, cloudpickle.dumps(value), pure=False)


class DaskCluster:
    """A Dask client, and a cache of the arrays that have been sent to its workers.

    Tasks are closures over the data. They are pickled with an index in place of each large array,
    and an array is sent to the workers the first time that any task references it.
    """

    def __init__(self, client: Any) -> None:
        self.client = client
        self._sent_arrays: dict[tuple[Any, ...], tuple[np.ndarray, Any]] = {}

    def _serialize_function(self, function: Callable[..., Any]) -> tuple[bytes, list[Any]]:
        """Return the pickle of ``function``, and the futures of the large arrays it references."""
        import cloudpickle

        futures = []
        sent_arrays = self._sent_arrays
        client = self.client

        class ArrayPickler(cloudpickle.Pickler):
            """A pickler that replaces each large array with an index into ``futures``."""

            def persistent_id(self, value: Any) -> int | None:
                is_shareable = isinstance(value, np.ndarray) and not value.dtype.hasobject
                if not is_shareable or value.nbytes < _MIN_SHARED_BYTES:
                    return None
                # Identical views of one buffer have the same key. The cache retains the array, so
                # that its address cannot be reused.
                key = value.ctypes.data, value.shape, value.strides, value.dtype
                if key not in sent_arrays:
                    sent_arrays[key] = value, send_to_cluster(client, value)
                futures.append(sent_arrays[key][1])
                return len(futures) - 1

        buffer = io.BytesIO()
        ArrayPickler(buffer).dump(function)
        return buffer.getvalue(), futures

    def map(
        self,
        function: Callable[[Any], Any],
        items: list[Any],
        on_result: Callable[[Any, Any], None],
    ) -> list[Any]:
        """Return ``function(item)`` for each item, in order, computed on the workers.

        ``on_result(item, result)`` is called in this process as each task completes.
        """
        from distributed import as_completed

        pickled_function, array_futures = self._serialize_function(function)
        submit = partial(self.client.submit, _run_task, pickled_function, pure=False)
        futures = [submit(pickle.dumps(item), *array_futures) for item in items]
        index_by_key = {future.key: index for index, future in enumerate(futures)}
        results = [None] * len(items)
        try:
            with progress.track_stage("Tasks on the cluster", len(items)) as advance:
                for future in as_completed(futures, loop=self.client.loop):
                    index = index_by_key[future.key]
                    result = pickle.loads(future.result())
                    results[index] = result
                    on_result(items[index], result)
                    advance(1)
        finally:
            self.client.cancel(futures)
        return results


def _run_task(pickled_function: bytes, pickled_item: bytes, *arrays: np.ndarray) -> bytes:
    class ArrayUnpickler(pickle.Unpickler):
        """An unpickler that resolves persistent IDs as indices into ``arrays``."""

        def persistent_load(self, index: int) -> np.ndarray:
            return np.require(arrays[index], requirements=["C", "W"])

    with executor.limit_threads(1):  # Dask already schedules one task on each core
        function = ArrayUnpickler(io.BytesIO(pickled_function)).load()
        return pickle.dumps(function(pickle.loads(pickled_item)))
