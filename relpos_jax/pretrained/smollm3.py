"""SmolLM3 (Hugging Face 2025) is Llama with no positions (NoPE) in every fourth layer."""

from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Natural
from relpos_jax.pretrained import llama, qwen
from relpos_jax.pretrained.family import Json, Option, Positions
from relpos_jax.pretrained.stored import Options
from relpos_jax.schemes.none import NoPositions

_DEFAULTS = {"vocab_size": 128256, "num_layers": 36, "d_model": 2048, "num_heads": 16, "num_kv_heads": 4}
TABLE = llama.table(_DEFAULTS | {"tie_embeddings": True}, **llama.ATTENTION_BIAS, ff_bias=Option("mlp_bias", False))


def read_positions(given: Options, fields: Json) -> Positions:
    """`no_rope_layers` is 1 at the layers that do have RoPE."""
    given.ignore("max_window_layers")
    count, every = fields["num_layers"], given.count("no_rope_layer_interval", 4)
    has_rope = given.get("no_rope_layers", tuple[Natural, ...] | None, None) or [(i + 1) % every for i in range(count)]
    if len(has_rope) < count:
        raise RelposError("no_rope_layers needs an entry for each layer.")
    windows = llama.read_windows(given, qwen.read_window(given, None), [not each for each in has_rope[:count]])
    schemes = ["model" if each else NoPositions() for each in has_rope[:count]]
    return llama.with_layers(llama.read_positions(given, fields, length=32768, base=2e6), windows, schemes)


def write_positions(config: ModelConfig, length: int) -> Json:
    has_rope = [int(config.layer(i).scheme != NoPositions()) for i in range(config.num_layers)]
    return qwen.write_positions(config, length) | {"no_rope_layers": has_rope}


SMOLLM3 = llama.family("SmolLM3ForCausalLM", TABLE, read_positions, write_positions)
