"""Reads a growing text for generation: through a KV cache wherever that is exact, and else afresh for each token.

Lengths are arguments of the programs, and the room for a text is rounded up. So a new prompt seldom compiles.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from relpos_jax.arrays import Variables, ceil_div, round_length
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import LanguageModel, adapted
from relpos_jax.model.config import ModelConfig
from relpos_jax.model.decoder_weights import READOUT
from relpos_jax.model.invariants import is_tested

# For all rows together. So small a cache costs little beside the weights.
_LEAST_ROOM = 512

_SHORTEST_SEGMENT, _LONGEST_SEGMENT = 32, 256


class Text(NamedTuple):
    """The prompts, which end together, then the tokens drawn so far, and then room for more.

    Attributes:
        starts: Where each row's padding ends. It is None if the model must be given no padding.
        end: Where the next token goes.
    """

    tokens: Int[Array, "B L"]
    starts: Int[Array, "B"] | None
    end: Int[Array, ""]

    def places(self, columns: Int[Array, "#B T"]) -> Int[Array, "#B T"]:
        """Counts from each row's first real token, so padding is negative."""
        return columns if self.starts is None else columns - self.starts[:, None]

    def at(self, columns: Int[Array, "#B T"]) -> Int[Array, "B T"]:
        return jnp.take_along_axis(self.tokens, columns.clip(0), axis=1, mode="clip")

    def has(self, vocab_size: int) -> Bool[Array, "B V"]:
        """Marks the tokens that occur in each row."""
        (batch, length), columns = self.tokens.shape, jnp.arange(self.tokens.shape[1])[None]
        is_real = jnp.broadcast_to((self.places(columns) >= 0) & (columns < self.end), (batch, length))
        return jnp.zeros((batch, vocab_size), bool).at[jnp.arange(batch)[:, None], self.tokens].max(is_real)


# (the state before the text's last token, the text) -> (the state after it, the next token's logits)
Step = Callable[[PyTree, Text], tuple[PyTree, Float[Array, "B V"]]]


@dataclasses.dataclass(frozen=True)
class ThroughACache:
    """Reads each token once. `segment` is how many tokens of the prompt go in at a time."""

    model: LanguageModel
    segment: int

    def start(self, variables: Variables, text: Text, remainder: int) -> PyTree:
        """Reads all but the last token, in whole segments and then a `remainder`. The first may begin with padding."""
        size, is_padded, stop = self.segment, text.starts is not None, text.end - 1 - remainder
        count = ceil_div(text.places(stop[None, None]).max(), size)
        read, cache = self._reader(variables, size, is_padded), self.model.init_stream(len(text.tokens), size)
        cache = jax.lax.fori_loop(-count, 0, lambda i, cache: read(cache, text, stop + i * size)[1], cache)
        return self._reader(variables, remainder, is_padded)(cache, text, stop)[1] if remainder else cache

    def step(self, variables: Variables) -> Step:
        read = self._reader(variables, 1, may_be_padding=False)

        def step(cache: PyTree, text: Text) -> tuple[PyTree, Array]:
            readout, cache = read(cache, text, text.end - 1)
            return cache, readout._replace(**variables.get(READOUT, {})).logits()[:, 0]

        return step

    def _reader(self, variables: Variables, length: int, may_be_padding: bool) -> Callable[[PyTree, Text, Array], Any]:
        apply = self.model.for_segments(variables, length)

        def read(cache: PyTree, text: Text, first: Array) -> Any:
            columns = first + jnp.arange(length, dtype=jnp.int32)[None]
            places = text.places(columns)
            placed = {} if self.model.config.is_relative else {"absolute_positions": places.clip(0)}
            token_mask = places >= 0 if may_be_padding else None
            return apply(text.at(columns), cache, token_mask=token_mask, **placed, method="forward")

        return read


@dataclasses.dataclass(frozen=True)
class Afresh:
    """Reads each row's last `width` tokens again for every new one. Any padding goes after them."""

    model: LanguageModel
    width: int

    def start(self, variables: Variables, text: Text, remainder: int) -> None:
        return None

    def step(self, variables: Variables) -> Step:
        def step(_: None, text: Text) -> tuple[None, Array]:
            lengths = jnp.minimum(text.places(jnp.full((len(text.tokens), 1), text.end)), self.width)
            places = jnp.arange(self.width)
            is_padding = (places >= lengths).astype(jnp.int32)
            tokens = text.at(text.end - lengths + places)
            readout: Any = self.model.apply(variables, tokens, document_ids=is_padding, method="forward")[0]
            last = jnp.take_along_axis(readout.x, lengths[..., None] - 1, axis=1)
            return None, readout._replace(x=last).logits()[:, 0]

        return step


Reading = ThroughACache | Afresh


def may_be_padded(model: Any) -> bool:
    """Returns whether padding that the caller did not ask for is known to change nothing."""
    return is_tested(model) and model.config.allows_memory


def room_for(model: Any, rows: int, length: int) -> int:
    return round_length(max(length, _LEAST_ROOM // rows)) if may_be_padded(model) else length


class Stage(NamedTuple):
    """A text is read in this way until it is longer than `last`. The `remainder` is for `Reading.start`."""

    reading: Reading
    remainder: int
    last: int


class Limits(NamedTuple):
    """These are the arguments of `generate` that say how much of a text is read."""

    window: int | None
    positions: int | None


def stages(model: Any, limits: Limits, rows: int, shortest: int, longest: int) -> list[Stage]:
    """Says how a text is read as it grows from `shortest` tokens to `longest`.

    A cache is of use only while the keys in it stay right. That ends when absolute positions start to slide, and
    whenever a scaling of RoPE changes.
    """
    config = model.config if limits.window is None else model.config.with_widest_window(limits.window)
    window, rounds = limits.window or config.widest_window, may_be_padded(model)
    keys = window or math.inf
    slides_past = keys if config.reads_any_length else limits.positions or keys
    most_positions = (is_tested(model) and config.longest_segment(2**31)) or math.inf
    if min(slides_past, longest) > most_positions:
        needed = f"The text needs {min(slides_past, longest):,} positions, and the scheme has {most_positions:,}."
        raise RelposError(f"{needed} Ask for fewer tokens, or set a window.")
    originals, changes_past = _where_scalings_change(model.config)

    def reading(first: int, last: float) -> Reading:
        most = min(last, slides_past, most_positions)
        positions_stay = config.is_relative or (is_tested(model) and first <= slides_past)
        if config.allows_memory and positions_stay and not changes_past < first < keys:
            held = int(min(room_for(model, rows, longest), most, keys))
            follows_the_window = not originals and (config.follows_the_length or not rounds)
            slots = held if config.sinks else max(held - 1, 1)  # The extra one lets keys be rotated only once.
            streaming = config.streaming(window if window and follows_the_window else held, slots)
            wanted = min(max(held // 8, _SHORTEST_SEGMENT), held) if rounds else max(shortest - 1, 1)
            return ThroughACache(adapted(model.clone(config=streaming)), min(wanted, _LONGEST_SEGMENT))
        own = config if model.config.widest_window or slides_past > keys else model.config  # Else it hides nothing.
        alone = adapted(model.clone(config=dataclasses.replace(own, memory_length=0, sinks=0)))
        return Afresh(alone, int(min(round_length(longest) if rounds else longest, most)))

    found: dict[Reading, Stage] = {}
    first = shortest
    for last in sorted({*originals, keys, slides_past, math.inf}):
        if first <= (end := int(min(last, longest))):
            own = reading(first, last)
            remainder = (first - 1) % own.segment if isinstance(own, ThroughACache) and not rounds else 0
            found[own], first = found.get(own, Stage(own, remainder, end))._replace(last=end), end + 1
    return list(found.values())


def depends_on_the_length(model: Any, window: int | None, longest: int) -> bool:
    """Returns whether a row would get other logits beside a longer one than it gets alone."""
    originals, _ = _where_scalings_change(model.config)
    held = min(window or model.config.widest_window or longest, longest)
    return not model.config.allows_memory or held > min(originals, default=held)


def _where_scalings_change(config: ModelConfig) -> tuple[list[int], float]:
    """Returns the lengths past which a scaling changes, and the one past which one changes with every token."""
    if config.widest_window and (config.memory_length or config.sinks):  # In a stream, a scaling follows the window.
        return [], math.inf
    scalings = [each for scheme in config.schemes if (each := scheme.rope_scaling()) and each.follows_the_length]
    originals = [each.original_max_position_embeddings or 1 for each in scalings]
    dynamic = (length for length, each in zip(originals, scalings, strict=True) if each.type == "dynamic")
    return originals, min(dynamic, default=math.inf)
