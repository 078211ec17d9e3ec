import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.model import generate as generation
from relpos_jax.model import reading
from tests.helpers import SCHEMES, WITH_EVERY_HOOK, apply, assert_close, only_quick, random_tokens, tiny_model


@pytest.mark.parametrize("kind", only_quick(WITH_EVERY_HOOK, SCHEMES))
def test_generation_has_the_logits_of_the_full_pass_across_three_boundaries(kind):
    (model, variables), prompt = tiny_model(SCHEMES[kind], num_layers=1, window=4), random_tokens(2, 6)
    sample = rp.generate(model, variables, prompt, 9, temperature=1.0, key=jax.random.key(0))
    assert_close(sample.logits, jax.jit(model.apply)(variables, np.hstack([prompt, sample.tokens]))[0][:, 5:-1])


class OwnPositions(rp.Scheme):
    def embed(self, x, context):
        return x + np.cos(np.arange(x.shape[1]))[:, None]


@pytest.mark.parametrize(
    ("scheme", "options", "limit", "ways"),
    [
        (rp.Learned(max_length=5), {}, {"window": 5}, [reading.ThroughACache, reading.Afresh]),
        (
            rp.Sinusoidal(per_document=True),
            {"window": 3},
            {"most_positions": 5},
            [reading.ThroughACache, reading.Afresh],
        ),
        (OwnPositions(), {}, {"window": 5}, [reading.Afresh]),
    ],
    ids=["learned", "sinusoidal", "a user's"],
)
def test_absolute_positions_count_from_each_prompts_start_until_they_slide(scheme, options, limit, ways):
    (model, variables), prompts = tiny_model(scheme, **options), np.array([[4, 5, 6], [0, 7, 0]])
    sample = rp.generate(model, variables, prompts, 5, token_mask=prompts > 0, **limit)
    for prompt, tokens, logits in zip(prompts, *sample, strict=True):
        text = np.append(prompt[prompt > 0], tokens)[None]
        ends = range(text.size - 5, text.size)
        assert_close(logits, np.vstack([apply(model, variables, text[:, :end][:, -5:])[0][:, -1] for end in ends]))
    np.testing.assert_array_equal(sample.tokens, sample.logits.argmax(-1))
    limits = reading.Limits(limit.get("window"), limit.get("most_positions"))
    assert [type(each.reading) for each in reading.stages(model, limits, 2, 3, 7)] == ways


def test_a_text_past_the_last_learned_position_is_refused():
    with pytest.raises(rp.RelposError, match="needs 5 positions, and the scheme has 4"):
        rp.generate(*tiny_model(rp.Learned(max_length=4)), random_tokens(1, 3), 3)


@pytest.mark.parametrize("scheme", [rp.RoPE(), rp.Learned()], ids=["rope", "learned"])
def test_a_new_length_or_temperature_compiles_nothing_and_has_the_logits_of_the_full_pass(scheme, caplog):
    (model, variables), text = tiny_model(scheme), random_tokens(1, 300)
    expected, key = apply(model, variables, text)[0], jax.random.key(0)
    rp.generate(model, variables, text[:, :5], 2, temperature=1.0, top_p=0.5, key=key)
    with jax.log_compiles():
        lengths = (1, 2, 64, 65, 66, 300)
        found = [rp.generate(model, variables, text[:, :n], 2, temperature=n, top_p=0.9, key=key) for n in lengths]
    assert "Compiling" not in caplog.text
    assert_close([each.logits[0, 0] for each in found], [expected[0, n - 1] for n in lengths])


class OwnBias(rp.ALiBi):
    pass


@pytest.mark.parametrize("length", [1, 257, 300])
def test_a_users_scheme_is_given_no_padding_and_no_more_room_than_the_text_needs(length):
    (model, variables), prompt = tiny_model(OwnBias(), num_layers=1), random_tokens(1, length)
    sample = rp.generate(model, variables, prompt, 3)
    assert_close(sample.logits, apply(model, variables, np.hstack([prompt, sample.tokens]))[0][:, -4:-1])
    ((way, remainder, _),) = reading.stages(model, reading.Limits(None, None), 1, length, length + 2)
    assert way.model.config.window == length + 2 and (length - 1 - remainder) % way.segment == 0


def test_it_gives_the_same_under_jit_with_padding_and_a_change_of_stage():
    (model, variables), prompts = tiny_model(rp.Sinusoidal()), np.array([[0, 4, 5, 6], [0, 0, 7, 0]])

    def generate(prompts):
        return rp.generate(model, variables, prompts, 5, token_mask=prompts > 0, window=6, repetition_penalty=2.0)

    assert_close(jax.jit(generate)(prompts), generate(prompts))
    with pytest.raises(rp.RelposError, match="under jit"):
        jax.jit(lambda x: rp.generate(model, variables, x, 2, stop_when=any))(prompts)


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


def test_a_row_draws_by_its_own_key_in_any_batch():
    (model, variables), prompts = tiny_model(rp.ALiBi()), random_tokens(1, 2).repeat(3, axis=0)

    def drawn(rows, key):
        return rp.generate(model, variables, prompts[:rows], 12, temperature=3.0, key=key).tokens.tolist()

    together, keys = drawn(3, jax.random.key(5)), jax.random.split(jax.random.key(5), 3)
    assert len(set(map(tuple, together))) == 3 and together == drawn(3, jax.random.PRNGKey(5))
    assert drawn(2, keys[::-2]) == together[::-2]
    for key, message in ((None, "needs a random key"), (keys, "one for each of the 2 rows")):
        with pytest.raises(rp.RelposError, match=message):
            drawn(2, key)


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


@pytest.mark.parametrize("stride", [1, 8], ids=["as on a CPU", "as on an accelerator"])
def test_stop_when_ends_a_row_at_its_own_token_and_the_rest_is_not_computed(stride, monkeypatch):
    (model, variables), prompt = tiny_model(rp.RoPE()), random_tokens(4, 5)
    choices, calls, extend = {"temperature": 3.0, "key": jax.random.key(0)}, [], generation._extend
    free, by_token = (rp.generate(model, variables, prompt, 83, stop_tokens=x, **choices) for x in ([], [7]))
    monkeypatch.setattr(generation, "_stride", lambda: stride)
    assert_close(rp.generate(model, variables, prompt, 83, **choices), free)
    assert_close(rp.generate(model, variables, prompt, 83, stop_tokens=[7], **choices), by_token)

    monkeypatch.setattr(generation, "_extend", lambda *arguments: calls.append(None) or extend(*arguments))
    assert_close(rp.generate(model, variables, prompt, 83, stop_when=lambda x: x[-1] == 7, **choices), by_token)
    longest = (np.array(free.tokens) == 7).argmax(1).max() + 1
    assert len(calls) == -(-longest // stride) and longest < 70


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_weights_that_are_rounded_and_transposed_once_give_the_same_logits(dtype, tolerance, monkeypatch):
    (model, variables), prompt = tiny_model(rp.RoPE(), dtype=dtype, gated=True, ff_bias=True), random_tokens(3, 4)
    assert jax.tree.leaves(generation.for_decoding(model, variables, 3, 30)["transposed"])[0].dtype == dtype
    sample = rp.generate(model, variables, prompt, 30)
    monkeypatch.setattr(generation, "for_decoding", lambda _, variables, *__: variables)
    assert_close(sample.logits, rp.generate(model, variables, prompt, 30).logits, tolerance)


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
