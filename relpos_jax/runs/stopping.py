"""Turns a request to stop into a checkpoint, and then an exception."""

import contextlib
import signal
import threading
from collections.abc import Iterator

import jax

from relpos_jax.errors import RelposError


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, after any run in training had saved a checkpoint."""


class Terminated(RelposError):
    """SIGTERM, after any run in training had saved a checkpoint."""


class Cancelled(Exception):
    """Work that was stopped because other work beside it had failed."""


class Stop:
    """Whether work has been asked to stop. Any thread may ask, and work looks between its steps."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._cancelled = False

    @property
    def requested(self) -> bool:
        return self._cancelled or self.signal is not None

    def cancel(self) -> None:
        self._cancelled = True

    def check(self, saved_step: int | None = None) -> None:
        """Raises if work should stop. Call it where there is nothing to save, or after saving."""
        if self.signal is not None:
            saved = "" if saved_step is None else f" and saved at step {saved_step}"
            error = Interrupted if self.signal == signal.SIGINT else Terminated
            raise error(f"Stopped by {self.signal.name}{saved}. Run again to resume.")
        if self._cancelled:
            raise Cancelled


@contextlib.contextmanager
def stop_on_signals() -> Iterator[Stop]:
    """Notes SIGTERM and a first Ctrl-C, and raises at the end if the work has not. A second Ctrl-C raises at once.

    A distributed job leaves signals to JAX, which tells every host. Only the main thread can have handlers.
    """
    stop = Stop()

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and stop.signal is not None:
            raise KeyboardInterrupt
        stop.signal = stop.signal or signal.Signals(number)

    with contextlib.ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread() and not jax.distributed.is_initialized():
            for number in (signal.SIGTERM, signal.SIGINT):
                previous = signal.signal(number, note)
                handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield stop
    stop.check()
