"""Checks that a scheme or a model has the properties that memory, decoding and the backends rely on."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from relpos_jax.attention.dispatch import BackendName
from relpos_jax.model.architectures import language_model
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.segments import scan_segments
from relpos_jax.model.state import AnyState
from relpos_jax.model.transformer import Transformer
from relpos_jax.model.weights import initial_weights
from relpos_jax.schemes import registry
from relpos_jax.schemes.base import Scheme

_FAR = 2048


class BrokenInvariant(AssertionError):
    """A scheme's logits are not what an invariant requires."""


class NotCausal(BrokenInvariant):
    pass


class DependsOnSegments(BrokenInvariant):
    pass


class _Trial(NamedTuple):
    window: int | None
    segment_length: int
    start: Callable[[Transformer, int], AnyState]
    backend: BackendName


_TRIALS = (
    _Trial(window=None, segment_length=5, start=Transformer.init_memory, backend="blockwise"),
    _Trial(window=6, segment_length=1, start=Transformer.init_cache, backend="reference"),
)


def is_tested(model: Any) -> bool:
    """Returns whether the package's own tests hold this model to the invariants, at every length and layout.

    Every model takes the same path, and this only allows short cuts on it: a tested one is not tried for causality
    again, and its rows may be packed or cut into other segments. No trial at a few sizes could make that safe.
    """
    return type(model) is Transformer and all(registry.is_built_in(type(each)) for each in model.config.schemes)


def check_scheme(scheme: Scheme, *, num_heads: int = 4, head_dim: int = 16, length: int = 24, seed: int = 0) -> None:
    """Raises AssertionError, naming the invariant, unless a small model with `scheme` has these properties:

    - Causality: no logit depends on a later token.
    - Segmentation invariance: logits do not depend on how a stream is cut into segments, given memory
      that covers the window, or the whole prefix. `Memory` and `Cache` are both tried at `length`,
      and `Cache` again at 2,048 keys, with no window and with one of 1,536.
      A scheme that allows no memory makes no claim to this.

    Parameters are perturbed first, because one that starts at zero would hide a fault.
    """
    rng = np.random.default_rng(seed)
    config = ModelConfig(scheme=scheme, vocab_size=32, num_layers=1, d_model=32, num_heads=num_heads, head_dim=head_dim)
    tokens = rng.integers(0, 32, (2, length), dtype=np.int32)
    variables = jax.jit(Transformer(config).init)(jax.random.key(seed), tokens)
    variables = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype), jax.device_get(variables))

    def require(broken: type[BrokenInvariant], invariant: str, actual: ArrayLike, expected: np.ndarray) -> None:
        error = float(np.max(np.abs(np.asarray(actual) - expected)))
        if not np.isfinite(error):
            raise BrokenInvariant(f"{type(scheme).__name__} gives logits of NaN.")
        if error > 1e-4:
            raise broken(f"{type(scheme).__name__} breaks {invariant}: logits differ by {error:.2g}.")

    for window, segment_length, start, backend in _TRIALS:
        memory_length = (window or length) - 1 if scheme.allows_memory else 0
        model = Transformer(dataclasses.replace(config, window=window, memory_length=memory_length, backend=backend))
        whole = functools.partial(jax.jit(model.apply), variables)
        expected = np.asarray(whole(tokens)[0])
        for cut in range(1, length):
            changed = np.where(np.arange(length) < cut, tokens, (tokens + 1) % 32)
            require(NotCausal, "causality", np.asarray(whole(changed)[0])[:, :cut], expected[:, :cut])
        if not scheme.allows_memory:
            return
        actual, _ = scan_segments(model, variables, tokens, start(model, 2), segment_length)
        invariant = f"segmentation invariance, in segments of {segment_length} with window {window}"
        require(DependsOnSegments, invariant, actual, expected)

    # A scheme may behave until its input is long, or until a long window is full.
    far = scheme.longest_segment(_FAR) or _FAR
    tokens = rng.integers(0, 32, (1, far), dtype=np.int32)
    for window in (None, far * 3 // 4):
        model = Transformer(dataclasses.replace(config, window=window, memory_length=(window or far) - 1))
        whole = functools.partial(jax.jit(model.apply), variables)
        expected = np.asarray(whole(tokens)[0])
        invariant = f"segmentation invariance at {far:,} keys with window {window}"
        if window is None:  # The first tokens alone meet another length of keys.
            require(DependsOnSegments, invariant, whole(tokens[:, :length])[0], expected[:, :length])
        segment_length = max(far // 8 - 1, 1)  # It is odd, so that no period of a scheme's divides it.
        actual, _ = scan_segments(
            model, variables, tokens[:, : 8 * segment_length], model.init_cache(1), segment_length
        )
        require(DependsOnSegments, invariant, actual, expected[:, : 8 * segment_length])


def check_model(config: ModelConfig) -> Iterator[str]:
    """Says where a user's model reads further back than it should. It is tried at a small size, with random weights."""
    if config.is_a_transformer:
        return
    window, length, segment_length = config.sinks + 3, 48, 4
    small = dataclasses.replace(config, vocab_size=32, d_ff=16, dtype="float32", backend="reference")
    small = small.streaming(window, 2 * window if config.allows_memory else 0)
    rng, model = np.random.default_rng(0), language_model(small)
    params = jax.device_get(jax.jit(initial_weights, static_argnums=0)(small, jax.random.key(0)))
    variables = {"params": jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype), params)}

    # Each row after the first has one token changed. A second document starts within a segment.
    reach = min(config.num_layers * (window + 1), 4096)
    start, length = length // 2 + 1, length + reach
    changed = [start - 1, start]
    tokens = (rng.integers(0, 32, length) + (np.arange(length) == np.array([-1, *changed])[:, None])) % 32
    ids = np.tile(np.arange(length) >= start, (len(tokens), 1)).astype(np.int32)
    logits, _ = jax.jit(scan_segments, static_argnums=(0, 4))(model, variables, tokens, None, segment_length, ids)
    by_another_document, by_the_first = np.abs(logits[1:] - logits[0]).max(-1) > 1e-5

    name = f"The model {config.architecture}"
    if by_another_document[start:].any():
        yield f"{name} reads across document_ids, so under `memory` its scores depend on the other documents."
    if by_the_first[start + reach :].any():
        yield f"{name} reads further back than config.window allows, so under `memory` it sees more than `length` keys."


def check_users_code(models: Iterable[ModelConfig]) -> Iterator[str]:
    """Gives a warning for each of a user's models and schemes that fails its check, and says what that means."""
    models = list(dict.fromkeys(models))
    yield from dict.fromkeys(warning for model in models for warning in check_model(model))
    untested = [model for model in models if not is_tested(Transformer(model))]
    distinct = dict.fromkeys((each, model.num_heads, model.head_size) for model in untested for each in model.schemes)
    for scheme, num_heads, head_dim in distinct:
        try:
            check_scheme(scheme, num_heads=num_heads, head_dim=head_dim)
        except NotCausal:
            pass  # Training refuses it, if it can see its targets at its real size.
        except DependsOnSegments as failure:
            if scheme.is_relative():  # An absolute scheme makes no claim to this.
                yield (
                    f"{failure} So the scores of this scheme under `memory` depend on eval.segment_length, and a "
                    "token's loss under any protocol may depend on how long its chunk is."
                )
        except Exception as error:  # The scheme may still suit its real size.
            yield f"The scheme {type(scheme).__name__} could not be checked: {error}"
