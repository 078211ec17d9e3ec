"""The options that real models need, under every way of running one. tests/pretrained checks what they compute."""

import dataclasses

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.helpers import apply, assert_close, only_quick, random_tokens, scan, tiny_model

HYBRID = [{"window": 3}, {"scheme": "none"}, {"scheme": "xl", "window": 5}]
OPTIONS = {
    "llama": {"num_kv_heads": 2, "norm_type": "rms", "gated": True, "activation": "silu", "ff_bias": False},
    "neox": {"parallel_residual": True, "qkv_bias": True, "out_bias": True, "embedding_norm": True},
    "hybrid": {"layers": HYBRID, "num_layers": 7, "sinks": 1},  # Two periods and a layer.
}


def changed(model, **options):
    return rp.Transformer(dataclasses.replace(model.config, **options))


@pytest.fixture(params=OPTIONS)
def built(request):
    return tiny_model(rp.T5(), num_heads=4, window=8, memory_length=7, **OPTIONS[request.param])


def test_memory_and_cache_give_the_logits_of_one_pass(built):
    (model, variables), tokens = built, random_tokens(2, 15)
    expected, _ = apply(model, variables, tokens)
    assert_close(scan(model, variables, tokens, model.init_memory(2), 5)[0], expected)
    assert_close(scan(changed(model, scan_layers=True), variables, tokens, model.init_cache(2), 3)[0], expected)


@pytest.mark.parametrize("built", only_quick(["llama"], OPTIONS), indirect=True)
def test_backends_remat_and_a_scan_over_layers_change_no_gradient(built):
    (model, variables), tokens = built, random_tokens(2, 12)

    def gradient(**how):
        return jax.jit(jax.grad(lambda v: changed(model, **how).apply(v, tokens)[0].std()))(variables)

    expected = gradient(backend="reference")
    assert_close(gradient(backend="cpu", remat=True, scan_layers=True), expected)


def test_a_layer_takes_its_own_window_and_scheme():
    tokens = random_tokens(1, 9)
    by_layer, variables = tiny_model(rp.ALiBi(), layers=[{"scheme": "rope", "window": 3}], window=6)
    assert_close(apply(by_layer, variables, tokens)[0], apply(tiny_model(rp.RoPE(), window=3)[0], variables, tokens)[0])

    # Through windows of 3 and 4, a token reaches 2 + 3 places on.
    model, variables = tiny_model(rp.RoPE(), layers=[{"window": 3}, {"scheme": "none"}], window=4)
    assert [model.config.layer(i).scheme for i in range(2)] == [rp.RoPE(), rp.NoPositions()]
    other = np.c_[(tokens[:, :1] + 1) % 11, tokens[:, 1:]]
    moved = abs(apply(model, variables, tokens)[0] - apply(model, variables, other)[0]).max(-1)[0] > 0
    assert moved.tolist() == [True] * 6 + [False] * 3


def test_grouped_keys_are_cached_once():
    model, _ = tiny_model(rp.RoPE(), num_heads=4, num_kv_heads=1, memory_length=3)
    assert model.init_cache(5).keys.shape == (2, 5, 3, 1, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, r"must be a multiple of num_kv_heads \(3\)"),
        ({"parallel_residual": True, "norm": "post"}, 'needs norm = "pre"'),
        ({"layers": HYBRID}, "layers has 3 entries, but num_layers is 2"),
        ({"layers": [{"scheme": "learned"}]}, "can be the model's scheme, but not a layer's"),
        ({"layers": [{"windows": 2}]}, "Did you mean 'layers.window'"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.ModelConfig(**options)


def test_qk_norm_makes_the_scores_independent_of_the_projections_size():
    (model, variables), tokens = tiny_model(rp.RoPE(), qk_norm=True, norm_epsilon=1e-12), random_tokens(1, 6)
    larger = jax.tree.map_with_path(lambda path, x: x * (9 if path[-2].key in ("query", "key") else 1), variables)
    assert_close(apply(model, larger, tokens)[0], apply(model, variables, tokens)[0])


def test_init_std_draws_the_weights_as_gpt2_does():
    config = rp.ModelConfig(d_model=256, init_std=0.02)
    params = jax.jit(rp.Transformer(config).init)(jax.random.key(0), random_tokens(1, 1))["params"]
    drawn = [params["embedding"], *(params["layer_1"][name]["kernel"] for name in ("query", "up", "out", "down"))]
    assert [float(x.std()) for x in drawn] == pytest.approx([0.02, 0.02, 0.02, 0.01, 0.01], rel=0.05)
