"""Refuses at once a run that could never fit."""

import math
import os

import jax
from jax.sharding import Mesh

from relpos_jax.errors import RelposError
from relpos_jax.runs.config import RunConfig
from relpos_jax.training.state import state_shapes

MOST_TOKENS_IN_A_STEP = 2**28


def check_size(config: RunConfig, mesh: Mesh) -> None:
    tokens = config.train.batch_size * config.train.step_length
    if tokens > MOST_TOKENS_IN_A_STEP:
        raise RelposError(f"A step would read {tokens:,} tokens, and the limit is {MOST_TOKENS_IN_A_STEP:,}.")

    state = state_shapes(config.model, config.train.batch_size, mesh)
    held = state if config.train.steps else state.params
    needed = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(held))
    room = _memory_of_a_device(mesh)
    if needed > room:
        parameters = sum(x.size for x in jax.tree.leaves(state.params))
        raise RelposError(
            f"The model is too large: its {parameters:,} parameters, Adam's moments and the memory need "
            f"{needed / 1e9:,.1f} GB on each device, and the limit is the {room / 1e9:,.1f} GB that one has. "
            "Make it smaller, or share it out with mesh.fsdp."
        )


def _memory_of_a_device(mesh: Mesh) -> float:
    devices = mesh.local_devices
    if devices[0].platform == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / len(devices)
    return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
