"""Compiles the kernels for TPUs with no device, and reports their memory. Run it only through tools/offline.sh."""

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kernels", "meshes"])
    what = parser.parse_args().what
    if "TPU_SKIP_MDS_QUERY" not in os.environ:
        parser.error("Run this through tools/offline.sh, or libtpu will query a cloud metadata address.")
    {"kernels": kernels, "meshes": slices}[what]()


if __name__ == "__main__":
    main()
