"""Text generation, at a constant cost per token."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens
from relpos_jax.errors import RelposError
from relpos_jax.model.segments import make_segment_step, scan_segments
from relpos_jax.model.transformer import Transformer, check_inputs


class Sample(NamedTuple):
    """The new tokens, and the model's logits from which each was drawn."""

    tokens: Tokens
    logits: Logits


def generate(
    model: Transformer,
    variables: Mapping[str, Any],
    prompt: Tokens,
    steps: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    key: Array | None = None,
    window: int | None = None,
    token_mask: TokenMask | None = None,
) -> Sample:
    """Continues each row of `prompt` by `steps` tokens.

    A relative scheme decodes through a `Cache`, and its logits are those of one pass over the whole
    text with the same window. An absolute one recomputes the last `window` tokens for each new one.

    Args:
        temperature: 0 takes the likeliest token. Any other needs `key`.
        top_k: Draw from only this many of the likeliest tokens.
        window: The most keys that a token sees, which sets its cost. The default is the model's
            window or, if it has none, the whole text.
        token_mask: False at the padding on the left of a shorter prompt.
    """
    check_inputs(model.config, prompt, None, None, token_mask)
    steps = options.convert(steps, options.Count, "steps")
    temperature = options.convert(temperature, options.NonNegative, "temperature")
    top_k = options.convert(top_k, options.Count | None, "top_k")
    total = prompt.shape[1] + steps - 1
    window = min(options.convert(window, options.Count | None, "window") or model.config.window or total, total)
    if temperature and key is None:
        raise RelposError("Sampling at a temperature above 0 needs a random key.")
    if token_mask is not None and not model.config.scheme.is_relative():
        raise RelposError("Padding would shift absolute positions. Generate from each prompt separately.")
    keys = jax.random.split(jax.random.key(0) if key is None else key, steps)
    model = Transformer(dataclasses.replace(model.config, window=window, memory_length=window - 1))
    return _generate(model, temperature, top_k, variables, prompt, token_mask, keys)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    model: Transformer, temperature: float, top_k: int | None, variables: Any, prompt: Tokens, mask: Any, keys: Array
) -> Sample:
    decoder = _through_cache if model.config.scheme.is_relative() else _by_recomputing
    state, next_logits = decoder(model, variables, prompt, mask)

    def step(carry: tuple[Any, Array], key: Array) -> tuple[Any, Sample]:
        state, logits = next_logits(*carry)
        token = _draw(logits, key, temperature, top_k)
        return (state, token), Sample(token, logits)

    _, sample = jax.lax.scan(step, (state, jnp.asarray(prompt[:, -1], jnp.int32)), keys)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), sample)


def _draw(logits: Array, key: Array, temperature: float, top_k: int | None) -> Array:
    if temperature == 0:
        return logits.argmax(-1).astype(jnp.int32)
    if top_k is None or top_k >= logits.shape[-1]:
        return jax.random.categorical(key, logits / temperature).astype(jnp.int32)
    logits, ids = jax.lax.top_k(logits, top_k)
    return ids[jnp.arange(len(ids)), jax.random.categorical(key, logits / temperature)]


# A decoder reads all of the prompt but its last token. It returns its state, and a function from
# a state and a token to the next state and logits.


def _through_cache(model: Transformer, variables: Any, prompt: Tokens, mask: TokenMask | None) -> tuple[Any, Any]:
    cache = model.init_cache(len(prompt))
    if prompt.shape[1] > 1:
        mask = None if mask is None else mask[:, :-1]
        _, cache = scan_segments(model, variables, prompt[:, :-1], cache, 256, token_mask=mask)
    step = make_segment_step(model, variables, 1)

    def next_logits(cache: Any, token: Array) -> tuple[Any, Array]:
        logits, cache = step(token[:, None], cache)
        return cache, logits[:, 0]

    return cache, next_logits


def _by_recomputing(model: Transformer, variables: Any, prompt: Tokens, _: None) -> tuple[Any, Any]:
    window = model.config.memory_length + 1
    recent = prompt[:, :-1][:, -window:].astype(jnp.int32)

    def next_logits(state: tuple[Array, Array], token: Array) -> tuple[Any, Array]:
        text, used = state
        last = jnp.minimum(used, window - 1)
        text = jnp.where(used == window, jnp.roll(text, -1, axis=1), text).at[:, last].set(token)
        output: Any = model.apply(variables, text)
        return (text, last + 1), output[0][:, last]

    return (jnp.pad(recent, ((0, 0), (0, window - recent.shape[1]))), jnp.int32(recent.shape[1])), next_logits
