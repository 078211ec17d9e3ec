"""BLOOM (BigScience 2022), with ALiBi."""

from collections.abc import Iterator

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count
from relpos_jax.pretrained.family import Family, Json, Link, Option, Positions, fused_qkv, linear, norm
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.alibi import ALiBi

TABLE = {
    "vocab_size": Option("vocab_size", 250880),
    "num_layers": Option("n_layer num_hidden_layers", 2),
    "d_model": Option("hidden_size n_embed", 64),
    "num_heads": Option("n_head num_attention_heads", 8),
    "norm_epsilon": Option("layer_norm_epsilon", 1e-5),
    "tie_embeddings": Option("tie_word_embeddings", True),
    "embedding_norm": True,
    "activation": "gelu",
    "qkv_bias": True,
    "out_bias": True,
}


def read_positions(given: Options, fields: Json) -> Positions:
    given.ignore("attention_softmax_in_fp32", "masked_softmax_fusion", "offset_alibi", "skip_bias_add*")
    if given.get("pretraining_tp", Count | None, 1) == 1:  # With more, transformers leaves some biases out.
        given.ignore("slow_but_exact")
    older = {"d_model": "n_embed", "num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
    sizes = {field: given.count(name, fields[field]) for field, name in older.items()}  # Where both are, these win.
    return Positions({"scheme": ALiBi(), **sizes}, given.count("seq_length", 2048))


def links(config: ModelConfig) -> Iterator[Link]:
    yield Link("word_embeddings.weight", ("embedding",))
    yield from norm("embedding_norm", "word_embeddings_layernorm")
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"h.{i}"
        yield from norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm")
        yield from fused_qkv(ours, f"{theirs}.self_attention.query_key_value", config.num_heads)
        yield from linear(f"{ours}/out", f"{theirs}.self_attention.dense")
        yield from norm(f"{ours}/feed_forward_norm", f"{theirs}.post_attention_layernorm")
        yield from linear(f"{ours}/up", f"{theirs}.mlp.dense_h_to_4h")
        yield from linear(f"{ours}/down", f"{theirs}.mlp.dense_4h_to_h")
    yield from norm("final_norm", "ln_f")


BLOOM = Family("BloomForCausalLM", "transformer.", TABLE, read_positions, lambda _, n: {"seq_length": n}, links)
