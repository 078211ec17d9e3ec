"""A user could run these baselines in place of our backends. All take causal attention with no memory."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.arrays import Queries
from relpos_jax.attention.dispatch import Unnamed
from relpos_jax.attention.operands import Operands
from relpos_jax.attention.reference import skew
from relpos_jax.bench.attention import median_ms
from relpos_jax.schemes.alibi import paper_slopes
from relpos_jax.schemes.t5 import buckets
from relpos_jax.tables import Row

if TYPE_CHECKING:
    from torch import Tensor

# With PyTorch's own, T5's table needs more shared memory than an H100 has. These were the fastest of four there.
_FLEX_OPTIONS = {"t5": {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64, "bwd_num_stages": 2}}


@Unnamed
def vendor(operands: Operands) -> Queries:
    """Calls cuDNN on a GPU, splash or flash attention on a TPU, and `jax.nn` elsewhere. A bias is made dense."""
    q, k, v, scale = operands.q, operands.k, operands.v, operands.scale
    batch, length, heads, _ = q.shape
    bias = operands.terms.over(range(-length, length)).bias
    if bias is not None:
        bias = skew(jnp.repeat(bias[:, None], length, axis=1))[None]

    platform = jax.default_backend()
    if platform != "tpu":
        bias = None if bias is None else bias.astype(q.dtype)
        how: Literal["cudnn", "xla"] = "cudnn" if platform == "gpu" else "xla"
        return jax.nn.dot_product_attention(q, k, v, bias, scale=scale, is_causal=True, implementation=how)

    from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

    from relpos_jax.attention.tpu import splash

    if bias is None:
        return splash.attend(operands)
    bias = jnp.broadcast_to(bias / scale, (batch, heads, length, length))  # It scales the bias with the scores.
    return flash_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), bias, causal=True, sm_scale=scale).swapaxes(1, 2)


def flex_attention(
    kind: str, shape: tuple[int, ...], device: str, compiled: bool = True
) -> tuple[Callable[..., "Tensor"], "Tensor"]:
    """Returns PyTorch's FlexAttention under T5 or ALiBi as a function of [B, H, T, D] tensors, and T5's table."""
    import torch
    from torch.nn.attention import flex_attention as flex

    _, length, heads, _ = shape
    table = torch.randn(32, heads, device=device)
    rows = torch.tensor(buckets(-np.arange(length), 32, 128, False), device=device)
    slopes = torch.tensor(paper_slopes(heads), dtype=torch.float32, device=device)
    causal = flex.create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, device)
    attend = torch.compile(flex.flex_attention) if compiled else flex.flex_attention

    def run(q: "Tensor", k: "Tensor", v: "Tensor") -> "Tensor":
        by_distance = table[rows].T.contiguous()
        scores = {
            "t5": lambda s, b, h, i, j: s + by_distance[h, abs(i - j)],
            "alibi": lambda s, b, h, i, j: s - slopes[h] * (i - j),
        }
        return attend(q, k, v, scores[kind], causal, kernel_options=_FLEX_OPTIONS.get(kind))

    return run, table


def time_flex(kind: str, shape: tuple[int, ...], dtype: str, repeats: int) -> Row:
    import torch

    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        return {"note": "Skipped: FlexAttention's backward pass needs a GPU and a CUDA build of PyTorch."}
    attend, table = flex_attention(kind, shape, "cuda")
    draw = functools.partial(torch.randn, shape, dtype=getattr(torch, dtype), device="cuda")
    g, *inputs = (draw().transpose(1, 2).contiguous() for _ in range(4))
    learned = [x.requires_grad_() for x in ([*inputs, table] if kind == "t5" else inputs)]

    def step() -> None:
        torch.autograd.grad(attend(*inputs), learned, g)
        torch.cuda.synchronize()

    return {"ms": median_ms(step, repeats), "share": 1.0}
