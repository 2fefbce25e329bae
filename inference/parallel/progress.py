"""Progress reporting for long computations, through an optional listener."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

type ProgressCallback = Callable[[int], None]
type Listener = Callable[[str, int], AbstractContextManager[ProgressCallback]]

current_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def ignore_progress(step_count: int) -> None:
    """Discard a progress update."""


class _ProcessLocalCallback:
    """A progress callback that becomes a no-op when it is pickled for another process."""

    def __init__(self, advance: ProgressCallback = ignore_progress) -> None:
        self._advance = advance

    def __call__(self, step_count: int) -> None:
        self._advance(step_count)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _ProcessLocalCallback, ()


@contextmanager
def track_stage(title: str, total_steps: int) -> Iterator[ProgressCallback]:
    """Report a stage to the current listener, and yield the callback for completed steps."""
    active_listener = current_listener.get()
    context = (
        active_listener(title, total_steps) if active_listener else nullcontext(ignore_progress)
    )
    with context as advance:
        yield _ProcessLocalCallback(advance)


@contextmanager
def use_listener(new_listener: Listener | None) -> Iterator[None]:
    """Report the stages inside the block to ``new_listener``, or discard them if it is None."""
    token = current_listener.set(new_listener)
    try:
        yield
    finally:
        current_listener.reset(token)


def suppress_progress() -> AbstractContextManager[None]:
    """Return a context that suppresses the stages nested in one that is already reported."""
    return use_listener(None)
