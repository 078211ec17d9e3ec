"""GPT-2 (Radford et al. 2019), with learned positions."""

from collections.abc import Iterator

from relpos_jax.model.config import ModelConfig
from relpos_jax.pretrained.family import Family, Json, Link, Option, Positions, fused_qkv, linear, norm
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


def links(config: ModelConfig) -> Iterator[Link]:
    yield Link("wte.weight", ("embedding",))
    yield Link("wpe.weight", ("positions_shared/position_table",))
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"h.{i}"
        yield from norm(f"{ours}/attention_norm", f"{theirs}.ln_1")
        yield from fused_qkv(ours, f"{theirs}.attn.c_attn", groups=1, inputs_first=True)
        yield from linear(f"{ours}/out", f"{theirs}.attn.c_proj", inputs_first=True)
        yield from norm(f"{ours}/feed_forward_norm", f"{theirs}.ln_2")
        yield from linear(f"{ours}/up", f"{theirs}.mlp.c_fc", inputs_first=True)
        yield from linear(f"{ours}/down", f"{theirs}.mlp.c_proj", inputs_first=True)
    yield from norm("final_norm", "ln_f")


_MASKS = ("h.*.attn.bias", "h.*.attn.masked_bias")
GPT2 = Family("GPT2LMHeadModel", "transformer.", TABLE, read_positions, write_positions, links, ignored=_MASKS)
