"""GPT-2 (Radford et al. 2019) has learned positions."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.pretrained.family import Family, Json, Option, Positions
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.learned import Learned

TABLE = {
    "vocab_size": Option("vocab_size", 50257),
    "num_layers": Option("n_layer num_hidden_layers", 12),
    "d_model": Option("n_embd hidden_size", 768),
    "num_heads": Option("n_head num_attention_heads", 12),
    "d_ff": Option("n_inner", None),
    "norm_epsilon": Option("layer_norm_epsilon", 1e-5),
    "activation": Option("activation_function", "gelu_new"),
    "tie_embeddings": Option("tie_word_embeddings", True),
    "qkv_bias": True,
    "out_bias": True,
}


def read_positions(given: Options, _: Json) -> Positions:
    given.ignore("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens")
    length = given.count("n_positions max_position_embeddings", 1024)
    scale = None if given.get("scale_attn_weights", bool, True) else 1.0
    return Positions({"scheme": Learned(max_length=length), "scale": scale}, length)


def write_positions(config: ModelConfig, length: int) -> Json:
    """Another scale goes into the weights, since transformers 4 ignores `scale_attn_weights` by default."""
    return {"n_positions": length}


NAMES = {
    "embedding": "wte",
    "positions_shared/position_table": "wpe",
    "attention_norm": "h.{}.ln_1",
    "query key value": "h.{}.attn.c_attn",
    "out": "h.{}.attn.c_proj",
    "feed_forward_norm": "h.{}.ln_2",
    "up": "h.{}.mlp.c_fc",
    "down": "h.{}.mlp.c_proj",
    "final_norm": "ln_f",
}
_MASKS = ("h.*.attn.bias", "h.*.attn.masked_bias")
GPT2 = Family(
    "GPT2LMHeadModel", "transformer.", TABLE, read_positions, write_positions, NAMES, ignored=_MASKS, inputs_first=True
)
