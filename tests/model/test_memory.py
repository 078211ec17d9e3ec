"""The invariants of memory, for every relative scheme."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from tests.helpers import SCHEMES, WITH_EVERY_HOOK, apply, assert_close, only_quick, random_tokens, scan, tiny_model


def test_these_are_all_the_built_in_schemes_that_can_have_memory():
    built_in = [cls for cls in vars(rp).values() if isinstance(cls, type) and issubclass(cls, rp.Scheme)]
    assert {cls.kind for cls in built_in if cls is not rp.Scheme and cls.is_relative() and cls.allows_memory} == {
        *SCHEMES
    }


@pytest.mark.parametrize("kind", only_quick(WITH_EVERY_HOOK, SCHEMES))
def test_every_state_gives_one_pass_over_each_document_whatever_the_padding(kind):
    model, variables = tiny_model(SCHEMES[kind], window=7, memory_length=8, num_heads=4, num_kv_heads=2, head_dim=4)
    documents, place = random_tokens(2, 11), np.arange(24)[None]
    tokens, alone = np.hstack([[-1, 99], documents.ravel()])[None], apply(model, variables, documents)[0]
    for state, length in ((model.init_memory(1), 6), (model.init_cache(1), 1), (model.init_stream(1, 4), 3)):
        logits, after = scan(model, variables, tokens, state, length, place // 13, token_mask=place >= 2)
        assert_close(logits[0, 2:], np.vstack(alone))
        assert type(after) is type(state)


def test_logits_do_not_depend_on_the_segments():
    (model, variables), tokens = tiny_model(rp.TransformerXL(), window=4, memory_length=3), random_tokens(1, 12)
    expected, _ = apply(model, variables, tokens)
    for length, start in zip((1, 2, 3, 5, 12), [model.init_cache, model.init_memory] * 3, strict=False):
        assert_close(scan(model, variables, tokens, start(1), length)[0], expected)


@pytest.mark.exhaustive
@settings(max_examples=8)
@given(kind=st.sampled_from(list(SCHEMES)), data=st.data())
def test_segmentation_invariance(kind, data):
    total, window = 25 - data.draw(st.integers(0, 20)), data.draw(st.integers(2, 12) | st.none())
    memory_length = (window or total) - 1 + data.draw(st.integers(0, 3))
    model, variables = tiny_model(SCHEMES[kind], window=window, memory_length=memory_length, backend="blockwise")
    tokens = random_tokens(2, total, data.draw(st.integers(0, 99)))
    ids = np.cumsum(tokens == 0, axis=1) % 2
    state = data.draw(st.sampled_from([model.init_memory, model.init_cache]))(2)
    logits, after = scan(model, variables, tokens, state, data.draw(st.integers(1, total)), ids)
    assert_close(logits, apply(model, variables, tokens, None, ids)[0])
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)


@pytest.mark.parametrize("kind", ["xl", "rope"])
def test_memory_and_cache_give_the_same_logits_where_the_memory_is_too_short_for_one_pass(kind):
    (model, variables), tokens = tiny_model(SCHEMES[kind], memory_length=5, norm="post"), random_tokens(2, 16)
    by_memory, memory = scan(model, variables, tokens, model.init_memory(2), 4)
    by_cache, cache = scan(model, variables, tokens, model.init_cache(2), 4)
    assert (type(memory), type(cache)) == (rp.Memory, rp.Cache)
    assert_close(by_memory, by_cache)


@pytest.mark.parametrize(("kind", "memory_length"), [("rope", 9), ("xl", 4)])
def test_documents_do_not_leak(kind, memory_length):
    model, variables = tiny_model(SCHEMES[kind], window=4, memory_length=memory_length)
    tokens, ids = random_tokens(2, 12), np.array([[0] * 5 + [1] * 7, [3] * 4 + [8] + [3] * 7])
    alone, _ = apply(tiny_model(SCHEMES[kind], window=4)[0], variables, tokens[:, 5:])
    assert_close(scan(model, variables, tokens, None, 4, ids)[0][:, 5:], alone)


def test_no_document_ids_continues_the_document():
    (model, variables), tokens = tiny_model(rp.ALiBi(), memory_length=4), random_tokens(1, 8)
    _, memory = apply(model, variables, tokens[:, :4], None, np.full((1, 4), 7))
    assert_close(apply(model, variables, tokens[:, 4:], memory)[0], apply(model, variables, tokens)[0][:, 4:])


def test_left_padding_changes_nothing_now_or_in_the_next_step():
    model, variables = tiny_model(rp.RoPE(), memory_length=6)
    padded, real, one_more = (
        np.array([[-1, 99, 5, 6, 7]]),
        np.array([[False, False, True, True, True]]),
        np.array([[8]]),
    )
    logits, cache = apply(model, variables, padded, model.init_cache(1), None, real)
    expected, _ = apply(model, variables, np.array([[5, 6, 7, 8]]))
    assert_close((logits[:, 2:], apply(model, variables, one_more, cache)[0]), (expected[:, :3], expected[:, 3:]))


def test_memory_keeps_the_newest_inputs_and_ignores_empty_slots():
    model, variables = tiny_model(rp.TransformerXL(), memory_length=3)
    embedded, memory = variables["params"]["embedding"] * 8**0.5, model.init_memory(1)
    noisy = memory._replace(inputs=memory.inputs + 1e3)
    for start, kept in ((0, [0, 1]), (2, [1, 2, 3]), (4, [3, 4, 5])):
        tokens = np.array([[start, start + 1]])
        (logits, memory), (from_noise, noisy) = (apply(model, variables, tokens, each) for each in (memory, noisy))
        assert_close((memory.inputs[0, 0][memory.valid[0]], from_noise), (embedded[kept], logits))


def test_a_memory_of_length_zero_remembers_nothing():
    (model, variables), tokens = tiny_model(rp.TransformerXL(), memory_length=0), random_tokens(1, 8)
    logits, memory = scan(model, variables, tokens, model.init_memory(1), 4)
    assert memory.inputs.shape == (2, 1, 0, 8)
    assert_close(logits[:, 4:], apply(model, variables, tokens[:, 4:])[0])


@pytest.mark.scale
def test_a_stream_past_a_million_tokens_gives_the_logits_of_its_start():
    model, variables = tiny_model(rp.RoPE(), num_layers=1, d_model=4, num_heads=1, d_ff=1, window=4, memory_length=3)
    tokens = np.tile(random_tokens(1, 32), 2**15 + 2)
    for state in (model.init_cache(1), model.init_stream(1, 32)):
        logits, _ = scan(model, variables, tokens, state, 32)
        assert_close(logits[:, -32:], logits[:, 32:64], 1e-6)


def test_gradients_stop_at_the_memory_and_reach_the_weights_that_read_it():
    (model, variables), tokens = tiny_model(rp.NoPositions(), num_layers=1, memory_length=4), random_tokens(1, 4)
    (_, memory), (_, cache) = (apply(model, variables, tokens, s(1)) for s in (model.init_memory, model.init_cache))

    def gradient(state):
        return jax.jit(jax.grad(lambda *x: model.apply(x[0], tokens, x[1])[0].std(), (0, 1), allow_int=True))(
            variables, state
        )

    (through_memory, d_memory), (through_cache, _) = gradient(memory), gradient(cache)
    assert (d_memory.inputs == 0).all()
    a, b = (each["params"]["layer_0"]["value"]["kernel"] for each in (through_memory, through_cache))
    assert abs(a - b).max() > 1e-3


def test_the_scan_is_one_loop_however_many_segments():
    model, variables = tiny_model(rp.TransformerXL(), memory_length=4)
    short, long = (scan.lower(model, variables, random_tokens(1, n), None, 4).as_text() for n in (8, 400))
    assert short.count("dot_general") == long.count("dot_general")


def test_carrying_memory_compiles_once():
    model, variables = tiny_model(rp.TransformerXL(), memory_length=4, dtype="bfloat16")
    step, memory = jax.jit(chex.assert_max_traces(lambda *x: model.apply(variables, *x), n=1)), model.init_memory(1)
    for seed in range(3):
        logits, memory = step(random_tokens(1, 4, seed), memory)
    assert (logits.dtype, memory.inputs.dtype) == (np.float32, jax.numpy.bfloat16)
