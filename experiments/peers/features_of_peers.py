"""The peers' side of features.py: transformers, PyTorch, x-transformers and the harness's own backend, all eager."""

import itertools
import os
from typing import Any

import numpy as np
import torch
import transformers
from feature_inputs import Call, new_folder, new_prompts, place_of, random_tokens, requests, serve_features

from relpos_jax.runtime import keep_freed_memory
from relpos_jax.schemes.t5 import buckets


def _load(model: str) -> Any:
    if model == "hybrid" and not os.path.exists(place_of(model)):  # Five local layers and a global one, twice.
        sizes = {"vocab_size": 8192, "hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 256}
        transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes, **heads)).save_pretrained(place_of(model))
    return transformers.AutoModelForCausalLM.from_pretrained(place_of(model), dtype=torch.float32).eval()


def _continue(model: Any, prompt: torch.Tensor, steps: int, **choices: Any) -> torch.Tensor:
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=steps, **choices)


def notebook(text: str, model: str, steps: int, top_p: float) -> Call:
    loaded, tokenizer, prompts = _load(model), transformers.AutoTokenizer.from_pretrained(model), new_prompts(text)
    choices = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {"do_sample": False}

    def answer(prompt: str) -> str:
        return tokenizer.decode(
            _continue(loaded, tokenizer(prompt, return_tensors="pt").input_ids, steps, **choices)[0]
        )

    return lambda: list(map(answer, itertools.islice(prompts, 5)))


def generate(_: str, model: str, rows: int, length: int, steps: int) -> Call:
    loaded, prompt = _load(model), torch.tensor(random_tokens(rows, length))
    return lambda: _continue(loaded, prompt, steps, do_sample=False, eos_token_id=None)


def with_sinks(text: str, model: str, window: int, steps: int) -> Call:
    """transformers has no sinks. It keeps every key, which here is about as many."""
    return generate(text, model, 1, window, steps)


def encoder(_: str, rows: int, length: int) -> Call:
    inputs = [torch.randn(rows, 8, length, 64, requires_grad=True) for _ in range(3)]
    table = torch.zeros(8, 32, requires_grad=True)
    places = torch.tensor(buckets(np.arange(length) - np.arange(length)[:, None], 32, 128, True))

    def gradients() -> object:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, table[:, places][None])
        return torch.autograd.grad(out.sum(), [*inputs, table])

    return lambda: [gradients() for _ in range(5)]


def task(_: str, rows: int, length: int, steps: int) -> Call:
    """A plain loop round x-transformers, of our default size. It draws its tokens in one call, and saves nothing."""
    from x_transformers import Decoder, TransformerWrapper

    def train() -> None:
        layers = Decoder(dim=64, depth=2, heads=4, attn_dim_head=16, alibi_pos_bias=True, attn_flash=True)
        model = TransformerWrapper(num_tokens=256, max_seq_len=0, attn_layers=layers, use_abs_pos_emb=False)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(steps):
            tokens = torch.randint(26, (rows, length + 1))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return train


def harness(text: str, model: str, count: int) -> Call:
    from lm_eval.models.huggingface import HFLM

    backend = HFLM(model, device="cpu", dtype="float32", batch_size=min(count, 32))
    return lambda: backend.generate_until(requests(text, count))


def export(_: str, model: str) -> Call:
    parts = _load(model), transformers.AutoTokenizer.from_pretrained(model)
    return lambda: [each.save_pretrained(folder) for folder in [new_folder()] for each in parts]


if __name__ == "__main__":
    if "LD_PRELOAD" in os.environ:  # This is the peer at its best.
        keep_freed_memory()
    serve_features(globals())
