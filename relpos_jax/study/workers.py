"""Works on several runs at once, each on a device of its own."""

import queue
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import jax

from relpos_jax.training.signals import Stopped, catching_signals


def side_by_side(function: Callable[[Any], Any], jobs: Sequence[Any], devices: Sequence[Any]) -> None:
    """Calls `function` on each job, with a thread for each device. XLA compiles and runs without Python's lock.

    After a signal or a failure, the runs in training save and stop, and no more are started.
    """
    if len(devices) == 1:
        for job in jobs:
            function(job)
        return
    free: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def work(job: Any) -> None:
        device = free.get()
        try:
            if not signals:
                with jax.default_device(device):
                    function(job)
        except BaseException:
            signals.append(signal.SIGTERM)
            raise
        finally:
            free.put(device)

    with catching_signals() as signals, ThreadPoolExecutor(len(devices)) as pool:
        futures = [pool.submit(work, job) for job in jobs]
        wait(futures)  # A second Ctrl-C ends this wait. Leaving the pool then waits for the threads to see the first.
    if errors := [error for future in futures if (error := future.exception())]:
        raise min(errors, key=lambda error: isinstance(error, Stopped))  # The cause, before the stops that it caused.
    if signals:
        raise Stopped(signals[0])
