import dataclasses

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.attention import dispatch
from tests.helpers import SCHEMES, assert_close, only_quick, random_tokens, tiny_model

IN_PLACE = ["shaw", "xl", "t5", "alibi", "rope", "none", "kerple", "sandwich", "fox"]


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(dispatch, "kernels_of", lambda _: [])
    dispatch.attend.clear_cache()
    yield
    dispatch.attend.clear_cache()


def on_the_reference(model):
    return rp.Transformer(dataclasses.replace(model.config, backend="reference"))


@pytest.mark.parametrize("kind", only_quick(["shaw", "rope", "fox"], IN_PLACE))
def test_a_ring_that_wraps_round_gives_the_logits_of_one_pass_and_is_never_copied(kind):
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 6, "window": 7, "memory_length": 6}
    (model, variables), tokens = tiny_model(SCHEMES[kind], **sizes), random_tokens(2, 40)
    ids, is_real = (np.arange(40) > [[17], [30]]).astype(np.int32), np.arange(40) >= [[0], [4]]

    def stream(tokens):
        return rp.scan_segments(model, variables, tokens, model.init_stream(2, 3), 3, ids, token_mask=is_real)[0]

    traced = jax.jit(stream).trace(tokens)
    expected = jax.jit(on_the_reference(model).apply)(variables, tokens, None, ids, is_real)[0]
    compiled = traced.lower().compile()
    assert_close(compiled(tokens)[is_real], expected[is_real])
    assert dispatch.kernels_in(traced.jaxpr.jaxpr) == "in_place"
    assert "[2,9,4,6]" not in compiled.as_text() and "[2,9,2,6]" not in compiled.as_text()


@pytest.mark.parametrize(("kind", "sinks"), [("shaw", 0), ("fox", 0), ("rope", 1)])
def test_a_local_layer_reads_only_its_window_of_a_long_ring(kind, sinks):
    model, variables = tiny_model(SCHEMES[kind], layers=[{"window": 4}, {"window": 30}], sinks=sinks)
    prompt = random_tokens(2, 5)
    sample = rp.generate(model, variables, prompt, 70, temperature=2.0, key=jax.random.key(0))
    expected, _ = jax.jit(on_the_reference(model).apply)(variables, np.hstack([prompt, sample.tokens]))
    assert_close(sample.logits, expected[:, 4:-1])


def test_nan_in_a_caches_empty_slots_or_at_padding_reaches_no_logit_and_no_gradient():
    model, variables = tiny_model(rp.ALiBi(), memory_length=4, tie_embeddings=False)
    tokens, empty = np.array([[0, 1, 2], [3, 4, 5]]), model.init_cache(2)

    def logits(model, variables, cache):
        return model.apply(variables, tokens, cache, token_mask=tokens > 0)[0][tokens > 0]

    gradient = jax.jit(jax.grad(lambda *x: logits(*x).sum(), argnums=1), static_argnums=0)
    noisy = empty._replace(keys=empty.keys + np.nan, values=empty.values + np.nan)
    assert_close(gradient(model, variables, noisy), gradient(on_the_reference(model), variables, empty))

    run = jax.jit(logits, static_argnums=0)
    expected = run(on_the_reference(model), variables, empty)
    variables["params"]["embedding"][0] = np.nan
    assert_close(run(model, variables, noisy), expected)
