"""`mesh.context`, which splits the sequence in training and in scoring."""

import contextlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import distributed, sharding
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.data.batch import Batch
from relpos_jax.distributed import MeshConfig
from relpos_jax.training.state import mesh_of_a_run
from relpos_jax.training.step import loss_and_gradient, trace_step
from tests.attention.test_sequence import assert_alike
from tests.helpers import ROOT, SCHEMES, only_quick, random_tokens, tiny_model
from tests.jobs import PATIENCE, cluster_flags, finish, losses, python

DEVICES = jax.device_count()
EVERY_SCHEME = SCHEMES | {kind: rp.make_scheme(kind) for kind in ("sinusoidal", "learned", "randomized")}
DESIGNS = {
    "sinks": {"scheme": rp.RoPE(), "window": 9, "sinks": 2},
    "sinks by offset": {"scheme": rp.TransformerXL(), "window": 9, "sinks": 2, "attention_dropout": 0.2},
    "hybrid": {"scheme": rp.RoPE(), "layers": [{"window": 5}, {"scheme": rp.NoPositions()}], "scan_layers": True},
    "shifted keys": {"scheme": rp.ALiBi(), "key_shift": True, "remat": True},
    "groups": {"scheme": SCHEMES["t5"], "num_heads": 4, "num_kv_heads": 1, "window": 20},
    "three heads": {"scheme": SCHEMES["shaw"], "num_heads": 3, "head_dim": 4},
}


def on_a_mesh(model, variables, mesh, length):
    """Returns the loss, its gradient and the memory, after two segments and a shorter one."""
    tokens, marks = random_tokens(2, 2 * length + 6), random_tokens(2, 2 * length + 5, seed=1)
    batch = Batch(tokens[:, :-1], tokens[:, 1:], np.cumsum(marks == 0, 1) // 2, tokens[:, 1:] > 0)
    placed = sharding.placed_weights(mesh, model.config)
    params = jax.tree.map(lambda x, like: sharding.from_host(x, like.sharding), variables["params"], placed)

    def run(params):
        return loss_and_gradient(model, length, params, model.init_memory(2), batch, jax.random.key(0))

    with jax.set_mesh(mesh):
        return jax.jit(run, out_shardings=sharding.replicated(mesh))(params)


def check(config, length=24, **options):
    model, variables = tiny_model(**options)
    meshes = distributed.make_mesh(config, 2, model.config.num_heads), distributed.one_device()
    assert_alike(*(on_a_mesh(model, variables, mesh, length) for mesh in meshes))


def check_a_scheme(kind, heads):
    sizes = {"num_layers": 1, "num_heads": heads, "head_dim": 4, "memory_length": 0 if kind == "randomized" else 10}
    config = MeshConfig(data=1, context=jax.device_count())
    check(config, scheme=EVERY_SCHEME[kind], dropout=0.1, attention_dropout=0.1, **sizes)


@pytest.mark.parametrize("heads", only_quick([2], [2, 8]))
@pytest.mark.parametrize("kind", only_quick(["xl"], EVERY_SCHEME))
def test_each_scheme_has_the_loss_and_gradient_of_one_device(kind, heads):
    check_a_scheme(kind, heads)


_ON_A_HOST = """
import sys
from relpos_jax import distributed
distributed.join(sys.argv[1].partition("=")[2], 2, int(sys.argv[3][-1]), detect=False)
from tests.training import test_context
for kind in test_context.EVERY_SCHEME:
    test_context.check_a_scheme(kind, heads=2)
"""


@pytest.mark.jobs
def test_two_hosts_agree_with_one_device_under_each_scheme():
    with contextlib.ExitStack() as stack:
        for host in [stack.enter_context(python("-c", _ON_A_HOST, *own, devices=2)) for own in cluster_flags()]:
            finish(host)


@pytest.mark.parametrize("name", only_quick(["sinks"], DESIGNS))
def test_each_design_has_them_at_a_length_that_does_not_divide(name):
    check(MeshConfig(data=1, context=DEVICES), 27, memory_length=13, **DESIGNS[name])


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["data", "fsdp", "tensor"])
def test_it_goes_with_each_other_axis(axis):
    config = MeshConfig(**{"data": 1, axis: 2}, context=DEVICES // 2)
    check(config, scheme=rp.TransformerXL(), memory_length=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "heads"),
    [("t5", 2), ("xl", 4), ("rope with sinks", 2), ("rope with sinks", 4), ("learned", 4), ("cope", 4)],
)
def test_a_run_trains_scores_and_resumes_as_on_one_device(tmp_path, settings, warned, name, heads):
    settings |= {"model.scheme": name.split()[0], "model.num_heads": heads, "train.segment_length": 18}
    settings |= {"model.window": 8, "model.sinks": 1} if "sinks" in name else {}
    settings |= {
        "eval.lengths": [10, 18],
        "eval.protocols": ["chunked", "memory", "sliding"],
        "train.validate_every": 2,
    }
    for context, steps in ((1, 2), (DEVICES, 4), (1, 5), (2, 6)):
        rp.train(
            tmp_path / "split", settings | {"mesh.context": context, "train.steps": steps, "train.schedule_steps": 6}
        )
    assert ("holds all of a layer's queries" in warned()) == (name == "cope")
    rp.train(tmp_path / "whole", settings)
    np.testing.assert_allclose(losses(tmp_path / "split"), losses(tmp_path / "whole"), rtol=0, atol=1e-5)
    split, whole = (
        [row["value"] for row in rp.evaluate(tmp_path / "whole", {"mesh.context": n})] for n in (DEVICES, 1)
    )
    np.testing.assert_allclose(split, whole, rtol=1e-5)


@pytest.mark.scale
@pytest.mark.parametrize(
    "design",
    [
        {"model.scheme": "xl", "model.memory_length": 8192},
        {"model.scheme": "rope", "model.num_heads": 1, "model.key_shift": True},
        {"model.scheme": "shaw", "model.window": 512, "model.memory_length": 512, "model.sinks": 4},
    ],
)
def test_each_device_has_about_an_even_share_of_the_flops_and_the_memory(design):
    def needs(context):
        settings = {"model.d_model": 256, "train.batch_size": 1, "train.segment_length": 8192, "mesh.context": context}
        config = resolve(parse.read(settings | design), None)
        with jax.set_mesh(mesh := mesh_of_a_run(config)):
            step = trace_step(config, mesh).lower().compile()
        return np.array([step.cost_analysis()["flops"], step.memory_analysis().temp_size_in_bytes])

    assert (DEVICES * needs(DEVICES) < 1.5 * needs(1)).all()


@pytest.mark.jobs
def test_eight_devices_agree_with_one_too():
    files = ["tests/training/test_context.py", "tests/attention/test_sequence.py"]
    chosen = "(test_each_scheme and not 8]) or each_design or other_axis or (any_call and cpu)"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:xdist", *files, "-k", chosen]
    environment = os.environ | {"TEST_DEVICES": "8"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stdout
