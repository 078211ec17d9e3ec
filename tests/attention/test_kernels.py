"""What the conformance suite leaves out for the TPU and GPU kernels. Nothing here runs on a device."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from relpos_jax import distributed
from relpos_jax.attention import dispatch, selftest
from relpos_jax.attention.gpu import cudnn
from relpos_jax.attention.kernels import KERNELS, Kernel
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands, Positions
from relpos_jax.attention.tiled import fused
from relpos_jax.attention.tpu import splash
from relpos_jax.bench import baselines
from relpos_jax.bench.attention import make_inputs, with_gradients
from relpos_jax.data.batch import Batch
from relpos_jax.training.step import loss_and_gradient
from tests.attention import cases, interpreters
from tests.helpers import assert_close, normal, tiny_model
from tools.check_kernels import CASES

pytestmark = pytest.mark.kernels
both_kernels = pytest.mark.parametrize("kernel", [interpreters.tpu, interpreters.gpu])
SHAPES = [(128, 64), (128, 128), (256, 128), (256, 64)]  # The lengths and widths of g, q, k and v.
STAND_INS = {
    "splash": functools.partial(splash.attend, interpret=True),
    "cudnn": functools.partial(cudnn.attend, implementation="xla"),
}


def run(kind, backend, inputs, **options):
    return jax.jit(with_gradients(rp.RelativeAttention(rp.make_scheme(kind), backend=backend, **options)))(*inputs)


@both_kernels
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_real_head_sizes(kernel, head_dim):
    inputs = make_inputs("shaw", (1, 11, 1, head_dim), 20, "float32")
    assert_close(run("shaw", kernel, inputs), run("shaw", "reference", inputs))


@both_kernels
def test_under_the_training_mesh(kernel):
    inputs = make_inputs("xl", (2, 11, 2, 4), 20, "float32")
    with jax.set_mesh(distributed.make_mesh(distributed.MeshConfig(data=2, tensor=2), 2, 2)):
        found = run("xl", kernel, jax.device_get(inputs))
    assert found[0].sharding.shard_shape(found[0].shape) == (1, 11, 1, 4)
    assert_close(found, run("xl", "reference", inputs))


def test_the_tpu_kernel_stays_in_bounds_and_reads_nothing_unset():
    strict = dispatch.Unnamed(
        functools.partial(interpreters.tpu.attend, interpret=pltpu.InterpretParams(num_cores_or_threads=2))
    )
    inputs = make_inputs("xl", (1, 11, 1, 4), 20, "float32")
    assert_close(run("xl", strict, inputs, window=7), run("xl", "reference", inputs, window=7))


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"document_ids": np.arange(64)[None] // 20}])
def test_every_walk_visits_just_the_tiles_that_are_not_masked(options):
    mask, x, visited = make_mask(1, 45, 64, causal=True, **options), jnp.zeros((1, 64, 1, 4)), []

    def launch(plan, spans, *rest):
        steps = enumerate(np.reshape(spans, (-1, 2)).tolist())
        visited.append(sorted(plan.locate(line, step) for line, span in steps for step in range(*span)))
        return [shape and jnp.zeros(shape.shape, shape.dtype) for shape in rest[-1]]

    terms = rp.OffsetTerms(bias=jnp.zeros((1, 99)), first_offset=-90)
    jax.grad(lambda q: fused.sweep(launch, 8, int, Operands(q, x, x, terms, mask, None, 1.0)).out.sum())(x[:, :45])
    live = np.pad(mask.dense()[0], ((0, 3), (0, 0))).reshape(6, 8, 8, 8).any((1, 3))
    live, along_diagonals = list(map(tuple, np.argwhere(live).tolist())), visited.pop()
    assert visited == 3 * [live] and {j - i for i, j in along_diagonals} == {j - i for i, j in live}
    # A diagonal can leave one document and enter the next, and its walk covers the gap.
    assert set(along_diagonals) > set(live) if "document_ids" in options else along_diagonals == live


@pytest.mark.parametrize("along", ["rows", "columns", "diagonals"])
@given(causal=st.booleans(), window=st.integers(1, 60), border=st.integers(0, 45), padded=st.integers(0, 60))
@settings(max_examples=20)
def test_a_walk_leaves_out_the_mask_on_its_first_run_of_tiles_that_hide_nothing(along, causal, window, border, padded):
    j, x = np.arange(45)[None], jnp.zeros((1, 45, 1, 4))
    mask = make_mask(1, 30, 45, causal=causal, key_mask=j != padded, document_ids=j > border).narrowed(window)
    operands = Operands(x[:, :30], x, x, rp.OffsetTerms(), mask, None, 1.0)
    plan = dataclasses.replace(fused._make_plan(operands, 4, int), along=along)
    spans = jax.jit(fused.unmasked_spans, static_argnums=0)(plan, fused._lay_out_masks(operands, plan))

    unmasked = np.argwhere(np.pad(mask.dense()[0], ((0, 2), (0, 3))).reshape(8, 4, 12, 4).all((1, 3))).tolist()
    for line, span in enumerate(np.reshape(spans, (-1, 2))):
        steps = [step for step in range(plan.steps) if list(plan.locate(line, step)) in unmasked]
        assert list(range(*span)) == [step for n, step in enumerate(steps) if step == steps[0] + n]


def lowered_for_tpu(kind, backend, queries=1000, keys=2048, dtype="bfloat16"):
    function = jax.jit(with_gradients(rp.RelativeAttention(rp.make_scheme(kind), backend=backend)))
    return jax.export.export(function, platforms=["tpu"])(*make_inputs(kind, (1, queries, 2, 64), keys, dtype))


@pytest.mark.parametrize("kind", ["xl", "shaw", "t5", "alibi", "rope"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tpu_kernel_lowers(kind, dtype):
    assert "attention_backward_along_columns" in lowered_for_tpu(kind, "tpu", dtype=dtype).mlir_module()


@pytest.mark.parametrize("case", [case for case in CASES["pallas"] if case.key_bias or case.value_dim < case.head_dim])
def test_the_tpu_kernel_lowers_with_a_key_bias_and_narrow_values(case):
    function = jax.jit(case.with_gradients(dispatch.as_function("tpu")))
    lowered = jax.export.export(function, platforms=["tpu"])(*case.inputs())
    assert "attention_backward_along_columns" in lowered.mlir_module()


AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.mark.parametrize("kind", ["t5", "rope"])
@pytest.mark.parametrize(
    ("axes", "types", "rows", "spec", "is_set"),
    [
        ({"batch": 4}, (AUTO,), 4, P("batch"), True),
        ({"batch": 4}, (AUTO,), 4, P("batch"), False),
        ({"data": 4}, (AUTO,), 3, P(), True),
        ({"x": 2, "model": 2}, (AUTO, AUTO), 1, P(None, None, "model"), True),
        ({"replica": 2, "fsdp": 3, "sequence": 2}, (AUTO,) * 3, 6, P(("replica", "fsdp"), "sequence"), True),
        ({"a": 2, "b": 2}, (EXPLICIT, EXPLICIT), 3, P(), True),
        ({"a": 2, "b": 2}, (EXPLICIT, AUTO), 2, P("a"), True),
    ],
)
def test_auto_lowers_to_a_tpu_kernel_under_any_mesh(monkeypatch, kind, axes, types, rows, spec, is_set):
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    mesh = AbstractMesh(
        tuple(axes.values()), tuple(axes), types, abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu")
    )
    x = jax.ShapeDtypeStruct((rows, 256, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    layer, variables = rp.RelativeAttention(rp.make_scheme(kind)), make_inputs(kind, (1, 8, 2, 64), 8, "bfloat16")[1]
    gradient = jax.jit(jax.grad(lambda x: layer.apply(variables, x, x, x).astype(jnp.float32).sum()))
    with jax.sharding.use_abstract_mesh(mesh) if is_set else contextlib.nullcontext():
        assert "tpu_custom_call" in gradient.trace(x).lower(lowering_platforms=("tpu",)).as_text()
    jax.clear_caches()


@pytest.mark.parametrize("axes", [{"a"}, {"a", "b"}])
@pytest.mark.parametrize(("kind", "check_vma"), [("t5", True), ("rope", True), ("rope", False)])
def test_auto_lowers_to_a_tpu_kernel_within_a_callers_shard_map(monkeypatch, kind, check_vma, axes):
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    mesh = AbstractMesh((2, 2), ("a", "b"), (AUTO, AUTO), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    _, variables, x, *_ = make_inputs(kind, (2, 128, 2, 64), 128, "bfloat16")

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"), axis_names=axes, check_vma=check_vma)
    def attend(variables, x):
        return rp.RelativeAttention(rp.make_scheme(kind)).apply(variables, x, x, x).astype(jnp.float32)

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (variables, x))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.grad(lambda *inputs: attend(*inputs).sum(), (0, 1))).trace(*shapes)
        assert dispatch.kernels_in(traced.jaxpr.jaxpr) == ("pallas" if check_vma else "splash")
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    jax.clear_caches()


def test_the_gpu_kernels_launch_is_typed_for_a_callers_shard_map():
    """The interpreter is reached by a callback, which unlike the real launch ignores where its results vary."""
    interpreters.prepare_triton()

    def call(*arrays, out_shape, **_):
        return list(jax.ffi.ffi_call("never_run", out_shape)(*arrays))

    backend = dispatch.Unnamed(functools.partial(KERNELS["triton"].load(), call=call, capability=90))
    _, variables, x, *_ = jax.device_get(make_inputs("t5", (2, 8, 1, 4), 8, "float32"))

    @jax.shard_map(mesh=jax.make_mesh((2,), ("a",), (AUTO,)), in_specs=(P(), P("a")), out_specs=P("a"))
    def attend(variables, x):
        return rp.RelativeAttention(rp.T5(), backend=backend).apply(variables, x, x, x)

    assert "psum" in str(jax.make_jaxpr(jax.grad(lambda variables: attend(variables, x).sum()))(variables))


def test_a_scheme_with_no_terms_lowers_to_splash():
    assert "splash_mha" in lowered_for_tpu("rope", "tpu", queries=1024).mlir_module()


def test_the_benchmarks_tpu_baseline_lowers(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "tpu_custom_call" in lowered_for_tpu("t5", baselines.vendor, 256, 256).mlir_module()


@pytest.mark.parametrize("options", [{}, {"window": 50}, {"causal": False}, {"causal": False, "window": 1}])
@pytest.mark.parametrize("vendor", ["splash", "cudnn"])
def test_the_vendors_kernels_are_asked_for_the_right_attention(vendor, options):
    inputs = make_inputs("rope", (1, 128, 1, 64), 256 if vendor == "splash" else 128, "float32")
    found = run("rope", dispatch.Unnamed(STAND_INS[vendor]), inputs, **options)
    assert_close(found, run("rope", "reference", inputs, **options))


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (128, {}),
        (256, {}),
        (256, {"window": 50}),
        (256, {"window": 1}),
        (256, {"causal": False}),
        (256, {"causal": False, "window": 20}),
    ],
)
def test_splash_takes_documents_and_padding_as_segment_ids(keys, options):
    rng = np.random.default_rng(keys)
    masks = {"document_ids": np.cumsum(rng.random((2, keys)) < 0.04, 1) % 2, "key_mask": rng.random((2, keys)) < 0.7}
    masks["document_ids"][0, -128:] += 2  # One row opens a document at its first query.
    masks["key_mask"][1, -9:] = False
    masks["document_ids"][1, -5:] = 7  # These queries see nothing.
    inputs = make_inputs("rope", (2, 128, 1, 64), keys, "float32")
    found, expected = (
        jax.jit(with_gradients(rp.RelativeAttention(rp.RoPE(), backend=backend, **options), **masks))(*inputs)
        for backend in (dispatch.Unnamed(functools.partial(splash.attend, interpret=True)), "reference")
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("options", "on_a_tpu"),
    [
        ({}, "splash"),
        ({"causal": False, "window": 20}, "splash"),
        ({"query_offset": 70, "window": 90}, "splash"),
        ({"query_offset": 70, "causal": False, "window": 20}, "pallas"),
        ({"causal": False, "query_document_ids": np.arange(128)[None] // 30}, "pallas"),
    ],
)
def test_each_kind_of_call_reaches_a_kernel_that_computes_it(monkeypatch, options, on_a_tpu):
    """The values are narrow, and the keys have documents."""
    g, q, k, v = (x.astype(jnp.bfloat16) for x in normal(0, *[(1, n, 1, d) for n, d in SHAPES]))
    ids = np.arange(256)[None] // 100

    def gradients(backend):
        jax.clear_caches()
        attend = functools.partial(rp.attend, document_ids=ids, backend=backend, **options)
        return jax.jit(functools.partial(cases.with_gradients, attend, g))

    lowered = jax.export.export(gradients("tpu"), platforms=["tpu"])(q, k, v).mlir_module()
    assert ("splash_mha" in lowered, "attention_backward" in lowered) == (on_a_tpu == "splash", on_a_tpu == "pallas")

    expected, pallas = gradients("reference")(q, k, v), functools.partial(KERNELS["pallas"].load(), interpret=True)
    stand_ins = STAND_INS | {"pallas": pallas, "triton": interpreters.gpu.attend}
    monkeypatch.setattr(Kernel, "load", lambda kernel, *__: stand_ins[kernel.name])
    for backend in ("tpu", "gpu"):
        assert selftest.relative_error(gradients(backend)(q, k, v), expected) < 0.02
    jax.clear_caches()


def plain_call(keys=128, head_dim=64, value_dim=64, causal=True, **masks):
    q, k, v = (jnp.zeros((1, n, 1, d), jnp.bfloat16) for n, d in [(128, head_dim), (keys, head_dim), (keys, value_dim)])
    return Operands(q, k, v, rp.OffsetTerms(), make_mask(1, 128, keys, causal=causal, **masks), None, 1.0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cudnn", {"head_dim": 128}),
        ("cudnn", {"causal": False}),
        ("splash", {"head_dim": 128, "keys": 256}),
        ("splash", {"causal": False, "window": 30}),
        ("splash", {"causal": False, "window": 30, "keys": 256, "key_mask": np.ones((1, 256), bool)}),
    ],
)
def test_a_vendors_kernel_takes_and_passes_the_case_for_its_call(name, options):
    def taken(operands):
        assert KERNELS[name].takes(operands)
        return STAND_INS[name](operands)

    assert KERNELS[name].takes(call := plain_call(**options))
    assert selftest.check(taken, selftest.case_for(KERNELS[name], call)).fault is None


@pytest.mark.parametrize("name", STAND_INS)
def test_the_case_for_a_vendors_window_shows_one_key_too_many(name):
    def too_wide(operands):
        wider = make_mask(2, operands.query_length, operands.key_length, causal=True, window=10)
        return STAND_INS[name](dataclasses.replace(operands, mask=wider))

    assert "differs" in selftest.check(too_wide, selftest.case_for(KERNELS[name], plain_call(window=50))).fault


@pytest.mark.parametrize(
    ("name", "dtype", "causal"),
    [("pallas", "bfloat16", False), ("triton", "bfloat16", True), ("triton", "float16", True)],
)
def test_our_kernels_pass_their_self_test_in_16_bits(name, dtype, causal):
    case = selftest.Case(dtype, 64, 32, ("bias", "keys", "values"), True, True, causal, queries=100, keys=400)
    attend = interpreters.gpu.attend if name == "triton" else functools.partial(KERNELS[name].load(), interpret=True)
    assert selftest.check(attend, case).error < case.tolerance / 2


def test_the_vendors_kernels_get_nothing_that_they_would_ignore():
    def taken_by(call):
        return [name for name in ("cudnn", "splash") if KERNELS[name].takes(call)]

    plain, ones = plain_call(), np.ones((1, 128), np.int32)
    assert taken_by(plain) == ["cudnn", "splash"]
    for options in ({"keys": 256}, {"key_mask": ones > 0}, {"document_ids": ones}, {"causal": False, "window": 9}):
        assert taken_by(plain_call(**options)) == ["splash"]
    with jax.default_matmul_precision("highest"):
        assert taken_by(plain) == ["cudnn"]
    for change in (
        {"terms": rp.OffsetTerms(bias=jnp.zeros((1, 2)))},
        {"mask": plain.mask.for_queries(ones, ones)},
        {"mask": plain.mask.narrowed(jnp.int32(9))},
        {"positions": Positions(ones, ones)},
    ):
        assert taken_by(dataclasses.replace(plain, **change)) == []


@pytest.mark.parametrize(
    ("backend", "head_dim", "dtype", "message"),
    [
        ("tpu", 8, "float16", "tpu backend takes float32 or bfloat16, .* given float16"),
        (
            "gpu",
            512,
            "float32",
            "gpu backend takes .* a head size of at most 256.* given float32 at a head size of 512",
        ),
    ],
)
def test_what_a_kernel_cannot_do_is_refused_by_name(backend, head_dim, dtype, message):
    interpreters.prepare_triton()
    with pytest.raises(rp.RelposError, match=message):
        run("t5", backend, make_inputs("t5", (1, 8, 1, head_dim), 8, dtype))


def test_a_kernel_asked_for_by_name_never_falls_back():
    with pytest.raises(ValueError, match="interpret"):
        run("t5", "tpu", make_inputs("t5", (1, 8, 1, 8), 8, "float32"))
    with pytest.raises(rp.RelposError, match="devices are of the kind 'cpu'"):
        dispatch.check_platform("gpu", jax.default_backend())


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 1, 4, 1), (1, 2, 2, 2)])
def test_a_whole_models_gradient_and_its_decoder_lower_for_a_tpu(monkeypatch, sizes):
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    names, chip = ("data", "fsdp", "context", "tensor"), AbstractDevice("TPU v5 lite", 1, "tpu")
    model, variables = tiny_model(rp.TransformerXL(), d_model=128, memory_length=512, dtype="bfloat16", dropout=0.1)
    tokens = jax.ShapeDtypeStruct((2, 1024), np.int32)

    def train(params, tokens):
        batch = Batch(tokens, tokens, tokens, tokens > 0)
        return loss_and_gradient(model, 512, params, model.init_memory(2), batch, jax.random.key(0))

    def decode(params, tokens):
        return rp.generate(model, {"params": params}, tokens, 4, temperature=1.0, top_p=0.9, key=jax.random.key(0))

    with jax.sharding.use_abstract_mesh(AbstractMesh(sizes, names, (AUTO,) * 4, abstract_device=chip)):
        for function in (train, decode) if sizes == (1, 1, 1, 1) else (train,):
            traced = jax.jit(function).trace(variables["params"], tokens)
            assert dispatch.kernels_in(traced.jaxpr.jaxpr) == ("pallas" if function is train else "in_place and pallas")
            assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    jax.clear_caches()
