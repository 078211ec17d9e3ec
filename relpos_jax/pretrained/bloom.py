"""BLOOM (BigScience 2022), with ALiBi."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count, Positive
from relpos_jax.pretrained.family import Described, Family
from relpos_jax.pretrained.stored import Options, Tensors, Weights, split_qkv
from relpos_jax.schemes.alibi import ALiBi


def describe(given: Options) -> Described:
    given.ignore("attention_softmax_in_fp32", "masked_softmax_fusion", "offset_alibi", "skip_bias_add*")
    if given.get("pretraining_tp", Count | None, 1) == 1:  # With more, transformers leaves some biases out.
        given.ignore("slow_but_exact")
    config = ModelConfig(
        scheme=ALiBi(),
        vocab_size=given.count("vocab_size", 250880),
        num_layers=given.count("num_hidden_layers n_layer", 2),
        d_model=given.count("n_embed hidden_size", 64),
        num_heads=given.count("num_attention_heads n_head", 8),
        norm_epsilon=given.get("layer_norm_epsilon", Positive, 1e-5),
        embedding_norm=True,
        activation="gelu",
        qkv_bias=True,
        out_bias=True,
        logit_bias=False,
        tie_embeddings=given.get("tie_word_embeddings", bool, True),
        scale_embeddings=False,
    )
    return Described(config, given.count("seq_length", 2048))


def weights(tensors: Tensors, config: ModelConfig) -> Weights:
    yield from tensors.embeddings("word_embeddings.weight", "lm_head.weight", config.tie_embeddings)
    yield from tensors.norm("embedding_norm", "word_embeddings_layernorm")
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"h.{i}"
        yield from tensors.norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm")
        fused = tensors.linear("", f"{theirs}.self_attention.query_key_value")
        yield from split_qkv(ours, fused, groups=config.num_heads)
        yield from tensors.linear(f"{ours}/out", f"{theirs}.self_attention.dense")
        yield from tensors.norm(f"{ours}/feed_forward_norm", f"{theirs}.post_attention_layernorm")
        yield from tensors.linear(f"{ours}/up", f"{theirs}.mlp.dense_h_to_4h")
        yield from tensors.linear(f"{ours}/down", f"{theirs}.mlp.dense_4h_to_h")
    yield from tensors.norm("final_norm", "ln_f")


BLOOM = Family(describe, weights, prefix="transformer.")
