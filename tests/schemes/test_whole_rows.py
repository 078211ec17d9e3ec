"""Schemes that read their inputs, score far pairs apart, or rewrite whole rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.cpu import backend as cpu
from tests.attention.cases import with_gradients
from tests.helpers import SCHEMES, apply, assert_close, normal, random_tokens, random_variables, scan, tiny_model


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
        pytest.param(UsesEveryHook(left=5, right=3), 37, {}, marks=pytest.mark.exhaustive),
        (UsesEveryHook(left=5, right=3), 37, {"causal": False}),
        pytest.param(UsesEveryHook(left=5, right=3), 23, {"window": 6}, marks=pytest.mark.exhaustive),
        (AlsoFar(left=9), 37, {"window": 20}),
        (SCHEMES["deberta"], 35, {"causal": False}),
        pytest.param(SCHEMES["rerope"], 39, {"window": 20}, marks=pytest.mark.exhaustive),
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
    layers = [{"scheme": SCHEMES["fox"]}, {"scheme": SCHEMES["cope"]}, {"scheme": UsesEveryHook()}]
    model, variables = tiny_model(rp.RoPE(), num_heads=4, num_layers=6, layers=layers, memory_length=7)
    scanned, tokens = (
        rp.Transformer(dataclasses.replace(model.config, scan_layers=True, remat=True)),
        random_tokens(1, 8),
    )
    assert_close(scan(scanned, variables, tokens, model.init_cache(1), 2)[0], apply(model, variables, tokens)[0])
    with pytest.raises(rp.RelposError, match="Cache is of a model with another scheme"):
        model.apply(variables, tokens, tiny_model(rp.RoPE())[0].init_cache(1))


def test_padding_may_hold_any_inputs():
    q, k, v, x = normal(0, *[(1, 6, 2, 4)] * 3, (1, 6, 3))
    layer, real = rp.RelativeAttention(rp.ForgettingTransformer()), np.arange(6)[None] < 4
    variables = random_variables(layer, q, k, v, inputs=x)
    found = layer.apply(variables, q, k, v, real, inputs=np.where(real[..., None], x, np.nan))
    assert_close(found[:, :4], layer.apply(variables, q[:, :4], k[:, :4], v[:, :4], inputs=x[:, :4]))
