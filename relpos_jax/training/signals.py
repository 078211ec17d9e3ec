"""Turns a request to stop into a checkpoint and a clean exit."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax


class Stopped(Exception):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, step: int, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name} and saved at step {step}. Run again to resume.")
        self.number = number


@contextlib.contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and a first Ctrl-C. A distributed job leaves them to JAX, which tells every host."""
    caught: list[int] = []

    def catch(number: int, _: Any) -> None:
        if number == signal.SIGINT and caught:
            raise KeyboardInterrupt
        caught.append(number)

    can_catch = not jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, catch) for number in (signal.SIGTERM, signal.SIGINT) if can_catch}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
