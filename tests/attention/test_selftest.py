"""`auto` and the self-tests. The CPU kernel is tested for real. Stand-ins take the places of a GPU's kernels."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from relpos_jax import runtime, storage
from relpos_jax.attention import dispatch, reference, selftest
from relpos_jax.attention.cpu import build
from relpos_jax.attention.dropout import Dropout
from relpos_jax.attention.kernels import KERNELS, Kernel
from relpos_jax.attention.masks import Mask, make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.selftest import Verdict
from tests.attention import interpreters
from tests.attention.cases import forget_the_kernels
from tests.helpers import assert_close, normal
from tests.jobs import PATIENCE, cluster_flags, finish, flags, python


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
    assert "it differs from the reference" in selftest.check_kernel(KERNELS["cpu"], *selftest.CPU_CASES).fault


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("statement", "crashes", "fault"),
    [("std::abort();", 2, "2 processes crashed"), ("scale *= 1.01;", 0, "it differs from the reference")],
)
def test_a_kernel_that_fails_costs_one_warning_and_is_not_checked_again(
    tmp_path, corpus, miscompile, statement, crashes, fault
):
    miscompile("return share_out<Head>(", f"{statement} return share_out<Head>(")

    def train(*more, status=0):
        with python("-m", "relpos_jax", "train", "--workdir", tmp_path / "run", *flags(corpus), *more) as job:
            return finish(job, status)

    printed = [*(train(status=-signal.SIGABRT) for _ in range(crashes)), train(), train("--set=train.steps=7")]
    assert ["Testing the kernel" in each for each in printed] == [True, crashes > 0, *[False] * crashes]
    for each in printed[-2:]:
        assert each.count("warning:") == 1 and fault in each and "runs on the backend reference" in each
    (stretch, _) = json.loads((tmp_path / "run" / "provenance.json").read_text())["stretches"]
    assert stretch["software"]["backend"] == "reference"
    assert fault in train("--set=train.steps=8", "--set=model.backend=cpu", status=2).splitlines()[-1]


class Machine:
    """The CPU stands for a GPU, and the reference for its kernels. A test finds what `outcomes` says, or passes."""

    def __init__(self):
        self.outcomes, self.missing, self.tested = {}, set(), []

    restart = staticmethod(forget_the_kernels)

    def load(self, kernel):
        if kernel.name in self.missing:
            raise rp.RelposError("The gpu backend needs relpos_jax's extra 'gpu'.")
        return reference.attend

    def check_kernel(self, kernel, case):
        self.tested.append(kernel.name)
        return self.outcomes.get(kernel.name, lambda _: Verdict(None, 0.0))(case)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    machine, cpus = Machine(), jax.local_devices(backend="cpu")
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path))
    monkeypatch.setattr(jax, "local_devices", lambda **_: cpus)
    monkeypatch.setattr(dispatch.sharding, "platform", lambda: "gpu")
    monkeypatch.setattr(Kernel, "load", lambda kernel, *__: machine.load(kernel))
    monkeypatch.setattr(selftest, "check_kernel", machine.check_kernel)
    machine.restart()
    yield machine
    machine.restart()


def wrong(_):
    return Verdict("it differs from the reference by 1")


def call(bias=True, head_dim=64, length=8192, dtype=jnp.bfloat16):
    x, ends = jax.ShapeDtypeStruct((1, length, 8, head_dim), dtype), np.zeros((1, length), np.int32)
    mask = Mask(ends, ends, ends == 0, range(1 - length, 1), by_offset_alone=True)
    return Operands(x, x, x, rp.OffsetTerms(bias=np.zeros((8, 9), np.float32) if bias else None), mask, None, 1.0)


def choices(backend="auto"):
    """Returns what attends with no table, and with one."""
    return [dispatch.choose_kernel(call(bias), backend, "gpu") for bias in (False, True)]


def anew(kind, backend="auto", **options):
    """Returns a layer whose backend is a new function, which no trace has seen."""
    return rp.RelativeAttention(
        rp.make_scheme(kind), backend=dispatch.Unnamed(dispatch.as_function(backend)), **options
    )


def on_one(kind):
    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=AbstractDevice(kind, 1, "gpu"))
    return jax.sharding.use_abstract_mesh(mesh)


@pytest.mark.parametrize(("factor", "expected"), [(1, "triton"), (1.001, "reference")])
def test_the_first_call_tests_its_kernel_from_within_any_trace(gpu, monkeypatch, warned, factor, expected):
    def stand_in(operands):
        assert jax.sharding.get_abstract_mesh().empty or operands.query_length == 5
        return factor * reference.attend(operands)

    monkeypatch.setattr(gpu, "load", lambda _, *__: stand_in)
    gpu.outcomes["triton"] = lambda case: selftest.check(stand_in, case)
    layer, x = anew("alibi"), np.ones((3, 2, 5, 2, 4), np.float32)
    gradient = jax.grad(lambda x: jax.lax.map(jax.checkpoint(lambda x: layer.apply({}, x, x, x)), x).sum())
    with jax.set_mesh(jax.sharding.Mesh(jax.local_devices()[:2], ("x",))):
        assert dispatch.kernels_in(jax.jit(gradient).trace(x).jaxpr.jaxpr) == expected
    assert gpu.tested == ["triton"] and ("differs" in warned()) == (factor != 1)


def in_a_shard_map(function):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))


TRACES = {
    "vmap": lambda f: lambda table, x: jax.vmap(f, (None, 0))(table, x[:, None]),
    "scan and remat": lambda f: lambda table, x: jax.lax.map(jax.checkpoint(lambda x: f(table, x)), x[:, None]),
    "shard_map": in_a_shard_map,
}


@pytest.mark.kernels
@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize("trace", TRACES)
def test_an_interpreted_kernel_is_tested_within_a_trace_and_used_only_if_it_is_right(gpu, monkeypatch, trace, factor):
    def gradients(backend):
        def attend(table, x):
            return anew("t5", backend).apply({"params": {"table": table}}, x, x, x)

        return jax.jit(jax.grad(lambda *inputs: (TRACES[trace](attend)(*inputs) ** 2).sum(), (0, 1))).trace(*inputs)

    def kernel(operands):
        return factor * interpreters.gpu.attend(operands)

    monkeypatch.setattr(gpu, "load", lambda _, *__: kernel)
    gpu.outcomes["triton"] = lambda case: selftest.check(kernel, dataclasses.replace(case, queries=9, keys=12))
    inputs = normal(0, (32, 2), (2, 9, 2, 4))
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)):
        found, expected = gradients("auto"), gradients("reference")
        assert dispatch.kernels_in(found.jaxpr.jaxpr) == ("triton" if factor == 1 else "reference")
        assert_close(*(each.lower().compile()(*inputs) for each in (found, expected)))


def test_a_verdict_holds_for_one_kind_of_call_one_set_of_versions_and_one_source(gpu, warned, monkeypatch):
    def tests_for(*calls):
        gpu.restart()
        gpu.tested.clear()
        assert {dispatch.choose_kernel(each, "auto", "gpu") for each in calls} == {"triton"}
        return len(gpu.tested)

    assert (choices(), gpu.tested) == (["cudnn", "triton"], ["cudnn", "triton"])
    assert tests_for(call(), call(length=7)) == 0
    assert tests_for(call(head_dim=32), call(dtype=jnp.float16), call(bias=False, length=7)) == 3
    with jax.default_matmul_precision("tensorfloat32"):
        assert tests_for(call()) == 1
    monkeypatch.setattr(runtime, "versions", lambda _: {"jax": "99"})
    assert tests_for(call()) == 1
    monkeypatch.setattr(selftest, "_python", lambda: "an upgrade")
    assert (tests_for(call()), warned(), dispatch.ruled_out()) == (1, "", [])


def test_the_case_has_all_that_the_call_has():
    x, terms = np.zeros((1, 3, 1, 8), np.float32), rp.OffsetTerms(keys=np.zeros((1, 2, 8), np.float32))
    mask, dropout = make_mask(1, 3, 3, causal=False), Dropout(np.zeros((1, 3, 1), np.uint32), 0.5)
    operands = Operands(x, x, x[..., :2], terms, mask, dropout, 1.0, key_bias=rp.KeyBias.of(x[..., 0]))
    case, seen = selftest.case_for(KERNELS["triton"], operands), []
    jax.eval_shape(case.with_gradients(lambda x: seen.append(x) or x.q[..., :2]), *case.inputs())
    assert selftest.Case.like(*seen) == case == selftest.Case("float32", 8, 2, ("keys",), True, True, causal=False)


@pytest.mark.parametrize(("failing", "expected"), [("cudnn", ["triton", "triton"]), ("triton", ["cudnn", "blockwise"])])
def test_a_failure_rules_out_that_kernel_alone_and_each_job_warns_once(gpu, warned, failing, expected):
    gpu.outcomes[failing] = wrong
    for _ in range(2):
        gpu.restart()
        assert choices() == choices() == expected
        (warning,) = warned().splitlines()
        assert f"{failing} failed its self-test in bfloat16 at a head size of 64: it differs" in warning
    assert gpu.tested.count(failing) == 1

    Path(re.search(r"delete (\S+json)", warning)[1]).unlink()
    gpu.outcomes.clear()
    gpu.restart()
    assert choices() == ["cudnn", "triton"]


def test_a_kind_that_cannot_run_rules_out_only_itself_whichever_was_traced_first(gpu, warned):
    def too_large(_):
        raise NotImplementedError("It needs too much shared memory.")

    small = selftest.Case("float32", 1, 1, queries=1, keys=2)
    gpu.outcomes["triton"] = lambda case: selftest.check(too_large, small) if case.head_dim > 64 else Verdict(None)
    assert [dispatch.choose_kernel(call(head_dim=n), "auto", "gpu") for n in (256, 64)] == ["blockwise", "triton"]
    assert "too much shared memory" in warned() and dispatch.ruled_out() == ["triton"]
    with pytest.raises(rp.RelposError, match=r"too much shared memory.*Try 'auto'"):
        dispatch.choose_kernel(call(head_dim=256), "gpu", "gpu")


def test_a_missing_library_is_named_once(gpu, warned):
    gpu.missing.add("triton")
    assert choices() == choices() == ["cudnn", "blockwise"] and dispatch.ruled_out() == ["triton"]
    assert warned().count("extra 'gpu'") == 1
    with pytest.raises(rp.RelposError, match="extra 'gpu'"):
        choices("gpu")


def test_a_kernel_that_cannot_be_imported_is_a_reason_and_no_crash():
    kernel = KERNELS["cpu"]._replace(module="tpu.gone")
    assert "does not work with this version of JAX" in selftest.why_not(kernel, None)


def test_a_call_that_no_kernel_takes_says_why_once(gpu, warned):
    assert {dispatch.choose_kernel(call(head_dim=512), "auto", "gpu") for _ in range(2)} == {"blockwise"}
    assert warned().count("a head size of at most 256") == 1


def test_with_no_mesh_in_sight_auto_takes_no_kernel_on_several_tpu_chips(gpu, warned, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    assert dispatch.choose_kernel(call(), "auto", "tpu") == "blockwise" and "jax.set_mesh" in warned()
    assert dispatch.choose_kernel(call(), "tpu", "tpu") == "pallas"


def test_a_device_that_is_not_here_gets_a_kernel_only_by_name(gpu, warned):
    with on_one("NVIDIA H100"):
        assert choices() == ["blockwise", "blockwise"] and "no such device" in warned()
        assert choices("gpu") == ["cudnn", "triton"] and not gpu.tested


class Coordinator(dict):
    """This stands for the store of keys and values that the hosts of a job share."""

    def key_value_set(self, key, value):
        if key in self:
            raise jax.errors.JaxRuntimeError("ALREADY_EXISTS")
        self[key] = value

    key_value_try_get = dict.__getitem__


@pytest.mark.parametrize("trouble", ["wrong", "missing", "elsewhere"])
def test_hosts_follow_the_first_and_one_that_cannot_raises(gpu, monkeypatch, warned, tmp_path, trouble):
    def on_a_host(is_sound):
        gpu.restart()
        shutil.rmtree(tmp_path / "self-tests", ignore_errors=True)
        gpu.outcomes = {} if is_sound or trouble != "wrong" else {"triton": wrong}
        gpu.missing = set() if is_sound or trouble != "missing" else {"triton"}
        with on_one("cpu" if is_sound or trouble != "elsewhere" else "another"):
            return dispatch.choose_kernel(call(), "auto", "gpu")

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax._src.distributed.global_state, "client", Coordinator())
    assert [on_a_host(is_sound) for is_sound in (False, False, True)] == 3 * ["blockwise"]
    assert warned().count("Process 0: ") == 3 and dispatch.ruled_out() == []
    monkeypatch.setattr(jax._src.distributed.global_state, "client", Coordinator())
    assert on_a_host(is_sound=True) == on_a_host(is_sound=True) == "triton"
    with pytest.raises(rp.RelposError, match="Other hosts may be using that kernel"):
        on_a_host(is_sound=False)


@pytest.mark.jobs
@pytest.mark.parametrize("lacking", [(0, 1), (0,), (1,)])
def test_two_hosts_of_which_some_have_no_compiler_fall_back_or_fail_together(tmp_path, corpus, lacking):
    command = ["-m", "relpos_jax", "train", "--workdir", tmp_path, *flags(corpus, {"mesh.data": 2})]
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(python(*command, *own, launcher=["env", "CXX=false"] * (host in lacking)))
            for host, own in enumerate(cluster_flags())
        ]
        printed = [job.communicate(timeout=PATIENCE / 2)[1] for job in jobs]
    if jobs[0].returncode == 0 or len(lacking) == 2:
        assert [job.returncode for job in jobs] == [0, 0] and "runs on the backend cpu" not in printed[0]
        assert "needs a C++17 compiler" in printed[0]
    else:
        assert [job.returncode for job in jobs] == [2, 2] and all("Mend this host" in each for each in printed)


def test_a_full_device_says_nothing_about_the_kernel(gpu):
    def full(_):
        raise MemoryError

    gpu.outcomes["triton"] = lambda _: selftest.check(full, selftest.Case("float32", 1, 1, queries=1, keys=2))
    for _ in range(3):
        with pytest.raises(MemoryError, match="self-test"):
            choices()
    gpu.outcomes.clear()
    assert choices() == ["cudnn", "triton"] and dispatch.ruled_out() == []


@pytest.mark.parametrize(
    ("deaths", "is_under_way", "expected"), [(1, False, "triton"), (2, False, "blockwise"), (2, True, "triton")]
)
def test_a_kernel_is_ruled_out_once_two_processes_have_died_in_its_test(gpu, tmp_path, deaths, is_under_way, expected):
    """A test that is under way in another process is no death, and nothing waits for it."""
    choices()
    (tally,) = tmp_path.glob("self-tests/triton-*.tries")
    tally.with_suffix(".json").unlink()
    tally.write_text("." * deaths)
    gpu.restart()
    with tally.open("a") as of_another_process:
        if is_under_way:
            fcntl.flock(of_another_process, fcntl.LOCK_EX)
        assert choices() == ["cudnn", expected]


def test_threads_that_start_together_share_one_test(gpu):
    def slow(_):
        time.sleep(0.1)
        return Verdict(None)

    gpu.outcomes = {"cudnn": slow, "triton": slow}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(choices, 4 * ["auto"])) == 4 * [["cudnn", "triton"]]
    assert gpu.tested == ["cudnn", "triton"]


@pytest.mark.parametrize("damage", ["{", "{}", "[]"])
def test_a_damaged_verdict_is_made_again(gpu, tmp_path, damage):
    choices()
    next(tmp_path.glob("self-tests/cudnn-*.json")).write_text(damage)
    gpu.restart()
    assert choices() == ["cudnn", "triton"] and gpu.tested == ["cudnn", "triton", "cudnn"]


@pytest.mark.parametrize("is_full", [False, True])
def test_a_cache_that_cannot_be_written_costs_a_test_in_each_process(gpu, tmp_path, monkeypatch, is_full):
    def no_room(*_):
        raise OSError("No space left on device")

    if is_full:
        monkeypatch.setattr(storage, "write", no_room)
    else:
        (tmp_path / "self-tests").write_text("A file, where a folder should be.")
    gpu.outcomes["triton"] = wrong
    assert choices() == choices() == ["cudnn", "blockwise"] and gpu.tested == ["cudnn", "triton"]


def test_only_a_call_with_no_documents_and_no_padding_takes_cudnn(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "load", lambda kernel, *__: lambda x: jnp.full_like(x.q, kernel.name == "cudnn"))
    x, ids = np.ones((2, 128, 1, 64), jnp.bfloat16), np.zeros((2, 128), np.int32)
    attend = jax.jit(anew("none", "gpu").apply)
    assert [attend({}, x, x, x, *each).mean() for each in [(None, None), (None, ids), (ids == 0, None)]] == [1, 0, 0]


@pytest.mark.parametrize("length", [64, 4096])
def test_on_a_gpu_pure_jax_has_no_loop_that_the_data_ends(gpu, length):
    layer, x = anew("alibi"), jax.ShapeDtypeStruct((1, length, 8, 64), jnp.bfloat16)
    with on_one("NVIDIA H100"):
        program = jax.jit(jax.grad(lambda x: layer.apply({}, x, x, x).sum().astype(jnp.float32))).trace(x).jaxpr
    assert "while[" not in str(program) and dispatch.kernels_in(program.jaxpr) in ("reference", "blockwise")


def test_the_core_imports_no_kernel_and_the_cpu_kernel_no_cluster_and_no_lock():
    script = """
import sys, numpy as np, relpos_jax as rp
def imported():
    return {word for name in sys.modules if name.startswith("relpos_jax") for word in name.split(".")}
assert not imported() & {"runtime", "storage", "selftest", "cpu", "gpu", "tpu", "tiled", "blockwise"}
read = []
sys.addaudithook(lambda event, arguments: event == "open" and read.append(str(arguments[0])))
x = np.ones((1, 2, 1, 2), np.float32)
rp.RelativeAttention(rp.NoPositions(), backend="cpu").apply({}, x, x, x)
assert not imported() & {"distributed", "locks", "gpu", "tpu"}
assert not [path for path in read if path.endswith(("gpu/kernels.py", "schemes/alibi.py"))]
"""
    with python("-c", script) as process:
        finish(process)


@pytest.mark.parametrize("factor", [1.0, 1.001, np.nan])
def test_the_check_sees_a_small_fault_in_one_tables_gradient(factor):
    @jax.custom_vjp
    def spoilt(x):
        return x

    spoilt.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))

    def attend(operands):
        terms = dataclasses.replace(operands.terms, values=spoilt(operands.terms.values))
        return reference.attend(dataclasses.replace(operands, terms=terms))

    assert (selftest.check(attend, selftest.Case("float32", 4, 3, ("values",), queries=9, keys=12)).fault is None) == (
        factor == 1
    )
