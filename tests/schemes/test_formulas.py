import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.schemes.alibi import paper_slopes
from relpos_jax.schemes.sinusoids import frequencies, sin_cos, sin_cos_at
from relpos_jax.schemes.t5 import buckets
from tests.helpers import RELATIVE, assert_close, load_vectors, normal, random_variables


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
    layers = [rp.RelativeAttention(RELATIVE[kind].clone(clamp_len=n)) for n in (None, 2)]
    free, clamped = (each.apply(random_variables(each, q, k, k), q, k, method="scores") for each in layers)
    expected = (free.position + free.position_bias)[..., [5, 5, 5, 5, 5, 5, 6, 7]]
    assert_close(clamped.position + clamped.position_bias, expected)


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "scheme", [*RELATIVE.values(), rp.RoPE(scaling=YARN), rp.ALiBi(slopes=[1, 0.5]), rp.Learned(), rp.Sinusoidal()]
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
