"""Describes Llama (Touvron et al. 2023), and what the families that descend from it share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Positive
from relpos_jax.pretrained.family import Family, Json, Option, Positions
from relpos_jax.pretrained.rope import read_rope, write_rope
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.rope import RoPE

NAMES = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    **{name: f"layers.{{}}.self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "feed_forward_norm": "layers.{}.post_attention_layernorm",
    **{name: f"layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")},
    "final_norm": "norm",
}

ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "out_bias"), Option("attention_bias", False))

TABLE: dict[str, object] = {
    "vocab_size": Option("vocab_size", 32000),
    "num_layers": Option("num_hidden_layers", 32),
    "d_model": Option("hidden_size", 4096),
    "num_heads": Option("num_attention_heads", 32),
    "head_dim": Option("head_dim", None),
    "num_kv_heads": Option("num_key_value_heads", None),
    "d_ff": Option("intermediate_size", 11008),
    "norm_epsilon": Option("rms_norm_eps", 1e-6),
    "activation": Option("hidden_act", "silu"),
    "tie_embeddings": Option("tie_word_embeddings", False),
    "norm_type": "rms",
    "gated": True,
    "ff_bias": False,
}


def table(defaults: Json, **entries: object) -> dict[str, object]:
    """Returns Llama's table, with other `defaults` for some of its options, and with other entries."""
    options = {field: entry for field, entry in TABLE.items() if isinstance(entry, Option)}
    return TABLE | {field: options[field]._replace(default=each) for field, each in defaults.items()} | entries


def read_positions(given: Options, fields: Json, length: int = 2048, base: float = 10000.0) -> Positions:
    """Reads RoPE on whole heads. `length` and `base` are the family's defaults."""
    given.ignore("is_llama_config")
    length = given.count("max_position_embeddings", length)
    head_dim = fields["head_dim"] or fields["d_model"] // fields["num_heads"]
    base, share = given.get("rope_theta", Positive, base), given.get("partial_rotary_factor", Positive | None, None)
    rope = read_rope(given, head_dim, length, base, share or 1)
    if rope.rotary_dim is not None:
        raise RelposError("This family rotates whole heads, so partial_rotary_factor must be 1.")
    return Positions({"scheme": rope, "head_dim": head_dim}, length)


def write_positions(config: ModelConfig, length: int) -> Json:
    return write_rope(next((each for each in config.schemes if isinstance(each, RoPE)), config.scheme), length)


def read_windows(given: Options, window: int | None, slides: Sequence[bool]) -> list[int | None]:
    """Returns each layer's window. `slides` says which layers have one, unless the config has `layer_types`."""
    if types := given.get("layer_types", tuple[Literal["full_attention", "sliding_attention"], ...] | None, None):
        if len(types) != len(slides) or ("sliding_attention" in types and window is None):
            raise RelposError("layer_types needs an entry for each layer, and use_sliding_window if any slides.")
        slides = [each == "sliding_attention" for each in types]
    return [window if each else None for each in slides]


def write_windows(config: ModelConfig) -> Json:
    windows = [config.layer(i).window for i in range(config.num_layers)]
    types = ["sliding_attention" if each else "full_attention" for each in windows]
    return {"sliding_window": next(filter(None, windows), None), "layer_types": types}


def with_layers(positions: Positions, windows: Sequence[int | None], schemes: Sequence[object] = ()) -> Positions:
    """Gives each layer its window, and its entry of `schemes`, which is a scheme or "model"."""
    scaling = positions.fields["scheme"].scaling
    if any(windows) and scaling and scaling.follows_the_length:
        raise RelposError(
            f"{scaling.type} scaling beside a sliding_window is not built: "
            "here it would follow the window, and in transformers the length of the text."
        )
    fields: Json = {"window": windows[0]}
    if len(set(windows)) > 1 or set(schemes) - {"model"}:
        layers = zip(windows, schemes or ["model"] * len(windows), strict=True)
        fields = {"layers": [{"window": window or "model", "scheme": scheme} for window, scheme in layers]}
    length = min(max(each or positions.length for each in windows), positions.length)
    return positions._replace(fields=positions.fields | fields, length=length)


def family(
    architecture: str,
    entries: Mapping[str, object],
    read: Callable[[Options, Json], Positions] = read_positions,
    write: Callable[[ModelConfig, int], Json] = write_positions,
    **others: Any,
) -> Family:
    return Family(architecture, "model.", entries, read, write, NAMES, ignored=("*.inv_freq",))._replace(**others)


LLAMA = family("LlamaForCausalLM", table({}, **ATTENTION_BIAS, ff_bias=Option("mlp_bias", False)))
