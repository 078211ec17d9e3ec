"""Picks how many lanes a call has, how wide it is, and on how many devices it runs. None of that changes a score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from relpos_jax import sharding
from relpos_jax.arrays import ceil_div
from relpos_jax.distributed import one_device
from relpos_jax.errors import RelposError
from relpos_jax.evaluation.layout import Call, Rows, Tape
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.kv_cache import MOST_TOKENS_IN_A_STREAM
from relpos_jax.model.state import empty_cache
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runtime import memory_of_a_device

# On a CPU, for all devices together. More only spills out of the cache.
TOKENS_PER_CALL = 4096
_STREAMS = 8

# In generation, for each CPU device.
_CACHED_TOKENS, _PROMPTS = 2**14, 32

# For each accelerator. These have not been tuned.
_TOKENS_FOR_AN_ACCELERATOR = 32_768
_STREAMS_FOR_AN_ACCELERATOR = 64
_CACHE_BYTES_FOR_AN_ACCELERATOR = 1 << 30


class Plan(NamedTuple):
    mesh: Mesh
    calls: Iterator[Call]


def in_lanes(mesh: Mesh, tape: Tape, width: int, most_lanes: int | None) -> Plan:
    """Cuts the tape into lanes that each start afresh."""
    useful = tape.size // width
    mesh, lanes = _split_evenly(mesh, min(most_lanes or tokens_per_call(mesh) // width, useful), useful)
    return Plan(mesh, tape.in_lanes(lanes, width))


def in_round_lanes(mesh: Mesh, tape: Tape, width: int) -> Plan:
    """Does the same in one of a few shapes. Half the usual tokens in a call waste less in the last one."""
    useful = 1 << (tape.size // width - 1).bit_length()
    mesh, lanes = _split_evenly(mesh, min(tokens_per_call(mesh) // 2 // width, useful), useful)
    return Plan(mesh, tape.in_lanes(lanes, width))


def in_streams(
    mesh: Mesh, config: ModelConfig, rows: Rows, window: int, unit: int, most_lanes: int | None, width: int = 0
) -> Plan:
    """Shares the rows out among lanes that go on from call to call. Rows and calls start at multiples of `unit`."""
    tape, reach = Tape.in_turn(rows, unit), int(rows.lengths.max())
    if config.is_a_transformer and not config.reads_tokens:  # Any other state may go back to the start of the row.
        reach = min(reach, config.num_layers * (window - 1 + config.key_shift))
    opening = ceil_div(config.sinks, unit) * unit
    warm_up = min(opening + ceil_div(reach, unit) * unit, tape.size)

    # Each lane costs a warm-up. That is worth more where segments are too short to make large matmuls alone.
    # An accelerator runs more lanes in nearly the same time, so there one need only score as much as it wastes.
    scored_for_each_wasted = (8 if unit < 256 else 64) if is_cpu(mesh) else 1
    worthwhile = tape.size // max(warm_up * scored_for_each_wasted, unit)
    wanted = min(most_lanes or most_streams(mesh, config, window), worthwhile)
    mesh, lanes = _split_evenly(mesh, wanted, useful=tape.size // max(warm_up, unit))
    share = ceil_div(tape.size - warm_up, lanes * unit) * unit
    if warm_up + share >= MOST_TOKENS_IN_A_STREAM:
        raise RelposError(f"A stream holds under {MOST_TOKENS_IN_A_STREAM:,} tokens. Raise eval.batch_size.")

    # The calls are of one size, so that one program serves them all.
    calls = ceil_div(warm_up + share, max(tokens_per_call(mesh) // (lanes * unit), 1) * unit)
    width = width or ceil_div(warm_up + share, calls * unit) * unit
    return Plan(mesh, tape.in_streams(lanes, width, share, warm_up, opening))


def tokens_per_call(mesh: Mesh) -> int:
    """Returns enough tokens to keep the devices busy."""
    return TOKENS_PER_CALL if is_cpu(mesh) else _TOKENS_FOR_AN_ACCELERATOR * sharding.batch_shards(mesh)


def most_streams(mesh: Mesh, config: ModelConfig, window: int) -> int:
    """Returns the most lanes in a call, if each has a cache of `window` slots."""
    if is_cpu(mesh):
        return _STREAMS
    one_stream = jax.eval_shape(lambda: empty_cache(config, 1, window))
    fit = _CACHE_BYTES_FOR_AN_ACCELERATOR // sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(one_stream))
    return min(max(fit, 1), _STREAMS_FOR_AN_ACCELERATOR) * sharding.batch_shards(mesh)


def most_prompts(device: jax.Device, config: ModelConfig, length: int) -> int:
    """Returns how many texts of this length one device continues at a time. They share each read of the weights."""
    if device.platform != "cpu":
        return most_streams(one_device(device), config, length)
    return min(max(_CACHED_TOKENS // length, 1), _PROMPTS)


def longest_that_fits(config: ModelConfig, devices: Sequence[jax.Device], shards: int) -> int:
    """Estimates the tokens of one row whose activations and cache leave half of a device's free memory to spare."""
    weights = 4 * sum(x.size for x in jax.tree.leaves(weight_shapes(config))) / shards
    in_a_layer = 8 * config.d_model + 3 * config.ff_width
    in_the_cache = 4 * config.num_layers * config.kv_heads * config.head_size
    room = (memory_of_a_device(devices) - weights) / 2
    return int(min(max(room / (4 * (in_a_layer + in_the_cache)), 1024), 2**31))


def splits_only_lanes_on_one_cpu(mesh: Mesh) -> bool:
    return is_cpu(mesh) and mesh.size == mesh.shape["data"] and not mesh.is_multi_process


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def _split_evenly(mesh: Mesh, wanted: int, useful: int) -> tuple[Mesh, int]:
    """Returns a mesh, and the fewest lanes from `wanted` up that it can split.

    On a CPU it has no more devices than there are `useful` lanes. A core that would score padding helps the others.
    """
    if useful < mesh.size and splits_only_lanes_on_one_cpu(mesh):
        mesh = mesh.update(devices=mesh.devices[:useful])
    shards = sharding.batch_shards(mesh)
    return mesh, ceil_div(max(wanted, 1), shards) * shards
