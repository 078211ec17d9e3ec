"""GPT-NeoX (Black et al. 2022) and Pythia, with RoPE on a part of each head."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Positive, Share
from relpos_jax.pretrained.family import Described, Family
from relpos_jax.pretrained.rope import read_rope
from relpos_jax.pretrained.stored import Options, Tensors, Weights, split_qkv


def describe(given: Options) -> Described:
    length = given.count("max_position_embeddings", 2048)
    width, heads = given.count("hidden_size", 6144), given.count("num_attention_heads", 64)
    base = given.get("rotary_emb_base rope_theta", Positive, 10000.0)
    share = given.get("rotary_pct partial_rotary_factor", Share, 0.25)
    has_bias = given.get("attention_bias", bool, True)
    config = ModelConfig(
        scheme=read_rope(given, width // heads, length, base, share),
        vocab_size=given.count("vocab_size", 50432),
        num_layers=given.count("num_hidden_layers", 44),
        d_model=width,
        num_heads=heads,
        d_ff=given.count("intermediate_size", 24576),
        norm_epsilon=given.get("layer_norm_eps", Positive, 1e-5),
        parallel_residual=given.get("use_parallel_residual", bool, True),
        activation=given.activation("hidden_act", "gelu"),
        qkv_bias=has_bias,
        out_bias=has_bias,
        logit_bias=False,
        tie_embeddings=given.get("tie_word_embeddings", bool, False),
        scale_embeddings=False,
    )
    return Described(config, length)


def weights(tensors: Tensors, config: ModelConfig) -> Weights:
    tensors.ignore("layers.*.attention.bias", "layers.*.attention.masked_bias", "*.inv_freq")
    head = "lm_head.weight" if "lm_head.weight" in tensors else "embed_out.weight"
    yield from tensors.embeddings("embed_in.weight", head, config.tie_embeddings)
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"layers.{i}"
        yield from tensors.norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm")
        fused = tensors.linear("", f"{theirs}.attention.query_key_value", config.qkv_bias)
        yield from split_qkv(ours, fused, groups=config.num_heads)
        yield from tensors.linear(f"{ours}/out", f"{theirs}.attention.dense", config.out_bias)
        yield from tensors.norm(f"{ours}/feed_forward_norm", f"{theirs}.post_attention_layernorm")
        yield from tensors.linear(f"{ours}/up", f"{theirs}.mlp.dense_h_to_4h")
        yield from tensors.linear(f"{ours}/down", f"{theirs}.mlp.dense_4h_to_h")
    yield from tensors.norm("final_norm", "final_layer_norm")


GPT_NEOX = Family(describe, weights, prefix="gpt_neox.")
