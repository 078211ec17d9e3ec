"""BLOOM (BigScience 2022) has ALiBi."""

from relpos_jax.options import Count
from relpos_jax.pretrained.family import Family, Json, Option, Positions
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


NAMES = {
    "embedding": "word_embeddings",
    "embedding_norm": "word_embeddings_layernorm",
    "attention_norm": "h.{}.input_layernorm",
    "query key value": "h.{}.self_attention.query_key_value",
    "out": "h.{}.self_attention.dense",
    "feed_forward_norm": "h.{}.post_attention_layernorm",
    "up": "h.{}.mlp.dense_h_to_4h",
    "down": "h.{}.mlp.dense_4h_to_h",
    "final_norm": "ln_f",
}
BLOOM = Family(
    "BloomForCausalLM", "transformer.", TABLE, read_positions, lambda _, n: {"seq_length": n}, NAMES, fuses_by_head=True
)
