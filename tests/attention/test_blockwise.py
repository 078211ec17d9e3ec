"""What the blockwise backend saves: memory, and the work in tiles that need none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.blockwise import backend as blockwise
from relpos_jax.attention.blockwise import products, strips
from relpos_jax.attention.blockwise.tiling import Tiling
from relpos_jax.attention.dropout import make_dropout, multiplier
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.helpers import normal


@pytest.mark.scale
@pytest.mark.parametrize("kind", ["shaw", "xl", "t5", "alibi", "rope"])
def test_temporary_memory_is_linear_in_the_length(kind):
    layer = rp.RelativeAttention(rp.make_scheme(kind), backend="blockwise")

    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.float32)
        variables = jax.eval_shape(layer.init, jax.random.key(0), x, x, x)
        gradient = jax.jit(jax.grad(lambda *inputs: (layer.apply(*inputs) ** 2).sum(), (0, 1, 2, 3)))
        return gradient.lower(variables, x, x, x).compile().memory_analysis().temp_size_in_bytes

    short, long = temporary_bytes(2048), temporary_bytes(20480)
    assert short <= 64 * 2**20
    assert long <= 12 * short


def count_tiles(monkeypatch, module, name, terms, **mask_options):
    """How many of the 64 tiles call `module.name` in a forward pass."""
    calls, original = [], getattr(module, name)

    def counted(*inputs):
        jax.debug.callback(lambda _: calls.append(1), inputs[0].sum())
        return original(*inputs)

    monkeypatch.setattr(module, name, counted)
    (x,) = normal(0, (1, 64, 1, 4))
    backend = dispatch.Unnamed(functools.partial(blockwise.attend, tiling=Tiling(8, 8, 1)))
    mask = make_mask(1, 64, 64, causal=True, **mask_options)
    dispatch.attend(Operands(x, x, x, terms, mask, None, 1.0), backend).block_until_ready()
    jax.effects_barrier()
    return len(calls)


@pytest.mark.parametrize(
    ("options", "tiles"), [({}, 36), ({"window": 9}, 15), ({"document_ids": np.arange(64)[None] // 16}, 12)]
)
def test_masked_tiles_are_skipped(monkeypatch, options, tiles):
    assert count_tiles(monkeypatch, strips, "match", rp.OffsetTerms(), **options) == tiles


def test_only_tiles_within_the_table_are_skewed(monkeypatch):
    assert count_tiles(monkeypatch, products, "skew", rp.OffsetTerms(keys=jnp.ones((1, 9, 4)), first_offset=-8)) == 15


def test_dropout_keeps_the_mean_and_is_independent_along_both_axes():
    seeds = make_dropout(jax.random.key(0), 0.25, np.zeros((1, 500, 1, 1))).seeds[0]
    kept = np.asarray(multiplier(seeds, jnp.arange(500), 0.25))
    assert kept.mean() == pytest.approx(1, abs=0.005)
    for a, b in ((kept[1:], kept[:-1]), (kept[:, 1:], kept[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
