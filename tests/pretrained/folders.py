"""Writes a tiny Hugging Face folder. Its vocabulary is the bytes, so it needs no tokenizer."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.data.tokenizer_shapes import SHAPES, SPECIAL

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
    table = (options.get("vocab_size", 256), 8)
    shapes |= {"model.embed_tokens": table, "model.norm": (8,), "lm_head": table}
    rng = np.random.default_rng(seed)
    folder.mkdir(exist_ok=True)
    tensors = {f"{name}.weight": rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | options))
    return folder


def write_llama_with_tokenizer(folder, adds=None, **options):
    """Its ids 0, 1 and 2 are <unk>, <s> and </s>. The tokenizer `adds` one of those before each text."""
    write_llama(folder, **{"vocab_size": 261, "bos_token_id": 1, "eos_token_id": 2} | options)
    tokenizer = dict(SHAPES["byte level"])
    if adds is not None:
        single = [{"SpecialToken": {"id": SPECIAL[adds], "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        special = {SPECIAL[adds]: {"id": SPECIAL[adds], "ids": [adds], "tokens": [SPECIAL[adds]]}}
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": special,
        }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


TEMPLATE = (
    "{% for each in messages %}{% if each.role == 'system' %}{{ raise_exception('No system.') }}{% endif %}"
    "{{ each.role }}: {{ each.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)


def write_chat_model(folder, adds=None):
    write_llama_with_tokenizer(folder, adds, pad_token_id=0)
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | ({"bos_token": "<s>"} if adds else {})))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "do_sample": True, "top_p": 0.9}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
