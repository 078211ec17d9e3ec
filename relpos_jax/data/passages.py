"""Hashes the passages of a text, in bounded memory.

A passage is a run of bytes of the text in its plain form, which has no white space and no ASCII capitals. So its hash
does not depend on the tokenizer, on how the tokens are stored, or on where the lines break.
"""

import functools
import string
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer

# A passage has one of these two lengths. In English they are about 7 and 28 words.
SHORT, LONG = 32, 128

# A block is small enough to stay in a core's cache. It looks ahead so that its last passages are whole.
_TOKENS_IN_A_READ, _TOKENS_IN_A_BLOCK, _TOKENS_AHEAD = 1 << 21, 1 << 16, 1 << 10

_MULTIPLIER = 0x9E3779B97F4A7C15

T = TypeVar("T")

# These hold the plain bytes of all the tokens end to end, where each token's start, and how many it has.
_Spellings = tuple[np.ndarray, np.ndarray, np.ndarray]


class Text(NamedTuple):
    """Holds tokens, with the tokenizer that spells them. `identity` tells the text from any other."""

    identity: str
    split: Split
    tokenizer: Tokenizer

    @property
    def rough_size(self) -> int:
        """Estimates its length in bytes without reading it."""
        return len(self.split) * (1 if self.tokenizer.definition is None else 4)


class Cells(NamedTuple):
    """Holds consecutive runs of a text's plain bytes, none of which crosses into another document.

    Attributes:
        tokens: The token of the split at which each starts.
        short: The hash of the short passage that starts there, or 0 if the document ends first.
        long: The hash of the long passage that starts there. A shorter document is its own one passage.
    """

    documents: np.ndarray
    tokens: np.ndarray
    sizes: np.ndarray
    short: np.ndarray
    long: np.ndarray


class Block:
    """Holds a part of a text, in its plain form. A place in it counts plain bytes from its start, up to `size`."""

    def __init__(self, text: Text, spellings: _Spellings, first: int, tokens: np.ndarray, count: int) -> None:
        """`tokens` start at the token `first` of the split. The block is `count` of them, and the rest lie ahead."""
        plain, self._places = _in_plain_form(tokens, text.tokenizer, spellings)
        self._first, self.size = first, int(self._places[count])

        low, high = np.searchsorted(text.split.ends, [first, first + count - 1], side="right")
        self._documents = np.arange(low, high + 1)
        self._first_tokens = np.where(self._documents > 0, text.split.ends[self._documents - 1], 0) - first
        last_tokens = text.split.ends[self._documents] - first
        self._starts, self._ends = (self._places[x.clip(0, len(tokens))] for x in (self._first_tokens, last_tokens))
        self._is_short = (self._first_tokens >= 0) & (last_tokens <= len(tokens)) & (self._ends - self._starts < LONG)

        # A polynomial hash. With these running sums, that of any run takes one subtraction and one product.
        powers, self._inverses = _powers((len(plain) + LONG).bit_length())
        self._sums = np.zeros(len(plain) + LONG + 1, np.uint64)
        np.cumsum((plain + np.uint64(1)) * powers[1 : len(plain) + 1], out=self._sums[1 : len(plain) + 1])

    def hashes(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        """Hashes these runs. The result is odd, so that 0 can stand for no passage."""
        return (self._sums[starts + lengths] - self._sums[starts]) * self._inverses[starts] | np.uint64(1)

    def every_hash(self, length: int) -> np.ndarray:
        """Hashes the passage at every place. One may run on into the next document."""
        sums = self._sums[length : length + self.size] - self._sums[: self.size]
        return sums * self._inverses[: self.size] | np.uint64(1)

    def short_documents(self) -> np.ndarray:
        """Hashes each document that is shorter than a long passage."""
        return self.hashes(self._starts[self._is_short], (self._ends - self._starts)[self._is_short])

    def cells(self, size: int) -> Cells:
        """Cuts each document's part of the block into cells of `size` bytes, and a shorter last one."""
        stops = np.minimum(self._ends, self.size)
        counts = np.maximum(-((self._starts - stops) // size), 1)
        of = np.repeat(np.arange(len(counts)), counts)
        number = np.arange(len(of)) - (np.cumsum(counts) - counts)[of]
        starts = self._starts[of] + number * size
        room, is_first = self._ends[of] - starts, number == 0
        tokens = np.where(is_first, self._first_tokens[of].clip(0), np.searchsorted(self._places, starts, "right") - 1)
        long = self.hashes(starts, room.clip(max=LONG)) * ((room >= LONG) | (is_first & self._is_short[of]))
        sizes = (stops[of] - starts).clip(max=size)
        return Cells(
            self._documents[of], self._first + tokens, sizes, self.hashes(starts, SHORT) * (room >= SHORT), long
        )


def in_blocks(text: Text, work: Callable[[Block], T]) -> Iterator[T]:
    """Reads the text once, and yields what `work` makes of each block, in order. Blocks are worked on side by side."""

    def work_on(first: int, tokens: np.ndarray, at: int) -> T:
        count = min(_TOKENS_IN_A_BLOCK, len(text.split) - first - at)
        return work(Block(text, spellings, first + at, tokens[at : at + count + _TOKENS_AHEAD], count))

    spellings = _plain_spellings(text.tokenizer.spellings)
    with ThreadPoolExecutor() as pool:
        for first in range(0, len(text.split), _TOKENS_IN_A_READ):
            tokens = text.split.tokens[first : first + _TOKENS_IN_A_READ + _TOKENS_AHEAD]
            starts = range(0, min(len(tokens), _TOKENS_IN_A_READ), _TOKENS_IN_A_BLOCK)
            yield from pool.map(functools.partial(work_on, first, tokens), starts)


class HashSet:
    """Holds distinct hashes in order, with a table of their top bits that turns most others away in one look-up."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = distinct(hashes)
        bits = min((32 * len(self.hashes) + 1).bit_length(), 27)
        self._shift, self._may_have = np.uint64(64 - bits), np.zeros(2**bits, bool)
        self._may_have[self.hashes >> self._shift] = True

    def __len__(self) -> int:
        return len(self.hashes)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the hashes that it has, and the number of each in `self.hashes`."""
        (indices,) = np.nonzero(self._may_have[(hashes >> self._shift).view(np.int64)])
        numbers = np.searchsorted(self.hashes, hashes[indices]).clip(max=len(self) - 1)
        is_there = self.hashes[numbers] == hashes[indices]
        return indices[is_there], numbers[is_there]

    def look_up(self, values: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Returns the value for each hash, or 0 for one that it lacks. `values` has one for each of `self.hashes`."""
        indices, numbers = self.find(hashes)
        found = np.zeros(len(hashes), values.dtype)
        found[indices] = values[numbers]
        return found


def distinct(hashes: np.ndarray) -> np.ndarray:
    """Sorts the hashes, and drops repeats and 0. `np.unique` takes several times the memory and the time."""
    ordered = np.sort(hashes)
    return ordered[np.append(ordered[:1] > 0, ordered[1:] != ordered[:-1])]


@functools.cache
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first 2^bits powers of the multiplier, and of its inverse, modulo 2^64."""
    up, down = (np.full(2**bits, each, np.uint64) for each in (_MULTIPLIER, pow(_MULTIPLIER, -1, 2**64)))
    up[0] = down[0] = 1
    return np.cumprod(up), np.cumprod(down)


def _plain(text: bytes) -> bytes:
    return text.translate(None, string.whitespace.encode()).lower()


def _in_plain_form(tokens: np.ndarray, tokenizer: Tokenizer, spellings: _Spellings) -> tuple[np.ndarray, np.ndarray]:
    """Returns the plain bytes, and the place among them of each token and of the end."""
    spelt, starts, lengths = spellings
    places = np.zeros(len(tokens) + 1, np.int64)
    np.cumsum(own_lengths := lengths.take(tokens), out=places[1:])
    if tokenizer.definition is None:
        return np.frombuffer(_plain(tokens.astype(np.uint8).tobytes()), np.uint8), places
    return spelt[np.repeat(starts.take(tokens) - places[:-1], own_lengths) + np.arange(places[-1])], places


@functools.lru_cache(maxsize=4)
def _plain_spellings(spellings: tuple[bytes, ...]) -> _Spellings:
    plain = [_plain(each) for each in spellings]
    lengths = np.array([len(each) for each in plain])
    return np.frombuffer(b"".join(plain), np.uint8), np.cumsum(lengths) - lengths, lengths
