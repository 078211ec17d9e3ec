"""The manual's examples, schemes made of others, and what the hooks refuse."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from examples import hooks
from relpos_jax.model.weights import weight_shapes
from relpos_jax.schemes.composing import HOOKS
from tests.attention import oracle
from tests.helpers import ROOT, assert_close, normal, random_tokens, random_variables, tiny_model

Q, K, V, X = normal(0, *[(2, 6, 2, 4)] * 3, (2, 6, 5))


def test_the_manual_shows_these_very_schemes():
    manual, source = ((ROOT / path).read_text() for path in ("docs/writing_a_scheme.md", "examples/hooks.py"))
    examples = re.split(r"\n\n\n(?=@)", source.rstrip())[1:]
    assert len(examples) == 8 and [each for each in examples if each not in manual] == []


def test_every_parameter_of_the_examples_learns():
    layers = [{"scheme": kind} for kind in ("gaussian", "scalable_softmax", "salience", "adaptive", "rope_and_alibi")]
    model, variables = tiny_model(hooks.Shifted(), num_layers=5, layers=layers)
    gradient = jax.jit(jax.grad(lambda v: model.apply(v, random_tokens(2, 6))[0].std()))(variables)["params"]
    learned = {name: max(abs(x).max() for x in jax.tree.leaves(own)) for name, own in gradient.items()}
    assert sum(name.startswith("positions_") for name in learned) == 6 and min(learned.values()) > 0


def test_salience_is_its_formula():
    (w,), layer = normal(1, (5, 2)), rp.RelativeAttention(hooks.Salience(), causal=False)
    seen, pairs = np.ones((2, 6, 6), bool), (X @ w).swapaxes(1, 2)[:, :, None]
    expected = oracle.attend(Q, K, V, rp.OffsetTerms(), seen, 0.5, pairs)
    assert_close(layer.apply({"params": {"w": w}}, Q, K, V, inputs=X), expected)


class CountsKeys(rp.Scheme):
    def transform(self, q, k, context):
        return q * context.keys_seen[:, :, None, None], k


class CountsKeysInStrips(rp.Scheme):
    def rewrite_scores(self, strip, context):
        return strip.scores * context.keys_seen[:, None, :, None]


@pytest.mark.parametrize("scheme", [CountsKeys(), CountsKeysInStrips()])
def test_keys_seen_counts_under_every_mask(scheme):
    (q, k, v), j = normal(0, (2, 70, 2, 4), *[(2, 80, 2, 4)] * 2), np.arange(160).reshape(2, 80)
    masks = {"key_mask": j % 3 > 0, "document_ids": j // 50}
    seen = oracle.visible(2, 70, 80, True, 9, **masks)
    expected = oracle.attend(q * seen.sum(-1)[:, :, None, None], k, v, rp.OffsetTerms(), seen, 0.1)
    assert_close(rp.RelativeAttention(scheme, window=9, scale=0.1).apply({}, q, k, v, **masks), expected)


def test_the_random_key_is_fixed_outside_training_and_follows_the_callers_within():
    (model, variables), tokens = tiny_model(hooks.Shifted()), random_tokens(1, 4)

    def logits(seed, deterministic=False):
        return model.apply(variables, tokens, deterministic=deterministic, rngs={"dropout": jax.random.key(seed)})[0]

    assert (logits(0) == logits(0)).all() and (logits(0) != logits(1)).all()
    assert (logits(0, True) == logits(1, True)).all()
    with pytest.raises(rp.RelposError, match="needs a key"):
        model.apply(variables, tokens, deterministic=False)


T5 = rp.T5(num_buckets=4, max_distance=4, clamp_len=1)


class ByPlainCalls(rp.Scheme):
    def terms(self, context):
        return rp.T5(num_buckets=4, max_distance=4, clamp_len=1).terms(context)

    def transform(self, q, k, context):
        return rp.make_scheme("rope").transform(q, k, context)


class FromAGlobal(rp.RoPE):
    def terms(self, context):
        return T5.terms(context=context)


class InCompactHooks(rp.RoPE):
    @nn.compact
    def terms(self, context):
        return rp.T5(num_buckets=4, max_distance=4, clamp_len=1).terms(context)


class FromOptions(rp.Scheme):
    bias: rp.Scheme = T5
    rotation: rp.Scheme = rp.RoPE()

    def terms(self, context):
        return self.bias.terms(context)

    def transform(self, q, k, context):
        return self.rotation.transform(q, k, context)


@pytest.mark.parametrize("scheme", [ByPlainCalls(), FromAGlobal(), InCompactHooks(), FromOptions()])
def test_a_scheme_made_of_two_does_what_each_does(scheme):
    layer = rp.RelativeAttention(scheme)
    variables = random_variables(layer, Q, K, V)
    (table,) = jax.tree.leaves(variables)
    context = rp.Context(
        query_length=6, key_length=6, num_heads=2, head_dim=4, d_model=8, scale=1, causal=True, window=None
    )
    q, k = rp.RoPE().transform(Q, K, context)
    assert_close(layer.apply(variables, Q, K, V), rp.RelativeAttention(T5).apply({"params": {"table": table}}, q, k, V))


def passing_on(inner, hooks=None):
    """A scheme with no more than calls to `inner`."""
    own = hooks or filter(inner.overrides, HOOKS)
    calls = {hook: lambda self, *inputs, hook=hook: getattr(inner, hook)(*inputs) for hook in own}
    return type("PassesOn", (rp.Scheme,), calls)()


@pytest.mark.parametrize("kind", ["xl", "kerple", "fox", "deberta", "rerope"])
def test_a_part_keeps_its_parameters_and_their_sharing(kind):
    (plain, variables), (outer, _) = (tiny_model(make(rp.make_scheme(kind))) for make in (lambda x: x, passing_on))
    assert weight_shapes(outer.config) == weight_shapes(plain.config)
    assert_close(*(jax.jit(each.apply)(variables, random_tokens(1, 5))[0] for each in (outer, plain)), 1e-6)


def scheme_with(**methods):
    return type("Odd", (rp.Scheme,), methods)()


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (passing_on(rp.CoPE()), {"causal": False}, "'cope'.* needs causal=True"),
        (passing_on(rp.DeBERTa(), ["rewrite_scores"]), {}, "DeBERTa has no rewrite_scores. Pass on its terms"),
        (passing_on(rp.ReRoPE(), ["transform", "rewrite_scores"]), {}, "Pass on its transform_far"),
        (scheme_with(transform_far=lambda _, q, k, c: rp.FarPairs(q, k, 0)), {}, "an int from 1 up"),
        (scheme_with(transform_far=lambda *_: None), {"causal": False}, "needs causal=True"),
        (rp.ReRoPE(), {"backend": lambda q, *_: q}, "needs more than the offset terms"),
        (rp.DeBERTa(), {"backend": lambda q, *_: q}, "not given a table of queries"),
        (hooks.Salience(), {"backend": lambda q, *_: q}, "needs more than the offset terms"),
        (scheme_with(terms=lambda _, c: c.keys_seen), {}, "keys_seen is known only in"),
        (scheme_with(terms=lambda _, c: c.random_key), {}, "not known in terms"),
        (scheme_with(bias_keys=lambda _, c: c.features), {}, "needs read_inputs"),
        (scheme_with(bias_keys=lambda _, c: jnp.zeros((2, 6, 2))), {}, "Odd.bias_keys must return a KeyBias"),
        (scheme_with(bias_keys=lambda _, c: rp.KeyBias.of(jnp.zeros((2, 6)))), {}, "Odd.bias_keys must have shape"),
        (scheme_with(read_inputs=lambda _, x, c: x[0]), {}, "Odd.read_inputs must have shape"),
        (scheme_with(rewrite_scores=lambda _, s, c: s.scores[0]), {}, "Odd.rewrite_scores must have shape"),
    ],
)
def test_mistakes_are_refused_by_name(scheme, options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.RelativeAttention(scheme, **options).init(jax.random.key(0), Q, K, V, inputs=X)


def test_an_older_scheme_may_still_use_its_context_as_a_key():
    seen = set()
    rp.RelativeAttention(scheme_with(transform=lambda _, q, k, c: seen.add(c) or (q, k))).apply({}, Q, K, V)
    assert {context.key_length for context in seen} == {1, 6}
