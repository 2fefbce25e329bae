"""The decorators that compile numba kernels, and an on-disk cache keyed by their sources.

numba's default cache is invalidated only by a change to a kernel's file, although the kernel
contains inlined copies of functions from other files. Here the cache directory is named by one
digest of all the files that define kernels. If no directory is writable, there is no cache, and
kernels are compiled on each run.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numba
from numba.core import caching, ccallback, codegen, compiler

# The packages that may define kernels. In a checkout they are in different directories.
_KERNEL_PACKAGES = "kernels", "inference"


def _hash_kernel_sources() -> str:
    """Return the SHA-256 digest of every source file that imports this module."""
    digest = hashlib.sha256()
    root_package = __name__.partition(".")[0]
    for name in _KERNEL_PACKAGES:
        spec = find_spec(f"{root_package}.{name}")
        assert spec is not None and spec.origin is not None
        for path in sorted(Path(spec.origin).parent.rglob("*.py")):
            source = path.read_bytes()
            if b"kernels.jit_cache" in source:
                digest.update(source)
    return digest.hexdigest()


_SOURCE_DIGEST = _hash_kernel_sources()


class _DigestLocatorMixin:
    """A mixin for numba's cache locators that appends the source digest to the cache path."""

    _cache_path: str

    def get_cache_path(self) -> str:
        """Return the cache directory for the current kernel sources."""
        return os.path.join(self._cache_path, f"kernels-{_SOURCE_DIGEST[:16]}")


class _DigestCacheImpl(caching.CompileResultCacheImpl):
    """numba's cache storage, restricted to locators that include the source digest."""

    _locator_classes: ClassVar[list[type]] = [
        type(locator_class.__name__, (_DigestLocatorMixin, locator_class), {})
        for locator_class in caching.CompileResultCacheImpl._locator_classes
        if locator_class.__name__.startswith(("UserProvided", "InTree", "UserWide"))
    ]


class _DigestCache(caching.FunctionCache):
    """A numba function cache that uses `_DigestCacheImpl`."""

    _impl_class = _DigestCacheImpl


def _attach_cache(compiled: Any, function: Callable[..., Any]) -> Any:
    with contextlib.suppress(RuntimeError):  # numba found no writable cache directory
        compiled._cache = _DigestCache(function)
    return compiled


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    """LLVM code that is optimized and emitted only as part of the kernels that link it.

    By default, numba does both for every function, and again for each caller in a chain of calls.
    """

    @property
    def codegen(self) -> Any:
        """A stand-in for the execution engine, in which this code has no address."""
        return SimpleNamespace(set_env=lambda name, environment: None)

    def get_pointer_to_function(self, name: str) -> int:
        """Return a null pointer."""
        return 0

    def _optimize_final_module(self) -> None:
        return

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _LinkOnlyCompiler(compiler.Compiler):
    """numba's pipeline, with a `_LinkOnlyLibrary` as its output."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        """Compile ``function``."""
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__name__)
        return super().compile_extra(function)


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Return `numba.njit` of ``function``, without a specialization for each constant argument."""
    dispatcher: Any = numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, **options)
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: get_call_template(
        tuple(map(numba.types.unliteral, arguments)), keywords
    )
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` with numba, with caching and without holding the GIL."""
    return _attach_cache(_create_dispatcher(function, nogil=True), function)


def nonallocating_kernel(function: Callable[..., Any]) -> Any:
    """Compile ``function`` as `kernel` does, but without reference counting.

    ``function`` must not allocate. Use this where reference counting would dominate the run time.
    """
    return _attach_cache(_create_dispatcher(function, nogil=True, _nrt=False), function)


# Functions with these decorators can be called only from kernels, and compile much faster.
subroutine = partial(_create_dispatcher, pipeline_class=_LinkOnlyCompiler, no_cpython_wrapper=True)
nonallocating_subroutine = partial(subroutine, _nrt=False)
inlined = partial(nonallocating_subroutine, forceinline=True)
# The function runs as Python when called from Python, and is inlined when called from a kernel.
jitable = numba.extending.register_jitable(inline="always")


def compile_c_callback(
    function: Callable[..., Any], argument_types: tuple[Any, ...], return_type: Any
) -> Any:
    """Compile ``function`` as a cached C callback with the specified numba signature."""
    compiled = _attach_cache(
        ccallback.CFunc(function, (argument_types, return_type), {}, {}), function
    )
    compiled.compile()
    return compiled
