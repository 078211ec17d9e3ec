"""Far keys are skipped only where that changes nothing."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.attention import dispatch, reference
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reach import find_reach
from relpos_jax.attention.selftest import relative_error
from relpos_jax.attention.tpu import backend as pallas
from relpos_jax.schemes.alibi import paper_slopes
from tests.attention import interpreters
from tests.attention.cases import with_gradients
from tests.attention.conftest import by_speed
from tests.helpers import normal

QUERIES, KEYS, SLOPES = 590, 630, np.float32([0.3, 0.001])
BACKENDS = {
    "cpu": "cpu",
    "blockwise": dispatch.Unnamed(functools.partial(blockwise.attend, tiling=Tiling(64, 80, 1))),
    "tpu": dispatch.Unnamed(functools.partial(pallas.attend, tile=64, interpret=True)),
    "gpu": dispatch.Unnamed(functools.partial(interpreters.gpu.attend, tile=128)),
}
every_backend = pytest.mark.parametrize("name", by_speed(["cpu", "blockwise"], BACKENDS))


def call(q, k, v, slopes, kind="bias", causal=True, **masks):
    """The bias falls by `slopes` for each key, through a table, or as the Forgetting Transformer's does."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    mask, terms, key_bias = make_mask(batch, queries, keys, causal=causal, **masks), rp.OffsetTerms(), None
    if kind != "key_bias":
        terms = rp.OffsetTerms(bias=-slopes[:, None] * abs(jnp.arange(-keys, keys)), first_offset=-keys)
    if kind != "bias":
        key_bias = rp.KeyBias.between(jnp.broadcast_to(-slopes, (batch, keys, len(slopes)))).for_the_last(queries)
    return Operands(q, k, v, terms, mask, None, q.shape[3] ** -0.5, key_bias=key_bias)


def inputs(seed=0):
    return normal(seed, *[(1, length, 2, 8) for length in (QUERIES, QUERIES, KEYS, KEYS)])


@functools.cache
def attention(name, kind="bias", causal=True):
    def attend(*arrays):
        return dispatch.attend(call(*arrays, kind, causal), BACKENDS.get(name, name))

    return jax.jit(lambda g, *arrays: with_gradients(attend, g, *arrays, SLOPES))


@every_backend
@pytest.mark.parametrize(("kind", "causal"), [("bias", True), ("bias", False), ("key_bias", True)])
def test_skipping_changes_no_output_and_no_gradient(name, kind, causal):
    found, expected = (attention(each, kind, causal)(*inputs()) for each in (name, "reference"))
    assert relative_error(found, expected) < (2e-6 if kind == "bias" else 1e-4)


@every_backend
def test_far_keys_are_skipped_in_the_steep_head_alone(name):
    """A value's gradient is its weight. The last query still gives the key 270 before it one that float32 holds."""
    g, q, k, v = inputs()
    g[:, :-1], far = 0, KEYS - 270
    found, expected = (np.array(attention(each)(g, q, k, v)[1][2][0, far, :, 0]) for each in (name, "reference"))
    assert expected.all() and found[0] == 0 and found[1] == pytest.approx(expected[1], rel=1e-4)


@every_backend
@pytest.mark.parametrize("what", ["score", "value"])
def test_a_far_key_that_outweighs_its_distance_counts(name, what):
    g, q, k, v = inputs()
    if what == "score":  # It is 400, and its bias is -188.
        q[0, -1, 0], k[0, 3, 0] = 10 * 8**0.5 * np.eye(8)[0], 40 * np.eye(8)[0]
    else:  # Its weight is about 1e-30.
        v[0, KEYS - 230, 0] = 1e31
    found, expected = (attention(each)(g, q, k, v)[0] for each in (name, "reference"))
    plain = attention("reference")(*inputs())[0]
    assert abs(expected - plain)[0, -1, 0].max() > 0.1
    np.testing.assert_allclose(found[0, -1], expected[0, -1], rtol=1e-3, atol=1e-5)
    if what == "score":
        np.testing.assert_allclose(found[0, -1, 0], v[0, 3, 0], atol=1e-3)


@pytest.mark.parametrize("name", by_speed(["cpu"], ["cpu", "tpu", "gpu"]))
def test_a_later_key_that_widens_the_reach_changes_no_bit_of_an_earlier_output(name):
    g, q, k, v = inputs()
    expected = np.array(attention(name)(g, q, k, v)[0])
    k[:, -1] *= 100
    np.testing.assert_array_equal(attention(name)(g, q, k, v)[0][:, :-1], expected[:, :-1])


@jax.jit
def weights_and_reach(operands):
    return reference.scores(operands.prepared().plain()).weights, find_reach(operands.prepared())


@given(
    seed=st.integers(0, 99),
    size=st.sampled_from([0.0, 0.3, 1.0, 3.0]),
    bump=st.tuples(st.integers(0, 2 * KEYS - 1), st.sampled_from([0.0, 60.0, 300.0, -np.inf])),
    padded=st.sampled_from([0.0, 0.002, 0.3]),
)
@settings(max_examples=25)
@pytest.mark.parametrize(("kind", "causal"), [("bias", False), ("both", True)])
def test_all_that_is_out_of_reach_weighs_less_than_rounding(kind, causal, seed, size, bump, padded):
    rng, (_, q, k, v) = np.random.default_rng(seed), inputs(seed)
    key_mask, ids = rng.random((1, KEYS)) >= padded, np.arange(KEYS)[None] >= rng.integers(KEYS)
    k = np.where(key_mask[..., None, None], k + rng.normal(size=8), np.nan).astype(np.float32)
    x = call(size * q, k, v, np.float32([2, 0.3]), kind, causal, key_mask=key_mask, document_ids=ids.astype(int))
    x = dataclasses.replace(x, terms=x.terms.map(lambda bias: bias.at[:, bump[0]].add(bump[1])))
    weights, (first, last) = weights_and_reach(x)

    j = np.arange(KEYS)
    is_left_out = (j < np.array(first)[..., None]) | (j > np.array(last)[..., None])
    assert np.where(is_left_out, weights, 0).sum(-1).max() <= 2**-24
    if padded == 0 and bump[1] == 0:
        assert (is_left_out & np.array(x.mask.dense()))[:, 0].mean() > 0.1


def test_a_nan_in_sight_leaves_every_key_in_reach():
    for spoiled in range(2):
        _, q, *keys = inputs()
        keys[spoiled][0, 5, 0, 0] = np.nan
        assert not weights_and_reach(call(q, *keys, SLOPES))[1].first.any()


def test_keys_in_a_ring_that_heads_share_have_the_same_reach():
    _, q, k, v = inputs()
    plain = call(q, k[:, :, [0, 0]], v[:, :, [0, 0]], SLOPES)
    padded = (jnp.pad(x[:, :, :1], [(0, 0), (0, 9), (0, 0), (0, 0)], constant_values=np.nan) for x in (k, v))
    k, v = (jnp.roll(x, 100, 1).swapaxes(1, 2) for x in padded)
    found, expected = map(jax.jit(find_reach), (dataclasses.replace(plain, k=k, v=v, oldest=jnp.int32(100)), plain))
    assert expected.first.any()
    np.testing.assert_array_equal(found.first, expected.first)


@pytest.mark.scale
def test_alibi_needs_under_half_of_the_benchmarks_tiles():
    q, k, v = normal(0, *[(1, 8192, 16, 64)] * 3)
    first = jax.jit(lambda *x: find_reach(call(*x)).first)(q, k, v, paper_slopes(16).astype(np.float32))
    in_each_row = np.arange(1, 129)
    assert (in_each_row - first[..., ::64] // 64).mean() < 0.45 * in_each_row.mean()
