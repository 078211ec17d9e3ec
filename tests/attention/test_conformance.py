"""One suite for every backend: outputs and every gradient, against an oracle and recorded vectors."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.blockwise.backend import _sweep as strips_sweep
from relpos_jax.attention.dropout import make_dropout
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.attention import oracle
from tests.attention.cases import TABLES, Case, with_gradients
from tests.attention.conftest import BACKENDS, quick_on
from tests.helpers import ON_EVERY_KERNEL, SCHEMES, VECTORS, assert_close, load_vectors, normal, random_variables

FILES = sorted(path.stem for path in VECTORS.glob("*.npz") if "q" in np.load(path))
KERNEL_NAMES = ("tpu", "gpu")
IN_SMALL_TILES = ("reference", "cpu", "blockwise-small-tiles")


def test_all_recorded_files_are_found():
    assert len(FILES) == 33


@quick_on("reference", "cpu")
@pytest.mark.parametrize("name", FILES)
def test_recorded_vectors(backend, name, request):
    z, meta = load_vectors(name)
    extra = {"sinusoid_dim": len(z["r_proj"])} if "r_proj" in z else {}
    scheme = rp.make_scheme(meta["scheme"], **meta["options"], **extra)
    layer = rp.RelativeAttention(scheme, meta["causal"], meta["window"], meta["scale"], "reference")
    kernel = request.node.callspec.params["backend"]
    if scheme.kind == "deberta" and kernel in KERNEL_NAMES:
        with pytest.raises(rp.RelposError, match="no table of queries"):
            layer.clone(backend=kernel).init(jax.random.key(0), z["q"], z["k"], z["v"])
        return
    if scheme.overrides("rewrite_scores") and kernel in KERNEL_NAMES:
        with pytest.raises(rp.RelposError, match=f"{scheme.kind}.* which the kernel '{kernel}' cannot"):
            layer.clone(backend=kernel)
        return

    inputs = {key: z[key] for key in ("q", "k", "v", "x") if key in z}
    names = random_variables(layer, z["q"], z["k"], z["v"], inputs=z.get("x")).get("params", {})
    params = {key: z[key] for key in names}
    assert {f"d_{key}" for key in [*params, *inputs, "out"]} == {key for key in z if key[:2] == "d_"}

    def attend(params, x):
        named = {"key_mask": z.get("key_mask"), "positions": z.get("positions"), "inputs": x.get("x")}
        return layer.clone(backend=backend).apply({"params": params}, x["q"], x["k"], x["v"], **named)

    gradients = tuple({key: z[f"d_{key}"] for key in each} for each in (params, inputs))
    assert_close(with_gradients(attend, z["d_out"], params, inputs), (z["out"], gradients))


CASES = {
    "one token": Case(1, 1),
    "decoding": Case(1, 37, masked=True, value_dim=3, packed="ring"),
    "past both ends": Case(35, 41, causal=False, masked=True, table_heads=1),
    "bidirectional documents": Case(21, 29, causal=False, documents=True, offsets=range(-40, 40)),
    "window and documents": Case(27, 50, window=22, documents=True, masked=True),
    "two-sided window": Case(35, 41, causal=False, window=14, documents=True, value_dim=2, packed="row"),
    "any interval": Case(27, 50, causal=False, masked=True, intervals="any", head_dim=20, value_dim=3),
    "documents of their own": Case(21, 29, causal=False, tables=("bias",), intervals="documents"),
    "window of one": Case(17, 17, window=1, tables=("values",)),
    "table in the far past": Case(19, 45, offsets=range(-20, -17), tables=("bias", "keys")),
    "table out of sight": Case(9, 30, offsets=range(4, 7)),
    "a bias for each key": Case(21, 29, causal=False, masked=True, tables=(), key_bias="of"),
    "a summed bias and every table": Case(27, 50, window=30, documents=True, masked=True, key_bias="between"),
    "a summed bias in decoding": Case(1, 37, tables=(), key_bias="between"),
    "far pairs and every table": Case(
        27, 50, window=40, documents=True, masked=True, key_bias="of", far=7, value_dim=3
    ),
    "far pairs in decoding": Case(1, 37, tables=(), far=1),
    "far pairs out of sight": Case(9, 12, tables=(), far=12),
}


@quick_on("reference", "cpu")
@pytest.mark.parametrize("name", CASES)
def test_edge_cases(backend, name):
    assert_close(CASES[name].run(backend), CASES[name].expected())


@quick_on(*IN_SMALL_TILES, among=BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        Case(35, 41, causal=False, masked=True, table_heads=1, tables=TABLES, value_dim=3),
        Case(60, 570, documents=True, offsets=range(-70, 1), tables=("queries",), far=30),
        Case(1, 37, masked=True, offsets=range(-20, 1), tables=("keys", "queries")),
    ],
)
def test_a_table_of_queries(backend, case):
    assert_close(case.run(backend), case.expected())


WITH_POSITIONS = [
    Case(35, 41, False, 30, TABLES, range(-9, 7), masked=True, intervals="any", value_dim=3, positions=True),
    Case(27, 50, tables=("bias", "keys"), documents=True, key_bias="of", far=7, packed="ring", positions=True),
]


@quick_on(*IN_SMALL_TILES, among=BACKENDS)
@pytest.mark.parametrize("case", WITH_POSITIONS)
def test_tables_follow_the_positions_that_are_given(backend, case):
    assert_close(case.run(backend), case.expected())


@pytest.mark.parametrize(
    ("options", "lacked"),
    [({"positions": True}, "the positions"), ({"far": 2}, "far pairs"), ({"key_bias": "of"}, "a bias for each key")],
)
def test_a_users_function_is_refused_what_it_would_ignore(options, lacked):
    with pytest.raises(rp.RelposError, match=f"not given {lacked}"):
        Case(5, 9, **options).run(lambda q, *_: q)


MASKED = Case(19, 33, window=25, masked=True, documents=True)


def masked_oracle(q, k, v, terms, mask, dropout, scale):
    seen = oracle.visible(2, MASKED.queries, MASKED.keys, **MASKED.mask_options())
    return oracle.attend(q, k, v, terms, seen, scale)


@functools.cache
def under_every_mask(kind, backend):
    (g, q, k, v, _), masks = MASKED.inputs(), MASKED.mask_options()
    layer = rp.RelativeAttention(SCHEMES[kind], window=MASKED.window, backend=backend)

    def attend(variables, q, k, v):
        return layer.apply(variables, q, k, v, masks["key_mask"], masks["document_ids"])

    return with_gradients(attend, g, random_variables(layer.clone(backend="reference"), q, k, v), q, k, v)


@pytest.mark.parametrize("kind", ON_EVERY_KERNEL)
def test_every_scheme_under_every_mask(backend, kind):
    assert_close(under_every_mask(kind, backend), under_every_mask(kind, masked_oracle))


def test_keys_that_were_attended_elsewhere_share_the_softmax(backend):
    case = Case(9, 30, offsets=range(-4, 1))
    g, q, k, v, terms = case.inputs()

    def attend(q, k, v, terms):
        whole = Operands(q, k, v, terms, make_mask(2, case.queries, case.keys, causal=True), None, 0.4)
        early = strips_sweep(whole.with_keys_within(range(-99, -20)), None, "cpu")
        return dispatch.attend(dataclasses.replace(whole.with_keys_within(range(-20, 1)), elsewhere=early), backend)

    assert_close(with_gradients(attend, g, q, k, v, terms), case.expected())


def test_cross_attention_takes_more_queries_than_keys_and_grouped_keys(backend):
    g, q, k, v = normal(0, (2, 13, 4, 4), (2, 13, 4, 4), (2, 5, 2, 4), (2, 5, 2, 4))
    real, (table,) = np.arange(5) < np.array([[5], [3]]), normal(1, (6, 4))
    layer = rp.RelativeAttention(rp.Shaw(3, 2, use_value_table=False), causal=False, backend=backend)

    def by_layer(q, k, v, table):
        return layer.apply({"params": {"key_table": table}}, q, k, v, real)

    def by_oracle(q, k, v, table):
        terms, seen = rp.OffsetTerms(keys=table[None], first_offset=-3), np.repeat(real[:, None], 13, axis=1)
        return oracle.attend(q, k.repeat(2, axis=2), v.repeat(2, axis=2), terms, seen, 0.5)

    assert_close(*(with_gradients(each, g, q, k, v, table) for each in (by_layer, by_oracle)))


def under_shaw(backend, case, cut=slice(None), **named):
    """Runs the queries in `cut` through a layer that has the case's tables, which every head shares."""
    g, q, k, v, terms = case.inputs()
    layer = rp.RelativeAttention(rp.Shaw(3, 2), case.causal, case.window, 0.4, backend)

    def attend(q, k, v, terms):
        params = {"key_table": terms.keys[0], "value_table": terms.values[0]}
        traced = {name: x + (0 * q[0, 0, 0, 0]).astype(int) for name, x in named.items() if name != "max_offset"}
        return layer.apply({"params": params}, q[:, cut], k, v, **named | traced)

    return with_gradients(attend, g[:, cut], q, k, v, terms)


SHAW = Case(29, 29, window=12, tables=("keys", "values"), table_heads=1, value_dim=3)


@functools.cache
def rows_of_the_oracle(causal):
    (g, *inputs), seen = SHAW.inputs(), oracle.visible(2, 29, 29, causal, SHAW.window)
    return with_gradients(lambda *inputs: oracle.attend(*inputs, seen, 0.4)[:, 7:16], g[:, 7:16], *inputs)


@pytest.mark.parametrize("causal", [True, False])
def test_queries_at_a_traced_offset_are_those_rows_of_the_whole(backend, causal):
    found = under_shaw(backend, SHAW._replace(causal=causal), slice(7, 16), query_offset=7)
    assert_close(found, rows_of_the_oracle(causal))


@pytest.mark.parametrize("backend", [*BACKENDS.values(), *KERNEL_NAMES], ids=[*BACKENDS, *KERNEL_NAMES])
def test_a_layers_tables_follow_traced_positions_or_are_refused(backend):
    case = SHAW._replace(positions=True)
    run = functools.partial(under_shaw, backend, case, positions=case.given_positions(), max_offset=90)
    if backend in KERNEL_NAMES:
        with pytest.raises(rp.RelposError, match="the positions that were passed"):
            run()
    else:
        assert_close(run(), case.expected())


def test_the_gradient_of_a_summed_bias_survives_bfloat16(backend):
    """Each row of the scores' gradient sums to zero only up to rounding, and a long sum would gather that up."""
    case = Case(64, 64, tables=(), head_dim=16, key_bias="between")
    found, expected = (each[1][4].sum(1) for each in (case.run(backend, jnp.bfloat16), case.expected()))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_bfloat16_stays_within_its_rounding(backend):
    case = CASES["past both ends"]
    actual = case.run(backend, jnp.bfloat16)
    assert actual[0].dtype == jnp.bfloat16
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(case.expected()), strict=True):
        assert np.linalg.norm(np.float32(a) - e) < 0.02 * np.linalg.norm(e)


@pytest.mark.parametrize("bias", [-1e9, 1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("rows", [2, 40])
def test_a_huge_bias_on_every_key_leaves_the_weights_summing_to_one(backend, bias, rows):
    q, k, v = normal(0, *[(1, 16, 2, 4)] * 3)

    def attend(v, table):
        terms = rp.OffsetTerms(bias=table, first_offset=1 - rows)
        return dispatch.attend(Operands(0 * q, k, v, terms, make_mask(1, 16, 16, causal=True), None, 0.5), backend)

    out, (d_v, _) = with_gradients(attend, np.ones_like(v), v, np.full((1, rows), bias, np.float32))
    assert d_v.sum() == pytest.approx(128, abs=1e-3)
    assert_close(out, v.cumsum(1) / np.arange(1, 17)[:, None, None])


def test_a_tables_end_row_gathers_its_gradient_in_float32(backend):
    case = Case(30, 400, offsets=range(-4, 1), head_dim=16, tables=("keys", "values"))
    (_, (*_, found)), (_, (*_, expected)) = case.run(backend, jnp.bfloat16), in_float64(case)
    for a, e in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - e) < 0.012 * np.linalg.norm(e)


@functools.cache
def in_float64(case):
    with jax.enable_x64(True):
        return jax.device_get(case.run("reference", jnp.float64))


@functools.cache
def with_dropout(case, backend):
    return case.run(backend, dropout=make_dropout(jax.random.key(0), 0.3, case.inputs()[1]))


@quick_on(*IN_SMALL_TILES)
def test_every_backend_drops_the_same_weights(backend):
    case = CASES["past both ends"]
    actual = with_dropout(case, backend)
    assert_close(actual, with_dropout(case, "reference"))
    assert abs(actual[0] - case.expected()[0]).max() > 0.1
