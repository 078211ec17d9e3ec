"""Keeps the processes of a multi-host job in step. With one process, all of this is a plain call."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from relpos_jax import storage
from relpos_jax.errors import RelposError

Plain = TypeVar("Plain")  # Anything that JSON can hold.

# Long enough for a host that must first check its kernels.
_SECONDS_TO_JOIN = 900


def join(coordinator: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Starts `jax.distributed` if asked to. Only `detect` lets JAX look for a TPU pod or Slurm."""
    if detect:
        jax.distributed.initialize(coordinator, count, index, initialization_timeout=_SECONDS_TO_JOIN)
    elif coordinator is not None:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
            initialization_timeout=_SECONDS_TO_JOIN,
        )


def check_flags(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None or count is None or index is None:
        if (coordinator, count, index) != (None, None, None):
            raise RelposError("--coordinator, --num-processes and --process-id go together.")
    elif not 0 <= index < count:
        raise RelposError(f"--process-id must be from 0 to {count - 1}, not {index}.")
    elif not coordinator.rpartition(":")[2].isdigit():
        raise RelposError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")


def is_leader() -> bool:
    """Whether this process writes the run's files."""
    return jax.process_index() == 0


def gather(value: Plain) -> list[Plain]:
    """Every process's value."""
    if jax.process_count() == 1:
        return [value]
    message = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    messages = multihost_utils.process_allgather(np.frombuffer(message.ljust(longest), np.uint8))
    return [json.loads(each.tobytes()) for each in messages]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails in one process, it raises in all, so that none waits for ever."""
    problem = None
    try:
        with storage.as_os_errors():
            yield
    except (RelposError, OSError) as error:
        if jax.process_count() == 1:
            raise
        problem = f"Process {jax.process_index()}: {error}"
    for each in gather(problem):
        if each is not None:
            raise RelposError(each)


def on_leader(function: Callable[[], Plain]) -> Plain:
    """Calls `function` in the first process only, and gives every process its result or its error."""
    results = []
    with failing_together():
        if is_leader():
            results.append(function())
    return gather(results)[0][0]
