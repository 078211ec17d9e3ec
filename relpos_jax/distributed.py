"""Lets several hosts join, agree and stop together, and arranges their devices in a mesh."""

import collections
import contextlib
import dataclasses
import itertools
import json
import logging
import math
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh

from relpos_jax import storage
from relpos_jax.attention.sharding import BATCH_AXES, CONTEXT_AXIS, HEAD_AXIS
from relpos_jax.errors import RelposError
from relpos_jax.options import Checked, Count
from relpos_jax.scopes import Scope, setting

log = logging.getLogger(__name__)

Plain = TypeVar("Plain")  # Anything that JSON can hold.

# A scheduler may start the hosts of a job minutes apart.
_SECONDS_TO_JOIN = 900


def join(coordinator: str | None, count: int | None, index: int | None, detect: bool) -> None:
    """Starts `jax.distributed` if asked to. Only `detect` lets JAX look for a TPU pod or Slurm."""
    if not detect and coordinator is None:
        return
    # A host's own name may resolve to loopback, or to an address that it does not hold. So unless the job is on
    # loopback by its own word, the coordinator listens on every interface, as is JAX's default.
    host = (coordinator or "").rpartition(":")[0]
    is_on_loopback = host in ("localhost", "[::1]") or re.fullmatch(r"127(\.\d+){3}", host)
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=_gpus_of_a_slurm_task() if detect else None,
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=coordinator if is_on_loopback else None,
        initialization_timeout=_SECONDS_TO_JOIN,
    )


def _gpus_of_a_slurm_task() -> list[int] | None:
    """Shares out all of a node's GPUs, where JAX would give each task one. An empty list means all that it sees."""
    env = os.environ
    if "JAX_LOCAL_DEVICE_IDS" in env or not {"SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_LOCALID"} <= {*env}:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # Such as 2(x3),1.
    tasks = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][int(env["SLURM_NODEID"])]
    visible = len(env["CUDA_VISIBLE_DEVICES"].split(",")) if env.get("CUDA_VISIBLE_DEVICES") else 0
    on_the_node = int(env.get("SLURM_GPUS_ON_NODE") or visible)
    if tasks == 1 or 0 < visible < max(on_the_node, tasks):  # It is alone, or Slurm has bound it to its own.
        return []
    if not on_the_node:
        return None
    if on_the_node % tasks:
        raise RelposError(f"This node's {tasks} Slurm tasks cannot share its {on_the_node} GPUs evenly.")
    share, task = on_the_node // tasks, int(env["SLURM_LOCALID"])
    return list(range(task * share, (task + 1) * share))


def check_flags(coordinator: str | None, count: int | None, index: int | None) -> None:
    if coordinator is None or count is None or index is None:
        if (coordinator, count, index) != (None, None, None):
            raise RelposError("--coordinator, --num-processes and --process-id go together.")
    elif not 0 <= index < count:
        raise RelposError(f"--process-id must be from 0 to {count - 1}, not {index}.")
    elif not coordinator.rpartition(":")[2].isdigit():
        raise RelposError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")


def is_leader() -> bool:
    """Returns whether this process is the one that writes the run's files."""
    return jax.process_index() == 0


def gather(value: Plain) -> list[Plain]:
    """Returns the value that each process passed, in their order."""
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


_AXIS_NAMES = (*BATCH_AXES, CONTEXT_AXIS, HEAD_AXIS)
# Auto, because jax.make_mesh's default, Explicit, cannot look up an embedding that FSDP has split.
_AXIS_TYPES = (AxisType.Auto,) * len(_AXIS_NAMES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Checked):
    """These settings say how many ways the work is split. Their product is the number of devices used.

    Attributes:
        data: Splits the batch. The default is as many ways as the devices and the batch size allow.
        fsdp: Splits the batch, and also the weights and the optimizer's state.
        context: Splits the sequence, and also the weights and the optimizer's state.
        tensor: Splits the heads and the feed-forward width.
    """

    data: Count | None = setting(None, Scope.SPEED)
    fsdp: Count = setting(1, Scope.SPEED)
    context: Count = setting(1, Scope.SPEED)
    tensor: Count = setting(1, Scope.SPEED)


def make_mesh(
    config: MeshConfig, batch_size: int | None, num_heads: int, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """Makes the mesh for batches of `batch_size` rows, or of any size if that is None."""
    devices = devices or jax.devices()

    def divides_the_batch(data: int) -> bool:
        return batch_size is None or batch_size % (data * config.fsdp) == 0

    room = len(devices) // (config.fsdp * config.context * config.tensor)
    data = config.data or max(filter(divides_the_batch, range(1, room + 1)), default=1)
    shape = (data, config.fsdp, config.context, config.tensor)
    used = math.prod(shape)

    sizes = f"mesh.data x mesh.fsdp x mesh.context x mesh.tensor is {' x '.join(map(str, shape))}"
    if not divides_the_batch(data):
        raise RelposError(f"train.batch_size ({batch_size}) must be a multiple of mesh.data x mesh.fsdp: {sizes}.")
    if num_heads % config.tensor:
        raise RelposError(f"model.num_heads ({num_heads}) must be a multiple of mesh.tensor ({config.tensor}).")
    if used > len(devices) or (used < len(devices) and jax.process_count() > 1):
        raise RelposError(f"{sizes} at batch size {batch_size}, but there are {len(devices)} devices.")

    if used == 1 and _default_device():
        return one_device()
    if devices[0].platform != "cpu":
        if used == len(devices):
            return Mesh(arrange(devices, shape), _AXIS_NAMES, _AXIS_TYPES)
        log.warning("Using %d of %d devices: %s at batch size %s.", used, len(devices), sizes, batch_size)
    return Mesh(np.reshape(devices[:used], shape), _AXIS_NAMES, _AXIS_TYPES)


def arrange(devices: Sequence[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
    """Puts accelerators in a grid that follows their wiring.

    The links between TPU slices, or GPU nodes, are the slowest. They go to the first axes, which talk the least.
    """
    by_slice = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(set(by_slice.values())) > 1:
        log.warning("The slices or nodes differ in size, so the mesh takes the devices in their plain order.")
        return np.reshape(devices, shape)
    if len(by_slice) == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)

    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, len(by_slice) // math.prod(across)))
    within = [size // slices for size, slices in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def splitting_rows(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.reshape(devices, (-1, 1, 1, 1)), _AXIS_NAMES, _AXIS_TYPES)


def own_devices() -> list[jax.Device]:
    """Returns this host's devices or, in a thread that `jax.default_device` has given one, that alone."""
    return [device] if (device := _default_device()) else jax.local_devices()


def one_device(device: jax.Device | None = None) -> Mesh:
    return splitting_rows([device or own_devices()[0]])


def _default_device() -> jax.Device | None:
    """Returns the device that `jax.default_device` has set in this thread."""
    device = jax.config.values["jax_default_device"]
    return device if isinstance(device, jax.Device) else None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or a notebook's stop button ended the work. Any run in training has saved a checkpoint."""


class Terminated(RelposError):
    """SIGTERM ended the work. Any run in training has saved a checkpoint."""


class Cancelled(Exception):
    """The work was stopped because other work beside it had failed."""


class Stop:
    """Tells whether work has been asked to stop. Any thread may ask, and work looks between its steps.

    In a distributed job every host must look at the same points in the work. XLA takes the highest number that any
    host has passed it when SIGTERM comes, and answers yes to the next number alone, once in a job. So the numbers
    count the looks of the whole process, which also keeps the answer.
    """

    _looks = itertools.count()
    _is_preempted = False

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._cancelled = False
        self.is_requested()  # Call 0, so that a SIGTERM in start-up stops the hosts at their very next look.

    def is_requested(self) -> bool:
        if jax.distributed.is_initialized() and not Stop._is_preempted:
            Stop._is_preempted = multihost_utils.reached_preemption_sync_point(next(Stop._looks))
        if Stop._is_preempted:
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
    """Holds back SIGTERM until the end of a block that starts `jax.distributed`, which then handles it.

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
