"""Turns a request to stop into a checkpoint, and then an exception."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Iterator

import jax
from jax.experimental import multihost_utils

from relpos_jax.errors import RelposError


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, after any run in training had saved a checkpoint."""


class Terminated(RelposError):
    """SIGTERM, after any run in training had saved a checkpoint."""


class Cancelled(Exception):
    """Work that was stopped because other work beside it had failed."""


class _Preemption:
    """Whether any host of a distributed job has had SIGTERM. Every host gets its first yes at the same call.

    XLA takes the highest number that any host has passed, and answers yes to the next number alone, once in a
    job. So the numbers count this process's calls, and every host must make the same ones.
    """

    def __init__(self) -> None:
        self._calls = itertools.count()
        self._has_come = False

    def has_come(self) -> bool:
        if jax.distributed.is_initialized() and not self._has_come:
            self._has_come = multihost_utils.reached_preemption_sync_point(next(self._calls))
        return self._has_come


_PREEMPTION = _Preemption()


class Stop:
    """Whether work has been asked to stop. Any thread may ask, and work looks between its steps.

    In a distributed job every host must look at the same points in the work.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._cancelled = False
        self.is_requested()  # Call 0, so that a SIGTERM in start-up stops the hosts at their very next look.

    def is_requested(self) -> bool:
        if _PREEMPTION.has_come():
            self.signal = signal.SIGTERM
        return self._cancelled or self.signal is not None

    def cancel(self) -> None:
        self._cancelled = True

    def check(self, saved_step: int | None = None) -> None:
        """Raises if work should stop. Call it where there is nothing to save, or after saving."""
        if not self.is_requested():
            return
        if self.signal is not None:
            saved = "" if saved_step is None else f" and saved at step {saved_step}"
            error = Interrupted if self.signal == signal.SIGINT else Terminated
            raise error(f"Stopped by {self.signal.name}{saved}. Run again to resume.")
        raise Cancelled


@contextlib.contextmanager
def holding_sigterm() -> Iterator[None]:
    """For a block that ends by starting `jax.distributed`, which then gets any SIGTERM that came meanwhile.

    Otherwise this host would die alone, and the others would wait for it.
    """
    held = []
    signal.signal(signal.SIGTERM, lambda *_: held.append(True))  # XLA puts its own handler in place of this.
    yield
    if held:
        signal.raise_signal(signal.SIGTERM)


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
