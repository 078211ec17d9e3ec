import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import SCHEMES, WITH_EVERY_HOOK, apply, assert_close, only_quick, random_tokens, tiny_model


@pytest.mark.parametrize("kind", only_quick(WITH_EVERY_HOOK, SCHEMES))
def test_generation_has_the_logits_of_the_full_pass_across_three_boundaries(kind):
    (model, variables), prompt = tiny_model(SCHEMES[kind], num_layers=1, window=4), random_tokens(2, 6)
    sample = rp.generate(model, variables, prompt, 9, temperature=1.0, key=jax.random.key(0))
    assert_close(sample.logits, jax.jit(model.apply)(variables, np.hstack([prompt, sample.tokens]))[0][:, 5:-1])


def test_an_absolute_scheme_recomputes_its_window():
    (model, variables), prompt = tiny_model(rp.Learned(max_length=4)), random_tokens(1, 3)
    sample = rp.generate(model, variables, prompt, 4, window=4)
    text = np.hstack([prompt, sample.tokens])
    expected = [jax.jit(model.apply)(variables, text[:, max(end - 4, 0) : end])[0][:, -1] for end in range(3, 7)]
    assert_close(sample.logits, np.stack(expected, axis=1))
    np.testing.assert_array_equal(sample.tokens, sample.logits.argmax(-1))


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (3, 1), (None, 0.7), (5, 0.7)])
def test_draws_follow_the_tempered_distribution(top_k, top_p):
    (model, variables), prompts = tiny_model(rp.ALiBi(), num_layers=1), np.ones((4000, 1), int)
    sample = rp.generate(model, variables, prompts, 1, temperature=0.5, top_k=top_k, top_p=top_p, key=jax.random.key(0))
    weights = np.exp(np.array(sample.logits[0, 0]) / 0.5)
    weights[np.argsort(-weights)[top_k or 11 :]] = 0
    weights[[weights[weights > each].sum() >= top_p * weights.sum() for each in weights]] = 0
    shares = np.bincount(sample.tokens[:, 0], minlength=11) / 4000
    assert_close(shares, weights / weights.sum(), 0.025)
    assert not shares[weights == 0].any()


def test_a_prompt_padded_anywhere_continues_as_it_would_alone():
    model, variables = tiny_model(rp.TransformerXL())
    prompts = np.array([[0, 0, 5, 6, 7], [5, 6, 7, 0, 0], [0, 5, 6, 7, 0], [5, 0, 6, 0, 7]])
    padded = rp.generate(model, variables, prompts, 3, token_mask=prompts > 0)
    assert_close(padded, rp.generate(model, variables, np.array([[5, 6, 7]] * 4), 3))
    with pytest.raises(rp.RelposError, match="no token to continue from"):
        rp.generate(model, variables, prompts, 3, token_mask=prompts > 7)


def test_sampling_without_a_key_is_refused():
    with pytest.raises(rp.RelposError, match="needs a random key"):
        rp.generate(*tiny_model(rp.ALiBi()), random_tokens(1, 2), 1, temperature=1.0)


@pytest.mark.parametrize("window", [None, 12, 99])
def test_a_hybrids_local_layers_are_never_widened(window):
    model, variables = tiny_model(rp.RoPE(), layers=[{"window": 3}, {"scheme": "none"}])
    prompt = random_tokens(2, 7)
    sample = rp.generate(model, variables, prompt, 6, window=window)
    logits, _ = apply(model, variables, np.concatenate([prompt, sample.tokens[:, :-1]], axis=1))
    assert_close(sample.logits, logits[:, 6:])


def test_each_row_stops_at_its_own_stop_token():
    (model, variables), prompt = tiny_model(rp.RoPE()), random_tokens(4, 5)
    choices = {"temperature": 3.0, "key": jax.random.key(0)}
    free = np.array(rp.generate(model, variables, prompt, 40, **choices).tokens)
    stopped = rp.generate(model, variables, prompt, 40, stop_tokens=[7], **choices).tokens
    has_stopped = np.cumsum(free == 7, axis=1) > 0
    assert len(set(has_stopped.sum(axis=1))) > 1 and (stopped == np.where(has_stopped, 7, free)).all()


def test_more_logits_than_the_limit_are_refused_at_once():
    with pytest.raises(rp.RelposError, match="the limit is 1,073,741,824"):
        rp.generate(*tiny_model(rp.RoPE()), random_tokens(200, 1), 2**20)


SCALINGS = {"dynamic": {}, "longrope": {"short_factor": [1, 1], "long_factor": [3, 7]}}


def scaled_model(kind, **options):
    scaling = {"type": kind, "factor": 4, "original_max_position_embeddings": 4, **SCALINGS[kind]}
    return tiny_model(rp.RoPE(scaling=scaling), **options)


@pytest.mark.parametrize(("kind", "window"), [("dynamic", None), ("longrope", None), ("dynamic", 6)])
def test_a_scaling_follows_the_text_so_far_and_not_the_tokens_that_are_asked_for(kind, window):
    (model, variables), prompt = scaled_model(kind), random_tokens(2, 3)
    sample = rp.generate(model, variables, prompt, 6, window=window)
    text = np.hstack([prompt, sample.tokens])
    for length in (3, 5, 8):
        own = scaled_model(kind, window=window)[0] if window and length > window else model
        assert_close(sample.logits[:, length - 3], jax.jit(own.apply)(variables, text[:, :length])[0][:, -1])


def test_a_row_that_has_stopped_stays_so_when_the_scaling_changes():
    (model, variables), prompt = scaled_model("longrope", num_layers=1), random_tokens(1, 4)
    stop = int(apply(model, variables, prompt)[0][0, -1].argmax())
    sample = rp.generate(model, variables, prompt, 3, stop_tokens=[stop])
    assert sample.tokens.tolist() == [[stop] * 3] and not sample.logits[:, 1:].any()
