"""Arrays that are computed when they are first read.

They implement NumPy's dispatch protocols, which are xarray's public interface for wrapped arrays.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


class LazyArray(NDArrayOperatorsMixin):
    """The result of ``compute``, which has this ``shape`` and ``dtype``."""

    def __init__(
        self, compute: Callable[[], np.ndarray], shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._compute = compute
        self.shape, self.ndim, self.dtype = shape, len(shape), np.dtype(dtype)
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    @cached_property
    def _values(self) -> np.ndarray:
        values = self._compute()
        self._compute = lambda: values  # releases the inputs of the computation
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self._values,)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._values, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(*_load_arrays(arguments), **_load_arrays(keywords))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return function(*_load_arrays(arguments), **_load_arrays(keywords))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self._values, name)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._values[key] = values

    def __repr__(self) -> str:
        return f"[{self.size} values with dtype={self.dtype}]"


class LazyTake(LazyArray):
    """``source.take(indices, axis=-1)``. Slicing it or pickling it does not compute it."""

    def __init__(self, source: Any, indices: np.ndarray) -> None:
        self._source, self._indices = source, indices
        shape = (*source.shape[:-1], len(indices))
        super().__init__(lambda: np.asarray(source).take(indices, axis=-1), shape, source.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if "_values" in vars(self):
            return super().__reduce__()
        return LazyTake, (self._source, self._indices)

    def __getitem__(self, key: Any) -> Any:
        slices = [part for part in key if part is not Ellipsis] if isinstance(key, tuple) else []
        is_slicing = len(slices) == self.ndim and all(isinstance(part, slice) for part in slices)
        if is_slicing and "_values" not in vars(self):
            return LazyTake(self._source[*slices[:-1]], self._indices[slices[-1]])
        return super().__getitem__(key)


def map_lazily(
    function: Callable[[np.ndarray], np.ndarray], array: Any, shape: tuple[int, ...] | None = None
) -> Any:
    """Return ``function(array)``, lazily if ``array`` is lazy.

    The result has the dtype of ``array``, and by default its ``shape``.
    """
    if not isinstance(array, LazyArray):
        return function(array)
    return LazyArray(lambda: function(np.asarray(array)), shape or array.shape, array.dtype)


def _load_arrays(value: Any) -> Any:
    """Return ``value`` with each `LazyArray` in it replaced by its array."""
    if isinstance(value, LazyArray):
        return np.asarray(value)
    if isinstance(value, dict):
        return {key: _load_arrays(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_load_arrays, value))
    return value
