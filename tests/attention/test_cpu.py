"""What is particular to the C++ kernel: its blocks, its exponential, its threads, and how it is built."""

import functools
import itertools
import os
import shlex
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.attention import dispatch
from relpos_jax.attention.cpu import build
from relpos_jax.attention.cpu.product import einsum
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.attention.cases import Case, forget_the_kernels, with_gradients
from tests.helpers import SCHEMES, assert_close, normal, random_variables
from tests.jobs import finish, python

# Each runs past a strip of 48 queries, a chunk of 128 and a panel, and ends within the next.
LARGE = {
    "every offset": Case(151, 300, offsets=range(-299, 1), head_dim=19, value_dim=5, masked=True),
    "short tables": Case(151, 270, causal=False, offsets=range(-140, 9), table_heads=1, head_dim=33, intervals="any"),
    "window": Case(200, 333, window=131, offsets=range(-60, 1), head_dim=7, documents=True),
    "tall strips": Case(250, 4400, offsets=range(-4399, 1), tables=("bias", "keys")),
    "wide heads": Case(50, 50, tables=("keys",), head_dim=136),
    "one query": Case(1, 700, offsets=range(-200, 1), head_dim=19, value_dim=9, masked=True, key_bias="between"),
    "three spans": Case(60, 1100, causal=False, offsets=range(-600, 9), masked=True, key_bias="of"),
    "a window that misses a span": Case(60, 1100, window=520, offsets=range(-300, 1), head_dim=70, value_dim=35),
    "strips with positions": Case(150, 170, False, 90, ("bias", "keys"), range(-99, 50), value_dim=3, positions=True),
    "two shares of a head": Case(790, 800, window=40, offsets=range(-9, 1), masked=True, key_bias="between"),
}


@functools.cache
def by_reference(case):
    return with_dropout(case, "reference")


def with_dropout(case, backend):
    found = case.run(backend, dropout=make_dropout(jax.random.key(0), 0.2, case.inputs()[1]))
    return [x / 10 for x in jax.tree.leaves(found)]  # Gradients summed over so many pairs reach 100.


@pytest.fixture
def use_compiler(monkeypatch):
    """Sets $CXX, and returns the backend as a new function, which no earlier trace has seen."""

    def use(compiler, backend="cpu"):
        monkeypatch.setenv("CXX", compiler)
        forget_the_kernels()
        return dispatch.Unnamed(dispatch.as_function(backend))

    yield use
    forget_the_kernels()


@pytest.mark.parametrize("name", LARGE)
def test_shapes_that_span_several_blocks(name):
    assert_close(with_dropout(LARGE[name], "cpu"), by_reference(LARGE[name]))


@pytest.mark.kernels
@pytest.mark.parametrize("compiler", ["c++ -DRELPOS_LANES=4", "c++ -DRELPOS_LANES=16", "clang++"])
def test_other_vector_widths_and_compilers(use_compiler, compiler):
    if not shutil.which(compiler.split()[0]):
        pytest.skip(f"{compiler} is not installed.")
    backend = use_compiler(compiler)
    for case in LARGE.values():
        assert_close(with_dropout(case, backend), by_reference(case))
    a, b = normal(0, (131, 50), (131, 45))
    assert_close(einsum("ni,no->io", a, b), a.T @ b, 1e-4)


@pytest.mark.parametrize(("queries", "slots", "oldest"), [(1, 150, 77), (9, 163, 160), (9, 150, None)])
def test_packed_keys_are_read_where_they_are_whatever_their_padding_holds(queries, slots, oldest):
    g, q, k, v = normal(0, *[(2, queries, 6, 5)] * 2, *[(2, slots, 2, 5)] * 2)
    real, places = np.random.default_rng(0).random((2, 150)) < 0.7, ((oldest or 0) + np.arange(150)) % slots
    real[1, :70] = False
    is_read = np.zeros((2, slots, 1, 1), bool)
    is_read[:, places, 0, 0] = real
    mask, terms = make_mask(2, queries, 150, causal=True, key_mask=real), rp.OffsetTerms(bias=q[0, 0], first_offset=-4)

    def packed(q, k, v):
        if oldest:
            k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        return dispatch.attend(Operands(q, k, v, terms, mask, None, 0.4, oldest=oldest and jnp.int32(oldest)), "cpu")

    def one_by_one(q, k, v):
        k, v = (x[:, places][:, :, [0, 0, 0, 1, 1, 1]] for x in (k, v))
        return dispatch.attend(Operands(q, k, v, terms, mask, None, 0.4), "reference")

    found = with_gradients(packed, g, q, *(np.where(is_read, x, np.nan) for x in (k, v)))
    assert_close(found, with_gradients(one_by_one, g, q, k, v), 1e-5)


@pytest.mark.parametrize("oldest", [-4, 23])
def test_a_ring_wraps_whatever_its_oldest_slot_is(oldest):
    (q, k), mask = normal(0, (1, 2, 1, 4), (1, 1, 9, 4)), make_mask(1, 2, 9, causal=True)
    found, expected = (
        dispatch.attend(Operands(q, k, k, rp.OffsetTerms(), mask, None, 0.4, oldest=jnp.int32(slot)), "cpu")
        for slot in (oldest, 5)
    )
    np.testing.assert_array_equal(found, expected)


def test_weights_are_right_to_float32_rounding_however_small():
    scores = np.linspace(-86, 0, 4000, dtype=np.float32)
    k = np.stack([scores, 0 * scores])[None, :, :, None]
    v = np.stack([0 * scores + 1, 0 * scores])[None, :, :, None]
    out = rp.RelativeAttention(rp.NoPositions(), backend="cpu").apply({}, np.ones_like(k[:, :1]), k, v)
    np.testing.assert_allclose(out.ravel(), 1 / (1 + np.exp(-np.float64(scores))), rtol=3e-7)


@pytest.mark.parametrize("peaks", list(itertools.permutations([-1e30, -200, 2, 3])))
def test_spans_of_keys_add_up_to_one_softmax_wherever_its_peak_is(peaks):
    k, v = normal(0, *[(1, 2048, 1, 1)] * 2)
    k[0, :, 0, 0] += np.repeat(peaks, 512)
    out = rp.RelativeAttention(rp.NoPositions(), backend="cpu").apply({}, np.ones_like(k[:, :2]), k, v)
    np.testing.assert_allclose(out[0, -1], special.softmax(np.float64(k.ravel())) @ v.ravel(), atol=1e-7)


def test_one_span_rounds_its_weights_before_it_mixes_the_values():
    """As every release has. Training magnifies any other rounding, until a study's figures move."""
    q, k, value = normal(0, (1, 40, 1, 8), (1, 512, 1, 8), (8,))
    value[0], v = 1, np.zeros_like(k)
    v[0, 3, 0] = value
    out = np.asarray(rp.RelativeAttention(rp.NoPositions(), backend="cpu").apply({}, q, k, v))
    np.testing.assert_array_equal(out, out[..., :1] * value)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("window", [10, 600])
def test_a_score_that_is_not_finite_shows_in_the_rows_that_see_it(bad, window):
    q, k, v = map(abs, normal(0, *[(1, window + 50, 1, 4)] * 3))
    k[0, 30] = bad
    out = rp.RelativeAttention(rp.ALiBi(), window=window, backend="cpu").apply({}, q, k, v)
    assert np.flatnonzero(np.isnan(out).any((0, 2, 3))).tolist() == list(range(30, 30 + window))


def test_results_do_not_depend_on_which_thread_does_what():
    layer, inputs = rp.RelativeAttention(SCHEMES["shaw"], backend="cpu"), normal(0, *[(6, 100, 3, 8)] * 4)
    attend = functools.partial(layer.apply, random_variables(layer, *inputs[1:]))
    together = jax.tree.leaves(with_gradients(attend, *inputs))
    alone = jax.tree.leaves(with_gradients(attend, *(x[4:5, :, 1:2] for x in inputs)))
    for a, b in zip(together, alone, strict=True):
        np.testing.assert_array_equal(a[4:5, :, 1:2], b)


def test_a_forward_pass_does_not_depend_on_how_a_head_is_shared_out():
    attend, inputs = rp.RelativeAttention(rp.RoPE(), backend="cpu").apply, normal(0, *[(64, 600, 1, 4)] * 3)
    np.testing.assert_array_equal(attend({}, *inputs)[:1], attend({}, *(x[:1] for x in inputs)))


RUNS_OUT = """
import resource, jax, numpy as np, relpos_jax as rp
attend = jax.jit(rp.RelativeAttention(rp.NoPositions(), backend="cpu").apply)
k = jax.numpy.ones((1, 2**22, 4, 1))  # The kernel pads a head to whole vectors, so it needs far more than this.
compiled = attend.lower({}, k[:, :2], k, k).compile()
attend({}, k[:, :2], k[:, :9], k[:, :9]).block_until_ready()
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**28, resource.RLIM_INFINITY))
compiled({}, k[:, :2], k, k).block_until_ready()
"""


@pytest.mark.jobs
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_running_out_of_memory_with_several_heads_is_an_error_and_no_crash():
    with python("-c", RUNS_OUT) as process:
        assert "Out of memory in attention" in finish(process, status=1)


def test_vmap():
    layer, (q, k, v) = rp.RelativeAttention(rp.ALiBi(), backend="cpu"), normal(0, (3, 1, 9, 2, 4), *[(1, 9, 2, 4)] * 2)
    gradient = jax.grad(lambda k, q: (layer.apply({}, q, k, v) ** 2).sum())
    assert_close(jax.vmap(gradient, (None, 0))(k, q), np.stack([gradient(k, each) for each in q]))


def test_float64_is_refused_by_name_and_kept_by_auto():
    with jax.enable_x64(True):
        x = jnp.asarray(np.random.default_rng(0).normal(size=(1, 200, 2, 4)))
        layer = rp.RelativeAttention(rp.NoPositions())
        assert_close(layer.apply({}, x, x, x), layer.clone(backend="reference").apply({}, x, x, x), 1e-12)
        with pytest.raises(rp.RelposError, match="float64"):
            layer.clone(backend="cpu").apply({}, x, x, x)


def lowered(backend, length, platform="cpu"):
    x, layer = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.float32), rp.RelativeAttention(rp.ALiBi(), backend=backend)
    return jax.jit(layer.apply).trace({}, x, x, x).lower(lowering_platforms=(platform,)).as_text()


def test_auto_uses_the_kernel_on_a_cpu_alone():
    assert build.target() in lowered("auto", 2048)
    assert build.target() not in lowered("auto", 2048, "tpu")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no-such-compiler"), ("false", "status 1")])
def test_with_no_compiler_auto_says_so_once_and_cpu_raises(use_compiler, warned, compiler, cause):
    backend = use_compiler(compiler, "auto")
    build.start_in_the_background()  # It must not raise in its thread.
    assert "stablehlo.while" not in lowered(backend, 64)  # Dense while that is small, and then in tiles.
    assert "stablehlo.while" in lowered(backend, 2048)
    assert warned().count(cause) == 1 and dispatch.ruled_out() == ["cpu"]
    with pytest.raises(rp.RelposError, match=f"needs a C.. ?17 compiler.*{cause}"):
        lowered(use_compiler(compiler), 64)


@pytest.fixture
def builds(use_compiler, tmp_path, monkeypatch):
    """Loads the kernel as a new process would, and counts the builds. A build copies the real library."""
    name, real = build.name_of_build(), os.environ.get("CXX", "c++")
    library, log = next(storage.cache_folder("kernels").glob(f"{name}-*.so")), tmp_path / "builds"
    copy = f'for last; do :; done; cp {shlex.quote(str(library))} "$last"; echo >> {shlex.quote(str(log))}'
    (tmp_path / "compiler").write_text(f'case "$*" in *-shared*) {copy};; *) {real} "$@";; esac')
    use_compiler(shlex.join(["sh", str(tmp_path / "compiler")]))
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)

    def load():
        monkeypatch.setattr(build, "_register", functools.cache(build._register.__wrapped__))
        build.target()
        return len(log.read_text())

    return load


def test_the_library_is_built_once_and_again_if_damaged(builds, tmp_path):
    assert (builds(), builds()) == (1, 1)
    (path,) = (tmp_path / "cache" / "kernels").glob("*.so")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()  # This process has the old file mapped.
    path.write_bytes(data)
    assert (builds(), builds()) == (2, 2)


def test_a_cache_that_cannot_be_written_costs_only_time(builds, tmp_path):
    (tmp_path / "cache").write_text("A file, where a folder should be.")
    assert (builds(), builds()) == (1, 2)


@pytest.mark.parametrize(("refused", "taken"), [("-march=native", ["-mcpu=native"]), ("=native", [])])
def test_a_compiler_that_refuses_a_flag_for_this_processor_gets_the_next(tmp_path, refused, taken):
    (tmp_path / "compiler").write_text(f'case "$*" in *{refused}*) exit 1;; esac')
    command, _ = build._recipe(shlex.join(["sh", str(tmp_path / "compiler")]))
    assert [flag for flag in command if flag.endswith("native")] == taken
