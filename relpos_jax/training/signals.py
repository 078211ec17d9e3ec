"""Turns a request to stop into a checkpoint and a clean exit."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

# A signal is sent to the process, so every thread sees what the main one has caught.
_caught: list[int] | None = None


class Stopped(Exception):
    """A signal stopped the work, after any run in training had saved a checkpoint."""

    def __init__(self, number: int, step: int | None = None) -> None:
        saved = "" if step is None else f" and saved at step {step}"
        super().__init__(f"Stopped by {signal.Signals(number).name}{saved}. Run again to resume.")
        self.number = number


@contextlib.contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and a first Ctrl-C. A distributed job leaves them to JAX, which tells every host."""
    global _caught
    if _caught is not None:
        yield _caught
        return
    caught: list[int] = []
    _caught = caught

    def catch(number: int, _: Any) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(number)

    can_catch = not jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, catch) for number in (signal.SIGTERM, signal.SIGINT) if can_catch}
    try:
        yield caught
    finally:
        _caught = None
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_if_asked() -> None:
    """For work that has nothing to save."""
    if _caught:
        raise Stopped(_caught[0])
