"""With sinks, one layer reads a text as if all but its first and its newest tokens had been cut out."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from tests.helpers import (
    SCHEMES,
    WITH_EVERY_HOOK,
    WITH_SINKS,
    apply,
    assert_close,
    only_quick,
    random_tokens,
    scan,
    tiny_model,
)


def by_cutting(model, variables, tokens):
    """For a model of one layer, and one row of tokens."""
    window, sinks = model.config.window, model.config.sinks
    plain = rp.Transformer(dataclasses.replace(model.config, sinks=0, window=None, backend="reference"))
    texts = [np.r_[tokens[:sinks], tokens[end - window + sinks : end]] for end in range(window + 1, len(tokens) + 1)]
    logits, _ = plain.apply(variables, np.array([tokens[:window], *texts]))
    return jax.numpy.concatenate([logits[0], logits[1:, -1]])


@pytest.mark.parametrize("backend", only_quick(["cpu"], ["cpu", "reference", "blockwise"]))
@pytest.mark.parametrize("kind", only_quick(WITH_EVERY_HOOK, WITH_SINKS))
def test_logits_and_gradients_are_those_of_the_cut_text(kind, backend):
    model, variables = tiny_model(SCHEMES[kind], num_layers=1, num_kv_heads=1, window=7, sinks=3, backend=backend)
    tokens = random_tokens(1, 14)

    def with_gradient(logits):
        return jax.jit(jax.grad(lambda v: ((x := logits(v)).std(), x), has_aux=True))(variables)

    expected = with_gradient(lambda v: by_cutting(model, v, tokens[0]))
    assert_close(with_gradient(lambda v: model.apply(v, tokens)[0][0]), expected)


@pytest.mark.exhaustive
@settings(max_examples=8)
@given(kind=st.sampled_from(WITH_SINKS), data=st.data())
def test_segmentation_invariance_with_documents_and_left_padding(kind, data):
    sinks = data.draw(st.integers(1, 4))
    window = sinks + data.draw(st.integers(1, 5))
    memory_length = window - 1 + data.draw(st.integers(0, 3))
    model, variables = tiny_model(SCHEMES[kind], window=window, sinks=sinks, memory_length=memory_length)
    tokens, (padding, second) = random_tokens(1, 30), (data.draw(st.integers(0, 7)), data.draw(st.integers(8, 20)))
    ids, real = np.arange(30)[None] >= second, np.arange(30)[None] >= padding

    state = data.draw(st.sampled_from([model.init_memory, model.init_cache, lambda n: model.init_stream(n, 12)]))(1)
    logits, _ = scan(model, variables, tokens, state, data.draw(st.integers(1, 12)), ids.astype(int), token_mask=real)
    alone = [apply(model, variables, part)[0] for part in (tokens[:, padding:second], tokens[:, second:])]
    assert_close(logits[:, padding:], np.hstack(alone))


YARN = rp.RoPE(scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 4})


@pytest.mark.parametrize(("scheme", "options"), [(rp.RoPE(), {}), (YARN, {"num_kv_heads": 1, "key_shift": True})])
@pytest.mark.parametrize("length", [3, 9])
def test_generation_keeps_the_sinks(scheme, options, length):
    (model, variables), prompt = tiny_model(scheme, window=6, sinks=2, **options), random_tokens(2, length)
    sample = rp.generate(model, variables, prompt, 10, temperature=2.0, key=jax.random.key(0))
    expected, _ = apply(model, variables, np.hstack([prompt, sample.tokens[:, :-1]]))
    assert_close(sample.logits, expected[:, length - 1 :])


def test_dropout_drops_a_sink_as_it_would_any_key_at_that_place():
    def logits(**view):
        model, variables = tiny_model(rp.NoPositions(), num_layers=1, attention_dropout=0.5, **view)
        return model, variables, {"deterministic": False, "rngs": {"dropout": jax.random.key(1)}}

    tokens, seen = random_tokens(8, 9), np.tile([True] * 2 + [False] * 4 + [True] * 3, (8, 1))
    model, variables, dropping = logits(window=5, sinks=2)
    found, _ = apply(model, variables, tokens, **dropping)
    expected, _ = apply(logits()[0], variables, tokens, token_mask=seen, **dropping)
    assert_close(found[:, -1], expected[:, -1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": rp.Learned()}, "sinks need a relative scheme"),
        ({"window": 4}, r"A window \(4\) counts the sinks \(4\)"),
        ({"layers": [{"window": 3}]}, r"A window \(3\) counts the sinks"),
        ({"memory_length": 2}, "no room for 4 sinks"),
    ],
)
def test_what_leaves_sinks_no_meaning_is_refused(options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.ModelConfig(sinks=4, **options)
