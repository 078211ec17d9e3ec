"""MPT (MosaicML 2023) has ALiBi and no biases."""

from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Positive
from relpos_jax.pretrained.family import Family, Json, Option, Positions
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.alibi import ALiBi, paper_slopes

# transformers holds all of MPT's scores at once, which at this length takes 16 GiB for each head.
_LONGEST_TEXT = 2**16

TABLE = {
    "vocab_size": Option("vocab_size", 50368),
    "num_layers": Option("n_layers num_hidden_layers", 24),
    "d_model": Option("d_model hidden_size", 2048),
    "num_heads": Option("n_heads num_attention_heads", 16),
    "norm_epsilon": Option("layer_norm_epsilon", 1e-5),
    "tie_embeddings": Option("tie_word_embeddings", True),
    "norm_bias": False,
    "ff_bias": False,
    "activation": "exact_gelu",
}


def read_positions(given: Options, fields: Json) -> Positions:
    """transformers ignores `alibi_bias_max` and `expansion_ratio`. The authors' code, which trained them, does not."""
    given.ignore("auto_map", "init_*", "verbose", "learned_pos_emb", "embedding_fraction", "tokenizer_name")
    attention = Options(given.get("attn_config", dict | None, None) or {})
    attention.ignore("attn_impl", "attn_uses_sequence_id")
    as_built = {
        "alibi": attention.get("alibi", bool, True),
        "attn_type": attention.get("attn_type", str, "multihead_attention") == "multihead_attention",
        "no_bias": given.get("no_bias", bool, True),
        "norm_type": given.get("norm_type", str, "layernorm").endswith("layernorm"),
    }
    if unbuilt := [name for name, is_built in as_built.items() if not is_built]:
        raise RelposError(f"MPT is built only with the usual {unbuilt[0]}.")

    most = attention.get("alibi_bias_max", Positive, 8)
    own = {
        "scheme": ALiBi(slopes=None if most == 8 else tuple(paper_slopes(fields["num_heads"]) ** (most / 8))),
        "d_ff": round(given.get("expansion_ratio", Positive, 4) * fields["d_model"]),
        "scale": attention.get("softmax_scale", Positive | None, None),
        "clip_qkv": attention.get("clip_qkv", Positive | None, None),
    }
    attention.check_all_read()
    return Positions(own, given.count("trained_seq_len max_seq_len", 2048))


def write_positions(config: ModelConfig, length: int) -> Json:
    """transformers fails past `max_seq_len`, though ALiBi has no limit. So the training length has a key of its own."""
    lengths = {"max_seq_len": max(length, _LONGEST_TEXT), "trained_seq_len": length}
    return lengths | {"attn_config": {"softmax_scale": config.scale, "clip_qkv": config.clip_qkv}}


NAMES = {
    "embedding": "wte",
    "attention_norm": "blocks.{}.norm_1",
    "query key value": "blocks.{}.attn.Wqkv",
    "out": "blocks.{}.attn.out_proj",
    "feed_forward_norm": "blocks.{}.norm_2",
    "up": "blocks.{}.ffn.up_proj",
    "down": "blocks.{}.ffn.down_proj",
    "final_norm": "norm_f",
}
MPT = Family("MptForCausalLM", "transformer.", TABLE, read_positions, write_positions, NAMES)
