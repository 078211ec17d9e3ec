"""The peers. Each answer has a speed for every setting that the peer allows, with `torch.compile` and without."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import of_transformers
import of_x_transformers
import torch
import torch._functorch.config
from worker import Speed, seconds, serve

from relpos_jax.runtime import keep_freed_memory
from relpos_jax.schemes.alibi import paper_slopes
from relpos_jax.schemes.t5 import buckets

BySetting = dict[str, float]


@functools.cache
def _prepared(make: Callable[..., Speed], *case: Any, **switches: bool) -> Speed:
    return make(*case, **switches)


def _in_every_setting(make: Callable[..., Speed], *case: Any, **choices: set[bool]) -> BySetting:
    choices["compiled"] = {False, True}
    speeds = {}
    for values in itertools.product(*choices.values()):
        switches = dict(zip(choices, values, strict=True))
        name = " and ".join(name for name, is_on in switches.items() if is_on) or "eager"
        speeds[name] = _prepared(make, *case, **switches)()
    return speeds


def matmul_gflops() -> float:
    x = torch.ones(2048, 2048)
    return 2 * 2048**3 / seconds(lambda: x @ x) / 1e9


def _sdpa(kind: str, dtype: str, compiled: bool) -> Speed:
    """Forward and backward passes a second."""
    g, *inputs = (torch.randn(1, 8, 2048, 64, dtype=getattr(torch, dtype), requires_grad=True) for _ in range(4))
    offsets = np.arange(2048) - np.arange(2048)[:, None]
    hidden = torch.tensor(np.where(offsets > 0, -np.inf, 0), dtype=g.dtype)
    fixed = torch.tensor(paper_slopes(8)[:, None, None] * offsets, dtype=g.dtype)[None] + hidden
    table, rows = torch.randn(8, 32, dtype=g.dtype, requires_grad=True), torch.tensor(buckets(offsets, 32, 128, False))

    def forward() -> torch.Tensor:
        bias = None if kind == "none" else fixed if kind == "alibi" else (table[:, rows] + hidden)[None]
        return torch.nn.functional.scaled_dot_product_attention(*inputs, bias, is_causal=bias is None)

    step = torch.compile(forward, dynamic=False) if compiled else forward
    return lambda: 1 / seconds(lambda: torch.autograd.grad(step(), [*inputs, table], g, allow_unused=True))


def attention(kind: str, dtype: str) -> BySetting:
    return _in_every_setting(_sdpa, kind, dtype)


def newer_scheme(kind: str) -> BySetting:
    """x-transformers allows no SDPA under CoPE or T5."""
    return _in_every_setting(of_x_transformers.attention, kind, sdpa={False, kind == "fox"})


def train(kind: str, dtype: str) -> BySetting:
    return _in_every_setting(of_x_transformers.model, kind, dtype, 256, 256, True, sdpa={False, kind == "alibi"})


def stream(kind: str, dtype: str) -> BySetting:
    return _in_every_setting(of_x_transformers.model, kind, dtype, 64, 1024, False, sdpa={False, kind == "alibi"})


def decode(name: str, context: int, steps: int) -> BySetting:
    return _in_every_setting(of_transformers.decoder, name, context, steps)


def score(length: int) -> BySetting:
    return _in_every_setting(of_transformers.scorer, length)


def tune(rows: int, length: int) -> BySetting:
    return _in_every_setting(of_transformers.tuner, rows, length)


if __name__ == "__main__":
    keep_freed_memory()  # It helps PyTorch as it helps us.
    torch.compiler.config.recompile_limit = 64  # Several cases share a function. Past the limit it would run eagerly.
    # From this cache, PyTorch 2.13 reads back a wrong shape for x-transformers' memories.
    torch._functorch.config.enable_autograd_cache = False
    serve(globals())
