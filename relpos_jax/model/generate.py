"""The one loop that generates text, for `rp.generate`, the command and the harness."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from relpos_jax import options
from relpos_jax.arrays import Logits, TokenMask, Tokens, Variables, is_readable
from relpos_jax.attention.sharding import platform
from relpos_jax.errors import RelposError
from relpos_jax.model import reading
from relpos_jax.model.architectures import adapted
from relpos_jax.model.decoder_weights import for_decoding
from relpos_jax.model.reading import Limits, Reading, Text, ThroughACache
from relpos_jax.model.sampling import Sampling

MOST_STEPS = 2**20
MOST_LOGITS = 2**30  # Rows x steps x vocabulary: 4 GiB.

StopWhen = Callable[[np.ndarray], bool]


class Sample(NamedTuple):
    """The new tokens, and the model's logits from which each was drawn.

    Once a row has stopped, it repeats its last token, and its logits are zeros.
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
    most_positions: int | None = None,
    token_mask: TokenMask | None = None,
    stop_tokens: Sequence[int] = (),
    stop_when: StopWhen | None = None,
    keep_logits: bool = True,
) -> Sample:
    """Continues each row of `prompt` by `steps` tokens.

    Under a relative scheme, the logits are those of one pass over the whole text with the same window. Under an
    absolute or a random one they are those of a pass over the last `most_positions` tokens, so a longer text is read
    again for each token. Where a scaling of RoPE follows the length of the text, each token's logits are those of one
    pass over the text so far. Past its original length, dynamic NTK therefore reads it all again for each token.

    Args:
        temperature: 0 takes the likeliest token. Any other needs `key`.
        key: One for all the rows, or one for each. A row's draws then do not depend on the rows beside it.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Of those, draw from only the fewest whose probabilities add up to this.
        repetition_penalty: For a token that is in the text, it divides a positive logit and multiplies a negative one.
        window: The most keys that a token sees, which sets its cost. The default is the model's
            window or, if it has none, the whole text. A hybrid's local layers are never widened.
        most_positions: An absolute or a random scheme reads so many of the last tokens. The default is `window`.
        token_mask: False at the padding of a shorter prompt, on either side.
        stop_tokens: A row ends at any of these, such as a run's `stop_tokens`.
        stop_when: A row also ends once this returns True for its new tokens. It runs on the host, so not under jit.
        keep_logits: False returns none, which saves their memory.
    """
    adapted(model).check_inputs(prompt, None, None, token_mask)
    steps = options.convert(steps, Annotated[options.Count, options.at_most(MOST_STEPS)], "The number of new tokens")
    stop_tokens = options.convert(stop_tokens, tuple[options.Natural, ...], "stop_tokens")
    if keep_logits and (count := len(prompt) * steps * model.config.vocab_size) > MOST_LOGITS:
        raise RelposError(f"Rows x steps x vocabulary is {count:,} logits, and the limit is {MOST_LOGITS:,}.")
    sampling = Sampling.of(temperature, top_k, top_p, repetition_penalty)
    window = options.convert(window, options.Count | None, "window")
    limits = Limits(window, options.convert(most_positions, options.Count | None, "most_positions"))
    if token_mask is not None and is_readable(token_mask) and not np.any(token_mask, axis=1).all():
        raise RelposError("token_mask leaves a prompt with no token to continue from.")

    keys = _a_key_for_each_row(key, len(prompt)) if sampling.temperature else None
    choices = _Choices(sampling, keys, np.array(stop_tokens, np.int32))
    continued = functools.partial(_continue, model, variables, steps, limits, stop_when, keep_logits)
    if token_mask is None or not reading.depends_on_the_length(model, window, prompt.shape[1] + steps - 1):
        return continued(prompt, token_mask, choices)
    if not is_readable(token_mask):
        raise RelposError("This scheme follows the length of each text, so under jit the prompts cannot be padded.")
    rows = [
        continued(row[np.asarray(real)][None], None, choices._replace(keys=None if keys is None else keys[i, None]))
        for i, (row, real) in enumerate(zip(prompt, token_mask, strict=True))
    ]
    return jax.tree.map(lambda *each: jnp.concatenate(each), *rows)


def _a_key_for_each_row(key: Array | None, rows: int) -> Array:
    if key is None:
        raise RelposError("Sampling at a temperature above 0 needs a random key.")
    keys = jax.random.wrap_key_data(jax.random.key_data(key), impl=jax.random.key_impl(key))  # It may be a raw one.
    if keys.shape not in ((), (rows,)):
        raise RelposError(f"Pass one key, or one for each of the {rows} rows, and not {list(keys.shape)}.")
    return keys if keys.ndim else jax.random.split(keys, rows)


class _Choices(NamedTuple):
    sampling: Sampling
    keys: Array | None
    stop_tokens: Int[np.ndarray, " n"]


class _Progress(NamedTuple):
    """The text, how many of its tokens were drawn, and their logits if those are kept."""

    text: Text
    step: Int[Array, ""]
    has_stopped: Bool[Array, "B"]
    logits: Float[Array, "B T V"] | None


def _continue(
    model: Any,
    variables: Variables,
    steps: int,
    limits: Limits,
    stop_when: StopWhen | None,
    keep_logits: bool,
    prompt: Tokens,
    token_mask: TokenMask | None,
    choices: _Choices,
) -> Sample:
    text, width = _lay_out(model, prompt, token_mask, steps)
    batch, stride = len(prompt), _stride()
    logits = jnp.zeros((batch, steps, model.config.vocab_size), jnp.result_type(float)) if keep_logits else None
    now: Any = _Progress(text, np.int32(0), np.zeros(batch, bool), logits)  # type: ignore[arg-type]
    ends, step = np.full(batch, steps), 0

    for way, remainder, last in reading.stages(model, limits, batch, width, width + steps - 1):
        state, now = _start(way, remainder, variables, now)
        weights = for_decoding(model, variables, batch, steps) if isinstance(way, ThroughACache) else variables
        while step < (until := last - width + 1) and (ends > step).any():
            until = min(step + stride, until) if stop_when else until
            state, now = _extend(way, stride, weights, choices, state, now, np.int32(until))
            if until < steps or stop_when:
                ends = _find_ends(now.text.tokens, width, range(step, until), ends, choices.stop_tokens, stop_when)
            step = until
        if (ends <= step).all():
            break
    return _as_a_sample(steps, now.text, now.step, now.logits, ends)


def _stride() -> int:
    """To see whether every row has stopped, the host must wait for the device. It looks after so many tokens."""
    return 1 if platform() == "cpu" else 8


def _lay_out(model: Any, prompt: Tokens, token_mask: TokenMask | None, steps: int) -> tuple[Text, int]:
    """Moves each prompt's padding to its front, and adds room. Returns that text, and where the prompts end."""
    xp: Any = np if is_readable(prompt) and is_readable(token_mask) else jnp  # JAX would compile for each shape.
    tokens, starts = xp.asarray(prompt, np.int32), None
    if token_mask is not None:
        is_real = xp.asarray(token_mask)
        tokens = xp.take_along_axis(xp.where(is_real, tokens, 0), xp.argsort(is_real, axis=1, stable=True), axis=1)
        starts = (~is_real).sum(1, dtype=np.int32)
    if reading.may_be_padded(model):
        starts = np.zeros(len(tokens), np.int32) if starts is None else starts
        if xp is np:
            tokens, starts = tokens[:, starts.min() :], starts - starts.min()
    width = tokens.shape[1]
    room = reading.room_for(model, len(tokens), width + steps - 1) + 1
    return Text(xp.pad(tokens, ((0, 0), (0, room - width))), starts, np.int32(width)), width  # type: ignore[arg-type]


def _find_ends(
    text: Array, width: int, steps: range, ends: np.ndarray, stop_tokens: np.ndarray, stop_when: StopWhen | None
) -> np.ndarray:
    """Looks at the tokens that these steps drew, and returns how many new tokens each row has at most."""
    if not is_readable(text):
        if stop_when:
            raise RelposError("stop_when reads the tokens as they come, so it cannot be used under jit.")
        return ends

    def is_over(tokens: np.ndarray) -> bool:
        return tokens[-1] in stop_tokens or bool(stop_when and stop_when(tokens))

    def end(tokens: np.ndarray, most: int) -> int:
        return next((i + 1 for i in steps if i < most and is_over(tokens[: i + 1])), most)

    return np.array(list(map(end, np.array(text)[:, width:], ends)))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _start(way: Reading, remainder: int, variables: Variables, now: _Progress) -> tuple[PyTree, _Progress]:
    """The progress passes through, so that it is placed alike in every call of `_extend`."""
    return way.start(variables, now.text, remainder), now


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(4, 5))
def _extend(
    way: Reading, stride: int, variables: Variables, choices: _Choices, state: PyTree, now: _Progress, until: Array
) -> tuple[PyTree, _Progress]:
    """Draws tokens until there are `until` new ones, or every row has stopped. The rest of that stride is dropped."""
    read = way.step(variables)

    def goes_on(now: _Progress) -> Array:
        return (now.step < until) & ~now.has_stopped.all()

    def advance(_: int, carry: tuple[PyTree, _Progress]) -> tuple[PyTree, _Progress]:
        state, now = carry
        text, is_wanted = now.text, goes_on(now)
        state, logits = read(state, text)
        drawn = choices.sampling.draw(logits, choices.keys, now.step, text.has(logits.shape[1]))
        token = jnp.where(now.has_stopped | ~is_wanted, text.tokens[:, text.end - 1], drawn)
        text = text._replace(tokens=text.tokens.at[:, text.end].set(token, mode="drop"), end=text.end + is_wanted)
        has_stopped = now.has_stopped | (is_wanted & (token[:, None] == choices.stop_tokens).any(1))
        kept = now.logits
        if kept is not None:
            kept = kept.at[:, now.step].set(jnp.where(is_wanted & ~now.has_stopped[:, None], logits, 0), mode="drop")
        return state, _Progress(text, now.step + is_wanted, has_stopped, kept)

    take_a_stride = functools.partial(jax.lax.fori_loop, 0, stride, advance)
    return jax.lax.while_loop(lambda carry: goes_on(carry[1]), take_a_stride, (state, now))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _as_a_sample(steps: int, text: Text, drawn: Array, logits: Logits | None, ends: Int[Array, "B"]) -> Sample:
    """After its end, a row repeats its last token."""
    last = jnp.minimum(ends, drawn)[:, None] - 1
    tokens = text.at(text.end - drawn + jnp.minimum(jnp.arange(steps), last))
    if logits is None:
        return Sample(tokens, jnp.zeros((*tokens.shape, 0)))
    return Sample(tokens, jnp.where((jnp.arange(steps) <= last)[..., None], logits, 0))
