"""Works on several runs at once, each on a device of its own."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import jax

from relpos_jax.runs.stopping import Cancelled, Interrupted, Stop, Terminated

Result = TypeVar("Result")


def side_by_side(jobs: Sequence[Callable[[], Result]], devices: Sequence[jax.Device], stop: Stop) -> list[Result]:
    """The jobs' results, with a thread for each device. XLA compiles and runs without Python's lock.

    The jobs must watch `stop`. A failure asks it of all, and once it is asked no more are started.
    """
    if len(devices) == 1:
        return [_unless_stopped(job, stop) for job in jobs]

    free: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in devices:
        free.put(device)

    def on_a_free_device(job: Callable[[], Result]) -> Result:
        device = free.get()
        try:
            with jax.default_device(device):
                return _unless_stopped(job, stop)
        except BaseException:
            stop.cancel()
            raise
        finally:
            free.put(device)

    with ThreadPoolExecutor(len(devices)) as pool:
        futures = [pool.submit(on_a_free_device, job) for job in jobs]
        # Python handles signals in this thread alone, and one that lands on another would not end an untimed wait.
        while wait(futures, timeout=0.05).not_done:
            pass

    for future in futures:  # A failure comes before the cancellations that it caused.
        error = future.exception()
        if error is not None and not isinstance(error, Cancelled | Interrupted | Terminated):
            raise error
    return [future.result() for future in futures]


def _unless_stopped(job: Callable[[], Result], stop: Stop) -> Result:
    stop.check()
    return job()
