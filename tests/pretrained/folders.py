"""A tiny Hugging Face folder. Its vocabulary is the bytes, so it needs no tokenizer."""

import json

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 16,
}
_OF_A_LAYER = {
    "input_layernorm": (8,),
    "post_attention_layernorm": (8,),
    "self_attn.q_proj": (8, 8),
    "self_attn.k_proj": (4, 8),
    "self_attn.v_proj": (4, 8),
    "self_attn.o_proj": (8, 8),
    "mlp.gate_proj": (12, 8),
    "mlp.up_proj": (12, 8),
    "mlp.down_proj": (8, 12),
}


def write_llama(folder, seed=0, **options):
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in _OF_A_LAYER.items()}
    shapes |= {"model.embed_tokens": (256, 8), "model.norm": (8,), "lm_head": (256, 8)}
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    tensors = {f"{name}.weight": rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    return folder
