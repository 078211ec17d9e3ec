"""PyTorch's attention and x-transformers' model."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from worker import seconds, serve
from x_transformers import Decoder, TransformerWrapper
from x_transformers.attend import Attend
from x_transformers.x_transformers import CoPE, DataDependentAlibi

from relpos_jax.runtime import keep_freed_memory
from relpos_jax.schemes.alibi import paper_slopes
from relpos_jax.schemes.t5 import buckets


@functools.cache
def _attention(kind: str, dtype: str) -> Callable[[], Any]:
    g, *inputs = (torch.randn(1, 8, 2048, 64, dtype=getattr(torch, dtype), requires_grad=True) for _ in range(4))
    offsets = np.arange(2048) - np.arange(2048)[:, None]
    hidden = torch.tensor(np.where(offsets > 0, -np.inf, 0), dtype=g.dtype)
    fixed = torch.tensor(paper_slopes(8)[:, None, None] * offsets, dtype=g.dtype)[None] + hidden
    table, rows = torch.randn(8, 32, dtype=g.dtype, requires_grad=True), torch.tensor(buckets(offsets, 32, 128, False))

    def step() -> Any:
        bias = None if kind == "none" else fixed if kind == "alibi" else (table[:, rows] + hidden)[None]
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, bias, is_causal=bias is None)
        return torch.autograd.grad(out, [*inputs, table], g, allow_unused=True)

    return step


def attention(kind: str, dtype: str) -> float:
    return seconds(_attention(kind, dtype))


@functools.cache
def _newer_scheme(kind: str, fused: bool) -> Callable[[], Any]:
    g, q, k, v = (torch.randn(1, 8, 2048, 64, requires_grad=True) for _ in range(4))
    scheme = DataDependentAlibi(512, 8) if kind == "fox" else CoPE(64, 8, 64)
    attend = Attend(causal=True, heads=8, flash=fused, cope=scheme if kind == "cope" else None)

    def step() -> Any:
        bias = scheme(v.transpose(1, 2).flatten(2)) if kind == "fox" else None
        out, _ = attend(q, k, v, attn_bias=bias)
        return torch.autograd.grad(out, [q, k, v, *scheme.parameters()], g)

    return step


def newer_scheme(kind: str) -> float:
    """With or without SDPA, which CoPE does not allow."""
    return min(seconds(_newer_scheme(kind, fused)) for fused in {False, kind == "fox"})


@functools.cache
def _model(kind: str, dtype: str, fused: bool, segment: int, memory: int, training: bool) -> Callable[[], Any]:
    scheme = {"alibi_pos_bias" if kind == "alibi" else "rel_pos_bias": True}
    layers = Decoder(dim=256, depth=4, heads=4, attn_flash=fused, **scheme)
    sizes = {"num_tokens": 256, "max_seq_len": segment, "max_mem_len": memory}
    model = TransformerWrapper(attn_layers=layers, use_abs_pos_emb=False, tie_embedding=True, **sizes).train(training)
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 1e-3, fused=True), torch.randint(256, (8, segment + 1))
    memories = [torch.randn(8, memory, 256) for _ in range(4)]

    def step() -> None:
        with torch.inference_mode(not training), torch.autocast("cpu", enabled=dtype == "bfloat16"):
            logits, memories[:] = model(tokens[:, :-1], mems=memories, return_mems=True)
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        if training:
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return step


def _fastest(kind: str, dtype: str, segment: int, memory: int, training: bool) -> float:
    """Tokens a second, with or without SDPA, which x-transformers does not allow under T5."""
    steps = [_model(kind, dtype, fused, segment, memory, training) for fused in {False, kind == "alibi"}]
    return 8 * segment / min(seconds(step, 1.5) for step in steps)


def train(kind: str, dtype: str) -> float:
    return _fastest(kind, dtype, 256, 256, training=True)


def stream(kind: str, dtype: str) -> float:
    return _fastest(kind, dtype, 64, 1024, training=False)


if __name__ == "__main__":
    keep_freed_memory()  # It helps PyTorch as it helps us.
    serve(globals())
