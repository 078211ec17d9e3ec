"""Text generation, at a constant cost per token."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables, is_readable, pad_length
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import LanguageModel, adapted
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.sampling import Sampling
from relpos_jax.model.segments import scan_segments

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
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    key: Array | None = None,
    window: int | None = None,
    token_mask: TokenMask | None = None,
    stop_tokens: Sequence[int] = (),
    keep_logits: bool = True,
) -> Sample:
    """Continues each row of `prompt` by `steps` tokens.

    A relative scheme decodes through a cache, and its logits are those of one pass over the whole
    text with the same window. An absolute or a random one recomputes the last `window` tokens for each new one.
    Where a scaling of RoPE follows the length of the text, each token's logits are those of one pass over the text
    so far. Past its original length, dynamic NTK therefore reads the whole text again for each token.

    Args:
        temperature: 0 takes the likeliest token. Any other needs `key`.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Of those, draw from only the fewest whose probabilities add up to this.
        repetition_penalty: For a token that is in the text, it divides a positive logit and multiplies a negative one.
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
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    window = options.convert(window, options.Count | None, "window")
    total = prompt.shape[1] + steps - 1
    config = model.config if window is None else model.config.with_widest_window(window)
    window = window or config.widest_window or total
    if sampling.temperature and key is None:
        raise RelposError("Sampling at a temperature above 0 needs a random key.")
    if token_mask is not None and not config.decodes_through_a_cache:
        raise RelposError(
            f"Padding would shift absolute positions, as of {config.kind!r}. Generate from each prompt separately."
        )
    if token_mask is not None and is_readable(token_mask) and not np.any(token_mask, axis=1).all():
        raise RelposError("token_mask leaves a prompt with no token to continue from.")
    step_keys = jax.random.split(jax.random.key(0) if key is None else key, steps)
    choices, held = _Choices(sampling, stop_tokens, logits_kept), min(window, total)
    keeps_its_window = model.config.widest_window and (config.memory_length or config.sinks)
    follows_the_text = config.follows_the_length and not keeps_its_window
    if not (follows_the_text and held > config.unscaled_up_to):
        reading = _Reading(held, config.decodes_through_a_cache)
        streaming = _for_reading(model, config, held if follows_the_text else window, reading)
        return _generate(streaming, reading, choices, variables, prompt, token_mask, step_keys)

    continued = functools.partial(_as_the_scaling_grows, model, config, window, choices, variables)
    if token_mask is None:
        return continued(prompt, step_keys)
    if not is_readable(token_mask):
        raise RelposError("This scaling follows the length of each text, so under jit the prompts cannot be padded.")
    rows = [
        continued(row[np.asarray(real)][None], jax.vmap(jax.random.fold_in, (0, None))(step_keys, i))
        for i, (row, real) in enumerate(zip(prompt, token_mask, strict=True))
    ]
    return jax.tree.map(lambda *each: jnp.concatenate(each), *rows)


class _Choices(NamedTuple):
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    logits_kept: int


class _Reading(NamedTuple):
    """How the text is read. `held` is the most tokens that are kept, in a cache or to be read again."""

    held: int
    through_a_cache: bool


def _for_reading(model: Any, config: ModelConfig, window: int, reading: _Reading) -> LanguageModel:
    if reading.through_a_cache:
        return adapted(model.clone(config=config.streaming(window, memory_length=max(reading.held - 1, 1))))
    config = config if model.config.widest_window else model.config  # No more than a window's tokens are held anyway.
    return adapted(model.clone(config=dataclasses.replace(config, memory_length=0, sinks=0)))


def _as_the_scaling_grows(
    model: Any, config: ModelConfig, window: int, choices: _Choices, variables: Variables, text: Tokens, keys: Array
) -> Sample:
    """Generates in stages, because a cache is of use only while the scaling stays as it is."""
    scalings = [each for scheme in config.schemes if (each := scheme.rope_scaling()) and each.follows_the_length]
    originals = [each.original_max_position_embeddings or 1 for each in scalings]
    changes_past = min(
        (n for n, each in zip(originals, scalings, strict=True) if each.type == "dynamic"), default=window
    )
    first, total = text.shape[1], text.shape[1] + len(keys) - 1
    stages: list[Sample] = []
    for end in sorted({n for n in (*originals, window, total) if first <= n <= total}):
        length = text.shape[1]
        is_steady = config.decodes_through_a_cache and not changes_past < length < window
        reading = _Reading(min(end, window), is_steady)
        own_keys = keys[length - first : end - first + 1]
        streaming = _for_reading(model, config, reading.held, reading)
        stages.append(_generate(streaming, reading, choices, variables, text, None, own_keys, bool(stages)))
        text = jnp.concatenate([text, stages[-1].tokens], axis=1)
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *stages)


class _Progress(NamedTuple):
    step: Array
    state: PyTree
    last_token: Array
    has_stopped: Array
    is_in_the_text: Bool[Array, "B V"]
    tokens: Int[Array, "T B"]
    logits: Float[Array, "T B V"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    model: LanguageModel,
    reading: _Reading,
    choices: _Choices,
    variables: Variables,
    prompt: Tokens,
    token_mask: TokenMask | None,
    step_keys: Array,
    goes_on: bool = False,
) -> Sample:
    """With `goes_on`, the prompt's last token was drawn by an earlier stage, so a row may have stopped already."""
    if token_mask is not None:
        prompt, token_mask = _pad_on_the_left(prompt, token_mask)
    if reading.through_a_cache:
        decoder = _through_cache(model, variables, prompt, token_mask)
    else:
        decoder = _by_recomputing(model, variables, prompt, reading.held)
    steps, batch, rows = len(step_keys), len(prompt), np.arange(len(prompt))
    in_the_prompt = jnp.zeros((batch, model.config.vocab_size), bool)
    in_the_prompt = in_the_prompt.at[rows[:, None], prompt].max(True if token_mask is None else token_mask)

    def is_a_stop(token: Array | np.ndarray) -> Array:
        return jnp.any(token[:, None] == np.array(choices.stop_tokens, np.int32), axis=1)

    def advance(now: _Progress) -> _Progress:
        state, logits = decoder.read(now.state, now.last_token)
        drawn = choices.sampling.draw(logits, step_keys[now.step], now.is_in_the_text)
        token = jnp.where(now.has_stopped, now.last_token, drawn)
        seen, tokens = now.is_in_the_text.at[rows, token].set(True), now.tokens.at[now.step].set(token)
        kept = now.logits.at[now.step].set(logits[:, : choices.logits_kept])
        return _Progress(now.step + 1, state, token, is_a_stop(token), seen, tokens, kept)

    start = _Progress(
        step=jnp.int32(0),
        state=decoder.state,
        last_token=jnp.asarray(prompt[:, -1], jnp.int32),
        has_stopped=is_a_stop(prompt[:, -1]) & goes_on,
        is_in_the_text=in_the_prompt,
        tokens=jnp.zeros((steps, batch), jnp.int32),
        logits=jnp.zeros((steps, batch, choices.logits_kept), jnp.result_type(float)),
    )
    end = jax.lax.while_loop(lambda now: (now.step < steps) & ~now.has_stopped.all(), advance, start)
    tokens = jnp.where(jnp.arange(steps) < end.step, end.tokens.T, end.last_token[:, None])
    return Sample(tokens, end.logits.swapaxes(0, 1))


def _pad_on_the_left(prompt: Tokens, token_mask: TokenMask) -> tuple[Tokens, TokenMask]:
    """Ends every row with its last real token, so that no padding stands between that and the new ones."""
    order = jnp.argsort(token_mask, axis=1, stable=True)
    return jnp.take_along_axis(prompt, order, axis=1), jnp.take_along_axis(token_mask, order, axis=1)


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
    """The state is the last tokens that are held, from the left, and how many there are."""
    apply: Callable[..., PyTree] = functools.partial(model.apply, variables, method="forward")

    def read(state: tuple[Array, Array], token: Array) -> tuple[tuple[Array, Array], Array]:
        text, used = state
        text = jnp.where(used == window, jnp.roll(text, -1, axis=1), text)
        last = jnp.minimum(used, window - 1)
        text = text.at[:, last].set(token)
        is_padding = jnp.broadcast_to(jnp.arange(window) > last, text.shape)
        readout, _ = apply(text, document_ids=is_padding.astype(jnp.int32))
        return (text, last + 1), readout._replace(x=readout.x[:, last, None]).logits()[:, 0]

    recent = jnp.asarray(prompt[:, :-1][:, -window:], jnp.int32)
    return _Decoder((pad_length(recent, window), jnp.int32(recent.shape[1])), read)
