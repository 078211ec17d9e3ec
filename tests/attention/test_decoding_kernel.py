"""The Triton kernel for a decoder, interpreted on the CPU or, where JAX has a GPU, on that."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.attention import dispatch, reference, selftest
from relpos_jax.attention.kernels import KERNELS
from relpos_jax.attention.masks import make_mask
from relpos_jax.attention.operands import Operands
from tests.attention import interpreters
from tests.helpers import SCHEMES, assert_close, random_tokens, tiny_model
from tools.check_kernels import CASES

pytestmark = pytest.mark.kernels


def in_a_ring(rng, batch, queries, groups, heads, keys, head_dim, dtype="float32", **masks):
    q = rng.standard_normal((batch, queries, heads, head_dim), np.float32).astype(dtype)
    k, v = rng.standard_normal((2, batch, groups, keys + 3, head_dim), np.float32).astype(dtype)
    mask, oldest = make_mask(batch, queries, keys, causal=True, **masks), np.int32(rng.integers(keys + 3))
    return Operands(q, k, v, rp.OffsetTerms(), mask, None, head_dim**-0.5, oldest=oldest)


def expected_of(x):
    wide = dataclasses.replace(x, q=np.float32(x.q), k=np.float32(x.k), v=np.float32(x.v))
    return jax.jit(lambda x: reference.attend(x.plain()))(wide)


@settings(max_examples=12)
@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 3), st.integers(5, 700), st.integers(1, 700) | st.none())
def test_any_ring_and_mask_give_the_reference(seed, queries, in_a_group, keys, window):
    rng, j = np.random.default_rng(seed), np.arange(keys)
    is_real = (j >= rng.integers(0, keys + 1, (3, 1))) & (rng.random((3, keys)) < 0.9) & [[True], [True], [False]]
    masks = {"window": window, "key_mask": is_real, "document_ids": np.int32(j > rng.integers(0, 2 * keys, (3, 1)))}
    x = in_a_ring(rng, 3, queries, 2, 2 * in_a_group, keys, 40, **masks)
    x = dataclasses.replace(x, terms=rp.OffsetTerms(bias=rng.random((2 * in_a_group, 9), np.float32), first_offset=-8))
    assert_close(jax.jit(interpreters.gpu_decoding)(x), expected_of(x))


@pytest.mark.parametrize("case", CASES["triton_decoding"])
def test_it_passes_its_self_test_which_would_see_a_wrong_slot(case):
    def a_slot_late(x):
        return interpreters.gpu_decoding(dataclasses.replace(x, oldest=x.oldest + 1))

    assert selftest.check(interpreters.gpu_decoding, case).error < case.tolerance / 2
    assert "differs" in selftest.check(a_slot_late, case).fault


def test_the_self_test_compares_the_kernels_own_output(monkeypatch):
    interpreters.prepare_triton()
    from relpos_jax.attention.gpu import decoding

    monkeypatch.setattr(decoding, "_attend", lambda *x, attend=decoding._attend: 1.001 * attend(*x))
    assert "differs" in selftest.check(interpreters.gpu_decoding, CASES["triton_decoding"][0]).fault


@pytest.mark.parametrize(("kind", "sinks"), [("rope", 1), ("xl", 0), ("fox", 0), ("t5", 1)])
def test_a_hybrid_generates_through_it_as_in_one_pass(kind, sinks, monkeypatch):
    kernel = KERNELS["triton_decoding"]
    monkeypatch.setattr(dispatch, "kernels_of", lambda _: [kernel])
    monkeypatch.setattr(selftest, "why_not", lambda *_, **__: None)
    monkeypatch.setattr(type(kernel), "load", lambda _, *__: lambda x: calls.append(x) or interpreters.gpu_decoding(x))
    layers, calls = [{"window": 4}, {"window": 13}], []
    model, variables = tiny_model(SCHEMES[kind], num_heads=4, num_kv_heads=2, head_dim=6, layers=layers, sinks=sinks)
    prompt, on_the_reference = random_tokens(2, 5), dataclasses.replace(model.config, backend="reference")
    jax.clear_caches()
    sample = rp.generate(model, variables, prompt, 20, temperature=2.0, key=jax.random.key(0))
    jax.clear_caches()
    expected, _ = jax.jit(rp.Transformer(on_the_reference).apply)(variables, np.hstack([prompt, sample.tokens]))
    assert calls
    assert_close(sample.logits, expected[:, 4:-1])


@pytest.mark.skipif(not interpreters.HAS_A_GPU, reason="JAX has no GPU here.")
@pytest.mark.parametrize(("batch", "groups", "head_dim"), [(64, 8, 64), (1, 2, 128), (7, 1, 80)])
def test_at_full_size_it_is_right_and_repeats_bit_for_bit(batch, groups, head_dim):
    rng = np.random.default_rng(0)
    is_real = np.arange(3001) >= rng.integers(0, 2000, (batch, 1))
    x = in_a_ring(rng, batch, 1, groups, 8, 3001, head_dim, "bfloat16", key_mask=is_real)
    found, *again = (jax.jit(interpreters.gpu_decoding)(x) for _ in range(4))
    assert selftest.relative_error(found, expected_of(x)) < 1e-2
    np.testing.assert_array_equal(np.float32(again), np.float32([found] * 3))
