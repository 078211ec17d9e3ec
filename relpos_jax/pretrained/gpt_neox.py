"""GPT-NeoX (Black et al. 2022) and Pythia have RoPE on a part of each head."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Positive, Share
from relpos_jax.pretrained.family import Family, Json, Option, Positions
from relpos_jax.pretrained.rope import read_rope, write_rope
from relpos_jax.pretrained.stored import Options

TABLE = {
    "vocab_size": Option("vocab_size", 50432),
    "num_layers": Option("num_hidden_layers", 44),
    "d_model": Option("hidden_size", 6144),
    "num_heads": Option("num_attention_heads", 64),
    "d_ff": Option("intermediate_size", 24576),
    "norm_epsilon": Option("layer_norm_eps", 1e-5),
    "parallel_residual": Option("use_parallel_residual", True),
    "activation": Option("hidden_act", "gelu"),
    "qkv_bias": Option("attention_bias", True),
    "out_bias": Option("attention_bias", True),
    "tie_embeddings": Option("tie_word_embeddings", False),
}


def read_positions(given: Options, fields: Json) -> Positions:
    length = given.count("max_position_embeddings", 2048)
    base = given.get("rotary_emb_base rope_theta", Positive, 10000.0)
    share = given.get("rotary_pct partial_rotary_factor", Share, 0.25)
    return Positions(
        {"scheme": read_rope(given, fields["d_model"] // fields["num_heads"], length, base, share)}, length
    )


def write_positions(config: ModelConfig, length: int) -> Json:
    written = write_rope(config.scheme, length)
    rotated = getattr(config.scheme, "rotary_dim", None) or config.head_size
    share = rotated / config.head_size
    share += 1e-9 * (int(config.head_size * share) < rotated)  # transformers rounds the product down.
    written["rotary_emb_base"] = written.pop("rope_theta")
    return written | {"rotary_pct": share}


NAMES = {
    "embedding": "embed_in",
    "attention_norm": "layers.{}.input_layernorm",
    "query key value": "layers.{}.attention.query_key_value",
    "out": "layers.{}.attention.dense",
    "feed_forward_norm": "layers.{}.post_attention_layernorm",
    "up": "layers.{}.mlp.dense_h_to_4h",
    "down": "layers.{}.mlp.dense_4h_to_h",
    "final_norm": "final_layer_norm",
}
GPT_NEOX = Family(
    "GPTNeoXForCausalLM",
    "gpt_neox.",
    TABLE,
    read_positions,
    write_positions,
    NAMES,
    fuses_by_head=True,
    heads=("embed_out.weight", "lm_head.weight"),
    ignored=("layers.*.attention.bias", "layers.*.attention.masked_bias", "*.inv_freq"),
)
