"""Positions as data: those that a layer is given, and those that a model keeps for its hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import (
    SCHEMES,
    TWO_SIDED,
    WITH_EVERY_HOOK,
    apply,
    assert_close,
    normal,
    only_quick,
    random_tokens,
    random_variables,
    scan,
    tiny_model,
)

Q, K, V, G = normal(0, *[(2, 6, 2, 4)] * 4)
ROWS = np.arange(2)[:, None]


def with_gradients(function, *inputs):
    def run(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(G[:, -out.shape[1] :])

    return jax.jit(run)(*inputs)


# The Forgetting Transformer has no positions, and FIRE's own is otherwise the count of the keys that a query sees.
@pytest.mark.parametrize("kind", only_quick(WITH_EVERY_HOOK, [kind for kind in SCHEMES if kind not in ("fox", "fire")]))
def test_positions_that_skip_are_as_keys_that_are_hidden(kind):
    positions, layer = np.array([[0, 1, 4, 5, 9, 13], [2, 3, 4, 10, 11, 12]]), rp.RelativeAttention(SCHEMES[kind])

    def spread_out(variables, *heads):
        heads = (jnp.zeros((2, 14, 2, 4)).at[ROWS, positions].set(x) for x in heads)
        is_real = (np.arange(14) == positions[..., None]).any(1)
        return layer.clone(backend="reference").apply(variables, *heads, is_real)[ROWS, positions][:, 2:]

    def given(variables, q, k, v):
        return layer.apply(variables, q[:, 2:], k, v, positions=positions + 2**20)

    inputs = random_variables(layer, Q, K, V), Q, K, V
    assert_close(with_gradients(given, *inputs), with_gradients(spread_out, *inputs))


@pytest.mark.parametrize("kind", TWO_SIDED)
def test_an_encoder_does_not_care_in_which_order_tokens_come_with_their_positions(kind):
    order, layer = np.array([[3, 0, 5, 1, 4, 2], [5, 4, 3, 2, 1, 0]]), rp.RelativeAttention(SCHEMES[kind], causal=False)
    variables = random_variables(layer, Q, K, V)
    shuffled = jax.jit(
        lambda p: layer.apply(variables, *(x[ROWS, order] for x in (Q, K, V)), positions=p, max_offset=5)
    )
    assert_close(shuffled(order - 3), jax.jit(layer.apply)(variables, Q, K, V)[ROWS, order])
    assert np.isnan(shuffled(2 * order)).all() == SCHEMES[kind].overrides("terms")


@pytest.mark.parametrize(
    ("kind", "backend"), [("shaw", "blockwise"), ("xl", "cpu"), ("fire", "auto"), ("rerope", "auto")]
)
def test_in_strips_the_indices_as_positions_change_nothing(kind, backend):
    q, k, v = normal(0, *[(2, 150, 2, 4)] * 3)
    layer = rp.RelativeAttention(SCHEMES[kind], backend=backend)
    attend = jax.jit(
        lambda **named: layer.apply(random_variables(layer, Q, K, V), q, k, v, **named), static_argnames="max_offset"
    )
    assert_close(attend(positions=np.tile(np.arange(150), (2, 1)), max_offset=149), attend())


@pytest.mark.scale
@pytest.mark.parametrize("kind", ["shaw", "xl", "alibi"])
def test_a_table_takes_positions_in_linear_memory(kind):
    layer = rp.RelativeAttention(SCHEMES[kind])
    variables = random_variables(layer, Q, K, V)

    def temporary(length):
        gradient = jax.grad(lambda v, x, p: layer.apply(v, x, x, x, positions=p, max_offset=length).sum(), (0, 1))
        shapes = jax.ShapeDtypeStruct((1, length, 2, 4), "float32"), jax.ShapeDtypeStruct((1, length), "int32")
        return jax.jit(gradient).lower(variables, *shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporary(20_480) <= 12 * temporary(2048)


class Wide(rp.Scheme):
    """It gives q . k + |q| . |k| by doubling both."""

    def transform(self, q, k, context):
        return jnp.concatenate([q, abs(q)], -1), jnp.concatenate([k, abs(k)], -1)


def test_a_transform_may_widen_the_queries_and_the_keys():
    wide = (np.concatenate([x, abs(x)], -1) for x in (Q, K))
    assert_close(rp.RelativeAttention(Wide()).apply({}, Q, K, V), rp.attend(*wide, V, scale=0.5, backend="reference"))
    (model, variables), tokens = tiny_model(Wide(), window=5, sinks=1, memory_length=4), random_tokens(2, 9)
    assert_close(scan(model, variables, tokens, model.init_stream(2, 3), 3)[0], apply(model, variables, tokens)[0])


def mark(tokens, positions):
    return jnp.cos(1.0 * tokens + 0.3 * positions)


class Marks(rp.Scheme):
    """Every hook that can read the tokens and their positions does."""

    def read_inputs(self, x, context):
        return mark(context.tokens, context.positions)[..., None]

    def transform(self, q, k, context):
        return q * mark(0, context.query_positions)[..., None, None], k * mark(context.tokens, 1)[..., None, None]

    def bias_keys(self, context):
        return rp.KeyBias.of((context.features + mark(2, context.positions)[..., None]).repeat(2, axis=2))

    def rewrite_scores(self, strip, context):
        return strip.scores + mark(context.tokens[:, None], context.query_positions[..., None])[:, None]


class Reports(rp.Scheme):
    """It makes each key's bias its position, plus a hundred times its token."""

    def bias_keys(self, context):
        return rp.KeyBias.of((context.positions + 100.0 * context.tokens)[..., None].repeat(2, axis=2))


def test_a_position_is_a_place_in_a_document_through_memory_and_past_the_window():
    model, variables = tiny_model(Reports(), num_layers=1, window=3, memory_length=2)
    tokens, ids = np.array([[9, 9, 9, 1, 2, 3, 4, 5, 6, 7, 8, 1]]), np.array([[0] * 9 + [1] * 3])
    real, state, found = ~np.isin(np.arange(12), [0, 1, 2, 5])[None], model.init_memory(1), []
    step = jax.jit(lambda *inputs: model.apply(variables, *inputs, mutable="intermediates"))
    for at in (np.s_[:, n : n + 2] for n in range(0, 12, 2)):
        (_, state), seen = step(tokens[at], state, ids[at], real[at])
        found.append(seen["intermediates"]["layer_0"]["scores"][0].position_bias[0, 0, -1])
    assert np.hstack([each[2:] for each in found])[real[0]].tolist() == [100, 201, 403, 504, 605, 700, 801, 102]
    assert found[4][:2].tolist() == [403, 504]


@pytest.mark.parametrize(("start", "segment_length"), [("init_memory", 5), ("init_cache", 1), ("init_stream", 3)])
def test_tokens_and_positions_do_not_depend_on_segments_documents_or_padding(start, segment_length):
    model, variables = tiny_model(Marks(), window=4, memory_length=3, key_shift=True)
    tokens, place = random_tokens(1, 22), np.arange(22)[None]
    state = model.init_stream(1, 3) if start == "init_stream" else getattr(model, start)(1)
    logits, _ = scan(model, variables, tokens, state, segment_length, place // 13, token_mask=place >= 4)
    assert_close(logits[:, 4:], np.hstack([apply(model, variables, x)[0] for x in (tokens[:, 4:13], tokens[:, 13:])]))


def test_generation_and_strips_keep_the_tokens_and_their_positions():
    (model, variables), prompt = tiny_model(Marks(), num_layers=1, window=4), random_tokens(2, 66)
    sample = rp.generate(model, variables, prompt, 5, temperature=2.0, key=jax.random.key(0))
    assert_close(sample.logits, apply(model, variables, np.hstack([prompt, sample.tokens]))[0][:, 65:-1])


class Counts(rp.Scheme):
    def embed(self, x, context):
        return x + mark(context.tokens, context.positions)[..., None] * np.arange(x.shape[-1])


def test_the_embeddings_get_true_positions_too():
    (model, variables), tokens = tiny_model(Counts(), memory_length=8), random_tokens(1, 9)
    assert_close(scan(model, variables, tokens, None, 3)[0], apply(model, variables, tokens)[0])


def test_a_layer_gives_its_hooks_the_indices_and_the_tokens():
    layer, tokens = rp.RelativeAttention(Reports()), np.array([[1, 2, 3, 4, 5, 6]] * 2)
    scores = layer.apply({}, Q[:, :1], K, tokens=tokens, query_offset=2, method="scores")
    assert scores.position_bias[0, 0, 0, :3].tolist() == [100, 201, 302]


DYNAMIC = rp.RoPE(scaling={"type": "dynamic", "factor": 4, "original_max_position_embeddings": 4})


@pytest.mark.parametrize("window", [None, 6])
def test_a_scaling_follows_each_documents_own_length(window):
    (model, variables), tokens = tiny_model(DYNAMIC, num_layers=1, window=window), random_tokens(1, 16)
    place = np.arange(16)[None]
    packed, _ = apply(model, variables, tokens, None, place // 9, (place > 0) & (place < 14))
    for at in (np.s_[:, 1:9], np.s_[:, 9:14]):
        assert_close(packed[at], apply(model, variables, tokens[at])[0])


def test_in_a_layer_a_scaling_follows_the_positions_or_the_filled_slots():
    layer = rp.RelativeAttention(DYNAMIC)
    expected = layer.apply({}, Q[:, 3:5], K[:, :5], V[:, :5])
    assert_close(layer.apply({}, Q[:, 3:5], K, V, query_offset=3), expected)
    far = rp.RelativeAttention(DYNAMIC, window=25).apply({}, Q, K, V)
    assert_close(layer.apply({}, Q, K, V, positions=np.tile(np.arange(19, 25), (2, 1))), far)


def test_one_position_on_every_axis_is_plain_rope():
    positions, layer = np.array([[5, 0, 7, 7, -2, 1]] * 2), rp.RelativeAttention(rp.RoPE(sections=(1, 0, 1)))
    expected = rp.RelativeAttention(rp.RoPE()).apply({}, Q, K, V, positions=positions)
    assert_close(layer.apply({}, Q, K, V, positions=positions[..., None].repeat(3, axis=2)), expected, 1e-6)


P = np.tile(np.arange(6), (2, 1))


def with_positions(scheme, positions, **named):
    return rp.RelativeAttention(scheme).init(jax.random.key(0), Q, K, V, positions=positions, **named)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_positions(rp.RoPE(), 1.0 * P), "positions must be integer"),
        (lambda: with_positions(rp.RoPE(), P + 2**31), "must fit in int32"),
        (lambda: with_positions(rp.RoPE(), P[..., None]), "needs as many sections"),
        (lambda: with_positions(rp.RoPE(sections=(1, 2)), P), "must add up to the 2 rotated pairs"),
        (lambda: with_positions(rp.ALiBi(), P[..., None]), "positions must have shape"),
        (lambda: with_positions(rp.ALiBi(), P, max_offset=4), "5 apart, but max_offset is 4"),
        (lambda: with_positions(rp.ALiBi(), P * 2**27), "at most 16,777,216 apart"),
        (lambda: jax.jit(with_positions, static_argnums=0)(rp.T5(), P), "Pass max_offset="),
        (lambda: with_positions(rp.RandomizedPositions(), P), "would ignore `positions`"),
        (lambda: with_positions(Reports(), P), "tokens must be an array"),
        (lambda: tiny_model(Reports(), window=4, sinks=1), "does not support attention sinks"),
        (lambda: tiny_model(type("Early", (rp.Scheme,), {"terms": lambda _, c: c.positions})()), "not known in terms"),
    ],
)
def test_mistakes_are_refused_by_name(call, message):
    with pytest.raises(rp.RelposError, match=message):
        call()


def test_a_plain_memory_is_refused_where_positions_must_be_kept():
    model, variables = tiny_model(Reports(), memory_length=2)
    with pytest.raises(rp.RelposError, match=r"Use model\.init_memory"):
        model.apply(variables, random_tokens(1, 3), tiny_model(rp.RoPE(), memory_length=2)[0].init_memory(1))
