"""Attention over a sequence that is split, against one device. tests/training/test_context.py runs it on 8 too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from relpos_jax.attention import selftest
from relpos_jax.attention.dispatch import kernels_in
from relpos_jax.attention.kernels import Kernel
from relpos_jax.bench.attention import make_inputs
from relpos_jax.bench.attention import with_gradients as of_a_layer
from tests.attention import interpreters
from tests.helpers import SCHEMES, assert_close, normal, only_quick, random_tokens, random_variables, tiny_model

DEVICES = jax.device_count()


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def with_gradients(function):
    """The loss weighs each entry differently, so that no two can change places unseen."""

    def loss(*inputs):
        out = function(*inputs)
        return (out * np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape)).sum(), out

    return jax.jit(lambda *x: jax.grad(loss, tuple(range(len(x))), has_aux=True)(*x))


def assert_alike(found, expected):
    scale = max(float(abs(np.asarray(x)).max(initial=0)) for x in jax.tree.leaves(expected))
    assert_close(jax.device_get(found), jax.device_get(expected), 1e-5 * max(scale, 1))


@pytest.mark.parametrize("backend", only_quick(["cpu"], ["cpu", "blockwise", "reference"]))
@settings(max_examples=12)
@given(st.data())
def test_any_call_gives_the_outputs_and_gradients_of_one_device(backend, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    groups, causal, queries, rng = draw(1, 2), bool(draw(0, 1)), draw(DEVICES, 50), np.random.default_rng(draw(0, 99))
    heads, keys, rows = groups * draw(1, 3), queries + draw(0, 1) * draw(0, 30), draw(1, 40)
    q, k, v = normal(0, (2, queries, heads, 4), (2, keys, groups, 4), (2, keys, groups, 3))
    shapes = {"bias": (heads, rows), "keys": (1, rows, 4), "values": (heads, rows, 3), "queries": (heads, rows, 4)}
    tables = {name: normal(1, shape)[0] for name, shape in shapes.items() if draw(0, 1)}
    terms = rp.OffsetTerms(**tables, first_offset=-draw(0, 45))
    masks = {"key_mask": rng.random((2, keys)) < 0.8, "document_ids": np.cumsum(rng.random((2, keys)) < 0.05, 1)}
    options = {"causal": causal, "window": draw(0, 1) * draw(1, 30) or None} | (masks if draw(0, 1) else {})

    expected = with_gradients(functools.partial(rp.attend, **options, backend="reference"))(q, k, v, terms)
    with jax.set_mesh(mesh_of(context=DEVICES)):
        found = with_gradients(functools.partial(rp.attend, **options, backend=backend))(q, k, v, terms)
    assert_alike(found, expected)


def test_each_hop_skips_far_keys_by_its_own_bound():
    q, k, v = normal(0, *[(1, 600 * DEVICES, 1, 4)] * 3)
    attend = with_gradients(functools.partial(rp.RelativeAttention(rp.ALiBi(slopes=(0.1,))).apply, {}))
    expected = attend(q, k, v)
    with jax.set_mesh(mesh_of(context=DEVICES)):
        assert_alike(attend(q, k, v), expected)


def on_a_mesh(kind, name):
    def run(function, variables, *arrays):
        with jax.set_mesh(mesh_of(kind, rows=2, **{name: DEVICES // 2})):
            return with_gradients(function)(variables, *jax.device_put(arrays, P("rows", name)))

    return run


def with_no_mesh_set(function, variables, *arrays):
    mesh = mesh_of(AxisType.Explicit, x=DEVICES)
    variables = jax.device_put(variables, NamedSharding(mesh, P()))
    return with_gradients(function)(variables, *jax.device_put(arrays, NamedSharding(mesh, P(None, "x"))))


def in_a_map(kind, spec, check_vma=True):
    def run(function, variables, *arrays):
        mapped = jax.shard_map(
            function, in_specs=(P(), *[spec] * len(arrays)), out_specs=spec, axis_names={*spec}, check_vma=check_vma
        )
        return on_a_mesh(kind, "context")(mapped, variables, *arrays)

    return run


WAYS = {
    "auto": on_a_mesh(AxisType.Auto, "seq"),
    "auto, of any name": on_a_mesh(AxisType.Auto, "x"),
    "explicit": on_a_mesh(AxisType.Explicit, "x"),
    "explicit, with no mesh set": with_no_mesh_set,
    "auto, in a map": in_a_map(AxisType.Auto, P("rows")),
    "explicit, in a map": in_a_map(AxisType.Explicit, P("rows")),
    "explicit, in a map with no check": in_a_map(AxisType.Explicit, P("rows"), check_vma=False),
    "by hand": in_a_map(AxisType.Auto, P("rows", "context")),
    "by hand, with no check": in_a_map(AxisType.Auto, P("rows", "context"), check_vma=False),
}
CALLS = [("cpu", "xl"), ("blockwise", "rope"), ("reference", "shaw"), ("auto", "fox"), ("auto", "cope")]
LAYERS = [f"{backend} {kind} {way}" for backend, kind in CALLS for way in WAYS]


@pytest.mark.parametrize("trial", only_quick(["cpu xl explicit", "auto fox by hand", "auto cope auto"], LAYERS))
def test_the_layer_takes_a_callers_split(trial):
    backend, kind, way = trial.split(maxsplit=2)
    layer = rp.RelativeAttention(SCHEMES[kind], backend=backend, window=100)
    x, marks = normal(0, (2, 136, 3, 4), (2, 136))

    def attend(variables, x, marks):
        return layer.apply(variables, x, x, x, marks > -1, (marks > 2).astype(np.int32), inputs=x.sum(2))

    variables = random_variables(layer, x, x, x, inputs=x.sum(2))
    assert_alike(WAYS[way](attend, variables, x, marks), with_gradients(attend)(variables, x, marks))


@pytest.mark.parametrize("way", only_quick(["explicit"], WAYS))
def test_the_function_takes_a_callers_split(way):
    def attend(terms, q, k):
        return rp.attend(q, k, k, terms, query_offset=5)

    bias, *arrays = normal(0, (1, 9), (2, 16, 1, 4), (2, 32, 1, 4))
    terms = rp.OffsetTerms(bias, first_offset=-8)
    assert_alike(WAYS[way](attend, terms, *arrays), with_gradients(attend)(terms, *arrays))


def test_under_explicit_axes_queries_on_the_host_may_meet_keys_that_are_split():
    q, k = normal(0, (1, 16, 1, 4), (1, 24, 1, 4))
    expected = rp.attend(q, k, k)
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=DEVICES)):
        assert_alike(rp.attend(q, *jax.device_put((k, k), P(None, "x"))), expected)


def test_in_a_map_that_checks_keys_that_every_device_has_whole_are_not_repeated():
    q, k = normal(0, (1, 16, 1, 4), (1, 24, 1, 4))
    by_token = P(None, "context")
    mapped = jax.shard_map(rp.attend, mesh=mesh_of(context=DEVICES), in_specs=(by_token, P(), P()), out_specs=by_token)
    assert_alike(with_gradients(mapped)(q, k, k), with_gradients(rp.attend)(q, k, k))


@pytest.mark.parametrize("scans", only_quick([False], [False, True]))
@pytest.mark.parametrize("way", only_quick(["explicit", "auto, in a map", "by hand"], WAYS))
def test_a_transformer_takes_a_callers_split_or_says_how_to_give_it(way, scans):
    model, variables = tiny_model(rp.TransformerXL(), num_layers=1, memory_length=6)

    def logits(variables, tokens):
        tokens = tokens.astype(np.int32)
        return (rp.scan_segments(model, variables, tokens, None, 9) if scans else model.apply(variables, tokens))[0]

    tokens = np.float32(random_tokens(2, 24))
    if way.startswith("by hand"):
        with pytest.raises(rp.RelposError, match="splits its own sequence"):
            WAYS[way](logits, variables, tokens)
    else:
        assert_alike(WAYS[way](logits, variables, tokens), with_gradients(logits)(variables, tokens))


def test_under_explicit_axes_a_layer_starts_and_drops_as_on_one_device_and_keeps_the_split():
    layer, (x,) = rp.RelativeAttention(rp.Shaw(), dropout=0.3), normal(0, (1, 32, 1, 4))

    @jax.jit
    def run(x, key):
        variables = layer.init(key, x, x, x)
        return layer.apply(variables, x, x, x, deterministic=False, rngs={"dropout": key}), variables

    expected = run(x, jax.random.key(0))
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=DEVICES)):
        found = run(jax.device_put(x, P(None, "x")), jax.random.key(0))
    assert_alike(found, expected)
    assert found[0].sharding.spec == P(None, "x", None, None)


@pytest.mark.kernels
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_the_accelerators_kernels_take_the_hops_of_a_ring_with_dropout(platform, monkeypatch):
    interpreters.prepare_triton()
    options = {"pallas": {"tile": 8, "interpret": True}, "triton": interpreters.TRITON | {"tile": 16}}
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    monkeypatch.setattr(
        Kernel, "load", lambda x, name, load=Kernel.load: functools.partial(load(x, name), **options[x.name])
    )
    (x,) = normal(0, (1, 40, 1, 16))
    variables = random_variables(rp.RelativeAttention(SCHEMES["shaw"], backend="reference"), x, x, x)

    def gradients(backend):
        layer = rp.RelativeAttention(SCHEMES["shaw"], backend=backend, dropout=0.2)
        apply = functools.partial(layer.apply, deterministic=False, rngs={"dropout": jax.random.key(0)})
        return with_gradients(lambda variables, x: apply(variables, x, x, x))(variables, x)

    expected = gradients("reference")
    with jax.set_mesh(jax.make_mesh((2,), ("context",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])):
        assert_alike(gradients(platform), expected)
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kind", "heads", "kernel"),
    [("rope", 8, "splash"), ("rope", 2, "pallas"), ("xl", 8, "pallas"), ("shaw", 1, "pallas")],
)
def test_the_tpu_kernels_lower_with_the_sequence_split(kind, heads, kernel, monkeypatch):
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    mesh = AbstractMesh((8,), ("context",), (AxisType.Auto,), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    x = jax.ShapeDtypeStruct((1, 8192, heads, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P(None, "context")))
    variables = jax.eval_shape(lambda: make_inputs(kind, (1, 8, heads, 64), 8, "bfloat16")[1])
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(of_a_layer(rp.RelativeAttention(rp.make_scheme(kind)))).trace(x, variables, x, x, x)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    jax.clear_caches()
    assert kernels_in(traced.jaxpr.jaxpr) == kernel and "tpu_custom_call" in program and "all_gather" not in program
