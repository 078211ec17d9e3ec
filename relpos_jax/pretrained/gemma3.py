"""Gemma 3's text model (Gemma Team 2025) has local and global layers, each kind with its own RoPE."""

from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count, Positive
from relpos_jax.pretrained import llama, olmo2
from relpos_jax.pretrained.family import Json, Option, Positions
from relpos_jax.pretrained.rope import write_rope
from relpos_jax.pretrained.stored import Options

_DEFAULTS = {"vocab_size": 262208, "num_layers": 26, "d_model": 2304, "d_ff": 9216, "tie_embeddings": True}
TABLE = llama.table(
    _DEFAULTS | {"num_heads": 8, "num_kv_heads": 4, "head_dim": 256},
    activation=Option("hidden_activation", "gelu_pytorch_tanh"),
    norm="sandwich",
    qk_norm=True,
    scale_embeddings=True,
    **llama.ATTENTION_BIAS,
)
NAMES = olmo2.NAMES | {"feed_forward_norm": "layers.{}.pre_feedforward_layernorm"}


def read_positions(given: Options, fields: Json) -> Positions:
    length = given.count("max_position_embeddings", 131072)
    tables = given.get("rope_parameters", dict | None, None) or {}
    if strays := tables.keys() - {"full_attention", "sliding_attention"}:
        raise RelposError(f"rope_parameters must have a table for each type of layer, not {min(strays)}.")
    scaling = given.get("rope_scaling", dict | None, None) or {}

    def rope(table: Json | None, name: str, base: float) -> object:
        own = Options({"rope_parameters": table, "rope_theta": given.get(name, Positive, base)})
        return llama.read_positions(own, fields, length).fields["scheme"]

    far = rope((tables.get("full_attention") or {}) | scaling, "rope_theta", 1e6)
    near = rope(tables.get("sliding_attention"), "rope_local_base_freq", 1e4)
    window, every = given.get("sliding_window", Count | None, 4096), given.count("sliding_window_pattern", 6)
    windows = llama.read_windows(given, window, [bool((i + 1) % every) for i in range(fields["num_layers"])])
    scale = given.get("query_pre_attn_scalar", Positive, 256) ** -0.5
    positions = Positions({"scheme": far, "scale": scale}, length, is_stretched=True)
    llama.with_layers(Positions({"scheme": near}, length), windows)  # Refuses what it cannot have beside a window.
    return llama.with_layers(positions, windows, [near if each else "model" for each in windows])


def write_positions(config: ModelConfig, length: int) -> Json:
    """Uses the keys that transformers 4 reads too. They have no scaling for the local layers."""
    windows = llama.write_windows(config)
    schemes = {name: config.layer(i).scheme for i, name in enumerate(windows["layer_types"])}
    far, near = (write_rope(schemes.get(f"{name}_attention", config.scheme), length) for name in ("full", "sliding"))
    scalar = round(config.scale**-2) if config.scale else config.head_size
    more = far | {"max_position_embeddings": length, "rope_local_base_freq": near["rope_theta"]}
    more["query_pre_attn_scalar"] = max(scalar, 1)
    return windows | more | {"sliding_window": windows["sliding_window"] or length}


GEMMA3 = llama.family("Gemma3ForCausalLM", TABLE, read_positions, write_positions, names=NAMES, norm_offset=1.0)
