"""Checks that a scheme obeys the laws that memory, decoding and the backends rely on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from relpos_jax.attention.backends import BackendName
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.segments import scan_segments
from relpos_jax.model.state import Cache, Memory
from relpos_jax.model.transformer import Transformer
from relpos_jax.schemes.base import Scheme


class _Trial(NamedTuple):
    window: int | None
    segment_length: int
    start: Callable[[Transformer, int], Memory | Cache]
    backend: BackendName


_TRIALS = (
    _Trial(window=None, segment_length=5, start=Transformer.init_memory, backend="blockwise"),
    _Trial(window=6, segment_length=1, start=Transformer.init_cache, backend="reference"),
)


def check_scheme(scheme: Scheme, *, num_heads: int = 4, head_dim: int = 16, length: int = 24, seed: int = 0) -> None:
    """Raises AssertionError, naming the law, unless a small model with `scheme` obeys these:

    - Causality: no logit depends on a later token.
    - The segmentation law: logits do not depend on how a stream is cut into segments, given memory
      that covers the window, or the whole prefix. `Memory` and `Cache` are both tried.

    Parameters are perturbed first, because one that starts at zero would hide a fault.
    """
    rng = np.random.default_rng(seed)
    config = ModelConfig(scheme=scheme, vocab_size=32, d_model=32, num_heads=num_heads, head_dim=head_dim)
    tokens = rng.integers(0, 32, (2, length), dtype=np.int32)
    variables = jax.jit(Transformer(config).init)(jax.random.key(seed), tokens)
    variables = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype), jax.device_get(variables))

    def require(law: str, actual: ArrayLike, expected: np.ndarray) -> None:
        error = float(np.max(np.abs(np.asarray(actual) - expected)))
        if not np.isfinite(error):
            raise AssertionError(f"{type(scheme).__name__} gives logits of NaN.")
        if error > 1e-4:
            raise AssertionError(f"{type(scheme).__name__} breaks {law}: logits differ by {error:.2g}.")

    for window, segment_length, start, backend in _TRIALS:
        memory_length = (window or length) - 1
        model = Transformer(dataclasses.replace(config, window=window, memory_length=memory_length, backend=backend))
        whole = functools.partial(jax.jit(model.apply), variables)
        expected = np.asarray(whole(tokens)[0])
        for cut in range(1, length):
            changed = np.where(np.arange(length) < cut, tokens, (tokens + 1) % 32)
            require("causality", np.asarray(whole(changed)[0])[:, :cut], expected[:, :cut])
        actual, _ = scan_segments(model, variables, tokens, start(model, 2), segment_length)
        require(f"the segmentation law, in segments of {segment_length} with window {window}", actual, expected)
