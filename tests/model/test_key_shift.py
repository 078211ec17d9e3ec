"""Each key is mixed with the one before it, in its own document, however the text is cut."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from tests.helpers import SCHEMES, WITH_SINKS, apply, assert_close, random_tokens, scan, tiny_model


def test_the_scores_are_those_of_the_mixed_keys():
    options = {"num_layers": 1, "num_heads": 4, "num_kv_heads": 2, "norm": "post", "scale_embeddings": False}
    model, variables = tiny_model(rp.NoPositions(), key_shift=True, scale=1.0, **options)
    tokens, ids, real = random_tokens(1, 7), np.array([[0, 0, 0, 1, 1, 1, 1]]), np.arange(7)[None] != 4
    _, found = apply(model, variables, tokens, None, ids, real, mutable="intermediates")

    layer, x = variables["params"]["layer_0"], variables["params"]["embedding"][tokens[0]]
    q, k = ((x @ layer[name]["kernel"]).reshape(7, -1, 2) for name in ("query", "key"))
    a = 1 / (1 + np.exp(-layer["key_shift"][:, None]))
    mixed = (1 - a) * k + a * k[[0, 0, 1, 3, 3, 5, 5]]
    expected = np.einsum("thd,shd->hts", q, mixed.repeat(2, axis=1))
    (scores,) = found["intermediates"]["layer_0"]["scores"]
    seen = np.asarray(scores.weights[0] > 0) & real.T
    assert seen.sum() == 4 * (6 + 6)
    assert_close(scores.content[0][seen], expected[seen])


def assert_one_pass_over_each_document(kind, state, segment_length, padding=2, second=13, **options):
    model, variables = tiny_model(SCHEMES[kind], key_shift=True, **options)
    tokens, place = random_tokens(1, 26), np.arange(26)[None]
    real = (place >= padding) & (place != 22)
    start = {"memory": model.init_memory(1), "cache": model.init_cache(1)}.get(state)
    start = start or model.init_stream(1, segment_length)
    ids, noisy = (place >= second).astype(int), np.where(real, tokens, 10 - tokens)
    logits, after = scan(model, variables, noisy, start, segment_length, ids, token_mask=real)
    parts = (np.s_[:, padding:second], np.s_[:, second:])
    alone = np.hstack([apply(model, variables, tokens[at], None, None, real[at])[0] for at in parts])
    assert_close(logits[real], alone[real[:, padding:]])
    assert type(after) is type(start)


@pytest.mark.parametrize(
    ("kind", "state"),
    [
        *((kind, "ring") for kind in ("rope", "xl", "xpos", "fox")),
        ("t5", "memory"),
        ("fox", "memory"),
        ("cope", "cache"),
    ],
)
def test_the_oldest_key_in_view_has_its_predecessor(kind, state):
    assert_one_pass_over_each_document(kind, state, 3, num_layers=1, window=5, memory_length=4, num_kv_heads=1)


@pytest.mark.exhaustive
@settings(max_examples=6)
@given(
    kind=st.sampled_from(WITH_SINKS),
    state=st.sampled_from(["memory", "cache", "ring"]),
    backend=st.sampled_from(["cpu", "blockwise", "reference"]),
    sizes=st.tuples(st.integers(0, 3), st.integers(1, 4), st.integers(0, 2)),
    segment_length=st.integers(1, 9),
    padding=st.integers(0, 5),
    second=st.integers(8, 18),
)
@example(kind="shaw", state="memory", backend="cpu", sizes=(2, 1, 0), segment_length=1, padding=0, second=12)
@example(kind="rope", state="ring", backend="cpu", sizes=(2, 1, 0), segment_length=3, padding=1, second=12)
@example(kind="alibi", state="cache", backend="cpu", sizes=(2, 3, 0), segment_length=2, padding=3, second=12)
def test_segmentation_invariance_with_sinks_documents_and_padding(sizes, **options):
    sinks, newest, spare = sizes
    window = sinks + newest
    options |= {"sinks": sinks, "window": window, "memory_length": window - 1 + spare}
    assert_one_pass_over_each_document(num_layers=1, **options)


def test_a_first_call_with_no_memory_gives_one_that_goes_on():
    model, variables = tiny_model(rp.ALiBi(), key_shift=True, window=5, memory_length=4, scan_layers=True, remat=True)
    tokens = random_tokens(2, 12)
    expected, _ = apply(model, variables, tokens)
    for cut in (2, 4, 7):
        _, memory = apply(model, variables, tokens[:, :cut])
        assert_close(apply(model, variables, tokens[:, cut:], memory)[0], expected[:, cut:])


@pytest.mark.parametrize("scheme", [rp.RoPE(), rp.Sinusoidal()])
def test_generation_from_padded_prompts_gives_the_logits_of_one_pass(scheme):
    (model, variables), prompt = tiny_model(scheme, key_shift=True), random_tokens(1, 5)
    window = 4 if scheme.is_relative() else None
    padded = {"token_mask": np.arange(7)[None] < 5} if window else {}
    sample = rp.generate(model, variables, np.pad(prompt, ((0, 0), (0, 2 * len(padded)))), 8, window=window, **padded)
    whole = rp.Transformer(dataclasses.replace(model.config, window=window))
    assert_close(sample.logits, apply(whole, variables, np.hstack([prompt, sample.tokens[:, :-1]]))[0][:, 4:])


def test_it_adds_one_logit_for_each_head_and_changes_no_other_first_weight():
    plain, shifted = (
        jax.jit(rp.Transformer(rp.ModelConfig(num_layers=1, key_shift=each)).init)(
            jax.random.key(0), random_tokens(1, 1)
        )
        for each in (False, True)
    )
    assert shifted["params"]["layer_0"].pop("key_shift").tolist() == pytest.approx([-3, -1, 1, 3])
    assert_close(shifted, plain, 0)
