"""A cache that is updated in place gives what a `Cache` does."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.model.kv_cache import MOST_TOKENS_IN_A_STREAM
from tests.helpers import SCHEMES, assert_close, only_quick, random_tokens, scan, tiny_model


class Doubled(rp.RoPE):
    """It inherits a way to turn each token once, which no longer says what it does."""

    def transform(self, q, k, context):
        q, k = super().transform(q, k, context)
        return q, k * np.arange(1, 1 + context.num_heads)[:, None]


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4}
GROUPED = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 4}


def assert_as_a_cache(model, variables, segment_length, seed=0, written=0):
    tokens = random_tokens(2, 31, seed)
    ids, real = np.cumsum(tokens == 0, axis=1), tokens != 1
    rings = model.init_stream(2, segment_length + seed % 3)
    rings = rings._replace(layers=[dataclasses.replace(each, written=np.int32(written)) for each in rings.layers])
    found, expected = (
        scan(model, variables, tokens, state, segment_length, ids, token_mask=real)[0][real]
        for state in (rings, model.init_cache(2))
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("scheme", [Doubled(), rp.RoPE(scaling=YARN, rotary_dim=2, interleaved=True), SCHEMES["fox"]])
def test_with_groups_documents_and_padding_anywhere(scheme):
    assert_as_a_cache(*tiny_model(scheme, num_layers=1, window=7, memory_length=6, **GROUPED), segment_length=3)


@pytest.mark.exhaustive
@settings(max_examples=6)
@given(
    kind=st.sampled_from(["rope", "shaw"]),
    backend=st.sampled_from(["auto", "reference", "blockwise"]),
    sinks=st.integers(0, 3),
    memory_length=st.integers(3, 9),
    segment_length=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_at_any_sizes_with_sinks_and_on_any_backend(kind, segment_length, seed, **options):
    assert_as_a_cache(*tiny_model(SCHEMES[kind], num_layers=1, window=6, **GROUPED, **options), segment_length, seed)


def test_rotations_are_as_exact_at_the_last_tokens_that_rings_can_count():
    model, variables = tiny_model(rp.RoPE(), window=9, memory_length=8)
    assert_as_a_cache(model, variables, 1, written=MOST_TOKENS_IN_A_STREAM - 32)


def test_a_segment_of_more_queries_than_the_scheme_takes_at_once():
    model, variables = tiny_model(rp.XPos(decay_length=1), window=9, memory_length=8)
    tokens, most = random_tokens(1, 200), model.config.scheme.most_queries(np.float32)
    found, _ = scan(model, variables, tokens, model.init_stream(1, most + 1), most + 1)
    assert most < 99
    assert_close(found, jax.jit(model.apply)(variables, tokens)[0])


def test_the_gradients_of_a_step_are_those_through_a_cache():
    (model, variables), tokens = tiny_model(rp.RoPE(), window=5, memory_length=4, **GROUPED), random_tokens(1, 8)

    def loss(variables, state):
        return rp.scan_segments(model, variables, tokens, state, 2)[0].std()

    gradient = functools.partial(jax.jit(jax.grad(loss)), variables)
    assert_close(gradient(model.init_stream(1, 2)), gradient(model.init_cache(1)), 1e-5)


@pytest.mark.parametrize("length", only_quick([1], [1, 3]))
@pytest.mark.parametrize("key_shift", [False, True])
@pytest.mark.parametrize(
    "kind", only_quick(["xl", "rope", "fox"], ["shaw", "xl", "t5", "alibi", "rope", "none", "fox"])
)
def test_a_step_has_no_room_for_a_copy_of_one_layers_keys(kind, key_shift, length):
    options = GROUPED | {"head_dim": 64, "key_shift": key_shift}
    model, variables = tiny_model(SCHEMES[kind], window=512, memory_length=512, **options)
    rings = jax.eval_shape(lambda: model.init_stream(32, length))
    step = jax.jit(model.apply, donate_argnums=2).lower(variables, random_tokens(32, length), rings).compile()
    assert step.memory_analysis().temp_size_in_bytes < 4 * rings.layers[0].keys.size
