"""Compiles for TPUs with no device, and reports memory per chip. Run it only through tools/offline.sh."""

import argparse
import dataclasses
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
from check_kernels import CASES
from jax.experimental import topologies

import relpos_jax as rp
from relpos_jax import distributed, sharding
from relpos_jax.attention import dispatch
from relpos_jax.attention.kernels import KERNELS
from relpos_jax.bench.attention import with_gradients
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.training.optimizer import Optimizer
from relpos_jax.training.state import shapes_of_a_run
from relpos_jax.training.step import batch_shapes, train_step

MIB = 2**20


def temporary_mib(
    device: Any, kind: str, queries: int, head_dim: int = 64, dtype: Any = jnp.bfloat16, all_in_hbm: bool = False
) -> float:
    """Measures forward and backward attention in 8 heads, with as much memory as there are queries.

    The compiler counts HBM alone, and keeps in on-chip memory whichever arrays fit there, unless `all_in_hbm`.
    """
    layer = rp.RelativeAttention(rp.make_scheme(kind), backend="tpu")
    q, k = (jax.ShapeDtypeStruct((1, n, 8, head_dim), dtype) for n in (queries, 2 * queries))
    variables = jax.eval_shape(layer.clone(backend="blockwise").init, jax.random.key(0), q, k, k)
    on_device = sharding.replicated(distributed.one_device(device))
    lowered = jax.jit(with_gradients(layer), in_shardings=on_device).lower(q, variables, q, k, k)
    size = lowered.compile({"xla_msa_enable": False} if all_in_hbm else {}).memory_analysis().temp_size_in_bytes / MIB
    case = f"{device.device_kind:12} {kind:6} T={queries:<6} D={head_dim:<4} {q.dtype!s:9}"
    print(f"{case} {size:6.0f} MiB{', all in HBM' * all_in_hbm}", flush=True)
    return size


def the_check(device: Any) -> None:
    """Compiles the self-test, at a user's own precision too. Otherwise no TPU could pass it."""
    on_device = sharding.replicated(distributed.one_device(device))
    trials = [(KERNELS[name].load(), case) for name in ("pallas", "splash") for case in CASES[name]]
    for precision in ("highest", "tensorfloat32"):
        cases = (dataclasses.replace(case, precision=precision) for case in (*CASES["pallas"][:2], CASES["splash"][0]))
        trials += [(dispatch.as_function("tpu"), case) for case in cases]
    for attend, case in trials:
        jax.jit(case.with_gradients(attend), in_shardings=on_device).lower(*case.inputs()).compile()
    print(f"{device.device_kind:12} compiles the self-test.", flush=True)


def slices() -> None:
    """Makes meshes that need a physical axis to be split."""
    for topology, config in [("v6e:4x4", {"tensor": 2}), ("v6e:8x8", {"fsdp": 4}), ("v5p:4x4x4", {"fsdp": 8})]:
        devices = topologies.get_topology_desc(topology, "tpu").devices
        mesh = distributed.make_mesh(distributed.MeshConfig(**config), None, 8, devices)
        print(f"{topology:12} makes the mesh {dict(mesh.shape)}.")


def kernels() -> None:
    for topology in ("v5e:2x2", "v5p:2x2x1", "v6e:2x2"):
        device = topologies.get_topology_desc(topology, "tpu").devices[0]
        for kind in ("rope", "alibi", "t5", "shaw", "xl"):
            temporary_mib(device, kind, 8192)
        temporary_mib(device, "shaw", 1000, 128, jnp.float32)
        temporary_mib(device, "xl", 300, 128)
        if topology == "v5e:2x2":  # It has the least room on the chip.
            the_check(device)
        short, long = (temporary_mib(device, "xl", queries, all_in_hbm=True) for queries in (8192, 16384))
        if short > 700 or long > 2.1 * short:
            sys.exit("Transformer-XL must need at most 700 MiB, and about twice as much at twice the length.")


def step(config: RunConfig, topology: str) -> None:
    devices, train = topologies.get_topology_desc(topology, "tpu").devices, config.train
    if config.data.tokenizer != "bytes" and config.model.vocab_size == rp.ModelConfig.vocab_size:
        raise rp.RelposError("The tokenizer is not loaded here, so set model.vocab_size to its size.")
    if config.model.backend == "auto":
        config = config.replaced(model={"backend": "tpu"})  # `auto` takes no kernel that it cannot test here.
    mesh = distributed.make_mesh(config.mesh, train.batch_size, config.model.num_heads, devices)
    state, batch = shapes_of_a_run(config, mesh), batch_shapes(train, mesh)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = train_step.lower(config.model, Optimizer.of(train), train.segment_length, mesh, state, batch, 0.0)
    memory = lowered.compile().memory_analysis()
    held, temporary = memory.argument_size_in_bytes / MIB, memory.temp_size_in_bytes / MIB
    print(f"The training step compiles for {mesh.size} x {devices[0].device_kind}, as {dict(mesh.shape)}.")
    print(f"Per chip: {held:,.0f} MiB of state and input, and {temporary:,.0f} MiB of temporary memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kernels", "meshes", "step"])
    parser.add_argument("--config")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--topology", default="v5e:4x4")
    arguments = parser.parse_args()
    if "TPU_SKIP_MDS_QUERY" not in os.environ:
        parser.error("Run this through tools/offline.sh, or libtpu will query a cloud metadata address.")
    try:
        if arguments.what == "kernels":
            kernels()
        elif arguments.what == "meshes":
            slices()
        else:
            step(resolve(parse.read(arguments.config, arguments.set), open_base_model), arguments.topology)
    except (rp.RelposError, jax.errors.JaxRuntimeError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
