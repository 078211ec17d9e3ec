"""The real t5-small, encoder and decoder, around `RelativeAttention`. It needs the extra "pretrained".

python examples/translate_with_t5.py "The house is wonderful."
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import relpos_jax as rp

NAME = "google-t5/t5-small"
LAYERS, HEADS, WIDTH = 6, 8, 512
START, END, MOST_TOKENS = 0, 1, 64

Weights = dict[str, jax.Array]

ENCODER = rp.RelativeAttention(rp.T5(), causal=False, scale=1.0)
DECODER = rp.RelativeAttention(rp.T5(), causal=True, scale=1.0)
ACROSS = rp.RelativeAttention(rp.NoPositions(), causal=False, scale=1.0)


def norm(w: Weights, name: str, x: jax.Array) -> jax.Array:
    return nn.RMSNorm(epsilon=1e-6).apply({"params": {"scale": w[f"{name}.weight"]}}, x)


def attend(
    w: Weights, name: str, layer: rp.RelativeAttention, params: Weights, x: jax.Array, source: jax.Array
) -> jax.Array:
    def project(which: str, h: jax.Array) -> jax.Array:
        return (h @ w[f"{name}.{which}.weight"].T).reshape(*h.shape[:2], HEADS, -1)

    heads = layer.apply({"params": params}, project("q", x), project("k", source), project("v", source))
    return heads.reshape(x.shape) @ w[f"{name}.o.weight"].T


def run_stack(w: Weights, stack: str, tokens: jax.Array, encoded: jax.Array | None = None) -> jax.Array:
    table = {"table": w[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]}  # For all its layers.
    x = w["shared.weight"][tokens]
    for i in range(LAYERS):
        sublayers = (f"{stack}.block.{i}.layer.{n}" for n in range(3))
        name = next(sublayers)
        h = norm(w, f"{name}.layer_norm", x)
        x += attend(w, f"{name}.SelfAttention", ENCODER if encoded is None else DECODER, table, h, h)
        if encoded is not None:
            name = next(sublayers)
            x += attend(w, f"{name}.EncDecAttention", ACROSS, {}, norm(w, f"{name}.layer_norm", x), encoded)
        name = next(sublayers)
        hidden = nn.relu(norm(w, f"{name}.layer_norm", x) @ w[f"{name}.DenseReluDense.wi.weight"].T)
        x += hidden @ w[f"{name}.DenseReluDense.wo.weight"].T
    return norm(w, f"{stack}.final_layer_norm", x)


@jax.jit
def encode(w: Weights, source: jax.Array) -> jax.Array:
    return run_stack(w, "encoder", source)


@jax.jit
def decode(w: Weights, target: jax.Array, encoded: jax.Array) -> jax.Array:
    return run_stack(w, "decoder", target, encoded) @ w["shared.weight"].T * WIDTH**-0.5


def load() -> tuple[Weights, tokenizers.Tokenizer]:
    weights = jax.tree.map(jnp.asarray, load_file(hf_hub_download(NAME, "model.safetensors")))
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    return weights, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From its version 1.0.


def translate(sentence: str) -> str:
    """Greedily. The decoder is causal, so the places that are yet to be filled change nothing."""
    weights, tokenizer = load()
    encoded = encode(weights, np.array([tokenizer.encode(f"translate English to German: {sentence}").ids]))
    target = np.full((1, MOST_TOKENS), START)
    for t in range(1, MOST_TOKENS):
        target[0, t] = decode(weights, target, encoded)[0, t - 1].argmax()
        if target[0, t] == END:
            break
    return tokenizer.decode(target[0].tolist(), skip_special_tokens=True)


if __name__ == "__main__":
    print(translate(" ".join(sys.argv[1:]) or "The house is wonderful."))
