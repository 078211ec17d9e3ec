"""Keeps the processes of a multi-host job in step. With one process, all of this is a plain call."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from relpos_jax.errors import RelposError


def join(coordinator: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Starts `jax.distributed` if asked to. Only `detect` lets JAX look for a TPU pod or Slurm."""
    given = [each is not None for each in (coordinator, count, index)]
    if detect:
        jax.distributed.initialize(coordinator, count, index)
    elif coordinator is not None and count is not None and index is not None:
        if not 0 <= index < count:
            raise RelposError(f"--process-id must be from 0 to {count - 1}, not {index}.")
        if not coordinator.rpartition(":")[2].isdigit():
            raise RelposError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
        jax.distributed.initialize(
            coordinator, count, index, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
        )
    elif any(given):
        raise RelposError("--coordinator, --num-processes and --process-id go together.")


def is_leader() -> bool:
    """Whether this process writes the run's files."""
    return jax.process_index() == 0


def on_every_host(function: Callable[[], Any]) -> list[Any]:
    """Every process's result, which must be plain JSON. If one fails, all raise, so that none waits for ever."""
    if jax.process_count() == 1:
        return [function()]
    try:
        outcome = {"result": function()}
    except (RelposError, OSError) as error:
        outcome = {"error": f"Process {jax.process_index()}: {error}"}
    message = json.dumps(outcome).encode()
    size = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    gathered = multihost_utils.process_allgather(np.frombuffer(message.ljust(size), np.uint8))
    outcomes = [json.loads(row.tobytes()) for row in gathered]
    if errors := [each["error"] for each in outcomes if "error" in each]:
        raise RelposError(errors[0])
    return [each["result"] for each in outcomes]


def on_leader(function: Callable[[], Any]) -> Any:
    """Calls `function` in the first process only, and gives every process its result or its error."""
    return on_every_host(lambda: function() if is_leader() else None)[0]
