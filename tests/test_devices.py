"""What is arranged or sized for accelerators, tried on stand-ins for them."""

import dataclasses
import itertools
import subprocess
import types

import jax
import joblib
import numpy as np
import pytest
import scipy.sparse.csgraph

import relpos_jax as rp
from relpos_jax import distributed
from relpos_jax.bench import run as bench
from relpos_jax.config.layering import nest
from relpos_jax.config.schema import RunConfig
from relpos_jax.data.batch import Batch
from relpos_jax.evaluation import batching
from relpos_jax.evaluation.layout import Rows
from relpos_jax.training import usage
from relpos_jax.training.step import trace_step
from tests.jobs import finish, python


@dataclasses.dataclass(frozen=True)
class Fake:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    process_index: int
    coords: tuple = ()
    core_on_chip: int = 0


def tpus(kind, grid, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, grid)))
    return [Fake(i, "tpu", kind, own, i // 4, coords) for i, (own, coords) in enumerate(places)]


def gpus(*nodes):
    owners = [node for node, count in enumerate(nodes) for _ in range(count)]
    return [Fake(i, "gpu", "NVIDIA H100 80GB HBM3", node, node) for i, node in enumerate(owners)]


@pytest.mark.parametrize(
    ("devices", "options", "axes_within_a_slice"),
    [
        (tpus("TPU v5 lite", (4, 4, 1), slices=2), {"fsdp": 4, "tensor": 2}, (1, 2)),
        (gpus(8, 8), {"fsdp": 8}, (1, 2)),
        (gpus(8, 8, 8), {"fsdp": 4, "tensor": 2}, (1, 2)),
        (gpus(8, 8, 8, 8), {"fsdp": 8, "tensor": 2}, (2,)),
        (gpus(8, 4), {"tensor": 2}, (2,)),
    ],
)
def test_a_mesh_has_every_device_once_and_crosses_slices_on_its_first_axes(devices, options, axes_within_a_slice):
    grid = distributed.make_mesh(distributed.MeshConfig(**options), None, 8, devices).devices
    assert grid.shape[1:] == (options.get("fsdp", 1), 1, options.get("tensor", 1))
    assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
    slices = np.vectorize(lambda device: device.slice_index)(grid[:, :, 0])
    assert not np.ptp(slices, axis=axes_within_a_slice).any()


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (tpus("TPU v6 lite", (4, 4, 1)), {"tensor": 2}),
        (tpus("TPU v6 lite", (8, 8, 1)), {"fsdp": 4}),
        (tpus("TPU v5p", (4, 4, 4)), {"fsdp": 4}),
    ],
)
def test_chips_that_share_the_weights_are_neighbours_within_a_slice(devices, options):
    grid = distributed.make_mesh(distributed.MeshConfig(**options), None, 8, devices).devices
    assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
    for group in grid:
        coordinates = np.array([device.coords for device in group.flat])
        hops = abs(coordinates[:, None] - coordinates).sum(2)
        assert scipy.sparse.csgraph.connected_components(hops == 1, return_labels=False) == 1


def test_tensor_parallelism_may_span_nodes():
    grid = distributed.make_mesh(distributed.MeshConfig(tensor=8), None, 8, gpus(4, 4)).devices
    assert [device.slice_index for device in grid[0, 0, 0]] == [0] * 4 + [1] * 4


def test_evaluation_grows_with_the_accelerators_and_shrinks_with_the_model():
    one, eight = (distributed.make_mesh(distributed.MeshConfig(), None, 4, gpus(count)) for count in (1, 8))
    assert [batching.tokens_per_call(mesh) for mesh in (one, eight)] == [32_768, 8 * 32_768]
    large = rp.ModelConfig(num_layers=24, d_model=2048)
    assert [batching.most_streams(eight, large, window) for window in (16, 16_384)] == [8 * 64, 8]
    enwik8 = Rows(np.array([5_000_000]), lambda rows, _: Batch.empty(rows.shape), padding=0)
    plan = batching.in_streams(
        one, rp.ModelConfig(num_layers=12, d_model=512, dtype="bfloat16"), enwik8, 2100, 80, None
    )
    assert len(next(plan.calls).batch.inputs) == 20


def test_the_benchmarks_batch_is_one_that_a_slice_divides(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "device_count", lambda: 16)
    assert bench.default_settings()["train"]["batch_size"] == 64


def lower_step(settings):
    config = RunConfig.from_settings(nest(settings))
    return config, trace_step(config, distributed.one_device()).lower()


def test_the_count_of_flops_is_the_compilers_less_the_masked_half_of_attention():
    settings = {"model.scheme": "none", "model.d_model": 512, "model.backend": "reference", "train.segment_length": 256}
    config, lowered = lower_step(settings)
    masked = 6 * 2 * 127.5 * 2 * 512
    counted = lowered.compile().cost_analysis()["flops"] / (16 * 256)
    assert usage.flops_per_token(config) + masked == pytest.approx(counted, rel=0.02)


def test_a_known_device_gives_its_mfu_and_its_own_memory():
    device = types.SimpleNamespace(device_kind="TPU v5 lite", memory_stats=lambda: {"peak_bytes_in_use": 3 << 20})
    config = RunConfig()
    found = usage.Usage(config, types.SimpleNamespace(local_devices=[device], size=16)).measure(1e9)
    # Two layers of 12 x 64^2 weights, the head's 256 x 64, and 32.5 keys in view on average, each met twice.
    flops = 6 * (2 * 12 * 64**2 + 256 * 64 + 2 * 32.5 * 2 * 64)
    assert found["peak_memory_mib"] == 3
    assert found["share_of_peak_flops"] == pytest.approx(1e9 * flops / (16 * 197e12))
    assert set(usage.Usage(config, distributed.one_device()).measure(1e9)) == {"tokens_per_second", "peak_memory_mib"}


@pytest.mark.parametrize(
    ("chosen", "expected"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH"), ("bfloat16", "DEFAULT")]
)
def test_the_users_precision_holds_in_every_product(chosen, expected):
    with jax.default_matmul_precision(chosen):
        _, lowered = lower_step({"model.backend": "blockwise", "model.num_layers": 1})
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    assert products and all(f"precision = [{expected}, {expected}]" in line for line in products)


def test_deterministic_mode_reaches_the_compiler(tmp_path, settings, monkeypatch):
    from jax._src import compiler

    def spy(*arguments, original=compiler.get_compile_options, **options):
        asked.append(options.get("env_options_overrides") or {})
        return original(*arguments, **options)

    asked = []
    monkeypatch.setattr(compiler, "get_compile_options", spy)
    rp.train(tmp_path, settings | {"train.deterministic": True, "train.steps": 1})
    assert {"xla_gpu_deterministic_ops": True} in asked


def test_a_cpu_quota_bounds_the_devices_and_the_threads(tmp_path):
    """One core's worth of time, as a container would show it."""
    quota = "mount -t tmpfs tmpfs /sys/fs/cgroup && echo 100000 100000 > /sys/fs/cgroup/cpu.max"
    if joblib.cpu_count() < 2 or subprocess.run(f"unshare -rm sh -c '{quota}'", shell=True).returncode:
        pytest.skip("This needs two cores and a mount namespace.")
    script = """
import os, jax
from relpos_jax import runtime
jax.config.update("jax_num_cpu_devices", -1)
runtime.configure(use_every_core=True)
assert (jax.device_count(), os.environ["PJRT_NPROC"]) == (1, "1")
"""
    launcher = ["env", "-uPJRT_NPROC", "-uNPROC", "unshare", "-rm", "sh", "-c", f'{quota} && exec "$@"', "sh"]
    with python("-c", script, launcher=launcher) as process:
        finish(process)
