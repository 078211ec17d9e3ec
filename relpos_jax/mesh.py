"""The device mesh, and where each array lives on it."""

import dataclasses
import logging
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from relpos_jax.attention.sharding import BATCH_AXES, HEAD_AXIS
from relpos_jax.errors import RelposError
from relpos_jax.model.memory import Cache, Memory
from relpos_jax.options import Checked, Count

log = logging.getLogger(__name__)

# Auto, because jax.make_mesh's default, Explicit, cannot look up an embedding that FSDP has split.
_AXES = (*BATCH_AXES, HEAD_AXIS), (AxisType.Auto,) * 3

# The axis of a projection's kernel that holds the heads or the feed-forward width.
_TENSOR_AXIS = {"query": 1, "key": 1, "value": 1, "up": 1, "out": 0, "down": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshConfig(Checked):
    """How many ways the work is split. The product is the number of devices used.

    Attributes:
        data: Splits the batch. The default is as many ways as the devices and the batch size allow.
        fsdp: Splits the batch, and also the weights and the optimizer's state.
        tensor: Splits the heads and the feed-forward width.
    """

    data: Count | None = None
    fsdp: Count = 1
    tensor: Count = 1


def make_mesh(config: MeshConfig, batch_size: int | None, num_heads: int, devices: Any = None) -> Mesh:
    """The mesh for batches of `batch_size` lanes, or of any size if that is None."""
    devices = jax.devices() if devices is None else devices
    room = len(devices) // (config.fsdp * config.tensor)
    fitting = (n for n in range(room, 0, -1) if (batch_size or 0) % (n * config.fsdp) == 0)
    data = config.data or next(fitting, 1)
    shape = (data, config.fsdp, config.tensor)
    used, sizes = math.prod(shape), f"mesh.data x mesh.fsdp x mesh.tensor is {' x '.join(map(str, shape))}"
    if (batch_size or 0) % (data * config.fsdp):
        raise RelposError(f"train.batch_size ({batch_size}) must be a multiple of mesh.data x mesh.fsdp: {sizes}.")
    if num_heads % config.tensor:
        raise RelposError(f"model.num_heads ({num_heads}) must be a multiple of mesh.tensor ({config.tensor}).")
    if used > len(devices) or (used < len(devices) and jax.process_count() > 1):
        raise RelposError(f"{sizes} at batch size {batch_size}, but there are {len(devices)} devices.")
    if used == 1 and _default_device():
        return one_device()
    if used == len(devices) and devices[0].platform != "cpu":
        return jax.make_mesh(shape, *_AXES, devices=devices)
    if devices[0].platform != "cpu":
        log.warning("Using %d of %d devices: %s at batch size %s.", used, len(devices), sizes, batch_size)
    return Mesh(np.reshape(devices[:used], shape), *_AXES)


def one_device(device: Any = None) -> Mesh:
    return Mesh(np.reshape([device or _default_device() or jax.local_devices()[0]], (1, 1, 1)), *_AXES)


def _default_device() -> Any:
    """What `jax.default_device` has set in this thread."""
    device = jax.config.values["jax_default_device"]
    return device if isinstance(device, jax.Device) else None


def lane_count(mesh: Mesh) -> int:
    """A batch's size must be a multiple of this."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_lane(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def weight_shardings(mesh: Mesh, params: Any) -> Any:
    """Tensor parallelism as in Megatron-LM; then FSDP splits a matrix's longest remaining axis that divides."""

    def sharding(path: tuple[Any, ...], weight: Any) -> NamedSharding:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        spec: list[str | None] = [None] * weight.ndim
        axis = _TENSOR_AXIS.get(names[1]) if names[0].startswith("layer_") and names[-1] == "kernel" else None
        if axis is not None and weight.shape[axis] % mesh.shape[HEAD_AXIS] == 0:
            spec[axis] = HEAD_AXIS
        free = [i for i, size in enumerate(weight.shape) if spec[i] is None and size % mesh.shape["fsdp"] == 0]
        if weight.ndim > 1 and free:
            spec[max(free, key=lambda i: weight.shape[i])] = "fsdp"
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(sharding, params)


def memory_shardings(mesh: Mesh, memory: Memory | Cache) -> Any:
    """Memory is split with the batch, and a cache with the heads as well."""
    slots = PartitionSpec(None, BATCH_AXES, None, HEAD_AXIS if isinstance(memory, Cache) else None)

    def sharding(x: Any) -> NamedSharding:
        # A program returns an empty array replicated, whatever was asked. Asking for that saves a second compile.
        return replicated(mesh) if x.size == 0 else NamedSharding(mesh, slots) if x.ndim > 2 else by_lane(mesh)

    return jax.tree.map(sharding, memory)


def own_lanes(mesh: Mesh, batch_size: int) -> np.ndarray:
    """The lanes that this process's devices hold."""
    lanes = np.arange(batch_size)
    places = by_lane(mesh).addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([lanes[place] for place in places]))


def from_own_lanes(mesh: Mesh, batch_size: int, arrays: Any) -> Any:
    """Global arrays from this process's rows of them."""
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(by_lane(mesh), x, (batch_size, *x.shape[1:])), arrays
    )


def from_host(shardings: Any, arrays: Any) -> Any:
    """Global arrays from NumPy arrays that every process has whole."""
    return jax.tree.map(lambda s, x: jax.make_array_from_callback(x.shape, s, x.__getitem__), shardings, arrays)
