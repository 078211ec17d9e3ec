"""The schemes of `OTHERS`, wherever a scheme can go. tests/attention has their recordings."""

import dataclasses
import functools
from decimal import ROUND_CEILING, Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_expit, softmax

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.cpu import backend as cpu
from relpos_jax.bench import attention
from relpos_jax.schemes import deberta
from tests.attention.cases import with_gradients
from tests.helpers import OTHERS, assert_close, normal, random_tokens, random_variables, tiny_model

every_scheme = pytest.mark.parametrize("kind", OTHERS)
apply = jax.jit(rp.Transformer.apply, static_argnums=0)
scan = jax.jit(rp.scan_segments, static_argnums=(0, 4))


@every_scheme
def test_at_its_defaults_it_passes_the_check(kind):
    assert rp.check_scheme(rp.make_scheme(kind), num_heads=2, head_dim=4, length=8) is None


@every_scheme
def test_memory_and_cache_give_one_pass_over_each_document(kind):
    model, variables = tiny_model(OTHERS[kind], window=7, memory_length=8, num_kv_heads=1)
    tokens, place = random_tokens(1, 24), np.arange(24)[None]
    alone = np.hstack([apply(model, variables, part)[0] for part in (tokens[:, 2:13], tokens[:, 13:])])
    for state, length in ((model.init_memory(1), 6), (model.init_cache(1), 1)):
        logits, _ = scan(model, variables, tokens, state, length, place // 13, token_mask=place >= 2)
        assert_close(logits[:, 2:], alone)


@every_scheme
def test_generation_gives_the_logits_of_one_pass(kind):
    (model, variables), prompt = tiny_model(OTHERS[kind], num_layers=1), random_tokens(2, 3)
    sample = rp.generate(model, variables, prompt, 9, temperature=2.0, key=jax.random.key(0))
    assert_close(sample.logits, apply(model, variables, np.hstack([prompt, sample.tokens[:, :-1]]))[0][:, 2:])


class UsesEveryHook(rp.Shaw):
    def read_inputs(self, x, context):
        return jnp.tanh(x[..., :2])

    def bias_keys(self, context):
        return rp.KeyBias.between(-abs(context.features).repeat(context.num_heads // 2, axis=2))

    def rewrite_scores(self, strip, context):
        by_key = context.features.sum(2)[:, None, None] * jnp.cos(strip.offsets)
        return strip.scores + by_key + jnp.where(strip.seen[:, None], strip.scores, 0).sum(1, keepdims=True) / 4


class AlsoFar(UsesEveryHook):
    def transform_far(self, q, k, context):
        return rp.FarPairs(q[..., ::-1], 2 * k, distance=6)


@pytest.mark.parametrize(
    ("scheme", "queries", "options"),
    [
        (UsesEveryHook(left=5, right=3), 37, {}),
        (UsesEveryHook(left=5, right=3), 37, {"causal": False}),
        (UsesEveryHook(left=5, right=3), 23, {"window": 6}),
        (AlsoFar(left=9), 37, {"window": 20}),
        (OTHERS["deberta"], 35, {"causal": False}),
        (OTHERS["rerope"], 39, {"window": 20}),
    ],
)
def test_strips_give_the_dense_result_under_every_mask_and_dropout(scheme, queries, options, monkeypatch):
    g, q, k, v, x = normal(0, *[(2, queries, 2, 4)] * 2, *[(2, 39, 2, 4)] * 2, (2, 39, 3))
    j, layer = np.arange(78).reshape(2, 39), rp.RelativeAttention(scheme, dropout=0.2, **options)

    def run(backend):
        def attend(variables, q, k, v, x):
            given = {"inputs": x, "deterministic": False, "rngs": {"dropout": jax.random.key(0)}}
            return layer.clone(backend=backend).apply(variables, q, k, v, j % 5 > 0, j // 60, **given)

        return with_gradients(attend, g, random_variables(layer, q, k, v, inputs=x), q, k, v, x)

    in_fours = dispatch.Unnamed(functools.partial(blockwise.attend, tiling=Tiling(4, 4, 1)))
    monkeypatch.setattr(cpu, "whole_rows_at_once", lambda _: 4)
    expected = run("reference")
    assert_close(run(in_fours), expected)
    assert_close(run(dispatch.Unnamed(cpu.attend)), expected)


def test_a_hybrid_of_them_scans_and_remembers_features_of_any_width():
    layers = [{"scheme": OTHERS["fox"]}, {"scheme": OTHERS["cope"]}, {"scheme": UsesEveryHook()}]
    model, variables = tiny_model(rp.RoPE(), num_heads=4, num_layers=6, layers=layers, memory_length=7)
    scanned, tokens = (
        rp.Transformer(dataclasses.replace(model.config, scan_layers=True, remat=True)),
        random_tokens(1, 8),
    )
    assert_close(scan(scanned, variables, tokens, model.init_cache(1), 2)[0], apply(model, variables, tokens)[0])
    with pytest.raises(rp.RelposError, match="Cache is of a model with another scheme"):
        model.apply(variables, tokens, tiny_model(rp.RoPE())[0].init_cache(1))


@pytest.mark.parametrize("backend", ["cpu", "blockwise"])
@pytest.mark.parametrize(("queries", "window"), [(3, None), (100_000, 100)])
class TestAtAHundredThousandKeys:
    rows = (0, 5, 20_000, 36_500, 50_000, 99_999)

    @pytest.fixture
    def check(self, backend, queries, window):
        def check(scheme, params, added):
            layer = rp.RelativeAttention(scheme, window=window, backend=backend)
            q, k, v, x = normal(0, *[(1, 100_000, 1, 4)] * 3, (1, 100_000, 1))
            out, gradients = with_gradients(
                lambda params, q, k: layer.apply({"params": params}, q, k, v, inputs=x),
                q[:, -queries:],
                *(params, q[:, -queries:], k),
            )
            assert all(np.isfinite(each).all() for each in jax.tree.leaves((out, gradients)))
            for i in (i for i in self.rows if i >= 100_000 - queries):
                j = np.arange(max(i + 1 - (window or i + 1), 0), i + 1)
                scores = added(np.float64(q[0, i, 0]), np.float64(k[0, j, 0]), np.float64(x[0, j, 0]), i - j)
                assert_close(out[0, i - 100_000, 0], softmax(scores) @ v[0, j, 0], 1e-5)

        return check

    def test_xpos_is_right(self, check):
        def scores(q, k, x, d):
            turned = q.view(complex) * k.view(complex).conj() * np.exp(1j * np.outer(d, [1, 0.01]))
            return (turned.real * (np.array([0.4, 0.9]) / 1.4) ** (d[:, None] / 512)).sum(1) / 2

        check(rp.XPos(), {}, scores)

    def test_the_forgetting_transformer_is_right(self, check):
        def scores(q, k, x, d):
            gates = log_expit(x)
            return k @ q / 2 + gates[::-1].cumsum()[::-1] - gates

        check(rp.ForgettingTransformer(), {"gate_proj": np.ones((1, 1), np.float32), "gate_bias": jnp.zeros(1)}, scores)


def test_xpos_in_float16_takes_more_queries_than_would_overflow():
    q, k, v = normal(0, *[(1, 200, 2, 4)] * 3)
    layer = rp.RelativeAttention(rp.XPos(decay_length=4), dropout=0.3)

    def run(dtype):
        heads = [x.astype(dtype) for x in (q, k, v)]
        dropped = layer.apply({}, *heads, deterministic=False, rngs={"dropout": jax.random.key(0)})
        return dropped, layer.apply({}, *heads[:2], method="scores").weights

    assert_close(*(jax.jit(run, static_argnums=0)(dtype) for dtype in ("float16", "float32")), 1e-2)


@pytest.mark.parametrize("backend", ["cpu", "blockwise"])
@pytest.mark.parametrize("gate_bias", [0, 5])
def test_the_gates_gradient_in_bfloat16_is_within_two_percent_at_2048(backend, gate_bias):
    g, q, k, v, x, gate_proj = normal(0, *[(1, 2048, 2, 32)] * 4, (1, 2048, 16), (16, 2))
    layer = rp.RelativeAttention(rp.ForgettingTransformer(), backend=backend)

    def gradient(dtype):
        def attend(params, x):
            return layer.apply({"params": params}, *(y.astype(dtype) for y in (q, k, v)), inputs=x.astype(dtype))

        return with_gradients(attend, g, {"gate_proj": gate_proj / 4, "gate_bias": jnp.full(2, 1.0 * gate_bias)}, x)[1]

    for found, expected in zip(*(jax.tree.leaves(gradient(dtype)) for dtype in ("bfloat16", "float32")), strict=True):
        assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_padding_may_hold_any_inputs():
    q, k, v, x = normal(0, *[(1, 6, 2, 4)] * 3, (1, 6, 3))
    layer, real = rp.RelativeAttention(rp.ForgettingTransformer()), np.arange(6)[None] < 4
    variables = random_variables(layer, q, k, v, inputs=x)
    found = layer.apply(variables, q, k, v, real, inputs=np.where(real[..., None], x, np.nan))
    assert_close(found[:, :4], layer.apply(variables, q[:, :4], k[:, :4], v[:, :4], inputs=x[:, :4]))


@pytest.mark.parametrize("kind", [*OTHERS, "randomized"])
def test_temporary_memory_is_linear_in_the_length(kind):
    def temporary(length):
        scheme = rp.make_scheme(kind, **({"max_length": length} if kind == "randomized" else {}))
        run = jax.jit(attention.with_gradients(rp.RelativeAttention(scheme, backend="blockwise")))
        g, variables, *heads = attention.make_inputs(kind, (1, 4, 2, 16), 4, "float32")
        g, *heads = [jax.ShapeDtypeStruct((1, length, 2, 16), "float32")] * 4
        return run.lower(g, variables, *heads).compile().memory_analysis().temp_size_in_bytes

    assert temporary(20_480) <= 12 * temporary(2048)


@pytest.mark.parametrize(("num_buckets", "max_distance"), [(256, 512), (12, 32), (4, 4), (9, 65), (8, 33)])
def test_debertas_buckets_are_the_formula_in_exact_arithmetic(num_buckets, max_distance):
    e = num_buckets // 2

    def bucket(d):
        steps = (e - 1) * (Decimal(d) / e).ln() / (Decimal(max_distance - 1) / e).ln()
        return e + int(round(steps, 20).to_integral_value(ROUND_CEILING))

    d = np.arange(4 * max_distance)
    expected = np.minimum([bucket(int(n)) if n > e else n for n in d], num_buckets)
    assert (np.minimum(deberta.buckets(d, num_buckets, max_distance), num_buckets) == expected).all()
    assert (np.maximum(deberta.buckets(-d, num_buckets, max_distance), -num_buckets) == -expected).all()


def test_a_kerple_parameter_past_its_limit_counts_as_the_limit_and_can_come_back():
    (q,), layer = normal(0, (1, 5, 1, 4)), rp.RelativeAttention(rp.KERPLE(kernel="power"))

    def run(amplitude, exponent):
        params = {"amplitude": jnp.array([amplitude]), "exponent": jnp.array([exponent])}
        return with_gradients(lambda params: layer.apply({"params": params}, q, q, q), q, params)

    assert_close(run(-1.0, 3.0), run(0.01, 2.0), 0)


def test_rerope_is_rope_within_its_distance_and_flat_beyond():
    options = {"base": 50.0, "rotary_dim": 4, "interleaved": True}
    options["scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 8}
    q, k = (np.tile(x, (1, 12, 1, 1)) for x in normal(0, *[(1, 1, 1, 6)] * 2))

    def last_row(scheme):
        return sum(rp.RelativeAttention(scheme).apply({}, q, k, method="scores")[1:])[0, 0, -1, ::-1]

    by_distance = last_row(rp.RoPE(**options))
    assert_close(last_row(rp.ReRoPE(max_distance=5, **options)), by_distance[np.minimum(np.arange(12), 5)])


def test_randomized_positions_rise_and_spread_over_their_whole_range():
    # With one slow pair and q = k, a score is the cosine of the distance.
    scheme = rp.RandomizedPositions(max_length=100, scaling={"type": "linear", "factor": 40})
    q, v = np.tile(np.float32([1, 0]), (1, 2, 1, 1)), np.eye(2, dtype=np.float32)[None, :, None]
    layer = rp.RelativeAttention(scheme, scale=1, backend="reference")

    def distance(key):
        weights = layer.apply({}, q, q, v, deterministic=False, rngs={"dropout": key})[0, 1, 0]
        return 40 * jnp.arccos(1 + jnp.log(weights[0] / weights[1]))

    distances = jax.vmap(distance)(jax.random.split(jax.random.key(0), 2000))
    assert_close(distances, distances.round(), 0.01)
    assert distances.round().min() == 1 and distances.mean() == pytest.approx(101 / 3, rel=0.05)


def test_randomized_positions_that_fill_their_range_are_rope_and_generate_by_recomputing():
    (model, variables), tokens = tiny_model(rp.RandomizedPositions(max_length=7)), random_tokens(1, 3)
    sample = rp.generate(model, variables, tokens, 5)
    assert_close(sample.logits, rp.generate(tiny_model(rp.RoPE())[0], variables, tokens, 5).logits)
    assert rp.check_scheme(rp.RandomizedPositions(), length=8) is None


X = np.zeros((1, 4, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *(
            (functools.partial(rp.RelativeAttention, OTHERS[kind], causal=False), f"'{kind}'.* needs causal=True")
            for kind in ("fire", "xpos", "fox", "cope", "rerope")
        ),
        (lambda: rp.ModelConfig(scheme="randomized", memory_length=4), "'randomized'.* memory_length must be 0"),
        (lambda: rp.RelativeAttention(rp.RandomizedPositions()).apply({}, X[:, 1:], X, X), "cannot have memory"),
        (lambda: rp.RelativeAttention(rp.RandomizedPositions(max_length=3)).apply({}, X, X, X), "short of 4 tokens"),
        (lambda: rp.ModelConfig(scheme="cope", backend="gpu"), "'cope'.* the kernel 'gpu' cannot"),
        (lambda: rp.ModelConfig(scheme="fox", window=8, sinks=2), "'fox'.* does not support attention sinks"),
        (lambda: rp.RelativeAttention(OTHERS["fox"]).init(jax.random.key(0), X, X, X), "Pass it as inputs="),
        (lambda: rp.DeBERTa(max_distance=8, num_buckets=14), "num_buckets must be from 4"),
    ],
)
def test_what_a_scheme_cannot_do_is_refused_by_name(make, message):
    with pytest.raises(rp.RelposError, match=message):
        make()
