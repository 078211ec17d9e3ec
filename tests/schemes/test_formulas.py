import functools
import json
from decimal import ROUND_CEILING, Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.schemes import deberta
from relpos_jax.schemes.alibi import paper_slopes
from relpos_jax.schemes.sinusoids import frequencies, sin_cos, sin_cos_at
from relpos_jax.schemes.t5 import buckets
from tests.attention.cases import with_gradients
from tests.helpers import (
    SCHEMES,
    apply,
    assert_close,
    load_vectors,
    normal,
    random_tokens,
    random_variables,
    tiny_model,
)


def test_t5_buckets_match_the_recorded_ones():
    z, _ = load_vectors("t5_buckets")
    found = np.array([buckets(z["offsets"], *map(int, setting)) for setting in z["settings"]])
    np.testing.assert_array_equal(found, z["buckets_exact"])
    assert (found != z["buckets"]).sum() == 1  # Where the source's float32 logarithm rounds down.


def test_t5_buckets_on_their_boundaries():
    assert buckets(-np.array([76, 112, 1000]), 32, 128, False).tolist() == [27, 30, 31]
    assert buckets(-np.array([9]), 6, 81, False).tolist() == [4]


@given(count=st.integers(2, 64), extra=st.integers(1, 3000))
def test_t5_buckets_never_fall_with_distance_and_end_at_the_last(count, extra):
    found = buckets(-np.arange(count // 2 + extra + 1), count, count // 2 + extra, False)
    assert (np.diff(found) >= 0).all() and (found[0], found[-1]) == (0, count - 1)


def test_alibi_slopes_match_the_recorded_ones():
    for heads, slopes in enumerate(load_vectors("alibi_slopes")[0]["slopes"], 1):
        np.testing.assert_allclose(paper_slopes(heads), slopes[:heads], rtol=1e-5)
    assert paper_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


def test_sinusoids_are_exact_at_far_positions():
    positions, f = range(2**24, 2**24 - 700, -1), frequencies(16)
    assert_close(sin_cos(positions, f), (np.sin(np.outer(positions, f)), np.cos(np.outer(positions, f))), 3e-7)


def test_sinusoids_at_traced_positions_are_exact_up_to_the_largest():
    positions, f = np.random.default_rng(0).integers(0, 2 ** np.arange(1, 32).repeat(20)), frequencies(64)
    angles = np.outer(positions.astype(np.longdouble), f)
    assert_close(jax.jit(lambda p: sin_cos_at(p[:, None], f))(positions), (np.sin(angles), np.cos(angles)), 1e-6)


def test_xl_scores_are_the_papers_four_terms():
    q, k = normal(0, (1, 3, 2, 4), (1, 5, 2, 4))
    layer = rp.RelativeAttention(rp.TransformerXL(), causal=False, scale=1.0)
    variables = random_variables(layer, q, k, k)
    u, v, w_r = (variables["params"][name] for name in ("content_bias", "position_bias", "r_proj"))
    angles = (np.arange(2, 5)[:, None] - np.arange(5))[..., None] * 10000 ** (-np.arange(4) / 4)
    r = np.einsum("tsr,rhd->tshd", np.concatenate([np.sin(angles), np.cos(angles)], -1), w_r)
    a, b = np.einsum("bthd,bshd->bhts", q, k), np.einsum("bthd,tshd->bhts", q, r)
    c, d = np.einsum("hd,bshd->bhs", u, k)[:, :, None].repeat(3, 2), np.einsum("hd,tshd->hts", v, r)[None]
    assert_close(layer.apply(variables, q, k, method="scores"), rp.Scores(jax.nn.softmax(a + b + c + d), a, b, c, d))


def test_shaw_per_head_is_a_shared_table_in_each_head():
    q, k, v = normal(0, *[(1, 9, 2, 4)] * 3)
    per_head, shared = (rp.RelativeAttention(rp.Shaw(3, 1, per_head=each), causal=False) for each in (True, False))
    variables = random_variables(per_head, q, k, v)
    second = shared.apply(jax.tree.map(lambda table: table[1], variables), q, k, v)
    assert_close(per_head.apply(variables, q, k, v)[:, :, 1], second[:, :, 1])


@pytest.mark.parametrize("kind", ["shaw", "xl", "t5", "alibi"])
def test_clamping_gives_far_keys_the_terms_of_the_last_distance(kind):
    q, k = normal(0, (1, 1, 2, 4), (1, 8, 2, 4))
    layers = [rp.RelativeAttention(SCHEMES[kind].clone(clamp_len=n)) for n in (None, 2)]
    free, clamped = (apply(each, random_variables(each, q, k, k), q, k, method="scores") for each in layers)
    expected = (free.position + free.position_bias)[..., [5, 5, 5, 5, 5, 5, 6, 7]]
    assert_close(clamped.position + clamped.position_bias, expected)


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "scheme", [*SCHEMES.values(), rp.RoPE(scaling=YARN), rp.ALiBi(slopes=[1, 0.5]), rp.Learned(), rp.Sinusoidal()]
)
def test_options_are_hashable_and_survive_json(scheme):
    again = rp.make_scheme(**json.loads(json.dumps(scheme.to_plain())))
    assert again == scheme and hash(again) == hash(scheme)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("alibbi", {}, "Did you mean 'alibi'"),
        ("t5", {"num_bucket": 8}, "Did you mean 'num_buckets'"),
        ("t5", {"num_buckets": 8.5}, "num_buckets must be an integer"),
        ("t5", {"max_distance": 4}, "max_distance must be above 16"),
        ("shaw", {"left": -1}, "left must be at least 0"),
        ("shaw", {"per_head": "yes"}, "per_head must be true or false"),
        ("shaw", {"shared": ["key_tables"]}, "Did you mean 'key_table'"),
        ("xl", {"sinusoid_dim": 7}, "sinusoid_dim must be even"),
        ("alibi", {"slopes": [0.5]}, "1 entries, but there are 4 heads"),
        ("alibi", {"slopes": [float("nan")] * 4}, "slopes must be finite"),
        ("rope", {"rotary_dim": 32}, "at most the head size, 16"),
        ("rope", {"scaling": {"type": "yarm", "factor": 2}}, "Did you mean 'yarn'"),
        ("rope", {"scaling": {"type": "yarn", "factor": 2}}, "original_max_position_embeddings"),
        ("rope", {"clamp_len": 8}, "RoPE has none"),
    ],
)
def test_a_wrong_option_is_refused_by_name(kind, options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.ModelConfig(scheme=rp.make_scheme(kind, **options))


def test_xpos_in_float16_takes_more_queries_than_would_overflow():
    q, k, v = normal(0, *[(1, 200, 2, 4)] * 3)
    layer = rp.RelativeAttention(rp.XPos(decay_length=4), dropout=0.3)

    def run(dtype):
        heads = [x.astype(dtype) for x in (q, k, v)]
        dropped = layer.apply({}, *heads, deterministic=False, rngs={"dropout": jax.random.key(0)})
        return dropped, layer.apply({}, *heads[:2], method="scores").weights

    assert_close(*(jax.jit(run, static_argnums=0)(dtype) for dtype in ("float16", "float32")), 1e-2)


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


X = np.zeros((1, 4, 2, 4), np.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *(
            (functools.partial(rp.RelativeAttention, SCHEMES[kind], causal=False), f"'{kind}'.* needs causal=True")
            for kind in ("fire", "xpos", "fox", "cope", "rerope")
        ),
        (lambda: rp.ModelConfig(scheme="randomized", memory_length=4), "'randomized'.* memory_length must be 0"),
        (lambda: rp.RelativeAttention(rp.RandomizedPositions()).apply({}, X[:, 1:], X, X), "cannot have memory"),
        (lambda: rp.RelativeAttention(rp.RandomizedPositions(max_length=3)).apply({}, X, X, X), "short of 4 tokens"),
        (lambda: rp.ModelConfig(scheme="cope", backend="gpu"), "'cope'.* the kernel 'gpu' cannot"),
        (lambda: rp.ModelConfig(scheme="fox", window=8, sinks=2), "'fox'.* does not support attention sinks"),
        (lambda: rp.RelativeAttention(SCHEMES["fox"]).init(jax.random.key(0), X, X, X), "Pass it as inputs="),
        (lambda: rp.DeBERTa(max_distance=8, num_buckets=14), "num_buckets must be from 4"),
    ],
)
def test_what_a_scheme_cannot_do_is_refused_by_name(make, message):
    with pytest.raises(rp.RelposError, match=message):
        make()
