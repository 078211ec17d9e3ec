"""Text generation, at a constant cost per token."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables, pad_length
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import LanguageModel, adapted
from relpos_jax.model.input_checks import is_readable
from relpos_jax.model.memory import scan_segments

MOST_STEPS = 2**20
MOST_LOGITS = 2**30  # Rows x steps x vocabulary: 4 GiB.

_PROMPT_SEGMENT = 256


class Sample(NamedTuple):
    """The new tokens, and the model's logits from which each was drawn.

    After a stop token a row repeats it. Once every row has stopped, the logits are zeros.
    """

    tokens: Tokens
    logits: Logits


def generate(
    model: Any,
    variables: Variables,
    prompt: Tokens,
    steps: int,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    key: Array | None = None,
    window: int | None = None,
    token_mask: TokenMask | None = None,
    stop_tokens: Sequence[int] = (),
    keep_logits: bool = True,
) -> Sample:
    """Continues each row of `prompt` by `steps` tokens.

    A relative scheme decodes through a cache, and its logits are those of one pass over the whole
    text with the same window. An absolute or a random one recomputes the last `window` tokens for each new one.

    Args:
        temperature: 0 takes the likeliest token. Any other needs `key`.
        top_k: Draw from only this many of the likeliest tokens.
        window: The most keys that a token sees, which sets its cost. The default is the model's
            window or, if it has none, the whole text. A hybrid's local layers are never widened.
        token_mask: False at the padding of a shorter prompt, on either side.
        stop_tokens: A row ends at any of these, such as a run's `stop_tokens`.
        keep_logits: False returns none, which saves their memory.
    """
    adapted(model).check_inputs(prompt, None, None, token_mask)
    steps = options.convert(steps, Annotated[options.Count, options.at_most(MOST_STEPS)], "The number of new tokens")
    stop_tokens = options.convert(stop_tokens, tuple[options.Natural, ...], "stop_tokens")
    logits_kept = model.config.vocab_size if keep_logits else 0
    if (count := len(prompt) * steps * logits_kept) > MOST_LOGITS:
        raise RelposError(f"Rows x steps x vocabulary is {count:,} logits, and the limit is {MOST_LOGITS:,}.")
    temperature = options.convert(temperature, options.NonNegative, "temperature")
    top_k = options.convert(top_k, options.Count | None, "top_k")
    window = options.convert(window, options.Count | None, "window")
    total = prompt.shape[1] + steps - 1
    config = model.config if window is None else model.config.with_widest_window(window)
    window = window or config.widest_window or total
    if temperature and key is None:
        raise RelposError("Sampling at a temperature above 0 needs a random key.")
    if token_mask is not None and not config.decodes_through_a_cache:
        raise RelposError(
            f"Padding would shift absolute positions, as of {config.kind!r}. Generate from each prompt separately."
        )
    if token_mask is not None and is_readable(token_mask) and not np.any(token_mask, axis=1).all():
        raise RelposError("token_mask leaves a prompt with no token to continue from.")
    step_keys = jax.random.split(jax.random.key(0) if key is None else key, steps)
    choices = _Choices(temperature, top_k, stop_tokens, logits_kept)

    def continued(prompt: Tokens, token_mask: TokenMask | None, step_keys: Array) -> Sample:
        held = min(window, prompt.shape[1] + steps - 1)
        memory_length = held - 1 if config.decodes_through_a_cache else 0
        streaming = config.streaming(held if config.follows_the_length else window, memory_length)
        return _generate(
            adapted(model.clone(config=streaming)), held, choices, variables, prompt, token_mask, step_keys
        )

    if token_mask is None or not config.follows_the_length:
        return continued(prompt, token_mask, step_keys)
    if not is_readable(token_mask):
        raise RelposError("This scaling follows the length of each text, so under jit the prompts cannot be padded.")
    rows = [
        continued(row[np.asarray(real)][None], None, jax.vmap(jax.random.fold_in, (0, None))(step_keys, i))
        for i, (row, real) in enumerate(zip(prompt, token_mask, strict=True))
    ]
    return jax.tree.map(lambda *each: jnp.concatenate(each), *rows)


class _Choices(NamedTuple):
    temperature: float
    top_k: int | None
    stop_tokens: tuple[int, ...]
    logits_kept: int


class _Progress(NamedTuple):
    step: Array
    state: PyTree
    last_token: Array
    has_stopped: Array
    tokens: Int[Array, "T B"]
    logits: Float[Array, "T B V"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    model: LanguageModel,
    held: int,
    choices: _Choices,
    variables: Variables,
    prompt: Tokens,
    token_mask: TokenMask | None,
    step_keys: Array,
) -> Sample:
    if token_mask is not None:
        prompt, token_mask = _pad_on_the_left(prompt, token_mask)
    if model.config.decodes_through_a_cache:
        decoder = _through_cache(model, variables, prompt, token_mask)
    else:
        decoder = _by_recomputing(model, variables, prompt, held)
    steps, batch = len(step_keys), len(prompt)

    def advance(now: _Progress) -> _Progress:
        state, logits = decoder.read(now.state, now.last_token)
        drawn = draw(logits, step_keys[now.step], choices.temperature, choices.top_k)
        token = jnp.where(now.has_stopped, now.last_token, drawn)
        has_stopped = (token[:, None] == np.array(choices.stop_tokens, np.int32)).any(axis=1)
        kept = now.logits.at[now.step].set(logits[:, : choices.logits_kept])
        return _Progress(now.step + 1, state, token, has_stopped, now.tokens.at[now.step].set(token), kept)

    start = _Progress(
        step=jnp.int32(0),
        state=decoder.state,
        last_token=jnp.asarray(prompt[:, -1], jnp.int32),
        has_stopped=jnp.zeros(batch, bool),
        tokens=jnp.zeros((steps, batch), jnp.int32),
        logits=jnp.zeros((steps, batch, choices.logits_kept), jnp.result_type(float)),
    )
    end = jax.lax.while_loop(lambda now: (now.step < steps) & ~now.has_stopped.all(), advance, start)
    tokens = jnp.where(jnp.arange(steps) < end.step, end.tokens.T, end.last_token[:, None])
    return Sample(tokens, end.logits.swapaxes(0, 1))


def _pad_on_the_left(prompt: Tokens, token_mask: TokenMask) -> tuple[Tokens, TokenMask]:
    """So that every row ends with its last real token, and no padding stands between that and the new ones."""
    order = jnp.argsort(token_mask, axis=1, stable=True)
    return jnp.take_along_axis(prompt, order, axis=1), jnp.take_along_axis(token_mask, order, axis=1)


def draw(logits: Any, key: Array, temperature: float, top_k: int | None) -> Array:
    if temperature == 0:
        return logits.argmax(-1).astype(jnp.int32)
    if top_k is None or top_k >= logits.shape[-1]:
        return jax.random.categorical(key, logits / temperature).astype(jnp.int32)
    logits, ids = jax.lax.top_k(logits, top_k)
    return ids[jnp.arange(len(ids)), jax.random.categorical(key, logits / temperature)]


class _Decoder(NamedTuple):
    """The state after all of the prompt but its last token, and how a state reads a token to give logits."""

    state: PyTree
    read: Callable[[PyTree, Int[Array, "B"]], tuple[PyTree, Float[Array, "B V"]]]


def _through_cache(
    model: LanguageModel, variables: Variables, prompt: Tokens, token_mask: TokenMask | None
) -> _Decoder:
    cache = model.init_stream(len(prompt), min(prompt.shape[1], _PROMPT_SEGMENT))
    if prompt.shape[1] > 1:
        if token_mask is not None:
            token_mask = token_mask[:, :-1]
        _, cache = scan_segments(model, variables, prompt[:, :-1], cache, _PROMPT_SEGMENT, token_mask=token_mask)
    apply = model.for_segments(variables, 1)

    def read(cache: PyTree, token: Array) -> tuple[PyTree, Array]:
        logits, cache = apply(token[:, None], cache)
        return cache, logits[:, 0]

    return _Decoder(cache, read)


def _by_recomputing(model: LanguageModel, variables: Variables, prompt: Tokens, window: int) -> _Decoder:
    """The state is the last `window` tokens, from the left, and how many there are."""
    apply: Callable[..., PyTree] = functools.partial(model.apply, variables, method="head")

    def read(state: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Array]:
        text, used = state
        text = jnp.where(used == window, jnp.roll(text, -1, axis=1), text)
        last = jnp.minimum(used, window - 1)
        text = text.at[:, last].set(token)
        head, _ = apply(text)
        return (text, last + 1), head._replace(x=head.x[:, last, None]).logits()[:, 0]

    recent = jnp.asarray(prompt[:, :-1][:, -window:], jnp.int32)
    return _Decoder((pad_length(recent, window), jnp.int32(recent.shape[1])), read)
