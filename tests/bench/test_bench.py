import json

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention.dispatch import as_function
from relpos_jax.attention.kernels import Kernel
from relpos_jax.attention.operands import Operands
from relpos_jax.bench import attention, baselines, run
from tests.helpers import assert_close, normal

SMALL = ["bench.schemes=[t5]", "bench.length=32", "bench.head_dim=4", "bench.repeats=1", "model.num_layers=1"]
SMALL += ["model.d_model=8", "model.memory_length=8", "train.segment_length=8", "model.scheme=none"]


@pytest.mark.jobs
def test_bench_checks_times_and_recommends(tmp_path, relpos):
    printed = relpos("bench", "--output", tmp_path / "a.json", *(f"--set={each}" for each in SMALL)).out
    report = json.loads((tmp_path / "a.json").read_text())
    rows = {(row["measured"], row["backend"]): row for row in report["results"]}
    assert all(rows["t5", backend]["error"] < 1e-5 for backend in (*run.own_backends(), "vendor, dense bias"))
    assert run.own_backends() == ["cpu", "blockwise", "reference"]
    assert "tokens_per_second" in rows["training step", "blockwise"]
    assert f"For t5, set model.backend={report['recommended']['t5']}." in printed


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_slightly_wrong_backend_fails_its_check(factor):
    def wrong(q, k, v, terms, *rest):
        return as_function("blockwise")(Operands(q, k, v, terms.map(lambda table: factor * table), *rest))

    assert "differs" in attention.self_test("alibi", wrong, 4, "float32").fault


def test_a_kernel_that_dispatch_would_hide_fails_in_the_benchmark(monkeypatch):
    monkeypatch.setattr(Kernel, "load", lambda _, *__: lambda x: 1.01 * as_function("reference")(x))
    assert "differs" in attention.self_test("alibi", "cpu", 4, "float32").fault


def test_only_our_own_correct_and_full_size_backends_are_recommended():
    rows = [
        {"backend": "vendor", "passed": True, "ms": 1, "share": 1},
        {"backend": "reference", "passed": True, "ms": 2, "share": 0.5},
        {"backend": "reference", "passed": False},
        {"backend": "blockwise", "passed": True, "ms": 3, "share": 1},
        {"backend": "reference", "passed": True, "ms": 4, "share": 1},
    ]
    assert run.recommend([row | {"measured": "xl"} for row in rows]) == {"xl": "blockwise"}


@pytest.mark.peers
@pytest.mark.parametrize("kind", ["t5", "alibi"])
def test_the_flex_attention_baseline_computes_the_same_thing(kind):
    import torch

    inputs = normal(0, *[(1, 150, 2, 16)] * 3)
    attend, table = baselines.flex_attention(kind, inputs[0].shape, "cpu", compiled=False)
    found = attend(*(torch.tensor(x).transpose(1, 2) for x in inputs)).transpose(1, 2).numpy()
    assert_close(found, rp.RelativeAttention(rp.make_scheme(kind)).apply({"params": {"table": table.numpy()}}, *inputs))
