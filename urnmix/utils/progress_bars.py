"""Progress display for long computations."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import event

from urnmix.inference.parallel import progress

_COMPILING_TITLE = "Compiling code that later runs will reuse"
_DISPLAY_DELAY_SECONDS = 1.0  # seconds before a progress bar appears


@contextmanager
def report_progress(enabled: bool | None) -> Iterator[None]:
    """Report the progress of long stages on standard error.

    If ``enabled`` is None, keep an outer call's setting, or else report only in a terminal or a
    notebook.
    """
    if enabled is None and progress.current_listener.get() is not None:
        yield  # an outer call has installed a listener
    elif enabled is False or not (enabled or sys.stderr.isatty() or "ipykernel" in sys.modules):
        with progress.use_listener(_ignore_stage):
            yield
    else:
        with (
            _ProgressDisplay() as bars,
            progress.use_listener(bars.track_stage),
            event.install_listener("numba:compile", _CompilationListener(bars)),
        ):
            yield


@contextmanager
def _ignore_stage(title: str, total_steps: int) -> Iterator[progress.ProgressCallback]:
    yield progress.ignore_progress


class _CompilationListener(event.Listener):
    """Shows that numba is compiling. Its lock serializes the events, and a cache hit has none."""

    def __init__(self, display: _ProgressDisplay) -> None:
        self._display = display
        self._depth = 0
        self._task: Any = None
        self._has_printed = False

    def on_start(self, compile_event: event.Event) -> None:
        """Show the stage, unless this compilation is part of another."""
        self._depth += 1
        if self._depth > 1:
            return
        if self._display.is_animated:
            self._task = self._display.bars.add_task(_COMPILING_TITLE, total=None)
            self._display.bars.start()
        elif not self._has_printed:
            self._has_printed = True
            print(f"{_COMPILING_TITLE}.", file=sys.stderr)

    def on_end(self, compile_event: event.Event) -> None:
        """Remove the stage when the outermost compilation ends."""
        self._depth = max(self._depth - 1, 0)
        if not self._depth and self._task is not None:
            self._display.bars.remove_task(self._task)
            self._task = None


class _ProgressDisplay:
    """Progress bars that appear after a delay, or lines of text if stderr is not a terminal."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True, force_jupyter=False)
        self.bars = Progress(
            console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        # A notebook would keep every frame of an animated bar.
        self.is_animated = sys.stderr.isatty() and "ipykernel" not in sys.modules
        self.start_time = self.last_print_time = time.monotonic()

    def __enter__(self) -> _ProgressDisplay:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.bars.live.is_started:
            self.bars.stop()

    @contextmanager
    def track_stage(self, title: str, total_steps: int) -> Iterator[progress.ProgressCallback]:
        """Yield a callback that adds completed steps to the stage named ``title``."""
        task = self.bars.add_task(title, total=max(total_steps, 1))
        completed_steps = 0

        def update_progress(increment: int) -> None:
            nonlocal completed_steps
            completed_steps += increment
            now = time.monotonic()
            if self.is_animated and now - self.start_time > _DISPLAY_DELAY_SECONDS:
                self.bars.update(task, completed=completed_steps)
                self.bars.start()
            elif (
                not self.is_animated
                and increment
                and now - self.last_print_time > 5 * _DISPLAY_DELAY_SECONDS
            ):
                self.last_print_time = now
                print(
                    f"{title}: {min(completed_steps / max(total_steps, 1), 1):.0%}", file=sys.stderr
                )

        try:
            update_progress(0)
            yield update_progress
        finally:
            self.bars.remove_task(task)
