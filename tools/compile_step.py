"""Compiles a config's training step, or its decoder, for GPUs or TPUs that are not here, and counts the work.

Run it only through tools/offline.sh.
"""

import argparse
import collections
import functools
import os
import re
import typing
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from launches import PARTS, Kind, Launch, launches, matmul_flops

import relpos_jax as rp
from relpos_jax import distributed, runtime, sharding
from relpos_jax.attention import selftest
from relpos_jax.attention.dispatch import kernels_in
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.model import generate as generation
from relpos_jax.model import reading
from relpos_jax.model.architectures import build
from relpos_jax.model.decoder_weights import for_decoding
from relpos_jax.model.sampling import Sampling
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.training.step import trace_step
from relpos_jax.training.usage import flops_per_token


class Card(NamedTuple):
    """Holds the makers' figures that XLA's choices depend on."""

    name: str
    capability: int
    cores: int
    gigahertz: float
    terabytes_a_second: float
    l2_mib: int
    memory_gib: int


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 108, 1.41, 2.039, 40, 80),
    "l4": Card("NVIDIA L4", 89, 58, 2.04, 0.3, 48, 22),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 132, 1.98, 3.352, 50, 79),
    "h200": Card("NVIDIA H200", 90, 132, 1.98, 4.8, 50, 139),
    "b200": Card("NVIDIA B200", 100, 148, 1.965, 7.7, 126, 178),
}

# With no device there is nothing to tune on. Every matmul goes to cuBLAS, and no kernel is loaded.
_FOR_GPUS = runtime.untuned("gpu") | {"xla_gpu_enable_cub_radix_sort": False}


def gpus(card: Card, count: int) -> Sequence[jax.Device]:
    """Describes GPUs to XLA, with eight on each host."""
    from relpos_jax.attention.gpu import launch

    mock.patch.object(launch, "local_capability", lambda: card.capability).start()
    shared = launch.shared_bytes(card.capability)
    figures = {
        "core_count": card.cores,
        "clock_rate_ghz": card.gigahertz,
        "memory_bandwidth": int(card.terabytes_a_second * 1e12),
        "l2_cache_size": card.l2_mib << 20,
        "device_memory_size": card.memory_gib << 30,
        "cuda_compute_capability": f"{{major: {card.capability // 10} minor: {card.capability % 10}}}",
        "fpus_per_core": 64 if card.capability == 80 else 128,
        "threads_per_core_limit": 1536 if card.capability == 89 else 2048,
        "shared_memory_per_core": shared + 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        **dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1),
        **dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16),
    }
    device = " ".join(f"{key}: {value}" for key, value in figures.items())
    target = f'gpu_device_info {{{device}}} platform_name: "CUDA" device_description_str: "{card.name}"'
    grid = f"1x{max(count // 8, 1)}x{min(count, 8)}"
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=grid).devices


def devices_of(topology: str) -> Sequence[jax.Device]:
    kind, _, count = topology.lower().partition(":")
    if re.fullmatch(r"v\d\w*", kind):
        return topologies.get_topology_desc(topology, "tpu").devices
    if kind not in CARDS or not re.fullmatch(r"|[1-9]\d*", count) or (int(count or 1) > 8 and int(count) % 8):
        cards = ", ".join(CARDS)
        raise rp.RelposError(f"Name a TPU slice, as in v5e:4x4, or hosts of up to 8 GPUs, as in h100:8. GPUs: {cards}.")
    return gpus(CARDS[kind], int(count or 1))


def report(config: RunConfig, devices: Sequence[jax.Device], largest: int) -> None:
    train = config.train
    mesh = distributed.make_mesh(config.mesh, train.batch_size, config.model.num_heads, devices)
    traced = trace_step(config, mesh)
    with jax.set_mesh(mesh):
        compiled = traced.lower().compile(_FOR_GPUS if devices[0].platform == "gpu" else {})

    tokens, memory, program = train.batch_size * train.step_length, compiled.memory_analysis(), traced.jaxpr.jaxpr
    held, temporary = memory.argument_size_in_bytes / 2**20, memory.temp_size_in_bytes / 2**20
    needed, in_matmuls = tokens * flops_per_token(config) / 1e12, matmul_flops(program) / 1e12
    print(f"The step compiles for {mesh.size} x {devices[0].device_kind}, as {dict(mesh.shape)}. It was not run.")
    print(f"It trains on {tokens:,} tokens, and attends by {kernels_in(program)}.")
    print(f"The model needs {needed:,.2f} TFLOP. The matmuls outside the kernels do {in_matmuls:,.2f}.")
    print(f"Each device holds {held:,.0f} MiB of state and input, and {temporary:,.0f} MiB of temporary memory.")
    print(f"Each device reads and writes these GB for each of the step's {train.segments_per_step} segments:")
    show_bytes(launches(compiled.as_text()), train.segments_per_step, largest)


def report_decoding(config: RunConfig, device: jax.Device, rows: int, length: int, largest: int) -> None:
    """Counts the bytes for one token of each row, once the texts have this length."""
    model, mesh = build(config.model), distributed.one_device(device)
    params = {"params": weight_shapes(config.model)}
    way = reading.stages(model, reading.Limits(None, None), rows, length, length)[-1].reading
    text, _ = generation._lay_out(model, np.zeros((rows, length), np.int32), None, 1)
    now, choices = (
        generation._Progress(text, 0, np.zeros(rows, bool), None),
        generation._Choices(Sampling.of(), None, None),
    )

    def placed(x: typing.Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding.replicated(mesh))

    choices = choices._replace(stop_tokens=np.zeros(1, np.int32))
    arguments = jax.eval_shape(lambda: (choices, now, 0))
    with jax.set_mesh(mesh):
        params, (choices, now, until) = jax.tree.map(placed, (params, arguments))
        state = jax.tree.map(placed, jax.eval_shape(functools.partial(generation._start, way, 0), params, now)[0])
        params = jax.tree.map(placed, jax.eval_shape(lambda x: for_decoding(model, x, rows, 1), params))
        stride = generation._stride()
        traced = generation._extend.trace(way, stride, params, choices, state, now, until)
        compiled = traced.lower().compile(_FOR_GPUS if device.platform == "gpu" else {})

    found = [x._replace(bytes=x.bytes // stride) for x in launches(compiled.as_text()) if "while/body" in x.scope]
    size = jnp.dtype(config.model.dtype).itemsize
    weights = sum(x.size for x in jax.tree.leaves(params["params"])) * size
    cache = 2 * config.model.num_layers * config.model.kv_heads * config.model.head_size * size * rows * length
    moved = sum(x.bytes for x in found)
    print(f"The decoder compiles for {device.device_kind}, and attends by {kernels_in(traced.jaxpr.jaxpr)}.")
    print(f"One read of the weights is {weights / 1e6:,.0f} MB, and one of the KV cache {cache / 1e6:,.0f} MB.")
    print(f"A token takes {len(found):,} launches, which move {moved / 1e6:,.0f} MB. It was not run.")
    show_largest(found, 1, largest)


def show_bytes(found: list[Launch], segments: int, largest: int) -> None:
    gigabytes: dict[tuple[str, str], float] = collections.defaultdict(float)
    for launch in found:
        for part in (launch.part, "total"):
            gigabytes[part, launch.kind] += launch.bytes / segments / 1e9
    kinds = typing.get_args(Kind)
    print(" " * 14, *(f"{kind:>9}" for kind in kinds))
    for part in (*PARTS, "total"):
        print(f"  {part:12}", *(f"{gigabytes[part, kind]:9.1f}" for kind in kinds))
    show_largest([x for x in found if x.kind == "the rest"], segments, largest)


def show_largest(found: list[Launch], segments: int, count: int) -> None:
    for launch in sorted(found, key=lambda x: -x.bytes)[:count]:
        print(f"{launch.bytes / segments / 1e6:7,.0f} MB  {launch.part:12} {launch.shape[:60]:60}", launch.scope[-80:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--topology", required=True, help="such as h100, b200:8 or v5e:4x4")
    parser.add_argument("--largest", type=int, default=0, help="list this many of the largest launches of the rest")
    parser.add_argument("--decode", type=int, nargs=2, metavar=("ROWS", "LENGTH"), help="count a decoder's token")
    parser.add_argument("--no-base-model", action="store_true", help="the config spells out what init_from would give")
    arguments = parser.parse_args()
    if "TPU_SKIP_MDS_QUERY" not in os.environ:
        parser.error("Run this through tools/offline.sh, or libtpu will query a cloud metadata address.")
    try:
        # With a split named, the data's files are not looked for. They may be in a bucket, or not here at all.
        settings = parse.read(arguments.config, ["eval.split=validation", *arguments.set])
        config = resolve(settings | ({"init_from": None} if arguments.no_base_model else {}), open_base_model)
        if config.data.tokenizer != "bytes" and config.model.vocab_size == rp.ModelConfig.vocab_size:
            raise rp.RelposError("The tokenizer is not loaded here, so set model.vocab_size to its size.")
        devices = devices_of(arguments.topology)
        mock.patch.object(selftest, "why_not", return_value=None).start()  # `auto` chooses as if every kernel passed.
        if arguments.decode:
            report_decoding(config, devices[0], *arguments.decode, arguments.largest)
        else:
            report(config, devices, arguments.largest)
    except (rp.RelposError, jax.errors.JaxRuntimeError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
