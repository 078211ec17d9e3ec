"""Llama (Touvron et al. 2023), and Mistral and Qwen2, which differ from it only in their windows and biases."""

import dataclasses
from typing import Literal

from relpos_jax.errors import RelposError
from relpos_jax.model.config import LayerConfig, ModelConfig
from relpos_jax.options import Count, Natural, Positive
from relpos_jax.pretrained.family import Described, Family
from relpos_jax.pretrained.rope import read_rope
from relpos_jax.pretrained.stored import Options, Tensors, Weights
from relpos_jax.schemes.rope import RoPE


def describe_llama(given: Options) -> Described:
    given.ignore("is_llama_config")
    config, length = _describe(given, vocab_size=32000, d_ff=11008, kv_heads=None, length=2048)
    in_attention, in_feed_forward = given.get("attention_bias", bool, False), given.get("mlp_bias", bool, False)
    return Described(
        dataclasses.replace(config, qkv_bias=in_attention, out_bias=in_attention, ff_bias=in_feed_forward), length
    )


def describe_mistral(given: Options) -> Described:
    config, length = _describe(given, vocab_size=32000, d_ff=14336, kv_heads=8, length=131072)
    window = given.get("sliding_window", Count | None, 4096)
    return _with_windows(config, length, [window])


def describe_qwen2(given: Options) -> Described:
    config, length = _describe(given, vocab_size=151936, d_ff=22016, kv_heads=32, length=32768)
    window = given.get("sliding_window", Count | None, 4096)
    if not given.get("use_sliding_window", bool, False):
        window = None
    first_to_slide = given.get("max_window_layers", Natural, 28)
    slides = [i >= first_to_slide for i in range(config.num_layers)]
    if types := given.get("layer_types", tuple[Literal["full_attention", "sliding_attention"], ...] | None, None):
        slides = [each == "sliding_attention" for each in types]
        if len(slides) != config.num_layers or (any(slides) and window is None):
            raise RelposError("layer_types needs an entry for each layer, and use_sliding_window if any slides.")
    windows = [window if each else None for each in slides]
    return _with_windows(dataclasses.replace(config, qkv_bias=True), length, windows)


def _describe(given: Options, vocab_size: int, d_ff: int, kv_heads: int | None, length: int) -> Described:
    """What the three share. The arguments are the defaults in which they differ."""
    length = given.count("max_position_embeddings", length)
    width, heads = given.count("hidden_size", 4096), given.count("num_attention_heads", 32)
    head_dim = given.get("head_dim", Count | None, None) or width // heads
    base, share = given.get("rope_theta", Positive, 10000.0), given.get("partial_rotary_factor", Positive | None, None)
    rope = read_rope(given, head_dim, length, base, share or 1)
    if rope.rotary_dim is not None:
        raise RelposError("This family rotates whole heads, so partial_rotary_factor must be 1.")
    config = ModelConfig(
        scheme=rope,
        vocab_size=given.count("vocab_size", vocab_size),
        num_layers=given.count("num_hidden_layers", 32),
        d_model=width,
        num_heads=heads,
        head_dim=head_dim,
        num_kv_heads=given.get("num_key_value_heads", Count | None, kv_heads),
        d_ff=given.count("intermediate_size", d_ff),
        norm_type="rms",
        norm_epsilon=given.get("rms_norm_eps", Positive, 1e-6),
        activation=given.activation("hidden_act", "silu"),
        gated=True,
        ff_bias=False,
        logit_bias=False,
        tie_embeddings=given.get("tie_word_embeddings", bool, False),
        scale_embeddings=False,
    )
    return Described(config, length)


def _with_windows(config: ModelConfig, length: int, windows: list[int | None]) -> Described:
    rope = config.scheme
    if any(windows) and isinstance(rope, RoPE) and rope.scaling and rope.scaling.follows_the_length:
        raise RelposError(
            f"{rope.scaling.type} scaling beside a sliding_window is not built: "
            "here it would follow the window, and in transformers the length of the text."
        )
    if len(set(windows)) == 1:
        config = dataclasses.replace(config, window=windows[0])
    else:
        config = dataclasses.replace(config, layers=tuple(LayerConfig(window=each or "model") for each in windows))
    return Described(config, config.most_keys(length))


def weights(tensors: Tensors, config: ModelConfig) -> Weights:
    tensors.ignore("*.inv_freq")
    yield from tensors.embeddings("embed_tokens.weight", "lm_head.weight", config.tie_embeddings)
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"layers.{i}"
        yield from tensors.norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm", bias=False)
        for name in ("query", "key", "value"):
            yield from tensors.linear(f"{ours}/{name}", f"{theirs}.self_attn.{name[0]}_proj", config.qkv_bias)
        yield from tensors.linear(f"{ours}/out", f"{theirs}.self_attn.o_proj", config.out_bias)
        yield from tensors.norm(f"{ours}/feed_forward_norm", f"{theirs}.post_attention_layernorm", bias=False)
        for name in ("gate", "up", "down"):
            yield from tensors.linear(f"{ours}/{name}", f"{theirs}.mlp.{name}_proj", config.ff_bias)
    yield from tensors.norm("final_norm", "norm", bias=False)


LLAMA = Family(describe_llama, weights, prefix="model.")
MISTRAL = Family(describe_mistral, weights, prefix="model.")
QWEN2 = Family(describe_qwen2, weights, prefix="model.")
