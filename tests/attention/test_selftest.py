"""`auto` and the self-tests. The CPU kernel is tested for real. For a GPU, stand-ins take the kernels' places."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import relpos_jax as rp
from relpos_jax import distributed, runtime
from relpos_jax.attention import dispatch, kernels, reference, selftest
from relpos_jax.attention.cpu import build
from relpos_jax.attention.dispatch import kernels_in
from relpos_jax.attention.kernels import KERNELS, Device, Kernel, SelfTestResult
from tests.jobs import finish, flags, python

H100 = Device("gpu", "NVIDIA H100 80GB HBM3", "cuda 13000")
PASSED, FAILED = SelfTestResult(None, 1e-3), SelfTestResult("it crashed with SIGSEGV")


@pytest.fixture
def miscompile(tmp_path, monkeypatch):
    """Gives a function that makes the compiler read `new` for `old` in the CPU kernel's source."""

    def plant(old, new):
        sources = shutil.copytree(Path(build.__file__).parent, tmp_path / "sources")
        (source,) = (each for each in (*sources.glob("*.cc"), *sources.glob("*.h")) if old in each.read_text())
        source.write_text(source.read_text().replace(old, new))
        script = f"""
            for word; do shift; case "$word" in
                *calls.cc) set -- "$@" {sources}/calls.cc;;
                *) set -- "$@" "$word";;
            esac; done
            {os.environ.get("CXX", "c++")} "$@"
        """
        (tmp_path / "compiler").write_text(script)
        monkeypatch.setenv("CXX", shlex.join(["sh", str(tmp_path / "compiler")]))
        monkeypatch.setenv("RELPOS_CACHE", str(tmp_path / "cache"))

    return plant


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("total = shrink * total +", "total = total +", id="a second span"),
        pytest.param("to[c] += sums[c]", "to[c] = sums[c]", id="one query"),
        pytest.param("i < quarter * (share + 1) / shares", "i < quarter / shares * (share + 1)", id="the product"),
    ],
)
def test_the_check_reaches_what_only_long_texts_and_decoders_use(miscompile, old, new):
    miscompile(old, new)
    assert "it differs from the reference" in selftest.run_in_a_process("cpu", Device.local()).fault


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("statement", "fault"),
    [("std::abort();", "it crashed with SIGABRT"), ("scale *= 1.01;", "it differs from the reference")],
)
def test_a_kernel_that_fails_costs_one_warning_and_is_not_checked_again(tmp_path, corpus, miscompile, statement, fault):
    miscompile("return share_out<Head>(", f"{statement} return share_out<Head>(")

    def train(*more, status=0):
        with python("-m", "relpos_jax", "train", "--workdir", tmp_path / "run", *flags(corpus), *more) as job:
            return finish(job, status)

    first, second = train(), train("--set=train.steps=7")
    assert "Testing the kernel" in first and "Testing the kernel" not in second
    for printed in (first, second):
        assert printed.count("warning:") == 1 and fault in printed and "runs on the backend reference" in printed
    (stretch, _) = json.loads((tmp_path / "run" / "provenance.json").read_text())["stretches"]
    assert stretch["software"]["backend"] == "reference"
    assert fault in train("--set=train.steps=8", "--set=model.backend=cpu", status=2).splitlines()[-1]


def takes_by_cudnn(operands):
    return not operands.terms.offsets and operands.mask.by_offset_alone


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A GPU machine in name. `outcomes` is what each check will find, and `checked` lists those that ran."""

    class Machine:
        def __init__(self):
            self.outcomes, self.checked = dict.fromkeys(KERNELS, PASSED), []

        def start_a_job(self, device=H100):
            monkeypatch.setattr(Device, "local", lambda: device)
            monkeypatch.setattr(selftest, "find_device", lambda: device)
            monkeypatch.setattr(kernels, "_in_force", {})
            selftest._warn_once.cache_clear()
            selftest.run_on_accelerator.__wrapped__()
            selftest.agree_on_results(run_on_cpu=True)
            selftest.agree_on_results(run_on_cpu=True)

        def run_in_a_process(self, name, *_):
            self.checked.append(name)
            return self.outcomes[name]

    machine = Machine()
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path))
    monkeypatch.setattr(kernels, "_in_force", {})
    monkeypatch.setattr(runtime, "may_have_an_accelerator", lambda: True)
    monkeypatch.setattr(selftest, "run_in_a_process", machine.run_in_a_process)
    monkeypatch.setattr(Kernel, "is_installed", True)
    monkeypatch.setattr(Kernel, "takes", lambda kernel, x: kernel.name != "cudnn" or takes_by_cudnn(x))
    monkeypatch.setattr(Kernel, "attend", lambda kernel, x: reference.attend(x))
    return machine


def traced_on_a_gpu(kind, length=4096):
    x, layer = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.bfloat16), rp.RelativeAttention(rp.make_scheme(kind))
    layer = layer.clone(
        backend=dispatch.Unnamed(dispatch.as_function("auto"))
    )  # A new function, which no trace has seen.
    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=AbstractDevice(H100.kind, 1, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(jax.grad(lambda x: layer.apply({}, x, x, x).sum().astype(jnp.float32))).trace(x).jaxpr


def choices():
    return [kernels_in(traced_on_a_gpu(kind).jaxpr) for kind in ("rope", "alibi")]


def test_auto_takes_what_has_passed_and_a_result_holds_for_one_device_and_set_of_versions(gpu, warned, monkeypatch):
    assert choices() == ["blockwise", "blockwise"]
    gpu.start_a_job()
    gpu.start_a_job()
    assert (choices(), gpu.checked, warned()) == (["cudnn", "triton"], ["cudnn", "triton"], "")
    gpu.start_a_job(H100._replace(kind="NVIDIA L4"))
    monkeypatch.setattr(runtime, "versions", lambda _: {"jax": "99"})
    gpu.start_a_job()
    assert len(gpu.checked) == 6


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        (["cudnn"], ["triton", "triton"]),
        (["triton"], ["cudnn", "blockwise"]),
    ],
)
def test_a_failure_rules_out_that_kernel_alone(gpu, warned, failing, expected):
    gpu.outcomes = gpu.outcomes | dict.fromkeys(failing, FAILED)
    gpu.start_a_job()
    (warning,) = warned().splitlines()
    assert choices() == expected and all(f"{name} failed its self-test: it crashed" in warning for name in failing)


def test_a_check_that_could_not_be_made_or_a_damaged_result_is_tried_again(gpu, warned):
    gpu.outcomes = gpu.outcomes | {"triton": None}
    gpu.start_a_job()
    assert choices() == ["cudnn", "blockwise"] and "triton has not been tested" in warned()
    gpu.outcomes["triton"] = PASSED
    kernels.path_of_result(KERNELS["cudnn"], H100).write_text("{")
    gpu.start_a_job()
    assert choices() == ["cudnn", "triton"] and gpu.checked == 2 * ["cudnn", "triton"]


@pytest.mark.parametrize(("case", "expected"), [("float32 128", "triton"), ("bfloat16 64", "blockwise")])
def test_a_case_that_cannot_run_rules_out_only_itself(gpu, warned, case, expected):
    def attend(operands):
        if f"{operands.q.dtype} {operands.head_dim}" == case:
            raise NotImplementedError("It needs too much shared memory.")
        return reference.attend(operands)

    cases = [
        selftest.Case(*each, queries=4, keys=4) for each in [("float32", 128), ("bfloat16", 64), ("bfloat16", 128)]
    ]
    gpu.outcomes["triton"] = selftest.check(attend, cases)
    gpu.start_a_job()
    assert (
        choices() == ["cudnn", expected] and f"does not run here in {case.replace(' ', ' at head size ')}" in warned()
    )


@pytest.mark.parametrize("window", [None, 5])
def test_a_batch_with_no_boundary_and_no_padding_takes_cudnn(gpu, monkeypatch, window):
    monkeypatch.setattr(Kernel, "attend", lambda kernel, x: jnp.full_like(x.q, kernel.name == "cudnn"))
    monkeypatch.setattr(dispatch.sharding, "platform", lambda: "gpu")
    gpu.start_a_job()
    layer = rp.RelativeAttention(rp.RoPE(), window=window, backend=dispatch.Unnamed(dispatch.as_function("gpu")))
    x, ids, real = np.ones((2, 16, 1, 4), np.float32), np.repeat([[3], [4]], 16, axis=1), np.ones((2, 16), bool)
    last = np.arange(32).reshape(2, 16) == 31
    masks = [(real, ids), (real, ids + last), (~last, ids)]
    assert [jax.jit(layer.apply)({}, x, x, x, *each).mean() for each in masks] == [1, 0, 0]


def test_the_self_test_runs_on_the_first_gpu_that_the_job_was_given(monkeypatch):
    def run(command, env, **_):
        return subprocess.CompletedProcess(command, 0, env["CUDA_VISIBLE_DEVICES"].encode(), b"")

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6")
    assert selftest._in_a_new_process("device", 1)[1] == ["5"]


def test_hosts_take_only_what_has_passed_on_all_of_them(gpu, monkeypatch):
    monkeypatch.setattr(distributed, "gather", lambda own: json.loads(json.dumps([own, own | {"cudnn": None}])))
    gpu.start_a_job()
    assert choices() == ["triton", "triton"]


@pytest.mark.parametrize(
    ("status", "has_started", "fault"),
    [
        (-signal.SIGSEGV, True, "it crashed with SIGSEGV (last words)"),
        (None, True, None),
        (-signal.SIGTERM, True, None),
        (1, False, None),
    ],
)
def test_only_what_the_kernel_did_counts_against_it(monkeypatch, status, has_started, fault):
    lines = [json.dumps(H100), selftest.STARTED][: 1 + has_started]
    monkeypatch.setattr(selftest, "_in_a_new_process", lambda *_: (status, lines, "last words"))
    assert selftest.run_in_a_process("triton", H100) == (fault and SelfTestResult(fault))


@pytest.mark.parametrize("length", [64, 4096])
def test_on_a_gpu_pure_jax_has_no_loop_that_the_data_ends(length):
    assert "while[" not in str(traced_on_a_gpu("alibi", length))


@pytest.mark.parametrize("factor", [1.0, 1.001, np.nan])
def test_the_check_sees_a_small_fault_in_one_tables_gradient(factor):
    @jax.custom_vjp
    def spoilt(x):
        return x

    spoilt.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))

    def attend(operands):
        terms = dataclasses.replace(operands.terms, values=spoilt(operands.terms.values))
        return reference.attend(dataclasses.replace(operands, terms=terms))

    assert (selftest.check(attend, selftest.CASES["cpu"]).fault is None) == (factor == 1)
