"""GPT-2 (Radford et al. 2019), with learned positions."""

from relpos_jax.model.config import ModelConfig
from relpos_jax.options import Count, Positive
from relpos_jax.pretrained.family import Described, Family
from relpos_jax.pretrained.stored import Options, Tensors, Weights, split_qkv
from relpos_jax.schemes.learned import Learned


def describe(given: Options) -> Described:
    given.ignore("n_ctx", "reorder_and_upcast_attn", "predict_special_tokens")
    length = given.count("n_positions max_position_embeddings", 1024)
    config = ModelConfig(
        scheme=Learned(max_length=length),
        vocab_size=given.count("vocab_size", 50257),
        num_layers=given.count("n_layer num_hidden_layers", 12),
        d_model=given.count("n_embd hidden_size", 768),
        num_heads=given.count("n_head num_attention_heads", 12),
        d_ff=given.get("n_inner", Count | None, None),
        scale=None if given.get("scale_attn_weights", bool, True) else 1.0,
        norm_epsilon=given.get("layer_norm_epsilon", Positive, 1e-5),
        activation=given.activation("activation_function", "gelu_new"),
        qkv_bias=True,
        out_bias=True,
        logit_bias=False,
        tie_embeddings=given.get("tie_word_embeddings", bool, True),
        scale_embeddings=False,
    )
    return Described(config, length)


def weights(tensors: Tensors, config: ModelConfig) -> Weights:
    tensors.ignore("h.*.attn.bias", "h.*.attn.masked_bias")  # The causal mask.
    yield from tensors.embeddings("wte.weight", "lm_head.weight", config.tie_embeddings)
    yield "positions_shared/position_table", tensors.take("wpe.weight")
    for i in range(config.num_layers):
        ours, theirs = f"layer_{i}", f"h.{i}"
        yield from tensors.norm(f"{ours}/attention_norm", f"{theirs}.ln_1")
        yield from split_qkv(ours, tensors.linear("", f"{theirs}.attn.c_attn", inputs_first=True), groups=1)
        yield from tensors.linear(f"{ours}/out", f"{theirs}.attn.c_proj", inputs_first=True)
        yield from tensors.norm(f"{ours}/feed_forward_norm", f"{theirs}.ln_2")
        yield from tensors.linear(f"{ours}/up", f"{theirs}.mlp.c_fc", inputs_first=True)
        yield from tensors.linear(f"{ours}/down", f"{theirs}.mlp.c_proj", inputs_first=True)
    yield from tensors.norm("final_norm", "ln_f")


GPT2 = Family(describe, weights, prefix="transformer.")
