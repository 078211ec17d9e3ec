"""Mistral (Jiang et al. 2023) is Llama with a window in every layer."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count
from relpos_jax.pretrained import llama
from relpos_jax.pretrained.family import Json, Positions
from relpos_jax.pretrained.stored import Options


def read_positions(given: Options, fields: Json) -> Positions:
    window = given.get("sliding_window", Count | None, 4096)
    return llama.with_layers(llama.read_positions(given, fields, length=131072), [window])


def write_positions(config: ModelConfig, length: int) -> Json:
    return llama.write_positions(config, length) | {"sliding_window": config.widest_window}


TABLE = llama.table({"d_ff": 14336, "num_kv_heads": 8})
MISTRAL = llama.family("MistralForCausalLM", TABLE, read_positions, write_positions)
