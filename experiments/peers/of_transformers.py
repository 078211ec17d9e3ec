"""Decoding, scoring and tuning with Hugging Face's transformers."""

import functools
import time
from typing import Any

import torch
import transformers
from worker import PYTHIA, SMOL, Speed, seconds


@functools.cache
def _model(name: str) -> Any:
    if name == "smol":
        return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 4096}
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0}
    config = transformers.GPTNeoXConfig(
        num_hidden_layers=4, num_attention_heads=4, use_parallel_residual=False, rope_parameters=rope, **sizes
    )
    return transformers.GPTNeoXForCausalLM(config).eval()


def decoder(name: str, context: int, steps: int, compiled: bool) -> Speed:
    """Tokens a second in a bare greedy loop, which is faster than `generate`. Compiling needs a static cache."""
    model, prompt = _model(name), torch.ones((1, context), dtype=torch.long)

    def next_token(tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        return model(tokens, cache=cache, logits_to_keep=1).logits.argmax(-1)

    step = torch.compile(next_token, dynamic=False) if compiled else next_token

    @torch.no_grad()
    def run() -> float:
        cache = transformers.StaticCache(model.config, context + steps) if compiled else transformers.DynamicCache()
        token, start = next_token(prompt, cache), time.perf_counter()
        for _ in range(steps):
            token = step(token, cache)
        speed = steps / (time.perf_counter() - start)
        assert cache.get_seq_length() == context + steps  # It ignores an argument that it does not know.
        return speed

    return run


def scorer(length: int, compiled: bool) -> Speed:
    """Tokens a second, for each token's loss in one chunk."""
    model, tokens = _model("smol"), torch.randint(49_152, (1, length + 1))

    def losses(tokens: torch.Tensor) -> torch.Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:], reduction="none")

    step = torch.no_grad()(torch.compile(losses, dynamic=False) if compiled else losses)
    return lambda: length / seconds(lambda: step(tokens))


def tuner(rows: int, length: int, compiled: bool) -> Speed:
    """Tokens a second in steps of fused AdamW on Pythia-70m, with the gradient clipped as ours is."""
    model = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32).train()
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), torch.randint(50_000, (rows, length))

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    forward = torch.compile(loss, dynamic=False) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        forward(tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return lambda: rows * length / seconds(step, 6.0)
