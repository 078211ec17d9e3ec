"""Qwen2 is Llama with biases on q, k and v. Qwen3 normalises q and k instead."""

import json

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count, Natural
from relpos_jax.pretrained import llama
from relpos_jax.pretrained.family import Json, Positions
from relpos_jax.pretrained.stored import Options

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_window(given: Options, default: int | None) -> int | None:
    window = given.get("sliding_window", Count | None, default)
    return window if given.get("use_sliding_window", bool, False) else None


def read_positions(given: Options, fields: Json) -> Positions:
    first_to_slide = given.get("max_window_layers", Natural, 28)
    windows = llama.read_windows(
        given, read_window(given, 4096), [i >= first_to_slide for i in range(fields["num_layers"])]
    )
    return llama.with_layers(llama.read_positions(given, fields, length=32768), windows)


def write_positions(config: ModelConfig, length: int) -> Json:
    windows = llama.write_windows(config)
    return llama.write_positions(config, length) | windows | {"use_sliding_window": bool(windows["sliding_window"])}


def _is_qwens(text: str) -> bool:
    """For Qwen2, transformers 5 normalises and splits a text as Qwen does, whatever tokenizer.json says."""
    tokenizer = json.loads(text)
    first, *_ = (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    return tokenizer.get("normalizer") == {"type": "NFC"} and first.get("pattern") == {"Regex": _WORDS}


_DEFAULTS = {"vocab_size": 151936, "d_ff": 22016, "num_kv_heads": 32}
QWEN2 = llama.family("Qwen2ForCausalLM", llama.table(_DEFAULTS, qkv_bias=True), read_positions, write_positions)
QWEN2 = QWEN2._replace(keeps_tokenizer=_is_qwens)
QWEN3 = llama.family(
    "Qwen3ForCausalLM",
    llama.table(_DEFAULTS | {"head_dim": 128}, qk_norm=True, **llama.ATTENTION_BIAS),
    read_positions,
    write_positions,
)
