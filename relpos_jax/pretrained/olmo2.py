"""OLMo 2 (Team OLMo 2025) is Llama with norms on each sublayer's output, and across all heads of q and k."""

from relpos_jax.pretrained import llama

TABLE = llama.table(
    {"vocab_size": 50304, "norm_epsilon": 1e-5}, norm="output", qk_norm="across_heads", **llama.ATTENTION_BIAS
)
NAMES = llama.NAMES | {
    "attention_output_norm": "layers.{}.post_attention_layernorm",
    "feed_forward_output_norm": "layers.{}.post_feedforward_layernorm",
}
OLMO2 = llama.family("Olmo2ForCausalLM", TABLE, names=NAMES)
